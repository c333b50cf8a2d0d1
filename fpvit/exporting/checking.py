"""Compares an export with the live model on synthetic prints, which also become its golden data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fpvit.canvas.arrays import Arrays, parts_of, stack
from fpvit.errors import InputError
from fpvit.exporting.graphs import Runner
from fpvit.front_ends.interface import front_end_of
from fpvit.inference.forward import embed_canvases
from fpvit.models.bundle import Model
from fpvit.parallel.mesh import local_mesh
from fpvit.scans.decoding import Scan
from fpvit.synthesis.generator import Generator

LOWEST_COSINE = 0.9999
BATCHES = (1, 3, 64)
# This is prime, so that rows which a graph takes from the wrong place are unlikely to agree.
_PRINTS = 5
_SEED = 77


@dataclass(frozen=True)
class Golden:
    """Golden data are sample inputs of an export, with the embeddings that it must give."""

    inputs: Arrays
    embeddings: np.ndarray

    @property
    def arrays(self) -> Arrays:
        """The content of the golden file."""
        return self.inputs | {"embedding": self.embeddings}


def synthetic_images() -> list[np.ndarray]:
    """Returns the images that an export is checked on. They have one size, and are at 500 ppi."""
    return [Generator(_SEED).prints(number, 1)[0].image for number in range(_PRINTS)]


def make_golden(model: Model) -> Golden:
    """Makes the golden data from synthetic prints."""
    front_end, parts = front_end_of(model.canvas), []
    for image in synthetic_images():
        print_ = front_end.make_print(Scan(image / np.float32(255)), 500)
        minutiae = front_end.find_minutiae(print_)
        parts.append(parts_of(front_end.make_canvas(print_, minutiae, model.canvas)))
    live = embed_canvases(model.network, parts, local_mesh())
    return Golden(stack(parts, model.network.reads), live)


def self_check(run: Runner, golden: Golden) -> dict[str, Any]:
    """Runs an export on the golden data, and returns a record of how closely it agrees.

    It raises `InputError` unless every row of every batch agrees.
    """
    lowest = 1.0
    for batch in BATCHES:
        rows = (batch + np.arange(batch)) % _PRINTS
        found = run({name: array[rows] for name, array in golden.inputs.items()})
        lowest = min(lowest, lowest_cosine(found, golden.embeddings[rows], LOWEST_COSINE))
    return {
        "batches": list(BATCHES),
        "lowest_cosine": lowest,
        "required_cosine": LOWEST_COSINE,
    }


def lowest_cosine(found: np.ndarray, wanted: np.ndarray, needed: float) -> float:
    """Returns the worst agreement between two batches, and raises `InputError` if it is too low."""
    # For unit vectors this is the cosine. It also falls if a vector has the wrong length.
    cosine = 1 - ((found - wanted) ** 2).sum(1).max() / 2 if found.shape == wanted.shape else 0
    if not cosine >= needed:
        raise InputError(
            f"In a batch of {len(wanted)}, the export and the live model have a cosine of "
            f"{cosine:.6f}, and {needed} is needed, so nothing was written. Check that "
            "the weights are finite; else try other versions of JAX and the converter."
        )
    return float(cosine)
