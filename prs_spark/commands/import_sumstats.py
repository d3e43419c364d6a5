"""`import-sumstats`: import of GWAS summary statistics, with a reason for each rejected row."""

from typing import TYPE_CHECKING, Unpack

from prs_spark.arguments.annotations import (
    GenotypeInput,
    OutputDataset,
    PanelInput,
    SumstatsInput,
    WorkDirectory,
)
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, PlannedStep
from prs_spark.arguments.file_options import GenotypeAndSumstatsFileOptions, select_options
from prs_spark.errors import require

if TYPE_CHECKING:
    from prs_spark.datasets.sumstats import SumstatsDataset
    from prs_spark.runtime.executor import Executor


def estimate_cost(step: PlannedStep) -> CostEstimate:
    shape = step.shapes["files"]
    return CostEstimate(shape, 4.4e-6 * shape.variant_count, 40 * shape.variant_count)


@command(estimate_cost=estimate_cost)
def import_sumstats(
    executor: "Executor",
    files: SumstatsInput,
    *,
    out: OutputDataset,
    ld: PanelInput | None = None,
    cohort: GenotypeInput | None = None,
    workdir: WorkDirectory | None = None,
    overwrite: bool = False,
    **file_options: Unpack[GenotypeAndSumstatsFileOptions],
) -> "SumstatsDataset":
    """Import GWAS summary statistics in any supported format, and record why each rejected row failed.

    The format (GWAS-SSF, plink2, REGENIE, SAIGE, BOLT-LMM, METAL and others) is detected from the header. The
    driver reads the file in chunks. A Spark, pandas or polars DataFrame is accepted too.

    Args:
        files: The summary statistics of one GWAS, in one file or one per chromosome: text (uncompressed or
            compressed), Parquet or .xlsx.
        out: The summary statistics to write: a sumstats dataset, or a .tsv file in GWAS-SSF format.
        ld: An LD reference: an LD dataset, a cohort dataset or genotype files. The import then checks
            alleles, frequencies and effect sizes against it, and estimates the heritability by LD score
            regression.
        cohort: A cohort dataset, or genotype files. Rows that match none of its variants are rejected. It
            cannot be combined with --ld.
        overwrite: Replace an existing --out, which is otherwise an error.
        build: The genome build of the GWAS file, such as GRCh37 or GRCh38. Default: the build that the file
            or its format declares.
        chain: A UCSC chain file, which lifts the GWAS's positions over to another genome build.

    Returns:
        The sumstats dataset.

    Example:
        prs-spark import-sumstats cad.tsv.gz --build GRCh37 --n-cases 60801 --n-controls 123504 --out cad
    """
    from prs_spark.arguments.workspace import CommandWorkspace
    from prs_spark.datasets.sumstats import SumstatsDataset
    from prs_spark.engine.importers.sumstats import ParsedGwas, SumstatsOptions, store_gwas

    options = select_options(SumstatsOptions, file_options)
    require(ld is None or cohort is None, "--ld and --cohort both name variants to match. Choose one.")
    with (
        CommandWorkspace(executor, workdir, {**file_options, "build": None}) as workspace,
        workspace.begin_output(out, SumstatsDataset, overwrite=overwrite) as transaction,
    ):
        workspace.apply_genotype_options([ld, cohort])
        parsed_gwas = ParsedGwas.from_sources(files, options)
        ld_panel = None if ld is None else workspace.open_ld_panel(ld)
        variant_reference = ld_panel if cohort is None else workspace.open_cohort(cohort)
        return workspace.export_result(store_gwas(transaction, parsed_gwas, variant_reference))
