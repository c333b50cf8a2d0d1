"""Summarises figures over folds: their mean, their deviation, and paired differences."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special


def over_folds(values: Sequence[float | None]) -> dict[str, Any]:
    """Returns the mean and deviation. A mean needs every fold's value, and a deviation two."""
    known = [value for value in values if value is not None]
    whole = len(known) == len(values)
    return {
        "mean": float(np.mean(known)) if whole else None,
        "deviation": float(np.std(known, ddof=1)) if whole and len(known) > 1 else None,
        "folds": list(values),
    }


def paired_difference(
    first: Sequence[float | None], second: Sequence[float | None], tested_per_trained: float
) -> dict[str, Any]:
    """Returns first minus second over the folds, with a 95% interval from Student's t.

    Folds share most of their training data, so their results vary less than independent ones
    would. The variance is widened for that as Nadeau and Bengio (2003) propose.
    """
    pairs = zip(first, second, strict=True)
    found = over_folds([None if a is None or b is None else a - b for a, b in pairs])
    if found["deviation"] is None:
        return found | {"interval": None}
    error = found["deviation"] * math.sqrt(1 / len(first) + tested_per_trained)
    reach = float(special.stdtrit(len(first) - 1, 0.975)) * error
    return found | {"interval": [found["mean"] - reach, found["mean"] + reach]}
