"""Stops resumable work, on a time limit or SIGTERM, at the next point that it can resume from."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

TERMINATED = 128 + signal.SIGTERM  # On this status, schedulers start a job again.

_deadline = ContextVar("deadline", default=math.inf)


class OutOfTime(Exception):
    """The time limit has passed. The work so far is saved, and the same call goes on from there."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Gives the work in the block a number of `seconds`, after which `is_due` is true."""
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def is_due() -> bool:
    """Tells whether the time limit has passed."""
    return time.monotonic() >= _deadline.get()


def stop_if_due() -> None:
    """Raises `OutOfTime` if the time limit has passed.

    Call it just after saving new work, so that even the shortest limit makes progress.
    """
    if is_due():
        raise OutOfTime


class Terminated(SystemExit):
    """SIGTERM has come. If nothing catches this, the program ends with SIGTERM's own status."""

    def __init__(self, saved_step: int | None = None) -> None:
        super().__init__(TERMINATED)
        self._saved = "" if saved_step is None else f" after saving step {saved_step:,}"

    def __str__(self) -> str:
        return f"stopped by SIGTERM{self._saved}. The same command goes on from here."


def terminate(*_: object) -> None:
    """Handles SIGTERM by raising `Terminated`."""
    raise Terminated


@contextlib.contextmanager
def noting_sigterm() -> Iterator[Callable[[], bool]]:
    """Defers SIGTERM within the block, and yields a function that tells whether it has come.

    If the program has a handler of its own, that handler is left in place.
    """
    noted: list[int] = []
    before = signal.getsignal(signal.SIGTERM)
    ours = before in (signal.SIG_DFL, terminate)
    with contextlib.ExitStack() as stack:
        if ours and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda number, _: noted.append(number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield lambda: bool(noted)
