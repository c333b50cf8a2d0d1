"""Turns sources into canvases, many at a time. An unusable image does not stop the others.

`make_canvases` hands each source to `process`. That calls `load_print`, which decodes, analyses and
screens the image, and then `usable_canvas`.

A front end runs in worker processes. With few cores and an accelerator, a long call goes on in
batches on JAX's devices. The environment variable FPVIT_FRONT_END_ON overrules that choice.
"""

import abc
import functools
import importlib
import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import numpy as np

from fpvit.base.errors import InputError, unknown
from fpvit.base.machine import allocate_on_demand, cores_then_devices
from fpvit.base.storage import absolute, path_of
from fpvit.base.workers import map_in_chunks, ordered_map, with_workers
from fpvit.front_ends.interface import Batches, Print, front_end_of
from fpvit.front_ends.other_fingers import with_faint_marked
from fpvit.front_ends.screening import marked, screened
from fpvit.prints.canvas import FIELD_CELL_PX, Canvas, CanvasSettings
from fpvit.prints.files import held_bytes, read_print, zipped_bytes
from fpvit.prints.minutiae import Minutiae
from fpvit.prints.minutiae_files import TRANSACTION, read_enclosed, read_minutiae, require_inside
from fpvit.prints.records import code_of
from fpvit.prints.scans import MAX_FILE_BYTES, InMemory, Scan, UnusableImage, scan_in_memory

SETTING = "FPVIT_FRONT_END_ON"
# On devices, one thread still finishes every print. That is quicker than this many workers at most.
_MOST_WORKERS_BEATEN = 4
_PRINTS_ON_CORES = 2000  # Those workers make about this many while the devices compile.
_CHOICES = ("auto", "workers", "devices")

Product = TypeVar("Product")
Next = TypeVar("Next")

IMAGE, TEMPLATE, MINUTIAE_FILE = "image", "template", "minutiae file"  # A source is one of these.
FEWEST_MINUTIAE = 3
NAMES_SHOWN = 3
OVERRIDE = "(--allow-unusable overrides this)"

_log = logging.getLogger(__name__)


class BaseTemplate(abc.ABC):
    """This is all that the resolver knows of `fpvit.Template`."""

    name: str

    @abc.abstractmethod
    def to_bytes(self) -> bytes:
        """Encodes the template."""


@dataclass(frozen=True, slots=True)
class Source:
    """A source is a print that is still to be read, together with what the user says about it.

    Only an image needs a front end. A template, or a minutiae file with no image, is just decoded.
    """

    name: str
    path: str  # This is empty for an image in memory.
    ppi: float | None = None
    minutiae_path: str | None = None
    minutiae_format: str | None = None
    image: InMemory | Scan | UnusableImage | None = None  # `with_image_copied` gives the last two.
    minutiae: Minutiae | None = None  # These are in the pixels of the image.
    named: bool = True  # This is False if the name is only a position among the caller's images.
    part: str = ""  # This labels one print of a file that states positions, as in "right-thumb".
    raw_size: tuple[int, int] | None = None  # This is the width and height of a raw dump.
    # These two hold files that were given as bytes or as open files, and so have no path.
    content: bytes | None = field(default=None, repr=False)
    minutiae_content: bytes | None = field(default=None, repr=False)
    allow_unusable: bool = False  # If this is set, a flaw is a notice and not a refusal.
    kind: str = IMAGE
    member: str = ""  # This names an image within a zip file. The path then ends with it.
    template: BaseTemplate | None = None  # This holds a template that was given as an object.

    def __str__(self) -> str:
        return _shown(self.name, self.path, self.part, self.kind)

    def to_bytes(self) -> bytes:
        """Returns the stored form of a template or a minutiae file."""
        if self.template is not None:
            return self.template.to_bytes()
        if self.content is not None:
            return self.content
        with path_of(self.path).open("rb") as file:
            return held_bytes(file, MAX_FILE_BYTES)

    @property
    def file(self) -> Path | bytes:
        """The file of an image that is not in memory, or else the content of that file."""
        if self.member:
            return zipped_bytes(self.path.removesuffix(f"/{self.member}"), self.member)
        return path_of(self.path) if self.content is None else self.content

    @property
    def position(self) -> int:
        """The finger position code that the file states, or 0 if it states none."""
        return code_of(self.part)

    @property
    def minutiae_from(self) -> str:
        """Names the origin of the minutiae as files store it: "builtin", "rows" or a format."""
        if self.minutiae is not None:
            return "rows"
        name = str(self.minutiae_format).lower()
        has_file = self.minutiae_path or self.minutiae_content is not None
        return name if has_file or (self.part and name == TRANSACTION) else "builtin"


@dataclass(frozen=True)
class Outcome(Generic[Product]):
    """An outcome holds one print's product, such as a canvas or a template, or else its failure."""

    name: str
    product: Product | None = None
    failure: str = ""  # This says why there is no product.
    resolution: str = ""
    notices: tuple[str, ...] = ()
    quality: float | None = None
    # This is True if the system failed, as in a denied read, and the file itself may be good.
    may_pass: bool = False
    path: str = ""  # This field and the next two are copied from the source.
    minutiae_from: str = ""
    part: str = ""

    def __str__(self) -> str:
        return _shown(self.name, self.path, self.part)

    def map(self, make: Callable[[Product], Next]) -> "Outcome[Next]":
        """Takes the product one stage further. A failure stays as it is."""
        product = None if self.product is None else make(self.product)
        return replace(cast(Outcome[Any], self), product=product)


@dataclass
class OutcomeCounts:
    """Counts the outcomes of many images, so that each kind of notice is shown only once."""

    failed: dict[str, str] = field(default_factory=dict)
    resolutions: Counter[str] = field(default_factory=Counter)
    notices: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def add(self, outcome: Outcome[Product]) -> None:
        """Counts one outcome, and keeps the names of the first few prints with each notice."""
        if outcome.failure:
            self.failed[outcome.name] = outcome.failure
            return
        self.resolutions[outcome.resolution] += 1
        for notice in outcome.notices:
            self.notices[notice] += 1
            if self.notices[notice] <= NAMES_SHOWN:
                self.examples.setdefault(notice, []).append(outcome.name)

    def notice_lines(self) -> list[str]:
        """Returns a line for each kind of notice, which names some of the prints that have it."""
        lines = []
        for notice, count in self.notices.items():
            more = f" and {count - NAMES_SHOWN:,} more" if count > NAMES_SHOWN else ""
            lines.append(f"{', '.join(self.examples[notice])}{more}: {notice}")
        return lines

    def require_some(self) -> None:
        """Raises an error that lists the failures, unless at least one image could be used."""
        if not self.resolutions:
            reasons = [f"\n  {name}: {reason}" for name, reason in self.failed.items()]
            more = f"\n  and {len(reasons) - 10:,} more" if len(reasons) > 10 else ""
            if not reasons:
                raise InputError("No images were given.")
            raise InputError(f"No image could be used.{''.join(reasons[:10])}{more}")

    def report(self) -> None:
        """Warns of every failure and notice, or raises an error if no image could be used."""
        self.require_some()
        self.report_failures()

    def report_failures(self) -> None:
        """Warns of every failure and notice."""
        for name, reason in self.failed.items():
            _log.warning("skipped %s: %s", name, reason)
        self.report_notices()

    def report_notices(self) -> None:
        """Warns once of each kind of notice."""
        for line in self.notice_lines():
            _log.warning("%s", line)


def make_canvases(
    sources: Iterable[Source],
    settings: CanvasSettings,
    workers: int | None = None,
    pictures: bool = True,
    mark_faint: bool = False,
) -> Iterator[Outcome[Canvas]]:
    """Makes the canvas of each source, for shards and for inference alike.

    Without `pictures`, the image and the map are left out. With `mark_faint`, minutiae that
    may be another finger's get the kinds that templates have for them.
    """
    make = functools.partial(
        usable_canvas, settings=settings, pictures=pictures, mark_faint=mark_faint
    )
    return process_all(make, sources, settings, workers)


def canvas_of(source: Source, settings: CanvasSettings) -> Canvas:
    """Makes one canvas, and raises an error if the print cannot be used."""
    return next(required(make_canvases([source], settings, workers=1)))


def required(outcomes: Iterable[Outcome[Product]]) -> Iterator[Product]:
    """Yields each product, and raises an error at the first failure. It ends with the notices."""
    counts = OutcomeCounts()
    for outcome in outcomes:
        if outcome.product is None:
            raise InputError(f"{outcome}: {outcome.failure}")
        counts.add(replace(outcome, name=str(outcome)))
        yield outcome.product
    counts.report_notices()


def usable_canvas(
    print_: Print,
    minutiae: Minutiae,
    settings: CanvasSettings,
    pictures: bool = True,
    mark_faint: bool = False,
) -> Canvas:
    """Makes a canvas. It refuses one with too few minutiae, since such prints match each other."""
    if mark_faint:
        minutiae = with_faint_marked(minutiae, print_.evidence)
    canvas = front_end_of(settings).make_canvas(print_, minutiae, settings, pictures)
    cells = (canvas.minutiae[:, 1::-1].T.astype(np.float64) + 0.5) / FIELD_CELL_PX - 0.5
    inside = cells[:, ((cells >= 0) & (cells <= len(canvas.mask) - 1)).all(0)]
    found = int(canvas.mask[tuple((inside + 0.5).astype(int))].sum())
    if found < FEWEST_MINUTIAE:
        raise UnusableImage(
            f"it has {found} minutiae on its ridges, and {FEWEST_MINUTIAE} are needed"
        )
    return canvas


def process_all(
    make: Callable[[Print, Minutiae], Product],
    sources: Iterable[Source],
    settings: CanvasSettings,
    workers: int | None,
) -> Iterator[Outcome[Product]]:
    """Applies `process` to each source, in workers or on devices, and keeps their order."""
    origins: deque[tuple[str, str, str]] = deque()

    def for_worker(source: Source) -> Source:
        origins.append((source.path, source.minutiae_from, source.part))
        # Workers outlive a call, and would resolve relative paths against an earlier directory.
        return with_absolute_paths(with_image_copied(source))

    def with_origin(outcome: Outcome[Product]) -> Outcome[Product]:
        path, minutiae_from, part = origins.popleft()
        return replace(outcome, path=path, minutiae_from=minutiae_from, part=part)

    ready, count = with_workers(map(for_worker, sources), workers)
    each = functools.partial(process, make, settings=settings)
    on_cores = functools.partial(map_in_chunks, each, workers=count, on_crash=_crashed)
    on_devices = functools.partial(_in_batches, make, settings=settings, workers=count)
    if (route := route_for(settings, count)) == "auto":
        return map(with_origin, cores_then_devices(ready, _PRINTS_ON_CORES, on_cores, on_devices))
    return map(with_origin, on_devices(ready) if route == "devices" else on_cores(ready))


def process(
    make: Callable[[Print, Minutiae], Product],
    source: Source,
    settings: CanvasSettings,
    analyse: Callable[[], Print] | None = None,
) -> Outcome[Product]:
    """Reads one source and applies `make` to it. An error or a flaw becomes the failure."""
    try:
        print_, minutiae = load_print(source, settings, analyse)
        if print_.flaws and not source.allow_unusable:
            raise UnusableImage(f"{'. '.join(print_.flaws)} {OVERRIDE}")
        product = make(print_, minutiae)
    except (InputError, OSError) as error:
        return _failed(source, error)
    notices = print_.notices + tuple(f"unusable for matching, {flaw}" for flaw in print_.flaws)
    return Outcome(source.name, product, "", str(print_.resolution), notices, print_.quality)


def load_print(
    source: Source,
    settings: CanvasSettings | None = None,
    analyse: Callable[[], Print] | None = None,
) -> tuple[Print, Minutiae]:
    """Reads, analyses and screens an image. It returns the print and its minutiae at 500 ppi.

    The canvas settings, or else the default ones, say which front end does that. A print with
    flaws is not refused here. `analyse` gives the front end's print, if that was made elsewhere.
    """
    front_end = front_end_of(settings or CanvasSettings())
    analyse = analyse or (lambda: front_end.make_print(scan_of(source), source.ppi))
    print_ = screened(analyse, lambda: scan_of(source), source.ppi)
    if source.minutiae_from != "builtin":
        return print_, _own_minutiae(source, print_).scaled(*print_.scale)
    found, edges = front_end.find_minutiae(print_), print_.window_edges
    return print_, found if edges is None else marked(found, edges)


def scan_of(source: Source) -> Scan:
    """Reads and decodes the image of a source."""
    image = with_image_copied(source).image
    if isinstance(image, UnusableImage):
        raise image
    if isinstance(image, Scan):
        return image
    return read_print(source.file, source.part, source.raw_size)


def with_image_copied(source: Source) -> Source:
    """Copies an image in memory, so that a worker can take it and its owner can reuse it."""
    if not isinstance(source.image, InMemory):
        return source
    try:
        return replace(source, image=scan_in_memory(source.image))
    except UnusableImage as error:
        return replace(source, image=error)


def with_absolute_paths(source: Source) -> Source:
    """Makes the paths of a source absolute, so that they hold in any working directory."""
    own = source.minutiae_path and absolute(source.minutiae_path)
    return replace(source, path=source.path and absolute(source.path), minutiae_path=own)


def route_for(settings: CanvasSettings, workers: int) -> str:
    """Returns "workers" or "devices", or "auto" if a long call may gain from an accelerator."""
    choice = os.environ.get(SETTING, "").strip().lower() or "auto"
    if choice not in _CHOICES:
        raise unknown(f"value of {SETTING}", choice, _CHOICES)
    has_enough = choice == "auto" and workers > _MOST_WORKERS_BEATEN
    return "workers" if has_enough or not front_end_of(settings).on_devices else choice


def _shown(name: str, path: str, part: str, kind: str = IMAGE) -> str:
    if path and part and name.endswith(f"#{part}"):
        return f"{path}#{part}"
    return path or f"{kind} '{name}'"


def _own_minutiae(source: Source, print_: Print) -> Minutiae:
    """Returns the minutiae that the user gave for a print, in the pixels of its image."""
    size, ppi = print_.file_size, (print_.resolution.x_ppi, print_.resolution.y_ppi)
    if source.minutiae is not None:
        return require_inside(source.minutiae, size, "the array")
    file = path_of(source.minutiae_path) if source.minutiae_path else source.minutiae_content
    if file is None:
        return read_enclosed(source.file, source.part, size, ppi)
    return read_minutiae(file, source.minutiae_format, size, ppi, source.part)


def _failed(source: Source, error: Exception) -> Outcome[Any]:
    may_pass = any(getattr(cause, "errno", None) for cause in (error, error.__cause__))
    return Outcome(source.name, failure=str(error), may_pass=may_pass)


def _crashed(source: Source) -> Outcome[Any]:
    return Outcome(source.name, failure="reading it crashed the image decoder")


def _in_batches(
    make: Callable[[Print, Minutiae], Product],
    sources: Iterable[Source],
    settings: CanvasSettings,
    workers: int,
) -> Iterator[Outcome[Product]]:
    """Has the workers only decode, and the devices analyse. This process does the rest."""
    allocate_on_demand()
    batches: Batches = importlib.import_module(front_end_of(settings).on_devices).BATCHES
    # `itertools.tee` would keep dozens of images after their turn.
    started: deque[Source] = deque()
    decoded: deque[Outcome[Any]] = deque()
    decode = functools.partial(_decoded, batches.rescale)
    outcomes = _noted(ordered_map(decode, _noted(sources, started), workers, _crashed), decoded)
    for analyse in batches.analyse_all((outcome.product for outcome in outcomes), settings):
        source, outcome = started.popleft(), decoded.popleft()
        yield outcome if analyse is None else process(make, source, settings, analyse)


def _noted(items: Iterable[Next], notes: deque[Next]) -> Iterator[Next]:
    for item in items:
        notes.append(item)
        yield item


def _decoded(rescale: Callable[[Scan, float | None], Any], source: Source) -> Outcome[Any]:
    try:
        return Outcome(source.name, rescale(scan_of(source), source.ppi))
    except (InputError, OSError) as error:
        return _failed(source, error)
