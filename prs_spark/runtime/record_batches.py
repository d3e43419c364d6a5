"""Helpers for the Arrow record batches that tasks exchange."""

from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

RecordBatches = Iterable[pa.RecordBatch]


def split_by_key(batch: pa.RecordBatch, *key_columns: str) -> Iterator[pa.RecordBatch]:
    """Split `batch` into slices of consecutive rows that have equal values in all `key_columns`."""
    is_key_change = np.zeros(max(len(batch) - 1, 0), bool)
    for column in key_columns:
        values = batch[column].to_numpy(zero_copy_only=False)
        is_key_change |= values[1:] != values[:-1]
    boundaries = [0, *(np.flatnonzero(is_key_change) + 1), len(batch)]
    return (batch[start:stop] for start, stop in pairwise(boundaries) if stop > start)


def group_consecutive_batches(key_column: str, batches: RecordBatches) -> Iterator[tuple[int, RecordBatches]]:
    """Group consecutive rows of `batches` by `key_column`. Yield each key and its batches, lazily."""
    chunks = (chunk for batch in batches for chunk in split_by_key(batch, key_column))
    return groupby(chunks, lambda chunk: chunk[key_column][0].as_py())


def binary_to_matrix(binary_array: pa.Array, dtype: Any = np.uint8) -> np.ndarray:
    """View the equal-length values of `binary_array` as the rows of a read-only matrix, without a copy."""
    _, offset_buffer, data_buffer = binary_array.buffers()
    offsets = np.frombuffer(
        offset_buffer, np.int64 if pa.types.is_large_binary(binary_array.type) else np.int32
    )
    start = offsets[binary_array.offset]
    stop = offsets[binary_array.offset + len(binary_array)]
    matrix = np.frombuffer(data_buffer, np.uint8)[start:stop].view(dtype).reshape(len(binary_array), -1)
    matrix.flags.writeable = False  # numba compiles separately for writable and read-only arrays
    return matrix


def matrix_to_binary(matrix: np.ndarray) -> pa.Array:
    """Return an Arrow binary array with the bytes of each row of `matrix` as one value."""
    matrix = np.ascontiguousarray(matrix)
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * (matrix.shape[1] * matrix.itemsize)
    return pa.Array.from_buffers(
        pa.binary(), len(matrix), [None, pa.py_buffer(offsets), pa.py_buffer(matrix)]
    )
