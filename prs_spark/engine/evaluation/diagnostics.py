"""Diagnostics of an evaluation. A problem marks a wrong or missing result, and a warning an uncertain one."""

import re
from collections.abc import Iterator

import numpy as np
from scipy.special import ndtri

from prs_spark.engine.evaluation.groups import ALL_SAMPLES_GROUP
from prs_spark.engine.evaluation.score_source import (
    NO_OVERLAP_STATUS,
    ModelIssue,
    ScoreSource,
    format_model_names,
)
from prs_spark.stats.accuracy import Z_95, ScoreAssessment, to_liability_scale
from prs_spark.stats.evaluation import EvaluationData
from prs_spark.stats.expected_accuracy import ExpectedAccuracy

# For each type of problem, the probability that sampling error alone triggers it for any model of a run.
_FAMILYWISE_ERROR_RATE = 0.001
_MIN_VARIANCE_FRACTION = 0.9
_SUSPICIOUS_R2 = 0.3  # few real scores exceed it


def diagnose_evaluation(
    score_source: ScoreSource,
    trait_name: str,
    study: EvaluationData,
    assessments: dict[tuple[str, str], ScoreAssessment],
    expected_accuracy: dict[str, ExpectedAccuracy],
    models_by_overlap_status: dict[str, list[str]],
) -> tuple[list[ModelIssue], list[str]]:
    """Return the problems and the warnings for `assessments`, which are keyed by model and group."""
    overall_assessments = {name: assessments[name, ALL_SAMPLES_GROUP] for name in expected_accuracy}
    z_threshold = float(-ndtri(_FAMILYWISE_ERROR_RATE / len(overall_assessments)))
    valid_assessments = {
        name: assessment
        for name, assessment in overall_assessments.items()
        if "partial_r" in assessment.metrics
    }
    r2_lower_bounds = {
        name: _compute_r2_lower_bound(assessment, study, z_threshold)
        for name, assessment in valid_assessments.items()
    }
    problems = [
        ModelIssue(
            f"{name} is negatively associated with {trait_name} (z = {assessment.z_score:.1f}), which is "
            "likely an allele error: check the effect allele of its weights, and the coding of the trait. It "
            "was not flipped.",
            [name],
        )
        for name, assessment in valid_assessments.items()
        if assessment.z_score < -z_threshold
    ]
    problems += [
        ModelIssue(
            f"{name} exceeds its upper bound: its R² is at least {lower_bound:.3g}, where "
            f"{expected_accuracy[name].bound_description} can give at most {upper_bound:.3g}. Likely these "
            "samples or their relatives are in its GWAS or training set, or ancestry confounds it. Choose "
            "other samples with --keep, and add --ancestry.",
            [name],
        )
        for name, lower_bound in r2_lower_bounds.items()
        if (upper_bound := expected_accuracy[name].r2_upper_bound) and lower_bound > upper_bound
    ]
    problems += [
        ModelIssue(f"{name} was not evaluated: it is empty, constant or among the covariates.", [name])
        for name in overall_assessments
        if name not in valid_assessments
    ]
    problems += [
        ModelIssue(describe_separation(name, trait_name), [name])
        for name, assessment in valid_assessments.items()
        if assessment.is_separated
    ]
    input_problems, input_warnings = collect_input_issues(score_source, list(overall_assessments))
    warnings = [
        *iter_overlap_warnings(models_by_overlap_status, r2_lower_bounds),
        *_iter_score_warnings(score_source, valid_assessments, z_threshold),
        *input_warnings,
    ]
    separated_groups = [
        f"{name} in {group}"
        for (name, group), assessment in assessments.items()
        if assessment.is_separated and not overall_assessments[name].is_separated
    ]
    if separated_groups:
        warnings.append(
            f"The odds or hazard ratio of {format_model_names(separated_groups)} is empty: with the "
            "covariates, the score separates that group's cases from its other samples."
        )
    return problems + input_problems, warnings


def describe_separation(model_name: str, trait_name: str) -> str:
    """Return the problem message for a model whose score and covariates separate cases from controls."""
    return (
        f"{model_name} has no odds or hazard ratio for {trait_name}, because of complete or quasi-complete "
        "separation: the score and the covariates predict the cases almost without error. Check that the "
        "trait was not derived from either, and that there are enough cases for the number of covariates."
    )


def collect_input_issues(
    score_source: ScoreSource, model_names: list[str]
) -> tuple[list[ModelIssue], list[str]]:
    """Return the problems of fitting and scoring `model_names`, and as warnings those of other models."""
    problems = score_source.find_fit_problems(model_names)
    warnings: list[str] = []
    for message in score_source.dataset.meta.problems if score_source.dataset else []:
        words = {*message.split(), *re.findall(r"(\S+?)[,.:;](?!\S)", message)}
        # The report of MODEL_z names MODEL, so a message about a model also applies to its z score.
        named_models = [name for name in model_names if score_source.match_reports[name]["model"] in words]
        if named_models or len(model_names) == len(score_source.model_names):
            problems.append(ModelIssue(message, named_models))
        else:
            warnings.append(message)
    return problems, warnings


def _compute_r2_lower_bound(assessment: ScoreAssessment, study: EvaluationData, z_threshold: float) -> float:
    """Return the lower confidence bound of R² at `z_threshold`, on the liability scale given a prevalence."""
    r2 = assessment.compute_r2_lower_bound(z_threshold)
    if not study.prevalence:
        return r2
    return float(to_liability_scale(np.array(r2), study.prevalence, assessment.mean_trait))


def iter_overlap_warnings(
    models_by_overlap_status: dict[str, list[str]], r2_lower_bounds: dict[str, float]
) -> Iterator[str]:
    """Yield warnings for the models whose check for sample overlap was skipped or incomplete."""
    for status, model_names in models_by_overlap_status.items():
        if status == NO_OVERLAP_STATUS:
            continue
        yield (
            f"The check for overlap of {format_model_names(model_names)} {status}. If these samples were in "
            "a GWAS or training set, the accuracy is inflated, even for a trait of pure noise."
        )
        if suspicious_names := [
            name for name in model_names if r2_lower_bounds.get(name, 0) > _SUSPICIOUS_R2
        ]:
            yield (
                f"The R² of {format_model_names(suspicious_names)} is over {_SUSPICIOUS_R2}, which few real "
                "scores reach and an overlap readily gives. Add --h2 to test it against the trait's "
                "heritability."
            )


def _iter_score_warnings(
    score_source: ScoreSource, assessments: dict[str, ScoreAssessment], z_threshold: float
) -> Iterator[str]:
    """Yield warnings for models with low variance coverage, or whose AUC is due only to the covariates."""
    for name, assessment in assessments.items():
        variance_fraction = score_source.match_reports.get(name, {}).get("variance_share", 1)
        if variance_fraction < _MIN_VARIANCE_FRACTION:
            yield f"The cohort has only {variance_fraction:.0%} of the variance of {name}."
        auc, auc_lower_bound, _ = assessment.metrics.get("auc", (0, 0, 0))
        if auc - 0.5 > z_threshold * (auc - auc_lower_bound) / Z_95 and assessment.z_score < Z_95:
            yield f"The AUC of {name} comes from the covariates: given them, the score shows no effect."
