"""The genotypes of a set of variants for all selected samples, in their packed form and split by shard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from prs_spark.kernels.genotype_codec import MISSING_DOSAGE, copy_calls
from prs_spark.kernels.genotype_matrix import GenotypeMatrix
from prs_spark.kernels.missing_calls import sum_missing_cross_products
from prs_spark.kernels.projection import to_lane_groups

# The indices of some variants within the chunk, and their genotypes in one shard.
ChunkFragment = tuple[np.ndarray, GenotypeMatrix]


@dataclass(frozen=True)
class ShardSamples:
    """The selected samples of one shard."""

    sample_slice: slice  # their range in arrays over all selected samples
    sample_offsets: np.ndarray | slice  # their indices within the shard
    shard_size: int  # all samples of the shard, whether selected or not

    def scatter_to_shard(self, values: np.ndarray) -> np.ndarray:
        """Map `values` over all selected samples to this shard's samples, with 0 for unselected ones."""
        shard_values = np.zeros((self.shard_size, *values.shape[1:]), values.dtype)
        shard_values[self.sample_offsets] = values[self.sample_slice]
        return shard_values


@dataclass(frozen=True)
class GenotypeChunk:
    """A genotype matrix (variants, selected samples), stored as a list of fragments for each shard.

    A variant that is in no fragment of a shard is missing in that shard's samples.
    """

    variant_count: int
    sample_count: int
    shards: Sequence[tuple[ShardSamples, Sequence[ChunkFragment]]]

    def select_variants(self, variant_mask: np.ndarray) -> "GenotypeChunk":
        """Return a chunk of the variants in `variant_mask`."""
        new_indices = np.cumsum(variant_mask) - 1
        shards = []
        for shard, fragments in self.shards:
            selected_fragments = []
            for variant_indices, genotypes in fragments:
                row_mask = variant_mask[variant_indices]
                if row_mask.any():
                    selected_fragments.append(
                        (new_indices[variant_indices[row_mask]], genotypes.select_rows(row_mask))
                    )
            shards.append((shard, selected_fragments))
        return GenotypeChunk(int(variant_mask.sum()), self.sample_count, shards)

    def reindex_variants(self, new_indices: np.ndarray) -> "GenotypeChunk":
        """Return a chunk in which variant i has the index `new_indices[i]`."""
        shards = []
        for shard, fragments in self.shards:
            reindexed_fragments = [
                (new_indices[variant_indices], genotypes) for variant_indices, genotypes in fragments
            ]
            shards.append((shard, reindexed_fragments))
        return replace(self, shards=shards)

    def to_hard_calls(self) -> "GenotypeChunk":
        """Return a chunk whose dosages are rounded to the nearest hard calls."""
        shards = []
        for shard, fragments in self.shards:
            rounded_fragments = [
                (variant_indices, genotypes.to_hard_calls()) for variant_indices, genotypes in fragments
            ]
            shards.append((shard, rounded_fragments))
        return replace(self, shards=shards)

    def pack_hard_calls(self) -> np.ndarray:
        """Return the nearest hard calls of all selected samples, in the 2-bit encoding (variants, bytes)."""
        packed_calls = np.full((self.variant_count, -(-self.sample_count // 4)), MISSING_DOSAGE, np.uint8)
        for shard, fragments in self.shards:
            sample_indices = shard.sample_offsets if isinstance(shard.sample_offsets, np.ndarray) else None
            for variant_indices, genotypes in fragments:
                copy_calls(
                    genotypes.to_hard_calls(sample_indices).to_dense().data,
                    variant_indices,
                    shard.sample_slice.start,
                    packed_calls,
                )
        return packed_calls

    def sum_moments(self, sample_mask: np.ndarray | None = None) -> np.ndarray:
        """Return the called sample count, sum of copies and sum of squared copies, as (3, variants).

        If `sample_mask` is passed, only those samples are counted.
        """
        moments = np.zeros((3, self.variant_count))
        for shard, fragments in self.shards:
            shard_mask = shard.scatter_to_shard(
                np.ones(self.sample_count, bool) if sample_mask is None else sample_mask
            )
            for variant_indices, genotypes in fragments:
                moments[:, variant_indices] += genotypes.sum_moments(shard_mask)
        return moments

    def compute_variant_statistics(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each variant's called sample count, mean dosage, and SD after mean imputation."""
        called_counts, dosage_sums, square_sums = self.sum_moments()
        means = dosage_sums / np.maximum(called_counts, 1)
        return (
            called_counts,
            means,
            np.sqrt(np.maximum(square_sums - dosage_sums * means, 0) / self.sample_count),
        )

    def project(self, sample_values: np.ndarray, means: np.ndarray) -> np.ndarray:
        """Compute the sum over called samples of (copies - mean) x `sample_values` (samples, columns).

        `means` has one entry per variant, and the result has the shape (variants, columns).
        """
        sums = np.zeros((self.variant_count, sample_values.shape[1]))
        for shard, fragments in self.shards:
            lane_groups = to_lane_groups(
                sample_values[shard.sample_slice], shard.shard_size, shard.sample_offsets
            )
            for variant_indices, genotypes in fragments:
                sums[variant_indices] += genotypes.project(means[variant_indices], lane_groups)[
                    :, : sums.shape[1]
                ]
        return sums

    def sum_called_cross_products(self, sample_values: np.ndarray, leading_column_count: int) -> np.ndarray:
        """Sum the cross-products of `sample_values` (samples, columns) over each variant's called samples.

        Returns:
            An array (variants, leading_column_count + 1, columns). For each variant, it holds the products of
            each leading column with all columns, followed by the squares of all columns.
        """
        sums = np.zeros((self.variant_count, leading_column_count + 1, sample_values.shape[1]))
        for shard, fragments in self.shards:
            lane_groups = to_lane_groups(
                sample_values[shard.sample_slice], shard.shard_size, shard.sample_offsets
            )
            shard_values = sample_values[shard.sample_slice].astype(np.float64)
            shard_products = np.vstack(
                [
                    shard_values[:, :leading_column_count].T @ shard_values,
                    np.einsum("ij,ij->j", shard_values, shard_values),
                ]
            )
            for variant_indices, genotypes in fragments:
                missing_products = sum_missing_cross_products(
                    *genotypes.find_missing_calls(), lane_groups, leading_column_count
                )
                sums[variant_indices] += shard_products - missing_products[:, :, : sums.shape[2]]
        return sums

    def iter_dosage_tiles(self, genotypes_per_tile: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield consecutive slices of the variants, each with its dosage bytes (variants, samples).

        A tile has about `genotypes_per_tile` entries, and at least one variant.
        """
        variants_per_tile = max(1, genotypes_per_tile // self.sample_count)
        for start in range(0, self.variant_count, variants_per_tile):
            tile = np.full(
                (min(variants_per_tile, self.variant_count - start), self.sample_count),
                MISSING_DOSAGE,
                np.uint8,
            )
            for shard, fragments in self.shards:
                for variant_indices, genotypes in fragments:
                    in_tile_mask = (variant_indices >= start) & (variant_indices < start + variants_per_tile)
                    if in_tile_mask.any():
                        dosages = genotypes.select_rows(in_tile_mask).to_dense().to_dosage_bytes()
                        tile[variant_indices[in_tile_mask] - start, shard.sample_slice] = dosages[
                            :, shard.sample_offsets
                        ]
            yield slice(start, start + len(tile)), tile
