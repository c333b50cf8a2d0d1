"""Joins the hosts of a command into one job, and ends them all when one fails or vanishes."""

import contextlib
import itertools
import json
import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import jax

from fpvit.deadline import TERMINATED, terminate
from fpvit.errors import InputError
from fpvit.parallel import hosts

_ENDING = "fpvit/ending"
_BEAT_S = 1.0
_FAREWELL_MS = 10_000
_BUG = 1  # Python's own status for an uncaught error.
_LOST = "The last checkpoint is intact, and the same command goes on from there."

_ends_once = threading.Lock()


def explicit(coordinator: str, processes: int, process: int) -> dict[str, Any]:
    """Arguments with which JAX probes for no cloud, and listens on the given address only."""
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise InputError(f"--coordinator must be HOST:PORT, not '{coordinator}'.")
    if process not in range(processes):
        raise InputError("--process-id counts from 0, and must be below --num-processes.")
    listen_on = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")
    if process == 0 and not listen_on:
        try:  # JAX crashes on an address that it cannot have, and shares one that is in use.
            family, *_, address = socket.getaddrinfo(host.strip("[]"), port)[0]
            socket.create_server(address, family=family).close()
        except OSError as error:
            raise InputError(
                f"Process 0 cannot listen on {coordinator} ({error}). --coordinator must be an "
                "address of its machine, with a free port."
            ) from error
    return {
        "coordinator_address": coordinator,
        "num_processes": processes,
        "process_id": process,
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": listen_on or coordinator,
    }


@contextlib.contextmanager
def joined(arguments: dict[str, Any], patience_s: int) -> Iterator[None]:
    """For a whole command: an error inside ends the process. No `arguments` detect the cluster."""
    _initialise(arguments, patience_s)
    if hosts.store() is not None:
        signal.signal(signal.SIGTERM, terminate)  # JAX's own handler would swallow it.
    if hosts.count() == 1:
        yield
        return
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(patience_s, done), daemon=True)
    watcher.start()
    if not hosts.is_writer():
        logging.getLogger("fpvit").setLevel(logging.ERROR)
    try:
        with contextlib.redirect_stdout(sys.stdout if hosts.is_writer() else None):
            yield
        hosts.exchange()
    except (InputError, OSError) as error:
        _end_all(2, f"error on host {hosts.index()}: {error}")
    except SystemExit as error:
        _end_all(TERMINATED, str(error))
    except KeyboardInterrupt:
        _end_all(130, "interrupted. The same command goes on from here.")
    except Exception:
        _end_all(_BUG, f"host {hosts.index()} failed.\n{traceback.format_exc()}")
    done.set()
    watcher.join()


def _initialise(arguments: dict[str, Any], patience_s: int) -> None:
    """JAX aborts when one of its own time limits passes, so ours come first."""
    where = arguments.get("coordinator_address", "the detected coordinator")
    too_few = (
        f"Not all hosts joined at {where} within {patience_s} s. Start the command on "
        "every host, each with its own process id, or raise --peer-timeout."
    )
    try:
        with _within(patience_s, TERMINATED, too_few):
            jax.distributed.initialize(
                **arguments,
                initialization_timeout=patience_s + 60,
                heartbeat_timeout_seconds=2 * patience_s + 60,
            )
    except ValueError as error:
        raise InputError(
            f"--distributed found no TPU pod, GKE, Slurm or Open MPI job ({error}) Leave it out on "
            "one host, or give --coordinator, --num-processes and --process-id."
        ) from error


@contextlib.contextmanager
def _within(seconds: float, status: int, message: str) -> Iterator[None]:
    """Ends the process if the block takes longer. Calls to the coordinator have no time limit."""
    timer = threading.Timer(seconds, _exit, (status, message))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _watch(patience_s: int, done: threading.Event) -> None:
    """The main thread may be stuck in a collective, so this one listens. Each watches the next."""
    own, watched = f"fpvit/beat/{hosts.index()}", (hosts.index() + 1) % hosts.count()
    silent = f"has not answered for {patience_s} s. {_LOST}"
    last_beat, heard = None, time.monotonic()
    for beat in itertools.count():
        with _within(patience_s, TERMINATED, f"the coordinator {silent}"):
            hosts.store().key_value_set(own, str(beat), allow_overwrite=True)
            ending, theirs = _look_up(_ENDING), _look_up(f"fpvit/beat/{watched}")
        if ending:
            _end_all(*json.loads(ending))
        if theirs != last_beat:
            last_beat, heard = theirs, time.monotonic()
        elif time.monotonic() - heard > patience_s:
            _end_all(TERMINATED, f"host {watched} {silent}")
        if done.wait(_BEAT_S):
            return


def _look_up(key: str) -> str | None:
    try:
        return hosts.store().key_value_try_get(key)
    except jax.errors.JaxRuntimeError:
        return None


def _end_all(status: int, message: str) -> NoReturn:
    """The first host's reason becomes that of all."""
    _ends_once.acquire()
    with _within(3 * _FAREWELL_MS / 1000, status, message):
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            hosts.store().key_value_set(_ENDING, json.dumps([status, message]))
        status, message = json.loads(_look_up(_ENDING) or "null") or (status, message)
        try:
            hosts.store().wait_at_barrier(_ENDING, _FAREWELL_MS)
        except jax.errors.JaxRuntimeError:
            if status == _BUG:  # A broken collective, then, and no fault of this host.
                status, message = TERMINATED, f"another host has gone. {_LOST}"
    _exit(status, message, linger_s=2 * hosts.is_coordinator())


def _exit(status: int, message: str, linger_s: float = 0) -> NoReturn:
    """An orderly exit would wait for the other hosts."""
    print(f"\nfpvit: {message}", file=sys.stderr)  # A progress bar may be open.
    sys.stderr.flush()
    time.sleep(linger_s)  # JAX aborts any host that outlives the coordinator.
    os._exit(status)
