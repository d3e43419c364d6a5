"""Arrays and buffers that spill to an unnamed temporary file beyond a memory limit."""

import io
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl

_MAX_ARRAY_MEMORY_BYTES = 256 << 20
_MAX_FRAME_MEMORY_BYTES = 128 << 20
_MAX_SLICE_VALUES = 1 << 23
_ARENA_BYTES = 1 << 30


def release_pages(array: np.ndarray) -> None:
    """Unmap the pages of a `MemmapAllocator` array, which count as resident memory once accessed.

    The values are preserved in the file. An in-memory array is unaffected.
    """
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, mmap.mmap):
        base.madvise(mmap.MADV_DONTNEED)


def iter_row_slices(*matrices: np.ndarray) -> Iterator[slice]:
    """Yield row slices of bounded size over `matrices`, and release their mapped pages after each slice."""
    rows_per_slice = max(1, _MAX_SLICE_VALUES // max(1, sum(matrix.shape[1] for matrix in matrices)))
    for start in range(0, len(matrices[0]), rows_per_slice):
        yield slice(start, start + rows_per_slice)
        for matrix in matrices:
            release_pages(matrix)


class MemmapAllocator:
    """Allocates zeroed arrays: in memory up to a total size, and memory-mapped from a file beyond it."""

    def __init__(self) -> None:
        self._in_memory_bytes = 0
        self._arena: np.ndarray = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if self._in_memory_bytes + byte_count <= _MAX_ARRAY_MEMORY_BYTES:
            self._in_memory_bytes += byte_count
            return np.zeros(shape, dtype)
        if byte_count > len(self._arena):
            with tempfile.TemporaryFile() as file:
                self._arena = np.asarray(np.memmap(file, np.uint8, "w+", shape=max(byte_count, _ARENA_BYTES)))
        allocation = self._arena[:byte_count]
        self._arena = self._arena[-(-byte_count // 64) * 64 :]  # keeps allocations aligned to 64 bytes
        return allocation.view(dtype).reshape(shape)

    def copy_array(self, array: np.ndarray) -> np.ndarray:
        copy = self.zeros(array.shape, array.dtype)
        copy[...] = array
        release_pages(copy)
        return copy

    def take_submatrix(
        self, matrix: np.ndarray, row_indices: np.ndarray, column_indices: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Return `matrix[row_indices][:, column_indices]`, copied in row slices of bounded size."""
        submatrix = self.zeros((len(row_indices), matrix[:0, column_indices].shape[1]), matrix.dtype)
        rows_per_slice = max(1, _MAX_SLICE_VALUES // 2 // matrix.shape[1])
        for start in range(0, len(row_indices), rows_per_slice):
            submatrix[start : start + rows_per_slice] = matrix[row_indices[start : start + rows_per_slice]][
                :, column_indices
            ]
            release_pages(matrix)
            release_pages(submatrix)
        return submatrix


class ByteSpillBuffer:
    """An append-only list of byte strings: in memory up to `max_memory_bytes`, and on disk beyond that."""

    def __init__(self, max_memory_bytes: int) -> None:
        self._remaining_memory_bytes = max_memory_bytes
        self._items: list[Any] = []  # each is the data itself, or its offset and length in the file
        self._file: Any = None

    def __len__(self) -> int:
        return len(self._items)

    def append(self, data: Any) -> None:
        self._remaining_memory_bytes -= len(data)
        if self._remaining_memory_bytes >= 0:
            self._items.append(data)
            return
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (closed in __del__)
        self._items.append((self._file.seek(0, io.SEEK_END), self._file.write(data)))

    def __getitem__(self, index: int) -> Any:
        item = self._items[index]
        if not isinstance(item, tuple):
            return item
        self._file.seek(item[0])
        return self._file.read(item[1])

    def __del__(self) -> None:
        if self._file:
            self._file.close()


class FrameSpillBuffer:
    """An append-only, re-iterable list of frames, which spill to disk beyond `max_memory_bytes`."""

    def __init__(self, max_memory_bytes: int | None = None) -> None:
        self.row_count = 0
        self._remaining_memory_bytes = (
            _MAX_FRAME_MEMORY_BYTES if max_memory_bytes is None else max_memory_bytes
        )
        self._in_memory_frames: list[pl.DataFrame] = []
        self._spilled_frames = ByteSpillBuffer(0)

    def append(self, frame: pl.DataFrame) -> None:
        self.row_count += len(frame)
        self._remaining_memory_bytes -= int(frame.estimated_size())
        if self._remaining_memory_bytes >= 0:
            self._in_memory_frames.append(frame)
        else:
            self._spilled_frames.append(frame.write_ipc(None, compression="lz4").getbuffer())

    def __getitem__(self, index: int) -> pl.DataFrame:
        if index < len(self._in_memory_frames):
            return self._in_memory_frames[index]
        return pl.read_ipc(self._spilled_frames[index - len(self._in_memory_frames)])

    def __iter__(self) -> Iterator[pl.DataFrame]:
        yield from self._in_memory_frames
        yield from (pl.read_ipc(self._spilled_frames[index]) for index in range(len(self._spilled_frames)))


def iter_with_row_slices(frames: Iterable[pl.DataFrame]) -> Iterator[tuple[slice, pl.DataFrame]]:
    """Yield a pair for each of `frames`: its row slice in the concatenation of all, and the frame."""
    start = 0
    for frame in frames:
        yield slice(start, start + len(frame)), frame
        start += len(frame)
