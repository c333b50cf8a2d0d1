"""Describes and verifies a whole gallery, salvages it, and moves it to another model."""

import collections
import contextlib
import itertools
import logging
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from fpvit.base.checksums import DAMAGED, INTACT, NO_CHECKSUMS, UNCHECKED, Finding
from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, atomic, create_private, local_path, never, rename_if_free
from fpvit.base.terminal import aligned, printable, progress
from fpvit.front_ends.resolver import PrintOptions, Prints, each_source, takes_options
from fpvit.front_ends.sources import Source, with_image_copied
from fpvit.inference import gallery_store
from fpvit.inference.extraction import extract, open_bundle, open_model
from fpvit.inference.gallery import PRINTS_A_COMMIT, UNFINISHED, digest_of, entry_of, erase
from fpvit.inference.gallery_store import Entry, Store, bundle_in, transaction
from fpvit.inference.model_files import DOCUMENT, BaseModel, describe_model
from fpvit.inference.template import SAME_IMAGE

_KIND, _MOST_LISTED = "gallery", 20
_BLOCK = 999
_NOT_FOUND = "none of the images is this print"

_log = logging.getLogger(__name__)


def describe_gallery(path: Path) -> str:
    """Describes a gallery's prints, ids and model, for `fpvit info`."""
    with transaction(path) as store:
        size, ids = store.state().size, store.ids()
        first = [printable(id) for id, _ in itertools.islice(ids, 3)]
        count = len(first) + sum(1 for _ in ids)
    examples = f", such as {', '.join(first)}" if first else ""
    facts = [("gallery", f"{size:,} print(s)"), ("ids", f"{count:,}{examples}")]
    return f"{aligned(facts)}\n{describe_model(open_bundle(bundle_in(path)))}"


def list_ids(path: Path) -> list[str]:
    """Returns a gallery's ids, made safe to print on a terminal."""
    with transaction(path) as store:
        store.state()
        return [printable(id) for id, _ in store.ids()]


def check_gallery(path: Path, save_to: Path | None, model: StrPath | None) -> list[Finding]:
    """Reads every entry. With `save_to`, the intact ones go into a new gallery there.

    `model` stands in for the gallery's own model in the new one.
    """
    if save_to and save_to.exists():
        raise InputError(f"{save_to} exists. Give --save-to the name of a new file.")
    faults: list[str] = []
    with _noting(faults), transaction(path) as store:
        store.state()  # This is the only opening that refuses a file that is cut short.
    with contextlib.ExitStack() as stack:
        try:
            survey = stack.enter_context(_surveying(path, faults))
        except InputError as error:
            return [Finding(str(path), _KIND, DAMAGED, f"{_cause(error)} No entry can be read.")]
        entries = survey.intact_entries()
        if not save_to:
            collections.deque(entries, maxlen=0)
            return [survey.finding(advise=True)]
        files = survey.model_to_keep(model)
        with atomic(save_to, may_replace=never) as file, transaction(file, write=True) as new:
            new.create(files)
            new.add(entries)
        saved = f"It holds the {survey.saved.total():,} intact print(s)."
        return [survey.finding(advise=False), Finding(str(save_to), _KIND, INTACT, saved)]


@contextlib.contextmanager
def _surveying(path: Path, faults: list[str]) -> Iterator["_Survey"]:
    with gallery_store.connected(path) as link:
        link.execute("PRAGMA query_only = ON")
        link.execute("PRAGMA writable_schema = ON")  # SQLite then opens a file that is cut short.
        link.execute("BEGIN")
        store = Store(link, path)
        if store.is_new:
            raise store.damaged("it is empty")
        yield _Survey(link, store, path, faults)


class _Survey:
    """Reads all that can be read of a gallery, and notes each fault without stopping at it."""

    def __init__(
        self, link: sqlite3.Connection, store: Store, path: Path, faults: list[str]
    ) -> None:
        self._link, self._store, self._path, self._faults = link, store, path, faults
        self.saved = collections.Counter[str]()
        # A damaged page ends a scan, so the keys are taken from each list, in both directions.
        lists = ["prints NOT INDEXED", "templates"]
        if store.has_checksums:
            lists.append("seals")
        self._keys = sorted(
            {
                key
                for table in lists
                for order in ("ASC", "DESC")
                for (key,) in self._rows(f"SELECT key FROM {table} ORDER BY key {order}")
            }
        )
        self._size = self._attempt(lambda: store.state().size)
        self._attempt(lambda: collections.deque(store.ids(), maxlen=0))
        self._attempt(self._verify_sketches)
        self._files = dict(self._rows("SELECT name, CAST(content AS BLOB) FROM model"))
        self._has_model = self._attempt(lambda: store.bundle().weights()) is not None
        if self._rows("PRAGMA integrity_check(1)") != [("ok",)]:
            faults.append("SQLite's own pages are damaged.")

    def intact_entries(self) -> Iterator[Entry]:
        """Yields each entry that agrees with its checksums."""
        for key in progress("check", len(self._keys), "print", self._keys):
            entry = None
            with _noting(self._faults):
                entry = self._store.entry(key)
            if entry:
                self.saved[entry.label.id] += 1
                yield entry

    def model_to_keep(self, model: StrPath | None) -> dict[str, bytes]:
        """Returns the files of the gallery's model, or those of a copy that the user gave."""
        if model is None:
            if not self._has_model:
                raise InputError(
                    f"The model in {self._path} is damaged. Give a copy of it with --model."
                )
            return self._files
        files = open_model(model).files()
        (weights,) = set(files) - {DOCUMENT}  # This name is made from a digest of the weights.
        document = self._files.get(DOCUMENT) or b""
        if weights not in self._files and weights.encode() not in document:
            raise InputError(
                f"{self._path} does not name the weights of {model}. Give the model that it was "
                "made with, since embeddings of two models cannot be compared."
            )
        return files

    def finding(self, advise: bool) -> Finding:
        """Sums up, once `intact_entries` has ended."""
        saved, path = self.saved.total(), str(self._path)
        size = len(self._keys) if self._size is None else self._size
        if not self._faults and saved == size:
            if self._store.has_checksums:
                return Finding(path, _KIND, INTACT, f"It holds {saved:,} print(s).")
            return Finding(path, _KIND, UNCHECKED, f"{NO_CHECKSUMS} Its next change adds them.")
        lines = list(dict.fromkeys(self._faults))[:_MOST_LISTED]
        lines.append(f"{saved:,} of {size:,} print(s) are intact.")
        if saved < size and (lost := self._ids_with_losses()):
            more = f" and {len(lost) - _MOST_LISTED:,} more" if lost[_MOST_LISTED:] else ""
            lines.append(f"Enrol again: {', '.join(map(repr, lost[:_MOST_LISTED]))}{more}.")
        if advise and saved:
            flags = "--save-to NEW.db" if self._has_model else "--save-to NEW.db --model ITS_MODEL"
            lines.append(f"Add {flags} to copy the intact prints to a new gallery.")
        return Finding(path, _KIND, DAMAGED, "\n".join(lines))

    def _ids_with_losses(self) -> list[str]:
        query = "SELECT id, count(*) FROM prints GROUP BY id"
        rows = self._rows("SELECT id, prints FROM ids" if self._store.has_checksums else query)
        return [id for id, prints in rows if self.saved[id] != prints]

    def _verify_sketches(self) -> None:
        if self._store.sketches:
            blocks = (block.keys for _, block in self._store.sketches.blocks())
            if [key for keys in blocks for key in keys.tolist() if key] != self._keys:
                raise self._store.damaged("its sketches")

    def _rows(self, query: str) -> list[Any]:
        """Returns the rows that a query gives before it meets any damage."""
        rows: list[Any] = []
        with _noting(self._faults):
            rows.extend(self._link.execute(query))
        return rows

    def _attempt(self, work: Callable[[], Any]) -> Any:
        with _noting(self._faults):
            return work()


@contextlib.contextmanager
def _noting(faults: list[str]) -> Iterator[None]:
    """Ends the block at damage, and adds that to `faults`. Other errors pass."""
    try:
        yield
    except InputError as error:
        faults.append(_cause(error))
    except sqlite3.DatabaseError as error:
        if not gallery_store.is_damage(error):
            raise
        faults.append("SQLite's own pages are damaged.")


def _cause(error: InputError) -> str:
    return str(error).removesuffix(gallery_store.SEE_CHECK).strip()


@dataclass(frozen=True)
class Reenrolment:
    """This is the result of moving a gallery to another model. It is true only if that finished.

    Attributes:
        moved: The number of prints in the new gallery.
        missing: The "id", the "name" and the "reason" of each print that it lacks.
        finished: Whether the new gallery has taken its name and is ready for use.
    """

    moved: int
    missing: list[dict[str, str]]
    finished: bool

    def __bool__(self) -> bool:
        return self.finished


class _Print(NamedTuple):
    """This identifies an enrolled print in both galleries, since the new one keeps its digest."""

    id: str
    digest: bytes


class _Row(NamedTuple):
    key: int
    name: str


@takes_options
def reenroll(
    gallery: StrPath,
    prints: Prints,
    out: StrPath,
    model: StrPath | None = None,
    *,
    allow_missing: bool = False,
    workers: int | None = None,
    **options: Unpack[PrintOptions],
) -> Reenrolment:
    """Makes a new gallery with the ids and prints of an old one, for another model.

    An image is recognised by what it shows, and never by its name. The work is kept in
    OUT.unfinished, so a second call goes on where the first one stopped.

    Args:
        gallery: The old gallery, which is not changed.
        prints: Images or folders, among which are those that were enrolled. Others are passed over.
        out: The new gallery. It must not exist yet.
        model: The new model, as for `load`.
        allow_missing: Whether to finish even if some prints cannot be moved.
        workers: The number of processes, as for `load`.

    Returns:
        How many prints were moved, which are missing, and whether the new gallery is finished.
    """
    old, out = local_path(gallery), local_path(out)
    if out.exists():
        raise InputError(f"{out} exists already. Choose another --out, or delete it.")
    listed, sources = _listing(old), list(map(with_image_copied, each_source(prints, options)))
    loaded = open_model(model)
    new = _begin(out.with_name(out.name + UNFINISHED), loaded)
    if (begun := _listing(new)) and listed.keys().isdisjoint(begun):
        raise InputError(
            f"{new} was begun from another gallery. Choose another --out, or delete it."
        )
    link = _link_beside(old, new)
    _erase_removed(new, listed)
    images = _images_of(old, listed, set(_listing(new)), sources, workers)
    failures = _enrol(new, loaded, images, listed, workers)
    listed = _listing(old)  # Other processes may have enrolled or removed prints meanwhile.
    _erase_removed(new, listed)
    moved = _listing(new)
    missing = [
        {"id": one.id, "name": row.name, "reason": failures.get(one, _NOT_FOUND)}
        for one, row in listed.items()
        if one not in moved
    ]
    if finished := allow_missing or not missing:
        if not rename_if_free(new, out):
            raise InputError(f"{out} was made meanwhile, so the new gallery stays in {new}.")
        if link:
            link.unlink(missing_ok=True)
    return Reenrolment(len(moved), missing, finished)


def _listing(gallery: Path) -> dict[_Print, _Row]:
    with transaction(gallery) as store:
        store.state()
        return {_Print(at.id, digest): _Row(key, at.name) for key, at, digest in store.listing()}


def _begin(new: Path, model: BaseModel) -> Path:
    """Makes the unfinished gallery, or checks the model of one that an earlier call left."""
    create_private(new)
    with transaction(new, write=True) as store:
        if store.is_new:
            store.create(model.files())
            return new
    if (earlier := open_bundle(bundle_in(new)).identity) != model.identity:
        raise InputError(
            f"{new} was begun with the model {earlier}, and not {model.identity}. Give that "
            "--model, or delete the file."
        )
    return new


def _link_beside(old: Path, new: Path) -> Path | None:
    """Links to an unfinished gallery from the old one's folder, since `remove` looks only there."""
    old, new = old.resolve(), new.resolve()
    if old.parent == new.parent:
        return None
    link = old.with_name(f".{zlib.crc32(os.fsencode(new)):08x}{UNFINISHED}")
    try:
        if not link.is_symlink():
            link.symlink_to(new)
    except OSError as error:
        _log.warning("'fpvit remove' will not reach %s until that is finished: %s", new, error)
        return None
    return link


def _erase_removed(new: Path, listed: dict[_Print, _Row]) -> None:
    """Keeps a person who was removed from the old gallery from coming back in the new one."""
    if ids := {one.id for one in _listing(new) if one not in listed}:
        erase(new, sorted(ids))


def _images_of(
    old: Path,
    listed: dict[_Print, _Row],
    moved: set[_Print],
    sources: list[Source],
    workers: int | None,
) -> dict[_Print, Source]:
    """Finds the image of each print that has not been moved yet.

    Most have the digest of their file. One that was enrolled as a template, as an array or with
    other options does not, and is recognised by its embedding under the old model.
    """
    by_digest = {digest_of(one): one for one in progress("read", len(sources), "print", sources)}
    waiting = [one for one in listed if one not in moved]
    found = {one: by_digest[one.digest] for one in waiting if one.digest in by_digest}
    if unknown := {listed[one].key: one for one in waiting if one not in found}:
        digests = {one.digest for one in listed}
        # An image that one id has as a file, another may have as a template. Those come last.
        for is_listed in (False, True):
            tried = [one for digest, one in by_digest.items() if (digest in digests) == is_listed]
            for key, source in _recognised(old, list(unknown), tried, workers).items():
                found[unknown.pop(key)] = source
    return found


def _recognised(
    old: Path, keys: list[int], sources: list[Source], workers: int | None
) -> dict[int, Source]:
    """Returns the source that gives the stored embedding of each key, where there is one."""
    if not keys or not sources:
        return {}
    with transaction(old) as store:
        blocks = [store.embeddings(keys[at : at + _BLOCK]) for at in range(0, len(keys), _BLOCK)]
    keys = [key for block in blocks for key in block[0]]
    stored = np.concatenate([block[1] for block in blocks])
    best, found = np.full(len(keys), SAME_IMAGE), {}
    outcomes = extract(open_bundle(bundle_in(old)), sources, workers=workers, label="recognise")
    for source, outcome in zip(sources, outcomes, strict=True):
        if outcome.product:
            cosines = stored @ outcome.product.embedding
            for index in np.flatnonzero(cosines > best):
                best[index], found[keys[index]] = cosines[index], source
    return found


def _enrol(
    new: Path,
    model: BaseModel,
    images: dict[_Print, Source],
    listed: dict[_Print, _Row],
    workers: int | None,
) -> dict[_Print, str]:
    """Stores the prints in the new gallery, and returns the reason for each that failed."""
    sources = [replace(source, name=listed[one].name) for one, source in images.items()]
    outcomes = zip(images, extract(model, sources, workers=workers, label="enroll"), strict=True)
    failures: dict[_Print, str] = {}
    while batch := list(itertools.islice(outcomes, PRINTS_A_COMMIT)):
        failures |= {one: outcome.failure for one, outcome in batch if outcome.failure}
        with transaction(new, write=True) as store:
            store.add(
                entry_of(outcome.product, *one)
                for one, outcome in batch
                if outcome.product and one.digest not in store.digests(one.id)
            )
    return failures
