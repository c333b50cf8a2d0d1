"""Tests that a launch makes the checks of `train` before it asks for a machine."""

import json
import os
import shlex
import shutil

import pytest
from fake_buckets import REQUESTS, on_disk

from fpvit.base.checksums import sealed
from fpvit.prints.canvas import CanvasSettings
from tests.support import PLAIN_RUN, SMALL_RUN, flags

POD = ["tpu-vm", "--name=pod", "--zone=us-east5-b"]
SLURM = ["slurm", "--name=run", "--time=60"]
ROUTES = {
    "tpu-vm": [*POD, "--create", "--accelerator-type=v6e-8"],
    "gke": shlex.split(
        "gke --name=r --cluster=c --image=i --zone=us-east5-b --accelerator-type=v6e-8"
    ),
    "slurm": [*SLURM, "--gpus-per-node=8", "--gpu-type=t4"],
}
TRAIN = ["--", "train", "--config=tiny", "--data=gs://b/data", "--workdir=gs://b/run"]
REPRODUCE = ["--", "reproduce", "--config=small", "--finetune=gs://b/images", "--workdir=gs://b/r"]
RECIPE = [*SLURM, "--gpus-per-node=1", "--", "recipe", "--config=v2", "--workdir=run"]
NETWORK = "minutiae_transformer.train"
HUGE = flags(PLAIN_RUN | {"batch_size": 8388608})


def sizes(rehearsed):
    return rehearsed["canvas"].size_px, rehearsed["fingers"], rehearsed["most_minutiae"]


def asked_for_a_machine(fakes):
    return fakes.calls("create") or fakes.calls("sbatch")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ([*ROUTES["tpu-vm"], "--dry-run", *TRAIN, "--config.optimizer.kind=sgd"], "'sgd'"),
        ([*ROUTES["gke"], *TRAIN, *HUGE], "v6e"),
        ([*ROUTES["slurm"], "--dry-run", *TRAIN, *HUGE], "t4"),
        ([*ROUTES["gke"], *REPRODUCE, "--config.train.loss.kind=sphereface"], "'sphereface'"),
        ([*RECIPE, f"--config.{NETWORK}.optimizer.kind=sgd"], f"In {NETWORK}: Unknown"),
    ],
)
def test_the_real_check_refuses_what_train_would(fakes, real_check, line, message):
    done = fakes.launch(*line, status=2)
    assert message in done.err.partition("fpvit: error:")[2] and not done.out
    assert not asked_for_a_machine(fakes)


def test_the_real_check_refuses_an_unknown_loss(fakes, real_check):
    done = fakes.launch(*ROUTES["tpu-vm"], *TRAIN, "--config.loss.kind=sphereface", status=2)
    assert "'sphereface'" in done.err and not asked_for_a_machine(fakes)


@pytest.mark.parametrize("route", ROUTES)
def test_a_dry_run_reaches_no_bucket_and_says_what_it_assumed(fakes, route):
    before = REQUESTS.copy()
    done = fakes.launch(*ROUTES[route], "--dry-run", *TRAIN)
    (rehearsed,) = fakes.rehearsed
    assert rehearsed["hardware"].name == ("t4-8" if route == "slurm" else "v6e-8")
    assert sizes(rehearsed) == (224, 1000, 128) and "assumes a canvas of 224 px" in done.err
    assert "enough" in done.err and "enough" not in done.out
    assert not fakes.calls() and before == REQUESTS


@pytest.mark.parametrize("route", ROUTES)
def test_a_launch_checks_with_the_buckets_shards_before_it_asks_for_a_machine(fakes, route, bucket):
    done = fakes.launch(*ROUTES[route], *TRAIN, f"--data={bucket}/images", status=2)
    assert "holds no prepared shards" in done.err and not asked_for_a_machine(fakes)
    shutil.copy(fakes.root / "fpvit.json", on_disk(bucket))
    done = fakes.launch(*ROUTES[route], *TRAIN, f"--data={bucket}", f"--workdir={bucket}/run")
    (rehearsed,) = fakes.rehearsed
    assert sizes(rehearsed) == (96, 77, 33) and not rehearsed["late"] and "assumes" not in done.err


def test_every_data_set_of_a_mixture_is_checked(fakes, shards, bucket):
    def launch(*words, status):
        line = [*ROUTES["slurm"], *TRAIN, f"--workdir={bucket}/run", "--data", *words]
        return fakes.launch(*line, status=status).err

    other = sealed(shards.document | {"content_digest": "other", "most_minutiae": 500})
    (on_disk(bucket) / "fpvit.json").write_text(json.dumps(other))
    assert "for 2 data set" in launch(shards.path, bucket, "--mix", 1, status=2)
    assert "the same prints" in launch(shards.path, shards.path, status=2)
    assert "holds no prepared shards" in launch(shards.path, f"{bucket}/images", status=2)
    launch(shards.path, bucket, "--mix", 3, 1, status=0)
    assert sizes(fakes.rehearsed[-1])[1:] == (32, 500)


def test_shards_that_only_the_workers_may_read_do_not_stop_a_launch(fakes):
    assert "assumes" in fakes.launch(*ROUTES["gke"], *TRAIN, "--data=gs://private/data").err


def test_an_existing_tpu_is_checked_as_the_type_that_it_is(fakes):
    assert "is not known" in fakes.launch(*POD, "--dry-run", *TRAIN, "--config.mesh.fsdp=4").err
    fakes.existing(type="v4-32")
    fakes.launch(*POD, *TRAIN)
    assert [one["hardware"].name for one in fakes.rehearsed] == ["tpu-4", "v4-32"]


@pytest.mark.parametrize(("gpus", "name"), [(0, "cpu-2"), (4, "gpu-8")])
def test_slurm_checks_with_local_shards_and_a_device_for_each_task(fakes, shards, gpus, name):
    line = [*SLURM, "--nodes=2", f"--gpus-per-node={gpus}", "--dry-run"]
    fakes.launch(*line, *TRAIN, f"--data={shards.path}")
    (rehearsed,) = fakes.rehearsed
    assert rehearsed["hardware"].name == name and rehearsed["canvas"] == shards.settings
    assert sizes(rehearsed)[1:] == (16, shards.document["most_minutiae"])


def test_a_fold_and_local_weights_are_checked(fakes, shards, run):
    def launch(*words, status):
        line = [*ROUTES["slurm"], "--dry-run", *TRAIN, *flags(SMALL_RUN), *words]
        return fakes.launch(*line, status=status).err

    local = f"--data={shards.path}"
    assert "no fold 99" in launch("--fold=99", status=2)
    scarce = ["--config.folds.test_share=0.01", "--config.folds.validation_share=0.01"]
    assert "Each part needs two fingers" in launch(local, "--fold=0", *scarce, status=2)
    launch(local, f"--init-from={run}", status=0)
    assert "depth" in launch(local, f"--init-from={run}", "--config.model.depth=7", status=2)
    assert "do not fit" in launch(local, "--init-from=v1", status=2)
    assert "workers will check" in launch(local, "--init-from=hf:timm/resnet50.a1_in1k", status=0)


def test_a_run_is_checked_with_its_own_config_if_none_is_given(fakes, shards, run):
    line = ["--dry-run", "--", "train", f"--data={shards.path}"]
    fakes.launch(*ROUTES["slurm"], *line, f"--workdir={run}")
    assert fakes.rehearsed[0]["config"].total_steps == SMALL_RUN["total_steps"]
    assert "Give --config" in fakes.launch(*ROUTES["slurm"], *line, "--workdir=new", status=2).err


def test_weights_are_not_refused_for_a_canvas_that_was_only_assumed(fakes, run):
    fakes.launch(*ROUTES["slurm"], "--dry-run", *TRAIN, *flags(SMALL_RUN), f"--init-from={run}")


def test_every_chosen_network_of_a_reproduction_is_checked(fakes):
    own = ["--models=vit,resnet50", "--config.own.vit.batch_size=48", "--config.canvas.size_px=128"]
    fakes.launch(*ROUTES["gke"], *REPRODUCE, *own)
    vit, resnet = fakes.rehearsed
    assert (vit["config"].batch_size, vit["key"]) == (48, "own.vit.batch_size")
    assert resnet["config"].model.name.startswith("resnet")
    assert isinstance(vit["canvas"], CanvasSettings) and vit["canvas"].size_px == 128


def test_the_network_of_a_recipe_is_checked(fakes):
    fakes.launch(*RECIPE, "--config.synthetic.fingers=321")
    assert [one["config"].model.name for one in fakes.rehearsed] == ["minutiae_transformer"]
    assert {(one["hardware"].name, one["fingers"]) for one in fakes.rehearsed} == {("gpu-1", 321)}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ([*ROUTES["gke"], *REPRODUCE, "--folds=9"], "no fold 9"),
        ([*ROUTES["gke"], *REPRODUCE, "--init-from=vti=gs://b/m"], "Did you mean 'vit'"),
        ([*ROUTES["gke"], *REPRODUCE, "--config.finetune.test_share=0.9"], "finetune.test_share"),
        ([*RECIPE, "--config=large"], "so use v3"),
        ([*RECIPE, "--config.held_out_share=1"], "no real prints to learn from"),
        ([*RECIPE, "--config.minutiae_transformer.train.bach_size=1"], "Did you mean"),
        ([*RECIPE, "--workdir=gs://b/run"], "must be a local path"),
        ([*RECIPE, "--real=absent"], "absent does not exist"),
    ],
)
def test_a_mistake_in_a_reproduction_or_a_recipe_starts_nothing(fakes, line, message):
    assert message in fakes.launch(*line, status=2).err
    assert not fakes.calls()


@pytest.mark.parametrize("route", ROUTES)
def test_a_workdir_that_holds_another_run_is_found_before_a_machine_is_asked_for(
    fakes, route, run, bucket
):
    for file in (run / "run.json", run / "model/model.json"):
        shutil.copy(file, fakes.root)
    data = json.loads((fakes.root / "fpvit.json").read_text())
    data["content_digest"] = json.loads((run / "run.json").read_text())["data"]["identity"]
    (fakes.root / "fpvit.json").write_text(json.dumps(data))
    # Slurm reads the bucket itself, and the other routes ask gcloud.
    shutil.copy(fakes.root / "fpvit.json", on_disk(bucket))
    shutil.copytree(run, on_disk(bucket) / "run")
    line = [
        *ROUTES[route],
        *TRAIN,
        f"--data={bucket}",
        f"--workdir={bucket}/run",
        *flags(SMALL_RUN),
    ]
    assert (
        "holds a run with seed=0 (now 1)." in fakes.launch(*line, "--config.seed=1", status=2).err
    )
    assert not asked_for_a_machine(fakes)
    fakes.launch(*line)


def test_the_estimate_of_memory_can_be_overruled_and_no_variable_reaches_the_job(
    fakes, monkeypatch
):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    tuning = ["--config=minutiae_transformer", "--init-from=v2"]
    fakes.launch(*ROUTES["slurm"], "--dry-run", "--ignore-memory", *TRAIN, *tuning)
    assert fakes.rehearsed[0]["ignore_memory"]
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
