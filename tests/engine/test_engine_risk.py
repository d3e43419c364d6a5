"""Absolute risks from z scores."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import norm
from support import write_delimited, write_pheno

from prs_spark.engine.risk import AgeSpecificRiskModel, estimate_risk_from_prevalence, read_z_scores
from prs_spark.errors import InputError


def make_z_scores(values):
    """Return the table `fid iid z` for the samples s0, s1, ..."""
    sample_ids = [f"s{index}" for index in range(len(values))]
    return pl.DataFrame({"fid": sample_ids, "iid": sample_ids, "z": pl.Series(values, dtype=pl.Float64)})


def test_risk_from_prevalence_follows_bayes_rule_for_normal_scores():
    z = np.array([-2, 0, 0.5, 3])
    prevalence, auc = 0.1, 0.7

    actual_risk = estimate_risk_from_prevalence(make_z_scores(z), prevalence, auc).table["risk"]

    # Cases and controls are normal with one SD, and their mixture has mean 0 and variance 1.
    cohens_d = np.sqrt(2) * norm.ppf(auc)
    sd = 1 / np.sqrt(1 + prevalence * (1 - prevalence) * cohens_d**2)
    case_density = prevalence * norm.pdf(z, (1 - prevalence) * cohens_d * sd, sd)
    control_density = (1 - prevalence) * norm.pdf(z, -prevalence * cohens_d * sd, sd)
    np.testing.assert_allclose(actual_risk, case_density / (case_density + control_density))


def test_age_specific_risk_equals_the_cumulative_incidence_at_constant_rates(tmp_path):
    rates_path = write_delimited(
        tmp_path / "rates.tsv", "age incidence mortality", *(f"{age} 0.01 0.02" for age in range(40, 80))
    )
    phenotype_path = write_pheno(tmp_path / "pheno.tsv", age=[40.0, 62.5, 75.0])
    model = AgeSpecificRiskModel(rates_path, 1.0, phenotype_path, age_column="age", horizon_years=10)

    actual_table = model(make_z_scores([0, 1, -1])).table

    years_at_risk = np.array([40, 17.5, 5])
    expected_risk = 0.01 / 0.03 * (1 - np.exp(-0.03 * years_at_risk))
    np.testing.assert_allclose(actual_table["risk"], expected_risk, rtol=1e-6)


def test_age_specific_risk_is_null_when_the_horizon_exceeds_the_rates(tmp_path):
    rates_path = write_delimited(
        tmp_path / "rates.tsv", "age incidence", *(f"{age} 0.01" for age in range(40, 80))
    )
    phenotype_path = write_pheno(tmp_path / "pheno.tsv", age=[39, 40, 70, 71])
    model = AgeSpecificRiskModel(rates_path, 1.5, phenotype_path, age_column="age", horizon_years=10)

    actual_table = model(make_z_scores([0] * 4)).table

    assert actual_table["risk_in_10_years"].is_null().to_list() == [True, False, False, True]


def test_read_z_scores_rejects_a_model_with_only_raw_scores(tmp_path):
    path = write_pheno(tmp_path / "scores.tsv", ldl=[3.1, 2.9], cad=[7.0, 8.0], cad_z=[-0.5, 0.5])

    with pytest.raises(InputError, match="only raw scores of ldl"):
        read_z_scores(path, dataset=None, model_name="ldl")
