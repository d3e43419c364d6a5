"""LD score regression: E[chi²_j] = intercept + h2 N_j l_j / M.

N_j is the sample size of variant j, l_j its LD score, and M the variant count.
"""

from dataclasses import dataclass

import numpy as np

_JACKKNIFE_BLOCKS = 200
_MAX_INTERCEPT_CHI2 = 30  # larger statistics would bias the intercept
_MIN_INTERCEPT_VARIANTS = 200
_MIN_H2 = 1e-4


@dataclass(frozen=True)
class LdscEstimate:
    h2: float
    h2_se: float
    intercept: float
    intercept_se: float

    @property
    def prior_h2(self) -> float:
        """An h2 that is valid in a prior, even where the estimate is near 0 or above 1."""
        return float(np.clip(max(self.h2, np.nan_to_num(self.h2_se)), _MIN_H2, 0.99))


def compute_ld_scores(ld: np.ndarray, panel_sample_count: int) -> np.ndarray:
    """Compute each variant's sum of r² - (1 - r²) / (n - 2) over the correlations r in its row of `ld`.

    n is `panel_sample_count`. The second term removes the bias that sampling noise adds to r².
    """
    r2_sums = np.einsum("ij,ij->i", ld, ld).astype(np.float64)
    return r2_sums - (len(ld) - r2_sums) / max(panel_sample_count - 2, 1)


def _fit_jackknife(design: np.ndarray, response: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fit weighted least squares of `response` on `design` (predictors, variants), with a block jackknife.

    Return (1 + blocks, predictors): the estimate from all variants, then without each block in turn.
    """
    block_starts = np.unique(np.linspace(0, len(response), _JACKKNIFE_BLOCKS, endpoint=False).astype(int))
    weighted_design = design * weights
    # The normal equations X'WX beta = X'Wy, per jackknife block.
    xtx = np.array(
        [
            [np.add.reduceat(row * weighted_row, block_starts) for row in design]
            for weighted_row in weighted_design
        ]
    ).T
    xty = np.array(
        [np.add.reduceat(weighted_row * response, block_starts) for weighted_row in weighted_design]
    ).T
    xtx, xty = (
        np.concatenate([block_sums.sum(axis=0, keepdims=True), block_sums.sum(axis=0) - block_sums])
        for block_sums in (xtx, xty)
    )
    return (np.linalg.pinv(xtx) @ xty[:, :, None])[:, :, 0]


def _compute_jackknife_se(estimates: np.ndarray) -> float:
    """Compute sqrt((B - 1) var(e)) for the B leave-one-out estimates e, which are `estimates[1:]`."""
    return float(np.sqrt((len(estimates) - 2) * estimates[1:].var()))


def run_ld_score_regression(
    chi2: np.ndarray, sample_sizes: np.ndarray, ld_scores: np.ndarray
) -> LdscEstimate:
    """Fit E[chi²] = intercept + h2 N l / M, for M variants in genome order.

    N is `sample_sizes` and l is `ld_scores`. The intercept is estimated first, from the weaker statistics,
    and then h2. It is fixed at 1 where the data cannot separate it from the slope.
    """
    ld_scores = np.maximum(ld_scores, 1)
    chi2_per_h2 = sample_sizes * ld_scores / len(chi2)
    ones = np.ones_like(chi2_per_h2)

    def compute_weights(intercept: float, h2: float) -> np.ndarray:
        return 1 / (ld_scores * (max(intercept, 0.5) + np.clip(h2, 0, 1) * chi2_per_h2) ** 2)

    def estimate_h2(intercepts: np.ndarray) -> np.ndarray:
        """Estimate h2 by reweighted least squares, for each jackknife replicate of `intercepts`."""
        h2 = np.array([(chi2.mean() - 1) / chi2_per_h2.mean()])
        for _ in range(3):
            weights = compute_weights(intercepts[0], h2[0])
            h2 = (
                _fit_jackknife(chi2_per_h2[None], chi2, weights)[:, 0]
                - intercepts * _fit_jackknife(chi2_per_h2[None], ones, weights)[:, 0]
            )
        return h2

    constrained_h2 = estimate_h2(np.ones(1))
    is_weak = chi2 < _MAX_INTERCEPT_CHI2
    if is_weak.sum() >= _MIN_INTERCEPT_VARIANTS:
        coefficients = np.array([[1.0, constrained_h2[0]]])
        for _ in range(3):
            coefficients = _fit_jackknife(
                np.stack([ones, chi2_per_h2]), chi2, compute_weights(*coefficients[0]) * is_weak
            )
        unconstrained_h2 = estimate_h2(coefficients[:, 0])
        h2_se = _compute_jackknife_se(unconstrained_h2)
        intercept_se = _compute_jackknife_se(coefficients[:, 0])
        if unconstrained_h2[0] > 2 * h2_se or coefficients[0, 0] - 1 > 4 * intercept_se:
            return LdscEstimate(float(unconstrained_h2[0]), h2_se, float(coefficients[0, 0]), intercept_se)
    return LdscEstimate(float(constrained_h2[0]), _compute_jackknife_se(constrained_h2), 1.0, 0.0)
