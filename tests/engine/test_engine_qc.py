"""QC filters, and kinship over tiles of sample pairs."""

from itertools import combinations

import numpy as np
import polars as pl
import pytest
from engine_support import create_cohort

from prs_spark.arguments.workspace import CommandWorkspace
from prs_spark.engine.qc import kinship
from prs_spark.engine.qc.filters import (
    QcThresholds,
    build_variant_failure_expr,
    classify_samples,
    flag_hwe_failures,
)
from prs_spark.formats.samples import FEMALE, MALE
from prs_spark.planning import kinship as kinship_planning

THRESHOLDS = QcThresholds(
    min_call_rate=0.95, min_sample_call_rate=0.9, min_maf=0.01, min_info=0.8, hwe=None, max_inbreeding=0.1
)


def make_sample_sums(sample_count, **columns):
    """Return the per-sample sums of females with F = 0, with `columns` replaced."""
    defaults = {
        "group": "all",
        "sex": FEMALE,
        "judged_call_rate": 1.0,
        "tested": 4000,
        "hets": 1000,
        "expected_hets": 1000.0,
        "x_hets": 100,
        "x_expected_hets": 100.0,
    }
    return pl.DataFrame({name: [value] * sample_count for name, value in defaults.items()} | columns)


def compute_king_kinship(first_dosages, second_dosages):
    """Compute KING's between-family estimator (Manichaikul et al. 2010) on the calls of both samples."""
    is_called = ~np.isnan(first_dosages + second_dosages)
    first_calls, second_calls = first_dosages[is_called], second_dosages[is_called]
    min_het_count = min((first_calls == 1).sum(), (second_calls == 1).sum())
    return 0.5 - ((first_calls - second_calls) ** 2).sum() / (4 * min_het_count)


@pytest.fixture(scope="module")
def family_dosages():
    """40 samples, in which 39 duplicates 0, and 20 is the child of 3 and 21."""
    rng = np.random.default_rng(0)
    haplotypes = rng.random((2, 6000, 40)) < rng.uniform(0.2, 0.8, (6000, 1))
    haplotypes[:, :, 39] = haplotypes[:, :, 0]
    haplotypes[:, :, 20] = haplotypes[0, :, 3], haplotypes[0, :, 21]
    dosages = haplotypes.sum(axis=0, dtype=float)
    dosages[rng.random(dosages.shape) < 0.02] = np.nan
    return dosages


@pytest.fixture(scope="module")
def family_cohort(executor, tmp_path_factory, family_dosages):
    return create_cohort(executor, tmp_path_factory.mktemp("qc"), family_dosages)


@pytest.fixture
def staging_directory(executor, tmp_path):
    """Provide the staging directory through which tasks exchange blocks."""
    with CommandWorkspace(executor, tmp_path):
        yield


def test_variant_failure_is_the_first_failed_filter():
    cases = [
        (0.90, 0.5, True, 0.001, "call rate"),
        (0.99, 0.5, True, 0.001, "INFO"),
        (0.99, None, True, 0.001, "Hardy-Weinberg"),
        (0.99, 0.9, False, 0.999, "rare"),
        (0.95, 0.8, False, 0.99, None),  # exactly at every threshold
    ]
    variants = pl.DataFrame(
        cases, ["judged_call_rate", "info", "departs", "frequency", "expected"], orient="row"
    )

    actual_reasons = variants.select(build_variant_failure_expr(THRESHOLDS)).to_series()

    assert actual_reasons.to_list() == variants["expected"].to_list()


@pytest.mark.parametrize(
    ("p_threshold", "expected_mask"), [(None, [False, True, True]), (1e-6, [True, True, True])]
)
def test_hwe_filter_ignores_small_departures_unless_a_threshold_is_given(p_threshold, expected_mask):
    inbreeding = np.array([0.02, 0.2, -0.2])
    genotype_counts = 100_000 * np.array([1 + inbreeding, 2 - 2 * inbreeding, 1 + inbreeding])

    actual_mask = flag_hwe_failures(genotype_counts, np.full(3, 1e-20), p_threshold)

    assert actual_mask.tolist() == expected_mask


def test_classify_samples_infers_sex_only_from_enough_x_variants():
    samples = make_sample_sums(5, x_hets=[90, 2, 35, 0, 5], x_expected_hets=[100.0, 100, 100, 20, 5])

    actual_sexes = classify_samples(samples, THRESHOLDS)["genetic_sex"]

    assert actual_sexes.to_list() == [FEMALE, MALE, None, None, None]


def test_classify_samples_detects_heterozygosity_outliers_within_each_group():
    # F = 0.3 is an outlier in the first group, and the median of the second.
    samples = make_sample_sums(
        10, group=["outbred"] * 5 + ["inbred"] * 5, hets=[700, 990, 1000, 1005, 1010, 690, 695, 700, 705, 710]
    )

    actual_reasons = classify_samples(samples, THRESHOLDS)["failed"]

    assert actual_reasons.to_list() == ["heterozygosity"] + [None] * 9


@pytest.mark.usefixtures("staging_directory")
@pytest.mark.parametrize("has_several_tiles", [False, True])
def test_find_relatives_equals_king_over_all_pairs(
    family_cohort, family_dosages, monkeypatch, has_several_tiles
):
    if has_several_tiles:
        monkeypatch.setattr(kinship, "_SAMPLES_PER_BLOCK", 7)
        monkeypatch.setattr(kinship_planning, "_MAX_TILE_ROW_BYTES", 20_000)  # about 13 samples

    relatives, _ = kinship.find_relatives(
        family_cohort, family_cohort.read_samples(), np.arange(len(family_dosages))
    )

    kinship_by_pair = {
        pair: compute_king_kinship(*family_dosages.T[list(pair)]) for pair in combinations(range(40), 2)
    }
    expected_kinship = [value for value in kinship_by_pair.values() if value >= 2**-4.5]
    assert relatives.select("sample1", "sample2", "degree").rows() == [(0, 39, 0), (3, 20, 1), (20, 21, 1)]
    np.testing.assert_allclose(relatives["kinship"], expected_kinship)
