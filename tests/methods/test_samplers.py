"""Clumping, the Gibbs samplers and stacking, against exact solutions and simulated effects."""

from itertools import pairwise, product
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal
from sklearn.linear_model import ElasticNet
from support import DenseTuningCohort, make_aligned_gwas, simulate_linked_dosages, standardise_dosages

from prs_spark.methods import auto, ct, ldpred2_auto, maxct, prs_cs, ridge, sct
from prs_spark.methods.core import ldpred2
from prs_spark.methods.core.clumping import ClumpingGrid, clump_variants
from prs_spark.methods.core.stacking import stack_scores
from prs_spark.stats.elastic_net import DenseDesignMatrix, RegressionProblem, RegularisationPath
from prs_spark.stats.regression import NullModel

SAMPLE_COUNT = 20_000
H2 = 0.1


@pytest.fixture(scope="module")
def study():
    """Draw a GWAS from its exact sampling distribution, with 2% of the variants causal."""
    rng = np.random.default_rng(0)
    standardised_blocks = [
        standardise_dosages(simulate_linked_dosages(250, 3000, seed)) for seed in range(12)
    ]
    ld_blocks = [block @ block.T / 3000 for block in standardised_blocks]
    standardised_dosages = np.vstack(standardised_blocks)
    ld, true_effects = block_diag(*ld_blocks), rng.normal(size=3000) * (rng.random(3000) < 0.02)
    true_effects *= np.sqrt(H2 / (true_effects @ ld @ true_effects))
    marginal_effects = ld @ true_effects + np.concatenate(
        [block @ rng.normal(size=3000) for block in standardised_blocks]
    ) / np.sqrt(3000 * SAMPLE_COUNT)
    trait_values = true_effects @ standardised_dosages + rng.normal(0, np.sqrt(1 - H2), 3000)

    def make_gwas(**settings):
        return make_aligned_gwas(
            ld_blocks,
            marginal_effects,
            SAMPLE_COUNT,
            full_ld=ld,
            **({"h2": 0.07, "panel_sample_count": 3000} | settings),
        )

    def compute_accuracy(candidates):
        """Return the R² of the first candidate as a fraction of h2."""
        fitted_effects = candidates.effects[:, 0]
        return (fitted_effects @ ld @ true_effects) ** 2 / (fitted_effects @ ld @ fitted_effects) / H2

    return SimpleNamespace(
        standardised_blocks=standardised_blocks,
        ld_blocks=ld_blocks,
        ld=ld,
        standardised_dosages=standardised_dosages,
        trait_values=trait_values,
        marginal_effects=marginal_effects,
        make_gwas=make_gwas,
        compute_accuracy=compute_accuracy,
    )


@pytest.mark.parametrize("seed", range(3))
def test_blockwise_clumping_equals_one_greedy_pass(seed):
    rng = np.random.default_rng(seed)
    ld, marginal_effects = np.corrcoef(simulate_linked_dosages(400, 300, seed)), rng.normal(0, 0.01, 400)
    boundaries = [0, *np.sort(rng.choice(np.arange(1, 400), 12, replace=False)), 400]
    ld_blocks = [ld[start:stop, start:stop] for start, stop in pairwise(boundaries)]
    settings = [
        {"r2": r2, "window_kb": window_kb, "min_info": 0}
        for r2, window_kb in ((0.2, 50), (0.011, 900), (0.8, 10))
    ]

    retained_masks = clump_variants(
        make_aligned_gwas(ld_blocks, marginal_effects, SAMPLE_COUNT, full_ld=ld), settings
    )

    for setting, actual_mask in zip(settings, retained_masks.T, strict=True):
        expected_indices = []
        for variant_index in np.argsort(-abs(marginal_effects)):
            if not any(
                ld[variant_index, lead_index] ** 2 > setting["r2"]
                and 2 * abs(variant_index - lead_index) <= setting["window_kb"]
                for lead_index in expected_indices
            ):
                expected_indices.append(variant_index)
        assert np.flatnonzero(actual_mask).tolist() == sorted(expected_indices)


@pytest.fixture(scope="module")
def clumping_grid(study):
    """Return a clumping grid and its cumulative scores in 50 tuning samples."""
    tuning = DenseTuningCohort(study.standardised_dosages[:, :50], study.trait_values[:50])
    grid = ClumpingGrid.from_gwas(study.make_gwas(tuning=tuning))
    return grid, grid.compute_scores(np.arange(3000))


def test_cumulative_score_sums_clumped_variants_that_pass_the_p_threshold(study, clumping_grid):
    grid, scores = clumping_grid

    is_significant = grid.gwas.marginals.neg_log10_p >= grid.neg_log10_p_thresholds[30]

    expected_scores = (
        study.marginal_effects * grid.retained_mask[:, 5] * is_significant
    ) @ study.standardised_dosages[:, :50]
    np.testing.assert_allclose(scores[5 * 50 + 30], expected_scores)


def test_variant_effects_reproduce_a_weighted_sum_of_cumulative_scores(study, clumping_grid):
    grid, scores = clumping_grid
    coefficients = np.random.default_rng(0).normal(size=1400)

    effects = grid.compute_effects(np.arange(3000), coefficients)

    np.testing.assert_allclose(effects @ study.standardised_dosages[:, :50], coefficients @ scores)


def test_maxct_selects_the_most_accurate_score(study):
    tuning = DenseTuningCohort(study.standardised_dosages, study.trait_values)

    candidates = maxct.fit(study.make_gwas(tuning=tuning), maxct.Options())

    assert tuning.null_model.compute_partial_r(tuning.score_effects(candidates.effects)) == pytest.approx(
        candidates.accuracy
    )
    assert candidates.accuracy[0] >= max(record.accuracy for record in candidates.intermediate_records) > 0.2


def test_elastic_net_matches_scikit_learn_in_each_fold(study):
    predictors = standardise_dosages(study.standardised_dosages[:150, :600])
    trait_values = study.trait_values[:600]
    problem = RegressionProblem(
        trait_values, NullModel.from_trait(trait_values, np.empty((600, 0)), False), False, 3, seed=0
    )
    path = RegularisationPath(problem, 0.5, np.ones(150))

    path.solve_point(
        DenseDesignMatrix(predictors.astype(np.float32), max_block_size=40),
        np.arange(150),
        0.03,
        0.03,
        exact=True,
    )

    for fold, actual_coefficients in enumerate(path.points[-1].coefficients.T):
        is_training = problem.fold_by_sample != fold
        expected_coefficients = (
            ElasticNet(0.06, l1_ratio=0.5, tol=1e-10, max_iter=100_000)
            .fit(predictors[:, is_training].T, trait_values[is_training])
            .coef_
        )
        assert np.count_nonzero(expected_coefficients) > 5
        np.testing.assert_allclose(
            actual_coefficients @ predictors[path.points[-1].predictor_indices],
            expected_coefficients @ predictors,
            atol=1e-3,
        )


def test_ldpred2_matches_the_posterior_by_enumeration():
    ld = 0.7 ** abs(np.subtract.outer(range(5), range(5)))
    marginal_effects = np.array([0.03, 0.035, 0.02, 0, -0.02])
    sample_count, p, h2 = 8000, 0.3, 0.002
    gwas = make_aligned_gwas([ld], marginal_effects, sample_count, is_unregularised=True)

    def enumerate_posterior(p, h2):
        """Return the log likelihood, and the posterior mean effects and inclusion probabilities."""
        weights, means = [], []
        for is_causal in map(np.array, product((0, 1), repeat=5)):
            prior_covariance = np.diag(is_causal * h2 / (5 * p))
            covariance = ld @ prior_covariance @ ld + ld / sample_count
            weights.append(
                multivariate_normal(cov=covariance).pdf(marginal_effects)
                * np.where(is_causal, p, 1 - p).prod()
            )
            means.append([prior_covariance @ ld @ np.linalg.solve(covariance, marginal_effects), is_causal])
        return np.log(sum(weights)), np.average(means, axis=0, weights=weights)

    chains = ldpred2.sample_chains(gwas, [{"p": p, "h2": h2}], 100, 100_000, outputs=["effects", "inclusion"])

    log_likelihood, (expected_effects, expected_inclusion) = enumerate_posterior(p, h2)

    expected_gradients = [
        (enumerate_posterior(*point)[0] - log_likelihood) / 1e-5
        for point in ((p * (1 + 1e-5), h2), (p, h2 * (1 + 1e-5)))
    ]
    np.testing.assert_allclose(chains.effects[:, 0], expected_effects, atol=3e-4)
    np.testing.assert_allclose(chains.extra_arrays["inclusion"][:, 0], expected_inclusion, atol=0.01)
    np.testing.assert_allclose(chains.prior_gradients[0, :2], expected_gradients, atol=0.02)


@pytest.fixture(scope="module")
def ldpred2_auto_fit(study):
    """Fit LDpred2-auto with four chains."""
    return ldpred2_auto.fit(study.make_gwas(), ldpred2_auto.Options(4))


def test_ldpred2_auto_recovers_h2_and_polygenicity(ldpred2_auto_fit):
    assert ldpred2_auto_fit.options[0]["h2"] == pytest.approx(H2, rel=0.35)
    assert 0.01 < ldpred2_auto_fit.options[0]["p"] < 0.04


def test_ldpred2_auto_outperforms_ridge_on_a_sparse_trait(study, ldpred2_auto_fit):
    ridge_fit = ridge.fit(study.make_gwas(), ridge.Options((H2,)))

    assert study.compute_accuracy(ldpred2_auto_fit) > study.compute_accuracy(ridge_fit) + 0.03


def test_ldpred2_auto_is_deterministic(study, ldpred2_auto_fit):
    repeated_fit = ldpred2_auto.fit(study.make_gwas(), ldpred2_auto.Options(4))

    np.testing.assert_array_equal(ldpred2_auto_fit.effects, repeated_fit.effects)


@pytest.mark.parametrize("method", [sct, prs_cs, auto])
def test_method_outperforms_untuned_clumping(study, method):
    tuning = None if method is prs_cs else DenseTuningCohort(study.standardised_dosages, study.trait_values)

    candidates = method.fit(study.make_gwas(tuning=tuning), method.Options())

    assert study.compute_accuracy(candidates) > study.compute_accuracy(
        ct.fit(study.make_gwas(), ct.Options())
    )


def test_stacking_departs_from_the_default_score_only_with_enough_evidence():
    rng = np.random.default_rng(0)
    # Each of 30 scores is the genetic value plus independent noise. The first score is the most accurate.
    loadings = np.column_stack([np.ones(30), np.diag([0.3, *[0.8] * 29])])

    def measure_relative_accuracy(score_loadings, sample_count):
        """Return the R² of the stacked score relative to that of the first score, which is the default."""
        factors = rng.normal(size=(31, sample_count))
        trait_values = 0.3 * factors[0] + rng.normal(size=sample_count)
        stacked_loadings = stack_scores(score_loadings @ factors, trait_values, rng)[0] @ score_loadings
        return (
            stacked_loadings[0] ** 2 / (stacked_loadings @ stacked_loadings) * (score_loadings[0] ** 2).sum()
        )

    small_cohort_ratios, large_cohort_ratios = [], []
    for _ in range(40):
        small_cohort_ratios.append(measure_relative_accuracy(loadings, 60))
        large_cohort_ratios.append(measure_relative_accuracy(loadings[::-1], 3000))

    assert np.mean(small_cohort_ratios) > 0.99
    assert np.mean(large_cohort_ratios) > 1.3


@pytest.mark.parametrize("method", [ridge, ldpred2])
def test_posterior_draws_cover_the_true_genetic_values(study, method):
    rng, coverage_masks = np.random.default_rng(1), []

    for _ in range(4):
        p = 1 if method is ridge else 0.05
        true_effects = rng.normal(0, np.sqrt(H2 / (3000 * p)), 3000) * (rng.random(3000) < p)
        noise = np.concatenate(
            [block @ rng.normal(size=3000) for block in study.standardised_blocks]
        ) / np.sqrt(3000 * SAMPLE_COUNT)
        gwas = make_aligned_gwas(
            study.ld_blocks, study.ld @ true_effects + noise, SAMPLE_COUNT, panel_sample_count=3000
        )
        scores = (
            method.draw_posterior(gwas, ridge.Options(), {"h2": H2, "p": p}).T @ study.standardised_dosages
        )
        coverage_masks.append(
            abs(true_effects @ study.standardised_dosages - scores.mean(axis=0))
            < 1.96 * scores.std(axis=0, ddof=1)
        )

    assert np.mean(coverage_masks) == pytest.approx(0.945, abs=0.025)
