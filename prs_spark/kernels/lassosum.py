"""Coordinate descent for lassosum2 on one LD block, for a grid of penalties."""

import numpy as np

from prs_spark.kernels import kernel

_TILE_BYTES = 1 << 19  # LD rows that stay in the CPU cache while all candidates use them


@kernel
def add_scaled(out: np.ndarray, row: np.ndarray, factor: np.float32) -> None:
    """Add `factor * row` to `out`, in place."""
    for index in range(len(out)):
        out[index] += factor * row[index]


@kernel
def get_tile_row_count(ld: np.ndarray) -> int:
    """Return the number of rows of the float32 matrix `ld` that fit in one cache tile."""
    return max(8, _TILE_BYTES // (4 * len(ld)))


@kernel
def run_coordinate_descent(
    ld: np.ndarray,
    marginal_effects: np.ndarray,
    penalty_factors: np.ndarray,
    lambdas: np.ndarray,
    deltas: np.ndarray,
    off_diagonal_scale: float,
    tolerance: float,
    max_sweeps: int,
    divergence_limit: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise x'Rx / 2 - b'x + sum_j f_j (lambda |x_j| + delta x_j² / 2) over the effects x.

    R is `ld` with its off-diagonal entries multiplied by `off_diagonal_scale`, b is `marginal_effects`, and f
    is `penalty_factors`. Each candidate has one entry of `lambdas` and of `deltas`. It stops when no effect
    changes by more than `tolerance` in a sweep, or when x'x exceeds `divergence_limit`.

    Returns:
        The effects (candidates, variants), and whether each candidate converged.
    """
    effects = np.zeros((len(lambdas), len(marginal_effects)))
    fitted_marginals = np.zeros((len(lambdas), len(marginal_effects)), np.float32)
    converged = np.zeros(len(lambdas), np.bool_)
    active_candidates = np.arange(len(lambdas))
    for _ in range(max_sweeps):
        max_steps = np.zeros(len(lambdas))
        for tile_start in range(0, len(marginal_effects), get_tile_row_count(ld)):
            for candidate in active_candidates:
                x = effects[candidate]
                fitted = fitted_marginals[candidate]
                for j in range(tile_start, min(tile_start + get_tile_row_count(ld), len(marginal_effects))):
                    residual = marginal_effects[j] - off_diagonal_scale * (fitted[j] - x[j])
                    excess = abs(residual) - penalty_factors[j] * lambdas[candidate]
                    if excess <= 0 and x[j] == 0:
                        continue
                    step = (
                        np.copysign(max(excess, 0), residual) / (1 + penalty_factors[j] * deltas[candidate])
                        - x[j]
                    )
                    if abs(step) > tolerance or excess <= 0:
                        x[j] += step
                        max_steps[candidate] = max(max_steps[candidate], abs(step))
                        add_scaled(fitted, ld[j], np.float32(step))
        converged[active_candidates] = max_steps[active_candidates] <= tolerance
        active_candidates = active_candidates[
            np.array(
                [
                    not converged[candidate] and (effects[candidate] ** 2).sum() <= divergence_limit
                    for candidate in active_candidates
                ]
            )
        ]
        if not len(active_candidates):
            break
    return effects, converged
