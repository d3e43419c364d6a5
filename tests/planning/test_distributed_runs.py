"""Distributed plans, with many tasks and exchange through storage, give the results of single-task plans."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import polars.testing
import pytest
from support import (
    impute_mean,
    make_variant_table,
    read_score_matrix,
    simulate_dosages,
    simulate_linked_dosages,
    write_bed,
    write_delimited,
    write_pheno,
    write_vcf,
    write_weights,
)

import prs_spark
from prs_spark.engine.scoring import matching_stage, summation
from prs_spark.formats.genotypes.vcf import VcfFile

each_backend = pytest.mark.parametrize("route", ["spark", "spark_backend"])
LARGE_FILE_WEIGHTS = np.random.default_rng(3).normal(size=3600)


def record_results(monkeypatch, owner, name):
    """Patch the function `name` of `owner`, and return a list that records the result of each call."""
    results = []
    original = getattr(owner, name)

    def call_and_record(*arguments):
        results.append(original(*arguments))
        return results[-1]

    monkeypatch.setattr(owner, name, call_and_record)
    return results


def write_catalog(directory, rng, variants):
    """Write scoring files to `directory`, and return the effective weights of each model, by name."""
    directory.mkdir()
    variant_count = len(variants)
    weights = {name: rng.normal(size=variant_count) for name in ("dense", "repeated", "two_strands")}
    order = rng.permutation(variant_count)
    unmatched_variants = make_variant_table(300, "7", start_index=10_000)
    write_weights(
        directory / "dense.txt",
        pl.concat([variants[order], unmatched_variants]),
        [*weights["dense"][order], *[0.3] * 300],
    )
    # The first and last chunks have conflicting weights for one variant.
    write_weights(directory / "repeated.txt", pl.concat([variants, variants[:1]]), [*weights["repeated"], 9])
    weights["repeated"][0] = 0
    # Only the last chunk has strand flips, which make the A/T variants of every chunk ambiguous.
    is_flipped = (np.arange(variant_count) >= variant_count - 50) & (variants["a2"] == "G").to_numpy()
    flipped_variants = variants.with_columns(
        a1=np.where(is_flipped, "T", variants["a1"]), a2=np.where(is_flipped, "C", variants["a2"])
    )
    write_weights(directory / "two_strands.txt", flipped_variants, weights["two_strands"])
    weights["two_strands"][variants["a2"] == "T"] = 0
    weight_matrix = rng.normal(size=(variant_count, 70))
    variants.select("id", "a1").hstack(
        pl.DataFrame(weight_matrix, [f"w{index:02}" for index in range(70)])
    ).write_csv(directory / "wide.csv")
    weights |= {f"w{index:02}": weight_matrix[:, index] for index in range(70)}
    for index in range(3):
        row_indices = 100 + np.sort(rng.choice(variant_count - 100, 20, replace=False))
        weights[f"sparse{index}"] = np.bincount(row_indices, rng.uniform(0.5, 1, 20), variant_count)
        write_weights(
            directory / f"sparse{index}.txt", variants[row_indices], weights[f"sparse{index}"][row_indices]
        )
    write_weights(
        directory / "unmatched.txt", make_variant_table(700, "7", start_index=10_000), rng.normal(size=700)
    )
    write_delimited(directory / "bad.txt", "no weights")
    return weights


@each_backend
def test_distributed_catalog_scores_equal_single_task_scores(
    request, route, force_distributed_plan, small_shards, monkeypatch, tmp_path
):
    spark = request.getfixturevalue(route)
    rng = np.random.default_rng(0)
    monkeypatch.chdir(tmp_path)
    variants = make_variant_table(4500).with_columns(
        a1=pl.lit("A"), a2=np.where(np.arange(4500) % 40 == 7, "T", "G")
    )
    dosages = simulate_dosages(rng, 4500, 70, missing_rate=0.01)
    weights = write_catalog(tmp_path / "catalog", rng, variants)
    spark.conf.set("spark.prs.directIO", "true")
    prs_spark.import_genotypes(spark, write_bed(tmp_path / "a", dosages[:, :60], variants), out="cohort")
    # A later batch lacks some variants, and has the others in another order.
    row_indices = 100 + rng.permutation(4400)
    second_batch = write_bed(
        tmp_path / "b", dosages[row_indices, 60:], variants[row_indices], [f"t{index}" for index in range(10)]
    )
    prs_spark.import_genotypes(spark, second_batch, out="cohort", append=True)
    single_task_scores = prs_spark.score(spark, "cohort", weights="catalog", out="single_task")
    dosages[:100, 60:] = np.nan
    dosages = np.where(np.isnan(dosages), impute_mean(dosages[:, :60]).mean(axis=1, keepdims=True), dosages)

    spark.conf.set("spark.prs.directIO", route == "spark")
    force_distributed_plan()
    monkeypatch.setattr("prs_spark.planning.matching.MAX_SPLIT_ROWS", 2300)
    monkeypatch.setattr("prs_spark.engine.scoring.summation._TERM_RANGE_BYTE_LIMITS", (1, 1))
    monkeypatch.setattr("prs_spark.planning.scoring._SHUFFLE_PENALTY_FACTOR", 0)
    plans = record_results(monkeypatch, summation, "plan_scoring")
    consistency_results = record_results(monkeypatch, matching_stage, "_are_chunks_consistent")
    distributed_scores = prs_spark.score(spark, "cohort", weights="catalog", out="distributed")

    assert plans[0].reducer_count
    assert consistency_results.count(False) == 2
    assert consistency_results.count(True) == 6

    expected_scores = np.array([weights[name] for name in distributed_scores.meta.models]) @ dosages

    assert distributed_scores.meta.models == single_task_scores.meta.models
    assert len(expected_scores) == 76
    assert (
        abs(read_score_matrix(distributed_scores) - expected_scores).max(axis=1)
        < 1e-5 * expected_scores.std(axis=1)
    ).all()
    for table, sort_columns in (("matches", ["model"]), ("scores", ["model", "sample"])):
        actual_table, expected_table = (
            scores.read(table).sort(sort_columns) for scores in (distributed_scores, single_task_scores)
        )
        pl.testing.assert_frame_equal(
            actual_table, expected_table, abs_tol=1e-3 if table == "scores" else 1e-6
        )
        np.testing.assert_allclose(
            *(frame.select(pl.col("^coverage$")) for frame in (actual_table, expected_table)), atol=1e-5
        )
    assert [
        "bad.txt" in problem or "unmatched is not" in problem
        for problem in distributed_scores.summary["problems"]
    ] == [True] * 2


@each_backend
def test_distributed_workflow_equals_single_task_workflow(
    request, route, force_distributed_plan, monkeypatch, tmp_path
):
    spark = request.getfixturevalue(route)
    rng = np.random.default_rng(1)
    monkeypatch.setattr("prs_spark.datasets.shard_scan.MAX_SHARD_SAMPLES", 300)
    dosages = simulate_linked_dosages(400, 500)
    bed_path = write_bed(tmp_path / "c", dosages)
    trait_options = {
        "pheno": write_pheno(tmp_path / "y.tsv", y=dosages[::80].sum(axis=0) + rng.normal(size=500)),
        "trait": "y",
    }

    def run_workflow(directory):
        cohort = prs_spark.import_genotypes(spark, bed_path, out=directory / "cohort")
        sumstats = prs_spark.gwas(spark, cohort, out=directory / "gwas", **trait_options)
        ld = prs_spark.ld(spark, cohort, max_block_size=100, out=directory / "ld")
        weights = prs_spark.fit(
            spark, method="ridge", h2=[0.1, 0.3, 0.5], sumstats=sumstats, ld=ld, out=directory / "fit"
        )
        scores = prs_spark.score(spark, cohort, weights=weights, out=directory / "scores")
        evaluation = prs_spark.evaluate(
            spark, scores, allow_overlap=True, out=directory / "evaluation", **trait_options
        )
        return (
            cohort.read("variants").sort("variant"),
            sumstats.read("variants").sort("row"),
            evaluation.table,
        )

    spark.conf.set("spark.prs.directIO", "true")
    expected_tables = run_workflow(tmp_path / "single_task")
    spark.conf.set("spark.prs.directIO", route == "spark")
    force_distributed_plan()

    for actual_table, expected_table in zip(
        run_workflow(tmp_path / "distributed"), expected_tables, strict=True
    ):
        pl.testing.assert_frame_equal(actual_table, expected_table, rel_tol=1e-4, abs_tol=1e-5)


def write_large_scoring_file(path, weights):
    """Write a scoring file of five read blocks, most of whose bytes are in an unused column."""
    return write_weights(path, make_variant_table(len(weights)), weights, remark=pl.lit("x" * 10_000))


def test_large_scoring_file_keeps_row_order_when_split_across_tasks(
    executor, force_distributed_plan, tmp_path
):
    path = write_large_scoring_file(tmp_path / "valid.txt", LARGE_FILE_WEIGHTS)
    force_distributed_plan()

    actual_rows = prs_spark.import_weights(executor, path, out=tmp_path / "w").read("weights").sort("row")

    assert actual_rows["id"].equals(make_variant_table(3600)["id"])
    assert actual_rows["weights"].list.first().to_list() == LARGE_FILE_WEIGHTS.tolist()


@pytest.mark.parametrize(
    ("weights", "expected_message"),
    [
        pytest.param(np.exp(LARGE_FILE_WEIGHTS / 20), "look like odds ratios", id="odds ratios"),
        pytest.param(np.where(np.arange(3600) == 2000, np.inf, 1), "line 2002", id="infinite weight"),
    ],
)
def test_large_scoring_file_is_validated_across_tasks(
    executor, force_distributed_plan, tmp_path, weights, expected_message
):
    path = write_large_scoring_file(tmp_path / "invalid.txt", weights)
    force_distributed_plan()

    with pytest.raises(prs_spark.InputError, match=expected_message):
        prs_spark.import_weights(executor, path, out=tmp_path / "w")


def test_driver_parses_files_that_tasks_cannot_access(spark, force_distributed_plan, monkeypatch, tmp_path):
    paths = [
        write_weights(tmp_path / f"{name}.txt", make_variant_table(2), [weight, -1])
        for weight, name in enumerate("ab", 1)
    ]
    force_distributed_plan()
    mock_files = SimpleNamespace(to_absolute_path=lambda path: path.replace("a.txt", "on_the_executors.txt"))
    monkeypatch.setattr("prs_spark.engine.importers.scoring_files.files", mock_files)

    actual_rows = prs_spark.import_weights(spark, paths, out=tmp_path / "w").read("weights").sort("row")

    assert actual_rows.select("source", pl.col("weights").list.first()).rows() == [
        (0, 1),
        (0, -1),
        (1, 2),
        (1, -1),
    ]


def test_export_transposes_scores_in_bounded_chunks(executor, monkeypatch, tmp_path):
    rng = np.random.default_rng(2)
    dosages = simulate_dosages(rng, 10, 100)
    weights = rng.normal(size=(10, 7))
    make_variant_table(10).select("id", "a1").hstack(pl.DataFrame(weights)).write_csv(tmp_path / "w.csv")
    scores = prs_spark.score(
        executor, write_bed(tmp_path / "c", dosages), weights=tmp_path / "w.csv", out=tmp_path / "s"
    )
    monkeypatch.setattr("prs_spark.engine.exporters.results.MAX_SHARD_SAMPLES", 40)
    monkeypatch.setattr("prs_spark.engine.exporters.results._SCORES_PER_READ", 120)
    monkeypatch.setattr("prs_spark.spill._MAX_SLICE_VALUES", 200)
    monkeypatch.setattr("prs_spark.spill._MAX_ARRAY_MEMORY_BYTES", 0)

    prs_spark.export(executor, scores, coverage=True, out=tmp_path / "s.tsv")

    actual_table = pl.read_csv(tmp_path / "s.tsv", separator="\t")
    assert actual_table["IID"].to_list() == [f"s{index}" for index in range(100)]
    np.testing.assert_allclose(
        actual_table[:, 2:], np.hstack([dosages.T @ weights, np.ones((100, 7))]), atol=1e-6
    )


def test_sex_inference_runs_in_task_when_vcf_is_remote(spark, monkeypatch, tmp_path):
    records = [f"X {3_000_000 + offset} . G A GT:DS 1:1 0/1:1 0:0" for offset in range(20)]
    vcf_path = write_vcf(tmp_path / "x.vcf", "man woman other_man", *records)
    monkeypatch.setattr("prs_spark.engine.importers.listing.is_remote", lambda path: True)
    monkeypatch.setattr(VcfFile, "infer_sex", None)  # patched on the driver only

    cohort = prs_spark.import_genotypes(spark, vcf_path, out=tmp_path / "c")

    assert cohort.read_samples()["sex"].to_list() == [1, 2, 1]
    assert cohort.read("variants")["frequency"].to_list() == [0.5] * 20
