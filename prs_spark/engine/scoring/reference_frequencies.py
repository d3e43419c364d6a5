"""The variants and allele frequencies that models are matched against.

A sample's result must not depend on the other samples' calls. So reference frequencies replace the cohort's
wherever they exist, and a variant counts whether or not any sample has a call at it.
"""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import scipy

from prs_spark.datasets.base import Dataset
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.cohort_tables import MIN_FREQUENCY_SAMPLES
from prs_spark.datasets.ld_panel import LdPanel
from prs_spark.datasets.variants import Y_LINKED, VariantArrays
from prs_spark.engine.scoring.target import FrequencyFlags
from prs_spark.errors import InputError, require
from prs_spark.formats.frequencies import read_frequencies
from prs_spark.variants.bitmap import VariantBitmap
from prs_spark.variants.keys import VariantKeys
from prs_spark.variants.matching import ExclusionReason, VariantIndex, match_variants

_MIN_DISTANCE_FROM_HALF = 0.1  # the minor allele is unambiguous if |frequency - 0.5| exceeds this
_STRAND_CONFLICT_P = 1e-3


@dataclass(frozen=True)
class ReferenceFrequencies:
    """Effect allele frequencies from --frequencies or from the reference of --ancestry."""

    label: str
    keys: VariantKeys
    frequency: np.ndarray  # NaN if unknown
    build: str | None

    @staticmethod
    def read(path: str, dataset: Dataset | None) -> "ReferenceFrequencies":
        """Read `dataset`, or the .afreq file at `path` if it is None."""
        if dataset is None:
            frame = read_frequencies(path)
            return ReferenceFrequencies(
                path, VariantKeys.from_frame(frame), frame["frequency"].to_numpy(), None
            )
        if not isinstance(dataset, CohortDataset | LdPanel):
            raise InputError(f"{path} has no allele frequencies. Give a cohort or an LD dataset.")
        variants = dataset.read_variants()
        return ReferenceFrequencies(path, variants.index.keys, variants.frequency, dataset.build)


@dataclass(frozen=True)
class VariantMapping:
    """A mapping from the cohort's variants to the same variants in a reference."""

    variant_ids: np.ndarray  # of the cohort, sorted
    reference_indices: np.ndarray
    is_swapped: np.ndarray  # the reference counts the other allele

    @staticmethod
    def from_keys(
        keys: VariantKeys,
        frequency: np.ndarray,
        row_mask: np.ndarray,
        build: str | None,
        variant_index: VariantIndex,
    ) -> "VariantMapping":
        """Match the reference's `keys` in `row_mask` to `variant_index`, which must hold no frequencies."""
        matches = match_variants(keys, variant_index, build)
        row_indices = np.flatnonzero(matches.is_used & row_mask)
        # A site with REF alone matches every ALT allele, and takes the most frequent.
        row_indices = row_indices[np.lexsort([-frequency[row_indices], matches.target_indices[row_indices]])]
        row_indices = row_indices[np.diff(matches.target_indices[row_indices], prepend=-1) != 0].astype(
            np.int32
        )
        return VariantMapping(
            matches.target_indices[row_indices], row_indices, matches.is_swapped[row_indices]
        )

    def fill_frequencies(self, frequency: np.ndarray, reference_frequency: np.ndarray) -> None:
        """Replace the NaNs in `frequency`, which is indexed by the cohort's variants."""
        aligned_frequency = reference_frequency[self.reference_indices]
        aligned_frequency = np.where(self.is_swapped, 1 - aligned_frequency, aligned_frequency)
        is_unknown = np.isnan(frequency[self.variant_ids])
        frequency[self.variant_ids[is_unknown]] = aligned_frequency[is_unknown]


@dataclass(frozen=True)
class ScoringVariants:
    """A cohort's variants, prepared for scoring.

    `variants.frequency` is the reference's, or else the cohort's. With a reference, the keys hold only its
    frequencies, which therefore decide strands in matching.
    """

    variants: VariantArrays
    frequency_flags: FrequencyFlags
    frequency_digest: str | None  # of --frequencies
    ancestry_variants: VariantArrays | None  # of the reference of --ancestry
    ancestry_mapping: VariantMapping | None


def build_call_independent_index(
    stored_cohort: CohortDataset, variants: VariantArrays, all_variants: bool
) -> tuple[VariantIndex, np.ndarray]:
    """Return an index that excludes no variant for its calls, and the mask of those without any call.

    `variants` are those of `stored_cohort`, or of its copy with the implied reference calls.
    """
    exclusion_reasons = variants.index.exclusion_reasons.copy()
    is_uncalled = exclusion_reasons == ExclusionReason.NO_CALLS
    metadata = stored_cohort.meta
    if metadata.sequenced and 0 not in metadata.sequenced:
        # The copy also has "no calls" where the first batch has no record. Those must stay excluded, or
        # appending a sequenced batch would change the first batch's scores.
        stored_variants = stored_cohort.read_variants()
        is_uncalled &= np.isin(
            variants.index.keys.locus, stored_variants.index.keys.locus[stored_variants.first_batch == 0]
        )
    if metadata.batches[0] == 1:  # FILTER then applies to one sample's call, which is stored as missing
        site_ids = variants.index.site_ids
        has_called_allele = np.isin(
            site_ids, site_ids[(exclusion_reasons == ExclusionReason.USED) & (variants.first_batch == 0)]
        )
        # At a site with a called ALT allele, imputing the failed one could give more than two copies.
        is_uncalled |= (
            (exclusion_reasons == ExclusionReason.FAILED_FILTER)
            & (variants.first_batch == 0)
            & ~has_called_allele
        )
    exclusion_reasons[is_uncalled] = ExclusionReason.USED
    if all_variants:
        # A later batch may have calls at the variants of an earlier one.
        is_uncalled &= variants.first_batch == variants.first_batch.max()
    else:  # so that a later batch changes no stored score, and all batches stay comparable
        exclusion_reasons[variants.first_batch > 0] = ExclusionReason.NOT_IN_FIRST_BATCH
    return replace(variants.index, exclusion_reasons=exclusion_reasons), is_uncalled


def prepare_variants(
    cohort: CohortDataset,
    all_variants: bool = False,
    frequencies: ReferenceFrequencies | None = None,
    ancestry_variants: VariantArrays | None = None,
    stored_cohort: CohortDataset | None = None,
) -> ScoringVariants:
    """Read the variants of `cohort`. `frequencies` take precedence over those of `ancestry_variants`.

    If `cohort` is a copy with implied reference calls, `stored_cohort` is its original.
    """
    variants = cohort.read_variants()
    variant_index, is_uncalled = build_call_independent_index(stored_cohort or cohort, variants, all_variants)
    frequency = variants.frequency
    frequency_digest = ancestry_mapping = None
    strand_conflicts = np.empty(0, np.int32)
    has_reference = frequencies is not None or ancestry_variants is not None
    if has_reference:
        reference_frequency = np.full(len(frequency), np.nan)
        variant_index = replace(
            variant_index, keys=replace(variant_index.keys, frequency=reference_frequency.astype(np.float32))
        )
        if frequencies:
            mapping = VariantMapping.from_keys(
                frequencies.keys,
                frequencies.frequency,
                ~np.isnan(frequencies.frequency),
                frequencies.build,
                variant_index,
            )
            require(
                len(mapping.variant_ids),
                f"{frequencies.label} gives no frequency for any of the cohort's variants. Check its build "
                "and its IDs.",
            )
            mapping.fill_frequencies(reference_frequency, frequencies.frequency)
            is_counted = variant_index.exclusion_reasons != ExclusionReason.NOT_IN_FIRST_BATCH
            # The variants of a sequenced cohort depend on the models.
            hashed_frequency = (
                frequencies.frequency if cohort.meta.sequenced else reference_frequency[is_counted]
            )
            frequency_digest = hashlib.sha256(np.nan_to_num(hashed_frequency, nan=-1)).hexdigest()[:16]
        if ancestry_variants:
            ancestry_index = ancestry_variants.index
            ancestry_mapping = VariantMapping.from_keys(
                ancestry_index.keys,
                ancestry_variants.frequency,
                ancestry_index.exclusion_reasons == 0,
                ancestry_index.build,
                variant_index,
            )
            ancestry_mapping.fill_frequencies(reference_frequency, ancestry_variants.frequency)
        variant_index.keys.frequency[:] = reference_frequency
        strand_conflicts = find_strand_conflicts(variant_index.keys, frequency)
        frequency = np.where(np.isnan(reference_frequency), frequency, reference_frequency)
    # Y stays in the model without calls, because its terms count as covered for females.
    uncalled_y = np.flatnonzero(is_uncalled & (variants.inheritance_mode == Y_LINKED))
    is_uncalled[uncalled_y] = False
    if cohort.meta.batches[0] >= MIN_FREQUENCY_SAMPLES:
        frequency[uncalled_y] = np.nan_to_num(frequency[uncalled_y])
    frequency_flags = FrequencyFlags(
        has_reference,
        VariantBitmap.from_variant_ids(np.flatnonzero(is_uncalled)),
        VariantBitmap.from_variant_ids(strand_conflicts),
    )
    # Copying the index drops its cached sort orders.
    variants = replace(variants, index=replace(variant_index), frequency=frequency)
    return ScoringVariants(variants, frequency_flags, frequency_digest, ancestry_variants, ancestry_mapping)


def find_strand_conflicts(reference_keys: VariantKeys, cohort_frequency: np.ndarray) -> np.ndarray:
    """Return the A/T and C/G variants whose minor allele differs between the cohort and `reference_keys`.

    The result is empty unless they are significantly more than twice the number that the other SNPs predict.
    """
    reference_offset = reference_keys.frequency - 0.5
    cohort_offset = cohort_frequency - 0.5
    is_decisive = reference_keys.is_snp & (
        np.minimum(abs(reference_offset), abs(cohort_offset)) > _MIN_DISTANCE_FROM_HALF
    )
    is_opposite = is_decisive & (reference_offset * cohort_offset < 0)
    is_palindromic = reference_keys.is_palindromic
    background_rate = (np.sum(is_opposite & ~is_palindromic) + 1) / (
        np.sum(is_decisive & ~is_palindromic) + 2
    )
    expected_count = background_rate * np.sum(is_decisive & is_palindromic)
    conflicts = np.flatnonzero(is_opposite & is_palindromic)
    is_significant = (
        len(conflicts) and scipy.special.pdtrc(len(conflicts) - 1, 2 * expected_count) < _STRAND_CONFLICT_P
    )
    return conflicts if is_significant else conflicts[:0]
