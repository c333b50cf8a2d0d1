"""Holds v2, v3 and vit1 to the sizes and the accuracy in docs/models.md."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fpvit
from fpvit.configs import recipes
from fpvit.front_ends.sources import Source
from fpvit.inference.model import load_model
from fpvit.inference.model_card import _impersonal
from fpvit.inference.model_files import model_path
from fpvit.networks.table import from_training_config
from fpvit.training.config import config_identity
from fpvit.training.recipe import _tuning_config, network_of
from tests.benchmarks.accuracy import canvases_of, entries_of, templates_of
from tests.benchmarks.headline import WAYS, accepted, all_pairs, rates
from tests.support import FVC_SETS, impression

# The highest EER and the lowest TAR on the FVC sets allow for another processor's rounding.
BOUNDS = {
    "v2": {"embedding": (1.45, 95.8), "codes": (1.6, 95.0), "rerank": (0.8, 98.4)},
    "v3": {"embedding": (0.35, 99.0), "codes": (0.75, 98.0), "rerank": (0.5, 98.9)},
    "vit1": {"embedding": (0.9, 97.5), "codes": (1.4, 95.0), "rerank": (0.8, 98.4)},
}


@pytest.fixture(scope="module", params=BOUNDS)
def model(request):
    return load_model(request.param)


@pytest.fixture(scope="module")
def fvc(real_data):
    sets = [entries_of(real_data, name) for name in FVC_SETS]
    return [(one, canvases_of([entry.source for entry in one])) for one in sets]


@pytest.fixture(scope="module")
def trials(model, fvc):
    assert model.canvas == fpvit.CanvasSettings()
    return [all_pairs(model, *pair) for pair in fvc]


def test_it_is_small_and_is_what_its_recipe_describes(model):
    front_end = Path(fpvit.__file__).parent.glob("front_ends/v2/weig*")
    files = [*model_path(model.identity.name).iterdir(), *front_end]
    assert len(files) == 3 and sum(file.stat().st_size for file in files) <= 25e6
    recipe = recipes.RECIPES[model.identity.name]()
    config = fpvit.load_config(recipe[network_of(recipe)].train)
    assert model.network.config == from_training_config(config.model)
    main, section = model.training, recipe[network_of(recipe)]
    if section.tune_steps:
        assert main["step"] == main["total_steps"] == section.tune_steps
        assert main["config_identity"] == config_identity(_tuning_config(section))
        main = main["before"]
    assert main["step"] == main["total_steps"] == config.total_steps
    if model.identity.name != "v2":  # The recipe of v2 uses a later generator.
        assert main["config_identity"] == config_identity(config)
        assert model.training == _impersonal(model.training)  # An export would keep any names.
        assert main["data"] == f"synthetic seed {recipe.synthetic.seed}"
        assert main["fingers"] == recipe.synthetic.fingers - 500
    for way in WAYS:
        thresholds = model.calibration.thresholds[way]
        ordered = [thresholds[far] for far in sorted(thresholds, key=float, reverse=True)]
        assert len(ordered) == 6 and (np.diff(ordered) > 0).all() and ordered[-1] < 1


@pytest.mark.slow
def test_v3_gives_a_print_nearly_the_same_vector_upside_down(real_data):
    """A network that reads the bias of the minutiae's directions gives about 0.75 here."""
    images = [Image.open(entry.source.path) for entry in entries_of(real_data, FVC_SETS[3])[::8]]
    embed = fpvit.load("v3", workers=1)
    upright, turned = (embed([one.rotate(turn) for one in images], ppi=500) for turn in (0, 180))
    assert np.median((upright * turned).sum(1)) > 0.88


@pytest.mark.slow
def test_a_print_matches_its_mate_and_no_stranger(model):
    turns = range(1 if model.identity.name == "vit1" else 4)  # The ViT needs upright prints.
    images = [np.rot90(impression(0, 2).image, quarters) for quarters in turns]
    images += [impression(1).image, impression(0).image]
    sources = [Source("", "", 500, image=image) for image in images]
    parts = canvases_of(sources, allow_unusable=False, canvas=model.canvas)
    *others, mate = templates_of(model, parts).embeddings
    matches = others @ mate >= model.calibration.thresholds["embedding"]["0.001"]
    assert matches.tolist() == [True] * len(turns) + [False]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["embedding", "codes", "rerank"])
def test_mean_accuracy_on_fvc(way, model, trials):
    (eer, tar), (most_eer, least_tar) = rates(trials, way), BOUNDS[model.identity.name][way]
    assert eer <= most_eer and tar >= least_tar


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("far", ["0.01", "0.001", "0.0001"])
def test_a_threshold_accepts_at_most_twice_what_it_states_on_fvc(way, far, model, trials, request):
    if (model.identity.name, way, far) == ("v2", "embedding", "0.0001"):
        reason = "Two fingers of FVC2000 DB3 give eight false accepts, as the model card says."
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    impostors, _ = accepted(trials, way, model.calibration.thresholds[way][far])
    assert impostors <= 2 * 100 * float(far)


@pytest.mark.slow
def test_v3_on_fcj2020(real_data):
    model, entries = load_model("v3"), entries_of(real_data, "fcj2020")
    trials = [all_pairs(model, entries, canvases_of([entry.source for entry in entries]))]
    assert rates(trials, "embedding", 0.0001)[1] >= 97.5
    for way, far in itertools.product(WAYS, ("0.01", "0.001", "0.0001")):
        impostors, _ = accepted(trials, way, model.calibration.thresholds[way][far])
        assert impostors <= 2 * 100 * float(far), (way, far)
