"""Turns what a caller gives as prints into sources: files, folders, Pillow images and arrays."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from fpvit.errors import InputError
from fpvit.files.storage import StrPath, any_path, is_path, is_same_file
from fpvit.inputs.keywords import PrintOptions
from fpvit.inputs.sources import Source
from fpvit.minutiae.formats import MinutiaeFolder, format_named
from fpvit.minutiae.rows import from_iso_rows
from fpvit.scans.image_files import as_text, named_images, same_name
from fpvit.scans.in_memory import InMemory, is_one_image
from fpvit.scans.resolution import check_ppi


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """A fingerprint is an image, together with what you know about it.

    What it states overrules the keywords of the call that it is given to.

    Attributes:
        image: The path of an image, a Pillow image or an array.
        name: The name of the print in results. The default is the name of its file.
        ppi: The resolution of the image. It overrules the image's header.
        minutiae: Your own minutiae, as a file or as rows of x, y, angle and optionally quality.
            Rows follow ISO 19794-2: pixels of this image from its top left, degrees
            counter-clockwise, and a quality from 0 to 100.
        minutiae_format: The format of that file: xyt, xyt-m1, iso, ansi, mnt or min.
    """

    image: StrPath | Image.Image | ArrayLike
    _: KW_ONLY
    name: str | None = None
    ppi: float | None = None
    minutiae: StrPath | ArrayLike | None = None
    minutiae_format: str | None = None


OnePrint = StrPath | Image.Image | np.ndarray | Fingerprint
Prints = OnePrint | Iterable[OnePrint]

_log = logging.getLogger(__name__)


def find_sources(prints: Prints, options: PrintOptions | None = None) -> list[Source]:
    """Lists all the prints at once, and requires their names to differ."""
    return list(distinct(each_source(prints, options)))


def one_source(print_: OnePrint, name: str, options: PrintOptions | None = None) -> Source:
    """Returns the source of exactly one print. An image in memory that has no name gets `name`."""
    if not is_one_print(print_):
        given = f"{print_} is a folder" if is_path(print_) else f"{name} is not one image"
        raise InputError(f"{given}. Give one image here; 'score' takes many.")
    (source,) = each_source(print_, options)
    return source if source.named else replace(source, name=name)


def pair_of_sources(first: OnePrint, second: OnePrint, options: PrintOptions) -> list[Source]:
    """Returns the sources of two prints to compare. Their files may have the same name."""
    one, other = one_source(first, "first", options), one_source(second, "second", options)
    shared = one.minutiae_path and one.minutiae_path == other.minutiae_path
    if shared and one.path and other.path and not is_same_file(one.path, other.path):
        raise InputError(
            f"Both images would get the minutiae in {one.minutiae_path}. Give them "
            "different names, or use 'fpvit score' on a folder that holds both."
        )
    return [one, other]


def each_source(prints: Prints, options: PrintOptions | None = None) -> Iterator[Source]:
    """Yields a source for each print, and reads `prints` only as far as it is asked to.

    An image in memory that has no name is named by its position.
    """
    options = options or {}
    ppi, minutiae = options.get("ppi"), options.get("minutiae")
    minutiae_format = options.get("minutiae_format")
    check_ppi(ppi)
    if minutiae is not None and not is_path(minutiae):
        raise InputError(
            "minutiae= names a folder of files. Give the rows of one print as "
            "fpvit.Fingerprint(image, minutiae=rows)."
        )
    if minutiae_format and not minutiae:
        raise InputError("--minutiae-format needs --minutiae, the folder that holds the files.")
    own = MinutiaeFolder(any_path(minutiae), minutiae_format) if minutiae else None
    for position, source in enumerate(s for item in _items(prints) for s in _sources_of(item)):
        source = replace(source, name=source.name or str(position), ppi=source.ppi or ppi)
        if own and source.minutiae_from == "builtin":
            if not source.named:
                raise InputError(
                    "An image in memory needs a name to find its minutiae file by: "
                    "fpvit.Fingerprint(image, name=...)."
                )
            file = own.file_of(source.name)
            source = replace(source, minutiae_path=file, minutiae_format=minutiae_format)
        yield source


def distinct(sources: Iterable[Source]) -> Iterator[Source]:
    """Passes sources on, but refuses a name that comes twice, and an empty input."""
    seen: dict[str, str] = {}
    for source in sources:
        where = source.path or "an image in memory"
        if source.name in seen:
            raise same_name(source.name, seen[source.name], where)
        seen[source.name] = where
        yield source
    if not seen:
        raise InputError("No images were given.")


def listed_if_held(sources: Iterable[Source], prints: Prints) -> Iterable[Source]:
    """Lists the sources at once if the caller holds all the prints already.

    Mistakes then show before any work is done, and the progress bar knows its end. Any other
    iterable stays a stream, because it may make its images on demand or in one reused buffer.
    """
    held = isinstance(prints, list | tuple | set | str | np.ndarray)
    return list(sources) if held or not isinstance(prints, Iterable) else sources


def is_one_print(prints: Any) -> bool:
    """Tells a single print from a folder, a stack or a list of prints."""
    if is_path(prints):
        return not any_path(prints).is_dir()
    return isinstance(prints, Fingerprint) or _in_memory(prints) is not None


def _in_memory(item: Any) -> InMemory | None:
    """Returns the item as one image, or None. Arrays of numbers from any library count."""
    if isinstance(item, Image.Image):
        return item
    # The shape comes first, since a stack may be a lazy view of a file.
    if hasattr(item, "__array__") and is_one_image(getattr(item, "shape", ())):
        array = np.asarray(item)
        return array if array.dtype.kind in "biuf" else None
    return None


def _items(prints: Any) -> Iterable[Any]:
    """Returns `prints` as an iterable of items, even if it is a single one."""
    shape: tuple[int, ...] = getattr(prints, "shape", ())
    if len(shape) == 3 and shape[0] == 3 and np.array_equal(prints[0], prints[1]):
        _log.warning("This array is taken for three prints. If it is one, put its channels last.")
    many = isinstance(prints, Iterable) and not isinstance(prints, str | bytes)
    return prints if many and _in_memory(prints) is None else [prints]


def _sources_of(item: Any) -> Iterator[Source]:
    if isinstance(item, Fingerprint):
        yield _source_of_fingerprint(item)
    elif is_path(item):
        yield from (Source(name, path) for name, path in named_images(any_path(item)))
    elif (image := _in_memory(item)) is not None:
        yield Source("", "", image=image, named=False)
    else:
        shape = f" of shape {tuple(item.shape)}" if hasattr(item, "shape") else ""
        raise InputError(
            f"A print cannot be of type {type(item).__name__}{shape}. Give a path, a Pillow image, "
            "an array of height x width (x 3 for RGB), or an fpvit.Fingerprint."
        )


def _source_of_fingerprint(given: Fingerprint) -> Source:
    check_ppi(given.ppi)
    if is_path(given.image) and not is_one_print(given.image):
        raise InputError(f"{given.image!s} is a folder, and a Fingerprint takes one image.")
    (source,) = _sources_of(given.image)
    source = replace(source, ppi=given.ppi)
    if given.name is not None and str(given.name):
        source = replace(source, name=as_text(str(given.name)), named=True)
    if is_path(given.minutiae):
        format_named(given.minutiae_format)
        file = str(any_path(cast(StrPath, given.minutiae)))
        return replace(source, minutiae_path=file, minutiae_format=given.minutiae_format)
    if given.minutiae_format:
        raise InputError("minutiae_format is for a minutiae file. Rows are always as in ISO.")
    if given.minutiae is None:
        return source
    return replace(source, minutiae=from_iso_rows(cast(ArrayLike, given.minutiae)))
