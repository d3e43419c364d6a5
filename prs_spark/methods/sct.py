"""Stacked C+T: a penalised regression of the trait on every clumping and threshold score, per chromosome."""

from dataclasses import dataclass

import numpy as np

from prs_spark.errors import require
from prs_spark.methods.core.aligned_gwas import AlignedGwas
from prs_spark.methods.core.candidates import CandidateSet
from prs_spark.methods.core.clumping import ClumpingGrid
from prs_spark.methods.core.method import FitMethod
from prs_spark.stats.elastic_net import (
    FOLD_COUNT,
    DenseDesignMatrix,
    RegressionProblem,
    RegularisationPath,
    abandon_dominated_paths,
    map_paths,
)
from prs_spark.stats.regression import NullModel

_ALPHAS = (1.0, 0.01)

_MAX_SCORE_BYTES = 16 << 30


@dataclass(frozen=True)
class Options:
    """Stacked clumping and thresholding: an elastic net on many C+T scores in --tune. It has no options."""


def fit(gwas: AlignedGwas, settings: Options) -> CandidateSet:
    """Regress the tuning trait on all C+T scores, and sum their coefficients into one effect per variant."""
    assert gwas.tuning
    null_model = gwas.tuning.null_model
    grid = ClumpingGrid.from_gwas(gwas)
    chroms = gwas.marginals.chrom
    indices_by_chromosome = [np.flatnonzero(chroms == chrom) for chrom in np.unique(chroms)]
    sample_count = len(null_model.residuals)
    shape = (len(indices_by_chromosome), len(grid.list_options()), sample_count)
    require(
        4 * np.prod(shape) <= _MAX_SCORE_BYTES,
        f"sct would hold {4e-9 * np.prod(shape):.0f} GB of scores for {sample_count:,} tuning samples, and "
        f"the limit is {_MAX_SCORE_BYTES / 1e9:.0f} GB. Tune on fewer, with --keep.",
    )
    standardised_scores = gwas.allocator.zeros(shape, np.float32)
    inverse_sds = np.zeros(shape[:2])
    for chromosome_index, variant_indices in enumerate(indices_by_chromosome):
        scores = null_model.residualise_scores(grid.compute_scores(variant_indices))
        score_sds = scores.std(axis=1)
        # Many grid points give an identical score, which needs only one coefficient.
        distinct_indices = np.unique((scores @ null_model.residuals).astype(np.float32), return_index=True)[1]
        distinct_indices = distinct_indices[score_sds[distinct_indices] > 1e-9 * score_sds.max()]
        inverse_sds[chromosome_index, distinct_indices] = 1 / score_sds[distinct_indices]
        standardised_scores[chromosome_index] = scores * inverse_sds[chromosome_index, :, None]
    best_path = _fit_best_path(
        standardised_scores.reshape(-1, sample_count),
        np.flatnonzero(inverse_sds),
        null_model.residuals,
        gwas.seed,
    )
    mean_coefficients, held_out_predictions, _ = best_path.average_best_points()
    coefficients = mean_coefficients.reshape(shape[:2]) * inverse_sds
    effects = np.concatenate(
        [
            grid.compute_effects(variant_indices, chromosome_coefficients)
            for variant_indices, chromosome_coefficients in zip(
                indices_by_chromosome, coefficients, strict=True
            )
        ]
    )
    result = CandidateSet.from_effects(
        [{"alpha": best_path.alpha, "scores": int(np.count_nonzero(mean_coefficients))}], effects[:, None]
    )
    result.accuracy = np.array([best_path.compute_partial_r(held_out_predictions)])
    return result


def _fit_best_path(
    scores: np.ndarray, score_indices: np.ndarray, trait: np.ndarray, seed: int
) -> RegularisationPath:
    """Fit a cross-validated elastic net path for each alpha, and return that with the lowest held-out loss.

    `scores` is `(scores, samples)`, of which only the rows `score_indices` are used, and `trait` is
    `(samples,)`. Both are already weighted and residualised on the covariates.
    """
    problem = RegressionProblem(
        trait,
        NullModel.from_trait(trait, np.empty((len(trait), 0)), is_binary=False),
        False,
        FOLD_COUNT,
        seed,
    )
    gradients = abs(scores @ problem.compute_residuals_and_weights(problem.null_predictor)[0]).max(axis=1)
    paths = [RegularisationPath(problem, alpha, gradients) for alpha in _ALPHAS]
    while active_paths := [path for path in paths if not path.is_finished]:
        map_paths(active_paths, lambda path: path.solve_next_point(DenseDesignMatrix(scores), score_indices))
        abandon_dominated_paths(paths)
    return min(paths, key=lambda path: path.min_loss)


METHOD = FitMethod(name="sct", options=Options, fit=fit, needs_tuning=True, microseconds_per_variant=50)
