"""Holds the labels of a data set as numbers, and divides its subjects into splits and folds."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from jaxtyping import Int32, Shaped

from fpvit.base.checksums import naming_damage
from fpvit.base.errors import InputError
from fpvit.base.storage import read_document, write_document
from fpvit.data.records import LABELS, Label

FOLDS = "folds.json"
PARTS = ("train", "validation", "test")
_KIND, _VERSION = "fpvit folds", 1
# With more subjects than this, a run stores only those that it holds out, as format version 2.
_MOST_LISTED, _OF_ONE_FOLD = 100_000, 2
_FEW_PRINTS = 100_000  # The text of this many labels is read in about a quarter of a second.


@dataclass(frozen=True)
class Owners:
    """Gives each print's finger and subject as the rank of its name, which takes little memory."""

    fingers: Int32[np.ndarray, " prints"]
    subjects: Int32[np.ndarray, " prints"]
    subject_names: Shaped[np.ndarray, " subjects"]  # These are sorted, and encoded as UTF-8.
    extensible: bool = False  # This is set if later commands may append subjects to the set.

    @classmethod
    def of(cls, labels: Sequence[Label]) -> "Owners":
        """Numbers the fingers and the subjects of some labels."""
        if isinstance(labels, Labels):
            return labels.owners
        fingers, subjects = [one.finger for one in labels], [one.subject for one in labels]
        return cls._ranked(_encoded(fingers), _encoded(subjects))

    @classmethod
    def of_lines(cls, blocks: Iterable[bytes]) -> "Owners":
        """Does the same for the text of a labels file, and parses one block of it at a time."""
        fingers, subjects = [_encoded([])], [_encoded([])]
        for rows in _parsed_lines(blocks):
            fingers.append(_encoded([row["finger"] for row in rows]))
            subjects.append(_encoded([row["subject"] for row in rows]))
        return cls._ranked(np.concatenate(fingers), np.concatenate(subjects))

    @classmethod
    def _ranked(cls, fingers: np.ndarray, subjects: np.ndarray) -> "Owners":
        names, ranks = _ranks(subjects)
        return cls(_ranks(fingers)[1], ranks, names)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Owners":
        """Reads what `to_bytes` gave."""
        arrays = safetensors.numpy.load(content)
        letters = arrays["subject_names"]
        names = letters.view(f"S{letters.shape[1]}")[:, 0]
        return cls(arrays["fingers"], arrays["subjects"], names)

    def to_bytes(self) -> bytes:
        """Returns the arrays as a safetensors file."""
        letters = self.subject_names[:, None].view(np.uint8)
        arrays = {"fingers": self.fingers, "subjects": self.subjects, "subject_names": letters}
        return safetensors.numpy.save(arrays)

    def first(self, prints: int) -> "Owners":
        """Returns the owners of a set that has only the first prints of this one."""
        if prints >= len(self.fingers):
            return self
        fingers, subjects = self.fingers[:prints], self.subjects[:prints]
        names = self.subject_names[np.flatnonzero(occurring(subjects))]
        return Owners(renumbered(fingers), renumbered(subjects), names, self.extensible)

    def finger_count(self, positions: np.ndarray) -> int:
        """Counts the different fingers among the prints at `positions`."""
        return int(occurring(self.fingers[positions]).sum())

    def subjects_at(self, positions: np.ndarray) -> list[str]:
        """Names the subject of each print at `positions`."""
        return [name.decode() for name in self.subject_names[self.subjects[positions]]]


class Labels(Sequence[Label]):
    """This is a list of labels whose text is read only if it is used. Training needs `owners`."""

    def __init__(self, owners: Owners, text: Callable[[], Iterable[bytes]]) -> None:
        """Takes a function that yields the labels file, and raises at its end if it is damaged."""
        self.owners, self._text = owners, text

    @cached_property
    def _labels(self) -> list[Label]:
        blocks = list(self._text())  # Only text that is known to be intact is parsed.
        with naming_damage(LABELS):
            labels = [Label(**row) for rows in _parsed_lines(blocks) for row in rows]
        return labels[: len(self)]

    def __len__(self) -> int:
        return len(self.owners.fingers)

    def __getitem__(self, position: Any) -> Any:
        return self._labels[position]

    def __iter__(self) -> Iterator[Label]:
        return iter(self._labels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._labels == list(other)

    def agrees(self, position: int, label: Label) -> bool:
        """Tells whether a print has this label. In a large set it compares only the subject."""
        if len(self) <= _FEW_PRINTS:
            return self[position] == label
        return self.owners.subjects_at(np.array([position])) == [label.subject]


def hold_out(
    labels: Sequence[Label], share: float, max_fingers: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions of the prints to train on, and of those to validate on.

    Whole subjects are drawn until they have `share` of the fingers or `max_fingers`, and enough
    prints to make both genuine and impostor pairs. A set that can be extended gives evenly spaced
    subjects from its start, whatever the seed, so that no finger changes sides when it grows.
    """
    owners = Owners.of(labels)
    has_mates = np.bincount(owners.fingers) > 1
    fingers, subjects = len(has_mates), len(owners.subject_names)
    if fingers < 2:
        raise InputError("Training needs two fingers or more, and the data has one.")
    is_held = np.zeros(fingers, bool)
    if share > 0:
        if owners.extensible:
            order, wanted = _evenly_spaced(owners, share)
        else:
            order, wanted = np.random.default_rng(seed).permutation(subjects), share * fingers
        subject_turns, turns = np.empty(subjects, np.int32), np.full(fingers, subjects, np.int32)
        subject_turns[order] = np.arange(subjects)
        np.minimum.at(turns, owners.fingers, subject_turns[owners.subjects])
        last = max(2, min(max_fingers, round(wanted), fingers)) - 1
        first_with_mates = turns.min(where=has_mates, initial=subjects)
        is_held = turns <= max(np.partition(turns, last)[last], first_with_mates)
    if fingers - is_held.sum() < 2:
        raise InputError(
            f"The data has too little to hold any out for validation: {fingers} fingers "
            f"of {subjects} subjects, {has_mates.sum()} of them "
            "with two impressions. Check the labels, or train with --config.validation.share=0"
        )
    held = is_held[owners.fingers]
    return positions_where(~held), positions_where(held)


@dataclass(frozen=True, kw_only=True)
class FoldSettings:
    """These settings are the `folds` section of a training config."""

    count: int
    seed: int
    test_share: float  # This and the next are shares of the subjects.
    validation_share: float

    def __post_init__(self) -> None:
        if not self.count or not 0 < self.test_share <= 1 / self.count:
            raise InputError(
                "folds.count must be at least 1, and folds.test_share above 0 and at most "
                "1 / folds.count, so that no subject is tested twice."
            )
        if not 0 < self.validation_share < 1 - self.test_share:
            raise InputError("folds.validation_share must be above 0, and leave some to train on.")

    def require(self, fold: int) -> None:
        """Refuses a fold number that these settings do not have."""
        if fold not in range(self.count):
            raise InputError(f"There is no fold {fold}: they count from 0 to {self.count - 1}.")


@dataclass(frozen=True)
class Fold:
    """A fold lists the subjects to train on, to validate on and to test on."""

    train: list[str]
    validation: list[str]
    test: list[str]

    def positions(self, part: str, labels: Iterable[Label]) -> np.ndarray:
        """Returns the positions in `labels` of the prints in `part`, which is one of `PARTS`."""
        subjects = set(getattr(self, part))
        return np.flatnonzero([label.subject in subjects for label in labels])

    def prints(self, part: str, labels: Sequence[Label]) -> list[Label] | Labels:
        """Returns the labels of the prints in `part`, which is one of `PARTS`."""
        return [labels[position] for position in self.positions(part, labels)]


class Folds:
    """Divides the subjects for each fold. It works on numbers, and names subjects only if asked.

    The subjects are shuffled once. Each fold takes its test subjects from a different offset, and
    its validation subjects right after them. The shuffle sorts by a hash, so the folds depend on
    nothing but the seed and the subjects' names.
    """

    def __init__(
        self, labels: Sequence[Label], failed: Sequence[Label], settings: FoldSettings
    ) -> None:
        """Takes the labels of the usable prints. Subjects of `failed` ones have a place too."""
        self._owners, self._settings = (owners := Owners.of(labels)), settings
        self._subject_of = np.zeros(owners.fingers.max(initial=-1) + 1, np.int32)
        self._subject_of[owners.fingers] = owners.subjects
        if len(shared := np.flatnonzero(self._subject_of[owners.fingers] != owners.subjects)):
            label = labels[shared[0]]
            other = owners.subject_names[self._subject_of[owners.fingers[shared[0]]]].decode()
            raise InputError(
                f"The finger {label.finger} belongs to the subjects {label.subject} and {other}. "
                "Give each finger a label of its own, such as SUBJECT_POSITION."
            )
        names, more = owners.subject_names, Owners.of(failed).subject_names
        is_absent = np.searchsorted(names, more) == np.searchsorted(names, more, side="right")
        self._names = np.concatenate([names, more[is_absent]])
        seed = f"{settings.seed} ".encode()
        digests = (hashlib.sha256(seed + name).digest() for name in self._names)
        self._shuffled = np.argsort(np.fromiter(digests, "S8").view(">u8")).astype(np.int32)
        self._impressions = np.bincount(owners.fingers).astype(np.int32)
        self.most_fingers = max(map(self._training_fingers, range(settings.count)))

    def positions(self, fold: int, part: str) -> np.ndarray:
        """Returns the positions of the usable prints in `part`, which is one of `PARTS`."""
        return positions_where(self._members(fold, part)[self._owners.subjects])

    def named(self, fold: int, parts: Sequence[str] = PARTS) -> Fold:
        """Lists the subjects of a fold. A part that is not in `parts` stays empty."""
        names = {part: self._names[self._members(fold, part)] for part in parts}
        return Fold(*(sorted(name.decode() for name in names.get(part, ())) for part in PARTS))

    def write(self, path: Path, fold: int) -> None:
        """Stores the folds for a run on one of them."""
        if len(self._names) <= _MOST_LISTED:
            write_folds(path, self._settings, list(map(self.named, range(self._settings.count))))
            return
        folds = [Fold([], [], [])] * self._settings.count
        folds[fold] = self.named(fold, ("validation", "test"))
        write_folds(path, self._settings, folds, _OF_ONE_FOLD)

    def _members(self, fold: int, part: str) -> np.ndarray:
        """Tells for each subject whether it is in one part of a fold."""
        settings, count = self._settings, len(self._names)
        tested = min(max(1, round(settings.test_share * count)), count // settings.count)
        held = tested + max(1, round(settings.validation_share * count))
        start, stop = {"test": (0, tested), "validation": (tested, held)}.get(part, (held, count))
        members = np.zeros(count, bool)
        members[np.roll(self._shuffled, -(fold * count // settings.count))[start:stop]] = True
        return members

    def _training_fingers(self, fold: int) -> int:
        """Counts the fingers that a fold trains on, and refuses a fold with too few in any part."""
        parts = {p: self._impressions[self._members(fold, p)[self._subject_of]] for p in PARTS}
        for part, impressions in parts.items():
            if len(impressions) < 2 or (part != "train" and impressions.max() < 2):
                raise InputError(
                    f"Of {len(self._names):,} subjects, fold {fold} has {len(impressions)} "
                    f"finger(s) and {impressions.sum()} print(s) in its {part} part. Each part "
                    "needs two fingers, one of them with two impressions. Check the labels, or "
                    "change folds.count, folds.test_share or folds.validation_share."
                )
        return len(parts["train"])


def draw_folds(labels: Sequence[Label], settings: FoldSettings) -> list[Fold]:
    """Lists the subjects of every fold."""
    return list(map(Folds(labels, [], settings).named, range(settings.count)))


def write_folds(
    path: Path, settings: FoldSettings, folds: Sequence[Fold], version: int = _VERSION
) -> None:
    """Stores the folds, together with the settings that they were drawn with."""
    content = {"settings": vars(settings), "folds": list(map(vars, folds))}
    write_document(path, _KIND, version, content)


def read_folds(path: Path) -> list[Fold]:
    """Reads the folds that `write_folds` stored."""
    with naming_damage(path):
        return [Fold(**fold) for fold in read_document(path, _KIND, _OF_ONE_FOLD)["folds"]]


def occurring(numbers: np.ndarray) -> np.ndarray:
    """Tells for each number from 0 to the largest whether it is among `numbers`."""
    found = np.zeros(int(numbers.max(initial=-1)) + 1, bool)
    found[numbers] = True
    return found


def renumbered(numbers: np.ndarray) -> Int32[np.ndarray, " count"]:
    """Closes the gaps between numbers and keeps their order, without sorting them."""
    return (np.cumsum(occurring(numbers), dtype=np.int32) - 1)[numbers]


def positions_where(chosen: np.ndarray) -> Int32[np.ndarray, " count"]:
    """Returns the positions of the true values, in half the memory that NumPy's would take."""
    return np.arange(len(chosen), dtype=np.int32)[chosen]


def _parsed_lines(blocks: Iterable[bytes]) -> Iterator[list[dict[str, str]]]:
    """Parses JSON lines that come in blocks of any size, and yields the rows of each block."""
    rest = b""
    for block in blocks:
        whole, _, rest = (rest + block).rpartition(b"\n")
        yield json.loads(b"[%b]" % whole.replace(b"\n", b","))
    yield json.loads(b"[%b]" % rest)


def _encoded(names: list[str]) -> np.ndarray:
    # UTF-8 sorts as Python's text does, and takes a quarter of the memory of NumPy's own text.
    return np.array([name.encode() for name in names], bytes)


def _ranks(names: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the different names in order, and the rank of each name among them."""
    is_new = np.ones(len(names), bool)  # Equal names mostly come in runs, which need one sort key.
    is_new[1:] = names[1:] != names[:-1]
    different, ranks = np.unique(names[is_new], return_inverse=True)
    return different, ranks.astype(np.int32)[np.cumsum(is_new, dtype=np.int32) - 1]


def _evenly_spaced(owners: Owners, share: float) -> tuple[np.ndarray, float]:
    """Orders the subjects with an even `share` of them first, and counts that share's fingers.

    The prints of each subject must lie together.
    """
    as_stored = owners.subjects[np.append(True, owners.subjects[1:] != owners.subjects[:-1])]
    is_chosen = np.diff(np.ceil(share * np.arange(len(as_stored) + 1))) > 0
    by_rank = np.zeros(len(as_stored), bool)
    by_rank[as_stored[is_chosen]] = True
    fingers = owners.finger_count(by_rank[owners.subjects])
    return np.concatenate([as_stored[is_chosen], as_stored[~is_chosen]]), fingers
