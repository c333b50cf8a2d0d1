"""Holds the labels of a data set as numbers, so that millions of prints take little memory."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.numpy
from jaxtyping import Int32, Shaped

from fpvit.data.schema import LABELS, Label
from fpvit.files.checksums import naming_damage

_FEW_PRINTS = 100_000  # The text of this many labels is read in about a quarter of a second.


@dataclass(frozen=True)
class Owners:
    """Gives the finger and the subject of each print, as the rank of its name among all of them."""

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
        for rows in parsed_lines(blocks):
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
        return cls(
            arrays["fingers"], arrays["subjects"], letters.view(f"S{letters.shape[1]}")[:, 0]
        )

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
        return replace(
            self, fingers=renumbered(fingers), subjects=renumbered(subjects), subject_names=names
        )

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
            labels = [Label(**row) for rows in parsed_lines(blocks) for row in rows]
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


def parsed_lines(blocks: Iterable[bytes]) -> Iterator[list[dict[str, str]]]:
    """Parses JSON lines that come in blocks of any size, and yields the rows of each block."""
    rest = b""
    for block in blocks:
        whole, _, rest = (rest + block).rpartition(b"\n")
        yield json.loads(b"[%b]" % whole.replace(b"\n", b","))
    yield json.loads(b"[%b]" % rest)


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


def _encoded(names: list[str]) -> np.ndarray:
    # UTF-8 sorts as Python's text does, and takes a quarter of the memory of NumPy's own text.
    return np.array([name.encode() for name in names], bytes)


def _ranks(names: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the different names in order, and the rank of each name among them."""
    is_new = np.ones(len(names), bool)  # Equal names mostly come in runs, which need one sort key.
    is_new[1:] = names[1:] != names[:-1]
    different, ranks = np.unique(names[is_new], return_inverse=True)
    return different, ranks.astype(np.int32)[np.cumsum(is_new, dtype=np.int32) - 1]
