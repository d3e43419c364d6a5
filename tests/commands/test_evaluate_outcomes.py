"""Tests of `evaluate` with time-to-event outcomes, covariate models and multiple traits.

All inputs are files, so no Spark session is needed.
"""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from browser import open_in_browser
from lifelines import CoxPHFitter
from sklearn.metrics import roc_auc_score
from statsmodels.stats.multitest import multipletests
from support import write_pheno

import prs_spark
from prs_spark import InputError

SAMPLE_COUNT = 3000
TIME_OPTIONS = {"time": "exit_age", "entry": "entry_age"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A standardised score, two covariates, a disease with 15 years of follow-up, and 24 other traits."""
    directory, rng = tmp_path_factory.mktemp("outcomes"), np.random.default_rng(8)
    score, bmi = rng.normal(size=(2, SAMPLE_COUNT))
    score = (score - score.mean()) / score.std(ddof=1)
    sex, entry_age = rng.integers(1, 3, SAMPLE_COUNT), rng.integers(40, 60, SAMPLE_COUNT)
    years_to_onset = np.ceil(rng.exponential(40 * np.exp(-0.5 * score - 0.4 * bmi)))
    survival_columns = {
        "disease": 1 * (years_to_onset <= 15),
        "exit_age": entry_age + np.minimum(years_to_onset, 15),
        "entry_age": entry_age,
    }
    traits = {f"null{index}": 1 * (rng.random(SAMPLE_COUNT) < 0.1) for index in range(20)} | {
        "<b>disease": survival_columns["disease"] + 1,
        "height": score + rng.normal(170, 5, SAMPLE_COUNT),
        "male only": np.where(sex == 1, rng.random(SAMPLE_COUNT) < 0.2 + 0.05 * score, np.nan),
        "rare": 1 * (np.arange(SAMPLE_COUNT) < 2),
    }
    input_paths = {
        "scores": write_pheno(directory / "scores.tsv", pgs=score),
        "pheno": write_pheno(directory / "pheno.tsv", **survival_columns),
        "covar": write_pheno(directory / "covar.tsv", bmi=bmi, sex=sex),
    }
    return SimpleNamespace(
        directory=directory,
        score=score,
        bmi=bmi,
        sex=sex,
        survival_columns=survival_columns,
        traits=traits,
        input_paths=input_paths,
    )


def get_estimates(evaluation, **filters):
    """Return (value, lower, upper) by metric name, for the rows of the group "all" that match `filters`."""
    rows = evaluation.table.filter(group="all", **filters).select("metric", "value", "lower", "upper").rows()
    return {row[0]: row[1:] for row in rows}


@pytest.fixture(scope="module")
def survival_evaluation(study):
    """The time-to-event evaluation of the disease, written to the subdirectory `survival`."""
    return prs_spark.evaluate(
        None, trait="disease", by="sex", out=study.directory / "survival", **study.input_paths, **TIME_OPTIONS
    )


def test_hazard_ratio_matches_lifelines(study, survival_evaluation):
    frame = pd.DataFrame(study.survival_columns | {"bmi": study.bmi, "sex": study.sex, "pgs": study.score})

    actual_estimate = get_estimates(survival_evaluation)["hazard_ratio_per_sd"]

    expected_row = CoxPHFitter().fit(frame, "exit_age", "disease", entry_col="entry_age").summary.loc["pgs"]
    assert actual_estimate == pytest.approx(expected_row.filter(like="exp(coef)").to_list(), abs=1e-4)
    assert not survival_evaluation.summary["problems"]


def test_c_index_gain_is_difference_from_covariate_model(survival_evaluation):
    estimates = get_estimates(survival_evaluation)

    actual_gain, gain_lower_bound, _ = estimates["c_index_gain"]

    assert estimates["c_index"][0] - estimates["c_index_covariates"][0] == pytest.approx(actual_gain)
    assert gain_lower_bound > 0.03


def test_hazard_ratio_intervals_of_extreme_deciles_exclude_one(survival_evaluation):
    estimates = get_estimates(survival_evaluation)

    assert estimates["hazard_ratio_q10"][1] > 1 > estimates["hazard_ratio_q1"][2]


def test_survival_report_shows_hazard_ratio_and_incidence(study, survival_evaluation):
    with open_in_browser(study.directory / "survival/report.html") as page:
        assert "hazard ratio per SD is" in page.inner_text(".result")
        assert page.locator("img[alt^='Cumulative incidence']").count() == 1


def test_all_traits_gives_same_hazard_ratio_as_single_trait(study, survival_evaluation, tmp_path):
    pheno_path = write_pheno(
        tmp_path / "two.tsv", duplicate=study.survival_columns["disease"], **study.survival_columns
    )
    options = study.input_paths | TIME_OPTIONS | {"pheno": pheno_path}

    evaluation = prs_spark.evaluate(None, all_traits=True, out=tmp_path / "all", **options)

    actual_estimate = get_estimates(evaluation, trait="duplicate")["hazard_ratio_per_sd"]
    expected_estimate = get_estimates(survival_evaluation)["hazard_ratio_per_sd"]
    assert actual_estimate == pytest.approx(expected_estimate, abs=1e-4)


@pytest.fixture(scope="module")
def binary_evaluation(study):
    """The evaluation of the disease as a binary trait."""
    return prs_spark.evaluate(None, trait="disease", out=study.directory / "binary", **study.input_paths)


def predict_risk(y, *predictors):
    """Return the fitted probabilities of a logistic regression of `y` on `predictors`."""
    return sm.Logit(y, sm.add_constant(np.column_stack(predictors))).fit(disp=0).predict()


def test_auc_of_covariate_and_full_models_matches_statsmodels(study, binary_evaluation):
    y = study.survival_columns["disease"]

    estimates = get_estimates(binary_evaluation)

    expected_covariate_auc = roc_auc_score(y, predict_risk(y, study.bmi, study.sex))
    expected_full_auc = roc_auc_score(y, predict_risk(y, study.bmi, study.sex, study.score))
    assert estimates["auc_covariates"][0] == pytest.approx(expected_covariate_auc, abs=1e-4)
    assert estimates["auc_full"][0] == pytest.approx(expected_full_auc, abs=1e-4)


def test_calibration_compares_predicted_and_observed_risk_by_decile(study, binary_evaluation):
    y = study.survival_columns["disease"]
    risk = predict_risk(y, study.bmi, study.sex, study.score)
    predicted_risks, observed_risks = (
        values[np.argsort(risk)].reshape(10, -1).mean(axis=1) for values in (risk, y)
    )

    actual_risks = binary_evaluation.calibrations["pgs"][:2]
    actual_error = get_estimates(binary_evaluation)["calibration_error"][0]

    np.testing.assert_allclose(actual_risks, [predicted_risks, observed_risks], atol=4e-3)
    assert actual_error == pytest.approx(abs(predicted_risks - observed_risks).mean(), abs=1e-3)


@pytest.fixture(scope="module")
def multi_trait_evaluation(study):
    """The evaluation of all `study.traits` and a text column, written to the subdirectory `traits`."""
    pheno_path = write_pheno(
        study.directory / "traits.tsv", **study.traits, notes=["see file"] * SAMPLE_COUNT
    )
    options = study.input_paths | {"pheno": pheno_path}
    return prs_spark.evaluate(None, all_traits=True, out=study.directory / "traits", **options)


def test_associations_match_statsmodels(study, multi_trait_evaluation):
    design = sm.add_constant(np.column_stack([study.score, study.bmi, study.sex]))
    is_male = study.sex == 1

    row_by_trait = {row["trait"]: row for row in multi_trait_evaluation.associations.to_dicts()}

    expected_p = sm.Logit(study.traits["null3"], design).fit(disp=0).pvalues[1]
    expected_beta = sm.OLS(study.traits["height"], design).fit().params[1]
    expected_z = sm.Logit(study.traits["male only"][is_male], design[is_male, :3]).fit(disp=0).tvalues[1]
    assert row_by_trait["null3"]["p"] == pytest.approx(expected_p, abs=1e-3)
    assert row_by_trait["height"]["value"] == pytest.approx(expected_beta, abs=1e-4)
    assert row_by_trait["male only"]["z"] == pytest.approx(expected_z, abs=1e-2)
    assert row_by_trait["male only"]["n"] == is_male.sum()


def test_association_fdr_matches_benjamini_hochberg(multi_trait_evaluation):
    associations = multi_trait_evaluation.associations

    expected_fdr = multipletests(associations["p"], method="fdr_bh")[1]

    np.testing.assert_allclose(associations["fdr"], expected_fdr)
    assert set(associations.filter(pl.col("fdr") < 0.01)["trait"]) == {"<b>disease", "height", "male only"}


def test_all_traits_skips_rare_and_non_numeric_traits(multi_trait_evaluation):
    assert multi_trait_evaluation.summary["traits_too_small"] == ["rare"]
    assert "notes was not evaluated" in multi_trait_evaluation.summary["problems"][0]


def test_metrics_file_lists_traits_in_association_order(study, multi_trait_evaluation):
    metrics = pl.read_csv(study.directory / "traits/metrics.tsv", separator="\t", null_values="NA")

    expected_traits = multi_trait_evaluation.associations["trait"].to_list()
    assert metrics.filter(metric="fdr")["trait"].to_list() == expected_traits


def test_multi_trait_report_escapes_trait_names(study, multi_trait_evaluation):
    with open_in_browser(study.directory / "traits/report.html") as page:
        assert "<b>disease" in page.inner_text("table")


def test_all_traits_tests_only_estimable_traits_when_sample_is_small(study, tmp_path):
    carriers = 3 * (np.arange(SAMPLE_COUNT) < 3)
    pheno_path = write_pheno(
        tmp_path / "y.tsv", height=study.traits["height"], carriers=carriers, mass=2 * study.bmi
    )
    options = study.input_paths | {"pheno": pheno_path, "keep": [f"s{index}" for index in range(25)]}

    evaluation = prs_spark.evaluate(None, all_traits=True, out=tmp_path / "out", **options)

    standardised_score = study.score / study.score[:25].std(ddof=1)
    design = sm.add_constant(np.column_stack([standardised_score, study.bmi, study.sex]))
    expected_fit = sm.OLS(study.traits["height"][:25], design[:25]).fit()
    expected_row = pytest.approx((expected_fit.pvalues[1], *expected_fit.conf_int()[1]), abs=1e-4)
    assert evaluation.associations.select("p", "lower", "upper").rows() == [expected_row]
    assert evaluation.summary["traits_too_small"] == ["carriers"]
    assert evaluation.summary["problems"] == ["mass was not evaluated: the covariates determine it entirely."]


@pytest.mark.parametrize(
    ("invalid_options", "expected_message"),
    [
        ({}, "either --trait or --all-traits"),
        ({"trait": "disease", "entry": "entry_age"}, "Add --time"),
        ({"trait": "disease", "time": "years", "entry": "entry_age"}, "Give both as ages"),
        ({"trait": "disease", "time": "signed_years"}, "negative"),
        ({"trait": "disease", "time": "onset_age"}, "Write when their follow-up ended"),
        ({"trait": "disease", "time": "day"}, "holds dates"),
        (
            {"trait": "disease", "time": "exit_age", "covar": None, "covar_name": "exit_age"},
            "also a covariate",
        ),
        ({"trait": "exit_age", "time": "years"}, "must be an event indicator"),
        ({"trait": ["disease", "exit_age"], "by": "sex"}, "--by is for one trait"),
    ],
)
def test_evaluate_rejects_invalid_outcome_options(study, tmp_path, invalid_options, expected_message):
    columns = study.survival_columns
    pheno_path = write_pheno(
        tmp_path / "y.tsv",
        **columns,
        years=columns["exit_age"] - columns["entry_age"],
        signed_years=columns["entry_age"] - 45,
        onset_age=np.where(columns["disease"], columns["exit_age"], np.nan),
        day=20181001 + study.sex,
    )
    options = study.input_paths | {"pheno": pheno_path} | invalid_options

    with pytest.raises(InputError, match=expected_message):
        prs_spark.evaluate(None, out=tmp_path / "out", **options)

    assert not (tmp_path / "out").exists()
