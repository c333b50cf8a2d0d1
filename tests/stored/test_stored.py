"""What earlier versions wrote must open, and mean the same, in this one."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import fpvit
from fpvit.data.dataset import Dataset
from fpvit.inference.checkpoints import load_checkpoint
from fpvit.inference.export_graphs import function_of
from fpvit.inference.model import load_model
from fpvit.inference.runs import read_metrics
from tests.stored.make import RUN, golden_canvases
from tests.support import PLAIN_RUN


@pytest.fixture(params=["v1"])
def stored(request):
    return Path(__file__).parent / request.param


def test_the_front_end_gives_its_golden_canvases(stored):
    made = golden_canvases(stored / "prints", Dataset(stored / "shards").settings.front_end)
    with np.load(stored / "canvases.npz") as golden:
        assert sorted(made) == sorted(golden)
        for name, array in made.items():
            # Another processor or library version may round differently, and nothing more.
            if name.endswith("minutiae"):
                np.testing.assert_allclose(array, golden[name], atol=0.02, err_msg=name)
            else:
                differences = np.abs(array.astype(int) - golden[name])
                assert (differences > 0).mean() < 0.01, name
                assert (differences > 1).mean() < 0.001, name


def test_the_local_matcher_gives_its_scores(stored):
    scores = fpvit.score(stored / "prints", stored / "fused", rerank=True).scores
    np.testing.assert_allclose(scores, np.load(stored / "reranked.npy"), atol=2e-3)


@pytest.mark.parametrize(("model", "file"), [("run", "embeddings.npz"), ("fused", "fused.npz")])
def test_a_model_gives_its_embeddings(model, file, stored):
    embedded = fpvit.embed(stored / "prints", stored / model)
    with np.load(stored / file) as golden:
        assert embedded.names == golden["names"].tolist()
        np.testing.assert_allclose(embedded.embeddings, golden["embeddings"], atol=1e-3)


def test_the_gallery_is_searched_and_knows_its_prints(stored, tmp_path):
    gallery = fpvit.Gallery(shutil.copy(stored / "gallery.db", tmp_path))
    (result,) = gallery.search(stored / "prints/000002_1.png", rerank=True)
    scores = {candidate.id: candidate.score for candidate in result.candidates}
    np.testing.assert_allclose(
        [scores["000001_1"], scores["000002_1"]], np.load(stored / "reranked.npy")[1], atol=2e-3
    )
    assert gallery.enroll(stored / "prints").present == 2


def test_the_export_gets_its_inputs_and_the_checkpoint_describes_itself(stored):
    inputs = fpvit.Preprocessor(stored / "export")(stored / "prints")
    with np.load(stored / "embeddings.npz") as golden:
        found = jax.jit(function_of(load_model(stored / "export")))(**inputs)
        np.testing.assert_allclose(found, golden["embeddings"], atol=1e-3)
    assert (
        load_checkpoint(stored / "run/checkpoints/3").canvas == Dataset(stored / "shards").settings
    )


def test_the_checkpoint_resumes_on_its_shards(stored, tmp_path):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    fpvit.train("tiny", stored / "shards", run, overrides=RUN)
    losses = [entry["loss"] for entry in read_metrics(run)[1:]]
    np.testing.assert_allclose(losses, np.load(stored / "losses.npy"), rtol=1e-3)
    assert (run / "checkpoints/6").is_dir()


@pytest.mark.slow
def test_synthetic_shards_of_format_2_open_and_train(tmp_path):
    shards = Dataset(Path(__file__).parent / "shards_2/synthetic_shards")
    assert fpvit.check(shards.path) and shards.document["format_version"] == 2
    assert shards.labels.owners.fingers.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    (record,) = shards.read([0])
    assert (record["name"], record["places"].shape) == (b"000001_1_1", (58, 2))
    one_step = PLAIN_RUN | {"total_steps": 1, "validation.share": 0}
    fpvit.train("tiny", shards.path, tmp_path, overrides=one_step)
    assert np.isfinite(read_metrics(tmp_path)[-1]["loss"])
