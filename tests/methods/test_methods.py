"""Ridge, lassosum, LD matrices and LD score regression, against closed forms and simulations."""

import numpy as np
import pytest
from support import (
    compute_marginal_effects,
    impute_mean,
    make_aligned_gwas,
    pack_dosages,
    simulate_linked_dosages,
)

from prs_spark.kernels.ld import compute_boundary_costs, pack_correlations, unpack_correlations
from prs_spark.methods import lassosum, ridge
from prs_spark.methods.core import gwas_qc
from prs_spark.methods.core.ld import LdMap, choose_block_boundaries, compute_cross_products
from prs_spark.methods.core.ldsc import compute_ld_scores, run_ld_score_regression
from prs_spark.simulation.population import PopulationModel


@pytest.fixture(scope="module")
def two_block_gwas():
    """Return two LD blocks (120 and 80 variants), their marginal effects and per-variant sample sizes."""
    rng = np.random.default_rng(0)
    dosages = simulate_linked_dosages(200, 1500)
    ld_blocks = [np.corrcoef(dosages[:120]), np.corrcoef(dosages[120:])]
    sample_sizes = rng.uniform(8000, 10000, 200)
    marginal_effects = np.concatenate(
        [
            ld @ rng.normal(0, 0.01, len(ld)) + rng.multivariate_normal(np.zeros(len(ld)), ld) / 100
            for ld in ld_blocks
        ]
    )
    return ld_blocks, marginal_effects, sample_sizes


@pytest.mark.parametrize("max_float64_block_size", [1000, 0])
@pytest.mark.parametrize("uses_residual_variance", [False, True])
def test_ridge_matches_closed_form_posterior(
    two_block_gwas, monkeypatch, uses_residual_variance, max_float64_block_size
):
    monkeypatch.setattr(ridge, "_MAX_FLOAT64_BLOCK_SIZE", max_float64_block_size)
    ld_blocks, marginal_effects, sample_sizes = two_block_gwas

    candidates = ridge.fit(
        make_aligned_gwas(ld_blocks, marginal_effects, sample_sizes, is_unregularised=True),
        ridge.Options((0.02, 0.3), uses_residual_variance, posterior_sd=True),
    )

    for candidate_index, h2 in enumerate((0.02, 0.3)):
        residual_variance = 1 - h2 if uses_residual_variance else 1
        sqrt_sample_sizes = np.sqrt(sample_sizes[:120])
        expected_mean = np.linalg.solve(
            ld_blocks[0] + np.diag(200 * residual_variance / (sample_sizes[:120] * h2)),
            marginal_effects[:120],
        )
        expected_covariance = np.linalg.inv(
            ld_blocks[0] * np.outer(sqrt_sample_sizes, sqrt_sample_sizes) / residual_variance
            + 200 / h2 * np.eye(120)
        )
        np.testing.assert_allclose(candidates.effects[:120, candidate_index], expected_mean, atol=1e-6)
        np.testing.assert_allclose(
            candidates.extra_arrays["posterior_sd"][:120, candidate_index],
            np.sqrt(np.diag(expected_covariance)),
            rtol=1e-4,
        )


def test_lassosum_satisfies_kkt_conditions(two_block_gwas):
    ld_blocks, marginal_effects, sample_sizes = two_block_gwas

    candidates = lassosum.fit(
        make_aligned_gwas(ld_blocks, marginal_effects, sample_sizes, is_unregularised=True),
        lassosum.Options((0.02, 0.003), (0.05, 1)),
    )
    scale_factors = np.sqrt(sample_sizes.max() / sample_sizes)[:120]

    assert candidates.converged.all()
    for options, effects in zip(candidates.options, candidates.effects[:120].T, strict=True):
        negative_gradient = (marginal_effects[:120] - ld_blocks[0] @ effects) / scale_factors - options[
            "delta"
        ] * effects
        assert 0 < np.count_nonzero(effects) < 120
        np.testing.assert_allclose(
            negative_gradient[effects != 0], options["lambda"] * np.sign(effects[effects != 0]), atol=1e-5
        )
        assert (abs(negative_gradient[effects == 0]) <= options["lambda"] + 1e-5).all()


def test_lassosum_equals_ridge_when_l1_penalty_is_zero(two_block_gwas):
    ld_blocks, marginal_effects, _ = two_block_gwas
    gwas = make_aligned_gwas(ld_blocks, marginal_effects, 10000, is_unregularised=True)

    actual_effects = lassosum.fit(gwas, lassosum.Options((0,), (0.2,))).effects

    expected_effects = ridge.fit(gwas, ridge.Options((0.1,))).effects
    np.testing.assert_allclose(actual_effects, expected_effects, atol=2e-5)


@pytest.mark.parametrize(
    ("method", "options"), [(ridge, ridge.Options((0.1,))), (lassosum, lassosum.Options())]
)
def test_contradictory_effects_are_retried_with_more_shrinkage(method, options):
    marginal_effects = np.array([20, -20]) / np.sqrt(50000)

    candidates = method.fit(
        make_aligned_gwas([np.array([[1, 0.99], [0.99, 1]])], marginal_effects, 50000), options
    )

    assert candidates.retried_block_counts.any()
    assert not candidates.diverged.any()
    assert abs(candidates.effects).max() < 1.5 * marginal_effects[0]


def test_unregularised_fit_flags_divergence_and_zeroes_its_effects():
    candidates = ridge.fit(
        make_aligned_gwas([np.array([[1, 0.99], [0.99, 1]])], [0.09, -0.09], 50000, is_unregularised=True),
        ridge.Options((0.1,)),
    )

    assert candidates.diverged.all()
    assert not candidates.effects.any()


@pytest.mark.parametrize("is_fractional", [False, True])
def test_stored_ld_equals_pearson_correlation_of_mean_imputed_dosages(is_fractional):
    rng = np.random.default_rng(0)
    dosages = simulate_linked_dosages(90, 2500)
    dosages = np.rint(dosages * 100) / 127 if is_fractional else dosages
    dosages[rng.random(dosages.shape) < 0.05] = np.nan
    variant_order = rng.permutation(90)
    shards = [
        [
            (variant_indices, pack_dosages(shard_dosages[variant_indices]))
            for variant_indices in (variant_order[:30], variant_order[30:])
        ]
        for shard_dosages in (dosages[:, :2300], dosages[:, 2300:])
    ]

    packed_ld = pack_correlations(compute_cross_products(shards, np.nanmean(dosages, axis=1)), 0)

    for variant_indices in (np.arange(90), np.sort(variant_order[:40])):
        actual_ld = np.empty((len(variant_indices), len(variant_indices)), np.float32)
        unpack_correlations(packed_ld, variant_indices, actual_ld)
        np.testing.assert_allclose(actual_ld, np.corrcoef(impute_mean(dosages)[variant_indices]), atol=2e-5)


@pytest.fixture(scope="module")
def independent_regions():
    """Return the LD and boundary costs of three independent regions of 60, 45 and 70 variants."""
    dosages = np.concatenate(
        [simulate_linked_dosages(size, 800, seed) for seed, size in enumerate((60, 45, 70))]
    )
    ld = np.corrcoef(dosages)
    return ld, compute_boundary_costs(np.cov(dosages).astype(np.float32), len(ld), len(ld), 0.03)


def test_boundary_cost_is_the_sum_of_r2_across_the_boundary(independent_regions):
    ld, actual_costs = independent_regions

    thresholded_r2 = np.where(ld**2 > 0.03, ld**2, 0)

    expected_costs = [thresholded_r2[boundary:, :boundary].sum() for boundary in range(len(ld))]
    np.testing.assert_allclose(actual_costs, expected_costs, atol=1e-3)


def test_block_boundaries_separate_independent_regions(independent_regions):
    _, costs = independent_regions

    boundaries = choose_block_boundaries(costs, 80, 10**6)

    assert np.diff(boundaries).max() <= 80
    assert {0, 60, 105, 175} <= set(boundaries)
    assert costs[boundaries[:-1]].sum() < 0.01


def test_low_cost_boundary_is_chosen_below_max_block_size():
    costs = np.full(3000, 500.0)
    costs[[1000, 2000]] = 0.5  # The cost of sampling noise between independent regions.

    assert choose_block_boundaries(costs, 3000, 2000).tolist() == [0, 1000, 2000, 3000]


def test_ld_score_regression_recovers_h2_and_inflation():
    rng = np.random.default_rng(0)
    ld_scores, sample_sizes = rng.gamma(2, 30, 200_000) + 1, np.full(200_000, 30_000.0)

    estimate = run_ld_score_regression(
        rng.chisquare(1, len(sample_sizes)) * (1.2 + 0.1 * sample_sizes * ld_scores / len(sample_sizes)),
        sample_sizes,
        ld_scores,
    )

    assert abs(estimate.h2 - 0.1) < 3 * estimate.h2_se < 0.01
    assert abs(estimate.intercept - 1.2) < 3 * estimate.intercept_se < 0.05


def test_ld_scores_are_corrected_for_panel_sample_size():
    ld = np.corrcoef(np.random.default_rng(0).normal(size=(500, 100))).astype(np.float32)

    assert compute_ld_scores(ld, 100).mean() == pytest.approx(1, abs=0.05)


def test_screen_gwas_detects_negated_z_scores():
    rng = np.random.default_rng(0)
    ld = 0.9 + 0.1 * np.eye(30)
    z_scores = 8 + rng.normal(0, 0.3, 30)
    z_scores[[3, 4, 17]] *= -1

    outlier_mask = gwas_qc.screen_gwas(
        make_aligned_gwas([ld], z_scores / 100, 1e4, panel_sample_count=500)
    ).outlier_mask

    assert np.flatnonzero(outlier_mask).tolist() == [3, 4, 17]


def test_screen_gwas_retains_true_signals_when_panel_is_small():
    rng = np.random.default_rng(0)
    dosages = simulate_linked_dosages(600, 20_300)
    panel_dosages, gwas_dosages = dosages[:, :300], dosages[:, 300:]
    beta, se = compute_marginal_effects(
        gwas_dosages, rng.normal(size=6) @ gwas_dosages[::100] + rng.normal(size=20_000)
    )
    z_scores = beta / se
    marginal_effects, frequency = z_scores / np.sqrt(2e4 + z_scores**2), panel_dosages.mean(axis=1) / 2

    outlier_mask = gwas_qc.screen_gwas(
        make_aligned_gwas(
            [np.corrcoef(panel_dosages)], marginal_effects, 2e4, None, frequency, panel_sample_count=300
        )
    ).outlier_mask

    assert abs(z_scores).max() > 30
    assert not outlier_mask.any()


def test_simulated_ancestries_have_the_requested_fst():
    population = PopulationModel(20_480, ancestries=2, fst=0.1)

    first_frequencies, second_frequencies = np.hstack(
        [
            population.simulate_region(region_index).compute_allele_frequencies()
            for region_index in range(population.region_count)
        ]
    )

    squared_differences = (first_frequencies - second_frequencies) ** 2
    between_heterozygosity = first_frequencies * (1 - second_frequencies) + second_frequencies * (
        1 - first_frequencies
    )
    actual_fst = np.mean(squared_differences) / np.mean(between_heterozygosity)

    assert actual_fst == pytest.approx(0.1, abs=0.025)


def test_simulated_ld_decays_with_distance():
    r2 = np.corrcoef(simulate_linked_dosages(1000, 1000)) ** 2

    assert np.diag(r2, 1).mean() > 0.1 > 0.02 > np.diag(r2, 200).mean()


@pytest.fixture(scope="module")
def single_signal():
    """Return LD from 300 samples, the marginal effects of causal variant 500, and the GWAS sample sizes."""
    ld = np.corrcoef(simulate_linked_dosages(1000, 300)).astype(np.float32)
    return ld, 0.1 * ld[500].astype(float), np.full(1000, 4e5)


def test_small_panel_tapers_distant_ld_and_reduces_n_around_the_lead_variant(single_signal):
    ld, marginal_effects, sample_sizes = single_signal
    tapered_ld = ld.copy()
    ld_map = LdMap.from_correlations(tapered_ld, 300)

    ld_map.taper_ld(tapered_ld)
    reduced_sizes = ld_map.reduce_sample_sizes(marginal_effects, sample_sizes)

    assert reduced_sizes[500] == pytest.approx(4e5)
    assert np.median(reduced_sizes[480:520]) < reduced_sizes[0] / 2
    assert abs(tapered_ld[0, 900:]).max() < 0.25 * abs(ld[0, 900:]).max()
    assert np.linalg.eigvalsh(tapered_ld)[0] > 0


def test_large_panel_leaves_ld_and_n_unchanged(single_signal):
    ld, marginal_effects, sample_sizes = single_signal
    tapered_ld = ld.copy()
    ld_map = LdMap.from_correlations(tapered_ld, 10**9)

    ld_map.taper_ld(tapered_ld)

    np.testing.assert_allclose(
        ld_map.reduce_sample_sizes(marginal_effects, sample_sizes), sample_sizes, rtol=0.01
    )
    np.testing.assert_allclose(tapered_ld, ld, atol=1e-4)
