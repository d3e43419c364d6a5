"""Checks of the assumptions behind `gwas` and `fit`, without Spark."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit
from support import make_variant_table, read_sumstats, simulate_drifted_frequencies, standardise_dosages

from prs_spark.engine.fitting.calibration import ScoreCalibration, calibrate_score
from prs_spark.formats.region_builds import find_declared_build, infer_build
from prs_spark.methods.core import fit_checks
from prs_spark.methods.core.concordance import estimate_effect_correlation
from prs_spark.methods.core.gwas_qc import is_confounded
from prs_spark.methods.core.ldsc import LdscEstimate, run_ld_score_regression
from prs_spark.stats.confounding import estimate_structure


def assess_confounding(dosages, trait, covariates):
    """Run a least-squares GWAS, and return the structure, mean chi², confounding and its flag."""
    design = sm.add_constant(covariates)
    responses = np.vstack([trait, dosages]).T
    residuals = standardise_dosages((responses - design @ np.linalg.lstsq(design, responses)[0]).T)
    z = residuals[1:] @ residuals[0] / np.sqrt(len(trait))
    structure = estimate_structure(*np.vsplit(dosages, 2), covariates, len(dosages))
    mean_chi2 = np.mean(z**2)
    confounding = structure.estimate_confounding(mean_chi2, np.split(z, 2)[1])
    return structure, mean_chi2, confounding, structure.is_confounded(mean_chi2, confounding)


def test_polygenic_inflation_is_not_flagged_as_confounding():
    rng = np.random.default_rng(0)
    dosages = rng.binomial(2, 0.3, (100, 600)).repeat(4, axis=0).astype(float)
    trait = rng.normal(size=400) @ dosages

    structure, mean_chi2, confounding, has_problem = assess_confounding(dosages, trait, rng.random((600, 20)))

    assert structure.mean_r2 == pytest.approx(1 / 100, rel=0.05)  # 100 groups of perfect proxies
    assert mean_chi2 > 4
    assert confounding < 0.1
    assert not has_problem


def test_estimate_structure_ignores_differences_in_call_rate():
    dosages = np.random.default_rng(0).binomial(2, 0.3, (800, 300)).astype(float)
    dosages[::2, :100] = dosages[1::4, :100] = np.nan

    structure = estimate_structure(*np.vsplit(dosages, 2), np.empty((300, 0)), 800)

    assert structure.unlinked_r2 < 0.03 * structure.mean_r2


def test_stratification_is_flagged_unless_population_is_a_covariate():
    rng = np.random.default_rng(1)
    population = np.arange(600) % 2
    dosages = rng.binomial(2, simulate_drifted_frequencies(rng, 1000, 0.01, 2)[:, population]).astype(float)
    trait = population + rng.normal(size=600)

    _, mean_chi2, confounding, has_problem = assess_confounding(dosages, trait, np.empty((600, 0)))

    assert has_problem
    assert confounding > 0.6 * (mean_chi2 - 1)
    assert not assess_confounding(dosages, trait, population[:, None].astype(float))[3]


@pytest.mark.parametrize(
    ("sample_count", "h2", "intercept", "expected"),
    [(2000, 0.5, 1, False), (2000, 0.5, 1.6, True), (400_000, 0.3, 1.3, False), (400_000, 0.001, 6, True)],
)
def test_is_confounded_only_when_polygenicity_cannot_explain_intercept(sample_count, h2, intercept, expected):
    rng = np.random.default_rng(0)
    ld_scores = 1 + rng.exponential(10, 50_000)
    chi2 = (
        intercept + h2 * sample_count * ld_scores / 50_000 / (20 if sample_count > 2000 else 1)
    ) * rng.chisquare(1, 50_000)
    sample_sizes = np.full(50_000, sample_count)

    regression = run_ld_score_regression(chi2, sample_sizes, ld_scores)

    assert is_confounded(regression, chi2, sample_sizes, ld_scores) == expected


@pytest.mark.parametrize("is_n_known", [False, True])
def test_impossible_h2_message_names_confounding_and_does_not_advise_larger_n(is_n_known):
    (message,) = fit_checks.check_heritability(14.0, LdscEstimate(4, 0.3, 1, 0), "gwas", is_n_known)

    assert "relatedness or population stratification" in message
    assert "--n" not in message
    assert ("an N or standard errors" in message) != is_n_known


@pytest.mark.parametrize("correlation", [-1, 0, 0.6, 1])
def test_effect_correlation_recovers_the_simulated_value(correlation):
    rng = np.random.default_rng(0)
    true_effects = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], 5000).T
    first_z, second_z = true_effects + rng.normal(size=true_effects.shape)

    estimate, upper_bound = estimate_effect_correlation(first_z, second_z, np.ones(5000))

    assert estimate == pytest.approx(correlation, abs=0.08)
    assert correlation < upper_bound < correlation + 0.25


@pytest.mark.parametrize(
    ("test_type", "reported_n", "expected_n"),
    [("t", 40_000, 4000), ("t", 400, 4000), ("t", 4012, 4012), ("normal", 400, 400), ("gc", 40_000, 40_000)],
)
def test_n_is_corrected_to_the_degrees_of_freedom_of_t_tests(tmp_path, test_type, reported_n, expected_n):
    t_statistics = np.random.default_rng(0).normal(0, 1.5, 1500)
    distribution = {"t": stats.t(4000), "normal": stats.norm(), "gc": stats.norm(scale=1.01)}[test_type]
    table = make_variant_table(1500).select(SNP="id", effect_allele="a1", other_allele="a2")
    table = table.with_columns(
        beta=t_statistics / 50, se=0.02, p=2 * distribution.sf(abs(t_statistics)), n=reported_n
    )
    table.with_columns(pl.col("beta", "p").round_sig_figs(6)).write_csv(tmp_path / "g.tsv", separator="\t")

    sumstats, _, conversion = read_sumstats(tmp_path / "g.tsv")

    assert sumstats["n"].median() == pytest.approx(expected_n, rel=0.03)
    assert bool(conversion.notes) == (reported_n != expected_n)


@pytest.mark.parametrize("is_binary", [False, True])
def test_calibration_slope_matches_statsmodels(is_binary):
    rng = np.random.default_rng(0)
    score, covariates = rng.normal(0, 10, 2000), rng.normal(size=(2000, 2))
    linear_predictor = 0.09 * score + covariates[:, 0]
    trait = (
        1.0 * (rng.random(2000) < expit(linear_predictor))
        if is_binary
        else linear_predictor + rng.normal(size=2000)
    )
    design = sm.add_constant(np.column_stack([score, covariates]), prepend=False)
    expected_fit = sm.Logit(trait, design).fit(disp=0) if is_binary else sm.OLS(trait, design).fit()

    calibration = calibrate_score(score, trait, covariates, is_binary, held_out_r=1)

    assert calibration.slope == pytest.approx(expected_fit.params[0], rel=1e-4)
    assert calibration.standard_error == pytest.approx(expected_fit.bse[0], rel=1e-4)
    assert calibration.weight_factor == pytest.approx(expected_fit.params[0], rel=1e-3)


def test_calibration_keeps_weights_when_slope_is_within_noise_of_one():
    assert ScoreCalibration(0.7, 0.15).weight_factor == 1


def test_calibration_factor_stays_positive_when_slope_is_negative():
    assert 0 < ScoreCalibration(-0.02, 0.05).weight_factor < 0.1


@pytest.mark.parametrize(
    ("path", "header_lines", "expected_build"),
    [
        ("hg38/exons.bed", [], None),
        ("exons.hg38.bed.gz", [], "GRCh38"),
        ("exons_hg19ToHg38.bed", ["track name=exons db=hg38"], "GRCh38"),
        ("exons_hg19_to_hg38.bed", [], None),
        ("exons_hg19ToHg38.bed", [], None),
        ("exons_hg38.bed", ["# lifted from hg38", "#genome_build=GRCh37"], "GRCh37"),
        ("rab37.bed", [], None),
    ],
)
def test_find_declared_build_reads_bed_header_or_file_name(path, header_lines, expected_build):
    assert find_declared_build(path, header_lines) == expected_build


def test_infer_build_uses_positions_beyond_a_chromosome_end():
    assert infer_build({"17": 83_000_000}) == "GRCh38"
    assert infer_build({"21": 48_000_000}) == "GRCh37"


def test_infer_build_returns_none_when_positions_fit_both_builds_or_neither():
    assert infer_build({"17": 80_000_000}) is None
    assert infer_build({"21": 90_000_000}) is None
