"""Holds the model v1 to the accuracy in docs/models.md."""

import numpy as np
import pytest

from fpvit.inference.extraction import extract
from fpvit.inference.model import load_model
from fpvit.inference.model_files import model_path
from fpvit.inference.scoring import collect
from fpvit.matching.matcher import Matcher
from tests.benchmarks.accuracy import (
    FIRST,
    GENUINE,
    SECOND,
    canvases_of,
    figures,
    matrices,
    sources_of,
)
from tests.support import FVC_SETS


def mean_figures(by_set):
    return np.mean([figures(scores) for scores in by_set], axis=0)


@pytest.fixture(scope="module")
def scores(real_data):
    model = load_model("v1")
    sets = (canvases_of(sources_of(real_data, name), False, model.canvas) for name in FVC_SETS)
    found = [matrices(model, canvases) for canvases in sets]
    return {mode: np.array([one[mode][FIRST, SECOND] for one in found]) for mode in found[0]}


def test_it_is_small_and_has_thresholds():
    model = load_model("v1")
    assert sum(file.stat().st_size for file in model_path("v1").iterdir()) <= 20e6
    assert model.network.width <= 768
    for thresholds in model.calibration.thresholds.values():
        assert 0 < thresholds["0.01"] < thresholds["0.001"] < 1
    assert set(model.calibration.thresholds) == {"embedding", "codes", "rerank", "minutiae"}


@pytest.mark.slow
def test_accuracy_on_an_optical_and_a_capacitive_sensor(scores):
    both = [FVC_SETS.index(name) for name in ("FVC2000_DB1_B", "FVC2000_DB2_B")]
    for mode, most_eer, least_tar in (
        ("embedding", 2, 93),
        ("rerank", 0.8, 99),
        ("minutiae", 1, 98.5),
    ):
        eer, tar = mean_figures(scores[mode][both])
        assert eer <= most_eer
        assert tar >= least_tar


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "most_eer", "least_tar"),
    [("embedding", 3.0, 88), ("rerank", 1.6, 96), ("minutiae", 1.8, 95.5)],
)
def test_mean_accuracy_on_fvc(mode, most_eer, least_tar, scores):
    eer, tar = mean_figures(scores[mode])
    assert eer <= most_eer
    assert tar >= least_tar


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["embedding", "codes", "rerank"])
def test_the_stored_thresholds_accept_at_most_twice_what_they_state(mode, scores):
    thresholds = load_model("v1").calibration.thresholds[mode]
    for far in ("0.01", "0.001", "0.0001"):
        assert (scores[mode][:, ~GENUINE] >= thresholds[far]).mean() <= 2 * float(far)
    # Release 0.1.0 accepted 90% of the mates at what it called 0.1%, which was really 0.7%. The
    # corrected threshold for 1% is the one that lies there.
    assert (scores[mode][:, GENUINE] >= thresholds["0.01"]).mean() >= 0.9


@pytest.mark.slow
def test_our_minutiae_match_at_least_as_well_as_those_of_nbis(scores, real_data):
    model, theirs = load_model("v1"), []
    for name in FVC_SETS:
        own = {"minutiae": real_data / "peers/nbis_xyt" / name, "minutiae_format": "xyt"}
        made = extract(model, sources_of(real_data, name, **own), "minutiae")
        found = collect(made, model.identity, "minutiae", warn=False)
        theirs.append(found.match(Matcher("minutiae", model.calibration))[FIRST, SECOND])
    (eer, tar), (their_eer, their_tar) = map(mean_figures, (scores["minutiae"], theirs))
    assert eer <= their_eer
    assert tar >= their_tar
