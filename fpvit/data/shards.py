"""Opens a folder of prepared shards, on disk or in a bucket."""

import copy
import dataclasses
import hashlib
import json
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fpvit.data import schema
from fpvit.data.labels import Labels, Owners
from fpvit.data.record_files import RecordFiles
from fpvit.data.schema import Label
from fpvit.errors import InputError
from fpvit.files.checksums import OF_FILES, damaged, naming_damage
from fpvit.files.storage import StrPath, any_path, read_document, sizes_of

UNFINISHED = ".unfinished"  # This is the folder in which an unfinished command keeps its notes.
REMEDY = "Copy it again, or prepare the shards anew."
_READ_AT_ONCE = 64
_BLOCK_BYTES = 4 << 20
_GO_ON = "Run the 'fpvit prepare' or 'fpvit synthesize' that was writing it again."
_KEYS = (
    *("canvas", "source", "layout", "prints", "fingers", "subjects", "impressions", "sensors"),
    *("resolutions", "minutiae_from", "mean_minutiae", "most_minutiae", "notices", "failed"),
    *("skipped", "files", "input_digest", "content_digest"),
)


def holds_shards(path: Path) -> bool:
    """Tells whether `path` is a folder of shards, finished or not."""
    return (path / schema.DOCUMENT).is_file() or (path / UNFINISHED).is_dir()


def incomplete(folder: Path, sizes: Mapping[str, int]) -> list[str]:
    """Returns the names in `sizes` that `folder` lacks, or holds with another size."""
    found = sizes_of(folder, sizes)
    return [name for name, size in sizes.items() if found.get(name) != size]


def blocks_of(file: Path, size: int, digest: str | None) -> Iterator[bytes]:
    """Yields the first `size` bytes of a file in blocks, and then verifies their SHA-256."""
    found = hashlib.sha256()
    try:
        with file.open("rb") as opened:
            while size and (block := opened.read(min(size, _BLOCK_BYTES))):
                size -= len(block)
                found.update(block)
                yield block
    except FileNotFoundError:
        raise InputError(f"{file} is missing. {REMEDY}") from None
    if digest not in (None, found.hexdigest()):
        raise damaged(file, "it does not agree with its checksum", REMEDY)


class Shards:
    """Gives the labels and records of a folder that `prepare` or `synthesize_shards` wrote.

    A record's position is its number, from 0, in the order of `labels`.
    """

    def __init__(self, path: StrPath, *, whole: bool = True) -> None:
        """Opens the shards. Unless `whole` is off, it refuses them if a file is missing or cut."""
        self.path = any_path(path)
        if not (self.path / schema.DOCUMENT).is_file():
            if holds_shards(self.path):
                raise InputError(f"{self.path} is unfinished. {_GO_ON}")
            if (self.path / schema.LABELS).is_file():
                raise InputError(f"{self.path / schema.DOCUMENT} is missing. {REMEDY}")
            raise InputError(
                f"{self.path} holds no prepared shards. Make them with: "
                "fpvit prepare IMAGES --out DIR, or fpvit synthesize --shards --fingers N --out DIR"
            )
        self.document = read_document(
            self.path / schema.DOCUMENT, schema.KIND, schema.VERSION, _KEYS
        )
        with naming_damage(self.path / schema.DOCUMENT, REMEDY):
            self.form = schema.RecordForm.from_dict(self.document)
        self.settings = self.form.canvas
        self.extended: Shards | None = None  # `as_it_was` keeps the set of today here.
        if whole:
            self.require_whole()

    def require_whole(self) -> None:
        """Refuses shards of which a file is missing, or has another size than it was given."""
        with naming_damage(self.path / schema.DOCUMENT, REMEDY):
            names = incomplete(self.path, self.document["files"])
        if names and (self.path / UNFINISHED).is_dir():
            raise InputError(f"{self.path} is being extended, or that was cut off. {_GO_ON}")
        if names:
            raise InputError(f"{self.path / names[0]} is missing or cut short. {REMEDY}")

    def require_parts(self, parts: Iterable[str]) -> None:
        """Refuses shards that were written without the image or the map, if `parts` has one."""
        if not self.form.pictures and (needed := [n for n in schema.PICTURES if n in parts]):
            raise InputError(
                f"This needs the {' and the '.join(needed)} of each print, and {self.path} was "
                "made with --no-pictures. Make shards without that flag, or use a network that "
                "reads only minutiae and ridge fields."
            )

    def as_it_was(self, identity: str) -> "Shards":
        """Returns these shards as they were before an extension, if they once had this identity.

        An extension only appends records, so those are the first records of today's set.
        """
        for earlier in self.document.get("earlier", []):
            if earlier["content_digest"] == identity:
                shards = copy.copy(self)
                shards.extended = self
                shards.files, failed = self.files, self.document["failed"][: earlier["failed"]]
                shards.labels = Labels(self.labels.owners.first(earlier["prints"]), self.label_text)
                shards.document = self.document | earlier | {"failed": failed}
                vars(shards).pop("failed", None)
                return shards
        return self

    def __len__(self) -> int:
        return self.document["prints"]

    @cached_property
    def labels(self) -> Labels:
        """Lists the label of every record, without reading any image."""
        with naming_damage(self.path / schema.LABELS, REMEDY):
            if schema.OWNERS in self.document["files"]:
                owners = Owners.from_bytes(self.small_file(schema.OWNERS))
            else:  # Format version 1 has only the text.
                owners = Owners.of_lines(self.label_text())
        self._require_all(len(owners.fingers), schema.LABELS)
        extensible = self.document["layout"] == schema.SYNTHETIC
        return Labels(dataclasses.replace(owners, extensible=extensible), self.label_text)

    def label_text(self) -> Iterator[bytes]:
        """Yields the text of the labels file in blocks, and verifies it at the end."""
        size, digests = self.document["files"][schema.LABELS], self.document.get(OF_FILES, {})
        return blocks_of(self.path / schema.LABELS, size, digests.get(schema.LABELS))

    @cached_property
    def failed(self) -> dict[Label, str]:
        """Maps each image that gave no record to the reason."""
        with naming_damage(self.path / schema.DOCUMENT, REMEDY):
            return {Label(**item["label"]): item["reason"] for item in self.document["failed"]}

    @property
    def identity(self) -> str:
        """Returns a digest that is the same for a copy of these shards, and differs otherwise."""
        return self.document["content_digest"]

    @cached_property
    def files(self) -> RecordFiles:
        """Holds the record files. TFDS's own opening would make requests for each of them."""
        names = sorted(self.document["files"].keys() - {schema.LABELS, schema.OWNERS})
        with naming_damage(self.path / schema.TFDS_INFO, REMEDY):
            (split,) = json.loads(self.small_file(schema.TFDS_INFO))["splits"]
            lengths = dict(zip(names, map(int, split["shardLengths"]), strict=True))
        self._require_all(sum(lengths.values()), schema.TFDS_INFO)
        return RecordFiles(self.path, lengths, self.settings)

    def small_file(self, name: str) -> bytes:
        """Returns the labels or one of TFDS's files, once it agrees with any checksum."""
        try:
            content = (self.path / name).read_bytes()
        except FileNotFoundError:
            raise InputError(f"{self.path / name} is missing. {REMEDY}") from None
        digests = self.document.get(OF_FILES, {})
        if name in digests and hashlib.sha256(content).hexdigest() != digests[name]:
            raise damaged(self.path / name, "it does not agree with its checksum", REMEDY)
        return content

    def _require_all(self, count: int, name: str) -> None:
        if count != (prints := self.document["prints"]):
            cause = f"it counts {count:,} prints, and {schema.DOCUMENT} counts {prints}"
            raise damaged(self.path / name, cause, REMEDY)

    def positions_of(self, names: Container[str]) -> np.ndarray:
        """Returns the positions of the prints that have these names."""
        return np.flatnonzero([label.name in names for label in self.labels])

    def read(
        self, positions: Iterable[int], parts: Sequence[str] | None = None
    ) -> list[dict[str, Any]]:
        """Returns the records at `positions`, whole or with only the given `parts`.

        ArrayRecord verifies each record's checksum. A record that is read with its label must also
        agree with the list of labels, which shows files that were swapped, and damaged labels in
        shards without checksums.
        """
        self.require_parts(parts or ())
        positions = list(map(int, positions))
        records = self.files.read(positions, parts)
        if parts is None or {*schema.LABEL_PARTS} <= {*parts}:
            for position, record in zip(positions, records, strict=True):
                if not self.labels.agrees(position, schema.label_in(record)):
                    line = f"line {position + 1:,} of {schema.LABELS}"
                    raise damaged(self.path, f"{line} is not the label of that record", REMEDY)
        return records

    def records(
        self, positions: np.ndarray, parts: Sequence[str] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yields the labelled records at `positions`, holding only a few in memory at a time."""
        # `stack` finds the middle of a canvas from its mask.
        wanted = None if parts is None else [*parts, "mask", *schema.LABEL_PARTS]
        for start in range(0, len(positions), _READ_AT_ONCE):
            yield from self.read(positions[start : start + _READ_AT_ONCE], wanted)
