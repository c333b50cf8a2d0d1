import re
import shutil
import types

import jax
import numpy as np
import pytest

import fpvit
from fpvit.data.batches import Batches
from fpvit.inference.checkpoints import Checkpoints
from fpvit.inference.model import load_model
from fpvit.inference.runs import read_metrics, read_run
from fpvit.training import loop
from fpvit.training.config import config_identity
from fpvit.training.pace import Pace
from tests.processes import finish, started, wait_until
from tests.support import (
    PLAIN_RUN,
    SMALL_CANVAS,
    SMALL_RUN,
    flags,
    logged,
    saved_state,
    touch,
)


def test_what_a_run_leaves(run):
    entries = read_metrics(run)
    assert [entry["step"] for entry in entries] == list(range(7))
    eers = {
        entry["step"]: entry["validation_eer"] for entry in entries if "validation_eer" in entry
    }
    assert list(eers) == [0, 3, 6]
    model = load_model(run)
    best = 6 if eers[6] <= eers[3] else 3
    assert (model.training["step"], model.training["fingers"]) == (best, 12)
    kept = saved_state(run, best)["params"]["network"]["positions"]
    np.testing.assert_array_equal(model.network.positions[...], kept)
    events = b"".join(file.read_bytes() for file in (run / "tensorboard").iterdir())
    assert (events.count(b"loss"), events.count(b"validation_eer")) == (6, 3)


@pytest.mark.slow
def test_an_augmented_run_killed_with_sigkill_resumes_to_the_same_weights(shards, tmp_path):
    settings = SMALL_RUN | {"total_steps": 120, "checkpoint_every": 30, "log_every": 5}
    line = ["train", "--config", "tiny", "--data", shards.path, *flags(settings), "--workdir"]
    whole, broken, alone = tmp_path / "whole", tmp_path / "broken", {"hosts": 1, "devices": 1}
    finish(*line, whole, **alone)
    # The second kill comes during a save.
    for ready in ((broken / "checkpoints/30").exists, lambda: any(broken.glob("checkpoints/90*"))):
        with started(*line, broken, **alone) as hosts:
            wait_until(ready, hosts)
    ((_, told),) = finish(*line, broken, **alone)
    assert re.search("Resuming after step [69]0 ", told)
    jax.tree.map(np.testing.assert_array_equal, saved_state(broken, 120), saved_state(whole, 120))
    assert logged(broken) == logged(whole)
    assert (broken / "model/model.json").read_text() == (whole / "model/model.json").read_text()


@pytest.mark.slow
def test_a_non_finite_loss_stops_and_leaves_the_last_good_checkpoint(
    run, shards, tmp_path, monkeypatch
):
    def poisoned(self, step, rows, at=Batches.at):
        batch = at(self, step, rows)
        return batch | {"minutiae": batch["minutiae"] * np.float32(np.nan if step == 4 else 1)}

    with monkeypatch.context() as patch:
        patch.setattr(Batches, "at", poisoned)
        with pytest.raises(fpvit.InputError, match=r"step 5: .* not finite.*step 3 is intact"):
            fpvit.train("tiny", shards.path, tmp_path, overrides=SMALL_RUN)
    assert (
        Checkpoints.latest_in(tmp_path / "checkpoints")
        == load_model(tmp_path).training["step"]
        == 3
    )
    jax.tree.map(np.testing.assert_array_equal, saved_state(tmp_path, 3), saved_state(run, 3))


@pytest.mark.slow
def test_nothing_compiles_after_the_first_checkpoint(shards, tmp_path):
    compiled_at = []

    def note(event, *_, **__):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            compiled_at.append(len(read_metrics(tmp_path)))

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        fpvit.train("tiny", shards.path, tmp_path, overrides=SMALL_RUN | {"checkpoint_every": 2})
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert 0 < max(compiled_at) <= 3, "the entries of steps 0 to 2"


@pytest.mark.slow
def test_diverged_weights_are_never_saved(shards, tmp_path):
    wild = PLAIN_RUN | {"optimizer.learning_rate": 1e30, "checkpoint_every": 1}
    with pytest.raises(fpvit.InputError, match="No checkpoint had been saved"):
        fpvit.train("tiny", shards.path, tmp_path, overrides=wild)
    assert Checkpoints.latest_in(tmp_path / "checkpoints") is None
    assert not (tmp_path / "model").exists()


@pytest.fixture(scope="module")
def other_shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    fpvit.synthesize(folder / "prints", fingers=3, impressions=2, seed=9)
    return fpvit.prepare(folder / "prints", folder / "shards", canvas=SMALL_CANVAS)


@pytest.mark.slow
def test_fine_tuning_keeps_the_network_and_makes_a_new_classifier(run, other_shards, tmp_path):
    gentle = {"total_steps": 1, "optimizer.learning_rate": 1e-4, "validation.share": 0, "seed": 5}
    fpvit.train("tiny", other_shards.path, tmp_path, overrides=PLAIN_RUN | gentle, init_from=run)
    before, after = (load_model(path).network.project.kernel[...] for path in (run, tmp_path))
    assert 0 < np.abs(after - before).max() < 2e-4
    assert saved_state(tmp_path, 1)["params"]["head"]["centres"].shape == (3, 24)


def test_only_the_same_run_resumes(run, shards, other_shards, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    moved = shutil.copytree(shards.path, tmp_path / "moved")
    # A preset that is gone stands for the config that the run recorded.
    fpvit.train("vit_small", moved, copy, overrides={"log_every": 2})
    assert read_run(copy)["config"] == read_run(run)["config"] | {"log_every": 2}
    with pytest.raises(fpvit.InputError, match=r"batch_size=8 \(now 16\)"):
        fpvit.train(None, moved, copy, overrides={"batch_size": 16})
    with pytest.raises(fpvit.InputError, match="holds no run to resume"):
        fpvit.train(None, moved, tmp_path / "new")
    with pytest.raises(fpvit.InputError, match="other data"):
        fpvit.train("tiny", other_shards.path, copy, overrides=SMALL_RUN | {"validation.share": 0})
    assert logged(copy) == logged(run)


def test_parts_of_a_batch_may_change_unless_its_rows_interact():
    def identity(preset, **overrides):
        return config_identity(fpvit.load_config(preset, overrides))

    assert identity("vit", accumulation_steps=2, remat=True, **{"mesh.fsdp": 0}) == identity("vit")
    for preset in ("resnet50", "deepprint", "vit_cpu"):
        assert identity(preset, remat=True) == identity(preset)
        assert identity(preset, accumulation_steps=2) != identity(preset)


@pytest.mark.slow
def test_old_and_unfinished_checkpoints_go_and_nothing_else(run, shards, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "checkpoints/6").rename(copy / "checkpoints/6.mine")
    touch(copy / "checkpoints", "5.orbax-checkpoint-tmp/default/part")
    changes = {"keep_checkpoints": 2, "checkpoint_every": 1}
    fpvit.train("tiny", shards.path, copy, overrides=SMALL_RUN | changes)
    assert {item.name for item in (copy / "checkpoints").iterdir()} == {"5", "6", "6.mine"}


def test_a_run_goes_on_from_before_a_damaged_checkpoint(run, shards, tmp_path, caplog):
    copy = shutil.copytree(run, tmp_path / "copy")
    for file in (copy / "checkpoints/6").rglob("manifest.ocdbt"):
        file.write_bytes(b"")
    fpvit.train("tiny", shards.path, copy, overrides=SMALL_RUN)
    assert "checkpoints/6 cannot be read" in caplog.text and "from step 3 instead" in caplog.text
    assert {item.name for item in (copy / "checkpoints").iterdir()} == {"3", "6", "6.damaged"}
    jax.tree.map(np.testing.assert_array_equal, saved_state(copy, 6), saved_state(run, 6))
    assert logged(copy) == logged(run)

    for file in (copy / "checkpoints").rglob("manifest.ocdbt"):
        file.write_bytes(b"")
    with pytest.raises(fpvit.InputError, match="No earlier checkpoint is intact"):
        fpvit.train("tiny", shards.path, copy, overrides=SMALL_RUN)
    assert {item.name for item in (copy / "checkpoints").iterdir()} == {"3", "6", "6.damaged"}


def test_what_does_not_fit_is_refused_before_training(run, prints, shards, tmp_path):
    def refused(message, data=shards.path, workdir=tmp_path / "new", init_from=None, **overrides):
        with pytest.raises(fpvit.InputError, match=message):
            fpvit.train("tiny", data, workdir, overrides=SMALL_RUN | overrides, init_from=init_from)

    refused("holds no prepared shards", data=prints)
    refused("Choose an empty folder", workdir=prints)
    refused("does not divide among 8 devices", batch_size=12)
    refused("must divide their size_px=64", **{"model.patch_px": 24})
    refused("holds no model weights", init_from=tmp_path / "absent")
    refused(r"Add --config\.model\.depth=1", init_from=run, **{"model.depth": 3})
    fpvit.synthesize(tmp_path / "prints", fingers=2, impressions=1)
    wide = fpvit.prepare(tmp_path / "prints", tmp_path / "wide").path
    refused("window_px=448, size_px=224", wide, init_from=run, **{"validation.share": 0})
    assert not (tmp_path / "new/run.json").exists()


def test_a_model_outlives_its_checkpoints(run, shards, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(fpvit.InputError, match="total_steps=6"):
        fpvit.train("tiny", shards.path, copy, overrides=SMALL_RUN | {"total_steps": 1})
    assert (copy / "model/model.json").read_bytes() == (run / "model/model.json").read_bytes()


@pytest.mark.slow
def test_timed_saves_and_the_route_of_the_input_change_nothing_else(run, shards, tmp_path):
    free = {"checkpoint_minutes": 1e-9, "keep_checkpoints": 9}
    free |= {"input.workers": 1, "input.cache": "none"}
    fpvit.train("tiny", shards.path, tmp_path, overrides=SMALL_RUN | free)
    assert {item.name for item in (tmp_path / "checkpoints").iterdir()} == set("123456")
    for step in "56":
        shutil.rmtree(tmp_path / "checkpoints" / step)
    fpvit.train("tiny", shards.path, tmp_path, overrides=SMALL_RUN | {"checkpoint_minutes": 0})
    assert not (tmp_path / "checkpoints/5").exists()
    jax.tree.map(np.testing.assert_array_equal, saved_state(tmp_path, 6), saved_state(run, 6))
    assert logged(tmp_path) == logged(run)
    assert (tmp_path / "model/model.json").read_text() == (run / "model/model.json").read_text()


@pytest.mark.slow
def test_the_timer_starts_again_at_each_save(shards, tmp_path, monkeypatch):
    """Each step takes four minutes by the loop's clock."""
    now = [0]

    def timed(pace, batches):
        for batch in batches:
            now[0] += 240
            yield batch

    monkeypatch.setattr(Pace, "timed", timed)
    monkeypatch.setattr(loop, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    rarely = {"checkpoint_every": 5, "log_every": 50, "keep_checkpoints": 9}
    fpvit.train(
        "tiny", shards.path, tmp_path, overrides=SMALL_RUN | rarely | {"checkpoint_minutes": 7}
    )
    assert {item.name for item in (tmp_path / "checkpoints").iterdir()} == set("2456")
    assert [entry["step"] for entry in read_metrics(tmp_path)] == [0, 5, 6]
