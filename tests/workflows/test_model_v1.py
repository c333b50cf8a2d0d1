"""Holds the model v1 to the accuracy in docs/models.md."""

import numpy as np
import pytest

from fpvit.inference.model import load_model
from fpvit.inference.model_files import model_path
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


def scores_by_set(real_data, options_of=lambda name: {}, names=FVC_SETS):
    model = load_model("v1")
    found = [
        matrices(
            model,
            canvases_of(sources_of(real_data, name, **options_of(name)), False, model.canvas),
        )
        for name in names
    ]
    return {mode: np.array([one[mode][FIRST, SECOND] for one in found]) for mode in found[0]}


def mean_figures(by_set):
    return np.mean([figures(scores) for scores in by_set], axis=0)


@pytest.fixture(scope="module")
def scores(real_data):
    return scores_by_set(real_data)


def test_it_is_small_and_has_thresholds():
    model = load_model("v1")
    assert sum(file.stat().st_size for file in model_path("v1").iterdir()) <= 20e6
    assert model.network.width <= 768
    for thresholds in model.calibration.thresholds.values():
        assert 0 < thresholds["0.01"] < thresholds["0.001"] < 1
    assert set(model.calibration.thresholds) == {"embedding", "codes", "rerank", "minutiae"}


@pytest.mark.slow
def test_accuracy_on_an_optical_and_a_capacitive_sensor(real_data):
    found = scores_by_set(real_data, names=("FVC2000_DB1_B", "FVC2000_DB2_B"))
    for mode, most_eer, least_tar in (
        ("embedding", 2, 93),
        ("rerank", 0.8, 99),
        ("minutiae", 1, 98.5),
    ):
        eer, tar = mean_figures(found[mode])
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
    theirs = scores_by_set(
        real_data,
        lambda name: {"minutiae": real_data / "peers/nbis_xyt" / name, "minutiae_format": "xyt"},
    )
    (eer, tar), (their_eer, their_tar) = (mean_figures(s["minutiae"]) for s in (scores, theirs))
    assert eer <= their_eer
    assert tar >= their_tar
