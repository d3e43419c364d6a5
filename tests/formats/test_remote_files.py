"""Files in an object store, mocked by a local directory. tests/cluster uses a real server."""

import gzip
import sqlite3
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from pyarrow import fs
from support import (
    make_variant_table,
    needs_plink2,
    read_genotype_file,
    read_sumstats,
    run_command,
    simulate_dosages,
    simulate_linked_dosages,
    write_bed,
    write_gwas,
)

from prs_spark import InputError
from prs_spark.formats.genotypes import open_genotypes
from prs_spark.formats.genotypes.base import RecordRange
from prs_spark.formats.output import open_atomic_writer, validate_output_path
from prs_spark.formats.text.parsing import expand_paths


@pytest.fixture(autouse=True)
def mock_bucket(monkeypatch, tmp_path):
    """Map every bucket to `tmp_path`."""
    monkeypatch.setattr(
        "prs_spark.formats.filesystems.open_filesystem", lambda config: (fs.LocalFileSystem(), str(tmp_path))
    )


def write_bgen_index(bgen_path, listing):
    """Write the .bgi index of the biallelic records in `listing`."""
    record_sizes = np.diff([*listing["locator"], bgen_path.stat().st_size]).tolist()
    rows = [(*row, size) for row, size in zip(listing.rows(), record_sizes, strict=True)]
    columns = "chromosome, position, rsid, allele1, allele2, file_start_position, size_in_bytes"
    with sqlite3.connect(f"{bgen_path}.bgi") as connection:
        connection.execute(f"CREATE TABLE Variant ({columns}, number_of_alleles)")
        connection.executemany("INSERT INTO Variant VALUES (?, ?, ?, ?, ?, ?, ?, 2)", rows)


@needs_plink2
@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("bed", "--make-bed"),
        ("pgen", "--make-pgen"),
        ("bgen", "--export bgen-1.2"),
        ("vcf.gz", "--export vcf bgz"),
    ],
)
def test_remote_genotype_file_equals_local_file(tmp_path, suffix, options):
    write_bed(tmp_path / "source", simulate_linked_dosages(300, 50))
    run_command("plink2", "--bfile", tmp_path / "source", *options.split(), "--out", tmp_path / "c")
    expected_listing, expected_dosages = read_genotype_file(tmp_path / f"c.{suffix}")

    actual_listing, actual_dosages = read_genotype_file(f"s3://bucket/c.{suffix}")

    assert actual_listing.equals(expected_listing)
    np.testing.assert_array_equal(actual_dosages, expected_dosages)
    if suffix == "bgen":
        write_bgen_index(tmp_path / "c.bgen", actual_listing)
        (remote_file,) = open_genotypes(["s3://bucket/c.bgen"], None, None)
        assert remote_file._list_records_from_index().equals(actual_listing)


@needs_plink2
def test_remote_pgen_fetches_only_requested_byte_ranges(tmp_path):
    # PGEN stores a repeated variant as its difference from an earlier record.
    dosages = np.repeat(simulate_dosages(np.random.default_rng(0), 14_000, 120), 5, axis=0)
    write_bed(tmp_path / "source", dosages)
    run_command("plink2", "--bfile", tmp_path / "source", "--make-pgen", "--out", tmp_path / "c")
    (file,) = open_genotypes(["s3://bucket/c.pgen"], None, None)
    file.list_records(None)

    for start, stop in ((0, 7), (1003, 1020), (65_533, 65_551), (69_998, 70_000)):
        records = RecordRange(np.arange(start, stop), np.ones(stop - start, int), "1", 0, 0)
        (actual_genotypes,) = file.read_genotypes(records, 64, Counter())
        _, *actual_byte_ranges = file._iter_byte_ranges(start, stop)

        np.testing.assert_array_equal(actual_genotypes.to_float_dosages(), dosages[start:stop])
        assert sum(stop_byte - start_byte for start_byte, stop_byte in actual_byte_ranges) < 1000


@pytest.fixture
def remote_gwas_urls(tmp_path):
    """The URLs of an uncompressed and a compressed copy of one GWAS."""
    path = write_gwas(tmp_path / "chr2.tsv", make_variant_table(3), np.arange(3) / 10, np.ones(3), 900)
    (tmp_path / "chr10.tsv.gz").write_bytes(gzip.compress(Path(path).read_bytes()))
    return ["gs://bucket/chr2.tsv", "gs://bucket/chr10.tsv.gz"]


def test_expand_paths_lists_remote_files_in_natural_order(remote_gwas_urls):
    assert expand_paths("gs://bucket/chr*") == remote_gwas_urls


def test_sumstats_reads_compressed_remote_file(remote_gwas_urls):
    actual_rows, *_ = read_sumstats(remote_gwas_urls[1])

    assert actual_rows["beta"].to_list() == [0, 0.1, 0.2]


def test_sumstats_rejects_missing_remote_file():
    with pytest.raises(InputError, match=r"gs://bucket/gone\.tsv does not exist"):
        read_sumstats("gs://bucket/gone.tsv")


def test_atomic_writer_creates_remote_file_that_is_not_overwritten(tmp_path):
    with open_atomic_writer(validate_output_path("gs://bucket/out.txt.gz", overwrite=False)) as stream:
        stream.write(b"complete")

    assert gzip.decompress((tmp_path / "out.txt.gz").read_bytes()) == b"complete"
    with pytest.raises(InputError, match=r"out\.txt\.gz exists"):
        validate_output_path("gs://bucket/out.txt.gz", overwrite=False)
