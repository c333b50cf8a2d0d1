"""From image files to canvases, many at a time, where one bad file stops nothing."""

import functools
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
from scipy import ndimage

from fpvit.canvas.drawing import Canvas, make_canvas
from fpvit.canvas.settings import FIELD_CELL_PX, CanvasSettings
from fpvit.errors import InputError
from fpvit.minutiae.extractor import extract
from fpvit.minutiae.formats import MinutiaeFolder, read_minutiae
from fpvit.minutiae.points import Minutiae
from fpvit.prints.analysis import Print, make_print
from fpvit.prints.checks import Notice
from fpvit.prints.files import find_images
from fpvit.prints.reading import UnusableImage, read_scan
from fpvit.prints.resolution import check_ppi
from fpvit.storage import StrPath, as_paths, local_path
from fpvit.workers import ordered_map, worker_count

Product = TypeVar("Product")

FEWEST_MINUTIAE = 3
_NAMES_SHOWN = 3
_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Source:
    """An image file, and what the user says about it."""

    name: str
    path: str
    ppi: float | None = None
    minutiae_path: str | None = None
    minutiae_format: str | None = None

    @property
    def minutiae_from(self) -> str:
        """The format of the user's file, or "builtin". Shards and bundles store this."""
        return str(self.minutiae_format).lower() if self.minutiae_path else "builtin"


@dataclass(frozen=True)
class Outcome(Generic[Product]):
    name: str
    product: Product | None = None
    failure: str = ""  # Why there is no product.
    resolution: str = ""
    notices: tuple[Notice, ...] = ()
    may_pass: bool = False  # The failure is the system's, such as a denied read, not the file's.


def find_sources(
    paths: StrPath | Iterable[StrPath],
    ppi: float | None = None,
    minutiae: StrPath | None = None,
    minutiae_format: str | None = None,
) -> list[Source]:
    """`paths` are images and folders of images; `minutiae` is a folder of the user's own files."""
    check_ppi(ppi)
    if minutiae_format and not minutiae:
        raise InputError("--minutiae-format needs --minutiae, the folder that holds the files.")
    own = MinutiaeFolder(local_path(minutiae), minutiae_format) if minutiae else None
    images = find_images(as_paths(paths))
    if not images:
        raise InputError("No images were given.")
    return [
        Source(name, str(path), ppi, str(own.file_of(name)) if own else None, minutiae_format)
        for name, path in images.items()
    ]


def load_print(source: Source) -> tuple[Print, Minutiae]:
    """The print and its minutiae, both at 500 ppi."""
    print_ = make_print(read_scan(Path(source.path)), source.ppi)
    if source.minutiae_path is None:
        return print_, extract(print_.ridges, print_.mask)
    own = read_minutiae(Path(source.minutiae_path), source.minutiae_format, print_.file_size)
    return print_, own.scaled(*print_.scale)


def process(make: Callable[[Print, Minutiae], Product], source: Source) -> Outcome[Product]:
    try:
        print_, minutiae = load_print(source)
        product = make(print_, minutiae)
    except (InputError, OSError) as error:
        may_pass = bool(getattr(error.__cause__ or error, "errno", None))
        return Outcome(source.name, failure=str(error), may_pass=may_pass)
    return Outcome(source.name, product, "", str(print_.resolution), print_.notices)


def process_all(
    make: Callable[[Print, Minutiae], Product], sources: Sequence[Source], workers: int | None
) -> Iterator[Outcome[Product]]:
    """One outcome for each source, in order."""
    # Workers outlive a call, and would resolve relative paths against an earlier directory.
    anchored = map(_anchored, sources)
    return ordered_map(
        functools.partial(process, make),
        anchored,
        worker_count(workers, len(sources)),
        lambda source: Outcome(source.name, failure="reading it crashed the image decoder"),
    )


def canvases(
    sources: Sequence[Source], settings: CanvasSettings, workers: int | None = None
) -> Iterator[Outcome[Canvas]]:
    return process_all(functools.partial(usable_canvas, settings=settings), sources, workers)


def usable_canvas(print_: Print, minutiae: Minutiae, settings: CanvasSettings) -> Canvas:
    """Refuses stripes and scraps, which would have nothing to tell them apart, and so match."""
    canvas = make_canvas(print_, minutiae, settings)
    cells = (np.array([canvas.minutiae.y_px, canvas.minutiae.x_px]) + 0.5) / FIELD_CELL_PX - 0.5
    found = int(ndimage.map_coordinates(canvas.mask, cells, order=0).sum())
    if found < FEWEST_MINUTIAE:
        raise UnusableImage(
            f"it has {found} minutiae on its ridges, and {FEWEST_MINUTIAE} are needed"
        )
    return canvas


def _anchored(source: Source) -> Source:
    own = source.minutiae_path and os.path.abspath(source.minutiae_path)
    return replace(source, path=os.path.abspath(source.path), minutiae_path=own)


@dataclass
class Tally:
    """What became of many images. Each kind of notice is given once, not once an image."""

    failed: dict[str, str] = field(default_factory=dict)
    resolutions: Counter[str] = field(default_factory=Counter)
    notices: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def add(self, outcome: Outcome[Product]) -> None:
        if outcome.failure:
            self.failed[outcome.name] = outcome.failure
            return
        self.resolutions[outcome.resolution] += 1
        for notice in outcome.notices:
            self.notices[notice] += 1
            if self.notices[notice] <= _NAMES_SHOWN:
                self.examples.setdefault(notice, []).append(outcome.name)

    def notice_lines(self) -> list[str]:
        lines = []
        for notice, count in self.notices.items():
            more = f" and {count - _NAMES_SHOWN:,} more" if count > _NAMES_SHOWN else ""
            lines.append(f"{', '.join(self.examples[notice])}{more}: {notice}")
        return lines

    def require_some(self) -> None:
        if not self.resolutions:
            reasons = [f"\n  {name}: {reason}" for name, reason in self.failed.items()]
            more = f"\n  and {len(reasons) - 10:,} more" if len(reasons) > 10 else ""
            raise InputError(f"No image could be used.{''.join(reasons[:10])}{more}")

    def report(self) -> None:
        """Warns of every failure and notice, or stops if nothing but failures came of it."""
        self.require_some()
        for name, reason in self.failed.items():
            _log.warning("skipped %s: %s", name, reason)
        for line in self.notice_lines():
            _log.warning("%s", line)
