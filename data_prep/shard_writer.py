"""Writes one ArrayRecord shard, with a receipt that says what went into it."""

import contextlib
import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from array_record.python.array_record_module import ArrayRecordWriter

from fpvit.canvas.settings import CanvasSettings
from fpvit.data import schema
from fpvit.data.shards import UNFINISHED
from fpvit.data_prep.listing import Entry
from fpvit.data_prep.shard_sources import ImageFiles, Made, SyntheticFingers
from fpvit.data_prep.stamps import Stamps
from fpvit.errors import InputError
from fpvit.files.storage import atomic, path_of, read_document, sizes_of, write_document
from fpvit.inputs.sources import NAMES_SHOWN

REQUESTS_AT_ONCE = 32  # This many threads read or write small files, since a bucket is slow.
_KIND, _VERSION = "fpvit receipt", 1


@dataclass(frozen=True)
class Part:
    """A part is the work of one shard. It can be pickled for a worker process."""

    shard: str  # This is an absolute path or a URL.
    prints: ImageFiles | SyntheticFingers
    form: schema.RecordForm
    digest: str  # This changes whenever the shard would.

    @property
    def name(self) -> str:
        """The name of the shard's file."""
        return self.shard.rpartition("/")[2]

    @property
    def receipt(self) -> Path:
        """The path of the shard's receipt."""
        return path_of(f"{self.shard.rpartition('/')[0]}/{UNFINISHED}/{self.name}.json")


@dataclass
class Totals:
    """These sums over some records add up to those of a set, however it is cut into shards."""

    content: str = "0"  # This is the sum of the SHA-256 of each record, in hexadecimal.
    replaced: int = 0
    sensors: Counter[str] = field(default_factory=Counter)
    resolutions: Counter[str] = field(default_factory=Counter)
    # These two count the prints that have each number of minutiae, and each quality.
    minutiae: Counter[str] = field(default_factory=Counter)
    qualities: Counter[str] = field(default_factory=Counter)
    notices: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)  # These prints have each notice.

    def add(self, other: Mapping[str, Any]) -> None:
        """Adds the fields of other totals, of which some may be left out."""
        total = int(self.content, 16) + int(other.get("content", "0"), 16)
        self.content = f"{total % (1 << 256):064x}"
        self.replaced += other.get("replaced", 0)
        for name in ("sensors", "resolutions", "minutiae", "qualities", "notices"):
            getattr(self, name).update(other.get(name, ()))
        for notice, names in other.get("examples", {}).items():
            self.examples[notice] = [*self.examples.get(notice, ()), *names][:NAMES_SHOWN]


def input_digest(entries: Sequence[Entry], settings: CanvasSettings, stamps: Stamps) -> str:
    """Returns a digest of the labels, settings and files, which changes when the shard would."""
    # Stored sets and adaptations hold this digest, so its first item never changes.
    digest = hashlib.sha256(json.dumps([1, dataclasses.asdict(settings)]).encode())
    for entry in entries:
        source = entry.source
        files = stamps.of(source.path), stamps.of(source.minutiae_path), source.minutiae_format
        ppi = source.ppi and float(source.ppi)
        digest.update(json.dumps([dataclasses.astuple(entry.label), ppi, files]).encode())
        if source.part or source.raw_size:  # Shards that were made without these keep their digest.
            digest.update(json.dumps([source.part, source.raw_size]).encode())
        if source.allow_unusable:
            digest.update(b"allow_unusable")
    return digest.hexdigest()


def read_receipt(part: Part) -> dict[str, Any]:
    """Reads a shard's receipt, which holds its digest, its labels and its totals."""
    try:
        return read_document(part.receipt, _KIND, _VERSION, ["input"])
    except (FileNotFoundError, InputError) as error:
        raise InputError(
            f"{part.receipt} is missing or damaged. The same command writes that shard again."
        ) from error


def is_written(part: Part) -> bool:
    """Tells whether the shard was written from these inputs, with no failure that may pass."""
    shard = path_of(part.shard)
    return shard.is_file() and _is_receipted(part, shard.stat().st_size)


def unwritten(parts: Sequence[Part], out: Path) -> list[int]:
    """Returns the index of each part that `is_written` would deny. It lists a bucket only once."""
    sizes = sizes_of(out, [part.name for part in parts])
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        done = threads.map(lambda part: _is_receipted(part, sizes.get(part.name)), parts)
        return [index for index, is_done in enumerate(done) if not is_done]


def _is_receipted(part: Part, size: int | None) -> bool:
    if size is None:
        return False
    try:
        receipt = read_receipt(part)
    except InputError:
        return False
    return (receipt["input"], receipt["size"]) == (part.digest, size) and not receipt["may_pass"]


@contextlib.contextmanager
def record_writer(file: Path) -> Iterator[ArrayRecordWriter]:
    """Opens a local ArrayRecord file for writing."""
    try:
        # Groups of one record keep random access cheap. Brotli is 5% smaller, and far slower.
        writer = ArrayRecordWriter(str(file), "group_size:1,zstd:3")
        yield writer
        writer.close()
    except RuntimeError as error:  # This is how ArrayRecord reports a full disk.
        raise InputError(
            f"A shard in {file.parent} could not be written ({error}). If the disk is full, free "
            "some space; the same command goes on from here."
        ) from error


def write_shard(part: Part, made: Iterable[Made]) -> None:
    """Writes a part's shard from what its prints have `made`.

    The receipt is written last, so a shard that has one is complete.
    """
    # The old receipt is removed before anything slow, because later it could be a good one that a
    # second worker has written.
    part.receipt.unlink(missing_ok=True)
    totals, lines, failed, may_pass = Totals(), [], [], False
    with atomic(path_of(part.shard)) as scratch:
        with record_writer(scratch) as writer:
            for label, outcome in made:
                if label is None:
                    totals.replaced += 1
                elif outcome.product is None:
                    failed.append({"label": dataclasses.asdict(label), "reason": outcome.failure})
                    may_pass |= outcome.may_pass
                else:
                    writer.write(record := schema.encode(outcome.product, label, part.form))
                    lines.append(json.dumps(dataclasses.asdict(label)) + "\n")
                    own = {
                        "content": hashlib.sha256(record).hexdigest(),
                        "sensors": [label.sensor],
                        "resolutions": [outcome.resolution],
                        "minutiae": [str(len(outcome.product["minutiae"]))],
                        "qualities": [f"{outcome.quality:.1f}"],
                        "notices": outcome.notices,
                        "examples": dict.fromkeys(outcome.notices, (label.name,)),
                    }
                    totals.add(own)
        size = scratch.stat().st_size
    receipt = {"input": part.digest, "size": size, "may_pass": may_pass, "failed": failed}
    receipt |= {"totals": vars(totals), "labels": "".join(lines)}
    write_document(part.receipt, _KIND, _VERSION, receipt)
