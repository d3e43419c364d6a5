"""LDpred2 with p, h2 and alpha estimated genome-wide, while LD blocks are sampled in parallel.

Updating them after every sweep would need one Spark job per sweep. Instead, each round runs chains at
several fixed values, and the blocks return only the gradients of their log likelihood there. The first
round scans p. The next ones fit a quadratic to the gradients and take a Newton step to its maximum. The
last runs its chains at values drawn from that Gaussian posterior, and averages the valid chains.

The prior's h2 only sets the effect size variance, and with few causal variants it can be far from the
variance that they explain. The reported h2 is that explained variance, x'Rx, over the chains' draws.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from prs_spark.methods.core import ldpred2
from prs_spark.methods.core.aligned_gwas import AlignedGwas
from prs_spark.methods.core.block_solver import find_maximum
from prs_spark.methods.core.candidates import CandidateSet
from prs_spark.methods.core.chains import CHAIN_OUTPUTS, ChainOptions, average_chains, format_interval
from prs_spark.methods.core.ldpred2 import sample_chains
from prs_spark.methods.core.method import FitMethod

# A point is (log p, log h2, alpha). Gradients are probed at the corners of a box with these half-widths.
_PROBE_RADII = np.array([0.7, 0.25, 0.35])
_PROBE_DIRECTIONS = np.array(list(product((-1, 1), repeat=3)))
_PRIOR_PRECISION = np.diag([0.1, 1.0, 4.0])
_PRIOR_ALPHA = -0.7
_DEFAULT_ROUNDS = 5
_MAX_ROUNDS = 12  # applies while steps still have the maximum length
_MAX_STEP_RADII = 2  # the maximum step length, in units of _PROBE_RADII
_BURN_IN = 100
_SWEEP_COUNT = 250
_PILOT_BURN_IN_AND_SWEEPS = (30, 50)


@dataclass(frozen=True)
class Options(ChainOptions):
    """LDpred2-auto: a point-normal prior, whose polygenicity and heritability are estimated from the GWAS.

    Args:
        chains: The number of MCMC chains (1 to 200) whose posterior means are averaged. More chains reduce
            Monte Carlo error, and take longer.
    """

    chains: int = 16


def _to_options(point: np.ndarray) -> dict[str, Any]:
    """Convert a `point` (log p, log h2, alpha) to the options of a chain."""
    return {"p": float(np.exp(point[0])), "h2": float(np.exp(point[1])), "alpha": float(point[2])}


def _estimate_hyperparameters(
    gwas: AlignedGwas, lower_bounds: np.ndarray, upper_bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the posterior mean and covariance of (log p, log h2, alpha), and whether the search converged.

    The mean lies within `lower_bounds` and `upper_bounds`, which have the shape `(3,)`.
    """
    log_p_grid = np.linspace(lower_bounds[0], upper_bounds[0], 12)
    prior_mean = np.array([0, np.log(gwas.h2), _PRIOR_ALPHA])
    gradients = sample_chains(
        gwas,
        [_to_options(np.array([log_p, *prior_mean[1:]])) for log_p in log_p_grid],
        *_PILOT_BURN_IN_AND_SWEEPS,
        random_stream=1,
        outputs=(),
    ).prior_gradients
    prior_mean[0] = find_maximum(log_p_grid, gradients[:, 0])
    estimate = prior_mean
    for round_index in range(_MAX_ROUNDS):
        probe_centre = estimate.clip(lower_bounds + _PROBE_RADII, upper_bounds - _PROBE_RADII)
        gradients = sample_chains(
            gwas,
            list(map(_to_options, probe_centre + _PROBE_DIRECTIONS * _PROBE_RADII)),
            *_PILOT_BURN_IN_AND_SWEEPS,
            random_stream=2 + round_index,
            outputs=(),
        ).prior_gradients
        # The corners' gradients give the gradient at the box's centre, and the curvature per radius squared.
        curvature = -(_PROBE_DIRECTIONS.T @ gradients) * _PROBE_RADII / len(_PROBE_DIRECTIONS)
        eigenvalues, eigenvectors = np.linalg.eigh((curvature + curvature.T) / 2)
        positive_curvature = (eigenvectors * abs(eigenvalues)) @ eigenvectors.T
        precision = positive_curvature / np.outer(_PROBE_RADII, _PROBE_RADII) + _PRIOR_PRECISION
        newton_step = np.linalg.solve(
            precision, gradients.mean(axis=0) + _PRIOR_PRECISION @ (prior_mean - probe_centre)
        )
        step_radii = abs(newton_step / _PROBE_RADII).max()
        previous_estimate = estimate
        step_scale = min(1, _MAX_STEP_RADII / max(step_radii, 1e-9))
        estimate = (probe_centre + newton_step * step_scale).clip(lower_bounds, upper_bounds)
        moved_radii = abs((estimate - previous_estimate) / _PROBE_RADII).max()
        is_maximum_step = moved_radii > 0.95 * _MAX_STEP_RADII
        if moved_radii < 0.7 or (round_index + 1 >= _DEFAULT_ROUNDS and not is_maximum_step):
            break
    return estimate, np.linalg.inv(precision), not is_maximum_step


def fit(gwas: AlignedGwas, settings: Options) -> CandidateSet:
    """Estimate the hyperparameters, and average chains that run at antithetic draws from their posterior."""
    variant_count = len(gwas.marginals)
    lower_bounds = np.array([np.log(min(max(1e-5, 1 / variant_count), 0.01)), np.log(1e-6), -1.5])
    upper_bounds = np.array([np.log(0.95), 0, 0.5])
    estimate, covariance, converged = _estimate_hyperparameters(gwas, lower_bounds, upper_bounds)
    offsets = np.random.default_rng(gwas.seed).multivariate_normal(
        np.zeros(3), covariance, (settings.chains + 1) // 2
    )
    offsets = np.concatenate([offsets, -offsets])[: settings.chains] * (settings.chains > 1)
    points = (estimate + offsets).clip(lower_bounds, upper_bounds)
    chains = sample_chains(
        gwas, list(map(_to_options, points)), _BURN_IN, _SWEEP_COUNT, outputs=CHAIN_OUTPUTS
    )
    prior_options = _to_options(estimate)
    result = average_chains(
        "ldpred2-auto",
        chains,
        _BURN_IN,
        prior_options | {"prior_h2": prior_options["h2"]},
        converged,
        gwas.has_signal,
    )
    result.causal_fraction = prior_options["p"]
    standard_errors = np.sqrt(np.diag(covariance))
    lower_limits, upper_limits = (
        _to_options((estimate + z * standard_errors).clip(lower_bounds, upper_bounds)) for z in (-1.96, 1.96)
    )
    result.summary["intervals_95"] |= {
        name: format_interval(lower_limits[name], upper_limits[name]) for name in ("p", "alpha")
    }
    return result


def draw_posterior(gwas: AlignedGwas, settings: Options, options: dict[str, Any]) -> np.ndarray:
    """Return posterior draws of the effects, as `(variants, draws)`, under the estimated prior."""
    return ldpred2.draw_posterior(gwas, settings, options | {"h2": options["prior_h2"]})


METHOD = FitMethod(name="ldpred2-auto", options=Options, fit=fit, draw_posterior=draw_posterior)
