"""Finds the files that hold prints, and reads a print from any kind of them.

A file may come as a path, as bytes or as an open file. It may be an image, a raw sensor dump, or a
container that states finger positions and may hold several prints.
"""

import functools
import logging
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeGuard

import numpy as np

from fpvit.base.errors import InputError
from fpvit.base.storage import (
    Stamp,
    StrPath,
    any_path,
    is_remote,
    join_path,
    objects_below,
    path_of,
)
from fpvit.prints import records, standards
from fpvit.prints.records import StoredPrint, require_few_prints
from fpvit.prints.scans import (
    MAX_FILE_BYTES,
    Scan,
    UnknownFormat,
    UnusableImage,
    file_bytes,
    require_small_enough,
)

# A held file is one that the caller gives without a path.
Held = bytes | bytearray | memoryview | IO[bytes]

_LONGEST_NAME, _LONGEST_PATH = 255, 4096
_BASE64 = re.compile(r"[\w+/\r\n-]+=*\s*", re.ASCII)
_DATA_URI = re.compile(r"data:[\w/+.;=-]*,")
# These are the first bytes of the formats that we read, in base64.
_ENCODED_STARTS = (
    *("iVBORw0K", "/9j/", "SUkq", "TU0A", "Qk", "UDU", "AAAADGpQ", "/0//U", "/6D/"),
    *("RklSA", "Rk1SA", "MS4w", "RlBWV"),
)

RawSize = tuple[int, int]  # This is the width and then the height.

TEMPLATE_SUFFIX, TEMPLATE_MAGIC = ".fpt", b"FPVT"

# fpvit gives its own pictures these endings, and they may lie beside the prints that they show.
OVERLAY_SUFFIX, EXPLAINED_SUFFIX = OWN_PICTURES = (".overlay.png", ".explained.png")
_HIDDEN_FOLDERS = (".", "__MACOSX")
_ENCRYPTED = 1  # This is a flag of each file in a zip file.

_log = logging.getLogger(__name__)


def is_held(item: object) -> TypeGuard[Held]:
    """Tells whether `item` is the content of a file, or an open file."""
    return isinstance(item, bytes | bytearray | memoryview) or callable(getattr(item, "read", None))


def held_bytes(held: Held, max_bytes: int) -> bytes:
    """Returns a copy of the bytes, or the rest of an open file, which is left open.

    It stops at `max_bytes` + 1, so that an endless stream ends and its reader can refuse it.
    """
    if isinstance(held, bytes):
        return held
    if isinstance(held, bytearray | memoryview):
        return bytes(held)
    pieces, left = [], max_bytes + 1
    try:
        while left > 0 and (piece := held.read(min(left, 1 << 20))):
            pieces.append(piece.encode() if isinstance(piece, str) else piece)
            left -= len(piece)
    except UnicodeError:
        raise InputError("The file is open as text. Open it with the mode 'rb'.") from None
    except (ValueError, OSError) as error:
        raise InputError(f"The open file cannot be read ({error}).") from error
    return b"".join(pieces)


def file_name_of(held: Any) -> str:
    """Returns the path that an open file came from, or empty text if it has none."""
    # The `name` of an upload is often that of its form field, which many prints would share.
    name = getattr(held, "name", None)
    return name if isinstance(name, str) and os.path.isfile(name) else ""


def _is_encoded(text: str) -> bool:
    """Tells whether text is a file in base64 or a data URI."""
    if _DATA_URI.match(text):
        return True
    return len(text) > 100 and text.startswith(_ENCODED_STARTS) and bool(_BASE64.fullmatch(text))


def checked_path(given: StrPath) -> Path:
    """Returns the path of a user's file. It refuses, without quoting it, text that is no path."""
    text = str(given)
    too_long = len(text) > _LONGEST_PATH or max(map(len, text.split("/"))) > _LONGEST_NAME
    if (_is_encoded(text) or (too_long and _BASE64.fullmatch(text))) and not os.path.exists(text):
        raise InputError(
            f"Base64 text of {len(text):,} characters was given in place of a path. Decode it "
            "first, as with base64.b64decode, and give the bytes or a file that holds them."
        )
    if "\0" in text or (too_long and "://" not in text[:10]):
        raise InputError(
            f"Text of {len(text):,} characters was given that cannot be a path. Give the content "
            "of a file as bytes."
        )
    return any_path(given)


def as_raw_size(given: Any) -> RawSize | None:
    """Checks a size that a user gave as (width, height), or as text such as "332x533"."""
    if given is None:
        return None
    text = "x".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
    sides = re.fullmatch(r"\s*([1-9][0-9]{0,8})\s*[xX,*\u00d7]\s*([1-9][0-9]{0,8})\s*", text)
    if not sides:
        raise InputError(
            f"The raw size must be a width and a height in pixels, such as 332x533, not "
            f"'{text[:40]}'."
        )
    try:
        require_small_enough(int(sides[1]), int(sides[2]))
    except UnusableImage as error:
        raise InputError(f"The raw size is too large: {error}.") from None
    return int(sides[1]), int(sides[2])


def _fits(data: bytes, size: RawSize | None) -> bool:
    """Tells whether `data` has 4, 8 or 16 bits for each pixel of this size."""
    return size is not None and len(data) in _raw_bits(size)


def _raw_bits(size: RawSize) -> dict[int, int]:
    """Maps each length that a dump of this size can have to the bits of its pixels."""
    return {(size[0] * size[1] * bits + 7) // 8: bits for bits in (4, 8, 16)}


def _raw_prints(data: bytes, size: RawSize | None) -> list[StoredPrint]:
    """Returns the one print of a dump that fits the size.

    Two bytes a pixel are little-endian. Of two pixels in a byte, the left one has the high bits.
    """
    assert size is not None
    (width, height), bits = size, _raw_bits(size)[len(data)]
    stored = StoredPrint(memoryview(data), "packed" if bits == 4 else "sensor", size, bits)
    # The byte count cannot reveal swapped sides. Neighbouring rows of a print are alike, though.
    values = stored.decode().grey.ravel()[: 1 << 20]
    if len(values) > 2 * max(size):
        as_given, swapped = (np.abs(values[side:] - values[:-side]).mean() for side in size)
        if as_given > 1.5 * swapped:
            raise UnusableImage(
                f"its rows do not line up at {width} x {height} px. The width comes first, so "
                f"try --raw-size {height}x{width}"
            )
    return [stored]


@dataclass(frozen=True)
class Reader:
    """A reader recognises one kind of file by its content, and lists the prints in it."""

    title: str
    suffixes: tuple[str, ...]  # These only decide which files of a folder are looked at.
    recognises: Callable[[bytes, RawSize | None], object]
    prints: Callable[[bytes, RawSize | None], list[StoredPrint]]
    has_positions: bool = False  # Such a file is a container, and may hold several prints.


# The first reader that recognises a file reads it.
READERS = {
    "transaction": Reader(
        "ANSI/NIST-ITL transaction",
        (".an2", ".an2k", ".eft", ".ebts", ".nist", ".nst"),
        lambda data, _: standards.START.match(data),
        lambda data, _: standards.transaction_prints(data),
        has_positions=True,
    ),
    "iso": Reader(
        "ISO 19794-4 or ANSI 381 record",
        (".fir", ".iso"),
        lambda data, _: data.startswith(standards.MAGIC),
        lambda data, _: standards.iso_prints(data),
        has_positions=True,
    ),
    "raw": Reader("raw sensor dump", (".raw", ".gray"), _fits, _raw_prints),
    "image": Reader(
        "image",
        (
            *(".png", ".tif", ".tiff", ".bmp", ".jpg", ".jpeg", ".jfif"),
            *(".pgm", ".ppm", ".pnm", ".jp2", ".j2k", ".j2c", ".wsq"),
        ),
        lambda *_: True,
        lambda data, _: [StoredPrint(memoryview(data))],
    ),
}


IMAGE_SUFFIXES = frozenset(READERS["image"].suffixes)
CONTAINER_SUFFIXES = frozenset(
    suffix for reader in READERS.values() if reader.has_positions for suffix in reader.suffixes
)
RAW_SUFFIXES = frozenset(READERS["raw"].suffixes)
_SUFFIXES = IMAGE_SUFFIXES | CONTAINER_SUFFIXES | RAW_SUFFIXES


def read_print(file: Path | bytes, part: str = "", raw_size: RawSize | None = None) -> Scan:
    """Reads the print with the label `part`, or else the only print of a file.

    Raises:
        UnusableImage: There is no such print, or it cannot be decoded.
    """
    data = file_bytes(file)
    prints = prints_in(data, raw_size)
    if not prints:
        others = standards.unread_records(data) if standards.START.match(data) else ""
        raise UnusableImage(f"the {reader_of(data).title} holds no finger image{others}")
    if part and part not in prints:
        raise UnusableImage(f"the file holds no {part}. It holds {', '.join(prints)}")
    if not part and len(prints) > 1:
        raise UnusableImage(
            f"the file holds several fingers, but is named as one image. Give it the extension "
            f"{reader_of(data).suffixes[0]}"
        )
    try:
        return prints[part or next(iter(prints))].decode()
    except UnknownFormat as error:
        raise UnusableImage(_what_it_is(data, raw_size, str(error))) from None


def prints_in(data: bytes, raw_size: RawSize | None = None) -> dict[str, StoredPrint]:
    """Returns the prints of a file by their labels. Nothing is decoded yet."""
    prints = reader_of(data, raw_size).prints(data, raw_size)
    require_few_prints(len(prints))
    names = [records.name_of(one.position, bool(one.outline)) for one in prints]
    return dict(zip(records.numbered(names), prints, strict=True))


def reader_of(data: bytes, raw_size: RawSize | None = None) -> Reader:
    """Returns the reader of a file's content."""
    return next(reader for reader in READERS.values() if reader.recognises(data, raw_size))


def is_container(file: Path | bytes) -> bool:
    """Tells by its first bytes whether a file is of a kind that states finger positions."""
    if isinstance(file, bytes):
        return reader_of(file).has_positions
    try:
        with file.open("rb") as opened:
            return reader_of(opened.read(16)).has_positions
    except OSError:
        return False  # The reason is given when the print is read.


def _what_it_is(data: bytes, raw_size: RawSize | None, no_image: str) -> str:
    """Explains why no reader could decode a file."""
    if is_container(data):
        return f"what the {reader_of(data).title} holds is {no_image}"
    if not data:
        return f"{no_image}, since it is empty. If it is an open file, go back to its start first"
    if data.startswith(b"FMR\0"):
        return "the file holds minutiae and no image"
    if data.startswith(TEMPLATE_MAGIC):
        return "the file is a template of fpvit, which holds no image"
    if _is_encoded(data[:1000].decode("latin-1")):
        return "the file holds base64 text. Decode it first"
    if raw_size:
        width, height = raw_size
        return (
            f"the file has {len(data):,} bytes, but {width} x {height} raw pixels need "
            f"{width * height:,}, or half that at 4 bits and twice at 16. Check --raw-size"
        )
    return f"{no_image}, or an ANSI/NIST or ISO 19794-4 file. Raw pixels need --raw-size"


def is_image(path: str) -> bool:
    """Tells by its name whether a file is an image, other than one that fpvit drew."""
    return suffix_of(path) in IMAGE_SUFFIXES and not path.endswith(OWN_PICTURES)


def suffix_of(path: str) -> str:
    """Returns the extension of a file in lower case."""
    return os.path.splitext(path)[1].lower()


def print_files(folder: Path, files: Sequence[str], with_raw: bool = False) -> list[str]:
    """Picks the files that hold prints among those of a folder, and keeps their order.

    An image wins over another file of its name, since that is usually its minutiae or its origin.
    Agencies have many extensions of their own, so if no file has a known one, the first file with
    each extension is asked whether it is a container.
    """
    images = {os.path.splitext(file)[0] for file in files if is_image(file)}

    def holds_prints(file: str) -> bool:
        suffix = suffix_of(file)
        if suffix not in CONTAINER_SUFFIXES and not (with_raw and suffix in RAW_SUFFIXES):
            return is_image(file)
        if os.path.splitext(file)[0] in images:
            if suffix != ".iso":
                _log.warning("skipped %s: an image has the same name", join_path(folder, file))
            return False
        # Minutiae templates have this extension too.
        return suffix != ".iso" or is_container(folder / file)

    if found := list(filter(holds_prints, files)):
        return found
    first = {suffix_of(file): file for file in reversed(files)}
    paths = [folder / file for file in first.values()]
    suffixes = {suffix_of(path.name) for path in paths if path.is_file() and is_container(path)}
    return [file for file in files if suffix_of(file) in suffixes]


def zipped_files(archive: Path) -> dict[str, Stamp]:
    """Maps the files of a zip file that `walk` would yield to their sizes and checksums."""
    try:
        with archive.open("rb") as file, zipfile.ZipFile(file) as opened:
            members = opened.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise InputError(f"{archive} is no zip file, or is cut short. Download it again.") from None
    if any(member.flag_bits & _ENCRYPTED for member in members):
        raise InputError(f"{archive} has a password. Unpack it first, and give the folder.")
    stamps = {member.filename: (member.file_size, member.CRC) for member in members}
    if odd := [name for name in stamps if re.search(r"(^|/)\.{0,2}/|\\", name)]:
        raise InputError(f"{archive} has the odd path {odd[0]!r}. Unpack it, and give the folder.")
    return {name: stamps[name] for name in _in_walking_order(stamps)}


def zipped_bytes(archive: str, member: str) -> bytes:
    """Returns the content of one file of a zip file, and refuses one that is too large."""
    try:
        path = path_of(archive)
        status = path.stat()
        opened = _open_zip(archive, status.st_size, status.st_mtime)
        if opened.getinfo(member).file_size <= MAX_FILE_BYTES:
            return opened.read(member)
    except NotImplementedError:
        raise UnusableImage("fpvit does not read its zip compression. Unpack it first") from None
    except Exception as error:  # Each method of compression has errors of its own.
        raise UnusableImage(f"the zip file is damaged or unreadable ({error})") from error
    raise UnusableImage(f"the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")


@functools.lru_cache(maxsize=2)
def _open_zip(archive: str, *stamp: float) -> zipfile.ZipFile:
    """Keeps a zip file open until it changes, since its index takes longer to read than a print."""
    return zipfile.ZipFile(path_of(archive).open("rb") if is_remote(archive) else archive)


def as_text(name: str) -> str:
    """Spells the bytes of a file name that are not UTF-8 as a URL does, so it can be stored."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 0xFF:02X}", name)


def without_image_suffix(path: str) -> str:
    """Turns a path into a print's name, which has forward slashes and no image extension."""
    path = as_text(path).replace("\\", "/").removeprefix("./")
    is_print = suffix_of(path) in _SUFFIXES and not path.endswith(OWN_PICTURES)
    return os.path.splitext(path)[0] if is_print else path


def walk(folder: Path, stamps: dict[str, Stamp] | None = None) -> Iterator[str]:
    """Yields the relative path of every file below `folder` that is not hidden, in a fixed order.

    On a disk, each linked folder is followed once. A bucket is listed in bulk, and the stamps from
    that listing are added to `stamps`.
    """
    if not is_remote(folder):
        return _walk_disk(folder)
    objects = objects_below(folder)
    if stamps is not None:
        stamps.update(objects)
    start = len(str(folder).rstrip("/")) + 1
    return _in_walking_order(url[start:] for url in objects)


def _in_walking_order(paths: Iterable[str]) -> Iterator[str]:
    """Leaves out hidden files, and puts a folder's files before its folders, as on a disk."""
    for *folders, name in sorted((p.split("/") for p in paths), key=lambda p: (p[:-1], p[-1])):
        is_hidden = name.startswith(".") or any(one.startswith(_HIDDEN_FOLDERS) for one in folders)
        if name and not is_hidden:
            yield "/".join([*folders, name])


def _walk_disk(folder: Path) -> Iterator[str]:
    def fail(error: OSError) -> None:
        if Path(error.filename) == folder:
            raise error
        _log.warning("skipped the folder %s: %s", error.filename, error.strerror)

    visited = set()
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(_HIDDEN_FOLDERS))
        below = Path(parent).relative_to(folder)
        yield from ((below / name).as_posix() for name in sorted(files) if not name.startswith("."))


def same_name(name: str, first: object, second: object) -> InputError:
    """Returns the error for two images that would have the same name."""
    return InputError(
        f"{first} and {second} would both be named '{name}'. Remove or rename one, or give a "
        "folder that holds both in different subfolders."
    )
