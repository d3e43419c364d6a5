"""The mixture sampler and the estimation of its prior, against exact solutions and simulated priors."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import multivariate_normal
from support import make_aligned_gwas, simulate_linked_dosages, standardise_dosages

from prs_spark.kernels import kernel
from prs_spark.kernels.ld import extract_submatrix
from prs_spark.kernels.simd import LANES, exp_nonpositive, load, store
from prs_spark.methods import sbayesrc
from prs_spark.methods.core import enrichment
from prs_spark.methods.core.aligned_gwas import LdBlock
from prs_spark.methods.core.annotations import VariantAnnotations
from prs_spark.methods.core.mixture import ChainSchedule, run_chains
from prs_spark.methods.core.prior import MixturePrior, SbayesrcSampler

SAMPLE_COUNT = 50_000


def enumerate_posterior(ld, marginal_effects, sample_count, log_odds, variances):
    """Return the log likelihood, posterior mean effects and inclusion probabilities, by enumeration."""
    class_probabilities = np.vstack([np.ones(len(marginal_effects)), np.exp(log_odds)])
    class_probabilities /= class_probabilities.sum(axis=0)
    variances, variant_indices = (
        np.vstack([np.zeros(len(marginal_effects)), variances]),
        np.arange(len(marginal_effects)),
    )
    weights, means = [], []
    for classes in map(np.array, product(range(len(class_probabilities)), repeat=len(marginal_effects))):
        prior_covariance = np.diag(variances[classes, variant_indices])
        covariance = ld @ prior_covariance @ ld + ld / sample_count
        weights.append(
            multivariate_normal(cov=covariance).pdf(marginal_effects)
            * class_probabilities[classes, variant_indices].prod()
        )
        means.append([prior_covariance @ ld @ np.linalg.solve(covariance, marginal_effects), classes > 0])
    return np.log(sum(weights)), *np.average(means, axis=0, weights=weights)


def test_sampler_matches_exact_posterior_when_a_strong_effect_has_close_proxies():
    ld = 0.995 ** abs(np.subtract.outer(range(4), range(4)))
    marginal_effects = 0.06 * ld[1] + [0, 0, 0.0003, 0.0002]
    log_odds = np.log([[0.01, 0.01, 0.02, 0.01], [1e-4, 1e-4, 4e-4, 2e-4]])
    variances = np.outer([1, 200], [1, 0.8, 1.2, 1]) / SAMPLE_COUNT
    block = LdBlock(0, np.float32(ld), make_aligned_gwas([ld], marginal_effects, SAMPLE_COUNT).marginals)

    chains = run_chains(
        block, np.float32([log_odds]), np.float32([variances]), 0, ChainSchedule(100, 40_000, (0,))
    )

    _, expected_effects, expected_inclusion = enumerate_posterior(
        ld, marginal_effects, SAMPLE_COUNT, log_odds, variances
    )

    assert np.sort(expected_inclusion)[-2] > 0.15
    np.testing.assert_allclose(chains.inclusion[0], expected_inclusion, atol=0.015)
    np.testing.assert_allclose(chains.effects[0], expected_effects, atol=0.001)


def test_sampler_gradients_match_the_exact_likelihood():
    ld = 0.6 ** abs(np.subtract.outer(range(4), range(4)))
    marginal_effects, frequency = np.array([0.012, 0.016, 0.002, -0.01]), np.array([0.1, 0.5, 0.3, 0.05])
    annotation_values = np.float32([[0.5, -0.5, 0.5, -0.5], [1, 0, -1, 0.3]])
    prior = MixturePrior(np.array([2.0, 30.0]), SAMPLE_COUNT, -1.2, 2)
    prior_parameters = np.array([-1.5, -2.5, -0.6, 0.4, -0.3, 0.5, 0.2])

    def compute_log_likelihood(parameters):
        return enumerate_posterior(
            ld,
            marginal_effects,
            SAMPLE_COUNT,
            prior.compute_log_odds(parameters[None], annotation_values)[0],
            prior.compute_variances(parameters[None], frequency)[0],
        )[0]

    block = LdBlock(
        0,
        np.float32(ld),
        make_aligned_gwas([ld], marginal_effects, SAMPLE_COUNT, frequency=frequency).marginals,
        annotations=annotation_values,
    )
    sampler = SbayesrcSampler(prior, prior_parameters[None], ChainSchedule(100, 40_000, (0,)), 1000)

    actual_gradients = sampler(block, sampler.chain_options, 0).slopes[0, 0].sum(axis=0)

    expected_gradients = [
        (compute_log_likelihood(prior_parameters + step) - compute_log_likelihood(prior_parameters - step))
        / 0.02
        for step in 0.01 * np.eye(7)
    ]
    np.testing.assert_allclose(actual_gradients, expected_gradients, atol=0.012)


@kernel
def _exponentiate_in_place(values):
    """Replace the non-positive `values` by their exponentials, one SIMD vector at a time."""
    for start in range(0, len(values), LANES):
        store(values, start, exp_nonpositive(load(values, start)))
    return values


def test_simd_exp_matches_numpy():
    values = np.linspace(-40, 0, 16_000, dtype=np.float32)

    np.testing.assert_allclose(_exponentiate_in_place(values.copy()), np.exp(values), rtol=1e-5)


def test_extract_submatrix_matches_numpy_indexing():
    rng = np.random.default_rng(0)
    matrix, indices = rng.random((90, 90), np.float32), np.flatnonzero(rng.random(90) < 0.8)

    actual_submatrix = extract_submatrix(matrix, indices, np.empty((len(indices), len(indices)), np.float32))

    assert np.array_equal(actual_submatrix, matrix[np.ix_(indices, indices)])


@pytest.fixture(scope="module")
def study():
    """Simulate a GWAS in which the first of six annotations has 5% of the variants and about half of h2."""
    rng = np.random.default_rng(0)
    standardised_blocks = [
        standardise_dosages(simulate_linked_dosages(256, 2000, seed)) / np.sqrt(2000) for seed in range(6)
    ] * 10
    ld_blocks = [block @ block.T for block in standardised_blocks[:6]] * 10
    variant_count = 256 * len(standardised_blocks)
    annotation_values = np.float32(
        np.column_stack([rng.random((variant_count, 5)) < 0.05, 1000 + rng.normal(size=variant_count)])
    )
    effect_sds = np.sqrt(rng.choice([3, 40], variant_count, p=[0.8, 0.2]) / SAMPLE_COUNT)
    causal_probabilities = 0.012 * (1 + 19 * annotation_values[:, 0])
    true_effects = (
        rng.normal(size=variant_count) * effect_sds * (rng.random(variant_count) < causal_probabilities)
    )

    def multiply_by_ld(effects):
        return np.concatenate(
            [
                ld @ block_effects
                for ld, block_effects in zip(ld_blocks, effects.reshape(-1, 256), strict=True)
            ]
        )

    noise = np.concatenate([block @ rng.normal(size=2000) for block in standardised_blocks]) / np.sqrt(
        SAMPLE_COUNT
    )
    marginal_effects = multiply_by_ld(true_effects) + noise
    h2 = true_effects @ multiply_by_ld(true_effects)

    def fit_model(annotation_indices=(), initial_h2=h2):
        """Fit SBayesRC, and return its `candidates`, their true `r2` and the `gwas`."""
        annotations = None
        if annotation_indices:
            names = ["abcdef"[index] for index in annotation_indices]
            annotations = VariantAnnotations.from_values(names, annotation_values[:, annotation_indices])
        gwas = make_aligned_gwas(
            ld_blocks,
            marginal_effects,
            SAMPLE_COUNT,
            h2=initial_h2,
            panel_sample_count=10**6,
            annotations=annotations,
        )
        candidates = sbayesrc.fit(gwas, sbayesrc.Options(4))
        effects = candidates.effects[:, 0]
        r2 = (effects @ multiply_by_ld(true_effects)) ** 2 / (effects @ multiply_by_ld(effects))
        return SimpleNamespace(candidates=candidates, r2=r2, gwas=gwas)

    return SimpleNamespace(
        standardised_blocks=standardised_blocks,
        ld_blocks=ld_blocks,
        variant_count=variant_count,
        true_effects=true_effects,
        marginal_effects=marginal_effects,
        h2=h2,
        multiply_by_ld=multiply_by_ld,
        fit_model=fit_model,
        unannotated_fit=fit_model(),
        annotated_fit=fit_model([*range(6)]),
    )


def test_h2_and_expected_r2_are_accurate_for_any_initial_h2(study):
    low_start_fit = study.fit_model(initial_h2=study.h2 / 20)
    high_start_fit = study.fit_model(initial_h2=0.9)

    for fit in (study.unannotated_fit, study.annotated_fit, low_start_fit, high_start_fit):
        assert fit.candidates.converged[0]
        assert fit.candidates.h2 == pytest.approx(study.h2, rel=0.08)
        assert fit.candidates.expected_r2 == pytest.approx(fit.r2, rel=0.07)
        assert fit.r2 > 0.995 * study.unannotated_fit.r2


def test_informative_annotation_improves_accuracy(study):
    assert study.annotated_fit.r2 > 1.005 * study.unannotated_fit.r2


def test_uninformative_annotations_do_not_reduce_accuracy(study):
    fit = study.fit_model([1, 2, 3, 4, 5])

    assert fit.r2 > 0.995 * study.unannotated_fit.r2


def test_only_the_informative_annotation_is_enriched(study):
    informative_row, *other_rows = study.annotated_fit.candidates.enrichment.to_dicts()

    expected_enrichment = 20 / (1 + 19 * 0.05)
    assert 5 < informative_row["lower"] < expected_enrichment < informative_row["upper"]
    assert [row["share"] for row in other_rows] == pytest.approx([0.05] * 4 + [0.5], abs=0.01)
    assert all(0.75 < row["enrichment"] < 1.3 for row in other_rows)


def test_enrichment_estimate_is_independent_of_the_variant_subsample(study, monkeypatch):
    candidates, gwas = study.annotated_fit.candidates, study.annotated_fit.gwas
    monkeypatch.setattr(enrichment, "_SAMPLED_VARIANT_COUNT", 300)
    monkeypatch.setattr(enrichment, "_SAMPLED_PER_ANNOTATION", 100)

    subsampled_enrichment = enrichment.estimate_enrichment(gwas, candidates.draw_options["learnt"])

    np.testing.assert_allclose(
        subsampled_enrichment["enrichment"], candidates.enrichment["enrichment"], rtol=0.01
    )


def test_small_effect_classes_are_dropped_only_for_a_sparse_trait(study):
    sparse_effects = np.zeros(study.variant_count)
    sparse_effects[100::1024] = 12 / np.sqrt(SAMPLE_COUNT)
    marginal_effects = study.marginal_effects + study.multiply_by_ld(sparse_effects - study.true_effects)
    gwas = make_aligned_gwas(
        study.ld_blocks, marginal_effects, SAMPLE_COUNT, h2=0.04, panel_sample_count=10**6
    )

    sparse_candidates = sbayesrc.fit(gwas, sbayesrc.Options(2))

    assert sparse_candidates.draw_options["learnt"].prior.class_powers[0] > 10
    assert study.unannotated_fit.candidates.draw_options["learnt"].prior.class_powers[0] < 1
    assert 15 <= sparse_candidates.options[0]["p"] * study.variant_count < 25


@pytest.mark.parametrize("marginal_effects", [[0.0], [0.05], [0.2, 0.0, 0.001]])
def test_fit_of_few_variants_retains_strong_effects_and_adds_none(marginal_effects):
    gwas = make_aligned_gwas(
        [np.eye(len(marginal_effects))],
        marginal_effects,
        SAMPLE_COUNT,
        h2=max(marginal_effects[0] ** 2, 1e-4),
    )

    candidates = sbayesrc.fit(gwas, sbayesrc.Options())

    np.testing.assert_allclose(candidates.effects[:, 0], marginal_effects, rtol=0.03, atol=0.001)


def test_posterior_draws_cover_the_true_genetic_values(study):
    candidates, gwas = study.annotated_fit.candidates, study.annotated_fit.gwas

    draws = sbayesrc.draw_posterior(gwas, None, candidates.draw_options)
    standardised_dosages = np.vstack(
        [
            np.roll(block, 31 * block_index, axis=1)
            for block_index, block in enumerate(study.standardised_blocks)
        ]
    )
    scores = draws.T @ standardised_dosages
    is_covered = abs(study.true_effects @ standardised_dosages - scores.mean(axis=0)) < 1.96 * scores.std(
        axis=0, ddof=1
    )

    assert is_covered.mean() == pytest.approx(0.945, abs=0.03)
