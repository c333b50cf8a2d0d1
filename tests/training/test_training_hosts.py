"""Training as real processes: what must match one device, and how each failure ends."""

import shutil
import signal
import time

import jax
import numpy as np
import psutil
import pytest

import fpvit
from fpvit.inference.checkpoints import Checkpoints
from fpvit.inference.model import load_model, weights_of
from fpvit.inference.runs import read_metrics
from tests.processes import ended, finish, started, wait_until
from tests.support import PLAIN_RUN, flags, logged, saved_state

pytestmark = pytest.mark.slow

STEPS, EVERY = 24, 8
SETTINGS = PLAIN_RUN | {
    "total_steps": STEPS,
    "checkpoint_every": EVERY,
    "optimizer.learning_rate": 3e-4,
    "validation.keep_best": False,  # Each checkpoint then exports a model.
}
SPLIT = ["--config.mesh.fsdp=4"]
NO_SAVES = f"--config.checkpoint_every={STEPS}"  # This leaves time to stop a host between two.


@pytest.fixture(scope="module")
def train(shards):
    return ["train", "--config", "tiny", "--data", shards.path, *flags(SETTINGS), "--workdir"]


@pytest.fixture(scope="module")
def alone(train, tmp_path_factory):
    """An unbroken run on one device."""
    workdir = tmp_path_factory.mktemp("alone")
    finish(*train, workdir, hosts=1, devices=1)
    return workdir


@pytest.fixture(scope="module")
def together(train, tmp_path_factory):
    """The same on two hosts of two devices, with the weights split over all four."""
    workdir = tmp_path_factory.mktemp("together")
    (out, err), other = finish(*train, workdir, *SPLIT)
    assert "4 cpu device(s) on 2 hosts, weights split over 4" in err
    assert "parameters" in out
    assert other == ("", ""), "one host speaks"
    return workdir


@pytest.fixture(scope="module", autouse=True)
def kept_waiting(train, together, tmp_path_factory):
    """Starts two hosts, of which one first works alone for 40 s. The other tests run meanwhile."""
    workdir = cut_back(together, tmp_path_factory.mktemp("waiting") / "run")
    own = {0: {"slow_at": "fpvit.training.job.Job.claim"}}
    with started(*train, workdir, *SPLIT, "--peer-timeout", 10, own=own) as hosts:
        yield hosts, workdir


def latest(workdir):
    return Checkpoints.latest_in(workdir / "checkpoints")


def past(workdir, step):
    return lambda: len(read_metrics(workdir)) > step


def assert_alike(workdir, reference):
    ours, theirs = read_metrics(workdir), read_metrics(reference)
    assert [entry["step"] for entry in ours] == list(range(STEPS + 1))
    for name in ("loss", "accuracy", "gradient_norm", "validation_eer"):
        values = [[entry[name] for entry in log if name in entry] for log in (ours, theirs)]
        np.testing.assert_allclose(*values, rtol=1e-3, err_msg=name)
    weights = [weights_of(load_model(run).network) for run in (workdir, reference)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-3), *weights)


def assert_identical(workdir, reference):
    states = [saved_state(run, STEPS) for run in (workdir, reference)]
    jax.tree.map(np.testing.assert_array_equal, *states)
    assert logged(workdir) == logged(reference)
    assert (workdir / "model/model.json").read_text() == (
        reference / "model/model.json"
    ).read_text()


def cut_back(run, folder):
    """A copy that has reached its first checkpoint only."""
    return shutil.copytree(run, folder, ignore=shutil.ignore_patterns(str(2 * EVERY), str(STEPS)))


def test_two_hosts_match_one_device(together, alone):
    assert_alike(together, alone)
    assert len(list((together / "tensorboard").iterdir())) == 1


def test_two_hosts_sweep_past_a_divergence_and_share_the_validation_prints(
    shards, prints, tmp_path
):
    settings = {key: value for key, value in SETTINGS.items() if "learning_rate" not in key}
    line = ["train", "--config", "tiny", "--data", shards.path, *flags(settings), *SPLIT]
    line += ["--sweep=optimizer.learning_rate=1e30,3e-4", "--validate", prints, "--show-batch"]
    (out, _), other = finish(*line, "--workdir", tmp_path)
    assert [row.split()[1] for row in out.splitlines()] == ["State", "diverged", "finished"]
    assert other == ("", ""), "one host speaks"
    run = tmp_path / "optimizer.learning_rate=0.0003"
    expected = fpvit.explore(shards.path, run).metrics()["eer"]
    assert read_metrics(run)[-1]["validation_eer/prints"] == pytest.approx(expected)
    assert (run / "batch/batch.png").exists()


def test_sigterm_to_one_host_saves_and_the_run_goes_on_with_other_devices(train, alone, tmp_path):
    with started(*train, tmp_path, *SPLIT) as hosts:
        wait_until(past(tmp_path, 2), hosts)
        hosts[1].send(signal.SIGTERM)
        ended(hosts, 143, "stopped by SIGTERM after saving step")
        step = latest(tmp_path)
        assert all(f"saving step {step}." in host.stderr for host in hosts)
    assert 2 <= step == read_metrics(tmp_path)[-1]["step"] < STEPS
    assert saved_state(tmp_path, step)["step"] == step
    ((_, err),) = finish(*train, tmp_path, hosts=1, devices=1)
    assert f"Resuming after step {step} " in err
    assert_alike(tmp_path, alone)


def test_sigterm_to_a_lone_process(train, alone, tmp_path):
    with started(*train, tmp_path, hosts=1, devices=1) as hosts:
        wait_until(past(tmp_path, 2), hosts)
        hosts[0].send(signal.SIGTERM)
        ended(hosts, 143, "stopped by SIGTERM after saving step")
    assert 2 <= latest(tmp_path) == read_metrics(tmp_path)[-1]["step"] < STEPS
    finish(*train, tmp_path, hosts=1, devices=1)
    assert_identical(tmp_path, alone)


def test_sigkill_between_saves_and_during_a_save(train, together, tmp_path):
    rng, line = np.random.default_rng(0), [*train, tmp_path, *SPLIT]

    def saving():
        return any(tmp_path.glob(f"checkpoints/{2 * EVERY}.orbax-checkpoint-tmp*"))

    # The first kill comes about when the first save begins, and the second after it.
    for ready in (past(tmp_path, EVERY), past(tmp_path, EVERY + 3), saving):
        with started(*line) as hosts:
            wait_until(lambda: "Training" in hosts[0].stderr, hosts)
            wait_until(ready, hosts)
            time.sleep(rng.uniform(0, 0.02))
    assert saving()
    assert latest(tmp_path) == EVERY
    finish(*line)
    assert_identical(tmp_path, together)


def test_one_devices_checkpoint_goes_on_over_four_hosts(train, alone, tmp_path):
    workdir = cut_back(alone, tmp_path / "run")
    changes = flags({"mesh.fsdp": 2, "accumulation_steps": 2, "remat": True})
    finish(*train, workdir, *changes, hosts=4, devices=1)
    assert_alike(workdir, alone)


@pytest.mark.parametrize(
    ("victim", "blow", "message"),
    [
        (1, signal.SIGKILL, "The last checkpoint is intact"),
        # As when a machine drops off the network, with its connections left open.
        (1, signal.SIGSTOP, "host 1 has not answered"),
        (0, signal.SIGSTOP, "coordinator has not answered"),
    ],
)
def test_a_host_that_vanishes_ends_the_others(victim, blow, message, train, together, tmp_path):
    workdir = cut_back(together, tmp_path / "run")
    with started(*train, workdir, *SPLIT, NO_SAVES, "--peer-timeout", 6) as hosts:
        wait_until(lambda: EVERY + 2 < len(read_metrics(workdir)) < STEPS, hosts)
        hosts[victim].send(blow)
        since = time.monotonic()
        ended([hosts[1 - victim]], 143, message)
        assert time.monotonic() - since < 40
    assert saved_state(workdir, latest(workdir))["step"] == EVERY


def test_jax_itself_ends_the_others_when_the_coordinator_dies(train, together, tmp_path):
    workdir = cut_back(together, tmp_path / "run")
    with started(*train, workdir, *SPLIT, NO_SAVES) as hosts:
        wait_until(lambda: EVERY + 2 < len(read_metrics(workdir)) < STEPS, hosts)
        hosts[0].send(signal.SIGKILL)
        ended(hosts[1:], -signal.SIGABRT, "another task died")
    assert saved_state(workdir, latest(workdir))["step"] == EVERY


def test_a_host_that_never_comes(train, tmp_path):
    line = [*train, tmp_path, "--peer-timeout", 5]
    with started(*line, absent=[0]) as first, started(*line, absent=[1]) as second:
        ended([*first, *second], 143, "Not all hosts joined at 127.0.0.1:")
    assert not any(tmp_path.iterdir())


def test_a_workdir_that_is_not_shared(train, tmp_path):
    own = {index: {"cwd": tmp_path / str(index)} for index in range(2)}
    for changes in own.values():
        changes["cwd"].mkdir()
    with started(*train, "run", own=own) as hosts:
        ended(hosts, 2, "Host 1 does not see what host 0 writes")
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize(
    ("for_all", "for_one", "message"),
    [
        (["--config.batch_size=6"], [], "batch_size=6 does not divide among 4 devices"),
        (["--config.seed=1"], [], "holds a run with seed=0 (now 1)"),
        ([], ["--config.log_every=2"], "Hosts 0 and 1 differ in log_every"),
        ([], ["--data", "absent"], "error on host 1: absent holds no prepared shards"),
    ],
)
def test_a_mistake_ends_every_host(for_all, for_one, message, train, together, tmp_path):
    workdir = cut_back(together, tmp_path / "run")
    before = {file: file.read_bytes() for file in workdir.rglob("*") if file.is_file()}
    with started(*train, workdir, *for_all, own={1: {"arguments": for_one}}) as hosts:
        ended(hosts, 2, message)
    assert before == {file: file.read_bytes() for file in workdir.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("hosts", "victim", "moment"),
    [
        (2, 1, "inference.checkpoints.Checkpoints.save"),
        (2, 0, "inference.checkpoints.Checkpoints.save"),
        (1, 0, "inference.checkpoints.Checkpoints.save"),
        (2, 0, "training.loop.save_model"),
    ],
)
def test_a_full_disk(hosts, victim, moment, train, together, tmp_path):
    workdir = cut_back(together, tmp_path / "run")
    line = [*train, workdir, *SPLIT * (hosts > 1), "--config.keep_checkpoints=1"]
    own = {victim: {"full_from": f"fpvit.{moment}"}}
    with started(*line, hosts=hosts, own=own) as running:
        ended(running, 2, "If the disk is full")
    assert latest(workdir) == EVERY
    jax.tree.map(
        np.testing.assert_array_equal, *(saved_state(run, EVERY) for run in (workdir, together))
    )
    load_model(workdir)


def test_hosts_agree_on_timed_saves_and_workers_outlast_sigterm(train, together, tmp_path):
    line = [*train, tmp_path, *SPLIT, "--config.input.workers=1", "--config.input.cache=none"]
    with started(*line, "--config.checkpoint_minutes=0.0005") as hosts:
        wait_until(lambda: (latest(tmp_path) or 0) % EVERY, hosts)
        for host in hosts:
            (worker,) = psutil.Process(host.process.pid).children()
            worker.terminate()
            host.send(signal.SIGTERM)
        ended(hosts, 143, "stopped by SIGTERM after saving step")
    finish(*line, "--config.checkpoint_minutes=0.01")
    assert_identical(tmp_path, together)


def test_the_others_wait_while_one_host_works_alone(kept_waiting, together):
    """The wait is longer than --peer-timeout, and than the 30 s after which a collective fails."""
    hosts, workdir = kept_waiting
    ended(hosts, 0)
    assert_identical(workdir, together)
