"""Grades a print from 0 to 100, by how likely it is to match another impression of its finger."""

from fpvit.front_ends.v2.grids import Grid, centres, join, sigmoid, split, total
from fpvit.front_ends.v2.operations import Layer, Operations
from fpvit.front_ends.v2.survey import Survey

LAYERS = {"grade": Layer(1, 5, 1)}
_CORE_SIGMA_PX = 60.0


def measures(found: Survey, mask: Grid, pose: Grid) -> Grid:
    """Returns what the grade depends on, as a grid of one cell. A good print has about 0 in each.

    The values are logarithms of the clear area, of the share of the core's surroundings that is
    clear and of the doubt about the core. Then come the mean clarity, and the spread of the ridge
    period, which grows when the skin is stretched.
    """
    xp, clear = mask.__array_namespace__(), mask * found.clarity
    core_x, core_y, _, doubt_px = split(pose[:, None, None, :], 4)
    x, y = centres(mask, 4)
    across, down = (xp.minimum((gap / _CORE_SIGMA_PX) ** 2, 30) for gap in (x - core_x, y - core_y))
    near = xp.exp(-0.5 * across) * xp.exp(-0.5 * down) * (16 / (2 * xp.pi * _CORE_SIGMA_PX**2))
    cells = total(mask) + 1
    period = found.log_period - total(found.log_period * mask) / cells
    return join(
        xp.log(16 * total(clear) / 60_000 + 0.002),
        xp.log(total(near * clear) / 0.8 + 0.05),
        xp.log(doubt_px / 4 + 0.1),
        5 * (total(clear) / cells - 0.85),
        10 * (total(xp.abs(period) * mask) / cells - 0.07),
    )


def grade(ops: Operations, found: Survey, mask: Grid, pose: Grid) -> Grid:
    """Returns the quality of each image of a batch, by a logistic regression on its measures."""
    return 100 * sigmoid(ops.layer("grade", measures(found, mask, pose)))[:, 0, 0, 0]
