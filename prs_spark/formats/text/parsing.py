"""Detecting the header and separator of a user's table, and parsing its numbers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats import files
from prs_spark.formats.text import limits
from prs_spark.formats.text.arrow_tables import ArrowTable, open_arrow_table
from prs_spark.formats.text.streams import iter_head_lines, list_sheets
from prs_spark.formats.text.streams import open_decompressed as open_decompressed
from prs_spark.formats.text.table_source import (
    LEADING_ROW_COUNT,
    LINE_COLUMN,
    TableSource,
    cast_to_float64,
    format_as_text,
    normalise_column_name,
)
from prs_spark.formats.text.text_table import TextTable, split_fields

MISSING_TOKENS = ["", ".", "NA", "N/A", "#NA", "#N/A", "NAN", "-NAN", "NULL", "NONE", "NR"]
SEPARATORS = ("\t", ",", ";", "|", " ")  # a space stands for any run of whitespace
LIST_SEPARATOR_PATTERN = r"\s*[/,;|]\s*|\s+"  # between the items of a list within one cell

_MAX_TITLE_LINES = 50
_MAX_HEADER_SEARCH_LENGTH = 4 << 20  # characters searched for a header, excluding ## lines
_THOUSANDS_PATTERN = r"^[+-]?[1-9]\d{0,2}(,\d{3})+$"

FieldsPredicate = Callable[[list[str]], bool]


def is_blank_line(line: str) -> bool:
    """Return whether `line` has only whitespace, separators and quotation marks."""
    return not line.strip(' \t,;|"\xa0')


def find_table(
    path: str, is_header: FieldsPredicate | None = None, is_row: FieldsPredicate | None = None
) -> TableSource | None:
    """Locate the table in the text file, workbook, Parquet file or DataFrame `path`, or return None.

    Args:
        is_header: Recognises the header line from its normalised column names.
        is_row: Recognises the first row of a table without a header from its fields.
    """
    if arrow_table := open_arrow_table(path):
        return match_arrow_table(arrow_table, is_header, is_row)
    candidates = (find_text_table(path, sheet, is_header, is_row) for sheet in list_sheets(path))
    tables = [table for table in candidates if table]
    require(
        len(tables) < 2,
        f"{path} has a matching table on several sheets ({', '.join(str(table.sheet) for table in tables)}). "
        "Save the one to read as a separate file.",
    )
    return tables[0] if tables else None


def match_arrow_table(
    table: ArrowTable, is_header: FieldsPredicate | None, is_row: FieldsPredicate | None
) -> ArrowTable | None:
    """Return `table` starting at its column names or else its first row, if either satisfies a predicate.

    The predicates are those of `find_table`. Return None if neither is satisfied.
    """
    if not table.fields:
        return None
    if is_header and is_header(table.normalised_names):
        return table
    if is_row and not table.has_generated_names and is_row(table.first_fields):
        return table.start_at_names()
    table_from_first_row = table.start_at_first_row(has_header=True)
    if is_header and table_from_first_row.first_fields and is_header(table_from_first_row.normalised_names):
        return table_from_first_row
    if is_row and table_from_first_row.first_fields and is_row(table_from_first_row.first_fields):
        return replace(table_from_first_row, has_header=False)
    return None


def find_text_table(
    path: str, sheet: str | None, is_header: FieldsPredicate | None, is_row: FieldsPredicate | None
) -> TextTable | None:
    """Locate the table in the text file `path`, or in its worksheet `sheet`, or return None.

    Each leading line that satisfies a predicate of `find_table` starts a candidate table. The search
    continues after the first candidate, since that may be a title.
    """
    lines: list[str] = []
    data_line_indices: list[int] = []  # from the first candidate on, without blanks and comments
    candidates: list[TextTable] = []
    title_count = searched_length = 0
    for line_index, line in enumerate(iter_head_lines(path, sheet=sheet)):
        lines.append(line)
        if line.startswith("##") or is_blank_line(line):
            continue
        limits.validate_field_count(path, max(map(line.count, SEPARATORS[:-1])))
        limits.validate_field_count(path, len(line.split(None, limits.MAX_FIELDS)) * ("\t" not in line))
        if len(data_line_indices) <= LEADING_ROW_COUNT:
            table = _detect_table_start(path, line, is_header, None if candidates else is_row)
            if table:
                candidates.append(replace(table, preamble=lines[:-1], sheet=sheet))
        if candidates and not line.startswith("#"):
            data_line_indices.append(line_index)
        title_count += not candidates and not line.startswith("#")
        searched_length += len(line)
        if (
            len(data_line_indices) > 2 * LEADING_ROW_COUNT
            or title_count > _MAX_TITLE_LINES
            or searched_length > _MAX_HEADER_SEARCH_LENGTH
        ):
            break
    if not candidates:
        return None
    for candidate_index, table in enumerate(candidates):
        following_lines = [lines[index] for index in data_line_indices if index > len(table.preamble)]
        candidates[candidate_index] = _attach_leading_lines(table, following_lines)
    return _select_table_after_titles(candidates, lines[len(candidates[0].preamble)])


def _detect_table_start(
    path: str, line: str, is_header: FieldsPredicate | None, is_row: FieldsPredicate | None
) -> TextTable | None:
    """Return the table that starts at `line`, or None if no separator makes it satisfy a predicate.

    An explicit separator is preferred to whitespace, then a header to a data row, then more fields to fewer.
    """
    candidates = []
    for separator in SEPARATORS:
        if (separator in line or separator == " ") and (fields := split_fields(line, separator)):
            if is_header and is_header([normalise_column_name(field) for field in fields]):
                candidates.append(TextTable(path, [], fields, has_header=True, separator=separator))
            elif is_row and not line.startswith("#") and is_row(fields):
                candidates.append(TextTable(path, [], fields, has_header=False, separator=separator))
    return max(
        candidates,
        key=lambda table: (table.separator != " ", table.has_header, len(table.first_fields)),
        default=None,
    )


def _attach_leading_lines(table: TextTable, following_lines: list[str]) -> TextTable:
    """Return `table` with the first of `following_lines`, and with the separator that fits those lines.

    A manually added header may use a different separator from the rows.
    """
    table = replace(table, leading_lines=following_lines[:LEADING_ROW_COUNT])
    field_count = len(table.first_fields)
    row_widths = {len(split_fields(line, table.separator)) for line in table.leading_lines}
    if not table.has_header or not row_widths or row_widths == {field_count}:
        return table
    for separator in SEPARATORS:
        candidate_widths = {len(split_fields(line, separator)) for line in table.leading_lines}
        if separator == " ":
            is_better_fit = max(row_widths) < field_count and candidate_widths == {field_count}
        else:
            may_use_other_separator = table.separator == " " or max(row_widths) == 1
            is_better_fit = (
                may_use_other_separator
                and max(candidate_widths) == field_count > 1
                and all(separator in line for line in table.leading_lines)
            )
        if is_better_fit:
            return replace(table, separator=separator)
    return table


def _select_table_after_titles(candidates: list[TextTable], first_line: str) -> TextTable:
    """Choose between the first and the last distinct header among `candidates`, which are in file order.

    A title such as 'Sample list 2026' can satisfy the header predicate, in which case the real header follows
    it. `first_line` is the line at which the first candidate starts.
    """
    first_table = candidates[0]
    later_tables = [
        table for table in candidates[1:] if table.normalised_names != first_table.normalised_names
    ]
    has_explicit_separator = (
        first_table.separator != " " and len(split_fields(first_line, first_table.separator)) > 1
    )
    if (
        not later_tables
        or not first_table.has_header
        or (first_table.has_consistent_width and has_explicit_separator)
    ):
        return first_table
    last_table = next(
        table for table in later_tables if table.normalised_names == later_tables[-1].normalised_names
    )
    has_numeric_name = any(map(is_number, last_table.first_fields))
    is_likely_data_row = len(later_tables) > 3 or not last_table.leading_lines
    if (
        last_table.has_consistent_width
        and not is_likely_data_row
        and not (has_numeric_name and first_table.has_consistent_width)
    ):
        return last_table
    return first_table


def guess_header_line(path: str) -> str:
    """Return up to 200 characters of the line that is most likely the header, for error messages."""
    if table := open_arrow_table(path):
        return " ".join(table.first_fields)[:200]
    lines = islice((line[:1000] for line in iter_head_lines(path) if not re.match("##|#.*=", line)), 5)
    widest_line = max(lines, key=lambda line: len(re.findall(r"[^\t,; ]+", line)), default="")
    return re.sub(r"\s+", " ", widest_line).strip()[:200]


def is_number(text: str) -> bool:
    """Return whether `text` is a number, allowing a decimal comma and a Unicode minus sign."""
    return re.fullmatch(r"[+\-\N{MINUS SIGN}]?(\d++[.,]?\d*+|[.,]\d++)([eE][+-]?\d++)?", text) is not None


def is_missing(text: pl.Series) -> pl.Series:
    """Return a mask of the values of `text` that are null, NaN or one of `MISSING_TOKENS`."""
    if text.dtype != pl.String:
        return text.is_nan().fill_null(True) if text.dtype.is_float() else text.is_null()
    return text.is_null() | text.str.to_uppercase().is_in(MISSING_TOKENS)


def parse_numbers(text: pl.Series, is_count: bool = False) -> pl.Series:
    """Return `text`, which may already be numeric, as Float64, with null for all but finite numbers.

    With `is_count` (positions, sample sizes), values may have thousands separators. Otherwise a comma is a
    decimal comma, provided that the column has no decimal point and that some comma cannot be a thousands
    separator.
    """
    numbers = cast_to_float64(text)
    is_text = text.dtype == pl.String
    if is_text and is_count and (numbers.null_count() > text.null_count() or (numbers < 1000).all()):
        text = _strip_thousands_separators(text)
        numbers = text.cast(pl.Float64, strict=False)
    if is_text and numbers.null_count() > text.null_count():
        text = text.str.replace("\N{MINUS SIGN}", "-")
        has_comma = text.str.contains(",", literal=True)
        may_be_thousands = text.str.contains(_THOUSANDS_PATTERN)
        if (has_comma & ~may_be_thousands).any() and not text.str.contains(r"\d\.|\.\d").any():
            text = text.str.replace(",", ".")
        numbers = text.cast(pl.Float64, strict=False)
    return numbers.set(~numbers.is_finite().fill_null(True), None)


def _strip_thousands_separators(text: pl.Series) -> pl.Series:
    """Remove the thousands separators from the counts in `text`.

    Points are separators if some value has two. Otherwise a value such as 12.000 is ambiguous, and is made
    unparsable, unless another value has four consecutive digits or a decimal point.
    """
    has_separators = text.str.contains(r"^\+?[1-9]\d{0,2}([,'\s]\d{3})+$").fill_null(False)
    has_point_groups = text.str.contains(r"^[1-9]\d{0,2}(\.\d{3})+$").fill_null(False)
    if has_point_groups.any() and text.filter(has_point_groups).str.contains(r"\..*\.").any():
        has_separators |= has_point_groups
    elif has_point_groups.any() and not text.filter(~has_point_groups).str.contains(r"\d{4}|\d\.").any():
        text = text.set(has_point_groups, "?")
    return text.str.replace_all(r"\D", "").zip_with(has_separators, text) if has_separators.any() else text


def parse_numbers_strictly(path: str, frame: pl.DataFrame, column: str, is_count: bool = False) -> pl.Series:
    """Parse `frame[column]` like `parse_numbers`, but reject text that is neither a number nor missing.

    With `is_count`, also reject a number that is not an integer of at most 2**53 in magnitude.
    """
    numbers = parse_numbers(frame[column], is_count)
    if is_count:
        is_invalid_count = (numbers % 1 != 0) | (numbers.abs() > 2**53)
        numbers = numbers.set(is_invalid_count.fill_null(False), None)
    if numbers.null_count() > frame[column].null_count():
        invalid_rows = frame.filter(numbers.is_null() & ~is_missing(frame[column])).sort(LINE_COLUMN)
        if len(invalid_rows):
            raise InputError(
                f"{path}, line {invalid_rows[LINE_COLUMN][0]}: {column} is "
                f"{format_as_text(invalid_rows[column])[0][:40]!r}, which is not "
                f"{'an integer' if is_count else 'a number'}. Write plain digits, with a point for decimals, "
                "or NA."
            )
    return numbers


def expand_paths(input_paths: files.TablesInput) -> list[str]:
    """Return `input_paths` as a list with wildcards expanded, which no shell does in a notebook."""
    paths = []
    items = (
        input_paths
        if isinstance(input_paths, Sequence) and not isinstance(input_paths, str)
        else [input_paths]
    )
    for item in items:
        path = files.to_path(item)
        paths += sort_naturally(files.expand_glob(path)) or [path]
    return paths


def sort_naturally(names: Sequence[str]) -> list[str]:
    """Sort `names`, comparing runs of digits numerically, so that chr2 precedes chr10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name))
