"""Partitioning of the triangular matrix of all sample pairs into tasks, for kinship estimation."""

import numpy as np

from prs_spark.planning import rates
from prs_spark.planning.cluster import MAX_BUFFERED_INPUT_BYTES, ClusterSpec, partition_by_cost

_MAX_TILE_ROW_BYTES = 256 << 20  # of genotype bit planes that a task holds in memory


def plan_kinship_tiles(
    block_sizes: np.ndarray, bytes_per_sample: int, cluster: ClusterSpec
) -> list[tuple[range, range]]:
    """Return one tile per task: the range of sample blocks in its rows, and the range in its columns.

    `block_sizes` has the sample count of each block. A task holds its rows in memory and streams its columns.
    Tiles are approximately square, which minimises the bytes read per pair of samples.
    """
    sample_count = int(block_sizes.sum())
    pair_count = sample_count**2 / 2
    core_seconds = pair_count * rates.KINSHIP_SECONDS
    min_task_count = cluster.choose_task_count(core_seconds)
    # Use more tasks to balance the load, since tiles on the diagonal have fewer pairs.
    task_count = max(min_task_count, min(4 * min_task_count, int(core_seconds)))
    max_tile_height = _MAX_TILE_ROW_BYTES / bytes_per_sample
    if task_count > 1:
        tile_height = min(np.sqrt(pair_count / task_count), max_tile_height)
        tile_width = min(pair_count / task_count / tile_height, MAX_BUFFERED_INPUT_BYTES / bytes_per_sample)
    else:
        tile_height = max_tile_height
        tile_width = sample_count
    tiles = []
    for row_slice in partition_by_cost(block_sizes, int(np.ceil(sample_count / tile_height))):
        row_blocks = range(row_slice.start, row_slice.stop)
        column_block_sizes = block_sizes[row_slice.start :]
        column_tile_count = max(1, round(column_block_sizes.sum() / tile_width))
        for column_slice in partition_by_cost(column_block_sizes, column_tile_count):
            column_blocks = range(row_slice.start + column_slice.start, row_slice.start + column_slice.stop)
            tiles.append((row_blocks, column_blocks))
    return tiles
