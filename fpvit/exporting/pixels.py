"""Turns whole images of any size into canvases inside a graph, by the stages of front end 2."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt8

from fpvit.canvas.arrays import MOST_MINUTIAE, Arrays
from fpvit.canvas.settings import FIELD_CELL_PX, CanvasSettings
from fpvit.errors import InputError
from fpvit.front_ends.screening.plain_checks import passes
from fpvit.front_ends.v1.rescaling import MAX_SIDE_PX, MIN_SIDE_PX
from fpvit.front_ends.v2.evidence import evidence_of
from fpvit.front_ends.v2.findings import Findings, assess, complete
from fpvit.front_ends.v2.flax_network import FrontEndNetwork
from fpvit.front_ends.v2.grids import LARGEST_STRIDE, join
from fpvit.front_ends.v2.operations import packaged_weights
from fpvit.front_ends.v2.window import draw
from fpvit.inputs.sources import FEWEST_MINUTIAE
from fpvit.matching.sufficiency import extent_of
from fpvit.models.bundle import Model


def suits_pixels(model: Model) -> bool:
    """Tells whether a graph can make the canvases that a model learnt from, minutiae included."""
    origins = model.training.get("minutiae_from") or ["builtin"]
    needs_other_minutiae = model.network.uses_minutiae and "builtin" not in origins
    return model.canvas.front_end == 2 and not needs_other_minutiae


def require_pixels_are_possible(canvas: CanvasSettings) -> None:
    """Refuses --pixels for a model whose front end does not fit in a graph."""
    if canvas.front_end != 2:
        raise InputError(
            f"--pixels needs a model that was trained on front end 2, and this one uses front end "
            f"{canvas.front_end}, which only fpvit can run. Leave out --pixels, or train a model "
            "on shards that were prepared with --canvas.front_end=2."
        )


def canvases_from_pixels(
    image: UInt8[Array, "batch height width"], canvas: CanvasSettings
) -> Arrays:
    """Makes canvases as `stack` gives them, with the `quality` of each and a flag `usable`."""
    ops = FrontEndNetwork(packaged_weights())
    grey = image.astype(jnp.float32)[..., None] / 255
    with jax.default_matmul_precision("highest"):
        assessment = assess(ops, _padded(grey), _padded(jnp.ones_like(grey)))
        found = complete(ops, assessment)
        parts = jax.vmap(functools.partial(_one_canvas, canvas=canvas))(found)
        usable = parts["usable"] & passes(evidence_of(ops, assessment))
    usable &= extent_of(parts, canvas.scale).sufficiency >= 1
    usable &= grey.max((1, 2, 3)) > grey.min((1, 2, 3))
    for side in map(jnp.asarray, image.shape[1:]):
        usable &= (side >= MIN_SIDE_PX) & (side <= MAX_SIDE_PX)
    return parts | {"usable": usable, "quality": jnp.where(usable, found.quality, 0)}


def _padded(grid: Array) -> Array:
    """Pads as `findings.padded` does, in a form whose sides JAX can prove to be multiples of 32."""
    extra = [
        (0, LARGEST_STRIDE * ((side + LARGEST_STRIDE - 1) // LARGEST_STRIDE) - side, 0)
        for side in grid.shape[1:3]
    ]
    return jax.lax.pad(grid, 0.0, [(0, 0, 0), *extra, (0, 0, 0)])


def _one_canvas(found: Findings, canvas: CanvasSettings) -> Arrays:
    present = (found.minutiae[:, 4] > 0).astype(jnp.float32)
    parts = draw(found, found.minutiae, present, canvas)
    rows = parts.pop("minutiae")
    usable = (present * _on_ridges(rows, parts["mask"])).sum() >= FEWEST_MINUTIAE
    best = _best_first(rows, canvas.size_px / 2)
    arrays = {name: part.astype(jnp.uint8) for name, part in parts.items()}
    return arrays | {"minutiae": best, "present": best[:, 3] > 0, "usable": usable}


def _on_ridges(
    rows: Float[Array, "slots 5"], mask: Float[Array, "cells cells"]
) -> Bool[Array, " slots"]:
    """Marks the minutiae that `usable_canvas` counts: those whose nearest cell is in the mask."""
    cells = jnp.arange(len(mask), dtype=jnp.float32)
    x, y = ((rows[:, axis : axis + 1] + 0.5) / FIELD_CELL_PX - 0.5 for axis in (0, 1))
    column, row = (
        ((jnp.floor(at + 0.5) == cells) & (at >= 0) & (at <= len(mask) - 1)).astype(jnp.float32)
        for at in (x, y)
    )
    return (row @ mask * column).sum(1) > 0.5


def _best_first(rows: Float[Array, "slots 5"], middle: float) -> Float[Array, "most 4"]:
    """Chooses and orders the minutiae as `stack` does. ONNX cannot sort by two keys, so it counts.

    Two minutiae in one cell have the same confidence, so ties are common.
    """
    x, y, angle, _, confidence = jnp.split(rows, 5, axis=1)
    slot = jnp.arange(len(rows), dtype=jnp.float32)[:, None]
    ahead = slot > slot.T
    for key in ((x - middle) ** 2 + (y - middle) ** 2, -confidence):
        ahead = (key > key.T) | ((key == key.T) & ahead)
    chosen = (slot[:MOST_MINUTIAE] == ahead.astype(jnp.float32).sum(1)) & (confidence.T > 0)
    angle = jnp.where(angle < 2 * math.pi, angle, 0)
    return chosen.astype(jnp.float32) @ join(x, y, angle, confidence)
