"""Tests of `combine`, which merges scoring files and fitted models into one model."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from support import (
    make_variant_table,
    read_score_matrix,
    simulate_dosages,
    write_bed,
    write_pheno,
    write_weights,
)

import prs_spark
from prs_spark import InputError, plots


@pytest.fixture(scope="module")
def study(executor, tmp_path_factory):
    """A cohort of 3,000 samples, of which the first 2,000 are for tuning, and five scoring files.

    Models a, b and c each cover a subset of the causal variants; b counts the other allele, and c is
    dominant. Model `noise` has random weights, and `unmatched` has no variant of the cohort.
    """
    directory, rng = tmp_path_factory.mktemp("combine"), np.random.default_rng(2)
    dosages, variants, effects = simulate_dosages(rng, 90, 3000), make_variant_table(90), rng.normal(size=90)
    model_directory = directory / "models"
    model_directory.mkdir()
    write_weights(model_directory / "a.txt", variants[:40], effects[:40])
    write_weights(
        model_directory / "b.txt", variants[30:70].with_columns(a1="a2", a2="a1"), -50 * effects[30:70]
    )
    write_weights(model_directory / "c.txt", variants[65:], effects[65:], is_dominant=pl.lit("True"))
    write_weights(model_directory / "noise.txt", variants, rng.normal(size=90))
    write_weights(
        model_directory / "unmatched.txt", make_variant_table(10, chrom="2", start_index=500), np.ones(10)
    )

    genetic_values, bmi = effects @ dosages, rng.normal(size=3000)
    y = genetic_values / genetic_values.std() + bmi + rng.normal(size=3000)
    bed_path = write_bed(directory / "cohort", dosages, variants)
    cohort = prs_spark.import_genotypes(executor, bed_path, out=directory / "cohort")
    tuning_options = {
        "tune": cohort,
        "pheno": write_pheno(directory / "y.tsv", y=y, disease=1 * (y > 1), bmi=bmi),
        "covar_name": "bmi",
        "keep": [f"s{index}" for index in range(2000)],
    }
    return SimpleNamespace(
        model_directory=model_directory, cohort=cohort, y=y, bmi=bmi, tuning_options=tuning_options
    )


@pytest.fixture(scope="module")
def combination(executor, study, tmp_path_factory):
    """The combination of all models for trait y, with its exported file's scores and those of its inputs."""
    directory = tmp_path_factory.mktemp("combination")
    dataset = prs_spark.combine(
        executor, weights=study.model_directory, trait="y", out=directory / "sum", **study.tuning_options
    )
    prs_spark.export(executor, dataset, out=directory / "exported.txt")
    scores = prs_spark.score(
        executor,
        study.cohort,
        weights=[study.model_directory, directory / "exported.txt"],
        out=directory / "s",
    )
    score_matrix = read_score_matrix(scores)
    return SimpleNamespace(
        dataset=dataset,
        contributions=dataset.read("contributions"),
        input_names=scores.meta.models[:-1],
        input_scores=score_matrix[:-1],
        combined_score=score_matrix[-1],
    )


def test_combined_score_equals_weighted_sum_of_inputs_plus_constant(combination):
    factor_by_model = dict(combination.contributions.select("model", "factor").rows())
    factors = np.array([factor_by_model[name] for name in combination.input_names])

    expected_score = factors @ combination.input_scores

    assert np.ptp(combination.combined_score - expected_score) < 1e-5


def test_combine_reports_held_out_gain_over_best_input(study, combination):
    held_out_trait = (study.y - study.bmi)[2000:]

    combined_r2, *input_r2_values = (
        np.corrcoef(score[2000:], held_out_trait)[0, 1] ** 2
        for score in (combination.combined_score, *combination.input_scores)
    )

    expected_gain_ratio = combined_r2 / max(input_r2_values)
    assert expected_gain_ratio > 1.4
    assert combination.dataset.summary["gain_ratio"] == pytest.approx(expected_gain_ratio, rel=0.2)


def test_combined_score_is_in_trait_units(study, combination):
    actual_slope = np.polyfit(combination.combined_score, study.y - study.bmi, 1)[0]

    assert actual_slope == pytest.approx(1, abs=0.1)


def test_combine_gives_noise_model_negligible_contribution(combination):
    assert combination.contributions.filter(model="noise")["share"].abs().item() < 0.02


def test_combine_excludes_model_without_matching_variants(combination):
    exclusion_reason = combination.contributions.filter(model="unmatched")["left_out"].item()

    assert "unmatched is not scored" in exclusion_reason


def test_export_writes_every_table_of_combination(executor, combination, tmp_path):
    for table_name in combination.dataset.layouts:
        prs_spark.export(executor, combination.dataset, table=table_name, out=tmp_path / f"{table_name}.tsv")

    actual_models = pl.read_csv(tmp_path / "contributions.tsv", separator="\t")["model"]
    assert actual_models.equals(combination.contributions["model"])


def test_contributions_plot_has_axis_label(combination):
    assert "Fraction of the combined" in plots.contributions(combination.dataset)._repr_svg_()


def test_tuning_samples_count_as_overlap_in_downstream_commands(spark_backend, study, tmp_path):
    spark = spark_backend
    first = prs_spark.combine(
        spark,
        weights=study.model_directory,
        trait="disease",
        leave_out="c",
        out=tmp_path / "first",
        **study.tuning_options,
    )
    assert "c: named in --leave-out" in first.summary["left_out"]

    spark.conf.unset("spark.prs.directIO")
    scores = prs_spark.score(spark, study.cohort, weights=first, out=tmp_path / "scores")
    evaluation_options = {
        "pheno": study.tuning_options["pheno"],
        "trait": "disease",
        "covar_name": "bmi",
        "out": tmp_path / "out",
    }
    with pytest.raises(InputError, match="2,000 of the 3,000 test samples"):
        prs_spark.evaluate(spark, scores, **evaluation_options)

    evaluation = prs_spark.evaluate(spark, scores, drop_overlap=True, **evaluation_options)
    odds_ratio = evaluation.table.filter(metric="odds_ratio_per_sd")["value"].item()
    # The weights are on the log odds scale, so the log odds ratio per SD is the SD of the score.
    assert np.log(odds_ratio) == pytest.approx(read_score_matrix(scores).std(), rel=0.25)

    second = prs_spark.combine(
        spark,
        weights=[first, study.model_directory],
        trait="y",
        out=tmp_path / "second",
        **study.tuning_options,
    )
    assert "first: trained on 2,000 of the tuning samples" in second.summary["left_out"]


def test_non_predictive_combination_is_reported_by_downstream_commands(executor, study, tmp_path):
    pheno_path = write_pheno(tmp_path / "y.tsv", random=np.random.default_rng(0).normal(size=3000), y=study.y)
    options = {"tune": study.cohort, "pheno": pheno_path}
    noise = prs_spark.combine(
        executor,
        weights=study.model_directory / "noise.txt",
        trait="random",
        keep=study.tuning_options["keep"],
        out=tmp_path / "noise",
        **options,
    )
    scores = prs_spark.score(executor, study.cohort, weights=noise, out=tmp_path / "scores")
    held_out_ids = [f"s{index}" for index in range(2000, 3000)]

    evaluation = prs_spark.evaluate(
        executor, scores, pheno=pheno_path, all_traits=True, drop_overlap=True, out=tmp_path / "e"
    )
    explanation = prs_spark.explain(
        executor, study.cohort, weights=noise, sample_id="s1", out=tmp_path / "page"
    )
    recombined = prs_spark.combine(
        executor, weights=noise, trait="y", keep=held_out_ids, out=tmp_path / "recombined", **options
    )

    for result in (evaluation, explanation, recombined):
        assert "The fit of noise has a problem: No combination predicts" in result.summary["problems"][-1]
    assert "score may be invalid" in (tmp_path / "page/report.html").read_text()
    assert "--leave-out" in noise.summary["warnings"][0]
    assert "--leave-out" in recombined.summary["warnings"][0]
