"""Elastic-net linear and logistic regression with cross-validated penalties (Privé, Aschard and Blum 2019).

The objective is mean loss + l1 |x|₁ + l2 |x|² / 2, where x holds the coefficients of standardised predictors,
l1 = lambda alpha and l2 = lambda (1 - alpha). Covariates are not penalised.

All folds are solved together, one block of predictors at a time. One matrix product gives the block's
gradients, coordinate descent runs on its Gram matrix, and a second product updates the linear predictor.
Nearly collinear neighbours therefore need no additional passes over the samples.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import expit
from threadpoolctl import threadpool_limits

from prs_spark.kernels.elastic_net import run_coordinate_descent
from prs_spark.stats.regression import NullModel

FOLD_COUNT = 10
_LAMBDA_RATIO = 0.9  # from one lambda to the next
_MAX_DOUBLE_STEP_ALPHA = 0.001  # up to this alpha the path changes slowly, so lambda takes double steps
_MIN_PENALTY_Z = 0.02  # the path ends where the L1 penalty is this many standard errors of a gradient
MAX_SWEEPS = 300
_MAX_BLOCK_SWEEPS = 20
TOLERANCE = 3e-6  # on a sweep's decrease of the loss, as a fraction of the null loss
EXACT_TOLERANCE = 1e-12
_ACTIVATION_FRACTION = 0.85  # a predictor becomes active if its gradient exceeds this fraction of l1
_NEGLIGIBLE_LOSS_FRACTION = 5e-5  # of the null loss
_MIN_RELATIVE_ACCURACY = 0.92  # of a finished path's held-out correlation


class DesignMatrix(Protocol):
    """A matrix X (predictors, samples) whose rows have mean 0 and variance 1.

    Arrays over the samples are float32.
    """

    max_block_size: int  # the maximum number of predictors that are solved together

    def dot(self, predictor_indices: np.ndarray, sample_values: np.ndarray) -> np.ndarray:
        """Return X[predictor_indices] @ `sample_values` (samples, columns), as (predictors, columns)."""

    def predict(self, predictor_indices: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Return X[predictor_indices]' @ `coefficients` (predictors, columns), as (samples, columns)."""

    def compute_cross_products(
        self, predictor_indices: np.ndarray, selected_mask: np.ndarray, sample_weights: np.ndarray
    ) -> np.ndarray:
        """Return the weighted cross-products (selected, predictors) among `predictor_indices`.

        `selected_mask` flags the entries of `predictor_indices` that form the rows of the result.
        """


@dataclass
class DenseDesignMatrix:
    """A `DesignMatrix` that is stored as one array."""

    predictors: np.ndarray  # (predictors, samples)
    max_block_size: int = 700

    def dot(self, predictor_indices: np.ndarray, sample_values: np.ndarray) -> np.ndarray:
        return self.predictors[predictor_indices] @ sample_values

    def predict(self, predictor_indices: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        return self.predictors[predictor_indices].T @ coefficients.astype(np.float32)

    def compute_cross_products(
        self, predictor_indices: np.ndarray, selected_mask: np.ndarray, sample_weights: np.ndarray
    ) -> np.ndarray:
        weighted_predictors = self.predictors[predictor_indices[selected_mask]] * sample_weights
        return weighted_predictors @ self.predictors[predictor_indices].T


class RegressionProblem:
    """A trait, its covariates and the cross-validation folds. With one fold, no sample is held out."""

    def __init__(
        self, trait_values: np.ndarray, null_model: NullModel, is_binary: bool, fold_count: int, seed: int
    ) -> None:
        self.null_model = null_model
        self.is_binary = is_binary
        self.fold_count = fold_count
        # A linear fit uses the residuals after regression on the covariates, which keeps float32 precise.
        self.response = (trait_values if is_binary else null_model.residuals).astype(np.float32)[:, None]
        null_predictor = null_model.linear_predictor if is_binary else np.zeros(len(trait_values))
        self.null_predictor = null_predictor.astype(np.float32)[:, None]
        self.sqrt_weights = null_model.sqrt_weights.astype(np.float32)
        self.covariate_basis = (null_model.covariate_basis / null_model.sqrt_weights[:, None]).astype(
            np.float32
        )
        sample_order = np.random.default_rng(seed).permutation(len(trait_values))
        if is_binary:  # stratify the folds by case status
            sample_order = sample_order[np.argsort(trait_values[sample_order], kind="stable")]
        self.fold_by_sample = np.empty(len(trait_values), int)
        self.fold_by_sample[sample_order] = np.arange(len(trait_values)) % fold_count
        training_mask = (self.fold_by_sample[:, None] != np.arange(fold_count)) | (fold_count == 1)
        self.training_weights = (training_mask / training_mask.sum(axis=0)).astype(np.float32)
        self.null_loss = float(self.compute_losses(self.null_predictor).mean())
        self.residual_sd = float(np.sqrt(np.mean((null_model.residuals * null_model.sqrt_weights) ** 2)))

    def copy_without_null_model(self) -> "RegressionProblem":
        """Return a shallow copy without `null_model`, the largest attribute, which a sweep does not need."""
        problem = copy(self)
        del problem.null_model
        return problem

    def compute_losses(self, linear_predictor: np.ndarray) -> np.ndarray:
        """Compute each sample's loss: log(1 + exp(eta)) - y eta if binary, and otherwise (y - eta)² / 2.

        eta is `linear_predictor` (samples, folds), and y is the response.
        """
        if self.is_binary:
            return np.logaddexp(0, linear_predictor) - self.response * linear_predictor
        return (self.response - linear_predictor) ** 2 / 2

    def compute_objective(
        self, linear_predictor: np.ndarray, coefficients: np.ndarray, l1_penalty: float, l2_penalty: float
    ) -> np.ndarray:
        """Compute mean training loss + l1 |x|₁ + l2 |x|² / 2 per fold, where x is its `coefficients`."""
        loss = (self.compute_losses(linear_predictor) * self.training_weights).sum(axis=0, dtype=np.float64)
        return loss + (l1_penalty * abs(coefficients) + l2_penalty / 2 * coefficients**2).sum(axis=0)

    def compute_residuals_and_weights(self, linear_predictor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the residuals and the IRLS weights at `linear_predictor`, both as (samples, folds).

        They are scaled so that a sum over samples is a mean over the fold's training samples.
        """
        if not self.is_binary:
            return (self.response - linear_predictor) * self.training_weights, self.training_weights
        probabilities = expit(linear_predictor)
        return (self.response - probabilities) * self.training_weights, probabilities * (
            1 - probabilities
        ) * self.training_weights


@dataclass(frozen=True)
class PathPoint:
    """The folds' solutions at one lambda."""

    l1_penalty: float
    l2_penalty: float
    predictor_indices: np.ndarray
    coefficients: np.ndarray  # (predictors, folds)
    held_out_predictions: np.ndarray  # (samples,): each sample's prediction by the fold that held it out
    held_out_losses: np.ndarray  # (folds,), summed over the held-out samples
    converged: bool


@dataclass(frozen=True)
class PredictorBlock:
    """Neighbouring active predictors, which coordinate descent solves together."""

    predictor_indices: np.ndarray
    gram: np.ndarray  # (predictors, predictors): the cross-products after adjusting for the covariates
    covariate_loadings: np.ndarray  # (predictors, covariates)

    @staticmethod
    def create_empty(problem: RegressionProblem) -> "PredictorBlock":
        return PredictorBlock(np.empty(0, int), np.empty((0, 0)), problem.covariate_basis[:0])

    def with_predictors(
        self, design: DesignMatrix, problem: RegressionProblem, predictor_indices: np.ndarray
    ) -> "PredictorBlock":
        """Return a block of the sorted `predictor_indices`, reusing this block's cross-products.

        Only the cross-products of new predictors are computed, since they are the main cost.
        """
        is_new = ~np.isin(predictor_indices, self.predictor_indices)
        weights = problem.sqrt_weights**2
        previous_indices = np.searchsorted(self.predictor_indices, predictor_indices[~is_new])
        gram = np.empty((len(predictor_indices), len(predictor_indices)), np.float32)
        loadings = np.empty((len(predictor_indices), problem.covariate_basis.shape[1]), np.float32)
        gram[np.ix_(~is_new, ~is_new)] = self.gram[np.ix_(previous_indices, previous_indices)]
        loadings[~is_new] = self.covariate_loadings[previous_indices]
        if is_new.any():
            loadings[is_new] = design.dot(
                predictor_indices[is_new], problem.covariate_basis * weights[:, None]
            )
            products = design.compute_cross_products(predictor_indices, is_new, weights)
            diagonal_indices = (np.arange(is_new.sum()), np.flatnonzero(is_new))
            # Inflate the diagonal, since float32 rounding could make the matrix indefinite.
            products[diagonal_indices] += 1e-4 * (products[diagonal_indices] + 1e-6)
            gram[is_new] = products - loadings[is_new] @ loadings.T
            gram[:, is_new] = gram[is_new].T
        return PredictorBlock(predictor_indices, gram, loadings)


class CoordinateSweep:
    """One pass over all blocks, on a quadratic approximation of each fold's loss at `linear_predictor`.

    Changes to the linear predictor are added to `predictor_accumulator` (samples, folds). `damping`
    multiplies the curvature, and so shortens the steps.
    """

    def __init__(
        self,
        problem: RegressionProblem,
        linear_predictor: np.ndarray,
        predictor_accumulator: np.ndarray,
        l1_penalty: float,
        l2_penalty: float,
        damping: np.ndarray | float = 1,
    ) -> None:
        self.covariate_basis = problem.covariate_basis
        self.predictor_accumulator = predictor_accumulator
        self.l1_penalty = l1_penalty
        self.l2_penalty = l2_penalty
        self.residuals, self.weights = problem.compute_residuals_and_weights(linear_predictor)
        self.curvature = damping * self.weights.sum(axis=0) / (problem.sqrt_weights @ problem.sqrt_weights)
        self.loss_decrease = np.zeros(problem.fold_count)

    def _apply_change(self, change: np.ndarray) -> None:
        """Add `change` (samples, folds) to the linear predictor, and update the residuals."""
        self.predictor_accumulator += change
        self.residuals -= change * self.weights

    def fit_covariates(self) -> None:
        """Take one Newton step on the unpenalised coefficients of the covariates."""
        gradients = self.covariate_basis.T @ self.residuals
        self.loss_decrease += (gradients**2).sum(axis=0) / self.curvature / 2
        self._apply_change(self.covariate_basis.dot((gradients / self.curvature).astype(np.float32)))

    def update_block(
        self, design: DesignMatrix, block: PredictorBlock, coefficients: np.ndarray
    ) -> np.ndarray:
        """Update `coefficients` (predictors, folds) of `block` in place, by coordinate descent.

        Returns:
            Each predictor's maximum |gradient| over the folds, before the update.
        """
        gradients = design.dot(block.predictor_indices, self.residuals) - block.covariate_loadings @ (
            self.covariate_basis.T @ self.residuals
        )
        max_gradients = abs(gradients).max(axis=1)
        initial_state = gradients.T.astype(np.float64, "C"), coefficients.T.copy()
        steps = run_coordinate_descent(
            block.gram, *initial_state, self.curvature, self.l1_penalty, self.l2_penalty, _MAX_BLOCK_SWEEPS
        ).T
        is_changed = steps.any(axis=1)
        if is_changed.any():
            coefficients += steps
            steps = steps.astype(np.float32)
            self.loss_decrease += (
                steps * (self.curvature * (block.gram @ steps) + self.l2_penalty * steps)
            ).sum(axis=0) / 2
            change = design.predict(block.predictor_indices[is_changed], steps[is_changed])
            # Use `dot`, since `@` is slow for a single column.
            change -= self.covariate_basis.dot(block.covariate_loadings.T @ steps)
            self._apply_change(change)
        return max_gradients


class RegularisationPath:
    """The solutions for one alpha at decreasing penalties, each warm-started from the previous one."""

    def __init__(self, problem: RegressionProblem, alpha: float, gradients: np.ndarray) -> None:
        """Start the path at the null model, where `gradients` is each predictor's maximum over the folds."""
        self.problem = problem
        self.alpha = alpha
        self.gradients = gradients.copy()  # each predictor's most recently computed maximum |gradient|
        self.active_indices = np.empty(0, int)
        self.coefficients = np.zeros((0, problem.fold_count))
        self.linear_predictor = np.tile(problem.null_predictor, problem.fold_count)
        self.points: list[PathPoint] = []
        self.is_abandoned = False
        self._blocks: list[PredictorBlock] = []
        self._damping = np.ones(problem.fold_count)
        self.record_point(float(gradients.max(initial=0)), 0, True)

    @property
    def next_l1_penalty(self) -> float:
        """The L1 penalty of the next point. It decreases faster while few predictors are non-zero."""
        last_point = self.points[-1]
        takes_single_step = len(last_point.predictor_indices) > 200 and self.alpha > _MAX_DOUBLE_STEP_ALPHA
        return last_point.l1_penalty * (_LAMBDA_RATIO if takes_single_step else _LAMBDA_RATIO**2)

    @property
    def is_finished(self) -> bool:
        """Whether the path is abandoned, at its minimum penalty, or clearly past its minimum loss."""
        problem = self.problem
        held_out_losses = np.array([point.held_out_losses.sum() for point in self.points])
        if (
            self.is_abandoned
            or self.next_l1_penalty * np.sqrt(len(problem.response)) < _MIN_PENALTY_Z * problem.residual_sd
        ):
            return True
        margin = max(
            0.01 * (held_out_losses[0] - held_out_losses.min()),
            2 if problem.is_binary else 4 * problem.null_loss,
        )
        return bool(
            held_out_losses.argmin() < len(held_out_losses) - 2
            and held_out_losses[-1] > held_out_losses.min() + margin
        )

    @property
    def next_l2_penalty(self) -> float:
        """The L2 penalty of the next point, scaled so that alpha applies as for a trait of variance 1."""
        residual_sd = self.problem.residual_sd
        trait_scale = residual_sd if self.problem.is_binary else 1 / residual_sd
        return self.next_l1_penalty * (1 - self.alpha) / self.alpha * trait_scale

    def solve_next_point(self, design: DesignMatrix, eligible_indices: np.ndarray) -> None:
        """Solve at the next lambda."""
        self.solve_point(design, eligible_indices, self.next_l1_penalty, self.next_l2_penalty)

    def solve_point(
        self,
        design: DesignMatrix,
        eligible_indices: np.ndarray,
        l1_penalty: float,
        l2_penalty: float,
        exact: bool = False,
    ) -> None:
        """Solve at the given penalties by an active-set method, and append the solution to `points`.

        Coordinate descent runs on the active predictors. Others of the sorted `eligible_indices` are
        activated until none violates the KKT condition |gradient| <= `l1_penalty`. With `exact`, every
        gradient is checked and no violation is tolerated.
        """
        # Gradients far below the penalty change slowly, so most are recomputed only at every fourth point.
        min_checked_gradient = 0 if exact else l1_penalty * (0.75 if len(self.points) % 4 else 0.4)
        inactive_indices = np.setdiff1d(
            eligible_indices[self.gradients[eligible_indices] > min_checked_gradient], self.active_indices
        )
        kkt_factor = 1.0
        while True:
            if (self.gradients[inactive_indices] > kkt_factor * l1_penalty).any():
                self._update_active_set(
                    design,
                    inactive_indices[self.gradients[inactive_indices] > _ACTIVATION_FRACTION * l1_penalty],
                    _ACTIVATION_FRACTION * l1_penalty,
                )
            converged = self._run_coordinate_descent(design, l1_penalty, l2_penalty, exact)
            kkt_factor = 1.0 if exact else 1.05
            inactive_indices = np.setdiff1d(
                eligible_indices[self.gradients[eligible_indices] > min_checked_gradient], self.active_indices
            )
            residuals = self.problem.compute_residuals_and_weights(self.linear_predictor)[0]
            if len(inactive_indices):
                for batch_indices in np.array_split(inactive_indices, 1 + len(inactive_indices) // 1024):
                    self.gradients[batch_indices] = abs(design.dot(batch_indices, residuals)).max(axis=1)
            excess_gradients = np.maximum(self.gradients[inactive_indices] - l1_penalty, 0)
            if excess_gradients.max(initial=0) <= (kkt_factor - 1) * l1_penalty or (
                not exact and self.is_gain_negligible(excess_gradients, l2_penalty)
            ):
                return self.record_point(l1_penalty, l2_penalty, converged)

    def is_gain_negligible(self, excess_gradients: np.ndarray, l2_penalty: float) -> bool:
        """Return whether activating more predictors would decrease the loss only negligibly.

        The decrease is about sum(g²) / (2 curvature), where g is `excess_gradients`: |gradient| - l1.
        """
        curvature = float(self.problem.sqrt_weights.mean()) ** 2 + l2_penalty
        return bool(
            excess_gradients @ excess_gradients / (2 * curvature)
            <= _NEGLIGIBLE_LOSS_FRACTION * self.problem.null_loss
        )

    def truncate_points(self, point_count: int) -> None:
        """Keep the first `point_count` points. The current coefficients remain as the next warm start."""
        del self.points[point_count:]

    def restrict_predictors(self, design: DesignMatrix, eligible_indices: np.ndarray) -> None:
        """Deactivate the predictors that are not in `eligible_indices` and have only zero coefficients."""
        if not np.isin(self.active_indices, eligible_indices).all():
            self.gradients[np.setdiff1d(self.active_indices, eligible_indices)] = 0
            self._update_active_set(design, np.empty(0, int), 0)

    def average_best_points(self) -> tuple[np.ndarray, np.ndarray, list[PathPoint]]:
        """Select each fold's point of minimum held-out loss, and average their coefficients.

        Returns:
            The mean coefficients (predictors,), the held-out predictions (samples,), and each fold's point.
        """
        losses = np.array([point.held_out_losses for point in self.points])
        best_points = [self.points[point_index] for point_index in losses.argmin(axis=0)]
        mean_coefficients = np.zeros(len(self.gradients))
        held_out_predictions = np.zeros(len(self.linear_predictor))
        for fold, point in enumerate(best_points):
            mean_coefficients[point.predictor_indices] += point.coefficients[:, fold] / len(best_points)
            held_out_predictions = np.where(
                self.problem.fold_by_sample == fold, point.held_out_predictions, held_out_predictions
            )
        return mean_coefficients, held_out_predictions, best_points

    @property
    def min_loss(self) -> float:
        """The minimum over the points of the total held-out loss."""
        return min(float(point.held_out_losses.sum()) for point in self.points)

    def compute_partial_r(self, predictions: np.ndarray) -> float:
        """Return the partial correlation of `predictions` (samples,) with the trait, given the covariates."""
        return float(self.problem.null_model.compute_partial_r(predictions[None].astype(float))[0])

    def record_point(self, l1_penalty: float, l2_penalty: float, converged: bool) -> None:
        """Append the current solution to `points`, with its held-out predictions and losses."""
        problem = self.problem
        is_nonzero = self.coefficients.any(axis=1)
        held_out_predictions = np.take_along_axis(
            self.linear_predictor, problem.fold_by_sample[:, None], axis=1
        )
        losses = np.bincount(problem.fold_by_sample, problem.compute_losses(held_out_predictions)[:, 0])
        coefficients = self.coefficients[is_nonzero].astype(np.float32)
        self.points.append(
            PathPoint(
                l1_penalty,
                l2_penalty,
                self.active_indices[is_nonzero],
                coefficients,
                held_out_predictions[:, 0],
                losses,
                converged,
            )
        )

    def _update_active_set(
        self, design: DesignMatrix, entering_indices: np.ndarray, min_gradient: float
    ) -> None:
        """Activate `entering_indices`, and drop zero predictors whose gradient is at most `min_gradient`.

        A new predictor joins the block of its neighbours, which is split if it exceeds the maximum size.
        """
        problem = self.problem
        retained_mask = self.coefficients.any(axis=1) | (self.gradients[self.active_indices] > min_gradient)
        active_indices = np.union1d(self.active_indices[retained_mask], entering_indices)
        coefficients = np.zeros((len(active_indices), problem.fold_count))
        coefficients[np.searchsorted(active_indices, self.active_indices[retained_mask])] = self.coefficients[
            retained_mask
        ]
        self.active_indices = active_indices
        self.coefficients = coefficients
        blocks = self._blocks or [PredictorBlock.create_empty(problem)]
        block_starts = np.searchsorted(active_indices, [block.predictor_indices[0] for block in blocks[1:]])
        updated_blocks = []
        for block, block_indices in zip(blocks, np.split(active_indices, block_starts), strict=True):
            if not len(block_indices):
                continue
            split_count = -(-len(block_indices) // design.max_block_size)
            for split_indices in np.array_split(block_indices, split_count):
                updated_blocks.append(block.with_predictors(design, problem, split_indices))
        self._blocks = updated_blocks

    def _run_coordinate_descent(
        self, design: DesignMatrix, l1_penalty: float, l2_penalty: float, exact: bool
    ) -> bool:
        """Sweep over the active blocks until the loss stops decreasing. Return whether it converged."""
        problem = self.problem
        tolerance = problem.null_loss * (EXACT_TOLERANCE if exact else TOLERANCE)
        previous_objective = np.full(problem.fold_count, np.inf)
        for sweep_index in range(MAX_SWEEPS):
            objective = problem.compute_objective(
                self.linear_predictor, self.coefficients, l1_penalty, l2_penalty
            )
            # The Gram matrix only approximates each fold's. If a sweep increased a fold's objective, halve
            # that fold's steps.
            self._damping[objective > previous_objective + 1e-5 * problem.null_loss] *= 2
            previous_objective = objective
            sweep = CoordinateSweep(
                problem, self.linear_predictor, self.linear_predictor, l1_penalty, l2_penalty, self._damping
            )
            sweep.fit_covariates()
            for block in self._blocks:
                start = np.searchsorted(self.active_indices, block.predictor_indices[0])
                coefficients = self.coefficients[start : start + len(block.predictor_indices)]
                self.gradients[block.predictor_indices] = sweep.update_block(design, block, coefficients)
            if sweep_index == 0 and not exact:
                tolerance = max(tolerance, 0.03 * sweep.loss_decrease.mean())
            if sweep.loss_decrease.mean() < tolerance:
                return True
        return False


def map_paths(paths: Sequence[RegularisationPath], function: Callable[[RegularisationPath], object]) -> list:
    """Apply `function` to each path in a separate thread, with BLAS limited to one thread."""
    with threadpool_limits(1), ThreadPoolExecutor(len(paths)) as pool:
        return list(pool.map(function, paths))


def abandon_dominated_paths(paths: Sequence[RegularisationPath]) -> None:
    """Abandon each unfinished path that has reached a finished path's last penalty and is less accurate.

    Accuracy is the held-out partial correlation. A path is abandoned if it is below `_MIN_RELATIVE_ACCURACY`
    of the finished path's best, or if it has peaked below that best.
    """
    for finished_path in paths:
        if not finished_path.is_finished or finished_path.is_abandoned:
            continue
        best_r = max(
            finished_path.compute_partial_r(point.held_out_predictions) for point in finished_path.points
        )
        for path in paths:
            if not path.is_finished and path.points[-1].l1_penalty <= finished_path.points[-1].l1_penalty:
                *earlier_r, current_r = (
                    path.compute_partial_r(point.held_out_predictions) for point in path.points
                )
                path.is_abandoned = (
                    current_r < _MIN_RELATIVE_ACCURACY * best_r
                    or current_r < max(earlier_r, default=current_r) < best_r
                )
