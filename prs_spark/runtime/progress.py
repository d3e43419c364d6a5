"""Progress reporting for long stages: a bar on standard error, and durations in the log."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

from prs_spark.runtime.executor import Executor

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_HAS_OUTER_BAR = ContextVar("HAS_OUTER_BAR", default=False)


class _ProgressBar(tqdm):
    """Only threads of one process draw bars. tqdm's default lock would start a resource tracker process."""

    _lock = threading.RLock()


def create_progress_bar(label: str, unit: str) -> tqdm:
    """Return a progress bar that appears only after a delay, and refreshes rarely if stderr is not a TTY."""
    refresh_seconds = _POLL_SECONDS if sys.stderr.isatty() else 20
    is_disabled = os.environ.get("PRS_SPARK_PROGRESS") == "0"
    return _ProgressBar(
        desc=label,
        unit=f" {unit}",
        delay=max(2, refresh_seconds / 2),
        mininterval=refresh_seconds,
        miniters=0,
        disable=is_disabled,
    )


@contextmanager
def log_stage(label: str) -> Iterator[None]:
    """Log the start of the stage `label`, and its duration."""
    start = time.perf_counter()
    logger.info("%s: started", label)
    yield
    logger.info("%s: finished in %.2f s", label, time.perf_counter() - start)


@contextmanager
def track_task_progress(executor: Executor | None, label: str) -> Iterator[None]:
    """Log the stage `label`, and count its finished tasks. Without `executor`, show only the time."""
    if _HAS_OUTER_BAR.get():
        with log_stage(label):
            yield
        return
    finished_event = threading.Event()
    count_tasks = executor.create_progress_counter() if executor else lambda: (0, 0)

    def update_bar() -> None:
        if finished_event.wait(_POLL_SECONDS):
            return
        with create_progress_bar(label, "tasks") as bar:
            while not finished_event.wait(_POLL_SECONDS):
                finished_count, task_count = count_tasks()
                bar.total = task_count or None
                bar.update(finished_count - bar.n)

    thread = threading.Thread(target=update_bar, daemon=True)
    thread.start()
    context_token = _HAS_OUTER_BAR.set(True)
    try:
        with log_stage(label):
            yield
    finally:
        _HAS_OUTER_BAR.reset(context_token)
        finished_event.set()
        thread.join()
