"""A program that follows the manual of release d061068 keeps working, but for CHANGELOG.md."""

import dataclasses
import importlib
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fpvit

from . import calls, interface

KEYS = json.loads((calls.DATA / "keys.json").read_text())
FIRST, MATE = "prints/000001_1.png", "prints/000001_2.png"
OWN = {"ppi": 500, "minutiae": "minutiae/iso", "minutiae_format": "iso"}
QUICK_COMMANDS = ("compare", "embed", "minutiae", "synthesize", "info")


def test_a_config_file_as_the_manual_showed_it_loads_and_takes_every_key():
    Path("mine.py").write_text(
        "from fpvit.configs import vit_concat\n"
        "def get_config():\n"
        "    config = vit_concat.get_config()\n"
        "    config.loss.kind = 'margin'\n"
        "    return config\n"
    )
    assert fpvit.load_config("mine.py").loss.kind == "margin"
    tiny = interface.flattened(fpvit.load_config("tiny").to_dict())
    config = fpvit.load_config("mine.py", {key: str(value) for key, value in tiny.items()})
    assert tiny.items() <= interface.flattened(config.to_dict()).items()


def test_the_imports_that_the_manual_and_the_notebooks_showed_work():
    from fpvit import plots
    from fpvit.configs.reproductions import paper

    assert plots is fpvit.plots and paper().finetune.folds == 5
    assert importlib.import_module("fpvit.plots") is plots
    assert importlib.import_module("fpvit.data_prep")


@pytest.mark.parametrize(
    "name",
    [n if n in QUICK_COMMANDS else pytest.param(n, marks=pytest.mark.slow) for n in calls.COMMANDS],
)
def test_a_command_runs_and_gives_its_keys(name):
    found = calls.keys_given_by(name)
    for file, keys in KEYS[name].items():
        assert set(keys) <= set(found[file]), file


@pytest.mark.parametrize(
    "line",
    [
        "quickstart --out prints --workers 1",
        "recipe --config v2 --real shards --workdir new",
        "embed prints --out new.npz --num-processes 2 --process-id 0 --peer-timeout 9",
    ],
)
def test_a_users_mistake_gives_status_2(line, capsys):
    assert interface.run_command(*line.split()) == (2, "")
    assert "fpvit: error: " in capsys.readouterr().err


def test_the_embedder_and_its_results_work_as_the_manual_showed():
    embedder = fpvit.load(model="calibrated", workers=1)
    grey = np.asarray(Image.open(FIRST))
    vector = embedder(FIRST)
    assert vector.shape == (embedder.width,) and "network" in repr(embedder)
    np.testing.assert_allclose(
        embedder([grey, Image.open(FIRST)], ppi=500), [vector] * 2, atol=1e-5
    )
    described = fpvit.Fingerprint(
        grey, name="a", ppi=500, minutiae=next(Path("minutiae/iso").glob("000001_1.*")),
        minutiae_format="iso",
    )  # fmt: skip
    np.testing.assert_allclose(embedder(described), embedder(FIRST, **OWN), atol=1e-5)

    prints = [FIRST, MATE, np.zeros((300, 300), np.uint8)]
    embedded = embedder.embed(prints, distributed=False)
    assert isinstance(embedded, fpvit.Embeddings) and list(embedded.failed) == ["2"]
    assert (embedded.names, embedded.paths) == (["000001_1", "000001_2"], [FIRST, MATE])
    *_, last = streamed = list(embedder.stream(iter(prints)))
    assert isinstance(last, fpvit.Embedded) and last.embedding is None and last.failure
    assert (streamed[0].name, streamed[0].failure) == ("000001_1", None)
    scores = embedder.score(prints)
    assert isinstance(scores, fpvit.Scores) and scores.scores[0, 2] == -np.inf
    assert len(scores.names) == 3 and scores.failed == embedded.failed
    scores.save("new.csv")
    assert Path("new.csv").read_text().startswith("probe,gallery,score")

    result = fpvit.compare(FIRST, MATE, "calibrated", rerank=False, minutiae_only=False, far=0.01)
    assert isinstance(result, fpvit.Comparison) and bool(result) is result.match
    assert result.score == pytest.approx(scores.scores[0, 1], abs=1e-5)
    assert {"score", "threshold", "match", "far"} <= dataclasses.asdict(result).keys()
    assert fpvit.score([FIRST, MATE], "calibrated", workers=1, **OWN).scores.shape == (2, 2)
    assert len(list(embedder.stream(FIRST, **OWN))) == 1
    with pytest.raises(fpvit.InputError):
        embedder(prints)
    with pytest.raises(TypeError, match="minutia_format"):
        embedder(FIRST, minutia_format="iso")


def test_the_gallery_works_as_the_manual_showed():
    gallery = fpvit.Gallery(path="people.db", model="calibrated", workers=1)
    assert len(gallery) == 0 and gallery.ids() == {}
    enrolment = gallery.enroll(FIRST, id="ann", **OWN)
    assert isinstance(enrolment, fpvit.Enrolment)
    assert (enrolment.added, enrolment.present, enrolment.failed) == (1, 0, {})
    vector = fpvit.load("calibrated")("prints/000002_1.png")
    assert gallery.add(ids=["bo"], embeddings=[vector]).added == 1
    results = gallery.search(FIRST, top=1, threshold=0.999, **OWN)
    assert isinstance(results, list) and isinstance(results[0], fpvit.SearchResult)
    (candidate,) = results[0].candidates
    assert isinstance(candidate, fpvit.Candidate) and results[0] and results[0].id == "ann"
    assert (candidate.id, candidate.name, results[0].probe) == ("ann", "000001_1", "000001_1")
    assert gallery.search_embeddings([vector], top=2, fpir=0.5)[0].id == "bo"
    assert gallery.remove(ids=["ann"]) == 1 and gallery.ids() == {"bo": 1}


def test_the_other_functions_return_what_the_manual_said():
    prints = fpvit.synthesize("new", fingers=1, impressions=1, seed=1, wear=0.1, truth=True)
    canvas, options = fpvit.CanvasSettings(size_px=32), fpvit.ListingOptions(layout="fvc", ppi=500)
    shards = fpvit.prepare(prints, "prepared", options=options, canvas=canvas, beam=False)
    assert len(shards) == 1 and Path(shards.path).samefile("prepared")
    assert fpvit.fuse(["pairs_run", "resnet_run"], "fused", weights=[1, 2]).samefile("fused")
    bundle = fpvit.export("member", "fused", format="bundle", member=1)
    preprocess = fpvit.Preprocessor(export=bundle)
    assert {one["name"] for one in preprocess.manifest["inputs"]} == set(preprocess(FIRST, **OWN))
    with pytest.raises(fpvit.InputError):
        fpvit.quickstart("prints", workers=1)  # The folder holds other files.

    vectors = np.load("embeddings.npz")["embeddings"]
    metrics = fpvit.evaluate_embeddings(vectors, list("aabbcc"), seed=1).metrics()
    released = json.loads(Path("report/metrics.json").read_text())["systems"]["default"]
    assert interface.keys_of(released) <= interface.keys_of(metrics) and metrics["eer"] == 0


@pytest.mark.slow
def test_every_figure_is_drawn_as_the_notebooks_showed():
    model = fpvit.calibrate("shards", "new", "pairs_run", options=None, workers=1)
    run = fpvit.explore("shards", model, options=None, max_prints=16, seed=0, workers=1)
    assert isinstance(run, fpvit.Exploration) and run.failed == {} and "eer" in run.metrics()
    assert run.scores.shape == (len(run.names), len(run.fingers)) == (16, 16)
    arguments = {
        "plot_cmc": [{"run": run}],
        "plot_det": [{"run": run}],
        "plot_embedding_map": [run.embeddings, run.fingers],
        "plot_fusion": [{"run": run, "other": fpvit.explore("shards", "calibrated")}],
        "plot_hardest_pairs": [run, 2],
        "plot_match": [FIRST, MATE, "calibrated"],
        "plot_open_set": [{"run": run}],
        "plot_pipeline": [FIRST],
        "plot_saliency": [FIRST, ["calibrated"]],
        "plot_score_matrix": [run.scores, run.names],
        "plot_scores": ["run", run],
        "plot_training": ["pairs_run"],
    }
    for name, given in arguments.items():
        assert getattr(fpvit.plots, name)(*given).axes, name
