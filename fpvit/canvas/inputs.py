"""Turns what a caller gives as prints into sources: files, folders, Pillow images and arrays."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from fpvit.canvas.sources import Source
from fpvit.errors import InputError
from fpvit.minutiae.formats import MinutiaeFolder, format_named
from fpvit.minutiae.rows import from_iso_rows
from fpvit.prints.arrays import InMemory, is_one_image
from fpvit.prints.files import as_text, named_images, same_name
from fpvit.prints.resolution import check_ppi
from fpvit.storage import StrPath, any_path, is_path


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """An image, with what you know about it.

    `minutiae` is a file in `minutiae_format`, or rows of x, y, angle and optionally quality, as in
    ISO 19794-2: pixels of this image from its top left, degrees counter-clockwise, and 0 to 100.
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


def find_sources(
    prints: Prints,
    ppi: float | None = None,
    minutiae: StrPath | None = None,
    minutiae_format: str | None = None,
) -> list[Source]:
    """All at once, with distinct names. `minutiae` is a folder of the user's own files."""
    return list(distinct(each_source(prints, ppi, minutiae, minutiae_format)))


def one_source(
    print_: OnePrint,
    name: str,
    ppi: float | None = None,
    minutiae: StrPath | None = None,
    minutiae_format: str | None = None,
) -> Source:
    """`name` is for an image in memory that has none."""
    if not is_one_print(print_):
        given = f"{print_} is a folder" if is_path(print_) else f"{name} is not one image"
        raise InputError(f"{given}. Give one image here; 'score' takes many.")
    (source,) = each_source(print_, ppi, minutiae, minutiae_format)
    return source if source.named else replace(source, name=name)


def each_source(
    prints: Prints,
    ppi: float | None = None,
    minutiae: StrPath | None = None,
    minutiae_format: str | None = None,
) -> Iterator[Source]:
    """Reads `prints` only as far as it is asked to. A nameless image is named by its position."""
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
    """Refuses a name that comes twice, and no print at all."""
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
    """A list shows its mistakes before any work, and gives progress an end.

    Any other iterable may make its images on demand, or in one buffer, whatever length it states.
    """
    held = isinstance(prints, list | tuple | set | str | np.ndarray)
    return list(sources) if held or not isinstance(prints, Iterable) else sources


def is_one_print(prints: Any) -> bool:
    if is_path(prints):
        return not any_path(prints).is_dir()
    return isinstance(prints, Fingerprint) or _in_memory(prints) is not None


def _in_memory(item: Any) -> InMemory | None:
    """One image. The arrays of other libraries count, but not a column of file names."""
    if isinstance(item, Image.Image):
        return item
    # The shape comes first, since a stack may be a lazy view of a file.
    if hasattr(item, "__array__") and is_one_image(getattr(item, "shape", ())):
        array = np.asarray(item)
        return array if array.dtype.kind in "biuf" else None
    return None


def _items(prints: Any) -> Iterable[Any]:
    shape: tuple[int, ...] = getattr(prints, "shape", ())
    if len(shape) == 3 and shape[0] == 3 and np.array_equal(prints[0], prints[1]):
        _log.warning("This array is taken for three prints. If it is one, put its channels last.")
    many = isinstance(prints, Iterable) and not isinstance(prints, str | bytes)
    return prints if many and _in_memory(prints) is None else [prints]


def _sources_of(item: Any) -> Iterator[Source]:
    if isinstance(item, Fingerprint):
        yield _described(item)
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


def _described(given: Fingerprint) -> Source:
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
