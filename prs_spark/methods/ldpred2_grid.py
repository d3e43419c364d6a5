"""LDpred2 over a grid of p, h2 and sparsity."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prs_spark.errors import require
from prs_spark.methods.core.aligned_gwas import AlignedGwas
from prs_spark.methods.core.candidates import CandidateSet
from prs_spark.methods.core.ldpred2 import draw_posterior, sample_chains
from prs_spark.methods.core.method import FitMethod

_H2_FACTORS = (0.3, 0.7, 1.0, 1.4)


@dataclass(frozen=True)
class Options:
    """LDpred2-grid: a point-normal prior, over a grid of polygenicity and heritability.

    Args:
        p: The prior fraction of causal variants (above 0, up to 1). Several values form a grid. Default: 21
            log-spaced values from 1e-5 to 1.
        h2: The prior SNP heritability (above 0, up to 1). Several values form a grid. Default: the LD score
            regression estimate times 0.3, 0.7, 1 and 1.4; with --p and without --tune, the estimate alone.
        sparse: Set effects with a low posterior inclusion probability to exactly 0. Without it and without
            --p, the grid has both sparse and dense models.
    """

    p: Sequence[float] = ()
    h2: Sequence[float] = ()
    sparse: bool = False

    def __post_init__(self) -> None:
        require(
            all(0 < value <= 1 for value in (*self.p, *self.h2)),
            "--p and --h2 are proportions. Give numbers above 0, up to 1.",
        )


def is_grid(settings: Options) -> bool:
    return len(set(settings.p)) != 1 or len(set(settings.h2)) > 1


def fit(gwas: AlignedGwas, settings: Options) -> CandidateSet:
    """Run one Gibbs chain for each combination of p, h2 and sparsity, and return each as a candidate."""
    causal_fractions = settings.p or [float(f"{p:.2g}") for p in np.geomspace(1e-5, 1, 21)]
    h2_factors = _H2_FACTORS if gwas.tuning or not settings.p else (1.0,)
    heritabilities = settings.h2 or [min(gwas.h2 * factor, 1.0) for factor in h2_factors]
    sparse_modes = (settings.sparse,) if settings.p or settings.sparse else (False, True)
    chain_options = [
        {"p": p, "h2": h2, "sparse": sparse}
        for sparse in sparse_modes
        for h2 in dict.fromkeys(heritabilities)
        for p in dict.fromkeys(causal_fractions)
    ]
    return sample_chains(gwas, chain_options, burn_in=50, sweep_count=100)


METHOD = FitMethod(
    name="ldpred2-grid",
    options=Options,
    fit=fit,
    is_grid=is_grid,
    draw_posterior=draw_posterior,
    microseconds_per_variant=340,
)
