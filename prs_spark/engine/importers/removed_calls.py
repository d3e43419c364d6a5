"""Returning the counts of filtered calls from an import's tasks to the driver.

A Spark job writes one table and has no other output. So a task adds its counts to the genotypes, as a row in
a shard that the manifest never lists.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.cohort_tables import UNPLACED_CHROMOSOME
from prs_spark.datasets.windows import GENOTYPES_LAYOUT
from prs_spark.errors import require
from prs_spark.formats.genotypes.call_filters import CallFilter, RemovedCalls
from prs_spark.store.table_io import TableScan
from prs_spark.store.transaction import DatasetTransaction

_COUNTS_SHARD = 2**31 - 1
_MAX_POLYPLOID_FRACTION = 0.5


def encode_removed_calls(removed_calls: RemovedCalls) -> Iterator[pa.RecordBatch]:
    """Yield the row that holds `removed_calls`, unless all counts are 0."""
    if removed_calls.total():
        counts = np.array([removed_calls[call_filter] for call_filter in CallFilter], "<i8")
        row = {
            "chrom": UNPLACED_CHROMOSOME,
            "shard": _COUNTS_SHARD,
            "variant": 0,
            "tallies": counts.tobytes(),
        }
        yield pa.RecordBatch.from_pylist([row], GENOTYPES_LAYOUT.schema)


def collect_removed_calls(transaction: DatasetTransaction[CohortDataset]) -> RemovedCalls:
    """Add up the counts that the tasks of `transaction` wrote, and delete their rows."""
    cohort = transaction.get_uncommitted_snapshot()
    table = cohort.location.get_table("genotypes", GENOTYPES_LAYOUT)
    scan = TableScan(table, ["tallies"], {"part": [transaction.write_id], "shard": [_COUNTS_SHARD]})
    totals = np.zeros(len(CallFilter), np.int64)
    for batch in cohort.io.read(scan):
        for counts in batch["tallies"].to_pylist():
            totals += np.frombuffer(counts, "<i8")
    if totals.any():
        cohort.io.delete_rows(table, f"part = {transaction.write_id} AND shard = {_COUNTS_SHARD}")
    return Counter(dict(zip(CallFilter, totals.tolist(), strict=True)))


def summarise_removed_calls(path: str, removed_calls: RemovedCalls, call_count: int) -> dict[str, int]:
    """Return the non-zero counts by filter. Reject a file if most of its calls are polyploid."""
    polyploid_count = removed_calls[CallFilter.POLYPLOID]
    require(
        polyploid_count <= _MAX_POLYPLOID_FRACTION * call_count,
        f"{path} has {polyploid_count:,} calls of ploidy above 2 among {call_count:,}, and only haploid and "
        "diploid calls can be scored. Give the genotypes of a diploid organism.",
    )
    return {name.value: removed_calls[name] for name in CallFilter if removed_calls[name]}
