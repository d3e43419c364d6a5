"""Cox regression, Harrell's C and cumulative incidence, against lifelines and simulations."""

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.utils import concordance_index

from prs_spark.stats.hazards import HazardEvaluator
from prs_spark.stats.survival import SurvivalData


def simulate_follow_up(seed, sample_count, has_delayed_entry=False, log_hazard_ratio=0.5):
    """Return predictors (3, samples), event indicators, and entry and exit times (samples, 2).

    Exit times are integers, so most are tied. `log_hazard_ratio` is that of the last predictor.
    """
    rng = np.random.default_rng(seed)
    predictors = rng.normal(size=(3, sample_count))
    entry_times = rng.integers(0, 20, sample_count) * has_delayed_entry - (not has_delayed_entry) * 1e-9
    onset_times = np.ceil(rng.exponential(60 * np.exp(-np.array([0.3, -0.2, log_hazard_ratio]) @ predictors)))
    censoring_times = rng.integers(1, 50, sample_count)
    return (
        predictors,
        1.0 * (onset_times <= censoring_times),
        np.column_stack([entry_times, np.ceil(entry_times) + np.minimum(onset_times, censoring_times)]),
    )


@pytest.mark.parametrize("has_delayed_entry", [False, True])
def test_cox_fit_matches_lifelines(has_delayed_entry):
    predictors, events, times = simulate_follow_up(1, 600, has_delayed_entry)
    frame = pd.DataFrame(predictors.T).rename(columns=str).assign(event=events, exit=times[:, 1])
    frame = frame.assign(entry=times[:, 0]) if has_delayed_entry else frame
    expected_fit = CoxPHFitter().fit(
        frame,
        "exit",
        "event",
        entry_col="entry" if has_delayed_entry else None,
        fit_options={"precision": 1e-12, "r_precision": 1e-14},
    )

    actual_fit = SurvivalData(events, times).fit_cox(predictors)

    np.testing.assert_allclose(actual_fit.coefficients, expected_fit.params_, atol=1e-6)
    np.testing.assert_allclose(
        np.sqrt(actual_fit.covariance.diagonal()), expected_fit.standard_errors_, atol=1e-5
    )


@pytest.mark.parametrize("has_delayed_entry", [False, True])
def test_cox_fit_is_independent_of_sample_order(has_delayed_entry):
    predictors, events, times = simulate_follow_up(1, 600, has_delayed_entry)
    original_fit = SurvivalData(events, times).fit_cox(predictors)
    order = np.random.default_rng(0).permutation(600)

    permuted_fit = SurvivalData(events[order], times[order]).fit_cox(predictors[:, order])

    np.testing.assert_allclose(permuted_fit.coefficients, original_fit.coefficients, atol=1e-10)


def test_concordance_matches_lifelines():
    predictors, events, times = simulate_follow_up(2, 500)
    risks = predictors[2].round(1)

    assert SurvivalData(events, times).compute_concordance(risks)[0] == pytest.approx(
        concordance_index(times[:, 1], -risks, events)
    )


def test_concordance_matches_pair_enumeration_with_delayed_entry():
    predictors, events, times = simulate_follow_up(3, 300, has_delayed_entry=True)
    (entry_times, exit_times), risks = times.T, predictors[2].round(1)
    survives_longer = (exit_times > exit_times[:, None]) | (
        (exit_times == exit_times[:, None]) & (events == 0)
    )
    is_comparable = (events[:, None] == 1) & survives_longer & (entry_times < exit_times[:, None])

    expected_concordance = (1 + np.sign(risks[:, None] - risks)[is_comparable].mean()) / 2
    assert SurvivalData(events, times).compute_concordance(risks)[0] == pytest.approx(expected_concordance)


def test_cumulative_incidence_is_the_complement_of_kaplan_meier():
    predictors, events, times = simulate_follow_up(4, 900)
    is_high_risk = predictors[2] > 0

    time_grid, actual_incidence = SurvivalData(events, times).compute_cumulative_incidence(
        {"high": is_high_risk}
    )["high"]

    expected_survival = (
        KaplanMeierFitter()
        .fit(times[is_high_risk, 1], events[is_high_risk])
        .survival_function_at_times(time_grid[1:])
    )
    np.testing.assert_allclose(actual_incidence[1:], 1 - expected_survival, atol=1e-12)


def test_confidence_intervals_have_95_percent_coverage():
    def compute_metrics(seed, sample_count):
        predictors, events, times = simulate_follow_up(seed, sample_count)
        return HazardEvaluator(events, times, predictors[:2].T)(predictors[2]).metrics

    population_metrics = compute_metrics(1000, 150_000)
    replicates = [compute_metrics(seed, 1000) for seed in range(1000)]

    assert population_metrics["hazard_ratio_per_sd"][0] == pytest.approx(np.exp(0.5), rel=0.015)
    for name in ("hazard_ratio_per_sd", "hazard_ratio_q10", "c_index", "c_index_gain"):
        is_covered = [
            metrics[name][1] < population_metrics[name][0] < metrics[name][2] for metrics in replicates
        ]
        assert 0.925 < np.mean(is_covered) < 0.975, name
