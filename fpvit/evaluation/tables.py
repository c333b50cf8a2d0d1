"""Makes tables from the content of metrics.json, for a terminal, CSV, Markdown and LaTeX."""

import csv
import io
import json
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fpvit.base.terminal import columns, printable
from fpvit.evaluation.fvc import PUBLISHED, SOURCES

TABLES = (
    *("results", "fvc_sets", "published", "differences", "search", "sensors", "same_person"),
    *("configs", "provenance"),
)
_NOT_IN_TERMINAL = ("search", "provenance")
_FVC = {"FMR100": "fmr100", "FMR1000": "fmr1000", "ZeroFMR": "zero_fmr"}
_FAR_OF = {"fmr100": "0.01", "fmr1000": "0.001"}
_COUNTS = {"Genuine pairs": "genuine_pairs", "Impostor pairs": "impostor_pairs"}
_FPIRS = ("0.1", "0.01", "0.001")
_MARK, _DAGGER = "*", "\N{DAGGER}"
_MARK_NOTE = "* The pairs allow fewer than 10 false accepts at this rate, too few to trust it."
_LATEX = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, these two would be read as arguments of the \\ before.
    "*": "{*}",
    "±": r"$\pm$",
    _DAGGER: r"\dag{}",
}


Metrics = Mapping[str, Any]  # This is the content of metrics.json, or a part of it.
Columns = dict[str, str]  # This maps a column's title to a path such as "tar_at_far/0.001".


class RateCell(NamedTuple):
    """This tuple holds a rate as a fraction. Its value is None if it was not measured."""

    value: float | None
    interval: Sequence[float] | None = None
    is_marked: bool = False  # This is set if there are too few pairs to support the rate's FAR.


Cell = RateCell | str | int


@dataclass(frozen=True)
class Table:
    """A table's cells are rates, counts or text, and its first column holds names.

    Text may be the user's, so every form escapes it.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    is_prose: bool = False  # If this is set, the cells are words, which are aligned to the left.

    @property
    def rates(self) -> list[RateCell]:
        """The cells that hold rates."""
        return [cell for row in self.rows for cell in row if isinstance(cell, RateCell)]

    @property
    def caption(self) -> str:
        """The note, with what a reader must know of the rates."""
        unit = "Rates are in percent, with 95% intervals." if self.rates else ""
        return " ".join(filter(None, [unit, self.note, *mark_note(self)]))

    def text_rows(self) -> list[list[str]]:
        """Returns the header and the rows as a paper shows them, with rates in percent."""
        digits = max((_digits(rate.interval) for rate in self.rates if rate.interval), default=2)
        return [[_text(cell, digits) for cell in row] for row in (self.header, *self.rows)]

    def terminal_rows(self) -> list[list[str]]:
        """Returns the header and the rows as text, with each row's intervals in a row below it."""
        rows = []
        for row in (self.header, *self.rows):
            rows.append(list(map(_value, row)))
            if any(intervals := list(map(_interval, row))):
                rows.append(["  95% interval", *intervals[1:]])
        return rows

    def markdown(self) -> str:
        """Returns the table in Markdown, with its title as a heading."""
        header, *rows = (f"| {' | '.join(map(_markdown, row))} |" for row in self.text_rows())
        rule = "|---|" + ("---|" if self.is_prose else "--:|") * (len(self.header) - 1)
        title, body = f"## {_markdown(self.title)}", "\n".join([header, rule, *rows])
        return "\n\n".join(filter(None, [title, body, _markdown(self.caption)])) + "\n"

    def latex(self) -> str:
        """Returns the table in LaTeX, which needs the packages booktabs and adjustbox."""
        header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in self.text_rows())
        side = "l" if self.is_prose else "r"
        lines = [
            r"\begin{table*}",
            r"\centering",
            rf"\caption{{{_latex(f'{self.title}. {self.caption}'.strip())}}}",
            r"\begin{adjustbox}{max width=\textwidth}",
            rf"\begin{{tabular}}{{l{side * (len(self.header) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            *(r"\end{tabular}", r"\end{adjustbox}", r"\end{table*}"),
        ]
        return "\n".join(lines) + "\n"

    def csv(self) -> bytes:
        """Returns the table with rates as fractions, and a column for each end of an interval."""
        header: list[object] = []
        for name, cell in zip(self.header, self.rows[0], strict=True):
            header += (
                [name, f"{name} low", f"{name} high"] if isinstance(cell, RateCell) else [name]
            )
        lines = [[part for cell in row for part in _parts(cell)] for row in self.rows]
        if self.rates:
            header.append("Too few pairs for")
            for line, row in zip(lines, self.rows, strict=True):
                cells = zip(self.header, row, strict=True)
                line.append(
                    "; ".join(n for n, c in cells if isinstance(c, RateCell) and c.is_marked)
                )
        return as_csv([header, *lines])


def tables_of(metrics: Metrics) -> dict[str, Table]:
    """Returns each table that has rows, by its name in `TABLES`."""
    makers = (
        *(_results, _fvc_sets, _published, _differences, _search, _sensors, _same_person),
        *(_configs, provenance),
    )
    tables = {name: make(metrics) for name, make in zip(TABLES, makers, strict=True)}
    return {name: table for name, table in tables.items() if table.rows}


def summary_text(metrics: Metrics) -> str:
    """Returns the table of headline figures, and below it the other main tables with titles."""
    shown = {name: one for name, one in tables_of(metrics).items() if name not in _NOT_IN_TERMINAL}
    if "fvc_sets" in shown and all("by_fvc_set" in one for one in metrics["systems"].values()):
        del shown["results"]  # Nobody publishes a rate that joins several sets.
    first, *others = shown.values()
    parts = [columns(first.terminal_rows())]
    parts += [f"{table.title}\n{columns(table.terminal_rows())}" for table in others]
    if "published" in shown:
        parts.append(textwrap.fill(shown["published"].note, 100, break_on_hyphens=False))
    text = "\n\n".join([*parts, *mark_note(first, *others)])
    return "\n".join(line.rstrip() for line in text.splitlines())


def warning_lines(metrics: Metrics) -> list[str]:
    """Says if the labels seem to be wrong, and if a model has seen some of the prints."""
    lines = []
    for name, system in metrics["systems"].items():
        if evidence := system.get("label_warning"):
            lines.append(
                f"The labels disagree with the scores of {name}, so do not trust these figures. "
                f"{evidence} 'fpvit info DATA' shows how the labels were read, and --layout, "
                "--pattern or a manifest changes that."
            )
        if seen := system.get("training_overlap"):
            least, source = "" if seen["is_complete"] else "at least ", seen["training_data"]
            what = "these shards"
            if subjects := seen["subjects"]:
                what = f"{least}{len(subjects):,} of these subjects, such as {subjects[0]}, and on "
                what += f"{least}{seen['images']:,} of these images"
            lines.append(
                f"The model {name} was trained on {what} (as {', '.join(source)}), so its figures "
                "may be too good."
            )
    return lines


def note_lines(metrics: Metrics) -> list[str]:
    """Lists each note once, with the systems that it is about unless that is all of them."""
    about: dict[str, list[str]] = {}
    for name, system in metrics["systems"].items():
        for note in system["notes"]:
            about.setdefault(note, []).append(name)
    everyone = list(metrics["systems"])
    return [
        note if names == everyone else f"{', '.join(names)}: {note}"
        for note, names in about.items()
    ]


def mark_note(*tables: Table) -> list[str]:
    """Returns the sentence that explains the mark on a rate, if any rate has it."""
    return [_MARK_NOTE] if any(rate.is_marked for one in tables for rate in one.rates) else []


def _results(metrics: Metrics) -> Table:
    columns = _headline_columns(metrics)
    rows = [
        [name, *_rates(one, columns), *_counts(one), len(one["failed"])]
        for name, one in metrics["systems"].items()
    ]
    header = ["System", *columns, *_COUNTS, "Failed prints"]
    return Table("Error rates", header, rows, " ".join(warning_lines(metrics)))


def _headline_columns(metrics: Metrics) -> Columns:
    """Chooses FVC's figures under its protocol, or else the TAR at 0.1% and the lowest FARs."""
    if metrics.get("protocol") == "fvc":
        return {"EER": "eer", **_FVC}
    systems = metrics["systems"].values()
    known = {far for one in systems for far, tar in one["tar_at_far"].items() if tar is not None}
    fars = sorted(known, key=float, reverse=True)
    columns = {
        "EER": "eer",
        **tar_columns(far for far in fars if far in fars[-2:] or far == "0.001"),
    }
    has_search = any(system["search"] for system in systems)
    return columns | ({"Rank 1": "search/cmc/1"} if has_search else {})


def _of_fvc_sets(metrics: Metrics) -> list[tuple[str, str, Metrics]]:
    """Lists the name of each set and of each system that was measured on it, and the figures."""
    found = [
        (title, name, entry)
        for name, system in metrics["systems"].items()
        for title, entry in system.get("by_fvc_set", {}).items()
    ]
    return sorted(found, key=lambda one: one[0])


def _fvc_sets(metrics: Metrics) -> Table:
    entries, columns = _of_fvc_sets(metrics), {"EER": "eer", **_FVC}
    rows: list[list[Cell]] = [
        [title, name, *_rates(one, columns), *_counts(one), one["failed_prints"]]
        for title, name, one in entries
    ]
    header = ["Set", "System", *columns, *_COUNTS, "Failed prints"]
    has_several = len({title for title, *_ in entries}) > 1
    note = " ".join(warning_lines(metrics))
    return Table("Each set under the FVC protocol", header, rows if has_several else [], note)


def _published(metrics: Metrics) -> Table:
    """Puts each published figure after the same figure of ours, for the whole "A" sets alone."""
    entries = [entry for entry in _of_fvc_sets(metrics) if entry[2]["published"]]
    header, rows = ["Set", "System"], [list[Cell](entry[:2]) for entry in entries]
    for title, key in ("EER", "eer"), ("FMR1000", "fmr1000"):
        others = [name for name, one in PUBLISHED.items() if one.figure == key]
        header += [title, *(f"{name} {title} {_DAGGER}" for name in others)]
        for row, (*_, one) in zip(rows, entries, strict=True):
            row += _rates(one, {title: key})
            row += [RateCell(one["published"].get(name)) for name in others]
    return Table("Whole A sets beside published figures", header, rows, SOURCES)


def _differences(metrics: Metrics) -> Table:
    columns = _headline_columns(metrics)
    rows: list[list[Cell]] = []
    for entry in metrics.get("differences", []):
        first, second = (metrics["systems"][name] for name in entry["systems"])
        marks = zip(_rates(first, columns), _rates(second, columns), strict=True)
        cells = [
            cell._replace(is_marked=cell.value is not None and (ours.is_marked or theirs.is_marked))
            for cell, (ours, theirs) in zip(_rates(entry, columns), marks, strict=True)
        ]
        clear = [
            title
            for title, cell in zip(columns, cells, strict=True)
            if cell.interval and not cell.interval[0] <= 0 <= cell.interval[1]
        ]
        rows.append([" minus ".join(entry["systems"]), *cells, ", ".join(clear) or "none"])
    note = "A difference is clear if its interval does not hold zero."
    return Table("Paired differences", ["Systems", *columns, "Clear differences"], rows, note)


def _search(metrics: Metrics) -> Table:
    systems = {name: one for name, one in metrics["systems"].items() if one["search"]}
    columns = _measured(search_columns([1, 5, 20]), systems.values())
    sizes = {"Gallery": "gallery", "Probes": "probes", "Probes with no mate": "non_mated_probes"}
    rows = [
        [name, *_rates(one, columns), *(one["search"][key] for key in sizes.values())]
        for name, one in systems.items()
    ]
    return Table("Search", ["System", *columns, *sizes], rows)


def _sensors(metrics: Metrics) -> Table:
    entries = []
    for name, system in metrics["systems"].items():
        if len(system.get("by_fvc_set", ())) == len(system.get("by_sensor", ())) > 0:
            continue  # Each set is a sensor, and has its row already.
        entries += [(name, sensor, one) for sensor, one in system.get("by_sensor", {}).items()]
        pairs = system.get("by_sensor_pair", [])
        entries += [(name, " against ".join(one["sensors"]), one) for one in pairs]
    columns = {"EER": "eer", **tar_columns(["0.01", "0.001"])}
    columns = _measured(columns, [one for *_, one in entries])
    rows = [[name, sensor, *_rates(one, columns), *_counts(one)] for name, sensor, one in entries]
    note = "Each row has the thresholds of its own impostor pairs."
    return Table("Sensors", ["System", "Sensors", *columns, *_COUNTS], rows, note)


def _same_person(metrics: Metrics) -> Table:
    entries = {n: s["same_person"] for n, s in metrics["systems"].items() if s.get("same_person")}
    columns = {"EER": "eer"}
    for far in ("0.01", "0.001", "0.0001"):
        columns[f"Accepted at FAR {percent(far)}"] = f"far_at_threshold/{far}"
    columns = _measured(columns, entries.values())
    rows = [[name, *_rates(one, columns), *_counts(one)] for name, one in entries.items()]
    note = (
        "These impostors are other fingers of the same person. A share is accepted at the "
        "threshold that gives the stated FAR on all impostor pairs."
    )
    return Table("Impostors from the same person", ["System", *columns, *_COUNTS], rows, note)


def _configs(metrics: Metrics) -> Table:
    """Lists the keys in which the models differ, also those that only some of them have."""
    origins = metrics.get("provenance", {}).get("systems", {})
    configs = {name: one["config"] for name, one in origins.items() if one.get("config")}
    rows: list[list[Cell]] = []
    for key in sorted({key for config in configs.values() for key in config}):
        values = [_as_text(config[key]) if key in config else "" for config in configs.values()]
        if len({*values} - {""}) > 1 or any(_lacks(config, key) for config in configs.values()):
            rows.append([key, *values])
    note = "A cell is empty if that model does not record the key."
    return Table("Config keys that differ", ["Key", *configs], rows, note, is_prose=True)


def _lacks(config: Metrics, key: str) -> bool:
    """Tells whether a model goes without a key. Only a run has those of training, like `seed`."""
    return key not in config and ("model.name" if key.startswith("model.") else "seed") in config


def provenance(metrics: Metrics) -> Table:
    """Lists the hashes of the systems and of the data, the versions and the command."""
    rows: list[list[Cell]] = []
    for label, one in metrics.get("reports", {"": metrics}).items():
        made_by = one.get("provenance", {})
        versions = made_by.get("versions", {"fpvit": one.get("fpvit")})
        facts = {
            f"{name} SHA-256": origin.get("sha256")
            for name, origin in made_by.get("systems", {}).items()
        }
        facts |= {f"{name} identity": hashed for name, hashed in made_by.get("data", {}).items()}
        for side in ("data", "gallery"):
            if about := one.get(side):
                sizes = f"{about['prints']:,} prints of {about['fingers']:,} fingers"
                facts[side] = f"{about['name']}, {sizes}"
                facts[f"{side} identity"] = about.get("identity")
        facts |= {"protocol": one.get("protocol"), "pairs SHA-256": made_by.get("pairs_sha256")}
        facts["versions"] = ", ".join(f"{name} {number}" for name, number in versions.items())
        facts["command"] = made_by.get("command")
        rows += [[f"{label}: {k}" if label else k, text] for k, text in facts.items() if text]
    return Table("Where the figures come from", ["Item", "Value"], rows, is_prose=True)


def _rates(entry: Metrics, columns: Columns) -> list[RateCell]:
    """Reads some rates of an entry, which has no intervals if fpvit 0.1.0 wrote it."""
    cells = []
    for path in columns.values():
        value, rate = value_at(entry, path), _FAR_OF.get(path, path.rpartition("/")[2])
        lacking = "search/unsupported_fpirs" if path.startswith("search") else "unsupported_fars"
        is_marked = value is not None and rate in (value_at(entry, lacking) or ())
        cells.append(RateCell(value, value_at(entry, f"intervals/{path}"), is_marked))
    return cells


def _counts(entry: Metrics) -> list[int]:
    return [entry[key] for key in _COUNTS.values()]


def _measured(columns: Columns, entries: Iterable[Metrics]) -> Columns:
    """Keeps the columns in which some entry has a value."""
    entries = list(entries)
    return {
        title: path
        for title, path in columns.items()
        if any(value_at(entry, path) is not None for entry in entries)
    }


def tar_columns(fars: Iterable[str]) -> Columns:
    """Returns a column for the TAR at each of some FARs."""
    return {f"TAR at FAR {percent(far)}": f"tar_at_far/{far}" for far in fars}


def search_columns(ranks: Iterable[int]) -> Columns:
    """Returns a column for the CMC at each of some ranks, and for the FNIR at each FPIR."""
    fnirs = {f"FNIR at FPIR {percent(k)}": f"search/fnir_at_fpir/{k}" for k in _FPIRS}
    return {f"Rank {rank}": f"search/cmc/{rank}" for rank in ranks} | fnirs


def percent(rate: str) -> str:
    """Formats the key of a rate, such as "0.001", as a percentage."""
    return f"{100 * float(rate):g}%"


def _as_text(value: object) -> str:
    return value if isinstance(value, str) and value else json.dumps(value)


def value_at(tree: Metrics, path: str) -> Any:
    """Returns the value at a path such as "tar_at_far/0.001", or None if there is none."""
    found: Any = tree
    for key in path.split("/"):
        found = (found or {}).get(key)
    return found


def as_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """Writes rows as a CSV file, in which a spreadsheet takes no text for a formula."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_inert, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _inert(cell: object) -> object:
    is_formula = isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell)
    return f"'{cell}" if is_formula and not re.fullmatch(r"-[\d.e-]*", str(cell)) else cell


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


def _latex(text: str) -> str:
    escaped = " ".join(text.split()).translate(str.maketrans(_LATEX))
    return re.sub("-(?=-)", "-{}", escaped)  # LaTeX would join the hyphens of a flag into a dash.


def _parts(cell: Cell) -> Sequence[object]:
    return [cell.value, *(cell.interval or (None, None))] if isinstance(cell, RateCell) else [cell]


def _digits(interval: Sequence[float]) -> int:
    return 3 if interval[1] - interval[0] < 0.001 else 2


def _text(cell: Cell, digits: int) -> str:
    if not isinstance(cell, RateCell):
        return cell if isinstance(cell, str) else f"{cell:,}"
    if cell.value is None:
        return "n/a"
    value, *ends = (f"{100 * rate:z.{digits}f}" for rate in (cell.value, *(cell.interval or ())))
    return value + (_MARK if cell.is_marked else "") + (f" [{', '.join(ends)}]" if ends else "")


def _value(cell: Cell) -> str:
    if not isinstance(cell, RateCell) or cell.value is None:
        return printable(_text(cell, 0))
    return f"{_MARK if cell.is_marked else ''}{cell.value:z.3%}"


def _interval(cell: Cell) -> str:
    if not isinstance(cell, RateCell) or not cell.interval:
        return ""
    return " to ".join(f"{100 * end:z.{_digits(cell.interval)}f}" for end in cell.interval)
