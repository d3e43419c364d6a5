"""Kinship of all sample pairs: one job writes genotype bit planes, and another compares tiles of pairs."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import polars as pl

from prs_spark.datasets import shard_scan
from prs_spark.datasets.chunk_scan import ChunkScanner
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.errors import require
from prs_spark.kernels import kinship
from prs_spark.kernels.kinship import PAIR_COUNT_NAMES, WORDS_PER_STAGE
from prs_spark.planning.kinship import plan_kinship_tiles
from prs_spark.stats.genotype_chunk import GenotypeChunk
from prs_spark.stats.kinship import MIN_KINSHIP_BY_DEGREE, count_resolvable_degrees, estimate_kinship_se
from prs_spark.store.exchange import BlockReader, ExchangeBlock, ExchangeStore
from prs_spark.store.table_io import TaskInput

logger = logging.getLogger(__name__)

MAX_KINSHIP_VARIANTS = 100_000

_SAMPLES_PER_BLOCK = 1024
_ENCODE_SECONDS_PER_GENOTYPE = 1e-9
_GENOTYPES_PER_TILE = 1 << 24
_MAX_RELATIVES_PER_SAMPLE = 100  # on average
_EXTRA_PAIR_CAPACITY = 1_000_000


@dataclass(frozen=True)
class _BitPlaneWriter:
    """Encodes genotypes as bit planes, in one exchange block per block of samples and 64-bit word.

    A chunk of adjacent variants fills one word of each screening stage, so every stage spans the genome.
    """

    stage_count: int
    boundaries_by_subset: list[
        np.ndarray
    ]  # each sample subset's block boundaries, as indices into all samples
    readers: list[Callable[[TaskInput], Iterator[tuple[int, GenotypeChunk]]]]

    def __call__(self, task_input: TaskInput) -> Iterator[ExchangeBlock]:
        """Yield the task's bit planes, with the sample block as partition key and the word as block key."""
        subset_index, scan_parameters = task_input.parameters
        boundaries = self.boundaries_by_subset[subset_index]
        first_block = sum(
            len(earlier_boundaries) - 1 for earlier_boundaries in self.boundaries_by_subset[:subset_index]
        )
        for word_index, chunk in self.readers[subset_index](replace(task_input, parameters=scan_parameters)):
            planes = self._encode_bit_planes(word_index, chunk)
            for block_index, (start, stop) in enumerate(pairwise(boundaries - boundaries[0]), first_block):
                yield ExchangeBlock.from_object(
                    block_index, word_index, 0, np.ascontiguousarray(planes[:, :, start:stop])
                )

    def _encode_bit_planes(self, word_index: int, chunk: GenotypeChunk) -> np.ndarray:
        """Return the bit planes (stages, 2, samples) of `chunk`."""
        # Variants are assigned round-robin, so that all stages get equally many.
        variant_order = np.random.default_rng(word_index).permutation(chunk.variant_count)
        bit_positions = (
            64 * ((variant_order + word_index) % self.stage_count) + variant_order // self.stage_count
        )
        planes = np.zeros((self.stage_count, 2, chunk.sample_count), np.uint64)
        for variant_slice, dosages in chunk.iter_dosage_tiles(8 * _GENOTYPES_PER_TILE):
            planes |= kinship.to_bit_planes(dosages, bit_positions[variant_slice], self.stage_count)
        return planes


@dataclass(frozen=True)
class _PairComparator:
    """Finds the pairs with kinship of at least `min_kinship` in a tile of sample blocks."""

    stage_count: int
    variant_count: int
    block_boundaries: np.ndarray  # sample indices
    word_count: int  # the words of a stage that hold at least one variant
    min_kinship: float = MIN_KINSHIP_BY_DEGREE[-1]

    def _fetch_bit_planes(self, fetch_blocks: BlockReader, block_range: range) -> np.ndarray:
        """Return the bit planes (samples, stages, 2, words) of the sample blocks in `block_range`."""
        boundaries = (
            self.block_boundaries[block_range.start : block_range.stop + 1]
            - self.block_boundaries[block_range.start]
        )
        planes = np.zeros((boundaries[-1], self.stage_count, 2, WORDS_PER_STAGE), np.uint64)
        for exchange_block in fetch_blocks(
            {"partition_key": block_range}, len(block_range) * self.word_count
        ):
            start, stop = boundaries[exchange_block.partition_key - block_range.start :][:2]
            planes[start:stop, :, :, exchange_block.block_key] = exchange_block.deserialise().transpose(
                2, 0, 1
            )
        return planes

    def estimate_standard_error(self, item: tuple[TaskInput, BlockReader]) -> float:
        """Estimate the standard error of kinship from the task's sample blocks."""
        task_input, fetch_blocks = item
        return estimate_kinship_se(self._fetch_bit_planes(fetch_blocks, task_input.parameters))

    def __call__(self, item: tuple[TaskInput, BlockReader]) -> Iterator[np.ndarray | None]:
        """Yield arrays with a row for each related pair: two sample indices, then `PAIR_COUNT_NAMES`.

        The tile's row blocks stay in memory while its column blocks are streamed. Yields None and stops if
        there are too many pairs.
        """
        task_input, fetch_blocks = item
        row_blocks, column_blocks = task_input.parameters
        row_planes = self._fetch_bit_planes(fetch_blocks, row_blocks)
        row_counts = kinship.compute_cumulative_counts(row_planes)
        first_sample = self.block_boundaries[row_blocks.start]
        remaining_capacity = _EXTRA_PAIR_CAPACITY + _MAX_RELATIVES_PER_SAMPLE * len(row_planes)
        pair_buffer = np.empty((remaining_capacity, 2 + len(PAIR_COUNT_NAMES)), np.int32)
        for block_index in column_blocks:
            start, stop = self.block_boundaries[block_index : block_index + 2] - first_sample
            column_planes = (
                row_planes[start:stop]
                if block_index in row_blocks
                else self._fetch_bit_planes(fetch_blocks, range(block_index, block_index + 1))
            )
            counts = row_counts, kinship.compute_cumulative_counts(column_planes)
            pair_count = kinship.find_related_pairs(
                row_planes, column_planes, counts, start, self.min_kinship, self.variant_count, pair_buffer
            )
            remaining_capacity -= pair_count
            if remaining_capacity < 0:
                yield None
                return
            yield pair_buffer[:pair_count] + np.array(
                [first_sample, first_sample + start, *[0] * len(PAIR_COUNT_NAMES)], np.int32
            )


def find_relatives(
    cohort: CohortDataset, samples: pl.DataFrame, variant_ids: np.ndarray
) -> tuple[pl.DataFrame, int]:
    """Estimate KING kinship among `samples` from the sorted `variant_ids`.

    Returns the rows of the table `relatives`, and the number of degrees in `MIN_KINSHIP_BY_DEGREE` that the
    variants could resolve, and which were therefore tested.
    """
    stage_count = -(-len(variant_ids) // kinship.VARIANTS_PER_STAGE)
    variants_by_word = np.array_split(variant_ids, min(WORDS_PER_STAGE, len(variant_ids)))
    sample_subsets = _partition_samples(samples)
    subset_starts = np.cumsum([0, *map(len, sample_subsets)])
    boundaries_by_subset = [
        np.append(np.arange(start, stop, _SAMPLES_PER_BLOCK), stop) for start, stop in pairwise(subset_starts)
    ]
    scanners = [ChunkScanner.from_cohort(cohort, subset) for subset in sample_subsets]
    tasks = [
        replace(task, parameters=(subset_index, task.parameters))
        for subset_index, scanner in enumerate(scanners)
        for task in scanner.plan_tasks(variants_by_word, _ENCODE_SECONDS_PER_GENOTYPE)
    ]
    exchange_store = ExchangeStore(cohort.executor)
    writer = _BitPlaneWriter(
        stage_count, boundaries_by_subset, [scanner.create_chunk_reader() for scanner in scanners]
    )
    exchange_store.put_blocks_from_tasks(scanners[0].assign_tasks(tasks).flat_map(writer))

    comparator = _PairComparator(
        stage_count, len(variant_ids), np.unique(np.concatenate(boundaries_by_subset)), len(variants_by_word)
    )
    (standard_error,) = (
        exchange_store.map_tasks([range(1)], [{"partition_key": [0]}])
        .map(comparator.estimate_standard_error)
        .collect()
    )
    # Duplicates, the first entry, are always tested.
    degree_count = max(1, count_resolvable_degrees(standard_error, len(samples)))
    comparator = replace(comparator, min_kinship=MIN_KINSHIP_BY_DEGREE[degree_count - 1])
    tiles = plan_kinship_tiles(
        np.diff(comparator.block_boundaries), 2 * 8 * WORDS_PER_STAGE * stage_count, exchange_store.cluster
    )
    logger.info("Comparing %d samples at %d variants in %d tasks", len(samples), len(variant_ids), len(tiles))
    exchange_selections = [
        {"partition_key": sorted({*row_blocks, *column_blocks})} for row_blocks, column_blocks in tiles
    ]
    pair_arrays = exchange_store.map_tasks(tiles, exchange_selections).flat_map(comparator).collect()
    require(
        all(pairs is not None for pairs in pair_arrays)
        and sum(map(len, pair_arrays)) <= _EXTRA_PAIR_CAPACITY + _MAX_RELATIVES_PER_SAMPLE * len(samples),
        f"Based on {len(variant_ids):,} variants, the samples of {cohort.label} have over "
        f"{_MAX_RELATIVES_PER_SAMPLE} relatives each. Kinship needs variants from the whole genome: give "
        "those, or add --no-relatives.",
    )
    return _build_relatives_table(np.concatenate(pair_arrays), samples), degree_count


def _partition_samples(samples: pl.DataFrame) -> list[pl.DataFrame]:
    """Partition `samples` into subsets of complete shards, merging consecutive small shards."""
    shard_start = pl.int_range(pl.len()).first().over("shard")
    return samples.with_columns(part=shard_start // shard_scan.MAX_SHARD_SAMPLES).partition_by("part")


def _build_relatives_table(pairs: np.ndarray, samples: pl.DataFrame) -> pl.DataFrame:
    """Convert the `pairs` that `_PairComparator` yields to sorted rows of the table `relatives`."""
    first_indices, second_indices, hethet, ibs0, het_hom, hom_het, shared_call_counts = pairs[
        np.lexsort(pairs.T[1::-1])
    ].T
    kinship_values = kinship.compute_king_kinship(hethet, ibs0, het_hom, hom_het)
    id_frames = [
        samples[sample_indices].select(
            pl.col("fid").alias(f"FID{member}"),
            pl.col("iid").alias(f"IID{member}"),
            pl.col("sample").alias(f"sample{member}"),
        )
        for member, sample_indices in enumerate((first_indices, second_indices), 1)
    ]
    degree = (kinship_values[:, None] < MIN_KINSHIP_BY_DEGREE).sum(axis=1)
    return (
        id_frames[0]
        .hstack(id_frames[1])
        .with_columns(
            kinship=kinship_values,
            degree=degree,
            hethet=hethet / shared_call_counts,
            ibs0=ibs0 / shared_call_counts,
            variants=shared_call_counts,
        )
    )
