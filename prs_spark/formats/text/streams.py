"""Reading a file as bytes, lines or blocks of text, decompressed and within the bounds of `limits`.

Every reader opens its file through this module.
"""

import io
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from typing import IO, Any, BinaryIO, TextIO

import polars as pl
from xopen import xopen

from prs_spark.errors import InputError, require
from prs_spark.formats import files
from prs_spark.formats.text import sheets
from prs_spark.formats.text.limits import (
    MAX_HEAD_LENGTH,
    MAX_HEAD_LINES,
    MAX_LINE_LENGTH,
    validate_expansion,
    validate_line_length,
)

_CHUNK_BYTES = 1 << 18
_BLOCK_LENGTH = 8 << 20
_PARQUET_MAGIC = b"PAR1\x15"
_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_EXCEL_MAGIC = b"\xd0\xcf\x11\xe0"


@contextmanager
def open_raw(path: str) -> Iterator[io.BufferedReader]:
    """Open `path` without decompressing it. Any error in the context is converted into an InputError."""
    if not files.is_file(path):
        cause = "is a directory" if files.is_directory(path) else "does not exist"
        raise InputError(f"{path} {cause}. Name a file.")
    try:
        with files.open_for_reading(path) as raw_stream:
            yield raw_stream
    except UnicodeDecodeError as error:
        raise _build_not_text_error(path) from error
    except PermissionError as error:
        raise InputError(f"{path} is not readable. Check its permissions.") from error
    except InputError:
        raise
    except Exception as error:  # each decompressor raises a different exception for a corrupt stream
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path} is truncated or corrupt ({cause}). Copy or download it again.") from error


def _build_not_text_error(path: str) -> InputError:
    return InputError(f"{path} is not UTF-8 text. Save it as plain text in UTF-8.")


def _has_magic(raw_stream: io.BufferedReader, magic: bytes) -> bool:
    """Rewind `raw_stream`, and return whether it starts with the bytes `magic`."""
    raw_stream.seek(0)
    return raw_stream.peek(len(magic)).startswith(magic)


def is_parquet(path: str) -> bool:
    with open_raw(path) as raw:
        return _has_magic(raw, _PARQUET_MAGIC)


def _is_workbook(path: str, raw_stream: io.BufferedReader) -> bool:
    """Return whether the file is an .xlsx workbook. Reject a ZIP archive with an unsupported compression."""
    if not _has_magic(raw_stream, _ZIP_MAGIC):
        return False
    with zipfile.ZipFile(raw_stream) as archive:
        # zipfile cannot decompress the other methods incrementally.
        compression_methods = {member.compress_type for member in archive.infolist()}
        require(
            compression_methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED},
            f"{path} is zipped with a method other than deflate. Unzip it.",
        )
        return sheets.is_workbook(archive)


def list_sheets(path: str) -> list[str | None]:
    """Return the names of the visible sheets of a workbook, or `[None]` for any other file."""
    with open_raw(path) as raw_stream:
        return [*sheets.list_visible_sheets(path, raw_stream)] if _is_workbook(path, raw_stream) else [None]


def _get_single_member(path: str, archive: zipfile.ZipFile) -> str:
    """Return the name of the only file in `archive`, ignoring macOS metadata. Raise unless there is one."""
    member_names = [
        name
        for name in archive.namelist()
        if not name.endswith(("/", ".DS_Store")) and not name.startswith("__MACOSX/")
    ]
    require(
        len(member_names) == 1,
        f"{path} contains {len(member_names)} files ({', '.join(member_names[:5])}). Unzip it, and name the "
        "one to read.",
    )
    return member_names[0]


def _iter_decompressed_chunks(path: str, raw_stream: io.BufferedReader) -> Iterator[bytes]:
    """Yield the contents of a plain, compressed or zipped file in decompressed chunks."""
    with ExitStack() as stack:
        source: IO[bytes] = raw_stream
        if _has_magic(raw_stream, _ZIP_MAGIC):
            archive = stack.enter_context(zipfile.ZipFile(raw_stream))
            source = stack.enter_context(archive.open(_get_single_member(path, archive)))
        stream = stack.enter_context(xopen(source, "rb", threads=0))  # type: ignore[call-overload]
        while chunk := stream.read(_CHUNK_BYTES):
            yield chunk


def _iter_bounded_chunks(path: str, raw_stream: io.BufferedReader, sheet: str | None) -> Iterator[bytes]:
    """Yield the decompressed file, or the workbook's `sheet` as text, and enforce the expansion limits."""
    require(
        not _has_magic(raw_stream, _LEGACY_EXCEL_MAGIC),
        f"{path} is an old or password-protected Excel file. Save it as .xlsx or CSV, without a password.",
    )
    # A sequentially read file is checked against the bytes read so far, so that it is rejected earlier.
    workbook_bytes = 0
    if _is_workbook(path, raw_stream):
        workbook_bytes = files.get_size(path)
        chunks = sheets.iter_sheet_lines(path, raw_stream, sheet)
    else:
        chunks = _iter_decompressed_chunks(path, raw_stream)
    decompressed_bytes = line_count = 0
    with closing(chunks):  # type: ignore[type-var]
        for chunk in chunks:
            decompressed_bytes += len(chunk)
            line_count += chunk.count(b"\n") if b"\r" not in chunk else max(map(chunk.count, (b"\n", b"\r")))
            validate_expansion(path, workbook_bytes or raw_stream.tell(), decompressed_bytes, line_count)
            yield chunk


class _ChunkStream(io.RawIOBase):
    """A readable stream over an iterator of byte chunks."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._pending_bytes = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        available_bytes = self._pending_bytes or memoryview(next(self._chunks, b""))
        byte_count = min(len(buffer), len(available_bytes))
        buffer[:byte_count] = available_bytes[:byte_count]
        self._pending_bytes = available_bytes[byte_count:]
        return byte_count


@contextmanager
def open_decompressed(path: str, sheet: str | None = None) -> Iterator[BinaryIO]:
    """Open the decompressed contents of `path`, with bounded expansion but unbounded line length."""
    with open_raw(path) as raw_stream, closing(_iter_bounded_chunks(path, raw_stream, sheet)) as chunks:  # type: ignore[type-var]
        yield io.BufferedReader(_ChunkStream(chunks), _CHUNK_BYTES)


@contextmanager
def open_text(path: str, sheet: str | None = None) -> Iterator[TextIO]:
    """Open `path` like `open_decompressed`, decoded as UTF-8 and with every line ending converted to LF."""
    with open_decompressed(path, sheet) as stream:
        yield io.TextIOWrapper(stream, "utf-8-sig")


def _read_to_line_end(path: str, stream: TextIO, consumed_length: int = 0) -> str:
    """Read the rest of the current line, of which `consumed_length` characters have been read already."""
    remainder = stream.readline(MAX_LINE_LENGTH + 1)
    if "\0" in remainder:
        raise _build_not_text_error(path)
    validate_line_length(path, consumed_length + len(remainder) - remainder.endswith("\n"))
    return remainder


def read_lines(path: str, sheet: str | None = None) -> Iterator[str]:
    """Yield the lines of `path` without their line endings."""
    with open_text(path, sheet) as stream:
        while line := _read_to_line_end(path, stream):
            yield line.removesuffix("\n")


def iter_head_lines(path: str, max_lines: int = MAX_HEAD_LINES, sheet: str | None = None) -> Iterator[str]:
    """Yield at most the first `max_lines` lines. Raise if they exceed `MAX_HEAD_LENGTH` characters."""
    character_count = 0
    for line in islice(read_lines(path, sheet), max_lines):
        character_count += len(line)
        if character_count > MAX_HEAD_LENGTH:
            raise InputError(f"{path} has no table in its first {MAX_HEAD_LENGTH >> 20} MB. Check the file.")
        yield line


def read_blocks(path: str, sheet: str | None = None, skip_lines: int = 0) -> Iterator[bytes]:
    """Yield blocks of about 8 MB of complete UTF-8 lines, after the first `skip_lines` lines.

    At least one block is yielded, which may be empty.
    """
    with open_text(path, sheet) as stream:
        for _ in range(skip_lines):
            _read_to_line_end(path, stream)
        while True:
            text = stream.read(_BLOCK_LENGTH)
            if "\0" in text:
                raise InputError(
                    f"{path} contains NUL bytes, so it is corrupt or not UTF-8 text. Save it again."
                )
            is_last_block = len(text) < _BLOCK_LENGTH
            text += _read_to_line_end(path, stream, len(text) - text.rfind("\n") - 1)
            yield text.encode()
            if is_last_block:
                return


def split_block_lines(block: bytes) -> pl.Series:
    """Return the lines of `block` as a string Series."""
    # Prepend an empty line, since polars would decompress text that starts like a zlib stream.
    return pl.read_lines(b"\n" + block).to_series()[1:]


def ends_with_line_end(path: str) -> bool:
    """Return whether the decompressed text of `path` ends with a line ending. This reads the entire file."""
    last_byte = b""
    for block in read_blocks(path):
        last_byte = block[-1:] or last_byte
    return last_byte == b"\n"
