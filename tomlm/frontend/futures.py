"""Helpers for futures whose cancellation must reach the work behind them."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def settle(future: Future[T], compute: Callable[[], T]) -> None:
    """Give the future what `compute` returns or raises, unless it was cancelled or is settled already."""
    with contextlib.suppress(InvalidStateError):
        try:
            future.set_result(compute())
        except Exception as error:
            future.set_exception(error)


def chained(source: Future[T], convert: Callable[[T], U]) -> Future[U]:
    """Return a future of what `convert` makes of the source's result. Cancelling either one cancels the other."""
    target = Future[U]()

    def pass_on(_: object) -> None:
        if source.cancelled():
            target.cancel()
        else:
            settle(target, lambda: convert(source.result()))

    source.add_done_callback(pass_on)
    target.add_done_callback(lambda _: source.cancel())
    return target


def wait_for(future: Future[T]) -> T:
    """Return the future's result. If the wait is interrupted, as by Ctrl-C, the work is cancelled."""
    try:
        return future.result()
    finally:
        future.cancel()
