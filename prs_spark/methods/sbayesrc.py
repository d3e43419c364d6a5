"""SBayesRC (Zheng et al. 2024): a mixture of normals, whose probabilities depend on annotations.

The prior is estimated in a few passes over the genome. The result averages chains under that prior.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from prs_spark.methods.core.aligned_gwas import AlignedGwas
from prs_spark.methods.core.block_solver import solve_blocks
from prs_spark.methods.core.candidates import POSTERIOR_DRAW_COUNT, CandidateSet
from prs_spark.methods.core.chains import CHAIN_OUTPUTS, ChainOptions, average_chains, format_interval
from prs_spark.methods.core.enrichment import estimate_enrichment
from prs_spark.methods.core.method import FitMethod
from prs_spark.methods.core.mixture import ChainSchedule
from prs_spark.methods.core.prior import MixturePrior, SbayesrcSampler
from prs_spark.methods.core.prior_estimation import FittedPrior, estimate_prior
from prs_spark.spill import iter_row_slices

_BURN_IN = 15
_SWEEP_COUNT_RANGE = (60, 250)
_TARGET_VARIANT_UPDATES = 6_000_000  # sweeps x variants per chain, within _SWEEP_COUNT_RANGE
_DRAW_BURN_IN_AND_SWEEPS = (30, 1)


@dataclass(frozen=True)
class Options(ChainOptions):
    """SBayesRC: a normal mixture prior that is estimated from the GWAS, and can depend on --annotations.

    Args:
        chains: The number of MCMC chains (1 to 200) whose posterior means are averaged. More chains reduce
            Monte Carlo error, and take longer.
    """

    chains: int = 8


def _sample_chains(
    gwas: AlignedGwas,
    prior: MixturePrior,
    chain_parameters: np.ndarray,
    schedule: ChainSchedule,
    output_names: tuple[str, ...],
) -> CandidateSet:
    """Run one chain per row of `chain_parameters`, and keep the per-variant arrays `output_names`."""
    sampler = SbayesrcSampler(prior, chain_parameters, schedule)
    return solve_blocks(gwas, sampler, sampler.chain_options, output_names, gwas.annotations)


def fit(gwas: AlignedGwas, settings: Options) -> CandidateSet:
    """Estimate the prior, and return the mean effects of `settings.chains` chains under it."""
    fitted_prior = estimate_prior(gwas, MixturePrior.from_gwas(gwas))
    sweep_count = int(np.clip(_TARGET_VARIANT_UPDATES / len(gwas.marginals), *_SWEEP_COUNT_RANGE))
    schedule = ChainSchedule(_BURN_IN, sweep_count, (gwas.seed, 0))
    chains = _sample_chains(
        gwas,
        fitted_prior.prior,
        np.tile(fitted_prior.parameters, (settings.chains, 1)),
        schedule,
        CHAIN_OUTPUTS,
    )
    inclusion_probabilities = chains.extra_arrays["inclusion"]
    causal_counts = sum(
        inclusion_probabilities[row_slice].sum(axis=0, dtype=float)
        for row_slice in iter_row_slices(inclusion_probabilities)
    )
    alpha_index = fitted_prior.prior.class_count
    options = {
        "p": float(np.mean(causal_counts) / len(inclusion_probabilities)),
        "alpha": float(fitted_prior.parameters[alpha_index]),
    }
    result = average_chains("sbayesrc", chains, _BURN_IN, options, fitted_prior.converged, gwas.has_signal)
    result.draw_options = {"learnt": fitted_prior}
    result.summary["intervals_95"]["alpha"] = format_interval(
        *np.quantile(fitted_prior.parameter_draws[:, alpha_index], [0.025, 0.975])
    )
    result.summary["rounds"] = fitted_prior.round_count
    if gwas.annotations:
        result.enrichment = estimate_enrichment(gwas, fitted_prior)
    return result


def draw_posterior(gwas: AlignedGwas, settings: object, options: dict[str, Any]) -> np.ndarray:
    """Return posterior draws of the effects, as `(variants, draws)`.

    Each is the last state of a separate chain, which runs under its own draw of the prior's parameters.
    """
    schedule = ChainSchedule(*_DRAW_BURN_IN_AND_SWEEPS, (gwas.seed, 99))
    fitted_prior: FittedPrior = options["learnt"]
    return _sample_chains(
        gwas,
        fitted_prior.prior,
        fitted_prior.get_antithetic_draws(POSTERIOR_DRAW_COUNT),
        schedule,
        ("draws",),
    ).extra_arrays["draws"]


METHOD = FitMethod(
    name="sbayesrc",
    options=Options,
    fit=fit,
    gwas_arity="any",
    draw_posterior=draw_posterior,
    uses_annotations=True,
    microseconds_per_variant=100,
)
