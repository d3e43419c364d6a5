"""The GCTB and SBayesRC layout: a variant table, and each block's correlations or their eigenvectors."""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader

import numpy as np
import polars as pl

from prs_spark.errors import require
from prs_spark.formats import files
from prs_spark.formats.panels.base import (
    PanelChromosome,
    PublishedMatrix,
    PublishedPanel,
    SubmatrixReader,
    build_panel_mismatch_error,
    read_variant_table,
)
from prs_spark.formats.text.streams import open_raw
from prs_spark.kernels.blas import add_cross_products

MARKER_PATTERN = re.compile(r".*/snp\.info$")
_HEADER_BY_FIELD = {
    "chrom": "Chrom",
    "id": "ID",
    "pos": "PhysPos",
    "effect_allele": "A1",
    "other_allele": "A2",
}
_HEADER_BY_FIELD |= {"frequency": "A1Freq", "samples": "N", "block": "Block"}
# The variant count, the eigenvalue count, the sum of all positive eigenvalues, and the fraction retained.
_EIGEN_HEADER = struct.Struct("<iiff")
_VALUES_PER_READ = 1 << 23
_MIN_RETAINED_VARIANCE = 0.5  # as a fraction of the total variance; published panels retain 0.995


def _read_float32(file: BufferedReader, value_count: int) -> np.ndarray:
    return np.frombuffer(file.read(4 * value_count), "<f4", value_count)


@dataclass(frozen=True)
class _GctbFullMatrix:
    """A block's correlations as float32: the lower triangle by row or, in older files, the full square."""

    path: str
    variant_count: int

    @contextmanager
    def open(self) -> Iterator[SubmatrixReader]:
        """Check the file size, and yield a function that reads the lower triangle of a submatrix."""
        variant_count = self.variant_count
        file_size = files.get_size(self.path)
        if file_size not in (2 * variant_count * (variant_count + 1), 4 * variant_count * variant_count):
            raise build_panel_mismatch_error(
                self.path, f"it has {file_size:,} bytes, for {variant_count:,} variants in snp.info"
            )
        with open_raw(self.path) as file:

            def read_submatrix(start: int, stop: int) -> np.ndarray:
                ld = np.zeros((stop - start, stop - start), np.float32)
                for row in range(start, stop):
                    row_offset = (
                        row * variant_count
                        if file_size == 4 * variant_count * variant_count
                        else row * (row + 1) // 2
                    )
                    file.seek(4 * (start + row_offset))
                    ld[row - start, : row + 1 - start] = _read_float32(file, row + 1 - start)
                return ld

            yield read_submatrix


@dataclass(frozen=True)
class _GctbEigenMatrix:
    """A block's truncated eigendecomposition, from which its correlations are reconstructed.

    GCTB stores the eigenvalues in ascending order, and the R package in descending order. All are used, so
    the order does not matter.
    """

    path: str
    variant_count: int

    @contextmanager
    def open(self) -> Iterator[SubmatrixReader]:
        """Check the header, and yield a function that computes a submatrix from the eigenvectors."""
        with open_raw(self.path) as file:
            variant_count, rank, _, _ = _EIGEN_HEADER.unpack(file.read(_EIGEN_HEADER.size))
            expected_size = _EIGEN_HEADER.size + 4 * rank * (variant_count + 1)
            if variant_count != self.variant_count or files.get_size(self.path) != expected_size:
                raise build_panel_mismatch_error(
                    self.path,
                    f"it does not contain eigenvectors of the {self.variant_count:,} variants in snp.info",
                )
            sqrt_eigenvalues = np.sqrt(np.maximum(_read_float32(file, rank), 0))
            vectors_per_read = max(1, _VALUES_PER_READ // variant_count)

            def read_submatrix(start: int, stop: int) -> np.ndarray:
                ld = np.zeros((stop - start, stop - start), np.float32)
                file.seek(_EIGEN_HEADER.size + 4 * rank)
                for first_vector in range(0, rank, vectors_per_read):
                    scales = sqrt_eigenvalues[first_vector : first_vector + vectors_per_read, None]
                    scaled_vectors = (
                        _read_float32(file, len(scales) * variant_count).reshape(-1, variant_count)[
                            :, start:stop
                        ]
                        * scales
                    )
                    add_cross_products(scaled_vectors, ld.T)
                if not (ld.diagonal().mean() > _MIN_RETAINED_VARIANCE and ld.diagonal().max() < 1.1):
                    raise build_panel_mismatch_error(self.path, "its eigenvectors do not give correlations")
                # Restore the variance of the dropped eigenvectors on the diagonal.
                np.fill_diagonal(ld, np.maximum(ld.diagonal(), 1))
                return ld

            yield read_submatrix


def open_panel(panel_directory: str, paths: list[str]) -> PublishedPanel:
    """Open the GCTB panel in `panel_directory`, whose files are `paths`.

    A block's correlation matrix is preferred to its eigendecomposition.
    """
    snp_info_path = f"{panel_directory}/snp.info"
    variants = read_variant_table(snp_info_path, _HEADER_BY_FIELD)
    require(
        not variants["block"].has_nulls(),
        f"{snp_info_path} has a variant without a Block. Copy or download it again.",
    )
    variants = variants.with_columns(row=pl.int_range(pl.len(), dtype=pl.Int32).over("block"))
    file_names = {os.path.basename(path) for path in paths}
    matrix_by_block = dict[int, PublishedMatrix]()
    for block, variant_count in variants["block"].value_counts().iter_rows():
        if (file_name := f"block{block}.ldm.bin") in file_names:
            matrix_by_block[block] = _GctbFullMatrix(f"{panel_directory}/{file_name}", variant_count)
        elif (file_name := f"block{block}.eigen.bin") in file_names:
            matrix_by_block[block] = _GctbEigenMatrix(f"{panel_directory}/{file_name}", variant_count)
        else:
            raise build_panel_mismatch_error(
                snp_info_path, f"there is neither {file_name} nor block{block}.ldm.bin"
            )

    def iter_chromosomes() -> Iterator[PanelChromosome]:
        for chrom in variants["chrom"].unique(maintain_order=True):
            chromosome_variants = variants.filter(pl.col("chrom").eq_missing(chrom))
            blocks, matrix_indices = np.unique(chromosome_variants["block"], return_inverse=True)
            yield PanelChromosome(
                chromosome_variants.with_columns(matrix=matrix_indices),
                [matrix_by_block[block] for block in blocks],
            )

    median_sample_count = variants.select(pl.col("samples").median()).item()
    return PublishedPanel(
        "GCTB", iter_chromosomes, round(median_sample_count) if median_sample_count else None
    )
