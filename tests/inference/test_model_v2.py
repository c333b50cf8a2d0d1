"""Holds the model v2 to the size and the accuracy in docs/models.md."""

from pathlib import Path

import numpy as np
import pytest

import fpvit
from fpvit.configs import recipes
from fpvit.front_ends.sources import Source
from fpvit.inference.model import load_model
from fpvit.inference.model_files import model_path
from fpvit.networks.table import from_training_config
from tests.benchmarks.accuracy import canvases_of, entries_of, templates_of
from tests.benchmarks.headline import WAYS, accepted, all_pairs, rates
from tests.support import FVC_SETS, impression


@pytest.fixture(scope="module")
def model():
    return load_model("v2")


@pytest.fixture(scope="module")
def trials(model, real_data):
    sets = [entries_of(real_data, name) for name in FVC_SETS]
    parts = (canvases_of([entry.source for entry in one], canvas=model.canvas) for one in sets)
    return [all_pairs(model, *pair) for pair in zip(sets, parts, strict=True)]


def test_it_is_small_and_is_what_its_recipe_describes(model):
    files = [*model_path("v2").iterdir(), *Path(fpvit.__file__).parent.glob("front_ends/v2/weig*")]
    assert len(files) == 3 and sum(file.stat().st_size for file in files) <= 25e6
    config = recipes.v2().minutiae_transformer.train
    assert model.network.config == from_training_config(config.model)
    assert model.training["total_steps"] == config.total_steps
    for way in WAYS:
        thresholds = model.calibration.thresholds[way]
        ordered = [thresholds[far] for far in sorted(thresholds, key=float, reverse=True)]
        assert len(ordered) == 6 and (np.diff(ordered) > 0).all()


@pytest.mark.slow
def test_a_print_matches_its_mate_at_every_quarter_turn_and_no_stranger(model):
    images = [np.rot90(impression(0, 2).image, turns) for turns in range(4)]
    images += [impression(1).image, impression(0).image]
    sources = [Source("", "", 500, image=image) for image in images]
    parts = canvases_of(sources, allow_unusable=False, canvas=model.canvas)
    *others, mate = templates_of(model, parts).embeddings
    matches = others @ mate >= model.calibration.thresholds["embedding"]["0.001"]
    assert matches.tolist() == [True, True, True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "most_eer", "least_tar"),
    # These allow for another processor's rounding. v1 gives 2.60 / 89.5, and re-ranked 1.12 / 97.1.
    [("embedding", 1.45, 95.8), ("codes", 1.6, 95.0), ("rerank", 0.8, 98.4)],
)
def test_mean_accuracy_on_fvc(way, most_eer, least_tar, trials):
    eer, tar = rates(trials, way)
    assert eer <= most_eer and tar >= least_tar


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("far", ["0.01", "0.001", "0.0001"])
def test_a_threshold_accepts_at_most_twice_what_it_states_on_fvc(way, far, model, trials, request):
    if (way, far) == ("embedding", "0.0001"):
        reason = "Two fingers of FVC2000 DB3 give eight false accepts, as the model card says."
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    impostors, _ = accepted(trials, way, model.calibration.thresholds[way][far])
    assert impostors <= 2 * 100 * float(far)
