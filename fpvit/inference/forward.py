"""Canvases to unit vectors, in batches of one fixed size split across the devices."""

import functools
import itertools
from collections.abc import Iterable

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from fpvit.models.vit import ViT, unit
from fpvit.parallel.mesh import by_rows, on_accelerator, pad_rows, replicated


def embed_canvases(
    network: ViT, canvases: Iterable[tuple[np.ndarray, np.ndarray]], count: int, mesh: Mesh
) -> Float[np.ndarray, "prints width"]:
    """Embeds up to `count` pairs of image and map.

    The last batch is padded, so one compiled program serves every print, whatever comes with it.
    """
    batch_size = mesh.size * (64 if on_accelerator(mesh) else 8)
    graph, weights = nnx.split(network)
    weights = jax.device_put(weights, replicated(mesh))
    embeddings = np.empty((count, network.config.width), np.float32)
    canvases, done = iter(canvases), 0
    while batch := list(itertools.islice(canvases, batch_size)):
        arrays = [pad_rows(np.stack(part), batch_size) for part in zip(*batch, strict=True)]
        vectors = _forward(graph, weights, *jax.device_put(arrays, by_rows(mesh)))
        embeddings[done : done + len(batch)] = np.asarray(vectors)[: len(batch)]
        done += len(batch)
    return embeddings[:done]


@functools.partial(jax.jit, static_argnums=0)
def _forward(graph: nnx.GraphDef[ViT], weights: nnx.State, images: Array, maps: Array) -> Array:
    return unit(nnx.merge(graph, weights)(images, maps))
