"""The model of release d061068 gives the same results for good.

The tolerances allow for another processor's rounding.
"""

import contextlib
import hashlib
import json
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fpvit
from fpvit.prints.minutiae import to_iso_rows
from tests.support import minutiae_of

from .calls import DATA

FACTS = json.loads((DATA / "packaged.json").read_text())
GOLDEN = dict(np.load(DATA / "embeddings.npz"))
SCORES = dict(np.load(DATA / "scores.npz"))
MODES = {
    "embedding": {"rerank": False},
    "rerank": {"rerank": True},
    "minutiae": {"minutiae_only": True},
}


@pytest.fixture(scope="module")
def embedder():
    return fpvit.load("v1", workers=1)


def packaged_weights():
    (file,) = Path(fpvit.__file__).parent.rglob(FACTS["weights"]["file"])
    return file.read_bytes()


def test_the_weights_and_the_canvas_are_those_of_the_release(embedder):
    assert hashlib.sha256(packaged_weights()).hexdigest() == FACTS["weights"]["sha256"]
    assert embedder.width == FACTS["width"]
    assert {name: getattr(embedder.canvas, name) for name in FACTS["canvas"]} == FACTS["canvas"]


def test_every_threshold_remains_and_accepts_no_more_impostors(embedder):
    """The released thresholds are too loose on other sensors, so a correction may raise one."""
    for mode, thresholds in FACTS["thresholds"].items():
        for far, released in thresholds.items():
            assert released <= embedder.thresholds[mode][far] < 1, (mode, far)


def test_the_embeddings_are_the_same():
    found = fpvit.embed("prints", "v1", workers=1)
    assert found.names == GOLDEN["names"].tolist()
    np.testing.assert_allclose(found.embeddings, GOLDEN["embeddings"], atol=1e-3)


def test_stored_minutiae_files_give_the_same_embeddings(embedder):
    found = embedder("prints", minutiae="minutiae/iso", minutiae_format="iso")
    np.testing.assert_allclose(found, np.load("embeddings_from_iso.npz")["embeddings"], atol=1e-3)


@pytest.mark.parametrize("mode", MODES)
def test_the_scores_are_the_same(embedder, mode):
    found = embedder.score("prints", **MODES[mode]).scores
    np.testing.assert_allclose(found, SCORES[mode], atol=2e-3)
    mates = embedder.compare("prints/000001_1.png", "prints/000001_2.png", **MODES[mode])
    assert mates.score == pytest.approx(SCORES[mode][0, 1], abs=2e-3)
    assert mates.match is True and mates.far == 0.001
    assert not embedder.compare("prints/000001_1.png", "prints/000002_1.png", **MODES[mode])


def test_the_minutiae_of_front_end_1_are_the_same():
    for name in GOLDEN["names"]:
        found = minutiae_of(Image.open(f"prints/{name}.png")).trusted()
        golden = np.loadtxt(f"minutiae/xyt-m1/{name}.xyt")
        np.testing.assert_allclose(to_iso_rows(found)[:, :2], golden[:, :2], atol=1)


def test_a_gallery_of_the_packaged_model_is_searched_and_extended():
    with contextlib.closing(sqlite3.connect("gallery_without_weights.db")) as link, link:
        values = packaged_weights(), FACTS["weights"]["file"]
        link.execute("UPDATE model SET content = ? WHERE name = ?", values)
    gallery = fpvit.Gallery("gallery_without_weights.db", workers=1)
    assert gallery.ids() == {"000002_1": 1, "ann": 1, "bare": 1}
    (plain,) = gallery.search("prints/000003_2.png")
    assert plain.id == "bare"
    assert plain.candidates[0].score == pytest.approx(SCORES["embedding"][4, 5], abs=2e-3)
    assert gallery.remove("bare") == 1
    (reranked,) = gallery.search("prints/000001_2.png", rerank=True)
    assert reranked.id == "ann"
    found = [candidate.score for candidate in reranked.candidates]
    np.testing.assert_allclose(found, SCORES["rerank"][1, [0, 2]], atol=2e-3)

    named = fpvit.Gallery("gallery_without_weights.db", "v1", workers=1)
    enrolment = named.enroll(["prints/000002_1.png", "prints/000002_2.png"])
    assert (enrolment.added, enrolment.present, len(gallery)) == (1, 1, 3)
