"""Computes softmax attention, either in plain XLA or with NVIDIA's fused cuDNN kernel."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

Heads = Float[Array, "batch tokens heads width"]

# These are the batch size, the paper's odd number of tokens, and the number of heads.
_TRIAL_SHAPE = (2, 197, 2)
_TRIAL_TOLERANCE = 0.05  # Rounding to bfloat16 gives relative errors near 0.005.


def attend(query: Float[Array, "batch queries heads width"], key: Heads, value: Heads) -> Array:
    """Computes what `jax.nn.dot_product_attention` does, with fewer passes over the weights.

    The tokens x tokens weights are never transposed, and the softmax's division is applied to the
    smaller result.
    """
    query, key, value = (part.swapaxes(1, 2) for part in (query, key, value))
    query *= query.shape[-1] ** -0.5
    logits = jnp.matmul(query, key.swapaxes(2, 3), preferred_element_type=jnp.float32)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    attended = weights.astype(value.dtype) @ value / weights.sum(-1, keepdims=True)
    return attended.astype(value.dtype).swapaxes(1, 2)


def attend_with_cudnn(query: Heads, key: Heads, value: Heads, mesh: Mesh | None) -> Heads:
    """Computes self-attention with cuDNN, for a batch that is split over the devices of `mesh`."""
    if mesh is None:
        return _attend_on_one_gpu(query, key, value)
    # Outside `shard_map`, JAX would give each GPU the sequence lengths of the whole batch.
    rows = jax.P(mesh.axis_names)
    on_each_gpu = jax.shard_map(
        _attend_on_one_gpu, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False
    )
    return on_each_gpu(query, key, value)


def _attend_on_one_gpu(query: Heads, key: Heads, value: Heads) -> Heads:
    batch, tokens = query.shape[:2]
    if tokens % 2 == 0:
        return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")
    # JAX refuses the gradient of an odd number of tokens, so one is added that nothing attends to.
    padded = (jnp.pad(part, ((0, 0), (0, 1), (0, 0), (0, 0))) for part in (query, key, value))
    lengths = jnp.full(batch, tokens, jnp.int32)
    attended = jax.nn.dot_product_attention(
        *padded, key_value_seq_lengths=lengths, implementation="cudnn"
    )
    return attended[:, :tokens]


def cudnn_fault(head_width: int) -> str | None:
    """Tries the cuDNN kernel on this host's first GPU, and says what is wrong with it, if anything.

    Whether the kernel works depends on the GPU, the driver and the version of cuDNN. A trial takes
    a few seconds, where a failure in the first training step would cost a whole job.
    """
    drawn = np.random.default_rng(0).normal(size=(4, *_TRIAL_SHAPE, head_width))

    @functools.partial(jax.jit, static_argnums=0)
    def result_and_gradients(kernel: Callable[..., Array], inputs: Array) -> Array:
        query, key, value, cotangent = inputs.astype(jnp.bfloat16)
        result, pull_back = jax.vjp(kernel, query, key, value)
        return jnp.stack([result, *pull_back(cotangent)]).astype(jnp.float32).reshape(4, -1)

    expected = np.asarray(result_and_gradients(attend, drawn))
    try:
        found = np.asarray(result_and_gradients(_attend_on_one_gpu, drawn))
    except (RuntimeError, ValueError) as error:  # JAX's runtime errors are among these.
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return None if errors.max() < _TRIAL_TOLERANCE else "its results differ from XLA's"
