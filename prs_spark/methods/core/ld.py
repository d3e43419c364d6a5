"""LD computations: genotype cross-products, block boundaries, and corrections for sampling noise."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from prs_spark.kernels.blas import add_cross_products, factorise_cholesky
from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.kernels.ld import (
    aggregate_nearby_values,
    compute_ld_map,
    find_optimal_boundaries,
    taper_correlations,
)
from prs_spark.methods.core import safeguards

MAX_BLOCK_SIZE = 12_000
# A link is a correlated pair of variants in different blocks, by variant ID. Clumping needs these.
LINK_DTYPE = np.dtype([("earlier", "<i4"), ("later", "<i4"), ("r", "<f4")])
MIN_LINK_R2 = 0.01

_SAMPLES_PER_TILE = 1024
_LINK_ROWS_PER_CHUNK = 256
# Each pair within a block adds 1 / samples of r² by sampling noise. This is the weight of that noise against
# the true r² that a boundary discards.
_NOISE_WEIGHT = 0.05
_BOUNDARY_BIN_SIZE = 16

# Row indices within a block, and the genotypes of those variants in one shard.
ShardFragments = Iterable[tuple[np.ndarray, PackedGenotypes]]


def compute_cross_products(shards: Iterable[ShardFragments], means: np.ndarray) -> np.ndarray:
    """Compute the lower triangle of X X', for genotypes X (variants, samples) centred on `means`.

    A missing call is imputed with the mean.
    """
    products = np.zeros((len(means), len(means)), np.float32)
    for shard in shards:
        fragments = list(shard)
        sample_count = fragments[0][1].sample_count
        for start in range(0, sample_count, _SAMPLES_PER_TILE):
            tile = np.zeros((len(means), min(_SAMPLES_PER_TILE, sample_count - start)), np.float32)
            for row_indices, genotypes in fragments:
                tile[row_indices] = genotypes.slice_samples(
                    start, start + _SAMPLES_PER_TILE
                ).to_centred_dosages(means[row_indices])
            add_cross_products(tile.T, products.T)
    return products


def find_link_starts(
    positions: np.ndarray, boundaries: np.ndarray, chromosome_starts: np.ndarray
) -> np.ndarray:
    """Return the index of the first variant that may be linked to the block at each of `boundaries`.

    The window extends back 1,000 variants or 500 kb, whichever is more, up to 2,500 variants and within the
    chromosome.
    """
    first_indices = chromosome_starts[np.searchsorted(chromosome_starts, boundaries, "right") - 1]
    window_starts = [
        first_index + np.searchsorted(positions[first_index:boundary], positions[boundary] - 500_000)
        for first_index, boundary in zip(first_indices, boundaries, strict=True)
    ]
    return np.maximum(first_indices, np.clip(window_starts, boundaries - 2500, boundaries - 1000))


def extract_links(cross_products: np.ndarray, preceding_count: int, first_variant_id: int) -> np.ndarray:
    """Return the `LINK_DTYPE` pairs with r² > `MIN_LINK_R2` between a block and the variants before it.

    `cross_products` covers `preceding_count` variants followed by the block's. Its first row is the variant
    `first_variant_id`.
    """
    inverse_norms = 1 / np.sqrt(cross_products.diagonal())
    links = []
    for start in range(preceding_count, len(cross_products), _LINK_ROWS_PER_CHUNK):
        row_slice = slice(start, start + _LINK_ROWS_PER_CHUNK)
        r = (
            cross_products[row_slice, :preceding_count]
            * inverse_norms[:preceding_count]
            * inverse_norms[row_slice, None]
        )
        later, earlier = np.nonzero(r * r > MIN_LINK_R2)
        links.append(
            np.rec.fromarrays(
                [first_variant_id + earlier, first_variant_id + start + later, r[later, earlier]], LINK_DTYPE
            )
        )
    return np.concatenate(links)


def project_to_psd(ld: np.ndarray) -> None:
    """Make the correlation matrix `ld` positive semi-definite, in place, using its lower triangle.

    Rounding or windowing causes negative eigenvalues. Zeroing only those would add variance, and so weaken
    every correlation. The smallest positive eigenvalues are the same noise, and are zeroed too until the
    trace is preserved.
    """
    work_matrix = np.array(ld.T, order="F")
    np.fill_diagonal(work_matrix, ld.diagonal() + safeguards.MIN_SHRINKAGE / 2)
    if factorise_cholesky(work_matrix):
        return
    from scipy.linalg import eigh  # takes 0.1 s to import, and most commands do not need it

    work_matrix[:] = ld.T
    eigenvalues, eigenvectors = eigh(
        work_matrix, lower=False, overwrite_a=True, check_finite=False, driver="evd"
    )
    del work_matrix
    rank = np.count_nonzero(np.maximum(eigenvalues[::-1], 0).cumsum() - eigenvalues[::-1] / 2 < ld.trace())
    rank = min(rank, np.count_nonzero(eigenvalues > 0))
    factors = eigenvectors[:, -rank:]
    factors *= np.sqrt(eigenvalues[-rank:])
    ld[:] = 0
    add_cross_products(factors.T, ld.T)
    np.fill_diagonal(ld, np.maximum(ld.diagonal(), 1))


def get_default_block_size(variant_count: int, base_pairs: int) -> int:
    """Return the maximum number of variants in a block: about 7 Mb at HapMap3's density.

    A denser panel gets the largest size that keeps a task's memory well under 1 GB.
    """
    return 3000 if variant_count <= base_pairs / 1000 else 6000


def compute_noise_r2(sample_count: int) -> float:
    """Return an r² that sampling noise rarely reaches in a panel of `sample_count` samples."""
    return float(np.clip(safeguards.NOISE_R2_SAMPLES / sample_count, *safeguards.NOISE_R2_RANGE))


def count_minor_alleles(frequency: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the minor allele counts in `sample_count` diploid samples, with a minimum of 1."""
    return np.maximum(2 * sample_count * np.minimum(frequency, 1 - frequency), 1)


@dataclass(frozen=True)
class LdMap:
    """Coordinates of a block's variants on a map that is derived from the decay of their LD."""

    positions: np.ndarray  # in units of the local LD decay distance
    ld_scores: np.ndarray  # sums of r² above the noise threshold
    panel_sample_count: int  #

    @staticmethod
    def from_correlations(ld: np.ndarray, panel_sample_count: int) -> "LdMap":
        return LdMap(*compute_ld_map(ld, compute_noise_r2(panel_sample_count)), panel_sample_count)

    def __getitem__(self, rows: np.ndarray) -> "LdMap":
        return LdMap(self.positions[rows], self.ld_scores[rows], self.panel_sample_count)

    @property
    def _taper_positions(self) -> np.ndarray:
        return self.positions / (
            safeguards.MIN_TAPER_DISTANCE + self.panel_sample_count / safeguards.SAMPLES_PER_TAPER_UNIT
        )

    def taper_ld(self, ld: np.ndarray, frequency: np.ndarray | None = None) -> None:
        """Taper `ld` with map distance, in place, to suppress the panel's sampling noise.

        If the allele `frequency` is given, correlations that depend on few carriers are also shrunk.
        """
        reliability = np.ones(len(ld))
        if frequency is not None:
            rare_shrinkage = safeguards.RARE_SHRINKAGE_ALLELES / count_minor_alleles(
                frequency, self.panel_sample_count
            )
            # Subtract the shrinkage that is applied to all variants.
            reliability /= np.sqrt(
                1 + np.maximum(rare_shrinkage - safeguards.SHRINKAGE_SAMPLES / self.panel_sample_count, 0)
            )
        taper_correlations(ld, self._taper_positions, reliability)

    def reduce_sample_sizes(self, marginal_effects: np.ndarray, sample_sizes: np.ndarray) -> np.ndarray:
        """Return the effective sample sizes N / (1 + c N v u / n), which allow for LD noise after tapering.

        N is `sample_sizes`, c is `LD_NOISE_VARIANCE_FACTOR`, v the genetic variance nearby, and n the panel's
        sample count. Noise in LD misattributes nearby effects, which adds about c v / n to the variance of a
        marginal effect b. u = 1 - b² / max(b² nearby) exempts the strongest variant and its proxies, whose
        correlations are precise.
        """
        positions = 2 * self._taper_positions
        squared_effects = marginal_effects * marginal_effects
        debiased_squares = np.where(sample_sizes > 0, squared_effects - 1 / np.maximum(sample_sizes, 1), 0)
        local_variance = aggregate_nearby_values(debiased_squares / self.ld_scores, positions)[0]
        max_nearby_squares = aggregate_nearby_values(squared_effects, positions)[1]
        unshared_fraction = 1 - squared_effects / (max_nearby_squares + 1e-300)
        variance_inflation = (
            safeguards.LD_NOISE_VARIANCE_FACTOR
            * sample_sizes
            * np.maximum(local_variance, 0)
            * unshared_fraction
            / self.panel_sample_count
        )
        return sample_sizes / (1 + variance_inflation)


def choose_block_boundaries(boundary_costs: np.ndarray, max_block_size: int, sample_count: int) -> np.ndarray:
    """Choose the boundaries that minimise the discarded r² plus a penalty for the noise within blocks.

    `boundary_costs` holds the r² that a boundary before each variant would discard. Dynamic programming
    searches the cheapest boundary of each bin. The result runs from 0 to the variant count.
    """
    bin_size = max(1, min(_BOUNDARY_BIN_SIZE, max_block_size // 4))
    bins = np.pad(boundary_costs, (0, -len(boundary_costs) % bin_size), constant_values=np.inf).reshape(
        -1, bin_size
    )
    candidate_indices = np.unique(
        [0, *(bins.argmin(axis=1) + bin_size * np.arange(len(bins))), len(boundary_costs)]
    )
    return find_optimal_boundaries(
        candidate_indices,
        np.append(boundary_costs, 0)[candidate_indices],
        max_block_size,
        _NOISE_WEIGHT / (2 * sample_count),
    )
