"""Tests of `simulate` and `demo`."""

import os
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from support import read_cohort_dosages, read_score_matrix

import prs_spark
from prs_spark.cli import main
from prs_spark.engine.importers import listing

COHORT_OPTIONS = {"samples": 3000, "variants": 2500, "ancestries": 2, "missing_rate": 0.01, "seed": 4}
HERITABILITIES = [0.2, 0.8]


@pytest.fixture(scope="module")
def simulation(executor, tmp_path_factory):
    """Simulate a cohort with one trait for each of `HERITABILITIES`, and the traits' true weights."""
    directory = tmp_path_factory.mktemp("simulation")
    pheno_path, weights_path = directory / "y.tsv", directory / "weights"
    cohort = prs_spark.simulate(
        executor,
        out=directory / "cohort",
        h2=HERITABILITIES,
        pheno_out=pheno_path,
        weights_out=weights_path,
        **COHORT_OPTIONS,
    )
    return SimpleNamespace(cohort=cohort, pheno_path=pheno_path, weights_path=weights_path)


def test_simulate_gives_the_same_genotypes_for_a_seed_regardless_of_traits_and_task_size(
    executor, simulation, tmp_path, monkeypatch
):
    monkeypatch.setattr(listing, "_MIN_GENOTYPES_PER_TASK", 1000)

    cohort = prs_spark.simulate(executor, out=tmp_path / "cohort", **COHORT_OPTIONS)

    np.testing.assert_array_equal(read_cohort_dosages(cohort), read_cohort_dosages(simulation.cohort))


def test_simulate_applies_the_missing_rate(simulation):
    actual_missing_rate = simulation.cohort.read("variants")["missingness"].mean()

    assert actual_missing_rate == pytest.approx(0.01, rel=0.05)


def test_simulate_gives_each_trait_its_heritability(executor, simulation, tmp_path):
    traits = pl.read_csv(simulation.pheno_path, separator="\t")

    scores = prs_spark.score(
        executor, simulation.cohort, weights=simulation.weights_path, min_overlap=0, out=tmp_path / "s"
    )

    genetic_values = read_score_matrix(scores)
    actual_r2 = [
        np.corrcoef(genetic_values[index], traits[f"trait{index + 1}"])[0, 1] ** 2 for index in (0, 1)
    ]
    assert actual_r2 == pytest.approx(HERITABILITIES, abs=0.04)


def test_demo_prints_held_out_accuracy_and_the_report_path(executor, tmp_path, capsys):
    main(["demo", "--out", str(tmp_path / "demo")])

    output_lines = capsys.readouterr().out.splitlines()
    values_by_label = dict(line.strip().split(": ") for line in output_lines if ": " in line)
    ridge_r2, lassosum_r2, true_h2 = (
        float(values_by_label[label]) for label in ("ridge", "lassosum", "true h2")
    )
    assert 0.3 < ridge_r2 < lassosum_r2 < true_h2 + 0.05
    assert list(values_by_label)[-1] == "report"
    assert os.path.isfile(values_by_label["report"])
