"""The summary of a quality control run, and the histograms for its figures."""

from typing import Any

import numpy as np
import polars as pl

from prs_spark.datasets.summary_types import QcSamplesSummary, QcSummary
from prs_spark.engine.qc.filters import LOW_MAF_FAILURE, QcThresholds
from prs_spark.formats.samples import FEMALE, MALE
from prs_spark.stats.kinship import MIN_KINSHIP_BY_DEGREE

_DEGREE_LABELS = ["duplicates", "first degree", "second degree", "third degree"]
_HISTOGRAM_BIN_COUNT = 50
_FAILURE_RATE_THRESHOLD = 0.2


def _count_values(values: pl.Series) -> dict[str, int]:
    """Count each distinct non-null value, in descending order of count."""
    return dict(values.drop_nulls().value_counts().sort("count", values.name, descending=True).rows())


def summarise_sample_qc(
    samples: pl.DataFrame, relatives: pl.DataFrame | None, degree_count: int
) -> QcSamplesSummary:
    """Return the sample statistics of the summary, which must be recomputed after a withdrawal."""
    pair_degrees = [] if relatives is None else relatives["degree"].to_list()
    pair_counts = {
        label: pair_degrees.count(degree) for degree, label in enumerate(_DEGREE_LABELS[:degree_count])
    }
    return {
        "samples": len(samples),
        "groups": _count_values(samples["group"]),
        "failed_samples": _count_values(samples["failed"]),
        "sex_checked": samples.drop_nulls(["sex", "genetic_sex"]).height,
        "related_pairs": pair_counts or None,
        "passed_and_unrelated": int(samples["unrelated"].sum()),
    }


def summarise_qc(
    samples: pl.DataFrame, variants: pl.DataFrame, relatives: pl.DataFrame | None, degree_count: int
) -> QcSummary:
    """Return the summary with its warnings. `degree_count` is the number of kinship degrees tested."""
    failure_rates = {
        "samples": samples["failed"].count() / len(samples),
        "variants": (variants["failed"] != LOW_MAF_FAILURE).sum() / len(variants),
    }
    warnings = [
        f"{failure_rate:.0%} of the {name} failed. Look for a common cause, such as batches on different "
        "arrays, or ancestries that --ancestry would separate."
        for name, failure_rate in failure_rates.items()
        if failure_rate > _FAILURE_RATE_THRESHOLD
    ]
    if 0 < degree_count < len(_DEGREE_LABELS):
        warnings.append(
            f"Relatives of the {_DEGREE_LABELS[degree_count]} and beyond were not inferred: with these "
            "variants, sampling noise gives unrelated pairs as much kinship. Give more variants, from the "
            "whole genome."
        )
    return {
        **summarise_sample_qc(samples, relatives, degree_count),
        "variants": len(variants),
        "failed_variants": _count_values(variants["failed"]),
        "passed_variants": variants["failed"].null_count(),
        "warnings": warnings,
    }


def _build_histogram(
    label: str, series: dict[str, pl.Series], thresholds: list[float]
) -> dict[str, Any] | None:
    """Count each of `series` in common bins that span `thresholds`. Return None if all values are null."""
    values_by_series = {
        name: column.drop_nulls().to_numpy() for name, column in series.items() if column.count()
    }
    if not values_by_series:
        return None
    edges = np.histogram_bin_edges(
        np.concatenate([*values_by_series.values(), thresholds]), _HISTOGRAM_BIN_COUNT
    )
    counts = {name: np.histogram(values, edges)[0].tolist() for name, values in values_by_series.items()}
    return {"label": label, "edges": edges.tolist(), "counts": counts, "limits": thresholds}


def build_qc_histograms(
    samples: pl.DataFrame, variants: pl.DataFrame, relatives: pl.DataFrame | None, thresholds: QcThresholds
) -> dict[str, Any]:
    """Return the histogram of each QC statistic that has values, keyed by figure name."""
    code_by_label = {"reported male": MALE, "reported female": FEMALE, "not reported": None}
    x_inbreeding_by_sex = {
        name: samples["x_inbreeding"].filter(samples["sex"].eq_missing(code))
        for name, code in code_by_label.items()
    }
    hwe_neg_log10_p = -variants["hwe_p"].clip(1e-30).log10()
    kinship = pl.Series(dtype=pl.Float64) if relatives is None else relatives["kinship"]
    inbreeding_thresholds = [-thresholds.max_inbreeding, thresholds.max_inbreeding]
    histogram_specs = {
        "sample_call_rate": (
            "Call rate",
            {"samples": samples["judged_call_rate"]},
            [thresholds.min_sample_call_rate],
        ),
        "heterozygosity": (
            "F minus the group's median",
            {"samples": samples["excess"]},
            inbreeding_thresholds,
        ),
        "sex": ("F on chromosome X", x_inbreeding_by_sex, [0.5, 0.8]),
        "kinship": ("Kinship", {"pairs": kinship}, MIN_KINSHIP_BY_DEGREE[::-1].tolist()),
        "variant_call_rate": (
            "Call rate",
            {"variants": variants["judged_call_rate"]},
            [thresholds.min_call_rate],
        ),
        "frequency": (
            "Minor allele frequency",
            {"variants": 0.5 - (variants["frequency"] - 0.5).abs()},
            [thresholds.min_maf],
        ),
        "info": ("INFO", {"variants": variants["info"]}, [thresholds.min_info]),
        "hardy_weinberg": (
            "-log10 P, up to 30",
            {"variants": hwe_neg_log10_p},
            [min(30, -np.log10(thresholds.hwe or 1e-6))],
        ),
    }
    return {name: figure for name, spec in histogram_specs.items() if (figure := _build_histogram(*spec))}
