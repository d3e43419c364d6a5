"""Task planning for passes over a cohort's genotypes whose results are not shuffled."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prs_spark.planning import rates
from prs_spark.planning.cluster import (
    MAX_BUFFERED_INPUT_BYTES,
    MAX_TASKS_PER_CORE,
    ClusterSpec,
    balance_tasks,
)

_COMPUTE_SECONDS_PER_GENOTYPE = 0.4e-9  # in a typical pass, excluding the read


@dataclass(frozen=True)
class GenotypeDimensions:
    """The size of a cohort's genotype matrix, from which the cost of reading it is estimated."""

    shard_sizes: Sequence[int]  # the sample count of each shard
    variant_count: int
    has_dosages: bool = False

    def estimate_stored_bytes(self, sample_count: float, variant_count: float) -> float:
        return sample_count * variant_count * rates.STORED_BYTES_PER_GENOTYPE[self.has_dosages]

    def estimate_read_seconds(self, sample_count: float, variant_count: float, cluster: ClusterSpec) -> float:
        """Estimate the core seconds to read and decode `sample_count` by `variant_count` genotypes."""
        jvm_transfer_seconds = (
            self.estimate_stored_bytes(sample_count, variant_count)
            * rates.JVM_READ_SECONDS
            * cluster.uses_spark_backend
        )
        return jvm_transfer_seconds + sample_count * variant_count * rates.SCAN_SECONDS[self.has_dosages]

    def estimate_pass_seconds(self, cluster: ClusterSpec) -> float:
        """Estimate the core seconds of a typical pass that reads and processes all genotypes."""
        sample_count = sum(self.shard_sizes)
        return (
            self.estimate_read_seconds(sample_count, self.variant_count, cluster)
            + sample_count * self.variant_count * _COMPUTE_SECONDS_PER_GENOTYPE
        )


@dataclass(frozen=True)
class ShardTile:
    """The samples of one shard at the range `split_index` of `split_count` equal ranges of variants."""

    shard_index: int  # an index into `GenotypeDimensions.shard_sizes`
    split_index: int
    split_count: int


def plan_shard_scan(dimensions: GenotypeDimensions, cluster: ClusterSpec) -> list[list[ShardTile]]:
    """Return the tiles of each task, for a pass that processes one shard at a time.

    A shard is a range of samples, and a tile is one shard over a range of variants.
    """
    shard_sizes = np.array(dimensions.shard_sizes)
    task_count = cluster.choose_task_count(dimensions.estimate_pass_seconds(cluster))
    split_counts = np.rint(task_count * shard_sizes / shard_sizes.sum()).clip(1).astype(int).tolist()
    tiles = [
        ShardTile(shard_index, split_index, split_count)
        for shard_index, split_count in enumerate(split_counts)
        for split_index in range(split_count)
    ]
    tile_indices_by_task, _ = balance_tasks(
        [shard_sizes[tile.shard_index] / tile.split_count for tile in tiles],
        MAX_TASKS_PER_CORE * cluster.core_count,
    )
    return [[tiles[tile_index] for tile_index in tile_indices] for tile_indices in tile_indices_by_task]


def plan_variant_scan(dimensions: GenotypeDimensions, cluster: ClusterSpec, extra_seconds: float = 0) -> int:
    """Return the task count for a pass that processes a chunk of variants in all shards at a time.

    `extra_seconds` is the work beyond that of a typical pass, in core seconds.
    """
    task_count = cluster.choose_task_count(dimensions.estimate_pass_seconds(cluster) + extra_seconds)
    buffered_bytes = (
        dimensions.estimate_stored_bytes(sum(dimensions.shard_sizes), dimensions.variant_count)
        * cluster.uses_spark_backend
    )
    return max(task_count, int(np.ceil(buffered_bytes / MAX_BUFFERED_INPUT_BYTES)))
