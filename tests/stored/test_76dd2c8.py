"""What release 76dd2c8 wrote opens, resumes and gives the same results.

These tests use only the public interface, and name each model and each way of scoring. Their
bounds allow for another processor's rounding. make_76dd2c8.py shows how the files were made.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fpvit

SAMPLES = Path(__file__).with_name("76dd2c8")
SCORES = dict(np.load(SAMPLES / "scores.npz"))
MODES = {
    "embedding": {"rerank": False},
    "rerank": {"rerank": True},
    "minutiae": {"minutiae_only": True},
    "codes": {"bits": True},
}
# One bit of a code may flip, where a value is next to 0.
BOUNDS = dict.fromkeys(MODES, 2e-3) | {"codes": 5e-3}
ANN, ANN_AGAIN, BO, BO_AGAIN = (f"prints/00000{n}_{m}.png" for n in (1, 2) for m in (1, 2))


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    """Runs each test in a copy of the samples, in which the calibrated v2 has its weights again."""
    folder = shutil.copytree(SAMPLES, tmp_path / "samples")
    weights = read(folder / "calibrated/model.json")["weights"]["file"]
    shutil.copy(next(Path(fpvit.__file__).parent.rglob(weights)), folder / "calibrated")
    monkeypatch.delenv("FPVIT_MODEL", raising=False)
    monkeypatch.chdir(folder)


def read(path):
    return json.loads(Path(path).read_text())


def test_nothing_counts_as_damaged():
    names = "prints templates shards run model calibrated adapted report front_end embeddings.npz"
    for name in [*names.split(), "codes.npz", "gallery_2.db", "gallery_3.db"]:
        report = fpvit.check(name)
        assert report and report.findings, name


def test_v2_gives_the_stored_embeddings_and_codes():
    found, stored = fpvit.embed("prints", "v2", workers=1), np.load("embeddings.npz")
    assert found.names == stored["names"].tolist()
    np.testing.assert_allclose(found.embeddings, stored["embeddings"], atol=1e-3)
    assert np.unpackbits(found.codes ^ np.load("codes.npz")["codes"], axis=1).sum(1).max() <= 2


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("prints", ["prints", "templates"])
def test_images_and_templates_give_the_stored_scores(prints, mode):
    found = fpvit.score(prints, "v2", workers=1, **MODES[mode]).scores
    np.testing.assert_allclose(found, SCORES[mode], atol=BOUNDS[mode])


def test_a_template_matches_an_image():
    result = fpvit.compare("templates/000001_1.fpt", ANN_AGAIN, "v2", rerank=True)
    assert result and result.score == pytest.approx(SCORES["rerank"][0, 1], abs=2e-3)


@pytest.mark.parametrize("mode", MODES)
def test_a_calibrated_copy_keeps_its_scores_and_its_thresholds(mode):
    stored = read("calibrated/model.json")["calibration"]
    embedder, share = fpvit.load("calibrated", workers=1), stored["cosine_share"]
    assert embedder.thresholds[mode] == stored["thresholds"][mode]
    scores = SCORES | {"rerank": share * SCORES["embedding"] + (1 - share) * SCORES["minutiae"]}
    result = embedder.compare(ANN, ANN_AGAIN, far=0.001, **MODES[mode])
    assert result and result.score == pytest.approx(scores[mode][0, 1], abs=BOUNDS[mode])
    assert result.threshold >= stored["thresholds"][mode]["0.001"]


@pytest.mark.parametrize("mode", ["embedding", "rerank"])
def test_a_gallery_of_version_3_is_searched_and_changed(mode):
    gallery = fpvit.Gallery("gallery_3.db", workers=1)
    assert gallery.ids() == {"ann": 1, "bo": 1}
    (result,) = gallery.search(BO_AGAIN, **MODES[mode])
    assert result.id == "bo"
    found = [one.score for one in result.candidates]
    np.testing.assert_allclose(found, SCORES[mode][3, [2, 0]], atol=2e-3)
    assert gallery.verify("ann", ANN_AGAIN, **MODES[mode])
    enrolment = gallery.enroll([ANN, ANN_AGAIN], id="ann")
    assert (enrolment.added, enrolment.present, gallery.remove("bo")) == (1, 1, 1)
    assert gallery.ids() == {"ann": 2} and fpvit.check("gallery_3.db")


def test_a_gallery_of_version_2_is_searched_and_changed():
    gallery, vectors = fpvit.Gallery("gallery_2.db", workers=1), np.load("vectors.npy")
    (result,) = gallery.search(BO_AGAIN, rerank=False)
    expected = {"ann": vectors[3] @ vectors[0], "bo": vectors[3] @ vectors[2]}
    assert {one.id: one.score for one in result.candidates} == pytest.approx(expected, abs=2e-3)
    enrolment = gallery.enroll([BO, BO_AGAIN], id="bo")
    assert (enrolment.added, enrolment.present, gallery.remove("ann")) == (1, 1, 1)
    assert gallery.ids() == {"bo": 2} and fpvit.check("gallery_2.db")


@pytest.mark.slow
def test_an_unfinished_reenrolment_needs_only_the_missing_print():
    model = SAMPLES.with_name("v1") / "fused"
    assert fpvit.reenroll("gallery_2.db", BO, "moved.db", model, workers=1).finished
    (result,) = fpvit.Gallery("moved.db", workers=1).search(ANN, rerank=False)
    assert [one.id for one in result.candidates] == ["ann", "bo"]
    assert result.candidates[0].score == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("model", ["model", "model_with_thresholds", "adapted"])
def test_a_trained_model_gives_its_embeddings(model):
    found = fpvit.embed("prints", model, workers=1).embeddings
    np.testing.assert_allclose(found, np.load("vectors.npy"), atol=1e-3)


@pytest.mark.slow
def test_a_half_finished_run_resumes_with_the_same_losses():
    log, settings = Path("run/metrics.jsonl"), read("run_settings.json")
    before = log.read_text()
    model = fpvit.train("minutiae_transformer", "shards", "run", overrides=settings, fold=1)
    assert log.read_text().startswith(before), "it did not start again"
    entries = map(json.loads, log.read_text().splitlines())
    losses = {str(entry["step"]): entry["loss"] for entry in entries if "loss" in entry}
    assert losses == pytest.approx(read("losses.json"), rel=1e-3)
    found = fpvit.embed("prints", model, workers=1).embeddings
    assert (found * np.load("vectors.npy")).sum(1).min() > 0.999


def test_shards_of_front_end_2_give_the_stored_matrix():
    found, stored = fpvit.explore("shards", "model", workers=1), read("report/matrices/prints.json")
    assert (found.names, found.fingers) == (stored["names"], stored["fingers"])
    np.testing.assert_allclose(found.scores, np.load("report/matrices/76dd2c8.npy"), atol=2e-3)


def test_a_report_is_tabulated_with_its_curves():
    table = fpvit.tabulate("report")
    (system,), (curves,) = table.metrics["systems"].values(), table.curves.values()
    assert system["eer"] == read("report/metrics.json")["systems"]["76dd2c8"]["eer"]
    assert curves["det"] == read("report/curves.json")["systems"]["76dd2c8"]["det"]


def test_a_finished_adaptation_gives_its_report_again():
    stored, settings = read("adapted/adaptation.json"), read("adapt_settings.json")
    result = fpvit.adapt("shards", "adapted", "model_with_thresholds", overrides=settings)
    assert not result.helped and "keeps the original weights" in str(result)
    assert result.report["before"] == stored["before"]
    assert fpvit.load("adapted").thresholds["embedding"] == stored["thresholds"]


def test_exported_graphs_get_the_same_inputs():
    with tarfile.open("exports.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall()
    (image,) = fpvit.Preprocessor("exports/pixels.onnx", workers=1)(ANN)["image"]
    np.testing.assert_array_equal(image, Image.open(ANN))
    found = fpvit.Preprocessor("exports/raw.stablehlo", workers=1)(ANN)
    stored = np.load("exports/raw_inputs.npz")
    assert found.keys() == stored.keys()
    for name, array in found.items():
        np.testing.assert_allclose(array, stored[name], atol=0.02, err_msg=name)


def test_a_synthetic_set_is_prepared_with_its_true_minutiae():
    options = fpvit.ListingOptions(minutiae="prints", minutiae_format="xyt")
    canvas = fpvit.CanvasSettings(size_px=32, front_end=2)
    fpvit.prepare("prints", "new", options=options, canvas=canvas, workers=1)
    assert fpvit.explore("new", "model", workers=1).fingers == ["000001"] * 2 + ["000002"] * 2


def test_a_begun_recipe_of_a_front_end_remembers_its_settings():
    settings = read("front_end_settings.json") | {"fingers": 3}
    with pytest.raises(fpvit.InputError, match=r"recipe.fingers=2 \(now 3\)"):
        fpvit.run_recipe("front_end", "front_end", overrides=settings, workers=1)
