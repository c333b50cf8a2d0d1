"""Opens a folder of prepared shards, on disk or in a bucket."""

import json
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fpvit.canvas.settings import CanvasSettings
from fpvit.data import schema
from fpvit.data.record_files import RecordFiles
from fpvit.data.schema import Label
from fpvit.errors import InputError
from fpvit.files.storage import StrPath, any_path, read_document, sizes_of

UNFINISHED = ".unfinished"  # This is the folder in which `prepare` works.
_READ_AT_ONCE = 64


def holds_shards(path: Path) -> bool:
    """Tells whether `path` is a folder of shards, finished or not."""
    return (path / schema.DOCUMENT).is_file() or (path / UNFINISHED).is_dir()


def incomplete(folder: Path, sizes: Mapping[str, int]) -> list[str]:
    """Returns the names in `sizes` that `folder` lacks, or holds with another size."""
    found = sizes_of(folder, sizes)
    return [name for name, size in sizes.items() if found.get(name) != size]


class Shards:
    """Gives the labels and records of a folder that `prepare` wrote.

    A record's position is its number, from 0, in the order of `labels`.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = any_path(path)
        if not (self.path / schema.DOCUMENT).is_file():
            if holds_shards(self.path):
                raise InputError(f"{self.path} is unfinished. Run its 'fpvit prepare' again.")
            raise InputError(
                f"{self.path} holds no prepared shards. Make them with: "
                "fpvit prepare IMAGES --out DIR"
            )
        self.document = read_document(self.path / schema.DOCUMENT, schema.KIND, schema.VERSION)
        self.settings = CanvasSettings.from_dict(self.document["canvas"])
        if names := incomplete(self.path, self.document["files"]):
            raise self._damaged(names[0])

    def _damaged(self, name: str) -> InputError:
        return InputError(
            f"{self.path / name} is missing or cut short. Copy it again, or prepare the shards "
            "anew."
        )

    def __len__(self) -> int:
        return self.document["prints"]

    @cached_property
    def labels(self) -> list[Label]:
        """Lists the label of every record, without reading any image."""
        lines = (self.path / schema.LABELS).read_bytes().splitlines()
        return [Label(**fields) for fields in json.loads(b"[%b]" % b",".join(lines))]

    @cached_property
    def failed(self) -> dict[Label, str]:
        """Maps each image that gave no record to the reason."""
        return {Label(**item["label"]): item["reason"] for item in self.document["failed"]}

    @property
    def identity(self) -> str:
        """Returns a digest that is the same for a copy of these shards, and differs otherwise."""
        return self.document["content_digest"]

    @cached_property
    def files(self) -> RecordFiles:
        """Holds the record files. TFDS's own opening would make requests for each of them."""
        names = sorted(name for name in self.document["files"] if name != schema.LABELS)
        try:
            (split,) = json.loads((self.path / schema.TFDS_INFO).read_bytes())["splits"]
            lengths = dict(zip(names, map(int, split["shardLengths"]), strict=True))
        except (FileNotFoundError, KeyError, ValueError) as error:
            raise self._damaged(schema.TFDS_INFO) from error
        return RecordFiles(self.path, lengths, self.settings)

    def positions_of(self, names: Container[str]) -> np.ndarray:
        """Returns the positions of the prints that have these names."""
        return np.flatnonzero([label.name in names for label in self.labels])

    def read(
        self, positions: Iterable[int], parts: Sequence[str] | None = None
    ) -> list[dict[str, Any]]:
        """Returns the records at `positions`, whole or with only the given `parts`."""
        return self.files.read(positions, parts)

    def records(self, positions: np.ndarray) -> Iterator[dict[str, Any]]:
        """Yields the whole records at `positions`, holding only a few in memory at a time."""
        for start in range(0, len(positions), _READ_AT_ONCE):
            yield from self.read(positions[start : start + _READ_AT_ONCE])
