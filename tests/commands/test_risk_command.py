"""Tests of `risk` on input files, which need no executor."""

import numpy as np
import polars as pl
import pytest
from scipy.special import ndtri
from support import write_delimited, write_pheno

import prs_spark
from prs_spark import InputError
from prs_spark.formats.incidence import read_rates

Z_SCORES = ndtri((np.arange(2000) + 0.5) / 2000)
PREVALENCE_OPTIONS = {"model": "cad", "prevalence": 0.08, "auc": 0.65}


@pytest.fixture
def scores_path(tmp_path):
    """Write the raw and standardised scores of one model, with a row for each sample."""
    return write_pheno(tmp_path / "scores.tsv", cad=3 + Z_SCORES / 10, cad_z=Z_SCORES)


@pytest.fixture
def long_scores():
    """Return the standardised scores of two models, with a row for each sample and model."""
    iids = [f"s{index}" for index in range(2000)]
    cad_rows = pl.DataFrame({"iid": iids, "model": "cad", "score": 3.0, "z": Z_SCORES})
    return pl.concat([cad_rows.with_columns(model=pl.lit("other"), z=-Z_SCORES), cad_rows])


def write_rates_with_unit(path, unit):
    """Write a table of two age bands whose incidence header ends with `unit`."""
    path.write_text(f"Age range\tGender\tIncidence{unit}\n<45\tWomen\t0.01\n45-49 years\tWomen\t0.02\n")
    return str(path)


def test_risk_writes_calibrated_risks_below_a_header_of_assumptions(scores_path, tmp_path):
    prs_spark.risk(None, scores_path, out=tmp_path / "risk.tsv", **PREVALENCE_OPTIONS)

    actual_risks = pl.read_csv(tmp_path / "risk.tsv", separator="\t", comment_prefix="#")["risk"]
    assert actual_risks.mean() == pytest.approx(0.08, abs=3e-4)
    assert actual_risks.is_sorted()
    assert "# The score alone has an AUC of 0.65" in (tmp_path / "risk.tsv").read_text()


def test_risk_by_age_and_sex_matches_the_closed_form_for_constant_rates(scores_path, tmp_path):
    rates_path = write_delimited(
        tmp_path / "rates.tsv", "sex age incidence mortality", "M 40-79 0.01 0.02", "F 40-79 0.005 0"
    )
    pheno_path = write_pheno(tmp_path / "pheno.tsv", sex=["male", "F"] * 1000, age=[50.5, 60, 30, 75] * 500)

    result = prs_spark.risk(
        None,
        scores_path,
        incidence=rates_path,
        hazard_ratio=1,
        pheno=pheno_path,
        age="age",
        out=tmp_path / "r.tsv",
    )

    male_50, female_60, male_30, female_75 = result.table.head(4).to_dicts()
    assert male_50["risk"] == pytest.approx((1 - np.exp(-0.03 * 29.5)) / 3)
    assert female_60["risk_in_10_years"] == female_60["risk_by_70"] == pytest.approx(1 - np.exp(-0.05))
    assert male_30["risk"] is female_75["risk_in_10_years"] is female_60["risk_by_50"] is None
    (problem,) = result.summary["problems"]
    assert problem.startswith("500 of 2,000 samples have no risk, because they lack rates at their age")


def test_risk_is_equal_for_long_and_wide_score_tables(scores_path, long_scores, tmp_path):
    expected_table = prs_spark.risk(None, scores_path, out=tmp_path / "wide.tsv", **PREVALENCE_OPTIONS).table

    actual_table = prs_spark.risk(None, long_scores, out=tmp_path / "long.tsv", **PREVALENCE_OPTIONS).table

    np.testing.assert_allclose(actual_table["risk"], expected_table["risk"], rtol=1e-5)


def test_risk_reports_samples_without_a_score(long_scores, tmp_path):
    result = prs_spark.risk(None, long_scores[:-1], out=tmp_path / "r.tsv", **PREVALENCE_OPTIONS)

    assert result.summary["problems"] == ["1 of 2,000 samples have no risk, because they lack a score."]


def test_risk_rejects_a_long_table_without_standardised_scores(long_scores, tmp_path):
    with pytest.raises(InputError, match="only raw scores"):
        prs_spark.risk(None, long_scores.drop("z"), out=tmp_path / "r.tsv", **PREVALENCE_OPTIONS)


def test_risk_rejects_a_wide_table_without_standardised_scores(tmp_path):
    raw_scores_path = write_pheno(tmp_path / "raw.tsv", cad=Z_SCORES)

    with pytest.raises(InputError, match="only raw scores"):
        prs_spark.risk(None, raw_scores_path, prevalence=0.1, auc=0.6, out=tmp_path / "r.tsv")

    assert not (tmp_path / "r.tsv").exists()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"auc": 0.4}, "out of range for a predictive score"),
        ({"auc": 0.6, "hazard_ratio": 1.5}, "Give either"),
    ],
)
def test_risk_rejects_invalid_effect_size_options(scores_path, tmp_path, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        prs_spark.risk(None, scores_path, prevalence=0.1, out=tmp_path / "r.tsv", **options)

    assert not (tmp_path / "r.tsv").exists()


@pytest.mark.parametrize(
    ("rate_lines", "expected_message"),
    [
        (["age incidence", "40 120"], "incidence_per_100000"),
        (["age incidence", "40-44 0.1", "50-54 0.1"], "leave a gap"),
        (["age incidence", "40-79 0.5"], "100% by age"),
        (["age incidence qx", "40 0.1 0.1"], "is qx the compet"),
        (["age sex incidence", "40 1 0.1"], "Add --pheno"),
    ],
)
def test_risk_rejects_an_unusable_incidence_table(scores_path, tmp_path, rate_lines, expected_message):
    rates_path = write_delimited(tmp_path / "rates", *rate_lines)

    with pytest.raises(InputError, match=expected_message):
        prs_spark.risk(None, scores_path, incidence=rates_path, hazard_ratio=1.5, out=tmp_path / "r.tsv")

    assert not (tmp_path / "r.tsv").exists()


@pytest.mark.parametrize(
    ("unit", "denominator"),
    [
        (" per person-year", 1),
        (" (%)", 100),
        (" per person-year (%)", 100),
        (" per 1,000 person-years", 1000),
        ("/100000", 10**5),
        (" per 10^5", 10**5),
        (" per 100 thousand", 10**5),
        (" (per 100k women per year)", 10**5),
        (" per 100.000 (2017-2019)", 10**5),
    ],
)
def test_read_rates_divides_by_the_denominator_in_the_header(tmp_path, unit, denominator):
    rates_path = write_rates_with_unit(tmp_path / "rates.tsv", unit)

    rates_by_sex, _, _ = read_rates(rates_path)

    female_rates = rates_by_sex[2]
    assert female_rates.incidence * denominator == pytest.approx([0.01] * 45 + [0.02] * 5)


@pytest.mark.parametrize("unit", [" per 100,000 2019", " per 1000 (5 years)", " per 10 years", " per month"])
def test_read_rates_rejects_an_ambiguous_unit(tmp_path, unit):
    rates_path = write_rates_with_unit(tmp_path / "rates.tsv", unit)

    with pytest.raises(InputError, match="is unclear"):
        read_rates(rates_path)


def test_read_rates_parses_unsorted_and_open_ended_age_bands(tmp_path):
    rates_path = write_delimited(
        tmp_path / "r.csv",
        "Age group;Incidence per 100,000;Mortality per 1000",
        "45-49;200;3",
        "40-44;100;2",
        "50+;300;4",
    )

    rates_by_sex, _, _ = read_rates(rates_path)

    actual_rates = rates_by_sex[None]
    assert (actual_rates.first_age, actual_rates.last_age) == (40, 55)
    np.testing.assert_allclose(actual_rates.incidence[::5], [0.001, 0.002, 0.003])
    np.testing.assert_allclose(actual_rates.mortality[::5], [0.002, 0.003, 0.004])
