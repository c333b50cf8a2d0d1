"""Prints to the named inputs of an exported model. It needs no JAX."""

import functools
from collections.abc import Sequence

import numpy as np

from fpvit.canvas.arrays import Arrays, parts_of, stack
from fpvit.canvas.drawing import window_corner
from fpvit.canvas.inputs import Prints, each_source
from fpvit.canvas.settings import CanvasSettings
from fpvit.canvas.sources import Tally, process_all, usable_canvas
from fpvit.errors import InputError
from fpvit.inference.export.manifest import RAW, RAW_SLOTS, WHITE, read_manifest
from fpvit.minutiae.points import Minutiae
from fpvit.minutiae.rows import to_iso_rows
from fpvit.prints.analysis import Print
from fpvit.storage import StrPath, local_path


class Preprocessor:
    """Makes the inputs of the model that `fpvit export` wrote at `export`."""

    def __init__(self, export: StrPath, *, workers: int | None = None) -> None:
        self.manifest, self._workers = read_manifest(local_path(export)), workers
        self._make = functools.partial(
            _checked_inputs,
            canvas=CanvasSettings.from_dict(self.manifest["canvas"]),
            raw=self.manifest["input_kind"] == RAW,
        )

    def __call__(
        self,
        prints: Prints,
        *,
        ppi: float | None = None,
        minutiae: StrPath | None = None,
        minutiae_format: str | None = None,
    ) -> dict[str, np.ndarray]:
        """Arrays by name, with a row for each print. An unusable print is an error."""
        sources = each_source(prints, ppi, minutiae, minutiae_format)
        tally, rows = Tally(), []
        for outcome in process_all(self._make, sources, self._workers):
            if outcome.product is None:
                raise InputError(f"image '{outcome.name}': {outcome.failure}")
            tally.add(outcome)
            rows.append(outcome.product)
        tally.report()
        return joined(rows, [tensor["name"] for tensor in self.manifest["inputs"]])


def joined(rows: Sequence[Arrays], names: Sequence[str]) -> Arrays:
    return {name: np.concatenate([row[name] for row in rows]) for name in names}


def raw_inputs(grey: np.ndarray, minutiae: Minutiae, left: int, top: int, side: int) -> Arrays:
    """A batch of one: the window at (left, top) of a print at 500 ppi, and its minutiae there."""
    image = np.full((side, side), WHITE, np.uint8)
    inside = grey[max(top, 0) : max(top + side, 0), max(left, 0) : max(left + side, 0)]
    y, x = max(-top, 0), max(-left, 0)
    image[y : y + inside.shape[0], x : x + inside.shape[1]] = np.rint(255 * inside.clip(0, 1))
    best = to_iso_rows(minutiae.best(RAW_SLOTS).shifted(-left, -top))
    rows = np.zeros((RAW_SLOTS, 3), np.float32)
    rows[: len(best)] = best[:, :3]
    present = np.arange(RAW_SLOTS) < len(best)
    return {"image": image[None], "minutiae": rows[None], "present": present[None]}


def _checked_inputs(print_: Print, minutiae: Minutiae, canvas: CanvasSettings, raw: bool) -> Arrays:
    parts = parts_of(usable_canvas(print_, minutiae, canvas))
    if raw:
        return raw_inputs(print_.grey, minutiae, *window_corner(print_, canvas), canvas.window_px)
    return stack([parts], list(parts))
