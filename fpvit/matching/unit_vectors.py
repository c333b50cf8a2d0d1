"""Checks embeddings that were made elsewhere."""

import numpy as np

from fpvit.errors import InputError

_UNIT_TOLERANCE = 1e-3


def require_unit(lengths: np.ndarray) -> None:
    """Refuses vectors whose lengths are not 1, and those whose lengths are NaN."""
    if not (np.abs(lengths - 1) <= _UNIT_TOLERANCE).all():
        raise InputError("Embeddings must be unit vectors. Divide each by its length.")
