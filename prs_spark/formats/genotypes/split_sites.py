"""Detection and decoding of multiallelic sites, whether they have one record or are split into several."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from prs_spark.kernels.genotype_codec import HAPLOID_PADDING

_POSITION_KEY = ("contig", "pos")
_MAX_SWAPPED_FRACTION = 0.005  # as a fraction of the variants that share a position
_HAS_EQUAL_LENGTHS = pl.col("ref").str.len_bytes() == pl.col("alt").str.len_bytes()


def select_colocated(variants: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """Return `row contig pos ref alt` and `columns` of the variants that share their position with others."""
    loci = variants["contig"].hash().to_numpy() + variants["pos"].fill_null(0).to_numpy().astype(np.uint64)
    sorted_loci = np.sort(loci)
    repeated_loci = pl.Series(sorted_loci[1:][sorted_loci[1:] == sorted_loci[:-1]])
    row_indices = np.flatnonzero(pl.Series(loci).is_in(repeated_loci.implode()))
    colocated = variants.select("chrom", *_POSITION_KEY, "ref", "alt", *columns)[row_indices].with_columns(
        row=row_indices
    )
    return colocated.drop_nulls(["chrom", "pos", "ref", "alt"])


def find_swapped_alleles(variants: pl.DataFrame) -> tuple[np.ndarray, bool]:
    """Flag the variants whose `alt` is really REF, and return whether the file has REF in either column.

    bed and BGEN do not define which allele is REF, but the substitutions of a split site have it in common.
    """
    colocated = select_colocated(variants)
    substitutions = colocated.filter(_HAS_EQUAL_LENGTHS, pl.col("alt").str.contains("^[ACGT]+$"))
    site_key = [*_POSITION_KEY, pl.col("ref").str.len_bytes()]

    def is_in_every_record(allele: pl.Expr) -> pl.Expr:
        return ((pl.col("ref") == allele) | (pl.col("alt") == allele)).all().over(site_key)

    first_ref, first_alt = pl.col("ref").first(), pl.col("alt").first()
    shared_allele = (
        pl.when(is_in_every_record(first_ref) & ~is_in_every_record(first_alt))
        .then(first_ref.over(site_key))
        .when(is_in_every_record(first_alt) & ~is_in_every_record(first_ref))
        .then(first_alt.over(site_key))
    )
    is_swapped = np.zeros(len(variants), bool)
    is_swapped[substitutions.filter(pl.col("alt") == shared_allele)["row"].to_numpy()] = True
    return is_swapped, bool(is_swapped.sum() > _MAX_SWAPPED_FRACTION * len(colocated))


def find_sites(variants: pl.DataFrame, has_unordered_alleles: bool) -> np.ndarray:
    """Return, per normalised variant, the row of the first ALT allele of its site.

    A site is the substitutions, or the indels, with one position and REF. An insertion is no allele of the
    SNP at its anchor base, since a haplotype can carry both. A symbolic allele such as `*` replaces that
    base.

    Args:
        variants: `chrom contig pos ref alt failed`.
        has_unordered_alleles: REF is in either column. Indels then form separate sites, since A/AT may be a
            deletion.
    """
    is_symbolic = ~pl.col("alt").str.contains("^[ACGTN]+$")
    colocated = select_colocated(variants, "failed").with_columns(
        ref=pl.when(is_symbolic).then(pl.col("ref").str.head(1)).otherwise("ref"),
        is_substitution=is_symbolic | _HAS_EQUAL_LENGTHS,
    )
    if has_unordered_alleles:
        colocated = colocated.filter("is_substitution")
    # A duplicate of an allele forms a separate site, or it would be subtracted from REF twice.
    distinct_alleles = colocated.sort("failed", "row").filter(
        pl.struct(*_POSITION_KEY, "ref", "alt").is_first_distinct()
    )
    sites = distinct_alleles.select(
        "row", first_row=pl.col("row").min().over(*_POSITION_KEY, "ref", "is_substitution")
    )
    first_rows = np.arange(len(variants), dtype=np.int32)
    first_rows[sites["row"].to_numpy()] = sites["first_row"].to_numpy()
    return first_rows


def flag_excess_alt_frequency(
    site_ids: np.ndarray, frequency: np.ndarray, joined_mask: np.ndarray
) -> np.ndarray:
    """Flag the variants of sites whose ALT frequencies sum to over 1, and which so cannot share a REF.

    Only sites with a variant in `joined_mask`, which were assembled from several records, are checked.
    """
    row_indices = np.flatnonzero(np.isin(site_ids, site_ids[joined_mask]))
    _, site_indices = np.unique(site_ids[row_indices], return_inverse=True)
    is_excess = np.zeros(len(site_ids), bool)
    is_excess[row_indices] = (
        np.bincount(site_indices, np.nan_to_num(frequency[row_indices]))[site_indices] > 1.05
    )
    return is_excess


def fill_other_alleles(records: Sequence[tuple[str, str, np.ndarray]]) -> None:
    """Set to 0, in place, each missing allele that is an ALT allele of another record at the position.

    Args:
        records: For each record, its REF, its comma-separated ALT, and its allele indices (samples, 2), with
            -1 for `.`.
    """
    if not any((calls == -1).any() for *_, calls in records):
        return
    # A duplicate record adds no allele, so it counts once.
    alt_counts = {(ref.upper(), alt.upper()): (calls > 0).sum(axis=1) for ref, alt, calls in records}
    is_diploid = np.any([calls[:, 1] != HAPLOID_PADDING for *_, calls in records], axis=0)
    for ref, alt, calls in records:
        allele_key = (ref.upper(), alt.upper())
        other_alt_count = sum(
            count
            for other_key, count in alt_counts.items()
            if other_key != allele_key and other_key[0][:1] == allele_key[0][:1]
        )
        # In a diploid sample, a lone `.` denotes two missing alleles.
        calls[is_diploid & (calls[:, 0] == -1) & (calls[:, 1] == HAPLOID_PADDING)] = -1
        is_missing = calls == -1
        calls[is_missing & (is_missing.sum(axis=1) <= other_alt_count)[:, None]] = 0
