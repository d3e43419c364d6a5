"""Sums over genotypes in the pattern encoding of `kernels.window_codec`.

A score is computed once per pattern, by applying the delta steps from parent to child, and then looked up for
each sample. A sum over samples runs in reverse: values are accumulated per pattern, and then from child to
parent. `row_indices` (windows, 32) gives each variant's row of `term_values`, `coding` or `out`, whose last
row is a placeholder for the variants that are not selected.
"""

import numpy as np

from prs_spark.kernels import kernel, kernel_without_fastmath
from prs_spark.kernels.genotype_codec import DOSAGE_SCALE
from prs_spark.kernels.simd import (
    LANES,
    add,
    count_trailing_zeros,
    load,
    load_scalar,
    multiply_scalar,
    store,
    subtract,
    to_float64,
)
from prs_spark.kernels.window_codec import (
    EVEN_BITS,
    STEP_NEW_CALL,
    STEP_OLD_CALL,
    STEP_SOURCE,
    STEP_TARGET,
    VARIANTS_PER_WINDOW,
    find_first_flagged_call,
    locate_remainder,
)

WINDOWS_PER_PASS = 4  # windows whose scores are added in one pass over the samples
_ONE = np.uint64(1)
_LANES = np.uint64(LANES)
_WORD_BITS = 64


@kernel_without_fastmath
def add_model_scores(
    pattern_indices: np.ndarray,
    delta_steps: np.ndarray,
    step_counts: np.ndarray,
    max_pattern_count: int,
    term_values: np.ndarray,
    score_sums: np.ndarray,
) -> None:
    """Add one model's scores to float64 `score_sums` (samples,).

    `term_values` (windows, 32 x 4) holds what each variant adds for 0, 1 and 2 copies and a missing call.
    """
    tables = np.zeros((WINDOWS_PER_PASS, max_pattern_count))
    table0 = tables[0]
    table1 = tables[1]
    table2 = tables[2]
    table3 = tables[3]
    last_window = len(pattern_indices) - 1
    for first_window in range(0, len(pattern_indices), WINDOWS_PER_PASS):
        for window in range(first_window, first_window + WINDOWS_PER_PASS):
            table = tables[window - first_window]
            if window > last_window:
                table[:] = 0
                continue
            window_values = term_values[window]
            table[0] = 0
            for variant in range(VARIANTS_PER_WINDOW):
                table[0] += window_values[4 * variant]
            for step in delta_steps[window, : step_counts[window]]:
                table[step[STEP_TARGET]] = table[step[STEP_SOURCE]] + (
                    window_values[step[STEP_NEW_CALL]] - window_values[step[STEP_OLD_CALL]]
                )
        indices0 = pattern_indices[first_window]
        indices1 = pattern_indices[min(first_window + 1, last_window)]
        indices2 = pattern_indices[min(first_window + 2, last_window)]
        indices3 = pattern_indices[min(first_window + 3, last_window)]
        for sample in range(len(indices0)):
            score_sums[sample] += (
                load_scalar(table0, indices0[sample]) + load_scalar(table1, indices1[sample])
            ) + (load_scalar(table2, indices2[sample]) + load_scalar(table3, indices3[sample]))


@kernel
def add_model_remainders(remainders: np.ndarray, term_values: np.ndarray, score_sums: np.ndarray) -> None:
    """Add the contribution of one window's dosage remainders to one model's `score_sums` (samples,).

    `term_values` (32 x 4,) is as in `add_model_scores`, and must be additive.
    """
    slopes = (term_values[1::4] - term_values[::4]) / DOSAGE_SCALE
    flat_index = np.uint64(0)
    for entry in range(remainders.shape[1]):
        flat_index += remainders[0, entry]
        variant, sample = locate_remainder(flat_index)
        if remainders[1, entry]:
            score_sums[sample] += slopes[variant] * np.int8(remainders[1, entry])


@kernel
def _fill_pattern_table(delta_steps: np.ndarray, window_values: np.ndarray, table: np.ndarray) -> None:
    """Write the scores of each pattern of one window to `table` (patterns, 16), for 16 models.

    `window_values` (32 x 4, 16) holds what each call at each variant adds.
    """
    base_score = load(window_values, 0)
    for variant in range(1, VARIANTS_PER_WINDOW):
        base_score = add(base_score, load(window_values, 4 * variant * LANES))
    store(table, 0, base_score)
    for step in range(len(delta_steps)):
        change = subtract(
            load(window_values, delta_steps[step, STEP_NEW_CALL] * LANES),
            load(window_values, delta_steps[step, STEP_OLD_CALL] * LANES),
        )
        store(
            table,
            delta_steps[step, STEP_TARGET] * LANES,
            add(load(table, delta_steps[step, STEP_SOURCE] * LANES), change),
        )


@kernel
def add_lane_scores(
    pattern_indices: np.ndarray,
    delta_steps: np.ndarray,
    step_counts: np.ndarray,
    row_indices: np.ndarray,
    term_values: np.ndarray,
    lane_group_index: int,
    tables: np.ndarray,
    score_sums: np.ndarray,
) -> None:
    """Add the scores of 16 models to float32 `score_sums` (samples, 16).

    `lane_group_index` selects the 16 models from `term_values` (rows, 4, models). `tables` (4, patterns, 16)
    is a scratch buffer.
    """
    window_values = np.empty((4 * VARIANTS_PER_WINDOW, LANES), np.float32)
    table0 = tables[0]
    table1 = tables[1]
    table2 = tables[2]
    table3 = tables[3]
    last_window = len(pattern_indices) - 1
    for first_window in range(0, len(pattern_indices), WINDOWS_PER_PASS):
        for window in range(first_window, first_window + WINDOWS_PER_PASS):
            if window > last_window:
                tables[window - first_window] = 0
                continue
            for call_index in range(4 * VARIANTS_PER_WINDOW):
                row = 4 * row_indices[window, call_index // 4] + call_index % 4
                store(
                    window_values,
                    call_index * LANES,
                    load(term_values, row * term_values.shape[2] + lane_group_index * LANES),
                )
            _fill_pattern_table(
                delta_steps[window, : step_counts[window]], window_values, tables[window - first_window]
            )
        indices0 = pattern_indices[first_window]
        indices1 = pattern_indices[min(first_window + 1, last_window)]
        indices2 = pattern_indices[min(first_window + 2, last_window)]
        indices3 = pattern_indices[min(first_window + 3, last_window)]
        for sample in range(len(indices0)):
            first_pair = add(load(table0, indices0[sample] * LANES), load(table1, indices1[sample] * LANES))
            second_pair = add(load(table2, indices2[sample] * LANES), load(table3, indices3[sample] * LANES))
            store(
                score_sums,
                sample * LANES,
                add(load(score_sums, sample * LANES), add(first_pair, second_pair)),
            )


@kernel
def add_lane_remainders(
    remainders: np.ndarray,
    row_indices: np.ndarray,
    term_values: np.ndarray,
    lane_group_index: int,
    score_sums: np.ndarray,
) -> None:
    """Add the contribution of one window's dosage remainders to `score_sums` (samples, 16).

    The models are selected as in `add_lane_scores`. `row_indices` has the shape (32,).
    """
    slopes = np.empty((VARIANTS_PER_WINDOW, LANES), np.float32)
    for window_offset, row in enumerate(row_indices):
        zero_copy_offset = 4 * row * term_values.shape[2] + lane_group_index * LANES
        slope = subtract(
            load(term_values, zero_copy_offset + term_values.shape[2]), load(term_values, zero_copy_offset)
        )
        store(slopes, window_offset * LANES, multiply_scalar(slope, 1 / DOSAGE_SCALE))
    flat_index = np.uint64(0)
    for entry in range(remainders.shape[1]):
        flat_index += remainders[0, entry]
        variant, sample = locate_remainder(flat_index)
        if remainders[1, entry]:
            change = multiply_scalar(load(slopes, variant * _LANES), np.int8(remainders[1, entry]))
            store(score_sums, sample * _LANES, add(load(score_sums, sample * _LANES), change))


@kernel
def project_lanes(
    pattern_indices: np.ndarray,
    delta_steps: np.ndarray,
    step_counts: np.ndarray,
    row_indices: np.ndarray,
    coding: np.ndarray,
    sample_values: np.ndarray,
    pattern_totals: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the sum over samples of coding[row, call] x `sample_values` to float64 `out` (rows, 16).

    `coding` is (rows, 4) and `sample_values` is (samples, 16). `pattern_totals` (patterns, 16) is a scratch
    buffer.
    """
    for window in range(len(pattern_indices)):
        window_steps = delta_steps[window, : step_counts[window]]
        pattern_totals[: window_steps[-1, STEP_TARGET] + 1] = 0
        sample_patterns = pattern_indices[window]
        for sample in range(len(sample_patterns)):
            offset = sample_patterns[sample] * LANES
            store(
                pattern_totals,
                offset,
                add(load(pattern_totals, offset), to_float64(load(sample_values, sample * LANES))),
            )
        for step in window_steps[::-1]:
            subtree_total = load(pattern_totals, step[STEP_TARGET] * LANES)
            row = row_indices[window, step[STEP_NEW_CALL] >> 2]
            change = coding[row, step[STEP_NEW_CALL] & 3] - coding[row, step[STEP_OLD_CALL] & 3]
            store(out, row * LANES, add(load(out, row * LANES), multiply_scalar(subtree_total, change)))
            if step[STEP_SOURCE] != step[STEP_TARGET]:
                store(
                    pattern_totals,
                    step[STEP_SOURCE] * LANES,
                    add(load(pattern_totals, step[STEP_SOURCE] * LANES), subtree_total),
                )
        for row in row_indices[window]:
            store(
                out,
                row * LANES,
                add(load(out, row * LANES), multiply_scalar(load(pattern_totals, 0), coding[row, 0])),
            )


@kernel
def project_remainders(
    remainders: np.ndarray, row_indices: np.ndarray, sample_values: np.ndarray, out: np.ndarray
) -> None:
    """Add the sum of one window's dosage remainders x `sample_values` (samples, 16) to `out` (rows, 16)."""
    # Float32 is precise enough, since remainders are small and have either sign.
    sums = np.zeros((VARIANTS_PER_WINDOW, LANES), np.float32)
    flat_index = np.uint64(0)
    for entry in range(remainders.shape[1]):
        flat_index += remainders[0, entry]
        variant, sample = locate_remainder(flat_index)
        if remainders[1, entry]:
            change = multiply_scalar(load(sample_values, sample * _LANES), np.int8(remainders[1, entry]))
            store(sums, variant * _LANES, add(load(sums, variant * _LANES), change))
    for window_offset, row in enumerate(row_indices):
        change = multiply_scalar(to_float64(load(sums, window_offset * LANES)), 1 / DOSAGE_SCALE)
        store(out, row * LANES, add(load(out, row * LANES), change))


@kernel
def count_calls(
    pattern_indices: np.ndarray, delta_steps: np.ndarray, step_counts: np.ndarray, sample_mask: np.ndarray
) -> np.ndarray:
    """Count the samples in `sample_mask` with each of the 4 calls at each variant, as (windows, 32 x 4).

    A pattern is a sample's 32 calls in a window. Patterns form a tree whose root has only zero calls, and
    each of `delta_steps` changes one call on the way from a parent to a child.
    """
    counts = np.zeros((len(pattern_indices), 4 * VARIANTS_PER_WINDOW), np.int32)
    for window in range(len(pattern_indices)):
        window_steps = delta_steps[window, : step_counts[window]]
        samples_per_pattern = np.zeros(window_steps[-1, STEP_TARGET] + 1, np.int32)
        sample_patterns = pattern_indices[window]
        for sample in range(len(sample_patterns)):
            samples_per_pattern[sample_patterns[sample]] += sample_mask[sample]
        window_counts = counts[window]
        for step in window_steps[::-1]:
            subtree_total = samples_per_pattern[step[STEP_TARGET]]
            window_counts[step[STEP_NEW_CALL]] += subtree_total
            window_counts[step[STEP_OLD_CALL]] -= subtree_total
            samples_per_pattern[step[STEP_SOURCE]] += subtree_total * (step[STEP_SOURCE] != step[STEP_TARGET])
        for variant in range(VARIANTS_PER_WINDOW):
            window_counts[4 * variant] += samples_per_pattern[0]
    return counts


@kernel
def sum_remainder_moments(
    remainders: np.ndarray, patterns: np.ndarray, pattern_indices: np.ndarray, sample_mask: np.ndarray
) -> np.ndarray:
    """Return what one window's remainders add to the sums of dosage bytes and their squares, as (2, 32)."""
    sums = np.zeros((2, VARIANTS_PER_WINDOW), np.int64)
    flat_index = np.uint64(0)
    for entry in range(remainders.shape[1]):
        flat_index += remainders[0, entry]
        variant, sample = locate_remainder(flat_index)
        if remainders[1, entry]:
            remainder = np.int8(remainders[1, entry]) * sample_mask[sample]
            rounded_dosage = DOSAGE_SCALE * (
                np.int64(patterns[pattern_indices[sample]] >> (variant + variant)) & 3
            )
            sums[0, variant] += remainder
            sums[1, variant] += remainder * (2 * rounded_dosage + remainder)
    return sums


@kernel
def _list_flagged_samples(
    pattern_indices: np.ndarray, pattern_flags: np.ndarray, sample_bits: np.ndarray, out: np.ndarray
) -> int:
    """Write the samples whose pattern has the flag 1 in `pattern_flags` to `out`, and return their count.

    `sample_bits` is a scratch buffer with one bit per sample. A store per sample would take three times as
    long.
    """
    word_count = len(pattern_indices) // _WORD_BITS
    for word in range(word_count):
        word_patterns = pattern_indices[_WORD_BITS * word :]
        mask = np.uint64(0)
        for bit in range(_WORD_BITS):
            mask |= np.uint64(pattern_flags[word_patterns[bit]]) << np.uint64(bit)
        sample_bits[word] = mask
    sample_count = np.uint64(0)
    for word in range(word_count):
        mask = sample_bits[word]
        while mask:
            out[sample_count] = _WORD_BITS * word + np.int64(count_trailing_zeros(mask))
            sample_count += _ONE
            mask &= mask - _ONE
    for sample in range(_WORD_BITS * word_count, len(pattern_indices)):
        out[sample_count] = sample
        sample_count += pattern_flags[pattern_indices[sample]]
    return int(sample_count)


@kernel
def _grow_array(values: np.ndarray, size: int) -> np.ndarray:
    """Return a new array of `size` elements that starts with `values`."""
    grown = np.empty(size, values.dtype)
    for index in range(len(values)):
        grown[index] = values[index]
    return grown


@kernel
def list_missing_calls(
    pattern_indices: np.ndarray, patterns: np.ndarray, row_indices: np.ndarray, row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `ranges` (row_count, 2) and `sample_indices`, which list each row's samples with a missing call.

    Row i has the samples `sample_indices[ranges[i, 0] : ranges[i, 1]]`. Each window is counting-sorted by
    variant.
    """
    ranges = np.zeros((row_count + 1, 2), np.int64)
    # Grown on demand, since glibc would map and unmap a buffer of the maximum size each time.
    sample_indices = np.empty(row_count * pattern_indices.shape[1] // 64, np.uint16)
    flagged_samples = np.empty(pattern_indices.shape[1] + 1, np.uint16)
    sample_bits = np.empty(pattern_indices.shape[1] // _WORD_BITS, np.uint64)
    missing_bits_by_pattern = np.empty(patterns.shape[1], np.uint64)
    pattern_flags = np.empty(patterns.shape[1], np.uint8)
    missing_count = 0
    for window in range(len(pattern_indices)):
        window_rows = row_indices[window]
        selected_bits = np.uint64(0)
        for variant in range(VARIANTS_PER_WINDOW):
            selected_bits |= np.uint64(window_rows[variant] < row_count) << np.uint64(2 * variant)
        window_patterns = patterns[window]
        all_missing_bits = np.uint64(0)
        for pattern in range(len(window_patterns)):
            missing_bits = (
                window_patterns[pattern] & (window_patterns[pattern] >> _ONE) & EVEN_BITS & selected_bits
            )
            missing_bits_by_pattern[pattern] = missing_bits
            pattern_flags[pattern] = missing_bits != 0
            all_missing_bits |= missing_bits
        sample_patterns = pattern_indices[window]
        flagged_count = (
            _list_flagged_samples(sample_patterns, pattern_flags, sample_bits, flagged_samples)
            if all_missing_bits
            else 0
        )
        write_offsets = np.zeros(VARIANTS_PER_WINDOW, np.int64)
        for sample in flagged_samples[:flagged_count]:
            missing_bits = missing_bits_by_pattern[sample_patterns[sample]]
            while missing_bits:
                write_offsets[find_first_flagged_call(missing_bits)] += 1
                missing_bits &= missing_bits - _ONE
        window_start = missing_count
        for variant in range(VARIANTS_PER_WINDOW):
            ranges[window_rows[variant], 0] = missing_count
            missing_count += write_offsets[variant]
            ranges[window_rows[variant], 1] = missing_count
            write_offsets[variant] = ranges[window_rows[variant], 0]
        if missing_count > len(sample_indices):
            sample_indices = _grow_array(sample_indices[:window_start], 2 * missing_count)
        for sample in flagged_samples[:flagged_count]:
            missing_bits = missing_bits_by_pattern[sample_patterns[sample]]
            while missing_bits:
                variant = find_first_flagged_call(missing_bits)
                sample_indices[write_offsets[variant]] = sample
                write_offsets[variant] += 1
                missing_bits &= missing_bits - _ONE
    return ranges[:row_count], sample_indices[:missing_count]
