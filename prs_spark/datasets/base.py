"""The base class of datasets, and the column groups that their tables share."""

from typing import TYPE_CHECKING, Self, overload

from prs_spark.datasets.format1 import convert_manifest
from prs_spark.datasets.summary import CommandResult
from prs_spark.store.layout import INT, LONG, STRING, TableLayout
from prs_spark.store.location import DatasetLocation
from prs_spark.store.manifest import DatasetManifest
from prs_spark.store.snapshot import DatasetSnapshot
from prs_spark.store.table_io import TableIO

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

SITE_COLUMNS = {"chrom": STRING, "pos": INT, "id": STRING, "effect_allele": STRING, "other_allele": STRING}
SAMPLE_COLUMNS = {"sample": INT, "fid": STRING, "iid": STRING}
REJECTED_ROW_COLUMNS = {"file": STRING, "line": LONG, **SITE_COLUMNS, "reason": STRING}
SAMPLE_HASH_COLUMNS = {"fid_hash": LONG, "iid_hash": LONG}
TRAINING_HASH_COLUMNS = {"role": STRING, **SAMPLE_HASH_COLUMNS}
WITHDRAWN_LAYOUT = TableLayout(SAMPLE_HASH_COLUMNS)


class TableAttribute:
    """A descriptor that returns the dataset's table of the same name as a Spark DataFrame."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._table_name = name

    @overload
    def __get__(self, dataset: None, owner: type) -> Self: ...

    @overload
    def __get__(self, dataset: DatasetSnapshot, owner: type) -> "DataFrame": ...

    def __get__(self, dataset: DatasetSnapshot | None, owner: type) -> "Self | DataFrame":
        return self if dataset is None else dataset.get_spark_frame(self._table_name)


class Dataset(DatasetSnapshot, CommandResult):
    """A stored dataset: a cohort, QC results, summary statistics, an LD panel, weights, scores or ancestry.

    Commands return datasets, and accept one wherever they accept its path. Each table is an attribute that
    returns a Spark DataFrame, such as `scores.scores`. `read(name)` returns the same table in polars.

    Attributes:
        kind: The dataset type: "cohort", "qc", "sumstats", "ld", "weights", "scores" or "ancestry".
        path: Where the dataset is stored.
        build: The genome build, or None if none was declared.
        summary: The summary that the command printed, as a dictionary.
    """

    # Each subclass declares its `layouts`, and a `TableAttribute` for each of those tables. `summary` is only
    # displayed: computations use the subclass's typed `meta`, which is stored in the manifest's `details`.

    def __init__(self, io: TableIO, location: DatasetLocation, manifest: DatasetManifest) -> None:
        super().__init__(io, location, manifest)
        self.manifest = convert_manifest(self)
        self.build = manifest.build
        self.summary = manifest.summary
        self.raw_metadata = self.manifest.details

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"<{self.kind} dataset at {self.path}: {self.summary}>"

    def _get_table_columns(self) -> dict[str, list[str]]:
        return {
            name: list(layout.columns) for name, layout in self.layouts.items() if name in self.manifest.live
        }
