"""Canvases to unit vectors, in batches of one fixed size split across the devices."""

import functools
import itertools
from collections.abc import Iterable

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from fpvit.canvas.arrays import Arrays, Parts, stack
from fpvit.models.network import Network, unit
from fpvit.parallel.mesh import by_rows, on_accelerator, pad_rows, replicated


def embed_canvases(
    network: Network, canvases: Iterable[Parts], count: int, mesh: Mesh
) -> Float[np.ndarray, "prints width"]:
    """Embeds up to `count` canvases.

    The last batch is padded, so one compiled program serves every print, whatever comes with it.
    """
    batch_size = mesh.size * (64 if on_accelerator(mesh) else 8)
    graph, weights = nnx.split(network)
    weights = jax.device_put(weights, replicated(mesh))
    embeddings = np.empty((count, network.width), np.float32)
    canvases, done = iter(canvases), 0
    while batch := list(itertools.islice(canvases, batch_size)):
        arrays = {name: pad_rows(a, batch_size) for name, a in stack(batch, network.reads).items()}
        vectors = _forward(graph, weights, jax.device_put(arrays, by_rows(mesh)))
        embeddings[done : done + len(batch)] = np.asarray(vectors)[: len(batch)]
        done += len(batch)
    return embeddings[:done]


@functools.partial(jax.jit, static_argnums=0)
def _forward(graph: nnx.GraphDef[Network], weights: nnx.State, canvases: Arrays) -> Array:
    # The default precision of TPUs and GPUs would move scores against stored thresholds.
    with jax.default_matmul_precision("highest"):
        return unit(nnx.merge(graph, weights)(canvases))
