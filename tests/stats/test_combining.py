"""Combination of scores by an elastic net."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.linear_model import ElasticNet

from prs_spark.stats.score_combination import combine_scores, solve_elastic_net


def standardise(values):
    """Scale `values` to mean 0 and standard deviation 1 along the last axis."""
    return (values - values.mean(axis=-1, keepdims=True)) / values.std(axis=-1, keepdims=True)


def simulate_scores(seed, sample_count, informative_count, model_count=60):
    """Return training scores, training trait values, test scores and test trait values.

    Each set has `sample_count` samples. The first `informative_count` scores are noisy measurements of the
    genetic value, and the others are noise.
    """
    rng = np.random.default_rng(seed)
    genetic_values = rng.normal(size=2 * sample_count)
    scores = standardise(
        rng.normal(size=(model_count, 2 * sample_count))
        + 0.6 * genetic_values * (np.arange(model_count) < informative_count)[:, None]
    )
    trait_values = standardise(0.5 * genetic_values + rng.normal(size=2 * sample_count))
    return (
        standardise(scores[:, :sample_count]).astype(np.float32),
        standardise(trait_values[:sample_count]),
        scores[:, sample_count:],
        trait_values[sample_count:],
    )


def compute_r2(score, trait_values):
    """Return the squared Pearson correlation."""
    return np.corrcoef(score, trait_values)[0, 1] ** 2


def test_solve_elastic_net_matches_scikit_learn():
    scores, trait_values, *_ = simulate_scores(0, 2000, 8)
    expected_coefficients = (
        ElasticNet(alpha=0.03, l1_ratio=0.4, fit_intercept=False, tol=1e-10)
        .fit(scores.T.astype(float), trait_values)
        .coef_
    )

    actual_coefficients = solve_elastic_net(
        scores @ scores.T / np.float32(2000),
        scores @ trait_values / 2000,
        np.zeros(len(scores)),
        0.03 * 0.4,
        0.03 * 0.6,
    )

    np.testing.assert_allclose(actual_coefficients, expected_coefficients, atol=1e-4)


@pytest.fixture(scope="module")
def combined():
    """Combine 60 scores, of which the first 8 are informative, and measure the R² in a test set."""
    scores, trait_values, test_scores, test_trait_values = simulate_scores(1, 8000, 8)
    combination = combine_scores(scores, trait_values)
    return SimpleNamespace(
        combination=combination,
        test_r2=compute_r2(combination.coefficients @ test_scores, test_trait_values),
        best_single_r2=max(compute_r2(score, test_trait_values) for score in test_scores),
        cross_validated_r2=compute_r2(combination.held_out_predictions, trait_values),
    )


def test_combination_outperforms_the_best_single_model(combined):
    assert combined.test_r2 > 2 * combined.best_single_r2


def test_cross_validated_r2_matches_test_set_r2(combined):
    assert combined.cross_validated_r2 == pytest.approx(combined.test_r2, abs=0.025)


def test_variance_fractions_are_assigned_to_informative_models(combined):
    variance_fractions = combined.combination.variance_fractions

    assert variance_fractions.sum() == pytest.approx(1)
    assert variance_fractions[:8].sum() > 0.95


def test_combination_equals_best_single_model_when_others_are_noise():
    r2_ratios = []
    for seed in range(12):
        scores, trait_values, test_scores, test_trait_values = simulate_scores(seed, 2000, 1)
        r2_ratios.append(
            compute_r2(combine_scores(scores, trait_values).coefficients @ test_scores, test_trait_values)
            / compute_r2(test_scores[0], test_trait_values)
        )

    assert np.median(r2_ratios) == pytest.approx(1, abs=1e-6)
    assert np.mean(r2_ratios) > 0.99
