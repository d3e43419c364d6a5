"""The result of `evaluate`."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from prs_spark.datasets.summary import CommandResult
from prs_spark.errors import require
from prs_spark.runtime.executor import Executor

MAX_REPORT_TABLE_ROWS = 100  # the maximum number of models or groups in a table of the report

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


@dataclass(repr=False)
class Evaluation(CommandResult):
    """The predictive accuracy of polygenic scores, as `evaluate` returns it.

    The functions of `prs_spark.plots` draw its figures.

    Attributes:
        summary: The summary that the command prints, including its `warnings` and `problems`.
        table: The metrics as a polars DataFrame, with estimates and 95% confidence intervals. `metrics` is
            the same table as a Spark DataFrame.
        ranking: The model names, best first.
        provenance: The inputs and options of the evaluation.
        headline: The name of the primary metric, if one trait was evaluated.
        associations: One row per trait and model, if several traits were evaluated. Otherwise None.
    """

    executor: Executor
    label: str
    summary: dict[str, Any]
    table: pl.DataFrame
    ranking: list[str]
    provenance: dict[str, Any]
    headline: str = ""
    associations: pl.DataFrame | None = None
    # The data of the figures, and the variant match reports, each by model name.
    rocs: dict[str, np.ndarray] = field(default_factory=dict)
    calibrations: dict[str, np.ndarray] = field(default_factory=dict)
    incidences: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    histograms: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    matches: dict[str, dict[str, Any]] = field(default_factory=dict)
    clouds: dict[str, np.ndarray] = field(default_factory=dict)  # by group: rows of PC1, PC2 and sample count
    best_model_problems: list[str] = field(default_factory=list)  # a subset of the summary's `problems`
    kind: str = "evaluation"

    @property
    def metrics(self) -> "DataFrame":
        """The metrics of `table` as a Spark DataFrame."""
        from prs_spark.runtime.spark_executor import arrow_to_spark_frame

        return arrow_to_spark_frame(
            self.executor.spark, self.table.to_arrow(compat_level=pl.CompatLevel.oldest())
        )

    def resolve_model_name(self, name: str | None) -> str:
        """Validate a model name, or choose the best model.

        Args:
            name: The name of an evaluated model, or None.

        Returns:
            `name`, or the first model of `ranking` if `name` is None.
        """
        require(
            name in (None, *self.ranking),
            f"There is no model {name}. Choose from: {', '.join(self.ranking[:10])}",
        )
        return name or self.ranking[0]
