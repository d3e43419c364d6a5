"""The `reference_calls` table: intervals in which sequenced samples are homozygous for the reference."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from prs_spark.kernels.genotype_codec import MISSING_DOSAGE
from prs_spark.store.layout import BINARY, INT, TableLayout
from prs_spark.variants.intervals import REGION_BITS, contains_loci, split_by_region, union_intervals

REFERENCE_CALLS_LAYOUT = TableLayout(
    {"batch": INT, "sample": INT, "region": INT, "bounds": BINARY}, skipping_columns=("region",)
)
ALL_BATCH_SAMPLES = -1  # the `sample` value of a row that applies to every sample of its batch


def encode_reference_intervals(
    batch_index: int, sample_intervals: Iterable[tuple[int, np.ndarray]]
) -> pa.RecordBatch:
    """Encode pairs of a sample index and its interval bounds, as one row per sample and genomic region.

    Bounds are delta-encoded from the start of the region, so that they compress well.
    """
    rows = [
        {
            "batch": batch_index,
            "sample": sample_index,
            "region": region,
            "bounds": np.diff(region_bounds, prepend=region << REGION_BITS).astype("<u4").tobytes(),
        }
        for sample_index, bounds in sample_intervals
        for region, region_bounds in split_by_region(bounds)
    ]
    return pa.RecordBatch.from_pylist(rows, REFERENCE_CALLS_LAYOUT.schema)


def _decode_intervals(rows: pa.RecordBatch) -> Iterator[tuple[int, int, int, np.ndarray]]:
    """Yield each row's batch index, sample index, first locus of its region, and interval bounds as loci."""
    columns = (rows[name].to_pylist() for name in REFERENCE_CALLS_LAYOUT.columns)
    for batch_index, sample_index, region, delta_bytes in zip(*columns, strict=True):
        region_start = region << REGION_BITS
        bounds = region_start + np.frombuffer(delta_bytes, "<u4").cumsum(dtype=np.int64)
        yield batch_index, sample_index, region_start, bounds


def union_reference_intervals(record_batches: Iterable[pa.RecordBatch]) -> np.ndarray:
    """Return the bounds of the intervals in which at least one sample has a reference call."""
    partial_unions = [
        union_intervals([bounds for *_, bounds in _decode_intervals(rows)]) for rows in record_batches
    ]
    return union_intervals(partial_unions)


def decode_implied_dosages(
    record_batches: Iterable[pa.RecordBatch],
    loci: np.ndarray,
    sample_indices: np.ndarray,
    sample_batches: np.ndarray,
) -> np.ndarray:
    """Return (loci, samples) dosages: 0 inside a sample's reference intervals, and missing elsewhere.

    Args:
        record_batches: Rows of the `reference_calls` table.
        loci: Encoded loci, in any order.
        sample_indices: The sorted cohort indices of the samples.
        sample_batches: The import batch of each of those samples.
    """
    locus_order = np.argsort(loci, kind="stable")
    sorted_loci = loci[locus_order]
    dosages = np.full((len(sample_indices), len(loci)), MISSING_DOSAGE, np.uint8)
    for rows in record_batches:
        for batch_index, sample_index, region_start, bounds in _decode_intervals(rows):
            locus_slice = slice(*sorted_loci.searchsorted([region_start, region_start + (1 << REGION_BITS)]))
            if sample_index == ALL_BATCH_SAMPLES:
                sample_selector = sample_batches == batch_index
            else:
                sample_selector = slice(*sample_indices.searchsorted([sample_index, sample_index + 1]))
            is_covered = contains_loci(bounds, sorted_loci[locus_slice])
            dosages[sample_selector, locus_slice] = np.where(is_covered, 0, MISSING_DOSAGE)
    return dosages.T[locus_order.argsort()]
