"""Cross-validated stacking of candidates into one set of effects.

The stack is a non-negative regression of the trait on every candidate's score. The result is interpolated
from a fallback towards the stack only as far as held-out samples support, so a small tuning cohort does not
reduce accuracy. With several GWAS, the fallback is a blend of the joint fit and each GWAS's separate fit.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import scipy

from prs_spark.methods.core.aligned_gwas import AlignedGwas
from prs_spark.methods.core.candidates import CandidateSet, combine_effects
from prs_spark.spill import iter_row_slices
from prs_spark.stats.regression import estimate_step_fraction

_FOLD_COUNT = 10
_RIDGE_PENALTY = 1e-3
_BLEND_COUNT = 1000


def _fit_nonnegative_regression(gram_matrix: np.ndarray, trait_products: np.ndarray) -> np.ndarray:
    """Minimise w'(G + lambda I) w - 2 c'w over w >= 0.

    G is `gram_matrix`, c is `trait_products`, and lambda is `_RIDGE_PENALTY` times G's largest diagonal
    element.
    """
    cholesky_factor = np.linalg.cholesky(
        gram_matrix + _RIDGE_PENALTY * gram_matrix.diagonal().max() * np.eye(len(trait_products))
    )
    return scipy.optimize.nnls(
        cholesky_factor.T, np.linalg.solve(cholesky_factor, trait_products), maxiter=100 * len(trait_products)
    )[0]


def _sample_blend_weights(fallback_count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw weights (blends, `fallback_count`) from the prior over blends of the fallback candidates.

    A third of the draws select the first candidate, a third select one other, and a third are uniform
    mixtures.
    """
    identity = np.eye(fallback_count)
    if fallback_count == 1:
        return identity
    other_unit_weights = identity[1 + np.arange(_BLEND_COUNT) % (fallback_count - 1)]
    return np.vstack(
        [
            identity[[0] * _BLEND_COUNT],
            other_unit_weights,
            rng.dirichlet(np.ones(fallback_count), _BLEND_COUNT),
        ]
    )


def _compute_posterior_blend(
    blends: np.ndarray, gram_matrix: np.ndarray, trait_products: np.ndarray, trait_variance: float
) -> np.ndarray:
    """Average `blends` with weights proportional to exp(ESS / (2 `trait_variance`)).

    ESS is the sum of squares that a blend's score explains, or 0 if its correlation with the trait is
    negative. Return coefficients for all candidates, with 0 outside the fallback.
    """
    fallback_count = blends.shape[1]
    score_sums_of_squares = np.einsum(
        "ij,jk,ik->i", blends, gram_matrix[:fallback_count, :fallback_count], blends
    )
    explained_sums_of_squares = np.maximum(blends @ trait_products[:fallback_count], 0) ** 2 / np.maximum(
        score_sums_of_squares, 1e-300
    )
    posterior_mean = scipy.special.softmax(explained_sums_of_squares / (2 * trait_variance)) @ blends
    return np.pad(posterior_mean, (0, len(trait_products) - fallback_count))


def stack_scores(
    scores: np.ndarray, trait_values: np.ndarray, rng: np.random.Generator, fallback_count: int = 1
) -> tuple[np.ndarray, float, np.ndarray]:
    """Fit the coefficients (1 - s) f + s w of `scores` (candidates, samples), on the first score's scale.

    f blends the first `fallback_count` candidates, w is the non-negative regression of `trait_values` on all
    scores averaged over folds, and s is the fraction of the step from f to w that held-out samples support.

    Returns:
        The coefficients, s, and each sample's held-out score.
    """
    score_sds = scores.std(axis=1)
    scale_factors = np.where(score_sds > 1e-6 * score_sds[0], score_sds[0] / np.maximum(score_sds, 1e-300), 0)
    scaled_scores = scores * scale_factors[:, None]
    fold_indices = rng.permutation(len(trait_values)) % _FOLD_COUNT
    gram_matrix = scaled_scores @ scaled_scores.T
    trait_products = scaled_scores @ trait_values
    mean_coefficients = np.zeros(len(scaled_scores))
    blends = _sample_blend_weights(fallback_count, rng)
    fallback_predictions, stack_predictions = np.zeros((2, len(trait_values)))

    def normalise_coefficients(coefficients: np.ndarray) -> np.ndarray:
        """Rescale `coefficients` so that their score has the sum of squares of the first candidate's."""
        return coefficients * np.sqrt(gram_matrix[0, 0] / (coefficients @ gram_matrix @ coefficients))

    for fold in range(_FOLD_COUNT):
        is_held_out = fold_indices == fold
        held_out_scores = scaled_scores[:, is_held_out]
        training_products = (
            gram_matrix - held_out_scores @ held_out_scores.T,
            trait_products - held_out_scores @ trait_values[is_held_out],
        )
        fallback = normalise_coefficients(
            _compute_posterior_blend(blends, *training_products, trait_values.var())
        )
        coefficients = _fit_nonnegative_regression(*training_products)
        coefficients = normalise_coefficients(coefficients) if coefficients.any() else fallback
        mean_coefficients += coefficients / _FOLD_COUNT
        fallback_predictions[is_held_out] = fallback @ held_out_scores
        stack_predictions[is_held_out] = coefficients @ held_out_scores
    prediction_differences = stack_predictions - fallback_predictions
    stack_fraction = estimate_step_fraction(fallback_predictions, prediction_differences, trait_values)
    mean_coefficients = stack_fraction * mean_coefficients + (1 - stack_fraction) * normalise_coefficients(
        _compute_posterior_blend(blends, gram_matrix, trait_products, trait_values.var())
    )
    return (
        mean_coefficients * scale_factors,
        stack_fraction,
        fallback_predictions + stack_fraction * prediction_differences,
    )


def stack_candidates(
    gwas: AlignedGwas, candidates_by_method: Mapping[str, CandidateSet], fallback_count: int = 1
) -> CandidateSet:
    """Stack all methods' candidates on the tuning cohort. The first `fallback_count` form the fallback."""
    assert gwas.tuning
    fallback = next(iter(candidates_by_method.values()))
    candidate_count = sum(len(candidates.options) for candidates in candidates_by_method.values())
    effects = gwas.allocator.zeros((len(gwas.marginals), candidate_count), np.float32)
    diverged = np.concatenate([candidates.diverged for candidates in candidates_by_method.values()])
    for row_slice in iter_row_slices(
        effects, *(candidates.effects for candidates in candidates_by_method.values())
    ):
        effects[row_slice] = np.where(
            diverged,
            0,
            np.hstack([candidates.effects[row_slice] for candidates in candidates_by_method.values()]),
        )
    null_model = gwas.tuning.null_model
    scores = gwas.tuning.score_effects(effects)
    coefficients, stack_fraction, held_out_scores = stack_scores(
        null_model.residualise_scores(scores),
        null_model.residuals,
        np.random.default_rng(gwas.seed),
        fallback_count,
    )
    result = CandidateSet.from_effects(
        [{"stack_share": stack_fraction}], combine_effects(effects, coefficients)
    )
    result.accuracy = np.array([np.corrcoef(held_out_scores, null_model.residuals)[0, 1]])
    result.has_tuned_gwas_weights = True
    result.retried_block_counts[0] = fallback.retried_block_counts[0]
    for name in ("traces", "h2", "causal_fraction", "expected_r2", "method", "enrichment", "draw_options"):
        setattr(result, name, getattr(fallback, name))
    converged = np.concatenate([candidates.converged for candidates in candidates_by_method.values()])
    # Held-out samples validate only the stack's fraction. The remainder relies on the fallback's convergence.
    result.converged[0] = converged[0] or (stack_fraction == 1 and converged[coefficients > 0].all())
    records = [
        record
        for method, candidates in candidates_by_method.items()
        for record in candidates.to_records(method)
    ]
    result.intermediate_records = [
        replace(record, options=record.options | {"coefficient": float(coefficient)}, accuracy=accuracy)
        for record, coefficient, accuracy in zip(
            records, coefficients, null_model.compute_partial_r(scores), strict=True
        )
    ]
    return result
