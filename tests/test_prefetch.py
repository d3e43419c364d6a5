"""Closing a prefetching iterator before it is exhausted."""

import threading

from prs_spark.prefetch import prefetch


def test_close_waits_for_pending_item_without_joining_thread(monkeypatch):
    """A join would deadlock if the garbage collector closed the iterator while a thread was starting."""
    produced_items = []
    items = prefetch(map(produced_items.append, range(9)))
    next(items)
    monkeypatch.delattr(threading.Thread, "join")

    items.close()

    assert produced_items == [0, 1]


def test_close_succeeds_when_called_from_prefetch_thread():
    may_close = threading.Event()
    has_closed = threading.Event()

    def generate_items():
        yield 1
        may_close.wait()
        items.close()
        has_closed.set()

    items = prefetch(generate_items())
    next(items)
    may_close.set()

    assert has_closed.wait(10)
