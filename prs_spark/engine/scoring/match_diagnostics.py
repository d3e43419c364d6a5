"""Statistics of how a weight matrix matched a cohort. Those of its chunks sum to those of the full matrix."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from prs_spark.datasets.weight_matrices import ModelFingerprints
from prs_spark.scoring.terms import CoverageCalculator, compute_mean_variance
from prs_spark.variants.matching import ExclusionReason, MatchResult

_MATCH_FLAGS = ("swapped", "flipped", "by_id")
_MATCHED_SUBSET = 0
_SHARED_SUBSET = 1
_CHROM_Y_SUBSET = 2
_STRAND_CONFLICT_SUBSET = 3
_BATCH_SUBSETS = slice(4, None)
_ALL_MODELS = slice(None)
_OVERLAP_TOLERANCE = 1e-9


@dataclass(frozen=True)
class RowMasks:
    """Subsets of a weight matrix's rows, for which `MatchCounts` sums the variant count and the variance."""

    shared_with_reference: np.ndarray  # matched in the cohort and in the reference of --ancestry
    on_chrom_y: np.ndarray
    strand_conflicts: np.ndarray
    by_batch: Sequence[np.ndarray]  # listed in each batch's files, with or without calls


@dataclass(frozen=True)
class MatchCounts:
    """Variant counts and expected score variance, with the models on the last axis.

    The `subset_*` arrays are (subsets, models): first the matched rows, and then each mask of `RowMasks`.
    """

    variant_counts: np.ndarray
    subset_variant_counts: np.ndarray
    counts_by_flag: np.ndarray  # (flags, models), in the order of `_MATCH_FLAGS`
    dropped_counts: np.ndarray  # (exclusion reasons, models)
    known_variance: np.ndarray  # of all terms except the unmatched ones without an allele frequency
    # The sum of those excepted terms' squared weights. They are assigned the mean genotype variance.
    unknown_squared_weights: np.ndarray
    subset_variance: np.ndarray
    variance_sum_and_count: np.ndarray  # as in `CoverageCalculator`
    row_counts_by_reason: np.ndarray  # by `ExclusionReason`, including rows with zero weights
    # (2, models): the sums of the weights and squared weights of the rows without a call or a frequency.
    unimputed_weight_sums: np.ndarray

    @staticmethod
    def from_match(
        coverage_calculator: CoverageCalculator, match_result: MatchResult, row_masks: RowMasks
    ) -> "MatchCounts":
        """Count each model's variants and variance by subset, match flag and exclusion reason."""
        row_counts_by_reason = np.bincount(match_result.exclusion_reasons, minlength=len(ExclusionReason))
        reason_codes = np.flatnonzero(row_counts_by_reason[1:]) + 1
        has_unknown_variance = coverage_calculator.imputed_variance_mask & ~match_result.is_used
        subset_masks = [
            match_result.is_used,
            row_masks.shared_with_reference,
            row_masks.on_chrom_y,
            row_masks.strand_conflicts,
            *row_masks.by_batch,
        ]
        flag_masks = [
            match_result.is_used & flag
            for flag in (match_result.is_swapped, match_result.is_flipped, match_result.is_matched_by_id)
        ]
        masks = [
            ~has_unknown_variance,
            has_unknown_variance,
            *subset_masks,
            *flag_masks,
            *(match_result.exclusion_reasons == code for code in reason_codes),
        ]
        counts, variance = coverage_calculator.sum_counts_and_variance(masks)
        boundaries = np.cumsum([2, len(subset_masks), len(flag_masks)])
        known_and_unknown_counts, subset_variant_counts, counts_by_flag, counts_by_reason = np.split(
            counts, boundaries
        )
        dropped_counts = np.zeros((len(ExclusionReason), counts.shape[1]))
        dropped_counts[reason_codes] = counts_by_reason
        return MatchCounts(
            variant_counts=known_and_unknown_counts.sum(axis=0),
            subset_variant_counts=subset_variant_counts,
            counts_by_flag=counts_by_flag,
            dropped_counts=dropped_counts,
            known_variance=variance[0],
            unknown_squared_weights=variance[1]
            / compute_mean_variance(coverage_calculator.variance_sum_and_count),
            subset_variance=variance[2 : boundaries[1]],
            variance_sum_and_count=coverage_calculator.variance_sum_and_count,
            row_counts_by_reason=row_counts_by_reason,
            unimputed_weight_sums=coverage_calculator.sum_weights(
                match_result.exclusion_reasons == ExclusionReason.NO_CALLS
            ),
        )

    def __add__(self, other: "MatchCounts") -> "MatchCounts":
        names = [field.name for field in fields(self)]
        return MatchCounts(*(getattr(self, name) + getattr(other, name) for name in names))

    @cached_property
    def total_variance(self) -> np.ndarray:
        """Each model's expected score variance from all its terms, matched or not."""
        return self.known_variance + self.unknown_squared_weights * compute_mean_variance(
            self.variance_sum_and_count
        )

    @cached_property
    def subset_fractions(self) -> np.ndarray:
        """Each subset's fraction of a model's variants and of its variance, as (2, subsets, models)."""
        with np.errstate(invalid="ignore"):
            variant_fractions = self.subset_variant_counts / self.variant_counts
            variance_fractions = np.where(
                self.total_variance > 0, self.subset_variance / self.total_variance, variant_fractions
            )
        return np.nan_to_num([variant_fractions, variance_fractions])

    def _is_below_overlap(
        self, min_overlap: float, subsets: int | slice, model_columns: int | slice
    ) -> np.ndarray:
        """Return whether each subset is empty, or has under `min_overlap` of the variants or the variance."""
        is_empty = self.subset_variant_counts[subsets, model_columns] == 0
        overlap = self.subset_fractions[:, subsets, model_columns].min(axis=0)
        return (overlap < min_overlap - _OVERLAP_TOLERANCE) | is_empty

    def flag_low_overlap_batches(
        self, min_overlap: float, model_columns: int | slice = _ALL_MODELS
    ) -> np.ndarray:
        """Return, as (batches, models), whether a batch lists under `min_overlap` of a model."""
        return self._is_below_overlap(min_overlap, _BATCH_SUBSETS, model_columns)

    def flag_low_reference_overlap(
        self, min_overlap: float, model_columns: int | slice = _ALL_MODELS
    ) -> np.ndarray:
        """Return whether the cohort and the reference share under `min_overlap` of each selected model."""
        return self._is_below_overlap(min_overlap, _SHARED_SUBSET, model_columns)

    def get_reference_overlap(self, model_column: int) -> float:
        """Return the smaller of the variant and variance fractions that cohort and reference share."""
        return float(self.subset_fractions[:, _SHARED_SUBSET, model_column].min())

    def get_y_variance_fraction(self, model_column: int) -> float:
        return float(self.subset_fractions[1, _CHROM_Y_SUBSET, model_column])

    def count_strand_conflicts(self, model_column: int) -> int:
        return int(self.subset_variant_counts[_STRAND_CONFLICT_SUBSET, model_column])

    def estimate_unimputed_error(self, model_column: int) -> float:
        """Return the root mean square of the terms without a call or a frequency, in SDs of the score.

        Their frequencies are taken as uniform, so that a term's mean is its weight, with a third of its
        square as the variance.
        """
        weight_sum, square_sum = self.unimputed_weight_sums[:, model_column]
        return float(np.sqrt((weight_sum**2 + square_sum / 3) / (self.total_variance[model_column] or 1)))

    def get_batch_fractions(self, batch_index: int, model_column: int) -> np.ndarray:
        """Return the fractions of a model's variants and of its variance that a sample batch lists."""
        return self.subset_fractions[:, _BATCH_SUBSETS][:, batch_index, model_column]

    def count_dropped_by_reason(self, model_column: int) -> dict[str, int]:
        return {
            ExclusionReason(code).label: int(dropped_count)
            for code, dropped_count in enumerate(self.dropped_counts[:, model_column])
            if dropped_count
        }

    def build_match_report(self, model_column: int) -> dict[str, Any]:
        """Return one model's match statistics, keyed by the columns of the `matches` table."""
        duplicate_count = int(self.row_counts_by_reason[ExclusionReason.DUPLICATE])
        dropped_by_reason = self.count_dropped_by_reason(model_column)
        if duplicate_count:
            dropped_by_reason[ExclusionReason.DUPLICATE.label] = duplicate_count
        return {
            "variants": int(self.variant_counts[model_column]),
            "matched": int(self.subset_variant_counts[_MATCHED_SUBSET, model_column]),
            **dict(zip(_MATCH_FLAGS, self.counts_by_flag[:, model_column].astype(int).tolist(), strict=True)),
            "variant_share": self.subset_fractions[0, _MATCHED_SUBSET, model_column],
            "variance_share": self.subset_fractions[1, _MATCHED_SUBSET, model_column],
            "dropped": json.dumps(dropped_by_reason),
        }


@dataclass(frozen=True)
class MatchDiagnostics:
    """What the driver needs to report on the match of a weight matrix, or of a chunk of one."""

    match_counts: MatchCounts
    fingerprints: ModelFingerprints
    has_build_mismatch: bool
    # By column of each model with low overlap: the (variance, stored row) of its largest missing terms.
    missing_terms_by_model: dict[int, list[tuple[float, int]]]

    def __add__(self, other: "MatchDiagnostics") -> "MatchDiagnostics":
        model_columns = self.missing_terms_by_model.keys() | other.missing_terms_by_model.keys()
        missing_terms_by_model = {
            column: [
                *self.missing_terms_by_model.get(column, []),
                *other.missing_terms_by_model.get(column, []),
            ]
            for column in model_columns
        }
        return MatchDiagnostics(
            self.match_counts + other.match_counts,
            self.fingerprints + other.fingerprints,
            self.has_build_mismatch,
            missing_terms_by_model,
        )

    def get_largest_missing_rows(self, model_column: int) -> list[int]:
        """Return the stored row numbers of the model's three missing terms with the largest variance."""
        terms = sorted(self.missing_terms_by_model.get(model_column, []), key=lambda term: -term[0])
        return [row for _, row in terms[:3]]

    def suggest_overlap_fix(
        self, model_build: str | None, cohort_build: str | None, min_overlap: float
    ) -> str:
        """Return advice for a low-overlap message, based on the most likely cause."""
        row_counts_by_reason = self.match_counts.row_counts_by_reason
        if self.has_build_mismatch:
            return (
                f"Its positions are on another genome build ({model_build or 'undeclared'}; the cohort's is "
                f"{cohort_build or 'undeclared'}). Use the file for the cohort's build, or lift it over with "
                "--chain."
            )
        if row_counts_by_reason[ExclusionReason.NOT_IN_FIRST_BATCH]:
            return "Variants of later batches count only with `score --all-variants`. Or lower --min-overlap."
        if row_counts_by_reason[ExclusionReason.FAILED_FILTER]:
            return "Some of its variants failed a FILTER. To use them anyway, import with --keep-filtered."
        return f"Check that both are on one genome build, or lower --min-overlap (now {min_overlap:g})."
