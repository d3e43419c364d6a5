"""Inputs that name a table of the catalog, a Delta table, or a directory of Spark's Parquet files."""

import hashlib
import logging
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import polars as pl
import pyarrow as pa
from pyarrow import fs

from prs_spark.errors import InputError
from prs_spark.formats import files
from prs_spark.formats.frames import convert_to_table
from prs_spark.runtime.executor import Executor
from prs_spark.store.catalog import is_in_catalog
from prs_spark.store.file_store import FileStore
from prs_spark.store.location import escape_hadoop_glob, supports_arrow_backend
from prs_spark.store.store_access import find_store

if TYPE_CHECKING:
    from pyarrow.dataset import Dataset
    from pyspark.sql import DataFrame

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SparkTable:
    """A reference to an input table. `path` is its location, or its name in the catalog."""

    executor: Executor
    path: str
    table_format: Literal["catalog", "delta", "parquet"]

    def open_with_spark(self) -> "DataFrame":
        reader = self.executor.spark.read
        if self.table_format == "catalog":
            return reader.table(self.path)
        path = files.to_absolute_path(self.path)
        if self.table_format == "delta":
            return reader.format("delta").load(path)
        return reader.parquet(escape_hadoop_glob(path))

    def read(self) -> "pa.Table | DataFrame":
        """Return the rows: through Spark on a Spark executor, or if no other reader supports the table."""
        table = None if self.executor.spark_version else self._read_with_pyarrow()
        return self.open_with_spark() if table is None else table

    def compute_version(self, holds_genotypes: bool) -> dict[str, int | str]:
        """Return the row count and an order-independent digest, since a view has no version number.

        Unless it `holds_genotypes`, pyarrow reads it on either executor, so that both give one version.
        """
        table = None if holds_genotypes else self._read_with_pyarrow()
        if table is None:
            expressions = ("count(*)", "sum(cast(xxhash64(to_json(struct(*))) AS decimal(38)))")
            row_count, hash_sum = self.open_with_spark().selectExpr(*expressions).collect()[0]
            return {"rows": row_count, "digest": str(hash_sum)}
        hash_sum = 0
        # Conversion as `covar` flattens nested columns, so that they enter the digest too.
        for frame in pl.DataFrame(convert_to_table(self.path, "covar", table)).iter_slices():
            json_rows = frame.write_ndjson().encode().splitlines()
            hash_sum += sum(int.from_bytes(hashlib.sha256(row).digest()[:16]) for row in json_rows)
        return {"rows": len(table), "digest": str(hash_sum)}

    def _read_with_pyarrow(self) -> pa.Table | None:
        """Return the rows, or None if only Spark can read them."""
        path = files.to_absolute_path(self.path).rstrip("/")
        store = None if self.table_format == "catalog" else find_store(self.executor, path)
        if store is None or (
            self.table_format == "delta" and not supports_arrow_backend(self.executor, path)
        ):
            return None
        from deltalake.exceptions import DeltaError
        from pyarrow.dataset import dataset as open_parquet_dataset

        try:
            with store.access_filesystem(path) as (filesystem, inner_path):
                if self.table_format == "parquet":
                    return open_parquet_dataset(
                        inner_path, format="parquet", filesystem=filesystem
                    ).to_table()
                dataset = _open_delta_dataset(store, path, fs.SubTreeFileSystem(inner_path, filesystem))
                return None if dataset is None else dataset.to_table()
        except (OSError, pa.ArrowException, DeltaError) as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(
                f"{self.path} cannot be read as a {self.table_format.title()} table ({cause}). "
                "Copy or write it again."
            ) from error


def _open_delta_dataset(store: FileStore, path: str, filesystem: fs.FileSystem) -> "Dataset | None":
    """Return the current files of the Delta table at `path`, or None if pyarrow would misread them.

    The root of `filesystem` is the table's directory.
    """
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaProtocolError

    try:
        table = DeltaTable(**store.get_delta_arguments(path))
        file_paths = pa.table(table.get_add_actions())["path"].to_pylist()
        if any(re.match(r"/|\w+:/", file_path) for file_path in file_paths):
            logger.info("%s needs Spark: it is a shallow clone", path)
            return None
        return table.to_pyarrow_dataset(filesystem=filesystem)
    except DeltaProtocolError as error:  # such as deletion vectors or column mapping
        logger.info("%s needs Spark: %s", path, error)
        return None


def find_spark_table(executor: Executor, path: str) -> SparkTable | None:
    """Return the table that `path` names, without opening it, or None if it names anything else."""
    if is_in_catalog(executor, path):
        return SparkTable(executor, path, "catalog") if executor.spark.catalog.tableExists(path) else None
    # Only Spark may have credentials for an object store, so Python lists a path only with a table's suffix.
    if files.is_remote(path) and not path.rstrip("/").endswith((".parquet", ".delta")):
        return None
    if files.is_directory(f"{path}/_delta_log"):
        return SparkTable(executor, path, "delta")
    if files.is_directory(path) and files.match_directory_entries(path, "part-*.parquet"):
        return SparkTable(executor, path, "parquet")
    return None
