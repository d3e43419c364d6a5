"""The match log and the report of a scoring file with many models."""

import numpy as np
import polars as pl
from support import make_variant_table, simulate_dosages, write_bed

import prs_spark
from prs_spark.scoring.terms import CoverageCalculator, WeightMatrix
from prs_spark.variants.keys import VariantKeys


def test_match_log_of_wide_file_lists_unmatched_rows_once_unless_full(executor, monkeypatch, tmp_path):
    monkeypatch.setattr("prs_spark.engine.scoring.match_log._MAX_FULLY_LOGGED_WEIGHTS", 1000)
    monkeypatch.setattr("prs_spark.datasets.weights.MAX_VALUES_PER_READ", 2000)
    rng = np.random.default_rng(0)
    bed = write_bed(tmp_path / "cohort", simulate_dosages(rng, 300, 8))
    cohort = prs_spark.import_genotypes(executor, bed, out=tmp_path / "cohort")
    weights = rng.uniform(0.1, 1, (303, 5)).round(3)
    weights[301] = weights[302, 0] = weights[7, 2] = 0  # Rows 301 to 303 (1-based) match no variant.
    model_names = [f"m{index}" for index in range(5)]
    table = make_variant_table(303).select(ID="id", A1="a1").hstack(pl.DataFrame(weights, model_names))
    table.write_csv(tmp_path / "wide.tsv", separator="\t")

    def score_and_read_match_log(match_log):
        scores = prs_spark.score(
            executor, cohort, weights=tmp_path / "wide.tsv", match_log=match_log, out=tmp_path / match_log
        )
        return scores.read("match_log").sort("model", "row")

    assert score_and_read_match_log("brief").select("model", "row", "id", "weight", "reason").rows() == [
        ("m0", 301, "rs301", None, "not found"),
        ("m0", 303, "rs303", None, "not found"),
    ]
    expected_rows = [
        (model_names[model_index], row_index + 1, weights[row_index, model_index])
        for model_index, row_index in np.argwhere(weights.T).tolist()
    ]
    assert score_and_read_match_log("full").select("model", "row", "weight").rows() == expected_rows


def test_largest_missing_terms_are_found_across_chunks(monkeypatch):
    monkeypatch.setattr("prs_spark.scoring.terms._VALUES_PER_CHUNK", 64)
    rng = np.random.default_rng(1)
    weights = rng.normal(size=(100, 4))
    weights[2:, 3] = 0
    variance = rng.uniform(0.1, 0.5, 100)
    is_missing = np.arange(100) % 3 != 0
    weight_matrix = WeightMatrix(
        list("abcd"), None, VariantKeys.allocate(100), variance, np.zeros(100, int), weights, np.empty((0, 3))
    )
    calculator = CoverageCalculator(
        weight_matrix, variance, np.ones(100, bool), np.zeros(100, bool), np.ones(2)
    )

    largest_terms = calculator.find_largest_terms(np.array([1, 3]), is_missing)

    expected_rows = np.argsort(-(weights[:, 1] ** 2) * variance * is_missing)[:3].tolist()
    assert {model: [row for _, row in terms] for model, terms in largest_terms.items()} == {
        1: expected_rows,
        3: [1],
    }
