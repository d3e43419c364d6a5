"""Tests of the output files, figures and HTML report of `evaluate`."""

import shutil
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from browser import open_in_browser
from sklearn.metrics import roc_auc_score
from support import simulate_scored_samples, write_delimited, write_pheno

import prs_spark
from prs_spark import InputError, plots

# A model name that is both an HTML tag and invalid matplotlib mathtext.
MARKUP_NAME = "<img src=x onerror=alert(1)>$\\frac{$"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The evaluation of four models from files, which needs no Spark session.

    Model `MARKUP_NAME` is less accurate in the group _AFR, `flipped` has the wrong sign, `incomplete` is
    missing for 500 samples, and `constant` has no variance.
    """
    directory, rng = tmp_path_factory.mktemp("evaluation"), np.random.default_rng(3)
    scores, covariates, y = simulate_scored_samples(3, 3000, is_binary=True)
    sample_ids = [f"person{index}" for index in range(3000)]
    is_afr = np.arange(3000) % 3 == 0
    scores[0, is_afr] += rng.normal(0, 6, 1000)
    incomplete_score = np.where(np.arange(3000) < 500, np.nan, scores[1])
    scores_by_model = {
        MARKUP_NAME: scores[0],
        "flipped": -scores[1],
        "incomplete": incomplete_score,
        "constant": np.ones(3000),
    }
    options = {
        "scores": write_pheno(
            directory / "scores.tsv", sample_ids, **scores_by_model, incomplete_sd=incomplete_score
        ),
        "pheno": write_pheno(
            directory / "pheno.tsv", sample_ids[::-1], disease=y[::-1] + 1, name=sample_ids[::-1]
        ),
        "trait": "disease",
        "covar": write_pheno(
            directory / "covar.tsv", sample_ids, age=covariates[:, 0], sex=rng.choice(["F", "M"], 3000)
        ),
    }
    pcs = {"PC1": 8.0 * is_afr + rng.normal(size=3000), "PC2": rng.normal(size=3000)}
    ancestry_path = write_pheno(
        directory / "ancestry.tsv", sample_ids, group=np.where(is_afr, "_AFR", "EUR"), **pcs
    )
    extra_options = {
        "by": "Sex",
        "ancestry": ancestry_path,
        "prevalence": 0.1,
        "h2": 0.3,
        "n": 1e5,
        "causal": 1e4,
    }
    evaluation = prs_spark.evaluate(None, out=directory / "out", **options, **extra_options)
    return SimpleNamespace(
        sample_ids=sample_ids,
        scores_by_model=scores_by_model,
        y=y,
        pcs=pcs,
        options=options,
        evaluation=evaluation,
        output_directory=directory / "out",
        metrics=pl.read_csv(directory / "out/metrics.tsv", separator="\t", null_values="NA"),
    )


def test_metrics_file_lists_every_model_and_group(study):
    assert study.metrics.columns == ["model", "group", "metric", "value", "lower", "upper", "n"]
    actual_groups = study.metrics["group"].unique(maintain_order=True).to_list()
    assert actual_groups == ["all", "EUR", "_AFR", "Sex=F", "Sex=M"]
    assert study.metrics.filter(group="all", metric="auc")["model"].n_unique() == 4


@pytest.mark.parametrize(("model_name", "expected_sample_count"), [("flipped", 3000), ("incomplete", 2500)])
def test_auc_of_pc_adjusted_score_matches_scikit_learn(study, model_name, expected_sample_count):
    score = study.scores_by_model[model_name]
    has_score = ~np.isnan(score)
    design = sm.add_constant(np.column_stack(list(study.pcs.values())))
    adjusted_score = sm.OLS(score[has_score], design[has_score]).fit().resid

    actual_row = study.metrics.filter(model=model_name, group="all", metric="auc").row(0, named=True)

    assert actual_row["value"] == pytest.approx(roc_auc_score(study.y[has_score], adjusted_score), abs=1e-5)
    assert actual_row["n"] == expected_sample_count


def test_evaluate_skips_constant_score(study):
    assert study.metrics.filter(model="constant", group="all", metric="auc")["value"].item() is None
    assert "constant was not evaluated" in study.evaluation.summary["problems"][-1]


def test_evaluate_reports_score_with_wrong_sign(study):
    assert "flipped is negatively associated with disease" in study.evaluation.summary["problems"][0]


def test_evaluate_reports_pc_distance_and_relative_accuracy_of_group(study):
    actual_metrics = dict(
        study.metrics.filter(model=MARKUP_NAME, group="_AFR").select("metric", "value").rows()
    )

    assert actual_metrics["pc_distance"] == pytest.approx(8, abs=0.2)
    assert actual_metrics["relative_accuracy"] < 0.6


@pytest.mark.parametrize(
    ("invalid_options", "expected_message"),
    [
        ({"by": "region"}, "--by region is not a column"),
        ({"by": "name"}, "3,000 distinct values"),
        ({"model": "other"}, "has no model other"),
        ({"h2": 0.3}, "Add --prevalence"),
    ],
)
def test_evaluate_rejects_invalid_options(study, tmp_path, invalid_options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        prs_spark.evaluate(None, out=tmp_path / "out", **study.options, **invalid_options)

    assert not (tmp_path / "out").exists()


def test_evaluate_rejects_too_few_samples(study, tmp_path):
    keep_path = write_delimited(tmp_path / "keep", *study.sample_ids[:15])

    with pytest.raises(InputError, match="too few"):
        prs_spark.evaluate(None, keep=keep_path, out=tmp_path / "out", **study.options)

    assert not (tmp_path / "out").exists()


def test_evaluate_rejects_existing_output(study):
    with pytest.raises(InputError, match=r"metrics\.tsv exists"):
        prs_spark.evaluate(None, out=study.output_directory, **study.options)


def test_figures_and_html_show_names_as_literal_text(study):
    assert "&lt;img" in plots.accuracy(study.evaluation)._repr_svg_()
    assert "_AFR" in plots.pcs(study.evaluation)._repr_svg_()
    assert "<img" not in study.evaluation._repr_html_()


def test_quantiles_plot_shows_odds_ratio_of_top_decile(study):
    (error_bars,) = plots.quantiles(study.evaluation, MARKUP_NAME).axes[0].containers

    expected_row = study.evaluation.table.filter(model=MARKUP_NAME, group="all", metric="odds_ratio_q10")
    assert error_bars[0].get_ydata()[-1] == expected_row["value"].item()


def test_manhattan_plot_rejects_evaluation(study):
    with pytest.raises(InputError, match="no data for a figure of manhattan"):
        plots.manhattan(study.evaluation)


def test_report_contains_no_sample_id(study):
    assert "person" not in (study.output_directory / "report.html").read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_report_renders_offline(study):
    with open_in_browser(study.output_directory / "report.html") as page:
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 8
        assert "likely an allele error" in page.inner_text(".box")
        assert MARKUP_NAME in page.inner_text("table")
