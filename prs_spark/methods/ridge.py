"""Ridge (LDpred-inf): the posterior under x_j ~ N(0, h2 / M).

Per block, the mean is (R + diag(M / (N_j h2)))^-1 b and the covariance (N R + (M / h2) I)^-1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import cho_solve, get_lapack_funcs, solve_triangular

from prs_spark.errors import require
from prs_spark.kernels.blas import factorise_cholesky
from prs_spark.methods.core.aligned_gwas import AlignedGwas, LdBlock
from prs_spark.methods.core.block_solver import solve_blocks
from prs_spark.methods.core.candidates import POSTERIOR_DRAW_COUNT, BlockSolution, CandidateSet
from prs_spark.methods.core.method import FitMethod

_H2_TUNING_FACTORS = (0.1, 0.3, 0.5, 0.7, 1.0, 1.4, 2.0, 3.0)
_MAX_FLOAT64_BLOCK_SIZE = 4000  # a larger block is factorised in float32, to limit a worker's memory


@dataclass(frozen=True)
class Options:
    """Ridge regression (LDpred-inf): the exact posterior mean under the infinitesimal model.

    Args:
        h2: The SNP heritability of the fitted variants, between 0 and 1. Smaller values shrink the effects
            more, and several form a grid. Default: the LD score regression estimate; with --tune, 0.1 to 3
            times that.
        residual_variance: Use a residual variance of 1 - h2 in place of 1, which shrinks the effects less.
        posterior_sd: Also compute and store the posterior standard deviation of each weight.
    """

    h2: Sequence[float] = ()
    residual_variance: bool = False
    posterior_sd: bool = False

    def __post_init__(self) -> None:
        require(
            all(0 < h2 < 1 for h2 in self.h2),
            "--h2 is a proportion of the variance. Give numbers between 0 and 1.",
        )


def _factorise_system(
    settings: Options, variant_count: int, block: LdBlock, h2: float, shrinkage: float
) -> tuple[np.ndarray | None, np.ndarray]:
    """Return the Cholesky factor L of a block's ridge system, and the scales S of its posterior covariance.

    L is `(variants, variants)`, or None if the system is not positive definite. S is `(variants,)`, and the
    covariance is diag(S) (LL')^-1 diag(S). `variant_count` is the genome-wide M, and `shrinkage` the fraction
    by which off-diagonal LD is reduced.
    """
    sample_sizes = block.marginals.sample_sizes
    residual_variance = 1 - h2 if settings.residual_variance else 1
    system = np.multiply(
        block.ld.T,
        1 - shrinkage,
        dtype=np.float64 if len(sample_sizes) <= _MAX_FLOAT64_BLOCK_SIZE else np.float32,
    )
    np.fill_diagonal(system, 1 + variant_count * residual_variance / (sample_sizes * h2))
    system = np.asfortranarray(system)
    factor = system if factorise_cholesky(system, lower=True) else None
    if factor is not None and settings.posterior_sd:  # the SDs sum whole columns of its inverse
        for column_index in range(1, len(factor)):
            factor[:column_index, column_index] = 0
    return factor, np.sqrt(residual_variance / sample_sizes)


def _solve_posterior_mean(factor: np.ndarray, block: LdBlock) -> np.ndarray:
    """Solve LL'x = b for x, where L is the Cholesky `factor` and b the block's marginal effects."""
    return cho_solve(
        (factor, True), block.marginals.marginal_effects.astype(factor.dtype), check_finite=False
    )


def solve_ridge_block(
    settings: Options, variant_count: int, block: LdBlock, options: Sequence[dict[str, Any]], shrinkage: float
) -> BlockSolution:
    """Return a block's posterior mean effects for the `h2` of each of `options`, and their SDs if requested.

    Both are `(candidates, variants)`, and NaN where the system is not positive definite.
    """
    effects, posterior_sds = np.full((2, len(options), len(block.marginals)), np.nan)
    for candidate_index, candidate in enumerate(options):
        factor, scales = _factorise_system(settings, variant_count, block, candidate["h2"], shrinkage)
        if factor is not None:
            effects[candidate_index] = _solve_posterior_mean(factor, block)
            if settings.posterior_sd:
                inverse_factor = get_lapack_funcs("trtri", [factor])(factor, lower=True, overwrite_c=True)[0]
                posterior_sds[candidate_index] = (
                    np.sqrt(np.einsum("ij,ij->j", inverse_factor, inverse_factor)) * scales
                )
        del factor
    return BlockSolution(effects, np.ones(len(options), bool), posterior_sds)


def build_h2_grid(gwas: AlignedGwas, user_h2: Sequence[float]) -> list[dict[str, Any]]:
    """Return candidate options for `user_h2`, or else for the estimated h2 and, if tuned, its multiples."""
    h2_factors = _H2_TUNING_FACTORS if gwas.tuning else (1,)
    heritabilities = user_h2 or [min(gwas.h2 * factor, 0.99) for factor in h2_factors]
    return [{"h2": h2} for h2 in dict.fromkeys(heritabilities)]


def is_grid(settings: Options) -> bool:
    return len(set(settings.h2)) > 1


def fit(gwas: AlignedGwas, settings: Options) -> CandidateSet:
    solver = partial(solve_ridge_block, settings, len(gwas.marginals))
    output_names = ["effects", "posterior_sd"] if settings.posterior_sd else ["effects"]
    return solve_blocks(gwas, solver, build_h2_grid(gwas, settings.h2), output_names)


def _draw_block(
    settings: Options,
    variant_count: int,
    seed: int,
    block: LdBlock,
    draw_options: Sequence[dict[str, Any]],
    shrinkage: float,
) -> BlockSolution:
    """Draw a block's effects from their exact posterior, once for each of the identical `draw_options`."""
    factor, scales = _factorise_system(settings, variant_count, block, draw_options[0]["h2"], shrinkage)
    posterior_means = np.full((len(draw_options), len(scales)), np.nan)
    noise = np.random.default_rng([seed, block.block_index]).normal(size=(len(scales), len(draw_options)))
    if factor is not None:
        posterior_means[:] = _solve_posterior_mean(factor, block)
        noise = solve_triangular(factor, noise.astype(factor.dtype), "T", lower=True, check_finite=False)
    return BlockSolution(
        posterior_means, np.ones(len(draw_options), bool), draws=posterior_means + noise.T * scales
    )


def draw_posterior(gwas: AlignedGwas, settings: Options, options: dict[str, Any]) -> np.ndarray:
    """Return posterior draws of the effects, as `(variants, draws)`, for the `h2` in `options`."""
    solver = partial(_draw_block, settings, len(gwas.marginals), gwas.seed)
    return solve_blocks(gwas, solver, [options] * POSTERIOR_DRAW_COUNT, ["draws"]).extra_arrays["draws"]


METHOD = FitMethod(
    name="ridge",
    options=Options,
    fit=fit,
    is_grid=is_grid,
    draw_posterior=draw_posterior,
    microseconds_per_variant=50,
)
