"""Prefetching of an iterator's next item while the current item is processed."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from itertools import islice
from threading import get_ident


def prefetch[T](items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, computing one item in advance on a background thread.

    The thread runs concurrently because Arrow, polars and zlib release the GIL.
    """
    iterator = iter(items)
    context = copy_context()

    def fetch_next() -> list[T]:
        """Return a list of the next item, which is empty at the end."""
        return context.run(lambda: list(islice(iterator, 1)))

    pool = ThreadPoolExecutor(1)
    worker_thread_id = pool.submit(get_ident).result()
    next_future = pool.submit(fetch_next)
    try:
        while fetched_items := next_future.result():
            next_future = pool.submit(fetch_next)
            yield fetched_items.pop()
    finally:
        # After an error, the garbage collector may run this in any thread, and while holding locks that
        # joining the worker thread would need.
        pool.shutdown(wait=False)
        if get_ident() != worker_thread_id:
            wait([next_future])
