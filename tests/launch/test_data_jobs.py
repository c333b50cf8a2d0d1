"""Tests launches that make data, and that then train on the same machines."""

import json
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from fake_buckets import REQUESTS, on_disk

import fpvit
from fpvit.base.checksums import sealed
from fpvit.cli.launchers import shell
from tests.support import SMALL_RUN, flags

GKE = "gke --name=r --cluster=c --image=i --zone=us-east5-b --accelerator-type=v6e-16"
ROUTES = {
    "tpu-vm": shlex.split("tpu-vm --name=pod --zone=us-east5-b --create --accelerator-type=v6e-16"),
    "gke": shlex.split(GKE),
    "slurm": shlex.split("slurm --name=run --time=60 --nodes=2 --gpus-per-node=0"),
}
MAKE = ["synthesize", "--shards", "--fingers=1000000", "--out=gs://data/new"]
TRAIN = ["train", "--config=tiny", "--data=gs://data/new/", "--workdir=gs://data/run"]
NOTE = 'echo "$1 $2" >> "$FAKES/ran$WORKER"; '


@pytest.fixture(autouse=True)
def empty_bucket(fakes, monkeypatch):
    monkeypatch.setenv("FAKE_BUCKETS", str(fakes.root / "buckets"))
    on_disk("gs://data").mkdir(parents=True)
    (fakes.root / "fpvit.json").unlink()


def ran(fakes, route):
    return (fakes.root / {"gke": "ran"}.get(route, "ran1")).read_text().splitlines()


@pytest.mark.parametrize(
    ("line", "time"),
    [
        (ROUTES["tpu-vm"], "5 minutes on 720 core(s)"),  # These are four machines of 180 vCPUs.
        ([*ROUTES["gke"], "--extra=--num-slices=2"], "2 minutes on 1,440 core(s)"),
        ([*ROUTES["slurm"], "--extra=--cpus-per-task=32"], "52 minutes on 64 core(s)"),
        (ROUTES["slurm"], "33 minutes on 100 core(s)"),
    ],
)
def test_a_dry_run_gives_the_time_on_those_machines_and_the_storage(fakes, line, time):
    before = REQUESTS.copy()
    done = fakes.launch(*line, "--dry-run", "--", *MAKE)
    assert time in done.err and "60.0 GB" in done.err and "synthesize --distributed" in done.out
    assert not fakes.calls() and before == REQUESTS


@pytest.mark.slow
def test_the_real_estimate_measures_a_sample(fakes, real_check):
    done = fakes.launch(*ROUTES["gke"], "--dry-run", "--", *MAKE, "--fingers=1")
    assert "2 to make" in done.err and "on 720 core(s)" in done.err


@pytest.mark.parametrize("route", ROUTES)
def test_the_data_is_made_and_trained_on_with_one_set_of_machines(fakes, route):
    fakes.job(NOTE.replace('"$1 $2"', '"$4 $5"') if route == "slurm" else NOTE)
    fakes.launch(*ROUTES[route], "--", *MAKE, "--canvas.size_px=128", "--then", *TRAIN)
    assert ran(fakes, route) == ["synthesize --distributed", "train --distributed"]
    assert len(fakes.calls("create") + fakes.calls("sbatch")) == 1
    (step,) = fakes.rehearsed
    assert (step["canvas"].size_px, step["fingers"], step["late"]) == (128, 10**6, False)


@pytest.mark.parametrize("route", ROUTES)
def test_nothing_follows_a_command_that_fails(fakes, route):
    fakes.job("exit 2")
    fakes.launch(*ROUTES[route], "--", *MAKE, "--then", *TRAIN, status=2 * (route == "tpu-vm"))
    assert fakes.starts("" if route == "gke" else 0) == 1


@pytest.mark.slow
def test_a_job_that_is_preempted_while_it_makes_data_starts_again(fakes):
    fakes.job(NOTE + '[ $(wc -l < "$FAKES/ran$WORKER") != 1 ] || exit 143')
    fakes.on("report 2", tpu={"next": [{}, {"queue": "SUSPENDED", "node": None}]})
    fakes.launch(*ROUTES["tpu-vm"], "--delete", "--", *MAKE, "--then", *TRAIN)
    assert [line.split()[0] for line in ran(fakes, "tpu-vm")] == [MAKE[0], MAKE[0], TRAIN[0]]
    assert len(fakes.calls("create")) == 2 and fakes.cloud["tpu"] is None


def test_sigterm_lets_an_earlier_command_save_and_starts_no_other():
    saving = "trap 'sleep 0.1; echo saved; exit 0' TERM; echo ready; while sleep 0.01; do :; done"
    line = shell.in_turn([shell.join(["bash", "-c", saving]), "echo next"])
    with subprocess.Popen(["bash", "-c", line], stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "ready\n"
        job.send_signal(signal.SIGTERM)
        assert (job.stdout.read(), job.wait()) == ("saved\n", 143)


@pytest.mark.parametrize(("gpus", "cores"), [(0, "48"), (2, "24")])
def test_slurm_gives_such_a_job_the_cores_of_whole_nodes(fakes, gpus, cores):
    fakes.job('echo "$SRUN_CPUS_PER_TASK"')
    fakes.launch(*ROUTES["slurm"], f"--gpus-per-node={gpus}", "--", *MAKE)
    assert {"--exclusive", "--mem=0"} < {*fakes.calls()[0]}
    assert {*Path("run-42.log").read_text().split()} == {cores}


@pytest.mark.parametrize("route", ROUTES)
def test_prepare_lists_its_source_before_anything_is_billed(fakes, route, prints, bucket):
    line = ["--", "prepare", f"{bucket}/prints", f"--out={bucket}/shards"]
    for early in (line, ["--", "prepare", "gs://not-yet/prints", "--out=gs://not-yet/shards"]):
        assert "no estimate" in fakes.launch(*ROUTES[route], "--dry-run", *early).err
    assert "does not exist" in fakes.launch(*ROUTES[route], *line, status=2).err
    shutil.copytree(prints, on_disk(f"{bucket}/prints"))
    assert "48 to make" in fakes.launch(*ROUTES[route], "--dry-run", *line).err
    on_disk(f"{bucket}/shards").mkdir()
    on_disk(f"{bucket}/shards/notes.txt").touch()
    assert "Choose an empty folder" in fakes.launch(*ROUTES[route], *line, status=2).err
    assert not fakes.calls("create") and not fakes.calls("sbatch")


def test_a_set_in_the_bucket_is_extended_only_with_its_own_settings(fakes, tmp_path):
    made = fpvit.synthesize_shards(tmp_path / "set", fingers=1, workers=1)
    shutil.copy(made.path / "fpvit.json", fakes.root)
    said = fakes.launch(*ROUTES["tpu-vm"], "--", *MAKE, "--seed=1", status=2).err
    assert "error: gs://data/new" in said and "seed" in said and not fakes.calls("create")
    assert "1,999,998 to make" in fakes.launch(*ROUTES["gke"], "--", *MAKE).err


def test_a_run_resumes_on_a_set_that_has_been_extended(fakes, shards, run):
    for file in (run / "run.json", run / "model/model.json"):
        shutil.copy(file, fakes.root)
    line = [*ROUTES["gke"], "--accelerator-type=v6e-8", "--", *TRAIN, *flags(SMALL_RUN)]
    for earlier, status in [("another", 2), (shards.identity, 0)]:
        changes = {"content_digest": "longer", "earlier": [{"content_digest": earlier}]}
        (fakes.root / "fpvit.json").write_text(json.dumps(sealed(shards.document | changes)))
        assert ("other data" in fakes.launch(*line, status=status).err) == bool(status)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*MAKE, "--fingers=0"], "1 or more fingers"),
        ([*MAKE, "--canvas.size_pz=3"], "size_px"),
        ([*MAKE, "--truth"], "--truth"),
        ([*MAKE, "--beam"], "not with --beam"),
        ([*MAKE, "--cores=3"], "needs --dry-run"),
        ([*MAKE, "--out=shards"], "Give a gs:// path"),
        (["synthesize", *MAKE[2:]], "must be a local path"),
        ([*MAKE, "--then", *TRAIN, "--config.batch_size=6"], "does not divide"),
        ([*MAKE, "--then", *TRAIN, "--data=gs://data/newer"], "holds no prepared shards"),
        ([*MAKE, "--no-pictures", "--then", *TRAIN], "--no-pictures leaves out"),
    ],
)
def test_a_mistake_in_any_command_starts_nothing(fakes, words, message):
    assert message in fakes.launch(*ROUTES["tpu-vm"], "--", *words, status=2).err
    assert not fakes.calls("create")


@pytest.mark.slow
@pytest.mark.parametrize("places", [[], ["--places"]])
def test_shards_that_will_lack_the_places_for_a_loss_are_named_first(fakes, places):
    train = [*TRAIN, "--config=v3", "--config.model.depth=1"]
    done = fakes.launch(*ROUTES["tpu-vm"], "--dry-run", "--", *MAKE, *places, "--then", *train)
    assert ("mate_weight has no effect" in done.err) == (not places)
