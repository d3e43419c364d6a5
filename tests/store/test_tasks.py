"""Transfer of scan splits, exchange blocks and closures to tasks."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from prs_spark import InputError
from prs_spark.arguments.workspace import CommandWorkspace
from prs_spark.runtime import spark_executor
from prs_spark.runtime.session import as_executor
from prs_spark.store import exchange, row_buffer, spark_tasks
from prs_spark.store.exchange import ExchangeBlock, ExchangeStore
from prs_spark.store.layout import intersect_selections
from prs_spark.store.row_buffer import RowSpillBuffer


@pytest.mark.parametrize("route", ["executor", "spark_backend"])
def test_exchange_routes_blocks_by_key_and_detects_missing_block(request, route, monkeypatch, tmp_path):
    executor = as_executor(request.getfixturevalue(route))
    monkeypatch.setattr(exchange, "MAX_INLINE_BYTES", 100_000)
    values = np.random.default_rng(0).random((6, 20_000))
    row_sums = values.sum(axis=1)
    keys_by_task = [[0, 1], [], range(2, 6)]

    def sum_blocks(task):
        task_input, fetch_blocks = task
        return {
            block.block_key: block.deserialise().sum() for block in fetch_blocks({}, task_input.parameters)
        }

    with CommandWorkspace(executor, tmp_path):
        store = ExchangeStore(executor)
        store.put_blocks(ExchangeBlock.from_object(0, key, 0, row) for key, row in enumerate(values))
        tasks = store.map_tasks([2, 0, 4], [{"block_key": keys} for keys in keys_by_task])
        actual_sums = tasks.map(sum_blocks).collect()

        expected_sums = [{key: row_sums[key] for key in keys} for keys in keys_by_task]
        assert sorted(actual_sums, key=len) == sorted(expected_sums, key=len)
        with pytest.raises(InputError, match="Read 1 of 2 temporary blocks"):
            list(store.read_blocks({"block_key": range(5, 7)}, 2))
    assert not list(Path(tmp_path).iterdir())


def test_task_input_buffers_streamed_rows_that_precede_random_access_rows():
    def make_batches(*values):
        return [pa.record_batch({"key": values, "other": values})]

    descriptor = spark_tasks._TaskDescriptor("job", [["key"], ["other"], ["other"], ["other"]], [["key"]])

    task_input = spark_tasks._build_task_input(
        descriptor,
        iter([(2, make_batches(7)), (-1, make_batches(0)), (0, make_batches(1, 2, 3)), (1, make_batches(8))]),
    )

    assert [batch.to_pydict() for batch in task_input.random_access_inputs[0]({"key": [1, 3]})] == [
        {"key": [1, 3]}
    ]

    actual_streams = [
        (input_index, [batch.to_pydict() for batch in batches])
        for input_index, batches in task_input.streamed_inputs
    ]

    assert actual_streams == [(1, [{"other": [7]}]), (0, [{"other": [8]}]), (2, [])]


def test_row_spill_buffer_returns_selected_rows(monkeypatch):
    monkeypatch.setattr(row_buffer, "_MAX_MEMORY_BYTES", 2000)
    monkeypatch.setattr(row_buffer, "_CHUNK_BYTES", 500)
    rng = np.random.default_rng(0)
    buffer = RowSpillBuffer(["key"])
    keys = np.concatenate([np.arange(300), rng.permutation(300)])
    for key_chunk in np.array_split(keys, 4):
        buffer.append(pa.record_batch({"key": key_chunk, "text": key_chunk.astype(str)}))

    for first_selection, second_selection in [
        (range(20, 90), range(50, 400)),
        (range(100), [5, 99, 100]),
        ([3, 7, 250], np.arange(5, 300)),
    ]:
        actual_keys = [
            int(text)
            for batch in buffer(intersect_selections({"key": first_selection}, {"key": second_selection}))
            for text in batch["text"].to_pylist()
        ]
        assert sorted(actual_keys) == sorted(2 * [*set(first_selection) & set(second_selection)])


def test_group_by_key_assigns_contiguous_keys_to_each_task(spark):
    rows = spark_executor.SparkTaskGraph(as_executor(spark), iter, spark.range(21))
    grouped = rows.group_by_key(pa.schema({"id": pa.int32()}), "id", [], 21, 7)

    actual_keys_by_task = grouped.map_partitions(lambda groups: [[key for key, _ in groups]]).collect()

    assert actual_keys_by_task == np.arange(21).reshape(7, 3).tolist()


def test_large_closure_reaches_tasks_with_sorted_rows(spark, monkeypatch):
    """Spark Connect limits a closure's size, so a large one is joined to the rows."""
    executor = as_executor(spark)
    monkeypatch.setattr(executor, "is_connect", True)
    monkeypatch.setattr(spark_executor, "_MAX_CONNECT_CLOSURE_BYTES", 0)
    values = np.arange(500_000)
    rows = spark.range(40).selectExpr("int(id % 2 * 2) AS key", "-id AS value")
    grouped = spark_executor.SparkTaskGraph(executor, iter, rows).group_by_key(
        pa.schema({"key": pa.int32(), "value": pa.int64()}), "key", ["value"], 3, 3
    )

    task_graph = grouped.map(
        lambda group: values[[-value for batch in group[1] for value in batch["value"].to_pylist()]].tolist()
    )

    expected_values = [list(range(38, -1, -2)), list(range(39, 0, -2))]
    assert task_graph.collect() == expected_values
    with CommandWorkspace(as_executor(spark), None):
        assert task_graph.collect() == expected_values
