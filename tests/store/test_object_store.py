"""Datasets in an object store, mocked by a local directory. tests/cluster uses a real S3 server."""

import logging
import threading
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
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
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.loader import open_dataset
from prs_spark.errors import CorruptDatasetError, SparkRequiredError
from prs_spark.formats.filesystems import ClientConfig
from prs_spark.runtime.session import as_executor
from prs_spark.store import delta_log, parquet, range_reads
from prs_spark.store.checksums import append_checksums
from prs_spark.store.exchange import ExchangeBlock, ExchangeStore
from prs_spark.store.file_store import ObjectStore
from prs_spark.store.layout import TableLayout
from prs_spark.store.location import DatasetLocation
from prs_spark.store.parquet import DataFile, read_files
from prs_spark.store.store_access import find_spark_only_settings
from prs_spark.store.transaction import DatasetTransaction

DOSAGES = simulate_dosages(np.random.default_rng(0), 200, 60)
WEIGHTS = np.random.default_rng(1).normal(size=200)
COHORT_URI = "s3://bucket/cohort"
ENDPOINT = "http://127.0.0.1:9"


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """The directory that holds the objects of s3://bucket."""
    directory = tmp_path / "bucket"
    directory.mkdir()

    def to_local_path(uri):
        return directory / uri.partition("//bucket/")[2]

    def open_output(store, uri):
        to_local_path(uri).parent.mkdir(parents=True, exist_ok=True)
        return pa.OSFile(str(to_local_path(uri)), "wb")

    monkeypatch.setattr(
        "prs_spark.formats.filesystems.open_filesystem", lambda config: (fs.LocalFileSystem(), str(directory))
    )
    monkeypatch.setattr(ObjectStore, "open_output", open_output)
    monkeypatch.setattr(
        ObjectStore, "get_delta_arguments", lambda store, root: {"table_uri": str(to_local_path(root))}
    )
    monkeypatch.setattr(parquet, "_SMALL_FILE_BYTES", 3000)
    return directory


@pytest.fixture
def cohort(executor, bucket, tmp_path):
    """A cohort of `DOSAGES`, stored at `COHORT_URI`."""
    return prs_spark.import_genotypes(executor, write_bed(tmp_path / "c", DOSAGES), out=COHORT_URI)


def test_score_is_exact_and_cleans_up_when_all_data_is_in_bucket(
    executor, cohort, bucket, tmp_path, force_distributed_plan, caplog
):
    force_distributed_plan()
    weights_path = write_weights(tmp_path / "w.txt", make_variant_table(200), WEIGHTS)

    with caplog.at_level(logging.INFO, "prs_spark"):
        scores = prs_spark.score(
            executor, COHORT_URI, weights=weights_path, out="s3a://bucket/scores", workdir="s3://bucket/work"
        )

    np.testing.assert_allclose(read_score_matrix(scores), [WEIGHTS @ DOSAGES], atol=1e-6)
    assert f"Backend of {COHORT_URI}: Arrow" in caplog.messages
    assert not list((bucket / "work").iterdir())
    assert not list(bucket.glob("*/_prs_spark_writers/*"))


def test_summarise_columns_matches_rows_in_bucket(executor, cohort, monkeypatch):
    expected_summary = {"rows": 200, "nulls_pos": 0, "min_pos": make_variant_table(200)["pos"].min()}

    for max_driver_bytes in (1 << 20, 0):
        monkeypatch.setattr("prs_spark.store.arrow_io._MAX_DRIVER_SUMMARY_BYTES", max_driver_bytes)
        (actual_summary,) = cohort.io.summarise_columns(
            cohort.create_scan("variants", ["chrom", "pos"])
        ).to_dicts()
        assert {name: actual_summary[name] for name in expected_summary} == expected_summary
        assert actual_summary["mean_pos"] == pytest.approx(make_variant_table(200)["pos"].mean())


def test_purge_deletes_withdrawn_sample_from_bucket(executor, cohort, bucket, tmp_path):
    foreign_file = write_delimited(bucket / "cohort/samples/notes.txt", "not a data file")
    prs_spark.remove_samples(
        executor, COHORT_URI, samples=write_delimited(tmp_path / "withdrawn", "s7"), vacuum=True
    )

    stored_ids = [
        iid
        for file in bucket.glob("cohort/samples/part=*/**/*.parquet")
        for iid in pl.read_parquet(file)["iid"]
    ]

    assert sorted(stored_ids) == sorted(f"s{index}" for index in range(60) if index != 7)
    assert Path(foreign_file).exists()


def test_failed_transaction_leaves_no_data_file_in_bucket(executor, cohort, bucket):
    with (
        pytest.raises(RuntimeError),
        DatasetTransaction(executor, COHORT_URI, CohortDataset, extend=True) as transaction,
    ):
        transaction.write("gaps", pl.DataFrame({"batch": [1], "variant": [0], "stored": [False]}))
        assert list(bucket.glob(f"cohort/gaps/part={transaction.write_id}/**/*.parquet"))
        raise RuntimeError
    assert not list(bucket.glob(f"cohort/*/part={transaction.write_id}"))

    prs_spark.check(executor, COHORT_URI)


@pytest.mark.parametrize("is_truncated", [False, True])
def test_check_reports_corruption_when_object_is_missing_or_truncated(executor, cohort, bucket, is_truncated):
    file = next(bucket.glob("cohort/genotypes/part=*/**/*.parquet"))
    if is_truncated:
        file.write_bytes(file.read_bytes()[:-100])
    else:
        file.unlink()

    with pytest.raises(CorruptDatasetError, match="genotypes"):
        prs_spark.check(executor, COHORT_URI)


def test_verify_unchanged_raises_when_dataset_was_overwritten(executor, cohort, tmp_path):
    dataset = prs_spark.info(executor, COHORT_URI)
    dataset.verify_unchanged()
    prs_spark.import_genotypes(
        executor, write_bed(tmp_path / "d", DOSAGES[:5]), out=COHORT_URI, overwrite=True
    )

    with pytest.raises(InputError, match="was changed while"):
        dataset.verify_unchanged()


@pytest.mark.parametrize("out", [COHORT_URI, "s3://bucket/new"])
def test_second_commit_fails_when_both_opened_the_same_version(executor, cohort, out):
    def write_and_commit(transaction, variant):
        with transaction:
            transaction.write("gaps", pl.DataFrame({"batch": [1], "variant": [variant], "stored": [False]}))
            return transaction.commit(build=None, metadata=None, summary={}, options={})

    first, second = (DatasetTransaction(executor, out, CohortDataset, overwrite=True) for _ in range(2))
    committed_dataset = write_and_commit(first, 1)

    with pytest.raises(InputError, match="Another run wrote"):
        write_and_commit(second, 2)
    assert committed_dataset.read("gaps")["variant"].to_list() == [1]
    assert open_dataset(executor, out).read("gaps")["variant"].to_list() == [1]


@pytest.mark.parametrize("has_competing_writer", [False, True])
def test_table_creation_returns_early_only_for_its_own_commit(bucket, monkeypatch, has_competing_writer):
    store = ObjectStore(ClientConfig("s3", "bucket"))
    root = "s3://bucket/table"
    layout = TableLayout({"key": pa.int32()}, skipping_columns=("key",))
    batch = append_checksums(layout, pa.record_batch([[1]], layout.schema))
    competing_files, files = (parquet.write_files(store, root, layout, 1, [batch], "none") for _ in range(2))
    has_returned = threading.Event()
    delta_log.try_create_table(store, root, layout, competing_files if has_competing_writer else files)

    def wait_for_reload(*_):
        has_returned.wait(0.1 if has_competing_writer else 60)

    monkeypatch.setattr(delta_log, "try_create_table", wait_for_reload)

    log = delta_log.try_create_remote_table(store, root, layout, files)
    has_returned.set()

    assert log == (None if has_competing_writer else delta_log.read_log(store, root))


def test_prefetch_error_is_raised_when_dataset_is_used(executor, cohort, bucket):
    next(bucket.glob("cohort/manifest/*.parquet")).write_bytes(b"truncated")
    workspace = CommandWorkspace(executor, None)

    with workspace.prefetch_datasets([COHORT_URI]), pytest.raises(CorruptDatasetError, match="manifest"):
        workspace.find_dataset(COHORT_URI)


def test_selected_row_groups_are_fetched_in_coalesced_ranges(bucket, monkeypatch):
    monkeypatch.setattr(range_reads, "MAX_GAP_BYTES", 20_000)
    monkeypatch.setattr(range_reads, "SEGMENT_BYTES", 100_000)
    rng = np.random.default_rng(0)
    values = [rng.bytes(10_000) for _ in range(100)]
    pq.write_table(
        pa.table({"key": range(100), "value": values}),
        bucket / "f.parquet",
        row_group_size=1,
        write_statistics=["key"],
    )
    store = ObjectStore(ClientConfig("s3", "bucket"))
    file = DataFile(
        store, "s3://bucket", "s3://bucket/f.parquet", (bucket / "f.parquet").stat().st_size, {}, {}, 100
    )
    keys = [0, 2, 3, 20, *range(50, 65)]

    segments = list(range_reads.plan_segments(pq.read_metadata(bucket / "f.parquet"), keys, ["key", "value"]))
    actual_rows = pa.Table.from_batches(read_files([file], ["value"], {"key": keys}, 8))

    assert [segment.row_groups for segment in segments] == [[0, 2, 3], [20], keys[4:14], keys[14:]]
    assert [len(segment.byte_ranges) for segment in segments] == [1] * 4
    assert actual_rows["value"].to_pylist() == [values[key] for key in keys]


def test_temporary_data_has_no_delta_log(executor, tmp_path):
    with CommandWorkspace(executor, tmp_path):
        exchange = ExchangeStore(executor)
        exchange.put_blocks_from_tasks(
            executor.map_tasks(range(3)).map(lambda key: ExchangeBlock.from_object(0, key, 0, key**2))
        )
        assert [block.deserialise() for block in exchange.read_blocks({"block_key": [2]}, 1)] == [4]
        assert len(list(tmp_path.rglob("*.parquet"))) == 3
        assert not list(tmp_path.rglob("_delta_log"))
    assert not list(tmp_path.iterdir())


def test_hdfs_path_requires_spark(executor):
    with pytest.raises(SparkRequiredError):
        prs_spark.info(executor, "hdfs://127.0.0.1:9/cohort")


@pytest.mark.parametrize(
    ("key", "value", "needs_spark"),
    [
        ("fs.s3a.endpoint", ENDPOINT, False),
        ("fs.s3a.endpoint", "http://127.0.0.1:10", True),
        ("fs.s3a.access.key", "dummy", False),
        ("fs.s3a.access.key", "other", True),
        ("fs.s3n.awsAccessKeyId", "dummy", False),
        ("fs.s3a.bucket.bucket.secret.key", "other", True),
        ("fs.s3a.bucket.unrelated.secret.key", "other", False),
        ("fs.s3a.aws.credentials.provider", "a.b.EnvironmentVariableCredentialsProvider", False),
        ("fs.s3a.aws.credentials.provider", "a.b.AssumedRoleCredentialProvider", True),
        ("fs.s3a.encryption.algorithm", "SSE-KMS", True),
        ("hadoop.security.credential.provider.path", "jceks://file/keys", True),
        ("fs.s3a.connection.maximum", "100", False),
    ],
)
def test_settings_unavailable_to_python_require_spark(key, value, needs_spark):
    config = ClientConfig("s3", "bucket", endpoint=ENDPOINT, access_key="dummy", secret_key="dummy-secret")

    assert find_spark_only_settings(config, {key: value}) == [key] * needs_spark


def test_location_opens_no_client_when_only_spark_has_the_endpoint(spark, monkeypatch):
    monkeypatch.setattr("prs_spark.formats.filesystems.open_filesystem", pytest.fail)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:10")
    spark.conf.set("fs.s3a.bucket.private.endpoint", ENDPOINT)

    try:
        location = DatasetLocation.from_path(as_executor(spark), "s3a://private/cohort")
    finally:
        spark.conf.unset("fs.s3a.bucket.private.endpoint")

    assert location.store is None
    assert not location.supports_arrow_backend
