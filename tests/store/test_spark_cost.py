"""The Spark backend's job count, and the caching and concurrency that keep it low."""

import logging
import threading
from types import SimpleNamespace

import numpy as np
import polars as pl
import polars.testing
import pytest
from support import make_variant_table, read_score_matrix, simulate_dosages, write_bed, write_weights

import prs_spark
from prs_spark.datasets.loader import open_dataset
from prs_spark.errors import CorruptDatasetError, InputError
from prs_spark.runtime.session import as_executor
from prs_spark.store.concurrency import run_independent_operations
from prs_spark.store.snapshot import preload_tables

VARIANT_COUNT = 100


@pytest.fixture
def inputs(executor, tmp_path):
    """The paths of an imported cohort and model, and their expected scores."""
    rng = np.random.default_rng(0)
    variants = make_variant_table(VARIANT_COUNT)
    dosages = simulate_dosages(rng, VARIANT_COUNT, 60, missing_rate=0)
    effects = rng.normal(size=VARIANT_COUNT)
    weights_file = write_weights(tmp_path / "model.txt", variants, effects)
    bed_path = write_bed(tmp_path / "genotypes", dosages, variants)
    return SimpleNamespace(
        cohort=prs_spark.import_genotypes(executor, bed_path, out=tmp_path / "cohort").path,
        weights=prs_spark.import_weights(executor, weights_file, out=tmp_path / "weights").path,
        weights_file=weights_file,
        expected_scores=effects @ dosages,
    )


def count_jobs(spark):
    """Return the number of jobs that the session has submitted."""
    return spark.sparkContext._jsc.sc().dagScheduler().numTotalJobs()


def open_dataset_with_read_log(executor, path, monkeypatch):
    """Return the dataset at `path`, and a list that records the name of each table it reads."""
    dataset = open_dataset(executor, path)
    table_names = []
    read = dataset.io.read
    monkeypatch.setattr(dataset.io, "read", lambda scan: table_names.append(scan.table.name) or read(scan))
    return dataset, table_names


def test_warm_score_submits_at_most_29_jobs(spark_backend, executor, inputs, tmp_path):
    """Delta lists a scan's files in a separate job, so each read costs two jobs."""
    prs_spark.score(spark_backend, inputs.cohort, weights=inputs.weights, out=tmp_path / "cold")
    initial_job_count = count_jobs(spark_backend)
    prs_spark.score(spark_backend, inputs.cohort, weights=inputs.weights, out=tmp_path / "warm")

    assert count_jobs(spark_backend) - initial_job_count <= 29

    actual_scores = read_score_matrix(open_dataset(executor, tmp_path / "warm"))[0]

    np.testing.assert_allclose(actual_scores, inputs.expected_scores, atol=1e-5)


def test_manifest_is_read_again_only_after_a_commit(spark_backend, executor, inputs):
    weights = open_dataset(as_executor(spark_backend), inputs.weights)
    initial_job_count = count_jobs(spark_backend)
    weights.verify_unchanged()

    assert count_jobs(spark_backend) == initial_job_count

    prs_spark.import_weights(executor, inputs.weights_file, out=inputs.weights, overwrite=True)

    with pytest.raises(InputError, match="was changed while it was being read"):
        weights.verify_unchanged()


def test_matching_and_scoring_plans_are_logged(executor, inputs, caplog, tmp_path):
    with caplog.at_level(logging.INFO, "prs_spark"):
        prs_spark.score(executor, inputs.cohort, weights=inputs.weights, out=tmp_path / "scores")

    assert "Matching plan: 1 weight matrices against 100 variants, inline" in caplog.text
    assert "Scoring plan: 1 models, 1 shards, 1 passes, 1 tasks of which 0 reducers" in caplog.text


def test_preloaded_table_is_read_once_and_released_on_exit(executor, inputs, monkeypatch):
    cohort, table_names = open_dataset_with_read_log(executor, inputs.cohort, monkeypatch)
    all_variants = make_variant_table(VARIANT_COUNT)

    with preload_tables([(cohort, "variants", ["variant", "pos"]), (cohort, "gaps", None)]):
        for selection in (range(10, 20), [3, 50, 99], range(0)):
            actual = cohort.read("variants", ["pos"], {"variant": selection}).sort("pos")
            expected = all_variants[list(selection)].select("pos")
            pl.testing.assert_frame_equal(actual, expected, check_dtypes=False)
        assert table_names == ["variants"]
        assert len(cohort.read("variants", ["chrom"])) == VARIANT_COUNT  # not a preloaded column

    cohort.read("variants", ["pos"])

    assert table_names == ["variants"] * 3


def test_preloaded_table_is_checked_against_the_manifest_row_count(executor, inputs, monkeypatch):
    cohort, _ = open_dataset_with_read_log(executor, inputs.cohort, monkeypatch)
    cohort.manifest.rows["variants"][0][2] += 1

    with (
        preload_tables([(cohort, "variants", None)]),
        pytest.raises(CorruptDatasetError, match="100 rows where 101"),
    ):
        cohort.read("variants", where={"variant": range(5)})


def test_failure_is_raised_after_concurrent_operations_have_ended():
    start_barrier = threading.Barrier(2, timeout=60)
    has_ended = threading.Event()

    def raise_write_error():
        start_barrier.wait()
        raise OSError("write failed")

    def write_slowly():
        start_barrier.wait()
        has_ended.wait(0.05)
        has_ended.set()

    with pytest.raises(OSError, match="write failed"):
        run_independent_operations(SimpleNamespace(has_high_latency=True), [raise_write_error, write_slowly])
    assert has_ended.is_set()
