"""Summation of the tasks' arrays, through a shuffle if the driver cannot collect one from each task."""

import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from prs_spark.runtime.executor import TaskGraph
from prs_spark.runtime.record_batches import RecordBatches, binary_to_matrix, matrix_to_binary

_CHUNK_SCHEMA = pa.schema({"piece": pa.int32(), "values": pa.binary(), "other": pa.binary()})
_VALUES_PER_CHUNK = 1 << 14
_MAX_COLLECT_BYTES = 128 << 20  # up to this total, the driver collects and sums the arrays
_CHUNKS_PER_REDUCER = 32


def reduce_sum(task_graph: TaskGraph, array_size: int, core_count: int) -> tuple[np.ndarray, list[Any]]:
    """Return the elementwise sum of the arrays of `task_graph`, and the list of their accompanying objects.

    Each item of `task_graph` is a pair of a float32 array of `array_size` values and any picklable object.
    """
    if 4 * array_size * core_count <= _MAX_COLLECT_BYTES:
        arrays, extras = zip(*task_graph.collect(), strict=True)
        return np.sum(arrays, axis=0), list(extras)
    chunk_count = -(-array_size // _VALUES_PER_CHUNK)

    def split_into_chunks(item: tuple[np.ndarray, Any]) -> pa.RecordBatch:
        """Return one row per chunk of the item's array. The first row also has its accompanying object."""
        array, extra = item
        padding_size = chunk_count * _VALUES_PER_CHUNK - array_size
        chunks = np.pad(array.ravel(), (0, padding_size)).reshape(chunk_count, -1)
        pickled_extras = [pickle.dumps(extra), *[None] * (chunk_count - 1)]
        return pa.record_batch(
            [np.arange(chunk_count), matrix_to_binary(chunks), pickled_extras], names=_CHUNK_SCHEMA.names
        )

    reducer_count = min(core_count, -(-chunk_count // _CHUNKS_PER_REDUCER))
    groups = task_graph.map(split_into_chunks).group_by_key(
        _CHUNK_SCHEMA, "piece", [], chunk_count, reducer_count
    )
    chunk_sums = sorted(groups.flat_map(_sum_chunk).collect(), key=lambda chunk_sum: chunk_sum[0])
    total = np.concatenate([values for _, values, _ in chunk_sums])[:array_size]
    return total, list(map(pickle.loads, chunk_sums[0][2]))


def _sum_chunk(item: tuple[int, RecordBatches]) -> Iterator[tuple[int, np.ndarray, list[bytes]]]:
    """Sum one chunk over all tasks in float64. Yield its index, its float32 sum and its pickled objects."""
    chunk_index, batches = item
    total = np.zeros(_VALUES_PER_CHUNK)
    pickled_extras = []
    for batch in batches:
        total += binary_to_matrix(batch["values"], np.float32).sum(axis=0, dtype=np.float64)
        pickled_extras += batch["other"].drop_null().to_pylist()
    yield chunk_index, total.astype(np.float32), pickled_extras
