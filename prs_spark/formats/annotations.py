"""Annotation files: the tables of S-LDSC, PolyFun and SBayesRC, and BED files of regions."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats import files
from prs_spark.formats.regions import find_bed_table, read_intervals
from prs_spark.formats.sites import normalise_sites
from prs_spark.formats.sumstats.dialects import HEADER_PATTERN_BY_FIELD
from prs_spark.formats.text.limits import MAX_VARIANT_ROWS
from prs_spark.formats.text.parsing import (
    expand_paths,
    find_table,
    guess_header_line,
    is_number,
    parse_numbers_strictly,
    sort_naturally,
)
from prs_spark.formats.text.table_source import TableSource

_HEADERS_BY_SITE_FIELD = {name: HEADER_PATTERN_BY_FIELD[name].split("|") for name in ("chrom", "pos", "id")}
_HEADERS_BY_SITE_FIELD |= {
    "effect_allele": ["a1", "alt", "effect_allele"],
    "other_allele": ["a2", "ref", "other_allele"],
}
_NON_ANNOTATION_COLUMNS = {"cm", "", *(name for names in _HEADERS_BY_SITE_FIELD.values() for name in names)}
_BIM_COLUMN_INDICES = {"chrom": 0, "id": 1, "pos": 3}
_SUFFIX_PATTERN = r"(?i)(\.(gz|bgz|zst|zip|bed|annot|txt|tsv|csv|parquet|xlsx))+$"
_ANNOTATION_FILE_PATTERN = r"(?i)\.(annot|annot\.parquet|bed)(\.gz)?$"


@dataclass(frozen=True)
class AnnotationTable:
    """A table of annotations with one row per variant.

    A thin table (LDSC's --thin-annot) has no variant columns. Its rows correspond to those of `bim_table`.
    """

    path: str
    table: TableSource
    column_indices: dict[str, int]  # by annotation name
    bim_table: TableSource | None = None

    @property
    def names(self) -> list[str]:
        return list(self.column_indices)

    def iter_chunks(self) -> Iterator[tuple[pl.DataFrame, np.ndarray]]:
        """Yield normalised sites and their annotations, as float32 (rows, annotations), NaN if missing."""
        site_indices = {}
        for name, headers in _HEADERS_BY_SITE_FIELD.items():
            if (index := self.table.find_column(*headers)) is not None:
                site_indices[name] = index
        index_by_label = {f"its column {name}": index for name, index in self.column_indices.items()}
        bim_sites = (
            self.bim_table.read(_BIM_COLUMN_INDICES, max_rows=MAX_VARIANT_ROWS) if self.bim_table else None
        )
        row_offset = 0
        for frame in self.table.iter_chunks(
            site_indices | index_by_label, typed_columns={"pos", *index_by_label}
        ):
            annotation_columns = [
                parse_numbers_strictly(self.path, frame, label)
                if frame[label].dtype == pl.String
                else frame[label]
                for label in index_by_label
            ]
            sites = frame if bim_sites is None else bim_sites.slice(row_offset, len(frame))
            row_offset += len(frame)
            site_columns = sites.select(name for name in _HEADERS_BY_SITE_FIELD if name in sites.columns)
            yield (
                normalise_sites(site_columns),
                pl.DataFrame(annotation_columns).cast(pl.Float32).to_numpy(order="c"),
            )


@dataclass(frozen=True)
class BedAnnotation:
    """A BED file, whose regions define one binary annotation."""

    path: str

    @property
    def names(self) -> list[str]:
        return [_get_file_stem(self.path)]

    def read_regions(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return, by chromosome, the regions' sorted starts and the running maximum of their ends."""
        regions = read_intervals(self.path, "region")
        return {
            chromosome_regions["chrom"][0]: (
                chromosome_regions["start"].to_numpy(),
                chromosome_regions["stop"].cum_max().to_numpy(),
            )
            for chromosome_regions in regions.partition_by("chrom")
        }


def _get_file_stem(path: str) -> str:
    return re.sub(_SUFFIX_PATTERN, "", os.path.basename(path))


def _has_variant_columns(column_names: list[str]) -> bool:
    """Return whether a header has several columns, including an ID, or a chromosome and a position."""
    present_fields = {
        field for field, headers in _HEADERS_BY_SITE_FIELD.items() if set(headers) & set(column_names)
    }
    return len(column_names) > 1 and ("id" in present_fields or present_fields >= {"chrom", "pos"})


def _count_rows(table: TableSource) -> int:
    return sum(map(len, table.iter_chunks({"first": 0})))


def _open_thin_table(path: str, bims_by_row_count: dict[int, list[TableSource]]) -> AnnotationTable:
    """Open an annotation table without variant columns, paired with the .bim of the same row count."""
    table = find_table(path, is_header=lambda names: not any(map(is_number, names)))
    first_row = " ".join(table.leading_rows[0]) if table and table.leading_rows else ""
    if not (table and is_number(re.split(r"[\s,;|]", first_row.strip())[0].strip('"'))):
        raise InputError(
            f"{path} is neither a table of annotations, which has a column SNP or the columns CHR and BP, "
            f"nor a BED file of chromosome, start and end. Its header seems to be: {guess_header_line(path)}"
        )
    row_count = _count_rows(table)
    matching_bims = bims_by_row_count.get(row_count, [])
    require(
        len(matching_bims) == 1,
        f"{path} names no variants, and its {row_count:,} rows match {len(matching_bims) or 'none'} of the "
        ".bim files among --annotations. Add the one .bim that it was made for.",
    )
    column_indices = _find_annotation_columns(table)
    if table.normalised_names == ["annot"]:  # make_annot.py's name for every annotation
        column_indices = {re.sub(r"(?i)[._-](chr)?\d\d?$", "", _get_file_stem(path)): 0}
    return AnnotationTable(path, table, column_indices, matching_bims[0])


def _find_annotation_columns(table: TableSource) -> dict[str, int]:
    """Return the index of each annotation column of `table` by name, excluding the variant columns."""
    indices = [
        index for index, name in enumerate(table.normalised_names) if name not in _NON_ANNOTATION_COLUMNS
    ]
    index_by_name = {table.first_fields[index]: index for index in indices}
    require(
        index_by_name,
        f"{table.path} has no column of annotations, only {', '.join(table.first_fields)}. Check the file.",
    )
    require(
        len(index_by_name) == len(indices), f"{table.path} has two columns with the same name. Rename one."
    )
    return index_by_name


def _expand_directories(paths: list[str]) -> Iterator[str]:
    """Yield `paths`, with each directory replaced by the annotation files in it.

    Other files are ignored, since a directory of LD scores contains many.
    """
    for path in paths:
        if not files.is_directory(path):
            yield path
            continue
        annotation_paths = [
            file_path
            for file_path in files.list_files_recursively(path)
            if re.search(_ANNOTATION_FILE_PATTERN, file_path)
        ]
        require(
            annotation_paths,
            f"{path} contains no .annot, .annot.parquet or .bed files. Name the annotations' files.",
        )
        yield from sort_naturally(annotation_paths)


def open_annotations(input_paths: files.PathsInput) -> Sequence[AnnotationTable | BedAnnotation]:
    """Open each annotation file, so that an invalid one is rejected before any long computation.

    No annotation values are parsed. A .bim among `input_paths` provides the variants of a thin table.
    """
    paths = list(dict.fromkeys(_expand_directories(expand_paths(input_paths))))
    bims_by_row_count = dict[int, list[TableSource]]()
    for path in [candidate for candidate in paths if re.search(r"\.bim(\.gz)?$", candidate)]:
        paths.remove(path)
        if (bim := find_table(path, is_row=lambda fields: len(fields) == 6)) is None:
            raise InputError(f"{path} is not a .bim, which has six columns. Check the file.")
        bims_by_row_count.setdefault(_count_rows(bim), []).append(bim)
    require(paths, "--annotations names no file of annotations. Give tables or BED files.")
    annotation_files: list[AnnotationTable | BedAnnotation] = []
    for path in paths:
        table = find_table(path, is_header=_has_variant_columns)
        if table and not {"start", "chromstart"} & set(table.normalised_names):
            annotation_files.append(AnnotationTable(path, table, _find_annotation_columns(table)))
        elif not re.search(r"(?i)\.annot\b", os.path.basename(path)) and find_bed_table(path):
            annotation_files.append(BedAnnotation(path))
        else:
            annotation_files.append(_open_thin_table(path, bims_by_row_count))
    return annotation_files
