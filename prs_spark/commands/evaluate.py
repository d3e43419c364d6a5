"""`evaluate`: the predictive accuracy of scores, overall and by group, with diagnostics."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from prs_spark.arguments.annotations import InputFile, InputTable, OutputPath, SampleList, SampleTable
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import (
    CostEstimate,
    DataShape,
    PlannedStep,
    estimate_score_processing,
    validate_traits,
)
from prs_spark.errors import InputError
from prs_spark.formats.files import PathInput, to_optional_path, to_path
from prs_spark.planning import rates

if TYPE_CHECKING:
    from prs_spark.datasets.evaluation import Evaluation
    from prs_spark.runtime.executor import Executor


def list_output_files(output_directory: str) -> list[str]:
    return [os.path.join(output_directory, name) for name in ("metrics.tsv", "report.html")]


def validate_inputs(step: PlannedStep) -> dict[str, DataShape]:
    """Check the column of a single trait, or count the traits if there are several."""
    from prs_spark.formats.phenotypes.reader import list_data_columns, to_name_list

    traits = to_name_list(step.options["trait"])
    if len(traits) == 1 or "pheno" not in step.file_options:
        return validate_traits(step)
    return {"pheno": DataShape(model_count=len(traits or list_data_columns(step.options["pheno"])))}


def estimate_cost(step: PlannedStep) -> CostEstimate:
    """Estimate the cost of one trait's evaluation, or of one association test per model and trait."""
    from prs_spark.formats.phenotypes.reader import to_name_list

    scores_shape = step.shapes["scores"]
    if not step.options["all_traits"] and len(to_name_list(step.options["trait"])) <= 1:
        return estimate_score_processing(scores_shape)
    trait_count = step.shapes["pheno"].model_count  # a phenotype table's shape counts its traits as models
    test_count = scores_shape.model_count * trait_count
    core_seconds = rates.ASSOCIATION_SECONDS * scores_shape.sample_count * test_count
    return CostEstimate(DataShape(), core_seconds, stored_bytes=400 * test_count)


@command(validate_inputs=validate_inputs, estimate_cost=estimate_cost)
def evaluate(
    executor: "Executor",
    scores: InputTable,
    *,
    pheno: SampleTable,
    out: Annotated[PathInput, OutputPath(list_output_files, step_default="{directory}/{step}")],
    trait: str | Sequence[str] = (),
    all_traits: bool = False,
    time: str | Sequence[str] = (),
    entry: str | None = None,
    competing: str | None = None,
    covar: SampleTable | None = None,
    covar_name: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    numeric: str | Sequence[str] = (),
    keep: SampleList | None = None,
    qc: InputFile | None = None,
    by: str | Sequence[str] = (),
    ancestry: InputTable | None = None,
    training_group: str | None = None,
    prevalence: float | None = None,
    model: str | Sequence[str] = (),
    baseline: str | None = None,
    h2: float | None = None,
    n: float | None = None,
    causal: float | None = None,
    drop_overlap: bool = False,
    allow_overlap: bool = False,
    overwrite: bool = False,
) -> "Evaluation":
    r"""Measure how well scores predict a trait, and write metrics.tsv and report.html.

    Many models are distributed over tasks. An implausible result, such as an R² above the heritability, is
    reported in the summary's `problems`.

    Args:
        scores: The scores to evaluate: a scores dataset, or a table of FID, IID and one column per model.
        pheno: The phenotype table, with a header, the column IID (and FID if IIDs repeat) and one column per
            trait. A binary trait is coded 0/1, 1/2 or case/control, and NA is missing.
        out: The output directory for metrics.tsv and report.html.
        trait: The column of --pheno with the trait. With several, each trait and model get one association
            test, with a Benjamini-Hochberg false discovery rate.
        all_traits: Test every column of --pheno that is not a covariate or a time, in place of --trait.
        time: The column of --pheno with the time of the event or of censoring. It selects Cox regression,
            with the trait as the event indicator. Give one column, or one per trait.
        entry: The column of --pheno with the age at study entry, for left truncation. --time is then an age
            too.
        competing: The binary column of --pheno that marks a competing event, such as death, for cumulative
            incidence. It may be the trait's column, coded 0 for censored, 1 for the event and 2 for a
            competing event.
        covar: The covariate table, with a header, the column IID (and FID if IIDs repeat) and one column per
            covariate, such as age, sex and principal components.
        covar_name: The covariate columns to adjust for, from --covar or, without it, from --pheno. Default:
            every column of --covar.
        categorical: The covariate columns to treat as categorical, such as genotyping batch. Each level but
            the first gets an indicator variable.
        numeric: The trait or covariate columns to treat as continuous. No value in them is read as a category
            or as a missing-value code, not even -9 or 999.
        keep: The samples to evaluate: a file with an IID, or an FID and IID, on each line. Default: all
            samples.
        qc: A QC dataset from `qc`. The samples that failed QC are excluded, and so is one sample of each
            related pair. A relative of a GWAS, training or tuning sample counts as sample overlap.
        by: The columns of --pheno or --covar to stratify by, such as sex. Each stratum is also evaluated
            separately.
        ancestry: The cohort's ancestry, as a dataset or table from `ancestry`. Its PCs become covariates, and
            each ancestry group is also evaluated separately.
        training_group: The ancestry group that the models were trained in, against which relative accuracy is
            measured. Default: EUR, or else the largest group.
        prevalence: The population prevalence of a binary trait, between 0 and 1. It adds R² on the liability
            scale.
        model: The names of the models to evaluate. Default: all models.
        baseline: The name of the model that the others are compared with, by paired differences in R², AUC or
            C-index. Default: the most accurate model.
        h2: The trait's heritability (0 to 1), on the liability scale for a binary trait. An R² above it is
            reported as a problem. Default: the fit's estimate.
        n: The GWAS sample size, or the effective sample size for a binary trait. It enters the expected R²
            (r2max). Default: that of the fit.
        causal: The number of causal variants. It enters the expected R² (r2max). Default: the fit's estimate.
        drop_overlap: Exclude the GWAS, training and tuning samples and, with --qc, their relatives. Sample
            overlap is otherwise an error.
        allow_overlap: Accept samples that have the IDs of GWAS, training or tuning samples. Use it only if
            they are different individuals, since overlap inflates accuracy.
        overwrite: Replace existing metrics.tsv and report.html files in --out.

    Returns:
        The evaluation. Its `table` holds the metrics as a polars DataFrame, and `metrics` as a Spark
        DataFrame.

    Example:
        prs-spark evaluate ukb_scores --pheno phenotypes.tsv --trait height --covar covariates.tsv \
            --keep test.txt --by sex --out evaluation
    """
    from prs_spark.arguments.workspace import CommandWorkspace
    from prs_spark.datasets.ancestry import AncestryDataset
    from prs_spark.datasets.scores import ScoresDataset
    from prs_spark.engine.evaluation.multi_trait import evaluate_multiple_traits
    from prs_spark.engine.evaluation.options import EvaluationOptions
    from prs_spark.engine.evaluation.score_source import ScoreSource
    from prs_spark.engine.evaluation.single_trait import evaluate_single_trait
    from prs_spark.formats.output import validate_output_path, write_table
    from prs_spark.formats.phenotypes.reader import PhenotypeFiles, to_name_list
    from prs_spark.report.evaluation import write_evaluation_report
    from prs_spark.stats.expected_accuracy import UserArchitecture

    options = EvaluationOptions(
        phenotypes=PhenotypeFiles.from_arguments(pheno, covar, covar_name, categorical, numeric),
        trait=to_name_list(trait),
        all_traits=all_traits,
        time=to_name_list(time),
        entry=entry,
        competing=competing,
        keep=to_optional_path(keep),
        by=to_name_list(by),
        ancestry=to_optional_path(ancestry),
        training_group=training_group,
        prevalence=prevalence,
        model=to_name_list(model),
        baseline=baseline,
        user_architecture=UserArchitecture(h2, n, causal),
        allow_overlap=allow_overlap,
        drop_overlap=drop_overlap,
        qc=to_optional_path(qc),
    )
    output_directory = os.path.expanduser(out)
    metrics_path, report_path = (
        validate_output_path(path, overwrite) for path in list_output_files(output_directory)
    )
    workspace = CommandWorkspace(executor, None)
    score_source = ScoreSource.read(to_path(scores), workspace.find_typed_dataset(scores, ScoresDataset))
    ancestry_dataset = workspace.find_typed_dataset(ancestry, AncestryDataset) if ancestry else None
    run_evaluation = evaluate_multiple_traits if options.has_many_traits else evaluate_single_trait
    try:
        evaluation = run_evaluation(
            executor, score_source, ancestry_dataset, workspace.open_qc(qc), options, output_directory
        )
    except MemoryError as error:
        raise InputError(
            f"Out of memory ({error}). Choose fewer columns with --covar-name or --model, or raise the "
            "limit. Under ulimit -v, setting MALLOC_ARENA_MAX=2 frees address space that threads reserve."
        ) from error
    evaluation.summary["report"] = report_path
    write_evaluation_report(evaluation, report_path)
    write_table(metrics_path, [evaluation.table])
    return evaluation
