"""`check`: verification of a dataset's row counts and checksums."""

from typing import TYPE_CHECKING

from prs_spark.arguments.annotations import InputFile
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, PlannedStep

if TYPE_CHECKING:
    from prs_spark.datasets.base import Dataset
    from prs_spark.runtime.executor import Executor


def estimate_cost(step: PlannedStep) -> CostEstimate:
    shape = step.shapes["dataset"]
    return CostEstimate(shape, step.estimate_scan_seconds(shape) + 1e-6 * shape.variant_count)


@command(estimate_cost=estimate_cost, get_current_summary=lambda executor, options: None)
def check(executor: "Executor", dataset: InputFile) -> "Dataset":
    """Read every row of a dataset, and verify its row counts and checksums.

    Tasks read the tables, and nothing is written. A corrupt dataset is an error.

    Args:
        dataset: The path of the dataset to verify, of any type.

    Returns:
        The dataset, whose `summary` states what was verified and the row counts.

    Example:
        prs-spark check ukb
    """
    from prs_spark.datasets.loader import open_dataset
    from prs_spark.datasets.summary_types import CheckSummary
    from prs_spark.engine.verification import verify_tables
    from prs_spark.runtime.progress import track_task_progress

    opened_dataset = open_dataset(executor, dataset)
    with track_task_progress(executor, "Checking"):
        row_counts = verify_tables(opened_dataset)
    verified_description = "row counts; format 1 has no checksums"
    if opened_dataset.manifest.format_version > 1:
        verified_description = "row counts, and checksums of all rows written in format 2 or later"
    opened_dataset.summary = dict(CheckSummary(verified=verified_description, rows=row_counts))
    return opened_dataset
