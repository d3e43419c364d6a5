"""spark-submit to a master and two workers, as described in docs/clusters.md."""

import re
import shlex
import subprocess
import sys
import time
import venv
from contextlib import suppress

import psutil
from processes import PROJECT_ROOT, assert_same_scores, start_process, write_pipeline
from servers import (
    FAST_JVM_START_OPTION,
    HOST,
    SPARK_HOME,
    SPARK_SUBMIT,
    start_standalone_cluster,
    to_conf_arguments,
    wait_until,
)

from prs_spark.runtime.environment_archive import pack_environment


def has_python_worker(process):
    """Return whether `process` has a live PySpark daemon among its descendants."""
    with suppress(psutil.Error):
        live_children = [child for child in process.children(True) if child.status() != psutil.STATUS_ZOMBIE]
        return any("pyspark.daemon" in child.cmdline() for child in live_children)


def kill_executor_during_task(workers, log_path):
    """Kill one executor of `workers`, after suspending its Python workers so that a task is in progress."""
    executors = [executor for worker in workers for executor in psutil.Process(worker.pid).children()]
    target_executor = next(filter(has_python_worker, executors))
    executor_id = target_executor.cmdline()[target_executor.cmdline().index("--executor-id") + 1]
    python_workers = target_executor.children(True)
    for python_worker in python_workers:
        python_worker.suspend()

    def get_unfinished_task_ids():
        text = log_path.read_text()
        started_task_ids = re.findall(rf"Starting task .*\(TID (\d+)\).*executor {executor_id},", text)
        return set(started_task_ids) - set(re.findall(r"Finished task .*\(TID (\d+)\)", text))

    def get_stalled_task_ids():
        earlier_task_ids = get_unfinished_task_ids()
        time.sleep(5)
        return earlier_task_ids & get_unfinished_task_ids()

    wait_until(get_stalled_task_ids, 600)
    for process in [target_executor, *python_workers]:
        process.kill()


def test_packed_environment_gives_local_scores_when_an_executor_is_killed(local_run, tmp_path):
    venv.create(tmp_path / "bare")
    python = tmp_path / "bare/bin/python"

    for name in ("prs_spark", "numpy"):
        assert subprocess.run([python, "-Ic", f"import {name}"], capture_output=True).returncode

    settings = {
        "spark.pyspark.python": python,
        "spark.pyspark.driver.python": sys.executable,
        "spark.executor.cores": 1,
        "spark.executor.extraJavaOptions": FAST_JVM_START_OPTION,
        "spark.driver.host": HOST,
        "spark.ui.enabled": "false",
    }
    options = [
        "--properties-file",
        PROJECT_ROOT / "conf/cluster.conf",
        "--driver-java-options",
        FAST_JVM_START_OPTION,
    ]
    options += [*to_conf_arguments(settings), *shlex.split(pack_environment(str(tmp_path / "packed")))]
    pipeline_path = write_pipeline(tmp_path / "p.toml", local_run.input_directory, tmp_path / "out")
    log_path = tmp_path / "run.log"

    with start_standalone_cluster(tmp_path) as (url, workers):
        command = [SPARK_SUBMIT, "--master", url, *options, PROJECT_ROOT / "jobs/pipeline.py", pipeline_path]
        with start_process(log_path, *command, SPARK_HOME=str(SPARK_HOME)) as driver:
            worker_processes = [psutil.Process(worker.pid) for worker in workers]
            wait_until(
                lambda: any(map(has_python_worker, worker_processes)) or driver.poll() is not None, 600
            )
            assert driver.poll() is None, log_path.read_text()[-5000:]
            kill_executor_during_task(workers, log_path)
            assert driver.wait(1200) == 0, log_path.read_text()[-5000:]
    assert "ExecutorLostFailure" in log_path.read_text()
    assert len(list(tmp_path.glob("[ab]/app-*/*/environment"))) == 3
    assert_same_scores(tmp_path / "out/scores.tsv", local_run.scores)
