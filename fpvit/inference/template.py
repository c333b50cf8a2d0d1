"""Defines the template, which is all that matching needs from one print. It needs no JAX.

A template packs into at most 4,000 bytes, whose layout docs/formats.md gives. The local matcher's
score jumps when its choice of candidates changes, whereas a cosine changes smoothly. So the ridge
field and the minutiae are kept exactly if they can be, and the embedding gets the remaining room.
"""

import dataclasses
import functools
import json
import math
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
from jaxtyping import Float

from fpvit.base.arguments import checked
from fpvit.base.checksums import damaged, naming_damage
from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path, is_path, write_bytes
from fpvit.front_ends.sources import BaseTemplate
from fpvit.inference.model_files import ModelIdentity, packaged_calibration
from fpvit.matching.features import MOST_USED, used_minutiae
from fpvit.prints import files
from fpvit.prints.canvas import FIELD_CELL_PX, Canvas, CanvasSettings
from fpvit.prints.files import TEMPLATE_MAGIC, Held, held_bytes
from fpvit.prints.minutiae import FAINT, ON_TRACE, UNKNOWN

# The rounding of a template stays above this cosine, and a second impression far below it.
SAME_IMAGE = 0.9995
_MAX_BYTES = 4000
# Version 2 adds `recalibrated` and the marks of faint minutiae to the text.
_VERSION = 2
# The header holds the magic bytes, the version, the model's digest, the width of the embedding, the
# bits for each of its values, the number of minutiae, the bytes for each of their values, and the
# length of the JSON text that follows.
_HEADER = struct.Struct("<4sB32sIBBBH")
_CHECKSUM_BYTES = 4
_FEWEST_BITS, _MOST_BITS = 8, 16
# The first of these precisions that fits is used. Each gives the bytes for a value of a minutia,
# the step to which the ridge field is rounded, and the fewest bits for a value of the embedding.
_PRECISIONS = ((3, 1, 10), *((2, step, _FEWEST_BITS) for step in (1, 2, 4, 8, 16)))
_FIELD_CHANNELS = (0, 2)  # These are the angle and the frequency. The matcher reads no clarity.
_REMEDY = "Restore it from a copy, or make it again from the image."

# This stands for the model of a minutiae file that came with no image. The template of such a file
# holds only `local.minutiae`, in pixels at 500 ppi.
NO_MODEL = ModelIdentity("", 0, CanvasSettings())


@dataclass(frozen=True, eq=False)
class Template(BaseTemplate):
    """A template is what one model made of one print. It holds no image.

    `Embedder.template` makes one. Comparing, scoring, enrolling, searching and verifying take it in
    place of the image, as an object, as its bytes or as its file.

    Attributes:
        name: The name of the print, or empty text. The bytes do not hold it.
        model: The model that made it. `str` gives its permanent name, or the start of its digest.
        embedding: The unit vector of the print.
        quality: The quality of the print from 0 to 100, or None if it is not known.
    """

    name: str
    model: ModelIdentity
    # This is None if the print is to be scored by its minutiae alone, which spares the network.
    embedding: Float[np.ndarray, " width"] | None = field(repr=False)
    # The local matcher re-ranks with these parts of the canvas: mask, ridge field and minutiae.
    local: Canvas = field(repr=False)
    minutiae_from: str = ""  # This is as in `Source.minutiae_from`, or empty if that is not known.
    quality: float | None = None
    notices: tuple[str, ...] = field(default=(), repr=False)
    # This is as in the model's `Calibration`. It serves only where that model is not at hand.
    cosine_share: float | None = field(default=None, repr=False)
    # This is true if a calibrated copy of a packaged model made it. The two share their identity.
    recalibrated: bool = field(default=False, repr=False)

    def to_bytes(self) -> bytes:
        """Encodes the template, for a database or a file.

        Returns:
            At most 4,000 bytes, with a format version and a checksum.
        """
        return self._content

    def __bytes__(self) -> bytes:
        return self._content

    @checked
    def save(self, path: StrPath) -> None:
        """Writes the bytes to a file.

        Args:
            path: The file to write. Its name should end in .fpt.
        """
        write_bytes(any_path(path), self._content)

    @classmethod
    @checked
    def from_bytes(cls, content: Held | StrPath, *, name: str | None = None) -> "Template":
        """Reads a template, and verifies its checksum.

        Args:
            content: What `to_bytes` gave, an open file, or the path of a file.
            name: The name of the print. The default is the name of its file.

        Returns:
            The template.

        Raises:
            InputError: The content is damaged, is no template, or has a later format version.
        """
        if is_path(content):
            if not (path := files.checked_path(cast(StrPath, content))).is_file():
                raise InputError(f"{path}: no such file.")
            with path.open("rb") as file:
                place, content = str(path), held_bytes(file, _MAX_BYTES)
        elif files.is_held(content):
            place, content = files.file_name_of(content), held_bytes(content, _MAX_BYTES)
        else:
            raise InputError(f"A template is read from bytes or a file, not from {type(content)}.")
        name = Path(place).stem if name is None else name
        template = _unpack(content, files.as_text(name), place or "The template")
        vars(template)["_content"] = content  # Rounding it again might give other bytes.
        return template

    @functools.cached_property
    def _content(self) -> bytes:
        return _pack(self)


def is_same_print(one: np.ndarray, other: np.ndarray) -> bool:
    """Tells whether two embeddings are one model's of one image."""
    return one.shape == other.shape and bool(one @ other > SAME_IMAGE)


def _pack(template: Template) -> bytes:
    """Encodes a template as precisely as `_MAX_BYTES` allow."""
    model, embedding, local = template.model, template.embedding, template.local
    assert embedding is not None
    others = template.minutiae_from, template.quality, template.cosine_share, template.recalibrated
    used = used_minutiae(local, model.canvas)
    facts = [dataclasses.astuple(model.canvas), *others, *_packed_marks(local.minutiae, used)]
    text = json.dumps(facts, separators=(",", ":"), default=float).encode()
    minutiae = used / _ranges(model.canvas)
    for depth, step, fewest_bits in _PRECISIONS:
        points = _packed_fractions(minutiae, depth)
        field = _packed_field(local.mask.astype(bool), local.ridge_field, step)
        room = _MAX_BYTES - _HEADER.size - len(text) - len(points) - len(field) - _CHECKSUM_BYTES
        if (bits := min(_MOST_BITS, 8 * room // model.width)) >= fewest_bits:
            sizes = model.width, bits, len(minutiae), depth, len(text)
            head = _HEADER.pack(TEMPLATE_MAGIC, _VERSION, bytes.fromhex(model.digest), *sizes)
            body = head + text + _packed_vector(embedding, bits) + points + field
            return body + _checksum(body)
    raise InputError(
        f"A template holds {_MAX_BYTES:,} bytes, which is too few for the model {model}, with its "
        f"{model.width:,} values and its canvas of {model.canvas.size_px} px. Use 'fpvit embed' or "
        "a gallery."
    )


def _unpack(content: bytes, name: str, place: str) -> Template:
    """Verifies and decodes what `_pack` gave. Messages name `place`."""
    if not content.startswith(TEMPLATE_MAGIC):
        raise InputError(f"{place} is not an fpvit template, or its first bytes are damaged.")
    body = content[:-_CHECKSUM_BYTES]
    if not _HEADER.size < len(content) <= _MAX_BYTES or body + _checksum(body) != content:
        raise damaged(place, "it does not agree with its checksum", _REMEDY)
    if (version := content[len(TEMPLATE_MAGIC)]) > _VERSION:
        raise InputError(
            f"{place} has format version {version}, and this fpvit reads up to {_VERSION}. "
            "Upgrade fpvit."
        )
    try:
        with naming_damage(place, _REMEDY):
            return _decoded(body, name)
    except (struct.error, zlib.error, RecursionError) as error:
        raise damaged(place, error, _REMEDY) from error


def _decoded(body: bytes, name: str) -> Template:
    _, version, digest, width, bits, count, depth, length = _HEADER.unpack_from(body)
    if not _FEWEST_BITS <= bits <= _MOST_BITS or count > MOST_USED or depth not in (2, 3):
        raise ValueError("its header is out of range")
    ends = np.cumsum([_HEADER.size, length, math.ceil(width * bits / 8), 4 * depth * count])
    text, vector, points, field = map(body.__getitem__, map(slice, ends, [*ends[1:], None]))
    facts: list[Any] = json.loads(text)
    if version == 1:
        facts += [False, FAINT, 0]
    settings, minutiae_from, quality, share, recalibrated, *marks = facts
    names = [one.name for one in dataclasses.fields(CanvasSettings)]
    canvas = CanvasSettings.from_dict(dict(zip(names[: len(settings)], settings, strict=True)))
    mask, ridge_field = _unpacked_field(field, canvas.size_px // FIELD_CELL_PX)
    rows = _unpacked_fractions(points, depth).reshape(count, 4) * _ranges(canvas)
    minutiae = np.insert(rows, 3, _unpacked_kinds(count, *marks), axis=1).astype(np.float32)
    model = ModelIdentity(digest.hex(), width, canvas)
    # In release 0.1.0, only the weight of the cosine shows that a calibrated copy made a template.
    if model.name and share not in (None, packaged_calibration(model.name).cosine_share):
        recalibrated = True
    return Template(
        name,
        model,
        _unpacked_vector(vector, width, bits),
        Canvas(mask=mask.astype(np.uint8), ridge_field=ridge_field, minutiae=minutiae),
        str(minutiae_from),
        _up_to(100, quality),
        cosine_share=_up_to(1, share),
        recalibrated=bool(recalibrated),
    )


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "little")


def _up_to(most: float, value: float | None) -> float | None:
    if value is not None and not 0 <= value <= most:
        raise ValueError(f"{value} is out of range")
    return value


def _ranges(canvas: CanvasSettings) -> np.ndarray:
    """Returns the upper ends of a minutia's x, y, angle and quality."""
    return np.array([canvas.size_px, canvas.size_px, 2 * np.pi, 1])


def _packed_marks(rows: np.ndarray, used: np.ndarray) -> tuple[int, int]:
    """Returns the kind of a print's faint minutiae, and a number with a bit for each used one."""
    faint = rows[rows[:, 3] >= FAINT]
    is_faint = (used[:, None, :2] == faint[:, :2].astype(np.float32)).all(-1).any(1)
    return int(faint[:, 3].max(initial=FAINT)), sum(1 << int(n) for n in np.flatnonzero(is_faint))


def _unpacked_kinds(count: int, kind: int, bits: int) -> list[int]:
    if kind not in (FAINT, ON_TRACE) or not isinstance(bits, int):
        raise ValueError("the marks of its minutiae are out of range")
    return [kind if bits >> n & 1 else UNKNOWN for n in range(count)]


def _packed_fractions(values: np.ndarray, depth: int) -> bytes:
    """Encodes numbers from 0 to 1 in `depth` bytes each."""
    levels = np.floor(values * 256**depth).clip(0, 256**depth - 1).astype("<u4")
    return levels.reshape(-1, 1).view(np.uint8)[:, :depth].tobytes()


def _unpacked_fractions(content: bytes, depth: int) -> np.ndarray:
    levels = np.frombuffer(content, np.uint8).reshape(-1, depth) @ 256 ** np.arange(depth)
    return (levels + 0.5) / 256**depth


def _packed_vector(vector: np.ndarray, bits: int) -> bytes:
    """Rounds a unit vector to whole numbers. Their scale need not be stored, as its length is 1."""
    most = (1 << bits - 1) - 1
    levels = np.rint(vector.astype(np.float64) * most / np.abs(vector).max()).astype(int) + most
    return np.packbits(levels[:, None] >> np.arange(bits) & 1, bitorder="little").tobytes()


def _unpacked_vector(content: bytes, width: int, bits: int) -> np.ndarray:
    digits = np.unpackbits(np.frombuffer(content, np.uint8), bitorder="little")[: width * bits]
    values = digits.reshape(width, bits) @ (1 << np.arange(bits)) - ((1 << bits - 1) - 1)
    if not values.any():
        raise ValueError("its embedding is empty")
    return (values / np.linalg.norm(values)).astype(np.float32)


def _packed_field(mask: np.ndarray, ridge_field: np.ndarray, step: int) -> bytes:
    """Compresses the mask, and the ridge field within it after rounding to multiples of `step`.

    The field is smooth, so its differences down the columns and then along the rows are near zero.
    They wrap around at 256, as the angle does.
    """
    edges = np.diff(mask, axis=0, prepend=False)
    streams = [zlib.compress(np.packbits(edges).tobytes(), 9, -zlib.MAX_WBITS)]
    rounded = np.rint(ridge_field / step) * step
    angles, frequencies = (rounded[..., channel] for channel in _FIELD_CHANNELS)
    for values in (angles % 256, np.minimum(frequencies, 255)):
        down = np.zeros(mask.shape, np.uint8)
        down.T[mask.T] = np.diff(values.T[mask.T].astype(np.uint8), prepend=np.uint8(0))
        # The differences are noise, in which a search for repeats only wastes bits.
        coder = zlib.compressobj(9, wbits=-zlib.MAX_WBITS, memLevel=9, strategy=zlib.Z_HUFFMAN_ONLY)
        streams += coder.compress(np.diff(down[mask], prepend=np.uint8(0)).tobytes()), coder.flush()
    return b"".join(streams)


def _unpacked_field(content: bytes, side: int) -> tuple[np.ndarray, np.ndarray]:
    def next_stream(size: int) -> np.ndarray:
        nonlocal content
        decoder = zlib.decompressobj(-zlib.MAX_WBITS)
        values, content = decoder.decompress(content, size + 1), decoder.unused_data
        if len(values) != size or not decoder.eof:
            raise ValueError("its ridge field does not fit its canvas")
        return np.frombuffer(values, np.uint8)

    edges = np.unpackbits(next_stream(math.ceil(side * side / 8)), count=side * side)
    mask = np.logical_xor.accumulate(edges.reshape(side, side), axis=0)
    ridge_field = np.zeros((side, side, 3), np.uint8)
    for channel in _FIELD_CHANNELS:
        values = ridge_field[..., channel]
        values[mask] = np.cumsum(next_stream(int(mask.sum())), dtype=np.uint8)
        values.T[mask.T] = np.cumsum(values.T[mask.T], dtype=np.uint8)
    return mask, ridge_field
