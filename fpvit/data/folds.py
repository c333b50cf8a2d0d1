"""Draws cross-validation folds, each with its own subjects to train, validate and test on."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fpvit.data.labels import Labels, Owners, positions_where
from fpvit.data.schema import Label
from fpvit.errors import InputError
from fpvit.files.checksums import naming_damage
from fpvit.files.storage import read_document, write_document

FOLDS = "folds.json"
PARTS = ("train", "validation", "test")
_KIND, _VERSION = "fpvit folds", 1
# With more subjects than this, a run stores only those that it holds out, as format version 2.
_MOST_LISTED, _OF_ONE_FOLD = 100_000, 2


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
        spans = {
            "test": slice(tested),
            "validation": slice(tested, held),
            "train": slice(held, None),
        }
        members = np.zeros(count, bool)
        members[np.roll(self._shuffled, -(fold * count // settings.count))[spans[part]]] = True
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
