"""Planning of variant matching: on the driver, or in tasks, each of which filters the cohort's variants."""

from collections.abc import Sequence
from dataclasses import dataclass

from prs_spark.planning import rates
from prs_spark.planning.cluster import MAX_BUFFERED_INPUT_BYTES, ClusterSpec

MAX_SPLIT_ROWS = 1 << 19  # that a task matches at once
MAX_SPLIT_WEIGHTS = 1 << 23
MIN_DISTRIBUTED_SECONDS = 20  # shorter matching does not justify a Spark job
# Slowdown factors on the Spark backend, where the data passes through the JVM in both directions.
_JVM_VARIANT_READ_FACTOR = 3
_JVM_MATCHING_FACTOR = 1.8
_BYTES_PER_ROW = 70  # of a row of a weight matrix, excluding its weights
_BYTES_PER_VARIANT = 60  # of a cohort variant, as it is sent to the tasks


@dataclass(frozen=True)
class MatchingPlan:
    task_count: int  # 0 if matching runs on the driver
    core_seconds: float
    driver_seconds: float
    wall_seconds: float


def estimate_split_count(row_count: float, model_count: float) -> float:
    """Return the size of a weight matrix as a multiple of what a task matches at once. It may be below 1."""
    return max(row_count / MAX_SPLIT_ROWS, row_count * model_count / MAX_SPLIT_WEIGHTS)


def plan_matching(
    matrix_shapes: Sequence[tuple[float, float]], variant_count: int, cluster: ClusterSpec
) -> MatchingPlan:
    """Return the plan for matching weight matrices to a cohort of `variant_count` variants.

    `matrix_shapes` has the row count and the model count of each matrix. Matching stays on the driver if it
    is short, or if tasks would not be faster.
    """
    uses_jvm = cluster.uses_spark_backend
    variant_read_seconds = (
        rates.DELTA_STEP_SECONDS * uses_jvm
        + variant_count * rates.VARIANT_READ_SECONDS * (_JVM_VARIANT_READ_FACTOR if uses_jvm else 1)
    )
    base_match_seconds = sum(
        row_count * (rates.MATCH_ROW_SECONDS + model_count * rates.MATCH_WEIGHT_SECONDS)
        for row_count, model_count in matrix_shapes
    )
    match_seconds = base_match_seconds * (_JVM_MATCHING_FACTOR if uses_jvm else 1)
    split_count = sum(estimate_split_count(*shape) for shape in matrix_shapes)
    total_task_seconds = match_seconds + split_count * variant_count * rates.VARIANT_FILTER_SECONDS
    task_count = cluster.choose_task_count(total_task_seconds)
    if uses_jvm:  # tasks are expensive to plan, but each must fit its rows on its disk
        buffered_bytes = sum(
            row_count * (_BYTES_PER_ROW + 8 * model_count) for row_count, model_count in matrix_shapes
        )
        task_count = max(
            min(task_count, cluster.core_count), int(buffered_bytes // MAX_BUFFERED_INPUT_BYTES) + 1
        )
    fetch_seconds = variant_count * _BYTES_PER_VARIANT * rates.JVM_READ_SECONDS * uses_jvm
    send_seconds = (
        variant_count * rates.VARIANT_READ_SECONDS * (_JVM_VARIANT_READ_FACTOR if uses_jvm else 0.5)
    )
    driver_seconds = variant_read_seconds + send_seconds + 2 * task_count * cluster.scan_planning_seconds
    concurrent_task_count = min(task_count, cluster.core_count)
    wall_seconds = driver_seconds + (total_task_seconds + task_count * fetch_seconds) / concurrent_task_count
    # A single split cannot use a second core, however cheap a task is.
    min_task_seconds = MIN_DISTRIBUTED_SECONDS * (cluster.overhead_ratio if split_count > 1 else 1)
    if match_seconds < min_task_seconds or wall_seconds > variant_read_seconds + match_seconds:
        serial_seconds = variant_read_seconds + match_seconds
        return MatchingPlan(0, serial_seconds, serial_seconds, serial_seconds)
    return MatchingPlan(
        task_count,
        driver_seconds + total_task_seconds + task_count * fetch_seconds,
        driver_seconds,
        wall_seconds,
    )
