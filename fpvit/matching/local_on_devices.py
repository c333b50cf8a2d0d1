"""Runs the local matcher over many prints, in blocks of a few shapes split across the devices."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from fpvit.base.mesh import (
    ROWS,
    by_rows,
    fetch,
    on_accelerator,
    pad_rows,
    platform_of,
    put,
    register_pytree,
    replicated,
    rows_at_once,
)
from fpvit.base.resampling import Method, method_for
from fpvit.base.terminal import progress
from fpvit.matching.features import MOST_USED, LocalFeatures
from fpvit.matching.local import Descriptors, descriptors, score_block
from fpvit.prints.canvas import Canvas

register_pytree(Canvas)

# Work grows with the square of the slots, and each of these sizes is compiled once.
_SLOTS = (48, 64, MOST_USED)
_CPU_BLOCK, _ACCELERATOR_BLOCK = 8, 64
_BLOCKS_KEPT = 32  # Descriptors are 30 times the size of features, so only some are held.


def match(
    probes: LocalFeatures, gallery: LocalFeatures, mesh: Mesh
) -> Float[np.ndarray, "probes gallery"]:
    """Scores each probe against each entry of a gallery or a shortlist."""
    scores = np.empty((len(probes), len(gallery)), np.float32)
    for rows, columns, block in _blocks(probes, gallery, mesh):
        scores[np.ix_(rows, columns)] = block
    return scores


def match_all(features: LocalFeatures, mesh: Mesh) -> Float[np.ndarray, "prints prints"]:
    """Scores every pair of prints once, and returns the symmetric matrix of scores."""
    count = len(features)
    scores = np.empty((count, count), np.float32)
    with progress("match", count * (count + 1) // 2, "pair") as bar:
        rank = np.argsort(_by_size(features))
        for rows, columns, block in _blocks(features, None, mesh):
            row, column = np.nonzero(rank[rows, None] >= rank[columns])
            scores[rows[row], columns[column]] = block[row, column]
            scores[columns[column], rows[row]] = block[row, column]
            bar.update(len(row))
    return scores


def compile_for_one_probe(example: LocalFeatures, mesh: Mesh) -> None:
    """Compiles every program that `match` may need for one probe with the canvas of `example`."""
    present = np.arange(MOST_USED) < np.array(_SLOTS)[:, None, None]
    first = example.canvases.rows(slice(1))
    sizes = [replace(example, canvases=replace(first, present=one)) for one in present]
    for probe, gallery in itertools.product(sizes, sizes):
        match(probe, gallery, mesh)


def _by_size(features: LocalFeatures) -> np.ndarray:
    """Orders the prints by their number of minutiae, so that a block needs little padding."""
    return np.argsort(features.canvases.present.sum(1), kind="stable")


def _blocks(
    probes: LocalFeatures, gallery: LocalFeatures | None, mesh: Mesh
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields the probe positions, the gallery positions and the scores of each block.

    With no gallery, the probes are scored against each other. They are then ordered by their number
    of minutiae, and only the blocks up to the diagonal are computed.
    """
    width = _ACCELERATOR_BLOCK if on_accelerator(mesh) else _CPU_BLOCK
    # There are only two heights, so that a new number of probes needs no new program.
    height = mesh.size if len(probes) <= mesh.size else rows_at_once(mesh, width, width)
    triangle, gallery = gallery is None, probes if gallery is None else gallery
    row_order, column_order = _by_size(probes), _by_size(gallery)
    for first in range(0, len(gallery), width * _BLOCKS_KEPT):
        starts = range(first, min(first + width * _BLOCKS_KEPT, len(gallery)), width)
        groups = {start: column_order[start : start + width] for start in starts}
        held = {s: _described(gallery[g], width, replicated(mesh)) for s, g in groups.items()}
        for top in range(first // height * height if triangle else 0, len(probes), height):
            rows = row_order[top : top + height]
            described = _described(probes[rows], height, by_rows(mesh))
            wanted = [start for start in starts if not triangle or start < top + height]
            blocks = [_score(described, held[start], mesh) for start in wanted]
            for start, block in zip(wanted, fetch(blocks), strict=True):
                yield rows, groups[start], block[: len(rows), : len(groups[start])]


def _described(features: LocalFeatures, rows: int, sharding: jax.NamedSharding) -> Descriptors:
    """Computes the descriptors of a block, padded to `rows` and to the fewest slots that fit."""
    block = features.canvases
    slots = next(size for size in _SLOTS if size >= block.present.sum(1).max())
    block = replace(block, minutiae=block.minutiae[:, :slots], present=block.present[:, :slots])
    block = block.apply(lambda part: pad_rows(part, rows))
    resampling = method_for(platform_of(sharding.mesh))
    return _describe(put(block, sharding), features.scale, resampling, features.flow_weight)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _describe(
    block: Canvas, scale: float, resampling: Method = "gather", flow_weight: float = 1.0
) -> Descriptors:
    return jax.vmap(lambda canvas: descriptors(canvas, scale, resampling, flow_weight))(block)


@functools.partial(jax.jit, static_argnums=2)
def _score(probes: Descriptors, gallery: Descriptors, mesh: Mesh) -> Float[Array, "rows columns"]:
    def on_one_device(probes: Descriptors, gallery: Descriptors) -> Array:
        # One probe at a time keeps a CPU's work in its cache.
        together = len(probes.found) if on_accelerator(mesh) else None
        return jax.lax.map(lambda probe: score_block(probe, gallery), probes, batch_size=together)

    rows, whole = jax.P(ROWS), jax.P()
    return jax.shard_map(on_one_device, mesh=mesh, in_specs=(rows, whole), out_specs=rows)(
        probes, gallery
    )
