"""Models fitted on a reference panel's principal components: ancestry groups, and score mean and variance."""

from dataclasses import dataclass

import numpy as np
import scipy

from prs_spark.stats.genotype_chunk import GenotypeChunk

UNASSIGNED = "unassigned"
_MIN_GROUP_PROBABILITY = 0.5
_OUTLIER_P_VALUE = 1e-8  # the probability that a group's member is this far from its centre
_PRIOR_SAMPLE_COUNT = 100  # the weight, in samples, of the pooled covariance in each group's covariance
_SAMPLES_PER_PC = 10
_VARIANCE_PC_COUNT = 5


def classify_samples(
    reference_pcs: np.ndarray, reference_labels: np.ndarray, pcs: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Assign each row of `pcs` (samples, PCs) to a reference group by quadratic discriminant analysis.

    Groups are Gaussians with equal prior probabilities. `reference_labels` numbers them from 0.

    Returns:
        Per sample: the index of the most probable group, its posterior probability, the Mahalanobis distance
        from its centre, and whether both are good enough to assign the sample.
    """
    group_count = reference_labels.max() + 1
    centres = np.array(
        [reference_pcs[reference_labels == group].mean(axis=0) for group in range(group_count)]
    )
    deviations = reference_pcs - centres[reference_labels]
    pooled_covariance = deviations.T @ deviations / len(deviations) + 1e-9 * reference_pcs.var() * np.eye(
        reference_pcs.shape[1]
    )
    squared_distances, log_likelihoods = np.empty((2, len(pcs), len(centres)))
    for group, centre in enumerate(centres):
        group_deviations = deviations[reference_labels == group]
        cholesky_factor = np.linalg.cholesky(
            (group_deviations.T @ group_deviations + _PRIOR_SAMPLE_COUNT * pooled_covariance)
            / (len(group_deviations) - 1 + _PRIOR_SAMPLE_COUNT)
        )
        squared_distances[:, group] = np.square((pcs - centre) @ np.linalg.inv(cholesky_factor).T).sum(axis=1)
        log_likelihoods[:, group] = (
            -squared_distances[:, group] / 2 - np.log(cholesky_factor.diagonal()).sum()
        )
    sample_indices = np.arange(len(pcs))
    best_groups = log_likelihoods.argmax(axis=1)
    probabilities = scipy.special.softmax(log_likelihoods, axis=1)[sample_indices, best_groups]
    squared_distances = squared_distances[sample_indices, best_groups]
    is_inlier = squared_distances <= scipy.special.chdtri(reference_pcs.shape[1], _OUTLIER_P_VALUE)
    return (
        best_groups,
        probabilities,
        np.sqrt(squared_distances),
        is_inlier & (probabilities >= _MIN_GROUP_PROBABILITY),
    )


@dataclass(frozen=True)
class PcScaling:
    """The mean and SD of the leading PCs, as many as the reference has enough samples to regress on."""

    mean: np.ndarray
    sd: np.ndarray

    @staticmethod
    def from_reference(pcs: np.ndarray) -> "PcScaling":
        pcs = pcs[:, : max(1, len(pcs) // _SAMPLES_PER_PC)]
        return PcScaling(pcs.mean(axis=0), pcs.std(axis=0) + 1e-12)

    def build_design(self, pcs: np.ndarray) -> np.ndarray:
        """Return (samples, 1 + PCs): an intercept and the standardised `pcs`."""
        return np.column_stack([np.ones(len(pcs)), (pcs[:, : len(self.mean)] - self.mean) / self.sd])


def regress_allele_counts(slope_projection: np.ndarray, chunk: GenotypeChunk) -> np.ndarray:
    """Return (variants, 1 + PCs): each variant's mean copies, and its slopes on centred predictors.

    `slope_projection` (samples, PCs) is the transposed pseudoinverse of those predictors.
    """
    called_count, mean, _ = chunk.compute_variant_statistics()
    call_rate = np.maximum(called_count, 1) / chunk.sample_count
    slopes = chunk.project(slope_projection, mean) / call_rate[:, None]
    return np.column_stack([mean, slopes]).astype(np.float32)


@dataclass(frozen=True)
class AncestryAdjustment:
    """Per model, the score's mean and log variance as linear functions of the PCs."""

    scaling: PcScaling
    mean_coefficients: np.ndarray  # (models, 1 + PCs)
    log_variance_coefficients: np.ndarray  # (models, 1 + leading PCs)
    log_variance_bounds: np.ndarray  # (models, 2): the range of the fitted log variance in the reference

    @staticmethod
    def from_reference(pcs: np.ndarray, scores: np.ndarray) -> "AncestryAdjustment":
        """Fit the adjustment to the reference's `pcs` (samples, PCs) and `scores` (models, samples)."""
        scaling = PcScaling.from_reference(pcs)
        design = scaling.build_design(pcs)
        mean_coefficients = scores @ np.linalg.pinv(design).T
        squared_residuals = (
            np.square(scores - mean_coefficients @ design.T) * len(pcs) / (len(pcs) - design.shape[1])
        )
        mean_variance = squared_residuals.mean(axis=1, keepdims=True)
        mean_variance[mean_variance <= 1e-12 * np.square(scores).mean(axis=1, keepdims=True)] = (
            np.nan
        )  # a constant score
        # Fit a gamma regression of the squared residuals by Fisher scoring. The ridge penalty stabilises it
        # in a small reference.
        design = design[:, : 1 + _VARIANCE_PC_COUNT]
        ridge = np.diag([0.0, *[20] * (design.shape[1] - 1)])
        inverse_information = np.linalg.inv(design.T @ design + ridge)
        variance_coefficients = np.zeros((len(scores), design.shape[1]))
        for _ in range(30):
            relative_residuals = (
                squared_residuals / mean_variance / np.exp(variance_coefficients @ design.T) - 1
            )
            variance_coefficients += np.clip(
                0.7 * (relative_residuals @ design - variance_coefficients @ ridge) @ inverse_information,
                -0.3,
                0.3,
            )
        variance_coefficients[:, :1] += np.log(mean_variance)
        fitted_log_variance = variance_coefficients @ design.T
        return AncestryAdjustment(
            scaling,
            mean_coefficients,
            variance_coefficients,
            np.column_stack([fitted_log_variance.min(axis=1), fitted_log_variance.max(axis=1)]),
        )

    def predict_sd(self, model_indices: np.ndarray, pcs: np.ndarray) -> np.ndarray:
        """Return each score's predicted SD at each sample's `pcs`, as (models, samples)."""
        design = self.scaling.build_design(pcs)[:, : self.log_variance_coefficients.shape[1]]
        log_variance = self.log_variance_coefficients[model_indices] @ design.T
        bounds = self.log_variance_bounds[model_indices]
        return np.exp(log_variance.clip(bounds[:, :1], bounds[:, 1:]) / 2)

    def compute_z_scores(self, model_indices: np.ndarray, scores: np.ndarray, pcs: np.ndarray) -> np.ndarray:
        """Compute (score - mean) / SD, as (models, samples), with the mean and SD predicted from `pcs`."""
        residuals = scores - self.mean_coefficients[model_indices] @ self.scaling.build_design(pcs).T
        return residuals / self.predict_sd(model_indices, pcs)
