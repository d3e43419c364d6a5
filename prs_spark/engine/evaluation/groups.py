"""The groups of samples that are evaluated separately: by user-specified columns, and by ancestry."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from prs_spark.datasets.ancestry import AncestryDataset
from prs_spark.errors import InputError, require
from prs_spark.formats.phenotypes.reader import list_data_columns, read_covariates, read_labels
from prs_spark.formats.samples import locate_samples_or_raise

ALL_SAMPLES_GROUP = "all"
_MAX_LEVELS = 100


def group_samples_by_columns(
    column_names: Sequence[str], table_paths: Sequence[str], samples: pl.DataFrame
) -> dict[str, np.ndarray]:
    """Return the sample indices of each group, keyed by COLUMN=VALUE.

    Each column is read from the first of `table_paths` that has it.
    """
    indices_by_group = dict[str, np.ndarray]()
    columns_by_path = {path: list_data_columns(path) for path in table_paths}
    for name in column_names:
        path = next(
            (path for path in table_paths if name.lower() in map(str.lower, columns_by_path[path])), None
        )
        if path is None:
            choices = ", ".join([column for columns in columns_by_path.values() for column in columns][:30])
            raise InputError(
                f"--by {name} is not a column of {' or '.join(table_paths)}. Choose from: {choices}."
            )
        labels = read_labels(path, name, samples)
        require(
            labels.n_unique() <= _MAX_LEVELS,
            f"{path}: {name} has {labels.n_unique():,} distinct values. Give --by a column with at most "
            f"{_MAX_LEVELS}.",
        )
        indices_by_group |= {
            f"{name}={label}": sample_indices
            for label, sample_indices in _group_indices_by_label(labels).items()
        }
    return indices_by_group


def _group_indices_by_label(labels: pl.Series) -> dict[str, np.ndarray]:
    return {
        label: np.flatnonzero((labels == label).fill_null(False))
        for label in labels.drop_nulls().unique().sort()
    }


@dataclass(frozen=True)
class SampleAncestries:
    """Each sample's ancestry group and principal components."""

    labels: pl.Series
    pcs: np.ndarray  # (samples, PCs)

    @cached_property
    def indices_by_group(self) -> dict[str, np.ndarray]:
        return _group_indices_by_label(
            self.labels.replace(ALL_SAMPLES_GROUP, f"ancestry={ALL_SAMPLES_GROUP}")
        )

    def select_samples(self, sample_mask: np.ndarray) -> "SampleAncestries":
        return SampleAncestries(self.labels.filter(sample_mask), self.pcs[sample_mask])

    @staticmethod
    def read(path: str, dataset: AncestryDataset | None, samples: pl.DataFrame) -> "SampleAncestries":
        """Read the ancestries of `samples` from `dataset` or, if that is None, from the table at `path`."""
        if dataset is None:
            pc_columns = [
                name for name in list_data_columns(path) if name[:2].upper() == "PC" and name[2:].isdigit()
            ]
            require(pc_columns, f"{path} has no columns PC1, PC2 and so on. Give the output of `ancestry`.")
            labels = read_labels(path, "group", samples)
            pcs = read_covariates(path, samples, numeric_names=pc_columns)
        else:
            ancestry_rows = dataset.read("samples", ["fid", "iid", "group", "pcs"])
            ancestry_rows = ancestry_rows.with_columns(
                row=locate_samples_or_raise(path, ancestry_rows, samples)
            )
            ancestry_rows = (
                pl.DataFrame({"row": np.arange(len(samples))})
                .join(ancestry_rows, "row", how="left")
                .sort("row")
            )
            labels = ancestry_rows["group"]
            pcs = dataset.get_pc_matrix(ancestry_rows)
        return SampleAncestries(labels, pcs)

    def compute_centroid_distance(self, first_group: str, second_group: str) -> float:
        """Return the Euclidean distance between the mean PCs of two groups."""
        first_centroid, second_centroid = (
            np.ma.masked_invalid(self.pcs[self.indices_by_group[group]]).mean(axis=0)
            for group in (first_group, second_group)
        )
        return float(np.linalg.norm((first_centroid - second_centroid).filled(np.nan)))
