"""Ridge with one effect shared by all ancestries k: (sum N_k R_k + (M / h2) I)^-1 sum N_k b_k."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg.lapack import dgesv

from prs_spark.methods import ridge
from prs_spark.methods.core.aligned_gwas import AlignedGwas, LdBlock
from prs_spark.methods.core.block_solver import solve_blocks
from prs_spark.methods.core.candidates import BlockSolution, CandidateSet
from prs_spark.methods.core.method import FitMethod

_ROWS_PER_CHUNK = 256


@dataclass(frozen=True)
class Options:
    """Ridge regression on several GWAS, with one effect per variant that all ancestries share.

    Args:
        h2: The SNP heritability of the fitted variants, between 0 and 1. Smaller values shrink the effects
            more, and several form a grid. Default: the LD score regression estimate; with --tune, 0.1 to 3
            times that.
        per_allele: Assume equal per-allele effects across ancestries, in place of equal effects per SD of the
            genotype.
    """

    h2: Sequence[float] = ()
    per_allele: bool = False

    def __post_init__(self) -> None:
        ridge.Options(self.h2)  # validates `h2`


def solve_shared_ridge_block(
    per_allele: bool, variant_count: int, block: LdBlock, options: Sequence[dict[str, Any]], shrinkage: float
) -> BlockSolution:
    """Return a block's shared effects on the pooled scale, for the `h2` of each of `options`.

    They are `(candidates, variants)`, and NaN where the system is singular. `variant_count` is the
    genome-wide M, and `shrinkage` the fraction by which off-diagonal LD is reduced.
    """
    ancestries = block.ancestries
    block_size = len(block.ld)
    # The shared effect is per SD of the genotype in all the GWAS together.
    scale_factors = np.where(ancestries.sample_sizes > 0, ancestries.pooled_scale_factors, np.inf)
    shared_to_pooled = np.sqrt(
        ancestries.sample_sizes.sum(axis=0) / (ancestries.sample_sizes / scale_factors**2).sum(axis=0)
    )
    relative_sds = shared_to_pooled / scale_factors if per_allele else np.ones(ancestries.sample_sizes.shape)
    ancestry_weights = ancestries.sample_sizes * relative_sds
    system = np.empty((block_size, block_size), order="F")
    effects = np.empty((len(options), block_size))
    for candidate_index, candidate in enumerate(options):
        for start in range(0, block_size, _ROWS_PER_CHUNK):  # R is symmetric, so its rows fill the columns
            row_slice = slice(start, start + _ROWS_PER_CHUNK)
            weighted_ld = (
                ancestries.ld[:, row_slice] * relative_sds[:, row_slice, None] * ancestry_weights[:, None]
            )
            system.T[row_slice] = (1 - shrinkage) * weighted_ld.sum(axis=0)
        np.fill_diagonal(
            system, (ancestry_weights * relative_sds).sum(axis=0) + variant_count / candidate["h2"]
        )
        *_, shared_effects, lapack_status = dgesv(
            system, (ancestry_weights * ancestries.marginal_effects).sum(axis=0), overwrite_a=True
        )
        effects[candidate_index] = np.nan if lapack_status else shared_effects * shared_to_pooled
    return BlockSolution(effects, np.ones(len(options), bool))


def is_grid(settings: Options) -> bool:
    return len(set(settings.h2)) > 1


def fit(gwas: AlignedGwas, settings: Options) -> CandidateSet:
    solver = partial(solve_shared_ridge_block, settings.per_allele, len(gwas.marginals))
    return solve_blocks(gwas, solver, ridge.build_h2_grid(gwas, settings.h2))


METHOD = FitMethod(
    name="ridge-multi",
    options=Options,
    fit=fit,
    gwas_arity="several",
    is_grid=is_grid,
    microseconds_per_variant=75,
)
