"""`info`: a dataset's summary and provenance."""

from typing import TYPE_CHECKING, Any

from prs_spark.arguments.annotations import InputFile
from prs_spark.arguments.command import command

if TYPE_CHECKING:
    from prs_spark.datasets.base import Dataset
    from prs_spark.runtime.executor import Executor


def get_provenance(dataset: "Dataset") -> dict[str, Any]:
    """Return the format version, dataset version and provenance of `dataset`, without manual runs' marks."""
    from prs_spark.store.transaction import MANUAL_RUN

    manifest = dataset.manifest
    step_fingerprints = [
        fingerprint for fingerprint in manifest.provenance["steps"] if fingerprint != MANUAL_RUN
    ]
    versions = {"format_version": manifest.format_version, "generation": manifest.generation}
    return versions | {"provenance": manifest.provenance | {"steps": step_fingerprints}}


@command(get_details=get_provenance, repeats_problems=True)
def info(executor: "Executor", dataset: InputFile) -> "Dataset":
    """Open a dataset, and show its type, genome build, summary and provenance.

    Args:
        dataset: The path of the dataset to describe, of any type.

    Returns:
        The dataset, whose tables can then be read.

    Example:
        prs-spark info ukb_scores
    """
    from prs_spark.datasets.loader import open_dataset

    return open_dataset(executor, dataset)
