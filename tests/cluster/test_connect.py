"""Commands over Spark Connect, from a client restricted to the APIs of serverless compute.

`make test-oldest` runs this at the oldest versions.
"""

import sys
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pytest
from processes import (
    EXTRA_PIPELINE_STEPS,
    PIPELINE_STEPS,
    PROJECT_ROOT,
    assert_same_scores,
    read_scores,
    run_checked,
    write_pipeline,
)
from servers import start_connect_server
from support import write_delimited

# A biobank's traits and covariates make a task's closure exceed the size limit of a query.
LARGE_CLOSURE_SCRIPT = """
import numpy as np, prs_spark
from prs_spark.arguments.workspace import CommandWorkspace
from prs_spark.runtime.session import as_executor

values = np.arange(20_000_000)
executor = as_executor(prs_spark.get_session())
tasks = executor.map_tasks([1, 2]).map(lambda factor: factor * int(values.sum()))
with CommandWorkspace(executor, "work"):
    assert sorted(tasks.collect()) == [values.sum(), 2 * values.sum()]
"""


# Runs all notebooks with their datasets in the catalog, and with large exchange blocks written to storage.
NOTEBOOKS_SCRIPT = """
import sys, prs_spark, test_notebooks
from prs_spark.store import exchange
spark = prs_spark.get_session()
spark.sql("CREATE SCHEMA `2024_release`")
exchange.MAX_INLINE_BYTES = 1 << 20
for test in test_notebooks.NOTEBOOK_TESTS:
    test(lambda name: test_notebooks.execute_notebook(name, "spark_catalog.2024_release."))
print("tables:", *(row.tableName for row in spark.sql("SHOW TABLES IN `2024_release`").collect()))
"""


@contextmanager
def start_client(directory, **extra_settings):
    """Start a Connect server, and yield a function that runs a client without Java against it."""
    with start_connect_server(directory, **extra_settings) as url:
        environment = {"SPARK_REMOTE": url, "PRS_SPARK_CORES": "2", "JAVA_HOME": str(directory)}
        environment["PYTHONPATH"] = str(PROJECT_ROOT / "tests")
        script_path = Path(__file__).with_name("serverless.py")
        yield lambda *arguments: run_checked(
            directory / "client.log", sys.executable, script_path, *arguments, **environment
        )


@pytest.fixture(scope="module")
def run_client(tmp_path_factory):
    """A function that runs a client against a server with default settings."""
    with start_client(tmp_path_factory.mktemp("connect")) as run_in_client:
        yield run_in_client


def test_pipeline_and_sample_removal_match_local_results(run_client, local_run, tmp_path):
    pipeline_path = write_pipeline(
        tmp_path / "p.toml",
        local_run.input_directory,
        tmp_path / "out",
        PIPELINE_STEPS + EXTRA_PIPELINE_STEPS,
    )
    run_client("run", pipeline_path)

    assert_same_scores(tmp_path / "out/scores.tsv", local_run.scores)
    assert_same_scores(tmp_path / "out/extra.tsv", local_run.extra_scores)

    metrics = [
        read_scores(directory / "out/evaluation/metrics.tsv")
        for directory in (tmp_path, local_run.input_directory)
    ]

    assert metrics[0].shape == metrics[1].shape
    assert not any((tmp_path / "out").glob("_work/*"))

    withdrawn_path = write_delimited(tmp_path / "withdrawn.txt", "s0")
    scores_path = tmp_path / "out/scores"

    for dataset_path in (tmp_path / "out/cohort", scores_path):
        run_client("remove-samples", dataset_path, "--samples", withdrawn_path)
        for file in [*dataset_path.glob("samples/**/*.parquet"), *dataset_path.glob("scores/**/*.parquet")]:
            assert "_delta_log" in file.parts or "s0" not in pl.read_parquet(file)["iid"]

    run_client("export", scores_path, "--out", tmp_path / "remaining.tsv")

    assert_same_scores(tmp_path / "remaining.tsv", local_run.scores[1:])


def test_closure_of_160_mb_reaches_tasks(run_client):
    run_client("-c", LARGE_CLOSURE_SCRIPT)


def test_notebooks_run_with_catalog_names(tmp_path):
    with start_client(
        tmp_path, **{"spark.databricks.delta.snapshotPartitions": 1, "spark.sql.shuffle.partitions": 4}
    ) as run_client:
        table_names = run_client("-c", NOTEBOOKS_SCRIPT).partition("tables:")[2].split()

    assert {"cohort__genotypes", "scores__scores", "both__weights"} <= set(table_names)
    assert not [name for name in table_names if name.startswith("_prs_spark_")]
    assert all("spark-warehouse" in log_directory.parts for log_directory in tmp_path.rglob("_delta_log"))
