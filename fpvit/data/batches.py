"""Makes training batches. Batch N depends on the seed and N alone, so resuming needs no replay."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from functools import cached_property

import grain
import jax
import numpy as np
from jax.sharding import Mesh

from fpvit.canvas.arrays import Arrays
from fpvit.data.cache import Cache
from fpvit.data.draws import PRINTS, SUBJECTS, Draws, apportioned
from fpvit.data.labels import Owners, positions_where, renumbered
from fpvit.data.mixture import Mixture, as_mixture
from fpvit.data.readers import Decoder, Read, in_workers
from fpvit.data.route import Demand, Route, choose_route
from fpvit.data.shards import Shards
from fpvit.parallel.machine import whole_machine
from fpvit.parallel.mesh import by_rows, on_accelerator, own_rows, round_up

_PREFETCHED = 8
_SEED_STRIDE = 0x9E3779B1  # The seeds of two data sets lie this far apart.


class Batches:
    """Runs through the prints at `positions` again and again, each time in a new order.

    A batch holds the stored `parts`, and under `finger` a class number. With `in_pairs`, each print
    that is drawn comes with another of its finger, or with itself if there is no other. `draw_by`
    is the config key of that name, other than "auto". Each data set of a mixture fills its share of
    every batch, and has epochs of its own.
    """

    def __init__(
        self,
        shards: Shards | Mixture,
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

    def at(self, step: int, rows: np.ndarray | None = None) -> Arrays:
        """Returns the batch of a step. If `rows` are given, only those are read and returned."""
        # A row depends on the draws before it, so every host makes them all.
        chosen = self.chosen(step) if rows is None else self.chosen(step)[rows]
        return self._read(self._positions[chosen]) | {"finger": self._classes[chosen]}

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
    def _sample(self) -> Arrays:
        return self._decoder(self._positions[:1])

    def demand(self, steps: int, mesh: Mesh) -> Demand:
        """Returns what this host needs from the shards for the given number of steps."""
        return Demand(
            prints=len(self._positions),
            size_bytes=len(self._positions) * sum(array.nbytes for array in self._sample.values()),
            rows=steps * len(own_rows(mesh, self._batch_size)),
            accelerators=len(mesh.local_devices) * on_accelerator(mesh),
        )

    @contextlib.contextmanager
    def stream(
        self, start: int, stop: int, mesh: Mesh, route: Route | None = None
    ) -> Iterator[Iterator[Arrays]]:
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


def minutiae_slots(configured: int, most_stored: int) -> int:
    """Returns the room for minutiae in a batch. `configured` is the key `most_minutiae`."""
    return round_up(max(1, configured or most_stored), 8)


def finger_classes(shards: Shards | Mixture, positions: np.ndarray) -> np.ndarray:
    """Numbers the fingers of these prints from 0 in the order of their names, for each print."""
    return renumbered(as_mixture(shards).fingers_at(positions))
