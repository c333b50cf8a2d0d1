"""Makes the examples and the loss for the pose, which is learnt from ridge flows without images."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy import ndimage

from fpvit.front_end_training.masters import Master
from fpvit.front_ends.v1.core import find_pose
from fpvit.front_ends.v1.ridges import Ridges
from fpvit.front_ends.v2 import pose
from fpvit.front_ends.v2.findings import padded
from fpvit.front_ends.v2.grids import fold, inside_by_stride, pool
from fpvit.front_ends.v2.operations import NumpyOperations, Operations
from fpvit.front_ends.v2.spirals import ridge_flow
from fpvit.synthesis.patterns import draw_pattern
from fpvit.synthesis.textures import coordinates, grain, heading, sampled, smooth_noise

_CELL_PX, _CELLS = 8, 48
_REAL_SHARE = 0.5
_ANY_ROTATION_SHARE = 0.5


class Flow(NamedTuple):
    """A flow is an upright finger's doubled ridge normal and its mask, in cells of 8 px."""

    planes: np.ndarray  # These are the cosine, the sine and the mask.
    core: complex  # This is x + iy in cells.


class PoseExample(NamedTuple):
    """This tuple holds the inputs of `pose.vote`, and the true core and tilt."""

    flow: np.ndarray
    cover: np.ndarray
    inside: np.ndarray
    core: np.ndarray
    turn: np.ndarray


def synthetic_flow(seed: int, number: int) -> Flow:
    """Draws the flow of a synthetic finger."""
    rng = np.random.default_rng([seed, number, 1])
    points = _CELL_PX * coordinates((72, 60))
    waviness_rad = rng.uniform(0.04, 0.11) * smooth_noise(rng, points.shape, 14)
    doubled = -np.exp(2j * (draw_pattern(rng).direction(points + 30j) + waviness_rad))
    mask = np.abs(points.real / 225) ** 2.5 + np.abs(points.imag / 275) ** 2.5 < 1
    return _with_core(ndimage.gaussian_filter(doubled, 0.5), mask)


def real_flow(master: Master) -> Flow | None:
    """Measures the flow of a real print. The result is None if the print does not show its core."""
    (ridges, inside), (mask, _) = (padded(master.planes[n] / np.float32(255)) for n in (0, 2))
    centred = fold(pool((2 * ridges - 1) * inside))
    flow = pool(ridge_flow(NumpyOperations({}), centred, inside_by_stride(inside)[4], 7.0))[0]
    found = _with_core(flow @ [1, 1j], pool(pool(pool(mask)))[0, ..., 0] > 0.5)
    depth = ndimage.distance_transform_edt(np.pad(found.planes[2], 1))
    return found if depth[round(found.core.imag) + 1, round(found.core.real) + 1] > 4 else None


def _with_core(doubled: np.ndarray, mask: np.ndarray) -> Flow:
    """Labels a whole finger with the core that front end 1 finds, which reads only the normals."""
    normal_rad, fine_mask = (p.repeat(4, 0).repeat(4, 1) for p in (np.angle(doubled) / 2, mask))
    found = find_pose(cast(Ridges, SimpleNamespace(normal_rad=normal_rad)), fine_mask)
    planes = np.stack([doubled.real, doubled.imag, mask]).astype(np.float32)
    return Flow(
        np.pad(planes, ((0, 0), (0, 1), (0, 1))), complex(found.x_px - 3, found.y_px - 3) / 8
    )


def pose_batch(
    synthetic: Sequence[Flow], real: Sequence[Flow], seed: int, step: int, size: int
) -> PoseExample:
    """Returns the batch of a step."""
    rng = np.random.default_rng([seed, step])
    examples: list[PoseExample] = []
    for _ in range(size):
        flows = real if real and rng.random() < _REAL_SHARE else synthetic
        examples.append(_touch(flows[int(rng.integers(len(flows)))], rng))
    return PoseExample(*(np.stack(part).astype(np.float32) for part in zip(*examples, strict=True)))


def _touch(finger: Flow, rng: np.random.Generator) -> PoseExample:
    """Turns and mirrors a flow, and keeps the part that a careless touch of a sensor would show."""
    shape, mirrored = (_CELLS, _CELLS), rng.random() < 0.5
    any_way = rng.random() < _ANY_ROTATION_SHARE
    turn = heading(rng) if any_way else complex(np.exp(1j * rng.normal(0, 0.25)))
    core = complex(*rng.normal(0, 4, 2)) - 1j * turn * rng.choice([0, 18], p=[0.8, 0.2])
    upright = (coordinates(shape) - core) / (turn * float(np.exp(rng.normal(0, 0.1))))
    upright += complex(*rng.normal(0, 0.04, 2)) * upright.conj()
    points = finger.core + (-upright.conj() if mirrored else upright)
    cosine, sine, mask = sampled(finger.planes, points.real, points.imag)
    mask *= (points.real > 0) & (points.imag > 0)
    flow = (cosine + (-1j if mirrored else 1j) * sine) * turn**2
    flow *= np.exp(1j * rng.uniform(0, 0.2) * grain(rng, shape, rng.uniform(1, 5)))
    flow *= np.clip(0.95 + rng.uniform(0, 0.15) * grain(rng, shape, 2), 0.3, 1)

    pad = upright - rng.uniform(0.5, 1.7) * complex(rng.normal(0, 4), rng.normal(1, 8))
    radius = np.hypot(pad.real, pad.imag / rng.uniform(1.1, 1.6)) / rng.uniform(10, 24)
    mask *= np.clip(8 * (1 - radius + rng.uniform(0, 0.1) * grain(rng, shape, 3)), 0, 1)
    if rng.random() < 0.5:  # A sensor's rim or a card's edge cuts the print off.
        facing = 1j ** int(rng.integers(4)) if rng.random() < 0.7 else heading(rng)
        mask *= (pad * turn * facing).real < rng.uniform(0, 16)
    if rng.random() < 0.3:
        mask *= grain(rng, shape, rng.uniform(1.5, 4)) < rng.uniform(0.8, 2)
    flow, mask = _with_strays(flow, mask, pad, turn, radius, rng)
    # The image ends a random distance past the print, as it does for real sensors.
    rows, columns = (np.flatnonzero(mask.any(axis)) for axis in (1, 0))
    inside = np.ones(shape, np.float32)
    if len(rows) and rng.random() < 0.6:
        inside[rows[-1] + 1 + rng.integers(4) :] = inside[
            :, columns[-1] + 1 + rng.integers(4) :
        ] = 0
        up, back = (max(0, first - rng.integers(4)) for first in (rows[0], columns[0]))
        flow, mask, inside = (
            np.pad(plane[up:, back:], ((0, up), (0, back))) for plane in (flow, mask, inside)
        )
        core -= complex(back, up)
    core = _CELL_PX * (core + complex(_CELLS, _CELLS) / 2) - complex(0.5, 0.5)
    return PoseExample(
        np.stack([flow.real, flow.imag], axis=-1) * mask[..., None],
        mask[..., None],
        inside[..., None],
        np.array([[[core.real, core.imag]]]),
        np.array([[[turn.real, turn.imag]]]),
    )


def _with_strays(
    flow: np.ndarray,
    mask: np.ndarray,
    pad: np.ndarray,
    turn: complex,
    radius: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Adds ridges that say little of the core: the next joint, a neighbour, or an earlier print.

    `pad` holds each cell's upright offset from the middle of the touch, whose rim has `radius` 1.
    """
    shape, stray, doubled = mask.shape, np.zeros(mask.shape, bool), heading(rng)
    if rng.random() < 0.2:
        stray = (np.abs(pad.real) < rng.uniform(8, 16)) & (pad.imag > 0) & (radius > 1)
        doubled = -(turn**2) * complex(np.exp(1j * rng.normal(0, 0.9)))
    elif rng.random() < 0.3:
        stray = (grain(rng, shape, rng.uniform(2, 6)) > rng.uniform(0.6, 1.8)) & (radius > 1)
    waves = 0.85 * doubled * np.exp(1j * rng.uniform(0.2, 1.2) * grain(rng, shape, 6))
    return np.where(stray, waves, flow), np.maximum(mask, stray)


def pose_objective(ops: Operations, batch: PoseExample) -> tuple[Array, dict[str, Array]]:
    """Returns the negative log likelihood of each vote, plus the error of their tally."""
    at16 = fold(batch.inside)[..., :1]
    votes = pose.vote(ops, batch.flow, batch.cover, {16: at16, 32: fold(at16)[..., :1]})
    share = votes.cover / votes.cover.sum()

    def distance(gap: Array, softness: float) -> Array:
        return jnp.sqrt((gap**2).sum(-1, keepdims=True) + softness**2)

    misfit = 2 * distance(votes.core - batch.core, 2) / votes.doubt_px + 2 * jnp.log(votes.doubt_px)
    turning = (share * distance(votes.turn - batch.turn, 0.1)).sum()
    error_px = distance(pose.tally(votes)[:, :2] - batch.core[:, 0, 0], 2)
    shown = votes.cover.sum((1, 2)) > 4
    loss = 0.5 * (share * misfit).sum() + 2 * turning + (shown * jnp.log(4 + error_px)).mean()
    return loss, {"core_px": jnp.median(error_px), "turn": turning, "loss": loss}
