"""Training batches. Batch N depends on the seed and on N alone, so resuming needs no replay."""

import contextlib
from collections.abc import Iterator

import grain
import jax
import numpy as np
from jax.sharding import Mesh

from fpvit.data.shards import Shards
from fpvit.parallel.mesh import by_rows, on_accelerator, round_up

Batch = dict[str, jax.Array]

_PREFETCHED = 8


class Batches:
    """Runs through the prints at `positions` again and again, each time in a new order.

    A batch holds `image` and `finger`, a class number. It also holds the stored `map` or, for a
    step that redraws it, `minutiae` padded to one length and `present` to mark the real ones.
    """

    def __init__(
        self, shards: Shards, positions: np.ndarray, batch_size: int, seed: int, stored_map: bool
    ) -> None:
        self._shards, self._positions = shards, positions
        self._batch_size, self._stored_map = batch_size, stored_map
        fingers = [shards.labels[position].finger for position in positions]
        self.fingers, self._classes = np.unique(fingers, return_inverse=True)
        self._order = grain.MapDataset.range(len(positions)).shuffle(seed).repeat()
        self._slots = round_up(max(1, shards.document["most_minutiae"]), 8)

    def at(self, step: int) -> dict[str, np.ndarray]:
        first = step * self._batch_size
        chosen = [self._order[index] for index in range(first, first + self._batch_size)]
        records = self._shards.read(self._positions[chosen])
        batch = {
            "image": np.stack([record["image"] for record in records]),
            "finger": self._classes[chosen].astype(np.int32),
        }
        if self._stored_map:
            return batch | {"map": np.stack([record["map"] for record in records])}
        counts = np.array([len(record["minutiae"]) for record in records])
        present = np.arange(self._slots) < counts[:, None]
        minutiae = np.zeros((*present.shape, 3), np.float32)
        minutiae[present] = np.concatenate([record["minutiae"][:, :3] for record in records])
        return batch | {"minutiae": minutiae, "present": present}

    @contextlib.contextmanager
    def stream(self, start: int, stop: int, mesh: Mesh) -> Iterator[Iterator[Batch]]:
        """The batches of steps [start, stop), read and put on the devices ahead of time."""
        self._shards.read(self._positions[:1])  # Opens the files before the threads race to.
        placed = grain.MapDataset.range(start, stop).map(
            lambda step: jax.device_put(self.at(step), by_rows(mesh))
        )
        threads = _PREFETCHED if on_accelerator(mesh) else 1
        batches = iter(placed.to_iter_dataset(grain.ReadOptions(threads, _PREFETCHED)))
        with contextlib.closing(batches):
            yield batches
