"""Reduction of a Python worker's per-task overhead, which can exceed the run time of a small task."""

import gc
import sys
from zipimport import zipimporter

import numpy as np
import pyarrow as pa

_frozen_module_count = 0


def raise_mmap_threshold() -> None:
    """Allocate and free a 31 MB block, which raises glibc's dynamic mmap threshold to that size.

    Smaller allocations then reuse heap memory, instead of mapping new pages each time.
    """
    np.empty(31 << 20, np.uint8)


def prepare_for_next_task() -> None:
    """Release unused Arrow memory, and shorten the work that Spark does in this worker between tasks."""
    pa.default_memory_pool().release_unused()
    _evict_zip_importers()
    if len(sys.modules) > _frozen_module_count and _freeze_imports not in gc.callbacks:
        gc.callbacks.append(_freeze_imports)


def _evict_zip_importers() -> None:
    """Remove the cached zip importers, whose archive indexes Spark would reread before each task.

    A later import recreates the importer that it needs.
    """
    for path, importer in list(sys.path_importer_cache.items()):
        if isinstance(importer, zipimporter):
            del sys.path_importer_cache[path]


def _freeze_imports(phase: str, collection_info: dict[str, int]) -> None:
    """Freeze the objects that survive the next full garbage collection, as a one-time `gc` callback.

    Spark runs a full collection after each task. The survivors belong to imported modules, so later
    collections need not traverse them.
    """
    global _frozen_module_count
    if phase == "stop" and collection_info["generation"] == 2:
        gc.freeze()
        gc.callbacks.remove(_freeze_imports)
        _frozen_module_count = len(sys.modules)
