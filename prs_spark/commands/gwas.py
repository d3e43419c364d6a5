"""`gwas`: one regression per variant and trait, on a cohort's genotypes."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

from prs_spark.arguments.annotations import (
    GenotypeInput,
    InputFile,
    OutputDataset,
    SampleList,
    SampleTable,
    VariantList,
    WorkDirectory,
)
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, PlannedStep, validate_traits
from prs_spark.arguments.file_options import GenotypeFileOptions
from prs_spark.errors import require
from prs_spark.formats.files import to_optional_path
from prs_spark.planning import rates

if TYPE_CHECKING:
    from prs_spark.datasets.sumstats import SumstatsDataset
    from prs_spark.runtime.executor import Executor


def estimate_cost(step: PlannedStep) -> CostEstimate:
    """Estimate the cost of one genotype scan, with a linear test per trait and a logistic one if binary."""
    from prs_spark.formats.phenotypes.reader import to_name_list

    cohort_shape = step.shapes["cohort"]
    trait_count = len(to_name_list(step.options["trait"]))
    seconds_per_genotype = rates.LINEAR_TEST_SECONDS * (8 + trait_count)
    seconds_per_genotype += rates.LOGISTIC_TEST_SECONDS * step.shapes["pheno"].binary_trait_count
    core_seconds = (
        step.estimate_scan_seconds(cohort_shape) + cohort_shape.genotype_count * seconds_per_genotype
    )
    stored_bytes = 40 * cohort_shape.variant_count * trait_count
    return CostEstimate(replace(cohort_shape, model_count=trait_count), core_seconds, stored_bytes)


@command(validate_inputs=validate_traits, estimate_cost=estimate_cost)
def gwas(
    executor: "Executor",
    cohort: GenotypeInput,
    *,
    pheno: SampleTable,
    trait: str | Sequence[str],
    out: OutputDataset,
    covar: SampleTable | None = None,
    covar_name: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    numeric: str | Sequence[str] = (),
    keep: SampleList | None = None,
    qc: InputFile | None = None,
    extract: VariantList | None = None,
    workdir: WorkDirectory | None = None,
    overwrite: bool = False,
    **file_options: Unpack[GenotypeFileOptions],
) -> "SumstatsDataset":
    r"""Test each variant for association: by linear regression, or by logistic regression for a binary trait.

    Relatedness is not modelled. Inflation from relatedness or population stratification is reported in the
    summary's `problems`. Each task reads a range of variants in every shard and tests all traits, so no
    genotypes are shuffled.

    Args:
        cohort: The study samples: a cohort dataset, or genotype files (bed, pgen, BGEN, VCF or BCF).
        pheno: The phenotype table, with a header, the column IID (and FID if IIDs repeat) and one column per
            trait. A binary trait is coded 0/1, 1/2 or case/control, and NA is missing.
        trait: The columns of --pheno with the traits to test. Each trait uses its complete cases.
        out: The summary statistics to write: a sumstats dataset or, for one trait, a .tsv file in GWAS-SSF
            format.
        covar: The covariate table, with a header, the column IID (and FID if IIDs repeat) and one column per
            covariate, such as age, sex and principal components.
        covar_name: The covariate columns to adjust for, from --covar or, without it, from --pheno. Default:
            every column of --covar.
        categorical: The covariate columns to treat as categorical, such as genotyping batch. Each level but
            the first gets an indicator variable.
        numeric: The trait or covariate columns to treat as continuous. No value in them is read as a category
            or as a missing-value code, not even -9 or 999.
        keep: The samples to analyse: a file with an IID, or an FID and IID, on each line. Default: all
            samples.
        qc: A QC dataset from `qc`. The samples and variants that failed QC are excluded, and so is one sample
            of each related pair.
        extract: The variants to test: a file with an ID or chrom:pos on each line, or a .bim file. Default:
            all variants.
        overwrite: Replace an existing --out, which is otherwise an error.

    Returns:
        The sumstats dataset, with an effect size, standard error and P value per variant and trait.

    Example:
        prs-spark gwas ukb --pheno phenotypes.tsv --trait height bmi --covar covariates.tsv \
            --qc ukb_qc --keep train.txt --out ukb_gwas
    """
    from prs_spark.arguments.workspace import CommandWorkspace
    from prs_spark.datasets.sumstats import SumstatsDataset
    from prs_spark.engine.association import run_gwas
    from prs_spark.formats.output import is_table_file
    from prs_spark.formats.phenotypes.reader import PhenotypeFiles, to_name_list

    trait_names = list(dict.fromkeys(to_name_list(trait)))
    require(trait_names, "No trait was given. Name its column with --trait.")
    require(
        len(trait_names) == 1 or not is_table_file(os.fspath(out)),
        f"{out} takes one trait. Give --out a directory, and choose with `export --trait`.",
    )
    phenotypes = PhenotypeFiles.from_arguments(pheno, covar, covar_name, categorical, numeric)
    with (
        CommandWorkspace(executor, workdir, file_options) as workspace,
        workspace.begin_output(out, SumstatsDataset, overwrite=overwrite) as transaction,
    ):
        cohort_dataset = workspace.open_cohort_across_batches(cohort, workspace.open_qc(qc))
        sumstats = run_gwas(
            transaction,
            cohort_dataset,
            phenotypes,
            trait_names,
            to_optional_path(keep),
            to_optional_path(extract),
        )
        return workspace.export_result(sumstats)
