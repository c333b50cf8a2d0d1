"""Defines the tables of a gallery file, and the checksums of their rows."""

from google_crc32c import extend

APPLICATION_ID = int.from_bytes(b"fpvt")
WITH_CHECKSUMS, VERSION = 2, 3
# The local matcher's data has the table `templates` to itself, so a plain search never reads it.
FIRST_TABLES = (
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
ADDED_TABLES = (
    """CREATE TABLE seals (
        key INTEGER PRIMARY KEY REFERENCES prints ON DELETE CASCADE, quality REAL,
        of_embedding INTEGER NOT NULL, of_template INTEGER, of_label INTEGER NOT NULL)""",
    "CREATE TABLE ids (id TEXT PRIMARY KEY, prints INTEGER NOT NULL) WITHOUT ROWID",
    "CREATE TABLE summary (ids INTEGER NOT NULL, checksum INTEGER NOT NULL)",
)
# Version 3 adds this table. A gallery whose embeddings have no search codes stays at version 2.
CODES_TABLE = """CREATE TABLE codes (
    number INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, content BLOB NOT NULL)"""
NEVER = -1  # No content has this checksum. It marks what was damaged before an upgrade.


def of_blob(key: int, content: bytes) -> int:
    """Returns the CRC-32C of a print's embedding or template, which starts from the print's key."""
    return extend(key & 0xFFFFFFFF, content)


def of_blobs(keys: list[int], contents: list[bytes]) -> list[int]:
    """Does what `of_blob` does for many prints, with no Python call for each."""
    return list(map(extend, [key & 0xFFFFFFFF for key in keys], contents))


def of_values(*values: object) -> int:
    """Returns the CRC-32C of some columns. It also covers their types, which damage can change."""
    return extend(0, ascii(values).encode())
