"""Inference of which allele of a variant is the reference allele, for files that do not specify it.

A PLINK bed may list alleles in either order and on either strand. That matters once a sequenced batch is
appended, because its reference calls must be converted to dosages of the effect allele.
"""

from collections.abc import Iterable

import numpy as np
import polars as pl

from prs_spark.datasets.cohort_tables import CohortTables
from prs_spark.errors import require
from prs_spark.formats import files
from prs_spark.formats.chain import COMPLEMENT
from prs_spark.formats.fasta import get_bases, read_contigs
from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE

_ALLELE_COLUMNS = ["effect_allele", "other_allele"]
# If a larger fraction of the SNPs is allele-swapped or strand-flipped, then the indels or the
# strand-ambiguous (A/T and C/G) SNPs may be too, and their orientation is unknown.
_MAX_DISCORDANT_FRACTION = 0.001


def require_fasta_path(cohort: CohortTables) -> str:
    """Return the path of the cohort's reference FASTA, or raise an `InputError` if the file is missing."""
    require(
        files.exists(str(cohort.fasta_path)),
        f"{cohort.label} needs its reference FASTA {cohort.fasta_path}, which no longer exists. Restore it, "
        "or specify its new path with `score --fasta`.",
    )
    return str(cohort.fasta_path)


def infer_reference_dosages(cohort: CohortTables, variant_frames: Iterable[pl.DataFrame]) -> np.ndarray:
    """Return the encoded dosage of a homozygous reference sample for each row of `variant_frames`.

    It is 0 for variants of sequenced batches, whose effect allele is ALT. The alleles of other variants are
    compared with the FASTA, and get `MISSING_DOSAGE` if their orientation cannot be determined.
    """
    unoriented_frames = []
    row_count = 0
    for frame in variant_frames:
        rows = frame.select("batch", "chrom", "pos", *_ALLELE_COLUMNS).with_row_index("row", row_count)
        unoriented_frames.append(rows.filter(~pl.col("batch").is_in(cohort.meta.sequenced)))
        row_count += len(frame)
    unoriented_sites = pl.concat(unoriented_frames)
    dosages = np.zeros(row_count, np.uint8)
    dosages[unoriented_sites["row"].to_numpy()] = MISSING_DOSAGE
    sites_by_chrom = unoriented_sites.drop_nulls(["chrom", "pos"]).partition_by("chrom", as_dict=True)
    if not (sites_by_chrom and cohort.fasta_path):
        return dosages
    match_frames = [
        _compare_to_reference(sites_by_chrom[chrom,], bases)
        for chrom, bases in read_contigs(require_fasta_path(cohort), cohort.meta.autosome_count)
        if (chrom,) in sites_by_chrom
    ]
    if match_frames:
        allele_matches = pl.concat(match_frames)
        dosages[allele_matches["row"].to_numpy()] = _infer_dosages_from_matches(allele_matches)
    return dosages


def _compare_to_reference(sites: pl.DataFrame, contig_bases: bytearray) -> pl.DataFrame:
    """Compare both alleles of `sites` with the reference sequence of their chromosome.

    The result has `row`, `snp`, and two boolean columns per allele: `effect_allele` or `other_allele` if it
    matches the reference, and `flipped_*` if the site is a SNP and the allele's complement matches.
    """
    reference_base = pl.Series(
        get_bases(contig_bases, sites["pos"].to_numpy()).view("S1").astype(str), dtype=pl.String
    )
    is_snp = sites.select(
        pl.all_horizontal(pl.col(_ALLELE_COLUMNS).str.len_bytes().fill_null(1) == 1)
    ).to_series()
    non_snp_indices = np.flatnonzero(~is_snp)
    match_columns = {}
    for column in _ALLELE_COLUMNS:
        non_snp_alleles = sites[non_snp_indices].select("pos", pl.col(column).fill_null("?")).iter_rows()
        non_snp_matches = pl.Series(
            [contig_bases.startswith(allele.encode(), pos - 1) for pos, allele in non_snp_alleles],
            dtype=pl.Boolean,
        )
        match_columns[column] = (
            sites[column].eq_missing(reference_base).scatter(non_snp_indices, non_snp_matches)
        )
        match_columns[f"flipped_{column}"] = is_snp & sites[column].replace(COMPLEMENT).eq_missing(
            reference_base
        )
    return sites.select("row", snp=is_snp, **match_columns)


def _infer_dosages_from_matches(allele_matches: pl.DataFrame) -> np.ndarray:
    """Return the encoded homozygous reference dosage for each row from `_compare_to_reference`.

    It is 2 copies if the effect allele is the reference allele, 0 if the other allele is, and missing if the
    orientation is ambiguous.
    """
    flipped_columns = [f"flipped_{column}" for column in _ALLELE_COLUMNS]
    effect_matches, other_matches, flipped_effect_matches, flipped_other_matches, is_snp = (
        allele_matches[column].to_numpy() for column in [*_ALLELE_COLUMNS, *flipped_columns, "snp"]
    )
    matches_forward = effect_matches | other_matches
    matches_reverse = flipped_effect_matches | flipped_other_matches
    max_discordant_count = _MAX_DISCORDANT_FRACTION * np.count_nonzero(is_snp)
    effect_is_reference = np.where(matches_forward, effect_matches & ~other_matches, flipped_effect_matches)
    has_strand_flips = np.count_nonzero(matches_reverse & ~matches_forward) > max_discordant_count
    has_allele_swaps = np.count_nonzero(effect_is_reference & is_snp) > max_discordant_count
    is_ambiguous = ~matches_forward & ~matches_reverse
    is_ambiguous |= matches_forward & matches_reverse & has_strand_flips  # A/T and C/G SNPs
    is_ambiguous |= effect_matches & other_matches & has_allele_swaps  # either an insertion or a deletion
    return np.where(is_ambiguous, MISSING_DOSAGE, 2 * DOSAGE_SCALE * effect_is_reference)
