"""Writes report.html as one file, with its figures inside, no script and no picture of a print."""

import base64
from collections.abc import Mapping
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from fpvit.evaluation.systems import Result
from fpvit.files.storage import write_bytes
from fpvit.reports import error_plots as plots
from fpvit.reports.figures import as_png
from fpvit.reports.headline_table import Metrics, note_lines, percent, summary_rows


def write_report(path: Path, results: Mapping[str, Result], metrics: Metrics) -> None:
    """Writes the HTML report of an evaluation."""
    searches = [result.search for result in results.values() if result.search]
    curves = [plots.plot_det(results)]
    if searches:
        curves.append(plots.plot_cmc(results))
    if any(search.open_set for search in searches):
        curves.append(plots.plot_open_set(results))
    scores = [plots.plot_scores(name, result) for name, result in results.items()]
    write_page(
        path,
        "report.html.jinja",
        metrics=metrics,
        summary=summary_rows(metrics),
        notes=note_lines(metrics),
        curves=[inline(figure, as_png(figure)) for figure in curves],
        scores=[inline(figure, as_png(figure)) for figure in scores],
    )


def write_page(path: Path, template: str, **values: object) -> None:
    """Fills one of this folder's Jinja templates, escaping all values, and writes it to `path`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["percent"] = percent
    write_bytes(path, environment.get_template(template).render(values).encode(errors="replace"))


def inline(figure: Figure, png: bytes) -> dict[str, str]:
    """Returns a figure's title and its PNG in base64, as the templates take them."""
    return {"title": figure.axes[0].get_title(), "png": base64.b64encode(png).decode()}
