"""Simulates one touch of a synthetic finger on a sensor."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Complex, Float, UInt8
from PIL import Image
from scipy import ndimage

from fpvit.minutiae.points import Minutiae
from fpvit.synthesis import fingers
from fpvit.synthesis.captures import capture
from fpvit.synthesis.fingers import Finger
from fpvit.synthesis.noise import smooth_noise
from fpvit.synthesis.skin import press
from fpvit.synthesis.textures import sampled

SHAPE = (416, 368)  # This is the height and width of an image, in pixels at 500 ppi.
_FINGER_MIDDLE = complex(fingers.WIDTH_PX, fingers.HEIGHT_PX) / 2


@dataclass(frozen=True)
class Impression:
    """An impression is the image of one touch, with its contact area and the skin that it shows."""

    image: UInt8[np.ndarray, "height width"]
    contact: Bool[np.ndarray, "height width"]
    finger: Finger
    # For each pixel, this holds the point of the finger that lies there, as x + iy.
    skin: Complex[np.ndarray, "height width"]

    @property
    def minutiae(self) -> Minutiae:
        """The finger's true minutiae that touch the sensor, in this image's pixels."""
        true = self.finger.minutiae
        position = self.locate(true.position)
        ahead = self.locate(true.position + 2 * np.exp(1j * true.angle_rad))
        cells = [position.imag, position.real]
        touching = ndimage.map_coordinates(self.contact, cells, order=0, mode="constant")
        moved = (position.real, position.imag, np.angle(ahead - position), true.kind, true.quality)
        return Minutiae.from_array(np.column_stack(moved)[touching])

    def places(self, x_px: np.ndarray, y_px: np.ndarray) -> Float[np.ndarray, "count 2"]:
        """Returns the x and y on the finger of each point of the image, or NaN off the finger."""
        skin = ndimage.map_coordinates(self.skin, [y_px, x_px], order=1, mode="nearest")
        touching = ndimage.map_coordinates(self.contact, [y_px, x_px], order=0, mode="constant")
        return np.where(touching[:, None], np.column_stack([skin.real, skin.imag]), np.nan)

    def locate(self, points: np.ndarray) -> np.ndarray:
        """Finds where points of the finger lie in the image, by inverting `skin` iteratively."""
        turn = (self.skin[:, -1] - self.skin[:, 0]).mean() / (SHAPE[1] - 1)
        guess = np.full(len(points), complex(SHAPE[1], SHAPE[0]) / 2)
        for _ in range(12):
            at = ndimage.map_coordinates(
                self.skin, [guess.imag, guess.real], order=1, mode="nearest"
            )
            guess += (points - at) / turn
        return guess


def make_impression(finger: Finger, rng: np.random.Generator, wear: float = 0.0) -> Impression:
    """Simulates a touch with a random pose, distortion, pressure and sensor response.

    `wear` runs from 0, for careful touches of good skin, to 1, for the mix of prints that an
    unattended sensor gets.
    """
    skin = _place(1 + wear * rng.random(), rng)
    pressure = rng.uniform(-1, 1)  # -1 is a light, dry touch and 1 is a heavy, moist one.
    touch = _touch(finger, skin - _FINGER_MIDDLE, pressure, 1 + 1.5 * wear, rng)
    depth = rng.uniform(0, 1.2) * finger.pores + (2.2 - 0.7 * pressure) * finger.creases
    relief = ndimage.map_coordinates(finger.ridges - depth, [skin.imag, skin.real], order=1)

    # Pressure widens the ridges, and dry skin breaks them into dots.
    relief += 0.35 * pressure + 0.15 * smooth_noise(rng, SHAPE, 50) - 1.8 * (1 - touch) ** 2
    roughness = rng.uniform(0.12, 0.3) + 0.25 * max(0, -pressure)
    relief += roughness * (smooth_noise(rng, SHAPE, 2.5) + 0.8 * smooth_noise(rng, SHAPE, 5))
    if harm := wear * rng.random():
        relief = _worn(relief, harm, rng)
    ink = (0.5 + 0.5 * np.tanh(rng.uniform(1.2, 3.5) * relief)) * np.minimum(3 * touch, 1)
    smudge = np.clip(smooth_noise(rng, SHAPE, 45) + pressure - 1.3, 0, 0.7) * touch
    ink += smudge * (0.85 - ink)
    return Impression(_sense(ink, rng), touch > 0.4, finger, skin)


def make_varied_impression(finger: Finger, rng: np.random.Generator, wear: float) -> Impression:
    """Simulates a touch as `make_impression` does, with any skin on any kind of sensor or card."""
    skin = _place(1 + wear * rng.random(), rng)
    touch = _touch(finger, skin - _FINGER_MIDDLE, rng.uniform(-1, 1), 1 + 1.5 * wear, rng)
    relief = finger.ridges - rng.uniform(0, 1.2) * finger.pores - 2.2 * finger.creases
    contact = press(sampled(relief[None], skin)[0], touch, wear * rng.random(), rng)
    ghost = sampled(finger.ridges[None, ::-1], skin)[0] if rng.random() < 0.2 * wear else None
    taken = capture(contact, rng, ghost)
    return Impression(taken.image, (touch > 0.4) & (taken.window_px > 0), finger, skin)


def _worn(relief: np.ndarray, harm: float, rng: np.random.Generator) -> np.ndarray:
    """Adds patches in which the ridges fade into grain, and the wrinkles of dry skin."""
    patches = np.clip(harm + 0.45 * smooth_noise(rng, SHAPE, rng.uniform(40, 120)) - 0.2, 0, 1)
    grain = smooth_noise(rng, SHAPE, rng.uniform(3.5, 6))
    # The wrinkles are noise that is stretched in one nearly horizontal direction.
    streaks = Image.fromarray(smooth_noise(rng, (112, 14), 1)).resize(
        (560, 560), Image.Resampling.BICUBIC
    )
    wrinkles = np.asarray(streaks.rotate(rng.normal(0, 25)))[72:, 96:][: SHAPE[0], : SHAPE[1]]
    damage = (
        0.75 * grain + rng.uniform(-0.5, 0.5) - rng.uniform(0, 3) * np.maximum(wrinkles - 0.7, 0)
    )
    return (1 - 0.65 * patches) * relief + patches * damage


def _place(give: float, rng: np.random.Generator) -> np.ndarray:
    """Returns the point of the finger at each pixel, for a random pose and skin distortion.

    `give` scales how far the skin stretches and slips.
    """
    y, x = np.indices(SHAPE, np.float32)
    points = (x - SHAPE[1] / 2) + 1j * (y - SHAPE[0] / 2) - complex(*rng.normal(0, 12, 2))
    points *= complex(np.exp(1j * np.radians(np.clip(rng.normal(0, 9), -30, 30))))
    points += give * (
        complex(*rng.normal(0, 0.015, 2)) * points.conj() + rng.normal(0, 0.012) * points
    )
    # The middle of the contact sticks while the rim slips.
    slip = give * (1 - np.exp(-((np.abs(points) / 150) ** 2)))
    points += slip * (1j * rng.normal(0, 0.035) * points + complex(*rng.normal(0, 4, 2)))
    points += 1.5 * (smooth_noise(rng, SHAPE, 90) + 1j * smooth_noise(rng, SHAPE, 90))
    return points + _FINGER_MIDDLE + complex(rng.normal(0, 14), rng.normal(0, 18))


def _touch(
    finger: Finger, points: np.ndarray, pressure: float, stray: float, rng: np.random.Generator
) -> np.ndarray:
    """Returns the contact, which is 1 where the skin lies flat and falls to 0 at the rim."""
    half_width, half_height = (side * (1 + 0.1 * pressure) for side in finger.half_size_px)
    rolled = points - stray * complex(rng.normal(0, 14), rng.normal(0, 18))
    x, y = rolled.real / half_width, rolled.imag / half_height
    power = rng.uniform(2.1, 2.9)
    radius = (np.abs(x * (1 - 0.1 * y)) ** power + np.abs(y) ** power) ** (1 / power)
    inside_px = (1 - radius) * half_width
    if rng.random() < 0.25:  # Part of the finger misses the sensor.
        heading = complex(np.exp(2j * np.pi * rng.random()))
        inside_px = np.minimum(inside_px, rng.uniform(50, 120) - (rolled * heading).real)
    # The finger's texture ends somewhere, and the contact must end first.
    inside_px = np.minimum(inside_px, _FINGER_MIDDLE.real - 20 - np.abs(points.real))
    inside_px = np.minimum(inside_px, _FINGER_MIDDLE.imag - 20 - np.abs(points.imag))
    return np.clip(0.5 + (inside_px + 3 * smooth_noise(rng, SHAPE, 35)) / rng.uniform(10, 26), 0, 1)


def _sense(ink: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Turns ink into an 8-bit image, with a sensor's blur, contrast, uneven lighting and noise."""
    ink = ndimage.gaussian_filter(ink, rng.uniform(0.4, 1.1), truncate=2.5)
    paper = rng.uniform(0.72, 1.05) + rng.uniform(0, 0.04) * smooth_noise(rng, SHAPE, 130)
    darkness = np.clip(rng.uniform(0.4, 0.95) * (1 + 0.12 * smooth_noise(rng, SHAPE, 60)), 0, 1)
    grey = paper * (1 - darkness * ink) + rng.uniform(0.003, 0.03) * rng.standard_normal(
        SHAPE, np.float32
    )
    return np.rint(255 * np.clip(grey, 0, 1)).astype(np.uint8)
