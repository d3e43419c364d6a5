"""The local executor's threads and processes, and the choice of executor."""

import os
import threading
import time

import numpy as np
import pyarrow as pa
import pytest

from prs_spark import InputError, LocalExecutor
from prs_spark.kernels.blas import add_cross_products, add_product, factorise_cholesky
from prs_spark.runtime.session import create_executor, is_spark_configured

ROW_SCHEMA = pa.schema({"key": pa.int32(), "order": pa.int32(), "value": pa.int64()})


@pytest.fixture(params=["threads", "processes"])
def pooled_executor(request):
    """A two-core executor, with each type of pool."""
    return LocalExecutor(cores=2, pool=request.param)


def test_collect_returns_items_in_task_order(pooled_executor):
    assert pooled_executor.map_tasks([3, 0, 2]).flat_map(range).collect() == [0, 1, 2, 0, 1]


def test_each_task_gets_a_copy_of_its_closure_and_parameter(pooled_executor):
    captured_list, parameter = [], []

    def append_to_both(argument):
        captured_list.append(1)
        argument.append(1)
        return len(captured_list), len(argument)

    assert pooled_executor.map_tasks([parameter] * 3).map(append_to_both).collect() == [(1, 1)] * 3
    assert captured_list == parameter == []


def test_group_by_key_gives_each_task_consecutive_sorted_groups(pooled_executor):
    def create_batch(task_index):
        return pa.record_batch({"key": range(6), "order": [-task_index] * 6, "value": [task_index] * 6})

    groups = (
        pooled_executor.map_tasks(range(3)).map(create_batch).group_by_key(ROW_SCHEMA, "key", ["order"], 6, 3)
    )

    values = groups.map(lambda group: (group[0], [batch["value"][0].as_py() for batch in group[1]]))

    expected_groups = [[(key, [2, 1, 0]), (key + 1, [2, 1, 0])] for key in (0, 2, 4)]
    assert values.map_partitions(lambda items: [list(items)]).collect() == expected_groups


def test_task_failure_cancels_other_tasks_before_it_is_raised():
    def yield_forever_or_fail(should_fail):
        while not should_fail:
            yield time.sleep(0.001)
        raise InputError("bad input")

    with pytest.raises(InputError, match="bad input"):
        LocalExecutor(cores=2).map_tasks([False, True]).flat_map(yield_forever_or_fail).map(str).collect()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("prs-spark-task")]


def test_worker_process_crash_raises_input_error():
    with pytest.raises(InputError, match="A worker process died"):
        LocalExecutor(cores=2).map_tasks([1, 1], holds_gil=True).map(os._exit).collect()


@pytest.mark.parametrize("variable", ["SPARK_REMOTE", "DATABRICKS_RUNTIME_VERSION", "HADOOP_CONF_DIR"])
def test_configured_cluster_selects_spark_unless_local_is_requested(monkeypatch, variable):
    monkeypatch.setenv(variable, "set")

    assert is_spark_configured()
    assert create_executor("local").name == "local"


@pytest.fixture
def matrices():
    """Two random (9, 5) float32 matrices."""
    return np.random.default_rng(0).normal(size=(2, 9, 5)).astype(np.float32)


def test_add_product_equals_numpy(matrices):
    left, right = matrices
    product = np.ones((9, 7), np.float32, order="F")

    add_product(left, right[:7], product)

    np.testing.assert_allclose(product, 1 + left @ right[:7].T, atol=1e-5)


def test_gram_matrix_and_its_cholesky_factor_equal_numpy(matrices):
    matrix = matrices[0]
    gram = np.zeros((5, 5), np.float32, order="F")

    add_cross_products(matrix, gram)

    np.testing.assert_allclose(gram, np.triu(matrix.T @ matrix), atol=1e-5)
    assert factorise_cholesky(gram)
    np.testing.assert_allclose(gram, np.linalg.cholesky(matrix.T @ matrix).T, atol=1e-4)


def test_factorise_cholesky_returns_false_when_matrix_is_not_positive_definite():
    assert not factorise_cholesky(np.asfortranarray(-np.eye(2)))
