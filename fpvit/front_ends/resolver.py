"""Turns what a caller gives as prints into sources: files, folders, bytes, images and arrays."""

import functools
import inspect
import logging
import textwrap
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, ParamSpec, TypedDict, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path, is_path, is_same_file
from fpvit.front_ends.sources import Source
from fpvit.prints import records
from fpvit.prints.files import (
    Held,
    RawSize,
    as_raw_size,
    as_text,
    checked_path,
    file_name_of,
    held_bytes,
    is_container,
    is_held,
    is_image,
    named_images,
    prints_in,
    same_name,
)
from fpvit.prints.minutiae import from_iso_rows
from fpvit.prints.minutiae_files import TRANSACTION, MinutiaeFolder, format_named
from fpvit.prints.records import as_label
from fpvit.prints.scans import (
    MAX_FILE_BYTES,
    InMemory,
    UnusableImage,
    check_ppi,
    file_bytes,
    is_one_image,
)

# Declares and documents, in one place, the keywords that many public functions share.

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class PrintOptions(TypedDict, total=False):
    """These options apply to all the prints of one call. A `Fingerprint` overrules them."""

    ppi: Annotated[float | None, "The resolution of the images. It overrules their headers."]
    minutiae: Annotated[
        StrPath | None,
        "A folder of your own minutiae files, named as the prints are. They take the place of "
        "the built-in extractor.",
    ]
    minutiae_format: Annotated[
        str | None,
        "The format of those files: xyt, xyt-m1, iso, ansi, an2, mnt or min. Without a folder, an2 "
        "means the minutiae in each print's own transaction.",
    ]
    position: Annotated[
        str | int | None,
        'The finger to take from a file that states positions, such as "right-thumb" or 1.',
    ]
    raw_size: Annotated[
        tuple[int, int] | str | None, "The width and height of raw sensor dumps, in pixels."
    ]
    allow_unusable: Annotated[
        bool,
        "Whether to accept, with a warning, prints that would be refused as too small, too faint, "
        "several fingers or not a fingerprint. They can match other fingers.",
    ]


def takes_options(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Makes `**options: Unpack[SomeOptions]` behave like keywords that were written out.

    Type checkers understand `Unpack`, but Python itself would accept any keyword and `help` would
    show none. This adds each option to the signature and to the docstring, and refuses all others.
    An option that is left out means None, or False if it is a flag.
    """
    signature = inspect.signature(function)
    *parameters, options = signature.parameters.values()
    (declared,) = typing.get_args(options.annotation)
    lines = ["Keyword Args:"]
    for name, hint in typing.get_type_hints(declared, include_extras=True).items():
        kind, meaning = typing.get_args(hint)
        default = False if kind is bool else None
        parameters.append(
            inspect.Parameter(name, options.KEYWORD_ONLY, default=default, annotation=kind)
        )
        lines += textwrap.wrap(f"    {name}: {meaning}", 92, subsequent_indent=" " * 8)
    known = {parameter.name for parameter in parameters}

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Result:
        if wrong := sorted(keywords.keys() - known):
            raise TypeError(
                f"{function.__qualname__}() got an unexpected keyword argument '{wrong[0]}'"
            )
        return function(*arguments, **keywords)

    vars(checked)["__signature__"] = signature.replace(parameters=parameters)
    checked.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *lines])
    return checked


# Makes a source of each print in a file that may hold several, and lets a user name one.


class Found(NamedTuple):
    """This is one print of a file, with the reason if it is plainly not of one finger."""

    source: Source
    refusal: str = ""


def split_position(given: StrPath) -> tuple[Path, str]:
    """Splits a path such as card.an2#right-thumb into the file and the label, which may be empty.

    A file or folder whose own name has a # in it wins.
    """
    path = checked_path(given)
    file, mark, position = str(path).rpartition("#")
    if not mark or not file or path.exists() or not any_path(file).is_file():
        return path, ""
    return any_path(file), records.as_label(position)


def prints_of(whole: Source, position: str = "", raw_size: RawSize | None = None) -> list[Found]:
    """Returns the prints of a file that have the wanted position, or all of them.

    If the file holds several, each one's label is added to its name after a #. There is always at
    least one result. It fails when it is read if the file is damaged or lacks the position.
    """
    if whole.image is not None or is_image(whole.path):
        return [Found(whole)]
    if not is_container(whole.file):
        return [Found(replace(whole, raw_size=raw_size))]
    try:
        stored = prints_in(file_bytes(whole.file))
    except UnusableImage:
        return [Found(whole)]
    found = []
    for label in records.chosen(list(stored), position):
        name = f"{whole.name}#{label}" if len(stored) > 1 else whole.name
        found.append(Found(replace(whole, name=name, part=label), stored[label].refusal))
    return found or [Found(replace(whole, part=position))]


def only_print(found: Sequence[Found]) -> Source:
    """Returns the one single finger among a file's prints, and asks which if there are more."""
    usable = [source for source, refusal in found if not refusal] or [found[0].source]
    if len(usable) > 1:
        path, label = usable[0].path, usable[0].part
        way = f"{path}#{label} or --position {label}" if path else f"position='{label}'"
        raise InputError(
            f"{path or 'The file'} holds several fingers: "
            f"{', '.join(source.part for source in usable)}. Say which one is meant, as in {way}."
        )
    return usable[0]


# Turns what a caller gives as prints into sources: files, folders, bytes, images and arrays.


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """A fingerprint is an image, together with what you know about it.

    What it states overrules the keywords of the call that it is given to.

    Attributes:
        image: A file, as its path, its bytes or an open file, or else a Pillow image or an array.
        name: The name of the print in results. The default is the name of its file.
        ppi: The resolution of the image. It overrules the image's header.
        minutiae: Your own minutiae, as a file in any of those three ways, or as rows of x, y,
            angle and optionally quality. Rows follow ISO 19794-2: pixels of this image from its
            top left, degrees counter-clockwise, and a quality from 0 to 100.
        minutiae_format: The format of that file: xyt, xyt-m1, iso, ansi, an2, mnt or min. Without
            a file, an2 means the minutiae in the image's own transaction.
        position: The finger to take from a file that states positions, such as "right-thumb" or
            its code 1.
        raw_size: The width and height in pixels, if the file is a raw sensor dump.
        allow_unusable: Whether to accept this print even if screening would refuse it.
    """

    image: StrPath | Held | Image.Image | ArrayLike
    _: KW_ONLY
    name: str | None = None
    ppi: float | None = None
    minutiae: StrPath | Held | ArrayLike | None = None
    minutiae_format: str | None = None
    position: str | int | None = None
    raw_size: tuple[int, int] | str | None = None
    allow_unusable: bool | None = None


OnePrint = StrPath | Held | Image.Image | np.ndarray | Fingerprint
Prints = OnePrint | Iterable[OnePrint]

_log = logging.getLogger(__name__)


def find_sources(prints: Prints, options: PrintOptions | None = None) -> list[Source]:
    """Lists all the prints at once, and requires their names to differ."""
    return list(distinct(each_source(prints, options)))


def one_source(print_: OnePrint, name: str, options: PrintOptions | None = None) -> Source:
    """Returns the source of exactly one print. An image in memory that has no name gets `name`."""
    if not is_one_print(print_):
        given = f"{print_!s} is a folder" if is_path(print_) else f"{name} is not one image"
        raise InputError(f"{given}. Give one image here; 'score' takes many.")
    source = only_print(list(_each_print(print_, options or {})))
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

    An image in memory that has no name is named by its place among the prints.
    """
    return (found.source for found in _each_print(prints, options or {}))


def _each_print(prints: Prints, options: PrintOptions) -> Iterator[Found]:
    minutiae, minutiae_format = options.get("minutiae"), options.get("minutiae_format")
    check_ppi(options.get("ppi"))
    if minutiae is not None and not is_path(minutiae):
        raise InputError(
            "minutiae= names a folder of files. Give the minutiae of one print as "
            "fpvit.Fingerprint(image, minutiae=...)."
        )
    if minutiae_format and not minutiae and minutiae_format.lower() != TRANSACTION:
        raise InputError("--minutiae-format needs --minutiae, the folder that holds the files.")
    own = MinutiaeFolder(checked_path(minutiae), minutiae_format) if minutiae else None
    found = (one for item in items_of(prints) for one in _prints_of_item(item, options))
    for number, (source, refusal) in enumerate(found):
        if not source.named:  # Its name so far is only its label, if its file has several prints.
            source = replace(source, name=f"{number}{source.name}")
        if minutiae_format and source.minutiae_from == "builtin":
            if own and not source.named:
                raise InputError(
                    "An image in memory needs a name to find its minutiae file by: "
                    "fpvit.Fingerprint(image, name=...)."
                )
            file = own.file_of(source.name) if own else None
            source = replace(source, minutiae_path=file, minutiae_format=minutiae_format)
        yield Found(source, refusal)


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


def listed_if_held(sources: Iterable[Source], prints: object) -> Iterable[Source]:
    """Lists the sources at once if the caller holds all the prints already.

    Mistakes then show before any work is done, and the progress bar knows its end. Any other
    iterable stays a stream, because it may make its images on demand or in one reused buffer.
    """
    held = isinstance(prints, list | tuple | set | str | np.ndarray) or is_held(prints)
    return list(sources) if held or not isinstance(prints, Iterable) else sources


def is_one_print(prints: Any) -> bool:
    """Tells a single image or file from a folder, a stack or a list. No file is read."""
    if is_path(prints):
        return not checked_path(prints).is_dir()
    return isinstance(prints, Fingerprint) or is_held(prints) or _in_memory(prints) is not None


def _in_memory(item: Any) -> InMemory | None:
    """Returns the item as one image, or None. Arrays of numbers from any library count."""
    if isinstance(item, Image.Image):
        return item
    # The shape comes first, since a stack may be a lazy view of a file.
    if hasattr(item, "__array__") and is_one_image(getattr(item, "shape", ())):
        array = np.asarray(item)
        return array if array.dtype.kind in "biuf" else None
    return None


def items_of(prints: Any) -> Iterable[Any]:
    """Returns `prints` as an iterable of items, even if it is a single one."""
    shape: tuple[int, ...] = getattr(prints, "shape", ())
    if len(shape) == 3 and shape[0] == 3 and np.array_equal(prints[0], prints[1]):
        _log.warning("This array is taken for three prints. If it is one, put its channels last.")
    many = isinstance(prints, Iterable) and not isinstance(prints, str) and not is_held(prints)
    return prints if many and _in_memory(prints) is None else [prints]


def _prints_of_item(item: Any, options: PrintOptions) -> Iterator[Found]:
    """Yields the prints of one item, with all that the item and the options say about them."""
    given = item if isinstance(item, Fingerprint) else Fingerprint(item)
    check_ppi(given.ppi)
    image: Any = given.image
    position = as_label(options.get("position") if given.position is None else given.position)
    raw_size = as_raw_size(options.get("raw_size") if given.raw_size is None else given.raw_size)
    allow = options.get("allow_unusable") if given.allow_unusable is None else given.allow_unusable
    if is_path(image):
        image, label = split_position(image)
        position = label or position
        if given is item and image.is_dir():
            raise InputError(f"{image} is a folder, and a Fingerprint takes one image.")
    for whole in _files_of(image, with_raw=raw_size is not None):
        whole = replace(whole, ppi=given.ppi or options.get("ppi"), allow_unusable=bool(allow))
        if given.name is not None and str(given.name):
            whole = replace(whole, name=as_text(str(given.name)), named=True)
        found = prints_of(_with_minutiae(whole, given), position, raw_size)
        yield from found if given.minutiae is None else [Found(only_print(found))]


def _files_of(item: Any, with_raw: bool) -> Iterator[Source]:
    """Yields a source for each file or image of an item. A file may still hold several prints."""
    if is_path(item):
        yield from (Source(name, path) for name, path in named_images(item, with_raw))
    elif (image := _in_memory(item)) is not None:
        yield Source("", "", image=image, named=False)
    elif is_held(item):
        name = as_text(Path(file_name_of(item)).stem)
        yield Source(name, "", named=bool(name), content=held_bytes(item, MAX_FILE_BYTES))
    else:
        shape = f" of shape {tuple(item.shape)}" if hasattr(item, "shape") else ""
        raise InputError(
            f"A print cannot be of type {type(item).__name__}{shape}. Give a path, bytes, an open "
            "file, a Pillow image, an array of height x width (x 3 for RGB), or an "
            "fpvit.Fingerprint."
        )


def _with_minutiae(source: Source, given: Fingerprint) -> Source:
    """Adds a fingerprint's own minutiae, if it has any, to its source."""
    minutiae, name = given.minutiae, given.minutiae_format
    if is_path(minutiae):
        format_named(name)
        file = str(checked_path(cast(StrPath, minutiae)))
        return replace(source, minutiae_path=file, minutiae_format=name)
    if is_held(minutiae):
        content = held_bytes(minutiae, format_named(name).max_bytes)
        return replace(source, minutiae_content=content, minutiae_format=name)
    if name and (minutiae is not None or name.lower() != TRANSACTION):
        raise InputError("minutiae_format is for a minutiae file. Rows are always as in ISO.")
    if minutiae is None:
        return replace(source, minutiae_format=name)
    return replace(source, minutiae=from_iso_rows(cast(ArrayLike, minutiae)))
