"""Principal components, ancestry classification and the ancestry adjustment of scores."""

import numpy as np
import pytest
from support import impute_mean, make_genotype_chunk, simulate_drifted_frequencies, standardise_dosages

from prs_spark.stats import pca
from prs_spark.stats.ancestry import AncestryAdjustment, classify_samples


def compute_pc_loadings(dosages, pc_count):
    """Return the unnormalised loadings (variants, PCs) of a randomised PCA."""
    chunk = make_genotype_chunk(dosages, 10_000)
    eigenvectors = pca.compute_top_eigenvectors(
        lambda block: pca.multiply_by_gram(chunk, block), dosages.shape[1], pc_count
    )
    return pca.compute_loadings(eigenvectors.astype(np.float32), chunk)[:, 2:]


def test_randomised_pca_matches_exact_svd():
    rng = np.random.default_rng(0)
    frequencies = simulate_drifted_frequencies(rng, 900, 0.05)[:, np.arange(240) % 3]
    dosages = rng.binomial(2, frequencies).astype(float)
    dosages[rng.random(dosages.shape) < 0.02] = np.nan

    actual_loadings = compute_pc_loadings(dosages, 2)

    left_vectors, singular_values, _ = np.linalg.svd(
        standardise_dosages(impute_mean(dosages)), full_matrices=False
    )

    np.testing.assert_allclose(abs(actual_loadings), abs(left_vectors * singular_values)[:, :2], atol=1e-3)


def test_projection_is_corrected_for_shrinkage_and_for_absent_variants():
    rng, groups = np.random.default_rng(1), np.arange(90) % 3
    frequency = simulate_drifted_frequencies(rng, 6000, 0.02)[:, groups]
    reference_dosages, target_dosages = rng.binomial(2, frequency, (2, 6000, 90)).astype(float)
    loadings = compute_pc_loadings(reference_dosages, 2)
    variances, loadings = np.square(loadings).sum(axis=0) / 90, loadings / np.linalg.norm(loadings, axis=0)
    standardised_target = (
        target_dosages - reference_dosages.mean(axis=1, keepdims=True)
    ) / reference_dosages.std(axis=1, keepdims=True)

    def measure_group_separation(pcs):
        return np.linalg.norm([pcs[groups == group].mean(axis=0) for group in range(3)])

    shrinkage_factors = pca.estimate_projection_shrinkage(variances, 90, 6000)

    expected_separation = measure_group_separation(standardise_dosages(reference_dosages).T @ loadings)
    assert measure_group_separation(standardised_target.T @ loadings) < 0.65 * expected_separation
    for variant_slice in (slice(None), slice(2000)):
        corrected_pcs = (
            standardised_target[variant_slice].T
            @ pca.compute_projection_weights(loadings[variant_slice])
            / shrinkage_factors
        )
        assert measure_group_separation(corrected_pcs) == pytest.approx(expected_separation, rel=0.1)


def test_pruning_retains_one_variant_of_each_nearby_pair_in_ld():
    dosages = np.random.default_rng(2).binomial(2, 0.4, (6, 300)).astype(float)
    dosages[1], dosages[2], dosages[4], dosages[5, :100] = 2 - dosages[0], dosages[0], 0, np.nan

    retained_mask = pca.prune_variants(
        make_genotype_chunk(dosages), np.array([20, 10, 5_000_000, 30, 40, 50])
    )

    assert np.flatnonzero(retained_mask).tolist() == [1, 2, 3]


def test_sample_far_from_every_group_is_unassigned():
    rng, labels = np.random.default_rng(3), np.arange(400) % 2
    reference_pcs = rng.normal(size=(400, 3)) + 20 * labels[:, None]

    nearest_groups, probabilities, distances, is_assigned = classify_samples(
        reference_pcs, labels, np.array([[0, 0, 2], [20] * 3, [8] * 3])
    )

    assert nearest_groups.tolist() == [0, 1, 0]
    assert is_assigned.tolist() == [True, True, False]
    assert probabilities[0] > 0.99
    assert distances[0] == pytest.approx(2, abs=0.3)


def test_adjustment_standardises_scores_of_admixed_samples():
    rng = np.random.default_rng(4)

    def simulate_samples(admixture):
        """Return PCs and two scores. The first depends on ancestry, and the second is constant."""
        pcs = np.column_stack([admixture, np.zeros(len(admixture))]) + rng.normal(
            0, 0.02, (len(admixture), 2)
        )
        return pcs, np.array(
            [5 * admixture + rng.normal(size=len(admixture)) * 2**admixture, np.ones(len(admixture))]
        )

    pcs, scores = simulate_samples(np.full(4000, 0.5))
    adjustment = AncestryAdjustment.from_reference(*simulate_samples(np.arange(4000) % 2))

    z_scores = adjustment.compute_z_scores(np.arange(2), scores, pcs)

    np.testing.assert_allclose([z_scores[0].mean(), z_scores[0].std()], [0, 1], atol=0.06)
    assert np.isnan(z_scores[1]).all()
