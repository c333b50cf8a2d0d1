"""Formats progress bars, lists of facts and tables for a person at a terminal."""

import logging
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm


def progress(
    label: str, total: int | None, unit: str, items: Iterable[Any] | None = None, done: int = 0
) -> "tqdm":
    """Returns a progress bar on standard error. In a log file it is updated only now and then."""
    from tqdm import tqdm

    interval_s = 0.2 if sys.stderr.isatty() else 10.0
    quiet = logging.getLogger("fpvit").level > logging.WARNING
    return tqdm(
        items,
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        mininterval=interval_s,
        delay=0.5,
        disable=quiet,
    )


def printable(text: str) -> str:
    """Returns a user's text on one line, with no character that a terminal would act on."""
    return text if text.isprintable() else repr(text)


def listed_thresholds(thresholds: Mapping[str, float]) -> str:
    """Writes thresholds on one line, each with its false accept rate as a percentage."""
    return ", ".join(
        f"{value:.4f} at FAR {100 * float(far):g}%" for far, value in thresholds.items()
    )


def aligned(facts: Iterable[tuple[str, object]]) -> str:
    """Writes each name and value on a line, with the values in one column."""
    return "\n".join(f"{name:<15} {value}" for name, value in facts)


def columns(rows: Sequence[Sequence[str]]) -> str:
    """Lays out a table, with text in its first column and right-aligned figures in the others."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
