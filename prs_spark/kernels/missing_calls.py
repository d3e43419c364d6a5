"""Kernels that list missing calls and accumulate per-sample sums over them, such as missing variance.

Missing calls are rare, so they are listed first and only those samples are visited. `sample_indices[ranges[i,
0] : ranges[i, 1]]` are the samples with a missing call in row or term i.
"""

import numpy as np

from prs_spark.kernels import kernel
from prs_spark.kernels.genotype_codec import HARD_CALL_BITS
from prs_spark.kernels.prs_cs_sampler import dot
from prs_spark.kernels.simd import (
    LANES,
    add,
    count_bits,
    load,
    load_word,
    multiply_scalar,
    prefetch,
    store,
    to_float64,
)

_EVEN_BITS = np.uint64(0x5555555555555555)
_LOW_SEVEN_BITS = np.uint64(0x7F7F7F7F7F7F7F7F)
_BYTE_LOW_BITS = np.uint64(0x0101010101010101)
_ONE = np.uint64(1)
_SAMPLES_PER_TILE = 64  # samples whose values stay in the cache
_PREFETCH_DISTANCE = 8  # how many samples ahead the sums are prefetched


@kernel
def _get_missing_bits(word: np.uint64, bits_per_call: int) -> np.uint64:
    """Return a word with one bit set per missing call of `word`. Missing is all ones in both encodings."""
    if bits_per_call == HARD_CALL_BITS:
        return word & (word >> _ONE) & _EVEN_BITS
    return ((word & _LOW_SEVEN_BITS) + _BYTE_LOW_BITS) & word & ~_LOW_SEVEN_BITS


@kernel
def _list_missing_in_row(
    packed_row: np.ndarray, bits_per_call: int, word_indices: np.ndarray, out: np.ndarray
) -> int:
    """Write the indices of the samples with a missing call to `out`, and return their count.

    The padding in the last byte counts as missing. `word_indices` is a scratch buffer.
    """
    flagged_word_count = 0
    for word_index in range(len(packed_row) // 8):
        word_indices[flagged_word_count] = word_index
        # Increment without a branch, which would often be mispredicted.
        flagged_word_count += _get_missing_bits(load_word(packed_row, 8 * word_index), bits_per_call) != 0
    log2_bits_per_call = 1 if bits_per_call == HARD_CALL_BITS else 3
    missing_count = 0
    for word_index in word_indices[:flagged_word_count]:
        missing_bits = _get_missing_bits(load_word(packed_row, 8 * word_index), bits_per_call)
        while missing_bits:
            out[missing_count] = (
                64 * word_index + np.int64(count_bits(~missing_bits & (missing_bits - _ONE)))
            ) >> log2_bits_per_call
            missing_count += 1
            missing_bits &= missing_bits - _ONE
    missing_code = (1 << bits_per_call) - 1
    for bit in range(len(packed_row) // 8 * 64, 8 * len(packed_row), bits_per_call):
        if (packed_row[bit >> 3] >> (bit & 7)) & missing_code == missing_code:
            out[missing_count] = bit >> log2_bits_per_call
            missing_count += 1
    return missing_count


@kernel
def list_missing_calls(
    packed_rows: np.ndarray, bits_per_call: int, sample_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `ranges` (rows, 2) and `sample_indices`, which list each row's samples with a missing call."""
    word_indices = np.empty(packed_rows.shape[1] // 8 + 1, np.int32)
    ranges = np.empty((len(packed_rows), 2), np.int64)
    sample_indices = np.empty(len(packed_rows) * sample_count + 4, np.uint16)
    missing_count = 0
    for row in range(len(packed_rows)):
        ranges[row, 0] = missing_count
        missing_count += _list_missing_in_row(
            packed_rows[row], bits_per_call, word_indices, sample_indices[missing_count:]
        ) - (8 * packed_rows.shape[1] // bits_per_call - sample_count)
        ranges[row, 1] = missing_count
    return ranges, sample_indices[:missing_count]


@kernel
def add_missing_variance_by_model(
    ranges: np.ndarray,
    sample_indices: np.ndarray,
    model_indices: np.ndarray,
    variances: np.ndarray,
    missing_variance: np.ndarray,
) -> None:
    """Add each term's variance to `missing_variance` (models, samples) at the term's missing calls.

    `model_indices` gives each term's row of `missing_variance`.
    """
    for term in range(len(ranges)):
        model_row = missing_variance[model_indices[term]]
        for sample in sample_indices[ranges[term, 0] : ranges[term, 1]]:
            model_row[sample] += variances[term]


@kernel
def add_missing_variance_by_sample(
    ranges: np.ndarray, sample_indices: np.ndarray, variances: np.ndarray, missing_variance: np.ndarray
) -> None:
    """Add `variances` (rows, models) to `missing_variance` (samples, models) at each row's missing calls.

    The number of models must be a multiple of 16.
    """
    model_count = missing_variance.shape[1]
    for row in range(len(ranges)):
        for entry in range(ranges[row, 0], ranges[row, 1]):
            prefetched_sample = sample_indices[min(entry + _PREFETCH_DISTANCE, len(sample_indices) - 1)]
            for lane in range(0, model_count, LANES):
                prefetch(missing_variance, prefetched_sample * model_count + lane)
                offset = sample_indices[entry] * model_count + lane
                store(
                    missing_variance,
                    offset,
                    add(load(missing_variance, offset), load(variances, row * model_count + lane)),
                )


@kernel
def sum_missing_cross_products(
    ranges: np.ndarray, sample_indices: np.ndarray, lane_groups: np.ndarray, leading_column_count: int
) -> np.ndarray:
    """Sum the cross-products of the columns of `lane_groups` (groups, samples, 16) over missing calls.

    Returns:
        An array (rows, leading_column_count + 1, columns). For each row, it holds the products of each
        leading column with all columns, followed by the squares of all columns.
    """
    column_count = len(lane_groups) * LANES
    out = np.zeros((len(ranges), leading_column_count + 1, column_count))
    values = np.empty((_SAMPLES_PER_TILE, column_count))
    for row in range(len(ranges)):
        for start in range(ranges[row, 0], ranges[row, 1], _SAMPLES_PER_TILE):
            entry_count = min(_SAMPLES_PER_TILE, ranges[row, 1] - start)
            for group in range(len(lane_groups)):
                for entry in range(entry_count):
                    sample_values = load(
                        lane_groups, (group * lane_groups.shape[1] + sample_indices[start + entry]) * LANES
                    )
                    store(values, entry * column_count + group * LANES, to_float64(sample_values))
            for lane in range(0, column_count, LANES):
                for column in range(leading_column_count):
                    offset = (row * (leading_column_count + 1) + column) * column_count + lane
                    total = load(out, offset)
                    for entry in range(entry_count):
                        total = add(
                            total,
                            multiply_scalar(load(values, entry * column_count + lane), values[entry, column]),
                        )
                    store(out, offset, total)
            squares = out[row, leading_column_count]
            for entry in range(entry_count):
                for column in range(column_count):
                    squares[column] += values[entry, column] ** 2
    return out


@kernel
def accumulate_term_variances(
    row_indices: np.ndarray,
    term_indices: np.ndarray,
    genotype_variances: np.ndarray,
    weights: np.ndarray,
    first_model: int,
    out: np.ndarray,
) -> None:
    """Add genotype variance x weight² of the terms `term_indices` to the rows `row_indices` of `out`.

    `weights` is (terms, models). Its models are the columns of `out` (rows, models) from `first_model` on.
    """
    for entry in range(len(row_indices)):
        row_variances = out[row_indices[entry]][first_model:]
        term_weights = weights[term_indices[entry]]
        for model in range(len(term_weights)):
            row_variances[model] += genotype_variances[term_indices[entry]] * term_weights[model] ** 2


@kernel
def add_imputed_by_model(
    ranges: np.ndarray,
    sample_indices: np.ndarray,
    model_indices: np.ndarray,
    coefficients: np.ndarray,
    design: np.ndarray,
    score_sums: np.ndarray,
) -> None:
    """Add `coefficients[term] @ design[sample]` to `score_sums` (models, samples) at each missing call.

    `model_indices` gives each term's row of `score_sums`.
    """
    for term in range(len(ranges)):
        for sample in sample_indices[ranges[term, 0] : ranges[term, 1]]:
            score_sums[model_indices[term], sample] += dot(coefficients[term], design[sample])


@kernel
def add_imputed_by_sample(
    ranges: np.ndarray,
    sample_indices: np.ndarray,
    weights: np.ndarray,
    coefficients: np.ndarray,
    design: np.ndarray,
    score_sums: np.ndarray,
) -> None:
    """Add `coefficients[term] @ design[sample] * weights[term]` to `score_sums[sample]` at missing calls."""
    for term in range(len(ranges)):
        for sample in sample_indices[ranges[term, 0] : ranges[term, 1]]:
            imputed_value = np.float32(dot(coefficients[term], design[sample]))
            for model in range(weights.shape[1]):
                score_sums[sample, model] += imputed_value * weights[term, model]
