"""Finds minutiae as the spirals in the phase of the restored ridges, and rates each of them.

Going once around a minutia crosses one ridge more on one side than on the other, so the phase comes
back a full turn out. A small network says how likely each spiral is to be a true minutia.
"""

import functools
import math
from typing import NamedTuple

from fpvit.front_ends.v2 import grids, kernels
from fpvit.front_ends.v2.grids import Grid, channel_mean, fold, join, relu, sigmoid, split, unfold
from fpvit.front_ends.v2.operations import Layer, Operations, residual_layers, residuals, step
from fpvit.front_ends.v2.restoration import WIDTH, Restoration
from fpvit.front_ends.v2.survey import Survey, doubled_gradient
from fpvit.prints.minutiae import BIFURCATION, ENDING

SLOTS = 256  # An image gives at most this many minutiae. The smallest image has as many samples.
LAYERS = {
    "rate_features": Layer(1, WIDTH, 16),
    "rate_spirals": Layer(3, 8, 16),
    "rate_down8": Layer(1, 4 * 16, 32, 1.4),
    **residual_layers("rate_at8", 32, 3),
    "rate_up4": Layer(1, 32, 4 * 16),
    "rate_head": Layer(1, 16, 1, 0.3),
}
LEAST_CONFIDENCE = 0.12
FLOW_SIGMA_PX = 5.0
SAME_PLACE_PX, AHEAD_PX = 4.5, kernels.USUAL_PERIOD_PX / 2


class Spirals(NamedTuple):
    """This tuple describes each square between four samples, on a grid of stride 2.

    Attributes:
        direction: The unit vector along which the square's minutia points, or zeros for none.
        offset: The minutia's x and y from the square's top left sample, in pixels.
    """

    direction: Grid
    offset: Grid

    @property
    def found(self) -> Grid:
        """This is 1 for each square that holds a spiral, and 0 for the others."""
        return 2 * channel_mean(self.direction * self.direction)


def ridge_flow(ops: Operations, ridges: Grid, inside: Grid, sigma_px: float) -> Grid:
    """Returns the doubled normal of clean ridges at stride 4. Its length is their coherence."""
    parts = split(doubled_gradient(ops, ridges, inside), 3)
    cosine, sine, energy = (ops.convolve(part, kernels.smoothing(sigma_px)) for part in parts)
    return join(cosine, sine) / (energy + 1e-3)


def ridge_period(ops: Operations, ridges: Grid, weight: Grid, sigma_px: float) -> Grid:
    """Returns the period of clean ridges in pixels, at stride 4. Where none count, it is 9 px."""
    xp, usual = ridges.__array_namespace__(), (2 * math.pi / kernels.USUAL_PERIOD_PX) ** 2
    power, bending = (
        ops.convolve(part, kernels.smoothing(sigma_px))
        for part in power_and_bending(ops, ridges, weight)
    )
    squared = (bending + 1e-3 * usual) / (relu(power) + 1e-3)
    return 2 * math.pi / xp.sqrt(xp.clip(squared, 0.08, 2.0))


@functools.singledispatch
def power_and_bending(ops: Operations, ridges: Grid, weight: Grid) -> list[Grid]:
    """Returns each cell's weighted mean of the ridges times their blur, and times its curvature."""
    parts = split(ops.convolve(ridges, kernels.curvature()), 2)
    return [channel_mean(ridges * part) * weight for part in parts]


def find_spirals(ops: Operations, ridges: Grid, inside: Grid, flow: Grid | None = None) -> Spirals:
    """Finds the squares around which the phase of the ridges winds.

    `flow` is their `ridge_flow` at `FLOW_SIGMA_PX`, if the caller has it already.
    """
    flow = ridge_flow(ops, ridges, inside, FLOW_SIGMA_PX) if flow is None else flow
    return winding_squares(ops, ridges, inside, flow)


@functools.singledispatch
def winding_squares(ops: Operations, ridges: Grid, inside: Grid, flow: Grid) -> Spirals:
    """Finds the spirals of ridges whose flow is known."""
    xp = ridges.__array_namespace__()
    cosine, sine = split(flow, 2)
    length = xp.sqrt(cosine * cosine + sine * sine) + 1e-6
    # Both forms halve the angle. Each is used where it is far from zero.
    x = xp.where(cosine > 0, length + cosine, sine)
    y = xp.where(cosine > 0, sine, length - cosine)
    x, y = (part * inside / xp.sqrt(x * x + y * y) for part in (x, y))
    slope_x, slope_y = split(ops.convolve(ridges, kernels.gradient()), 2)
    # The ridges are the cosine of a phase that grows along the normal, and this is its sine.
    quadrature = -(x * slope_x + y * slope_y)
    real, imaginary, x, y = (
        _corners(unfold(part)) for part in (ridges, quadrature, join(x, x, x, x), join(y, y, y, y))
    )
    # A normal has no sign of its own. One that points the other way sees the phase run backwards.
    imaginary = [q * xp.sign(x[0] * a + y[0] * b) for q, a, b in zip(imaginary, x, y, strict=True)]

    # The winding number counts how often the wave crosses the positive real axis.
    winding = xp.zeros_like(real[0])
    for here, there in ((0, 1), (1, 2), (2, 3), (3, 0)):
        turn = real[here] * imaginary[there] - imaginary[here] * real[there]
        rises = (imaginary[here] <= 0) & (imaginary[there] > 0) & (turn > 0)
        falls = (imaginary[here] > 0) & (imaginary[there] <= 0) & (turn < 0)
        winding = winding + rises.astype(xp.float32) - falls.astype(xp.float32)
    winding = winding * xp.sign(x[2] * x[2] + y[2] * y[2])  # A square must lie on the image.

    near = [1 / xp.sqrt(r * r + q * q + 1e-6) for r, q in zip(real, imaginary, strict=True)]
    offset = 2 * join(near[1] + near[2], near[2] + near[3]) / sum(near)
    return Spirals(winding * join(y[0], -x[0]), offset)


def _corners(samples: Grid) -> list[Grid]:
    """Returns the values at the corners of each square, clockwise from its top left."""
    xp = samples.__array_namespace__()

    def right(grid: Grid) -> Grid:
        return xp.concatenate([grid[:, :, 1:], 0 * grid[:, :, :1]], axis=2)

    below = xp.concatenate([samples[:, 1:], 0 * samples[:, :1]], axis=1)
    return [samples, right(samples), right(below), below]


@functools.singledispatch
def rating_clues(ops: Operations, found: Survey, ridges: Grid, spirals: Spirals) -> Grid:
    """Returns the summed direction and the number of each cell's spirals, and its ridges' state."""
    parts = *split(spirals.direction, 2), spirals.found
    x, y, count = (4 * channel_mean(fold(part)) for part in parts)
    strength = channel_mean(ridges * ridges)
    doubt = 1 - 2 * channel_mean(found.flow * found.flow)
    return join(
        4 * x,
        4 * y,
        4 * count,
        3 * strength - 1,
        2 * doubt,
        2 * found.cover - 1,
        3 * found.clarity - 2,
        found.edge,
    )


def rate(ops: Operations, found: Survey, restored: Restoration, spirals: Spirals) -> Grid:
    """Returns, at stride 4, the logit that a spiral in each cell is a true minutia."""
    inside, clues = found.contrast.inside, rating_clues(ops, found, restored.ridges, spirals)
    grid = step(ops, "rate_spirals", ops.fixed(clues), inside=inside[4])
    grid = step(ops, "rate_features", restored.features, onto=grid)
    coarse = step(ops, "rate_down8", grid, rectified=True, inside=inside[4], folded=True)
    coarse = residuals(ops, "rate_at8", 3, coarse, inside[8])
    grid = step(ops, "rate_up4", coarse, rectified=True, unfolded=True, onto=grid)
    return step(ops, "rate_head", grid, rectified=True)


def _best_spirals(ops: Operations, spirals: Spirals, rated: Grid) -> list[Grid]:
    """Returns the x, y, cosine, sine and confidence of the `SLOTS` spirals that are rated best."""
    batch, rows, columns, _ = spirals.direction.shape
    scores = unfold(join(rated, rated, rated, rated)) * rated.__array_namespace__().sign(
        spirals.found
    )
    places = ops.top(scores.reshape(batch, rows * columns), SLOTS)
    left, top = grids.centres(scores, 2)
    position = spirals.offset + join(left + 0 * scores, top + 0 * scores)
    return _pick(join(position, spirals.direction, scores), places)


def _pick(grid: Grid, places: Grid) -> list[Grid]:
    xp, (batch, rows, columns, channels) = grid.__array_namespace__(), grid.shape
    flat = grid.reshape(batch, rows * columns, channels)
    return xp.unstack(xp.take_along_axis(flat, places[..., None], axis=1), axis=-1)


@functools.singledispatch
def best_minutiae(
    ops: Operations, spirals: Spirals, logits: Grid, ridges: Grid, mask: Grid
) -> Grid:
    """Returns batch x at most `SLOTS` rows of (x, y, angle, kind, confidence), best first.

    The rows after the last minutia are all zeros.
    """
    xp = logits.__array_namespace__()
    rows, columns = (2 * cells for cells in ridges.shape[1:3])
    x, y, cosine, sine, confidence = _best_spirals(ops, spirals, sigmoid(logits) * mask)
    alone, middle_x, middle_y = _merged(x, y, cosine, sine, confidence)
    # The extra line starts at the spiral. If it is a ridge this is an ending, else a bifurcation.
    column = xp.clip(
        xp.floor((middle_x + AHEAD_PX * cosine + 0.5) / 2).astype(xp.int32), 0, columns - 1
    )
    row = xp.clip(xp.floor((middle_y + AHEAD_PX * sine + 0.5) / 2).astype(xp.int32), 0, rows - 1)
    (level,) = _pick(unfold(ridges), row * columns + column)
    kind = xp.where(level > 0, xp.float32(ENDING), xp.float32(BIFURCATION))
    angle = xp.pi + xp.arctan2(-sine, -cosine)
    confidence = confidence * alone
    kept = (confidence >= LEAST_CONFIDENCE)[..., None]
    found = xp.where(kept, xp.stack([x, y, angle, kind, confidence], axis=-1), 0)
    return xp.take_along_axis(found, ops.top(confidence, SLOTS)[..., None], axis=1)


def _merged(x: Grid, y: Grid, cosine: Grid, sine: Grid, confidence: Grid) -> list[Grid]:
    """Takes spirals, best first, and returns 1 for each one to keep, and its group's x and y.

    Where ridges are fine, one minutia can show as three spirals side by side, of which two are
    opposed. Opposed spirals that close together cancel, and the best one stands for what is left.
    """
    xp = x.__array_namespace__()
    across, down = x[:, :, None] - x[:, None], y[:, :, None] - y[:, None]
    near = (across * across + down * down < SAME_PLACE_PX**2) & (confidence[:, None] > 0)
    alike = cosine[:, :, None] * cosine[:, None] + sine[:, :, None] * sine[:, None]
    votes = xp.sign(alike) * near.astype(xp.float32)
    slot = xp.arange(x.shape[1], dtype=xp.float32)
    better = relu(votes) * relu(xp.sign(slot[:, None] - slot))
    group = near.astype(xp.float32)
    middle = ((group * along[:, None]).sum(-1) / (group.sum(-1) + 1e-6) for along in (x, y))
    return [((votes.sum(-1) > 0) & (better.sum(-1) < 1)).astype(xp.float32), *middle]
