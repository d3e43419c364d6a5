"""Fits of a GWAS that contradicts its LD panel, and the problems that a fit reports. No Spark is needed."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support import make_aligned_gwas, simulate_linked_dosages, standardise_dosages

from prs_spark.engine.fitting.fit_assessment import assess_fit
from prs_spark.engine.fitting.inputs import CheckedStudy, FitInput
from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.methods import ldpred2_auto, ridge
from prs_spark.methods.core import fit_checks, gwas_qc
from prs_spark.methods.registry import METHODS
from prs_spark.simulation.population import PopulationModel

SAMPLE_COUNT = 20_000
H2 = 0.2
PANEL_SAMPLE_COUNT = 400


def fit_and_assess(gwas, method=ldpred2_auto, tuning_r=None):
    """Run the steps of `fit` between matching and writing.

    `effects` in the result has one entry per variant of `gwas`, with 0 for LD outliers.
    """
    screened = gwas_qc.screen_gwas(gwas)
    options = ldpred2_auto.Options(4) if method is ldpred2_auto else method.Options()
    candidates = method.fit(screened.gwas, options)
    candidates.accuracy = tuning_r and np.array([tuning_r])
    trait = SimpleNamespace(log_odds=False, n=SAMPLE_COUNT, samples=None)
    panel_problems = fit_checks.check_panel_match(screened, None, "gwas", "panel")
    checked_study = CheckedStudy("gwas", trait, None, 1, screened.heritability, panel_problems)
    per_allele_scale = screened.gwas.marginals.per_allele_scale
    fit_input = FitInput(screened.gwas, None, per_allele_scale, None, "gwas", [], {}, [], [checked_study])
    effects = np.zeros(len(gwas.marginals))
    effects[~screened.outlier_mask] = candidates.effects[:, 0]
    assessment = assess_fit(fit_input, candidates, np.array([0]), tuning_r and 2000)
    return SimpleNamespace(
        effects=effects,
        candidates=candidates,
        screened=screened,
        converged=assessment.converged,
        problems=assessment.problems,
    )


@pytest.fixture(scope="module")
def study():
    """Draw a GWAS from its exact sampling distribution, with a small LD panel of independent samples."""
    rng = np.random.default_rng(3)
    block_dosages = [simulate_linked_dosages(200, 3000 + PANEL_SAMPLE_COUNT, seed) for seed in range(8)]
    ld_blocks = [np.corrcoef(dosages[:, :PANEL_SAMPLE_COUNT]) for dosages in block_dosages]
    standardised_blocks = [standardise_dosages(dosages[:, PANEL_SAMPLE_COUNT:]) for dosages in block_dosages]
    true_effects = rng.normal(size=(8, 200)) * (rng.random((8, 200)) < 0.03)
    signal = np.concatenate(
        [
            block @ (block_effects @ block) / 3000
            for block, block_effects in zip(standardised_blocks, true_effects, strict=True)
        ]
    )
    signal *= np.sqrt(H2 / (true_effects.ravel() @ signal))
    noise = np.concatenate([block @ rng.normal(size=3000) for block in standardised_blocks]) / np.sqrt(3000)
    z_scores = signal * np.sqrt(SAMPLE_COUNT) + noise

    def make_gwas(z_scores, sample_count=SAMPLE_COUNT):
        marginal_effects = z_scores / np.sqrt(sample_count + z_scores**2)
        return make_aligned_gwas(
            ld_blocks, marginal_effects, sample_count, panel_sample_count=PANEL_SAMPLE_COUNT
        )

    return SimpleNamespace(
        z_scores=z_scores,
        noise=noise,
        make_gwas=make_gwas,
        standardised_dosages=np.vstack(standardised_blocks),
        clean_fit=fit_and_assess(make_gwas(z_scores)),
    )


def flip_signs(z_scores, fraction):
    """Negate a random `fraction` of `z_scores`."""
    return np.where(np.random.default_rng(0).random(len(z_scores)) < fraction, -1, 1) * z_scores


def test_consistent_gwas_converges_without_problems(study):
    assert study.clean_fit.converged
    assert not study.clean_fit.problems


def test_consistent_gwas_has_few_ld_outliers(study):
    assert study.clean_fit.screened.outlier_mask.mean() < 0.002
    assert not study.clean_fit.screened.is_strict


def test_consistent_gwas_recovers_h2(study):
    assert study.clean_fit.candidates.options[0]["h2"] == pytest.approx(H2, rel=0.1)


def test_score_is_unchanged_when_three_percent_of_signs_are_flipped(study):
    gwas = study.make_gwas(flip_signs(study.z_scores, 0.03))

    actual_fit = fit_and_assess(gwas)

    expected_effects = study.clean_fit.effects
    assert actual_fit.screened.is_strict
    assert actual_fit.converged
    assert not actual_fit.problems
    actual_scores = actual_fit.effects @ study.standardised_dosages
    expected_scores = expected_effects @ study.standardised_dosages
    assert np.corrcoef(actual_scores, expected_scores)[0, 1] > 0.97
    assert abs(actual_fit.effects).max() < 2 * abs(expected_effects).max()


def test_ld_mismatch_is_reported_when_many_signs_are_flipped(study):
    gwas = study.make_gwas(flip_signs(study.z_scores, 0.3))

    actual_fit = fit_and_assess(gwas, ridge)

    assert "do not follow the LD" in actual_fit.problems[0]
    assert not actual_fit.converged


@pytest.mark.parametrize(
    ("z_scores", "frequency", "expected_outliers"),
    [
        ([2.1, 2.1], 0.01, []),
        ([2.1, -2.1], 0.01, [0, 1]),  # Either sign could be the wrong one.
        ([1.5, -1.5, 1.5, 1.5], 0.3, [1]),
    ],
)
def test_screen_gwas_rejects_flipped_sign_among_perfect_proxies(z_scores, frequency, expected_outliers):
    ld = np.ones((len(z_scores), len(z_scores)))
    marginal_effects = np.array(z_scores) / np.sqrt(4e5)

    screened = gwas_qc.screen_gwas(
        make_aligned_gwas([ld], marginal_effects, 4e5, frequency=frequency, panel_sample_count=378)
    )

    assert np.flatnonzero(screened.outlier_mask).tolist() == expected_outliers


def test_ridge_effects_stay_bounded_when_ld_is_estimated_from_three_carriers():
    marginal_effects = np.array([2, -2]) / np.sqrt(4e5)
    gwas = make_aligned_gwas(
        [np.ones((2, 2))], marginal_effects, 4e5, frequency=3 / 756, panel_sample_count=378
    )

    actual_fit = ridge.fit(gwas, ridge.Options((1e-5,)))

    assert not actual_fit.retried_block_counts.any()
    assert abs(actual_fit.effects).max() < 1.5 * marginal_effects[0]


def test_null_gwas_reports_no_signal_and_h2_interval_from_zero(study):
    actual_fit = fit_and_assess(study.make_gwas(study.noise))

    assert [problem[:9] for problem in actual_fit.problems] == ["No signal"]
    assert actual_fit.candidates.summary["intervals_95"]["h2"].startswith("0 to ")


def test_signal_p_value_is_calibrated_under_ld():
    rng = np.random.default_rng(0)
    ld_scores = np.full(2000, 20.0)  # 100 groups of 20 perfect proxies

    p_values = np.array(
        [gwas_qc.compute_signal_p_value(np.repeat(rng.chisquare(1, 100), 20), ld_scores) for _ in range(2000)]
    )

    assert np.mean(p_values < 0.05) == pytest.approx(0.05, abs=0.015)


def test_signal_p_value_detects_a_single_association():
    chi2 = np.append(np.ones(1999), 36)

    assert gwas_qc.compute_signal_p_value(chi2, np.full(2000, 20.0)) < 1e-5


@pytest.mark.parametrize("method", [ldpred2_auto, ridge])
def test_impossible_h2_is_reported_when_n_is_understated(study, method):
    actual_fit = fit_and_assess(
        study.make_gwas(study.z_scores, SAMPLE_COUNT / (10 if method is ldpred2_auto else 100)), method
    )

    assert "impossible h2" in actual_fit.problems[0]
    assert not actual_fit.converged


def test_tuning_cohort_detects_overstated_n(study):
    gwas = study.make_gwas(study.z_scores, 10 * SAMPLE_COUNT)

    actual_fit = fit_and_assess(gwas, tuning_r=0.42)

    assert "N is probably too large" in actual_fit.problems[0]


def test_tuning_accuracy_check_passes_when_n_is_correct(study):
    assert not fit_checks.check_tuning_accuracy(study.clean_fit.candidates.h2, 0.42, 2000, "gwas")


def test_cancelling_effects_are_reported_as_not_converged(study):
    unscreened_gwas = replace(study.make_gwas(flip_signs(study.z_scores, 0.1)), h2=H2)

    candidates = ldpred2_auto.fit(unscreened_gwas, ldpred2_auto.Options(4))

    assert "did not converge" in fit_checks.check_convergence(candidates, np.array([0]))[0]


def test_fst_detects_ld_panel_of_another_ancestry(study):
    population = PopulationModel(4096, ancestries=2, fst=0.1)
    true_frequencies = np.hstack(
        [
            population.simulate_region(region_index).compute_allele_frequencies()[0]
            for region_index in range(4)
        ]
    )

    for ancestry, sample_count in ((0, 50), (0, 500), (1, 500)):
        packed_calls = np.concatenate(
            [
                population.simulate_calls(region_index, 0, np.full(sample_count, ancestry))
                for region_index in range(4)
            ]
        )
        panel_frequencies = PackedGenotypes(packed_calls, 2, sample_count).to_float_dosages().mean(axis=1) / 2
        fst = gwas_qc.estimate_fst(
            np.sqrt(2 * true_frequencies * (1 - true_frequencies))[panel_frequencies > 0],
            panel_frequencies[panel_frequencies > 0],
            sample_count,
        )
        assert 0.04 < fst < 0.15 if ancestry else fst < 0.003
        assert len(fit_checks.check_panel_match(study.clean_fit.screened, fst, "gwas", "panel")) == ancestry


@pytest.mark.parametrize(
    ("method_name", "options"),
    [
        ("ridge", {"h2": [0.1, 0.1]}),
        ("ridge", {"h2": [0.1, 0.2]}),
        ("ridge-multi", {"h2": [0.1, 0.2]}),
        ("lassosum", {"lambda_": [0.01, 0.02]}),
        ("lassosum", {"lambda_": [0.01, 0.02], "delta": 1}),
        ("ct", {}),
        ("ct", {"p_threshold": [0.1, 0.2]}),
        ("ldpred2-grid", {"h2": 0.1}),
        ("ldpred2-grid", {"p": 0.1}),
        ("ldpred2-grid", {"p": 0.1, "h2": [0.1, 0.2]}),
        ("prs-cs", {"phi": [0.1, 0.2]}),
        ("prs-csx", {"phi": 0.1}),
    ],
)
def test_is_grid_predicts_whether_fit_returns_a_grid(method_name, options):
    settings = METHODS[method_name].parse_settings(options)

    candidates = METHODS[method_name].fit(
        make_aligned_gwas([np.eye(3)], [0.05, 0, 0.01], SAMPLE_COUNT, np.eye(3), h2=0.1), settings
    )

    assert METHODS[method_name].is_grid(settings) == (
        len(candidates.options) > 1 and candidates.default_index is None
    )
