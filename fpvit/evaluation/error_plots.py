"""Draws the error curves and scores of reports, and holds what all figures share.

Names are the user's text, so Matplotlib's markup in them is not interpreted.
"""

import io
import warnings
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from fpvit.base.arguments import checked
from fpvit.evaluation.systems import Curves, Result

GENUINE, IMPOSTOR = "C2", "C7"
RANKS_SHOWN = 50
# Each kind of curve has a title, and a label and a column of its points for x and for y.
CURVE_KINDS = {
    "det": ("Verification (DET)", "False accept rate", "far", "False reject rate", "frr"),
    "cmc": (
        "Closed-set search (CMC)",
        *("Rank", "rank", "Probes with the mate at or above it", "found"),
    ),
    "open_set": (
        "Open-set search",
        *("False positive identification rate", "fpir"),
        *("False negative identification rate", "fnir"),
    ),
    "discard": (
        "Error versus discard",
        *("Genuine pairs set aside, worst first", "discarded", "False reject rate", "frr"),
    ),
}
_SCORE_BINS = 60
_VARYING_KEYS = {"png": "Software", "svg": "Date", "pdf": "CreationDate"}


def plots_of(curves: Mapping[str, Curves]) -> dict[str, Figure]:
    """Draws each kind of curve that some system has, and returns the figures by that kind."""
    kinds = (kind for kind in CURVE_KINDS if any(kind in own for own in curves.values()))
    return {kind: plot_curves(curves, kind) for kind in kinds}


def plot_curves(curves: Mapping[str, Curves], kind: str, ranks: int = RANKS_SHOWN) -> Figure:
    """Makes a figure of what `draw_curves` draws."""
    figure, axes = chart("", "", "")
    draw_curves(axes, curves, kind, ranks)
    return figure


def draw_curves(
    axes: Axes, curves: Mapping[str, Curves], kind: str, ranks: int = RANKS_SHOWN
) -> None:
    """Draws one kind of curve for each system that has it, in a band if its points have one."""
    title, x_label, x, y_label, y = CURVE_KINDS[kind]
    shown = {name: own[kind] for name, own in curves.items() if kind in own}
    names, least_x, least_y, style = list(shown), 0.0, 0.0, dict[str, Any]()
    if kind == "cmc":
        shown = {n: {key: one[key][:ranks] for key in one} for n, one in shown.items()}
        style["marker"] = "."
    elif kind == "discard":
        style["drawstyle"] = "steps-post"
        fars = [f"at FAR {100 * points['far'][0]:g}%" for points in shown.values()]
        if len(set(fars)) == 1:
            y_label += f" {fars[0]}"
        else:
            names = [f"{name}, {far}" for name, far in zip(names, fars, strict=True)]
    else:
        # A rate of zero is drawn just outside what was measured, on the frame.
        every = ([rate for one in shown.values() for rate in one[key] if rate] for key in (x, y))
        least_x, least_y = (min([0.1, *rates]) / 2 for rates in every)
        axes.set(xscale="log", yscale="log", xlim=(least_x, 1), ylim=(least_y, 1))
        style["clip_on"] = False
    for name, points in shown.items():
        # A system has the same line in every plot. After ten colours, the lines become broken.
        turn, colour = divmod(list(curves).index(name), 10)
        across, up = np.maximum(points[x], least_x), np.maximum(points[y], least_y)
        axes.plot(across, up, color=f"C{colour}", linestyle=("-", "--", ":")[turn % 3], **style)
        if f"{y}_low" in points:
            low, high = (np.maximum(points[f"{y}_{end}"], least_y) for end in ("low", "high"))
            step: Any = "post" if kind == "discard" else None
            axes.fill_between(across, low, high, step=step, fc=f"C{colour}", alpha=0.12)
    as_percent(axes.yaxis)
    if kind == "cmc":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_ylim(top=min(axes.get_ylim()[1], 1.005))
    else:
        as_percent(axes.xaxis)
    if kind == "discard":
        axes.set(xlim=(0, 0.5), ylim=(0, None))
    legend(labelled(axes, title, x_label, y_label), names)


@checked
def plot_scores(name: str, result: Result) -> Figure:
    """Draws the distributions of genuine and impostor scores, without the prints that failed.

    Args:
        name: The name of the system, for the title.
        result: A result of `explore` or `evaluate_embeddings`.

    Returns:
        The figure.
    """
    roc = result.roc
    figure, axes = chart(f"Scores of {name}", "Score", "Share of pairs")
    scored = np.isfinite(roc.thresholds) & (roc.genuine + roc.impostor > 0)
    # The lowest bin of a cosine is a catch-all that starts below -1.
    scores = roc.thresholds[scored].astype(float)
    scores = scores.clip(-1) if roc.thresholds.dtype == np.float32 else scores
    for label, counts, colour in (
        ("impostor", roc.impostor, IMPOSTOR),
        ("genuine", roc.genuine, GENUINE),
    ):
        shares, edges = np.histogram(scores, _SCORE_BINS, weights=counts[scored] / counts.sum())
        axes.stairs(shares, edges, fill=True, alpha=0.55, color=colour, label=label)
    if scored.any():
        axes.set_yscale("log")  # The tails decide the error rates.
    as_percent(axes.yaxis)
    axes.legend()
    return figure


def chart(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """Makes a figure with one set of labelled axes."""
    figure = Figure(figsize=(5.4, 3.9), layout="constrained")
    return figure, labelled(figure.subplots(), title, x_label, y_label)


def labelled(axes: Axes, title: str, x_label: str, y_label: str) -> Axes:
    """Gives axes a title, labels and a grid, and returns them."""
    axes.set_title(title, parse_math=False)
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.set_axisbelow(True)
    axes.grid(alpha=0.3)
    return axes


def as_percent(axis: Axis) -> None:
    """Labels the major ticks of an axis of rates in percent."""
    axis.set_major_formatter(
        lambda rate, _: f"{np.format_float_positional(round(100 * rate, 10), trim='-')}%"
    )
    axis.set_minor_formatter(NullFormatter())


def panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, np.ndarray]:
    """Makes a figure with rows x columns axes, each of about this size in inches."""
    figure = Figure(figsize=(columns * width, rows * height), layout="compressed")
    return figure, figure.subplots(rows, columns, squeeze=False)


def picture(axes: Axes, image: np.ndarray, title: str) -> None:
    """Shows an image whose grey or colour values run from 0 to 255."""
    axes.imshow(image, cmap="gray", vmin=0, vmax=255)
    axes.set_title(title, parse_math=False, fontsize=10)
    axes.set_axis_off()


def heat_over(axes: Axes, image: np.ndarray, heat: np.ndarray, title: str) -> None:
    """Shows an image with a translucent heat map over it."""
    picture(axes, image, title)
    axes.imshow(heat, cmap="inferno", alpha=0.6, vmin=0, interpolation="bicubic")


def side_by_side(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Joins two grey images of one height, with a white gap between them."""
    return np.hstack([first, np.full((len(first), 2), 255), second])


def render(figure: Figure, form: str) -> bytes:
    """Returns a figure as a "png", "svg" or "pdf" file. One figure always gives the same bytes."""
    file = io.BytesIO()
    # Many publishers refuse the Type 3 fonts that a PDF file has by default.
    settings = matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "fpvit"})
    # A name may have letters that Matplotlib's font lacks; the tables still show it whole.
    with settings, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format=form, dpi=150, metadata={_VARYING_KEYS[form]: None})
    figure.set_layout_engine("none")  # The layout is found now, which is half of the work.
    return file.getvalue()


def legend(axes: Axes, names: list[str]) -> None:
    """Adds a legend that names the axes' lines, showing each name literally."""
    texts = axes.legend(axes.lines, ["-"] * len(names)).get_texts()
    for text, name in zip(texts, names, strict=True):
        text.set(text=name, parse_math=False)


def shortened(name: str, most: int = 24) -> str:
    """Shortens a name to `most` characters, keeping its end."""
    return name if len(name) <= most else f"…{name[1 - most :]}"
