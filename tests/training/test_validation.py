"""Tests --validate, the choice of a run's model and fingers, and making a run longer."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import fpvit
from fpvit.base.checksums import sealed
from fpvit.data.dataset import Mixture
from fpvit.inference.model import load_model
from fpvit.inference.runs import held_out_of, is_finished, read_metrics, read_run
from fpvit.training import validation
from fpvit.training.batch_picture import as_the_network_sees
from fpvit.training.job import Job, make_plan
from tests.support import ON_CPU, PLAIN_RUN, SMALL_RUN, logged, saved_state


def train(shards, workdir, changes=(), **keywords):
    return fpvit.train(
        "tiny", shards.path, workdir, overrides=SMALL_RUN | dict(changes), **keywords
    )


def job_of(shards, workdir, changes=(), preset="tiny"):
    config = fpvit.load_config(preset, dict(changes))
    return Job(config, Mixture([shards]), workdir, None, None, None)


def scripted(monkeypatch, **eers):
    """Each step has the held-out EER `held`, and the EER `real` on a set of that name."""
    names = {"held": "validation_eer", "real": "validation_eer/Real"}

    def figures(self, network, step):
        return {names[name]: values[step // 3] for name, values in eers.items()}

    monkeypatch.setattr(validation.Validator, "figures", figures)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = fpvit.synthesize(tmp_path_factory.mktemp("other") / "Real", fingers=4, seed=9)
    Image.new("L", (300, 300), 255).save(folder / "000004_3.png", dpi=(500, 500))
    return folder


@pytest.mark.slow
def test_other_prints_get_the_figures_of_evaluate_and_change_no_weight(
    run, shards, real, tmp_path, caplog
):
    train(shards, tmp_path, validate=[real, shards.path])
    assert "1 of the 9 prints" in caplog.text
    assert f"trained on 12 subject(s) of {shards.path}" in caplog.text
    assert f"subject(s) of {real}" not in caplog.text
    entries = {one["step"]: one for one in read_metrics(tmp_path) if "validation_eer/Real" in one}
    assert list(entries) == [0, 3, 6]
    training = load_model(tmp_path).training
    for data in (real, shards.path):
        expected, key = fpvit.explore(data, tmp_path, workers=1).metrics(), f"eer/{data.name}"
        assert entries[training["step"]][f"validation_{key}"] == pytest.approx(expected["eer"])
        assert training[f"validation_{key}"] == pytest.approx(expected["eer"])
    tar = entries[training["step"]]["validation_tar/shards"]
    assert tar == pytest.approx(expected["tar_at_far"]["0.001"])
    jax.tree.map(np.testing.assert_array_equal, saved_state(tmp_path, 6), saved_state(run, 6))


@pytest.mark.slow
def test_a_named_set_chooses_the_model_also_after_a_resume(shards, real, tmp_path, monkeypatch):
    scripted(monkeypatch, held=[0.5, 0.3, 0.2], real=[0.0, 0.1, 0.2])
    keys = {"validation.best_by": "Real", "validation.keep_best": False}
    train(shards, tmp_path / "run", keys, validate=real)
    assert load_model(tmp_path / "run").training["step"] == 3, "random weights are no candidate"
    shutil.rmtree(tmp_path / "run/checkpoints/6")
    copy = shutil.copytree(real, tmp_path / "Real")
    train(shards, tmp_path / "run", keys, validate=copy)
    assert load_model(tmp_path / "run").training["step"] == 3
    (copy / "000001_1.png").unlink()
    with pytest.raises(fpvit.InputError, match="other prints to choose the model by"):
        train(shards, tmp_path / "run", keys, validate=copy)


@pytest.mark.slow
def test_fine_tuning_keeps_its_start_until_a_checkpoint_beats_it(
    run, shards, tmp_path, monkeypatch, caplog
):
    scripted(monkeypatch, held=[0.1, 0.3, 0.2])
    train(shards, tmp_path / "worse", init_from=run)
    assert load_model(tmp_path / "worse").identity == load_model(run).identity
    assert "the model is unchanged" in caplog.text and is_finished(tmp_path / "worse")
    assert fpvit.check(tmp_path / "worse")

    scripted(monkeypatch, held=[0.1, float("nan")])
    with pytest.raises(fpvit.InputError, match="No checkpoint had been saved"):
        train(shards, tmp_path / "again", {"validation.max_fingers": 99}, init_from=run)
    scripted(monkeypatch, held=[0.4, 0.3, 0.35])
    train(shards, tmp_path / "again", init_from=run)
    assert load_model(tmp_path / "again").training["step"] == 3


@pytest.mark.slow
def test_fine_tuning_without_keep_best_has_the_latest_step_that_is_no_worse_than_its_start(
    run, shards, tmp_path, monkeypatch
):
    def step_of_model(name, eers, **keywords):
        scripted(monkeypatch, held=eers)
        model = train(shards, tmp_path / name, {"validation.keep_best": False}, **keywords)
        return load_model(model).training["step"]

    assert step_of_model("worse", [0.1, 0.3, 0.2], init_from=run) == 0
    assert load_model(tmp_path / "worse").identity == load_model(run).identity
    assert step_of_model("tuned", [0.2, 0.1, 0.3], init_from=run) == 3
    shutil.rmtree(tmp_path / "tuned/checkpoints/6")
    assert step_of_model("tuned", [None, None, 0.2]) == 6
    shutil.rmtree(tmp_path / "worse/checkpoints/6")
    shutil.rmtree(tmp_path / "worse/model")  # An earlier release did not export the start.
    assert step_of_model("worse", [None, None, 0.2]) == 6
    assert step_of_model("new", [0.1, 0.3, 0.4]) == 6, "random weights are no candidate"


def test_sets_that_cannot_serve_are_refused_at_once(shards, prints, tmp_path):
    def refused(message, validate, best_by=""):
        with pytest.raises(fpvit.InputError, match=message):
            train(shards, tmp_path / "run", {"validation.best_by": best_by}, validate=validate)

    (lone := tmp_path / "lone").mkdir()
    for file in prints.glob("*_1.png"):
        shutil.copy(file, lone)
    refused("--validate .*lone: There are 0 genuine", lone)
    refused("--validate .*absent", tmp_path / "absent")
    refused("one set twice", [prints, f"{prints}/"])
    refused("Give --validate", [], "prints")
    refused("Did you mean 'prints'", prints, "print")
    assert not (tmp_path / "run").exists()
    assert validation.names_of([tmp_path / "a/db", tmp_path / "b/db", lone]) == [
        *("a/db", "b/db", "lone")
    ]


def test_the_held_out_fingers_depend_on_neither_the_seed_nor_the_number_trained_on(shards):
    def plan(fold=None, **keys):
        thirds = {"folds.count": 3, "folds.test_share": 0.2, "folds.validation_share": 0.2}
        return make_plan(fpvit.load_config("tiny", thirds | keys), shards.labels, [], fold)

    for fold in (None, 1):
        whole = plan(fold)
        names = sorted({shards.labels[at].finger for at in whole.used})
        for seed, count in enumerate((2, 5, 99), start=1):
            part = plan(fold, seed=seed, most_fingers=count)
            assert part.held_out.tolist() == whole.held_out.tolist()
            expected = [at for at in whole.used if shards.labels[at].finger in names[:count]]
            assert part.used.tolist() == expected
            assert part.fingers == part.classes == len(names[:count])
    assert plan(**{"validation.seed": 1}).held_out.tolist() != plan().held_out.tolist()


def test_a_run_of_an_earlier_release_keeps_the_split_of_its_seed(run, shards, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    record = json.loads((copy / "run.json").read_text())
    record["config"]["seed"] = 5
    del record["config"]["validation"]["seed"], record["total_steps"], record["chosen_on"]
    (copy / "run.json").write_text(json.dumps(sealed(record)))
    expected = [
        f"{number:06d}" for number in sorted(np.random.default_rng(5).permutation(16)[:4] + 1)
    ]
    for _ in range(2):  # The first resume rewrites the record.
        job = job_of(shards, copy, SMALL_RUN | {"seed": 5})
        assert job.resumable_step() == 6
        for positions in (job.plan.held_out, held_out_of(copy, shards.labels)):
            assert sorted({shards.labels[at].finger for at in positions}) == expected
        job.claim(True, None)


def test_one_error_names_all_the_keys_that_another_loss_needs(shards, tmp_path, caplog):
    with pytest.raises(fpvit.InputError) as refusal:
        fpvit.load_config("vit_cpu", {"loss.kind": "arcface"})
    changes = dict(re.findall(r"--config\.([\w.]+)=(\S+)", str(refusal.value)))
    job = job_of(shards, tmp_path, changes | {"loss.kind": "arcface", "epochs": 1}, "vit_cpu")
    job.warn()
    assert job.config.loss.margin == 0.2 and not caplog.text


def test_too_many_epochs_get_a_warning(shards, tmp_path, caplog):
    job_of(shards, tmp_path).warn()
    assert not caplog.text
    (job := job_of(shards, tmp_path, preset="vit_pod")).warn()
    assert job.epochs_in_words == f"{20_000 * 1024 / 42:,.0f}"
    assert f"takes {job.epochs_in_words} epochs" in caplog.text


@pytest.mark.slow
def test_a_finished_run_goes_on_as_one_that_was_planned_so(run, shards, tmp_path):
    longer, planned = shutil.copytree(run, tmp_path / "longer"), tmp_path / "planned"
    train(shards, longer, {"total_steps": 9})
    assert logged(longer)[:7] == logged(run) and is_finished(longer)
    assert load_model(longer / "model_after_6").identity == load_model(run).identity
    rates = [entry["learning_rate"] for entry in read_metrics(longer)[6:]]
    assert rates[0] < rates[1] > rates[2] > rates[3] == pytest.approx(rates[0])
    train(shards, planned, {"total_steps": 9, "optimizer.extensions": "6/6"})
    assert read_run(planned)["config"] == read_run(longer)["config"]
    shutil.rmtree(longer / "checkpoints/9")  # As after a kill.
    train(shards, longer, {"total_steps": 9})
    jax.tree.map(np.testing.assert_array_equal, saved_state(longer, 9), saved_state(planned, 9))
    assert logged(longer) == logged(planned)
    with pytest.raises(fpvit.InputError, match=r"total_steps=9 \(now 6\)"):
        train(shards, longer)
    with pytest.raises(fpvit.InputError, match=r"total_steps=9 \(now 6\)"):
        fpvit.train(None, shards.path, longer, overrides={"total_steps": 6})


def test_only_a_run_with_a_checkpoint_can_be_made_longer(run, shards, tmp_path):
    job = job_of(shards, run, SMALL_RUN | {"total_steps": 0, "epochs": 2})
    assert (job.resumable_step(), job.config.optimizer.extensions) == (6, "6/6")
    with pytest.raises(fpvit.InputError, match="total_steps=6"):
        job_of(shards, run, SMALL_RUN | {"total_steps": 0, "epochs": 1}).resumable_step()
    copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(fpvit.InputError, match="total_steps=6"):
        job_of(shards, copy, SMALL_RUN | {"total_steps": 9}).resumable_step()


@pytest.mark.slow
def test_the_picture_of_a_batch_shows_what_the_step_learns_from(run, shards, tmp_path):
    job = job_of(shards, tmp_path, SMALL_RUN)
    trainer, state = job.trainer, job.trainer.new_state()
    seen = as_the_network_sees(trainer, 0, job.batches(job.data).at(0))
    head = trainer._abstract["head"].merge(state.params["head"])
    network = trainer.network(state)
    loss = jax.jit(lambda batch: head.loss_and_metrics(network, batch))
    assert loss(seen)["loss"] == pytest.approx(read_metrics(run)[1]["loss"], rel=1e-4)

    copy = shutil.copytree(run, tmp_path / "run")
    assert not (copy / "batch").exists()
    before = os.umask(0)
    try:
        train(shards, copy, show_batch=True)
    finally:
        os.umask(before)
    assert [file.stat().st_mode & 0o777 for file in (copy / "batch").iterdir()] == [0o600] * 2
    assert np.asarray(Image.open(copy / "batch/batch.png")).std() > 20
    assert not any(b"PNG" in file.read_bytes() for file in (copy / "tensorboard").iterdir())


@pytest.mark.slow
def test_a_run_resumes_in_folders_whose_names_look_like_patterns(run, shards, tmp_path):
    workdir = tmp_path / "a [1] *?%20ü/run[1]"
    train(shards, workdir)
    shutil.rmtree(workdir / "checkpoints/6")
    train(shards, workdir)
    assert fpvit.check(workdir) and logged(workdir) == logged(run)
    assert {item.name for item in (workdir / "checkpoints").iterdir()} == {"3", "6"}
    assert load_model(workdir).identity == load_model(run).identity


@pytest.mark.slow
def test_weights_and_biases_gets_the_log_and_no_print(shards, tmp_path):
    if not all(map(importlib.util.find_spec, ("wandb", "tensorboard"))):
        pytest.skip("needs wandb and tensorboard")
    manual = (Path(__file__).parents[2] / "docs/training.md").read_text()
    code = re.search(r"```python\n(import fpvit\nimport wandb.*?)```", manual, re.DOTALL)[1]
    code = code.replace('"vit_cpu"', f'"tiny", {PLAIN_RUN}')
    code = code.replace('"shards", "tracked"', f'{str(shards.path)!r}, "run", show_batch=True')
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=ON_CPU | offline, check=True)
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert record.read_bytes().count(b"gradient_norm") >= 6
    assert b"validation_eer" in record.read_bytes() and b"global_step" in record.read_bytes()
    files = [file for file in (tmp_path / "wandb").rglob("*") if file.is_file()]
    assert (tmp_path / "run/batch/batch.png").exists()
    assert not any(b"\x89PNG" in file.read_bytes() for file in files)
