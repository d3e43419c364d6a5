"""File operations on a disk or in an object store, through `pyarrow.fs`."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import pyarrow as pa
from pyarrow import fs

from prs_spark.errors import InputError
from prs_spark.formats.filesystems import ClientConfig, open_filesystem, resolve_uri

_MAX_CONCURRENT_REQUESTS = 16


@dataclass(frozen=True)
class FileStore:
    """A local disk or a mount. Paths are absolute."""

    is_remote: ClassVar[bool] = False

    @contextmanager
    def access_filesystem(self, path: str) -> Iterator[tuple[Any, str]]:
        """Yield the pyarrow file system of `path`, and the path in it."""
        yield fs.LocalFileSystem(), path

    def list_directory(self, directory: str) -> dict[str, fs.FileInfo]:
        """Return the entries of `directory` by name, which are empty if it is not a readable directory."""
        with (
            suppress(NotADirectoryError, PermissionError),
            self.access_filesystem(directory) as (filesystem, inner_path),
        ):
            entries = filesystem.get_file_info(fs.FileSelector(inner_path, allow_not_found=True))
            return {entry.base_name: entry for entry in entries}
        return {}

    def list_files(self, directory: str) -> list[str]:
        """Return the paths of the files in and below `directory`, without following symbolic links."""
        return [f"{parent}/{name}" for parent, _, names in os.walk(directory) for name in names]

    def get_file_info(self, path: str) -> fs.FileInfo:
        with self.access_filesystem(path) as (filesystem, inner_path):
            return filesystem.get_file_info(inner_path)

    def open_input(self, path: str) -> pa.NativeFile:
        """Open the file at `path` for random access."""
        with self.access_filesystem(path) as (filesystem, inner_path):
            return filesystem.open_input_file(inner_path)

    def open_output(self, path: str) -> pa.NativeFile:
        """Open the file at `path` for writing, and create its parent directories."""
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return pa.OSFile(path, "wb")

    def delete_file(self, path: str) -> None:
        """Delete the file at `path`, if it exists."""
        with self.access_filesystem(path) as (filesystem, inner_path), suppress(FileNotFoundError):
            filesystem.delete_file(inner_path)

    def delete_directory(self, directory: str) -> None:
        """Delete `directory` and its contents, if it exists."""
        shutil.rmtree(directory, ignore_errors=True)

    def delete_empty_directories(self, directory: str) -> None:
        """Delete the directories in and below `directory` that contain no file."""
        for parent, _, _ in os.walk(directory, topdown=False):
            with suppress(OSError):
                os.rmdir(parent)

    def get_delta_arguments(self, root: str) -> dict[str, Any]:
        """Return the keyword arguments with which delta-rs opens the table at `root`."""
        return {"table_uri": root}

    def map_requests[P, R](self, function: Callable[[P], R], parameters: Iterable[P]) -> list[R]:
        """Apply `function` to each of the independent `parameters`, concurrently in an object store."""
        return list(map(function, parameters))

    def run_requests[A, B](self, first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
        """Return the results of the independent `first` and `second`, as `map_requests` runs them."""
        return cast(tuple[A, B], tuple(self.map_requests(lambda request: request(), [first, second])))


@dataclass(frozen=True)
class ObjectStore(FileStore):
    """A bucket of S3 or GCS, or a container of Azure. Paths are URIs."""

    config: ClientConfig
    is_remote: ClassVar[bool] = True

    @contextmanager
    def access_filesystem(self, path: str) -> Iterator[tuple[Any, str]]:
        try:
            yield resolve_uri(self.config, path)
        except (FileNotFoundError, NotADirectoryError):
            raise
        except (OSError, pa.ArrowException) as error:
            raise create_access_error(path, error) from error

    def list_files(self, directory: str) -> list[str]:
        with self.access_filesystem(directory) as (filesystem, inner_path):
            entries = filesystem.get_file_info(
                fs.FileSelector(inner_path, allow_not_found=True, recursive=True)
            )
        return [directory + entry.path.removeprefix(inner_path) for entry in entries if entry.is_file]

    def open_output(self, path: str) -> pa.NativeFile:
        with self.access_filesystem(path) as (filesystem, inner_path):
            return filesystem.open_output_stream(inner_path, compression=None)

    def delete_directory(self, directory: str) -> None:
        if self.get_file_info(directory).type == fs.FileType.Directory:
            with self.access_filesystem(directory) as (filesystem, inner_path), suppress(FileNotFoundError):
                filesystem.delete_dir(inner_path)

    def delete_empty_directories(self, directory: str) -> None:
        """Do nothing: an object store cannot delete a prefix on the condition that it is empty."""

    def get_delta_arguments(self, root: str) -> dict[str, Any]:
        config = self.config
        options = {}
        if config.scheme == "s3":
            options = {
                "AWS_REGION": open_filesystem(config)[0].region,
                "AWS_ENDPOINT_URL": config.endpoint,
                "AWS_ALLOW_HTTP": str((config.endpoint or "").startswith("http:")).lower(),
                "AWS_ACCESS_KEY_ID": config.access_key,
                "AWS_SECRET_ACCESS_KEY": config.secret_key,
                "AWS_SESSION_TOKEN": config.session_token,
            }
        return {
            "table_uri": f"{config.scheme}:{root.partition(':')[2]}",
            "storage_options": {name: value for name, value in options.items() if value},
        }

    def map_requests[P, R](self, function: Callable[[P], R], parameters: Iterable[P]) -> list[R]:
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
            return list(pool.map(function, parameters))


def create_access_error(path: str, error: Exception) -> InputError:
    return InputError(
        f"{path} cannot be accessed ({' '.join(str(error).split())}). Python takes its credentials from the "
        "environment. To use Spark's connector and credentials instead, set spark.prs.directIO=false."
    )


def map_with_prefetch[P, R](
    function: Callable[[P], R], parameters: Iterable[P], get_size: Callable[[P], int], max_bytes: int
) -> Iterator[R]:
    """Yield the result of `function` for each of `parameters` in order, computed in advance on threads.

    `get_size` returns the bytes that a parameter's result will take. The pending results, apart from the
    newest, total at most `max_bytes`.
    """
    pending = deque[tuple[Future[R], int]]()
    pending_bytes = 0
    pool = ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS)
    try:
        for parameter in parameters:
            size = get_size(parameter)
            pending.append((pool.submit(function, parameter), size))
            pending_bytes += size
            while len(pending) > 2 * _MAX_CONCURRENT_REQUESTS or pending_bytes > max_bytes:
                pending_bytes -= pending[0][1]
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
