"""maxCT: the clumping setting and P threshold that predict best in the tuning cohort."""

from dataclasses import dataclass

import numpy as np

from prs_spark.methods.core.aligned_gwas import AlignedGwas
from prs_spark.methods.core.candidates import CandidateRecord, CandidateSet
from prs_spark.methods.core.clumping import ClumpingGrid
from prs_spark.methods.core.method import FitMethod


@dataclass(frozen=True)
class Options:
    """maxCT: the clumping setting and P value threshold that predict best in --tune. It has no options."""


def fit(gwas: AlignedGwas, settings: Options) -> CandidateSet:
    """Score the tuning cohort at every point of the clumping grid, and return the most accurate one."""
    assert gwas.tuning
    grid = ClumpingGrid.from_gwas(gwas)
    variant_indices = np.arange(len(gwas.marginals))
    partial_correlations = gwas.tuning.null_model.compute_partial_r(grid.compute_scores(variant_indices))
    options = grid.list_options()
    best_index = int(partial_correlations.argmax())
    result = CandidateSet.from_effects(
        [options[best_index]],
        grid.compute_effects(variant_indices, np.arange(len(options)) == best_index)[:, None],
    )
    result.accuracy = partial_correlations[[best_index]]
    result.intermediate_records = [
        CandidateRecord("maxct", options[index], partial_correlations[index])
        for index in range(len(options))
        if index != best_index
    ]
    return result


METHOD = FitMethod(name="maxct", options=Options, fit=fit, needs_tuning=True, microseconds_per_variant=40)
