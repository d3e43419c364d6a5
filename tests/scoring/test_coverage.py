"""Coverage is the variance-weighted call rate of a score, and a score is null below the threshold."""

import numpy as np
import polars as pl
import pytest
from support import impute_mean, make_variant_table, pack_dosages, simulate_dosages, write_bed, write_weights

import prs_spark
from prs_spark.scoring.accumulators import KernelPlan, ScoreAccumulator, allocate_score_arrays
from prs_spark.scoring.terms import ScoreTerms


@pytest.mark.parametrize("is_fractional", [False, True])
@pytest.mark.parametrize(("variant_count", "model_count"), [(40, 3), (2100, 1), (2100, 19)])
def test_missing_variance_sums_over_missing_calls(is_fractional, variant_count, model_count):
    rng = np.random.default_rng(0)
    dosages = simulate_dosages(rng, variant_count, 107, missing_rate=0.05) * (0.9 if is_fractional else 1)
    dosages[:, 5] = dosages[3] = np.nan
    weights = rng.normal(size=(variant_count, model_count))
    variance = rng.uniform(0, 0.5, variant_count).astype(np.float32)
    variant_ids = np.arange(variant_count, dtype=np.int32)
    terms = ScoreTerms(
        variant_ids, np.tile([0.0, 1, 2, 1], (variant_count, 1)), weights, np.arange(model_count), variance
    )
    accumulator = ScoreAccumulator(
        KernelPlan.from_terms([terms], terms.model_indices), *allocate_score_arrays(model_count, 107)
    )

    accumulator.add_genotypes(variant_ids, pack_dosages(dosages))
    accumulator.finalise_scores()

    np.testing.assert_allclose(
        accumulator.missing_variance[:, :107], (weights.T**2 * variance) @ np.isnan(dosages), rtol=1e-4
    )


def test_score_is_null_and_reported_when_coverage_is_below_threshold(executor, small_shards, tmp_path):
    rng = np.random.default_rng(1)
    dosages = simulate_dosages(rng, 40, 100, missing_rate=0.01)
    dosages[:, 7] = dosages[:20, 8] = np.nan  # Sample 7 has no calls, and sample 8 has half of them.
    weights = rng.uniform(0.5, 1, 41)
    frequency = rng.uniform(0.2, 0.8, 41)
    frequency[:40] = np.nanmean(dosages[:, :60], axis=1) / 2
    sample_ids = [f"s{index}" for index in range(100)]
    cohort_path = tmp_path / "cohort"
    first_bed = write_bed(tmp_path / "a", dosages[:, :60], sample_ids=sample_ids[:60])
    prs_spark.import_genotypes(executor, first_bed, out=cohort_path)
    second_bed = write_bed(
        tmp_path / "b", dosages[2:, 60:], make_variant_table(38, start_index=2), sample_ids[60:]
    )
    prs_spark.import_genotypes(executor, second_bed, out=cohort_path, append=True)
    dosages[:2, 60:] = np.nan  # These variants are absent from the second batch.
    model_path = write_weights(
        tmp_path / "m.txt", make_variant_table(41), weights, allelefrequency_effect=frequency
    )

    scores = prs_spark.score(executor, cohort_path, weights=model_path, coverage=True, out=tmp_path / "s.tsv")
    prs_spark.export(executor, scores, out=tmp_path / "without_coverage.tsv")

    actual_table = pl.read_csv(tmp_path / "s.tsv", separator="\t", null_values="NA")
    variance = weights**2 * 2 * frequency * (1 - frequency)
    expected_coverage = variance[:40] @ ~np.isnan(dosages) / variance.sum()

    expected_scores = weights[:40] @ impute_mean(dosages[:, :60])[:, 9:]
    np.testing.assert_allclose(actual_table["m_coverage"], expected_coverage, atol=2e-6)
    assert actual_table.filter(pl.col("m").is_null())["IID"].to_list() == ["s7", "s8"]
    np.testing.assert_allclose(actual_table["m"][9:60], expected_scores, rtol=1e-7)
    assert scores.summary["coverage"] == {
        "mean": round(expected_coverage.mean(), 4),
        "least": 0,
        "empty_scores": 2,
    }
    assert "no score: 2 for m" in scores.summary["problems"][0]
    assert (tmp_path / "without_coverage.tsv").read_text().startswith("FID\tIID\tm\n")
