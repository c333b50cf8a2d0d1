"""What the packaged weights of front end 2 find, against the generator's truth and front end 1."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fpvit
from fpvit.data.synthesis.generator import Generator
from fpvit.front_ends.sources import make_canvases, required
from fpvit.front_ends.v2.single_print import FRONT_END
from fpvit.matching.features import LocalFeatures
from fpvit.matching.matcher import local_scores
from fpvit.prints.scans import Scan, UnusableImage
from tests.benchmarks.accuracy import entries_of, figures
from tests.stored.make import golden_canvases
from tests.support import FVC_SETS, canvas_parts, impression, minutiae_of, paired

CANVAS = fpvit.CanvasSettings(front_end=2)
STORED = Path(__file__).parents[1] / "stored"


def print_of(image):
    return FRONT_END.make_print(Scan((np.asarray(image) / 255).astype(np.float32)), 500)


@functools.cache
def clean():
    return print_of(impression(1).image)


def test_it_finds_the_true_minutiae_and_the_contact_of_a_clean_print():
    found, truth = FRONT_END.find_minutiae(clean()), impression(1).minutiae
    hits = len(paired(found, truth)[0])
    assert hits > 0.85 * len(found) and hits > 0.8 * len(truth)
    contact = impression(1).contact[2::4, 2::4]
    mask = clean().mask[: len(contact), : contact.shape[1]]
    assert (mask & contact).sum() > 0.9 * (mask | contact).sum()


@pytest.mark.slow
def test_on_poor_prints_it_makes_fewer_errors_than_front_end_1():
    errors = np.zeros(2)
    for number in range(12):
        (made,) = Generator(1, wear=1.0, varied=True).prints(number, 1)
        for index, find in enumerate((minutiae_of, lambda i: FRONT_END.find_minutiae(print_of(i)))):
            try:
                found = find(made.image)
            except UnusableImage:
                found = made.minutiae[:0]
            errors[index] += (
                len(found) + len(made.minutiae) - 2 * len(paired(found, made.minutiae)[0])
            )
    assert errors[1] < 0.75 * errors[0]


def test_its_canvas_has_the_conventions_of_front_end_1():
    ours = FRONT_END.make_canvas(clean(), FRONT_END.find_minutiae(clean()), CANVAS)
    theirs = canvas_parts(1)
    both = (ours["mask"] & theirs["mask"]) > 0
    assert both.sum() > 0.85 * theirs["mask"].sum()
    normal = (ours["ridge_field"].astype(int) - theirs["ridge_field"])[both][:, 0]
    frequency, plain = (np.median(parts["ridge_field"][both][:, 2]) for parts in (ours, theirs))
    assert np.median(np.abs((normal + 128) % 256 - 128)) < 6  # A half turn is 256.
    usual = 1000 / 9.3  # Front end 2 keeps 0.4 of the trend's distance from this, in logarithms.
    assert abs(frequency - usual * (plain / usual) ** 0.4) < 3
    assert {name: (a.dtype, a.shape[1:]) for name, a in ours.items()} == {
        name: (a.dtype, a.shape[1:]) for name, a in theirs.items()
    }


@pytest.mark.parametrize("degrees", [25, -90])
def test_the_pose_turns_with_the_print(degrees):
    image = Image.fromarray(impression(1).image)
    paper = int(np.median(np.asarray(image)[:8]))
    turned = image.rotate(-degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=paper)
    before, after = clean().pose, print_of(turned).pose
    turn = np.exp(1j * np.radians(degrees))
    middles = [complex(*picture.size) / 2 for picture in (image, turned)]
    expected = (complex(before.x_px, before.y_px) - middles[0]) * turn + middles[1]
    assert abs(complex(after.x_px, after.y_px) - expected) < 15
    assert abs(np.angle(np.exp(1j * (after.angle_rad - before.angle_rad)) / turn)) < np.radians(20)


def test_it_gives_its_golden_canvases():
    made = golden_canvases(STORED / "v1/prints", 2)
    with np.load(STORED / "front_end_2.npz") as golden:
        assert sorted(made) == sorted(golden)
        for name, array in made.items():
            # Another processor or library version may round differently, and nothing more.
            if name.endswith("minutiae"):
                np.testing.assert_allclose(array, golden[name], atol=0.02, err_msg=name)
            else:
                differences = np.abs(array.astype(int) - golden[name])
                assert (differences > 0).mean() < 0.01, name
                assert (differences > 1).mean() < 0.001, name


@pytest.mark.slow
def test_its_minutiae_beat_those_of_front_end_1_on_the_fvc_sets(real_data):
    found = []
    for name in FVC_SETS:
        entries = entries_of(real_data, name)
        # This compares the minutiae alone, so no print is refused and no network runs.
        sources = [dataclasses.replace(entry.source, allow_unusable=True) for entry in entries]
        canvases = list(required(make_canvases(sources, CANVAS, workers=1, pictures=False)))
        scores = local_scores(LocalFeatures.of(canvases, CANVAS), None)
        fingers = np.array([entry.label.finger for entry in entries])
        first, second = np.triu_indices(len(entries), 1)
        found.append(figures(scores[first, second], fingers[first] == fingers[second]))
    eer, tar = np.mean(found, axis=0)
    assert eer < 0.75 * 1.45 and tar > 96.5  # Front end 1 gives 1.45 and 96.5.
