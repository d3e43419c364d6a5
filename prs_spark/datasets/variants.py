"""The variants of a cohort or an LD panel, as compact arrays on the driver."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from prs_spark.spill import iter_with_row_slices
from prs_spark.variants.keys import VariantKeys
from prs_spark.variants.matching import ExclusionReason, VariantIndex

AUTOSOMAL, X_LINKED, Y_LINKED, MITOCHONDRIAL = range(4)


@dataclass(frozen=True)
class VariantArrays:
    """The matching index and the per-variant properties of a dataset, as arrays indexed by variant."""

    index: VariantIndex
    frequency: np.ndarray  # of the effect allele; NaN if it was estimated from too few samples
    # AUTOSOMAL, X_LINKED, Y_LINKED or MITOCHONDRIAL. A variant labelled pseudo-autosomal is AUTOSOMAL.
    inheritance_mode: np.ndarray
    first_batch: np.ndarray  # the first import batch that contained the variant

    def get_positions(self, variant_indices: np.ndarray) -> np.ndarray:
        """Return the base-pair positions of `variant_indices`, which are the low 32 bits of their loci."""
        return self.index.keys.locus[variant_indices] & 0xFFFFFFFF

    def __getitem__(self, variant_indices: np.ndarray) -> "VariantArrays":
        index = self.index
        subset_index = VariantIndex(
            index.keys[variant_indices],
            index.site_ids[variant_indices],
            index.build,
            index.exclusion_reasons[variant_indices],
        )
        return VariantArrays(
            subset_index,
            self.frequency[variant_indices],
            self.inheritance_mode[variant_indices],
            self.first_batch[variant_indices],
        )

    @staticmethod
    def concat(chunks: Sequence["VariantArrays"]) -> "VariantArrays":
        """Concatenate `chunks`, and renumber their site IDs consecutively from 0."""
        arrays_by_chunk = [
            (
                chunk.index.site_ids,
                chunk.index.exclusion_reasons,
                chunk.frequency,
                chunk.inheritance_mode,
                chunk.first_batch,
            )
            for chunk in chunks
        ]
        site_ids, exclusion_reasons, frequency, inheritance_mode, first_batch = map(
            np.concatenate, zip(*arrays_by_chunk, strict=True)
        )
        site_ids = np.unique(site_ids, return_inverse=True)[1].astype(np.int32)
        keys = VariantKeys.concat(chunk.index.keys for chunk in chunks)
        index = VariantIndex(keys, site_ids, chunks[0].index.build, exclusion_reasons)
        return VariantArrays(index, frequency, inheritance_mode, first_batch)

    @staticmethod
    def from_frames(frames: Iterable[pl.DataFrame], variant_count: int, build: str | None) -> "VariantArrays":
        """Build the arrays from `frames`, which together have `variant_count` rows in variant order.

        The required columns are `KEY_COLUMNS`, `site`, `par`, `batch` and `excluded`.
        """
        dtypes = {"site": "i4", "frequency": "f8", "batch": "i2", "inheritance": "u1", "reason_code": "u1"}
        arrays = {name: np.empty(variant_count, dtype) for name, dtype in dtypes.items()}
        keys = VariantKeys.allocate(variant_count)
        reason_codes_by_label = {reason.label: reason.value for reason in ExclusionReason}
        inheritance_mode = pl.col("chrom").replace_strict(
            {"X": X_LINKED, "Y": Y_LINKED, "MT": MITOCHONDRIAL}, default=AUTOSOMAL
        )
        for row_slice, frame in iter_with_row_slices(frames):
            frame = frame.with_columns(
                inheritance=pl.when("par").then(AUTOSOMAL).otherwise(inheritance_mode).fill_null(AUTOSOMAL),
                reason_code=pl.col("excluded").replace_strict(reason_codes_by_label, default=0).fill_null(0),
            )
            keys[row_slice] = VariantKeys.from_frame(frame)
            for name, array in arrays.items():
                array[row_slice] = frame[name].to_numpy()
        index = VariantIndex(keys, arrays["site"], build, arrays["reason_code"])
        return VariantArrays(index, arrays["frequency"], arrays["inheritance"], arrays["batch"])
