"""Decides how a run reads its prints: by how many workers, and whether it keeps them in memory."""

from dataclasses import dataclass

from fpvit.errors import InputError
from fpvit.parallel.machine import Share

AUTOMATIC = -1  # This value of `input.workers` leaves the number to `choose_route`.
CACHES = ("auto", "memory", "none")

# The rest of the memory is for JAX, checkpoints, the page cache and other programs.
_CACHE_SHARE = 0.25
_SMALL_BYTES = 1 << 30  # A larger set is kept only by a host that will read its prints again.
_WORKERS_A_DEVICE = 4  # Four read faster than one accelerator trains.
_PRINTS_A_WORKER = 5_000  # A worker takes about as long to start as to read this many prints.


@dataclass(frozen=True)
class Route:
    """Says how prints get from the shards into batches. No route changes what a batch holds."""

    workers: int = 0  # With 0, threads of the training process read.
    in_memory: bool = False

    def __str__(self) -> str:
        reader = f"by {self.workers} worker process(es)" if self.workers else "in this process"
        return f"read {reader}{' and kept in memory' * self.in_memory}"


@dataclass(frozen=True)
class Demand:
    """Says what one host needs from the shards during a run."""

    prints: int  # This counts the different prints that the run trains on.
    size_bytes: int  # This is the size of all those prints when decoded.
    rows: int  # This counts the rows that the host takes in all the remaining steps.
    accelerators: int  # This counts the host's own, and is 0 for a run on the CPU.


def choose_route(
    demand: Demand, share: Share, workers: int = AUTOMATIC, cache: str = "auto"
) -> Route:
    """Fills in whichever of the config's `input.workers` and `input.cache` is automatic."""
    fits = demand.size_bytes <= _CACHE_SHARE * share.memory_bytes
    if cache == "memory" and demand.size_bytes > share.memory_bytes:
        raise InputError(
            f"input.cache=memory needs {demand.size_bytes / 1e9:,.1f} GB, and each "
            f"host has {share.memory_bytes / 1e9:,.1f} GB. Give --config.input.cache=auto."
        )
    pays = demand.size_bytes <= _SMALL_BYTES or demand.rows > demand.prints
    in_memory = cache == "memory" or (cache == "auto" and fits and pays)
    if workers == AUTOMATIC:
        reads = min(demand.rows, demand.prints) if in_memory else demand.rows
        spare_cores = share.cores - 1  # One core runs the training loop.
        useful = _WORKERS_A_DEVICE * demand.accelerators, reads // _PRINTS_A_WORKER
        workers = min(spare_cores, *useful)
    return Route(workers, in_memory)
