"""Reading of summary statistics in every dialect, and derivation of their missing fields."""

import gzip

import numpy as np
import polars as pl
import pytest
from dialect_writers import COLUMNS_BY_DIALECT, simulate_gwas, write_dialect
from scipy.stats import norm
from support import read_sumstats, write_delimited
from xopen import xopen

from prs_spark import InputError
from prs_spark.engine.importers.sumstats import read_gwas_rows
from prs_spark.formats.sumstats.effects import EffectConverter
from prs_spark.formats.sumstats.reader import SumstatsFile

SITE_HEADER = "chromosome base_pair_location effect_allele other_allele"


def select_usable_rows(rows):
    """Return the rows that have no exclusion reason."""
    return rows.filter(pl.col("reason").is_null())


@pytest.mark.parametrize("dialect_name", COLUMNS_BY_DIALECT)
def test_every_dialect_yields_same_gwas_for_any_allele_and_row_order(tmp_path, dialect_name):
    expected_rows = simulate_gwas(np.random.default_rng(0))
    path, options = write_dialect(
        tmp_path, dialect_name, expected_rows, np.random.default_rng(len(dialect_name))
    )
    actual_rows, file, _ = read_sumstats(path, **options)
    actual_rows = select_usable_rows(actual_rows)
    actual_rows = (
        actual_rows.sort("pos")
        if not actual_rows["pos"].has_nulls()
        else actual_rows.sort(pl.col("id").str.slice(2).cast(int))
    )
    signs = np.where(actual_rows["effect_allele"] == expected_rows["a1"], 1, -1)

    assert dialect_name.startswith(file.dialect.name)
    np.testing.assert_allclose(
        signs * actual_rows["z"], expected_rows["beta"] / expected_rows["se"], rtol=1e-6
    )
    np.testing.assert_allclose(actual_rows["n"], expected_rows["n"], rtol=1e-6)

    if dialect_name != "LDSC" and "sample size" not in dialect_name:
        np.testing.assert_allclose(signs * actual_rows["beta"], expected_rows["beta"], rtol=1e-6)
    if not actual_rows["frequency"].has_nulls():
        np.testing.assert_allclose(
            np.where(signs > 0, actual_rows["frequency"], 1 - actual_rows["frequency"]),
            expected_rows["f"],
            rtol=1e-6,
        )


@pytest.mark.parametrize("suffix", [".gz", ".bgz", ".zst", ".parquet"])
def test_compressed_and_parquet_files_equal_uncompressed_file(tmp_path, suffix):
    text_path, _ = write_dialect(
        tmp_path, "GWAS-SSF", simulate_gwas(np.random.default_rng(0)), np.random.default_rng(0)
    )
    converted_path = tmp_path / f"packed{suffix}"
    if suffix == ".parquet":
        pl.read_csv(text_path, separator="\t").write_parquet(converted_path)
    else:
        with xopen(converted_path, "wb", format="zst" if suffix == ".zst" else "gz") as file:
            file.write(text_path.read_bytes())

    assert read_sumstats(converted_path)[0].drop("line").equals(read_sumstats(text_path)[0].drop("line"))


def test_ssf_metadata_supplies_build_n_and_coordinate_system(tmp_path):
    path = write_delimited(tmp_path / "a.tsv", f"{SITE_HEADER} beta standard_error", "25 99 A G 1.5 0.5")
    (tmp_path / "a.tsv-meta.yaml").write_text(
        "genome_assembly: GRCh38\ncoordinate_system: 0-based\nsamples:\n- sample_size: 10\n- sample_size: 5\n"
    )

    actual_rows, file, _ = read_sumstats(path)

    assert (file.study_metadata.build, *actual_rows.select("chrom", "pos", "n").row(0)) == (
        "GRCh38",
        "MT",
        100,
        15,
    )


def test_ambiguous_effect_allele_requires_column_override(tmp_path):
    path = write_delimited(
        tmp_path / "a.tsv", "SNP CHR BP A1 A2 FRQ BETA SE P N", "rs1 1 5 A G 0.2 0.1 0.1 0.32 99"
    )

    with pytest.raises(InputError, match="--column effect_allele=A1 or --column effect_allele=A2"):
        read_sumstats(path)
    assert read_sumstats(path, {"effect_allele": "A2"})[0].select("effect_allele", "other_allele").row(0) == (
        "G",
        "A",
    )


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("beta", [0.9, 0.98, 1.0, 1.02, 1.1], "--column odds_ratio"),
        ("odds_ratio", [0.1, -0.02, 0.03, -0.1, 0.2], "--column beta"),
    ],
)
def test_mislabelled_odds_ratios_and_betas_are_rejected(tmp_path, column, values, message):
    path = write_delimited(
        tmp_path / "a.tsv",
        f"{SITE_HEADER} {column} standard_error n",
        *(f"1 {index + 1} A G {value} 0.05 99" for index, value in enumerate(values)),
    )

    with pytest.raises(InputError, match=message):
        read_sumstats(path)


TINY_P_VALUE_ROWS = [
    "1 1 A G 4.96 0.1 6.7e-536",
    "1 2 A G 4.28 0.1 1e-400",
    "1 3 A G 6 0.1 0",
    "1 4 A G -0.1 0.1 0.32",
]


def test_p_values_below_float64_range_are_preserved_as_logarithms(tmp_path):
    path = write_delimited(
        tmp_path / "a.tsv", f"{SITE_HEADER} beta standard_error p_value", *TINY_P_VALUE_ROWS
    )

    actual_rows, *_ = read_sumstats(path, n=1e6)

    np.testing.assert_allclose(actual_rows["neg_log10_p"], [535.1739, 400, 783.606, 0.49485], rtol=1e-5)


def test_z_preserves_rank_of_p_values_below_float64_range(tmp_path):
    path = write_delimited(tmp_path / "a.tsv", f"{SITE_HEADER} beta unused p_value", *TINY_P_VALUE_ROWS)

    actual_rows, *_ = read_sumstats(path, n=1e6)

    assert actual_rows["z"][2] >= actual_rows["z"][0] > actual_rows["z"][1] > 42


@pytest.mark.parametrize(
    ("header", "fields", "expected"),
    [
        ("z", "-2.5", (None, None, -2.5)),
        (
            "odds_ratio ci_lower ci_upper",
            f"{np.exp(0.2)} {np.exp(0.2 - 0.1959964)} {np.exp(0.2 + 0.1959964)}",
            (0.2, 0.1, 2),
        ),
        ("beta p_value", f"-0.3 {2 * norm.sf(3)}", (-0.3, 0.1, -3)),
        (
            "odds_ratio standard_error p_value",
            f"2 0.4 {2 * norm.sf(np.log(2) / 0.2)}",
            (np.log(2), 0.2, np.log(2) / 0.2),
        ),
    ],
)
def test_missing_effect_fields_are_derived_but_n_is_required(tmp_path, header, fields, expected):
    path = write_delimited(tmp_path / "a.tsv", f"{SITE_HEADER} {header}", f"1 5 A G {fields}")

    assert read_sumstats(path, n=1000)[0].select("beta", "se", "z").row(0) == pytest.approx(expected)
    with pytest.raises(InputError, match="Add --n N"):
        read_sumstats(path)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"Neff_half": 1800}, {}),
        ({"Neff": 1800, "Nca": 1000, "Nco": 9000}, {}),
        ({"Neff": 1800}, {}),
        ({"N": 10000}, {}),
        ({}, {}),
        ({"N": 10000, "linear": 1}, {"case_count": 1000, "control_count": 9000}),
    ],
)
def test_binary_trait_is_converted_to_effective_n_and_log_odds(tmp_path, columns, options):
    frequency = np.linspace(0.05, 0.9, 50)
    se = np.sqrt(4 / (3600 * 2 * frequency * (1 - frequency)))
    effect_columns = (
        {"beta": 0.09 * se, "se": 0.09 * se} if "linear" in columns else {"OR": np.exp(se), "se": se}
    )
    pl.DataFrame(
        {
            "snp": [f"rs{index}" for index in range(50)],
            "ea": "A",
            "nea": "G",
            "eaf": frequency,
            **effect_columns,
            **columns,
        }
    ).write_csv(tmp_path / "a.csv")

    actual_rows, *_ = read_sumstats(tmp_path / "a.csv", **options)

    assert len(select_usable_rows(actual_rows)) == 50
    np.testing.assert_allclose(actual_rows["n"], 3600)
    np.testing.assert_allclose(actual_rows["beta"], se)


def test_invalid_rows_receive_exclusion_reasons(tmp_path):
    expected_reason_by_row = {
        "1 1 A G 0.1 0.1 9": None,
        "1 2 A G NA 0.1 9": "no effect",
        "1 3 A G 0.1 0 9": "SE not positive",
        "1 4 A G 0.1 -nan 9": "no SE or P",
        "1 5 A A 0.1 0.1 9": "both alleles the same",
        "1 6 A G x 0.1 9": "unreadable number",
        "1 NA A G -0.1 0.1 9": "no position or ID",
        "1 8 A G -0.1 0.1 9 9": "wrong number of fields",
        "1 9 A G -0.1 0.1 0": "no N",
    }

    actual_rows, *_ = read_sumstats(
        write_delimited(tmp_path / "a.tsv", f"{SITE_HEADER} beta standard_error n", *expected_reason_by_row)
    )

    assert actual_rows.select("line", "reason").rows() == list(enumerate(expected_reason_by_row.values(), 2))


def test_sumstats_rejects_truncated_gzip(tmp_path):
    (tmp_path / "a.gz").write_bytes(
        gzip.compress((f"{SITE_HEADER} beta se n" + "\n1 5 A G 1 1 9" * 99999).encode())[:-20]
    )

    with pytest.raises(InputError, match="truncated"):
        read_sumstats(tmp_path / "a.gz")


def compute_se(odds_ratio, p_value):
    """Return the standard error of log(`odds_ratio`) that a two-sided `p_value` implies."""
    return abs(np.log(odds_ratio)) / norm.isf(p_value / 2)


# Each file's dialect and required options, then its first usable row, transcribed manually:
# effect allele, other allele, beta, SE and N.
EXPECTED_BY_PUBLIC_FILE = {
    "ALSvcf.vcf": ("GWAS-VCF", {}, "A", "G", 0.0312, 0.0393, 4 / (1 / 20806 + 1 / 59804)),
    "GCST006090.h.tsv.gz": ("GWAS Catalog, old harmonised", {"n": 5000}, "A", "G", -0.06619, 0.04952, 5000),
    "GCST90293086.h.tsv.gz": ("GWAS Catalog, harmonised", {}, "G", "A", 0.0337379, 0.00989031, 16378),
    "IEU-a-2.vcf.gz": ("GWAS-VCF", {}, "C", "G", -0.0067, 0.0145, 109823),
    "Z21_KIDNEY_TRANSPLANT_STATUS_meta_out.tsv.gz": (
        "FinnGen meta-analysis",
        {"n": 5000},
        "G",
        "T",
        1.04,
        13.3,
        5000,
    ),
    "bolt_polyfun.txt": ("BOLT-LMM", {"n": 5000}, "G", "C", 0.00147184, 0.00196966, 5000),
    "daner_mini.txt": (
        "PGC daner",
        {},
        "T",
        "C",
        np.log(1.03634),
        compute_se(1.03634, 0.1341),
        4 / (1 / 1234 + 1 / 5468),
    ),
    "eduAttainOkbay.txt": ("SSGAC", {"n": 5000}, "A", "C", 0.027, 0.003, 5000),
    "finngen_R9_AB1_ACTINOMYCOSIS.gz": ("FinnGen", {"n": 400}, "A", "G", -0.379548, 1.78372, 400),
    "old_no_N.test_lin_out_Y1.regenie": ("REGENIE", {"n": 500}, "2", "1", 0.0490845, 0.0448605, 500),
    "prscs_pval.txt": ("PRS-CS", {"n": 5000}, "T", "C", -0.0114, 0.0114 / norm.isf(0.0801), 5000),
    "saige_v0_binary.txt": (
        "SAIGE",
        {},
        "C",
        "A",
        -0.0388830508797868,
        0.805205079616035,
        4 / (1 / 98 + 1 / 902),
    ),
    "saige_v0_quantitative.txt": ("SAIGE", {}, "2", "1", -0.0508409726243953, 0.20514275890504, 1000),
    "saige_v1_binary.txt": ("SAIGE", {}, "C", "A", -0.0665671, 0.792437, 4 / (1 / 98 + 1 / 902)),
    "plink/p19.assoc.linear": ("PLINK 1.9 regression", {}, "A", "G", 0.005019, 0.005019 / 0.3707, 3202),
    "plink/p19.assoc.logistic": ("PLINK 1.9 regression", {}, "A", "G", np.log(1.017), 0.05908, 3202),
    "plink/p2.B.glm.logistic.hybrid": ("plink2", {}, "A", "G", np.log(1.01662), 0.0590751, 3202),
    "plink/p2.Q.glm.linear": ("plink2", {}, "A", "G", 0.0050189, 0.013538, 3202),
    "plink/p2x.B.glm.logistic.hybrid": ("plink2", {}, "A", "G", 0.0164818, 0.0590751, 3202),
}


@pytest.mark.parametrize("name", EXPECTED_BY_PUBLIC_FILE)
def test_public_file_yields_expected_dialect_and_first_row(public, name):
    expected_dialect, options, *expected = EXPECTED_BY_PUBLIC_FILE[name]

    actual_rows, file, _ = read_sumstats(public / "sumstats" / name, **options)

    assert file.dialect.name == expected_dialect
    assert select_usable_rows(actual_rows).select("effect_allele", "other_allele", "beta", "se", "n").row(
        0
    ) == pytest.approx(tuple(expected))

    if options:
        with pytest.raises(InputError, match="Add --n N"):
            read_sumstats(public / "sumstats" / name)


def test_public_regenie_file_with_firth_tests_is_binary(public):
    actual_rows, _, converter = read_sumstats(public / "sumstats/test_bin_out_firth_Y1.regenie")

    assert converter.is_log_odds
    assert actual_rows.select("effect_allele", "beta", "se").row(0) == ("1", 0.0775674, 0.230001)
    assert actual_rows["n"][0] == pytest.approx(4 / (2 * 0.214575 * 0.785425 * 0.230001**2), rel=0.05)


@pytest.mark.parametrize("name", ["p19.assoc", "p19ci.assoc"])
def test_public_plink_assoc_file_yields_implied_n(public, name):
    actual_row = read_sumstats(public / "sumstats/plink" / name)[0].row(0, named=True)

    assert (actual_row["effect_allele"], actual_row["beta"]) == ("A", pytest.approx(np.log(1.017)))
    assert (actual_row["se"], actual_row["n"]) == pytest.approx((0.06056, 2730), rel=0.04)


def test_public_plink2_file_yields_additive_rows_with_a1_as_effect_allele(public):
    path = public / "sumstats/plink/p2.Q.glm.linear"
    expected_rows, actual_rows = (
        pl.read_csv(path, separator="\t").filter(TEST="ADD"),
        select_usable_rows(read_sumstats(path)[0]),
    )

    assert actual_rows.select("effect_allele", "beta").rows() == expected_rows.select("A1", "BETA").rows()
    assert (actual_rows["other_allele"] == expected_rows["ALT"]).sum() == 39


def test_public_old_harmonised_file_uses_only_harmonised_columns(public):
    path = public / "sumstats/GCST006090.h.tsv.gz"
    expected_rows = pl.read_csv(path, separator="\t", null_values="NA", infer_schema_length=None).drop_nulls(
        "hm_beta"
    )

    assert (expected_rows["hm_beta"] != expected_rows["beta"]).any()
    assert (
        select_usable_rows(read_sumstats(path, n=5000)[0]).select("effect_allele", "beta").rows()
        == expected_rows.select("hm_effect_allele", "hm_beta").rows()
    )


def test_public_qassoc_file_is_rejected_for_missing_alleles(public):
    with pytest.raises(InputError, match=r"no effect allele column.*\.bim"):
        read_sumstats(public / "sumstats/plink/p19.qassoc")


def test_public_ldsc_row_without_effect_is_excluded(public):
    actual_rows, file, _ = read_sumstats(public / "sumstats/ldsc_merge.sumstats")

    assert (file.dialect.name, actual_rows["reason"][0]) == ("LDSC", "no effect")


def test_sumstats_rejects_file_when_all_negative_effects_are_unparsable(tmp_path):
    lines = [f"1 {index + 1} A G {'(0.1)' if index % 2 else 0.1} 0.1 99" for index in range(10)]
    file = SumstatsFile.open(write_delimited(tmp_path / "a.tsv", f"{SITE_HEADER} beta se n", *lines), {})

    with pytest.raises(InputError, match="line 3: unreadable number, and 5 of 10"):
        read_gwas_rows([file], EffectConverter(), None, None)
