"""Accumulation of weighted genotypes into per-sample score sums, directly from the packed bytes.

A term has four values: what it adds for 0, 1 and 2 copies and for a missing call. A fractional dosage is
interpolated linearly between the two adjacent values. Sums are in sample order, padded to a multiple of four
samples. A quad is four consecutive terms, which share one 256-entry lookup table.
"""

import math

import numpy as np

from prs_spark.kernels import kernel
from prs_spark.kernels.blas import add_product
from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE
from prs_spark.kernels.simd import LANES, add, allocate_aligned_zeros, load, load_scalar, load_word, store

_TABLES_PER_PASS = 8  # quads whose lookup tables are in use at once
_TABLE_SIZE = 256 * LANES
_SAMPLES_PER_TILE = 8192  # samples whose sums stay in the second-level cache
_BYTE_LOW_BITS = np.uint64(0x0101010101010101)
_BYTE_HIGH_BITS = np.uint64(0x8080808080808080)
_MIN_TERMS_FOR_FOUR_TABLES = 12  # below this many terms, one table at a time is quicker than four
_DOSAGE_TILE_TERMS = 256  # terms that are decoded at once
_DOSAGE_TILE_SAMPLES = 528  # samples that are decoded at once; a power of two would cause cache conflicts
_ROW_PADDING_BYTES = 192  # between rows of table indices, to avoid cache set conflicts


@kernel
def _interleave_calls(calls: np.ndarray, row_indices: np.ndarray, out: np.ndarray) -> None:
    """Write one byte per sample to `out`, which holds its 2-bit calls at the four variants `row_indices`."""
    row0 = calls[row_indices[0]]
    row1 = calls[row_indices[1]]
    row2 = calls[row_indices[2]]
    row3 = calls[row_indices[3]]
    words = out.view(np.uint32)
    for byte in range(len(row0)):
        # Transpose the 4 x 4 matrix of 2-bit calls.
        word = np.uint32(
            np.uint32(row0[byte])
            | np.uint32(row1[byte]) << 8
            | np.uint32(row2[byte]) << 16
            | np.uint32(row3[byte]) << 24
        )
        swap_bits = np.uint32((word ^ (word >> 6)) & 0x00CC00CC)
        word = np.uint32(word ^ swap_bits ^ (swap_bits << 6))
        swap_bits = np.uint32((word ^ (word >> 12)) & 0x0000F0F0)
        words[byte] = word ^ swap_bits ^ (swap_bits << 12)


@kernel
def _pad_to_multiple(array: np.ndarray, multiple: int) -> np.ndarray:
    """Return a copy of `array` whose first axis is padded with zeros to a multiple of `multiple`."""
    padded = np.zeros((-(-len(array) // multiple) * multiple, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


@kernel
def _add_calls(
    calls: np.ndarray, row_indices: np.ndarray, term_values: np.ndarray, score_sums: np.ndarray
) -> None:
    """Add one model's `term_values` (terms, 4) at `calls[row_indices]` to float64 `score_sums` (samples,)."""
    if len(row_indices) < _MIN_TERMS_FOR_FOUR_TABLES:
        codes = np.empty(len(score_sums), np.uint8)
        table = np.empty(256)
        row_indices = _pad_to_multiple(row_indices, 4)
        term_values = _pad_to_multiple(term_values, 4)
        for first_term in range(0, len(row_indices), 4):
            _interleave_calls(calls, row_indices[first_term : first_term + 4], codes)
            _fill_lookup_table(term_values[first_term : first_term + 4], table)
            for sample in range(len(score_sums)):
                score_sums[sample] += load_scalar(table, codes[sample])
        return
    row_indices = _pad_to_multiple(row_indices, 16)
    term_values = _pad_to_multiple(term_values, 16)
    quad_codes = np.empty((4, len(score_sums) + _ROW_PADDING_BYTES), np.uint8)
    tables = np.empty((4, 256))
    codes0 = quad_codes[0]
    codes1 = quad_codes[1]
    codes2 = quad_codes[2]
    codes3 = quad_codes[3]
    table0 = tables[0]
    table1 = tables[1]
    table2 = tables[2]
    table3 = tables[3]
    for first_term in range(0, len(row_indices), 16):
        for quad in range(4):
            quad_slice = slice(first_term + 4 * quad, first_term + 4 * quad + 4)
            _interleave_calls(calls, row_indices[quad_slice], quad_codes[quad])
            _fill_lookup_table(term_values[quad_slice], tables[quad])
        for sample in range(len(score_sums)):
            score_sums[sample] += (
                load_scalar(table0, codes0[sample]) + load_scalar(table1, codes1[sample])
            ) + (load_scalar(table2, codes2[sample]) + load_scalar(table3, codes3[sample]))


@kernel
def _fill_lookup_table(term_values: np.ndarray, table: np.ndarray) -> None:
    """Write the sum of four terms' `term_values` (4, 4) to `table`, for all 256 combinations of calls."""
    for code in range(16):
        table[code] = term_values[0, code & 3] + term_values[1, code >> 2]
    for high_code in range(15, -1, -1):
        high_sum = term_values[2, high_code & 3] + term_values[3, high_code >> 2]
        for low_code in range(16):
            table[16 * high_code + low_code] = table[low_code] + high_sum


@kernel
def _add_dosages(
    dosages: np.ndarray, row_indices: np.ndarray, term_values: np.ndarray, score_sums: np.ndarray
) -> None:
    """Add one model's `term_values` (terms, 4) at `dosages[row_indices]` to `score_sums` (samples,)."""
    row_indices = _pad_to_multiple(row_indices, 4)
    term_values = _pad_to_multiple(term_values, 4)
    tables = np.empty((4, 256))
    table0 = tables[0]
    table1 = tables[1]
    table2 = tables[2]
    table3 = tables[3]
    for first_term in range(0, len(row_indices), 4):
        for term in range(4):
            zero_copy_value, one_copy_value, two_copy_value, missing_value = term_values[first_term + term]
            table = tables[term]
            for step in range(DOSAGE_SCALE):
                table[step] = zero_copy_value + (one_copy_value - zero_copy_value) * (step / DOSAGE_SCALE)
                table[DOSAGE_SCALE + step] = one_copy_value + (two_copy_value - one_copy_value) * (
                    step / DOSAGE_SCALE
                )
            table[2 * DOSAGE_SCALE] = two_copy_value
            table[MISSING_DOSAGE] = missing_value
        row0 = dosages[row_indices[first_term]]
        row1 = dosages[row_indices[first_term + 1]]
        row2 = dosages[row_indices[first_term + 2]]
        row3 = dosages[row_indices[first_term + 3]]
        for sample in range(len(row0)):
            score_sums[sample] += (load_scalar(table0, row0[sample]) + load_scalar(table1, row1[sample])) + (
                load_scalar(table2, row2[sample]) + load_scalar(table3, row3[sample])
            )


@kernel
def _find_run_end(values: np.ndarray, start: int) -> int:
    """Return the index of the first value after `start` that differs from `values[start]`, or the length."""
    stop = start + 1
    while stop < len(values) and values[stop] == values[start]:
        stop += 1
    return stop


@kernel
def add_calls_by_model(
    calls: np.ndarray,
    row_indices: np.ndarray,
    model_indices: np.ndarray,
    term_values: np.ndarray,
    score_sums: np.ndarray,
) -> None:
    """Add the terms of several models, at packed hard `calls`, to `score_sums` (models, samples).

    Each term has an entry of `row_indices`, of `model_indices` and of `term_values` (terms, 4). The terms
    must be sorted by model.
    """
    start = 0
    while start < len(model_indices):
        stop = _find_run_end(model_indices, start)
        _add_calls(calls, row_indices[start:stop], term_values[start:stop], score_sums[model_indices[start]])
        start = stop


@kernel
def add_dosages_by_model(
    dosages: np.ndarray,
    row_indices: np.ndarray,
    model_indices: np.ndarray,
    term_values: np.ndarray,
    score_sums: np.ndarray,
) -> None:
    """Add the terms of several models, at dosage bytes, to `score_sums`. See `add_calls_by_model`."""
    start = 0
    while start < len(model_indices):
        stop = _find_run_end(model_indices, start)
        _add_dosages(
            dosages, row_indices[start:stop], term_values[start:stop], score_sums[model_indices[start]]
        )
        start = stop


@kernel
def _add_calls_in_lanes(
    calls: np.ndarray,
    row_indices: np.ndarray,
    term_values: np.ndarray,
    tables: np.ndarray,
    lane_sums: np.ndarray,
) -> None:
    """Add `term_values` (groups, terms, 4, 16) at `calls[row_indices]` to `lane_sums` (groups, samples, 16).

    The terms must be padded to a multiple of 32. One lookup in the scratch buffer `tables` adds four variants
    for 16 models.
    """
    sample_count = lane_sums.shape[1]
    quad_count = len(row_indices) // 4
    quad_codes = np.empty((quad_count, sample_count + _ROW_PADDING_BYTES), np.uint8)
    for quad in range(quad_count):
        _interleave_calls(calls, row_indices[4 * quad : 4 * quad + 4], quad_codes[quad])
    for start in range(0, sample_count, _SAMPLES_PER_TILE):
        for lane_group in range(len(lane_sums)):
            for first_quad in range(0, quad_count, _TABLES_PER_PASS):
                for quad in range(_TABLES_PER_PASS):
                    _fill_lane_table(
                        term_values[lane_group, 4 * (first_quad + quad) :], tables[quad * _TABLE_SIZE :]
                    )
                _add_lane_lookups(
                    quad_codes[first_quad:],
                    start,
                    tables,
                    lane_sums[lane_group, start : start + _SAMPLES_PER_TILE],
                )


@kernel
def _add_lane_lookups(quad_codes: np.ndarray, first_sample: int, tables: np.ndarray, out: np.ndarray) -> None:
    """Add each sample's entries of eight lookup `tables` to `out` (samples, 16).

    `quad_codes` (quads, samples) holds the table indices, which are read from `first_sample` on.
    """
    codes0 = quad_codes[0][first_sample:]
    codes1 = quad_codes[1][first_sample:]
    codes2 = quad_codes[2][first_sample:]
    codes3 = quad_codes[3][first_sample:]
    codes4 = quad_codes[4][first_sample:]
    codes5 = quad_codes[5][first_sample:]
    codes6 = quad_codes[6][first_sample:]
    codes7 = quad_codes[7][first_sample:]
    for sample in range(len(out)):
        sum01 = add(load(tables, codes0[sample] * LANES), load(tables, _TABLE_SIZE + codes1[sample] * LANES))
        sum23 = add(
            load(tables, 2 * _TABLE_SIZE + codes2[sample] * LANES),
            load(tables, 3 * _TABLE_SIZE + codes3[sample] * LANES),
        )
        sum45 = add(
            load(tables, 4 * _TABLE_SIZE + codes4[sample] * LANES),
            load(tables, 5 * _TABLE_SIZE + codes5[sample] * LANES),
        )
        sum67 = add(
            load(tables, 6 * _TABLE_SIZE + codes6[sample] * LANES),
            load(tables, 7 * _TABLE_SIZE + codes7[sample] * LANES),
        )
        store(out, sample * LANES, add(load(out, sample * LANES), add(add(sum01, sum23), add(sum45, sum67))))


@kernel
def _fill_lane_table(term_values: np.ndarray, table: np.ndarray) -> None:
    """Write the sum of four terms to `table` (256, 16), for all combinations of calls and 16 models."""
    for code in range(16):
        store(
            table,
            code * LANES,
            add(load(term_values, (code & 3) * LANES), load(term_values, (4 + (code >> 2)) * LANES)),
        )
    for high_code in range(15, -1, -1):
        high_sum = add(
            load(term_values, (8 + (high_code & 3)) * LANES),
            load(term_values, (12 + (high_code >> 2)) * LANES),
        )
        for low_code in range(16):
            store(table, (16 * high_code + low_code) * LANES, add(load(table, low_code * LANES), high_sum))


@kernel
def accumulate_term_values(
    row_indices: np.ndarray,
    term_indices: np.ndarray,
    coding: np.ndarray,
    weights: np.ndarray,
    first_model: int,
    term_values: np.ndarray,
    intercepts: np.ndarray,
) -> None:
    """Add `coding` x `weights` of the terms `term_indices` to the rows `row_indices` of `term_values`.

    `coding` is (terms, 4), and `weights` is (terms, models). Its models are those of `term_values` (rows, 4,
    models) from `first_model` on. The value of a missing call is subtracted from the others and added to
    `intercepts`. That centres the values, which keeps float32 sums precise.
    """
    model_intercepts = intercepts[first_model:]
    for entry in range(len(row_indices)):
        term_weights = weights[term_indices[entry]]
        imputed_value = coding[term_indices[entry], 3]
        for model in range(len(term_weights)):
            model_intercepts[model] += np.float64(imputed_value) * term_weights[model]
        for call in range(3):
            call_values = term_values[row_indices[entry], call][first_model:]
            centred_coding = coding[term_indices[entry], call] - imputed_value
            for model in range(len(term_weights)):
                call_values[model] += centred_coding * term_weights[model]


@kernel
def _decode_tile(
    dosages: np.ndarray,
    row_indices: np.ndarray,
    first_sample: int,
    means: np.ndarray,
    missing_values: np.ndarray,
    tile: np.ndarray,
    score_sums: np.ndarray,
) -> None:
    """Write copies minus `means` to `tile` (terms, samples), for the samples from `first_sample` on.

    A missing dosage becomes 0 in `tile`, and its term's row of `missing_values` (terms, models) is added to
    `score_sums` (samples, models).
    """
    dosage_unit = np.float32(1 / DOSAGE_SCALE)
    for term in range(len(row_indices)):
        row = dosages[row_indices[term]][first_sample : first_sample + tile.shape[1]]
        tile_row = tile[term]
        mean = means[term]
        for sample in range(len(row)):
            tile_row[sample] = np.float32(np.int32(row[sample])) * dosage_unit - mean
        for word_start in range(0, len(row), 8):
            if word_start + 8 <= len(row):
                word = load_word(row, word_start)
                if not (~word - _BYTE_LOW_BITS) & word & _BYTE_HIGH_BITS:  # no byte is 255
                    continue
            for sample in range(word_start, min(word_start + 8, len(row))):
                if row[sample] == MISSING_DOSAGE:
                    tile_row[sample] = 0
                    for lane in range(0, score_sums.shape[1], LANES):
                        offset = sample * score_sums.shape[1] + lane
                        store(
                            score_sums,
                            offset,
                            add(
                                load(score_sums, offset),
                                load(missing_values, term * missing_values.shape[1] + lane),
                            ),
                        )


@kernel
def flush_sums(partial_sums: np.ndarray, model_indices: np.ndarray, score_sums: np.ndarray) -> None:
    """Add float32 `partial_sums` (samples, models) to float64 `score_sums`, and reset them to zero.

    `model_indices` gives each model's row of `score_sums` (models, samples).
    """
    for start in range(0, len(partial_sums), 256):
        tile = partial_sums[start : start + 256]
        for model in range(len(model_indices)):
            model_sums = score_sums[model_indices[model]][start:]
            for sample in range(len(tile)):
                model_sums[sample] += tile[sample, model]
        tile[:] = 0


class ModelBatchSums:
    """The float32 score sums of a model batch, in lane groups of 16 models.

    Its methods take `term_values` of the shape (terms, 4, models).
    """

    def __init__(self, model_count: int, sample_count: int) -> None:
        self.padded_model_count = -(-model_count // LANES) * LANES
        self.padded_sample_count = -(-sample_count // 4) * 4
        self.lane_sums = allocate_aligned_zeros(
            (self.padded_model_count // LANES, self.padded_sample_count, LANES)
        )
        self.dosage_sums: np.ndarray | None = None  # (samples, models), as BLAS needs them
        self.intercepts = np.zeros(self.padded_model_count)
        self._buffer = allocate_aligned_zeros((0,))

    def get_buffer(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return an aligned float32 scratch array of `shape`, whose memory later calls reuse."""
        size = math.prod(shape)
        if size > len(self._buffer):
            self._buffer = allocate_aligned_zeros((size,))
        return self._buffer[:size].reshape(shape)

    def add_calls(self, calls: np.ndarray, row_indices: np.ndarray, term_values: np.ndarray) -> None:
        """Add `term_values` at the rows `row_indices` of packed hard `calls`, through lookup tables."""
        padding = -len(row_indices) % (4 * _TABLES_PER_PASS)
        grouped_values = np.zeros((len(self.lane_sums), len(row_indices) + padding, 4, LANES), np.float32)
        grouped_values[:, : len(row_indices)] = term_values.reshape(len(row_indices), 4, -1, LANES).transpose(
            2, 0, 1, 3
        )
        tables = self.get_buffer((_TABLES_PER_PASS * _TABLE_SIZE,))
        _add_calls_in_lanes(calls, np.pad(row_indices, (0, padding)), grouped_values, tables, self.lane_sums)

    def add_dosages(self, dosages: np.ndarray, row_indices: np.ndarray, term_values: np.ndarray) -> None:
        """Add additive `term_values` at the rows `row_indices` of `dosages`, by BLAS products of tiles."""
        if self.dosage_sums is None:
            self.dosage_sums = allocate_aligned_zeros((self.padded_sample_count, self.padded_model_count))
        for first_term in range(0, len(row_indices), _DOSAGE_TILE_TERMS):
            tile_rows = row_indices[first_term : first_term + _DOSAGE_TILE_TERMS]
            zero_copy_value, one_copy_value, _, missing_value = term_values[
                first_term : first_term + _DOSAGE_TILE_TERMS
            ].transpose(1, 0, 2)
            slope = one_copy_value - zero_copy_value
            # Any centre gives the correct sum, but one near the mean minimises rounding error.
            means = (
                np.minimum(dosages[tile_rows, :256], 2 * DOSAGE_SCALE).mean(axis=1) / DOSAGE_SCALE
            ).astype(np.float32)
            value_at_mean = zero_copy_value + slope.astype(np.float64) * means[:, None]
            self.intercepts += value_at_mean.sum(axis=0)
            centred_missing_value = (missing_value - value_at_mean).astype(np.float32)
            for first_sample in range(0, dosages.shape[1], _DOSAGE_TILE_SAMPLES):
                tile_sums = self.dosage_sums[
                    first_sample : min(first_sample + _DOSAGE_TILE_SAMPLES, dosages.shape[1])
                ]
                tile = self.get_buffer((len(tile_rows), len(tile_sums)))
                _decode_tile(dosages, tile_rows, first_sample, means, centred_missing_value, tile, tile_sums)
                add_product(slope.T, tile.T, tile_sums.T)

    def flush(self, model_indices: np.ndarray, score_sums: np.ndarray) -> None:
        """Move the sums, except `intercepts`, into the rows `model_indices` of float64 `score_sums`."""
        for lane_group, group_sums in enumerate(self.lane_sums):
            flush_sums(group_sums, model_indices[lane_group * LANES : (lane_group + 1) * LANES], score_sums)
        if self.dosage_sums is not None:
            flush_sums(self.dosage_sums, model_indices, score_sums)
