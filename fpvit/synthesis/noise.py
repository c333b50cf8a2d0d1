"""Generates smooth random fields."""

import numpy as np
from PIL import Image


def smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], scale: float) -> np.ndarray:
    """Returns noise of about unit variance, whose features are `scale` samples across."""
    rows, columns = (int(side / scale) + 2 for side in shape)
    coarse = Image.fromarray(1.15 * rng.standard_normal((rows, columns), np.float32))
    return np.asarray(coarse.resize((shape[1], shape[0]), Image.Resampling.BICUBIC))
