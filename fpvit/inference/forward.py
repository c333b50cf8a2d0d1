"""Runs a network on canvases, in batches of one fixed size that are split across the devices."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from fpvit.base.mesh import (
    by_rows,
    compiler_options,
    pad_rows,
    platform_of,
    replicated,
    rows_at_once,
)
from fpvit.base.resampling import method_for
from fpvit.networks.layers import unit
from fpvit.networks.network import Network
from fpvit.prints.canvas import Canvas, stack


def placed(network: Network, mesh: Mesh) -> Network:
    """Returns the network with its weights on the devices, so that later calls need no transfer."""
    graph, weights = nnx.split(network)
    return nnx.merge(graph, jax.device_put(weights, replicated(mesh)))


def batch_size_on(mesh: Mesh) -> int:
    """Returns the number of canvases that inference embeds at once on these devices."""
    return rows_at_once(mesh, on_cpu=8, on_each_accelerator=64)


def embed_each(
    network: Network, canvases: Iterable[Canvas | None], mesh: Mesh
) -> Iterator[Float[np.ndarray, " width"] | None]:
    """Yields the unit vector of each canvas in order, and None for a canvas that is None.

    Batches are padded, so one compiled program serves any number of prints.
    """
    batch_size = batch_size_on(mesh)
    graph, weights = nnx.split(network)
    weights = jax.device_put(weights, replicated(mesh))
    canvases = iter(canvases)
    while batch := list(itertools.islice(canvases, batch_size)):
        vectors: Iterator[np.ndarray] = iter([])
        if usable := [canvas for canvas in batch if canvas is not None]:
            padded = stack(usable, network.reads).apply(lambda part: pad_rows(part, batch_size))
            vectors = iter(
                np.array(_forward_on(mesh)(graph, weights, jax.device_put(padded, by_rows(mesh))))
            )
        yield from (None if canvas is None else next(vectors) for canvas in batch)


def embed_canvases(
    network: Network, canvases: Iterable[Canvas], mesh: Mesh
) -> Float[np.ndarray, "prints width"]:
    """Returns a matrix with the unit vector of each canvas as a row."""
    return np.fromiter(
        embed_each(network, canvases, mesh), np.dtype((np.float32, (network.width,)))
    )


def unit_vectors(network: Network, canvases: Canvas) -> Float[Array, "batch width"]:
    """Runs a network on one batch at full precision, and scales its outputs to unit length."""
    # The default precision of TPUs and GPUs would move scores against stored thresholds.
    with jax.default_matmul_precision("highest"):
        return unit(network(canvases))


@functools.cache
def _forward_on(mesh: Mesh) -> Any:
    def _forward(graph: nnx.GraphDef[Network], weights: nnx.State, canvases: Canvas) -> Array:
        network = nnx.merge(graph, weights)
        network.set_attributes(resample_by=method_for(platform_of(mesh)), raise_if_not_found=False)
        return unit_vectors(network, canvases)

    return jax.jit(_forward, static_argnums=0, compiler_options=compiler_options(mesh))
