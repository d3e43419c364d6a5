"""The `run` command."""

import gzip
import json
import os
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from support import (
    compute_marginal_effects,
    make_variant_table,
    simulate_dosages,
    simulate_linked_dosages,
    write_bed,
    write_delimited,
    write_gwas,
    write_pheno,
    write_weights,
)

import prs_spark
from prs_spark import InputError
from prs_spark.cli import main
from prs_spark.engine.importers.genotypes import import_genotype_files
from prs_spark.errors import SparkRequiredError
from prs_spark.planning.cluster import ClusterSpec
from prs_spark.planning.genotypes import GenotypeDimensions
from prs_spark.planning.score_run import plan_score_run

CONF_DIRECTORY = Path(__file__).parents[2] / "conf"


def get_step_statuses(run):
    """Return the status of each step of the pipeline result `run`."""
    return [step["status"] for step in run.record["steps"]]


def test_nightly_example_runs_only_steps_with_changed_inputs(spark, tmp_path):
    pipeline_path = shutil.copy(CONF_DIRECTORY / "nightly_catalog.toml", tmp_path)
    rng = np.random.default_rng(0)
    dosages = simulate_dosages(rng, 30, 100)
    weights = rng.normal(size=(2, 30))
    sample_ids = [f"s{index}" for index in range(100)]
    for directory_name in ("batches/a", "catalog"):
        (tmp_path / directory_name).mkdir(parents=True)
    write_bed(tmp_path / "batches/a/chr1", dosages[:, :60], sample_ids=sample_ids[:60])
    write_weights(tmp_path / "catalog/one.txt", make_variant_table(30), weights[0])

    assert get_step_statuses(prs_spark.run(spark, pipeline_path)) == ["done"] * 4
    assert get_step_statuses(prs_spark.run(spark, pipeline_path)) == ["skipped"] * 4

    for table in ("cohort/genotypes", "cohort/manifest", "scores/scores"):
        spark.sql(f"OPTIMIZE delta.`{tmp_path}/results/{table}`")
    (tmp_path / "batches/b").mkdir()
    write_bed(tmp_path / "batches/b/chr1", dosages[:, 60:], sample_ids=sample_ids[60:])

    assert get_step_statuses(prs_spark.run(spark, pipeline_path, dry_run=True)) == [
        "skipped",
        "to run",
        "skipped",
        "to run",
        "to run",
    ]

    write_weights(tmp_path / "catalog/two.txt", make_variant_table(30), weights[1])
    (tmp_path / "catalog/bad.txt").write_text("no weights\n")

    with pytest.raises(SystemExit, match="3"):
        main(["run", pipeline_path, "--summary", str(tmp_path / "summary.json")])

    record = json.loads((tmp_path / "summary.json").read_text())

    assert record["status"] == "partial"
    assert record["steps"][3]["summary"]["computed_scores"] == 140
    assert record["steps"][3]["inputs"][str(tmp_path / "results/cohort")]["generation"] == 2

    table = pl.read_csv(tmp_path / "results/scores.tsv.gz", separator="\t")

    np.testing.assert_allclose(table["one", "two"].to_numpy().T, weights @ dosages, atol=1e-6)

    # A batch is identified by its content, regardless of its size and modification time.
    bed_path = tmp_path / "batches/a/chr1.bed"
    bed_path.touch()

    assert get_step_statuses(prs_spark.run(spark, pipeline_path)) == ["skipped"] * 5

    original_stat = bed_path.stat()
    write_bed(bed_path.with_suffix(""), 2 - dosages[:, :60], sample_ids=sample_ids[:60])
    os.utime(bed_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))

    for dry_run in (True, False):
        with pytest.raises(InputError, match=r"appended .* before.* move the batch out"):
            prs_spark.run(spark, pipeline_path, dry_run=dry_run)

    shutil.rmtree(tmp_path / "batches")

    assert get_step_statuses(prs_spark.run(spark, pipeline_path)) == ["skipped"] * 3


def test_nightly_runs_track_input_directory_and_report_each_problem_once(executor, tmp_path):
    pipeline_path = shutil.copy(CONF_DIRECTORY / "nightly_catalog.toml", tmp_path)
    rng = np.random.default_rng(0)
    dosages = simulate_dosages(rng, 30, 70)
    catalog_directory = tmp_path / "catalog"
    weights_by_model = {}
    catalog_directory.mkdir()

    def add_batch(name, sample_slice):
        (tmp_path / "batches" / name).mkdir(parents=True)
        write_bed(
            tmp_path / f"batches/{name}/chr1",
            dosages[:, sample_slice],
            sample_ids=[f"s{index}" for index in range(70)[sample_slice]],
        )

    def write_model(name):
        weights_by_model[name] = rng.normal(size=30)
        write_weights(catalog_directory / f"{name}.txt", make_variant_table(30), weights_by_model[name])

    def run_and_verify():
        """Run the pipeline and verify its scores. Return the problem count, warning count and changes."""
        summary = prs_spark.run(executor, pipeline_path).summary
        table = pl.read_csv(tmp_path / "results/scores.tsv.gz", separator="\t").drop("FID", "IID")
        assert table.columns == list(weights_by_model)
        np.testing.assert_allclose(
            table, (np.array([*weights_by_model.values()]) @ dosages).T[: len(table)], atol=1e-6
        )
        return len(summary["problems"]), len(summary["warnings"]), summary.get("changes", {}).get("scores")

    add_batch("a", slice(60))
    for name in "abc":
        write_model(name)
    write_weights(
        catalog_directory / "unmatched.txt", make_variant_table(30, "2", start_index=100), np.ones(30)
    )
    (catalog_directory / "bad.txt").write_text("no weights\n")

    assert run_and_verify() == (2, 0, None)
    assert run_and_verify() == (0, 2, None)

    write_model("b")
    write_model("d")
    del weights_by_model["a"]
    (catalog_directory / "a.txt").unlink()
    add_batch("b", slice(60, 70))
    expected_changes = {
        "new_samples": 10,
        "new_models": ["d"],
        "revised_models": ["b"],
        "removed_models": ["a"],
    }

    assert run_and_verify() == (0, 2, expected_changes)
    assert prs_spark.check(executor, tmp_path / "results/scores").meta.models == ["b", "c", "d"]

    del weights_by_model["c"]
    write_weights(catalog_directory / "c.txt", make_variant_table(30, "3", start_index=200), np.ones(30))

    assert run_and_verify() == (1, 2, {"removed_models": ["c"]})

    weights_by_model.clear()
    for name in "bd":
        write_model(name)

    assert run_and_verify() == (0, 3, {"revised_models": ["b", "d"]})


def test_dry_run_reports_scoring_plan_for_core_count(tmp_path):
    executor = prs_spark.LocalExecutor(cores=2)
    write_weights(tmp_path / "w.txt", make_variant_table(50_000), np.ones(50_000))
    variant_count = prs_spark.import_weights(executor, tmp_path / "w.txt", out=tmp_path / "w").summary[
        "variants"
    ]
    (tmp_path / "p.toml").write_text(
        'folder = "out"\n[steps.c]\ncommand = "simulate"\nsamples = 500000\nvariants = 11000000\n'
        '[steps.s]\ncommand = "score"\ncohort = "@c"\nweights = "w"'
    )

    for core_count in (2, 500):
        run = prs_spark.run(executor, tmp_path / "p.toml", dry_run=True, cores=core_count)
        actual_plan = run.record["steps"][1]["plan"]
        expected_plan = plan_score_run(
            GenotypeDimensions([32_768] * 15 + [8480], 11_000_000),
            [(variant_count, 1)],
            ClusterSpec(core_count, is_local=core_count == 2),
        ).scoring
        assert (actual_plan["tasks"], actual_plan["shuffled_gigabytes"]) == (
            expected_plan.task_count,
            expected_plan.shuffled_bytes / 1e9,
        )
        assert core_count / 2 < actual_plan["tasks"] <= 5 * core_count


@pytest.mark.parametrize(
    ("route", "core_count", "expected_seconds"),
    [
        ("executor", None, 1.3),
        ("executor", 1, 1.3),
        ("executor", 10_000, 10),
        ("spark", None, 10),
    ],
)
def test_dry_run_estimates_executor_startup_time(request, route, core_count, expected_seconds, tmp_path):
    write_bed(tmp_path / "c", simulate_dosages(np.random.default_rng(0), 10, 40))
    pipeline_path = tmp_path / "p.toml"
    pipeline_path.write_text(
        'folder = "out"\n[steps.cohort]\ncommand = "import-genotypes"\nfiles = "c.bed"\n'
    )

    run = prs_spark.run(request.getfixturevalue(route), pipeline_path, dry_run=True, cores=core_count)

    assert 3600 * run.record["steps"][0]["core_hours"] == pytest.approx(expected_seconds, abs=0.1)


def test_training_example_resumes_and_rejects_externally_modified_output(executor, tmp_path):
    pipeline_path = shutil.copy(CONF_DIRECTORY / "train_and_score.toml", tmp_path)
    rng = np.random.default_rng(1)
    dosages = simulate_linked_dosages(200, 4000)
    variants = make_variant_table(200)
    trait = dosages[50] + rng.normal(size=4000)
    (tmp_path / "genotypes").mkdir()
    write_bed(tmp_path / "genotypes/chr1", dosages[:, :600])
    gwas_path = write_gwas(
        tmp_path / "height.tsv", variants, *compute_marginal_effects(dosages[:, 600:], trait[600:]), 3400
    )
    (tmp_path / "height.tsv.gz").write_bytes(gzip.compress(Path(gwas_path).read_bytes()))
    write_pheno(tmp_path / "covariates.tsv", sex=np.arange(600) % 2)
    write_delimited(tmp_path / "hapmap3.txt", *variants["id"])
    for name, sample_indices in {"panel": range(600), "tuning": range(200), "test": range(200, 600)}.items():
        write_delimited(tmp_path / f"{name}_samples.txt", *(f"s{index}" for index in sample_indices))

    with pytest.raises(InputError, match=r"step height: .*phenotypes\.tsv"):
        prs_spark.run(executor, pipeline_path)
    assert not (tmp_path / "results/cohort").exists()

    write_pheno(tmp_path / "phenotypes.tsv", weight=trait[:600])

    for dry_run in (True, False):
        with pytest.raises(InputError, match=r"step height: .* has no column height"):
            prs_spark.run(executor, pipeline_path, dry_run=dry_run)
    assert json.loads((tmp_path / "results/_runs/_latest.json").read_text())["status"] == "failed"

    write_pheno(tmp_path / "phenotypes.tsv", height=trait[:600])
    resumed_run = prs_spark.run(executor, pipeline_path)

    assert get_step_statuses(resumed_run) == ["skipped"] * 3 + ["done"] * 3
    assert float(resumed_run.record["steps"][-1]["summary"]["incremental_r2"]["height"].split()[0]) > 0.05

    # With allow_return the withdrawal is not recorded, so a new import would restore the sample.
    withdrawn_path = write_delimited(tmp_path / "withdrawn", "s7")
    prs_spark.remove_samples(executor, tmp_path / "results/cohort", samples=withdrawn_path, allow_return=True)

    assert (
        get_step_statuses(prs_spark.run(executor, pipeline_path, dry_run=True))
        == ["skipped"] * 2 + ["to run"] * 4
    )

    write_bed(tmp_path / "genotypes/chr1", dosages[:, 1:601])

    with pytest.raises(InputError, match="changed outside this step"):
        prs_spark.run(executor, pipeline_path)


def test_dry_run_estimates_higher_cost_for_binary_trait(executor, tmp_path):
    write_bed(tmp_path / "c", simulate_dosages(np.random.default_rng(0), 10, 40))
    write_pheno(tmp_path / "y.tsv", height=np.arange(40.0), ill=np.arange(40) % 2)
    format_step = '[steps.{0}]\ncommand = "gwas"\ncohort = "c.bed"\npheno = "y.tsv"\ntrait = "{0}"\n'.format
    (pipeline_path := tmp_path / "p.toml").write_text(
        f'folder = "out"\n{format_step("height")}{format_step("ill")}'
    )

    linear_step, logistic_step = prs_spark.run(executor, pipeline_path, dry_run=True).record["steps"]

    assert logistic_step["core_hours"] > linear_step["core_hours"]


def test_dry_run_repeats_append_when_base_import_changed(executor, tmp_path):
    for name in "ab":
        write_bed(tmp_path / name, [[0, 1]], sample_ids=[f"{name}0", f"{name}1"])
    format_step = '[steps.{0}]\ncommand = "import-genotypes"\nfiles = "{0}.bed"\n'.format
    (pipeline_path := tmp_path / "p.toml").write_text(
        f'folder = "out"\n{format_step("a")}{format_step("b")}append = true\nout = "@a"'
    )
    prs_spark.run(executor, pipeline_path)

    write_bed(tmp_path / "a", [[1, 1]], sample_ids=["a0", "a1"])

    assert get_step_statuses(prs_spark.run(executor, pipeline_path, dry_run=True)) == ["to run"] * 2


@pytest.mark.parametrize(
    ("step_text", "expected_message"),
    [
        ('command = "scoring"', "Did you mean score"),
        ('command = "ld"', "cohort is missing"),
        ('command = "ld"\ncohort = "c"\nmin-maf = "0.1"', "min_maf takes a number"),
        ('command = "ld"\ncohort = "c"\nblock = "b"', "Did you mean blocks"),
        ('command = "ld"\ncohort = "@later"', "names no earlier step"),
        ('command = "fit"\nmethod = "ridge"\nh2 = [2]', "--h2 is a proportion"),
        ('command = "import-genotypes"\neach = "b/*"\nfiles = "{each}"\nappend = true', "nothing matches"),
        ("command = fit", "not valid TOML"),
    ],
)
def test_invalid_pipeline_file_is_rejected_with_its_name(executor, tmp_path, step_text, expected_message):
    (tmp_path / "p.toml").write_text(f'folder = "out"\r\n[steps.one]\r\n{step_text}', "utf-8-sig")

    with pytest.raises(InputError, match=f"p.toml.*{expected_message}"):
        prs_spark.run(executor, tmp_path / "p.toml")
    assert not (tmp_path / "out").exists()


def test_restart_on_spark_keeps_only_second_run_record(tmp_path, monkeypatch):
    def create_executor(name):
        executor = prs_spark.LocalExecutor()
        executor.name = "spark" if name == "spark" else "local"
        return executor

    def import_on_spark_only(transaction, *arguments):
        if transaction.executor.name == "local":
            raise SparkRequiredError("This needs Spark.")
        return import_genotype_files(transaction, *arguments)

    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("prs_spark.runtime.session.create_executor", create_executor)
    monkeypatch.setattr("prs_spark.engine.importers.genotypes.import_genotype_files", import_on_spark_only)
    write_bed(tmp_path / "c", [[0, 1]])
    pipeline_path = tmp_path / "p.toml"
    pipeline_path.write_text('folder = "out"\n[steps.c]\ncommand = "import-genotypes"\nfiles = "c.bed"')

    def read_statuses():
        record_paths = (tmp_path / "out/_runs").glob("2*.json")
        return sorted(json.loads(path.read_text())["status"] for path in record_paths)

    with pytest.raises(SystemExit):
        main(["run", str(pipeline_path), "--executor", "local"])
    assert read_statuses() == ["failed"]

    main(["run", str(pipeline_path)])

    assert read_statuses() == ["done", "failed"]


def test_dry_run_names_missing_method_input(executor, tmp_path):
    (tmp_path / "p.toml").write_text('folder = "out"\n[steps.w]\ncommand = "fit"\nmethod = "plr"')

    with pytest.raises(InputError, match="step w: method = plr needs train"):
        prs_spark.run(executor, tmp_path / "p.toml", dry_run=True)
