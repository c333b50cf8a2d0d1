"""Says which cells each layer after the survey must compute, so that it can skip the background.

A canvas uses those layers' results only in the mask, which is about half of a usual image. A cell
further from the mask than the later layers reach cannot change them.
"""

import numpy as np
from jaxtyping import Float

from fpvit.native.convolving import Spans, plain
from fpvit.native.library import Kernel

# These name the fixed filters of `restoration.steered`, and the two that take the restored ridges.
GABOR_FILTERS, SLOPES, CURVATURE = "gabor_filters", "slopes", "curvature"
# Each layer has its own stride, and is needed up to so many cells of that stride from the mask.
_REACH = {
    CURVATURE: (4, 0),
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
_REACHES = 1 + max(reach for _, reach in _REACH.values())
_widen_spans = Kernel("widen_spans", np.float32, *[int] * 6, np.int64)


def needed_spans(
    mask: Float[np.ndarray, "rows columns"], used: tuple[int, int]
) -> dict[str, Spans]:
    """Returns each layer's spans for a mask at stride 4. The cells beyond `used` are padding."""
    spans = {
        stride: np.empty((_REACHES, 4 * len(mask) // stride, 2), np.int64) for stride in (4, 8)
    }
    for stride, by_reach in spans.items():
        _widen_spans(plain(mask), *mask.shape, *used, stride // 4, _REACHES, by_reach)
    return {name: spans[stride][reach] for name, (stride, reach) in _REACH.items()}
