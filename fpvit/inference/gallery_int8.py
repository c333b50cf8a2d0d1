"""Ranks a large gallery exactly, by an int8 copy of its vectors that JAX keeps on the devices."""

import functools

import numpy as np

from fpvit.base.mesh import local_mesh
from fpvit.base.workers import require_no_fork
from fpvit.inference.gallery_ranking import ExactScores, Hit, Resident
from fpvit.inference.gallery_store import Store
from fpvit.matching.shortlist import Shortlist, coded_block_size, make_coded_block, shortlists

_BOUNDS_PER_ID, _MOST_BOUNDS = 32, 1 << 16  # Both limits apply to each probe.


class Int8Ranker:
    """Bounds every score from the copy, and reads only the likely entries from the file."""

    def __init__(self, width: int) -> None:
        require_no_fork()
        self._mesh = mesh = local_mesh()
        self.copy = Resident(
            functools.partial(make_coded_block, mesh=mesh), coded_block_size(mesh), width
        )

    def best(self, store: Store, probes: np.ndarray, ids: int, room: int) -> dict[int, list[Hit]]:
        """Ranks for each probe by its position. It leaves out those whose order it cannot prove."""
        found: dict[int, list[Hit]] = {}
        parts = -(-store.state().size // self.copy.size) * self._mesh.size
        usual = max(16, 1 << (_BOUNDS_PER_ID * ids // parts).bit_length())
        for k in (usual, 8 * usual):
            waiting = [index for index in range(len(probes)) if index not in found]
            if waiting and k * parts <= _MOST_BOUNDS:
                lists = shortlists(probes[waiting], self.copy.blocks(store, room), k, self._mesh)
                scores = ExactScores(store, probes, ids)
                found |= _scored(scores, dict(zip(waiting, lists, strict=True)), ids)
        return found


def _scored(
    scores: ExactScores, shortlists: dict[int, Shortlist], ids: int
) -> dict[int, list[Hit]]:
    """Scores each shortlist until no other entry can be among the best, if it is long enough."""
    found, waiting, start = {}, dict(shortlists), 0
    while waiting := {
        n: one for n, one in waiting.items() if len(one.keys) > start and n not in found
    }:
        end = start + max(16, ids, start // 2)
        scores.add({probe: one.keys[start:end] for probe, one in waiting.items()})
        for probe, one in waiting.items():
            hits, bound = scores.best(probe), one.bounds[end] if end < len(one.keys) else one.rest
            if len(hits) == ids and hits[-1].score > bound:
                found[probe] = hits
        start = end
    return found
