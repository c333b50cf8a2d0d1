"""A gallery's best ids for each probe, by embedding and then by the local matcher."""

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fpvit.canvas.arrays import Parts
from fpvit.inference.gallery.store import Label, Store
from fpvit.inference.scoring import reranked
from fpvit.matching import templates
from fpvit.matching.templates import Templates
from fpvit.matching.top_k import Block, block_size, make_block, top_k
from fpvit.models.bundle import Model
from fpvit.parallel.mesh import local_mesh, on_accelerator

# Of vectors that stay in memory between searches: on each accelerator, or on all CPUs together.
RESIDENT_BYTES = 1 << 30
_RERANKED_PER_ID = 10


class Hit(NamedTuple):
    label: Label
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
        """For each probe, the best print of each of its best ids, in order."""
        found: dict[int, list[Hit]] = {}
        ids = store.count_ids(most=ids)
        size, k, label = store.state().size, 2 * ids, functools.cache(store.label)
        # An id can have any number of prints, so the best k prints may hold too few ids.
        while waiting := [index for index in range(len(probes)) if index not in found]:
            k = max(1, min(k, size))
            with self._lock:
                best = top_k(probes[waiting], self._blocks(store), k, self._mesh)
            for index, scores, keys in zip(waiting, *best, strict=True):
                hits = (Hit(label(int(key)), float(s)) for key, s in zip(keys, scores, strict=True))
                first = _first_of_each_id(hits, ids)
                if len(first) == ids or k >= size:
                    found[index] = first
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


def rerank(
    model: Model, store: Store, probe: Parts, vector: np.ndarray, shortlist: Sequence[Hit]
) -> list[Hit]:
    """Each id is scored again by its prints that are most like the probe."""
    if not shortlist:
        return []
    labels, cosines, stored = [], [], []
    for hit in shortlist:
        keys, vectors = store.with_templates(hit.label.id)
        scores = vectors @ vector
        for index in np.argsort(-scores, kind="stable")[:_RERANKED_PER_ID]:
            labels.append(store.label(keys[index]))
            cosines.append(scores[index])
            stored.append(store.template(keys[index]))
    ours, theirs = Templates.of([probe], model.canvas), Templates.of(stored, model.canvas)
    (local,) = templates.match(ours, theirs, local_mesh())
    scores = reranked(np.array(cosines), local, model.calibration.cosine_share)
    hits = (Hit(labels[i], float(scores[i])) for i in np.argsort(-scores, kind="stable"))
    return _first_of_each_id(hits, len(shortlist))


def _first_of_each_id(hits: Iterator[Hit], ids: int) -> list[Hit]:
    first: dict[str, Hit] = {}
    while len(first) < ids and (hit := next(hits, None)):
        first.setdefault(hit.label.id, hit)
    return list(first.values())
