"""Estimation of each model's coefficient from a tuning cohort, and of the resulting gain in accuracy."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from prs_spark.datasets.summary_types import CombineGainSummary
from prs_spark.engine.evaluation.score_source import ScoreSource
from prs_spark.engine.phenotyped_cohort import PhenotypedCohort
from prs_spark.errors import require
from prs_spark.prefetch import prefetch
from prs_spark.stats.accuracy import ScoreEvaluator
from prs_spark.stats.regression import (
    NullModel,
    add_intercept,
    compute_orthonormal_basis,
    fit_logistic,
    is_separated,
)
from prs_spark.stats.score_combination import ScoreCombination, combine_scores

_SCORES_PER_READ = 1 << 22
_MIN_SAMPLES = 100
_MIN_CASES = 20


@dataclass(frozen=True)
class TunedCombination:
    tuning_cohort: PhenotypedCohort  # restricted to the samples with a score
    contributions: pl.DataFrame  # rows of the table `contributions`, for the non-constant scores
    summary: CombineGainSummary
    held_out_z: float  # of the association between the held-out predictions and the trait


def fit_combination(
    score_source: ScoreSource, model_names: list[str], tuning_cohort: PhenotypedCohort, seed: int
) -> TunedCombination:
    """Fit the coefficients of `model_names` in `tuning_cohort` by a cross-validated elastic net.

    `score_source` holds the scores of the tuning samples. A missing score is imputed by the model's mean.
    """
    require(model_names, "None of the models that could be scored is left. Check --weights and --leave-out.")
    score_source = replace(score_source, model_names=model_names)
    has_score = score_source.flag_scored_samples(score_source.model_names)
    tuning_cohort = tuning_cohort.drop_samples(~has_score)
    trait_values = tuning_cohort.trait.values
    require(
        len(trait_values) >= _MIN_SAMPLES
        and (
            not tuning_cohort.trait.is_binary
            or min(trait_values.sum(), len(trait_values) - trait_values.sum()) >= _MIN_CASES
        ),
        f"{len(trait_values):,} samples have {tuning_cohort.trait.name} and a score, which is too few to "
        f"combine models. The minimum is {_MIN_SAMPLES}, with {_MIN_CASES} cases and controls if binary, and "
        "a gain usually needs several thousand.",
    )
    sample_order = np.random.default_rng(seed).permutation(len(trait_values))
    trait_values = trait_values[sample_order]
    covariates = tuning_cohort.covariates[sample_order]
    null_model = NullModel.from_trait(trait_values, covariates, tuning_cohort.trait.is_binary)
    scores, varying_names, score_sds = _read_standardised_scores(
        score_source, np.flatnonzero(has_score)[sample_order], null_model
    )
    require(
        varying_names,
        f"No model's score varies in {tuning_cohort.cohort.label}, given the covariates. Check --weights.",
    )
    combination = combine_scores(scores, null_model.residuals / null_model.residuals.std())

    scale = null_model.residuals.std()
    if tuning_cohort.trait.is_binary:
        # The elastic net is one step of logistic regression, which gives the direction but not the scale.
        combined_score = combination.coefficients.astype(np.float32) @ scores / null_model.sqrt_weights
        design = np.vstack([compute_orthonormal_basis(add_intercept(covariates)).T, combined_score])
        coefficients, covariance = fit_logistic(design, trait_values)
        scale = coefficients[-1]
        require(
            not is_separated(scale, np.sqrt(abs(covariance[-1, -1])), combined_score),
            f"The scores and covariates separate the cases of {tuning_cohort.trait.name} from its controls, "
            "so the log odds have no finite estimate. Check that the trait was not derived from a covariate "
            "or from a model's variants, and exclude those with --covar-name or --leave-out.",
        )
    factors = scale * combination.coefficients / score_sds[0]
    contributions = pl.DataFrame(
        {"model": varying_names, "factor": factors, "effect_per_sd": factors * score_sds[1]}
        | {"share": combination.variance_fractions, "partial_r": combination.correlations}
    )
    return TunedCombination(
        tuning_cohort,
        contributions,
        *_summarise_gain(combination, varying_names, trait_values, covariates, null_model),
    )


def _read_standardised_scores(
    score_source: ScoreSource, sample_indices: np.ndarray, null_model: NullModel
) -> tuple[np.ndarray, list[str], np.ndarray]:
    """Read the scores of `sample_indices`, adjust them for the covariates, and scale them to SD 1.

    Returns the scores (models, samples) that are not constant after adjustment, their model names, and their
    SDs (2, models) after and before the adjustment.
    """
    scores = np.empty((len(score_source.model_names), len(sample_indices)), np.float32)
    varying_names: list[str] = []
    sd_batches = []
    models_per_read = max(1, _SCORES_PER_READ // len(sample_indices))
    for batch in prefetch(
        score_source.read_scores(score_source.model_names[start : start + models_per_read])
        for start in range(0, len(scores), models_per_read)
    ):
        raw_scores = np.nan_to_num(np.array([values[sample_indices] for values in batch.values()]))
        adjusted_scores = null_model.residualise_scores(raw_scores)
        sds = np.array([adjusted_scores.std(axis=1), raw_scores.std(axis=1, dtype=np.float64)])
        has_variance = sds[0] > 1e-5 * sds[1] * null_model.sqrt_weights.mean()
        scores[len(varying_names) : len(varying_names) + has_variance.sum()] = (
            adjusted_scores[has_variance] / sds[0, has_variance, None]
        )
        varying_names += [name for name, is_retained in zip(batch, has_variance, strict=True) if is_retained]
        sd_batches.append(sds[:, has_variance])
    return scores[: len(varying_names)], varying_names, np.hstack(sd_batches)


def _summarise_gain(
    combination: ScoreCombination,
    model_names: list[str],
    trait_values: np.ndarray,
    covariates: np.ndarray,
    null_model: NullModel,
) -> tuple[CombineGainSummary, float]:
    """Compare the held-out R² of `combination` with that of the best single model.

    Returns the summary, and the z score of the combination's held-out predictions.
    """
    evaluator = ScoreEvaluator(trait_values, covariates, False, None)
    combined, best_single = (
        evaluator(predictions / null_model.sqrt_weights)
        for predictions in (combination.held_out_predictions, combination.best_score_predictions)
    )
    # A prediction that is negatively associated with the trait counts as R² = 0.
    combined_r2, best_single_r2 = (
        assessment.metrics["incremental_r2"] if assessment.z_score > 0 else np.zeros(3)
        for assessment in (combined, best_single)
    )
    are_both_positive = min(combined.z_score, best_single.z_score) > 0
    estimates = {
        "combined": combined_r2,
        "best single model": best_single_r2,
        "gain": evaluator.estimate_difference(combined, best_single)
        if are_both_positive
        else combined_r2 - best_single_r2[[0, 2, 1]],
    }
    summary: CombineGainSummary = {
        "best_single_model": model_names[np.argmax(abs(combination.correlations))],
        "cross_validated_r2": {
            name: "{:.4f} ({:.4f} to {:.4f})".format(*estimate) for name, estimate in estimates.items()
        },
        "gain_ratio": float(combined_r2[0] / best_single_r2[0]) if best_single_r2[0] else None,
        "chosen": {
            "alpha": combination.alpha,
            "lambda": float(combination.penalty),
            "net_share": float(combination.elastic_net_fraction),
        },
    }
    return summary, float(combined.z_score)
