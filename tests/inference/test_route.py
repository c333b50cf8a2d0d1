"""Tests `extract` and `match`, which every command that scores prints is a layer over."""

from pathlib import Path

import numpy as np
import pytest

import fpvit
from fpvit.data.dataset import Dataset
from fpvit.evaluation.labelled import canvases_in
from fpvit.front_ends.resolver import find_sources
from fpvit.inference.extraction import extract, extract_from_canvases
from fpvit.inference.model import load_model
from fpvit.inference.scoring import collect, stacked
from fpvit.matching.matcher import Matcher

STORED = Path(__file__).parents[1] / "stored/v1"
FILES = sorted((STORED / "prints").glob("*.png"))


@pytest.fixture(scope="module")
def model():
    return load_model(STORED / "fused")


@pytest.fixture(scope="module")
def outcomes(model):
    blank = fpvit.Fingerprint(np.zeros((200, 200), np.uint8), name="blank")
    return list(extract(model, find_sources([FILES[0], blank, FILES[1]])))


def test_a_template_holds_what_matching_needs_and_no_image(model, outcomes):
    first, blank, _ = outcomes
    assert (blank.product, blank.failure) == (None, "the image is blank")
    template = first.product
    assert (first.path, template.name) == (str(FILES[0]), "000001_1")
    assert (template.model, template.minutiae_from) == (model.identity, "builtin")
    assert set(template.local) == {"mask", "ridge_field", "minutiae"}
    golden = np.load(STORED / "fused.npz")["embeddings"][0]
    np.testing.assert_allclose(template.embedding, golden, atol=1e-3)


def test_failures_keep_their_place_among_probes_and_in_a_gallery(model, outcomes):
    matcher = Matcher("rerank", model.calibration)
    golden = np.insert(np.load(STORED / "reranked.npy"), 1, -np.inf, axis=0)
    whole = collect(outcomes, model.identity, "rerank")
    np.testing.assert_allclose(whole.match(matcher), np.insert(golden, 1, -np.inf, 1), atol=2e-3)
    last = stacked([outcomes[2].product], model.identity, "rerank")
    np.testing.assert_allclose(whole.match(matcher, last), golden[:, 1:], atol=2e-3)
    np.testing.assert_allclose(last.match(matcher, whole), golden[:, 1:].T, atol=2e-3)


def test_shards_give_the_templates_of_their_images(model, outcomes):
    canvases = canvases_in(Dataset(STORED / "shards"), ["000001_1", "000002_1"])
    for stored, fresh in zip(extract_from_canvases(model, canvases), outcomes[::2], strict=True):
        assert stored.name == fresh.name
        np.testing.assert_allclose(stored.product.embedding, fresh.product.embedding, atol=1e-3)
        np.testing.assert_allclose(
            stored.product.local["minutiae"], fresh.product.local["minutiae"], atol=0.02
        )


def test_a_way_of_scoring_costs_only_what_it_needs(model, outcomes, monkeypatch):
    assert collect(outcomes, model.identity, "embedding").local is None
    monkeypatch.setattr(type(model), "embed_each", None)
    found = collect(extract(model, find_sources(FILES), "minutiae"), model.identity, "minutiae")
    assert found.embeddings is None and len(found.local) == 2


def test_templates_of_two_models_are_refused_with_both_names(model, outcomes):
    v1 = load_model("v1").identity
    with pytest.raises(fpvit.InputError, match=f"v1 and {model.identity.digest[:12]}"):
        stacked([outcomes[0].product], v1, "embedding")
    ours, theirs = stacked([], v1, "embedding"), collect(outcomes, model.identity, "embedding")
    with pytest.raises(fpvit.InputError, match="cannot be compared"):
        ours.match(Matcher("embedding", model.calibration), theirs)


def test_saved_embeddings_say_which_model_made_them(tmp_path):
    fpvit.embed(FILES[0], "latest").save(tmp_path / "a.npz")
    assert np.load(tmp_path / "a.npz")["model"] == "v3"
