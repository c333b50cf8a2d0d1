"""Reads minutiae files of any format, and reads and writes the text formats.

Those are NBIS's .xyt and .min and FingerNet's .mnt. Coordinates in a file are pixels of its image,
at that image's own resolution.
"""

import io
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fpvit.base.errors import InputError, unknown
from fpvit.base.storage import join_path
from fpvit.base.text_files import require_file
from fpvit.prints import minutiae_records, records, scans, standards
from fpvit.prints.files import READERS, prints_in, suffix_of, walk
from fpvit.prints.minutiae import BIFURCATION, ENDING, MAX_MINUTIAE, UNKNOWN, Minutiae, Size
from fpvit.prints.minutiae_records import Content, Frame, View, read_transaction, require_count
from fpvit.prints.scans import PPI, check_ppi

_LONGEST_LINE = 1000
_NUMBER = re.compile(r"[+-]?(\d{1,30}(\.\d*)?|\.\d+)([eE][+-]?\d{1,2})?")
_COLUMN_NAMES = re.compile(r"x\S* y\S* (t|a|(theta|ang|dir|ori|deg|rad|θ)\S*)( .*)?")
_MIN_COUNT = re.compile(r"(\d{1,9})\s+Minutiae Detected", re.IGNORECASE)
_MIN_ROW = re.compile(
    r"\s*\d+\s*:\s*(\d{1,9}),\s*(\d{1,9})\s*:\s*(\d{1,9})\s*:\s*(\d(?:\.\d*)?)\s*:\s*(BIF|RIG)",
    re.IGNORECASE | re.ASCII,
)

TRANSACTION = "an2"
_LARGEST_COORDINATE = 1 << 16


_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Format:
    """A format has its file suffixes, a reader and, if fpvit can write it, an encoder."""

    suffixes: tuple[str, ...]  # Written files get the first suffix.
    read: Callable[[Content, Frame], list[View]]
    # An encoder takes the size and resolution of the image, and the finger position.
    encode: Callable[..., bytes] | None = None
    max_bytes: int = 1 << 20


def format_named(name: str | None) -> Format:
    """Looks a format up by name. Raises `InputError` if the name is missing or unknown."""
    if name is None:
        raise InputError(
            f"Name the format of the minutiae files with --minutiae-format: {', '.join(FORMATS)}. "
            "It cannot be guessed, since the two kinds of .xyt look alike."
        )
    if name.lower() not in FORMATS:
        raise unknown("minutiae format", name, FORMATS)
    return FORMATS[name.lower()]


def views_in(file: Content, format_name: str | None, frame: Frame) -> dict[str, View]:
    """Returns the finger views of a minutiae file by their labels, such as "right-thumb"."""
    chosen = format_named(format_name)
    if len(file.data) > chosen.max_bytes:
        raise InputError(f"{file} is larger than the limit of {chosen.max_bytes:,} bytes.")
    if kind := scans.other_kind(file.data):
        raise InputError(f"{file} is no minutiae file: {kind.partition('. ')[0]}.")
    try:
        views = chosen.read(file, frame)
    except scans.UnusableImage as error:
        raise InputError(f"{file}: {error}.") from None
    names = [records.name_of(view.position) for view in views]
    return dict(zip(records.numbered(names), views, strict=True))


def read_minutiae(
    file: Path | bytes,
    format_name: str | None,
    size: Size,
    ppi: tuple[float, float] = (PPI, PPI),
    part: str = "",
) -> Minutiae:
    """Reads the minutiae of an image, and checks them against its (width, height).

    Args:
        file: The minutiae file or its content.
        format_name: A key of `FORMATS`.
        size: The size of the image.
        ppi: The resolution of the image, for formats that count millimetres.
        part: The label of the image in its own file, which chooses among several finger views.
    """
    content = _content_of(file, format_name)
    views = views_in(content, format_name, Frame(size, ppi))
    is_known = len(views) > 1 and records.code_of(part) != 0
    return _fitted(_one_view(content, views, part if is_known else ""), size, content)


def read_enclosed(file: Path | bytes, part: str, size: Size, ppi: tuple[float, float]) -> Minutiae:
    """Reads the minutiae that a transaction holds for its own print with the label `part`."""
    content = _content_of(file, TRANSACTION)
    views = views_in(content, TRANSACTION, Frame(size, ppi)).values()
    if (image := prints_in(content.data).get(part)) is None:
        raise InputError(f"{content} holds no image of {part}.")
    # Some agencies give a print's minutiae another key than its image, and only the same position.
    same_finger = [view for view in views if view.position == image.position != 0]
    unsure = [view for view in views if 0 in (view.position, image.position)]
    found = [view for view in same_finger + unsure if view.key == image.key]
    if not found and part == records.name_of(image.position) and len(same_finger) == 1:
        found = same_finger
    if not found or image.outline:
        raise InputError(
            f"{content} has no Type-9 minutiae that fpvit can read for {part}. Leave out "
            "--minutiae-format to extract them from the image."
        )
    return _fitted(found[0], size, content)


def read_alone(
    content: bytes,
    place: str,
    format_name: str | None,
    ppi: float | None,
    position: str | int | None = None,
) -> Minutiae:
    """Reads a minutiae file that comes without its image.

    Args:
        content: The bytes of the file.
        place: Its path, or a phrase that stands for it in messages.
        format_name: A key of `FORMATS`. By default, `detected_format` chooses one.
        ppi: The resolution of the image. The default is the one in the file, or else 500.
        position: The finger that is meant, if the file holds several.

    Returns:
        The minutiae at 500 ppi. Their origin is arbitrary, and coordinates may be negative.
    """
    check_ppi(ppi)
    file, usual = Content(content, place), (ppi or PPI, ppi or PPI)
    format_name = format_name or detected_format(file)
    views = views_in(file, format_name, Frame((0, 0), usual))
    wanted = records.as_label(position)
    found = records.chosen([*views], wanted)
    # Several views of one finger in a template are alike, so the first may stand for them.
    fingers = found if format_name.lower() == TRANSACTION else set(map(records.code_of, found))
    if len(fingers) > 1:
        raise InputError(
            f"{file} holds several fingers: {', '.join(found)}. Say which one is meant, as in "
            f"--position {found[0]}."
        )
    view = _one_view(file, views, wanted)
    if records.is_several_fingers(view.position):
        raise InputError(f"{file} holds the minutiae of several fingers as one print.")
    if (abs(view.minutiae.position) > _LARGEST_COORDINATE).any():
        raise InputError(f"{file} has minutiae that lie outside any image. Is it damaged?")
    x_ppi, y_ppi = usual if ppi else view.ppi or usual
    return view.minutiae.scaled(PPI / x_ppi, PPI / y_ppi)


def detected_format(file: Content) -> str:
    """Tells a binary format by its content, and a text format by its suffix, or else "xyt"."""
    if file.data.startswith(minutiae_records.START):
        return minutiae_records.standard_of(file)
    if standards.START.match(file.data):
        return TRANSACTION
    suffix = suffix_of(file.place)
    return next((name for name, known in FORMATS.items() if suffix in known.suffixes), "xyt")


def require_inside(minutiae: Minutiae, size: Size, origin: object) -> Minutiae:
    """Returns the minutiae, or raises `InputError` naming `origin` if any lie outside the image."""
    x, y = minutiae.x_px, minutiae.y_px
    if (outside := (x < -1) | (y < -1) | (x > size[0]) | (y > size[1])).any():
        raise InputError(
            f"{origin} has {outside.sum()} minutiae outside the image of {size[0]} x {size[1]} px. "
            "Was it made from this image, at this size?"
        )
    return minutiae


class MinutiaeFolder:
    """This is a folder of the user's own minutiae files, each of which is named after its print."""

    def __init__(self, folder: Path, format_name: str | None) -> None:
        suffixes = format_named(format_name).suffixes
        if not folder.is_dir():
            raise InputError(f"{folder}: no such folder of minutiae files.")
        self._folder, self._suffix = folder, suffixes[0]
        parts = map(os.path.splitext, walk(folder))
        self._suffix_of = {name: suffix for name, suffix in parts if suffix.lower() in suffixes}
        if not self._suffix_of:
            raise InputError(f"{folder} holds no {format_name} files ({' '.join(suffixes)}).")

    def file_of(self, name: str) -> str:
        """Returns the path of a print's minutiae file, whether or not that file exists."""
        return join_path(self._folder, name + self._suffix_of.get(name, self._suffix))


def _content_of(file: Path | bytes, format_name: str | None) -> Content:
    if isinstance(file, bytes):
        return Content(file, "the minutiae file")
    require_file(file, format_named(format_name).max_bytes)
    return Content(file.read_bytes(), str(file))


def _one_view(file: Content, views: dict[str, View], wanted: str) -> View:
    """Returns the first view of the wanted finger, or of any if none is wanted."""
    if not views:
        raise InputError(f"{file} holds no minutiae that fpvit can read.")
    labels = list(views)
    found = records.chosen(labels, wanted) or records.chosen(labels, records.finger_of(wanted))
    if not (found := found or [label for label in labels if not records.code_of(label)]):
        raise InputError(f"{file} holds no minutiae of {wanted}. It holds {', '.join(views)}.")
    if len(found) > 1:
        _log.warning("%s holds %d finger views; only %s is read.", file, len(views), found[0])
    return views[found[0]]


def _fitted(view: View, size: Size, file: Content) -> Minutiae:
    """Returns the minutiae of a view, unless they were made from an image of another size."""
    if all(view.size) and view.size != size:
        raise InputError(
            f"{file} was made from an image of {view.size[0]} x {view.size[1]} px, but this image "
            f"is {size[0]} x {size[1]} px."
        )
    return require_inside(view.minutiae, size, file)


# The text formats


def _read_xyt(file: Content, frame: Frame) -> list[View]:
    """Reads an .xyt file in NBIS's default convention.

    Its origin is at the bottom left, its angles are degrees, and minutiae point opposite to ISO's.
    """
    x, y, theta, quality = _xyt_columns(file, full_turn=360)
    return [View(_minutiae(x, frame.size[1] - y, -np.radians(theta + 180), quality / 100))]


def _read_xyt_m1(file: Content, frame: Frame) -> list[View]:
    """Reads an .xyt file as `mindtct -m1` writes it.

    Its origin is at the top left, its angles are in units of two degrees, and minutiae point as
    ISO's do.
    """
    x, y, theta, quality = _xyt_columns(file, full_turn=180)
    return [View(_minutiae(x, y, -np.radians(2 * theta), quality / 100))]


def encode_xyt(
    minutiae: Minutiae, size: Size, ppi: tuple[float, float], position: int = 0
) -> bytes:
    """Encodes minutiae as an .xyt file in NBIS's default convention."""
    theta = np.rint(180 - np.degrees(minutiae.angle_rad)) % 360
    return _encode(minutiae.x_px, size[1] - minutiae.y_px, theta, 100 * minutiae.quality)


def _encode_xyt_m1(
    minutiae: Minutiae, size: Size, ppi: tuple[float, float], position: int = 0
) -> bytes:
    """Encodes minutiae as an .xyt file in the convention of `mindtct -m1`."""
    theta = np.rint(-np.degrees(minutiae.angle_rad) / 2) % 180
    return _encode(minutiae.x_px, minutiae.y_px, theta, 100 * minutiae.quality)


def _read_mnt(file: Content, frame: Frame) -> list[View]:
    """Reads a FingerNet .mnt file.

    It has a line with a name, a line `count width height`, and then `x y angle [score]` for each
    minutia. Angles are clockwise radians.
    """
    lines = _lines(file)
    next(lines, None)
    header = _numeric_rows(file, itertools.islice(lines, 1), "count width height", 0)
    if not header:
        raise InputError(f"{file} lacks its second line, 'count width height'.")
    count, width, height, _ = header[0]
    points = _numeric_rows(file, lines, "x y angle [score]", absent_quality=1)
    require_count(file, int(count), len(points))
    x, y, angle, score = np.reshape(points, (-1, 4)).T
    if (np.abs(angle) > 4 * np.pi).any():
        raise InputError(
            f"{file} has an angle of {np.abs(angle).max():g}; .mnt angles are radians."
        )
    return [View(_minutiae(x, y, angle, score), (int(width), int(height)))]


def _read_min(file: Content, frame: Frame) -> list[View]:
    """Reads a .min file, which is the full listing that `mindtct` writes.

    Its origin is at the top left, and it has 32 directions that count clockwise from up.
    """
    lines = [line for _, line in _lines(file)]
    if not (count := _MIN_COUNT.search(" ".join(lines[:5]))):
        raise InputError(f"{file} is not an NBIS .min file: it has no 'Minutiae Detected' line.")
    rows = [match.groups() for line in lines if (match := _MIN_ROW.match(line))]
    require_count(file, int(count[1]), len(rows))
    kinds = {"RIG": ENDING, "BIF": BIFURCATION}
    points = [
        (int(x), int(y), (int(turn) - 8) * np.pi / 16, kinds[kind.upper()], float(quality))
        for x, y, turn, quality, kind in rows
    ]
    return [View(Minutiae.from_array(points))]


def _lines(file: Content) -> Iterator[tuple[int, str]]:
    """Yields the number and text of each line that is not blank, without its comment."""
    try:
        text = io.StringIO(file.data.decode("utf-8-sig"), newline=None)
    except UnicodeDecodeError:
        if file.data.startswith(minutiae_records.START) or standards.START.match(file.data):
            raise InputError(f"{file} has the format {detected_format(file)}, not text.") from None
        if scans.image_format_of(file.data) or file.data.startswith(standards.MAGIC):
            raise InputError(f"{file} is an image, and no minutiae file.") from None
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    for number, line in enumerate(text, start=1):
        if line := line.partition("#")[0].strip():
            if len(line) > _LONGEST_LINE:
                raise InputError(
                    f"{file}, line {number}: it is longer than the limit of {_LONGEST_LINE} "
                    "characters."
                )
            yield number, line


def _numeric_rows(
    file: Content, lines: Iterator[tuple[int, str]], layout: str, absent_quality: float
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
                    f"{file}, line {number}: the columns must be '{layout}', not '{line[:60]}'."
                )
            continue
        width = width or len(fields)
        if len(fields) != width or width not in (3, 4) or not all(map(_NUMBER.fullmatch, fields)):
            raise InputError(f"{file}, line {number}: expected '{layout}', found '{line[:60]}'.")
        rows.append([*map(float, fields), absent_quality][:4])
        if len(rows) > MAX_MINUTIAE:
            require_count(file, len(rows), len(rows))
    if heading and not rows:
        raise InputError(f"{file} has text but no line of the form '{layout}'.")
    return rows


def _xyt_columns(file: Content, full_turn: int) -> np.ndarray:
    rows = _numeric_rows(file, _lines(file), "x y theta [quality]", absent_quality=100)
    columns = np.reshape(rows, (-1, 4)).T
    if (largest := np.abs(columns[2]).max(initial=0)) > full_turn:
        hint = " Is its format xyt rather than xyt-m1?" if largest <= 360 else ""
        raise InputError(f"{file} has an angle of {largest:g}, past {full_turn}.{hint}")
    return columns


def _minutiae(x: np.ndarray, y: np.ndarray, angle: np.ndarray, quality: np.ndarray) -> Minutiae:
    kind = np.full(len(x), UNKNOWN)
    return Minutiae.from_array(np.column_stack([x, y, angle, kind, np.clip(quality, 0, 1)]))


def _encode(*columns: np.ndarray) -> bytes:
    rows = np.rint(np.column_stack(columns)).astype(int)
    return "".join(" ".join(map(str, row)) + "\n" for row in rows).encode()


FORMATS = {
    "xyt": Format((".xyt",), _read_xyt, encode_xyt),
    "xyt-m1": Format((".xyt",), _read_xyt_m1, _encode_xyt_m1),
    "iso": Format((".iso", ".ist", ".fmr"), minutiae_records.read_iso, minutiae_records.encode_iso),
    "ansi": Format((".ansi", ".ansi2004", ".ansi2007", ".378", ".fmr"), minutiae_records.read_ansi),
    "mnt": Format((".mnt",), _read_mnt),
    "min": Format((".min",), _read_min),
    TRANSACTION: Format(
        READERS["transaction"].suffixes, read_transaction, max_bytes=scans.MAX_FILE_BYTES
    ),
}
