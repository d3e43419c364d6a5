"""The location of a dataset and of its tables, and which backends can access it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlparse

from prs_spark.errors import CorruptDatasetError, InputError, require
from prs_spark.formats.files import is_remote
from prs_spark.runtime.executor import Executor
from prs_spark.store.catalog import (
    is_in_catalog,
    join_catalog_name,
    looks_like_catalog_name,
    split_catalog_name,
)
from prs_spark.store.file_store import FileStore
from prs_spark.store.layout import TableLayout
from prs_spark.store.store_access import allows_direct_io, find_store


def supports_arrow_backend(executor: Executor, path: str) -> bool:
    """Return whether a dataset at `path` may use the Arrow backend."""
    return find_store(executor, path) is not None and _supports_delta_rs(executor, path)


def _supports_delta_rs(executor: Executor, path: str) -> bool:
    return allows_direct_io(executor) and not re.search(r"[\[\]]", path)  # delta-rs cannot open such a path


def escape_hadoop_glob(path: str) -> str:
    """Return `path` as a Hadoop glob pattern that matches only itself."""
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", path)


def validate_catalog_schema(executor: Executor, path: str) -> None:
    """Reject a `path` that appears to be a catalog name, given that its schema was not found.

    Treated as a directory, a mistyped name would put data outside the catalog's access control.
    """
    identifiers = split_catalog_name(path)
    if (
        identifiers
        and not os.path.exists(path)
        and (not executor.has_shared_local_disk or looks_like_catalog_name(executor, path))
    ):
        raise InputError(
            f"{path}: the catalog has no schema {join_catalog_name(identifiers[:-1])}. Create it, or for a "
            f"directory write ./{path}"
        )


@dataclass(frozen=True)
class DatasetLocation:
    """A dataset's resolved path or catalog name, and the ways in which it can be accessed."""

    executor: Executor
    path: str
    is_on_local_disk: bool  # on this machine's disk, where all tasks run too
    supports_arrow_backend: bool  # pyarrow and delta-rs may access its tables
    is_catalog_name: bool = False  # in the catalog, as the tables PATH__TABLE
    store: FileStore | None = None  # through which the driver and tasks access its files, if they can

    @staticmethod
    def from_path(executor: Executor, user_path: str | os.PathLike[str]) -> "DatasetLocation":
        """Resolve `user_path`, which is a local path, a URI or a catalog name. The dataset need not exist."""
        path = os.fspath(user_path)
        require(path, "A dataset's path is empty. Specify a directory.")
        if is_in_catalog(executor, path):
            return DatasetLocation(
                executor, join_catalog_name(split_catalog_name(path)), False, False, is_catalog_name=True
            )
        validate_catalog_schema(executor, path)
        if path.startswith("file:"):
            path = unquote(urlparse(path).path)
        is_on_local_disk = not is_remote(path) and executor.has_shared_local_disk
        if is_on_local_disk:
            path = str(Path(path).expanduser().resolve())
        elif not is_remote(path):
            path = os.path.abspath(os.path.expanduser(path))
        require(
            not re.search(r"[%*?#^|{}\\]", path),
            f"{path} contains one of % * ? # ^ | {{ }} \\, which are special characters in Delta paths. "
            "Choose a path without them.",
        )
        store = find_store(executor, path)
        can_use_delta_rs = store is not None and _supports_delta_rs(executor, path)
        return DatasetLocation(executor, path.rstrip("/"), is_on_local_disk, can_use_delta_rs, store=store)

    def get_sibling_name(self, name: str) -> str:
        """Return the qualified form of `name` in the catalog schema of this dataset."""
        return join_catalog_name([*split_catalog_name(self.path)[:-1], name])

    def get_table(self, name: str, layout: TableLayout) -> "StoredTable":
        return StoredTable(self, name, layout)


@dataclass(frozen=True)
class StoredTable:
    location: DatasetLocation
    name: str
    layout: TableLayout

    @property
    def root(self) -> str:
        """The table's directory, or its name in the catalog."""
        if self.location.is_catalog_name:
            return self.location.get_sibling_name(
                f"{split_catalog_name(self.location.path)[-1]}__{self.name}"
            )
        return f"{self.location.path}/{self.name}"

    @property
    def store(self) -> FileStore:
        assert self.location.store, "only the Arrow backend uses a table's store"
        return self.location.store


def create_missing_table_error(table: StoredTable) -> CorruptDatasetError:
    return CorruptDatasetError(table.location.path, f"its table {table.name} is missing")
