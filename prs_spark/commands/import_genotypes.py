"""`import-genotypes`: import of genotype files as a new cohort, or as another batch of one."""

import os
from typing import TYPE_CHECKING, Literal, Unpack

from prs_spark.arguments.annotations import GenotypeInput, OutputDataset, WorkDirectory
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, PlannedStep
from prs_spark.arguments.file_options import GenotypeFileOptions, select_options
from prs_spark.errors import require

if TYPE_CHECKING:
    from prs_spark.datasets.cohort import CohortDataset
    from prs_spark.runtime.executor import Executor


def estimate_cost(step: PlannedStep) -> CostEstimate:
    return step.estimate_cohort_write(step.shapes["files"])


@command(estimate_cost=estimate_cost, records_withdrawals=True)
def import_genotypes(
    executor: "Executor",
    files: GenotypeInput,
    *,
    out: OutputDataset,
    append: bool = False,
    compression: Literal["zstd", "none"] = "zstd",
    workdir: WorkDirectory | None = None,
    overwrite: bool = False,
    **file_options: Unpack[GenotypeFileOptions],
) -> "CohortDataset":
    """Import bed, pgen, BGEN, VCF, BCF or gVCF files, a DataFrame or a Delta table as a cohort dataset.

    The driver lists samples and variants. Tasks read the genotypes, which never pass through the driver.

    Args:
        files: The genotypes: one file, one file per chromosome of the same samples, or one VCF or gVCF per
            sample. Or a table in Glow's schema, or with one row per sample and variant.
        out: The cohort dataset to write or, with --append, to extend.
        append: Add these samples to the existing cohort at --out, as a new batch. A sample that is already
            there is an error.
        compression: The compression of the stored genotypes. none takes more disk space, and is faster to
            score for array data and dosages.
        overwrite: Replace an existing cohort at --out, which is otherwise an error. Withdrawn samples stay
            excluded.

    Returns:
        The cohort dataset.

    Example:
        prs-spark import-genotypes ukb_chr*.bgen --sample ukb.sample --build GRCh37 --out ukb
    """
    from prs_spark.arguments.workspace import CommandWorkspace
    from prs_spark.datasets.cohort import CohortDataset
    from prs_spark.engine.importers.genotype_sources import GenotypeOptions
    from prs_spark.engine.importers.genotypes import import_genotype_files
    from prs_spark.formats.output import is_table_file

    require(not (append and overwrite), "--append adds to a cohort and --overwrite replaces it. Choose one.")
    require(
        not is_table_file(os.fspath(out)),
        f"A cohort is a dataset, not a text file like {out}. Name a directory.",
    )
    options = select_options(GenotypeOptions, file_options, compression=compression)
    with (
        CommandWorkspace(executor, workdir) as workspace,
        workspace.begin_dataset(out, CohortDataset, overwrite=overwrite, extend=append) as transaction,
    ):
        require(
            transaction.base_dataset or not append,
            f"{out} is not a cohort yet. Import the first batch without --append.",
        )
        return import_genotype_files(transaction, files, options)
