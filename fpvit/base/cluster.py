"""Joins the hosts of a command into one job, and ends them all when one fails or vanishes."""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

import jax

from fpvit.base import hosts, machine
from fpvit.base.deadline import TERMINATED, terminate
from fpvit.base.errors import InputError
from fpvit.base.watch import BUG, Watch, end, listening


def explicit(coordinator: str, processes: int, process: int) -> dict[str, Any]:
    """Returns arguments with which JAX probes for no cloud, and listens on one address only."""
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
def as_one_job(arguments: dict[str, Any], patience_s: int) -> Iterator[None]:
    """Runs a whole command as one host of a job. An error in the block ends every host's process.

    `arguments` go to `jax.distributed.initialize`, which detects the cluster if they name none.
    """
    before = listening()
    _initialise(arguments, patience_s)
    coordinator_at = listening() - before
    if jax.distributed.is_initialized():
        signal.signal(signal.SIGTERM, terminate)  # JAX's own handler would swallow it.
    if hosts.count() == 1:
        yield
        return
    watch = Watch(coordinator_at, patience_s)
    if not hosts.is_writer():
        logging.getLogger("fpvit").setLevel(logging.ERROR)
    try:
        with contextlib.redirect_stdout(sys.stdout if hosts.is_writer() else None):
            yield
        hosts.wait_for_all()
    except (InputError, OSError) as error:
        watch.end_all(2, f"error on host {hosts.index()}: {error}")
    except SystemExit as error:
        watch.end_all(TERMINATED, str(error))
    except KeyboardInterrupt:
        watch.end_all(130, "interrupted. The same command goes on from here.")
    except Exception:
        watch.end_all(BUG, f"host {hosts.index()} failed.\n{traceback.format_exc()}")
    watch.finish()


def _initialise(arguments: dict[str, Any], patience_s: int) -> None:
    """Initialises JAX's distributed runtime, and ends the process if too few hosts join.

    JAX aborts when one of its own time limits passes, so they are set beyond ours.
    """
    where = arguments.get("coordinator_address")
    too_few = (
        f"Not all hosts joined at {where or 'the detected coordinator'} within {patience_s} s. "
        "Start the command on every host, each with its own process id, or raise --peer-timeout."
    )
    with contextlib.ExitStack() as stack:
        if where and "local_device_ids" not in arguments:  # JAX's detection divides them itself.
            place = arguments["num_processes"], arguments["process_id"]
            stack.enter_context(machine.divided(where, *place))
        timer = threading.Timer(patience_s, end, (TERMINATED, too_few))
        timer.daemon = True
        timer.start()
        stack.callback(timer.cancel)
        try:
            jax.distributed.initialize(
                **arguments,
                initialization_timeout=patience_s + 60,
                heartbeat_timeout_seconds=2 * patience_s + 60,
            )
        except ValueError as error:
            raise InputError(
                f"--distributed found no TPU pod, GKE, Slurm or Open MPI job ({error}) Leave it "
                "out on one host, or give --coordinator, --num-processes and --process-id."
            ) from error
