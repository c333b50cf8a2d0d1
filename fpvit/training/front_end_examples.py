"""Renders the examples on which front end 2 is trained, with their true answers.

Masters are whole fingers and prints. An example is a degraded patch of one, or of a non-print. The
pose is learnt from ridge flows without images, so it has examples and a loss of its own.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt8
from scipy import ndimage

from fpvit.base.errors import InputError
from fpvit.data.synthesis import sensors
from fpvit.data.synthesis.fingers import draw_pattern
from fpvit.data.synthesis.generator import Generator
from fpvit.data.synthesis.non_prints import non_print
from fpvit.data.synthesis.sensors import capture
from fpvit.data.synthesis.textures import (
    Plane,
    Shape,
    coordinates,
    grain,
    heading,
    log_uniform,
    sampled,
    smooth_noise,
)
from fpvit.front_ends.sources import Source, scan_of
from fpvit.front_ends.v1 import filters
from fpvit.front_ends.v1.ridges import Ridges, find_pose
from fpvit.front_ends.v1.stages import make_print
from fpvit.front_ends.v2 import pose
from fpvit.front_ends.v2.findings import padded
from fpvit.front_ends.v2.grids import fold, inside_by_stride, pool
from fpvit.front_ends.v2.operations import NumpyOperations, Operations
from fpvit.front_ends.v2.spirals import ridge_flow

_RELIEF_RANGE = 1.6  # A stored relief runs from minus this to plus this.
_NON_PRINT_SHARE = 0.12
_REAL_SHARE = 0.45
_EDGE_PX = 6.0
_WHOLE_SHAPE = (384, 320)
_RETURN_AFTER, _KEPT = 400, 1000  # These count examples.
_CELL_PX, _CELLS = 8, 48
_REAL_POSE_SHARE = 0.5
_ANY_ROTATION_SHARE = 0.5


@dataclass(frozen=True)
class Master:
    """A master holds planes of bytes at 500 ppi.

    A synthetic finger has one plane, its true ridges. A real print has five: the ridges as front
    end 1 enhanced them, how far those can be trusted, the mask, the relief that the image itself
    shows, and the darkness of the image.
    """

    planes: UInt8[np.ndarray, "planes height width"]

    @property
    def is_real(self) -> bool:
        """Whether the master comes from a real print."""
        return len(self.planes) > 1


def synthetic_master(seed: int, number: int) -> Master:
    """Grows one synthetic finger."""
    return Master(_relief_bytes(Generator(seed).finger(number).ridges)[None])


def real_master(source: Source) -> Master:
    """Has front end 1 analyse a real print. Its ridges are trusted only where they are clear."""
    try:
        print_ = make_print(scan_of(source), source.ppi)
    except InputError as error:
        raise InputError(f"{source}: {error}. Take it out of the --real prints.") from error
    grey, ridges = print_.grey, print_.ridges

    def enlarged(grid: np.ndarray) -> np.ndarray:
        wide = filters.resize(grid.astype(np.float32), tuple(2 * np.array(grid.shape)))
        return wide[: grey.shape[0], : grey.shape[1]]

    clean = ridges.wave.real / (filters.local_rms(ridges.wave, 3.0) + 0.02)
    trust = np.clip((ridges.clarity - 0.25) / 0.25, 0, 1) * print_.mask
    detail = ndimage.gaussian_filter(grey, 6.0) - grey
    level = np.sqrt(ndimage.gaussian_filter(detail**2, 7.0))
    darkest, paper = np.percentile(grey, [1, 97])
    planes = [
        _relief_bytes(filters.to_pixels(clean, *grey.shape)),
        _bytes(enlarged(trust)),
        _bytes(enlarged(filters.blur(print_.mask.astype(np.float32), 4.0))),
        _relief_bytes(0.75 * detail / (level + 0.2 * np.percentile(level, 75) + 1e-3)),
        _bytes((paper - grey) / (paper - darkest + 1e-3)),
    ]
    return Master(np.stack(planes))


def _relief_bytes(relief: np.ndarray) -> np.ndarray:
    return _bytes(0.5 + relief / (2 * _RELIEF_RANGE))


def _bytes(values: np.ndarray) -> np.ndarray:
    return np.rint(255 * np.clip(values, 0, 1)).astype(np.uint8)


class Example(NamedTuple):
    """An example is one patch. All planes but the first two are at 250 ppi.

    Attributes:
        image: The grey values, as bytes.
        inside: Whether each pixel belongs to the image, and not to its padding.
        ridges: The true ridges, from -1 to 1.
        trust: How far `ridges` can be trusted, from 0 to 1.
        cover: Whether the finger touches the sensor.
        edge: Whether the sensor's window cuts the finger off.
        is_finger: Whether the patch shows a finger.
        is_real: Whether the truth comes from front end 1 and is therefore less sure.
        contrast: A contrast that the whole print has, of which this patch may show nothing.
    """

    image: np.ndarray
    inside: np.ndarray
    ridges: np.ndarray
    trust: np.ndarray
    cover: np.ndarray
    edge: np.ndarray
    is_finger: np.ndarray
    is_real: np.ndarray
    contrast: np.ndarray


class Examples:
    """Renders batches from masters. A batch is a function of the seed and the step."""

    def __init__(self, masters: Sequence[Master], side_px: int, seed: int) -> None:
        self.synthetic = [master for master in masters if not master.is_real]
        self.real = [master for master in masters if master.is_real]
        self.shape, self.seed = (side_px, side_px), seed
        self._numbered = functools.lru_cache(_KEPT)(self._render)

    def batch(self, step: int, size: int) -> Example:
        """Returns examples as arrays of batch x rows x columns x 1."""
        # Rendering costs a third as much as learning does, so each example returns once, mirrored.
        numbers = range(step * (size // 2), (step + 1) * (size // 2))
        examples = [self._numbered(number + _RETURN_AFTER) for number in numbers]
        examples += [Example(*(plane.T for plane in self._numbered(n))) for n in numbers]
        return Example(*(np.stack(planes)[..., None] for planes in zip(*examples, strict=True)))

    def _render(self, number: int) -> Example:
        rng = np.random.default_rng([self.seed, number])
        shape, harm = self.shape, rng.random() ** 0.85
        is_finger = rng.random() > _NON_PRINT_SHARE
        is_real = is_finger and bool(self.real) and rng.random() < _REAL_SHARE
        touch = _outline(shape, rng)
        if is_real:
            master = self.real[rng.integers(len(self.real))]
            ridges, trust, touch, contact = _from_real(master, touch, harm, rng)
        elif is_finger:
            ridges, trust = self._synthetic_ridges(rng), np.ones(shape, np.float32)
            contact = sensors.press(ridges, touch, harm, rng)
        else:
            ridges, trust = non_print(shape, rng), np.zeros(shape, np.float32)
            # Some of them are pressed like skin, so that their shape alone tells them from a print.
            pressed = rng.random() < 0.35
            touch = touch if pressed else np.ones(shape, np.float32)
            contact = sensors.press(ridges, touch, 0.4 * harm, rng) if pressed else 0.5 + ridges / 2

        ghost_chance = 0.4 if touch.mean() < 0.8 else 0.05
        ghost = self._synthetic_ridges(rng) if is_finger and rng.random() < ghost_chance else None
        taken = capture(contact, rng, ghost)
        inside = np.ones(shape, bool)
        if rng.random() < 0.3:
            inside[shape[0] - rng.integers(32) :] = inside[:, shape[1] - rng.integers(32) :] = False
        touching = (touch > 0.4) & inside
        planes = (
            ridges,
            trust,
            touching & (taken.window_px > 0),
            touching & (np.abs(taken.window_px) < _EDGE_PX),
        )
        # Where the patch shows little of the finger, the rest of the print sets the contrast.
        usual = (0.18, 0.36) if touch.mean() < 0.5 else (0.05, 0.25)
        facts = (is_finger, is_real, taken.contrast * rng.uniform(*usual))
        numbers = (np.full((1, 1), fact, np.float32) for fact in facts)
        return Example(taken.image, inside, *map(_halved, planes), *numbers)

    def _synthetic_ridges(self, rng: np.random.Generator) -> Plane:
        master = self.synthetic[rng.integers(len(self.synthetic))]
        # Turning the relief over exchanges endings and bifurcations, which gives a new finger.
        return _relief(_cut(master, self.shape, 0.75, rng)[0]) * int(rng.choice([-1, 1]))


def whole_print(master: Master, carelessness: float, rng: np.random.Generator) -> np.ndarray:
    """Renders an upright touch. As `carelessness` goes from 0 to 1, less of the finger is clear."""
    shape, (height, width) = _WHOLE_SHAPE, master.planes.shape[1:]
    plain = coordinates(shape)
    points = plain * complex(np.exp(1j * rng.normal(0, 0.15 * carelessness)))
    slip = (1 - np.exp(-(np.abs(plain / 120) ** 2))) * complex(*rng.normal(0, 9, 2))
    stretch = complex(*rng.normal(0, 0.04, 2)) * plain.conj()
    astray = complex(rng.normal(0, 35), rng.normal(0, 55))
    points = points + carelessness * (slip + stretch + astray) + complex(width, height) / 2
    planes = (
        sampled(np.pad(master.planes, ((0, 0), (1, 1), (1, 1))), points.real, points.imag) / 255
    )
    size = 1.2 - carelessness * rng.uniform(0, 0.7)
    touch = np.clip(0.5 + 7 * (1 - np.hypot(plain.real / 140, plain.imag / 180) / size), 0, 1)
    if master.is_real and not carelessness:
        return np.rint(255 * (1 - planes[4])).astype(np.uint8)
    relief, mask = (planes[3], planes[2]) if master.is_real else (planes[0], planes[0] > 0)
    harm = carelessness * rng.random()
    return capture(sensors.press(_relief(relief), touch * mask, harm, rng), rng).image


def _from_real(
    master: Master, touch: Plane, harm: float, rng: np.random.Generator
) -> tuple[Plane, Plane, Plane, Plane]:
    """Returns the ridges, the trust, the touch and the contact of a patch of a real print."""
    clean, trust, mask, shown, darkness = _cut(master, touch.shape, 0.45, rng)
    ridges, way = _relief(clean), rng.random()
    if way < 0.35:  # The print keeps its own look and its own background.
        contact = darkness
        if rng.random() < 0.5:
            contact = contact * (1 - sensors.creases(touch.shape, harm, rng) * mask)
        return ridges, trust, mask, contact
    touch = touch * mask
    if way < 0.75:
        return ridges, trust, touch, sensors.press(_relief(shown), touch, 0.8 * harm, rng)
    # Only the course of the ridges is real here, so it is known exactly even where it is doubtful.
    return ridges, np.sqrt(trust), touch, sensors.press(ridges, touch, harm, rng)


def _cut(master: Master, shape: Shape, margin: float, rng: np.random.Generator) -> np.ndarray:
    """Cuts a turned, mirrored, scaled and distorted patch. `margin` is a share of its side."""
    usual = rng.random() < 0.88
    zoom = np.exp(rng.normal(0, 0.1)) if usual else log_uniform(rng, 0.65, 1.75)
    points = coordinates(shape) * (heading(rng) / float(zoom))
    points = points + complex(*rng.normal(0, 0.04, 2)) * points.conj()
    points = points + rng.uniform(0, 3) * (grain(rng, shape, 32) + 1j * grain(rng, shape, 32))
    sides = np.array(master.planes.shape[1:])
    free = np.maximum(sides / 2 - margin * shape[0], 0)
    y, x = sides / 2 + free * rng.uniform(-1, 1, 2)
    points = (points.conj() if rng.random() < 0.5 else points) + complex(x, y)
    planes = sampled(master.planes, points.real, points.imag) / 255
    if master.is_real:  # Beyond the image there is blank paper.
        beyond = np.maximum(
            np.abs(points.real / sides[1] - 0.5), np.abs(points.imag / sides[0] - 0.5)
        )
        planes[[1, 2, 4]] *= np.clip((0.5 - beyond) * 25, 0, 1)
    return planes


def _outline(shape: Shape, rng: np.random.Generator) -> Plane:
    """Returns the touch of a finger whose rim may cross the patch."""
    if rng.random() < 0.5:
        return np.ones(shape, np.float32)
    radius_px = rng.uniform(70, 260)
    centre = heading(rng) * (radius_px - rng.uniform(-0.45, 0.5) * shape[0])
    inside_px = radius_px - np.abs(coordinates(shape) - centre)
    inside_px = inside_px + rng.uniform(0, 6) * grain(rng, shape, rng.uniform(6, 20))
    return np.clip(0.5 + inside_px / log_uniform(rng, 6, 50), 0, 1)


def _relief(stored: Plane) -> Plane:
    return (2 * stored - 1) * _RELIEF_RANGE


def _halved(plane: np.ndarray) -> Plane:
    rows = plane[::2].astype(np.float32) + plane[1::2]
    return ((rows[:, ::2] + rows[:, 1::2]) / 4).astype(np.float32)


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
        flows = real if real and rng.random() < _REAL_POSE_SHARE else synthetic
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
        inside[rows[-1] + 1 + rng.integers(4) :] = 0
        inside[:, columns[-1] + 1 + rng.integers(4) :] = 0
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
