"""Puts several evaluations, training runs and sweeps into one table and one plot."""

import functools
import logging
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from fpvit.base.arguments import checked
from fpvit.base.checksums import naming_damage
from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path, as_paths, read_document, write_document
from fpvit.base.terminal import columns
from fpvit.evaluation.error_plots import plot_curves, plots_of
from fpvit.evaluation.evaluate import command_line, of_model, versions
from fpvit.evaluation.labelled import LabelledPrints, Selection, TestedPrints, held_out_prints
from fpvit.evaluation.measuring import Evaluation, ModelScores, system_names
from fpvit.evaluation.protocols import ALL
from fpvit.evaluation.report import (
    METRICS,
    PAPER_FILES,
    html,
    inline,
    read_evaluation,
    require_own_files,
    write_files,
    write_paper_files,
)
from fpvit.evaluation.systems import Curves, paired_differences, restored_estimates
from fpvit.evaluation.tables import (
    Table,
    as_csv,
    summary_text,
    tables_of,
    tar_columns,
    value_at,
    warning_lines,
)
from fpvit.inference.model import load_model
from fpvit.inference.model_files import ModelChoice, holds_model
from fpvit.inference.runs import (
    DIVERGED,
    EER,
    FINISHED,
    SWEEP,
    UNFINISHED,
    holds_run,
    is_finished,
    read_training,
    sweep_states,
    validation_eers,
)
from fpvit.matching.matcher import EMBEDDING

_DOCUMENT, _KIND, _VERSION = "tabulation.json", "fpvit tabulation", 1
_SEED_FILES = [f"tables/seeds.{form}" for form in ("csv", "md", "tex")]
_SEED = re.compile(r"(^|(?<=/)|,)seed=\d+$")  # A sweep ends the name of a run in this way.
# Runs are seeds of one config if they differ in no other keys than these.
_OF_ONE_RUN = (
    *("seed", "step", "optimizer.extensions", "input.workers", "input.cache"),
    *("log_every", "checkpoint_minutes", "keep_checkpoints"),
    *("attention", "resampling", "mesh.fsdp", "remat"),
)
_SPLIT = ("validation.share", "validation.max_fingers", "validation.seed", "fold")
_PAIRS = "pairs"  # Under this key, a run's config says what it was measured on.
_COLUMNS = {"EER": "eer", **tar_columns(["0.01", "0.001"])}

_log = logging.getLogger(__name__)

Report = tuple[dict[str, Any], dict[str, Curves]]  # These are the metrics and the curves.


class _Run(NamedTuple):
    """This tuple holds one seed of a config. One that did not finish has no config and no rates."""

    name: str
    config: dict[str, Any]
    rates: dict[str, float]  # The keys are the titles of columns.
    state: str = FINISHED


@dataclass(frozen=True)
class _SeedTable(Table):
    """In this table a cell holds a mean and a deviation, which a CSV file has in two columns."""

    numbers: Sequence[Sequence[object]] = ()

    def csv(self) -> bytes:
        return as_csv(self.numbers)


@dataclass(frozen=True, repr=False)
class Tabulation:
    """This is the result of `tabulate`. Print it, or let a notebook show its tables and its plot.

    Attributes:
        metrics: The keys "systems" and "differences" as in metrics.json, for all the runs. The key
            "seeds" lists each config with its `name`, its finished `runs`, those that `diverged`,
            and under `rates` the `mean` and the `deviation` of each column.
        curves: The points of each system's curves, as in curves.json.
        runs: The folder of each run.
    """

    metrics: dict[str, Any]
    curves: dict[str, Curves] = field(default_factory=dict)
    runs: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        parts = [summary_text(self.metrics)] if self._shows_each_run else []
        if seeds := _seed_table(self.metrics["seeds"]):
            parts.append(f"{seeds.title}\n{columns(seeds.terminal_rows())}\n{seeds.note}")
        return "\n\n".join(parts)

    def plot(self) -> Figure:
        """Draws the DET curves of all the systems.

        Returns:
            The figure.
        """
        return plot_curves(self.curves, "det")

    @checked
    def save(self, out: StrPath) -> Path:
        """Writes the tables as CSV, Markdown and LaTeX, the plots as SVG and PDF, and their points.

        Args:
            out: The folder for them. Any tables there must have one of these runs.

        Returns:
            That folder.
        """
        out = any_path(out)
        _require_own_folder(out, self.runs)
        is_same = functools.partial(_is_of, self.runs)
        write_document(out / _DOCUMENT, _KIND, _VERSION, {"runs": self.runs}, is_same)
        write_paper_files(out, tables_of(self.metrics), plots_of(self.curves), self.curves)
        seeds = _seed_table(self.metrics["seeds"])
        texts = (seeds.csv(), seeds.markdown(), seeds.latex()) if seeds else (None, None, None)
        write_files(out, dict(zip(_SEED_FILES, texts, strict=True)))
        return out

    def _repr_html_(self) -> str:
        shown = [table for name, table in tables_of(self.metrics).items() if name != "provenance"]
        shown = shown if self._shows_each_run else []
        shown += filter(None, [_seed_table(self.metrics["seeds"])])
        return html("tabulation.html.jinja", tables=shown, plot=inline(self.plot()))

    @property
    def _shows_each_run(self) -> bool:
        return bool(self.metrics["systems"]) and not self.metrics["is_sweep"]


def tabulate(runs: StrPath | Iterable[StrPath], out: StrPath | None = None) -> Tabulation:
    """Puts several runs into one table and one plot, with the config keys that differ.

    Systems that were measured on the same pairs of the same data also get a paired difference. Runs
    that differ only in their seed get a mean and a deviation, which is all that a sweep shows.

    Args:
        runs: Folders that `evaluate` wrote, workdirs or sweeps. The model of a run is measured on
            the fingers that its run held out. If those are gone or in several data sets, it has
            only the EER that the run logged.
        out: A folder for the tables, the plots and their points.

    Returns:
        The figures, which can be printed, plotted and saved.
    """
    paths = [path.parent if path.name == METRICS else path for path in as_paths(runs)]
    if not paths:
        raise InputError("Give at least one report of 'fpvit evaluate', or one workdir.")
    states = dict(found := [run for path in paths for run in _runs_in(path)])
    if FINISHED not in states.values():
        raise InputError(f"No run of {paths[0]} has finished.")
    places = [str(path.resolve()) for path in states]
    if out is not None:
        _require_own_folder(any_path(out), places)
    labels = system_names([ModelChoice(path) for path, _ in found], [])
    are_sweeps = list(map(SWEEP.is_in, paths))
    swept = {key for path in filter(SWEEP.is_in, paths) for key in SWEEP.read(path)["keys"].split()}
    reports, seeds, tests = {}, [], dict[str, str]()
    for path, label in labels.items():
        if states[path] != FINISHED:
            _log.warning("The run %s is left out: %s.", label, states[path])
            seeds.append(_Run(label, {}, {}, states[path]))
        elif (path / METRICS).is_file():
            reports[label] = read_evaluation(path / METRICS)
            with naming_damage(path / METRICS, "Evaluate again."):
                seeds += _seeds_in(label, reports[label])
        else:
            report, run = _of_workdir(path, label)
            seeds.append(run)
            if report:
                reports[label] = report
            if "EER" in run.rates:
                tests.setdefault(run.config[_PAIRS], label)
    with naming_damage(" or ".join(map(str, paths)), "Evaluate again."):
        # A sweep has too many pairs of runs, and its seeds tell more of what is chance.
        tabulation = _merge_reports(reports, with_differences=not any(are_sweeps))
    tabulation.runs.extend(places)
    groups = _grouped_by_config(seeds, swept)
    has_news = any(len(one["runs"]) > 1 or one["rates"].keys() - _COLUMNS for one in groups)
    tabulation.metrics["seeds"] = groups if has_news or swept or len(reports) < len(labels) else []
    tabulation.metrics["is_sweep"] = all(are_sweeps)
    if len(tests) > 1:
        _log.warning(
            "The runs %s and %s held out different fingers, so their figures cannot be compared. "
            "Give their models to 'fpvit evaluate' on one set of prints.",
            *list(tests.values())[:2],
        )
    for warning in warning_lines(tabulation.metrics):
        _log.warning("%s", warning)
    if out is not None:
        tabulation.save(out)
    return tabulation


def _require_own_folder(out: Path, runs: list[str]) -> None:
    if (out / METRICS).is_file():
        raise InputError(f"{out} holds the report of an evaluation. Choose another --out.")
    is_same = functools.partial(_is_of, runs)
    require_own_files(out / _DOCUMENT, is_same, [*PAPER_FILES, *_SEED_FILES])


def _is_of(runs: list[str], document: Path) -> bool:
    return not set(runs).isdisjoint(read_document(document, _KIND, _VERSION, ["runs"])["runs"])


def _runs_in(path: Path) -> list[tuple[Path, str]]:
    """Lists each run of a sweep with its state. Anything else is taken as it is."""
    if SWEEP.is_in(path):
        return [(path / name, state) for name, state in sweep_states(path).items()]
    if not (path / METRICS).is_file() and not holds_model(path):
        raise InputError(f"{path} is no report of 'fpvit evaluate', trained run or sweep.")
    return [(path, FINISHED)]


def _of_workdir(path: Path, name: str) -> tuple[Report | None, _Run]:
    """Measures a run's model on its held-out fingers, or else takes the EER that the run logged."""
    training = read_training(path)
    rates = {f"EER of {folder}": eer for folder, eer in validation_eers(training).items()}
    try:
        prints = held_out_prints(path)
    except InputError:
        if training.get(EER) is not None:
            rates = {"EER": training[EER]} | rates
        if not (rates and holds_run(path)):
            raise
        config = of_model(load_model(path), path)["config"]
        split = [config.get(key) for key in _SPLIT]
        report, run = (
            None,
            _Run(name, config | {_PAIRS: f"{training['data_identity']} {split}"}, {}),
        )
    else:
        report = _measured(path, name, prints)
        (run,) = _seeds_in(name, report)
    if holds_run(path) and not is_finished(path):
        _log.warning("The run %s has not finished, so it is not averaged with other seeds.", name)
        run.config[UNFINISHED] = name
    return report, run._replace(rates=run.rates | rates)


def _measured(workdir: Path, name: str, prints: LabelledPrints) -> Report:
    tested, model = TestedPrints([prints], Selection()), load_model(workdir)
    scores = ModelScores(tested.adopt_canvas(model, name, EMBEDDING), tested, EMBEDDING)
    evaluation = Evaluation(tested, seed=0)
    evaluation.add_model(name, scores)
    made_by = {"command": command_line(["tabulate", workdir], {}), "versions": versions()}
    return evaluation.report(ALL, made_by | {"systems": {name: of_model(model, workdir)}})


def _merge_reports(reports: Mapping[str, Report], with_differences: bool) -> Tabulation:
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
        "differences": paired_differences(estimates, measured_on) if with_differences else [],
        "provenance": {"systems": origins},
        "reports": {label: metrics for label, (metrics, _) in reports.items()},
    }
    return Tabulation(merged, curves)


def _seeds_in(label: str, report: Report) -> list[_Run]:
    """Returns each system of a report that was trained with a known seed."""
    found, (metrics, curves) = [], report
    for name, origin in metrics.get("provenance", {}).get("systems", {}).items():
        if "seed" in origin.get("config", {}) and (entry := metrics["systems"].get(name)):
            rates = {title: value_at(entry, path) for title, path in _COLUMNS.items()}
            rates = {title: rate for title, rate in rates.items() if rate is not None}
            test = {"scoring": entry["scoring"], _PAIRS: curves.get(name, {}).get("measured_on")}
            shown = label if name == label else f"{label}: {name}"
            found.append(_Run(shown, origin["config"] | test, rates))
    return found


def _grouped_by_config(runs: Sequence[_Run], swept: set[str]) -> list[dict[str, Any]]:
    """Returns the mean and the sample deviation of each config's rates over its seeds.

    The names of a sweep's runs hold only the `swept` keys, so any others that differ are added.
    """
    unnamed = sorted(_differing_keys(runs) - swept) if swept else []
    groups: list[list[_Run]] = []
    for run in sorted(runs, key=lambda run: run.state != FINISHED):
        if own := next((one for one in groups if _is_another_seed(run, one)), None):
            own.append(run)
        else:
            groups.append([run])
    entries = []
    for group in sorted(groups, key=lambda group: min(map(runs.index, group))):
        rates = {}
        finished = [run for run in group if run.state == FINISHED]
        for title in group[0].rates:
            if all(title in run.rates for run in finished):
                values = [run.rates[title] for run in finished]
                deviation = statistics.stdev(values) if len(values) > 1 else None
                rates[title] = {"mean": statistics.fmean(values), "deviation": deviation}
        names = dict.fromkeys(_SEED.sub("", run.name) or "all seeds" for run in group)
        more = [f"{key}={group[0].config[key]}" for key in unnamed if group[0].config]
        entries.append(
            {
                "name": ", ".join([*names, *more]),
                "runs": [run.name for run in finished],
                "diverged": [run.name for run in group if run.state == DIVERGED],
                "rates": rates,
            }
        )
    return entries


def _differing_keys(runs: Sequence[_Run]) -> set[str]:
    """Returns the keys that all the finished runs have, and that can set their results apart."""
    configs = [run.config for run in runs if run.config]
    keys = set.intersection(*map(set, configs)) - {*_OF_ONE_RUN, _PAIRS} if configs else set()
    return {key for key in keys if any(one[key] != configs[0][key] for one in configs)}


def _is_another_seed(run: _Run, group: Sequence[_Run]) -> bool:
    first = group[0]
    are_swept = bool(_SEED.search(run.name) and _SEED.search(first.name))
    if are_swept and _SEED.sub("", run.name) != _SEED.sub("", first.name):
        return False
    if not run.config:
        return are_swept
    ours, theirs = (one.config | dict.fromkeys(_OF_ONE_RUN) for one in (run, first))
    return ours == theirs and all(run.config["seed"] != one.config["seed"] for one in group)


def _seed_table(groups: Sequence[Mapping[str, Any]]) -> _SeedTable | None:
    if not groups:
        return None
    titles = list(dict.fromkeys(title for group in groups for title in group["rates"]))
    counts = {"Seeds": "runs"}
    if any(group["diverged"] for group in groups):
        counts["Diverged"] = "diverged"
    rows: list[list[Any]] = []
    both = [f"{title}{end}" for title in titles for end in ("", " deviation")]
    numbers: list[list[Any]] = [["Config", *counts, *both]]
    for group in groups:
        start = [group["name"], *(len(group[key]) for key in counts.values())]
        rates = [group["rates"].get(title, {"mean": None, "deviation": None}) for title in titles]
        parts = [[f"{100 * one:.2f}" for one in r.values() if one is not None] for r in rates]
        rows.append([*start, *(" ± ".join(part) or "n/a" for part in parts)])
        numbers.append([*start, *(one for rate in rates for one in rate.values())])
    note = "Rates are in percent, as the mean ± the standard deviation of the finished seeds."
    return _SeedTable("Means over seeds", ["Config", *counts, *titles], rows, note, numbers=numbers)


def _few_points(entry: Mapping[str, Any]) -> Curves:
    """Makes a curve of the rates in metrics.json, for a report that has no curves."""
    fars = [far for far, tar in entry["tar_at_far"].items() if tar is not None]
    points = {
        "threshold": [entry["threshold_at_far"][far] for far in fars],
        "far": list(map(float, fars)),
        "frr": [1 - entry["tar_at_far"][far] for far in fars],
    }
    return {"det": points}
