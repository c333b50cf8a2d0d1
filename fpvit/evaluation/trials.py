"""Describes the scored pairs that error rates are computed from, however many they are.

`ListedTrials` hold their scores and `TiledTrials` compute them anew. Both have the same methods.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from fpvit.base.errors import InputError
from fpvit.base.mesh import make_mesh
from fpvit.evaluation.verification import Roc, pair_counts, roc_of_scores, roc_of_tiles
from fpvit.matching import histogram
from fpvit.matching.scores import ScoreMatrix, Tile

LEAST_SUBJECTS = 5  # Fewer subjects say too little about their scatter, so fingers are resampled.
_CHUNK = 1 << 22
_FEW_PAIRS = 1 << 21  # Sorting this many scores is quicker than compiling the counting kernels.
_MOST_LISTED = 20_000_000
_KEPT_BYTES = 256 << 20  # The curve and its intervals go over the scores three times.
_NO_PAIRS = np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.float32)


class Pairs(NamedTuple):
    """This tuple lists pairs as positions among some prints, with first < second."""

    first: Int[np.ndarray, " pairs"]
    second: Int[np.ndarray, " pairs"]


def every_pair(prints: int) -> Pairs:
    """Lists all pairs of so many prints, row by row, in the smallest type that holds them."""
    places = np.arange(prints, dtype=np.min_scalar_type(prints))
    return Pairs(*map(upper_triangle, np.broadcast_arrays(places[:, None], places)))


def upper_triangle(matrix: np.ndarray) -> np.ndarray:
    """Returns the entry of a square matrix for each pair that `every_pair` lists."""
    return matrix[~np.tri(len(matrix), dtype=bool)]


@dataclass(frozen=True)
class Owners:
    """This class numbers the finger and the subject of each print."""

    fingers: Int[np.ndarray, " prints"]
    subjects: Int[np.ndarray, " prints"]

    @classmethod
    def of(cls, fingers: ArrayLike, subjects: ArrayLike | None = None) -> "Owners":
        """Takes labels of any kind. Without subjects, each finger is a subject of its own."""
        _, first, numbers = np.unique(fingers, return_index=True, return_inverse=True)
        if subjects is None:
            return cls(numbers, numbers)
        if np.shape(subjects) != numbers.shape:
            raise InputError(f"Give a subject for each of the {len(numbers):,} prints, or none.")
        return cls(numbers, np.unique(np.asarray(subjects)[first], return_inverse=True)[1][numbers])

    @cached_property
    def knows_subjects(self) -> bool:
        """Whether any subject has more than one finger."""
        return bool(self.subjects.max() < self.fingers.max())

    @cached_property
    def resampled(self) -> str:
        """What the intervals resample: "subjects" or "fingers"."""
        enough = self.knows_subjects and self.subjects.max() + 1 >= LEAST_SUBJECTS
        return "subjects" if enough else "fingers"

    @property
    def units(self) -> Int[np.ndarray, " prints"]:
        """The number of each print's subject, or of its finger if fingers are resampled."""
        return self.subjects if self.resampled == "subjects" else self.fingers

    def count(self, prints: Int[np.ndarray, " listed"]) -> Int[np.ndarray, " units"]:
        """Counts how many of the listed prints each unit has."""
        return np.bincount(self.units[prints], minlength=self.units.max() + 1)


class PairCounts(NamedTuple):
    """This tuple counts the pairs that each unit has a part in.

    Row 0 counts all pairs, and each later row those that one threshold accepts.
    """

    impostor: Int[np.ndarray, "rows units"]
    genuine: Int[np.ndarray, "rows units"]
    mates: Int[np.ndarray, " prints"]  # This is the number of genuine pairs of each print.


@dataclass(frozen=True)
class ListedTrials:
    """These trials are held in memory. `first` and `second` are positions among the prints."""

    owners: Owners
    first: Int[np.ndarray, " pairs"]
    second: Int[np.ndarray, " pairs"]
    scores: Float[np.ndarray, " pairs"]
    genuine: Bool[np.ndarray, " pairs"]

    @classmethod
    def of(
        cls, owners: Owners, first: np.ndarray, second: np.ndarray, scores: np.ndarray
    ) -> "ListedTrials":
        """Makes trials in which a pair is genuine if its prints are of one finger."""
        fingers = owners.fingers.astype(np.int32)
        return cls(owners, first, second, scores, fingers[first] == fingers[second])

    @classmethod
    def of_matrix(cls, owners: Owners, matrix: np.ndarray) -> "ListedTrials":
        """Makes the trials of every pair in a symmetric matrix of scores."""
        return cls.of(owners, *every_pair(len(matrix)), upper_triangle(matrix))

    @property
    def counts(self) -> tuple[int, int]:
        """The numbers of impostor and of genuine pairs."""
        genuine = int(np.count_nonzero(self.genuine))
        return len(self.genuine) - genuine, genuine

    @cached_property
    def roc(self) -> Roc:
        """The error curve of the pairs."""
        return roc_of_scores(self.scores, self.genuine)

    def where(self, kept: Bool[np.ndarray, " pairs"]) -> "ListedTrials":
        """Returns some of the pairs."""
        columns, places = (self.first, self.second, self.scores, self.genuine), np.flatnonzero(kept)
        return ListedTrials(self.owners, *(column[places] for column in columns))

    def within(self, groups: Int[np.ndarray, " prints"]) -> "ListedTrials":
        """Keeps the pairs whose prints are in one group."""
        groups = groups.astype(np.int32)
        return self.where(groups[self.first] == groups[self.second])

    def false_accepts(self, threshold: float) -> "ListedTrials":
        """Keeps the impostor pairs that score at least `threshold`."""
        return self.where((self.scores >= threshold) & ~self.genuine)

    def between(self, ours: Bool[np.ndarray, " prints"], theirs: np.ndarray) -> "ListedTrials":
        """Keeps the pairs that have one print from each set."""
        first, second = self.first, self.second
        return self.where(ours[first] & theirs[second] | theirs[first] & ours[second])

    def count_accepts(self, thresholds: Float[np.ndarray, " thresholds"]) -> PairCounts:
        """Counts the accepted pairs of each unit at some thresholds."""
        units, levels = self.owners.units, np.sort(thresholds)
        shape = (2, len(levels) + 1, int(units.max()) + 1)
        counts = np.zeros(np.prod(shape), np.int64)
        for start in range(0, len(self.scores), _CHUNK):
            part = slice(start, start + _CHUNK)
            passed = np.searchsorted(levels, self.scores[part], "right")
            slots = (self.genuine[part] * shape[1] + passed) * shape[2]
            ours, theirs = units[self.first[part]], units[self.second[part]]
            counts += np.bincount(slots + ours, minlength=len(counts))
            counts += np.bincount((slots + theirs)[ours != theirs], minlength=len(counts))
        at_least = np.cumsum(counts.reshape(shape)[:, ::-1], axis=1)[:, ::-1]
        impostor, genuine = at_least[:, np.append(0, np.searchsorted(levels, thresholds) + 1)]
        ends = np.append(self.first[self.genuine], self.second[self.genuine])
        return PairCounts(impostor, genuine, np.bincount(ends, minlength=len(units)))


@dataclass(frozen=True)
class TiledTrials:
    """These trials are every pair of the prints in `rows`, or each of them against `columns`.

    Most scores are computed anew, a tile at a time, for each question. A row of NaN in `embeddings`
    is a print that failed. `bits` is as for `cosine_scores`.
    """

    owners: Owners
    embeddings: Float[np.ndarray, "prints width"]
    rows: Int[np.ndarray, " rows"]
    columns: Int[np.ndarray, " columns"] | None = None
    bits: bool = False

    def listed_if_few(self) -> "Trials":
        """Returns the same trials, which are listed in memory if they are few."""
        if sum(self.counts) > _FEW_PAIRS:
            return self
        return self._listed(self._matrix(self.rows, self.columns), lambda *_: True)

    @cached_property
    def counts(self) -> tuple[int, int]:
        """The numbers of impostor and of genuine pairs."""
        return self._pairs_by(self.owners.fingers)

    @cached_property
    def roc(self) -> Roc:
        """The error curve of the pairs."""
        matrix = self._by_units[0]
        return roc_of_tiles(matrix, self.owners.fingers[matrix.positions], self.counts)

    def count_accepts(self, thresholds: Float[np.ndarray, " thresholds"]) -> PairCounts:
        """Counts the accepted pairs of each unit at some thresholds."""
        units, (matrix, mixes) = self.owners.units.astype(np.int32), self._by_units
        del vars(self)["_by_units"]  # This is the last use of the tiles that it keeps.
        # The devices count the pairs across units. The few within a unit are counted here.
        total = ListedTrials.of(self.owners, *_NO_PAIRS).count_accepts(thresholds)

        def tiles() -> Iterator[Tile]:
            nonlocal total
            for tile in matrix.tiles():
                yield tile
                if mixes(tile.row, tile.column):
                    pairs = matrix.pairs_in(tile, lambda a, b, _: units[a] == units[b])
                    part = ListedTrials.of(self.owners, *pairs).count_accepts(thresholds)
                    total = PairCounts(*map(np.add, total, part))

        groups, levels = units[matrix.positions], np.append(-np.inf, thresholds)
        across = histogram.accepted_by_print(matrix, tiles(), groups, levels)
        np.add.at(total.impostor.T, groups, across)
        return total

    def within(self, groups: Int[np.ndarray, " prints"]) -> ListedTrials | None:
        """Lists the pairs whose prints are in one group, or returns None if they are too many."""
        if self._pairs_by(groups)[1] > _MOST_LISTED:
            return None
        matrix, mixes = self._ordered_by(groups)
        return self._listed(matrix, lambda a, b, _: groups[a] == groups[b], mixes)

    def false_accepts(self, threshold: float) -> ListedTrials:
        """Lists the impostor pairs that score at least `threshold`."""
        fingers = self.owners.fingers
        return self._listed(
            self._matrix(self.rows, self.columns),
            lambda a, b, scores: (scores >= threshold) & (fingers[a] != fingers[b]),
        )

    def between(self, ours: Bool[np.ndarray, " prints"], theirs: np.ndarray) -> "Trials":
        """Keeps the pairs that have one print from each set. The sets are equal or disjoint.

        If there are columns, `ours` chooses among the rows and `theirs` among the columns.
        """
        pool = self.rows if self.columns is None else self.columns
        is_square = self.columns is None and np.array_equal(ours, theirs)
        columns = None if is_square else pool[theirs[pool]]
        return replace(self, rows=self.rows[ours[self.rows]], columns=columns).listed_if_few()

    @cached_property
    def _by_units(self) -> tuple[ScoreMatrix, Callable[[int, int], bool]]:
        return self._ordered_by(self.owners.units, _KEPT_BYTES)

    def _ordered_by(
        self, groups: np.ndarray, kept_bytes: int = 0
    ) -> tuple[ScoreMatrix, Callable[[int, int], bool]]:
        """Returns a matrix in which few tiles have pairs within a group, and a test for those."""
        rows, columns = self.rows[np.argsort(groups[self.rows], kind="stable")], self.columns
        if columns is not None:
            columns = columns[np.argsort(groups[columns], kind="stable")]
        matrix = self._matrix(rows, columns, kept_bytes)
        ordered = groups[matrix.positions]

        def mixes(row: int, column: int) -> bool:
            ours = ordered[: matrix.rows][row : row + matrix.tile_rows]
            theirs = ordered[column : column + matrix.tile_columns]
            return ours[0] <= theirs[-1] and theirs[0] <= ours[-1]

        return matrix, mixes

    def _listed(
        self,
        matrix: ScoreMatrix,
        keep: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray | bool],
        is_wanted: Callable[[int, int], bool] | None = None,
    ) -> ListedTrials:
        parts = [_NO_PAIRS, *(matrix.pairs_in(tile, keep) for tile in matrix.tiles(is_wanted))]
        return ListedTrials.of(self.owners, *map(np.concatenate, zip(*parts, strict=True)))

    def _pairs_by(self, labels: np.ndarray) -> tuple[int, int]:
        return pair_counts(
            labels[self.rows], None if self.columns is None else labels[self.columns]
        )

    def _matrix(self, rows: np.ndarray, columns: np.ndarray | None, kept: int = 0) -> ScoreMatrix:
        vectors, mesh = self.embeddings, make_mesh()
        return ScoreMatrix(
            vectors, mesh, rows=rows, columns=columns, bits=self.bits, kept_bytes=kept
        )


Trials = ListedTrials | TiledTrials
