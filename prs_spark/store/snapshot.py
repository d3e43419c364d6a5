"""One committed version of a dataset, whose reads verify checksums and row counts."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, ClassVar, cast

import numpy as np
import polars as pl
import pyarrow as pa

from prs_spark.errors import CorruptDatasetError, InputError, translate_errors
from prs_spark.planning.cluster import MAX_TASKS_PER_CORE
from prs_spark.runtime.executor import TaskGraph
from prs_spark.runtime.record_batches import RecordBatches
from prs_spark.store.checksums import VerifiedProjection
from prs_spark.store.concurrency import run_in_background
from prs_spark.store.layout import RowSelection, TableLayout, is_in_sorted
from prs_spark.store.location import DatasetLocation, StoredTable
from prs_spark.store.manifest import DatasetManifest, read_manifest
from prs_spark.store.table_io import ScanSplit, SelectionReader, TableIO, TableScan, TaskSpec

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_MAX_PRELOADED_ROWS = 1 << 19


def to_polars(data: pa.Table | pa.RecordBatch) -> pl.DataFrame:
    return cast(pl.DataFrame, pl.from_arrow(data, rechunk=False))


def batches_to_frame(batches: RecordBatches, schema: pa.Schema) -> pl.DataFrame:
    """Concatenate `batches` into a frame of `schema`, which is empty if there are none."""
    empty_frame = to_polars(schema.empty_table())
    return pl.concat([empty_frame, *(to_polars(batch).cast(empty_frame.schema) for batch in batches)])


def create_count_mismatch_error(
    dataset_path: str, table_name: str, actual_count: int, expected_count: int, unit: str = "rows"
) -> CorruptDatasetError:
    return CorruptDatasetError(
        dataset_path,
        f"its table {table_name} returned {actual_count:,} {unit} where {expected_count:,} were written",
    )


class DatasetSnapshot:
    """The base class of datasets. A subclass defines the dataset type (`kind`) and its tables (`layouts`)."""

    kind: str
    layouts: ClassVar[dict[str, TableLayout]]
    extend_option_hint: ClassVar[str] = ""  # for a message: the option that adds to such a dataset

    def __init__(self, io: TableIO, location: DatasetLocation, manifest: DatasetManifest) -> None:
        self.io = io
        self.location = location
        self.stored_manifest = manifest
        self.manifest = manifest  # which a subclass may convert to the current format
        self.executor = location.executor
        self.path = location.path
        self.label = location.path  # the dataset's name in messages
        self._count_verified_tables: set[str] = set()
        # The preloaded columns and the pending read, by table name.
        self._preloaded_tables: dict[str, tuple[set[str], Future[pl.DataFrame]]] = {}

    @classmethod
    def list_tables(cls, location: DatasetLocation) -> list[StoredTable]:
        return [location.get_table(name, layout) for name, layout in cls.layouts.items()]

    def create_projection(self, table_name: str, columns: Sequence[str] | None = None) -> VerifiedProjection:
        """Return the projection that verifies `columns` (by default all) of the table."""
        layout = self.layouts[table_name]
        return VerifiedProjection.from_layout(self.path, table_name, layout, columns or layout.schema.names)

    def create_scan(
        self, table_name: str, columns: Sequence[str], where: RowSelection | None = None
    ) -> TableScan:
        """Return a scan of the active rows that match `where`. The caller verifies checksums and counts."""
        active_partitions = self.manifest.live[table_name]
        where = where or {}
        selected_partitions = {
            column: np.intersect1d(active_partitions[column], where[column])
            for column in active_partitions
            if column in where
        }
        return TableScan(
            self.location.get_table(table_name, self.layouts[table_name]),
            columns,
            {**active_partitions, **where, **selected_partitions},
        )

    def get_spark_frame(self, table_name: str, where: RowSelection | None = None) -> "DataFrame":
        """Verify the table's row count, and return its active rows that match `where` as a DataFrame."""
        from prs_spark.store.delta_sql import scan_to_spark_frame

        schema = self.layouts[table_name].schema
        if table_name not in self.manifest.live:
            from prs_spark.runtime.spark_executor import arrow_to_spark_frame

            return arrow_to_spark_frame(self.executor.spark, schema.empty_table())
        self.verify_row_count(table_name)
        return scan_to_spark_frame(self.create_scan(table_name, schema.names, where))

    def read(
        self,
        name: str,
        columns: Sequence[str] | None = None,
        where: RowSelection | None = None,
        expected_row_count: int | None = None,
    ) -> pl.DataFrame:
        """Read the rows of the table `name` that match `where` to the driver, in no particular order.

        Checksums are verified, and the row count is compared with `expected_row_count` or the manifest. If
        neither gives the count of the selection, the count of the entire table is verified.
        """
        columns = list(columns or self.layouts[name].columns)
        where = where or {}
        preloaded = self._preloaded_tables.get(name)
        if preloaded is None or not preloaded[0] >= {*columns, *where}:
            return self._read_from_storage(name, columns, where, expected_row_count)
        rows = preloaded[1].result()
        for column, allowed_values in where.items():
            rows = rows.filter(is_in_sorted(allowed_values, rows[column].to_numpy()))
        if expected_row_count is not None:
            self.require_row_count(name, len(rows), expected_row_count)
        return rows.select(columns)

    def _read_from_storage(
        self, table_name: str, columns: Sequence[str], where: RowSelection, expected_row_count: int | None
    ) -> pl.DataFrame:
        """Implement `read` without the preloaded tables."""
        projection = self.create_projection(table_name, columns)
        schema = self.layouts[table_name].schema.empty_table().select(projection.columns).schema
        if table_name not in self.manifest.live:
            return batches_to_frame([], schema)
        if expected_row_count is None:
            expected_row_count = self._get_selection_row_count(table_name, where)
        if expected_row_count is None:
            self.verify_row_count(table_name)
        try:
            with translate_errors():
                batches = projection.verify_checksums(
                    self.io.read(self.create_scan(table_name, projection.scan_columns, where))
                )
                rows = batches_to_frame(batches, schema)
        except InputError:
            self.verify_unchanged()
            raise
        if expected_row_count is not None:
            self.require_row_count(table_name, len(rows), expected_row_count)
        return rows

    def iter_sorted(
        self, table_name: str, columns: Sequence[str] | None = None, batch_size: int = 1 << 19
    ) -> Iterator[pl.DataFrame]:
        """Yield the table's rows sorted by its `row_index_column`, `batch_size` index values at a time."""
        index_column = self.layouts[table_name].row_index_column
        row_counts_by_group = self.get_expected_row_counts(table_name)
        assert index_column and row_counts_by_group is not None
        for start in range(0, max(*row_counts_by_group.values(), 1, 0), batch_size):
            where = {index_column: range(start, start + batch_size)}
            yield self.read(table_name, columns, where).sort(index_column)

    def scan_in_tasks(self, table_name: str, batch_size: int = 1 << 16) -> TaskGraph:
        """Return a task graph whose items are verified batches of about `batch_size` active rows."""
        self.verify_row_count(table_name)
        projection = self.create_projection(table_name)
        schema = self.layouts[table_name].schema
        task_graph = self.io.distribute_scan(
            self.create_scan(table_name, projection.scan_columns),
            MAX_TASKS_PER_CORE * self.io.cluster.core_count,
            batch_size,
        )
        return task_graph.map_partitions(projection.verify_checksums).map(lambda batch: batch.cast(schema))

    def map_selections[T](
        self,
        table_name: str,
        columns: Sequence[str],
        selections_by_task: Sequence[Sequence[RowSelection]],
        function: Callable[[RowSelection, RecordBatches], T],
    ) -> list[T]:
        """Apply `function` to each selection and its verified rows, and return the results in order.

        The selections of one task must be consecutive ranges of one column. `function` must verify the row
        count itself. If there is only one task, it runs on the driver.
        """
        projection = self.create_projection(table_name, columns)
        scan = self.create_scan(table_name, projection.scan_columns)

        def apply_function(selections: Sequence[RowSelection], read_selection: SelectionReader) -> list[T]:
            return [
                function(where, projection.verify_checksums(read_selection(where))) for where in selections
            ]

        if len(selections_by_task) == 1:
            return apply_function(
                selections_by_task[0],
                lambda where: self.io.read(self.create_scan(table_name, projection.scan_columns, where)),
            )
        task_specs = [
            TaskSpec(
                (task_index, selections),
                random_access_inputs=[ScanSplit(scan, _get_covering_selection(selections))],
            )
            for task_index, selections in enumerate(selections_by_task)
        ]
        task_graph = self.io.assign_tasks(task_specs, 1 << 17).map(
            lambda task: (
                task.parameters[0],
                apply_function(task.parameters[1], task.random_access_inputs[0]),
            )
        )
        results_by_task = dict(task_graph.collect())
        return [result for index in range(len(selections_by_task)) for result in results_by_task[index]]

    def get_expected_row_counts(self, table_name: str) -> dict[int, int] | None:
        """Return the manifest's row counts of `table_name`, or None if it recorded none.

        The keys are the values of the table's integer partition column, such as the shard, or 0 without one.
        """
        if table_name not in self.manifest.live:
            return {}
        if self.manifest.rows is None or table_name not in self.manifest.rows:
            return None
        active_entries = filter_active_row_counts(
            self.manifest.rows[table_name], self.manifest.live[table_name], self.layouts[table_name]
        )
        row_counts_by_group = Counter[int]()
        for _write_id, group, row_count in active_entries:
            row_counts_by_group[group] += row_count
        return row_counts_by_group

    def count_stored_rows(self, table_name: str, where: RowSelection | None = None) -> dict[int, int]:
        """Count the stored rows of each active count group. `where` may filter only on partition columns."""
        with translate_errors():
            return self.io.count_rows(self.create_scan(table_name, [], where))

    def verify_row_count(self, table_name: str) -> None:
        """Raise an error unless the table's stored row counts equal those in the manifest."""
        if table_name in self._count_verified_tables:
            return
        expected_counts = self.get_expected_row_counts(table_name)
        if not expected_counts:
            return
        stored_counts = self.count_stored_rows(table_name)
        for group in expected_counts.keys() | stored_counts.keys():
            self.require_row_count(table_name, stored_counts.get(group, 0), expected_counts.get(group, 0))
        self._count_verified_tables.add(table_name)

    def require_row_count(self, table_name: str, actual_count: int, expected_count: int) -> None:
        """Raise an error if the counts differ: for a concurrent change if there was one, else corruption."""
        if actual_count != expected_count:
            self.verify_unchanged()
            raise create_count_mismatch_error(self.path, table_name, actual_count, expected_count)

    def _get_selection_row_count(self, table_name: str, where: RowSelection) -> int | None:
        """Return the number of rows that match `where`, or None if the manifest does not determine it."""
        layout = self.layouts[table_name]
        if not where.keys() <= {layout.count_group_column, layout.row_index_column}:
            return None
        row_counts_by_group = self.get_expected_row_counts(table_name)
        if row_counts_by_group is None:
            return None
        selected_counts = [
            row_count
            for group, row_count in row_counts_by_group.items()
            if group in where.get(layout.count_group_column or "", [group])
        ]
        if layout.row_index_column and layout.row_index_column in where:
            selected_counts = [
                bisect_left(where[layout.row_index_column], row_count) for row_count in selected_counts
            ]
        return sum(selected_counts)

    def verify_unchanged(self) -> None:
        """Raise `InputError` if another run replaced rows of this snapshot, so reads may be partial."""
        latest_manifest = read_manifest(self.io, self.location)
        for table_name, active_partitions in self.manifest.live.items():
            for column, values in active_partitions.items():
                latest_partitions = latest_manifest.live.get(table_name, {}) if latest_manifest else {}
                if latest_manifest is None or not set(values) <= set(latest_partitions.get(column, ())):
                    raise InputError(f"{self.label} was changed while it was being read. Rerun the command.")


# A dataset, the name of one of its tables, and the columns to read (None for all).
type TableColumns = tuple[DatasetSnapshot, str, Sequence[str] | None]


@contextmanager
def preload_tables(tables: Sequence[TableColumns]) -> Iterator[None]:
    """Read the small ones of `tables` concurrently, and serve `DatasetSnapshot.read` from memory until exit.

    An error is raised by the `read` that needs the table. In total, at most `_MAX_PRELOADED_ROWS` rows are
    preloaded from all tables of the same name.
    """
    row_counts_by_name = Counter[str]()
    columns_by_table: dict[tuple[DatasetSnapshot, str], list[str]] = {}
    for dataset, name, columns in tables:
        if name in dataset._preloaded_tables:
            continue
        row_count = sum((dataset.get_expected_row_counts(name) or {}).values())
        if 0 < row_count <= _MAX_PRELOADED_ROWS - row_counts_by_name[name]:
            row_counts_by_name[name] += row_count
            columns_by_table[dataset, name] = list(columns or dataset.layouts[name].columns)
    reads = [
        partial(dataset._read_from_storage, name, columns, {}, None)
        for (dataset, name), columns in columns_by_table.items()
    ]
    with run_in_background(reads) as futures:
        try:
            for ((dataset, name), columns), future in zip(columns_by_table.items(), futures, strict=True):
                dataset._preloaded_tables[name] = set(columns), future
            yield
        finally:
            for dataset, name in columns_by_table:
                dataset._preloaded_tables.pop(name, None)


def _get_covering_selection(selections: Sequence[RowSelection]) -> RowSelection:
    """Return the selection of one range per column that spans the consecutive `selections`."""
    return {
        column: range(first_values[0], selections[-1][column][-1] + 1)
        for column, first_values in selections[0].items()
    }


def filter_active_row_counts(
    row_count_entries: list[list[int]], active_partitions: dict[str, list[int]], layout: TableLayout
) -> list[list[int]]:
    """Return those `row_count_entries`, each [write ID, group, row count], in `active_partitions`."""
    active_groups = active_partitions.get(layout.count_group_column or "")
    return [
        entry
        for entry in row_count_entries
        if entry[0] in active_partitions["part"] and (active_groups is None or entry[1] in active_groups)
    ]
