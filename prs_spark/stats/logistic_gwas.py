"""Logistic association tests per variant and trait, which are valid for rare variants and few cases.

The model is logit P(case) = beta x dosage + covariates. beta and its SE are maximum-likelihood estimates, or
Firth's where all carriers are cases or all are controls. P is from the score test, with the saddlepoint
approximation if |z| > 2 (Dey et al. 2017).
"""

from dataclasses import dataclass, fields

import numpy as np
import scipy
from scipy.special import expit, log_ndtr

from prs_spark.kernels import logistic
from prs_spark.kernels.genotype_codec import DOSAGE_BITS
from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.kernels.logistic import (
    CURVATURE_ROW,
    FOURTH_MOMENT_ROW,
    SCORE_ROW,
    THIRD_MOMENT_ROW,
    WEIGHT_ROW,
)
from prs_spark.kernels.window_codec import VARIANTS_PER_WINDOW
from prs_spark.stats.genotype_chunk import GenotypeChunk
from prs_spark.stats.linear_gwas import COLLINEARITY_TOLERANCE, RESULT_COLUMNS
from prs_spark.stats.regression import NullModel
from prs_spark.stats.significance import z_to_neg_log10_p

_MAX_ITERATIONS = 40
_CONVERGENCE_TOLERANCE = 3e-4  # on the squared Newton step, in units of the SE
_MAX_LOG_ODDS_STEP = 2  # the maximum change of a sample's log odds in one Newton step
_EXACT_HESSIAN_MISSING_RATE = 0.02
_VALUES_PER_TILE = 1 << 15  # variants x samples, which stay in the cache
_DECODED_GENOTYPE_COUNT = 1 << 22  # genotypes that are decoded at once, but at least one window
# Samples whose log odds are tilted by less than this enter the saddlepoint approximation through their second
# and third cumulants only.
_MAX_CUMULANT_TILT = 0.1


def _dot_rows(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the dot product of each row of `left` with the same row of `right`, as float64."""
    return np.vecdot(left, right).astype(np.float64)


def compute_spa_neg_log10_p(
    adjusted_dosages: np.ndarray,
    null_log_odds: np.ndarray,
    null_probabilities: np.ndarray,
    score_statistic: float,
    variance: float,
) -> float:
    """Compute -log10 P(|S| >= |`score_statistic`|) for S = sum x (y - p), by the saddlepoint approximation.

    x is `adjusted_dosages`, and the outcomes y are Bernoulli with the `null_probabilities` p, whose logits
    are `null_log_odds`. All are (samples,). `variance` is the variance of S under the null hypothesis.
    """
    is_exact = abs(adjusted_dosages) > _MAX_CUMULANT_TILT * variance / abs(score_statistic)
    approximated_dosages = np.where(is_exact, 0, adjusted_dosages)
    weights = null_probabilities * (1 - null_probabilities) * approximated_dosages * approximated_dosages
    second_cumulant = float(weights.sum())
    third_cumulant = float(weights @ (approximated_dosages * (1 - 2 * null_probabilities)))
    adjusted_dosages = adjusted_dosages[is_exact].astype(np.float64)
    null_log_odds = null_log_odds[is_exact].astype(np.float64)
    null_mean = adjusted_dosages @ expit(null_log_odds)
    null_log_partition = np.logaddexp(0, null_log_odds).sum()
    normal_saddlepoint = abs(score_statistic) / variance
    # Beyond this tilt the cubic approximation would lose convexity, so it is continued as a parabola.
    max_cubic_tilt = second_cumulant / (2 * abs(third_cumulant)) if third_cumulant else np.inf

    def evaluate_cgf(t: float) -> tuple[float, float, float]:
        """Return the score's cumulant generating function K(t), and its first two derivatives."""
        tilted_probabilities = expit(null_log_odds + t * adjusted_dosages)
        clipped_t = float(np.clip(t, -max_cubic_tilt, max_cubic_tilt))
        cubic = clipped_t**3 / 6 + clipped_t * t * (t - clipped_t) / 2
        return (
            np.logaddexp(0, null_log_odds + t * adjusted_dosages).sum()
            - null_log_partition
            - t * null_mean
            + second_cumulant * t * t / 2
            + third_cumulant * cubic,
            adjusted_dosages @ tilted_probabilities
            - null_mean
            + second_cumulant * t
            + third_cumulant * clipped_t * (t - clipped_t / 2),
            (adjusted_dosages * adjusted_dosages) @ (tilted_probabilities * (1 - tilted_probabilities))
            + second_cumulant
            + third_cumulant * clipped_t,
        )

    def compute_log_tail(target: float) -> float:
        """Return the log probability of a score beyond `target`, by Barndorff-Nielsen's formula."""
        bracket_end = np.sign(target) * normal_saddlepoint
        while abs(evaluate_cgf(bracket_end)[1]) < abs(target):
            if abs(bracket_end) > 1e4 * normal_saddlepoint:  # no set of outcomes gives so large a score
                return -np.inf
            bracket_end *= 3
        t = scipy.optimize.brentq(lambda t: evaluate_cgf(t)[1] - target, 0, bracket_end, rtol=1e-4)
        cgf, _, curvature = evaluate_cgf(t)
        root_deviance = np.sqrt(2 * max(t * target - cgf, 1e-12))
        # At the boundary of the score's support the correction fails, and Chernoff's bound equals the tail
        # probability.
        log_probability = float(
            log_ndtr(
                -root_deviance - np.log(abs(t) * np.sqrt(curvature) / root_deviance + 1e-300) / root_deviance
            )
        )
        return min(log_probability, -(root_deviance**2) / 2)

    # Shrink the score slightly, since rounding may put it just outside its support.
    log_tails = (
        compute_log_tail(score_statistic * (1 - 1e-5)),
        compute_log_tail(-score_statistic * (1 - 1e-5)),
    )
    return max(0.0, -float(np.logaddexp(*log_tails)) / np.log(10))


@dataclass(frozen=True)
class LogisticTest:
    """The null model of one binary trait. `outcomes` and `null_log_odds` are float32, over `sample_mask`."""

    sample_mask: np.ndarray
    outcomes: np.ndarray
    null_log_odds: np.ndarray  # under the null model

    @staticmethod
    def from_trait(trait_values: np.ndarray, covariate_basis: np.ndarray) -> "LogisticTest":
        """Fit the null model to the samples whose `trait_values` are not NaN."""
        sample_mask = ~np.isnan(trait_values)
        null_model = NullModel.from_trait(
            trait_values[sample_mask], covariate_basis[sample_mask].astype(np.float64), is_binary=True
        )
        return LogisticTest(
            sample_mask,
            trait_values[sample_mask].astype(np.float32),
            null_model.linear_predictor.clip(-20, 20).astype(np.float32),
        )

    def prepare(self, covariate_basis: np.ndarray) -> "_PreparedLogisticTest":
        """Return a callable that tests chunks, with the covariates orthonormalised under the null weights.

        `covariate_basis` (samples, rank) spans the covariates and the intercept, for all samples.
        """
        probabilities = expit(self.null_log_odds)
        subset_basis = covariate_basis[self.sample_mask]
        weights = probabilities * (1 - probabilities)
        weighted_basis = subset_basis * np.sqrt(weights, dtype=np.float64)[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(weighted_basis.T @ weighted_basis)
        is_nonzero = eigenvalues > 1e-9 * eigenvalues[-1]
        whitened_basis = (
            (eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])).T @ subset_basis.T
        ).astype(np.float32)
        return _PreparedLogisticTest(self, whitened_basis, probabilities, weights)


@dataclass
class _VariantFits:
    """The state of Newton's method for several variants, whose log odds are eta + beta x + B gamma.

    eta is the null model's log odds, and B is the covariate basis. x is the dosage minus its mean and minus B
    `covariate_loadings`.
    """

    row_indices: np.ndarray  # of the dosages
    mean_dosages: np.ndarray
    covariate_loadings: np.ndarray  # (variants, covariates)
    beta: np.ndarray
    gamma: np.ndarray  # (variants, covariates)
    uses_firth: np.ndarray
    uses_exact_hessian: np.ndarray  # whether the covariates' block of the Hessian is computed

    def __getitem__(self, selection: np.ndarray) -> "_VariantFits":
        return _VariantFits(*(getattr(self, field.name)[selection] for field in fields(self)))


@dataclass(frozen=True)
class _PreparedLogisticTest:
    test: LogisticTest
    covariate_basis: np.ndarray  # (covariates, samples), orthonormal under `weights`
    null_probabilities: np.ndarray
    weights: np.ndarray

    def __call__(self, chunk: GenotypeChunk) -> np.ndarray:
        """Test the variants of `chunk`, and return the results as (`RESULT_COLUMNS`, variants)."""
        test = self.test
        covariate_count = len(self.covariate_basis)
        residuals = test.outcomes - self.null_probabilities
        called_counts, dosage_sums, square_sums = chunk.sum_moments(test.sample_mask)
        case_counts, case_dosage_sums, _ = chunk.sum_moments(self._expand_to_all_samples(test.outcomes == 1))
        means = dosage_sums / np.maximum(called_counts, 1)
        dosage_products = chunk.project(
            self._expand_to_all_samples(np.vstack([self.covariate_basis * self.weights, residuals]).T), means
        )
        covariate_loadings = dosage_products[:, :covariate_count]
        score_statistics = dosage_products[:, covariate_count] - covariate_loadings @ (
            self.covariate_basis @ residuals
        )
        gamma = chunk.sum_called_cross_products(
            self._expand_to_all_samples(np.vstack([residuals, self.covariate_basis]).T), 1
        )[:, 0, 1:]
        minor_in_cases, minor_total = np.where(
            means > 1,
            [2 * case_counts - case_dosage_sums, 2 * called_counts - dosage_sums],
            [case_dosage_sums, dosage_sums],
        )
        is_separated = np.minimum(minor_in_cases, minor_total - minor_in_cases) < 0.25
        has_low_call_rate = called_counts < (1 - _EXACT_HESSIAN_MISSING_RATE) * len(test.outcomes)
        results = np.full((len(RESULT_COLUMNS), chunk.variant_count), np.nan)
        results[3] = (
            4 * case_counts * (called_counts - case_counts) / np.maximum(called_counts, 1)
        )  # the effective sample size
        results[4] = means / 2  # the allele frequency
        is_testable = (square_sums - dosage_sums * means > 1e-6) & (results[3] > 0)

        genotypes_per_tile = max(_DECODED_GENOTYPE_COUNT, VARIANTS_PER_WINDOW * chunk.sample_count)
        for tile_slice, dosages in chunk.iter_dosage_tiles(genotypes_per_tile):
            dosages = dosages if test.sample_mask.all() else dosages.compress(test.sample_mask, axis=1)
            unadjusted_variance = logistic.sum_weighted_squares(dosages, means[tile_slice], self.weights)
            variance = unadjusted_variance - np.square(covariate_loadings[tile_slice]).sum(axis=1)
            tile_rows = np.flatnonzero(
                is_testable[tile_slice] & (variance > COLLINEARITY_TOLERANCE * unadjusted_variance)
            )
            variant_indices = tile_slice.start + tile_rows
            initial_beta = score_statistics[variant_indices] / variance[tile_rows]
            fits = _VariantFits(
                tile_rows,
                means[variant_indices],
                covariate_loadings[variant_indices],
                initial_beta,
                gamma[variant_indices],
                is_separated[variant_indices],
                has_low_call_rate[variant_indices],
            )
            results[:3, variant_indices] = self._test_variants(
                dosages, fits, score_statistics[variant_indices], variance[tile_rows]
            )
        return results

    def _expand_to_all_samples(self, values: np.ndarray) -> np.ndarray:
        """Expand `values` from the samples that have the trait to all samples, with zeros for the others."""
        if self.test.sample_mask.all():
            return values
        expanded = np.zeros((len(self.test.sample_mask), *values.shape[1:]), values.dtype)
        expanded[self.test.sample_mask] = values
        return expanded

    def _test_variants(
        self, dosages: np.ndarray, fits: _VariantFits, score_statistics: np.ndarray, variance: np.ndarray
    ) -> np.ndarray:
        """Return beta, its SE and -log10 P as (3, variants), given the score statistics and their `variance`.

        A variant whose maximum-likelihood fit does not converge is refitted with Firth's penalty.
        """
        estimates = self._fit_effects(dosages, fits)
        needs_retry = np.isnan(estimates[0]) & ~fits.uses_firth
        if needs_retry.any():
            retry_fits = fits[needs_retry]
            retry_fits.beta[:] = 0
            retry_fits.uses_firth[:] = True
            estimates[:, needs_retry] = self._fit_effects(dosages, retry_fits)
        z_scores = score_statistics / np.sqrt(variance)
        neg_log10_p = z_to_neg_log10_p(z_scores)
        for variant in np.flatnonzero(abs(z_scores) > 2):
            genotypes = PackedGenotypes(
                dosages[fits.row_indices[variant], None], DOSAGE_BITS, len(self.weights)
            )
            adjusted_dosages = genotypes.to_centred_dosages(fits.mean_dosages[variant, None])[0]
            adjusted_dosages -= fits.covariate_loadings[variant].astype(np.float32) @ self.covariate_basis
            neg_log10_p[variant] = compute_spa_neg_log10_p(
                adjusted_dosages,
                self.test.null_log_odds,
                self.null_probabilities,
                score_statistics[variant],
                variance[variant],
            )
        return np.vstack([estimates, neg_log10_p])

    def _fit_effects(self, dosages: np.ndarray, initial_fits: _VariantFits) -> np.ndarray:
        """Return beta and its SE as (2, variants) by Newton's method, with NaN where it does not converge.

        x is orthogonal to the covariates, so their block of the Hessian has little effect. It is computed
        exactly only for a variant that changes the weights substantially or has many missing calls.
        """
        estimates = np.full((2, len(initial_fits.row_indices)), np.nan)
        fits = initial_fits[np.arange(len(initial_fits.row_indices))]
        fits.beta = fits.beta.clip(-_MAX_LOG_ODDS_STEP / 2, _MAX_LOG_ODDS_STEP / 2)
        for iteration in range(_MAX_ITERATIONS):
            if not len(fits.row_indices):
                break
            sums, gamma_gradients, cross_hessian, hessian = self._compute_derivatives(dosages, fits)
            needs_exact_hessian = ~fits.uses_exact_hessian & (
                np.square(cross_hessian).sum(axis=1) > 0.01 * sums[CURVATURE_ROW]
            )
            solved = np.linalg.solve(hessian, np.stack([gamma_gradients, cross_hessian], axis=2))
            information = np.maximum(sums[CURVATURE_ROW] - _dot_rows(cross_hessian, solved[:, :, 1]), 1e-12)
            beta_gradient = sums[SCORE_ROW] - _dot_rows(cross_hessian, solved[:, :, 0])
            curvature = information.copy()
            uses_firth = fits.uses_firth
            if uses_firth.any():
                # The leverages require x to be orthogonal to the covariates under the current weights.
                firth_fits = fits[uses_firth]
                firth_fits.covariate_loadings += solved[uses_firth, :, 1]
                firth_fits.gamma += firth_fits.beta[:, None] * solved[uses_firth, :, 1]
                firth_fits.uses_exact_hessian[:] = False
                moments = self._compute_derivatives(dosages, firth_fits)[0]
                beta_gradient[uses_firth] += moments[THIRD_MOMENT_ROW] / information[uses_firth]
                curvature[uses_firth] *= 1 + moments[FOURTH_MOMENT_ROW] / information[uses_firth] ** 2
            beta_step = beta_gradient / curvature
            gamma_steps = solved[:, :, 0] - solved[:, :, 1] * beta_step[:, None]
            max_log_odds_change = abs(beta_step) * np.maximum(fits.mean_dosages, 2 - fits.mean_dosages)
            newton_decrement = beta_step * beta_gradient + _dot_rows(gamma_gradients, solved[:, :, 0])
            is_converged = newton_decrement < _CONVERGENCE_TOLERANCE * np.where(uses_firth, 0.1, 1)
            is_converged &= (max_log_odds_change < 0.01) & ~needs_exact_hessian
            damping = np.minimum(1, _MAX_LOG_ODDS_STEP / (max_log_odds_change + 1e-30))
            fits.beta += damping * beta_step
            fits.gamma += damping[:, None] * gamma_steps
            fits.uses_exact_hessian |= needs_exact_hessian | (iteration > 4)
            estimates[:, initial_fits.row_indices.searchsorted(fits.row_indices[is_converged])] = (
                fits.beta[is_converged],
                information[is_converged] ** -0.5,
            )
            fits = fits[~is_converged]
        return estimates

    def _compute_derivatives(self, dosages: np.ndarray, fits: _VariantFits) -> tuple[np.ndarray, ...]:
        """Compute the derivatives of each variant's log likelihood in one pass over the samples.

        B is the covariate basis, and r, w and x are as in `kernels.logistic`.

        Returns:
            The sums of `logistic.accumulate_derivatives` (5, variants), the products B r and B (w x) as
            (variants, covariates), and the covariates' block of the Hessian (variants, covariates,
            covariates).
        """
        variant_count, covariate_count = fits.gamma.shape
        coefficients = np.vstack([fits.covariate_loadings, fits.gamma]).astype(np.float32)
        sums = np.zeros((5, variant_count))
        products = np.zeros((2 * variant_count, covariate_count))
        hessian = np.tile(1e-6 * np.eye(covariate_count), (variant_count, 1, 1))
        exact_indices = np.flatnonzero(fits.uses_exact_hessian)
        samples_per_tile = max(256, _VALUES_PER_TILE // variant_count)
        for start in range(0, len(self.weights), samples_per_tile):
            basis = self.covariate_basis[:, start : start + samples_per_tile]
            tile = (coefficients @ basis).reshape(2, variant_count, -1)
            logistic.compute_control_log_odds(
                dosages, fits.row_indices, start, fits.mean_dosages, fits.beta, self.test.null_log_odds, tile
            )
            np.exp(tile[1], out=tile[1])
            sample_derivatives = np.empty((3, variant_count, basis.shape[1]), np.float32)
            logistic.accumulate_derivatives(
                dosages, fits.row_indices, start, self.test.outcomes, tile, sample_derivatives, sums
            )
            products += sample_derivatives[:2].reshape(2 * variant_count, -1) @ basis.T
            if len(exact_indices):
                hessian[exact_indices] += (basis * sample_derivatives[2, exact_indices, None]) @ basis.T
        # The other variants approximate it by the identity, scaled by the change in the total weight.
        approximate_diagonal = ~fits.uses_exact_hessian * sums[WEIGHT_ROW] / self.weights.sum()
        hessian += approximate_diagonal[:, None, None] * np.eye(covariate_count)
        return sums, products[:variant_count], products[variant_count:], hessian
