"""Draws error rates and score distributions, for the report and for notebooks."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from fpvit.evaluation.systems import Result
from fpvit.evaluation.verification import Roc
from fpvit.reports.figures import GENUINE, IMPOSTOR, PERCENT, chart, legend

_CURVE_POINTS = 2000
_SCORE_BINS = 60


def plot_det(results: Mapping[str, Result]) -> Figure:
    """Draws the false-reject rate against the false-accept rate.

    Args:
        results: Results of `explore` or `evaluate_embeddings`, by name.

    Returns:
        The figure, with a curve for each result.
    """
    rocs = {name: result.roc for name, result in results.items()}
    return _plot_errors(
        results, rocs, "Verification (DET)", "False accept rate", "False reject rate"
    )


def plot_open_set(results: Mapping[str, Result]) -> Figure:
    """Draws the misses of a search against its false alarms, for probes that may be strangers.

    Args:
        results: Results of `explore` or `evaluate_embeddings`, by name.

    Returns:
        The figure, with a curve for each result.
    """
    rocs = {n: r.search.open_set for n, r in results.items() if r.search and r.search.open_set}
    labels = "False positive identification rate", "False negative identification rate"
    return _plot_errors(results, rocs, "Open-set search", *labels)


def plot_cmc(results: Mapping[str, Result], ranks: int = 50) -> Figure:
    """Draws the share of probes whose mate is found at each rank or better.

    Args:
        results: Results of `explore` or `evaluate_embeddings`, by name.
        ranks: The last rank to show.

    Returns:
        The figure, with a curve for each result.
    """
    figure, axes = chart("Closed-set search (CMC)", "Rank", "Probes with the mate at or above it")
    curves = {name: result.search.cmc[:ranks] for name, result in results.items() if result.search}
    for name, cmc in curves.items():
        axes.plot(np.arange(1, len(cmc) + 1), cmc, ".-", color=_colour(results, name))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PERCENT)
    axes.set_ylim(top=min(axes.get_ylim()[1], 1.005))
    legend(axes, list(curves))
    return figure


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


def _plot_errors(
    results: Mapping[str, Result], rocs: Mapping[str, Roc], title: str, x_label: str, y_label: str
) -> Figure:
    figure, axes = chart(title, x_label, y_label)
    for name, roc in rocs.items():
        # Only the curve's corners nearest to evenly spaced points of both axes are drawn.
        by_far = np.searchsorted(
            -roc.far, -np.geomspace(0.5 / roc.impostor_pairs, 1, _CURVE_POINTS)
        )
        by_frr = np.searchsorted(roc.frr, np.geomspace(0.5 / roc.genuine_pairs, 1, _CURVE_POINTS))
        # Point 0 would accept minus infinity: failed prints, and searches whose mate is not first.
        shown = np.unique(np.concatenate([by_far, by_far - 1, by_frr, by_frr - 1]).clip(1))
        # A rate of zero is drawn just outside what can be measured, on the frame.
        far = roc.far[shown].clip(0.5 / roc.impostor_pairs)
        axes.plot(
            far,
            roc.frr[shown].clip(0.5 / roc.genuine_pairs),
            color=_colour(results, name),
            clip_on=False,
        )
    axes.set(xscale="log", yscale="log")
    axes.set_xlim(0.5 / max((roc.impostor_pairs for roc in rocs.values()), default=1), 1)
    axes.set_ylim(0.5 / max((roc.genuine_pairs for roc in rocs.values()), default=1), 1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PERCENT)
        axis.set_minor_formatter(NullFormatter())
    legend(axes, list(rocs))
    return figure


def _colour(results: Mapping[str, Result], name: str) -> str:
    return f"C{list(results).index(name)}"
