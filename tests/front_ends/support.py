import functools

import numpy as np
from PIL import Image

import fpvit
from fpvit.front_ends.resolver import one_source
from fpvit.front_ends.sources import process, usable_canvas

FRONT_ENDS = (1, 2)


def outcome_of(print_, front_end=1, **options):
    """What every command makes of one print. Its product is the canvas."""
    settings = fpvit.CanvasSettings(front_end=front_end)
    make = functools.partial(usable_canvas, settings=settings)
    return process(make, one_source(print_, "print", options), settings)


def resized(image, factor):
    size = [round(side * factor) for side in image.shape[::-1]]
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.LANCZOS))


def on_paper(image, grey=240):
    """Evens out a synthetic print's paper, so that two of them can lie side by side."""
    paper = np.median(np.concatenate([image[:, :8], image[:, -8:]]))
    return np.clip(image * (grey / paper), 0, 255).astype(np.uint8)


def window_depth(shape):
    """How far each pixel lies inside a window that narrows toward the top."""
    y, x = np.indices(shape)
    return 80 + 0.12 * y - np.abs(x - shape[1] / 2)


def behind_window(image):
    """A sensor with a grey background, whose driver fills the rest of the image with white."""
    return np.where(window_depth(image.shape) > 0, 0.7 * image, 255).astype(np.uint8)
