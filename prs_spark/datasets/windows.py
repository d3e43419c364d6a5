"""Encoding and decoding of the rows of the genotypes table.

A row stores one shard's calls at a window of up to 32 variants. In format 1 it stores one variant.
"""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from prs_spark.kernels.genotype_codec import DOSAGE_BITS, DOSAGE_SCALE, HARD_CALL_BITS, MISSING_DOSAGE
from prs_spark.kernels.genotype_matrix import GenotypeMatrix, PackedGenotypes
from prs_spark.kernels.pattern_genotypes import PatternGenotypes, encode_window
from prs_spark.kernels.sparse_codec import sparse_decode, sparse_encode
from prs_spark.kernels.window_codec import VARIANTS_PER_WINDOW
from prs_spark.store.layout import BINARY, DOUBLE, INT, LONG, STRING, TableLayout, is_in_sorted

GENOTYPES_LAYOUT = TableLayout(
    {"chrom": STRING, "shard": INT, "variant": INT, "bits": INT}
    | {"members": LONG, "patterns": BINARY, "cells": BINARY, "tallies": BINARY}
    | {"calls": BINARY, "called": INT, "total": DOUBLE, "squares": DOUBLE},  # only in rows of format 1
    partition_columns=("chrom", "shard"),
    skipping_columns=("variant",),
    checksum_groups={
        "tally_checksum": ("chrom", "shard", "variant", "bits", "members", "tallies"),
        "checksum": ("shard", "variant", "bits", "members", "patterns", "cells"),
    },
)
GENOTYPE_COLUMNS = ["shard", "variant", "bits", "members", "patterns", "cells", "calls"]
GENOTYPE_COUNT_COLUMNS = ["variant", "bits", "members", "tallies"]

_SCHEMA = GENOTYPES_LAYOUT.schema
_ROW_GROUP_BYTES = 1 << 19  # the smallest unit that a sparse model must read
_MAX_ROW_GROUP_ROWS = 256
# These scale the call count, the dosage sum and the sum of squared dosages to the stored integers.
_COUNT_SCALE_FACTORS = np.array([1, DOSAGE_SCALE, DOSAGE_SCALE**2])
_SIZE_HEADER = struct.Struct("<I")
_ZSTD = pa.Codec("zstd", 1)
# Decompressing patterns takes longer than scoring them, so they are compressed only for a large saving.
_MIN_PATTERN_SAVING_FRACTION = 0.5


@dataclass(frozen=True)
class ShardGenotypes:
    """The genotypes of one shard at some variants. Row i of `genotypes` is variant `variant_indices[i]`."""

    shard_id: int
    variant_indices: np.ndarray
    genotypes: GenotypeMatrix

    def take_rows(self, row_indices: np.ndarray | slice) -> "ShardGenotypes":
        """Return the variants at `row_indices`, which are positions in this object or a mask."""
        return ShardGenotypes(
            self.shard_id, self.variant_indices[row_indices], self.genotypes.select_rows(row_indices)
        )

    def select_variants(self, variant_indices: np.ndarray) -> "ShardGenotypes | None":
        """Return the rows whose variants are in the sorted `variant_indices`, or None if there are none."""
        is_selected = is_in_sorted(variant_indices, self.variant_indices)
        if not is_selected.any():
            return None
        return self if is_selected.all() else self.take_rows(is_selected)


def get_window_keys(variant_indices: np.ndarray) -> np.ndarray:
    """Return the first variant index of each window that contains any of the sorted `variant_indices`."""
    keys = variant_indices - variant_indices % VARIANTS_PER_WINDOW
    return keys[np.diff(keys, prepend=-1) != 0]


def build_isolated_rows_predicate(variant_indices: np.ndarray) -> str:
    """Return a SQL predicate for the rows that store exactly one variant, which is in `variant_indices`.

    `encode_genotype_rows` writes such rows for its `isolated_variants`. The predicate compares a 64-bit key,
    whose high half is the window's first variant and whose low half is the `members` bitmask.
    """
    row_keys = []
    for variant_index in variant_indices.tolist():
        window_offset = variant_index % VARIANTS_PER_WINDOW
        row_keys.append(str(((variant_index - window_offset) << 32) + (1 << window_offset)))
    return f"CAST(variant AS BIGINT) * {1 << 32} + members IN ({', '.join(row_keys)})"


def encode_genotype_rows(
    chunks: Iterable[tuple[str, ShardGenotypes]], compress: bool, isolated_variants: np.ndarray | None = None
) -> Iterator[pa.RecordBatch]:
    """Encode genotypes as record batches of the genotypes table.

    Args:
        chunks: Pairs of a chromosome and genotypes. Variants of one window share a row if they are
            consecutive in the input of their shard.
        compress: Whether to apply sparse encoding and zstd.
        isolated_variants: The indices of variants that must each be stored in a separate row.
    """
    writers_by_shard: dict[int, _ShardWriter] = {}
    for chrom, chunk in chunks:
        writer = writers_by_shard.setdefault(chunk.shard_id, _ShardWriter(chunk.shard_id, compress))
        window_indices = chunk.variant_indices // VARIANTS_PER_WINDOW
        if isolated_variants is not None and len(isolated_variants):
            # A unique negative window index prevents a variant from sharing a row.
            is_isolated = np.isin(chunk.variant_indices, isolated_variants)
            window_indices = np.where(is_isolated, -1 - chunk.variant_indices, window_indices)
        variant_order = np.argsort(chunk.variant_indices, kind="stable")
        variant_indices = chunk.variant_indices[variant_order]
        window_indices = window_indices[variant_order]
        genotypes = chunk.genotypes.to_dense()
        if not (np.diff(variant_order) == 1).all():
            genotypes = genotypes.select_rows(variant_order)
        window_boundaries = [0, *(np.flatnonzero(np.diff(window_indices)) + 1), len(window_indices)]
        for start, stop in pairwise(window_boundaries):
            yield from writer.add_genotypes(
                chrom,
                window_indices[start],
                variant_indices[start:stop],
                genotypes.select_rows(slice(start, stop)),
            )
    for writer in writers_by_shard.values():
        yield from writer.flush()


class _ShardWriter:
    """Buffers one shard's genotypes until a window is complete, and its rows until they fill a row group."""

    def __init__(self, shard_id: int, compress: bool) -> None:
        self.shard_id = shard_id
        self.compress = compress
        self.chrom = ""
        self.window_index = 0
        self.pending_chunks: list[tuple[np.ndarray, PackedGenotypes]] = []  # of the current window
        self.pending_rows: list[dict[str, Any]] = []
        self.pending_bytes = 0

    def add_genotypes(
        self, chrom: str, window_index: int, variant_indices: np.ndarray, genotypes: PackedGenotypes
    ) -> Iterator[pa.RecordBatch]:
        """Buffer the sorted variants of one window.

        The earlier rows are yielded first if they fill a row group, or if the chromosome changes.
        """
        if self.pending_chunks:
            previous_variant_indices, _ = self.pending_chunks[-1]
            if window_index != self.window_index or variant_indices[0] < previous_variant_indices[-1]:
                self._close_window()
        if (
            chrom != self.chrom
            or self.pending_bytes >= _ROW_GROUP_BYTES
            or len(self.pending_rows) >= _MAX_ROW_GROUP_ROWS
        ):
            yield from self.flush()
        self.chrom = chrom
        self.window_index = window_index
        self.pending_chunks.append((variant_indices, genotypes))

    def flush(self) -> Iterator[pa.RecordBatch]:
        """Encode the current window, and yield all buffered rows as one record batch."""
        if self.pending_chunks:
            self._close_window()
        if self.pending_rows:
            yield pa.RecordBatch.from_pylist(self.pending_rows, _SCHEMA)
        self.pending_rows = []
        self.pending_bytes = 0

    def _close_window(self) -> None:
        """Encode the buffered genotypes of the current window as one pending row."""
        variant_indices = np.concatenate([indices for indices, _ in self.pending_chunks])
        genotypes = PackedGenotypes.concat_variants([packed for _, packed in self.pending_chunks])
        row = _encode_window_row(variant_indices, genotypes, self.compress)
        self.pending_rows.append(row | {"chrom": self.chrom, "shard": self.shard_id})
        self.pending_bytes += len(row["patterns"] or b"") + len(row["cells"] or b"")
        self.pending_chunks = []


def _encode_window_row(
    variant_indices: np.ndarray, genotypes: PackedGenotypes, compress: bool
) -> dict[str, Any]:
    """Encode the sorted variants of one window as a row of the genotypes table, without `chrom` and `shard`.

    If pattern encoding is worthwhile, `patterns` has the hard calls and `cells` any non-integer remainders of
    dosages. Otherwise `cells` has each variant's byte length as uint16, followed by the variants' calls.
    """
    window_offsets = (variant_indices % VARIANTS_PER_WINDOW).astype(np.int64)
    if genotypes.bits_per_call != HARD_CALL_BITS:
        genotypes = PackedGenotypes.from_dosages(genotypes.data)
    moments = genotypes.sum_moments()
    row = {
        "variant": variant_indices[0] - window_offsets[0],
        "members": (1 << window_offsets).sum(),
        "bits": genotypes.bits_per_call,
        "tallies": np.rint(moments.T * _COUNT_SCALE_FACTORS).astype("<u4").tobytes(),
    }
    min_saving_fraction = 0 if compress else 1
    if pattern_encoding := encode_window(genotypes, window_offsets):
        patterns, remainders = pattern_encoding
        return row | {
            "patterns": _compress_if_smaller(
                patterns, max(min_saving_fraction, _MIN_PATTERN_SAVING_FRACTION)
            ),
            "cells": _compress_if_smaller(remainders.tobytes(), min_saving_fraction)
            if remainders.size
            else None,
        }
    if compress:
        # Sparse encoding omits each variant's predominant byte: all missing, all 2 copies, or all 0 copies.
        called_counts, dosage_sums, _ = moments
        two_copies_byte = 0xAA if genotypes.bits_per_call == HARD_CALL_BITS else 2 * DOSAGE_SCALE
        is_mostly_missing = 2 * called_counts < genotypes.sample_count
        is_effect_allele_major = dosage_sums > called_counts
        fill_bytes = np.select(
            [is_mostly_missing, is_effect_allele_major], [MISSING_DOSAGE, two_copies_byte], 0
        )
        offsets, data = sparse_encode(genotypes.data, fill_bytes.astype(np.uint8))
    else:
        offsets = np.arange(len(genotypes) + 1) * genotypes.data.shape[1]
        data = genotypes.data
    payload = np.diff(offsets).astype("<u2").tobytes() + data.tobytes()
    return row | {"patterns": None, "cells": _compress_if_smaller(payload, min_saving_fraction)}


def _compress_if_smaller(data: bytes, min_saving_fraction: float) -> bytes:
    """Compress `data` with zstd if that saves more than `min_saving_fraction` of its size.

    The result starts with a uint32 header: the uncompressed size, or 0 if `data` follows uncompressed.
    """
    if min_saving_fraction < 1:
        compressed = _ZSTD.compress(data, asbytes=True)
        if len(compressed) < (1 - min_saving_fraction) * len(data):
            return _SIZE_HEADER.pack(len(data)) + compressed
    return _SIZE_HEADER.pack(0) + data


def _decompress_values(column: pa.Array, row_indices: np.ndarray) -> list[np.ndarray]:
    """Reverse `_compress_if_smaller` for the values of `column` at `row_indices`. A null becomes empty."""
    data, starts, stops = _get_binary_offsets(column, row_indices)
    values = []
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        value = data[start + _SIZE_HEADER.size : stop]
        uncompressed_size = _SIZE_HEADER.unpack_from(data.data, start)[0] if stop > start else 0
        if uncompressed_size:
            value = _as_readonly_bytes(_ZSTD.decompress(value, uncompressed_size))
        values.append(value)
    return values


def _unpack_to_buffer(column: pa.Array, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the values of `_decompress_values` as one byte buffer, with their start and stop offsets.

    The bytes are copied only if one of the rows is compressed.
    """
    data, starts, stops = _get_binary_offsets(column, row_indices)
    size_headers = data.take(starts[:, None] + np.arange(_SIZE_HEADER.size), mode="clip")
    if not size_headers.any():
        return data, starts + _SIZE_HEADER.size, stops
    values = _decompress_values(column, row_indices)
    offsets = np.cumsum([0, *map(len, values)])
    return _as_readonly_bytes(np.concatenate(values)), offsets[:-1], offsets[1:]


def _get_binary_offsets(
    column: pa.Array, row_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the data buffer of a binary `column`, and the start and stop offsets of `row_indices` in it."""
    column = column.cast(pa.binary())
    _, offset_buffer, data_buffer = column.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32)[column.offset :]
    return _as_readonly_bytes(data_buffer or b""), offsets[row_indices], offsets[row_indices + 1]


def _as_readonly_bytes(buffer: Any) -> np.ndarray:
    array = np.frombuffer(buffer, np.uint8)
    array.flags.writeable = False  # numba would compile a kernel again for a writable array
    return array


def _expand_variant_masks(batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
    """Expand the `members` bitmasks of `batch`, and return each variant's row index and variant index."""
    bitmasks = batch["members"].cast(pa.int64()).fill_null(1).to_numpy()  # null in format 1
    row_indices, window_offsets = np.nonzero(bitmasks[:, None] >> np.arange(VARIANTS_PER_WINDOW) & 1)
    return row_indices, (batch["variant"].to_numpy()[row_indices] + window_offsets).astype(np.int32)


def decode_genotype_counts(batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Decode the per-variant counts of `batch`, whose rows must all have the same format version.

    Returns:
        The variant indices, a mask of the variants that are stored as dosages, and a (3, variants) array of
        the call count, the dosage sum and the sum of squared dosages.
    """
    row_indices, variant_indices = _expand_variant_masks(batch)
    if batch["tallies"].null_count:  # format 1
        moments = np.array([batch[name].to_numpy() for name in ("called", "total", "squares")])
    else:
        scaled_moments = np.frombuffer(b"".join(batch["tallies"].to_pylist()), "<u4").reshape(-1, 3)
        moments = (scaled_moments / _COUNT_SCALE_FACTORS).T
    return variant_indices, batch["bits"].to_numpy()[row_indices] == DOSAGE_BITS, moments


def decode_genotype_rows(
    batch: pa.RecordBatch, sample_count: int, variants_per_chunk: int
) -> Iterator[ShardGenotypes]:
    """Decode the rows of one shard of `sample_count` samples, about `variants_per_chunk` variants at a time.

    Rows with different encodings are yielded separately. A corrupt row raises a `ValueError`.
    """
    shard_id = batch["shard"][0].as_py()
    row_by_variant, all_variant_indices = _expand_variant_masks(batch)
    # A row's encoding is 0 for patterns, and otherwise its bits per call.
    encoding_by_row = np.where(batch["patterns"].is_valid(), 0, batch["bits"])
    variant_counts = np.bincount(row_by_variant)
    row_starts = variant_counts.cumsum() - variant_counts
    chunk_by_row = (row_starts // variants_per_chunk).tolist()
    for _, row_group in groupby(range(len(batch)), chunk_by_row.__getitem__):
        chunk_rows = np.array(list(row_group))
        chunk_slice = slice(
            row_starts[chunk_rows[0]], row_starts[chunk_rows[-1]] + variant_counts[chunk_rows[-1]]
        )
        for encoding in np.unique(encoding_by_row[chunk_rows]).tolist():
            row_indices = chunk_rows[encoding_by_row[chunk_rows] == encoding]
            has_encoding = encoding_by_row[row_by_variant[chunk_slice]] == encoding
            variant_indices = all_variant_indices[chunk_slice][has_encoding]
            if encoding:
                yield ShardGenotypes(
                    shard_id,
                    variant_indices,
                    _decode_packed_genotypes(
                        batch, row_indices, variant_counts[row_indices], encoding, sample_count
                    ),
                )
                continue
            # The position of each variant in the concatenated windows of `row_indices`.
            variant_offsets = (
                VARIANTS_PER_WINDOW * np.repeat(np.arange(len(row_indices)), variant_counts[row_indices])
                + variant_indices % VARIANTS_PER_WINDOW
            )
            patterns = _unpack_to_buffer(batch["patterns"], row_indices)
            if batch["cells"].null_count == len(batch):
                remainders = [np.empty((2, 0), np.uint8)] * len(row_indices)
            else:
                remainders = [
                    value.reshape(2, -1) for value in _decompress_values(batch["cells"], row_indices)
                ]
            yield ShardGenotypes(
                shard_id,
                variant_indices,
                PatternGenotypes.from_encoded(*patterns, remainders, variant_offsets, sample_count),
            )


def _decode_packed_genotypes(
    batch: pa.RecordBatch,
    row_indices: np.ndarray,
    variant_counts: np.ndarray,
    bits_per_call: int,
    sample_count: int,
) -> PackedGenotypes:
    """Decode the rows at `row_indices`, which are not pattern-encoded and store `variant_counts` variants."""
    bytes_per_variant = -(-sample_count * bits_per_call // 8)
    # Arrow's memory pool reuses buffers, whereas numpy would fault in new pages for each allocation.
    buffer = pa.allocate_buffer(int(variant_counts.sum()) * bytes_per_variant)
    packed_calls = np.frombuffer(buffer, np.uint8).reshape(-1, bytes_per_variant)
    if batch["members"].null_count:  # format 1
        is_valid = sparse_decode(*_get_binary_offsets(batch["calls"], row_indices), packed_calls)
    else:
        is_valid = True
        payloads = _decompress_values(batch["cells"], row_indices)
        for payload, variant_count, stop in zip(
            payloads, variant_counts.tolist(), variant_counts.cumsum().tolist(), strict=True
        ):
            header_size = 2 * variant_count  # one uint16 byte length per variant
            offsets = np.zeros(variant_count + 1, np.int32)
            offsets[1:] = payload[:header_size].view("<u2").cumsum()
            is_valid &= sparse_decode(
                payload[header_size:], offsets[:-1], offsets[1:], packed_calls[stop - variant_count : stop]
            )
    if not is_valid:
        raise ValueError("the encoded calls of a variant have the wrong length")
    packed_calls.flags.writeable = False
    return PackedGenotypes(packed_calls, bits_per_call, sample_count)
