"""Tests of the checks in `evaluate` for accuracy inflated by ancestry, sample overlap or missing scores."""

from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit
from scipy.stats import pearsonr
from support import write_pheno

import prs_spark
from prs_spark import InputError
from prs_spark.engine.evaluation.score_source import ScoreSource
from prs_spark.stats.accuracy import ScoreEvaluator
from prs_spark.stats.expected_accuracy import FitStatistics, UserArchitecture, compute_expected_accuracy


def run_evaluate(directory, scores_by_model, y, **options):
    """Write the scores and the trait `y` to files in `directory`, and evaluate them into `directory`/out."""
    scores_path = write_pheno(directory / "s.tsv", **scores_by_model)
    pheno_path = write_pheno(directory / "y.tsv", y=y)
    return prs_spark.evaluate(
        None, scores_path, pheno=pheno_path, trait="y", out=directory / "out", **options
    )


def get_metric(evaluation, metric_name):
    """Return the row of `metric_name` for the model pgs in all samples, as a dict."""
    return evaluation.table.filter(model="pgs", group="all", metric=metric_name).row(0, named=True)


@pytest.fixture
def stratified_study(tmp_path):
    """A score and a binary trait that are associated only through ancestry. The one covariate is PC1."""
    rng = np.random.default_rng(0)
    is_afr = np.arange(2000) % 2
    pcs = {"PC1": 30.0 * is_afr + rng.normal(size=2000), "PC2": rng.normal(size=2000)}
    return SimpleNamespace(
        pcs=pcs,
        score=2 * is_afr + rng.normal(size=2000),
        y=1 * (rng.random(2000) < expit(1.5 * is_afr - 1.5)),
        ancestry_path=write_pheno(tmp_path / "a.tsv", group=np.where(is_afr, "AFR", "EUR"), **pcs),
        covar_path=write_pheno(tmp_path / "c.tsv", first=pcs["PC1"].round(2)),
    )


def test_evaluate_finds_no_effect_when_ancestry_explains_association(stratified_study, tmp_path):
    study = stratified_study

    evaluation = run_evaluate(
        tmp_path, {"pgs": study.score}, study.y, ancestry=study.ancestry_path, covar=study.covar_path
    )

    design = sm.add_constant(np.column_stack([*study.pcs.values(), study.score / study.score.std(ddof=1)]))
    expected_odds_ratio = np.exp(sm.Logit(study.y, design).fit(disp=0).params[-1])
    odds_ratio, auc = get_metric(evaluation, "odds_ratio_per_sd"), get_metric(evaluation, "auc")
    assert odds_ratio["value"] == pytest.approx(expected_odds_ratio, rel=1e-3)
    assert odds_ratio["lower"] < 1 < odds_ratio["upper"]
    assert auc["lower"] < 0.5 < auc["upper"]
    assert list(evaluation.summary["covariates"]) == ["first", "PC2 of --ancestry"]
    assert "PC2 of --ancestry" in (tmp_path / "out/report.html").read_text()


def test_evaluate_warns_when_covariates_explain_auc(stratified_study, tmp_path):
    study = stratified_study

    evaluation = run_evaluate(tmp_path, {"pgs": study.score}, study.y, covar=study.covar_path)

    assert "The AUC of pgs comes from the covariates" in evaluation.summary["warnings"][-1]


def test_evaluate_treats_integer_centre_codes_as_categorical(tmp_path):
    rng = np.random.default_rng(1)
    centre_indices = rng.integers(4, size=400)
    score = rng.normal(size=400)
    y = 0.4 * score + np.array([3, -2, 4, 0])[centre_indices] + rng.normal(size=400)
    covar_path = write_pheno(tmp_path / "c.tsv", centre=centre_indices + 501)

    evaluation = run_evaluate(tmp_path, {"pgs": score}, y, covar=covar_path)

    residuals = [sm.OLS(values, np.eye(4)[centre_indices]).fit().resid for values in (score, y)]
    assert get_metric(evaluation, "partial_r")["value"] == pytest.approx(pearsonr(*residuals)[0], abs=1e-5)


def simulate_overfitted_score():
    """Return a score and a non-heritable trait, where the weights come from a GWAS of the same samples."""
    rng = np.random.default_rng(2)
    genotypes = rng.normal(size=(400, 400))
    y = rng.normal(size=400)
    return genotypes @ (genotypes.T @ y), y


def test_evaluate_warns_of_possible_overlap_when_scores_come_from_file(tmp_path):
    score, y = simulate_overfitted_score()

    summary = run_evaluate(tmp_path, {"pgs": score}, y).summary

    assert summary["overlap_check"] == {"could not be made, as the scores came from a file": ["pgs"]}
    assert "few real scores reach" in summary["warnings"][1]
    report_html = (tmp_path / "out/report.html").read_text()
    assert "could not be made" in report_html
    assert "found no problem" not in report_html


@pytest.mark.parametrize("architecture", [{"h2": 0.2}, {"h2": 0.8, "n": 400, "causal": 10_000}])
def test_evaluate_reports_r2_above_theoretical_maximum(tmp_path, architecture):
    score, y = simulate_overfitted_score()

    evaluation = run_evaluate(tmp_path, {"pgs": score}, y, **architecture)

    (problem,) = evaluation.summary["problems"]
    assert "pgs exceeds its upper bound" in problem


@pytest.mark.parametrize("sample_count", [40, 2000])
def test_r2_lower_bound_of_true_genetic_value_stays_below_h2(sample_count):
    rng = np.random.default_rng(3)

    lower_bounds = []
    for _ in range(200):
        score, noise = rng.normal(size=(2, sample_count))
        assessment = ScoreEvaluator(score + noise, np.empty((sample_count, 0)), False, None)(score)
        lower_bounds.append(assessment.compute_r2_lower_bound(3.1))

    assert max(lower_bounds) < 0.5
    assert sample_count < 100 or min(lower_bounds) > 0.4


def make_fit_statistics(h2, causal_fraction, sample_count, variant_count, ldsc_h2):
    """Return the statistics of a fit on one GWAS. `ldsc_h2` is an estimate with its standard error."""
    return FitStatistics(sample_count, h2, causal_fraction * variant_count, [ldsc_h2])


def test_expected_r2_uses_h2_and_causal_count_of_fit():
    statistics = make_fit_statistics(0.5, 0.01, 15_000, 10_000, (0.5, 0.05))

    accuracy = compute_expected_accuracy(statistics, UserArchitecture(), False, None)

    assert accuracy.r2max == pytest.approx(0.5 / (1 + (1 - accuracy.r2max) * 100 / (15_000 * 0.5)))


def test_expected_r2_accounts_for_ld_when_most_variants_are_causal():
    statistics = make_fit_statistics(0.3, 0.9, 100_000, 1_000_000, (0.3, 0.02))

    accuracy = compute_expected_accuracy(statistics, UserArchitecture(), False, None)

    # The 900,000 causal variants count as 60,000 independent segments.
    assert 0.3 / (1 + 60_000 / (100_000 * 0.3)) < accuracy.r2max < accuracy.r2_upper_bound < 0.6


@pytest.mark.parametrize("is_binary", [False, True])
def test_r2_upper_bound_is_low_when_gwas_has_no_signal(is_binary):
    statistics = make_fit_statistics(0.01, 0.1, 2000, 2000, (-0.01, 0.03))

    accuracy = compute_expected_accuracy(statistics, UserArchitecture(), is_binary, None)

    assert accuracy.r2_upper_bound < 0.1


def test_score_source_reports_problems_and_non_convergence_of_fits():
    statistics_by_model = {
        "valid": FitStatistics(),
        "diverged": FitStatistics(converged=False),
        "null": FitStatistics(problems=["No signal."]),
    }
    report_by_model = {
        name: {"origin": name, "fit": {"facts": asdict(statistics), "summary": {}}}
        for name, statistics in statistics_by_model.items()
    }
    score_source = ScoreSource("scores", None, list(report_by_model), match_reports=report_by_model)

    actual_messages = score_source.get_fit_problem_messages(score_source.model_names)

    assert sorted(actual_messages) == [
        "The fit of diverged did not converge.",
        "The fit of null has a problem: No signal.",
    ]


def test_evaluate_counts_and_excludes_samples_without_score_per_model(tmp_path):
    rng = np.random.default_rng(4)
    score, noise = rng.normal(size=(2, 300))
    y = score + noise
    scores_by_model = {"pgs": np.where(np.arange(300) < 90, np.nan, score), "weak": score + 2 * noise[::-1]}
    scores_by_model["weak"][:20] = np.nan
    auxiliary_columns = {f"pgs_{suffix}": rng.random(300) for suffix in ("coverage", "percentile", "sd")}

    evaluation = run_evaluate(tmp_path, scores_by_model | auxiliary_columns, y, h2=0.6, n=1e5, causal=100)

    summary = evaluation.summary
    assert evaluation.ranking == ["pgs", "weak"]
    assert summary["baseline"] == "pgs"
    assert summary["samples"] == 280
    assert summary["left_out"] == {"no score": 20}
    assert summary["samples_without_score"] == {"pgs": 90, "weak": 20}
    assert summary["incremental_r2"]["pgs"].endswith("in 210 samples")
    assert not summary["problems"]
    expected_r2 = pearsonr(score[90:], y[90:])[0] ** 2
    assert get_metric(evaluation, "r2")["value"] == pytest.approx(expected_r2, abs=1e-5)
    assert get_metric(evaluation, "r2")["n"] == get_metric(evaluation, "r2max")["n"] == 210


def test_evaluate_raises_when_no_sample_has_score(tmp_path):
    y = np.random.default_rng(4).normal(size=(2, 300)).sum(axis=0)

    with pytest.raises(InputError, match="300 more without a score"):
        run_evaluate(tmp_path, {"pgs": np.full(300, np.nan)}, y)
