"""Simulates how skin in any condition looks on a sensor or an inked card."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import UInt8

from fpvit.data.synthesis import textures
from fpvit.data.synthesis.textures import (
    Plane,
    Shape,
    anywhere,
    blurred,
    grain,
    log_uniform,
    patches,
)


@dataclass(frozen=True)
class Capture:
    """A capture is an 8-bit image, with what is known about how it was made."""

    image: UInt8[np.ndarray, "height width"]
    window_px: Plane  # This is how far each pixel lies inside the sensor's window.
    contrast: float  # This is the difference in grey, from 0 to 1, that a full contact makes.


def press(relief: Plane, touch: Plane, harm: float, rng: np.random.Generator) -> Plane:
    """Returns how much of each pixel is in contact, from 0 to 1.

    Args:
        relief: The ridges, about 1 on a crest and -1 in a valley.
        touch: 1 where the finger lies flat, falling to 0 at its rim.
        harm: How dry, wet or worn the skin may be, from 0 to 1.
        rng: The source of randomness.
    """
    shape = relief.shape
    # Above 0 the ridges widen until the valleys close. Below 0 they thin until they break up.
    usual = rng.uniform(-1, 1) * (0.35 + 0.65 * harm) + 0.05
    if rng.random() < 0.35:  # Firm skin keeps even a hairline of ridge or valley unbroken.
        level = np.clip(rng.uniform(-0.9, 0.8) + 0.1 * grain(rng, shape, 30), -0.9, 0.85)
        relief, usual = np.clip((relief - level) / (1 - np.abs(level)), -1.6, 1.6), 0.3 * usual
    moisture = usual + (0.08 + 0.3 * harm * rng.random()) * grain(rng, shape, rng.uniform(12, 45))
    relief = _with_fine_detail(relief, harm, rng)
    if rng.random() < 0.6 * harm:
        relief = _worn_flat(relief, rng)
    if rng.random() < 0.25 + 0.5 * harm:
        relief = relief - creases(shape, harm, rng) * (relief + rng.uniform(0.8, 2.2))
    height = relief + moisture - rng.uniform(0.5, 2.0) * (1 - touch) ** 2
    contact = 0.5 + 0.5 * np.tanh(log_uniform(rng, 0.8, 5) * height)
    if rng.random() < 0.5:  # The parts that touch are not equally dark.
        mottle = rng.uniform(0, 0.25) * grain(rng, shape, log_uniform(rng, 0.7, 4))
        contact = contact * np.clip(0.85 + mottle, 0, 1)
    if rng.random() < 0.5 * harm:
        contact = _smudged(contact, rng)
    if rng.random() < 0.2 + 0.5 * harm:  # Part of the finger presses only lightly.
        light = patches(rng, shape, rng.uniform(0.2, 0.6), rng.uniform(14, 50))
        contact = contact * (1 - rng.uniform(0.3, 0.82) * light)
    return contact * np.minimum(rng.uniform(1.2, 4) * touch, 1)


def capture(
    contact: Plane,
    rng: np.random.Generator,
    ghost: Plane | None = None,
    look: str | None = None,
    may_cut: bool = True,
) -> Capture:
    """Renders a contact, which runs from 0 to 1.

    Args:
        contact: How much of each pixel the finger touches.
        rng: The source of randomness.
        ghost: The ridges of an earlier finger, which has left a faint residue.
        look: One of `LOOKS`. The default is a random one.
        may_cut: Whether a slanted or rounded window may hide part of the image.
    """
    shape, look = contact.shape, look or str(rng.choice(list(LOOKS), p=_LOOK_SHARES))
    if ghost is not None:
        contact = contact + _residue(ghost, rng) * (1 - contact)
    if rng.random() < 0.25:
        contact = contact + _film(contact, rng) * (1 - contact)
    if rng.random() < (0.6 if look == "inked" else 0.06):
        contact = np.maximum(contact, rng.uniform(0.8, 1.4) * textures.card_marks(shape, rng))
    grey, contrast = _expose(LOOKS[look](contact, rng), rng)
    window_px = np.full(shape, np.inf, np.float32)
    if may_cut and rng.random() < 0.17:
        window_px = _window(shape, rng)
        grey = _framed(grey, window_px, rng)
    return Capture(np.rint(255 * np.clip(grey, 0, 1)).astype(np.uint8), window_px, contrast)


def creases(shape: Shape, harm: float, rng: np.random.Generator) -> Plane:
    """Draws wrinkles, which run in one or two main directions, and now and then a wide scar."""
    paths = []
    for _ in range(rng.integers(1, 3)):
        main_rad, widest_px = rng.uniform(0, np.pi), log_uniform(rng, 2, 7)
        density = log_uniform(rng, 0.5, 2 + 22 * harm) / widest_px**0.5
        for _ in range(rng.poisson(density * shape[0] * shape[1] / 160**2)):
            turns = rng.normal(main_rad, 0.2) + np.cumsum(rng.normal(0, 0.07, 8))
            path = np.cumsum(log_uniform(rng, 4, 25) * np.exp(1j * turns))
            paths.append((anywhere(rng, shape) + path - path[4], widest_px * rng.uniform(0.4, 1)))
    if rng.random() < 0.2 * harm:
        turns = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, 0.25, 8))
        path = np.cumsum(rng.uniform(5, 18) * np.exp(1j * turns))
        paths.append((anywhere(rng, shape) + path - path[4], rng.uniform(5, 13)))
    depth = np.clip(1 + 0.3 * grain(rng, shape, 6), 0, 1.2)
    return np.minimum(blurred(textures.strokes(shape, paths), rng.uniform(0.6, 1.4)) * depth, 1)


def _with_fine_detail(relief: Plane, harm: float, rng: np.random.Generator) -> Plane:
    """Adds pores, incipient ridges, the beads that a ridge consists of, and rough edges."""
    shape, crest = relief.shape, np.clip(relief + 0.3, 0, 1)
    if rng.random() < 0.6:
        pores = np.maximum(grain(rng, shape, rng.uniform(0.9, 1.7)) - rng.uniform(0.5, 1.5), 0)
        relief = relief - rng.uniform(0.4, 2) * pores * crest**3
    if rng.random() < 0.15:
        floor = np.maximum(-relief - 0.65, 0) * np.maximum(grain(rng, shape, 2.5) + 0.3, 0)
        relief = relief + rng.uniform(1.5, 4.5) * floor * patches(rng, shape, 0.6, 25)
    beads = (0.08 + 0.4 * harm * rng.random()) * grain(rng, shape, rng.uniform(1.4, 3.2))
    rough = rng.uniform(0.02, 0.15 + 0.3 * harm) * grain(rng, shape, rng.uniform(0.6, 1.4))
    return relief + beads * (0.6 + 0.7 * crest) + rough


def _worn_flat(relief: Plane, rng: np.random.Generator) -> Plane:
    """Adds patches in which the ridges fade into the grain of the skin."""
    shape = relief.shape
    worn = patches(rng, shape, rng.uniform(0.15, 0.7), rng.uniform(8, 40)) * rng.uniform(0.4, 0.9)
    rubble = rng.uniform(0.3, 0.7) * grain(rng, shape, rng.uniform(1, 2.6)) + rng.uniform(-0.6, 0.6)
    return relief + worn * (rubble - relief)


def _smudged(contact: Plane, rng: np.random.Generator) -> Plane:
    """Adds patches in which sweat or ink fills the valleys."""
    smear = patches(rng, contact.shape, rng.uniform(0.1, 0.6), rng.uniform(6, 35))
    return contact + rng.uniform(0.5, 0.95) * smear * (rng.uniform(0.6, 1) - contact)


def _residue(ghost: Plane, rng: np.random.Generator) -> Plane:
    """Returns the grease that an earlier finger left: faint ridges, often broken into droplets."""
    droplets = rng.uniform(0, 1.3) * grain(rng, ghost.shape, rng.uniform(0.7, 1.8))
    ridges = 0.5 + 0.5 * np.tanh(2 * (ghost + droplets - rng.uniform(0, 0.8)))
    strength = log_uniform(rng, 0.03, 0.24) * (1 if rng.random() < 0.8 else -0.6)
    return strength * ridges * patches(rng, ghost.shape, rng.uniform(0.5, 1), 30)


def _film(contact: Plane, rng: np.random.Generator) -> Plane:
    """Returns a grainy or wiped film of dirt, which the finger pushes aside where it lies."""
    shape = contact.shape
    wiped = rng.random() < 0.6
    dirt = textures.fibres(rng, shape) if wiped else grain(rng, shape, log_uniform(rng, 0.7, 3))
    dirt = dirt + rng.uniform(0, 0.8) * grain(rng, shape, 20) - rng.uniform(-0.5, 1.2)
    film = rng.uniform(0, 0.2) + log_uniform(rng, 0.04, 0.4) * (0.5 + 0.5 * np.tanh(1.5 * dirt))
    return film * np.clip(1 - rng.uniform(2, 12) * blurred(contact, 5), 0, 1)


def _optical(contact: Plane, rng: np.random.Generator) -> Plane:
    """A prism gives a soft image, with light that scatters around the finger and dust on it."""
    sigma_px = log_uniform(rng, 0.5, 1.7)
    dark = blurred(contact, (sigma_px * rng.uniform(0.8, 1.25), sigma_px))
    if rng.random() < 0.4:
        dark = dark + rng.uniform(-0.3, 0.8) * (blurred(contact, 5) - dark)
    if rng.random() < 0.4:
        dust = np.maximum(grain(rng, dark.shape, rng.uniform(0.8, 2.5)) - rng.uniform(1, 2.8), 0)
        dark = dark + rng.uniform(0.05, 0.5) * dust * (1 - dark)
    return dark


def _capacitive(contact: Plane, rng: np.random.Generator) -> Plane:
    """An array of electrodes gives a sharp image with few grey levels, and rows that differ."""
    dark = blurred(contact, rng.uniform(0.3, 0.8))
    dark = dark + rng.uniform(0, 1.2) * (dark - blurred(dark, 1.5))
    height, width = dark.shape
    lines = rng.standard_normal((height, 1) if rng.random() < 0.5 else width, np.float32)
    dark = dark + rng.uniform(0, 0.05) * lines + rng.uniform(0, 0.08) * grain(rng, dark.shape, 0.5)
    levels = int(rng.choice([8, 16, 64]))
    return np.rint(levels * dark) / levels


def _thermal(contact: Plane, rng: np.random.Generator) -> Plane:
    """A swept strip sees changes of heat, so its image is grey, embossed and made of slices."""
    dark = blurred(contact, rng.uniform(0.6, 1.2))
    dark = dark - rng.uniform(0.5, 1) * (blurred(dark, 4) - 0.4)
    dark = dark + rng.uniform(0, 0.6) * np.gradient(dark, axis=0)
    slices = np.arange(len(dark))[:, None] // rng.integers(3, 12)
    gain = 1 + rng.uniform(0, 0.15) * rng.standard_normal(len(dark), np.float32)[slices]
    return dark * gain + rng.uniform(0.02, 0.1) * grain(rng, dark.shape, rng.uniform(0.6, 1.5))


def _inked(contact: Plane, rng: np.random.Generator) -> Plane:
    """Paper takes ink unevenly, and shows its own fibres."""
    paper = grain(rng, contact.shape, rng.uniform(0.5, 1.2))
    taken = contact * (1 + rng.uniform(0.05, 0.35) * paper) + rng.uniform(0, 0.04) * paper
    return blurred(taken, rng.uniform(0.4, 0.9))


# A look takes the contact from 0 to 1, and returns how dark each pixel is, on about the same scale.
LOOKS = {
    "optical": _optical,
    "capacitive": _capacitive,
    "thermal": _thermal,
    "inked": _inked,
}
_LOOK_SHARES = (0.5, 0.22, 0.1, 0.18)


def _expose(dark: Plane, rng: np.random.Generator) -> tuple[Plane, float]:
    """Returns grey values from 0 to 1 under uneven light, and the contrast of a full contact."""
    shape = dark.shape
    paper = rng.uniform(0.95, 1.12) if rng.random() < 0.4 else rng.uniform(0.45, 1)
    depth = paper * (rng.uniform(0.5, 1.1) if rng.random() < 0.7 else log_uniform(rng, 0.25, 0.5))
    if paper - depth > 0.8:  # An overexposed image still shows its ridges.
        paper = min(paper, 1.0)
    light = 1 + rng.uniform(0, 0.07) * grain(rng, shape, rng.uniform(25, 60))
    noise = depth * log_uniform(rng, 0.004, 0.09) * grain(rng, shape, log_uniform(rng, 0.3, 1.1))
    grey = np.clip((paper - depth * dark) * light + noise, 0, 1)
    return grey ** log_uniform(rng, 0.75, 1.35), depth


def _window(shape: Shape, rng: np.random.Generator) -> Plane:
    """Returns how far each pixel lies inside a slanted or rounded window, in pixels."""
    points, reach = textures.coordinates(shape), min(shape) / 2
    if rng.random() < 0.35:
        radius_px = log_uniform(rng, 0.8, 4) * reach
        centre = textures.heading(rng) * (radius_px - rng.uniform(0.1, 0.9) * reach)
        return radius_px - np.abs(points - centre)
    sides = []
    for _ in range(rng.integers(1, 3)):
        square = 1j ** int(rng.integers(4)) * complex(np.exp(1j * rng.normal(0, 0.15)))
        facing = square if rng.random() < 0.6 else textures.heading(rng)
        sides.append(rng.uniform(0.1, 0.95) * reach - (points * facing).real)
    return np.min(sides, axis=0)


def _framed(grey: Plane, inside_px: Plane, rng: np.random.Generator) -> Plane:
    """Fills what lies beyond a window with white, black or grey, as sensors' drivers do."""
    fill = float(rng.choice([1, 0, rng.random()], p=[0.6, 0.15, 0.25]))
    grey = fill + np.clip(inside_px / log_uniform(rng, 0.1, 2.5) + 0.5, 0, 1) * (grey - fill)
    if rng.random() < 0.2:  # The frame casts a shadow.
        grey = grey * (1 - rng.uniform(0.2, 0.9) * (np.abs(inside_px) < rng.uniform(1, 4)))
    return grey
