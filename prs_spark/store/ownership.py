"""Rules for which locations prs-spark may write to, and which files it may delete.

A dataset is initialised by creating its manifest table, which is done only in an empty location. Data files
are under `TABLE/part=WRITE_ID/`. No other file is ever deleted, except those of replaced manifest rows.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileType

from prs_spark.errors import require
from prs_spark.store.file_store import FileStore
from prs_spark.store.location import DatasetLocation, StoredTable
from prs_spark.store.table_io import TableIO

STAGING_PREFIX = "_prs_spark_"  # of temporary tables, which on a cluster are stored with the output
_WRITE_DIRECTORY_PATTERN = re.compile(r"part=(\d+)")


def validate_empty_location(io: TableIO, location: DatasetLocation, tables: Sequence[StoredTable]) -> None:
    """Reject `location`, which has no manifest table, unless it is empty and writable."""
    require(
        io.is_location_empty(location, tables),
        f"{location.path} exists and is not a dataset, so it is never overwritten. Choose another --out.",
    )
    if location.is_on_local_disk:
        directory = Path(location.path)
        existing_ancestor = next(path for path in [directory, *directory.parents] if path.exists())
        require(
            existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK),
            f"{directory} cannot be written: {existing_ancestor} is not a writable directory. Choose another "
            "--out.",
        )


def is_empty_directory(path: str, store: FileStore | None = None) -> bool:
    """Return whether nothing but temporary data is at `path`. `store` defaults to the local disk."""
    store = store or FileStore()
    entries, path_info = store.run_requests(
        partial(store.list_directory, path), partial(store.get_file_info, path)
    )
    if not entries:
        return not path_info.is_file
    names = {name for name in entries if not name.startswith(STAGING_PREFIX)}
    # A run may have been killed while it created the manifest table.
    return not names or (
        names == {"manifest"}
        and store.get_file_info(f"{path}/manifest/_delta_log").type == FileType.Directory
    )


def find_owned_tables(io: TableIO, tables: Sequence[StoredTable]) -> list[StoredTable]:
    """Return those `tables` of an initialised dataset that exist. Reject one with a foreign schema."""
    existing_tables = []
    store = tables[0].location.store if tables and tables[0].location.supports_arrow_backend else None
    column_sets = (store or FileStore()).map_requests(io.get_column_names, tables)
    for table, columns in zip(tables, column_sets, strict=True):
        if columns:
            require(
                "part" in columns and columns <= {"part", *table.layout.stored_schema.names},
                f"{table.root} is not a table of this dataset, so it is never changed. Move it, or choose "
                "another --out.",
            )
            existing_tables.append(table)
    return existing_tables


def find_write_directories(store: FileStore, root: str) -> dict[int, str]:
    """Return the partition directories of the table at `root` by write ID, except symbolic links."""
    matches = filter(None, map(_WRITE_DIRECTORY_PATTERN.fullmatch, store.list_directory(root)))
    directories = {int(match[1]): f"{root}/{match[0]}" for match in matches}
    return {
        write_id: directory for write_id, directory in directories.items() if not os.path.islink(directory)
    }


def delete_unreferenced_files(
    store: FileStore, root: str, referenced_paths: set[str], min_active_write_id: int
) -> None:
    """Delete the Parquet files of the table at `root` that are not in `referenced_paths`.

    Write IDs >= `min_active_write_id` are skipped, since their runs may still commit.
    """
    directories = [
        path
        for write_id, path in find_write_directories(store, root).items()
        if write_id < min_active_write_id
    ]
    paths = {path for listing in store.map_requests(store.list_files, directories) for path in listing}
    _delete_data_files(store, [path for path in paths - referenced_paths if path.endswith(".parquet")])
    for directory in directories:
        store.delete_empty_directories(directory)


def delete_unreferenced_manifests(
    store: FileStore, root: str, referenced_paths: set[str], min_active_write_id: int
) -> None:
    """Delete the files of the manifest table at `root` that are not in `referenced_paths`.

    A file with a write ID >= `min_active_write_id` is skipped, since its run may still commit.
    """
    expired_paths = []
    for name, entry in store.list_directory(root).items():
        path = f"{root}/{name}"
        if path in referenced_paths or not (entry.is_file and name.endswith(".parquet")):
            continue
        try:
            with store.access_filesystem(path), store.open_input(path) as source:
                contents = source.read_buffer()
        except OSError:  # deleted concurrently, or a foreign file on a disk
            continue
        with suppress(OSError, KeyError, pa.ArrowException):  # a foreign file, or one that is being written
            write_ids = pq.ParquetFile(pa.BufferReader(contents)).read(["token"])["token"].to_pylist()
            if all(write_id < min_active_write_id for write_id in write_ids):
                expired_paths.append(path)
    _delete_data_files(store, expired_paths)


def _delete_data_files(store: FileStore, paths: Sequence[str]) -> None:
    """Delete `paths`, and on a disk also the hidden checksum file that Hadoop writes next to each."""
    checksum_paths = [f"{os.path.dirname(path)}/.{os.path.basename(path)}.crc" for path in paths]
    store.map_requests(store.delete_file, paths if store.is_remote else [*paths, *checksum_paths])


def remove_directory_if_empty(directory: str) -> None:
    with suppress(OSError):
        os.rmdir(directory)
