"""The Gibbs sampler of LDpred2 and SBayesRC, in which an effect is 0 or from one of several normal classes.

The model is b ~ N(Rx, R / n), where b holds the marginal effects, R is the LD matrix, x holds the joint
effects and n the sample sizes.

Most effects are 0 and remain 0. A sweep therefore computes the conditional probabilities of 16 variants at
once, and recomputes them only after an effect has changed. Per-variant arrays are float32, padded to a
multiple of 16.
"""

from typing import NamedTuple

import numpy as np

from prs_spark.kernels import kernel
from prs_spark.kernels.lassosum import add_scaled
from prs_spark.kernels.prs_cs_sampler import dot, drop_diverged_chains
from prs_spark.kernels.simd import (
    LANES,
    add,
    broadcast,
    compare_less,
    count_trailing_zeros,
    divide,
    exp_nonpositive,
    load,
    maximum,
    multiply,
    multiply_scalar,
    store,
    subtract,
    where,
)

_ALL_LANES_MASK = (1 << LANES) - 1
_RELOCATION_WINDOW = 512  # the number of variants among which an effect may be relocated
_IMPOSSIBLE_LOGIT = np.float32(-1e30)


class BlockLikelihood(NamedTuple):
    """The LD matrix and GWAS summary statistics of one LD block."""

    ld: np.ndarray  # not padded
    marginal_effects: np.ndarray
    sample_sizes: np.ndarray
    off_diagonal_scale: np.float32  # multiplies the off-diagonal correlations


class ChainPriors(NamedTuple):
    """The prior of each chain. For a class of variance v and a variant of sample size n, t = n v."""

    # (chains, classes, variants): the log prior odds of the class versus a zero effect, minus log(1 + t) / 2.
    logits: np.ndarray
    shrinkage_factors: np.ndarray  # (chains, classes, variants): t / (1 + t)
    min_causal_probabilities: np.ndarray  # per chain: an effect with a lower causal probability is set to 0
    first_relocated_classes: np.ndarray  # per chain: the first class whose effects are relocated


class _ChainStates(NamedTuple):
    effects: np.ndarray  # (chains, variants)
    class_indices: np.ndarray  # the mixture class of each non-zero effect
    fitted_marginals: np.ndarray  # R x


@kernel
def _fill_uniform(out: np.ndarray, key: np.uint32) -> None:
    """Fill `out` with uniform random numbers in (0, 1), computed as hashes of a counter that starts at `key`.

    The hashes vectorise, whereas NumPy's generator would take longer than the rest of a sweep.
    """
    for index in range(len(out)):
        word = np.uint32(key + np.uint32(index) * np.uint32(0x9E3779B9))
        word = np.uint32((word ^ word >> np.uint32(16)) * np.uint32(0x85EBCA6B))
        word = np.uint32((word ^ word >> np.uint32(13)) * np.uint32(0xC2B2AE35))
        out[index] = (np.float32(np.int32(word >> np.uint32(8))) + np.float32(0.5)) * np.float32(2**-24)


@kernel
def _sample_categorical(weights: np.ndarray, uniform: float) -> int:
    """Draw an index with a probability proportional to `weights`, from a `uniform` number in [0, 1)."""
    total = np.float32(0)
    for weight in weights:
        total += weight
    remaining_weight = uniform * total
    for index in range(len(weights)):
        remaining_weight -= weights[index]
        if remaining_weight < 0:
            return index
    return int(weights.argmax())


@kernel
def _run_sweep(
    likelihood: BlockLikelihood,
    priors: ChainPriors,
    states: _ChainStates,
    chain: int,
    first_variant: int,
    stop_variant: int,
    uniforms: np.ndarray,
    sums: np.ndarray,
    should_accumulate: bool,
    rng: np.random.Generator,
) -> None:
    """Draw the effects from `first_variant` to `stop_variant` of one chain from their full conditionals.

    `uniforms` holds one random number per variant. If `should_accumulate` is set, the conditional means are
    added to `sums` (2 + classes, variants), whose rows `sample_mixture` describes. The `*_lanes` variables
    are bit masks over 16 variants, and k is a class index.
    """
    ld, b, n, off_diagonal_scale = likelihood
    logits = priors.logits[chain]
    shrinkage_factors = priors.shrinkage_factors[chain]
    min_probability = broadcast(priors.min_causal_probabilities[chain])
    x = states.effects[chain]
    fitted = states.fitted_marginals[chain]
    class_count, padded_count = logits.shape
    # One row per class, then one for the residuals and one for the total weight of a non-zero effect.
    weights = np.empty((class_count + 2, LANES), np.float32)
    zero = broadcast(0)
    one = broadcast(1)
    for start in range(first_variant, stop_variant, LANES):
        pending_lanes = _ALL_LANES_MASK >> max(0, start + LANES - stop_variant)
        nonzero_lanes = compare_less(zero, load(x, start)) | compare_less(load(x, start), zero)
        residuals = zero
        while True:
            neighbour_effects = multiply_scalar(
                subtract(load(fitted, start), load(x, start)), off_diagonal_scale
            )
            residuals = where(pending_lanes, subtract(load(b, start), neighbour_effects), residuals)
            half_chi2 = multiply(multiply_scalar(load(n, start), 0.5), multiply(residuals, residuals))
            max_logit = zero
            for k in range(class_count):
                logit = add(
                    load(logits, k * padded_count + start),
                    multiply(half_chi2, load(shrinkage_factors, k * padded_count + start)),
                )
                store(weights, k * LANES, logit)
                max_logit = maximum(logit, max_logit)
            causal_weight = zero
            for k in range(class_count):
                weight = exp_nonpositive(subtract(load(weights, k * LANES), max_logit))
                store(weights, k * LANES, weight)
                causal_weight = add(causal_weight, weight)
            total_weight = add(causal_weight, exp_nonpositive(subtract(zero, max_logit)))
            causal_weight = where(
                compare_less(causal_weight, multiply(min_probability, total_weight)), zero, causal_weight
            )
            causal_lanes = compare_less(multiply(load(uniforms, start), total_weight), causal_weight)
            changing_lanes = (causal_lanes | nonzero_lanes) & pending_lanes
            if not changing_lanes:
                break
            lane = count_trailing_zeros(changing_lanes)
            pending_lanes &= -2 << lane
            variant = start + lane
            new_effect = np.float32(0)
            if causal_lanes >> lane & 1:
                store(weights, class_count * LANES, residuals)
                store(weights, (class_count + 1) * LANES, causal_weight)
                remaining_weight = rng.random() * weights[class_count + 1, lane] - weights[0, lane]
                k = 0
                while remaining_weight > 0 and k + 1 < class_count:
                    k += 1
                    remaining_weight -= weights[k, lane]
                shrinkage = shrinkage_factors[k, variant]
                noise = np.sqrt(shrinkage / n[variant]) * rng.standard_normal()
                new_effect = np.float32(shrinkage * weights[class_count, lane] + noise)
                states.class_indices[chain, variant] = k
            effect_change = new_effect - x[variant]
            for other in range(len(ld)):
                fitted[other] += effect_change * ld[variant, other]
            x[variant] = new_effect
        if should_accumulate:
            inverse_total = where(compare_less(zero, causal_weight), divide(one, total_weight), zero)
            mean_shrinkage = zero
            variance_gradient = zero
            for k in range(class_count):
                class_probability = multiply(load(weights, k * LANES), inverse_total)
                class_shrinkage = load(shrinkage_factors, k * padded_count + start)
                excess = subtract(multiply(half_chi2, subtract(one, class_shrinkage)), broadcast(0.5))
                store(
                    sums,
                    (k + 2) * padded_count + start,
                    add(load(sums, (k + 2) * padded_count + start), class_probability),
                )
                mean_shrinkage = add(mean_shrinkage, multiply(class_probability, class_shrinkage))
                variance_gradient = add(
                    variance_gradient, multiply(multiply(class_probability, class_shrinkage), excess)
                )
            store(sums, start, add(load(sums, start), multiply(mean_shrinkage, residuals)))
            store(sums, padded_count + start, add(load(sums, padded_count + start), variance_gradient))


@kernel
def _relocate_effects(
    likelihood: BlockLikelihood,
    priors: ChainPriors,
    states: _ChainStates,
    chain: int,
    rng: np.random.Generator,
) -> None:
    """Resample the position of each strong effect among the zero-effect variants of its window.

    With single-variant updates alone, an effect could move to an LD proxy only through a state in which both
    variants have an effect.
    """
    ld, b, n, off_diagonal_scale = likelihood
    x = states.effects[chain]
    class_indices = states.class_indices[chain]
    fitted = states.fitted_marginals[chain]
    strong_variants = np.flatnonzero((x != 0) & (class_indices >= priors.first_relocated_classes[chain]))
    window_offset = int(rng.random() * _RELOCATION_WINDOW)
    weights = np.empty(_RELOCATION_WINDOW, np.float32)
    for remaining_count in range(len(strong_variants), 0, -1):
        # Use a random order, since an order by position would bias the chain.
        index = int(rng.random() * remaining_count)
        variant = strong_variants[index]
        strong_variants[index] = strong_variants[remaining_count - 1]
        start = (variant + window_offset) // _RELOCATION_WINDOW * _RELOCATION_WINDOW - window_offset
        window = slice(max(start, 0), min(start + _RELOCATION_WINDOW, len(ld)))
        class_index = class_indices[variant]
        effect = x[variant]
        x[variant] = 0
        shrinkage_factors = priors.shrinkage_factors[chain, class_index][window]
        logits = priors.logits[chain, class_index][window]
        residuals = b[window] - off_diagonal_scale * (fitted[window] - effect * ld[variant][window])
        _compute_relocation_weights(residuals, n[window], logits, shrinkage_factors, x[window], weights)
        selected_index = _sample_categorical(weights[: len(residuals)], rng.random())
        target = window.start + selected_index
        if target == variant:
            x[variant] = effect
            continue
        noise = np.sqrt(shrinkage_factors[selected_index] / n[target]) * rng.standard_normal()
        x[target] = shrinkage_factors[selected_index] * residuals[selected_index] + noise
        class_indices[target] = class_index
        add_scaled(fitted[: len(ld)], ld[variant], -effect)
        add_scaled(fitted[: len(ld)], ld[target], x[target])


@kernel
def _compute_relocation_weights(
    residuals: np.ndarray,
    sample_sizes: np.ndarray,
    logits: np.ndarray,
    shrinkage_factors: np.ndarray,
    effects: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each variant's odds of holding a relocated effect to `out`, relative to the highest odds.

    A variant that already has a non-zero effect gets a negligible weight.
    """
    out[:] = _IMPOSSIBLE_LOGIT
    for index in range(len(residuals)):
        logit = (
            logits[index]
            + np.float32(0.5)
            * sample_sizes[index]
            * residuals[index]
            * residuals[index]
            * shrinkage_factors[index]
        )
        out[index] = logit if effects[index] == 0 else _IMPOSSIBLE_LOGIT
    lane_maxima = np.empty(LANES, np.float32)
    max_logit = load(out, 0)
    for start in range(LANES, len(out), LANES):
        max_logit = maximum(max_logit, load(out, start))
    store(lane_maxima, 0, max_logit)
    max_logit = broadcast(lane_maxima.max())
    for start in range(0, len(out), LANES):
        store(out, start, exp_nonpositive(subtract(load(out, start), max_logit)))


@kernel
def sample_mixture(
    likelihood: BlockLikelihood,
    priors: ChainPriors,
    burn_in: int,
    sweep_count: int,
    rows_per_tile: int,
    divergence_limits: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sample the effects x of one LD block under each chain's mixture prior.

    All chains process a tile of `rows_per_tile` LD rows while it is in the CPU cache. A chain stops if x'x
    exceeds its entry of `divergence_limits`.

    Returns:
        The posterior means (chains, 2 + classes, variants), the last draws of x (chains, variants), and the
        trace of x'Rx (chains, sweeps). The rows of the means are x, which is NaN for a diverged chain, the
        derivative of the log prior with respect to the log of the variances, and each class's probability.
    """
    chain_count, class_count, padded_count = priors.logits.shape
    sums = np.zeros((chain_count, 2 + class_count, padded_count), np.float32)
    effects = np.zeros((chain_count, padded_count), np.float32)
    states = _ChainStates(effects, np.zeros((chain_count, padded_count), np.int8), np.zeros_like(effects))
    uniforms = np.ones(padded_count, np.float32)
    traces = np.zeros((chain_count, burn_in + sweep_count))
    active_chains: np.ndarray = np.arange(chain_count)
    for sweep in range(burn_in + sweep_count):
        for tile_start in range(0, len(likelihood.ld), rows_per_tile):
            tile_stop = min(tile_start + rows_per_tile, len(likelihood.ld))
            for chain in active_chains:
                _fill_uniform(uniforms[tile_start:tile_stop], np.uint32(rng.random() * 2**32))
                _run_sweep(
                    likelihood,
                    priors,
                    states,
                    chain,
                    tile_start,
                    tile_stop,
                    uniforms,
                    sums[chain],
                    sweep >= burn_in,
                    rng,
                )
        for chain in active_chains:
            if priors.first_relocated_classes[chain] < class_count:
                _relocate_effects(likelihood, priors, states, chain, rng)
            traces[chain, sweep] = dot(effects[chain], states.fitted_marginals[chain])
        active_chains = (
            drop_diverged_chains(effects, active_chains, divergence_limits, sums)
            if len(active_chains)
            else active_chains
        )
    sums /= np.float32(sweep_count)
    return sums, effects, traces
