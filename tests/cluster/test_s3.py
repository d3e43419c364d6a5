"""The pipeline file, its inputs and its results, all on an S3 server."""

import json
import os
import shutil
import socket
import sys
from types import SimpleNamespace

import polars as pl
import pytest
from processes import (
    PIPELINE_STEPS,
    PROJECT_ROOT,
    assert_same_scores,
    run_checked,
    start_process,
    write_pipeline,
)
from pyarrow import fs
from servers import (
    DUMMY_AWS_ENVIRONMENT,
    FAST_JVM_START_OPTION,
    HOST,
    SPARK_HOME,
    SPARK_SUBMIT,
    get_jars_argument,
    start_s3_server,
    to_conf_arguments,
    wait_until,
)
from support import run_command

WEED_EXECUTABLE = shutil.which("weed")
ENVIRONMENT_CREDENTIALS_PROVIDER = (
    "software.amazon.awssdk.auth.credentials.EnvironmentVariableCredentialsProvider"
)
# The plink2 options that convert the first batch to each other format, which is scored without an import.
PLINK2_OPTIONS_BY_SUFFIX = {
    "pgen": "--make-pgen",
    "bgen": "--export bgen-1.2 ref-first",
    "vcf.gz": "--export vcf bgz id-paste=iid",
}
SCORE_STEP_TEMPLATE = """
[steps.from_{name}]
command = "score"
cohort = "{{input_directory}}/first.{suffix}"
weights = "@model"
out = "{{output_directory}}/{name}.tsv"
"""


# Appends a batch, and waits for `resume_path` to exist before the commit, where two writers would conflict.
APPEND_SCRIPT = """
import os, sys, time
from prs_spark.cli import main
from prs_spark.store import lease, transaction
bed_path, resume_path = sys.argv[1:]
lease.LEASE_SECONDS = 10
publish = transaction.publish_manifest
def publish_when_resumed(*arguments):
    print("about to commit", flush=True)
    while not os.path.exists(resume_path):
        time.sleep(0.01)
    return publish(*arguments)
transaction.publish_manifest = publish_when_resumed
main(["import-genotypes", bed_path, "--append", "--out", "s3a://biobank/cohort"])
"""
CLI_COMMAND = [sys.executable, "-m", "prs_spark"]
pytestmark = pytest.mark.skipif(not WEED_EXECUTABLE, reason="needs SeaweedFS's weed")


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """An S3 client, and the spark-submit command and environment that give access to its server."""
    hadoop_version = next(SPARK_HOME.glob("jars/hadoop-client-api-*.jar")).stem.rpartition("-")[2]
    for directory_name in ("server", "tmp"):
        (tmp_path / directory_name).mkdir()
    for name, value in DUMMY_AWS_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with start_s3_server(tmp_path / "server", WEED_EXECUTABLE) as url:
        store = fs.S3FileSystem(endpoint_override=url, region="us-east-1", allow_bucket_creation=True)
        store.create_dir("biobank/in")
        s3a_settings = {
            "endpoint": url,
            "endpoint.region": "us-east-1",
            "path.style.access": "true",
            "aws.credentials.provider": ENVIRONMENT_CREDENTIALS_PROVIDER,
        }
        command = [
            SPARK_SUBMIT,
            "--properties-file",
            PROJECT_ROOT / "conf/laptop.conf",
            "--driver-java-options",
            FAST_JVM_START_OPTION,
        ]
        command += [
            "--jars",
            get_jars_argument(),
            "--packages",
            f"org.apache.hadoop:hadoop-aws:{hadoop_version}",
        ]
        command += ["--repositories", mirror] if (mirror := os.environ.get("PRS_SPARK_MAVEN_MIRROR")) else []
        command += to_conf_arguments(
            {f"spark.hadoop.fs.s3a.{key}": value for key, value in s3a_settings.items()}
        )
        environment = {
            "AWS_ENDPOINT_URL": url,
            "SPARK_HOME": str(SPARK_HOME),
            "TMPDIR": str(tmp_path / "tmp"),
        }
        yield SimpleNamespace(
            store=store, submit_command=command, environment=DUMMY_AWS_ENVIRONMENT | environment
        )


@pytest.mark.skipif(not shutil.which("plink2"), reason="needs plink2")
@pytest.mark.parametrize("direct_io", ["true", "false"])
def test_pipeline_on_s3_matches_local_scores_and_cleans_up(s3, local_run, tmp_path, direct_io):
    upload_directory = tmp_path / "upload"
    shutil.copytree(local_run.input_directory, upload_directory, ignore=shutil.ignore_patterns("out"))
    steps = PIPELINE_STEPS
    for suffix, options in PLINK2_OPTIONS_BY_SUFFIX.items():
        run_command(
            "plink2",
            "--bfile",
            local_run.input_directory / "first",
            *options.split(),
            "--out",
            upload_directory / "first",
        )
        steps += SCORE_STEP_TEMPLATE.format(name=suffix[:3], suffix=suffix)
    write_pipeline(upload_directory / "p.toml", "s3a://biobank/in", "s3a://biobank/out", steps)
    store = s3.store
    fs.copy_files(str(upload_directory), "biobank/in", destination_filesystem=store)
    command = [
        *s3.submit_command,
        *to_conf_arguments({"spark.prs.directIO": direct_io}),
        PROJECT_ROOT / "jobs/submit.py",
        "run",
        "s3a://biobank/in/p.toml",
    ]

    for expected_status in ("done", "skipped"):
        run_checked(tmp_path / f"{expected_status}.log", *command, **s3.environment)
        record = json.load(store.open_input_file("biobank/out/_runs/_latest.json"))
        assert {step["status"] for step in record["steps"]} == {expected_status}
    assert_same_scores(store.open_input_file("biobank/out/scores.tsv").read(), local_run.scores)
    for suffix in PLINK2_OPTIONS_BY_SUFFIX:
        assert_same_scores(
            store.open_input_file(f"biobank/out/{suffix[:3]}.tsv").read(), local_run.scores[:300]
        )

    entries = store.get_file_info(fs.FileSelector("biobank/out", recursive=True))

    assert not [
        entry.path
        for entry in entries
        if entry.is_file and ("/_work/" in entry.path or "/_prs_spark_" in entry.path)
    ]
    assert not any((tmp_path / "tmp").iterdir())


def test_scoring_and_purging_need_no_java(s3, local_run, tmp_path):
    def run_cli(*arguments):
        return run_checked(
            tmp_path / "command.log", *CLI_COMMAND, *arguments, "--executor", "local", **s3.environment
        )

    cohort, scores = "s3://biobank/release 1/cohort", "s3://biobank/release 1/scores"
    run_cli("import-genotypes", local_run.input_directory / "first.bed", "--out", cohort)
    run_cli("import-genotypes", local_run.input_directory / "second.bed", "--append", "--out", cohort)

    log = run_cli(
        "score", cohort, "--weights", local_run.input_directory / "out/model", "--out", scores, "--verbose"
    )

    assert f"Backend of {cohort}: Arrow" in log

    (tmp_path / "withdrawn.txt").write_text("s0")
    for dataset in (cohort, scores):
        run_cli("remove-samples", dataset, "--samples", tmp_path / "withdrawn.txt")
    run_cli("export", scores, "--out", tmp_path / "scores.tsv")

    assert_same_scores(tmp_path / "scores.tsv", local_run.scores[1:])

    stored_ids = set()
    for entry in s3.store.get_file_info(fs.FileSelector("biobank/release 1", recursive=True)):
        if entry.extension == "parquet":
            rows = pl.read_parquet(s3.store.open_input_file(entry.path).read())
            stored_ids.update(rows.get_column("iid", default=[]))

    assert stored_ids == set(local_run.scores["IID"][1:])


def test_python_contacts_no_endpoint_when_only_spark_has_the_correct_one(s3, local_run, tmp_path):
    cohort = "s3a://biobank/cohort"
    run_checked(
        tmp_path / "import.log",
        *CLI_COMMAND,
        "import-genotypes",
        local_run.input_directory / "first.bed",
        "--out",
        cohort,
        **s3.environment,
    )
    score_arguments = [
        "score",
        cohort,
        "--weights",
        local_run.input_directory / "out/model",
        "--out",
        "s3a://biobank/scores",
        "--verbose",
    ]

    with socket.create_server((HOST, 0)) as other_endpoint:
        environment = s3.environment | {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{other_endpoint.getsockname()[1]}"
        }
        log = run_checked(
            tmp_path / "score.log",
            *s3.submit_command,
            PROJECT_ROOT / "jobs/submit.py",
            *score_arguments,
            **environment,
        )
        other_endpoint.setblocking(False)
        with pytest.raises(BlockingIOError):
            other_endpoint.accept()
    assert f"Backend of {cohort}: Spark" in log


@pytest.mark.parametrize("second_backend", ["files", "spark"])
def test_only_lease_holder_commits_when_two_drivers_append(s3, local_run, tmp_path, second_backend):
    (script := tmp_path / "append.py").write_text(APPEND_SCRIPT)
    resume_path, log_paths = tmp_path / "resume", [tmp_path / "a.log", tmp_path / "b.log"]
    import_arguments = [
        "import-genotypes",
        local_run.input_directory / "first.bed",
        "--out",
        "s3a://biobank/cohort",
    ]
    run_checked(tmp_path / "first.log", *CLI_COMMAND, *import_arguments, **s3.environment)
    append_arguments = [script, local_run.input_directory / "second.bed", resume_path]
    launcher = (
        [sys.executable]
        if second_backend == "files"
        else [*s3.submit_command, *to_conf_arguments({"spark.prs.directIO": "false"})]
    )

    with start_process(log_paths[0], sys.executable, *append_arguments, **s3.environment) as lease_holder:
        wait_until(lambda: "about to commit" in log_paths[0].read_text() or lease_holder.poll() is not None)
        with start_process(log_paths[1], *launcher, *append_arguments, **s3.environment) as competitor:
            assert competitor.wait(600) == 1
        resume_path.touch()
        assert lease_holder.wait(600) == 0, log_paths[0].read_text()
    assert "Another run is writing" in log_paths[1].read_text()
    assert "about to commit" not in log_paths[1].read_text()
    assert "samples: 500" in run_checked(
        tmp_path / "check.log", *CLI_COMMAND, "check", "s3a://biobank/cohort", **s3.environment
    )
