"""Linear and logistic association tests, against least squares and exact tail probabilities."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import hypergeom, kstest
from support import make_genotype_chunk, simulate_dosages

from prs_spark.engine.association import _VariantTester
from prs_spark.formats.phenotypes.reader import TraitValues
from prs_spark.stats.linear_gwas import t_to_neg_log10_p


def run_association_tests(dosages, traits, covariates, shard_size=100):
    """Return an array (traits, statistics, variants) of beta, SE, -log10 p, N and allele frequency."""
    traits = [TraitValues("t", values, set(values[~np.isnan(values)]) == {0, 1}) for values in traits]
    return _VariantTester(traits, covariates)(make_genotype_chunk(dosages, shard_size))


@pytest.mark.parametrize("is_fractional", [False, True])
@pytest.mark.parametrize("shard_size", [37, 700])
def test_packed_chunk_operations_match_dense_dosages(is_fractional, shard_size):
    rng = np.random.default_rng(shard_size)
    dosages = simulate_dosages(rng, 9, 700, missing_rate=0.05)
    sample_values = rng.normal(size=(700, 19)).astype(np.float32)
    dosages[::2] = np.rint(dosages[::2] * (90 if is_fractional else 127)) / 127
    chunk = make_genotype_chunk(dosages, shard_size)

    call_counts, means, sds = chunk.compute_variant_statistics()
    products = chunk.project(sample_values, means)
    dosage_bytes = np.concatenate([tile for _, tile in chunk.iter_dosage_tiles(2000)])

    centred_dosages = np.nan_to_num(dosages - np.nanmean(dosages, axis=1, keepdims=True))

    np.testing.assert_allclose(
        [call_counts, sds], [(~np.isnan(dosages)).sum(axis=1), centred_dosages.std(axis=1)]
    )
    np.testing.assert_allclose(products, centred_dosages @ sample_values, atol=2e-4)
    np.testing.assert_array_equal(dosage_bytes, np.nan_to_num(np.rint(127 * dosages), nan=255))


@pytest.mark.parametrize("is_fractional", [False, True])
def test_linear_regression_matches_least_squares_on_complete_cases(is_fractional):
    rng = np.random.default_rng(0)
    dosages, covariates = simulate_dosages(rng, 12, 400, missing_rate=0.1), rng.normal(50, 10, (400, 3))
    covariates[:, 2] = np.arange(400) < 150
    # Variants 1 to 3 are untestable: monomorphic, uncalled, and collinear with a covariate. Variant 4 is
    # rare.
    dosages[1], dosages[2], dosages[3], dosages[4] = 2, np.nan, covariates[:, 2], 2 - (np.arange(400) < 3)
    dosages[5:] = np.rint(dosages[5:] * (100 if is_fractional else 127)) / 127
    traits = 1e4 + covariates[:, 0] + np.nan_to_num(dosages[0]) * 9 + rng.normal(0, 5, (3, 400))
    traits[2, 5::3] = np.nan

    actual_results = run_association_tests(
        dosages, traits, np.column_stack([covariates, 2 * covariates[:, 1]])
    )

    assert np.isnan(actual_results[:, 0, 1:4]).all()
    for trait_values, trait_results in zip(traits, actual_results, strict=True):
        for variant_index in [0, *range(4, 12)]:
            is_complete = ~np.isnan(trait_values + dosages[variant_index])
            design = np.column_stack([dosages[variant_index], np.ones(400), covariates])[is_complete]
            beta, (residual_sum_of_squares,), *_ = np.linalg.lstsq(design, trait_values[is_complete])
            se = np.sqrt(
                residual_sum_of_squares / (is_complete.sum() - 5) * np.linalg.inv(design.T @ design)[0, 0]
            )
            np.testing.assert_allclose(trait_results[:2, variant_index], [beta[0], se], atol=3e-5 * se)
            np.testing.assert_allclose(
                trait_results[3:, variant_index], [is_complete.sum(), design[:, 0].mean() / 2], rtol=1e-6
            )


def test_neg_log10_p_is_smooth_where_p_underflows_float64():
    neg_log10_p = t_to_neg_log10_p(np.linspace(30, 60, 301), np.array(5000))

    assert neg_log10_p[0] < 300 < neg_log10_p[-1]
    assert abs(np.diff(neg_log10_p, 2)).max() < 0.01


def test_null_traits_give_uniform_p_values():
    rng = np.random.default_rng(1)
    covariates = rng.normal(size=(1500, 2))
    traits = [
        covariates[:, 0] + rng.normal(size=1500),
        1.0 * (rng.random(1500) < expit(covariates[:, 0] - 1)),
    ]

    for trait_results in run_association_tests(
        simulate_dosages(rng, 1500, 1500, missing_rate=0.01), traits, covariates, 1500
    ):
        assert kstest(10.0 ** -trait_results[2], "uniform").pvalue > 0.01


def test_logistic_p_value_matches_exact_tail_for_rare_variants():
    """Given 2% cases, the number of cases among the carriers is hypergeometric."""

    case_status = 1.0 * (np.arange(10_000) < 200)
    dosages = np.zeros((4, 10_000))
    carrier_case_counts = np.array([0, 4, 6, 9])
    for variant_dosages, case_count in zip(dosages, carrier_case_counts, strict=True):
        variant_dosages[200 - case_count : 240 - case_count] = 1

    beta, se, actual_neg_log10_p, *_ = run_association_tests(
        dosages, [case_status], np.empty((10_000, 0)), 10_000
    )[0].astype(float)

    null_distribution = hypergeom(10_000, 200, 40)

    expected_neg_log10_mid_p = -np.log10(
        null_distribution.sf(carrier_case_counts) + null_distribution.pmf(carrier_case_counts) / 2
    )
    np.testing.assert_allclose(actual_neg_log10_p[1:], expected_neg_log10_mid_p[1:], atol=0.25)
    # With no case among the carriers, Firth's estimate adds 0.5 to each cell of the 2x2 table.
    assert beta[0] == pytest.approx(np.log(0.5 / 40.5 * 9760.5 / 200.5), abs=0.01 * se[0])
    assert beta[3] == pytest.approx(np.log(9 / 31 * 9769 / 191), abs=0.01 * se[3])
