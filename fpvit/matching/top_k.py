"""Finds the exact best scores of probes in a gallery that is read one block at a time."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from fpvit.matching.code_scan import MOST_PROBES
from fpvit.matching.scores import cosine_scores
from fpvit.parallel.mesh import ROWS, by_rows, pad_rows, replicated, rows_at_once

_FEW_PROBES = 8
_FEWEST_KEPT = 16


class Block(NamedTuple):
    """A block holds gallery entries, split across the devices. Padding has the key -1."""

    vectors: Float[Array, "entries width"]
    keys: Int[Array, " entries"]


class Best(NamedTuple):
    """This tuple holds the best scores of each probe, highest first, and their gallery keys.

    If the gallery has too few entries, the remaining scores are minus infinity and their keys -1.
    """

    scores: Float[np.ndarray, "probes k"]
    keys: Int[np.ndarray, "probes k"]


def block_size(mesh: Mesh) -> int:
    """Returns the number of gallery entries in one block on these devices."""
    return rows_at_once(mesh, on_cpu=4096, on_each_accelerator=16_384)


def make_block(vectors: np.ndarray, keys: np.ndarray, mesh: Mesh) -> Block:
    """Pads vectors and their keys to a whole block, and places it on the devices."""
    size = block_size(mesh)
    padded = Block(pad_rows(vectors, size), pad_rows(keys.astype(np.int32), size, -1))  # type: ignore[arg-type]
    return jax.device_put(padded, by_rows(mesh))


def top_k(
    probes: Float[np.ndarray, "probes width"], blocks: Iterable[Block], k: int, mesh: Mesh
) -> Best:
    """Finds the `k` best gallery entries for each probe.

    Keys must ascend through the blocks, and among equal scores the lower key comes first. Each
    device keeps the best of its own entries, so nothing passes between devices until the end.
    Shapes are rounded up, so that few programs are compiled.
    """
    rows = _FEW_PROBES if len(probes) <= _FEW_PROBES else MOST_PROBES
    shape = (mesh.size, rows, max(_FEWEST_KEPT, 1 << (k - 1).bit_length()))
    empty = np.full(shape, -np.inf, np.float32), np.full(shape, -1, np.int32)
    best = jax.device_put(empty, by_rows(mesh))
    padded = jax.device_put(pad_rows(probes, rows), replicated(mesh))
    for block in blocks:
        # One block is scored while the next is read. Without this wait, queued blocks would fill
        # the memory.
        best = _merge(jax.block_until_ready(best), padded, block, mesh)
    scores, keys = (np.concatenate(part, axis=1)[: len(probes)] for part in jax.device_get(best))
    order = np.lexsort((keys, -scores))[:, :k]
    return Best(np.take_along_axis(scores, order, 1), np.take_along_axis(keys, order, 1))


@functools.partial(jax.jit, static_argnums=3)
def _merge(
    best: tuple[Array, Array], probes: Array, block: Block, mesh: Mesh
) -> tuple[Array, Array]:
    """Scores one block, and merges the scores into the best that each device has so far."""

    def on_one_device(
        best: tuple[Array, Array], probes: Array, block: Block
    ) -> tuple[Array, Array]:
        (scores,), (keys,) = best
        k = scores.shape[1]
        new = jnp.where(block.keys >= 0, cosine_scores(probes, block.vectors), -jnp.inf)
        scores, chosen = jax.lax.top_k(jnp.concatenate([scores, new], axis=1), k)
        earlier = jnp.take_along_axis(keys, jnp.minimum(chosen, k - 1), axis=1)
        return scores[None], jnp.where(chosen < k, earlier, block.keys[chosen - k])[None]

    split = jax.P(ROWS)
    return jax.shard_map(
        on_one_device, mesh=mesh, in_specs=(split, jax.P(), split), out_specs=split
    )(best, probes, block)
