"""Ranks a large gallery by its search codes, and reads only the likely entries from the file.

Entries are scored exactly in the order of their estimated cosines, until the next estimate lies so
far below the best score that its error cannot plausibly make up the gap.
"""

from collections.abc import Iterator

import numpy as np

from fpvit.gallery.hits import ExactScores, Hit
from fpvit.gallery.store import Store
from fpvit.matching.code_scan import Estimated, nearest_codes
from fpvit.matching.search_codes import ERROR, CodeBlock

RESIDENT_CODES = 16_000_000  # This many codes stay in memory between searches, which is 2.2 GB.
# An entry that beats the best one has an estimate this far too low about once in 30,000 times.
_BEST_MARGIN = 4 * ERROR
# The other ids that are listed get this margin, and at most so many entries are read for each.
_OTHERS_MARGIN, _READ_PER_ID = 1.5 * ERROR, 16
_SHORTLIST, _FEWEST_READ = 512, 16


class CodeRanker:
    """Streams the codes from the file, and keeps them in memory if it is asked to."""

    def __init__(self) -> None:
        self._revision: str | None = None
        self._kept: list[CodeBlock] = []
        self._last_kept_row, self._kept_prints = -1, 0

    def best(self, store: Store, probes: np.ndarray, ids: int, keep: bool) -> dict[int, list[Hit]]:
        """Ranks for each probe by its position. It leaves out those whose best id is in doubt."""
        found: dict[int, list[Hit]] = {}
        usual = max(_SHORTLIST, _READ_PER_ID * ids)
        for k in (usual, 8 * usual):
            if waiting := [index for index in range(len(probes)) if index not in found]:
                lists = nearest_codes(probes[waiting], self._blocks(store, keep), k)
                for index, shortlist in zip(waiting, lists, strict=True):
                    if hits := _scored(store, probes[index], shortlist, ids, k):
                        found[index] = hits
        return found

    def forget_unless(self, revision: str) -> None:
        """Drops the codes in memory if the gallery has changed since they were read."""
        if revision != self._revision:
            self._revision, self._kept = revision, []
            self._last_kept_row, self._kept_prints = -1, 0

    def _blocks(self, store: Store, keep: bool) -> Iterator[CodeBlock]:
        assert store.codes
        yield from self._kept
        prints = self._kept_prints
        for row, block in store.codes.blocks(self._last_kept_row):
            prints += np.count_nonzero(block.keys)
            if keep and prints <= RESIDENT_CODES:
                self._kept.append(block)
                self._last_kept_row, self._kept_prints = row, prints
            yield block
        store.require_all(prints)


def _scored(store: Store, probe: np.ndarray, shortlist: Estimated, ids: int, k: int) -> list[Hit]:
    """Scores as much of a shortlist as is needed. It gives [] if the list is too short for that."""
    scores, is_whole = ExactScores(store, probe), len(shortlist.keys) < k
    wanted = max(_FEWEST_READ, 2 * ids)
    while True:
        scores.add(shortlist.keys[len(scores) : wanted])
        hits = scores.best(ids)
        if len(hits) < ids:
            wanted = 2 * len(scores)
        else:
            for_best = np.count_nonzero(shortlist.cosines > hits[0].score - _BEST_MARGIN)
            for_others = np.count_nonzero(shortlist.cosines > hits[-1].score - _OTHERS_MARGIN)
            wanted = max(for_best + (for_best == k), min(for_others, _READ_PER_ID * ids))
            if wanted <= len(scores):
                return hits
        if len(scores) == len(shortlist.keys):
            return hits if is_whole else []
