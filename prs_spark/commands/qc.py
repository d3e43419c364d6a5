"""`qc`: quality control of a cohort's samples and variants, and kinship estimation."""

from typing import TYPE_CHECKING, Unpack

from prs_spark.arguments.annotations import (
    GenotypeInput,
    InputTable,
    OutputDataset,
    SampleList,
    SampleTable,
    VariantList,
    WorkDirectory,
)
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, PlannedStep
from prs_spark.arguments.file_options import GenotypeCallOptions
from prs_spark.errors import require
from prs_spark.formats.files import to_optional_path, to_path
from prs_spark.planning import rates

if TYPE_CHECKING:
    from prs_spark.datasets.qc import QcDataset
    from prs_spark.runtime.executor import Executor


def estimate_cost(step: PlannedStep) -> CostEstimate:
    """Estimate the cost of counting genotypes and, unless disabled, of kinship for all sample pairs."""
    cohort_shape = step.shapes["cohort"]
    selected_shape = step.apply_keep(cohort_shape)
    core_seconds = (
        step.estimate_scan_seconds(cohort_shape) + 2 * rates.QC_COUNT_SECONDS * cohort_shape.genotype_count
    )
    if step.options["relatives"]:
        core_seconds += selected_shape.sample_count**2 / 2 * rates.KINSHIP_SECONDS
    return CostEstimate(
        selected_shape, core_seconds, 60 * (selected_shape.sample_count + selected_shape.variant_count)
    )


@command(estimate_cost=estimate_cost, records_withdrawals=True)
def qc(
    executor: "Executor",
    cohort: GenotypeInput,
    *,
    out: OutputDataset,
    ancestry: InputTable | None = None,
    sex: SampleTable | None = None,
    keep: SampleList | None = None,
    extract: VariantList | None = None,
    min_call_rate: float = 0.95,
    min_sample_call_rate: float = 0.95,
    min_maf: float = 0.001,
    min_info: float = 0.8,
    hwe: float | None = None,
    max_inbreeding: float = 0.2,
    relatives: bool = True,
    workdir: WorkDirectory | None = None,
    overwrite: bool = False,
    **file_options: Unpack[GenotypeCallOptions],
) -> "QcDataset":
    """Run quality control on samples and variants, and find duplicates and relatives to the third degree.

    One pass counts the genotypes, and tasks then estimate kinship for all pairs of samples. The cohort is not
    modified: pass the result to `ld`, `gwas`, `fit`, `combine` or `evaluate` as --qc.

    Args:
        cohort: The genotypes to check: a cohort dataset, or genotype files (bed, pgen, BGEN, VCF or BCF).
        out: The QC dataset to write. In a directory it also gets report.html; elsewhere `export` writes that
            report.
        ancestry: The cohort's ancestry dataset, or a table of IIDs and groups. Hardy-Weinberg equilibrium and
            heterozygosity are then tested within each group.
        sex: A table with the columns IID and sex: the reported sex, which is checked against heterozygosity
            on chromosome X. Default: the sex stored in the cohort.
        keep: The samples to check: a file with an IID, or an FID and IID, on each line. Default: all samples.
        extract: The variants to check: a file with an ID or chrom:pos on each line, or a .bim file. Default:
            all variants.
        min_call_rate: The minimum variant call rate: the fraction (0 to 1) of samples with a call. A variant
            below it fails.
        min_sample_call_rate: The minimum sample call rate (0 to 1), over the variants that are called in at
            least 80% of the samples. A sample below it fails.
        min_maf: The minimum minor allele frequency (0 to 0.5). A variant below it fails as rare.
        min_info: The minimum imputation INFO score (0 to 1), the dosage variance over 2p(1 - p). A variant
            with dosages below it fails.
        hwe: The P value threshold of the Hardy-Weinberg exact test. A variant below it fails. Default: 1e-6,
            and only if its heterozygosity also deviates by over 5%, and by more than population structure
            explains.
        max_inbreeding: The maximum distance of a sample's inbreeding coefficient F from its group's median.
            An outlier beyond it fails; below the median, only if F is also under the negative of this value.
        relatives: Estimate KING-robust kinship, and report relatives up to the degree that the variants can
            resolve. The time is quadratic in the number of samples. On by default.
        overwrite: Replace an existing --out, which is otherwise an error.

    Returns:
        The QC dataset, with each sample's and variant's statistics and reason for failure, and the related
        pairs.

    Example:
        prs-spark qc ukb --ancestry ukb_ancestry --min-maf 0.01 --out ukb_qc
    """
    from prs_spark.arguments.workspace import CommandWorkspace
    from prs_spark.datasets.ancestry import AncestryDataset
    from prs_spark.datasets.qc import QcDataset
    from prs_spark.engine.qc.filters import QcThresholds
    from prs_spark.engine.qc.workflow import QcOptions, run_qc
    from prs_spark.formats.output import is_table_file
    from prs_spark.report.qc import write_qc_report

    thresholds = QcThresholds(min_call_rate, min_sample_call_rate, min_maf, min_info, hwe, max_inbreeding)
    options = QcOptions(
        to_optional_path(keep),
        to_optional_path(extract),
        to_optional_path(ancestry),
        to_optional_path(sex),
        relatives,
        thresholds,
    )
    require(
        not is_table_file(to_path(out)),
        f"QC has several tables, and {out} takes one. Name a directory, and choose with `export --table`.",
    )
    with (
        CommandWorkspace(executor, workdir, file_options) as workspace,
        workspace.begin_dataset(out, QcDataset, overwrite=overwrite) as transaction,
    ):
        ancestry_dataset = workspace.find_typed_dataset(ancestry, AncestryDataset) if ancestry else None
        qc_dataset = run_qc(
            transaction, workspace.open_cohort_across_batches(cohort), ancestry_dataset, options
        )
    if qc_dataset.location.is_on_local_disk or qc_dataset.location.supports_arrow_backend:
        report_path = f"{qc_dataset.path}/report.html"
        write_qc_report(qc_dataset, report_path)
        qc_dataset.summary = qc_dataset.summary | {"report": report_path}
    return qc_dataset
