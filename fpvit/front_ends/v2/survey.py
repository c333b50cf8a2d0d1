"""Surveys an image: where there are ridges, how they run, and how far they can be trusted.

This is the first stage, and the only one that quality needs. It is a U-Net from stride 4 to 32.
"""

import functools
from typing import NamedTuple

from fpvit.front_ends.v2 import grids, kernels
from fpvit.front_ends.v2.grids import Grid, channel_mean, fold, join, relu, sigmoid, split, total
from fpvit.front_ends.v2.operations import Layer, Operations, residual_layers, residuals, step

STEM_WIDTH, CONTEXT_WIDTH = 32, 48
CONTRAST_SIGMA_PX = 5.0
LAYERS = {
    "survey_stem": Layer(3, 24, STEM_WIDTH, 1.4),
    "survey_down8": Layer(1, 4 * STEM_WIDTH, 48, 1.4),
    **residual_layers("survey_at8", 48, 2),
    "survey_down16": Layer(1, 4 * 48, 64),
    **residual_layers("survey_at16", 64, 2),
    "survey_down32": Layer(1, 4 * 64, 64),
    **residual_layers("survey_at32", 64, 2),
    "survey_up16": Layer(1, 64, 4 * 64, 0.5),
    **residual_layers("survey_back16", 64, 1),
    "survey_up8": Layer(1, 64, 4 * CONTEXT_WIDTH, 0.5),
    **residual_layers("survey_back8", CONTEXT_WIDTH, 1),
    "survey_head": Layer(1, CONTEXT_WIDTH, 4 * 7, 0.1),
}


class Contrast(NamedTuple):
    """This tuple holds an image with its contrast evened out, at stride 4.

    Attributes:
        even: The 16 pixels of each cell, from -1 in a valley to 1 on a ridge.
        half: The same at 250 ppi, which leaves four samples for each cell.
        level: The local standard deviation of the grey values, which run from 0 to 1.
        clues: What evening out has removed, and the direction of the local gradients.
        inside: For each stride, 1 for the cells on the image and 0 for its padding.
    """

    even: Grid
    half: Grid
    level: Grid
    clues: Grid
    inside: dict[int, Grid]


class Evened(NamedTuple):
    """This tuple holds what a `Contrast` is made from, and shares the names of its fields.

    Attributes:
        brightness: The mean grey value of each cell.
        roughness: The mean distance of a cell's grey values from that mean.
        typical: The level of the image's ridges, as a grid of one cell.
    """

    even: Grid
    half: Grid
    level: Grid
    brightness: Grid
    roughness: Grid
    typical: Grid
    inside: dict[int, Grid]


class Survey(NamedTuple):
    """A survey holds fields at stride 4, and the features that later stages build on.

    Attributes:
        flow: The cosine and sine of twice the angle across the ridges. It is shorter where unsure.
        log_period: The natural logarithm of the ridge period over the usual 9 px.
        logits: The logits of `cover`, `clarity`, `edge` and `skin`, in that order.
        stem: The features at stride 4.
        context: The features at stride 8.
        contrast: The image that was surveyed.
        cover: The probability that a ridged surface touches the sensor here.
        clarity: The expected correlation between the restored ridges and the true ones.
        edge: The probability that the edge of a sensor's window cuts the ridges off here.
        skin: The probability that the texture here is that of a finger.
    """

    flow: Grid
    log_period: Grid
    logits: Grid
    stem: Grid
    context: Grid
    contrast: Contrast
    cover: Grid
    clarity: Grid
    edge: Grid
    skin: Grid


def even_contrast(ops: Operations, grey: Grid, inside: Grid, least: Grid | float = 0.0) -> Contrast:
    """Gives each neighbourhood zero mean and unit deviation, so that sensors look alike.

    Args:
        ops: The operations of NumPy or JAX.
        grey: The pixels from 0 to 1, with one channel and sides that are multiples of 32.
        inside: 1 for the pixels of the image, and 0 for the padding at its right and bottom.
        least: The least contrast that the print is taken to have. Training gives this, because a
            small patch may show nothing but the ghost of an earlier print.
    """
    xp = grey.__array_namespace__()
    even, half, level, brightness, roughness, typical, marks = evened(ops, grey, inside, least)
    cells = marks[4]
    cosine, sine, energy = split(doubled_gradient(ops, half, cells), 3)
    clues = join(
        cells,
        3 * brightness - 2,
        xp.log(level / typical + 0.03) + 0.5,
        0.5 * xp.log(level + 0.003) + 1.2,
        0.5 * xp.log(roughness / typical + 0.02) + 0.5,
        3 * cosine,
        3 * sine,
        3 * energy,
    )
    return Contrast(even, half, level, clues * cells, marks)


@functools.singledispatch
def evened(ops: Operations, grey: Grid, inside: Grid, least: Grid | float) -> Evened:
    """Does the work of `even_contrast` that needs the pixels."""
    xp, marks = grey.__array_namespace__(), grids.inside_by_stride(inside)
    grey, inside = fold(grey * inside, 4), fold(inside, 4)
    spread = kernels.smoothing(CONTRAST_SIGMA_PX, 4)
    weight = ops.convolve(channel_mean(inside), spread) + 1e-4
    brightness = channel_mean(grey)
    detail = (ops.convolve(brightness, spread) / weight - grey) * inside
    variance = ops.convolve(channel_mean(detail * detail), spread) / weight
    level = xp.sqrt(channel_mean(variance)) * marks[4]
    typical = xp.maximum(total(level * level) / (total(level) + 1e-3), least) + 0.002
    even = xp.tanh(0.8 * detail / (xp.sqrt(variance) + 0.04 * typical + 0.002))
    roughness = channel_mean(xp.abs(grey - brightness) * inside)
    return Evened(even, even @ kernels.halving(), level, brightness, roughness, typical, marks)


@functools.singledispatch
def doubled_gradient(ops: Operations, ridges: Grid, inside: Grid) -> Grid:
    """Returns each cell's mean gradient with its angle doubled, and its mean squared length."""
    x, y = split(ops.convolve(ridges, kernels.gradient()) * inside, 2)
    return join(*map(channel_mean, (x * x - y * y, 2 * x * y, x * x + y * y)))


@functools.singledispatch
def stem_inputs(ops: Operations, contrast: Contrast) -> Grid:
    """Returns the 24 values of each cell that the U-Net starts from."""
    return join(1.5 * contrast.even, contrast.clues)


def survey(ops: Operations, contrast: Contrast) -> Survey:
    """Runs the U-Net on an image whose contrast has been evened out."""
    inside = contrast.inside

    def down(grid: Grid, stride: int) -> Grid:
        grid = step(
            ops,
            f"survey_down{stride}",
            grid,
            rectified=True,
            inside=inside[stride // 2],
            folded=True,
        )
        return residuals(ops, f"survey_at{stride}", 2, grid, inside[stride])

    def up(grid: Grid, skipped: Grid, stride: int) -> Grid:
        grid = step(ops, f"survey_up{stride}", grid, rectified=True, unfolded=True, onto=skipped)
        return residuals(ops, f"survey_back{stride}", 1, grid, inside[stride])

    stem = ops.layer("survey_stem", stem_inputs(ops, contrast))
    at8 = down(stem, 8)
    at16 = down(at8, 16)
    context = relu(up(up(down(at16, 32), at16, 16), at8, 8))
    fields = step(ops, "survey_head", context, unfolded=True)
    cosine, sine, period, *logits = split(fields, 7)
    shares = split(sigmoid(join(*logits)) * inside[4], 4)
    flow = join(cosine, sine)
    return Survey(flow, 0.25 * period, fields[..., 3:], stem, context, contrast, *shares)
