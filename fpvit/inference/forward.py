"""Canvases to unit vectors, in batches of one fixed size split across the devices."""

import functools
import itertools
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from fpvit.canvas.arrays import Arrays, Parts, stack
from fpvit.models.network import Network, unit
from fpvit.parallel.mesh import by_rows, on_accelerator, pad_rows, replicated


def placed(network: Network, mesh: Mesh) -> Network:
    """With its weights on the devices, so that each later call finds them there."""
    graph, weights = nnx.split(network)
    return nnx.merge(graph, jax.device_put(weights, replicated(mesh)))


def embed_each(
    network: Network, canvases: Iterable[Parts], mesh: Mesh
) -> Iterator[Float[np.ndarray, " width"]]:
    """The last batch is padded, so one compiled program serves any number of prints."""
    batch_size = mesh.size * (64 if on_accelerator(mesh) else 8)
    graph, weights = nnx.split(network)
    weights = jax.device_put(weights, replicated(mesh))
    canvases = iter(canvases)
    while batch := list(itertools.islice(canvases, batch_size)):
        arrays = {name: pad_rows(a, batch_size) for name, a in stack(batch, network.reads).items()}
        vectors = _forward(graph, weights, jax.device_put(arrays, by_rows(mesh)))
        yield from np.array(vectors)[: len(batch)]


def embed_canvases(
    network: Network, canvases: Iterable[Parts], mesh: Mesh
) -> Float[np.ndarray, "prints width"]:
    return np.fromiter(
        embed_each(network, canvases, mesh), np.dtype((np.float32, (network.width,)))
    )


def unit_vectors(network: Network, canvases: Arrays) -> Float[Array, "batch width"]:
    # The default precision of TPUs and GPUs would move scores against stored thresholds.
    with jax.default_matmul_precision("highest"):
        return unit(network(canvases))


@functools.partial(jax.jit, static_argnums=0)
def _forward(graph: nnx.GraphDef[Network], weights: nnx.State, canvases: Arrays) -> Array:
    return unit_vectors(nnx.merge(graph, weights), canvases)
