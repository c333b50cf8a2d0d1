"""Lists what a caller gives to be matched: images, templates, and minutiae files with no image.

Images go on to `inputs.fingerprints`. The other two need no front end and no network, so each
becomes a `Ready` source. This module needs no JAX.
"""

import contextlib
import itertools
import os
import re
import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from fpvit.base.errors import InputError
from fpvit.base.storage import is_path, joined, path_of
from fpvit.front_ends.resolver import (
    Fingerprint,
    OnePrint,
    PrintOptions,
    each_source,
    is_one_print,
    items_of,
    one_source,
    pair_of_sources,
    split_position,
)
from fpvit.front_ends.sources import FEWEST_MINUTIAE, Outcome, Source
from fpvit.inference.template import MAGIC, MAX_BYTES, NO_MODEL, SUFFIX, Template
from fpvit.prints import standards
from fpvit.prints.canvas import Canvas
from fpvit.prints.files import (
    CONTAINER_SUFFIXES,
    as_text,
    checked_path,
    file_name_of,
    held_bytes,
    is_held,
    is_image,
    prints_in,
    suffix_of,
    walk,
)
from fpvit.prints.minutiae_files import FORMATS, TRANSACTION, format_named, read_alone
from fpvit.prints.records import as_label
from fpvit.prints.scans import MAX_FILE_BYTES, check_ppi

OneGiven = OnePrint | Template
Given = OneGiven | Iterable[OneGiven]

_HEAD_BYTES = 64
_XYT_START = re.compile(rb"(\xef\xbb\xbf)?\s{0,9}\d{1,5}[ \t]+\d{1,5}[ \t]+\d")
_TEXT_SUFFIXES = (".xyt", ".mnt", ".min")


@dataclass(frozen=True, slots=True)
class Ready(Source):
    """This source is a template or a minutiae file. It is in memory, or else at `path`."""

    template: Template | None = None
    alone: bool = False  # This is true for a minutiae file.

    def __str__(self) -> str:
        return self.path or f"template '{self.name}'"

    def to_bytes(self) -> bytes:
        """Returns the stored form."""
        if self.template is not None:
            return self.template.to_bytes()
        if self.content is not None:
            return self.content
        with path_of(self.path).open("rb") as file:
            return held_bytes(file, MAX_FILE_BYTES if self.alone else MAX_BYTES)

    def read(self) -> Template:
        """Returns the template, or raises an error if it cannot be used."""
        if self.template is not None:
            return replace(self.template, name=self.name)
        if not self.alone:
            return Template.from_bytes(self.file, name=self.name)
        minutiae = read_alone(
            self.to_bytes(), str(self), self.minutiae_format, self.ppi, self.part or None
        )
        if len(minutiae) < FEWEST_MINUTIAE:
            raise InputError(
                f"{self} has {len(minutiae)} minutiae, and {FEWEST_MINUTIAE} are needed."
            )
        return Template(self.name, NO_MODEL, None, Canvas(minutiae=minutiae.to_array()))

    def outcome(self) -> Outcome[Template]:
        """Reads the template. An error becomes the outcome's failure."""
        try:
            found = self.read()
        except (InputError, OSError) as error:
            return Outcome(self.name, failure=str(error), path=self.path)
        return Outcome(
            self.name,
            found,
            quality=found.quality,
            path=self.path,
            minutiae_from=found.minutiae_from,
        )


def each_given(prints: Given, options: PrintOptions, images_only: bool = False) -> Iterator[Source]:
    """Yields a source for each image, template and minutiae file, as `each_source` does."""
    check_ppi(options.get("ppi"))
    items = (one for item in items_of(prints) for one in _sorted_out(item, options))
    positions, has_minutiae_file = itertools.count(), False
    for is_ready, run in itertools.groupby(items, lambda item: isinstance(item, Ready)):
        for source in run if is_ready else each_source(run, _for_images(options)):
            if is_ready and images_only:
                raise InputError("Only images are accepted here, and no template or minutiae file.")
            has_minutiae_file |= is_alone(source)
            # A stream is worked on as it comes, so its mistake must show before its first image.
            if isinstance(prints, Iterator) and not is_ready and not has_minutiae_file:
                _require_use_for_format(options)
            # An unnamed print's name is its place, and then its label if its file has several.
            name = f"{next(positions)}{source.name.lstrip(string.digits)}"
            yield source if source.named else replace(source, name=name)
    if not has_minutiae_file:
        _require_use_for_format(options)


def _require_use_for_format(options: PrintOptions) -> None:
    if _for_images(options) != options:
        raise InputError("--minutiae-format needs --minutiae, the folder that holds the files.")


def given_pair(first: OneGiven, second: OneGiven, options: PrintOptions) -> list[Source]:
    """Returns the sources of two prints to compare, each of which must be a single one."""
    check_ppi(options.get("ppi"))
    one, other = _single(first, options), _single(second, options)
    if not isinstance(one, Ready) and not isinstance(other, Ready):
        return pair_of_sources(one, other, options)

    def source_of(item: Any, name: str) -> Source:
        if isinstance(item, Ready):
            return item if item.named else replace(item, name=name)
        return one_source(item, name, _for_images(options))

    return [source_of(one, "first"), source_of(other, "second")]


def is_alone(source: Source) -> bool:
    """Tells whether a source is a minutiae file with no image."""
    return isinstance(source, Ready) and source.alone


def of_one_kind(sources: Iterable[Source]) -> Iterator[Source]:
    """Passes sources on, and refuses a mix of minutiae files and other prints."""
    kinds = set()
    for source in sources:
        kinds.add(is_alone(source))
        if len(kinds) > 1:
            raise InputError("Give minutiae files or else images and templates, and not both.")
        yield source


def require_embedding(source: Source) -> None:
    """Refuses a minutiae file where an embedding is needed."""
    if is_alone(source):
        raise InputError(
            f"{source} holds minutiae and no image, so it has no embedding. Only compare, verify "
            "and score take such a file. To use it with its image, give --minutiae."
        )


def is_one_given(prints: Given) -> bool:
    """Tells a single print or template from a folder, a stack or a list."""
    return isinstance(prints, Template) or is_one_print(prints)


def first_template(sources: Iterable[Source]) -> Template | None:
    """Returns the first of the sources that is a readable fpvit template."""
    ready = (one for one in sources if isinstance(one, Ready) and not one.alone)
    return next(filter(None, (one.outcome().product for one in ready)), None)


def with_preview(sources: Iterable[Source]) -> tuple[Iterable[Source], list[Source]]:
    """Returns the sources, and those that can be seen in advance: a whole list, or else one."""
    if isinstance(sources, list):
        return sources, sources
    waiting = iter(sources)
    first = list(itertools.islice(waiting, 1))
    return itertools.chain(first, waiting), first


def _for_images(options: PrintOptions) -> PrintOptions:
    """Leaves out a minutiae format that has no folder, since that describes the files given."""
    name = options.get("minutiae_format")
    if name and name.lower() != TRANSACTION and not options.get("minutiae"):
        return {**options, "minutiae_format": None}
    return options


def _sorted_out(item: Any, options: PrintOptions) -> Iterator[Any]:
    """Yields a `Ready` source for each template or minutiae file, and any other item as it is."""
    if not is_path(item) or not (folder := checked_path(item)).is_dir():
        yield _single(item, options)
        return
    files = list(walk(folder))
    images = {_stem(file) for file in files if is_image(file)}
    containers = {_stem(file) for file in files if suffix_of(file) in CONTAINER_SUFFIXES}
    # An image or a container stands for itself if its templates or its minutiae lie beside it.
    kept = [
        file
        for file in files
        if suffix_of(file) == SUFFIX
        and _stem(file) not in images
        and _stem(file).rpartition("#")[0] not in containers
    ]
    if not kept and not images:
        name = options.get("minutiae_format")
        formats = [format_named(name)] if name else FORMATS.values()
        suffixes = {suffix for one in formats for suffix in one.suffixes}
        suffixes -= set(FORMATS[TRANSACTION].suffixes)
        kept = [file for file in files if suffix_of(file) in suffixes]
    found = {file: _of_file(_stem(file), joined(folder, file), options) for file in kept}
    ready = list(filter(None, found.values()))
    names = {one.name.partition("#")[0] for one in ready}
    others = (suffix_of(file) for file in files if _stem(file) not in names)
    if images or not ready or not CONTAINER_SUFFIXES.isdisjoint(others):
        yield item
    yield from ready


def _single(item: Any, options: PrintOptions) -> Any:
    """Returns a `Ready` source if the item is one template or minutiae file, or else the item."""
    allow = bool(options.get("allow_unusable"))
    if isinstance(item, Template):
        return Ready(item.name, "", named=bool(item.name), template=item, allow_unusable=allow)
    if isinstance(item, Fingerprint):
        if not isinstance(inner := _single(item.image, options), Ready):
            if inner is item.image:
                return item
            name = inner.name if item.name is None else item.name
            return replace(item, image=inner.image, name=name)
        check_ppi(item.ppi)
        name = inner.name if item.name is None else as_text(str(item.name))
        own: dict[str, Any] = {"ppi": item.ppi, "minutiae_format": item.minutiae_format}
        own["part"] = as_label(item.position)
        stated = {key: value for key, value in own.items() if value}
        if item.allow_unusable is not None:
            stated["allow_unusable"] = item.allow_unusable
        return replace(inner, name=name, named=bool(name), **stated)
    if is_held(item):
        return _of_held(item, options)
    if is_path(item) and not is_image(str(item)):
        path, label = split_position(item)
        if path.is_file() and (ready := _of_file(as_text(path.stem), str(path), options)):
            return replace(ready, part=label or ready.part)
    return item


def _of_file(name: str, path: str, options: PrintOptions) -> Ready | None:
    start = b""
    if suffix_of(path) not in (SUFFIX, *_TEXT_SUFFIXES):
        # A file that cannot be read will fail with its reason when it is taken for an image.
        with contextlib.suppress(OSError), path_of(path).open("rb") as file:
            start = _telling_start(file)
    return _recognised(Ready(name, path), start, options)


def _of_held(held: Any, options: PrintOptions) -> Any:
    path = file_name_of(held)
    name = as_text(Path(path).stem)
    content = held_bytes(held, MAX_FILE_BYTES)  # An open file can be read only once.
    source = Ready(name, path, named=bool(name), content=content)
    return _recognised(source, content, options) or Fingerprint(content, name=name or None)


def _telling_start(file: IO[bytes]) -> bytes:
    """Reads as much of a file as it takes to tell whether it holds an image."""
    start = file.read(_HEAD_BYTES)
    return start + held_bytes(file, MAX_FILE_BYTES) if standards.START.match(start) else start


def _recognised(source: Ready, start: bytes, options: PrintOptions) -> Ready | None:
    """Tells a template or a minutiae file from an image, by its suffix or its first bytes."""
    if suffix_of(source.path) == SUFFIX or start.startswith(MAGIC):
        return replace(source, allow_unusable=bool(options.get("allow_unusable")))
    # A binary file says what it is, so a stated format can describe another file beside it.
    if start.startswith(b"FMR\0") or _is_transaction_without_images(start):
        name = None
    elif suffix_of(source.path) in _TEXT_SUFFIXES or _XYT_START.match(start):
        name = options.get("minutiae_format")
    else:
        return None
    part = as_label(options.get("position"))
    return replace(source, alone=True, ppi=options.get("ppi"), minutiae_format=name, part=part)


def _is_transaction_without_images(content: bytes) -> bool:
    try:
        return bool(standards.START.match(content)) and not prints_in(content)
    except InputError:
        return False


def _stem(file: str) -> str:
    return as_text(os.path.splitext(file)[0])
