"""lassosum: minimise x'Rx - 2 x'b + sum_j f_j (2 lambda |x_j| + delta x_j²), with f_j = sqrt(max N / N_j)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from prs_spark.errors import require
from prs_spark.kernels.lassosum import run_coordinate_descent
from prs_spark.methods.core.aligned_gwas import AlignedGwas, LdBlock
from prs_spark.methods.core.block_solver import solve_blocks
from prs_spark.methods.core.candidates import BlockSolution, CandidateSet
from prs_spark.methods.core.method import FitMethod
from prs_spark.spill import iter_row_slices

_MAX_SWEEPS = 1000
_TOLERANCE = 0.003  # in standard errors of the marginal effects
_UNREGULARISED_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Options:
    """lassosum: an elastic net on summary statistics, which gives a sparse model.

    Args:
        lambda_: The L1 (lasso) penalty on standardised effects, from 0 up. Larger values give sparser models,
            and several form a grid. Default: 30 values from the largest marginal effect down to 1% of it.
        delta: The L2 (ridge) penalty, from 0 up, which is added to the diagonal of the LD matrix. Several
            values form a grid. Default: 0.001, 0.01, 0.1 and 1.
    """

    lambda_: Sequence[float] = ()
    delta: Sequence[float] = ()

    def __post_init__(self) -> None:
        require(
            all(0 <= value < np.inf for value in (*self.lambda_, *self.delta)),
            "--lambda and --delta are penalties. Give numbers from 0 up.",
        )


def solve_lassosum_block(
    max_sample_size: float,
    is_unregularised: bool,
    block: LdBlock,
    options: Sequence[dict[str, Any]],
    shrinkage: float,
) -> BlockSolution:
    """Solve one LD block by coordinate descent, for the `lambda` and `delta` of each of `options`.

    `max_sample_size` is the largest N in the genome, and `shrinkage` the fraction by which off-diagonal LD is
    reduced. `is_unregularised` (--plain) selects a tighter tolerance and a divergence limit of at least 1.
    """
    marginal_effects = block.marginals.marginal_effects
    penalty_factors = np.sqrt(max_sample_size / block.marginals.sample_sizes)
    lambdas = np.array([candidate["lambda"] for candidate in options], float)
    deltas = np.array([candidate["delta"] for candidate in options], float)
    tolerance = (_UNREGULARISED_TOLERANCE if is_unregularised else _TOLERANCE) / np.sqrt(max_sample_size)
    return BlockSolution(
        *run_coordinate_descent(
            block.ld,
            marginal_effects,
            penalty_factors,
            lambdas,
            deltas,
            1 - shrinkage,
            tolerance,
            _MAX_SWEEPS,
            block.compute_divergence_limit(is_unregularised),
        )
    )


def is_grid(settings: Options) -> bool:
    return len(set(settings.lambda_)) * len(set(settings.delta)) > 1


def fit(gwas: AlignedGwas, settings: Options) -> CandidateSet:
    """Solve the grid of penalties. Unless both were specified, select the default by Mallows' Cp."""
    marginal_effects = gwas.marginals.marginal_effects
    sample_sizes = gwas.marginals.sample_sizes
    lambdas = settings.lambda_
    if not lambdas:
        # This is the smallest penalty at which all effects are 0.
        max_lambda = abs(marginal_effects * np.sqrt(sample_sizes / sample_sizes.max())).max()
        lambdas = (max_lambda * np.logspace(0, -2, 31)[1:]).tolist()
    deltas = settings.delta or (0.001, 0.01, 0.1, 1.0)
    options = [
        {"lambda": lambda_, "delta": delta}
        for delta in dict.fromkeys(deltas)
        for lambda_ in dict.fromkeys(lambdas)
    ]
    solver = partial(solve_lassosum_block, sample_sizes.max(), gwas.is_unregularised)
    candidates = solve_blocks(gwas, solver, options)
    if not (settings.lambda_ and settings.delta):
        candidates.default_index = _select_by_mallows_cp(gwas, candidates)
    return candidates


def _select_by_mallows_cp(gwas: AlignedGwas, candidates: CandidateSet) -> int:
    """Return the index of the candidate with the lowest prediction error, as estimated by Mallows' Cp.

    Cp assumes that the panel's LD is exact. So it prefers the candidates that converged without a retry and
    whose squared effects sum to at most h2, as shrunken effects must.
    """
    trait_covariances, complexity_penalties = np.zeros((2, len(candidates.options)))
    for row_slice in iter_row_slices(candidates.effects):
        marginals = gwas.marginals[row_slice]
        effects = candidates.effects[row_slice]
        trait_covariances += marginals.marginal_effects @ effects
        complexity_penalties += (1 / marginals.sample_sizes) @ (effects != 0)
    deltas = np.array([candidate["delta"] for candidate in candidates.options])
    prediction_errors = (
        candidates.score_variances - 2 * trait_covariances + 2 * complexity_penalties / (1 + deltas)
    )
    is_unreliable = (
        (candidates.retried_block_counts > 0)
        | (candidates.squared_effect_sums > gwas.h2)
        | ~candidates.converged
    )
    return int(np.lexsort([prediction_errors, is_unreliable, candidates.diverged])[0])


METHOD = FitMethod(name="lassosum", options=Options, fit=fit, is_grid=is_grid, microseconds_per_variant=100)
