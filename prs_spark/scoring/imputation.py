"""Ancestry-specific imputation of missing calls, for z scores.

Score terms impute a missing call from a single allele frequency. The correction here replaces that value with
the reference panel's regression of the allele count on the PCs, evaluated at the sample's PCs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prs_spark.kernels.genotype_matrix import MissingCalls
from prs_spark.kernels.missing_calls import add_imputed_by_model, add_imputed_by_sample
from prs_spark.scoring.accumulators import KernelPlan, find_term_hits


@dataclass(frozen=True)
class AlleleRegressions:
    """Per-variant linear regressions of the counted allele's dosage on standardised PCs."""

    variant_ids: np.ndarray  # sorted
    coefficients: np.ndarray  # (variants, 1 + PCs): the mean dosage, then the slopes

    @staticmethod
    def concat(parts: Sequence["AlleleRegressions"]) -> "AlleleRegressions":
        """Concatenate `parts`, which must already be in variant order."""
        return AlleleRegressions(
            np.concatenate([regressions.variant_ids for regressions in parts]),
            np.vstack([regressions.coefficients for regressions in parts]),
        )


def compute_correction_coefficients(coding: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Express each term's expected value minus its default imputed value as a linear function of the PCs.

    This is exact for additive terms. Other terms assume Hardy-Weinberg proportions conditional on the PCs,
    and are linearised at the mean.

    Args:
        coding: (terms, 4), the values at 0, 1 and 2 copies, and the default value of a missing call.
        coefficients: (terms, 1 + PCs), the mean dosage of each term's variant, and its slopes on the PCs.

    Returns:
        (terms, 1 + PCs), the intercept and the slopes of the correction.
    """
    mean_dosage = coefficients[:, 0].astype(np.float64)
    slopes = coefficients[:, 1:]
    # At an expected dosage d, a term's expected value is coding[:, 0] + linear * d + quadratic * d**2.
    linear = coding[:, 1] - coding[:, 0]
    quadratic = (coding[:, 0] + coding[:, 2] - 2 * coding[:, 1]) / 4
    mean_square = mean_dosage**2 + np.square(slopes).sum(axis=1)
    intercept = coding[:, 0] + linear * mean_dosage + quadratic * mean_square - coding[:, 3]
    return np.column_stack([intercept, (linear + 2 * quadratic * mean_dosage)[:, None] * slopes])


class AncestryCorrection:
    """Adds the imputation correction for the terms of `plan` to the `scores` (models, samples) of one shard.

    `design` is (samples, 1 + PCs): a constant and the standardised PCs. With `is_paired`, the z score of
    model m is computed from row 2m minus row 2m + 1 of `scores`. Only row 2m + 1 is then corrected, so that
    the raw score in row 2m is unchanged.
    """

    def __init__(
        self,
        plan: KernelPlan,
        regressions: AlleleRegressions,
        design: np.ndarray,
        is_paired: bool,
        scores: np.ndarray,
    ) -> None:
        self._sparse_terms = plan.sparse_terms
        self._dense_terms = [terms for group in plan.dense_groups for terms in group]
        self._dense_sums: dict[int, np.ndarray] = {}  # by index into `_dense_terms`: (samples, models)
        self._regressions = regressions
        self._design = design
        self._scores = scores
        model_indices = np.arange(len(scores))
        self._output_rows = model_indices | 1 if is_paired else model_indices
        self._signs = np.where(self._output_rows == model_indices, 1.0, -1.0)

    def add_missing_calls(self, variant_ids: np.ndarray, missing_calls: MissingCalls) -> None:
        """Correct the imputed values of `missing_calls`, which has one range of samples per `variant_ids`.

        The corrections of dense terms are buffered until `flush_dense_sums`.
        """
        rows_with_missing = np.flatnonzero(missing_calls.ranges[:, 1] > missing_calls.ranges[:, 0])
        hit_indices, regression_rows = find_term_hits(
            self._regressions.variant_ids, variant_ids[rows_with_missing]
        )
        corrected_rows = rows_with_missing[hit_indices]
        variant_ids = variant_ids[corrected_rows]
        missing_ranges = missing_calls.ranges[corrected_rows]
        allele_coefficients = self._regressions.coefficients[regression_rows]
        variant_rows, output_rows, corrections = self._select_sparse_terms(variant_ids, allele_coefficients)
        add_imputed_by_model(
            missing_ranges[variant_rows],
            missing_calls.sample_indices,
            output_rows,
            corrections,
            self._design,
            self._scores,
        )
        for set_index, terms in enumerate(self._dense_terms):
            variant_rows, term_indices = find_term_hits(terms.variant_ids, variant_ids)
            if not len(variant_rows):
                continue
            if set_index not in self._dense_sums:
                self._dense_sums[set_index] = np.zeros(
                    (len(self._design), len(terms.model_indices)), np.float32
                )
            corrections = compute_correction_coefficients(
                terms.coding[term_indices], allele_coefficients[variant_rows]
            )
            add_imputed_by_sample(
                missing_ranges[variant_rows],
                missing_calls.sample_indices,
                terms.weights[term_indices],
                corrections,
                self._design,
                self._dense_sums[set_index],
            )

    def add_absent_variants(self, variant_ids: np.ndarray) -> None:
        """Correct every sample's imputed value at `variant_ids`, for which the shard stores no calls."""
        hit_indices, regression_rows = find_term_hits(self._regressions.variant_ids, variant_ids)
        variant_ids = variant_ids[hit_indices]
        allele_coefficients = self._regressions.coefficients[regression_rows]
        correction_sums = np.zeros((len(self._scores), self._design.shape[1]))  # (models, 1 + PCs)
        _, output_rows, corrections = self._select_sparse_terms(variant_ids, allele_coefficients)
        np.add.at(correction_sums, output_rows, corrections)
        for terms in self._dense_terms:
            variant_rows, term_indices = find_term_hits(terms.variant_ids, variant_ids)
            corrections = compute_correction_coefficients(
                terms.coding[term_indices], allele_coefficients[variant_rows]
            )
            correction_sums[self._output_rows[terms.model_indices]] += (
                terms.weights[term_indices] * self._signs[terms.model_indices]
            ).T @ corrections
        for output_row in np.flatnonzero(correction_sums.any(axis=1)):
            self._scores[output_row, : len(self._design)] += self._design @ correction_sums[output_row]

    def flush_dense_sums(self) -> None:
        """Add the buffered corrections of dense terms to the scores. Call this once, after the last chunk."""
        for set_index, sums in self._dense_sums.items():
            for model_index, corrections in zip(
                self._dense_terms[set_index].model_indices, sums.T, strict=True
            ):
                output_row = self._output_rows[model_index]
                self._scores[output_row, : len(corrections)] += self._signs[model_index] * corrections

    def _select_sparse_terms(
        self, variant_ids: np.ndarray, allele_coefficients: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Compute the corrections of the sparse terms at `variant_ids`.

        `allele_coefficients` is (variants, 1 + PCs). Return, per term, its index into `variant_ids`, its row
        of the scores, and its signed correction coefficients.
        """
        variant_rows, term_indices = find_term_hits(self._sparse_terms.variant_ids, variant_ids)
        model_indices = self._sparse_terms.model_indices[term_indices]
        corrections = compute_correction_coefficients(
            self._sparse_terms.genotype_values[term_indices], allele_coefficients[variant_rows]
        )
        return variant_rows, self._output_rows[model_indices], corrections * self._signs[model_indices, None]
