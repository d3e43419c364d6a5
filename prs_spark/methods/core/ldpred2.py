"""LDpred2's Gibbs sampler, for the prior x_j ~ N(0, w_j h2 / (M p)) with probability p, else 0.

x_j is the standardised effect of variant j, M the variant count, and p the causal fraction. w_j is
proportional to the variant's heterozygosity to the power 1 + alpha, and averages 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prs_spark.methods.core.aligned_gwas import AlignedGwas, LdBlock
from prs_spark.methods.core.block_solver import solve_blocks
from prs_spark.methods.core.candidates import POSTERIOR_DRAW_COUNT, BlockSolution, CandidateSet
from prs_spark.methods.core.mixture import ChainSchedule, compute_log_heterozygosity, run_chains


@dataclass(frozen=True)
class _Ldpred2Sampler:
    """A `BlockSolver` that runs one chain per candidate."""

    variant_count: int
    # The mean of the unscaled w, and the derivative of its log with respect to alpha.
    normalisers_by_alpha: dict[float, tuple[float, float]]
    schedule: ChainSchedule

    def __call__(self, block: LdBlock, options: Sequence[dict[str, Any]], shrinkage: float) -> BlockSolution:
        marginals = block.marginals
        p, h2, alpha = (
            np.array([chain.get(name, -1.0) for chain in options]) for name in ("p", "h2", "alpha")
        )
        normaliser, log_normaliser_slope = np.array([self.normalisers_by_alpha[value] for value in alpha]).T[
            :, :, None
        ]
        log_heterozygosity = compute_log_heterozygosity(marginals.frequency)
        variances = (
            np.exp(np.outer(1 + alpha, log_heterozygosity))
            / normaliser
            * (h2 / (self.variant_count * p))[:, None]
        )
        variances = variances[:, None].astype(np.float32)
        null_probability = np.maximum(1 - p, 1e-9)
        log_odds = np.broadcast_to(
            np.log(p / null_probability).astype(np.float32)[:, None, None], variances.shape
        )
        min_causal_probabilities = p * [chain.get("sparse", False) for chain in options]
        posterior = run_chains(block, log_odds, variances, shrinkage, self.schedule, min_causal_probabilities)
        # The log likelihood's gradients in log p, log h2 and alpha are the posterior means of the log prior's
        # gradients.
        h2_gradients = posterior.log_variance_gradients.sum(axis=1, dtype=np.float64)
        p_gradients = (
            posterior.class_probability_shifts.sum(axis=(1, 2), dtype=np.float64) / null_probability
            - h2_gradients
        )
        alpha_gradients = (
            posterior.log_variance_gradients * (log_heterozygosity - log_normaliser_slope)
        ).sum(axis=1)
        return posterior.to_solution(np.column_stack([p_gradients, h2_gradients, alpha_gradients]))


def sample_chains(
    gwas: AlignedGwas,
    chain_options: list[dict[str, Any]],
    burn_in: int,
    sweep_count: int,
    random_stream: int = 0,
    outputs: Sequence[str] = ("effects",),
) -> CandidateSet:
    """Run one chain over all blocks for each element of `chain_options`.

    An element has the keys `p` and `h2`, and optionally `alpha` and `sparse`. `random_stream` selects an
    independent stream of the GWAS's seed. `outputs` is as in `solve_blocks`.
    """
    log_heterozygosity = compute_log_heterozygosity(gwas.marginals.frequency)
    normalisers_by_alpha = {}
    for alpha in {chain.get("alpha", -1.0) for chain in chain_options}:
        weights = np.exp((1 + alpha) * log_heterozygosity)
        normalisers_by_alpha[alpha] = (
            float(weights.mean()),
            float(weights @ log_heterozygosity / weights.sum()),
        )
    sampler = _Ldpred2Sampler(
        len(log_heterozygosity),
        normalisers_by_alpha,
        ChainSchedule(burn_in, sweep_count, (gwas.seed, random_stream)),
    )
    return solve_blocks(gwas, sampler, chain_options, outputs)


def draw_posterior(gwas: AlignedGwas, settings: object, options: dict[str, Any]) -> np.ndarray:
    """Draw effects (variants, `POSTERIOR_DRAW_COUNT`), each the last state of an independent chain."""
    return sample_chains(
        gwas,
        [options | {"sparse": False}] * POSTERIOR_DRAW_COUNT,
        burn_in=50,
        sweep_count=10,
        random_stream=99,
        outputs=["draws"],
    ).extra_arrays["draws"]
