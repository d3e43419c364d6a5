"""Absolute risk is calibrated, and its mean equals the population risk."""

import numpy as np
import pytest
from scipy.special import ndtri

from prs_spark.stats.risk import AgeSpecificRates, compute_risk_from_auc

POPULATION_Z_SCORES = ndtri((np.arange(40_000) + 0.5) / 40_000)
RATES = AgeSpecificRates(40, np.linspace(0.001, 0.02, 40), np.linspace(0.002, 0.04, 40))


def average_by_decile(values, risk):
    """Return the mean of `values` in each decile of `risk`."""
    return values[np.argsort(risk)].reshape(10, -1).mean(axis=1)


def test_risk_from_auc_is_calibrated():
    rng = np.random.default_rng(0)
    is_case = rng.random(400_000) < 0.1
    score = rng.normal(np.sqrt(2) * ndtri(0.7) * is_case)

    risk = compute_risk_from_auc((score - score.mean()) / score.std(), 0.1, 0.7)

    np.testing.assert_allclose(average_by_decile(risk, risk), average_by_decile(is_case, risk), atol=0.005)
    assert risk.mean() == pytest.approx(0.1, abs=5e-4)


@pytest.mark.parametrize("hazard_ratio", [1, 1.6, 3])
@pytest.mark.parametrize("year_count", [7, 40])
def test_mean_risk_equals_population_cumulative_incidence(hazard_ratio, year_count):
    incidence, total_hazard = RATES.incidence[:year_count], (RATES.incidence + RATES.mortality)[:year_count]
    expected_risk = np.sum(
        np.exp(total_hazard - np.cumsum(total_hazard)) * -np.expm1(-total_hazard) * incidence / total_hazard
    )

    actual_risks = RATES.compute_absolute_risk(POPULATION_Z_SCORES, hazard_ratio, 40, 40 + year_count)

    assert actual_risks.mean() == pytest.approx(expected_risk, rel=2e-3)


def test_risk_by_age_is_calibrated_under_competing_mortality():
    rng = np.random.default_rng(1)
    z_scores = rng.normal(size=200_000)
    is_at_risk, is_case = np.ones(len(z_scores), bool), np.zeros(len(z_scores), bool)
    for baseline_hazard, mortality in zip(
        RATES.compute_baseline_hazards(1.8)[15:], RATES.mortality[15:], strict=True
    ):
        onset_times = rng.exponential(1 / (baseline_hazard * 1.8**z_scores))
        death_times = rng.exponential(1 / mortality, len(z_scores))
        is_case |= is_at_risk & (onset_times < np.minimum(death_times, 1))
        is_at_risk &= np.minimum(onset_times, death_times) >= 1

    risk = RATES.compute_absolute_risk(z_scores, 1.8, 55, 80)

    np.testing.assert_allclose(average_by_decile(risk, risk), average_by_decile(is_case, risk), atol=0.01)
