"""Detection of GWAS z-scores that are inconsistent with those of their neighbours in LD."""

from typing import NamedTuple

import numpy as np

from prs_spark.kernels import kernel
from prs_spark.kernels.simd import (
    LANES,
    broadcast,
    compare_less,
    count_trailing_zeros,
    load,
    maximum,
    multiply_scalar,
    store,
    subtract,
)


class OutlierThresholds(NamedTuple):
    max_neighbours: int  # the maximum number of neighbours that predict a z-score, up to 16
    min_correlation: float  # the minimum |r| of a neighbour
    ridge: float  # added to the diagonal of the neighbours' correlation matrix
    # The tolerated deviation of a z-score from its prediction, beyond what a causal variant explains.
    max_deviation_sds: float
    # Two discordant variants are both dropped if the smaller mismatch exceeds this fraction of the larger.
    tie_ratio: float
    # The log odds of a reversed sign above which a variant is dropped. 0 disables the sign test.
    sign_flip_log_odds: float = 0.0
    # The ridge of the sign test: large, so that all neighbours contribute and the nearest does not dominate.
    sign_test_ridge: float = 0.0
    # The relative increase of a prediction's variance per unit of the largest z² nearby.
    variance_inflation_per_chi2: float = 0.0


@kernel
def _find_strongest_neighbours(
    ld_row: np.ndarray, variant: int, dropped_mask: np.ndarray, min_correlation: float, out: np.ndarray
) -> int:
    """Write the indices of the variants with the largest |r| in `ld_row` to `out`, and return their count.

    They are in descending order of |r|, and exclude `variant` itself and those in `dropped_mask`.
    """
    neighbour_count = 0
    min_strength = np.float32(min_correlation)
    vector_count = -(-len(ld_row) // LANES)
    for step in range(2 * max(variant // LANES + 1, vector_count - variant // LANES)):
        # Search outwards from the variant, which raises `min_strength` early.
        start = (variant // LANES + (-(step + 1) // 2 if step % 2 else step // 2)) * LANES
        if not 0 <= start < len(ld_row):
            continue
        candidate_bits = (1 << min(len(ld_row) - start, LANES)) - 1
        if start + LANES <= len(ld_row):
            candidate_bits = compare_less(
                broadcast(min_strength),
                maximum(load(ld_row, start), multiply_scalar(load(ld_row, start), -1)),
            )
        while candidate_bits:
            candidate = start + count_trailing_zeros(candidate_bits)
            candidate_bits &= candidate_bits - 1
            strength = abs(ld_row[candidate])
            if strength > min_strength and candidate != variant and not dropped_mask[candidate]:
                insert_index = min(neighbour_count, len(out) - 1)
                while insert_index and abs(ld_row[out[insert_index - 1]]) < strength:
                    out[insert_index] = out[insert_index - 1]
                    insert_index -= 1
                out[insert_index] = candidate
                neighbour_count = min(neighbour_count + 1, len(out))
                min_strength = abs(ld_row[out[-1]]) if neighbour_count == len(out) else min_strength
    return neighbour_count


@kernel
def _predict_z_score(
    ld: np.ndarray,
    z_scores: np.ndarray,
    ld_uncertainty: np.ndarray,
    variant: int,
    neighbours: np.ndarray,
    ridge: float,
) -> tuple[float, float]:
    """Return the predicted z-score r'A⁻¹z of `variant`, and its unexplained variance 1 - r'A⁻¹r + u.

    r is the variant's LD with its `neighbours`, z holds their z-scores, and u is its `ld_uncertainty`. A is
    the neighbours' LD matrix, with `ridge` and their uncertainties added to the diagonal. The system is
    solved by Gaussian elimination, which at this size takes less time than a call to LAPACK.
    """
    # The rows are the upper triangle of the neighbours' LD, their LD with the variant, and their z-scores.
    system = np.zeros((len(neighbours) + 2, LANES), np.float32)
    variant_correlations = system[-2]
    neighbour_z_scores = system[-1]
    for row in range(len(neighbours)):
        variant_correlations[row] = ld[variant, neighbours[row]]
        neighbour_z_scores[row] = z_scores[neighbours[row]]
        for column in range(row, len(neighbours)):
            system[row, column] = ld[neighbours[row], neighbours[column]]
        system[row, row] += ridge + ld_uncertainty[neighbours[row]]
    predicted_z = 0.0
    explained_variance = 0.0
    for row in range(len(neighbours)):
        inverse_pivot = np.float32(1) / system[row, row]
        predicted_z += variant_correlations[row] * neighbour_z_scores[row] * inverse_pivot
        explained_variance += variant_correlations[row] * variant_correlations[row] * inverse_pivot
        pivot_row = multiply_scalar(load(system, row * LANES), inverse_pivot)
        for later_row in range(row + 1, len(system)):
            factor = system[row, later_row] if later_row < len(neighbours) else system[later_row, row]
            store(
                system,
                later_row * LANES,
                subtract(load(system, later_row * LANES), multiply_scalar(pivot_row, factor)),
            )
    return predicted_z, max(1 - explained_variance, 0) + ld_uncertainty[variant]


@kernel
def _compute_mismatch_statistic(
    ld: np.ndarray,
    z_scores: np.ndarray,
    ld_uncertainty: np.ndarray,
    unshared_variance: np.ndarray,
    variant: int,
    neighbours: np.ndarray,
    thresholds: OutlierThresholds,
) -> tuple[float, float, float]:
    """Return the mismatch statistic of `variant`, its predicted z-score and the prediction's variance.

    The statistic is the deviation from the prediction divided by the tolerated deviation, so values above 1
    indicate an outlier. With the sign test, it is at least sqrt(log odds of a reversed sign / threshold).
    """
    if not len(neighbours):
        return 0.0, 0.0, 1.0
    predicted_z, unexplained_variance = _predict_z_score(
        ld, z_scores, ld_uncertainty, variant, neighbours, thresholds.ridge
    )
    deviation = abs(z_scores[variant] - predicted_z)
    missingness_variance = unshared_variance[variant] + unshared_variance[neighbours].mean()
    variance = unexplained_variance + missingness_variance
    # A causal variant deviates from its neighbours, and the LD reference has errors. Both deviations grow
    # with the signal.
    max_abs_z = max(abs(z_scores[variant]), np.abs(z_scores[neighbours]).max())
    if not thresholds.sign_flip_log_odds:
        max_deviation = (
            thresholds.max_deviation_sds * np.sqrt(variance) + np.sqrt(unexplained_variance) * max_abs_z
        )
        return deviation / max_deviation, predicted_z, variance
    inflation = 1 + thresholds.variance_inflation_per_chi2 * max_abs_z**2
    max_deviation = (
        thresholds.max_deviation_sds * np.sqrt(unexplained_variance * inflation + missingness_variance)
        + unexplained_variance * max_abs_z
    )
    sign_test_z, sign_test_variance = _predict_z_score(
        ld, z_scores, ld_uncertainty, variant, neighbours, thresholds.sign_test_ridge
    )
    flip_log_odds = max(
        -2 * z_scores[variant] * predicted_z / (unexplained_variance * inflation + missingness_variance),
        -2 * z_scores[variant] * sign_test_z / (sign_test_variance * inflation + missingness_variance),
        0.0,
    )
    return (
        max(deviation / max_deviation, np.sqrt(flip_log_odds / thresholds.sign_flip_log_odds)),
        predicted_z,
        variance,
    )


@kernel
def _find_stale_variants(
    neighbours: np.ndarray, neighbour_counts: np.ndarray, dropped_mask: np.ndarray
) -> np.ndarray:
    """Return the indices of the remaining variants that have a dropped variant among their neighbours."""
    is_stale = np.zeros(len(neighbours), np.bool_)
    for variant in np.flatnonzero(~dropped_mask):
        for neighbour_index in range(neighbour_counts[variant]):
            is_stale[variant] |= dropped_mask[neighbours[variant, neighbour_index]]
    return np.flatnonzero(is_stale)


@kernel
def find_ld_outliers(
    ld: np.ndarray,
    z_scores: np.ndarray,
    ld_uncertainty: np.ndarray,
    unshared_variance: np.ndarray,
    thresholds: OutlierThresholds,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Repeatedly drop the variant with the largest mismatch, and retest those that it helped to predict.

    `ld_uncertainty` is the possible error of each variant's r² in the LD reference. `unshared_variance` is
    the variance that its z-score does not share with its neighbours because samples are missing.

    Returns:
        The mask of dropped variants and, from each variant's last test, the predicted z-score, the variance
        of that prediction and the neighbours' mean z².
    """
    dropped_mask = np.zeros(len(z_scores), np.bool_)
    mismatch, predicted_z, prediction_variance, neighbour_mean_chi2 = np.zeros((4, len(z_scores)))
    neighbours = np.empty((len(z_scores), thresholds.max_neighbours), np.int64)
    neighbour_counts = np.zeros(len(z_scores), np.int64)
    stale_variants: np.ndarray = np.arange(len(z_scores))
    while True:
        for variant in stale_variants:
            neighbour_counts[variant] = _find_strongest_neighbours(
                ld[variant], variant, dropped_mask, thresholds.min_correlation, neighbours[variant]
            )
            variant_neighbours = neighbours[variant, : neighbour_counts[variant]]
            test_result = _compute_mismatch_statistic(
                ld, z_scores, ld_uncertainty, unshared_variance, variant, variant_neighbours, thresholds
            )
            mismatch[variant], predicted_z[variant], prediction_variance[variant] = test_result
            neighbour_mean_chi2[variant] = np.square(z_scores[variant_neighbours]).sum() / max(
                len(variant_neighbours), 1
            )
        worst_variant = mismatch.argmax()
        if mismatch[worst_variant] <= 1:
            return dropped_mask, predicted_z, prediction_variance, neighbour_mean_chi2
        dropped_mask[worst_variant] = True
        # If two variants contradict only each other, it is unknown which is correct, so both are dropped.
        tie_threshold = max(1, thresholds.tie_ratio * mismatch[worst_variant])
        for neighbour in neighbours[worst_variant, : neighbour_counts[worst_variant]]:
            dropped_mask[neighbour] = (
                mismatch[neighbour] > tie_threshold
                and ld[worst_variant, neighbour] * z_scores[worst_variant] * z_scores[neighbour] < 0
            )
        mismatch[dropped_mask] = 0
        stale_variants = _find_stale_variants(neighbours, neighbour_counts, dropped_mask)
