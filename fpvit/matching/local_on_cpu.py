"""Runs the local matcher on a CPU without JAX: with its C kernel, or else in NumPy."""

import math
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from fpvit.base.native.library import Kernel
from fpvit.base.terminal import progress
from fpvit.base.workers import core_count, on_threads
from fpvit.matching.features import MOST_USED, LocalFeatures
from fpvit.matching.local import Descriptors, descriptors, score_block
from fpvit.prints.canvas import FIELD_CELL_PX

_F = np.float32
_score_prints = Kernel("score_prints", _F, _F, _F, np.int64, *[int] * 4, *[float] * 3, int, _F)
# A block describes each of its prints anew, which costs as much as scoring a few pairs.
_MOST_ROWS, _MOST_COLUMNS, _FEWEST_COLUMNS = 96, 256, 16
_BLOCKS_PER_CORE = 4
_FEWEST_SLOTS = 8  # Two such prints have as many pairs of minutiae as the matcher has candidates.
_KEPT = 256  # Descriptors are 30 times the size of features, so only so many are held.


def match_compiled(
    probes: LocalFeatures, gallery: LocalFeatures | None = None
) -> Float[np.ndarray, "probes gallery"]:
    """Scores each probe against each entry of a gallery, or with None against the other probes."""
    columns = probes if gallery is None else gallery
    scores = np.zeros((len(probes), len(columns)), _F)
    height = math.ceil(len(probes) / math.ceil(len(probes) / _MOST_ROWS or 1)) or 1
    share = len(columns) * math.ceil(len(probes) / height) / (_BLOCKS_PER_CORE * core_count())
    width = min(_MOST_COLUMNS, max(_FEWEST_COLUMNS, math.ceil(share)))

    def fill(corner: tuple[int, int]) -> int:
        top, left = corner
        rows, across = slice(top, top + height), slice(left, left + width)
        lead = left - top if gallery is None else height
        block = _block(probes[rows], columns[across], lead)
        row, column = np.triu_indices(len(block), -lead, block.shape[1])
        scores[top + row, left + column] = block[row, column]
        if gallery is None:
            scores[left + column, top + row] = block[row, column]
        return len(row)

    corners = (
        (top, left)
        for top in range(0, len(probes), height)
        # The small blocks on the diagonal come last, so that the cores finish together.
        for left in reversed(range(top if gallery is None else 0, len(columns), width))
    )
    if gallery is not None:
        list(on_threads(fill, corners))
        return scores
    with progress("match", math.comb(len(probes) + 1, 2), "pair") as bar:
        for count in on_threads(fill, corners):
            bar.update(count)
    return scores


def _block(rows: LocalFeatures, columns: LocalFeatures, lead: int) -> np.ndarray:
    """Scores all pairs, unless row `lead` is the first column. Those below that diagonal stay 0."""
    masks, fields, minutiae, present = (
        np.concatenate([rows.canvases[name], columns.canvases[name]], dtype=_F)
        for name in ("mask", "ridge_field", "minutiae", "present")
    )
    side, slots = masks.shape[1], present.shape[1]
    shapes = masks.shape[1:], fields.shape[1:], minutiae.shape[1:]
    if shapes != ((side, side), (side, side, 3), (slots, 4)) or slots > MOST_USED:
        raise ValueError(f"The local matcher cannot take features of the shapes {shapes}.")
    scores, found = np.zeros((len(rows), len(columns)), _F), present.sum(1).astype(np.int64)
    settings = side, slots, rows.scale, FIELD_CELL_PX, rows.flow_weight
    _score_prints(masks, fields, minutiae, found, *scores.shape, *settings, lead, scores)
    return scores


def match_in_numpy(
    probes: LocalFeatures, gallery: LocalFeatures | None = None
) -> Float[np.ndarray, "probes gallery"]:
    """Does what `match_compiled` does, on a machine that has no C kernels."""
    columns = probes if gallery is None else gallery
    scores = np.empty((len(probes), len(columns)), np.float32)
    for start in range(0, len(probes), _KEPT):
        rows = {row: _described(probes, row) for row in range(len(probes))[start : start + _KEPT]}
        for column in range(start if gallery is None else 0, len(columns)):
            held = gallery is None and column in rows
            theirs = rows[column] if held else _described(columns, column)
            batch = Descriptors._make(np.asarray(part)[None] for part in theirs)
            for row, ours in rows.items():
                if gallery is not None:
                    scores[row, column] = score_block(ours, batch)[0]
                elif row <= column:
                    scores[row, column] = scores[column, row] = score_block(ours, batch)[0]
    return scores


def _described(features: LocalFeatures, index: int) -> Descriptors:
    canvas = features.canvases.rows(index)
    slots = max(_FEWEST_SLOTS, canvas.present.sum())
    cut = replace(canvas, minutiae=canvas.minutiae[:slots], present=canvas.present[:slots])
    return descriptors(cut, features.scale, flow_weight=features.flow_weight)
