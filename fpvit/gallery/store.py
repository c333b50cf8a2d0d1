"""Reads and writes the gallery file. Each SQLite transaction has a connection of its own."""

import contextlib
import secrets
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from fpvit.canvas.arrays import Parts
from fpvit.errors import InputError
from fpvit.files.storage import is_remote

_APPLICATION_ID = int.from_bytes(b"fpvt")
_VERSION = 1
_WAIT_S = 300
_VECTOR = np.dtype("<f4")
# The local matcher's data has the table `templates` to itself, so a plain search never reads it.
_SCHEMA = (
    """CREATE TABLE gallery (
        identity TEXT NOT NULL, revision TEXT NOT NULL, size INTEGER NOT NULL,
        unswept INTEGER NOT NULL)""",
    "CREATE TABLE model (name TEXT PRIMARY KEY, content BLOB NOT NULL)",
    """CREATE TABLE prints (
        key INTEGER PRIMARY KEY, id TEXT NOT NULL, name TEXT NOT NULL,
        minutiae_from TEXT NOT NULL, digest BLOB NOT NULL, embedding BLOB NOT NULL,
        UNIQUE (id, digest))""",
    """CREATE TABLE templates (
        key INTEGER PRIMARY KEY REFERENCES prints ON DELETE CASCADE, content BLOB NOT NULL)""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_VERSION}",
)


class Label(NamedTuple):
    """A label says whose print a row of the gallery holds, and where it came from."""

    id: str
    name: str
    minutiae_from: str  # This is empty for a bare embedding.


class Entry(NamedTuple):
    """An entry holds all that the gallery stores of one print."""

    label: Label
    digest: bytes  # It stands for the input, so that an id holds each print only once.
    embedding: np.ndarray
    local: Parts | None  # This is as in a `Template`, and None for a bare embedding.


class State(NamedTuple):
    """The state identifies a gallery and its present contents."""

    identity: str  # It is drawn at random when the file is made, so it also stands for the model.
    revision: str  # It is different after every change.
    size: int  # This is the number of prints.


def holds_gallery(path: Path) -> bool:
    """Tells whether a file is an SQLite database, without `open`, which would drop its locks."""
    if is_remote(path) or not path.is_file() or not path.stat().st_size:
        return False
    try:
        with _connected(path) as link:
            link.execute("PRAGMA application_id")
    except InputError as error:
        return getattr(error.__cause__, "sqlite_errorcode", None) != sqlite3.SQLITE_NOTADB
    return True


@contextlib.contextmanager
def transaction(path: Path, *, write: bool = False) -> Iterator["Store"]:
    """Opens a gallery for one transaction, whose changes others see either whole or not at all."""
    with _connected(path) as link:
        link.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        yield Store(link, path)
        link.execute("COMMIT")


def sweep(path: Path) -> None:
    """Rebuilds the file after removals.

    `secure_delete` zeroes a row, but not the stale copies left when it moved between pages.
    """
    with _connected(path) as link:
        if removals := link.execute("SELECT unswept FROM gallery").fetchall()[0][0]:
            link.execute("VACUUM")
            link.execute("UPDATE gallery SET unswept = 0 WHERE unswept = ?", (removals,))


@contextlib.contextmanager
def _connected(path: Path) -> Iterator[sqlite3.Connection]:
    if path.is_dir():
        raise InputError(f"{path} is a folder, and a gallery is one file, such as people.db.")
    if not path.is_file():
        raise no_gallery(path)
    try:
        uri = f"{path.absolute().as_uri()}?mode=rw"
        link = sqlite3.connect(uri, _WAIT_S, uri=True, isolation_level=None)
        with contextlib.closing(link):
            link.execute("PRAGMA page_size = 32768")  # Small pages hold one vector and a gap.
            link.execute("PRAGMA foreign_keys = ON")
            link.execute("PRAGMA secure_delete = ON")
            yield link
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path} {_cause_and_remedy(error)}") from error


def no_gallery(path: Path) -> InputError:
    """Returns the error for a path that holds no gallery."""
    return InputError(f"There is no gallery at {path}. 'fpvit enroll' makes one.")


def _cause_and_remedy(error: sqlite3.DatabaseError) -> str:
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_NOTADB:
            return "is not an fpvit gallery. The gallery comes first, then the prints."
        case sqlite3.SQLITE_CORRUPT:
            return "is cut short or damaged. Restore it from a copy."
        case sqlite3.SQLITE_BUSY:
            return f"has been locked by another program for {_WAIT_S} s. Try again when it ends."
    return f"cannot be used: {error}. What it held before is intact."


class Store:
    """A store runs the queries on a gallery, within one transaction."""

    def __init__(self, link: sqlite3.Connection, path: Path) -> None:
        self._run, self._path = link.execute, path
        # SQLite takes an empty file for an empty database. A killed first enrolment leaves one.
        self.is_new = not self._one("SELECT count(*) FROM sqlite_master")
        if self.is_new:
            return
        if self._one("PRAGMA application_id") != _APPLICATION_ID:
            raise InputError(f"{path} is another program's database, not an fpvit gallery.")
        if (version := self._one("PRAGMA user_version")) > _VERSION:
            raise InputError(
                f"{path} has format version {version}, and this fpvit reads up to {_VERSION}. "
                "Upgrade fpvit."
            )

    def create(self, model_files: dict[str, bytes]) -> None:
        """Makes the tables of a new gallery, and stores the files of its model."""
        for statement in _SCHEMA:
            self._run(statement)
        self._run("INSERT INTO gallery VALUES (?, '', 0, 0)", (secrets.token_hex(8),))
        for item in model_files.items():
            self._run("INSERT INTO model VALUES (?, ?)", item)
        self.is_new = False

    def state(self) -> State:
        """Returns the gallery's state, and raises an error if the file holds no gallery yet."""
        if self.is_new:
            raise no_gallery(self._path)
        return State(*self._run("SELECT identity, revision, size FROM gallery").fetchone())

    def model_files(self) -> dict[str, bytes]:
        """Returns the content of each file of the gallery's model, by name."""
        self.state()
        return dict(self._run("SELECT name, content FROM model"))

    def ids(self) -> Iterator[tuple[str, int]]:
        """Yields the ids in order, each with its number of prints."""
        return self._run("SELECT id, count(*) FROM prints GROUP BY id ORDER BY id")

    def count_ids(self, most: int) -> int:
        """Counts the different ids, but stops at `most`."""
        return self._one("SELECT count(*) FROM (SELECT DISTINCT id FROM prints LIMIT ?)", most)

    def digests(self, id: str) -> set[bytes]:
        """Returns the digests of the prints that are enrolled under an id."""
        return {row[0] for row in self._run("SELECT digest FROM prints WHERE id = ?", (id,))}

    def add(self, entries: Iterable[Entry]) -> None:
        """Stores the entries, and gives the gallery a new revision if there are any."""
        count = 0
        for entry in entries:
            values = *entry.label, entry.digest, entry.embedding.astype(_VECTOR).tobytes()
            key = self._run("INSERT INTO prints VALUES (NULL, ?, ?, ?, ?, ?)", values).lastrowid
            if entry.local is not None:
                parts = {name: np.ascontiguousarray(a) for name, a in entry.local.items()}
                content = zlib.compress(safetensors.numpy.save(parts))
                self._run("INSERT INTO templates VALUES (?, ?)", (key, content))
            count += 1
        self._changed(count)

    def remove(self, id: str) -> int:
        """Deletes the prints of an id and returns their number. `sweep` erases their traces."""
        count = self._run("DELETE FROM prints WHERE id = ?", (id,)).rowcount
        self._run("UPDATE gallery SET unswept = unswept + ?", (count,))
        self._changed(-count)
        return count

    def vectors(self, after: int, count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns up to `count` embeddings whose keys follow `after`, and those keys.

        Keys ascend from 1, and `width` is the length of one embedding.
        """
        query = "SELECT key, embedding FROM prints WHERE key > ? ORDER BY key LIMIT ?"
        rows = self._run(query, (after, count)).fetchall()
        values = np.frombuffer(b"".join([row[1] for row in rows]), _VECTOR)
        return values.reshape(len(rows), width), np.array([row[0] for row in rows], np.int64)

    def entries(self, keys: list[int]) -> tuple[list[int], list[Label], np.ndarray]:
        """Returns these keys in some order, with their labels and embeddings."""
        query = "SELECT key, id, name, minutiae_from, embedding FROM prints WHERE key IN"
        rows = self._run(f"{query} ({','.join('?' * len(keys))})", keys).fetchall()
        vectors = np.frombuffer(b"".join([row[4] for row in rows]), _VECTOR).reshape(len(rows), -1)
        return [row[0] for row in rows], [Label(*row[1:4]) for row in rows], vectors

    def label(self, key: int) -> Label:
        """Returns the label of the print that has this key."""
        query = "SELECT id, name, minutiae_from FROM prints WHERE key = ?"
        return Label(*self._run(query, (key,)).fetchone())

    def with_local_parts(self, id: str) -> tuple[list[int], np.ndarray]:
        """Returns the keys and embeddings of those prints of an id that can be re-ranked."""
        query = "SELECT key, embedding FROM prints JOIN templates USING (key) WHERE id = ?"
        if not (rows := self._run(f"{query} ORDER BY key", (id,)).fetchall()):
            raise InputError(
                f"{id!r} was added as a bare embedding, so it cannot be re-ranked. Search without "
                "--rerank, or enrol an image under that --id."
            )
        return [row[0] for row in rows], np.stack([np.frombuffer(row[1], _VECTOR) for row in rows])

    def local_parts(self, key: int) -> Parts:
        """Returns what the local matcher needs of one print."""
        content = self._one("SELECT content FROM templates WHERE key = ?", key)
        try:
            return safetensors.numpy.load(zlib.decompress(content))
        except zlib.error as error:
            raise InputError(f"{self._path} is damaged. Restore it from a copy.") from error

    def _changed(self, more: int) -> None:
        """Records that the gallery has grown by `more` prints, which may be a negative number."""
        if more:
            self._run(
                "UPDATE gallery SET revision = ?, size = size + ?", (secrets.token_hex(8), more)
            )

    def _one(self, query: str, *values: object) -> Any:
        return self._run(query, values).fetchone()[0]
