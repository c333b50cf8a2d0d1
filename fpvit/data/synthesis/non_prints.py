"""Generates images that are not fingerprints, some of which have lines that pass for ridges."""

import functools
from collections.abc import Callable

import numpy as np
import skimage.data
from PIL import Image, ImageDraw
from skimage import color, util

from fpvit.data.synthesis import textures
from fpvit.data.synthesis.textures import Plane, Shape, coordinates, grain, heading, log_uniform

# These photographs come with scikit-image. Its bricks and its cameraman are kept for testing.
_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "coins", "grass", "gravel", "page", "rocket")


def non_print(shape: Shape, rng: np.random.Generator, kind: str | None = None) -> Plane:
    """Returns a pattern that is about 1 where it is dark and -1 where it is light."""
    kind = kind or str(rng.choice(list(KINDS), p=_SHARES))
    return KINDS[kind](shape, rng).astype(np.float32)


def _bent(shape: Shape, rng: np.random.Generator, most_px: float) -> np.ndarray:
    """Returns coordinates that are turned, and bent a little."""
    bend = grain(rng, shape, 40) + 1j * grain(rng, shape, 40)
    return (coordinates(shape) + rng.uniform(0, most_px) * bend) * heading(rng)


def _wood(shape: Shape, rng: np.random.Generator) -> Plane:
    """Draws the contours of a rough slope, as in wood, marble or sand. They never fork or end."""
    sigma_px = log_uniform(rng, 5, 28)
    rough = grain(rng, shape, sigma_px) + rng.uniform(0, 0.25) * grain(rng, shape, sigma_px / 3)
    slope = (coordinates(shape) * heading(rng)).real * (rng.random() < 0.85)
    height = slope + rng.uniform(0.35, 1.4) * sigma_px * rough
    return np.sin(2 * np.pi * height / log_uniform(rng, 6, 22))


def _grating(shape: Shape, rng: np.random.Generator) -> Plane:
    """Draws straight lines, a bar code or rings, which are more regular than any skin."""
    points, period_px = coordinates(shape), log_uniform(rng, 4, 24)
    if rng.random() < 0.3:
        return np.sin(2 * np.pi * np.abs(points - rng.uniform(0, 150) * heading(rng)) / period_px)
    steps = (points * heading(rng)).real / period_px
    if rng.random() < 0.5:
        return np.sin(2 * np.pi * steps)
    bars = rng.choice(np.array([-1, 1], np.float32), 512)
    return bars[np.floor(3 * steps).astype(int) % len(bars)]


def _weave(shape: Shape, rng: np.random.Generator) -> Plane:
    """Draws cloth, a mesh or a halftone screen."""
    points = _bent(shape, rng, 4) * (2 * np.pi / log_uniform(rng, 5, 25))
    warp, weft = np.sin(points.real), np.sin(points.imag * rng.uniform(0.5, 1.5))
    return [warp * weft * 1.5, np.maximum(warp, weft) * 1.5 - 0.6, warp + weft][rng.integers(3)]


def _masonry(shape: Shape, rng: np.random.Generator) -> Plane:
    """Draws tiles or bricks in staggered rows."""
    points, side_px = _bent(shape, rng, 5), log_uniform(rng, 9, 60)
    row, across = np.divmod(points.imag, side_px)
    along = (points.real + row * rng.uniform(0, 3) * side_px) % (side_px * rng.uniform(1, 5))
    joint = np.minimum(across, along) < side_px * rng.uniform(0.08, 0.35)
    return np.where(joint, np.float32(1), np.float32(-1)) * int(rng.choice([-1, 1]))


def _noise(shape: Shape, rng: np.random.Generator) -> Plane:
    """Draws spots, a maze or fibres."""
    sigma_px = log_uniform(rng, 0.7, 6)
    if rng.random() < 0.4:
        return grain(rng, shape, sigma_px)
    if rng.random() < 0.4:
        return np.sin(rng.uniform(1, 3) * grain(rng, shape, 2 * sigma_px))
    return textures.fibres(rng, shape)


def _writing(shape: Shape, rng: np.random.Generator) -> Plane:
    """Draws a page of print or of scribbles."""
    if rng.random() < 0.6:
        return 2 * textures.lettering(shape, rng, rows=max(shape) // 8) - 1
    return 2 * np.max([textures.handwriting(shape, rng) for _ in range(8)], axis=0) - 1


def _leaves(shape: Shape, rng: np.random.Generator) -> Plane:
    """Draws shapes that hide one another, which have the statistics of a photograph."""
    image = Image.new("L", (shape[1], shape[0]), 128)
    pen = ImageDraw.Draw(image)
    for _ in range(60):
        corners = textures.anywhere(rng, shape) + log_uniform(rng, 4, 90) * (
            rng.standard_normal((4, 2)) @ [1, 1j]
        )
        pen.polygon([(p.real, p.imag) for p in corners], int(rng.integers(256)))
    return np.asarray(image) / np.float32(128) - 1


@functools.cache
def _photograph_named(name: str) -> Plane:
    picture = util.img_as_float32(getattr(skimage.data, name)())
    return color.rgb2gray(picture) if picture.ndim == 3 else picture


def _photograph(shape: Shape, rng: np.random.Generator) -> Plane:
    picture = _photograph_named(str(rng.choice(_PHOTOGRAPHS)))
    points = coordinates(shape) * heading(rng) * log_uniform(rng, 0.5, 1.5)
    points = points + textures.anywhere(rng, picture.shape)
    return 1 - 2 * textures.sampled(picture[None], points.real, points.imag)[0]


KINDS: dict[str, Callable[[Shape, np.random.Generator], Plane]] = {
    "wood": _wood,
    "grating": _grating,
    "weave": _weave,
    "masonry": _masonry,
    "noise": _noise,
    "writing": _writing,
    "leaves": _leaves,
    "photograph": _photograph,
}
_SHARES = (0.34, 0.1, 0.09, 0.09, 0.16, 0.06, 0.04, 0.12)
