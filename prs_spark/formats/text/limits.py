"""Size limits for user files, so that a corrupt or malicious file is rejected before it exhausts memory."""

from prs_spark.errors import require

MAX_LINE_LENGTH = 16 << 20  # characters
MAX_FIELDS = 100_000
MAX_SAMPLE_ROWS = 20_000_000
MAX_VARIANT_ROWS = 200_000_000
MAX_ROWS = 500_000_000
MAX_HEAD_LINES = 200_000  # VCFs list every contig before their header line
MAX_HEAD_LENGTH = 64 << 20  # characters

# Real tables compress 3- to 30-fold, and sparse ones over 100-fold. Each row stores at least an ID.
_EXEMPT_BYTES = 64 << 20
_MAX_EXPANSION_RATIO = 250
_EXEMPT_LINES = 4_000_000
_MAX_LINES_PER_BYTE = 4


def validate_expansion(path: str, stored_bytes: int, decompressed_bytes: int, line_count: int) -> None:
    """Reject a decompression bomb: too many `decompressed_bytes` or lines for `stored_bytes` of input."""
    require(
        decompressed_bytes <= _EXEMPT_BYTES + _MAX_EXPANSION_RATIO * stored_bytes,
        f"{path} decompresses to over {_MAX_EXPANSION_RATIO} times its size, which real tables do not. "
        "If it is the right file, give it as uncompressed text.",
    )
    require(
        line_count <= _EXEMPT_LINES + _MAX_LINES_PER_BYTE * stored_bytes,
        f"{path} decompresses to over {_MAX_LINES_PER_BYTE} lines per stored byte, which real tables do "
        "not. If it is the right file, give it as uncompressed text.",
    )


def validate_line_length(path: str, length: int) -> None:
    require(
        length <= MAX_LINE_LENGTH,
        f"{path} has a line of over {MAX_LINE_LENGTH >> 20} MB. Check that it is the right file, with one "
        "row per line.",
    )


def validate_field_count(path: str, field_count: int) -> None:
    require(field_count <= MAX_FIELDS, f"{path} has over {MAX_FIELDS:,} columns. Keep those that are needed.")


def validate_row_limit(path: str, row_count: int, max_rows: int) -> None:
    require(
        row_count <= max_rows,
        f"{path} has over {max_rows:,} rows. Check that it is the right file, or split it.",
    )
