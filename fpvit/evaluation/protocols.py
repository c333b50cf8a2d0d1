"""Says which pairs of prints an evaluation compares: by a protocol, or by a list of pairs."""

import csv
import difflib
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from fpvit.base.errors import InputError
from fpvit.base.text_files import MAX_TABLE_BYTES, Row, read_lines, read_table
from fpvit.evaluation.trials import Owners, Pairs, every_pair
from fpvit.evaluation.verification import pair_counts
from fpvit.prints.files import without_image_suffix

ALL, FVC = PROTOCOLS = ("all", "fvc")
MOST_FVC_PAIRS = 20_000_000  # These are held in memory, and some 6,000 fingers give so many.
SIDES = ("probe", "gallery")
_HEADERS = (
    SIDES,
    ("probe", "reference"),
    ("first", "second"),
    *((f"{word}1", f"{word}2") for word in ("image", "img", "file", "path", "name")),
)
_HEAD_LINES = 50
_LABELS = dict.fromkeys(("1", "1.0", "true", "yes", "genuine", "same", "match"), True)
_LABELS |= dict.fromkeys(("0", "0.0", "-1", "false", "no", "impostor", "different"), False)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparisons:
    """This class holds labelled prints, and says which of them are compared.

    Attributes:
        names: The name of each print.
        fingers: The finger of each print.
        subjects: The subject of each print, if subjects are known.
        sensors: The sensor of each print, which is empty text where it is not known.
        probes: If this is set, so many prints are probes, and the rest are their gallery.
        pairs: If this is set, only these pairs are compared.
        sets: Under the FVC protocol, the set of each print, if its folders name any.
    """

    names: Sequence[str]
    fingers: Sequence[str] | np.ndarray
    subjects: Sequence[str] | np.ndarray | None = None
    sensors: Sequence[str] = ()
    probes: int | None = None
    pairs: Pairs | None = None
    sets: Sequence[str] = ()

    @cached_property
    def owners(self) -> Owners:
        """The fingers and the subjects as numbers."""
        return Owners.of(self.fingers, self.subjects)

    @property
    def sides(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The positions of the probes and of the gallery, or of all prints and None."""
        places = np.arange(len(self.fingers))
        if self.probes is None:
            return places, None
        return places[: self.probes], places[self.probes :]

    @property
    def counts(self) -> tuple[int, int]:
        """The numbers of impostor and of genuine pairs."""
        fingers, (rows, columns) = self.owners.fingers, self.sides
        if self.pairs is None:
            return pair_counts(fingers[rows], None if columns is None else fingers[columns])
        genuine = int((fingers[self.pairs.first] == fingers[self.pairs.second]).sum())
        return len(self.pairs.first) - genuine, genuine

    @property
    def is_every_pair(self) -> bool:
        """Whether each print is compared with all the others."""
        return self.probes is None and self.pairs is None

    def digest(self) -> str:
        """Returns a SHA-256 of the labels and the pairs. It knows nothing of the images."""
        found = hashlib.sha256(json.dumps([list(self.names), self.probes]).encode())
        for numbers in (self.owners.fingers, self.owners.subjects, *(self.pairs or ())):
            found.update(numbers.astype("<i4").tobytes())
        return found.hexdigest()

    def listed(self) -> Pairs:
        """Lists the pairs that are compared, row by row."""
        if self.pairs is not None:
            return self.pairs
        rows, columns = self.sides
        if columns is None:
            return every_pair(len(rows))
        rows, columns = rows.astype(np.int32), columns.astype(np.int32)
        return Pairs(rows.repeat(len(columns)), np.tile(columns, len(rows)))


def fvc_pairs(names: Sequence[str], fingers: Sequence[str], sets: Sequence[str] = ()) -> Pairs:
    """Lists the pairs of the Fingerprint Verification Competitions.

    Those are each genuine pair once, and each pair of the first impressions of two fingers. A
    finger's first impression is the first by name, where 2 comes before 10. If `sets` gives the
    set of each print, no pair has prints of two sets.
    """
    by_set: dict[str, dict[str, list[int]]] = {}
    for position in sorted(range(len(names)), key=lambda place: _in_number_order(names[place])):
        by_finger = by_set.setdefault(sets[position] if sets else "", {})
        by_finger.setdefault(fingers[position], []).append(position)
    groups = []
    for by_finger in by_set.values():
        groups += [*by_finger.values(), [own[0] for own in by_finger.values()]]
    if (count := sum(len(group) * (len(group) - 1) // 2 for group in groups)) > MOST_FVC_PAIRS:
        raise InputError(
            f"The FVC protocol gives {count:,} pairs of these prints, and the limit is "
            f"{MOST_FVC_PAIRS:,}. Give fewer fingers, or --protocol all, which takes any number."
        )
    parts = [np.sort(g).astype(np.int32)[np.array(np.triu_indices(len(g), 1))] for g in groups]
    return Pairs(*np.hstack(parts))


def _in_number_order(name: str) -> list[tuple[int, str]]:
    parts = re.split(r"([0-9]+)", name)
    return [(int(part), "") if index % 2 else (0, part) for index, part in enumerate(parts)]


class NameIndex:
    """This index finds a print by its name, its file's name or a path through its data set."""

    def __init__(self, names: Sequence[str], folder: str, start: int = 0) -> None:
        """Takes the names in a data set, the name of its folder, and the position of its first."""
        self.names, self._folder, self._start = names, f"/{folder.casefold()}/", start
        self._found = {name: [index] for index, name in enumerate(names)}
        self._loose: dict[str, list[int]] = {}
        for index, name in enumerate(map(str.casefold, names)):
            for key in {name, name.rpartition("/")[2]}:
                self._loose.setdefault(key, []).append(index)

    def matches(self, text: str) -> list[int]:
        """Returns the indices in `names` of the prints that a cell could mean."""
        if text not in self._found:
            name = without_image_suffix(text)
            inside = f"/{name.casefold()}".rpartition(self._folder)[2].lstrip("/")
            exact = self._found.get(text.removeprefix("./")) or self._found.get(name)
            self._found[text] = exact or self._loose.get(inside, [])
        return self._found[text]

    def position(self, row: Row, column: str) -> int:
        """Returns the position of the print in a cell, and refuses a name that is not just one."""
        text = row[column]
        found = [self.names[index] for index in self.matches(text)]
        if len(found) > 1:
            raise row.error(f"'{text}' could be {found[0]} or {found[1]}. Give its folder too.")
        if not found:
            near = difflib.get_close_matches(without_image_suffix(text), self.names, 1)
            raise row.error(
                f"'{text}' is not a print of {self._folder.strip('/') or 'the data'}, whose names "
                f"look like '{(near or self.names)[0]}'. Correct the name, or remove the line."
            )
        return self._start + self.matches(text)[0]


def pair_in(row: Row, probes: NameIndex, gallery: NameIndex) -> tuple[int, int] | None:
    """Returns the positions of a row's probe and gallery print, or None if both are of one set.

    The two may stand in each other's columns, if their names show that.
    """
    for ours, theirs in (SIDES, SIDES[::-1]):
        if probes.matches(row[ours]) and gallery.matches(row[theirs]):
            return probes.position(row, ours), gallery.position(row, theirs)
    for column, own, other in zip(SIDES, (probes, gallery), (gallery, probes), strict=True):
        if not other.matches(row[column]):
            own.position(row, column)
    return None


def read_pairs(
    path: Path, probes: NameIndex, gallery: NameIndex, fingers: Sequence[str]
) -> tuple[Pairs, list[str]]:
    """Reads the pairs of a list, each once, and returns them with notes on what was left out.

    Without a separate gallery, `gallery` is `probes`. `fingers` has the finger at each position.
    """
    listed = []
    for row in _rows(path, probes, gallery):
        if (pair := pair_in(row, probes, gallery)) is None:
            raise row.error("it needs one print of DATA and one of --gallery. Remove the line.")
        same = fingers[pair[0]] == fingers[pair[1]]
        if _LABELS.get(row["label"].lower(), same) != same:
            raise row.error(
                f"its label is '{row['label']}', but the prints are of the fingers "
                f"{fingers[pair[0]]} and {fingers[pair[1]]}. Correct the line or the data."
            )
        listed.append(pair)
    if not listed:
        raise InputError(f"{path} has a header but no pairs.")
    first, second = np.sort(listed, axis=1).T
    others = first != second
    keys = np.unique(first[others] * len(fingers) + second[others])
    notes = []
    if itself := len(listed) - int(others.sum()):
        notes.append(f"{itself:,} pair(s) of a print with itself in {path.name} are left out.")
    if repeats := int(others.sum()) - len(keys):
        notes.append(f"{repeats:,} line(s) of {path.name} repeat a pair, which counts once.")
    return Pairs(*np.divmod(keys, len(fingers))), notes


def _rows(path: Path, probes: NameIndex, gallery: NameIndex) -> Iterator[Row]:
    """Yields the rows with the cells probe, gallery and label, under any header or none."""
    head = itertools.islice(read_lines(path, MAX_TABLE_BYTES), _HEAD_LINES)
    readings = [
        (mark, _cells(path, line, mark))
        for line in filter(_has_cells, head)
        for mark in ",;\t| "
        if mark in line.strip()
    ]
    titles = [set(map(str.lower, cells)) for mark, cells in readings if mark != " "]
    for header in _HEADERS:
        if any(set(header) <= cells for cells in titles):
            for row in read_table(path, header, ("label",)):
                cells = dict(zip(SIDES, (row[name] for name in header), strict=True))
                yield Row(path, row.line, cells | {"label": row["label"]}, False)
            return

    def is_known(cells: list[str]) -> bool:
        return any(index.matches(name) for name in cells[:2] for index in (probes, gallery))

    def is_pair(cells: list[str]) -> bool:
        """Tells a pair from a title. Two unknown names are a pair if both have a number."""
        return is_known(cells) or sum(bool(re.search(r"\d", name)) for name in cells[:2]) == 2

    for test in (is_known, is_pair):
        if delimiter := next((mark for mark, cells in readings if test(cells)), None):
            yield from _rows_without_header(path, delimiter, is_pair)
            return
    raise InputError(
        f"{path} begins with neither a header nor a pair of prints such as '{probes.names[0]}'. "
        f"Give it the header line: {','.join(SIDES)}"
    )


def _rows_without_header(
    path: Path, delimiter: str, is_pair: Callable[[list[str]], bool]
) -> Iterator[Row]:
    has_begun = False
    for number, line in enumerate(read_lines(path, MAX_TABLE_BYTES), start=1):
        if not _has_cells(line):
            continue
        cells = _cells(path, line, delimiter)
        if not (has_begun := has_begun or is_pair(cells)):
            _log.warning("%s, line %d names no print, and is taken for a title.", path, number)
            continue
        row = Row(path, number, dict(zip((*SIDES, "label"), cells, strict=False)), False)
        if not all(row[side] for side in SIDES):
            raise row.error("it names fewer than two prints. Fill it in or remove it.")
        yield row


def _has_cells(line: str) -> bool:
    return bool(line.strip(' \t\r\n,;|"')) and not line.startswith("#")


def _cells(path: Path, line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line.strip(" \r\n")], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV ({error}). Check its quotes.") from error
    return [cell.strip() for cell in cells if cell.strip()]
