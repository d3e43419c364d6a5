"""Genotype scans in which each task reads many variants from one shard at a time."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from prs_spark.datasets.cohort_tables import CohortTables
from prs_spark.datasets.windows import GENOTYPE_COLUMNS, ShardGenotypes, decode_genotype_rows, get_window_keys
from prs_spark.errors import CorruptDatasetError
from prs_spark.kernels.window_codec import VARIANTS_PER_WINDOW
from prs_spark.planning.genotypes import GenotypeDimensions, ShardTile, plan_shard_scan
from prs_spark.runtime.executor import TaskGraph
from prs_spark.runtime.record_batches import RecordBatches, split_by_key
from prs_spark.store.checksums import VerifiedProjection
from prs_spark.store.table_io import ScanSplit, TaskInput, TaskSpec
from prs_spark.variants.bitmap import VariantBitmap

logger = logging.getLogger(__name__)

MAX_SHARD_SAMPLES = 32_768


@dataclass(frozen=True)
class GenotypeRowDecoder:
    """Verifies the checksums of rows of the genotypes table and decodes them, in a task."""

    projection: VerifiedProjection
    shard_sizes: dict[int, int]

    @staticmethod
    def from_cohort(cohort: CohortTables) -> "GenotypeRowDecoder":
        return GenotypeRowDecoder(
            cohort.create_projection("genotypes", GENOTYPE_COLUMNS), cohort.meta.shard_sizes
        )

    def __call__(
        self, batches: RecordBatches, variant_indices: np.ndarray, variants_per_chunk: int
    ) -> Iterator[ShardGenotypes]:
        """Decode `batches` like `decode_batches`, and retain only the sorted `variant_indices`."""
        chunks = self.decode_batches(batches, variants_per_chunk)
        return filter(None, (chunk.select_variants(variant_indices) for chunk in chunks))

    def decode_batches(self, batches: RecordBatches, variants_per_chunk: int) -> Iterator[ShardGenotypes]:
        """Verify the checksums of `batches`, and decode about `variants_per_chunk` variants at a time."""
        return (
            chunk
            for batch in self.projection.verify_checksums(batches)
            for chunk in self.decode_batch(batch, variants_per_chunk)
        )

    def decode_batch(self, batch: pa.RecordBatch, variants_per_chunk: int) -> Iterator[ShardGenotypes]:
        """Decode an already verified `batch`. Raise a `CorruptDatasetError` if a row cannot be decoded."""
        try:
            for shard_rows in split_by_key(batch, "shard"):
                shard_size = self.shard_sizes[shard_rows["shard"][0].as_py()]
                yield from decode_genotype_rows(shard_rows, shard_size, variants_per_chunk)
        except (ValueError, OSError) as error:
            raise CorruptDatasetError(
                self.projection.dataset_label, "a row of its table genotypes cannot be decoded"
            ) from error


def get_variant_row_keys(cohort: CohortTables, variant_indices: np.ndarray) -> np.ndarray:
    """Return the `variant` keys of the genotype rows that may store the sorted `variant_indices`.

    Format 1 stores one row per variant. Later formats store one per window, keyed by its first variant.
    """
    format_versions = {shard.format_version for shard in cohort.meta.shards}
    if 1 not in format_versions:
        return get_window_keys(variant_indices)
    if len(format_versions) == 1:
        return variant_indices
    return np.union1d(variant_indices, get_window_keys(variant_indices))


def get_window_row_keys(cohort: CohortTables, window_indices: np.ndarray) -> np.ndarray:
    """Return the `variant` keys of all genotype rows of the sorted `window_indices`."""
    has_format1 = any(shard.format_version == 1 for shard in cohort.meta.shards)
    keys_per_window = VARIANTS_PER_WINDOW if has_format1 else 1
    return (window_indices[:, None] * VARIANTS_PER_WINDOW + np.arange(keys_per_window)).ravel()


def get_tile_slice(tile: ShardTile, item_count: int) -> slice:
    """Return the slice of `item_count` items that `tile` covers, when a shard's splits divide them evenly."""
    return slice(
        item_count * tile.split_index // tile.split_count,
        item_count * (tile.split_index + 1) // tile.split_count,
    )


def scan_shards(
    cohort: CohortTables, variant_indices: np.ndarray, shard_ids: Sequence[int], batch_size: int = 512
) -> TaskGraph:
    """Return a task graph that yields the sorted `variant_indices` as `ShardGenotypes`, shard by shard.

    Each stored pair of a shard and a variant occurs once. An item has up to about `batch_size` variants.
    """
    cohort.verify_row_count("genotypes")
    shard_sizes = cohort.meta.shard_sizes
    decoder = GenotypeRowDecoder.from_cohort(cohort)
    row_keys = get_variant_row_keys(cohort, variant_indices)
    scan = cohort.create_scan("genotypes", decoder.projection.scan_columns, {"variant": row_keys})
    dimensions = GenotypeDimensions(
        [shard_sizes[shard_id] for shard_id in shard_ids], len(variant_indices), cohort.meta.dosages
    )
    variant_bitmap = VariantBitmap.from_variant_ids(variant_indices)

    def create_scan_split(tile: ShardTile) -> ScanSplit:
        tile_keys = row_keys[get_tile_slice(tile, len(row_keys))]
        return ScanSplit(
            scan,
            {
                "shard": [shard_ids[tile.shard_index]],
                "variant": range(tile_keys[0], tile_keys[-1] + 1) if len(tile_keys) else [],
            },
        )

    def read_genotypes(task_input: TaskInput) -> Iterator[ShardGenotypes]:
        batches = (batch for _, split_batches in task_input.streamed_inputs for batch in split_batches)
        return decoder(batches, variant_bitmap.to_variant_ids(), batch_size)

    task_specs = [
        TaskSpec(None, list(map(create_scan_split, tiles)))
        for tiles in plan_shard_scan(dimensions, cohort.io.cluster)
    ]
    logger.info(
        "Scanning %d variants of %d shards in %d tasks", len(variant_indices), len(shard_ids), len(task_specs)
    )
    return cohort.io.assign_tasks(task_specs, batch_size).flat_map(read_genotypes)


def scan_samples(
    cohort: CohortTables, variant_indices: np.ndarray, sample_offsets_by_shard: dict[int, np.ndarray]
) -> TaskGraph:
    """Scan like `scan_shards`, and retain only the samples at `sample_offsets_by_shard` in each shard."""

    def select_samples(chunk: ShardGenotypes) -> ShardGenotypes:
        sample_offsets = sample_offsets_by_shard[chunk.shard_id]
        if len(sample_offsets) == chunk.genotypes.sample_count:
            return chunk
        return replace(chunk, genotypes=chunk.genotypes.to_dense().select_samples(sample_offsets))

    # A chunk has about 2^23 genotypes.
    variants_per_chunk = int(np.clip((1 << 23) // max(cohort.meta.shard_sizes.values()), 256, 4096))
    chunks = scan_shards(cohort, variant_indices, list(sample_offsets_by_shard), variants_per_chunk)
    return chunks.map(select_samples)
