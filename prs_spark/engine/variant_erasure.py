"""Erasure of what a cohort's `variants` and `gaps` tables reveal about the genotypes of removed samples."""

import numpy as np
import polars as pl

from prs_spark.datasets.base import SITE_COLUMNS
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.cohort_tables import CohortMetadata
from prs_spark.datasets.genotype_counts import BatchGenotypeCounts
from prs_spark.store.transaction import DatasetTransaction
from prs_spark.variants.matching import ExclusionReason

_STATISTIC_COLUMNS = ["frequency", "missingness", "info"]

IS_ERASED = pl.all_horizontal(
    pl.col("chrom", "id").is_null(), pl.col("excluded").eq_missing(ExclusionReason.NO_CALLS.label)
)


def erase_variant_traces(
    transaction: DatasetTransaction[CohortDataset], metadata: CohortMetadata, removed_samples: pl.DataFrame
) -> None:
    """Rewrite `variants` and `gaps` after the shards of `metadata` were written without `removed_samples`.

    A private variant retains its ID, which the genotype windows refer to, and loses its site and alleles.
    """
    cohort = transaction.base_dataset
    assert cohort
    batches = removed_samples["batch"].unique().to_list()
    remaining_cohort = transaction.get_uncommitted_snapshot(metadata)
    private_variant_ids = _find_private_variants(cohort, remaining_cohort, removed_samples)
    is_private = pl.col("variant").is_in(private_variant_ids.implode()) & pl.col("batch").is_in(
        metadata.sequenced
    )
    erased_columns = [
        pl.when(~is_private).then(pl.col(*SITE_COLUMNS, *_STATISTIC_COLUMNS)),
        pl.when(is_private)
        .then(pl.lit(ExclusionReason.NO_CALLS.label))
        .otherwise("excluded")
        .alias("excluded"),
    ]
    statistics = _recompute_statistics(
        remaining_cohort, cohort.read("variants", ["variant", "batch"]), batches
    )
    if len(statistics) or len(private_variant_ids):
        frames = (
            frame.update(statistics, "variant", include_nulls=True)
            for frame in cohort.iter_sorted("variants")
        )
        transaction.overwrite_table("variants", (frame.with_columns(erased_columns) for frame in frames))
    # The gaps of a later batch are the complement of the variants that its samples have.
    stored_batches = {0, *(batch for shard in metadata.shards for batch in shard.batches)}
    if set(batches) - stored_batches:
        transaction.overwrite_table("gaps", cohort.read("gaps").filter(pl.col("batch").is_in(stored_batches)))


def _recompute_statistics(
    remaining_cohort: CohortDataset, variants: pl.DataFrame, batches: list[int]
) -> pl.DataFrame:
    """Return `variant` and its statistics in `remaining_cohort`, for the `variants` of `batches`.

    Subtracting the remaining genotypes from the old statistics would reveal the sum of the removed ones. The
    new statistics come from the shards that hold the variant's batch, or from all shards if none does.
    """
    frames = [pl.DataFrame(schema={"variant": pl.Int32} | dict.fromkeys(_STATISTIC_COLUMNS, pl.Float64))]
    variants_by_batch = variants.filter(pl.col("batch").is_in(batches)).partition_by("batch", as_dict=True)
    for (batch,), batch_variants in variants_by_batch.items():
        shards = [
            shard for shard in remaining_cohort.meta.shards if batch in shard.batches
        ] or remaining_cohort.meta.shards
        genotype_counts = BatchGenotypeCounts.read(remaining_cohort, sorted(shard.shard for shard in shards))
        statistics = genotype_counts.compute_statistics(sum(shard.samples for shard in shards))
        variant_ids = batch_variants["variant"].to_numpy()
        # A later sequenced batch stores a variant only if it has carriers, so a frequency from such batches
        # alone would be biased.
        is_biased = remaining_cohort.has_implied_calls and not any(batch in shard.batches for shard in shards)
        columns = {
            name: np.where(is_biased, np.nan, values[variant_ids]) for name, values in statistics.items()
        }
        frames.append(pl.DataFrame({"variant": variant_ids, **columns}, nan_to_null=True))
    return pl.concat(frames)


def _find_private_variants(
    old_cohort: CohortDataset, new_cohort: CohortDataset, removed_samples: pl.DataFrame
) -> pl.Series:
    """Return the IDs of the variants with carriers in the shards of `removed_samples`, and none afterwards.

    Only a sequenced cohort can drop such a variant, since its reference calls cover the site.
    """
    if not old_cohort.meta.sequenced:
        return pl.Series(dtype=pl.Int32)
    had_carriers = (
        BatchGenotypeCounts.read(old_cohort, removed_samples["shard"].unique().sort().to_list()).dosage_sums
        > 0
    )
    has_carriers = BatchGenotypeCounts.read(new_cohort, sorted(new_cohort.meta.shard_sizes)).dosage_sums > 0
    return pl.Series(np.flatnonzero(had_carriers & ~has_carriers), dtype=pl.Int32)
