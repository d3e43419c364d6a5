"""Oversized and corrupt genotype files raise InputError."""

import gzip
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from bgen import BgenWriter
from genotype_support import encode_bgen_v11, format_vcf, load_genotype_files, write_vcf_records
from support import needs_plink2, run_command, write_delimited

from prs_spark import InputError

RECORD = "1\t1\t.\tA\tG\t.\t.\t.\tGT\t0/1\n"
HEADER = format_vcf(["1 1 A G GT 0/1"]).removesuffix(RECORD)


@pytest.mark.parametrize(
    ("prefix", "repeated_text", "message"),
    [
        ("", "#", "does not start with ##fileformat"),
        ("##fileformat=VCFv4.2\n", "#", "header of over"),
        ("##fileformat=VCFv4.2\n", "##a=b\n", "header of over"),
        (HEADER, "A", "record of over 16 MB"),
        (HEADER, "\n", "expands to far more"),
        (HEADER, RECORD, "expands to far more"),
        (HEADER, RECORD.replace("A", "A" * 100_000), "expands to far more"),
        ("BCF\2\2\x7f\x7f\x7f\x7f", "#", "header of over"),
    ],
    ids=range(8),
)
def test_vcf_reader_rejects_gzip_bomb(tmp_path, prefix, repeated_text, message):
    compressed_megabyte = gzip.compress(repeated_text.encode() * (2**20 // len(repeated_text)))
    (tmp_path / "a.vcf.gz").write_bytes(gzip.compress(prefix.encode()) + compressed_megabyte * 90)

    with pytest.raises(InputError, match=message):
        load_genotype_files(tmp_path / "a.vcf.gz")


@pytest.mark.parametrize("byte_offset", [0, 4, 8, 12])
@pytest.mark.parametrize("count", [7, 19_000_000, 2**32 - 1])
def test_bgen_reader_rejects_wrong_count_in_header(tmp_path, byte_offset, count):
    data = bytearray(encode_bgen_v11(np.tile(np.eye(3), (2, 1, 1))))
    data[byte_offset : byte_offset + 4] = struct.pack("<I", count)
    (tmp_path / "a.bgen").write_bytes(data)
    write_delimited(tmp_path / "a.sample", "ID_1 ID_2 missing", "0 0 0", "a a 0", "b b 0", "c c 0")

    with pytest.raises(InputError, match=r"a\.bgen"):
        load_genotype_files(tmp_path / "a.bgen")


@needs_plink2
@pytest.mark.parametrize("byte_offset", [3, 7])
def test_pgen_reader_rejects_oversized_count_in_header(tmp_path, byte_offset):
    run_command(
        "plink2",
        "--vcf",
        write_vcf_records(tmp_path / "a.vcf", ["1 1 A G GT 0/1"]),
        "--make-pgen",
        "--out",
        tmp_path / "a",
    )
    data = bytearray((tmp_path / "a.pgen").read_bytes())
    data[byte_offset : byte_offset + 4] = struct.pack("<I", 2**31 - 5)
    (tmp_path / "a.pgen").write_bytes(data)

    with pytest.raises(InputError, match="does not fit"):
        load_genotype_files(tmp_path / "a.pgen")


@pytest.mark.parametrize(
    "embedded_sample_ids", [["a", "b", "c"], ["f_a", "f_b", "f_c"], ["a", "b", "withdrawn"]]
)
def test_bgen_reader_rejects_sample_file_in_different_order(tmp_path, embedded_sample_ids):
    with BgenWriter(tmp_path / "a.bgen", 3, samples=embedded_sample_ids) as writer:
        writer.add_variant("v", "rs1", "1", 5, ["A", "G"], np.eye(3))
    write_delimited(tmp_path / "a.sample", "ID_1 ID_2 missing", "0 0 0", "f b 0", "f a 0", "f c 0")

    with pytest.raises(InputError, match="another order"):
        load_genotype_files(tmp_path / "a.bgen")


def test_genotype_readers_raise_only_input_error_when_fuzzed():
    fuzzer_path = Path(__file__).parents[1] / "fuzz/genotypes.py"
    result = subprocess.run([sys.executable, fuzzer_path, "--seconds", "2"], capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
