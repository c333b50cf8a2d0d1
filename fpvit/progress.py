"""Progress on standard error: a bar on a terminal, an occasional update in a log file."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(label: str, total: int, unit: str, items: Iterable[Any] | None = None, done: int = 0) -> tqdm:
    interval_s = 0.2 if sys.stderr.isatty() else 10.0
    return tqdm(items, desc=label, total=total, initial=done, unit=unit, mininterval=interval_s, delay=0.5)
