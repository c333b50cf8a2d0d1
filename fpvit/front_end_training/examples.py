"""Renders training examples: patches of degraded prints and of non-prints, with their truth."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fpvit.front_end_training.masters import RELIEF_RANGE, Master
from fpvit.synthesis import skin
from fpvit.synthesis.non_prints import non_print
from fpvit.synthesis.sensors import capture
from fpvit.synthesis.textures import (
    Plane,
    Shape,
    coordinates,
    grain,
    heading,
    log_uniform,
    sampled,
)

_NON_PRINT_SHARE = 0.12
_REAL_SHARE = 0.45
_EDGE_PX = 6.0
_WHOLE_SHAPE = (384, 320)
_RETURN_AFTER, _KEPT = 400, 1000  # These count examples.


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
        self._numbered = functools.lru_cache(_KEPT)(self._render_numbered)

    def batch(self, step: int, size: int) -> Example:
        """Returns examples as arrays of batch x rows x columns x 1."""
        # Rendering costs a third as much as learning does, so each example returns once, mirrored.
        numbers = range(step * (size // 2), (step + 1) * (size // 2))
        examples = [self._numbered(number + _RETURN_AFTER) for number in numbers]
        examples += [Example(*(plane.T for plane in self._numbered(n))) for n in numbers]
        return Example(*(np.stack(planes)[..., None] for planes in zip(*examples, strict=True)))

    def _render_numbered(self, number: int) -> Example:
        return self.one(np.random.default_rng([self.seed, number]))

    def one(self, rng: np.random.Generator) -> Example:
        """Renders one example."""
        shape, harm = self.shape, rng.random() ** 0.85
        is_finger = rng.random() > _NON_PRINT_SHARE
        is_real = is_finger and bool(self.real) and rng.random() < _REAL_SHARE
        touch = _outline(shape, rng)
        if is_real:
            master = self.real[rng.integers(len(self.real))]
            ridges, trust, touch, contact = _from_real(master, touch, harm, rng)
        elif is_finger:
            ridges, trust = self._synthetic_ridges(rng), np.ones(shape, np.float32)
            contact = skin.press(ridges, touch, harm, rng)
        else:
            ridges, trust = non_print(shape, rng), np.zeros(shape, np.float32)
            # Some of them are pressed like skin, so that their shape alone tells them from a print.
            pressed = rng.random() < 0.35
            touch = touch if pressed else np.ones(shape, np.float32)
            contact = skin.press(ridges, touch, 0.4 * harm, rng) if pressed else 0.5 + ridges / 2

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
    return capture(skin.press(_relief(relief), touch * mask, harm, rng), rng).image


def _from_real(
    master: Master, touch: Plane, harm: float, rng: np.random.Generator
) -> tuple[Plane, Plane, Plane, Plane]:
    """Returns the ridges, the trust, the touch and the contact of a patch of a real print."""
    clean, trust, mask, shown, darkness = _cut(master, touch.shape, 0.45, rng)
    ridges, way = _relief(clean), rng.random()
    if way < 0.35:  # The print keeps its own look and its own background.
        contact = darkness
        if rng.random() < 0.5:
            contact = contact * (1 - skin.creases(touch.shape, harm, rng) * mask)
        return ridges, trust, mask, contact
    touch = touch * mask
    if way < 0.75:
        return ridges, trust, touch, skin.press(_relief(shown), touch, 0.8 * harm, rng)
    # Only the course of the ridges is real here, so it is known exactly even where it is doubtful.
    return ridges, np.sqrt(trust), touch, skin.press(ridges, touch, harm, rng)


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
    return (2 * stored - 1) * RELIEF_RANGE


def _halved(plane: np.ndarray) -> Plane:
    rows = plane[::2].astype(np.float32) + plane[1::2]
    return ((rows[:, ::2] + rows[:, 1::2]) / 4).astype(np.float32)
