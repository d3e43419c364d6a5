"""`export`: conversion of a dataset to a file format that other tools read."""

from typing import TYPE_CHECKING, Annotated

from prs_spark.arguments.annotations import InputFile, OutputPath, SampleList, VariantList, WorkDirectory
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, DataShape, PlannedStep, estimate_score_processing
from prs_spark.errors import format_option, require
from prs_spark.formats.files import PathInput, to_optional_path, to_path

if TYPE_CHECKING:
    from prs_spark.datasets.base import Dataset
    from prs_spark.runtime.executor import Executor


def list_output_files(output_path: str) -> list[str]:
    """Return the files that an export to `output_path` writes, including companions such as .bim and .fam."""
    from prs_spark.engine.exporters.genotypes import list_genotype_output_paths

    return list_genotype_output_paths(output_path) or [output_path]


def estimate_cost(step: PlannedStep) -> CostEstimate:
    from prs_spark.engine.exporters.genotypes import GENOTYPE_EXPORT_FORMATS

    shape = step.shapes["dataset"]
    for extension, (_, seconds_per_genotype, bytes_per_genotype) in GENOTYPE_EXPORT_FORMATS.items():
        if step.options["out"].endswith(extension):
            genotype_count = step.apply_keep(shape).genotype_count
            core_seconds = step.estimate_scan_seconds(shape) + seconds_per_genotype * genotype_count
            return CostEstimate(DataShape(), core_seconds, bytes_per_genotype * genotype_count)
    return estimate_score_processing(shape)


@command(estimate_cost=estimate_cost, repeats_problems=True)
def export(
    executor: "Executor",
    dataset: InputFile,
    *,
    out: Annotated[PathInput, OutputPath(list_output_files)],
    table: str | None = None,
    keep: SampleList | None = None,
    extract: VariantList | None = None,
    model: str | None = None,
    trait: str | None = None,
    coverage: bool = False,
    workdir: WorkDirectory | None = None,
    overwrite: bool = False,
) -> "Dataset":
    """Write a cohort as genotype files, a result in its standard format, or any table of a dataset.

    Scores and ancestry become a table, weights a PGS Catalog scoring file, and summary statistics a GWAS-SSF
    file. Tasks encode genotypes; other rows stream through the driver. Samples that have since been withdrawn
    from the cohort are excluded.

    Args:
        dataset: The path of the dataset to export, of any type.
        out: The file to write: .bed, .pgen or .vcf.gz for a cohort, and .tsv or .txt for a result. Text is
            compressed if the name ends in .gz.
        table: The name of one of the dataset's tables, such as relatives or match_log. All its rows are
            written as they are stored, to a .tsv or .parquet file.
        keep: The samples to export from a cohort: a file with an IID, or an FID and IID, on each line.
            Default: all samples.
        extract: The variants to export from a cohort: a file with an ID or chrom:pos on each line, or a .bim
            file. Default: all variants.
        model: The name of the model to export. Required for a weights dataset with several models.
        trait: The name of the trait to export. Required for summary statistics of several traits.
        coverage: Add a column MODEL_coverage to exported scores, with each sample's variance-weighted call
            rate (0 to 1).
        overwrite: Replace an existing --out, which is otherwise an error.

    Returns:
        The dataset that was exported.

    Example:
        prs-spark export ukb --keep european.txt --extract hapmap3.txt --out european.pgen
    """
    from prs_spark.arguments.workspace import CommandWorkspace
    from prs_spark.datasets.cohort import CohortDataset
    from prs_spark.datasets.loader import open_dataset
    from prs_spark.datasets.scores import ScoresDataset
    from prs_spark.datasets.summary_types import TableExportSummary
    from prs_spark.engine.exporters.genotypes import export_genotypes, validate_genotype_export
    from prs_spark.engine.exporters.results import export_dataset, validate_export_path
    from prs_spark.engine.exporters.tables import export_table
    from prs_spark.formats.output import validate_output_path

    opened_dataset = open_dataset(executor, dataset)
    output_path = to_path(out)
    cohort_options: dict[str, object] = {"keep": keep, "extract": extract}
    result_options: dict[str, object] = {"model": model, "trait": trait, "coverage": coverage}
    if table:
        inapplicable_options = cohort_options | result_options
    elif isinstance(opened_dataset, CohortDataset):
        inapplicable_options = result_options
    else:
        inapplicable_options = cohort_options
    for option_name, value in inapplicable_options.items():
        subject = "--table, which writes all rows" if table else f"a {opened_dataset.kind} dataset"
        require(not value, f"{format_option(option_name)} does not apply to {subject}. Leave it out.")
    if table:
        opened_dataset.summary = {}
        row_count = export_table(opened_dataset, table, validate_output_path(output_path, overwrite))
        opened_dataset.summary = {**TableExportSummary(table=table, rows=row_count), **opened_dataset.summary}
    elif isinstance(opened_dataset, CohortDataset):
        genotype_paths = validate_genotype_export(output_path, overwrite)
        with CommandWorkspace(executor, workdir) as workspace:
            workspace.set_staging_parent(output_path)
            summary = export_genotypes(
                workspace.open_cohort_across_batches(opened_dataset),
                genotype_paths,
                to_optional_path(keep),
                to_optional_path(extract),
            )
        opened_dataset.summary = dict(summary)
    else:
        require(
            isinstance(opened_dataset, ScoresDataset) or not coverage,
            f"--coverage is for scores, and {opened_dataset.label} holds none.",
        )
        export_dataset(
            opened_dataset,
            validate_export_path(output_path, type(opened_dataset), overwrite),
            model,
            trait,
            coverage,
        )
    opened_dataset.label = output_path
    return opened_dataset
