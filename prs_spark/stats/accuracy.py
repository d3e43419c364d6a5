"""Metrics of how well a score predicts a trait.

An estimate is an array of three values: the point estimate and the bounds of its 95% confidence interval. An
influence array holds each sample's contribution to the error of an estimate, so its Euclidean norm is the
standard error.
"""

from dataclasses import dataclass, field

import numpy as np
import scipy

from prs_spark.errors import require
from prs_spark.stats.regression import (
    NullModel,
    add_intercept,
    compute_orthonormal_basis,
    fit_logistic,
    is_separated,
)

Z_95 = 1.959963984540054
DECILE_COUNT = 10
REFERENCE_DECILES = [4, 5]  # the middle quintile, zero-based: the reference of odds and hazard ratios
MIN_SAMPLES_PER_DECILE = 10
_ROC_FALSE_POSITIVE_RATES = np.linspace(0, 1, 51) ** 1.5
UNKNOWN_ESTIMATE = (np.nan, np.nan, np.nan)


def r2max(h2: float, n: float, causal: float) -> float:
    """Solve R² = h2 / (1 + (1 - R²) causal / (n h2)) for the R² to expect from a GWAS of `n` samples.

    `h2` is the trait's heritability, and `causal` is its number of causal variants.
    """
    require(
        0 < h2 <= 1 and n > 0 and causal > 0,
        "--h2 must be above 0 and at most 1, and --n and --causal must be above 0.",
    )
    variants_per_signal = causal / (n * h2)
    return float(
        2
        * h2
        / (
            1
            + variants_per_signal
            + np.sqrt(max((1 + variants_per_signal) ** 2 - 4 * variants_per_signal * h2, 0))
        )
    )


def infer_causal_count(h2: float, sample_size: float, r2: float) -> float:
    """Compute max(N h2 (h2 / r2 - 1) / (1 - r2), 1), the causal variant count at which `r2max` gives `r2`.

    N is the GWAS's `sample_size`, and `h2` is the trait's heritability.
    """
    return max(sample_size * h2 * (h2 / r2 - 1) / max(1 - r2, 1e-9), 1.0)


def compute_liability_factor(prevalence: float, case_fraction: float) -> float:
    """Compute (K (1 - K) / z)² / (P (1 - P)), which converts a small observed R² to the liability scale.

    K is the population `prevalence`, P is the sample's `case_fraction`, and z is the normal density at the
    liability threshold.
    """
    density = np.exp(-(scipy.special.ndtri(prevalence) ** 2) / 2) / np.sqrt(2 * np.pi)
    return float((prevalence * (1 - prevalence) / density) ** 2 / (case_fraction * (1 - case_fraction)))


def to_liability_scale(r2: np.ndarray, prevalence: float, case_fraction: float) -> np.ndarray:
    """Convert an observed-scale `r2` to the liability scale: C r2 / (1 + C m (m - t) r2) (Lee et al. 2012).

    C is `compute_liability_factor` and t is the liability threshold. m = z (P - K) / (K (1 - K)) corrects for
    the oversampling of cases, where K is `prevalence`, P is `case_fraction` and z is the normal density at t.
    """
    threshold = -scipy.special.ndtri(prevalence)
    factor = compute_liability_factor(prevalence, case_fraction)
    ascertainment_shift = (
        np.exp(-(threshold**2) / 2)
        / np.sqrt(2 * np.pi)
        / prevalence
        * (case_fraction - prevalence)
        / (1 - prevalence)
    )
    return factor * r2 / (1 + factor * ascertainment_shift * (ascertainment_shift - threshold) * r2)


def build_estimate(value: float, se: float, critical_value: float = Z_95) -> np.ndarray:
    """Return `value` and the bounds of its confidence interval, `value` ± `critical_value` x `se`."""
    return np.array([value, value - critical_value * se, value + critical_value * se])


def build_ratio_estimate(beta: float, se: float) -> np.ndarray:
    """Return the estimate of an odds or hazard ratio from its logarithm `beta` and the `se` of `beta`."""
    return np.exp(build_estimate(beta, se).clip(-700, 700))


def assign_deciles(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each value's decile (0 to 9) and its dense rank. Tied values get the same decile and rank."""
    _, dense_ranks, counts = np.unique(values, return_inverse=True, return_counts=True)
    midranks = np.cumsum(counts) - counts / 2
    decile_by_rank = (midranks * DECILE_COUNT / len(values)).astype(np.int8)
    return decile_by_rank[dense_ranks], dense_ranks


def square_estimate(estimate: np.ndarray) -> np.ndarray:
    """Square `estimate` and its interval. The lower bound is 0 if the interval contains 0."""
    value, low, high = estimate
    return np.array([value**2, 0 if low * high < 0 else min(low**2, high**2), max(low**2, high**2)])


def _build_correlation_estimate(r: float, sample_count: int) -> np.ndarray:
    """Return the estimate of a correlation `r` by Fisher's z: tanh(arctanh(r) ± 1.96 / sqrt(n - 3)).

    n is `sample_count`.
    """
    fisher_z = np.arctanh(np.clip(r, -1 + 1e-12, 1 - 1e-12))
    return np.tanh(build_estimate(fisher_z, max(sample_count - 3, 1) ** -0.5))


ConcordanceEstimate = tuple[float, np.ndarray]  # an AUC or Harrell's C, and its influence array


@dataclass
class ScoreAssessment:
    """The metrics and curves of one score in one group of samples."""

    metrics: dict[str, np.ndarray] = field(default_factory=dict)
    # Only for the metrics that are computed on a subset of the samples.
    sample_count_by_metric: dict[str, int] = field(default_factory=dict)
    z_score: float = 0.0  # of the partial correlation
    sample_count: int = 0  # samples that have a score
    mean_trait: float = np.nan  # the mean of the trait in those samples
    residual_variance_fraction: float = 1.0  # of the trait's variance, after regression on the covariates
    influence: np.ndarray | None = None  # the influence array of the primary metric
    roc_curve: np.ndarray | None = None  # (2, points): false and true positive rates
    calibration: np.ndarray | None = None  # (3, deciles): predicted risk, observed risk and its SE
    incidence_curves: dict[str, np.ndarray] = field(default_factory=dict)  # cumulative incidence by quintile
    is_separated: bool = False  # the odds or hazard ratio has no finite estimate

    def add_ratio_per_sd(self, name: str, beta: float, se: float, adjusted_score: np.ndarray) -> None:
        """Add the ratio `name` from its logarithm `beta`, or NaN if the regression shows separation."""
        self.is_separated = is_separated(beta, se, adjusted_score)
        self.metrics[name] = (
            np.array(UNKNOWN_ESTIMATE) if self.is_separated else build_ratio_estimate(beta, se)
        )

    def add_decile_ratio(self, name: str, beta: float, se: float, sample_count: int) -> None:
        """Add one decile's ratio `name` from its logarithm `beta`, unless a regression shows separation."""
        if not (self.is_separated or is_separated(beta, se, np.array([0.0, 1.0]))):
            self.metrics[name] = build_ratio_estimate(beta, se)
            self.sample_count_by_metric[name] = sample_count

    def add_concordance_comparison(
        self,
        metric_names: tuple[str, str, str],
        with_score: ConcordanceEstimate,
        without_score: ConcordanceEstimate,
    ) -> None:
        """Add the concordance `with_score`, that `without_score`, and their paired difference.

        `metric_names` names the three metrics in that order.
        """
        gain = (with_score[0] - without_score[0], with_score[1] - without_score[1])
        for name, (value, influence), min_value in zip(
            metric_names, (with_score, without_score, gain), (0, 0, -1), strict=True
        ):
            self.metrics[name] = build_estimate(value, float(np.linalg.norm(influence))).clip(min_value, 1)

    def compute_r2_lower_bound(self, standard_errors: float) -> float:
        """Return the observed-scale incremental R² at `standard_errors` below the partial correlation."""
        fisher_z, lower_fisher_z, _ = np.arctanh(self.metrics["partial_r"].clip(-1 + 1e-12, 1 - 1e-12))
        min_abs_r = np.tanh(max(abs(fisher_z) - standard_errors * (fisher_z - lower_fisher_z) / Z_95, 0))
        return float(min_abs_r**2 * self.residual_variance_fraction)


class ScoreEvaluator:
    """Evaluates scores against one trait and its covariates, in one group of samples.

    The metrics of the score alone (R², AUC and deciles) use its residuals after regression on `pcs` (samples,
    PCs), if those are passed.
    """

    def __init__(
        self,
        trait_values: np.ndarray,
        covariates: np.ndarray,
        is_binary: bool,
        prevalence: float | None,
        pcs: np.ndarray | None = None,
    ) -> None:
        self._pc_basis = None if pcs is None else compute_orthonormal_basis(add_intercept(pcs))
        self.trait_values = trait_values
        self.is_binary = is_binary
        self.prevalence = prevalence
        self.linear_null_model = NullModel.from_trait(trait_values, covariates, is_binary=False)
        self._degrees_of_freedom = len(trait_values) - self.linear_null_model.covariate_basis.shape[1] - 1
        self.primary_metric = "auc" if is_binary else "incremental_r2"
        if is_binary:
            basis = self.linear_null_model.covariate_basis
            self._basis = np.ascontiguousarray(basis.T * np.sqrt(len(trait_values)), np.float32)
            self._null_log_odds = (basis @ fit_logistic(basis.T, trait_values)[0]).astype(np.float32)
            self._outcome_signs = (1 - 2 * trait_values).astype(np.float32)
            self._null_deviance = self._compute_deviance(self._null_log_odds)
            # Round the log odds, so that samples with equal covariates are tied.
            self._null_auc = self._compute_auc(assign_deciles(self._null_log_odds.round(5))[1])[0]

    def __call__(self, score: np.ndarray) -> ScoreAssessment:
        """Compute all metrics of `score` (samples,), which must have no missing values."""
        assessment = ScoreAssessment()
        basis = self.linear_null_model.covariate_basis
        standardised_score = score - score.mean(dtype=np.float64)
        adjusted_score = standardised_score - basis @ (basis.T @ standardised_score)
        trait_residuals = self.linear_null_model.residuals
        # The score is constant or collinear with the covariates, or they explain the trait fully.
        if (
            adjusted_score @ adjusted_score <= 1e-10 * (standardised_score @ standardised_score)
            or not trait_residuals.any()
        ):
            assessment.metrics = {self.primary_metric: np.array(UNKNOWN_ESTIMATE)}
            return assessment
        adjusted_score = adjusted_score / standardised_score.std(ddof=1)
        standardised_score = standardised_score / standardised_score.std(ddof=1)
        r = float(
            adjusted_score
            @ trait_residuals
            / (adjusted_score.std() * trait_residuals.std() * len(trait_residuals))
        )
        partial_r = _build_correlation_estimate(r, self._degrees_of_freedom + 2)
        assessment.z_score = r * np.sqrt(self._degrees_of_freedom / max(1 - r * r, 1e-12))
        assessment.residual_variance_fraction = trait_residuals.var() / self.trait_values.var()
        pc_adjusted_score = (
            standardised_score
            if self._pc_basis is None
            else standardised_score - self._pc_basis @ (self._pc_basis.T @ standardised_score)
        )
        self._add_metrics(assessment, standardised_score, pc_adjusted_score, adjusted_score, partial_r)
        assessment.metrics["partial_r"] = partial_r
        return assessment

    def _add_metrics(
        self,
        assessment: ScoreAssessment,
        standardised_score: np.ndarray,
        pc_adjusted_score: np.ndarray,
        adjusted_score: np.ndarray,
        partial_r: np.ndarray,
    ) -> None:
        """Add the metrics of a binary or continuous trait to `assessment`.

        `pc_adjusted_score` is the residual of `standardised_score` after regression on the PCs, and
        `adjusted_score` that after regression on all covariates. `partial_r` is an estimate with its
        interval.
        """
        sample_count = len(standardised_score)
        trait_residuals = self.linear_null_model.residuals
        incremental_r2 = square_estimate(partial_r) * assessment.residual_variance_fraction
        deciles, dense_ranks = assign_deciles(pc_adjusted_score)
        if self.is_binary:
            self._add_roc_metrics(assessment, dense_ranks)
            self._add_logistic_metrics(
                assessment, standardised_score.astype(np.float32), adjusted_score, deciles
            )
            if self.prevalence:
                assessment.metrics["liability_r2"] = to_liability_scale(
                    incremental_r2, self.prevalence, self.trait_values.mean()
                )
            return
        beta = adjusted_score @ trait_residuals / (adjusted_score @ adjusted_score)
        centred_trait = self.trait_values - self.trait_values.mean()
        se = np.sqrt(
            max(trait_residuals @ trait_residuals / (adjusted_score @ adjusted_score) - beta**2, 0)
            / self._degrees_of_freedom
        )
        correlation = (
            pc_adjusted_score
            @ centred_trait
            / np.sqrt((pc_adjusted_score @ pc_adjusted_score) * (centred_trait @ centred_trait))
        )
        assessment.metrics["r2"] = square_estimate(_build_correlation_estimate(correlation, sample_count))
        assessment.metrics["incremental_r2"] = incremental_r2
        assessment.metrics["beta_per_sd"] = build_estimate(
            beta, se, scipy.special.stdtrit(self._degrees_of_freedom, 0.975)
        )
        r = partial_r[0]
        # The influence function of the incremental R², from the standardised residuals u and v.
        u = adjusted_score / adjusted_score.std()
        v = trait_residuals / trait_residuals.std()
        assessment.influence = (
            assessment.residual_variance_fraction
            * (2 * r * u * v - r * r * (u * u + centred_trait**2 / self.trait_values.var()))
            / sample_count
        )
        self._add_decile_means(assessment, deciles)

    def estimate_difference(self, assessment: ScoreAssessment, baseline: ScoreAssessment) -> np.ndarray:
        """Estimate the primary metric of `assessment` minus that of `baseline`, on the same samples.

        For the AUC this is DeLong's test.
        """
        if assessment.influence is None or baseline.influence is None:
            return np.array(UNKNOWN_ESTIMATE)
        difference = assessment.metrics[self.primary_metric][0] - baseline.metrics[self.primary_metric][0]
        return build_estimate(difference, float(np.linalg.norm(assessment.influence - baseline.influence)))

    def _add_decile_means(self, assessment: ScoreAssessment, deciles: np.ndarray) -> None:
        """Add the covariate-adjusted mean of the trait in each decile that has enough samples."""
        trait_residuals = self.linear_null_model.residuals
        sample_counts, residual_sums, square_sums = (
            np.bincount(deciles, weights, DECILE_COUNT)
            for weights in (None, trait_residuals, trait_residuals * trait_residuals)
        )
        for decile in np.flatnonzero(sample_counts >= MIN_SAMPLES_PER_DECILE):
            name = f"mean_q{decile + 1}"
            sample_count = int(sample_counts[decile])
            se = np.sqrt(
                max(square_sums[decile] - residual_sums[decile] ** 2 / sample_count, 0)
                / (sample_count - 1)
                / sample_count
            )
            assessment.metrics[name] = build_estimate(
                self.trait_values.mean() + residual_sums[decile] / sample_count,
                se,
                scipy.special.stdtrit(sample_count - 1, 0.975),
            )
            assessment.sample_count_by_metric[name] = sample_count

    def _compute_auc(self, dense_ranks: np.ndarray) -> tuple[ConcordanceEstimate, np.ndarray, np.ndarray]:
        """Compute AUC = P(case's rank > control's rank) + P(tie) / 2, from each sample's dense rank.

        Returns:
            The AUC with DeLong's influence array, and the fractions of the controls and of the cases at each
            rank.
        """
        is_case = self.trait_values == 1
        class_sizes = np.array([(~is_case).sum(), is_case.sum()])
        rank_count = dense_ranks.max() + 1
        control_fractions = np.bincount(dense_ranks[~is_case], minlength=rank_count) / class_sizes[0]
        case_fractions = np.bincount(dense_ranks[is_case], minlength=rank_count) / class_sizes[1]
        controls_below = np.cumsum(control_fractions) - control_fractions / 2
        cases_above = 1 - np.cumsum(case_fractions) + case_fractions / 2
        auc = float(case_fractions @ controls_below)
        scale = np.sqrt(class_sizes * (class_sizes - 1))
        influence = np.where(
            is_case,
            (controls_below[dense_ranks] - auc) / scale[1],
            (cases_above[dense_ranks] - auc) / scale[0],
        )
        return (auc, influence), control_fractions, case_fractions

    def _add_full_model_metrics(self, assessment: ScoreAssessment, log_odds: np.ndarray) -> None:
        """Add the AUC and calibration of the model with score and covariates, from its fitted `log_odds`.

        Calibration uses the Hosmer-Lemeshow test on deciles of predicted risk.
        """
        deciles, dense_ranks = assign_deciles(log_odds.round(5))
        assessment.add_concordance_comparison(
            ("auc_full", "auc_covariates", "auc_gain"), self._compute_auc(dense_ranks)[0], self._null_auc
        )
        occupied_deciles = np.unique(deciles)
        sample_counts = np.bincount(deciles)[occupied_deciles]
        expected_cases = np.bincount(deciles, scipy.special.expit(log_odds))[occupied_deciles]
        observed_cases = np.bincount(deciles, self.trait_values)[occupied_deciles]
        variances = np.maximum(expected_cases * (1 - expected_cases / sample_counts), 1e-12)
        assessment.calibration = (
            np.array([expected_cases, observed_cases, np.sqrt(variances)]) / sample_counts
        )
        p_value = scipy.special.chdtrc(
            max(len(sample_counts) - 2, 1), np.sum((observed_cases - expected_cases) ** 2 / variances)
        )
        assessment.metrics["calibration_error"] = np.array(
            [abs(observed_cases - expected_cases).sum() / len(log_odds), np.nan, np.nan]
        )
        assessment.metrics["calibration_p"] = np.array([p_value, np.nan, np.nan])

    def _add_roc_metrics(self, assessment: ScoreAssessment, dense_ranks: np.ndarray) -> None:
        """Add the AUC, its influence array and the ROC curve of a score, from its `dense_ranks`."""
        (auc, assessment.influence), control_fractions, case_fractions = self._compute_auc(dense_ranks)
        assessment.metrics["auc"] = build_estimate(auc, float(np.linalg.norm(assessment.influence))).clip(
            0, 1
        )
        false_positive_rates = np.append(0, np.cumsum(control_fractions[::-1]))
        true_positive_rates = np.append(0, np.cumsum(case_fractions[::-1]))
        assessment.roc_curve = np.array(
            [
                np.append(0, _ROC_FALSE_POSITIVE_RATES),
                np.append(0, np.interp(_ROC_FALSE_POSITIVE_RATES, false_positive_rates, true_positive_rates)),
            ]
        )

    def _add_logistic_metrics(
        self,
        assessment: ScoreAssessment,
        standardised_score: np.ndarray,
        adjusted_score: np.ndarray,
        deciles: np.ndarray,
    ) -> None:
        """Add the odds ratios per SD and per decile, Nagelkerke's R², and the metrics of the full model."""
        sample_count = len(standardised_score)
        null_deviance = self._null_deviance
        (beta,), (se,), log_odds = self._fit_logistic(standardised_score[None], np.zeros(1))
        deviance = self._compute_deviance(log_odds)
        assessment.add_ratio_per_sd("odds_ratio_per_sd", beta, se, adjusted_score)
        # Nagelkerke's R² with the score, minus that of the covariates alone.
        deviance_decrease = square_estimate(build_estimate(np.sqrt(max(null_deviance - deviance, 0)), 1))
        case_fraction = self.trait_values.mean()
        max_cox_snell_r2 = 1 - np.exp(
            2 * (case_fraction * np.log(case_fraction) + (1 - case_fraction) * np.log(1 - case_fraction))
        )
        assessment.metrics["nagelkerke_r2"] = np.minimum(
            (1 - max_cox_snell_r2)
            / max_cox_snell_r2
            * np.exp(null_deviance / sample_count)
            * -np.expm1(-deviance_decrease / sample_count),
            1,
        )
        self._add_full_model_metrics(assessment, log_odds)
        sample_counts, case_counts, score_sums = (
            np.bincount(deciles, weights, DECILE_COUNT)
            for weights in (None, self.trait_values, standardised_score)
        )
        if not 0 < case_counts[REFERENCE_DECILES].sum() < sample_counts[REFERENCE_DECILES].sum():
            return
        compared_deciles = np.setdiff1d(np.flatnonzero(sample_counts), REFERENCE_DECILES)
        initial_betas = beta * score_sums[compared_deciles] / sample_counts[compared_deciles]
        betas, standard_errors, _ = self._fit_logistic(
            (deciles == compared_deciles[:, None]).astype(np.float32), initial_betas.clip(-3, 3)
        )
        for decile, beta, se in zip(compared_deciles, betas, standard_errors, strict=True):
            if 0 < case_counts[decile] < sample_counts[decile] >= MIN_SAMPLES_PER_DECILE:
                assessment.add_decile_ratio(f"odds_ratio_q{decile + 1}", beta, se, int(sample_counts[decile]))

    def _compute_deviance(self, log_odds: np.ndarray) -> float:
        """Compute the deviance 2 sum log(1 + exp((1 - 2 y) `log_odds`)), where y is the binary trait."""
        signed_log_odds = self._outcome_signs * log_odds
        return 2 * float(
            (np.maximum(signed_log_odds, 0) + np.log1p(np.exp(-abs(signed_log_odds)))).sum(dtype=np.float64)
        )

    def _fit_logistic(
        self, predictors: np.ndarray, initial_betas: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Regress the trait on the covariates and `predictors` (predictors, samples).

        Returns:
            The predictors' coefficients, their standard errors, and each sample's fitted log odds.
        """
        design = np.vstack([self._basis, predictors])
        covariate_count = len(self._basis)
        coefficients, covariance = fit_logistic(
            design,
            self.trait_values,
            offset=self._null_log_odds,
            initial_coefficients=np.append(np.zeros(covariate_count), initial_betas),
            max_step=np.repeat([np.inf, 1.5], [covariate_count, len(predictors)]),
        )
        log_odds = self._null_log_odds + coefficients.astype(np.float32) @ design
        return coefficients[covariate_count:], np.sqrt(abs(covariance.diagonal()[covariate_count:])), log_odds


def estimate_relative_accuracy(target_partial_r: np.ndarray, training_partial_r: np.ndarray) -> np.ndarray:
    """Estimate (`target_partial_r` / `training_partial_r`)², with an interval by the delta method.

    Both arguments are estimates with their intervals, from independent groups of samples.
    """
    ratio = target_partial_r[0] / training_partial_r[0]
    target_se, training_se = (
        (high - low) / (2 * Z_95) for _, low, high in (target_partial_r, training_partial_r)
    )
    ratio_se = np.hypot(target_se, ratio * training_se) / abs(training_partial_r[0])
    return square_estimate(build_estimate(ratio, ratio_se))
