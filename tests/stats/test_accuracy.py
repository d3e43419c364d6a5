"""Accuracy metrics against scikit-learn and statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import ndtri
from scipy.stats import pearsonr
from sklearn.metrics import roc_auc_score
from support import simulate_scored_samples

import prs_spark
from prs_spark.stats.accuracy import ScoreEvaluator


def test_quantitative_metrics_match_statsmodels():
    (score, _), covariates, trait_values = simulate_scored_samples(0, 500, is_binary=False)

    actual_metrics = ScoreEvaluator(trait_values, covariates, False, None)(score).metrics

    null_design = sm.add_constant(covariates)
    null_fit = sm.OLS(trait_values, null_design).fit()
    full_fit = sm.OLS(trait_values, np.column_stack([null_design, score / score.std(ddof=1)])).fit()
    correlation = pearsonr(score, trait_values)

    np.testing.assert_allclose(
        actual_metrics["r2"], np.square([correlation.statistic, *correlation.confidence_interval()])
    )
    np.testing.assert_allclose(actual_metrics["beta_per_sd"], [full_fit.params[-1], *full_fit.conf_int()[-1]])
    assert actual_metrics["incremental_r2"][0] == pytest.approx(full_fit.rsquared - null_fit.rsquared)
    assert actual_metrics["partial_r"][0] == pytest.approx(
        pearsonr(sm.OLS(score, null_design).fit().resid, null_fit.resid)[0]
    )
    assert actual_metrics["mean_q10"][0] == pytest.approx(
        trait_values.mean() + null_fit.resid[np.argsort(score)[450:]].mean()
    )


def test_binary_metrics_match_scikit_learn_and_statsmodels():
    (score, _), covariates, trait_values = simulate_scored_samples(1, 2000, is_binary=True)
    evaluator, null_design = ScoreEvaluator(trait_values, covariates, True, None), sm.add_constant(covariates)

    actual_metrics = evaluator(score).metrics

    null_fit, full_fit = (
        sm.Logit(trait_values, design).fit(disp=0)
        for design in (null_design, np.column_stack([null_design, score / score.std(ddof=1)]))
    )

    def compute_nagelkerke_r2(fit):
        return (1 - np.exp(2 * (fit.llnull - fit.llf) / 2000)) / (1 - np.exp(2 * fit.llnull / 2000))

    assert actual_metrics["auc"][0] == pytest.approx(roc_auc_score(trait_values, score))
    assert evaluator(score.round()).metrics["auc"][0] == pytest.approx(
        roc_auc_score(trait_values, score.round())
    )
    np.testing.assert_allclose(
        np.log(actual_metrics["odds_ratio_per_sd"]), [full_fit.params[-1], *full_fit.conf_int()[-1]], 1e-4
    )
    assert actual_metrics["nagelkerke_r2"][0] == pytest.approx(
        compute_nagelkerke_r2(full_fit) - compute_nagelkerke_r2(null_fit), rel=1e-4
    )
    decile_indicators = np.argsort(np.argsort(score))[:, None] // 200 == [0, 1, 2, 3, 6, 7, 8, 9]
    decile_fit = sm.Logit(trait_values, np.column_stack([null_design, decile_indicators])).fit(disp=0)
    np.testing.assert_allclose(
        np.log(actual_metrics["odds_ratio_q10"]), [decile_fit.params[-1], *decile_fit.conf_int()[-1]], 1e-3
    )


@pytest.mark.parametrize("is_binary", [False, True])
def test_confidence_intervals_cover_the_population_values(is_binary):
    def compute_metrics(seed, sample_count):
        scores, covariates, trait_values = simulate_scored_samples(seed, sample_count, is_binary)
        evaluator = ScoreEvaluator(trait_values, covariates, is_binary, None)
        first_result, second_result = map(evaluator, scores)
        return first_result.metrics | {
            "difference": evaluator.estimate_difference(first_result, second_result)
        }

    population_metrics = compute_metrics(0, 200_000)
    replicates = [compute_metrics(seed, 600) for seed in range(1, 201)]

    trait_metrics = ("auc", "nagelkerke_r2") if is_binary else ("r2", "incremental_r2")
    for name in ("difference", "partial_r", *trait_metrics):
        is_covered = [
            metrics[name][1] <= population_metrics[name][0] <= metrics[name][2] for metrics in replicates
        ]
        assert 0.9 <= np.mean(is_covered) < 0.995, name


def test_liability_r2_corrects_for_case_ascertainment():
    rng = np.random.default_rng(2)
    score = rng.normal(size=600_000)
    is_case = np.sqrt(0.2) * score + np.sqrt(0.8) * rng.normal(size=len(score)) > ndtri(0.97)
    is_sampled = is_case | (rng.random(len(is_case)) < 0.04)

    actual_metrics = ScoreEvaluator(1.0 * is_case[is_sampled], np.empty((is_sampled.sum(), 0)), True, 0.03)(
        score[is_sampled]
    ).metrics

    assert actual_metrics["liability_r2"][0] == pytest.approx(0.2, abs=0.01)


def test_r2max_solves_its_equation():
    r2max = prs_spark.r2max(0.5, 300_000, 60_000)

    assert 0 < r2max == pytest.approx(0.5 / (1 + (1 - r2max) * 60_000 / (300_000 * 0.5)))
