"""The Hardy-Weinberg exact test, kinship, unrelated sets and sample filters, against their definitions."""

from fractions import Fraction
from itertools import combinations
from math import factorial

import numpy as np
import polars as pl
import pytest
from support import pack_dosages, simulate_dosages, simulate_drifted_frequencies

from prs_spark.engine.qc.filters import QcThresholds, classify_samples, flag_hwe_failures
from prs_spark.kernels import kinship
from prs_spark.kernels.hardy_weinberg import compute_hwe_p_values
from prs_spark.planning.cluster import ClusterSpec
from prs_spark.planning.kinship import plan_kinship_tiles
from prs_spark.stats.kinship import count_resolvable_degrees, estimate_kinship_se
from prs_spark.stats.unrelated_set import select_unrelated_samples


def enumerate_hwe_p_value(hom_ref_count, het_count, hom_alt_count):
    """Compute the p-value of the Hardy-Weinberg exact test in rational arithmetic."""
    minor_count, major_count = sorted([2 * hom_ref_count + het_count, 2 * hom_alt_count + het_count])
    weight_by_het_count = {
        hets: Fraction(
            2**hets,
            factorial(hets) * factorial((minor_count - hets) // 2) * factorial((major_count - hets) // 2),
        )
        for hets in range(minor_count % 2, minor_count + 1, 2)
    }
    return float(
        sum(weight for weight in weight_by_het_count.values() if weight <= weight_by_het_count[het_count])
        / sum(weight_by_het_count.values())
    )


def test_hwe_p_values_match_enumeration():
    rng = np.random.default_rng(0)
    counts = np.hstack([np.indices((7, 7, 7)).reshape(3, -1)[:, 1:], rng.integers(0, 150, (3, 150))])

    np.testing.assert_allclose(
        compute_hwe_p_values(counts),
        [enumerate_hwe_p_value(*variant_counts) for variant_counts in counts.T.tolist()],
        rtol=1e-9,
    )


def test_hwe_p_value_is_nan_when_variant_has_no_calls():
    assert np.isnan(compute_hwe_p_values(np.zeros((3, 1), int))).all()


def test_default_hwe_filter_tolerates_large_samples_and_population_structure():
    rng = np.random.default_rng(1)
    # Variant 0 has a small but significant departure from equilibrium. Variants 1 and 2 have large ones.
    biobank_counts = rng.multinomial(500_000, [0.49, 0.42, 0.09], 300).T
    biobank_counts[:, :3] = np.array(
        [[247_100, 205_800, 47_100], [266_000, 168_000, 66_000], [0, 500_000, 0]]
    ).T
    # Two populations are each in equilibrium, so their pooled counts show the Wahlund effect.
    pooled_counts = sum(
        rng.multinomial(
            5000, np.transpose([(1 - frequency) ** 2, 2 * frequency * (1 - frequency), frequency**2])
        )
        for frequency in rng.beta(4, 4, (2, 2000))
    ).T

    biobank_p_values = compute_hwe_p_values(biobank_counts)
    pooled_p_values = compute_hwe_p_values(pooled_counts)

    assert np.flatnonzero(flag_hwe_failures(biobank_counts, biobank_p_values, 1e-6)).tolist() == [0, 1, 2]
    assert np.flatnonzero(flag_hwe_failures(biobank_counts, biobank_p_values, None)).tolist() == [1, 2]
    assert (pooled_p_values < 1e-6).mean() > 0.3
    assert not flag_hwe_failures(pooled_counts, pooled_p_values, None).any()


def make_bit_planes(dosages, rng):
    """Pack `dosages` into bit planes (samples, stages, 2, words), with the variants in random order."""
    stage_count = -(-len(dosages) // kinship.VARIANTS_PER_STAGE)
    planes = np.zeros((dosages.shape[1], stage_count, 2, kinship.WORDS_PER_STAGE), np.uint64)
    for word_index, dosage_bytes in enumerate(
        np.array_split(pack_dosages(dosages).to_dosage_bytes(), kinship.WORDS_PER_STAGE)
    ):
        variant_order = rng.permutation(len(dosage_bytes))
        bit_positions = 64 * ((variant_order + word_index) % stage_count) + variant_order // stage_count
        planes[..., word_index] = kinship.to_bit_planes(dosage_bytes, bit_positions, stage_count).transpose(
            2, 0, 1
        )
    return planes


@pytest.mark.parametrize("missing_rate", [0, 0.1])
def test_kinship_screen_finds_every_pair_near_the_threshold(missing_rate):
    """Each sample copies a different fraction of sample 0, so many pairs are near the threshold."""
    rng = np.random.default_rng(2)
    dosages = simulate_dosages(rng, 30_000, 150)
    dosages = np.where(rng.random(dosages.shape) < np.linspace(0.2, 0.4, 150), dosages[:, :1], dosages)
    dosages[rng.random(dosages.shape) < missing_rate] = np.nan
    is_het = 1.0 * (dosages == 1)
    is_hom = 1.0 * (abs(dosages - 1) == 1)
    ibs0_counts = (1.0 * (dosages == 0)).T @ (dosages == 2)
    het_hom_counts = is_het.T @ is_hom
    expected_kinship = 0.5 - (4 * (ibs0_counts + ibs0_counts.T) + het_hom_counts + het_hom_counts.T) / (
        4 * (is_het.T @ is_het + np.minimum(het_hom_counts, het_hom_counts.T))
    )

    expected_pairs = np.argwhere(np.triu(expected_kinship >= 0.0442, 1))
    assert 2000 < len(expected_pairs) < 9000

    planes = make_bit_planes(dosages, rng)
    cumulative_counts = kinship.compute_cumulative_counts(planes)
    pair_buffer = np.empty((20_000, 7), np.int32)

    pair_count = kinship.find_related_pairs(
        planes, planes, (cumulative_counts, cumulative_counts), 0, 0.0442, len(dosages), pair_buffer
    )

    actual_pairs = pair_buffer[:pair_count]
    actual_pairs = actual_pairs[np.lexsort(actual_pairs.T[1::-1])]
    np.testing.assert_array_equal(actual_pairs[:, :2], expected_pairs)
    np.testing.assert_allclose(
        kinship.compute_king_kinship(*actual_pairs.T[2:6]), expected_kinship[tuple(expected_pairs.T)]
    )


@pytest.mark.parametrize(
    ("sample_count", "core_count"), [(300, 2), (50_000, 2), (500_000, 2), (500_000, 500)]
)
def test_kinship_tiles_cover_each_pair_of_blocks_once(sample_count, core_count):
    block_sizes = np.diff([*range(0, sample_count, 1024), sample_count])
    tile_counts = np.zeros((len(block_sizes),) * 2, int)

    for row_blocks, column_blocks in plan_kinship_tiles(block_sizes, 25_000, ClusterSpec(core_count)):
        tile_counts[np.ix_(row_blocks, column_blocks)] += 1
        assert block_sizes[row_blocks].sum() * 25_000 < 320e6
    assert (tile_counts[np.triu_indices(len(block_sizes))] == 1).all()


@pytest.mark.parametrize("seed", range(25))
def test_unrelated_set_is_a_maximum_independent_set(seed):
    rng = np.random.default_rng(seed)
    related_pairs = np.array([pair for pair in combinations(range(12), 2) if rng.random() < 0.1 + seed / 70])
    subset_masks = (np.arange(1 << 12)[:, None] >> np.arange(12) & 1).astype(bool)

    retained_mask = select_unrelated_samples(related_pairs, rng.random(12))

    assert not retained_mask[related_pairs].all(axis=1).any()
    is_independent = ~subset_masks[:, related_pairs].all(axis=2).any(axis=1)
    assert retained_mask.sum() == subset_masks[is_independent].sum(axis=1).max()


def test_unrelated_set_prefers_the_sample_with_the_higher_call_rate():
    related_pairs = np.array([[0, 1], [2, 3]])
    call_rates = np.array([0.9, 1, 1, 1, 1])

    retained_mask = select_unrelated_samples(related_pairs, call_rates)

    assert retained_mask.tolist() == [0, 1, 1, 0, 1]


def test_unrelated_set_retains_half_of_a_large_cycle_of_relatives():
    related_pairs = np.column_stack([np.arange(1000), (np.arange(1000) + 1) % 1000])

    retained_mask = select_unrelated_samples(related_pairs, np.ones(1000))

    assert retained_mask.sum() == 500
    assert not retained_mask[related_pairs].all(axis=1).any()


@pytest.mark.parametrize("proxy_count", [1, 16])
def test_kinship_se_accounts_for_ld_but_not_for_ancestry(proxy_count):
    rng = np.random.default_rng(0)
    frequency = simulate_drifted_frequencies(rng, 2048 // proxy_count, 0.15, 2)[:, rng.integers(2, size=256)]
    dosage_bytes = (127 * rng.binomial(2, frequency)).astype(np.uint8).repeat(proxy_count, axis=0)
    words = [
        kinship.to_bit_planes(word_dosages, np.arange(64), 1)
        for word_dosages in np.split(dosage_bytes, kinship.WORDS_PER_STAGE)
    ]
    planes = np.stack(words, axis=-1).transpose(2, 0, 1, 3)
    heterozygosity = 2 * frequency * (1 - frequency)

    expected_se = np.sqrt(3 * (heterozygosity**2).sum(axis=0)) / (2 * heterozygosity.sum(axis=0))
    assert estimate_kinship_se(planes) == pytest.approx(expected_se.mean(), rel=0.2)
    assert estimate_kinship_se(planes[:1]) == 0


def test_resolvable_degrees_decrease_with_sample_count():
    assert [count_resolvable_degrees(0.01, sample_count) for sample_count in (1, 400, 500_000)] == [4, 4, 3]


def test_resolvable_degrees_decrease_with_kinship_se():
    assert [count_resolvable_degrees(kinship_se, 3000) for kinship_se in (0.004, 0.033, 0.06)] == [4, 2, 1]


def get_failure_reasons(**columns):
    """Return the QC failure reason of each sample, where `columns` override values that pass."""
    passing_defaults = {
        "tested": 1000,
        "hets": 300,
        "expected_hets": 300,
        "x_hets": 0,
        "x_expected_hets": 0,
        "sex": 2,
    }
    samples = pl.DataFrame(passing_defaults | {"group": "a", "judged_call_rate": 1} | columns)
    return classify_samples(samples, QcThresholds(0.95, 0.95, 0, 0, None, 0.2))["failed"].to_list()


def test_sex_check_with_few_x_variants_can_infer_female_but_not_male():
    failure_reasons = get_failure_reasons(x_hets=[1, 1, 12], x_expected_hets=[12, 100, 12], sex=[2, 2, 1])

    assert failure_reasons == [None, "sex", "sex"]


def test_heterozygosity_filter_passes_admixed_sample_and_fails_outliers():
    failure_reasons = get_failure_reasons(hets=[240] * 9 + [315, 400, 150])

    assert failure_reasons == [None] * 10 + ["heterozygosity"] * 2


def test_heterozygosity_filter_fails_no_sample_when_variants_are_few():
    assert get_failure_reasons(hets=[20] * 9 + [2, 40], expected_hets=20) == [None] * 11
