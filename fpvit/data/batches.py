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
from fpvit.data.order import shuffled
from fpvit.data.readers import Decoder, Read, in_workers
from fpvit.data.route import Demand, Route, choose_route
from fpvit.data.shards import Shards
from fpvit.parallel.machine import whole_machine
from fpvit.parallel.mesh import by_rows, on_accelerator, own_rows, round_up

_PREFETCHED = 8


class Batches:
    """Runs through the prints at `positions` again and again, each time in a new order.

    A batch holds the stored `parts`, and under `finger` a class number. With `in_pairs`, each print
    that is drawn comes with another of its finger, or with itself if there is no other.
    """

    def __init__(
        self,
        shards: Shards,
        positions: np.ndarray,
        batch_size: int,
        seed: int,
        parts: Sequence[str],
        in_pairs: bool = False,
        most_minutiae: int = 0,
    ) -> None:
        self._positions, self._seed = positions, seed
        self._in_pairs, self._batch_size = in_pairs, batch_size
        self.fingers, self._classes = finger_classes(shards, positions)
        self._by_finger = np.argsort(self._classes, kind="stable")
        self._places = np.argsort(self._by_finger)  # This says where a print is in `_by_finger`.
        self._starts = np.searchsorted(self._classes[self._by_finger], range(len(self.fingers) + 1))
        self.slots = minutiae_slots(most_minutiae, shards.document["most_minutiae"])
        self._decoder = Decoder(shards.files, tuple(parts), self.slots)
        self._read: Read = self._decoder

    def at(self, step: int, rows: np.ndarray | None = None) -> Arrays:
        """Returns the batch of a step. If `rows` are given, only those are read and returned."""
        count = self._batch_size // 2 if self._in_pairs else self._batch_size
        chosen = shuffled(len(self._positions), self._seed, step * count, (step + 1) * count)
        if self._in_pairs:  # A mate depends on the draws before it, so every host makes them all.
            chosen = np.column_stack([chosen, self._mates(chosen, step)]).ravel()
        chosen = chosen if rows is None else chosen[rows]
        fingers = self._classes[chosen].astype(np.int32)
        return self._read(self._positions[chosen]) | {"finger": fingers}

    def _mates(self, drawn: np.ndarray, step: int) -> np.ndarray:
        first = self._starts[self._classes[drawn]]
        others = self._starts[self._classes[drawn] + 1] - first - 1
        place = first + np.random.default_rng([self._seed, step]).integers(np.maximum(others, 1))
        # The draw is among the finger's other prints, so it steps over the print itself.
        return self._by_finger[place + ((place >= self._places[drawn]) & (others > 0))]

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


def finger_classes(shards: Shards, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted fingers of these prints, and for each print the index of its finger."""
    labels = shards.labels
    return np.unique([labels[i].finger for i in positions], return_inverse=True)
