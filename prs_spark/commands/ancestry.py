"""`ancestry`: projection of a cohort onto the principal components of a labelled reference."""

from typing import TYPE_CHECKING, Unpack

from prs_spark.arguments.annotations import (
    GenotypeInput,
    OutputDataset,
    ReferenceInput,
    SampleList,
    SampleTable,
    VariantList,
    WorkDirectory,
)
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, PlannedStep
from prs_spark.arguments.file_options import GenotypeFileOptions
from prs_spark.formats import files
from prs_spark.formats.files import to_optional_path, to_path

if TYPE_CHECKING:
    from prs_spark.datasets.ancestry import AncestryDataset
    from prs_spark.runtime.executor import Executor


def estimate_cost(step: PlannedStep) -> CostEstimate:
    """Estimate the cost of the projection, which reads about 200,000 of the cohort's variants."""
    cohort_shape = step.shapes["cohort"]
    output_shape = step.apply_keep(cohort_shape)
    scanned_fraction = min(1, 200_000 / max(cohort_shape.variant_count, 1))
    core_seconds = step.estimate_scan_seconds(cohort_shape) * scanned_fraction + 7
    return CostEstimate(output_shape, core_seconds, 150 * output_shape.sample_count)


@command(estimate_cost=estimate_cost, records_withdrawals=True)
def ancestry(
    executor: "Executor",
    cohort: GenotypeInput,
    *,
    reference: ReferenceInput,
    labels: SampleTable,
    out: OutputDataset,
    label_column: str | None = None,
    pcs: int = 10,
    keep: SampleList | None = None,
    extract: VariantList | None = None,
    workdir: WorkDirectory | None = None,
    overwrite: bool = False,
    **file_options: Unpack[GenotypeFileOptions],
) -> "AncestryDataset":
    r"""Project a cohort onto a reference's principal components, and assign each sample an ancestry group.

    Tasks run LD pruning and PCA on the reference. One scoring pass then projects the cohort, and each sample
    is assigned to the most similar reference group.

    Args:
        cohort: The samples to project: a cohort dataset, or genotype files (bed, pgen, BGEN, VCF or BCF).
        reference: The reference genotypes, such as 1000 Genomes: a cohort dataset or genotype files. Only the
            samples in --labels are used, and they should be unrelated.
        labels: A table with the IID of each reference sample and its population label. It needs 20 to 50,000
            samples, and at least five per group.
        out: The PCs and groups to write: an ancestry dataset, which `score --ancestry` requires, or a .tsv
            file.
        label_column: The column of --labels that holds the population label. Required if there are several.
        pcs: The number of principal components to compute.
        keep: The cohort's samples to project: a file with an IID, or an FID and IID, on each line. Default:
            all samples.
        extract: The reference variants to use for PCA, such as those on the cohort's array: a file with an ID
            or chrom:pos on each line, or a .bim file. Default: all variants.
        overwrite: Replace an existing --out, which is otherwise an error.

    Returns:
        The ancestry dataset, with each sample's principal components and group.

    Example:
        prs-spark ancestry ukb --reference 1000g.pgen --labels 1000g.psam --label-column SuperPop \
            --out ukb_ancestry
    """
    from prs_spark.arguments.workspace import CommandWorkspace
    from prs_spark.datasets.ancestry import AncestryDataset
    from prs_spark.engine.ancestry.projection import (
        AncestryOptions,
        AncestryReference,
        infer_ancestry,
        read_labelled_samples,
    )
    from prs_spark.formats.text.parsing import expand_paths

    options = AncestryOptions(
        to_path(labels), label_column, pcs, to_optional_path(keep), to_optional_path(extract)
    )
    with (
        CommandWorkspace(executor, workdir, file_options) as workspace,
        workspace.begin_output(out, AncestryDataset, overwrite=overwrite) as transaction,
    ):
        reference_cohort = workspace.open_reference_cohort(
            reference, file_options.get("build"), workspace.get_autosome_count(cohort)
        )
        labelled_samples = read_labelled_samples(reference_cohort, options.labels, label_column, pcs)
        if workspace.find_dataset(reference):
            reference_paths = [reference_cohort.path]
        else:
            reference_paths = list(map(files.to_absolute_path, expand_paths(reference)))
        cohort_dataset = workspace.open_cohort(cohort)
        ancestry_reference = AncestryReference(reference_cohort, reference_paths, labelled_samples)
        return workspace.export_result(
            infer_ancestry(transaction, cohort_dataset, ancestry_reference, options)
        )
