"""Evaluation against one trait: each model's accuracy, overall and by group, with diagnostics."""

from collections import ChainMap
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import polars as pl

from prs_spark.datasets.ancestry import AncestryDataset
from prs_spark.datasets.evaluation import MAX_REPORT_TABLE_ROWS, Evaluation
from prs_spark.datasets.qc import QcDataset
from prs_spark.datasets.summary_types import (
    EvaluatedSamplesSummary,
    EvaluationSummary,
    FollowUpSummary,
    MetricsSummary,
)
from prs_spark.engine.evaluation.diagnostics import diagnose_evaluation
from prs_spark.engine.evaluation.follow_up import (
    build_follow_up_intervals,
    read_events,
    read_time_columns,
    validate_time_not_covariate,
)
from prs_spark.engine.evaluation.groups import ALL_SAMPLES_GROUP, SampleAncestries, group_samples_by_columns
from prs_spark.engine.evaluation.options import EvaluationOptions
from prs_spark.engine.evaluation.sample_selection import apply_sample_exclusions, select_sample_indices
from prs_spark.engine.evaluation.score_source import ScoresByModel, ScoreSource
from prs_spark.engine.phenotyped_cohort import flag_complete_cases
from prs_spark.errors import require
from prs_spark.planning import rates
from prs_spark.runtime.executor import Executor
from prs_spark.runtime.progress import track_task_progress
from prs_spark.stats.accuracy import UNKNOWN_ESTIMATE, ScoreAssessment, estimate_relative_accuracy
from prs_spark.stats.ancestry import UNASSIGNED
from prs_spark.stats.evaluation import (
    MIN_CASES,
    MIN_SAMPLES,
    EvaluationData,
    EvaluationResults,
    bin_pcs_by_group,
)
from prs_spark.stats.expected_accuracy import compute_expected_accuracy

_MAX_SUMMARY_MODELS = 10
_HAZARD_RATIO_METRIC = "hazard_ratio_per_sd"
_DRIVER_THREAD_COUNT = 4


@dataclass(frozen=True)
class _TestSet:
    """The samples that have the trait, every covariate and at least one score."""

    samples: pl.DataFrame
    sample_indices: np.ndarray  # into the samples of the `ScoreSource`
    study: EvaluationData
    ancestries: SampleAncestries | None
    models_by_overlap_status: dict[str, list[str]]
    complete_case_count: int  # includes the samples without a score
    summary: EvaluatedSamplesSummary


def _build_test_set(
    score_source: ScoreSource,
    model_names: list[str],
    ancestry: AncestryDataset | None,
    qc: QcDataset | None,
    options: EvaluationOptions,
) -> _TestSet:
    """Read the trait, covariates and follow-up times, and select the samples that can be evaluated."""
    sample_indices = select_sample_indices(score_source, options)
    samples = score_source.samples[sample_indices]
    covariates = options.phenotypes.read_covariates(samples, [*options.trait, *options.time_columns])
    validate_time_not_covariate(covariates, options.time, options.competing)
    trait, competing_events = read_events(options, samples)
    follow_up_intervals = None
    if options.time:
        phenotype_path = options.phenotypes.pheno
        times_by_column = read_time_columns(
            phenotype_path, options.time_columns, samples, options.phenotypes.numeric
        )
        follow_up_intervals = build_follow_up_intervals(
            phenotype_path, trait, times_by_column[options.time[0]], times_by_column.get(options.entry or "")
        )
    is_never_at_risk = ~np.isnan(trait.values) & (
        False if follow_up_intervals is None else np.isnan(follow_up_intervals[:, 1])
    )
    trait = replace(trait, values=np.where(is_never_at_risk, np.nan, trait.values))
    require(
        trait.is_binary or not options.prevalence,
        f"--prevalence is for a binary trait, and {trait.name} is not. Omit it.",
    )
    ancestries = SampleAncestries.read(options.ancestry, ancestry, samples) if options.ancestry else None
    if ancestries:
        covariates = covariates.with_pcs(ancestries.pcs)
    is_complete = flag_complete_cases(options.phenotypes.pheno, trait, covariates.values)
    if ancestries:  # --covar may have PCs for samples that are absent from --ancestry
        is_complete &= np.isfinite(ancestries.pcs).all(axis=1)
    is_used = is_complete & score_source.flag_scored_samples(model_names)[sample_indices]
    excluded_counts = {
        "no trait": int((np.isnan(trait.values) & ~is_never_at_risk).sum()),
        "no time at risk": int(is_never_at_risk.sum()),
        "a missing covariate": int((~np.isnan(trait.values) & ~is_complete).sum()),
        "no score": int((is_complete & ~is_used).sum()),
    }
    retained_mask, models_by_overlap_status, additional_exclusions = apply_sample_exclusions(
        score_source, model_names, samples.filter(is_used), qc, options
    )
    excluded_counts |= additional_exclusions
    is_used[is_used] = retained_mask
    sample_indices = sample_indices[is_used]
    ancestries = ancestries.select_samples(is_used) if ancestries else None
    study = EvaluationData(
        trait.values[is_used],
        covariates.values[is_used],
        trait.is_binary,
        options.prevalence,
        ancestries.pcs if ancestries else None,
        None if follow_up_intervals is None else follow_up_intervals[is_used],
        None if competing_events is None else competing_events[is_used],
    )
    require(
        study.has_enough_samples(np.arange(len(sample_indices))),
        f"{options.phenotypes.pheno}: too few scored samples have {trait.name}. The minimum is "
        f"{MIN_SAMPLES}, with {MIN_CASES} cases and controls if binary. There are {len(sample_indices):,}, "
        f"and {excluded_counts['no score']:,} more without a score.",
    )
    time_summary: FollowUpSummary = {"time": options.time[0], "entry": options.entry} if options.time else {}
    if competing_events is not None:
        time_summary |= {
            "competing": options.competing,
            "competing_events": int(competing_events[is_used].sum()),
        }
    summary: EvaluatedSamplesSummary = {
        "trait": trait.name,
        "trait_used_as": trait.usage_description,
        **time_summary,
        "covariates": covariates.usage_by_column,
        "samples": len(sample_indices),
        "cases": int(study.trait_values.sum()) if study.is_binary else None,
        "left_out": {reason: count for reason, count in excluded_counts.items() if count},
    }
    return _TestSet(
        samples.filter(is_used),
        sample_indices,
        study,
        ancestries,
        models_by_overlap_status,
        len(sample_indices) + excluded_counts["no score"],
        summary,
    )


def evaluate_single_trait(
    executor: Executor,
    score_source: ScoreSource,
    ancestry: AncestryDataset | None,
    qc: QcDataset | None,
    options: EvaluationOptions,
    output_directory: str,
) -> Evaluation:
    """Evaluate the selected models against the one trait of `options`, overall and in each group.

    `ancestry` is the dataset that `options.ancestry` names, or None if that is a table.
    """
    model_names = score_source.select_model_names(options.model, options.baseline)
    score_source = score_source.with_cached_scores(model_names)
    test_set = _build_test_set(score_source, model_names, ancestry, qc, options)
    study = test_set.study
    ancestries = test_set.ancestries
    models_by_overlap_status = test_set.models_by_overlap_status
    expected_accuracy = {
        name: compute_expected_accuracy(
            score_source.get_fit(name), options.user_architecture, study.is_binary, study.prevalence
        )
        for name in model_names
    }
    all_indices = np.arange(len(test_set.samples))
    table_paths = [options.phenotypes.pheno, *filter(None, [options.phenotypes.covar])]
    candidate_groups = (
        {ALL_SAMPLES_GROUP: all_indices}
        | (ancestries.indices_by_group if ancestries else {})
        | group_samples_by_columns(options.by, table_paths, test_set.samples)
    )
    groups = {
        name: indices for name, indices in candidate_groups.items() if study.has_enough_samples(indices)
    }

    ancestry_groups = (
        {name: groups[name] for name in ancestries.indices_by_group if name in groups} if ancestries else {}
    )
    if ancestry_groups:
        histogram_groups = ancestry_groups
    elif study.is_binary:
        histogram_groups = {"controls": study.trait_values == 0, "cases": study.trait_values == 1}
    else:
        histogram_groups = {ALL_SAMPLES_GROUP: all_indices}
    baseline = (
        None
        if len(model_names) == 1
        else options.baseline or _find_best_model(score_source, model_names, test_set)
    )
    results = _assess_models(score_source, model_names, baseline, test_set, groups, histogram_groups)
    overall_assessments = {name: results.assessments[name, ALL_SAMPLES_GROUP] for name in model_names}
    ranking = sorted(
        model_names, key=lambda name: -overall_assessments[name].metrics.get("partial_r", [-2])[0]
    )
    training_group = (
        _add_portability_metrics(results, model_names, ancestries, ancestry_groups, options.training_group)
        if ancestries
        else None
    )
    for name in model_names:
        if r2max := expected_accuracy[name].r2max:
            results.add_metric(
                name,
                ALL_SAMPLES_GROUP,
                "r2max",
                np.array([r2max, np.nan, np.nan]),
                overall_assessments[name].sample_count,
            )
    problems, warnings = diagnose_evaluation(
        score_source,
        options.trait[0],
        study,
        results.assessments,
        expected_accuracy,
        models_by_overlap_status,
    )

    unscored_counts = {
        name: test_set.complete_case_count - overall_assessments[name].sample_count
        for name in ranking[:MAX_REPORT_TABLE_ROWS]
    }
    primary_metric = study.primary_metric
    metrics = {
        metric: {
            name: _format_estimate(overall_assessments[name], metric, len(all_indices))
            for name in ranking[:_MAX_SUMMARY_MODELS]
        }
        for metric in ([primary_metric, _HAZARD_RATIO_METRIC] if options.time else [primary_metric])
    }
    summary: EvaluationSummary = {
        **test_set.summary,
        "models": len(model_names),
        "samples_without_score": {name: count for name, count in unscored_counts.items() if count},
        **cast(MetricsSummary, metrics),
        "score_adjusted_for": f"{ancestries.pcs.shape[1]} PCs" if ancestries else None,
        "baseline": baseline,
        "training_group": training_group,
        "groups_too_small": len(candidate_groups) - len(groups) or None,
        "overlap_check": models_by_overlap_status,
        "warnings": warnings,
        "problems": [problem.message for problem in problems],
    }
    return Evaluation(
        executor=executor,
        label=output_directory,
        summary=dict(summary),
        table=results.to_frame(model_names, list(groups)),
        headline=primary_metric,
        provenance=options.build_provenance(score_source, output_directory),
        calibrations={
            name: assessment.calibration
            for name, assessment in overall_assessments.items()
            if assessment.calibration is not None
        },
        incidences={name: assessment.incidence_curves for name, assessment in overall_assessments.items()},
        ranking=ranking,
        rocs={
            name: assessment.roc_curve
            for name, assessment in overall_assessments.items()
            if assessment.roc_curve is not None
        },
        histograms={name: results.histograms[name] for name in model_names},
        clouds=bin_pcs_by_group(ancestries.pcs, ancestry_groups) if ancestries else {},
        matches=score_source.match_reports,
        best_model_problems=[problem.message for problem in problems if ranking[0] in problem.model_names],
    )


def _find_best_model(score_source: ScoreSource, model_names: list[str], test_set: _TestSet) -> str:
    """Return the name of the model with the largest partial correlation with the trait."""
    study = test_set.study
    sample_indices = test_set.sample_indices
    correlations_by_batch = score_source.map_model_batches(
        model_names, lambda batch: study.compute_partial_correlations(_select_samples(batch, sample_indices))
    )
    return max(model_names, key=dict(ChainMap(*correlations_by_batch)).__getitem__)


def _select_samples(scores: ScoresByModel, sample_indices: np.ndarray) -> ScoresByModel:
    return {
        name: values if len(values) == len(sample_indices) else values[sample_indices]
        for name, values in scores.items()
    }


def _assess_models(
    score_source: ScoreSource,
    model_names: list[str],
    baseline: str | None,
    test_set: _TestSet,
    groups: dict[str, np.ndarray],
    histogram_groups: dict[str, np.ndarray],
) -> EvaluationResults:
    """Assess every model in each of `groups`, and compute its histograms in `histogram_groups`."""
    study = test_set.study
    sample_indices = test_set.sample_indices
    baseline_scores = score_source.read_scores([baseline])[baseline][sample_indices] if baseline else None
    thread_count = _DRIVER_THREAD_COUNT if score_source.cached_scores else 1

    def assess_batch(batch: ScoresByModel) -> EvaluationResults:
        scores = _select_samples(batch, sample_indices)
        results = EvaluationResults(
            histograms={
                name: study.compute_histograms(values, histogram_groups) for name, values in scores.items()
            }
        )
        for group, group_indices in groups.items():
            results.extend(study.assess_models(scores, baseline_scores, group, group_indices, thread_count))
        return results

    results = EvaluationResults()
    executor = (
        None if score_source.cached_scores or not score_source.dataset else score_source.dataset.executor
    )
    with track_task_progress(executor, "Evaluating"):
        for batch_results in score_source.map_model_batches(
            model_names, assess_batch, rates.EVALUATE_SECONDS
        ):
            results.extend(batch_results)
    return results


def _format_estimate(assessment: ScoreAssessment, metric: str, total_sample_count: int) -> str:
    """Format `metric` with its interval, adding the model's sample count if it differs from the total."""
    estimate = assessment.metrics.get(metric, UNKNOWN_ESTIMATE)
    text = "not evaluated" if np.isnan(estimate[0]) else "{:.4f} ({:.4f} to {:.4f})".format(*estimate)
    return (
        text
        if assessment.sample_count == total_sample_count
        else f"{text} in {assessment.sample_count:,} samples"
    )


def _add_portability_metrics(
    results: EvaluationResults,
    model_names: list[str],
    ancestries: SampleAncestries,
    groups: dict[str, np.ndarray],
    training_group: str | None,
) -> str | None:
    """Add to `results` each group's accuracy relative to the training group, and its distance in PC space.

    Returns the training group. It defaults to EUR or, without that group, to the largest one.
    """
    group_names = [name for name in groups if name != UNASSIGNED]
    require(
        training_group in (None, *group_names),
        f"--training-group {training_group} is not among the groups evaluated: {', '.join(group_names)}.",
    )
    training_group = training_group or max(
        group_names, key=lambda name: (name.upper() == "EUR", len(groups[name])), default=None
    )
    for group in group_names if training_group else ():
        distance = ancestries.compute_centroid_distance(group, str(training_group))
        for name in model_names:
            sample_count = results.assessments[name, group].sample_count
            group_r, training_r = (
                results.assessments[name, str(group_name)].metrics.get("partial_r")
                for group_name in (group, training_group)
            )
            # The ratio is uninformative if the interval of the training group's accuracy includes 0.
            if group_r is not None and training_r is not None and training_r[1] * training_r[2] > 0:
                relative_accuracy = (
                    np.ones(3) if group == training_group else estimate_relative_accuracy(group_r, training_r)
                )
                results.add_metric(name, group, "relative_accuracy", relative_accuracy, sample_count)
            results.add_metric(name, group, "pc_distance", np.array([distance, np.nan, np.nan]), sample_count)
    return training_group
