"""The scale of a tuned model's weights, from the regression of the tuning cohort's trait on its score."""

from dataclasses import dataclass

import numpy as np

from prs_spark.stats.regression import NullModel, add_intercept, compute_orthonormal_basis, fit_logistic

_SLOPE_TOLERANCE_SE = 3  # a slope within this many standard errors of 1 leaves the weights unchanged


@dataclass(frozen=True)
class ScoreCalibration:
    slope: float  # before rescaling: units of the trait, or log odds, per unit of the score
    standard_error: float

    @property
    def weight_factor(self) -> float:
        """The slope, shrunk towards 1 by its standard error. It is positive, so no weight changes sign."""
        deviation_in_se = abs(self.slope - 1) / self.standard_error
        if deviation_in_se <= _SLOPE_TOLERANCE_SE:
            return 1.0
        shrunk_slope = self.slope + (1 - self.slope) * (_SLOPE_TOLERANCE_SE / deviation_in_se) ** 4
        return max(shrunk_slope, min(self.standard_error, 1.0))


def calibrate_score(
    score: np.ndarray, trait: np.ndarray, covariates: np.ndarray, is_binary: bool, held_out_r: float
) -> ScoreCalibration | None:
    """Regress `trait` on `score` and `covariates`, or return None if the score is constant.

    A stacked score was fitted to these samples, so its slope is reduced to match `held_out_r`.
    """
    null_model = NullModel.from_trait(trait, covariates, is_binary)
    (in_sample_r,) = null_model.compute_partial_r(score[None])
    if in_sample_r == 0:
        return None
    if is_binary:
        design = np.vstack(
            [(score - score.mean()) / score.std(), compute_orthonormal_basis(add_intercept(covariates)).T]
        )
        coefficients, covariance = fit_logistic(design, trait)
        slope, standard_error = np.array([coefficients[0], np.sqrt(covariance[0, 0])]) / score.std()
    else:
        sd_ratio = np.linalg.norm(null_model.residuals) / np.linalg.norm(
            null_model.residualise_scores(score[None])
        )
        residual_df = len(trait) - null_model.covariate_basis.shape[1] - 1
        slope = in_sample_r * sd_ratio
        standard_error = sd_ratio * np.sqrt(max(1 - in_sample_r**2, 1e-12) / residual_df)
    if in_sample_r > max(held_out_r, 0):
        slope *= held_out_r / in_sample_r
    return ScoreCalibration(float(slope), float(standard_error))
