"""Batching of the requests of concurrent fits."""

from functools import partial

import pytest

from prs_spark.engine.fitting.request_batching import run_batched, submit_request


class SquaringHandler:
    """A batch handler that squares each request, and records its batches."""

    def __init__(self):
        self.batches = []

    def __call__(self, requests):
        self.batches.append(requests)
        return [request**2 for request in requests]


def square_repeatedly(handler, value, request_count):
    """Submit `request_count` requests, each with the response to the previous one."""
    for _ in range(request_count):
        value = submit_request(handler, value)
    return value


def test_run_batched_groups_the_requests_of_each_round():
    handler = SquaringHandler()
    functions = [
        partial(square_repeatedly, handler, value, count) for value, count in [(2, 3), (3, 1), (5, 2)]
    ]

    run_batched(functions)

    assert handler.batches == [[2, 3, 5], [4, 25], [16]]


def test_run_batched_returns_results_in_input_order():
    handler = SquaringHandler()
    functions = [
        partial(square_repeatedly, handler, value, count) for value, count in [(2, 3), (7, 0), (3, 1)]
    ]

    actual_results = run_batched(functions)

    assert actual_results == [256, 7, 9]


def test_run_batched_sends_each_request_to_its_handler():
    even_handler, odd_handler = SquaringHandler(), SquaringHandler()

    run_batched(
        [partial(submit_request, odd_handler if value % 2 else even_handler, value) for value in range(5)]
    )

    assert even_handler.batches == [[0, 2, 4]]
    assert odd_handler.batches == [[1, 3]]


def test_run_batched_unwinds_suspended_functions_when_one_raises():
    events = []

    def submit_with_cleanup():
        try:
            submit_request(SquaringHandler(), 1)
            events.append("resumed")
        finally:
            events.append("cleaned up")

    def raise_error():
        raise ValueError("second function failed")

    # Binding the traceback keeps the coroutines alive, so garbage collection cannot run the cleanup.
    with pytest.raises(ValueError) as exception_info:
        run_batched([submit_with_cleanup, raise_error])

    assert events == ["cleaned up"]
    assert str(exception_info.value) == "second function failed"
