"""Reads and writes the minutiae records of ISO 19794-2, ANSI 378 and ANSI/NIST-ITL.

Every reader of minutiae takes a `Content` and a `Frame`, and returns a `View` for each print.
"""

import logging
import re
import struct
from dataclasses import dataclass

import numpy as np

from fpvit.base.errors import InputError
from fpvit.prints import records, standards
from fpvit.prints.minutiae import BIFURCATION, ENDING, MAX_MINUTIAE, UNKNOWN, Minutiae, Size
from fpvit.prints.records import Cursor, damaged_record
from fpvit.prints.scans import UnusableImage
from fpvit.prints.standards import Record, tagged_ppi

START = b"FMR\0"
# The first editions, ISO's of 2005 and ANSI's of 2004, open with the same bytes.
_MAGIC = b"FMR\0 20\0"
# So do ISO's of 2011 and ANSI's of 2009. The second is that of ANSI's amendment of 2010.
_LATER_MAGIC = (b"FMR\x00030\0", b"FMR\x00035\0")
_MAX_COUNT = 255
# The image header holds the equipment, width, height, pixels per centimetre in x and y, number of
# views, and a reserved byte.
_IMAGE = struct.Struct(">5H2B")
# A view's header holds the finger position, the view number and impression type, the quality, and
# the number of minutiae.
_VIEW = struct.Struct(">4B")
_FIELDS = [("kind_x", ">u2"), ("y", ">u2"), ("angle", "u1"), ("quality", "u1")]
_POINT, _SHORT_POINT = np.dtype(_FIELDS), np.dtype(_FIELDS[:3])
_COORDINATE_BITS = 14
_ISO_TURN, _ANSI_TURN = 256, 180


_UNITS_AN_INCH = 2540  # Two blocks of a Type-9 record count hundredths of a millimetre.
_MAX_TOTAL = 40_000

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Content:
    """This is the bytes of a minutiae file. As text it is the file's place, for messages."""

    data: bytes
    place: str

    def __str__(self) -> str:
        return self.place


@dataclass(frozen=True)
class View:
    """A view holds the minutiae of one print in pixels, with what their file says of the image."""

    minutiae: Minutiae
    size: Size = (0, 0)  # A side of 0 is unknown.
    ppi: tuple[float, float] | None = None
    position: int = 0
    key: int | None = None  # In a transaction, the view's image has the same key.


@dataclass(frozen=True)
class Frame:
    """A frame is the size and resolution of the image that minutiae are read for.

    Some formats count from the bottom, or in millimetres, and need these to give pixels.
    """

    size: Size
    ppi: tuple[float, float]


def require_count(file: Content, stated: int, found: int) -> None:
    """Refuses a file that has too many minutiae, or not as many as its header states."""
    if max(stated, found) > MAX_MINUTIAE:
        raise InputError(f"{file} has more than the limit of {MAX_MINUTIAE:,} minutiae.")
    if stated != found:
        raise InputError(f"{file} announces {stated} minutiae and holds {found}. Is it cut short?")


def read_iso(file: Content, frame: Frame) -> list[View]:
    """Reads the finger views of an ISO 19794-2 record of 2005 or 2011."""
    _require_standard(file, "iso")
    if file.data.startswith(_MAGIC):
        return _first_edition(Cursor(file.data[12:]), _ISO_TURN)
    views = []
    for block in records.representations(file.data):
        position, x, y, width, height, flags, count = block.fields("Bx2Hx2H2B")
        if flags >> 4 not in (5, 6):
            raise damaged_record("its minutiae have neither 5 nor 6 bytes each")
        point = _POINT if flags >> 4 == 6 else _SHORT_POINT
        minutiae = _minutiae(block, count, _ISO_TURN, point, zero_is_unknown=False)
        views.append(View(minutiae, (width, height), records.stated_ppi(x, y, 2.54), position))
    return views


def read_ansi(file: Content, frame: Frame) -> list[View]:
    """Reads the finger views of an ANSI 378 record of 2004, 2007 or 2009."""
    _require_standard(file, "ansi")
    if file.data.startswith(_MAGIC):
        has_short_length = file.data[8:10] != b"\0\0"
        return _first_edition(Cursor(file.data[14 if has_short_length else 18 :]), _ANSI_TURN)
    record, views = Cursor(file.data), []
    # The header ends with the number of views and a zero. It is one byte shorter in the 2007 draft.
    is_draft = file.data[19:20] == b"\0" and any(file.data[21:])
    for _ in range(record.fields("18xBx" if is_draft else "19xBx")[0]):
        position, width, height, x, y, count = record.fields("B7x4HB")
        minutiae = _minutiae(record, count, _ANSI_TURN, _POINT, zero_is_unknown=False)
        views.append(View(minutiae, (width, height), records.stated_ppi(x, y, 2.54), position))
        record.take(record.number(2))
    if any(record.rest):
        raise damaged_record("it has more finger views than it states")
    return views


def read_transaction(file: Content, frame: Frame) -> list[View]:
    """Returns a view for each Type-9 record that has a public block of minutiae.

    A record has a block of fields for each encoding. Three are public: that of ANSI 378, the
    extended feature set, and the original one of the standard. Vendors' own are passed over.
    """
    if not standards.START.match(file.data):
        raise InputError(f"{file} is not an ANSI/NIST-ITL transaction.")
    views = []
    for record in standards.records_of(file.data, (9,))[1:]:
        if 137 in record.fields:
            views.append(_ansi_378_block(record, file))
        elif 331 in record.fields:
            views.append(_extended_block(record, frame))
        elif 12 in record.fields:
            views.append(_original_block(record, file, frame))
        records.require_few_prints(len(views))
        if sum(len(view.minutiae) for view in views) > _MAX_TOTAL:
            raise InputError(f"{file} has more than the limit of {_MAX_TOTAL:,} minutiae in all.")
    return views


def standard_of(file: Content) -> str:
    """Tells whether a record is "iso" or "ansi", by which reading of its lengths adds up."""
    data = file.data
    if data.startswith(_MAGIC):
        # A sensor's library often pads a template with zeros to the size of its buffer.
        lengths = range(len(data.rstrip(b"\0")), len(data) + 1)
        if int.from_bytes(data[8:12]) in lengths:
            return "iso"
        if int.from_bytes(data[8:10]) in lengths or int.from_bytes(data[8:14]) in lengths:
            return "ansi"
    elif not data.startswith(_LATER_MAGIC):
        if version := re.match(rb"FMR\0([ \d]{3})\0", data):
            raise InputError(
                f"{file} is a minutiae record of version {version[1].decode().strip()}, which "
                "fpvit does not read. Export it as ISO 19794-2 of 2005 or 2011, or as ANSI 378."
            )
        raise InputError(f"{file} is not an ISO 19794-2 or ANSI 378 template.")
    elif int.from_bytes(data[8:12]) <= len(data):
        try:
            return "iso" if list(records.representations(data)) else "ansi"
        except UnusableImage:
            return "ansi"
    raise InputError(f"{file} is cut short or damaged: its length is not the one it states.")


def encode_iso(
    minutiae: Minutiae, size: Size, ppi: tuple[float, float], position: int = 0
) -> bytes:
    """Encodes minutiae as an ISO record. The format holds at most 255, so the best are kept."""
    if max(size) >> _COORDINATE_BITS:
        raise InputError(f"An ISO template cannot describe an image of {size[0]} x {size[1]} px.")
    if len(minutiae) > _MAX_COUNT:
        _log.warning("An ISO template holds only the best 255 of %d minutiae.", len(minutiae))
        minutiae = minutiae.best(_MAX_COUNT)
    x, y = np.rint([minutiae.x_px, minutiae.y_px]).clip(0).astype(int)
    points = np.zeros(len(minutiae), _POINT)
    points["kind_x"] = minutiae.kind.astype(int) << _COORDINATE_BITS | x
    points["y"] = y
    points["angle"] = np.rint(-minutiae.angle_rad / (2 * np.pi) * _ISO_TURN) % _ISO_TURN
    points["quality"] = np.rint(100 * minutiae.quality).clip(1, 100)  # 0 means "not reported".
    overall = round(points["quality"].mean()) if len(points) else 0
    body = _IMAGE.pack(0, *size, round(ppi[0] / 2.54), round(ppi[1] / 2.54), 1, 0)
    position = {11: 1, 12: 6}.get(position, position if position <= 10 else 0)
    body += _VIEW.pack(position, 0, overall, len(points)) + points.tobytes() + b"\0\0"
    return _MAGIC + (len(_MAGIC) + 4 + len(body)).to_bytes(4) + body


def _require_standard(file: Content, wanted: str) -> None:
    if (found := standard_of(file)) != wanted:
        raise InputError(f"{file} has the format {found}, not {wanted}.")


def _first_edition(record: Cursor, turn: int) -> list[View]:
    _, width, height, x, y, count, _ = _IMAGE.unpack(record.take(_IMAGE.size))
    views: list[View] = []
    for _ in range(max(count, 1)):
        if views:  # The last view's extensions are not needed, and some writers leave them out.
            record.take(record.number(2))
        position, _, _, points = _VIEW.unpack(record.take(_VIEW.size))
        minutiae = _minutiae(record, points, turn, _POINT, zero_is_unknown=True)
        views.append(View(minutiae, (width, height), records.stated_ppi(x, y, 2.54), position))
    return views


def _minutiae(
    record: Cursor, count: int, turn: int, point: np.dtype, zero_is_unknown: bool
) -> Minutiae:
    points = np.frombuffer(record.take(count * point.itemsize), point)
    # The later editions use 254 and 255 for a quality that is unknown, which counts as the best.
    quality = points["quality"].clip(0, 100) / 100 if point == _POINT else np.ones(count)
    coordinate = (1 << _COORDINATE_BITS) - 1
    columns = (
        points["kind_x"] & coordinate,
        points["y"] & coordinate,
        points["angle"] * (-2 * np.pi / turn),
        (points["kind_x"] >> _COORDINATE_BITS) % 3,
        np.where(zero_is_unknown & (quality == 0), 1, quality),
    )
    return Minutiae.from_array(np.column_stack(columns))


def _ansi_378_block(record: Record, file: Content) -> View:
    rows = [record.numbers(137, row, 6) for row in record.rows(137, MAX_MINUTIAE)]
    require_count(file, record.number(136, len(rows)), len(rows))
    _, x, y, angle, kind, quality = np.reshape(rows, (-1, 6)).T
    quality = np.where((quality <= 0) | (quality > 100), 1, quality / 100)
    columns = x, y, -np.radians(2 * angle), np.where(np.isin(kind, (1, 2)), kind, UNKNOWN), quality
    return View(
        Minutiae.from_array(np.column_stack(columns)),
        (record.number(128, 0), record.number(129, 0)),
        tagged_ppi(record, 130),
        abs(record.number(134, 0)),
        record.number(2, 0),
    )


def _extended_block(record: Record, frame: Frame) -> View:
    # Coordinates count from the top left of a region of interest, whose offset may be left out.
    region = [*record.rows(300, 1), []][0]
    left, top = record.numbers(300, [item or b"0" for item in [*region[2:4], b"", b""]], 2)
    x_scale, y_scale = (ppi / _UNITS_AN_INCH for ppi in frame.ppi)
    rows = []
    for row in record.rows(331, MAX_MINUTIAE):
        x, y, degrees = record.numbers(331, row, 3)
        kind = {b"E": ENDING, b"B": BIFURCATION}.get(b"".join(row[3:4]), UNKNOWN)
        rows.append(((left + x) * x_scale, (top + y) * y_scale, -np.radians(degrees), kind, 1))
    position = abs(record.number(302, 0))
    return View(Minutiae.from_array(rows), (0, 0), frame.ppi, position, record.number(2, 0))


def _original_block(record: Record, file: Content, frame: Frame) -> View:
    # As in an .xyt file, the origin is at the bottom left and minutiae point opposite to ISO's.
    x_scale, y_scale = (ppi / _UNITS_AN_INCH for ppi in frame.ppi)
    rows = []
    for row in record.rows(12, MAX_MINUTIAE):
        _, place, grade, kind = [*row, b"", b"", b""][:4]
        if len(place) not in (11, 13) or not place.isdigit():
            raise damaged_record("field 9.012 has a minutia without its place")
        digits = (len(place) - 3) // 2
        x, y, degrees = int(place[:digits]), int(place[digits:-3]), int(place[-3:])
        # 0 and 1 state no quality. From 2 to 63, the quality falls.
        (worse,) = record.numbers(12, [grade or b"0"], 1)
        rows.append(
            (
                x * x_scale,
                frame.size[1] - 1 - y * y_scale,
                -np.radians(degrees + 180),
                {b"A": ENDING, b"B": BIFURCATION}.get(kind, UNKNOWN),
                min(max((63 - worse) / 61, 0), 1),
            )
        )
    require_count(file, record.number(10, len(rows)), len(rows))
    position = abs(record.number(6, 0))
    return View(Minutiae.from_array(rows), (0, 0), frame.ppi, position, record.number(2, 0))
