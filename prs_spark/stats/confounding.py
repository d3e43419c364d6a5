"""The part of a GWAS's inflation that relatedness or population stratification causes.

A polygenic trait inflates chi² through LD between nearby variants. Relatedness and stratification also
correlate unlinked variants, so the two halves of the genome give correlated relationship matrices (GRMs).
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.linalg import eigsh

from prs_spark.stats.regression import add_intercept, compute_orthonormal_basis

MAX_CONFOUNDING = 0.1  # in units of mean chi²
MAX_CONFOUNDED_FRACTION = 0.2  # of mean chi² - 1
_INFLATION_SIGMAS = 3
_PC_COUNT = 5
_PC_SIGMAS = 5  # the z-score with which the other half of the genome must replicate a PC
_CHI2_MEDIAN = 0.454936


def compute_lambda_gc(z_scores: np.ndarray) -> float:
    """Compute the genomic inflation factor: median(z²) / the median of chi² with 1 degree of freedom."""
    return float(np.median(z_scores**2)) / _CHI2_MEDIAN


@dataclass(frozen=True)
class SampleStructure:
    """The relatedness and stratification that remain in a GWAS's samples after its covariates."""

    mean_r2: float  # over all pairs of the GWAS's variants, without sampling noise
    unlinked_r2: float  # the same over pairs from different halves of the genome
    pc_loadings: np.ndarray  # (variants of the second half, PCs): orthonormal, of the first half's PCs

    def estimate_confounding(self, mean_chi2: float, second_half_z: np.ndarray) -> float:
        """Return the part of `mean_chi2` - 1 that the structure explains.

        A genetic effect inflates chi² in proportion to r², which gives the part due to unlinked variants.
        An environmental difference between populations makes `second_half_z` follow `pc_loadings`.
        """
        excess_chi2 = max(mean_chi2 - 1, 0)
        chi2_along_pcs = np.square(np.nan_to_num(second_half_z) @ self.pc_loadings).sum() / len(second_half_z)
        return float(min(excess_chi2, max(excess_chi2 * self.unlinked_r2 / self.mean_r2, chi2_along_pcs)))

    def is_confounded(self, mean_chi2: float, confounding: float) -> bool:
        """Test whether `mean_chi2` exceeds 1 significantly, and `confounding` is a material part of it."""
        excess = mean_chi2 - 1
        is_significant = excess > _INFLATION_SIGMAS * np.sqrt(2 * self.mean_r2)
        return bool(is_significant and confounding > max(MAX_CONFOUNDING, MAX_CONFOUNDED_FRACTION * excess))


def estimate_structure(
    first_half: np.ndarray, second_half: np.ndarray, covariates: np.ndarray, gwas_variant_count: int
) -> SampleStructure:
    """Estimate the structure from dosages (variants, samples) of two mutually unlinked sets of variants.

    `first_half` and `second_half` are a random sample of `gwas_variant_count` variants, with NaN for a
    missing call. `covariates` is (samples, columns).
    """
    basis = compute_orthonormal_basis(add_intercept(covariates)).astype(np.float32)
    residual_df = len(basis) - basis.shape[1]
    # The expected contribution of one variant to the GRM of unrelated samples.
    null_grm = (np.eye(len(basis), dtype=np.float32) - basis @ basis.T) / residual_df
    normalised_halves = [normalise_dosages(half, basis) for half in (first_half, second_half)]
    polymorphic_halves = [half[half.any(axis=1)] for half in normalised_halves]
    first_grm, second_grm = (half.T @ half - len(half) * null_grm for half in polymorphic_halves)
    # The diagonal varies with call rate and inbreeding, which do not inflate chi².
    np.fill_diagonal(first_grm, 0)
    np.fill_diagonal(second_grm, 0)
    between_half_r2_sum = _sum_products(first_grm, second_grm)
    second_grm_squares = _sum_products(second_grm, second_grm)
    self_pair_r2_sum = sum(
        len(half) * (1 - 1 / residual_df) - np.square(half**2 - null_grm.diagonal()).sum(dtype=float)
        for half in polymorphic_halves
    )
    variant_count = sum(map(len, polymorphic_halves))
    distinct_pair_r2_sum = (
        _sum_products(first_grm, first_grm) + second_grm_squares + 2 * between_half_r2_sum - self_pair_r2_sum
    )
    unlinked_r2 = max(between_half_r2_sum, 0) / max(
        len(polymorphic_halves[0]) * len(polymorphic_halves[1]), 1
    )
    mean_r2 = max(distinct_pair_r2_sum / max(variant_count * (variant_count - 1), 1), unlinked_r2)

    loadings = np.zeros((len(second_half), 0))
    if unlinked_r2 > 0:
        start_vector = np.random.default_rng(0).normal(size=len(basis))
        _, pcs = eigsh(first_grm, _PC_COUNT, which="LA", v0=start_vector, tol=1e-2)
        null_sd = np.sqrt(2 * second_grm_squares) / len(basis)
        is_replicated = np.einsum("ik,ik->k", pcs, second_grm @ pcs) > _PC_SIGMAS * null_sd
        loadings = np.linalg.qr(normalised_halves[1] @ pcs[:, is_replicated])[0]
    return SampleStructure(mean_r2 + 1 / gwas_variant_count, unlinked_r2, loadings)


def _sum_products(left: np.ndarray, right: np.ndarray) -> float:
    """Return the sum of the elementwise products of two matrices, in float64."""
    return float(np.einsum("ij,ij->", left, right, dtype=np.float64))


def normalise_dosages(dosages: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Mean-impute `dosages`, project the covariates' `basis` out, and scale each variant to norm 1."""
    is_called = ~np.isnan(dosages)
    means = np.nansum(dosages, axis=1, keepdims=True) / np.maximum(is_called.sum(axis=1, keepdims=True), 1)
    residuals = np.where(is_called, dosages - means.astype(np.float32), 0).astype(np.float32)
    residuals -= (residuals @ basis) @ basis.T
    norms = np.linalg.norm(residuals, axis=1)
    residuals /= np.where(norms > 0.1, norms, np.inf)[:, None]  # a monomorphic variant becomes 0
    return residuals
