"""Reads and writes the gallery file, which is an SQLite database.

`transaction` opens the file, with a connection of its own, and gives a `Store` that runs the
queries. Every query verifies what it returns, so damage gives an error and never another answer.
This module is long because it is the one place that knows the tables of all three format versions.
"""

import contextlib
import itertools
import json
import logging
import math
import secrets
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from google_crc32c import extend

from fpvit.base.checksums import damaged, is_intact, sealed
from fpvit.base.errors import InputError
from fpvit.base.storage import create_private, encode_json, is_remote
from fpvit.inference.model_files import Bundle
from fpvit.matching.sketches import GROUP, SKETCH_BYTES, WIDTH, SketchBlock, sketches_of
from fpvit.prints.canvas import Canvas

_APPLICATION_ID = int.from_bytes(b"fpvt")
_WITH_CHECKSUMS, VERSION = 2, 3
# The local matcher's data has the table `templates` to itself, so a plain search never reads it.
_FIRST_TABLES = (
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
)
# Version 2 only adds tables, so an upgrade rewrites none of the large rows. Damage to SQLite's own
# pages can hide a row, which no checksum in that row would show. So `seals` lists the keys a second
# time, `ids` repeats what the index of `prints` says, and each must agree with its counterpart.
_ADDED_TABLES = (
    """CREATE TABLE seals (
        key INTEGER PRIMARY KEY REFERENCES prints ON DELETE CASCADE, quality REAL,
        of_embedding INTEGER NOT NULL, of_template INTEGER, of_label INTEGER NOT NULL)""",
    "CREATE TABLE ids (id TEXT PRIMARY KEY, prints INTEGER NOT NULL) WITHOUT ROWID",
    "CREATE TABLE summary (ids INTEGER NOT NULL, checksum INTEGER NOT NULL)",
)
# Version 3 adds this table. A gallery whose embeddings have no sketches stays at version 2.
_SKETCH_TABLE = """CREATE TABLE codes (
    number INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, content BLOB NOT NULL)"""
_NEVER = -1  # No content has this checksum. It marks what was damaged before an upgrade.
_KEYS_A_ROW, _ROWS_A_BLOCK = 1024, 16  # These are for the table of sketches.
_KEY, _VECTOR = np.dtype("<i8"), np.dtype("<f4")
_UNIT_TOLERANCE = 0.02  # This is looser than what an embedding had to meet when it was added.
_SMALLEST_PAGE = 512

_WAIT_S = 300
SEE_CHECK = "Restore it from a copy, or see what can be saved with 'fpvit check'."
# The queries are fixed, so these come from the file's content. 0 stands for text that is no UTF-8.
_OF_DAMAGE = (
    0,
    sqlite3.SQLITE_CONSTRAINT,
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_MISMATCH,
)
_log = logging.getLogger(__name__)


class OtherDatabase(InputError):
    """The file is an SQLite database, and not a gallery."""


class Label(NamedTuple):
    """A label says whose print a row of the gallery holds, and where it came from."""

    id: str
    name: str
    minutiae_from: str  # This is empty for a bare embedding.
    quality: float | None = None  # This is as in a `Template`.


class Entry(NamedTuple):
    """An entry holds all that the gallery stores of one print."""

    label: Label
    digest: bytes  # It stands for the input, so that an id holds each print only once.
    embedding: np.ndarray
    local: Canvas | None  # This is as in a `Template`, and None for a bare embedding.


class State(NamedTuple):
    """The state identifies a gallery and its present contents."""

    identity: str  # It is drawn at random when the file is made, so it also stands for the model.
    revision: str  # It is different after every change.
    size: int  # This is the number of prints.


class _Row(NamedTuple):
    """This holds the verified columns of a print, other than its embedding and its template."""

    key: int
    label: Label
    digest: bytes
    of_template: int | None  # This is None for a bare embedding. In version 1 it is no checksum.


@contextlib.contextmanager
def transaction(path: Path, *, write: bool = False) -> Iterator["Store"]:
    """Opens a gallery for one transaction, whose changes others see either whole or not at all."""
    with connected(path) as link:
        if write:
            _make_durable(link)
        link.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        yield Store(link, path)
        link.execute("COMMIT")


def bundle_in(gallery: Path) -> Bundle:
    """Reads the files of the model that is stored in a gallery."""
    with transaction(gallery) as store:
        return store.bundle()


def sweep(path: Path) -> None:
    """Rebuilds the file after removals.

    `secure_delete` zeroes a row, but not the stale copies left when it moved between pages. Plain
    VACUUM would build its copy in the system's temporary folder, which may not be encrypted. So the
    copy is made beside the gallery, and written back in one transaction.
    """
    with transaction(path) as store:
        removals = store.unswept()
    if not removals:
        return
    copy = Path(f"{path.resolve()}-rebuild")
    with connected(path) as link:
        _make_durable(link)
        # This keeps the lock until the link closes, so that no change falls between the two steps.
        link.executescript("BEGIN EXCLUSIVE; PRAGMA locking_mode = EXCLUSIVE; COMMIT")
        try:
            copy.unlink(missing_ok=True)  # A killed removal leaves one.
            create_private(copy)
            link.execute("VACUUM INTO ?", (copy.as_uri(),))
            with contextlib.closing(sqlite3.connect(copy)) as rebuilt:
                rebuilt.backup(link)
        finally:
            copy.unlink(missing_ok=True)
    with transaction(path, write=True) as store:
        store.note_sweep(removals)


def _make_durable(link: sqlite3.Connection) -> None:
    """Makes a commit outlast a power cut. By default, the journal's removal is not synced."""
    with contextlib.suppress(UnicodeDecodeError):  # `Store` names this damage to the tables.
        link.execute("PRAGMA synchronous = EXTRA")
    link.execute("PRAGMA fullfsync = ON")  # On macOS, a plain sync stops at the drive's cache.


def holds_gallery(path: Path) -> bool:
    """Tells whether a file is an SQLite database, without `open`, which would drop its locks."""
    if is_remote(path) or not path.is_file() or not path.stat().st_size:
        return False
    try:
        with connected(path) as link:
            link.execute("PRAGMA application_id")
    except InputError as error:
        return getattr(error.__cause__, "sqlite_errorcode", None) != sqlite3.SQLITE_NOTADB
    return True


@contextlib.contextmanager
def connected(path: Path) -> Iterator[sqlite3.Connection]:
    """Yields a connection of the caller's own, on which no transaction has begun."""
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
            link.execute("PRAGMA temp_store = MEMORY")  # No page may go to the temporary folder.
            link.execute("PRAGMA cell_size_check = ON")
            yield link
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path} {_cause_and_remedy(error)}") from error


def no_gallery(path: Path) -> InputError:
    """Returns the error for a path that holds no gallery."""
    return InputError(f"There is no gallery at {path}. 'fpvit enroll' makes one.")


def is_damage(error: sqlite3.DatabaseError) -> bool:
    """Tells whether an error comes from what the file holds, and not from the system."""
    return _error_code(error) in _OF_DAMAGE


class Store:
    """A store runs the queries on a gallery, within one transaction.

    Attributes:
        is_new: Whether the file holds no gallery yet.
        has_checksums: Whether it has format version 2 or later. Its first change adds them.
        sketches: The table of sketches, if the gallery has one.
    """

    def __init__(self, link: sqlite3.Connection, path: Path) -> None:
        self._link, self._run, self._path = link, link.execute, path
        try:
            tables = {row[0] for row in self._run("SELECT sql FROM sqlite_master")}
        except UnicodeDecodeError as error:  # SQLite's message quotes the damaged text.
            raise self.damaged("its list of tables") from error
        program, version = self._one("PRAGMA application_id"), self._one("PRAGMA user_version")
        self.has_checksums = version != 1
        self.sketches = SketchTable(link, self.damaged) if _SKETCH_TABLE in tables else None
        # SQLite takes an empty file for an empty database. A killed first enrolment leaves one.
        self.is_new = not tables and program != _APPLICATION_ID
        if self.is_new:
            if 0 < path.stat().st_size < _SMALLEST_PAGE:
                raise self.damaged("it is cut short")
            return
        if program != _APPLICATION_ID and not tables.issuperset(_FIRST_TABLES):
            raise OtherDatabase(f"{path} is another program's database, not an fpvit gallery.")
        if version > VERSION:
            raise InputError(
                f"{path} has format version {version}, and this fpvit reads up to "
                f"{VERSION}. Upgrade fpvit."
            )
        ours = {*_FIRST_TABLES, *_ADDED_TABLES}
        wanted = ours if version > 1 else set(_FIRST_TABLES)
        if version < 1 or tables & ours != wanted or (version == VERSION) != bool(self.sketches):
            raise self.damaged("its list of tables")

    def create(self, model_files: dict[str, bytes]) -> None:
        """Makes the tables of a new gallery, and stores the files of its model."""
        for statement in _FIRST_TABLES:
            self._run(statement)
        self._run(f"PRAGMA application_id = {_APPLICATION_ID}")
        self._run("INSERT INTO gallery VALUES (?, '', 0, 0)", (secrets.token_hex(8),))
        for item in model_files.items():
            self._run("INSERT INTO model VALUES (?, ?)", item)
        self.is_new = self.has_checksums = False
        self._begin_change()

    def state(self) -> State:
        """Returns the gallery's state, and raises an error if the file holds no gallery yet."""
        return State(*self._summary()[:3])

    def unswept(self) -> int:
        """Returns the number of prints that were removed since `sweep` last finished."""
        return self._summary()[3]

    def bundle(self) -> Bundle:
        """Returns the files of the gallery's model. They hold their own checksums."""
        if self.is_new:
            raise no_gallery(self._path)
        files = dict(self._run("SELECT name, content FROM model"))
        if not all(isinstance(content, bytes) for content in files.values()):
            raise self.damaged("its model")
        return Bundle(self._path, files)

    def ids(self) -> Iterator[tuple[str, int]]:
        """Yields the ids in order, each with its number of prints."""
        found = self._run("SELECT id, count(*) FROM prints GROUP BY id ORDER BY id")
        if not self.has_checksums:
            yield from found
            return
        listed = self._run("SELECT id, prints FROM ids ORDER BY id")
        for one, other in itertools.zip_longest(found, listed):
            if one != other:
                raise self.damaged("its list of ids")
            yield one

    def count_ids(self, most: int) -> int:
        """Counts the different ids, but stops at `most`."""
        if self.has_checksums:
            return min(most, self._summary()[4])
        return self._one("SELECT count(*) FROM (SELECT DISTINCT id FROM prints LIMIT ?)", most)

    def digests(self, id: str) -> set[bytes]:
        """Returns the digests of the prints that are enrolled under an id."""
        return {row.digest for row in self._rows_of(id)}

    def keys_of(self, id: str) -> list[int]:
        """Returns the keys of an id's prints in ascending order. An unknown id has none."""
        return [row.key for row in self._rows_of(id)]

    def listing(self) -> Iterator[tuple[int, Label, bytes]]:
        """Yields the key, label and digest of every print, in the order of the keys."""
        count = 0
        for row in self._rows("ORDER BY key"):
            count += 1
            yield row[:3]
        self.require_all(count)

    def add(self, entries: Iterable[Entry]) -> None:
        """Stores the entries, and gives the gallery a new revision if there are any."""
        count = new_ids = last_key = 0
        unsketched: dict[int, np.ndarray] = {}
        for label, digest, embedding, local in entries:
            if not count:
                self._begin_change()
                last_key = self._one("SELECT coalesce(max(key), 0) FROM prints")
                if len(embedding) == WIDTH and not self.sketches:
                    self._begin_sketches()
            count += 1
            key, vector, of_template = last_key + count, embedding.astype(_VECTOR).tobytes(), None
            # The checksum covers types, so these are the plain ones that reading gives.
            columns = key, *map(str, label[:3]), bytes(digest)
            self._run("INSERT INTO prints VALUES (?, ?, ?, ?, ?, ?)", (*columns, vector))
            if local is not None:
                parts = {name: np.ascontiguousarray(a) for name, a in local.items()}
                content = zlib.compress(safetensors.numpy.save(parts))
                self._run("INSERT INTO templates VALUES (?, ?)", (key, content))
                of_template = _of_blob(key, content)
            quality = _as_stored(label.quality)
            of_label = _of_values(*columns, quality, of_template)
            seal = key, quality, _of_blob(key, vector), of_template, of_label
            self._run("INSERT INTO seals VALUES (?, ?, ?, ?, ?)", seal)
            if self._run("INSERT OR IGNORE INTO ids VALUES (?, 1)", columns[1:2]).rowcount:
                new_ids += 1
            else:
                self._run("UPDATE ids SET prints = prints + 1 WHERE id = ?", columns[1:2])
            if self.sketches:
                unsketched[key] = np.frombuffer(vector, _VECTOR)
                if (key + 1) % _KEYS_A_ROW == 0:
                    self._change_sketches(SketchTable.add, unsketched)
                    unsketched = {}
        if count:
            self._change_sketches(SketchTable.add, unsketched)
            self._end_change(count, new_ids)

    def remove(self, id: str) -> int:
        """Deletes the prints of an id and returns their number. `sweep` erases their traces."""
        if count := len(keys := self.keys_of(id)):
            self._begin_change()
            self._change_sketches(SketchTable.remove, keys)
            self._run("DELETE FROM prints WHERE id = ?", (id,))
            self._run("DELETE FROM ids WHERE id = ?", (id,))
            self._run("UPDATE gallery SET unswept = unswept + ?", (count,))
            self._end_change(-count, -1)
        return count

    def note_sweep(self, removals: int) -> None:
        """Records that the file was rebuilt, unless more than `removals` prints have gone since."""
        if self.unswept() == removals:
            self._run("UPDATE gallery SET unswept = 0")
            if self.has_checksums:
                self._seal_summary()

    def vectors(self, after: int, count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns up to `count` embeddings whose keys follow `after`, and those keys.

        Keys ascend from 1, and `width` is the length of one embedding.
        """
        keys, vectors = self._embeddings("WHERE key > ? ORDER BY key LIMIT ?", after, count)
        if (np.diff(keys, prepend=after) <= 0).any() or vectors.size != len(keys) * width:
            raise self.damaged("its list of prints")
        return vectors.reshape(len(keys), width), keys

    def require_all(self, count: int) -> None:
        """Refuses a gallery in which a pass over all the prints has found another number."""
        if count != (size := self.state().size):
            raise self.damaged(f"{count:,} of its {size:,} prints were found")

    def embeddings(self, keys: list[int]) -> tuple[list[int], np.ndarray]:
        """Returns these keys in ascending order, with their embeddings."""
        found, vectors = self._embeddings(_among(keys), *keys)
        self._require_keys(found.tolist(), keys)
        return found.tolist(), vectors

    def labels(self, keys: list[int]) -> dict[int, Label]:
        """Returns the labels of some keys, in ascending order of the keys."""
        rows = list(self._rows(_among(keys), *keys))
        self._require_keys([row.key for row in rows], keys)
        return {row.key: row.label for row in rows}

    def entries(self, keys: list[int]) -> list[Entry]:
        """Returns all that is stored of some prints, in the order of `keys`."""
        rows = {row.key: row for row in self._rows(_among(keys), *keys)}
        if missing := set(keys) - rows.keys():
            raise self.damaged(f"entry {min(missing)} is missing")
        local = {key: self._local_parts(rows[key]) for key in keys}
        found, vectors = self._embeddings(_among(keys), *keys)
        by_key = dict(zip(found.tolist(), vectors, strict=True))
        self._require_each(keys, [key in by_key for key in keys])
        return [Entry(rows[key].label, rows[key].digest, by_key[key], local[key]) for key in keys]

    def entry(self, key: int) -> Entry:
        """Returns all that is stored of one print."""
        return self.entries([key])[0]

    def has_local_parts(self) -> bool:
        """Tells whether any print of the gallery can be re-ranked."""
        key = self._one("SELECT key FROM templates")
        if key is None and self.has_checksums:  # Damage may have hidden that table's rows.
            key = self._one("SELECT key FROM seals WHERE of_template IS NOT NULL")
        return key is not None

    def with_local_parts(self, id: str) -> list[int]:
        """Returns the keys of those prints of an id that can be re-ranked, in ascending order."""
        return [row.key for row in self._rows_of(id) if row.of_template is not None]

    def damaged(self, part: str) -> InputError:
        """Returns the error for damage to a part of this gallery."""
        return damaged(self._path, part, SEE_CHECK)

    def _local_parts(self, row: _Row) -> Canvas | None:
        """Returns what the local matcher needs of one print, or None for a bare embedding."""
        if row.of_template is None:
            return None
        content = self._one("SELECT content FROM templates WHERE key = ?", row.key)
        with contextlib.suppress(TypeError, zlib.error):
            if not self.has_checksums or _of_blob(row.key, content) == row.of_template:
                return Canvas(**safetensors.numpy.load(zlib.decompress(content)))
        raise self._damaged_print(row.key, "minutiae")

    def _damaged_print(self, key: int, part: str) -> InputError:
        query = "SELECT CAST(id AS BLOB), CAST(name AS BLOB) FROM prints WHERE key = ?"
        if not (row := self._run(query, (key,)).fetchone()):
            return self.damaged(f"entry {key} is missing")
        id, name = ((text or b"").decode(errors="replace")[:100] for text in row)
        return self.damaged(f"the {part} of entry {key}, the print {name!r} of the id {id!r}")

    def _rows(self, clause: str, *values: object) -> Iterator[_Row]:
        """Yields the rows of the prints that an SQL `clause` selects, once each is verified."""
        rest = (
            "quality, of_template, of_label FROM prints LEFT JOIN seals USING (key)"
            if self.has_checksums
            else "NULL, templates.key, NULL FROM prints LEFT JOIN templates USING (key)"
        )
        query = f"SELECT key, id, name, minutiae_from, digest, {rest} {clause}"
        for *columns, checksum in self._run(query, values):
            key, id, name, origin, digest, quality, of_template = columns
            if not (
                _of_values(*columns) == checksum
                if self.has_checksums
                else list(map(type, columns[1:5])) == [str, str, str, bytes]
            ):
                raise self._damaged_print(key, "label")
            yield _Row(key, Label(id, name, origin, quality), digest, of_template)

    def _row(self, key: int) -> _Row:
        for row in self._rows("WHERE key = ?", key):
            if row.key == key:
                return row
        raise self.damaged(f"entry {key} is missing")

    def _rows_of(self, id: str) -> list[_Row]:
        """Returns the rows of an id. They are looked up by key, since the index has no checksum."""
        keys = self._run("SELECT key FROM prints WHERE id = ?", (id,)).fetchall()
        if not all(type(key) is int for (key,) in keys):
            raise self.damaged(f"its list of the prints of the id {id!r}")
        rows = [self._row(key) for (key,) in sorted(set(keys))]
        count = len(rows)
        if self.has_checksums:
            count = self._one("SELECT prints FROM ids WHERE id = ?", id) or 0
        if [row.label.id for row in rows] != [id] * len(rows) or count != len(rows):
            raise self.damaged(f"its list of the prints of the id {id!r}")
        return rows

    def _embeddings(self, clause: str, *values: object) -> tuple[np.ndarray, np.ndarray]:
        """Returns the keys and verified embeddings of the prints that an SQL `clause` selects."""
        rows = self._run(f"SELECT key, embedding FROM prints {clause}", values).fetchall()
        keys, blobs = [row[0] for row in rows], [row[1] for row in rows]
        if set(map(type, blobs)) - {bytes}:
            self._require_each(keys, [type(blob) is bytes for blob in blobs])
        if self.has_checksums:
            # Two scans in the same order are quicker than a join.
            seals = self._run(f"SELECT of_embedding FROM seals {clause}", values).fetchall()
            found = list(map(extend, [key & 0xFFFFFFFF for key in keys], blobs))  # As `_of_blob`.
            if found != [seal[0] for seal in seals]:
                query = "SELECT of_embedding FROM seals WHERE key = ?"
                pairs = zip(keys, found, strict=True)
                self._require_each(keys, [self._one(query, key) == crc for key, crc in pairs])
                raise self.damaged("its list of prints")
        size = len(blobs[0]) if blobs else 0
        if size % 4 or set(map(len, blobs)) - {size}:
            self._require_each(keys, [len(blob) == size and not size % 4 for blob in blobs])
        vectors = np.frombuffer(b"".join(blobs), _VECTOR).reshape(len(rows), size // 4)
        if not self.has_checksums:
            self._require_each(keys, _are_unit(vectors).tolist())
        return np.array(keys, np.int64), vectors

    def _require_keys(self, found: list[int], wanted: list[int]) -> None:
        if found != sorted(set(wanted)):
            raise self.damaged("its list of prints")

    def _require_each(self, keys: Sequence[int], intact: list[bool]) -> None:
        if not all(intact):
            raise self._damaged_print(keys[intact.index(False)], "embedding")

    def _summary(self) -> tuple[Any, ...]:
        """Returns the verified row of `gallery`, followed in version 2 by the number of ids."""
        if self.is_new:
            raise no_gallery(self._path)
        tables = "gallery, summary" if self.has_checksums else "gallery"
        rows = self._run(f"SELECT * FROM {tables}").fetchall()
        if len(rows) != 1 or not (
            _of_values(*rows[0][:-1]) == rows[0][-1]
            if self.has_checksums
            else list(map(type, rows[0])) == [str, str, int, int]
        ):
            raise self.damaged("its summary")
        return rows[0]

    def _begin_change(self) -> None:
        """Verifies the summary before it gets a new checksum, and upgrades an older file."""
        self._summary()
        if not self.has_checksums:
            _upgrade(self._link)
            self.has_checksums = True
            self._seal_summary()

    def _begin_sketches(self) -> None:
        """Makes the table of sketches, and fills it for any prints that are there already."""
        self._run(_SKETCH_TABLE)
        self._run(f"PRAGMA user_version = {VERSION}")
        self.sketches = SketchTable(self._link, self.damaged)
        self._change_sketches(SketchTable.fill, self.vectors)

    def _change_sketches(self, change: Callable[["SketchTable", Any], None], argument: Any) -> None:
        """Changes any sketches. If that meets damage, it drops them. They can be made again."""
        try:
            if self.sketches and argument:
                change(self.sketches, argument)
        except InputError as error:
            _log.warning("The gallery goes on without sketches. %s", error)
            self._run("DROP TABLE codes")
            self._run(f"PRAGMA user_version = {_WITH_CHECKSUMS}")
            self.sketches = None

    def _end_change(self, prints: int, ids: int) -> None:
        """Records that the gallery has grown by so many prints and ids, which may be negative."""
        revision = secrets.token_hex(8)
        self._run("UPDATE gallery SET revision = ?, size = size + ?", (revision, prints))
        self._run("UPDATE summary SET ids = ids + ?", (ids,))
        self._seal_summary()

    def _seal_summary(self) -> None:
        *values, _ = self._run("SELECT * FROM gallery, summary").fetchone()
        self._run("UPDATE summary SET checksum = ?", (_of_values(*values),))

    def _one(self, query: str, *values: object) -> Any:
        """Returns the first value that a query gives, or None."""
        return (self._run(query, values).fetchone() or [None])[0]


class SketchTable:
    """Runs the queries on the table of sketches. `damaged` makes the error for a part of the file.

    A row holds the sketches of up to 1,024 neighbouring keys, so that a million of them are read in
    a thousand pieces. Every change to the prints changes their sketches in the same transaction.
    """

    def __init__(self, link: sqlite3.Connection, damaged: Callable[[str], Exception]) -> None:
        self._run, self._damaged = link.execute, damaged

    def blocks(self, start: int = 0) -> Iterator[tuple[int, SketchBlock]]:
        """Yields the rows from `start` on in blocks, each with the row at which the next starts."""
        rows = self._run("SELECT * FROM codes WHERE number >= ? ORDER BY number", (start,))
        while some := rows.fetchmany(_ROWS_A_BLOCK):
            parts = zip(*map(self._verified, some), strict=True)
            yield some[-1][0] + 1, SketchBlock(*map(np.concatenate, parts))

    def fill(self, read: Callable[[int, int, int], tuple[np.ndarray, np.ndarray]]) -> None:
        """Stores the sketches of all the prints. `read` is the gallery's `Store.vectors`."""
        vectors, keys = read(0, _KEYS_A_ROW, WIDTH)
        while len(keys):
            self.add(dict(zip(keys.tolist(), vectors, strict=True)))
            vectors, keys = read(int(keys[-1]), _KEYS_A_ROW, WIDTH)

    def add(self, vectors: Mapping[int, np.ndarray]) -> None:
        """Stores the sketches of new prints by their keys, which are higher than all the others."""
        keys, sketches = np.array(list(vectors)), sketches_of(np.stack(list(vectors.values())))
        for number in np.unique(numbers := keys // _KEYS_A_ROW).tolist():
            new = sketches[numbers == number], keys[numbers == number]
            self._write(number, *map(np.concatenate, zip(self._read(number), new, strict=True)))

    def remove(self, keys: Sequence[int]) -> None:
        """Erases the sketches of some prints."""
        for number in {key // _KEYS_A_ROW for key in keys}:
            sketches, own = self._read(number)
            kept = ~np.isin(own, keys)
            self._write(number, sketches[kept], own[kept])

    def _read(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        if row := self._run("SELECT * FROM codes WHERE number = ?", (number,)).fetchone():
            return self._verified(row).rows()
        return np.empty((0, SKETCH_BYTES), np.uint8), np.empty(0, np.int64)

    def _write(self, number: int, sketches: np.ndarray, keys: np.ndarray) -> None:
        self._run("DELETE FROM codes WHERE number = ?", (number,))
        if len(keys):
            block = SketchBlock.of(sketches, keys)
            content = block.groups.tobytes() + block.keys.astype(_KEY).tobytes()
            values = number, _of_blob(number, content), content
            self._run("INSERT INTO codes VALUES (?, ?, ?)", values)

    def _verified(self, row: tuple) -> SketchBlock:
        number, checksum, content = row
        if not isinstance(content, bytes) or _of_blob(number, content) != checksum:
            raise self._damaged("its sketches")
        count = len(content) // (SKETCH_BYTES + _KEY.itemsize)
        groups = np.frombuffer(content, np.uint8, count * SKETCH_BYTES)
        keys = np.frombuffer(content, _KEY, count, groups.size)
        return SketchBlock(groups.reshape(-1, SKETCH_BYTES, GROUP), keys)


def _upgrade(link: sqlite3.Connection) -> None:
    """Brings a gallery from version 1 to version 2, within the caller's transaction.

    A print that is plainly damaged already gets a checksum that never agrees, so it stays refused.
    The caller must then set the checksum in `summary`.
    """
    for statement in _ADDED_TABLES:
        link.execute(statement)
    rows = link.execute(
        "SELECT key, id, name, minutiae_from, digest, embedding, content "
        "FROM prints LEFT JOIN templates USING (key) ORDER BY key"
    )
    with np.errstate(all="ignore"):
        link.executemany("INSERT INTO seals VALUES (?, NULL, ?, ?, ?)", map(_seal, rows))
    link.execute("INSERT INTO ids SELECT id, count(*) FROM prints GROUP BY id")
    link.execute("INSERT INTO summary SELECT count(*), 0 FROM ids")
    query = "SELECT name, content FROM model WHERE name LIKE '%.json'"
    for name, content in link.execute(query).fetchall():
        with contextlib.suppress(TypeError, ValueError):  # Ids can be removed without the model.
            if is_intact(document := json.loads(content)):
                values = encode_json(sealed(document)), name
                link.execute("UPDATE model SET content = ? WHERE name = ?", values)
    link.execute(f"PRAGMA user_version = {_WITH_CHECKSUMS}")


def _are_unit(vectors: np.ndarray) -> np.ndarray:
    """Tells for each row whether its length is 1. Version 1 has no better test of an embedding."""
    with np.errstate(all="ignore"):
        return np.abs(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)) - 1) <= _UNIT_TOLERANCE


def _seal(row: tuple) -> tuple[int, int, int | None, int]:
    key, *label, embedding, content = row
    of_embedding, of_template = _NEVER, None
    if isinstance(embedding, bytes) and not len(embedding) % 4:
        vector = np.frombuffer(embedding, _VECTOR)
        if abs(float(vector.dot(vector)) ** 0.5 - 1) <= _UNIT_TOLERANCE:
            of_embedding = _of_blob(key, embedding)
    if content is not None:
        of_template = _NEVER
        with contextlib.suppress(TypeError, zlib.error):
            zlib.decompress(content)  # This verifies zlib's own checksum.
            of_template = _of_blob(key, content)
    return key, of_embedding, of_template, _of_values(key, *label, None, of_template)


def _of_blob(key: int, content: bytes) -> int:
    """Returns the CRC-32C of a print's embedding or template, which starts from the print's key."""
    return extend(key & 0xFFFFFFFF, content)


def _of_values(*values: object) -> int:
    """Returns the CRC-32C of some columns. It also covers their types, which damage can change."""
    return extend(0, ascii(values).encode())


def _error_code(error: sqlite3.DatabaseError) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _cause_and_remedy(error: sqlite3.DatabaseError) -> str:
    if is_damage(error):
        return f"is cut short or damaged. {SEE_CHECK}"
    match _error_code(error):
        case sqlite3.SQLITE_NOTADB:
            return "is not an fpvit gallery. The gallery comes first, then the prints."
        case sqlite3.SQLITE_BUSY:
            return f"has been locked by another program for {_WAIT_S} s. Try again when it ends."
    return f"cannot be used: {error}. What it held before is intact."


def _among(keys: list[int]) -> str:
    return f"WHERE key IN ({','.join('?' * len(keys))}) ORDER BY key"


def _as_stored(quality: float | None) -> float | None:
    """Returns a number as SQLite gives it back. SQLite keeps neither NaN nor the sign of zero."""
    return None if quality is None or math.isnan(quality) else float(quality) + 0.0
