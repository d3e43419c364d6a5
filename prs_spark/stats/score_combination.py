"""A cross-validated elastic net of many scores, with the best single score as a fallback.

It minimises |y - X'u|² / 2n + lambda (alpha |u|₁ + (1 - alpha) |u|² / 2) over the coefficients u. The scores
X and the trait y of the n samples are adjusted for the covariates and have variance 1. There are far fewer
scores than samples, so each fold runs coordinate descent on its Gram matrix, and passes over the samples only
to compute it.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from prs_spark.kernels.elastic_net import run_coordinate_descent
from prs_spark.stats.elastic_net import FOLD_COUNT, MAX_SWEEPS
from prs_spark.stats.regression import estimate_step_fraction

ALPHAS = (0.9, 0.1, 0.01)

_LAMBDA_RATIO = 0.8  # from one lambda to the next
_MIN_PENALTY_Z = 0.05  # the path ends where the L1 penalty is this many standard errors of a gradient
_TOLERANCE = 1e-7  # on the improvement from one round of sweeps, in units of the trait's variance
# A fold's path stops once its held-out sum of squared errors is this far above its minimum.
_EARLY_STOPPING_MARGIN = 25


@dataclass(frozen=True)
class ScoreCombination:
    coefficients: np.ndarray  # of the standardised scores
    variance_fractions: np.ndarray  # each score's fraction of the combined score's variance
    correlations: np.ndarray  # of each score with the trait
    elastic_net_fraction: float  # the weight of the elastic net; the best single score has the remainder
    alpha: float
    penalty: float  # lambda
    held_out_predictions: np.ndarray  # each sample's combined score, from the fit that held it out
    best_score_predictions: np.ndarray  # the same for the best single score of each fit


def solve_elastic_net(
    gram: np.ndarray,
    gradients: np.ndarray,
    initial_coefficients: np.ndarray,
    l1_penalty: float,
    l2_penalty: float,
) -> np.ndarray:
    """Minimise u'Gu / 2 - g'u + l1 |u|₁ + l2 |u|² / 2, and return the coefficients u.

    G is the float32 `gram` matrix, and g is `gradients`: the products of the predictors with the trait.
    """
    coefficients = initial_coefficients.copy()
    for _ in range(MAX_SWEEPS):
        current_gradients = gradients - gram @ coefficients.astype(np.float32)
        (steps,) = run_coordinate_descent(
            gram, current_gradients[None], coefficients[None], np.ones(1), l1_penalty, l2_penalty, 20
        )
        coefficients += steps
        if steps @ (gram @ steps.astype(np.float32) + l2_penalty * steps) < _TOLERANCE:
            break
    return coefficients


def _compute_l2_penalty(l1_penalty: float, alpha: float) -> float:
    return l1_penalty * (1 - alpha) / alpha


@dataclass(frozen=True)
class _FoldPredictor:
    """Fits the elastic-net paths without one fold, given the cross-products of all samples."""

    scores: np.ndarray
    trait_values: np.ndarray
    cross_products: np.ndarray
    trait_products: np.ndarray
    l1_penalties: np.ndarray

    def __call__(self, held_out_slice: slice) -> tuple[np.ndarray, np.ndarray]:
        """Predict the samples `held_out_slice` from a fit to the other samples.

        Returns:
            The predictions of the best single score (samples,), and of the elastic net (alphas, lambdas,
            samples).
        """
        held_out_scores = self.scores[:, held_out_slice]
        held_out_trait = self.trait_values[held_out_slice]
        training_count = len(self.trait_values) - len(held_out_trait)
        gram = (self.cross_products - held_out_scores @ held_out_scores.T) / np.float32(training_count)
        gram[np.diag_indices(len(gram))] += 1e-5  # a score may be constant in the training samples
        gradients = (self.trait_products - held_out_scores @ held_out_trait) / training_count
        best_score = np.argmax(gradients**2 / gram.diagonal())
        predictions = np.empty((len(ALPHAS), len(self.l1_penalties), len(held_out_trait)), np.float32)
        for alpha, path_predictions in zip(ALPHAS, predictions, strict=True):
            coefficients = np.zeros(len(gram))
            min_loss = np.inf
            for penalty_index, l1_penalty in enumerate(self.l1_penalties):
                coefficients = solve_elastic_net(
                    gram, gradients, coefficients, l1_penalty, _compute_l2_penalty(l1_penalty, alpha)
                )
                path_predictions[penalty_index:] = coefficients.astype(np.float32) @ held_out_scores
                loss = np.square(held_out_trait - path_predictions[penalty_index], dtype=np.float64).sum()
                min_loss = min(min_loss, loss)
                if loss > min_loss + _EARLY_STOPPING_MARGIN:
                    break
        return gradients[best_score] / gram[best_score, best_score] * held_out_scores[best_score], predictions


def combine_scores(scores: np.ndarray, trait_values: np.ndarray, thread_count: int = 2) -> ScoreCombination:
    """Fit the combination of float32 `scores` (scores, samples) that best predicts `trait_values`.

    The samples must be in random order, since the folds are contiguous slices.
    """
    sample_count = len(trait_values)
    trait_values = trait_values.astype(np.float32)
    cross_products = scores @ scores.T
    trait_products = (scores @ trait_values).astype(np.float64)
    max_l1_penalty = max(abs(trait_products).max() / sample_count, 1 / np.sqrt(sample_count))
    step_count = np.log(_MIN_PENALTY_Z / np.sqrt(sample_count) / max_l1_penalty) / np.log(_LAMBDA_RATIO)
    l1_penalties = max_l1_penalty * _LAMBDA_RATIO ** np.arange(step_count)
    fold_slices = [
        slice(sample_count * fold // FOLD_COUNT, sample_count * (fold + 1) // FOLD_COUNT)
        for fold in range(FOLD_COUNT)
    ]
    predict_fold = _FoldPredictor(scores, trait_values, cross_products, trait_products, l1_penalties)
    with threadpool_limits(1), ThreadPoolExecutor(thread_count) as pool:
        best_score_by_fold, predictions_by_fold = zip(*pool.map(predict_fold, fold_slices), strict=True)
    predictions_by_fold = tuple(
        predictions.reshape(-1, predictions.shape[-1]) for predictions in predictions_by_fold
    )

    # Shrinkage makes the elastic net's predictions too small, so each is compared at its optimal scale.
    # `fold_sums` (folds, 2, points) holds the sums of prediction x trait and of prediction².
    fold_sums = np.array(
        [
            [predictions @ trait_values[fold_slice], np.square(predictions).sum(axis=1)]
            for predictions, fold_slice in zip(predictions_by_fold, fold_slices, strict=True)
        ],
        float,
    )

    def select_point(prediction_products: np.ndarray, prediction_squares: np.ndarray) -> tuple[int, float]:
        """Return the index of the point with the lowest squared error after scaling, and its scale."""
        scales = np.maximum(prediction_products, 0) / np.maximum(prediction_squares, 1e-300)
        point = int(np.argmax(scales * prediction_products))
        return point, scales[point]

    # Select each fold's penalty from the other folds only.
    selected_points = [select_point(*(fold_sums.sum(axis=0) - held_out_sums)) for held_out_sums in fold_sums]
    net_predictions = np.concatenate(
        [
            scale * predictions[point]
            for predictions, (point, scale) in zip(predictions_by_fold, selected_points, strict=True)
        ]
    )
    best_score_predictions = np.concatenate(best_score_by_fold)
    net_fraction = estimate_step_fraction(
        best_score_predictions, net_predictions - best_score_predictions, trait_values
    )

    point, scale = select_point(*fold_sums.sum(axis=0))
    alpha = ALPHAS[point // len(l1_penalties)]
    gram = cross_products / np.float32(sample_count)
    coefficients = np.zeros(len(scores))
    if net_fraction:
        for l1_penalty in l1_penalties[: point % len(l1_penalties) + 1]:
            coefficients = solve_elastic_net(
                gram,
                trait_products / sample_count,
                coefficients,
                l1_penalty,
                _compute_l2_penalty(l1_penalty, alpha),
            )
    coefficients *= net_fraction * scale
    best_score = np.argmax(abs(trait_products))
    coefficients[best_score] += (1 - net_fraction) * trait_products[best_score] / sample_count
    variance_contributions = coefficients * (gram @ coefficients.astype(np.float32))
    return ScoreCombination(
        coefficients,
        variance_contributions / max(variance_contributions.sum(), 1e-300),
        trait_products / sample_count,
        net_fraction,
        alpha,
        l1_penalties[point % len(l1_penalties)] / alpha,
        best_score_predictions + net_fraction * (net_predictions - best_score_predictions),
        best_score_predictions,
    )
