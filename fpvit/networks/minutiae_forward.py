"""Computes the minutiae transformer from its weights, with NumPy's arrays or with JAX's.

The network has one token for each minutia. No token depends on which way the print is turned, and
attention sees only where two minutiae lie and point relative to each other. The embedding is a sum
of complex vectors, one for each token, in 64 bands. Each token has a phase in each band, so a dot
product of two embeddings adds up the pairs of tokens whose vectors and phases agree, and the other
pairs cancel.

A token predicts its own phases, so the embedding is the same at any rotation. Only in a placed band
does the phase follow the minutia's place on the canvas instead.

The packaged models depend on every value here. minutiae_transformer.py makes the weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fpvit.base.native.convolving import Convolution
from fpvit.base.native.library import has_kernels
from fpvit.base.workers import one_blas_thread
from fpvit.prints.canvas import MOST_MINUTIAE, Canvas, CanvasSettings, stack
from fpvit.prints.neighbourhoods import namespace_of, rsqrt, sample_field, unpack_field

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

    from fpvit.base.resampling import Method

    # The tokens of all prints are the rows of one matrix, which is faster on a CPU.
    Rows = Float[Array, "tokens width"]
    Weights = Float[Array, "batch slots"]

_PLACE_UNIT_PX = 100.0  # Lengths are at 500 ppi.
_BUMP_RADIUS_PX = 15.0  # A neighbour counts at the points of the grid that lie this near to it.
_LEAST_QUALITY = 0.25  # No extractor of ours gives less, but a user's file may say 0 for unknown.

MLPS = ("relu", "swiglu")
BANDS = 64
HEAD_WIDTH = 16
# Each pair of a head's values turns with the minutia's direction this many times.
_TURNS = np.resize([0, 1, 0, 2], HEAD_WIDTH // 2)


def _disc(step_px: float, radius_px: float) -> np.ndarray:
    """Returns the points of a square grid that lie in a disc, as ahead + i aside."""
    axis = step_px * np.arange(-(radius_px // step_px), radius_px // step_px + 1)
    points = (axis[:, None] + 1j * axis).ravel()
    return points[abs(points) <= radius_px].astype(np.complex64)


_PATCH = _disc(20, 70)
# The ring shows how the ridges bend further out, which hints at where on the finger a minutia is.
_RING = (110 * np.exp(2j * math.pi * np.arange(12) / 12)).astype(np.complex64)
_FIELD_POINTS = np.concatenate([_PATCH, _RING])
# A wider grid of neighbours does better on synthetic prints and worse on real, stretched skin.
_NEIGHBOUR_POINTS = _disc(11, 56)
# A steadied angle follows the mean flow at these points. The minutia's own angle adds this weight
# to that mean, and so decides at a core, at a delta and off the print.
_STEADYING_POINTS, _OWN_WEIGHT = 12 * _RING[::2] / 110, 0.1
# Unless a token is pose-free, it has two more values, which say where the core lies.
TOKEN_VALUES = 5 * len(_FIELD_POINTS) + 3 * len(_NEIGHBOUR_POINTS) + 1


class Poses(NamedTuple):
    """This tuple says where each token's minutia lies and points, and whether there is one."""

    place: Float[Array, "batch slots 2"]  # This is in units of 100 px from the canvas's middle.
    cos: Float[Array, "batch slots 1"]
    sin: Float[Array, "batch slots 1"]
    present: Bool[Array, "batch slots"]


class Forward:
    """Runs the network whose weights are given by dotted name. Its sizes follow from them."""

    reads, uses_minutiae = ("mask", "ridge_field", "minutiae"), True
    dtype: str = "float32"  # The blocks multiply in this type.
    resampling: Method = "gather"

    def __init__(
        self, weights: Mapping[str, Any], canvas: CanvasSettings, pose_free: bool = False
    ) -> None:
        self.weights, self.canvas, self.pose_free = weights, canvas, pose_free
        self.width = BANDS * weights["readout.codes"].shape[2]
        self._laid_out: dict[str, Convolution] = {}

    def embed(self, canvas: Canvas) -> Float[np.ndarray, " width"]:
        """Returns the unit vector of one canvas, which needs no padding in NumPy."""
        slots = min(max(len(canvas.minutiae), 1), MOST_MINUTIAE)
        with one_blas_thread():
            (vector,) = np.asarray(self.read_out(*self.encoded(stack([canvas], self.reads, slots))))
        return vector / np.sqrt(vector @ vector + 1e-12)

    def encoded(self, canvases: Canvas) -> tuple[Float[Array, "batch slots width"], Array]:
        """Returns each token's content, and its phases as `turns` gives them."""
        values, poses, weight = self._tokens(canvases)
        rows = self._linear("project", values.reshape(-1, values.shape[2])).astype(np.float32)
        for number in range(sum(name.endswith(".log_reach") for name in self.weights)):
            rows = self.block(f"blocks.{number}", rows, poses)
        rows = self._normed("norm", rows)
        return rows.reshape(-1, weight.shape[1], rows.shape[1]), self.turns(rows, poses, weight)

    def block(self, name: str, rows: Rows, poses: Poses) -> Rows:
        """Applies a pre-norm transformer block: relative self-attention and then an MLP."""
        xp = namespace_of(rows)
        normed = self._normed(f"{name}.attention_norm", rows)
        rows = rows + self._attended(f"{name}.attention", normed, poses)
        normed = self._normed(f"{name}.mlp_norm", rows)
        hidden = self._linear(f"{name}.expand", normed)
        if f"{name}.gate.kernel" in self.weights:
            half = self._linear(f"{name}.gate", normed) / 2
            hidden = hidden * half * (1 + xp.tanh(half))  # This is a SwiGLU.
        else:
            hidden = xp.maximum(hidden, 0)
        return rows + self._linear(f"{name}.contract", hidden)

    def turns(self, rows: Rows, poses: Poses, weight: Weights) -> Float[Array, "batch slots 128"]:
        """Returns the cosine and the sine of each token's phase in each band, times its trust."""
        xp = namespace_of(rows)
        phase, trust = (self._linear(f"readout.{n}", rows, "float32") for n in ("phase", "trust"))
        phase = 1.5 * phase.reshape(-1, weight.shape[1], phase.shape[1])
        if "readout.waves" in self.weights:
            placed = xp.concatenate(poses[:3], axis=-1) @ self.weights["readout.waves"]
            phase = xp.concatenate([placed, phase], axis=-1)
        trust = xp.logaddexp(trust, 0).reshape(phase.shape) * weight[..., None]
        return xp.concatenate([trust * xp.cos(phase), trust * xp.sin(phase)], axis=-1)

    def read_out(self, tokens: Array, turns: Array) -> Float[Array, "batch width"]:
        """Sums what `encoded` returns into the embeddings."""
        return sum_in_bands(tokens, turns, self.weights["readout.codes"])

    def each_print(self, describe: Callable[..., Any], parts: tuple[Array, ...]) -> Any:
        """Applies a function to the parts of each print of a batch, and stacks its results."""
        return map(np.stack, zip(*map(describe, zip(*parts, strict=True)), strict=True))

    def _tokens(
        self, canvases: Canvas
    ) -> tuple[Float[Array, "batch slots values"], Poses, Weights]:
        """Returns each token's values, its pose, and a weight that is 0 if it is off the print.

        A token holds a patch of the ridge field and the nearby minutiae, on grids that are turned
        to the minutia's direction. Unless it is pose-free, it also holds the place of the core,
        which on a fingertip the front end can miss by the width of the print.

        A template marks the minutiae of a trace only inside the window, so those outside it must
        have no weight.
        """
        minutiae, present, scale = canvases.minutiae, canvases.present, self.canvas.scale
        xp = namespace_of(minutiae)
        angle, quality = minutiae[..., 2:3], xp.maximum(minutiae[..., 3], _LEAST_QUALITY)
        place = (minutiae[..., :2] - (self.canvas.size_px - 1) / 2) / (scale * _PLACE_UNIT_PX)

        def describe(parts: tuple[Array, ...]) -> tuple[Array, ...]:
            mask, ridge_field, points, cos, sin, weight = parts
            x, y, whole = points[:, :1], points[:, 1:2], unpack_field(mask, ridge_field)

            def field_at(grid: np.ndarray, cos: Array, sin: Array) -> Array:
                at_x = x + scale * (cos * grid.real - sin * grid.imag)
                at_y = y + scale * (sin * grid.real + cos * grid.imag)
                return sample_field(whole, at_x, at_y, self.resampling)

            if self.pose_free:
                cos, sin = _steadied(field_at(_STEADYING_POINTS, cos, sin), cos, sin)
            field = field_at(_FIELD_POINTS, cos, sin)
            values = [*_patch(field, cos, sin), _neighbours(x / scale, y / scale, cos, sin, weight)]
            return xp.concatenate(values, -1), field[:, len(_PATCH) // 2, 0], cos, sin

        parts = canvases.mask, canvases.ridge_field, minutiae, xp.cos(angle), xp.sin(angle)
        around, cover, cos, sin = self.each_print(describe, (*parts, present * quality))
        values, poses = [around, 10 * (quality[..., None] - 0.7)], Poses(place, cos, sin, present)
        if not self.pose_free:
            values.append(2 * turned(place, cos, -sin))
        return xp.concatenate(values, axis=-1), poses, present * cover

    def _attended(self, name: str, rows: Rows, poses: Poses) -> Rows:
        """Applies a self-attention that does not notice if all minutiae turn or shift together.

        Queries, keys and values are turned by their minutia's direction, as in rotary position
        embeddings. Each head has a learnt reach, and also reports where the minutiae that it
        attends to lie.
        """
        xp, log_reach = namespace_of(rows), self.weights[f"{name}.log_reach"]
        shape = -1, poses.present.shape[1], len(log_reach), HEAD_WIDTH
        place, cos, sin = (part[:, None] for part in poses[:3])
        cosines = xp.where(_TURNS == 2, cos**2 - sin**2, xp.where(_TURNS == 1, cos, 1))
        sines = xp.where(_TURNS == 2, 2 * sin * cos, xp.where(_TURNS == 1, sin, 0))
        parts = [self._linear(f"{name}.qkv.{n}", rows).reshape(shape) for n in range(3)]
        query, key, value = (turned(part.swapaxes(1, 2), cosines, sines) for part in parts)
        x, y = place[..., :1], place[..., 1:]
        apart = (x - x.swapaxes(2, 3)) ** 2 + (y - y.swapaxes(2, 3)) ** 2
        # The penalty has a limit, since smaller weights would be denormal and slow to multiply.
        penalty = xp.minimum(apart * (xp.exp(-2 * log_reach) / 2)[:, None, None], 20)
        logits = query @ key.swapaxes(2, 3) * HEAD_WIDTH**-0.5 - penalty
        weights = self.softmax(xp.where(poses.present[:, None, None], logits, -1e9))
        found = weights @ xp.concatenate([value, xp.broadcast_to(place, value[..., :2].shape)], -1)
        parts = [
            turned(found[..., :-2], cosines, -sines),
            2 * turned(found[..., -2:] - place, cos, -sin),
        ]
        heads = xp.concatenate(parts, axis=-1).swapaxes(1, 2)
        return self._linear(f"{name}.mix", heads.reshape(-1, len(log_reach) * (HEAD_WIDTH + 2)))

    @staticmethod
    def softmax(logits: Any) -> Any:
        """Returns the softmax along the last axis, which NumPy lacks."""
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)

    def _linear(self, name: str, rows: Rows, dtype: str | None = None) -> Rows:
        arrays = rows, self.weights[f"{name}.kernel"], self.weights[f"{name}.bias"]
        if (xp := namespace_of(*arrays)) is np and has_kernels():
            # For so few rows, NumPy spends much of a product on laying out the weights anew.
            if name not in self._laid_out:
                self._laid_out[name] = Convolution(arrays[1][None, None], arrays[2])
            return self._laid_out[name](np.asarray(rows)[None, None])[0, 0]
        rows, kernel, bias = (xp.asarray(array, dtype or self.dtype) for array in arrays)
        return rows @ kernel + bias

    def _normed(self, name: str, rows: Rows) -> Rows:
        centred = rows - rows.mean(-1, keepdims=True)
        gains = rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-6)
        return centred * gains * self.weights[f"{name}.scale"] + self.weights[f"{name}.bias"]


def sum_in_bands(
    tokens: Float[Array, "batch tokens width"],
    turns: Float[Array, "batch tokens 128"],
    codes: Float[Array, "bands width values"],
) -> Float[Array, "batch code"]:
    """Projects each token to a complex vector in each band, turns it, and sums over the print."""
    xp = namespace_of(tokens)
    # A vector is linear in its token, so the tokens are summed first, which is far less work.
    sums = (turns.swapaxes(1, 2) @ tokens).reshape(-1, BANDS, tokens.shape[2])
    both = (sums.swapaxes(0, 1) @ codes).swapaxes(0, 1).reshape(-1, 2, BANDS, codes.shape[2])
    real, imaginary = xp.split(both[:, 1], 2, axis=-1)
    bands = both[:, 0] + xp.concatenate([-imaginary, real], axis=-1)
    # Each band's length becomes its square root, so that no few bands decide a score.
    bands = bands * rsqrt(xp.sqrt((bands**2).sum(-1, keepdims=True) + 1e-6))
    return bands.reshape(-1, BANDS * codes.shape[2])


def turned(vectors: Array, cos: Array, sin: Array) -> Array:
    """Turns vectors by an angle. Their last axis holds all the x values and then all the y's."""
    half = vectors.shape[-1] // 2
    x, y = vectors[..., :half], vectors[..., half:]
    return namespace_of(vectors).concatenate([x * cos - y * sin, x * sin + y * cos], axis=-1)


def _flow(field: Float[Array, "slots points 5"], cos: Array, sin: Array) -> tuple[Array, Array]:
    """Returns the cosine and the sine of twice the angle from each minutia to the ridges."""
    across_cos, across_sin = field[..., 1], field[..., 2]
    cos2, sin2 = cos**2 - sin**2, 2 * sin * cos
    # The field holds the direction across the ridges; doubled, that is minus the one along them.
    return -(across_cos * cos2 + across_sin * sin2), across_cos * sin2 - across_sin * cos2


def _steadied(field: Float[Array, "slots points 5"], cos: Array, sin: Array) -> tuple[Array, Array]:
    """Turns each minutia's direction onto the mean flow around it, by less than 45 degrees.

    Front end 2 reads a direction at one point beside the minutia, where the ridges bend. The error
    of a few degrees is partly noise, and partly depends on which way the minutia points in the
    image. A network learns to use that part as a compass, which misleads it when a print is turned.
    """
    xp = namespace_of(field)
    along, aside = (part.mean(-1, keepdims=True) for part in _flow(field, cos, sin))
    along = xp.maximum(along, 0) + _OWN_WEIGHT
    ahead = along + xp.sqrt(along**2 + aside**2)  # Adding its length halves a vector's angle.
    gain = rsqrt(ahead**2 + aside**2)
    return gain * (cos * ahead - sin * aside), gain * (sin * ahead + cos * aside)


def _patch(field: Float[Array, "slots points 5"], cos: Array, sin: Array) -> list[Array]:
    """Returns the cover, clarity, frequency and flow of the ridges, roughly centred and scaled."""
    cover, _, _, clarity, frequency = namespace_of(field).unstack(field, axis=-1)
    along, aside = _flow(field, cos, sin)
    skin = [0.5 * (cover - 0.8), clarity - 0.5 * cover, 5 * frequency]
    return [*skin, 1.5 * (along - 0.6 * cover), 1.5 * aside]


def _neighbours(x_px: Array, y_px: Array, cos: Array, sin: Array, weight: Array) -> Array:
    """Sums the other minutiae at each point of the grid, and their relative directions too."""
    xp = namespace_of(x_px)
    dx, dy = x_px.T - x_px, y_px.T - y_px
    ahead, aside = (cos * dx + sin * dy)[..., None], (cos * dy - sin * dx)[..., None]
    squared = (ahead - _NEIGHBOUR_POINTS.real) ** 2 + (aside - _NEIGHBOUR_POINTS.imag) ** 2
    bumps = xp.maximum(1 - squared * _BUMP_RADIUS_PX**-2, 0)
    others = 2.5 * weight * (1 - np.eye(len(weight), dtype=np.float32))
    turns = cos.T * cos + sin.T * sin, sin.T * cos - cos.T * sin
    waves = xp.stack([others, *(others * part for part in turns)], axis=1)
    return (waves @ (bumps * bumps * bumps)).reshape(len(weight), -1)
