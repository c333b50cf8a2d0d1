"""Gives the trials of embeddings without holding their scores, however many pairs there are."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from fpvit.evaluation.trials import ListedTrials, Owners, Tally, Trials
from fpvit.evaluation.verification import Roc, pair_counts, roc_of_tiles
from fpvit.matching import histogram
from fpvit.matching.scores import ScoreMatrix, Tile
from fpvit.parallel.mesh import make_mesh

_FEW_PAIRS = 1 << 21  # Sorting this many scores is quicker than compiling the counting kernels.
_MOST_LISTED = 20_000_000
_KEPT_BYTES = 256 << 20  # The curve and its intervals go over the scores three times.
_NO_PAIRS = np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.float32)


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

    def settled(self) -> Trials:
        """Returns the same trials, which are listed in memory if they are few."""
        if sum(self.counts) > _FEW_PAIRS:
            return self
        return self._listed(self._matrix(), lambda *_: True)

    @cached_property
    def counts(self) -> tuple[int, int]:
        """The numbers of impostor and of genuine pairs."""
        return self._pairs_by(self.owners.fingers)

    @cached_property
    def roc(self) -> Roc:
        """The error curve of the pairs."""
        matrix = self._by_units[0]
        return roc_of_tiles(matrix, self.owners.fingers[matrix.positions], self.counts)

    def tally(self, thresholds: Float[np.ndarray, " thresholds"]) -> Tally:
        """Counts the accepted pairs of each unit at some thresholds."""
        units, (matrix, mixes) = self.owners.units.astype(np.int32), self._by_units
        del vars(self)["_by_units"]  # This is the last use of the tiles that it keeps.
        # The devices count the pairs across units. The few within a unit are counted here.
        total = ListedTrials.of(self.owners, *_NO_PAIRS).tally(thresholds)

        def tiles() -> Iterator[Tile]:
            nonlocal total
            for tile in matrix.tiles():
                yield tile
                if mixes(tile.row, tile.column):
                    pairs = matrix.pairs_in(tile, lambda a, b, _: units[a] == units[b])
                    part = ListedTrials.of(self.owners, *pairs).tally(thresholds)
                    total = Tally(*map(np.add, total, part))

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
            self._matrix(), lambda a, b, scores: (scores >= threshold) & (fingers[a] != fingers[b])
        )

    def between(self, ours: Bool[np.ndarray, " prints"], theirs: np.ndarray) -> Trials:
        """Keeps the pairs that have one print from each set. The sets are equal or disjoint.

        If there are columns, `ours` chooses among the rows and `theirs` among the columns.
        """
        pool = self.rows if self.columns is None else self.columns
        is_square = self.columns is None and np.array_equal(ours, theirs)
        columns = None if is_square else pool[theirs[pool]]
        return replace(self, rows=self.rows[ours[self.rows]], columns=columns).settled()

    @cached_property
    def _by_units(self) -> tuple[ScoreMatrix, Callable[[int, int], bool]]:
        return self._ordered_by(self.owners.units, _KEPT_BYTES)

    def _ordered_by(
        self, groups: np.ndarray, kept_bytes: int = 0
    ) -> tuple[ScoreMatrix, Callable[[int, int], bool]]:
        """Returns a matrix in which few tiles have pairs within a group, and a test for those."""
        rows, columns = (
            None if side is None else side[np.argsort(groups[side], kind="stable")]
            for side in (self.rows, self.columns)
        )
        matrix = ScoreMatrix(
            self.embeddings,
            make_mesh(),
            rows=rows,
            columns=columns,
            bits=self.bits,
            kept_bytes=kept_bytes,
        )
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

    def _matrix(self) -> ScoreMatrix:
        return ScoreMatrix(
            self.embeddings, make_mesh(), rows=self.rows, columns=self.columns, bits=self.bits
        )
