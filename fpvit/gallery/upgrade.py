"""Brings a gallery of format version 1 to version 2, which has checksums."""

import contextlib
import json
import sqlite3
import zlib

import numpy as np

from fpvit.files.checksums import is_intact, sealed
from fpvit.files.storage import encode_json
from fpvit.gallery import layout

_UNIT_TOLERANCE = 0.02  # This is looser than what an embedding had to meet when it was added.


def upgrade(link: sqlite3.Connection) -> None:
    """Adds the tables of version 2 within the caller's transaction, and fills them.

    A print that is plainly damaged already gets a checksum that never agrees, so it stays refused.
    The caller must then set the checksum in `summary`.
    """
    for statement in layout.ADDED_TABLES:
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
    link.execute(f"PRAGMA user_version = {layout.WITH_CHECKSUMS}")


def are_unit(vectors: np.ndarray) -> np.ndarray:
    """Tells for each row whether its length is 1. Version 1 has no better test of an embedding."""
    with np.errstate(all="ignore"):
        return np.abs(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)) - 1) <= _UNIT_TOLERANCE


def _seal(row: tuple) -> tuple[int, int, int | None, int]:
    key, *label, embedding, content = row
    of_embedding, of_template = layout.NEVER, None
    if isinstance(embedding, bytes) and not len(embedding) % 4:
        vector = np.frombuffer(embedding, "<f4")
        if abs(float(vector.dot(vector)) ** 0.5 - 1) <= _UNIT_TOLERANCE:
            of_embedding = layout.of_blob(key, embedding)
    if content is not None:
        of_template = layout.NEVER
        with contextlib.suppress(TypeError, zlib.error):
            zlib.decompress(content)  # This verifies zlib's own checksum.
            of_template = layout.of_blob(key, content)
    return key, of_embedding, of_template, layout.of_values(key, *label, None, of_template)
