"""Subsampling of genotypes, and the check of a GWAS for confounding that uses it."""

import numpy as np
import polars as pl
import pytest
from engine_support import create_cohort
from support import make_variant_table, simulate_drifted_frequencies, standardise_dosages

from prs_spark.engine.inflation import InflationCheck
from prs_spark.engine.subsampling import draw_subset, read_dosages
from prs_spark.formats.phenotypes.reader import TraitValues

POPULATIONS = np.arange(2).repeat(300)


@pytest.fixture(scope="module")
def dosages():
    """Unlinked variants in two populations."""
    rng = np.random.default_rng(0)
    frequencies = simulate_drifted_frequencies(rng, 800, fst=0.02, group_count=2)
    return rng.binomial(2, frequencies[:, POPULATIONS]).astype(float)


@pytest.fixture(scope="module")
def cohort(executor, tmp_path_factory, dosages):
    variants = pl.concat([make_variant_table(400), make_variant_table(400, chrom="2", start_index=400)])
    return create_cohort(executor, tmp_path_factory.mktemp("inflation"), dosages, variants)


def check_inflation(cohort, dosages, trait_values, covariates):
    """Run a least-squares GWAS. Return its mean chi², the estimated confounding, and the problems."""
    design = np.column_stack([np.ones(len(trait_values)), covariates])
    columns = np.vstack([trait_values, dosages]).T
    residuals = standardise_dosages((columns - design @ np.linalg.lstsq(design, columns)[0]).T)
    z = residuals[1:] @ residuals[0] / np.sqrt(len(trait_values))
    check = InflationCheck(cohort, cohort.read_samples(), covariates, np.arange(len(dosages)))
    trait = TraitValues("height", trait_values, is_binary=False)
    return np.mean(z**2), *check.check_trait(trait, z, dosages.mean(axis=1) / 2)


def test_draw_subset_is_a_reproducible_sorted_sample_without_replacement():
    indices = np.arange(0, 300, 3)

    subset = draw_subset(indices, 60)

    assert len(subset) == 60
    np.testing.assert_array_equal(subset, np.intersect1d(subset, indices))
    np.testing.assert_array_equal(subset, draw_subset(indices, 60))


def test_read_dosages_returns_the_submatrix_with_nan_for_missing_calls(executor, tmp_path):
    cohort = create_cohort(executor, tmp_path, [[0, 1, 2, np.nan], [1, 1, 0, 2], [2, np.nan, 1, 0]])

    actual_dosages = read_dosages(cohort, cohort.read_samples()[[1, 3]], np.array([0, 2]))

    np.testing.assert_array_equal(actual_dosages, [[1, np.nan], [np.nan, 0]])


def test_inflation_check_attributes_the_excess_chi2_of_a_stratified_trait_to_confounding(cohort, dosages):
    trait_values = POPULATIONS + np.random.default_rng(1).normal(size=len(POPULATIONS))

    mean_chi2, confounding, problems = check_inflation(cohort, dosages, trait_values, np.empty((600, 0)))

    assert confounding == pytest.approx(mean_chi2 - 1, rel=0.2)
    assert len(problems) == 1


def test_inflation_check_accepts_a_polygenic_trait_when_covariates_remove_the_structure(cohort, dosages):
    trait_values = np.random.default_rng(1).normal(size=len(dosages)) @ dosages

    mean_chi2, confounding, problems = check_inflation(
        cohort, dosages, trait_values, POPULATIONS[:, None] * 1.0
    )

    assert mean_chi2 > 1.5
    assert confounding < 0.1
    assert problems == []
