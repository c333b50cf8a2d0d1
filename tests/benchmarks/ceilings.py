"""The most that XLA gets from this device."""

import functools

import jax
import jax.numpy as jnp

from tests.benchmarks.timing import seconds


class Ceilings:
    """Operations a second of a large matrix product, and bytes a second of reading memory."""

    float32 = functools.cached_property(lambda _: _product(jnp.float32, jnp.float32))
    bfloat16 = functools.cached_property(lambda _: _product(jnp.bfloat16, jnp.float32))
    int8 = functools.cached_property(lambda _: _product(jnp.int8, jnp.int32))

    @functools.cached_property
    def memory(self):
        values = jnp.ones(1 << 27)
        return values.nbytes / _least_seconds(jnp.max, values)


def _product(dtype, result):
    side = 2048 if jax.default_backend() == "cpu" else 8192
    precision = "highest" if dtype == jnp.float32 else None

    def multiply(pair):
        return jnp.einsum("id,jd->ij", *pair, precision=precision, preferred_element_type=result)

    return 2 * side**3 / _least_seconds(multiply, [jnp.ones((side, side), dtype)] * 2)


def _least_seconds(function, argument):
    compiled = jax.jit(function)
    return min(seconds(lambda: compiled(argument).block_until_ready()) for _ in range(3))
