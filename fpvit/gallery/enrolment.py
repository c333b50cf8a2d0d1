"""Decides which prints go into a gallery, and under which ids."""

import hashlib
import json
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from fpvit.errors import InputError
from fpvit.evaluation.systems import require_unit
from fpvit.files.storage import path_of
from fpvit.gallery.store import Store
from fpvit.inputs.sources import Source, settled
from fpvit.scans.decoding import MAX_FILE_BYTES, Scan
from fpvit.scans.image_files import as_text

MAX_ID_LENGTH = 1000


@dataclass
class Enrolment:
    """This is the result of adding prints to a gallery.

    Attributes:
        added: The number of prints that were stored.
        present: The number of prints that the gallery had already.
        failed: The reason for each print that could not be used, by name.
    """

    added: int = 0
    present: int = 0
    failed: dict[str, str] = field(default_factory=dict)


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
            "An image in memory has no name to be its id. Give id=, or "
            "fpvit.Fingerprint(image, name=...)."
        )
    return checked_id(source.name if shared is None else shared)


def digest_of(source: Source) -> bytes:
    """Hashes all that decides a print's embedding, which is far quicker than embedding it."""
    digest = hashlib.sha256(
        json.dumps([source.ppi and float(source.ppi), source.minutiae_from]).encode()
    )
    if isinstance(scan := settled(source).image, Scan):
        digest.update(json.dumps([scan.grey.shape, scan.header_ppi]).encode() + scan.grey.tobytes())
    if source.minutiae is not None:
        digest.update(source.minutiae.to_array().tobytes())
    for path in filter(None, [source.path, source.minutiae_path]):
        try:
            if (file := path_of(path)).stat().st_size <= MAX_FILE_BYTES:
                digest.update(hashlib.sha256(file.read_bytes()).digest())
        except OSError:
            pass  # The print will fail with its reason when it is read, and is never stored.
    return digest.digest()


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
