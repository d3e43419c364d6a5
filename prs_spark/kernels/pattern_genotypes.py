"""A shard's genotype matrix, stored as the distinct call patterns of each window of 32 variants."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from prs_spark.kernels import kernel, pattern_sums, window_codec
from prs_spark.kernels.genotype_codec import DOSAGE_BITS, DOSAGE_SCALE, HARD_CALL_BITS, pack_hard_calls
from prs_spark.kernels.genotype_matrix import MissingCalls, PackedGenotypes
from prs_spark.kernels.score_accumulation import ModelBatchSums
from prs_spark.kernels.simd import LANES, allocate_aligned_zeros
from prs_spark.kernels.window_codec import VARIANTS_PER_WINDOW

# A window is stored densely unless it has at least this many variants and samples per pattern, and at most
# this fraction of non-integer dosages.
_MIN_VARIANTS_PER_WINDOW = 8
_MIN_SAMPLES_PER_PATTERN = 4
_MAX_NON_INTEGER_FRACTION = 0.3
_HEADER = struct.Struct("<3I")  # the numbers of patterns, changes and high bytes
_MOMENTS_BY_CALL = np.array([[1, 1, 1, 0], [0, 1, 2, 0], [0, 1, 4, 0]], float)


def encode_window(genotypes: PackedGenotypes, window_offsets: np.ndarray) -> tuple[bytes, np.ndarray] | None:
    """Return the encoded patterns and dosage remainders of a window, or None if dense storage is better.

    `window_offsets` gives each variant's index within the window, from 0 to 31.
    """
    if len(genotypes) < _MIN_VARIANTS_PER_WINDOW:
        return None
    calls = genotypes.data
    remainders = np.empty((2, 0), np.uint8)
    if genotypes.bits_per_call == DOSAGE_BITS:
        rounded_dosages, dense_remainders = window_codec.split_dosages(genotypes.data, window_offsets)
        if np.count_nonzero(dense_remainders) > _MAX_NON_INTEGER_FRACTION * rounded_dosages.size:
            return None
        calls = pack_hard_calls(rounded_dosages)
    sample_words = window_codec.pack_sample_words(calls, window_offsets)[: genotypes.sample_count]
    patterns, pattern_indices = window_codec.find_patterns(
        sample_words, genotypes.sample_count // _MIN_SAMPLES_PER_PATTERN
    )
    if not len(patterns):
        return None
    if genotypes.bits_per_call == DOSAGE_BITS:
        remainders = window_codec.gap_encode(dense_remainders)
    parents, changes = window_codec.delta_encode_patterns(patterns)
    high_bytes = window_codec.gap_encode((pattern_indices >> 8).astype(np.uint8))
    header = _HEADER.pack(len(patterns), len(changes), high_bytes.shape[1])
    return header + np.concatenate(
        [pattern_indices.astype(np.uint8), *high_bytes, parents, changes]
    ).tobytes(), remainders


@kernel
def _restore_windows(
    data: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    high_byte_counts: np.ndarray,
    pattern_counts: np.ndarray,
    pattern_indices: np.ndarray,
    patterns: np.ndarray,
    delta_steps: np.ndarray,
) -> None:
    """Decode each window's `data[start:stop]` into its row of the last three arguments.

    All windows are decoded in one call, since a thread may wait for the GIL after each call.
    """
    for window in range(len(starts)):
        encoded = data[starts[window] : stops[window]]
        window_codec.decode_window(
            encoded,
            high_byte_counts[window],
            pattern_counts[window],
            pattern_indices[window],
            patterns[window],
            delta_steps[window],
        )


@dataclass(frozen=True)
class PatternGenotypes:
    """A `GenotypeMatrix` in the pattern encoding of `kernels.window_codec`.

    `variant_offsets` gives each row's variant as 32 x window + index within the window.
    """

    pattern_indices: np.ndarray  # (windows, samples)
    patterns: np.ndarray  # (windows, maximum pattern count)
    delta_steps: np.ndarray  # (windows, maximum step count, 4)
    step_counts: np.ndarray  # (windows,)
    remainders: Sequence[np.ndarray]  # per window, the gap-encoded differences of dosages from hard calls
    variant_offsets: np.ndarray

    @staticmethod
    def from_encoded(
        data: np.ndarray,
        starts: np.ndarray,
        stops: np.ndarray,
        remainders: Sequence[np.ndarray],
        variant_offsets: np.ndarray,
        sample_count: int,
    ) -> "PatternGenotypes":
        """Decode the output of `encode_window`, which is `data[start:stop]` for each window."""
        headers = data.take(starts[:, None] + np.arange(_HEADER.size), mode="clip")
        header_counts = headers.view("<u4").astype(np.int64)
        pattern_counts, step_counts, high_byte_counts = header_counts.T.copy()
        starts = starts.astype(np.int64) + _HEADER.size
        if (stops - starts != sample_count + 2 * high_byte_counts + pattern_counts + step_counts).any():
            raise ValueError("a window has the wrong length")
        pattern_indices = np.empty((len(starts), sample_count), np.uint16)
        patterns = np.zeros((len(starts), pattern_counts.max()), np.uint64)
        delta_steps = np.empty((len(starts), step_counts.max(), 4), np.uint16)
        _restore_windows(
            data,
            starts,
            stops.astype(np.int64),
            high_byte_counts,
            pattern_counts,
            pattern_indices,
            patterns,
            delta_steps,
        )
        return PatternGenotypes(
            pattern_indices, patterns, delta_steps, step_counts, remainders, variant_offsets
        )

    @property
    def sample_count(self) -> int:
        return self.pattern_indices.shape[1]

    def __len__(self) -> int:
        return len(self.variant_offsets)

    def select_rows(self, row_indices: np.ndarray | slice) -> "PatternGenotypes":
        """Return the variants at `row_indices`, and drop the windows that contain none of them."""
        variant_offsets = self.variant_offsets[row_indices]
        used_windows = np.flatnonzero(np.bincount(variant_offsets // VARIANTS_PER_WINDOW))
        if len(used_windows) == len(self.pattern_indices):
            return replace(self, variant_offsets=variant_offsets)
        are_contiguous = len(used_windows) and used_windows[-1] - used_windows[0] < len(used_windows)
        window_selector = slice(used_windows[0], used_windows[-1] + 1) if are_contiguous else used_windows
        return PatternGenotypes(
            self.pattern_indices[window_selector],
            self.patterns[window_selector],
            self.delta_steps[window_selector],
            self.step_counts[window_selector],
            [self.remainders[window] for window in used_windows.tolist()],
            VARIANTS_PER_WINDOW * used_windows.searchsorted(variant_offsets // VARIANTS_PER_WINDOW)
            + variant_offsets % VARIANTS_PER_WINDOW,
        )

    @cached_property
    def _row_indices(self) -> np.ndarray:
        """The row of each variant, as (windows, 32), or `len(self)` for a variant that is not selected."""
        row_indices = np.full((len(self.pattern_indices), VARIANTS_PER_WINDOW), len(self))
        row_indices.ravel()[self.variant_offsets] = np.arange(len(self))
        return row_indices

    def _iter_remainders(self) -> Iterator[tuple[int, np.ndarray]]:
        """Iterate over the index and the remainders of each window that has non-integer dosages."""
        return ((window, entries) for window, entries in enumerate(self.remainders) if entries.size)

    def to_dense(self) -> PackedGenotypes:
        """Expand the patterns to packed hard calls, or to dosage bytes if any window has remainders."""
        row_indices = np.where(self._row_indices < len(self), self._row_indices, -1)
        calls = np.empty((len(self), -(-self.sample_count // 4)), np.uint8)
        for window, window_rows in enumerate(row_indices):
            window_codec.expand_patterns(
                self.patterns[window], self.pattern_indices[window], window_rows, calls
            )
        hard_calls = PackedGenotypes(calls, HARD_CALL_BITS, self.sample_count)
        if not any(self._iter_remainders()):
            return hard_calls
        dosages = hard_calls.to_dosage_bytes()
        for window, remainders in self._iter_remainders():
            window_codec.add_remainders(remainders, row_indices[window], dosages)
        return PackedGenotypes(dosages, DOSAGE_BITS, self.sample_count)

    def to_hard_calls(self, sample_indices: np.ndarray | None = None) -> "PatternGenotypes":
        """Drop the dosage remainders, and select the samples `sample_indices` or by default all."""
        pattern_indices = (
            self.pattern_indices
            if sample_indices is None
            else self.pattern_indices.take(sample_indices, axis=1)
        )
        return replace(
            self, pattern_indices=pattern_indices, remainders=[entries[:, :0] for entries in self.remainders]
        )

    def to_compact(self) -> "PatternGenotypes | PackedGenotypes":
        """Return this matrix, or its dense form if too few variants per window are selected."""
        return self if len(self) >= _MIN_VARIANTS_PER_WINDOW * len(self.pattern_indices) else self.to_dense()

    def sum_moments(self, sample_mask: np.ndarray | None = None) -> np.ndarray:
        """Return the called sample count, sum of copies and sum of squared copies, as (3, variants)."""
        sample_mask = np.ones(self.sample_count, bool) if sample_mask is None else sample_mask
        call_counts = pattern_sums.count_calls(
            self.pattern_indices, self.delta_steps, self.step_counts, sample_mask
        )
        moments = _MOMENTS_BY_CALL @ call_counts.reshape(-1, 4).T
        for window, remainders in self._iter_remainders():
            remainder_moments = pattern_sums.sum_remainder_moments(
                remainders, self.patterns[window], self.pattern_indices[window], sample_mask
            )
            moments[1:, VARIANTS_PER_WINDOW * window : VARIANTS_PER_WINDOW * (window + 1)] += (
                remainder_moments
                / [
                    [DOSAGE_SCALE],
                    [DOSAGE_SCALE**2],
                ]
            )
        return moments[:, self.variant_offsets]

    def find_missing_calls(self) -> MissingCalls:
        return MissingCalls(
            *pattern_sums.list_missing_calls(
                self.pattern_indices, self.patterns, self._row_indices, len(self)
            )
        )

    def project(self, means: np.ndarray, lane_groups: np.ndarray) -> np.ndarray:
        """Sum (copies - mean) x value over the called samples. See `GenotypeMatrix.project`."""
        coding = np.zeros((len(self) + 1, 4))
        coding[:-1, :3] = np.arange(3) - means[:, None]
        pattern_totals = allocate_aligned_zeros((self.patterns.shape[1], LANES), np.float64)
        sums = allocate_aligned_zeros((len(lane_groups), len(coding), LANES), np.float64)
        for lane_group, group_sums in zip(lane_groups, sums, strict=True):
            pattern_sums.project_lanes(
                self.pattern_indices,
                self.delta_steps,
                self.step_counts,
                self._row_indices,
                coding,
                lane_group,
                pattern_totals,
                group_sums,
            )
            for window, remainders in self._iter_remainders():
                pattern_sums.project_remainders(remainders, self._row_indices[window], lane_group, group_sums)
        return np.hstack(list(sums[:, :-1]))

    def add_terms(
        self,
        row_indices: np.ndarray,
        model_indices: np.ndarray,
        term_values: np.ndarray,
        score_sums: np.ndarray,
    ) -> None:
        """Add scoring terms to `score_sums` (models, samples). See `GenotypeMatrix.add_terms`.

        Additive, finite terms are summed on the patterns if their model averages at least one per window. The
        remaining terms use the dense form, which supports any term and is faster for sparse models.
        """
        slopes = term_values[:, 1] - term_values[:, 0]
        is_additive = abs(term_values[:, 2] - term_values[:, 1] - slopes) <= 1e-12 * abs(slopes)
        supports_patterns = is_additive & np.isfinite(term_values[:, 3])
        is_dense_model = np.bincount(model_indices, supports_patterns) >= len(self.pattern_indices)
        for model_index in np.flatnonzero(is_dense_model):
            term_slice = slice(*model_indices.searchsorted([model_index, model_index + 1]))
            self._add_model(
                row_indices[term_slice][supports_patterns[term_slice]],
                term_values[term_slice][supports_patterns[term_slice]],
                score_sums[model_index],
            )
        is_remaining = ~(supports_patterns & is_dense_model[model_indices])
        if is_remaining.any():
            required_rows, indices_in_required = np.unique(row_indices[is_remaining], return_inverse=True)
            self.select_rows(required_rows).to_dense().add_terms(
                indices_in_required, model_indices[is_remaining], term_values[is_remaining], score_sums
            )

    def _add_model(self, row_indices: np.ndarray, term_values: np.ndarray, score_sums: np.ndarray) -> None:
        """Add the additive `term_values` (terms, 4) of one model to `score_sums` (samples,)."""
        table_indices = 4 * self.variant_offsets[row_indices, None] + np.arange(4)
        tables = np.bincount(table_indices.ravel(), term_values.ravel(), 4 * self._row_indices.size).reshape(
            -1, 4 * VARIANTS_PER_WINDOW
        )
        pattern_sums.add_model_scores(
            self.pattern_indices,
            self.delta_steps,
            self.step_counts,
            self.patterns.shape[1],
            tables,
            score_sums,
        )
        for window, remainders in self._iter_remainders():
            pattern_sums.add_model_remainders(remainders, tables[window], score_sums)

    def add_model_batch(self, term_values: np.ndarray, batch_sums: ModelBatchSums) -> None:
        """Add the terms of a model batch to `batch_sums`, 16 models at a time."""
        tables = batch_sums.get_buffer((pattern_sums.WINDOWS_PER_PASS, self.patterns.shape[1], LANES))
        for lane_group_index, lane_sums in enumerate(batch_sums.lane_sums):
            pattern_sums.add_lane_scores(
                self.pattern_indices,
                self.delta_steps,
                self.step_counts,
                self._row_indices,
                term_values,
                lane_group_index,
                tables,
                lane_sums,
            )
            for window, remainders in self._iter_remainders():
                pattern_sums.add_lane_remainders(
                    remainders, self._row_indices[window], term_values, lane_group_index, lane_sums
                )
