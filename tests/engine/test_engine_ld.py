"""The variants, cross-products and block boundaries of an LD panel."""

import numpy as np
import polars as pl
import pytest
from engine_support import create_cohort
from support import impute_mean, make_variant_table

from prs_spark.engine.ld.blocks import _find_block_boundaries, split_oversized_blocks
from prs_spark.engine.ld.genotype_panel import build_genotype_panel

TRUE_BOUNDARIES = [0, 28, 60, 85, 120]  # chromosome 2 starts at 85


@pytest.fixture(scope="module")
def dosages():
    """Genotypes with strong LD within each block of `TRUE_BOUNDARIES`, and none between blocks."""
    rng = np.random.default_rng(0)
    block_dosages = rng.binomial(2, 0.4, (4, 400)).repeat(np.diff(TRUE_BOUNDARIES), axis=0)
    is_resampled = rng.random(block_dosages.shape) < 0.2
    dosages = np.where(is_resampled, rng.binomial(2, 0.4, block_dosages.shape), block_dosages).astype(float)
    dosages[rng.random(dosages.shape) < 0.02] = np.nan
    return dosages


@pytest.fixture(scope="module")
def cohort(executor, tmp_path_factory, dosages):
    variants = pl.concat([make_variant_table(85), make_variant_table(35, chrom="2", start_index=85)])
    return create_cohort(executor, tmp_path_factory.mktemp("ld"), dosages, variants)


@pytest.fixture(scope="module")
def panel(cohort):
    return build_genotype_panel(cohort, cohort.read_samples(), extract=None, min_maf=0)[0]


def test_genotype_panel_applies_min_maf_to_the_selected_samples(cohort, dosages):
    subset_panel, _ = build_genotype_panel(cohort, cohort.read_samples()[:50], extract=None, min_maf=0.383)

    frequency = np.nanmean(dosages[:, :50], axis=1) / 2
    expected_ids = np.flatnonzero(np.minimum(frequency, 1 - frequency) >= 0.383)
    assert 0 < len(expected_ids) < len(dosages)
    assert subset_panel.variants["variant"].to_list() == expected_ids.tolist()


def test_cross_products_of_overlapping_ranges_equal_numpy(panel, dosages):
    starts, stops = np.array([0, 20]), np.array([40, 70])

    products_by_range = dict(panel.compute_cross_products(starts, stops).collect())

    expected_products = np.tril(np.cov(impute_mean(dosages), bias=True)) * dosages.shape[1]
    for range_index, rows in enumerate(map(slice, starts, stops)):
        actual_products = np.tril(products_by_range[range_index])
        np.testing.assert_allclose(actual_products, expected_products[rows, rows], atol=1e-2)


def test_split_oversized_blocks_finds_the_boundaries_without_ld(panel):
    actual_boundaries = split_oversized_blocks(
        panel, np.array([0, 120]), max_unsplit_size=40, max_block_size=40
    )

    assert actual_boundaries.tolist() == TRUE_BOUNDARIES


def test_predefined_boundaries_are_merged_with_chromosome_starts(panel):
    # Variant i is at position 1000 (i + 1).
    positions_by_chrom = {"1": np.array([0, 10_500, 50_000]), "2": np.array([100_500, 900_000])}

    actual_boundaries = _find_block_boundaries(panel, positions_by_chrom, None, "blocks.bed")

    assert actual_boundaries.tolist() == [0, 10, 49, 85, 100, 120]
