"""The entries of `provenance.inputs`, which record what a dataset was computed from."""

import os
import re
from collections.abc import Mapping
from typing import Any

from prs_spark.formats.files import is_remote
from prs_spark.formats.genotypes import resolve_main_file
from prs_spark.store.catalog import split_catalog_name
from prs_spark.store.snapshot import DatasetSnapshot

GENOTYPE_EXTENSION_PATTERN = re.compile(
    r"\.(g?vcf|bcf|bed|bim|fam|pgen|pvar|psam|bgen|sample)\b", re.IGNORECASE
)


def describe_input(dataset: DatasetSnapshot) -> dict[str, Any]:
    """Return the entry for `dataset`. A temporary copy of a cohort is described as its original."""
    dataset_inputs = dataset.manifest.provenance["inputs"]
    if (
        dataset.kind == "cohort"
        and dataset_inputs
        and dataset_inputs[0]["path"] == dataset.label != dataset.path
    ):
        return dataset_inputs[0]
    return {
        "path": dataset.label,
        "generation": dataset.manifest.generation,
        "token": dataset.manifest.token,
        "is_dataset": dataset.label == dataset.path,
    }


def is_dataset_input(entry: Mapping[str, Any]) -> bool:
    """Return whether `entry` names a stored dataset, as opposed to files or a DataFrame."""
    if "is_dataset" in entry:
        return entry["is_dataset"]
    path = entry["path"]  # older entries lack the key
    if GENOTYPE_EXTENSION_PATTERN.search(os.path.basename(path)) or path.endswith(" more)"):
        return False
    return is_remote(path) or (
        bool(os.path.isabs(path) or split_catalog_name(path)) and not resolve_main_file(path)
    )
