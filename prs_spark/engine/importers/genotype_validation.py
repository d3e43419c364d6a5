"""Checks that an import runs on the genotypes that it has written."""

import zlib

import numpy as np
import polars as pl

from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.genotype_counts import BatchGenotypeCounts
from prs_spark.datasets.shard_scan import scan_shards
from prs_spark.datasets.windows import ShardGenotypes
from prs_spark.engine.importers.listing import BatchListing
from prs_spark.engine.importers.variant_assignment import VariantAssignment
from prs_spark.variants.keys import is_duplicated
from prs_spark.variants.matching import ExclusionReason


def validate_reference_calls(
    listing: BatchListing, assignment: VariantAssignment, genotype_counts: BatchGenotypeCounts
) -> None:
    """Raise if `genotype_counts` show that the files of `listing` omit their reference calls.

    The counts are of the cohort's effect alleles, so they are converted where the files count the other.
    """

    def get_file_allele_counts(row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        variant_ids = assignment.variant_ids[row_indices]
        called_counts = genotype_counts.called_counts[variant_ids]
        dosage_sums = genotype_counts.dosage_sums[variant_ids]
        squared_sums = genotype_counts.squared_dosage_sums[variant_ids]
        other_allele_counts = [
            called_counts,
            2 * called_counts - dosage_sums,
            4 * called_counts - 4 * dosage_sums + squared_sums,
        ]
        return np.where(
            assignment.is_swapped[row_indices],
            other_allele_counts,
            [called_counts, dosage_sums, squared_sums],
        ), ~genotype_counts.has_dosages_mask[variant_ids]

    listing.validate_reference_calls(
        get_file_allele_counts, (assignment.variant_ids >= 0) & ~listing.failed_filter_mask
    )


def classify_duplicates(
    cohort: CohortDataset,
    shard_ids: list[int],
    duplicates: tuple[np.ndarray, np.ndarray],
    assignment: VariantAssignment,
) -> np.ndarray:
    """Return an `ExclusionReason` for each listed variant, by comparing the stored calls of duplicates.

    Later copies of a new variant are `DUPLICATE`. If any copy's calls differ, all copies are
    `CONFLICTING_DUPLICATE`. `duplicates` is the result of `VariantKeys.find_duplicates` for the listing.
    """
    first_copy_indices, is_swapped_copy = duplicates
    exclusion_reasons = np.where(
        (first_copy_indices != np.arange(len(first_copy_indices))) & assignment.is_new,
        ExclusionReason.DUPLICATE,
        0,
    ).astype(np.uint8)
    row_indices = np.flatnonzero(is_duplicated(first_copy_indices) & (assignment.variant_ids >= 0))
    if not len(row_indices):
        return exclusion_reasons
    row_indices = row_indices[np.argsort(assignment.variant_ids[row_indices])]
    variant_ids = assignment.variant_ids[row_indices]
    needs_swap = (is_swapped_copy ^ assignment.is_swapped)[row_indices]

    def compute_checksums(shard_genotypes: ShardGenotypes) -> tuple[np.ndarray, list[int]]:
        copy_indices = np.searchsorted(variant_ids, shard_genotypes.variant_indices)
        return copy_indices, [
            zlib.crc32(dosage_row, shard_genotypes.shard_id)
            for dosage_row in shard_genotypes.genotypes.to_dense()
            .swap_alleles(needs_swap[copy_indices])
            .to_dosage_bytes()
        ]

    checksum_totals = np.zeros(len(row_indices), np.int64)
    checksum_tasks = scan_shards(cohort, variant_ids, shard_ids).map(compute_checksums)
    for copy_indices, checksums in checksum_tasks.collect():
        checksum_totals[copy_indices] += checksums
    copies = pl.DataFrame({"first": first_copy_indices[row_indices], "digest": checksum_totals})
    is_conflicting = copies.select(pl.col("digest").n_unique().over("first") > 1).to_series().to_numpy()
    exclusion_reasons[row_indices[is_conflicting]] = ExclusionReason.CONFLICTING_DUPLICATE
    return exclusion_reasons
