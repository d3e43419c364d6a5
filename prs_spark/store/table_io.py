"""The interface of the storage backends, through which all tables are read and written."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import polars as pl
import pyarrow as pa

from prs_spark.planning.cluster import ClusterSpec
from prs_spark.runtime.executor import TaskGraph
from prs_spark.runtime.record_batches import RecordBatches
from prs_spark.store.layout import RowSelection
from prs_spark.store.location import DatasetLocation, StoredTable


@dataclass(frozen=True, eq=False)
class TableScan:
    """A read of `columns` in the rows of `table` that match `where`.

    A column that was added to the layout after a row was written is null in that row.
    """

    table: StoredTable
    columns: Sequence[str]
    where: RowSelection

    def restrict(self, where: RowSelection) -> "TableScan":
        """Return this scan with the conditions of `where`, which replace its own on the same columns."""
        return replace(self, where={**self.where, **where})


@dataclass(frozen=True)
class ScanSplit:
    """One task's subset of a shared `scan`. `where` holds a range, or a few values, for some columns."""

    scan: TableScan
    where: RowSelection


@dataclass(frozen=True)
class TaskSpec:
    """The driver's description of one task: its parameters and the table rows that it reads."""

    parameters: Any  # a small picklable object for the task function
    streamed_inputs: Sequence[ScanSplit] = ()  # each is read once, in no particular order of rows
    random_access_inputs: Sequence[ScanSplit] = ()  # subsets of each are read on demand


SelectionReader = Callable[[RowSelection], RecordBatches]


@dataclass(frozen=True)
class TaskInput:
    """What a task receives for its `TaskSpec`: the parameters, and a reader for each scan split."""

    parameters: Any
    streamed_inputs: Iterator[tuple[int, RecordBatches]]  # each split once, with its index
    random_access_inputs: Sequence[SelectionReader]


class TableIO(Protocol):
    """`ArrowIO` accesses disks and object stores from Python, and `SparkIO` any location through the JVM."""

    has_high_latency: bool = False  # whether independent operations of the driver should overlap
    # Whether `vacuum_tables` can distinguish the files of an active writer from those of a failed run.
    vacuum_skips_active_writes: bool

    @property
    def cluster(self) -> ClusterSpec:
        """The cluster description with which to plan tasks that read through this backend."""

    def get_column_names(self, table: StoredTable) -> set[str]:
        """Return the column names of `table`, or an empty set if it does not exist."""

    def is_location_empty(self, location: DatasetLocation, tables: Sequence[StoredTable]) -> bool:
        """Return whether `location`, which has no manifest, holds nothing that conflicts with `tables`."""

    def read(self, scan: TableScan) -> Iterator[pa.RecordBatch]:
        """Read the rows of `scan` on the driver."""

    def count_rows(self, scan: TableScan) -> dict[int, int]:
        """Return the row counts of `scan`, which may filter only on partition columns.

        The keys are the values of the layout's `count_group_column`, or 0 if it has none.
        """

    def summarise_columns(self, scan: TableScan) -> pl.DataFrame:
        """Aggregate the rows of `scan`, grouped by its first column.

        The result has that column, the count `rows`, and `nulls_C`, `min_C` and `mean_C` for each other
        column C.
        """

    def distribute_scan(self, scan: TableScan, max_task_count: int, batch_size: int) -> TaskGraph:
        """Divide the rows of `scan` arbitrarily among at most `max_task_count` tasks.

        The items of the task graph are record batches of about `batch_size` rows.
        """

    def assign_tasks(self, tasks: Sequence[TaskSpec], batch_size: int) -> TaskGraph:
        """Return a task graph with one task for each of `tasks`, whose only item is its `TaskInput`.

        The inputs are read in batches of about `batch_size` rows, without a shuffle.
        """

    def create_table(self, table: StoredTable) -> None:
        """Create `table` with no rows."""

    def append(
        self, table: StoredTable, write_id: int, batches: Iterable[pa.RecordBatch], compression: str
    ) -> bool:
        """Append `batches` from the driver under `write_id`. Return False if there were no rows."""

    def append_from_tasks(
        self, table: StoredTable, write_id: int, task_graph: TaskGraph, compression: str
    ) -> bool:
        """Append the items of `task_graph`, which are batches of one table partition each, under `write_id`.

        Return False if it is known that there were no rows.
        """

    def append_idempotently(
        self, table: StoredTable, batch: pa.RecordBatch, app_id: str, app_version: int
    ) -> None:
        """Append `batch`, unless the Delta application `app_id` has committed `app_version` or later."""

    def may_have_stale_partitions(self, table: StoredTable, active_partitions: RowSelection) -> bool:
        """Return whether `table` may have partitions outside `active_partitions`."""

    def delete_rows(self, table: StoredTable, condition: str) -> None:
        """Remove the rows that match the SQL `condition` from the Delta log. Their files remain."""

    def validate_vacuum(self, tables: Sequence[StoredTable]) -> None:
        """Raise `InputError` if `vacuum_tables` would delete a file that prs-spark did not write."""

    def vacuum_tables(self, tables: Sequence[StoredTable], min_active_write_id: int) -> None:
        """Delete the data files of `tables` that their Delta logs no longer reference.

        Where the backend can, it skips write IDs >= `min_active_write_id`, whose runs may still commit.
        """
