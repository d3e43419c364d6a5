"""Content-based versions of a pipeline's input files.

A file keeps its version while its bytes are unchanged, regardless of its modification time. Its digest is
cached next to the run records, and recomputed only when the file's size or timestamps change.
"""

import hashlib
import os
from collections.abc import Sequence
from typing import Any

from prs_spark.engine.run_records import read_json, write_json
from prs_spark.formats import files
from prs_spark.runtime.executor import Executor

_CHUNK_BYTES = 1 << 30  # the number of bytes that one task hashes
_MAX_DRIVER_FILE_BYTES = 256 << 20  # a smaller file is not worth a Spark job


def _get_stat_signature(path: str) -> list[int]:
    """Return the size, the mtime and, for a local file, the ctime of `path`.

    The ctime detects a replacement that preserves both the size and the mtime.
    """
    ctime = [] if files.is_remote(path) else [os.stat(path).st_ctime_ns]
    return [files.get_size(path), files.get_mtime_ns(path), *ctime]


def _hash_file_chunk(chunk: tuple[str, int]) -> tuple[tuple[str, int], bytes]:
    """Return `chunk`, a path and a byte offset, with the SHA-256 of up to `_CHUNK_BYTES` from that offset."""
    path, offset = chunk
    hasher = hashlib.sha256()
    with files.open_for_reading(path) as file:
        file.seek(offset)
        for _ in range(_CHUNK_BYTES >> 22):
            data = file.read(1 << 22)
            if not data:
                break
            hasher.update(data)
    return chunk, hasher.digest()


def _hash_files(executor: Executor, sizes_by_path: dict[str, int]) -> dict[str, str]:
    """Return each file's digest: a hash of the digests of its chunks. Large files are hashed in tasks."""
    chunks = [
        (path, offset) for path, size in sizes_by_path.items() for offset in range(0, size, _CHUNK_BYTES)
    ]
    task_chunks = [(path, offset) for path, offset in chunks if sizes_by_path[path] > _MAX_DRIVER_FILE_BYTES]
    digests_by_chunk = (
        dict(executor.map_tasks(task_chunks).map(_hash_file_chunk).collect()) if task_chunks else {}
    )
    hashers_by_path = {path: hashlib.sha256() for path in sizes_by_path}
    for chunk in chunks:
        path, _ = chunk
        hashers_by_path[path].update(digests_by_chunk.get(chunk) or _hash_file_chunk(chunk)[1])
    return {path: hasher.hexdigest()[:32] for path, hasher in hashers_by_path.items()}


def _hash_path(path: str) -> str:
    """Return the cache key of `path`. The cache must not store file names, which may contain sample IDs."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


class FileVersionCache:
    """The digests and versions of input files, persisted in the pipeline's output directory.

    With `dry_run`, the cache is not written, and only files that an earlier run cached are hashed.
    """

    def __init__(self, executor: Executor, output_directory: str, dry_run: bool) -> None:
        self._executor = executor
        self._cache_path = f"{output_directory}/_runs/_files.json"
        self._is_dry_run = dry_run
        # An older cache has unhashed paths as keys.
        self._entries_by_path_hash: dict[str, dict[str, Any]] = {
            _hash_path(key) if "/" in key else key: entry
            for key, entry in read_json(self._cache_path, {}).items()
        }

    def get_versions(self, paths: Sequence[str]) -> dict[str, dict[str, Any]]:
        """Return the version of each of `paths`, and hash the files whose stat signature has changed.

        A version is the size and mtime that the file had when its current content was first seen. It also has
        the digest if that content replaced an earlier one.
        """
        entries = self._entries_by_path_hash
        signatures = {path: _get_stat_signature(path) for path in paths}
        stat_versions = {
            path: {"bytes": size, "modified": mtime} for path, (size, mtime, *_) in signatures.items()
        }
        cache_keys = {path: _hash_path(path) for path in paths}
        paths_to_hash = [
            path for path in paths if entries.get(cache_keys[path], {}).get("traces") != signatures[path]
        ]
        if self._is_dry_run:
            paths_to_hash = [path for path in paths_to_hash if cache_keys[path] in entries]
        sizes_by_path = {path: signatures[path][0] for path in paths_to_hash}
        for path, digest in _hash_files(self._executor, sizes_by_path).items():
            entry = entries.setdefault(cache_keys[path], {"digest": digest, "version": stat_versions[path]})
            if entry["digest"] != digest:
                entry["version"] = stat_versions[path] | {"digest": digest}
            entry |= {"digest": digest, "traces": signatures[path]}
        if paths_to_hash and not self._is_dry_run:
            write_json(self._cache_path, entries)
        return {
            path: entries.get(key, {}).get("version", stat_versions[path]) for path, key in cache_keys.items()
        }
