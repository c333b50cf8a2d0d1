"""From images to canvases, many at a time, where one bad image stops nothing."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

import numpy as np
from scipy import ndimage

from fpvit.canvas.drawing import Canvas, make_canvas
from fpvit.canvas.settings import FIELD_CELL_PX, CanvasSettings
from fpvit.errors import InputError
from fpvit.minutiae.extractor import extract
from fpvit.minutiae.formats import read_minutiae, require_inside
from fpvit.minutiae.points import Minutiae
from fpvit.prints.analysis import Print, make_print
from fpvit.prints.arrays import InMemory, scan_in_memory
from fpvit.prints.checks import Notice
from fpvit.prints.reading import Scan, UnusableImage, read_scan
from fpvit.storage import absolute, path_of
from fpvit.workers import ordered_map, with_workers

Product = TypeVar("Product")

FEWEST_MINUTIAE = 3
NAMES_SHOWN = 3
_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Source:
    """An image, and what the user says about it."""

    name: str
    path: str  # Empty for an image in memory.
    ppi: float | None = None
    minutiae_path: str | None = None
    minutiae_format: str | None = None
    image: InMemory | Scan | UnusableImage | None = None  # The last two once it is `settled`.
    minutiae: Minutiae | None = None  # In the pixels of the image.
    named: bool = True  # False where the name is only a position among the caller's images.

    def __str__(self) -> str:
        return self.path or f"image '{self.name}'"

    @property
    def minutiae_from(self) -> str:
        """The format of the user's file, "rows" or "builtin". Shards and bundles store this."""
        if self.minutiae is not None:
            return "rows"
        return str(self.minutiae_format).lower() if self.minutiae_path else "builtin"


@dataclass(frozen=True)
class Outcome(Generic[Product]):
    name: str
    product: Product | None = None
    failure: str = ""  # Why there is no product.
    resolution: str = ""
    notices: tuple[Notice, ...] = ()
    may_pass: bool = False  # The failure is the system's, such as a denied read, not the file's.


def load_print(source: Source) -> tuple[Print, Minutiae]:
    """The print and its minutiae, both at 500 ppi."""
    image = settled(source).image
    if isinstance(image, UnusableImage):
        raise image
    scan = image if isinstance(image, Scan) else read_scan(path_of(source.path))
    print_ = make_print(scan, source.ppi)
    if source.minutiae is not None:
        own = require_inside(source.minutiae, print_.file_size, "the array")
    elif source.minutiae_path is not None:
        own = read_minutiae(path_of(source.minutiae_path), source.minutiae_format, print_.file_size)
    else:
        return print_, extract(print_.ridges, print_.mask)
    return print_, own.scaled(*print_.scale)


def settled(source: Source) -> Source:
    """A source that another process can take, and that the caller's later changes cannot reach."""
    if not isinstance(source.image, InMemory):
        return source
    try:
        return replace(source, image=scan_in_memory(source.image))
    except UnusableImage as error:
        return replace(source, image=error)


def process(make: Callable[[Print, Minutiae], Product], source: Source) -> Outcome[Product]:
    try:
        print_, minutiae = load_print(source)
        product = make(print_, minutiae)
    except (InputError, OSError) as error:
        may_pass = any(getattr(cause, "errno", None) for cause in (error, error.__cause__))
        return Outcome(source.name, failure=str(error), may_pass=may_pass)
    return Outcome(source.name, product, "", str(print_.resolution), print_.notices)


def process_all(
    make: Callable[[Print, Minutiae], Product], sources: Iterable[Source], workers: int | None
) -> Iterator[Outcome[Product]]:
    """One outcome for each source, in order."""
    # Workers outlive a call, and would resolve relative paths against an earlier directory.
    ready, count = with_workers(map(anchored, map(settled, sources)), workers)
    return ordered_map(
        functools.partial(process, make),
        ready,
        count,
        lambda source: Outcome(source.name, failure="reading it crashed the image decoder"),
    )


def canvases(
    sources: Iterable[Source], settings: CanvasSettings, workers: int | None = None
) -> Iterator[Outcome[Canvas]]:
    return process_all(functools.partial(usable_canvas, settings=settings), sources, workers)


def canvas_of(source: Source, settings: CanvasSettings) -> tuple[Outcome[Canvas], Canvas]:
    """For a print that the caller cannot do without."""
    outcome = process(functools.partial(usable_canvas, settings=settings), source)
    if outcome.product is None:
        raise InputError(f"{source}: {outcome.failure}")
    return outcome, outcome.product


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


def anchored(source: Source) -> Source:
    """With paths that mean the same in any working directory."""
    own = source.minutiae_path and absolute(source.minutiae_path)
    return replace(source, path=source.path and absolute(source.path), minutiae_path=own)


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
            if self.notices[notice] <= NAMES_SHOWN:
                self.examples.setdefault(notice, []).append(outcome.name)

    def notice_lines(self) -> list[str]:
        lines = []
        for notice, count in self.notices.items():
            more = f" and {count - NAMES_SHOWN:,} more" if count > NAMES_SHOWN else ""
            lines.append(f"{', '.join(self.examples[notice])}{more}: {notice}")
        return lines

    def require_some(self) -> None:
        if not self.resolutions:
            reasons = [f"\n  {name}: {reason}" for name, reason in self.failed.items()]
            more = f"\n  and {len(reasons) - 10:,} more" if len(reasons) > 10 else ""
            if not reasons:
                raise InputError("No images were given.")
            raise InputError(f"No image could be used.{''.join(reasons[:10])}{more}")

    def report(self) -> None:
        """Warns of every failure and notice, or stops if nothing but failures came of it."""
        self.require_some()
        self.report_failures()

    def report_failures(self) -> None:
        """And the notices."""
        for name, reason in self.failed.items():
            _log.warning("skipped %s: %s", name, reason)
        self.report_notices()

    def report_notices(self) -> None:
        for line in self.notice_lines():
            _log.warning("%s", line)
