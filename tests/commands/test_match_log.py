"""Tests of the match log of a scores dataset."""

import numpy as np
import polars as pl
import pytest
from support import make_variant_table, simulate_dosages, write_bed, write_weights

import prs_spark

COMPLEMENT_BY_BASE = dict(zip("ACGT", "TGCA", strict=True))
WEIGHTS = np.cos(np.arange(700))


@pytest.fixture(scope="module")
def cohort(executor, tmp_path_factory):
    """Import a cohort of 700 variants and 40 samples."""
    directory = tmp_path_factory.mktemp("log")
    bed_path = write_bed(directory / "cohort", simulate_dosages(np.random.default_rng(0), 700, 40))
    return prs_spark.import_genotypes(executor, bed_path, out=directory / "cohort")


def write_model_with_mismatches(path):
    """Write a scoring file of 700 variants, of which four differ from the cohort's.

    Row 2 has swapped alleles, row 3 is on the opposite strand, row 400 matches only by ID, and row 650 has no
    match.
    """
    row_number = pl.int_range(1, pl.len() + 1)
    allele_columns = {
        column: pl.when(row_number == 2)
        .then(other_column)
        .when(row_number == 3)
        .then(pl.col(column).replace(COMPLEMENT_BY_BASE))
        .otherwise(column)
        for column, other_column in (("a1", "a2"), ("a2", "a1"))
    }
    variants = make_variant_table(700).with_columns(
        **allele_columns,
        pos=pl.when(row_number.is_in([400, 650])).then(pl.col("pos") + 1).otherwise("pos"),
        id=pl.when(row_number == 650).then(pl.lit("rs99999")).otherwise("id"),
    )
    return write_weights(path, variants, WEIGHTS)


@pytest.mark.parametrize("is_distributed", [False, True])
def test_match_log_records_the_outcome_of_every_weight(
    executor, cohort, force_distributed_plan, is_distributed, tmp_path
):
    if is_distributed:
        force_distributed_plan()
    model_path = write_model_with_mismatches(tmp_path / "m.txt")

    scores = prs_spark.score(executor, cohort, weights=model_path, out=tmp_path / "scores")
    prs_spark.export(executor, scores, table="match_log", out=tmp_path / "log.tsv")

    actual_log = pl.read_csv(tmp_path / "log.tsv", separator="\t", null_values="NA", infer_schema_length=None)
    assert actual_log["row"].to_list() == list(range(1, 701))
    np.testing.assert_allclose(actual_log["weight"], WEIGHTS)
    assert actual_log.filter("swapped")["row"].to_list() == [2]
    assert actual_log.filter("flipped")["row"].to_list() == [3]
    assert actual_log.filter("by_id")["row"].to_list() == [400]
    unmatched_rows = actual_log.filter(matched=False)
    assert unmatched_rows.select("row", "reason", "variant").rows() == [(650, "not found", None)]
    matched_rows = actual_log.filter("matched")
    assert (matched_rows["variant"] == matched_rows["row"] - 1).all()
    assert actual_log["matched_pos"][399] == actual_log["pos"][399] - 1


def test_match_log_keeps_only_mismatches_of_a_dense_model_across_updates(
    executor, cohort, monkeypatch, tmp_path
):
    monkeypatch.setattr("prs_spark.engine.scoring.match_log._MAX_FULLY_LOGGED_WEIGHTS", 100)
    dense_path = write_model_with_mismatches(tmp_path / "dense.txt")
    small_path = write_weights(tmp_path / "small.txt", make_variant_table(5), np.ones(5))
    expected_dense_rows = {"dense": [3, 400, 650]}
    expected_small_rows = {"small": [1, 2, 3, 4, 5]}
    expected_full_rows = {"dense": list(range(1, 701))}

    def update_and_read_log(model_path, **options):
        """Update the scores with `model_path`, and return the logged row numbers by model."""
        scores = prs_spark.score(
            executor, cohort, weights=model_path, out=tmp_path / "scores", update=True, **options
        )
        return dict(scores.read("match_log").group_by("model").agg(pl.col("row").sort()).rows())

    assert update_and_read_log(dense_path) == expected_dense_rows
    assert update_and_read_log(small_path) == expected_dense_rows | expected_small_rows
    assert update_and_read_log(dense_path, match_log="full") == expected_full_rows | expected_small_rows
    assert update_and_read_log(dense_path, sync=True) == expected_dense_rows
