"""The cores and memory that this process may use."""

import os
from pathlib import Path

from prs_spark.errors import require


def get_machine_core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_configured_core_count(default: int) -> int:
    """Return PRS_SPARK_CORES, or `default` if that is unset or `*`."""
    value = os.environ.get("PRS_SPARK_CORES", "*")
    if value == "*":
        return default
    require(value.isdigit() and int(value), f"PRS_SPARK_CORES is {value!r}. Set it to a positive integer.")
    return int(value)


def get_machine_memory_bytes() -> int:
    """Return the physical memory in bytes, or the container's limit if that is lower."""
    physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit_file = Path("/sys/fs/cgroup/memory.max")
    if limit_file.exists() and (limit := limit_file.read_text().strip()).isdigit():
        return min(physical_bytes, int(limit))
    return physical_bytes
