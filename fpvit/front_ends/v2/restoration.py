"""Restores the ridges: it bridges creases and dry gaps, and opens valleys that moisture has closed.

Fixed Gabor filters, steered by the survey's flow, make a first guess. A small network corrects it
where ridges curve tightly, fork or end.
"""

import functools
from typing import NamedTuple

import numpy as np

from fpvit.front_ends.v2 import kernels
from fpvit.front_ends.v2.grids import Grid, channel_mean, join
from fpvit.front_ends.v2.operations import Layer, Operations, residual_layers, residuals, step
from fpvit.front_ends.v2.survey import CONTEXT_WIDTH, STEM_WIDTH, Survey

WIDTH = 32
LAYERS = {
    "restore_guess": Layer(3, 8, WIDTH),
    "restore_stem": Layer(1, STEM_WIDTH, WIDTH, 0.5),
    "restore_context": Layer(1, CONTEXT_WIDTH, 4 * WIDTH, 0.3),
    **residual_layers("restore_at4", WIDTH, 1),
    "restore_down8": Layer(1, 4 * WIDTH, 64),
    **residual_layers("restore_at8", 64, 2),
    "restore_up4": Layer(1, 64, 4 * WIDTH, 0.5),
    **residual_layers("restore_back4", WIDTH, 2),
    "restore_head": Layer(1, WIDTH, 5, 0.1),
}
GAIN = 1.5  # This scales the filters' output to the guess.
SHARPNESS = 12.0  # A sure flow gives about 70% of the weight to the nearest filter.
DOUBLED = np.array([np.cos(2 * kernels.NORMALS_RAD), np.sin(2 * kernels.NORMALS_RAD)], np.float32)
_EACH_SAMPLE = np.repeat(np.eye(kernels.DIRECTIONS, dtype=np.float32), 4, axis=1)
_OVER_DIRECTIONS = np.tile(np.eye(4, dtype=np.float32), (kernels.DIRECTIONS, 1))


class Restoration(NamedTuple):
    """A restoration holds the ridges and the features that they came from, at stride 4."""

    # These are four samples at 250 ppi, from -1 in a valley to 1 on a crest, and near 0 if unsure.
    ridges: Grid
    features: Grid


def restore(ops: Operations, found: Survey) -> Restoration:
    """Restores the ridges of a surveyed image."""
    inside = found.contrast.inside
    guess = steered(ops, found.contrast.half, ops.fixed(found.flow), inside[4])
    grid = ops.layer("restore_guess", 1.5 * join(guess, found.contrast.half))
    grid = step(ops, "restore_stem", found.stem, rectified=True, onto=grid)
    grid = step(ops, "restore_context", found.context, unfolded=True, onto=grid)
    grid = residuals(ops, "restore_at4", 1, grid, inside[4])
    coarse = step(ops, "restore_down8", grid, inside=inside[4], folded=True)
    coarse = residuals(ops, "restore_at8", 2, coarse, inside[8])
    grid = step(ops, "restore_up4", coarse, unfolded=True, onto=grid)
    grid = residuals(ops, "restore_back4", 2, grid, inside[4])
    return Restoration(corrected(ops, guess, ops.layer("restore_head", grid), inside[4]), grid)


@functools.singledispatch
def corrected(ops: Operations, guess: Grid, head: Grid, inside: Grid) -> Grid:
    """Scales each cell of the guess by the head's last output, and adds the other four."""
    return (head[..., :4] + guess * (1 + head[..., 4:])) * inside


@functools.singledispatch
def steered(ops: Operations, half: Grid, flow: Grid, inside: Grid) -> Grid:
    """Filters each cell with the Gabor filters whose directions are nearest to its flow."""
    xp = half.__array_namespace__()
    length = xp.sqrt(2 * channel_mean(flow * flow))
    shares = xp.exp(SHARPNESS * (flow @ DOUBLED - length) / xp.maximum(length, 1))
    shares = shares / (kernels.DIRECTIONS * channel_mean(shares))
    filtered = ops.convolve(half, kernels.ridge_filters()) * (shares @ _EACH_SAMPLE)
    return GAIN * (filtered @ _OVER_DIRECTIONS) * inside
