"""Reads a gallery's vectors in blocks, and keeps those that fit between searches."""

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import numpy as np

from fpvit.gallery.store import Store

Block = TypeVar("Block")


class Resident(Generic[Block]):
    """Has `make` turn `size` vectors and their keys into a block, and caches the first ones."""

    def __init__(
        self, make: Callable[[np.ndarray, np.ndarray], Block], size: int, width: int
    ) -> None:
        self._make, self.size, self._width = make, size, width
        self._revision: str | None = None
        self._kept: list[Block] = []
        self._last_kept_key = self._kept_prints = 0

    def forget_unless(self, revision: str) -> None:
        """Drops the cached blocks if the gallery has changed since they were read."""
        if revision != self._revision:
            self._revision, self._kept = revision, []
            self._last_kept_key = self._kept_prints = 0

    def blocks(self, store: Store, most_values: int) -> Iterator[Block]:
        """Yields all the blocks, and keeps the first ones until they hold `most_values`."""
        self.forget_unless(store.state().revision)
        yield from self._kept
        after, prints = self._last_kept_key, self._kept_prints
        while len((read := store.vectors(after, self.size, self._width))[1]):
            block, after = self._make(*read), int(read[1][-1])
            prints += len(read[1])
            if len(self._kept) < most_values // (self.size * self._width):
                self._kept.append(block)
                self._last_kept_key, self._kept_prints = after, prints
            yield block
        store.require_all(prints)
