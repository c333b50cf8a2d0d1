"""Finds the patches that a ViT's embedding draws on, by attention rollout (arXiv 2005.00928)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from fpvit.canvas.arrays import Arrays, Parts, stack
from fpvit.networks.fused import Fused
from fpvit.networks.network import Network
from fpvit.networks.vit import ViT


def vit_in(network: Network) -> ViT | None:
    """Returns the network if it is a ViT, or the first ViT among its members, or else None."""
    if isinstance(network, Fused):
        return next(filter(None, map(vit_in, network.members)), None)
    return network if isinstance(network, ViT) else None


def attention_map(vit: ViT, canvas: Parts) -> Float[np.ndarray, "size size"]:
    """Returns an image in which each pixel holds its patch's share of the attention.

    The shares of all patches sum to 1.
    """
    shares = np.asarray(_rollout(*nnx.split(vit), stack([canvas], vit.reads)))
    side, patch = round(len(shares) ** 0.5), vit.config.patch_px
    pixels = np.kron(shares.reshape(side, side), np.ones((patch, patch), np.float32))
    return np.pad(pixels, vit.config.border_px)


@functools.partial(jax.jit, static_argnums=0)
def _rollout(graph: nnx.GraphDef[ViT], weights: nnx.State, canvases: Arrays) -> Array:
    vit = nnx.merge(graph, weights)
    tokens = vit.tokens(canvases)
    flow = jnp.eye(tokens.shape[1])
    for block in vit.blocks:
        # Half of a token passes around the attention, and the heads count alike.
        flow = (flow + block.weights(tokens)[0].mean(0) @ flow) / 2
        tokens = block(tokens)
    shares = flow[0, 1:] if vit.config.pool == "class" else flow[1:, 1:].mean(0)
    return shares / shares.sum()
