"""The Arrow backend: tables on a disk or in an object store, which Python accesses without the JVM."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from prs_spark.errors import require
from prs_spark.planning.cluster import ClusterSpec
from prs_spark.runtime.executor import Executor, TaskGraph
from prs_spark.store.delta_log import (
    DeltaLogState,
    commit_files,
    commit_files_idempotently,
    read_log,
    remove_partitions,
)
from prs_spark.store.layout import KeyBoundsIndex, RowSelection, intersect_selections
from prs_spark.store.location import DatasetLocation, StoredTable, create_missing_table_error
from prs_spark.store.ownership import (
    delete_unreferenced_files,
    delete_unreferenced_manifests,
    is_empty_directory,
)
from prs_spark.store.parquet import DataFile, WrittenFile, read_files, write_files
from prs_spark.store.table_io import ScanSplit, TableIO, TableScan, TaskInput, TaskSpec

_DRIVER_BATCH_SIZE = 1 << 17
_MAX_DRIVER_SUMMARY_BYTES = 256 << 20  # tasks summarise a larger table in an object store


@dataclass(frozen=True)
class FileScan:
    """A table scan resolved to its data files, which a task can read without the Delta log."""

    files: list[DataFile]
    columns: Sequence[str]
    where: RowSelection

    @cached_property
    def _file_bounds(self) -> KeyBoundsIndex:
        return KeyBoundsIndex([file.key_bounds for file in self.files])

    def restrict(self, where: RowSelection) -> "FileScan":
        """Return the scan of the rows that also match `where`, without the files that cannot hold any."""
        where = intersect_selections(self.where, where)
        files = [self.files[file_index] for file_index in self._file_bounds.find_overlapping(where)]
        return FileScan(files, self.columns, where)

    def read(self, batch_size: int) -> Iterator[pa.RecordBatch]:
        return read_files(self.files, self.columns, self.where, batch_size)

    def read_selection(self, batch_size: int, where: RowSelection) -> Iterator[pa.RecordBatch]:
        return self.restrict(where).read(batch_size)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the sorted keys of `where` as their successive differences, which compress very well."""
        key_deltas = {
            column: np.diff(keys, prepend=0)
            for column, keys in self.where.items()
            if not isinstance(keys, range)
        }
        key_ranges = {column: keys for column, keys in self.where.items() if column not in key_deltas}
        return _restore_file_scan, (self.files, self.columns, key_ranges, key_deltas)


def _restore_file_scan(
    files: list[DataFile], columns: Sequence[str], key_ranges: RowSelection, key_deltas: dict[str, np.ndarray]
) -> FileScan:
    """Unpickle a `FileScan`, decoding the delta-encoded keys of its selection."""
    keys_by_column = {column: deltas.cumsum() for column, deltas in key_deltas.items()}
    return FileScan(files, columns, {**key_ranges, **keys_by_column})


def _aggregate_rows(key_column: str, value_columns: Sequence[str], rows: pl.LazyFrame) -> pl.DataFrame:
    """Compute, by `key_column`, the row count and the null count, minimum and sum of each value column."""
    values = pl.col(value_columns)
    return (
        rows.group_by(key_column)
        .agg(
            pl.len().cast(pl.Int64).alias("rows"),
            values.null_count().cast(pl.Int64).name.prefix("nulls_"),
            values.min().name.prefix("min_"),
            values.cast(pl.Float64).sum().name.prefix("sum_"),
        )
        .collect(engine="streaming")
    )


def _combine_aggregates(
    key_column: str, value_columns: Sequence[str], aggregates: Sequence[pl.DataFrame]
) -> pl.DataFrame:
    """Merge results of `_aggregate_rows` into the result of `TableIO.summarise_columns`."""
    totals = [pl.col("rows").sum()]
    for column in value_columns:
        value_count = (pl.col("rows") - pl.col(f"nulls_{column}")).sum()
        mean = pl.when(value_count > 0).then(pl.col(f"sum_{column}").sum() / value_count)
        totals += [
            pl.col(f"nulls_{column}").sum(),
            pl.col(f"min_{column}").min(),
            mean.alias(f"mean_{column}"),
        ]
    return pl.concat(aggregates).group_by(key_column).agg(totals)


class ArrowIO(TableIO):
    """Reads and writes Parquet files with pyarrow, and commits them with delta-rs."""

    vacuum_skips_active_writes = True

    def __init__(self, executor: Executor) -> None:
        self.executor = executor

    @property
    def cluster(self) -> ClusterSpec:
        return ClusterSpec(self.executor.parallelism, is_local=self.executor.spark_version is None)

    def _get_log(self, table: StoredTable) -> DeltaLogState | None:
        return read_log(table.store, table.root)

    def _get_files(self, table: StoredTable) -> list[DataFile]:
        """Return the data files of `table`. Raise if it is missing, or if only Spark can read it now."""
        log = self._get_log(table)
        if log is None:
            raise create_missing_table_error(table)
        require(
            log.supports_direct_read,
            f"{table.location.path} was changed while it was being read. Rerun the command.",
        )
        return log.files

    def _plan_scan(self, scan: TableScan) -> FileScan:
        """Resolve `scan` to the data files that may hold its rows."""
        file_scan = FileScan(self._get_files(scan.table), scan.columns, {}).restrict(scan.where)
        if not scan.table.store.is_remote:
            return file_scan
        # Copy the files: a footer that outlived the scan in the cached log would hide later corruption.
        return replace(file_scan, files=list(map(replace, file_scan.files)))

    def get_column_names(self, table: StoredTable) -> set[str]:
        log = self._get_log(table)
        return set(log.columns if log else ())

    def is_location_empty(self, location: DatasetLocation, tables: Sequence[StoredTable]) -> bool:
        return is_empty_directory(location.path, location.store)

    def read(self, scan: TableScan) -> Iterator[pa.RecordBatch]:
        return self._plan_scan(scan).read(_DRIVER_BATCH_SIZE)

    def count_rows(self, scan: TableScan) -> dict[int, int]:
        group_column = scan.table.layout.count_group_column
        row_counts_by_group = Counter[int]()
        for file in self._plan_scan(scan).files:
            row_counts_by_group[file.partition_values[group_column] if group_column else 0] += file.row_count
        return row_counts_by_group

    def summarise_columns(self, scan: TableScan) -> pl.DataFrame:
        key_column, *value_columns = scan.columns
        file_scan = self._plan_scan(scan)
        aggregate = partial(_aggregate_rows, key_column, value_columns)
        if not scan.table.store.is_remote:
            paths = [file.path for file in file_scan.files]
            rows = pl.scan_parquet(paths, hive_partitioning=False, glob=False)
            return _combine_aggregates(key_column, value_columns, [aggregate(rows)])

        def aggregate_batches(batches: Iterable[pa.RecordBatch]) -> list[pl.DataFrame]:
            return [aggregate(pl.DataFrame(batch).lazy()) for batch in batches]

        if sum(file.size_bytes for file in file_scan.files) <= _MAX_DRIVER_SUMMARY_BYTES:
            return _combine_aggregates(key_column, value_columns, aggregate_batches(file_scan.read(1 << 20)))
        task_graph = self.distribute_scan(scan, self.executor.parallelism, 1 << 20)
        return _combine_aggregates(
            key_column, value_columns, task_graph.map_partitions(aggregate_batches).collect()
        )

    def distribute_scan(self, scan: TableScan, max_task_count: int, batch_size: int) -> TaskGraph:
        full_scan = self._plan_scan(scan)
        task_scans = [
            replace(full_scan, files=full_scan.files[task_index::max_task_count])
            for task_index in range(min(max_task_count, len(full_scan.files)))
        ]
        return self.executor.map_tasks(task_scans).flat_map(lambda task_scan: task_scan.read(batch_size))

    def assign_tasks(self, tasks: Sequence[TaskSpec], batch_size: int) -> TaskGraph:
        plan_scan = cache(self._plan_scan)

        def plan_splits(splits: Sequence[ScanSplit]) -> list[FileScan]:
            return [plan_scan(split.scan).restrict(split.where) for split in splits]

        def open_task_input(planned_task: tuple[Any, list[FileScan], list[FileScan]]) -> TaskInput:
            parameters, streamed_scans, random_access_scans = planned_task
            streams = enumerate(scan.read(batch_size) for scan in streamed_scans)
            readers = [partial(scan.read_selection, batch_size) for scan in random_access_scans]
            return TaskInput(parameters, streams, readers)

        planned_tasks = [
            (task.parameters, plan_splits(task.streamed_inputs), plan_splits(task.random_access_inputs))
            for task in tasks
        ]
        return self.executor.map_tasks(planned_tasks).map(open_task_input)

    def create_table(self, table: StoredTable) -> None:
        self._commit_files(table, [])

    def append(
        self, table: StoredTable, write_id: int, batches: Iterable[pa.RecordBatch], compression: str
    ) -> bool:
        return self._commit_if_nonempty(
            table, write_files(table.store, table.root, table.layout, write_id, batches, compression)
        )

    def append_from_tasks(
        self, table: StoredTable, write_id: int, task_graph: TaskGraph, compression: str
    ) -> bool:
        write_task_files = partial(
            write_files, table.store, table.root, table.layout, write_id, compression=compression
        )
        return self._commit_if_nonempty(table, task_graph.map_partitions(write_task_files).collect())

    def _commit_if_nonempty(self, table: StoredTable, files: list[WrittenFile]) -> bool:
        """Commit `files` to `table`, and return whether there were any."""
        if files:
            self._commit_files(table, files)
        return bool(files)

    def _commit_files(self, table: StoredTable, files: Sequence[WrittenFile]) -> None:
        commit_files(table.store, table.root, table.layout, files)

    def append_idempotently(
        self, table: StoredTable, batch: pa.RecordBatch, app_id: str, app_version: int
    ) -> None:
        commit_files_idempotently(table.store, table.root, table.layout, batch, app_id, app_version)

    def may_have_stale_partitions(self, table: StoredTable, active_partitions: RowSelection) -> bool:
        log = self._get_log(table)
        if log is None:
            return False
        active_files = FileScan(log.files, [], {}).restrict(active_partitions).files
        return len(active_files) < len(log.files)

    def delete_rows(self, table: StoredTable, condition: str) -> None:
        remove_partitions(table.store, table.root, condition)

    def validate_vacuum(self, tables: Sequence[StoredTable]) -> None:
        """Accept any tables: this backend's vacuum deletes only files that prs-spark wrote."""

    def vacuum_tables(self, tables: Sequence[StoredTable], min_active_write_id: int) -> None:
        for table in tables:
            delete_files = (
                delete_unreferenced_files if table.layout.has_write_id else delete_unreferenced_manifests
            )
            referenced_paths = {file.path for file in self._get_files(table)}
            delete_files(table.store, table.root, referenced_paths, min_active_write_id)
