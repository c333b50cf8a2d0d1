"""Holds the layers of transformers: a norm, attention, rotary positions and readouts."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from fpvit.networks.minutiae_forward import BANDS, sum_in_bands
from fpvit.prints.canvas import BACKGROUND, GREY_PER_DEVIATION

Heads = Float[Array, "batch tokens heads width"]

_NORM_EPSILON = 1e-6  # This is the default of `nnx.LayerNorm`.
# The trial of cuDNN has this batch size, the paper's tokens and one of padding, and two heads.
_TRIAL_SHAPE, _TRIAL_COUNT = (2, 198, 2), 197
_TRIAL_TOLERANCE = 0.05  # Rounding to bfloat16 gives relative errors near 0.005.

WAVES = 32  # The phase readout divides its features among this many spatial frequencies.
_TOLERANCE_PX = 50.0  # At first, two like tokens this far apart count 0.6 times as much.
_BAND_TOLERANCE_PX = 100.0
_GOLDEN_ANGLE_RAD = np.pi * (3 - 5**0.5)

_RADIANS_PER_PATCH = 0.9  # This is the deviation of the rotary positions' spatial frequencies.
_FIRST_OFFSET_PATCHES, _FIRST_LOGIT = 1.2, 6.0


def apply_blocks(blocks: Iterable[Any], values: Array, remat: bool) -> Array:
    """Applies the blocks in order. With `remat`, the backward pass computes each one again."""
    for block in blocks:
        call = type(block).__call__
        values = (nnx.remat(call) if remat else call)(block, values)
    return values


def ink(image: Float[Array, "batch size size"]) -> Float[Array, "batch size size 1"]:
    """Scales a canvas's image so that ridges are above zero, with a deviation near 1."""
    return (BACKGROUND - image[..., None].astype(jnp.float32)) / GREY_PER_DEVIATION


def unit(vectors: Float[Array, "... width"]) -> Float[Array, "... width"]:
    """Scales each vector to a length of 1."""
    return vectors * jax.lax.rsqrt(jnp.sum(vectors**2, axis=-1, keepdims=True) + 1e-12)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def standardised(rows: Float[Array, "rows width"], dtype: str) -> Array:
    """Computes `nnx.LayerNorm` without its scale and bias, and rounds the result to `dtype`.

    Its derivative is written in terms of the result, so a backward pass need not keep the rows.
    """
    return _standardised_and_gains(rows, dtype)[0]


@standardised.defjvp
def _change_of_standardised(dtype: str, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    result, gains = _standardised_and_gains(primals[0], dtype)
    change = gains * tangents[0]
    # Neither a shift of a whole row nor a stretch along it changes the result.
    shift, stretch = (part.mean(-1, keepdims=True) for part in (change, change * result))
    return result, (change - shift - stretch * result).astype(dtype)


def _standardised_and_gains(rows: Array, dtype: str) -> tuple[Array, Array]:
    centred = rows - rows.mean(-1, keepdims=True)
    gains = jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + _NORM_EPSILON)
    return (centred * gains).astype(dtype), gains


def attend(
    query: Float[Array, "batch queries heads width"],
    key: Heads,
    value: Heads,
    count: int | None = None,
) -> Array:
    """Computes what `jax.nn.dot_product_attention` does, with fewer passes over the weights.

    The tokens x tokens weights are never transposed, and the softmax's division is applied to the
    smaller result. With `count`, only so many tokens are attended to.
    """
    query, key, value = (part.swapaxes(1, 2) for part in (query, key[:, :count], value[:, :count]))
    query *= query.shape[-1] ** -0.5
    logits = jnp.matmul(query, key.swapaxes(2, 3), preferred_element_type=jnp.float32)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    attended = weights.astype(value.dtype) @ value / weights.sum(-1, keepdims=True)
    return attended.astype(value.dtype).swapaxes(1, 2)


def attend_with_cudnn(
    query: Heads, key: Heads, value: Heads, count: int, mesh: Mesh | None = None
) -> Heads:
    """Computes self-attention with cuDNN, for a batch that is split over the devices of `mesh`.

    JAX refuses the gradient of an odd number of tokens, so the caller must pad them to an even one.
    Only the first `count` are attended to.
    """

    def on_one_gpu(query: Heads, key: Heads, value: Heads) -> Heads:
        lengths = None
        if count < key.shape[1]:
            lengths = jnp.full(len(key), count, jnp.int32)
            # This discards whatever the kernel leaves in the gradients of the padding.
            is_real = (np.arange(key.shape[1]) < count)[:, None, None]
            key, value = jnp.where(is_real, key, 0), jnp.where(is_real, value, 0)
        return jax.nn.dot_product_attention(
            query, key, value, key_value_seq_lengths=lengths, implementation="cudnn"
        )

    if mesh is None:
        return on_one_gpu(query, key, value)
    # Outside `shard_map`, JAX would give each GPU the sequence lengths of the whole batch.
    rows = jax.P(mesh.axis_names)
    on_each = jax.shard_map(on_one_gpu, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    return on_each(query, key, value)


def cudnn_fault(head_width: int) -> str | None:
    """Tries the cuDNN kernel on this host's first GPU, and says what is wrong with it, if anything.

    Whether the kernel works depends on the GPU, the driver and the version of cuDNN. A trial takes
    a few seconds, where a failure in the first training step would cost a whole job.
    """
    drawn = np.random.default_rng(0).normal(size=(4, *_TRIAL_SHAPE, head_width))

    @functools.partial(jax.jit, static_argnums=0)
    def result_and_gradients(kernel: Callable[..., Array], inputs: Array) -> Array:
        *parts, cotangent = inputs.astype(jnp.bfloat16)
        result, pull_back = jax.vjp(functools.partial(kernel, count=_TRIAL_COUNT), *parts)
        return jnp.stack([result, *pull_back(cotangent)]).astype(jnp.float32).reshape(4, -1)

    expected = np.asarray(result_and_gradients(attend, drawn))
    try:
        found = np.asarray(result_and_gradients(attend_with_cudnn, drawn))
    except (RuntimeError, ValueError) as error:  # JAX's runtime errors are among these.
        return f"{type(error).__name__}: {error}".splitlines()[0][:200]
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return None if errors.max() < _TRIAL_TOLERANCE else "its results differ from XLA's"


def rotated(parts: Float[Array, "batch tokens heads width"]) -> Array:
    """Gives rotary positions (arXiv 2104.09864) to the queries or keys of a square grid of patches.

    Each pair of values is turned by an angle that is linear in the patch's position, so a product
    depends on the offset between two patches and not on where they lie. The first token is the
    class token. It is not turned, so it stands at the middle of the grid, as does any padding.
    """
    _, tokens, _, width = parts.shape
    side = math.isqrt(tokens - 1)
    places = np.pad(_grid_places(side), ((1, tokens - 1 - side**2), (0, 0)))
    phases = _phases(places, width)[:, None]
    cos = jnp.asarray(np.cos(np.concatenate([phases, phases], -1)), parts.dtype)
    sin = jnp.asarray(np.sin(np.concatenate([-phases, phases], -1)), parts.dtype)
    # A head holds real parts and then imaginary ones, which change places here.
    swapped = jnp.flip(parts.reshape(-1, 2, width // 2), 1).reshape(parts.shape)
    return parts * cos + swapped * sin


def neighbourly_bias(heads: int, head_width: int) -> Float[np.ndarray, " qkv"]:
    """Returns a first bias for queries, keys and values that points each head at nearby patches.

    The heads look in evenly spaced directions, so a block starts out much like a convolution.
    """
    angles = 2 * np.pi * (np.arange(heads) + 0.5) / heads
    offsets = _FIRST_OFFSET_PATCHES * np.column_stack([np.cos(angles), np.sin(angles)])
    phases = _phases(offsets, head_width)
    query, key = (np.hstack([np.cos(angle), np.sin(angle)]) for angle in (phases, 0 * phases))
    length = (2 * _FIRST_LOGIT / head_width**0.5) ** 0.5
    return np.float32(length) * np.concatenate([query, key, 0 * key], dtype=np.float32).ravel()


def _phases(places: np.ndarray, head_width: int) -> np.ndarray:
    return places @ (_RADIANS_PER_PATCH * normal_waves(head_width // 2))


class PhaseReadout(nnx.Module):
    """Sums a square grid of tokens, `pitch_px` apart at 500 ppi, and keeps where each one lies.

    Each token is projected to complex features. Each feature is turned by a phase that is linear in
    the patch's position, and the features are summed over the print. A dot product of two such sums
    adds up the pairs of tokens that look alike and lie at about the same place, so it tolerates a
    small shift. Other pairs have unrelated phases, and cancel.
    """

    def __init__(self, width: int, code_width: int, pitch_px: float, rngs: nnx.Rngs) -> None:
        self.pitch = pitch_px / _TOLERANCE_PX
        self.trust = nnx.Linear(width, 1, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.kernel = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), (width, code_width)))
        self.waves = nnx.Param(jnp.float32(normal_waves(WAVES)))

    def __call__(self, tokens: Float[Array, "batch patches width"]) -> Float[Array, "batch code"]:
        _, patches, width = tokens.shape
        side = round(patches**0.5)
        phases = (_grid_places(side) * self.pitch) @ self.waves[...]
        turns = jnp.concatenate([jnp.cos(phases), jnp.sin(phases)], axis=1) / side
        # The trust lets the network leave out the background and smudges.
        weighted = nnx.softplus(self.trust(tokens)) * tokens
        # The sum and the projection are both linear, and summing first is far cheaper.
        sums = jnp.einsum("btf,tw->bwf", weighted, turns)
        kernel = self.kernel[...].reshape(width, WAVES, -1)
        (real_cos, imaginary_cos), (real_sin, imaginary_sin) = (
            jnp.split(jnp.einsum("bwf,fwk->bwk", part, kernel), 2, axis=-1)
            for part in jnp.split(sums, 2, axis=1)
        )
        code = jnp.concatenate([real_cos - imaginary_sin, real_sin + imaginary_cos], axis=-1)
        return code.reshape(-1, self.kernel.shape[1])


class BandReadout(nnx.Module):
    """Sums a square grid of tokens as `PhaseReadout` does, but each token adds phases of its own.

    Two tokens then add to a dot product only if they also agree in those, which tells far more
    tokens apart. A token can also correct its phases for where in its patch a minutia lies.
    """

    def __init__(self, width: int, code_width: int, pitch_px: float, rngs: nnx.Rngs) -> None:
        self.pitch = pitch_px / _BAND_TOLERANCE_PX
        self.trust = nnx.Linear(width, BANDS, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.phase = nnx.Linear(width, BANDS, rngs=rngs)
        self.waves = nnx.Param(jnp.float32(normal_waves(BANDS)))
        shape = BANDS, width, code_width // BANDS
        self.codes = nnx.Param(jax.random.normal(rngs.params(), shape) * width**-0.5)

    def turns(self, tokens: Array) -> Float[Array, "batch patches 128"]:
        """Returns the cosine and the sine of each token's phase in each band, times its trust."""
        _, patches, width = tokens.shape
        side, rows, shape = math.isqrt(patches), tokens.reshape(-1, width), (-1, patches, BANDS)
        placed = (_grid_places(side) * self.pitch) @ self.waves[...]
        phase = self.phase(rows).reshape(shape) + placed
        trust = nnx.softplus(self.trust(rows)).reshape(shape) / side
        return jnp.concatenate([trust * jnp.cos(phase), trust * jnp.sin(phase)], axis=-1)

    def __call__(self, tokens: Array, turns: Array | None = None) -> Float[Array, "batch code"]:
        return sum_in_bands(tokens, self.turns(tokens) if turns is None else turns, self.codes[...])


def _grid_places(side: int) -> Float[np.ndarray, "patches 2"]:
    """Returns the row and column of each patch in reading order, counted from the middle."""
    return np.indices((side, side), np.float32).reshape(2, -1).T - (side - 1) / 2


def normal_waves(count: int) -> Float[np.ndarray, "2 count"]:
    """Returns spatial frequencies that follow the standard normal distribution in the plane.

    They lie on a spiral, which covers the distribution more evenly than so few random draws would.
    """
    order = np.arange(count)
    lengths, angles = np.sqrt(-2 * np.log(1 - (order + 0.5) / count)), _GOLDEN_ANGLE_RAD * order
    return lengths * np.array([np.cos(angles), np.sin(angles)])
