"""`upgrade`: conversion of a cohort to the newest storage format."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from prs_spark.arguments.annotations import ModifiedDataset
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, PlannedStep

if TYPE_CHECKING:
    from prs_spark.datasets.cohort import CohortDataset
    from prs_spark.runtime.executor import Executor


def estimate_cost(step: PlannedStep) -> CostEstimate:
    return step.estimate_cohort_rewrite(step.shapes["cohort"])


def get_current_summary(executor: "Executor", options: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the cohort's summary if it has no shard to merge or to rewrite, or else None."""
    from prs_spark.datasets.cohort import CohortDataset
    from prs_spark.datasets.loader import open_dataset, require_dataset_type
    from prs_spark.engine.upgrade import find_shards_to_rewrite

    cohort = require_dataset_type(open_dataset(executor, options["cohort"]), CohortDataset)
    return None if find_shards_to_rewrite(cohort) else cohort.summary


@command(estimate_cost=estimate_cost, get_current_summary=get_current_summary)
def upgrade(executor: "Executor", cohort: ModifiedDataset) -> "CohortDataset":
    """Rewrite a cohort in the newest storage format, and merge its small batches. No score changes.

    The change is one atomic commit. Shards that need neither rewriting nor merging are not touched.

    Args:
        cohort: The cohort dataset to upgrade in place.

    Returns:
        The upgraded cohort dataset, whose `summary` counts the rewritten shards.

    Example:
        prs-spark upgrade ukb
    """
    from prs_spark.datasets.cohort import CohortDataset
    from prs_spark.datasets.loader import open_dataset, require_dataset_type
    from prs_spark.datasets.summary_types import UpgradeSummary
    from prs_spark.engine.upgrade import find_shards_to_rewrite, upgrade_cohort
    from prs_spark.runtime.progress import track_task_progress

    cohort_dataset = require_dataset_type(open_dataset(executor, cohort), CohortDataset)
    initial_shard_count = len(cohort_dataset.meta.shards)
    rewritten_shard_count = sum(map(len, find_shards_to_rewrite(cohort_dataset)))
    notes = ["It is up to date, so nothing was written."]
    if rewritten_shard_count:
        with track_task_progress(executor, "Upgrading"):
            cohort_dataset = upgrade_cohort(cohort_dataset)
        notes = [
            f"Delta keeps the replaced files. To delete them: prs-spark remove-samples {cohort_dataset.label}"
        ]
    shard_counts = {
        "before": initial_shard_count,
        "rewritten": rewritten_shard_count,
        "now": len(cohort_dataset.meta.shards),
    }
    cohort_dataset.summary = cohort_dataset.summary | UpgradeSummary(shards=shard_counts, notes=notes)
    return cohort_dataset
