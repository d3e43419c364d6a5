"""`score`: every model's score for every sample, in one pass over the genotypes."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Unpack

from prs_spark.arguments.annotations import (
    FrequencyInput,
    GenotypeInput,
    InputFile,
    OutputDataset,
    ReferenceInput,
    SampleList,
    WeightsInput,
    WorkDirectory,
)
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, PlannedStep
from prs_spark.arguments.file_options import GenotypeAndScoringFileOptions
from prs_spark.errors import require
from prs_spark.formats.files import to_optional_path
from prs_spark.planning import rates

if TYPE_CHECKING:
    from prs_spark.datasets.scores import ScoresDataset
    from prs_spark.runtime.executor import Executor


def estimate_cost(step: PlannedStep) -> CostEstimate:
    """Estimate the cost from the scoring planner, whose task count and data volumes it also reports."""
    run_plan = step.plan_scoring(step.shapes["cohort"])
    scores_shape = replace(
        step.apply_keep(step.shapes["cohort"]), model_count=step.shapes["weights"].model_count
    )
    stored_bytes = (
        rates.SCORE_BYTES[step.cluster.uses_spark_backend]
        * scores_shape.sample_count
        * scores_shape.model_count
    )
    plan_metrics = {
        "tasks": run_plan.scoring.task_count,
        "read_gigabytes": run_plan.scoring.read_bytes / 1e9,
        "shuffled_gigabytes": run_plan.scoring.shuffled_bytes / 1e9,
        "minutes": run_plan.wall_seconds / 60,
    }
    return CostEstimate(scores_shape, run_plan.core_seconds, stored_bytes, plan_metrics)


@command(estimate_cost=estimate_cost, has_model_problems=True, reports_changes=True, records_withdrawals=True)
def score(
    executor: "Executor",
    cohort: GenotypeInput,
    *,
    weights: WeightsInput,
    out: OutputDataset,
    keep: SampleList | None = None,
    ancestry: InputFile | None = None,
    reference: ReferenceInput | None = None,
    update: bool = False,
    sync: bool = False,
    min_overlap: float = 0.75,
    frequencies: FrequencyInput | None = None,
    male_x: Literal[1, 2] = 2,
    all_variants: bool = False,
    uncertainty: bool = False,
    coverage: bool = False,
    match_log: Literal["brief", "full", "none"] = "brief",
    workdir: WorkDirectory | None = None,
    overwrite: bool = False,
    **file_options: Unpack[GenotypeAndScoringFileOptions],
) -> "ScoresDataset":
    """Compute polygenic scores: per sample and model, the sum of weight x effect-allele dosage.

    Tasks sum over the genotypes, which are never shuffled. They also match large models to the cohort's
    variants. A model that cannot be scored is reported in the summary's `problems`.

    Args:
        cohort: The samples to score: a cohort dataset, or genotype files (bed, pgen, BGEN, VCF or BCF).
        weights: The models: weights datasets, scoring files (such as PGS Catalog or plink2 --score files), or
            directories of scoring files.
        out: The scores to write: a scores dataset, or a .tsv file with FID, IID and one column per model.
        keep: The samples to score: a file with an IID, or an FID and IID, on each line. Default: all samples.
        ancestry: The cohort's ancestry dataset, from `ancestry`. It adds z scores and percentiles, whose mean
            and variance are adjusted for each sample's principal components.
        reference: The current path of the reference genotypes that --ancestry was computed from, if they have
            moved. Default: the path that it records.
        update: Extend the scores dataset at --out, computing only new samples and new models.
        sync: With --update, make the scores mirror --weights: rescore the models that changed, and drop those
            that are no longer listed.
        min_overlap: The minimum fraction (0 to 1) of a model's variants, and of its variance, that must match
            the cohort. A model below it is not scored, and neither is a sample whose variance-weighted call
            rate is below it.
        frequencies: The allele frequencies that impute missing calls where the model gives none: a plink2
            .afreq file, a cohort dataset or an LD dataset. Default: those of the reference of --ancestry,
            else those of the cohort's first batch.
        male_x: The dosage of a male's allele on chromosome X, outside the pseudo-autosomal regions: 2 for
            coding as 0/2 (full dosage compensation), or 1 for 0/1.
        all_variants: Also score the variants that are absent from the cohort's first batch, as missing calls
            in the batches that lack them. Appending a batch can then change earlier samples' scores.
        uncertainty: Also compute each score's posterior SD, for models that store posterior draws from `fit
            --uncertainty`.
        coverage: If --out is a file, add a column MODEL_coverage with each sample's variance-weighted call
            rate (0 to 1). A dataset always stores it.
        match_log: The detail of the dataset's table `match_log`, which records how each weight matched or why
            it was dropped. full logs every weight, and none nothing. brief logs only the exceptions of a file
            with over 20,000 weights, and all weights of a smaller one.
        overwrite: Replace an existing --out, which is otherwise an error.

    Returns:
        The scores dataset. Its table `scores` has one row per sample and model, and `matches` reports the
        variant matching.

    Example:
        prs-spark score ukb --weights catalog/ height_model --ancestry ukb_ancestry --out ukb_scores
    """
    from prs_spark.arguments.workspace import CommandWorkspace
    from prs_spark.datasets.scores import ScoresDataset
    from prs_spark.engine.scoring.ancestry_adjustment import AncestryAdjuster
    from prs_spark.engine.scoring.workflow import ScoreOptions, score_cohort
    from prs_spark.formats.output import is_table_file

    options = ScoreOptions(
        to_optional_path(keep),
        min_overlap,
        to_optional_path(frequencies),
        male_x,
        all_variants,
        uncertainty,
        sync,
        "none" if is_table_file(os.fspath(out)) else match_log,
    )
    require(not (update and overwrite), "--update adds to scores and --overwrite replaces them. Choose one.")
    require(update or not sync, "--sync says how scores are updated. Add --update.")
    require(ancestry or not reference, "--reference belongs to an ancestry dataset. Add --ancestry.")
    with (
        CommandWorkspace(executor, workdir, file_options) as workspace,
        # An update opens its inputs after `out`, so that they are not older than the stored scores.
        workspace.prefetch_datasets(*(() if update else (cohort, weights))),
        workspace.begin_output(out, ScoresDataset, overwrite=overwrite, extend=update) as transaction,
    ):
        existing_dataset = workspace.find_dataset(cohort)
        require(
            not update or existing_dataset, "--update needs a cohort dataset. Run import-genotypes first."
        )
        autosome_count = workspace.get_autosome_count(existing_dataset or cohort)
        model_inputs = workspace.open_models(weights, autosome_count)
        cohort_dataset = workspace.open_cohort(existing_dataset or cohort)
        adjuster = None
        if ancestry:
            adjuster = AncestryAdjuster(
                cohort_dataset, *workspace.open_ancestry(ancestry, reference, autosome_count)
            )
        frequency_dataset = (
            workspace.open_frequency_dataset(frequencies, autosome_count) if frequencies else None
        )
        scores = score_cohort(transaction, cohort_dataset, model_inputs, options, adjuster, frequency_dataset)
        return workspace.export_result(scores, coverage)
