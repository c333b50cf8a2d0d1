import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest

from fpvit.cli.launchers import gcloud, package, tpu_vm
from fpvit.inference.model import load_model
from tests.support import ON_CPU, PLAIN_RUN, flags

POD = ["tpu-vm", "--name", "pod", "--zone", "us-central2-b", "--project", "mine"]
CREATE = [*POD, "--create", "--accelerator-type", "v4-16", "--spot"]
TRAIN = ["--", "train", "--config", "tiny", "--data", "gs://b/data", "--workdir", "gs://b/run"]
DELETE = (
    "gcloud compute tpus queued-resources delete pod --force --zone=us-central2-b --project=mine"
)
UNTIL_STOPPED = 'trap "echo saved; exit 143" TERM; touch ready; sleep 60 & wait'
FOLLOWING = "report 2"  # A job's name starts with the year.
PREEMPTED = {
    "node": "PREEMPTED",
    "next": [{}, {"queue": "SUSPENDING"}, {"queue": "SUSPENDED", "node": None}],
}


def start_long_job(fakes):
    fakes.existing()
    fakes.job(UNTIL_STOPPED)
    done = fakes.launch(*POD, "--detach", *TRAIN)
    deadline = time.monotonic() + 30
    while len(list(fakes.root.glob("workers/*/ready"))) < 2:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return done


@pytest.mark.slow
def test_two_workers_really_make_data_and_train_with_the_wheel_that_was_sent(
    fakes, tmp_path, own_wheel, monkeypatch
):
    monkeypatch.setattr(package, "_pack", lambda folder: shutil.copy(own_wheel, folder))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    env = [f"{k}={v}" for k, v in ON_CPU.items() if k.startswith(("JAX_", "XLA_"))]
    place = f"--coordinator 127.0.0.1:{port} --num-processes 2 --process-id $((1 - WORKER))"
    python = shlex.join(["env", *env, sys.executable])
    (fakes.root / "unpack").touch()
    fakes.job(f'PYTHONPATH="$HOME/site:$PYTHONPATH" exec {python} -m fpvit "$@" {place}')
    workdir = tmp_path / 'it\'s a "run"'
    make = ["synthesize", "--shards", "--fingers=16", "--workers=1", "--out", tmp_path / "shards"]
    canvas = ["--canvas.window_px=256", "--canvas.size_px=64"]
    train = ["train", "--config", "tiny", "--data", tmp_path / "shards", "--workdir", workdir]

    fakes.launch(*CREATE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gcloud, "POLL_S", 1)
        done = fakes.launch(*POD, "--", *make, *canvas, "--then", *train, *flags(PLAIN_RUN))
    fakes.launch(*POD, "--delete")

    assert (workdir / "checkpoints/6").is_dir()
    assert load_model(workdir).canvas.size_px == 64
    assert done.out.strip() and "status 0" in done.err
    assert not list(workdir.glob(".fpvit-*"))
    assert fakes.cloud["tpu"] is None


@pytest.mark.slow
def test_a_dry_run_runs_nothing_and_prints_what_a_launch_runs(fakes, gcloud_program, awkward):
    line = [*CREATE, "--extra=--reserved", "--delete", "--", "fpvit", *awkward]
    printed = fakes.launch(line[0], "--dry-run", *line[1:]).out
    assert not fakes.calls()
    done = fakes.launch(*line)

    def distinct(calls):
        varying = r"\d{8}-\d{6}-\w{4}| \w{8}\.std\w+=\d+"
        return list(dict.fromkeys(re.sub(varying, "", "\0".join(call)) for call in calls))

    real = distinct(fakes.calls())
    (fakes.root / "bin/gcloud").write_text("#!/bin/bash\nprintf '%s\\0' gcloud \"$@\" $'\\n'")
    replayed = os.fsdecode(subprocess.check_output(["bash", "-c", printed])).split("\0\n\0")[:-1]
    planned = distinct(call.split("\0") for call in replayed)
    assert [call for call in planned if "fpvit_worker.py stop" not in call] == real
    assert {"--spot", "--reserved", "--runtime-version=tpu-ubuntu2204-base"} < {
        *fakes.calls("create")[0]
    }
    assert fakes.cloud["tpu"] is None and "still" not in done.err


def test_arguments_logs_and_status_arrive_and_nothing_is_created_or_deleted(fakes, awkward):
    fakes.existing()
    fakes.job(
        'echo "größe $WORKER" >&2; [ $WORKER = 1 ] || exit 143; seq 60000; printf end; exit 75'
    )
    done = fakes.launch(*POD, "--", *awkward, status=75)
    assert fakes.words(0) == fakes.words(1) == ["embed", "--distributed", *awkward[1:]]
    assert not list(fakes.root.parent.rglob("ran"))
    assert done.out.split() == [*map(str, range(1, 60001)), "end"]
    assert done.err.count("größe 0") == done.err.count("größe 1") == 1
    assert not fakes.calls("create") and not fakes.calls("delete")
    assert "is billed" in done.err and DELETE in done.err


def test_a_config_file_travels_and_a_url_is_installed(fakes, tmp_path):
    fakes.existing()
    fakes.job('cat "$4"')
    (tmp_path / "my config.py").write_text(text := "def get_config(): return {'seed': 5}\n")
    url = "git+https://git.invalid/fpvit@main"
    done = fakes.launch(*POD, "--package", url, *TRAIN[:3], "my config.py", *TRAIN[4:])
    assert done.out == 2 * text
    assert (fakes.root / "workers/1/installed").read_text() == f"fpvit[tpu] @ {url}"


@pytest.mark.slow
def test_a_detached_job_keeps_others_out_and_can_be_followed_stopped_and_deleted(fakes):
    assert DELETE in start_long_job(fakes).err
    assert "already" in fakes.launch(*POD, "--detach", *TRAIN).err
    refused = fakes.launch(*POD, "--delete", *TRAIN, "--config.seed=1", status=2)
    assert "is busy with" in refused.err and not fakes.calls("delete")
    assert fakes.starts(0) == fakes.starts(1) == 1

    fakes.launch(*POD, "--stop")
    assert fakes.launch(*POD, "--follow", "--delete", status=143).out == "saved\nsaved\n"
    assert fakes.cloud["tpu"] is None


def test_a_worker_refuses_a_second_job_that_got_past_the_first_look(fakes):
    start_long_job(fakes)
    for action in (["start", "other", "touch", "ran"], ["prepare", "touch ran"]):
        line = ["python3", "fpvit_worker.py", *action]
        assert subprocess.call(line, cwd=fakes.root / "workers/0") == 91
    assert not (fakes.root / "workers/0/ran").exists()


@pytest.mark.slow
def test_lost_answers_neither_repeat_a_step_nor_count_as_preemption(fakes):
    fakes.job("echo hello")
    fakes.on("queued-resources create", fail="after")
    fakes.on("worker.py start", fail="after")
    fakes.on(FOLLOWING, 2, fail="after")
    fakes.on("tpu-vm list", 2, fail="before")
    assert fakes.launch(*CREATE, "--recreate", 3, *TRAIN).out == "hello\nhello\n"
    assert (fakes.starts(), len(fakes.calls("create")), len(fakes.calls("delete"))) == (1, 1, 0)


@pytest.mark.parametrize("step", ["scp", FOLLOWING])
def test_unreachable_workers_are_never_deleted(fakes, step, monkeypatch):
    monkeypatch.setattr(tpu_vm, "UNATTENDED_TRIES", 2)
    fakes.existing(spot=True)
    fakes.on(step, 99, fail="before")
    done = fakes.launch(*CREATE, "--recreate", 3, "--delete", *TRAIN, status=2)
    assert "cannot be reached" in done.err and DELETE in done.err
    assert not fakes.calls("delete")


@pytest.mark.slow
@pytest.mark.parametrize("step", ["scp", "worker.py prepare", "worker.py start"])
def test_a_tpu_made_for_a_job_that_cannot_start_is_deleted_as_asked(fakes, step):
    fakes.on(step, 99, fail="before")
    assert "cannot be reached" in fakes.launch(*CREATE, "--delete", *TRAIN, status=2).err
    assert fakes.cloud["tpu"] is None


@pytest.mark.parametrize(
    ("step", "number", "fact"),
    [
        ("queued-resources create", signal.SIGINT, "billed from when it is granted"),
        ("scp", signal.SIGTERM, "still running"),
    ],
)
def test_an_interrupted_launch_says_what_is_billed(fakes, gcloud_program, step, number, fact):
    fakes.on(step, signal=number)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    try:
        done = fakes.launch(*CREATE, "--delete", *TRAIN, status=128 + number)
    finally:
        signal.signal(signal.SIGINT, before)
    assert fact in done.err and DELETE in done.err and not fakes.calls("delete")


@pytest.mark.slow
def test_a_preemption_that_the_job_hears_of_first_is_followed_by_a_new_tpu(fakes):
    fakes.job('[ $(wc -l < "$FAKES/starts$WORKER") = 2 ] || exit 143')
    fakes.on(FOLLOWING, tpu={"next": [{}, {}, PREEMPTED]})
    fakes.launch(*CREATE, *TRAIN)
    assert (fakes.starts(), len(fakes.calls("create")), len(fakes.calls("delete"))) == (2, 2, 1)


FIRST_TIME = '[ $(wc -l < "$FAKES/starts$WORKER") = 1 ] || exit 0; '
MAINTENANCE = {"next": [{}, {"node": "REPAIRING"}, {"node": "RESTARTING"}, {"node": "READY"}]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending",
    [
        pytest.param("exit 143", id="saved on SIGTERM"),
        pytest.param("kill -9 $PPID", id="rebooted without notice"),
        pytest.param("kill -9 $PPID; rm -rf ~/.fpvit ~/fpvit*", id="given a new disk"),
        pytest.param(f"[ $WORKER = 0 ] || exit 143; {UNTIL_STOPPED}", id="the other worker hangs"),
    ],
)
def test_a_job_is_restarted_on_its_tpu_after_maintenance(fakes, monkeypatch, ending):
    monkeypatch.setattr(tpu_vm, "STRAGGLER_POLLS", 2)
    fakes.job(FIRST_TIME + ending)
    fakes.on(FOLLOWING, tpu=MAINTENANCE)
    done = fakes.launch(*CREATE, "--recreate", 2, *TRAIN)
    assert "same TPU: 1 of at most 2" in done.err and fakes.starts(0) == fakes.starts(1) == 2
    assert (len(fakes.calls("create")), len(fakes.calls("delete"))) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("state", [{"node": "REPAIRING"}, {"health": "UNHEALTHY_MAINTENANCE"}])
def test_following_outlasts_a_long_maintenance(fakes, monkeypatch, state):
    monkeypatch.setattr(tpu_vm, "UNATTENDED_TRIES", 2)
    fakes.arrange(workers=1)
    fakes.existing()
    back = {"node": "READY", "health": "HEALTHY"}
    fakes.on(FOLLOWING, tpu=state | {"next": [{}, {}, {}, back]}, fail="before")
    assert fakes.launch(*POD, *TRAIN).err.count("Waiting for pod") == 1


@pytest.mark.slow
@pytest.mark.parametrize("most", [0, 2])
def test_restarts_are_bounded(fakes, most):
    fakes.arrange(workers=1)
    fakes.job("exit 143")
    fakes.launch(*CREATE, "--recreate", most, "--delete", *TRAIN, status=143)
    assert fakes.starts() == most + 1 and fakes.cloud["tpu"] is None


@pytest.mark.slow
def test_a_job_that_the_user_stops_while_the_launch_waits_is_not_restarted(fakes, monkeypatch):
    def stop_from_another_terminal(record):
        if record.getMessage().startswith("Waiting to see"):
            subprocess.run([sys.executable, "-m", "fpvit", "launch", *POD, "--stop"], check=True)
        return True

    monkeypatch.setattr(tpu_vm.log, "filters", [stop_from_another_terminal])
    fakes.arrange(workers=1)
    fakes.job("exit 143")
    fakes.launch(*CREATE, "--recreate", 2, *TRAIN, status=143)
    assert fakes.starts() == 1


@pytest.mark.parametrize("alpha", [True, False])
def test_autocheckpoint_is_requested_if_gcloud_can(fakes, alpha):
    fakes.arrange(alpha=alpha)
    done = fakes.launch(*CREATE)
    assert fakes.cloud["tpu"]["autocheckpoint"] == alpha != ("no Autocheckpoint" in done.err)


def test_a_refused_request_leaves_nothing_to_pay_for(fakes):
    fakes.on("queued-resources create", 2, fail="before")
    done = fakes.launch(*CREATE, status=2)
    assert "could not create" in done.err and DELETE not in done.err


@pytest.mark.parametrize("most", [0, 2])
def test_recreation_is_bounded(fakes, most):
    fakes.on("scp", 99, tpu=PREEMPTED)
    done = fakes.launch(*CREATE, "--recreate", most, *TRAIN, status=143)
    assert (len(fakes.calls("create")), len(fakes.calls("delete"))) == (most + 1, most)
    assert "keeps its name and quota" in done.err and DELETE in done.err


def test_a_tpu_that_its_owner_deletes_is_not_recreated(fakes):
    fakes.on("scp", tpu={"queue": "SUSPENDED", "node": None, "by": "USER"})
    fakes.launch(*CREATE, "--recreate", 2, *TRAIN, status=2)
    assert len(fakes.calls("create")) == 1


@pytest.mark.slow
def test_a_crash_is_not_retried_and_hanging_workers_are_stopped(fakes, monkeypatch):
    monkeypatch.setattr(tpu_vm, "STRAGGLER_POLLS", 2)
    fakes.job(f"[ $WORKER = 0 ] || exit 1; {UNTIL_STOPPED}")
    fakes.launch(*CREATE, "--recreate", 2, "--delete", *TRAIN, status=1)
    assert fakes.starts() == 1 and fakes.cloud["tpu"] is None


@pytest.mark.parametrize("delete", [[], ["--delete"]])
def test_a_failed_install_starts_nothing(fakes, delete):
    done = fakes.launch(*CREATE, *delete, "--package=https://x.invalid/broken", *TRAIN, status=2)
    assert "No solution found" in done.err and not fakes.starts()
    assert (fakes.cloud["tpu"] is None) == bool(delete) == (DELETE not in done.err)


@pytest.mark.parametrize(
    ("made", "verb"),
    [
        ({"queue": None}, ["tpu-vm", "delete", "pod"]),
        ({"request": "other"}, ["queued-resources", "delete", "other"]),
    ],
)
def test_a_tpu_made_by_hand_is_deleted_in_its_own_way(fakes, made, verb):
    fakes.existing(**made)
    fakes.launch(*POD, "--delete")
    assert [call[3:6] for call in fakes.calls("delete")] == [verb]


def test_a_failed_deletion_is_an_error(fakes):
    fakes.existing()
    fakes.on("delete", 99, fail="before")
    assert DELETE in fakes.launch(*POD, "--delete", status=2).err


@pytest.mark.slow
def test_disk_paths_must_be_on_every_worker(fakes, tmp_path):
    fakes.existing()
    absent = [*TRAIN[:5], tmp_path / "absent", *TRAIN[6:]]
    assert "Not every worker has" in fakes.launch(*POD, *absent, status=2).err
    own = [*TRAIN[:7], "/proc/self/cwd"]  # Another folder on each fake worker.
    assert "do not share" in fakes.launch(*POD, *own, status=2).err
    assert not fakes.starts()


def test_what_gcloud_knows_is_checked_before_anything_is_created(fakes, monkeypatch):
    def refusal(*words):
        return fakes.launch(*words, status=2).err

    assert "no TPU pod" in refusal(*POD, *TRAIN)
    assert "gs://b/missing cannot" in refusal(*CREATE, *TRAIN, "--init-from=gs://b/missing")
    (fakes.root / "agent").write_text("ssh-rsa OTHER")
    assert "ssh-add ~/.ssh/google_compute_engine" in refusal(*CREATE, *TRAIN)
    (fakes.root / "agent").unlink()
    fakes.existing(type="v4-32")
    assert "exists already, as a v4-32" in refusal(*CREATE, *TRAIN)
    assert "among 16 devices" in refusal(*POD, *TRAIN, "--config.batch_size=8")
    assert "one process's work" in refusal(*POD, "--", "info")
    fakes.on("list", 99, fail="before")
    assert "network is down" in refusal(*CREATE, *TRAIN)
    monkeypatch.setenv("PATH", "/nowhere")
    assert "gcloud is not on the PATH" in refusal(*CREATE, *TRAIN)
    assert not fakes.calls("create") and not fakes.calls("scp")


REPRODUCE = "-- reproduce --config paper --finetune gs://b/f --workdir gs://b/r"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{create} {train} --stpes 3", "unrecognized arguments: --stpes"),
        ("{create} {train} --config.total_stpes=3", "Did you mean 'total_steps'"),
        ("{create} {train} --canvas.size_px=3", "takes no --canvas"),
        ("{create} {train} --config absent.py", "no such config file"),
        ("{create} {train} --config.batch_size=12", "--config.batch_size=16"),
        ("{create} {train} --config.batch_size=8 --config.accumulation_steps=2", "size=16"),
        ("{create} {train} --config vit_cpu --config.accumulation_steps=32", "size=512"),
        ("{create} {train} --config.mesh.fsdp=3", "does not divide 8"),
        ("{create} {train} --workdir /mnt/run", "Give a gs:// path"),
        ("{create} {train} --dry-run", "Put it before --"),
        ("{create} {train} --process-id 0", "Leave out --coordinator"),
        ("{create} {reproduce} --config.own.vit.batch_size=9", "own.vit.batch_size=16"),
        ("{create} {reproduce} --init-from vit=weights", "weights is not in a bucket"),
        ("{create} {reproduce} --models vti", "Did you mean 'vit'"),
        ("{create} -- prepare gs://b/prints --out gs://b/data --beam", "one process's work"),
        ("{create} --accelerator-type v5e-16 {train}", "v5litepod-16"),
        ("{create} --accelerator-type v9-16 {train}", "--runtime-version"),
        ("{create} --accelerator-type v4-2x2x2 {train}", "gcloud calls v4-2x2x2 v4-16"),
        ("{create} --accelerator-type tpu7x-16 {train}", "Only GKE"),
        ("{create} --package absent.whl {train}", "neither a wheel"),
        ("{create} --detach --delete {train}", "Leave out --detach"),
        ("{create} --recreate -1 {train}", "at least 0"),
        ("{create} --delete", "needs a command"),
        ("{pod} --recreate 1 {train}", "needs --create"),
        ("{pod} --create {train}", "needs --accelerator-type"),
        ("{pod} {train} --data shards", "cannot see this machine's shards"),
        ("{pod} --delete {train} --workdir /mnt/run", "would erase it"),
        ("{pod} --stop {train}", "takes no command"),
        ("{pod} --name pod;x {train}", "--name must be"),
        ("{create} {train} --then", "Give the command to start after --then"),
        ("{create} {train} --then info", "one process's work"),
        ("{pod}", "Give a command"),
    ],
)
def test_a_mistake_is_found_before_any_tool_runs(fakes, line, message):
    parts = {"create": CREATE, "pod": POD, "train": TRAIN, "reproduce": [REPRODUCE]}
    words = line.format(**{name: " ".join(part) for name, part in parts.items()}).split()
    assert message in fakes.launch(*words, status=2).err
    assert not fakes.calls()
