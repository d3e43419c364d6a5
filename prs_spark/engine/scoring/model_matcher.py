"""Matching weight matrices to a cohort to obtain terms and diagnostics, on the driver or in tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from prs_spark.datasets.variants import Y_LINKED, VariantArrays
from prs_spark.datasets.weight_matrices import ModelFingerprints, WeightMatrixInfo
from prs_spark.engine.scoring.match_diagnostics import MatchCounts, MatchDiagnostics, RowMasks
from prs_spark.engine.scoring.target import ScoringTarget
from prs_spark.errors import require
from prs_spark.kernels.match_candidates import EFFECT_COLUMN
from prs_spark.scoring.terms import (
    CoverageCalculator,
    ScoreTerms,
    WeightMatrix,
    align_frequency,
    build_genotype_coding,
    find_other_alt_alleles,
    flag_model_frequencies,
    match_weight_matrix,
    resolve_effect_frequency,
)
from prs_spark.spill import MemmapAllocator
from prs_spark.variants.matching import ExclusionReason, MatchResult, VariantIndex


def build_scoring_index(variants: VariantArrays, samples: pl.DataFrame, all_variants: bool) -> VariantIndex:
    """Return the variant index of a reference or tuning cohort, with exclusions for scoring `samples`.

    Variants that later batches added are excluded unless `all_variants` is set, and chromosome Y is excluded
    if any sample's sex is unknown.
    """
    exclusion_reasons = variants.index.exclusion_reasons.copy()
    if all_variants:
        # A later batch may have calls at these variants.
        has_later_batch = variants.first_batch < variants.first_batch.max()
        exclusion_reasons[(exclusion_reasons == ExclusionReason.NO_CALLS) & has_later_batch] = 0
    else:
        exclusion_reasons[variants.first_batch > 0] = ExclusionReason.NOT_IN_FIRST_BATCH
    if samples["sex"].has_nulls():
        exclusion_reasons[variants.inheritance_mode == Y_LINKED] = ExclusionReason.SEX_UNKNOWN
    return replace(variants.index, exclusion_reasons=exclusion_reasons)


@dataclass(frozen=True)
class ResolvedRows:
    """A weight matrix's match to each target, with each row's effect allele frequency."""

    matches: list[MatchResult]
    imputation_frequency: np.ndarray  # the model's, else a reference's, else the cohort's
    variance_frequency: np.ndarray  # the model's, else a reference's


def resolve_rows(weight_matrix: WeightMatrix, targets: Sequence[ScoringTarget]) -> ResolvedRows:
    """Match `weight_matrix` to `targets`: the cohort, and with --ancestry its reference.

    A row is dropped if its variant has no call and no frequency to impute it with.
    """
    cohort, *references = targets
    matches = [match_weight_matrix(weight_matrix, target.variant_index) for target in targets]
    cohort_match = matches[0]
    imputation_frequency = resolve_effect_frequency(
        weight_matrix, cohort_match, cohort.variant_index, cohort.variants.frequency
    )
    variance_frequency = weight_matrix.frequency
    if cohort.frequency_flags.has_reference:
        reference_frequency = align_frequency(cohort_match, cohort.variant_index, cohort.reference_frequency)
        for reference, reference_match in zip(references, matches[1:], strict=True):
            aligned_frequency = align_frequency(
                reference_match, reference.variant_index, reference.variants.frequency
            )
            np.copyto(reference_frequency, aligned_frequency, where=np.isnan(reference_frequency))
        has_model_frequency = flag_model_frequencies(weight_matrix, cohort_match)
        variance_frequency = np.where(has_model_frequency, weight_matrix.frequency, reference_frequency)
        np.copyto(imputation_frequency, variance_frequency, where=~np.isnan(variance_frequency))
    is_uncalled = cohort.frequency_flags.uncalled_variants.contains(
        cohort.get_variant_ids(cohort_match.target_indices)
    )
    cohort_match.exclude_rows(is_uncalled & np.isnan(imputation_frequency), ExclusionReason.NO_CALLS)
    for target, match in zip(targets, matches, strict=True):
        _retarget_ref_rows(match, target)
    return ResolvedRows(matches, imputation_frequency, variance_frequency)


def _retarget_ref_rows(match: MatchResult, target: ScoringTarget) -> None:
    """Move each row on a multiallelic site's REF to an ALT allele that has calls wherever the site has.

    REF is imputed where the row's variant is missing, and the other ALT alleles would still be subtracted.
    """
    variant_index = target.variant_index
    ref_rows = np.flatnonzero(match.is_used & variant_index.is_multiallelic_ref(match))
    matched_variants = match.target_indices[ref_rows]
    pair_rows, other_alleles = find_other_alt_alleles(variant_index, matched_variants)
    # Only sequenced batches have calls of a variant without a known ALT allele.
    is_incomplete = variant_index.keys.allele_codes[matched_variants, EFFECT_COLUMN] == 0
    is_candidate = (variant_index.exclusion_reasons[other_alleles] == 0) & (
        variant_index.keys.allele_codes[other_alleles, EFFECT_COLUMN] != 0
    )
    has_gap = np.zeros(len(ref_rows), bool)
    batches = set[int]().union(*target.shard_batches) if len(ref_rows) else ()
    for batch in batches:
        is_unlisted = target.is_absent_from_batch(batch, matched_variants)
        is_other_unlisted = target.is_absent_from_batch(batch, other_alleles)
        has_listed_other = np.bincount(pair_rows[~is_other_unlisted], minlength=len(ref_rows)) > 0
        has_gap |= is_unlisted & has_listed_other
        is_candidate &= ~is_other_unlisted | (is_unlisted & ~has_listed_other)[pair_rows]
    is_candidate &= (is_incomplete | has_gap)[pair_rows]
    retargeted, first_pairs = np.unique(pair_rows[is_candidate], return_index=True)
    has_gap[retargeted] = False
    require(
        not has_gap.any(),
        f"The batches of {target.label} store different ALT alleles of {has_gap.sum():,} sites, such as that "
        f"at position {target.variants.get_positions(matched_variants[has_gap])[:1].sum()}, so a weight on "
        "REF cannot be counted. Import the batches again with this release.",
    )
    match.target_indices[ref_rows[retargeted]] = other_alleles[is_candidate][first_pairs]
    match.is_swapped[ref_rows[retargeted]] = ~variant_index.is_ref_counted[
        match.target_indices[ref_rows[retargeted]]
    ]


def build_terms(
    weight_matrix: WeightMatrix,
    match_result: MatchResult,
    variant_index: VariantIndex,
    frequency: np.ndarray,
    model_indices: np.ndarray,
    allocator: MemmapAllocator,
    variance: np.ndarray | None = None,
) -> ScoreTerms:
    """Build the terms that the matched rows of `weight_matrix` add to the scores.

    Args:
        frequency: Each row's effect allele frequency, with which missing calls are imputed.
        model_indices: The output index of each model of `weight_matrix`, or -1 to exclude the model.
        variance: Each row's genotype variance. If given, summing the terms also gives each sample's coverage.
    """
    variant_ids, coding, row_indices, is_other_alt = build_genotype_coding(
        weight_matrix, match_result, variant_index, frequency, allocator
    )
    model_columns = np.flatnonzero(model_indices >= 0)
    weights = weight_matrix.weights
    if (
        len(model_columns) < len(model_indices)
        or len(row_indices) != len(weights)
        or (np.diff(row_indices) != 1).any()
        or len(model_indices) == 1
    ):
        weights = allocator.take_submatrix(weights, row_indices, model_columns)
    if variance is not None:
        variance = allocator.copy_array(np.where(is_other_alt, 0, variance[row_indices]).astype(np.float32))
    return ScoreTerms(variant_ids, coding, weights, model_indices[model_columns], variance)


def _restrict_match(match_result: MatchResult, row_mask: np.ndarray) -> MatchResult:
    """Return a copy of `match_result` in which exactly the rows in `row_mask` are used."""
    return replace(
        match_result,
        exclusion_reasons=np.where(row_mask, ExclusionReason.USED, ExclusionReason.NOT_FOUND).astype(
            np.uint8
        ),
    )


@dataclass(frozen=True)
class MatrixMatchResult:
    """The match of one weight matrix. Lists are by target: the cohort, and with --ancestry its reference."""

    diagnostics: MatchDiagnostics
    matches: list[MatchResult]
    terms_by_target: list[list[ScoreTerms]]
    frequency: np.ndarray  # by row, of the effect allele in the cohort


@dataclass(frozen=True)
class ModelMatcher:
    """Matches one weight matrix to the targets, and builds its terms and diagnostics.

    Each model keeps its index in `model_indices`, whether or not it can be scored.

    A z score uses only the variants that both the cohort and the reference have. So with a reference, all
    terms of model m are summed at index 2m, and those that the reference lacks also at index 2m + 1.
    """

    model_indices: dict[str, int]  # by name
    scored_fingerprints: dict[str, str]  # by name, of the models for which every sample already has a score
    batches: list[int]
    min_overlap: float

    def __call__(
        self,
        matrix_info: WeightMatrixInfo,
        weight_matrix: WeightMatrix,
        fingerprints: ModelFingerprints,
        targets: Sequence[ScoringTarget],
        allocator: MemmapAllocator,
    ) -> MatrixMatchResult:
        """Match `weight_matrix` to `targets`, and build terms for its models that need scoring."""
        cohort, *references = targets
        resolved = resolve_rows(weight_matrix, targets)
        matches = resolved.matches
        cohort_match = matches[0]
        frequency = resolved.imputation_frequency
        coverage = CoverageCalculator.from_match(weight_matrix, cohort_match, resolved.variance_frequency)
        is_used = cohort_match.is_used
        is_shared = is_used & matches[-1].is_used
        is_listed = is_used | (cohort_match.exclusion_reasons == ExclusionReason.NO_CALLS)
        listed_masks_by_batch = [
            is_listed & ~cohort.is_absent_from_batch(batch, cohort_match.target_indices)
            for batch in self.batches
        ]
        row_masks = RowMasks(
            shared_with_reference=is_shared,
            on_chrom_y=is_used & (cohort.variants.inheritance_mode[cohort_match.target_indices] == Y_LINKED),
            strand_conflicts=is_used
            & cohort.frequency_flags.strand_conflicts.contains(
                cohort.get_variant_ids(cohort_match.target_indices)
            ),
            by_batch=listed_masks_by_batch,
        )
        match_counts = MatchCounts.from_match(coverage, cohort_match, row_masks)
        is_low_overlap = match_counts.flag_low_overlap_batches(self.min_overlap)
        missing_terms_by_model = {}
        low_overlap_columns = np.flatnonzero(is_low_overlap.any(axis=0))
        first_low_overlap_batches = is_low_overlap.argmax(axis=0)[low_overlap_columns]
        for batch_index in np.unique(first_low_overlap_batches).tolist():
            model_columns = low_overlap_columns[first_low_overlap_batches == batch_index]
            terms_by_column = coverage.find_largest_terms(model_columns, ~listed_masks_by_batch[batch_index])
            for model_column, largest_terms in terms_by_column.items():
                missing_terms_by_model[model_column] = [
                    (variance, matrix_info.row_range.row_indices[row]) for variance, row in largest_terms
                ]
        del listed_masks_by_batch, row_masks

        # An index of -1 marks a model that needs no scores, or no z scores.
        scored_indices = np.array([self.model_indices[name] for name in weight_matrix.model_names])
        adjusted_indices = scored_indices.copy()
        if matrix_info.is_full_matrix:  # one chunk cannot determine which models need scoring
            is_up_to_date = [
                fingerprints[column].startswith(self.scored_fingerprints.get(name, "-"))
                for column, name in enumerate(weight_matrix.model_names)
            ]
            scored_indices[is_low_overlap.all(axis=0) | np.array(is_up_to_date)] = -1
            adjusted_indices = np.where(
                match_counts.flag_low_reference_overlap(self.min_overlap), -1, scored_indices
            )
        terms_by_target = [list[ScoreTerms]() for _ in targets]
        if (scored_indices >= 0).any():
            summation_indices = len(targets) * scored_indices
            terms_by_target[0].append(
                build_terms(
                    weight_matrix,
                    cohort_match,
                    cohort.variant_index,
                    frequency,
                    summation_indices,
                    allocator,
                    coverage.genotype_variance,
                )
            )
        if references and (adjusted_indices >= 0).any():
            reference = references[0]
            reference_frequency = resolve_effect_frequency(
                weight_matrix, matches[1], reference.variant_index, reference.variants.frequency
            )
            terms_by_target[1].append(
                build_terms(
                    weight_matrix,
                    _restrict_match(matches[1], is_shared),
                    reference.variant_index,
                    reference_frequency,
                    adjusted_indices,
                    allocator,
                )
            )
            is_cohort_only = cohort_match.is_used & ~is_shared
            if is_cohort_only.any():
                terms_by_target[0].append(
                    build_terms(
                        weight_matrix,
                        _restrict_match(cohort_match, is_cohort_only),
                        cohort.variant_index,
                        frequency,
                        2 * adjusted_indices + 1,
                        allocator,
                    )
                )
        return MatrixMatchResult(
            MatchDiagnostics(
                match_counts, fingerprints, cohort_match.has_build_mismatch, missing_terms_by_model
            ),
            matches,
            terms_by_target,
            frequency,
        )
