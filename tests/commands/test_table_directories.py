"""Tests of Delta tables and Spark's Parquet directories as inputs on the local executor."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from deltalake import DeltaTable

import prs_spark
from prs_spark import InputError
from prs_spark.arguments.spark_tables import find_spark_table
from prs_spark.errors import SparkRequiredError

WEIGHTS = pl.DataFrame(
    {
        "rsID": [f"rs{index}" for index in range(6)],
        "effect_allele": ["A", "C"] * 3,
        "effect_weight": np.random.default_rng(0).normal(size=6),
    }
)
PARQUET_DIRECTORY = "weights [v1]"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run the test in its temporary directory."""
    monkeypatch.chdir(tmp_path)


def write_parquet_directory(frame):
    """Write `frame` as Spark does: in several Parquet files, with a success marker and a checksum file."""
    Path(PARQUET_DIRECTORY).mkdir(exist_ok=True)
    for index, chunk in enumerate(frame.iter_slices(4)):
        chunk.write_parquet(f"{PARQUET_DIRECTORY}/part-{index:05}.snappy.parquet")
    for file_name in ("_SUCCESS", ".part-00000.snappy.parquet.crc"):
        Path(PARQUET_DIRECTORY, file_name).write_text("not Parquet")


def write_delta_table(frame):
    """Write `frame` partitioned, over an earlier version whose files stay in the directory."""
    options = {"mode": "overwrite", "delta_write_options": {"partition_by": "effect_allele"}}
    frame.with_columns(effect_weight=-9.5).write_delta("delta", **options)
    frame.write_delta("delta", **options)


WRITERS_AND_PATHS = [(write_parquet_directory, PARQUET_DIRECTORY), (write_delta_table, "delta")]


@pytest.mark.parametrize(("write_table", "path"), WRITERS_AND_PATHS)
def test_pipeline_reads_the_current_rows_and_reruns_only_when_they_change(executor, write_table, path):
    Path("p.toml").write_text(f'folder = "out"\n[steps.w]\ncommand = "import-weights"\nfiles = "{path}"')

    def run_step(frame, **options):
        write_table(frame)
        return prs_spark.run(executor, "p.toml", **options).record["steps"][0]["status"]

    assert run_step(WEIGHTS, dry_run=True) == "to run"
    assert run_step(WEIGHTS) == "done"
    actual_weights = prs_spark.info(executor, "out/w").read("weights").sort("id")
    assert (
        actual_weights.select("id", "effect_allele", pl.col("weights").list.first()).rows() == WEIGHTS.rows()
    )

    assert run_step(WEIGHTS.reverse()) == "skipped"
    changed_weights = WEIGHTS.with_columns(effect_weight=np.nextafter(WEIGHTS["effect_weight"].to_numpy(), 9))
    assert run_step(changed_weights, dry_run=True) == "to run"


@pytest.mark.parametrize(("write_table", "path"), WRITERS_AND_PATHS)
def test_import_weights_rejects_a_table_with_truncated_parquet_files(executor, write_table, path):
    write_table(WEIGHTS)
    for parquet_path in Path(path).rglob("*.parquet"):
        parquet_path.write_bytes(parquet_path.read_bytes()[:-20])

    with pytest.raises(InputError, match="cannot be read as a"):
        prs_spark.import_weights(executor, path, out="out")


@pytest.mark.parametrize("feature", ["deletionVectors", "columnMapping", "shallow clone"])
def test_delta_table_requires_spark_when_pyarrow_would_misread_a_feature(executor, feature):
    WEIGHTS.write_delta("delta")
    feature_lists = {"readerFeatures": [feature], "writerFeatures": [feature]}
    log_action = {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **feature_lists}}
    if feature == "shallow clone":
        (file_path,) = DeltaTable("delta").file_uris()
        file_entry = {"path": Path(file_path).as_uri(), "size": Path(file_path).stat().st_size}
        log_action = {"add": file_entry | {"partitionValues": {}, "modificationTime": 0, "dataChange": True}}
    Path(f"delta/_delta_log/{1:020}.json").write_text(json.dumps(log_action))

    with pytest.raises(SparkRequiredError):
        find_spark_table(executor, "delta").read()
