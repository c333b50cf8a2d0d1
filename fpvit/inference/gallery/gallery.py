"""Enrols, searches and removes prints."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

from numpy.typing import ArrayLike

from fpvit.canvas.inputs import Prints, distinct, each_source, listed_if_held
from fpvit.canvas.sources import Source, Tally
from fpvit.errors import InputError
from fpvit.inference.embedding import embed_sources
from fpvit.inference.forward import placed
from fpvit.inference.gallery import enrolment
from fpvit.inference.gallery.enrolment import Enrolment, checked_id, checked_vectors
from fpvit.inference.gallery.removal import remove
from fpvit.inference.gallery.search import Query, Searcher, SearchResult, template_of
from fpvit.inference.gallery.store import Entry, Label, Store, transaction
from fpvit.models.bundle import Model, load_model, model_files, model_from_files
from fpvit.parallel.mesh import local_mesh
from fpvit.storage import StrPath, local_path

_PRINTS_A_COMMIT = 32


class Gallery:
    """Enrolled prints in one SQLite file, which the first enrolment makes.

    The file keeps its model, so `model` matters only at first. Later it must be that model, or a
    copy from `calibrate`, whose thresholds are then used. Threads and processes may share the file.
    """

    def __init__(
        self, path: StrPath, model: StrPath | None = None, *, workers: int | None = None
    ) -> None:
        self.path, self._workers = local_path(path), workers
        self._checked: str | None = None  # The identity of a file that is known to have our model.
        loaded = None if model is None else load_model(model)
        if self.path.exists():
            with transaction(self.path) as store:
                if not store.is_new:
                    loaded = self._check_model(store, loaded)
        loaded = loaded or load_model(None)
        self._model = dataclasses.replace(loaded, network=placed(loaded.network, local_mesh()))
        self._searcher = Searcher(self._model)

    def __len__(self) -> int:
        """The number of prints."""
        if not self.path.exists():
            return 0
        with self._transaction() as store:
            return 0 if store.is_new else store.state().size

    def ids(self) -> dict[str, int]:
        """Each id, in order, with its number of prints."""
        if not len(self):
            return {}
        with self._transaction() as store:
            return dict(store.ids())

    def enroll(
        self,
        prints: Prints,
        *,
        id: str | None = None,
        ppi: float | None = None,
        minutiae: StrPath | None = None,
        minutiae_format: str | None = None,
    ) -> Enrolment:
        """Each print goes under its own name, or all under `id`, beside any that it has already.

        A print that is there already is passed over, so the same call goes on after a kill.
        """
        result, tally, may_share = Enrolment(), Tally(), id is not None
        labels: collections.deque[tuple[str, bytes]] = collections.deque()

        def wanted() -> Iterator[Source]:
            sources = each_source(prints, ppi, minutiae, minutiae_format)
            for source in sources if may_share else distinct(sources):
                label = enrolment.id_of(source, id), enrolment.digest_of(source)
                if self._has(*label, may_share):
                    result.present += 1
                else:
                    labels.append(label)
                    yield source

        def entries() -> Iterator[Entry]:
            sources = listed_if_held(wanted(), prints)
            made = embed_sources(self._model, sources, self._workers, "enroll")
            for source, outcome, vector in made:
                own_id, digest = labels.popleft()
                tally.add(outcome)
                if outcome.product and vector is not None:
                    label = Label(own_id, source.name, source.minutiae_from)
                    yield Entry(label, digest, vector, template_of(outcome.product))

        waiting = entries()
        while batch := list(itertools.islice(waiting, _PRINTS_A_COMMIT)):
            self._store(batch, may_share, result)
        if result.present:
            tally.report_failures()
        else:
            tally.report()
        result.failed = tally.failed
        return result

    def add(self, ids: Sequence[str], embeddings: ArrayLike) -> Enrolment:
        """Stores unit vectors that the gallery's own model gave elsewhere, all or none.

        Rows may share an id. They have no templates, so they cannot be re-ranked.
        """
        vectors = checked_vectors(embeddings, self._model.network.width)
        names = list(map(checked_id, [ids] if isinstance(ids, str) else ids))
        if len(names) != len(vectors):
            raise InputError(f"There are {len(names):,} ids for {len(vectors):,} embeddings.")
        entries = (
            Entry(Label(name, name, ""), hashlib.sha256(vector.tobytes()).digest(), vector, None)
            for name, vector in zip(names, vectors, strict=True)
        )
        return self._store(entries, True, Enrolment())

    def remove(self, ids: str | Iterable[str]) -> int:
        """Erases every print of these ids, and returns their number. An unknown id is an error."""
        return remove(self.path, ids)

    def search(
        self,
        prints: Prints,
        *,
        top: int = 5,
        rerank: bool = False,
        shortlist: int = 100,
        fpir: float | None = None,
        threshold: float | None = None,
        ppi: float | None = None,
        minutiae: StrPath | None = None,
        minutiae_format: str | None = None,
    ) -> list[SearchResult]:
        """A result for each print, in order: its `top` best ids, and whether the first matches.

        `rerank` scores the best `shortlist` ids again with the local matcher. The threshold is
        chosen so that a share `fpir` of strangers, usually 0.01, would match somebody.
        """
        query = Query(top, rerank, shortlist, fpir, threshold)
        sources = listed_if_held(each_source(prints, ppi, minutiae, minutiae_format), prints)
        return self._searcher.prints(self._transaction, query, sources, self._workers)

    def search_embeddings(
        self,
        embeddings: ArrayLike,
        *,
        top: int = 5,
        fpir: float | None = None,
        threshold: float | None = None,
    ) -> list[SearchResult]:
        """As `search`, for unit vectors that the gallery's own model gave."""
        vectors = checked_vectors(embeddings, self._model.network.width)
        query = Query(top, False, top, fpir, threshold)
        return self._searcher.vectors(self._transaction, query, vectors)

    @contextlib.contextmanager
    def _transaction(self, write: bool = False) -> Iterator[Store]:
        """Another process may have made or replaced the file meanwhile, with another model."""
        with transaction(self.path, write=write) as store:
            if not store.is_new and store.state().identity != self._checked:
                self._check_model(store, self._model)
            yield store

    def _check_model(self, store: Store, given: Model | None) -> Model:
        stored = model_from_files(store.model_files(), self.path)
        if given and given.identity != stored.identity:
            raise InputError(
                f"{self.path} was made with another model, and embeddings of two models cannot be "
                "compared. Leave out --model, or enrol the prints in a new gallery."
            )
        self._checked = store.state().identity
        return given or stored

    def _has(self, id: str, digest: bytes, may_share: bool) -> bool:
        if not self.path.exists():
            return False
        with self._transaction() as store:
            return enrolment.is_enrolled(store, id, digest, may_share)

    def _store(self, entries: Iterable[Entry], may_share: bool, result: Enrolment) -> Enrolment:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self.path.touch(0o600, exist_ok=False)  # Biometric data: for its owner alone.
        with self._transaction(write=True) as store:
            if store.is_new:
                store.create(model_files(self._model))
                self._checked = store.state().identity

            def new() -> Iterator[Entry]:
                for entry in entries:
                    if enrolment.is_enrolled(store, entry.label.id, entry.digest, may_share):
                        result.present += 1
                    else:
                        result.added += 1
                        yield entry

            store.add(new())
        return result
