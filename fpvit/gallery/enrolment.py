"""Decides which prints go into a gallery, and under which ids."""

import contextlib
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fpvit.errors import InputError
from fpvit.files.storage import path_of
from fpvit.gallery.duplicates import Duplicate
from fpvit.gallery.store import Entry, Label, Store
from fpvit.inference.given import Ready
from fpvit.inference.template import Template
from fpvit.inputs.sources import Source, settled
from fpvit.matching.unit_vectors import require_unit
from fpvit.scans.decoding import MAX_FILE_BYTES, Scan
from fpvit.scans.image_files import as_text

MAX_ID_LENGTH = 1000
PRINTS_A_COMMIT = 32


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


def checked_id(id: object) -> str:
    """Returns an id as text, and refuses one that is blank, too long or holds a NUL."""
    text = as_text(str(id))
    if not text.strip() or len(text) > MAX_ID_LENGTH or "\0" in text:
        raise InputError(f"An id is text of 1 to {MAX_ID_LENGTH:,} characters, not {text[:40]!r}.")
    return text


def id_of(source: Source, shared: str | None) -> str:
    """Returns the id to enrol a print under: `shared` if it is given, or else the print's name."""
    if shared is None and not source.named:
        raise InputError(
            "A print in memory has no name to be its id. Give id=, or "
            "fpvit.Fingerprint(image, name=...)."
        )
    return checked_id(source.name if shared is None else shared)


def digest_of(source: Source) -> bytes:
    """Hashes all that decides a print's embedding, which is far quicker than embedding it."""
    if isinstance(source, Ready):
        try:
            return hashlib.sha256(source.to_bytes()).digest()
        except OSError:
            return b""  # The template will fail with its reason when it is read.
    digest = hashlib.sha256(
        json.dumps([source.ppi and float(source.ppi), source.minutiae_from]).encode()
    )
    if isinstance(scan := settled(source).image, Scan):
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


def touch_private(path: Path) -> None:
    """Makes an empty file if there is none. Only its owner may read biometric data."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)


def is_enrolled(store: Store, id: str, digest: bytes, may_share: bool) -> bool:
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


def checked_vectors(embeddings: ArrayLike, width: int) -> np.ndarray:
    """Returns embeddings as a float32 matrix, after checking their width and unit length."""
    vectors = np.atleast_2d(np.asarray(embeddings, np.float32))
    if vectors.ndim != 2 or vectors.shape[1] != width:
        raise InputError(
            f"The gallery's model gives {width} values, and these embeddings have the shape "
            f"{vectors.shape}. Were they made by another model?"
        )
    require_unit(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)))
    return vectors
