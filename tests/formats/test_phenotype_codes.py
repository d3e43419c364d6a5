"""Detection of missing-value codes, and inference of numeric and categorical covariates."""

import numpy as np
import polars as pl
import pytest
from support import write_pheno

from prs_spark import InputError
from prs_spark.formats.phenotypes.reader import PhenotypeFiles

SAMPLE_COUNT = 400
SAMPLES = pl.DataFrame({"fid": "0", "iid": [f"s{index}" for index in range(SAMPLE_COUNT)]})
RNG = np.random.default_rng(0)
COLUMNS = {
    "disease": RNG.integers(0, 2, SAMPLE_COUNT),
    "answer": RNG.integers(1, 3, SAMPLE_COUNT),
    "rating": RNG.integers(1, 6, SAMPLE_COUNT),
    "height": RNG.normal(170, 9, SAMPLE_COUNT).round(1),
    "standardised": RNG.normal(size=SAMPLE_COUNT).round(4),
    "count": RNG.poisson(0.8, SAMPLE_COUNT),
    "age": RNG.integers(40, 71, SAMPLE_COUNT),
    "kilos": RNG.normal(80, 12, SAMPLE_COUNT).round(),
    "change": RNG.normal(0, 8, SAMPLE_COUNT).round(),
    "opinion": RNG.integers(-3, 4, SAMPLE_COUNT),
    "schooling": RNG.choice([7, 10, 13, 15, 19, 20], SAMPLE_COUNT),
    "skewed": RNG.lognormal(4, 1.2, SAMPLE_COUNT).round(),
    "signs": RNG.choice([-1, 1], SAMPLE_COUNT),
}


def replace_leading_values(name, values):
    """Return the column `name` as floats, with its first entries replaced by `values`."""
    return np.concatenate([values, COLUMNS[name][len(values) :]]).astype(float)


def read_phenotypes(pheno, traits, covar, samples, covar_name=(), categorical=(), numeric=()):
    """Return the traits and covariates of `samples`, given the command options of the same names."""
    return PhenotypeFiles.from_arguments(
        pheno, covar, covar_name, categorical, numeric
    ).read_traits_and_covariates(traits, samples)


def read_trait(tmp_path, values, **options):
    """Write `values` as the trait y, and read it back under `options`."""
    return read_phenotypes(write_pheno(tmp_path / "y.tsv", y=values), ["y"], None, SAMPLES, **options)[0][0]


def read_covariates(tmp_path, columns, **options):
    """Write `columns` as a covariate file, and read it back under `options`."""
    pheno = write_pheno(tmp_path / "y.tsv", y=COLUMNS["height"])
    return read_phenotypes(pheno, ["y"], write_pheno(tmp_path / "c.tsv", **columns), SAMPLES, **options)[1]


def encode_indicators(values):
    """One-hot encode `values`, omitting the first level."""
    return values[:, None] == np.unique(values)[1:]


@pytest.mark.parametrize(
    ("name", "codes", "expected_description"),
    [
        ("disease", [-1, -3] * 6, "-3, -1 in 12"),
        ("disease", [-1] * 4, "-1 in 4"),
        ("disease", [9], "9 in 1"),
        ("answer", [7, 9, 9], "7, 9 in 3"),
        ("rating", [9] * 6, "9 in 6"),
        ("height", [-999] * 8, "-999 in 8"),
        ("height", [999.9], "999.9 in 1"),
        ("height", [-1], "-1 in 1"),
        ("standardised", [-99], "-99 in 1"),
        ("standardised", [-1] * 12, "-1 in 12"),
        ("count", [-1, -3] * 4, "-3, -1 in 8"),
        ("age", [98, 99] * 4, "98, 99 in 8"),
        ("age", [-818, -121], "-818, -121 in 2"),
        ("skewed", [999] * 30, "999 in 30"),
    ],
)
def test_missing_value_codes_are_rejected_unless_column_is_declared_numeric(
    tmp_path, name, codes, expected_description
):
    values = replace_leading_values(name, codes)

    with pytest.raises(InputError, match=f"y contains {expected_description} of 400 samples.*--numeric y"):
        read_trait(tmp_path, values)
    with pytest.raises(
        InputError, match=f"x contains {expected_description} of 400 samples.*--categorical x"
    ):
        read_covariates(tmp_path, {"x": values})
    np.testing.assert_array_equal(read_trait(tmp_path, values, numeric="Y").values, values)
    np.testing.assert_array_equal(read_covariates(tmp_path, {"x": values}, numeric="x").values[:, 0], values)


@pytest.mark.parametrize(
    ("name", "leading_values"),
    [
        *((name, []) for name in COLUMNS if name != "answer"),
        ("height", [1700]),
        ("standardised", [-1, 9, 14.5]),
        ("count", [9]),
        ("age", [99]),
        ("kilos", [99] * 5 + [88] * 5),
        ("skewed", [999]),
    ],
)
def test_trait_keeps_values_that_are_not_missing_value_codes(tmp_path, name, leading_values):
    values = replace_leading_values(name, leading_values)

    np.testing.assert_array_equal(read_trait(tmp_path, values).values, values)


@pytest.mark.parametrize("name", ["disease", "height", "standardised", "count"])
def test_minus_nine_is_missing_when_outside_trait_range(tmp_path, name):
    actual = read_trait(tmp_path, replace_leading_values(name, [-9] * 5))

    np.testing.assert_array_equal(actual.values, replace_leading_values(name, [np.nan] * 5))
    assert "-9 taken as missing (5)" in actual.usage_description


def test_minus_nine_is_a_value_when_inside_trait_range(tmp_path):
    assert "-9 taken as a value" in read_trait(tmp_path, COLUMNS["change"]).usage_description


def test_minus_nine_is_rejected_when_inside_trait_range_and_overrepresented(tmp_path):
    with pytest.raises(InputError, match="both a value and PLINK's code"):
        read_trait(tmp_path, replace_leading_values("change", [-9] * 45))


@pytest.mark.parametrize("levels", [[0, 1, 2], [-1, 0, 1]])
def test_three_valued_trait_is_rejected_unless_declared_numeric(tmp_path, levels):
    values = np.resize(levels, SAMPLE_COUNT)

    with pytest.raises(InputError, match="--numeric y"):
        read_trait(tmp_path, values)
    np.testing.assert_array_equal(read_trait(tmp_path, values, numeric="y").values, values)


@pytest.mark.parametrize(
    ("name", "levels"),
    [("centre", [11001, 11002, 11004]), ("f.54.0.0", [1, 2, 3, 4]), ("Batch", range(10, 99))],
)
def test_integer_coded_categories_become_indicators(tmp_path, name, levels):
    values = np.resize(levels, SAMPLE_COUNT)

    actual = read_covariates(tmp_path, {name: values})

    np.testing.assert_array_equal(actual.values, encode_indicators(values))
    assert actual.usage_by_column == {name: f"categorical, {len(levels)} levels"}


INTEGER_COVARIATES = {"age": COLUMNS["age"], "rating": COLUMNS["rating"], "children": COLUMNS["count"]}


def test_covariate_types_are_inferred_when_not_declared(tmp_path):
    actual = read_covariates(tmp_path, INTEGER_COVARIATES)

    assert actual.values.shape == (SAMPLE_COUNT, 1 + 4 + 1)


def test_declared_covariate_types_override_inferred_types(tmp_path):
    expected = np.column_stack([COLUMNS["rating"], encode_indicators(COLUMNS["age"])])

    actual = read_covariates(
        tmp_path, INTEGER_COVARIATES, covar_name=["rating", "AGE"], categorical="age", numeric="rating"
    )

    np.testing.assert_array_equal(actual.values, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covar_name": "sex"}, "no column sex"),
        ({"covar_name": "age", "categorical": "rating"}, "--categorical rating is not among"),
        ({"numeric": "sex"}, "--numeric sex is not a trait"),
        ({"numeric": "age", "categorical": "age"}, "both"),
    ],
)
def test_invalid_covariate_options_are_rejected(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        read_covariates(tmp_path, INTEGER_COVARIATES, **options)


def test_covariates_are_read_from_phenotype_file_when_covar_is_omitted(tmp_path):
    pheno = write_pheno(tmp_path / "y.tsv", y=COLUMNS["height"], age=COLUMNS["age"], other=COLUMNS["kilos"])

    _, actual = read_phenotypes(pheno, ["y"], None, SAMPLES, covar_name="age")

    np.testing.assert_array_equal(actual.values, COLUMNS["age"][:, None])


AGES_WITH_UNIT = [f"{age} y" for age in COLUMNS["age"]]


def test_covariate_is_numeric_when_all_values_share_a_unit(tmp_path):
    actual = read_covariates(tmp_path, {"age": AGES_WITH_UNIT})

    np.testing.assert_array_equal(actual.values[:, 0], COLUMNS["age"])
    assert actual.usage_by_column == {"age": "numeric, in y"}


@pytest.mark.parametrize("first_value", ["18 months", ">89 y"])
def test_covariate_is_rejected_when_one_value_has_another_unit_or_a_bound(tmp_path, first_value):
    with pytest.raises(InputError, match=r"age contains numbers with text.*--categorical age"):
        read_covariates(tmp_path, {"age": [first_value, *AGES_WITH_UNIT[1:]]})


@pytest.mark.parametrize(
    "labels", [["40-49", "50-59", "60+"], ["none", "light", "heavy"], ["1a", "2a", "3a"]]
)
def test_covariate_is_categorical_when_values_are_labels(tmp_path, labels):
    values = np.resize(labels, SAMPLE_COUNT)

    actual = read_covariates(tmp_path, {"x": values})

    np.testing.assert_array_equal(actual.values, encode_indicators(values))


def test_ancestry_export_contributes_only_pcs_as_covariates(tmp_path):
    pcs = RNG.normal(size=(SAMPLE_COUNT, 2))
    groups = np.resize(["EUR", "AFR"], SAMPLE_COUNT)
    non_pc_columns = {
        "group": groups,
        "nearest": groups,
        "probability": 1.0,
        "distance": pcs[:, 0] ** 2,
        "called": 1.0,
    }

    actual = read_covariates(tmp_path, non_pc_columns | {"PC1": pcs[:, 0], "PC2": pcs[:, 1]})

    np.testing.assert_allclose(actual.values, pcs)
    assert actual.usage_by_column["distance"].startswith("not used")
