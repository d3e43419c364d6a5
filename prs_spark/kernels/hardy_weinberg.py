"""The exact test of Hardy-Weinberg equilibrium (Wigginton, Cutler and Abecasis 2005).

The P value is the total probability, conditional on the minor and major allele counts, of all heterozygote
counts that are no more probable than the observed one.
"""

import math

import numpy as np

from prs_spark.kernels import kernel, kernel_without_fastmath

# Per allele copy, the maximum rounding error between the logarithms of two equal probabilities.
_TIE_TOLERANCE_PER_ALLELE = 2e-14
# Within this log ratio of the mode's probability P exceeds 0.008, so computing it as 1 minus the complement
# loses no precision.
_MAX_CENTRAL_LOG_RATIO = 3.5


@kernel
def _compute_log_weight(minor_count: int, major_count: int, het_count: int) -> float:
    """Return the log probability of `het_count` heterozygotes given the allele counts, up to a constant."""
    log_homozygote_factorials = math.lgamma((minor_count - het_count) / 2 + 1) + math.lgamma(
        (major_count - het_count) / 2 + 1
    )
    return het_count * math.log(2) - math.lgamma(het_count + 1) - log_homozygote_factorials


@kernel_without_fastmath
def _sum_relative_probabilities(
    minor_count: int, major_count: int, het_count: int, step: int, step_count: int
) -> float:
    """Sum the probabilities of `het_count` and the next `step_count` counts, relative to the first.

    `step` is 2 or -2. The sum stops early once its terms are negligible.
    """
    total = term = 1.0
    for _ in range(step_count):
        if term < 1e-11 * total:
            break
        if step > 0:
            term *= (
                float(minor_count - het_count)
                * (major_count - het_count)
                / (float(het_count + 1) * (het_count + 2))
            )
        else:
            term *= (
                float(het_count)
                * (het_count - 1)
                / (float(minor_count - het_count + 2) * (major_count - het_count + 2))
            )
        total += term
        het_count += step
    return total


@kernel
def _sum_tail(minor_count: int, major_count: int, het_count: int, step: int) -> float:
    """Sum the probabilities from `het_count` to the end of the tail in the direction `step`.

    The sum is relative to the probability of `het_count`.
    """
    return _sum_relative_probabilities(
        minor_count, major_count, het_count, step, (minor_count - het_count if step > 0 else het_count) // 2
    )


@kernel
def _compute_p_value(minor_count: int, major_count: int, het_count: int) -> float:
    """Return the two-sided exact P value of `het_count` heterozygotes, given the two allele counts."""
    # The probability increases with the heterozygote count h while (minor - h)(major - h) > (h + 1)(h + 2).
    mode = min(
        minor_count,
        max(0, math.ceil((float(minor_count) * major_count - 2) / (minor_count + major_count + 3))),
    )
    mode += (minor_count - mode) % 2
    observed_log_weight = _compute_log_weight(minor_count, major_count, het_count)
    tie_tolerance = _TIE_TOLERANCE_PER_ALLELE * (minor_count + major_count)
    mode_log_weight = _compute_log_weight(minor_count, major_count, mode)
    if observed_log_weight >= mode_log_weight - tie_tolerance:
        return 1.0
    step = 2 if het_count > mode else -2
    # On the other side of the mode, binary-search the number of steps to the first count that is no more
    # probable than the observed one. `out_of_range_steps` means that there is none.
    low = 0
    high = out_of_range_steps = (mode if step > 0 else minor_count - mode) // 2 + 1
    while high - low > 1:
        middle = (low + high) // 2
        if (
            _compute_log_weight(minor_count, major_count, mode - step * middle)
            <= observed_log_weight + tie_tolerance
        ):
            high = middle
        else:
            low = middle
    log_sample_factorial = math.lgamma((minor_count + major_count) / 2 + 1)
    log_normaliser = (
        log_sample_factorial
        + math.lgamma(minor_count + 1)
        + math.lgamma(major_count + 1)
        - math.lgamma(minor_count + major_count + 1)
    )
    observed_probability = math.exp(observed_log_weight + log_normaliser)
    # Most variants lie near the mode, where the more probable counts are fewer and so faster to sum.
    if mode_log_weight - observed_log_weight < _MAX_CENTRAL_LOG_RATIO:
        return 1 - observed_probability * (
            _sum_relative_probabilities(
                minor_count, major_count, het_count, -step, abs(het_count - mode) // 2 + low
            )
            - 1
        )
    tail_sum = _sum_tail(minor_count, major_count, het_count, step)
    if high < out_of_range_steps:
        opposite_tail_start = mode - step * high
        tail_sum += math.exp(
            _compute_log_weight(minor_count, major_count, opposite_tail_start) - observed_log_weight
        ) * _sum_tail(minor_count, major_count, opposite_tail_start, -step)
    return min(1.0, observed_probability * tail_sum)


@kernel
def compute_hwe_p_values(genotype_counts: np.ndarray) -> np.ndarray:
    """Return two-sided P values from the numbers of samples with 0, 1 and 2 copies, as (3, variants).

    A variant with no called samples gets NaN.
    """
    p_values = np.full(genotype_counts.shape[1], np.nan)
    for variant in range(len(p_values)):
        zero_copy_count, het_count, two_copy_count = genotype_counts[:, variant]
        if zero_copy_count + het_count + two_copy_count:
            p_values[variant] = _compute_p_value(
                2 * min(zero_copy_count, two_copy_count) + het_count,
                2 * max(zero_copy_count, two_copy_count) + het_count,
                het_count,
            )
    return p_values
