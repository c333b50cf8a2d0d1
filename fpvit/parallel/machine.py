"""Divides the cores and memory of a machine among the processes of a job that run on it."""

import contextlib
import os
import socket
from dataclasses import dataclass
from pathlib import Path

import loky
import psutil

from fpvit.parallel import hosts

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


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
