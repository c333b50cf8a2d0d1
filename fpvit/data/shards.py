"""Reads prepared shards."""

import contextlib
import json
import os
import resource
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fpvit.canvas.settings import CanvasSettings
from fpvit.data import schema
from fpvit.data.schema import Label
from fpvit.errors import InputError
from fpvit.storage import StrPath, any_path, is_remote, read_document

UNFINISHED = ".unfinished"  # The folder in which `prepare` works.
_READ_AT_ONCE = 64
_RECORDS_A_THREAD, _MOST_THREADS = 16, 512
_PAUSES_S = (1, 10, 60)  # Before each new try at a bucket.
_READERS = ThreadPoolExecutor(_MOST_THREADS)  # They hide the delays of a bucket.
_PROCESS = os.getpid()


def holds_shards(path: Path) -> bool:
    return (path / schema.DOCUMENT).is_file() or (path / UNFINISHED).is_dir()


class Shards:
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
        for name, size in self.document["files"].items():
            file = self.path / name
            if not file.is_file() or file.stat().st_size != size:
                raise InputError(
                    f"{file} is missing or cut short. Copy it again, or prepare the shards anew."
                )

    def __len__(self) -> int:
        return self.document["prints"]

    @cached_property
    def labels(self) -> list[Label]:
        lines = (self.path / schema.LABELS).read_bytes().splitlines()
        return [Label(**json.loads(line)) for line in lines]

    @cached_property
    def failed(self) -> dict[Label, str]:
        """The images that gave no record, and why."""
        return {Label(**item["label"]): item["reason"] for item in self.document["failed"]}

    @property
    def identity(self) -> str:
        """The same for a copy of these shards, and different for other data."""
        return self.document["content_digest"]

    @cached_property
    def _source(self) -> Any:
        import tensorflow_datasets as tfds  # Slow to import, and needed only for records.

        # Every file stays open, one in a bucket with three descriptors. 1,024 is a usual limit.
        with contextlib.suppress(ValueError):
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        builder, raw = tfds.builder_from_directory(str(self.path)), tfds.decode.DeserializeMethod
        return builder.as_data_source(schema.SPLIT, deserialize_method=raw.RAW_BYTES)

    def positions_of(self, names: Container[str]) -> np.ndarray:
        return np.flatnonzero([label.name in names for label in self.labels])

    def read(
        self, positions: Iterable[int], parts: Sequence[str] | None = None
    ) -> list[dict[str, Any]]:
        """Whole records, or only these parts of them."""
        wanted, source = [int(position) for position in positions], self._source
        step = 1 if is_remote(self.path) else _RECORDS_A_THREAD
        shares = [wanted[start : start + step] for start in range(0, len(wanted), step)]

        def read_share(share: list[int]) -> list[dict[str, Any]]:
            # Decoded one by one, so that the memory of each serves the next without page faults.
            return [schema.decode(source[at], self.settings, parts) for at in share]

        def read_all() -> list[dict[str, Any]]:
            # After a fork, ArrayRecord crashes on a new thread.
            done = (_READERS.map if os.getpid() == _PROCESS else map)(read_share, shares)
            return [record for share in done for record in share]

        # The pauses are on the caller's thread, where Ctrl-C ends them.
        for pause_s in _PAUSES_S if is_remote(self.path) else ():
            with contextlib.suppress(RuntimeError):
                return read_all()
            time.sleep(pause_s)
        try:
            return read_all()
        except RuntimeError as error:
            raise InputError(
                f"{self.path} is damaged or out of reach ({error}). If that lasts, prepare it anew."
            ) from error

    def records(self, positions: np.ndarray) -> Iterator[dict[str, Any]]:
        for start in range(0, len(positions), _READ_AT_ONCE):
            yield from self.read(positions[start : start + _READ_AT_ONCE])
