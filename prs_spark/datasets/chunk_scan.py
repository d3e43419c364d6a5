"""Genotype scans in which each task reads a chunk of variants from every shard, to sum over all samples."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import polars as pl

from prs_spark.datasets.cohort_tables import CohortTables
from prs_spark.datasets.shard_scan import GenotypeRowDecoder, get_variant_row_keys
from prs_spark.kernels.window_codec import VARIANTS_PER_WINDOW
from prs_spark.planning.cluster import partition_by_cost
from prs_spark.planning.genotypes import GenotypeDimensions, plan_variant_scan
from prs_spark.runtime.executor import TaskGraph
from prs_spark.stats.genotype_chunk import GenotypeChunk, ShardSamples
from prs_spark.store.exchange import stream_results
from prs_spark.store.layout import RowSelection
from prs_spark.store.table_io import ScanSplit, TaskInput, TaskSpec
from prs_spark.variants.bitmap import VariantBitmap

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 48 << 20
_BATCH_SIZE = 512


@dataclass(frozen=True)
class ChunkScanner:
    """Scans the genotypes of a cohort's selected samples, chunk by chunk and without a shuffle.

    The samples of every chunk are in cohort order.
    """

    cohort: CohortTables
    samples_by_shard: dict[int, ShardSamples]
    sample_count: int

    @staticmethod
    def from_cohort(cohort: CohortTables, samples: pl.DataFrame) -> "ChunkScanner":
        """Create a scanner for `samples`, which are rows of the cohort's samples table in cohort order."""
        shard_sizes = cohort.meta.shard_sizes
        samples_by_shard = {}
        start = 0
        for shard_rows in samples.partition_by("shard"):
            shard_id = shard_rows["shard"][0]
            stop = start + len(shard_rows)
            is_full_shard = len(shard_rows) == shard_sizes[shard_id]
            sample_offsets = slice(0, len(shard_rows)) if is_full_shard else shard_rows["slot"].to_numpy()
            samples_by_shard[shard_id] = ShardSamples(
                slice(start, stop), sample_offsets, shard_sizes[shard_id]
            )
            start = stop
        return ChunkScanner(cohort, samples_by_shard, len(samples))

    def map_chunks(
        self,
        variant_indices: np.ndarray,
        function: Callable[[GenotypeChunk], Any],
        values_per_variant: int,
        extra_bytes_per_variant: int = 0,
        seconds_per_genotype: float = 0,
    ) -> Iterator[tuple[slice, Any]]:
        """Apply `function` to chunks of genotypes in tasks, and stream the results to the driver in order.

        Args:
            variant_indices: The sorted cohort variants to scan.
            function: Computes the result of one chunk.
            values_per_variant: Approximately how many numbers `function` returns per variant.
            extra_bytes_per_variant: The working memory of `function`, in addition to the genotypes.
            seconds_per_genotype: The CPU time of `function`, if it costs more than a few sums.

        Returns:
            For each chunk, its slice of `variant_indices` and its result.
        """
        variant_chunks = self.split_into_chunks(
            variant_indices, extra_bytes_per_variant + 8 * values_per_variant, seconds_per_genotype
        )
        chunk_sizes = np.array(list(map(len, variant_chunks)))

        def apply_function(indexed_chunk: tuple[int, GenotypeChunk]) -> tuple[int, Any]:
            chunk_index, chunk = indexed_chunk
            return chunk_index, function(chunk)

        task_graph = self.scan_chunks(variant_chunks, seconds_per_genotype).map(apply_function)
        chunk_slices = starmap(slice, pairwise(np.cumsum([0, *chunk_sizes]).tolist()))
        return zip(
            chunk_slices, stream_results(task_graph, 4 * values_per_variant * chunk_sizes), strict=True
        )

    def split_into_chunks(
        self,
        variant_indices: np.ndarray,
        extra_bytes_per_variant: int = 0,
        seconds_per_genotype: float = 0,
        max_chunk_bytes: int = _CHUNK_BYTES,
    ) -> list[np.ndarray]:
        """Split the sorted `variant_indices` into chunks that fit in memory, with at least one per task.

        All chunks but the last have the same size, which is a multiple of the window size. `map_chunks`
        describes `extra_bytes_per_variant` and `seconds_per_genotype`.
        """
        variant_count = len(variant_indices)
        stored_sample_count = sum(shard.shard_size for shard in self.samples_by_shard.values())
        bytes_per_variant = stored_sample_count * self.cohort.meta.bits_per_genotype // 8
        max_chunk_size = max(
            VARIANTS_PER_WINDOW, max_chunk_bytes // (bytes_per_variant + extra_bytes_per_variant + 1)
        )
        task_count = self._choose_task_count(variant_count, seconds_per_genotype)
        # -(-a // b) is division rounded up.
        chunk_count = task_count * -(-variant_count // (task_count * max_chunk_size))
        chunk_size = VARIANTS_PER_WINDOW * -(-variant_count // (chunk_count * VARIANTS_PER_WINDOW))
        return [variant_indices[start : start + chunk_size] for start in range(0, variant_count, chunk_size)]

    def _choose_task_count(self, variant_count: int, seconds_per_genotype: float) -> int:
        shard_sizes = [shard.shard_size for shard in self.samples_by_shard.values()]
        dimensions = GenotypeDimensions(shard_sizes, variant_count, self.cohort.meta.dosages)
        compute_seconds = seconds_per_genotype * variant_count * self.sample_count
        return plan_variant_scan(dimensions, self.cohort.io.cluster, compute_seconds)

    def scan_chunks(self, variant_chunks: Sequence[np.ndarray], seconds_per_genotype: float = 0) -> TaskGraph:
        """Return a task graph whose items are (index in `variant_chunks`, `GenotypeChunk`).

        Each chunk is a sorted array of variant indices, and each task reads consecutive chunks.
        """
        task_specs = self.plan_tasks(variant_chunks, seconds_per_genotype)
        return self.assign_tasks(task_specs).flat_map(self.create_chunk_reader())

    def assign_tasks(self, tasks: Sequence[TaskSpec]) -> TaskGraph:
        """Return a task graph with one `TaskInput` item for each of `tasks`."""
        return self.cohort.io.assign_tasks(tasks, _BATCH_SIZE)

    def create_chunk_reader(self) -> Callable[[TaskInput], Iterator[tuple[int, GenotypeChunk]]]:
        """Return the task function that yields the index and the genotypes of each of a task's chunks."""
        decoder = GenotypeRowDecoder.from_cohort(self.cohort)
        return partial(_read_chunks, decoder, self.samples_by_shard, self.sample_count)

    def plan_tasks(
        self, variant_chunks: Sequence[np.ndarray], seconds_per_genotype: float = 0
    ) -> list[TaskSpec]:
        """Distribute `variant_chunks` over tasks, and return specifications that a caller may extend.

        A task's parameters have one tuple per chunk: its index, a bitmap of its variants, and a bitmap of the
        keys of the genotype rows that store them.
        """
        cohort = self.cohort
        cohort.verify_row_count("genotypes")
        decoder = GenotypeRowDecoder.from_cohort(cohort)
        row_keys_by_chunk = [get_variant_row_keys(cohort, chunk) for chunk in variant_chunks]
        all_row_keys = np.unique(np.concatenate(row_keys_by_chunk))
        selection: RowSelection = {"shard": sorted(self.samples_by_shard), "variant": all_row_keys}
        scan = cohort.create_scan("genotypes", decoder.projection.scan_columns, selection)
        chunk_sizes = np.array(list(map(len, variant_chunks)))
        task_count = self._choose_task_count(int(chunk_sizes.sum()), seconds_per_genotype)
        task_specs = []
        for chunk_slice in partition_by_cost(chunk_sizes, task_count):
            task_parameters = [
                (
                    chunk_index,
                    VariantBitmap.from_variant_ids(variant_chunks[chunk_index]),
                    VariantBitmap.from_variant_ids(row_keys_by_chunk[chunk_index]),
                )
                for chunk_index in range(chunk_slice.start, chunk_slice.stop)
            ]
            task_key_arrays = row_keys_by_chunk[chunk_slice]
            key_range = range(
                min(keys[0] for keys in task_key_arrays), max(keys[-1] for keys in task_key_arrays) + 1
            )
            required_keys = np.unique(np.concatenate(task_key_arrays))
            # Variants that a later batch added are stored at the end of the table. A chunk in genome order
            # can therefore span a key range that mostly belongs to other tasks.
            keys_in_range_count = np.diff(all_row_keys.searchsorted([key_range.start, key_range.stop]))
            is_scattered = keys_in_range_count > 2 * len(required_keys)
            scan_split = ScanSplit(scan, {"variant": required_keys if is_scattered else key_range})
            task_specs.append(TaskSpec(task_parameters, random_access_inputs=[scan_split]))
        logger.info(
            "Scanning %d variants of %d samples: %d chunks in %d tasks",
            chunk_sizes.sum(),
            self.sample_count,
            len(variant_chunks),
            len(task_specs),
        )
        return task_specs


def _read_chunks(
    decoder: GenotypeRowDecoder,
    samples_by_shard: dict[int, ShardSamples],
    sample_count: int,
    task_input: TaskInput,
) -> Iterator[tuple[int, GenotypeChunk]]:
    """Read the chunks that `plan_tasks` assigned to this task, and yield each with its index."""
    read_genotype_rows = task_input.random_access_inputs[0]
    for chunk_index, variant_bitmap, row_key_bitmap in task_input.parameters:
        variant_indices = variant_bitmap.to_variant_ids()
        fragments_by_shard = defaultdict(list)
        record_batches = read_genotype_rows({"variant": row_key_bitmap.to_variant_ids()})
        for fragment in decoder(record_batches, variant_indices, _BATCH_SIZE):
            chunk_rows = np.searchsorted(variant_indices, fragment.variant_indices)
            fragments_by_shard[fragment.shard_id].append((chunk_rows, fragment.genotypes.to_compact()))
        yield (
            chunk_index,
            GenotypeChunk(
                len(variant_indices),
                sample_count,
                [
                    (samples_by_shard[shard_id], fragments_by_shard[shard_id])
                    for shard_id in sorted(fragments_by_shard)
                ],
            ),
        )
