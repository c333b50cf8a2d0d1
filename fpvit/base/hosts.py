"""Lets the processes of one job tell each other things. With one process, it costs nothing.

A host is a process here: a TPU VM, or one GPU of a Slurm node. Every host must make the same calls
in the same order. JAX is imported on first use, so work within `alone` never loads it.
"""

import contextlib
import itertools
import json
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fpvit.base.deadline import OutOfTime
from fpvit.base.errors import InputError
from fpvit.base.storage import write_bytes
from fpvit.base.workers import on_daemon_thread

Value = TypeVar("Value")
Items = TypeVar("Items", list[Any], np.ndarray)

_LONGEST_WAIT_MS = 2**31 - 1  # This is 24 days.
_VISIBLE_WITHIN_S = 10
_BYTES_AT_ONCE = 256 << 20

_alone = ContextVar("alone", default=False)
_turns = itertools.count()


def count() -> int:
    """Returns the number of hosts."""
    if _alone.get():
        return 1
    import jax

    return jax.process_count()


def index() -> int:
    """Returns the number of this host, from 0."""
    if _alone.get():
        return 0
    import jax

    return jax.process_index()


def is_writer() -> bool:
    """Tells whether this is the one host that prints, and writes logs, models and reports."""
    return index() == 0


def devices() -> list[Any]:
    """Returns the devices of all hosts."""
    import jax

    return jax.local_devices() if _alone.get() else jax.devices()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Makes this host behave, within the block, as if there were no other."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def together(distributed: bool) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the hosts share the work if `distributed`, and else work alone."""
    return contextlib.nullcontext() if distributed else alone()


def wait_for_all() -> None:
    """Waits until every host has come this far, even if that takes hours.

    `multihost_utils` waits in a collective, which times out and keeps Python from running signal
    handlers (tests/base/test_libraries.py). Orbax offers the coordinator's barrier instead.
    """
    if count() == 1:
        return
    from orbax.checkpoint import multihost  # It is slow to import.

    barrier, key = multihost.get_barrier_sync_fn(), f"fpvit/{next(_turns)}"
    on_daemon_thread(lambda: barrier(key=key, timeout_ms=_LONGEST_WAIT_MS))


def exchange(value: Any = None) -> list[Any]:
    """Returns every host's value, passed through JSON. It waits for the slowest host."""
    if count() == 1:
        return [value]
    texts = _gathered(np.frombuffer(json.dumps(value).encode(), np.uint8))[1]
    return [json.loads(text.tobytes()) for text in texts]


def on_writer(work: Callable[[], Value]) -> Value:
    """Has the writer do `work` once all hosts are here. All get its result or its error."""
    if count() == 1:
        return work()
    wait_for_all()
    if not is_writer():
        result, error, paused = exchange()[0]
        if paused:
            raise OutOfTime
        if error is not None:
            raise InputError(error)
        return result
    try:
        with alone():
            result = work()
    except Exception as error:
        known = isinstance(error, InputError | OSError)
        text = str(error) if known else f"Host 0 failed: {error!r}"
        exchange((None, text, isinstance(error, OutOfTime)))
        raise
    exchange((result, None, False))
    return result


def own_share(items: Items) -> Items:
    """Returns this host's part of `items`, which may be empty. The parts are in order of host."""
    return items[len(items) * index() // count() : len(items) * (index() + 1) // count()]


def joined_rows(rows: np.ndarray) -> np.ndarray:
    """Returns every host's rows, in the order of the hosts. Their numbers may differ."""
    return rows if count() == 1 else _gathered(rows)[0]


def _gathered(rows: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Returns the rows of all hosts as one array, and a view of it for each host."""
    from jax.experimental import multihost_utils

    wait_for_all()
    senders, lengths = multihost_utils.process_allgather(np.array([index(), len(rows)], np.int32)).T
    order = np.argsort(senders)  # A gather is in the order of the devices.
    whole = np.empty((lengths.sum(), *rows.shape[1:]), rows.dtype)
    parts, longest = np.split(whole, np.cumsum(lengths[order])[:-1]), int(lengths.max())
    # Each size of block is compiled, so there are only a few sizes.
    most = max(1, _BYTES_AT_ONCE // count() // max(1, whole[:1].nbytes))
    at_once = min(most, 1 << max(longest - 1, 255).bit_length())
    for start in range(0, longest, at_once):
        padded, own = np.zeros((at_once, *rows.shape[1:]), rows.dtype), rows[start:][:at_once]
        padded[: len(own)] = own
        blocks = multihost_utils.process_allgather(padded)
        for part, sender in zip(parts, order, strict=True):
            part[start:][:at_once] = blocks[sender, : len(part[start:])]
    return whole, parts


def require_alike(facts: Mapping[str, Any]) -> None:
    """Checks that all hosts have the same `facts`. Otherwise they would hang or mix their work."""
    first, *others = exchange(dict(facts))
    for host, theirs in enumerate(others, start=1):
        if names := [name for name in first | theirs if first.get(name) != theirs.get(name)]:
            raise InputError(
                f"Hosts 0 and {host} differ in {', '.join(names)}. Give every host the same "
                "fpvit, command and files."
            )


def require_shared(folder: Path, flag: str = "--workdir") -> None:
    """Checks that all hosts see one `folder`, since each writes its own part of what it holds."""
    if count() == 1:
        return
    mark = folder / exchange(f".{uuid.uuid4().hex}.partial")[0]
    on_writer(lambda: write_bytes(mark, b""))
    limit = time.monotonic() + _VISIBLE_WITHIN_S  # A network file system may lag.
    while not mark.exists() and time.monotonic() < limit:
        time.sleep(0.5)
    seen = exchange(mark.exists())
    on_writer(mark.unlink)
    if not all(seen):
        raise InputError(
            f"Host {seen.index(False)} does not see what host 0 writes to the {flag}. All hosts "
            "must share it: use a gs:// path or a network file system."
        )
