"""The interface of a user's table, whether it is text, a Parquet file or a DataFrame."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import polars as pl

from prs_spark.errors import InputError
from prs_spark.formats.text import limits

LINE_COLUMN = "line"  # the column that contains each row's line number
# A leading apostrophe that stops a spreadsheet from evaluating the value as a formula.
FORMULA_ESCAPE_PATTERN = r"^'([=@+-])"
LEADING_ROW_COUNT = 10


class BlockStride(NamedTuple):
    """The blocks that one of several readers of a table parses: those with `index % step == offset`."""

    offset: int
    step: int


ALL_BLOCKS = BlockStride(0, 1)


def normalise_column_name(name: str) -> str:
    """Return `name` in lower case, without a leading # or byte-order mark, and with `_` between words."""
    return re.sub(r"[\s_.\-]+", "_", name.strip().lstrip("#\ufeff").strip().lower())


def _remove_word_separators(name: str) -> str:
    """Remove the underscores between letters from the normalised column name `name`."""
    return re.sub(r"(?<=[a-z])_(?=[a-z])", "", name)


def format_as_text(column: pl.Series) -> pl.Series:
    """Return `column` as strings.

    Integral floats lose their '.0', because pandas stores integer IDs as floats if one of them is null.
    """
    text = column.cast(pl.String)
    return text.str.strip_suffix(".0") if column.dtype.is_float() else text


def cast_columns_to_float64(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` as Float64, with null for any value that is not a number, such as a Boolean.

    A narrower float becomes the shortest decimal that identifies it, so that a code of 999.9 is still 999.9.
    """
    inexact_names = [name for name, dtype in frame.schema.items() if not _casts_directly(dtype)]
    return frame.cast(dict.fromkeys(inexact_names, pl.String)).cast(pl.Float64, strict=False)


def cast_to_float64(column: pl.Series) -> pl.Series:
    """Return `column` as Float64, by the rules of `cast_columns_to_float64`."""
    if not _casts_directly(column.dtype):
        column = column.cast(pl.String)
    return column.cast(pl.Float64, strict=False)


def _casts_directly(dtype: pl.DataType) -> bool:
    """Return whether `dtype` is cast to Float64 without an intermediate cast to String."""
    return dtype.is_integer() or dtype in (pl.Float64, pl.String)


@dataclass(frozen=True)
class TableSource(ABC):
    """A table whose header or first row has been located, and whose rows are read on demand."""

    path: str
    preamble: list[str]  # the lines above the table
    first_fields: list[str]  # the column names or, without a header, the first row
    has_header: bool

    @abstractmethod
    def iter_unvalidated_chunks(
        self,
        column_indices: dict[str, int],
        require_full_rows: bool = False,
        stride: BlockStride = ALL_BLOCKS,
        typed_columns: Collection[str] = (),
    ) -> Iterator[pl.DataFrame]:
        """Yield the frames of `iter_chunks`, but flag malformed rows in a column `ragged` instead of raising.

        At least one frame is yielded if `stride.offset` is 0.
        """

    @abstractmethod
    def read_leading_rows(self, row_count: int) -> list[list[str]]:
        """Return the fields, as text, of the data rows among the `row_count` rows after `first_fields`."""

    @property
    def leading_rows(self) -> list[list[str]]:
        """The fields of the first few data rows after `first_fields`."""
        return self.read_leading_rows(LEADING_ROW_COUNT)

    @cached_property
    def normalised_names(self) -> list[str]:
        return [normalise_column_name(name) for name in self.first_fields]

    def find_column(self, *names: str) -> int | None:
        """Return the column index of the first of `names` that the header has, or None.

        Names are compared after normalisation. A match with the same word separators takes precedence over
        one without them, and two equally good matches are an error.
        """
        for name in names:
            normalised_name = normalise_column_name(name)
            indices = self._indices_by_name.get(_remove_word_separators(normalised_name), [])
            exact_indices = [index for index in indices if self.normalised_names[index] == normalised_name]
            matching_indices = exact_indices or indices
            if len(matching_indices) > 1:
                raise InputError(
                    f"{self.path} has two columns named {normalised_name}. Remove or rename one."
                )
            if matching_indices:
                return matching_indices[0]
        return None

    @cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        """The column indices by name without word separators, so that isDominant matches is_dominant."""
        indices_by_name = defaultdict(list)
        for index, name in enumerate(self.normalised_names):
            indices_by_name[_remove_word_separators(name)].append(index)
        return indices_by_name

    def read(
        self,
        column_indices: dict[str, int],
        require_full_rows: bool = False,
        max_rows: int = limits.MAX_SAMPLE_ROWS,
        typed_columns: Collection[str] = (),
    ) -> pl.DataFrame:
        """Return all frames of `iter_chunks` as one. More than `max_rows` rows are an error."""
        return pl.concat(
            self.iter_chunks(column_indices, require_full_rows, max_rows, typed_columns=typed_columns)
        )

    def iter_chunks(
        self,
        column_indices: dict[str, int],
        require_full_rows: bool = False,
        max_rows: int = limits.MAX_VARIANT_ROWS,
        stride: BlockStride = ALL_BLOCKS,
        typed_columns: Collection[str] = (),
    ) -> Iterator[pl.DataFrame]:
        """Yield the selected columns as trimmed text, null where empty, with the line number in `line`.

        Empty rows are skipped. A row that cannot be split into the expected fields is an error.

        Args:
            column_indices: The index in the table of each output column, by output name.
            require_full_rows: Whether a row with too few fields is also an error.
            max_rows: The limit on the rows of the entire table.
            stride: The blocks that this reader parses.
            typed_columns: The output columns that keep a numeric or Boolean type, if the source has types.
        """
        row_count = 0
        for frame in self.iter_unvalidated_chunks(column_indices, require_full_rows, stride, typed_columns):
            if frame["ragged"].any():
                raise InputError(
                    f"{self.path}, line {frame.filter('ragged')[LINE_COLUMN][0]}: expected "
                    f"{len(self.first_fields)} fields, as on line {len(self.preamble) + 1}. Fix or remove "
                    "that line."
                )
            row_count += len(frame)
            limits.validate_row_limit(self.path, row_count * stride.step, max_rows)
            yield frame.drop("ragged")

    def _drop_non_data_rows(self, frame: pl.DataFrame, column_indices: dict[str, int]) -> pl.DataFrame:
        """Drop empty rows, comments and repeated headers, and the column `lead` (each row's first field)."""
        is_blank = pl.all_horizontal(pl.col(name).is_null() for name in column_indices)
        is_comment = pl.col("lead").str.starts_with("#") & (
            pl.col("ragged") | ~pl.col("lead").str.contains(r"^#\w")
        )
        is_skipped = is_blank | is_comment.fill_null(False)
        schema = frame.schema
        if self.has_header and all(schema[name] == pl.String for name in column_indices):
            is_header = pl.all_horizontal(
                pl.col(name) == self.first_fields[index] for name, index in column_indices.items()
            )
            is_skipped |= is_header.fill_null(False)
        return frame.filter(~is_skipped).drop("lead")
