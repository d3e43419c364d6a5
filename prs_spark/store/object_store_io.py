"""The Arrow backend for a dataset in an object store, where each request takes tens of milliseconds."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from prs_spark.store.arrow_io import ArrowIO
from prs_spark.store.delta_log import (
    DeltaLogState,
    commit_files,
    commit_files_idempotently,
    read_log,
    try_create_remote_table,
)
from prs_spark.store.location import DatasetLocation, StoredTable
from prs_spark.store.parquet import WrittenFile
from prs_spark.store.table_io import TableScan

_MAX_LOG_AGE_SECONDS = 30  # a handle may outlive a compaction and a vacuum


class ObjectStoreIO(ArrowIO):
    """Reuses the Delta logs that were read when the dataset was opened, instead of listing one per scan.

    A committed write ID never gains rows, so a log that is at least as recent as the manifest has all the
    rows that the manifest references. Every read of the manifest but the first lists the manifest's log
    again, and a change in it invalidates all cached logs.
    """

    has_high_latency = True

    def __init__(self, location: DatasetLocation, logs_by_table: Mapping[str, DeltaLogState | None]) -> None:
        """Cache `logs_by_table`, which has every table at `location`. The manifest's must be read first."""
        super().__init__(location.executor)
        self._location = location
        self._logs_by_table = dict(logs_by_table)
        self._stale_tables: set[str] = set()
        self._expires_at = time.monotonic() + _MAX_LOG_AGE_SECONDS
        self._is_manifest_unread = True
        self._manifest_batches: dict[tuple[str, ...], list[pa.RecordBatch]] = {}  # by columns

    def _is_cached_log_current(self, table: StoredTable) -> bool:
        return (
            table.location is self._location
            and table.name not in self._stale_tables
            and time.monotonic() < self._expires_at
        )

    def _get_log(self, table: StoredTable) -> DeltaLogState | None:
        if self._is_cached_log_current(table):
            return self._logs_by_table.get(table.name)
        return super()._get_log(table)

    def _set_log(self, table: StoredTable, log: DeltaLogState | None) -> None:
        """Record the state of `table` after a write. `log` is None if that is unknown."""
        if table.location is self._location and log:
            self._logs_by_table[table.name] = log
            self._stale_tables.discard(table.name)
        else:
            self._stale_tables.add(table.name)
        if not table.layout.has_write_id:
            self._manifest_batches = {}

    def read(self, scan: TableScan) -> Iterator[pa.RecordBatch]:
        table = scan.table
        if table.layout.has_write_id or table.location is not self._location:
            return super().read(scan)
        if scan.where or not self._is_cached_log_current(table) or self._has_manifest_changed(table):
            self._expires_at = -math.inf
            return super().read(scan)
        self._is_manifest_unread = False
        columns = tuple(scan.columns)
        if columns not in self._manifest_batches:
            self._manifest_batches[columns] = list(super().read(scan))
        return iter(self._manifest_batches[columns])

    def _has_manifest_changed(self, table: StoredTable) -> bool:
        """Return whether the manifest's log differs from the cached one. The first read skips this check."""
        if self._is_manifest_unread:
            return False
        return read_log(table.store, table.root) != self._logs_by_table.get(table.name)

    def _commit_files(self, table: StoredTable, files: Sequence[WrittenFile]) -> None:
        is_absent = self._is_cached_log_current(table) and not self._logs_by_table.get(table.name)
        self._set_log(table, None)
        log = try_create_remote_table(table.store, table.root, table.layout, files) if is_absent else None
        self._set_log(table, log or commit_files(table.store, table.root, table.layout, files))

    def create_table(self, table: StoredTable) -> None:
        """Create `table`, and load its log in the background for its next commit.

        A failure of that load is ignored, since it recurs in the commit.
        """
        super().create_table(table)
        pool = ThreadPoolExecutor(1, "prs-spark-io")
        pool.submit(read_log, table.store, table.root)
        pool.shutdown(wait=False)

    def append_idempotently(
        self, table: StoredTable, batch: pa.RecordBatch, app_id: str, app_version: int
    ) -> None:
        self._set_log(table, None)
        log = commit_files_idempotently(table.store, table.root, table.layout, batch, app_id, app_version)
        if log:
            self._set_log(table, log)
            self._is_manifest_unread = True
            if len(log.files) == 1 and table.location is self._location:  # the file of `batch`
                self._manifest_batches[tuple(batch.schema.names)] = [batch]
        else:  # another run committed
            self._expires_at = -math.inf

    def delete_rows(self, table: StoredTable, condition: str) -> None:
        self._set_log(table, None)
        super().delete_rows(table, condition)

    def validate_vacuum(self, tables: Sequence[StoredTable]) -> None:
        """Invalidate the cached logs: a purge starts with this call, and must see the current ones."""
        self._expires_at = -math.inf

    def vacuum_tables(self, tables: Sequence[StoredTable], min_active_write_id: int) -> None:
        self._expires_at = -math.inf
        super().vacuum_tables(tables, min_active_write_id)
