"""What the processes of one job tell each other. With a single process, all of it is free.

A host is a process here: a TPU VM, or one GPU of a Slurm node. Every host must make the same calls
in the same order.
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

import jax
import numpy as np
from jax._src import distributed  # JAX has no public way to its coordinator's store.
from jax.experimental import multihost_utils

from fpvit.deadline import OutOfTime
from fpvit.errors import InputError
from fpvit.storage import write_bytes

Value = TypeVar("Value")
Items = TypeVar("Items", list[Any], np.ndarray)

_WAIT_MS = 5_000  # At a time, so that Python gets to run its signal handlers.
_VISIBLE_WITHIN_S = 10
_BYTES_AT_ONCE = 256 << 20

_alone = ContextVar("alone", default=False)
_turns = itertools.count()


def count() -> int:
    return 1 if _alone.get() else jax.process_count()


def index() -> int:
    return 0 if _alone.get() else jax.process_index()


def is_writer() -> bool:
    return index() == 0


def is_coordinator() -> bool:
    """On a TPU pod it need not be the writer, since the devices number the hosts."""
    return distributed.global_state.service is not None


def devices() -> list[Any]:
    return jax.local_devices() if _alone.get() else jax.devices()


def store() -> Any:
    """The coordinator's keys and values, or None where `jax.distributed` is not in use."""
    return distributed.global_state.client


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Inside, this host behaves as if there were no other."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def exchange(value: Any = None) -> list[Any]:
    """Every host's value, through JSON. It waits for the slowest, however long that takes."""
    if count() == 1:
        return [value]
    key = f"fpvit/{next(_turns)}"
    store().key_value_set(f"{key}/{index()}", json.dumps(value))
    if is_writer():
        values = ",".join(_await(f"{key}/{host}") for host in range(count()))
        store().key_value_set(f"{key}/all", f"[{values}]")
    return json.loads(_await(f"{key}/all"))


def _await(key: str) -> str:
    while True:
        try:
            return store().blocking_key_value_get(key, _WAIT_MS)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise


def on_writer(work: Callable[[], Value]) -> Value:
    """One host does `work` alone, once all have come this far. All get its result or its error."""
    if count() == 1:
        return work()
    exchange()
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
    """In the order of the hosts, the shares make up `items`. Some may be empty."""
    return items[len(items) * index() // count() : len(items) * (index() + 1) // count()]


def joined_rows(rows: np.ndarray) -> np.ndarray:
    """Every host's rows, in the order of the hosts. Their numbers may differ."""
    if count() == 1:
        return rows
    lengths = exchange(len(rows))
    joined = np.empty((sum(lengths), *rows.shape[1:]), rows.dtype)
    parts = np.split(joined, np.cumsum(lengths)[:-1])
    at_once = max(1, min(max(lengths), _BYTES_AT_ONCE // count() // max(1, joined[:1].nbytes)))
    for start in range(0, max(lengths), at_once):
        padded, own = np.zeros((at_once, *rows.shape[1:]), rows.dtype), rows[start:][:at_once]
        padded[: len(own)] = own
        for part, block in zip(parts, multihost_utils.process_allgather(padded), strict=True):
            part[start:][:at_once] = block[: len(part[start:])]
    return joined


def require_alike(facts: Mapping[str, Any]) -> None:
    """Hosts that differ would hang, or mix up their work without a word."""
    first, *others = exchange(dict(facts))
    for host, theirs in enumerate(others, start=1):
        if names := [name for name in first | theirs if first.get(name) != theirs.get(name)]:
            raise InputError(
                f"Hosts 0 and {host} differ in {', '.join(names)}. Give every host the same "
                "fpvit, command and files."
            )


def require_shared(folder: Path) -> None:
    """Each host writes its own part of a checkpoint, so all must see one folder."""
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
            f"Host {seen.index(False)} does not see what host 0 writes to the --workdir. All hosts "
            "must share it: use a gs:// path or a network file system."
        )
