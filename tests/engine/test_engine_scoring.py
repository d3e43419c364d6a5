"""Model names, match counts and the packing of terms into exchange blocks."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from engine_support import create_cohort
from support import impute_mean, make_variant_index, make_variant_keys, simulate_dosages

from prs_spark.engine.scoring.match_diagnostics import MatchCounts, RowMasks
from prs_spark.engine.scoring.model_registry import disambiguate_model_names
from prs_spark.engine.scoring.summation import ScoreSummation
from prs_spark.engine.scoring.target import ScoringTarget
from prs_spark.engine.scoring.term_blocks import VARIANTS_PER_BIN, BlockManifest, TermPacker
from prs_spark.errors import InputError
from prs_spark.scoring.terms import CoverageCalculator, ScoreTerms, WeightMatrix, match_weight_matrix
from prs_spark.variants.bitmap import VariantBitmap

# The first two rows match the cohort, the second with swapped alleles. The last two are absent from it.
MODEL_SITES = ["1 100 rs1 A G", "1 200 rs2 G A", "1 300 rs3 A G", "1 400 rs4 A G"]
MODEL_WEIGHTS = np.array([[1.0, 4], [2, 0], [3, 1], [1, 0]])  # (rows, models)
MODEL_FREQUENCIES = np.array([0.5, 0.1, 0.2, np.nan])
# 2f(1 - f), and the mean of those for the row without a frequency.
GENOTYPE_VARIANCES = np.array([0.5, 0.18, 0.32, 1 / 3])
VARIANT_COUNT = 2 * VARIANTS_PER_BIN + 100


def disambiguate(names_by_label):
    """Disambiguate the model names of datasets that each have one weight matrix."""
    datasets = [SimpleNamespace(label=label) for label in names_by_label]
    matrix_infos = [[SimpleNamespace(model_names=names)] for names in names_by_label.values()]
    return disambiguate_model_names(datasets, matrix_infos)


def count_matches(row_slice=slice(None)):
    """Return the `MatchCounts` of the model rows in `row_slice`, for a cohort of one batch."""
    frequency = MODEL_FREQUENCIES[row_slice]
    weight_matrix = WeightMatrix(
        model_names=["first", "second"],
        build=None,
        keys=make_variant_keys(*MODEL_SITES[row_slice]),
        frequency=frequency,
        term_types=np.zeros(len(frequency), np.uint8),
        weights=MODEL_WEIGHTS[row_slice],
        dosage_weights=np.empty((0, 3)),
    )
    match_result = match_weight_matrix(weight_matrix, make_variant_index("1 100 rs1 A G", "1 200 rs2 A G"))
    empty_mask = np.zeros(len(frequency), bool)
    row_masks = RowMasks(match_result.is_used, empty_mask, empty_mask, [match_result.is_used])
    coverage = CoverageCalculator.from_match(weight_matrix, match_result, frequency)
    return MatchCounts.from_match(coverage, match_result, row_masks)


def make_additive_terms(variant_ids, weights, imputed_dosages=1.0):
    """Return terms that add `weights` (variants, models) per copy."""
    coding = np.tile([0.0, 1, 2, 0], (len(variant_ids), 1))
    coding[:, 3] = imputed_dosages
    return ScoreTerms(np.array(variant_ids, np.int32), coding, np.array(weights), np.arange(len(weights[0])))


@pytest.fixture(scope="module")
def dosages():
    return simulate_dosages(np.random.default_rng(0), VARIANT_COUNT, 30, missing_rate=0.05)


@pytest.fixture(scope="module")
def cohort(executor, tmp_path_factory, dosages):
    return create_cohort(executor, tmp_path_factory.mktemp("scoring"), dosages)


@pytest.fixture(scope="module")
def target(cohort):
    return ScoringTarget.from_cohort(cohort, cohort.read_variants(), male_x=2)


def test_disambiguate_model_names_prefixes_the_later_duplicate_with_its_file_stem():
    names_by_label = {"data/old.tsv": ["height", "bmi"], "data/new.tsv (and 2 more)": ["ldl", "bmi"]}

    actual_names = disambiguate(names_by_label)

    assert actual_names == ["height", "bmi", "ldl", "new_bmi"]
    assert list(names_by_label.values()) == [["height", "bmi"], ["ldl", "new_bmi"]]


def test_disambiguate_model_names_raises_when_the_prefixed_name_exists():
    with pytest.raises(InputError, match=r"bmi of new\.tsv is given twice"):
        disambiguate({"old.tsv": ["bmi", "new_bmi"], "new.tsv": ["bmi"]})


def test_match_report_counts_only_the_nonzero_weights_of_each_model():
    match_counts = count_matches()

    reports = [match_counts.build_match_report(model_column) for model_column in range(2)]

    actual_counts = [(report["variants"], report["matched"], report["swapped"]) for report in reports]
    assert actual_counts == [(4, 2, 1), (2, 1, 0)]


def test_match_report_weights_the_variance_fraction_by_heterozygosity():
    actual_fraction = count_matches().build_match_report(0)["variance_share"]

    term_variances = GENOTYPE_VARIANCES * MODEL_WEIGHTS[:, 0] ** 2
    assert actual_fraction == pytest.approx(term_variances[:2].sum() / term_variances.sum())


def test_match_counts_of_chunks_sum_to_the_variance_of_the_full_matrix():
    # The last chunk has no frequency, so its variance must come from the other chunk's rows.
    match_counts = count_matches(slice(0, 3)) + count_matches(slice(3, 4))

    np.testing.assert_allclose(match_counts.total_variance, GENOTYPE_VARIANCES @ MODEL_WEIGHTS**2, rtol=1e-6)


# Both models have 50% of their variants matched. The first has 28% of its variance, and the second 96%.
@pytest.mark.parametrize(
    ("min_overlap", "expected_flags"), [(0.25, [False, False]), (0.5, [True, False]), (0.6, [True, True])]
)
def test_low_overlap_uses_the_smaller_of_the_variant_and_variance_fractions(min_overlap, expected_flags):
    actual_flags = count_matches().flag_low_overlap_batches(min_overlap)

    assert actual_flags.tolist() == [expected_flags]


def test_term_packer_writes_a_block_per_model_batch_and_occupied_bin(target):
    terms = make_additive_terms([0, VARIANTS_PER_BIN - 1, 2 * VARIANTS_PER_BIN], np.ones((3, 3)))
    packer = TermPacker(model_batch_size=2, first_partition_key=10)

    blocks = list(packer(target, [terms], BlockManifest(producer_id=0)))

    actual_keys = [(block.partition_key, block.block_key) for block in blocks]
    assert actual_keys == [(10, 0), (10, 2), (11, 0), (11, 2)]


def test_term_packer_preserves_dense_weights_across_bins(target):
    expected_weights = np.random.default_rng(1).normal(size=(VARIANT_COUNT, 2))
    terms = make_additive_terms(range(VARIANT_COUNT), expected_weights)
    packer = TermPacker(model_batch_size=2, first_partition_key=0)

    blocks = list(packer(target, [terms], BlockManifest(producer_id=0)))

    actual_weights = [bin_terms.weights for block in blocks for _, bin_terms in block.deserialise()]
    assert list(map(len, actual_weights)) == [VARIANTS_PER_BIN, VARIANTS_PER_BIN, 100]
    np.testing.assert_array_equal(np.concatenate(actual_weights), expected_weights)


def test_term_packer_sums_the_imputed_values_of_variants_absent_from_a_shard(target):
    absent_variants = VariantBitmap.from_variant_ids(np.array([1, 2], np.int32))
    target = replace(target, absent_variants_by_batch={0: absent_variants})
    terms = make_additive_terms([0, 1, 2], [[1.0, 1], [2, 0], [4, -1]], imputed_dosages=[1, 0.5, 1.5])
    manifest = BlockManifest(producer_id=0)

    list(TermPacker(model_batch_size=2, first_partition_key=0)(target, [terms], manifest))

    (contribution,) = manifest.imputed_contributions
    assert contribution.imputed_values.tolist() == [2 * 0.5 + 4 * 1.5, -1.5]


def test_score_summation_equals_the_product_of_weights_and_imputed_dosages(cohort, dosages):
    variant_ids = np.arange(0, VARIANT_COUNT, 7)
    weights = np.random.default_rng(2).normal(size=(len(variant_ids), 3))
    summation = ScoreSummation(cohort, cohort.read_variants())
    summation.add_terms(make_additive_terms(variant_ids, weights, np.nanmean(dosages[variant_ids], axis=1)))

    actual_scores = summation.collect_scores(cohort.read_samples(), model_count=3)

    np.testing.assert_allclose(actual_scores, weights.T @ impute_mean(dosages[variant_ids]), atol=1e-9)
