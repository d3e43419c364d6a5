"""Running or planning a pipeline's steps, and writing the run record."""

import os
import platform
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from prs_spark import temporary
from prs_spark.arguments.path_conflicts import validate_disjoint_paths
from prs_spark.datasets.loader import find_dataset
from prs_spark.datasets.summary import CommandResult
from prs_spark.engine.run_records import redact_run_records, write_json
from prs_spark.errors import InputError, SparkRequiredError
from prs_spark.formats.output import is_table_file, validate_output_path
from prs_spark.pipeline.definition import PipelineDefinition, PipelineStep, name_step_in_errors, read_pipeline
from prs_spark.pipeline.estimate import StepCostEstimator
from prs_spark.pipeline.file_versions import FileVersionCache
from prs_spark.pipeline.issue_history import partition_new_and_known_issues
from prs_spark.pipeline.state import StepState, resolve_input
from prs_spark.runtime.executor import Executor
from prs_spark.store.redaction import SampleIdRedactor
from prs_spark.store.transaction import RUN_RECORD_DIRECTORIES, STEP_FINGERPRINT


@dataclass(repr=False)
class PipelineResult(CommandResult):
    """The result of `run`.

    Attributes:
        label: The path of the pipeline file.
        summary: The status of each step, with the run's warnings and problems, or a dry run's estimates.
        record: The full run record, as written to the run's JSON file.
    """

    label: str
    summary: dict[str, Any]
    record: dict[str, Any]
    kind: str = "pipeline"


def run_pipeline(
    executor: Executor, pipeline_path: str, dry_run: bool, core_count: int | None, summary_path: str | None
) -> PipelineResult:
    """Run the out-of-date steps of a pipeline, and write the run record, even if a step fails.

    Args:
        executor: Runs the steps' tasks.
        pipeline_path: The TOML file.
        dry_run: Whether to only validate the inputs and estimate the cost.
        core_count: The number of cores that a dry run plans for. Default: the executor's.
        summary_path: An additional file to write the run record to.
    """
    started_at = datetime.now(UTC)
    record_paths = [validate_output_path(summary_path, overwrite=True)] if summary_path else []
    record: dict[str, Any] = {
        "pipeline": pipeline_path,
        "status": "failed",
        "started": started_at.isoformat(timespec="seconds"),
    }
    record["versions"] = {
        package: version(package) for package in ("prs-spark", "numpy", "numba", "pyarrow", "polars")
    }
    record["versions"] |= {"python": platform.python_version(), "spark": executor.spark_version}
    record["steps"] = []
    start_time = time.monotonic()
    redactor = SampleIdRedactor(())
    try:
        pipeline = read_pipeline(executor, pipeline_path)
        # The summary file is always overwritten, so no step may read or write it. It is removed from
        # `record_paths` during that check, so that the `finally` clause does not write it after a conflict.
        summary_paths = record_paths
        record_paths = []
        step_paths = [path for step in pipeline.steps for path in (*step.input_paths, *step.output_paths)]
        validate_disjoint_paths(step_paths, summary_paths)
        record_paths += summary_paths
        if dry_run:
            record["cores"] = core_count or executor.parallelism
            record |= {
                "steps": list(_plan_steps(executor, pipeline, pipeline_path, record["cores"])),
                "status": "planned",
            }
        else:
            run_id = f"{started_at:%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:6]}"
            record_paths += [
                validate_output_path(f"{pipeline.output_directory}/_runs/{file_stem}.json", overwrite=True)
                for file_stem in (run_id, "_latest")
            ]
            try:
                _execute_steps(executor, pipeline, pipeline_path, record["steps"])
            finally:
                redactor = _collect_withdrawals(executor, pipeline)
                redact_run_records(f"{pipeline.output_directory}/_runs", redactor)
            new_problems, known_problems = partition_new_and_known_issues(
                pipeline.output_directory, redactor.redact_json(record["steps"])
            )
            record |= {
                "problems": new_problems,
                "known_problems": known_problems,
                "status": "partial" if new_problems else "done",
            }
    except BaseException as error:
        record["error"] = str(error) or type(error).__name__
        if isinstance(error, SparkRequiredError) and executor.restarts_on_spark:
            record_paths = []  # the restarted run on Spark writes the record
        raise
    finally:
        record["seconds"] = round(time.monotonic() - start_time, 1)
        for record_path in record_paths:
            write_json(record_path, redactor.redact_json(record))
    return PipelineResult(pipeline_path, _build_run_summary(pipeline, record, record_paths), record)


def _collect_withdrawals(executor: Executor, pipeline: PipelineDefinition) -> SampleIdRedactor:
    """Return a redactor for the IDs of all samples withdrawn from any dataset that `pipeline` writes."""
    iid_hashes = set[int]()
    for target_path in {step.target_path for step in pipeline.steps if step.spec.records_withdrawals}:
        with suppress(InputError):  # the step itself reports a target that cannot be opened
            if not is_table_file(target_path) and (dataset := find_dataset(executor, target_path)):
                iid_hashes |= SampleIdRedactor.from_dataset(dataset).iid_hashes
    return SampleIdRedactor(iid_hashes)


def _create_step_record(step: PipelineStep, status: str) -> dict[str, Any]:
    return {
        "name": step.name,
        "command": step.command_name,
        "status": status,
        "options": step.options,
        "target": step.target_path,
    }


def _execute_steps(
    executor: Executor, pipeline: PipelineDefinition, pipeline_path: str, step_records: list[dict[str, Any]]
) -> None:
    """Run each out-of-date step in order, and append every step's record to `step_records`.

    A record is appended as "failed" before its step starts, so the caller has it if the step raises.
    """
    temporary.remove_abandoned_directories(f"{pipeline.output_directory}/_work")
    # Check all external inputs first, so that a missing file is not reported after hours of earlier steps.
    produced_paths: set[str] = set()
    for step in pipeline.steps:
        with name_step_in_errors(pipeline_path, step.name):
            for input_path in step.input_paths - produced_paths:
                resolve_input(executor, input_path)
        produced_paths.update(step.output_paths)
    version_cache = FileVersionCache(executor, pipeline.output_directory, dry_run=False)
    for step in pipeline.steps:
        step_record = _create_step_record(step, "failed")
        step_records.append(step_record)
        with name_step_in_errors(pipeline_path, step.name):
            start_time = time.monotonic()
            state = StepState.from_step(executor, step, pipeline.output_directory, version_cache)
            step_record["inputs"] = state.input_versions
            summary = state.get_up_to_date_summary()
            status = "skipped"
            if summary is None:
                summary = _execute_step(executor, state)
                status = "done"
            # Run records persist after a withdrawal, so they omit the sample IDs in `not_found`.
            summary = {key: value for key, value in summary.items() if key != "not_found"}
            step_record |= {
                "status": status,
                "summary": summary,
                "seconds": round(time.monotonic() - start_time, 1),
            }


def _execute_step(executor: Executor, state: StepState) -> dict[str, Any]:
    """Call the step's command and return its summary.

    Context variables pass the step's fingerprint and the directory of run records to the command's commit.
    """
    options = state.resolve_options()
    fingerprint_token = STEP_FINGERPRINT.set(state.fingerprint)
    directories_token = RUN_RECORD_DIRECTORIES.set((os.path.dirname(state.state_path),))
    try:
        state.write_state_file(None)
        summary: dict[str, Any] = state.step.function(executor, **options).summary
    finally:
        STEP_FINGERPRINT.reset(fingerprint_token)
        RUN_RECORD_DIRECTORIES.reset(directories_token)
    state.write_state_file(summary)
    return summary


def _plan_steps(
    executor: Executor, pipeline: PipelineDefinition, pipeline_path: str, core_count: int
) -> Iterator[dict[str, Any]]:
    """Yield each step's record for a dry run: "skipped", or "to run" with its cost on `core_count` cores."""
    estimator = StepCostEstimator(executor, core_count)
    stale_paths = set[str]()  # outputs that an earlier step will write
    replaced_paths = set[str]()  # the subset that it will overwrite instead of extending
    version_cache = FileVersionCache(executor, pipeline.output_directory, dry_run=True)
    for step in pipeline.steps:
        step_record = _create_step_record(step, "skipped")
        state = None
        with name_step_in_errors(pipeline_path, step.name):
            # Importing a cohort's first batch again discards the appended batches, so their steps rerun too.
            if step.input_paths & stale_paths or step.target_path in replaced_paths:
                for input_path in step.input_paths - stale_paths:
                    resolve_input(executor, input_path)
            else:
                state = StepState.from_step(executor, step, pipeline.output_directory, version_cache)
            if state and state.get_up_to_date_summary() is not None:
                estimator.register_skipped_step(step)
            else:
                if state:
                    state.resolve_options()  # raises if the step may not overwrite its output
                step_record |= {"status": "to run", **estimator.estimate_step(step)}
                stale_paths.update(step.output_paths)
                if step.replaces_output:
                    replaced_paths.update(step.output_paths)
        yield step_record


def _format_approximate(value: float) -> str:
    """Format an estimate to two significant digits, as in "about 1.5" or "under 0.01"."""
    return f"about {float(f'{value:.2g}'):g}" if value >= 0.01 else "under 0.01"


def _format_cost(*step_records: dict[str, Any]) -> str:
    """Format the total estimated core-hours and storage of `step_records`."""
    core_hours = _format_approximate(sum(record.get("core_hours", 0) for record in step_records))
    gigabytes = _format_approximate(sum(record.get("gigabytes", 0) for record in step_records))
    return f"{core_hours} core-hours and {gigabytes} GB"


def _format_step_summary(step_record: dict[str, Any]) -> str:
    """Format a step's command, target and status on one line, with its duration or its estimated cost."""
    status = step_record["status"]
    text = f"{step_record['command']} to {step_record['target']}, {status}"
    if status == "to run":
        text += f", {_format_cost(step_record)}"
    elif status == "done":
        text += f" in {step_record.get('seconds')} s"
    if task_plan := step_record.get("plan"):
        shuffled_gigabytes = _format_approximate(task_plan["shuffled_gigabytes"])
        minutes = _format_approximate(task_plan["minutes"])
        text += f"; {task_plan['tasks']:,} tasks shuffle {shuffled_gigabytes} GB, in {minutes} minutes"
    return text


def _build_run_summary(
    pipeline: PipelineDefinition, record: dict[str, Any], record_paths: list[str]
) -> dict[str, Any]:
    """Condense a run `record` into the printed summary.

    Except in a dry run, the last two `record_paths` are the run's timestamped record and _latest.json.
    """
    step_records = record["steps"]
    step_summaries = {step["name"]: _format_step_summary(step) for step in step_records}
    if record["status"] == "planned":
        return {"cores": record["cores"], "steps": step_summaries, "in_all": _format_cost(*step_records)}
    reporting_names = {step.name for step in pipeline.steps if step.spec.reports_changes}
    changes_by_step = {
        step["name"]: step["summary"]["changes"]
        for step in step_records
        if step["status"] == "done" and step["name"] in reporting_names and "changes" in step["summary"]
    }
    # An export repeats the warnings of its scores, so each warning is listed under the first step that has
    # it.
    first_step_by_warning = {
        warning: step["name"]
        for step in step_records[::-1]
        for warning in step["summary"].get("warnings", [])
    }
    warnings = [f"{step_name}: {warning}" for warning, step_name in reversed(first_step_by_warning.items())]
    return {
        "steps": step_summaries,
        **({"changes": changes_by_step} if changes_by_step else {}),
        "warnings": warnings + record["known_problems"],
        "problems": record["problems"],
        "record": record_paths[-2],
    }
