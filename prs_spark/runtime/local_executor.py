"""Running tasks on this machine, on `concurrent.futures`, without a JVM."""

import logging
import os
import pickle
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, Self

import cloudpickle
import pyarrow as pa
from threadpoolctl import threadpool_limits

from prs_spark.errors import InputError, SparkRequiredError, require
from prs_spark.runtime.executor import Executor, ProgressCounter, TaskGraph
from prs_spark.runtime.machine import get_configured_core_count, get_machine_core_count
from prs_spark.runtime.record_batches import split_by_key
from prs_spark.runtime.workers import raise_mmap_threshold
from prs_spark.spill import ByteSpillBuffer

logger = logging.getLogger(__name__)

_SHUFFLE_MEMORY_BYTES = 256 << 20
_WORKER_IDLE_SECONDS = 10  # after which a worker process exits, also if the driver was killed
_CANCEL_EVENT = ContextVar[threading.Event | None]("CANCEL_EVENT", default=None)  # of the thread's stage


class LocalExecutor(Executor):
    """Runs tasks on threads, since the kernels release the GIL, and on processes for tasks that do not.

    Args:
        cores: The number of concurrent tasks. Default: PRS_SPARK_CORES, or all cores.
        pool: `threads` or `processes`, for all tasks. Default: PRS_SPARK_POOL, or chosen per task graph.
    """

    name = "local"
    spark_version = None
    has_shared_mounts = True
    has_shared_local_disk = True

    def __init__(self, cores: int | None = None, pool: str | None = None) -> None:
        self._core_count = cores or get_configured_core_count(get_machine_core_count())
        self._pool_type = pool or os.environ.get("PRS_SPARK_POOL") or None
        require(
            self._pool_type in (None, "threads", "processes"),
            f"PRS_SPARK_POOL is {self._pool_type!r}. Set it to threads or processes.",
        )
        self._submitted_count = self._finished_count = 0

    @property
    def parallelism(self) -> int:
        return self._core_count

    @property
    def spark(self) -> NoReturn:
        raise SparkRequiredError(
            "This needs Spark: a DataFrame, a table of genotypes, or a dataset that only Spark can read. Use "
            "--executor spark, or in Python pass prs_spark.get_session()."
        )

    def get_spark_conf(self, key: str, default: str) -> str:
        return default

    def map_tasks(self, task_parameters: Sequence[Any], holds_gil: bool = False) -> TaskGraph:
        pickled_parameters = [pickle.dumps(parameter, protocol=5) for parameter in task_parameters]
        task_graph = LocalTaskGraph(
            self, _load_parameter, pickled_parameters, self._pool_type == "processes" and self._core_count > 1
        )
        return task_graph.mark_gil_bound() if holds_gil else task_graph

    @property
    def may_use_processes(self) -> bool:
        return self._pool_type != "threads" and self._core_count > 1

    def create_progress_counter(self) -> ProgressCounter:
        finished_before = self._finished_count
        return lambda: (self._finished_count - finished_before, self._submitted_count - finished_before)

    def run_tasks(
        self, task_graph: "LocalTaskGraph", consume_items: Callable[[Iterable[Any]], Any]
    ) -> list[Any]:
        """Run `task_graph`, and return the result of `consume_items` on each task's items.

        The first failure cancels the other tasks, and is raised.
        """
        pickled_function = cloudpickle.dumps(task_graph.task_function, protocol=5)
        pool_name = "processes" if task_graph.uses_processes else "threads"
        logger.debug("Running %d tasks on %d %s", len(task_graph.task_inputs), self._core_count, pool_name)
        cancel_event = threading.Event()
        self._submitted_count += len(task_graph.task_inputs)
        raise_mmap_threshold()
        with threadpool_limits(1), self._open_pool(task_graph, cancel_event) as pool:
            if task_graph.uses_processes:
                task_futures = [
                    pool.submit(_run_in_process, pickled_function, task_input)
                    for task_input in task_graph.task_inputs
                ]
            else:
                run_task = partial(_run_in_thread, pickled_function, consume_items, cancel_event)
                task_futures = [pool.submit(run_task, task_input) for task_input in task_graph.task_inputs]
            for future in futures.as_completed(task_futures):
                future.result()
                self._finished_count += 1
        pa.default_memory_pool().release_unused()
        results = [future.result() for future in task_futures]
        return list(map(consume_items, results)) if task_graph.uses_processes else results

    @contextmanager
    def _open_pool(
        self, task_graph: "LocalTaskGraph", cancel_event: threading.Event
    ) -> Iterator[futures.Executor]:
        """Yield a pool whose tasks have all ended on exit, so that none writes while the caller cleans up."""
        if not task_graph.uses_processes:
            pool = futures.ThreadPoolExecutor(self._core_count, "prs-spark-task")
            try:
                yield pool
            finally:
                cancel_event.set()
                pool.shutdown(cancel_futures=True)
            return
        # Unlike the standard pool, loky neither forks a threaded process nor imports the user's script again.
        import loky

        process_pool = loky.get_reusable_executor(
            self._core_count, timeout=_WORKER_IDLE_SECONDS, env=dict(os.environ)
        )
        try:
            yield process_pool
        except BaseException as error:
            process_pool.shutdown(kill_workers=True)
            if isinstance(error, futures.BrokenExecutor):
                raise InputError(
                    "A worker process died, from lack of memory or on a corrupt input file. Allow 1 GB for "
                    "each core or lower PRS_SPARK_CORES, and check the input."
                ) from error
            raise


@dataclass(frozen=True)
class LocalTaskGraph(TaskGraph):
    executor: LocalExecutor
    task_inputs: Sequence[Any]  # one for each task
    uses_processes: bool = False

    def map_partitions(self, function: Callable[[Iterable[Any]], Iterable[Any]]) -> Self:
        return super().map_partitions(lambda items: function(_stop_when_cancelled(items)))

    def mark_gil_bound(self) -> Self:
        if self.executor.may_use_processes and len(self.task_inputs) > 1:
            return replace(self, uses_processes=True)
        return self

    def collect(self) -> list[Any]:
        return [item for items in self.executor.run_tasks(self, list) for item in items]

    def group_by_key(
        self,
        schema: pa.Schema,
        key_column: str,
        sort_columns: Sequence[str],
        group_count: int,
        task_count: int,
    ) -> TaskGraph:
        spill_buffer = ByteSpillBuffer(_SHUFFLE_MEMORY_BYTES)
        lock = threading.Lock()

        def store_chunks(batches: Iterable[pa.RecordBatch]) -> list[tuple[tuple[int, ...], int]]:
            """Buffer each chunk of consecutive rows with equal keys, and return its keys and buffer index."""
            entries = []
            for batch in batches:
                for chunk in split_by_key(batch.cast(schema), key_column, *sort_columns):
                    serialised_chunk = chunk.serialize()
                    with lock:
                        keys = tuple(chunk[name][0].as_py() for name in (key_column, *sort_columns))
                        entries.append((keys, len(spill_buffer)))
                        spill_buffer.append(serialised_chunk)
            return entries

        def load_chunk(index: int) -> pa.RecordBatch:
            with lock:
                return pa.ipc.read_record_batch(pa.py_buffer(spill_buffer[index]), schema)

        entries = [
            entry for task_entries in self.executor.run_tasks(self, store_chunks) for entry in task_entries
        ]
        groups_by_task = [defaultdict[int, list[int]](list) for _ in range(task_count)]
        for (group, *_), index in sorted(entries, key=lambda entry: entry[0]):
            groups_by_task[group * task_count // group_count][group].append(index)
        return LocalTaskGraph(
            self.executor, _iter_groups, [(groups, load_chunk) for groups in groups_by_task]
        )


def _load_parameter(pickled: bytes) -> list[Any]:
    return [pickle.loads(pickled)]


def _iter_groups(
    task_input: tuple[dict[int, list[int]], Callable[[int], pa.RecordBatch]],
) -> Iterator[tuple[int, Iterator[pa.RecordBatch]]]:
    """Yield each group of a shuffle task with its batches, which are loaded lazily from the spill buffer."""
    chunk_indices_by_group, load_chunk = task_input
    return ((group, map(load_chunk, indices)) for group, indices in chunk_indices_by_group.items())


def _stop_when_cancelled(items: Iterable[Any]) -> Iterator[Any]:
    """Yield `items`, but raise `CancelledError` once this thread's stage is cancelled."""
    cancel_event = _CANCEL_EVENT.get()
    for item in items:
        if cancel_event and cancel_event.is_set():
            raise futures.CancelledError
        yield item
        del item  # release it before the next item is computed


def _run_in_thread(
    pickled_function: bytes,
    consume_items: Callable[[Iterable[Any]], Any],
    cancel_event: threading.Event,
    task_input: Any,
) -> Any:
    _CANCEL_EVENT.set(cancel_event)
    return consume_items(pickle.loads(pickled_function)(task_input))


def _run_in_process(pickled_function: bytes, task_input: Any) -> list[Any]:
    task_function = pickle.loads(pickled_function)
    raise_mmap_threshold()
    with threadpool_limits(1):
        return list(task_function(task_input))
