"""Opens, mixes, verifies and describes data sets. A data set is a folder of shards."""

import contextlib
import copy
import dataclasses
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fpvit.base import checksums
from fpvit.base.checksums import OF_FILES, Finding, damaged, naming_damage
from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path, is_remote, read_document, sizes_of
from fpvit.base.terminal import aligned, progress
from fpvit.data import records
from fpvit.data.labels import Labels, Owners
from fpvit.data.records import DOCUMENT, LABELS, OWNERS, Label, RecordFiles, RecordForm
from fpvit.prints.canvas import Canvas, CanvasSettings

UNFINISHED = ".unfinished"  # This is the folder in which an unfinished command keeps its notes.
BEGUN = f"{UNFINISHED}/begun.json"  # This file says what an unfinished set is to hold.
_REMEDY = "Copy it again, or prepare the shards anew."
_READ_AT_ONCE = 64
_BLOCK_BYTES = 4 << 20
_GO_ON = "Run the 'fpvit prepare' or 'fpvit synthesize' that was writing it again."
_KEYS = (
    *("canvas", "source", "layout", "prints", "fingers", "subjects", "impressions", "sensors"),
    *("resolutions", "minutiae_from", "mean_minutiae", "most_minutiae", "notices", "failed"),
    *("skipped", "files", "input_digest", "content_digest"),
)

_MOST_LISTED = 10  # A fault names at most this many of its prints.
_LISTED_PER_REASON = 20


class Dataset:
    """Gives the labels and records of a folder that `prepare` or `synthesize_shards` wrote.

    A record's position is its number, from 0, in the order of `labels`.
    """

    def __init__(self, path: StrPath, *, whole: bool = True) -> None:
        """Opens the shards. Unless `whole` is off, it refuses them if a file is missing or cut."""
        self.path = any_path(path)
        if not (self.path / DOCUMENT).is_file():
            if holds_shards(self.path):
                raise InputError(f"{self.path} is unfinished. {_GO_ON}")
            if (self.path / LABELS).is_file():
                raise InputError(f"{self.path / DOCUMENT} is missing. {_REMEDY}")
            raise InputError(
                f"{self.path} holds no prepared shards. Make them with: "
                "fpvit prepare IMAGES --out DIR, or fpvit synthesize --shards --fingers N --out DIR"
            )
        self.document = read_document(self.path / DOCUMENT, records.KIND, records.VERSION, _KEYS)
        with naming_damage(self.path / DOCUMENT, _REMEDY):
            self.form = RecordForm.from_dict(self.document)
        self.settings = self.form.canvas
        self.extended: Dataset | None = None  # `as_it_was` keeps the set of today here.
        if whole:
            self.require_whole()

    def require_whole(self) -> None:
        """Refuses shards of which a file is missing, or has another size than it was given."""
        with naming_damage(self.path / DOCUMENT, _REMEDY):
            names = incomplete(self.path, self.document["files"])
        if names and (self.path / UNFINISHED).is_dir():
            raise InputError(f"{self.path} is being extended, or that was cut off. {_GO_ON}")
        if names:
            raise InputError(f"{self.path / names[0]} is missing or cut short. {_REMEDY}")

    def require_parts(self, parts: Iterable[str]) -> None:
        """Refuses shards that were written without the image or the map, if `parts` has one."""
        if not self.form.pictures and (needed := [n for n in records.PICTURES if n in parts]):
            raise InputError(
                f"This needs the {' and the '.join(needed)} of each print, and {self.path} was "
                "made with --no-pictures. Make shards without that flag, or use a network that "
                "reads only minutiae and ridge fields."
            )

    def as_it_was(self, identity: str) -> "Dataset":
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
        with naming_damage(self.path / LABELS, _REMEDY):
            if OWNERS in self.document["files"]:
                owners = Owners.from_bytes(self.small_file(OWNERS))
            else:  # Format version 1 has only the text.
                owners = Owners.of_lines(self.label_text())
        self._require_all(len(owners.fingers), LABELS)
        extensible = self.document["layout"] == records.SYNTHETIC
        return Labels(dataclasses.replace(owners, extensible=extensible), self.label_text)

    def label_text(self) -> Iterator[bytes]:
        """Yields the text of the labels file in blocks, and verifies it at the end."""
        size, digests = self.document["files"][LABELS], self.document.get(OF_FILES, {})
        return blocks_of(self.path / LABELS, size, digests.get(LABELS))

    @cached_property
    def failed(self) -> dict[Label, str]:
        """Maps each image that gave no record to the reason."""
        with naming_damage(self.path / DOCUMENT, _REMEDY):
            return {Label(**item["label"]): item["reason"] for item in self.document["failed"]}

    @property
    def identity(self) -> str:
        """Returns a digest that is the same for a copy of these shards, and differs otherwise."""
        return self.document["content_digest"]

    @cached_property
    def files(self) -> RecordFiles:
        """Holds the record files. TFDS's own opening would make requests for each of them."""
        names = sorted(self.document["files"].keys() - {LABELS, OWNERS})
        with naming_damage(self.path / records.TFDS_INFO, _REMEDY):
            # An extension replaces TFDS's file, so a set that can grow states the lengths itself.
            if not (counts := self.document.get("lengths")):
                (split,) = json.loads(self.small_file(records.TFDS_INFO))["splits"]
                counts = split["shardLengths"]
            lengths = dict(zip(names, map(int, counts), strict=True))
        self._require_all(sum(lengths.values()), records.TFDS_INFO)
        return RecordFiles(self.path, lengths, self.settings)

    def small_file(self, name: str) -> bytes:
        """Returns the labels or one of TFDS's files, once it agrees with any checksum."""
        try:
            content = (self.path / name).read_bytes()
        except FileNotFoundError:
            raise InputError(f"{self.path / name} is missing. {_REMEDY}") from None
        digests = self.document.get(OF_FILES, {})
        if name in digests and hashlib.sha256(content).hexdigest() != digests[name]:
            raise damaged(self.path / name, "it does not agree with its checksum", _REMEDY)
        return content

    def _require_all(self, count: int, name: str) -> None:
        if count != (prints := self.document["prints"]):
            cause = f"it counts {count:,} prints, and {DOCUMENT} counts {prints}"
            raise damaged(self.path / name, cause, _REMEDY)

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
        found = self.files.read(positions, parts)
        if parts is None or {*records.LABEL_PARTS} <= {*parts}:
            for position, record in zip(positions, found, strict=True):
                if not self.labels.agrees(position, records.label_in(record)):
                    line = f"line {position + 1:,} of {LABELS}"
                    raise damaged(self.path, f"{line} is not the label of that record", _REMEDY)
        return found

    def canvases(
        self, positions: np.ndarray, parts: Sequence[str] | None = None
    ) -> Iterator[Canvas]:
        """Yields the canvases at `positions`, holding only a few in memory at a time."""
        # `stack` finds the middle of a canvas from its mask.
        wanted = None if parts is None else [*parts, "mask", *records.LABEL_PARTS]
        for start in range(0, len(positions), _READ_AT_ONCE):
            found = self.read(positions[start : start + _READ_AT_ONCE], wanted)
            yield from map(records.canvas_in, found)


class Mixture:
    """Gives the fingers and records of one or more folders of shards, as if they were one.

    Positions run through the data sets in order. Two data sets never share a finger or a subject,
    whatever their labels say, since unrelated sets reuse numbers such as 101.
    """

    def __init__(self, sets: Sequence[Dataset], weights: Sequence[float] | None = None) -> None:
        """Joins `sets`. Without `weights`, each one's share of a batch follows its size."""
        self.sets, self.weights = list(sets), checked_weights(weights, len(sets))
        self.settings = sets[0].settings
        require_mixable([(one.path, one.settings, one.identity) for one in sets])
        _require_other_seeds(sets)
        self.starts = np.cumsum([0, *map(len, sets[:-1])])  # This is each set's first position.

    def read_from(self, copies: Sequence[Dataset]) -> "Mixture":
        """Returns the same mixture, but of copies of its data sets."""
        mixture = copy.copy(self)
        vars(mixture).pop("files", None)
        mixture.sets = [
            new.as_it_was(old.identity) for old, new in zip(self.sets, copies, strict=True)
        ]
        for old, new in zip(self.sets, mixture.sets, strict=True):
            new.labels = old.labels
        return mixture

    def require_parts(self, parts: Sequence[str]) -> None:
        """Refuses data that lacks any of these parts. One set with places is enough."""
        for shards in self.sets:
            shards.require_parts(parts)
        if records.PLACES in parts and not any(shards.form.places for shards in self.sets):
            raise InputError(
                "The loss learns from the places of minutiae, which the data does not hold. Make "
                "shards with 'fpvit synthesize --shards --places'."
            )

    @property
    def identity(self) -> str:
        """Returns a digest of the data sets and their weights."""
        return identity_of([shards.identity for shards in self.sets], self.weights)

    @property
    def most_minutiae(self) -> int:
        """Returns the most minutiae that any print has."""
        return max(shards.document["most_minutiae"] for shards in self.sets)

    def fingers_at(self, positions: np.ndarray) -> np.ndarray:
        """Returns a number for the finger of each print, which no other set's fingers have."""
        if len(self.sets) == 1:
            return Owners.of(self.sets[0].labels).fingers[positions]
        numbers, first = {}, 0
        # Stored classifiers have the sets in the order of their numbers as text: 1, 10, 2 and on.
        for index in sorted(range(len(self.sets)), key=lambda index: str(index + 1)):
            numbers[index] = Owners.of(self.sets[index].labels).fingers + first
            first = int(numbers[index].max()) + 1
        return np.concatenate([numbers[index] for index in sorted(numbers)])[positions]

    @cached_property
    def files(self) -> RecordFiles | records.MixtureFiles:
        """Holds the record files of all the data sets."""
        files = [shards.files for shards in self.sets]
        return files[0] if len(files) == 1 else records.MixtureFiles(files, self.starts)

    def set_of(self, positions: np.ndarray) -> np.ndarray:
        """Returns the index of the data set that holds each position."""
        return np.searchsorted(self.starts, positions, side="right").astype(np.int16) - 1

    def divided(self, positions: np.ndarray) -> list[tuple[Dataset, np.ndarray]]:
        """Returns each data set with those of `positions` that it holds, in its own numbering."""
        if len(self.sets) == 1:
            return [(self.sets[0], positions)]
        owners = self.set_of(positions)
        return [(s, positions[owners == i] - self.starts[i]) for i, s in enumerate(self.sets)]


def as_mixture(data: Dataset | Mixture) -> Mixture:
    """Returns a mixture as it is, and one folder of shards as a mixture of one."""
    return data if isinstance(data, Mixture) else Mixture([data])


def require_mixable(sets: Sequence[tuple[object, CanvasSettings, str]]) -> None:
    """Refuses unlike canvases, or a set given twice. A set is its place, settings and identity."""
    for index, (place, settings, identity) in enumerate(sets):
        settings.require_same(sets[0][1], place, f"the shards {sets[0][0]}")
        if same := [other for other, _, theirs in sets[:index] if theirs == identity]:
            raise InputError(
                f"{same[0]} and {place} hold the same prints. Give them once, with a larger weight "
                "in --mix."
            )


def _require_other_seeds(sets: Sequence[Dataset]) -> None:
    """Refuses two synthesised sets of one seed, whose fingers would be their own impostors."""
    seen: dict[tuple[int, int], Dataset] = {}
    for shards in sets:
        if shards.document.get("layout") == records.SYNTHETIC:
            origin = shards.document["synthetic"]
            if (
                first := seen.setdefault((origin["generator"], origin["seed"]), shards)
            ) is not shards:
                raise InputError(
                    f"{first.path} and {shards.path} were synthesised from one seed, so they hold "
                    "the same fingers. Give one another --seed, or extend the other with --fingers."
                )


def checked_weights(weights: Sequence[float] | None, sets: int) -> list[float] | None:
    """Returns the weights as shares that add up to 1, or None where they decide nothing."""
    if not sets:
        raise InputError("Give at least one folder of shards to train on.")
    if weights is None:
        return None
    if len(weights) != sets:
        raise InputError(
            f"--mix has {len(weights)} weight(s) for {sets} data set(s). Give one for each folder "
            "of --data, in the same order."
        )
    if not all(weight > 0 for weight in weights) or not math.isfinite(sum(weights)):
        raise InputError("Each weight of --mix must be a number above 0.")
    # Rounding makes 3 and 1 the same run as 0.75 and 0.25, or as 0.3 and 0.1.
    return [float(f"{weight / sum(weights):.9g}") for weight in weights] if sets > 1 else None


def identity_of(identities: Sequence[str], shares: Sequence[float] | None) -> str:
    """Returns the identity of a mixture. That of a single data set is the set's own."""
    if len(identities) == 1:
        return identities[0]
    return hashlib.sha256(json.dumps([list(identities), shares]).encode()).hexdigest()


def holds_shards(path: Path) -> bool:
    """Tells whether `path` is a folder of shards, finished or not."""
    return (path / DOCUMENT).is_file() or (path / UNFINISHED).is_dir()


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
        raise InputError(f"{file} is missing. {_REMEDY}") from None
    if digest not in (None, found.hexdigest()):
        raise damaged(file, "it does not agree with its checksum", _REMEDY)


def check_shards(path: Path) -> Finding:
    """Reads all of the shards in `path`, and says which files and records are damaged."""
    try:
        shards = Dataset(path, whole=False)
    except InputError as error:
        return Finding(str(path), "shards", checksums.DAMAGED, str(error))
    faults: list[str] = []
    labels = None
    with _noting(faults):
        shards.require_whole()
    for name in records.TFDS_METADATA:
        with _noting(faults), naming_damage(path / name, _REMEDY):
            json.loads(shards.small_file(name))
    with _noting(faults):
        labels = list(shards.labels)
    with _noting(faults):
        _check_records(shards, labels, faults)
    if faults:
        lines = dict.fromkeys(fault.removesuffix(_REMEDY).strip() for fault in faults)
        remedy = "Copy the damaged files again, or prepare the shards anew in an empty folder."
        return Finding(str(path), "shards", checksums.DAMAGED, "\n".join([*lines, remedy]))
    if OF_FILES not in shards.document:
        note = f"{checksums.NO_CHECKSUMS} Its records are intact."
        return Finding(str(path), "shards", checksums.UNCHECKED, note)
    return Finding(str(path), "shards", checksums.INTACT, f"They hold {len(shards):,} print(s).")


def _check_records(shards: Dataset, labels: Sequence[Label] | None, faults: list[str]) -> None:
    """Adds a fault for each file that has a bad record, and then a count of the good ones."""
    start = intact = 0
    lengths = shards.files.lengths
    for name, length in progress("check", len(lengths), "file", lengths.items()):
        positions, bad = range(start, start + length), []
        for first in range(0, length, _READ_AT_ONCE):
            bad += _bad_records(shards, labels, positions[first : first + _READ_AT_ONCE])
        if bad:
            fault = f"{len(bad):,} of the {length:,} records of {shards.path / name} cannot be read"
            fault += " or differ from their labels"
            if labels:
                fault += ", such as " + ", ".join(repr(labels[i].name) for i in bad[:_MOST_LISTED])
            faults.append(f"{fault}.")
        start, intact = start + length, intact + length - len(bad)
    if faults:
        faults.append(f"{intact:,} of {len(shards):,} records are intact.")


def _bad_records(shards: Dataset, labels: Sequence[Label] | None, positions: range) -> list[int]:
    try:
        found = shards.files.read(positions, None)
    except InputError:
        if len(positions) == 1 or is_remote(shards.path):  # A bucket's failed read takes a minute.
            return list(positions)
        return [at for at in positions if _bad_records(shards, labels, range(at, at + 1))]
    pairs = zip(positions, found, strict=True)
    return [at for at, record in pairs if labels and labels[at] != records.label_in(record)]


@contextlib.contextmanager
def _noting(faults: list[str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        faults.append(str(error))


def describe_shards(shards: Dataset) -> str:
    """Returns aligned lines with the shards' counts, canvas, notices and unused files."""
    with naming_damage(shards.path / DOCUMENT, _REMEDY):
        return _describe(shards)


def _describe(shards: Dataset) -> str:
    document = shards.document
    fewest, most = document["impressions"]
    origin = ", ".join(document["minutiae_from"])
    facts = {
        "shards": f"{shards.path}, from {document['source']} read as layout {document['layout']}",
        "prints": f"{document['prints']:,}",
        "fingers": f"{document['fingers']:,}",
        "impressions": f"{most if fewest == most else f'{fewest} to {most}'} a finger",
        "sensors": _counts({name or "unnamed": n for name, n in document["sensors"].items()}),
        "resolutions": _counts(document["resolutions"]),
        "minutiae": f"{document['mean_minutiae']:.1f} a print ({origin})",
        "canvas": str(shards.settings),
    }
    if document["subjects"] < document["fingers"]:
        facts["fingers"] += f" of {document['subjects']:,} subjects"
    if document["layout"] == records.SYNTHETIC:
        made = " ".join(f"{key}={value}" for key, value in document["synthetic"].items())
        facts["shards"] = f"{shards.path}, synthesised with {made}"
        facts["replaced"] = f"{document['totals']['replaced']:,} print(s) that screening refused"
    if shards.form != RecordForm(shards.settings):
        facts["parts"] = ", ".join(shards.form.parts)
    if spread := document.get("quality"):
        facts["quality"] = (
            f"median {spread['median']:.0f} of 100; a tenth of the prints are below "
            f"{spread['p10']:.0f}, and the lowest is {spread['lowest']:.0f}"
        )
    lines = list(facts.items())
    # Notices advise on a user's own images, and say nothing of use about generated ones.
    if document.get("layout") != records.SYNTHETIC:
        lines += [("notice", notice) for notice in document["notices"]]
    lines += _by_reason("failed", {label.name: why for label, why in shards.failed.items()}, shards)
    lines += _by_reason("skipped", document["skipped"], shards)
    return aligned(lines)


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in counts.items())


def _by_reason(heading: str, reasons: Mapping[str, str], shards: Dataset) -> list[tuple[str, str]]:
    files = defaultdict(list)
    for file, reason in reasons.items():
        files[reason].append(file)
    lines = []
    for reason, names in files.items():
        lines += [(heading, f"{name}: {reason}") for name in names[:_LISTED_PER_REASON]]
        if (more := len(names) - _LISTED_PER_REASON) > 0:
            where = shards.path / DOCUMENT
            lines.append((heading, f"{more:,} more for that reason, each listed in {where}"))
    return lines
