"""The heritability enrichment of each annotation under the fitted prior."""

import numpy as np
import polars as pl

from prs_spark.methods.core.aligned_gwas import AlignedGwas
from prs_spark.methods.core.prior import MixturePrior
from prs_spark.methods.core.prior_estimation import FittedPrior

_SAMPLED_VARIANT_COUNT = 20_000  # variants sampled from the genome for the credible intervals
_SAMPLED_PER_ANNOTATION = 500  # additional variants sampled from each binary annotation
_DRAW_COUNT = 200
_ROWS_PER_CHUNK = 1 << 16
_DRAWS_PER_BATCH = 8  # prior draws that are evaluated at once


def _compute_variant_h2(
    prior: MixturePrior, parameter_sets: np.ndarray, annotation_values: np.ndarray, frequency: np.ndarray
) -> np.ndarray:
    """Compute each variant's expected h2, sum_k p_k v_k, as (parameter sets, variants).

    p_k and v_k are the variant's prior probability and effect variance in mixture class k.
    """
    odds = np.exp(prior.compute_log_odds(parameter_sets, annotation_values))
    return (odds * prior.compute_variances(parameter_sets, frequency)).sum(axis=1) / (1 + odds.sum(axis=1))


def _sum_by_annotation(variant_values: np.ndarray, annotation_values: np.ndarray) -> np.ndarray:
    """Sum each row of `variant_values` over each annotation's variants, and in a last column over all.

    A variant belongs to an annotation where `annotation_values` (annotations, variants) is positive.
    """
    return np.column_stack(
        [variant_values @ (annotation_values > 0).astype(np.float32).T, variant_values.sum(axis=1)]
    )


def estimate_enrichment(gwas: AlignedGwas, fitted_prior: FittedPrior) -> pl.DataFrame:
    """Estimate each annotation's fraction of h2 over its fraction of variants, with a 95% credible interval.

    A continuous annotation covers the variants above its mean. The fractions use every variant. Their
    variation over draws of the prior is estimated on a weighted sample that oversamples rare annotations.
    """
    annotations = gwas.annotations
    assert annotations
    marginals = gwas.marginals
    rng = np.random.default_rng(gwas.seed)
    oversampling_rates = (
        _SAMPLED_PER_ANNOTATION / np.maximum(annotations.mean * len(marginals), 1) * (annotations.scale == 1)
    )
    totals = np.zeros((2, len(oversampling_rates) + 1))
    sampled_chunks = []
    for start in range(0, len(marginals), _ROWS_PER_CHUNK):
        values = annotations.get_standardised_values(marginals.variant_ids[start : start + _ROWS_PER_CHUNK])
        frequency = marginals.frequency[start : start + _ROWS_PER_CHUNK]
        (variant_h2,) = _compute_variant_h2(
            fitted_prior.prior, fitted_prior.parameters[None], values, frequency
        )
        totals += _sum_by_annotation(np.stack([np.ones_like(variant_h2), variant_h2]), values)
        sampling_probabilities = _SAMPLED_VARIANT_COUNT / len(marginals) + oversampling_rates.astype(
            np.float32
        ) @ (values > 0)
        sampling_probabilities = np.minimum(sampling_probabilities, 1)
        is_sampled = rng.random(len(sampling_probabilities)) < sampling_probabilities
        sampled_chunks.append(
            (values[:, is_sampled], frequency[is_sampled], 1 / sampling_probabilities[is_sampled])
        )
    values, frequency, sampling_weights = map(np.hstack, zip(*sampled_chunks, strict=True))
    parameter_sets = np.vstack([fitted_prior.parameters, fitted_prior.get_antithetic_draws(_DRAW_COUNT)])
    parameter_batches = np.split(
        parameter_sets, range(_DRAWS_PER_BATCH, len(parameter_sets), _DRAWS_PER_BATCH)
    )
    batch_sums = []
    for batch in parameter_batches:
        weighted_h2 = _compute_variant_h2(fitted_prior.prior, batch, values, frequency) * sampling_weights
        batch_sums.append(_sum_by_annotation(weighted_h2, values))
    h2_sums = np.vstack(batch_sums)
    variant_fractions, h2_fractions = totals[:, :-1] / totals[:, -1:]
    with np.errstate(invalid="ignore"):  # an annotation may have none of the fit's variants
        sampled_h2_fractions = h2_sums[:, :-1] / h2_sums[:, -1:]
        lower, median, upper = np.quantile(
            sampled_h2_fractions[1:] / sampled_h2_fractions[0] * h2_fractions / variant_fractions,
            [0.025, 0.5, 0.975],
            axis=0,
        )
    columns = {"annotation": annotations.names, "share": variant_fractions, "enrichment": median}
    return pl.DataFrame(columns | {"lower": lower, "upper": upper}).drop_nans()
