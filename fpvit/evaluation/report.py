"""Writes the folder of an evaluation: its page, its tables and plots, and its suspect prints."""

import base64
import io
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from fpvit.base.checksums import damaged, sealed
from fpvit.base.storage import (
    MayReplace,
    never,
    read_document,
    require_replaceable,
    sizes_of,
    write_bytes,
    write_document,
)
from fpvit.evaluation import tables
from fpvit.evaluation.error_plots import CURVE_KINDS, plot_scores, plots_of, render
from fpvit.evaluation.suspects import DUPLICATE, OTHER_FINGER, SAME_FINGER, STRAY
from fpvit.evaluation.systems import Curves, Entry, Result
from fpvit.evaluation.tables import Table, as_csv
from fpvit.inference.scoring import as_cell

PictureOf = Callable[[str], np.ndarray | None]

PAGES = Path(__file__).with_name("pages")
SUSPECT_LIST, _SUSPECT_PAGE = "suspects.csv", "suspects.html"
_MOST_SHOWN = 100
_THUMBNAIL_PX = (360, 360)
_REASONS = {
    DUPLICATE: "It is a copy of {like}.",
    OTHER_FINGER: "It is filed under {finger}, but matches the finger {like_finger}.",
    SAME_FINGER: "Its finger {finger} matches the finger {like_finger} as if they were one.",
    STRAY: "It matches no other print of {finger}, although those match each other.",
}
METRICS, _CURVES = "metrics.json", "curves.json"
_METRICS_KIND, _CURVES_KIND, _VERSION = "fpvit metrics", "fpvit curves", 1
PAPER_FILES = (
    *(f"tables/{name}.{form}" for name in tables.TABLES for form in ("csv", "md", "tex")),
    *(f"plots/{kind}.{form}" for kind in CURVE_KINDS for form in ("svg", "pdf")),
    *(f"curves/{kind}.csv" for kind in CURVE_KINDS),
)
REPORT_FILES = (_CURVES, "report.html", SUSPECT_LIST, _SUSPECT_PAGE, *PAPER_FILES)

_log = logging.getLogger(__name__)


def write_evaluation(
    out: Path,
    results: Mapping[str, Result],
    metrics: dict[str, Any],
    curves: Mapping[str, Curves],
    picture_of: PictureOf | None,
    is_same: MayReplace,
) -> dict[str, Any]:
    """Writes all the files of an evaluation, and returns the content of metrics.json.

    `is_same` tells whether an earlier metrics.json is of the same input.
    """
    require_own_files(out / METRICS, is_same, REPORT_FILES)
    metrics = write_document(out / METRICS, _METRICS_KIND, _VERSION, metrics, is_same)
    content = {"of_metrics": metrics["checksum"], "systems": curves}
    write_document(out / _CURVES, _CURVES_KIND, _VERSION, content)
    for note in tables.note_lines(metrics):
        _log.info("%s", note)
    for warning in tables.warning_lines(metrics):
        _log.warning("%s", warning)

    by_name, plots = tables.tables_of(metrics), plots_of(curves)
    headline, *others = by_name.values()
    page = html(
        "report.html.jinja",
        metrics=metrics,
        summary=headline.terminal_rows(),
        warnings=tables.warning_lines(metrics),
        notes=[*tables.mark_note(headline), *tables.note_lines(metrics)],
        tables=others,
        curves=list(map(inline, plots.values())),
        scores=[inline(plot_scores(name, result)) for name, result in results.items()],
        suspects={one["name"]: reason_of(one) for one in metrics["suspects"]},
    )
    write_files(out, {"report.html": page})
    write_paper_files(out, by_name, plots, curves)
    _write_suspects(out, metrics["suspects"], picture_of)
    return metrics


def require_own_files(document: Path, is_same: MayReplace, names: Iterable[str]) -> None:
    """Refuses files of these names beside a document, unless `is_same` accepts that document."""
    what = "it and any tables, plots and pages that came with it"
    if document.exists():
        require_replaceable(document, is_same, what)
    else:
        for name in sizes_of(document.parent, names):
            require_replaceable(document.parent / name, never, what)


def read_metrics(file: Path) -> dict[str, Any]:
    """Reads a metrics.json."""
    return read_document(file, _METRICS_KIND, _VERSION, ("fpvit", "data", "systems"))


def read_evaluation(file: Path) -> tuple[dict[str, Any], dict[str, Curves]]:
    """Reads a metrics.json and the curves beside it, of which fpvit 0.1.0 wrote none."""
    metrics = read_metrics(file)
    if not (place := file.with_name(_CURVES)).is_file():
        return metrics, {}
    curves = read_document(place, _CURVES_KIND, _VERSION, ("of_metrics", "systems"))
    if curves["of_metrics"] != sealed(metrics)["checksum"]:
        raise damaged(place, f"it is not of {file}", "Delete it, or evaluate again.")
    return metrics, curves["systems"]


def write_paper_files(
    out: Path,
    by_name: Mapping[str, Table],
    plots: Mapping[str, Figure],
    curves: Mapping[str, Curves],
) -> None:
    """Fills the folders tables, plots and curves, and removes their files of an earlier report."""
    files: dict[str, str | bytes | None] = {}
    for name in tables.TABLES:
        table = by_name.get(name)
        files[f"tables/{name}.csv"] = table.csv() if table else None
        files[f"tables/{name}.md"] = table.markdown() if table else None
        files[f"tables/{name}.tex"] = table.latex() if table else None
    for kind in CURVE_KINDS:
        files |= figure_files(f"plots/{kind}", plots.get(kind), ("svg", "pdf"))
        rows: list[Sequence[object]] = []
        for system, own in curves.items():
            if points := own.get(kind):
                rows = rows or [["system", *points]]
                rows += [[system, *row] for row in zip(*points.values(), strict=True)]
        files[f"curves/{kind}.csv"] = as_csv(rows) if rows else None
    write_files(out, files)


def figure_files(stem: str, figure: Figure | None, forms: Sequence[str]) -> dict[str, bytes | None]:
    """Renders a figure in some formats, for `write_files`."""
    return {f"{stem}.{form}": render(figure, form) if figure else None for form in forms}


def write_files(out: Path, files: Mapping[str, str | bytes | None]) -> None:
    """Writes files by name, and removes any earlier file of a name whose content is None."""
    for name, content in files.items():
        if content is None:
            (out / name).unlink(missing_ok=True)
        elif isinstance(content, str):
            write_bytes(out / name, content.encode(errors="backslashreplace"))
        else:
            write_bytes(out / name, content)


def html(template: str, **values: object) -> str:
    """Fills a template of the folder pages, escaping all values."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template(template).render(values)


def inline(figure: Figure) -> dict[str, str]:
    """Returns a figure's title and its PNG in base64, as the templates take them."""
    png = base64.b64encode(render(figure, "png")).decode()
    return {"title": figure.axes[0].get_title(), "png": png}


def reason_of(suspect: Entry) -> str:
    """Says in a sentence why a print's label is in doubt."""
    return _REASONS[suspect["kind"]].format_map(suspect)


def corrected_finger(suspect: Entry) -> str | None:
    """Returns the finger that a suspect seems to be of, or None if it is best left out."""
    return suspect["like_finger"] if suspect["kind"] in (OTHER_FINGER, SAME_FINGER) else None


def _shown_with(suspect: Entry) -> list[tuple[str, str]]:
    """Lists the name and the caption of a suspect, and of each print to compare it with."""
    shown = [(suspect["name"], f"In doubt: {suspect['kind']}")]
    for key, score, role in (
        ("like", suspect["score"], "Looks like"),
        ("mate", suspect["mate_score"], "Best of its own finger"),
    ):
        if suspect[key] is not None:
            shown.append((suspect[key], role if score is None else f"{role}: {score:.3g}"))
    return shown


def _write_suspects(out: Path, suspects: Sequence[Entry], picture_of: PictureOf | None) -> None:
    """Writes the list as a file for --errata, and the pictures as a page of their own."""
    rows, page = [("name", "finger", "reason")], None
    for one in suspects:
        rows.append((as_cell(one["name"]), corrected_finger(one) or "exclude", reason_of(one)))
    if suspects and picture_of:
        cases = [
            {
                "name": one["name"],
                "reason": reason_of(one),
                "prints": [(*shown, _png(picture_of(shown[0]))) for shown in _shown_with(one)],
            }
            for one in suspects[:_MOST_SHOWN]
        ]
        page = html("suspects.html.jinja", cases=cases, count=len(suspects))
    write_files(out, {SUSPECT_LIST: as_csv(rows) if suspects else None, _SUSPECT_PAGE: page})
    if suspects:
        place = out / (_SUSPECT_PAGE if page else SUSPECT_LIST)
        _log.warning("%d print(s) may be mislabelled or copies. See %s.", len(suspects), place)


def _png(picture: np.ndarray | None) -> str | None:
    if picture is None:
        return None
    image, png = Image.fromarray(picture), io.BytesIO()
    image.thumbnail(_THUMBNAIL_PX)
    image.save(png, "PNG")
    return base64.b64encode(png.getvalue()).decode()
