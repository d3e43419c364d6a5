"""The embedded Spark session, and temporary directories."""

import os
import subprocess
import sys

import polars as pl
import pytest
from support import make_variant_table, write_bed, write_weights

from prs_spark import temporary
from prs_spark.runtime.session import as_executor


def run_cli_process(tmp_path, *arguments, **environment_overrides):
    """Run the CLI in a child process, in `tmp_path` and with `tmp_path/tmp` as its temporary directory."""
    (tmp_path / "tmp").mkdir(exist_ok=True)
    inherited_environment = {
        name: value for name, value in os.environ.items() if not name.startswith("PYSPARK")
    }
    environment = inherited_environment | {"TMPDIR": str(tmp_path / "tmp")} | environment_overrides
    return subprocess.run(
        [sys.executable, "-m", "prs_spark", *arguments],
        env=environment,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("JAVA_HOME", "Install Java 25"),
        ("PRS_SPARK_JARS", "prs-spark jars"),
        ("XDG_CACHE_HOME", "PRS_SPARK_MAVEN_MIRROR"),
    ],
)
def test_error_states_the_fix_when_java_or_jars_are_missing(tmp_path, variable, message):
    result = run_cli_process(
        tmp_path,
        *("simulate", "--samples", "10", "--variants", "10", "--out", "x", "--executor", "spark"),
        **{"PRS_SPARK_JARS": "", variable: str(tmp_path)},
        PRS_SPARK_MAVEN_MIRROR=tmp_path.as_uri(),
    )

    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


@pytest.mark.jvm
def test_embedded_session_writes_no_stderr_and_leaves_no_files(tmp_path):
    write_bed(tmp_path / "cohort", [[2, 1, 0]])
    write_weights(tmp_path / "w.txt", make_variant_table(1), [0.5])

    result = run_cli_process(
        tmp_path, "score", "cohort.bed", "--weights", "w.txt", "--out", "s.tsv", "--executor", "spark"
    )

    assert (result.returncode, result.stderr) == (0, "")
    assert {path.name for path in tmp_path.rglob("*")} == {
        "cohort.bed",
        "cohort.bim",
        "cohort.fam",
        "w.txt",
        "s.tsv",
        "tmp",
    }


def test_command_needs_no_java_by_default_and_logs_its_stages(tmp_path):
    write_bed(tmp_path / "cohort", [[2, 1, 0]])
    write_weights(tmp_path / "w.txt", make_variant_table(1), [0.5])
    arguments = ["score", "cohort.bed", "--weights", "w.txt", "--out", "s.tsv", "--verbose"]

    result = run_cli_process(tmp_path, *arguments, JAVA_HOME=str(tmp_path))

    assert result.returncode == 0
    assert not list((tmp_path / "tmp").iterdir())
    assert "Executor: local" in result.stderr
    assert "Scoring: finished in" in result.stderr
    assert pl.read_csv(tmp_path / "s.tsv", separator="\t")["w"].to_list() == [1, 0.5, 0]


def test_embedded_session_listens_on_loopback_only(spark):
    import psutil

    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    listening_hosts = {
        connection.laddr.ip
        for process in processes
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    }

    assert listening_hosts
    assert listening_hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_create_directory_deletes_directory_of_exited_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    active_directory = temporary.create_directory()

    subprocess.run(
        [sys.executable, "-c", "from prs_spark import temporary; temporary.create_directory()"], check=True
    )

    assert len(list(tmp_path.iterdir())) == 2

    new_directory = temporary.create_directory()

    assert set(map(str, tmp_path.iterdir())) == {active_directory, new_directory}


def test_worker_freezes_imported_objects_for_garbage_collection(spark):
    def get_unfrozen_fraction(_):
        import gc

        return len(gc.get_objects()) / (len(gc.get_objects()) + gc.get_freeze_count())

    unfrozen_fractions = [
        fraction
        for _ in range(4)
        for fraction in as_executor(spark).map_tasks([0, 1]).map(get_unfrozen_fraction).collect()
    ]

    assert min(unfrozen_fractions) < 0.5
