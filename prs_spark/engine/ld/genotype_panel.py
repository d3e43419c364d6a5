"""The selected samples and variants of an LD reference, and their cross-products in tasks."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import polars as pl
import pyarrow as pa

from prs_spark.datasets.chunk_scan import ChunkScanner
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.cohort_tables import get_sample_offsets_by_shard
from prs_spark.datasets.shard_scan import scan_samples
from prs_spark.datasets.windows import ShardGenotypes
from prs_spark.errors import require
from prs_spark.formats.regions import read_variant_list
from prs_spark.formats.sites import get_chromosome_sort_key
from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.methods.core.ld import compute_cross_products
from prs_spark.runtime.executor import TaskGraph
from prs_spark.runtime.record_batches import RecordBatches, binary_to_matrix, matrix_to_binary, split_by_key
from prs_spark.stats.genotype_chunk import GenotypeChunk
from prs_spark.variants.keys import KEY_COLUMNS, find_first_occurrences, is_duplicated

_ROWS_PER_FRAME = 1 << 19
_SHUFFLE_SCHEMA = pa.schema(
    {"group": pa.int32(), "shard": pa.int32(), "bits": pa.int32(), "row": pa.int32(), "calls": pa.binary()}
)


@dataclass(frozen=True)
class GenotypePanel:
    cohort: CohortDataset
    sample_offsets_by_shard: dict[int, np.ndarray]
    # The columns `variant chrom pos frequency sd`, in genome order. IDs and alleles would take gigabytes.
    variants: pl.DataFrame

    @property
    def sample_count(self) -> int:
        return sum(map(len, self.sample_offsets_by_shard.values()))

    def iter_variant_frames(self) -> Iterator[pl.DataFrame]:
        """Yield the variants with all their columns, a bounded number at a time."""
        for frame in self.variants.iter_slices(_ROWS_PER_FRAME):
            selection = {"variant": np.sort(frame["variant"].to_numpy())}
            site_columns = self.cohort.read("variants", ["variant", *KEY_COLUMNS[:-1], "site"], selection)
            yield frame.select("variant", "frequency", "sd").join(
                site_columns, "variant", maintain_order="left"
            )

    def compute_cross_products(self, starts: np.ndarray, stops: np.ndarray) -> TaskGraph:
        """Return tasks that yield (i, cross-products of the variants `starts[i]:stops[i]`).

        The ranges must be sorted, and may overlap. The genotypes are shuffled by range.
        """
        variant_ids = self.variants["variant"].to_numpy()
        mean_dosages = 2 * self.variants["frequency"].to_numpy().astype(np.float32)
        sample_count_by_shard = {
            shard: len(offsets) for shard, offsets in self.sample_offsets_by_shard.items()
        }
        row_by_variant = np.zeros(variant_ids.max() + 1, np.int32)
        row_by_variant[variant_ids] = np.arange(len(variant_ids))
        covering_range_counts = np.cumsum(
            np.bincount(starts, minlength=len(variant_ids) + 1)
            - np.bincount(stops, minlength=len(variant_ids) + 1)
        )

        def assign_to_ranges(shard_genotypes: ShardGenotypes) -> Iterator[pa.RecordBatch]:
            """Yield a shard's genotypes as rows of `_SHUFFLE_SCHEMA`, once for each range they lie in."""
            row_indices = row_by_variant[shard_genotypes.variant_indices]
            genotypes = shard_genotypes.genotypes.to_dense()
            first_range = np.searchsorted(stops, row_indices.min(), "right")
            stop_range = np.searchsorted(starts, row_indices.max(), "right")
            for range_index in range(first_range, stop_range):
                is_in_range = (row_indices >= starts[range_index]) & (row_indices < stops[range_index])
                if row_count := int(is_in_range.sum()):
                    constants = [
                        np.full(row_count, value)
                        for value in (range_index, shard_genotypes.shard_id, genotypes.bits_per_call)
                    ]
                    yield pa.record_batch(
                        [*constants, row_indices[is_in_range], matrix_to_binary(genotypes.data[is_in_range])],
                        names=_SHUFFLE_SCHEMA.names,
                    )

        def unpack_batches(
            shard: int, batches: RecordBatches, first_row: int
        ) -> Iterator[tuple[np.ndarray, PackedGenotypes]]:
            """Yield each batch's variant indices, relative to `first_row`, and its genotypes."""
            for batch in batches:
                calls = binary_to_matrix(batch["calls"])
                genotypes = PackedGenotypes(calls, batch["bits"][0].as_py(), sample_count_by_shard[shard])
                yield batch["row"].to_numpy() - first_row, genotypes

        def multiply_range(item: tuple[int, RecordBatches]) -> tuple[int, np.ndarray]:
            """Return a range's index and its cross-products, accumulated one shard at a time."""
            range_index, batches = item
            start, stop = starts[range_index], stops[range_index]
            shard_batches = (
                shard_batch for batch in batches for shard_batch in split_by_key(batch, "shard", "bits")
            )
            batches_by_shard = groupby(shard_batches, lambda batch: batch["shard"][0].as_py())
            shards = (unpack_batches(shard, group, start) for shard, group in batches_by_shard)
            return range_index, compute_cross_products(shards, mean_dosages[start:stop])

        shuffle_rows = scan_samples(
            self.cohort, np.sort(variant_ids[covering_range_counts[:-1] > 0]), self.sample_offsets_by_shard
        ).flat_map(assign_to_ranges)
        task_count = min(len(starts), max(4 * self.cohort.executor.parallelism, len(starts) // 50))
        return shuffle_rows.group_by_key(
            _SHUFFLE_SCHEMA, "group", ["shard", "bits"], len(starts), task_count
        ).map(multiply_range)


def build_genotype_panel(
    cohort: CohortDataset, samples: pl.DataFrame, extract: str | None, min_maf: float
) -> tuple[GenotypePanel, dict[str, int]]:
    """Select the variants of `cohort` for LD, and compute their frequencies and SDs in `samples`.

    Returns the panel, and the number of excluded variants by reason.
    """
    is_listed = read_variant_list(extract, cohort.meta.autosome_count) if extract else pl.lit(True)
    is_mapped = pl.col("pos").is_not_null() & ~pl.col("chrom").is_in(["Y", "MT"])
    filter_columns = {"listed": is_listed, "usable": pl.col("excluded").is_null(), "placed": is_mapped}
    frames = cohort.iter_sorted("variants", ["variant", "chrom", "pos", "id", "excluded"])
    variants = pl.concat(
        frame.select("variant", pl.col("chrom").cast(pl.Categorical), "pos", **filter_columns)
        for frame in frames
    )
    excluded_counts: dict[str, int] = {}

    def apply_filter(reason: str, predicate: pl.Expr) -> None:
        """Keep the variants that satisfy `predicate`, and count the others under `reason`."""
        nonlocal variants
        previous_count = len(variants)
        variants = variants.filter(predicate)
        if len(variants) < previous_count:
            excluded_counts[reason] = previous_count - len(variants)
        require(
            len(variants),
            f"No variant of {cohort.label} is left for LD; the last were excluded as: {reason}. Check the "
            "genotypes, and any filters given to `ld`.",
        )

    if extract:
        apply_filter(f"not in {os.path.basename(extract)}", pl.col("listed"))
    apply_filter("duplicate or without calls", pl.col("usable"))
    apply_filter("failed QC", ~pl.col("variant").is_in(pl.Series(cohort.failed_variant_indices).implode()))
    apply_filter("unplaced, or on Y or MT", pl.col("placed"))
    variants = variants.drop(filter_columns)
    offsets_by_shard = get_sample_offsets_by_shard(samples)
    variant_ids = variants["variant"].to_numpy()
    moments = np.zeros((3, len(variants)))
    for variant_slice, chunk_moments in ChunkScanner.from_cohort(cohort, samples).map_chunks(
        variant_ids, GenotypeChunk.sum_moments, 2 * len(moments)
    ):
        moments[:, variant_slice] = chunk_moments
    call_counts = np.maximum(moments[0], 1)
    mean_dosages = moments[1] / call_counts
    variants = variants.with_columns(
        frequency=mean_dosages / 2, sd=np.sqrt(np.maximum(moments[2] / call_counts - mean_dosages**2, 0))
    )
    del moments, call_counts, mean_dosages
    apply_filter("does not vary", pl.col("sd") > 1e-6)
    apply_filter("rare", 0.5 - (pl.col("frequency") - 0.5).abs() >= min_maf)
    return GenotypePanel(cohort, offsets_by_shard, _sort_by_position(cohort, variants)), excluded_counts


def _sort_by_position(cohort: CohortDataset, variants: pl.DataFrame) -> pl.DataFrame:
    """Sort `variants` by position, breaking ties by their unordered pair of alleles."""
    sorted_chromosomes = sorted(variants["chrom"].unique().cast(pl.String), key=get_chromosome_sort_key)
    chrom_indices = variants["chrom"].cast(pl.Enum(sorted_chromosomes)).to_physical().to_numpy()
    locus = chrom_indices.astype(np.int64) << 32 | variants["pos"].to_numpy()
    tied_indices = np.flatnonzero(is_duplicated(find_first_occurrences(locus)))
    allele_ranks = np.zeros(len(locus), np.int32)
    if len(tied_indices):
        allele_columns = ["effect_allele", "other_allele"]
        tied_alleles = cohort.read(
            "variants",
            ["variant", *allele_columns],
            {"variant": variants["variant"].to_numpy()[tied_indices]},
        )
        by_alleles = pl.arg_sort_by(
            pl.min_horizontal(allele_columns), pl.max_horizontal(allele_columns), "variant"
        )
        allele_ranks[tied_indices[tied_alleles.sort("variant").select(by_alleles).to_series()]] = np.arange(
            len(tied_indices)
        )
    return variants[np.lexsort([allele_ranks, locus])]
