"""Exchange blocks: serialised Python objects that pass to or from tasks, each of which fetches only its own.

Up to `MAX_INLINE_BYTES` are sent inline, in the closure of the task function. Larger volumes go through
temporary Parquet files, so neither the driver nor an executor holds all of them in memory. Where only Spark
can access the work directory, those files form a Delta table.
"""

import itertools
import pickle
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from prs_spark.errors import require
from prs_spark.planning.cluster import ClusterSpec, partition_by_cost
from prs_spark.runtime.executor import Executor, TaskGraph
from prs_spark.runtime.record_batches import RecordBatches
from prs_spark.store.arrow_io import ArrowIO, FileScan
from prs_spark.store.backends import choose_common_io, choose_io
from prs_spark.store.checksums import VerifiedProjection, append_checksums
from prs_spark.store.layout import BINARY, INT, RowSelection, TableLayout, filter_batch
from prs_spark.store.location import DatasetLocation, StoredTable
from prs_spark.store.parquet import DataFile, WrittenFile, write_files
from prs_spark.store.staging import STAGING_AREA
from prs_spark.store.table_io import ScanSplit, SelectionReader, TableIO, TableScan, TaskInput, TaskSpec

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

MAX_INLINE_BYTES = 32 << 20
_MAX_COLLECT_BYTES = 256 << 20  # `stream_results` collects up to this volume directly
_RESULT_READ_BYTES = 192 << 20  # and reads a larger volume back in groups of this size
_LAYOUT = TableLayout(
    dict.fromkeys(["partition_key", "block_key", "producer_id", "piece", "pieces"], INT)
    | {"contents": BINARY},
    skipping_columns=("partition_key", "block_key"),
)
_PROJECTION = VerifiedProjection.from_layout("The work directory", "parcels", _LAYOUT, _LAYOUT.schema.names)
_FRAGMENT_BYTES = 1 << 16  # of payload per row, since Spark sizes its batches by row count
_BATCH_BYTES = 4 << 20
_BATCH_SIZE = _BATCH_BYTES // _FRAGMENT_BYTES
_SIZE_HEADER = struct.Struct("<Q")
_LZ4 = pa.Codec("lz4")


@dataclass(frozen=True)
class ExchangeBlock:
    """A serialised object, addressed by `partition_key` and `block_key`.

    That pair is unique among the blocks of one `producer_id`.
    """

    partition_key: int
    block_key: int
    producer_id: int
    payload: bytes

    @staticmethod
    def from_object(partition_key: int, block_key: int, producer_id: int, value: Any) -> "ExchangeBlock":
        """Return a block whose payload is `value`, pickled and compressed with LZ4."""
        pickled = pickle.dumps(value, protocol=5)
        return ExchangeBlock(
            partition_key,
            block_key,
            producer_id,
            _SIZE_HEADER.pack(len(pickled)) + _LZ4.compress(pickled, asbytes=True),
        )

    def deserialise(self) -> Any:
        (size,) = _SIZE_HEADER.unpack_from(self.payload)
        return pickle.loads(_LZ4.decompress(memoryview(self.payload)[_SIZE_HEADER.size :], size))


# Takes a selection and the expected number of blocks in it, and yields those blocks.
BlockReader = Callable[[RowSelection, int], Iterator[ExchangeBlock]]


def _blocks_to_batches(blocks: Iterable[ExchangeBlock]) -> Iterator[pa.RecordBatch]:
    """Split each payload into fragments, one per row, and yield batches of about `_BATCH_BYTES`."""
    rows: list[tuple[Any, ...]] = []
    batch_bytes = 0
    for block in blocks:
        fragment_starts = range(0, len(block.payload), _FRAGMENT_BYTES)
        for fragment_index, start in enumerate(fragment_starts):
            fragment = block.payload[start : start + _FRAGMENT_BYTES]
            rows.append(
                (
                    block.partition_key,
                    block.block_key,
                    block.producer_id,
                    fragment_index,
                    len(fragment_starts),
                    fragment,
                )
            )
            batch_bytes += len(fragment)
            if batch_bytes >= _BATCH_BYTES:
                yield _rows_to_batch(rows)
                rows = []
                batch_bytes = 0
    if rows:
        yield _rows_to_batch(rows)


def _rows_to_batch(rows: list[tuple[Any, ...]]) -> pa.RecordBatch:
    return append_checksums(_LAYOUT, pa.record_batch(list(zip(*rows, strict=True)), schema=_LAYOUT.schema))


def _fetch_blocks(
    read_selection: SelectionReader, where: RowSelection, expected_block_count: int
) -> Iterator[ExchangeBlock]:
    """Yield the blocks that match `where`, reassembled from fragments that may arrive in any order."""
    fragments_by_block: dict[tuple[int, int, int], dict[int, bytes]] = defaultdict(dict)
    block_count = 0
    for batch in _PROJECTION.verify_checksums(read_selection(where)):
        columns = (batch[name].to_pylist() for name in _LAYOUT.columns)
        for row in zip(*columns, strict=True):
            partition_key, block_key, producer_id, fragment_index, fragment_count, fragment = row
            block_id = (partition_key, block_key, producer_id)
            fragments_by_block[block_id][fragment_index] = fragment
            if len(fragments_by_block[block_id]) == fragment_count:
                block_count += 1
                yield ExchangeBlock(*block_id, _join_fragments(fragments_by_block.pop(block_id)))
    require(
        block_count == expected_block_count,
        f"Read {block_count} of {expected_block_count} temporary blocks from the work directory. "
        "Check that no other process deletes files under --workdir, then rerun the command.",
    )


def _join_fragments(fragments_by_index: dict[int, bytes]) -> bytes:
    return b"".join(fragment for _, fragment in sorted(fragments_by_index.items()))


def _filter_inline_batches(batches: list[pa.RecordBatch], where: RowSelection) -> RecordBatches:
    return (filter_batch(batch, where) for batch in batches)


def _create_exchange_table(executor: Executor) -> StoredTable:
    """Reserve a table for exchange blocks in the staging area of the running command."""
    path = STAGING_AREA.get().create_staging_path(lambda location: [location.get_table("parcels", _LAYOUT)])
    return DatasetLocation.from_path(executor, path).get_table("parcels", _LAYOUT)


class _FileExchange:
    """Stores blocks in Parquet files without a Delta log. The driver tells each task which files to read."""

    def __init__(self, table: StoredTable) -> None:
        self.io: TableIO = ArrowIO(table.location.executor)
        self._table = table
        self._write_files = partial(write_files, table.store, table.root, _LAYOUT, 0, compression="none")
        self._files: list[DataFile] = []

    def append(self, batches: RecordBatches) -> None:
        self._add_files(self._write_files(batches))

    def append_from_tasks(self, task_graph: TaskGraph) -> None:
        self._add_files(task_graph.map_partitions(self._write_files).collect())

    def _add_files(self, files: Iterable[WrittenFile]) -> None:
        self._files += [file.to_data_file(self._table.store, self._table.root, _LAYOUT) for file in files]

    def read(self, where: RowSelection) -> RecordBatches:
        return FileScan(self._files, _PROJECTION.scan_columns, {}).read_selection(_BATCH_SIZE, where)

    def assign_tasks(
        self, io: TableIO, tasks: Sequence[TaskSpec], selections: Sequence[RowSelection], batch_size: int
    ) -> TaskGraph:
        """Implement `ExchangeStore.assign_tasks` by adding a file scan to each task's parameters."""

        def attach_block_reader(task_input: TaskInput) -> tuple[TaskInput, BlockReader]:
            parameters, task_scan = task_input.parameters
            return replace(task_input, parameters=parameters), partial(
                _fetch_blocks, partial(task_scan.read_selection, _BATCH_SIZE)
            )

        scan = FileScan(self._files, _PROJECTION.scan_columns, {})
        tasks = [
            replace(task, parameters=(task.parameters, scan.restrict(where)))
            for task, where in zip(tasks, selections, strict=True)
        ]
        return io.assign_tasks(tasks, batch_size).map(attach_block_reader)


class _TableExchange:
    """Stores blocks in a Delta table, which every type of Spark session can read and write."""

    def __init__(self, table: StoredTable) -> None:
        self.io = choose_io(table.location)
        self.scan = TableScan(table, _PROJECTION.scan_columns, {})
        self._write_ids = itertools.count(1)

    def append(self, batches: RecordBatches) -> None:
        self.io.append(self.scan.table, next(self._write_ids), batches, "none")

    def append_from_tasks(self, task_graph: TaskGraph) -> None:
        self.io.append_from_tasks(self.scan.table, next(self._write_ids), task_graph, "none")

    def read(self, where: RowSelection) -> RecordBatches:
        return self.io.read(self.scan.restrict(where))

    def assign_tasks(
        self, io: TableIO, tasks: Sequence[TaskSpec], selections: Sequence[RowSelection], batch_size: int
    ) -> TaskGraph:
        """Implement `ExchangeStore.assign_tasks` by adding the table as each task's last input."""

        def attach_block_reader(task_input: TaskInput) -> tuple[TaskInput, BlockReader]:
            return task_input, partial(_fetch_blocks, task_input.random_access_inputs[-1])

        tasks = [
            replace(task, random_access_inputs=[*task.random_access_inputs, ScanSplit(self.scan, where)])
            for task, where in zip(tasks, selections, strict=True)
        ]
        return choose_common_io([io, self.io]).assign_tasks(tasks, batch_size).map(attach_block_reader)


class ExchangeStore:
    """A set of exchange blocks: in the driver's memory while it is small, and else in the staging area."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self._inline_batches: list[pa.RecordBatch] = []
        self._is_stored = False

    def put_blocks(self, blocks: Iterable[ExchangeBlock]) -> None:
        """Add `blocks` from the driver. Beyond `MAX_INLINE_BYTES` in total, they are written to storage."""
        batches = _blocks_to_batches(blocks)
        for batch in batches:
            self._inline_batches.append(batch)
            if sum(inline_batch.nbytes for inline_batch in self._inline_batches) > MAX_INLINE_BYTES:
                return self._flush_inline_batches(batches)

    def retain_partitions(self, partition_keys: Sequence[int]) -> None:
        """Drop the inline blocks outside `partition_keys`, so that later tasks are not sent them."""
        retained_batches = (
            filter_batch(batch, {"partition_key": sorted(partition_keys)}) for batch in self._inline_batches
        )
        self._inline_batches = list(filter(len, retained_batches))

    def put_blocks_from_tasks(self, task_graph: TaskGraph) -> None:
        """Run `task_graph`, whose items are `ExchangeBlock`s, and write them to storage."""
        self._is_stored = True
        self._backend.append_from_tasks(task_graph.map_partitions(_blocks_to_batches))

    def read_blocks(self, where: RowSelection, expected_block_count: int) -> Iterator[ExchangeBlock]:
        """Yield the blocks that match `where` on the driver, and verify their count."""
        self._flush_inline_batches(())
        return _fetch_blocks(self._backend.read, where, expected_block_count)

    def assign_tasks(
        self,
        io: TableIO,
        tasks: Sequence[TaskSpec],
        block_selections: Sequence[RowSelection],
        batch_size: int,
    ) -> TaskGraph:
        """Return the task graph of `io.assign_tasks`, with a `BlockReader` for each task.

        Each item is a pair of a `TaskInput` and that reader. `block_selections` has, for each task, the
        selection of the blocks that it may read.
        """
        if not self._is_stored:
            read_inline_blocks = partial(_fetch_blocks, partial(_filter_inline_batches, self._inline_batches))
            return io.assign_tasks(tasks, batch_size).map(lambda task_input: (task_input, read_inline_blocks))
        self._flush_inline_batches(())
        return self._backend.assign_tasks(io, tasks, block_selections, batch_size)

    def map_tasks(
        self, task_parameters: Sequence[Any], block_selections: Sequence[RowSelection]
    ) -> TaskGraph:
        """Return the task graph of `assign_tasks` for tasks that read only exchange blocks."""
        return self.assign_tasks(
            self._backend.io, list(map(TaskSpec, task_parameters)), block_selections, _BATCH_SIZE
        )

    @property
    def cluster(self) -> ClusterSpec:
        return self._backend.io.cluster

    def _flush_inline_batches(self, remaining_batches: RecordBatches) -> None:
        """Write the inline batches to storage, followed by `remaining_batches`.

        If there are no inline batches, `remaining_batches` must be empty too.
        """
        inline_batches, self._inline_batches = self._inline_batches, []
        if inline_batches:
            self._is_stored = True
            self._backend.append(itertools.chain(inline_batches, remaining_batches))

    @cached_property
    def _backend(self) -> _FileExchange | _TableExchange:
        table = _create_exchange_table(self.executor)
        return _FileExchange(table) if table.location.store else _TableExchange(table)


def transport_closure_via_storage(executor: Executor, pickled_closure: bytes) -> "DataFrame":
    """Write `pickled_closure` to a staging table, and return its rows of a byte offset and a fragment.

    This is an implementation of `CLOSURE_TRANSPORT`.
    """
    from prs_spark.store.delta_sql import scan_to_spark_frame  # imports pyspark

    exchange = _TableExchange(_create_exchange_table(executor))
    exchange.append(_blocks_to_batches([ExchangeBlock(0, 0, 0, pickled_closure)]))
    return scan_to_spark_frame(exchange.scan).selectExpr(f"bigint(piece) * {_FRAGMENT_BYTES}", "contents")


def stream_results(task_graph: TaskGraph, result_byte_counts: np.ndarray) -> Iterator[Any]:
    """Run `task_graph` once, and yield its results by index, with a bounded volume in the driver's memory.

    Args:
        task_graph: Its items are pairs of a result's index and the result.
        result_byte_counts: The approximate size of each result.
    """
    if result_byte_counts.sum() <= _MAX_COLLECT_BYTES:
        results_by_index = dict(task_graph.collect())
        yield from (results_by_index.pop(index) for index in range(len(result_byte_counts)))
        return
    exchange = ExchangeStore(task_graph.executor)
    exchange.put_blocks_from_tasks(
        task_graph.map(lambda item: ExchangeBlock.from_object(0, item[0], 0, item[1]))
    )
    read_count = int(result_byte_counts.sum() // _RESULT_READ_BYTES) + 1
    for result_slice in partition_by_cost(result_byte_counts, read_count):
        result_indices = range(result_slice.start, result_slice.stop)
        blocks = sorted(
            exchange.read_blocks({"block_key": result_indices}, len(result_indices)),
            key=lambda block: block.block_key,
        )
        yield from (block.deserialise() for block in blocks)
