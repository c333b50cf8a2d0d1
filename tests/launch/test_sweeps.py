"""A sweep is launched as one job, and a mistake in any of its runs starts nothing."""

import json
import shlex
import shutil

import pytest
from fake_buckets import on_disk

from fpvit.base.checksums import sealed
from fpvit.cli.launchers import preflight
from fpvit.inference import hub
from fpvit.inference.model import load_model, save_model
from fpvit.inference.runs import RUN, SWEEP, read_run
from fpvit.training.optimizer import make_schedule
from tests.launch.test_preflight import ROUTES, TRAIN, asked_for_a_machine
from tests.support import SMALL_RUN, flags

STUDY = ["--sweep", "model.depth=1,2", "--sweep=seed=0,1,2", "--validate", "gs://b/real"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_sweep_is_one_job_whose_configs_are_each_checked_once(route, fakes, bucket):
    shutil.copy(fakes.root / "fpvit.json", on_disk(bucket))
    fakes.launch(*ROUTES[route], *TRAIN, f"--data={bucket}", f"--workdir={bucket}/run", *STUDY)
    assert [one["config"].model.depth for one in fakes.rehearsed] == [1, 2]
    assert not any(one["late"] for one in fakes.rehearsed)
    assert len(asked_for_a_machine(fakes)) == 1
    assert fakes.words("" if route == "gke" else 0)[-len(STUDY) :] == STUDY


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--sweep model.dpeth=1,2", "model.depth"),
        ("--sweep seed=0,1 --sweep model.depth=1,two", "In the run model.depth=two,seed=0"),
        ("--sweep batch_size=16,20", "In the run batch_size=20"),
        ("--sweep seed", "KEY=A,B"),
        ("--sweep validation.best_by=real,raal --validate gs://b/real", "Did you mean 'real'"),
        ("--sweep seed=0,1 --workdir gs://b/study[1]", "choose a --workdir with none of"),
        ("--validate absent", "absent"),
    ],
)
def test_a_mistake_in_any_run_is_named_before_anything_is_billed(route, words, message, fakes):
    done = fakes.launch(*ROUTES[route], *TRAIN, *shlex.split(words), status=2)
    assert message in done.err and len(done.err) < 500 and not asked_for_a_machine(fakes)


@pytest.mark.slow
def test_the_real_check_reaches_the_last_run(fakes, real_check):
    line = [*ROUTES["slurm"][:3], "--gpus-per-node=0", "--dry-run", *TRAIN]
    assert (
        "In the run model.heads=7" in fakes.launch(*line, "--sweep=model.heads=2,7", status=2).err
    )
    assert not asked_for_a_machine(fakes)


@pytest.mark.parametrize("route", ROUTES)
def test_the_prints_to_validate_on_are_checked(route, fakes, shards, prints, bucket):
    def launch(name, status):
        line = [*TRAIN, f"--data={bucket}/data", f"--workdir={bucket}/run"]
        return fakes.launch(*ROUTES[route], *line, f"--validate={bucket}/{name}", status=status).err

    for name in ("data", "fit"):
        shutil.copytree(shards.path, on_disk(f"{bucket}/{name}"))
    other = shards.document | {"canvas": shards.document["canvas"] | {"size_px": 32}}
    for folder in (on_disk(f"{bucket}/data"), fakes.root):  # The fake gcloud reads the second.
        (folder / "fpvit.json").write_text(json.dumps(sealed(other)))
    assert "do not fit the shards to train on" in launch("fit", status=2)
    assert f"{bucket}/absent" in launch("absent", status=2) and not asked_for_a_machine(fakes)
    shutil.copytree(prints, on_disk(f"{bucket}/images"))
    assert "Read gs://" in launch("images", status=0)


def test_a_sweep_goes_on_only_in_its_own_workdir(fakes, shards, run, tmp_path):
    def launch(workdir, *words, status):
        line = [*TRAIN, f"--data={shards.path}", f"--workdir={workdir}", *flags(SMALL_RUN), *words]
        return fakes.launch(*ROUTES["slurm"], "--dry-run", *line, status=status).err

    study = tmp_path / "study"
    shutil.copytree(run, study / "seed=0")
    SWEEP.write(study, {"keys": "seed", "runs": {"seed=0": {}}})
    launch(study, "--sweep=seed=0,1", status=0)
    changed = launch(study, "--sweep=seed=1,0", "--config.optimizer.weight_decay=0.3", status=2)
    assert f"{study}/seed=0 holds a run with optimizer.weight_decay" in changed
    assert "keys=seed (now remat)" in launch(study, "--sweep=remat=true,false", status=2)
    assert "holds a sweep" in launch(study, status=2)
    assert "holds one run" in launch(run, "--sweep=seed=0,1", status=2)


@pytest.mark.parametrize("length", ["total_steps=9000", "epochs=2000"])
def test_a_run_that_was_made_longer_is_launched_again(length, fakes, shards, run, tmp_path):
    record = read_run(copy := shutil.copytree(run, tmp_path / "run"))
    record["config"]["total_steps"] = 5000
    record["config"]["optimizer"]["extensions"] = "2500/2500"
    RUN.write(copy, record)
    line = ["--", "train", f"--data={shards.path}", f"--workdir={copy}", f"--config.{length}"]
    fakes.launch(*ROUTES["slurm"], "--dry-run", *line)
    (checked,) = fakes.rehearsed
    assert make_schedule(checked["config"].optimizer, checked["steps"])(4000) > 0


def test_a_run_that_kept_its_start_is_not_launched_with_another_config(
    fakes, shards, run, tmp_path
):
    model, copy = load_model(run), shutil.copytree(run, tmp_path / "run")
    model.training["step"] = 0
    save_model(model, copy / "model")
    line = [*ROUTES["slurm"], "--dry-run", *TRAIN, f"--data={shards.path}", f"--workdir={copy}"]
    assert "holds a run with" in fakes.launch(*line, status=2).err
    first_steps = (copy / "metrics.jsonl").read_text().splitlines(keepends=True)[:3]
    (copy / "metrics.jsonl").write_text("".join(first_steps))
    fakes.launch(*line)


def test_a_launch_warns_of_too_many_epochs_of_the_prints_that_it_will_make(fakes):
    make = ["synthesize", "--shards", "--fingers=100", "--impressions=4", "--out=gs://b/data"]
    length = ["--config.batch_size=64", "--sweep=total_steps=100,10000"]
    done = fakes.launch(*ROUTES["gke"], "--dry-run", "--", *make, "--then", *TRAIN[1:], *length)
    assert done.err.count("epochs of") == 1 and "1,600 epochs of gs://b/data" in done.err
    length[1:] = ["--config.total_steps=1000", "--sweep=most_fingers=10,1000"]
    done = fakes.launch(*ROUTES["gke"], "--dry-run", "--", *make, "--then", *TRAIN[1:], *length)
    assert done.err.count("epochs of") == 1 and "1,600 epochs of gs://b/data" in done.err


@pytest.mark.parametrize("route", ROUTES)
def test_a_model_on_the_hub_is_fetched_first(route, fakes, monkeypatch):
    asked = []
    for module, name in ((hub, "require_public"), (preflight, "load_model")):
        monkeypatch.setattr(module, name, lambda model, name=name: asked.append((name, model)))
    line = ["--", "embed", "gs://b/prints", "--out=gs://b/a.npz", "--model=hf:lab/model"]
    fakes.launch(*ROUTES[route], "--dry-run", *line)
    needed = ["load_model"] if route == "slurm" else ["require_public", "load_model"]
    assert asked == [(name, "hf:lab/model") for name in needed]
