"""report.html: one file with its pictures inside, no script, and no picture of a print."""

import base64
import io
import warnings
from collections.abc import Mapping
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from fpvit.evaluation.systems import Result
from fpvit.reports import error_plots as plots
from fpvit.reports.summary import Metrics, note_lines, percent, summary_rows
from fpvit.storage import write_bytes


def write_report(path: Path, results: Mapping[str, Result], metrics: Metrics) -> None:
    searches = [result.search for result in results.values() if result.search]
    curves = [plots.plot_det(results)]
    if searches:
        curves.append(plots.plot_cmc(results))
    if any(search.open_set for search in searches):
        curves.append(plots.plot_open_set(results))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["percent"] = percent
    page = environment.get_template("report.html.jinja").render(
        metrics=metrics,
        summary=summary_rows(metrics),
        notes=note_lines(metrics),
        curves=[_picture(figure) for figure in curves],
        scores=[_picture(plots.plot_scores(name, result)) for name, result in results.items()],
    )
    write_bytes(path, page.encode(errors="replace"))


def _picture(figure: Figure) -> dict[str, str]:
    png = io.BytesIO()
    # A name may have letters that Matplotlib's font lacks; the tables still show it whole.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(png, format="png", dpi=150, metadata={"Software": None})
    return {"title": figure.axes[0].get_title(), "png": base64.b64encode(png.getvalue()).decode()}
