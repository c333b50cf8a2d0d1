"""Ranks each probe's mate, the gallery print of the same finger, among that probe's scores."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from fpvit.matching.scores import cosine_scores
from fpvit.parallel.mesh import by_rows, fetch, pad_rows, put, replicated, round_up

_SCORES_PER_DEVICE = 1 << 22


class Standing(NamedTuple):
    """This tuple holds the outcome of a search, with one entry for each probe in each array.

    The watchlist is the part of the gallery that open-set search uses.
    """

    mate_score: Any
    rivals: Any  # This counts the other gallery entries that score at least as high as the mate.
    best_other_on_watchlist: Any


def standing(scores: Any, mates: Any, on_watchlist: Any) -> Standing:
    """Reduces a probes x gallery matrix of scores to a `Standing`, in NumPy or JAX.

    `mates` holds the position of each probe's mate in the gallery, or -1 if it has none.
    """
    xp = scores.__array_namespace__()
    others = mates[:, None] != xp.arange(scores.shape[1])
    mate_score = xp.take_along_axis(scores, mates[:, None], axis=1)
    return Standing(
        mate_score[:, 0],
        xp.sum(others & (scores >= mate_score), axis=1),
        xp.max(xp.where(others & on_watchlist, scores, -xp.inf), axis=1),
    )


def best_of_layers(scores: Any, layers: tuple[int, ...]) -> Any:
    """Reduces scores against several prints of each finger to the best for each finger.

    The columns come in layers of these sizes. Layer k has print k of each finger that has so many,
    and the fingers with the most prints come first. That needs no scatter.
    """
    if not layers:
        return scores
    xp, best, start = scores.__array_namespace__(), scores[:, : layers[0]], layers[0]
    for size in layers[1:]:
        better = xp.maximum(best[:, :size], scores[:, start : start + size])
        best, start = xp.concat([better, best[:, size:]], axis=1), start + size
    return best


def search_embeddings(
    embeddings: Float[np.ndarray, "prints width"],
    probes: Int[np.ndarray, " probes"],
    gallery: Int[np.ndarray, " gallery"],
    mates: Int[np.ndarray, " probes"],
    on_watchlist: Bool[np.ndarray, " gallery"],
    mesh: Mesh,
    layers: tuple[int, ...] = (),
    bits: bool = False,
) -> Standing:
    """Searches the gallery for each probe, in blocks of probes that are split across the devices.

    `probes` and `gallery` are row numbers in `embeddings`, and `mates` are positions in `gallery`.
    `layers` is as for `best_of_layers`, and `bits` as for `cosine_scores`.
    """
    most = max(8, _SCORES_PER_DEVICE // len(gallery)) * mesh.size
    # Blocks of equal size leave the least padding.
    block = round_up(math.ceil(len(probes) / math.ceil(len(probes) / most)), mesh.size)
    enrolled = put((embeddings[gallery], on_watchlist), replicated(mesh))
    parts = []
    for start in range(0, len(probes), block):
        rows = (embeddings[probes[start : start + block]], mates[start : start + block])
        padded = put([pad_rows(array, block) for array in rows], by_rows(mesh))
        parts.append(fetch(_search_block(*padded, *enrolled, layers, bits)))
    return Standing(*(np.concatenate(part)[: len(probes)] for part in zip(*parts, strict=True)))


@functools.partial(jax.jit, static_argnames=("layers", "bits"))
def _search_block(
    probes: Array,
    mates: Array,
    gallery: Array,
    on_watchlist: Array,
    layers: tuple[int, ...],
    bits: bool,
) -> Standing:
    # A print that failed is a row of NaN.
    scores = jax.numpy.fmax(cosine_scores(probes, gallery, bits), -np.inf)
    return standing(best_of_layers(scores, layers), mates, on_watchlist)
