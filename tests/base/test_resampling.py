"""The matrix products that a TPU uses in place of gathers and scatters give the same results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from fpvit.base import resampling
from fpvit.base.mesh import make_mesh
from fpvit.matching import histogram
from fpvit.networks.deepprint import Alignment, aligned
from fpvit.prints.neighbourhoods import sample_field


def test_bilinear_values_are_those_of_scipy_inside_and_beyond_the_image():
    rng = np.random.default_rng(0)
    image, (x, y) = rng.normal(size=(9, 13, 2)), rng.uniform(-3, 15, (2, 500))
    x[:50], y[25:75] = np.rint(x[:50]), np.rint(y[25:75])
    found = jax.jit(resampling.bilinear)(image, x, y)
    for channel in range(2):
        wanted = ndimage.map_coordinates(image[..., channel], [y, x], order=1, mode="grid-constant")
        np.testing.assert_allclose(found[:, channel], wanted, atol=1e-5)


def test_the_ridge_field_is_read_alike_in_every_way():
    rng = np.random.default_rng(1)
    field, (x, y) = rng.normal(size=(8, 8, 5)), rng.uniform(-12, 44, (2, 20, 30))
    read = jax.jit(sample_field, static_argnums=3)
    np.testing.assert_allclose(read(field, x, y, "matmul"), read(field, x, y, "gather"), atol=1e-5)
    np.testing.assert_allclose(sample_field(field, x, y), read(field, x, y, "matmul"), atol=1e-5)


def test_deepprint_aligns_and_learns_alike_both_ways():
    rng = np.random.default_rng(2)
    pixels, weights = rng.normal(size=(2, 3, 16, 16, 1)).astype(np.float32)
    # Training starts at the pose of zeros, where every point lies exactly on a pixel.
    pose = Alignment(*np.float32([[0, 0.4, -1], [0, 2.3, -7.1], [0, -1.2, 5.4]]))

    def with_gradient(method):
        result, pull_back = jax.vjp(lambda pose: aligned(pixels, pose, method), pose)
        return result, *pull_back(weights)[0]

    both = map(jax.jit(with_gradient, static_argnums=0), ("matmul", "gather"))
    for ours, theirs in zip(*both, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


@jax.jit
def warped_ramps(turn, mirror, shift, bend):
    """An image whose two channels are x and y shows where each warped pixel came from."""

    def origin(x, y):
        z = mirror * (x - 23.5) + 1j * (y - 23.5)
        z = (z + bend * z * z) * turn + shift + 23.5 + 23.5j
        return z.real, z.imag

    y, x = jnp.indices((48, 48), jnp.float32)
    return resampling.warp(jnp.stack([x, y], -1), origin), jnp.stack(origin(x, y), -1)


@pytest.mark.parametrize("seed", range(24))
def test_two_passes_take_each_pixel_from_its_place_at_any_turn(seed):
    rng = np.random.default_rng(seed)
    turn = rng.uniform(0.7, 1.4) * np.exp(2j * np.pi * seed / 24)
    shift, bend = np.array([4, 0.001]) * (rng.normal(size=2) + 1j * rng.normal(size=2))
    found, places = jax.device_get(warped_ramps(turn, rng.choice([-1, 1]), shift, bend))
    inside = (np.abs(places - 23.5) < 21).all(-1)
    assert inside.mean() > 0.25
    np.testing.assert_allclose(found[inside], places[inside], atol=0.01)
    assert not found[(np.abs(places - 23.5) > 27).any(-1)].any()


def test_counting_by_products_is_exact(monkeypatch):
    monkeypatch.setattr(histogram, "_PAIRS_A_PRODUCT", 1000)
    slots = np.random.default_rng(3).integers(-2, 1024, (16, 700), np.int32)
    slots[:, :400] = 777  # More than bfloat16 can count to.
    counts = histogram._add_tile(np.ones((8, 1024), np.int32), slots, make_mesh(), True)
    wanted = np.bincount(slots[slots >= 0], minlength=1024)
    np.testing.assert_array_equal(np.sum(counts, 0) - 8, wanted)
