"""The fixed parts of front end 2, against waves whose answers are known and against SciPy."""

import numpy as np
import pytest
from PIL import Image
from scipy import signal

from fpvit.base.errors import InputError
from fpvit.front_ends.v2 import findings, grids, operations, spirals, window
from fpvit.front_ends.v2.operations import NumpyOperations, packaged_weights
from fpvit.prints.canvas import CanvasSettings
from fpvit.prints.minutiae import BIFURCATION, ENDING

OPS = NumpyOperations({})
SIDE = 128
POINTS = (2 * np.arange(SIDE // 2) + 0.5) + 1j * (2 * np.arange(SIDE // 2) + 0.5)[:, None]
INSIDE = np.ones((1, SIDE // 4, SIDE // 4, 1), np.float32)
MIDDLE = np.s_[0, 8:-8, 8:-8]


def ridges_of(phase):
    return grids.fold(np.cos(phase).astype(np.float32)[None, :, :, None])


def plane_wave(normal_rad, period_px):
    return 2 * np.pi / period_px * (POINTS * np.exp(-1j * normal_rad)).real


def minutiae_in(ridges):
    found = spirals.find_spirals(OPS, ridges, INSIDE)
    mask = np.pad(INSIDE[:, 3:-3, 3:-3], ((0, 0), (3, 3), (3, 3), (0, 0)))
    rows = spirals.best_minutiae(OPS, found, 5 * INSIDE, ridges, mask)[0]
    return rows[rows[:, 4] > 0]


@pytest.mark.parametrize(("side", "inputs", "outputs"), [(1, 5, 3), (3, 4, 6), (7, 1, 2)])
def test_a_convolution_is_scipys_correlation(side, inputs, outputs):
    rng = np.random.default_rng(side)
    grid = rng.standard_normal((2, 70, 45, inputs), np.float32)
    kernel = rng.standard_normal((side, side, inputs, outputs), np.float32)
    result = OPS.convolve(grid, kernel)
    for image, output in np.ndindex(2, outputs):
        planes = zip(
            grid[image].transpose(2, 0, 1), kernel[..., output].transpose(2, 0, 1), strict=True
        )
        expected = sum(signal.correlate2d(plane, taps, "same") for plane, taps in planes)
        np.testing.assert_allclose(result[image, ..., output], expected, atol=1e-4)


@pytest.mark.parametrize("factor", [2, 4])
def test_folding_puts_each_square_in_the_channels_and_loses_nothing(factor):
    grid = np.random.default_rng(0).random((2, 8, 12, 3))
    folded = grids.fold(grid, factor)
    np.testing.assert_array_equal(
        folded[1, 1, 2], grid[1, factor:, 2 * factor :][:factor, :factor].ravel()
    )
    np.testing.assert_array_equal(grids.unfold(folded, factor), grid)


@pytest.mark.parametrize("period_px", [6.5, 8, 9, 12, 16])
@pytest.mark.parametrize("normal_rad", [0, 0.4, np.pi / 4, np.pi / 2, 2.5])
def test_straight_ridges_give_their_flow_and_period_and_no_minutiae(period_px, normal_rad):
    # Upright ridges with a period of 8 px fall in step with the grid, which a measure must survive.
    ridges = ridges_of(plane_wave(normal_rad, period_px) + 0.3)
    flow = spirals.ridge_flow(OPS, ridges, INSIDE, 5.0)[MIDDLE] @ [1, 1j]
    assert np.abs(np.angle(flow * np.exp(-2j * normal_rad))).max() < np.radians(4)
    measured = spirals.ridge_period(OPS, ridges, INSIDE, 6.0)[MIDDLE]
    np.testing.assert_allclose(measured, period_px, rtol=0.02)
    assert len(minutiae_in(ridges)) == 0


@pytest.mark.parametrize("seed", range(20))
def test_a_spiral_is_one_minutia_that_points_to_the_side_with_one_ridge_more(seed):
    rng = np.random.default_rng(seed)
    centre, normal_rad = complex(*rng.uniform(55, 73, 2)), rng.uniform(0, 2 * np.pi)
    offset, normal = POINTS - centre, np.exp(1j * normal_rad)
    is_ending = seed % 2 == 0
    # Across the ridges, the spiral adds a turn of phase on this side and none on the other.
    more = -1j * normal
    phase = 2 * np.pi / rng.uniform(7.5, 12) * (offset / normal).real + np.angle(offset / more)
    ((x, y, angle_rad, kind, _),) = minutiae_in(ridges_of(phase + (0 if is_ending else np.pi)))
    assert abs(complex(x, y) - centre) < 3
    assert abs(np.angle(np.exp(1j * angle_rad) / more)) < np.radians(12)
    assert kind == (ENDING if is_ending else BIFURCATION)


@pytest.mark.parametrize(("window_px", "size_px"), [(448, 224), (256, 64), (128, 192)])
def test_the_window_is_pillows_bicubic_crop(window_px, size_px):
    plane = np.random.default_rng(1).random((600, 560), np.float32)
    left, top, step = 37, 61, window_px / size_px
    down, across = (
        window._resampling(np.float32(first), step, size_px, 1, side)
        for first, side in zip((top, left), plane.shape, strict=True)
    )
    box = (left, top, left + window_px, top + window_px)
    expected = Image.fromarray(plane).resize((size_px, size_px), Image.Resampling.BICUBIC, box)
    np.testing.assert_allclose(down @ plane @ across.T, expected, atol=1e-3)


def test_the_packaged_weights_fit_the_layers_and_cost_about_two_gflop():
    shapes = {name: values.shape for name, values in packaged_weights().items()}
    assert shapes == {
        f"{name}.{kind}": shape
        for name, (side, inputs, outputs, _) in findings.LAYERS.items()
        for kind, shape in (("kernel", (side, side, inputs, outputs)), ("bias", (outputs,)))
    }

    class Counting(NumpyOperations):
        flop = 0

        def convolve(self, grid, kernel):
            self.flop += 2 * grid[..., 0].size * kernel.size
            return super().convolve(grid, kernel)

    ops, blank = Counting(), np.ones((374, 388))  # This is the size of FVC2002 DB1.
    found = findings.complete(ops, findings.assess(ops, *findings.padded(blank)))
    assert 1.5e9 < ops.flop < 2.5e9
    assert not found.mask.any() and not found.minutiae.any() and found.quality[0] < 1
    one = findings.Findings(*(part[0] for part in found))
    drawn = window.draw(one, one.minutiae, one.minutiae[:, 4], CanvasSettings(front_end=2))
    assert (drawn["image"] == 128).all() and not drawn["map"].any()


def test_damaged_weights_are_refused(tmp_path, monkeypatch):
    content = bytearray(operations.WEIGHTS_FILE.read_bytes())
    content[-1000] ^= 1
    (tmp_path / "weights.safetensors").write_bytes(content)
    monkeypatch.setattr(operations, "WEIGHTS_FILE", tmp_path / "weights.safetensors")
    with pytest.raises(InputError, match="Install fpvit again"):
        packaged_weights.__wrapped__()
