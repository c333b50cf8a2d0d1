"""Defines `Gallery`, the public class that enrols, searches and removes prints."""

import collections
import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Unpack

from numpy.typing import ArrayLike

from fpvit.errors import InputError
from fpvit.files.storage import StrPath, local_path
from fpvit.gallery import enrolment
from fpvit.gallery.enrolment import Enrolment, checked_id, checked_vectors
from fpvit.gallery.removal import remove
from fpvit.gallery.search import Query, Searcher, SearchResults
from fpvit.gallery.store import Entry, Label, Store, transaction
from fpvit.inference.extraction import extract, on_devices
from fpvit.inputs.fingerprints import Prints, distinct, each_source, listed_if_held
from fpvit.inputs.keywords import PrintOptions, takes_options
from fpvit.inputs.sources import Source, Tally
from fpvit.models.bundle import Model, load_model, model_files, model_from_files

_PRINTS_A_COMMIT = 32


class Gallery:
    """A gallery holds enrolled prints in one SQLite file, which the first enrolment creates.

    A gallery needs no closing, and threads and processes may share it.

    Args:
        path: The file of the gallery.
        model: The model for a new gallery, as for `fpvit.load`. An existing gallery holds its own
            model and ignores FPVIT_MODEL. A model that is given for it must be that model or a copy
            from `calibrate`, whose thresholds are then used.
        workers: The number of processes that extract minutiae, as for `fpvit.load`.
    """

    def __init__(
        self, path: StrPath, model: StrPath | None = None, *, workers: int | None = None
    ) -> None:
        self.path, self._workers = local_path(path), workers
        # This is the identity of a file that is known to hold our model.
        self._checked: str | None = None
        loaded = None if model is None else load_model(model)
        if self.path.exists():
            with transaction(self.path) as store:
                if not store.is_new:
                    loaded = self._check_model(store, loaded)
        self._model = on_devices(loaded or load_model(None))
        self._searcher = Searcher(self._model, self._reading)

    def __len__(self) -> int:
        """Returns the number of prints."""
        with self._reading() as store:
            return store.state().size if store else 0

    def ids(self) -> dict[str, int]:
        """Lists who is enrolled.

        Returns:
            The number of prints of each id, in the order of the ids.
        """
        with self._reading() as store:
            return dict(store.ids()) if store else {}

    @takes_options
    def enroll(
        self, prints: Prints, *, id: str | None = None, **options: Unpack[PrintOptions]
    ) -> Enrolment:
        """Adds prints to the gallery.

        A print that is there already is passed over, so the same call goes on after a kill.

        Args:
            prints: One print, a folder of images, or any iterable of those.
            id: One id for all these prints, which join any that the id has already. By default,
                the name of each print is its id.

        Returns:
            How many prints were added or present, and why each of the others failed.
        """
        result, tally, may_share = Enrolment(), Tally(), id is not None
        labels: collections.deque[tuple[str, bytes]] = collections.deque()

        def wanted() -> Iterator[Source]:
            sources = each_source(prints, options)
            for source in sources if may_share else distinct(sources):
                label = enrolment.id_of(source, id), enrolment.digest_of(source)
                with self._reading() as store:
                    is_present = store and enrolment.is_enrolled(store, *label, may_share)
                if is_present:
                    result.present += 1
                else:
                    labels.append(label)
                    yield source

        def entries() -> Iterator[Entry]:
            sources = listed_if_held(wanted(), prints)
            for outcome in extract(self._model, sources, workers=self._workers, label="enroll"):
                own_id, digest = labels.popleft()
                tally.add(outcome)
                if template := outcome.product:
                    assert template.embedding is not None
                    label = Label(own_id, template.name, template.minutiae_from)
                    yield Entry(label, digest, template.embedding, template.local)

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
        """Adds embeddings that were made elsewhere, either all of them or none.

        They come without minutiae, so they cannot be re-ranked.

        Args:
            ids: The id of each row. Rows may share an id.
            embeddings: Unit vectors from the gallery's own model. Only their width can be checked.

        Returns:
            How many embeddings were added, and how many were present already.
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
        """Erases every print of some ids.

        Args:
            ids: One id or several. If one of them is not enrolled, nothing is erased.

        Returns:
            The number of prints that were erased.
        """
        return remove(self.path, ids)

    @takes_options
    def search(
        self,
        prints: Prints,
        *,
        top: int = 5,
        rerank: bool = False,
        shortlist: int = 100,
        fpir: float | None = None,
        threshold: float | None = None,
        **options: Unpack[PrintOptions],
    ) -> SearchResults:
        """Finds the ids that are most like each print, and decides whether the best one matches.

        Args:
            prints: One print, a folder of images, or any iterable of those.
            top: The number of ids to list for each print.
            rerank: Whether to score the best ids again with the local minutiae matcher.
            shortlist: The number of ids that `rerank` scores again.
            fpir: The share of strangers who may match somebody. The default aims for 0.01.
            threshold: Your own lowest score for a match, in place of `fpir`.

        Returns:
            A list with a result for each print, in order. It is true only if it holds a match.

        Raises:
            InputError: None of the prints can be used. If some can, the others get a `failure`.
        """
        query = Query(top, rerank, shortlist, fpir, threshold)
        sources = listed_if_held(each_source(prints, options), prints)
        probes = extract(self._model, sources, workers=self._workers, label="search")
        return self._searcher.templates(query, probes)

    def search_embeddings(
        self,
        embeddings: ArrayLike,
        *,
        top: int = 5,
        fpir: float | None = None,
        threshold: float | None = None,
    ) -> SearchResults:
        """Searches as `search` does, for embeddings that were made elsewhere.

        Args:
            embeddings: One unit vector or many, from the gallery's own model.
            top: The number of ids to list for each vector.
            fpir: The share of strangers who may match somebody. The default aims for 0.01.
            threshold: Your own lowest score for a match, in place of `fpir`.

        Returns:
            A list with a result for each vector, in order. It is true only if it holds a match.
        """
        vectors = checked_vectors(embeddings, self._model.network.width)
        return self._searcher.vectors(Query(top, False, top, fpir, threshold), vectors)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Store | None]:
        """Opens the file for reading, or gives None if no enrolment has made it yet."""
        if not self.path.exists():
            yield None
            return
        with self._transaction() as store:
            yield None if store.is_new else store

    @contextlib.contextmanager
    def _transaction(self, write: bool = False) -> Iterator[Store]:
        """Opens the file, and checks its model if another process has made or replaced it."""
        with transaction(self.path, write=write) as store:
            if not store.is_new and store.state().identity != self._checked:
                self._check_model(store, self._model)
            yield store

    def _check_model(self, store: Store, given: Model | None) -> Model:
        """Returns the model to use, and refuses a given one that is not the gallery's own."""
        stored = model_from_files(store.model_files(), self.path)
        if given and given.identity != stored.identity:
            raise InputError(
                f"{self.path} was made with another model ({stored.identity}, not "
                f"{given.identity}), and embeddings of two models cannot be compared. Leave out "
                "--model, or enrol the prints in a new gallery."
            )
        self._checked = store.state().identity
        return given or stored

    def _store(self, entries: Iterable[Entry], may_share: bool, result: Enrolment) -> Enrolment:
        """Writes entries in one transaction, creating the file if needed, and counts them."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self.path.touch(0o600, exist_ok=False)  # Only its owner may read biometric data.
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
