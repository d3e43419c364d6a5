"""Functional annotations of variants, such as being in an exon, which are independent of any GWAS."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prs_spark.spill import iter_row_slices, release_pages

MAX_ANNOTATIONS = 256
_CLIP_SDS = 4  # a continuous annotation is clipped at this many SDs, so that no outlier sets its coefficient


@dataclass(frozen=True, eq=False)
class VariantAnnotations:
    """An annotation matrix, with the mean and scale that standardise each non-constant column."""

    input_names: Sequence[str]  # the names of the columns of `values`
    varying_columns: np.ndarray  # indices of the non-constant columns; only these are used
    values: np.ndarray  # (variants, annotations) by variant ID; NaN where missing; may be memory-mapped
    mean: np.ndarray
    # 1 for a binary annotation and two SDs for a continuous one, so that coefficients are comparable.
    scale: np.ndarray

    @staticmethod
    def from_values(names: Sequence[str], values: np.ndarray) -> "VariantAnnotations":
        """Compute the mean and scale of each column of `values` (variants, annotations), ignoring NaN."""
        observed_counts, sums, sums_of_squares, non_binary_chunk_counts = np.zeros((4, len(names)))
        # Values are shifted by `origin` to avoid catastrophic cancellation in the variance.
        origin = np.nan_to_num(np.fmax.reduce(values[:: len(values) // 1000 + 1]))  #
        for row_slice in iter_row_slices(values):
            chunk = values[row_slice]
            shifted = chunk - origin
            is_missing = np.isnan(chunk)
            shifted[is_missing] = 0
            observed_counts += len(chunk) - np.count_nonzero(is_missing, axis=0)
            sums += shifted.sum(axis=0, dtype=float)
            sums_of_squares += np.einsum("ij,ij->j", shifted, shifted, dtype=float)
            non_binary_chunk_counts += ((chunk != 0) & (chunk != 1) & ~is_missing).any(axis=0)
        mean = sums / np.maximum(observed_counts, 1)
        sd = np.sqrt(np.maximum(sums_of_squares / np.maximum(observed_counts, 1) - mean**2, 0))
        scale = np.where(non_binary_chunk_counts > 0, 2 * sd, 1.0)
        varying_columns = np.flatnonzero(sd > 0)
        column_means = (mean + origin)[varying_columns].astype(np.float32)
        return VariantAnnotations(
            names, varying_columns, values, column_means, scale[varying_columns].astype(np.float32)
        )

    @property
    def names(self) -> list[str]:
        return [self.input_names[column] for column in self.varying_columns]

    def get_standardised_values(self, variant_ids: np.ndarray | slice) -> np.ndarray:
        """Return clipped, standardised float32 values (annotations, variants), with 0 where missing."""
        values = (self.values[variant_ids].take(self.varying_columns, axis=1) - self.mean) / self.scale
        release_pages(self.values)
        values[np.isnan(values)] = 0
        return np.ascontiguousarray(values.clip(-_CLIP_SDS / 2, _CLIP_SDS / 2).T)
