"""The interface that the reader of each panel layout returns, and helpers that the readers share."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats import files
from prs_spark.formats.text.limits import MAX_VARIANT_ROWS
from prs_spark.formats.text.parsing import find_table, guess_header_line, parse_numbers_strictly

# Maps (start, stop) to the float32 correlations among those rows, as a square matrix.
# Only the lower triangle and the diagonal are valid.
SubmatrixReader = Callable[[int, int], np.ndarray]
_NUMERIC_DTYPES = {
    "pos": pl.Int64,
    "frequency": pl.Float64,
    "sign": pl.Int8,
    "block": pl.Int64,
    "samples": pl.Float64,
}


class PublishedMatrix(Protocol):
    """A correlation matrix in one file. Instances are pickled and sent to tasks."""

    @property
    def path(self) -> str: ...

    def open(self) -> AbstractContextManager[SubmatrixReader]: ...


@dataclass(frozen=True)
class PanelChromosome:
    """The variants and correlation matrices of one chromosome.

    `variants` has `chrom pos id effect_allele other_allele` as in the panel's files, and:
        frequency: The effect allele frequency. The correlations are of effect allele counts, except where an
            optional column `sign` is -1.
        matrix, row: The index in `matrices`, and the variant's row in that matrix.
        block: An identifier that changes at each LD block boundary.
    """

    variants: pl.DataFrame
    matrices: Sequence[PublishedMatrix]


@dataclass(frozen=True)
class PublishedPanel:
    """An opened LD panel: its metadata, and a function that reads its chromosomes one at a time."""

    layout_name: str
    iter_chromosomes: Callable[[], Iterator[PanelChromosome]]
    sample_count: int | None = None
    build: str | None = None
    sample_count_hint: str = ""  # the published panels' sizes, if the files do not record one
    needs_full_read: bool = False  # a submatrix cannot be read without loading the entire matrix


def find_here_or_in_parent(panel_directory: str, pattern: str) -> list[str]:
    """Return the paths that match `pattern` in `panel_directory` or, if there are none, in its parent."""
    for directory in (panel_directory, os.path.dirname(panel_directory)):
        if paths := files.match_directory_entries(directory, pattern):
            return paths
    return []


def read_variant_table(path: str, header_by_field: dict[str, str]) -> pl.DataFrame:
    """Read a panel's variant table. `header_by_field` maps each output column to its name in the file."""
    table = find_table(path, is_header=lambda names: {"a1", "a2"} <= set(names))
    optional_indices = {
        name: table.find_column(header) if table else None for name, header in header_by_field.items()
    }
    column_indices = {name: index for name, index in optional_indices.items() if index is not None}
    if table is None or len(column_indices) < len(header_by_field):
        raise InputError(
            f"{path} needs the columns {', '.join(header_by_field.values())}, and its header seems to be: "
            f"{guess_header_line(path)}. Copy or download it again."
        )
    frames = []
    for frame in table.iter_chunks(column_indices, require_full_rows=True, max_rows=MAX_VARIANT_ROWS):
        dtype_by_field = {name: dtype for name, dtype in _NUMERIC_DTYPES.items() if name in header_by_field}
        numeric_columns = (
            parse_numbers_strictly(path, frame, name, dtype == pl.Int64).cast(dtype, strict=False)
            for name, dtype in dtype_by_field.items()
        )
        frames.append(frame.with_columns(numeric_columns).drop("line"))
    variants = pl.concat(frames)
    require(len(variants), f"{path} lists no variants. Copy or download it again.")
    return variants


def build_panel_mismatch_error(path: str, description: str) -> InputError:
    return InputError(
        f"{path} is inconsistent with its panel: {description}. Copy or download the entire panel again."
    )
