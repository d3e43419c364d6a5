"""Tables in zip, Parquet and Excel files, and lists whose lines have different field counts."""

import zipfile

import numpy as np
import openpyxl
import polars as pl
import pytest
from support import parse_sites, read_sumstats, write_delimited

from prs_spark import InputError
from prs_spark.formats.frequencies import read_frequencies
from prs_spark.formats.output import write_table
from prs_spark.formats.phenotypes.reader import read_traits
from prs_spark.formats.regions import read_block_boundaries, read_variant_list
from prs_spark.formats.samples import locate_samples, read_sample_list
from prs_spark.formats.scores import read_scores
from prs_spark.formats.sites import normalise_chromosomes
from prs_spark.formats.text.parsing import find_table, parse_numbers
from prs_spark.formats.weights.reader import ScoringFile

SAMPLES = pl.DataFrame({"fid": "0", "iid": ["1", "2", "3", "007"]})


def write_workbook(path, **sheets):
    """Write an Excel file with the rows of each of `sheets`, and return its path."""
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return str(path)


@pytest.fixture(params=["zip", "parquet", "xlsx"])
def write_table_file(request, tmp_path):
    """A function that writes columns in the parametrised file format, and returns the path."""

    def write_columns(**columns):
        frame = pl.DataFrame(columns)
        path = tmp_path / f"table.{request.param}"
        if request.param == "parquet":
            frame.write_parquet(path)
        elif request.param == "xlsx":
            write_workbook(path, data=[frame.columns, *frame.rows()])
        else:
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
                archive.writestr("directory/table.csv", frame.write_csv())
                archive.writestr("__MACOSX/directory/._table.csv", "\0")
        return str(path)

    return write_columns


def test_traits_are_read_from_every_table_format(write_table_file):
    path = write_table_file(IID=[3, 1, 2], note=["a\tb", 'say "x"', "two\nlines"], y=[1 / 3, -2.0, None])

    np.testing.assert_allclose(
        read_traits(path, ["y"], SAMPLES)[0].values, [-2, np.nan, 1 / 3, np.nan], 1e-15
    )


def test_weights_are_read_from_every_table_format(write_table_file):
    file = ScoringFile.open(
        write_table_file(rsID=["rs1", "rs2"], effect_allele=["A", "T"], effect_weight=[1e-20, -2.0])
    )

    assert file.model_names == ["table"]
    assert pl.concat(file.iter_chunks()).select("id", "weights").rows() == [("rs1", [1e-20]), ("rs2", [-2])]


def test_sumstats_are_read_from_every_table_format(write_table_file):
    actual_rows, *_ = read_sumstats(
        write_table_file(chr=[1], pos=[5], ea=["A"], nea=["G"], beta=[-0.2], se=[0.1], n=[900])
    )

    assert actual_rows.select("chrom", "pos", "z", "n").row(0) == ("1", 5, -2, 900)


def test_sample_list_is_read_from_every_table_format(write_table_file):
    assert read_sample_list(write_table_file(IID=["a", "b"]))["iid"].to_list() == ["a", "b"]


def test_variant_list_is_read_from_every_table_format(write_table_file):
    variants = parse_sites("1 1 rs1 A G", "1 2 rs2 A G")

    actual = variants.filter(read_variant_list(write_table_file(SNP=["rs2"])))

    assert actual["id"].to_list() == ["rs2"]


def test_parquet_float_ids_are_read_as_integers(tmp_path):
    pl.DataFrame({"IID": [2.0, None]}).write_parquet(tmp_path / "a.parquet")

    assert read_sample_list(str(tmp_path / "a.parquet"))["iid"].to_list() == ["2"]


def test_excel_numeric_ids_keep_formatted_leading_zeros(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.cell(3, 2, 7).number_format = "000"
    workbook.save(tmp_path / "a.xlsx")

    assert read_sample_list(str(tmp_path / "a.xlsx"))["iid"].to_list() == ["007"]


def test_workbook_sheet_is_selected_only_when_unambiguous(tmp_path):
    table = [["IID", "y"], [1, 0.5], [2, 1.5]]
    path = write_workbook(tmp_path / "a.xlsx", notes=[["Measured in May"]], data=table)

    assert read_traits(path, ["y"], SAMPLES)[0].values[1] == 1.5
    with pytest.raises(InputError, match=r"several sheets \(notes, data\)"):
        read_sample_list(path)
    with pytest.raises(InputError, match=r"several sheets \(may, june\)"):
        read_traits(write_workbook(tmp_path / "a.xlsx", may=table, june=table), ["y"], SAMPLES)


def test_zip_with_several_members_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.txt", "1")
        archive.writestr("b.txt", "2")

    with pytest.raises(InputError, match=r"2 files \(a.txt, b.txt\)"):
        read_sample_list(str(tmp_path / "a.zip"))


@pytest.mark.parametrize(
    ("text", "expected_entries"),
    [
        ("p1\np2\np3 p3\n", ["0 p1", "0 p2", "p3 p3"]),
        ("f p3\np1\np2\n", ["f p3", "0 p1", "0 p2"]),
        ("p1\nf\tp2\ng,p3\nh p4 0 0 1 -9\n", ["0 p1", "f p2", "g p3", "h p4"]),
        ("p1\nIID\np2\np3 p3\nIID\np4", ["0 p1", "0 p2", "p3 p3", "0 p4"]),
        ("FID\tIID\nf\tp1\np2\ng p3\n", ["f p1", "0 p2", "g p3"]),
        ("eid reason\n12 moved abroad\n13\n", ["0 12", "0 13"]),
        ("Sample ID\np1\np2\n", ["0 p1", "0 p2"]),
        ("# in May\n#12\np1 # by phone\n\ufeffp2\n", ["0 #12", "0 p1", "0 p2"]),
        ("Sample list 2026\nf p1\nf p2\n", ["0 Sample list 2026", "f p1", "f p2"]),
        ("Sample list 2026\nFID IID\nf p1\n", ["f p1"]),
        ("Table 1\n2 2\n3 3\n", ["0 Table 1", "2 2", "3 3"]),
        ("Smith 12\n", ["Smith 12"]),
        ("Smith 12\nJones 13\n14\n", ["Smith 12", "Jones 13", "0 14"]),
        ("Batch 2\n1\n3\n", ["0 Batch 2", "0 1", "0 3"]),
        ("f\tAnn Lee\ng\tBo Li\n", ["f Ann Lee", "g Bo Li"]),
    ],
)
def test_sample_list_reads_lines_with_different_field_counts(tmp_path, text, expected_entries):
    (tmp_path / "a").write_text(text)

    assert [
        " ".join(row) for row in read_sample_list(str(tmp_path / "a"))["fid", "iid"].rows()
    ] == expected_entries


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("p1,p2,p3\n", "line 1: this seems to list several samples"),
        ("11\n12 13 14\n15\n", "line 2: this seems to list several samples"),
        ("IID,note\np1,a\n,b\n", "line 3: the sample ID is empty"),
    ],
)
def test_sample_list_error_reports_invalid_line(tmp_path, text, message):
    (tmp_path / "a").write_text(text)

    with pytest.raises(InputError, match=message):
        read_sample_list(str(tmp_path / "a"))


@pytest.mark.parametrize(
    "text", ["rs1 rs2\nrs3\n", "SNP list 2026\nrs1\nrs2\nrs3\n", "rs1,rs2;rs3", "ID\nrs1\nrs2 rs3"]
)
def test_variant_list_reads_lines_with_different_field_counts(tmp_path, text):
    (tmp_path / "a").write_text(text)
    variants = parse_sites(*(f"1 {index} rs{index} A G" for index in range(1, 5)))

    assert variants.filter(read_variant_list(str(tmp_path / "a")))["pos"].to_list() == [1, 2, 3]


def test_malformed_first_block_is_rejected_instead_of_skipped_as_title(tmp_path):
    with pytest.raises(InputError, match="line 1"):
        read_block_boundaries(write_delimited(tmp_path / "a", "chr1 10 2O", "chr1 20 30"))


def test_ids_round_trip_when_escaped_against_formula_injection(tmp_path):
    samples = pl.DataFrame({"fid": ["@f", "0", "0"], "iid": ["=1+1", "-a|b", "O'Neil"]})
    path = str(tmp_path / "a.tsv")
    write_table(path, [samples.select(FID="fid", IID="iid", y=pl.Series([0.5, 1.5, 2.5]))])

    assert "'=1+1" in (tmp_path / "a.tsv").read_text()
    assert locate_samples(path, read_sample_list(path), samples).tolist() == [0, 1, 2]
    assert read_scores(path)[0].equals(samples)
    assert read_traits(path, ["y"], samples)[0].values.tolist() == [0.5, 1.5, 2.5]


def test_unbalanced_quotes_and_short_rows_never_drop_rows(tmp_path):
    def read_ids(text):
        (tmp_path / "a").write_text(text)
        return find_table(str(tmp_path / "a"), lambda names: "iid" in names).read({"iid": 0})["iid"].to_list()

    assert read_ids("IID,y,size\na,1,5'9\"\nb,2,\nc,3,6'1\"\n") == ["a", "b", "c"]
    with pytest.raises(InputError, match="stray quotation mark"):
        read_ids('IID,y,note\na,1,"\nb,2,x\nc,3,"\n')
    with pytest.raises(InputError, match="line 3: expected 3 fields"):
        read_ids("IID,y,z\np1,1,2\np2 1\np3,1,2\n")


def test_read_scores_ignores_text_columns(tmp_path):
    assert read_scores(write_delimited(tmp_path / "a", "IID a remarks", "p 1 checked", "q 2 _"))[1] == ["a"]


@pytest.mark.parametrize("delimiter", [",", ";", "/", "|", ", "])
def test_multi_valued_cells_are_split_on_any_delimiter(tmp_path, delimiter):
    (tmp_path / "a").write_text(f"ID\tREF\tALT\tALT_FREQS\nrs1\tA\tC{delimiter}G\t0.1{delimiter}0.2\n")

    actual_rows = read_frequencies(str(tmp_path / "a"))

    assert actual_rows.select("effect_allele", "frequency").rows() == [("C", 0.1), ("G", 0.2)]

    (tmp_path / "a").write_text(
        f"rsID\teffect_allele\teffect_weight\thm_inferOtherAllele\nrs1\tA\t1\tC{delimiter}G\nrs2\tA\t1\tC\n"
    )

    assert pl.concat(ScoringFile.open(str(tmp_path / "a")).iter_chunks())["other_allele"].to_list() == [
        None,
        "C",
    ]


def test_normalise_chromosomes_converts_oxford_and_ldpred_names():
    names = pl.Series(["0X", "0Y", "0M", "XY", "01", "chrom_2", "chr10", "20.0", "0"])

    assert normalise_chromosomes(names).to_list() == ["X", "Y", "MT", "X", "1", "2", "10", "20", None]


@pytest.mark.parametrize(
    ("texts", "expected_counts"),
    [
        (["12,000", "12 000", "12\xa0000", "12'000", "900"], [12000] * 4 + [900]),
        (["12.000", "3.000.000"], [12000, 3000000]),
        (["12000.000", "500.000"], [12000, 500]),
        (["12.000", "900"], [None, 900]),
    ],
)
def test_parse_numbers_accepts_thousands_separators_in_counts(texts, expected_counts):
    assert parse_numbers(pl.Series(texts), is_count=True).to_list() == expected_counts
