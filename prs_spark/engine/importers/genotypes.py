"""Import of genotype files as a new cohort, or as a further batch of an existing one."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from prs_spark.datasets import sample_hashes, shard_scan, withdrawals
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.cohort_tables import CohortMetadata, ShardMetadata
from prs_spark.datasets.genotype_counts import BatchGenotypeCounts
from prs_spark.datasets.summary_types import CohortSummary
from prs_spark.datasets.windows import ShardGenotypes, build_isolated_rows_predicate, encode_genotype_rows
from prs_spark.engine.importers.genotype_sources import GenotypeOptions, open_genotype_sources
from prs_spark.engine.importers.genotype_validation import classify_duplicates, validate_reference_calls
from prs_spark.engine.importers.listing import BatchListing, ImportSplit, build_batch_listing, needs_processes
from prs_spark.engine.importers.reference_genome import validate_fasta, write_reference_calls
from prs_spark.engine.importers.removed_calls import (
    collect_removed_calls,
    encode_removed_calls,
    summarise_removed_calls,
)
from prs_spark.engine.importers.shuffled_source import ShuffledGenotypeSource
from prs_spark.engine.importers.single_sample_vcfs import SingleSampleVcfBatch
from prs_spark.engine.importers.unlisted_alleles import UnlistedAlleles
from prs_spark.engine.importers.variant_assignment import VariantAssignment, assign_variant_ids
from prs_spark.errors import require
from prs_spark.formats.fasta import ReferenceGenome
from prs_spark.formats.files import GenotypesInput
from prs_spark.formats.genotypes.base import GenotypeFile
from prs_spark.formats.genotypes.call_filters import CallFilter, RemovedCalls
from prs_spark.formats.genotypes.split_sites import flag_excess_alt_frequency
from prs_spark.formats.samples import FEMALE, locate_samples
from prs_spark.kernels.genotype_codec import MISSING_DOSAGE
from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.runtime.progress import track_task_progress
from prs_spark.spill import iter_with_row_slices
from prs_spark.store.transaction import DatasetTransaction
from prs_spark.variants.keys import is_duplicated
from prs_spark.variants.matching import ExclusionReason, count_exclusion_reasons, format_exclusion_reasons

logger = logging.getLogger(__name__)

_GENOTYPES_PER_CHUNK = 1 << 22  # of one shard, read at once

# The arrays are by variant: its ID in the cohort, whether it is swapped, and whether it failed FILTER.
_ImportTaskSpec = tuple[ImportSplit, np.ndarray, np.ndarray, np.ndarray, UnlistedAlleles]
_TaskItem = tuple[_ImportTaskSpec, Iterator[PackedGenotypes], RemovedCalls]


def import_genotype_files(
    transaction: DatasetTransaction[CohortDataset], genotype_source: GenotypesInput, options: GenotypeOptions
) -> CohortDataset:
    """Import `genotype_source` as one batch. An append must match the cohort's build and autosome count."""
    files, paths, options = open_genotype_sources(transaction.executor, genotype_source, options)
    build = options.build
    if existing_cohort := transaction.base_dataset:
        require(
            options.autosome_count == existing_cohort.meta.autosome_count,
            f"{existing_cohort.label} has {existing_cohort.meta.autosome_count} autosomes. Append with that "
            "--autosome-count.",
        )
        existing_cohort.fasta_path = options.fasta or existing_cohort.fasta_path
        require(
            not (build and existing_cohort.build) or build == existing_cohort.build,
            f"{paths[0]} is on {build} and {existing_cohort.label} on {existing_cohort.build}. Lift the "
            "files over first.",
        )
        build = existing_cohort.build or build
    return import_batch(transaction, files, replace(options, build=build), {"files": paths})


def import_batch(
    transaction: DatasetTransaction[CohortDataset],
    files: list[GenotypeFile],
    options: GenotypeOptions,
    source_provenance: dict[str, Any],
) -> CohortDataset:
    """Write the samples, variants and genotypes of `files` as one batch, and commit `transaction`.

    Samples that were withdrawn from the cohort are skipped. `source_provenance` describes the input, and is
    recorded in the provenance together with `options`.
    """
    existing_cohort = transaction.base_dataset
    path = files[0].path
    commit = partial(transaction.commit, build=options.build, options=source_provenance | asdict(options))
    reference_genome = ReferenceGenome(options.fasta, options.autosome_count) if options.fasta else None
    reference_genome = existing_cohort.reference_genome if existing_cohort else reference_genome
    listing = build_batch_listing(
        transaction.executor, files, options.build, options.sex, options.keep_filtered, reference_genome
    )
    if options.fasta:
        validate_fasta(options.fasta, files[0], listing)
    is_withdrawn = sample_hashes.get_membership_mask(
        withdrawals.read_withdrawn_hashes(transaction.previous_dataset), listing.samples
    )
    withdrawn_count = int(is_withdrawn.sum()) or None
    if existing_cohort and is_withdrawn.all():  # a scheduled import must not fail on this
        return commit(
            metadata=existing_cohort.meta,
            summary=existing_cohort.summary | {"withdrawn_samples": withdrawn_count},
        )
    require(not is_withdrawn.all(), f"Every sample of {path} was withdrawn from {transaction.location.path}.")
    listing = listing.drop_samples(is_withdrawn)
    if existing_cohort:
        _validate_samples_are_new(path, listing.samples, existing_cohort)

    previous_metadata = (
        existing_cohort.meta if existing_cohort else CohortMetadata(autosome_count=options.autosome_count)
    )
    samples = _assign_sample_ids(listing.samples, previous_metadata)
    is_single_sample_batch = isinstance(files[0], SingleSampleVcfBatch)
    implies_calls = options.absent_is_reference or (is_single_sample_batch and bool(options.fasta))
    assignment = assign_variant_ids(listing, existing_cohort, files[0], implies_calls)
    metadata = _add_batch_to_metadata(
        previous_metadata, samples, int(assignment.is_new.sum()), options.compression
    )
    shards = metadata.shards[len(previous_metadata.shards) :]
    duplicates = listing.keys.find_duplicates(excluded_mask=listing.failed_filter_mask)
    # Duplicates with conflicting calls are deleted after the write, so they need separate table rows.
    isolated_variant_ids = assignment.variant_ids[is_duplicated(duplicates[0]) & ~assignment.is_new]
    # A female sample has no records on chromosome Y, which must not imply reference calls there.
    lacks_chrom_y = (samples["sex"].eq_missing(FEMALE) & implies_calls).to_numpy()
    _write_genotypes(
        transaction,
        files,
        listing,
        assignment,
        shards,
        isolated_variant_ids,
        lacks_chrom_y,
        options.compression,
    )
    removed_calls = collect_removed_calls(transaction)
    if isinstance(files[0], SingleSampleVcfBatch):
        removed_calls += files[0].removed_calls
    else:
        removed_calls[CallFilter.FAILED_FILTER] += int(listing.failed_filter_mask.sum()) * len(samples)
    removed_by_filter = summarise_removed_calls(path, removed_calls, len(listing.keys) * len(samples))
    transaction.active_partitions["genotypes"]["shard"] = list(metadata.shard_sizes)
    genotype_counts = BatchGenotypeCounts.read(
        transaction.get_uncommitted_snapshot(metadata), [shard.shard for shard in shards]
    )
    if not (is_single_sample_batch or implies_calls):  # single-sample files are validated when parsed
        validate_reference_calls(listing, assignment, genotype_counts)
    exclusion_reasons, gap_count = _write_variants(
        transaction, metadata, shards, listing, assignment, duplicates, genotype_counts
    )
    if implies_calls:
        sample_ids = np.where(is_withdrawn, -1, previous_metadata.next_sample + np.cumsum(~is_withdrawn) - 1)
        write_reference_calls(transaction, files, listing, len(previous_metadata.batches), sample_ids)
        metadata = replace(metadata, sequenced=[*metadata.sequenced, len(previous_metadata.batches)])
        if not is_single_sample_batch:
            metadata = replace(metadata, merged=[*metadata.merged, len(previous_metadata.batches)])
    transaction.write("samples", samples)

    metadata = replace(
        metadata,
        dosages=metadata.dosages or bool(genotype_counts.has_dosages_mask.any()),
        fasta=options.fasta or metadata.fasta,
    )
    summary: CohortSummary = {
        "samples": metadata.sample_count,
        "withdrawn_samples": withdrawn_count,
        "variants": metadata.variants,
        "batches": len(metadata.batches),
        "calls": "dosages" if metadata.dosages else "hard calls",
        "read": listing.read_summary,
        "removed_calls": removed_by_filter,
        "excluded": count_exclusion_reasons(
            np.where(assignment.exclusion_reasons != 0, assignment.exclusion_reasons, exclusion_reasons)
        ),
    }
    if existing_cohort:
        summary["last_batch"] = {
            "samples": len(samples),
            "new_variants": metadata.variants - previous_metadata.variants,
            "lacking_variants": gap_count,
        }
    return commit(metadata=metadata, summary=summary)


def _validate_samples_are_new(path: str, samples: pl.DataFrame, cohort: CohortDataset) -> None:
    existing_samples = samples.filter(locate_samples(path, samples, cohort.read("samples")) >= 0)
    require(
        existing_samples.is_empty(),
        f"{len(existing_samples):,} of the samples in {path} are already in {cohort.label}, such as "
        f"{', '.join(existing_samples['iid'][:3])}. Append only new samples, or first remove these with "
        "remove-samples --allow-return.",
    )


def _add_batch_to_metadata(
    previous_metadata: CohortMetadata, samples: pl.DataFrame, new_variant_count: int, compression: str
) -> CohortMetadata:
    """Return `previous_metadata` extended by a batch of `samples`, with its shards and new variants."""
    shard_sizes = samples.group_by("shard").len().sort("shard").rows()
    shards = [
        ShardMetadata(shard_id, sample_count, [len(previous_metadata.batches)])
        for shard_id, sample_count in shard_sizes
    ]
    return replace(
        previous_metadata,
        compression=compression,
        variants=previous_metadata.variants + new_variant_count,
        batches=[*previous_metadata.batches, len(samples)],
        shards=previous_metadata.shards + shards,
        next_sample=previous_metadata.next_sample + len(samples),
        next_shard=previous_metadata.next_shard + len(shards),
    )


def _write_variants(
    transaction: DatasetTransaction[CohortDataset],
    metadata: CohortMetadata,
    shards: list[ShardMetadata],
    listing: BatchListing,
    assignment: VariantAssignment,
    duplicates: tuple[np.ndarray, np.ndarray],
    genotype_counts: BatchGenotypeCounts,
) -> tuple[np.ndarray, int]:
    """Write the batch's new variants to `variants`, and the variants at which it has no call to `gaps`.

    Return an `ExclusionReason` for each listed variant, and the number of gaps.
    """
    batch = shards[0].batches[0]
    written_cohort = transaction.get_uncommitted_snapshot(metadata)
    shard_ids = [shard.shard for shard in shards]
    exclusion_reasons = classify_duplicates(written_cohort, shard_ids, duplicates, assignment)
    exclusion_reasons[listing.failed_filter_mask & assignment.is_new] = ExclusionReason.FAILED_FILTER
    conflicting_ids = assignment.variant_ids[
        (exclusion_reasons == ExclusionReason.CONFLICTING_DUPLICATE) & ~assignment.is_new
    ]
    if len(conflicting_ids):  # these variants stay usable in the cohort, and become gaps in this batch
        transaction.delete_written_rows("genotypes", build_isolated_rows_predicate(conflicting_ids))
    is_stored = np.zeros(metadata.variants, bool)
    is_stored[assignment.variant_ids[assignment.variant_ids >= 0]] = True
    is_stored[assignment.unlisted.variants] = True
    is_stored[conflicting_ids] = False
    gap_variant_ids = np.flatnonzero(~is_stored | (genotype_counts.called_counts == 0))
    is_uncalled = genotype_counts.called_counts[assignment.variant_ids] == 0
    exclusion_reasons[(exclusion_reasons == 0) & assignment.is_new & is_uncalled] = ExclusionReason.NO_CALLS

    statistics = genotype_counts.compute_statistics(metadata.batches[batch])
    frequency = np.where(assignment.is_new, statistics["frequency"][assignment.variant_ids], np.nan)
    needs_separate_site = flag_excess_alt_frequency(listing.site_indices, frequency, listing.merged_site_mask)
    assignment = replace(
        assignment, site_ids=np.where(needs_separate_site, assignment.variant_ids, assignment.site_ids)
    )
    transaction.write(
        "variants", _iter_variant_frames(listing, assignment, exclusion_reasons, statistics, batch)
    )
    transaction.write(
        "gaps",
        pl.DataFrame({"variant": gap_variant_ids, "stored": is_stored[gap_variant_ids]}).with_columns(
            batch=batch
        ),
    )
    return exclusion_reasons, len(gap_variant_ids)


def _assign_sample_ids(samples: pl.DataFrame, previous_metadata: CohortMetadata) -> pl.DataFrame:
    """Add each sample's ID, batch, shard and offset in the shard (`slot`), after the existing ones."""
    row_index = pl.int_range(pl.len())
    shard_size = shard_scan.MAX_SHARD_SAMPLES
    return samples.with_columns(
        sample=row_index + previous_metadata.next_sample,
        batch=len(previous_metadata.batches),
        shard=row_index // shard_size + previous_metadata.next_shard,
        slot=row_index % shard_size,
    )


def _write_genotypes(
    transaction: DatasetTransaction[CohortDataset],
    files: list[GenotypeFile],
    listing: BatchListing,
    assignment: VariantAssignment,
    shards: list[ShardMetadata],
    isolated_variant_ids: np.ndarray,
    lacks_chrom_y: np.ndarray,
    compression: str,
) -> None:
    """Read `files` in tasks, align their calls to the cohort, and write the `genotypes` table.

    Args:
        isolated_variant_ids: Variants that get separate table rows, so that they can be deleted afterwards.
        lacks_chrom_y: A mask of the samples whose calls on chromosome Y are set to missing.
    """
    sample_orders = listing.sample_order_by_file
    shard_size = shard_scan.MAX_SHARD_SAMPLES
    rows_per_chunk = int(np.clip(_GENOTYPES_PER_CHUNK // shards[0].samples, 128, 8192))

    paths = [file.path for file in files]

    def split_by_shard(task_item: _TaskItem) -> Iterator[tuple[str, ShardGenotypes]]:
        """Yield the genotypes of one import split by chromosome and shard, in the cohort's orientation."""
        task_spec, genotype_chunks, removed_calls = task_item
        split, variant_ids, is_swapped, has_failed_filter, unlisted = task_spec
        sample_order = sample_orders[split.file_index]
        read_count = 0
        chrom_names, run_chrom_indices = np.unique(
            [chrom for chrom, _ in split.chrom_run_lengths], return_inverse=True
        )
        chrom_indices = np.where(
            variant_ids >= 0,
            np.repeat(run_chrom_indices, [run_length for _, run_length in split.chrom_run_lengths]),
            -1,
        )
        for genotypes in split.allele_map.transform_stream(genotype_chunks, removed_calls):
            row_slice = slice(read_count, read_count + len(genotypes))
            read_count = read_count + len(genotypes)
            if sample_order is not None:
                genotypes = genotypes.select_samples(sample_order)
            if is_swapped[row_slice].any():
                genotypes = genotypes.swap_alleles(is_swapped[row_slice])
            if has_failed_filter[row_slice].any():
                genotypes = genotypes.set_rows_missing(has_failed_filter[row_slice])
            chunk_variant_ids, chunk_chroms = variant_ids[row_slice], chrom_indices[row_slice]
            chunk_unlisted = unlisted.select_rows(row_slice)
            if len(chunk_unlisted.variants):
                derived_variant_ids, site_rows, derived_genotypes = chunk_unlisted.derive_genotypes(genotypes)
                genotypes = PackedGenotypes.concat_variants([genotypes, derived_genotypes])
                chunk_variant_ids = np.append(chunk_variant_ids, derived_variant_ids)
                chunk_chroms = np.append(chunk_chroms, chunk_chroms[site_rows])
            for chrom in np.setdiff1d(chunk_chroms, -1):
                is_on_chrom = chunk_chroms == chrom
                chrom_genotypes = genotypes if is_on_chrom.all() else genotypes.select_rows(is_on_chrom)
                if chrom_names[chrom] == "Y" and lacks_chrom_y.any():
                    chrom_genotypes = PackedGenotypes.from_dosages(
                        np.where(lacks_chrom_y, MISSING_DOSAGE, chrom_genotypes.to_dosage_bytes())
                    )
                for shard_index, shard in enumerate(shards):
                    shard_genotypes = chrom_genotypes.slice_samples(
                        shard_index * shard_size, (shard_index + 1) * shard_size
                    )
                    yield (
                        str(chrom_names[chrom]),
                        ShardGenotypes(shard.shard, chunk_variant_ids[is_on_chrom], shard_genotypes),
                    )
        require(
            read_count == len(variant_ids),
            f"{paths[split.file_index]} changed while it was read, or its index is out of date. Index it "
            "again.",
        )

    def read_split(task_spec: _ImportTaskSpec) -> _TaskItem:
        split = task_spec[0]
        removed_calls: RemovedCalls = Counter()
        return (
            task_spec,
            files[split.file_index].read_genotypes(split.records, rows_per_chunk, removed_calls),
            removed_calls,
        )

    def encode_rows(task_items: Iterable[_TaskItem]) -> Iterator[pa.RecordBatch]:
        for task_item in task_items:
            yield from encode_genotype_rows(
                split_by_shard(task_item), compression != "none", isolated_variant_ids
            )
            yield from encode_removed_calls(task_item[2])

    task_specs = [
        (
            replace(
                split,
                allele_map=split.allele_map.mark_stored_sites(assignment.is_multiallelic[split.row_slice]),
            ),
            assignment.variant_ids[split.row_slice],
            assignment.is_swapped[split.row_slice],
            listing.failed_filter_mask[split.row_slice],
            assignment.unlisted.select_rows(split.row_slice),
        )
        for split in listing.splits
    ]
    if isinstance(files[0], ShuffledGenotypeSource):
        task_graph = files[0].build_read_tasks(
            [(spec[0].records, spec) for spec in task_specs], rows_per_chunk
        )
    else:
        holds_gil = needs_processes(files[0], len(listing.keys), len(listing.samples))
        task_graph = transaction.executor.map_tasks(task_specs, holds_gil).map(read_split)
    task_graph = task_graph.map_partitions(encode_rows)
    with track_task_progress(transaction.executor, "Importing genotypes"):
        logger.info(
            "Encoding %d variants of %d samples in %d tasks",
            len(listing.keys),
            len(listing.samples),
            len(task_specs),
        )
        transaction.write_from_tasks("genotypes", task_graph, "none")  # the rows are already compressed


def _iter_variant_frames(
    listing: BatchListing,
    assignment: VariantAssignment,
    exclusion_reasons: np.ndarray,
    statistics: dict[str, np.ndarray],
    batch: int,
) -> Iterator[pl.DataFrame]:
    """Yield the rows of the `variants` table for the new variants. `statistics` are indexed by variant ID."""
    for row_slice, frame in iter_with_row_slices(listing.variants):
        variant_ids = assignment.variant_ids[row_slice]
        yield frame.with_columns(
            variant=variant_ids,
            site=assignment.site_ids[row_slice],
            batch=batch,
            excluded=format_exclusion_reasons(exclusion_reasons[row_slice]),
            **{name: pl.Series(values[variant_ids], nan_to_null=True) for name, values in statistics.items()},
        ).filter(assignment.is_new[row_slice])
