"""The mapping from the ALT alleles that a file lists, and their calls, to canonical variants."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from prs_spark.formats.genotypes.call_filters import CallFilter, RemovedCalls
from prs_spark.formats.genotypes.split_sites import find_sites, find_swapped_alleles, select_colocated
from prs_spark.kernels.alleles import merge_dosages, reconcile_duplicates, reconcile_site
from prs_spark.kernels.genotype_codec import HARD_CALL_BITS
from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.variants.normalisation import FetchBases, normalise_variants

# Alleles that are more rows apart than this are not merged, since a task buffers all rows between them.
_MAX_GROUP_SPAN = 2048
_ALLELE_KEY = ("contig", "pos", "ref", "alt")
# Site types. A stored site has several records, which an earlier batch has shown to share their REF.
_ONE_RECORD, _SEVERAL_RECORDS, _STORED_SITE = range(3)


@dataclass(frozen=True)
class AlleleMap:
    """How the calls of a file's ALT alleles (the sources) become those of its canonical variants.

    All indices count from the start of the range that the map covers.
    """

    is_swapped: np.ndarray  # per source: the file counts REF
    first_sources: np.ndarray  # per variant, ascending
    merges: np.ndarray  # (n, 3), by variant: a variant, a further source, and 1 if both are in one record
    # (n, 3), by multiallelic site: its first variant, a member, and one of the site types above
    site_members: np.ndarray
    # (n, 3), by first copy: that variant, a copy or itself, and 1 if its alleles are swapped
    duplicates: np.ndarray
    can_split: np.ndarray  # per source, and for the end: no merge or site spans the boundary before it

    def find_variants(self, start: int, stop: int) -> slice:
        """Return the variants that come from the sources `start` to `stop`."""
        return slice(*self.first_sources.searchsorted(np.array([start, stop], np.int32)).tolist())

    def select_range(self, start: int, stop: int) -> "AlleleMap":
        """Return the map of the sources `start` to `stop`, at both of which `can_split` must hold."""
        variant_slice = self.find_variants(start, stop)
        variant_bounds = [variant_slice.start, variant_slice.stop]

        def select_entries(entries: np.ndarray) -> np.ndarray:
            return entries[slice(*entries[:, 0].searchsorted(variant_bounds))]

        return AlleleMap(
            self.is_swapped[start:stop],
            self.first_sources[variant_slice] - start,
            select_entries(self.merges) - [variant_slice.start, start, 0],
            select_entries(self.site_members) - [variant_slice.start, variant_slice.start, 0],
            select_entries(self.duplicates) - [variant_slice.start, variant_slice.start, 0],
            self.can_split[start : stop + 1],
        )

    def mark_stored_sites(self, is_multiallelic: np.ndarray) -> "AlleleMap":
        """Return a copy in which split-site members in `is_multiallelic` have the type `_STORED_SITE`."""
        site_members = self.site_members.copy()
        is_stored = is_multiallelic[site_members[:, 1]] & (site_members[:, 2] != _ONE_RECORD)
        site_members[is_stored, 2] = _STORED_SITE
        return replace(self, site_members=site_members)

    def transform_stream(
        self, chunks: Iterable[PackedGenotypes], removed_calls: RemovedCalls
    ) -> Iterator[PackedGenotypes]:
        """Yield the genotypes of the canonical variants from `chunks`, the genotypes of the sources.

        Rows are buffered until a boundary at which `can_split` holds.
        """
        start = 0
        pending_chunks: list[PackedGenotypes] = []
        for chunk in chunks:
            pending_chunks.append(chunk)
            pending_count = sum(map(len, pending_chunks))
            boundaries = np.flatnonzero(self.can_split[start : start + pending_count + 1])
            if ready_count := int(boundaries[-1]):
                genotypes = PackedGenotypes.concat_variants(pending_chunks)
                pending_chunks = (
                    [genotypes.select_rows(slice(ready_count, None))] if ready_count < pending_count else []
                )
                chunk_map = self.select_range(start, start + ready_count)
                start += ready_count
                if len(chunk_map.first_sources):
                    yield chunk_map._transform_genotypes(
                        genotypes.select_rows(slice(ready_count)), removed_calls
                    )

    def _transform_genotypes(
        self, source_genotypes: PackedGenotypes, removed_calls: RemovedCalls
    ) -> PackedGenotypes:
        """Return the variants' genotypes, by swapping, merging and reconciling `source_genotypes`."""
        if self.is_swapped.any():
            source_genotypes = source_genotypes.swap_alleles(self.is_swapped)
        is_identity = np.array_equal(self.first_sources, np.arange(len(source_genotypes)))
        genotypes = source_genotypes if is_identity else source_genotypes.select_rows(self.first_sources)
        site_members = self.site_members
        # The hard calls of one record cannot contradict each other.
        if source_genotypes.bits_per_call == HARD_CALL_BITS:
            site_members = site_members[site_members[:, 2] != _ONE_RECORD]
        changed_rows = np.unique(
            np.concatenate([self.merges[:, 0], site_members[:, 1], self.duplicates[:, 1]])
        )
        if not len(changed_rows):
            return genotypes
        dosages = np.require(genotypes.select_rows(changed_rows).to_dosage_bytes(), requirements="W")
        addends = source_genotypes.select_rows(self.merges[:, 1]).to_dosage_bytes()
        for row, addend, is_same_record in zip(
            changed_rows.searchsorted(self.merges[:, 0]), addends, self.merges[:, 2] == 1, strict=True
        ):
            merge_dosages(dosages[row], addend, is_same_record)
        for group in _split_groups(self.duplicates):
            member_rows = changed_rows.searchsorted(group[:, 1])
            removed_calls[CallFilter.CONTRADICTORY] += reconcile_duplicates(
                dosages, member_rows, group[:, 2] == 1
            )
        for group in _split_groups(site_members):
            removed_calls[CallFilter.CONTRADICTORY] += reconcile_site(
                dosages, changed_rows.searchsorted(group[:, 1]), group[:, 2].max() == _STORED_SITE
            )
        return genotypes.replace_rows(changed_rows, dosages)


def _split_groups(entries: np.ndarray) -> list[np.ndarray]:
    """Split the rows of `entries` wherever their first column changes."""
    return np.split(entries, np.flatnonzero(np.diff(entries[:, 0])) + 1) if len(entries) else []


def normalise_listing(
    alleles: pl.DataFrame, fetch_bases: FetchBases | None, is_normalised: bool
) -> tuple[pl.DataFrame, AlleleMap]:
    """Return a file's canonical variants, and the map from its listed alleles to them.

    Args:
        alleles: One row per listed ALT allele, with `record chrom contig pos id ref alt failed`.
        fetch_bases: The reference genome, if there is one.
        is_normalised: The reader has already normalised each sample's calls, so only sites are found.

    Returns:
        The columns of `alleles` with `site` (the row of the site's first variant) and `joined` (the site's
        first variant is in another record), and the map.
    """
    is_swapped, has_unordered_alleles = find_swapped_alleles(alleles)
    if is_swapped.any():
        swap_mask = pl.Series(is_swapped)
        alleles = alleles.with_columns(
            ref=alleles["alt"].zip_with(swap_mask, alleles["ref"]),
            alt=alleles["ref"].zip_with(swap_mask, alleles["alt"]),
        )
    merges = np.empty((0, 3), np.int64)
    if is_normalised:
        variants = alleles.with_row_index("source")
    else:
        variants = normalise_variants(alleles, fetch_bases, ~alleles["failed"].to_numpy())
        variants, merges = _merge_equal_variants(variants, alleles)
    first_sources = variants["source"].to_numpy().astype(np.int32)
    site_ids = find_sites(variants, has_unordered_alleles)
    record_indices = variants["record"].to_numpy()
    is_joined = record_indices != record_indices[site_ids]
    site_members = _list_site_members(site_ids, is_joined, first_sources, variants["failed"].to_numpy())
    duplicates = _list_duplicates(variants)
    if is_normalised:
        site_members, duplicates = site_members[:0], duplicates[:0]

    source_pairs = first_sources[np.concatenate([site_members[:, :2], duplicates[:, :2]])]
    group_starts = np.concatenate([first_sources[merges[:, 0]], source_pairs[:, 0]])
    group_stops = np.concatenate([merges[:, 1], source_pairs[:, 1]])
    open_group_deltas = np.zeros(len(alleles) + 1, np.int32)
    np.add.at(open_group_deltas, group_starts + 1, 1)
    np.add.at(open_group_deltas, group_stops + 1, -1)
    can_split = open_group_deltas.cumsum(dtype=np.int32) == 0
    allele_map = AlleleMap(is_swapped, first_sources, merges, site_members, duplicates, can_split)
    return variants.with_columns(site=site_ids, joined=is_joined), allele_map


def _merge_equal_variants(variants: pl.DataFrame, alleles: pl.DataFrame) -> tuple[pl.DataFrame, np.ndarray]:
    """Keep one row of each variant that differently written `alleles` yield, and return `AlleleMap.merges`.

    An allele that is written twice in the same way is a duplicate record. It remains a separate row, since
    a weight may name its ID.
    """
    colocated = select_colocated(variants, "source", "id", "failed", "is_component")
    candidates = colocated.filter(~pl.col("failed")).filter(pl.struct(_ALLELE_KEY).is_duplicated())
    if candidates.is_empty():
        return variants, np.empty((0, 3), np.int64)
    spellings = normalise_variants(alleles[candidates["source"]], None, np.zeros(len(candidates), bool))
    candidates = candidates.with_columns(
        spelling=spellings.select(pl.struct("pos", "ref", "alt")).to_series(),
        record=alleles[candidates["source"]]
        .select(pl.struct("pos", "ref"))
        .to_series(),  # also if it was split
    )
    is_copy = ~pl.struct(*_ALLELE_KEY, "spelling").is_first_distinct()
    is_merged = pl.col("spelling").n_unique().over(_ALLELE_KEY) > 1
    dropped_rows = candidates.filter(is_copy & (is_merged | pl.col("is_component")))["row"]
    candidates = candidates.filter(~is_copy).with_columns(
        pl.col("row", "source", "record").first().over(_ALLELE_KEY).name.prefix("first_"),
        merged_id=pl.col("id").drop_nulls().first().over(_ALLELE_KEY),
    )
    addends = candidates.filter(
        pl.col("row") != pl.col("first_row"), pl.col("source") - pl.col("first_source") <= _MAX_GROUP_SPAN
    ).sort("first_row", "source")
    is_retained = np.ones(len(variants), bool)
    is_retained[dropped_rows.to_numpy()] = is_retained[addends["row"].to_numpy()] = False
    merged_ids = variants["id"].clone().scatter(addends["first_row"], addends["merged_id"])
    merges = np.column_stack(
        [
            (is_retained.cumsum() - 1)[addends["first_row"].to_numpy()],
            addends["source"].to_numpy(),
            (addends["record"] == addends["first_record"]).to_numpy(),
        ]
    )
    return variants.with_columns(merged_ids).filter(is_retained), merges.astype(np.int64)


def _list_duplicates(variants: pl.DataFrame) -> np.ndarray:
    """Return `AlleleMap.duplicates` for `variants`. A SNP's alleles may come in either order."""
    is_snp = pl.all_horizontal(pl.col("ref", "alt").str.len_bytes() == 1)
    is_swapped = is_snp & (pl.col("ref") > pl.col("alt"))
    candidates = select_colocated(variants, "source", "failed").filter(~pl.col("failed"))
    candidates = candidates.with_columns(
        is_swapped=is_swapped,
        ref=pl.when(is_swapped).then("alt").otherwise("ref"),
        alt=pl.when(is_swapped).then("ref").otherwise("alt"),
    )
    candidates = candidates.filter(
        pl.col("source") - pl.col("source").first().over(_ALLELE_KEY) <= _MAX_GROUP_SPAN
    )
    candidates = candidates.filter(pl.len().over(_ALLELE_KEY) > 1).with_columns(
        first_row=pl.col("row").first().over(_ALLELE_KEY)
    )
    return (
        candidates.sort("first_row", "row")
        .select(pl.col("first_row", "row", "is_swapped").cast(pl.Int64))
        .to_numpy()
    )


def _list_site_members(
    site_ids: np.ndarray, is_joined: np.ndarray, first_sources: np.ndarray, has_failed: np.ndarray
) -> np.ndarray:
    """Return `AlleleMap.site_members`, without the records that failed a FILTER."""
    members = np.flatnonzero((np.bincount(site_ids) > 1)[site_ids] & ~has_failed)
    members = members[first_sources[members] - first_sources[site_ids[members]] <= _MAX_GROUP_SPAN]
    members = members[site_ids[members].argsort(kind="stable")]
    site_types = np.where(np.isin(site_ids[members], site_ids[is_joined]), _SEVERAL_RECORDS, _ONE_RECORD)
    return np.column_stack([site_ids[members], members, site_types])
