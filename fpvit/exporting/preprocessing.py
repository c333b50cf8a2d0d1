"""Turns prints into the named inputs of an exported model. It needs no JAX."""

import functools
from collections.abc import Iterable, Iterator
from typing import Unpack

import numpy as np

from fpvit.canvas.arrays import Arrays, parts_of, stack
from fpvit.canvas.settings import CanvasSettings
from fpvit.errors import InputError
from fpvit.exporting.manifest import PIXELS, WHITE, read_manifest
from fpvit.files.storage import StrPath, local_path
from fpvit.front_ends.interface import Print, front_end_of
from fpvit.inputs.fingerprints import Prints, each_source
from fpvit.inputs.keywords import PrintOptions, takes_options
from fpvit.inputs.sources import Source, process_all, required, usable_canvas
from fpvit.minutiae.points import Minutiae
from fpvit.minutiae.rows import to_iso_rows

# A stored export of this kind takes a centred window, and the 255 minutiae of an ISO template.
_RAW, _RAW_SLOTS = "raw", 255


class Preprocessor:
    """Makes the inputs of an exported model from prints.

    Args:
        export: The file or folder that `fpvit export` wrote.
        workers: The number of processes that extract minutiae, as for `fpvit.load`.

    Attributes:
        manifest: The export's description of its inputs, its outputs and its thresholds.
    """

    def __init__(self, export: StrPath, *, workers: int | None = None) -> None:
        self.manifest, self._workers = read_manifest(local_path(export)), workers
        self._canvas = CanvasSettings.from_dict(self.manifest["canvas"])
        self._kind = self.manifest["input_kind"]
        self._make = functools.partial(_checked_inputs, canvas=self._canvas, kind=self._kind)

    @takes_options
    def __call__(self, prints: Prints, **options: Unpack[PrintOptions]) -> dict[str, np.ndarray]:
        """Makes the inputs for some prints, all of which must be usable.

        Args:
            prints: One print, a folder of images, or any iterable of those. For an export that
                takes pixels, they must all have one size at 500 ppi.

        Returns:
            The export's input arrays by name, each with a row for every print.
        """
        sources = each_source(prints, options)
        if self._kind == PIXELS:
            sources = _without_minutiae(sources)
        rows = list(required(process_all(self._make, sources, self._canvas, self._workers)))
        if not rows:
            raise InputError("No images were given.")
        if len(sizes := sorted({row["image"].shape[1:] for row in rows})) > 1:
            (height, width), (other_height, other_width) = sizes[:2]
            raise InputError(
                f"A batch takes images of one size, and at 500 ppi these include {width} x "
                f"{height} and {other_width} x {other_height} px. Give each size in its own call."
            )
        names = [tensor["name"] for tensor in self.manifest["inputs"]]
        return {name: np.concatenate([row[name] for row in rows]) for name in names}


def _raw_inputs(grey: np.ndarray, minutiae: Minutiae, left: int, top: int, side: int) -> Arrays:
    """Cuts the window at (left, top) from a print at 500 ppi, as a batch of one."""
    image = np.full((side, side), WHITE, np.uint8)
    inside = grey[max(top, 0) : max(top + side, 0), max(left, 0) : max(left + side, 0)]
    y, x = max(-top, 0), max(-left, 0)
    image[y : y + inside.shape[0], x : x + inside.shape[1]] = _as_bytes(inside)
    best = to_iso_rows(minutiae.best(_RAW_SLOTS).shifted(-left, -top))
    rows = np.zeros((_RAW_SLOTS, 3), np.float32)
    rows[: len(best)] = best[:, :3]
    present = np.arange(_RAW_SLOTS) < len(best)
    return {"image": image[None], "minutiae": rows[None], "present": present[None]}


def _as_bytes(grey: np.ndarray) -> np.ndarray:
    return np.rint(WHITE * grey.clip(0, 1)).astype(np.uint8)


def _without_minutiae(sources: Iterable[Source]) -> Iterator[Source]:
    for source in sources:
        if source.minutiae_from != "builtin":
            raise InputError(
                f"{source}: this graph finds the minutiae itself, and cannot take yours. Export "
                "the model with --no-pixels."
            )
        yield source


def _checked_inputs(print_: Print, minutiae: Minutiae, canvas: CanvasSettings, kind: str) -> Arrays:
    parts = parts_of(usable_canvas(print_, minutiae, canvas))
    if kind == PIXELS:
        return {"image": _as_bytes(print_.grey)[None]}
    if kind == _RAW:
        corner = front_end_of(canvas).window_corner(print_, canvas)
        return _raw_inputs(print_.grey, minutiae, *corner, canvas.window_px)
    return stack([parts], list(parts))
