"""Selection of a dataset's backend (`TableIO`), which happens once, when the dataset is opened."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial

import pyarrow as pa

from prs_spark.runtime.executor import Executor, TaskGraph
from prs_spark.store.arrow_io import ArrowIO
from prs_spark.store.delta_log import read_log
from prs_spark.store.location import DatasetLocation, StoredTable
from prs_spark.store.manifest import get_manifest_table
from prs_spark.store.object_store_io import ObjectStoreIO
from prs_spark.store.ownership import STAGING_PREFIX
from prs_spark.store.table_io import TableIO

logger = logging.getLogger(__name__)


class MountedIO(ArrowIO):
    """Reads with Arrow and writes with Spark, since a mount may lack the hard links that delta-rs needs."""

    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._writer = _create_spark_io(executor)

    def create_table(self, table: StoredTable) -> None:
        self._writer.create_table(table)

    def append(
        self, table: StoredTable, write_id: int, batches: Iterable[pa.RecordBatch], compression: str
    ) -> bool:
        return self._writer.append(table, write_id, batches, compression)

    def append_from_tasks(
        self, table: StoredTable, write_id: int, task_graph: TaskGraph, compression: str
    ) -> bool:
        return self._writer.append_from_tasks(table, write_id, task_graph, compression)

    def append_idempotently(
        self, table: StoredTable, batch: pa.RecordBatch, app_id: str, app_version: int
    ) -> None:
        self._writer.append_idempotently(table, batch, app_id, app_version)

    def delete_rows(self, table: StoredTable, condition: str) -> None:
        self._writer.delete_rows(table, condition)


def _create_spark_io(executor: Executor) -> TableIO:
    from prs_spark.store.spark_io import SparkIO  # imports pyspark

    return SparkIO(executor)


def choose_io(location: DatasetLocation) -> TableIO:
    """Return the backend for the dataset at `location`, and log it."""
    io, description = _select_backend(location)
    logger.info("Backend of %s: %s", location.path, description)
    return io


def _select_backend(location: DatasetLocation) -> tuple[TableIO, str]:
    """Return the backend for the dataset at `location`, and its description for the log."""
    store = location.store
    if not (store and location.supports_arrow_backend):
        return _create_spark_io(location.executor), "Spark"
    # Read the manifest's log first, so that the other logs contain every write ID that it references.
    manifest_log = read_log(store, f"{location.path}/manifest")
    entries = store.list_directory(location.path)
    table_names = {
        name for name, entry in entries.items() if not (entry.is_file or name.startswith(STAGING_PREFIX))
    }
    table_names -= {"manifest"}
    table_roots = [f"{location.path}/{name}" for name in table_names]
    logs_by_table = dict(
        zip(table_names, store.map_requests(partial(read_log, store), table_roots), strict=True)
    )
    logs_by_table["manifest"] = manifest_log
    if not all(log.supports_direct_read for log in logs_by_table.values() if log):
        return _create_spark_io(location.executor), "Spark, since a table uses a Delta feature that needs it"
    if store.is_remote:
        return ObjectStoreIO(location, logs_by_table), "Arrow"
    if location.is_on_local_disk:
        return ArrowIO(location.executor), "Arrow"
    return MountedIO(location.executor), "Arrow, with writes by Spark"


def has_manifest_table(location: DatasetLocation) -> bool:
    """Return whether a dataset was initialised at `location`, without opening its other tables."""
    io = (
        ArrowIO(location.executor) if location.supports_arrow_backend else _create_spark_io(location.executor)
    )
    return bool(io.get_column_names(get_manifest_table(location)))


def choose_common_io(backends: Sequence[TableIO]) -> TableIO:
    """Return one of `backends` that can read the tables of all: the Spark backend, if it is among them."""
    return next((io for io in backends if not isinstance(io, ArrowIO)), backends[0])
