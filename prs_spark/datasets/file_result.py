"""The result of a command that writes files instead of a dataset."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from prs_spark.datasets.summary import CommandResult


@dataclass(repr=False)
class FileResult(CommandResult):
    """The result of a command that writes files, such as `explain` or `risk`.

    Attributes:
        kind: The type of the result.
        label: Its name in messages.
        summary: The summary that the command prints, as a dictionary.
        table: The data of the files, as a polars DataFrame.
    """

    kind: str
    label: str
    summary: dict[str, Any]
    table: pl.DataFrame
