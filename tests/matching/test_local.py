import jax
import numpy as np
import pytest
from PIL import Image

import fpvit
from fpvit.base.mesh import make_mesh
from fpvit.matching import local, local_on_devices
from fpvit.matching.local_on_devices import LocalFeatures, match, match_all
from tests.support import canvas_parts, impression, parts_of_image


def templates_of(canvases):
    return LocalFeatures.of(canvases, fpvit.CanvasSettings())


@pytest.fixture(scope="module")
def one():
    return make_mesh(jax.devices()[:1])


@pytest.fixture(scope="module")
def twenty():
    return templates_of([canvas_parts(number, index) for number in range(10) for index in (1, 2)])


@pytest.mark.slow
def test_mates_score_above_all_others_and_any_blocks_give_the_same_scores(twenty, one, monkeypatch):
    both_ways = match(twenty, twenty, one)
    np.testing.assert_allclose(both_ways, both_ways.T, atol=1e-4)
    mates = np.arange(20)[:, None] // 2 == np.arange(20) // 2
    assert both_ways[mates].min() > 1.5 * both_ways[~mates].max()
    np.testing.assert_allclose(match_all(twenty, make_mesh()), both_ways, atol=1e-4)
    monkeypatch.setattr(local_on_devices, "_BLOCKS_KEPT", 1)
    np.testing.assert_allclose(match_all(twenty, one), both_ways, atol=1e-4)
    shortlist = np.array([17, 3, 2])
    found = match(twenty[2:3], twenty[shortlist], one)
    np.testing.assert_allclose(found[0], both_ways[2, shortlist], atol=1e-4)


@pytest.mark.slow
def test_any_rotation_leaves_a_match(twenty, one):
    image = Image.fromarray(impression(0, 2).image)
    turned = [
        image.rotate(
            degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=image.getpixel((0, 0))
        )
        for degrees in (0, 37, 90, 140, 180, 255, 320)
    ]
    scores = match(templates_of(list(map(parts_of_image, turned))), twenty, one)
    assert scores[:, 0].min() > 0.75 * scores[0, 0]
    assert scores[:, 0].min() > 2 * scores[:, 2:].max()


@pytest.mark.slow
def test_no_minutiae_or_one_match_nothing_and_thousands_are_cut(one):
    canvas = canvas_parts(0)
    crowd = np.random.default_rng(0).uniform(0, [224, 224, 6, 1, 1], (2000, 5)).astype("f4")
    sets = [canvas["minutiae"][:0], canvas["minutiae"][:1], crowd, canvas["minutiae"]]
    scores = match_all(templates_of([canvas | {"minutiae": rows} for rows in sets]), one)
    np.testing.assert_array_equal(scores[:2], 0)
    assert scores[2, 3] < 0.25 < 1 < scores[3, 3]


def test_the_support_of_a_rigid_group_is_its_size_less_one():
    rng = np.random.default_rng(0)
    points, headings = rng.uniform(0, 300, (2, 64)).T @ [1, 1j], np.exp(6j * rng.random(64))
    moved, turned = points * np.exp(2j) + 40, headings * np.exp(2j)
    moved[20:], turned[20:] = 9 * rng.permutation(moved[20:]), rng.permutation(turned[20:])
    first, second = (
        np.column_stack([at.real, at.imag, to.real, to.imag])
        for at, to in ((points, headings), (moved, turned))
    )
    support = local._support(first, second, np.arange(64), np.arange(64), np.ones(64))
    assert np.linalg.norm(support) == pytest.approx(19, abs=0.01)
