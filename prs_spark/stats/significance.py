"""Conversions between z-scores and P values, and the sample size that GWAS statistics imply."""

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

_LN10 = np.log(10)
MIN_VARIANTS_FOR_N = 20  # variants needed to override or infer a sample size
N_TOLERANCE = 1.4
_DF_TOLERANCE = 0.2  # relative
_MAX_DF = 1e7


def neg_log10_p_to_z(neg_log10_p: np.ndarray) -> np.ndarray:
    """Return the |z| whose two-sided P value is 10 ** -`neg_log10_p`."""
    return abs(ndtri_exp(-neg_log10_p * _LN10 - np.log(2)))


def z_to_neg_log10_p(z: np.ndarray) -> np.ndarray:
    """Return -log10 of the two-sided P value of `z`."""
    return abs((log_ndtr(-abs(z)) + np.log(2)) / _LN10)


def infer_effective_n(se: np.ndarray, frequency: np.ndarray, info: np.ndarray) -> np.ndarray:
    """Compute N_eff = 4 / (2 f (1 - f) INFO se²), or NaN if the MAF is below 1%.

    `se` is the standard error of a log odds ratio, f is `frequency`, and INFO is `info`, or 1 if missing.
    """
    variance = 2 * frequency * (1 - frequency) * np.nan_to_num(info, nan=1).clip(0.1, 1)
    return 4 / (np.where(abs(frequency - 0.5) <= 0.49, variance, np.nan) * se**2)


def estimate_n_correction(implied_n: np.ndarray, reported_n: np.ndarray) -> float:
    """Return the median of `implied_n` / `reported_n`, or 1 if it is within a factor of `N_TOLERANCE`."""
    ratio = compute_finite_median(implied_n / reported_n, MIN_VARIANTS_FOR_N)
    return ratio if ratio > N_TOLERANCE or ratio < 1 / N_TOLERANCE else 1.0


def estimate_df_ratio(t: np.ndarray, neg_log10_p: np.ndarray, n: np.ndarray) -> float:
    """Estimate df / `n` for the t tests that produced `neg_log10_p`, or return NaN for other tests.

    df is the degrees of freedom. A t statistic exceeds the normal deviate z of its P value by (z³ + z) / (4
    df) plus terms in 1 / df². Weak and strong statistics must imply the same df, which they do not if the
    difference is due to rounding or genomic control.
    """
    z = neg_log10_p_to_z(neg_log10_p.clip(0, 300))
    linear_term = (z**3 + z) / 4
    quadratic_term = (5 * z**5 + 16 * z**3 + 3 * z) / 96
    with np.errstate(all="ignore"):
        excess = abs(t) - z
        inverse_ratios = (
            n * 2 * excess / (linear_term + np.sqrt(linear_term**2 + 4 * quadratic_term * excess))
        )
    is_finite = np.isfinite(inverse_ratios)
    weak_estimates = inverse_ratios[is_finite & (z > 0.5) & (z < 1.5)]
    strong_estimates = inverse_ratios[is_finite & (z > 2) & (neg_log10_p < 300)]
    if min(len(weak_estimates), len(strong_estimates)) < MIN_VARIANTS_FOR_N:
        return np.nan
    median = float(np.median(strong_estimates))
    deviations = np.array([*np.quantile(strong_estimates, [0.25, 0.75]), np.median(weak_estimates)]) - median
    is_consistent = (
        median > compute_finite_median(n) / _MAX_DF and abs(deviations).max() < _DF_TOLERANCE * median
    )
    return 1 / median if is_consistent else np.nan


def compute_finite_median(values: np.ndarray, min_count: int = 1) -> float:
    """Return the median of the finite `values`, or NaN if there are fewer than `min_count`."""
    values = values[np.isfinite(values)]
    return float(np.median(values)) if len(values) >= min_count else np.nan
