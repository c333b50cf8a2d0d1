"""Makes training batches. Batch N depends on the seed and N alone, so resuming is exact."""

import contextlib
import copy
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import grain
import jax
import numpy as np
from jax.sharding import Mesh

from fpvit.base.errors import InputError
from fpvit.base.machine import Share, whole_machine
from fpvit.base.mesh import by_rows, on_accelerator, own_rows, register_pytree, round_up
from fpvit.data.dataset import Dataset, Mixture, as_mixture
from fpvit.data.draws import PRINTS, SUBJECTS, Draws, apportioned
from fpvit.data.labels import Owners, positions_where, renumbered
from fpvit.data.readers import Decoder, Read, empty_rows, in_workers
from fpvit.prints.canvas import Canvas

register_pytree(Canvas)

AUTOMATIC = -1  # This value of `input.workers` leaves the number to `choose_route`.
CACHES = ("auto", "memory", "none")

# The rest of the memory is for JAX, checkpoints, the page cache and other programs.
_CACHE_SHARE = 0.25
_SMALL_BYTES = 1 << 30  # A larger set is kept only by a host that will read its prints again.
_WORKERS_A_DEVICE = 4  # Four read faster than one accelerator trains.
_PRINTS_A_WORKER = 5_000  # A worker takes about as long to start as to read this many prints.

_PREFETCHED = 8
_SEED_STRIDE = 0x9E3779B1  # The seeds of two data sets lie this far apart.

_ABSENT, _COMING, _HERE = range(3)  # These are the states of a row of the cache.


@dataclass(frozen=True)
class Route:
    """Says how prints get from the shards into batches. No route changes what a batch holds."""

    workers: int = 0  # With 0, threads of the training process read.
    in_memory: bool = False

    def __str__(self) -> str:
        reader = f"by {self.workers} worker process(es)" if self.workers else "in this process"
        return f"read {reader} and kept in memory" if self.in_memory else f"read {reader}"


@dataclass(frozen=True)
class Demand:
    """Says what one host needs from the shards during a run."""

    prints: int  # This counts the different prints that the run trains on.
    size_bytes: int  # This is the size of all those prints when decoded.
    rows: int  # This counts the rows that the host takes in all the remaining steps.
    accelerators: int  # This counts the host's own, and is 0 for a run on the CPU.


class Batches:
    """Runs through the prints at `positions` again and again, each time in a new order.

    A batch holds the stored `parts`, and under `finger` a class number. With `in_pairs`, each print
    that is drawn comes with another of its finger, or with itself if there is no other. `draw_by`
    is the config key of that name, other than "auto". Each data set of a mixture fills its share of
    every batch, and has epochs of its own.
    """

    def __init__(
        self,
        shards: Dataset | Mixture,
        positions: np.ndarray,
        batch_size: int,
        seed: int,
        parts: Sequence[str],
        in_pairs: bool = False,
        most_minutiae: int = 0,
        draw_by: str = PRINTS,
    ) -> None:
        data = as_mixture(shards)
        self._positions, self._batch_size = positions, batch_size
        self._units = batch_size // (4 if draw_by == SUBJECTS else 2 if in_pairs else 1)
        self._classes = finger_classes(data, positions)
        set_of, self._sets = data.set_of(positions), []
        for index, (one, at) in enumerate(data.divided(positions)):
            own, subjects = positions_where(set_of == index), Owners.of(one.labels).subjects[at]
            own_seed = seed + index * _SEED_STRIDE
            self._sets.append(
                (own, Draws(self._classes[own], subjects, own_seed, in_pairs, draw_by))
            )
        self._shares = data.weights or [len(own) for own, _ in self._sets]
        self.slots = minutiae_slots(most_minutiae, data.most_minutiae)
        self._decoder = Decoder(data.files, tuple(parts), self.slots)
        self._read: Read = self._decoder

    def at(self, step: int, rows: np.ndarray | None = None) -> Canvas:
        """Returns the batch of a step. If `rows` are given, only those are read and returned."""
        # A row depends on the draws before it, so every host makes them all.
        chosen = self.chosen(step) if rows is None else self.chosen(step)[rows]
        return replace(self._read(self._positions[chosen]), finger=self._classes[chosen])

    def chosen(self, step: int) -> np.ndarray:
        """Returns the prints of a step's batch, as indices into `positions`."""
        starts, stops = (apportioned(one * self._units, self._shares) for one in (step, step + 1))
        return np.concatenate(
            [
                own[draws.rows(start, stop, step)]
                for (own, draws), start, stop in zip(self._sets, starts, stops, strict=True)
            ]
        )

    @cached_property
    def _sample(self) -> Canvas:
        return self._decoder(self._positions[:1])

    def demand(self, steps: int, mesh: Mesh) -> Demand:
        """Returns what this host needs from the shards for the given number of steps."""
        return Demand(
            prints=len(self._positions),
            size_bytes=len(self._positions) * sum(array.nbytes for array in self._sample.values()),
            rows=steps * len(own_rows(mesh, self._batch_size)),
            accelerators=len(mesh.local_devices) if on_accelerator(mesh) else 0,
        )

    @contextlib.contextmanager
    def stream(
        self, start: int, stop: int, mesh: Mesh, route: Route | None = None
    ) -> Iterator[Iterator[Canvas]]:
        """Yields the batches of steps `start` to `stop - 1`, put on the devices ahead of time.

        Without a `route`, one is chosen as if this process had its machine to itself.
        """
        route = route or choose_route(self.demand(stop - start, mesh), whole_machine())
        routed, sample, own = copy.copy(self), self._sample, own_rows(mesh, self._batch_size)
        with contextlib.ExitStack() as stack:
            if route.workers:
                routed._read = stack.enter_context(in_workers(self._decoder, sample, route.workers))
            if route.in_memory:
                routed._read = Cache(routed._read, sample, self._positions)
            placed = grain.MapDataset.range(start, stop).map(
                lambda step: jax.make_array_from_process_local_data(
                    by_rows(mesh), routed.at(step, own)
                )
            )
            threads = _PREFETCHED if on_accelerator(mesh) or route.workers else 1
            batches = iter(placed.to_iter_dataset(grain.ReadOptions(threads, _PREFETCHED)))
            yield stack.enter_context(contextlib.closing(batches))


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


def minutiae_slots(configured: int, most_stored: int) -> int:
    """Returns the room for minutiae in a batch. `configured` is the key `most_minutiae`."""
    return round_up(max(1, configured or most_stored), 8)


def finger_classes(shards: Dataset | Mixture, positions: np.ndarray) -> np.ndarray:
    """Numbers the fingers of these prints from 0 in the order of their names, for each print."""
    return renumbered(as_mixture(shards).fingers_at(positions))


class Cache:
    """Wraps a `read` function and remembers its rows. Several threads may call it at once.

    It fills as prints are asked for, so training starts without waiting for it.
    """

    def __init__(self, read: Read, like: Canvas, positions: np.ndarray) -> None:
        """Reserves a row for each of the `positions`, shaped as in `like`, a result of `read`."""
        is_sorted = (positions[1:] > positions[:-1]).all()  # Millions take seconds to sort.
        self._read, self._positions = read, positions if is_sorted else np.unique(positions)
        self._arrays = empty_rows(like, len(self._positions))
        self._state = np.full(len(self._positions), _ABSENT, np.int8)
        self._changed = threading.Condition()

    def __call__(self, positions: np.ndarray) -> Canvas:
        rows = np.searchsorted(self._positions, positions)
        while len(absent := self._claim(rows)):
            outcome = _ABSENT
            try:
                for name, array in self._read(self._positions[absent]).items():
                    self._arrays[name][absent] = array
                outcome = _HERE
            finally:
                with self._changed:
                    self._state[absent] = outcome
                    self._changed.notify_all()
        taken = empty_rows(self._arrays, len(rows))
        for name, array in self._arrays.items():
            array.take(rows, axis=0, out=taken[name], mode="clip")  # The default mode copies twice.
        return taken

    def _claim(self, rows: np.ndarray) -> np.ndarray:
        """Returns the rows that this thread must read, or none once all of `rows` are here."""
        with self._changed:
            while True:
                state = self._state[rows]
                absent = np.unique(rows[state == _ABSENT])
                if len(absent) or (state == _HERE).all():
                    self._state[absent] = _COMING
                    return absent
                self._changed.wait()
