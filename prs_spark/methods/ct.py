"""Clumping and thresholding: the marginal effects of the strongest variant of each clump."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prs_spark.errors import require
from prs_spark.methods.core.aligned_gwas import AlignedGwas
from prs_spark.methods.core.candidates import CandidateSet
from prs_spark.methods.core.clumping import clump_variants
from prs_spark.methods.core.method import FitMethod

_P_THRESHOLD_GRID = (5e-8, 1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.05, 0.1, 0.2, 0.5, 1.0)
_DEFAULT_P_THRESHOLD = 1e-3


@dataclass(frozen=True)
class Options:
    """Clumping and thresholding (C+T): the marginal effects of each clump's index variant.

    Args:
        r2: The clumping r² threshold, from 0.01 to below 1. A variant in stronger LD with a more significant
            index variant is removed.
        window_kb: The clumping window: the maximum distance from an index variant, in kilobases.
        p_threshold: The maximum GWAS P value of a retained variant. Several values form a grid. Default:
            0.001; with --tune, 11 values from 5e-8 to 1.
        min_info: The minimum imputation INFO score (0 to 1) in the GWAS. Variants below it are excluded.
        min_maf: The minimum minor allele frequency (0 to 0.5) in the LD reference. Variants below it are
            excluded.
    """

    r2: float = 0.2
    window_kb: float = 500
    p_threshold: Sequence[float] = ()
    min_info: float = 0.0
    min_maf: float = 0.0

    def __post_init__(self) -> None:
        require(
            0.01 <= self.r2 < 1 and self.window_kb > 0,
            "Give --r2 from 0.01 to below 1, and a --window-kb above 0.",
        )
        require(
            all(0 < p <= 1 for p in self.p_threshold),
            "--p-threshold is a P value. Give numbers above 0, up to 1.",
        )


def is_grid(settings: Options) -> bool:
    return len(set(settings.p_threshold)) > 1


def fit(gwas: AlignedGwas, settings: Options) -> CandidateSet:
    """Clump once, and return one candidate per P value threshold, with the marginal effects that pass it."""
    marginals = gwas.marginals
    clumping_options = {"r2": settings.r2, "window_kb": settings.window_kb, "min_info": settings.min_info}
    common_indices = np.flatnonzero(
        np.minimum(marginals.frequency, 1 - marginals.frequency) >= settings.min_maf
    )
    is_index_variant = np.zeros(len(marginals), bool)
    is_index_variant[common_indices] = clump_variants(
        gwas.select_variants(common_indices), [clumping_options]
    )[:, 0]
    default_thresholds = _P_THRESHOLD_GRID if gwas.tuning else (_DEFAULT_P_THRESHOLD,)
    p_thresholds = list(dict.fromkeys(settings.p_threshold or default_thresholds))
    passes_threshold = marginals.neg_log10_p[:, None] >= -np.log10(p_thresholds)
    return CandidateSet.from_effects(
        [clumping_options | {"p_threshold": p_threshold} for p_threshold in p_thresholds],
        passes_threshold * (is_index_variant * marginals.marginal_effects).astype(np.float32)[:, None],
    )


METHOD = FitMethod(name="ct", options=Options, fit=fit, is_grid=is_grid, microseconds_per_variant=20)
