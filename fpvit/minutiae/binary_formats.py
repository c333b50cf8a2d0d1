"""Reads ISO 19794-2:2005 and ANSI 378-2004 minutiae records, and writes the ISO ones."""

import logging
import struct
from pathlib import Path

import numpy as np

from fpvit.errors import InputError
from fpvit.files.text_files import require_file
from fpvit.minutiae.points import Minutiae
from fpvit.minutiae.text_formats import MAX_FILE_BYTES, require_size

_MAGIC = b"FMR\0 20\0"
_MAX_COUNT = 255
# The image header holds the equipment, width, height, pixels per centimetre in x and y, number of
# views, and a reserved byte.
_IMAGE = struct.Struct(">5H2B")
# A view's header holds the finger position, the view number and impression type, the quality, and
# the number of minutiae.
_VIEW = struct.Struct(">4B")
_POINT = np.dtype([("kind_x", ">u2"), ("y", ">u2"), ("angle", "u1"), ("quality", "u1")])
_COORDINATE_BITS = 14
_ISO_TURN, _ANSI_TURN = 256, 180

_log = logging.getLogger(__name__)


def read_iso(path: Path, size: tuple[int, int]) -> Minutiae:
    """Reads the first finger view of an ISO record, for an image of this width and height."""
    return _read(path, size, "iso")


def read_ansi(path: Path, size: tuple[int, int]) -> Minutiae:
    """Reads the first finger view of an ANSI record, for an image of this width and height."""
    return _read(path, size, "ansi")


def encode_iso(minutiae: Minutiae, size: tuple[int, int], ppi: tuple[float, float]) -> bytes:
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
    body += _VIEW.pack(0, 0, overall, len(points)) + points.tobytes() + b"\0\0"
    return _MAGIC + (len(_MAGIC) + 4 + len(body)).to_bytes(4) + body


def _read(path: Path, size: tuple[int, int], standard: str) -> Minutiae:
    require_file(path, MAX_FILE_BYTES)
    data = path.read_bytes()
    if not data.startswith(_MAGIC):
        raise InputError(f"{path} is not an ISO 19794-2:2005 or ANSI 378-2004 template.")
    # Both standards open with the same bytes. Their length fields differ, and ANSI adds a product
    # code.
    offsets = {}
    if int.from_bytes(data[8:12]) == len(data):
        offsets["iso"] = 12
    elif int.from_bytes(data[8:10]) == len(data):
        offsets["ansi"] = 14
    elif int.from_bytes(data[8:14]) == len(data):
        offsets["ansi"] = 18
    if standard not in offsets:
        if offsets:
            raise InputError(f"{path} has the format {min(offsets)}, not {standard}.")
        raise InputError(f"{path} is cut short or damaged: its length is not the one it states.")
    try:
        _, width, height, _, _, views, _ = _IMAGE.unpack_from(data, offsets[standard])
        start = offsets[standard] + _IMAGE.size
        count = _VIEW.unpack_from(data, start)[3]
        points = np.frombuffer(data, _POINT, count, start + _VIEW.size)
    except (struct.error, ValueError):
        raise InputError(f"{path} is damaged: it ends before its minutiae do.") from None
    require_size(path, (width, height), size)
    if views > 1:
        _log.warning("%s holds %d finger views; only the first is read.", path, views)
    turn = _ISO_TURN if standard == "iso" else _ANSI_TURN
    coordinate = (1 << _COORDINATE_BITS) - 1
    columns = (
        points["kind_x"] & coordinate,
        points["y"] & coordinate,
        points["angle"] * (-2 * np.pi / turn),
        (points["kind_x"] >> _COORDINATE_BITS) % 3,
        np.where(points["quality"] == 0, 1, points["quality"].clip(0, 100) / 100),
    )
    return Minutiae.from_array(np.column_stack(columns))
