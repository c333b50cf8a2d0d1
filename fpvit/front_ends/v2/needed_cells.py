"""Says which cells each layer after the survey must compute, so that it can skip the background.

A canvas uses those layers' results only in the mask, which is about half of a usual image. A cell
further from the mask than the later layers reach cannot change them.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from fpvit.native.convolving import Spans

# These name the fixed filters of `restoration.steered`, and those that take the restored ridges.
GABOR_FILTERS, SLOPES = "gabor_filters", "slopes"
# Each layer has its own stride, and is needed up to so many cells of that stride from the mask.
_REACH = {
    "rate_head": (4, 0),
    "rate_up4": (8, 0),
    "rate_at8_2": (8, 0),
    "rate_at8_1": (8, 1),
    "rate_at8_0": (8, 2),
    "rate_down8": (8, 3),
    "rate_features": (4, 7),
    "rate_spirals": (4, 7),
    # The spirals, at 8 cells, depend on the next cell's normal. That has a blur of 3 and a slope.
    SLOPES: (4, 12),
    "restore_head": (4, 13),
    "restore_back4_1": (4, 13),
    "restore_back4_0": (4, 14),
    "restore_up4": (8, 8),
    "restore_at8_1": (8, 8),
    "restore_at8_0": (8, 9),
    "restore_down8": (8, 10),
    "restore_at4_0": (4, 21),
    "restore_context": (8, 11),
    "restore_stem": (4, 22),
    "restore_guess": (4, 22),
    GABOR_FILTERS: (4, 23),
}
_FURTHEST = max(reach for _, reach in _REACH.values())


def needed_spans(mask: Bool[np.ndarray, "rows columns"], used: tuple[int, int]) -> dict[str, Spans]:
    """Returns each layer's spans for a mask at stride 4. The cells beyond `used` are padding."""
    columns, has_any = mask.shape[1], mask.any(1)
    # Each row has minus its first column and its end, so that widening either is a maximum.
    ends = np.column_stack([-mask.argmax(1), columns - mask[:, ::-1].argmax(1)])
    ends[~has_any] = -4 * sum(mask.shape)
    coarse = -(-np.maximum(ends[::2], ends[1::2]) // 2)
    spans = {4: _by_reach(ends, used), 8: _by_reach(coarse, [-(-cells // 2) for cells in used])}
    return {name: spans[stride][reach] for name, (stride, reach) in _REACH.items()}


def _by_reach(ends: np.ndarray, used: Sequence[int]) -> np.ndarray:
    """Returns the spans of the cells within 0, 1, 2 and more cells of a mask."""
    rows, reach = np.arange(len(ends)), np.arange(_FURTHEST + 1)[:, None]
    above, below = (ends.take(rows + step, axis=0, mode="clip") for step in (-reach, reach))
    widened = np.maximum.accumulate(np.maximum(above, below)) + reach[..., None]
    starts, stops = -np.minimum(widened[..., 0], 0), np.minimum(widened[..., 1], used[1])
    has_any = (starts < stops) & (rows < used[0])
    return np.stack([starts * has_any, stops * has_any], axis=-1)
