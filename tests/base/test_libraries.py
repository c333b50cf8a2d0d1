"""Shows where JAX and Orbax fall short of what fpvit does by hand.

If one of these tests fails with a new version, the library may now replace the code that it names.
The tests that take minutes run only with other versions than those that they last passed with.
"""

import contextlib
import signal
import subprocess
import sys
import time
from importlib.metadata import version

import pytest
from jax.experimental import multihost_utils

from tests.processes import free_port
from tests.support import ON_CPU

PASSED_WITH = {"jax": "0.10.2", "jaxlib": "0.10.2", "orbax-checkpoint": "0.11.36"}
with_new_versions = pytest.mark.skipif(
    all(version(name) == passed for name, passed in PASSED_WITH.items()),
    reason="it has passed with these versions of JAX and Orbax",
)

JOIN = """
import os, resource, signal, sys, time
import jax, numpy as np
from jax.experimental import multihost_utils

address, host = sys.argv[1], int(sys.argv[2])
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
jax.distributed.initialize(
    address, 2, host, cluster_detection_method="deactivate", coordinator_bind_address=address,
    heartbeat_timeout_seconds=10,
)
jax.devices()
"""


@contextlib.contextmanager
def two_hosts(program, folder):
    line = [sys.executable, "-c", JOIN + program, f"127.0.0.1:{free_port()}"]
    options = {"env": ON_CPU, "cwd": folder, "text": True, "stdout": subprocess.DEVNULL}
    hosts = [subprocess.Popen([*line, n], stderr=subprocess.PIPE, **options) for n in "01"]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.communicate()


def test_the_preemption_point_does_nothing_for_a_lone_process():
    """It cannot replace the agreement in training/loop.py."""
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        signal.raise_signal(signal.SIGTERM)
        assert not any(map(multihost_utils.reached_preemption_sync_point, range(100)))
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.slow
@with_new_versions
def test_jaxs_heartbeat_aborts_the_hosts_that_are_left(tmp_path):
    """It cannot replace the watch in base/cluster.py, which gives status 143 and a message."""
    with two_hosts("os._exit(2) if host else time.sleep(200)", tmp_path) as hosts:
        hosts[0].communicate(timeout=150)
        assert hosts[0].returncode == -signal.SIGABRT


@pytest.mark.slow
@with_new_versions
def test_a_collective_gives_up_on_a_host_that_works_alone(tmp_path):
    """It cannot replace the barrier in base/hosts.py."""
    program = """
import atexit

atexit.register(os._exit, 1)  # JAX would wait for the other host.
multihost_utils.sync_global_devices("here") if host else time.sleep(200)
"""
    with two_hosts(program, tmp_path) as hosts:
        assert "DEADLINE_EXCEEDED" in hosts[1].communicate(timeout=150)[1]


@pytest.mark.slow
@with_new_versions
def test_checkpoint_manager_holds_back_one_hosts_failed_write(tmp_path):
    """It cannot replace inference/checkpoints.py, which ends the job as soon as a disk is full."""
    program = """
import orbax.checkpoint as ocp

rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("rows",)), jax.P("rows"))
noise = np.random.default_rng(0).random((1, 100_000), np.float32)
state = {"weights": jax.make_array_from_process_local_data(rows, noise)}
manager = ocp.CheckpointManager(os.path.abspath("checkpoints"))
if host:
    resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, 16_000))
manager.save(1, args=ocp.args.StandardSave(state))
open(f"began {host}", "w").close()
try:
    for _ in range(20):
        time.sleep(0.1)
        manager.check_for_errors()
    manager.wait_until_finished()
finally:
    os._exit(2)
"""
    with two_hosts(program, tmp_path) as hosts:
        while not (tmp_path / "began 1").exists():
            assert hosts[1].poll() is None, hosts[1].stderr.read()
            time.sleep(0.1)
        time.sleep(20)
        assert hosts[1].poll() is None, "the failure was raised"
        hosts[1].kill()
        assert "File too large" in hosts[1].stderr.read()
