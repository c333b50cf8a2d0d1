"""Training batches. Batch N depends on the seed and on N alone, so resuming needs no replay."""

import contextlib
from collections.abc import Iterator, Sequence

import grain
import jax
import numpy as np
from jax.sharding import Mesh

from fpvit.canvas.arrays import Arrays, stack
from fpvit.data.shards import Shards
from fpvit.parallel.mesh import by_rows, on_accelerator, own_rows, round_up

_PREFETCHED = 8


class Batches:
    """Runs through the prints at `positions` again and again, each time in a new order.

    A batch holds the stored `parts` and `finger`, a class number. With `in_pairs`, each print that
    is drawn comes with another of its finger, or with itself if there is none.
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
        self._shards, self._positions, self._seed = shards, positions, seed
        self._parts, self._in_pairs, self._batch_size = parts, in_pairs, batch_size
        self._drawn = batch_size // 2 if in_pairs else batch_size
        self.fingers, self._classes = finger_classes(shards, positions)
        self._by_finger = np.argsort(self._classes, kind="stable")
        self._starts = np.searchsorted(self._classes[self._by_finger], range(len(self.fingers) + 1))
        self._order = grain.MapDataset.range(len(positions)).shuffle(seed).repeat()
        self.slots = round_up(max(1, most_minutiae or shards.document["most_minutiae"]), 8)

    def at(self, step: int, rows: np.ndarray | None = None) -> Arrays:
        """The whole batch, or these rows of it, in which case no others are read."""
        rows = np.arange(self._batch_size) if rows is None else rows
        if self._in_pairs:  # A mate depends on the draws before it, so every host makes them all.
            rng = np.random.default_rng([self._seed, step])
            drawn = [self._order[i] for i in range(step * self._drawn, (step + 1) * self._drawn)]
            chosen = np.array([(one, self._mate(one, rng)) for one in drawn]).ravel()[rows]
        else:
            chosen = np.array([self._order[step * self._drawn + row] for row in rows.tolist()])
        # `stack` finds the canvas's middle from the mask.
        records = self._shards.read(self._positions[chosen], [*self._parts, "mask"])
        arrays = stack(records, self._parts, self.slots)
        return arrays | {"finger": self._classes[chosen].astype(np.int32)}

    def _mate(self, index: int, rng: np.random.Generator) -> int:
        finger = self._classes[index]
        prints = self._by_finger[self._starts[finger] : self._starts[finger + 1]]
        return rng.choice(prints[prints != index]) if len(prints) > 1 else index

    @contextlib.contextmanager
    def stream(self, start: int, stop: int, mesh: Mesh) -> Iterator[Iterator[Arrays]]:
        """The batches of steps [start, stop), read and put on the devices ahead of time."""
        self._shards.read(self._positions[:1])  # Opens the files before the threads race to.
        own = own_rows(mesh, self._batch_size)
        placed = grain.MapDataset.range(start, stop).map(
            lambda step: jax.make_array_from_process_local_data(by_rows(mesh), self.at(step, own))
        )
        threads = _PREFETCHED if on_accelerator(mesh) else 1
        batches = iter(placed.to_iter_dataset(grain.ReadOptions(threads, _PREFETCHED)))
        with contextlib.closing(batches):
            yield batches


def finger_classes(shards: Shards, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The fingers of these prints, and each print's place among them."""
    return np.unique([shards.labels[i].finger for i in positions], return_inverse=True)
