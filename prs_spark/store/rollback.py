"""Rollback of the rows and files that a failed run wrote."""

import os
from collections.abc import Collection, Sequence

from prs_spark.store.location import DatasetLocation, StoredTable
from prs_spark.store.manifest import get_manifest_table
from prs_spark.store.ownership import find_write_directories, remove_directory_if_empty
from prs_spark.store.table_io import TableIO


def delete_uncommitted_write(
    io: TableIO,
    tables: Sequence[StoredTable],
    write_id: int,
    committed_table_names: Collection[str],
    droppable_table_names: Collection[str],
) -> None:
    """Delete the rows of `write_id` from `tables`, and their files wherever Python can access them.

    The Delta logs of `committed_table_names` are known to reference `write_id`. The tables in
    `droppable_table_names` are on a disk and were created by this run: they are removed, unless another run
    has also written to them.
    """
    store = tables[0].location.store
    modified_table_names = set(committed_table_names)
    if store:  # delete the files first, since a full disk has no space for a commit
        directories = {table.name: f"{table.root}/part={write_id}" for table in tables}
        listings = store.map_requests(store.list_directory, directories.values())
        modified_table_names |= {name for name, entries in zip(directories, listings, strict=True) if entries}
        store.map_requests(store.delete_directory, directories.values())
    for table in tables:
        if store and table.name in droppable_table_names and not find_write_directories(store, table.root):
            store.delete_directory(f"{table.root}/_delta_log")
            remove_directory_if_empty(table.root)
        elif table.name in modified_table_names and io.get_column_names(table):
            io.delete_rows(table, f"part = {write_id}")


def delete_empty_dataset(location: DatasetLocation, deletes_directory: bool) -> None:
    """Remove the empty manifest table at `location`, which is on a disk, if nothing else is there."""
    if location.store and os.listdir(location.path) == ["manifest"]:
        location.store.delete_directory(get_manifest_table(location).root)
        if deletes_directory:
            remove_directory_if_empty(location.path)
