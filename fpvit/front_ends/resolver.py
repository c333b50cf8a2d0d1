"""Turns whatever a caller gives as prints into sources. Every print comes in this way.

A print may be a path, a folder, bytes, an open file, an image in memory or a `Fingerprint`. Where a
caller asks for `any_kind`, it may also be a template, or a minutiae file that has no image. Those
are only recognised here, and `inference.extraction` decodes them.
"""

import contextlib
import functools
import inspect
import itertools
import logging
import os
import re
import textwrap
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, ParamSpec, TypedDict, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from fpvit.base.arguments import checked
from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path, is_path, is_same_file, join_path, path_of
from fpvit.front_ends.sources import IMAGE, MINUTIAE_FILE, TEMPLATE, BaseTemplate, Source
from fpvit.prints import files, minutiae_records, records, scans, standards
from fpvit.prints.files import Held, RawSize, as_raw_size, as_text, is_held, is_image, suffix_of
from fpvit.prints.minutiae import from_iso_rows
from fpvit.prints.minutiae_files import FORMATS, TRANSACTION, MinutiaeFolder, format_named
from fpvit.prints.records import as_label
from fpvit.prints.scans import InMemory, UnusableImage

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_HEAD_BYTES = 64
_XYT_START = re.compile(rb"(\xef\xbb\xbf)?\s{0,9}\d{1,5}[ \t]+\d{1,5}[ \t]+\d")
_TEXT_SUFFIXES = (".xyt", ".mnt", ".min")
_NEEDS_FOLDER = "--minutiae-format needs --minutiae, the folder that holds the files."

_log = logging.getLogger(__name__)


class PrintOptions(TypedDict, total=False):
    """These options apply to all the prints of one call. A `Fingerprint` overrules them."""

    ppi: Annotated[float | None, "The resolution of the images. It overrules their headers."]
    minutiae: Annotated[
        StrPath | None,
        "A folder of your own minutiae files, named as the prints are. They take the place of "
        "the built-in extractor. For one print's, give Fingerprint(image, minutiae=...).",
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
    def call(*arguments: Any, **keywords: Any) -> Result:
        if wrong := sorted(keywords.keys() - known):
            raise TypeError(
                f"{function.__qualname__}() got an unexpected keyword argument '{wrong[0]}'"
            )
        return function(*arguments, **keywords)

    vars(call)["__signature__"] = signature.replace(parameters=parameters)
    call.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *lines])
    return call


@checked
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
    name: str | int | None = None
    ppi: float | None = None
    minutiae: StrPath | Held | ArrayLike | None = None
    minutiae_format: str | None = None
    position: str | int | None = None
    raw_size: tuple[int, int] | str | None = None
    allow_unusable: bool | None = None


OnePrint = StrPath | Held | Image.Image | np.ndarray | Fingerprint | BaseTemplate
Prints = OnePrint | Iterable[OnePrint]


class Found(NamedTuple):
    """This is one print of a file, with the reason if it is plainly not of one finger."""

    source: Source
    refusal: str = ""


def each_source(
    prints: Prints, options: PrintOptions | None = None, *, any_kind: bool = False
) -> Iterator[Source]:
    """Yields a source for each print, and reads `prints` only as far as it is asked to.

    A print in memory that has no name is named by its place among the prints.
    """
    is_format_unused = _is_format_without_folder(options or {})
    if is_format_unused and not any_kind:
        raise InputError(_NEEDS_FOLDER)
    for source, _ in _each_print(prints, options or {}, any_kind):
        if source.kind == MINUTIAE_FILE:
            is_format_unused = False
        # A stream is worked on as it comes, so its mistake must show before its first image.
        if is_format_unused and source.kind == IMAGE and isinstance(prints, Iterator):
            break
        yield source
    if is_format_unused:
        raise InputError(_NEEDS_FOLDER)


def find_sources(prints: Prints, options: PrintOptions | None = None) -> list[Source]:
    """Lists all the images at once, and requires their names to differ."""
    return list(distinct(each_source(prints, options)))


def one_source(
    print_: OnePrint, name: str, options: PrintOptions | None = None, *, any_kind: bool = False
) -> Source:
    """Returns the source of exactly one print. A print in memory that has no name gets `name`."""
    if not is_one_print(print_):
        given = f"{print_!s} is a folder" if is_path(print_) else f"{name} is not one image"
        raise InputError(f"{given}. Give one image here; 'score' takes many.")
    source = _only_print(list(_each_print(print_, options or {}, any_kind)))
    return source if source.named else replace(source, name=name)


def pair_of_sources(first: OnePrint, second: OnePrint, options: PrintOptions) -> list[Source]:
    """Returns the sources of two prints of any kind to compare. Their names may be the same."""
    one = one_source(first, "first", options, any_kind=True)
    other = one_source(second, "second", options, any_kind=True)
    if one.kind == other.kind == IMAGE and _is_format_without_folder(options):
        raise InputError(_NEEDS_FOLDER)
    shared = one.minutiae_path and one.minutiae_path == other.minutiae_path
    if shared and one.path and other.path and not is_same_file(one.path, other.path):
        raise InputError(
            f"Both images would get the minutiae in {one.minutiae_path}. Give them "
            "different names, or use 'fpvit score' on a folder that holds both."
        )
    return [one, other]


def distinct(sources: Iterable[Source]) -> Iterator[Source]:
    """Passes sources on, but refuses a name that comes twice, and an empty input."""
    seen: dict[str, str] = {}
    for source in sources:
        where = source.path or "an image in memory"
        if source.name in seen:
            raise files.same_name(source.name, seen[source.name], where)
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


def with_preview(sources: Iterable[Source]) -> tuple[Iterable[Source], list[Source]]:
    """Returns the sources, and those that can be seen in advance: a whole list, or else one."""
    if isinstance(sources, list):
        return sources, sources
    waiting = iter(sources)
    first = list(itertools.islice(waiting, 1))
    return itertools.chain(first, waiting), first


def is_one_print(prints: Any) -> bool:
    """Tells a single image, template or file from a folder, a stack or a list. No file is read."""
    if is_path(prints):
        return not files.checked_path(prints).is_dir()
    is_object = isinstance(prints, Fingerprint | BaseTemplate)
    return is_object or is_held(prints) or _in_memory(prints) is not None


def split_position(given: StrPath) -> tuple[Path, str]:
    """Splits a path such as card.an2#right-thumb into the file and the label, which may be empty.

    A file or folder whose own name has a # in it wins.
    """
    path = files.checked_path(given)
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
    if not files.is_container(whole.file):
        return [Found(replace(whole, raw_size=raw_size))]
    try:
        stored = files.prints_in(scans.file_bytes(whole.file))
    except UnusableImage:
        return [Found(whole)]
    found = []
    for label in records.chosen(list(stored), position):
        name = f"{whole.name}#{label}" if len(stored) > 1 else whole.name
        found.append(Found(replace(whole, name=name, part=label), stored[label].refusal))
    return found or [Found(replace(whole, part=position))]


def _only_print(found: Sequence[Found]) -> Source:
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


def _is_format_without_folder(options: PrintOptions) -> bool:
    """Tells whether the minutiae format can only describe minutiae files among the prints."""
    name = options.get("minutiae_format")
    return bool(name and name.lower() != TRANSACTION and not options.get("minutiae"))


def _each_print(prints: Prints, options: PrintOptions, any_kind: bool) -> Iterator[Found]:
    minutiae, minutiae_format = options.get("minutiae"), options.get("minutiae_format")
    scans.check_ppi(options.get("ppi"))
    if _is_format_without_folder(options):
        minutiae_format = None
    own = MinutiaeFolder(files.checked_path(minutiae), minutiae_format) if minutiae else None
    found = (one for item in _items_of(prints) for one in _prints_of_item(item, options, any_kind))
    for number, (source, refusal) in enumerate(found):
        if not source.named:  # Its name so far is only its label, if its file has several prints.
            source = replace(source, name=f"{number}{source.name}")
        if minutiae_format and source.kind == IMAGE and source.minutiae_from == "builtin":
            if own and not source.named:
                raise InputError(
                    "An image in memory needs a name to find its minutiae file by: "
                    "fpvit.Fingerprint(image, name=...)."
                )
            file = own.file_of(source.name) if own else None
            source = replace(source, minutiae_path=file, minutiae_format=minutiae_format)
        yield Found(source, refusal)


def _in_memory(item: Any) -> InMemory | None:
    """Returns the item as one image, or None. Arrays of numbers from any library count."""
    if isinstance(item, Image.Image):
        return item
    # The shape comes first, since a stack may be a lazy view of a file.
    if hasattr(item, "__array__") and scans.is_one_image(getattr(item, "shape", ())):
        array = np.asarray(item)
        return array if array.dtype.kind in "biuf" else None
    return None


def _items_of(prints: Any) -> Iterable[Any]:
    """Returns `prints` as an iterable of items, even if it is a single one."""
    shape: tuple[int, ...] = getattr(prints, "shape", ())
    if len(shape) == 3 and shape[0] == 3 and np.array_equal(prints[0], prints[1]):
        _log.warning("This array is taken for three prints. If it is one, put its channels last.")
    many = isinstance(prints, Iterable) and not isinstance(prints, str) and not is_held(prints)
    return prints if many and _in_memory(prints) is None else [prints]


def _prints_of_item(item: Any, options: PrintOptions, any_kind: bool) -> Iterator[Found]:
    """Yields the prints of one item, with all that the item and the options say about them."""
    given = item if isinstance(item, Fingerprint) else Fingerprint(item)
    scans.check_ppi(given.ppi)
    image: Any = given.image
    position = as_label(options.get("position") if given.position is None else given.position)
    raw_size = as_raw_size(options.get("raw_size") if given.raw_size is None else given.raw_size)
    allow = options.get("allow_unusable") if given.allow_unusable is None else given.allow_unusable
    if is_path(image):
        image, label = split_position(image)
        position = label or position
        if given is item and image.is_dir():
            raise InputError(f"{image} is a folder, and a Fingerprint takes one image.")
    for whole in _files_of(image, options, raw_size is not None, any_kind):
        whole = replace(whole, ppi=given.ppi or options.get("ppi"), allow_unusable=bool(allow))
        if given.name is not None and str(given.name):
            whole = replace(whole, name=as_text(str(given.name)), named=True)
        if whole.kind == IMAGE:
            found = prints_of(_with_minutiae(whole, given), position, raw_size)
            yield from found if given.minutiae is None else [Found(_only_print(found))]
        else:
            stated = given.minutiae_format or whole.minutiae_format
            yield Found(replace(whole, part=position, minutiae_format=stated))


def _files_of(item: Any, options: PrintOptions, with_raw: bool, any_kind: bool) -> list[Source]:
    """Returns a source for each file or image of an item. A file may still hold several prints."""
    if is_path(item):
        if item.is_dir():
            return _files_in(item, options, with_raw, any_kind)
        if not item.is_file():
            raise InputError(f"{item}: no such file or folder.")
        source = Source(as_text(item.stem), str(item))
        return [_recognised(source, options) if any_kind else source]
    if (image := _in_memory(item)) is not None:
        return [Source("", "", image=image, named=False)]
    if any_kind and isinstance(item, BaseTemplate):
        return [Source(item.name, "", named=bool(item.name), kind=TEMPLATE, template=item)]
    if is_held(item):
        path = files.file_name_of(item)
        name = as_text(Path(path).stem)
        content = files.held_bytes(item, scans.MAX_FILE_BYTES)
        source = Source(name, path, named=bool(name), content=content)
        if any_kind and (other := _recognised(source, options)).kind != IMAGE:
            return [other]
        return [replace(source, path="")]
    shape = f" of shape {tuple(item.shape)}" if hasattr(item, "shape") else ""
    raise InputError(
        f"A print cannot be of type {type(item).__name__}{shape}. Give a path, bytes, an open "
        "file, a Pillow image, an array of height x width (x 3 for RGB), or an fpvit.Fingerprint."
    )


def _files_in(folder: Path, options: PrintOptions, with_raw: bool, any_kind: bool) -> list[Source]:
    """Returns a source for each file of prints below a folder, with the images first."""
    listed, others = list(files.walk(folder)), []
    for file in _templates_or_minutiae(listed, options) if any_kind else ():
        source = _recognised(Source(_stem(file), join_path(folder, file)), options)
        if source.kind != IMAGE:
            others.append(source)
    taken = {source.name.partition("#")[0] for source in others}
    images = [
        Source(files.without_image_suffix(file), join_path(folder, file))
        for file in files.print_files(folder, listed, with_raw)
        if is_image(file) or _stem(file) not in taken
    ]
    if not images and not others:
        suffixes = " ".join(sorted(files.IMAGE_SUFFIXES | files.CONTAINER_SUFFIXES))
        found = " ".join(sorted(set(map(suffix_of, listed)) - {""})[:10])
        has = f" Its files end in {found}." if found else ""
        raise InputError(
            f"{folder} holds no images that fpvit reads ({suffixes}).{has} Raw dumps need "
            "--raw-size."
        )
    return images + others


def _templates_or_minutiae(listed: Sequence[str], options: PrintOptions) -> list[str]:
    """Picks a folder's templates by their names, or its minutiae files if it has nothing else."""
    images = {_stem(file) for file in listed if is_image(file)}
    containers = {_stem(file) for file in listed if suffix_of(file) in files.CONTAINER_SUFFIXES}
    # An image or a container stands for itself if its templates lie beside it.
    templates = [
        file
        for file in listed
        if suffix_of(file) == files.TEMPLATE_SUFFIX
        and _stem(file) not in images
        and _stem(file).rpartition("#")[0] not in containers
    ]
    if templates or images:
        return templates
    name = options.get("minutiae_format")
    formats = [format_named(name)] if name else FORMATS.values()
    suffixes = {suffix for one in formats for suffix in one.suffixes}
    suffixes -= set(FORMATS[TRANSACTION].suffixes)
    return [file for file in listed if suffix_of(file) in suffixes]


def _recognised(source: Source, options: PrintOptions) -> Source:
    """Tells a template or a minutiae file from an image, by its suffix or its first bytes."""
    suffix, start = suffix_of(source.path), source.content or b""
    is_named = is_image(source.path) or suffix in (files.TEMPLATE_SUFFIX, *_TEXT_SUFFIXES)
    if source.content is None and not is_named:
        # A file that cannot be read will fail with its reason when it is taken for an image.
        with contextlib.suppress(OSError), path_of(source.path).open("rb") as file:
            start = file.read(_HEAD_BYTES)
            if standards.START.match(start):  # Only the whole of it shows whether it has images.
                start += files.held_bytes(file, scans.MAX_FILE_BYTES)
    if suffix == files.TEMPLATE_SUFFIX or start.startswith(files.TEMPLATE_MAGIC):
        return replace(source, kind=TEMPLATE)
    # A binary file says what it is, so a stated format can describe another file beside it.
    if start.startswith(minutiae_records.START) or _is_transaction_without_images(start):
        return replace(source, kind=MINUTIAE_FILE)
    if suffix in _TEXT_SUFFIXES or _XYT_START.match(start):
        return replace(source, kind=MINUTIAE_FILE, minutiae_format=options.get("minutiae_format"))
    return source


def _is_transaction_without_images(content: bytes) -> bool:
    try:
        return bool(standards.START.match(content)) and not files.prints_in(content)
    except InputError:
        return False


def _stem(file: str) -> str:
    return as_text(os.path.splitext(file)[0])


def _with_minutiae(source: Source, given: Fingerprint) -> Source:
    """Adds a fingerprint's own minutiae, if it has any, to its source."""
    minutiae, name = given.minutiae, given.minutiae_format
    if is_path(minutiae):
        format_named(name)
        file = str(files.checked_path(cast(StrPath, minutiae)))
        return replace(source, minutiae_path=file, minutiae_format=name)
    if is_held(minutiae):
        content = files.held_bytes(minutiae, format_named(name).max_bytes)
        return replace(source, minutiae_content=content, minutiae_format=name)
    if name and (minutiae is not None or name.lower() != TRANSACTION):
        raise InputError("minutiae_format is for a minutiae file. Rows are always as in ISO.")
    if minutiae is None:
        return replace(source, minutiae_format=name)
    return replace(source, minutiae=from_iso_rows(cast(ArrayLike, minutiae)))
