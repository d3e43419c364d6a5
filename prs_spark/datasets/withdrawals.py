"""Withdrawn participants, whom a dataset records by the hashes of their IDs."""

from typing import Any

import polars as pl

from prs_spark.datasets import sample_hashes
from prs_spark.datasets.base import SAMPLE_HASH_COLUMNS, Dataset
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.source_cohort import find_source_cohorts
from prs_spark.errors import require
from prs_spark.store.transaction import DatasetTransaction

_HASH_COLUMN_NAMES = list(SAMPLE_HASH_COLUMNS)
NO_WITHDRAWALS = pl.DataFrame(schema=dict.fromkeys(_HASH_COLUMN_NAMES, pl.Int64))


def hash_sample_ids(samples: pl.DataFrame) -> pl.DataFrame:
    """Return the `fid_hash` and `iid_hash` of `samples`, as rows of a `withdrawn` table."""
    return sample_hashes.hash_samples(samples, "").select(_HASH_COLUMN_NAMES)


def read_withdrawn_hashes(dataset: Dataset | None) -> pl.DataFrame:
    """Return the `withdrawn` table of `dataset`, or an empty one if `dataset` is None."""
    return NO_WITHDRAWALS if dataset is None else dataset.read("withdrawn")


def subtract_hashes(withdrawn_hashes: pl.DataFrame, excluded_hashes: pl.DataFrame) -> pl.DataFrame:
    """Return the distinct rows of `withdrawn_hashes` that are not in `excluded_hashes`."""
    return withdrawn_hashes.unique().join(excluded_hashes, _HASH_COLUMN_NAMES, how="anti")


def remove_returning_samples(withdrawn_hashes: pl.DataFrame, returning_hashes: pl.DataFrame) -> pl.DataFrame:
    """Return `withdrawn_hashes` without the rows that match `returning_hashes`, as in `match_hashes`."""
    returning_rows = sample_hashes.match_hashes(withdrawn_hashes, returning_hashes)["index"].implode()
    return withdrawn_hashes.filter(~pl.int_range(pl.len(), dtype=pl.UInt32).is_in(returning_rows))


def inherit_withdrawals(transaction: DatasetTransaction[Any], cohort: CohortDataset) -> pl.DataFrame:
    """Copy the withdrawals of `cohort` into the derived dataset that `transaction` writes.

    Existing rows of newly withdrawn samples are purged on commit. Return the hashes of all samples that are
    withdrawn from the derived dataset.
    """
    existing_hashes = read_withdrawn_hashes(transaction.previous_dataset)
    new_hashes = subtract_hashes(read_withdrawn_hashes(cohort), existing_hashes)
    if len(new_hashes):
        transaction.write("withdrawn", new_hashes)
        transaction.purges_on_commit |= transaction.previous_dataset is not None
    return pl.concat([existing_hashes, new_hashes])


def exclude_withdrawn_samples(
    withdrawn_hashes: pl.DataFrame, cohort: CohortDataset, samples: pl.DataFrame
) -> pl.DataFrame:
    """Return `samples` without those that were withdrawn from a derived dataset but are still in `cohort`.

    `withdrawn_hashes` are the withdrawals of the derived dataset.
    """
    excluded_hashes = subtract_hashes(withdrawn_hashes, read_withdrawn_hashes(cohort))
    retained_samples = samples.filter(~sample_hashes.get_membership_mask(excluded_hashes, samples))
    require(
        len(retained_samples),
        f"Every selected sample of {cohort.label} was withdrawn from --out. Check --keep.",
    )
    return retained_samples


def find_unapplied_withdrawals(result: Dataset, input_index: int = 0) -> pl.DataFrame:
    """Return the ID hashes that were withdrawn from the source cohort of `result`, but not from `result`.

    `input_index` is the position of that cohort among the inputs in the provenance of `result`.
    """
    if "withdrawn" not in result.layouts:  # this dataset type has no per-sample rows
        return NO_WITHDRAWALS
    source_cohorts = find_source_cohorts(result, input_index)
    cohort_hashes = pl.concat([NO_WITHDRAWALS, *map(read_withdrawn_hashes, source_cohorts)])
    return subtract_hashes(cohort_hashes, read_withdrawn_hashes(result))
