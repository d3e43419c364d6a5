"""The correlation between the effects of GWAS that a fit pools."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from prs_spark.methods.core import safeguards
from prs_spark.methods.core.aligned_gwas import GwasMember


@dataclass(frozen=True)
class EffectCorrelation:
    """The correlation of two GWAS's true marginal effects."""

    gwas_indices: tuple[int, int]
    estimate: float
    upper_bound: float


def estimate_effect_correlation(
    first_z: np.ndarray, second_z: np.ndarray, ld_scores: np.ndarray
) -> tuple[float, float] | None:
    """Estimate the correlation of true effects, as sum(z1 z2) / sqrt(sum(z1² - 1) sum(z2² - 1)).

    z1 and z2 are `first_z` and `second_z`. Noise adds 1 to each z² and nothing to their product. The variance
    of each sum grows with `ld_scores`.

    Returns:
        The estimate and its upper confidence bound, or None if either GWAS has too little signal.
    """
    # Winsorise, so that one ancestry-specific locus does not determine the result.
    first_z, second_z = (
        z.clip(-safeguards.MAX_POOLED_Z, safeguards.MAX_POOLED_Z) for z in (first_z, second_z)
    )
    excess_chi2 = np.stack([first_z, second_z]) ** 2 - 1
    signals = excess_chi2.sum(axis=1)
    weighted_signals = np.maximum(excess_chi2 @ ld_scores, 0)
    min_signals = signals - np.sqrt(2 * ld_scores.sum() + 4 * weighted_signals)
    if (min_signals <= 0).any():
        return None
    covariance = first_z @ second_z
    max_covariance = covariance + safeguards.H2_SIGMAS * np.sqrt(ld_scores.sum() + weighted_signals.sum())
    estimate = np.clip(covariance / np.sqrt(signals.prod()), -1, 1)
    return float(estimate), float(max_covariance / np.sqrt(min_signals.prod()))


def correlate_members(
    members: Sequence[GwasMember], ld_scores: Sequence[np.ndarray]
) -> Iterator[EffectCorrelation]:
    """Yield the effect correlation of each pair of `members` with enough signal, on its shared variants.

    `ld_scores` has an array for each member.
    """
    signed_z = [member.gwas.marginals.z_scores * np.sign(member.pooled_scale_factors) for member in members]
    for first_index, second_index in combinations(range(len(members)), 2):
        if not (members[first_index].gwas.has_signal and members[second_index].gwas.has_signal):
            continue
        _, first_rows, second_rows = np.intersect1d(
            members[first_index].pooled_indices,
            members[second_index].pooled_indices,
            assume_unique=True,
            return_indices=True,
        )
        shared_ld_scores = np.maximum(
            ld_scores[first_index][first_rows], ld_scores[second_index][second_rows]
        ).clip(1)
        estimate_and_bound = estimate_effect_correlation(
            signed_z[first_index][first_rows],
            signed_z[second_index][second_rows],
            shared_ld_scores.astype(np.float64),
        )
        if estimate_and_bound:
            yield EffectCorrelation((first_index, second_index), *estimate_and_bound)
