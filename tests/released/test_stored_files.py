"""Files that release d061068 wrote open, and mean the same. tests/stored/v1 has the other formats.

Never remake their data.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import fpvit

from . import calls
from .interface import flattened, keys_of, run_command

VECTORS = dict(np.load(calls.DATA / "models.npz"))
TIMINGS = ("embedding_ms", "comparisons_per_second")
EXPORTED = "reproduction/runs/vit/fold0"


def read(path):
    return json.loads(Path(path).read_text())


def read_as_of_v1(path):
    """The release called v1 "default"."""
    return json.loads(Path(path).read_text().replace('"default"', '"v1"'))


def assert_holds_figures(found, released):
    """Every number of the released JSON is still there. Later versions may add keys."""
    now = flattened(found)
    for key, value in flattened(released).items():
        if isinstance(value, int | float) and not key.endswith(TIMINGS):
            assert now[key] == pytest.approx(value, abs=2e-3), key


@pytest.mark.parametrize("model", VECTORS)
def test_a_stored_model_gives_its_embeddings(model):
    found = fpvit.embed("prints", model, workers=1).embeddings
    np.testing.assert_allclose(found, VECTORS[model], atol=1e-3)


def test_a_calibrated_bundle_decides_by_its_own_thresholds():
    stored = read("calibrated/model.json")["calibration"]["thresholds"]
    embedder = fpvit.load("calibrated")
    for mode, thresholds in stored.items():
        assert thresholds and thresholds.items() <= embedder.thresholds[mode].items()
    result = embedder.compare("prints/000001_1.png", "prints/000001_2.png", far=0.01)
    assert result.threshold == stored["rerank"]["0.01"]


@pytest.mark.slow
@pytest.mark.parametrize("run", calls.RUNS)
def test_a_stopped_run_resumes_with_the_same_losses(run):
    preset, overrides, fold = calls.RUNS[run]
    log = Path(run, "metrics.jsonl")
    before = [line for line in log.read_text().splitlines() if json.loads(line)["step"] <= 2]
    log.write_text("".join(f"{line}\n" for line in before))
    fpvit.train(preset, "shards", run, overrides=overrides, fold=fold)
    assert log.read_text().splitlines()[: len(before)] == before, "it did not start again"
    entries = map(json.loads, log.read_text().splitlines())
    losses = {str(entry["step"]): entry["loss"] for entry in entries if "loss" in entry}
    assert losses == pytest.approx(read("losses.json")[run], rel=1e-3)
    assert Path(run, "checkpoints/4").is_dir()


def test_the_folds_of_a_run_choose_its_test_subjects():
    subjects = read("resnet_run/folds.json")["folds"][1]["test"]
    metrics = fpvit.evaluate("shards", out="new", models="resnet_run", test_of="resnet_run")
    assert metrics["data"]["fingers"] == len(subjects) == 2
    assert fpvit.explore(model="resnet_run").fingers[::2] == sorted(
        read("resnet_run/folds.json")["folds"][1]["validation"]
    )


def test_a_stored_stablehlo_export_gets_its_inputs():
    exported = jax.export.deserialize(bytearray(Path("exports/model.stablehlo").read_bytes()))
    found = exported.call(**fpvit.Preprocessor("exports/model.stablehlo", workers=1)("prints"))
    np.testing.assert_allclose(found, VECTORS[EXPORTED], atol=1e-3)


def test_a_stored_onnx_export_gets_its_inputs():
    session = pytest.importorskip("onnxruntime").InferenceSession("exports/model.onnx")
    (found,) = session.run(None, fpvit.Preprocessor("exports/model.onnx", workers=1)("prints"))
    np.testing.assert_allclose(found, VECTORS[EXPORTED], atol=1e-3)


def test_an_evaluation_gives_the_stored_report():
    found = fpvit.evaluate("prints", out="report", models="v1", save_matrix=True, workers=1)
    released = read_as_of_v1(calls.DATA / "report/metrics.json")
    assert keys_of(released) <= keys_of(found)
    assert_holds_figures(found["systems"], released["systems"])
    np.testing.assert_allclose(
        np.load("report/matrices/v1.npy"),
        np.load(calls.DATA / "report/matrices/default.npy"),
        atol=2e-3,
    )
    rows = [read(root / "report/matrices/prints.json") for root in (Path(), calls.DATA)]
    assert (rows[0]["names"], rows[0]["fingers"]) == (rows[1]["names"], rows[1]["fingers"])


def test_a_stored_score_file_is_evaluated():
    (system,) = fpvit.evaluate(scores="scores.csv", out="new")["systems"].values()
    assert (system["genuine_pairs"], system["impostor_pairs"], system["eer"]) == (3, 12, 0)


@pytest.mark.slow
def test_an_explanation_gives_the_stored_figures():
    found = fpvit.explain("prints/000001_1.png", "new", "v1")
    released = read_as_of_v1("explanation/explanation.json")
    assert keys_of(released) <= keys_of(found)
    assert_holds_figures(found["prints"], released["prints"])


@pytest.mark.parametrize(
    "path", ["shards", "deepprint", "resnet_run", "recipe", "reproduction", "exports/model.onnx"]
)
def test_info_describes_what_is_stored(path):
    status, output = run_command("info", path)
    assert status == 0 and len(output.splitlines()) > 2


@pytest.mark.slow
def test_the_runs_of_a_removed_recipe_go_on_to_the_same_model():
    with pytest.raises(fpvit.InputError, match="resume each run"):
        fpvit.run_recipe("v1", "recipe")
    runs = ["recipe/vit", "recipe/minutiae_net"]
    for run in runs:
        assert run_command("train", "--data", "recipe/shards", "--workdir", run)[0] == 0
    model = fpvit.fuse(runs, "fused", weights=[0.2, 0.8])
    np.testing.assert_allclose(fpvit.load(model)("prints"), VECTORS["recipe"], atol=1e-3)


@pytest.mark.slow
def test_a_finished_reproduction_gives_the_same_results():
    released = read("reproduction/results/results.json")
    small = {"models": ["vit"], "folds": [0], "overrides": calls.REPRODUCTION, "workers": 1}
    found = fpvit.reproduce("small", "shards", "reproduction", **small)
    assert keys_of(released) <= keys_of(found)
    assert_holds_figures(found, released)
