"""Principal components of a reference panel, and the weights that project other samples onto them."""

from collections.abc import Callable, Iterator

import numpy as np

from prs_spark.kernels.genotype_codec import DOSAGE_BITS
from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.stats.genotype_chunk import GenotypeChunk

MIN_MAF = 0.02
_MAX_MISSING_RATE = 0.05
_PRUNE_R2 = 0.2
_PRUNE_WINDOW_BASES = 1_000_000
_KRYLOV_ITERATIONS = 5
_OVERSAMPLING_COLUMNS = 14
# Regions of long-range LD that would dominate components, as (chromosome, start Mb, stop Mb) on either build:
# LCT, the MHC, two inversions and a centromere.
LONG_RANGE_LD_REGIONS = (("2", 133, 138), ("6", 25, 35), ("8", 7, 13), ("11", 46, 58), ("17", 43, 47))


def _iter_standardised_tiles(chunk: GenotypeChunk) -> Iterator[np.ndarray]:
    """Yield float32 tiles (variants, samples) of (dosage - mean) / SD, with 0 for missing calls."""
    _, mean, sd = chunk.compute_variant_statistics()
    for tile_slice, dosages in chunk.iter_dosage_tiles(1 << 22):
        tile = PackedGenotypes(dosages, DOSAGE_BITS, chunk.sample_count).to_centred_dosages(mean[tile_slice])
        yield tile / np.where(sd[tile_slice] > 0, sd[tile_slice], 1).astype(np.float32)[:, None]


def prune_variants(chunk: GenotypeChunk, loci: np.ndarray) -> np.ndarray:
    """Return the mask of the variants that LD pruning retains, given their genomic coordinates `loci`.

    In order of position, a variant is retained if it passes the MAF and call rate filters, and its r² with
    every retained variant within 1 Mb is at most `_PRUNE_R2`.
    """
    called_counts, mean, sd = chunk.compute_variant_statistics()
    eligible_mask = (
        (abs(mean - 1) <= 1 - 2 * MIN_MAF)
        & (called_counts >= (1 - _MAX_MISSING_RATE) * chunk.sample_count)
        & (sd > 1e-6)
    )
    standardised = np.concatenate(list(_iter_standardised_tiles(chunk)))
    is_in_ld = (np.square(standardised @ standardised.T / chunk.sample_count) > _PRUNE_R2) & (
        abs(loci[:, None] - loci) <= _PRUNE_WINDOW_BASES
    )
    retained_mask = np.zeros(len(eligible_mask), bool)
    for variant in np.argsort(loci, kind="stable"):
        if eligible_mask[variant]:
            retained_mask[variant] = True
            eligible_mask &= ~is_in_ld[variant]
    return retained_mask


def multiply_by_gram(chunk: GenotypeChunk, vectors: np.ndarray) -> np.ndarray:
    """Return X'X `vectors`, where X (variants, samples) holds the standardised genotypes of `chunk`."""
    return sum(
        (tile.T @ (tile @ vectors) for tile in _iter_standardised_tiles(chunk)), np.zeros(vectors.shape)
    )


def project_samples(chunk: GenotypeChunk, loadings: np.ndarray) -> np.ndarray:
    """Return X' `loadings`, for the standardised genotypes X (variants, samples) of `chunk`."""
    projections = np.zeros((chunk.sample_count, loadings.shape[1]), np.float32)
    start = 0
    for tile in _iter_standardised_tiles(chunk):
        projections += tile.T @ loadings[start : start + len(tile)]
        start += len(tile)
    return projections


def compute_top_eigenvectors(
    multiply_matrix: Callable[[np.ndarray], np.ndarray], sample_count: int, component_count: int
) -> np.ndarray:
    """Return the leading eigenvectors (samples, component_count) of a symmetric matrix A.

    `multiply_matrix` computes A @ block for a randomised block Krylov method. Each eigenvector's sign is set
    so that the sum of its cubes is positive.
    """
    block = np.random.default_rng(0).normal(
        size=(sample_count, min(component_count + _OVERSAMPLING_COLUMNS, sample_count))
    )
    basis = np.empty((sample_count, 0))
    basis_products = np.empty((sample_count, 0))
    for _ in range(_KRYLOV_ITERATIONS):
        # A QR decomposition with the basis first keeps the block orthonormal even if it is rank-deficient.
        block = np.linalg.qr(np.hstack([basis, block]))[0][:, basis.shape[1] :]
        if not block.size:
            break
        basis = np.hstack([basis, block])
        block = multiply_matrix(block.astype(np.float32))
        basis_products = np.hstack([basis_products, block])
    eigenvectors = basis @ np.linalg.eigh(basis.T @ basis_products)[1][:, : -component_count - 1 : -1]
    return eigenvectors * np.sign((eigenvectors**3).sum(axis=0) + 1e-300)


def compute_loadings(eigenvectors: np.ndarray, chunk: GenotypeChunk) -> np.ndarray:
    """Return each variant's mean, SD and loadings X `eigenvectors`, as (variants, 2 + PCs).

    X (variants, samples) holds the standardised genotypes of `chunk`.
    """
    _, mean, sd = chunk.compute_variant_statistics()
    return np.column_stack([mean, sd, chunk.project(eigenvectors, mean) / sd[:, None]])


def count_informative_pcs(variances: np.ndarray, sample_count: int, variant_count: int) -> int:
    """Count the PCs whose variance exceeds 1.2 (1 + sqrt(M / N))², for M variants and N samples.

    (1 + sqrt(M / N))² is the Marchenko-Pastur limit for independent variants without population structure.
    """
    return int((variances > 1.2 * (1 + np.sqrt(variant_count / sample_count)) ** 2).sum())


def estimate_projection_shrinkage(variances: np.ndarray, sample_count: int, variant_count: int) -> np.ndarray:
    """Compute (l - 1) / (l + gamma - 1), the scale of a new sample's PCs relative to a reference sample's.

    gamma is `variant_count` / `sample_count`. l is the population eigenvalue that each sample eigenvalue d in
    `variances` implies: the larger root of l² - (d + 1 - gamma) l + d (Lee, Zou and Wright 2010).
    """
    gamma = variant_count / sample_count
    root_sum = np.maximum(variances, (1 + np.sqrt(gamma)) ** 2) + 1 - gamma
    population_eigenvalues = (root_sum + np.sqrt(np.maximum(root_sum**2 - 4 * (root_sum + gamma - 1), 0))) / 2
    return (population_eigenvalues - 1) / (population_eigenvalues + gamma - 1)


def compute_projection_weights(loadings: np.ndarray) -> np.ndarray:
    """Compute L (L'L)⁺, the least-squares weights that estimate the PCs from the variants of `loadings` L.

    Unlike L itself, these weights are not biased by the variants that are absent from it.
    """
    return loadings @ np.linalg.pinv(loadings.T @ loadings, 1e-6, hermitian=True)
