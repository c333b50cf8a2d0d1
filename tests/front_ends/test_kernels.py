"""The C kernels of front end 2 give what its NumPy stages give."""

import numpy as np
import pytest
from scipy import ndimage

from fpvit.base.native import library
from fpvit.base.native.convolving import Convolution, blurred, extent
from fpvit.front_ends.v2 import compiled_stages, findings, restoration, spirals, survey, window
from fpvit.front_ends.v2.compiled_stages import CompiledOperations
from fpvit.front_ends.v2.operations import NumpyOperations, step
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
        inside = inside if rng.random() < 0.7 else None
        expected = step(NumpyOperations(weights), "a", grid, inside=inside, **options)
        options["used"] = None if inside is None else extent(inside)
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
    plane, taps = rng.normal(size=shape), rng.normal(size=7)
    expected = ndimage.correlate(plane, np.outer(taps, taps), mode="constant")
    assert_same_but_for_rounding(blurred(plane[None, ..., None], taps)[0, ..., 0], expected, 49)


def both(stage, *arguments):
    """Returns the results of a stage's kernel and of its definition."""
    assert stage.dispatch(CompiledOperations) is not stage.dispatch(NumpyOperations)
    return [stage(ops(), *arguments) for ops in (CompiledOperations, NumpyOperations)]


def noise(seed):
    """Returns a surveyed image of noise with any size, and a function that makes grids like its."""
    rng = np.random.default_rng(seed)
    image = findings.padded(rng.random(rng.integers(33, 170, 2), np.float32))
    found = findings.assess(NumpyOperations(), *image).survey
    return image, found, lambda n: rng.standard_normal((*found.edge.shape[:3], n), np.float32)


@pytest.mark.parametrize("seed", range(4))
def test_each_stage_on_whole_grids_gives_what_its_definition_does(seed, kernels):
    (grey, marks), found, grid = noise(seed)
    inside = found.contrast.inside[4]
    ours, theirs = both(survey.evened, grey + 7 * (1 - marks), marks, 0.0)
    # The detail is a difference of grey values, which is then enlarged about three times.
    for name in survey.Evened._fields[:-1]:
        assert_same_but_for_rounding(getattr(ours, name), getattr(theirs, name), 9 * 49)
    for stage, arguments, terms in [
        (survey.doubled_gradient, (grid(4), inside), 2 * 36),
        (survey.stem_inputs, (found.contrast,), 1),
        # An exponent of up to 24 passes its own rounding on to a filter's share.
        (restoration.steered, (grid(4), grid(2), inside), 196 + 24**2),
        (restoration.corrected, (grid(4), grid(5), inside), 3),
        (spirals.power_and_bending, (grid(4), grid(1)), 100),
    ]:
        assert_same_but_for_rounding(*map(np.array, both(stage, *arguments)), terms)


@pytest.mark.parametrize("seed", range(4))
def test_a_list_of_spirals_gives_the_clues_and_minutiae_that_their_grids_do(seed, kernels):
    """Noise has more spirals than there are slots, and many lie close enough to be merged."""
    _, found, grid = noise(seed)
    inside, ridges, logits = found.contrast.inside[4], grid(4), 2 * grid(1) - 4 * (seed % 2)
    mask = inside * (grid(1) > -1)
    listed, dense = both(spirals.winding_squares, ridges, inside, grid(2))
    assert len(listed.cells) == np.count_nonzero(dense.found) > spirals.SLOTS
    cases = (CompiledOperations(), listed), (NumpyOperations(), dense)
    clues = (spirals.rating_clues(ops, found, ridges, own) for ops, own in cases)
    assert_same_but_for_rounding(*clues, 16)
    ours, theirs = (spirals.best_minutiae(ops, own, logits, ridges, mask) for ops, own in cases)
    assert 5 < np.count_nonzero(theirs[..., 4]) < spirals.SLOTS
    for column in range(5):
        assert_same_but_for_rounding(ours[..., column], theirs[..., column], 36)


@pytest.mark.parametrize("seed", range(3))
def test_a_layers_spans_just_enclose_the_cells_within_its_reach(seed, kernels):
    rng = np.random.default_rng(seed)
    shape, used = (64, 80), tuple(map(int, rng.integers((57, 73), (65, 81))))
    mask = np.zeros(shape, np.float32)
    mask[: used[0], : used[1]] = rng.random(used) < 0.002 * seed
    for name, spans in compiled_stages.needed_spans(mask, used).items():
        stride, reach = compiled_stages._REACH[name]
        factor = stride // 4
        cells = mask.reshape(shape[0] // factor, factor, -1, factor).any((1, 3))
        near = ndimage.maximum_filter(cells, 2 * reach + 1, mode="constant")
        near[-(-used[0] // factor) :] = near[:, -(-used[1] // factor) :] = False
        found = map(np.flatnonzero, near)
        assert spans.tolist() == [[at[0], at[-1] + 1] if len(at) else [0, 0] for at in found]


def test_a_window_anywhere_is_sampled_as_by_its_matrices(kernels, monkeypatch):
    rng, cases = np.random.default_rng(0), []
    for _ in range(40):
        grid = rng.standard_normal((*rng.integers(1, 70, 2), rng.choice([1, 5])), np.float32)
        left_top = rng.integers(-60, 90, 2).astype(np.float32)
        step_px, side = float(rng.choice([0.75, 1, 2, 2.5, 8])), int(rng.integers(1, 50))
        cases.append((grid, int(rng.choice([1, 2, 4])), left_top, step_px, side))
    found = [window.resampled(*case) for case in cases]
    monkeypatch.setenv(library.SETTING, "numpy")
    for ours, (grid, stride, left_top, *rest) in zip(found, cases, strict=True):
        expected = window.resampled(grid.astype(float), stride, left_top.astype(float), *rest)
        assert_same_but_for_rounding(ours, expected, 64)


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
    image, places = impression(2).image, impression(2).minutiae.position
    middle = places[np.abs(places - places.mean()).argmin()]  # Even a strip then holds a minutia.
    top, left = max(0, int(middle.imag) - height // 2), max(0, int(middle.real) - width // 2)
    grey = findings.padded(image[top : top + height, left : left + width] / np.float32(255))
    found, expected = (
        findings.complete(ops, findings.assess(ops, *grey))
        for ops in (CompiledOperations(), NumpyOperations())
    )
    assert expected.mask.any() and expected.minutiae.any()
    assert_same_findings(found, expected)


@pytest.mark.parametrize("seed", range(3))
def test_skipping_the_background_changes_nothing_in_the_mask(seed, kernels, monkeypatch):
    """The ridges go on far beyond this mask, so a layer that reached too little would show."""
    rng, grey = np.random.default_rng(seed), impression(seed).image / np.float32(255)
    whole = findings.assess(CompiledOperations(), *findings.padded(grey))
    mask = np.zeros_like(whole.mask)
    top, left = np.array(mask.shape[1:3]) // 2 - rng.integers(8, 12, 2)
    mask[0, top : top + 19, left : left + 19] = 1
    small = whole._replace(mask=mask)
    found = findings.complete(CompiledOperations(), small)
    monkeypatch.setattr(findings, "only_for", lambda ops, *_: ops)
    expected = findings.complete(CompiledOperations(), small)
    assert (found.ridges == 0).mean() > 0.5 > (expected.ridges == 0).mean()
    assert expected.minutiae.any()
    assert_same_findings(found, expected)


def test_an_image_with_no_ridges_has_no_minutiae(kernels):
    ops, ramp = CompiledOperations(), np.linspace(0, 1, 64 * 64, dtype=np.float32).reshape(64, 64)
    found = findings.complete(ops, findings.assess(ops, *findings.padded(ramp)))
    assert not found.mask.any() and not found.minutiae.any()
