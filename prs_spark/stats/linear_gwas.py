"""Linear association tests: trait = beta x dosage + covariates, by least squares per variant and trait.

Each regression uses the samples that have both the trait and a call.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr

from prs_spark.stats.genotype_chunk import GenotypeChunk
from prs_spark.stats.regression import add_intercept, compute_orthonormal_basis
from prs_spark.stats.significance import z_to_neg_log10_p

RESULT_COLUMNS = ("beta", "se", "neg_log10_p", "n", "frequency")
# A variant is not tested if adjusting for the covariates leaves less than this fraction of its sum of
# squares.
COLLINEARITY_TOLERANCE = 1e-5


def t_to_neg_log10_p(t: np.ndarray, degrees_of_freedom: np.ndarray) -> np.ndarray:
    """Return -log10 of the two-sided P value of `t`, by Wallace's normal approximation if P < 1e-300."""
    p_values = 2 * stdtr(degrees_of_freedom, -abs(t))
    neg_log10_p = abs(np.log10(np.maximum(p_values, 1e-300)))
    is_underflow = p_values < 1e-300
    degrees_of_freedom = np.broadcast_to(degrees_of_freedom, t.shape)[is_underflow]
    neg_log10_p[is_underflow] = z_to_neg_log10_p(
        np.sqrt((degrees_of_freedom - 0.5) * np.log1p(t[is_underflow] ** 2 / degrees_of_freedom))
    )
    return neg_log10_p


@dataclass(frozen=True)
class _TraitGroup:
    """Traits with the same complete cases, which share the covariates' cross-products."""

    trait_indices: list[int]
    sample_mask: np.ndarray
    residuals: np.ndarray  # (samples, traits): scaled to variance 1, and 0 outside `sample_mask`
    residual_sds: np.ndarray
    covariate_rank: int


class LinearTests:
    """Tests chunks of variants for association with several continuous traits."""

    def __init__(self, traits: Sequence[np.ndarray], covariates: np.ndarray) -> None:
        """Regress `covariates` (samples, columns) out of `traits`, which are NaN where missing."""
        basis = compute_orthonormal_basis(add_intercept(covariates)) * np.sqrt(len(covariates))
        self.covariate_basis = basis.astype(np.float32)
        self.trait_count = len(traits)
        self.trait_groups = []
        traits_by_missingness: dict[bytes, list[int]] = {}
        for trait_index, trait in enumerate(traits):
            traits_by_missingness.setdefault(np.isnan(trait).tobytes(), []).append(trait_index)
        for trait_indices in traits_by_missingness.values():
            sample_mask = ~np.isnan(traits[trait_indices[0]])
            subset_basis = compute_orthonormal_basis(basis[sample_mask])
            adjusted_traits = np.column_stack(
                [traits[trait_index][sample_mask] for trait_index in trait_indices]
            )
            adjusted_traits -= subset_basis @ (subset_basis.T @ adjusted_traits)
            residuals = np.zeros((len(sample_mask), len(trait_indices)), np.float32)
            residuals[sample_mask] = adjusted_traits / adjusted_traits.std(axis=0)
            self.trait_groups.append(
                _TraitGroup(
                    trait_indices, sample_mask, residuals, adjusted_traits.std(axis=0), subset_basis.shape[1]
                )
            )

    @property
    def working_bytes_per_variant(self) -> int:
        """The approximate temporary memory that testing needs for each variant of a chunk."""
        max_trait_count = max((len(group.trait_indices) for group in self.trait_groups), default=0)
        return 24 * (self.covariate_basis.shape[1] + 1) * (self.covariate_basis.shape[1] + max_trait_count)

    def __call__(self, chunk: GenotypeChunk) -> np.ndarray:
        """Return the results (`RESULT_COLUMNS`, traits, variants). beta is NaN for an untestable variant."""
        results = np.empty((len(RESULT_COLUMNS), self.trait_count, chunk.variant_count))
        for group in self.trait_groups:
            results[:, group.trait_indices] = self._test_trait_group(chunk, group)
        return results

    def _test_trait_group(self, chunk: GenotypeChunk, group: _TraitGroup) -> np.ndarray:
        """Compute beta = x'y / x'x and se² = (y'y - beta x'y) / (df x'x) per variant and trait of `group`.

        x is the dosage and y the trait, both adjusted for the covariates over the variant's called samples,
        and df is the residual degrees of freedom. The result is (`RESULT_COLUMNS`, traits, variants).
        """
        covariate_count = self.covariate_basis.shape[1]
        sample_values = np.hstack([self.covariate_basis * group.sample_mask[:, None], group.residuals])
        called_counts, dosage_sums, square_sums = chunk.sum_moments(group.sample_mask)
        means = dosage_sums / np.maximum(called_counts, 1)
        # Copies are counted from the major homozygote, which keeps float32 sums precise.
        major_homozygote = 2.0 * (means > 1)
        dosage_products = chunk.project(sample_values, major_homozygote)
        products = chunk.sum_called_cross_products(sample_values, covariate_count)
        centred_squares = square_sums - dosage_sums * means
        square_sums += major_homozygote * (major_homozygote * called_counts - 2 * dosage_sums)
        # A small ridge handles covariates that are constant among a variant's called samples.
        gram = products[:, :covariate_count, :covariate_count] + 1e-9 * chunk.sample_count * np.eye(
            covariate_count
        )
        covariate_trait_products = products[:, :covariate_count, covariate_count:]
        covariate_coefficients = np.linalg.solve(
            gram,
            np.concatenate([dosage_products[:, :covariate_count, None], covariate_trait_products], axis=2),
        )
        xx = square_sums - np.einsum(
            "vk,vk->v", dosage_products[:, :covariate_count], covariate_coefficients[:, :, 0]
        )
        xy = dosage_products[:, covariate_count:].T - np.einsum(
            "vkt,vk->tv", covariate_trait_products, covariate_coefficients[:, :, 0]
        )
        yy = products[:, covariate_count, covariate_count:].T - np.einsum(
            "vkt,vkt->tv", covariate_trait_products, covariate_coefficients[:, :, 1:]
        )
        degrees_of_freedom = called_counts - group.covariate_rank - 1
        is_testable = (
            (xx > COLLINEARITY_TOLERANCE * square_sums) & (centred_squares > 1e-6) & (degrees_of_freedom > 0)
        )
        with np.errstate(invalid="ignore", divide="ignore"):
            beta = np.where(is_testable, xy / xx, np.nan)
            se = np.sqrt(np.maximum(yy - beta * xy, 1e-12 * yy) / (degrees_of_freedom * xx))
        trait_sds = group.residual_sds[:, None]
        return np.array(
            np.broadcast_arrays(
                beta * trait_sds,
                se * trait_sds,
                t_to_neg_log10_p(beta / se, degrees_of_freedom),
                called_counts,
                means / 2,
            )
        )
