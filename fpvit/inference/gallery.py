"""Defines `Gallery`, the public class that enrols, searches and removes prints.

gallery_store.py reads and writes its file, and gallery_search.py ranks its ids and decides.
"""

import collections
import contextlib
import hashlib
import itertools
import json
import logging
import numbers
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from fpvit.base.arguments import WrongType, as_numbers, checked
from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, create_private, local_path, path_of
from fpvit.front_ends import resolver
from fpvit.front_ends.resolver import PrintOptions, Prints, takes_options, with_preview
from fpvit.front_ends.sources import (
    IMAGE,
    MINUTIAE_FILE,
    Outcome,
    OutcomeCounts,
    Source,
    with_image_copied,
)
from fpvit.inference import extraction, gallery_search
from fpvit.inference.decisions import Comparison, check_far, decide
from fpvit.inference.embedder import MatchOptions, model_for, needs_own_model, scoring_for
from fpvit.inference.gallery_search import Duplicate, Query, Searcher, SearchResults
from fpvit.inference.gallery_store import Entry, Label, Store, holds_gallery, sweep, transaction
from fpvit.inference.model_files import BaseModel, default_name, is_recalibrated
from fpvit.inference.template import Template
from fpvit.matching.features import LocalFeatures
from fpvit.matching.matcher import (
    EMBEDDING,
    RERANK,
    WITH_LOCAL_MATCHER,
    Matcher,
    require_unit,
    warm_up_local_matcher,
)
from fpvit.prints.files import as_text
from fpvit.prints.scans import MAX_FILE_BYTES, Scan

_MAX_ID_LENGTH = 1000
PRINTS_A_COMMIT = 32
UNFINISHED = ".unfinished"  # This ends the name of a gallery that `reenroll` has not finished.

Id = str | int | uuid.UUID  # A number or a UUID stands for its text.

_log = logging.getLogger(__name__)


@dataclass
class Enrolment:
    """This is the result of adding prints to a gallery.

    Attributes:
        added: The number of prints that were stored.
        present: The number of prints that the gallery had already.
        failed: The reason for each print that could not be used, by name.
        quality: The quality from 0 to 100 of each stored print for which it is known, by name.
        duplicates: With `check_duplicates`, the stored prints that match a print of another id.
    """

    added: int = 0
    present: int = 0
    failed: dict[str, str] = field(default_factory=dict)
    quality: dict[str, float] = field(default_factory=dict)
    duplicates: list[Duplicate] = field(default_factory=list)


class Gallery:
    """A gallery holds enrolled prints in one SQLite file, which the first enrolment creates.

    A gallery needs no closing, and threads and processes may share it.

    Args:
        path: The file of the gallery.
        model: The model for a new gallery, as for `fpvit.load`. If the first print to be enrolled
            is a template, the default is its packaged model. An existing gallery holds its own
            model and ignores FPVIT_MODEL. A model that is given for it must be that model or a copy
            from `calibrate`, whose thresholds are then used.
        workers: The number of processes that extract minutiae, as for `fpvit.load`.
    """

    @checked
    def __init__(
        self, path: StrPath, model: StrPath | None = None, *, workers: int | None = None
    ) -> None:
        self.path, self._workers = local_path(path), workers
        if path == ":memory:" and not self.path.exists():
            raise InputError(
                "A gallery is always a file, so it cannot be ':memory:'. For a passing one, give a "
                "path in a temporary folder."
            )
        # This is the identity of a file that is known to hold our model.
        self._checked: str | None = None
        self._opening = threading.Lock()
        self._opened: Searcher | None = None
        self._was_named = model is not None
        # A killed first enrolment leaves an empty file, whose model is still to be chosen.
        if self._was_named or self._is_begun():
            self._open(None if model is None else extraction.open_model(model))

    def warm_up(self) -> None:
        """Searches for a synthetic print, so that the first real request is not slow."""
        model = self._model
        template = extraction.warm_up(model)
        warm_up_local_matcher(LocalFeatures.of([template.local], model.canvas))
        assert template.embedding is not None
        for _ in range(2):  # The second search keeps the embeddings in memory.
            self.search_embeddings(template.embedding, threshold=1)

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

    @checked
    @takes_options
    def enroll(
        self,
        prints: Prints,
        *,
        id: Id | None = None,
        check_duplicates: bool = False,
        images_only: bool = False,
        **options: Unpack[PrintOptions],
    ) -> Enrolment:
        """Adds prints to the gallery.

        A print that is there already is passed over, so the same call goes on after a kill.

        Args:
            prints: One print, a folder of images or templates, or any iterable of those.
            id: One id for all these prints, which join any that the id has already. By default,
                the name of each print is its id.
            check_duplicates: Whether to warn of each new print that matches one of another id. It
                is enrolled all the same.
            images_only: Whether to refuse templates, as a service should for uploads.

        Returns:
            How many prints were added or present, and why each of the others failed.
        """
        result, counts, may_share = Enrolment(), OutcomeCounts(), id is not None
        labels: collections.deque[tuple[str, bytes]] = collections.deque()
        given, seen = with_preview(_sources_of(prints, options, images_only))
        searcher = self._searcher(seen)
        finder = gallery_search.DuplicateFinder(searcher, None) if check_duplicates else None

        def wanted() -> Iterator[Source]:
            for source in given if may_share else resolver.distinct(given):
                extraction.require_embedding(source)
                label = _id_of(source, id), digest_of(source)
                with self._reading() as store:
                    is_present = store and _is_enrolled(store, *label, may_share)
                if is_present:
                    result.present += 1
                else:
                    labels.append(label)
                    yield source

        def entries() -> Iterator[Entry]:
            sources = resolver.listed_if_held(wanted(), prints)
            for outcome in self._extract(sources, EMBEDDING, "enroll"):
                own_id, digest = labels.popleft()
                counts.add(outcome)
                if template := outcome.product:
                    yield entry_of(template, own_id, digest)

        waiting = entries()
        while batch := list(itertools.islice(waiting, PRINTS_A_COMMIT)):
            self._store(batch, may_share, result)
            if finder:
                result.duplicates += finder.of_new(batch)
        if result.present:
            counts.report_failures()
        else:
            counts.report()
        result.failed = counts.failed
        return result

    @checked
    def add(self, ids: Id | Sequence[Id], embeddings: ArrayLike) -> Enrolment:
        """Adds embeddings that were made elsewhere, either all of them or none.

        They come without minutiae, so they are scored by their cosine alone.

        Args:
            ids: The id of each row. Rows may share an id.
            embeddings: Unit vectors from the gallery's own model. Only their width can be checked.

        Returns:
            How many embeddings were added, and how many were present already.
        """
        vectors = self._vectors(embeddings)
        names = list(map(_checked_id, _each_id(ids)))
        if len(names) != len(vectors):
            raise InputError(f"There are {len(names):,} ids for {len(vectors):,} embeddings.")
        entries = (
            Entry(Label(name, name, ""), hashlib.sha256(vector.tobytes()).digest(), vector, None)
            for name, vector in zip(names, vectors, strict=True)
        )
        return self._store(entries, True, Enrolment())

    @checked
    def remove(self, ids: Id | Iterable[Id]) -> int:
        """Erases every print of some ids.

        Args:
            ids: One id or several. If one of them is not enrolled, nothing is erased.

        Returns:
            The number of prints that were erased.
        """
        return remove(self.path, ids)

    @checked
    @takes_options
    def search(
        self,
        prints: Prints,
        *,
        top: int = 5,
        rerank: bool | None = None,
        shortlist: int = 100,
        fpir: float | None = None,
        threshold: float | None = None,
        exact: bool = False,
        **options: Unpack[PrintOptions],
    ) -> SearchResults:
        """Finds the ids that are most like each print, and decides whether the best one matches.

        Args:
            prints: One print, a folder of images or templates, or any iterable of those.
            top: The number of ids to list for each print.
            rerank: Whether to score the best ids again with the local minutiae matcher. That is
                the default if the model has thresholds for it and you give no `threshold`. A bare
                embedding keeps its cosine, and is held to the cosine's threshold.
            shortlist: The number of ids that `rerank` scores again.
            fpir: The share of strangers who may match somebody. The default aims for 0.01.
            threshold: Your own lowest score for a match, in place of `fpir`. It is a cosine,
                unless `rerank` is true.
            exact: Whether to score every entry of a large gallery, and not only those that its
                sketches shortlist. That is slower. It can change the ids after the first, and
                hardly ever changes the first.

        Returns:
            A list with a result for each print, in order. It is true only if it holds a match.

        Raises:
            InputError: None of the prints can be used. If some can, the others get a `failure`.
        """
        query = Query(top, rerank, shortlist, fpir, threshold, exact)
        sources, seen = with_preview(resolver.listed_if_held(_sources_of(prints, options), prints))
        return self._searcher(seen).templates(query, self._extract(sources, EMBEDDING, "search"))

    @checked
    @takes_options
    def verify(
        self,
        id: Id,
        prints: Prints,
        *,
        far: float | None = None,
        images_only: bool = False,
        **options: Unpack[MatchOptions],
    ) -> Comparison:
        """Decides whether some prints come from the person who is enrolled under an id.

        Each print is scored against each one of the id, and the threshold allows for the number of
        those pairs. Several pairs that agree need less than one alone does.

        Args:
            id: The id that the person claims.
            prints: One print or several, of any of the person's fingers. Unusable ones are skipped.
            far: The share of impostors who may be accepted. The default is 0.001.
            images_only: Whether to refuse templates and minutiae files, as a service should for
                uploads.

        Returns:
            The decision, with the score and threshold of the pair that settled it. It is true only
            for a match.

        Raises:
            InputError: The id is not enrolled, or none of the prints can be used.
        """
        check_far(far)
        given = _sources_of(prints, options, images_only)
        sources, seen = with_preview(resolver.listed_if_held(given, prints))
        model, id, counts = self._searcher(seen).model, _checked_id(id), OutcomeCounts()
        with self._reading() as store:
            if store is None or not (keys := store.keys_of(id)):
                raise InputError(f"The gallery has no id {id!r}. 'fpvit info --ids' lists its ids.")
            entries = list(map(store.entry, keys))
            can_rerank = any(entry.local for entry in entries)
            usual = model.calibration.best_scoring if can_rerank else EMBEDDING
            if (scoring := scoring_for(seen, options, usual)) in WITH_LOCAL_MATCHER:
                gallery_search.require_local_parts(store, id)
        enrolled: dict[str, list[Template]] = {scoring: []}
        for entry in entries:
            template = gallery_search.template_of(entry, model.identity)
            if entry.local or scoring not in WITH_LOCAL_MATCHER:
                enrolled[scoring].append(template)
            elif scoring == RERANK:
                enrolled.setdefault(EMBEDDING, []).append(template)
        outcomes = list(self._extract(_of_one_kind(sources), scoring, None))
        for outcome in outcomes:
            counts.add(outcome)
        counts.report()
        probes = [outcome.product for outcome in outcomes if outcome.product]
        count = sum(map(len, enrolled.values()))
        results = [
            decide(probes, own, Matcher(way, model.calibration), far, others=count - len(own))
            for way, own in enrolled.items()
        ]
        return next(filter(None, results), results[0])

    @checked
    def duplicates(self, *, far: float | None = None) -> list[Duplicate]:
        """Finds the fingers that are enrolled under more than one id.

        Args:
            far: The share of pairs of different fingers that may be listed. The default is as low
                as the size of the gallery calls for, or the lowest that the model has.

        Returns:
            Each pair of prints that match and have different ids, the most alike first.
        """
        return gallery_search.DuplicateFinder(self._searcher(), far).of_all()

    @checked
    def search_embeddings(
        self,
        embeddings: ArrayLike,
        *,
        top: int = 5,
        fpir: float | None = None,
        threshold: float | None = None,
        exact: bool = False,
    ) -> SearchResults:
        """Searches as `search` does, for embeddings that were made elsewhere.

        Args:
            embeddings: One unit vector or many, from the gallery's own model.
            top: The number of ids to list for each vector.
            fpir: The share of strangers who may match somebody. The default aims for 0.01.
            threshold: Your own lowest score for a match, in place of `fpir`.
            exact: Whether to score every entry of a large gallery, and not only those that its
                sketches shortlist. That is slower. It can change the ids after the first, and
                hardly ever changes the first.

        Returns:
            A list with a result for each vector, in order. It is true only if it holds a match.
        """
        vectors = self._vectors(embeddings)
        return self._searcher().vectors(Query(top, False, top, fpir, threshold, exact), vectors)

    @property
    def _model(self) -> BaseModel:
        return self._searcher().model

    def _vectors(self, embeddings: ArrayLike) -> np.ndarray:
        """Checks bare vectors. Those of v2, v3 and vit1 have one width, and look alike."""
        model = self._model
        vectors, name = _checked_vectors(embeddings, model.network.width), model.identity.name
        if name and not self._was_named and name != default_name():
            _log.warning(
                "This gallery needs vectors of %s, and fpvit.load() gives those of another model, "
                "which would match nobody. Name %r in both fpvit.load and fpvit.Gallery.",
                name,
                name,
            )
        return vectors

    def _extract(
        self, sources: Iterable[Source], scoring: str, label: str | None
    ) -> Iterator[Outcome[Template]]:
        """Makes templates. Those of a calibrated copy get the packaged thresholds only by name."""
        model = self._model
        may_differ = self._was_named or is_recalibrated(model.identity, model.calibration)
        for outcome in extraction.extract(model, sources, scoring, self._workers, label):
            if outcome.product and outcome.product.recalibrated and not may_differ:
                raise InputError(needs_own_model(outcome.product))
            yield outcome

    def _searcher(self, sources: Iterable[Source] = ()) -> Searcher:
        """Returns the searcher. A new gallery that was given no model gets its model here."""
        if self._opened is None:
            with self._opening:
                if self._opened is None:
                    self._open(None, sources)
        assert self._opened is not None
        return self._opened

    def _open(self, model: BaseModel | None, sources: Iterable[Source] = ()) -> None:
        """Takes the given model, or else that of the file, of a template or of `fpvit.load`."""
        if self._is_begun():
            with transaction(self.path) as store:
                model = self._check_model(store, model)
        if model is None:
            model = extraction.open_model(model_for(None, extraction.first_template(sources)))
        self._opened = Searcher(model, self._reading)

    def _is_begun(self) -> bool:
        """Tells whether the file holds a gallery, and so a model."""
        if not self.path.exists():
            return False
        with transaction(self.path) as store:
            return not store.is_new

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

    def _check_model(self, store: Store, given: BaseModel | None) -> BaseModel:
        """Returns the model to use, and refuses a given one that is not the gallery's own."""
        stored = extraction.open_bundle(store.bundle())
        if given and given.identity != stored.identity:
            raise InputError(
                f"{self.path} was made with another model ({stored.identity}, not "
                f"{given.identity}), and embeddings of two models cannot be compared. Leave out "
                "--model, or move the gallery to that model with 'fpvit reenroll'."
            )
        self._checked = store.state().identity
        return given or stored

    def _store(self, entries: Iterable[Entry], may_share: bool, result: Enrolment) -> Enrolment:
        """Writes entries in one transaction, creating the file if needed, and counts them."""
        create_private(self.path)
        with self._transaction(write=True) as store:
            if store.is_new:
                store.create(self._model.files())
                self._checked = store.state().identity

            def new() -> Iterator[Entry]:
                for entry in entries:
                    if _is_enrolled(store, entry.label.id, entry.digest, may_share):
                        result.present += 1
                    else:
                        result.added += 1
                        if entry.label.quality is not None:
                            result.quality[entry.label.name] = entry.label.quality
                        yield entry

            store.add(new())
        return result


def remove(gallery: StrPath, ids: Id | Iterable[Id]) -> int:
    """Erases either all of the ids or none, and returns the number of prints that they had.

    It needs no model, so it works whatever state that is in.
    """
    path, wanted = local_path(gallery), list(dict.fromkeys(map(_id_as_text, _each_id(ids))))
    with transaction(path) as store:
        digests = {id: store.digests(id) for id in wanted if not store.is_new}
    # These go first, since a second try after a kill would no longer know the prints.
    if all(digests.values()):
        for file in sorted(path.resolve().parent.glob(f"*{UNFINISHED}")):
            _erase_copies(file.resolve(), path.resolve(), digests)
    return erase(path, wanted)


def _erase_copies(file: Path, gallery: Path, digests: dict[str, set[bytes]]) -> None:
    """Erases the ids whose prints an unfinished `reenroll` has copied from `gallery` to `file`."""
    try:
        if file == gallery or not holds_gallery(file):
            return
        with transaction(file) as store:
            ids = [id for id in digests if not store.is_new and store.digests(id) & digests[id]]
            is_due = not store.is_new and (ids or store.unswept())
        if is_due and (count := erase(file, ids)):
            _log.info("%d print(s) were also erased from %s.", count, file)
    except (InputError, OSError) as error:
        _log.warning("%s may still hold these prints, so delete it. %s", file, error)


def erase(gallery: Path, wanted: Sequence[str]) -> int:
    """Does what `remove` does, to this one file."""
    with transaction(gallery, write=True) as store:
        earlier = store.unswept()
        absent = [id for id in wanted if not store.keys_of(id)]
        count = 0 if absent else sum(map(store.remove, wanted))
    no_id = f"{gallery} has no id {', '.join(map(repr, absent[:10]))}"
    try:
        sweep(gallery)  # This also finishes an earlier removal that did not get this far.
    except (InputError, OSError) as error:
        done = f"{count:,} print(s) were removed from {gallery}, and no search finds them."
        if absent:
            done = f"{no_id}. An earlier command removed {earlier:,} print(s)."
        raise InputError(
            f"{done} Traces of them may remain in the file, because rebuilding it failed "
            f"({error.__cause__ or error}). That needs up to {gallery.stat().st_size / 5e5:,.0f} "
            "MB of free space beside the gallery. The same command finishes the work."
        ) from error
    if absent and earlier:
        raise InputError(
            f"{no_id}. An earlier command removed {earlier:,} print(s) and was cut short. Their "
            "last traces have now been erased, and no other print was removed."
        )
    if absent:
        raise InputError(f"{no_id}, so nothing was removed. 'fpvit info --ids' lists its ids.")
    return count


def digest_of(source: Source) -> bytes:
    """Hashes all that decides a print's embedding, which is far quicker than embedding it."""
    if source.kind != IMAGE:
        try:
            return hashlib.sha256(source.to_bytes()).digest()
        except OSError:
            return b""  # The template will fail with its reason when it is read.
    digest = hashlib.sha256(
        json.dumps([source.ppi and float(source.ppi), source.minutiae_from]).encode()
    )
    if isinstance(scan := with_image_copied(source).image, Scan):
        digest.update(json.dumps([scan.grey.shape, scan.header_ppi]).encode() + scan.grey.tobytes())
    if source.minutiae is not None:
        digest.update(source.minutiae.to_array().tobytes())
    if source.part or source.raw_size:
        digest.update(json.dumps([source.part, source.raw_size]).encode())
    # A file has the same digest whether it comes as a path or as bytes.
    files = (source.content, source.path), (source.minutiae_content, source.minutiae_path)
    for content, path in files:
        # An unreadable print will fail with its reason when it is read, and is never stored.
        with contextlib.suppress(OSError):
            if content is None and path and path_of(path).stat().st_size <= MAX_FILE_BYTES:
                content = path_of(path).read_bytes()
        if content is not None:
            digest.update(hashlib.sha256(content).digest())
    return digest.digest()


def entry_of(template: Template, id: str, digest: bytes) -> Entry:
    """Returns what a gallery stores of a template."""
    assert template.embedding is not None
    label = Label(id, template.name, template.minutiae_from, template.quality)
    return Entry(label, digest, template.embedding, template.local)


def _each_id(ids: Id | Iterable[Id]) -> Iterable[Id]:
    return [ids] if isinstance(ids, str) or not isinstance(ids, Iterable) else ids


def _id_as_text(id: object) -> str:
    """Returns the text of an id. `checked` has not seen the ids that come from an iterator."""
    if isinstance(id, bool) or not isinstance(id, str | numbers.Integral | uuid.UUID):
        raise WrongType(f"An id is text, a whole number or a UUID, not {repr(id)[:40]}.")
    return as_text(str(id))


def _checked_id(id: object) -> str:
    """Returns an id as text, and refuses one that is blank, too long or holds a NUL."""
    text = _id_as_text(id)
    if not text.strip() or len(text) > _MAX_ID_LENGTH or "\0" in text:
        raise InputError(f"An id is text of 1 to {_MAX_ID_LENGTH:,} characters, not {text[:40]!r}.")
    return text


def _id_of(source: Source, shared: Id | None) -> str:
    """Returns the id to enrol a print under: `shared` if it is given, or else the print's name."""
    if shared is None and not source.named:
        raise InputError(
            "A print in memory has no name to be its id. Give id=, or "
            "fpvit.Fingerprint(image, name=...)."
        )
    return _checked_id(source.name if shared is None else shared)


def _sources_of(
    prints: Prints, options: PrintOptions, images_only: bool = False
) -> Iterator[Source]:
    for source in resolver.each_source(prints, options, any_kind=True):
        if images_only and source.kind != IMAGE:
            raise InputError("Only images are accepted here, and no template or minutiae file.")
        yield source


def _of_one_kind(sources: Iterable[Source]) -> Iterator[Source]:
    """Passes sources on, and refuses a mix of minutiae files and other prints."""
    kinds = set()
    for source in sources:
        kinds.add(source.kind)
        if MINUTIAE_FILE in kinds and len(kinds) > 1:
            raise InputError("Give minutiae files or else images and templates, and not both.")
        yield source


def _is_enrolled(store: Store, id: str, digest: bytes, may_share: bool) -> bool:
    """Tells whether an id has this print already.

    Two people's files are often both called 1.png. Another print may therefore join an id only if
    `may_share` says that the user chose the id.
    """
    digests = set() if store.is_new else store.digests(id)
    if digests and digest not in digests and not may_share:
        raise InputError(
            f"The id {id!r} is taken by another image, or by this one with other settings. Give "
            "--id to name this print or to add it to that id, or use 'fpvit remove' first."
        )
    return digest in digests


def _checked_vectors(embeddings: ArrayLike, width: int) -> np.ndarray:
    """Returns embeddings as a float32 matrix, after checking their width and unit length."""
    vectors = np.atleast_2d(as_numbers(embeddings, "embeddings").astype(np.float32, copy=False))
    if vectors.ndim != 2 or vectors.shape[1] != width:
        raise InputError(
            f"The gallery's model gives {width} values, and these embeddings have the shape "
            f"{vectors.shape}. Were they made by another model?"
        )
    require_unit(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)))
    return vectors
