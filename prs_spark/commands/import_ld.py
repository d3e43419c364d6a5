"""`import-ld`: import of a published LD reference panel."""

import os
from typing import TYPE_CHECKING, Annotated

from prs_spark.arguments.annotations import InputContent, InputPath, OutputDataset, WorkDirectory
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, PlannedStep
from prs_spark.formats.files import PathInput

if TYPE_CHECKING:
    from prs_spark.datasets.ld_panel import LdPanel
    from prs_spark.runtime.executor import Executor


def estimate_cost(step: PlannedStep) -> CostEstimate:
    shape = step.shapes["folder"]
    return CostEstimate(shape, 100e-6 * shape.variant_count, 2500 * shape.variant_count)


@command(estimate_cost=estimate_cost)
def import_ld(
    executor: "Executor",
    folder: Annotated[PathInput, InputPath(InputContent.LD_PANEL)],
    *,
    out: OutputDataset,
    panel_size: int | None = None,
    build: str | None = None,
    workdir: WorkDirectory | None = None,
    overwrite: bool = False,
) -> "LdPanel":
    """Import a published LD reference panel of VIPRS, PRS-CS, PRS-CSx, GCTB, SBayesRC or LDpred2.

    The driver lists the variants. Tasks read the correlations, split blocks that are too large for a worker,
    and remove negative eigenvalues from blocks that are not positive definite.

    Args:
        folder: The directory with the unpacked panel of one ancestry.
        out: The LD dataset to write.
        panel_size: The number of samples that the panel's LD was estimated from, which sets how strongly a
            fit regularises it. Required for PRS-CS, PRS-CSx and LDpred2 panels, which do not store it.
        build: The genome build of the panel's positions, such as GRCh37 or GRCh38, if the panel does not
            declare it.
        overwrite: Replace an existing --out, which is otherwise an error.

    Returns:
        The LD dataset, which `fit` takes as `ld`.

    Example:
        prs-spark import-ld ldblk_1kg_eur --panel-size 503 --build GRCh37 --out eur_ld
    """
    from prs_spark.arguments.workspace import CommandWorkspace
    from prs_spark.engine.ld.published_panel import import_published_panel
    from prs_spark.formats.panels import open_panel
    from prs_spark.formats.sites import parse_build_option

    panel_directory = os.path.expanduser(folder)
    build = parse_build_option(build)
    with (
        CommandWorkspace(executor, workdir) as workspace,
        workspace.begin_ld_dataset(out, overwrite=overwrite) as transaction,
    ):
        return import_published_panel(
            transaction, panel_directory, open_panel(panel_directory), panel_size, build
        )
