"""Conversion of DataFrames and Python lists to Arrow tables, which every table reader accepts."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from prs_spark.errors import InputError, require
from prs_spark.formats.samples import NO_FAMILY, has_sample_id_column
from prs_spark.formats.text.table_source import normalise_column_name

# The name for the column of a single-column input, by option.
_ID_COLUMN_BY_LIST_OPTION = {"keep": "IID", "samples": "IID", "extract": "ID", "variants": "ID"}
_SAMPLE_TABLE_OPTIONS = ("pheno", "covar", "labels", "sex", "scores", "ancestry", "keep", "samples")
_SECONDS_PER_DAY = 86_400
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def is_frame(value: object) -> bool:
    """Return whether `value` is a Spark, pandas or polars DataFrame, or an Arrow table."""
    return hasattr(type(value), "columns")


def convert_to_table(label: str, option: str, source: Any) -> pa.Table:
    """Convert the value of a command's option to an Arrow table.

    Args:
        label: The name of the input in error messages.
        option: The parameter name, which determines how ID columns are named and ordered.
        source: A DataFrame or, for an option that takes a list, any collection of IDs.
    """
    try:
        table = to_arrow(source) if is_frame(source) else _convert_id_list(label, source)
        table = _convert_columns(table, flatten=option == "covar")
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise InputError(
            f"{label} is not a valid table ({str(error)[:200]}). Give each column one type and a unique name."
        ) from error
    column_names = table.column_names
    require(
        len(set(column_names)) == len(column_names),
        f"{label} has two columns with the same name. Remove or rename one.",
    )
    if option in _ID_COLUMN_BY_LIST_OPTION and len(column_names) == 1:
        table = table.rename_columns([_ID_COLUMN_BY_LIST_OPTION[option]])
    if table.column_names == ["IID"]:  # so that a null ID is an error, and not an empty row
        table = table.add_column(0, "FID", pa.repeat(NO_FAMILY, len(table)))
    if option in _SAMPLE_TABLE_OPTIONS:  # only the first columns are searched for the IDs
        table = table.select(sorted(table.column_names, key=lambda name: not _is_id_column(name)))
    return table


def _convert_columns(table: pa.Table, flatten: bool) -> pa.Table:
    """Return `table` with only the column types that the table readers accept.

    The readers skip nested columns. With `flatten`, each struct field or list element becomes a column.
    """
    columns: list[tuple[str, pa.ChunkedArray]] = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        columns.extend(_convert_column(name, column, flatten))
    return pa.table([column for _, column in columns], names=[name for name, _ in columns])


def _convert_column(
    name: str, column: pa.ChunkedArray, flatten: bool
) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """Yield `column` as (name, values) in a supported type, with durations in days.

    With `flatten`, a struct or a list of constant length yields one pair per field or element, and any other
    nested column becomes text.
    """
    dtype = column.type
    if pa.types.is_dictionary(dtype) and not pa.types.is_string(dtype.value_type):
        decoded = pa.chunked_array([chunk.dictionary_decode() for chunk in column.chunks], dtype.value_type)
        yield from _convert_column(name, decoded, flatten)
    elif pa.types.is_duration(dtype):
        ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
        yield name, pc.divide(ticks, float(_SECONDS_PER_DAY * _TICKS_PER_SECOND[dtype.unit]))
    elif pa.types.is_decimal(dtype):  # as text, an ID keeps all its digits
        yield name, pc.replace_substring_regex(column.cast(pa.string()), r"\.0+$", "")
    elif pa.types.is_binary(dtype) or pa.types.is_large_binary(dtype) or pa.types.is_fixed_size_binary(dtype):
        yield name, _format_values(column, lambda value: value.decode(errors="backslashreplace"))
    elif isinstance(dtype, pa.BaseExtensionType) or pa.types.is_interval(dtype):
        yield name, _format_values(column, str)
    elif flatten and pa.types.is_struct(dtype):
        for field, values in zip(dtype, column.flatten(), strict=True):
            yield from _convert_column(f"{name}.{field.name}", values, flatten)
    elif flatten and pa.types.is_nested(dtype):
        list_lengths = [] if pa.types.is_map(dtype) else pc.list_value_length(column).drop_null().unique()
        if len(list_lengths) != 1:
            yield name, _format_values(column, str)
            return
        for index in range(list_lengths[0].as_py()):
            yield from _convert_column(f"{name}_{index + 1}", pc.list_element(column, index), flatten)
    else:
        yield name, column


def _format_values(column: pa.ChunkedArray, format_value: Callable[[Any], str]) -> pa.ChunkedArray:
    """Return `column` as text, by applying `format_value` to each non-null value."""
    texts = [None if value is None else format_value(value) for value in column.to_pylist()]
    return pa.chunked_array([texts], pa.string())


def _is_id_column(name: str) -> bool:
    return normalise_column_name(name) == "fid" or has_sample_id_column([normalise_column_name(name)])


def to_arrow(frame: Any) -> pa.Table:
    """Convert a Spark, polars or pandas `frame` to an Arrow table."""
    if hasattr(type(frame), "toArrow"):
        return frame.toArrow()
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        frame = frame.lazy().collect()
        object_columns = pl.col(pl.Object).map_elements(str, return_dtype=pl.String)
        frame = frame.with_columns(object_columns, pl.col(pl.Int128).cast(pl.String))  # which Arrow lacks
        return frame.to_arrow(compat_level=pl.CompatLevel.oldest())
    if isinstance(frame, pa.Table):
        return frame
    # The frame is from pandas. A named index contains the IDs, and a column may mix text and numbers.
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(index_names) if index_names else frame
    columns = [_convert_pandas_column(column) for _, column in frame.items()]
    return pa.table(columns, names=[str(name) for name in frame.columns])


def _convert_pandas_column(column: Any) -> pa.Array:
    """Convert a pandas `column` to the equivalent Arrow type if there is one, and otherwise to text."""
    if not (column.dtype == object and any(isinstance(value, str) for value in column)):
        with suppress(pa.ArrowException, TypeError, OverflowError):
            array = pa.array(column, from_pandas=True)
            value_type = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
            if not isinstance(value_type, pa.ExtensionType):  # a period, or an interval from `pandas.cut`
                return array
    return pa.array(column.astype(object).astype("string"), pa.string(), from_pandas=True)


def _convert_id_list(label: str, entries: Iterable[Any]) -> pa.Table:
    """Convert `entries`, each an ID or a (FID, IID) pair, to a table with the column ID, or FID and IID."""
    rows = [tuple(entry) if isinstance(entry, tuple | list) else (entry,) for entry in entries]
    require(all(len(row) in (1, 2) for row in rows), f"{label} must contain IDs, or pairs of FID and IID.")
    if all(len(row) == 1 for row in rows):
        return pa.table({"ID": pa.array([_format_id(row[0]) for row in rows], pa.string())})
    id_pairs = [(NO_FAMILY, *row)[-2:] for row in rows]
    return pa.table(
        {"FID": [_format_id(fid) for fid, _ in id_pairs], "IID": [_format_id(iid) for _, iid in id_pairs]}
    )


def _format_id(entry: object) -> str | None:
    """Return the ID `entry` as text without a float's '.0', or None if it is None or NaN."""
    if isinstance(entry, float):  # pandas stores integer IDs as floats if one is missing
        return None if entry != entry else re.sub(r"\.0$", "", str(entry))
    return None if entry is None else str(entry)
