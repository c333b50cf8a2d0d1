"""Verifies every file and every record of a set of shards."""

import json
from collections.abc import Sequence
from pathlib import Path

from fpvit.data import schema
from fpvit.data.shards import REMEDY, Shards
from fpvit.errors import InputError
from fpvit.files.checksums import OF_FILES, naming_damage
from fpvit.files.intactness import DAMAGED, INTACT, NO_CHECKSUMS, UNCHECKED, Finding
from fpvit.files.storage import is_remote
from fpvit.terminal import progress

_KIND = "shards"
_AT_ONCE, _MOST_LISTED = 64, 10


def check_shards(path: Path) -> Finding:
    """Reads all of the shards in `path`, and says which files and records are damaged."""
    try:
        shards = Shards(path, whole=False)
    except InputError as error:
        return Finding(str(path), _KIND, DAMAGED, str(error))
    faults, labels = [], None
    try:
        shards.require_whole()
    except InputError as error:
        faults.append(str(error))
    try:
        for name in schema.TFDS_METADATA:
            with naming_damage(path / name, REMEDY):
                json.loads(shards.small_file(name))
    except InputError as error:
        faults.append(str(error))
    try:
        labels = list(shards.labels)
    except InputError as error:
        faults.append(str(error))
    try:
        intact = _check_records(shards, labels, faults)
    except InputError as error:
        faults.append(str(error))
    else:
        if faults:
            faults.append(f"{intact:,} of {len(shards):,} records are intact.")
    if faults:
        lines = dict.fromkeys(fault.removesuffix(REMEDY).strip() for fault in faults)
        remedy = "Copy the damaged files again, or prepare the shards anew in an empty folder."
        return Finding(str(path), _KIND, DAMAGED, "\n".join([*lines, remedy]))
    if OF_FILES not in shards.document:
        return Finding(str(path), _KIND, UNCHECKED, f"{NO_CHECKSUMS} Its records are intact.")
    return Finding(str(path), _KIND, INTACT, f"They hold {len(shards):,} print(s).")


def _check_records(shards: Shards, labels: Sequence[schema.Label] | None, faults: list[str]) -> int:
    """Adds a fault for each file that has a bad record, and returns the number of good ones."""
    start = intact = 0
    lengths = shards.files.lengths
    for name, length in progress("check", len(lengths), "file", lengths.items()):
        positions, bad = range(start, start + length), []
        for first in range(0, length, _AT_ONCE):
            bad += _bad_records(shards, labels, positions[first : first + _AT_ONCE])
        if bad:
            some = ", ".join(repr(labels[at].name) for at in bad[:_MOST_LISTED]) if labels else ""
            faults.append(
                f"{len(bad):,} of the {length:,} records of {shards.path / name} cannot be read or "
                f"differ from their labels{f', such as {some}' * bool(some)}."
            )
        start, intact = start + length, intact + length - len(bad)
    return intact


def _bad_records(
    shards: Shards, labels: Sequence[schema.Label] | None, positions: range
) -> list[int]:
    try:
        records = shards.files.read(positions, None)
    except InputError:
        if len(positions) == 1 or is_remote(shards.path):  # A bucket's failed read takes a minute.
            return list(positions)
        return [at for at in positions if _bad_records(shards, labels, range(at, at + 1))]
    pairs = zip(positions, records, strict=True)
    return [at for at, record in pairs if labels and labels[at] != schema.label_in(record)]
