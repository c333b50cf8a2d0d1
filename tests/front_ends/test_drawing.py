import numpy as np
import pytest
from scipy import ndimage

from fpvit import CanvasSettings, InputError
from fpvit.front_ends.v1.stages import make_canvas, measure_period
from fpvit.prints.canvas import BACKGROUND
from fpvit.prints.minutiae import Minutiae
from tests.support import minutiae_of, print_of


def canvas_of(image, **settings):
    return make_canvas(print_of(image), minutiae_of(image), CanvasSettings(**settings))


def correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def test_a_margin_around_the_print_changes_next_to_nothing(grey):
    padded = np.pad(grey, ((120, 8), (16, 240)), constant_values=np.percentile(grey[:, 0], 50))
    plain, wide = canvas_of(grey), canvas_of(padded)
    assert correlation(plain.image, wide.image) > 0.97
    assert correlation(plain.map, wide.map) > 0.9


def test_contrast_and_brightness_change_next_to_nothing(grey):
    assert correlation(canvas_of(grey).image, canvas_of(grey * 0.2 + 170).image) > 0.995


@pytest.mark.parametrize("image", ["grey", "enhanced"])
@pytest.mark.parametrize(("window_px", "size_px"), [(448, 224), (512, 224), (400, 400)])
def test_scale_is_physical_and_all_parts_line_up(image, window_px, size_px):
    y, x = np.indices((330, 270))
    phase = 2 * np.pi * (x * np.cos(0.5) + y * np.sin(0.5)) / 10
    print_ = print_of(128 - 90 * np.cos(phase))
    point = Minutiae.from_array([100, 200, 0, 1, 1])
    settings = CanvasSettings(window_px=window_px, size_px=size_px, image=image, centre="mask")
    canvas, scale = make_canvas(print_, point, settings), size_px / window_px

    middle = size_px / 2
    assert measure_period(canvas.image / 255, middle, middle) == pytest.approx(10 * scale, rel=0.06)
    assert canvas.mask.sum() * (4 / scale) ** 2 == pytest.approx(330 * 270, rel=0.06)
    np.testing.assert_allclose(
        ndimage.center_of_mass(canvas.mask), (middle / 4 - 0.5,) * 2, atol=0.6
    )
    assert np.median(canvas.ridge_field[canvas.mask > 0, 0]) == pytest.approx(
        0.5 / np.pi * 256, abs=1
    )
    assert np.median(canvas.ridge_field[canvas.mask > 0, 2]) == pytest.approx(1000 / 10, abs=1)
    at = canvas.minutiae[0, 1], canvas.minutiae[0, 0]
    np.testing.assert_allclose(ndimage.center_of_mass(canvas.map[..., 0]), at, atol=0.05)
    # Seen from the minutia, the canvas has the ridges that the image has.
    rows, columns = np.indices(canvas.image.shape)
    rows, columns = 200 + (rows - at[0]) / scale, 100 + (columns - at[1]) / scale
    expected = -np.cos(2 * np.pi * (columns * np.cos(0.5) + rows * np.sin(0.5)) / 10)
    near = np.hypot(rows - 200, columns - 100) < 60
    assert correlation(canvas.image[near], expected[near]) > 0.97


def test_the_core_is_in_the_middle_and_the_background_is_flat(grey):
    print_ = print_of(grey)
    core = Minutiae.from_array([print_.pose.x_px, print_.pose.y_px, 0, 1, 1])
    canvas = make_canvas(print_, core, CanvasSettings(map_channels=5))
    np.testing.assert_allclose(canvas.minutiae[0, :2], 111.5, atol=0.26)
    assert canvas.map.shape == (224, 224, 5)
    assert (canvas.image[:, :8] == BACKGROUND).all()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"window": 1}, "Did you mean 'window_px'"),
        ({"size_px": "wide"}, "whole number"),
        ({"size_px": 225}, "multiple of 4"),
        ({"map_channels": 0}, "from 1 to 64"),
        ({"image": "gray"}, "Did you mean 'grey'"),
        ({"front_end": 99}, "Upgrade fpvit"),
    ],
)
def test_bad_settings(values, message):
    with pytest.raises(InputError, match=message):
        CanvasSettings.from_dict(values)
