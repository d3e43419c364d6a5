"""`import-weights`: import of scoring files into one weights dataset."""

from typing import TYPE_CHECKING, Unpack

from prs_spark.arguments.annotations import OutputDataset, WeightsInput, WorkDirectory
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, PlannedStep
from prs_spark.arguments.file_options import ScoringFileOptions, select_options

if TYPE_CHECKING:
    from prs_spark.datasets.weights import WeightsDataset
    from prs_spark.runtime.executor import Executor


def estimate_cost(step: PlannedStep) -> CostEstimate:
    shape = step.shapes["files"]
    core_seconds = sum(
        row_count * 1.3e-6 * (0.85 + 0.15 * model_count) for row_count, model_count in shape.weight_matrices
    )
    return CostEstimate(shape, core_seconds, 15 * shape.variant_count)


@command(estimate_cost=estimate_cost, has_model_problems=True)
def import_weights(
    executor: "Executor",
    files: WeightsInput,
    *,
    out: OutputDataset,
    workdir: WorkDirectory | None = None,
    overwrite: bool = False,
    **file_options: Unpack[ScoringFileOptions],
) -> "WeightsDataset":
    """Import PGS Catalog files, plink2 --score files, or the output of PRS-CS, GCTB or LDpred.

    An invalid file does not stop the others: it is reported in the summary's `problems`. Tasks parse large
    files.

    Args:
        files: The scoring files, or directories of them. Each file holds one or more models, with an effect
            allele and a weight per variant.
        out: The weights to write: a weights dataset or, for one model, a .tsv file in PGS Catalog format.
        overwrite: Replace an existing --out, which is otherwise an error.
        build: The genome build of the scoring files that do not declare one, such as GRCh37 or GRCh38.
        chain: A UCSC chain file, which lifts the scoring files' positions over to another genome build.

    Returns:
        The weights dataset, with every model that could be read.

    Example:
        prs-spark import-weights PGS000001.txt.gz PGS000018.txt.gz --out catalog_weights
    """
    from prs_spark.arguments.workspace import CommandWorkspace
    from prs_spark.datasets.weights import WeightsDataset
    from prs_spark.engine.importers.weights import WeightsOptions, import_scoring_files
    from prs_spark.formats.text.parsing import expand_paths

    options = select_options(WeightsOptions, file_options)
    with (
        CommandWorkspace(executor, workdir) as workspace,
        workspace.begin_output(out, WeightsDataset, overwrite=overwrite) as transaction,
    ):
        return workspace.export_result(import_scoring_files(transaction, expand_paths(files), options))
