"""Ranks each probe's mate, the gallery print of the same finger, among that probe's scores."""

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

    `mates` holds the position of each probe's mate in the gallery.
    """
    xp = scores.__array_namespace__()
    others = mates[:, None] != xp.arange(scores.shape[1])
    mate_score = xp.take_along_axis(scores, mates[:, None], axis=1)
    return Standing(
        mate_score[:, 0],
        xp.sum(others & (scores >= mate_score), axis=1),
        xp.max(xp.where(others & on_watchlist, scores, -xp.inf), axis=1),
    )


def search_embeddings(
    embeddings: Float[np.ndarray, "prints width"],
    probes: Int[np.ndarray, " probes"],
    gallery: Int[np.ndarray, " gallery"],
    mates: Int[np.ndarray, " probes"],
    on_watchlist: Bool[np.ndarray, " gallery"],
    mesh: Mesh,
) -> Standing:
    """Searches the gallery for each probe, in blocks of probes that are split across the devices.

    `probes` and `gallery` are row numbers in `embeddings`, and `mates` are positions in `gallery`.
    """
    per_device = max(8, _SCORES_PER_DEVICE // len(gallery))
    block = min(per_device * mesh.size, round_up(len(probes), mesh.size))
    enrolled = put((embeddings[gallery], on_watchlist), replicated(mesh))
    parts = []
    for start in range(0, len(probes), block):
        rows = (embeddings[probes[start : start + block]], mates[start : start + block])
        padded = put([pad_rows(array, block) for array in rows], by_rows(mesh))
        parts.append(fetch(_search_block(*padded, *enrolled)))
    return Standing(*(np.concatenate(part)[: len(probes)] for part in zip(*parts, strict=True)))


@jax.jit
def _search_block(probes: Array, mates: Array, gallery: Array, on_watchlist: Array) -> Standing:
    # A print that failed is a row of NaN.
    scores = jax.numpy.nan_to_num(cosine_scores(probes, gallery), nan=-np.inf, neginf=-np.inf)
    return standing(scores, mates, on_watchlist)
