"""Writes the folder of an evaluation: its page, its tables and plots, and its suspect prints."""

import base64
import io
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from fpvit.base.checksums import damaged, sealed
from fpvit.base.storage import read_document, write_bytes, write_document
from fpvit.evaluation import error_plots
from fpvit.evaluation.error_plots import as_png, as_vectors
from fpvit.evaluation.suspects import DUPLICATE, OTHER_FINGER, SAME_FINGER, STRAY
from fpvit.evaluation.systems import Curves, Result
from fpvit.evaluation.tables import (
    TABLES,
    FigureTable,
    as_csv,
    mark_note,
    note_lines,
    percent,
    summary_rows,
    tables_of,
    warning_lines,
)
from fpvit.inference.scoring import as_cell

# Fills the templates of HTML pages. A page is one file, with its figures inside and no script.


def write_page(path: Path, template: str, **values: object) -> None:
    """Writes what `rendered` gives to `path`."""
    write_bytes(path, rendered(template, **values).encode(errors="replace"))


def rendered(template: str, **values: object) -> str:
    """Fills one of this folder's Jinja templates, escaping all values."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("pages")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["percent"] = percent
    return environment.get_template(template).render(values)


def inline(figure: Figure, png: bytes) -> dict[str, str]:
    """Returns a figure's title and its PNG in base64, as the templates take them."""
    return {"title": figure.axes[0].get_title(), "png": base64.b64encode(png).decode()}


# Writes what goes into a paper: tables in three forms, plots in two, and the curves' points.

PLOTTED_CURVES = ("det", "cmc", "open_set", "discard")
_TABLE_FORMS, _PLOT_FORMS = ("csv", "md", "tex"), ("svg", "pdf")


def write_paper_files(
    out: Path,
    tables: Mapping[str, FigureTable],
    plots: Mapping[str, Figure],
    curves: Mapping[str, Curves],
) -> None:
    """Fills the folders tables, plots and curves, and removes their files of an earlier report."""
    files = {}
    for name, table in tables.items():
        text = table.text()
        files[f"tables/{name}.csv"] = table.csv()
        files[f"tables/{name}.md"] = text.markdown().encode(errors="backslashreplace")
        files[f"tables/{name}.tex"] = text.latex().encode(errors="backslashreplace")
    for name, figure in plots.items():
        files |= {f"plots/{name}.{form}": as_vectors(figure, form) for form in _PLOT_FORMS}
    for name in PLOTTED_CURVES:
        if points := {system: own[name] for system, own in curves.items() if name in own}:
            header = ["system", *next(iter(points.values()))]
            rows = (
                [system, *row]
                for system, columns in points.items()
                for row in zip(*columns.values(), strict=True)
            )
            files[f"curves/{name}.csv"] = as_csv([header, *rows])
    known = [f"tables/{name}.{form}" for name in TABLES for form in _TABLE_FORMS]
    known += [f"plots/{name}.{form}" for name in PLOTTED_CURVES for form in _PLOT_FORMS]
    known += [f"curves/{name}.csv" for name in PLOTTED_CURVES]
    for file in known:
        if file in files:
            write_bytes(out / file, files[file])
        else:
            (out / file).unlink(missing_ok=True)


# Lists and shows the prints that are probably copies, or filed under the wrong finger.

Entry = Mapping[str, Any]  # This is one item of "suspects" in metrics.json.
PictureOf = Callable[[str], np.ndarray | None]

LIST, PAGE = "suspects.csv", "suspects.html"
MOST_SHOWN = 100
_THUMBNAIL_PX = (360, 360)
_REASONS = {
    DUPLICATE: "It is a copy of {like}.",
    OTHER_FINGER: "It is filed under {finger}, but matches the finger {like_finger}.",
    SAME_FINGER: "Its finger {finger} matches the finger {like_finger} as if they were one.",
    STRAY: "It matches no other print of {finger}, although those match each other.",
}


def reason_of(suspect: Entry) -> str:
    """Says in one sentence why a print's label is in doubt."""
    return _REASONS[suspect["kind"]].format_map(suspect)


def shown_with(suspect: Entry) -> list[tuple[str, str]]:
    """Lists the name and the caption of a suspect, and of each print to compare it with."""
    shown = [(suspect["name"], f"In doubt: {suspect['kind']}")]
    for key, score, role in (
        ("like", suspect["score"], "Looks like"),
        ("mate", suspect["mate_score"], "Best of its own finger"),
    ):
        if suspect[key] is not None:
            shown.append((suspect[key], role if score is None else f"{role}: {score:.3g}"))
    return shown


def write_suspects(out: Path, suspects: Sequence[Entry], picture_of: PictureOf | None) -> None:
    """Writes the list as a file for --errata, and the pictures as a page of their own."""
    for name in (LIST, PAGE):
        (out / name).unlink(missing_ok=True)
    if not suspects:
        return
    rows = [("name", "finger", "reason")]
    for one in suspects:
        is_moved = one["kind"] in (OTHER_FINGER, SAME_FINGER)
        finger = one["like_finger"] if is_moved else "exclude"
        rows.append((as_cell(one["name"]), finger, reason_of(one)))
    write_bytes(out / LIST, as_csv(rows))
    if picture_of:
        cases = [
            {
                "name": one["name"],
                "reason": reason_of(one),
                "prints": [(*shown, _png(picture_of(shown[0]))) for shown in shown_with(one)],
            }
            for one in suspects[:MOST_SHOWN]
        ]
        write_page(out / PAGE, "suspects.html.jinja", cases=cases, count=len(suspects))


def _png(picture: np.ndarray | None) -> str | None:
    if picture is None:
        return None
    image, png = Image.fromarray(picture), io.BytesIO()
    image.thumbnail(_THUMBNAIL_PX)
    image.save(png, "PNG")
    return base64.b64encode(png.getvalue()).decode()


# Writes the folder of an evaluation, and reads its figures again.

METRICS, CURVES = "metrics.json", "curves.json"
_METRICS_KIND, _CURVES_KIND, _VERSION = "fpvit metrics", "fpvit curves", 1

_log = logging.getLogger(__name__)


def write_evaluation(
    out: Path,
    results: Mapping[str, Result],
    metrics: dict[str, Any],
    curves: Mapping[str, Curves],
    picture_of: PictureOf | None,
) -> dict[str, Any]:
    """Writes all the files of an evaluation, and returns the content of metrics.json."""
    metrics = write_document(out / METRICS, _METRICS_KIND, _VERSION, metrics)
    content = {"of_metrics": metrics["checksum"], "systems": curves}
    write_document(out / CURVES, _CURVES_KIND, _VERSION, content)
    for note in note_lines(metrics):
        _log.info("%s", note)
    for warning in warning_lines(metrics):
        _log.warning("%s", warning)

    tables, plots = tables_of(metrics), error_plots.plots_of(curves)
    scores = [error_plots.plot_scores(name, result) for name, result in results.items()]
    headline, *others = tables.values()
    # The page comes before the other files of the plots, since drawing it settles their layout.
    write_page(
        out / "report.html",
        "report.html.jinja",
        metrics=metrics,
        summary=summary_rows(headline),
        warnings=warning_lines(metrics),
        notes=[*mark_note(headline), *note_lines(metrics)],
        tables=[table.text() for table in others],
        curves=[inline(figure, as_png(figure)) for figure in plots.values()],
        scores=[inline(figure, as_png(figure)) for figure in scores],
        suspects={one["name"]: reason_of(one) for one in metrics["suspects"]},
    )
    for figure in plots.values():
        figure.set_layout_engine("none")
    write_paper_files(out, tables, plots, curves)
    write_suspects(out, metrics["suspects"], picture_of)
    if count := len(metrics["suspects"]):
        place = out / (PAGE if picture_of else LIST)
        _log.warning("%d print(s) may be mislabelled or copies. See %s.", count, place)
    return metrics


def read_evaluation(file: Path) -> tuple[dict[str, Any], dict[str, Curves]]:
    """Reads a metrics.json and the curves beside it, of which release 0.1.0 wrote none."""
    metrics = read_document(file, _METRICS_KIND, _VERSION, ("fpvit", "data", "systems"))
    if not (place := file.with_name(CURVES)).is_file():
        return metrics, {}
    curves = read_document(place, _CURVES_KIND, _VERSION, ("of_metrics", "systems"))
    if curves["of_metrics"] != sealed(metrics)["checksum"]:
        raise damaged(place, f"it is not of {file}", "Delete it, or evaluate again.")
    return metrics, curves["systems"]
