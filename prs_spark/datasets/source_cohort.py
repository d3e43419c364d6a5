"""Finding the cohort from which a dataset was computed, even after it was renamed or moved with it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prs_spark.datasets.base import Dataset
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.loader import find_dataset
from prs_spark.errors import CorruptDatasetError, require
from prs_spark.store.manifest import read_manifest_history
from prs_spark.store.provenance import is_dataset_input


def find_source_cohorts(result: Dataset, input_index: int) -> list[CohortDataset]:
    """Return the cohort that is input `input_index` of `result`, with any copies of it if it has moved.

    The list is empty if that input was a file or is detached. A cohort that cannot be found is an error,
    because its withdrawals could not be applied.
    """
    inputs = result.manifest.provenance["inputs"]
    if input_index >= len(inputs):
        return []
    cohort_input = inputs[input_index]
    if cohort_input.get("is_detached") or not is_dataset_input(cohort_input):
        return []
    cohort_path = cohort_input["path"]
    cohorts = _open_cohorts(result, [cohort_path], raise_if_corrupt=True)
    if not any(_has_commit(cohort, cohort_input) for cohort in cohorts):
        # Search the parent directories of both datasets for a cohort with the same commit.
        directories = {os.path.dirname(path) for path in (cohort_path, result.path) if os.path.isabs(path)}
        sibling_paths = [
            str(delta_log.parents[1])
            for directory in directories
            for delta_log in Path(directory).glob("*/genotypes/_delta_log")
        ]
        siblings = _open_cohorts(result, sibling_paths, raise_if_corrupt=False)
        cohorts += [cohort for cohort in siblings if _has_commit(cohort, cohort_input)]
    suggested_options = "--cohort PATH" if input_index == 0 else "--samples FILE --detach"
    require(
        cohorts,
        f"{result.label} was computed from the cohort {cohort_path}, which cannot be opened, so samples "
        f"that have withdrawn since cannot be excluded. If it has moved, run `prs-spark remove-samples "
        f"{result.label} {suggested_options}`. If it is deleted or inaccessible, use --detach, and apply "
        "later withdrawals to this dataset directly.",
    )
    return cohorts


def _open_cohorts(result: Dataset, paths: list[str], raise_if_corrupt: bool) -> list[CohortDataset]:
    """Open the readable cohorts among `paths` on the executor of `result`, and skip the other paths."""
    cohorts = []
    for path in paths:
        try:
            dataset = find_dataset(result.executor, path)
        except Exception as error:  # each storage backend has its own errors for denied access
            if raise_if_corrupt and isinstance(error, CorruptDatasetError):
                raise
            continue
        if isinstance(dataset, CohortDataset):
            cohorts.append(dataset)
    return cohorts


def _has_commit(cohort: CohortDataset, cohort_input: Mapping[str, Any]) -> bool:
    """Return whether the commit in the provenance entry `cohort_input` is in the history of `cohort`."""
    return cohort.manifest.token == cohort_input["token"] or any(
        manifest.token == cohort_input["token"]
        for manifest in read_manifest_history(cohort.io, cohort.location)
    )
