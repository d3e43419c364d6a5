"""`remove-samples`: removal of withdrawn participants from a cohort, scores, ancestry or QC dataset."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from prs_spark import temporary
from prs_spark.arguments.annotations import InputFile, InputPath, ModifiedDataset
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, PlannedStep
from prs_spark.errors import require
from prs_spark.formats.files import IdsInput, to_optional_path

if TYPE_CHECKING:
    from prs_spark.datasets.base import Dataset
    from prs_spark.runtime.executor import Executor
    from prs_spark.store.redaction import SampleIdRedactor


def estimate_cost(step: PlannedStep) -> CostEstimate:
    return step.estimate_cohort_rewrite(step.shapes["dataset"])


def get_current_summary(executor: "Executor", options: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the removal's summary if the dataset has applied and recorded all withdrawals, or else None."""
    from prs_spark.datasets.loader import open_dataset
    from prs_spark.engine.sample_removal import RemovalPlan, SampleDataset
    from prs_spark.store.purge import redact_history

    if "samples" not in options:
        return None
    dataset = open_dataset(executor, options["dataset"])
    if not isinstance(dataset, SampleDataset):
        return None
    removal_plan = RemovalPlan.from_sample_list(
        dataset,
        options["samples"],
        options.get("allow_return", False),
        options.get("cohort"),
        options.get("detach", False),
    )
    needs_redaction = options.get("vacuum", True) and redact_history(dataset, removal_plan.redactor)
    return None if removal_plan.has_changes or needs_redaction else dict(removal_plan.build_summary())


@command(estimate_cost=estimate_cost, get_current_summary=get_current_summary, records_withdrawals=True)
def remove_samples(
    executor: "Executor",
    dataset: ModifiedDataset,
    *,
    samples: Annotated[IdsInput, InputPath()] | None = None,
    vacuum: bool = True,
    allow_return: bool = False,
    cohort: InputFile | None = None,
    detach: bool = False,
) -> "Dataset":
    """Withdraw samples from a cohort, scores, ancestry or QC dataset. No other sample's score changes.

    Their data is deleted from the disk, and their IDs are redacted from stored file names and a pipeline's
    run records. Hashes of their IDs are kept, so that later runs exclude them too.

    Args:
        dataset: The cohort, scores, ancestry or QC dataset to modify in place. In a dataset of another type,
            only stored file names are redacted.
        samples: The samples to withdraw: a file with an IID, or an FID and IID, on each line. Without it,
            only replaced data files are deleted.
        vacuum: Delete the replaced data files, which Delta's history would otherwise retain with the samples'
            data. On by default.
        allow_return: Remove the samples without recording a withdrawal, so that they can be imported again,
            as after repeated genotyping. It also clears their earlier withdrawals.
        cohort: The new path of the cohort that the dataset was computed from, if it has moved. The path is
            recorded, and the cohort's withdrawals are applied.
        detach: Stop looking up withdrawals in the source cohort, because it is deleted or inaccessible. Later
            withdrawals must then be applied to this dataset directly.

    Returns:
        The updated dataset, whose `summary` reports the removal.

    Example:
        prs-spark remove-samples ukb --samples withdrawn.txt
    """
    from prs_spark.datasets import withdrawals
    from prs_spark.datasets.cohort import CohortDataset
    from prs_spark.datasets.loader import open_dataset
    from prs_spark.datasets.summary_types import RemovalSummary
    from prs_spark.datasets.weights import WeightsDataset
    from prs_spark.engine.run_records import find_record_directories, redact_run_records
    from prs_spark.engine.sample_removal import (
        RemovalPlan,
        SampleDataset,
        commit_removal,
        drop_run_specific_keys,
        read_withdrawal_list,
        redact_labels,
    )
    from prs_spark.runtime.progress import track_task_progress
    from prs_spark.store.redaction import SampleIdRedactor

    require(samples or vacuum or cohort or detach, "Nothing to do. Name the samples with --samples.")
    require(samples or not allow_return, "--allow-return applies to listed samples. Add --samples.")
    require(not (cohort and (detach or allow_return)), "--cohort excludes --detach and --allow-return.")
    target_dataset = open_dataset(executor, dataset)
    has_source_cohort = isinstance(target_dataset, SampleDataset) and not isinstance(
        target_dataset, CohortDataset
    )
    require(
        not (cohort or detach) or has_source_cohort,
        f"--cohort and --detach apply to scores, ancestry and QC, not to a {target_dataset.kind} dataset.",
    )
    sample_list_path = to_optional_path(samples)
    removal_summary: RemovalSummary = {}
    with track_task_progress(executor, "Removing samples"):
        if isinstance(target_dataset, SampleDataset):
            removal_plan = RemovalPlan.from_sample_list(
                target_dataset, sample_list_path, allow_return, to_optional_path(cohort), detach
            )
            redactor = removal_plan.redactor
            removal_summary = removal_plan.build_summary() if samples or cohort else {}
            if removal_plan.has_changes:
                target_dataset = commit_removal(removal_plan, vacuum)
            elif vacuum:
                target_dataset = _purge_under_lease(target_dataset, redactor)
        else:
            require(
                samples and vacuum and not allow_return,
                f"{target_dataset.label} holds no samples. To redact IDs from its file names, give --samples "
                "alone.",
            )
            withdrawn_hashes = withdrawals.hash_sample_ids(read_withdrawal_list(sample_list_path))
            redactor = SampleIdRedactor(withdrawn_hashes["iid_hash"])
            if isinstance(target_dataset, WeightsDataset):
                target_dataset = redact_labels(target_dataset, redactor)
            target_dataset = _purge_under_lease(target_dataset, redactor)
    for directory in find_record_directories(target_dataset):
        redact_run_records(directory, redactor)
    temporary.remove_abandoned_directories()
    # The IDs that were not found are shown, and not stored.
    target_dataset.summary = drop_run_specific_keys(target_dataset.summary) | removal_summary
    return target_dataset


def _purge_under_lease(dataset: "Dataset", redactor: "SampleIdRedactor") -> "Dataset":
    """Delete the replaced files of `dataset` and redact its history, while holding a writer lease."""
    from prs_spark.store.lease import WriterLease
    from prs_spark.store.purge import purge_dataset

    with WriterLease(dataset.location) as lease:
        lease.acquire()
        return purge_dataset(dataset, redactor)
