"""Runs a command as real processes on loopback. They fork from a server that has the imports."""

import atexit
import contextlib
import multiprocessing
import os
import pkgutil
import re
import resource
import socket
import sys
import tempfile
import time
from pathlib import Path

from tests.support import ON_CPU

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["tests.processes", "fpvit.training.paper.reproduce", "fpvit.evaluation.evaluate"]
)
_LIMIT_S = 300
# Gloo prints a line for each device, from threads whose pieces can get mixed.
_GLOO = re.compile(r"Gloo|is connected to|peer ranks|^[\d\s]*$")


def _main(arguments, devices, environment, folder, cwd, full_from, slow_at):
    import jax

    from fpvit.cli.main import main

    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), number)
    os.environ.update(environment)
    os.chdir(cwd)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_compilation_cache_dir", environment["JAX_COMPILATION_CACHE_DIR"])
    if full_from:
        # The system then refuses to let any file grow past 16 kB.
        _before(full_from, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, 16_000)))
    if slow_at:
        _before(slow_at, lambda: time.sleep(40))
    status = main(arguments)
    atexit._run_exitfuncs()  # multiprocessing would leave without JAX's farewell to its peers.
    sys.exit(status)


def _before(dotted_name, action):
    """Makes `action` run before each call of the named function."""
    owner, name = dotted_name.rsplit(".", 1)
    function = getattr(owner := pkgutil.resolve_name(owner), name)

    def call(*arguments):
        action()
        return function(*arguments)

    setattr(owner, name, call)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Host:
    def __init__(self, arguments, devices, folder, cwd=None, full_from=None, slow_at=None):
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        for name in ("out", "err"):
            (self._folder / name).touch()
        settings = list(map(str, arguments)), devices, ON_CPU, self._folder, cwd or folder
        self.process = _CONTEXT.Process(target=_main, args=(*settings, full_from, slow_at))
        self.process.start()

    @property
    def stdout(self):
        lines = (self._folder / "out").read_text().splitlines(keepends=True)
        return "".join(line for line in lines if not _GLOO.search(line))

    @property
    def stderr(self):
        return (self._folder / "err").read_text()

    def send(self, signal):
        os.kill(self.process.pid, signal)

    def status(self):
        self.process.join(_LIMIT_S)
        assert self.process.exitcode is not None, f"it hangs:\n{self.stderr}"
        return self.process.exitcode


@contextlib.contextmanager
def started(*arguments, hosts=2, devices=2, absent=(), own=None):
    """`own` gives some hosts more "arguments", a "cwd", a "full_from" or a "slow_at"."""
    address, running = f"127.0.0.1:{free_port()}", []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for index in (index for index in range(hosts) if index not in absent):
                changes = dict((own or {}).get(index, {}))
                line = [*arguments, *changes.pop("arguments", [])]
                if hosts > 1:
                    line += ["--coordinator", address, "--num-processes", hosts]
                    line += ["--process-id", index]
                running.append(Host(line, devices, folder, **changes))
            yield running
        finally:
            for host in running:
                host.process.kill()
                host.process.join()


def ended(hosts, status, message=""):
    for host in hosts:
        assert host.status() == status, host.stderr
        assert message in host.stderr
        assert "Traceback" not in host.stderr, host.stderr


def finish(*arguments, **layout):
    """Returns what each host printed, as (standard output, standard error)."""
    with started(*arguments, **layout) as hosts:
        ended(hosts, 0)
        return [(host.stdout, host.stderr) for host in hosts]


def wait_until(ready, hosts):
    limit = time.monotonic() + _LIMIT_S
    while not ready():
        assert all(host.process.is_alive() for host in hosts), [host.stderr for host in hosts]
        assert time.monotonic() < limit
        time.sleep(0.002)
