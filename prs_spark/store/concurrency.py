"""Concurrent execution of the driver's independent I/O, which mostly waits for Spark or the network."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

from prs_spark.store.table_io import TableIO

_MAX_THREADS = 8


@contextmanager
def run_in_background[T](operations: Sequence[Callable[[], T]]) -> Iterator[list[Future[T]]]:
    """Start `operations` on threads, and yield their futures. On exit, none is running or will start."""
    pool = ThreadPoolExecutor(_MAX_THREADS, "prs-spark-io")
    try:
        yield [pool.submit(copy_context().run, operation) for operation in operations]
    finally:
        pool.shutdown(cancel_futures=True)


def run_independent_operations(io: TableIO, operations: Sequence[Callable[[], Any]]) -> list[Any]:
    """Return the results of `operations`, which run concurrently if `io` has high latency.

    The first runs on the calling thread, whose Spark job group an interrupt cancels, so it should be the
    longest. A failure is raised after all have ended, so that none writes during a rollback.
    """
    if len(operations) < 2 or not io.has_high_latency:
        return [operation() for operation in operations]
    with run_in_background(operations[1:]) as futures:
        return [operations[0](), *(future.result() for future in futures)]
