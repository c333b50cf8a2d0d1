"""Writes the minutiae of many images, and their overlays."""

import functools
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Unpack

from fpvit.canvas.settings import CanvasSettings
from fpvit.errors import InputError, unknown
from fpvit.files.storage import StrPath, any_path, is_same_file, path_of, write_bytes
from fpvit.front_ends.interface import Print
from fpvit.inputs.fingerprints import find_sources
from fpvit.inputs.keywords import PrintOptions, takes_options
from fpvit.inputs.overlay import draw_overlay
from fpvit.inputs.sources import Tally, process_all
from fpvit.minutiae.formats import FORMATS
from fpvit.minutiae.points import Minutiae
from fpvit.scans.image_files import OVERLAY_SUFFIX
from fpvit.terminal import progress


@takes_options
def write_minutiae(
    paths: StrPath | Iterable[StrPath],
    out: StrPath,
    *,
    format: str = "xyt",
    overlay: bool = False,
    workers: int | None = None,
    **options: Unpack[PrintOptions],
) -> dict[str, Path]:
    """Writes a minutiae file for each print, in the pixels of its image.

    If your own `minutiae` are given, they are converted and drawn instead.

    Args:
        paths: One or more images, or folders of images.
        out: The folder for the files.
        format: The format to write: xyt, xyt-m1 or iso.
        overlay: Whether to draw the minutiae on each print as well, in NAME.overlay.png.
        workers: The number of processes. The default is as many as the cores and the job can use.

    Returns:
        The file that was written for each usable print, by name.
    """
    out, format = any_path(out), format.lower()
    writable = [name for name, known in FORMATS.items() if known.encode]
    if format not in writable:
        raise unknown("output format", format, writable)
    sources = find_sources(paths, options)
    minutiae = options.get("minutiae")
    if minutiae and str(any_path(minutiae).resolve()) == str(out.resolve()):
        raise InputError(f"Writing to {out} could overwrite your minutiae. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    tally, written = Tally(), {}
    outcomes = process_all(
        functools.partial(_encode, format, overlay), sources, CanvasSettings(), workers
    )
    for outcome in progress("minutiae", len(sources), "print", outcomes):
        tally.add(outcome)
        if outcome.product:
            for suffix, content in outcome.product.items():
                file = out / (outcome.name + suffix)
                if suffix != OVERLAY_SUFFIX:
                    _refuse_to_overwrite_own(file, content, path_of(outcome.path))
                write_bytes(file, content)
            written[outcome.name] = out / (outcome.name + FORMATS[format].suffixes[0])
    tally.report()
    return written


def _refuse_to_overwrite_own(file: Path, content: bytes, image: Path) -> None:
    """Refuses to change a minutiae file that lies beside its image, as it may be the user's."""
    beside = is_same_file(str(file.parent), str(image.parent))
    if beside and file.is_file() and file.read_bytes() != content:
        raise InputError(
            f"{file} lies beside its image and holds other minutiae. Choose another --out, or "
            "delete it."
        )


def _encode(format_name: str, overlay: bool, print_: Print, minutiae: Minutiae) -> dict[str, bytes]:
    """Returns the content of each file to write for one print, by the file's suffix."""
    chosen = FORMATS[format_name]
    assert chosen.encode
    in_file = minutiae.scaled(1 / print_.scale[0], 1 / print_.scale[1])
    ppi = print_.resolution.x_ppi, print_.resolution.y_ppi
    files = {chosen.suffixes[0]: chosen.encode(in_file, print_.file_size, ppi)}
    if overlay:
        picture = io.BytesIO()
        draw_overlay(print_, minutiae).save(picture, "PNG", compress_level=3)
        files[OVERLAY_SUFFIX] = picture.getvalue()
    return files
