"""`ld`: a block-diagonal LD reference from a panel's genotypes."""

from typing import TYPE_CHECKING, Unpack

from prs_spark.arguments.annotations import (
    BlocksInput,
    GenotypeInput,
    InputFile,
    OutputDataset,
    SampleList,
    VariantList,
    WorkDirectory,
)
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, PlannedStep
from prs_spark.arguments.file_options import GenotypeFileOptions
from prs_spark.formats.files import to_optional_path

if TYPE_CHECKING:
    from prs_spark.datasets.ld_panel import LdPanel
    from prs_spark.runtime.executor import Executor


def estimate_cost(step: PlannedStep) -> CostEstimate:
    shape = step.apply_keep(step.shapes["cohort"])
    core_seconds = 3 * step.estimate_scan_seconds(step.shapes["cohort"])
    core_seconds += shape.variant_count * (50e-6 + 50e-9 * shape.sample_count)
    return CostEstimate(shape, core_seconds, 2500 * shape.variant_count)


@command(estimate_cost=estimate_cost)
def ld(
    executor: "Executor",
    cohort: GenotypeInput,
    *,
    out: OutputDataset,
    blocks: BlocksInput | None = None,
    keep: SampleList | None = None,
    qc: InputFile | None = None,
    extract: VariantList | None = None,
    min_maf: float = 0.0,
    max_block_size: int | None = None,
    workdir: WorkDirectory | None = None,
    overwrite: bool = False,
    **file_options: Unpack[GenotypeFileOptions],
) -> "LdPanel":
    """Compute an LD reference: the correlations between a panel's variants, in blocks.

    Only the panel's genotypes are shuffled, by block. Each task then computes whole blocks.

    Args:
        cohort: The reference panel: a cohort dataset, or genotype files (bed, pgen, BGEN, VCF or BCF). Its
            samples should be of the GWAS's ancestry.
        out: The LD dataset to write.
        blocks: A BED file of LD block boundaries, on the cohort's genome build. Default: boundaries where the
            panel's LD is weakest.
        keep: The samples to estimate LD from: a file with an IID, or an FID and IID, on each line. Default:
            all samples.
        qc: A QC dataset from `qc`. The samples and variants that failed QC are excluded, and so is one sample
            of each related pair.
        extract: The variants to include, such as HapMap3: a file with an ID or chrom:pos on each line, or a
            .bim file. Default: all variants.
        min_maf: The minimum minor allele frequency (0 to below 0.5) of an included variant. Monomorphic
            variants are always excluded.
        max_block_size: The maximum number of variants in a block. A larger block is split where its LD is
            weakest. Default: 3,000, or 6,000 in a dense panel or with --blocks.
        overwrite: Replace an existing --out, which is otherwise an error.

    Returns:
        The LD dataset, which `fit` takes as `ld`.

    Example:
        prs-spark ld ukb --keep european.txt --extract hapmap3.txt --min-maf 0.01 --out eur_ld
    """
    from prs_spark.arguments.workspace import CommandWorkspace
    from prs_spark.engine.ld.blocks import LdOptions, compute_ld

    options = LdOptions(
        to_optional_path(blocks), to_optional_path(keep), to_optional_path(extract), min_maf, max_block_size
    )
    with (
        CommandWorkspace(executor, workdir, file_options) as workspace,
        workspace.begin_ld_dataset(out, overwrite=overwrite) as transaction,
    ):
        cohort_dataset = workspace.open_cohort_across_batches(cohort, workspace.open_qc(qc))
        return compute_ld(transaction, cohort_dataset, options)
