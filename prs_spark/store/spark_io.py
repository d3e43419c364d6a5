"""The Spark backend: tables accessed through the JVM, in an object store, a catalog or on Spark Connect."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import polars as pl
import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from prs_spark.errors import require
from prs_spark.planning.cluster import ClusterSpec
from prs_spark.runtime.executor import Executor, TaskGraph
from prs_spark.runtime.spark_executor import SparkTaskGraph, arrow_to_spark_frame, to_spark_frame
from prs_spark.store.delta_sql import (
    append_to_table,
    find_first_file,
    get_table_state,
    load_table,
    run_sql,
    scan_to_spark_frame,
)
from prs_spark.store.layout import STRING, RowSelection
from prs_spark.store.location import DatasetLocation, StoredTable
from prs_spark.store.ownership import is_empty_directory
from prs_spark.store.spark_tasks import build_spark_task_graph
from prs_spark.store.table_io import TableIO, TableScan, TaskSpec

_MAX_UPLOAD_BYTES = 48 << 20  # of driver rows in one Spark write

_RETENTION_PROPERTY = "delta.deletedFileRetentionDuration"
_LISTING_PARALLELISM_KEY = "spark.sql.sources.parallelPartitionDiscovery.parallelism"


@contextmanager
def _limit_listing_parallelism(executor: Executor) -> Iterator[None]:
    """Temporarily limit the tasks that list a table's directories, which by default are 10,000."""
    previous_value = executor.get_spark_conf(_LISTING_PARALLELISM_KEY, "10000")
    with suppress(PySparkException):
        executor.spark.conf.set(_LISTING_PARALLELISM_KEY, str(executor.parallelism))
    try:
        yield
    finally:
        with suppress(PySparkException):
            executor.spark.conf.set(_LISTING_PARALLELISM_KEY, previous_value)


class SparkIO(TableIO):
    """Reads and writes tables with Delta on Spark."""

    has_high_latency = True
    vacuum_skips_active_writes = False

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.spark = executor.spark
        self._last_manifest_read: tuple[tuple[object, ...], pa.Table] | None = None

    @property
    def cluster(self) -> ClusterSpec:
        return ClusterSpec(self.executor.parallelism, uses_spark_backend=True)

    def get_column_names(self, table: StoredTable) -> set[str]:
        if table.location.is_catalog_name and not self.spark.catalog.tableExists(table.root):
            return set()
        if table.location.is_on_local_disk and not os.path.isdir(f"{table.root}/_delta_log"):
            return set()
        frame = load_table(table)
        return set() if frame is None else set(frame.columns)

    def is_location_empty(self, location: DatasetLocation, tables: Sequence[StoredTable]) -> bool:
        if location.is_catalog_name:
            return not any(map(self.get_column_names, tables))
        if location.is_on_local_disk:
            return is_empty_directory(location.path)
        return find_first_file(location, "", "/manifest/part-[^/]*$") is None

    def read(self, scan: TableScan) -> Iterator[pa.RecordBatch]:
        is_manifest = not scan.table.layout.has_write_id and not scan.where
        rows = self._read_manifest(scan) if is_manifest else scan_to_spark_frame(scan).toArrow()
        return iter(rows.to_batches())

    def _read_manifest(self, scan: TableScan) -> pa.Table:
        """Read the manifest table, reusing the previous result if the table has had no commit since."""
        # The state is taken before the rows, so a commit between the two causes another read.
        cache_key = (scan.table.root, tuple(scan.columns), *get_table_state(scan.table))
        last_read = self._last_manifest_read
        if last_read is None or last_read[0] != cache_key:
            last_read = self._last_manifest_read = cache_key, scan_to_spark_frame(scan).toArrow()
        return last_read[1]

    def count_rows(self, scan: TableScan) -> dict[int, int]:
        group_column = scan.table.layout.count_group_column
        frame = scan_to_spark_frame(replace(scan, columns=[group_column or "part"]))
        if not group_column:
            return {0: frame.count()}
        return dict(map(tuple, frame.groupBy(group_column).count().collect()))

    def summarise_columns(self, scan: TableScan) -> pl.DataFrame:
        key_column, *value_columns = scan.columns
        aggregates = [F.count("*").alias("rows")]
        for column in value_columns:
            aggregates.append(F.count_if(F.col(column).isNull()).alias(f"nulls_{column}"))
            aggregates.append(F.min(column).alias(f"min_{column}"))
            aggregates.append(F.mean(column).alias(f"mean_{column}"))
        return pl.DataFrame(scan_to_spark_frame(scan).groupBy(key_column).agg(*aggregates).toArrow())

    def distribute_scan(self, scan: TableScan, max_task_count: int, batch_size: int) -> TaskGraph:
        return SparkTaskGraph(self.executor, iter, scan_to_spark_frame(scan).coalesce(max_task_count))

    def assign_tasks(self, tasks: Sequence[TaskSpec], batch_size: int) -> TaskGraph:
        return build_spark_task_graph(self.executor, tasks)

    def create_table(self, table: StoredTable) -> None:
        writer = arrow_to_spark_frame(self.spark, table.layout.stored_schema.empty_table()).coalesce(1).write
        append_to_table(table, writer.options(**table.layout.delta_properties))

    def append(
        self, table: StoredTable, write_id: int, batches: Iterable[pa.RecordBatch], compression: str
    ) -> bool:
        pending_batches: list[pa.RecordBatch] = []
        for batch in batches:
            if sum(pending_batch.nbytes for pending_batch in pending_batches) > _MAX_UPLOAD_BYTES:
                self._append_frame(table, write_id, self._upload_batches(pending_batches), compression)
                pending_batches = []
            pending_batches.append(batch)
        if pending_batches:
            self._append_frame(table, write_id, self._upload_batches(pending_batches), compression)
        return bool(pending_batches)

    def append_from_tasks(
        self, table: StoredTable, write_id: int, task_graph: TaskGraph, compression: str
    ) -> bool:
        self._append_frame(
            table, write_id, to_spark_frame(task_graph, table.layout.stored_schema), compression
        )
        return True

    def append_idempotently(
        self, table: StoredTable, batch: pa.RecordBatch, app_id: str, app_version: int
    ) -> None:
        try:
            append_to_table(
                table, self._upload_batches([batch]).write.options(txnAppId=app_id, txnVersion=app_version)
            )
        except Exception as error:
            if not any(conflict_marker in str(error) for conflict_marker in ("DELTA_CONCURRENT", "_CHANGED")):
                raise

    def _upload_batches(self, batches: list[pa.RecordBatch]) -> DataFrame:
        return arrow_to_spark_frame(self.spark, pa.Table.from_batches(batches)).coalesce(1)

    def _append_frame(self, table: StoredTable, write_id: int, frame: DataFrame, compression: str) -> None:
        """Append the rows of `frame` to `table` under `write_id`."""
        layout = table.layout
        # Spark Connect gives the strings of tasks an explicit collation, with which delta-rs rejects a table.
        columns = [
            f"CAST(`{name}` AS STRING) AS `{name}`" if layout.columns.get(name) == STRING else f"`{name}`"
            for name in layout.stored_schema.names
        ]
        frame = frame.selectExpr(*columns, f"CAST({write_id} AS BIGINT) AS part")
        if layout.partition_columns:
            frame = frame.sortWithinPartitions(*layout.partition_columns, *layout.skipping_columns)
        writer = frame.write.partitionBy(*layout.stored_partition_columns)
        append_to_table(table, writer.options(compression=compression, **layout.delta_properties))

    def may_have_stale_partitions(self, table: StoredTable, active_partitions: RowSelection) -> bool:
        return True

    def delete_rows(self, table: StoredTable, condition: str) -> None:
        run_sql(f"DELETE FROM {{}} WHERE {condition}", table)

    def validate_vacuum(self, tables: Sequence[StoredTable]) -> None:
        """Reject foreign files in `tables`, since VACUUM deletes every file that is not in the log."""
        location = tables[0].location
        if location.is_catalog_name:  # the catalog created the directories
            return
        table_name_pattern = "|".join(table.name for table in tables)
        directory_pattern = rf"/\Q{os.path.basename(location.path)}\E/({table_name_pattern})/"
        foreign_path = find_first_file(
            location,
            directory_pattern,
            directory_pattern + r"part=\d+/|/manifest/(part-|[0-9a-f]{8}-)[^/]*\.parquet$",
        )
        require(
            foreign_path is None,
            f"{foreign_path} is inside a table directory of {location.path}, and purging would delete it. "
            "Move it elsewhere.",
        )

    def vacuum_tables(self, tables: Sequence[StoredTable], min_active_write_id: int) -> None:
        """Run VACUUM on `tables` with a retention of zero.

        The retention is set by a table property, since serverless compute forbids the setting that RETAIN 0
        HOURS needs.
        """
        with _limit_listing_parallelism(self.executor):
            for table in tables:
                run_sql(
                    f"ALTER TABLE {{}} SET TBLPROPERTIES ('{_RETENTION_PROPERTY}' = 'interval 0 hours')",
                    table,
                )
                try:
                    run_sql("VACUUM {}", table)
                finally:
                    run_sql(f"ALTER TABLE {{}} UNSET TBLPROPERTIES ('{_RETENTION_PROPERTY}')", table)
