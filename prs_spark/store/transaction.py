"""Atomic writes of a dataset, which become visible in one final commit.

Delta has no transaction across tables. A run therefore appends rows under its own write ID, the partition
column `part`, and no reader sees them until the run adds a manifest row that references that ID. Replaced
partitions are deleted afterwards. No reader depends on an old table version, so OPTIMIZE and VACUUM are safe.
"""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from typing import Any, Self

import polars as pl
import pyarrow as pa

from prs_spark.errors import require
from prs_spark.runtime.executor import Executor, TaskGraph
from prs_spark.store.backends import choose_io
from prs_spark.store.checksums import append_checksums
from prs_spark.store.concurrency import run_independent_operations
from prs_spark.store.layout import FORMAT_VERSION, TableLayout
from prs_spark.store.lease import WriterLease
from prs_spark.store.location import DatasetLocation
from prs_spark.store.manifest import (
    DatasetManifest,
    create_write_conflict_error,
    create_write_id,
    get_manifest_table,
    publish_manifest,
    read_manifest,
)
from prs_spark.store.ownership import find_owned_tables, validate_empty_location
from prs_spark.store.provenance import describe_input
from prs_spark.store.purge import PURGE_DUE, PURGE_RUNNING, delete_stale_partitions, purge_dataset
from prs_spark.store.redaction import SampleIdRedactor
from prs_spark.store.rollback import delete_empty_dataset, delete_uncommitted_write
from prs_spark.store.snapshot import DatasetSnapshot, filter_active_row_counts

MANUAL_RUN = "-"
STEP_FINGERPRINT = ContextVar("STEP_FINGERPRINT", default=MANUAL_RUN)  # of the running pipeline step
# The `_runs` directory of the running pipeline.
RUN_RECORD_DIRECTORIES = ContextVar[tuple[str, ...]]("RUN_RECORD_DIRECTORIES", default=())


class SchemaMismatchError(Exception):
    """A frame does not match its table's schema, which is a bug and not an input error."""


def conform_to_schema(frame: pl.DataFrame, schema: pa.Schema) -> pa.Table:
    """Select the columns of `schema` from `frame`, and cast them to its types.

    Raises:
        SchemaMismatchError: If `frame` lacks a column. A column without values must be explicitly null.
    """
    if missing_columns := [name for name in schema.names if name not in frame.columns]:
        raise SchemaMismatchError(
            f"The table's schema requires the columns {missing_columns}, but the frame has {frame.columns}."
        )
    return frame.select(schema.names).to_arrow().cast(schema)


class DatasetTransaction[S: DatasetSnapshot]:
    """Writes the next version of a dataset. Use it as a context manager, and finish with `commit`.

    With `extend`, the stored rows stay active. Otherwise they are replaced, which requires `overwrite`. The
    table of withdrawn samples is retained in both cases.
    """

    def __init__(
        self,
        executor: Executor,
        output_path: str | os.PathLike[str],
        dataset_class: type[S],
        *,
        overwrite: bool = False,
        extend: bool = False,
    ) -> None:
        self.executor = executor
        self.location = DatasetLocation.from_path(executor, output_path)
        self._dataset_class = dataset_class
        self._lease = WriterLease(self.location)
        self._io = choose_io(self.location)
        self._tables_by_name = {table.name: table for table in dataset_class.list_tables(self.location)}
        previous_manifest = read_manifest(self._io, self.location)
        if previous_manifest:
            _validate_replaceable(
                previous_manifest, os.fspath(output_path), dataset_class, overwrite or extend
            )
        self._was_initialised = bool(
            previous_manifest or self._io.get_column_names(get_manifest_table(self.location))
        )
        self._has_started_writing = False
        self._has_manifest_table = self._was_initialised
        self._initialisation_lock = threading.Lock()  # different tables may be written concurrently
        self._existing_tables = []
        if self._was_initialised:
            self._existing_tables = find_owned_tables(self._io, list(self._tables_by_name.values()))
        else:
            validate_empty_location(self._io, self.location, list(self._tables_by_name.values()))
        self._creates_directory = self.location.is_on_local_disk and not os.path.exists(self.location.path)
        self._may_be_published = False

        self.previous_dataset = (
            dataset_class(self._io, self.location, previous_manifest) if previous_manifest else None
        )
        self.is_extension = extend
        self.base_dataset = self.previous_dataset if extend else None
        self.dataset_version = previous_manifest.generation + 1 if previous_manifest else 1
        self.write_id = create_write_id(self.dataset_version)
        # The commit resumes a purge that an earlier run did not finish.
        self.purges_on_commit = bool(previous_manifest and previous_manifest.purge)
        previous_partitions = previous_manifest.live if previous_manifest else {}
        self.active_partitions = {
            name: dict(partitions)
            for name, partitions in previous_partitions.items()
            if extend or name == "withdrawn"
        }
        # For each table that this run wrote to, its row counts by group, or None if they are not yet counted.
        self._row_counts_by_table: dict[str, Counter[int] | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._lease:
            if error_type and self._has_started_writing:
                # The user must see the original error, and a later commit deletes any remaining rows.
                with suppress(Exception):
                    if not self._may_be_published or self._failed_to_publish(error_type):
                        self._roll_back()

    def _failed_to_publish(self, error_type: type[BaseException]) -> bool:
        """Return whether it is certain that the manifest was not committed, as after a full disk.

        That is known only on a local disk. Elsewhere, or after an interrupt, the commit may be in progress.
        """
        if not (self.location.is_on_local_disk and issubclass(error_type, Exception)):
            return False
        stored_manifest = read_manifest(self._io, self.location)
        return stored_manifest is None or stored_manifest.generation < self.dataset_version

    def write(self, table_name: str, frames: pl.DataFrame | Iterable[pl.DataFrame]) -> None:
        """Append `frames`, a single frame or a lazy sequence of them, to the table from the driver."""
        self._initialise_dataset()
        table = self._tables_by_name[table_name]
        row_counts_by_group = Counter[int]()
        batches = _iter_checksummed_batches(
            table.layout, [frames] if isinstance(frames, pl.DataFrame) else frames, row_counts_by_group
        )
        if self._io.append(table, self.write_id, batches, "zstd"):
            self._register_write(table_name, row_counts_by_group)

    def overwrite_table(self, table_name: str, frames: pl.DataFrame | Iterable[pl.DataFrame]) -> None:
        """Write `frames` like `write`, replacing the table's stored rows."""
        self.active_partitions.pop(table_name, None)
        self.write(table_name, frames)

    def write_from_tasks(
        self, table_name: str, task_graph: TaskGraph, compression: str = "zstd", row_count: int | None = None
    ) -> None:
        """Append the items of `task_graph`, which are batches of one table partition each.

        For a table without a `count_group_column`, passing the total `row_count` saves counting the rows at
        the commit.
        """
        self._initialise_dataset()
        table = self._tables_by_name[table_name]
        task_graph = task_graph.map(partial(append_checksums, table.layout))
        if self._io.append_from_tasks(table, self.write_id, task_graph, compression):
            self._register_write(table_name, None if row_count is None else Counter({0: row_count}))

    def delete_written_rows(self, table_name: str, condition: str) -> None:
        """Delete the rows that this run wrote to the table and that match the SQL `condition`."""
        self._io.delete_rows(self._tables_by_name[table_name], f"part = {self.write_id} AND {condition}")
        self._row_counts_by_table[table_name] = None

    def get_uncommitted_snapshot(self, metadata: Any = None) -> S:
        """Return the dataset as a commit would make it, so that this run can read its own rows."""
        return self._dataset_class(self._io, self.location, self._build_manifest(None, metadata, {}, {}, {}))

    def commit(
        self,
        *,
        build: str | None,
        metadata: Any,
        summary: Mapping[str, Any],
        options: dict[str, Any],
        inputs: Sequence[DatasetSnapshot] = (),
    ) -> S:
        """Record the provenance, commit the new dataset version, and return it.

        Args:
            build: The genome build, if the dataset has one.
            metadata: An instance of the dataset type's metadata dataclass.
            summary: The values that are shown to users.
            options: The command's options, for the provenance.
            inputs: The datasets that were read. The commit fails if any of their rows were replaced.
        """
        run_independent_operations(self._io, [dataset.verify_unchanged for dataset in inputs])
        provenance = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "prs_spark": version("prs-spark"),
            "spark": self.executor.spark_version,
            "options": options,
            "steps": [
                *(self.base_dataset.manifest.provenance["steps"] if self.base_dataset else []),
                STEP_FINGERPRINT.get(),
            ],
            "inputs": [describe_input(dataset) for dataset in inputs],
        }
        previous_run_records = (
            self.previous_dataset.manifest.provenance.get("run_records", ()) if self.previous_dataset else ()
        )
        if run_records := sorted({*previous_run_records, *RUN_RECORD_DIRECTORIES.get()}):
            provenance["run_records"] = run_records
        return self.commit_with_provenance(build, metadata, summary, provenance)

    def commit_with_provenance(
        self, build: str | None, metadata: Any, summary: Mapping[str, Any], provenance: dict[str, Any]
    ) -> S:
        """Commit like `commit`, with the supplied `provenance`, and then delete or purge replaced rows."""
        row_counts = {name: self._get_active_row_counts(name) for name in self.active_partitions}
        redactor = SampleIdRedactor.from_dataset(self.get_uncommitted_snapshot())
        proposed_manifest = redactor.redact_manifest(
            self._build_manifest(build, metadata, summary, provenance, row_counts)
        )
        self._lease.acquire()
        self._initialise_dataset()
        self._may_be_published = True
        manifest = publish_manifest(self._io, self.location, proposed_manifest)
        if manifest is None:
            self._may_be_published = False
            raise create_write_conflict_error(self.location)
        dataset = self._dataset_class(self._io, self.location, manifest)
        if self.purges_on_commit:
            return purge_dataset(dataset, redactor)
        delete_stale_partitions(dataset, self._existing_tables)
        return dataset

    def _build_manifest(
        self,
        build: str | None,
        metadata: Any,
        summary: Mapping[str, Any],
        provenance: dict[str, Any],
        row_counts: dict[str, list[list[int]]],
    ) -> DatasetManifest:
        return DatasetManifest(
            generation=self.dataset_version,
            format_version=FORMAT_VERSION,
            kind=self._dataset_class.kind,
            build=build,
            token=self.write_id,
            live=self.active_partitions,
            details=asdict(metadata) if metadata else {},
            summary=dict(summary),
            provenance=provenance,
            rows=row_counts,
            purge=PURGE_DUE if self.purges_on_commit else None,
        )

    def _register_write(self, table_name: str, row_counts: Counter[int] | None) -> None:
        """Mark this run's write ID as active in the table, and add its `row_counts` (None if unknown)."""
        partitions = self.active_partitions.setdefault(table_name, {})
        partitions["part"] = sorted({*partitions.get("part", ()), self.write_id})
        previous_counts = self._row_counts_by_table.get(table_name, Counter())
        self._row_counts_by_table[table_name] = (
            None if previous_counts is None or row_counts is None else previous_counts + row_counts
        )

    def _get_active_row_counts(self, table_name: str) -> list[list[int]]:
        """Return [write ID, group, row count] for the table's active rows, from this run and earlier ones."""
        partitions = self.active_partitions[table_name]
        entries = []
        if self.previous_dataset and partitions["part"] != [self.write_id]:
            entries = _get_recorded_row_counts(self.previous_dataset, table_name)
        if self.write_id in partitions["part"]:
            row_counts: dict[int, int] | None = self._row_counts_by_table[table_name]
            if row_counts is None:
                row_counts = self.get_uncommitted_snapshot().count_stored_rows(
                    table_name, {"part": [self.write_id]}
                )
            entries += [[self.write_id, group, row_count] for group, row_count in row_counts.items()]
        return filter_active_row_counts(entries, partitions, self._tables_by_name[table_name].layout)

    def _initialise_dataset(self) -> None:
        """Acquire the lease, and create the manifest table if it does not exist.

        The manifest table is created before any other, so that the files of a killed run are recognised as a
        dataset.
        """
        with self._initialisation_lock:
            self._lease.acquire_unless_recent()
            self._has_started_writing = True
            if not self._has_manifest_table:
                self._io.create_table(get_manifest_table(self.location))
                self._has_manifest_table = True

    def _roll_back(self) -> None:
        """Delete this run's rows, and on a local disk also the tables and directories that become empty."""
        is_new_local_dataset = (
            self.location.is_on_local_disk
            and self.dataset_version == 1
            and not read_manifest(self._io, self.location)
        )
        created_table_names = (
            self._tables_by_name.keys() - {table.name for table in self._existing_tables}
            if is_new_local_dataset
            else set()
        )
        delete_uncommitted_write(
            self._io,
            list(self._tables_by_name.values()),
            self.write_id,
            self._row_counts_by_table.keys(),
            created_table_names,
        )
        if is_new_local_dataset and not self._was_initialised:
            delete_empty_dataset(self.location, self._creates_directory)


def _validate_replaceable(
    previous_manifest: DatasetManifest,
    output_path: str,
    dataset_class: type[DatasetSnapshot],
    may_modify: bool,
) -> None:
    """Reject an existing dataset of another type, one that is being purged, or any unless `may_modify`."""
    require(
        previous_manifest.kind == dataset_class.kind,
        f"{output_path} holds a {previous_manifest.kind} dataset. Choose another --out.",
    )
    require(
        may_modify,
        f"{output_path} exists. Choose another --out, or add --overwrite{dataset_class.extend_option_hint}.",
    )
    require(
        previous_manifest.purge != PURGE_RUNNING,
        f"{output_path} is being purged of withdrawn samples. Wait for the purge to finish, or if it was "
        f"interrupted, resume it with: prs-spark remove-samples {output_path}",
    )


def _iter_checksummed_batches(
    layout: TableLayout, frames: Iterable[pl.DataFrame], row_counts_by_group: Counter[int]
) -> Iterator[pa.RecordBatch]:
    """Yield `frames` as batches with checksums, and add their row counts to `row_counts_by_group`."""
    for frame in frames:
        for chunk in frame.iter_slices(1 << 17):
            if layout.count_group_column:
                row_counts_by_group.update(dict(chunk[layout.count_group_column].value_counts().rows()))
            else:
                row_counts_by_group.update({0: len(chunk)})
            for batch in conform_to_schema(chunk, layout.schema).to_batches():
                yield append_checksums(layout, batch)


def _get_recorded_row_counts(dataset: DatasetSnapshot, table_name: str) -> list[list[int]]:
    """Return the table's entries [write ID, group, row count]. If the manifest has none, count its rows."""
    if (recorded_entries := (dataset.manifest.rows or {}).get(table_name)) is not None:
        return list(recorded_entries)
    write_id = dataset.manifest.live[table_name]["part"][0]
    return [
        [write_id, group, row_count] for group, row_count in dataset.count_stored_rows(table_name).items()
    ]
