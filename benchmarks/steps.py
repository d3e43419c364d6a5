"""One step of each workload in a warm session: its seconds, busy cores and peak memory, as a Markdown table.

--against names another checkout, which runs the same steps on the same files, on --baseline's executor.
--parts takes step names or their prefixes, such as fit. --scale multiplies the work. --runs reports the
fastest of that many runs. "--prepare files" only generates the input files, and "--prepare datasets" also
creates each checkout's stored datasets and compiles its kernels. All are cached in DATA/steps.

Each checkout runs its steps in one session, so a step's peak memory includes what earlier steps left
allocated, which the table gives as idle memory. Select a single step to measure it alone.
"""

import json
import os
import pickle
import subprocess
import sys
import traceback
from argparse import Namespace
from pathlib import Path

from common import parse_arguments
from step_plan import PlannedStep

type Results = dict[str, dict[str, float]]  # measurements by step name; a failed step has none

WARM_UP_SCALE = 1 / 1024


def plan_steps(options: Namespace) -> tuple[list[PlannedStep], list[str]]:
    """Generate the selected steps' files. Return those steps, and the names of those that failed."""
    # The generators' spawned processes import this module, and do not need these.
    from step_definitions import STEPS
    from step_inputs import StepInputs

    for prefix in options.parts:
        if not any(name.startswith(prefix) for name in STEPS):
            sys.exit(f"--parts {prefix} matches no step. The steps are: {', '.join(STEPS)}.")
    inputs = [StepInputs(options.data.resolve(), scale) for scale in (WARM_UP_SCALE, options.scale)]
    steps = []
    failed_names = []
    for name, define_step in STEPS.items():
        if name.startswith(tuple(options.parts)):
            try:
                steps.append(PlannedStep(name, *map(define_step, inputs)))
            except Exception:
                print(f"Generating the inputs of {name} failed:\n{traceback.format_exc()}", flush=True)
                failed_names.append(name)
    return steps, failed_names


def run_checkout(
    checkout: Path, executor: str, directory: Path, steps: list[PlannedStep], run_count: int
) -> Results:
    """Run `steps` in a process of `checkout`. If a step kills the process, the later ones get a new one."""
    directory.mkdir(parents=True, exist_ok=True)
    plan_file = directory / "plan.pickle"
    results_file = directory / "results.jsonl"
    results_file.write_text("")
    command = [sys.executable, Path(__file__).resolve().with_name("step_runner.py"), "--data", directory]
    command += ["--executor", executor, "--plan", plan_file, "--results", results_file]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    results: Results = {}
    while pending := [step for step in steps if step.name not in results]:
        plan_file.write_bytes(pickle.dumps(pending))
        process = subprocess.run([*command, "--runs", str(run_count)], cwd=directory, env=environment)
        results |= {row.pop("name"): row for row in map(json.loads, results_file.read_text().splitlines())}
        if crashed := next((step.name for step in pending if step.name not in results), None):
            print(f"{crashed} failed: the process exited with status {process.returncode}.", flush=True)
            results[crashed] = {}
    return results


def format_table(steps: list[PlannedStep], current: Results, baseline: Results | None) -> str:
    """Return the Markdown table. With a `baseline`, failures come first, and then the highest time ratios."""
    columns = {"seconds": "Seconds", "busy_cores": "Busy cores", "peak_gb": "Peak GB", "idle_gb": "Idle GB"}
    header = ["Step", "Size", *columns.values()]
    if baseline:
        header += ["Baseline seconds", "Baseline busy cores", "Baseline peak GB", "Ratio of seconds"]
    rows = []
    for step in steps:
        values = [current[step.name].get(key) for key in columns]
        ratio = None
        if baseline:
            baseline_values = [baseline[step.name].get(key) for key in ("seconds", "busy_cores", "peak_gb")]
            ratio = values[0] / baseline_values[0] if values[0] and baseline_values[0] else None
            values += [*baseline_values, ratio]
        cells = ["failed" if value is None else f"{value:.2f}" for value in values]
        rows.append((ratio or float("inf"), [step.name, step.timed.size, *cells]))
    rows.sort(key=lambda row: -row[0])
    lines = [header, ["---"] * len(header), *(cells for _, cells in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main() -> None:
    options = parse_arguments(
        __doc__, parts=[""], against="", baseline="local", scale=1.0, runs=1, prepare=""
    )
    if options.prepare not in ("", "files", "datasets"):
        sys.exit(f"--prepare must be files or datasets, not {options.prepare}.")
    steps, failed_names = plan_steps(options)
    checkouts = {"current": (Path(__file__).resolve().parents[1], options.executor)}
    if options.against:
        checkouts["baseline"] = (Path(options.against), options.baseline)
    results = {}
    run_count = 0 if options.prepare else options.runs
    for label, (checkout, executor) in checkouts.items() if options.prepare != "files" else ():
        directory = options.data.resolve() / "steps" / label
        results[label] = run_checkout(checkout, executor, directory, steps, run_count)
        failed_names += [
            f"{name} ({label})" for name, measurements in results[label].items() if not measurements
        ]
    if not options.prepare:
        print(format_table(steps, results["current"], results.get("baseline")))
    if failed_names:
        sys.exit(f"Failed steps: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
