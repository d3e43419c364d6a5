"""Temporary directories, which may contain genotypes. The next run removes those of a killed run."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DIRECTORY_PREFIX = "prs-spark-"
_LOCK_FILE_NAME = ".in-use"
_lock_descriptors: dict[str, int] = {}


def remove_abandoned_directories(parent: str | None = None, prefix: str = _DIRECTORY_PREFIX) -> None:
    """Delete the directories named `prefix`* in `parent` that a killed process of this user and host left."""
    for lock_path in Path(parent or tempfile.gettempdir()).glob(f"{prefix}*/{_LOCK_FILE_NAME}"):
        with suppress(OSError), lock_path.open("r+") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if lock_file.read() == os.uname().nodename and lock_path.parent.stat().st_uid == os.getuid():
                shutil.rmtree(lock_path.parent)


def create_directory(parent: str | None = None, prefix: str = _DIRECTORY_PREFIX) -> str:
    """Create a private directory in `parent` (default: the temporary directory), and return its path.

    It stays locked until `remove_directory` or the end of the process. Abandoned directories with the same
    `prefix` are deleted first.
    """
    parent = parent or tempfile.gettempdir()
    os.makedirs(parent, exist_ok=True)
    remove_abandoned_directories(parent, prefix)
    directory = tempfile.mkdtemp(prefix=prefix, dir=parent)
    _lock_descriptors[directory] = descriptor = os.open(
        Path(directory, _LOCK_FILE_NAME), os.O_CREAT | os.O_WRONLY, 0o600
    )
    with suppress(OSError):  # without lock support, the file stays empty and no other run deletes it
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, os.uname().nodename.encode())
    return directory


def remove_directory(directory: str) -> None:
    """Release the lock on `directory`, if this process holds it, and delete it with its contents."""
    if directory in _lock_descriptors:
        os.close(_lock_descriptors.pop(directory))
    shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def temporary_directory() -> Iterator[str]:
    """Yield the path of a new temporary directory, which is deleted on exit."""
    path = create_directory()
    try:
        yield path
    finally:
        remove_directory(path)


@contextmanager
def create_staging_directory(parent: str) -> Iterator[str]:
    """Yield a hidden directory in `parent` for an incomplete output, deleted even after SIGKILL.

    A watchdog process deletes it when this process's end of their pipe closes. If the watchdog is killed
    too, as with a whole container, the next call with this `parent` deletes it.
    """
    path = create_directory(parent, f".{_DIRECTORY_PREFIX}")
    command = ["/bin/sh", "-c", 'read -r line || rm -rf -- "$0"', os.path.abspath(path)]
    try:
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
            yield path
            watchdog.communicate(b"\n")
    finally:
        remove_directory(path)
