"""Allele matching: one implementation for summary statistics, weights, panels and cohorts."""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

import numpy as np
import polars as pl

from prs_spark.kernels.match_candidates import (
    EFFECT_COLUMN,
    FLIPPED,
    MAX_BASE_CODE,
    OTHER_COLUMN,
    RAW_EFFECT_COLUMN,
    RAW_OTHER_COLUMN,
    RESOLVED_BY_ALLELE_ORDER,
    RESOLVED_BY_FREQUENCY,
    SWAPPED,
    TIED,
    UNCONFIRMED_REF_ONLY,
    select_best_candidates,
)
from prs_spark.variants.keys import (
    NUMERIC_ID_FLAG,
    POSITIONAL_ID_FLAG,
    VariantKeys,
    find_first_occurrences,
    is_duplicated,
)

# With a larger fraction of strand flips, the strand of a file's palindromic (A/T and C/G) SNPs is uncertain.
_MAX_FLIP_FRACTION = 0.001
_MAX_INFORMATIVE_MAF = 0.4
_FREQUENCY_TOLERANCE = 0.15
# A frequency is mirrored if it is close to 1 minus the target's.
_MIN_MIRRORED_COUNT = 2
_MIRRORED_FRACTION = 0.05  # of the palindromic SNPs whose frequencies reveal their strand
# The fraction of frequencies that differ by over `_FREQUENCY_TOLERANCE`. Within one ancestry, hardly any do.
_MIN_DRIFTED_FRACTION = 0.03
_MIN_VARIANTS_FOR_INFERENCE = 10  # needed to infer a property of an entire file
_MAX_SWAPPED_FRACTION = 0.05  # with more, a file's effect allele is not always ALT
# The SNPs needed to conclude that the effect allele is always ALT, despite a swapped indel.
_MIN_SNPS_FOR_ALLELE_ORDER = 100
# The fraction of rows that match on both alleles. On another build, about one in a thousand do.
_MIN_FULL_MATCH_FRACTION = 0.05
_ROWS_PER_CHUNK = 1 << 20


class ExclusionReason(IntEnum):
    """Why a row is not used."""

    USED = 0
    NOT_FOUND = 1
    ALLELES_DIFFER = 2
    SEVERAL_CANDIDATES = 3
    STRAND_UNKNOWN = 4
    FREQUENCY_CONTRADICTS_ALLELES = 5
    DUPLICATE = 6
    CONFLICTING_DUPLICATE = 7
    OTHER_BUILD = 8
    NO_CALLS = 9
    NOT_IN_FIRST_BATCH = 10
    SEX_UNKNOWN = 11
    UNSUPPORTED_TERM = 12
    LOW_N = 13
    LOW_INFO = 14
    FREQUENCY_FAR_FROM_PANEL = 15
    SD_DIFFERS_FROM_PANEL = 16
    CONTRADICTS_LD_NEIGHBOURS = 17
    FAILED_FILTER = 18
    FAILED_QC = 19

    @property
    def label(self) -> str:
        acronyms = {"n": "N", "info": "INFO", "sd": "SD", "ld": "LD", "qc": "QC"}
        return " ".join(acronyms.get(word, word) for word in self.name.lower().split("_"))


def count_exclusion_reasons(reason_codes: np.ndarray) -> dict[str, int]:
    """Return the number of excluded rows by the label of their `ExclusionReason`."""
    return {
        ExclusionReason(code).label: int(count)
        for code, count in enumerate(np.bincount(reason_codes))
        if code and count
    }


def format_exclusion_reasons(reason_codes: np.ndarray) -> pl.Series:
    """Return the label of each of `reason_codes`, or null where the row is used."""
    labels = [None, *(reason.label for reason in ExclusionReason if reason)]
    return pl.Series(labels, dtype=pl.String).gather(reason_codes)


@dataclass
class MatchResult:
    """The match of each row of a query to a variant of the target.

    `target_indices`, `is_swapped` and `is_flipped` are meaningful only where `is_used`.
    """

    target_indices: np.ndarray
    is_swapped: np.ndarray  # the row's effect allele is the target's other allele
    is_flipped: np.ndarray  # the row is on the opposite strand
    is_matched_by_id: np.ndarray
    exclusion_reasons: np.ndarray
    has_build_mismatch: bool = False
    # The fraction of informative frequencies that lie on the other side of 0.5 from the target's.
    opposite_frequency_fraction: float = 0.0
    # Each decision that depended on the entire query. Chunks that agree in all match as their union would.
    file_decisions: list[bool] = field(default_factory=list)

    def record_decision(self, decision: object) -> bool:
        """Append the truth value of `decision` to `file_decisions`, and return it."""
        self.file_decisions.append(bool(decision))
        return bool(decision)

    @property
    def is_used(self) -> np.ndarray:
        return self.exclusion_reasons == ExclusionReason.USED

    @property
    def has_consistent_frequencies(self) -> bool:
        """False if the query's frequencies seem to be of another allele, such as the minor one."""
        return self.opposite_frequency_fraction <= 0.2

    def exclude_rows(self, row_mask: np.ndarray, reason: ExclusionReason) -> None:
        """Exclude the rows in `row_mask` for `reason`, unless they are already excluded."""
        self.exclusion_reasons[row_mask & self.is_used] = reason


@dataclass
class VariantIndex:
    """The target variants to match against, with cached sort orders for lookups."""

    keys: VariantKeys
    site_ids: np.ndarray  # equal for the ALT alleles of one record
    build: str | None = None
    # An `ExclusionReason` per variant. By default, all variants are used.
    exclusion_reasons: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))

    def __post_init__(self) -> None:
        if not len(self.exclusion_reasons):
            self.exclusion_reasons = np.zeros(len(self.keys), np.uint8)

    @cached_property
    def sorted_by_locus(self) -> tuple[np.ndarray, np.ndarray]:
        return _sort_with_indices(self.keys.locus)

    @cached_property
    def sorted_by_id(self) -> tuple[np.ndarray, np.ndarray]:
        return _sort_with_indices(self.keys.id_hash)

    @cached_property
    def sorted_by_site(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the multiallelic variants in order of site, and their site IDs."""
        multiallelic_indices = np.flatnonzero(self.is_multiallelic)
        order, sorted_site_ids = _sort_with_indices(self.site_ids[multiallelic_indices])
        return multiallelic_indices[order], sorted_site_ids

    @cached_property
    def has_ids(self) -> bool:
        return bool(self.keys.id_hash.any())

    @cached_property
    def has_stable_ids(self) -> bool:
        """Whether any ID is neither numeric nor positional, and so is valid across builds."""
        id_hash = self.keys.id_hash
        return bool(((id_hash != 0) & (id_hash & (NUMERIC_ID_FLAG | POSITIONAL_ID_FLAG) == 0)).any())

    @cached_property
    def is_palindromic(self) -> np.ndarray:
        return self.keys.is_palindromic

    @cached_property
    def is_multiallelic(self) -> np.ndarray:
        return (np.bincount(self.site_ids) > 1)[self.site_ids]

    @cached_property
    def is_ref_counted(self) -> np.ndarray:
        """Flag the variants of multiallelic sites whose effect allele is the site's REF.

        A first batch from a bed may count REF. That shows once a later batch adds a third allele, whose other
        allele is REF, on either strand. Such a variant's dosage is 2 minus the copies of its other allele.
        """
        rows = np.flatnonzero(self.is_multiallelic)
        _, site_indices = np.unique(self.site_ids[rows], return_inverse=True)
        last_rows = np.zeros(len(rows), np.int64)
        np.maximum.at(last_rows, site_indices, rows)
        ref_codes = self.keys.allele_codes[last_rows[site_indices], RAW_OTHER_COLUMN]
        effect_codes = self.keys.allele_codes[rows, RAW_EFFECT_COLUMN]
        other_codes = self.keys.allele_codes[rows, RAW_OTHER_COLUMN]
        flipped_ref_codes = np.where((ref_codes > 0) & (ref_codes <= MAX_BASE_CODE), 5 - ref_codes, ref_codes)
        counts_ref = np.zeros(len(self.keys), bool)
        counts_ref[rows] = (other_codes != ref_codes) & (
            (effect_codes == ref_codes)
            | ((effect_codes == flipped_ref_codes) & (other_codes != flipped_ref_codes))
        )
        return counts_ref

    def is_multiallelic_ref(self, match_result: MatchResult) -> np.ndarray:
        """Flag the rows whose effect allele is the REF of a multiallelic site."""
        return self.is_multiallelic[match_result.target_indices] & (
            match_result.is_swapped != self.is_ref_counted[match_result.target_indices]
        )

    def find_candidates(
        self, query: VariantKeys, query_mask: np.ndarray, by_id: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Look up the rows of `query` in `query_mask`, by ID if `by_id` and otherwise by locus.

        Returns:
            Per row: the index of the best variant or -1, its match flags, and whether any variant had the
            key.
        """
        best_indices = np.full(len(query), -1, np.int32)
        match_flags = np.zeros(len(query), np.uint8)
        has_candidate = np.zeros(len(query), bool)
        target_arrays = (self.keys.allele_codes, self.keys.id_hash, self.keys.frequency)
        query_keys = query.id_hash if by_id else query.locus
        search_rows = np.flatnonzero(query_mask & (query_keys != 0) & (self.has_ids or not by_id)).astype(
            np.int32
        )
        for start in range(0, len(search_rows), _ROWS_PER_CHUNK):
            order, sorted_keys = self.sorted_by_id if by_id else self.sorted_by_locus
            chunk_rows = search_rows[start : start + _ROWS_PER_CHUNK]
            # Sorted lookups stay in the CPU cache.
            chunk_rows = chunk_rows[np.argsort(query_keys[chunk_rows])]
            chunk = query[chunk_rows]
            chunk_keys = chunk.id_hash if by_id else chunk.locus
            starts = np.searchsorted(sorted_keys, chunk_keys)
            stops = np.searchsorted(sorted_keys, chunk_keys, "right")
            query_arrays = (chunk.allele_codes, chunk.id_hash, chunk.frequency)
            best_indices[chunk_rows], match_flags[chunk_rows] = select_best_candidates(
                query_arrays, target_arrays, self.site_ids, self.exclusion_reasons, order, starts, stops
            )
            has_candidate[chunk_rows] = stops > starts
        return best_indices, match_flags, has_candidate


def _sort_with_indices(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices that sort `values`, and the sorted values."""
    order = np.argsort(values).astype(np.int32)
    return order, values[order]


def match_variants(
    query: VariantKeys,
    variant_index: VariantIndex,
    build: str | None = None,
    skip_mask: np.ndarray | None = None,
) -> MatchResult:
    """Match each row of `query` to `variant_index` by position and alleles, or else by ID and alleles.

    If `build`, the query's declared build, or the matches themselves show that its positions are on another
    build, only IDs are used. Rows flagged in `skip_mask` are excluded without a lookup.
    """
    search_mask = np.ones(len(query), bool) if skip_mask is None else ~skip_mask
    target_indices, match_flags, has_locus_hit = variant_index.find_candidates(
        query, search_mask, by_id=False
    )
    has_position = query.locus != 0
    is_same_build = build is not None and build == variant_index.build
    are_ref_matches_supported, has_wrong_ref_bases = _validate_ref_only_matches(
        target_indices, match_flags, variant_index, is_same_build
    )
    # A numeric ID is not comparable across files, so it is used only for a row without a position.
    id_search_mask = search_mask & ~(has_position & (query.id_hash & NUMERIC_ID_FLAG != 0))
    is_unconfirmed = (target_indices < 0) | (variant_index.keys.id_hash[target_indices] != query.id_hash)
    id_target_indices, id_match_flags, has_id_hit = variant_index.find_candidates(
        query, id_search_mask & is_unconfirmed, by_id=True
    )

    # A row has moved if its ID matches a variant at another position, which is evidence of another build.
    is_moved = has_position & (id_target_indices >= 0)
    id_target_loci = variant_index.keys.locus[id_target_indices[is_moved]]
    is_moved[is_moved] = (id_target_loci != 0) & (id_target_loci != query.locus[is_moved])
    confirmed_count = np.count_nonzero(~is_unconfirmed & (query.id_hash != 0))
    unmoved_count = np.count_nonzero((target_indices >= 0) & ~is_moved)
    are_hits_coincidental = (
        has_locus_hit.sum() >= _MIN_VARIANTS_FOR_INFERENCE
        and np.count_nonzero(has_locus_hit & (target_indices < 0)) > has_locus_hit.sum() / 2
    )
    declares_other_build = (
        build is not None and variant_index.build is not None and build != variant_index.build
    )
    is_other_build = bool(
        has_position.any()
        and (
            declares_other_build
            or has_wrong_ref_bases
            or is_moved.sum() > unmoved_count
            or (are_hits_coincidental and not confirmed_count)
        )
    )

    is_matched_by_id = (id_target_indices >= 0) & ((target_indices < 0) | is_other_build)
    if is_other_build:
        # An ID made from the position confirms nothing, since it denotes a different base in each build.
        target_indices[
            is_unconfirmed
            | (query.id_hash == 0)
            | (query.id_hash & (NUMERIC_ID_FLAG | POSITIONAL_ID_FLAG) != 0)
        ] = -1
        has_locus_hit = np.zeros_like(has_locus_hit)
    target_indices = np.where(is_matched_by_id, id_target_indices, target_indices)
    match_flags = np.where(is_matched_by_id, id_match_flags, match_flags)
    is_matched_by_id |= is_other_build & (target_indices >= 0)
    match_result = MatchResult(
        target_indices,
        match_flags & SWAPPED != 0,
        match_flags & FLIPPED != 0,
        is_matched_by_id,
        np.zeros(len(query), np.uint8),
        is_other_build,
    )
    match_result.record_decision(is_other_build)
    match_result.record_decision(are_ref_matches_supported)
    match_result.exclude_rows(~search_mask, ExclusionReason.UNSUPPORTED_TERM)
    match_result.exclude_rows(
        (target_indices < 0) & (has_locus_hit | has_id_hit), ExclusionReason.ALLELES_DIFFER
    )
    if is_other_build:  # an rsID that the index lacks would be missing on any build
        has_stable_id = (query.id_hash != 0) & (query.id_hash & (NUMERIC_ID_FLAG | POSITIONAL_ID_FLAG) == 0)
        match_result.exclude_rows(
            (target_indices < 0) & ~(has_stable_id & variant_index.has_stable_ids),
            ExclusionReason.OTHER_BUILD,
        )
    match_result.exclude_rows(target_indices < 0, ExclusionReason.NOT_FOUND)
    # An exact duplicate ranks below its original, but is used for a row that names the duplicate's ID.
    target_exclusions = variant_index.exclusion_reasons[target_indices]
    match_result.exclusion_reasons = np.where(
        match_result.is_used & (target_exclusions != ExclusionReason.DUPLICATE),
        target_exclusions,
        match_result.exclusion_reasons,
    )
    match_result.exclude_rows(match_flags & TIED != 0, ExclusionReason.SEVERAL_CANDIDATES)
    _resolve_strands(match_result, query, variant_index)
    _resolve_ambiguous_indels(match_result, match_flags)
    _exclude_swapped_indels(match_result, query, variant_index)
    return match_result


def _validate_ref_only_matches(
    target_indices: np.ndarray, match_flags: np.ndarray, variant_index: VariantIndex, is_same_build: bool
) -> tuple[bool, bool]:
    """Reset `target_indices` where only a REF base matched, unless enough rows match on both alleles.

    Such a match would also occur on the wrong build. If `is_same_build`, only those that need a strand flip
    are reset.

    Returns:
        Whether the REF-only matches are supported, and whether so many bases are wrong that the build must
        be.
    """
    is_ref_only = match_flags & UNCONFIRMED_REF_ONLY != 0
    if not is_ref_only.any():
        return True, False
    is_matched = target_indices >= 0
    full_match_count = np.count_nonzero(
        variant_index.keys.allele_codes[target_indices[is_matched], EFFECT_COLUMN]
    )
    if full_match_count >= max(2, _MIN_FULL_MATCH_FRACTION * len(target_indices)):
        return True, False
    is_flipped = is_ref_only & (match_flags & FLIPPED != 0)
    target_indices[is_flipped if is_same_build else is_ref_only] = -1
    return False, bool(is_flipped.sum() >= max(2, 0.1 * is_matched.sum()))


def _resolve_ambiguous_indels(match_result: MatchResult, match_flags: np.ndarray) -> None:
    """Exclude rows that could be an insertion or its deletion, if the basis of the choice is unreliable.

    The choice was made by allele frequency or by allele order, which the rest of the file must support.
    """
    if not match_result.has_consistent_frequencies:
        match_result.exclude_rows(
            match_flags & RESOLVED_BY_FREQUENCY != 0, ExclusionReason.SEVERAL_CANDIDATES
        )
    is_resolved_by_order = match_flags & RESOLVED_BY_ALLELE_ORDER != 0
    is_other_match = match_result.is_used & ~is_resolved_by_order
    swapped_count = np.count_nonzero(is_other_match & match_result.is_swapped)
    if match_result.record_decision(swapped_count > _MAX_SWAPPED_FRACTION * np.count_nonzero(is_other_match)):
        match_result.exclude_rows(is_resolved_by_order, ExclusionReason.SEVERAL_CANDIDATES)


def _exclude_swapped_indels(
    match_result: MatchResult, query: VariantKeys, variant_index: VariantIndex
) -> None:
    """Exclude swapped indels from a file without swapped SNPs, unless their ID or frequency agrees.

    In such a file, an insertion with swapped alleles is the corresponding deletion, a different variant.
    """
    is_used_snp = match_result.is_used & query.is_snp
    is_swapped_indel = (
        match_result.is_used
        & match_result.is_swapped
        & ~is_used_snp
        & (query.allele_codes[:, OTHER_COLUMN] != 0)
    )
    is_allele_order_unknown = (
        is_used_snp.sum() < _MIN_SNPS_FOR_ALLELE_ORDER
        or match_result.is_swapped[is_used_snp].mean() > _MAX_FLIP_FRACTION
    )
    if match_result.record_decision(is_allele_order_unknown) or not is_swapped_indel.any():
        return
    has_same_id = (query.id_hash != 0) & (
        query.id_hash == variant_index.keys.id_hash[match_result.target_indices]
    )
    has_similar_frequency = (
        abs(query.frequency - get_aligned_frequencies(match_result, variant_index)) < _FREQUENCY_TOLERANCE
    )
    match_result.exclude_rows(
        is_swapped_indel & ~has_same_id & ~has_similar_frequency, ExclusionReason.NOT_FOUND
    )


def _resolve_strands(match_result: MatchResult, query: VariantKeys, variant_index: VariantIndex) -> None:
    """Infer the strand of palindromic (A/T and C/G) SNPs from allele frequencies, or exclude them.

    This updates `match_result` in place. It also excludes indels whose frequency is mirrored, that is, close
    to 1 minus the target's.
    """
    has_one_allele = query.allele_codes[:, OTHER_COLUMN] == 0
    is_palindromic = match_result.is_used & (
        query.is_palindromic | (has_one_allele & variant_index.is_palindromic[match_result.target_indices])
    )
    is_unambiguous = match_result.is_used & ~is_palindromic & query.is_snp
    flip_fraction = np.count_nonzero(match_result.is_flipped & is_unambiguous) / max(is_unambiguous.sum(), 1)
    # If a row's only allele is not one of the target's, it is more likely a third allele than a strand flip.
    if match_result.record_decision(flip_fraction < 0.1):
        match_result.exclude_rows(has_one_allele & match_result.is_flipped, ExclusionReason.ALLELES_DIFFER)
        flip_count = np.count_nonzero(match_result.is_flipped & is_unambiguous & ~has_one_allele)
        flip_fraction = flip_count / max(is_unambiguous.sum(), 1)

    query_frequency = query.frequency
    target_frequency = get_aligned_frequencies(match_result, variant_index)
    min_distance = 0.5 - _MAX_INFORMATIVE_MAF
    is_informative = (abs(query_frequency - 0.5) > min_distance) & (
        abs(target_frequency - 0.5) > min_distance
    )
    is_opposite = is_informative & ((query_frequency < 0.5) != (target_frequency < 0.5))
    informative_count = np.count_nonzero(is_unambiguous & is_informative)
    if informative_count >= _MIN_VARIANTS_FOR_INFERENCE:
        match_result.opposite_frequency_fraction = (
            np.count_nonzero(is_unambiguous & is_opposite) / informative_count
        )
    has_strand_flips = match_result.record_decision(flip_fraction > _MAX_FLIP_FRACTION)
    has_drift = _has_frequency_drift(abs(query_frequency - target_frequency)[is_unambiguous])
    # Between ancestries, frequencies would often give the wrong strand.
    if not match_result.record_decision(match_result.has_consistent_frequencies) or (
        has_strand_flips and match_result.record_decision(has_drift)
    ):
        is_informative = is_opposite = np.zeros_like(is_informative)
    elif not has_strand_flips and match_result.record_decision(
        _is_explained_by_ancestry(
            has_drift, is_opposite, is_unambiguous & is_informative, is_palindromic & is_informative
        )
    ):
        # Only a swapped indel remains suspect.
        is_opposite = is_opposite & ~is_palindromic & match_result.is_swapped
    is_mirrored = is_opposite & (abs(query_frequency + target_frequency - 1) < _FREQUENCY_TOLERANCE)

    # A file may have only its A/T and C/G variants on the other strand, which their frequencies then show.
    mirrored_count = np.count_nonzero(is_palindromic & is_mirrored)
    min_mirrored_count = max(
        _MIN_MIRRORED_COUNT, _MIRRORED_FRACTION * np.count_nonzero(is_palindromic & is_informative)
    )
    if match_result.record_decision(has_strand_flips or mirrored_count >= min_mirrored_count):
        match_result.exclude_rows(is_palindromic & ~is_informative, ExclusionReason.STRAND_UNKNOWN)
    match_result.exclude_rows(is_palindromic & is_opposite & ~is_mirrored, ExclusionReason.STRAND_UNKNOWN)
    match_result.exclude_rows(~query.is_snp & is_mirrored, ExclusionReason.FREQUENCY_CONTRADICTS_ALLELES)
    match_result.is_swapped ^= is_palindromic & is_mirrored
    match_result.is_flipped |= is_palindromic & is_mirrored


def _has_frequency_drift(frequency_differences: np.ndarray) -> bool:
    """Return whether `frequency_differences` are as large as between ancestries, even in a small file."""
    outlier_count = np.count_nonzero(frequency_differences > _FREQUENCY_TOLERANCE)
    return bool(
        outlier_count >= max(2, _MIN_DRIFTED_FRACTION * np.count_nonzero(~np.isnan(frequency_differences)))
    )


def _is_explained_by_ancestry(
    has_drift: bool, is_opposite: np.ndarray, is_unambiguous: np.ndarray, is_palindromic: np.ndarray
) -> bool:
    """Return whether palindromic SNPs have opposite frequencies about as often as unambiguous SNPs do.

    If so, a difference in ancestry explains them, and they are no evidence of strand flips.
    """
    unambiguous_opposite_count = np.count_nonzero(is_opposite & is_unambiguous)
    expected_count = unambiguous_opposite_count * is_palindromic.sum() / max(is_unambiguous.sum(), 1)
    max_null_count = 3 + 2 * expected_count + 3 * np.sqrt(expected_count)
    return bool(
        (has_drift or unambiguous_opposite_count >= _MIN_VARIANTS_FOR_INFERENCE)
        and np.count_nonzero(is_opposite & is_palindromic) <= max_null_count
    )


def get_aligned_frequencies(match_result: MatchResult, variant_index: VariantIndex) -> np.ndarray:
    """Return the target's frequency of each query row's effect allele."""
    target_frequency = variant_index.keys.frequency[match_result.target_indices]
    return np.where(match_result.is_swapped, 1 - target_frequency, target_frequency)


def exclude_duplicate_matches(
    match_result: MatchResult, query: VariantKeys, effects: np.ndarray, term_types: np.ndarray | None = None
) -> None:
    """Leave at most one row per target variant and term type: the first if `effects` agree, else none."""
    used_count = np.count_nonzero(match_result.is_used)
    if pl.Series(match_result.target_indices[match_result.is_used]).n_unique() == used_count:
        return
    rows = np.flatnonzero(match_result.is_used)
    group_keys = match_result.target_indices[rows].astype(np.int64) << 8 | (
        0 if term_types is None else term_types[rows]
    )
    is_repeated = is_duplicated(find_first_occurrences(group_keys))
    rows = rows[is_repeated]
    group_keys = group_keys[is_repeated]
    # Where the file has both an insertion and its deletion, the swapped one is the other variant.
    is_opposite_indel = (
        ~query.is_snp[rows]
        & match_result.is_swapped[rows]
        & np.isin(group_keys, group_keys[~match_result.is_swapped[rows]])
    )
    match_result.exclusion_reasons[rows[is_opposite_indel]] = ExclusionReason.NOT_FOUND
    rows = rows[~is_opposite_indel]
    first_indices = find_first_occurrences(group_keys[~is_opposite_indel])
    aligned_effects = np.where(match_result.is_swapped[rows], -effects[rows], effects[rows])
    match_result.exclusion_reasons[rows] = classify_duplicates(first_indices, aligned_effects)


def classify_duplicates(first_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return an `ExclusionReason` per row, where rows with equal `first_indices` are duplicates.

    The first row of such a group is used if their `values` agree, and none if they differ.
    """
    reasons = np.where(
        first_indices == np.arange(len(first_indices)), ExclusionReason.USED, ExclusionReason.DUPLICATE
    ).astype(np.uint8)
    conflicting_groups = first_indices[~np.isclose(values, values[first_indices], rtol=1e-6, atol=0)]
    reasons[np.isin(first_indices, conflicting_groups)] = ExclusionReason.CONFLICTING_DUPLICATE
    return reasons
