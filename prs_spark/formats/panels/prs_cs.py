"""The PRS-CS and PRS-CSx layout: an HDF5 file of LD blocks per chromosome, and variants by rsID."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from prs_spark.errors import require
from prs_spark.formats import files
from prs_spark.formats.panels.base import (
    PanelChromosome,
    PublishedPanel,
    SubmatrixReader,
    build_panel_mismatch_error,
    find_here_or_in_parent,
    read_variant_table,
)
from prs_spark.formats.sites import normalise_chromosomes
from prs_spark.formats.text.parsing import sort_naturally
from prs_spark.formats.text.streams import open_raw

MARKER_PATTERN = re.compile(r".*/ldblk_(?P<source>[^/]+)_chr(?P<chrom>\w+)\.hdf5$")
_HEADER_BY_SITE_FIELD = {
    "chrom": "CHR",
    "id": "SNP",
    "pos": "BP",
    "effect_allele": "A1",
    "other_allele": "A2",
}
_SAMPLE_COUNT_HINT = (
    "PRS-CS's panels of the 1000 Genomes Project have 503 (EUR), 661 (AFR), 347 (AMR), 504 (EAS) and 489 "
    "(SAS), and those of UK Biobank 375120, 7507, 687, 2181 and 8412."
)


@contextmanager
def _open_hdf5(path: str) -> Iterator[Any]:
    import h5py

    with open_raw(path) as raw, h5py.File(raw, "r") as file:
        yield file


@dataclass(frozen=True)
class _Hdf5BlockMatrix:
    path: str
    group: str

    @contextmanager
    def open(self) -> Iterator[SubmatrixReader]:
        with _open_hdf5(self.path) as file:
            matrix = file[self.group]["ldblk"].astype(np.float32)
            yield lambda start, stop: matrix[start:stop, start:stop]


def _read_snpinfo(panel_directory: str, panel_source: str) -> tuple[str, pl.DataFrame]:
    """Return the path and the contents of the variant table of `panel_source`, such as "1kg" or "ukbb".

    The panel's single-ancestry table is preferred. Otherwise PRS-CSx's multi-ancestry table is read, for the
    ancestry that ends the name of `panel_directory`.
    """
    if single_ancestry_paths := files.match_directory_entries(
        panel_directory, f"snpinfo_{panel_source}_hm3*"
    ):
        return single_ancestry_paths[0], read_variant_table(
            single_ancestry_paths[0], _HEADER_BY_SITE_FIELD | {"frequency": "MAF"}
        )
    multi_ancestry_paths = find_here_or_in_parent(panel_directory, f"snpinfo_mult_{panel_source}_hm3*")
    require(
        multi_ancestry_paths,
        f"{panel_directory} lacks snpinfo_{panel_source}_hm3, which lists the alleles. Put it there.",
    )
    ancestry = os.path.basename(panel_directory).rpartition("_")[2].upper()
    require(
        ancestry in ("AFR", "AMR", "EAS", "EUR", "SAS"),
        f"The name of {panel_directory} does not say which ancestry of {multi_ancestry_paths[0]} it is. End "
        "it with one, as in _eur.",
    )
    return multi_ancestry_paths[0], read_variant_table(
        multi_ancestry_paths[0],
        _HEADER_BY_SITE_FIELD | {"frequency": f"FRQ_{ancestry}", "sign": f"FLP_{ancestry}"},
    )


def _read_chromosome(path: str, snpinfo_path: str, snpinfo: pl.DataFrame) -> PanelChromosome:
    """List the LD blocks of the HDF5 file `path`, and join their variant IDs to the table `snpinfo`."""
    blocks: list[_Hdf5BlockMatrix] = []
    frames = [pl.DataFrame(schema={"id": pl.String, "matrix": pl.Int32, "row": pl.Int64})]
    with _open_hdf5(path) as file:
        for group_name in sort_naturally(list(file)):
            if variant_count := len(file[group_name]["snplist"]):
                if file[group_name]["ldblk"].shape != (variant_count, variant_count):
                    raise build_panel_mismatch_error(
                        path, f"the matrix of {group_name} does not match its {variant_count:,} variants"
                    )
                ids = pl.DataFrame({"id": file[group_name]["snplist"].asstr()[:].tolist()})
                frames.append(
                    ids.with_columns(matrix=pl.lit(len(blocks), pl.Int32), row=pl.int_range(variant_count))
                )
                blocks.append(_Hdf5BlockMatrix(path, group_name))
    matrix_rows = pl.concat(frames).with_columns(block="matrix")
    # An ID that occurs twice in the table is ambiguous, so it is left unmatched.
    variants = matrix_rows.join(snpinfo.unique("id", keep="none"), "id", "left", maintain_order="left")
    if variants["pos"].null_count() > len(variants) / 2:
        raise build_panel_mismatch_error(path, f"{snpinfo_path} lacks most of its variants")
    return PanelChromosome(variants, blocks)


def open_panel(panel_directory: str, paths: list[str]) -> PublishedPanel:
    """Open the PRS-CS panel in `panel_directory`, whose files are `paths`."""
    marker_matches = [
        marker_match for path in sort_naturally(paths) if (marker_match := MARKER_PATTERN.match(path))
    ]
    panel_sources = sorted({marker_match["source"] for marker_match in marker_matches})
    require(
        len(panel_sources) == 1,
        f"{panel_directory} mixes the panels {' and '.join(panel_sources)}. Put each in a separate "
        "directory.",
    )
    snpinfo_path, snpinfo = _read_snpinfo(panel_directory, panel_sources[0])
    snpinfo = snpinfo.with_columns(normalise_chromosomes(snpinfo["chrom"]))
    chromosomes = normalise_chromosomes(pl.Series([marker_match["chrom"] for marker_match in marker_matches]))
    for chrom in set(snpinfo["chrom"].drop_nulls()) - set(chromosomes):
        raise build_panel_mismatch_error(snpinfo_path, f"there is no file for its chromosome {chrom}")
    return PublishedPanel(
        "PRS-CS",
        lambda: (
            _read_chromosome(marker_match[0], snpinfo_path, snpinfo.filter(chrom=chromosome))
            for marker_match, chromosome in zip(marker_matches, chromosomes, strict=True)
        ),
        sample_count_hint=_SAMPLE_COUNT_HINT,
    )
