"""The interface through which commands run tasks. It is independent of storage."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

type Session = SparkSession | Executor  # the first argument of a public function
type ProgressCounter = Callable[[], tuple[int, int]]  # returns the counts of finished and submitted tasks

# Converts a large pickled closure to a DataFrame of byte offsets and chunks. A command that has a staging
# area sets this, to send the closure through storage.
CLOSURE_TRANSPORT = ContextVar[Callable[["Executor", bytes], "DataFrame"]]("CLOSURE_TRANSPORT")


@dataclass(frozen=True)
class TaskGraph(ABC):
    """A lazy computation: `task_function` runs once on each task's input, and yields that task's items."""

    executor: "Executor"
    task_function: Callable[[Any], Iterable[Any]]

    def map_partitions(self, function: Callable[[Iterable[Any]], Iterable[Any]]) -> Self:
        """Replace each task's items with the result of `function` on all of them, within the same task."""
        task_function = self.task_function
        return replace(self, task_function=lambda task_input: function(task_function(task_input)))

    def map(self, function: Callable[[Any], Any]) -> Self:
        """Replace each item with the result of `function` on it."""
        return self.map_partitions(lambda items: map(function, items))

    def mark_gil_bound(self) -> Self:
        """Declare that the tasks hold the GIL for long, so that the local executor runs them in processes."""
        return self

    def flat_map(self, function: Callable[[Any], Iterable[Any]]) -> Self:
        """Replace each item with the items that `function` yields for it."""
        return self.map_partitions(lambda items: (result for item in items for result in function(item)))

    @abstractmethod
    def collect(self) -> list[Any]:
        """Run the tasks, and return their items in the order of the tasks."""

    @abstractmethod
    def group_by_key(
        self,
        schema: pa.Schema,
        key_column: str,
        sort_columns: Sequence[str],
        group_count: int,
        task_count: int,
    ) -> "TaskGraph":
        """Shuffle the items, which are record batches of `schema`, into `task_count` new tasks.

        The values of `key_column` must be in `range(group_count)`. Each new item is a key and its batches,
        sorted by `sort_columns`. A task receives consecutive keys, so that the load is balanced and each task
        writes a contiguous key range.
        """


class Executor(ABC):
    """Runs task functions. Each task gets its own copy of its function and its parameter."""

    name: str
    restarts_on_spark = False  # whether the caller reruns a command that raises `SparkRequiredError`

    @property
    @abstractmethod
    def parallelism(self) -> int:
        """The number of tasks that can run concurrently."""

    @property
    @abstractmethod
    def spark(self) -> "SparkSession":
        """The Spark session, for operations that need one. Raises `SparkRequiredError` if there is none."""

    @property
    @abstractmethod
    def spark_version(self) -> str | None:
        """The version of Spark, or None if the tasks do not run on it."""

    @property
    @abstractmethod
    def has_shared_mounts(self) -> bool:
        """Whether a path without a scheme refers to a directory that the driver and all tasks mount."""

    @property
    @abstractmethod
    def has_shared_local_disk(self) -> bool:
        """Whether the driver and all tasks see this machine's disk."""

    @abstractmethod
    def get_spark_conf(self, key: str, default: str) -> str:
        """Return the Spark setting `key`."""

    @abstractmethod
    def map_tasks(self, task_parameters: Sequence[Any], holds_gil: bool = False) -> TaskGraph:
        """Return one task for each of `task_parameters`, whose only item is that parameter.

        Set `holds_gil` if the tasks spend long in Python code or in a library that keeps the GIL.
        """

    @abstractmethod
    def create_progress_counter(self) -> ProgressCounter:
        """Return a counter of the tasks that run from now on."""


def is_spark_frame(value: object) -> bool:
    """Return whether `value` is a Spark DataFrame, without importing pyspark."""
    return "pyspark.sql" in sys.modules and isinstance(value, sys.modules["pyspark.sql"].DataFrame)
