"""Finds what this machine has, and shares it among the processes of a job, without starting JAX.

JAX reads which GPUs to take, and whether to reserve their memory, when it first touches a device.
So both choices must be made before that.
"""

import contextlib
import hashlib
import importlib.util
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import loky
import psutil

from fpvit.base import hosts

_MEMORY_SETTINGS = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)
_DEVICE_SETTINGS = ("JAX_LOCAL_DEVICE_IDS", "JAX_CUDA_VISIBLE_DEVICES")

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def allocate_on_demand() -> None:
    """Keeps JAX from reserving 75% of a GPU's memory, unless the user has chosen a setting.

    Only training gains from the reservation, which keeps its memory from fragmenting.
    """
    if not any(name in os.environ for name in _MEMORY_SETTINGS):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@contextlib.contextmanager
def divided(coordinator: str, processes: int, process: int) -> Iterator[None]:
    """Divides GPUs evenly among the processes of a job that see the same ones.

    The block must wait until all processes have entered it, as `jax.distributed.initialize` does.
    The hosts cannot talk before they have their devices. So each process takes a name among the
    machine's abstract sockets, which vanish with it, and then looks for the names of the others.
    """
    import jax

    gpus = [] if any(name in os.environ for name in _DEVICE_SETTINGS) else _visible_gpus()
    if len(gpus) < 2:
        yield
        return
    # Containers that were given different GPUs may share their sockets.
    job = hashlib.sha256(repr([coordinator, gpus]).encode()).hexdigest()
    names = [f"\0fpvit/{job}/{index}" for index in range(processes)]
    # The name stays taken until this process ends, since the others may look later than it does.
    own = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    with contextlib.suppress(OSError):  # JAX reports a process id that is given twice.
        own.bind(names[process])
    own.detach()
    yield
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        here = [index for index, name in enumerate(names) if probe.connect_ex(name) == 0]
    if len(here) > 1:
        each = max(1, len(gpus) // len(here))
        first = here.index(process) * each % len(gpus)
        jax.config.update(
            "jax_cuda_visible_devices", ",".join(map(str, range(first, first + each)))
        )


def has_accelerator() -> bool:
    """Tells whether JAX's default device is a GPU or TPU."""
    return accelerator_count() > 0


def accelerator_count() -> int:
    """Returns the number of GPUs or TPUs that this process has."""
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not _has_driver():
        return 0
    from fpvit.base.mesh import local_mesh, on_accelerator

    allocate_on_demand()
    mesh = local_mesh()
    return mesh.size if on_accelerator(mesh) else 0


@dataclass(frozen=True)
class Share:
    """Says how much of its machine one process may use."""

    cores: int
    memory_bytes: int


def whole_machine() -> Share:
    """Returns what this process may use if it is alone, within any limits of its container."""
    return Share(loky.cpu_count(), min([psutil.virtual_memory().total, *_memory_limits()]))


def own_share() -> Share:
    """Returns this host's part of its machine. Every host must call this."""
    machine, name = whole_machine(), socket.gethostname()
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    neighbours = [cores for other, cores in hosts.exchange([name, sorted(own)]) if other == name]
    # Slurm may have bound each process to cores of its own, which need no further dividing.
    rivals = sum(not own.isdisjoint(cores) for cores in neighbours)
    return Share(max(1, machine.cores // rivals), machine.memory_bytes // len(neighbours))


def _visible_gpus() -> list[str]:
    """Returns a name for each NVIDIA GPU that CUDA would show this process."""
    if not shutil.which("nvidia-smi"):
        return []
    line = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listed = subprocess.run(line, capture_output=True, text=True, check=False)
    gpus = listed.stdout.split() if listed.returncode == 0 else []
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not gpus:
        return gpus
    return [f"{name} of {gpus}" for name in chosen.split(",") if name.strip()]


def _has_driver() -> bool:
    # JAX reaches GPUs through packages in `jax_plugins`, and TPUs through `libtpu`.
    find = importlib.util.find_spec
    return bool((find("jax_plugins") or find("libtpu")) and find("jax"))


def _memory_limits() -> list[int]:
    """Returns the limits of this process's control groups, which psutil does not know.

    Docker and Kubernetes limit the process's own group, and Slurm limits one above it.
    """
    limits = []
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # These are versions 2 and 1 of control groups.
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            below = Path(group.lstrip("/"))
            for folder in (below, *below.parents):
                with contextlib.suppress(OSError, ValueError):  # No limit is written as "max".
                    limits.append(int((_CGROUPS / controllers / folder / name).read_text()))
    return limits
