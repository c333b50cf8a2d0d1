"""Makes the masters, which are the whole fingers and prints that training cuts its patches from."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import UInt8
from scipy import ndimage

from fpvit.errors import InputError
from fpvit.front_ends.v1 import filters
from fpvit.front_ends.v1.analysis import make_print
from fpvit.inputs.sources import Source, scan_of
from fpvit.synthesis.generator import Generator

RELIEF_RANGE = 1.6  # A stored relief runs from minus this to plus this.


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
    return _bytes(0.5 + relief / (2 * RELIEF_RANGE))


def _bytes(values: np.ndarray) -> np.ndarray:
    return np.rint(255 * np.clip(values, 0, 1)).astype(np.uint8)
