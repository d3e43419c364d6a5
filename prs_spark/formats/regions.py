"""Files that select parts of the genome: BED files and variant lists."""

import re

import numpy as np
import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats.sites import HUMAN_AUTOSOME_COUNT, normalise_chromosomes, normalise_sites
from prs_spark.formats.sumstats.dialects import HEADER_PATTERN_BY_FIELD
from prs_spark.formats.text.limits import MAX_VARIANT_ROWS
from prs_spark.formats.text.lists import read_list_lines
from prs_spark.formats.text.parsing import find_table, is_number, parse_numbers_strictly
from prs_spark.formats.text.table_source import FORMULA_ESCAPE_PATTERN, LINE_COLUMN, TableSource
from prs_spark.formats.text.text_table import TextTable


def find_bed_table(path: str) -> TableSource | None:
    """Locate the table of a BED file, with or without a header, or return None if `path` has none."""
    return find_table(
        path,
        is_header=lambda names: {"chr", "chrom", "chromosome"} & set(names) != set() and len(names) >= 3,
        is_row=lambda fields: (
            len(fields) >= 3 and all(is_number(field.replace(",", "")) for field in fields[1:3])
        ),
    )


def read_intervals(
    path: str, interval_label: str, autosome_count: int = HUMAN_AUTOSOME_COUNT
) -> pl.DataFrame:
    """Return the distinct intervals of a BED file as `chrom start stop line`, sorted by position.

    `interval_label` is the noun for an interval in error messages, such as "block".
    """
    table = find_bed_table(path)
    if table is None:
        raise InputError(
            f"{path} is not a BED file of {interval_label}s. It needs the columns chromosome, start and stop."
        )
    for line_number, line in enumerate([] if table.has_header else table.preamble, 1):
        require(
            not re.match(r"(?i)(chr)?(\d\d?|X|Y)([\s,;]++\S*|[\t,;].*)\d", line),
            f"{path}, line {line_number}: this is not a chromosome, a start and a stop. Fix or remove the "
            "line.",
        )
    column_indices = {"chrom": 0, "start": 1, "stop": 2}
    if table.has_header:
        headers_by_field = {
            "chrom": ("chr", "chrom", "chromosome"),
            "start": ("start", "chromstart"),
            "stop": ("stop", "end", "chromend"),
        }
        for name, headers in headers_by_field.items():
            if (index := table.find_column(*headers)) is not None:
                column_indices[name] = index
    frame = table.read(column_indices, typed_columns=("start", "stop"))
    frame = frame.with_columns(
        normalise_chromosomes(frame["chrom"], autosome_count=autosome_count),
        *(parse_numbers_strictly(path, frame, name, is_count=True) for name in ("start", "stop")),
    )
    frame = frame.unique(list(column_indices)).sort("chrom", "start")
    _validate_rows(
        path,
        frame,
        (pl.col("start") <= pl.col("stop")) & pl.col("chrom").is_not_null(),
        f"this {interval_label} is incomplete, or ends before it starts",
    )
    require(
        len(frame),
        f"{path} lists no {interval_label}s. Give a BED file with the columns chromosome, start and stop.",
    )
    return frame


def _validate_rows(path: str, frame: pl.DataFrame, is_valid: pl.Expr, description: str) -> None:
    """Raise an error with `description` for the first row of `frame` where `is_valid` is false or null."""
    invalid_rows = frame.filter(~is_valid.fill_null(False))
    if len(invalid_rows):
        raise InputError(f"{path}, line {invalid_rows[LINE_COLUMN][0]}: {description}. Fix or remove it.")


def read_block_boundaries(path: str, autosome_count: int = HUMAN_AUTOSOME_COUNT) -> dict[str, np.ndarray]:
    """Return, by chromosome, the sorted positions at which an LD block or a gap between blocks starts."""
    blocks = read_intervals(path, "block", autosome_count)
    is_after_previous = pl.col("start") >= pl.col("stop").shift(fill_value=0).over("chrom")
    _validate_rows(
        path,
        blocks,
        (pl.col("start") < pl.col("stop")) & is_after_previous,
        "this block is empty or overlaps another",
    )
    return {
        chromosome_blocks["chrom"][0]: np.union1d(chromosome_blocks["start"], chromosome_blocks["stop"])
        for chromosome_blocks in blocks.partition_by("chrom")
    }


def read_variant_list(path: str, autosome_count: int = HUMAN_AUTOSOME_COUNT) -> pl.Expr:
    """Return an expression on `chrom pos id` that is true for the variants listed in `path`.

    The file is a list of IDs, a .bim, or a table with an ID column. An ID such as 1:1000 also selects every
    variant at that position.
    """
    listed_sites = normalise_sites(_read_variant_ids(path).to_frame("id"), autosome_count=autosome_count)
    locus = pl.concat_str("chrom", "pos", separator=":")
    listed_loci = listed_sites.filter(pl.col("id").str.contains(r"^\w+[:_]\d+$")).select(locus).to_series()
    return pl.col("id").is_in(listed_sites["id"].implode()) | locus.is_in(listed_loci.implode())


def _read_variant_ids(path: str) -> pl.Series:
    """Return the variant IDs in `path`: the ID column of a table or .bim, or else every word."""
    id_headers = HEADER_PATTERN_BY_FIELD["id"].split("|")
    table = find_table(
        path,
        is_header=lambda header: bool(set(id_headers) & set(header)),
        is_row=lambda fields: (
            len(fields) == 1 or _is_bim_row(fields) or all(re.fullmatch(r"rs\d+", text) for text in fields)
        ),
    )
    if table is None:
        raise InputError(f"{path} lists no variants. Write one ID per line.")
    if not table.has_header and _is_bim_row(table.first_fields):
        return table.read({"id": 1}, max_rows=MAX_VARIANT_ROWS)["id"]
    if (
        table.has_header
        and len(table.first_fields) > 1
        and (not isinstance(table, TextTable) or table.has_consistent_width)
    ):
        return table.read({"id": table.find_column(*id_headers) or 0}, max_rows=MAX_VARIANT_ROWS)["id"]
    # Treat every word as an ID, so that no line is dropped. The words of a title match no variant.
    if isinstance(table, TextTable):
        text = read_list_lines(path, MAX_VARIANT_ROWS)[1]["text"]
    else:
        column_indices = {str(index): index for index in range(len(table.first_fields))}
        text = pl.concat(
            table.read(column_indices, max_rows=MAX_VARIANT_ROWS).drop(LINE_COLUMN).get_columns()
        )
    words = text.str.extract_all(r'[^\s"]+').explode().drop_nulls()
    # An ID may itself contain a comma or a semicolon, so keep both the words and their parts.
    word_parts = words.filter(words.str.contains("[,;|]")).str.extract_all("[^,;|]+").explode().drop_nulls()
    return pl.concat([words, word_parts]).str.replace(FORMULA_ESCAPE_PATTERN, "$1")


def _is_bim_row(fields: list[str]) -> bool:
    return len(fields) == 6 and is_number(fields[2]) and is_number(fields[3].replace(",", ""))
