"""The QC filters for samples and variants, and their failure reasons."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from prs_spark.errors import format_option, require
from prs_spark.formats.samples import FEMALE, MALE

CALL_RATE_FAILURE = "call rate"
LOW_MAF_FAILURE = "rare"
HETEROZYGOSITY_FAILURE = "heterozygosity"

_DEFAULT_HWE_P = 1e-6
_MIN_HWE_DEPARTURE = 0.05  # minimum |F|, since a biobank's P values detect far smaller departures
_MAX_STRUCTURE_F_RATIO = 30  # times the median F: about the largest F that population structure causes
_OUTLIER_SD_THRESHOLD = 4  # robust SDs
_MIN_EXPECTED_HETS = 100  # expected heterozygous calls; with fewer, a sample's F is mostly sampling noise
_MIN_EXPECTED_X_HETS = 10  # heterozygous calls on X expected of a female, for sex to be inferred
# Males are identified by the absence of heterozygous calls. If few are expected, some females also have none.
_MIN_X_HETS_TO_CALL_MALE = 40
_X_INBREEDING_THRESHOLDS = {FEMALE: 0.5, MALE: 0.8}


@dataclass(frozen=True)
class QcThresholds:
    min_call_rate: float
    min_sample_call_rate: float
    min_maf: float
    min_info: float
    hwe: float | None
    max_inbreeding: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            max_value = 0.5 if name == "min_maf" else 1
            require(
                value is None or 0 <= value <= max_value,
                f"{format_option(name)} is {value}. Give a number from 0 to {max_value}.",
            )


def _select_first_failure(condition_by_reason: dict[str, pl.Expr]) -> pl.Expr:
    """Return an expression for the first reason whose condition is true, or null if none is."""
    return pl.coalesce(
        pl.when(condition).then(pl.lit(reason)) for reason, condition in condition_by_reason.items()
    )


def flag_hwe_failures(
    genotype_counts: np.ndarray, p_values: np.ndarray, p_threshold: float | None
) -> np.ndarray:
    """Return a mask of the variants that fail the Hardy-Weinberg test in one group.

    `genotype_counts` is (3, variants). With `p_threshold` None, a variant needs both P < `_DEFAULT_HWE_P` and
    a large F to fail. The limit for a deficit of heterozygotes grows with the median F of common variants, to
    allow for population structure.
    """
    if p_threshold is not None:
        return p_values < p_threshold
    hom_other, het, hom_effect = genotype_counts
    with np.errstate(invalid="ignore", divide="ignore"):
        frequency = (het / 2 + hom_effect) / (hom_other + het + hom_effect)
        inbreeding = 1 - het / (hom_other + het + hom_effect) / (2 * frequency * (1 - frequency))
    common_inbreeding = inbreeding[abs(frequency - 0.5) < 0.45]
    median_inbreeding = float(np.median(common_inbreeding)) if len(common_inbreeding) >= 100 else 0
    has_het_deficit = inbreeding > max(
        _MIN_HWE_DEPARTURE, min(_MAX_STRUCTURE_F_RATIO * median_inbreeding, 0.9)
    )
    return (p_values < _DEFAULT_HWE_P) & (has_het_deficit | (inbreeding < -_MIN_HWE_DEPARTURE))


def build_variant_failure_expr(thresholds: QcThresholds) -> pl.Expr:
    """Return an expression for a variant's failure reason, which is null if it passes.

    It reads `info`, `frequency`, `judged_call_rate` and `departs`, which flags a Hardy-Weinberg failure in
    any group.
    """
    return _select_first_failure(
        {
            CALL_RATE_FAILURE: pl.col("judged_call_rate") < thresholds.min_call_rate,
            "INFO": pl.col("info") < thresholds.min_info,
            "Hardy-Weinberg": pl.col("departs"),
            LOW_MAF_FAILURE: 0.5 - (pl.col("frequency") - 0.5).abs() < thresholds.min_maf - 1e-12,
        }
    )


def classify_samples(samples: pl.DataFrame, thresholds: QcThresholds) -> pl.DataFrame:
    """Add each sample's heterozygosity, inbreeding coefficient F, genetic sex and failure reason.

    `samples` must have the per-sample sums and `judged_call_rate`. The added column `excess` is F minus the
    median F of the sample's group.
    """
    x_inbreeding = pl.when(pl.col("x_expected_hets") >= _MIN_EXPECTED_X_HETS).then(
        1 - pl.col("x_hets") / pl.col("x_expected_hets")
    )
    samples = samples.with_columns(
        heterozygosity=(pl.col("hets") / pl.col("tested")).fill_nan(None),
        inbreeding=(1 - pl.col("hets") / pl.col("expected_hets")).fill_nan(None),
        x_inbreeding=x_inbreeding,
    )
    x_inbreeding_column = pl.col("x_inbreeding")
    samples = samples.with_columns(
        genetic_sex=pl.when(x_inbreeding_column < _X_INBREEDING_THRESHOLDS[FEMALE])
        .then(FEMALE)
        .when(
            x_inbreeding_column > _X_INBREEDING_THRESHOLDS[MALE],
            pl.col("x_expected_hets") >= _MIN_X_HETS_TO_CALL_MALE,
        )
        .then(MALE),
        excess=pl.col("inbreeding") - pl.col("inbreeding").median().over("group"),
    )
    abs_excess = pl.col("excess").abs()
    robust_sd = 1.4826 * abs_excess.median().over("group")
    # Admixed samples have more heterozygous calls than their group, but hardly more than the whole cohort.
    is_admixed = (pl.col("excess") < 0) & (pl.col("inbreeding") >= -thresholds.max_inbreeding)
    is_outlier = (abs_excess > thresholds.max_inbreeding) & (abs_excess > _OUTLIER_SD_THRESHOLD * robust_sd)
    condition_by_reason = {
        CALL_RATE_FAILURE: pl.col("judged_call_rate") < thresholds.min_sample_call_rate,
        HETEROZYGOSITY_FAILURE: is_outlier & ~is_admixed & (pl.col("expected_hets") >= _MIN_EXPECTED_HETS),
        "sex": pl.col("sex") != pl.col("genetic_sex"),
    }
    return samples.with_columns(failed=_select_first_failure(condition_by_reason))
