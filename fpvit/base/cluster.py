"""Joins the hosts of a command into one job, and ends them all when one fails or vanishes.

JAX's own heartbeat answers every such event by aborting with a stack trace and status 134, and JAX
has no public way to send a message to a host that is stuck in a collective. So each host reports
once a second to a small server beside JAX's coordinator, which replies with the job's ending once
there is one. tests/base/test_libraries.py shows what JAX does alone.
"""

import contextlib
import ipaddress
import json
import logging
import os
import queue
import secrets
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import psutil

from fpvit.base import hosts, machine
from fpvit.base.deadline import TERMINATED, terminate
from fpvit.base.errors import InputError

Ending = tuple[int, str]  # An ending is an exit status, and the message that explains it.
Address = tuple[str, int]

_BUG = 1  # This is Python's own status for an uncaught error.
_BEAT_S = 1.0
_FAREWELL_S = 10.0
_DONE = "done"
_INTACT = (
    "The last checkpoint is intact, as is any finished shard, and the same command goes on from "
    "there."
)

_log = logging.getLogger(__name__)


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
    before = _listening()
    _initialise(arguments, patience_s)
    coordinator_at = _listening() - before
    if jax.distributed.is_initialized():
        signal.signal(signal.SIGTERM, terminate)  # JAX's own handler would swallow it.
    if hosts.count() == 1:
        yield
        return
    watch = _Watch(coordinator_at, patience_s)
    if not hosts.is_writer():
        logging.getLogger("fpvit").setLevel(logging.ERROR)
    try:
        # With None in its place, joblib's loky could not start a worker process.
        with (
            open(os.devnull, "w") as nowhere,
            contextlib.redirect_stdout(sys.stdout if hosts.is_writer() else nowhere),
        ):
            yield
        hosts.wait_for_all()
    except (InputError, OSError) as error:
        watch.end_all(2, f"error on host {hosts.index()}: {error}")
    except SystemExit as error:
        watch.end_all(TERMINATED, str(error))
    except KeyboardInterrupt:
        watch.end_all(130, "interrupted. The same command goes on from here.")
    except Exception:
        watch.end_all(_BUG, f"host {hosts.index()} failed.\n{traceback.format_exc()}")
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
        timer = threading.Timer(patience_s, _end, (TERMINATED, too_few))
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


def _end(status: int, message: str) -> NoReturn:
    """Ends this process at once. An orderly exit would wait for the other hosts."""
    print(f"\nfpvit: {message}", file=sys.stderr, flush=True)  # A progress bar may be open.
    os._exit(status)


def _listening() -> set[Address]:
    """Returns the addresses on which this process listens."""
    return {_plain(one.laddr) for one in _sockets() if one.status == psutil.CONN_LISTEN}


def _sockets() -> list[Any]:
    process = psutil.Process()
    # psutil 5 has only `connections`.
    return (getattr(process, "net_connections", None) or process.connections)("tcp")


def _plain(address: Address) -> Address:
    """Turns an IPv4 address that gRPC wrote in IPv6's form back into plain IPv4."""
    ip = ipaddress.ip_address(address[0])
    return str(getattr(ip, "ipv4_mapped", None) or ip), address[1]


class _Watch:
    """A watch connects one host to the server. Each host makes one after JAX is initialised.

    JAX does not say where a detected coordinator is, and on a TPU pod it need not be host 0. So the
    server runs in the process that began to listen when JAX was initialised, on the same
    interfaces. Each host reaches it at the IP address at which JAX reached the coordinator.
    """

    def __init__(self, coordinator_at: set[Address], patience_s: int) -> None:
        """Connects to the server, and first starts it if this is the coordinator's process.

        `coordinator_at` is empty in every other process.
        """
        self._patience_s = patience_s
        self._reports: queue.SimpleQueue[Ending | str] = queue.SimpleQueue()
        self._server = _Server(coordinator_at, patience_s) if coordinator_at else None
        offers = hosts.exchange(self._server and self._server.offer)
        self._thread: threading.Thread | None = None
        try:
            line = _connect(*next(filter(None, offers)))
        except (OSError, StopIteration):
            line = None
        if all(hosts.exchange(line is not None)):
            self._thread = threading.Thread(target=self._report, args=(line,), daemon=True)
            self._thread.start()
        elif hosts.is_writer():
            _log.warning(
                "Not every host can reach the coordinator's machine on a second port. If a host "
                "fails, JAX will abort the others with status 134. Open the ports between hosts."
            )

    def finish(self) -> None:
        """Stops watching. Call it once every host has finished its work."""
        self._send(_DONE)

    def end_all(self, status: int, message: str) -> NoReturn:
        """Ends every host. If several hosts call this, all end with the reason of the first."""
        self._send((status, message))
        _end(status, message)

    def _send(self, report: Ending | str) -> None:
        if self._thread:
            self._reports.put(report)
            self._thread.join()

    def _report(self, line: socket.socket) -> None:
        """Reports to the server once a second, and ends the process when the job has ended.

        This runs on a thread, because the main thread may be stuck in a collective.
        """
        line.settimeout(self._patience_s)
        with line, line.makefile("rb") as replies:
            ending = None
            while not ending:
                report = None
                with contextlib.suppress(queue.Empty):
                    report = self._reports.get(timeout=_BEAT_S)
                try:
                    _write(line, report)
                    if report == _DONE:
                        return
                    ending = json.loads(replies.readline())
                except TimeoutError:
                    ending = _silent("the coordinator", self._patience_s)
                except (OSError, ValueError):
                    time.sleep(_FAREWELL_S)  # JAX is about to abort this process.
                    ending = TERMINATED, f"the coordinator has gone. {_INTACT}"
            if self._server:  # JAX aborts any host that outlives the coordinator.
                self._server.wait_for_the_others()
            _end(*ending)


def _connect(jax_port: int, port: int, secret: str) -> socket.socket:
    ip = next(_plain(one.raddr)[0] for one in _sockets() if one.raddr[1:] == (jax_port,))
    line = socket.create_connection((ip, port), _FAREWELL_S)
    _write(line, [secret, hosts.index()])
    return line


def _write(line: socket.socket, value: Any) -> None:
    line.sendall(json.dumps(value).encode() + b"\n")


def _silent(who: str, patience_s: int) -> Ending:
    return TERMINATED, f"{who} has not answered for {patience_s} s. {_INTACT}"


class _Server:
    """Collects the reports of all hosts, and makes the first ending that of the whole job."""

    def __init__(self, coordinator_at: set[Address], patience_s: int) -> None:
        self._patience_s, self._secret = patience_s, secrets.token_hex(16)
        self._endings: list[Ending] = []
        self._present: set[int] = set()
        port = 0
        for ip, _ in coordinator_at:
            family = socket.AF_INET6 if ":" in ip else socket.AF_INET
            listener = socket.create_server(
                (ip, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=ip == "::"
            )
            port = listener.getsockname()[1]
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
        self.offer = min(coordinator_at)[1], port, self._secret

    def wait_for_the_others(self) -> None:
        """Waits a short while for the other hosts to disconnect."""
        limit = time.monotonic() + _FAREWELL_S
        while len(self._present) > 1 and time.monotonic() < limit:
            time.sleep(0.05)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()

    def _serve(self, line: socket.socket) -> None:
        with line, line.makefile("rb") as reports:
            line.settimeout(self._patience_s)
            try:
                secret, host = json.loads(reports.readline(100))
            except (OSError, TypeError, ValueError):
                return  # A port scanner or a health check must not end the job.
            if secret != self._secret:
                return
            self._present.add(host)
            try:
                while (report := json.loads(reports.readline())) != _DONE:
                    if report:
                        # A host that dies breaks the others' collectives, and is the real reason.
                        if report[0] == _BUG:
                            time.sleep(_BEAT_S)
                        self._endings.append(report)
                    _write(line, next(iter(self._endings), None))
            except TimeoutError:
                self._endings.append(_silent(f"host {host}", self._patience_s))
            except (OSError, ValueError):
                self._endings.append((TERMINATED, f"host {host} has gone. {_INTACT}"))
            self._present.discard(host)
