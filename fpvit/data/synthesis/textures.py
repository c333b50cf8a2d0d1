"""Draws random textures, strokes and the lettering on cards, cheaply."""

import functools
import string

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageFont
from scipy import fft, ndimage

Plane = Float[np.ndarray, "height width"]
Shape = tuple[int, ...]

_SHEET_PX = 768

_font = functools.cache(ImageFont.load_default)


def grain(rng: np.random.Generator, shape: Shape, sigma_px: float) -> Plane:
    """Returns Gaussian noise of unit variance, blurred by about `sigma_px`."""
    sheet = _sheet(int(np.clip(round(2 * np.log2(sigma_px)), -4, 12)))
    if max(shape) > _SHEET_PX:
        sheet = np.pad(sheet, (0, max(shape)), mode="wrap")
    top, left, flip = (*rng.integers(_SHEET_PX, size=2), rng.integers(4))
    part = sheet[top : top + shape[0], left : left + shape[1]]
    return (part[::-1] if flip & 1 else part) * np.float32(-1 if flip & 2 else 1)


@functools.cache
def _sheet(step: int) -> Plane:
    """Returns a large sheet of Gaussian noise that tiles, blurred by 2 ** (step / 2) px."""
    white = np.random.default_rng([step + 10, 7]).standard_normal((_SHEET_PX,) * 2, np.float32)
    sheet = fft.irfft2(ndimage.fourier_gaussian(fft.rfft2(white), 2 ** (step / 2), _SHEET_PX))
    return np.tile((sheet - sheet.mean()) / sheet.std(), (2, 2))


def smooth_noise(rng: np.random.Generator, shape: Shape, scale: float) -> Plane:
    """Returns noise of about unit variance, whose features are `scale` samples across."""
    rows, columns = (int(side / scale) + 2 for side in shape)
    coarse = Image.fromarray(1.15 * rng.standard_normal((rows, columns), np.float32))
    return np.asarray(coarse.resize((shape[1], shape[0]), Image.Resampling.BICUBIC))


def fibres(rng: np.random.Generator, shape: Shape) -> Plane:
    """Returns noise that is drawn out along one slightly bent direction."""
    bend = rng.uniform(0, 8) * grain(rng, shape, 45)
    points = coordinates(shape) * heading(rng)
    stretched = points.real / rng.uniform(3, 20) + 1j * (points.imag + bend) + (384 + 384j)
    sheet = _sheet(int(rng.integers(-1, 4)))
    stretched += anywhere(rng, (_SHEET_PX, _SHEET_PX))
    return sampled(sheet[None], stretched.real, stretched.imag)[0]


def patches(rng: np.random.Generator, shape: Shape, share: float, sigma_px: float) -> Plane:
    """Returns a field that is 1 on roughly `share` of the area, and fades to 0 elsewhere."""
    return np.clip(0.7 * grain(rng, shape, sigma_px) + 0.5 + 3 * (share - 0.5), 0, 1)


def coordinates(shape: Shape) -> np.ndarray:
    """Returns x + iy of each pixel, from the middle of the image."""
    y, x = (np.arange(side, dtype=np.float32) - (side - 1) / 2 for side in shape)
    return x + np.complex64(1j) * y[:, None]


def heading(rng: np.random.Generator) -> complex:
    """Returns a random direction, as a complex number of length 1."""
    return complex(np.exp(2j * np.pi * rng.random()))


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Draws a number whose logarithm is uniform."""
    return float(low * (high / low) ** rng.random())


def blurred(plane: Plane, sigma_px: float | tuple[float, float]) -> Plane:
    """Applies a Gaussian blur, down and across. It is several times as fast as SciPy's."""
    (height, width), sigmas = plane.shape, np.broadcast_to(sigma_px, 2)
    if sigmas.min() >= 4:  # A wide blur loses nothing on a grid of 3 px.
        padded = np.pad(plane, ((1, 5 + -height % 3), (1, 5 + -width % 3)), mode="edge")
        coarse = np.asarray(Image.fromarray(padded.astype(np.float32, copy=False)).reduce(3))
        coarse = ndimage.gaussian_filter(coarse, np.sqrt(sigmas**2 / 9 - 0.25), truncate=2.5)
        return enlarged(coarse, 3)[:height, :width]
    reach = int(2.5 * sigmas.max() + 0.5)
    flat = np.pad(plane, ((reach, reach + 1), (reach, reach)), mode="edge").ravel()
    stride = width + 2 * reach
    for sigma, step in zip(sigmas, (stride, 1), strict=True):
        weights = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
        weights, size = (weights / weights.sum()).tolist(), len(flat) - 2 * reach * step
        taps = [flat[tap * step :][:size] for tap in range(2 * reach + 1)]
        flat = weights[reach] * taps[reach]
        for tap in range(reach):
            flat += weights[tap] * (taps[tap] + taps[-1 - tap])
    return flat[: height * stride].reshape(height, stride)[:, :width].copy()


def strokes(shape: Shape, paths: list[tuple[np.ndarray, float]]) -> Plane:
    """Draws paths of x + iy, each with its width in pixels, as values from 0 to 1."""
    image = Image.new("L", (2 * shape[1], 2 * shape[0]))
    pen = ImageDraw.Draw(image)
    for path, width_px in paths:
        points = 2 * np.column_stack([path.real, path.imag])
        pen.line(points.ravel().tolist(), 255, max(1, round(2 * width_px)))
    return np.asarray(image.reduce(2)) / np.float32(255)


def anywhere(rng: np.random.Generator, shape: Shape) -> complex:
    """Returns a random point of an image, as x + iy from its top left."""
    return complex(rng.uniform(0, shape[1]), rng.uniform(0, shape[0]))


def sampled(planes: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Interpolates planes x height x width bilinearly. Edge pixels repeat beyond them."""
    height, width = planes.shape[1:]
    x, y = np.clip(x, 0, width - 1.001), np.clip(y, 0, height - 1.001)
    left, top = np.floor(x), np.floor(y)
    x -= left
    y -= top
    index, values = (top * width + left).astype(np.intp), []
    for flat in planes.reshape(len(planes), -1):
        a, b, c, d = (
            flat[step:].take(index, mode="wrap").astype(np.float32, copy=False)
            for step in (0, 1, width, width + 1)
        )
        a += x * (b - a)
        c += x * (d - c)
        values.append(a + y * (c - a))
    return np.stack(values)


def enlarged(nodes: Plane, factor: int) -> Plane:
    """Interpolates bilinearly between nodes that lie `factor` pixels apart, up to the last one."""
    steps = np.arange(factor, dtype=np.float32)[:, None] / factor
    for _ in range(2):
        nodes = np.ascontiguousarray(nodes.T, np.float32)
        between = np.diff(nodes, axis=0)[:, None] * steps
        between += nodes[:-1, None]
        nodes = between.reshape(-1, nodes.shape[1])
    return nodes


def unit(numbers: np.ndarray) -> np.ndarray:
    """Scales complex numbers to a length of 1, several times as fast as `np.sign` does."""
    return numbers * (1 / (np.abs(numbers) + 1e-12))


def card_marks(shape: Shape, rng: np.random.Generator) -> Plane:
    """Returns the ink of one or two random marks, from 0 to 1."""
    kinds = (_ruled_lines, handwriting, lettering, _blot)
    chosen = rng.choice(len(kinds), rng.integers(1, 3), p=[0.35, 0.3, 0.27, 0.08])
    return np.max([rng.uniform(0.35, 1) * kinds[kind](shape, rng) for kind in chosen], axis=0)


def _ruled_lines(shape: Shape, rng: np.random.Generator) -> Plane:
    along = heading(rng) * max(shape) * np.array([-2, 2])
    turns = [1, 1j][: rng.integers(1, 3)]
    return strokes(shape, [(anywhere(rng, shape) + t * along, rng.uniform(1.5, 7)) for t in turns])


def handwriting(shape: Shape, rng: np.random.Generator) -> Plane:
    """Draws a looping pen stroke, as two oscillations on top of a steady advance."""
    time = np.linspace(0, rng.uniform(10, 40), 120)
    size_px, wobble = log_uniform(rng, 8, 40), np.cumsum(rng.normal(0, 0.15, (2, 120)), axis=1)
    path = 0.25 * time + 0.6 * np.cos(time + wobble[0]) + 1j * np.sin(time + wobble[1])
    path = anywhere(rng, shape) + size_px * heading(rng) * (path - path.mean())
    return strokes(shape, [(path, rng.uniform(1.5, 6))])


def lettering(shape: Shape, rng: np.random.Generator, rows: int = 1) -> Plane:
    """Prints rows of random letters and digits at a random angle."""
    size_px, side = 4 * int(rng.integers(3, 12)), int(1.5 * max(shape))
    signs = list(string.ascii_letters + string.digits + " " * 8)
    text = "\n".join("".join(rng.choice(signs, 2 * side // size_px)) for _ in range(rows))
    image = Image.new("L", (side, side))
    top = rng.uniform(0.2, 0.7) * side if rows == 1 else 0
    ImageDraw.Draw(image).text((0, top), text, 255, _font(size_px), stroke_width=size_px // 30)
    turn, size = heading(rng), (shape[1], shape[0])
    corner = complex(side, side) / 2 - turn * complex(*size) / 2
    matrix = (turn.real, -turn.imag, corner.real, turn.imag, turn.real, corner.imag)
    turned = image.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    return np.asarray(turned) / np.float32(255)


def _blot(shape: Shape, rng: np.random.Generator) -> Plane:
    """Draws a round blot, such as the hole that is punched in a card."""
    y, x = np.indices(shape, np.float32)
    centre = anywhere(rng, shape)
    return np.clip(log_uniform(rng, 4, 50) - np.hypot(x - centre.real, y - centre.imag), 0, 1)
