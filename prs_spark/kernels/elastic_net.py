"""Coordinate descent for the elastic net, on the cross-products of a block of predictors."""

import numpy as np

from prs_spark.kernels import kernel
from prs_spark.kernels.lassosum import add_scaled


@kernel
def run_coordinate_descent(
    gram: np.ndarray,
    gradients: np.ndarray,
    coefficients: np.ndarray,
    curvature: np.ndarray,
    l1_penalty: float,
    l2_penalty: float,
    max_sweeps: int,
) -> np.ndarray:
    """Minimise c s'Gs / 2 - g's + l1 |b + s|₁ + l2 |b + s|² / 2 over the step s, for each fold.

    G is `gram` (predictors, predictors), and c is the fold's `curvature`. g and b are the fold's rows of
    `gradients` and `coefficients` (folds, predictors). A fold stops when a sweep improves the objective by at
    most 0.1% of the largest improvement so far.

    Returns:
        The steps, with the shape (folds, predictors).
    """
    steps = np.zeros(gradients.shape)
    for fold in range(len(gradients)):
        gradient = gradients[fold].astype(np.float32)
        step = steps[fold]
        initial_coefficients = coefficients[fold]
        max_gain = 0.0
        for _ in range(max_sweeps):
            gain = 0.0
            for j in range(len(gram)):
                hessian_diagonal = curvature[fold] * gram[j, j]
                current_value = initial_coefficients[j] + step[j]
                unpenalised_term = gradient[j] + hessian_diagonal * current_value
                updated_value = np.copysign(max(abs(unpenalised_term) - l1_penalty, 0), unpenalised_term) / (
                    hessian_diagonal + l2_penalty
                )
                if updated_value != current_value:
                    step[j] = updated_value - initial_coefficients[j]
                    add_scaled(
                        gradient, gram[j], np.float32((current_value - updated_value) * curvature[fold])
                    )
                    gain += (hessian_diagonal + l2_penalty) * (updated_value - current_value) ** 2
            max_gain = max(max_gain, gain)
            if gain <= 1e-3 * max_gain:
                break
    return steps
