"""Applies separable linear filters, one axis at a time, as products with sparse matrices.

Each matrix is made by running SciPy's or Pillow's filter on the identity matrix. Multiplying by it
gives their result to float32's precision, several times as fast, and on one thread.
"""

import functools

import numpy as np
from PIL import Image
from scipy import ndimage, sparse

# Each cache holds this many matrices. One size of image needs about twenty, mostly under 100 kB.
_KEPT = 1024


def apply(values: np.ndarray, down: sparse.csr_array, across: sparse.csr_array) -> np.ndarray:
    """Filters the columns by `down` and the rows by `across`. The values may be complex."""
    kind = np.complex64 if np.iscomplexobj(values) else np.float32

    def product(matrix: sparse.csr_array, values: np.ndarray) -> np.ndarray:
        return (matrix @ np.ascontiguousarray(values, kind).view(np.float32)).view(kind)

    return product(down, product(across, values.T).T)


def gaussian(values: np.ndarray, sigma: float, truncate: float, mode: str) -> np.ndarray:
    """Blurs an array as `scipy.ndimage.gaussian_filter` does."""
    return apply(values, *(smoothing(side, sigma, truncate, mode) for side in values.shape))


@functools.lru_cache(maxsize=_KEPT)
def smoothing(side: int, sigma: float, truncate: float, mode: str) -> sparse.csr_array:
    """Returns the matrix that applies a Gaussian blur to `side` values."""
    identity = np.eye(side, dtype=np.float32)
    return sparse.csr_array(
        ndimage.gaussian_filter1d(identity, sigma, axis=0, truncate=truncate, mode=mode)
    )


@functools.lru_cache(maxsize=_KEPT)
def resampling(
    side: int, size: int, method: Image.Resampling, span: tuple[float, float] | None = None
) -> sparse.csr_array:
    """Returns the matrix that resamples `side` values, or a `span` of them, to `size` values."""
    start, stop = span or (0, side)
    identity = Image.fromarray(np.eye(side, dtype=np.float32))
    resized = identity.resize((side, size), method, (0, start, side, stop))
    return sparse.csr_array(np.asarray(resized))
