"""Batching of the passes over the LD panel that several fits request.

A method is ordinary sequential code. Each fit therefore runs as a coroutine, which is suspended at its next
pass until all fits have requested one. Nothing runs in parallel, so results do not depend on timing.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any

from greenlet import getcurrent, greenlet

BatchHandler = Callable[[list[Any]], Sequence[Any]]  # returns a response for each request

_SCHEDULER = ContextVar[greenlet | None]("_SCHEDULER", default=None)


def submit_request(batch_handler: BatchHandler, request: Any) -> Any:
    """Return the response of `batch_handler` to `request`.

    Inside `run_batched`, the caller is suspended until the request is handled as part of a batch.
    """
    scheduler = _SCHEDULER.get()
    return batch_handler([request])[0] if scheduler is None else scheduler.switch(batch_handler, request)


def run_batched[T](functions: Sequence[Callable[[], T]]) -> list[T]:
    """Run `functions` as coroutines, and return their results.

    The requests that they submit to one handler in the same round reach it in a single call.
    """
    coroutines = [greenlet(function) for function in functions]
    for coroutine in coroutines:
        coroutine.gr_context = context = copy_context()
        context.run(_SCHEDULER.set, getcurrent())
    try:
        # A coroutine's output is (handler, request) while it is suspended, and then its result.
        last_outputs = {coroutine: coroutine.switch() for coroutine in coroutines}
        while suspended := [coroutine for coroutine in coroutines if not coroutine.dead]:
            batch_by_handler = defaultdict[BatchHandler, list[greenlet]](list)
            for coroutine in suspended:
                batch_by_handler[last_outputs[coroutine][0]].append(coroutine)
            for batch_handler, batch in batch_by_handler.items():
                responses = batch_handler([last_outputs.pop(coroutine)[1] for coroutine in batch])
                last_outputs |= {
                    coroutine: coroutine.switch(response)
                    for coroutine, response in zip(batch, responses, strict=True)
                }
        return [last_outputs[coroutine] for coroutine in coroutines]
    finally:
        for coroutine in coroutines:
            coroutine.throw()  # after a failure, unwind the context managers of suspended coroutines
