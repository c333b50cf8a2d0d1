"""Draws the curves of training runs."""

from collections.abc import Iterable

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fpvit.errors import InputError
from fpvit.files.storage import StrPath, as_paths
from fpvit.reports.figures import PERCENT, labelled, legend, panels, shortened
from fpvit.training.logs import read_metrics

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
