"""Removal of replaced rows: from the Delta logs after each commit, and from storage after a withdrawal."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from prs_spark.store.backends import choose_io
from prs_spark.store.concurrency import run_independent_operations
from prs_spark.store.layout import build_in_predicate
from prs_spark.store.location import StoredTable
from prs_spark.store.manifest import (
    DatasetManifest,
    create_write_conflict_error,
    create_write_id,
    get_manifest_table,
    get_min_active_write_id,
    publish_manifest,
    read_manifest_history,
    replace_manifest_history,
)
from prs_spark.store.ownership import find_owned_tables
from prs_spark.store.redaction import SampleIdRedactor
from prs_spark.store.snapshot import DatasetSnapshot

PURGE_DUE = "due"
PURGE_RUNNING = "running"


def delete_stale_partitions(dataset: DatasetSnapshot, tables: Sequence[StoredTable]) -> None:
    """Remove replaced rows and those of failed runs from the logs of `tables`. Their files remain."""
    delete_operations = []
    for table in tables:
        active_partitions = dataset.manifest.live.get(table.name, {"part": []})
        if dataset.io.may_have_stale_partitions(table, active_partitions):
            active_predicate = " AND ".join(
                build_in_predicate(column, values) for column, values in active_partitions.items()
            )
            condition = (
                f"NOT ({active_predicate}) AND part < {get_min_active_write_id(dataset.manifest.generation)}"
            )
            delete_operations.append(partial(dataset.io.delete_rows, table, condition))
    run_independent_operations(dataset.io, delete_operations)


def purge_dataset[S: DatasetSnapshot](dataset: S, redactor: SampleIdRedactor | None = None) -> S:
    """Delete the files of replaced rows, and redact withdrawn sample IDs in every version of the manifest.

    Files of an active writer, and files that prs-spark did not write, are not deleted. `redactor` defaults to
    that of `dataset`. Return the purged dataset.
    """
    io = dataset.io
    redactor = redactor or SampleIdRedactor.from_dataset(dataset)
    tables = find_owned_tables(io, dataset.list_tables(dataset.location))
    redacted_history = redact_history(dataset, redactor)
    # Spark's VACUUM takes seconds, so it runs on the manifest only if this or an interrupted purge rewrote
    # it.
    vacuums_manifest = (
        io.vacuum_skips_active_writes or redacted_history or dataset.manifest.purge == PURGE_RUNNING
    )
    vacuumed_tables = [*tables, get_manifest_table(dataset.location)] if vacuums_manifest else tables
    io.validate_vacuum(vacuumed_tables)
    delete_stale_partitions(dataset, tables)
    if not io.vacuum_skips_active_writes:  # PURGE_RUNNING blocks other writers during the vacuum
        dataset = _commit_purge_state(dataset, PURGE_RUNNING, redactor)
    elif redacted_history:
        dataset = _commit_purge_state(dataset, PURGE_DUE, redactor)
    if redacted_history:
        replace_manifest_history(io, dataset.location, redacted_history, dataset.manifest.generation)
    io.vacuum_tables(vacuumed_tables, get_min_active_write_id(dataset.manifest.generation))
    return _commit_purge_state(dataset, None, redactor)


def redact_history(dataset: DatasetSnapshot, redactor: SampleIdRedactor) -> list[DatasetManifest]:
    """Return the redacted form of each stored manifest of `dataset` that contains an ID of `redactor`."""
    history = read_manifest_history(dataset.io, dataset.location) if redactor.iid_hashes else []
    return [
        redacted_manifest
        for manifest in history
        if manifest.generation <= dataset.manifest.generation
        and (redacted_manifest := redactor.redact_manifest(manifest)) != manifest
    ]


def erase_tables(tables: Sequence[StoredTable]) -> None:
    """Delete all rows and data files of `tables`, which belong to one temporary dataset."""
    io = choose_io(tables[0].location)
    existing_tables = [table for table in tables if io.get_column_names(table)]
    for table in existing_tables:
        io.delete_rows(table, "true")
    io.vacuum_tables(existing_tables, sys.maxsize)


def _commit_purge_state[S: DatasetSnapshot](dataset: S, state: str | None, redactor: SampleIdRedactor) -> S:
    """Commit a redacted manifest with the purge `state`, unless it would equal the current manifest."""
    updated_manifest = replace(redactor.redact_manifest(dataset.stored_manifest), purge=state)
    if updated_manifest == dataset.stored_manifest:
        return dataset
    dataset_version = dataset.manifest.generation + 1
    proposed_manifest = replace(
        updated_manifest, generation=dataset_version, token=create_write_id(dataset_version)
    )
    manifest = publish_manifest(dataset.io, dataset.location, proposed_manifest)
    if manifest is None:
        raise create_write_conflict_error(dataset.location)
    return type(dataset)(dataset.io, dataset.location, manifest)
