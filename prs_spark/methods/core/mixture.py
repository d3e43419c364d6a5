"""MCMC on one LD block, under priors in which an effect is 0 or from one of several normal classes."""

from dataclasses import dataclass

import numpy as np

from prs_spark.kernels.lassosum import get_tile_row_count
from prs_spark.kernels.mixture_sampler import BlockLikelihood, ChainPriors, sample_mixture
from prs_spark.kernels.simd import LANES
from prs_spark.methods.core.aligned_gwas import LdBlock
from prs_spark.methods.core.candidates import BlockSolution

# From this value of N x variance, Gibbs updates rarely move an effect to another variant, so the sampler
# proposes such moves. They are unnecessary in a class that holds a larger fraction of the variants.
_MIN_RELOCATION_POWER = 4
_MAX_RELOCATED_FRACTION = 0.05


@dataclass(frozen=True)
class ChainSchedule:
    burn_in: int
    sweep_count: int
    seed: tuple[int, ...]  # random streams are keyed by it and the block, never by partition


@dataclass(frozen=True)
class MixturePosterior:
    """Posterior means and traces of one block, with a row per chain."""

    effects: np.ndarray  # NaN if the chain diverged
    class_probability_shifts: np.ndarray  # (chains, classes, variants): posterior minus prior probability
    inclusion: np.ndarray  # the posterior probability of a non-zero effect
    # The gradient of the log likelihood in the log of a variant's prior variances.
    log_variance_gradients: np.ndarray
    draws: np.ndarray  # the last state of each chain
    traces: np.ndarray  # x'Rx at each sweep, for effects x and the LD matrix R

    def to_solution(self, prior_gradients: np.ndarray | None = None) -> BlockSolution:
        return BlockSolution(
            self.effects,
            np.isfinite(self.effects).all(axis=1),
            inclusion=self.inclusion,
            draws=self.draws,
            slopes=prior_gradients,
            traces=self.traces,
        )


def compute_log_heterozygosity(frequency: np.ndarray) -> np.ndarray:
    return np.log(2 * frequency * (1 - frequency))


def _pad_to_lanes(values: np.ndarray) -> np.ndarray:
    """Return `values` as float32, with the last axis zero-padded to a multiple of the SIMD width."""
    padded = np.zeros((*values.shape[:-1], -(-values.shape[-1] // LANES) * LANES), np.float32)
    padded[..., : values.shape[-1]] = values
    return padded


def run_chains(
    block: LdBlock,
    log_odds: np.ndarray,
    variances: np.ndarray,
    shrinkage: float,
    schedule: ChainSchedule,
    min_causal_probabilities: np.ndarray | None = None,
) -> MixturePosterior:
    """Sample the effects x of `block` under the likelihood b ~ N(R x, R / N) and a normal mixture prior.

    b holds the marginal effects, R is the LD matrix after `shrinkage`, and N the sample size.

    Args:
        log_odds: The prior log odds of each class against an effect of 0, as float32 (chains, classes,
            variants).
        variances: The effect variance in each class, with the same shape, increasing with the class.
        min_causal_probabilities: Per chain, the probability of being causal below which an effect is set to
            0.
    """
    marginals = block.marginals
    variant_count = len(marginals)
    prior_probabilities = np.exp(log_odds)
    prior_probabilities /= 1 + prior_probabilities.sum(axis=1, keepdims=True)
    powers = variances * marginals.sample_sizes.astype(np.float32)
    class_fractions = prior_probabilities.mean(axis=2)
    skips_relocation = (powers.mean(axis=2) < _MIN_RELOCATION_POWER) | (
        class_fractions > _MAX_RELOCATED_FRACTION
    )
    if min_causal_probabilities is None:
        min_causal_probabilities = np.zeros(len(log_odds), np.float32)
    priors = ChainPriors(
        _pad_to_lanes(log_odds - np.log1p(powers) / 2),
        _pad_to_lanes(powers / (1 + powers)),
        min_causal_probabilities.astype(np.float32),
        skips_relocation.sum(axis=1),
    )
    # A draw, unlike a posterior mean, also includes the prior's variance.
    prior_variance_margin = variances.max(axis=(1, 2)) + (prior_probabilities * variances).sum(axis=(1, 2))
    divergence_limits = 2 * block.compute_divergence_limit(
        is_unregularised=False
    ) + 10 * prior_variance_margin.astype(np.float64)
    # Only the LD rows of effects that change are read, so sparse chains use larger tiles.
    tile_size = LANES * max(
        1, int(get_tile_row_count(block.ld) / max(class_fractions.sum(axis=1).max(), 1e-4)) // LANES
    )
    likelihood = BlockLikelihood(
        block.ld,
        _pad_to_lanes(marginals.marginal_effects),
        _pad_to_lanes(marginals.sample_sizes),
        np.float32(1 - shrinkage),
    )
    rng = np.random.default_rng([*schedule.seed, block.block_index])
    means, draws, traces = sample_mixture(
        likelihood, priors, schedule.burn_in, schedule.sweep_count, tile_size, divergence_limits, rng
    )
    class_probabilities = means[:, 2:, :variant_count]
    return MixturePosterior(
        means[:, 0, :variant_count],
        class_probabilities - prior_probabilities,
        class_probabilities.sum(axis=1),
        means[:, 1, :variant_count],
        draws[:, :variant_count],
        traces,
    )
