"""After any fault, readers see a complete old or new version, and a rerun gives the fault-free result."""

import random
import shutil
import signal
import subprocess
import sys

import pytest
from processes import (
    SAMPLE_COUNT,
    VARIANT_COUNT,
    assert_same_scores,
    run_checked,
    start_process,
    write_pipeline,
)

import prs_spark
from prs_spark import InputError

# Runs the pipeline, and kills its own process group `delay` seconds after `step` reaches `point`.
KILLED_DRIVER_SCRIPT = """
import os, signal, sys, threading, time, prs_spark
from prs_spark.store import arrow_io, transaction

pipeline, step, point, delay = sys.argv[1:]
owner, name = {
    "begin": (transaction.DatasetTransaction, "__enter__"),
    "files": (arrow_io, "write_files"),
    "log": (arrow_io, "commit_files"),
    "manifest": (transaction, "publish_manifest"),
    "committed": (transaction, "delete_stale_partitions"),
}[point]
original = getattr(owner, name)

def call_with_kill_timer(*arguments, **options):
    if transaction.STEP_FINGERPRINT.get().startswith(step + ":"):
        timer = threading.Timer(float(delay), os.killpg, (0, signal.SIGKILL))
        timer.start()
        if point == "committed":  # the last step would end before the timer does
            original(*arguments)
            timer.join()
    return original(*arguments, **options)

setattr(owner, name, call_with_kill_timer)
prs_spark.run(prs_spark.get_session(), pipeline)
time.sleep(5)  # the whole run may end before the timer does
"""


def assert_datasets_consistent(spark, directory):
    """Assert that each dataset is absent, or complete without duplicates. Return the cohort's size."""
    datasets = {}
    for name in ("cohort", "model", "scores"):
        try:
            datasets[name] = prs_spark.info(spark, directory / name)
        except InputError as error:
            assert "nor a finished dataset" in str(error)
    if cohort := datasets.get("cohort"):
        sample_ids = cohort.read("samples")["iid"]
        assert len(sample_ids) == sample_ids.n_unique() == cohort.summary["samples"] in (300, SAMPLE_COUNT)
        genotype_rows = cohort.read("genotypes", ["variant", "shard"])
        assert (
            len(genotype_rows)
            == genotype_rows.n_unique()
            == -(-VARIANT_COUNT // 32) * cohort.summary["batches"]
        )
        assert len(cohort.read("variants")) == VARIANT_COUNT
    if model := datasets.get("model"):
        assert len(model.read("weights")) == model.summary["variants"]
        assert len(model.read("models")) == 1
    if scores := datasets.get("scores"):
        assert len(scores.read("scores")) == SAMPLE_COUNT
        assert len(scores.read("matches")) == 1
    return datasets["cohort"].summary["samples"] if cohort else 0


def test_pipeline_recovers_when_driver_is_killed_at_each_write_point(spark, local_run, tmp_path):
    rng = random.Random(0)
    pipeline_path = write_pipeline(tmp_path / "p.toml", local_run.input_directory, tmp_path / "out")
    output_directory = tmp_path / "out"
    backup_directory = tmp_path / "before"
    log_path = tmp_path / "driver.log"
    output_directory.mkdir()
    (tmp_path / "tmp").mkdir()
    max_delay_by_point = {"begin": 0.5, "files": 0.004, "log": 0.02, "manifest": 0.02, "committed": 0.01}

    for step in ("cohort", "append", "model", "scores"):
        for point, max_delay in max_delay_by_point.items():
            shutil.copytree(output_directory, backup_directory)
            command = [
                sys.executable,
                "-c",
                KILLED_DRIVER_SCRIPT,
                pipeline_path,
                step,
                point,
                rng.uniform(0, max_delay),
            ]
            with start_process(log_path, *command, TMPDIR=str(tmp_path / "tmp")) as driver:
                assert driver.wait(600) == -signal.SIGKILL, (step, point, log_path.read_text())
            assert_datasets_consistent(spark, output_directory)
            planned_steps = prs_spark.run(spark, pipeline_path, dry_run=True).record["steps"]
            finished_steps = {record["name"] for record in planned_steps if record["status"] == "skipped"}
            if point != "committed" and step in finished_steps:  # the next run must still execute this step
                shutil.rmtree(output_directory)
                shutil.copytree(backup_directory, output_directory)
            shutil.rmtree(backup_directory)
    assert len(list((tmp_path / "tmp").glob("prs-spark-*"))) == 1

    final_run = prs_spark.run(spark, pipeline_path)

    assert [step["status"] for step in final_run.record["steps"]] == ["skipped"] * 6 + ["done"]
    assert_same_scores(tmp_path / "out/scores.tsv", local_run.scores)


def test_concurrent_runs_of_one_pipeline_leave_consistent_datasets(spark, local_run, tmp_path):
    command = [
        sys.executable,
        "-m",
        "prs_spark",
        "run",
        write_pipeline(tmp_path / "p.toml", local_run.input_directory, tmp_path / "out"),
    ]

    with (
        start_process(tmp_path / "a.log", *command) as first,
        start_process(tmp_path / "b.log", *command) as second,
    ):
        for name, process in (("a", first), ("b", second)):
            exit_status = process.wait(600)
            output = (tmp_path / f"{name}.log").read_text()
            assert exit_status == 0 or (exit_status == 1 and "Traceback" not in output), output
    assert_datasets_consistent(spark, tmp_path / "out")

    prs_spark.run(spark, command[-1])

    assert assert_datasets_consistent(spark, tmp_path / "out") == SAMPLE_COUNT
    assert_same_scores(tmp_path / "out/scores.tsv", local_run.scores)


def test_scores_are_unchanged_when_tables_are_compacted_between_steps(spark, local_run, tmp_path):
    pipeline_path = write_pipeline(tmp_path / "p.toml", local_run.input_directory, tmp_path / "out")
    header, *steps = pipeline_path.read_text().split("[steps.")
    spark.conf.set("spark.databricks.delta.retentionDurationCheck.enabled", "false")
    spark.conf.set("spark.sql.sources.parallelPartitionDiscovery.parallelism", "2")

    for step_count, dataset_name in enumerate(
        ["cohort", "cohort", "gwas", "ld", "model", "scores", "none"], 1
    ):
        pipeline_path.write_text("[steps.".join([header, *steps[:step_count]]))
        prs_spark.run(spark, pipeline_path)
        for log_directory in (tmp_path / "out" / dataset_name).glob("*/_delta_log"):
            # Small files with reordered rows are the worst case that a compaction could produce.
            rows = spark.read.format("delta").load(str(log_directory.parent)).repartition(3)
            rows.write.format("delta").mode("overwrite").option("dataChange", "false").save(
                str(log_directory.parent)
            )
            spark.sql(f"OPTIMIZE delta.`{log_directory.parent}`")
            spark.sql(f"VACUUM delta.`{log_directory.parent}` RETAIN 0 HOURS")

    assert_same_scores(tmp_path / "out/scores.tsv", local_run.scores)


# In a private mount namespace, reruns the pipeline on a tmpfs that is enlarged until the run succeeds.
FULL_DISK_SCRIPT = """
import shutil, subprocess, sys, prs_spark
from pathlib import Path
from test_faults import assert_datasets_consistent

pipeline, disk, scores_path = sys.argv[1:]
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "none", disk], check=True)
spark = prs_spark.get_session()
for size in range(8, 2000, 52):
    subprocess.run(["mount", "-o", f"remount,size={size}k", disk], check=True)
    try:
        prs_spark.run(spark, pipeline)
        break
    except prs_spark.InputError as error:
        print("input error:", error)
    assert_datasets_consistent(spark, Path(disk, "out"))
shutil.copy(f"{disk}/out/scores.tsv", scores_path)
"""


def test_pipeline_reports_full_disk_and_resumes(local_run, tmp_path, request):
    unshare_command = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare_command, "true"]).returncode:
        pytest.skip("mount namespaces are unavailable")
    (tmp_path / "disk").mkdir()
    pipeline_path = write_pipeline(tmp_path / "p.toml", local_run.input_directory, tmp_path / "disk/out")
    import_paths = [str(directory) for directory in request.path.parents[:2]]
    script = f"import sys; sys.path += {import_paths}\n{FULL_DISK_SCRIPT}"
    command = [sys.executable, "-c", script, pipeline_path, tmp_path / "disk", tmp_path / "scores.tsv"]

    error_lines = [
        line
        for line in run_checked(tmp_path / "run.log", *unshare_command, *command).splitlines()
        if "input error:" in line
    ]

    assert len(error_lines) >= 5
    assert all("space" in line for line in error_lines)
    assert_same_scores(tmp_path / "scores.tsv", local_run.scores)
