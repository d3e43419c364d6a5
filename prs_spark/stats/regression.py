"""Regression utilities, and the null model of a trait on its covariates that scores are tested against."""

from dataclasses import dataclass

import numpy as np
import scipy

_SAMPLES_PER_TILE = 1 << 15
_MIN_STEP_T_STATISTIC = 1.5  # a step with a lower t statistic is rejected
_MAX_LOG_RATIO = 10  # per SD
_MAX_PREDICTOR_SE = 100
# The maximum SE of a predictor with norm 1. It is 450 with 5 cases in a million samples, and over 4,000 if
# only the ridge constrains the coefficient.
_MAX_SCALED_SE = 2000


def compute_orthonormal_basis(design: np.ndarray, *, overwrite: bool = False) -> np.ndarray:
    """Return an orthonormal basis (samples, rank) of the columns of `design`, which may be redundant.

    With `overwrite`, a float `design` in Fortran order is not copied.
    """
    norms = np.sqrt(np.einsum("ij,ij->j", design, design))
    scaled = np.divide(design, np.where(norms > 0, norms, 1), out=design if overwrite else None, order="F")
    basis, triangle, _ = scipy.linalg.qr(scaled, overwrite_a=True, mode="economic", pivoting=True)
    return basis[:, : np.count_nonzero(abs(np.diag(triangle)) > 1e-9)]


def add_intercept(covariates: np.ndarray) -> np.ndarray:
    """Return a column of ones followed by the centred `covariates` (samples, columns), in Fortran order."""
    design = np.ones((len(covariates), covariates.shape[1] + 1), order="F")
    np.subtract(covariates, covariates.mean(axis=0), out=design[:, 1:])
    return design


def compute_weighted_gram(design: np.ndarray, sqrt_weights: np.ndarray) -> np.ndarray:
    """Compute X W X' for X = `design` (predictors, samples) and W = diag(`sqrt_weights`²).

    Samples are processed in tiles, which avoids a copy of the entire design.
    """
    gram = np.zeros((len(design), len(design)))
    for start in range(0, len(sqrt_weights), _SAMPLES_PER_TILE):
        tile = slice(start, start + _SAMPLES_PER_TILE)
        weighted_tile = design[:, tile] * sqrt_weights[tile]
        gram += weighted_tile @ weighted_tile.T
    return gram


def fit_logistic(
    design: np.ndarray,
    outcomes: np.ndarray,
    *,
    offset: np.ndarray | float = 0,
    initial_coefficients: np.ndarray | None = None,
    max_step: np.ndarray | float = np.inf,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit logit P(outcome) = `offset` + b @ `design` by Newton's method, and return b and its covariance.

    `design` is (predictors, samples), and sums over the samples have its precision. A small ridge penalty
    keeps b finite under separation. No coefficient changes by more than `max_step` in one iteration.
    """
    tolerance = 1e-12 if design.dtype == np.float64 else 1e-5
    coefficients = np.zeros(len(design)) if initial_coefficients is None else initial_coefficients.copy()
    ridge = 1e-9 * np.einsum("ij,ij->i", design, design, dtype=np.float64) + 1e-30
    outcomes = outcomes.astype(design.dtype)
    for _ in range(50):
        probabilities = scipy.special.expit(offset + coefficients.astype(design.dtype) @ design)
        gradient = design @ (outcomes - probabilities) - ridge * coefficients
        information = compute_weighted_gram(design, np.sqrt(probabilities * (1 - probabilities)))
        covariance = np.linalg.inv(information + np.diag(ridge))
        step = covariance @ gradient
        coefficients += step / max(1, (abs(step) / max_step).max())
        if gradient @ step < tolerance:
            break
    return coefficients, covariance


def is_separated(coefficient: float, standard_error: float, values: np.ndarray) -> bool:
    """Return whether a logistic or Cox `coefficient` shows complete or quasi-complete separation.

    `values` is its predictor, adjusted for the covariates. If the likelihood has no finite maximum, Newton's
    method stops at a very large coefficient for a continuous predictor, or at a very large `standard_error`
    for a discrete one.
    """
    return not (
        abs(coefficient) * values.std() <= _MAX_LOG_RATIO
        and standard_error * np.ptp(values) <= _MAX_PREDICTOR_SE
        and standard_error * np.linalg.norm(values) <= _MAX_SCALED_SE
    )


def estimate_step_fraction(base_predictions: np.ndarray, step: np.ndarray, trait_values: np.ndarray) -> float:
    """Estimate the fraction of `step`, from 0 to 1, to add to held-out `base_predictions`.

    The fraction is b / max(a, b) x (1 - (1.5 / t)²), where a and b are the coefficients of the regression of
    `trait_values` on `base_predictions` and `step`, and t is the t statistic of b. It is 0 if t <= 1.5.
    """
    design = np.column_stack([base_predictions, step]).astype(np.float64)
    inverse_gram = np.linalg.pinv(design.T @ design)
    base_coefficient, step_coefficient = inverse_gram @ design.T @ trait_values
    t_statistic = step_coefficient / max(np.sqrt(inverse_gram[1, 1]) * trait_values.std(), 1e-300)
    if not step.any() or t_statistic <= _MIN_STEP_T_STATISTIC:
        return 0.0
    return float(
        min(
            1.0,
            step_coefficient
            / max(base_coefficient, step_coefficient)
            * (1 - (_MIN_STEP_T_STATISTIC / t_statistic) ** 2),
        )
    )


@dataclass(frozen=True)
class NullModel:
    """The regression of a trait on its covariates alone.

    For a binary trait, this is the weighted least-squares form of the logistic model at its optimum.
    """

    sqrt_weights: np.ndarray  # (samples,)
    covariate_basis: np.ndarray  # (samples, rank), orthonormal, of the weighted covariates
    residuals: np.ndarray  # (samples,), weighted
    linear_predictor: np.ndarray  # (samples,): the mean, or the log odds

    @staticmethod
    def from_trait(trait_values: np.ndarray, covariates: np.ndarray, is_binary: bool) -> "NullModel":
        """Fit a linear or logistic model on an intercept and `covariates` (samples, columns)."""
        basis = compute_orthonormal_basis(add_intercept(covariates), overwrite=True)
        if not is_binary:
            linear_predictor = basis @ (basis.T @ trait_values)
            return NullModel(
                np.ones(len(trait_values)), basis, trait_values - linear_predictor, linear_predictor
            )
        linear_predictor = basis @ fit_logistic(basis.T, trait_values)[0]
        probabilities = scipy.special.expit(linear_predictor).clip(1e-10, 1 - 1e-10)
        sqrt_weights = np.sqrt(probabilities * (1 - probabilities))
        return NullModel(
            sqrt_weights,
            compute_orthonormal_basis(basis * sqrt_weights[:, None]),
            (trait_values - probabilities) / sqrt_weights,
            linear_predictor,
        )

    def residualise_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the weighted residuals of `scores` (models, samples) after regression on the covariates."""
        weighted_scores = scores * self.sqrt_weights
        return weighted_scores - (weighted_scores @ self.covariate_basis) @ self.covariate_basis.T

    def compute_partial_r(self, scores: np.ndarray) -> np.ndarray:
        """Return the partial correlation of each of `scores` (models, samples) with the trait.

        A score that is constant, or collinear with the covariates, gets 0.
        """
        adjusted_scores = self.residualise_scores(scores)
        norms = np.linalg.norm(adjusted_scores, axis=1)
        has_variance = norms > 1e-6 * np.linalg.norm(scores * self.sqrt_weights, axis=1)
        projections = np.where(
            has_variance, adjusted_scores @ self.residuals / np.where(has_variance, norms, 1), 0
        )
        return projections / np.linalg.norm(self.residuals)
