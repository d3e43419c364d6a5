"""Normalisation of the variants of a single-sample VCF."""

import numpy as np
import polars as pl

from prs_spark.formats.genotypes.call_filters import CallFilter, RemovedCalls
from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE
from prs_spark.variants import intervals
from prs_spark.variants.normalisation import FetchBases, find_components, left_align_variants

_VARIANT_KEY = ["locus", "ref", "alt"]
_TWO_COPIES = 2 * DOSAGE_SCALE
_IS_MISSING = pl.col("dosage") == MISSING_DOSAGE
_REF_LENGTH = pl.col("ref").str.len_bytes()
_ALT_LENGTH = pl.col("alt").str.len_bytes()


def normalise_sample_variants(
    variants: pl.DataFrame, fetch_bases: FetchBases | None, removed_calls: RemovedCalls
) -> tuple[pl.DataFrame, np.ndarray]:
    """Return a sample's canonical variants by locus, and the bounds of its uncalled bases.

    Copies of a record count once, or are missing if their calls differ. Differently written alleles that
    yield one variant are different haplotypes, so their copies add up.

    Args:
        variants: The columns `locus ref alt id dosage`, one row per listed ALT allele.
        fetch_bases: The reference genome, if there is one.
        removed_calls: Receives the number of calls that contradict each other.
    """
    # Only rows with a multi-base allele, or with another row at their locus, can change. They are processed
    # separately, since a gVCF without a FASTA lists millions of others.
    variants = variants if variants["locus"].is_sorted() else variants.sort("locus", maintain_order=True)
    is_long = (pl.max_horizontal(_REF_LENGTH, _ALT_LENGTH) > 1) & pl.col("alt").is_not_null()
    long_rows = variants.filter(is_long).with_columns(**intervals.decode_locus(pl.col("locus")))
    long_rows = _with_locus(left_align_variants(long_rows, None)).with_columns(
        spelling=pl.struct(_VARIANT_KEY).hash()
    )
    long_rows = _with_locus(left_align_variants(long_rows, fetch_bases))
    components = find_components(long_rows, fetch_bases)
    component_rows = long_rows[components["row"]].with_columns(
        components["pos"].cast(pl.Int32), components["ref"], components["alt"], id=pl.lit(None, pl.String)
    )
    component_rows = _with_locus(component_rows)
    is_decomposed = pl.int_range(pl.len()).is_in(components["row"].cast(pl.Int64).implode())
    uncalled_bounds = _find_uncalled_bounds(pl.concat([long_rows.filter(~is_decomposed), component_rows]))

    short_rows = variants.filter(~is_long).with_columns(spelling=pl.struct(_VARIANT_KEY).hash())
    rows = pl.concat(frame.select(short_rows.columns) for frame in (short_rows, long_rows, component_rows))
    rows = rows.sort("locus", maintain_order=True)
    locus = pl.col("locus")
    has_neighbour = ((locus == locus.shift(1)) | (locus == locus.shift(-1))).fill_null(False)
    merged_rows, contradicted_loci = _merge_colocated(rows.filter(has_neighbour), removed_calls)
    rows = rows.filter(~has_neighbour).drop("spelling").merge_sorted(merged_rows, "locus")
    return rows, intervals.union_intervals(
        [uncalled_bounds, intervals.merge_intervals(contradicted_loci, contradicted_loci + 1)]
    )


def _with_locus(variants: pl.DataFrame) -> pl.DataFrame:
    return variants.with_columns(locus=intervals.encode_locus(pl.col("chrom"), pl.col("pos")))


def _find_uncalled_bounds(variants: pl.DataFrame) -> np.ndarray:
    """Return the bounds of the bases that a carried indel deletes or replaces, or a missing call spans."""
    has_anchor = pl.col("ref").str.head(1) == pl.col("alt").str.head(1)
    uncalled_intervals = variants.filter(
        _IS_MISSING | ((pl.col("dosage") > DOSAGE_SCALE // 2) & (_REF_LENGTH + _ALT_LENGTH > 2))
    ).select(start=pl.col("locus") + (has_anchor & ~_IS_MISSING), stop=pl.col("locus") + _REF_LENGTH)
    return intervals.merge_intervals(
        uncalled_intervals["start"].to_numpy(), uncalled_intervals["stop"].to_numpy()
    )


def _merge_colocated(rows: pl.DataFrame, removed_calls: RemovedCalls) -> tuple[pl.DataFrame, np.ndarray]:
    """Return one row per variant, sorted by locus, and the loci at which the calls contradict each other."""
    dosage = pl.col("dosage")
    first_id = pl.col("id").drop_nulls().first()
    spellings = rows.group_by(*_VARIANT_KEY, "spelling", maintain_order=True).agg(
        first_id, dosage.first().cast(pl.Int32), is_contradicted=dosage.n_unique() > 1
    )
    dosage_sum = dosage.filter(~_IS_MISSING).sum().clip(upper_bound=_TWO_COPIES)
    variants = spellings.group_by(_VARIANT_KEY, maintain_order=True).agg(
        first_id,
        pl.col("is_contradicted").any(),
        dosage=pl.when(_IS_MISSING.any() & (dosage_sum < _TWO_COPIES))
        .then(MISSING_DOSAGE)
        .otherwise(dosage_sum),
    )
    site_dosage_sum = dosage.filter(~_IS_MISSING & ~pl.col("is_contradicted")).sum()
    site_dosage_sum = site_dosage_sum.over("locus", "ref", _REF_LENGTH == _ALT_LENGTH)
    variants = variants.with_columns(
        pl.col("is_contradicted") | (site_dosage_sum > _TWO_COPIES + DOSAGE_SCALE // 2)
    )
    contradicted_loci = variants.filter("is_contradicted")["locus"].unique().to_numpy()
    removed_calls[CallFilter.CONTRADICTORY] += len(contradicted_loci)
    dosage = pl.when("is_contradicted").then(MISSING_DOSAGE).otherwise(dosage).cast(pl.UInt8)
    return variants.select(*_VARIANT_KEY, "id", dosage=dosage), contradicted_loci
