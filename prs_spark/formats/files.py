"""Access to user files on a mounted file system, in an object store (through pyarrow), or in memory.

`--help` imports this module, so it imports no third-party library at module level.
"""

import fnmatch
import glob
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol, cast

from prs_spark import temporary
from prs_spark.errors import InputError
from prs_spark.formats.filesystems import ClientConfig, resolve_uri

if TYPE_CHECKING:
    import pyarrow as pa


class DataFrameLike(Protocol):
    """A Spark, pandas or polars DataFrame. A command's function receives an in-memory table's name."""

    @property
    def columns(self) -> Any: ...


class GenotypeFrameLike(DataFrameLike, Protocol):
    """A DataFrame of genotypes, which is never collected on the driver.

    A command's function receives it as a Spark DataFrame.
    """


PathInput = str | os.PathLike[str]  # a file's path, or a dataset's path or handle
PathsInput = PathInput | Sequence[PathInput]
TableInput = PathInput | DataFrameLike
TablesInput = PathsInput | DataFrameLike | Sequence[DataFrameLike]
IdsInput = TableInput | Iterable[object]
GenotypesInput = PathsInput | GenotypeFrameLike

_IN_MEMORY_TABLES = ContextVar[Mapping[str, "pa.Table"]]("HELD")  # by name
_COPY_CHUNK_BYTES = 8 << 20


@contextmanager
def register_in_memory_tables(tables_by_name: Mapping[str, "pa.Table"]) -> Iterator[None]:
    """Make the table readers on the driver accept the keys of `tables_by_name` as paths, in the context."""
    reset_token = _IN_MEMORY_TABLES.set({**_IN_MEMORY_TABLES.get({}), **tables_by_name})
    try:
        yield
    finally:
        _IN_MEMORY_TABLES.reset(reset_token)


def is_in_memory(path: str) -> bool:
    """Return whether `path` names a table registered by `register_in_memory_tables`."""
    return path in _IN_MEMORY_TABLES.get({})


def get_in_memory_table(path: str) -> "pa.Table":
    return _IN_MEMORY_TABLES.get()[path]


def is_remote(path: str) -> bool:
    """Return whether `path` is a URI with a scheme other than `file`."""
    return re.match(r"(?!file:)[A-Za-z][\w+.-]+:/", path) is not None


@contextmanager
def _open_remote_filesystem(path: str) -> Iterator[tuple[Any, str]]:
    """Yield the file system of the URI `path` and the path within it. I/O errors become an InputError."""
    from pyarrow import ArrowException

    try:
        yield resolve_uri(ClientConfig.from_uri(path), path)
    except (OSError, ArrowException) as error:
        raise InputError(
            f"{path} cannot be reached ({error}). Check the path. Files are read by Python, which takes "
            "credentials from the environment, not from Spark's settings."
        ) from error


def _get_remote_file_info(path: str) -> Any:
    with _open_remote_filesystem(path) as (filesystem, object_path):
        return filesystem.get_file_info(object_path)


def is_file(path: str) -> bool:
    return is_in_memory(path) or (
        _get_remote_file_info(path).is_file if is_remote(path) else os.path.isfile(path)
    )


def is_directory(path: str) -> bool:
    from pyarrow import fs

    return (
        _get_remote_file_info(path).type == fs.FileType.Directory if is_remote(path) else os.path.isdir(path)
    )


def exists(path: str) -> bool:
    from pyarrow import fs

    if is_in_memory(path):
        return True
    return (
        _get_remote_file_info(path).type != fs.FileType.NotFound if is_remote(path) else os.path.exists(path)
    )


def get_size(path: str) -> int:
    """Return the size in bytes of the file or in-memory table `path`."""
    if is_in_memory(path):
        return get_in_memory_table(path).nbytes
    return _get_remote_file_info(path).size if is_remote(path) else os.path.getsize(path)


def get_mtime_ns(path: str) -> int:
    return _get_remote_file_info(path).mtime_ns if is_remote(path) else os.stat(path).st_mtime_ns


def to_absolute_path(path: str) -> str:
    return path if is_remote(path) or is_in_memory(path) else os.path.abspath(path)


def _list_remote_entries(directory: str, recursive: bool) -> list[tuple[str, bool]]:
    """Return the URI of each entry in the remote `directory`, and whether it is a file."""
    from pyarrow import fs

    with _open_remote_filesystem(directory) as (filesystem, object_path):
        file_infos = filesystem.get_file_info(
            fs.FileSelector(object_path, allow_not_found=True, recursive=recursive)
        )
    return [
        (directory.rstrip("/") + file_info.path.removeprefix(object_path), file_info.is_file)
        for file_info in file_infos
    ]


def list_files_recursively(directory: str) -> list[str]:
    """Return the files in `directory` and its subdirectories, except those whose name starts with a dot."""
    if not is_remote(directory):
        return [str(file) for file in Path(directory).rglob("[!.]*") if file.is_file()]
    return [
        path
        for path, is_regular_file in _list_remote_entries(directory, recursive=True)
        if is_regular_file and not os.path.basename(path).startswith(".")
    ]


def expand_glob(pattern: str) -> list[str]:
    """Return the paths that match the glob `pattern`.

    A component that names an existing entry is literal, as UK Biobank's `PLINK format [500k release]` is.
    """
    if not glob.has_magic(pattern):
        return [pattern] if is_remote(pattern) or os.path.exists(pattern) else []
    if exists(pattern):
        return [pattern]
    directory, name = os.path.split(pattern.rstrip("/"))
    parents = expand_glob(directory) if directory else [""]
    paths = [path for parent in parents for path in match_directory_entries(parent, name)]
    return [f"{path}/" for path in paths if is_directory(path)] if pattern.endswith("/") else paths


def match_directory_entries(directory: str, pattern: str) -> list[str]:
    """Return the entries of the literal path `directory` whose names match `pattern`, sorted.

    Square brackets are literal if they match nothing as a character class.
    """
    literal_path = os.path.join(directory, pattern)
    if exists(literal_path):
        return [literal_path]
    if is_remote(directory):
        names = [os.path.basename(path) for path, _ in _list_remote_entries(directory, recursive=False)]
    else:
        names = glob.glob(".*" if pattern.startswith(".") else "*", root_dir=directory or None)
    matches = fnmatch.filter(names, pattern) or fnmatch.filter(names, pattern.replace("[", "[[]"))
    return sorted(os.path.join(directory, name) for name in matches)


@contextmanager
def open_for_reading(path: str, buffer_size: int = 1 << 20) -> Iterator[io.BufferedReader]:
    """Open the local or remote file `path` as a seekable binary stream, without decompressing it."""
    if not is_remote(path):
        with open(path, "rb") as file:
            yield file
        return
    with _open_remote_filesystem(path) as (filesystem, object_path):
        raw_stream = filesystem.open_input_file(object_path)
    with io.BufferedReader(raw_stream, buffer_size) as stream:
        yield stream


def read_range(path: str, offset: int, byte_count: int) -> bytes:
    with open_for_reading(path, 1) as file:
        file.seek(offset)
        return file.read(byte_count)


def copy_range(source: BinaryIO, target: BinaryIO, start: int, stop: int) -> None:
    """Copy the bytes [`start`, `stop`) of `source` to the current position of `target`."""
    source.seek(start)
    for offset in range(start, stop, _COPY_CHUNK_BYTES):
        target.write(source.read(min(_COPY_CHUNK_BYTES, stop - offset)))


@contextmanager
def open_local_copy(path: str, byte_ranges: Iterable[tuple[int, int]] | None = None) -> Iterator[str]:
    """Yield a local path for the file `path`, for a library that cannot read remote files.

    A remote file is downloaded to a temporary file. If `byte_ranges` is given as (start, stop) pairs, only
    those bytes are downloaded, and the others read as zeros.
    """
    if not is_remote(path):
        yield path
        return
    with temporary.temporary_directory() as directory, open_for_reading(path, 1) as source:
        local_path = os.path.join(directory, os.path.basename(path))
        file_size = get_size(path)
        with open(local_path, "wb") as target:
            target.truncate(file_size)
            for start, stop in [(0, file_size)] if byte_ranges is None else byte_ranges:
                target.seek(start)
                copy_range(source, target, start, min(stop, file_size))
        yield local_path


def upload_file(local_path: str, remote_path: str) -> None:
    from pyarrow import fs

    with _open_remote_filesystem(remote_path) as (filesystem, object_path):
        fs.copy_files(local_path, object_path, destination_filesystem=filesystem)


def to_path(argument: IdsInput) -> str:
    """Return a command's `argument` as a path with `~` expanded.

    By this point, a DataFrame or list has been replaced by the name of an in-memory table.
    """
    return os.path.expanduser(cast(PathInput, argument))


def to_optional_path(argument: IdsInput | None) -> str | None:
    return None if argument is None else to_path(argument)
