"""Conversion of a model's weights to per-genotype score terms, and a cohort's coverage of the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from prs_spark.kernels.match_candidates import OTHER_COLUMN
from prs_spark.spill import MemmapAllocator, release_pages
from prs_spark.variants.keys import VariantKeys
from prs_spark.variants.matching import (
    ExclusionReason,
    MatchResult,
    VariantIndex,
    exclude_duplicate_matches,
    match_variants,
)

TERM_TYPES = ("additive", "dominant", "recessive", "dosage")
ADDITIVE = 0
DOSAGE_WEIGHTS = 3
UNSUPPORTED = len(TERM_TYPES)
# For each term type, the multiplier of the weight at 0, 1 and 2 copies of the effect allele.
CODING_BY_TERM_TYPE = np.array([[0.0, 1, 2], [0, 1, 1], [0, 0, 1], [0, 1, 2], [0, 1, 2]])

_VALUES_PER_CHUNK = 1 << 21
# A frequency column refers to the other allele if at least this fraction of it is opposite to the cohort's.
_MIN_OPPOSITE_FRACTION = 0.8
# A column may be minor allele frequencies, possibly from another study, if less than `_MAX_MAJOR_FRACTION` of
# it exceeds `_MAX_MINOR_FREQUENCY`.
_MAX_MINOR_FREQUENCY = 0.55
_MAX_MAJOR_FRACTION = 0.02
_MIN_VARIANCE = 1e-9  # keeps variance fractions defined for a model of only monomorphic variants


@dataclass(frozen=True)
class WeightMatrix:
    """The weights of models that share one variant list, such as the columns of one scoring file."""

    model_names: list[str]
    build: str | None
    keys: VariantKeys
    frequency: np.ndarray  # (rows,), of the effect allele, in full precision
    term_types: np.ndarray  # (rows,), an index into TERM_TYPES, or UNSUPPORTED
    weights: np.ndarray  # (rows, models); 1 in a row with dosage weights
    dosage_weights: np.ndarray  # (rows of type DOSAGE_WEIGHTS, 3), the weights of 0, 1 and 2 copies

    def get_genotype_coding(self, row_indices: np.ndarray | slice) -> np.ndarray:
        """Return the multiplier of each row's weight at 0, 1 and 2 effect allele copies, as (rows, 3)."""
        coding = CODING_BY_TERM_TYPE[self.term_types[row_indices]]
        has_dosage_weights = self.term_types[row_indices] == DOSAGE_WEIGHTS
        if has_dosage_weights.any():
            coding[has_dosage_weights] = self.dosage_weights[
                self._dosage_indices[row_indices][has_dosage_weights]
            ]
        return coding

    @cached_property
    def _dosage_indices(self) -> np.ndarray:
        """Each row's index into `dosage_weights`, which is valid only for rows of that term type."""
        return np.cumsum(self.term_types == DOSAGE_WEIGHTS, dtype=np.int32) - 1

    def iter_row_slices(self) -> Iterator[slice]:
        """Yield row slices of a bounded number of weights, and release memory-mapped pages after each."""
        rows_per_chunk = max(1, _VALUES_PER_CHUNK // max(len(self.model_names), 4))
        for start in range(0, len(self.keys), rows_per_chunk):
            yield slice(start, start + rows_per_chunk)
            release_pages(self.weights)

    @cached_property
    def row_signatures(self) -> np.ndarray:
        """A float hash of each row's weights and coding: equal for equal rows, and 0 for zero weights."""
        projection = np.random.default_rng(0).uniform(1, 2, len(self.model_names))
        signatures = np.empty(len(self.keys))
        for row_slice in self.iter_row_slices():
            coding_signatures = self.get_genotype_coding(row_slice) @ [0.37, 0.61, 1]
            signatures[row_slice] = self.weights[row_slice] @ projection * coding_signatures
        return signatures


@dataclass(frozen=True)
class ScoreTerms:
    """Score terms of several models, sorted by variant.

    Term t adds `coding[t, g] * weights[t, k]` to model k, where g is the stored allele count, or 3 if the
    call is missing.
    """

    variant_ids: np.ndarray  # (terms,), sorted
    coding: np.ndarray  # (terms, 4); the value of a missing call is NaN if no allele frequency is known
    weights: np.ndarray  # (terms, models)
    model_indices: np.ndarray  # (models,)
    variance: np.ndarray | None = None  # (terms,), of the coding; set if per-sample coverage is computed

    def __getitem__(self, term_indices: np.ndarray | slice) -> "ScoreTerms":
        variance = None if self.variance is None else self.variance[term_indices]
        return ScoreTerms(
            self.variant_ids[term_indices],
            self.coding[term_indices],
            self.weights[term_indices],
            self.model_indices,
            variance,
        )

    def select_models(self, model_mask: np.ndarray) -> "ScoreTerms":
        """Return the same terms with only the weight columns that `model_mask` selects."""
        if model_mask.all():
            return self
        return replace(
            self, weights=self.weights[:, model_mask], model_indices=self.model_indices[model_mask]
        )

    @staticmethod
    def concat(parts: Sequence["ScoreTerms"]) -> "ScoreTerms":
        """Merge `parts`, which must have the same models, into one set of terms sorted by variant."""
        variant_ids = np.concatenate([terms.variant_ids for terms in parts])
        variances = [
            np.zeros(len(terms.variant_ids), np.float32) if terms.variance is None else terms.variance
            for terms in parts
        ]
        merged = ScoreTerms(
            variant_ids,
            np.concatenate([terms.coding for terms in parts]),
            np.concatenate([terms.weights for terms in parts]),
            parts[0].model_indices,
            None if all(terms.variance is None for terms in parts) else np.concatenate(variances),
        )
        is_sorted = (np.diff(variant_ids) >= 0).all()
        return merged if is_sorted else merged[np.argsort(variant_ids, kind="stable")]

    @property
    def nbytes(self) -> int:
        """The approximate size in bytes. `variance` is counted as the size of `variant_ids`."""
        return 2 * self.variant_ids.nbytes + self.coding.nbytes + self.weights.nbytes

    @property
    def is_additive(self) -> np.ndarray:
        """A mask of the terms whose coding is linear in the allele count."""
        curvature = self.coding[:, 0] + self.coding[:, 2] - 2 * self.coding[:, 1]
        return abs(curvature) <= 1e-12 * abs(self.coding[:, 2] - self.coding[:, 0])


def match_weight_matrix(weight_matrix: WeightMatrix, variant_index: VariantIndex) -> MatchResult:
    """Match the rows of `weight_matrix` to `variant_index`, and exclude duplicates and unsupported terms.

    A non-additive term on the REF allele of a multiallelic site is unsupported.
    """
    match_result = match_variants(
        weight_matrix.keys,
        variant_index,
        weight_matrix.build,
        skip_mask=weight_matrix.term_types == UNSUPPORTED,
    )
    # Weights on the two alleles of a variant are separate terms, unless one row only restates the other with
    # its alleles swapped. That is assumed for additive rows that name both alleles of a biallelic variant.
    is_allele_specific = (
        (weight_matrix.keys.allele_codes[:, OTHER_COLUMN] == 0)
        | variant_index.is_multiallelic[match_result.target_indices]
        | (weight_matrix.term_types != ADDITIVE)
    )
    exclude_duplicate_matches(
        match_result,
        weight_matrix.keys,
        weight_matrix.row_signatures,
        weight_matrix.term_types << 1 | (is_allele_specific & match_result.is_swapped),
    )
    match_result.exclude_rows(
        variant_index.is_multiallelic_ref(match_result) & (weight_matrix.term_types != ADDITIVE),
        ExclusionReason.UNSUPPORTED_TERM,
    )
    return match_result


def _compute_hwe_proportions(frequency: np.ndarray) -> np.ndarray:
    """Return the Hardy-Weinberg probabilities of 0, 1 and 2 copies of an allele, as (variants, 3)."""
    return np.stack([(1 - frequency) ** 2, 2 * frequency * (1 - frequency), frequency**2], axis=1)


def find_other_alt_alleles(
    variant_index: VariantIndex, variant_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the other ALT alleles at the multiallelic sites of `variant_ids`.

    Return two arrays with one element per pair: an index into `variant_ids`, and the other allele's variant
    ID.
    """
    query_indices = np.flatnonzero(variant_index.is_multiallelic[variant_ids])
    variants_by_site, sorted_site_ids = variant_index.sorted_by_site
    query_site_ids = variant_index.site_ids[variant_ids[query_indices]]
    starts = np.searchsorted(sorted_site_ids, query_site_ids, "left")
    stops = np.searchsorted(sorted_site_ids, query_site_ids, "right")
    query_indices = np.repeat(query_indices, stops - starts)
    allele_ids = variants_by_site[concat_ranges(starts, stops)]
    is_other_allele = allele_ids != variant_ids[query_indices]
    return query_indices[is_other_allele], allele_ids[is_other_allele]


def concat_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the concatenation of `arange(start, stop)` for each pair of `starts` and `stops`."""
    lengths = stops - starts
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def align_frequency(
    match_result: MatchResult, variant_index: VariantIndex, variant_frequency: np.ndarray
) -> np.ndarray:
    """Return each weight row's effect allele frequency, or NaN if the row is unmatched.

    `variant_frequency` has the frequency of the counted allele of each variant in `variant_index`. At a
    multiallelic site, the frequency of REF is 1 minus those of all ALT alleles.
    """
    frequency = variant_frequency[match_result.target_indices]
    frequency[~match_result.is_used] = np.nan
    np.subtract(1, frequency, out=frequency, where=match_result.is_swapped)
    ref_rows = np.flatnonzero(match_result.is_used & variant_index.is_multiallelic_ref(match_result))
    ref_indices, sibling_ids = find_other_alt_alleles(variant_index, match_result.target_indices[ref_rows])
    sibling_frequency = np.where(
        variant_index.is_ref_counted[sibling_ids],
        1 - variant_frequency[sibling_ids],
        variant_frequency[sibling_ids],
    )
    # Alleles that a later batch added are ignored, so that an append changes no existing score.
    is_from_later_batch = variant_index.exclusion_reasons[sibling_ids] == ExclusionReason.NOT_IN_FIRST_BATCH
    sibling_frequency[is_from_later_batch] = 0
    np.subtract.at(frequency, ref_rows[ref_indices], np.nan_to_num(sibling_frequency))
    return frequency.clip(0, 1, out=frequency)


def flag_model_frequencies(weight_matrix: WeightMatrix, match_result: MatchResult) -> np.ndarray:
    """Return a mask of the rows whose reported frequency can be used as the effect allele frequency.

    It is all false if the column appears to be the minor allele's or the other allele's frequency. A cohort
    of a distant ancestry also has many opposite frequencies, so inconsistency alone does not discard the
    column.
    """
    is_known = ~np.isnan(weight_matrix.frequency)
    if match_result.has_consistent_frequencies:
        return is_known
    is_minor_allele = np.mean(weight_matrix.frequency[is_known] > _MAX_MINOR_FREQUENCY) < _MAX_MAJOR_FRACTION
    is_wrong_allele = match_result.record_decision(
        is_minor_allele or match_result.opposite_frequency_fraction >= _MIN_OPPOSITE_FRACTION
    )
    return is_known & (not is_wrong_allele)


def resolve_effect_frequency(
    weight_matrix: WeightMatrix,
    match_result: MatchResult,
    variant_index: VariantIndex,
    cohort_frequency: np.ndarray,
) -> np.ndarray:
    """Return each row's effect allele frequency: the model's if it is usable, else the cohort's, else NaN."""
    frequency = align_frequency(match_result, variant_index, cohort_frequency)
    np.copyto(frequency, weight_matrix.frequency, where=flag_model_frequencies(weight_matrix, match_result))
    return frequency


def build_genotype_coding(
    weight_matrix: WeightMatrix,
    match_result: MatchResult,
    variant_index: VariantIndex,
    frequency: np.ndarray,
    allocator: MemmapAllocator,
) -> tuple[np.ndarray, ...]:
    """Build the score terms of the matched rows that have a nonzero weight, sorted by variant.

    A missing call is imputed with the term's expected value at `frequency`, each row's effect allele
    frequency. At a multiallelic site, the REF count is 2 minus the counts of all ALT alleles. A weight on REF
    therefore gets an extra sibling term for each other ALT allele, which subtracts that allele's count.

    Returns:
        Per term: its variant ID, its coding as in `ScoreTerms`, its row in `weight_matrix`, and whether it is
        a sibling term.
    """
    weight_rows = np.flatnonzero(match_result.is_used & (weight_matrix.row_signatures != 0)).astype(np.int32)
    ref_rows = weight_rows[variant_index.is_multiallelic_ref(match_result)[weight_rows]]
    ref_indices, sibling_ids = find_other_alt_alleles(variant_index, match_result.target_indices[ref_rows])
    variant_ids = np.concatenate([match_result.target_indices[weight_rows], sibling_ids], dtype=np.int32)
    term_order = np.argsort(variant_ids, kind="stable")
    is_sibling = term_order >= len(weight_rows)
    weight_rows = np.concatenate([weight_rows, ref_rows[ref_indices]])[term_order]
    coding = allocator.zeros((len(weight_rows), 4), np.float64)
    terms_per_chunk = _VALUES_PER_CHUNK // 16
    for start in range(0, len(weight_rows), terms_per_chunk):
        term_slice = slice(start, start + terms_per_chunk)
        chunk_rows = weight_rows[term_slice]
        effect_coding = weight_matrix.get_genotype_coding(chunk_rows)
        expected_values = (_compute_hwe_proportions(frequency[chunk_rows]) * effect_coding).sum(axis=1)
        coding[term_slice, :3] = np.where(
            match_result.is_swapped[chunk_rows, None], effect_coding[:, ::-1], effect_coding
        )
        coding[term_slice, 3] = np.where(
            weight_matrix.term_types[chunk_rows] == ADDITIVE, 2 * frequency[chunk_rows], expected_values
        )
        sibling_mask = is_sibling[term_slice]
        is_ref_counted = variant_index.is_ref_counted[variant_ids[term_order[term_slice][sibling_mask]]]
        coding[term_slice][sibling_mask] = np.where(is_ref_counted[:, None], [-2, -1, 0, 0], [0, -1, -2, 0])
        release_pages(coding)
    return allocator.copy_array(variant_ids[term_order]), coding, weight_rows, is_sibling


def compute_mean_variance(variance_sum_and_count: np.ndarray) -> float:
    """Return the mean genotype variance, from the sum and the count of the known variances.

    Without a positive sum, return 0.375, the variance at an allele frequency of 0.25.
    """
    variance_sum, known_count = variance_sum_and_count[0], variance_sum_and_count[1]
    return float(variance_sum / known_count) if variance_sum > 0 else 0.375


@dataclass(frozen=True)
class CoverageCalculator:
    """Computes how many of each model's variants, and how much of its expected variance, some rows cover.

    A row's expected variance is its squared weight times its genotype variance, which ignores LD.
    """

    weight_matrix: WeightMatrix
    genotype_variance: np.ndarray  # (rows,), of the genotype coding under Hardy-Weinberg equilibrium
    unique_row_mask: np.ndarray  # (rows,), false for a duplicate of another row
    imputed_variance_mask: np.ndarray  # (rows,), true where the variance is the mean of the known ones
    variance_sum_and_count: np.ndarray  # the argument of `compute_mean_variance`

    @staticmethod
    def from_match(
        weight_matrix: WeightMatrix, match_result: MatchResult, frequency: np.ndarray
    ) -> "CoverageCalculator":
        """Compute each row's genotype variance from its effect allele `frequency`.

        A row whose frequency is NaN is assumed to have the mean variance of the other rows.
        """
        variance = 2 * frequency * (1 - frequency)
        is_unknown = np.isnan(frequency)
        variance_sum_and_count = np.array([variance.sum(where=~is_unknown), np.count_nonzero(~is_unknown)])
        mean_variance = compute_mean_variance(variance_sum_and_count)
        variance[is_unknown] = mean_variance
        non_additive_rows = np.flatnonzero(
            (weight_matrix.term_types != ADDITIVE) & (weight_matrix.term_types != UNSUPPORTED)
        )
        # The minor allele frequency p at which 2p(1 - p) equals the mean variance.
        default_frequency = (1 - np.sqrt(max(1 - 2 * mean_variance, 0))) / 2
        probabilities = _compute_hwe_proportions(
            np.where(is_unknown[non_additive_rows], default_frequency, frequency[non_additive_rows])
        )
        coding = weight_matrix.get_genotype_coding(non_additive_rows)
        variance[non_additive_rows] = (probabilities * coding**2).sum(axis=1) - (probabilities * coding).sum(
            axis=1
        ) ** 2
        variance.clip(min=_MIN_VARIANCE, out=variance)
        is_unknown[non_additive_rows] = False
        return CoverageCalculator(
            weight_matrix,
            variance,
            match_result.exclusion_reasons != ExclusionReason.DUPLICATE,
            is_unknown,
            variance_sum_and_count,
        )

    def sum_counts_and_variance(self, row_masks: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of nonzero weights and the expected variance in each of `row_masks`.

        Both arrays are (masks, models). Duplicate rows are not counted.
        """
        variant_counts, variance_sums = np.zeros((2, len(row_masks), len(self.weight_matrix.model_names)))
        for row_slice in self.weight_matrix.iter_row_slices():
            weights = self.weight_matrix.weights[row_slice]
            indicators = np.array(
                [mask[row_slice] & self.unique_row_mask[row_slice] for mask in row_masks], np.float32
            )
            squared_weights = np.fmax(np.square(weights), 0)  # converts NaN to 0
            variant_counts += indicators @ (weights != 0).astype(np.float32)
            variance_sums += (indicators * self.genotype_variance[row_slice]).astype(
                weights.dtype
            ) @ squared_weights
        return variant_counts, variance_sums

    def sum_weights(self, row_mask: np.ndarray) -> np.ndarray:
        """Return the sums of the weights in `row_mask`, and of their squares, as (2, models)."""
        sums = np.zeros((2, len(self.weight_matrix.model_names)))
        if not row_mask.any():
            return sums
        for row_slice in self.weight_matrix.iter_row_slices():
            weights = self.weight_matrix.weights[row_slice][row_mask[row_slice]]
            sums += weights.sum(axis=0), np.square(weights).sum(axis=0)
        return sums

    def find_largest_terms(
        self, model_indices: np.ndarray, row_mask: np.ndarray, term_count: int = 3
    ) -> dict[int, list[tuple[float, int]]]:
        """Find the rows in `row_mask` with the largest expected variance, for each of `model_indices`.

        Return, by model index, up to `term_count` pairs of a variance and a row index, largest first.
        """
        columns = np.arange(len(model_indices))
        top_variance = np.full((term_count, len(model_indices)), -1.0)  # -1 marks a weight of 0, or no row
        top_rows = np.zeros((term_count, len(model_indices)), int)
        for row_slice in self.weight_matrix.iter_row_slices():
            row_indices = row_slice.start + np.flatnonzero(
                row_mask[row_slice] & self.unique_row_mask[row_slice]
            )
            weights = self.weight_matrix.weights[np.ix_(row_indices, model_indices)]
            candidate_variance = np.where(
                weights == 0, -1, np.nan_to_num(weights**2 * self.genotype_variance[row_indices, None])
            )
            candidate_variance = np.vstack([top_variance, candidate_variance])
            candidate_rows = np.vstack([top_rows, np.broadcast_to(row_indices[:, None], weights.shape)])
            for rank in range(term_count):
                best_candidates = candidate_variance.argmax(axis=0)
                top_variance[rank] = candidate_variance[best_candidates, columns]
                top_rows[rank] = candidate_rows[best_candidates, columns]
                candidate_variance[best_candidates, columns] = -1
        return {
            model_index: [
                (variance, row) for variance, row in zip(variances, rows, strict=True) if variance >= 0
            ]
            for model_index, variances, rows in zip(
                model_indices.tolist(), top_variance.T.tolist(), top_rows.T.tolist(), strict=True
            )
        }
