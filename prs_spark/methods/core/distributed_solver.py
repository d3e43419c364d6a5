"""Penalised regression in tasks, for a cohort whose screened variants do not fit in the driver's memory.

A round is one pass over the genotypes for all folds and alphas, which share its kernel calls. Each task runs
a coordinate descent sweep over its range of variants, with all other coefficients fixed. Distant variants are
nearly uncorrelated, so the tasks' steps are nearly additive. The driver scales their sum by a line search on
each fold's objective.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.methods.core.training_data import PackedDesignMatrix, TrainingData, pack_chunk
from prs_spark.stats.elastic_net import (
    EXACT_TOLERANCE,
    MAX_SWEEPS,
    TOLERANCE,
    CoordinateSweep,
    PredictorBlock,
    RegressionProblem,
    RegularisationPath,
    abandon_dominated_paths,
)
from prs_spark.stats.genotype_chunk import GenotypeChunk

# a variant whose gradient exceeds this fraction of the L1 penalty may become active once its neighbours are
# updated.
_ACTIVATION_FRACTION = 0.95
_BACKTRACKING_FACTOR = 0.8  # the ratio of successive step lengths in the line search
_MAX_LINE_SEARCH_STEPS = 25
# A lambda has converged once a round decreases the objective by less than this fraction of the first round's
# decrease, or by less than `TOLERANCE` of the null loss.
_RELATIVE_TOLERANCE = 0.15
# Coefficients below this fraction of the L1 penalty are set to 0, as a full step would have done.
_ZERO_THRESHOLD_FRACTION = 1e-4

# Variant indices, and the changes in their coefficients (variants, folds).
CoefficientSteps = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class _PathState:
    """The state of a `RegularisationPath` that is sent to the tasks."""

    linear_predictor: np.ndarray
    active_indices: np.ndarray
    coefficients: np.ndarray
    l1_penalty: float
    l2_penalty: float


@dataclass
class _PendingPoint:
    """A pair of penalties on `path` whose solution has not converged yet."""

    path: RegularisationPath
    l1_penalty: float
    l2_penalty: float
    tolerance: float  # as a fraction of the null loss
    is_exact: bool = False
    round_count: int = 0

    @staticmethod
    def from_path(path: RegularisationPath) -> "_PendingPoint":
        return _PendingPoint(path, path.next_l1_penalty, path.next_l2_penalty, TOLERANCE)


class DistributedSolver:
    """A `PathSolver` that runs coordinate descent in tasks."""

    def __init__(self, training: TrainingData) -> None:
        self.problem = training.problem
        self.genotypes = genotypes = training.genotypes
        moments = np.array([genotypes.mean, genotypes.sd], np.float32)
        self._sweep_task = partial(
            _sweep_chunks, training.problem.copy_without_null_model(), genotypes.bits_per_call, moments
        )

    def fit_paths(self, paths: list[RegularisationPath]) -> list[RegularisationPath]:
        """Advance `paths` until all are finished. Return an empty list, as there is no capacity limit."""
        points_by_path = dict[RegularisationPath, _PendingPoint]()
        while unfinished_paths := [path for path in paths if not path.is_finished]:
            points_by_path = {
                path: points_by_path.get(path) or _PendingPoint.from_path(path) for path in unfinished_paths
            }
            points_by_path = {point.path: point for point in self._run_round(list(points_by_path.values()))}
            abandon_dominated_paths(paths)
        return []

    def solve_point(self, path: RegularisationPath, l1_penalty: float, l2_penalty: float) -> None:
        """Solve `path` at the given penalties, to `EXACT_TOLERANCE`."""
        pending_points = [_PendingPoint(path, l1_penalty, l2_penalty, EXACT_TOLERANCE, is_exact=True)]
        while pending_points:
            pending_points = self._run_round(pending_points)

    def _run_round(self, points: list[_PendingPoint]) -> list[_PendingPoint]:
        """Run one pass for all `points`, record those that finish, and return the others."""
        states = []
        for point in points:
            path = point.path
            CoordinateSweep(
                self.problem, path.linear_predictor, path.linear_predictor, point.l1_penalty, point.l2_penalty
            ).fit_covariates()
            states.append(
                _PathState(
                    path.linear_predictor,
                    path.active_indices,
                    path.coefficients,
                    point.l1_penalty,
                    point.l2_penalty,
                )
            )
        shape = (len(points), *points[0].path.linear_predictor.shape)
        predictor_changes, steps_by_task = self.genotypes.reduce_sum(
            partial(self._sweep_task, states), int(np.prod(shape))
        )
        unconverged_points = []
        for point, predictor_change, path_steps in zip(
            points, predictor_changes.reshape(shape), zip(*steps_by_task, strict=True), strict=True
        ):
            relative_decrease = (
                _apply_line_search(point, predictor_change, _concat_steps(path_steps))
                / self.problem.null_loss
            )
            point.round_count += 1
            if point.round_count == 1 and not point.is_exact:
                point.tolerance = max(point.tolerance, _RELATIVE_TOLERANCE * relative_decrease)
            if relative_decrease < point.tolerance or point.round_count == MAX_SWEEPS:
                point.path.record_point(
                    point.l1_penalty, point.l2_penalty, relative_decrease < point.tolerance
                )
            else:
                unconverged_points.append(point)
        return unconverged_points


def _concat_steps(steps: Sequence[CoefficientSteps]) -> CoefficientSteps:
    variant_indices, changes = zip(*steps, strict=True)
    return np.concatenate(variant_indices), np.concatenate(changes)


def _apply_line_search(point: _PendingPoint, predictor_change: np.ndarray, steps: CoefficientSteps) -> float:
    """Update `point.path` along `steps`, with the step length that minimises each fold's objective.

    `predictor_change` (samples, folds) is the change in the linear predictor at a step length of 1. Return
    the decrease of the objective, averaged over folds.
    """
    path = point.path
    variant_indices = np.union1d(path.active_indices, steps[0])
    initial_coefficients, direction = np.zeros((2, len(variant_indices), path.problem.fold_count))
    initial_coefficients[np.searchsorted(variant_indices, path.active_indices)] = path.coefficients
    direction[np.searchsorted(variant_indices, steps[0])] = steps[1]
    # In float32, rounding would hide the last decreases of the objective.
    linear_predictor = path.linear_predictor.astype(np.float64) if point.is_exact else path.linear_predictor

    def compute_objective(step_length: float) -> np.ndarray:
        return path.problem.compute_objective(
            linear_predictor + step_length * predictor_change,
            initial_coefficients + step_length * direction,
            point.l1_penalty,
            point.l2_penalty,
        )

    initial_objective = compute_objective(0)
    best_objective = initial_objective.copy()
    step_lengths = np.zeros(path.problem.fold_count)
    for step_length in (_BACKTRACKING_FACTOR ** np.arange(_MAX_LINE_SEARCH_STEPS)).tolist():
        objective = compute_objective(step_length)
        is_improved = objective < best_objective
        if not is_improved.any() and step_lengths.all():  # the objective is convex
            break
        step_lengths[is_improved] = step_length
        best_objective[is_improved] = objective[is_improved]
    path.linear_predictor += step_lengths.astype(np.float32) * predictor_change
    coefficients = initial_coefficients + step_lengths * direction
    coefficients[abs(coefficients) < _ZERO_THRESHOLD_FRACTION * point.l1_penalty] = 0
    is_active = coefficients.any(axis=1)
    path.active_indices = variant_indices[is_active]
    path.coefficients = coefficients[is_active]
    return float((initial_objective - best_objective).mean())


def _sweep_chunks(
    problem: RegressionProblem,
    bits_per_call: int,
    moments: np.ndarray,
    states: list[_PathState],
    chunks: Iterator[tuple[slice, GenotypeChunk]],
) -> tuple[np.ndarray, list[CoefficientSteps]]:
    """Run one coordinate descent sweep over a task's `chunks`, for each path in `states`.

    `moments` is (2, variants): the genotype means and SDs. Return the changes in the linear predictors
    (paths, samples, folds), and each path's coefficient steps.
    """
    predictor_changes = np.zeros((len(states), *states[0].linear_predictor.shape), np.float32)
    sweeps = [
        CoordinateSweep(problem, state.linear_predictor, change, state.l1_penalty, state.l2_penalty)
        for state, change in zip(states, predictor_changes, strict=True)
    ]
    steps_by_path = [[(np.empty(0, int), np.empty((0, problem.fold_count), np.float32))] for _ in states]
    for variant_slice, chunk in chunks:
        mean, sd = moments[:, variant_slice].astype(np.float64)
        products = chunk.project(np.hstack([sweep.residuals for sweep in sweeps]), mean)
        gradients = abs(products).reshape(chunk.variant_count, len(states), -1).max(axis=2).T / sd
        initial_by_path = [_get_dense_coefficients(state, variant_slice) for state in states]
        update_masks = [
            initial.any(axis=1) | (path_gradients > _ACTIVATION_FRACTION * state.l1_penalty)
            for initial, path_gradients, state in zip(initial_by_path, gradients, states, strict=True)
        ]
        selected_mask = np.any(update_masks, axis=0)
        if not selected_mask.any():
            continue
        design = PackedDesignMatrix(
            PackedGenotypes(
                pack_chunk(bits_per_call, chunk.select_variants(selected_mask)),
                bits_per_call,
                chunk.sample_count,
            ),
            np.cumsum(selected_mask) - 1,
            mean,
            sd,
        )
        for sweep, initial, update_mask, path_steps in zip(
            sweeps, initial_by_path, update_masks, steps_by_path, strict=True
        ):
            update_indices = np.flatnonzero(update_mask)
            if not len(update_indices):
                continue
            block_count = -(-len(update_indices) // design.max_block_size)
            for block_rows in np.array_split(update_indices, block_count):
                coefficients = initial[block_rows]
                sweep.update_block(
                    design,
                    PredictorBlock.create_empty(problem).with_predictors(design, problem, block_rows),
                    coefficients,
                )
                path_steps.append(
                    (
                        variant_slice.start + block_rows,
                        (coefficients - initial[block_rows]).astype(np.float32),
                    )
                )
    return predictor_changes, list(map(_concat_steps, steps_by_path))


def _get_dense_coefficients(state: _PathState, variant_slice: slice) -> np.ndarray:
    """Return the coefficients (variants, folds) in `variant_slice`, with 0 for inactive variants."""
    active_slice = slice(*np.searchsorted(state.active_indices, [variant_slice.start, variant_slice.stop]))
    coefficients = np.zeros((variant_slice.stop - variant_slice.start, state.coefficients.shape[1]))
    coefficients[state.active_indices[active_slice] - variant_slice.start] = state.coefficients[active_slice]
    return coefficients
