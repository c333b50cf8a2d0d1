"""Joins the data sets of one training run, and keeps their fingers and subjects apart."""

import copy
import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fpvit.base.errors import InputError
from fpvit.data.labels import Owners
from fpvit.data.records import PLACES, RecordFiles
from fpvit.data.shards import Shards
from fpvit.prints.canvas import CanvasSettings


class Mixture:
    """Gives the fingers and records of one or more folders of shards, as if they were one.

    Positions run through the data sets in order. Two data sets never share a finger or a subject,
    whatever their labels say, since unrelated sets reuse numbers such as 101.
    """

    def __init__(self, sets: Sequence[Shards], weights: Sequence[float] | None = None) -> None:
        """Joins `sets`. Without `weights`, each one's share of a batch follows its size."""
        self.sets, self.weights = list(sets), checked_weights(weights, len(sets))
        self.settings = sets[0].settings
        require_mixable([(one.path, one.settings, one.identity) for one in sets])
        self.starts = np.cumsum([0, *map(len, sets[:-1])])  # This is each set's first position.

    def read_from(self, copies: Sequence[Shards]) -> "Mixture":
        """Returns the same mixture, but of copies of its data sets."""
        mixture = copy.copy(self)
        vars(mixture).pop("files", None)
        mixture.sets = [
            new.as_it_was(old.identity) for old, new in zip(self.sets, copies, strict=True)
        ]
        for old, new in zip(self.sets, mixture.sets, strict=True):
            new.labels = old.labels
        return mixture

    def require_parts(self, parts: Sequence[str]) -> None:
        """Refuses data that lacks any of these parts. One set with places is enough."""
        for shards in self.sets:
            shards.require_parts(parts)
        if PLACES in parts and not any(shards.form.places for shards in self.sets):
            raise InputError(
                "The loss learns from the places of minutiae, which the data does not hold. Make "
                "shards with 'fpvit synthesize --shards --places'."
            )

    @property
    def identity(self) -> str:
        """Returns a digest of the data sets and their weights."""
        return identity_of([shards.identity for shards in self.sets], self.weights)

    @property
    def most_minutiae(self) -> int:
        """Returns the most minutiae that any print has."""
        return max(shards.document["most_minutiae"] for shards in self.sets)

    def fingers_at(self, positions: np.ndarray) -> np.ndarray:
        """Returns a number for the finger of each print, which no other set's fingers have."""
        if len(self.sets) == 1:
            return Owners.of(self.sets[0].labels).fingers[positions]
        numbers, first = {}, 0
        # Stored classifiers have the sets in the order of their numbers as text: 1, 10, 2 and on.
        for index in sorted(range(len(self.sets)), key=lambda index: str(index + 1)):
            numbers[index] = Owners.of(self.sets[index].labels).fingers + first
            first = int(numbers[index].max()) + 1
        return np.concatenate([numbers[index] for index in sorted(numbers)])[positions]

    @cached_property
    def files(self) -> "RecordFiles | JoinedFiles":
        """Holds the record files of all the data sets."""
        files = [shards.files for shards in self.sets]
        return files[0] if len(files) == 1 else JoinedFiles(files, self.starts)

    def set_of(self, positions: np.ndarray) -> np.ndarray:
        """Returns the index of the data set that holds each position."""
        return np.searchsorted(self.starts, positions, side="right").astype(np.int16) - 1

    def divided(self, positions: np.ndarray) -> list[tuple[Shards, np.ndarray]]:
        """Returns each data set with those of `positions` that it holds, in its own numbering."""
        if len(self.sets) == 1:
            return [(self.sets[0], positions)]
        owners = self.set_of(positions)
        return [(s, positions[owners == i] - self.starts[i]) for i, s in enumerate(self.sets)]


@dataclass(frozen=True)
class JoinedFiles:
    """Reads records by their position in a mixture. It can be pickled for a worker process."""

    files: Sequence[RecordFiles]
    starts: np.ndarray

    def read(
        self, positions: Iterable[int], parts: Sequence[str] | None, one_core: bool = False
    ) -> list[dict[str, Any]]:
        """Does what `RecordFiles.read` does."""
        wanted = np.fromiter(positions, np.intp)
        owners = np.searchsorted(self.starts, wanted, side="right") - 1
        read = {
            i: iter(self.files[i].read(wanted[owners == i] - self.starts[i], parts, one_core))
            for i in np.unique(owners)
        }
        return [next(read[owner]) for owner in owners]


def as_mixture(data: Shards | Mixture) -> Mixture:
    """Returns a mixture as it is, and one folder of shards as a mixture of one."""
    return data if isinstance(data, Mixture) else Mixture([data])


def require_mixable(sets: Sequence[tuple[object, CanvasSettings, str]]) -> None:
    """Refuses unlike canvases, or a set given twice. A set is its place, settings and identity."""
    for index, (place, settings, identity) in enumerate(sets):
        settings.require_same(sets[0][1], place, f"the shards {sets[0][0]}")
        if same := [other for other, _, theirs in sets[:index] if theirs == identity]:
            raise InputError(
                f"{same[0]} and {place} hold the same prints. Give them once, with a larger weight "
                "in --mix."
            )


def checked_weights(weights: Sequence[float] | None, sets: int) -> list[float] | None:
    """Returns the weights as shares that add up to 1, or None where they decide nothing."""
    if not sets:
        raise InputError("Give at least one folder of shards to train on.")
    if weights is None:
        return None
    if len(weights) != sets:
        raise InputError(
            f"--mix has {len(weights)} weight(s) for {sets} data set(s). Give one for each folder "
            "of --data, in the same order."
        )
    if not all(weight > 0 for weight in weights) or not math.isfinite(sum(weights)):
        raise InputError("Each weight of --mix must be a number above 0.")
    # Rounding makes 3 and 1 the same run as 0.75 and 0.25, or as 0.3 and 0.1.
    return [float(f"{weight / sum(weights):.9g}") for weight in weights] if sets > 1 else None


def identity_of(identities: Sequence[str], shares: Sequence[float] | None) -> str:
    """Returns the identity of a mixture. That of a single data set is the set's own."""
    if len(identities) == 1:
        return identities[0]
    return hashlib.sha256(json.dumps([list(identities), shares]).encode()).hexdigest()
