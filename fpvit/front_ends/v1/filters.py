"""Filters images on the working grid, which has half the resolution of a 500 ppi print.

Ridges repeat about every 9 px at 500 ppi, so half that resolution loses nothing of them and costs a
quarter. Cell (i, j) of the grid lies on pixel (2i, 2j). Lengths are given in pixels.

A separable filter is a product with a sparse matrix on each axis. Each matrix is made by running
SciPy's or Pillow's filter on the identity matrix. Multiplying by it gives their result to float32's
precision, several times as fast, and on one thread.
"""

import functools

import numpy as np
from jaxtyping import Complex, Float
from PIL import Image
from scipy import fft, ndimage, sparse

# Each cache holds this many matrices. One size of image needs about twenty, mostly under 100 kB.
_KEPT = 1024

CELL_PX = 2
_DIRECTIONS = 12
# A Fourier transform wraps around, and this margin keeps opposite edges from affecting each other.
_MARGIN_PX = 32

RealGrid = Float[np.ndarray, "rows columns"]
ComplexGrid = Complex[np.ndarray, "rows columns"]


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


def _grid_shape(height_px: int, width_px: int) -> tuple[int, int]:
    """Returns the rows and columns of the working grid for an image, including the margin.

    Both are multiples of 4, which `blur` needs, and are quick sizes for a Fourier transform.
    """
    step = 4 * CELL_PX
    rows, columns = (-(-(side + _MARGIN_PX) // step) for side in (height_px, width_px))
    return 4 * fft.next_fast_len(rows, real=True), 4 * fft.next_fast_len(columns, real=True)


def to_grid(image: Float[np.ndarray, "height width"]) -> RealGrid:
    """Halves the resolution without aliasing, continuing the image's edges into the margin."""
    rows, columns = _grid_shape(*image.shape)
    extra = np.subtract((CELL_PX * rows, CELL_PX * columns), image.shape)
    padded = np.pad(image, np.column_stack([extra // 2, extra - extra // 2]), mode="edge")
    spectrum = fft.rfft2(np.roll(padded, -(extra // 2), (0, 1)))[:, : columns // 2 + 1]
    low = np.concatenate([spectrum[: rows // 2], spectrum[-rows // 2 :]])
    return fft.irfft2(low, (rows, columns)) / CELL_PX**2


def to_pixels(grid: RealGrid, height_px: int, width_px: int) -> Float[np.ndarray, "height width"]:
    """Interpolates a grid back to full resolution, which undoes `to_grid`."""
    rows, columns = grid.shape
    spectrum = fft.rfft2(grid)
    wide = np.zeros((CELL_PX * rows, spectrum.shape[1]), spectrum.dtype)
    wide[: rows // 2], wide[-rows // 2 :] = spectrum[: rows // 2], spectrum[-rows // 2 :]
    return CELL_PX**2 * fft.irfft2(wide, (CELL_PX * rows, CELL_PX * columns))[:height_px, :width_px]


def resize(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resizes a smooth field by bilinear interpolation."""
    bilinear = functools.partial(resampling, method=Image.Resampling.BILINEAR)
    return apply(values, *map(bilinear, values.shape, shape))


def shrink(grid: np.ndarray, factor: int) -> np.ndarray:
    """Shrinks a grid by taking the mean of each block of `factor` x `factor` cells."""
    rows = functools.reduce(np.add, (grid[start::factor] for start in range(factor)))
    return functools.reduce(np.add, (rows[:, start::factor] for start in range(factor))) / factor**2


def blur(grid: np.ndarray, sigma_px: float) -> np.ndarray:
    """Applies a Gaussian blur. A wide blur is computed on a coarser grid, for speed."""
    sigma = sigma_px / CELL_PX
    factor = 4 if sigma >= 5 else 2 if sigma >= 2.5 else 1
    if factor == 1:
        return gaussian(grid, sigma, truncate=3, mode="nearest")
    remaining = np.sqrt((sigma / factor) ** 2 - 0.25)  # Shrinking and enlarging blur a little too.
    coarse = gaussian(shrink(grid, factor), remaining, truncate=3, mode="nearest")
    return resize(coarse, grid.shape)


def local_rms(grid: np.ndarray, sigma_px: float) -> RealGrid:
    """Returns the root mean square of a Gaussian neighbourhood around each cell."""
    return np.sqrt(blur(np.abs(grid) ** 2, sigma_px))


@functools.lru_cache(maxsize=2)
def _frequencies(shape: tuple[int, ...]) -> ComplexGrid:
    """Returns the frequency fx + i fy of each Fourier coefficient, in cycles per pixel."""
    fy, fx = (fft.fftfreq(side, CELL_PX) for side in shape)
    frequencies = (fx + 1j * fy[:, None]).astype(np.complex64)
    frequencies[0, 0] = 1e-6
    return frequencies


def _gaussian(deviations_squared: np.ndarray) -> np.ndarray:
    # The floor keeps values from becoming denormal, which makes transforms many times slower.
    return np.exp(-0.5 * np.minimum(deviations_squared, 40))


@functools.lru_cache(maxsize=4)
def _band(shape: tuple[int, ...], period_px: float, width: float) -> RealGrid:
    """Returns the frequency response of a log-Gabor filter that is centred on `period_px`."""
    return _gaussian((np.log(np.abs(_frequencies(shape)) * period_px) / width) ** 2)


def band_pass(grid: RealGrid, period_px: float, width: float) -> RealGrid:
    """Keeps the periods near `period_px` in all directions, with a log-Gabor filter.

    `width` is the filter's standard deviation in the logarithm of the period.
    """
    band = _band(grid.shape, period_px, width)[:, : grid.shape[1] // 2 + 1]
    return fft.irfft2(fft.rfft2(grid) * band, grid.shape)


def doubled_normal(grid: RealGrid) -> ComplexGrid:
    """Returns the local energy times exp(2i angle), where the angle runs across the ridges.

    The result does not depend on the ridge period. Doubling the angle makes opposite directions
    equal, so that values can be averaged.
    """
    return fft.ifft2(fft.fft2(grid) * _riesz(grid.shape), overwrite_x=True) ** 2


@functools.lru_cache(maxsize=2)
def _riesz(shape: tuple[int, ...]) -> ComplexGrid:
    """Returns the frequency response of the Riesz transform, a gradient that favours no period."""
    return 1j * _frequencies(shape) / np.abs(_frequencies(shape))


@functools.lru_cache(maxsize=4)
def _bank(shape: tuple[int, ...], length_px: float, period_px: float, width: float) -> np.ndarray:
    """Returns the frequency responses of one oriented ridge filter for each direction."""
    band = 2 * _band(shape, period_px, width)
    bank = np.empty((_DIRECTIONS, *shape), np.float32)
    for index in range(_DIRECTIONS):
        turned = _frequencies(shape) * np.complex64(np.exp(-1j * np.pi * index / _DIRECTIONS))
        bank[index] = (
            band * _gaussian((2 * np.pi * length_px * turned.imag) ** 2) * (turned.real > 0)
        )
    return bank


def follow_ridges(
    grid: RealGrid, normal_rad: RealGrid, length_px: float, period_px: float, width: float
) -> ComplexGrid:
    """Smooths along the ridges, and returns them as a wave: amplitude times exp(i phase).

    The real part is the smoothed image. The phase grows along `normal_rad`, which is in [0, pi].
    """
    spectrum, position = fft.fft2(grid), normal_rad * np.float32(_DIRECTIONS / np.pi)
    lower = np.minimum(np.floor(position), _DIRECTIONS - 1)
    cells = [np.flatnonzero(lower == index) for index in range(_DIRECTIONS)]
    first, second = np.zeros_like(spectrum), np.zeros_like(spectrum)
    # Filtering one direction at a time keeps the data in the processor's cache.
    for index, response in enumerate(_bank(grid.shape, length_px, period_px, width)):
        wave = fft.ifft2(spectrum * response, overwrite_x=True).ravel()
        first.ravel()[cells[index]] = wave[cells[index]]
        second.ravel()[cells[index - 1]] = wave[cells[index - 1]]
    # The direction after the last one is the first one reversed, whose wave is the conjugate.
    np.conjugate(second, out=second, where=lower == _DIRECTIONS - 1)
    return first + (position - lower) * (second - first)


def half_angle(doubled: ComplexGrid) -> RealGrid:
    """Converts doubled-angle vectors back to angles in [0, pi]."""
    return np.angle(-doubled) / 2 + np.float32(np.pi / 2)
