"""Writes one ArrayRecord shard, with a receipt that says what went into it."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from array_record.python.array_record_module import ArrayRecordWriter

from fpvit.canvas.canvas import Canvas
from fpvit.canvas.settings import CanvasSettings
from fpvit.data import schema
from fpvit.data_prep.listing import Entry
from fpvit.data_prep.stamps import Stamps
from fpvit.errors import InputError
from fpvit.files.storage import atomic, write_json
from fpvit.inputs.sources import Outcome

_IN_RECEIPT = ("name", "failure", "resolution", "notices", "may_pass")  # Fields of an outcome.


@dataclasses.dataclass(frozen=True)
class Part:
    """A part holds the prints that go into one shard."""

    shard: Path
    entries: Sequence[Entry]
    digest: str


def input_digest(entries: Sequence[Entry], settings: CanvasSettings, stamps: Stamps) -> str:
    """Changes when the shard would: with its labels, its settings or its files."""
    digest = hashlib.sha256(json.dumps([schema.VERSION, dataclasses.asdict(settings)]).encode())
    for entry in entries:
        source = entry.source
        files = stamps.of(source.path), stamps.of(source.minutiae_path), source.minutiae_format
        ppi = source.ppi and float(source.ppi)
        digest.update(json.dumps([dataclasses.astuple(entry.label), ppi, files]).encode())
    return digest.hexdigest()


def receipt_of(shard: Path) -> Path:
    return shard.with_suffix(".json")


def read_receipt(shard: Path) -> dict[str, Any]:
    return json.loads(receipt_of(shard).read_bytes())


def is_written(part: Part) -> bool:
    if not (part.shard.is_file() and receipt_of(part.shard).is_file()):
        return False
    receipt = read_receipt(part.shard)
    return receipt["input"] == part.digest and not any(
        i["outcome"]["may_pass"] for i in receipt["items"]
    )


@contextlib.contextmanager
def _record_writer(file: Path) -> Iterator[ArrayRecordWriter]:
    try:
        # Groups of one record keep random access cheap. Brotli is 5% smaller, and far slower.
        writer = ArrayRecordWriter(str(file), "group_size:1,zstd:3")
        yield writer
        writer.close()
    except RuntimeError as error:  # How ArrayRecord reports a full disk.
        raise InputError(
            f"A shard in {file.parent} could not be written ({error}). If the disk is full, free "
            "some space; the same command goes on from here."
        ) from error


def write_shard(part: Part, outcomes: Iterable[Outcome[Canvas]], settings: CanvasSettings) -> None:
    """Takes one outcome for each entry. The receipt comes last, so it vouches for the shard."""
    # Before anything slow: a second worker on this shard may be about to write a good one.
    receipt_of(part.shard).unlink(missing_ok=True)
    features = schema.features(settings)
    content = hashlib.sha256()
    items = []
    with atomic(part.shard) as scratch, _record_writer(scratch) as writer:
        for entry, outcome in zip(part.entries, outcomes, strict=True):
            item = {"label": dataclasses.asdict(entry.label), "minutiae": 0}
            if canvas := outcome.product:
                writer.write(features.serialize_example(schema.to_record(canvas, entry.label)))
                content.update(
                    json.dumps(item).encode() + canvas.image.tobytes() + canvas.map.tobytes()
                )
                item["minutiae"] = len(canvas.minutiae)
            items.append(item | {"outcome": {key: getattr(outcome, key) for key in _IN_RECEIPT}})
    receipt = {"input": part.digest, "content": content.hexdigest(), "items": items}
    write_json(receipt_of(part.shard), receipt)
