"""Finds a gallery's best ids for each probe, by embedding and then by the local matcher."""

import bisect
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float, Int

from fpvit.base.errors import InputError
from fpvit.base.machine import accelerator_count
from fpvit.inference.decisions import RESCALED, Pair, best_at_one_scale
from fpvit.inference.gallery_store import Entry, Label, Store
from fpvit.inference.model_files import RERANK, WITH_LOCAL_MATCHER, Calibration, ModelIdentity
from fpvit.inference.scoring import match, stacked
from fpvit.inference.template import Template
from fpvit.matching.codes import ERROR, CodeBlock, Estimated, nearest_codes
from fpvit.prints.canvas import Canvas

if TYPE_CHECKING:
    from fpvit.inference.gallery_int8 import Int8Ranker


# Scores listed entries of a gallery exactly, and keeps the best print of each id.

_KEYS_AT_ONCE = 128  # The vectors of one query then stay in the processor's cache.


class Hit(NamedTuple):
    """A hit is an enrolled print with its score against a probe."""

    label: Label
    score: float
    key: int


class ExactScores:
    """Gathers the scores of some probes against entries as the file holds them.

    Every way of ranking takes its scores from here, since their kernels round differently. The
    entries of all probes are read together and in order, so that SQLite reads each page only once.
    """

    def __init__(self, store: Store, probes: Float[np.ndarray, "probes width"], ids: int) -> None:
        self._store, self._probes, self._ids = store, probes, ids
        # Each probe has a sorted list of its entries, as minus the score and the key.
        self._ranked: list[list[tuple[float, int]]] = [[] for _ in probes]
        self._labels: dict[int, Label] = {}

    def count(self, probe: int, above: float = -np.inf) -> int:
        """Returns the number of entries so far that score more than `above` against a probe."""
        return bisect.bisect_left(self._ranked[probe], (-above,))

    def add(self, wanted: Mapping[int, Int[np.ndarray, " entries"]]) -> None:
        """Scores some more entries, whose keys are listed by the positions of the probes."""
        keys = np.concatenate([np.empty(0, np.int64), *wanted.values()])
        owners = np.repeat(list(wanted), list(map(len, wanted.values())))
        order = np.argsort(keys)
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            part = order[start : start + _KEYS_AT_ONCE]
            found, vectors = self._store.embeddings(keys[part].tolist())
            own, rows = owners[part], np.searchsorted(found, keys[part])
            # Unlike a matrix product, this gives equal vectors equal scores.
            scores = np.einsum("ij,ij->i", vectors[rows], self._probes[own])
            for probe, score, row in zip(own.tolist(), scores.tolist(), rows.tolist(), strict=True):
                self._ranked[probe].append((-score, found[row]))
        for probe in wanted:
            self._ranked[probe].sort()
        self._read_labels(entry for probe in wanted for entry in self._ranked[probe][: self._ids])

    def best(self, probe: int) -> list[Hit]:
        """Returns the best print of each of a probe's best ids so far. The lower key wins a tie."""

        def hits() -> Iterator[Hit]:
            for place, (score, key) in enumerate(ranked := self._ranked[probe]):
                if key not in self._labels:
                    self._read_labels(ranked[place : place + self._ids])
                yield Hit(self._labels[key], -score, key)

        return first_of_each_id(hits(), self._ids)

    def _read_labels(self, entries: Iterable[tuple[float, int]]) -> None:
        keys = sorted({key for _, key in entries if key not in self._labels})
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            self._labels |= self._store.labels(keys[start : start + _KEYS_AT_ONCE])


def first_of_each_id(hits: Iterable[Hit], ids: int) -> list[Hit]:
    """Keeps the first hit of each id, until there are `ids` of them."""
    first: dict[str, Hit] = {}
    waiting = iter(hits)
    while len(first) < ids and (hit := next(waiting, None)):
        first.setdefault(hit.label.id, hit)
    return list(first.values())


# Reads a gallery's vectors in blocks, and keeps those that fit between searches.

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


# Ranks a large gallery by its search codes, and reads only the likely entries from the file.
#
# Entries are scored exactly in the order of their estimated cosines, until the next estimate lies
# so far below the best score that its error cannot plausibly make up the gap.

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


# Ranks a gallery by scoring all its vectors: in NumPy on a CPU, and in JAX on an accelerator.

_HOST_BLOCK = 4096
# Scores are compared in steps of this size, so that equal vectors tie however a product rounds.
_STEP, _KEY_BITS = 2.0**-20, 40


class FullScanRanker:
    """Streams the vectors from the file, and keeps in memory those that fit."""

    def __init__(self, width: int, on_devices: bool) -> None:
        self.vectors: Resident[Any] = Resident(lambda *read: read, _HOST_BLOCK, width)
        self._best_keys: Callable[[np.ndarray, Iterable[Any], int], np.ndarray] = _best_on_host
        if on_devices:
            from fpvit.base.mesh import local_mesh
            from fpvit.matching.scores import block_size, make_block, top_k

            mesh = local_mesh()
            self.vectors = Resident(
                functools.partial(make_block, mesh=mesh), block_size(mesh), width
            )
            self._best_keys = lambda probes, blocks, k: top_k(probes, blocks, k, mesh).keys

    def best(self, store: Store, probes: np.ndarray, ids: int, room: int) -> list[list[Hit]]:
        """Ranks for each probe, and keeps up to `room` bytes of vectors for the next time."""
        size, k, found = store.state().size, 2 * ids, dict[int, list[Hit]]()
        # An id can have any number of prints, so the best k prints may hold too few ids.
        while waiting := [index for index in range(len(probes)) if index not in found]:
            k = max(1, min(k, size))
            best = self._best_keys(probes[waiting], self.vectors.blocks(store, room // 4), k)
            scores = ExactScores(store, probes, ids)
            scores.add({index: keys[keys > 0] for index, keys in zip(waiting, best, strict=True)})
            for index in waiting:
                if len(hits := scores.best(index)) == ids or k >= size:
                    found[index] = hits
            k *= 8
        return [found[index] for index in range(len(probes))]


def _best_on_host(
    probes: np.ndarray, blocks: Iterable[tuple[np.ndarray, np.ndarray]], k: int
) -> Int[np.ndarray, "probes k"]:
    """Returns the keys of each probe's `k` best entries in no order. The lower key wins a tie."""
    best = np.empty((len(probes), 0), np.int64)
    for vectors, keys in blocks:
        entries = ((2 - probes @ vectors.T) / _STEP).astype(np.int64) << _KEY_BITS | keys
        best = np.hstack([best, entries])
        best = np.partition(best, min(k, best.shape[1]) - 1, axis=1)[:, :k]
    return best & (1 << _KEY_BITS) - 1


# Reads the prints against which a claimed id is verified.


def enrolled_templates(
    store: Store | None, id: str, model: ModelIdentity, scoring: str
) -> list[Template]:
    """Returns the templates of an id that have what the way of scoring needs."""
    if store is None or not (keys := store.keys_of(id)):
        raise InputError(f"The gallery has no id {id!r}. 'fpvit info --ids' lists its ids.")
    if scoring in WITH_LOCAL_MATCHER:
        keys = store.with_local_parts(id)[0]
    return [template_of(store.entry(key), model) for key in keys]


def template_of(entry: Entry, model: ModelIdentity) -> Template:
    """Returns an enrolled print as a template. That of a bare embedding has no local parts."""
    label, local = entry.label, entry.local or Canvas()
    return Template(label.name, model, entry.embedding, local, label.minutiae_from, label.quality)


# Finds a gallery's best ids for each probe, by embedding and then by the local matcher.

# This many bytes of vectors stay in memory between searches, on each accelerator or on all CPUs.
RESIDENT_BYTES = 1 << 30
CODED_FROM = 50_000  # A gallery of this many prints is searched by its codes or by an int8 copy.
_RERANKED_PER_ID = 10


class Ranker:
    """Chooses how to rank a gallery's ids by embedding. Its first search keeps nothing in memory.

    A large gallery is shortlisted by its search codes, unless it has none, an exact search is asked
    for, or accelerators hold an int8 copy of it. Then that copy is used. A full scan serves a small
    gallery, and any probe that a shortlist leaves in doubt.
    """

    def __init__(self, width: int) -> None:
        self._width, self._accelerators = width, accelerator_count()
        self._lock, self._has_searched = threading.Lock(), False
        self._by_codes = CodeRanker()
        self._by_int8: Int8Ranker | None = None
        self._by_full_scan = FullScanRanker(width, self._accelerators > 0)

    def best(
        self, store: Store, probes: np.ndarray, ids: int, exact: bool = False, sure: int = 1
    ) -> list[list[Hit]]:
        """Returns for each probe the best print of each of its best `ids` ids, in order.

        Unless the search is `exact`, codes may miss any but the first `sure` of those ids.
        """
        ids, state = store.count_ids(most=ids), store.state()
        found: dict[int, list[Hit]] = {}
        with self._lock:
            self._forget_unless(state.revision)
            room = RESIDENT_BYTES * max(1, self._accelerators) * self._has_searched
            self._has_searched, copy_bytes = True, state.size * self._width
            is_large, fits_devices = (
                state.size >= CODED_FROM,
                self._accelerators and copy_bytes <= room,
            )
            if is_large and store.codes and not exact and not fits_devices:
                found, room = self._by_codes.best(store, probes, ids, sure, keep=room > 0), 0
            elif is_large and room:
                found, room = self._int8().best(store, probes, ids, room), max(0, room - copy_bytes)
            if waiting := [index for index in range(len(probes)) if index not in found]:
                rest = self._by_full_scan.best(store, probes[waiting], ids, room)
                found |= zip(waiting, rest, strict=True)
        return [found[index] for index in range(len(probes))]

    def _int8(self) -> "Int8Ranker":
        from fpvit.inference.gallery_int8 import Int8Ranker  # This imports JAX.

        self._by_int8 = self._by_int8 or Int8Ranker(self._width)
        return self._by_int8

    def _forget_unless(self, revision: str) -> None:
        self._by_codes.forget_unless(revision)
        self._by_full_scan.vectors.forget_unless(revision)
        if self._by_int8:
            self._by_int8.copy.forget_unless(revision)


def rerank(
    store: Store, probe: Template, shortlist: Sequence[Hit], calibration: Calibration
) -> list[Hit]:
    """Orders a shortlist by re-ranked scores, using each id's prints most like the probe."""
    if not shortlist:
        return []
    labels, chosen, enrolled = [], [], []
    for hit in shortlist:
        keys, vectors = store.with_local_parts(hit.label.id)
        for index in np.argsort(-(vectors @ probe.embedding), kind="stable")[:_RERANKED_PER_ID]:
            labels.append(store.label(keys[index]))
            chosen.append(keys[index])
            local = store.local_parts(keys[index])
            enrolled.append(Template(labels[-1].name, probe.model, vectors[index], local))
    sets = (stacked(templates, probe.model, RERANK) for templates in ([probe], enrolled))
    (scores,) = match(*sets, scoring=RERANK, calibration=calibration)
    hits = (Hit(labels[i], float(scores[i]), chosen[i]) for i in np.argsort(-scores, kind="stable"))
    return first_of_each_id(hits, len(shortlist))


def pair_with(
    store: Store, probe: Template, hit: Hit, scoring: str, calibration: Calibration
) -> Pair:
    """Reads the enrolled print of a hit, and pairs it with the probe."""
    enrolled = template_of(store.entry(hit.key), probe.model)
    return Pair(probe, enrolled, probe.model, scoring, calibration)


def weigh(
    store: Store,
    probe: Template,
    hits: list[Hit],
    scoring: str,
    calibration: Calibration,
    usual: float,
) -> tuple[list[Hit], float]:
    """Moves the best hit that matches to the front, and returns the threshold of the first hit.

    The `usual` threshold rises for a pair of prints that has little evidence.
    """
    pairs: list[Pair] = []
    found = None
    for index, hit in enumerate(hits):
        if index >= RESCALED and hit.score < usual:
            break
        pairs.append(pair_with(store, probe, hit, scoring, calibration))
        if hit.score >= usual:
            weighed = pairs[-1].weighed(hit.score, usual)
            if hit.score >= weighed.threshold(usual):
                found = index, weighed
                break
    found = found or best_at_one_scale(pairs, usual)
    index, weighed = found or (0, pairs[0].weighed(hits[0].score, usual))
    first = hits[index]._replace(score=weighed.score)
    return [first, *hits[:index], *hits[index + 1 :]], weighed.threshold(usual)
