"""Penalised regression on individual-level genotypes: its regularisation paths and model selection."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from prs_spark.errors import require
from prs_spark.methods.core.candidates import CandidateRecord, CandidateSet
from prs_spark.methods.core.distributed_solver import DistributedSolver
from prs_spark.methods.core.driver_solver import MAX_KKT_CHECK_BYTES, DriverSolver
from prs_spark.methods.core.method import FitMethod
from prs_spark.methods.core.training_data import TrainingData
from prs_spark.stats.elastic_net import RegularisationPath

_ALPHAS = (1.0, 0.01, 0.0005)


@dataclass(frozen=True)
class Options:
    """Penalised linear or logistic regression (elastic net) on the individual-level genotypes of --train.

    Args:
        lambda_: The elastic net penalty on standardised genotypes, above 0, fitted on all training samples.
            Several values form a grid. Default: selected by ten-fold cross-validation.
        alpha: The L1 (lasso) fraction of the penalty (above 0, up to 1); the remainder is L2 (ridge). Up to
            ten values form a grid. Default: 1 and 0.01, then 0.0005 if 0.01 predicted better; 1 with
            --lambda.
        max_variants: The maximum number of screened variants that the driver holds, which limits the model's
            size if the driver solves.
        memory: The memory, in GB, that the driver may use for the screened variants. If they need more, the
            regression is solved in distributed tasks.
    """

    lambda_: Sequence[float] = ()
    alpha: Sequence[float] = ()
    max_variants: int = 100_000
    memory: float = 1.5

    def __post_init__(self) -> None:
        require(all(0 < value < np.inf for value in self.lambda_), "Give --lambda numbers above 0.")
        require(
            all(0 < value <= 1 for value in self.alpha) and len(self.alpha) <= 10,
            "--alpha is the L1 fraction of the penalty. Give up to ten numbers above 0, up to 1.",
        )
        require(self.max_variants >= 1, "Give --max-variants a positive integer.")

    @property
    def alphas(self) -> list[float]:
        """The distinct values of --alpha, or else all default values that a fit may use."""
        return list(dict.fromkeys(self.alpha or (_ALPHAS[:1] if self.lambda_ else _ALPHAS)))

    def estimate_driver_bytes(self, sample_count: int, variant_count: int, bits_per_call: int) -> int:
        """Estimate the memory needed to solve on the driver, with genotypes of `bits_per_call` bits."""
        path_count = len(self.alphas)
        path_state_bytes = path_count * (1000 * sample_count + 50 * variant_count)
        kkt_check_bytes = min(3 * MAX_KKT_CHECK_BYTES, 2400 * sample_count)
        bytes_per_variant = -(-sample_count * bits_per_call // 8) + path_count * 3000
        return path_state_bytes + kkt_check_bytes + min(self.max_variants, variant_count) * bytes_per_variant


class PathSolver(Protocol):
    """An elastic net solver, which runs on the driver or in tasks."""

    def fit_paths(self, paths: list[RegularisationPath]) -> list[RegularisationPath]:
        """Solve `paths` to their ends, and return those that the variant limit stopped early."""

    def solve_point(self, path: RegularisationPath, l1_penalty: float, l2_penalty: float) -> None:
        """Append the exact solution for `l1_penalty` and `l2_penalty` to `path`."""


def _fit_fixed_penalties(training: TrainingData, solver: PathSolver, settings: Options) -> CandidateSet:
    """Return one candidate for each combination of --alpha and --lambda, without cross-validation."""
    options = []
    effect_columns = []
    converged = []
    for alpha in settings.alphas:
        path = RegularisationPath(training.problem, alpha, training.null_gradients)
        for penalty in sorted(set(settings.lambda_), reverse=True):
            solver.solve_point(path, penalty * alpha, penalty * (1 - alpha))
            point = path.points[-1]
            effect_columns.append(
                np.bincount(point.predictor_indices, point.coefficients[:, 0], len(path.gradients))
            )
            options.append({"alpha": alpha, "lambda": penalty})
            converged.append(point.converged)
    result = CandidateSet.from_effects(options, np.column_stack(effect_columns))
    result.converged[:] = converged
    return result


def _compute_path_weights(paths: list[RegularisationPath]) -> np.ndarray:
    """Return each path's weight in the final model. The weights sum to 1.

    `paths` is ordered from sparse to dense. A denser path gets weight as far as a paired t statistic shows
    its held-out loss to be lower. Averaging the folds helps a sparse model more, so a near tie favours that.
    """
    path_weights = np.eye(len(paths))[0]
    best_points = [min(path.points, key=lambda point: point.held_out_losses.sum()) for path in paths]
    held_out_predictions = np.array([point.held_out_predictions for point in best_points])
    problem = paths[0].problem
    for path_index, path_predictions in enumerate(held_out_predictions[1:], 1):
        blend_losses = problem.compute_losses((path_weights @ held_out_predictions)[:, None])
        loss_reductions = blend_losses - problem.compute_losses(path_predictions[:, None])
        t_statistic = loss_reductions.sum() / (np.linalg.norm(loss_reductions) + 1e-30)
        path_weight = np.clip((t_statistic - 0.4) / 1.6, 0, 1)
        path_weights *= 1 - path_weight
        path_weights[path_index] = path_weight
    return path_weights


def fit(training: TrainingData, settings: Options) -> CandidateSet:
    """Fit the elastic net, and return effects per SD of the genotype, in the trait's units or in log odds.

    Without --lambda, each alpha gives one candidate: the mean of its folds' best solutions. The weighted
    blend of all paths replaces the candidate with the largest weight, and is the default.
    """
    problem = training.problem
    solver: PathSolver = (
        DriverSolver(training, settings.max_variants)
        if training.fits_on_driver
        else DistributedSolver(training)
    )
    if settings.lambda_:
        return _fit_fixed_penalties(training, solver, settings)
    alphas = sorted(set(settings.alpha), reverse=True) or _ALPHAS[:2]
    paths = [RegularisationPath(problem, alpha, training.null_gradients) for alpha in alphas]
    truncated_paths = solver.fit_paths(paths)
    # The densest path is the most expensive and seldom the best, so it runs only if the second one helped.
    if not settings.alpha and _compute_path_weights(paths)[1]:
        paths.append(RegularisationPath(problem, _ALPHAS[2], training.null_gradients))
        truncated_paths += solver.fit_paths(paths)
    effects, held_out_predictions, fold_points_by_path = zip(
        *(path.average_best_points() for path in paths), strict=True
    )
    options = []
    for path, fold_points in zip(paths, fold_points_by_path, strict=True):
        median_l1_penalty = float(np.median([point.l1_penalty for point in fold_points]))
        options.append({"alpha": path.alpha, "lambda": median_l1_penalty / path.alpha})
    result = CandidateSet.from_effects(options, np.column_stack(effects))
    path_weights = _compute_path_weights(paths)
    result.default_index = best_index = int(path_weights.argmax())
    result.effects[:, best_index] = result.effects @ path_weights
    options[best_index]["share"] = float(path_weights[best_index])
    result.converged[:] = [
        all(point.converged for point in fold_points) for fold_points in fold_points_by_path
    ]
    best_path = paths[best_index]
    cross_validated_r = best_path.compute_partial_r(path_weights @ np.array(held_out_predictions))
    result.summary = {"cross_validated_r": round(cross_validated_r, 4)}
    if best_path in truncated_paths and best_path.points[-1].held_out_losses.sum() <= best_path.min_loss:
        result.converged[best_index] = False
        result.problems = [
            f"The fit was still improving at --max-variants {settings.max_variants:,}. Raise that."
        ]
    result.intermediate_records = [
        CandidateRecord(
            "plr",
            {"alpha": path.alpha, "lambda": point.l1_penalty / path.alpha},
            path.compute_partial_r(point.held_out_predictions),
        )
        for path in paths
        for point in path.points[1:]
    ]
    return result


METHOD = FitMethod(name="plr", options=Options, fit=fit, uses_genotypes=True)
