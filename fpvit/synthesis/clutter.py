"""Draws what lies on a card or a sensor besides the print: lines, lettering and handwriting."""

import functools
import string

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fpvit.synthesis.textures import Plane, Shape, anywhere, heading, log_uniform, strokes

_font = functools.cache(ImageFont.load_default)


def card_marks(shape: Shape, rng: np.random.Generator) -> Plane:
    """Returns the ink of one or two random marks, from 0 to 1."""
    kinds = (_ruled_lines, handwriting, lettering, _blot)
    chosen = rng.choice(len(kinds), rng.integers(1, 3), p=[0.35, 0.3, 0.27, 0.08])
    return np.max([rng.uniform(0.35, 1) * kinds[kind](shape, rng) for kind in chosen], axis=0)


def _ruled_lines(shape: Shape, rng: np.random.Generator) -> Plane:
    along = heading(rng) * max(shape) * np.array([-2, 2])
    turns = [1, 1j][: rng.integers(1, 3)]
    return strokes(shape, [(anywhere(rng, shape) + t * along, rng.uniform(1.5, 7)) for t in turns])


def handwriting(shape: Shape, rng: np.random.Generator) -> Plane:
    """Draws a looping pen stroke, as two oscillations on top of a steady advance."""
    time = np.linspace(0, rng.uniform(10, 40), 120)
    size_px, wobble = log_uniform(rng, 8, 40), np.cumsum(rng.normal(0, 0.15, (2, 120)), axis=1)
    path = 0.25 * time + 0.6 * np.cos(time + wobble[0]) + 1j * np.sin(time + wobble[1])
    path = anywhere(rng, shape) + size_px * heading(rng) * (path - path.mean())
    return strokes(shape, [(path, rng.uniform(1.5, 6))])


def lettering(shape: Shape, rng: np.random.Generator, rows: int = 1) -> Plane:
    """Prints rows of random letters and digits at a random angle."""
    size_px, side = 4 * int(rng.integers(3, 12)), int(1.5 * max(shape))
    signs = list(string.ascii_letters + string.digits + " " * 8)
    text = "\n".join("".join(rng.choice(signs, 2 * side // size_px)) for _ in range(rows))
    image = Image.new("L", (side, side))
    top = rng.uniform(0.2, 0.7) * side if rows == 1 else 0
    ImageDraw.Draw(image).text((0, top), text, 255, _font(size_px), stroke_width=size_px // 30)
    turn, size = heading(rng), (shape[1], shape[0])
    corner = complex(side, side) / 2 - turn * complex(*size) / 2
    matrix = (turn.real, -turn.imag, corner.real, turn.imag, turn.real, corner.imag)
    turned = image.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    return np.asarray(turned) / np.float32(255)


def _blot(shape: Shape, rng: np.random.Generator) -> Plane:
    """Draws a round blot, such as the hole that is punched in a card."""
    y, x = np.indices(shape, np.float32)
    centre = anywhere(rng, shape)
    return np.clip(log_uniform(rng, 4, 50) - np.hypot(x - centre.real, y - centre.imag), 0, 1)
