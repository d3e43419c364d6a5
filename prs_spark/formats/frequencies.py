"""Reading allele frequencies from the output of plink2 --freq."""

import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats.sites import normalise_sites
from prs_spark.formats.text.limits import MAX_VARIANT_ROWS
from prs_spark.formats.text.parsing import (
    LIST_SEPARATOR_PATTERN,
    find_table,
    is_missing,
    parse_numbers_strictly,
)
from prs_spark.formats.text.table_source import LINE_COLUMN


def read_frequencies(path: str) -> pl.DataFrame:
    """Return normalised sites with one row per ALT allele, as `effect_allele`, and its `frequency`."""
    table = find_table(
        path, is_header=lambda header_by_field: {"id", "ref", "alt", "alt_freqs"} <= set(header_by_field)
    )
    if table is None:
        raise InputError(f"{path} lacks the columns ID REF ALT ALT_FREQS. Write it with plink2 --freq.")
    header_by_field = {
        "chrom": "chrom",
        "pos": "pos",
        "id": "id",
        "effect_allele": "alt",
        "other_allele": "ref",
        "frequency": "alt_freqs",
    }
    column_indices = {}
    for name, header in header_by_field.items():
        if (index := table.find_column(header)) is not None:
            column_indices[name] = index
    frame = table.read(
        column_indices,
        max_rows=MAX_VARIANT_ROWS,
        typed_columns=["frequency"],
    )
    require(len(frame), f"{path} has a header but no rows. Write it again with plink2 --freq.")
    alt_alleles = pl.col("effect_allele")
    frequencies = pl.concat_list("frequency")
    if frame["frequency"].dtype == pl.String:
        split_frequencies = pl.col("frequency").str.replace_all(LIST_SEPARATOR_PATTERN, ",").str.split(",")
        frequencies = (
            pl.when(alt_alleles.str.contains(LIST_SEPARATOR_PATTERN))
            .then(split_frequencies)
            .otherwise(frequencies)
        )
    frame = frame.drop_nulls(["effect_allele", "frequency"]).with_columns(
        alt_alleles.str.replace_all(LIST_SEPARATOR_PATTERN, ",").str.split(","), frequency=frequencies
    )
    mismatched_rows = frame.filter(alt_alleles.list.len() != pl.col("frequency").list.len())
    mismatched_rows = mismatched_rows.filter(~is_missing(mismatched_rows["frequency"].list.first()))
    if len(mismatched_rows):
        raise InputError(
            f"{path}, line {mismatched_rows[LINE_COLUMN][0]}: ALT_FREQS does not have one value for each ALT "
            "allele. Write it again with plink2 --freq."
        )
    frame = frame.filter(alt_alleles.list.len() == pl.col("frequency").list.len())
    frame = frame.explode("effect_allele", "frequency")
    frequency = parse_numbers_strictly(path, frame, "frequency")
    if not frequency.is_between(0, 1).all():
        raise InputError(
            f"{path} has ALT_FREQS outside 0 to 1. Write it with plink2 --freq, without 'counts'."
        )
    return normalise_sites(frame).with_columns(frequency=frequency)
