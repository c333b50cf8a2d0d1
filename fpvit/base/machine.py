"""Finds what this machine has, and shares it among the processes of a job, without starting JAX.

JAX reads which GPUs to take, and whether to reserve their memory, when it first touches a device.
So both choices must be made before that. Only one process can own a TPU, so short jobs stay on the
cores, and an accelerator is opened only for work that gains from it.
"""

import contextlib
import functools
import glob
import hashlib
import importlib.util
import itertools
import logging
import os
import shutil
import socket
import subprocess
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import loky
import psutil

from fpvit.base import hosts
from fpvit.base.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

_MEMORY_SETTINGS = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)
_DEVICE_SETTINGS = ("JAX_LOCAL_DEVICE_IDS", "JAX_CUDA_VISIBLE_DEVICES")

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

_NVIDIA_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")  # JAX skips CUDA without these.
_OTHER_FILES = ("/dev/accel*", "/dev/vfio/[0-9]*", "/dev/kfd")  # These are TPUs and AMD's GPUs.
_CANNOT_OPEN = "Unable to initialize backend"  # JAX's error has no type of its own.

_log = logging.getLogger(__name__)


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
    """Tells whether this process has a GPU or TPU. Like `accelerator_count`, it opens them."""
    return accelerator_count() > 0


def accelerator_count() -> int:
    """Opens this machine's GPUs or TPUs and counts them, so ask only when you have work for them.

    JAX is not even imported on a machine that has none. If they cannot be opened, as when a
    training run holds the TPU, JAX is left on the CPU, unless JAX_PLATFORMS asks for them.
    """
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not is_equipped():
        return 0
    import jax

    from fpvit.base.mesh import local_mesh, on_accelerator

    allocate_on_demand()
    try:
        mesh = local_mesh()
    except RuntimeError as error:
        if _CANNOT_OPEN not in str(error) or os.environ.get("JAX_PLATFORMS"):
            raise
        _log.warning("The work is done on the CPU. %s", _without_advice(error))
        jax.config.update("jax_platforms", "cpu")
        return 0
    return mesh.size if on_accelerator(mesh) else 0


def cores_then_devices(
    items: Iterable[Item],
    first: int,
    on_cores: Callable[[Iterable[Item]], Iterable[Result]],
    on_devices: Callable[[Iterable[Item]], Iterable[Result]],
) -> Iterator[Result]:
    """Works through the `first` items on the cores, and through any others on an accelerator.

    A stream does not say how long it is. If `first` items take as long as the accelerator takes to
    get ready, no job takes much more than twice the time of the better choice.
    """
    waiting = iter(items)
    if not is_equipped():
        yield from on_cores(waiting)
        return
    yield from on_cores(itertools.islice(waiting, first))
    if following := list(itertools.islice(waiting, 1)):
        route = on_devices if has_accelerator() else on_cores
        yield from route(itertools.chain(following, waiting))


@contextlib.contextmanager
def naming_unusable_devices() -> Iterator[None]:
    """Turns an accelerator that is missing or cannot be opened into a message with its remedy."""
    if os.environ.get("JAX_PLATFORMS", "").startswith("cuda") and not _has_any(_NVIDIA_FILES):
        raise InputError(
            f"JAX_PLATFORMS asks for CUDA, but {socket.gethostname()} shows no NVIDIA GPU. Run on "
            "a machine or in a container that has one, or set JAX_PLATFORMS=cpu."
        )
    try:
        yield
    except RuntimeError as error:
        if _CANNOT_OPEN not in str(error):
            raise
        raise InputError(
            f"{_without_advice(error)}\nIf another program holds the accelerator, wait for it to "
            "end. To work on the CPU, set JAX_PLATFORMS=cpu."
        ) from error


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


@functools.cache
def is_equipped() -> bool:
    """Tells from files alone whether there is an accelerator, and a package that reaches it."""
    # JAX reaches GPUs through packages in `jax_plugins`, and TPUs through `libtpu`.
    find = importlib.util.find_spec
    has_driver = (find("jax_plugins") or find("libtpu")) and find("jax")
    return bool(has_driver) and _has_any(_NVIDIA_FILES + _OTHER_FILES)


def _has_any(patterns: Iterable[str]) -> bool:
    return any(map(glob.glob, patterns))


def _without_advice(error: Exception) -> str:
    return str(error).rpartition(" (")[0] or str(error)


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
