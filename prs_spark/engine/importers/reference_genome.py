"""Validation of an import's FASTA, and writing the intervals in which its samples have reference calls."""

import numpy as np
import polars as pl

from prs_spark.datasets import reference_calls
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.engine.importers.listing import BatchListing
from prs_spark.engine.importers.single_sample_vcfs import SingleSampleVcfBatch
from prs_spark.formats.fasta import ReferenceCheck
from prs_spark.formats.genotypes.base import GenotypeFile
from prs_spark.formats.genotypes.call_filters import infer_sequenced_chromosomes
from prs_spark.formats.sites import normalise_chromosomes
from prs_spark.store.transaction import DatasetTransaction
from prs_spark.variants import intervals

_MAX_VALIDATED_SITES = 20_000


def validate_fasta(fasta_path: str, file: GenotypeFile, listing: BatchListing) -> None:
    """Check the alleles of an evenly spaced subset of `listing` against the FASTA at `fasta_path`."""
    stride = 1 + listing.variants.row_count // _MAX_VALIDATED_SITES
    sites = pl.concat(frame.gather_every(stride) for frame in listing.variants)
    ReferenceCheck(fasta_path, file.path, sites, file.has_known_ref).validate_fasta(file.autosome_count)


def write_reference_calls(
    transaction: DatasetTransaction[CohortDataset],
    files: list[GenotypeFile],
    listing: BatchListing,
    batch: int,
    sample_ids: np.ndarray,
) -> None:
    """Write the `reference_calls` table of `batch`: the intervals in which no record means reference.

    `sample_ids` has the cohort's ID of each sample of `files`, or -1 for an excluded sample.
    """
    if isinstance(files[0], SingleSampleVcfBatch):
        transaction.write_from_tasks(
            "reference_calls", files[0].build_reference_call_tasks(batch, sample_ids)
        )
        return
    # All samples share these intervals. Imputation later excludes each one's missing calls and deletions.
    listed_chroms = {chrom for frame in listing.variants for chrom in frame["chrom"].unique()}
    contigs = pl.Series([name for file in files for name in file.declared_contigs], dtype=pl.String)
    declared_chroms = normalise_chromosomes(contigs, autosome_count=files[0].autosome_count)
    bounds = intervals.get_chromosome_bounds(
        infer_sequenced_chromosomes(listed_chroms, set(declared_chroms), listing.variants.row_count)
    )
    rows = reference_calls.encode_reference_intervals(batch, [(reference_calls.ALL_BATCH_SAMPLES, bounds)])
    transaction.write("reference_calls", pl.DataFrame(rows))
