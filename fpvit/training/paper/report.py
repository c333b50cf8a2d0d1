"""Writes the tables, the figures and report.html of a reproduction."""

import base64
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fpvit.data.dataset import Dataset
from fpvit.evaluation import error_plots
from fpvit.evaluation.report import figure_files, html, inline, write_files
from fpvit.evaluation.tables import (
    Columns,
    Table,
    as_csv,
    percent,
    provenance,
    search_columns,
    tar_columns,
    value_at,
)
from fpvit.inference.explanations import USED, share_used
from fpvit.prints.canvas import Canvas

_TITLES = {
    "vit": "ViT",
    "vit_concat": "ViT Concat",
    "resnet50": "ResNet-50",
    "deepprint": "DeepPrint",
}
# Only the figures that the paper's text states are listed.
PUBLISHED: dict[str, Any] = {
    "source": "arXiv 2210.13994, on NIST SD 302",
    "tar_at_far": {
        "0.001": {
            "vit": {"mean": 0.9011, "deviation": 0.0326},
            "vit_concat": {"mean": 0.9096, "deviation": 0.0223},
            "deepprint": {"mean": 0.8211, "deviation": None},
            "vit_concat + resnet50": {"mean": 0.9423, "deviation": None},
            "verifinger": {"mean": 0.9671, "deviation": None},
        }
    },
    "comparisons_per_second": {"vit_concat": 2_500_000, "verifinger": 50_000},
}
_CURVES = {"det": "frr_curve", "cmc": "search/cmc", "open_set": "search/fnir_curve"}
_STAGES = {"pretrain": "Pretraining", "finetune": "Fine-tuning"}
_COUNTS = ("subjects", "fingers", "prints", "sensors", "genuine_pairs", "impostor_pairs")
_RANKS = (1, 5, 10)
_LISTED_PAIRS = 10

Results = Mapping[str, Any]  # This is the content of results.json, or a part of it.


def write_results(
    out: Path, results: Results, pictures: Mapping[str, Figure], shows_prints: bool
) -> None:
    """Writes the tables, the figures, the points of the curves and report.html into `out`."""
    tables = [verification(results), _differences(results), _search(results)]
    tables += [*_sensors(results), *_vit_misses(results), _models(results), _weights(results)]
    tables += [_pretraining(results), _data(results)]
    tables.append(provenance({"provenance": results["provenance"]}))
    tables = [table for table in tables if table.rows]
    figures = {k: one for k in _CURVES if (one := _plot_curves(results, k))} | dict(pictures)
    shown = {name: inline(figure) for name, figure in figures.items()}
    files: dict[str, str | bytes | None] = {
        "tables.md": "\n".join(table.markdown() for table in tables),
        "tables.tex": "\n".join(
            ["% \\usepackage{booktabs,adjustbox}\n", *map(Table.latex, tables)]
        ),
        **_csv_files(results),
    }
    # A figure that is not drawn loses its file, which could show prints that are not asked for.
    for name in (*_CURVES, "saliency", "vit_misses"):
        files[f"{name}.png"] = base64.b64decode(shown[name]["png"]) if name in shown else None
    for kind in _CURVES:
        files |= figure_files(kind, figures.get(kind), ("svg", "pdf"))
    values = {"results": results, "tables": tables, "figures": shown, "shows_prints": shows_prints}
    write_files(out, files | {"report.html": html("reproduction.html.jinja", **values)})


def verification(results: Results) -> Table:
    """Tabulates each system's EER and TAR over the folds, beside the paper's figures."""
    systems, data, columns = results["systems"], results["data"]["finetune"], _columns(results)
    published = results["published"]["tar_at_far"]["0.001"]
    rows = _rows(systems, columns, _spread)
    for row, name in zip(rows, map(str.lower, systems), strict=True):
        row.append(_spread(published[name]) if name in published else "")
    if "verifinger" not in map(str.lower, systems):
        rows.append(["Verifinger", *["not run"] * len(columns), _spread(published["verifinger"])])
    note = (
        f"In %, mean ± standard deviation over {len(results['folds'])} fold(s) of {data['name']}; "
        "n/a where a fold has too few impostor pairs. The last column was not measured here: it is "
        f"from {results['published']['source']}, with full-size networks."
    )
    if data["layout"] != "sd302":
        note += " These prints are not SD 302, so the two do not compare."
    header = ["System", *columns, "Published: SD 302, FAR 0.1%"]
    return Table("Verification", header, rows, " ".join([note, *_caveats(results)]))


def _caveats(results: Results) -> Iterator[str]:
    """Yields notes on failed prints, initial weights and settings that differ by network."""
    failed: dict[int, list[str]] = {}
    for name, system in results["systems"].items():
        if system["failed"] and not system["members"]:
            failed.setdefault(len(system["failed"]), []).append(_title(name))
    for count, names in failed.items():
        yield f"{count:,} test print(s) have no score from {', '.join(names)}, and match nothing."
    for name, model in results["models"].items():
        if start := model["started_from"]:
            yield f"{_title(name)} started from {start.get('published', 'earlier weights')}."
        own = results["config"]["own"][name]
        if settings := [
            f"{key.replace('_', ' ')} {value:g}" for key, value in own.items() if value
        ]:
            yield f"{_title(name)} has its own {' and '.join(settings)}."


def _differences(results: Results) -> Table:
    def signed(entry: Results) -> str:
        if entry["mean"] is None:
            return "n/a"
        ends = " to ".join(f"{100 * end:+.2f}" for end in entry["interval"] or [])
        return f"{100 * entry['mean']:+.2f}" + (f" ({ends})" if ends else "")

    columns, differences = _columns(results), results["differences"]
    gaps = {f"{_title(gap['first'])} minus {_title(gap['second'])}": gap for gap in differences}
    note = (
        "In points, fold by fold, with a 95% t interval that is widened for the training data that "
        "folds share. An interval that includes 0 does not establish a difference."
    )
    return Table("Paired differences", ["Difference", *columns], _rows(gaps, columns, signed), note)


def _search(results: Results) -> Table:
    systems = {name: system for name, system in results["systems"].items() if system["search"]}
    first = next(iter(systems.values()))["search"]
    columns = search_columns(rank for rank in _RANKS if str(rank) in first["cmc"])
    probes, gallery = (
        " to ".join(f"{count:,}" for count in sorted({min(first[key]), max(first[key])}))
        for key in ("probes", "gallery")
    )
    note = (
        f"In %, over folds of {probes} probes and {gallery} gallery prints, "
        f"{results['data']['distractors']:,} of them distractors; n/a where a fold has too few "
        "probes with no mate."
    )
    if len(systems) < len(results["systems"]):
        note += " Score files cannot be searched with distractors."
    return Table("Search", ["System", *columns], _rows(systems, columns, _spread), note)


def _sensors(results: Results) -> Iterator[Table]:
    """Tabulates the TAR for each sensor and, if there are several, for each pair of sensors."""
    if not results["sensors"]:
        return
    singles = [name for name, system in results["systems"].items() if not system["members"]]
    each = {entry["sensors"][0] or "unnamed": entry for entry in results["sensors"]["each"]}
    rows = [
        [name, entry["genuine_pairs"], *(f"{100 * entry['tar'][one]:.2f}" for one in singles)]
        for name, entry in each.items()
    ]
    how = f"at each fold's one threshold for FAR {percent(results['analysed_far'])}, pooled."
    note = f"TAR in % of the pairs with a print from the sensor, {how}"
    yield Table("By sensor", ["Sensor", "Genuine pairs", *map(_title, singles)], rows, note)
    if len(each) > 1:
        lead = "vit_concat" if "vit_concat" in singles else singles[0]
        cells = {
            frozenset(
                name or "unnamed" for name in pair["sensors"]
            ): f"{100 * pair['tar'][lead]:.1f}"
            for pair in results["sensors"]["pairs"]
        }
        rows = [[a, *(cells.get(frozenset({a, b}), "") for b in each)] for a in each]
        title = f"Sensor against sensor: {_title(lead)}"
        yield Table(title, ["Sensor", *each], rows, f"TAR in % {how}")


def _vit_misses(results: Results) -> Iterator[Table]:
    if not (misses := results["vit_misses"]):
        return
    rows = []
    for pair in misses["only_vit_concat"][:_LISTED_PAIRS]:
        scores = (pair[of][name] for name in pair["scores"] for of in ("scores", "thresholds"))
        rows.append([" and ".join(pair["prints"]), pair["fold"], *(f"{s:.3f}" for s in scores)])
    note = (
        f"At FAR {percent(results['analysed_far'])}, ViT Concat alone matches "
        f"{len(misses['only_vit_concat']):,} of {misses['genuine_pairs']:,} genuine pairs, and ViT "
        f"alone {misses['only_vit']:,}. These are the clearest of the first kind."
    )
    header = ["Prints", "Fold", "ViT", "Its threshold", "ViT Concat", "Its threshold"]
    title = "Pairs that ViT misses and ViT Concat matches"
    yield Table(title, header, rows or [["None", *[""] * 5]], note)


def _models(results: Results) -> Table:
    """Tabulates each network's size, its speed and the share of a print that it uses."""
    header = ["Network", "Parameters", "Width", "Embedding, ms", "Comparisons a second"]
    header += ["Published comparisons a second", "Share of the print, %"]
    rows = []
    for name, model in results["models"].items():
        ours = int(float(f"{model['comparisons_per_second']:.2g}"))  # A timing is no more exact.
        theirs = results["published"]["comparisons_per_second"].get(name, "")
        sizes = model["parameters"], model["width"], f"{model['embedding_ms']:.2f}"
        rows.append([_title(name), *sizes, ours, theirs, _spread(model["share_of_print"])])
    devices = ", ".join(sorted({model["device"] for model in results["models"].values()}))
    note = (
        f"Measured on {devices}, in batches, without the classifier and the making of canvases. "
        f"The share is the least of a print's area that holds {USED:.0%} of its saliency, over "
        f"{len(model['share_of_print']['prints'])} test prints of fold {results['folds'][0]}."
    )
    return Table("Networks", header, rows, note)


def _weights(results: Results) -> Table:
    rows = [
        [
            _title(name),
            *(f"{one['weights'][0]:.2f} ({one['raw_weights'][0]:.3f})" for one in fitted),
        ]
        for name, system in results["systems"].items()
        if (fitted := system["fusion"])
    ]
    note = (
        "The first member's share of the normalised scores, fitted on the validation subjects; in "
        "brackets, of the scores as they are, which is what 'fpvit fuse --weight' takes."
    )
    return Table("Fusion weights", ["System", *(f"Fold {k}" for k in results["folds"])], rows, note)


def _pretraining(results: Results) -> Table:
    models = {name: model["pretrain"] for name, model in results["models"].items()}
    rows = _rows(models, _columns(results), lambda rate: _spread({"mean": rate}))
    note = f"In %, on the test fingers of {results['data']['pretrain']['name']}."
    return Table("After pretraining", ["Network", *_columns(results)], rows, note)


def _data(results: Results) -> Table:
    """Tabulates the sizes of the data sets and of each fold's parts."""
    rows, failed = [], []
    for stage, title in _STAGES.items():
        data = results["data"][stage]
        failed.append(f"{data['failed']:,} of {data['name']}")
        rows.append([f"{title}: {data['name']}", *(data[count] for count in _COUNTS)])
        for number, parts in data["folds"].items():
            name = f"Fold {number}" if stage == "finetune" else title
            rows += [[f"{name}, {part}", *map(one.get, _COUNTS)] for part, one in parts.items()]
    header = ["Data", *(count.replace("_", " ").capitalize() for count in _COUNTS)]
    note = f"Prints that could not be used count, and match nothing: {', '.join(failed)}."
    return Table("Data sets", header, rows, note)


def _title(system: str) -> str:
    """Returns the paper's name for a system. Any other name is returned as it is."""
    return " + ".join(_TITLES.get(member, member) for member in system.split(" + "))


def _columns(results: Results) -> Columns:
    return {"EER": "eer", **tar_columns(next(iter(results["systems"].values()))["tar_at_far"])}


def _rows(entries: Results, columns: Columns, text: Callable[[Any], str]) -> list[list[str]]:
    return [
        [_title(name), *(text(value_at(entry, path)) for path in columns.values())]
        for name, entry in entries.items()
    ]


def _spread(entry: Results) -> str:
    """Formats an entry as "mean ± deviation", in percent."""
    known = [value for value in (entry["mean"], entry.get("deviation")) if value is not None]
    return " ± ".join(f"{100 * value:.2f}" for value in known) or "n/a"


def _csv_files(results: Results) -> dict[str, bytes]:
    """Returns the rates, differences and curves as fractions, with a column for each fold."""

    def cells(entry: Results) -> list[float | None]:
        return [entry["mean"], entry["deviation"], *entry["folds"]]

    header = ["mean", "deviation", *(f"fold {number}" for number in results["folds"])]
    rates: list[list[object]] = [["system", "figure", *header]]
    curves: list[list[object]] = [["system", "curve", "at", *header]]
    gaps: list[list[object]] = [["first", "second", "figure", "low", "high", *header]]
    paths = (_columns(results) | search_columns(_RANKS)).values()
    for name, system in results["systems"].items():
        rates += [[name, path, *cells(one)] for path in paths if (one := value_at(system, path))]
        for kind, path in _CURVES.items():
            points = value_at(system, path) or {}
            curves += [[name, kind, at, *cells(entry)] for at, entry in points.items()]
    for gap, path in itertools.product(results["differences"], paths):
        if entry := value_at(gap, path):
            ends = entry["interval"] or [None, None]
            gaps.append([gap["first"], gap["second"], path, *ends, *cells(entry)])
    files = {"rates.csv": rates, "differences.csv": gaps, "curves.csv": curves}
    return {name: as_csv(rows) for name, rows in files.items()}


def _plot_curves(results: Results, kind: str) -> Figure | None:
    """Draws the mean curves in a band of one deviation, with a panel for the fused systems."""
    title, _, x, _, y = error_plots.CURVE_KINDS[kind]
    groups: dict[str, dict[str, Any]] = {}
    for name, system in results["systems"].items():
        if curve := value_at(system, _CURVES[kind]):
            mean, reach = np.transpose([[p["mean"], p["deviation"] or 0] for p in curve.values()])
            band = {f"{y}_low": (mean - reach).clip(0), f"{y}_high": (mean + reach).clip(max=1)}
            points = {x: list(map(float, curve)), y: mean, **band}
            groups.setdefault("fused" if system["members"] else "alone", {})[name] = {kind: points}
    if not groups:
        return None
    figure, (row,) = error_plots.panels(1, len(groups), 5.4, 3.9)
    for axes, (group, curves) in zip(row, groups.items(), strict=True):
        error_plots.draw_curves(axes, curves, kind)
        axes.set_title(f"{title}: {group}")
        error_plots.legend(axes, list(map(_title, curves)))
    for axes in row:
        axes.set_ylim(min(one.get_ylim()[0] for one in row), max(one.get_ylim()[1] for one in row))
    return figure


def plot_saliency(
    canvases: Sequence[Canvas], saliency: Mapping[str, np.ndarray], are_real: bool
) -> Figure:
    """Draws a row for each print, with each network's saliency map over it."""
    figure, rows = error_plots.panels(len(canvases), 1 + len(saliency), 2.2, 2.4)
    for index, (row, canvas) in enumerate(zip(rows, canvases, strict=True)):
        error_plots.picture(row[0], canvas.image, "Test print" if are_real else "Synthetic print")
        for axes, (name, maps) in zip(row[1:], saliency.items(), strict=True):
            title = f"{_title(name)}: {share_used(maps[index], canvas):.0%}"
            error_plots.heat_over(axes, canvas.image, maps[index], title)
    return figure


def plot_misses(pairs: Sequence[Results], shards: Dataset) -> Figure:
    """Draws some of the genuine pairs that ViT misses and ViT Concat matches."""
    figure, (row,) = error_plots.panels(1, len(pairs), 3.4, 2.5)
    for axes, pair in zip(row, pairs, strict=True):
        images = (one.image for one in shards.canvases(shards.positions_of(set(pair["prints"]))))
        scores = ", ".join(f"{_title(name)} {score:.2f}" for name, score in pair["scores"].items())
        names = " and ".join(error_plots.shortened(name, 16) for name in pair["prints"])
        error_plots.picture(axes, error_plots.side_by_side(*images), f"{scores}\n{names}")
    return figure
