"""Task planning for passes over the blocks of an LD panel."""

import numpy as np

from prs_spark.planning import rates
from prs_spark.planning.cluster import ClusterSpec, partition_by_cost

_READ_COST_IN_CANDIDATES = 2  # reading and unpacking a block costs as much as fitting this many candidates
_MAX_VARIANTS_PER_TASK = 600_000  # whose statistics, annotations and results a task holds


def plan_block_tasks(
    block_sizes: np.ndarray, candidate_counts: np.ndarray, cluster: ClusterSpec
) -> list[slice]:
    """Return a contiguous slice of LD blocks for each task, with similar estimated run times.

    Args:
        block_sizes: The variant count of each block in each pass, as `(passes, blocks)`.
        candidate_counts: The number of candidate models that each pass fits, as `(passes,)`.
        cluster: The cluster that runs the tasks.
    """
    block_seconds = (
        (candidate_counts + _READ_COST_IN_CANDIDATES)
        @ np.square(block_sizes, dtype=float)
        * rates.LD_PAIR_SECONDS
    )
    min_task_count = -(-int(block_sizes.sum()) // _MAX_VARIANTS_PER_TASK)
    task_count = max(cluster.choose_task_count(block_seconds.sum()), min_task_count)
    return partition_by_cost(block_seconds, task_count)
