"""Scoring a cohort, from its opened inputs to the commit."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, cast

import polars as pl

from prs_spark.datasets import withdrawals
from prs_spark.datasets.base import Dataset
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.scores import SCORE_DEFINITION_VERSION, ScoresDataset, ScoreSettings, ScoresMetadata
from prs_spark.datasets.summary_types import (
    CoverageSummary,
    KnownProblemsSummary,
    ScoresSummary,
    ScoringFileSummary,
)
from prs_spark.datasets.weight_matrices import WEIGHT_MATRIX_COLUMNS
from prs_spark.datasets.weights import WeightsDataset
from prs_spark.engine.scoring.ancestry_adjustment import AncestryAdjuster
from prs_spark.engine.scoring.match_log import MATCH_LOG_MODES, MatchLogBuilder
from prs_spark.engine.scoring.reference_frequencies import (
    ReferenceFrequencies,
    ScoringVariants,
    prepare_variants,
)
from prs_spark.engine.scoring.score_run import ScoreRun
from prs_spark.engine.scoring.weight_matrices import prepare_cohort
from prs_spark.errors import format_option, require
from prs_spark.formats.genotypes.reference_calls import MISSING_REFERENCE_ADVICE, diagnose_from_variants
from prs_spark.runtime.progress import track_task_progress
from prs_spark.store.concurrency import run_independent_operations
from prs_spark.store.snapshot import TableColumns, preload_tables
from prs_spark.store.transaction import DatasetTransaction

_MAX_SUMMARY_MODELS = 10
_MAX_VALIDATED_VARIANTS = 1 << 19
_MAX_PRELOADED_WEIGHTS = 1 << 24  # 128 MB


@dataclass(frozen=True)
class ScoreOptions:
    keep: str | None = None
    min_overlap: float = 0.75
    frequencies: str | None = None
    male_x: int = 2
    all_variants: bool = False
    uncertainty: bool = False
    sync: bool = False
    match_log: str = "none"

    def __post_init__(self) -> None:
        require(
            0 <= self.min_overlap <= 1,
            f"--min-overlap {self.min_overlap} is not a fraction. Give a number from 0 to 1.",
        )
        require(self.male_x in (1, 2), f"--male-x {self.male_x} is unknown. Use 1 or 2.")
        require(
            self.match_log in MATCH_LOG_MODES,
            f"--match-log {self.match_log} is unknown. Use brief, full or none.",
        )


@dataclass(frozen=True)
class ModelInputs:
    """Weights datasets, with the import summary and problems of those that came from scoring files."""

    datasets: list[WeightsDataset]
    import_summary: ScoringFileSummary
    problems: list[str]


def score_cohort(
    transaction: DatasetTransaction[ScoresDataset],
    cohort: CohortDataset,
    model_inputs: ModelInputs,
    options: ScoreOptions,
    adjuster: AncestryAdjuster | None = None,
    frequency_dataset: Dataset | None = None,
    selected_samples: pl.DataFrame | None = None,
    imputed_cohort: CohortDataset | None = None,
) -> ScoresDataset:
    """Score `cohort` with the models of `model_inputs`, and commit `transaction`.

    Args:
        adjuster: The ancestry adjustment, if z scores are requested.
        frequency_dataset: The dataset that `options.frequencies` names, or None if that is a frequency file.
        selected_samples: The only samples to score. It takes precedence over `options.keep`.
        imputed_cohort: The result of `prepare_cohort`, if the caller already has it.
    """
    with preload_tables(_list_driver_tables(transaction, imputed_cohort or cohort, model_inputs.datasets)):
        return _score_cohort(
            transaction,
            cohort,
            model_inputs,
            options,
            adjuster,
            frequency_dataset,
            selected_samples,
            imputed_cohort,
        )


def _list_driver_tables(
    transaction: DatasetTransaction[ScoresDataset], cohort: CohortDataset, datasets: list[WeightsDataset]
) -> list[TableColumns]:
    """Return the tables that the driver reads in full, in the order of their first use."""
    tables: list[TableColumns] = [
        (cohort, name, None) for name in ("withdrawn", "samples", "variants", "gaps")
    ]
    if transaction.previous_dataset:
        tables.append((transaction.previous_dataset, "withdrawn", None))
    if transaction.base_dataset:
        tables.append((transaction.base_dataset, "matches", None))
    tables += [(dataset, "models", None) for dataset in datasets]
    weight_count = sum(matrix.rows * matrix.models for dataset in datasets for matrix in dataset.meta.sources)
    if weight_count <= _MAX_PRELOADED_WEIGHTS:
        tables += [(dataset, "weights", ["row", *WEIGHT_MATRIX_COLUMNS]) for dataset in datasets]
    return tables


def _score_cohort(
    transaction: DatasetTransaction[ScoresDataset],
    cohort: CohortDataset,
    model_inputs: ModelInputs,
    options: ScoreOptions,
    adjuster: AncestryAdjuster | None,
    frequency_dataset: Dataset | None,
    selected_samples: pl.DataFrame | None,
    imputed_cohort: CohortDataset | None,
) -> ScoresDataset:
    """Implement `score_cohort`, with the driver's tables preloaded."""
    _validate_reference_calls(cohort)
    stored_cohort = cohort
    cohort = imputed_cohort or prepare_cohort(stored_cohort, model_inputs.datasets, selected_samples)
    withdrawn_hashes = withdrawals.inherit_withdrawals(transaction, cohort)
    samples = (
        cohort.read_samples(options.keep)
        if selected_samples is None
        else cohort.get_sample_rows(selected_samples)
    )
    samples = withdrawals.exclude_withdrawn_samples(withdrawn_hashes, cohort, samples)
    variants = prepare_scoring_variants(cohort, stored_cohort, options, adjuster, frequency_dataset)
    settings = ScoreSettings(
        ancestry=adjuster.ancestry.meta.fingerprint if adjuster else None,
        cohort=cohort.meta.identity,
        male_x=options.male_x,
        all_variants=options.all_variants and stored_cohort.meta.variants,
        frequencies=variants.frequency_digest,
        uncertainty=options.uncertainty,
        definition_version=SCORE_DEFINITION_VERSION,
    )
    existing_scores = transaction.base_dataset
    is_outdated = (
        existing_scores is not None
        and existing_scores.meta.settings.definition_version != SCORE_DEFINITION_VERSION
    )
    if existing_scores:
        _validate_same_settings(existing_scores, settings)

    run = ScoreRun(
        transaction,
        cohort,
        samples,
        adjuster,
        options.min_overlap,
        MatchLogBuilder(options.match_log, cohort is stored_cohort),
    )
    run.match_models(model_inputs.datasets, variants, settings, options.sync, is_outdated and options.sync)
    del variants
    if existing_scores and is_outdated and not options.sync:
        require(
            not run.has_pending_scores(),
            f"{existing_scores.label} was scored by an earlier release, which imputed missing calls and "
            "computed coverage differently, so old and new scores would not be comparable. Add --sync and "
            "give all models to score everything again, or use --overwrite.",
        )
        settings = existing_scores.meta.settings
    registry = run.model_registry
    problems = model_inputs.problems + registry.problems
    require(
        registry.output_names,
        "\n".join([*problems, *registry.known_problems][:20])
        or "--weights is empty. Name at least one model.",
    )
    require(
        not options.uncertainty or run.posterior_terms_by_model or transaction.base_dataset,
        "--uncertainty needs weights with posterior draws. Fit them with --uncertainty.",
    )
    match_reports = pl.DataFrame(
        [*registry.match_reports, *registry.carried_over_reports], infer_schema_length=None
    )
    training_sample_hashes = (
        weights.read("seen").with_columns(origin=origin)
        for origin, weights in registry.weights_by_origin.items()
    )
    run.validate_new_samples()
    writes: list[Callable[[], object]] = [
        run.write_scores,
        run.write_match_log,
        partial(transaction.overwrite_table, "matches", match_reports),
        partial(transaction.write, "seen", training_sample_hashes),
    ]
    with track_task_progress(cohort.executor, "Scoring"):
        computed_count, *_ = run_independent_operations(transaction.get_uncommitted_snapshot().io, writes)

    coverage, coverage_problems = run.summarise_coverage() if computed_count else (CoverageSummary(), [])
    metadata = ScoresMetadata(
        registry.output_names,
        len(run.all_samples),
        settings,
        problems + registry.known_problems + coverage_problems,
    )
    known_problems: KnownProblemsSummary = (
        {"warnings": registry.known_problems} if registry.known_problems else {}
    )
    summary: ScoresSummary = {
        "samples": metadata.samples,
        "models": len(metadata.models),
        **run.summarise_update(computed_count),
        **model_inputs.import_summary,
        "matches": {
            report["model"]: _format_match_summary(report)
            for report in registry.match_reports[:_MAX_SUMMARY_MODELS]
        },
        "least_variance_share": cast(float, match_reports["variance_share"].min()),
        "coverage": coverage,
        **known_problems,
        "problems": problems + coverage_problems,
    }
    return transaction.commit(
        build=cohort.build,
        metadata=metadata,
        summary=summary,
        options=asdict(options) | {"ancestry": adjuster and adjuster.ancestry.label},
        inputs=[
            stored_cohort,
            *model_inputs.datasets,
            *([adjuster.ancestry, adjuster.reference] if adjuster else []),
        ],
    )


def prepare_scoring_variants(
    cohort: CohortDataset,
    stored_cohort: CohortDataset,
    options: ScoreOptions,
    adjuster: AncestryAdjuster | None,
    frequency_dataset: Dataset | None,
) -> ScoringVariants:
    """Return the variants of `cohort` with the reference frequencies of `options` and `adjuster`."""
    return prepare_variants(
        cohort,
        options.all_variants,
        ReferenceFrequencies.read(options.frequencies, frequency_dataset) if options.frequencies else None,
        adjuster.read_reference_variants() if adjuster else None,
        stored_cohort,
    )


def _validate_same_settings(scores: ScoresDataset, settings: ScoreSettings) -> None:
    """Raise if `settings` differ from those of the stored `scores`, which an update would extend."""
    stored_settings = scores.meta.settings
    if stored_settings.definition_version != SCORE_DEFINITION_VERSION:  # such scores are never extended
        stored_settings = replace(
            stored_settings, frequencies=settings.frequencies, definition_version=SCORE_DEFINITION_VERSION
        )
    for name, value in asdict(settings).items():
        require(
            asdict(stored_settings)[name] == value,
            f"{scores.label} was scored with another {name if name == 'cohort' else format_option(name)}, so "
            "old and new scores would not be comparable. Score everything again, with --overwrite.",
        )


def _validate_reference_calls(cohort: CohortDataset) -> None:
    """Reject a cohort without reference calls, unless its import has already checked for them."""
    if cohort.meta.has_reference_calls:
        return
    columns = ["site", "frequency", "missingness", "excluded", "batch"]
    variants = cohort.read("variants", columns, {"variant": range(_MAX_VALIDATED_VARIANTS)}).filter(batch=0)
    diagnosis = diagnose_from_variants(variants, cohort.meta.batches[0])
    require(
        not diagnosis,
        f"{cohort.label} {diagnosis}. Scores need the reference calls too. {MISSING_REFERENCE_ADVICE}",
    )


def _format_match_summary(report: dict[str, Any]) -> str:
    """Format a row of the `matches` table as one line of the summary."""
    parts = [
        f"{report['matched']:,} of {report['variants']:,} variants",
        f"{report['variance_share']:.1%} of the variance",
    ]
    parts += [
        f"{report[key]:,} {description}"
        for key, description in (("flipped", "strand-flipped"), ("by_id", "matched by ID"))
        if report[key]
    ]
    return ", ".join(
        parts + [f"{count:,} {reason}" for reason, count in json.loads(report["dropped"]).items()]
    )
