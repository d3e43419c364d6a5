"""The LDpred2 layout: a sparse symmetric matrix per chromosome as .rds, and a map of their variants."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats.panels.base import (
    PanelChromosome,
    PublishedPanel,
    SubmatrixReader,
    build_panel_mismatch_error,
    find_here_or_in_parent,
)
from prs_spark.formats.panels.rds_frame import read_rds_columns
from prs_spark.formats.sites import normalise_chromosomes
from prs_spark.formats.text.streams import open_decompressed

MARKER_PATTERN = re.compile(r".*/LD_[^/]*chr(?P<chrom>\w+)\.rds$")
_REQUIRED_COLUMN_PATTERNS = {
    "chrom": "chr",
    "pos": "pos",
    "effect_allele": "a1",
    "other_allele": "a0",
    "frequency": r"af(_\w+)?|freq",
}
_OPTIONAL_COLUMN_PATTERNS = {"id": r"rsid|marker\.ID", "block": "block_id|group_id"}
_SAMPLE_COUNT_HINT = "LDpred2's HapMap3+ panel has 20000 samples, and its HapMap3 panels have 362320."


def _read_rds(path: str) -> Any:
    import rdata

    with open_decompressed(path) as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about R classes, which are not needed
        return rdata.read_rds(stream)


@dataclass(frozen=True)
class _RdsSparseMatrix:
    """A chromosome's correlations as an R sparse matrix in compressed sparse column (CSC) form."""

    path: str
    variant_count: int

    @contextmanager
    def open(self) -> Iterator[SubmatrixReader]:
        """Load the entire matrix, and yield a function that returns a submatrix as a dense array."""
        matrix = _read_rds(self.path)
        if not all(hasattr(matrix, slot) for slot in ("i", "p", "x", "Dim")):
            raise build_panel_mismatch_error(self.path, "it contains no sparse matrix")
        if list(matrix.Dim) != [self.variant_count] * 2:
            raise build_panel_mismatch_error(
                self.path,
                f"it has {matrix.Dim[0]:,} rows, and the map {self.variant_count:,} of that chromosome",
            )
        is_lower_triangular = list(getattr(matrix, "uplo", "U")) == ["L"]
        column_offsets = matrix.p.tolist()

        def read_submatrix(start: int, stop: int) -> np.ndarray:
            ld = np.zeros((stop - start, stop - start), np.float32)
            for column in range(start, stop):
                column_slice = slice(column_offsets[column], column_offsets[column + 1])
                row_indices = matrix.i[column_slice]
                submatrix_slice = slice(*row_indices.searchsorted([start, stop]))
                ld[column - start, row_indices[submatrix_slice] - start] = matrix.x[column_slice][
                    submatrix_slice
                ]
            return np.ascontiguousarray(ld.T) if is_lower_triangular else ld

        yield read_submatrix


def _read_variant_map(path: str) -> tuple[pl.DataFrame, str | None]:
    """Return the variants in the map `path`, and their genome build if it can be inferred.

    The published maps are on GRCh37, which is implied by their extra positions on hg18 and hg38.
    """
    rds_columns = read_rds_columns(path)
    columns = {}
    for name, pattern in (_REQUIRED_COLUMN_PATTERNS | _OPTIONAL_COLUMN_PATTERNS).items():
        if matching_names := [
            column_name for column_name in rds_columns if re.fullmatch(pattern, column_name)
        ]:
            columns[name] = rds_columns[matching_names[0]]
        elif name in _REQUIRED_COLUMN_PATTERNS:
            raise InputError(
                f"{path} is not a variant map with the columns chr, pos, a0, a1 and af_UKBB or af. Check the "
                "file."
            )
    defaults = {"id": pl.lit(None, pl.String), "block": pl.lit(0)}
    variants = pl.DataFrame(columns).with_columns(
        **{name: defaults[name] for name in defaults.keys() - columns.keys()}
    )
    variants = variants.cast(dict.fromkeys(["chrom", "id", "effect_allele", "other_allele"], pl.String))
    build = "GRCh37" if {"pos_hg18", "pos_hg38"} <= rds_columns.keys() else None
    return variants.with_columns(normalise_chromosomes(variants["chrom"])), build


def open_panel(panel_directory: str, paths: list[str]) -> PublishedPanel:
    """Open the LDpred2 panel in `panel_directory`, whose files are `paths`."""
    map_paths = find_here_or_in_parent(panel_directory, "map*.rds")
    require(
        len(map_paths) == 1,
        f"{panel_directory} needs one map*.rds, which lists its variants, and has {len(map_paths)}. Put only "
        "this panel's map there.",
    )
    panel_variants, build = _read_variant_map(map_paths[0])
    marker_matches = [marker_match for path in paths if (marker_match := MARKER_PATTERN.match(path))]
    marker_by_chromosome = dict(
        zip(
            normalise_chromosomes(pl.Series([marker_match["chrom"] for marker_match in marker_matches])),
            marker_matches,
            strict=True,
        )
    )
    require(
        len(marker_by_chromosome) == len(marker_matches),
        f"{panel_directory} has two matrices for the same chromosome. Keep those of one panel.",
    )

    def build_chromosome(variants: pl.DataFrame) -> PanelChromosome:
        if (chrom := variants["chrom"][0]) not in marker_by_chromosome:
            raise build_panel_mismatch_error(map_paths[0], f"there is no matrix for its chromosome {chrom}")
        matrix = _RdsSparseMatrix(marker_by_chromosome[chrom][0], len(variants))
        return PanelChromosome(variants.with_columns(matrix=0, row=pl.int_range(len(variants))), [matrix])

    chromosome_variants = panel_variants.partition_by("chrom")
    return PublishedPanel(
        "LDpred2",
        lambda: map(build_chromosome, chromosome_variants),
        None,
        build,
        _SAMPLE_COUNT_HINT,
        needs_full_read=True,
    )
