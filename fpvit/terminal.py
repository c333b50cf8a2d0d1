"""What a person reads in a terminal: progress bars and lists of facts."""

import logging
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tqdm import tqdm


def progress(
    label: str, total: int | None, unit: str, items: Iterable[Any] | None = None, done: int = 0
) -> tqdm:
    """On standard error: a live bar on a terminal, an occasional update in a log file."""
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
    """A user's text on one line, with nothing that a terminal would act on."""
    return text if text.isprintable() else repr(text)


def listed_thresholds(thresholds: Mapping[str, float]) -> str:
    return ", ".join(
        f"{value:.4f} at FAR {100 * float(far):g}%" for far, value in thresholds.items()
    )


def aligned(facts: Iterable[tuple[str, object]]) -> str:
    return "\n".join(f"{name:<15} {value}" for name, value in facts)


def columns(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first column is text and whose others are figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
