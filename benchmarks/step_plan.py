"""The description of a step that steps.py pickles for step_runner.py, which may run another checkout."""

from dataclasses import dataclass
from typing import Any


class Call:
    """A call of `prs_spark.<function>`, without its executor and `out`. Arguments may be `StoredDataset`s."""

    def __init__(self, function: str, *arguments: Any, **options: Any) -> None:
        self.function = function
        self.arguments = arguments
        self.options = options


class StoredDataset:
    """The output of `calls`. Each checkout creates its own once, untimed, and caches it under `name`."""

    def __init__(self, name: str, *calls: Call) -> None:
        self.name = name
        self.calls = calls


@dataclass(frozen=True)
class Step:
    size: str  # for the report
    call: Call
    output_name: str | None = "output"  # the base name of `out`, or None if the function has no `out`


@dataclass(frozen=True)
class PlannedStep:
    name: str
    warm_up: Step
    timed: Step
