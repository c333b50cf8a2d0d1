"""Verifies a whole gallery, and copies what is intact to a new one."""

import collections
import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fpvit.errors import InputError
from fpvit.files.intactness import DAMAGED, INTACT, NO_CHECKSUMS, UNCHECKED, Finding
from fpvit.files.storage import StrPath, atomic
from fpvit.gallery.connection import SEE_CHECK, connected, is_damage
from fpvit.gallery.store import Entry, Store, transaction
from fpvit.inference.loading import files_of, load_ready
from fpvit.models.bundle_files import DOCUMENT, check_files
from fpvit.terminal import progress

_KIND = "gallery"
_MOST_LISTED = 20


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
        with atomic(save_to) as scratch:
            scratch.touch(0o600)  # Only its owner may read biometric data.
            with transaction(scratch, write=True) as new:
                new.create(files)
                new.add(entries)
        saved = f"It holds the {survey.saved.total():,} intact print(s)."
        return [survey.finding(advise=False), Finding(str(save_to), _KIND, INTACT, saved)]


@contextlib.contextmanager
def _surveying(path: Path, faults: list[str]) -> Iterator["_Survey"]:
    with connected(path) as link:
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
        self.saved: collections.Counter[str] = collections.Counter()
        # A damaged page ends a scan, so the keys are taken from each list, in both directions.
        lists = ("prints NOT INDEXED", "templates", *["seals"] * store.has_checksums)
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
        self._attempt(self._verify_codes)
        self._files = dict(self._rows("SELECT name, CAST(content AS BLOB) FROM model"))
        self._has_model = self._attempt(self._verify_model)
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
        files = files_of(load_ready(model))
        (weights,) = set(files) - {DOCUMENT}  # This name is made from a digest of the weights.
        if weights not in self._files and weights.encode() not in (
            self._files.get(DOCUMENT) or b""
        ):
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
        lines = [*list(dict.fromkeys(self._faults))[:_MOST_LISTED]]
        lines.append(f"{saved:,} of {size:,} print(s) are intact.")
        if saved < size and (lost := self._ids_with_losses()):
            more = f" and {len(lost) - _MOST_LISTED:,} more" * (len(lost) > _MOST_LISTED)
            lines.append(f"Enrol again: {', '.join(map(repr, lost[:_MOST_LISTED]))}{more}.")
        if advise and saved:
            flags = "--save-to NEW.db" + " --model ITS_MODEL" * (not self._has_model)
            lines.append(f"Add {flags} to copy the intact prints to a new gallery.")
        return Finding(path, _KIND, DAMAGED, "\n".join(lines))

    def _ids_with_losses(self) -> list[str]:
        query = "SELECT id, count(*) FROM prints GROUP BY id"
        rows = self._rows("SELECT id, prints FROM ids" if self._store.has_checksums else query)
        return [id for id, prints in rows if self.saved[id] != prints]

    def _verify_codes(self) -> None:
        if self._store.codes:
            blocks = (block.keys for _, block in self._store.codes.blocks())
            if [key for keys in blocks for key in keys.tolist() if key] != self._keys:
                raise self._store.damaged("its search codes")

    def _verify_model(self) -> bool:
        check_files(self._store.model_files().__getitem__, self._path)
        return True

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
        if not is_damage(error):
            raise
        faults.append("SQLite's own pages are damaged.")


def _cause(error: InputError) -> str:
    return str(error).removesuffix(SEE_CHECK).strip()
