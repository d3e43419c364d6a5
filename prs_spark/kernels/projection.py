"""Per-variant weighted sums over samples, computed directly from packed hard calls."""

import numpy as np

from prs_spark.kernels import kernel, kernel_without_fastmath
from prs_spark.kernels.simd import (
    LANES,
    add,
    allocate_aligned_zeros,
    load,
    load_word,
    multiply_scalar,
    prefetch,
    store,
    to_float64,
)
from prs_spark.kernels.window_codec import find_first_flagged_call

_SAMPLES_PER_CACHE_LINE = 256  # in one cache line of calls
_PAIR_TABLE_SIZE = 16 * LANES  # the lookup table of one pair of samples: 16 combinations of calls
_EVEN_BITS = np.uint64(0x5555555555555555)
_ONE = np.uint64(1)
_FLUSH_CACHE_LINES = 8  # float32 sums are flushed into float64 after this many cache lines


@kernel
def _load_padded_word(calls: np.ndarray, row: int, start_byte: int) -> np.uint64:
    """Return the 32 calls of `row` from `start_byte` on as one word, with zeros beyond the end of the row."""
    row_bytes = calls.shape[1]
    if start_byte + 8 <= row_bytes:
        return load_word(calls, row * row_bytes + start_byte)
    word = np.uint64(0)
    for byte in range(start_byte, row_bytes):
        word |= np.uint64(calls[row, byte]) << np.uint64(8 * (byte - start_byte))
    return word


@kernel
def _fill_pair_tables(sample_values: np.ndarray, first_sample: int, tables: np.ndarray) -> None:
    """Fill the lookup tables of the 16 pairs of samples that start at `first_sample`.

    A table holds the pair's sum of copies x `sample_values` for each combination of its two calls. A missing
    call adds nothing, and the entries that are always 0 are not written.
    """
    for pair in range(16):
        first_values = load(sample_values, (first_sample + 2 * pair) * LANES)
        second_values = load(sample_values, (first_sample + 2 * pair + 1) * LANES)
        table_offset = pair * _PAIR_TABLE_SIZE
        store(tables, table_offset + LANES, first_values)
        store(tables, table_offset + 2 * LANES, add(first_values, first_values))
        for first_call in range(4):
            first_contribution = load(tables, table_offset + first_call * LANES)
            store(tables, table_offset + (4 + first_call) * LANES, add(first_contribution, second_values))
            store(
                tables,
                table_offset + (8 + first_call) * LANES,
                add(first_contribution, add(second_values, second_values)),
            )
            store(tables, table_offset + (12 + first_call) * LANES, first_contribution)


@kernel_without_fastmath
def _project_lane_group(
    calls: np.ndarray,
    row_indices: np.ndarray,
    swap_masks: np.ndarray,
    imputed_copies: np.ndarray,
    sample_values: np.ndarray,
    tables: np.ndarray,
) -> np.ndarray:
    """Return the sum over samples of copies x `sample_values` (samples, 16), as (rows, 16).

    A missing call counts as its row's `imputed_copies`. A row's entry of `swap_masks` is `_EVEN_BITS` to
    count the other allele, or else 0. `tables` is a scratch buffer of 4,096 floats, initially zero.
    """
    out = np.zeros((len(row_indices), LANES))
    partial_sums = np.zeros((len(row_indices), LANES), np.float32)
    words = np.empty((8, len(row_indices) + 8), np.uint64)
    row_bytes = calls.shape[1]
    cache_line_count = -(-row_bytes // 64)
    for cache_line in range(cache_line_count):
        for row in range(len(row_indices)):
            if 64 * cache_line + 64 <= row_bytes:
                prefetch(calls, row_indices[row] * row_bytes + 64 * cache_line + 128)
                for word_index in range(8):
                    words[word_index, row] = load_word(
                        calls, row_indices[row] * row_bytes + 64 * cache_line + 8 * word_index
                    )
            else:
                for word_index in range(8):
                    words[word_index, row] = _load_padded_word(
                        calls, row_indices[row], 64 * cache_line + 8 * word_index
                    )
        for word_index in range(8):
            first_sample = _SAMPLES_PER_CACHE_LINE * cache_line + 32 * word_index
            _fill_pair_tables(sample_values, first_sample, tables)
            for row in range(len(row_indices)):
                word = words[word_index, row]
                word ^= (~word & swap_masks[row]) << _ONE
                total = load(partial_sums, row * LANES)
                for pair in range(0, 16, 4):
                    pair_calls = np.int64(word >> np.uint64(4 * pair))
                    table_offset = pair * _PAIR_TABLE_SIZE
                    term0 = load(tables, table_offset + (pair_calls & 15) * LANES)
                    term1 = load(tables, table_offset + _PAIR_TABLE_SIZE + (pair_calls >> 4 & 15) * LANES)
                    term2 = load(tables, table_offset + 2 * _PAIR_TABLE_SIZE + (pair_calls >> 8 & 15) * LANES)
                    term3 = load(
                        tables, table_offset + 3 * _PAIR_TABLE_SIZE + (pair_calls >> 12 & 15) * LANES
                    )
                    total = add(total, add(add(term0, term1), add(term2, term3)))
                missing_bits = word & (word >> _ONE) & _EVEN_BITS
                while missing_bits:
                    sample = first_sample + find_first_flagged_call(missing_bits)
                    total = add(
                        total, multiply_scalar(load(sample_values, sample * LANES), imputed_copies[row])
                    )
                    missing_bits &= missing_bits - _ONE
                store(partial_sums, row * LANES, total)
        if cache_line % _FLUSH_CACHE_LINES == _FLUSH_CACHE_LINES - 1 or cache_line == cache_line_count - 1:
            for row in range(len(row_indices)):
                for lane in range(LANES):
                    out[row, lane] += partial_sums[row, lane]
                    partial_sums[row, lane] = 0
    return out


@kernel
def _sum_columns(lane_groups: np.ndarray) -> np.ndarray:
    """Sum `lane_groups` (groups, samples, 16) over the samples, in float64."""
    sums = np.zeros((len(lane_groups), LANES))
    for group in range(len(lane_groups)):
        total = load(sums, group * LANES)
        for sample in range(lane_groups.shape[1]):
            total = add(total, to_float64(load(lane_groups[group], sample * LANES)))
        store(sums, group * LANES, total)
    return sums


def project_calls(
    calls: np.ndarray, row_indices: np.ndarray, means: np.ndarray, lane_groups: np.ndarray
) -> np.ndarray:
    """Implement `GenotypeMatrix.project` for the rows `row_indices` of packed hard `calls`.

    The minor allele is counted and the sign restored afterwards, which keeps the float32 sums precise.
    """
    is_major = means > 1
    minor_means = np.where(is_major, 2 - means, means).astype(np.float32)
    tables = allocate_aligned_zeros((16 * _PAIR_TABLE_SIZE,))
    sums = np.hstack(
        [
            _project_lane_group(calls, row_indices, is_major * _EVEN_BITS, minor_means, lane_group, tables)
            for lane_group in lane_groups
        ]
    )
    if minor_means.any():
        sums -= np.outer(minor_means, _sum_columns(lane_groups))
    return sums * np.where(is_major, -1, 1)[:, None]


def to_lane_groups(values: np.ndarray, sample_count: int, sample_offsets: np.ndarray | slice) -> np.ndarray:
    """Rearrange `values` (rows, columns) into groups of 16 columns, as float32 (groups, samples, 16).

    `sample_offsets` gives each row's sample. The other samples, and the padding of both axes, are zero.
    """
    lane_groups = allocate_aligned_zeros(
        (
            -(-values.shape[1] // LANES),
            -(-sample_count // _SAMPLES_PER_CACHE_LINE) * _SAMPLES_PER_CACHE_LINE,
            LANES,
        )
    )
    for group_index, lane_group in enumerate(lane_groups):
        group_columns = values[:, group_index * LANES : (group_index + 1) * LANES]
        lane_group[sample_offsets, : group_columns.shape[1]] = group_columns
    return lane_groups
