"""Draws error rates, score distributions and training curves. Names stay text in them."""

import io
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, as_paths
from fpvit.evaluation.systems import Curves, Points, Result, curves_of
from fpvit.inference.runs import read_metrics

# Holds what the figures share. Names are the user's text, so markup in them is not interpreted.

PERCENT = FuncFormatter(
    lambda rate, _: f"{np.format_float_positional(round(100 * rate, 10), trim='-')}%"
)
GENUINE, IMPOSTOR = "C2", "C7"
_DATE_KEYS = {"svg": "Date", "pdf": "CreationDate"}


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


def as_png(figure: Figure) -> bytes:
    """Renders a figure as the bytes of a PNG file."""
    return _saved(figure, format="png", dpi=150, metadata={"Software": None})


def as_vectors(figure: Figure, form: str) -> bytes:
    """Renders a figure as "svg" or "pdf". The same figure always gives the same bytes."""
    # Many publishers refuse the Type 3 fonts that a PDF file has by default.
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "fpvit"}):
        return _saved(figure, format=form, metadata={_DATE_KEYS[form]: None})


def _saved(figure: Figure, **options: Any) -> bytes:
    file = io.BytesIO()
    # A name may have letters that Matplotlib's font lacks; the tables still show it whole.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, **options)
    return file.getvalue()


def legend(axes: Axes, names: list[str]) -> None:
    """Adds a legend that names the axes' lines, showing each name literally."""
    texts = axes.legend(axes.lines, ["-"] * len(names)).get_texts()
    for text, name in zip(texts, names, strict=True):
        text.set(text=name, parse_math=False)


def shortened(name: str, most: int = 24) -> str:
    """Shortens a name to `most` characters, keeping its end."""
    return name if len(name) <= most else f"…{name[1 - most :]}"


# Draws error rates and score distributions, for the report and for notebooks.

_SCORE_BINS = 60
_RANKS = 50
_ERROR_CURVES = {
    "det": ("Verification (DET)", "False accept rate", "False reject rate"),
    "open_set": (
        "Open-set search",
        "False positive identification rate",
        "False negative identification rate",
    ),
}


def plot_det(results: Mapping[str, Result]) -> Figure:
    """Draws the false-reject rate against the false-accept rate.

    Args:
        results: Results of `explore` or `evaluate_embeddings`, by name.

    Returns:
        The figure, with a curve for each result.
    """
    return _plot_errors(_curves(results), "det")


def plot_open_set(results: Mapping[str, Result]) -> Figure:
    """Draws the misses of a search against its false alarms, for probes that may be strangers.

    Args:
        results: Results of `explore` or `evaluate_embeddings`, by name.

    Returns:
        The figure, with a curve for each result.
    """
    return _plot_errors(_curves(results), "open_set")


def plot_cmc(results: Mapping[str, Result], ranks: int = _RANKS) -> Figure:
    """Draws the share of probes whose mate is found at each rank or better.

    Args:
        results: Results of `explore` or `evaluate_embeddings`, by name.
        ranks: The last rank to show.

    Returns:
        The figure, with a curve for each result.
    """
    found = {n: {"cmc": {"found": r.search.cmc}} if r.search else {} for n, r in results.items()}
    return _plot_cmc(found, ranks)


def plot_discard(results: Mapping[str, Result]) -> Figure:
    """Draws the false-reject rate that remains as the prints of lowest quality are set aside.

    Args:
        results: Results of `explore`, by name.

    Returns:
        The figure, with a curve and its 95% interval for each result.
    """
    if not any(result.discard for result in results.values()):
        raise InputError("This curve needs a result of explore, with at least 10 impostor pairs.")
    return _plot_discard(_curves(results))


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
    axes.yaxis.set_major_formatter(PERCENT)
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.legend()
    return figure


def plots_of(curves: Mapping[str, Curves]) -> dict[str, Figure]:
    """Draws each kind of curve that some system has, and returns the figures by that kind."""
    plots = {
        "det": lambda: _plot_errors(curves, "det"),
        "cmc": lambda: _plot_cmc(curves, _RANKS),
        "open_set": lambda: _plot_errors(curves, "open_set"),
        "discard": lambda: _plot_discard(curves),
    }
    return {kind: draw() for kind, draw in plots.items() if _of_kind(curves, kind)}


def _plot_errors(curves: Mapping[str, Curves], kind: str) -> Figure:
    figure, axes = chart(*_ERROR_CURVES[kind])
    shown = _of_kind(curves, kind)
    rates: dict[str, np.ndarray] = {
        name: np.array([*points.values()][1:]) for name, points in shown.items()
    }
    # A rate of zero is drawn just outside what was measured, on the frame.
    every = np.hstack([np.ones((2, 1)), *rates.values()])
    least = np.where(every > 0, every, 1).min(axis=1, keepdims=True).clip(max=0.1) / 2
    for name, own in rates.items():
        axes.plot(*own.clip(least), clip_on=False, **_style(curves, name))
    axes.set(xscale="log", yscale="log", xlim=(least[0, 0], 1), ylim=(least[1, 0], 1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PERCENT)
        axis.set_minor_formatter(NullFormatter())
    legend(axes, list(shown))
    return figure


def _plot_cmc(curves: Mapping[str, Curves], ranks: int) -> Figure:
    figure, axes = chart("Closed-set search (CMC)", "Rank", "Probes with the mate at or above it")
    shown = _of_kind(curves, "cmc")
    for name, points in shown.items():
        found = points["found"][:ranks]
        axes.plot(np.arange(1, len(found) + 1), found, marker=".", **_style(curves, name))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PERCENT)
    axes.set_ylim(top=min(axes.get_ylim()[1], 1.005))
    legend(axes, list(shown))
    return figure


def _plot_discard(curves: Mapping[str, Curves]) -> Figure:
    shown = _of_kind(curves, "discard")
    fars = {name: f"at FAR {100 * points['far'][0]:g}%" for name, points in shown.items()}
    first, *others = set(fars.values())
    y_label = "False reject rate" if others else f"False reject rate {first}"
    figure, axes = chart("Error versus discard", "Genuine pairs set aside, worst first", y_label)
    for name, points in shown.items():
        style, band = _style(curves, name), (points["frr_low"], points["frr_high"])
        axes.plot(points["discarded"], points["frr"], drawstyle="steps-post", **style)
        axes.fill_between(points["discarded"], *band, step="post", fc=style["color"], alpha=0.12)
    axes.set(xlim=(0, 0.5), ylim=(0, None))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PERCENT)
    legend(axes, [f"{name}, {far}" if others else name for name, far in fars.items()])
    return figure


def _curves(results: Mapping[str, Result]) -> dict[str, Curves]:
    return {name: curves_of(result) for name, result in results.items()}


def _of_kind(curves: Mapping[str, Curves], kind: str) -> dict[str, Points]:
    return {name: own[kind] for name, own in curves.items() if kind in own}


def _style(curves: Mapping[str, Curves], name: str) -> dict[str, Any]:
    """Gives a system the same line in every plot. After ten colours, the lines become broken."""
    turn, colour = divmod(list(curves).index(name), 10)
    return {"color": f"C{colour}", "linestyle": ("-", "--", ":")[turn % 3]}


# Draws the curves of training runs.

_CURVES = {"loss": "Loss", "accuracy": "Training accuracy", "validation_eer": "EER, unseen fingers"}


def plot_training(workdirs: StrPath | Iterable[StrPath]) -> Figure:
    """Draws the loss, the accuracy and the validation EER of runs, finished or not.

    Args:
        workdirs: The workdir of one run, or several.

    Returns:
        The figure.
    """
    runs = {str(path): read_metrics(path) for path in as_paths(workdirs)}
    if empty := [name for name, entries in runs.items() if not entries]:
        raise InputError(f"{empty[0]} has no training log. Give the --workdir of 'fpvit train'.")
    figure, (row,) = panels(1, len(_CURVES), 3.8, 3.2)
    for axes, (key, title) in zip(row, _CURVES.items(), strict=True):
        for entries in runs.values():
            logged = [entry for entry in entries if key in entry]
            steps, values = ([entry[name] for entry in logged] for name in ("step", key))
            axes.plot(steps, values, ".-" if len(steps) < 50 else "-")
        labelled(axes, title, "Step", "")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if key != "loss":
            axes.yaxis.set_major_formatter(PERCENT)
    legend(row[0], list(map(shortened, runs)))
    return figure
