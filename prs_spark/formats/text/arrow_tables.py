"""Parquet files and DataFrames as tables. Column names and types come from the schema."""

import io
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prs_spark.errors import InputError, require
from prs_spark.formats import files
from prs_spark.formats.text.limits import validate_expansion, validate_field_count
from prs_spark.formats.text.streams import is_parquet, open_raw
from prs_spark.formats.text.table_source import (
    ALL_BLOCKS,
    FORMULA_ESCAPE_PATTERN,
    LINE_COLUMN,
    BlockStride,
    TableSource,
    format_as_text,
)

_CELLS_PER_BATCH = 1 << 21
# The default column names of pandas, polars, DuckDB, Spark, pyarrow and R.
_GENERATED_NAME_PATTERN = re.compile(r"(column_?|_c|f|V)?\d+")


@dataclass(frozen=True)
class ArrowTable(TableSource):
    """A Parquet file or DataFrame. An instance stores no rows, so it is cheap to send to a task."""

    fields: list[pa.Field]  # of the scalar (not nested) columns
    first_row_line: int = 2  # as if the column names were line 1
    names_are_data: bool = field(default=False, kw_only=True)  # the first data row was stored as the header

    @property
    def has_generated_names(self) -> bool:
        """Whether the columns are only numbered, from 0 or 1, as when a file is read without a header."""
        if not all(_GENERATED_NAME_PATTERN.fullmatch(column.name) for column in self.fields):
            return False
        column_numbers = [int(re.sub(r"\D", "", column.name)) for column in self.fields]
        return any(column_numbers == list(range(start, start + len(column_numbers))) for start in (0, 1))

    def start_at_names(self) -> "ArrowTable":
        """Return this table without a header, and with its column names as the first row."""
        return replace(self, has_header=False, names_are_data=True)

    def start_at_first_row(self, has_header: bool) -> "ArrowTable":
        """Return this table without its column names. With `has_header`, the first row replaces them."""
        first_row = next(iter(self.read_leading_rows(1)), [])
        title = "" if self.has_generated_names else " ".join(self.first_fields)
        return replace(self, preamble=[title], first_fields=first_row, has_header=has_header)

    def iter_unvalidated_chunks(
        self,
        column_indices: dict[str, int],
        require_full_rows: bool = False,
        stride: BlockStride = ALL_BLOCKS,
        typed_columns: Collection[str] = (),
    ) -> Iterator[pl.DataFrame]:
        """Yield each record batch in `stride` with line numbers. `ragged` is always false.

        A first column of text is always read, since it may mark a row as a comment.
        """
        may_have_comments = not pa.types.is_primitive(self.fields[0].type)
        comment_column_indices = [0] if may_have_comments else []
        indices = sorted({*column_indices.values(), *comment_column_indices})
        typed_names = set() if self.names_are_data else set(typed_columns)
        line_number = self.first_row_line - self.names_are_data
        batch_row_count = _CELLS_PER_BATCH // max(len(indices), 8)
        for batch_index, batch in enumerate(self._iter_batches(indices, batch_row_count)):
            if batch_index % stride.step == stride.offset:
                with _translate_conversion_errors(self.path):
                    column_by_index = dict(zip(indices, _convert_batch(batch), strict=True))
                    frame = pl.DataFrame(
                        {
                            name: _clean_column(column_by_index[index], name in typed_names)
                            for name, index in column_indices.items()
                        }
                    )
                    first_field = (
                        format_as_text(column_by_index[0]) if may_have_comments else pl.lit(None, pl.String)
                    )
                line_numbers = pl.int_range(line_number, line_number + len(batch), eager=True).to_frame(
                    LINE_COLUMN
                )
                frame = line_numbers.with_columns(ragged=False, lead=first_field).hstack(frame)
                if batch_index == 0 and self.has_header:  # the header may be the first row
                    frame = frame.slice(len(self.preamble))
                yield self._drop_non_data_rows(frame, column_indices)
            line_number += len(batch)

    def read_leading_rows(self, row_count: int) -> list[list[str]]:
        indices = list(range(len(self.fields)))
        batch = next(replace(self, names_are_data=False)._iter_batches(indices, row_count + 1), None)
        if batch is None or not indices:
            return []
        batch = batch.slice(len(self.preamble), row_count)
        with _translate_conversion_errors(self.path):
            columns = [format_as_text(column).to_list() for column in _convert_batch(batch)]
        return [[(text or "").strip() for text in row] for row in zip(*columns, strict=True)]

    def _iter_batches(self, indices: list[int], batch_row_count: int) -> Iterator[pa.RecordBatch]:
        """Yield the columns at `indices`, in at least one batch."""
        schema = pa.schema([self.fields[index] for index in indices])
        if self.names_are_data:
            yield pa.record_batch([pa.array([name]) for name in schema.names], schema.names)
        is_empty = True
        for batch in _read_batches(self.path, schema.names, batch_row_count):
            is_empty = False
            yield batch
        if is_empty:
            yield pa.RecordBatch.from_pylist([], schema)


def open_arrow_table(path: str) -> ArrowTable | None:
    """Return the DataFrame or Parquet file `path` with its column names as the header, or None for text."""
    if files.is_in_memory(path):
        schema = files.get_in_memory_table(path).schema
    elif is_parquet(path):
        with open_raw(path) as raw:
            schema = pq.read_schema(raw)
    else:
        return None
    fields = [
        column
        for column in schema
        if not pa.types.is_nested(column.type) and not column.name.startswith("__index_level_")
    ]
    validate_field_count(path, len(fields))
    require(
        len({column.name for column in fields}) == len(fields),
        f"{path} has two columns with the same name. Remove or rename one.",
    )
    names = [re.sub(r"[\r\n]", " ", column.name).strip() for column in fields]
    return ArrowTable(path, [], names, has_header=True, fields=fields)


@contextmanager
def _translate_conversion_errors(path: str) -> Iterator[None]:
    """Convert polars and Arrow errors in the context into an InputError that names `path`."""
    try:
        yield
    except (pl.exceptions.PolarsError, pa.ArrowException) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"{path} has a column that is not text or numbers ({cause}). Cast or remove it."
        ) from error


def _convert_batch(batch: pa.RecordBatch) -> list[pl.Series]:
    """Return the columns of `batch`, with dictionaries decoded and durations in days."""
    arrays = [
        array.dictionary_decode() if pa.types.is_dictionary(array.type) else array for array in batch.columns
    ]
    frame = pl.DataFrame(pa.record_batch(arrays, list(map(str, range(len(arrays))))))
    return frame.with_columns(pl.col(pl.Duration).dt.total_days(fractional=True)).get_columns()


def _clean_column(column: pl.Series, is_typed: bool) -> pl.Series:
    """Return numbers and Booleans unchanged if `is_typed`, and otherwise text cleaned as in a text file."""
    if column.dtype.is_integer() or column.dtype.is_float() or column.dtype == pl.Boolean:
        return column if is_typed else format_as_text(column)
    text = format_as_text(column)
    if not text.str.contains(r"^[\s']|\s$|[\r\n]|^$").any():
        return text
    return (
        text.str.replace_all(r"[\r\n]", " ")
        .str.strip_chars()
        .replace("", None)
        .str.replace(FORMULA_ESCAPE_PATTERN, "$1")
    )


def _read_batches(path: str, column_names: list[str], batch_row_count: int) -> Iterator[pa.RecordBatch]:
    """Yield the columns `column_names` of the in-memory table or Parquet file `path`, in batches."""
    if files.is_in_memory(path):
        table = files.get_in_memory_table(path).select(column_names)
        for start in range(0, len(table), batch_row_count):
            yield from table.slice(start, batch_row_count).combine_chunks().to_batches()
        return
    with open_raw(path) as raw:
        yield from _read_parquet_batches(path, raw, column_names, batch_row_count)


def _read_parquet_batches(
    path: str, raw_stream: IO[bytes], column_names: list[str], batch_row_count: int
) -> Iterator[pa.RecordBatch]:
    """Yield the columns `column_names` in batches, and reject a file that exceeds the expansion limits."""
    stored_bytes = raw_stream.seek(0, io.SEEK_END)
    metadata = pq.read_metadata(raw_stream)
    page_bytes = sum(
        metadata.row_group(group_index).total_byte_size for group_index in range(metadata.num_row_groups)
    )
    validate_expansion(path, stored_bytes, page_bytes, metadata.num_rows)
    # As dictionaries, repeated values are measured before they are decoded.
    parquet_file = pq.ParquetFile(
        raw_stream, metadata=metadata, read_dictionary=_find_dictionary_columns(metadata)
    )
    decoded_bytes = 0
    for batch in parquet_file.iter_batches(batch_row_count, columns=column_names):
        batch.validate(full=True)
        decoded_bytes += sum(map(_measure_decoded_bytes, batch.columns))
        validate_expansion(path, stored_bytes, decoded_bytes, 0)
        yield batch.select(column_names)


def _find_dictionary_columns(metadata: pq.FileMetaData) -> list[str]:
    """Return the names of the dictionary-encoded string columns that pyarrow can read as dictionaries."""
    dictionary_names: set[str] = set()
    delta_encoded_names: set[str] = set()  # pyarrow cannot read these as dictionaries
    for group_index in range(metadata.num_row_groups):
        for column_chunk in map(metadata.row_group(group_index).column, range(metadata.num_columns)):
            if any("DELTA" in encoding for encoding in column_chunk.encodings):
                delta_encoded_names.add(column_chunk.path_in_schema)
            elif column_chunk.has_dictionary_page and column_chunk.physical_type == "BYTE_ARRAY":
                dictionary_names.add(column_chunk.path_in_schema)
    return sorted(dictionary_names - delta_encoded_names)


def _measure_decoded_bytes(array: pa.Array) -> int:
    """Return a lower bound on the decoded size: one byte per value, plus a dictionary's expanded strings."""
    if not pa.types.is_dictionary(array.type) or pa.types.is_primitive(array.type.value_type):
        return len(array)
    return len(array) + (pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0)
