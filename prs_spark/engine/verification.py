"""Verification of a dataset by reading all its tables."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from prs_spark.datasets.base import Dataset
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.shard_scan import GenotypeRowDecoder
from prs_spark.datasets.windows import decode_genotype_counts
from prs_spark.errors import CorruptDatasetError
from prs_spark.runtime.record_batches import split_by_key

_BATCH_ROWS_BY_TABLE = {"genotypes": 256, "blocks": 64, "weights": 2048}


def verify_tables(dataset: Dataset) -> dict[str, int]:
    """Read every table of `dataset` and return its row count. Raise `CorruptDatasetError` on corruption."""
    row_counts = {}
    for table_name in dataset.manifest.live:
        scan = dataset.scan_in_tasks(table_name, _BATCH_ROWS_BY_TABLE.get(table_name, 1 << 16))
        if isinstance(dataset, CohortDataset) and table_name == "genotypes":
            scan = scan.map(partial(_verify_genotype_counts, GenotypeRowDecoder.from_cohort(dataset)))
        row_counts[table_name] = sum(scan.map_partitions(_count_rows).collect())
        if expected_counts := dataset.get_expected_row_counts(table_name):
            dataset.require_row_count(table_name, row_counts[table_name], sum(expected_counts.values()))
    dataset.verify_unchanged()
    return row_counts


def _count_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[int]:
    yield sum(map(len, batches))


def _verify_genotype_counts(decoder: GenotypeRowDecoder, batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return `batch` after checking that each variant's calls sum to its stored genotype counts.

    This also detects most corruption in format 1, which has no checksums.
    """
    for shard_rows in split_by_key(batch, "shard"):
        variant_ids, _, stored_moments = decode_genotype_counts(shard_rows)
        order = variant_ids.argsort()
        for chunk in decoder.decode_batch(shard_rows, _BATCH_ROWS_BY_TABLE["genotypes"]):
            indices = order[variant_ids.searchsorted(chunk.variant_indices, sorter=order)]
            if not np.allclose(
                chunk.genotypes.sum_moments(), stored_moments[:, indices], rtol=1e-12, atol=1e-9
            ):
                raise CorruptDatasetError(
                    decoder.projection.dataset_label,
                    "a variant's calls in its table genotypes do not match the counts in the column tallies",
                )
    return batch
