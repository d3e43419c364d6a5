"""Genome-wide LD clumping, and the nested scores that P-value thresholds define."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from prs_spark.kernels.clumping import clump_block, exclude_across_blocks
from prs_spark.kernels.ld import MAX_ROUNDING_ERROR
from prs_spark.methods.core.aligned_gwas import AlignedGwas, LdBlock

_R2_GRID = (0.01, 0.05, 0.1, 0.2, 0.5, 0.8, 0.95)
_BASE_WINDOW_KB_GRID = (50, 100, 200, 500)
_MIN_INFO_GRID = (0.0, 0.9, 0.95)
_P_THRESHOLD_COUNT = 50


def _clump_ld_block(limits: np.ndarray, block: LdBlock) -> np.ndarray:
    """Return the mask (variants, settings) of the variants that clumping retains in `block`.

    `limits` is (3, settings): the maximum r², the window in base pairs, and the minimum INFO.
    `block.variant_data` flags the variants that are already excluded.
    """
    marginals = block.marginals
    order = np.argsort(-abs(marginals.z_scores), kind="stable")
    # Stored correlations are rounded, so a variant is excluded only if its r² certainly exceeds the limit.
    limits = np.vstack([(np.sqrt(limits[0]) + MAX_ROUNDING_ERROR) ** 2, limits[1:]])
    return clump_block(block.ld, marginals.pos, order, np.ascontiguousarray(block.variant_data.T), limits).T


def clump_variants(gwas: AlignedGwas, settings: list[dict[str, Any]]) -> np.ndarray:
    """Return the mask (variants, settings) of the variants that clumping in order of abs(z) retains.

    Each setting has the keys `r2`, `window_kb` and `min_info`. Blocks are clumped in parallel. Those whose
    result depends on a variant across a boundary are clumped again until none changes, which gives exactly
    the result of one sequential pass over the genome.
    """
    marginals = gwas.marginals
    limits = np.array(
        [[setting["r2"], 1000 * setting["window_kb"], setting["min_info"]] for setting in settings]
    ).T.copy()
    earlier_rows, later_rows, correlations = gwas.block_mapper.get_cross_block_links(
        marginals, limits[0].min()
    )
    abs_z = abs(marginals.z_scores)
    is_earlier_stronger = abs_z[earlier_rows] >= abs_z[later_rows]
    stronger_rows = np.where(is_earlier_stronger, earlier_rows, later_rows)
    weaker_rows = np.where(is_earlier_stronger, later_rows, earlier_rows)
    low_info_mask = marginals.info[:, None] < limits[2]
    excluded_mask = low_info_mask.copy()
    retained_mask = np.zeros(low_info_mask.shape, bool)
    pending_rows = np.arange(len(marginals))
    while len(pending_rows):
        for row_slice, block_mask in gwas.select_variants(pending_rows).map_blocks(
            partial(_clump_ld_block, limits),
            result_width=len(settings),
            variant_data=excluded_mask[pending_rows],
        ):
            retained_mask[pending_rows[row_slice]] = block_mask
        previous_excluded_mask = excluded_mask
        excluded_mask = low_info_mask.copy()
        exclude_across_blocks(
            stronger_rows,
            weaker_rows,
            correlations * correlations,
            marginals.pos,
            retained_mask,
            limits,
            excluded_mask,
        )
        is_affected = ((excluded_mask & retained_mask) | (previous_excluded_mask & ~excluded_mask)).any(
            axis=1
        )
        pending_rows = np.flatnonzero(np.isin(marginals.block_indices, marginals.block_indices[is_affected]))
    return retained_mask


@dataclass(frozen=True)
class ClumpingGrid:
    """The models for every combination of a clumping setting and a P-value threshold."""

    gwas: AlignedGwas
    settings: list[dict[str, Any]]
    retained_mask: np.ndarray  # (variants, settings)
    neg_log10_p_thresholds: np.ndarray  # strictest first
    threshold_indices: np.ndarray  # per variant, the strictest threshold that it passes

    @staticmethod
    def from_gwas(gwas: AlignedGwas) -> "ClumpingGrid":
        """Clump `gwas` with the default grid, omitting INFO thresholds that exclude no variant."""
        marginals = gwas.marginals
        min_infos = [
            threshold for threshold in _MIN_INFO_GRID if not threshold or (marginals.info < threshold).any()
        ]
        settings = [
            {"r2": r2, "window_kb": base_window_kb / r2, "min_info": min_info}
            for min_info in min_infos
            for r2 in _R2_GRID
            for base_window_kb in _BASE_WINDOW_KB_GRID
        ]
        thresholds = np.geomspace(
            max(0.9999 * float(marginals.neg_log10_p.max()), 0.2), 0.1, _P_THRESHOLD_COUNT
        )
        return ClumpingGrid(
            gwas,
            settings,
            clump_variants(gwas, settings),
            thresholds,
            np.searchsorted(-thresholds, -marginals.neg_log10_p),
        )

    def compute_scores(self, row_indices: np.ndarray) -> np.ndarray:
        """Score the tuning cohort on the variants at `row_indices`, as (settings x thresholds, samples).

        Each variant is scored once per setting, at the strictest threshold that it passes. The scores at
        looser thresholds are cumulative sums.
        """
        assert self.gwas.tuning
        row_indices = row_indices[self.threshold_indices[row_indices] < _P_THRESHOLD_COUNT]
        term_indices, setting_indices = np.nonzero(self.retained_mask[row_indices])
        model_indices = (
            setting_indices * _P_THRESHOLD_COUNT + self.threshold_indices[row_indices[term_indices]]
        )
        score_increments = self.gwas.tuning.score_terms(
            row_indices[term_indices],
            self.gwas.marginals.marginal_effects[row_indices[term_indices]],
            model_indices,
            len(self.settings) * _P_THRESHOLD_COUNT,
        )
        scores = np.cumsum(score_increments.reshape(len(self.settings), _P_THRESHOLD_COUNT, -1), axis=1)
        return scores.reshape(len(score_increments), -1)

    def compute_effects(self, row_indices: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Compute the effects at `row_indices` in a linear combination of the models of `compute_scores`."""
        coefficient_grid = coefficients.reshape(len(self.settings), _P_THRESHOLD_COUNT)
        # A variant is in the model of its strictest threshold, and in those of all looser ones.
        cumulative_coefficients = np.cumsum(coefficient_grid[:, ::-1], axis=1)[:, ::-1]
        variant_coefficients = np.pad(cumulative_coefficients, ((0, 0), (0, 1))).T[
            self.threshold_indices[row_indices]
        ]
        multipliers = (variant_coefficients * self.retained_mask[row_indices]).sum(axis=1)
        return multipliers * self.gwas.marginals.marginal_effects[row_indices]

    def list_options(self) -> list[dict[str, Any]]:
        """Return each model's options, in the row order of `compute_scores`."""
        return [
            setting | {"neg_log10_p": float(threshold)}
            for setting in self.settings
            for threshold in self.neg_log10_p_thresholds
        ]
