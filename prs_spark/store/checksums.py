"""Row checksums, stored as columns, which stay valid on every backend and through any compaction."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa

from prs_spark.errors import CorruptDatasetError
from prs_spark.kernels.checksum import add_column_checksums, hash_byte_ranges, to_canonical_bits
from prs_spark.store.layout import TableLayout

_HASH_CHUNK_ROWS = 1 << 17


def _as_readonly_contiguous(array: np.ndarray, dtype: type) -> np.ndarray:
    """Return `array` as a read-only, contiguous array of `dtype`, so that numba compiles one signature."""
    view: np.ndarray = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


def _floats_to_words(column: pa.Array) -> np.ndarray:
    """Return the canonical float64 bit pattern of each value of `column`."""
    return to_canonical_bits(_as_readonly_contiguous(column.to_numpy(zero_copy_only=False), np.float64))


def _column_to_words(column: pa.Array) -> np.ndarray:
    """Return one integer word per row of `column`, whichever Arrow type represents the values.

    Numbers are represented by their bits, and lists, strings and binary values by a 64-bit hash.
    """
    arrow_type = column.type
    if pa.types.is_dictionary(arrow_type):
        return _column_to_words(column.dictionary).take(column.indices.fill_null(0).to_numpy())
    if pa.types.is_floating(arrow_type):
        return _floats_to_words(column)
    if arrow_type == pa.int32() and not column.null_count:
        return column.to_numpy()
    if pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type):
        return column.cast(pa.int64()).fill_null(0).to_numpy().view(np.uint64)
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        offsets = column.offsets.to_numpy().astype(np.int64)
        value_bytes = _floats_to_words(column.values[offsets[0] : offsets[-1]]).view(np.uint8)
        return hash_byte_ranges(
            _as_readonly_contiguous(value_bytes, np.uint8),
            _as_readonly_contiguous(8 * (offsets - offsets[0]), np.int64),
        )
    column = column.cast(pa.large_binary())
    _, offset_buffer, data_buffer = column.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[column.offset : column.offset + len(column) + 1]
    return hash_byte_ranges(
        _as_readonly_contiguous(np.frombuffer(data_buffer or b"", np.uint8), np.uint8),
        _as_readonly_contiguous(offsets, np.int64),
    )


def hash_rows(batch: pa.RecordBatch, column_names: Iterable[str]) -> np.ndarray:
    """Return a uint64 hash of `column_names` for each row of `batch`. Null values do not contribute.

    Checksums store these hashes, so they must be the same in every release and on every machine.
    """
    row_hashes = np.zeros(len(batch), np.uint64)
    for name in column_names:
        column = batch[name]
        if column.null_count == len(column):
            continue
        is_valid = column.is_valid().to_numpy(False) if column.null_count else np.ones(len(column), bool)
        salt = np.frombuffer(hashlib.blake2b(name.encode(), digest_size=8).digest(), "<u8")[0]
        words = _column_to_words(column)
        add_column_checksums(
            _as_readonly_contiguous(words, words.dtype.type),
            _as_readonly_contiguous(is_valid, bool),
            salt,
            row_hashes,
        )
    return row_hashes


def _compute_checksums(batch: pa.RecordBatch, column_names: Sequence[str]) -> np.ndarray:
    """Return the int32 checksum of `column_names` for each row, hashing in chunks that fit the CPU cache."""
    chunk_starts = range(0, len(batch) or 1, _HASH_CHUNK_ROWS)
    return np.concatenate(
        [
            hash_rows(batch[start : start + _HASH_CHUNK_ROWS], column_names).astype(np.int32)
            for start in chunk_starts
        ]
    )


def append_checksums(layout: TableLayout, batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return `batch` with the checksum columns of `layout` appended."""
    for checksum_column, covered_columns in layout.columns_by_checksum.items():
        batch = batch.append_column(checksum_column, pa.array(_compute_checksums(batch, covered_columns)))
    return batch


@dataclass(frozen=True)
class VerifiedProjection:
    """The requested `columns` of a table, and the checksums that verify them."""

    dataset_label: str  # the dataset's name in error messages
    table_name: str
    columns: list[str]
    columns_by_checksum: dict[str, tuple[str, ...]]

    @staticmethod
    def from_layout(
        dataset_label: str, table_name: str, layout: TableLayout, columns: Sequence[str]
    ) -> "VerifiedProjection":
        """Return the projection of `columns`, with the checksums of `layout` that are needed to verify them.

        It uses the first checksum that covers all the checksummed ones among `columns`. If there is none, it
        uses each checksum that covers a further one.
        """
        unverified_columns = set(columns).intersection(chain(*layout.columns_by_checksum.values()))
        checksum_columns = [
            name
            for name, covered_columns in layout.columns_by_checksum.items()
            if unverified_columns <= set(covered_columns)
        ][:1]
        if checksum_columns:
            unverified_columns.clear()
        for name, covered_columns in layout.columns_by_checksum.items():
            if unverified_columns.intersection(covered_columns):
                checksum_columns.append(name)
                unverified_columns.difference_update(covered_columns)
        return VerifiedProjection(
            dataset_label,
            table_name,
            list(columns),
            {name: layout.columns_by_checksum[name] for name in checksum_columns},
        )

    @property
    def scan_columns(self) -> list[str]:
        """The columns to read: the requested ones, others that their checksums cover, and the checksums."""
        covered_columns = (column for columns in self.columns_by_checksum.values() for column in columns)
        return list(dict.fromkeys([*self.columns, *covered_columns, *self.columns_by_checksum]))

    def verify_checksums(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Verify `batches`, which have `scan_columns`, and yield them with only the requested columns."""
        extra_columns = self.scan_columns[len(self.columns) :]
        for batch in batches:
            for checksum_column, covered_columns in self.columns_by_checksum.items():
                self._verify_checksum(batch, batch[checksum_column], covered_columns)
            yield batch.drop_columns(extra_columns)

    def _verify_checksum(
        self, batch: pa.RecordBatch, stored_checksums: pa.Array, covered_columns: tuple[str, ...]
    ) -> None:
        """Raise `CorruptDatasetError` if a non-null stored checksum does not match `covered_columns`."""
        if stored_checksums.null_count == len(stored_checksums):  # format 1 stored no checksums
            return
        is_mismatch = _compute_checksums(batch, covered_columns) != stored_checksums.fill_null(0).to_numpy()
        if (is_mismatch & stored_checksums.is_valid().to_numpy(False)).any():
            raise CorruptDatasetError(
                self.dataset_label, f"a row of its table {self.table_name} does not match its checksum"
            )
