"""Assignment of cohort variant IDs and site IDs to the variants of an import."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from prs_spark.datasets.cohort import CohortDataset
from prs_spark.engine.importers.listing import BatchListing
from prs_spark.engine.importers.unlisted_alleles import UnlistedAlleles, find_unlisted_alleles
from prs_spark.errors import require
from prs_spark.formats.genotypes.base import GenotypeFile
from prs_spark.kernels.match_candidates import EFFECT_COLUMN, OTHER_COLUMN
from prs_spark.variants.keys import VariantKeys
from prs_spark.variants.matching import (
    ExclusionReason,
    MatchResult,
    VariantIndex,
    exclude_duplicate_matches,
    match_variants,
)


@dataclass(frozen=True)
class VariantAssignment:
    """For each variant of a listing: its ID in the cohort (-1 if excluded), and how to store it."""

    variant_ids: np.ndarray
    site_ids: np.ndarray
    is_swapped: np.ndarray
    is_new: np.ndarray
    exclusion_reasons: np.ndarray
    is_multiallelic: np.ndarray  # in the cohort, before this batch
    unlisted: UnlistedAlleles


def assign_variant_ids(
    listing: BatchListing,
    existing_cohort: CohortDataset | None,
    file: GenotypeFile,
    is_sequenced: bool = False,
) -> VariantAssignment:
    """Match `listing` to the variants of `existing_cohort`, and assign new IDs to the unmatched ones.

    Variants with an ambiguous match are excluded, unless `is_sequenced`: in a sequenced batch, the carriers
    of an excluded variant would appear to have the reference allele.
    """
    listed_count = len(listing.keys)
    path = file.path
    if existing_cohort is None:
        return VariantAssignment(
            np.arange(listed_count, dtype=np.int32),
            listing.site_indices,
            np.zeros(listed_count, bool),
            np.ones(listed_count, bool),
            np.zeros(listed_count, np.uint8),
            np.zeros(listed_count, bool),
            UnlistedAlleles.create_empty(),
        )
    variants = existing_cohort.read_variants()
    variant_index = variants.index
    variant_index.exclusion_reasons[variant_index.exclusion_reasons != ExclusionReason.DUPLICATE] = 0
    match_result = match_variants(listing.keys, variant_index)
    require(
        not match_result.has_build_mismatch,
        f"{path} has the variants of {existing_cohort.label} at other positions, so it is on another genome "
        "build. Lift it over first.",
    )
    match_result.exclude_rows(
        match_result.is_matched_by_id & (listing.keys.locus != 0), ExclusionReason.NOT_FOUND
    )
    if is_sequenced:  # if both batches report REF, a swapped indel is a different variant
        is_stored_sequenced = np.isin(
            variants.first_batch[match_result.target_indices], existing_cohort.meta.sequenced
        )
        match_result.exclude_rows(
            is_stored_sequenced & (match_result.is_swapped | match_result.is_flipped),
            ExclusionReason.NOT_FOUND,
        )
    if file.has_known_ref or is_sequenced:
        _match_identical_indels(match_result, listing.keys, variant_index)
    require(
        match_result.is_used.any() or (is_sequenced and existing_cohort.has_implied_calls),
        f"{path} shares no variant with {existing_cohort.label}. Check its genome build, or import it "
        "separately.",
    )
    match_result.exclusion_reasons[listing.failed_filter_mask] = ExclusionReason.FAILED_FILTER
    exclude_duplicate_matches(match_result, listing.keys, np.where(match_result.is_swapped, -1.0, 1.0))
    is_excluded = np.isin(
        match_result.exclusion_reasons,
        [ExclusionReason.STRAND_UNKNOWN, ExclusionReason.SEVERAL_CANDIDATES, ExclusionReason.FAILED_FILTER],
    )
    is_excluded &= listing.failed_filter_mask | (not is_sequenced)
    is_new = ~match_result.is_used & ~is_excluded
    variant_ids = np.where(match_result.is_used, match_result.target_indices, -1)
    variant_ids[is_new] = existing_cohort.meta.variants + np.arange(is_new.sum())
    # A new ALT allele joins the cohort site of the other alleles of its record. Indexed by the listing's
    # site.
    cohort_site_ids = np.zeros(listed_count, np.int32)
    cohort_site_ids[listing.site_indices[is_new]] = variant_ids[is_new]
    # A record of genotype calls lists only the alleles that its samples have, but all of those. An array or
    # an imputation panel may omit an allele that they carry.
    lists_carried_alleles = file.has_known_ref and listing.read_summary.get("field", "GT") == "GT"
    if is_sequenced or lists_carried_alleles:
        same_ref_sites = _find_sites_with_same_ref(
            listing.keys, variant_index, np.isin(variants.first_batch, existing_cohort.meta.sequenced)
        )
        joins_stored_site = is_new & (match_result.target_indices < 0) & (same_ref_sites >= 0)
        cohort_site_ids[listing.site_indices[joins_stored_site]] = same_ref_sites[joins_stored_site]
    # A multiallelic site has a known REF, and accepts no allele from a record with a different REF.
    shares_ref = match_result.is_used & (
        ~variant_index.is_multiallelic[match_result.target_indices]
        | (match_result.is_swapped == variant_index.is_ref_counted[match_result.target_indices])
    )
    cohort_site_ids[listing.site_indices[shares_ref]] = variant_index.site_ids[
        match_result.target_indices[shares_ref]
    ]
    site_ids = cohort_site_ids[listing.site_indices]
    unlisted = UnlistedAlleles.create_empty()
    if not is_sequenced:  # a sequenced batch's reference calls cover every allele
        may_be_carried = np.full(len(variant_index.keys), not lists_carried_alleles)
        # The batch may also carry a variant whose record it lists, but which was excluded.
        may_be_carried[match_result.target_indices[match_result.target_indices >= 0]] = True
        unlisted = find_unlisted_alleles(
            variant_index, listing.keys[is_new], site_ids[is_new], variant_ids, may_be_carried
        )
    return VariantAssignment(
        variant_ids,
        site_ids,
        match_result.is_swapped & match_result.is_used,
        is_new,
        np.where(is_excluded, match_result.exclusion_reasons, 0),
        match_result.is_used & variant_index.is_multiallelic[match_result.target_indices],
        unlisted,
    )


def _match_identical_indels(match_result: MatchResult, keys: VariantKeys, index: VariantIndex) -> None:
    """Match each indel to the stored one with its REF and ALT, even if the opposite indel is stored too."""

    def list_indels(variants: VariantKeys, is_candidate: np.ndarray, index_column: str) -> pl.DataFrame:
        row_indices = np.flatnonzero(~variants.is_snp & (variants.locus != 0) & is_candidate)
        alleles = variants.allele_codes[row_indices]
        return pl.DataFrame(
            {
                index_column: row_indices,
                "locus": variants.locus[row_indices],
                "ref": alleles[:, OTHER_COLUMN],
                "alt": alleles[:, EFFECT_COLUMN],
            }
        )

    key_columns = ["locus", "ref", "alt"]
    stored_indels = list_indels(index.keys, index.exclusion_reasons == 0, "target").unique(
        key_columns, keep="first"
    )
    pairs = list_indels(keys, ~match_result.is_used | match_result.is_swapped, "row").join(
        stored_indels, key_columns
    )
    row_indices = pairs["row"].to_numpy()
    match_result.target_indices[row_indices] = pairs["target"].to_numpy()
    match_result.exclusion_reasons[row_indices] = ExclusionReason.USED
    match_result.is_swapped[row_indices] = match_result.is_flipped[row_indices] = False


def _find_sites_with_same_ref(
    keys: VariantKeys, index: VariantIndex, has_known_ref: np.ndarray
) -> np.ndarray:
    """Return, per row of `keys`, the cohort's site of its type with the same position and REF, or -1.

    The type is SNP or non-SNP. Either allele of a biallelic SNP may be REF, unless the variant is flagged in
    `has_known_ref`.
    """
    batch_sites = pl.DataFrame(
        {"locus": keys.locus, "ref": keys.allele_codes[:, OTHER_COLUMN], "is_snp": keys.is_snp}
    )
    stored_variants = pl.DataFrame(
        {"locus": index.keys.locus, "is_snp": index.keys.is_snp, "site": index.site_ids}
    )
    may_count_ref = index.is_ref_counted | (index.keys.is_snp & ~index.is_multiallelic & ~has_known_ref)
    stored_sites = pl.concat(
        stored_variants.with_columns(ref=index.keys.allele_codes[:, column]).filter(
            is_candidate & (index.keys.locus != 0)
        )
        for column, is_candidate in ((OTHER_COLUMN, ~index.is_ref_counted), (EFFECT_COLUMN, may_count_ref))
    ).unique(batch_sites.columns, keep="first")
    joined = batch_sites.join(stored_sites, batch_sites.columns, "left", maintain_order="left")
    return joined["site"].fill_null(-1).to_numpy()
