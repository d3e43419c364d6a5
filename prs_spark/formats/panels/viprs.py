"""The VIPRS and magenpy layout: a Zarr group per chromosome, with the upper triangle stored by row."""

import json
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats import files
from prs_spark.formats.panels.base import (
    PanelChromosome,
    PublishedPanel,
    SubmatrixReader,
    build_panel_mismatch_error,
)
from prs_spark.formats.sites import recognise_build
from prs_spark.formats.text.parsing import sort_naturally

MARKER_PATTERN = re.compile(r".*/chr_?\w+\.zip$|.*(?=/matrix/indptr/0$)")
_ARRAY_NAME_BY_FIELD = {
    "id": "snps",
    "pos": "bp",
    "effect_allele": "a1",
    "other_allele": "a2",
    "frequency": "maf",
}
_LEGACY_LAYOUT_MESSAGE = (
    "{} is a single Zarr array, the layout of magenpy before 0.1, which is not supported. Download the "
    "panel's release for VIPRS 0.1 or later, which has a Zarr group for each chromosome."
)


class _LazyZarrStore(dict[str, Any]):
    """A mapping for zarr that reads each file of a group on demand, by passing its key to `read`."""

    def __init__(self, read: Callable[[str], bytes]) -> None:
        self.read = read

    def __missing__(self, key: str) -> Any:
        from zarr.buffer.cpu import Buffer

        try:
            return Buffer.from_bytes(self.read(key))
        except KeyError as error:
            if key[-1].isdigit():  # on a KeyError, zarr would read a missing chunk as zeros
                raise FileNotFoundError(f"{key} is missing") from error
            raise

    def open_array(self, name: str) -> Any:
        import zarr

        return zarr.open_array(
            zarr.storage.MemoryStore(self, read_only=True), path=name, zarr_format=2, mode="r"
        )


def validate_not_legacy_layout(directory: str) -> None:
    """Raise if `directory`, or a directory in it, has a chromosome in the layout of magenpy before 0.1."""
    for pattern in ("chr*", "*/chr*"):
        for path in files.match_directory_entries(directory, pattern):
            require(not files.is_file(f"{path}/.zarray"), _LEGACY_LAYOUT_MESSAGE.format(path))


@contextmanager
def _open_zarr_group(path: str) -> Iterator[_LazyZarrStore]:
    """Open the Zarr group in the directory or ZIP archive `path`. Errors in the context become InputError."""

    def read_from_directory(key: str) -> bytes:
        if not files.is_file(f"{path}/{key}"):
            raise KeyError(key)
        with files.open_for_reading(f"{path}/{key}") as file:
            return file.read()

    try:
        with ExitStack() as stack:
            if not path.endswith(".zip"):
                yield _LazyZarrStore(read_from_directory)
                return
            archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(files.open_for_reading(path))))
            root_metadata_name = min(
                (name for name in archive.namelist() if name.endswith((".zgroup", ".zarray"))), key=len
            )
            require(root_metadata_name.endswith(".zgroup"), _LEGACY_LAYOUT_MESSAGE.format(path))
            yield _LazyZarrStore(lambda key: archive.read(root_metadata_name.removesuffix(".zgroup") + key))
    except InputError:
        raise
    except Exception as error:  # each codec raises a different exception for a corrupt chunk
        raise build_panel_mismatch_error(
            path, f"it is incomplete or corrupt ({' '.join(str(error).split())[:200]})"
        ) from error


@dataclass(frozen=True)
class _ZarrTriangularMatrix:
    """A chromosome's correlations above the diagonal, in CSR form. They may be quantised to integers."""

    path: str

    @contextmanager
    def open(self) -> Iterator[SubmatrixReader]:
        """Yield a function that reads a submatrix as a dense float32 lower triangle with a unit diagonal."""
        with _open_zarr_group(self.path) as group:
            row_offsets = group.open_array("matrix/indptr")[:]
            stored_values = group.open_array("matrix/data")
            quantisation_scale = np.iinfo(stored_values.dtype).max if stored_values.dtype.kind == "i" else 1

            def read_submatrix(start: int, stop: int) -> np.ndarray:
                values = stored_values[int(row_offsets[start]) : int(row_offsets[stop])]
                local_offsets = (row_offsets[start : stop + 1] - row_offsets[start]).tolist()
                upper_triangle = np.zeros((stop - start, stop - start), values.dtype)
                for row, (row_start, row_stop) in enumerate(pairwise(local_offsets)):
                    value_count = min(row_stop - row_start, len(upper_triangle) - row - 1)
                    upper_triangle[row, row + 1 : row + 1 + value_count] = values[
                        row_start : row_start + value_count
                    ]
                np.fill_diagonal(upper_triangle, quantisation_scale)
                return np.divide(
                    upper_triangle.T, np.float32(quantisation_scale), dtype=np.float32, order="C"
                )

            yield read_submatrix


def _read_chromosome(path: str) -> PanelChromosome:
    """Read the variants of the Zarr group `path`, and derive its LD blocks from the lengths of its rows."""
    with _open_zarr_group(path) as group:
        attributes = json.loads(group.read(".zattrs"))
        columns = {}
        for name, array_name in _ARRAY_NAME_BY_FIELD.items():
            array = group.open_array(f"metadata/{array_name}")[:]
            is_text = array.dtype.kind in "OTU"
            columns[name] = array.tolist() if is_text else array
        variants = pl.DataFrame(columns)
        row_offsets = group.open_array("matrix/indptr")[:]
        value_count = group.open_array("matrix/data").shape[0]
        chrom = str(attributes["Chromosome"])
    row_indices = np.arange(len(variants))
    row_lengths = np.diff(row_offsets)
    if (
        len(row_lengths) != len(row_indices)
        or row_offsets[-1] != value_count
        or (row_lengths < 0).any()
        or (row_indices + row_lengths >= len(row_indices)).any()
    ):
        raise build_panel_mismatch_error(
            path, f"its matrix is not the upper triangle of its {len(row_indices):,} variants"
        )
    # A block ends at a row if no row up to it has a correlation with a later row.
    is_block_end = np.maximum.accumulate(row_indices + row_lengths) == row_indices
    variants = variants.with_columns(
        chrom=pl.lit(chrom), matrix=0, row=row_indices, block=is_block_end.cumsum() - is_block_end
    )
    return PanelChromosome(variants, [_ZarrTriangularMatrix(path)])


def open_panel(panel_directory: str, paths: list[str]) -> PublishedPanel:
    """Open the VIPRS panel in `panel_directory`, whose files are `paths`."""
    group_paths = sort_naturally(
        [marker_match[0] for path in paths if (marker_match := MARKER_PATTERN.match(path))]
    )
    # Skip an archive that has been extracted next to itself.
    group_paths = [
        path
        for path in group_paths
        if path.removesuffix(".zip") == path or path.removesuffix(".zip") not in group_paths
    ]
    group_attributes = []
    for path in group_paths:
        with _open_zarr_group(path) as group:
            group_attributes.append(json.loads(group.read(".zattrs")))
    builds = {recognise_build(attributes.get("Genome build")) for attributes in group_attributes} - {None}
    require(
        len(builds) < 2,
        f"The chromosomes in {panel_directory} are on different genome builds. Keep those of one panel.",
    )
    sample_counts = [
        attributes["Sample size"] for attributes in group_attributes if attributes.get("Sample size")
    ]
    sample_count = int(np.median(sample_counts)) if sample_counts else None
    return PublishedPanel(
        "VIPRS", lambda: map(_read_chromosome, group_paths), sample_count, next(iter(builds), None)
    )
