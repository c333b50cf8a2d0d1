"""Defines the results that an `Embedder` returns."""

import csv
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from fpvit.base.storage import StrPath, any_path, atomic
from fpvit.matching.codes import to_codes


@dataclass(frozen=True)
class Embedded:
    """This is the result of `Embedder.stream` for one print.

    Attributes:
        name: The name of the print.
        embedding: Its unit vector, or None if the print could not be used.
        failure: The reason why it could not be used, or None.
        quality: The quality of the print from 0 to 100, or None if it is not known.
    """

    name: str
    embedding: Float[np.ndarray, " width"] | None
    failure: str | None
    quality: float | None = None


@dataclass(frozen=True)
class Embeddings:
    """This class holds the embeddings of many prints.

    Attributes:
        embeddings: A unit vector for each usable print. The dot product of two is their score.
        names: The name of each row.
        paths: The file of each row, or empty text for an image in memory.
        failed: The reason for each print that has no row, by name.
        model: The model that made the vectors: its permanent name, or else the start of its digest.
        quality: The quality of each row from 0 to 100, or None where it is not known.
    """

    embeddings: Float[np.ndarray, "prints width"]
    names: list[str]
    paths: list[str]
    failed: dict[str, str]
    model: str = ""
    quality: list[float | None] = field(default_factory=list)

    @property
    def codes(self) -> UInt8[np.ndarray, "prints bytes"]:
        """The signs of each row, in at most 128 bytes. Compare codes by Hamming distance."""
        return to_codes(self.embeddings)

    def save(self, path: StrPath, *, bits: bool = False) -> None:
        """Writes the attributes to an .npz file of plain arrays, which loads without pickle.

        Args:
            path: The file to write.
            bits: Whether the file also gets `codes`.
        """
        codes: dict[str, Any] = {"codes": self.codes} if bits else {}
        with atomic(any_path(path)) as scratch, scratch.open("wb") as file:
            np.savez(
                file,
                format_version=1,
                embeddings=self.embeddings,
                paths=np.array(self.paths, str),
                names=np.array(self.names, str),
                failed=np.array(list(self.failed.items()), str).reshape(-1, 2),
                model=self.model,
                quality=np.array(self.quality or [None] * len(self.names), np.float32),
                **codes,
            )


@dataclass(frozen=True)
class Scores:
    """This class holds the scores of every pair of some prints.

    Attributes:
        scores: A symmetric matrix. The row and column of a print that failed hold minus infinity.
        names: The name of each row.
        failed: The reason for each print that failed, by name.
    """

    scores: Float[np.ndarray, "prints prints"]
    names: list[str]
    failed: dict[str, str]

    def save(self, path: StrPath) -> None:
        """Writes a CSV file with the columns probe, gallery and score, and a line for each pair.

        Args:
            path: The file to write.
        """
        write_scores(any_path(path), self.names, self.scores)


@dataclass(frozen=True)
class Comparison:
    """A comparison is the decision on two prints.

    It is true only for a match, so `if compare(a, b):` is safe.

    If the model has no thresholds, the threshold, the decision and the rate are None.

    Attributes:
        score: How alike the prints are.
        threshold: The lowest score that counts as a match.
        match: Whether the score reaches the threshold.
        far: The false-accept rate that the threshold was set for.
        quality: The quality of each of the two prints from 0 to 100, or None where it is not known.
    """

    score: float
    threshold: float | None
    match: bool | None
    far: float | None
    quality: tuple[float | None, float | None] = (None, None)

    def __bool__(self) -> bool:
        return bool(self.match)


def write_scores(path: Path, names: Sequence[str], scores: Float[np.ndarray, "n n"]) -> None:
    """Writes each unordered pair once, with enough digits to give every float32 back."""
    rows = (
        (row, column, score)
        for row in range(len(names))
        for column, score in enumerate(scores[row, row + 1 :].tolist(), start=row + 1)
    )
    write_listed_scores(path, names, rows)


def write_listed_scores(
    path: Path, names: Sequence[str], rows: Iterable[tuple[int, int, float]]
) -> None:
    """Writes a line for each row, which has two positions in `names` and their score."""
    shown = list(map(as_cell, names))
    with (
        atomic(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        # The csv module quotes a carriage return only if its lines end with one.
        ending = "\r\n" if any("\r" in name for name in shown) else "\n"
        writer = csv.writer(file, lineterminator=ending)
        writer.writerow(("probe", "gallery", "score"))
        writer.writerows((shown[row], shown[column], f"{score:.9g}") for row, column, score in rows)


def as_cell(name: str) -> str:
    """Returns the text that stands for a name in a file, and that reads back as that name."""
    # A spreadsheet would take =, +, - or @ at the start for a formula. ./ names the same file.
    text = name if name[0].isalnum() else f"./{name}"
    # A reader drops the spaces at the end of a cell, and then one extension.
    return f"{text}.png" if text[-1].isspace() else text
