"""Alignment of a GWAS to an LD panel, and the quality control that precedes every fit."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from prs_spark.datasets.base import Dataset
from prs_spark.datasets.summary_types import PanelCheckSummary
from prs_spark.datasets.sumstats import SumstatsDataset
from prs_spark.datasets.variants import VariantArrays
from prs_spark.engine.fitting.panel import LoadedLdPanel
from prs_spark.errors import require
from prs_spark.methods.core import fit_checks, gwas_qc, safeguards
from prs_spark.methods.core.aligned_gwas import AlignedGwas, MarginalStatistics
from prs_spark.methods.core.diagnostics import build_sd_plot_data
from prs_spark.methods.core.ldsc import LdscEstimate
from prs_spark.runtime.progress import track_task_progress
from prs_spark.spill import iter_with_row_slices
from prs_spark.stats.significance import estimate_n_correction, infer_effective_n
from prs_spark.variants.keys import KEY_COLUMNS, VariantKeys
from prs_spark.variants.matching import (
    ExclusionReason,
    MatchResult,
    count_exclusion_reasons,
    exclude_duplicate_matches,
    get_aligned_frequencies,
    match_variants,
)

STATISTIC_COLUMNS = ["beta", "se", "z", "neg_log10_p", "n", "info"]
_LIFTOVER_HINT = "`import-sumstats --chain` lifts a GWAS file over."


@dataclass(frozen=True)
class GwasRows:
    """The variant keys and summary statistics of all rows of a GWAS."""

    label: str
    build: str | None
    keys: VariantKeys
    statistics: dict[str, np.ndarray]  # STATISTIC_COLUMNS, each with a value per row
    is_log_odds: bool
    has_derived_se: bool  # SEs derived from rounded effects and P values estimate a variant's SD poorly

    @staticmethod
    def from_sumstats(sumstats: SumstatsDataset) -> "GwasRows":
        """Read all rows of `sumstats`, with the statistics as float32."""
        row_count = sumstats.trait_metadata.rows
        keys = VariantKeys.allocate(row_count)
        statistics = {name: np.empty(row_count, np.float32) for name in STATISTIC_COLUMNS}
        for row_slice, frame in iter_with_row_slices(
            sumstats.iter_sorted("variants", ["row", *KEY_COLUMNS, *STATISTIC_COLUMNS])
        ):
            keys[row_slice] = VariantKeys.from_frame(frame)
            for name, values in statistics.items():
                values[row_slice] = frame[name].cast(pl.Float32).to_numpy()
        return GwasRows(
            sumstats.label,
            sumstats.build,
            keys,
            statistics,
            sumstats.trait_metadata.log_odds,
            sumstats.trait_metadata.derived_se,
        )


def match_gwas(
    gwas: GwasRows, reference: Dataset, variants: VariantArrays, skip_mask: np.ndarray | None = None
) -> MatchResult:
    """Match the rows of `gwas` to the `variants` of `reference`, ignoring those in `skip_mask`.

    Raises InputError if too few rows match, or if the frequencies indicate the wrong effect allele.
    """
    # The index is copied so that the sorted keys that matching caches are freed with the copy.
    match_result = match_variants(gwas.keys, replace(variants.index), gwas.build, skip_mask)
    exclude_duplicate_matches(match_result, gwas.keys, gwas.statistics["z"])
    skipped_count = 0 if skip_mask is None else int(skip_mask.sum())
    max_match_count = min(len(gwas.keys) - skipped_count, len(variants.index.keys))
    count_by_reason = count_exclusion_reasons(
        match_result.exclusion_reasons if skip_mask is None else match_result.exclusion_reasons[~skip_mask]
    )
    require(
        match_result.is_used.sum() >= safeguards.MIN_MATCHED_FRACTION * max_match_count,
        f"{gwas.label} is on another genome build ({gwas.build or 'undeclared'}) than {reference.label} "
        f"({reference.build or 'undeclared'}), and too few variants match by ID. "
        f"{_LIFTOVER_HINT}"
        if match_result.has_build_mismatch
        else f"Only {match_result.is_used.sum():,} variants of {gwas.label} match {reference.label} "
        f"({', '.join(f'{reason}: {count:,}' for reason, count in count_by_reason.items())}). "
        f"Check the alleles and the genome builds. {_LIFTOVER_HINT}",
    )
    require(
        match_result.opposite_frequency_fraction < 0.8,
        f"The frequencies in {gwas.label} mirror those in {reference.label}, so the wrong column was taken "
        "as the effect allele, and every effect would have the wrong sign. Import the file with "
        "`import-sumstats --column effect_allele=NAME` or, if only the frequency is of the other allele, "
        "with `--column frequency=`.",
    )
    return match_result


@dataclass(frozen=True)
class GwasQcResult:
    gwas: AlignedGwas
    summary: PanelCheckSummary
    sd_plot_data: dict[str, list[Any]]  # a subset of the variants, for the report
    heritability: LdscEstimate
    trait_sd: float
    notes: list[str]
    problems: list[str]  # a mismatch with the panel or, if there is none, confounding
    ld_scores: np.ndarray  # of the variants of `gwas`


@dataclass(frozen=True)
class MatchedGwasRows:
    """The matched rows of a GWAS in panel order, without the variant keys, which take the most memory."""

    label: str
    is_log_odds: bool
    has_derived_se: bool
    row_indices: np.ndarray
    # STATISTIC_COLUMNS except `beta`, and two allele frequencies: `stated` is the one that the GWAS reports,
    # and `aligned` the panel's for the same allele.
    statistics: dict[str, np.ndarray]
    panel_frequency: np.ndarray  # of the panel's effect allele

    @staticmethod
    def from_match(gwas: GwasRows, match_result: MatchResult, variants: VariantArrays) -> "MatchedGwasRows":
        """Select the rows of `gwas` that `match_result` uses, sorted by their index in `variants`."""
        row_indices = np.flatnonzero(match_result.is_used).astype(np.int32)
        row_indices = row_indices[np.argsort(match_result.target_indices[row_indices])]
        statistics = {
            name: gwas.statistics[name][row_indices] for name in STATISTIC_COLUMNS if name != "beta"
        }
        statistics |= {
            "stated": gwas.keys.frequency[row_indices],
            "aligned": get_aligned_frequencies(match_result, variants.index)[row_indices],
        }
        frequency = variants.frequency[match_result.target_indices[row_indices]]
        return MatchedGwasRows(
            gwas.label, gwas.is_log_odds, gwas.has_derived_se, row_indices, statistics, frequency
        )


@dataclass(frozen=True)
class _GwasAlignment:
    gwas: AlignedGwas
    row_indices: np.ndarray  # of the variants of `gwas`, in the input GWAS
    sd_plot_data: dict[str, list[Any]]
    trait_sd: float
    fst: float | None
    notes: list[str]


def _align_to_panel(
    gwas: MatchedGwasRows, match_result: MatchResult, panel: LoadedLdPanel, skip_qc: bool
) -> _GwasAlignment:
    """Standardise the effects of `gwas`, and align them to the effect alleles of `panel`.

    Unless `skip_qc`, variants that fail a single-variant check get an exclusion reason in `match_result`. The
    arrays are popped from `gwas.statistics` to free memory, so `gwas` cannot be used again.
    """
    panel_sample_count = panel.ld_panel.meta.samples
    statistics = gwas.statistics
    row_indices = gwas.row_indices
    panel_indices = match_result.target_indices[row_indices]
    panel_frequency = gwas.panel_frequency
    panel_sd, block_indices, chrom, pos = (
        values[panel_indices] for values in (panel.sd, panel.block_by_variant, panel.chrom_indices, panel.pos)
    )
    se, z, info, reported_frequency = (statistics.pop(name) for name in ("se", "z", "info", "stated"))
    n = statistics.pop("n").astype(np.float64)
    notes = (
        ["its positions are on another build, so it was matched by ID"]
        if match_result.has_build_mismatch
        else []
    )
    if gwas.is_log_odds and not skip_qc:
        n_correction = estimate_n_correction(
            infer_effective_n(se.astype(np.float64), panel_frequency, info), n
        )
        if n_correction != 1:
            n *= n_correction
            notes.append(
                f"N was multiplied by {n_correction:.3g}, to the effective N that standard errors and the "
                "panel's frequencies imply"
            )
    denominator = np.sqrt(n + np.square(z, dtype=np.float64))
    per_allele_scale = se * denominator
    marginal_effects = np.where(match_result.is_swapped[row_indices], -z, z) / denominator
    del se, z, denominator
    trait_sd = (
        float(np.nanmedian(per_allele_scale * panel_sd)) if np.isfinite(per_allele_scale).any() else 1.0
    )
    gwas_sd = np.where(
        np.isnan(reported_frequency),
        np.nan if gwas.has_derived_se else trait_sd / per_allele_scale,
        np.sqrt(2 * reported_frequency * (1 - reported_frequency)),
    )
    gwas_sd[gwas_qc.flag_low_sample_sizes(n) | (info < safeguards.MIN_INFO)] = np.nan
    fst = gwas_qc.estimate_fst(gwas_sd, panel_frequency, panel_sample_count)
    del gwas_sd
    per_allele_scale = np.where(
        np.isnan(per_allele_scale) | (gwas.has_derived_se and not skip_qc),
        trait_sd / panel_sd,
        per_allele_scale,
    )
    is_sd_outlier = gwas_qc.flag_sd_outliers(
        trait_sd / per_allele_scale, panel_sd, panel_frequency, panel_sample_count
    ) & (not skip_qc)
    sd_plot_data = build_sd_plot_data(panel_sd, trait_sd / per_allele_scale, is_sd_outlier)
    del panel_sd
    if not skip_qc:
        if not match_result.has_consistent_frequencies:
            notes.append(
                "its frequencies are not those of the effect allele in this panel (minor allele, or "
                "another ancestry) and were not used"
            )
        is_frequency_outlier = gwas_qc.flag_frequency_outliers(
            reported_frequency, statistics.pop("aligned"), panel_sample_count
        )
        failure_masks = {
            ExclusionReason.LOW_N: gwas_qc.flag_low_sample_sizes(n),
            ExclusionReason.LOW_INFO: info < safeguards.MIN_INFO,
            ExclusionReason.FREQUENCY_FAR_FROM_PANEL: is_frequency_outlier
            & match_result.has_consistent_frequencies,
            ExclusionReason.SD_DIFFERS_FROM_PANEL: is_sd_outlier,
        }
        for reason, failure_mask in reversed(failure_masks.items()):
            match_result.exclusion_reasons[row_indices[failure_mask]] = reason
    marginals = MarginalStatistics(
        panel_indices,
        block_indices,
        chrom,
        pos,
        marginal_effects,
        n,
        per_allele_scale,
        panel_frequency,
        statistics.pop("neg_log10_p"),
        info,
    )
    is_passing = match_result.is_used[row_indices]
    return _GwasAlignment(
        AlignedGwas(
            marginals[is_passing],
            panel,
            panel_sample_count,
            is_unregularised=skip_qc,
            annotations=panel.annotations,
        ),
        row_indices[is_passing],
        sd_plot_data,
        trait_sd,
        fst,
        notes,
    )


def check_against_panel(
    gwas: MatchedGwasRows, match_result: MatchResult, panel: LoadedLdPanel, skip_qc: bool
) -> GwasQcResult:
    """Check `gwas` against the frequencies and LD of `panel`, and estimate h2 from the passing variants.

    Unless `skip_qc`, the variants that fail get an exclusion reason in `match_result`.
    """
    matched_count = len(gwas.row_indices)
    ld_panel = panel.ld_panel
    alignment = _align_to_panel(gwas, match_result, panel, skip_qc)
    row_indices = alignment.row_indices
    notes = alignment.notes

    def validate_passing_count(passing_count: int) -> None:
        """Raise InputError if `passing_count` is too small a fraction of the matched variants."""
        reasons = match_result.exclusion_reasons
        failure_counts = count_exclusion_reasons(reasons[reasons >= ExclusionReason.LOW_N])
        require(
            passing_count >= safeguards.MIN_PASSING_FRACTION * matched_count,
            f"Over half of the matched variants of {gwas.label} fail the checks against {ld_panel.label} "
            f"({failure_counts}). Use a panel of the GWAS's ancestry and check the columns; `fit --plain` "
            "skips the checks.",
        )

    validate_passing_count(len(row_indices))
    with track_task_progress(ld_panel.executor, "Checking the GWAS against LD"):
        screening = gwas_qc.screen_gwas(alignment.gwas)
    if not skip_qc:
        match_result.exclusion_reasons[row_indices[screening.outlier_mask]] = (
            ExclusionReason.CONTRADICTS_LD_NEIGHBOURS
        )
        validate_passing_count(int((~screening.outlier_mask).sum()))
    if screening.is_strict:
        notes.append(
            f"some of its signs are reversed, so the check against LD neighbours was strict, and rejected "
            f"{screening.outlier_mask.mean():.1%} of the variants"
        )
    mismatch_measures = {"fst": alignment.fst, "ld_misfit": screening.mismatch_statistic}
    summary: PanelCheckSummary = {
        "trait_sd": round(alignment.trait_sd, 4),
        "ldsc": {name: round(value, 6) for name, value in asdict(screening.heritability).items()},
        "against_panel": {
            name: round(value, 4) for name, value in mismatch_measures.items() if value is not None
        },
    }
    return GwasQcResult(
        gwas=screening.gwas,
        summary=summary,
        sd_plot_data=alignment.sd_plot_data,
        heritability=screening.heritability,
        trait_sd=round(alignment.trait_sd, 4),
        notes=notes,
        problems=fit_checks.check_panel_match(screening, alignment.fst, gwas.label, ld_panel.label)
        or fit_checks.check_intercept(screening, gwas.label),
        ld_scores=screening.ld_scores,
    )
