"""A test for sample overlap that needs only a model's scores on the two halves of the genome.

The halves are unlinked, so their scores are uncorrelated in samples that the model was not trained on.
In GWAS samples, both halves also fit each sample's own trait value. With `r1` and `r2` their correlations
with the trait, and `rho1` and `rho2` those in independent samples, the halves then correlate at
`r1 r2 - rho1 rho2`. Divided by `r1 r2`, that is the fraction of the R² that is due to overlap.

Ancestry and relatedness also correlate the halves. The test therefore adjusts for the components of the
genotypes that both halves share, and takes its standard error from the correlation that remains.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag
from scipy.sparse.linalg import svds
from scipy.special import ndtri

from prs_spark.stats.confounding import normalise_dosages
from prs_spark.stats.regression import NullModel, add_intercept, compute_orthonormal_basis

_FALSE_ALARM_RATE = 0.001  # per run
_MIN_FRACTION = 1 / 3  # assortative mating gives a fraction of about the correlation between mates
_MIN_EXPECTED_Z = 2
_MAX_COMPONENTS = 32  # in each half
_MIN_SINGULAR_VALUE_RATIO = 1.5  # a shared component's, relative to the largest with permuted samples
_MAX_R2_INFLATION = 2

type DosageHalves = tuple[np.ndarray, np.ndarray]  # (variants, samples) each, with NaN for a missing call


def find_shared_loadings(halves: DosageHalves) -> np.ndarray:
    """Return the loadings (variants of both `halves`, components) of the structure that they share.

    They are the significant singular vectors of the correlations between the halves. Unlike PCs, they cannot
    follow the LD of one locus. Each half needs more than `_MAX_COMPONENTS` variants.
    """
    sample_count = halves[0].shape[1]
    intercept = np.full((sample_count, 1), sample_count**-0.5, np.float32)
    first_half, second_half = (normalise_dosages(half, intercept) for half in halves)
    rng = np.random.default_rng(0)
    permuted_correlations = first_half @ second_half[:, rng.permutation(sample_count)].T
    if not permuted_correlations.any():
        return np.zeros((len(first_half) + len(second_half), 0), np.float32)
    (noise_level,) = svds(permuted_correlations, 1, tol=0.1, return_singular_vectors=False, rng=rng)
    left_vectors, singular_values, right_vectors = svds(
        first_half @ second_half.T, _MAX_COMPONENTS, tol=0.1, rng=rng
    )
    is_shared = singular_values > _MIN_SINGULAR_VALUE_RATIO * noise_level
    # Each half keeps separate components: adjusting for their sum would correlate the halves negatively.
    return block_diag(left_vectors[:, is_shared], right_vectors[is_shared].T)


@dataclass(frozen=True)
class ResidualStructure:
    """What remains of a cohort's structure after adjusting for its shared components."""

    unlinked_r2: float = 0  # the mean over pairs of variants in different halves, without sampling noise
    variance_fraction: float = 1  # of the genotypes, relative to adjusting for the covariates alone


def estimate_residual_structure(
    halves: DosageHalves, covariates: np.ndarray, components: np.ndarray
) -> ResidualStructure:
    """Estimate the structure that remains in `halves` after adjusting for `covariates` and `components`.

    Both of those have the shape (samples, columns).
    """
    covariate_basis, basis = (
        compute_orthonormal_basis(add_intercept(columns)).astype(np.float32)
        for columns in (covariates, np.hstack([covariates, components]))
    )
    first_half, second_half = (normalise_dosages(half, covariate_basis) for half in halves)
    explained_variance = np.square(first_half @ basis).sum() + np.square(second_half @ basis).sum()
    variance_fraction = 1 - explained_variance / max(
        np.square(first_half).sum() + np.square(second_half).sum(), 1
    )
    first_half, second_half = (normalise_dosages(half, basis) for half in halves)
    residual_df = max(len(basis) - basis.shape[1], 1)
    pair_count = max(first_half.any(axis=1).sum() * second_half.any(axis=1).sum(), 1)
    mean_r2 = np.square(first_half @ second_half.T).sum(dtype=float) / pair_count
    return ResidualStructure(max(float(mean_r2) - 1 / residual_df, 0), float(variance_fraction))


def is_overlap_detectable(partial_r: np.ndarray, sample_count: int) -> np.ndarray:
    """Return whether each `partial_r` is large enough for `StructureTest` to have power."""
    return (1 - _MIN_FRACTION) * partial_r**2 / 2 * np.sqrt(sample_count) > _MIN_EXPECTED_Z


@dataclass(frozen=True)
class StructureTest:
    """Tests scores for overlap and for confounding, given the structure of their samples."""

    covariate_model: NullModel  # of the trait on the covariates
    structure_model: NullModel  # on the covariates and the shared components
    residual_structure: ResidualStructure

    @property
    def has_components(self) -> bool:
        return self.structure_model.covariate_basis.shape[1] > self.covariate_model.covariate_basis.shape[1]

    @property
    def _residual_df(self) -> int:
        return max(
            len(self.structure_model.covariate_basis) - self.structure_model.covariate_basis.shape[1], 1
        )

    def estimate_overlap_fraction(self, half_scores: np.ndarray, test_count: int) -> float | None:
        """Return a lower bound on the fraction of the R² due to overlap, or None if it is insignificant.

        Args:
            half_scores: (2, samples), a model's scores on each half of the genome.
            test_count: The number of models tested, for Bonferroni's correction.
        """
        adjusted_scores = self.structure_model.residualise_scores(half_scores)
        norms = np.linalg.norm(adjusted_scores, axis=1)
        if norms.min() <= 1e-3 * norms.max():  # one half has no weights
            return None
        expected_correlation = self.structure_model.compute_partial_r(half_scores).prod()
        correlation = adjusted_scores[0] @ adjusted_scores[1] / norms.prod()
        # For weights that are independent of these genotypes, its variance is the mean r² between the halves.
        standard_error = np.sqrt(1 / self._residual_df + self.residual_structure.unlinked_r2)
        lower_bound = correlation + ndtri(_FALSE_ALARM_RATE / test_count) * standard_error
        if not 0 < _MIN_FRACTION * expected_correlation < lower_bound:
            return None
        return min(float(lower_bound / expected_correlation), 1)

    def find_confounded_r2(self, scores: np.ndarray) -> tuple[float, float] | None:
        """Return the partial R² of `scores` without and with the components, if those cause most of it.

        An unconfounded score loses about the fraction of its R² that the genotypes lose of their variance.
        """
        partial_r, adjusted_r = (
            abs(float(model.compute_partial_r(scores[None])[0]))
            for model in (self.covariate_model, self.structure_model)
        )
        upper_bound = adjusted_r - ndtri(_FALSE_ALARM_RATE) / np.sqrt(self._residual_df)
        if partial_r**2 * self.residual_structure.variance_fraction <= _MAX_R2_INFLATION * upper_bound**2:
            return None
        return partial_r**2, adjusted_r**2
