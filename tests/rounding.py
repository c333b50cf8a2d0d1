"""Compares float32 results in a way that holds on every processor."""

import numpy as np


def rounding_bound(terms, size=1.0):
    """Returns how far two float32 sums of so many terms may lie apart, if they reach `size`.

    Processors add in different orders, and some fuse a product with its sum. Each step rounds up or
    down by chance, so the error grows as the root of the number of steps. Each rounding is at most
    half an epsilon, and the factor of 4 leaves room for the worst of very many sums.
    """
    return 4 * terms**0.5 * float(np.finfo(np.float32).eps) * size


def assert_same_but_for_rounding(found, expected, terms):
    """Compares results that each rest on so many terms. The inputs are taken to be near 1."""
    sizes = np.abs(expected)
    size = float(np.max(sizes, initial=1, where=np.isfinite(sizes)))
    np.testing.assert_allclose(found, expected, rtol=0, atol=rounding_bound(terms, size))
