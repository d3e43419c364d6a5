"""Parquet data files on a disk or in an object store, through pyarrow."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake.exceptions import DeltaError

from prs_spark.errors import CorruptDatasetError
from prs_spark.store.file_store import FileStore, map_with_prefetch
from prs_spark.store.layout import KeyBoundsIndex, RowSelection, TableLayout, filter_batch
from prs_spark.store.range_reads import ReadSegment, SparseFile, plan_segments

# A row group is the smallest unit that a read can skip, so its size is limited where rows are large.
_ROW_GROUP_BYTES_BY_TYPE = {pa.binary(): 1 << 20, pa.list_(pa.float64()): 8 << 20}
_BATCH_BYTES = 8 << 20  # as stored
_SMALL_FILE_BYTES = 1 << 20  # such a file is fetched in one request, with its footer
_FOOTER_BYTES = 128 << 10  # a larger footer takes a second request
_PREFETCH_BYTES = 48 << 20
# delta-rs rewrites files with these types, which pyarrow cannot filter.
_NON_VIEW_TYPES = {pa.binary_view(): pa.binary(), pa.string_view(): pa.string()}


@contextmanager
def translate_corruption_errors(table_root: str, description: str) -> Iterator[None]:
    """Raise `CorruptDatasetError` for a read error. `description` names what is read, such as "a file"."""
    try:
        yield
    except (OSError, ValueError, pa.ArrowException, DeltaError) as error:
        if isinstance(error, PermissionError | MemoryError):
            raise
        dataset_path, table_name = os.path.split(table_root)
        raise CorruptDatasetError(
            dataset_path, f"{description} of its table {table_name} is missing or cannot be read"
        ) from error


@dataclass(frozen=True)
class DataFile:
    """A Parquet file of a Delta table, with the statistics by which scans skip it."""

    store: FileStore
    table_root: str
    path: str
    size_bytes: int
    partition_values: dict[str, Any] = field(compare=False)
    key_bounds: dict[str, tuple[int, int]] = field(compare=False)
    logged_row_count: int | None
    _group_bounds: dict[frozenset[str], KeyBoundsIndex] = field(
        default_factory=dict, init=False, compare=False
    )
    _remote_state: dict[str, Any] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def from_statistics(
        cls,
        store: FileStore,
        table_root: str,
        relative_path: str,
        size_bytes: int,
        partition_values: dict[str, Any],
        min_values: dict[str, Any],
        max_values: dict[str, Any],
        row_count: int | None,
    ) -> Self:
        """Build a `DataFile` from the fields of a Delta add action. Only integer bounds are kept."""
        bounds: dict[str, Any] = {
            name: (min_value, max_values.get(name)) for name, min_value in min_values.items()
        }
        bounds |= {name: (value, value) for name, value in partition_values.items()}
        integer_bounds = {
            name: column_bounds
            for name, column_bounds in bounds.items()
            if all(type(bound) is int for bound in column_bounds)
        }
        return cls(
            store,
            table_root,
            f"{table_root}/{relative_path}",
            size_bytes,
            partition_values,
            integer_bounds,
            row_count,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached row group bounds, file handle and footer from the pickle."""
        return vars(self) | {"_group_bounds": {}, "_remote_state": {}}

    @property
    def row_count(self) -> int:
        if self.logged_row_count is not None:
            return self.logged_row_count
        with translate_corruption_errors(self.table_root, "a file"):
            return (self.read_footer() if self.store.is_remote else pq.read_metadata(self.path)).num_rows

    def open_source(self) -> pa.NativeFile:
        """Return a handle of the remote file. Opening takes a request, so the reads of a scan share one."""
        if "source" not in self._remote_state:
            source = self.store.open_input(self.path)
            if source.size() != self.size_bytes:
                raise OSError(f"{self.path} has {source.size()} bytes instead of {self.size_bytes}")
            self._remote_state["source"] = source
        return self._remote_state["source"]

    def read_footer(self) -> pq.FileMetaData:
        """Return the Parquet metadata of the remote file, which is cached for the lifetime of its scan."""
        if "footer" not in self._remote_state:
            tail = self._read_tail(_FOOTER_BYTES)
            footer_size = int.from_bytes(tail[-8:-4], "little") + 8
            tail = tail if footer_size <= len(tail) else self._read_tail(footer_size)
            self._remote_state["footer"] = pq.read_metadata(pa.BufferReader(tail))
        return self._remote_state["footer"]

    def _read_tail(self, byte_count: int) -> bytes:
        source, byte_count = self.open_source(), min(byte_count, self.size_bytes)
        with self.store.access_filesystem(self.path):
            return bytes(source.read_at(byte_count, self.size_bytes - byte_count))

    def select_row_groups(self, metadata: pq.FileMetaData, where: RowSelection) -> list[int]:
        """Return the indices of the row groups that may hold rows of `where`."""
        row_filters = self._get_row_filters(where)
        if not row_filters:
            return list(range(metadata.num_row_groups))
        filter_columns = frozenset(row_filters)
        if filter_columns not in self._group_bounds:  # a task may read hundreds of selections from one file
            self._group_bounds[filter_columns] = _read_group_bounds(metadata, list(row_filters))
        return self._group_bounds[filter_columns].find_overlapping(row_filters)

    def decode_rows(
        self,
        reader: pq.ParquetFile,
        row_groups: list[int],
        columns: Sequence[str],
        where: RowSelection,
        batch_size: int,
    ) -> Iterator[pa.RecordBatch]:
        """Yield the rows of `row_groups` that match `where`. A column that the file lacks is null."""
        row_filters = self._get_row_filters(where)
        fields = [
            field for field in reader.schema_arrow if field.name in columns or field.name in row_filters
        ]
        schema = pa.schema(field.with_type(_NON_VIEW_TYPES.get(field.type, field.type)) for field in fields)
        batch_size = min(batch_size, max(1, _BATCH_BYTES * reader.metadata.num_rows // self.size_bytes))
        if not row_groups:
            return
        for batch in reader.iter_batches(batch_size, row_groups, schema.names, use_threads=False):
            batch = filter_batch(batch if schema == batch.schema else batch.cast(schema), row_filters)
            if len(batch):
                yield pa.record_batch({name: self._get_column(batch, name) for name in columns})

    def _get_row_filters(self, where: RowSelection) -> RowSelection:
        """Return the conditions of `where` that are not on partition columns."""
        return {
            name: allowed_values
            for name, allowed_values in where.items()
            if name not in self.partition_values
        }

    def _get_column(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        """Return the column `name` of `batch`, or else the file's partition value or null for each row."""
        if name in batch.schema.names:
            return batch[name]
        return pa.repeat(self.partition_values.get(name), len(batch))


def read_files(
    files: Sequence[DataFile], columns: Sequence[str], where: RowSelection, batch_size: int
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `files` that match `where`, at most `batch_size` at a time. They share a store."""
    if files and files[0].store.is_remote:
        yield from _read_remote_files(files, columns, where, batch_size)
        return
    for file in files:
        with (
            translate_corruption_errors(file.table_root, "a file"),
            pq.ParquetFile(file.path, pre_buffer=False) as reader,
        ):
            row_groups = file.select_row_groups(reader.metadata, where)
            yield from file.decode_rows(reader, row_groups, columns, where, batch_size)


@dataclass(frozen=True)
class _RemoteRead:
    file: DataFile
    metadata: pq.FileMetaData | None  # None if the segment is the entire file
    segment: ReadSegment


def _read_remote_files(
    files: Sequence[DataFile], columns: Sequence[str], where: RowSelection, batch_size: int
) -> Iterator[pa.RecordBatch]:
    """Implement `read_files` for an object store, prefetching footers and segments across files."""

    def plan_reads(file: DataFile) -> list[_RemoteRead]:
        if file.size_bytes <= _SMALL_FILE_BYTES:
            return [_RemoteRead(file, None, ReadSegment([], [(0, file.size_bytes)]))]
        metadata = file.read_footer()
        segments = plan_segments(metadata, file.select_row_groups(metadata, where), [*columns, *where])
        return [_RemoteRead(file, metadata, segment) for segment in segments]

    with translate_corruption_errors(files[0].table_root, "a file"):
        reads = chain.from_iterable(map_with_prefetch(plan_reads, files, lambda _: 0, 0))
        for read, source in map_with_prefetch(
            _fetch_segment, reads, lambda read: read.segment.size_bytes, _PREFETCH_BYTES
        ):
            reader = pq.ParquetFile(source, metadata=read.metadata, pre_buffer=False)
            row_groups = read.segment.row_groups or read.file.select_row_groups(reader.metadata, where)
            yield from read.file.decode_rows(reader, row_groups, columns, where, batch_size)


def _fetch_segment(read: _RemoteRead) -> tuple[_RemoteRead, SparseFile]:
    """Download the byte ranges of `read`, and return it with a file object that serves them."""
    file = read.file
    source = file.open_source()
    with file.store.access_filesystem(file.path):
        buffers = {
            start: pa.py_buffer(source.read_at(stop - start, start))
            for start, stop in read.segment.byte_ranges
        }
    return read, SparseFile(file.size_bytes, buffers)


def _read_group_bounds(metadata: pq.FileMetaData, columns: list[str]) -> KeyBoundsIndex:
    """Index the minimum and maximum of `columns` in each row group of `metadata`."""
    leaf_paths = [leaf.path for leaf in metadata.schema]
    bounds_by_row_group = []
    for row_group in map(metadata.row_group, range(metadata.num_row_groups)):
        bounds = {}
        for column in columns:
            statistics = row_group.column(leaf_paths.index(column)).statistics
            if statistics and statistics.has_min_max:
                bounds[column] = (statistics.min, statistics.max)
        bounds_by_row_group.append(bounds)
    return KeyBoundsIndex(bounds_by_row_group)


@dataclass(frozen=True)
class WrittenFile:
    """A new data file, as a Delta log describes it."""

    relative_path: str  # relative to its table
    size_bytes: int
    partition_values: dict[str, str]
    statistics: dict[str, Any]

    def to_data_file(self, store: FileStore, table_root: str, layout: TableLayout) -> DataFile:
        """Return this file as a `DataFile` for reading, with integer partition values parsed."""
        partition_values = {
            name: int(value) if name == "part" or pa.types.is_integer(layout.columns[name]) else value
            for name, value in self.partition_values.items()
        }
        statistics = map(self.statistics.__getitem__, ["minValues", "maxValues", "numRecords"])
        return DataFile.from_statistics(
            store, table_root, self.relative_path, self.size_bytes, partition_values, *statistics
        )


def _get_row_group_size(batch: pa.RecordBatch) -> int | None:
    """Return the rows per row group if `batch` has a binary or list column, or None for the default."""
    for arrow_type, row_group_bytes in _ROW_GROUP_BYTES_BY_TYPE.items():
        if arrow_type in batch.schema.types:
            return max(1, round(len(batch) * row_group_bytes / batch.nbytes))
    return None


class _DataFileWriter:
    """Writes one Parquet file of one table partition, and collects its statistics for the Delta log."""

    def __init__(
        self,
        store: FileStore,
        root: str,
        layout: TableLayout,
        partition_values: dict[str, str],
        compression: str,
    ) -> None:
        # The log holds the real partition values; the directory name is only a label.
        directory_names = [
            f"{name}={re.sub(r'[^A-Za-z0-9_.-]', '_', value)[:64]}"
            for name, value in partition_values.items()
        ]
        self.relative_path = "/".join([*directory_names, f"{uuid.uuid4()}.parquet"])
        self.store = store
        self.uri = f"{root}/{self.relative_path}"
        self.layout = layout
        self.partition_values = partition_values
        self.compression = compression
        self.writer: pq.ParquetWriter | None = None
        self.statistics: dict[str, Any] = {"numRecords": 0, "minValues": {}, "maxValues": {}}

    def write(self, batch: pa.RecordBatch) -> None:
        batch = batch.drop_columns(list(self.layout.partition_columns))
        if self.writer is None:
            self.sink = self.store.open_output(self.uri)
            self.writer = pq.ParquetWriter(
                self.sink,
                batch.schema,
                compression=self.compression,
                use_dictionary=[
                    column.name
                    for column in batch.schema
                    if column.name in ("fid", "iid", "model", "model_index", "file")
                ],
                column_encoding={"sample": "DELTA_BINARY_PACKED"}
                if "sample" in self.layout.skipping_columns
                else None,
                write_statistics=list(self.layout.skipping_columns),
                store_schema=False,
                write_batch_size=1 << 14,
            )
        with self.store.access_filesystem(self.uri):
            self.writer.write_batch(batch, row_group_size=_get_row_group_size(batch))
        self.statistics["numRecords"] += len(batch)
        min_values, max_values = self.statistics["minValues"], self.statistics["maxValues"]
        for name in self.layout.skipping_columns:
            bounds = pc.min_max(batch[name]).as_py()
            min_values[name] = min(bounds["min"], min_values.get(name, bounds["min"]))
            max_values[name] = max(bounds["max"], max_values.get(name, bounds["max"]))

    def close(self) -> WrittenFile:
        assert self.writer
        with self.store.access_filesystem(self.uri), self.sink:
            self.writer.close()
            return WrittenFile(self.relative_path, self.sink.tell(), self.partition_values, self.statistics)


def write_files(
    store: FileStore,
    table_root: str,
    layout: TableLayout,
    write_id: int,
    batches: Iterable[pa.RecordBatch],
    compression: str,
) -> list[WrittenFile]:
    """Write `batches` to one new file per table partition, and return the files for a commit.

    Each batch must belong to a single partition, and must already have its checksum columns.
    """
    writers_by_partition: dict[tuple[str, ...], _DataFileWriter] = {}
    for batch in filter(len, batches):
        partition_key = tuple(str(batch[name][0].as_py()) for name in layout.partition_columns)
        if partition_key not in writers_by_partition:
            partition_values = {"part": str(write_id)} if layout.has_write_id else {}
            partition_values |= dict(zip(layout.partition_columns, partition_key, strict=True))
            writers_by_partition[partition_key] = _DataFileWriter(
                store, table_root, layout, partition_values, compression
            )
        writers_by_partition[partition_key].write(batch)
    return store.map_requests(_DataFileWriter.close, writers_by_partition.values())
