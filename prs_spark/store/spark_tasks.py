"""Task inputs on the Spark backend: each task is one Spark partition, the union of its scan splits.

Delta plans each distinct scan on the driver, so a task should have few splits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_type

from prs_spark.runtime.executor import Executor, TaskGraph
from prs_spark.runtime.record_batches import RecordBatches, group_consecutive_batches
from prs_spark.runtime.spark_executor import (
    SparkTaskGraph,
    arrow_to_spark_frame,
    union_all,
    union_preserving_partitions,
)
from prs_spark.store.delta_sql import apply_selection, scan_to_spark_frame
from prs_spark.store.row_buffer import RowSpillBuffer
from prs_spark.store.table_io import ScanSplit, TaskInput, TaskSpec

# Tags one extra row for each task, from which a task whose splits are all empty still learns its index.
_MARKER_SPLIT_INDEX = -1


@dataclass(frozen=True)
class _TaskDescriptor:
    """The fields of a `TaskSpec` that a Python worker needs. Random-access splits precede streamed ones."""

    parameters: Any
    columns_by_split: list[Sequence[str]]
    key_columns_by_split: list[list[str]]  # for the random-access splits only

    @staticmethod
    def from_spec(task: TaskSpec) -> "_TaskDescriptor":
        key_columns_by_split = [
            [name for name in split.scan.table.layout.skipping_columns if name in split.scan.columns]
            for split in task.random_access_inputs
        ]
        return _TaskDescriptor(
            task.parameters,
            [split.scan.columns for split in (*task.random_access_inputs, *task.streamed_inputs)],
            key_columns_by_split,
        )


def build_spark_task_graph(executor: Executor, tasks: Sequence[TaskSpec]) -> TaskGraph:
    """Implement `TableIO.assign_tasks` with a DataFrame that has one partition for each of `tasks`."""
    splits_by_task = [(*task.random_access_inputs, *task.streamed_inputs) for task in tasks]
    scans = {split.scan for splits in splits_by_task for split in splits}
    spark_types_by_column = {
        name: from_arrow_type(scan.table.layout.stored_schema.field(name).type)
        for scan in scans
        for name in scan.columns
    }
    load_scan = cache(scan_to_spark_frame)
    marker_row = arrow_to_spark_frame(executor.spark, pa.table({"_one": [1]}))

    def tag_rows(frame: DataFrame, columns: Sequence[str], task_index: int, split_index: int) -> DataFrame:
        """Add the two indices to the `columns` of `frame`, and nulls for the columns of other scans."""
        expressions = [
            f"`{name}`" if name in columns else f"CAST(NULL AS {spark_type.simpleString()}) AS `{name}`"
            for name, spark_type in spark_types_by_column.items()
        ]
        return frame.selectExpr(f"{task_index} AS _task", f"{split_index} AS _split", *expressions)

    def load_split(split: ScanSplit, task_index: int, split_index: int) -> DataFrame:
        rows = apply_selection(load_scan(split.scan), split.where)
        return tag_rows(rows, split.scan.columns, task_index, split_index).coalesce(1)

    task_frames = []
    for task_index, splits in enumerate(splits_by_task):
        split_frames = [load_split(split, task_index, index) for index, split in enumerate(splits)]
        marker_frame = tag_rows(marker_row, [], task_index, _MARKER_SPLIT_INDEX)
        task_frames.append(union_all([*split_frames, marker_frame]).coalesce(1))
    return SparkTaskGraph(
        executor,
        partial(_iter_task_inputs, list(map(_TaskDescriptor.from_spec, tasks))),
        union_preserving_partitions(task_frames),
    )


def _iter_task_inputs(descriptors: list[_TaskDescriptor], batches: RecordBatches) -> Iterator[TaskInput]:
    """Yield a `TaskInput` for each task whose tagged rows are in `batches`."""
    for task_index, task_batches in group_consecutive_batches("_task", batches):
        yield _build_task_input(descriptors[task_index], group_consecutive_batches("_split", task_batches))


def _build_task_input(descriptor: _TaskDescriptor, splits: Iterator[tuple[int, RecordBatches]]) -> TaskInput:
    """Buffer the random-access splits of a task, and return its `TaskInput`.

    `splits` yields each non-empty split's index and batches. Spark starts with a split that has a preferred
    host, so a streamed split may arrive before a random-access one, and is then buffered too.
    """
    random_access_count = len(descriptor.key_columns_by_split)
    buffers_by_split = dict(enumerate(map(RowSpillBuffer, descriptor.key_columns_by_split)))
    pending_indices = set(buffers_by_split)

    def select_split_columns(split_index: int, batches: RecordBatches) -> RecordBatches:
        return (batch.select(descriptor.columns_by_split[split_index]) for batch in batches)

    while pending_indices and (split := next(splits, None)):
        split_index, batches = split
        if split_index != _MARKER_SPLIT_INDEX:
            for batch in select_split_columns(split_index, batches):
                buffers_by_split.setdefault(split_index, RowSpillBuffer([])).append(batch)
        pending_indices.discard(split_index)

    def iter_streamed_splits() -> Iterator[tuple[int, RecordBatches]]:
        unseen_indices = set(range(random_access_count, len(descriptor.columns_by_split)))
        buffered_splits = [
            (split_index, buffer({}))
            for split_index, buffer in buffers_by_split.items()
            if split_index >= random_access_count
        ]
        for split_index, batches in chain(buffered_splits, splits):
            if split_index != _MARKER_SPLIT_INDEX:
                unseen_indices.remove(split_index)
                yield split_index - random_access_count, select_split_columns(split_index, batches)
        yield from ((split_index - random_access_count, ()) for split_index in sorted(unseen_indices))

    return TaskInput(
        descriptor.parameters,
        iter_streamed_splits(),
        [buffers_by_split[split_index] for split_index in range(random_access_count)],
    )
