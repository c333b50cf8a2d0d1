"""Says what every front end provides, and finds the front end that has a given version."""

import importlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from fpvit.prints.canvas import FRONT_ENDS, Canvas, CanvasSettings, Pose
from fpvit.prints.minutiae import Minutiae
from fpvit.prints.scans import Resolution, Scan

NO_RIDGES = "no fingerprint ridges found"  # Every front end begins that refusal with these words.


@dataclass(frozen=True, kw_only=True)
class Print:
    """A print is one impression at 500 ppi, with what a front end has found out about it.

    A front end may return a subclass, which carries its own findings on to its later stages.
    """

    grey: Float[np.ndarray, "height width"]
    mask: Bool[np.ndarray, "rows columns"]  # This is true where there are ridges.
    cell_px: int  # This is the side of one cell of the mask.
    pose: Pose
    resolution: Resolution
    file_size: tuple[int, int]  # This is the width and height before rescaling to 500 ppi.
    notices: tuple[str, ...] = ()
    # Screening fills in the rest. The quality runs from 0 to 100, and a usable print has no flaws.
    evidence: Any = None  # This is the `Evidence` that screening went by.
    quality: float | None = None
    flaws: tuple[str, ...] = ()
    # If the front end takes the edge of a sensor's window for ridges, this marks that edge.
    window_edges: Bool[np.ndarray, "rows columns"] | None = None

    @property
    def scale(self) -> tuple[float, float]:
        """The number of pixels of `grey` for each pixel of the file, in x and in y."""
        return self.grey.shape[1] / self.file_size[0], self.grey.shape[0] / self.file_size[1]


@dataclass(frozen=True, kw_only=True)
class FrontEnd:
    """A front end consists of the stages that turn a scan into a canvas.

    Attributes:
        make_print: Analyses a scan, whose resolution the user may have given. It raises
            `UnusableImage` if the scan holds no print.
        find_minutiae: Extracts the minutiae of that print. A user's own can take their place.
        window_corner: Gives the left and top of the canvas's window, in the print's pixels.
        make_canvas: Takes a print, its minutiae and the settings, and draws the canvas. If a fourth
            argument, `pictures`, is false, it leaves out the image and the map.
        on_devices: The name of a module whose `BATCHES` can take the place of `make_print`, if
            there is one. It is imported only when it is used, since it needs JAX.
    """

    make_print: Callable[[Scan, float | None], Print]
    find_minutiae: Callable[[Any], Minutiae]
    window_corner: Callable[[Any, CanvasSettings], tuple[int, int]]
    make_canvas: Callable[..., Canvas]
    on_devices: str = ""


@dataclass(frozen=True, kw_only=True)
class Batches:
    """These two stages do the work of `make_print` for many scans, on JAX's devices.

    Attributes:
        rescale: Takes the arguments of `make_print`, in a worker, and returns an image.
        analyse_all: Takes those images, with None for each scan that failed. In the same order it
            yields None, or a function that returns or raises what `make_print` would.
    """

    rescale: Callable[[Scan, float | None], Any]
    analyse_all: Callable[[Iterable[Any], CanvasSettings], Iterator[Callable[[], Print] | None]]


def front_end_of(settings: CanvasSettings) -> FrontEnd:
    """Imports the front end that the settings name. No other front end's libraries are loaded."""
    return importlib.import_module(FRONT_ENDS[settings.front_end]).FRONT_END
