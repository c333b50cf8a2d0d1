"""Puts several evaluations and training runs into one table and one plot."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fpvit.errors import InputError
from fpvit.evaluation.curves import Curves, restored_estimates
from fpvit.evaluation.summaries import paired_differences
from fpvit.files.checksums import naming_damage
from fpvit.files.storage import StrPath, any_path, as_paths
from fpvit.models.bundle import load_model
from fpvit.models.bundle_files import holds_model
from fpvit.models.calibration import EMBEDDING
from fpvit.models.names import ModelChoice
from fpvit.reports.evaluation_folder import METRICS, read_evaluation
from fpvit.reports.result_tables import warning_lines
from fpvit.reports.tabulation import Tabulation
from fpvit.workflows import provenance
from fpvit.workflows.measured_systems import MeasuredSystems
from fpvit.workflows.model_scores import ModelScores
from fpvit.workflows.naming import system_names
from fpvit.workflows.tested_prints import Selection, TestedPrints

Report = tuple[dict[str, Any], dict[str, Curves]]  # These are the metrics and the curves.

_log = logging.getLogger(__name__)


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
        tabulation = _joined(reports)
    for warning in warning_lines(tabulation.metrics):
        _log.warning("%s", warning)
    if out is not None:
        tabulation.save(out)
    return tabulation


def _measured(workdir: Path, name: str) -> Report:
    from fpvit.workflows.explore import held_out_prints  # It imports training, which is slow.

    tested, model = TestedPrints([held_out_prints(workdir)], Selection()), load_model(workdir)
    systems = MeasuredSystems(tested, seed=0)
    systems.add_model(name, ModelScores(tested.fitted(model, name, EMBEDDING), tested, EMBEDDING))
    made_by = {
        "command": provenance.command_line(["tabulate", workdir], {}),
        "versions": provenance.versions(),
        "systems": {name: provenance.of_model(model, workdir)},
    }
    return systems.metrics(Selection().name, made_by), systems.curves()


def _joined(reports: Mapping[str, Report]) -> Tabulation:
    """Joins the systems of some reports. One is named after its report too, unless it is alone."""
    systems, curves, origins = {}, {}, {}
    for label, (metrics, own) in reports.items():
        facts = {
            "evaluated on": metrics["data"] and metrics["data"]["name"],
            "protocol": metrics.get("protocol", "all"),
        }
        for name, entry in metrics["systems"].items():
            shown = label if name == label else f"{label}: {name}"
            origin = metrics.get("provenance", {}).get("systems", {}).get(name, {})
            config = origin.get("config", {}) | facts | {"scoring": entry.get("scoring")}
            systems[shown], curves[shown] = entry, own.get(name) or _few_points(entry)
            origins[shown] = {"config": {k: v for k, v in config.items() if v is not None}}
    measured_on = {name: own["measured_on"] for name, own in curves.items() if "estimates" in own}
    estimates = {name: restored_estimates(curves[name]["estimates"]) for name in measured_on}
    protocols = {metrics.get("protocol", "all") for metrics, _ in reports.values()}
    joined = {
        "protocol": protocols.pop() if len(protocols) == 1 else None,
        "systems": systems,
        "differences": paired_differences(estimates, measured_on),
        "provenance": {"systems": origins},
        "reports": {label: metrics for label, (metrics, _) in reports.items()},
    }
    return Tabulation(joined, curves)


def _few_points(entry: Mapping[str, Any]) -> Curves:
    """Makes a curve of the rates in metrics.json, for a report that has no curves."""
    fars = [far for far, tar in entry["tar_at_far"].items() if tar is not None]
    points = {
        "threshold": [entry["threshold_at_far"][far] for far in fars],
        "far": list(map(float, fars)),
        "frr": [1 - entry["tar_at_far"][far] for far in fars],
    }
    return {"det": points}
