"""The child process of steps.py: runs a pickled plan in one session of the `prs_spark` on PYTHONPATH.

Appends one JSON line for each step to --results. It imports no generator, so its memory is the product's.
"""

import gc
import json
import pickle
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from common import (
    PeakMemoryMonitor,
    Session,
    clear_directory,
    create_executor,
    get_machine_cpu_seconds,
    parse_arguments,
    print_measurements,
    time_call,
    warm_page_cache,
)
from step_plan import Call, PlannedStep, Step, StoredDataset

import prs_spark


class StepRunner:
    """Runs steps on `executor`, with their stored datasets and outputs in `directory`."""

    def __init__(self, executor: Session, directory: Path) -> None:
        self._executor = executor
        self._directory = directory
        self._output_directory = directory / "outputs"

    def warm_up(self, step: PlannedStep) -> None:
        """Run the tiny variant of `step`, and create the stored datasets of the timed one."""
        self._bind_step(step.warm_up)()
        self._bind_step(step.timed)

    def measure_step(self, step: Step) -> dict[str, float]:
        """Return the measurements of one run of `step`. A run that compiles a kernel is repeated."""
        action = self._bind_step(step)
        for argument in (*action.args, *action.keywords.values()):
            if isinstance(argument, Path) and argument.exists():
                warm_page_cache(argument)
        gc.collect()
        with PeakMemoryMonitor(psutil.Process()) as idle:
            time.sleep(0.15)
        kernel_count = count_compiled_kernels()
        with PeakMemoryMonitor(psutil.Process()) as peak:
            cpu_before = get_machine_cpu_seconds()
            step_seconds = time_call(action)
            busy_cores = (get_machine_cpu_seconds() - cpu_before) / step_seconds
        clear_directory(self._output_directory)
        if count_compiled_kernels() > kernel_count:
            return self.measure_step(step)
        peak_gb = max(peak.total_gb, idle.total_gb)
        return {
            "seconds": step_seconds,
            "busy_cores": busy_cores,
            "peak_gb": peak_gb,
            "idle_gb": idle.total_gb,
        }

    def _bind_step(self, step: Step) -> partial:
        clear_directory(self._output_directory).mkdir()
        action = self._bind_call(step.call)
        return partial(action, out=self._output_directory / step.output_name) if step.output_name else action

    def _bind_call(self, call: Call) -> partial:
        function: Callable = getattr(prs_spark, call.function)
        options = {name: self._resolve_argument(value) for name, value in call.options.items()}
        return partial(function, self._executor, *map(self._resolve_argument, call.arguments), **options)

    def _resolve_argument(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._resolve_argument(item) for item in value]
        if not isinstance(value, StoredDataset):
            return value
        path = self._directory / value.name
        marker = path.with_name(f"{path.name}.complete")
        if not marker.exists():
            clear_directory(path).parent.mkdir(exist_ok=True)
            for call in value.calls:
                self._bind_call(call)(out=path)
            marker.touch()
        return path


def count_compiled_kernels() -> int:
    return len(list(Path(prs_spark.__file__).parent.rglob("*.nbc")))


def main() -> None:
    options = parse_arguments(__doc__, plan=Path(), results=Path(), runs=1)
    print(f"{Path(prs_spark.__file__).parent}, executor {options.executor}", flush=True)
    runner = StepRunner(create_executor(), options.data)
    for step in pickle.loads(options.plan.read_bytes()):
        try:
            measurements = {"setup_seconds": time_call(partial(runner.warm_up, step))}
            runs = [runner.measure_step(step.timed) for _ in range(options.runs)]
            measurements |= min(runs, key=lambda run: run["seconds"], default={})
            print_measurements(f"{step.name} ({step.timed.size})", **measurements)
        except Exception:
            measurements = {}
            print(f"{step.name} failed:\n{traceback.format_exc(-3)}", flush=True)
        with options.results.open("a") as file:
            file.write(json.dumps({"name": step.name, **measurements}) + "\n")


if __name__ == "__main__":
    main()
