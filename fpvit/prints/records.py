"""Defines a print as it lies in a file that may hold several, with its finger position.

ANSI/NIST-ITL, ISO 19794 and ANSI 378 share the codes of the positions. A label names one print
within its file, as in "right-thumb". Prints that would share a label are numbered, as in
"right-thumb-2".
"""

import re
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw

from fpvit.base.errors import unknown
from fpvit.prints import scans
from fpvit.prints.scans import Scan, UnusableImage

_FINGERS = [
    f"{hand}-{finger}"
    for hand in ("right", "left")
    for finger in ("thumb", "index", "middle", "ring", "little")
]
NAMES = dict(enumerate(["unknown", *_FINGERS])) | {
    11: "plain-right-thumb",
    12: "plain-left-thumb",
    13: "right-slap",
    14: "left-slap",
    15: "both-thumbs",
    16: "right-extra",
    17: "left-extra",
}
_CODES = {f"plain-{name}": code for code, name in NAMES.items()} | {
    name: code for code, name in NAMES.items()
}
_NUMBER = re.compile(r"-\d{1,3}$")

MAX_PRINTS = 200
MAX_SEGMENTS = 10
# An outline is the corners of a polygon as (x, y), or else two opposite corners of a box.
Outline = tuple[tuple[int, int], ...]
Ppi = tuple[float, float]
# Pillow tells compressed images apart. Pixels are big-endian unless they come from a sensor.
Encoding = Literal["compressed", "pixels", "packed", "sensor"]


@dataclass(frozen=True)
class StoredPrint:
    """A stored print is an image that is not yet decoded, with what its file says about it."""

    data: memoryview
    encoding: Encoding = "compressed"
    size: tuple[int, int] = (0, 0)  # This is the width and height of the whole image.
    bits: int = 8
    ppi: Ppi | None = None
    position: int = 0
    outline: Outline = ()  # A finger that is cut from a slap has one.
    key: int | None = None  # The records of one print in a transaction share this number.

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The left, top, right and bottom of the print within the image."""
        if not self.outline:
            return 0, 0, *self.size
        x, y = np.clip(self.outline, 0, self.size).T.tolist()
        return min(x), min(y), max(x), max(y)

    @property
    def refusal(self) -> str:
        """The reason why this is no print of one finger, or empty text if it is one."""
        if is_several_fingers(self.position):
            return (
                "the image shows several fingers, and its file does not say where each one is. "
                "Cut it into single fingers first"
            )
        if self.position > 18:  # The codes up to this are of one finger, or of an unknown one.
            return f"its position code is {self.position}, which is not that of a fingertip"
        return ""

    def decode(self) -> Scan:
        """Returns the scan, and raises `UnusableImage` with the reason if there is none."""
        if self.refusal:
            raise UnusableImage(self.refusal)
        scan = (
            scans.decode_image(self.data) if self.encoding == "compressed" else Scan(self._pixels())
        )
        if self.outline:
            scan = replace(scan, grey=self._cut_out(scan.grey))
        return replace(scan, header_ppi=self.ppi or scan.header_ppi)

    def _pixels(self) -> np.ndarray:
        width, height = self.size
        scans.require_small_enough(width, height)
        if not 1 <= self.bits <= 16:
            raise UnusableImage(f"its pixels have {self.bits} bits, and fpvit reads 1 to 16")
        stride = self.bits if self.encoding == "packed" else 8 if self.bits <= 8 else 16
        if not self.data or len(self.data) != (width * height * stride + 7) // 8:
            raise damaged_record(
                f"{len(self.data):,} bytes are not the pixels of {width} x {height} px"
            )
        if self.encoding == "packed":
            values = _unpacked(self.data, self.bits)[: width * height]
        else:
            order = "<" if self.encoding == "sensor" else ">"
            values = np.frombuffer(self.data, f"{order}u{stride // 8}")
        values = values.reshape(height, width)
        if self.encoding == "sensor":
            return scans.deep_grey(values)
        return np.minimum(values / np.float32((1 << self.bits) - 1), 1)

    def _cut_out(self, grey: np.ndarray) -> np.ndarray:
        left, top, right, bottom = self.box
        if grey.shape[::-1] != self.size or left == right or top == bottom:
            raise damaged_record("the outline of this finger does not fit its image")
        finger = grey[top:bottom, left:right].copy()
        if len(self.outline) > 2:
            inside = Image.new("1", (right - left, bottom - top))
            ImageDraw.Draw(inside).polygon([(x - left, y - top) for x, y in self.outline], 1)
            finger[~np.asarray(inside)] = 1  # The box of a slanted finger shows its neighbours.
        return finger


def is_several_fingers(code: int) -> bool:
    """Tells whether a code stands for a slap, or another image of two to five fingers."""
    return 13 <= code <= 15 or 40 <= code <= 54


def name_of(code: int, cut_from_slap: bool = False) -> str:
    """Returns the name of a position. A finger from a slap is plain, as opposed to rolled."""
    name = NAMES.get(code, f"position{code}")
    return f"plain-{name}" if cut_from_slap and name in _FINGERS else name


def code_of(label: str) -> int:
    """Returns the position code of a label, which is 0 if the position is unknown."""
    name = _NUMBER.sub("", label)
    other = re.fullmatch(r"position(\d+)", name)
    return int(other[1]) if other else _CODES.get(name, 0)


def finger_of(label: str) -> str:
    """Returns the finger that a label shows, whether its print is rolled or plain."""
    return _NUMBER.sub("", label).removeprefix("plain-")


def numbered(names: Sequence[str]) -> list[str]:
    """Turns the position names of a file's prints into labels, which all differ."""
    totals, seen, labels = Counter(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        labels.append(f"{name}-{seen[name]}" if totals[name] > 1 else name)
    return labels


def as_label(position: str | int | None) -> str:
    """Checks a position that a user gave by name or by code. None becomes empty text."""
    if position is None:
        return ""
    label = re.sub(r"[\s_]+", "-", str(position).strip().lower())
    if re.fullmatch(r"[0-9]{1,3}", label):
        return name_of(int(label))
    if _NUMBER.sub("", label) in _CODES or re.fullmatch(r"position\d{1,9}(-\d{1,3})?", label):
        return label
    raise unknown("finger position", str(position)[:40], NAMES.values())


def chosen(labels: Sequence[str], wanted: str) -> list[str]:
    """Returns the labels that fit the wanted one best, or all of them if none is wanted.

    A plain print is chosen for a finger only if the file has no other print of it. A file's only
    print is chosen if its position is unknown.
    """
    if not wanted or list(labels) == ["unknown"]:
        return list(labels)
    return (
        [label for label in labels if label == wanted]
        or [label for label in labels if _NUMBER.sub("", label) == wanted]
        or [label for label in labels if finger_of(label) == wanted]
    )


def damaged_record(problem: str) -> UnusableImage:
    """Returns the error for a file that contradicts itself or its standard."""
    return UnusableImage(f"the file is damaged or cut short: {problem}. Get a new copy of it")


def stated_ppi(x: float, y: float, units_an_inch: float = 1) -> Ppi | None:
    """Converts pixels per unit to pixels per inch, or returns None if they are not plausible."""

    def convert(value: float) -> float:
        # Whole pixels a centimetre cannot state 500 or 1,000 ppi exactly.
        usual = 250 * round(value * units_an_inch / 250)
        return usual if abs(value - usual / units_an_inch) <= 0.5 else value * units_an_inch

    ppi = convert(x), convert(y)
    return ppi if all(scans.MIN_PPI <= value <= scans.MAX_PPI for value in ppi) else None


def fingers_of(image: StoredPrint, segments: Sequence[tuple[int, Outline]]) -> list[StoredPrint]:
    """Splits a slap by the position and outline of each finger. Any other image stays whole."""
    if len(segments) > MAX_SEGMENTS:
        raise UnusableImage(f"an image has more than the limit of {MAX_SEGMENTS} outlined fingers")
    if any(abs(value) > 0xFFFF for _, outline in segments for xy in outline for value in xy):
        raise damaged_record("the outline of a finger lies far outside its image")
    # A missing finger is often given an empty box.
    fingers = [
        replace(image, position=position, outline=outline)
        for position, outline in segments
        if len(outline) > 1 and np.ptp(outline, axis=0).all()
    ]
    is_slap = is_several_fingers(image.position) or len(fingers) > 1
    return fingers if fingers and is_slap else [image]


def require_few_prints(count: int) -> None:
    """Refuses a file with more than `MAX_PRINTS`."""
    if count > MAX_PRINTS:
        raise UnusableImage(f"the file has more than the limit of {MAX_PRINTS} prints")


class Cursor:
    """A cursor reads big-endian fields one after another, and never past the end of its bytes."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.rest = memoryview(data)

    def take(self, count: int) -> memoryview:
        """Returns the next `count` bytes, without copying them."""
        if not 0 <= count <= len(self.rest):
            raise damaged_record("a part of it is not as long as it states")
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def number(self, size: int) -> int:
        """Returns the next unsigned number of `size` bytes."""
        return int.from_bytes(self.take(size))

    def fields(self, layout: str) -> tuple[int, ...]:
        """Returns the next numbers, as a format of the `struct` module lays them out."""
        return struct.unpack(f">{layout}", self.take(struct.calcsize(f">{layout}")))

    def block(self, size: int = 4) -> "Cursor":
        """Returns a cursor for the next block, which starts with its own whole length."""
        return Cursor(self.take(self.number(size) - size))


def representations(data: bytes, own_header_bytes: int = 0) -> Iterator[Cursor]:
    """Yields a cursor for each print of an ISO 19794:2011 record, after its common header.

    Each part of the standard may add `own_header_bytes` to the record's header.
    """
    record = Cursor(data)
    length, count, certified = record.fields("8xIHB")
    record.take(own_header_bytes)
    require_few_prints(count)
    blocks = [record.block() for _ in range(count)]
    if length != len(data) - len(record.rest):
        raise damaged_record("its length is not the one it states")
    for block in blocks:
        block.take(14)  # These are the date and the device.
        block.take(5 * block.number(1))  # These are the quality scores.
        if certified:
            block.take(3 * block.number(1))
        yield block


def _unpacked(data: memoryview, bits: int) -> np.ndarray:
    """Unpacks pixels that follow each other with no padding, a piece at a time to save memory."""
    weights = (1 << np.arange(bits)[::-1]).astype(np.uint16)
    step, pieces = bits << 16, []
    for start in range(0, len(data), step):
        digits = np.unpackbits(np.frombuffer(data[start : start + step], np.uint8))
        pieces.append(digits[: len(digits) // bits * bits].reshape(-1, bits) @ weights)
    return np.concatenate(pieces)
