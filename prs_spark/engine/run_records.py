"""Redaction of withdrawn sample IDs from the JSON files in a pipeline's `_runs` directory."""

import hashlib
import json
import os
from typing import Any

from prs_spark.datasets.base import Dataset
from prs_spark.formats import files
from prs_spark.formats.output import open_atomic_writer
from prs_spark.store.redaction import SampleIdRedactor
from prs_spark.store.transaction import MANUAL_RUN

_MARKER_NAME = "_redacted.json"  # the digest of the hashes that the timestamped records were redacted with


def read_json(path: str, default: Any = None) -> Any:
    """Return the contents of the JSON file `path`, or `default` if it does not exist."""
    if not files.exists(path):
        return default
    with files.open_for_reading(path) as file:
        return json.load(file)


def write_json(path: str, value: Any) -> None:
    with open_atomic_writer(path) as stream:
        stream.write(json.dumps(value, indent=1, default=str).encode())


def find_record_directories(dataset: Dataset) -> set[str]:
    """Return the `_runs` directories of the pipelines that may have written `dataset`."""
    provenance = dataset.manifest.provenance
    directories = set(provenance.get("run_records", ()))
    if set(provenance["steps"]) - {MANUAL_RUN} and not dataset.location.is_catalog_name:
        directories.add(f"{os.path.dirname(dataset.path)}/_runs")
    return directories


def redact_run_records(directory: str, redactor: SampleIdRedactor) -> None:
    """Rewrite the JSON files in `directory` that contain a sample ID known to `redactor`.

    Timestamped records are skipped if they were already redacted with the same IDs.
    """
    if not redactor.iid_hashes or not files.is_directory(directory):
        return
    marker_path = f"{directory}/{_MARKER_NAME}"
    marker = {"digest": hashlib.sha256(str(sorted(redactor.iid_hashes)).encode()).hexdigest()}
    has_new_hashes = read_json(marker_path) != marker
    timestamped_paths = set(files.match_directory_entries(directory, "[0-9]*T*Z-*.json"))
    for path in files.match_directory_entries(directory, "*.json"):
        if has_new_hashes or path not in timestamped_paths:
            contents = read_json(path)
            if (redacted := redactor.redact_json(contents)) != contents:
                write_json(path, redacted)
    if has_new_hashes:
        write_json(marker_path, marker)
