"""With no flags, a decision uses the best score, and the thresholds of the prints' own model."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fpvit
from fpvit.base.storage import read_document, write_document
from fpvit.cli.main import main
from fpvit.inference.model_files import model_path

PRINTS = Path(__file__).parents[1] / "released/data/prints"
A, MATE, STRANGER = "000001_1.fpt", "000001_2.fpt", "000002_1.fpt"
IMAGE = PRINTS / "000001_1.png"
PACKAGED = json.loads((model_path("v2") / "model.json").read_text())["calibration"]["thresholds"]


@pytest.fixture(scope="module")
def templates():
    images = [(PRINTS / name).with_suffix(".png") for name in (A, MATE, STRANGER)]
    return fpvit.load("v2", workers=1).template(images)


@pytest.fixture(autouse=True)
def beside_the_templates(templates, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for template in templates:
        template.save(f"{template.name}.fpt")
    monkeypatch.delenv("FPVIT_MODEL", raising=False)


def copy_with(thresholds):
    """Returns a copy of v2 that differs in nothing but its thresholds."""
    file = shutil.copytree(model_path("v2"), Path("copy")) / "model.json"
    document = read_document(file, "fpvit model", 1, [])
    document["calibration"]["thresholds"] = thresholds
    kept = {k: v for k, v in document.items() if not k.startswith(("format", "checksum"))}
    write_document(file, "fpvit model", 1, kept)
    return file.parent


@pytest.mark.parametrize(
    ("flags", "scoring"),
    [
        ("", "rerank"),
        ("--rerank", "rerank"),
        ("--no-rerank", "embedding"),
        ("--bits", "codes"),
        ("--minutiae-only", "minutiae"),
    ],
)
def test_compare_and_verify_rerank_unless_told_otherwise(flags, scoring, capsys):
    fpvit.Gallery("people.db").enroll(A, id="ann")
    for command in (["compare", A], ["verify", "people.db", "ann"]):
        assert main([*command, MATE, "--json", *flags.split()]) == 0
        result = json.loads(capsys.readouterr().out)
        assert result["match"] and result["threshold"] == pytest.approx(PACKAGED[scoring]["0.001"])


def test_score_stays_with_the_cosine():
    cosine = np.dot(*(fpvit.Template.from_bytes(file).embedding for file in (A, MATE)))
    assert fpvit.score([A, MATE]).scores[0, 1] == pytest.approx(cosine)
    assert fpvit.compare(A, MATE, rerank=False).score == pytest.approx(cosine)


def test_a_model_without_thresholds_for_reranking_decides_by_the_cosine():
    model = copy_with({"embedding": PACKAGED["embedding"]})
    assert fpvit.compare(A, MATE, model) == fpvit.compare(A, MATE, rerank=False)


def test_a_bare_embedding_keeps_its_cosine_and_the_other_prints_are_still_reranked():
    gallery = fpvit.Gallery("people.db", "v2")
    vector = fpvit.Template.from_bytes(STRANGER).embedding
    gallery.add(["bob"], vector)
    assert gallery.search(STRANGER) == gallery.search(STRANGER, rerank=False)
    gallery.enroll(A, id="ann")
    for probe, ids in ((MATE, ["ann", "bob"]), (STRANGER, ["bob", "ann"])):
        expected = {
            "ann": fpvit.compare(probe, A),
            "bob": fpvit.compare(probe, STRANGER, rerank=False),
        }
        (result,) = gallery.search(probe)
        assert [one.id for one in result.candidates] == ids and result.id == ids[0]
        scores = [expected[id].score for id in ids]
        assert [one.score for one in result.candidates] == pytest.approx(scores, abs=1e-5)
        assert result.threshold == expected[result.id].threshold
        assert result.fpir == pytest.approx(1 - 0.999**2)
    assert gallery.verify("bob", MATE) == gallery.verify("bob", MATE, rerank=False)

    # Each of an id's two prints gets half of the rate.
    gallery.add(["ann"], vector)
    for probe, own, rerank in ((MATE, A, True), (STRANGER, STRANGER, False)):
        result, alone = (
            gallery.verify("ann", probe),
            fpvit.compare(probe, own, rerank=rerank, far=0.0005),
        )
        assert result and result.far == 0.001
        assert (result.score, result.threshold) == pytest.approx((alone.score, alone.threshold))


def test_a_threshold_is_a_cosine_unless_it_is_said_to_be_reranked(caplog):
    gallery = fpvit.Gallery("people.db")
    gallery.enroll(A)
    plain = gallery.search(MATE, threshold=0.5, rerank=False)
    assert gallery.search(MATE, threshold=0.5, rerank=True) != plain and not caplog.text
    assert gallery.search(MATE, threshold=0.5) == plain and "taken for a cosine" in caplog.text


def test_a_template_brings_its_model_whatever_the_variable_says(monkeypatch):
    expected = fpvit.compare(A, MATE)
    monkeypatch.setenv("FPVIT_MODEL", "v1")
    assert fpvit.compare(A, MATE) == expected
    assert fpvit.Gallery("people.db").enroll(A).added == 1


def test_templates_of_a_calibrated_copy_never_get_the_packaged_thresholds(monkeypatch, caplog):
    model = copy_with({scoring: {"0.001": 9.0} for scoring in PACKAGED})
    own, plain = (fpvit.load(one, workers=1).template(IMAGE).to_bytes() for one in (model, "v2"))
    assert fpvit.compare(plain, plain).match
    for pair in [(own, own), (plain, own), (own, plain), (IMAGE, own)]:
        assert fpvit.compare(*pair).match is None
        assert fpvit.compare(*pair, model).threshold == 9
    assert "calibrated copy of v2" in caplog.text

    with pytest.raises(fpvit.InputError, match="calibrated copy of v2"):
        fpvit.Gallery("strict.db").enroll([plain, own], id="ann")
    assert not Path("strict.db").exists()
    fpvit.Gallery("strict.db", model).enroll(own, id="ann")
    assert fpvit.Gallery("strict.db").verify("ann", own).threshold == 9
    fpvit.Gallery("plain.db").enroll(plain, id="ann")
    with pytest.raises(fpvit.InputError, match="calibrated copy of v2"):
        fpvit.Gallery("plain.db").search(own)

    for variable, threshold in [("v2", None), (str(model), 9)]:
        monkeypatch.setenv("FPVIT_MODEL", variable)
        assert fpvit.compare(own, own).threshold == threshold


def test_an_unmarked_template_of_a_calibrated_copy_is_known_by_its_weight_of_the_cosine():
    old = dataclasses.replace(fpvit.Template.from_bytes(A), cosine_share=0.3).to_bytes()
    assert b",0.3,false," in old and fpvit.compare(old, MATE).match is None
