"""The manifest table: one row per commit, with the dataset's active partitions and their row counts."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from prs_spark.errors import InputError, require, translate_errors
from prs_spark.store.checksums import VerifiedProjection, append_checksums
from prs_spark.store.layout import FORMAT_VERSION, INT, LONG, STRING, TableLayout, build_in_predicate
from prs_spark.store.location import DatasetLocation, StoredTable
from prs_spark.store.table_io import TableIO, TableScan

MANIFEST_LAYOUT = TableLayout(
    {"generation": LONG, "format_version": INT, "kind": STRING, "build": STRING, "token": LONG}
    | dict.fromkeys(["live", "details", "summary", "provenance", "rows", "purge"], STRING),
    has_write_id=False,
)

_WRITE_ID_RANDOM_BITS = 32  # a write ID is the dataset version, followed by this many random bits
_JSON_COLUMNS = ("live", "details", "summary", "provenance", "rows")
_DELTA_APP_ID = "prs-spark"


@dataclass(frozen=True)
class DatasetManifest:
    """One row of the manifest table. The field names are its column names."""

    generation: int  # the dataset version, counted from 1
    format_version: int
    kind: str
    build: str | None
    token: int  # the write ID of the run that committed this version
    live: dict[str, dict[str, list[int]]]  # table -> partition column -> active values
    details: dict[str, Any]  # the metadata of the dataset type
    summary: dict[str, Any]
    provenance: dict[str, Any]
    rows: Mapping[str, list[list[int]]] | None  # table -> [write ID, group, row count]; None in format 1
    purge: str | None = None  # PURGE_DUE or PURGE_RUNNING, so that an interrupted purge is resumed


def create_write_id(dataset_version: int) -> int:
    """Return a random write ID for a run that will commit `dataset_version`. IDs sort by version."""
    return dataset_version << _WRITE_ID_RANDOM_BITS | secrets.randbits(_WRITE_ID_RANDOM_BITS)


def get_min_active_write_id(dataset_version: int) -> int:
    """Return the lowest write ID of any run that can still commit after `dataset_version` is committed."""
    return (dataset_version + 1) << _WRITE_ID_RANDOM_BITS


def get_manifest_table(location: DatasetLocation) -> StoredTable:
    return location.get_table("manifest", MANIFEST_LAYOUT)


def read_manifest(io: TableIO, location: DatasetLocation) -> DatasetManifest | None:
    """Return the manifest of the latest dataset version, or None if nothing was committed at `location`."""
    rows = _read_rows(io, location)
    return _decode_row(max(rows, key=lambda row: row["generation"])) if rows else None


def read_manifest_history(io: TableIO, location: DatasetLocation) -> list[DatasetManifest]:
    """Return the manifests of all dataset versions, in no particular order."""
    return [_decode_row(row) for row in _read_rows(io, location)]


def _read_rows(io: TableIO, location: DatasetLocation) -> list[dict[str, Any]]:
    """Return the verified rows of the manifest table. Reject a foreign table or a newer format version."""
    table = get_manifest_table(location)
    columns = io.get_column_names(table)
    if not columns:
        return []
    require(
        columns >= {"generation", "format_version", "token"},
        f"{location.path} is not a dataset: its table `manifest` was not written by prs-spark. Check the "
        "path.",
    )
    projection = VerifiedProjection.from_layout(
        location.path, "manifest", MANIFEST_LAYOUT, MANIFEST_LAYOUT.schema.names
    )
    with translate_errors():
        batches = list(io.read(TableScan(table, projection.scan_columns, {})))
    format_version = max(
        (value for batch in batches for value in batch["format_version"].to_pylist()), default=0
    )
    require(
        format_version <= FORMAT_VERSION,
        f"{location.path} has format version {format_version}, and this release reads up to "
        f"{FORMAT_VERSION}. Upgrade prs-spark.",
    )
    return [row for batch in projection.verify_checksums(batches) for row in batch.to_pylist()]


def _decode_row(row: dict[str, Any]) -> DatasetManifest:
    return DatasetManifest(**row | {name: json.loads(row[name] or "null") for name in _JSON_COLUMNS})


def _encode_rows(manifests: Sequence[DatasetManifest]) -> pa.RecordBatch:
    rows = [
        vars(manifest) | {name: json.dumps(getattr(manifest, name), default=str) for name in _JSON_COLUMNS}
        for manifest in manifests
    ]
    return append_checksums(MANIFEST_LAYOUT, pa.RecordBatch.from_pylist(rows, MANIFEST_LAYOUT.schema))


def replace_manifest_history(
    io: TableIO, location: DatasetLocation, manifests: Sequence[DatasetManifest], dataset_version: int
) -> None:
    """Overwrite the stored rows of the versions in `manifests`, which precede `dataset_version`."""
    table = get_manifest_table(location)
    io.delete_rows(table, build_in_predicate("generation", [manifest.generation for manifest in manifests]))
    io.append_idempotently(table, _encode_rows(manifests), f"{_DELTA_APP_ID}-history", dataset_version)


def publish_manifest(
    io: TableIO, location: DatasetLocation, proposed_manifest: DatasetManifest
) -> DatasetManifest | None:
    """Commit `proposed_manifest`. Return it as stored, or None if another run committed its version first."""
    batch = _encode_rows([proposed_manifest])
    # Delta accepts one write per transaction version, so only one of two runs commits this dataset version.
    io.append_idempotently(get_manifest_table(location), batch, _DELTA_APP_ID, proposed_manifest.generation)
    stored_manifest = read_manifest(io, location)
    return stored_manifest if stored_manifest and stored_manifest.token == proposed_manifest.token else None


def create_write_conflict_error(location: DatasetLocation) -> InputError:
    return InputError(f"Another run wrote {location.path} concurrently. Rerun the command after it finishes.")
