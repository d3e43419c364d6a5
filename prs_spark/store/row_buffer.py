"""A buffer for the rows that Spark streams to a task before the task needs them."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from prs_spark.spill import ByteSpillBuffer
from prs_spark.store.layout import KeyBoundsIndex, RowSelection, filter_batch

_MAX_MEMORY_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 20  # the smallest unit that is read back


class RowSpillBuffer:
    """A `SelectionReader` over appended batches, which spill to disk beyond `_MAX_MEMORY_BYTES`.

    Reads skip chunks by their bounds on the integer `key_columns`.
    """

    def __init__(self, key_columns: list[str]) -> None:
        self._key_columns = key_columns
        self._chunks = ByteSpillBuffer(_MAX_MEMORY_BYTES)
        self._chunk_key_bounds: list[dict[str, tuple[int, int]]] = []
        self._bounds_index = KeyBoundsIndex([])
        self._schema = pa.schema([])

    def append(self, batch: pa.RecordBatch) -> None:
        self._schema = batch.schema
        chunk_row_count = max(1, len(batch) * _CHUNK_BYTES // batch.nbytes)
        for start in range(0, len(batch), chunk_row_count):
            chunk = batch[start : start + chunk_row_count]
            self._chunks.append(chunk.serialize())
            self._chunk_key_bounds.append(
                {column: tuple(pc.min_max(chunk[column]).as_py().values()) for column in self._key_columns}
            )

    def __call__(self, where: RowSelection) -> Iterator[pa.RecordBatch]:
        """Yield the buffered rows that match `where`."""
        if len(self._bounds_index) < len(self._chunk_key_bounds):
            self._bounds_index = KeyBoundsIndex(self._chunk_key_bounds)
        for chunk_index in self._bounds_index.find_overlapping(where):
            chunk = pa.ipc.read_record_batch(pa.py_buffer(self._chunks[chunk_index]), self._schema)
            if len(chunk := filter_batch(chunk, where)):
                yield chunk
