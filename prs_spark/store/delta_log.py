"""Reading, caching and committing to the transaction log of a Delta table, through delta-rs."""

import json
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from posixpath import basename
from threading import Lock
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, PostCommitHookProperties, Schema, Transaction
from deltalake.exceptions import CommitFailedError, DeltaError
from deltalake.transaction import AddAction, create_table_with_add_actions

from prs_spark.errors import InputError
from prs_spark.store.file_store import FileStore, create_access_error
from prs_spark.store.layout import LONG, TableLayout
from prs_spark.store.parquet import DataFile, WrittenFile, translate_corruption_errors, write_files

_MAX_CACHED_LOGS = 64
_MAX_POLLS = 8
_FIRST_POLL_SECONDS = 0.002  # doubles with each poll
_COMMIT_FILE_PATTERN = re.compile(r"\d+\.json")
_REQUEST_FAILURE_PATTERN = re.compile(r"Error performing \w+|error sending request|credential", re.IGNORECASE)


@dataclass(frozen=True)
class DeltaLogState:
    """A table's state at `version`."""

    version: int
    columns: frozenset[str]
    supports_direct_read: bool  # its files are under its root, and use no Delta feature that needs Spark
    files: list[DataFile]


@dataclass(frozen=True)
class _CommitFile:
    """Identifies a log's newest commit, also after the table was deleted and created again."""

    version: int
    size: int
    modified_ns: int


@dataclass
class _CachedLog:
    commit: _CommitFile
    log: DeltaLogState
    table: DeltaTable | None  # at the log's version; None once a write has taken it


_log_cache: dict[tuple[FileStore, str], _CachedLog] = {}  # by store and root, the least recently used first
_log_cache_lock = Lock()


def _find_last_commit(store: FileStore, root: str) -> _CommitFile | None:
    """Return the newest commit file of the table at `root`, or None if the table does not exist."""
    entries = store.list_directory(f"{root}/_delta_log")
    file_name = max(filter(_COMMIT_FILE_PATTERN.fullmatch, entries), default=None)
    if file_name is None:
        return None
    return _CommitFile(
        int(file_name.removesuffix(".json")), entries[file_name].size, entries[file_name].mtime_ns
    )


def _cache_log(store: FileStore, root: str, cached_log: _CachedLog) -> None:
    """Store `cached_log` as the most recently used entry, and evict the oldest if the cache is full."""
    with _log_cache_lock:
        _log_cache.pop((store, root), None)
        _log_cache[store, root] = cached_log
        if len(_log_cache) > _MAX_CACHED_LOGS:
            del _log_cache[next(iter(_log_cache))]


@contextmanager
def _translate_request_errors(store: FileStore, root: str) -> Iterator[None]:
    """Raise an `InputError` for a request to an object store that failed with anything but a 404."""
    try:
        yield
    except (OSError, DeltaError) as error:
        if (
            store.is_remote
            and _REQUEST_FAILURE_PATTERN.search(str(error))
            and "404 Not Found" not in str(error)
        ):
            raise create_access_error(root, error) from error
        raise


def read_log(store: FileStore, root: str) -> DeltaLogState | None:
    """Return the current state of the table at `root`, or None if there is no such table."""
    cached_log = _load_log(store, root)
    return cached_log.log if cached_log else None


def _load_log(store: FileStore, root: str) -> _CachedLog | None:
    """Return the cached log of the table at `root`, reloaded if it has a new commit. None if it is absent."""
    commit = _find_last_commit(store, root)
    if commit is None:
        return None
    cached_log = _log_cache.get((store, root))
    if cached_log is None or cached_log.commit != commit:
        with translate_corruption_errors(root, "the log"), _translate_request_errors(store, root):
            cached_log = _open_log(store, root, commit)
    _cache_log(store, root, cached_log)
    return cached_log


def _open_log(store: FileStore, root: str, commit: _CommitFile) -> _CachedLog:
    try:
        table = DeltaTable(**store.get_delta_arguments(root))
        return _CachedLog(commit, _parse_log(store, root, table), table)
    except DeltaError as error:
        if "string collate" not in str(error):  # a valid type that only Spark reads
            raise
        return _CachedLog(commit, DeltaLogState(commit.version, frozenset(), False, []), None)


def _parse_log(store: FileStore, root: str, table: DeltaTable) -> DeltaLogState:
    """Return the state of `table`. Its files are listed only if the Arrow backend can read them."""
    protocol = table.protocol()
    columns = frozenset(field.name for field in table.schema().fields)
    if protocol.min_reader_version > 1 or protocol.min_writer_version > 2:  # such as row tracking
        return DeltaLogState(table.version(), columns, False, [])
    actions = pa.table(table.get_add_actions(flatten=True)).to_pylist()
    if any(re.match(r"/|\w+:/", action["path"]) for action in actions):  # as in a shallow clone
        return DeltaLogState(table.version(), columns, False, [])
    files = [
        DataFile.from_statistics(
            store,
            root,
            unquote(action["path"]),
            action["size_bytes"],
            _select_prefixed(action, "partition."),
            _select_prefixed(action, "min."),
            _select_prefixed(action, "max."),
            action.get("num_records"),
        )
        for action in actions
    ]
    return DeltaLogState(table.version(), columns, True, _sort_files(files))


def _sort_files(files: Sequence[DataFile]) -> list[DataFile]:
    return sorted(files, key=lambda file: sorted(file.key_bounds.items()))


def _select_prefixed(action: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Return the entries of `action` whose names start with `prefix`, without that prefix."""
    return {name.removeprefix(prefix): value for name, value in action.items() if name.startswith(prefix)}


def _get_schema(layout: TableLayout) -> Schema:
    """Return the Delta schema of `layout`, with its checksums and the write ID column `part`."""
    schema = layout.stored_schema
    if layout.has_write_id:
        schema = schema.append(pa.field("part", LONG))
    return Schema.from_arrow(schema)


def _take_cached_table(store: FileStore, root: str, cached_log: _CachedLog | None) -> DeltaTable:
    """Return the `DeltaTable` at `root` for a write. It leaves the cache, since a write mutates it."""
    table = None
    if cached_log:
        with _log_cache_lock:
            table, cached_log.table = cached_log.table, None
    return table or DeltaTable(**store.get_delta_arguments(root))


def _open_for_append(
    store: FileStore, root: str, layout: TableLayout, cached_log: _CachedLog | None
) -> DeltaTable:
    """Return the `DeltaTable` at `root`, after adding any columns of `layout` that it lacks."""
    table = _take_cached_table(store, root, cached_log)
    existing_columns = {field.name for field in table.schema().fields}
    if missing_fields := [
        field for field in _get_schema(layout).fields if field.name not in existing_columns
    ]:
        table.alter.add_columns(missing_fields)
    return table


def _build_actions(files: Sequence[WrittenFile]) -> list[Any]:
    """Return a Delta add action for each of `files`."""
    now_ms = int(time.time() * 1000)
    return [
        AddAction(
            file.relative_path,
            file.size_bytes,
            file.partition_values,
            now_ms,
            True,
            json.dumps(file.statistics),
        )
        for file in files
    ]


def _append_files(
    table: DeltaTable, layout: TableLayout, files: Sequence[WrittenFile], properties: CommitProperties | None
) -> None:
    table.create_write_transaction(
        _build_actions(files),
        "append",
        table.schema(),
        layout.stored_partition_columns,
        commit_properties=properties,
    )


def _extend_log(
    store: FileStore, root: str, layout: TableLayout, base_log: DeltaLogState, files: Sequence[WrittenFile]
) -> DeltaLogState:
    """Return the state that follows `base_log` once `files` are committed, without reading the log."""
    added_files = [file.to_data_file(store, root, layout) for file in files]
    columns = base_log.columns | {field.name for field in _get_schema(layout).fields}
    return DeltaLogState(
        base_log.version + 1,
        columns,
        base_log.supports_direct_read,
        _sort_files(base_log.files + added_files),
    )


def _cache_if_latest(store: FileStore, root: str, log: DeltaLogState) -> DeltaLogState | None:
    """Cache and return `log`, the expected state after a commit, unless there was another commit too."""
    commit = _find_last_commit(store, root)
    if commit is None or commit.version != log.version:
        return None
    _cache_log(store, root, _CachedLog(commit, log, None))
    return log


def try_create_table(
    store: FileStore, root: str, layout: TableLayout, files: Sequence[WrittenFile]
) -> DeltaLogState | None:
    """Create the table with `files` in its first commit. Return None if another run created it first."""
    try:
        with _translate_request_errors(store, root):
            create_table_with_add_actions(
                **store.get_delta_arguments(root),
                schema=_get_schema(layout),
                add_actions=_build_actions(files),
                partition_by=layout.stored_partition_columns,
                configuration=layout.delta_properties,
                commit_properties=CommitProperties(max_commit_retries=0),
                post_commithook_properties=PostCommitHookProperties(False, False),
            )
    except DeltaError:
        if _find_last_commit(store, root) is None:
            raise
        return None
    return _build_first_log(store, root, layout, files)


def _build_first_log(
    store: FileStore, root: str, layout: TableLayout, files: Sequence[WrittenFile]
) -> DeltaLogState:
    """Return the state of a table whose first commit adds `files`."""
    return _extend_log(store, root, layout, DeltaLogState(-1, frozenset(), True, []), files)


def try_create_remote_table(
    store: FileStore, root: str, layout: TableLayout, files: Sequence[WrittenFile]
) -> DeltaLogState | None:
    """Create the table like `try_create_table`, but return as soon as its first commit is in the store.

    After the commit, delta-rs loads the new table twice, in six sequential requests. Those continue in a
    background thread.
    """
    pool = ThreadPoolExecutor(1, "prs-spark-io")
    creation = pool.submit(try_create_table, store, root, layout, files)
    pool.shutdown(wait=False)
    for attempt in range(_MAX_POLLS):
        if wait([creation], _FIRST_POLL_SECONDS * 2**attempt).done:
            break
        try:
            is_expected_commit = _first_commit_adds(store, root, files)
        except (InputError, OSError):  # no commit yet, or a failure that `creation` will report
            continue
        if is_expected_commit:
            return _build_first_log(store, root, layout, files)
        break
    return creation.result()


def _first_commit_adds(store: FileStore, root: str, files: Sequence[WrittenFile]) -> bool:
    """Return whether version 0 adds all `files`, whose names are UUIDs. Raise if it does not exist."""
    with store.open_input(f"{root}/_delta_log/{0:020}.json") as source:
        actions = source.read() if files else b""
    return all(basename(file.relative_path).encode() in actions for file in files)


def commit_files(
    store: FileStore, root: str, layout: TableLayout, files: Sequence[WrittenFile]
) -> DeltaLogState | None:
    """Add `files` to the table at `root`, which is created if needed. Return its new state, if known."""
    cached_log = _load_log(store, root)
    if cached_log is None and (log := try_create_table(store, root, layout, files)):
        return _cache_if_latest(store, root, log)
    if not files:
        return cached_log.log if cached_log else None
    with _translate_request_errors(store, root):
        _append_files(_open_for_append(store, root, layout, cached_log), layout, files, None)
    if cached_log is None:
        return None
    return _cache_if_latest(store, root, _extend_log(store, root, layout, cached_log.log, files))


def commit_files_idempotently(
    store: FileStore, root: str, layout: TableLayout, batch: pa.RecordBatch, app_id: str, app_version: int
) -> DeltaLogState | None:
    """Append `batch`, unless the Delta application `app_id` has committed `app_version` or later.

    Return the new state of the table, or None if it is unknown or `batch` was not appended.
    """
    commit_properties = CommitProperties(
        max_commit_retries=0, app_transactions=[Transaction(app_id, app_version)]
    )
    files, cached_log = store.run_requests(
        partial(write_files, store, root, layout, 0, [batch], "zstd"), partial(_load_log, store, root)
    )
    with _translate_request_errors(store, root):
        if cached_log is None:
            try_create_table(store, root, layout, [])
        table = _open_for_append(store, root, layout, cached_log)
        is_empty_table = (
            cached_log is not None and cached_log.log.supports_direct_read and not cached_log.log.files
        )
        # Looking up the version of `app_id` rereads the log, so skip that for a newly created, empty table.
        while (is_empty_table and table.version() == 0) or (
            table.transaction_version(app_id) or 0
        ) < app_version:
            try:
                _append_files(table, layout, files, commit_properties)
            except CommitFailedError:
                failed_version = table.version()
                table = _take_cached_table(store, root, None)
                if table.version() == failed_version:  # no other commit, so this was not a conflict
                    raise
            else:
                if cached_log is None:
                    return None
                return _cache_if_latest(store, root, _extend_log(store, root, layout, cached_log.log, files))
    # A retried request reports a conflict with its own first attempt, whose files must stay.
    log = read_log(store, root)
    referenced_paths = {file.path for file in log.files} if log else set()
    for path in {f"{root}/{file.relative_path}" for file in files} - referenced_paths:
        store.delete_file(path)
    return None


def remove_partitions(store: FileStore, root: str, condition: str) -> None:
    """Remove the rows that match the SQL `condition` from the log of the table at `root`."""
    with _translate_request_errors(store, root):
        _take_cached_table(store, root, _load_log(store, root)).delete(condition)
