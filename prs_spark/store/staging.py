"""Staging locations for temporary tables, which all tasks can access, and their cleanup."""

import os
import re
import uuid
import zlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from prs_spark import temporary
from prs_spark.errors import require
from prs_spark.formats import files
from prs_spark.formats.filesystems import ClientConfig
from prs_spark.runtime.executor import Executor
from prs_spark.store.backends import choose_io
from prs_spark.store.catalog import join_catalog_name, split_catalog_name
from prs_spark.store.file_store import ObjectStore
from prs_spark.store.layout import TableLayout
from prs_spark.store.location import DatasetLocation, StoredTable, escape_hadoop_glob
from prs_spark.store.manifest import get_manifest_table
from prs_spark.store.ownership import STAGING_PREFIX
from prs_spark.store.purge import erase_tables

_PERSONAL_DATA_TABLES = {
    "samples",
    "genotypes",
    "scores",
    "uncertainty",
    "reference",
    "reference_calls",
    "parcels",
}


class StagingArea:
    """Allocates and removes the staging locations of one command.

    They are under `work_directory` if it is set. Otherwise they are in the local temporary directory if all
    tasks run on this machine, or else with the output.
    """

    def __init__(self, executor: Executor, work_directory: str | None) -> None:
        self.executor = executor
        self.output_path: str | None = None  # the output dataset, or the directory of an output file
        self.dataset_version = 0  # the version of the output dataset that this run will commit
        self._work_directory = work_directory
        self._tables_by_path: dict[str, list[StoredTable]] = {}  # the tables that each path may hold

    def create_staging_path(self, list_tables: Callable[[DatasetLocation], list[StoredTable]]) -> str:
        """Return a new path for one temporary dataset, whose possible tables `list_tables` returns."""
        parent = self._get_parent_location()
        name = f"{self._name_prefix}{self.dataset_version}_{uuid.uuid4().hex}"
        if parent is None or parent.is_on_local_disk:
            staging_path = f"{temporary.create_directory(parent.path if parent else None)}/data"
        elif parent.is_catalog_name:
            staging_path = parent.get_sibling_name(name)
        else:
            staging_path = f"{parent.path}/{name}/data"
        location = DatasetLocation.from_path(self.executor, staging_path)
        self._tables_by_path[staging_path] = (
            list_tables(location) + [get_manifest_table(location)] * location.is_catalog_name
        )
        return staging_path

    def remove_all(self) -> None:
        while self._tables_by_path:
            self._remove_staging_path(*self._tables_by_path.popitem())

    def remove_abandoned(self) -> None:
        """Remove the staging paths of killed runs, and of runs that can no longer commit this output.

        Call this after the commit of `dataset_version`.
        """
        parent = self._get_parent_location() if self.dataset_version else None
        if parent is None or parent.is_on_local_disk:  # file locks identify abandoned local directories
            return
        for entry_name in self._list_entry_names(parent):
            name_match = re.fullmatch(rf"({self._name_prefix}(\d+)_[0-9a-f]{{32}})(?:__(\w+))?", entry_name)
            if name_match is None:
                continue
            dataset_name, dataset_version, table_name = name_match.groups()
            if 0 < int(dataset_version) <= self.dataset_version:
                if parent.is_catalog_name:
                    staging_path = parent.get_sibling_name(dataset_name)
                else:
                    staging_path = f"{parent.path}/{entry_name}/data"
                location = DatasetLocation.from_path(self.executor, staging_path)
                table = location.get_table(table_name or "manifest", TableLayout({}))
                self._remove_staging_path(staging_path, [table])

    @property
    def _name_prefix(self) -> str:
        return f"{STAGING_PREFIX}{zlib.crc32((self.output_path or '').encode()):08x}_"

    def _list_entry_names(self, parent: DatasetLocation) -> list[str]:
        """Return names of tables or directories at `parent`, including all that start with `_name_prefix`."""
        if parent.is_catalog_name:
            schema = join_catalog_name(split_catalog_name(parent.path)[:-1])
            return [
                row.tableName
                for row in self.executor.spark.sql(
                    f"SHOW TABLES IN {schema} LIKE '{self._name_prefix}*'"
                ).collect()
            ]
        if parent.store:
            return list(parent.store.list_directory(parent.path))
        if hasattr(self.executor.spark, "sparkContext"):
            directory = escape_hadoop_glob(parent.path)
            filesystem, pattern = resolve_hadoop_path(
                self.executor.spark.sparkContext, f"{directory}/{self._name_prefix}*"
            )
            return [status.getPath().getName() for status in filesystem.globStatus(pattern) or ()]
        # A client of Spark Connect sees a volume, and may lack the credentials for an object store.
        return os.listdir(parent.path) if os.path.isdir(parent.path) else []

    def _get_parent_location(self) -> DatasetLocation | None:
        """Return the parent of the staging paths, or None for the local temporary directory."""
        if self._work_directory:
            location = DatasetLocation.from_path(self.executor, self._work_directory)
            require(
                not location.is_catalog_name,
                f"--workdir {location.path} is a catalog name. Specify a directory.",
            )
            return location
        if self.executor.has_shared_local_disk:
            return None
        assert self.output_path, "a command opens its output first"
        return DatasetLocation.from_path(self.executor, self.output_path)

    def _remove_staging_path(self, staging_path: str, tables: list[StoredTable]) -> None:
        """Delete the temporary dataset at `staging_path`, by whichever means can access it.

        A path without a scheme may be on this machine, or on Spark's default file system, such as HDFS or
        DBFS.
        """
        directory = os.path.dirname(staging_path)
        is_remote = files.is_remote(directory)
        if tables[0].location.is_catalog_name:
            _drop_tables(tables)
        elif not is_remote and os.path.isdir(directory):
            temporary.remove_directory(directory)
        elif store := tables[0].location.store:
            store.delete_directory(directory)
        elif hasattr(self.executor.spark, "sparkContext"):
            _remove_through_hadoop(self.executor.spark.sparkContext, directory)
        elif is_remote:
            ObjectStore(ClientConfig.from_uri(directory)).delete_directory(directory)
        else:  # Spark Connect cannot delete a directory, but it can empty a table
            erase_tables(tables)


STAGING_AREA = ContextVar[StagingArea]("STAGING_AREA")  # of the command that is running


def _drop_tables(tables: list[StoredTable]) -> None:
    """Drop the catalog `tables`, first erasing those with individual-level data.

    Unity Catalog retains the files of a dropped table for a week.
    """
    from prs_spark.store.delta_sql import run_sql  # imports pyspark

    io = choose_io(tables[0].location)
    existing_tables = [table for table in tables if io.get_column_names(table)]
    if personal_data_tables := [table for table in existing_tables if table.name in _PERSONAL_DATA_TABLES]:
        erase_tables(personal_data_tables)
    for table in existing_tables:
        run_sql("DROP TABLE {}", table)


def resolve_hadoop_path(spark_context: Any, uri: str) -> tuple[Any, Any]:
    """Return the Hadoop `FileSystem` of `uri`, and `uri` as a Hadoop `Path`."""
    path = spark_context._jvm.org.apache.hadoop.fs.Path(uri)
    return path.getFileSystem(spark_context._jsc.hadoopConfiguration()), path


def _remove_through_hadoop(spark_context: Any, directory: str) -> None:
    if spark_context._jsc:  # None once the session has stopped
        filesystem, path = resolve_hadoop_path(spark_context, directory)
        filesystem.delete(path, True)
