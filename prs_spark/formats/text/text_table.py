"""Reading the rows of a delimited text table whose header and separator are known."""

import csv
import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats.text.streams import iter_head_lines, read_blocks, split_block_lines
from prs_spark.formats.text.table_source import (
    ALL_BLOCKS,
    FORMULA_ESCAPE_PATTERN,
    LINE_COLUMN,
    BlockStride,
    TableSource,
)

_EXEMPT_CELL_COUNT = 1 << 22
_UNSPLIT_ROW_PATTERN = r"^[^\s,;]*\d[^\s,;]*[\s,;].*\d\s*$"  # matches an ID and numbers, not a footnote


def split_fields(line: str, separator: str) -> list[str]:
    """Split `line` into trimmed fields, without trailing empty ones.

    A `separator` of one space stands for any run of whitespace.
    """
    if '"' not in line:
        fields = line.split(None if separator == " " else separator)
    else:
        text = " ".join(line.split()) if separator == " " else line
        try:
            fields = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            return [line]
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


@dataclass(frozen=True)
class TextTable(TableSource):
    """A table in delimited text, or in the worksheet `sheet` of a workbook."""

    separator: str
    sheet: str | None = None
    leading_lines: list[str] = field(default_factory=list)  # the first non-empty lines after `first_fields`

    @cached_property
    def has_consistent_width(self) -> bool:
        """Whether at least half of the leading lines have the shape of the first line.

        Whitespace-separated lines must have the same field count. With another separator, trailing fields may
        be empty, so a line only has to contain the separator.
        """
        field_counts = [len(split_fields(line, self.separator)) for line in self.leading_lines]
        if self.separator != " ":
            separated_line_count = sum(self.separator in line for line in self.leading_lines)
            return 2 * separated_line_count >= len(field_counts) or len(self.first_fields) == 1
        return 2 * field_counts.count(len(self.first_fields)) >= len(field_counts)

    @property
    def leading_rows(self) -> list[list[str]]:
        return [split_fields(line, self.separator) for line in self.leading_lines]

    def read_leading_rows(self, row_count: int) -> list[list[str]]:
        start = len(self.preamble) + 1
        lines = islice(iter_head_lines(self.path, start + row_count, self.sheet), start, None)
        return [split_fields(line, self.separator) for line in lines if not line.startswith("#")]

    def iter_unvalidated_chunks(
        self,
        column_indices: dict[str, int],
        require_full_rows: bool = False,
        stride: BlockStride = ALL_BLOCKS,
        typed_columns: Collection[str] = (),
    ) -> Iterator[pl.DataFrame]:
        """Parse each block in `stride` into trimmed text columns, and flag malformed rows in `ragged`."""
        line_count = len(self.preamble) + self.has_header
        field_count = len(self.first_fields)
        for block_index, block in enumerate(read_blocks(self.path, self.sheet, line_count)):
            if block_index % stride.step != stride.offset:
                line_count += block.count(b"\n")
                continue
            frame = self._split_block_fields(block, line_count + 1)
            line_count += len(frame)
            is_ragged = pl.col(str(field_count)).str.strip_chars().fill_null("") != ""
            if require_full_rows or self.separator == " ":  # a missing field shifts the later ones
                is_ragged |= pl.col(str(field_count - 1)).is_null()
            elif field_count > 1 and frame["1"].has_nulls():  # another separator leaves a row unsplit
                looks_like_row = pl.col("0").str.contains(_UNSPLIT_ROW_PATTERN).fill_null(False)
                is_ragged |= pl.col("1").is_null() & looks_like_row
            columns = {
                name: pl.col(str(index)).str.strip_chars().replace("", None)
                for name, index in column_indices.items()
            }
            if b' "' in block:  # as in: 1, "a"
                columns = {name: column.str.replace(r'^"(.*)"$', "$1") for name, column in columns.items()}
            if b"'" in block:
                columns = {
                    name: column.str.replace(FORMULA_ESCAPE_PATTERN, "$1") for name, column in columns.items()
                }
            yield self._drop_non_data_rows(
                frame.select(LINE_COLUMN, ragged=is_ragged, lead="0", **columns), column_indices
            )

    def _split_block_fields(self, block: bytes, first_line_number: int) -> pl.DataFrame:
        """Split `block` into text columns named "0", "1" and so on, and add the line numbers.

        One extra column captures a surplus field. `first_line_number` is the 1-based number of the block's
        first line in the file.
        """
        field_count = len(self.first_fields)
        # Bound the memory for parsed cells. In a valid table, each cell occupies at least one byte.
        require(
            block.count(b"\n") * (field_count + 1) <= _EXEMPT_CELL_COUNT + 2 * len(block),
            f"{self.path}: from line {first_line_number} on, most lines are empty or lack most of the "
            f"{field_count:,} columns. Remove those lines.",
        )
        if self.separator == " " and (
            block[:1] == b" " or any(whitespace in block for whitespace in (b"  ", b"\t", b"\n "))
        ):
            block = _join_lines(split_block_lines(block).str.strip_chars().str.replace_all(r"\s+", " "))
        frame = self._parse_csv_block(block, first_line_number)
        if self.separator == "\t" and field_count > 1 and frame["1"].has_nulls() and b" " in block:
            lines = split_block_lines(block)  # manually added rows may have spaces instead of tabs
            is_space_separated = ~lines.str.contains('[\t"]') & (
                lines.str.count_matches(r"\S+") == field_count
            )
            if is_space_separated.any():
                tab_separated_lines = lines.str.strip_chars().str.replace_all(r"\s+", "\t")
                frame = self._parse_csv_block(
                    _join_lines(tab_separated_lines.zip_with(is_space_separated, lines)), first_line_number
                )
        return frame.with_row_index(LINE_COLUMN, first_line_number).cast({LINE_COLUMN: pl.Int64})

    def _parse_csv_block(self, block: bytes, first_line_number: int) -> pl.DataFrame:
        """Parse `block` into a text column per field, plus a surplus column. Reject stray quotes."""
        stray_quote_message = (
            f'{self.path} has a stray quotation mark (") at or after line {first_line_number}. Remove it.'
        )
        block = b"\n" + block  # otherwise polars decompresses a block that starts like a zlib stream
        separator = self.separator.encode()
        has_quotes = b'"' in block and (
            b'\n"' in block or separator + b'"' in block
        )  # 5'9" is not a quoted field
        try:
            frame = pl.read_csv(
                io.BytesIO(block),
                has_header=False,
                separator=self.separator,
                quote_char='"' if has_quotes else None,
                schema={str(index): pl.String for index in range(len(self.first_fields) + 1)},
                truncate_ragged_lines=True,
                missing_columns="insert",
                extra_columns="ignore",
                raise_if_empty=False,
            )
        except pl.exceptions.PolarsError as error:
            raise InputError(stray_quote_message) from error
        if has_quotes and (embedded_newline_count := block.count(b"\n") + (block[-1:] != b"\n") - len(frame)):
            # A quoted cell may contain line breaks, but rows between two stray quotes are not such a cell.
            multiline_cells = pl.concat([column.filter(column.str.contains("\n")) for column in frame])
            contains_full_row = (
                multiline_cells.str.count_matches(self.separator, literal=True) >= len(self.first_fields) - 1
            )
            require(
                multiline_cells.str.count_matches("\n").sum() == embedded_newline_count
                and not contains_full_row.any(),
                stray_quote_message,
            )
        return frame[1:]


def _join_lines(lines: pl.Series) -> bytes:
    return lines.str.join("\n").cast(pl.Binary).item() + b"\n"
