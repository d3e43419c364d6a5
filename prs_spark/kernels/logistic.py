"""Kernels for per-variant logistic regression, on tiles (variants, samples) that stay in the CPU cache.

For one sample, x is the centred dosage minus its projection on the covariates, p is the fitted probability of
being a case, r = outcome - p is the residual, and w = p (1 - p) is the weight.
"""

import numpy as np

from prs_spark.kernels import kernel
from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE

# The rows that hold the sums of r x, w x², w, w x³ (1/2 - p) and w² x⁴.
SCORE_ROW, CURVATURE_ROW, WEIGHT_ROW, THIRD_MOMENT_ROW, FOURTH_MOMENT_ROW = range(5)
_ZERO = np.float32(0)
_ONE = np.float32(1)
_DOSAGE_UNIT = np.float32(1 / DOSAGE_SCALE)
_MAX_LOG_ODDS = np.float32(30)
_FLUSH_SAMPLES = 2048  # float32 sums are flushed into float64 after this many samples


@kernel
def sum_weighted_squares(dosages: np.ndarray, means: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return, per variant, the sum over called samples of weight x (copies - mean)²."""
    sums = np.zeros(len(dosages))
    for start in range(0, len(weights), _FLUSH_SAMPLES):
        tile_weights = weights[start : start + _FLUSH_SAMPLES]
        for variant in range(len(dosages)):
            row = dosages[variant][start:]
            mean = np.float32(means[variant])
            total = _ZERO
            for sample in range(len(tile_weights)):
                centred_dosage = (
                    _ZERO if row[sample] == MISSING_DOSAGE else np.float32(row[sample]) * _DOSAGE_UNIT - mean
                )
                total += tile_weights[sample] * centred_dosage * centred_dosage
            sums[variant] += total
    return sums


@kernel
def compute_control_log_odds(
    dosages: np.ndarray,
    row_indices: np.ndarray,
    sample_offset: int,
    means: np.ndarray,
    beta: np.ndarray,
    null_log_odds: np.ndarray,
    tile: np.ndarray,
) -> None:
    """Overwrite `tile` (2, variants, samples) with the adjusted dosages x and a control's log odds.

    On entry, `tile[0]` holds the projection of the dosages on the covariates, and `tile[1]` the change that
    the covariates' coefficients make to `null_log_odds`. `beta` is each variant's current effect. The tile
    covers the rows `row_indices` of `dosages`, from sample `sample_offset` on.
    """
    tile_null_log_odds = null_log_odds[sample_offset:]
    for variant in range(len(row_indices)):
        row = dosages[row_indices[variant]][sample_offset:]
        x = tile[0, variant]
        control_log_odds = tile[1, variant]
        mean = np.float32(means[variant])
        effect = np.float32(beta[variant])
        for sample in range(len(x)):
            x[sample] = (
                _ZERO if row[sample] == MISSING_DOSAGE else np.float32(row[sample]) * _DOSAGE_UNIT - mean
            ) - x[sample]
        for sample in range(len(x)):
            control_log_odds[sample] = min(
                max(
                    -control_log_odds[sample] - tile_null_log_odds[sample] - effect * x[sample],
                    -_MAX_LOG_ODDS,
                ),
                _MAX_LOG_ODDS,
            )


@kernel
def accumulate_derivatives(
    dosages: np.ndarray,
    row_indices: np.ndarray,
    sample_offset: int,
    outcomes: np.ndarray,
    tile: np.ndarray,
    out: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add the derivatives of the log likelihood over one tile's called samples to `sums` (5, variants).

    `tile` (2, variants, samples) holds the adjusted dosages x and the odds of being a control, for the rows
    `row_indices` of `dosages`, from sample `sample_offset` on. `out` (3, variants, samples) receives the
    residuals r, the products w x and the weights w. The `*_ROW` constants index `sums`.
    """
    tile_outcomes = outcomes[sample_offset:]
    for variant in range(len(row_indices)):
        row = dosages[row_indices[variant]][sample_offset:]
        x = tile[0, variant]
        control_odds = tile[1, variant]
        residuals = out[0, variant]
        weighted_dosages = out[1, variant]
        weights = out[2, variant]
        score = curvature = weight_sum = third_moment = fourth_moment = _ZERO
        for sample in range(len(x)):
            is_called = _ZERO if row[sample] == MISSING_DOSAGE else _ONE
            probability = _ONE / (_ONE + control_odds[sample])
            r = (tile_outcomes[sample] - probability) * is_called
            w = probability * (_ONE - probability) * is_called
            adjusted_dosage = x[sample]
            weighted_square = w * adjusted_dosage * adjusted_dosage
            score += r * adjusted_dosage
            curvature += weighted_square
            weight_sum += w
            third_moment += weighted_square * adjusted_dosage * (np.float32(0.5) - probability)
            fourth_moment += weighted_square * weighted_square
            residuals[sample] = r
            weighted_dosages[sample] = w * adjusted_dosage
            weights[sample] = w
        sums[SCORE_ROW, variant] += score
        sums[CURVATURE_ROW, variant] += curvature
        sums[WEIGHT_ROW, variant] += weight_sum
        sums[THIRD_MOMENT_ROW, variant] += third_moment
        sums[FOURTH_MOMENT_ROW, variant] += fourth_moment
