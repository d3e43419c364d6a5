"""Quality control of a GWAS against its LD panel: per-variant filters and genome-wide statistics."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import chdtrc

from prs_spark.kernels.ld_outliers import OutlierThresholds, find_ld_outliers
from prs_spark.methods.core import safeguards
from prs_spark.methods.core.aligned_gwas import AlignedGwas, LdBlock
from prs_spark.methods.core.ld import count_minor_alleles
from prs_spark.methods.core.ldsc import LdscEstimate, compute_ld_scores, run_ld_score_regression


def flag_low_sample_sizes(sample_sizes: np.ndarray) -> np.ndarray:
    """Flag the variants whose N is below `MIN_N_FRACTION` of the 90th percentile."""
    return sample_sizes < safeguards.MIN_N_FRACTION * np.quantile(sample_sizes, 0.9)


def flag_frequency_outliers(
    gwas_frequency: np.ndarray, panel_frequency: np.ndarray, panel_sample_count: int
) -> np.ndarray:
    """Flag the variants whose allele frequencies differ by more than a tolerance plus sampling error."""
    standard_error = np.sqrt(panel_frequency * (1 - panel_frequency) / (2 * panel_sample_count))
    return (
        abs(gwas_frequency - panel_frequency)
        > safeguards.MAX_FREQUENCY_DIFFERENCE + safeguards.FREQUENCY_SIGMAS * standard_error
    )


def flag_sd_outliers(
    implied_sds: np.ndarray, panel_sds: np.ndarray, frequency: np.ndarray, panel_sample_count: int
) -> np.ndarray:
    """Flag the variants whose genotype SD, as the rescaled GWAS implies it, is far from the panel's."""
    sampling_margin = safeguards.SD_ERROR_SCALE / np.sqrt(count_minor_alleles(frequency, panel_sample_count))
    return abs(np.log(implied_sds / panel_sds)) > np.log(safeguards.MAX_SD_RATIO) + sampling_margin


def estimate_fst(
    genotype_sds: np.ndarray, panel_frequency: np.ndarray, panel_sample_count: int
) -> float | None:
    """Estimate Fst between a GWAS and its panel, as mean(d²) / mean((1 - 2f)²) - 1 / (4n).

    f is the panel's allele frequency, n its sample count, and d the GWAS's genotype SD (NaN if unknown) minus
    sqrt(2f (1 - f)). Drift changes an SD with a variance of Fst (1 - 2f)². Unlike frequencies, SDs can be
    derived from standard errors and are the same for either allele. Return None if too few variants are
    informative.
    """
    is_informative = np.isfinite(genotype_sds) & (
        abs(panel_frequency - 0.5) > 0.5 - safeguards.MAX_MAF_FOR_FST
    )
    if is_informative.sum() < safeguards.MIN_VARIANTS_FOR_PANEL_CHECK:
        return None
    f = panel_frequency[is_informative]
    sd_differences = np.minimum(genotype_sds[is_informative], np.sqrt(0.5)) - np.sqrt(2 * f * (1 - f))
    return max(
        0.0, float(np.mean(sd_differences**2) / np.mean((1 - 2 * f) ** 2)) - 1 / (4 * panel_sample_count)
    )


def compute_signal_p_value(chi2: np.ndarray, ld_scores: np.ndarray) -> float:
    """Compute the P value of no effect at any variant, as min(P of sum(chi²), M x P of max(chi²)).

    M is the variant count. Under LD, the sum is approximately a scaled chi² whose variance is twice the sum
    of `ld_scores`.
    """
    scale = max(ld_scores.mean(), 1)
    sum_p_value = chdtrc(len(chi2) / scale, chi2.sum() / scale)
    return float(min(sum_p_value, len(chi2) * chdtrc(1, chi2.max())))


@dataclass(frozen=True)
class GwasScreening:
    """The result of `screen_gwas`."""

    gwas: AlignedGwas  # with its h2 set, and without the outliers unless it is unregularised
    outlier_mask: np.ndarray  # per input variant: its z is inconsistent with its neighbours in LD
    is_strict: bool  # sign flips were detected, so the strict thresholds were applied
    # The mean squared difference between z and its prediction from LD, over its variance.
    mismatch_statistic: float | None
    signal_p_value: float
    heritability: LdscEstimate
    ld_scores: np.ndarray  # of the variants of `gwas`


def is_confounded(
    heritability: LdscEstimate, chi2: np.ndarray, sample_sizes: np.ndarray, ld_scores: np.ndarray
) -> bool:
    """Test whether the intercept of `heritability` is higher than polygenicity explains.

    Errors in `ld_scores` move some polygenic signal into the intercept. That is a minor part of the signal,
    and is bounded by the signal of a fully heritable trait.
    """
    intercept_excess = heritability.intercept - 1
    if (
        not intercept_excess - safeguards.H2_SIGMAS * heritability.intercept_se
        > safeguards.MIN_INTERCEPT_EXCESS
    ):
        return False
    attenuation_ratio = intercept_excess / max(chi2.mean() - 1, intercept_excess)
    if attenuation_ratio > safeguards.MAX_ATTENUATION_RATIO:
        max_untagged_chi2 = safeguards.UNTAGGED_CHI2_PER_SAMPLE * np.median(sample_sizes)
        if intercept_excess > max_untagged_chi2:
            return True
    chi2_per_h2 = np.mean(sample_sizes * ld_scores.clip(1)) / len(chi2)
    return bool(
        attenuation_ratio > safeguards.MIN_ATTENUATION_RATIO
        and intercept_excess > safeguards.MAX_INTERCEPT_H2 * chi2_per_h2
    )


def _inspect_block(panel_sample_count: int, thresholds: OutlierThresholds, block: LdBlock) -> np.ndarray:
    """Compare each z score in `block` with its prediction from the neighbours in LD.

    Return (4, variants): the outlier flag, the flag of a certain sign flip, the mismatch statistic (NaN for
    outliers and poorly tagged variants), and the LD score.
    """
    marginals = block.marginals
    median_n = np.median(marginals.sample_sizes)
    z = marginals.marginal_effects * np.sqrt(median_n)
    r2_uncertainty = safeguards.R2_UNCERTAINTY + safeguards.R2_UNCERTAINTY_ALLELES / count_minor_alleles(
        marginals.frequency, panel_sample_count
    )
    is_outlier, predicted_z, residual_variance, local_signal = find_ld_outliers(
        block.ld, z, r2_uncertainty, abs(1 - median_n / marginals.sample_sizes), thresholds
    )
    is_sign_flipped = (
        is_outlier & (z * predicted_z < 0) & (residual_variance < safeguards.MAX_PROXY_RESIDUAL_VARIANCE)
    )
    # Divide by the local signal, so that a well-powered GWAS does not appear mismatched.
    mismatch = np.minimum(
        (z - predicted_z) ** 2 / (residual_variance * np.maximum(local_signal, 1)),
        safeguards.MAX_VARIANT_MISMATCH,
    )
    mismatch[is_outlier | (residual_variance > safeguards.MAX_MISMATCH_RESIDUAL_VARIANCE)] = np.nan
    return np.array(
        [is_outlier, is_sign_flipped, mismatch, compute_ld_scores(block.ld, panel_sample_count)], np.float32
    )


def _inspect_blocks(gwas: AlignedGwas, thresholds: OutlierThresholds) -> np.ndarray:
    """Return the (4, variants) statistics of `_inspect_block` for the whole genome."""
    statistics = np.zeros((4, len(gwas.marginals)), np.float32)
    for row_slice, block_statistics in gwas.map_blocks(
        partial(_inspect_block, gwas.panel_sample_count, thresholds), result_width=len(statistics)
    ):
        statistics[:, row_slice] = block_statistics
    return statistics


def screen_gwas(gwas: AlignedGwas) -> GwasScreening:
    """Exclude the LD outliers from `gwas`, and estimate h2 from the remaining variants."""
    outlier_flags, sign_flip_flags, mismatches, ld_scores = _inspect_blocks(
        gwas, safeguards.LENIENT_OUTLIER_THRESHOLDS
    )
    min_flip_count = max(
        safeguards.STRICT_MIN_FLIPPED_FRACTION * len(sign_flip_flags), safeguards.STRICT_MIN_FLIPPED_COUNT
    )
    is_strict = bool(sign_flip_flags.sum() >= min_flip_count) and not gwas.is_unregularised
    if is_strict:
        outlier_flags = _inspect_blocks(gwas, safeguards.STRICT_OUTLIER_THRESHOLDS)[0]
    outlier_flags = outlier_flags > 0
    # If every variant is an outlier, retain all: the caller rejects the GWAS, and needs the counts.
    retained_mask = ~outlier_flags | gwas.is_unregularised | outlier_flags.all()
    gwas = gwas.select_variants(retained_mask)
    chi2 = gwas.marginals.z_scores**2
    ld_scores = ld_scores[retained_mask].astype(np.float64)
    heritability = run_ld_score_regression(chi2, gwas.marginals.sample_sizes, ld_scores)
    signal_p_value = compute_signal_p_value(chi2, ld_scores)
    mismatches = mismatches[np.isfinite(mismatches)]
    mean_mismatch = (
        float(mismatches.mean()) if len(mismatches) >= safeguards.MIN_VARIANTS_FOR_MISMATCH else None
    )
    gwas = replace(gwas, h2=heritability.prior_h2, has_signal=signal_p_value < safeguards.MAX_SIGNAL_P_VALUE)
    return GwasScreening(
        gwas,
        outlier_flags,
        is_strict,
        mean_mismatch,
        signal_p_value,
        heritability,
        ld_scores.astype(np.float32),
    )
