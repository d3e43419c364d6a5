"""Files that exceed a size limit are rejected, and mutated files raise only InputError."""

import gzip
import io
import zipfile

import openpyxl
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fuzz import text as fuzzer
from support import write_delimited

from prs_spark import InputError
from prs_spark.formats.chain import LiftoverChain
from prs_spark.formats.genotypes.bgen import read_sample_file
from prs_spark.formats.genotypes.plink import read_pvar
from prs_spark.formats.samples import read_sample_list
from prs_spark.formats.sumstats.reader import SumstatsFile
from prs_spark.formats.text import limits, streams
from prs_spark.formats.text.documents import read_toml, read_yaml
from prs_spark.formats.text.parsing import find_table
from prs_spark.formats.weights.reader import ScoringFile

CHAIN_HEADER = "chain 9 chr2 1000 + 0 100 chr2 2000 + 500 600 1\n"


def read_table(path):
    """Read the first two columns of a table whose header has IID."""
    return find_table(str(path), lambda names: "iid" in names).read({"iid": 0, "y": 1})


READER_BY_PREFIX = {
    "IID\ty\n": read_table,
    "p1\n": read_sample_list,
    "rs1 A 0.1\n": lambda path: list(ScoringFile.open(path).iter_chunks()),
    "rsid ea nea beta se\n": lambda path: list(SumstatsFile.open(path, {}).iter_chunks()),
    "1 rs1 0 5 A G\n": read_pvar,
    "ID_1 ID_2 missing\n0 0 0\n": read_sample_file,
    CHAIN_HEADER: LiftoverChain,
}


@pytest.mark.parametrize("prefix", READER_BY_PREFIX)
@pytest.mark.parametrize("is_first_line", [True, False])
def test_every_reader_rejects_oversized_line(tmp_path, monkeypatch, prefix, is_first_line):
    monkeypatch.setattr(limits, "MAX_LINE_LENGTH", 1 << 20)
    monkeypatch.setattr(streams, "_BLOCK_LENGTH", 1 << 20)
    (tmp_path / "a").write_bytes(
        gzip.compress(("" if is_first_line else prefix).encode() + b"#" * (3 << 20), 1)
    )

    with pytest.raises(InputError, match="has a line of over 1 MB"):
        READER_BY_PREFIX[prefix](str(tmp_path / "a"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"#", "a line of over 16 MB"),
        (b"\n", "lines per stored byte"),
        (b"\r", "lines per stored byte"),
        (b"p\t1\n", "lines per stored byte"),
        (b"p" * 1000 + b"\t1\n", "over 250 times its size"),
    ],
    ids=["comment", "LF", "CR", "rows", "long rows"],
)
def test_read_blocks_rejects_gzip_bomb(tmp_path, row, message):
    member = gzip.compress(row * ((1 << 20) // len(row)))
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"IID\ty\n") + member * 1000)

    with pytest.raises(InputError, match=message):
        sum(map(len, streams.read_blocks(str(tmp_path / "a.gz"))))


@pytest.mark.parametrize(
    ("compression", "message"),
    [(zipfile.ZIP_DEFLATED, "lines per stored byte"), (zipfile.ZIP_BZIP2, "Unzip it")],
)
def test_table_reader_rejects_zip_bomb(tmp_path, compression, message):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", compression) as archive:
        archive.writestr("a.txt", b"IID\ty\n" + b"\n" * 6_000_000)

    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "a.zip")


@pytest.mark.parametrize(
    ("old_bytes", "new_bytes", "message"),
    [
        (b"<sheetData>", b"<sheetData>" + b"<row/>" * 1_000_000, "over 50 times its size"),
        (b"<worksheet", b'<!DOCTYPE a [<!ENTITY a "b">]><worksheet', "truncated or corrupt"),
    ],
    ids=["expansion", "entities"],
)
def test_table_reader_rejects_workbook_with_excessive_expansion_or_xml_entities(
    tmp_path, old_bytes, new_bytes, message
):
    workbook = openpyxl.Workbook()
    workbook.active.append(["IID", "y"])
    workbook.save(buffer := io.BytesIO())
    with (
        zipfile.ZipFile(buffer) as source,
        zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old_bytes, new_bytes))

    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "a.xlsx")


def test_table_reader_rejects_parquet_with_excessive_dictionary_expansion(tmp_path):
    ids = pa.DictionaryArray.from_arrays(pa.array([0] * 2000, pa.int32()), ["p" * 100_000])
    pq.write_table(pa.table({"IID": ids, "y": [1] * 2000}), tmp_path / "a.parquet", store_schema=False)

    with pytest.raises(InputError, match="times its size"):
        read_table(tmp_path / "a.parquet")


def test_table_reader_rejects_more_than_max_rows(tmp_path):
    path = write_delimited(tmp_path / "a", "IID y", "a 1", "b 2")

    with pytest.raises(InputError, match="over 1 rows"):
        find_table(path, lambda names: "iid" in names).read({"iid": 0}, max_rows=1)


def test_table_reader_rejects_too_many_columns(tmp_path):
    (tmp_path / "a").write_text("IID" + ",a" * 100_001)

    with pytest.raises(InputError, match="over 100,000 columns"):
        read_table(tmp_path / "a")


def test_table_reader_rejects_rows_that_omit_most_columns(tmp_path):
    (tmp_path / "a").write_text("IID" + ",a" * 5000 + "\n" + "p,1\n" * 5000)

    with pytest.raises(InputError, match="lack most of the 5,001 columns"):
        read_table(tmp_path / "a")


def test_table_reader_keeps_rows_that_span_block_boundaries(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_BLOCK_LENGTH", 7)
    (tmp_path / "a").write_bytes(
        ("IID,y\r\n" + "".join(f"é{index},{index}\r\n" for index in range(30))).encode()
    )

    assert read_table(tmp_path / "a").rows() == [(index + 2, f"é{index}", str(index)) for index in range(30)]


NESTED_YAML_ALIASES = "a0: &a0 [x]\n" + "".join(
    f"a{index + 1}: &a{index + 1} [{f'*a{index},' * 10}]\n" for index in range(10)
)


@pytest.mark.parametrize(
    ("read_file", "text", "message"),
    [
        (read_yaml, NESTED_YAML_ALIASES + "genome_assembly: *a10", "counting its aliases"),
        (read_yaml, "a: &a [*a]", "counting its aliases"),
        (read_yaml, "[" * 5000 + "]" * 5000, "32 levels"),
        (read_yaml, "#" * 300_000, "larger than 256 kB"),
        (read_toml, "a = " + "[" * 5000 + "]" * 5000, "32 levels"),
        (read_toml, "a = " + "{a = " * 5000, "32 levels"),
        (read_toml, "a" + '."a"' * 50_000 + " = 1", "32 levels"),
        (read_toml, "a = " + "9" * 5000, "not valid TOML"),
    ],
    ids=range(8),
)
def test_document_readers_reject_excessive_size_or_nesting(tmp_path, read_file, text, message):
    (tmp_path / "a").write_text(text)

    with pytest.raises(InputError, match=message):
        read_file(str(tmp_path / "a"))


def test_read_yaml_accepts_shallow_aliases(tmp_path):
    (tmp_path / "a").write_text("a: &x [1]\nb: *x\n")

    assert read_yaml(str(tmp_path / "a")) == {"a": [1], "b": [1]}


def test_read_toml_does_not_count_brackets_in_strings_or_comments_as_nesting(tmp_path):
    brackets = "[." * 50
    (tmp_path / "a").write_text(
        f'a = \'{brackets}\' # {brackets}\nb = """\n{brackets}"""\nc = [{"0.5," * 50}]'
    )

    assert read_toml(str(tmp_path / "a")) == {"a": brackets, "b": brackets, "c": [0.5] * 50}


@pytest.mark.parametrize(
    ("alignment_lines", "message"),
    [("50 0 0\n", "truncated"), ("90\n", "at line 2"), ("-5 0 0\n105\n", "at line 2")],
)
def test_liftover_rejects_chain_with_inconsistent_block_sizes(tmp_path, alignment_lines, message):
    (tmp_path / "a").write_text(CHAIN_HEADER + alignment_lines)

    with pytest.raises(InputError, match=message):
        LiftoverChain(tmp_path / "a")


def test_liftover_reads_zipped_chain_with_crlf(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.chain", (CHAIN_HEADER + "40 10 10\n50\n").replace("\n", "\r\n"))
    sites = pl.DataFrame({"chrom": "2", "pos": [1, 60], "effect_allele": "A", "other_allele": "G"})

    assert LiftoverChain(tmp_path / "a.zip").lift_sites(sites)["pos"].to_list() == [501, 560]


def test_text_fuzzer_seed_files_are_valid(tmp_path):
    """Mutations of an invalid seed file would exercise only its first error."""
    for read_file, text in fuzzer.CASES:
        (tmp_path / "file").write_text(text)
        read_file(str(tmp_path / "file"))


def test_text_readers_raise_only_input_error_when_fuzzed(tmp_path):
    _, actual_failures = fuzzer.run_fuzzer(duration_seconds=2, seed=0, directory=tmp_path)

    assert actual_failures == []
