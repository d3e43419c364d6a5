"""The choice of a stage's task count, and the balanced assignment of items to tasks."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from prs_spark.planning import rates

MAX_TASKS_PER_CORE = 4
MAX_BUFFERED_INPUT_BYTES = 2 << 30  # that the JVM streams to one task, which buffers them on its disk
_MIN_WAVE_SECONDS = 10  # a core gets several tasks only if each lasts this long


@dataclass(frozen=True)
class ClusterSpec:
    """The properties of the executor and the backend that determine a plan."""

    core_count: int
    uses_spark_backend: bool = False
    is_local: bool = False  # whether tasks run on the local executor

    @property
    def overhead_ratio(self) -> float:
        """The cost of a stage, and of shuffling a byte, relative to Spark's."""
        return rates.LOCAL_OVERHEAD_RATIO if self.is_local else 1

    @property
    def startup_seconds(self) -> float:
        """The fixed cost of a command, whatever the size of its inputs."""
        return rates.LOCAL_STARTUP_SECONDS if self.is_local else rates.SPARK_STARTUP_SECONDS

    @property
    def scan_planning_seconds(self) -> float:
        """The driver's time to plan each scan split that a task reads."""
        return rates.DELTA_SCAN_SECONDS if self.uses_spark_backend else rates.TASK_SECONDS

    def choose_task_count(self, core_seconds: float) -> int:
        """Return the task count for `core_seconds` of work that can be partitioned at any point.

        The count is limited to where one more task would take longer to plan than it saves. Above the core
        count, it is a multiple of the core count.
        """
        optimal_task_count = max(1, int(np.sqrt(core_seconds / self.scan_planning_seconds)))
        if optimal_task_count <= self.core_count:
            return optimal_task_count
        tasks_per_core = min(
            MAX_TASKS_PER_CORE,
            optimal_task_count // self.core_count,
            int(core_seconds / (self.core_count * _MIN_WAVE_SECONDS)),
        )
        return self.core_count * max(1, tasks_per_core)


def partition_by_cost(item_costs: np.ndarray, max_partitions: int) -> list[slice]:
    """Split `item_costs` into at most `max_partitions` contiguous slices of similar total cost."""
    cost_midpoints = np.cumsum(item_costs) - item_costs / 2
    target_cost = item_costs.sum() / max(max_partitions, 1)
    split_indices = np.searchsorted(cost_midpoints, np.arange(1, max_partitions) * target_cost)
    boundaries = np.unique([0, *split_indices, len(item_costs)]).tolist()
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


def balance_tasks(item_costs: Sequence[float], max_task_count: int) -> tuple[list[list[int]], list[float]]:
    """Assign items to at most `max_task_count` tasks, each in order of falling cost to the cheapest task.

    Return the item indices of each non-empty task, and the total cost of each task, both in descending order
    of total cost.
    """
    heap = [(0.0, task_index, list[int]()) for task_index in range(min(max_task_count, len(item_costs)))]
    for item_index in np.argsort(np.negative(item_costs), kind="stable").tolist():
        task_cost, task_index, item_indices = heap[0]
        item_indices.append(item_index)
        heapq.heapreplace(heap, (task_cost + item_costs[item_index], task_index, item_indices))
    task_costs, _, item_indices_by_task = zip(*sorted(heap, reverse=True), strict=True)
    return list(filter(None, item_indices_by_task)), list(task_costs)
