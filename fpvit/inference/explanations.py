"""Finds what a score rests on: saliency, attention, and the minutiae that two prints share."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from fpvit.base.terminal import progress
from fpvit.front_ends.sources import Outcome
from fpvit.inference.extraction import extract_from_canvases
from fpvit.inference.model_files import BaseModel
from fpvit.inference.scoring import collect
from fpvit.matching.features import LocalFeatures
from fpvit.matching.local import Descriptors, candidates, descriptors
from fpvit.matching.matcher import EMBEDDING
from fpvit.networks.network import Network
from fpvit.networks.table import Fused
from fpvit.networks.vit import ViT
from fpvit.prints.canvas import BACKGROUND, FIELD_CELL_PX, Canvas, CanvasSettings, canvas_map, stack

_STEPS = 14  # A side of the canvas has this many steps. The hidden square is two steps wide.
USED = 0.8  # `share_used` looks for the area that holds this part of the saliency.
_LEAST_SUPPORT = 0.15  # Two minutiae agree if they have this share of the best pair's support.
_FEWEST_SLOTS = 8  # Two such prints have as many pairs of minutiae as the matcher has candidates.
_DESCRIBED = 512  # Descriptors are large, so only those of so many prints are held.


def vit_in(network: Network) -> ViT | None:
    """Returns the network if it is a ViT, or the first ViT among its members, or else None."""
    if isinstance(network, Fused):
        return next(filter(None, map(vit_in, network.members)), None)
    return network if isinstance(network, ViT) else None


def attention_map(vit: ViT, canvas: Canvas) -> Float[np.ndarray, "size size"]:
    """Returns an image in which each pixel holds its patch's share of the attention.

    The shares come from attention rollout (arXiv 2005.00928), and sum to 1.
    """
    shares = np.asarray(_rollout(*nnx.split(vit), stack([canvas], vit.reads)))
    side, patch = round(len(shares) ** 0.5), vit.config.patch_px
    pixels = np.kron(shares.reshape(side, side), np.ones((patch, patch), np.float32))
    return np.pad(pixels, vit.config.border_px)


@functools.partial(jax.jit, static_argnums=0)
def _rollout(graph: nnx.GraphDef[ViT], weights: nnx.State, canvases: Canvas) -> Array:
    vit = nnx.merge(graph, weights)
    tokens = vit.tokens(canvases)
    flow = jnp.eye(tokens.shape[1])
    for block in vit.blocks:
        # Half of a token passes around the attention, and the heads count alike.
        flow = (flow + block.weights(tokens)[0].mean(0) @ flow) / 2
        tokens = block(tokens)
    shares = flow[0, 1:] if vit.config.pool == "class" else flow[1:, 1:].mean(0)
    return shares / shares.sum()


def occlusion_saliency(
    model: BaseModel, canvas: Canvas, coarse: bool = False
) -> Float[np.ndarray, "size size"]:
    """Returns for each pixel the mean fall of the cosine when a square around it is hidden.

    Unlike a gradient, this means the same for pixels, maps and lists of minutiae. A `coarse` map
    hides only squares that have ridges and do not overlap, which is about a sixth of the work.
    """
    size = model.canvas.size_px
    edges = np.unique(np.linspace(0, size // FIELD_CELL_PX, _STEPS + 1).round().astype(int))
    starts = range(0, len(edges) - 2, 2 if coarse else 1)
    spans = [slice(*FIELD_CELL_PX * edges[[i, i + 2]]) for i in starts]
    squares = list(itertools.product(spans, spans))
    if coarse:
        squares = [square for square in squares if canvas.mask[_cells_of(*square)].any()]
    hidden = (_hide(canvas, *square, model) for square in squares)
    variants = (Outcome("", one) for one in itertools.chain([canvas], hidden))
    templates = extract_from_canvases(model, variants)
    whole, *others = collect(templates, model.identity, EMBEDDING).all_embeddings()
    total, count = np.zeros((size, size)), np.zeros((size, size))
    for square, vector in zip(squares, others, strict=True):
        total[square] += ((vector - whole) ** 2).sum() / 2
        count[square] += 1
    return total / count.clip(1)


def share_used(saliency: Float[np.ndarray, "size size"], canvas: Canvas) -> float:
    """Returns the smallest share of the print's area that holds `USED` of its saliency.

    That is `USED` itself for a model that rests on all of the print evenly.
    """
    on_print = np.kron(canvas.mask, np.ones((FIELD_CELL_PX, FIELD_CELL_PX))) > 0
    held = np.cumsum(np.sort(saliency[on_print])[::-1], dtype=np.float64)
    return float(np.searchsorted(held, USED * held[-1]) + 1) / len(held)


def _cells_of(*spans: slice) -> tuple[slice, ...]:
    return tuple(slice(s.start // FIELD_CELL_PX, s.stop // FIELD_CELL_PX) for s in spans)


def _hide(canvas: Canvas, rows: slice, columns: slice, model: BaseModel) -> Canvas:
    """Changes a canvas as if one square of the finger had not touched the sensor."""
    mask, field = np.array(canvas.mask), np.array(canvas.ridge_field)
    cells = _cells_of(rows, columns)
    mask[cells] = field[cells] = 0
    x, y = canvas.minutiae[:, :2].T + 0.5
    inside = (columns.start <= x) & (x < columns.stop) & (rows.start <= y) & (y < rows.stop)
    kept = canvas.minutiae[~inside]
    hidden = Canvas(mask=mask, ridge_field=field, minutiae=kept)
    if "image" in model.network.reads:
        hidden |= {"image": np.array(canvas.image)}
        hidden.image[rows, columns] = BACKGROUND
    if "map" in model.network.reads:
        heat = canvas_map(kept, np.ones(len(kept), np.float32), model.canvas)
        hidden |= {"map": np.rint(255 * heat).astype(np.uint8)}
    return hidden


def agreeing_minutiae(
    canvases: Mapping[int, Canvas], settings: CanvasSettings, pairs: Sequence[tuple[int, int]]
) -> Iterator[Int[np.ndarray, "partners 2"]]:
    """Yields, for each pair of canvases, the minutiae that account for the local matcher's score.

    A row holds a minutia of the first canvas and its partner in the second, each as its place in
    `used_minutiae`. The pairs that agree best come first, and no minutia has two partners.
    """

    @functools.lru_cache(_DESCRIBED)
    def described(key: int) -> Descriptors:
        one = LocalFeatures.of([canvases[key]], settings).canvases.rows(0)
        slots = max(_FEWEST_SLOTS, one.present.sum())
        cut = replace(one, minutiae=one.minutiae[:slots], present=one.present[:slots])
        return descriptors(cut, settings.scale)

    for first, second in progress("pair minutiae", len(pairs), "pair", pairs):
        batch = Descriptors._make(np.asarray(part)[None] for part in described(second))
        (ours,), (theirs,), (support,) = candidates(described(first), batch)
        partners: dict[int, int] = {}
        for index in np.argsort(-support)[: (support > _LEAST_SUPPORT * support.max()).sum()]:
            if int(theirs[index]) not in partners.values():
                partners.setdefault(int(ours[index]), int(theirs[index]))
        yield np.array([*partners.items()], int).reshape(-1, 2)
