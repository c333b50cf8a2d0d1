"""A time limit for resumable work, which stops at the next point that it can resume from."""

import contextlib
import math
import time
from collections.abc import Iterator
from contextvars import ContextVar

_deadline = ContextVar("deadline", default=math.inf)


class OutOfTime(Exception):
    """The work so far is saved, and the same call goes on from there."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def is_due() -> bool:
    return time.monotonic() >= _deadline.get()


def stop_if_due() -> None:
    """Call it just after saving new work, so that even the shortest limit makes progress."""
    if is_due():
        raise OutOfTime
