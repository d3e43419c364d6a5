"""Scoring files, phenotypes, sample lists and blocks, in many text styles."""

import gzip

import numpy as np
import polars as pl
import pytest
from support import parse_sites, write_delimited

from prs_spark import InputError
from prs_spark.formats.chain import LiftoverChain
from prs_spark.formats.output import write_table
from prs_spark.formats.phenotypes.reader import read_covariates, read_traits
from prs_spark.formats.regions import read_block_boundaries
from prs_spark.formats.samples import locate_samples_or_raise, read_sample_list
from prs_spark.formats.weights.reader import ScoringFile, list_scoring_files

NAN = np.nan
SAMPLES = pl.DataFrame({"fid": ["f", "f", "f", "g"], "iid": ["007", "7", "NA", "1e3"]})
HEADER = "rsID chr_name chr_position effect_allele other_allele effect_weight"
TRANSFORM_BY_STYLE = {
    "clean": lambda text: text,
    "comma": lambda text: text.replace("\t", ","),
    "semicolon and decimal comma": lambda text: text.replace("\t", ";").replace(".", ","),
    "aligned": lambda text: " " + text.replace("\t", "   ").replace("\n", " \n "),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "tabs in the header only": lambda text: (
        text[: text.index("\n")] + text[text.index("\n") :].replace("\t", " ")
    ),
    "tabs in the rows only": lambda text: (
        text[: text.index("\n")].replace("\t", " ") + text[text.index("\n") :]
    ),
    "last row typed": lambda text: (
        (parts := text.rstrip().rpartition("\n"))[0] + "\n" + parts[2].replace("\t", " ")
    ),
    "title like a header": lambda text: "Sample list 2026\n" + text,
    "padded title like a header": lambda text: "Sample ID and chr allele data,,\n" + text.replace("\t", ","),
    "bom": lambda text: "\ufeff" + text,
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n\t\t\n"),
    "title": lambda text: "Table 1, final\n\n" + text,
    "quoted": lambda text: "".join('"' + line.replace("\t", '","') + '"\n' for line in text.splitlines()),
    "padded": lambda text: text.replace("\t", " \t ").replace("\n", "\t\t\n"),
    "upper header": lambda text: text[: text.index("\n")].upper() + text[text.index("\n") :],
    "no last newline": lambda text: text.rstrip(),
}


def write_in_style(tmp_path, style, *lines):
    """Write `lines` as tab-separated text, apply the transform of `style`, and return the path."""
    write_delimited(tmp_path / "file.txt", *lines)
    (tmp_path / "file.txt").write_bytes(
        TRANSFORM_BY_STYLE[style]((tmp_path / "file.txt").read_text()).encode()
    )
    return str(tmp_path / "file.txt")


def read_weights(path):
    """Return the opened scoring file and its rows."""
    file = ScoringFile.open(str(path))
    return file, pl.concat(file.iter_chunks())


@pytest.mark.parametrize("style", TRANSFORM_BY_STYLE)
def test_scoring_file_is_read_in_every_text_style(tmp_path, style):
    _, actual_rows = read_weights(
        write_in_style(tmp_path, style, HEADER, "rs1 1 5 A G 0.5", "rs2 X 7 t c -1.25e-2")
    )

    assert actual_rows.select("chrom", "pos", "id", "effect_allele", "other_allele", "weights").rows() == [
        ("1", 5, "rs1", "A", "G", [0.5]),
        ("X", 7, "rs2", "T", "C", [-0.0125]),
    ]


@pytest.mark.parametrize("style", TRANSFORM_BY_STYLE)
@pytest.mark.parametrize("has_fid", [True, False])
def test_traits_are_joined_by_id_in_every_text_style(tmp_path, style, has_fid):
    lines = ["FID IID height ill", "g 1e3 1.5 2", "x unknown 9 1", "f 7 -9 1", "f 007 2.25 NA"]

    actual_height, actual_disease = read_traits(
        write_in_style(tmp_path, style, *(line if has_fid else line.split(" ", 1)[1] for line in lines)),
        ["height", "ill"],
        SAMPLES,
    )

    np.testing.assert_array_equal(
        [actual_height.values, actual_disease.values], [[2.25, NAN, NAN, 1.5], [NAN, 0, NAN, 1]]
    )
    assert (actual_height.is_binary, actual_disease.is_binary) == (False, True)


@pytest.mark.parametrize("style", [style for style in TRANSFORM_BY_STYLE if style != "upper header"])
@pytest.mark.parametrize(
    "lines", [["f 7", "f NA"], ["7", "NA"], ["#FID IID", "f 7", "f NA"], ["IID", "7", "NA"]]
)
def test_sample_list_is_read_in_every_text_style(tmp_path, style, lines):
    path = write_in_style(tmp_path, style, *lines)

    actual_indices = locate_samples_or_raise(path, read_sample_list(path), SAMPLES)

    assert actual_indices[actual_indices >= 0].tolist() == [1, 2]


@pytest.mark.parametrize("style", TRANSFORM_BY_STYLE)
def test_block_boundaries_are_read_in_every_text_style(tmp_path, style):
    actual_boundaries = read_block_boundaries(
        write_in_style(tmp_path, style, "chr start stop", "chr1 30 40", "chr1 10 20", "chr2 5 9")
    )

    assert {chrom: positions.tolist() for chrom, positions in actual_boundaries.items()} == {
        "1": [10, 20, 30, 40],
        "2": [5, 9],
    }


def test_text_covariates_become_indicators(tmp_path):
    path = write_delimited(
        tmp_path / "c.txt", "IID age site", "007 50 Leeds", "7 _ york", "NA 61 York", "1e3 70 NA"
    )

    np.testing.assert_array_equal(read_covariates(path, SAMPLES), [[50, 0], [NAN, 1], [61, 1], [70, NAN]])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["IID y", "a 1", "b 2"], "None of the samples"),
        (["IID y", "7 1", "7 2"], "more than once"),
        (["IID x", "7 1"], "no column y"),
        (["IID y", "7 1,234", "007 2,345"], "line 2: column y is '1,234'"),
        (["IID y", "7 0", "007 1", "NA 2"], "0, 1 and 2"),
        (["IID y", "7 1 5", "007 2"], "line 2: expected 2 fields"),
        (["f 7 1", "f 007 2"], "no header"),
    ],
)
def test_read_traits_rejects_invalid_file(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        read_traits(write_delimited(tmp_path / "p.txt", *lines), ["y"], SAMPLES)


def test_sample_list_requires_fid_when_iid_is_in_two_families(tmp_path):
    samples = pl.DataFrame({"fid": ["f", "g"], "iid": ["1", "1"]})
    list_with_fid = pl.DataFrame({"fid": ["g"], "iid": ["1"]})
    list_without_fid = read_sample_list(write_delimited(tmp_path / "keep", "1"))

    assert locate_samples_or_raise("keep", list_with_fid, samples).tolist() == [1]
    with pytest.raises(InputError, match="several families"):
        locate_samples_or_raise("keep", list_without_fid, samples)


@pytest.mark.parametrize(
    ("lines", "expected_names", "expected_row"),
    [
        (["rs1 A 0.5"], ["w"], ("rs1", "A", None, [0.5])),
        (["rs1 A 0.5 NA"], ["w_1", "w_2"], ("rs1", "A", None, [0.5, 0])),
        (["ID A1 bmi =cmd", "rs1 A 0.5 2"], ["bmi", "_=cmd"], ("rs1", "A", None, [0.5, 2])),
        (["SNP A1 A2 BETA SE P", "rs1 A G 0.5 0.1 0.01"], ["w"], ("rs1", "A", "G", [0.5])),
        (["22 rs1 16050408 A G 1.5e-04"], ["w"], ("rs1", "A", "G", [1.5e-4])),
    ],
)
def test_scoring_file_reads_plink2_and_prscs_layouts(tmp_path, lines, expected_names, expected_row):
    actual_file, actual_rows = read_weights(write_delimited(tmp_path / "w.txt", *lines))

    assert actual_file.model_names == expected_names
    assert actual_rows.select("id", "effect_allele", "other_allele", "weights").row(0) == expected_row


def test_list_scoring_files_groups_chromosomes_of_one_prscs_run():
    paths = [
        f"height_pst_eff_a1_b0.5_phi{phi}_chr{chrom}.txt" for phi in ("auto", "1e-02") for chrom in (1, 22)
    ]

    assert list_scoring_files(paths) == [paths[:2], paths[2:]]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([HEADER], "no weights"),
        ([HEADER, "rs1 1 5 A G high"], "line 2: the weight in column 6 is 'high'"),
        ([HEADER, "rs1 1 5 A G inf"], "not a number"),
        (["#variants_number=2", HEADER, "rs1 1 5 A G 1"], "truncated"),
        (["#weight_type=OR", HEADER, "rs1 1 5 A G 1.1"], "logarithms"),
        (["rsID effect_allele OR", "rs1 A 1.1"], "no weight column"),
        (["rs1 A O.5", "rs2 A 0.5"], "line 1: this is not"),
        ([HEADER, "rs1 1 2.345 A G 1"], "not an integer"),
        (["<html>", "Not found"], "not a scoring file"),
    ],
)
def test_scoring_file_rejects_invalid_content(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        read_weights(write_delimited(tmp_path / "w.txt", *lines))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress((HEADER + "\nrs1 1 5 A G 1" * 9999).encode())[:-9], "truncated"),
        (HEADER.encode("utf-16"), "UTF-8"),
    ],
)
def test_scoring_file_rejects_truncated_gzip_and_utf16(tmp_path, data, message):
    (tmp_path / "w").write_bytes(data)

    with pytest.raises(InputError, match=message):
        read_weights(tmp_path / "w")


@pytest.mark.parametrize(
    ("name", "expected_model", "expected_build", "expected_first_row", "expected_terms"),
    [
        ("OPGS002493.txt.gz", "OPGS002493", "GRCh37", (74151217, "A", [-0.0289706625445069]), {"additive"}),
        ("PGS000001.txt.gz", "PGS000001", None, (None, "T", [0.16220387987485377]), {"additive"}),
        (
            "PGS000001_hmPOS_GRCh37.txt.gz",
            "PGS000001",
            "GRCh37",
            (69331418, "T", [0.16220387987485377]),
            {"additive"},
        ),
        (
            "PGS000001_hmPOS_GRCh38.txt.gz",
            "PGS000001",
            "GRCh38",
            (69516650, "T", [0.16220387987485377]),
            {"additive"},
        ),
        (
            "PGS000802_hmPOS_GRCh37.txt",
            "PGS000802",
            "GRCh37",
            (169492101, "T", [0.123]),
            {"additive", "dominant", "recessive"},
        ),
        ("PGS004255_hmPOS_GRCh38.txt.gz", "PGS004255", "GRCh38", (32609603, "G", [1]), {"dosage"}),
        (
            "complex_variants_PGS000021.txt",
            "complex_variants_PGS000021",
            None,
            (None, "HLA-DR3/HLA-DR4; HLA-DQ8", [3.87]),
            {"additive", "haplotype"},
        ),
        (
            "complex_variants_PGS004239.txt",
            "complex_variants_PGS004239",
            None,
            (114377568, "A", [0.5365]),
            {"additive", "haplotype"},
        ),
        ("custom_no_oa.txt", "test2", "GRCh37", (10397, "C", [-0.0276]), {"additive"}),
    ],
)
def test_public_scoring_file_yields_expected_metadata_and_first_row(
    public, name, expected_model, expected_build, expected_first_row, expected_terms
):
    actual_file, actual_rows = read_weights(public / "weights" / name)

    assert actual_file.model_names == [expected_model]
    assert actual_file.build == expected_build
    assert actual_rows.select("pos", "effect_allele", "weights").row(0) == expected_first_row
    assert set(actual_rows["term"]) == expected_terms
    assert actual_rows.filter(pl.col("effect_allele").str.starts_with("HLA"), term="additive").is_empty()


def test_public_truncated_scoring_file_is_rejected(public):
    with pytest.raises(InputError, match="header says 4861398"):
        read_weights(public / "weights/bad_harmonised.txt")


def test_liftover_complements_alleles_on_reversed_segment(tmp_path):
    chain_path = tmp_path / "hg19ToHg38.over.chain"
    chain_path.write_text(
        "chain 9 chr2 1000 + 0 100 chr2 2000 + 500 600 1\n100\n\nchain 9 chr2 1000 + 200 300 chr2 2000 - 0 "
        "100 2\n100\n\n"
    )
    chain = LiftoverChain(chain_path)

    actual_sites = chain.lift_sites(
        parse_sites("2 1 . A G", "2 201 . A G", "2 202 . A AT", "2 150 . A G", "3 1 . A G", ". . rs1 A G")
    )

    assert (chain.source_build, chain.target_build) == ("GRCh37", "GRCh38")
    assert actual_sites.select("pos", "effect_allele", "other_allele", "unlifted").rows() == [
        (501, "A", "G", None),
        (2000, "T", "C", None),
        (202, "A", "AT", "indel on a reversed segment"),
        (150, "A", "G", "not lifted over"),
        (1, "A", "G", "not lifted over"),
        (None, "A", "G", None),
    ]


def test_write_table_escapes_text_and_writes_nine_significant_digits(tmp_path):
    write_table(
        str(tmp_path / "a.tsv"), [pl.DataFrame({"id": ["=1+1", "-5", "a\tb"], "x": [1 / 3, 1e-12 / 3, None]})]
    )

    assert (tmp_path / "a.tsv").read_text() == "id\tx\n'=1+1\t0.333333333\n-5\t3.33333333e-13\na b\tNA\n"
