"""Estimation of SBayesRC's prior from the whole genome, in a few passes over its blocks.

A pass runs a chain at fixed parameters, and returns the log likelihood's gradient in each short segment.
Their sum is the total gradient, and their scatter matrix estimates the curvature. This Gaussian approximation
and the hyperprior give the next parameters. EM would need hundreds of passes, since a GWAS leaves the class
of most variants undetermined.

If a few strong effects explain the GWAS as well, the weaker classes are dropped: they would only fit noise.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy
from scipy.linalg import cho_solve, solve_triangular

from prs_spark.methods.core.aligned_gwas import AlignedGwas, LdBlock
from prs_spark.methods.core.block_solver import solve_block
from prs_spark.methods.core.mixture import ChainSchedule
from prs_spark.methods.core.prior import MixturePrior, SbayesrcSampler

# The hyperprior. The log of each class's fraction of h2 is close to a parabola in the class index.
_CURVATURE_MEAN = -0.7
_CURVATURE_SD = 0.6
_SLOPE_SD = 3.0
_INTERCEPT_SD = 1.5
_ALPHA_MEAN = -0.7
_ALPHA_SD = 0.3
# Annotation coefficients have a horseshoe prior, which allows a few large ones and shrinks the rest to 0.
_HORSESHOE_GLOBAL_SCALES = (0.1, 0.03)  # for `causal` and `larger`
_HORSESHOE_SLAB_SD = 2.0
_HORSESHOE_SWEEPS = (100, 500)  # burn-in and retained sweeps

_SUFFICIENT_N_H2 = 20_000  # without annotations, a subset of the genome with this N x h2 determines the prior
_MIN_BLOCKS = 150
_ROUND_COUNT_RANGE = (3, 10)
_BURN_IN_AND_SWEEPS = (10, 30)
_MAX_LOG_LIKELIHOOD_LOSS = 1.0  # from dropping classes
_MAX_STEP = 1.5  # the maximum change of any parameter in a round
# Optimisation stops once the predicted gain in log likelihood per parameter is below this.
_CONVERGENCE_TOLERANCE = 0.015


@dataclass(frozen=True)
class FittedPrior:
    prior: MixturePrior
    parameters: np.ndarray  # the posterior mean
    parameter_draws: np.ndarray  # (draws, parameters)
    round_count: int
    converged: bool

    def get_antithetic_draws(self, draw_count: int) -> np.ndarray:
        """Return (`draw_count`, parameters) draws, in pairs that are symmetric about the posterior mean."""
        draw_indices = np.linspace(0, len(self.parameter_draws) - 1, (draw_count + 1) // 2).astype(int)
        offsets = self.parameter_draws[draw_indices] - self.parameters
        return self.parameters + np.concatenate([offsets, -offsets])[:draw_count]


def _build_hyperprior(prior: MixturePrior, gwas: AlignedGwas) -> tuple[np.ndarray, np.ndarray]:
    """Build the mean and precision matrix of the Gaussian hyperprior. Annotations get a precision of 0."""
    class_count = prior.class_count
    centred_indices = np.arange(class_count) - (class_count - 1) / 2
    h2_weights = np.exp(_CURVATURE_MEAN * centred_indices**2 / 2)
    rates = (
        h2_weights
        / h2_weights.sum()
        * gwas.h2
        * prior.median_sample_size
        / prior.class_powers
        / len(gwas.marginals)
    )
    mean = np.zeros(prior.parameter_count)
    mean[:class_count] = np.log(rates)
    mean[class_count] = _ALPHA_MEAN
    second_differences = np.diff(np.eye(class_count), 2, axis=0) / _CURVATURE_SD
    contrasts = np.vstack(
        [
            second_differences,
            centred_indices / (centred_indices @ centred_indices) / _SLOPE_SD,
            h2_weights / h2_weights.sum() / _INTERCEPT_SD,
        ]
    )
    precision = np.zeros((prior.parameter_count, prior.parameter_count))
    precision[:class_count, :class_count] = contrasts.T @ contrasts
    precision[class_count, class_count] = _ALPHA_SD**-2
    return mean, precision


def _sample_horseshoe_posterior(
    precision: np.ndarray, linear_term: np.ndarray, annotation_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Sample x from exp(h'x - x'Px / 2) times a horseshoe prior on the annotation coefficients.

    P is `precision` and h is `linear_term`. The coefficients are the last two groups of `annotation_count`
    parameters, each with its own global scale. Return the posterior mean, and the Gibbs draws (draws,
    parameters).
    """
    burn_in, sweep_count = _HORSESHOE_SWEEPS
    prior_global_variances = np.array(_HORSESHOE_GLOBAL_SCALES)[:, None] ** 2
    global_variances = prior_global_variances.copy()
    local_variances = np.ones((2, annotation_count))
    coefficient_indices = np.arange(len(linear_term) - local_variances.size, len(linear_term))
    means, draws = np.zeros((2, burn_in + sweep_count, len(linear_term)))
    for sweep in range(burn_in + sweep_count):
        posterior_precision = precision.copy()
        posterior_precision[coefficient_indices, coefficient_indices] += (
            1 / (global_variances * local_variances).ravel() + _HORSESHOE_SLAB_SD**-2
        )
        cholesky_factor = np.linalg.cholesky(posterior_precision)
        means[sweep] = cho_solve((cholesky_factor, True), linear_term, check_finite=False)
        noise = solve_triangular(
            cholesky_factor, rng.normal(size=len(linear_term)), "T", lower=True, check_finite=False
        )
        draws[sweep] = means[sweep] + noise
        # A half-Cauchy scale is a mixture of inverse gammas (Makalic and Schmidt 2016).
        half_squares = draws[sweep, coefficient_indices].reshape(local_variances.shape) ** 2 / 2
        auxiliary = rng.exponential(size=local_variances.shape) / (1 + 1 / local_variances)
        local_variances = (auxiliary + half_squares / global_variances) / rng.exponential(
            size=local_variances.shape
        )
        auxiliary = rng.exponential(size=(2, 1)) / (1 / prior_global_variances + 1 / global_variances)
        global_variances = (
            auxiliary + (half_squares / local_variances).sum(axis=1, keepdims=True)
        ) / rng.gamma((annotation_count + 1) / 2, size=(2, 1))
    return means[burn_in:].mean(axis=0), draws[burn_in:]


def _compute_block_gradients(
    sampler: SbayesrcSampler, shrinkage: float, is_unregularised: bool, block: LdBlock
) -> np.ndarray:
    """Run the sampler's single chain on `block`, and return its gradients (2, segments, parameters)."""
    (gradients,) = solve_block(sampler, block, sampler.chain_options, shrinkage, is_unregularised)[0][
        "slopes"
    ]
    return gradients.astype(np.float32)


def _compute_gradients(
    gwas: AlignedGwas, prior: MixturePrior, parameters: np.ndarray, random_stream: int
) -> np.ndarray:
    """Compute `MixturePrior.compute_gradients` over all blocks, as (2, segments, parameters)."""
    schedule = ChainSchedule(*_BURN_IN_AND_SWEEPS, (gwas.seed, random_stream))
    sampler = SbayesrcSampler(prior, parameters[None], schedule, gwas.panel_sample_count)
    compute_block = partial(_compute_block_gradients, sampler, gwas.shrinkage, gwas.is_unregularised)
    block_results = gwas.map_regularised_blocks(compute_block, result_width=0, annotations=gwas.annotations)
    return np.concatenate([gradients for _, gradients in block_results], axis=1, dtype=float)


def _apply_bfgs_update(curvature: np.ndarray, step: np.ndarray, gradient_decrease: np.ndarray) -> np.ndarray:
    """Apply the BFGS update C + y y' / (y's) - C s s' C / (s'C s), if y's > s'C s > 0.

    C is `curvature`, s the last `step`, and y the `gradient_decrease` over it. If the gradient decreased more
    than C predicts, the parameters would oscillate without the update.
    """
    predicted_decrease = curvature @ step
    if not gradient_decrease @ step > predicted_decrease @ step > 0:
        return curvature
    return (
        curvature
        + np.outer(gradient_decrease, gradient_decrease) / (gradient_decrease @ step)
        - np.outer(predicted_decrease, predicted_decrease) / (predicted_decrease @ step)
    )


def _subsample_blocks(gwas: AlignedGwas, prior: MixturePrior) -> AlignedGwas:
    """Restrict `gwas` to every k-th block, if that many blocks suffice to estimate the prior.

    k is a power of two, so that traits that are fitted together read the same blocks.
    """
    block_indices = gwas.marginals.block_indices
    max_stride = min(
        gwas.h2 * prior.median_sample_size / _SUFFICIENT_N_H2, len(np.unique(block_indices)) / _MIN_BLOCKS
    )
    if gwas.annotations or max_stride < 2:
        return gwas
    selected_mask = block_indices % 2 ** int(np.log2(max_stride)) == 0
    return gwas.select_variants(selected_mask) if selected_mask.mean() * max_stride > 0.5 else gwas


def _optimise_parameters(
    gwas: AlignedGwas,
    prior: MixturePrior,
    hyperprior: tuple[np.ndarray, np.ndarray],
    parameters: np.ndarray,
    completed_round_count: int,
) -> tuple[FittedPrior, np.ndarray, np.ndarray]:
    """Estimate the posterior of the prior's parameters by damped Newton steps, starting from `parameters`.

    Rounds are numbered after `completed_round_count`. Return the fitted prior, the last parameters that were
    evaluated, and their gradients (segments, parameters).
    """
    hyperprior_mean, hyperprior_precision = hyperprior
    step, gradient = np.zeros((2, prior.parameter_count))
    for round_number in range(completed_round_count + 1, completed_round_count + _ROUND_COUNT_RANGE[1] + 1):
        parameters = parameters + step
        segment_gradients, curvature_corrections = _compute_gradients(gwas, prior, parameters, round_number)
        gradient_decrease = gradient - segment_gradients.sum(axis=0)
        gradient = segment_gradients.sum(axis=0)
        centred_gradients = segment_gradients - segment_gradients.mean(axis=0)
        curvature = _apply_bfgs_update(
            centred_gradients.T @ centred_gradients
            + np.diag(np.maximum(curvature_corrections.sum(axis=0), 0)),
            step,
            gradient_decrease,
        )
        linear_term = gradient + curvature @ parameters + hyperprior_precision @ hyperprior_mean
        rng = np.random.default_rng(gwas.seed)
        posterior_mean, draws = _sample_horseshoe_posterior(
            curvature + hyperprior_precision, linear_term, prior.annotation_count, rng
        )
        step = posterior_mean - parameters
        predicted_gain = step @ (curvature + hyperprior_precision) @ step / 2
        relative_step_size = abs(step).max() / _MAX_STEP
        step /= max(relative_step_size, 1)
        if (
            round_number >= _ROUND_COUNT_RANGE[0]
            and predicted_gain < _CONVERGENCE_TOLERANCE * prior.parameter_count
        ):
            break
    return (
        FittedPrior(
            prior,
            parameters + step,
            draws - posterior_mean + parameters + step,
            round_number,
            relative_step_size < 1,
        ),
        parameters,
        segment_gradients,
    )


def _prune_weak_classes(rate_gradients: np.ndarray, expected_effect_counts: np.ndarray) -> np.ndarray:
    """Find the fewest of the strongest classes that fit the GWAS, and return the changes in their log rates.

    `rate_gradients` is (segments, classes). A segment's likelihood is linear in the rates if it has at most
    one effect, so the retained classes' `expected_effect_counts` must stay small. The log likelihood is
    extrapolated quadratically where the linear likelihood approaches 0. If no class can be dropped, return a
    0 for each.
    """
    total_gradients = rate_gradients.sum(axis=1)

    def compute_loss(log_rate_changes: np.ndarray) -> float:
        likelihood_changes = (
            rate_gradients[:, -len(log_rate_changes) :] @ np.exp(log_rate_changes) - total_gradients
        )
        extrapolation = 2 * np.minimum(likelihood_changes + 0.5, 0)
        return -float(
            (np.log1p(np.maximum(likelihood_changes, -0.5)) + extrapolation - extrapolation**2 / 2).sum()
        )

    for class_count in range(2, rate_gradients.shape[1]):
        optimum = scipy.optimize.minimize(compute_loss, np.zeros(class_count), bounds=[(-1, 2)] * class_count)
        if (
            optimum.fun < _MAX_LOG_LIKELIHOOD_LOSS
            and expected_effect_counts[-class_count:] @ np.exp(optimum.x) < len(rate_gradients) / 2
        ):
            return optimum.x
    return np.zeros(rate_gradients.shape[1])


def estimate_prior(gwas: AlignedGwas, prior: MixturePrior) -> FittedPrior:
    """Estimate the parameters of `prior` from `gwas`, and refit them if weak classes can be dropped."""
    subsampled_gwas = _subsample_blocks(gwas, prior)
    hyperprior = _build_hyperprior(prior, gwas)
    fitted_prior, parameters, segment_gradients = _optimise_parameters(
        subsampled_gwas, prior, hyperprior, hyperprior[0], 0
    )
    expected_effect_counts = np.exp(parameters[: prior.class_count]) * len(subsampled_gwas.marginals)
    if gwas.annotations:  # the rates then refer to an average variant, which is rarely causal
        expected_effect_counts *= max(
            1, gwas.h2 * prior.median_sample_size / (expected_effect_counts @ prior.class_powers)
        )
    log_rate_changes = _prune_weak_classes(segment_gradients[:, : prior.class_count], expected_effect_counts)
    dropped_count = prior.class_count - len(log_rate_changes)
    if not dropped_count:
        return fitted_prior
    pruned_prior = replace(prior, class_powers=prior.class_powers[dropped_count:])
    initial_parameters = parameters[dropped_count:] + np.pad(
        log_rate_changes, (0, pruned_prior.parameter_count - pruned_prior.class_count)
    )
    return _optimise_parameters(
        subsampled_gwas,
        pruned_prior,
        _build_hyperprior(pruned_prior, gwas),
        initial_parameters,
        fitted_prior.round_count,
    )[0]
