"""Puts several evaluations and training runs into one table and one plot."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fpvit.base.checksums import naming_damage
from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path, as_paths
from fpvit.evaluation.error_plots import plot_curves, plots_of
from fpvit.evaluation.evaluate import command_line, of_model, versions
from fpvit.evaluation.labelled import Selection, TestedPrints, held_out_prints
from fpvit.evaluation.measuring import Evaluation, ModelScores, system_names
from fpvit.evaluation.protocols import ALL
from fpvit.evaluation.report import METRICS, html, inline, read_evaluation, write_paper_files
from fpvit.evaluation.systems import Curves, paired_differences, restored_estimates
from fpvit.evaluation.tables import summary_text, tables_of, warning_lines
from fpvit.inference.model import load_model
from fpvit.inference.model_files import ModelChoice, holds_model
from fpvit.matching.matcher import EMBEDDING

_log = logging.getLogger(__name__)

Report = tuple[dict[str, Any], dict[str, Curves]]  # These are the metrics and the curves.


@dataclass(frozen=True, repr=False)
class Tabulation:
    """This is the result of `tabulate`. Print it, or let a notebook show its tables and its plot.

    Attributes:
        metrics: The keys "systems" and "differences" as in metrics.json, for all the runs.
        curves: The points of each system's curves, as in curves.json.
    """

    metrics: dict[str, Any]
    curves: dict[str, Curves] = field(default_factory=dict)

    def __repr__(self) -> str:
        return summary_text(self.metrics)

    def plot(self) -> Figure:
        """Draws the DET curves of all the systems.

        Returns:
            The figure.
        """
        return plot_curves(self.curves, "det")

    def save(self, out: StrPath) -> Path:
        """Writes the tables as CSV, Markdown and LaTeX, the plots as SVG and PDF, and their points.

        Args:
            out: The folder for them.

        Returns:
            That folder.
        """
        out = any_path(out)
        write_paper_files(out, tables_of(self.metrics), plots_of(self.curves), self.curves)
        return out

    def _repr_html_(self) -> str:
        shown = [table for name, table in tables_of(self.metrics).items() if name != "provenance"]
        return html("tabulation.html.jinja", tables=shown, plot=inline(self.plot()))


def tabulate(runs: StrPath | Iterable[StrPath], out: StrPath | None = None) -> Tabulation:
    """Puts several runs into one table and one plot, with the config keys that differ.

    Systems that were measured on the same pairs of the same data also get a paired difference.

    Args:
        runs: Folders that `evaluate` wrote, or workdirs. The model of a workdir is measured on
            the fingers that its run held out.
        out: A folder for the tables, the plots and their points.

    Returns:
        The figures, which can be printed, plotted and saved.
    """
    paths = [path.parent if path.name == METRICS else path for path in as_paths(runs)]
    if not paths:
        raise InputError("Give at least one report of 'fpvit evaluate', or one workdir.")
    for path in paths:
        if not (path / METRICS).is_file() and not holds_model(path):
            raise InputError(f"{path} is neither a report of 'fpvit evaluate' nor a trained run.")
    if out is not None and (any_path(out) / METRICS).is_file():
        raise InputError(f"{out} holds the report of an evaluation. Choose another --out.")
    labels = system_names([ModelChoice(path) for path in paths], [])
    reports = {}
    for path, label in labels.items():
        is_report = (path / METRICS).is_file()
        reports[label] = read_evaluation(path / METRICS) if is_report else _measured(path, label)
    with naming_damage(" or ".join(map(str, paths)), "Evaluate again."):
        tabulation = _merge_reports(reports)
    for warning in warning_lines(tabulation.metrics):
        _log.warning("%s", warning)
    if out is not None:
        tabulation.save(out)
    return tabulation


def _measured(workdir: Path, name: str) -> Report:
    tested, model = TestedPrints([held_out_prints(workdir)], Selection()), load_model(workdir)
    scores = ModelScores(tested.adopt_canvas(model, name, EMBEDDING), tested, EMBEDDING)
    evaluation = Evaluation(tested, seed=0)
    evaluation.add_model(name, scores)
    made_by = {"command": command_line(["tabulate", workdir], {}), "versions": versions()}
    return evaluation.report(ALL, made_by | {"systems": {name: of_model(model, workdir)}})


def _merge_reports(reports: Mapping[str, Report]) -> Tabulation:
    """Joins the systems of some reports. One is named after its report too, unless it is alone."""
    systems, curves, origins = {}, {}, {}
    for label, (metrics, own) in reports.items():
        facts = {
            "evaluated on": metrics["data"] and metrics["data"]["name"],
            "protocol": metrics.get("protocol", ALL),
        }
        for name, entry in metrics["systems"].items():
            shown = label if name == label else f"{label}: {name}"
            origin = metrics.get("provenance", {}).get("systems", {}).get(name, {})
            config = origin.get("config", {}) | facts | {"scoring": entry.get("scoring")}
            systems[shown], curves[shown] = entry, own.get(name) or _few_points(entry)
            origins[shown] = {"config": {k: v for k, v in config.items() if v is not None}}
    measured_on = {name: own["measured_on"] for name, own in curves.items() if "estimates" in own}
    estimates = {name: restored_estimates(curves[name]["estimates"]) for name in measured_on}
    protocols = {metrics.get("protocol", ALL) for metrics, _ in reports.values()}
    merged = {
        "protocol": protocols.pop() if len(protocols) == 1 else None,
        "systems": systems,
        "differences": paired_differences(estimates, measured_on),
        "provenance": {"systems": origins},
        "reports": {label: metrics for label, (metrics, _) in reports.items()},
    }
    return Tabulation(merged, curves)


def _few_points(entry: Mapping[str, Any]) -> Curves:
    """Makes a curve of the rates in metrics.json, for a report that has no curves."""
    fars = [far for far, tar in entry["tar_at_far"].items() if tar is not None]
    points = {
        "threshold": [entry["threshold_at_far"][far] for far in fars],
        "far": list(map(float, fars)),
        "frr": [1 - entry["tar_at_far"][far] for far in fars],
    }
    return {"det": points}
