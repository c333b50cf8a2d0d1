"""A gallery's best ids for each probe, by embedding and then by the local matcher."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fpvit.canvas.arrays import Parts
from fpvit.inference.gallery.store import Store
from fpvit.inference.scoring import reranked
from fpvit.matching import templates
from fpvit.matching.templates import Templates
from fpvit.matching.top_k import Block, block_size, make_block, top_k
from fpvit.models.bundle import Model
from fpvit.parallel.mesh import local_mesh, on_accelerator

# Of vectors that stay in memory between searches: on each accelerator, or on all CPUs together.
RESIDENT_BYTES = 1 << 30


@dataclass(frozen=True)
class Hit:
    key: int
    id: str
    name: str
    score: float


class Ranker:
    """Streams the vectors from the file. From its second pass on it also keeps what fits."""

    def __init__(self, width: int) -> None:
        self._width, self._mesh = width, local_mesh()
        self._lock = threading.Lock()
        self._revision: str | None = None
        self._resident: list[Block] = []
        self._last_resident_key = 0

    def best(self, store: Store, probes: np.ndarray, ids: int) -> list[list[Hit]]:
        """For each probe, its best prints in order, as far as the first of id number `ids`."""
        found: dict[int, list[Hit]] = {}
        size, k = store.state().size, 2 * ids
        # An id can have any number of prints, so the best k prints may hold too few ids.
        while waiting := [index for index in range(len(probes)) if index not in found]:
            k = max(1, min(k, size))
            with self._lock:
                best = top_k(probes[waiting], self._blocks(store), k, self._mesh)
            for index, scores, keys in zip(waiting, *best, strict=True):
                hits: list[Hit] = []
                seen: set[str] = set()
                for score, key in zip(scores.tolist(), keys.tolist(), strict=True):
                    if key < 0 or len(seen) == ids:
                        break
                    hits.append(Hit(key, *store.label(key), score))
                    seen.add(hits[-1].id)
                if len(seen) == ids or k >= size:
                    found[index] = hits
            k *= 8
        return [found[index] for index in range(len(probes))]

    def _blocks(self, store: Store) -> Iterator[Block]:
        size, revision = block_size(self._mesh), store.state().revision
        room = RESIDENT_BYTES * (self._mesh.size if on_accelerator(self._mesh) else 1)
        most_resident = 0 if self._revision is None else room // (4 * size * self._width)
        if revision != self._revision:
            self._revision, self._resident, self._last_resident_key = revision, [], 0
        yield from self._resident
        after = self._last_resident_key
        while len((read := store.vectors(after, size, self._width))[1]):
            block, after = make_block(*read, self._mesh), int(read[1][-1])
            if len(self._resident) < most_resident:
                self._resident.append(block)
                self._last_resident_key = after
            yield block


def rerank(model: Model, probe: Parts, hits: Sequence[Hit], stored: Sequence[Parts]) -> list[Hit]:
    if not hits:
        return []
    ours, theirs = Templates.of([probe], model.canvas), Templates.of(stored, model.canvas)
    (local,) = templates.match(ours, theirs, local_mesh())
    cosines = np.array([hit.score for hit in hits], np.float32)
    scores = reranked(cosines, local, model.calibration.cosine_share).tolist()
    rescored = (replace(hit, score=score) for hit, score in zip(hits, scores, strict=True))
    return sorted(rescored, key=lambda hit: -hit.score)


def best_of_each_id(hits: Sequence[Hit], ids: int) -> list[Hit]:
    first: dict[str, Hit] = {}
    for hit in hits:
        first.setdefault(hit.id, hit)
    return list(itertools.islice(first.values(), ids))
