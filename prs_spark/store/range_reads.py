"""Reading row groups of a Parquet file from an object store in few, large requests."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

MAX_GAP_BYTES = 1 << 20  # transferring this much takes about as long as another request
SEGMENT_BYTES = 8 << 20

type ByteRange = tuple[int, int]  # start and stop


@dataclass(frozen=True)
class ReadSegment:
    """Row groups that are fetched and decoded together, and the byte ranges that cover them."""

    row_groups: list[int]
    byte_ranges: list[ByteRange]

    @property
    def size_bytes(self) -> int:
        return sum(stop - start for start, stop in self.byte_ranges)


def coalesce_ranges(byte_ranges: Sequence[ByteRange]) -> list[ByteRange]:
    """Merge those of `byte_ranges` that are at most `MAX_GAP_BYTES` apart."""
    merged_ranges: list[ByteRange] = []
    for start, stop in sorted(byte_ranges):
        if merged_ranges and start - merged_ranges[-1][1] <= MAX_GAP_BYTES:
            merged_ranges[-1] = merged_ranges[-1][0], max(stop, merged_ranges[-1][1])
        else:
            merged_ranges.append((start, stop))
    return merged_ranges


def plan_segments(
    metadata: pq.FileMetaData, row_groups: Sequence[int], columns: Sequence[str]
) -> Iterator[ReadSegment]:
    """Split the reads of `columns` in `row_groups` into segments of about `SEGMENT_BYTES`."""
    leaf_indices = [
        index for index, leaf in enumerate(metadata.schema) if leaf.path.partition(".")[0] in columns
    ]
    segment = ReadSegment([], [])
    for index in row_groups:
        row_group = metadata.row_group(index)
        byte_ranges = coalesce_ranges([_get_chunk_range(row_group.column(leaf)) for leaf in leaf_indices])
        merged_ranges = coalesce_ranges(segment.byte_ranges + byte_ranges)
        saves_request = len(merged_ranges) < len(segment.byte_ranges) + len(byte_ranges)
        if segment.row_groups and (segment.size_bytes >= SEGMENT_BYTES or not saves_request):
            yield segment
            segment = ReadSegment([index], byte_ranges)
        else:
            segment = ReadSegment([*segment.row_groups, index], merged_ranges)
    if segment.row_groups:
        yield segment


def _get_chunk_range(chunk: pq.ColumnChunkMetaData) -> ByteRange:
    """Return the byte range of the column `chunk`, including its dictionary page."""
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


class SparseFile(io.RawIOBase):
    """A file of `size` bytes, of which `buffers` holds some ranges by their offsets."""

    def __init__(self, size: int, buffers: dict[int, pa.Buffer]) -> None:
        self._size = size
        self._buffers = buffers
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read_buffer(self, byte_count: int) -> pa.Buffer:
        """Return the next `byte_count` bytes without copying them. pyarrow prefers this to `read`."""
        for start, buffer in self._buffers.items():
            offset = self._position - start
            if 0 <= offset <= buffer.size - byte_count:
                self._position += byte_count
                return buffer.slice(offset, byte_count)
        raise OSError(f"The {byte_count} bytes at offset {self._position} are outside the fetched ranges")

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(size))
