"""DataFrame column types, Unicode labels, wide covariate tables, and the headers that `risk` reads."""

import datetime
import unicodedata
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import write_delimited, write_pheno

import prs_spark
from prs_spark import InputError
from prs_spark.formats import files
from prs_spark.formats.frames import convert_to_table
from prs_spark.formats.incidence import read_rates
from prs_spark.formats.phenotypes.reader import (
    PhenotypeFiles,
    read_columns,
    read_covariates,
    read_labels,
    read_sample_ids,
)
from prs_spark.formats.scores import read_scores

SAMPLE_IDS = ["a", "b"]
NOON = datetime.datetime(2020, 1, 2, 12)


def read_frame_as_text(frame, option="pheno"):
    """Pass `frame` as the argument of `option`, and return its non-ID columns as lists of strings."""
    with files.register_in_memory_tables({"<frame>": convert_to_table("<frame>", option, frame)}):
        text = read_columns("<frame>", read_sample_ids("<frame>")).drop("line")
    return {name.removeprefix("column "): values for name, values in text.to_dict(as_series=False).items()}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pd.to_timedelta([36, None], "h"), ["1.5", None]),
        (pd.Categorical(pd.to_timedelta([1, 2], "D")), ["1", "2"]),
        (pd.Categorical(["x", None]), ["x", None]),
        (pd.Categorical([1.0, 2.5]), ["1", "2.5"]),
        (pd.Categorical([1, "x"]), ["1", "x"]),
        (pd.cut([45, np.nan], [40, 50]), ["(40, 50]", None]),
        (pd.PeriodIndex(["2020-01", None], freq="M"), ["2020-01", None]),
        ([datetime.date(2020, 1, 2), None], ["2020-01-02", None]),
        ([Decimal("12345678901234567890.00"), Decimal("1.25")], ["12345678901234567890", "1.25"]),
        ([Decimal("1.5"), 2.5], ["1.5", "2.5"]),
        ([b"x", b"\xff"], ["x", "\\xff"]),
        ([uuid.UUID(int=1), None], [str(uuid.UUID(int=1)), None]),
        ([2**70, 1], [str(2**70), "1"]),
        ([1j, 2j], ["1j", "2j"]),
        (pd.array([True, None], "boolean"), ["true", None]),
        (pd.arrays.SparseArray([0.0, 1.5]), ["0.0", "1.5"]),
        (np.array([0.5, 2.5], np.float32), ["0.5", "2.5"]),
        ([None, None], [None, None]),
    ],
)
def test_pandas_column_is_converted_to_text(values, expected):
    assert read_frame_as_text(pd.DataFrame({"IID": SAMPLE_IDS, "value": values})) == {"value": expected}


def test_polars_column_is_converted_to_text():
    columns = {
        "IID": SAMPLE_IDS,
        "duration": [datetime.timedelta(hours=6), None],
        "enum": pl.Series(["x", "y"], dtype=pl.Enum(["x", "y"])),
        "object": pl.Series([uuid.UUID(int=1), None], dtype=pl.Object),
        "integer": pl.Series([1, 2], dtype=pl.Int128),
        "timestamp": [NOON.replace(tzinfo=datetime.UTC), None],
        "time": [NOON.time(), None],
    }

    actual = read_frame_as_text(pl.DataFrame(columns))

    assert actual.pop("timestamp")[0].startswith("2020-01-02 12:00")
    assert actual == {
        "duration": ["0.25", None],
        "enum": ["x", "y"],
        "object": [str(uuid.UUID(int=1)), None],
        "integer": ["1", "2"],
        "time": ["12:00:00", None],
    }


def test_arrow_decimal256_column_is_converted_to_text():
    table = pa.table({"IID": SAMPLE_IDS, "value": pa.array([Decimal("0.5"), 0], pa.decimal256(60, 18))})

    assert list(map(float, read_frame_as_text(table)["value"])) == [0.5, 0]


def test_nested_covariates_are_flattened_into_columns():
    columns = {"pcs": [[0.5, 1.5], None], "visit": [{"age": 50}, {"age": 60}], "codes": [[1], [1, 2]]}
    frame = pl.DataFrame({"IID": SAMPLE_IDS, **columns})

    assert read_frame_as_text(frame, "covar") == {
        "pcs_1": ["0.5", None],
        "pcs_2": ["1.5", None],
        "visit.age": ["50", "60"],
        "codes": ["[1]", "[1, 2]"],
    }


def test_evaluate_reads_time_from_timedelta_in_days_but_not_from_dates(tmp_path):
    rng = np.random.default_rng(0)
    score = rng.normal(size=200)
    pheno = pd.DataFrame({"IID": range(200), "ill": rng.integers(2, size=200), "score": score})
    pheno["days"] = rng.exponential(1000 * np.exp(-score)).round() + 1
    pheno["duration"] = pd.to_timedelta(pheno["days"], "D")
    pheno["date"] = NOON + pheno["duration"]
    options = {"scores": pheno[["IID", "score"]], "pheno": pheno, "trait": "ill", "overwrite": True}

    expected, actual = (
        prs_spark.evaluate(None, time=name, out=tmp_path, **options) for name in ("days", "duration")
    )

    assert actual.table.equals(expected.table)
    with pytest.raises(InputError, match="holds dates"):
        prs_spark.evaluate(None, time="date", out=tmp_path, **options)


def test_evaluate_recognises_uk_biobank_id_header(tmp_path):
    score, age, noise = np.random.default_rng(2).normal(size=(3, 100))
    paths = {}
    for name, values in {"scores": score, "pheno": score + age + noise, "covar": age}.items():
        paths[name] = tmp_path / f"{name}.csv"
        pl.DataFrame({"participant.eid": range(100), f"participant.{name}": values}).write_csv(paths[name])

    evaluation = prs_spark.evaluate(None, trait="participant.pheno", out=tmp_path / "out", **paths)

    design = np.column_stack([score / score.std(ddof=1), age, np.ones(100)])
    expected_beta = np.linalg.lstsq(design, score + age + noise)[0][0]
    assert evaluation.table.filter(metric="beta_per_sd")["value"].item() == pytest.approx(expected_beta, 1e-4)


def test_evaluate_reports_memory_error_as_input_error(tmp_path, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError("Unable to allocate 229 MiB")

    monkeypatch.setattr(PhenotypeFiles, "read_covariates", raise_memory_error)
    path = write_pheno(tmp_path / "table.tsv", y=[1.0, 2.0])
    with pytest.raises(InputError, match=r"Out of memory .*229 MiB"):
        prs_spark.evaluate(None, path, pheno=path, trait="y", out=tmp_path / "out")


def test_labels_are_equal_across_unicode_normal_forms(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "Zürich") for form in ("NFC", "NFD"))
    header = unicodedata.normalize("NFD", "région")
    path = write_pheno(tmp_path / "labels.tsv", **{header: [composed, decomposed, "Bern"] * 4})
    samples = read_sample_ids(path)

    actual_labels = read_labels(path, unicodedata.normalize("NFC", header), samples)

    assert actual_labels.to_list() == [composed, composed, "Bern"] * 4
    assert read_covariates(path, samples).tolist() == [[1], [1], [0]] * 4


def test_covariates_keep_values_and_order_when_read_in_column_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("prs_spark.formats.phenotypes.reader._COLUMNS_PER_BATCH", 4)
    expected = np.random.default_rng(1).normal(size=(30, 10))
    columns = {f"c{index}": values for index, values in enumerate(expected.T)}
    path = write_pheno(tmp_path / "covar.tsv", **columns)

    actual = PhenotypeFiles.from_arguments(path, path, (), (), ()).read_covariates(
        read_sample_ids(path)[::-1], []
    )

    np.testing.assert_array_equal(actual.values, expected[::-1])
    assert list(actual.usage_by_column) == list(columns)


@pytest.mark.parametrize("header", ["CAD_Z", "cad_z", "Cad.Z"])
@pytest.mark.parametrize("model", [None, "cad", "CAD", "CAD_Z"])
def test_risk_matches_headers_case_insensitively(tmp_path, header, model):
    scores = write_pheno(tmp_path / "z.tsv", CAD=[3.0, 4.0], **{header: [0.0, 2.0]})

    actual = prs_spark.risk(None, scores, model=model, prevalence=0.06, auc=0.64, out=tmp_path / "risk.tsv")

    assert actual.table["z"].to_list() == [0, 2]


def test_read_scores_ignores_companion_columns_in_any_case(tmp_path):
    path = write_pheno(tmp_path / "scores.tsv", CAD=[1.0, 2.0], CAD_PERCENTILE=[10, 90], cad_Coverage=[1, 1])

    assert read_scores(path)[1] == ["CAD"]


def write_incidence(path, header, values, has_mortality=True):
    """Write `values` as the column `header` in five-year age bands from 40, and return the path."""
    rows = [f"{40 + 5 * index} {value}{' 0.01' * has_mortality}" for index, value in enumerate(values)]
    return write_delimited(path, f"age {header}{' mortality' * has_mortality}", *rows)


@pytest.mark.parametrize("scale", [0.01, 1, 10])
def test_risk_distinguishes_cumulative_incidence_from_rates(tmp_path, scale):
    rates = scale * 1e-4 * 1.3 ** np.arange(8)
    cumulative = -np.expm1(-5 * rates.cumsum())
    scores = write_pheno(tmp_path / "z.tsv", cad_z=[0.0])

    def run_risk(header, values):
        incidence = write_incidence(tmp_path / "rates.tsv", header, values)
        options = {"incidence": incidence, "hazard_ratio": 1.5, "overwrite": True}
        return prs_spark.risk(None, scores, out=tmp_path / "risk.tsv", **options).summary["problems"]

    assert run_risk("incidence", rates) == []
    assert "may be cumulative" in run_risk("incidence", cumulative)[0]
    assert "may be cumulative" in (tmp_path / "risk.tsv").read_text()
    assert run_risk("incidence_rate", cumulative) == []
    with pytest.raises(InputError, match="takes yearly rates"):
        run_risk("cumulative_incidence", cumulative)


@pytest.mark.parametrize("lifetime_risk", [0.003, 0.3, 0.5])
@pytest.mark.parametrize("shape", ["Gompertz", "Weibull", "logistic", "steep onset"])
def test_read_rates_does_not_report_yearly_rates_as_cumulative(tmp_path, shape, lifetime_risk):
    ages = np.arange(42.5, 80, 5)
    rates = {
        "Gompertz": 2 ** (ages / 7),
        "Weibull": ages**6,
        "logistic": 1 / (1 + np.exp((60 - ages) / 6)),
        "steep onset": np.array([4, 20, 90, 220, 400, 650, 750, 800]),
    }[shape]
    rates = rates * -np.log1p(-lifetime_risk) / (5 * rates.sum())

    assert read_rates(write_incidence(tmp_path / "rates.tsv", "incidence", rates))[2] == []


def test_read_rates_reports_incidence_accumulated_from_birth(tmp_path):
    rates = 2 ** (np.arange(0, 80, 5) / 7)
    cumulative = -np.expm1(-0.1 * rates.cumsum() / rates.sum())

    (actual_problem,) = read_rates(write_incidence(tmp_path / "rates.tsv", "incidence", cumulative[8:]))[2]

    assert "may be cumulative" in actual_problem


def test_read_rates_reports_missing_mortality_only_for_old_ages(tmp_path):
    assert read_rates(write_incidence(tmp_path / "young.tsv", "rate", [0.001] * 4, False))[2] == []

    (actual_problem,) = read_rates(write_incidence(tmp_path / "old.tsv", "rate", [0.001] * 8, False))[2]

    assert "has no column mortality" in actual_problem


def test_risk_error_does_not_suggest_options_of_other_commands(tmp_path):
    with pytest.raises(InputError, match="not a number") as error:
        prs_spark.risk(
            None,
            write_pheno(tmp_path / "z.tsv", cad_z=[0.0, 1.0]),
            incidence=write_incidence(tmp_path / "rates.tsv", "rate", [0.001] * 4),
            hazard_ratio=1.5,
            pheno=write_pheno(tmp_path / "pheno.tsv", age=["50", "old"]),
            age="age",
            out=tmp_path / "risk.tsv",
        )
    assert "--categorical" not in str(error.value)
