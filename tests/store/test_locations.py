"""Catalog names, staging locations, concurrent writers on S3, and tables that only Spark can read."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from pyarrow import fs
from support import (
    make_variant_table,
    read_score_matrix,
    simulate_dosages,
    write_bed,
    write_delimited,
    write_weights,
)

import prs_spark
from prs_spark import InputError
from prs_spark.arguments.workspace import CommandWorkspace
from prs_spark.datasets.scores import ScoresDataset
from prs_spark.runtime.session import as_executor
from prs_spark.store import lease
from prs_spark.store.lease import WriterLease
from prs_spark.store.location import DatasetLocation

DOSAGES = simulate_dosages(np.random.default_rng(0), 20, 60)
WEIGHTS = np.arange(20.0)


@pytest.fixture
def input_paths(tmp_path, monkeypatch):
    """The paths of a .bed file of `DOSAGES` and of a scoring file of `WEIGHTS`."""
    monkeypatch.chdir(tmp_path)
    return write_bed(tmp_path / "c", DOSAGES), write_weights(
        tmp_path / "w.txt", make_variant_table(20), WEIGHTS
    )


@pytest.fixture
def no_shared_disk(monkeypatch):
    """Make the Spark executor report that its tasks do not share the driver's disk."""
    monkeypatch.setattr("prs_spark.runtime.spark_executor.SparkExecutor.has_shared_local_disk", False)


def create_stale_staging_tables(spark, out):
    """Leave temporary tables under the output `out`, as a killed run does."""
    workspace = CommandWorkspace(as_executor(spark), None)
    workspace.begin_dataset(out, ScoresDataset, overwrite=False)
    workspace.begin_temporary_dataset(ScoresDataset).write(
        "matches", pl.DataFrame([dict.fromkeys(ScoresDataset.layouts["matches"].columns) | {"model": "m"}])
    )


def create_catalog_executor(*schemas):
    """Return an executor on a mock Spark Connect session whose catalog contains `schemas`."""
    return as_executor(
        SimpleNamespace(version="4.0.0", catalog=SimpleNamespace(databaseExists=schemas.__contains__))
    )


@pytest.mark.parametrize(
    ("catalog_name", "expected_table"),
    [
        ("dev-biobank.prs.cohort", "`dev-biobank`.prs.cohort__samples"),
        ("`dev-biobank`.`prs`.`cohort`", "`dev-biobank`.prs.cohort__samples"),
        ("main.2024_release.cohort", "main.`2024_release`.cohort__samples"),
        ("main.2024_release.`my``-v2`", "main.`2024_release`.`my``-v2__samples`"),
    ],
)
def test_unity_catalog_name_is_never_parsed_as_directory(catalog_name, expected_table):
    location = DatasetLocation.from_path(
        create_catalog_executor("`dev-biobank`.prs", "main.`2024_release`"), catalog_name
    )

    assert location.is_catalog_name
    assert location.get_table("samples", None).root == expected_table
    with pytest.raises(InputError, match="the catalog has no schema"):
        DatasetLocation.from_path(create_catalog_executor(), catalog_name)


def test_cluster_stages_imports_in_output_schema_and_cleans_up(spark, input_paths, no_shared_disk, tmp_path):
    spark.sql(f"CREATE SCHEMA `2024_release` LOCATION '{tmp_path}/schema'")
    create_stale_staging_tables(spark, "spark_catalog.2024_release.scores")

    scores = prs_spark.score(
        spark, input_paths[0], weights=input_paths[1], out="spark_catalog.2024_release.`scores`"
    )

    np.testing.assert_allclose(read_score_matrix(scores), [WEIGHTS @ DOSAGES])

    expected_tables = {"scores__manifest", "scores__matches", "scores__match_log", "scores__scores"}

    assert {row.tableName for row in spark.sql("SHOW TABLES IN `2024_release`").collect()} == expected_tables
    assert {path.name for path in Path("schema").iterdir()} == expected_tables


def test_cluster_stages_imports_in_output_directory_and_cleans_up(spark, input_paths, no_shared_disk):
    create_stale_staging_tables(spark, "scores")

    scores = prs_spark.score(spark, input_paths[0], weights=input_paths[1], out="scores")

    np.testing.assert_allclose(read_score_matrix(scores), [WEIGHTS @ DOSAGES])
    assert {path.name for path in Path("scores").iterdir()} == {"manifest", "matches", "match_log", "scores"}


@pytest.mark.parametrize("out", ["spark_catalog.typo.cohort", "`typo`.cohort"])
def test_unknown_schema_is_rejected_on_local_spark(spark, input_paths, out):
    Path("p.toml").write_text(
        f'folder = "f"\n[steps.c]\ncommand = "import-genotypes"\nfiles = "c.bed"\nout = "{out}"'
    )

    for run_command in (
        lambda: prs_spark.import_genotypes(spark, input_paths[0], out=out),
        lambda: prs_spark.run(spark, "p.toml"),
    ):
        with pytest.raises(InputError, match=r"the catalog has no schema \S*typo"):
            run_command()


def test_spark_backend_handles_shallow_clones_and_row_tracking(spark, input_paths, tmp_path):
    cohort = prs_spark.import_genotypes(spark, input_paths[0], out="cohort")
    for table in ("manifest", *cohort.manifest.live):
        spark.sql(
            f"CREATE TABLE delta.`{tmp_path}/clone/{table}` SHALLOW CLONE delta.`{cohort.path}/{table}`"
        )

    scores = prs_spark.score(spark, "clone", weights=input_paths[1], out="scores")

    np.testing.assert_allclose(read_score_matrix(scores), [WEIGHTS @ DOSAGES])

    spark.sql(
        f"ALTER TABLE delta.`{scores.path}/scores` SET TBLPROPERTIES ('delta.enableRowTracking' = true)"
    )
    spark.sql(f"OPTIMIZE delta.`{scores.path}/scores`")
    remaining_scores = prs_spark.remove_samples(
        spark, "scores", samples=write_delimited(tmp_path / "withdrawn", "s0")
    )

    np.testing.assert_allclose(read_score_matrix(remaining_scores), [WEIGHTS @ DOSAGES[:, 1:]])


@pytest.fixture
def s3_location(executor, monkeypatch, tmp_path):
    """A dataset location on S3, mocked by a local directory. tests/cluster uses a real server."""
    monkeypatch.setattr(
        "prs_spark.formats.filesystems.open_filesystem", lambda config: (fs.LocalFileSystem(), str(tmp_path))
    )
    monkeypatch.setattr(lease, "LEASE_SECONDS", 1.0)
    (tmp_path / "cohort/_prs_spark_writers").mkdir(parents=True)
    return DatasetLocation.from_path(executor, "s3a://bucket/cohort")


def test_lease_serialises_concurrent_writers(s3_location, tmp_path):
    barrier = threading.Barrier(4)
    events = []

    def write_with_lease(_):
        barrier.wait()
        with WriterLease(s3_location) as writer_lease:
            writer_lease.acquire()
            events.append("in")
            time.sleep(0.01)
            events.append("out")

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(write_with_lease, index) for index in range(4)]
    success_count = sum(future.exception() is None for future in futures)

    assert success_count >= 2
    assert events == ["in", "out"] * success_count
    assert not list(tmp_path.glob("cohort/*/*"))


def test_lease_is_denied_when_another_writer_holds_it(s3_location, tmp_path):
    with WriterLease(s3_location) as first_lease:
        first_lease.acquire()
        with (
            pytest.raises(InputError, match="Another run is writing"),
            WriterLease(s3_location) as second_lease,
        ):
            second_lease.acquire()

    assert not list(tmp_path.glob("cohort/*/*"))


def test_lease_is_acquired_when_previous_writer_was_killed(s3_location, tmp_path):
    (tmp_path / "cohort/_prs_spark_writers/killed").touch()

    with WriterLease(s3_location) as writer_lease:
        writer_lease.acquire()

    assert not list(tmp_path.glob("cohort/*/*"))
