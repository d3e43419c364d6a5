"""Table layouts (columns, partitions and checksums), and selections of rows by integer keys."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

FORMAT_VERSION = 2

INT = pa.int32()
LONG = pa.int64()
DOUBLE = pa.float64()
STRING = pa.string()
BINARY = pa.binary()
BOOLEAN = pa.bool_()
DOUBLE_LIST = pa.list_(DOUBLE)
_UNBOUNDED_RANGE = (-(1 << 62), 1 << 62)

RowSelection = Mapping[str, np.ndarray | range | Sequence[int]]  # column -> its allowed values, sorted


@dataclass(frozen=True)
class TableLayout:
    """A table's columns and storage settings.

    `columns` omits the checksums and `part`, the write ID, which is the first partition column.
    """

    columns: dict[str, pa.DataType]
    partition_columns: tuple[str, ...] = ()
    skipping_columns: tuple[str, ...] = ()  # reads skip files and row groups by their minima and maxima
    row_index_column: str | None = None  # numbers the rows of each count group from 0
    # The columns that each checksum covers, if some are read separately. Default: one checksum of all.
    checksum_groups: dict[str, tuple[str, ...]] | None = None
    has_write_id: bool = True  # false only for the manifest

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(self.columns)

    @property
    def columns_by_checksum(self) -> dict[str, tuple[str, ...]]:
        """The covered columns, by the name of their checksum column."""
        return self.checksum_groups or {"checksum": tuple(self.columns)}

    @property
    def stored_schema(self) -> pa.Schema:
        return pa.schema(self.columns | dict.fromkeys(self.columns_by_checksum, INT))

    @property
    def stored_partition_columns(self) -> list[str]:
        return ["part", *self.partition_columns] if self.has_write_id else []

    @property
    def count_group_column(self) -> str | None:
        """The partition column by which the manifest counts rows."""
        return next(
            (name for name in self.partition_columns if pa.types.is_integer(self.columns[name])), None
        )

    @property
    def delta_properties(self) -> dict[str, str]:
        """The Delta table properties, which limit file statistics to `skipping_columns`.

        The Delta log outlives a vacuum, so its statistics must never contain a sample ID.
        """
        if self.skipping_columns:
            return {"delta.dataSkippingStatsColumns": ",".join(self.skipping_columns)}
        return {"delta.dataSkippingNumIndexedCols": "0"}


def is_in_sorted(allowed_values: Any, values: np.ndarray) -> np.ndarray:
    """Return a mask of the `values` that are in `allowed_values`, a range or a sorted sequence."""
    return intersects_intervals(allowed_values, values, values)


def intersects_intervals(
    allowed_values: Any, lower_bounds: np.ndarray, upper_bounds: np.ndarray
) -> np.ndarray:
    """Return, for each closed interval, whether it contains one of the sorted `allowed_values`."""
    if not len(allowed_values):
        return np.zeros(len(lower_bounds), bool)
    if isinstance(allowed_values, range):
        return (lower_bounds < allowed_values.stop) & (upper_bounds >= allowed_values.start)
    allowed_values = np.asarray(allowed_values)
    # Cast the bounds to the dtype of `allowed_values`, or numpy would convert its millions of values.
    first_indices = allowed_values.searchsorted(
        lower_bounds.clip(allowed_values[0], allowed_values[-1]).astype(allowed_values.dtype)
    )
    return (allowed_values[first_indices] >= lower_bounds) & (allowed_values[first_indices] <= upper_bounds)


def filter_batch(batch: pa.RecordBatch, where: RowSelection) -> pa.RecordBatch:
    """Return the rows of `batch` that match `where`."""
    for column, allowed_values in where.items():
        row_mask = is_in_sorted(allowed_values, batch[column].to_numpy())
        batch = batch if row_mask.all() else batch.filter(row_mask)
    return batch


def intersect_selections(first_selection: RowSelection, second_selection: RowSelection) -> RowSelection:
    """Return the selection of the rows that match both `first_selection` and `second_selection`."""
    intersection = {**first_selection, **second_selection}
    for column in first_selection.keys() & second_selection.keys():
        first_values = first_selection[column]
        second_values = second_selection[column]
        if isinstance(first_values, range) and isinstance(second_values, range):
            intersection[column] = range(
                max(first_values.start, second_values.start), min(first_values.stop, second_values.stop)
            )
        else:
            values, allowed_values = (
                (second_values, first_values)
                if isinstance(first_values, range)
                else (first_values, second_values)
            )
            intersection[column] = np.asarray(values)[is_in_sorted(allowed_values, np.asarray(values))]
    return intersection


class KeyBoundsIndex:
    """The minimum and maximum of each key column in many entries: files, row groups or chunks.

    An entry without bounds for a column may contain any value of it.
    """

    def __init__(self, key_bounds: Sequence[Mapping[str, tuple[int, int]]]) -> None:
        columns = {column for entry_bounds in key_bounds for column in entry_bounds}
        self._entry_count = len(key_bounds)
        self._bounds_by_column = {
            column: np.array([entry_bounds.get(column, _UNBOUNDED_RANGE) for entry_bounds in key_bounds]).T
            for column in columns
        }

    def __len__(self) -> int:
        return self._entry_count

    def find_overlapping(self, where: RowSelection) -> list[int]:
        """Return the indices of the entries that may contain rows that match `where`."""
        may_match = np.ones(self._entry_count, bool)
        for column in where.keys() & self._bounds_by_column.keys():
            may_match &= intersects_intervals(where[column], *self._bounds_by_column[column])
        return np.flatnonzero(may_match).tolist()


def build_in_predicate(column: str, values: Iterable[int]) -> str:
    """Return the SQL predicate that `column` is one of the integer `values`."""
    value_list = ",".join(str(int(value)) for value in values)
    return f"`{column}` IN ({value_list})" if value_list else "false"
