"""Finds the core of a print and its upright direction from the flow of its ridges.

Each cell votes for a position and a direction, and says how sure it is. That also places a core
that lies outside the image, and it works for a print at any rotation.
"""

from typing import NamedTuple

from fpvit.front_ends.v2.grids import Grid, centres, fold, join, pool, relu, total
from fpvit.front_ends.v2.operations import Layer, Operations, residual_layers, residuals, step

LAYERS = {
    "pose_stem": Layer(3, 12, 32, 2.0),
    **residual_layers("pose_at16", 32, 1),
    "pose_down32": Layer(1, 4 * 32, 48),
    **residual_layers("pose_at32", 48, 4),
    "pose_up16": Layer(1, 48, 4 * 32, 0.7),
    **residual_layers("pose_back16", 32, 1),
    "pose_head": Layer(1, 32, 5, 0.1),
}
_REACH_PX, _USUAL_DOUBT_PX = 64.0, 24.0


class Votes(NamedTuple):
    """This tuple holds each cell's vote, on the grid of stride 16."""

    core: Grid  # This is x and y in pixels.
    turn: Grid  # This is the cosine and sine of the clockwise tilt. It is shorter where unsure.
    doubt_px: Grid  # This is the expected error of `core`.
    cover: Grid


def vote(ops: Operations, flow: Grid, cover: Grid, inside: dict[int, Grid]) -> Votes:
    """Has each cell vote. `flow` and `cover` are at stride 8, and `flow` is 0 outside the print."""
    xp = flow.__array_namespace__()
    fine = ops.layer("pose_stem", fold(join(flow, 0.5 * cover)))
    fine = residuals(ops, "pose_at16", 1, fine, inside[16])
    coarse = step(ops, "pose_down32", fine, inside=inside[16], folded=True)
    coarse = residuals(ops, "pose_at32", 4, coarse, inside[32])
    fine = step(ops, "pose_up16", coarse, unfolded=True, onto=fine)
    head = ops.layer("pose_head", relu(residuals(ops, "pose_back16", 1, fine, inside[16])))
    x, y = centres(head, 16)
    core = join(x + _REACH_PX * head[..., :1], y + _REACH_PX * head[..., 1:2])
    doubt_px = _USUAL_DOUBT_PX * xp.exp(2.5 * xp.tanh(head[..., 4:] / 2.5))
    return Votes(core, head[..., 2:4], doubt_px, pool(cover))


def tally(votes: Votes) -> Grid:
    """Returns batch x 4: the core's x and y, the tilt in radians, and the doubt in pixels."""
    xp = votes.core.__array_namespace__()
    sureness = _USUAL_DOUBT_PX / votes.doubt_px
    weight = votes.cover * (sureness * sureness) * (sureness * sureness)
    means = total(weight * join(votes.core, votes.turn, votes.doubt_px)) / (total(weight) + 1e-12)
    x, y, cosine, sine, doubt_px = xp.unstack(means[:, 0, 0], axis=-1)
    return xp.stack([x, y, xp.arctan2(sine, cosine + 1e-9), doubt_px], axis=-1)
