"""Defines the template, which is everything that matching needs from one print.

`extraction.extract` makes templates and `scoring.match` scores them. This module needs no JAX.
"""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

from fpvit.canvas.arrays import Parts
from fpvit.models.identity import ModelIdentity
from fpvit.scans.notices import Notice


@dataclass(frozen=True, eq=False)
class Template:
    """A template is what one model made of one print. It holds no image."""

    name: str
    model: ModelIdentity
    # This is None if the print is to be scored by its minutiae alone, which spares the network.
    embedding: Float[np.ndarray, " width"] | None = field(repr=False)
    # The local matcher re-ranks with these parts of the canvas: mask, ridge field and minutiae.
    local: Parts = field(repr=False)
    minutiae_from: str = ""  # This is as in `Source.minutiae_from`, or empty if that is not known.
    quality: float | None = None  # It runs from 0 to 100. Front end 1 measures none.
    notices: tuple[Notice, ...] = ()
