"""Overlaps between requested sites and stored variants, which affect the calls of sequenced samples."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import polars as pl

from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE
from prs_spark.variants.intervals import encode_locus
from prs_spark.variants.normalisation import FetchBases, find_components

_SCHEMA = pl.Schema({"row": pl.Int64, "variant": pl.Int32, "role": pl.Int8, "batch": pl.Int32})
_REF_ALT_BY_ALLELE_COLUMN = {"other_allele": "ref", "effect_allele": "alt"}
_LOCUS = encode_locus(pl.col("chrom"), pl.col("pos"))


class OverlapRole(IntEnum):
    """How a stored variant overlaps a requested site."""

    COMPONENT = 0  # the site is an MNP or a complex allele, and the variant is one of its components
    SPANS = 1  # the variant's REF allele includes the site
    DELETES = 2  # the variant's ALT allele deletes or replaces the site's base


def find_component_overlaps(
    sites: Iterable[pl.DataFrame], stored_variants: Iterable[pl.DataFrame], fetch_bases: FetchBases | None
) -> pl.DataFrame:
    """Find the MNPs and complex alleles among `sites` whose components are all stored variants.

    The result has one row per component: the site's `row`, the stored `variant`, its `role`, and a null
    `batch`. `fetch_bases` reads the reference genome.
    """
    component_frames = []
    row_offset = 0
    for frame in sites:
        components = find_components(frame.rename(_REF_ALT_BY_ALLELE_COLUMN), fetch_bases)
        chroms = frame["chrom"].gather(components["row"])
        component_frames.append(components.with_columns(chroms, pl.col("row").cast(pl.Int64) + row_offset))
        row_offset += len(frame)
    components = pl.concat(component_frames).with_columns(pl.col("pos").cast(pl.Int32))
    if components.is_empty():
        return _SCHEMA.to_frame()
    key_columns = ["chrom", "pos", "ref", "alt"]
    stored_components = pl.concat(
        frame.rename(_REF_ALT_BY_ALLELE_COLUMN).join(components, key_columns, "semi")
        for frame in stored_variants
    )
    overlaps = components.join(stored_components.unique(key_columns, keep="first"), key_columns, "left")
    overlaps = overlaps.filter(pl.col("variant").is_not_null().all().over("row"))
    return overlaps.select("row", "variant", role=OverlapRole.COMPONENT.value, batch=None).cast(_SCHEMA)


def find_span_overlaps(
    site_loci: np.ndarray,
    stored_variants: Iterable[pl.DataFrame],
    missing_variants: pl.DataFrame,
    merged_batches: list[int],
) -> pl.DataFrame:
    """Find the records of multi-sample VCFs whose REF allele spans a requested site.

    Args:
        site_loci: The encoded locus of each requested site.
        stored_variants: The cohort's variants table, in chunks.
        missing_variants: The cohort's `gaps` table, which tells which variants a batch has no record of.
        merged_batches: The batches that were imported from a multi-sample VCF.

    Returns:
        One row per site, variant and batch: the site's `row`, the stored `variant`, its `role` and `batch`.
    """
    site_order = site_loci.argsort(kind="stable")
    sorted_loci = site_loci[site_order]
    ref, alt = pl.col("other_allele"), pl.col("effect_allele")
    is_indel = (ref.str.len_bytes() != alt.str.len_bytes()) & alt.str.contains("^[ACGTN]+$")
    has_anchor_base = ref.str.head(1) == alt.str.head(1)
    overlap_frames = [_SCHEMA.to_frame()]
    for frame in stored_variants:
        ref_intervals = frame.select(
            "variant",
            first_batch="batch",
            start=_LOCUS,
            stop=_LOCUS + ref.str.len_bytes().fill_null(1),
            first_deleted=pl.when(is_indel).then(_LOCUS + has_anchor_base),
        ).drop_nulls("start")
        # A rank is an index into `sorted_loci`.
        start_ranks, stop_ranks = (
            pl.Series(sorted_loci.searchsorted(ref_intervals[name].to_numpy())) for name in ("start", "stop")
        )
        overlaps = (
            ref_intervals.with_columns(rank=pl.int_ranges(start_ranks, stop_ranks))
            .filter(stop_ranks > start_ranks)
            .explode("rank")
        )
        ranks = overlaps["rank"].to_numpy()
        is_deleted = pl.col("first_deleted") <= pl.Series(sorted_loci[ranks])
        overlaps = overlaps.with_columns(
            row=site_order[ranks],
            role=pl.when(is_deleted).then(OverlapRole.DELETES.value).otherwise(OverlapRole.SPANS.value),
        )
        for batch_index in merged_batches:
            batch_overlaps = overlaps.filter(pl.col("first_batch") <= batch_index).join(
                missing_variants.filter(batch=batch_index, stored=False), "variant", "anti"
            )
            overlap_frames.append(
                batch_overlaps.select("row", "variant", "role", batch=batch_index).cast(_SCHEMA)
            )
    return pl.concat(overlap_frames)


@dataclass(frozen=True)
class SiteOverlaps:
    """Pairs of a requested site and an overlapping stored variant, sorted by site.

    The methods modify the sites' encoded dosages, (sites, samples), in place. Their `stored_dosages` are
    (stored variants, samples), and `sample_batches` has the import batch of each sample.
    """

    site_indices: np.ndarray  # rows of the sites' dosages
    stored_row_indices: np.ndarray  # rows of the stored dosages
    roles: np.ndarray  # `OverlapRole` values
    batch_indices: np.ndarray  # the batch to whose samples the pair applies, or -1 for a component

    def mask_implied_calls(
        self, implied_dosages: np.ndarray, stored_dosages: np.ndarray, sample_batches: np.ndarray
    ) -> None:
        """Set an implied call to missing if the sample's call at a spanning VCF record is missing."""
        pair_mask = self.roles != OverlapRole.COMPONENT
        is_record_missing = stored_dosages[self.stored_row_indices[pair_mask]] == MISSING_DOSAGE
        self._mask_calls(implied_dosages, pair_mask, is_record_missing, sample_batches)

    def mask_deleted_calls(
        self, dosages: np.ndarray, stored_dosages: np.ndarray, sample_batches: np.ndarray
    ) -> None:
        """Set a reference call to missing if the sample carries a deletion that covers the site."""
        pair_mask = self.roles == OverlapRole.DELETES
        deletion_dosages = stored_dosages[self.stored_row_indices[pair_mask]]
        is_deleted = (
            (deletion_dosages > DOSAGE_SCALE // 2)
            & (deletion_dosages != MISSING_DOSAGE)
            & (dosages[self.site_indices[pair_mask]] == 0)
        )
        self._mask_calls(dosages, pair_mask, is_deleted, sample_batches)

    def _mask_calls(
        self, dosages: np.ndarray, pair_mask: np.ndarray, is_masked: np.ndarray, sample_batches: np.ndarray
    ) -> None:
        """Set `dosages` to missing where `is_masked` is true and the sample belongs to the pair's batch.

        `is_masked` is (pairs selected by `pair_mask`, samples).
        """
        pair_indices, sample_indices = np.nonzero(
            is_masked & (self.batch_indices[pair_mask, None] == sample_batches)
        )
        dosages[self.site_indices[pair_mask][pair_indices], sample_indices] = MISSING_DOSAGE

    def compose_haplotypes(self, dosages: np.ndarray, stored_dosages: np.ndarray) -> None:
        """Derive the call at an MNP for samples whose files list its components as separate variants.

        With two heterozygous components the phase is unknown, so the call is missing.
        """
        pair_indices = np.flatnonzero(self.roles == OverlapRole.COMPONENT)
        if not len(pair_indices):
            return
        site_boundaries = np.flatnonzero(np.diff(self.site_indices[pair_indices])) + 1
        for site_pair_indices in np.split(pair_indices, site_boundaries):
            component_dosages = stored_dosages[self.stored_row_indices[site_pair_indices]].astype(np.int32)
            component_dosages[component_dosages == MISSING_DOSAGE] = 0
            # Bounds, over all phasings, on the number of haplotypes that carry every component.
            max_copies = component_dosages.min(axis=0)
            min_copies = component_dosages.sum(axis=0) - 2 * DOSAGE_SCALE * (len(site_pair_indices) - 1)
            calls = dosages[self.site_indices[site_pair_indices[0]]]
            is_composed = (max_copies > 0) & ((calls < max_copies) | (calls == MISSING_DOSAGE))
            calls[is_composed] = np.where(min_copies == max_copies, max_copies, MISSING_DOSAGE)[is_composed]
