"""The interface between penalised regression and a training cohort."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from prs_spark.kernels.genotype_codec import HARD_CALL_BITS, pack_hard_calls
from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.kernels.projection import to_lane_groups
from prs_spark.kernels.score_accumulation import ModelBatchSums
from prs_spark.stats.elastic_net import RegressionProblem
from prs_spark.stats.genotype_chunk import GenotypeChunk

_SAMPLES_PER_TILE = 2048

# Takes a task's chunks with their variant slices. Returns an array that is summed over tasks, and any other
# result.
ChunkReducer = Callable[[Iterator[tuple[slice, GenotypeChunk]]], tuple[np.ndarray, Any]]


class TrainingGenotypes(Protocol):
    """The training samples' genotypes. Variants are numbered from 0."""

    bits_per_call: int
    mean: np.ndarray
    sd: np.ndarray

    def compute_gradients(self, residuals: Sequence[np.ndarray]) -> np.ndarray:
        """Compute max over folds of abs(x'r) in one pass, as (arrays, variants).

        x is a standardised variant, and r a column of one of the `residuals` arrays (samples, folds).
        """

    def fetch_variants(self, variant_indices: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the packed genotypes of `variant_indices` in chunks, each with its slice of that array."""

    def reduce_sum(self, function: ChunkReducer, array_size: int) -> tuple[np.ndarray, list[Any]]:
        """Run `function` in each task, in one pass over the genotypes.

        Return the sum of the tasks' float32 arrays of `array_size` elements, and a list of their other
        results.
        """


@dataclass(frozen=True)
class TrainingData:
    problem: RegressionProblem
    genotypes: TrainingGenotypes
    null_gradients: np.ndarray  # under the null model
    fits_on_driver: bool = True  # whether the screened variants fit in the driver's memory


def pack_chunk(bits_per_call: int, chunk: GenotypeChunk) -> np.ndarray:
    """Pack the genotypes of `chunk` for all samples, in the layout of `PackedGenotypes.data`."""
    return np.concatenate(
        [
            pack_hard_calls(tile) if bits_per_call == HARD_CALL_BITS else tile
            for _, tile in chunk.iter_dosage_tiles(1 << 23)
        ]
    )


@dataclass
class PackedDesignMatrix:
    """A `DesignMatrix` X (samples, variants) of standardised genotypes, stored packed.

    The arrays are indexed by variant, and `row_by_variant` gives each variant's row in `genotypes`.
    """

    genotypes: PackedGenotypes
    row_by_variant: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    max_block_size: int = 320

    def dot(self, predictor_indices: np.ndarray, sample_values: np.ndarray) -> np.ndarray:
        """Compute X'V for the columns `predictor_indices` of X and V = `sample_values` (samples, folds)."""
        lane_groups = to_lane_groups(sample_values, len(sample_values), slice(0, len(sample_values)))
        products = self.genotypes.project(
            self.mean[predictor_indices], lane_groups, self.row_by_variant[predictor_indices]
        )
        return products[:, : sample_values.shape[1]] / self.sd[predictor_indices, None]

    def predict(self, predictor_indices: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Compute X B for the columns `predictor_indices` of X and B = `coefficients` (columns, folds)."""
        weights = (coefficients / self.sd[predictor_indices, None]).astype(np.float32)
        fold_count = coefficients.shape[1]
        if self.genotypes.bits_per_call != HARD_CALL_BITS:
            return np.concatenate(
                [tile.T @ weights for _, tile in self._iter_centred_tiles(predictor_indices)]
            )
        sums = ModelBatchSums(fold_count, self.genotypes.sample_count)
        term_tables = np.zeros((len(predictor_indices), 4, sums.padded_model_count), np.float32)
        centred_dosages = np.arange(3) - self.mean[predictor_indices, None]
        term_tables[:, :3, :fold_count] = centred_dosages[:, :, None] * weights[:, None]
        sums.add_calls(self.genotypes.data, self.row_by_variant[predictor_indices], term_tables)
        return np.ascontiguousarray(sums.lane_sums[0, : self.genotypes.sample_count, :fold_count])

    def compute_cross_products(
        self, predictor_indices: np.ndarray, selected_mask: np.ndarray, sample_weights: np.ndarray
    ) -> np.ndarray:
        """Compute S'WX for the columns `predictor_indices` of X.

        S holds those of the columns in `selected_mask`, and W is the diagonal matrix of `sample_weights`.
        """
        products = np.zeros((selected_mask.sum(), len(predictor_indices)))
        sd = self.sd[predictor_indices]
        for sample_slice, tile in self._iter_centred_tiles(predictor_indices):
            products += (tile[selected_mask] * sample_weights[sample_slice]) @ tile.T
        return products / np.outer(sd[selected_mask], sd)

    def _iter_centred_tiles(self, variant_indices: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield consecutive sample slices, each with its centred dosages (variants, samples)."""
        for start in range(0, self.genotypes.sample_count, _SAMPLES_PER_TILE):
            genotypes = self.genotypes.slice_samples(
                start, start + _SAMPLES_PER_TILE, self.row_by_variant[variant_indices]
            )
            yield (
                slice(start, start + _SAMPLES_PER_TILE),
                genotypes.to_centred_dosages(self.mean[variant_indices]),
            )
