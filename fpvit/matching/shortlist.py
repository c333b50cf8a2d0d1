"""Shortlists gallery entries by upper bounds on their scores, from int8 copies of the vectors.

The copies take a quarter of the memory, and the length of each rounding error is kept. By the
Cauchy-Schwarz inequality, those lengths bound the error of a dot product. Exact scores of a few
entries can therefore prove that they are the best in the gallery.

No library takes its place on CPUs. In tests/benchmarks/shortlists.py, FAISS, USearch and SimSIMD
are all several times slower for a batch of probes, though FAISS and SimSIMD are faster for one.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from fpvit.base.mesh import ROWS, by_rows, pad_rows, replicated, round_up, rows_at_once
from fpvit.matching.codes import MOST_PROBES

_GROUP = 64
_LONGEST = 1.002  # A stored unit vector can be this long after rounding.
_FLOAT_ERROR = 1e-5
_PROBE_ROWS = (2, 16, MOST_PROBES)  # XLA's CPU product of a single int8 row is 16 times slower.


class Codes(NamedTuple):
    """Codes are vectors rounded to int8.

    Each group of consecutive vectors shares one scale, and the largest of their rounding errors.
    """

    values: Int[Array, "vectors width"]
    scales: Float[Array, " groups"]
    errors: Float[Array, " groups"]


class CodedBlock(NamedTuple):
    """A coded block holds int8 gallery entries, split across the devices. Padding has key -1."""

    codes: Codes
    keys: Int[Array, " entries"]


class Shortlist(NamedTuple):
    """A shortlist holds the entries that may score best for one probe, highest bound first.

    No entry that is left out scores above `rest`.
    """

    bounds: Float[np.ndarray, " entries"]
    keys: Int[np.ndarray, " entries"]
    rest: float


def coded_block_size(mesh: Mesh) -> int:
    """Returns the number of gallery entries in one coded block on these devices."""
    return round_up(rows_at_once(mesh, 16_384, 16_384), _GROUP * mesh.size)


def make_coded_block(vectors: np.ndarray, keys: np.ndarray, mesh: Mesh) -> CodedBlock:
    """Pads vectors and their keys to a whole block, and rounds them to int8 on the devices."""
    size = coded_block_size(mesh)
    padded = pad_rows(vectors, size), pad_rows(keys.astype(np.int32), size, -1)
    placed, placed_keys = jax.device_put(padded, by_rows(mesh))
    return CodedBlock(jax.block_until_ready(_encode(placed, _GROUP)), placed_keys)


def shortlists(
    probes: Float[np.ndarray, "probes width"], blocks: Iterable[CodedBlock], k: int, mesh: Mesh
) -> list[Shortlist]:
    """Makes each probe's shortlist from the `k` highest bounds in each device's part of a block."""
    k = min(k, coded_block_size(mesh) // mesh.size)
    rows = next(rows for rows in _PROBE_ROWS if rows >= len(probes))
    coded = _encode(jax.device_put(pad_rows(probes, rows), replicated(mesh)), 1)
    parts = []
    for block in blocks:
        parts.append(_best_bounds(coded, block, k, mesh))
        jax.block_until_ready(parts[-3:-2])  # A longer queue would hold streamed blocks in memory.
    bounds, keys = (
        np.concatenate(part)[:, : len(probes)].swapaxes(0, 1)
        for part in zip(*jax.device_get(parts), strict=True)
    )
    found = []
    for own, own_keys in zip(bounds, keys, strict=True):
        rest = own[:, -1].max()
        above = (own > rest) & (own_keys >= 0)
        order = np.argsort(-own[above])
        found.append(Shortlist(own[above][order], own_keys[above][order], float(rest)))
    return found


@functools.partial(jax.jit, static_argnums=1)
def _encode(vectors: Float[Array, "vectors width"], group: int) -> Codes:
    groups = vectors.reshape(-1, group, vectors.shape[1])
    scales = jnp.maximum(jnp.abs(groups).max((1, 2), keepdims=True), 1e-9) / 127
    values = jnp.rint(groups / scales)
    errors = jnp.linalg.norm(groups - values * scales, axis=2).max(1)
    return Codes(values.astype(jnp.int8).reshape(vectors.shape), scales.ravel(), errors)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _best_bounds(probes: Codes, block: CodedBlock, k: int, mesh: Mesh) -> tuple[Array, Array]:
    def on_one_device(probes: Codes, block: CodedBlock) -> tuple[Array, Array]:
        entries = block.codes

        def bounds_of(products: Array, groups: Array | slice) -> Array:
            own, theirs = probes.errors[:, None], entries.errors[groups]
            slack = _LONGEST * (own + theirs) + own * theirs + _FLOAT_ERROR
            return products * entries.scales[groups] * probes.scales[:, None] + slack

        rows = len(probes.values)
        # A CPU repacks the second factor of a product, so the small one goes second.
        products = jnp.inner(entries.values, probes.values, preferred_element_type=jnp.int32)
        products = products.reshape(-1, _GROUP, rows)
        # The k highest bounds lie in the k groups with the highest maxima, which are much quicker
        # to find.
        maxima = bounds_of(products.max(1).T, slice(None))
        chosen = jax.lax.top_k(maxima, min(k, maxima.shape[1]))[1]
        near = products.at[chosen, :, jnp.arange(rows)[:, None]].get(mode="promise_in_bounds")
        groups = chosen.repeat(_GROUP, 1)
        bounds, at = jax.lax.top_k(bounds_of(near.reshape(rows, -1), groups), k)
        places = jnp.take_along_axis(groups, at, 1) * _GROUP + at % _GROUP
        return bounds[None], block.keys[places][None]

    split = jax.P(ROWS)
    return jax.shard_map(on_one_device, mesh=mesh, in_specs=(jax.P(), split), out_specs=split)(
        probes, block
    )
