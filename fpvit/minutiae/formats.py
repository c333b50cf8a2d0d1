"""Lists the minutiae file formats by name, and reads a file in any of them.

Coordinates in these files are pixels of the image file, at its own resolution.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fpvit.errors import InputError, unknown
from fpvit.files.storage import joined
from fpvit.minutiae import binary_formats, text_formats
from fpvit.minutiae.points import Minutiae
from fpvit.scans.image_files import walk

Size = tuple[int, int]  # A size is the width and then the height.


@dataclass(frozen=True)
class Format:
    """A format has its file suffixes, a reader and, if fpvit can write it, an encoder."""

    suffixes: tuple[str, ...]  # Written files get the first suffix.
    read: Callable[[Path, Size], Minutiae]
    encode: Callable[[Minutiae, Size, tuple[float, float]], bytes] | None = None


FORMATS = {
    "xyt": Format((".xyt",), text_formats.read_xyt, text_formats.encode_xyt),
    "xyt-m1": Format((".xyt",), text_formats.read_xyt_m1, text_formats.encode_xyt_m1),
    "iso": Format((".iso", ".ist", ".fmr"), binary_formats.read_iso, binary_formats.encode_iso),
    "ansi": Format((".ansi", ".ansi2004", ".378", ".fmr"), binary_formats.read_ansi),
    "mnt": Format((".mnt",), text_formats.read_mnt),
    "min": Format((".min",), text_formats.read_min),
}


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


def read_minutiae(path: Path, format_name: str | None, size: Size) -> Minutiae:
    """Reads a minutiae file, and checks it against the (width, height) of its image."""
    return require_inside(format_named(format_name).read(path, size), size, path)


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
        return joined(self._folder, name + self._suffix_of.get(name, self._suffix))
