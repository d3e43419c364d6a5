"""A sequenced cohort's calls at arbitrary sites: stored calls, and calls implied by reference intervals."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import polars as pl

from prs_spark.datasets.base import SITE_COLUMNS
from prs_spark.datasets.chunk_scan import ChunkScanner
from prs_spark.datasets.cohort_tables import CohortTables
from prs_spark.datasets.orientation import infer_reference_dosages
from prs_spark.datasets.overlaps import SiteOverlaps, find_component_overlaps, find_span_overlaps
from prs_spark.datasets.reference_calls import (
    ALL_BATCH_SAMPLES,
    decode_implied_dosages,
    union_reference_intervals,
)
from prs_spark.formats.samples import FEMALE
from prs_spark.kernels.genotype_codec import MISSING_DOSAGE
from prs_spark.kernels.window_codec import VARIANTS_PER_WINDOW
from prs_spark.planning import rates
from prs_spark.planning.cluster import partition_by_cost
from prs_spark.runtime.executor import TaskGraph
from prs_spark.runtime.record_batches import RecordBatches
from prs_spark.spill import FrameSpillBuffer
from prs_spark.stats.genotype_chunk import GenotypeChunk
from prs_spark.store.checksums import VerifiedProjection
from prs_spark.store.layout import RowSelection, filter_batch
from prs_spark.store.table_io import ScanSplit, TaskInput
from prs_spark.variants.intervals import (
    REGION_BITS,
    contains_loci,
    encode_locus,
    is_on_chromosome_y,
    union_intervals,
)

_MAX_CHUNK_GENOTYPES = 1 << 25
_MAX_CHUNK_VARIANTS = 1 << 17
_MAX_DRIVER_ROWS = 1 << 16
_SECONDS_PER_ROW = 20e-6


def has_any_reference_call(cohort: CohortTables, batch_index: int, loci: np.ndarray) -> np.ndarray:
    """Return a mask of the encoded `loci` at which any sample of a batch has a reference call.

    Only the `reference_calls` table is read, and no genotypes.
    """
    regions = np.unique(loci >> REGION_BITS)
    row_count = len(regions) * cohort.meta.batches[batch_index]
    task_count = 1
    if row_count > _MAX_DRIVER_ROWS:
        task_count = cohort.io.cluster.choose_task_count(row_count * _SECONDS_PER_ROW)
    selections_by_task: list[list[RowSelection]] = [
        [{"region": range(regions[task_slice.start], regions[task_slice.stop - 1] + 1)}]
        for task_slice in partition_by_cost(np.ones(len(regions)), task_count)
    ]
    cohort.verify_row_count("reference_calls")
    columns = cohort.layouts["reference_calls"].schema.names
    intervals_by_task = cohort.map_selections(
        "reference_calls", columns, selections_by_task, partial(_union_batch_intervals, batch_index)
    )
    return contains_loci(union_intervals(intervals_by_task), loci)


def _union_batch_intervals(batch_index: int, _: RowSelection, record_batches: RecordBatches) -> np.ndarray:
    """Return the union of the reference intervals of the samples in the import batch `batch_index`."""
    return union_reference_intervals(filter_batch(rows, {"batch": [batch_index]}) for rows in record_batches)


@dataclass(frozen=True)
class _SiteChunk:
    """Consecutive sites whose dosages a task computes together."""

    first_site_index: int
    locus_deltas: np.ndarray  # differences of consecutive loci, which compress better than the loci
    stored_site_indices: np.ndarray  # the sites of this chunk that are stored variants
    stored_row_indices: np.ndarray  # for each of those, its row in the genotypes read for this chunk
    overlaps: SiteOverlaps
    reference_dosages: np.ndarray  # per site, the encoded dosage of a homozygous reference sample
    site_members: np.ndarray  # (alleles, 2), sorted: a multiallelic site's ID, and the row of one ALT allele

    @property
    def regions(self) -> np.ndarray:
        """The sorted keys of the `reference_calls` regions that contain these sites."""
        return np.unique(self.locus_deltas.cumsum() >> REGION_BITS)

    def fill_other_alleles(self, dosages: np.ndarray) -> None:
        """Fill missing calls at multiallelic sites in `dosages` (sites, samples), in place.

        A carrier of one ALT allele gets 0 copies of each other ALT allele at which its call is missing.
        """
        site_ids, allele_rows = self.site_members.T
        _, site_starts, site_indices = np.unique(site_ids, return_index=True, return_inverse=True)
        calls, reference_dosages = dosages[allele_rows], self.reference_dosages[allele_rows, None]
        is_carrier = np.logical_or.reduceat(
            (calls != MISSING_DOSAGE) & (calls != reference_dosages), site_starts
        )
        dosages[allele_rows] = np.where(
            is_carrier[site_indices] & (calls == MISSING_DOSAGE), reference_dosages, calls
        )


@dataclass(frozen=True)
class ImputationSites:
    """The sites at which `scan_imputed_dosages` computes dosages."""

    frame: pl.DataFrame  # `locus`, `site`, the `reference` dosage, and the `stored` variant's index or -1
    overlaps: pl.DataFrame  # `row`, `variant`, `role` and `batch`, sorted by `row`, which indexes `frame`


def prepare_imputation_sites(
    cohort: CohortTables, variant_frames: FrameSpillBuffer | list[pl.DataFrame]
) -> ImputationSites:
    """Find the reference dosage of each site in `variant_frames`, and the stored variants that overlap it.

    The frames have `SITE_COLUMNS`, `site`, `batch` and `stored`: the cohort's variant index, or null.
    """
    locus = encode_locus(pl.col("chrom"), pl.col("pos")).fill_null(0)
    sites = pl.concat(
        frame.select(pl.col("stored").fill_null(-1), "site", locus=locus) for frame in variant_frames
    )
    columns = ["variant", "batch", *SITE_COLUMNS]
    overlaps = [
        find_component_overlaps(variant_frames, cohort.iter_variant_frames(columns), cohort.reference_genome)
    ]
    if merged_batches := cohort.meta.merged:
        stored_variants = cohort.iter_variant_frames(columns)
        overlaps.append(
            find_span_overlaps(
                sites["locus"].to_numpy(), stored_variants, cohort.read("gaps"), merged_batches
            )
        )
    sites = sites.with_columns(reference=infer_reference_dosages(cohort, variant_frames))
    return ImputationSites(sites, pl.concat(overlaps).sort("row", maintain_order=True))


def _split_sites_into_chunks(
    imputation_sites: ImputationSites, sample_count: int
) -> tuple[list[_SiteChunk], list[np.ndarray]]:
    """Split the sites into chunks, and return them with the sorted stored variants that each must read."""
    sites = imputation_sites.frame
    max_chunk_size = min(_MAX_CHUNK_VARIANTS, _MAX_CHUNK_GENOTYPES // sample_count)
    chunk_size = VARIANTS_PER_WINDOW * max(1, max_chunk_size // VARIANTS_PER_WINDOW)
    # Chunks start at a new locus, so that all alleles of a site are in one. Unplaced variants have locus 0.
    all_loci = sites["locus"].to_numpy()
    locus_starts = np.append(
        np.flatnonzero((np.diff(all_loci, prepend=0) != 0) | (all_loci == 0)), len(sites)
    )
    chunk_starts = locus_starts[locus_starts.searchsorted(np.arange(0, len(sites), chunk_size))]
    site_chunks = []
    variant_chunks: list[np.ndarray] = []
    for start, stop in pairwise(np.union1d(chunk_starts, len(sites)).tolist()):
        chunk_sites = sites[start:stop]
        stored_variants, loci, reference_dosages = (
            chunk_sites[name].to_numpy() for name in ("stored", "locus", "reference")
        )
        stored_site_indices = np.flatnonzero(stored_variants >= 0).astype(np.int32)
        overlap_rows = imputation_sites.overlaps.filter(pl.col("row").is_between(start, stop - 1))
        required_variants = np.union1d(
            stored_variants[stored_site_indices], overlap_rows["variant"].to_numpy()
        ).astype(np.int32)
        overlaps = SiteOverlaps(
            overlap_rows["row"].to_numpy() - start,
            required_variants.searchsorted(overlap_rows["variant"].to_numpy()),
            overlap_rows["role"].to_numpy(),
            overlap_rows["batch"].fill_null(-1).to_numpy(),
        )
        stored_row_indices = required_variants.searchsorted(stored_variants[stored_site_indices]).astype(
            np.int32
        )
        multiallelic_rows = chunk_sites.with_row_index("row").filter(
            pl.col("site").is_duplicated(), pl.col("reference") != MISSING_DOSAGE
        )
        site_members = multiallelic_rows["site", "row"].sort("site").to_numpy()
        site_chunks.append(
            _SiteChunk(
                start,
                np.diff(loci, prepend=0),
                stored_site_indices,
                stored_row_indices,
                overlaps,
                reference_dosages,
                site_members,
            )
        )
        if not len(required_variants):  # `ChunkScanner` needs at least one variant per chunk
            required_variants = variant_chunks[-1][-1:] if variant_chunks else np.zeros(1, np.int32)
        variant_chunks.append(required_variants)
    return site_chunks, variant_chunks


def scan_imputed_dosages(
    cohort: CohortTables, samples: pl.DataFrame, imputation_sites: ImputationSites
) -> TaskGraph:
    """Return a task graph that computes the dosages of `samples` at `imputation_sites`, chunk by chunk.

    Each item is a chunk's first row in `imputation_sites.frame`, and its encoded dosages as (sites, samples).
    Only the shards that contain `samples` are read.
    """
    site_chunks, variant_chunks = _split_sites_into_chunks(imputation_sites, len(samples))
    scanner = ChunkScanner.from_cohort(cohort, samples)
    cohort.verify_row_count("reference_calls")
    projection = cohort.create_projection("reference_calls")
    scan = cohort.create_scan("reference_calls", projection.scan_columns)
    seconds_per_call = rates.REFERENCE_IMPUTATION_SECONDS + rates.VARIANT_READ_SECONDS / len(samples)
    seconds_per_stored_genotype = (
        seconds_per_call * len(imputation_sites.frame) / sum(map(len, variant_chunks))
    )
    task_specs = []
    for task_spec in scanner.plan_tasks(variant_chunks, seconds_per_stored_genotype):
        task_site_chunks = [site_chunks[chunk_index] for chunk_index, *_ in task_spec.parameters]
        regions = np.unique(np.concatenate([site_chunk.regions for site_chunk in task_site_chunks]))
        task_specs.append(
            replace(
                task_spec,
                parameters=(task_spec.parameters, task_site_chunks),
                random_access_inputs=[*task_spec.random_access_inputs, ScanSplit(scan, {"region": regions})],
            )
        )
    imputer = _ReferenceCallImputer(
        scanner.create_chunk_reader(),
        projection,
        samples["sample"].to_numpy(),
        samples["batch"].to_numpy(),
        samples["sex"].eq_missing(FEMALE).to_numpy(),
    )
    return scanner.assign_tasks(task_specs).flat_map(imputer)


@dataclass(frozen=True)
class _ReferenceCallImputer:
    """The task function of `scan_imputed_dosages`. Its arrays have one element per selected sample."""

    read_chunks: Callable[[TaskInput], Iterator[tuple[int, GenotypeChunk]]]
    projection: VerifiedProjection
    sample_indices: np.ndarray
    sample_batches: np.ndarray
    female_mask: np.ndarray

    def __call__(self, task_input: TaskInput) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index of each chunk's first site, and its encoded dosages as (sites, samples).

        A stored call takes precedence. Without one, a sample is homozygous reference if one of its reference
        intervals covers the site, and otherwise missing.
        """
        scan_parameters, site_chunks = task_input.parameters
        read_reference_calls = task_input.random_access_inputs[1]
        sample_selection = {"sample": np.append(ALL_BATCH_SAMPLES, self.sample_indices)}
        genotype_chunks = self.read_chunks(replace(task_input, parameters=scan_parameters))
        for (_, genotype_chunk), site_chunk in zip(genotype_chunks, site_chunks, strict=True):
            record_batches = self.projection.verify_checksums(
                read_reference_calls({"region": site_chunk.regions})
            )
            interval_rows = (filter_batch(rows, sample_selection) for rows in record_batches)
            loci = site_chunk.locus_deltas.cumsum()
            dosages = decode_implied_dosages(interval_rows, loci, self.sample_indices, self.sample_batches)
            # The reference dosage is not 0 where the effect allele is REF, or the orientation is unknown.
            nonzero_sites = np.flatnonzero(site_chunk.reference_dosages)
            dosages[nonzero_sites] = np.where(
                dosages[nonzero_sites] == MISSING_DOSAGE,
                MISSING_DOSAGE,
                site_chunk.reference_dosages[nonzero_sites, None],
            )
            dosages[np.ix_(is_on_chromosome_y(loci), self.female_mask)] = MISSING_DOSAGE
            overlaps = site_chunk.overlaps
            if len(site_chunk.stored_site_indices) or len(overlaps.site_indices):
                stored_dosages = np.concatenate(
                    [tile for _, tile in genotype_chunk.iter_dosage_tiles(_MAX_CHUNK_GENOTYPES)]
                )
                overlaps.mask_implied_calls(dosages, stored_dosages, self.sample_batches)
                stored_calls = stored_dosages[site_chunk.stored_row_indices]
                dosages[site_chunk.stored_site_indices] = np.where(
                    stored_calls == MISSING_DOSAGE, dosages[site_chunk.stored_site_indices], stored_calls
                )
                overlaps.mask_deleted_calls(dosages, stored_dosages, self.sample_batches)
                overlaps.compose_haplotypes(dosages, stored_dosages)
                site_chunk.fill_other_alleles(dosages)
            yield site_chunk.first_site_index, dosages
