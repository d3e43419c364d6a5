"""Size and structure checks that run before htslib reads a VCF or BCF.

htslib buffers a line of any length, and ignores surplus calls.
"""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import BinaryIO

from xopen import xopen

from prs_spark.errors import InputError, require
from prs_spark.formats import files

MAX_HEADER_BYTES = 64 << 20
_MAX_HEADER_LINES = 200_000
_MAX_RECORD_BASE_BYTES = 16 << 20  # a record's size limit is this plus a limit per sample
_MAX_BYTES_PER_SAMPLE = 1000
_BLOCK_BYTES = 8 << 20
_FIXED_FIELD_COUNT = 9
# Limits against decompression bombs. In a real file, each record occupies at least one compressed byte, and
# only the calls compress without bound.
_EXEMPT_RECORD_COUNT = 100_000
_MAX_EXPANSION_RATIO = 250
_EXEMPT_BYTES_PER_CALL = 100
_MAX_EMPTY_LINES = 100_000
_CONTIG_PATTERN = re.compile(rb"[\w!$%&*+./:;=?@^|~()-][\w!$%&*+./:;=?@^|~#()-]{0,999}")
_BCF_MAGIC = b"BCF\2"


@dataclass
class VcfScanResult:
    """The contigs and empty lines below the header of a text VCF."""

    contigs: set[bytes] = field(default_factory=set)
    empty_line_indices: set[int] = field(default_factory=set)  # 0-based; includes comment lines


@contextmanager
def _open_decompressed(path: str) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    """Open `path`, and yield the raw file and its decompressed stream.

    The expansion limits of `formats.text` do not apply, since calls compress far better than other text.
    """
    try:
        with files.open_for_reading(path) as raw_file, xopen(raw_file, "rb", threads=0) as stream:
            yield raw_file, stream
    except InputError:
        raise
    except Exception as error:  # each decompressor raises a different class for a corrupt stream
        raise InputError(f"{path} is truncated or corrupt ({error}). Copy or download it again.") from error


def _skip_header(path: str, stream: BinaryIO) -> bool:
    """Advance `stream` to the first record, and return whether the file is a BCF."""
    too_long_message = (
        f"{path} has a header of over {MAX_HEADER_BYTES >> 20} MB or {_MAX_HEADER_LINES:,} lines, which is "
        "the limit. Check that it is a VCF, and remove the lines that are not needed."
    )
    magic_bytes = stream.read(9)
    if magic_bytes.startswith(_BCF_MAGIC):
        header_length = int.from_bytes(magic_bytes[5:], "little")
        require(
            header_length <= MAX_HEADER_BYTES
            and stream.read(header_length).count(b"\n") <= _MAX_HEADER_LINES,
            too_long_message,
        )
        return True
    require(
        magic_bytes == b"##filefor",
        f"{path} is not valid VCF or BCF: it does not start with ##fileformat. Check it with bcftools view.",
    )
    remaining_bytes = MAX_HEADER_BYTES
    for _ in range(_MAX_HEADER_LINES):
        line = stream.readline(remaining_bytes)
        remaining_bytes -= len(line)
        require(remaining_bytes, too_long_message)
        if not line or line.startswith(b"#CHROM"):
            return False
    raise InputError(too_long_message)


def validate_header(path: str) -> None:
    """Reject the file at `path` unless it starts with a VCF or BCF header within the size limits."""
    with _open_decompressed(path) as (_, stream):
        _skip_header(path, stream)


def validate_records(path: str, sample_count: int, only_first: bool = False) -> VcfScanResult:
    """Check the lengths, field counts and compression ratio of the records, without parsing their calls.

    With `only_first`, only the first record is checked.
    """
    scan_result = VcfScanResult()
    max_record_bytes = _MAX_RECORD_BASE_BYTES + _MAX_BYTES_PER_SAMPLE * sample_count
    compressed_bytes = expanded_bytes = 0
    with _open_decompressed(path) as (raw_file, stream):
        is_bcf = _skip_header(path, stream)
        record_lengths = (
            _iter_bcf_record_lengths(stream)
            if is_bcf
            else _iter_line_lengths(path, stream, sample_count, max_record_bytes, scan_result)
        )
        for record_index, length in enumerate(islice(record_lengths, 1 if only_first else None)):
            if length >= max_record_bytes:
                raise InputError(
                    f"{path} has a record of over {max_record_bytes >> 20} MB, the limit for "
                    f"{sample_count:,} samples. Check that it is a VCF with line endings, and remove that "
                    "record."
                )
            expanded_bytes += length - _EXEMPT_BYTES_PER_CALL * sample_count
            min_compressed_bytes = max(
                record_index - _EXEMPT_RECORD_COUNT,
                (expanded_bytes - MAX_HEADER_BYTES) // _MAX_EXPANSION_RATIO,
            )
            if min_compressed_bytes > compressed_bytes:
                compressed_bytes = raw_file.tell()
            if (
                min_compressed_bytes > compressed_bytes
                or len(scan_result.empty_line_indices) > _MAX_EMPTY_LINES
            ):
                raise build_expansion_error(path)
    return scan_result


def iter_record_blocks(path: str) -> Iterator[bytes]:
    """Yield the records of a single-sample text VCF, in blocks of complete lines."""
    expanded_bytes = 0
    with _open_decompressed(path) as (raw_file, stream):
        _skip_header(path, stream)
        while block := stream.read(_BLOCK_BYTES):
            line_remainder = stream.readline(_MAX_RECORD_BASE_BYTES)
            require(
                len(line_remainder) < _MAX_RECORD_BASE_BYTES,
                f"{path} has a record of over {_MAX_RECORD_BASE_BYTES >> 20} MB. Check that it is a VCF with "
                "line endings.",
            )
            expanded_bytes += len(block)
            if expanded_bytes > MAX_HEADER_BYTES + _MAX_EXPANSION_RATIO * raw_file.tell():
                raise build_expansion_error(path)
            yield block + line_remainder


def build_expansion_error(path: str) -> InputError:
    return InputError(
        f"{path} expands to far more than a real VCF of its size: it must be repeated or empty lines. "
        "Check where it came from."
    )


def _iter_line_lengths(
    path: str, stream: BinaryIO, sample_count: int, max_line_bytes: int, scan_result: VcfScanResult
) -> Iterator[int]:
    """Yield the length of each line of `stream`, and add its contigs and empty lines to `scan_result`."""
    for line_index, line in enumerate(iter(lambda: stream.readline(max_line_bytes), b"")):
        if len(line) < max_line_bytes:
            tab_count = line.count(b"\t")
            if not tab_count and (line.isspace() or line.startswith(b"#")):
                scan_result.empty_line_indices.add(line_index)
            elif (
                tab_count + 1 != _FIXED_FIELD_COUNT + sample_count
                or line[: line.find(b"\t")] not in scan_result.contigs
            ):
                scan_result.contigs.add(_parse_valid_contig(path, line, sample_count))
                require(
                    len(scan_result.contigs) <= _MAX_HEADER_LINES,
                    f"{path} has over {_MAX_HEADER_LINES:,} contigs. Filter it.",
                )
        yield len(line)


def _parse_valid_contig(path: str, line: bytes, sample_count: int) -> bytes:
    """Return the CHROM of `line`, after validating it and the line's field count."""
    require(not line.startswith(b"#CHROM"), f"{path} has a second header. Join VCFs with bcftools concat.")
    record_label = ":".join(line[:80].decode(errors="replace").split()[:2])
    field_count = line.rstrip().count(b"\t") + 1
    require(
        field_count == _FIXED_FIELD_COUNT + sample_count,
        f"{path} is truncated or is not valid VCF: the record at {record_label} has {field_count:,} fields, "
        f"where the header's {sample_count:,} samples need {_FIXED_FIELD_COUNT + sample_count:,} "
        "tab-separated fields. Correct it.",
    )
    contig = line[: line.find(b"\t")]
    require(
        _CONTIG_PATTERN.fullmatch(contig),
        f"{path}: the record at {record_label} has no valid CHROM. Correct or remove it.",
    )
    return contig


def _iter_bcf_record_lengths(stream: BinaryIO) -> Iterator[int]:
    while len(length_fields := stream.read(8)) == 8:
        length = sum(struct.unpack("<II", length_fields))
        yield length
        stream.read(length)
