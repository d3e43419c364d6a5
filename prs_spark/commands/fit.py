"""`fit`: estimation of weights from GWAS and their LD references, or from individual-level genotypes."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from prs_spark.arguments.annotations import (
    BlocksInput,
    GenotypeInput,
    InputFile,
    InputFiles,
    MethodChoice,
    OutputDataset,
    PanelInput,
    RepeatableOption,
    SampleList,
    SampleTable,
    SumstatsInput,
    VariantList,
    WorkDirectory,
)
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, DataShape, PlannedStep, validate_traits
from prs_spark.arguments.file_options import GenotypeAndSumstatsFileOptions, select_options
from prs_spark.errors import require
from prs_spark.formats.files import to_optional_path
from prs_spark.planning import rates

if TYPE_CHECKING:
    from prs_spark.datasets.weights import WeightsDataset
    from prs_spark.methods.core.method import FitMethod
    from prs_spark.runtime.executor import Executor


def load_methods() -> "Mapping[str, FitMethod[Any]]":
    """Import and return the methods by name. The import is deferred, since it loads NumPy and numba."""
    from prs_spark.methods.registry import METHODS

    return METHODS


def validate_inputs(step: PlannedStep) -> dict[str, DataShape]:
    """Check that the method has its inputs, and that --pheno has the traits."""
    method = load_methods()[step.options["method"]]
    for option_name in ("train",) if method.uses_genotypes else ("sumstats", "ld"):
        require(option_name in step.shapes, f"method = {method.name} needs {option_name}. Add it.")
    return validate_traits(step)


def estimate_cost(step: PlannedStep) -> CostEstimate:
    """Estimate the cost of the sweeps over the training genotypes, or of solving each trait's LD blocks."""
    from prs_spark.formats.phenotypes.reader import to_name_list

    method = load_methods()[step.options["method"]]
    if method.uses_genotypes:
        training_shape = step.shapes["train"]
        variant_count = training_shape.variant_count
        sweep_seconds = step.estimate_scan_seconds(training_shape)
        sweep_seconds += rates.SWEEP_SECONDS * step.apply_keep(training_shape).genotype_count
        output_shape = DataShape.from_weight_matrices([(variant_count / 10, 1)])
        return CostEstimate(output_shape, rates.SWEEP_COUNT * sweep_seconds, 4 * variant_count)
    if step.options["all_traits"]:
        trait_count = int(step.shapes["sumstats"].model_count)
    else:
        trait_count = max(1, len(to_name_list(step.options["trait"] or ())))
    output_shape = DataShape.from_weight_matrices([(step.shapes["ld"].variant_count, 1)] * trait_count)
    seconds_per_weight = 1e-6 * method.microseconds_per_variant * (2 if "tune" in step.shapes else 1)
    weight_count = output_shape.variant_count
    return CostEstimate(output_shape, seconds_per_weight * weight_count, 40 * weight_count)


@command(validate_inputs=validate_inputs, estimate_cost=estimate_cost)
def fit(
    executor: "Executor",
    *,
    out: OutputDataset,
    method: Annotated[str, MethodChoice(load_methods)] = "auto",
    sumstats: Annotated[SumstatsInput, RepeatableOption()] | None = None,
    ld: Annotated[PanelInput, RepeatableOption()] | None = None,
    blocks: BlocksInput | None = None,
    annotations: InputFiles | None = None,
    train: GenotypeInput | None = None,
    extract: VariantList | None = None,
    tune: GenotypeInput | None = None,
    pheno: SampleTable | None = None,
    trait: str | Sequence[str] | None = None,
    all_traits: bool = False,
    covar: SampleTable | None = None,
    covar_name: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    numeric: str | Sequence[str] = (),
    keep: SampleList | None = None,
    qc: InputFile | None = None,
    allow_overlap: bool = False,
    name: str | None = None,
    seed: int = 0,
    plain: bool = False,
    uncertainty: bool = False,
    workdir: WorkDirectory | None = None,
    overwrite: bool = False,
    **options: Annotated[Any, GenotypeAndSumstatsFileOptions],
) -> "WeightsDataset":
    r"""Fit per-allele weights, in the units of the trait or in log odds.

    The driver matches each GWAS to its LD reference, and tasks solve whole LD blocks. For plr, tasks solve
    the regression or, in a small cohort, only screen variants. Unreliable weights are still written, and the
    summary's `problems` gives the reason.

    Args:
        out: The weights to write: a weights dataset or, for one model, a .tsv file in PGS Catalog format.
        method: The method that estimates the weights. plr fits the genotypes of --train, and all others fit
            --sumstats with --ld. maxct and sct require --tune.
        sumstats: The GWAS summary statistics: a sumstats dataset, or GWAS files. For several ancestries,
            repeat it with one --ld each, in the same order.
        ld: The LD reference, which must match the GWAS's ancestry: an LD dataset, or a cohort dataset or
            genotype files to compute LD from.
        blocks: A BED file of LD block boundaries on the reference's build, if --ld holds genotypes. Default:
            boundaries where LD is weakest.
        annotations: Functional annotations that inform the prior of auto and sbayesrc: tables of S-LDSC,
            PolyFun or SBayesRC, BED files on the LD reference's build, or directories of them.
        train: The training cohort of --method plr: a cohort dataset, or genotype files (bed, pgen, BGEN, VCF
            or BCF).
        extract: The variants that plr may select: a file with an ID or chrom:pos on each line, or a .bim
            file. Default: all variants.
        tune: The tuning cohort, as a cohort dataset or genotype files. The candidate that predicts its trait
            best is selected, and auto stacks the candidates. Miscalibrated weights are rescaled to the units
            of that trait. Requires --pheno and --trait.
        pheno: The phenotype table of --train and --tune, with a header, the column IID (and FID if IIDs
            repeat) and one column per trait.
        trait: The trait to fit: its column in --pheno, and its name in summary statistics that `gwas` wrote.
            Several traits give one model each, and share the passes over the LD reference.
        all_traits: Fit one model for every trait of --sumstats. Each GWAS file counts as one trait, named
            after the file.
        covar: The covariate table, with a header, the column IID (and FID if IIDs repeat) and one column per
            covariate, such as age, sex and principal components.
        covar_name: The covariate columns to adjust for, from --covar or, without it, from --pheno. Default:
            every column of --covar.
        categorical: The covariate columns to treat as categorical, such as genotyping batch. Each level but
            the first gets an indicator variable.
        numeric: The trait or covariate columns to treat as continuous. No value in them is read as a category
            or as a missing-value code, not even -9 or 999.
        keep: The samples to train on (with --train) or else to tune on: a file with an IID, or an FID and
            IID, on each line. Default: all samples.
        qc: A QC dataset from `qc`. The samples and variants that failed QC are excluded, and so is one sample
            of each related pair. Relatives of GWAS or training samples are excluded from tuning.
        allow_overlap: Accept tuning samples whose IDs or scores show an overlap with the GWAS or training
            samples. Overlap inflates the tuning accuracy.
        name: The name of the model. With several traits, it is a prefix to each trait's name. Default: the
            base name of --out, or the traits' names.
        seed: The random seed of MCMC sampling and cross-validation folds. The same seed gives the same
            weights on any number of cores.
        plain: Disable the variant filters, LD regularisation and rescaling by --tune, to get the method's
            textbook formula.
        uncertainty: Store 64 posterior draws of the weights, from which `score --uncertainty` computes each
            score's posterior SD. For auto, sbayesrc, ridge, ldpred2-grid and ldpred2-auto.
        overwrite: Replace an existing --out, which is otherwise an error.
        options: The options of the selected method, as keyword arguments.
        build: The genome build of the GWAS files and genotype files, such as GRCh37 or GRCh38. Default: the
            build that each file declares.

    Returns:
        The weights dataset, with one model per trait or, for an untuned grid, per grid point.

    Example:
        prs-spark fit --sumstats height.tsv.gz --ld eur_ld --tune ukb --keep tune.txt \
            --pheno phenotypes.tsv --trait height --out height_model
    """
    from prs_spark.arguments.fit_arguments import (
        GwasArguments,
        SampleArguments,
        as_list,
        flatten_entries,
        validate_fit_inputs,
        validate_fit_output,
    )
    from prs_spark.arguments.trait_loader import TraitLoader
    from prs_spark.arguments.workspace import CommandWorkspace
    from prs_spark.datasets.weights import WeightsDataset
    from prs_spark.engine.fitting.method_runner import FitSpec
    from prs_spark.engine.fitting.workflow import fit_traits
    from prs_spark.engine.importers.sumstats import SumstatsOptions
    from prs_spark.formats.phenotypes.reader import PhenotypeFiles, to_name_list
    from prs_spark.methods.registry import get_method

    file_option_names = GenotypeAndSumstatsFileOptions.__optional_keys__ & set(options)
    file_options = {option_name: options.pop(option_name) for option_name in file_option_names}
    fit_method = get_method(method)
    fit_spec = FitSpec(fit_method, fit_method.parse_settings(options), seed, uncertainty, allow_overlap)
    sumstats_options = select_options(SumstatsOptions, file_options)
    gwas_arguments = GwasArguments(
        sumstats, ld, to_optional_path(blocks), annotations, plain, sumstats_options
    )
    phenotypes = PhenotypeFiles.from_arguments(pheno or "", covar, covar_name, categorical, numeric)
    sample_arguments = SampleArguments(
        train,
        to_optional_path(extract),
        tune,
        phenotypes,
        to_name_list(trait or ()),
        all_traits,
        to_optional_path(keep),
        allow_overlap,
        qc,
    )
    validate_fit_inputs(fit_method, gwas_arguments, sample_arguments)
    validate_fit_output(fit_spec, sample_arguments, os.fspath(out))
    with (
        CommandWorkspace(executor, workdir, file_options) as workspace,
        workspace.begin_output(out, WeightsDataset, overwrite=overwrite) as transaction,
    ):
        workspace.apply_genotype_options(flatten_entries([*as_list(ld), train, tune]))
        pending_traits = TraitLoader(workspace, fit_spec, gwas_arguments, sample_arguments).prepare_traits(
            name, os.fspath(out)
        )
        return workspace.export_result(
            fit_traits(transaction, fit_spec, pending_traits, {"trait": trait, "all_traits": all_traits})
        )
