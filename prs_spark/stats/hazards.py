"""Metrics of how well a score predicts the time to an event."""

import numpy as np

from prs_spark.stats.accuracy import (
    DECILE_COUNT,
    MIN_SAMPLES_PER_DECILE,
    REFERENCE_DECILES,
    ScoreAssessment,
    ScoreEvaluator,
    assign_deciles,
)
from prs_spark.stats.regression import compute_orthonormal_basis
from prs_spark.stats.survival import SurvivalData

_QUINTILE_BY_LABEL = {"highest quintile": 4, "middle quintile": 2, "lowest quintile": 0}


def build_cox_design(covariates: np.ndarray) -> np.ndarray:
    """Return an orthogonal basis (rank, samples) of the centred `covariates`, with rows of variance 1."""
    varying_covariates = covariates[:, np.ptp(covariates, axis=0) > 0]
    basis = (
        compute_orthonormal_basis(varying_covariates - varying_covariates.mean(axis=0))
        if varying_covariates.size
        else varying_covariates
    )
    return np.ascontiguousarray(basis.T * np.sqrt(len(covariates)), np.float32)


class HazardEvaluator(ScoreEvaluator):
    """Evaluates scores against a time to event, by Cox regression and Harrell's C.

    The partial correlation is with the martingale residuals of the model of the covariates alone. Samples
    flagged in `competing_events` are censored in the Cox model, whose hazards are cause-specific.
    """

    def __init__(
        self,
        events: np.ndarray,
        times: np.ndarray,
        covariates: np.ndarray,
        pcs: np.ndarray | None = None,
        competing_events: np.ndarray | None = None,
    ) -> None:
        self._follow_up = SurvivalData(events, times)
        self._any_event_follow_up = (
            self._follow_up
            if competing_events is None
            else SurvivalData((events == 1) | competing_events, times)
        )
        self._covariate_design = build_cox_design(covariates)
        self._null_fit = self._follow_up.fit_cox(self._covariate_design)
        self._null_concordance = self._follow_up.compute_concordance(self._null_fit.log_hazards)
        super().__init__(self._null_fit.martingale_residuals, covariates, False, None, pcs)
        self.primary_metric = "c_index"

    def _add_metrics(
        self,
        assessment: ScoreAssessment,
        standardised_score: np.ndarray,
        pc_adjusted_score: np.ndarray,
        adjusted_score: np.ndarray,
        partial_r: np.ndarray,
    ) -> None:
        """Add the hazard ratios per SD and per decile, Harrell's C, and cumulative incidence by quintile."""
        follow_up = self._follow_up
        # Start from the first Newton step from the null model, which needs no pass over the design.
        information = np.square(adjusted_score) @ (follow_up.event_mask - self._null_fit.martingale_residuals)
        initial_coefficients = np.append(
            self._null_fit.coefficients,
            np.clip(adjusted_score @ self._null_fit.martingale_residuals / information, -1, 1),
        )
        fit = follow_up.fit_cox(
            np.vstack([self._covariate_design, standardised_score], dtype=np.float32), initial_coefficients
        )
        beta = fit.coefficients[-1]
        se = np.sqrt(abs(fit.covariance[-1, -1]))
        assessment.add_ratio_per_sd("hazard_ratio_per_sd", beta, se, adjusted_score)
        # Under separation Wald's z tends to 0, so the z-score of the partial correlation is retained.
        if not assessment.is_separated:
            assessment.z_score = beta / se
        concordance = follow_up.compute_concordance(fit.log_hazards)
        assessment.add_concordance_comparison(
            ("c_index", "c_index_covariates", "c_index_gain"), concordance, self._null_concordance
        )
        assessment.influence = concordance[1]

        deciles = assign_deciles(pc_adjusted_score)[0]
        mask_by_quintile = {label: deciles // 2 == quintile for label, quintile in _QUINTILE_BY_LABEL.items()}
        assessment.incidence_curves = self._any_event_follow_up.compute_cumulative_incidence(
            mask_by_quintile, follow_up.event_mask
        )
        sample_counts, event_counts, score_sums = (
            np.bincount(deciles, weights, DECILE_COUNT)
            for weights in (None, follow_up.event_mask, standardised_score)
        )
        if assessment.is_separated or not event_counts[REFERENCE_DECILES].sum():
            return
        compared_deciles = np.setdiff1d(np.flatnonzero(sample_counts), REFERENCE_DECILES)
        initial_coefficients = np.append(
            fit.coefficients[:-1], beta * score_sums[compared_deciles] / sample_counts[compared_deciles]
        )
        fit = follow_up.fit_cox(
            np.vstack([self._covariate_design, deciles == compared_deciles[:, None]]), initial_coefficients
        )
        for coefficient_index, decile in enumerate(compared_deciles, len(self._covariate_design)):
            if event_counts[decile] and sample_counts[decile] >= MIN_SAMPLES_PER_DECILE:
                se = np.sqrt(abs(fit.covariance[coefficient_index, coefficient_index]))
                assessment.add_decile_ratio(
                    f"hazard_ratio_q{decile + 1}",
                    fit.coefficients[coefficient_index],
                    se,
                    int(sample_counts[decile]),
                )
