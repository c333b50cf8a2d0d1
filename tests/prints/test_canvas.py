import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fpvit.base.mesh import register_pytree
from fpvit.prints.canvas import Canvas, draw_map, stack


@pytest.mark.parametrize("channels", [1, 2, 3, 12])
@pytest.mark.parametrize("xp", [np, jnp])
def test_against_the_formula(channels, xp):
    rows = np.random.default_rng(channels).uniform(-3, [27, 27, 9], (9, 3)).astype(np.float32)
    expected = np.zeros((24, 24, channels))
    for (x, y, angle), i, j, k in itertools.product(
        rows[:7], range(24), range(24), range(channels)
    ):
        delta = np.arccos(np.cos(float(angle) - 2 * np.pi * k / channels)) if channels > 1 else 0
        blob = np.exp(-((j - x) ** 2 + (i - y) ** 2) / (2 * 1.8**2))
        expected[i, j, k] += blob * np.exp(-delta / (2 * np.pi / channels))
    drawn = draw_map(*xp.asarray(rows.T), xp.arange(9) < 7, 24, channels, 1.8)
    np.testing.assert_allclose(drawn, expected.clip(max=1), atol=1e-5)


def test_a_vertical_minutia_shows_in_two_channels():
    drawn = draw_map(*np.array([[8.0], [8], [np.pi / 2], [1]]), 16, 2, 1.8)
    np.testing.assert_allclose(drawn[8, 8], np.exp(-0.5), rtol=1e-5)


def test_no_minutiae_give_an_empty_map():
    np.testing.assert_array_equal(draw_map(*np.zeros((4, 0)), 16, 2, 1.8), np.zeros((16, 16, 2)))


def random_canvas(rng, count):
    rows = rng.uniform(0, [64, 64, 6, 2, 1], (count, 5)).astype(np.float32)
    image = rng.integers(256, size=(64, 64), dtype=np.uint8)
    return Canvas(image=image, mask=np.ones((16, 16), np.uint8), minutiae=rows, places=-rows[:, :2])


def test_a_canvas_is_a_mapping_and_a_pytree_of_the_parts_that_it_has():
    canvas = random_canvas(np.random.default_rng(0), 3).only(["image", "mask"])
    assert list(canvas) == ["image", "mask"] and canvas["image"] is canvas.image
    assert "map" not in canvas and "only" not in canvas and canvas.map is None
    assert (canvas | {"image": 0}).image == 0 and canvas.image.any()
    register_pytree(Canvas)
    halved = jax.jit(lambda one: one.apply(lambda part: part // 2))(canvas)
    assert isinstance(halved, Canvas) and len(jax.tree.leaves(halved)) == 2
    np.testing.assert_array_equal(halved.image, canvas.image // 2)


def test_a_batch_has_the_best_minutiae_of_each_canvas_with_their_places():
    rng = np.random.default_rng(0)
    canvases = [random_canvas(rng, count) for count in (0, 5, 8, 20)]
    canvases.append(canvases[1] | {"places": None})
    batch = stack(canvases, ["image", "minutiae", "places"], 8)
    assert list(batch) == ["image", "minutiae", "present", "places"]
    for row, canvas in enumerate(canvases):
        one, best = batch.rows(row), sorted(canvas.minutiae.tolist(), key=lambda m: -m[4])[:8]
        assert one.minutiae[one.present].tolist() == [[*m[:3], m[4]] for m in best]
        np.testing.assert_array_equal(one.image, canvas.image)
        is_placed = one.present[:, None] & (canvas.places is not None)
        np.testing.assert_array_equal(one.places, np.where(is_placed, -one.minutiae[:, :2], np.nan))
