"""Association of scores with many outcomes: one regression each, without the metrics that need sorting."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logit, ndtr, stdtr, stdtrit

from prs_spark.stats.accuracy import build_estimate, build_ratio_estimate
from prs_spark.stats.regression import (
    add_intercept,
    compute_orthonormal_basis,
    compute_weighted_gram,
    fit_logistic,
    is_separated,
)
from prs_spark.stats.survival import SurvivalData


@dataclass(frozen=True)
class OutcomeAssociation:
    metric: str
    estimate: np.ndarray  # with its 95% interval
    z_score: float
    p_value: float
    is_separated: bool = False  # if so, the other fields are meaningless


class OutcomeTests:
    """Tests scores against outcomes, adjusted for one set of `covariates` (samples, columns)."""

    def __init__(self, covariates: np.ndarray) -> None:
        basis = compute_orthonormal_basis(add_intercept(covariates))
        self._covariate_design = np.ascontiguousarray(basis.T * np.sqrt(len(basis)), np.float32)

    def _build_subset_design(self, sample_mask: np.ndarray) -> np.ndarray:
        """Return an orthogonal basis (rank, samples) of the covariates in `sample_mask`, with mean square 1.

        The rank can be lower in a subset, where a covariate such as sex may be constant.
        """
        if sample_mask.all():
            return self._covariate_design
        design = self._covariate_design.compress(sample_mask, axis=1)
        eigenvalues, eigenvectors = np.linalg.eigh(
            compute_weighted_gram(design, np.ones(design.shape[1], np.float32))
        )
        is_nonzero = eigenvalues > 1e-6 * eigenvalues[-1]
        return (eigenvectors[:, is_nonzero] * np.sqrt(design.shape[1] / eigenvalues[is_nonzero])).T.astype(
            np.float32
        ) @ design

    def is_explained_by_covariates(self, trait_values: np.ndarray, sample_mask: np.ndarray) -> bool:
        """Return whether the covariates explain all of the trait's variance in the samples `sample_mask`."""
        covariate_design = self._build_subset_design(sample_mask)
        centred_trait = (trait_values[sample_mask] - trait_values[sample_mask].mean()).astype(np.float32)
        residuals = centred_trait - (covariate_design @ centred_trait / len(centred_trait)) @ covariate_design
        return bool(residuals.var() < 1e-6 * centred_trait.var())

    def __call__(
        self,
        score: np.ndarray,
        trait_values: np.ndarray,
        sample_mask: np.ndarray,
        is_binary: bool,
        times: np.ndarray | None = None,
    ) -> OutcomeAssociation | None:
        """Estimate the effect per SD of `score` in the samples `sample_mask`, adjusted for the covariates.

        The regression is Cox if `times` (samples, 2) gives entry and exit, logistic if `is_binary`, and
        otherwise linear. The first two use Wald's test, and the last a t test. Return None if the score is
        collinear with the covariates.
        """
        covariate_design = self._build_subset_design(sample_mask)
        trait_values = trait_values[sample_mask]
        sample_count = len(trait_values)
        adjusted_score = score[sample_mask]
        adjusted_score = (adjusted_score - adjusted_score.mean()) / max(adjusted_score.std(ddof=1), 1e-30)
        adjusted_score = (
            adjusted_score - (covariate_design @ adjusted_score / sample_count) @ covariate_design
        ).astype(np.float32)
        if adjusted_score.var() < 1e-6:
            return None
        design = np.vstack([covariate_design, adjusted_score])
        if times is not None:
            fit = SurvivalData(trait_values, times[sample_mask]).fit_cox(
                design - design.mean(axis=1, keepdims=True)
            )
            return _build_ratio_association(
                "hazard_ratio_per_sd", adjusted_score, fit.coefficients, fit.covariance
            )
        if is_binary:
            return _build_ratio_association(
                "odds_ratio_per_sd",
                adjusted_score,
                *fit_logistic(design, trait_values, offset=float(logit(trait_values.mean())), max_step=1.0),
            )
        residuals = trait_values - trait_values.mean()
        residuals -= (covariate_design @ residuals / sample_count) @ covariate_design
        score_square_sum = float(np.square(adjusted_score, dtype=np.float64).sum())
        beta = adjusted_score @ residuals / score_square_sum
        degrees_of_freedom = sample_count - len(design)
        se = np.sqrt(max(residuals @ residuals / score_square_sum - beta**2, 1e-300) / degrees_of_freedom)
        estimate = build_estimate(beta, se, stdtrit(degrees_of_freedom, 0.975))
        return OutcomeAssociation(
            "beta_per_sd", estimate, beta / se, float(2 * stdtr(degrees_of_freedom, -abs(beta / se)))
        )


def _build_ratio_association(
    metric: str, adjusted_score: np.ndarray, coefficients: np.ndarray, covariance: np.ndarray
) -> OutcomeAssociation:
    """Return the odds or hazard ratio of the last of `coefficients`, with its Wald test."""
    se = np.sqrt(abs(covariance[-1, -1]))
    z_score = coefficients[-1] / se
    return OutcomeAssociation(
        metric,
        build_ratio_estimate(coefficients[-1], se),
        z_score,
        float(2 * ndtr(-abs(z_score))),
        is_separated(coefficients[-1], se, adjusted_score),
    )
