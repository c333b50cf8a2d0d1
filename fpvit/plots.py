"""Draws Matplotlib figures of prints, runs and results, without a display or global state."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from fpvit.base.arguments import checked
from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, as_paths
from fpvit.evaluation import error_plots
from fpvit.evaluation.error_plots import (
    as_percent,
    labelled,
    panels,
    picture,
    plot_scores,
    shortened,
)
from fpvit.evaluation.explore import Exploration
from fpvit.evaluation.systems import Curves, Result, curves_of
from fpvit.evaluation.verification import roc_of_scores
from fpvit.front_ends.inspection import ZOOM, draw_overlay
from fpvit.front_ends.interface import front_end_of
from fpvit.front_ends.resolver import OnePrint, one_source
from fpvit.front_ends.sources import Outcome, canvas_of, load_print
from fpvit.inference.explanations import agreeing_minutiae, vit_in
from fpvit.inference.extraction import extract_from_canvases
from fpvit.inference.model import Model, load_model
from fpvit.inference.runs import read_metrics
from fpvit.inference.scoring import TemplateSet, collect
from fpvit.matching.features import used_minutiae
from fpvit.matching.matcher import EMBEDDING, RERANK, Matcher
from fpvit.networks.vit import ViT
from fpvit.prints.canvas import Canvas

__all__ = [
    "plot_cmc",
    "plot_det",
    "plot_discard",
    "plot_fusion",
    "plot_match",
    "plot_open_set",
    "plot_pipeline",
    "plot_score_matrix",
    "plot_scores",
    "plot_training",
]

_MOST_POINTS = 5000
# A matrix shows its names up to the first number of rows, and its values up to the second.
_MOST_NAMED, _MOST_WRITTEN = 32, 12
_GAP_PX = 8
_LOGGED = {"loss": "Loss", "accuracy": "Training accuracy", "validation_eer": "EER, unseen fingers"}


@checked
def plot_pipeline(
    print_: OnePrint, /, model: StrPath | None = None, *, ppi: float | None = None
) -> Figure:
    """Draws each stage from a print to its embedding: minutiae, canvas and the network's input.

    Args:
        print_: One print.
        model: A model, as for `fpvit.load`.
        ppi: The resolution of the image. It overrules the image's header.

    Returns:
        The figure.
    """
    loaded, source = load_model(model), one_source(print_, "print", {"ppi": ppi})
    canvas, vit = canvas_of(source, loaded.canvas), vit_in(loaded.network)
    figure, (row,) = panels(1, 5 if vit else 4, 2.6, 3.1)
    analysed, minutiae = load_print(source, loaded.canvas)
    overlay = np.asarray(draw_overlay(analysed, minutiae))
    picture(row[0], overlay, f"Print\n{len(minutiae)} minutiae, outline, core")
    side = ZOOM * loaded.canvas.window_px
    corner = front_end_of(loaded.canvas).window_corner(analysed, loaded.canvas)
    left, top = (ZOOM * px for px in corner)
    row[0].add_patch(Rectangle((left, top), side, side, fill=False, ls="--", color="#ff8c00"))
    row[0].set(xlim=(left - 8, left + side + 8), ylim=(top + side + 8, top - 8))
    size, _, channels = canvas.map.shape
    picture(row[1], canvas.image, f"Canvas\n{size} x {size}, around the {loaded.canvas.centre}")
    heat = _coloured(canvas.map)
    if "minutiae" in loaded.network.reads and not vit:
        _draw_minutia_tokens(row[2], canvas)
    else:
        title = f"Minutiae map\n{channels} {'channels' if channels > 1 else 'channel'} of direction"
        picture(row[2], heat.astype(np.uint8), title)
    if vit:
        _draw_tokens(row[3], canvas.image, heat, vit, channels)
    (vector,) = _templates(loaded, [canvas]).all_embeddings()
    columns = next(n for n in range(math.isqrt(len(vector)), 0, -1) if len(vector) % n == 0)
    limit = np.abs(vector).max()
    row[-1].imshow(vector.reshape(columns, -1), cmap="RdBu_r", vmin=-limit, vmax=limit)
    row[-1].set_title(f"Embedding\n{len(vector)} values", fontsize=10)
    row[-1].set_aspect(len(vector) / columns**2)
    row[-1].set_axis_off()
    return figure


@checked
def plot_match(
    first: OnePrint, second: OnePrint, model: StrPath | None = None, *, ppi: float | None = None
) -> Figure:
    """Draws two prints with their scores, and joins the minutiae that the local matcher pairs.

    Args:
        first: A print.
        second: The print to compare it with.
        model: A model, as for `fpvit.load`.
        ppi: The resolution of the images. It overrules their headers.

    Returns:
        The figure.
    """
    loaded = load_model(model)
    sources = one_source(first, "first", {"ppi": ppi}), one_source(second, "second", {"ppi": ppi})
    canvases = [canvas_of(source, loaded.canvas) for source in sources]
    pair = _templates(loaded, canvases)
    plain, reranked = (
        pair.match(Matcher(scoring, loaded.calibration))[0, 1] for scoring in (EMBEDDING, RERANK)
    )
    figure, ((axes,),) = panels(1, 1, 8.0, 4.6)
    size = loaded.canvas.size_px
    image = np.hstack([canvases[0].image, np.full((size, _GAP_PX), 255), canvases[1].image])
    names = " and ".join(shortened(source.name) for source in sources)
    scores = f"score {plain:.3f}, re-ranked {reranked:.3f}"
    picture(axes, image, f"{names}: {scores}")
    (partners,) = agreeing_minutiae(dict(enumerate(canvases)), loaded.canvas, [(0, 1)])
    ours, theirs = (used_minutiae(canvases[i], loaded.canvas)[partners[:, i]] for i in (0, 1))
    for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        ends = [a[0], b[0] + size + _GAP_PX], [a[1], b[1]]
        axes.plot(*ends, "o-", c=colormaps["turbo"](index / len(ours)), ms=5, lw=0.8)
    return figure


@checked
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
    figure, (row,) = panels(1, len(_LOGGED), 3.8, 3.2)
    for axes, (key, title) in zip(row, _LOGGED.items(), strict=True):
        for entries in runs.values():
            logged = [entry for entry in entries if key in entry]
            steps, values = ([entry[name] for entry in logged] for name in ("step", key))
            axes.plot(steps, values, ".-" if len(steps) < 50 else "-")
        labelled(axes, title, "Step", "")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if key != "loss":
            as_percent(axes.yaxis)
    error_plots.legend(row[0], list(map(shortened, runs)))
    return figure


@checked
def plot_det(results: Mapping[str, Result]) -> Figure:
    """Draws the false-reject rate against the false-accept rate.

    Args:
        results: Results of `explore` or `evaluate_embeddings`, by name.

    Returns:
        The figure, with a curve for each result.
    """
    return error_plots.plot_curves(_curves(results), "det")


@checked
def plot_open_set(results: Mapping[str, Result]) -> Figure:
    """Draws the misses of a search against its false alarms, for probes that may be strangers.

    Args:
        results: Results of `explore` or `evaluate_embeddings`, by name.

    Returns:
        The figure, with a curve for each result.
    """
    return error_plots.plot_curves(_curves(results), "open_set")


@checked
def plot_cmc(results: Mapping[str, Result], ranks: int = error_plots.RANKS_SHOWN) -> Figure:
    """Draws the share of probes whose mate is found at each rank or better.

    Args:
        results: Results of `explore` or `evaluate_embeddings`, by name.
        ranks: The last rank to show.

    Returns:
        The figure, with a curve for each result.
    """
    return error_plots.plot_curves(
        {n: curves_of(r, ranks) for n, r in results.items()}, "cmc", ranks
    )


@checked
def plot_discard(results: Mapping[str, Result]) -> Figure:
    """Draws the false-reject rate that remains as the prints of lowest quality are set aside.

    Args:
        results: Results of `explore`, by name.

    Returns:
        The figure, with a curve and its 95% interval for each result.
    """
    if not any(result.discard for result in results.values()):
        raise InputError("This curve needs a result of explore, with at least 10 impostor pairs.")
    return error_plots.plot_curves(_curves(results), "discard")


@checked
def plot_score_matrix(scores: ArrayLike, names: Sequence[str] | None = None) -> Figure:
    """Draws scores as a heatmap. The diagonal and the pairs of failed prints are blank.

    Args:
        scores: A square matrix, such as `Scores.scores`.
        names: The name of each row.

    Returns:
        The figure.
    """
    values = np.array(scores, np.float32)
    count = len(values)
    if values.shape != (count, count) or (names is not None and len(names) != count):
        raise InputError(f"Give N x N scores and N names, not scores of shape {values.shape}.")
    np.fill_diagonal(values, np.nan)
    values[~np.isfinite(values)] = np.nan
    figure = Figure(figsize=(6.4, 5.4), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(values, interpolation="nearest" if count <= 400 else "auto")
    figure.colorbar(image, label="Score")
    axes.set(title="Every pair's score", xlabel="Print", ylabel="Print")
    if names is not None and count <= _MOST_NAMED:
        labels = list(map(shortened, names))
        axes.set_xticks(range(count), labels, rotation=90, parse_math=False, fontsize=8)
        axes.set_yticks(range(count), labels, parse_math=False, fontsize=8)
        axes.set(xlabel="", ylabel="")
    if count <= _MOST_WRITTEN:
        for row, column in np.argwhere(np.isfinite(values)):
            value = values[row, column]
            colour = "black" if value > np.interp(0.6, (0, 1), image.get_clim()) else "white"
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", c=colour, fontsize=8)
    return figure


@checked
def plot_fusion(explorations: Mapping[str, Exploration]) -> Figure:
    """Draws two models' scores for the same pairs, and the EER of each weighted mean of them.

    Args:
        explorations: Two results of `explore` on the same prints, by name.

    Returns:
        The figure.
    """
    if len(explorations) != 2:
        raise InputError("Give two explorations by name, as {'first': ..., 'second': ...}.")
    (first_name, first), (second_name, second) = explorations.items()
    shared, ours, theirs = np.intersect1d(first.names, second.names, return_indices=True)
    if len(shared) < 3:
        raise InputError("The two explorations are not of the same prints.")
    rows, columns = np.triu_indices(len(shared), 1)
    x, y = first.scores[ours[rows], ours[columns]], second.scores[theirs[rows], theirs[columns]]
    genuine = first.same_finger[ours[rows], ours[columns]]
    figure, ((cloud, curve),) = panels(1, 2, 5.0, 3.9)
    for label, kind, colour in (
        ("impostor", ~genuine, error_plots.IMPOSTOR),
        ("genuine", genuine, error_plots.GENUINE),
    ):
        shown = np.random.default_rng(0).permutation(np.flatnonzero(kind))[:_MOST_POINTS]
        cloud.scatter(x[shown], y[shown], s=6, c=colour, alpha=0.5, linewidths=0, label=label)
    labelled(cloud, "Scores of the same pairs", first_name, second_name).legend(markerscale=2)
    weights = np.linspace(0, 1, 11)
    curve.plot(weights, [roc_of_scores((1 - w) * x + w * y, genuine).eer for w in weights], ".-")
    labelled(curve, "Fused", f"Weight of {second_name}", "EER").set_ylim(bottom=0)
    as_percent(curve.yaxis)
    return figure


def _curves(results: Mapping[str, Result]) -> dict[str, Curves]:
    return {name: curves_of(result) for name, result in results.items()}


def _templates(model: Model, canvases: list[Canvas]) -> TemplateSet:
    outcomes = extract_from_canvases(model, (Outcome("", canvas) for canvas in canvases))
    return collect(outcomes, model.identity, RERANK)


def _coloured(heat: np.ndarray) -> np.ndarray:
    """Gives each channel of a minutiae map its own hue."""
    channels = heat.shape[-1]
    hues = colormaps["hsv"]((0.07 + np.arange(channels) / channels) % 1)[:, :3]
    return (1.3 * heat @ hues).clip(0, 255)


def _draw_minutia_tokens(axes: Axes, canvas: Canvas) -> None:
    """Draws an arrow for each minutia on the canvas, which a minutiae network takes as a token."""
    size, rows = len(canvas.image), canvas.minutiae
    x, y, angle = rows[((rows[:, :2] >= 0) & (rows[:, :2] < size)).all(1), :3].T
    picture(axes, 128 + canvas.image // 2, "Tokens\none for each minutia")
    axes.quiver(x, y, np.cos(angle), np.sin(angle), angles="xy", color="#d62728", scale=14)


def _draw_tokens(axes: Axes, image: np.ndarray, heat: np.ndarray, vit: ViT, channels: int) -> None:
    config = vit.config
    shown = np.repeat(image[..., None], 3, axis=-1).astype(float)
    if config.use_map:
        shown = (shown * (1 - heat.max(-1, keepdims=True) / 255) + heat).clip(0, 255)
    seen = slice(config.border_px, -config.border_px or None)
    patch, side = config.patch_px, len(image[seen]) // config.patch_px
    patches = shown[seen, seen].reshape(side, patch, side, patch, 3)
    spaced = np.pad(patches, [(0, 0), (1, 1), (0, 0), (1, 1), (0, 0)], constant_values=255)
    depth = 1 + channels if config.use_map else 1
    title = f"ViT tokens\n{side**2} of {patch} x {patch} x {depth}"
    picture(axes, spaced.reshape(side * (patch + 2), -1, 3).astype(np.uint8), title)
