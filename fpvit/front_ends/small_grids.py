"""Measures shapes on the coarse grids that screening looks at in every print.

SciPy and scikit-image can do all of this, but importing them takes longer than all the rest of a
comparison. They are imported only for the rare print that these functions leave in doubt.
"""

import numpy as np
from jaxtyping import Bool, Float


def maximum_around(values: np.ndarray, reach: int) -> np.ndarray:
    """Returns the largest value in the square that reaches so many cells to each side of a cell."""
    for _ in range(2):
        wider = values.copy()
        for step in range(1, reach + 1):
            np.maximum(wider[step:], values[:-step], out=wider[step:])
            np.maximum(wider[:-step], values[step:], out=wider[:-step])
        values = wider.T.copy()
    return values


def without_holes(shape: Bool[np.ndarray, "rows columns"]) -> Bool[np.ndarray, "rows columns"]:
    """Fills the holes of a shape that does not touch the grid's edge."""
    outside = np.zeros_like(shape)
    outside[0] = True
    free, count = ~shape, 0
    while count < (count := int(np.count_nonzero(outside))):
        for grid, allowed in ((outside, free), (outside.T, free.T)):
            grid[1:] |= grid[:-1] & allowed[1:]
            grid[:-1] |= grid[1:] & allowed[:-1]
            # A whole run of free cells that begins at the edge is outside too.
            if count == shape.shape[1]:
                grid |= np.logical_and.accumulate(allowed)
                grid[::-1] |= np.logical_and.accumulate(allowed[::-1])
    return ~outside


def depths(shape: Bool[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
    """Returns each cell's distance from the nearest one that is not part of the shape."""
    squared = np.where(shape, np.float32(np.inf), np.float32(0))
    for _ in range(2):
        steps = np.arange(len(squared), dtype=np.float32)
        squared = (squared[:, None] + ((steps - steps[:, None]) ** 2)[..., None]).min(0).T
    return np.sqrt(squared, dtype=float)


def is_one_hill(heights: Float[np.ndarray, "rows columns"], lowest: float, dip: float) -> bool:
    """Tells whether cells from `lowest` up can all reach the top without going down by `dip`."""
    reached = np.zeros_like(heights)  # This is the lowest point of the best path to the top.
    reached.flat[heights.argmax()] = heights.max()
    wanted = np.where(heights >= lowest, heights - dip, -1)
    while not (reached > wanted).all():
        before, reached = reached, np.minimum(maximum_around(reached, 1), heights)
        if (reached == before).all():
            return False
    return True
