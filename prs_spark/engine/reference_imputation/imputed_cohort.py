"""A temporary cohort that stores a sequenced cohort's implied reference calls as ordinary genotypes.

A gVCF or a variant-only VCF implies a call at nearly every base, and only the models determine which of those
matter. So a cohort stores the variants that any sample carries, and each sample's reference call intervals.
Code that reads genotypes is given the temporary cohort, and needs no special handling.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from prs_spark.datasets import shard_scan, withdrawals
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.cohort_tables import UNPLACED_CHROMOSOME, ShardMetadata
from prs_spark.datasets.implied_calls import (
    ImputationSites,
    has_any_reference_call,
    prepare_imputation_sites,
    scan_imputed_dosages,
)
from prs_spark.datasets.windows import ShardGenotypes, encode_genotype_rows
from prs_spark.engine.reference_imputation.sites import (
    VARIANT_COLUMNS,
    RequestedSites,
    find_required_variants,
)
from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE
from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.runtime.progress import track_task_progress
from prs_spark.spill import FrameSpillBuffer, iter_with_row_slices
from prs_spark.store.staging import STAGING_AREA
from prs_spark.store.transaction import DatasetTransaction
from prs_spark.variants.matching import ExclusionReason


def impute_reference_calls(
    cohort: CohortDataset, requested_sites: RequestedSites, selected_samples: pl.DataFrame | None = None
) -> CohortDataset:
    """Return a temporary cohort with calls at every variant that `requested_sites` may match.

    It holds `selected_samples`, or by default all samples. A cohort without implied calls is returned
    unchanged.
    """
    if not cohort.has_implied_calls:
        return cohort
    return _write_imputed_cohort(cohort, find_required_variants(cohort, requested_sites), selected_samples)


def impute_across_batches(cohort: CohortDataset) -> CohortDataset:
    """Return a cohort in which each batch has its implied calls at the variants that only others list.

    Variant IDs are unchanged. A cohort with one batch, or without implied calls, is returned unchanged.
    """
    if not cohort.has_implied_calls or len(cohort.meta.batches) == 1:
        return cohort
    variants = FrameSpillBuffer()
    for frame in cohort.iter_variant_frames(VARIANT_COLUMNS):
        variants.append(frame.with_columns(stored="variant"))
    return _write_imputed_cohort(cohort, variants)


def _write_imputed_cohort(
    cohort: CohortDataset, variants: FrameSpillBuffer, selected_samples: pl.DataFrame | None = None
) -> CohortDataset:
    """Write a cohort of `selected_samples` at `variants` to the staging directory, and return it.

    `variants` has the rows of its `variants` table, with each one's ID in `cohort` in the column `stored`.
    """
    selected_samples = cohort.read_samples() if selected_samples is None else selected_samples
    shard_size = shard_scan.MAX_SHARD_SAMPLES
    row_index = pl.int_range(pl.len())
    samples = selected_samples.with_columns(shard=row_index // shard_size, slot=row_index % shard_size)
    shards = [
        ShardMetadata(shard_samples["shard"][0], len(shard_samples), sorted(set(shard_samples["batch"])))
        for shard_samples in samples.partition_by("shard")
    ]
    sites = prepare_imputation_sites(cohort, variants)
    metadata = replace(cohort.meta, variants=variants.row_count, shards=shards, next_shard=len(shards))
    staging_path = STAGING_AREA.get().create_staging_path(CohortDataset.list_tables)
    with DatasetTransaction(cohort.executor, staging_path, CohortDataset) as transaction:
        with track_task_progress(cohort.executor, "Imputing reference calls"):
            shard_genotypes = scan_imputed_dosages(cohort, selected_samples, sites).flat_map(
                partial(_split_by_shard, shards)
            )
            genotype_rows = shard_genotypes.map_partitions(
                partial(encode_genotype_rows, compress=len(samples) >= shard_size // 8)
            )
            transaction.write_from_tasks("genotypes", genotype_rows, "none")
            transaction.write("variants", _iter_variant_frames(cohort, variants, sites))
        transaction.write("samples", samples)
        transaction.write("withdrawn", withdrawals.read_withdrawn_hashes(cohort))
        imputed_cohort = transaction.commit(
            build=cohort.build, metadata=metadata, summary={}, options={}, inputs=[cohort]
        )
    imputed_cohort.label = cohort.label
    imputed_cohort.first_batch_samples = cohort.first_batch_samples
    return imputed_cohort


def _split_by_shard(
    shards: list[ShardMetadata], dosage_chunk: tuple[int, np.ndarray]
) -> Iterator[tuple[str, ShardGenotypes]]:
    """Yield each shard's part of `dosage_chunk`: a first variant ID, and dosages as (variants, samples)."""
    first_variant_id, dosages = dosage_chunk
    variant_ids = np.arange(first_variant_id, first_variant_id + len(dosages), dtype=np.int32)
    sample_start = 0
    for shard in shards:
        genotypes = PackedGenotypes.from_dosages(dosages[:, sample_start : sample_start + shard.samples])
        yield UNPLACED_CHROMOSOME, ShardGenotypes(shard.shard, variant_ids, genotypes)
        sample_start += shard.samples


def _iter_variant_frames(
    cohort: CohortDataset, variants: FrameSpillBuffer, sites: ImputationSites
) -> Iterator[pl.DataFrame]:
    """Yield the rows of the temporary `variants` table, with every variant assigned to the first batch.

    At a variant that it did not list, the first batch has reference calls or no calls, which determines the
    frequency and the exclusion reason.
    """
    reference_dosages = sites.frame["reference"].to_numpy()
    has_reference_call = np.zeros(len(reference_dosages), bool)
    # If every sample of a sequenced first batch was withdrawn, use the next sequenced batch's intervals.
    sequenced_batches = [batch for batch in cohort.remaining_batches if batch in cohort.meta.sequenced]
    if 0 in cohort.meta.sequenced and sequenced_batches:
        has_reference_call = has_any_reference_call(
            cohort, sequenced_batches[0], sites.frame["locus"].to_numpy()
        )
        has_reference_call &= reference_dosages != MISSING_DOSAGE
    is_in_first_batch = pl.col("batch").eq_missing(0)
    no_calls_label = ExclusionReason.NO_CALLS.label
    for row_slice, frame in iter_with_row_slices(variants):
        is_called = pl.Series(has_reference_call[row_slice])
        exclusion_reason = pl.coalesce(
            pl.col("excluded").replace(no_calls_label, None), pl.when(~is_called).then(pl.lit(no_calls_label))
        )
        yield frame.with_columns(
            batch=0,
            excluded=pl.when(is_in_first_batch).then("excluded").otherwise(exclusion_reason),
            frequency=pl.when(is_in_first_batch)
            .then("frequency")
            .when(is_called)
            .then(pl.Series(reference_dosages[row_slice] / (2 * DOSAGE_SCALE))),
            info=pl.when(is_in_first_batch).then("info"),
            missingness=None,
        )
