"""Merging of several models into one."""

import numpy as np
import polars as pl
import pytest
from engine_support import create_cohort, create_weights
from support import make_variant_table, simulate_dosages, write_weights

from prs_spark.engine.combination.model_merge import write_merged_model
from prs_spark.engine.scoring.weight_matrices import list_named_matrices

COEFFICIENT_BY_MODEL = {"additive": 2.0, "swapped": -0.5, "dominant": 3.0}


class RecordingTransaction:
    """Collects the rows that are written to it, instead of storing them."""

    def write(self, table_name, frames):
        self.rows = pl.concat(frames, how="diagonal")


@pytest.fixture(scope="module")
def merge_models(executor, tmp_path_factory):
    """Return a function from coefficients by model to the merged rows. The cohort counts A against G."""
    directory = tmp_path_factory.mktemp("combination")
    variants = make_variant_table(3)
    cohort = create_cohort(executor, directory, simulate_dosages(np.random.default_rng(0), 3, 20), variants)
    weights = create_weights(
        executor,
        directory,
        write_weights(directory / "additive.tsv", variants[:2], [1, 2]),
        write_weights(directory / "swapped.tsv", variants[1:].rename({"a1": "a2", "a2": "a1"}), [3, 4]),
        write_weights(directory / "dominant.tsv", variants[:1], [5], is_dominant=pl.lit("True")),
    )

    def merge(coefficient_by_model):
        transaction = RecordingTransaction()
        write_merged_model(transaction, cohort, list_named_matrices([weights]), coefficient_by_model)
        return transaction.rows

    return merge


def compute_genotype_values(rows):
    """Return what the merged `rows` add to a score at 0, 1 and 2 copies of A, as (variants, 3)."""
    values = np.zeros((3, 3))
    for row in rows.iter_rows(named=True):
        coding = np.array({"additive": [0, 1, 2], "dosage": row["dosage_weights"]}[row["term"]])
        values[row["variant"]] += row["weights"][0] * (
            coding if row["effect_allele"] == "A" else coding[::-1]
        )
    return values


def test_merged_model_equals_the_weighted_sum_minus_its_value_at_zero_copies(merge_models):
    rows = merge_models(COEFFICIENT_BY_MODEL)

    copies = np.arange(3)
    expected_values = (
        2.0 * np.outer([1, 2, 0], copies)
        - 0.5 * np.outer([0, 3, 4], 2 - copies)
        + 3.0 * np.outer([5, 0, 0], copies > 0)
    )
    np.testing.assert_allclose(compute_genotype_values(rows), expected_values - expected_values[:, :1])


def test_merged_model_negates_additive_weights_on_the_other_allele(merge_models):
    rows = merge_models({"swapped": 0.5})

    actual_rows = rows.select("id", "effect_allele", "term", "weights").rows()
    assert actual_rows == [("rs2", "A", "additive", [-1.5]), ("rs3", "A", "additive", [-2.0])]
