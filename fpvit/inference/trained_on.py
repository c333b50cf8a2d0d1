"""Records which prints a model was trained on, and finds them again among other prints.

The record holds short hashes of images and of subjects' names, and has a bounded size. An image is
known by its canvas. A model only ever sees canvases of its own front end, so that works for shards
and image files alike, in any file format and with any front end. A synthetic subject is also known
by its generator and its number, so any other impression of it is found too.
"""

import base64
import functools
import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fpvit.base.storage import read_document
from fpvit.inference.model import history
from fpvit.prints.canvas import Canvas

KEY = "trained_on"  # A model's training record has a list under this key, with one item a data set.
READS = ("ridge_field", "mask")  # These are the parts of a canvas that `mark_of` reads.
MOST_IMAGES, MOST_SUBJECTS = 2048, 4096
NO_MARK = b""

_VERSION = 1  # This covers `mark_of` and the hashes. A record of another version is ignored.
_MARK_BYTES, _OWNER_BYTES, _SUBJECT_BYTES = 6, 2, 4
_MOST_NUMBERED = 1 << 16  # A record says of this many synthetic subjects whether each was used.
_ORIGIN_BYTES = 8
_GRID, _FEWEST_CELLS = 6, 8
# Model v1 is older than these records, and its model.json cannot change.
_OF_V1 = Path(__file__).with_name("trained_on_v1.json")


@dataclass(frozen=True)
class Overlap:
    """Says which of some labelled prints a model has seen. It is false if it has seen none."""

    images: list[int]  # These are the positions of prints that are known to be training images.
    subjects: list[str]  # The model was trained on these subjects, in these or other prints.
    sources: list[str]  # These name the training sets in which they were found.
    # This is False if a training set was too large to record whole, so that there may be more.
    is_complete: bool

    def __bool__(self) -> bool:
        return bool(self.subjects)


def mark_of(canvas: Canvas | None) -> bytes:
    """Returns six bytes that are equal for canvases of one image, and differ for any others.

    It hashes a few rounded cells of the ridge field. A hash of the whole canvas would not survive
    the rounding differences between two processors. A print that failed, or that has too little
    in the middle of its canvas, gets `NO_MARK`.
    """
    if canvas is None:
        return NO_MARK
    cells = len(canvas.mask)
    lines = np.linspace(0.3 * cells, 0.7 * cells, _GRID).astype(int)
    inside = canvas.mask[np.ix_(lines, lines)] > 0
    if inside.sum() < _FEWEST_CELLS:
        return NO_MARK
    angles_and_clarity = canvas.ridge_field[np.ix_(lines, lines)][inside, :2] // 8
    return _hash(inside.tobytes() + angles_and_clarity.tobytes(), _MARK_BYTES)


def with_subject(mark: bytes, origin: Mapping[str, Any] | None, subject: str) -> bytes:
    """Adds to the mark of a synthetic print which subject of which generator it shows.

    `origin` holds the generator's version and settings, and is None for a print that has none.
    """
    if not (mark and origin and subject.isascii() and subject.isdecimal()):
        return mark
    return mark + _origin_hash(origin) + subject.encode()


def synthetic_record(origin: Mapping[str, Any], subjects: np.ndarray) -> dict[str, Any]:
    """Records which synthetic subjects are trained on. `subjects` has their names as bytes."""
    is_number = np.strings.isdigit(subjects) & (np.strings.str_len(subjects) < 10)
    numbers = subjects[is_number].astype(np.int64)
    used = np.zeros(_MOST_NUMBERED, bool)
    used[numbers[numbers < _MOST_NUMBERED]] = True
    bits = _packed([zlib.compress(np.packbits(used).tobytes())])
    return {**_deciding(origin), "last_subject": int(numbers.max(initial=0)), "used": bits}


def synthetic_overlap(
    record: Mapping[str, Any], marks: Sequence[bytes], identity: str | None
) -> list[int]:
    """Returns the positions of the marks that name a synthetic subject of a training set."""
    if not (known := record.get("synthetic")):
        return []
    used = np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(known["used"])), np.uint8))
    # Higher numbers may have been held out, which only a test of the same shards would pick.
    last = 0 if identity == record["data_identity"] else known["last_subject"]
    origin, end = _origin_hash(known), _MARK_BYTES + _ORIGIN_BYTES
    numbers = {
        i: int(mark[end:]) for i, mark in enumerate(marks) if mark[_MARK_BYTES:end] == origin
    }
    return [i for i, n in numbers.items() if (used[n] if n < len(used) else n <= last)]


def has_synthetic_subjects(
    training: Mapping[str, Any], origin: Mapping[str, Any] | None, subjects: Iterable[str]
) -> bool:
    """Tells whether a model was trained on any of these subjects of a generator."""
    marks = [with_subject(bytes(_MARK_BYTES), origin, subject) for subject in set(subjects)]
    return any(synthetic_overlap(record, marks, None) for record in records_in(training))


def _deciding(origin: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that decide what the fingers are, and not how they are captured."""
    return {key: origin[key] for key in ("generator", "seed", "look_alikes")}


def _origin_hash(origin: Mapping[str, Any]) -> bytes:
    return _hash(json.dumps(list(map(int, _deciding(origin).values()))).encode(), _ORIGIN_BYTES)


def record_of(
    source: str,
    identity: str,
    subjects: Sequence[str],
    read: Callable[[list[int]], Iterable[Canvas]],
) -> dict[str, Any]:
    """Makes the record of the training prints of one data set.

    Args:
        source: The name of the data set.
        identity: The identity of its shards.
        subjects: The subject of each print that is trained on.
        read: A function that returns the canvases of some of those prints, given by their index.

    Returns:
        JSON values of at most 45 kB. Of a large set they hold a sample, which takes one image of
        every subject before it takes a second of any.
    """
    hashes = {subject: _hash(subject.encode(), _SUBJECT_BYTES) for subject in set(subjects)}
    turns, ranks = Counter[str](), []
    for index, subject in enumerate(subjects):
        turns[subject] += 1
        ranks.append((turns[subject], hashes[subject], index))
    chosen = sorted(index for *_, index in sorted(ranks)[:MOST_IMAGES])
    images = {
        mark + hashes[subjects[index]][-_OWNER_BYTES:]
        for index, mark in zip(chosen, map(mark_of, read(chosen)), strict=True)
        if mark
    }
    return {
        "version": _VERSION,
        "data": source,
        "data_identity": identity,
        "prints": len(subjects),
        "subjects": len(hashes),
        "image_hashes": _packed(sorted(images)),
        "subject_hashes": _packed(sorted(hashes.values())[:MOST_SUBJECTS]),
    }


def without_subjects(image_hashes: str) -> dict[str, str]:
    """Returns the hashes of a record as they may be published, where no name can be tried on them.

    They still find the training images themselves, and so the subjects that those show.
    """
    entries = sorted(_unpacked(image_hashes, _MARK_BYTES + _OWNER_BYTES))
    marks = [entry[:_MARK_BYTES] + bytes(_OWNER_BYTES) for entry in entries]
    return {"image_hashes": _packed(marks), "subject_hashes": ""}


def overlap(
    training: Mapping[str, Any],
    subjects: Sequence[str],
    marks: Sequence[bytes],
    identity: str | None = None,
) -> Overlap:
    """Finds the subjects and images that a model, or any model that it came from, was trained on.

    A subject's name counts only if the prints are known to be from the same collection as a
    training set, since unrelated sets reuse names. They are if the shards are the same, or if
    identical images have the same subjects in both. An identical image counts under any name.

    Args:
        training: The model's `training` record.
        subjects: The subject of each print.
        marks: What `mark_of` gives for each print's canvas, made with the model's settings. It may
            have passed through `with_subject`.
        identity: The identity of the prints' shards, if they come from shards.

    Returns:
        What the model has seen.
    """
    hashes = {subject: _hash(subject.encode(), _SUBJECT_BYTES) for subject in set(subjects)}
    images, seen, sources, is_complete = set(), set(), set(), True
    image_marks = [mark[:_MARK_BYTES] for mark in marks]
    for record in records_in(training):
        entries = _unpacked(record["image_hashes"], _MARK_BYTES + _OWNER_BYTES)
        known = {entry[:_MARK_BYTES] for entry in entries}
        same = [index for index, mark in enumerate(image_marks) if mark in known]
        found = {subjects[index] for index in (*same, *synthetic_overlap(record, marks, identity))}
        agree = sum(image_marks[i] + hashes[subjects[i]][-_OWNER_BYTES:] in entries for i in same)
        if identity == record["data_identity"] or 2 * agree > len(same):
            names = _unpacked(record["subject_hashes"], _SUBJECT_BYTES)
            found |= {subject for subject, hashed in hashes.items() if hashed in names}
        if found:
            images.update(same)
            seen |= found
            sources.add(record["data"])
            is_complete &= record["prints"] <= MOST_IMAGES
    return Overlap(sorted(images), sorted(seen), sorted(sources), is_complete)


def records_in(training: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yields the record of each data set in a model's history that has one."""
    for run in history(training):
        records = run.get(KEY, [])
        if not records and (run.get("data_identity"), run.get("config_identity")) in _runs_of_v1():
            records = [_document_of_v1()["record"]]
        yield from (record for record in records if record.get("version") == _VERSION)


@functools.cache
def _document_of_v1() -> dict[str, Any]:
    return read_document(_OF_V1, "fpvit training data", 1, ["record", "config_identities"])


def _runs_of_v1() -> set[tuple[str, str]]:
    document = _document_of_v1()
    return {(document["record"]["data_identity"], one) for one in document["config_identities"]}


def _hash(content: bytes, size: int) -> bytes:
    return hashlib.sha256(content).digest()[:size]


def _packed(hashes: Iterable[bytes]) -> str:
    return base64.b64encode(b"".join(hashes)).decode()


def _unpacked(text: str, size: int) -> set[bytes]:
    content = base64.b64decode(text)
    return {content[start : start + size] for start in range(0, len(content), size)}
