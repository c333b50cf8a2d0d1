"""Shows what a front end finds in prints: their quality, their minutiae and their files."""

import functools
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from fpvit.base.errors import InputError, unknown
from fpvit.base.storage import StrPath, any_path, never, write_bytes
from fpvit.base.terminal import aligned, progress
from fpvit.front_ends.interface import Print
from fpvit.front_ends.resolver import PrintOptions, Prints, find_sources
from fpvit.front_ends.sources import OutcomeCounts, Source, load_print, process_all, usable_canvas
from fpvit.prints import files, minutiae_records, records
from fpvit.prints.canvas import CanvasSettings
from fpvit.prints.minutiae import BIFURCATION, ENDING, UNKNOWN, Minutiae
from fpvit.prints.minutiae_files import FORMATS, TRANSACTION, detected_format, views_in
from fpvit.prints.minutiae_records import Content, Frame
from fpvit.prints.records import Ppi, StoredPrint, code_of
from fpvit.prints.scans import PPI, UnusableImage, file_bytes

ZOOM = 2
_COLOURS = {ENDING: "#e4002b", BIFURCATION: "#0047ff", UNKNOWN: "#c400c4"}

Facts = list[tuple[str, object]]


@dataclass(frozen=True)
class PrintQuality:
    """This is the judgement of one print. It is true if the print is usable.

    Attributes:
        name: The name of the print.
        quality: How likely the print is to match another impression of its finger, from 0 to 100.
            It is 0 for a print that is not usable.
        usable: Whether enrolling and matching accept the print without `allow_unusable`.
        reasons: What is wrong with the print and how to mend it. It is empty if that is usable.
    """

    name: str
    quality: float
    usable: bool
    reasons: list[str]

    def __bool__(self) -> bool:
        return self.usable


def judge_all(
    sources: list[Source], settings: CanvasSettings, workers: int | None
) -> list[PrintQuality]:
    """Judges each source as a model with these settings would, and warns of the notices."""
    lenient = (replace(source, allow_unusable=True) for source in sources)
    outcomes = process_all(functools.partial(_reasons, settings), lenient, settings, workers)
    counts, results = OutcomeCounts(), []
    for outcome in progress("quality", len(sources), "print", outcomes):
        reasons = [outcome.failure] if outcome.product is None else outcome.product
        quality = 0.0 if reasons else round(outcome.quality or 0.0, 1)
        results.append(PrintQuality(outcome.name, quality, not reasons, reasons))
        if not reasons:
            counts.add(outcome)
    counts.report_notices()
    return results


def summary_of(qualities: Sequence[float]) -> dict[str, float] | None:
    """Sums up the qualities of a data set, or returns None if none is known."""
    if not qualities:
        return None
    figures = [*np.percentile(qualities, [0, 10, 50]), np.mean(qualities)]
    names = ("lowest", "p10", "median", "mean")
    return {name: round(float(figure), 1) for name, figure in zip(names, figures, strict=True)}


def draw_overlay(print_: Print, minutiae: Minutiae) -> Image.Image:
    """Returns a picture of the print, enlarged by `ZOOM`, with its minutiae marked.

    Endings are red circles, bifurcations are blue squares, and untyped minutiae are purple circles.
    A tail shows the direction of each. The outline is green, and the core is an orange cross.
    """
    from skimage import measure  # It is slow to import, and grading prints needs none of it.

    height, width = print_.grey.shape
    low, high = np.percentile(print_.grey, [0.5, 99.5])
    # The print is lightened, so that the marks stand out on black ridges too.
    shades = 80 + 175 * np.clip((print_.grey - low) / (high - low + 1e-6), 0, 1)
    image = Image.fromarray(shades.astype(np.uint8)).convert("RGB")
    image = image.resize((ZOOM * width, ZOOM * height), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)

    def on_screen(*points: complex) -> list[tuple[float, float]]:
        return [(ZOOM * (p.real + 0.5), ZOOM * (p.imag + 0.5)) for p in points]

    for contour in measure.find_contours(np.pad(print_.mask, 1), 0.5):
        draw.line(on_screen(*(print_.cell_px * (contour - 1) @ [1j, 1])), "#00a651", 3)
    core = complex(print_.pose.x_px, print_.pose.y_px)
    for arm in (10, 10j):
        draw.line(on_screen(core - arm, core + arm), "#ff8c00", 4)
    minutiae = minutiae.trusted()
    for at, angle, kind in zip(minutiae.position, minutiae.angle_rad, minutiae.kind, strict=True):
        mark = draw.rectangle if kind == BIFURCATION else draw.ellipse
        mark(on_screen(at - 3.5 - 3.5j, at + 3.5 + 3.5j), outline=_COLOURS[kind], width=2)
        draw.line(on_screen(at, at + 13 * np.exp(1j * angle)), _COLOURS[kind], 3)
    return image


def write_minutiae_files(
    paths: Prints,
    out: StrPath,
    settings: CanvasSettings,
    format: str,
    overlay: bool,
    workers: int | None,
    options: PrintOptions,
) -> dict[str, Path]:
    """Does the work of `fpvit.write_minutiae`, with the front end that the settings name."""
    out, format = any_path(out), format.lower()
    writable = [name for name, known in FORMATS.items() if known.encode]
    if format not in FORMATS or not (encode := FORMATS[format].encode):
        raise unknown("output format", format, writable)
    sources = find_sources(paths, options)
    for name in (Path(source.name) for source in sources):
        if name.is_absolute() or ".." in name.parts:
            raise InputError(f"The name '{name}' would put its file outside the output folder.")
    minutiae = options.get("minutiae")
    if minutiae and str(any_path(minutiae).resolve()) == str(out.resolve()):
        raise InputError(f"Writing to {out} could overwrite your minutiae. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    counts, written = OutcomeCounts(), {}
    lenient = (replace(source, allow_unusable=True) for source in sources)
    outcomes = process_all(functools.partial(_found, overlay), lenient, settings, workers)
    for outcome in progress("minutiae", len(sources), "print", outcomes):
        counts.add(outcome)
        if outcome.product:
            in_file, frame, picture = outcome.product
            content = encode(in_file, frame.size, frame.ppi, code_of(outcome.part))
            file = written[outcome.name] = out / (outcome.name + FORMATS[format].suffixes[0])
            write_bytes(file, content, may_replace=never)
            if picture:
                write_bytes(out / (outcome.name + files.OVERLAY_SUFFIX), picture, may_replace=never)
    counts.report()
    return written


def holds_prints(path: Path, options: PrintOptions) -> bool:
    """Tells whether a path is one file of prints or minutiae."""
    if not path.is_file():
        return False
    known = (
        files.is_image(path.name)
        or files.suffix_of(path.name) in files.CONTAINER_SUFFIXES | files.RAW_SUFFIXES
    )
    return known or bool(options.get("raw_size")) or files.is_container(path) or _is_minutiae(path)


def describe_prints(path: Path, options: PrintOptions) -> str:
    """Lists the prints of a file. If only one is meant, it is analysed as well."""
    try:
        if files.is_container(path):
            return aligned(_container_facts(path, options))
        if _is_minutiae(path):
            content = Content(file_bytes(path), str(path))
            name = options.get("minutiae_format") or detected_format(content)
            return aligned([("format", f"minutiae ({name})"), *_view_facts(content, name)])
        return aligned(_image_facts(find_sources(path, options)[0]))
    except UnusableImage as error:
        raise InputError(f"{path}: {error}") from error


def _reasons(settings: CanvasSettings, print_: Print, minutiae: Minutiae) -> list[str]:
    if print_.flaws:
        return list(print_.flaws)
    try:
        usable_canvas(print_, minutiae, settings, pictures=False)
    except UnusableImage as error:
        return [str(error)]
    return []


def _found(overlay: bool, print_: Print, minutiae: Minutiae) -> tuple[Minutiae, Frame, bytes]:
    """Returns the minutiae in the pixels of the image, its frame, and the overlay if wanted."""
    minutiae = minutiae.trusted()
    in_file = minutiae.scaled(1 / print_.scale[0], 1 / print_.scale[1])
    frame = Frame(print_.file_size, (print_.resolution.x_ppi, print_.resolution.y_ppi))
    picture = io.BytesIO()
    if overlay:
        draw_overlay(print_, minutiae).save(picture, "PNG", compress_level=3)
    return in_file, frame, picture.getvalue()


def _is_minutiae(path: Path) -> bool:
    suffix = files.suffix_of(path.name)
    is_named_so = any(suffix in known.suffixes for known in FORMATS.values())
    if is_named_so and suffix not in files.CONTAINER_SUFFIXES:
        return True
    with path.open("rb") as file:
        return file.read(4) == minutiae_records.START


def _container_facts(path: Path, options: PrintOptions) -> Facts:
    data = file_bytes(path)
    reader, prints = files.reader_of(data), files.prints_in(data)
    facts: Facts = [("format", reader.title)]
    facts += [("holds", _described(label, stored)) for label, stored in prints.items()]
    if not prints:
        facts.append(("holds", "no finger image"))
    if reader is files.READERS["transaction"]:
        facts += _view_facts(Content(data, str(path)), TRANSACTION)
    sources = find_sources(path, options)
    if len(sources) == 1 and (prints or options.get("position")):
        try:
            facts += _image_facts(sources[0])
        except UnusableImage as error:
            if sources[0].part not in prints:
                raise
            facts.append(("unusable", error))
    return facts


def _described(label: str, stored: StoredPrint) -> str:
    left, top, right, bottom = stored.box
    text = f"{_named(label)}, {right - left} x {bottom - top} px{_at(stored.ppi)}"
    if records.is_several_fingers(stored.position):
        return f"{text}; several fingers, so it cannot be used"
    if stored.refusal:
        return f"{text}; not a fingertip, so it cannot be used"
    return f"{text}; cut from a slap" if stored.outline else text


def _view_facts(file: Content, format_name: str) -> Facts:
    facts: Facts = []
    for label, view in views_in(file, format_name, Frame((0, 0), (PPI, PPI))).items():
        width, height = view.size
        image = f", from {width} x {height} px{_at(view.ppi)}" if width and height else ""
        facts.append(("holds", f"{len(view.minutiae)} minutiae of {_named(label)}{image}"))
    return facts


def _named(label: str) -> str:
    return f"{label} (position {records.code_of(label)})"


def _at(ppi: Ppi | None) -> str:
    if ppi is None:
        return ""
    return f" at {' x '.join(dict.fromkeys(f'{value:.0f}' for value in ppi))} ppi"


def _image_facts(source: Source) -> Facts:
    print_, minutiae = load_print(source)
    area_mm2 = print_.mask.sum() * (print_.cell_px * 25.4 / PPI) ** 2
    return [
        ("image", f"{print_.file_size[0]} x {print_.file_size[1]} px at {print_.resolution}"),
        ("print", f"{area_mm2:.0f} square mm"),
        ("minutiae", len(minutiae.trusted())),
        ("quality", f"{print_.quality:.0f} of 100"),
        *(("unusable", flaw) for flaw in print_.flaws),
        *(("notice", notice) for notice in print_.notices),
    ]
