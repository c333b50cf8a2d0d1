"""Makes a table of each system's headline figures."""

from collections.abc import Mapping
from typing import Any

from fpvit.terminal import columns

Metrics = Mapping[str, Any]  # This is the content of metrics.json.


def summary_rows(metrics: Metrics) -> list[list[str]]:
    """Returns a header and each system's row, at FAR 0.1% and the two lowest measurable FARs."""
    systems = metrics["systems"].values()
    fars = list(
        dict.fromkeys(f for s in systems for f, tar in s["tar_at_far"].items() if tar is not None)
    )
    fars = [far for far in fars if far in fars[-2:] or far == "0.001"]
    tar_names = [f"TAR at FAR {100 * float(far):g}%" for far in fars]
    rows = [
        ["System", "EER", *tar_names, "Rank 1", "Genuine pairs", "Impostor pairs", "Failed prints"]
    ]
    for name, system in metrics["systems"].items():
        rank_1 = system["search"] and system["search"]["cmc"]["1"]
        rates = [system["eer"], *(system["tar_at_far"][far] for far in fars), rank_1]
        counts = [system["genuine_pairs"], system["impostor_pairs"], len(system["failed"])]
        rows.append([name, *map(percent, rates), *(f"{count:,}" for count in counts)])
    return rows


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


def percent(rate: float | None) -> str:
    """Formats a rate as a percentage, or as "n/a" if it was not measured."""
    return "n/a" if rate is None else f"{rate:.3%}"


def summary_text(metrics: Metrics) -> str:
    """Returns the table of headline figures as text for a terminal."""
    return columns(summary_rows(metrics))
