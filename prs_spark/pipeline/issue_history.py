"""Distinguishing a run's new problems from those that an earlier run reported.

A model catalog always has some file or model that cannot be scored. If that failed every nightly run, real
failures would go unnoticed. Such an issue is therefore reported as a problem once, and then as a warning.
"""

from typing import Any

from prs_spark.arguments.command import get_spec
from prs_spark.commands.registry import load_command
from prs_spark.engine.run_records import read_json, write_json


def partition_new_and_known_issues(
    output_directory: str, step_records: list[dict[str, Any]]
) -> tuple[list[str], list[str]]:
    """Split the problems of `step_records` into new ones, and ones that an earlier run already reported.

    Only problems of individual models can become known. The current ones are saved under `output_directory`
    for the next run. Each message is prefixed with the name of its step.
    """
    history_path = f"{output_directory}/_runs/_reported.json"
    reported_problems = set[str](read_json(history_path, []))
    model_messages = {
        message
        for step_record in step_records
        if _has_model_problems(step_record)
        for severity in ("problems", "warnings")
        for message in step_record["summary"].get(severity, [])
    }
    all_problems = []
    model_problems = []
    for step_record in step_records:
        messages = step_record["summary"].get("problems", [])
        if _has_model_problems(step_record):
            model_problems += [f"{step_record['name']}: {message}" for message in messages]
        else:  # an export or an evaluation repeats the problems of its scores
            messages = [message for message in messages if message not in model_messages]
        all_problems += [f"{step_record['name']}: {message}" for message in messages]
    if reported_problems != set(model_problems):
        write_json(history_path, model_problems)
    new_problems = [problem for problem in all_problems if problem not in reported_problems]
    known_problems = [problem for problem in all_problems if problem in reported_problems]
    return new_problems, known_problems


def _has_model_problems(step_record: dict[str, Any]) -> bool:
    """Return whether the step's command reports problems of individual models or scoring files."""
    return get_spec(load_command(step_record["command"])).has_model_problems
