"""`explain`: an HTML report of one sample's scores."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Unpack

from prs_spark.arguments.annotations import (
    FrequencyInput,
    GenotypeInput,
    InputFile,
    OutputPath,
    ReferenceInput,
    WeightsInput,
    WorkDirectory,
)
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, DataShape, PlannedStep
from prs_spark.arguments.file_options import GenotypeAndScoringFileOptions
from prs_spark.errors import require
from prs_spark.formats.files import PathInput, to_optional_path, to_path

if TYPE_CHECKING:
    from prs_spark.datasets.file_result import FileResult
    from prs_spark.runtime.executor import Executor


def list_output_files(output_directory: str) -> list[str]:
    return [os.path.join(output_directory, "report.html")]


def estimate_cost(step: PlannedStep) -> CostEstimate:
    """Estimate the cost as two scoring passes over one shard."""
    from prs_spark.datasets.shard_scan import MAX_SHARD_SAMPLES

    cohort_shape = step.shapes["cohort"]
    sample_count = min(cohort_shape.sample_count, MAX_SHARD_SAMPLES)
    shard_shape = replace(cohort_shape, sample_count=sample_count, stored_shard_sizes=())
    return CostEstimate(DataShape(), 2 * step.plan_scoring(shard_shape).core_seconds)


@command(estimate_cost=estimate_cost)
def explain(
    executor: "Executor",
    cohort: GenotypeInput,
    *,
    weights: WeightsInput,
    sample_id: str,
    out: Annotated[PathInput, OutputPath(list_output_files, step_default="{directory}/{step}")],
    family_id: str | None = None,
    ancestry: InputFile | None = None,
    reference: ReferenceInput | None = None,
    min_overlap: float = 0.75,
    frequencies: FrequencyInput | None = None,
    workdir: WorkDirectory | None = None,
    overwrite: bool = False,
    **file_options: Unpack[GenotypeAndScoringFileOptions],
) -> "FileResult":
    """Write report.html for one sample: each model's percentile, coverage and top contributing variants.

    The report opens offline, is printable, and holds no other sample's data. Tasks read only that sample's
    shard.

    Args:
        cohort: The cohort that contains the sample: a cohort dataset, or genotype files (bed, pgen, BGEN, VCF
            or BCF).
        weights: The models: weights datasets, scoring files (such as PGS Catalog or plink2 --score files), or
            directories of scoring files.
        sample_id: The individual ID (IID) of the sample to report on.
        out: The output directory for report.html.
        family_id: The family ID (FID) of the sample. Required if its IID occurs in several families.
        ancestry: The cohort's ancestry dataset, from `ancestry`. It adds ancestry-adjusted percentiles.
            Without it, the report has only raw scores.
        reference: The current path of the reference genotypes that --ancestry was computed from, if they have
            moved. Default: the path that it records.
        min_overlap: The minimum fraction (0 to 1) of a model's variants, and of its variance, that must match
            the cohort. A model below it is not scored.
        frequencies: The allele frequencies that impute missing calls where the model gives none: a plink2
            .afreq file, a cohort dataset or an LD dataset. Default: those of the reference of --ancestry,
            else those of the cohort's first batch.
        overwrite: Replace an existing report.html in --out.

    Returns:
        A result whose `table` is a polars DataFrame with one row per model, and whose `summary` has the
        report's path.

    Example:
        prs-spark explain ukb --weights catalog/ --sample-id 1000123 --ancestry ukb_ancestry --out report
    """
    from prs_spark.arguments.workspace import CommandWorkspace
    from prs_spark.datasets.file_result import FileResult
    from prs_spark.datasets.scores import ScoresDataset
    from prs_spark.datasets.summary_types import ExplainSummary
    from prs_spark.engine.explanation import explain_sample, find_sample
    from prs_spark.engine.scoring.ancestry_adjustment import AncestryAdjuster
    from prs_spark.engine.scoring.workflow import ScoreOptions
    from prs_spark.formats.output import validate_output_path
    from prs_spark.report.sample import write_sample_report

    require(ancestry or not reference, "--reference belongs to an ancestry dataset. Add --ancestry.")
    report_path = validate_output_path(list_output_files(to_path(out))[0], overwrite)
    with CommandWorkspace(executor, workdir, file_options) as workspace:
        workspace.set_staging_parent(report_path)
        cohort_dataset = workspace.open_cohort(cohort)
        sample = find_sample(cohort_dataset, str(sample_id), None if family_id is None else str(family_id))
        autosome_count = cohort_dataset.meta.autosome_count
        model_inputs = workspace.open_models(weights, autosome_count)
        options = ScoreOptions(
            min_overlap=min_overlap,
            frequencies=to_optional_path(frequencies),
            uncertainty=any(dataset.meta.sources[0].draws for dataset in model_inputs.datasets),
            match_log="none",
        )
        adjuster = None
        if ancestry:
            adjuster = AncestryAdjuster(
                cohort_dataset, *workspace.open_ancestry(ancestry, reference, autosome_count)
            )
        frequency_dataset = (
            workspace.open_frequency_dataset(frequencies, autosome_count) if frequencies else None
        )
        score_table, top_variants_by_model, report_metadata = explain_sample(
            workspace.begin_temporary_dataset(ScoresDataset),
            cohort_dataset,
            sample,
            model_inputs,
            options,
            adjuster,
            frequency_dataset,
        )
    write_sample_report(report_path, score_table, top_variants_by_model, report_metadata)
    summary: ExplainSummary = {
        "models": len(score_table),
        "scored": score_table["score"].count(),
        "report": report_path,
        "problems": report_metadata["problems"],
    }
    return FileResult("explanation", to_path(out), dict(summary), score_table.drop("spread"))
