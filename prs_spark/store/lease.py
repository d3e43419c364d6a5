"""Mutual exclusion of writers on S3, where Delta would let one driver overwrite another's commit.

A writer creates its own lock file, and then lists all lock files. S3 lists every completed PUT, so of two
writers at least one sees the other, and backs off. A lock file is renewed until its run ends, and its expiry
is decided by the store's clock alone. delta-rs commits by conditional PUT, but Delta on Spark before 4.5 does
not, so both backends acquire the lease.
"""

import math
import os
import random
import re
import threading
import time
import uuid
from contextlib import suppress
from typing import Protocol, Self

from prs_spark.errors import InputError
from prs_spark.formats.filesystems import ClientConfig
from prs_spark.store.catalog import join_catalog_name, split_catalog_name
from prs_spark.store.file_store import ObjectStore
from prs_spark.store.location import DatasetLocation
from prs_spark.store.ownership import STAGING_PREFIX
from prs_spark.store.staging import resolve_hadoop_path

LEASE_SECONDS = 60.0  # after which the lock file of a killed run expires
_RENEWALS_PER_LEASE = 6


class _LockFiles(Protocol):
    """The directory of a dataset's lock files, which has one empty file for each writer."""

    def put(self, name: str) -> None: ...

    def get_modification_times(self) -> dict[str, float]:
        """Return the modification time of each lock file in seconds, by file name."""

    def remove(self, name: str) -> None: ...


class _HadoopLockFiles:
    """Lock files accessed through Hadoop, with Spark's credentials."""

    def __init__(self, location: DatasetLocation, directory: str) -> None:
        context = location.executor.spark.sparkContext
        assert context._jvm
        self._path_class = context._jvm.org.apache.hadoop.fs.Path
        self._filesystem, self._directory = resolve_hadoop_path(context, directory)

    def put(self, name: str) -> None:
        self._filesystem.create(self._path_class(self._directory, name), True).close()

    def get_modification_times(self) -> dict[str, float]:
        statuses = self._filesystem.listStatus(self._directory)
        return {status.getPath().getName(): status.getModificationTime() / 1e3 for status in statuses}

    def remove(self, name: str) -> None:
        self._filesystem.delete(self._path_class(self._directory, name), False)


class _ObjectStoreLockFiles:
    """Lock files accessed with Python's credentials: for the Arrow backend, and for Spark Connect.

    A Spark Connect client has no access to Hadoop.
    """

    def __init__(self, directory: str) -> None:
        self._store = ObjectStore(ClientConfig.from_uri(directory))
        self._directory = directory

    def put(self, name: str) -> None:
        with self._store.access_filesystem(self._directory):
            self._store.open_output(f"{self._directory}/{name}").close()

    def get_modification_times(self) -> dict[str, float]:
        entries = self._store.list_directory(self._directory)
        return {name: entry.mtime_ns / 1e9 for name, entry in entries.items()}

    def remove(self, name: str) -> None:
        self._store.delete_file(f"{self._directory}/{name}")


def _open_lock_files(location: DatasetLocation) -> _LockFiles | None:
    """Return the lock files of `location`, or None where commits are safe without a lease.

    On Databricks, Spark commits through a commit service.
    """
    is_databricks = "DATABRICKS_RUNTIME_VERSION" in os.environ
    if (
        location.is_on_local_disk
        or STAGING_PREFIX in location.path
        or (is_databricks and not location.supports_arrow_backend)
    ):
        return None
    uses_hadoop = not location.store and hasattr(location.executor.spark, "sparkContext")
    uri = location.path
    if location.is_catalog_name and uses_hadoop:
        *schema, name = split_catalog_name(location.path)
        schema_uri = location.executor.spark.catalog.getDatabase(join_catalog_name(schema)).locationUri
        uri = f"{schema_uri}/{STAGING_PREFIX}{name.lower()}"
    if not re.match("s3[an]?:", uri):
        return None
    directory = f"{uri}/{STAGING_PREFIX}writers"
    return _HadoopLockFiles(location, directory) if uses_hadoop else _ObjectStoreLockFiles(directory)


class WriterLease:
    """Exclusive write access to a dataset. `acquire` obtains or confirms it, and the context releases it."""

    def __init__(self, location: DatasetLocation) -> None:
        self._location = location
        self._lock_name = uuid.uuid4().hex
        self._released_event = threading.Event()
        self._active_lock: tuple[_LockFiles, threading.Thread] | None = None
        self._confirmed_at = -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._active_lock:
            lock_files, renewal_thread = self._active_lock
            self._released_event.set()
            renewal_thread.join()
            with suppress(Exception):  # the lock file expires anyway
                lock_files.remove(self._lock_name)

    def acquire_unless_recent(self) -> None:
        """Call `acquire`, unless it succeeded within the last renewal interval."""
        if not 0 <= time.time() - self._confirmed_at < LEASE_SECONDS / _RENEWALS_PER_LEASE:
            self.acquire()

    def acquire(self) -> None:
        """Acquire or confirm the lease, and keep renewing it on a background thread.

        Raise `InputError` if another writer still holds it after 1.5 times `LEASE_SECONDS`.
        """
        lock_files = self._active_lock[0] if self._active_lock else _open_lock_files(self._location)
        if lock_files is None:
            return
        deadline = time.monotonic() + 1.5 * LEASE_SECONDS
        while self._has_competing_writer(lock_files):
            if not self._active_lock:
                lock_files.remove(self._lock_name)
            if time.monotonic() > deadline:
                raise InputError(
                    f"Another run is writing {self._location.path}. Rerun the command after it finishes."
                )
            time.sleep(random.random() * LEASE_SECONDS / _RENEWALS_PER_LEASE)
        self._confirmed_at = time.time()
        if not self._active_lock:
            self._active_lock = (
                lock_files,
                threading.Thread(target=self._renew_until_released, args=[lock_files], daemon=True),
            )
            self._active_lock[1].start()

    def _has_competing_writer(self, lock_files: _LockFiles) -> bool:
        """Write this run's lock file, delete expired ones, and return whether any other remains."""
        lock_files.put(self._lock_name)
        modification_times = lock_files.get_modification_times()
        store_time = modification_times.pop(self._lock_name)
        expired_names = [
            name
            for name, renewal_time in modification_times.items()
            if renewal_time < store_time - LEASE_SECONDS
        ]
        for name in expired_names:
            lock_files.remove(name)
        return len(expired_names) < len(modification_times)

    def _renew_until_released(self, lock_files: _LockFiles) -> None:
        while not self._released_event.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            with suppress(Exception):  # the next renewal may succeed, and `acquire` precedes the commit
                lock_files.put(self._lock_name)
