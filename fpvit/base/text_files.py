"""Reads text files and CSV tables as editors and spreadsheets save them."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fpvit.base.errors import InputError

MAX_TABLE_BYTES = 1 << 30
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 50
# Tables also come in these forms, each of which is known by its first bytes.
_OTHER_KINDS = {
    b"PK\x03": "a workbook or another zip file, and not text",
    b"\xd0\xcf\x11": "an old Excel workbook, and not text",
    b"\x1f\x8b\x08": "compressed with gzip, and not text",
}
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)", re.IGNORECASE)

_log = logging.getLogger(__name__)


def require_file(path: Path, max_bytes: int) -> None:
    """Refuses a file that is missing, or larger than `max_bytes`."""
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    if (size := path.stat().st_size) > max_bytes:
        raise InputError(f"{path} has {size:,} bytes; the limit for such a file is {max_bytes:,}.")


def read_lines(path: Path, max_bytes: int) -> Iterator[str]:
    """Yields the lines of a UTF-8 file, without the byte order mark that it may begin with.

    Each line keeps its own ending, since a carriage return may be part of a quoted cell.
    """
    require_file(path, max_bytes)
    try:
        with path.open(encoding="utf-8-sig", newline="") as text:
            yield from text
    except UnicodeDecodeError:
        with path.open("rb") as file:
            kind = _OTHER_KINDS.get(file.read(3), "not UTF-8 text")
        raise InputError(f"{path} is {kind}. Save it as UTF-8 ('CSV UTF-8').") from None


@dataclass(frozen=True, slots=True)
class Row:
    """A row holds the cells of one line of a table, and knows its place for error messages."""

    path: Path
    line: int
    cells: dict[str, str]
    decimal_comma: bool

    def __getitem__(self, column: str) -> str:
        """Returns a cell's text, which is empty if an optional column is absent."""
        return self.cells.get(column, "")

    def label(self, column: str) -> str:
        """Returns a cell's text with plain single spaces, since other kinds look the same."""
        return " ".join(self[column].split())

    def error(self, problem: str) -> InputError:
        """Returns an error that names this row's file and line."""
        return InputError(f"{self.path}, line {self.line}: {problem}")

    def number(self, column: str) -> float:
        """Returns a cell's number, and refuses any other text."""
        text = self[column].replace("\N{MINUS SIGN}", "-")
        if self.decimal_comma:
            text = text.replace(",", ".")
        if not _NUMBER.fullmatch(text):
            raise self.error(f"{column} '{self[column]}' is not a plain number such as 1234.5.")
        return float(text)


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
    """Yields the rows below the header, each with text in every required column.

    The header is the first line that names the required columns, in any order and letter case. A
    comma counts as a decimal point only in a table that is separated by semicolons, since that is
    how spreadsheets write them.
    """
    lines = read_lines(path, MAX_TABLE_BYTES)
    try:
        header_line, delimiter, header = _find_header(path, lines, required)
        wanted = [name for name in (*required, *optional) if name in header]
        if twice := [name for name in wanted if header.count(name) > 1]:
            raise InputError(f"{path}: the header has two '{twice[0]}' columns. Remove one.")
        ignored = [name for name in header if name and name not in wanted]
        if ignored and (absent := [name for name in optional if name not in header]):
            _log.warning(
                "%s: ignored the column(s) %s. Rename any that stands for one of: %s.",
                path,
                ", ".join(ignored),
                ", ".join(absent),
            )
        columns = {name: header.index(name) for name in wanted}
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        for fields in reader:
            fields = [field.strip() for field in fields]
            if not any(fields):
                continue
            fields += [""] * (len(header) - len(fields))
            cells = {name: fields[index] for name, index in columns.items()}
            if all(text.lower() == name for name, text in cells.items()):
                continue  # Files joined end to end repeat their header.
            row = Row(path, header_line + reader.line_num, cells, delimiter == ";")
            if any(fields[len(header) :]):
                raise row.error(
                    f"it has more cells than the header. Quote any cell that holds {delimiter!r}, "
                    "and write decimals with a point."
                )
            for name in required:
                if not cells[name]:
                    raise row.error(f"the '{name}' cell is empty. Fill it in or remove the line.")
            yield row
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV ({error}). Check its quotes.") from error


def _find_header(
    path: Path, lines: Iterator[str], required: Sequence[str]
) -> tuple[int, str, list[str]]:
    """Returns the header's line number, its delimiter and its column names in lower case."""
    for number, line in enumerate(itertools.islice(lines, _HEADER_SEARCH_LINES), start=1):
        for delimiter in _DELIMITERS:
            fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [field.strip().lower() for field in fields]
            if set(required) <= set(header):
                return number, delimiter, header
    raise InputError(
        f"{path} has no header line that names the columns {', '.join(required)}. "
        f"Add one, such as: {','.join(required)}"
    )
