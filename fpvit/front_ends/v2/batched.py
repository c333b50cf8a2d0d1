"""Holds front end 2 as a Flax module, and runs it on batches that are split across devices."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from fpvit.base.mesh import (
    by_rows,
    compiler_options,
    local_mesh,
    register_pytree,
    replicated,
    round_up,
    rows_at_once,
)
from fpvit.front_ends.interface import Batches
from fpvit.front_ends.v2.findings import Assessment, Findings, assess, complete
from fpvit.front_ends.v2.grids import LARGEST_STRIDE, Grid
from fpvit.front_ends.v2.operations import Layer, Weights, packaged_weights
from fpvit.front_ends.v2.single_print import AnalysedPrint, Rescaled, analysed, rescaled
from fpvit.front_ends.v2.window import draw_ridges
from fpvit.prints.canvas import Canvas, CanvasSettings
from fpvit.prints.scans import MAX_SIDE_PX

register_pytree(Canvas)

# An image is padded to the smallest of these squares that holds it. Each is compiled once.
SIDES_PX = (512, 800, 1280, round_up(MAX_SIDE_PX, LARGEST_STRIDE))
_PIXELS_ON_EACH_ACCELERATOR = 16 * 512 * 512
LAYER_SCOPE = "front_end_layer"  # An export finds the learnt convolutions by this name.


class FrontEndNetwork(nnx.Module):
    """Provides the `Operations` of the stages in JAX, with one convolution for each layer."""

    def __init__(self, weights: Weights) -> None:
        names = sorted({key.partition(".")[0] for key in weights})
        self.kernels = nnx.Dict({n: nnx.Param(jnp.asarray(weights[f"{n}.kernel"])) for n in names})
        self.biases = nnx.Dict({n: nnx.Param(jnp.asarray(weights[f"{n}.bias"])) for n in names})

    def layer(self, name: str, grid: Grid) -> Grid:
        with jax.named_scope(LAYER_SCOPE):
            return self.convolve(grid, self.kernels[name][...]) + self.biases[name][...]

    def convolve(self, grid: Grid, kernel: Grid) -> Grid:
        # LiteRT's converter fails on the matrix product of a single cell.
        if len(kernel) == 1 and grid.shape[1:3] != (1, 1):
            return grid @ kernel[0, 0]
        reach = len(kernel) // 2
        return jax.lax.conv_general_dilated(
            grid, kernel, (1, 1), [(reach, reach)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )

    def top(self, scores: Grid, count: int) -> Grid:
        return jax.lax.top_k(scores, count)[1]

    def fixed(self, grid: Grid) -> Grid:
        return jax.lax.stop_gradient(grid)

    def weights(self) -> dict[str, np.ndarray]:
        """Returns the weights in the form that the constructor and NumPy take."""
        return {
            f"{name}.{kind}": np.asarray(values[...])
            for kind, group in (("kernel", self.kernels), ("bias", self.biases))
            for name, values in group.items()
        }


def initial_weights(layers: Mapping[str, Layer], seed: int) -> dict[str, np.ndarray]:
    """Draws random weights that keep the variance of each layer's input, times its gain."""
    rng, weights = np.random.default_rng(seed), {}
    for name, (side, inputs, outputs, gain) in layers.items():
        noise = rng.standard_normal((side, side, inputs, outputs), np.float32)
        weights[f"{name}.kernel"] = noise * gain / (side * inputs**0.5)
        weights[f"{name}.bias"] = np.zeros(outputs, np.float32)
    return weights


class _Results(NamedTuple):
    assessment: Assessment
    findings: Findings
    drawn: Canvas


def analyse_all(
    images: Iterable[Rescaled | None], settings: CanvasSettings
) -> Iterator[Callable[[], AnalysedPrint] | None]:
    """Yields a function that finishes each image's analysis, in order, or None for None."""
    mesh, waiting = local_mesh(), iter(images)
    while stretch := _next_stretch(waiting, mesh):
        finishers = {}
        for side in SIDES_PX:
            batch = {n: image for n, image in enumerate(stretch) if image and _side(image) == side}
            if batch:
                results = _run(list(batch.values()), side, settings, mesh)
                for row, (place, image) in enumerate(batch.items()):
                    finishers[place] = functools.partial(_finish, image, results, row, settings)
        yield from (finishers.pop(place, None) for place in range(len(stretch)))


def batch_size(side: int, mesh: Mesh) -> int:
    """Returns the number of images of this padded side that are analysed at once."""
    each = max(1, _PIXELS_ON_EACH_ACCELERATOR // side**2)
    return rows_at_once(mesh, on_cpu=1, on_each_accelerator=each)


def _side(image: Rescaled) -> int:
    return next(side for side in SIDES_PX if side >= max(image.grey.shape))


def _next_stretch(images: Iterator[Rescaled | None], mesh: Mesh) -> list[Rescaled | None]:
    """Takes images until the batch of some side is full, which bounds the memory that they need."""
    stretch, room = [], {side: batch_size(side, mesh) for side in SIDES_PX}
    for image in itertools.islice(images, max(room.values())):
        stretch.append(image)
        if image:
            room[_side(image)] -= 1
        if not all(room.values()):
            break
    return stretch


def _run(images: Sequence[Rescaled], side: int, settings: CanvasSettings, mesh: Mesh) -> _Results:
    grey = np.zeros((batch_size(side, mesh), side, side), np.float32)
    sizes = np.zeros((len(grey), 2), np.int32)
    for row, image in enumerate(images):
        height, width = sizes[row] = image.grey.shape
        grey[row, :height, :width] = image.grey
    batch = jax.device_put((grey, sizes), by_rows(mesh))
    results = _program_on(mesh, settings)(_weights_on(mesh), *batch)
    # The padding of a short batch stays on the devices. Each number of rows compiles its slices.
    rows = 1 << (len(images) - 1).bit_length()
    if rows < len(grey):
        results = _first_rows(results, rows)
    return jax.device_get(results)


@functools.partial(jax.jit, static_argnums=1)
def _first_rows(results: _Results, rows: int) -> _Results:
    return jax.tree.map(lambda array: array[:rows], results)


@functools.cache
def _weights_on(mesh: Mesh) -> Weights:
    return jax.device_put(packaged_weights(), replicated(mesh))


@functools.cache
def _program_on(mesh: Mesh, settings: CanvasSettings) -> Any:
    def _front_end(
        weights: Weights, grey: Float[Array, "batch side side"], sizes: Int[Array, "batch 2"]
    ) -> _Results:
        down, across = jnp.unstack(jnp.arange(grey.shape[1]) < sizes[..., None], axis=1)
        inside = (down[:, :, None] & across[:, None]).astype(jnp.float32)
        ops = FrontEndNetwork(weights)
        # The default precision of TPUs and GPUs would give other minutiae than a CPU finds.
        with jax.default_matmul_precision("highest"):
            assessment = assess(ops, grey[..., None], inside[..., None])
            found = complete(ops, assessment)
            drawn = jax.vmap(functools.partial(draw_ridges, settings=settings))(found)
        # Screening needs none of the features, which would be most of what the host has to fetch.
        clues = assessment.survey.contrast.clues[..., :2]  # The second is the brightness.
        contrast = assessment.survey.contrast._replace(even=None, half=None, clues=clues)
        survey = assessment.survey._replace(stem=None, context=None, contrast=contrast)
        return _Results(assessment._replace(survey=survey), found, drawn)

    # Each device works on its own rows. Left to itself, XLA would gather all rows to rank them.
    rows = by_rows(mesh).spec
    on_each = jax.shard_map(
        _front_end, mesh=mesh, in_specs=(PartitionSpec(), rows, rows), out_specs=rows
    )
    return jax.jit(on_each, compiler_options=compiler_options(mesh))


def _finish(
    image: Rescaled, results: _Results, row: int, settings: CanvasSettings
) -> AnalysedPrint:
    """Cuts one image's results to the shapes that NumPy would have given, and screens them."""
    height, width = (round_up(length, LARGEST_STRIDE) for length in image.grey.shape)
    side = _side(image)

    def own(array: np.ndarray) -> np.ndarray:
        if array.ndim < 4:
            return array[row : row + 1]
        stride = side // array.shape[1]
        return array[row : row + 1, : height // stride, : width // stride]

    print_ = analysed(image, jax.tree.map(own, (results.assessment, results.findings)))
    return replace(print_, drawn={settings: results.drawn.rows(row)})


BATCHES = Batches(rescale=rescaled, analyse_all=analyse_all)
