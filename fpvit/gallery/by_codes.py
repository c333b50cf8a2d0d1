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
# Even if the best entry only just beats the next, it is missed less than once in a thousand times.
_BEST_MARGIN = 3.2 * ERROR
# The other ids that are listed get this margin, and at most so many more entries are read for each.
_OTHERS_MARGIN, _READ_PER_ID = 1.5 * ERROR, 11
_SHORTLIST, _FEWEST_READ = 512, 16


class CodeRanker:
    """Streams the codes from the file, and keeps them in memory if it is asked to."""

    def __init__(self) -> None:
        self._revision: str | None = None
        self._kept: list[CodeBlock] = []
        self._last_kept_row, self._kept_prints = -1, 0

    def best(
        self, store: Store, probes: np.ndarray, ids: int, sure: int, keep: bool
    ) -> dict[int, list[Hit]]:
        """Ranks for each probe by its position.

        It leaves out a probe if any of its first `sure` ids is in doubt.
        """
        scores, found = ExactScores(store, probes, ids), dict[int, list[Hit]]()
        k = max(_SHORTLIST, _READ_PER_ID * ids)
        waiting = list(range(len(probes)))
        while waiting:
            lists = nearest_codes(probes[waiting], self._blocks(store, keep), k)
            found |= _scored(scores, dict(zip(waiting, lists, strict=True)), ids, sure, k)
            # A longer shortlist begins with the shorter one, so no entry is read twice.
            k, waiting = 16 * k, [index for index in waiting if index not in found]
            if 2 * k * len(waiting) > store.state().size:
                break  # Reading so many entries one by one takes longer than a full scan.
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
            prints += int(np.count_nonzero(block.keys))
            if keep and prints <= RESIDENT_CODES:
                self._kept.append(block)
                self._last_kept_row, self._kept_prints = row, prints
            yield block
        store.require_all(prints)


def _scored(
    scores: ExactScores, shortlists: dict[int, Estimated], ids: int, sure: int, k: int
) -> dict[int, list[Hit]]:
    """Scores as much of each shortlist as is needed. It leaves out those that are too short."""
    found, wanted = {}, dict.fromkeys(shortlists, max(_FEWEST_READ, 2 * ids))
    while wanted:
        scores.add({n: shortlists[n].keys[scores.count(n) : end] for n, end in wanted.items()})
        for probe in list(wanted):
            hits, read, (cosines, _) = scores.best(probe), scores.count(probe), shortlists[probe]
            if len(hits) == ids:
                last_sure, last = hits[:sure][-1].score, hits[-1].score
                for_sure = int((cosines > last_sure - _BEST_MARGIN).sum())
                for_others = int((cosines > last - _OTHERS_MARGIN).sum())
                most = scores.count(probe, above=last) + _READ_PER_ID * ids
                # If the whole shortlist lies within the margin, entries beyond it may do so too.
                wanted[probe] = k + 1 if for_sure == k else max(for_sure, min(for_others, most))
            else:  # The entries so far belong to too few ids.
                wanted[probe] = min(2 * read, k) if read < k else k + 1
            if wanted[probe] <= read or read == len(cosines) < k:
                found[probe] = hits
            if probe in found or wanted[probe] > k:
                del wanted[probe]
    return found
