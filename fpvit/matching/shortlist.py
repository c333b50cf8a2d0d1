"""Upper bounds on the best scores in a gallery, from an int8 copy of a quarter of its size.

Each vector keeps the length of its rounding error. By Cauchy and Schwarz, a product of two is off
by no more than their two errors, so exact scores of a few entries can prove that they are the best.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from fpvit.matching.top_k import MOST_PROBES
from fpvit.parallel.mesh import ROWS, by_rows, on_accelerator, pad_rows, replicated

_GROUP = 64
_LONGEST = 1.002  # Of a stored "unit" vector.
_FLOAT_ERROR = 1e-5
_PROBE_ROWS = (2, 16, MOST_PROBES)  # XLA's CPU product of a single int8 row is 16 times slower.


class Codes(NamedTuple):
    values: Int[Array, "vectors width"]
    scales: Float[Array, " vectors"]
    errors: Float[Array, " vectors"]


class CodedBlock(NamedTuple):
    """Entries of a gallery, split across the devices. Padding has the key -1."""

    codes: Codes
    keys: Int[Array, " entries"]


class Shortlist(NamedTuple):
    """For one probe, greatest bound first. No entry that is left out scores above `rest`."""

    bounds: Float[np.ndarray, " entries"]
    keys: Int[np.ndarray, " entries"]
    rest: float


def coded_block_size(mesh: Mesh) -> int:
    each = 65_536 if on_accelerator(mesh) else 16_384 // mesh.size // _GROUP * _GROUP
    return mesh.size * max(each, _GROUP)


def make_coded_block(vectors: np.ndarray, keys: np.ndarray, mesh: Mesh) -> CodedBlock:
    size = coded_block_size(mesh)
    padded = pad_rows(vectors, size), pad_rows(keys.astype(np.int32), size, -1)
    placed, placed_keys = jax.device_put(padded, by_rows(mesh))
    return CodedBlock(jax.block_until_ready(_encode(placed)), placed_keys)


def shortlists(
    probes: Float[np.ndarray, "probes width"], blocks: Iterable[CodedBlock], k: int, mesh: Mesh
) -> list[Shortlist]:
    """Of the `k` greatest bounds in each device's part of each block."""
    k = min(k, coded_block_size(mesh) // mesh.size)
    rows = next(rows for rows in _PROBE_ROWS if rows >= len(probes))
    coded = _encode(jax.device_put(pad_rows(probes, rows), replicated(mesh)))
    parts = []
    for block in blocks:
        parts.append(_greatest(coded, block, k, mesh))
        jax.block_until_ready(parts[-3:-2])  # A longer queue would hold streamed blocks in memory.
    bounds, keys = (
        np.concatenate(part)[:, : len(probes)].swapaxes(0, 1)
        for part in zip(*jax.device_get(parts), strict=True)
    )
    found = []
    for own, own_keys in zip(bounds, keys, strict=True):
        rest = own[:, -1].max()
        above = own > rest
        order = np.argsort(-own[above])
        found.append(Shortlist(own[above][order], own_keys[above][order], float(rest)))
    return found


@jax.jit
def _encode(vectors: Float[Array, "vectors width"]) -> Codes:
    scales = jnp.maximum(jnp.abs(vectors).max(1, keepdims=True), 1e-9) / 127
    values = jnp.rint(vectors / scales)
    errors = jnp.linalg.norm(vectors - values * scales, axis=1)
    return Codes(values.astype(jnp.int8), scales[:, 0], errors)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _greatest(probes: Codes, block: CodedBlock, k: int, mesh: Mesh) -> tuple[Array, Array]:
    def on_one_device(probes: Codes, block: CodedBlock) -> tuple[Array, Array]:
        entries, scales, errors = block.codes, probes.scales[:, None], probes.errors[:, None]
        products = jnp.einsum(
            "id,jd->ij", probes.values, entries.values, preferred_element_type=jnp.int32
        )
        slack = jnp.where(block.keys >= 0, entries.errors, -jnp.inf) * (_LONGEST + errors)
        bounds = products * entries.scales * scales + slack
        # The k greatest lie in the k groups with the greatest maxima, which are far quicker found.
        groups = bounds.reshape(len(bounds), -1, _GROUP)
        chosen = jax.lax.top_k(groups.max(2), min(k, groups.shape[1]))[1]
        near = jnp.take_along_axis(groups, chosen[..., None], 1, mode="promise_in_bounds")
        bounds, at = jax.lax.top_k(near.reshape(len(near), -1), k)
        places = jnp.take_along_axis(chosen, at // _GROUP, 1) * _GROUP + at % _GROUP
        return (bounds + _LONGEST * errors + _FLOAT_ERROR)[None], block.keys[places][None]

    split = jax.P(ROWS)
    return jax.shard_map(on_one_device, mesh=mesh, in_specs=(jax.P(), split), out_specs=split)(
        probes, block
    )
