"""`combine`: a weighted sum of several models, fitted in a tuning cohort."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Unpack

from prs_spark.arguments.annotations import (
    GenotypeInput,
    InputFile,
    OutputDataset,
    SampleList,
    SampleTable,
    WeightsInput,
    WorkDirectory,
)
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, DataShape, PlannedStep, validate_traits
from prs_spark.arguments.file_options import GenotypeAndScoringFileOptions
from prs_spark.errors import require
from prs_spark.formats.files import to_optional_path, to_path
from prs_spark.planning import rates

if TYPE_CHECKING:
    from prs_spark.datasets.weights import WeightsDataset
    from prs_spark.runtime.executor import Executor


def estimate_cost(step: PlannedStep) -> CostEstimate:
    """Estimate the cost of scoring the tuning cohort and of the cross-products of those scores."""
    weights_shape = step.shapes["weights"]
    tuning_shape = step.apply_keep(step.shapes["tune"])
    row_count = min(weights_shape.variant_count, tuning_shape.variant_count)
    core_seconds = step.plan_scoring(tuning_shape).core_seconds
    core_seconds += rates.COMBINE_SECONDS * weights_shape.model_count**2 * tuning_shape.sample_count
    return CostEstimate(DataShape.from_weight_matrices([(row_count, 1)]), core_seconds, 15 * row_count)


@command(validate_inputs=validate_traits, estimate_cost=estimate_cost)
def combine(
    executor: "Executor",
    *,
    weights: WeightsInput,
    tune: GenotypeInput,
    pheno: SampleTable,
    trait: str,
    out: OutputDataset,
    covar: SampleTable | None = None,
    covar_name: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    numeric: str | Sequence[str] = (),
    keep: SampleList | None = None,
    qc: InputFile | None = None,
    leave_out: str | Sequence[str] = (),
    allow_overlap: bool = False,
    min_overlap: float = 0.75,
    name: str | None = None,
    seed: int = 0,
    workdir: WorkDirectory | None = None,
    overwrite: bool = False,
    **file_options: Unpack[GenotypeAndScoringFileOptions],
) -> "WeightsDataset":
    r"""Combine models, of this trait or of others, into one model that is tuned to predict the trait.

    Tasks score the tuning cohort, and the driver fits a cross-validated elastic net to those scores. Without
    evidence of a gain in accuracy, the result is the best single model.

    Args:
        weights: The models: weights datasets, scoring files (such as PGS Catalog or plink2 --score files), or
            directories of scoring files.
        tune: The tuning cohort: a cohort dataset, or genotype files (bed, pgen, BGEN, VCF or BCF). No model
            should have been trained on its samples.
        pheno: The phenotype table, with a header, the column IID (and FID if IIDs repeat) and one column per
            trait. A binary trait is coded 0/1, 1/2 or case/control, and NA is missing.
        trait: The column of --pheno with the trait to predict.
        out: The combined model to write: a weights dataset, or a .tsv file in PGS Catalog format.
        covar: The covariate table, with a header, the column IID (and FID if IIDs repeat) and one column per
            covariate, such as age, sex and principal components. Covariates are not penalised.
        covar_name: The covariate columns to adjust for, from --covar or, without it, from --pheno. Default:
            every column of --covar.
        categorical: The covariate columns to treat as categorical, such as genotyping batch. Each level but
            the first gets an indicator variable.
        numeric: The trait or covariate columns to treat as continuous. No value in them is read as a category
            or as a missing-value code, not even -9 or 999.
        keep: The samples to tune on: a file with an IID, or an FID and IID, on each line. Default: all
            samples.
        qc: A QC dataset from `qc`. The samples and variants that failed QC are excluded, and so is one sample
            of each related pair.
        leave_out: The names of models to exclude, such as published ones that were trained on this cohort.
        allow_overlap: Also use the models whose sample IDs or scores show that they were trained on tuning
            samples. Such models are otherwise excluded, since their accuracy is inflated.
        min_overlap: The minimum fraction (0 to 1) of a model's variants, and of its variance, that must match
            the cohort. A model below it is excluded.
        name: The name of the combined model. Default: the base name of --out.
        seed: The random seed that assigns samples to cross-validation folds, a non-negative integer.
        overwrite: Replace an existing --out, which is otherwise an error.

    Returns:
        The weights dataset of the combined model. Its table `contributions` has each input model's factor.

    Example:
        prs-spark combine --weights catalog/ height_model --tune ukb --keep tune.txt \
            --pheno phenotypes.tsv --trait height --covar covariates.tsv --out combined
    """
    from prs_spark.arguments.workspace import CommandWorkspace
    from prs_spark.datasets.scores import ScoresDataset
    from prs_spark.datasets.weights import WeightsDataset
    from prs_spark.engine.combination.workflow import CombineOptions, combine_models
    from prs_spark.engine.phenotyped_cohort import PhenotypedCohort
    from prs_spark.formats.phenotypes.reader import PhenotypeFiles, to_name_list
    from prs_spark.formats.weights.reader import get_file_stem, sanitise_model_name

    require(seed >= 0, f"--seed {seed} is negative. Give a non-negative integer.")
    model_name = sanitise_model_name(name or get_file_stem(to_path(out)))
    options = CombineOptions(model_name, to_name_list(leave_out), min_overlap, allow_overlap, seed)
    phenotypes = PhenotypeFiles.from_arguments(pheno, covar, covar_name, categorical, numeric)
    with (
        CommandWorkspace(executor, workdir, file_options) as workspace,
        workspace.begin_output(out, WeightsDataset, overwrite=overwrite) as transaction,
    ):
        qc_dataset = workspace.open_qc(qc)
        cohort = workspace.open_cohort(tune)
        filtered_cohort = qc_dataset.filter_cohort(cohort) if qc_dataset else cohort
        tuning_cohort = PhenotypedCohort.read(filtered_cohort, phenotypes, trait, to_optional_path(keep))
        model_inputs = workspace.open_models(weights, cohort.meta.autosome_count)
        provenance = asdict(phenotypes) | {"trait": trait, "keep": to_optional_path(keep)}
        begin_scores = partial(workspace.begin_temporary_dataset, ScoresDataset)
        combined_weights = combine_models(
            transaction, begin_scores, model_inputs, tuning_cohort, qc_dataset, options, provenance
        )
        return workspace.export_result(combined_weights)
