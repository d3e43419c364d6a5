"""Writing output files atomically: a file is either complete or absent."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import polars as pl
from xopen import xopen

from prs_spark import temporary
from prs_spark.errors import InputError, require
from prs_spark.formats import files


def is_table_file(path: str) -> bool:
    """Return whether `path` names a .tsv or .txt file rather than a dataset.

    Reject a CSV or Excel path that does not exist, since it can be neither an input nor an output.
    """
    require(
        not re.search(r"\.(csv|xlsx?)(\.gz)?$", path, re.IGNORECASE) or files.exists(path),
        f"{path} cannot be used. As an input, it does not exist: check the path. As an output, end it in "
        ".tsv or .txt, with or without .gz.",
    )
    return re.search(r"\.(tsv|txt)(\.gz)?$", path, re.IGNORECASE) is not None


def validate_output_path(path: str, overwrite: bool) -> str:
    """Check, before any computation, that `path` can be written, and return it with `~` expanded."""
    path = os.path.expanduser(path)
    require(not files.is_directory(path), f"{path} is a directory. Choose another --out.")
    require(overwrite or not files.exists(path), f"{path} exists. Choose another --out, or add --overwrite.")
    if files.is_remote(path):
        return path
    existing_parent = next(directory for directory in Path(path).absolute().parents if directory.exists())
    require(
        existing_parent.is_dir() and os.access(existing_parent, os.W_OK),
        f"{path} cannot be written: {existing_parent} is not a writable directory. Choose another --out.",
    )
    return path


@contextmanager
def open_atomic_writer(path: str, compress: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that is renamed or uploaded to `path` if the context exits without an error.

    The output is compressed with gzip if `compress` is set and `path` ends in .gz.
    """
    is_remote = files.is_remote(path)
    use_gzip = compress and path.lower().endswith(".gz")
    staging_parent = tempfile.gettempdir() if is_remote else str(Path(path).parent)
    try:
        with temporary.create_staging_directory(staging_parent) as staging_directory:
            partial_path = os.path.join(staging_directory, ".partial")
            with xopen(partial_path, "wb", threads=0, format="gz" if use_gzip else None) as stream:
                yield stream
            if is_remote:
                files.upload_file(partial_path, path)
            else:
                os.replace(partial_path, path)
    except OSError as error:
        raise InputError(
            f"{path} could not be written ({error.strerror or error}). Check the directory and its free "
            "space."
        ) from error


def write_table(path: str, frames: Iterable[pl.DataFrame], preamble: str = "", null_text: str = "NA") -> None:
    """Write `preamble` and then `frames` as one TSV file, with Float64 values to 9 significant digits."""
    with open_atomic_writer(path) as stream:
        stream.write(preamble.encode())
        for frame_index, frame in enumerate(frames):
            frame = frame.with_columns(pl.col(pl.Float64).round_sig_figs(9), _escape_text(pl.col(pl.String)))
            text = frame.write_csv(
                separator="\t", include_header=frame_index == 0, null_value=null_text, quote_style="never"
            )
            stream.write(text.encode())


def _escape_text(column: pl.Expr) -> pl.Expr:
    """Replace tabs and line breaks by spaces, and escape values that a spreadsheet would run as formulas."""
    return column.str.replace_all(r"[\t\r\n]", " ").str.replace(r"^([=@]|[+-].*[(|!])", "'$1")


def format_catalog_preamble(metadata: Mapping[str, object]) -> str:
    """Format `metadata` as the `#key=value` header lines of a PGS Catalog scoring file."""
    lines = [
        f"#{key}={' '.join(str(value).split())}"
        for key, value in {"format_version": "2.0", **metadata}.items()
    ]
    return "\n".join(["###PGS CATALOG SCORING FILE", *lines, ""])
