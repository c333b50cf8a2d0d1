"""Reads the scores of other matchers, from CSV files with the columns probe, gallery and score."""

import array
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from fpvit.base.errors import InputError
from fpvit.base.text_files import Row, read_table
from fpvit.evaluation.protocols import SIDES, NameIndex, pair_in
from fpvit.evaluation.trials import Pairs
from fpvit.prints.files import without_image_suffix

_MAX_ADDED_PAIRS = 50_000_000
_GROUPED = re.compile(r"\D?[1-9]\d{0,2}[.,]\d{3}")
_HUNDREDS = re.compile(r"\D?[1-9]\d\d")


@dataclass(frozen=True)
class PairScores:
    """This class lists a file's pairs in order, as positions in `names` with first < second."""

    path: Path
    names: list[str]
    first: Int[np.ndarray, " pairs"]
    second: Int[np.ndarray, " pairs"]
    scores: Float[np.ndarray, " pairs"]
    unscored: list[str]  # The file never names these prints, so their pairs score minus infinity.
    notes: tuple[str, ...]

    def among(self, positions: Int[np.ndarray, " prints"]) -> "PairScores":
        """Keeps the pairs among the prints at these ascending positions in `names`."""
        renumber = np.full(len(self.names), -1)
        renumber[positions] = np.arange(len(positions))
        first, second = renumber[self.first], renumber[self.second]
        kept, names = (first >= 0) & (second >= 0), [self.names[index] for index in positions]
        pairs, unscored = (first[kept], second[kept]), sorted(set(names) & set(self.unscored))
        return PairScores(self.path, names, *pairs, self.scores[kept], unscored, self.notes)

    def of(self, wanted: Pairs) -> Float[np.ndarray, " wanted"]:
        """Looks up some pairs. Only the pairs of an `unscored` print may lack a score."""
        keys, asked = (
            pairs.first.astype(np.int64) * len(self.names) + pairs.second
            for pairs in (self, wanted)
        )
        places = np.searchsorted(keys, asked)
        found = np.append(keys, -1)[places] == asked
        scores = np.where(found, np.append(self.scores, 0)[places], np.nan)
        failed = np.isin(self.names, self.unscored)
        # If most prints are missing, that is an oversight and they do not count as failures.
        if failed.mean() <= 0.5:
            scores[failed[wanted.first] | failed[wanted.second]] = -np.inf
        if (missing := np.isnan(scores)).any():
            names = " and ".join(self.names[side[missing.argmax()]] for side in wanted)
            raise InputError(
                f"{self.path}: {missing.sum():,} pair(s) of the protocol have no score, such as "
                f"{names}. Score them, or write -inf for a comparison that failed."
            )
        return scores


def finger_of(name: str) -> str:
    """Returns the finger of a print, which is its name up to the last underscore."""
    finger, _, impression = name.rpartition("_")
    if not finger or "/" in impression:
        raise InputError(
            f"The name '{name}' does not tell its finger. Use names such as FINGER_IMPRESSION, "
            "or give the labelled prints as DATA."
        )
    return finger


def read_scores(
    path: Path, names: Sequence[str] | None = None, tested: Sequence[str] | None = None
) -> PairScores:
    """Reads a score file for some prints.

    `names` are the prints of the data set. Without them, the file's own names are used, sorted.
    Only pairs of `tested` prints count, and by default all prints are tested.
    """
    listed = read_listed_scores(path, names)
    if tested is not None and len(tested) < len(listed.names):
        listed = listed.among(np.flatnonzero(np.isin(listed.names, tested)))
    names, absent = listed.names, np.flatnonzero(np.isin(listed.names, listed.unscored))
    if len(absent) * len(names) > _MAX_ADDED_PAIRS:
        raise InputError(
            f"{path} leaves out {len(absent):,} of the {len(names):,} prints. "
            "Give as DATA only the prints that the matcher was run on."
        )
    row, column = absent[:, None], np.arange(len(names))
    added = (np.minimum(row, column) * len(names) + np.maximum(row, column))[row != column]
    keys = np.append(listed.first * len(names) + listed.second, added)
    keys, kept = np.unique(keys, return_index=True)
    first, second = np.divmod(keys, len(names))
    scores = np.append(listed.scores, np.full(len(added), -np.inf))[kept]
    return replace(listed, first=first, second=second, scores=scores)


def read_listed_scores(path: Path, names: Sequence[str] | None) -> PairScores:
    """Reads only the pairs that the file lists, and adds none for missing prints."""
    known = None if names is None else set(names)
    numbers: dict[str, int] = {}
    as_written: dict[str, int] = {}

    def number(row: Row, side: str) -> int:
        text = row[side]
        if text not in as_written:
            name = text.removeprefix("./")
            name = name if known and name in known else without_image_suffix(name)
            if known is not None and name not in known:
                raise row.error(
                    f"'{text}' is not a print of the data, whose names look like "
                    f"'{min(known)}'. Give the matching DATA, or none."
                )
            as_written[text] = numbers.setdefault(name, len(numbers))
        return as_written[text]

    rows = _read_rows(path, lambda row: (number(row, "probe"), number(row, "gallery")))
    names = sorted(numbers) if names is None else list(names)
    position = {name: index for index, name in enumerate(names)}
    renumber = np.array([position[name] for name in numbers], np.int64)
    return _each_once(path, names, renumber[rows[0]], renumber[rows[1]], rows[2], [])


def read_gallery_scores(
    path: Path, names: list[str], probes: NameIndex, gallery: NameIndex
) -> PairScores:
    """Reads the scores of probes against a gallery. `names` has the probes and then the gallery."""

    def pair(row: Row) -> tuple[int, int]:
        found = pair_in(row, probes, gallery) or (-1, -1)
        is_swapped = not (probes.matches(row["probe"]) and gallery.matches(row["gallery"]))
        return (found[1], found[0]) if is_swapped else found

    first, second, scores = _read_rows(path, pair)
    across = first >= 0
    note = f"{(~across).sum():,} scores within the probes or within the gallery are left out."
    notes = [] if across.all() else [note]
    return _each_once(path, names, first[across], second[across], scores[across], notes)


def _each_once(
    path: Path,
    names: list[str],
    probes: np.ndarray,
    galleries: np.ndarray,
    scores: np.ndarray,
    notes: list[str],
) -> PairScores:
    """Turns the lines of a file into one score for each unordered pair."""
    named = np.union1d(probes, galleries)
    if (itself := probes == galleries).any():
        notes.append(f"{itself.sum():,} scores of a print against itself are left out.")
        probes, galleries, scores = probes[~itself], galleries[~itself], scores[~itself]

    ordered, kept, copy_of = np.unique(
        probes * len(names) + galleries, return_index=True, return_inverse=True
    )
    if (clash := np.flatnonzero(scores != scores[kept][copy_of])).size:
        raise InputError(
            f"{path} gives {names[probes[clash[0]]]} against {names[galleries[clash[0]]]} two "
            "different scores. Keep one, or give each matcher a file of its own."
        )
    first, second = np.sort(np.divmod(ordered, len(names)), axis=0)
    pairs, pair_of = np.unique(first * len(names) + second, return_inverse=True)
    scores = np.bincount(pair_of, scores[kept]) / np.bincount(pair_of)
    if both_ways := len(ordered) - len(pairs):
        notes.append(f"{both_ways:,} pairs are scored in both directions; each gets the mean.")

    unscored = [names[index] for index in np.setdiff1d(np.arange(len(names)), named)]
    first, second = np.divmod(pairs, len(names))
    return PairScores(path, names, first, second, scores, unscored, tuple(notes))


def _read_rows(
    path: Path, pair_of: Callable[[Row], tuple[int, int]]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    pairs, scores, marks = array.array("i"), array.array("d"), _DecimalMarks()
    for row in read_table(path, (*SIDES, "score")):
        pairs.extend(pair_of(row))
        scores.append(row.number("score"))
        marks.add(row)
        if scores[-1] == math.inf:
            raise row.error("the score is infinite. Only -inf is allowed, for a failed comparison.")
    marks.require_clear()
    if not scores:
        raise InputError(f"{path} has a header but no scores.")
    return np.array(pairs[::2], np.int64), np.array(pairs[1::2], np.int64), np.array(scores)


class _DecimalMarks:
    """This class notices when a point or a comma in the scores may group thousands.

    A table with semicolons may use either decimal mark, so only its other numbers tell what 1.234
    means.
    """

    def __init__(self) -> None:
        self._doubtful: dict[str, Row] = {}  # This is the first row like 1.234, for each mark.
        self._decimal: set[str] = set()  # These marks were seen where they cannot group digits.
        self._has_hundreds = False

    def add(self, row: Row) -> None:
        """Notes how a row writes its number."""
        if not row.decimal_comma:
            return
        text = row["score"]
        mark = "," if "," in text else "." if "." in text else ""
        if _GROUPED.fullmatch(text):
            self._doubtful.setdefault(mark, row)
        elif mark:
            self._decimal.add(mark)
        elif _HUNDREDS.fullmatch(text):
            self._has_hundreds = True

    def require_clear(self) -> None:
        """Refuses the table if one of its numbers could be read in two ways."""
        for mark, row in self._doubtful.items():
            is_mixed = bool({*self._decimal, *self._doubtful} - {mark})
            # Whole numbers, as a spreadsheet groups them, run from 987 to 1.234.
            is_whole = mark == "." and self._has_hundreds and not self._decimal
            if is_mixed or is_whole:
                text = row["score"]
                raise row.error(
                    f"score '{text}' could mean {text.replace(',', '.')} or "
                    f"{text.replace(mark, '')}, so it is ambiguous. Save the file with one decimal "
                    "mark and no thousands separators."
                )
