"""Encoders for bed, pgen and bgzipped VCF. Tasks encode variant ranges, which are then concatenated."""

import os
import struct
from collections.abc import Iterable, Iterator

import numpy as np
import pgenlib
import polars as pl
from isal import isal_zlib

from prs_spark import temporary
from prs_spark.errors import require
from prs_spark.formats.genotypes.plink import PGEN_RECORDS_PER_BLOCK, read_pgen_index
from prs_spark.formats.samples import NO_FAMILY
from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE, recode_to_bed
from prs_spark.stats.genotype_chunk import GenotypeChunk

SITE_COLUMNS = ["chrom", "pos", "id", "effect_allele", "other_allele", "par"]
BED_MAGIC = b"\x6c\x1b\x01"

_GENOTYPES_PER_TILE = 1 << 22
_BGZF_BLOCK_BYTES = 0xFF00
_BGZF_BLOCK_HEADER = bytes.fromhex("1f8b08040000000000ff060042430200")
# Record types take 8 bits and lengths 4 bytes. Every REF is provisional, since bed and BGEN do not define it.
_PGEN_CONTROL_BYTE = 0x87

_DOSAGE_BY_BYTE = np.append(np.arange(MISSING_DOSAGE) / DOSAGE_SCALE, -9).astype(np.float32)
_HARD_CALL_BY_BYTE = np.rint(_DOSAGE_BY_BYTE).astype(np.int8)
_GT_TEXT_BY_BYTE = [
    {0: "\t0/0", 1: "\t0/1", 2: "\t1/1", -9: "\t./."}[call] for call in _HARD_CALL_BY_BYTE.tolist()
]
_GT_FIELD_BY_BYTE = np.array(_GT_TEXT_BY_BYTE, "S4")
_GT_DS_FIELD_BY_BYTE = np.array(
    [
        f"{call}:{round(copies, 3):g}".replace("-9", ".")
        for call, copies in zip(_GT_TEXT_BY_BYTE, _DOSAGE_BY_BYTE.tolist(), strict=True)
    ],
    "S",
)


def _to_tsv_bytes(frame: pl.DataFrame, include_header: bool) -> bytes:
    return frame.write_csv(
        separator="\t", include_header=include_header, null_value=".", quote_style="never"
    ).encode()


def _build_site_columns(sites: pl.DataFrame, par_contig: str) -> pl.DataFrame:
    """Return `#CHROM POS ID REF ALT` for `sites`, with pseudo-autosomal variants on `par_contig`."""
    chrom = pl.when("par").then(pl.lit(par_contig)).otherwise(pl.col("chrom").fill_null("0"))
    return sites.select(
        chrom.alias("#CHROM"),
        POS=pl.col("pos").fill_null(0),
        ID=pl.col("id").str.replace_all(r"\s", "_"),
        REF="other_allele",
        ALT="effect_allele",
    )


def format_bim_lines(sites: pl.DataFrame) -> bytes:
    return _to_tsv_bytes(
        _build_site_columns(sites, "XY").select("#CHROM", "ID", pl.lit(0), "POS", "ALT", "REF"), False
    )


def format_pvar_lines(sites: pl.DataFrame, include_header: bool) -> bytes:
    return _to_tsv_bytes(_build_site_columns(sites, "XY"), include_header)


def _build_plink_sample_columns(path: str, samples: pl.DataFrame) -> pl.DataFrame:
    """Return `#FID IID SEX` for `samples`. Reject IDs with whitespace, which the file `path` cannot hold."""
    samples_with_whitespace = samples.filter(pl.concat_str("fid", "iid").str.contains(r"\s"))
    require(
        samples_with_whitespace.is_empty(),
        f"{path} cannot hold the sample ID {''.join(samples_with_whitespace['iid'][:1])!r}, since PLINK's "
        "files are whitespace-delimited. Export a .vcf.gz instead.",
    )
    return samples.select(pl.col("fid").alias("#FID"), IID="iid", SEX=pl.col("sex").fill_null(0))


def format_fam_lines(path: str, samples: pl.DataFrame) -> bytes:
    columns = _build_plink_sample_columns(path, samples).select(
        "#FID", "IID", PAT=0, MAT=0, SEX="SEX", PHENO=-9
    )
    return _to_tsv_bytes(columns, False)


def format_psam_lines(path: str, samples: pl.DataFrame) -> bytes:
    return _to_tsv_bytes(_build_plink_sample_columns(path, samples), True)


def encode_bed_records(chunk: GenotypeChunk) -> np.ndarray:
    """Return the bed records (variants, bytes) of `chunk`. Dosages are rounded to hard calls."""
    calls = chunk.pack_hard_calls()
    recode_to_bed(calls, chunk.sample_count)
    return calls


def encode_pgen_records(chunk: GenotypeChunk, include_dosages: bool) -> tuple[np.ndarray, np.ndarray, bytes]:
    """Return the types, lengths and concatenated bytes of the pgen records of `chunk`.

    The first record is not LD-compressed against an earlier one, as the first of a pgen block must not be.
    """
    with temporary.temporary_directory() as directory:
        path = os.path.join(directory, "part.pgen")
        with pgenlib.PgenWriter(
            os.fsencode(path), chunk.sample_count, chunk.variant_count, True, dosage_present=include_dosages
        ) as writer:
            for _, tile in chunk.iter_dosage_tiles(_GENOTYPES_PER_TILE):
                if include_dosages:
                    writer.append_dosages_batch(_DOSAGE_BY_BYTE[tile])
                else:
                    writer.append_biallelic_batch(_HARD_CALL_BY_BYTE[tile])
        record_types, record_offsets = read_pgen_index(path, chunk.variant_count, 0)
        with open(path, "rb") as file:
            file.seek(record_offsets[0])
            return record_types[: chunk.variant_count], np.diff(record_offsets), file.read()


def build_pgen_header(sample_count: int, record_types: np.ndarray, record_lengths: np.ndarray) -> bytes:
    """Return the header and index that precede records of these `record_types` and `record_lengths`."""
    variant_count = len(record_types)
    block_starts = range(0, variant_count, PGEN_RECORDS_PER_BLOCK)
    header_size = 12 + 8 * len(block_starts) + 5 * variant_count
    record_offsets = header_size + np.cumsum(record_lengths) - record_lengths
    sections = [
        struct.pack("<3sIIB", b"\x6c\x1b\x10", variant_count, sample_count, _PGEN_CONTROL_BYTE),
        record_offsets[::PGEN_RECORDS_PER_BLOCK].astype("<u8").tobytes(),
    ]
    for block_start in block_starts:
        block = slice(block_start, block_start + PGEN_RECORDS_PER_BLOCK)
        sections += [
            record_types[block].astype(np.uint8).tobytes(),
            record_lengths[block].astype("<u4").tobytes(),
        ]
    return b"".join(sections)


def _compress_bgzf(text: bytes) -> Iterator[bytes]:
    """Yield the bytes of the BGZF blocks that hold `text`, without an EOF marker."""
    for start in range(0, len(text), _BGZF_BLOCK_BYTES):
        block = memoryview(text)[start : start + _BGZF_BLOCK_BYTES]
        compressed = isal_zlib.compress(block, 2, wbits=-15)
        yield _BGZF_BLOCK_HEADER + struct.pack("<H", len(compressed) + 25) + compressed
        yield struct.pack("<II", isal_zlib.crc32(block), len(block))


def encode_vcf_header(
    path: str, samples: pl.DataFrame, chromosomes: Iterable[str], build: str | None
) -> bytes:
    """Return the bgzipped VCF header. Samples are named by IID, or as FID_IID if IIDs are not unique."""
    sample_names = samples["iid"]
    if sample_names.is_duplicated().any():
        qualified_name = (
            pl.when(pl.col("fid") == NO_FAMILY).then("iid").otherwise(pl.format("{}_{}", "fid", "iid"))
        )
        sample_names = samples.select(qualified_name).to_series()
    require(
        sample_names.is_unique().all() and not sample_names.str.contains(r"[\t\r\n]").any(),
        f"{path} would have two samples of one name, or a tab in a name. Exclude those with --keep.",
    )
    assembly = f",assembly={build}" if build else ""
    lines = [
        "##fileformat=VCFv4.2",
        "##source=prs-spark",
        *(f"##contig=<ID={chrom}{assembly}>" for chrom in chromosomes),
        '##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">',
        '##FORMAT=<ID=DS,Number=A,Type=Float,Description="Copies of ALT, from 0 to 2">',
        "\t".join(["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", "FORMAT", *sample_names]),
    ]
    return b"".join(_compress_bgzf("\n".join([*lines, ""]).encode()))


def encode_vcf_records(chunk: GenotypeChunk, sites: pl.DataFrame, include_dosages: bool) -> bytes:
    """Return the bgzipped VCF records of `chunk`, whose variants are the rows of `sites`."""
    fixed_fields = _build_site_columns(sites, "X").with_columns(
        pl.col("REF").fill_null("N"), QUAL=None, FILTER=None, INFO=None
    )
    line_prefixes = _to_tsv_bytes(
        fixed_fields.with_columns(FORMAT=pl.lit("GT:DS" if include_dosages else "GT")), False
    ).splitlines()
    blocks: list[bytes] = []
    for row_slice, tile in chunk.iter_dosage_tiles(_GENOTYPES_PER_TILE):
        calls = (_GT_DS_FIELD_BY_BYTE if include_dosages else _GT_FIELD_BY_BYTE).take(tile)
        text = b"".join(
            fragment
            for line in zip(line_prefixes[row_slice], calls, strict=True)
            for fragment in (*line, b"\n")
        )
        blocks += _compress_bgzf(text.replace(b"\0", b""))
    return b"".join(blocks)
