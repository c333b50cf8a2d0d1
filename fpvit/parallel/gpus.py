"""Decides which GPUs a process takes, and whether it reserves their memory.

JAX reads both choices when it first touches a device, so they must be made before that.
"""

import contextlib
import hashlib
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator

_MEMORY_SETTINGS = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)
_DEVICE_SETTINGS = ("JAX_LOCAL_DEVICE_IDS", "JAX_CUDA_VISIBLE_DEVICES")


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
