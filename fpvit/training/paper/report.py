"""Writes the tables, the figures and report.html of a reproduction."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from fpvit.base.storage import write_bytes
from fpvit.evaluation.error_plots import (
    PERCENT,
    as_png,
    as_vectors,
    heat_over,
    labelled,
    legend,
    panels,
    picture,
    shortened,
    side_by_side,
)
from fpvit.evaluation.report import inline, write_page
from fpvit.evaluation.tables import Table, as_csv
from fpvit.inference.explanations import USED, share_used
from fpvit.prints.canvas import Canvas

# Holds the figures that the paper reports, and its names for the networks.

TITLES = {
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


def title_of(system: str) -> str:
    """Returns the paper's name for a system. Any other name is returned as it is."""
    return " + ".join(TITLES.get(member, member) for member in system.split(" + "))


# Draws error curves as the mean over folds, in a band of one standard deviation.

_AXES = {
    "det": ("Verification", "False accept rate", "False reject rate"),
    "cmc": ("Closed-set search", "Rank", "Probes with the mate at or above it"),
    "open_set": (
        "Open-set search",
        "False positive identification rate",
        "False negative identification rate",
    ),
}


def plot_curves(systems: Mapping[str, Any]) -> Iterator[tuple[str, Figure]]:
    """Yields the name and the figure of each kind of curve that has points."""
    searches = {name: system["search"] for name, system in systems.items() if system["search"]}
    kinds = {
        "det": {name: system["frr_curve"] for name, system in systems.items()},
        "cmc": {name: search["cmc"] for name, search in searches.items()},
        "open_set": {name: search["fnir_curve"] for name, search in searches.items()},
    }
    for kind, curves in kinds.items():
        groups: dict[str, dict[str, Any]] = {}
        for name, curve in curves.items():
            if curve:
                groups.setdefault("fused" if systems[name]["members"] else "alone", {})[name] = (
                    curve
                )
        if groups:
            yield kind, _plot(kind, groups)


def _plot(kind: str, groups: Mapping[str, Mapping[str, Any]]) -> Figure:
    """Draws one kind of curve, with a panel for the single systems and one for the fused."""
    figure, (row,) = panels(1, len(groups), 5.4, 3.9)
    title, *labels = _AXES[kind]
    for axes, (group, curves) in zip(row, groups.items(), strict=True):
        labelled(axes, f"{title}: {group}", *labels)
        if axes is not row[0]:
            axes.sharey(row[0])
        for curve in curves.values():
            x = list(map(float, curve))
            mean = np.array([point["mean"] for point in curve.values()])
            reach = np.array([point["deviation"] or 0 for point in curve.values()])
            (line,) = axes.plot(x, mean, ".-", ms=3)
            band = (mean - reach).clip(0), (mean + reach).clip(max=1)
            axes.fill_between(x, *band, color=line.get_color(), alpha=0.1, lw=0)
        axes.yaxis.set_major_formatter(PERCENT)
        if kind == "cmc":
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        else:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(PERCENT)
            is_narrow = x[-1] < 10 * x[0]
            axes.xaxis.set_minor_formatter(PERCENT if is_narrow else NullFormatter())
        legend(axes, list(map(title_of, curves)))
    return figure


# Makes the tables of a reproduction.

Results = Mapping[str, Any]  # This is the content of results.json.

_STAGES = {"pretrain": "Pretraining", "finetune": "Fine-tuning"}
_COUNTS = ("subjects", "fingers", "prints", "sensors", "genuine_pairs", "impostor_pairs")
RANKS = ("1", "5", "10")
_LISTED_PAIRS = 10


def all_tables(results: Results) -> list[Table]:
    """Returns the tables of the report in order, leaving out any that has no rows."""
    tables = [verification(results), _differences(results), _search(results)]
    if results["sensors"]:
        tables += _sensors(results)
    if results["vit_misses"]:
        tables.append(_vit_misses(results))
    tables += [_models(results), _weights(results), _pretraining(results), _data(results)]
    tables.append(_origins(results))
    return [table for table in tables if len(table.rows) > 1]


def verification(results: Results) -> Table:
    """Tabulates each system's EER and TAR over the folds, beside the paper's figures."""
    systems, data = results["systems"], results["data"]["finetune"]
    published = results["published"]["tar_at_far"]["0.001"]
    header = ["System", "EER", *_tar_names(next(iter(systems.values())))]
    rows = [[*header, "Published: SD 302, FAR 0.1%"]]
    for name, system in systems.items():
        ours = map(_spread, [system["eer"], *system["tar_at_far"].values()])
        theirs = published.get(name.lower())
        rows.append([title_of(name), *ours, _spread(theirs) if theirs else ""])
    if "verifinger" not in map(str.lower, systems):
        rows.append(
            ["Verifinger", *["not run"] * len(header[1:]), _spread(published["verifinger"])]
        )
    note = (
        f"In %, mean ± standard deviation over {len(results['folds'])} fold(s) of {data['name']}; "
        "n/a where a fold has too few impostor pairs. The last column was not measured here: it is "
        f"from {results['published']['source']}, with full-size networks."
    )
    note += " These prints are not SD 302, so the two do not compare." * (data["layout"] != "sd302")
    return Table("Verification", rows, " ".join([note, *_caveats(results)]))


def _caveats(results: Results) -> Iterator[str]:
    """Yields notes on failed prints, initial weights and settings that differ by network."""
    failed: dict[int, list[str]] = {}
    for name, system in results["systems"].items():
        if system["failed"] and not system["members"]:
            failed.setdefault(len(system["failed"]), []).append(title_of(name))
    for count, names in failed.items():
        yield f"{count:,} test print(s) have no score from {', '.join(names)}, and match nothing."
    for name, model in results["models"].items():
        if start := model["started_from"]:
            yield f"{title_of(name)} started from {start.get('published', 'earlier weights')}."
        own = results["config"]["own"][name]
        if settings := [
            f"{key.replace('_', ' ')} {value:g}" for key, value in own.items() if value
        ]:
            yield f"{title_of(name)} has its own {' and '.join(settings)}."


def _differences(results: Results) -> Table:
    """Tabulates the paired differences between systems, with their confidence intervals."""

    def signed(entry: Results) -> str:
        if entry["mean"] is None:
            return "n/a"
        ends = " to ".join(f"{100 * end:+.2f}" for end in entry["interval"] or [])
        return f"{100 * entry['mean']:+.2f}" + f" ({ends})" * bool(ends)

    rows = [["Difference", "EER", *_tar_names(next(iter(results["systems"].values())))]]
    for entry in results["differences"]:
        name = f"{title_of(entry['first'])} minus {title_of(entry['second'])}"
        rows.append([name, *map(signed, [entry["eer"], *entry["tar_at_far"].values()])])
    note = (
        "In points, fold by fold, with a 95% t interval that is widened for the training data that "
        "folds share. An interval that includes 0 does not establish a difference."
    )
    return Table("Paired differences", rows, note)


def _search(results: Results) -> Table:
    """Tabulates each system's closed-set and open-set search results."""
    searches = {name: s["search"] for name, s in results["systems"].items() if s["search"]}
    first = next(iter(searches.values()))
    ranks = [rank for rank in RANKS if rank in first["cmc"]]
    fnirs = [f"FNIR at FPIR {percent(fpir)}" for fpir in first["fnir_at_fpir"]]
    rows = [["System", *(f"Rank {rank}" for rank in ranks), *fnirs]]
    for name, search in searches.items():
        entries = [*(search["cmc"][rank] for rank in ranks), *search["fnir_at_fpir"].values()]
        rows.append([title_of(name), *map(_spread, entries)])
    note = (
        f"In %, over folds of {_range(first['probes'])} probes and {_range(first['gallery'])} "
        f"gallery prints, {results['data']['distractors']:,} of them distractors; n/a where a fold "
        "has too few probes with no mate."
    )
    note += " Score files cannot be searched with distractors." * (
        searches.keys() != results["systems"].keys()
    )
    return Table("Search", rows, note)


def _sensors(results: Results) -> list[Table]:
    """Tabulates the TAR for each sensor and, if there are several, for each pair of sensors."""
    singles = [name for name, system in results["systems"].items() if not system["members"]]
    each, pairs = results["sensors"]["each"], results["sensors"]["pairs"]
    names = [entry["sensors"][0] for entry in each]
    rows = [["Sensor", "Genuine pairs", *map(title_of, singles)]]
    for name, entry in zip(names, each, strict=True):
        tars = (f"{100 * entry['tar'][system]:.2f}" for system in singles)
        rows.append([name or "unnamed", f"{entry['genuine_pairs']:,}", *tars])
    how = f"at each fold's one threshold for FAR {percent(results['analysed_far'])}, pooled."
    tables = [
        Table("By sensor", rows, f"TAR in % of the pairs with a print from the sensor, {how}")
    ]
    if len(names) > 1:
        lead = "vit_concat" if "vit_concat" in singles else singles[0]
        cells = {frozenset(entry["sensors"]): f"{100 * entry['tar'][lead]:.1f}" for entry in pairs}
        rows = [["Sensor", *(name or "unnamed" for name in names)]]
        rows += [
            [a or "unnamed", *(cells.get(frozenset({a, b}), "") for b in names)] for a in names
        ]
        tables.append(Table(f"Sensor against sensor: {title_of(lead)}", rows, f"TAR in % {how}"))
    return tables


def _vit_misses(results: Results) -> Table:
    misses = results["vit_misses"]
    rows = [["Prints", "Fold", "ViT", "Its threshold", "ViT Concat", "Its threshold"]]
    for pair in misses["only_vit_concat"][:_LISTED_PAIRS]:
        scores = [
            f"{pair[of][name]:.3f}" for name in pair["scores"] for of in ("scores", "thresholds")
        ]
        rows.append([" and ".join(pair["prints"]), str(pair["fold"]), *scores])
    rows += [["None", *[""] * 5]] * (len(rows) == 1)
    note = (
        f"At FAR {percent(results['analysed_far'])}, ViT Concat alone matches "
        f"{len(misses['only_vit_concat']):,} of {misses['genuine_pairs']:,} genuine pairs, and ViT "
        f"alone {misses['only_vit']:,}. These are the clearest of the first kind."
    )
    return Table("Pairs that ViT misses and ViT Concat matches", rows, note)


def _models(results: Results) -> Table:
    """Tabulates each network's size, its speed and the share of a print that it uses."""
    header = ["Network", "Parameters", "Width", "Embedding, ms", "Comparisons a second"]
    rows = [[*header, "Published comparisons a second", "Share of the print, %"]]
    for name, model in results["models"].items():
        published = results["published"]["comparisons_per_second"].get(name)
        sizes = f"{model['parameters']:,}", str(model["width"])
        speeds = f"{model['embedding_ms']:.2f}", _rounded(model["comparisons_per_second"])
        theirs = f"{published:,}" if published else ""
        rows.append([title_of(name), *sizes, *speeds, theirs, _spread(model["share_of_print"])])
    devices = ", ".join(sorted({model["device"] for model in results["models"].values()}))
    note = (
        f"Measured on {devices}, in batches, without the classifier and the making of canvases. "
        f"The share is the least of a print's area that holds {USED:.0%} of its saliency, over "
        f"{len(model['share_of_print']['prints'])} test prints of fold {results['folds'][0]}."
    )
    return Table("Networks", rows, note)


def _weights(results: Results) -> Table:
    """Tabulates the weights that were fitted for each fusion in each fold."""

    def cell(fusion: Results) -> str:
        return f"{fusion['weights'][0]:.2f} ({fusion['raw_weights'][0]:.3f})"

    rows = [["System", *(f"Fold {number}" for number in results["folds"])]]
    for name, system in results["systems"].items():
        if system["fusion"]:
            rows.append([title_of(name), *map(cell, system["fusion"])])
    note = (
        "The first member's share of the normalised scores, fitted on the validation subjects; in "
        "brackets, of the scores as they are, which is what 'fpvit fuse --weight' takes."
    )
    return Table("Fusion weights", rows, note)


def _pretraining(results: Results) -> Table:
    """Tabulates each network's error rates after pretraining."""
    models = {name: model["pretrain"] for name, model in results["models"].items()}
    rows = [["Network", "EER", *_tar_names(next(iter(models.values())))]]
    for name, rates in models.items():
        means = [rates["eer"], *rates["tar_at_far"].values()]
        rows.append([title_of(name), *(_spread({"mean": mean}) for mean in means)])
    note = f"In %, on the test fingers of {results['data']['pretrain']['name']}."
    return Table("After pretraining", rows, note)


def _data(results: Results) -> Table:
    """Tabulates the sizes of the data sets and of each fold's parts."""
    rows, failed = [["Data", *(count.replace("_", " ").capitalize() for count in _COUNTS)]], []
    for stage, title in _STAGES.items():
        data = results["data"][stage]
        failed.append(f"{data['failed']:,} of {data['name']}")
        rows.append([f"{title}: {data['name']}", *(f"{data[count]:,}" for count in _COUNTS)])
        for number, parts in data["folds"].items():
            for part, counts in parts.items():
                name = f"Fold {number}, {part}" if stage == "finetune" else f"{title}, {part}"
                rows.append([name, *(f"{counts[count]:,}" for count in _COUNTS)])
    note = f"Prints that could not be used count, and match nothing: {', '.join(failed)}."
    return Table("Data sets", rows, note)


def percent(rate: str) -> str:
    """Formats a rate key such as "0.001" as a percentage."""
    return f"{100 * float(rate):g}%"


def _tar_names(system: Results) -> list[str]:
    return [f"TAR at FAR {percent(far)}" for far in system["tar_at_far"]]


def _spread(entry: Results) -> str:
    """Formats an entry as "mean ± deviation", in percent."""
    if entry["mean"] is None:
        return "n/a"
    known = [value for value in (entry["mean"], entry.get("deviation")) if value is not None]
    return " ± ".join(f"{100 * value:.2f}" for value in known)


def _rounded(rate: float) -> str:
    """Rounds a rate to two digits, since a timing is no more exact than that."""
    return f"{float(f'{rate:.2g}'):,.0f}"


def _range(counts: list[int]) -> str:
    return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))


def _origins(results: Results) -> Table:
    """Lists the hashes of the data and of the tested systems, the versions and the command."""
    made_by = results["provenance"]
    rows = [["Item", "Value"]]
    rows += [[f"{name} identity", identity] for name, identity in made_by["data"].items()]
    rows += [[f"{name} SHA-256", one["sha256"]] for name, one in made_by["systems"].items()]
    versions = ", ".join(f"{name} {number}" for name, number in made_by["versions"].items())
    rows += [["versions", versions], ["command", made_by["command"]]]
    return Table("Where the figures come from", rows, is_prose=True)


# Writes a reproduction's rates and curves as CSV, with a column for each fold.


def csv_files(results: Results) -> dict[str, bytes]:
    """Returns the content of each file by its name. The rates are fractions."""
    columns = ["mean", "deviation", *(f"fold {number}" for number in results["folds"])]
    rates: list[list[object]] = [["system", "figure", *columns]]
    curves: list[list[object]] = [["system", "curve", "at", *columns]]
    for name, system in results["systems"].items():
        rates += [[name, figure, *_cells(entry)] for figure, entry in _figures(system)]
        search = system["search"] or {}
        kinds = {"det": system["frr_curve"], "cmc": search.get("cmc", {})}
        for kind, points in (kinds | {"open_set": search.get("fnir_curve", {})}).items():
            curves += [[name, kind, at, *_cells(entry)] for at, entry in points.items()]
    gaps: list[list[object]] = [["first", "second", "figure", "low", "high", *columns]]
    gaps += [
        [gap["first"], gap["second"], figure, *(entry["interval"] or [None] * 2), *_cells(entry)]
        for gap in results["differences"]
        for figure, entry in _figures(gap)
    ]
    files = {"rates.csv": rates, "differences.csv": gaps, "curves.csv": curves}
    return {name: as_csv(rows) for name, rows in files.items()}


def _figures(system: Results) -> Iterator[tuple[str, Results]]:
    """Yields the path of each figure in results.json, and its entry."""
    yield "eer", system["eer"]
    yield from ((f"tar_at_far/{far}", entry) for far, entry in system["tar_at_far"].items())
    if search := system.get("search"):
        yield from ((f"search/cmc/{k}", entry) for k, entry in search["cmc"].items() if k in RANKS)
        yield from ((f"search/fnir_at_fpir/{k}", one) for k, one in search["fnir_at_fpir"].items())


def _cells(entry: Results) -> list[float | None]:
    return [entry["mean"], entry["deviation"], *entry["folds"]]


# Writes the tables, the figures and report.html of a reproduction.

_CURVES = ("det", "cmc", "open_set")
_FIGURES = (*_CURVES, "saliency", "vit_misses")


@dataclass(frozen=True)
class Pictures:
    """This class holds the prints that the report shows, which may be real or synthetic."""

    canvases: Sequence[Canvas]
    saliency: Mapping[str, np.ndarray]  # Each network has a saliency map for each canvas.
    # These are the images of the first pairs that results.json lists under "vit_misses".
    missed_pairs: Sequence[Sequence[np.ndarray]]
    are_real: bool


def write_results(out: Path, results: Results, pictures: Pictures) -> None:
    """Writes the tables, the figures, the points of the curves and report.html into `out`."""
    tables = all_tables(results)
    markdown = "\n".join(table.markdown() for table in tables)
    latex = "% \\usepackage{booktabs,adjustbox}\n\n" + "\n".join(table.latex() for table in tables)
    write_bytes(out / "tables.md", markdown.encode(errors="replace"))
    write_bytes(out / "tables.tex", latex.encode(errors="replace"))
    for name, content in csv_files(results).items():
        write_bytes(out / name, content)

    figures = dict(plot_curves(results["systems"])) | {"saliency": _plot_saliency(pictures)}
    if pictures.missed_pairs:
        figures["vit_misses"] = _plot_misses(results, pictures)
    pngs = {name: as_png(figure) for name, figure in figures.items()}
    for name in _FIGURES:
        if name in pngs:
            write_bytes(out / f"{name}.png", pngs[name])
        else:  # An old figure could show prints that are no longer asked for.
            (out / f"{name}.png").unlink(missing_ok=True)
    for name, form in itertools.product(_CURVES, ("svg", "pdf")):
        if name in figures:
            figures[name].set_layout_engine("none")  # Drawing the PNG has settled the layout.
            write_bytes(out / f"{name}.{form}", as_vectors(figures[name], form))
        else:
            (out / f"{name}.{form}").unlink(missing_ok=True)
    write_page(
        out / "report.html",
        "reproduction.html.jinja",
        results=results,
        tables=tables,
        figures={name: inline(figures[name], png) for name, png in pngs.items()},
        shows_prints=pictures.are_real,
    )


def _plot_saliency(pictures: Pictures) -> Figure:
    """Draws a row for each print, with each network's saliency over it."""
    figure, rows = panels(len(pictures.canvases), 1 + len(pictures.saliency), 2.2, 2.4)
    for index, (row, canvas) in enumerate(zip(rows, pictures.canvases, strict=True)):
        picture(row[0], canvas.image, "Test print" if pictures.are_real else "Synthetic print")
        for axes, (name, maps) in zip(row[1:], pictures.saliency.items(), strict=True):
            title = f"{title_of(name)}: {share_used(maps[index], canvas):.0%}"
            heat_over(axes, canvas.image, maps[index], title)
    return figure


def _plot_misses(results: Results, pictures: Pictures) -> Figure:
    """Draws the genuine pairs that ViT misses and ViT Concat matches."""
    figure, (row,) = panels(1, len(pictures.missed_pairs), 3.4, 2.5)
    listed = results["vit_misses"]["only_vit_concat"]
    for axes, images, pair in zip(row, pictures.missed_pairs, listed, strict=False):
        scores = ", ".join(
            f"{title_of(name)} {score:.2f}" for name, score in pair["scores"].items()
        )
        names = " and ".join(shortened(name, 16) for name in pair["prints"])
        picture(axes, side_by_side(*images), f"{scores}\n{names}")
    return figure
