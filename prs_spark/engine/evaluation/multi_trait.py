"""Evaluation against many traits: one association test per model and trait, with false discovery rates."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import polars as pl
import scipy
from threadpoolctl import threadpool_limits

from prs_spark.datasets.ancestry import AncestryDataset
from prs_spark.datasets.evaluation import Evaluation
from prs_spark.datasets.qc import QcDataset
from prs_spark.datasets.summary_types import MultiTraitEvaluationSummary
from prs_spark.engine.evaluation.diagnostics import (
    collect_input_issues,
    describe_separation,
    iter_overlap_warnings,
)
from prs_spark.engine.evaluation.follow_up import (
    build_follow_up_intervals,
    read_time_columns,
    validate_time_not_covariate,
)
from prs_spark.engine.evaluation.groups import ALL_SAMPLES_GROUP, SampleAncestries
from prs_spark.engine.evaluation.options import EvaluationOptions
from prs_spark.engine.evaluation.sample_selection import apply_sample_exclusions, select_sample_indices
from prs_spark.engine.evaluation.score_source import ScoresByModel, ScoreSource
from prs_spark.errors import InputError, require
from prs_spark.formats.phenotypes.reader import ConstantTraitError, TraitValues
from prs_spark.formats.phenotypes.wide_table import read_many_traits
from prs_spark.runtime.executor import Executor
from prs_spark.runtime.machine import get_machine_core_count
from prs_spark.runtime.progress import create_progress_bar
from prs_spark.stats.evaluation import METRICS_SCHEMA, MIN_CASES, MIN_SAMPLES
from prs_spark.stats.outcomes import OutcomeTests
from prs_spark.stats.significance import z_to_neg_log10_p

MAX_SCORE_COUNT = 1 << 29  # models times samples, all of which are in the driver's memory
_MAX_THREADS = 8
_MAX_SUMMARY_ASSOCIATIONS = 10
_FDR_THRESHOLD = 0.05
# A value that an error quotes may be a participant's name, so it is removed from reports, which are shared.
_QUOTED_VALUE_PATTERN = re.compile(r"is .*, which is not a")


@dataclass(frozen=True)
class _TraitTester:
    """Tests one trait at a time for association with the score of every model."""

    phenotype_path: str
    tests: OutcomeTests
    min_sample_count: int
    scores_by_model: ScoresByModel
    exit_times_by_trait: dict[str, np.ndarray]
    entry_times: np.ndarray | None

    def __call__(self, trait: TraitValues | InputError) -> list[dict[str, Any]] | InputError:
        """Return an association for each model with enough samples, or the error that prevents testing."""
        if isinstance(trait, InputError):
            return trait
        has_trait = ~np.isnan(trait.values)
        follow_up_intervals = None
        if self.exit_times_by_trait:
            try:
                follow_up_intervals = build_follow_up_intervals(
                    self.phenotype_path, trait, self.exit_times_by_trait[trait.name], self.entry_times
                )
            except InputError as error:
                return error
            has_trait &= ~np.isnan(follow_up_intervals[:, 1])
        if has_trait.sum() >= self.min_sample_count and self.tests.is_explained_by_covariates(
            trait.values, has_trait
        ):
            return InputError("the covariates determine it entirely.")
        associations = []
        for model_name, score in self.scores_by_model.items():
            sample_mask = has_trait & ~np.isnan(score)
            sample_count = int(sample_mask.sum())
            case_count = int(trait.values[sample_mask].sum()) if trait.is_binary else None
            if (
                sample_count < self.min_sample_count
                or _count_informative_samples(trait.values[sample_mask], case_count) < MIN_CASES
            ):
                continue
            if result := self.tests(score, trait.values, sample_mask, trait.is_binary, follow_up_intervals):
                estimate = dict(zip(("value", "lower", "upper"), result.estimate.tolist(), strict=True))
                associations.append(
                    {"trait": trait.name, "model": model_name, "metric": result.metric, **estimate}
                )
                associations[-1] |= {
                    "n": sample_count,
                    "cases": case_count,
                    "z": float(result.z_score),
                    "p": result.p_value,
                    "is_separated": result.is_separated,
                }
        return associations


def _count_informative_samples(trait_values: np.ndarray, case_count: int | None) -> int:
    """Count the samples that give a test its power: the smaller of cases and controls, if binary.

    With `case_count` None, count those that differ from the median. A trait with two values other than 0 and
    1 is not treated as binary, but can be equally unbalanced.
    """
    if case_count is None:
        return int(np.count_nonzero(trait_values != np.median(trait_values)))
    return min(case_count, len(trait_values) - case_count)


def evaluate_multiple_traits(
    executor: Executor,
    score_source: ScoreSource,
    ancestry: AncestryDataset | None,
    qc: QcDataset | None,
    options: EvaluationOptions,
    output_directory: str,
) -> Evaluation:
    """Test each selected model against each trait of `options`, in threads on the driver."""
    model_names = score_source.select_model_names(options.model)
    sample_indices = select_sample_indices(score_source, options)
    samples = score_source.samples[sample_indices]
    require(
        len(model_names) * len(score_source.samples) <= MAX_SCORE_COUNT,
        f"With several traits, up to {MAX_SCORE_COUNT // len(score_source.samples):,} models can be "
        "evaluated. Choose with --model.",
    )
    phenotypes = options.phenotypes
    trait_names = options.resolve_trait_names()
    covariates = phenotypes.read_covariates(samples, [*trait_names, *options.time_columns])
    validate_time_not_covariate(covariates, options.time)
    if options.ancestry:
        covariates = covariates.with_pcs(SampleAncestries.read(options.ancestry, ancestry, samples).pcs)
    is_used = np.isfinite(covariates.values).all(axis=1)
    excluded_counts = {"a missing covariate": int((~is_used).sum())}
    is_used[is_used], overlap_check, additional_exclusions = apply_sample_exclusions(
        score_source, model_names, samples.filter(is_used), qc, options
    )
    samples = samples.filter(is_used)
    min_sample_count = max(MIN_SAMPLES, covariates.values.shape[1] + 5)
    require(
        len(samples) >= min_sample_count,
        f"Only {len(samples)} scored samples have every covariate. Check "
        f"{phenotypes.covar or phenotypes.pheno}.",
    )

    times_by_column: dict[str, np.ndarray] = {}
    exit_times_by_trait: dict[str, np.ndarray] = {}
    if options.time:
        times_by_column = read_time_columns(
            phenotypes.pheno, options.time_columns, samples, phenotypes.numeric
        )
        # --time names either one column for all traits, or one for each.
        exit_times_by_trait = {
            name: times_by_column[options.time[trait_index % len(options.time)]]
            for trait_index, name in enumerate(trait_names)
        }
    scores = {
        name: values[sample_indices[is_used]]
        for name, values in score_source.read_scores(model_names).items()
    }
    tester = _TraitTester(
        phenotypes.pheno,
        OutcomeTests(covariates.values[is_used]),
        min_sample_count,
        scores,
        exit_times_by_trait,
        times_by_column.get(options.entry or ""),
    )
    traits = read_many_traits(phenotypes.pheno, trait_names, samples, phenotypes.numeric)
    outcomes: list[list[dict[str, Any]] | InputError] = []
    thread_count = min(_MAX_THREADS, get_machine_core_count())
    with (
        threadpool_limits(1),
        ThreadPoolExecutor(thread_count) as pool,
        create_progress_bar("Evaluating", "traits") as progress_bar,
    ):
        progress_bar.total = len(trait_names)
        current_batch = pool.map(tester, islice(traits, 4 * thread_count))
        while len(outcomes) < len(trait_names):  # prefetch only one batch, to bound memory
            next_batch = pool.map(tester, islice(traits, 4 * thread_count))
            outcomes += current_batch
            progress_bar.update(len(outcomes) - progress_bar.n)
            current_batch = next_batch

    error_by_trait = {
        name: str(outcome)
        for name, outcome in zip(trait_names, outcomes, strict=True)
        if isinstance(outcome, InputError)
    }
    underpowered_traits = [
        name
        for name, outcome in zip(trait_names, outcomes, strict=True)
        if outcome == [] or isinstance(outcome, ConstantTraitError)
    ]
    results = []
    separation_problems = []
    for row in (row for outcome in outcomes if isinstance(outcome, list) for row in outcome):
        if row.pop("is_separated"):
            separation_problems.append(describe_separation(row["model"], row["trait"]))
        else:
            results.append(row)
    require(
        results,
        next(
            iter([*separation_problems, *error_by_trait.values()]),
            f"{phenotypes.pheno}: no trait has {MIN_CASES} cases and {min_sample_count} scored samples.",
        ),
    )
    associations = pl.DataFrame(results, schema_overrides={"cases": pl.Int64})
    associations = associations.with_columns(
        fdr=scipy.stats.false_discovery_control(associations["p"].to_numpy()),
        strength=z_to_neg_log10_p(associations["z"].to_numpy()),
    )
    ranked_associations = associations.sort("strength", descending=True, maintain_order=True)
    input_problems, input_warnings = collect_input_issues(score_source, model_names)
    trait_problems = [
        f"{name} was not evaluated: {_QUOTED_VALUE_PATTERN.sub('is not a', message)}"
        for name, message in error_by_trait.items()
        if name not in underpowered_traits
    ]
    summary: MultiTraitEvaluationSummary = {
        "traits": associations["trait"].n_unique(),
        "covariates": covariates.usage_by_column,
        "samples": len(samples),
        "left_out": {
            reason: count for reason, count in (excluded_counts | additional_exclusions).items() if count
        },
        "models": len(model_names),
        "discoveries": int((associations["fdr"] < _FDR_THRESHOLD).sum()),
        "strongest": [
            "{trait} by {model}: {metric} {value:.4g} ({lower:.4g} to {upper:.4g}), FDR {fdr:.2g}".format(
                **row
            )
            for row in ranked_associations.head(_MAX_SUMMARY_ASSOCIATIONS).to_dicts()
        ],
        "traits_too_small": underpowered_traits,
        "overlap_check": overlap_check,
        "warnings": [*iter_overlap_warnings(overlap_check, {}), *input_warnings],
        "problems": trait_problems + separation_problems + [problem.message for problem in input_problems],
    }
    ranking = list(dict.fromkeys([*ranked_associations["model"], *model_names]))
    provenance = options.build_provenance(score_source, output_directory)
    return Evaluation(
        executor,
        output_directory,
        dict(summary),
        _to_metrics_table(associations),
        ranking,
        provenance,
        associations=associations,
    )


def _to_metrics_table(associations: pl.DataFrame) -> pl.DataFrame:
    """Convert `associations` to rows of `METRICS_SCHEMA`, preceded by a `trait` column."""
    associations = associations.with_row_index().with_columns(group=pl.lit(ALL_SAMPLES_GROUP))
    column_by_metric = {"p_value": "p", "fdr": "fdr", "z": "z", "cases": "cases"}
    metric_frames = [
        associations.with_columns(metric=pl.lit(metric), value=column, lower=None, upper=None)
        for metric, column in column_by_metric.items()
    ]
    rows = pl.concat(
        frame.select("index", "trait", *METRICS_SCHEMA).cast(METRICS_SCHEMA)
        for frame in [associations, *metric_frames]
    )
    return rows.drop_nulls("value").sort("index", maintain_order=True).drop("index")
