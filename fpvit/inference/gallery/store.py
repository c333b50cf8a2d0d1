"""The gallery file. Every read and write is one SQLite transaction on a connection of its own."""

import contextlib
import secrets
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from fpvit.canvas.arrays import Parts
from fpvit.errors import InputError

_APPLICATION_ID = int.from_bytes(b"fpvt")
_VERSION = 1
_WAIT_S = 300
_VECTOR = np.dtype("<f4")
# Templates have their own table, so that a search reads past none of them.
_SCHEMA = (
    "CREATE TABLE gallery (identity TEXT NOT NULL, revision TEXT NOT NULL, size INTEGER NOT NULL)",
    "CREATE TABLE model (name TEXT PRIMARY KEY, content BLOB NOT NULL)",
    """CREATE TABLE prints (
        key INTEGER PRIMARY KEY, id TEXT NOT NULL, name TEXT NOT NULL, digest BLOB NOT NULL,
        embedding BLOB NOT NULL, UNIQUE (id, digest))""",
    """CREATE TABLE templates (
        key INTEGER PRIMARY KEY REFERENCES prints ON DELETE CASCADE, content BLOB NOT NULL)""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_VERSION}",
)


class Entry(NamedTuple):
    id: str
    name: str
    digest: bytes  # Of what it was made from. The same print is stored once under an id.
    embedding: np.ndarray
    template: Parts | None


class State(NamedTuple):
    identity: str  # Drawn when the file is made, so it stands for its model too.
    revision: str  # Another after every change.
    size: int  # Prints.


def holds_gallery(path: Path) -> bool:
    """Whether the file is an SQLite database. Opening it tells whose."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


@contextlib.contextmanager
def transaction(path: Path, *, write: bool = False) -> Iterator["Store"]:
    """Others see all of its changes or none, and it sees none of theirs."""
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
            link.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield Store(link, path)
            link.execute("COMMIT")
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path} {_explained(error)}") from error


def no_gallery(path: Path) -> InputError:
    return InputError(f"There is no gallery at {path}. 'fpvit enroll' makes one.")


def _explained(error: sqlite3.DatabaseError) -> str:
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_NOTADB:
            return "is not an fpvit gallery. The gallery comes first, then the prints."
        case sqlite3.SQLITE_CORRUPT:
            return "is cut short or damaged. Restore it from a copy."
        case sqlite3.SQLITE_BUSY:
            return f"has been locked by another program for {_WAIT_S} s. Try again when it ends."
    return f"cannot be used: {error}. What it held before is intact."


class Store:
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
        for statement in _SCHEMA:
            self._run(statement)
        self._run("INSERT INTO gallery VALUES (?, '', 0)", (secrets.token_hex(8),))
        for item in model_files.items():
            self._run("INSERT INTO model VALUES (?, ?)", item)
        self.is_new = False

    def state(self) -> State:
        if self.is_new:
            raise no_gallery(self._path)
        return State(*self._run("SELECT identity, revision, size FROM gallery").fetchone())

    def model_files(self) -> dict[str, bytes]:
        self.state()
        return dict(self._run("SELECT name, content FROM model"))

    def ids(self) -> Iterator[tuple[str, int]]:
        """In order, with the number of prints of each."""
        return self._run("SELECT id, count(*) FROM prints GROUP BY id ORDER BY id")

    def digests(self, id: str) -> set[bytes]:
        return {row[0] for row in self._run("SELECT digest FROM prints WHERE id = ?", (id,))}

    def add(self, entries: Iterable[Entry]) -> None:
        count = 0
        for entry in entries:
            values = entry.id, entry.name, entry.digest, entry.embedding.astype(_VECTOR).tobytes()
            key = self._run("INSERT INTO prints VALUES (NULL, ?, ?, ?, ?)", values).lastrowid
            if entry.template is not None:
                parts = {name: np.ascontiguousarray(a) for name, a in entry.template.items()}
                content = zlib.compress(safetensors.numpy.save(parts))
                self._run("INSERT INTO templates VALUES (?, ?)", (key, content))
            count += 1
        self._changed(count)

    def remove(self, id: str) -> int:
        count = self._run("DELETE FROM prints WHERE id = ?", (id,)).rowcount
        self._changed(-count)
        return count

    def vectors(self, after: int, count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The next embeddings and their keys, which ascend from 1."""
        query = "SELECT key, embedding FROM prints WHERE key > ? ORDER BY key LIMIT ?"
        rows = self._run(query, (after, count)).fetchall()
        values = np.frombuffer(b"".join([row[1] for row in rows]), _VECTOR)
        return values.reshape(len(rows), width), np.array([row[0] for row in rows], np.int64)

    def label(self, key: int) -> tuple[str, str]:
        """The id and the name."""
        return self._run("SELECT id, name FROM prints WHERE key = ?", (key,)).fetchone()

    def templates(self, keys: Sequence[int]) -> list[Parts]:
        found: list[Parts] = []
        for key in keys:
            row = self._run("SELECT content FROM templates WHERE key = ?", (key,)).fetchone()
            if row is None:
                raise InputError(
                    f"'{self.label(key)[0]}' was added as a bare embedding, so it cannot be "
                    "re-ranked. Search without --rerank, or enrol it from its image."
                )
            try:
                found.append(safetensors.numpy.load(zlib.decompress(row[0])))
            except zlib.error as error:
                raise InputError(f"{self._path} is damaged. Restore it from a copy.") from error
        return found

    def _changed(self, more: int) -> None:
        if more:
            self._run(
                "UPDATE gallery SET revision = ?, size = size + ?", (secrets.token_hex(8), more)
            )

    def _one(self, query: str) -> int:
        return self._run(query).fetchone()[0]
