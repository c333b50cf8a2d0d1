import numpy as np
import pytest
from PIL import Image, ImageDraw

from fpvit.prints.minutiae import BIFURCATION, ENDING, Minutiae
from tests.benchmarks.minutiae import recurrence, synthetic_accuracy
from tests.support import minutiae_of, paired

Y, X = np.indices((320, 320))


def ridges(phase):
    return np.rint(128 - 100 * np.cos(phase)).astype(np.uint8)


@pytest.mark.slow
def test_precision_and_recall_on_synthetic_prints():
    precision, recall = synthetic_accuracy(fingers=30, seed=11)
    assert precision >= 0.85
    assert recall >= 0.85


@pytest.mark.parametrize("degrees", range(0, 360, 25))
@pytest.mark.parametrize(("kind", "shift"), [(ENDING, 0), (BIFURCATION, np.pi)])
def test_position_direction_and_kind_of_a_lone_minutia(degrees, kind, shift):
    """The phase is 0 along the ray in this direction: an extra ridge there, or an extra valley."""
    local = (X - 150 + 1j * (Y - 170)) * np.exp(-1j * np.radians(degrees))
    found = minutiae_of(ridges(2 * np.pi * local.imag / 9 + np.angle(local) + shift))
    true = Minutiae.from_array([150, 170, np.radians(degrees), kind, 1])
    assert len(found) == len(paired(true, found, 3, 15)[0]) == 1
    assert found.kind[0] == kind


@pytest.mark.parametrize("seed", range(8))
def test_edges_creases_and_scars_make_no_minutiae(seed):
    rng = np.random.default_rng(seed)
    centre = 160 + 160j + 330 * np.exp(2j * np.pi * rng.random())
    image = ridges(2 * np.pi * np.abs(X + 1j * Y - centre) / rng.uniform(8, 10.5))
    image[np.hypot((X - 150) / 130, (Y - 160) / 175) > 1] = 235  # Runs off the top and bottom.
    picture = Image.fromarray(image)
    for width in (2, 3, 5, 7):
        ImageDraw.Draw(picture).line(rng.uniform(20, 300, 4).tolist(), 235, width)
    assert len(minutiae_of(picture)) == 0


def test_minutiae_turn_with_the_image(grey):
    upright, turned = minutiae_of(grey), minutiae_of(np.rot90(grey))
    back = (grey.shape[1] - 1 - turned.y_px, turned.x_px, turned.angle_rad + np.pi / 2)
    back = Minutiae.from_array(np.column_stack([*back, turned.kind, turned.quality]))
    assert len(paired(upright, back, 3, 15)[0]) >= 0.9 * max(len(upright), len(turned))


@pytest.mark.slow
def test_real_minutiae_recur_more_often_than_those_of_nbis(real_data):
    figures = recurrence(real_data, "FVC2002_DB1_B", impressions=3)
    assert figures["fpvit"]["genuine"] > max(0.75, figures["nbis"]["genuine"])
    assert figures["fpvit"]["impostor"] < 0.35
