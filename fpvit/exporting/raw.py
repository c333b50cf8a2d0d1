"""Turns a centred 500 ppi window into a canvas, with the part of the front end that fits a graph.

Resizing, the evening of contrast and the map are those of `make_canvas`. The outline of the print
is a simpler estimate, since finding it properly takes morphology.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from PIL import Image
from scipy import sparse

from fpvit.canvas.arrays import Arrays
from fpvit.canvas.canvas import BACKGROUND, GREY_PER_DEVIATION
from fpvit.canvas.settings import CanvasSettings
from fpvit.errors import InputError
from fpvit.front_ends.v1 import separable
from fpvit.front_ends.v1.drawing import even_out, smoothing_of
from fpvit.front_ends.v1.foreground import SMALLEST_AREA_PX
from fpvit.front_ends.v1.maps import canvas_map
from fpvit.inputs.sources import FEWEST_MINUTIAE
from fpvit.models.bundle import Model
from fpvit.networks.fused import Fused
from fpvit.networks.network import Network

_MAKES = {"image", "map"}
_CELL_PX = 2  # The outline is found at 250 ppi.
_INKED_SHARE = 0.35  # Ink has at least this share of the print's usual contrast.
# On the print, ink fills this share of a neighbourhood. A border or a pen stroke fills less.
_COVERED_SHARE = 0.55

Filter = Callable[[Array], Array]


def require_raw_is_possible(model: Model) -> None:
    """Refuses --raw for a model whose canvases this module cannot make."""
    if model.canvas.front_end != 1:
        raise InputError("--raw imitates front end 1, and this model uses another.")
    if model.canvas.image != "grey":
        raise InputError(
            "--raw cannot enhance ridges, and this model was trained on enhanced ones."
        )
    if not _can_feed(model.network):
        members = model.network.members if isinstance(model.network, Fused) else []
        able = [number for number, member in enumerate(members, 1) if _can_feed(member)]
        raise InputError(
            "--raw is for networks that see only the image and the minutiae map, and this model "
            "needs fpvit's ridge field too."
            + (
                f" Add --member {able[0]} for its ViT alone, which is less accurate."
                if able
                else ""
            )
        )


def _can_feed(network: Network) -> bool:
    return set(network.reads) <= _MAKES


def canvases_from_raw(inputs: Arrays, canvas: CanvasSettings) -> Arrays:
    """Makes canvases, with a flag `usable` so that empty captures do not match each other."""
    return jax.vmap(functools.partial(_one_canvas, canvas=canvas))(inputs)


def _one_canvas(inputs: Arrays, canvas: CanvasSettings) -> Arrays:
    grey = inputs["image"].astype(jnp.float32) / 255
    cover = find_cover(grey, canvas.size_px)
    usable = cover.sum() / canvas.scale**2 >= SMALLEST_AREA_PX
    arrays = {"image": draw_image(grey, cover, canvas), "usable": usable}
    if "minutiae" in inputs:
        x, y, degrees = jnp.unstack(inputs["minutiae"], axis=-1)
        x, y = ((px + 0.5) * canvas.scale - 0.5 for px in (x, y))
        rows = jnp.stack([x, y, degrees * (-math.pi / 180)], axis=-1)
        present = inputs["present"].astype(jnp.float32)
        arrays["map"] = jnp.round(255 * canvas_map(rows, present, canvas))
        arrays["usable"] &= present.sum() >= FEWEST_MINUTIAE
    return arrays


def draw_image(
    grey: Float[Array, "window window"], cover: Float[Array, "size size"], canvas: CanvasSettings
) -> Float[Array, "size size"]:
    """Resizes the window and normalises its contrast, as `make_canvas` does."""
    size = canvas.size_px
    small = _resize(canvas.window_px, size, Image.Resampling.LANCZOS)(grey)
    smooth = _separable(smoothing_of(canvas))
    shades = BACKGROUND + GREY_PER_DEVIATION * even_out(small, cover, smooth) * cover
    return jnp.clip(jnp.round(shades), 0, 255)


def find_cover(grey: Float[Array, "window window"], size: int) -> Float[Array, "size size"]:
    """Returns 1 where a broad area has contrast at the spacing of ridges, and 0 elsewhere."""
    cells = len(grey) // _CELL_PX

    def blur(values: Array, sigma_px: float) -> Array:
        return _separable(separable.smoothing(cells, sigma_px / _CELL_PX, 4, "reflect"))(values)

    small = _resize(len(grey), cells, Image.Resampling.LANCZOS)(grey)
    contrast = blur(jnp.abs(small - blur(small, 3.0)), 4.0)
    usual = (contrast**2).sum() / (contrast.sum() + 1e-6)
    inked = jnp.clip((contrast / (usual + 1e-4) - _INKED_SHARE) * 10 + 0.5, 0, 1)
    cover = jnp.clip((blur(inked, 10.0) - _COVERED_SHARE) * 10 + 0.5, 0, 1)
    return _resize(cells, size, Image.Resampling.BILINEAR)(cover)


def _resize(side: int, size: int, method: Image.Resampling) -> Filter:
    return _separable(separable.resampling(side, size, method))


def _separable(response: sparse.csr_array) -> Filter:
    matrix = response.toarray()
    return lambda values: jnp.matmul(matrix, values) @ matrix.T
