"""Writes shards from images or from a seed, and turns them into a TFDS data set.

A written shard has a receipt, by which a second command sees whether it is up to date.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import posixpath
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter

from fpvit.base import storage
from fpvit.base.checksums import OF_FILES, sha256_of
from fpvit.base.errors import InputError
from fpvit.base.storage import Stamp, atomic, is_remote, path_of
from fpvit.base.workers import ordered_map
from fpvit.data import records
from fpvit.data.dataset import UNFINISHED, Dataset, blocks_of
from fpvit.data.labels import Owners
from fpvit.data.records import Label, RecordForm
from fpvit.data.synthesis.generator import Generator, names_of
from fpvit.data_prep.layouts import Entry, Listing
from fpvit.front_ends import sources
from fpvit.front_ends.inspection import summary_of
from fpvit.front_ends.interface import Print
from fpvit.front_ends.sources import Outcome, OutcomeCounts, Source, process
from fpvit.prints.canvas import Canvas, CanvasSettings
from fpvit.prints.minutiae import Minutiae
from fpvit.prints.scans import PPI, Scan

_SPARE_PRINTS = 6  # A finger gets this many tries more than twice its number of impressions.
_HOPELESS_FINGERS = 8

REQUESTS_AT_ONCE = 32  # This many threads read or write small files, since a bucket is slow.
_KIND, _VERSION = "fpvit receipt", 1

# The shards of a set that can grow are named without their count, so that none is ever renamed.
_GROWING_NAMES = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}"
_KEPT_OF_EARLIER = ("content_digest", "prints", "fingers", "subjects", "most_minutiae")

# A print that another one replaces has no label.
LabelledOutcome = tuple[Label | None, Outcome[Canvas]]


@dataclass(frozen=True)
class ImageFiles:
    """These are labelled image files, with absolute paths."""

    entries: Sequence[Entry]

    def __len__(self) -> int:
        return len(self.entries)

    def sample(self, prints: int) -> "ImageFiles":
        """Returns some of the prints, evenly spread."""
        return ImageFiles(self.entries[:: max(1, len(self) // prints)][:prints])

    def outcomes(self, form: RecordForm, workers: int | None) -> Iterator[LabelledOutcome]:
        """Yields the label and the outcome of each print."""
        images, settings = [entry.source for entry in self.entries], form.canvas
        if on_devices():
            outcomes = sources.make_canvases(images, settings, workers, form.pictures)
        else:
            each = functools.partial(process, functools.partial(_drawn, form), settings=settings)
            outcomes = ordered_map(each, images, workers or 1, _crashed)
        return zip((entry.label for entry in self.entries), outcomes, strict=True)


@dataclass(frozen=True)
class SyntheticFingers:
    """These are numbered fingers of a generator.

    A print that screening refuses is replaced by the finger's next one, so every finger has its
    mates. Only a finger that runs out of tries has failed prints.
    """

    generator: Generator
    numbers: range
    impressions: int

    def __len__(self) -> int:
        return len(self.numbers) * self.impressions

    def sample(self, prints: int) -> "SyntheticFingers":
        """Returns the first fingers, with about this number of prints in all."""
        each = min(self.impressions, prints)
        return SyntheticFingers(self.generator, self.numbers[: prints // each], each)

    def outcomes(self, form: RecordForm, workers: int | None) -> Iterator[LabelledOutcome]:
        """Yields the label and the outcome of each print."""
        each, any_usable = functools.partial(self._finger, form), False
        for count, prints in enumerate(ordered_map(each, self.numbers, workers or 1, _killed), 1):
            any_usable |= any(not outcome.failure for _, outcome in prints)
            if count == _HOPELESS_FINGERS and not any_usable:
                raise InputError(
                    f"No print can be used with these settings: {prints[0][1].failure}"
                )
            yield from prints

    def _finger(self, form: RecordForm, number: int) -> list[LabelledOutcome]:
        """Makes the usable prints of one finger, in the order of their names."""
        finger, subject = names_of(self.generator, number)
        usable: list[Outcome[Canvas]] = []
        refused: list[Outcome[Canvas]] = []
        tries = self.generator.each_print(number, 2 * self.impressions + _SPARE_PRINTS)
        for index, made in enumerate(tries, start=1):
            scan = Scan(made.image / np.float32(255), (PPI, PPI))
            draw = functools.partial(_drawn, form, impression=made)
            outcome = process(draw, Source(f"{finger}_{index}", "", image=scan), form.canvas)
            (refused if outcome.failure else usable).append(outcome)
            if len(usable) == self.impressions:
                break
        lacking = self.impressions - len(usable)
        kept = sorted([*usable, *refused[:lacking]], key=lambda outcome: outcome.name)
        labelled: list[LabelledOutcome] = [
            (Label(one.name, finger, subject, ""), one) for one in kept
        ]
        return labelled + [(None, one) for one in refused[lacking:]]


def on_devices() -> bool:
    """Tells whether the user asks for the front end to run on an accelerator.

    Shards are otherwise made on the cores, so that they are the same on any machine, and so that a
    training run can keep the accelerator.
    """
    return os.environ.get(sources.SETTING, "").strip().lower() == "devices"


def _drawn(form: RecordForm, print_: Print, minutiae: Minutiae, impression: Any = None) -> Canvas:
    canvas = sources.usable_canvas(print_, minutiae, form.canvas, form.pictures)
    if not form.places:
        return canvas
    # A canvas keeps every minutia in its order, and a synthetic image is at 500 ppi already.
    return dataclasses.replace(canvas, places=impression.places(minutiae.x_px, minutiae.y_px))


def _crashed(source: Source) -> Outcome[Canvas]:
    return Outcome(source.name, failure="reading it crashed the image decoder")


def _killed(number: int) -> list[LabelledOutcome]:
    raise InputError(
        f"The process that made finger {number:,} was killed. If the machine ran out of memory, "
        "lower --workers. The same command goes on from here."
    )


@dataclass(frozen=True)
class ShardPlan:
    """This is the plan of one shard. It can be pickled for a worker process."""

    path: str  # This is an absolute path or a URL.
    prints: ImageFiles | SyntheticFingers
    form: RecordForm
    digest: str  # This changes whenever the shard would.

    @property
    def name(self) -> str:
        """The name of the shard's file."""
        return self.path.rpartition("/")[2]

    @property
    def receipt(self) -> Path:
        """The path of the shard's receipt."""
        return path_of(f"{self.path.rpartition('/')[0]}/{UNFINISHED}/{self.name}.json")


def write_shard(shard: ShardPlan, outcomes: Iterable[LabelledOutcome]) -> None:
    """Writes a shard from the outcomes of its prints.

    The receipt is written last, so a shard that has one is complete.
    """
    # The old receipt is removed before anything slow, because later it could be a good one that a
    # second worker has written.
    shard.receipt.unlink(missing_ok=True)
    totals, lines, failed, may_pass = _Totals(), [], [], False
    with atomic(path_of(shard.path)) as scratch:
        with record_writer(scratch) as writer:
            for label, outcome in outcomes:
                if label is None:
                    totals.replaced += 1
                elif outcome.product is None:
                    failed.append({"label": dataclasses.asdict(label), "reason": outcome.failure})
                    may_pass |= outcome.may_pass
                else:
                    writer.write(record := records.encode(outcome.product, label, shard.form))
                    lines.append(json.dumps(dataclasses.asdict(label)) + "\n")
                    own = {
                        "content": hashlib.sha256(record).hexdigest(),
                        "sensors": [label.sensor],
                        "resolutions": [outcome.resolution],
                        "minutiae": [str(len(outcome.product.minutiae))],
                        "qualities": [f"{outcome.quality:.1f}"],
                        "notices": outcome.notices,
                        "examples": dict.fromkeys(outcome.notices, (label.name,)),
                    }
                    totals.add(own)
        size = scratch.stat().st_size
    receipt = {"input": shard.digest, "size": size, "may_pass": may_pass, "failed": failed}
    receipt |= {"totals": vars(totals), "labels": "".join(lines)}
    storage.write_document(shard.receipt, _KIND, _VERSION, receipt)


@contextlib.contextmanager
def record_writer(file: Path) -> Iterator[ArrayRecordWriter]:
    """Opens a local ArrayRecord file for writing."""
    try:
        # Groups of one record keep random access cheap. Brotli is 5% smaller, and far slower.
        writer = ArrayRecordWriter(os.fsencode(file), "group_size:1,zstd:3")
        yield writer
        writer.close()
    except RuntimeError as error:  # This is how ArrayRecord reports a full disk.
        raise InputError(
            f"A shard in {file.parent} could not be written ({error}). If the disk is full, free "
            "some space; the same command goes on from here."
        ) from error


def read_receipt(shard: ShardPlan) -> dict[str, Any]:
    """Reads a shard's receipt, which holds its digest, its labels and its totals."""
    try:
        return storage.read_document(shard.receipt, _KIND, _VERSION, ["input"])
    except (FileNotFoundError, InputError) as error:
        raise InputError(
            f"{shard.receipt} is missing or damaged. The same command writes that shard again."
        ) from error


def is_written(shard: ShardPlan) -> bool:
    """Tells whether the shard was written from these inputs, with no failure that may pass."""
    file = path_of(shard.path)
    return file.is_file() and _is_receipted(shard, file.stat().st_size)


def unwritten(shards: Sequence[ShardPlan], out: Path) -> list[int]:
    """Returns the index of each shard that `is_written` would deny. It lists a bucket only once."""
    sizes = storage.sizes_of(out, [shard.name for shard in shards])
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        done = threads.map(lambda shard: _is_receipted(shard, sizes.get(shard.name)), shards)
        return [index for index, is_done in enumerate(done) if not is_done]


def holds_finished_prints(out: Path) -> bool:
    """Tells whether the unfinished work in a folder has a whole shard with any print."""
    for receipt in (out / UNFINISHED).iterdir():
        with contextlib.suppress(InputError, OSError):  # The folder holds other files too.
            if storage.read_document(receipt, _KIND, _VERSION, ["labels"])["labels"]:
                return True
    return False


def _is_receipted(shard: ShardPlan, size: int | None) -> bool:
    if size is None:
        return False
    try:
        receipt = read_receipt(shard)
    except InputError:
        return False
    return (receipt["input"], receipt["size"]) == (shard.digest, size) and not receipt["may_pass"]


class Stamps:
    """Gives the stamps of a listing's files. A bucket is listed, never asked about one object."""

    def __init__(self, listing: Listing) -> None:
        self._listed = listing.stamps
        self._list(entry.source.path for entry in listing.entries)
        self._list(entry.source.minutiae_path or "" for entry in listing.entries)

    def of(self, path: str | None) -> Stamp | None:
        """Returns the size and date of a file, or None if it is not there."""
        if path is None:
            return None
        if is_remote(path) or path in self._listed:
            return self._listed.get(path)
        if not os.path.isfile(path):
            return None
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns

    def _list(self, paths: Iterable[str]) -> None:
        """Lists, in each bucket, the folder that holds all the `paths` that are not known yet."""
        folders: dict[str, set[str]] = {}
        for path in paths:
            if path not in self._listed and is_remote(path):
                bucket, _, name = path.removeprefix("gs://").partition("/")
                folders.setdefault(bucket, set()).add(posixpath.dirname(name))
        for bucket, names in folders.items():
            top = storage.any_path(f"gs://{bucket}/{posixpath.commonpath(list(names))}")
            self._listed.update(storage.objects_below(top))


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


@dataclass
class _Totals:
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
            self.examples[notice] = [*self.examples.get(notice, ()), *names][: sources.NAMES_SHOWN]


@dataclass(frozen=True)
class DatasetPlan:
    """This is the plan of a set of shards.

    Attributes:
        out: The folder of the set.
        form: What its records hold.
        about: The keys of fpvit.json that say where the prints come from.
        shards: The shards that the finished set in `out`, if there is one, does not have.
        before: That finished set.
        place: Where the images are, if `out` may hold the unfinished shards of others.
    """

    out: Path
    form: RecordForm
    about: dict[str, Any]
    shards: Sequence[ShardPlan]
    before: Dataset | None = None
    place: str | None = None

    @property
    def can_grow(self) -> bool:
        """Whether a later command may append fingers."""
        return self.about["layout"] == records.SYNTHETIC


def assemble(plan: DatasetPlan) -> None:
    """Writes the labels and the metadata of a set whose shards are all written.

    No shard of an earlier set is touched. The small files are made first and then put in place
    together, with the document that marks the set as finished last.
    """
    out, before = plan.out, plan.before
    totals, failed, lengths, sizes, earlier = _Totals(), [], {}, {}, []
    with contextlib.ExitStack() as stack:
        names = (records.LABELS, records.OWNERS, *records.TFDS_METADATA)
        # The labels are replaced first, and their new size tells a reader what is going on.
        small = {name: stack.enter_context(atomic(out / name)) for name in reversed(names)}
        with small[records.LABELS].open("wb") as labels:
            if before is not None:
                labels.writelines(before.label_text())
                totals.add(before.document["totals"])
                failed, lengths = list(before.document["failed"]), dict(before.files.lengths)
                sizes = {name: before.document["files"][name] for name in lengths}
                last = {key: before.document[key] for key in _KEPT_OF_EARLIER}
                earlier = [*before.document["earlier"], last | {"failed": len(failed)}]
            for shard, receipt in zip(plan.shards, _receipts(plan.shards), strict=True):
                labels.write(receipt["labels"].encode())
                totals.add(receipt["totals"])
                failed += receipt["failed"]
                lengths[shard.name] = receipt["labels"].count("\n")
                sizes[shard.name] = receipt["size"]
        reasons = {item["label"]["name"]: item["reason"] for item in failed}
        counts = OutcomeCounts(reasons, totals.resolutions, totals.notices, totals.examples)
        counts.require_some()
        text = small[records.LABELS]
        owners = Owners.of_lines(blocks_of(text, text.stat().st_size, None))
        small[records.OWNERS].write_bytes(owners.to_bytes())
        for name, content in _tfds_metadata(plan, lengths, sum(sizes.values())).items():
            small[name].write_bytes(content)
        document = dataclasses.asdict(plan.form) | plan.about | _summary(owners, totals)
        document |= {
            "notices": counts.notice_lines(),
            "failed": failed,
            "files": {name: small[name].stat().st_size for name in names[:2]} | sizes,
            OF_FILES: {name: sha256_of(file) for name, file in small.items()},
        }
        if plan.can_grow:
            document |= {"totals": vars(totals), "lengths": [*lengths.values()], "earlier": earlier}
    for file in list(out.iterdir()):  # An unfinished command with other inputs may have left some.
        if file.name.startswith(f"{records.RECORD_FILES}-") and file.name not in lengths:
            file.unlink()
    storage.write_document(out / records.DOCUMENT, records.KIND, records.VERSION, document)
    storage.remove_folder(out / UNFINISHED)


def _receipts(shards: Sequence[ShardPlan]) -> Iterator[dict[str, Any]]:
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        for start in range(0, len(shards), 8 * REQUESTS_AT_ONCE):
            yield from threads.map(read_receipt, shards[start : start + 8 * REQUESTS_AT_ONCE])


def _summary(owners: Owners, totals: _Totals) -> dict[str, Any]:
    impressions, prints = np.bincount(owners.fingers), len(owners.fingers)
    minutiae = {int(count): n for count, n in totals.minutiae.items()}
    qualities = {float(value): n for value, n in totals.qualities.items()}
    return {
        "prints": prints,
        "fingers": len(impressions),
        "subjects": len(owners.subject_names),
        "impressions": [int(impressions.min()), int(impressions.max())],
        "sensors": dict(sorted(totals.sensors.items())),
        "resolutions": totals.resolutions,
        "mean_minutiae": sum(count * n for count, n in minutiae.items()) / prints,
        "most_minutiae": max(minutiae),
        "quality": summary_of([value for value, n in qualities.items() for _ in range(n)]),
        "content_digest": totals.content,
    }


def _tfds_metadata(plan: DatasetPlan, lengths: dict[str, int], size: int) -> dict[str, bytes]:
    """Returns the content of TFDS's files. TFDS gets only names, so it never opens a bucket."""
    import tensorflow_datasets as tfds  # It is slow to import.

    with tempfile.TemporaryDirectory() as scratch:
        for name in lengths:
            Path(scratch, name).touch()
        names = tfds.core.ShardedFileTemplate(data_dir=scratch)
        if plan.can_grow:
            names = names.replace(template=_GROWING_NAMES)
        split = tfds.core.SplitInfo(records.SPLIT, list(lengths.values()), size, names)
        tfds.folder_dataset.write_metadata(
            data_dir=scratch,
            features=records.features(plan.form),
            split_infos=[split],
            version="1.0.0",
            filename_template=names.template,
            description="Fingerprint canvases with precomputed minutiae maps, prepared by fpvit.",
            check_data=False,  # The check needs TensorFlow.
        )
        return {name: Path(scratch, name).read_bytes() for name in records.TFDS_METADATA}
