"""Commits, the format version and catalog names."""

import polars as pl
import pytest
from support import make_variant_table, write_bed, write_weights

import prs_spark
from prs_spark import InputError
from prs_spark.datasets.sumstats import SumstatsDataset
from prs_spark.store import transaction as transaction_module
from prs_spark.store.transaction import DatasetTransaction, SchemaMismatchError


def build_rejected_row(line):
    """Return one row of the table `rejected`, with the line number `line`."""
    null_columns = dict.fromkeys(SumstatsDataset.layouts["rejected"].columns)
    return pl.DataFrame([null_columns | {"line": line, "trait_index": 0}])


def begin_transaction(executor, path, line, **options):
    """Open a transaction on `path` and write one rejected row, without committing."""
    transaction = DatasetTransaction(executor, path, SumstatsDataset, **options)
    transaction.write("rejected", build_rejected_row(line))
    return transaction


def commit_transaction(transaction):
    """Commit `transaction` with empty metadata, and return the dataset."""
    return transaction.commit(build=None, metadata=None, summary={}, options={})


def read_rejected_lines(dataset):
    """Return the line numbers in the table `rejected` of `dataset`."""
    return dataset.read("rejected")["line"].to_list()


def test_commits_are_atomic_and_only_first_concurrent_writer_succeeds(executor, tmp_path):
    path = tmp_path / "with space é"
    begin_transaction(executor, path, 0)  # never committed

    with pytest.raises(InputError, match="nor a finished dataset"):
        prs_spark.info(executor, path)

    original_dataset = commit_transaction(begin_transaction(executor, path, 1))

    with pytest.raises(InputError, match="--overwrite"):
        DatasetTransaction(executor, path, SumstatsDataset)

    first_writer = begin_transaction(executor, path, 2, overwrite=True)
    second_writer = begin_transaction(executor, path, 3, overwrite=True)

    assert read_rejected_lines(prs_spark.info(executor, path)) == [1]

    commit_transaction(first_writer)

    with pytest.raises(InputError, match="Another run"):
        commit_transaction(second_writer)
    with pytest.raises(InputError, match="changed while"):
        original_dataset.verify_unchanged()
    assert read_rejected_lines(prs_spark.info(executor, path)) == [2]
    assert len(pl.read_delta(str(path / "rejected"))) == 1


def test_newer_format_version_is_rejected(executor, tmp_path, monkeypatch):
    monkeypatch.setattr(transaction_module, "FORMAT_VERSION", 99)

    with pytest.raises(InputError, match="format version 99"):
        commit_transaction(DatasetTransaction(executor, tmp_path / "future", SumstatsDataset))


def test_datasets_are_stored_under_catalog_names(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spark.sql(f"CREATE SCHEMA genetics LOCATION '{tmp_path}/schema'")
    prs_spark.import_genotypes(spark, write_bed("cohort", [[2, 1, 0]]), out="genetics.cohort")

    for weight in (1, 0.5):
        weights_path = write_weights("w.txt", make_variant_table(1), [weight])
        prs_spark.score(
            spark,
            "spark_catalog.genetics.cohort",
            weights=weights_path,
            out="genetics.scores",
            overwrite=True,
        )

    assert sorted(row["score"] for row in spark.table("genetics.scores__scores").collect()) == [0, 0.5, 1]
    assert not list(tmp_path.glob("genetics*"))
    assert prs_spark.import_weights(spark, "w.txt", out="models.v2").path == str(tmp_path / "models.v2")


def test_write_rejects_a_frame_with_a_misspelt_column(executor, tmp_path):
    frame = build_rejected_row(line=1).rename({"reason": "reasons"})

    with (
        DatasetTransaction(executor, tmp_path / "gwas", SumstatsDataset) as transaction,
        pytest.raises(SchemaMismatchError, match=r"requires the columns \['reason'\]"),
    ):
        transaction.write("rejected", frame)
