"""Averaging of independent MCMC chains into one model, with between-chain diagnostics."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from prs_spark.errors import require
from prs_spark.methods.core import safeguards
from prs_spark.methods.core.candidates import CandidateRecord, CandidateSet, combine_effects

CHAIN_OUTPUTS = ("effects", "inclusion")


@dataclass(frozen=True)
class ChainOptions:
    chains: int

    def __post_init__(self) -> None:
        require(1 <= self.chains <= 200, "Give 1 to 200 --chains.")


def _select_valid_chains(chains: CandidateSet) -> np.ndarray:
    """Return a mask of the chains that did not diverge and whose score variance is near the median.

    If there are none, return all chains that did not diverge.
    """
    log_variances = np.log(chains.score_variances + 1e-30)
    is_valid = ~chains.diverged & (
        abs(log_variances - np.median(log_variances)) < safeguards.MAX_CHAIN_DEVIATION
    )
    return is_valid if is_valid.any() else ~chains.diverged


def _compute_chain_agreement(chains: CandidateSet) -> float:
    """Compute the median correlation of a chain's score with the mean of all chains' scores."""
    variance_products = chains.score_variances * chains.covariances_with_mean.mean()
    return float(np.median(chains.covariances_with_mean / np.sqrt(np.maximum(variance_products, 1e-300))))


def _estimate_expected_r2(chains: CandidateSet) -> float | None:
    """Estimate R² as the mean of x'Ry over pairs of distinct chains (Privé et al. 2023).

    x and y are two chains' effects, and R is the LD matrix. Their independent Monte Carlo errors cancel in
    expectation. Return None if fewer than two chains are usable.
    """
    chain_count = int((~chains.diverged).sum())
    if chain_count < 2:
        return None
    cross_product_sum = (
        len(chains.options) * chains.covariances_with_mean.sum() - chains.score_variances.sum()
    )
    return float(np.clip(cross_product_sum / (chain_count * (chain_count - 1)), 0, 1))


def average_chains(
    method: str,
    chains: CandidateSet,
    burn_in: int,
    options: dict[str, Any],
    prior_converged: bool,
    has_signal: bool,
) -> CandidateSet:
    """Average the valid `chains` into a single candidate, with convergence diagnostics.

    The candidate's options are `options` and `h2`: the mean of x'Rx over the draws after `burn_in` sweeps,
    for effects x and the LD matrix R. `chains` must hold the arrays named in `CHAIN_OUTPUTS`.
    """
    is_valid = _select_valid_chains(chains)
    chain_weights = (is_valid / max(is_valid.sum(), 1)).astype(np.float32)
    h2_draws = chains.traces[is_valid, burn_in:] if is_valid.any() else np.zeros(1)
    h2 = float(h2_draws.mean())
    result = CandidateSet.from_effects(
        [options | {"h2": min(h2, 1.0)}], combine_effects(chains.effects, chain_weights)
    )
    result.extra_arrays["inclusion"] = combine_effects(chains.extra_arrays["inclusion"], chain_weights)
    result.h2 = h2
    result.diverged[0] = not is_valid.any()
    result.retried_block_counts[0] = chains.retried_block_counts.max()
    result.traces = chains.traces
    agreement = _compute_chain_agreement(chains)
    is_converged = chains.converged & ~chains.diverged
    result.converged[0] = (
        prior_converged and agreement >= safeguards.MIN_CHAIN_AGREEMENT and is_converged.mean() > 0.5
    )
    result.intermediate_records = [
        CandidateRecord(
            method,
            chain_options | {"chain": index},
            converged=bool(is_valid[index] and is_converged[index]),
            retried_block_count=int(chains.retried_block_counts[index]),
        )
        for index, chain_options in enumerate(chains.options)
    ]
    lower, upper = np.quantile(h2_draws, [0.025, 0.975])
    result.expected_r2 = _estimate_expected_r2(chains)
    result.summary = {
        "expected_r2": result.expected_r2,
        # Without signal, only the prior excludes an h2 of 0, so the interval starts there.
        "intervals_95": {"h2": format_interval(lower if has_signal else 0, upper)},
        "chains_kept": int(is_valid.sum()),
        "chain_agreement": round(agreement, 4),
    }
    return result


def format_interval(lower: float, upper: float) -> str:
    return f"{lower:.3g} to {upper:.3g}"
