"""Reads NBIS .xyt and .min files and FingerNet .mnt files, and writes .xyt files."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fpvit.errors import InputError
from fpvit.files.text_files import read_lines
from fpvit.minutiae.points import BIFURCATION, ENDING, MAX_MINUTIAE, UNKNOWN, Minutiae

MAX_FILE_BYTES = 1 << 20
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?")
_COLUMN_NAMES = re.compile(r"x\S* y\S* (t|a|(theta|ang|dir|ori|deg|rad|θ)\S*)( .*)?")
_MIN_COUNT = re.compile(r"(\d+)\s+Minutiae Detected", re.IGNORECASE)
_MIN_ROW = re.compile(
    r"\s*\d+\s*:\s*(\d+),\s*(\d+)\s*:\s*(\d+)\s*:\s*(\d+\.?\d*)\s*:\s*(BIF|RIG)", re.IGNORECASE
)


def read_xyt(path: Path, size: tuple[int, int]) -> Minutiae:
    """Reads an .xyt file in NBIS's default convention.

    Its origin is at the bottom left, its angles are degrees, and minutiae point opposite to ISO's.
    """
    x, y, theta, quality = _xyt_columns(path, full_turn=360)
    return _minutiae(x, size[1] - y, -np.radians(theta + 180), quality / 100)


def read_xyt_m1(path: Path, size: tuple[int, int]) -> Minutiae:
    """Reads an .xyt file as `mindtct -m1` writes it.

    Its origin is at the top left, its angles are in units of two degrees, and minutiae point as
    ISO's do.
    """
    x, y, theta, quality = _xyt_columns(path, full_turn=180)
    return _minutiae(x, y, -np.radians(2 * theta), quality / 100)


def encode_xyt(minutiae: Minutiae, size: tuple[int, int], ppi: tuple[float, float]) -> bytes:
    """Encodes minutiae as an .xyt file in NBIS's default convention."""
    theta = np.rint(180 - np.degrees(minutiae.angle_rad)) % 360
    return _encode(minutiae.x_px, size[1] - minutiae.y_px, theta, 100 * minutiae.quality)


def encode_xyt_m1(minutiae: Minutiae, size: tuple[int, int], ppi: tuple[float, float]) -> bytes:
    """Encodes minutiae as an .xyt file in the convention of `mindtct -m1`."""
    theta = np.rint(-np.degrees(minutiae.angle_rad) / 2) % 180
    return _encode(minutiae.x_px, minutiae.y_px, theta, 100 * minutiae.quality)


def read_mnt(path: Path, size: tuple[int, int]) -> Minutiae:
    """Reads a FingerNet .mnt file.

    It has a line with a name, a line `count width height`, and then `x y angle [score]` for each
    minutia. Angles are clockwise radians.
    """
    lines = _lines(path)
    next(lines, None)
    header = _numeric_rows(path, itertools.islice(lines, 1), "count width height", 0)
    if not header:
        raise InputError(f"{path} lacks its second line, 'count width height'.")
    count, width, height, _ = header[0]
    points = _numeric_rows(path, lines, "x y angle [score]", absent_quality=1)
    require_count(path, int(count), len(points))
    require_size(path, (int(width), int(height)), size)
    x, y, angle, score = np.reshape(points, (-1, 4)).T
    if (np.abs(angle) > 4 * np.pi).any():
        raise InputError(
            f"{path} has an angle of {np.abs(angle).max():g}; .mnt angles are radians."
        )
    return _minutiae(x, y, angle, score)


def read_min(path: Path, size: tuple[int, int]) -> Minutiae:
    """Reads a .min file, which is the full listing that `mindtct` writes.

    Its origin is at the top left, and it has 32 directions that count clockwise from up.
    """
    lines = [line for _, line in _lines(path)]
    if not (count := _MIN_COUNT.search(" ".join(lines[:5]))):
        raise InputError(f"{path} is not an NBIS .min file: it has no 'Minutiae Detected' line.")
    rows = [match.groups() for line in lines if (match := _MIN_ROW.match(line))]
    require_count(path, int(count[1]), len(rows))
    kinds = {"RIG": ENDING, "BIF": BIFURCATION}
    return Minutiae.from_array(
        [
            (int(x), int(y), (int(turn) - 8) * np.pi / 16, kinds[kind.upper()], float(quality))
            for x, y, turn, quality, kind in rows
        ]
    )


def require_count(path: Path, stated: int, found: int) -> None:
    """Refuses a file that has too many minutiae, or not as many as its header states."""
    if max(stated, found) > MAX_MINUTIAE:
        raise InputError(f"{path} has more than the limit of {MAX_MINUTIAE:,} minutiae.")
    if stated != found:
        raise InputError(f"{path} announces {stated} minutiae and holds {found}. Is it cut short?")


def require_size(path: Path, stated: tuple[int, int], size: tuple[int, int]) -> None:
    """Refuses a file that was made from an image of another size. A stated size of 0 is unknown."""
    if all(stated) and stated != size:
        raise InputError(
            f"{path} was made from an image of {stated[0]} x {stated[1]} px, but this image is "
            f"{size[0]} x {size[1]} px."
        )


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields the number and text of each line that is not blank, without its comment."""
    for number, line in enumerate(read_lines(path, MAX_FILE_BYTES), start=1):
        if line := line.partition("#")[0].strip():
            yield number, line


def _numeric_rows(
    path: Path, lines: Iterator[tuple[int, str]], layout: str, absent_quality: float
) -> list[list[float]]:
    """Parses rows of three or four numbers, skipping any title or column names above them."""
    rows: list[list[float]] = []
    width = 0
    heading = None
    for number, line in lines:
        # A comma separates fields only in a line that has no other separator.
        separator = r"\s*;\s*" if ";" in line else r"\s*,\s+|\s+" if len(line.split()) > 1 else ","
        fields = [field.strip('"') for field in re.split(separator, line.strip(",; \t"))]
        if not any(fields):
            continue
        if not rows and not _NUMBER.match(fields[0]):
            heading = heading or number
            names = " ".join(fields).lower()
            if (
                {"x", "y"} <= set(names.split())
                and len(fields) in (3, 4)
                and not _COLUMN_NAMES.fullmatch(names)
            ):
                raise InputError(
                    f"{path}, line {number}: the columns must be '{layout}', not '{line[:60]}'."
                )
            continue
        width = width or len(fields)
        if len(fields) != width or width not in (3, 4) or not all(map(_NUMBER.fullmatch, fields)):
            raise InputError(f"{path}, line {number}: expected '{layout}', found '{line[:60]}'.")
        rows.append([*map(float, fields), absent_quality][:4])
        if len(rows) > MAX_MINUTIAE:
            require_count(path, len(rows), len(rows))
    if heading and not rows:
        raise InputError(f"{path} has text but no line of the form '{layout}'.")
    return rows


def _xyt_columns(path: Path, full_turn: int) -> np.ndarray:
    rows = _numeric_rows(path, _lines(path), "x y theta [quality]", absent_quality=100)
    columns = np.reshape(rows, (-1, 4)).T
    if (largest := np.abs(columns[2]).max(initial=0)) > full_turn:
        hint = " Is its format xyt rather than xyt-m1?" if largest <= 360 else ""
        raise InputError(f"{path} has an angle of {largest:g}, past {full_turn}.{hint}")
    return columns


def _minutiae(x: np.ndarray, y: np.ndarray, angle: np.ndarray, quality: np.ndarray) -> Minutiae:
    kind = np.full(len(x), UNKNOWN)
    return Minutiae.from_array(np.column_stack([x, y, angle, kind, np.clip(quality, 0, 1)]))


def _encode(*columns: np.ndarray) -> bytes:
    rows = np.rint(np.column_stack(columns)).astype(int)
    return "".join(" ".join(map(str, row)) + "\n" for row in rows).encode()
