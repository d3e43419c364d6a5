"""Opening a stored dataset as an instance of the class for its type."""

import os

from prs_spark.datasets.ancestry import AncestryDataset
from prs_spark.datasets.base import Dataset
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.ld_panel import LdPanel
from prs_spark.datasets.qc import QcDataset
from prs_spark.datasets.scores import ScoresDataset
from prs_spark.datasets.sumstats import SumstatsDataset
from prs_spark.datasets.weights import WeightsDataset
from prs_spark.errors import InputError
from prs_spark.runtime.executor import Executor
from prs_spark.store.backends import choose_io
from prs_spark.store.location import DatasetLocation
from prs_spark.store.manifest import read_manifest

DATASET_CLASSES_BY_KIND: dict[str, type[Dataset]] = {
    dataset_class.kind: dataset_class
    for dataset_class in (
        CohortDataset,
        SumstatsDataset,
        LdPanel,
        WeightsDataset,
        ScoresDataset,
        AncestryDataset,
        QcDataset,
    )
}


def find_dataset(executor: Executor, path: str | os.PathLike[str]) -> Dataset | None:
    """Open the dataset at `path`, or return None if no dataset has been committed there."""
    location = DatasetLocation.from_path(executor, path)
    io = choose_io(location)
    manifest = read_manifest(io, location)
    return DATASET_CLASSES_BY_KIND[manifest.kind](io, location, manifest) if manifest else None


def open_dataset(executor: Executor, path: str | os.PathLike[str]) -> Dataset:
    """Open the dataset at `path`, or raise an `InputError` if no dataset has been committed there."""
    dataset = find_dataset(executor, path)
    if dataset is None:
        raise InputError(
            f"{os.fspath(path)} is neither a file nor a finished dataset. "
            "Check the path, or run the command that writes it."
        )
    return dataset


def bind_dataset(executor: Executor, dataset: Dataset) -> Dataset:
    """Return the same version of `dataset`, for tasks that run on `executor`."""
    if dataset.executor.name == executor.name:
        return dataset
    location = DatasetLocation.from_path(executor, dataset.path)
    return type(dataset)(choose_io(location), location, dataset.stored_manifest)


def require_dataset_type[D: Dataset](dataset: Dataset, dataset_class: type[D]) -> D:
    """Return `dataset` if it is an instance of `dataset_class`, and otherwise raise an `InputError`."""
    if not isinstance(dataset, dataset_class):
        raise InputError(
            f"{dataset.label} is a {dataset.kind} dataset. Specify a {dataset_class.kind} dataset instead."
        )
    return dataset
