"""Kernels on LD matrices: int16 storage, choice of block boundaries, and distance tapering."""

import numpy as np

from prs_spark.kernels import kernel
from prs_spark.kernels.simd import LANES, mirror_tile

_CORRELATION_SCALE = 32767  # a correlation of 1, as int16
MAX_ROUNDING_ERROR = 0.5 / _CORRELATION_SCALE
_ROWS_PER_TILE = 4 * LANES  # rows that are mirrored while they are in cache


@kernel
def pack_correlations(cross_products: np.ndarray, start: int) -> np.ndarray:
    """Return the correlations below the diagonal as int16, packed row by row.

    They are computed from the lower triangle of `cross_products[start:, start:]`.
    """
    variant_count = len(cross_products) - start
    inverse_sds = (1 / np.sqrt(np.diag(cross_products)[start:])).astype(np.float32)
    triangle = np.empty(variant_count * (variant_count - 1) // 2, np.int16)
    for row in range(1, variant_count):
        source = cross_products[start + row][start:]
        out = triangle[row * (row - 1) // 2 :]
        factor = np.float32(inverse_sds[row] * _CORRELATION_SCALE)
        for column in range(row):
            out[column] = min(
                max(np.rint(source[column] * inverse_sds[column] * factor), np.float32(-_CORRELATION_SCALE)),
                np.float32(_CORRELATION_SCALE),
            )
    return triangle


@kernel
def unpack_correlations(triangle: np.ndarray, row_indices: np.ndarray, out: np.ndarray) -> None:
    """Write the symmetric correlation matrix of the variants `row_indices` to `out`.

    `triangle` is the result of `pack_correlations`, and `row_indices` must be sorted.
    """
    correlation_unit = np.float32(1 / _CORRELATION_SCALE)
    is_contiguous = row_indices[-1] == len(row_indices) - 1
    for start_row in range(0, len(row_indices), _ROWS_PER_TILE):
        stop_row = min(start_row + _ROWS_PER_TILE, len(row_indices))
        for row in range(start_row, stop_row):
            source = triangle[np.int64(row_indices[row]) * (row_indices[row] - 1) // 2 :]
            target = out[row]
            if is_contiguous:
                for column in range(row):
                    target[column] = source[column] * correlation_unit
            else:
                for column in range(row):
                    target[column] = source[np.uint32(row_indices[column])] * correlation_unit
            target[row] = 1
        mirror_rows(out, start_row, stop_row)


@kernel
def extract_submatrix(matrix: np.ndarray, row_indices: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Copy the rows and columns `row_indices` of `matrix` to `out`, and return `out`.

    `row_indices` must be sorted. Consecutive indices are copied as ranges, so few gaps make it fast.
    """
    range_stops = np.append(np.flatnonzero(np.diff(row_indices) != 1) + 1, len(row_indices))
    for row in range(len(row_indices)):
        start = 0
        for stop in range_stops:
            source = matrix[row_indices[row]][row_indices[start] :]
            target = out[row][start:stop]
            for column in range(len(target)):
                target[column] = source[column]
            start = stop
    return out


@kernel
def mirror_rows(matrix: np.ndarray, start_row: int, stop_row: int) -> None:
    """Copy the entries below the diagonal in the rows `start_row` to `stop_row` to the upper triangle.

    `start_row` must be a multiple of 16.
    """
    tiled_stop = stop_row - stop_row % LANES
    for tile_column in range(0, tiled_stop, LANES):
        for row in range(max(start_row, tile_column + LANES), tiled_stop, LANES):
            mirror_tile(matrix, row, tile_column)
    for row in range(start_row, stop_row):
        for column in range(row - row % LANES if row < tiled_stop else 0, row):
            matrix[column, row] = matrix[row, column]


@kernel
def compute_boundary_costs(
    cross_products: np.ndarray, leading_variant_count: int, max_distance: int, min_r2: float
) -> np.ndarray:
    """Return, per variant, the sum of r² over the pairs that a block boundary just before it would separate.

    A pair counts if its r² exceeds `min_r2`, its variants are at most `max_distance` rows apart, and its
    first variant is among the first `leading_variant_count`.
    """
    variant_count = len(cross_products)
    inverse_variances = (1 / np.diag(cross_products)).astype(np.float32)
    r2_with_later = np.zeros(variant_count, np.float32)
    cost_increments = np.zeros(variant_count + 1)
    for row in range(variant_count):
        start = max(0, row - max_distance)
        stop = min(row, leading_variant_count)
        row_products = cross_products[row][start:stop]
        column_scales = inverse_variances[start:stop]
        column_r2_sums = r2_with_later[start:stop]
        r2_with_earlier = np.float32(0)
        for column in range(len(row_products)):
            r2 = row_products[column] * row_products[column] * column_scales[column] * inverse_variances[row]
            r2 = r2 if r2 > np.float32(min_r2) else np.float32(0)
            column_r2_sums[column] += r2
            r2_with_earlier += r2
        cost_increments[row + 1] -= r2_with_earlier
    cost_increments[1:] += r2_with_later
    return np.maximum(np.cumsum(cost_increments)[:variant_count], 0)


@kernel
def find_optimal_boundaries(
    candidate_boundaries: np.ndarray, costs: np.ndarray, max_block_size: int, size_penalty: float
) -> np.ndarray:
    """Select the boundaries that minimise sum(costs) + size_penalty x sum(block size²).

    `costs` has one entry per candidate boundary. The first and last candidates are always selected, and no
    block exceeds `max_block_size`. The minimum is found by dynamic programming.
    """
    min_costs = np.zeros(len(candidate_boundaries))
    predecessors = np.zeros(len(candidate_boundaries), np.int64)
    for stop in range(1, len(candidate_boundaries)):
        min_costs[stop] = np.inf
        start = stop - 1
        while start >= 0 and candidate_boundaries[stop] - candidate_boundaries[start] <= max_block_size:
            total_cost = (
                min_costs[start]
                + costs[stop]
                + size_penalty * (candidate_boundaries[stop] - candidate_boundaries[start]) ** 2
            )
            if total_cost < min_costs[stop]:
                min_costs[stop] = total_cost
                predecessors[stop] = start
            start -= 1
    selected_indices = [len(candidate_boundaries) - 1]
    while selected_indices[-1]:
        selected_indices.append(predecessors[selected_indices[-1]])
    return candidate_boundaries[np.array(selected_indices[::-1])]


@kernel
def _sum_r2_above(correlations: np.ndarray, min_r2: np.float32) -> float:
    """Return the sum of the squared `correlations` that exceed `min_r2`."""
    total = np.float32(0)
    for column in range(len(correlations)):
        r2 = correlations[column] * correlations[column]
        total += r2 if r2 > min_r2 else np.float32(0)
    return float(total)


@kernel
def compute_ld_map(ld: np.ndarray, min_r2: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each variant's position on an LD map, and its LD score from the r² values above `min_r2`.

    The map's unit is the local range of LD. Adjacent variants are 1 / sqrt(1 + c) apart, where c is the sum
    of r² over the pairs that span their gap, since c grows as the square of that range.
    """
    map_positions = np.zeros(len(ld))
    ld_scores = np.ones(len(ld))
    crossing_r2 = 0.0
    for row in range(len(ld)):
        r2_with_earlier = _sum_r2_above(ld[row][:row], np.float32(min_r2))
        r2_with_later = _sum_r2_above(ld[row][row + 1 :], np.float32(min_r2))
        map_positions[row] = map_positions[row - 1] + 1 / np.sqrt(1 + max(crossing_r2, 0))
        ld_scores[row] += r2_with_earlier + r2_with_later
        crossing_r2 += r2_with_later - r2_with_earlier
    return map_positions, ld_scores


@kernel
def taper_correlations(ld: np.ndarray, map_positions: np.ndarray, reliability: np.ndarray) -> None:
    """Multiply each off-diagonal entry (i, j) of `ld` by q_i q_j exp(-|m_i - m_j|), in place.

    q is `reliability`, which is at most 1, and m is `map_positions`. This keeps `ld` positive definite.
    """
    rising_factors = reliability * np.exp(map_positions)
    falling_factors = reliability * np.exp(-map_positions)
    for row in range(len(ld)):
        ld_row = ld[row]
        row_rising_factor = rising_factors[row]
        row_falling_factor = falling_factors[row]
        diagonal = ld_row[row]
        for column in range(len(ld_row)):
            factor = min(
                rising_factors[column] * row_falling_factor, falling_factors[column] * row_rising_factor
            )
            ld_row[column] *= np.float32(
                factor if factor > 1e-6 else 0.0
            )  # denormals would slow every solver
        ld_row[row] = diagonal


@kernel
def aggregate_nearby_values(values: np.ndarray, map_positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each variant i, the sum and the maximum over j of values_j exp(-|m_i - m_j|).

    m is `map_positions`, which must be sorted.
    """
    sums = -values
    maxima = values.copy()
    for order in (np.arange(len(values)), np.arange(len(values))[::-1].copy()):
        running_sum = 0.0
        running_max = 0.0
        previous_position = map_positions[order[0]]
        for j in order:
            decay = np.exp(-abs(map_positions[j] - previous_position))
            previous_position = map_positions[j]
            running_sum = running_sum * decay + values[j]
            running_max = max(running_max * decay, values[j])
            sums[j] = sums[j] + running_sum
            maxima[j] = max(maxima[j], running_max)
    return sums, maxima
