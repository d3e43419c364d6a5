"""Selection of the weight or effect column, and consistency checks between redundant columns."""

import gzip

import numpy as np
import polars as pl
import pytest
from scipy.stats import norm
from support import read_sumstats, write_delimited

from prs_spark import InputError, import_sumstats, import_weights
from prs_spark.engine.importers.sumstats import read_gwas_rows
from prs_spark.formats.sumstats.effects import EffectConverter
from prs_spark.formats.sumstats.reader import SumstatsFile
from prs_spark.formats.weights.reader import ScoringFile

BETA = np.array([0.11, -0.07, 0.23, -0.16, 0.04, -0.31])
ODDS_RATIO = np.exp(BETA)
VARIANT_IDS = [f"rs{index}" for index in range(6)]


def write_columns(tmp_path, columns, preamble="", has_header=True):
    """Write `preamble` followed by `columns` as tab-separated text, and return the path."""
    text = pl.DataFrame(columns).write_csv(separator="\t", include_header=has_header)
    (tmp_path / "w.txt").write_text(preamble + text)
    return str(tmp_path / "w.txt")


def write_scoring_file(tmp_path, columns, **write_options):
    return write_columns(tmp_path, {"ID": VARIANT_IDS, "A1": "A", **columns}, **write_options)


def read_weights(path, **column_overrides):
    """Return the opened scoring file and its weights `(models, variants)`."""
    file = ScoringFile.open(path, column_overrides)
    return file, np.array(pl.concat(file.iter_chunks())["weights"].to_list()).T


@pytest.mark.parametrize(
    "lines",
    [
        [
            "Id Name Chrom Position A1 A2 A1Frq A1Effect SE PIP LastSampleEff",
            "1 rs7 2 50 G T 0.3 -0.25 0.1 0.4 0",
        ],
        ["chrom pos sid nt1 nt2 raw_beta ldpred_inf_beta", "chrom_2 50 rs7 G T 0.9 -0.25"],
        ["chrom pos sid nt1 nt2 raw_beta ldpred_beta", "chrom_2 50 rs7 G T 0.9 -0.25"],
    ],
)
def test_scoring_file_reads_gctb_and_ldpred_output(tmp_path, lines):
    actual_rows = pl.concat(ScoringFile.open(write_delimited(tmp_path / "w", *lines)).iter_chunks())

    assert actual_rows.select("chrom", "pos", "id", "effect_allele", "other_allele", "weights").rows() == [
        ("2", 50, "rs7", "G", "T", [-0.25])
    ]


@pytest.mark.parametrize(
    "columns",
    [
        {"logOR": BETA, "stderr": 0.1},
        {"BETA": BETA, "SE": 0.1, "PIP": 0.5, "BETAlast": -BETA},
        {"gene": "APOE", "cad": BETA, "MAF": 0.2},
        {"index": range(1, 7), "weight": BETA},
        {"effect_weight": BETA, "raw": 2 * BETA},
        {"beta": BETA, "OR": ODDS_RATIO},
    ],
)
def test_scoring_file_selects_only_weight_column(tmp_path, columns):
    actual_file, actual_weights = read_weights(write_scoring_file(tmp_path, columns))

    assert actual_file.model_names == ["w"]
    np.testing.assert_allclose(actual_weights, [BETA])


@pytest.mark.parametrize(
    "names", ["height weight bmi", "beta effect", "raw shrunk SE", "beta ldpred2", "raw shrunk raw_se"]
)
def test_scoring_file_requires_override_when_several_columns_could_be_weights(tmp_path, names):
    columns = {name: BETA * multiplier for multiplier, name in enumerate(names.split(), 1)}
    first_name, second_name, *_ = columns
    path = write_scoring_file(tmp_path, columns)

    with pytest.raises(
        InputError, match=f"several columns that could be the weight: {first_name}, {second_name}"
    ):
        read_weights(path)
    np.testing.assert_allclose(read_weights(path, weight=second_name)[1], [2 * BETA])
    np.testing.assert_allclose(read_weights(path, weight=f"{first_name},{second_name}")[1], [BETA, 2 * BETA])


def test_scoring_file_prefers_explicit_effect_allele_column_to_a1(tmp_path):
    path = write_delimited(tmp_path / "w", "ID A1 A2 AF1 EA beta", "rs1 A G 0.1 G 0.5")

    actual_rows = pl.concat(ScoringFile.open(path).iter_chunks())

    assert actual_rows.select("effect_allele", "other_allele", "frequency").rows() == [("G", None, None)]


def test_scoring_file_reads_traits_named_like_statistics_as_models(tmp_path):
    names = ["CAD", "AF", "HR", "BP"]

    assert read_weights(write_scoring_file(tmp_path, dict.fromkeys(names, BETA)))[0].model_names == names


@pytest.mark.parametrize(
    ("columns", "write_options", "column", "message"),
    [
        ({"w": ODDS_RATIO}, {"has_header": False}, "3", "look like odds ratios"),
        ({"beta": ODDS_RATIO}, {}, "beta", "look like odds ratios"),
        ({"a": BETA, "b2": ODDS_RATIO}, {}, "b2", "look like odds ratios"),
        (
            {"effect_weight": ODDS_RATIO, "OR": ODDS_RATIO},
            {"preamble": "#weight_type=beta\n"},
            "OR",
            "equal the OR column",
        ),
        ({"effect_weight": -BETA, "OR": ODDS_RATIO}, {}, "OR", "for the other allele"),
        ({"odds_ratio": ODDS_RATIO}, {}, "odds_ratio", "contains ratios"),
    ],
)
def test_scoring_file_rejects_odds_ratios_unless_declared(tmp_path, columns, write_options, column, message):
    path = write_scoring_file(tmp_path, columns, **write_options)

    with pytest.raises(InputError, match=f"{message}.*odds_ratio={column if column != 'OR' else ''}"):
        read_weights(path)
    np.testing.assert_allclose(read_weights(path, odds_ratio=column)[1], [BETA])


@pytest.mark.parametrize(
    ("weights", "preamble"),
    [(abs(BETA), ""), (np.ones(6), ""), ([1, 1.5, 1, 2, 1, 0.5], ""), (ODDS_RATIO, "#weight_type=beta\n")],
)
def test_scoring_file_accepts_positive_weights_that_are_not_odds_ratios(tmp_path, weights, preamble):
    path = write_scoring_file(tmp_path, {"effect_weight": np.array(weights)}, preamble=preamble)

    np.testing.assert_allclose(read_weights(path)[1], [weights])


def test_scoring_file_ignores_trailing_total_row(tmp_path):
    path = write_delimited(tmp_path / "w", "rs1 A 0.5", "rs2 A 2", "Total _ 2.5")

    _, actual_weights = read_weights(path)

    assert actual_weights.tolist() == [[0.5, 2]]


@pytest.mark.parametrize(
    ("declared_count", "last_newline", "is_complete"),
    [(21, "\n", True), (19, "\n", True), (21, "", False), (25, "\n", False)],
)
def test_scoring_file_distinguishes_wrong_declared_count_from_truncation(
    tmp_path, declared_count, last_newline, is_complete
):
    rows = "\n".join(f"rs{index}\tA\t0.125" for index in range(20))
    text = f"#variants_number={declared_count}\nrsID\teffect_allele\teffect_weight\n{rows}{last_newline}"
    (tmp_path / "w.gz").write_bytes(gzip.compress(text.encode()))
    if is_complete:
        (problem,) = read_weights(str(tmp_path / "w.gz"))[0].problems
        assert f"has 20 variants where its header says {declared_count}" in problem
    else:
        with pytest.raises(InputError, match="truncated"):
            read_weights(str(tmp_path / "w.gz"))


def write_gwas_columns(tmp_path, columns):
    return write_columns(tmp_path, {"rsid": VARIANT_IDS, "ea": "A", "nea": "G", "n": 900, **columns})


def read_gwas(path, column_overrides=None, **options):
    """Return the converted rows and their converter. `options` are n, cases, controls and trait_type."""
    file = SumstatsFile.open(path, column_overrides or {})
    converter = EffectConverter.from_file(file, *map(options.get, ("n", "cases", "controls", "trait_type")))
    return pl.concat(read_gwas_rows([file], converter, None, None)[0]), converter


def test_sumstats_reports_and_ignores_non_numeric_optional_column(tmp_path):
    columns = {
        "OR": ODDS_RATIO,
        "se": "NA",
        "p": 2 * norm.sf(abs(BETA) / 0.1),
        "ci_lower": True,
        "ci_upper": True,
    }

    actual_rows, converter = read_gwas(write_gwas_columns(tmp_path, columns))

    np.testing.assert_allclose(actual_rows["z"], BETA / 0.1)
    assert "ci_lower is not numeric in 6 of the rows, such as 'true' on line 2" in converter.notes[0]


def test_sumstats_rejects_non_numeric_n_column_unless_n_is_given(tmp_path):
    path = write_gwas_columns(tmp_path, {"beta": BETA, "se": 0.1, "n": "many"})

    with pytest.raises(InputError, match="n is not numeric in 6 of the rows, such as 'many'"):
        read_gwas(path)
    assert read_gwas(path, n=500)[0]["n"].to_list() == [500] * 6


@pytest.mark.parametrize(
    ("conflicting_columns", "column_overrides"),
    [
        ({"OR": 1 / ODDS_RATIO}, {"beta": "beta"}),
        ({"z": -BETA / 0.1}, {"z": ""}),
        ({"z": BETA * 100}, {"z": ""}),
        ({"effect": 3 * BETA}, {"beta": "beta"}),
        ({"ci_lower": -BETA - 0.01, "ci_upper": -BETA + 0.01}, {"ci_upper": ""}),
    ],
)
def test_sumstats_rejects_contradictory_columns_unless_overridden(
    tmp_path, conflicting_columns, column_overrides
):
    path = write_gwas_columns(tmp_path, {"beta": BETA, "se": 0.1, **conflicting_columns})

    with pytest.raises(InputError, match=f"beta and {[*conflicting_columns][-1]} contradict each other"):
        read_gwas(path)
    np.testing.assert_allclose(read_gwas(path, column_overrides)[0]["z"], BETA / 0.1)


@pytest.mark.parametrize(
    "columns",
    [
        {"beta": BETA, "se": 0.1, "OR": ODDS_RATIO.round(2), "z": (BETA / 0.1).round(1)},
        {"beta": BETA, "ci_lower": np.exp(BETA - 0.1959964), "ci_upper": np.exp(BETA + 0.1959964)},
        {"OR": ODDS_RATIO, "ci_lower": BETA - 0.1959964, "ci_upper": BETA + 0.1959964},
    ],
)
def test_sumstats_accepts_columns_that_agree_on_linear_or_log_scale(tmp_path, columns):
    actual_rows, _ = read_gwas(write_gwas_columns(tmp_path, columns))

    assert actual_rows["reason"].is_null().all()
    np.testing.assert_allclose(actual_rows["z"], BETA / 0.1, rtol=1e-6)


def test_sumstats_excludes_single_contradictory_row(tmp_path):
    actual_rows, _ = read_gwas(
        write_gwas_columns(tmp_path, {"beta": BETA, "se": 0.1, "z": BETA / 0.1 * [1, 1, -1, 1, 1, 1]})
    )

    assert actual_rows["reason"].to_list() == [None, None, "fields contradict each other", None, None, None]


def test_sumstats_takes_sign_of_unsigned_z_from_beta(tmp_path):
    beta = -abs(BETA)
    path = write_gwas_columns(tmp_path, {"beta": beta, "z": abs(BETA) / 0.1})

    actual_rows, _ = read_gwas(path)

    np.testing.assert_allclose(actual_rows["z"], beta / 0.1)


def write_regenie_file(tmp_path, variance, has_firth_tests=False):
    """Write REGENIE results for 10,000 samples and a trait with the given `variance`.

    For log odds ratios with a case fraction u, the variance is 1 / (u (1 - u)).
    """
    frequency = np.linspace(0.1, 0.9, 60)
    z = np.linspace(-3, 3, 60)
    se = np.sqrt(variance / (10_000 * 2 * frequency * (1 - frequency)))
    chisq = z**2 * np.where(has_firth_tests & (abs(z) > 2.6), 0.95, 1)
    site_columns = {
        "CHROM": 1,
        "GENPOS": range(1, 61),
        "ID": ".",
        "ALLELE0": "A",
        "ALLELE1": "G",
        "A1FREQ": frequency,
    }
    statistic_columns = {
        "BETA": z * se,
        "SE": se,
        "CHISQ": chisq,
        "LOG10P": -np.log10(2 * norm.sf(np.sqrt(chisq))),
    }
    return write_columns(tmp_path, {**site_columns, "N": 10_000, "TEST": "ADD", **statistic_columns})


@pytest.mark.parametrize(
    ("variance", "has_firth_tests", "options", "expected_is_log_odds", "expected_n"),
    [
        (1, False, {}, False, 10_000),
        (1 / 0.09, True, {}, True, 3600),
        (1 / 0.09, False, {"cases": 1000, "controls": 9000}, True, 3600),
        (1 / 0.09, False, {"trait_type": "binary"}, True, 3600),
        (1 / 0.09, False, {"trait_type": "quantitative"}, False, 10_000),
    ],
)
def test_regenie_trait_type_determines_effect_scale_and_n(
    tmp_path, variance, has_firth_tests, options, expected_is_log_odds, expected_n
):
    actual_rows, converter = read_gwas(write_regenie_file(tmp_path, variance, has_firth_tests), **options)

    assert converter.is_log_odds == expected_is_log_odds
    np.testing.assert_allclose(actual_rows["n"], expected_n)


def test_regenie_requires_trait_type_when_it_determines_n(tmp_path):
    with pytest.raises(InputError, match=r"10\.0% cases.*SD of 3\.33.*--trait-type"):
        read_gwas(write_regenie_file(tmp_path, 1 / 0.09))


def test_gwas_vcf_takes_n_from_total_controls_when_trait_is_continuous(tmp_path):
    path = write_delimited(
        tmp_path / "a.vcf",
        "##SAMPLE=<ID=bmi,TotalVariants=1,TotalControls=4500.0,StudyType=Continuous>",
        "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT bmi",
        "1 5 rs1 A G . PASS . ES:SE 0.1:0.05",
    )

    actual_rows, _, converter = read_sumstats(path)

    assert (actual_rows["n"][0], converter.is_log_odds) == (4500, False)


def test_import_weights_summary_lists_columns_read(executor, tmp_path):
    path = write_scoring_file(tmp_path, {"OR": ODDS_RATIO})

    actual = import_weights(executor, path, out=tmp_path / "weights", column={"odds_ratio": "OR"})

    assert actual.summary["read"] == ["effect allele in column A1; logarithm of column OR"]


def test_import_sumstats_summary_lists_columns_read(executor, tmp_path):
    path = write_gwas_columns(tmp_path, {"b": BETA, "StdErr": 0.1})

    actual = import_sumstats(executor, path, out=tmp_path / "gwas")

    assert actual.summary["read"] == "id=rsid effect_allele=ea other_allele=nea beta=b se=StdErr n=n"
