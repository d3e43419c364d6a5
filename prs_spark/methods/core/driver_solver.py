"""Penalised regression on the driver, for a cohort whose screened variants fit in its memory.

A pass over all variants computes their gradients. Those with the largest are cached on the driver, still
packed, and the paths advance for as long as no uncached variant is likely to become active. The next pass
checks the Karush-Kuhn-Tucker (KKT) conditions of the uncached variants, for every fold at several lambdas. A
path is truncated at the first point that violates them.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from prs_spark.errors import require
from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.methods.core.training_data import PackedDesignMatrix, TrainingData, TrainingGenotypes
from prs_spark.stats.elastic_net import FOLD_COUNT, RegularisationPath, abandon_dominated_paths, map_paths

MAX_KKT_CHECK_BYTES = 128 << 20  # the size of the residuals that one pass sends to the tasks
_INITIAL_CACHED_VARIANTS = 8192


class CachedDesignMatrix(PackedDesignMatrix):
    """A design matrix that holds the packed genotypes of up to `capacity` variants in memory."""

    def __init__(self, genotypes: TrainingGenotypes, sample_count: int, capacity: int) -> None:
        data = np.empty((capacity, -(-sample_count * genotypes.bits_per_call // 8)), np.uint8)
        row_by_variant = np.zeros(len(genotypes.sd), int)
        super().__init__(
            PackedGenotypes(data, genotypes.bits_per_call, sample_count),
            row_by_variant,
            genotypes.mean,
            genotypes.sd,
        )
        self.training_genotypes = genotypes
        self.cached_indices = np.empty(0, int)

    def cache_variants(self, priorities: np.ndarray, variant_count: int) -> None:
        """Cache the `variant_count` variants of highest priority, up to the capacity, and evict the rest."""
        selected_indices = np.sort(
            np.argsort(-priorities, kind="stable")[: min(variant_count, len(self.genotypes))]
        )
        new_indices = np.setdiff1d(selected_indices, self.cached_indices)
        retained_indices = np.intersect1d(selected_indices, self.cached_indices)
        free_rows = np.setdiff1d(np.arange(len(self.genotypes)), self.row_by_variant[retained_indices])
        self.row_by_variant[new_indices] = free_rows[: len(new_indices)]
        if len(new_indices):
            for row_slice, data in self.training_genotypes.fetch_variants(new_indices):
                self.genotypes.data[self.row_by_variant[new_indices[row_slice]]] = data
        self.cached_indices = selected_indices

    def select_uncached(self, gradients: np.ndarray) -> np.ndarray:
        return np.delete(gradients, self.cached_indices)


def _screen_variants(
    design: CachedDesignMatrix, paths: Sequence[RegularisationPath], l1_penalties: Sequence[float]
) -> None:
    """Cache the variants that are active or nearly so, and restrict `paths` to the cached variants.

    Variants are ranked by gradient over L1 penalty. Each call at least triples the cache, up to its capacity.
    """
    priorities = np.max(
        [path.gradients / l1_penalty for path, l1_penalty in zip(paths, l1_penalties, strict=True)], axis=0
    )
    for path in paths:
        priorities[path.active_indices[path.coefficients.any(axis=1)]] = np.inf
    design.cache_variants(
        priorities,
        max(_INITIAL_CACHED_VARIANTS, 3 * len(design.cached_indices), int((priorities > 0.65).sum())),
    )
    for path in paths:
        path.restrict_predictors(design, design.cached_indices)


def _advance_paths(
    design: CachedDesignMatrix, paths: list[RegularisationPath], unfinished_paths: list[RegularisationPath]
) -> list[tuple[RegularisationPath, int, np.ndarray]]:
    """Advance `unfinished_paths` on the cached variants, until their penalties near an uncached gradient.

    Return the path, point index and residuals of each point whose KKT conditions must be checked.
    """
    problem = unfinished_paths[0].problem
    checks_by_path = dict[RegularisationPath, list[tuple[int, np.ndarray]]](
        {path: [] for path in unfinished_paths}
    )
    max_uncached_gradients = {
        path: design.select_uncached(path.gradients).max(initial=0) for path in unfinished_paths
    }
    max_check_count = int(
        np.clip(MAX_KKT_CHECK_BYTES // (4 * FOLD_COUNT * len(problem.response) * len(unfinished_paths)), 2, 6)
    )
    advancing_paths = unfinished_paths
    while advancing_paths:
        map_paths(advancing_paths, lambda path: path.solve_next_point(design, design.cached_indices))
        abandon_dominated_paths(paths)
        for path in advancing_paths:
            if max_uncached_gradients[path]:
                # Of the points whose penalty is far above every uncached gradient, only the last is checked.
                supersedes_last_check = (
                    checks_by_path[path] and path.points[-1].l1_penalty > 2 * max_uncached_gradients[path]
                )
                residuals = problem.compute_residuals_and_weights(path.linear_predictor)[0]
                if supersedes_last_check:
                    checks_by_path[path].pop()
                checks_by_path[path].append((len(path.points) - 1, residuals))
        advancing_paths = [
            path
            for path in advancing_paths
            if not path.is_finished
            and len(checks_by_path[path]) < max_check_count
            and path.next_l1_penalty > 1.15 * max_uncached_gradients[path]
        ]
    return [(path, *check) for path in unfinished_paths for check in checks_by_path[path]]


class DriverSolver:
    """A `PathSolver` that runs coordinate descent on at most `max_variants` variants cached on the driver."""

    def __init__(self, training: TrainingData, max_variants: int) -> None:
        capacity = min(max_variants, len(training.null_gradients))
        self.design = CachedDesignMatrix(training.genotypes, len(training.problem.response), capacity)

    def fit_paths(self, paths: list[RegularisationPath]) -> list[RegularisationPath]:
        """Advance `paths` until all are finished. Return those abandoned because the cache was too small."""
        design = self.design
        full_cache_failure_counts = Counter[tuple[RegularisationPath, int]]()
        over_capacity_paths = []
        while unfinished_paths := [path for path in paths if not path.is_finished]:
            _screen_variants(design, unfinished_paths, [path.next_l1_penalty for path in unfinished_paths])
            checks = _advance_paths(design, paths, unfinished_paths)
            if not checks:
                continue
            gradients_by_check = design.training_genotypes.compute_gradients(
                [residuals for *_, residuals in checks]
            )
            for (path, point_index, _), gradients in zip(checks, gradients_by_check, strict=True):
                if point_index >= len(path.points):
                    continue
                point = path.points[point_index]
                path.gradients = gradients.copy()
                kkt_violations = np.maximum(design.select_uncached(gradients) - point.l1_penalty, 0)
                if not path.is_gain_negligible(kkt_violations, point.l2_penalty):
                    path.truncate_points(point_index)
                    is_cache_full = len(design.cached_indices) == len(design.genotypes)
                    full_cache_failure_counts[path, point_index] += is_cache_full
                    if full_cache_failure_counts[path, point_index] > 1:
                        path.is_abandoned = True
                        over_capacity_paths.append(path)
        return over_capacity_paths

    def solve_point(self, path: RegularisationPath, l1_penalty: float, l2_penalty: float) -> None:
        """Solve `path` at these penalties, growing the cache until all variants meet the KKT conditions."""
        design = self.design
        full_cache_failure_count = 0
        while True:
            _screen_variants(design, [path], [l1_penalty])
            path.solve_point(design, design.cached_indices, l1_penalty, l2_penalty, exact=True)
            if len(design.cached_indices) == len(path.gradients):
                return
            path.gradients = design.training_genotypes.compute_gradients(
                [path.problem.compute_residuals_and_weights(path.linear_predictor)[0]]
            )[0]
            if design.select_uncached(path.gradients).max() <= l1_penalty * (1 + 1e-5):
                return
            full_cache_failure_count += len(design.cached_indices) == len(design.genotypes)
            require(
                full_cache_failure_count < 4,
                f"--lambda {l1_penalty + l2_penalty:g} selects more than {len(design.genotypes):,} "
                "variants. Raise it, or --max-variants.",
            )
