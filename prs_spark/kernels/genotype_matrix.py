"""The interface of a genotype matrix (variants, samples), and its dense implementation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from prs_spark.kernels import genotype_codec as codec
from prs_spark.kernels import score_accumulation
from prs_spark.kernels.genotype_codec import DOSAGE_BITS, DOSAGE_SCALE, HARD_CALL_BITS, MISSING_DOSAGE
from prs_spark.kernels.missing_calls import list_missing_calls
from prs_spark.kernels.projection import project_calls
from prs_spark.kernels.score_accumulation import ModelBatchSums
from prs_spark.kernels.simd import LANES

_DOSAGES_PER_TILE = 1 << 18  # dosages that are decoded at once
_ROUNDED_DOSAGES = np.append(
    np.rint(np.arange(MISSING_DOSAGE) / DOSAGE_SCALE) * DOSAGE_SCALE, MISSING_DOSAGE
).astype(np.uint8)


class MissingCalls(NamedTuple):
    """The samples that have a missing call, grouped by variant."""

    ranges: np.ndarray  # (variants, 2): each variant's start and stop in `sample_indices`
    sample_indices: np.ndarray


class GenotypeMatrix(Protocol):
    """A shard's genotypes at a set of variants, implemented by `PackedGenotypes` and `PatternGenotypes`."""

    @property
    def sample_count(self) -> int: ...

    def __len__(self) -> int: ...

    def select_rows(self, row_indices: np.ndarray | slice) -> "GenotypeMatrix":
        """Return the variants at `row_indices`, which must be distinct."""

    def to_dense(self) -> "PackedGenotypes": ...

    def to_hard_calls(self, sample_indices: np.ndarray | None = None) -> "GenotypeMatrix":
        """Round dosages to the nearest hard calls, for the samples `sample_indices` or by default all."""

    def to_compact(self) -> "GenotypeMatrix":
        """Return a representation that needs at most about twice the memory of `PackedGenotypes`."""

    def sum_moments(self, sample_mask: np.ndarray | None = None) -> np.ndarray:
        """Return the called sample count, sum of copies and sum of squared copies, as (3, variants).

        If `sample_mask` is passed, only those samples are counted.
        """

    def find_missing_calls(self) -> MissingCalls:
        """Return the samples that have a missing call at each variant."""

    def project(self, means: np.ndarray, lane_groups: np.ndarray) -> np.ndarray:
        """Compute the sum over called samples of (copies - mean) x value, per variant and column of values.

        `lane_groups` (groups, samples, 16) holds the values, as `to_lane_groups` returns them. The result has
        the shape (variants, groups x 16).
        """

    def add_terms(
        self,
        row_indices: np.ndarray,
        model_indices: np.ndarray,
        term_values: np.ndarray,
        score_sums: np.ndarray,
    ) -> None:
        """Add scoring terms to float64 `score_sums` (models, samples), in place.

        Args:
            row_indices: Each term's variant.
            model_indices: Each term's row of `score_sums`, in ascending order.
            term_values: (terms, 4): what a term adds for 0, 1 and 2 copies and for a missing call.
            score_sums: The accumulated scores.
        """

    def add_model_batch(self, term_values: np.ndarray, batch_sums: ModelBatchSums) -> None:
        """Add the terms of a model batch to `batch_sums`.

        `term_values` (variants + 1, 4, models) must be additive and finite, and its last row must be 0.
        """


@dataclass(frozen=True)
class PackedGenotypes:
    """A dense genotype matrix. `data` is (variants, bytes), in an encoding of `kernels.genotype_codec`."""

    data: np.ndarray
    bits_per_call: int
    sample_count: int

    @staticmethod
    def from_dosages(dosages: np.ndarray) -> "PackedGenotypes":
        """Build a matrix from dosage bytes (variants, samples), packed as hard calls if that is lossless."""
        dosages = np.ascontiguousarray(dosages)
        if codec.are_hard_calls(dosages):
            return PackedGenotypes(codec.pack_hard_calls(dosages), HARD_CALL_BITS, dosages.shape[1])
        return PackedGenotypes(dosages, DOSAGE_BITS, dosages.shape[1])

    @staticmethod
    def concat_variants(matrices: Sequence["PackedGenotypes"]) -> "PackedGenotypes":
        """Concatenate `matrices` along the variant axis, in the widest of their encodings."""
        if len(matrices) == 1:
            return matrices[0]
        bits_per_call = max(matrix.bits_per_call for matrix in matrices)
        data = np.vstack(
            [
                matrix.data if bits_per_call == HARD_CALL_BITS else matrix.to_dosage_bytes()
                for matrix in matrices
            ]
        )
        return PackedGenotypes(data, bits_per_call, matrices[0].sample_count)

    def __len__(self) -> int:
        return len(self.data)

    def to_dosage_bytes(self) -> np.ndarray:
        """Return the dosages (variants, samples) in the one-byte encoding."""
        return (
            codec.unpack_hard_calls(self.data, self.sample_count)
            if self.bits_per_call == HARD_CALL_BITS
            else self.data
        )

    def to_float_dosages(self) -> np.ndarray:
        """Return the allele copies (variants, samples) in float64, with NaN where missing."""
        dosages = self.to_dosage_bytes()
        return np.where(dosages == MISSING_DOSAGE, np.nan, dosages / DOSAGE_SCALE)

    def to_centred_dosages(self, means: np.ndarray) -> np.ndarray:
        """Return the allele copies minus `means` (variants, samples) in float32, with 0 where missing."""
        out = np.empty((len(self), self.sample_count), np.float32)
        codec.centre_dosages(self.to_dosage_bytes(), means, out)
        return out

    def to_dense(self) -> "PackedGenotypes":
        return self

    to_compact = to_dense

    def to_hard_calls(self, sample_indices: np.ndarray | None = None) -> "PackedGenotypes":
        """Round dosages to the nearest hard calls, for the samples `sample_indices` or by default all."""
        hard_calls = (
            self
            if self.bits_per_call == HARD_CALL_BITS
            else PackedGenotypes.from_dosages(_ROUNDED_DOSAGES[self.data])
        )
        return hard_calls if sample_indices is None else hard_calls.select_samples(sample_indices)

    def sum_moments(self, sample_mask: np.ndarray | None = None) -> np.ndarray:
        """Implement `GenotypeMatrix.sum_moments` by treating samples outside `sample_mask` as missing."""
        data = self.data
        if sample_mask is not None and not sample_mask.all():
            excluded_as_missing = (~sample_mask * np.uint8(MISSING_DOSAGE))[None]
            data = data | (
                codec.pack_hard_calls(excluded_as_missing)
                if self.bits_per_call == HARD_CALL_BITS
                else excluded_as_missing
            )
        return (
            codec.sum_call_moments(data)
            if self.bits_per_call == HARD_CALL_BITS
            else codec.sum_dosage_moments(data)
        )

    def find_missing_calls(self) -> MissingCalls:
        return MissingCalls(*list_missing_calls(self.data, self.bits_per_call, self.sample_count))

    def project(
        self, means: np.ndarray, lane_groups: np.ndarray, row_indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Implement `GenotypeMatrix.project` for the variants `row_indices`, or by default all."""
        row_indices = np.arange(len(self)) if row_indices is None else row_indices
        if self.bits_per_call == HARD_CALL_BITS:
            return project_calls(self.data, row_indices, means, lane_groups)
        sums = np.zeros((len(row_indices), len(lane_groups), LANES))
        samples_per_tile = max(256, _DOSAGES_PER_TILE // len(row_indices))
        for start in range(0, self.sample_count, samples_per_tile):
            tile = self.slice_samples(start, start + samples_per_tile, row_indices).to_centred_dosages(means)
            sums += (tile @ lane_groups[:, start : start + tile.shape[1]]).transpose(1, 0, 2)
        return sums.reshape(len(row_indices), -1)

    def add_terms(
        self,
        row_indices: np.ndarray,
        model_indices: np.ndarray,
        term_values: np.ndarray,
        score_sums: np.ndarray,
    ) -> None:
        """Add scoring terms to `score_sums` (models, samples). See `GenotypeMatrix.add_terms`."""
        add_by_model = (
            score_accumulation.add_calls_by_model
            if self.bits_per_call == HARD_CALL_BITS
            else score_accumulation.add_dosages_by_model
        )
        add_by_model(self.data, row_indices, model_indices, term_values, score_sums)

    def add_model_batch(self, term_values: np.ndarray, batch_sums: ModelBatchSums) -> None:
        """Add the terms of a model batch to `batch_sums`. See `GenotypeMatrix.add_model_batch`."""
        add_to_batch = (
            batch_sums.add_calls if self.bits_per_call == HARD_CALL_BITS else batch_sums.add_dosages
        )
        add_to_batch(self.data, np.arange(len(self)), term_values[:-1])

    def select_rows(self, row_indices: np.ndarray | slice) -> "PackedGenotypes":
        return PackedGenotypes(self.data[row_indices], self.bits_per_call, self.sample_count)

    def slice_samples(
        self, start: int, stop: int, row_indices: np.ndarray | slice = slice(None)
    ) -> "PackedGenotypes":
        """Return the samples from `start` to `stop`, at the variants `row_indices`.

        `start` must be a multiple of 4, and so must `stop` unless it reaches the last sample.
        """
        stop = min(stop, self.sample_count)
        data = self.data[row_indices, start * self.bits_per_call // 8 : -(-stop * self.bits_per_call // 8)]
        return PackedGenotypes(np.ascontiguousarray(data), self.bits_per_call, stop - start)

    def select_samples(self, sample_indices: np.ndarray) -> "PackedGenotypes":
        """Return the samples `sample_indices`, in that order. Index -1 gives a sample with no calls."""
        dosages = self.to_dosage_bytes().take(sample_indices, axis=1)
        dosages[:, sample_indices < 0] = MISSING_DOSAGE
        return PackedGenotypes.from_dosages(dosages)

    def replace_rows(self, row_indices: np.ndarray, dosages: np.ndarray) -> "PackedGenotypes":
        """Return a copy whose rows `row_indices` hold `dosages`, which must fit this matrix's encoding."""
        data = self.data.copy()
        data[row_indices] = (
            codec.pack_hard_calls(dosages) if self.bits_per_call == HARD_CALL_BITS else dosages
        )
        return PackedGenotypes(data, self.bits_per_call, self.sample_count)

    def set_rows_missing(self, row_mask: np.ndarray) -> "PackedGenotypes":
        """Return a copy in which all calls of the variants in `row_mask` are missing."""
        return PackedGenotypes(
            np.where(row_mask[:, None], np.uint8(MISSING_DOSAGE), self.data),
            self.bits_per_call,
            self.sample_count,
        )

    def swap_alleles(self, row_mask: np.ndarray) -> "PackedGenotypes":
        """Return a copy that counts the other allele at the variants in `row_mask`."""
        data = self.data.copy()
        if self.bits_per_call == HARD_CALL_BITS:
            data[row_mask] ^= (~data[row_mask] & 0x55) << 1
        else:
            # For a missing dosage the uint8 subtraction wraps around, so it stays 255.
            data[row_mask] = 2 * DOSAGE_SCALE - data[row_mask]
        return PackedGenotypes(data, self.bits_per_call, self.sample_count)
