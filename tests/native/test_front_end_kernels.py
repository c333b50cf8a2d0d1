"""The C kernels of front end 2 give what its NumPy stages give."""

import numpy as np
import pytest
from scipy import ndimage

from fpvit.front_ends.v2 import findings
from fpvit.front_ends.v2.compiled_stages import CompiledOperations
from fpvit.front_ends.v2.operations import NumpyOperations, step
from fpvit.native.convolving import Convolution, blurred
from tests.rounding import assert_same_but_for_rounding
from tests.support import impression

NETWORK_TERMS = 4000  # An output has passed through a dozen sums of some hundred terms each.


@pytest.mark.parametrize("seed", range(3))
def test_a_convolution_of_any_shape_gives_what_numpy_does(seed, kernels):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        side, (rows, columns) = rng.choice([1, 1, 3, 3, 7]), rng.integers(1, 30, 2)
        folded, unfolded = map(bool, (side == 1) & (rng.random(2) < 0.4))
        inputs, outputs = rng.choice([1, 5, 8, 16, 24, 32, 48, 64], 2)
        outputs = (inputs if rng.random() < 0.5 else outputs) * (1 + 3 * unfolded)
        grid = rng.normal(size=(1, rows * (1 + folded), columns * (1 + folded), inputs))
        kernel = rng.normal(size=(side, side, inputs * (1 + 3 * folded), outputs))
        weights = {"a.kernel": kernel / np.sqrt(kernel[..., 0].size), "a.bias": kernel[0, 0, 0]}
        inside = np.zeros_like(grid[..., :1])
        inside[0, : rng.integers(1, 2 * rows + 1), : rng.integers(1, 2 * columns + 1)] = 1
        options = {"rectified": rng.random() < 0.5, "folded": folded, "unfolded": unfolded}
        options["inside"] = inside if rng.random() < 0.7 else None
        expected = step(NumpyOperations(weights), "a", grid, **options)
        onto = rng.normal(size=expected.shape)
        convolution, terms = Convolution(*weights.values()), kernel[..., 0].size + 2
        assert_same_but_for_rounding(convolution(grid, **options), expected, terms)
        spans = np.sort(rng.integers(0, columns + 1, (rows, 2)))
        needed = (spans[:, :1] <= np.arange(columns)) & (np.arange(columns) < spans[:, 1:])
        needed = needed.repeat(1 + unfolded, 0).repeat(1 + unfolded, 1)
        found = convolution(grid, spans, onto=onto, **options)
        assert_same_but_for_rounding(found[0, needed], (expected + onto)[0, needed], terms)
        assert np.isfinite(found).all()


@pytest.mark.parametrize("shape", [(1, 1), (3, 70), (33, 31)])
def test_a_blur_gives_what_scipy_does(shape, kernels):
    rng = np.random.default_rng(0)
    plane, kernel = rng.normal(size=shape), rng.normal(size=(7, 7))
    expected = ndimage.correlate(plane, kernel, mode="constant")
    found = blurred(plane[None, ..., None], kernel[..., None, None])
    assert_same_but_for_rounding(found[0, ..., 0], expected, kernel.size)


def assert_same_findings(found, expected):
    mask = expected.mask
    np.testing.assert_array_equal(found.mask, mask)
    for name in ("even", "clarity", "period_px", "quality", "pose"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=5e-4)
    assert_same_but_for_rounding(found.flow * mask, expected.flow * mask, NETWORK_TERMS)
    # The cubic weights of a canvas reach two cells beyond the mask.
    near = ndimage.maximum_filter(mask, (1, 5, 5, 1)).repeat(2, 1).repeat(2, 2)
    assert_same_but_for_rounding(found.ridges * near, expected.ridges * near, NETWORK_TERMS)
    ours, theirs = (rows[0, rows[0, :, 4] > 0] for rows in (found.minutiae, expected.minutiae))
    order, their_order = (np.argsort(rows[:, 0] + 1000 * rows[:, 1]) for rows in (ours, theirs))
    np.testing.assert_allclose(ours[order], theirs[their_order], atol=2e-4)


@pytest.mark.parametrize(("height", "width"), [(320, 288), (251, 301), (33, 190)])
def test_a_whole_analysis_gives_what_numpy_does(height, width, kernels):
    image = impression(2).image
    top = (len(image) - height) // 2
    grey = findings.padded(image[top : top + height, :width] / np.float32(255))
    found, expected = (
        findings.complete(ops, findings.assess(ops, *grey))
        for ops in (CompiledOperations(), NumpyOperations())
    )
    assert expected.mask.any() and expected.minutiae.any()
    assert_same_findings(found, expected)


@pytest.mark.parametrize("seed", range(3))
def test_skipping_the_background_changes_nothing_in_the_mask(seed, kernels):
    """The ridges go on far beyond this mask, so a layer that reached too little would show."""
    rng, grey = np.random.default_rng(seed), impression(seed).image / np.float32(255)
    whole = findings.assess(CompiledOperations(), *findings.padded(grey))
    mask = np.zeros_like(whole.mask)
    top, left = np.array(mask.shape[1:3]) // 2 - rng.integers(8, 12, 2)
    mask[0, top : top + 19, left : left + 19] = 1
    small = whole._replace(mask=mask)

    class Everywhere(CompiledOperations):
        def only_for(self, *_):
            return self

    found, expected = (findings.complete(ops(), small) for ops in (CompiledOperations, Everywhere))
    assert (found.ridges == 0).mean() > 0.5 > (expected.ridges == 0).mean()
    assert expected.minutiae.any()
    assert_same_findings(found, expected)


def test_an_image_with_no_ridges_has_no_minutiae(kernels):
    ops, ramp = CompiledOperations(), np.linspace(0, 1, 64 * 64, dtype=np.float32).reshape(64, 64)
    found = findings.complete(ops, findings.assess(ops, *findings.padded(ramp)))
    assert not found.mask.any() and not found.minutiae.any()
