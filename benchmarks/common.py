"""Shared benchmark utilities: option parsing, timing, memory monitoring and BLAS kernel selection."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from threadpoolctl import threadpool_info

import prs_spark

type Session = Any  # a Spark session or an executor; older checkouts have no executor class

_SELECTED_OPTIONS = argparse.Namespace(executor="local")
CORE_COUNT = len(os.sched_getaffinity(0))
_SLOW_BLAS_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def parse_arguments(description: str | None, **defaults: Any) -> argparse.Namespace:
    """Parse the command line, which has one option for each key of `defaults`.

    If the environment sets variables that slow BLAS down, the script first restarts without them.
    """
    if any(name in os.environ for name in _SLOW_BLAS_VARIABLES):
        environment = {name: value for name, value in os.environ.items() if name not in _SLOW_BLAS_VARIABLES}
        os.execve(sys.executable, sys.orig_argv, environment)
    os.environ["PRS_SPARK_PROGRESS"] = "0"
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", type=Path, default=Path(__file__).parent / "data", help="directory that caches inputs"
    )
    parser.add_argument(
        "--executor",
        choices=("local", "spark", "spark-backend"),
        default="local",
        help="spark uses the Arrow backend, and spark-backend uses the Spark backend",
    )
    for name, value in defaults.items():
        is_list = isinstance(value, list)
        value_type = type(value[0] if is_list else value)
        parser.add_argument(f"--{name}", type=value_type, default=value, nargs="+" if is_list else None)
    options = parser.parse_args()
    options.data.mkdir(parents=True, exist_ok=True)
    _SELECTED_OPTIONS.executor = options.executor
    return options


def create_executor() -> Session:
    """Return the first argument of the API's functions, for the option --executor."""
    if _SELECTED_OPTIONS.executor == "local":
        return prs_spark.LocalExecutor()
    spark = prs_spark.get_session()
    spark.conf.set("spark.prs.directIO", _SELECTED_OPTIONS.executor == "spark")
    return spark


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def get_machine_cpu_seconds() -> float:
    """Return the CPU seconds of the whole machine, which include all worker processes."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def time_process(*command: object) -> float:
    """Run `command` and return its wall time in seconds. Exit with its output if it fails."""
    start = time.perf_counter()
    process = subprocess.run([str(argument) for argument in command], capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    return time.perf_counter() - start


def get_blas_kernel() -> str:
    """Return the OpenBLAS kernel that numpy selects. Debian's older OpenBLAS may not detect this CPU."""
    return next(pool["architecture"] for pool in threadpool_info() if pool["internal_api"] == "openblas")


def time_plink2(*options: object) -> float:
    command = ["plink2", "--threads", CORE_COUNT, "--memory", 6000, *options]
    return time_process("env", f"OPENBLAS_CORETYPE={get_blas_kernel()}", *command)


def time_r_script(rscript: str, script: str, *options: object) -> dict[str, float]:
    """Run `script` from this directory with one BLAS thread per worker, and return its seconds by step."""
    command = ["env", "OPENBLAS_NUM_THREADS=1", rscript, Path(__file__).with_name(script), *options]
    process = subprocess.run([str(argument) for argument in command], capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return {name: float(seconds) for name, seconds in re.findall(r"seconds (\S+) (\S+)", process.stdout)}


def time_prs_spark(*options: object) -> float:
    executor_options = [] if _SELECTED_OPTIONS.executor == "local" else ["--executor", "spark"]
    return time_process(sys.executable, "-m", "prs_spark", *options, *executor_options)


def list_files(path: Path) -> list[Path]:
    return [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]


def get_size_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in list_files(path))


def warm_page_cache(path: Path) -> None:
    """Flush pending writes and read `path` into the page cache, so that timings exclude disk waits."""
    os.sync()
    buffer = bytearray(1 << 22)
    for file_path in list_files(path):
        with file_path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def clear_directory(path: Path) -> Path:
    """Delete the directory `path` if it exists, and return `path`."""
    shutil.rmtree(path, ignore_errors=True)
    return path


def print_measurements(label: str, **measurements: float) -> None:
    print(f"{label}: " + ", ".join(f"{name} {value:.4g}" for name, value in measurements.items()), flush=True)


class SparkStageMonitor:
    """A context manager that records the tasks, shuffled bytes and times of Spark's Python stages."""

    def __init__(self, spark: Any) -> None:
        self._spark = spark

    def _list_stages(self) -> list[Any]:
        context, jvm = self._spark.sparkContext._jsc.sc(), self._spark._jvm
        context.listenerBus().waitUntilEmpty()
        no_quantiles = self._spark.sparkContext._gateway.new_array(jvm.double, 0)
        stages = context.statusStore().stageList(None, False, False, no_quantiles, jvm.java.util.ArrayList())
        return list(jvm.scala.jdk.javaapi.CollectionConverters.asJava(stages))

    def __enter__(self) -> "SparkStageMonitor":
        self._last_stage_id_before = max((stage.stageId() for stage in self._list_stages()), default=-1)
        return self

    def __exit__(self, *_: object) -> None:
        store, jvm = self._spark.sparkContext._jsc.sc().statusStore(), self._spark._jvm
        new_stages = [
            stage
            for stage in self._list_stages()
            if stage.stageId() > self._last_stage_id_before and stage.numCompleteTasks()
        ]
        format_graph = jvm.org.apache.spark.ui.scope.RDDOperationGraph.makeDotFile
        python_stages = [
            stage
            for stage in new_stages
            if "MapInArrow" in format_graph(store.operationGraphForStage(stage.stageId()))
        ]
        python_stages.sort(key=lambda stage: stage.stageId())
        self.task_counts = [stage.numTasks() for stage in python_stages]
        self.shuffled_bytes = [stage.shuffleWriteBytes() for stage in python_stages]
        self.task_seconds = sum(stage.executorRunTime() for stage in python_stages) / 1000
        intervals_ms = [
            (stage.submissionTime().get().getTime(), stage.completionTime().get().getTime())
            for stage in python_stages
        ]
        self.busy_seconds = sum(stop - start for start, stop in intervals_ms) / 1000


class PeakMemoryMonitor:
    """A context manager that records the peak resident memory of child processes and `driver_process`.

    `worker_gb` is the largest Spark worker, `driver_gb` is the driver with its JVM, and `python_gb` is the
    driver without it. `total_gb` is the sum over all processes, with shared libraries counted once.
    """

    def __init__(self, driver_process: psutil.Process | None = None) -> None:
        self._driver_processes = [driver_process] if driver_process else []

    def __enter__(self) -> "PeakMemoryMonitor":
        self.worker_gb = self.driver_gb = self.python_gb = self.total_gb = 0.0
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._poll_memory)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join()

    def _poll_memory(self) -> None:
        while not self._stop_event.wait(0.1):
            with suppress(psutil.Error):
                driver_gb = private_gb = shared_gb = 0.0
                for process in [*self._driver_processes, *psutil.Process().children(recursive=True)]:
                    if process.status() == psutil.STATUS_ZOMBIE:
                        continue
                    if "multiprocessing" in " ".join(process.cmdline()):
                        continue
                    memory = process.memory_info()
                    resident_gb = memory.rss / 1e9
                    private_gb += (memory.rss - memory.shared) / 1e9
                    shared_gb = max(shared_gb, memory.shared / 1e9)
                    if "pyspark.daemon" in process.cmdline():
                        self.worker_gb = max(self.worker_gb, resident_gb)
                    elif process.parent().name() != "java":  # excludes a JVM that is forking
                        driver_gb += resident_gb
                        self.python_gb = max(self.python_gb, resident_gb * (process.name() != "java"))
                self.driver_gb = max(self.driver_gb, driver_gb)
                self.total_gb = max(self.total_gb, private_gb + shared_gb)
