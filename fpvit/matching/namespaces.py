"""Lets one piece of code run on NumPy's arrays and on JAX's. It imports JAX only for the latter.

The two libraries share most function names, so such code calls `xp = namespace_of(...)`. The
functions here cover the places where they differ.
"""

from collections.abc import Callable
from typing import Any

import numpy as np


def namespace_of(*arrays: Any) -> Any:
    """Returns `jax.numpy` if any of the arrays is JAX's, and otherwise `numpy`."""
    return next((a.__array_namespace__() for a in arrays if not isinstance(a, np.ndarray)), np)


def einsum(pattern: str, first: Any, second: Any) -> Any:
    """Multiplies two arrays at full float32 precision, which is not the default of accelerators."""
    if (xp := namespace_of(first, second)) is np:
        return np.einsum(pattern, first, second, optimize=True)
    return xp.einsum(pattern, first, second, precision="highest")


def rsqrt(values: Any) -> Any:
    """Returns one over the square root."""
    if isinstance(values, np.ndarray | np.generic):
        return 1 / np.sqrt(values)
    import jax

    return jax.lax.rsqrt(values)


def top_k(rows: Any, k: int) -> tuple[Any, Any]:
    """Returns the `k` largest values of each row and their places. NumPy's are in no order."""
    if isinstance(rows, np.ndarray):
        places = np.argpartition(-rows, k - 1, axis=1)[:, :k]
        return np.take_along_axis(rows, places, 1), places
    import jax

    return jax.lax.top_k(rows, k)


def map_rows(function: Callable[..., Any], *arrays: Any) -> Any:
    """Applies a function to each row of the arrays, and stacks the results."""
    if namespace_of(*arrays) is np:
        return np.stack(list(map(function, *arrays)))
    import jax

    return jax.vmap(function)(*arrays)


def unstack(array: Any, axis: int) -> tuple[Any, ...]:
    """Splits an array along an axis."""
    if isinstance(array, np.ndarray):
        return tuple(np.moveaxis(array, axis, 0))  # NumPy has `unstack` only from 2.1 on.
    return tuple(namespace_of(array).unstack(array, axis=axis))
