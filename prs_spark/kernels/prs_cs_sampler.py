"""The Gibbs sampler of PRS-CS on one LD block, for many chains at once.

As in `kernels.lassosum`, all chains process a tile of the block's rows while it is in the CPU cache.
Off-diagonal correlations are multiplied by `off_diagonal_scale`. A chain whose sum of squared effects exceeds
its divergence limit stops, and its effects are NaN.
"""

import numpy as np

from prs_spark.kernels import kernel
from prs_spark.kernels.lassosum import add_scaled, get_tile_row_count

_WIDE_PROPOSAL_PHI = 0.1


@kernel
def dot(left: np.ndarray, right: np.ndarray) -> float:
    """Return the dot product of two vectors, accumulated in float64."""
    total = 0.0
    for index in range(len(left)):
        total += left[index] * right[index]
    return total


@kernel
def drop_diverged_chains(
    states: np.ndarray, active_chains: np.ndarray, divergence_limits: np.ndarray, posterior_means: np.ndarray
) -> np.ndarray:
    """Return the `active_chains` whose sum of squared `states` is within their divergence limit.

    The `posterior_means` of the other active chains are set to NaN.
    """
    not_diverged = np.array(
        [
            dot(states[chain].ravel(), states[chain].ravel()) <= divergence_limits[chain]
            for chain in active_chains
        ]
    )
    posterior_means[active_chains[~not_diverged]] = np.nan
    return active_chains[not_diverged]


@kernel
def sample_continuous_shrinkage(
    ld: np.ndarray,
    marginal_effects: np.ndarray,
    sample_sizes: np.ndarray,
    study_sizes: np.ndarray,
    phis: np.ndarray,
    max_psi: float,
    off_diagonal_scale: float,
    burn_in: int,
    sweep_count: int,
    divergence_limits: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sample the effects x under the prior x_aj ~ N(0, min(psi_j, max_psi) / study_sizes[a]).

    a is an ancestry and j a variant. The local scale psi_j has a density proportional to (psi_j +
    phi)^(-3/2), and each chain has one global scale phi in `phis`. `ld`, `marginal_effects` and
    `sample_sizes` have one entry per ancestry, with a sample size of 0 where a variant is absent.

    psi_j is updated by a Metropolis step with x_j integrated out. If it were drawn conditional on x_j, a
    small psi_j would remain small.

    Returns:
        The posterior means of x and of x², as (chains, ancestries, variants), and per chain the derivative of
        the block's log likelihood with respect to log phi.
    """
    shape = (len(phis), *marginal_effects.shape)
    variant_count = marginal_effects.shape[1]
    means = np.zeros(shape)
    mean_squares = np.zeros(shape)
    states = np.zeros(shape)
    fitted_marginals = np.zeros(shape, np.float32)
    psis = phis.reshape(-1, 1) * np.ones((1, variant_count))
    phi_gradients = np.zeros(len(phis))
    active_chains = np.arange(len(phis))
    rows_per_tile = get_tile_row_count(ld[0]) // len(marginal_effects) + 1
    # Control variates: these sample the prior with the same random numbers, which cancels the noise of the
    # gradients.
    prior_psis = psis.copy()
    residuals = np.zeros(len(marginal_effects))
    sample_fractions = sample_sizes / study_sizes.reshape(-1, 1)
    for sweep in range(burn_in + sweep_count):
        for tile_start in range(0, variant_count, rows_per_tile):
            for chain in active_chains:
                x = states[chain]
                fitted = fitted_marginals[chain]
                psi = psis[chain]
                phi = phis[chain]
                for j in range(tile_start, min(tile_start + rows_per_tile, variant_count)):
                    uniform = 2 * rng.random()
                    proposed_psi = (phi if uniform < 1 else _WIDE_PROPOSAL_PHI) * (
                        1 / (uniform - np.floor(uniform) + 1e-12) ** 2 - 1
                    )
                    proposed_psi = max(proposed_psi, 0.0)
                    log_likelihood_gain = 0.0
                    variance_ratio = 1.0
                    for a in range(len(marginal_effects)):
                        residuals[a] = marginal_effects[a, j] - off_diagonal_scale * (fitted[a, j] - x[a, j])
                        old_variance = 1 + sample_fractions[a, j] * min(psi[j], max_psi)
                        new_variance = 1 + sample_fractions[a, j] * min(proposed_psi, max_psi)
                        log_likelihood_gain += (
                            0.5
                            * sample_sizes[a, j]
                            * residuals[a] ** 2
                            * (new_variance - old_variance)
                            / (new_variance * old_variance)
                        )
                        variance_ratio *= old_variance / new_variance
                    acceptance_threshold = rng.random() * _compute_proposal_ratio(proposed_psi, phi)
                    if acceptance_threshold < _compute_proposal_ratio(psi[j], phi) * np.sqrt(
                        variance_ratio
                    ) * np.exp(np.float32(log_likelihood_gain)):
                        psi[j] = proposed_psi
                    if acceptance_threshold < _compute_proposal_ratio(prior_psis[chain, j], phi):
                        prior_psis[chain, j] = proposed_psi
                    for a in range(len(marginal_effects)):
                        if sample_sizes[a, j] == 0:
                            continue
                        variance = min(psi[j], max_psi) / (
                            sample_sizes[a, j] * min(psi[j], max_psi) + study_sizes[a]
                        )
                        mean = variance * sample_sizes[a, j] * residuals[a]
                        new_effect = mean + np.sqrt(variance) * rng.standard_normal()
                        add_scaled(fitted[a], ld[a, j], np.float32(new_effect - x[a, j]))
                        x[a, j] = new_effect
                        if sweep >= burn_in:
                            means[chain, a, j] += mean
                            mean_squares[chain, a, j] += mean * mean + variance
                    if sweep >= burn_in:
                        phi_gradients[chain] += (
                            1.5 * phi * (1 / (prior_psis[chain, j] + phi) - 1 / (psi[j] + phi))
                        )
        active_chains = (
            drop_diverged_chains(states, active_chains, divergence_limits, means)
            if len(active_chains)
            else active_chains
        )
    return means / sweep_count, mean_squares / sweep_count, phi_gradients / sweep_count


@kernel
def _compute_proposal_ratio(psi: float, phi: float) -> float:
    """Return twice the ratio of the proposal density to the prior density at `psi`.

    The proposal is an equal mixture of the priors with the global scales `phi` and `_WIDE_PROPOSAL_PHI`.
    """
    ratio = (psi + phi) / (psi + _WIDE_PROPOSAL_PHI)
    return 1 + ratio * np.sqrt(ratio * _WIDE_PROPOSAL_PHI / phi)
