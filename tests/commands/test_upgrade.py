"""Tests of `upgrade`, and of cohorts whose windows are stored as genotype patterns."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from support import (
    make_variant_table,
    read_cohort_dosages,
    read_score_matrix,
    simulate_shared_patterns,
    write_bed,
    write_delimited,
    write_pheno,
    write_weights,
)

import prs_spark
from prs_spark import InputError
from prs_spark.store.transaction import DatasetTransaction


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run the test in its temporary directory."""
    monkeypatch.chdir(tmp_path)


def compute_scores_and_coverage(executor, cohort, weights, out, **options):
    """Run `score`, and return an array `(models * samples, 2)` of score and coverage, ordered by model."""
    scores = prs_spark.score(executor, cohort, weights=weights, out=out, **options)
    return scores.read("scores").sort("model_index", "sample").select("score", "coverage").to_numpy()


@pytest.mark.parametrize("route", ["executor", "spark_backend"])
def test_upgrade_merges_a_format_1_cohort_with_an_appended_batch(request, route, format1):
    executor = request.getfixturevalue(route)
    original_cohort = prs_spark.info(executor, "cohort")
    expected_variants = original_cohort.read("variants").sort("variant")
    sites = expected_variants.rename({"effect_allele": "a1", "other_allele": "a2"})
    batch_dosages = simulate_shared_patterns(np.random.default_rng(0), 150, 60, 0.01)
    expected_dosages = np.hstack([read_cohort_dosages(original_cohort), batch_dosages])
    batch_path = write_bed("batch", batch_dosages, sites)
    mixed_format_cohort = prs_spark.import_genotypes(executor, batch_path, out="cohort", append=True)
    np.testing.assert_array_equal(read_cohort_dosages(mixed_format_cohort), expected_dosages)

    upgraded_cohort = prs_spark.upgrade(executor, "cohort")

    assert upgraded_cohort.summary["shards"] == {"before": 2, "rewritten": 2, "now": 1}
    np.testing.assert_array_equal(read_cohort_dosages(upgraded_cohort), expected_dosages)
    assert upgraded_cohort.read("genotypes")["calls"].is_null().all()
    assert upgraded_cohort.read("variants").sort("variant").equals(expected_variants)


def test_upgrade_keeps_stored_scores_valid_and_is_idempotent(executor, format1):
    expected_scores = read_score_matrix(prs_spark.info(executor, "scores"))[0]

    upgraded_version = prs_spark.upgrade(executor, "cohort").manifest.generation

    assert prs_spark.check(executor, "cohort").summary["rows"]["genotypes"] < 10
    actual_scores = compute_scores_and_coverage(executor, "cohort", "weights", "recomputed")[:, 0]
    np.testing.assert_allclose(actual_scores, expected_scores, atol=1e-12)
    update_options = {"weights": "weights", "ancestry": "ancestry", "reference": "cohort", "update": True}
    assert prs_spark.score(executor, "cohort", out="scores", **update_options).summary["computed_scores"] == 0
    assert prs_spark.upgrade(executor, "cohort").manifest.generation == upgraded_version


def test_upgrade_rejects_a_dataset_that_is_not_a_cohort(executor, format1):
    with pytest.raises(InputError, match="Specify a cohort dataset"):
        prs_spark.upgrade(executor, "scores")


def test_upgrade_leaves_the_cohort_unchanged_when_the_commit_fails(executor, format1, monkeypatch):
    expected_dosages = read_cohort_dosages(prs_spark.info(executor, "cohort"))
    monkeypatch.setattr(DatasetTransaction, "commit_with_provenance", lambda *_: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        prs_spark.upgrade(executor, "cohort")

    cohort = prs_spark.info(executor, "cohort")
    assert cohort.manifest.format_version == 1
    np.testing.assert_array_equal(read_cohort_dosages(cohort), expected_dosages)


def test_upgrade_preserves_results_when_it_merges_batches_with_different_variants(executor, monkeypatch):
    monkeypatch.setattr("prs_spark.datasets.shard_scan.MAX_SHARD_SAMPLES", 200)
    rng = np.random.default_rng(0)
    dosages = simulate_shared_patterns(rng, 200, 380, 0.01)
    iids = [f"s{index}" for index in range(380)]
    variants = make_variant_table(200).with_columns(
        chrom=pl.when(pl.int_range(200) < 90).then(pl.lit("1")).otherwise(pl.lit("2"))
    )
    variant_indices_by_sample_range = {
        (0, 260): np.arange(190),
        (260, 310): np.arange(5, 200),
        (310, 380): np.arange(100, 195),
    }
    for (start, stop), variant_indices in variant_indices_by_sample_range.items():
        bed_path = write_bed(
            f"b{start}", dosages[variant_indices, start:stop], variants[variant_indices], iids[start:stop]
        )
        prs_spark.import_genotypes(executor, bed_path, out="cohort", append=start > 0)
        dosages[np.setdiff1d(np.arange(200), variant_indices), start:stop] = np.nan
    model_paths = [
        write_weights(f"m{start}.txt", variants[start:], rng.normal(size=200 - start)) for start in (0, 95)
    ]
    pheno_path = write_pheno("y.tsv", y=rng.normal(size=380))
    Path("p.toml").write_text('folder = "runs"\n[steps.merged]\ncommand = "upgrade"\ncohort = "./cohort"\n')

    def compute_scores_and_gwas_z(output_name):
        gwas = prs_spark.gwas(executor, "cohort", pheno=pheno_path, trait="y", out=f"gwas_{output_name}")
        scores = compute_scores_and_coverage(executor, "cohort", model_paths, output_name, all_variants=True)
        return scores, gwas.read("variants").sort("row")["z"]

    expected_scores, expected_z = compute_scores_and_gwas_z("before")
    # The last batch has too few variants of the first model for a score, but enough of the second.
    assert np.isnan(expected_scores[310:380, 0]).all()
    assert np.isfinite(expected_scores[380:, 0]).all()

    actual_statuses = [prs_spark.run(executor, "p.toml").record["steps"][0]["status"] for _ in range(2)]

    assert actual_statuses == ["done", "skipped"]
    cohort = prs_spark.info(executor, "cohort")
    assert [(shard.samples, shard.batches) for shard in cohort.meta.shards] == [(200, [0]), (180, [0, 1, 2])]
    assert cohort.read("genotypes")["patterns"].is_not_null().any()
    np.testing.assert_array_equal(read_cohort_dosages(cohort), dosages)
    actual_scores, actual_z = compute_scores_and_gwas_z("after")
    np.testing.assert_allclose(actual_scores, expected_scores, atol=1e-5)
    np.testing.assert_allclose(actual_z, expected_z, atol=1e-5)

    # Samples can still be removed from the merged shards.
    removal_list_path = write_delimited(Path("removal_list"), "s0", "s270")
    cohort = prs_spark.remove_samples(executor, "cohort", samples=removal_list_path)
    np.testing.assert_array_equal(read_cohort_dosages(cohort), np.delete(dosages, [0, 270], axis=1))


def test_append_stores_a_variant_as_missing_when_its_distant_duplicate_records_differ(executor, monkeypatch):
    monkeypatch.setattr("prs_spark.formats.genotypes.allele_map._MAX_GROUP_SPAN", 0)
    dosages = simulate_shared_patterns(np.random.default_rng(1), 64, 200)
    variants = make_variant_table(64)
    iids = [f"s{index}" for index in range(200)]
    prs_spark.import_genotypes(executor, write_bed("a", dosages[:, :100], variants, iids[:100]), out="cohort")
    variant_indices = np.sort([*range(64), 0, 40])
    duplicate_rows = [1, 42]
    batch_dosages = dosages[variant_indices, 100:]
    batch_dosages[duplicate_rows, 0] = (batch_dosages[duplicate_rows, 0] + 1) % 3
    batch_path = write_bed("b", batch_dosages, variants[variant_indices], iids[100:])

    cohort = prs_spark.import_genotypes(executor, batch_path, out="cohort", append=True)

    expected_dosages = dosages.copy()
    expected_dosages[[0, 40], 100:] = np.nan
    np.testing.assert_array_equal(read_cohort_dosages(cohort)[:64], expected_dosages)
