"""Runs the notebooks in an environment with Colab's packages, which .ci/colab makes.

fpvit is not installed there at the start: each notebook installs it with its own first cell. So
this file imports nothing of fpvit, runs with --noconftest, and keeps its tests in order.
"""

import importlib.metadata
import json
import os
import shutil
import socket
import zipfile
from pathlib import Path

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError, DeadKernelError

from tests.notebooks.running import FAKE_COLAB, execute, filled_in

WHEEL = os.environ.get("FPVIT_COLAB_WHEEL")
pytestmark = pytest.mark.skipif(not WHEEL, reason="needs Colab's packages: run .ci/colab")

TESTS = Path(__file__).parents[1]
LISTED = (TESTS.parent / ".ci/colab-requirements.txt").read_text().splitlines()
COLAB = dict(line.split("==") for line in LISTED if not line.startswith("#"))
# Colab's kernel has imported these before the first cell runs.
START = """
import google.auth, google.colab.drive, google.protobuf, matplotlib.pyplot, numpy, PIL.Image
google.colab.drive.withdraw_locks_and_links()
"""
END = """
import sys, fpvit
from etils.epath import gpath
assert "site-packages" in fpvit.__file__
assert "tensorflow" not in sys.modules, "TensorFlow could claim the GPU's memory"
assert not gpath._is_tf_installed(), "TFDS and Orbax would load TensorFlow to reach a bucket"
"""
# The runtime is lost, with its worker processes, just before the sixth step's checkpoint is whole.
DISCONNECT = """
import os, signal, sys
def disconnect(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("run/checkpoints/6"):
        os.killpg(os.getpid(), signal.SIGKILL)
sys.addaudithook(disconnect)
"""
SMALL = {"batch_size": 8, "model.width": 24, "model.depth": 1}
SMALL |= {"model.heads": 2, "model.mlp_width": 32, "model.code_width": 64}


class Account:
    """Holds what outlives a runtime: the user's Drive, buckets and browser."""

    def __init__(self, home):
        self.home, self.train = home, home / "drive/MyDrive/fpvit/train/vit_cpu"
        self.content = home / "content"  # The working directory, at one path in every runtime.
        self.environment = os.environ | {
            "FAKE_COLAB": str(home),
            "FAKE_BUCKETS": str(home / "buckets"),
            "PYTHONPATH": os.pathsep.join([str(FAKE_COLAB), str(TESTS / "fake_cloud")]),
            "TMPDIR": str(self.content / "tmp"),
            "JAX_PLATFORMS": "cpu",
            "JAX_COMPILATION_CACHE_DIR": str(home / "compiled"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "XLA_FLAGS": "--xla_backend_optimization_level=1",
            "OMP_NUM_THREADS": "1",
        }

    def run_all(self, name, prelude="", **fields):
        """Runs a notebook in a new runtime, whose disk has nothing from the last one."""
        if self.content.exists():
            self.content.rename(self.home / f"past-{len(list(self.home.glob('past-*')))}")
        (self.content / "tmp").mkdir(parents=True)
        (self.home / "colab-calls.txt").write_text("")
        notebook = filled_in(name, **{"SOURCE": WHEEL} | fields)
        first, last = map(nbformat.v4.new_code_cell, (START + prelude, END))
        notebook.cells = [first, *notebook.cells, last]
        return execute(notebook, self.content, self.environment)

    @property
    def calls(self):
        return (self.home / "colab-calls.txt").read_text().splitlines()

    @property
    def tuned(self):
        (run,) = self.home.glob("drive/MyDrive/fpvit/tuning/*/run")
        return run

    def choose_uploads(self, files):
        shutil.rmtree(self.home / "to-upload", ignore_errors=True)
        (self.home / "to-upload").mkdir()
        for file in files:
            shutil.copy(file, self.home / "to-upload")


@pytest.fixture(scope="module")
def account(tmp_path_factory):
    return Account(tmp_path_factory.mktemp("account"))


@pytest.fixture(scope="module")
def prints():
    """The script has made 8 fingers x 3 impressions, named FINGER_IMPRESSION.png."""
    return sorted(Path(os.environ["FPVIT_COLAB_PRINTS"]).glob("*.png"))


def replaced():
    return {name for name, version in COLAB.items() if importlib.metadata.version(name) != version}


def logged_losses(workdir):
    entries = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return {entry["step"]: entry["loss"] for entry in entries if "loss" in entry}


def test_a_user_who_sets_nothing_is_told_what_to_set(account):
    assert not replaced()
    with pytest.raises(CellExecutionError) as raised:
        account.run_all("1_match", SOURCE="")
    assert raised.value.evalue.startswith("fpvit is not installed. Set SOURCE in this cell")


def test_install_and_match_uploaded_prints_without_a_restart(account, prints):
    account.choose_uploads(prints[:5])
    shown = account.run_all("1_match", PRINTS="upload")
    assert replaced() == {"flax"}
    assert (shown.pictures, shown.explorers, account.calls) == (3, 1, ["upload"])
    assert shown.text.index("match=True") < shown.text.index("match=False")
    assert "000001_2 is first finger" in shown.text
    assert "000003_1 is nobody here" in shown.text
    assert "Scored 5 prints." in shown.text


def test_training_on_an_uploaded_zip_resumes_from_drive_after_a_disconnect(
    account, prints, tmp_path
):
    with zipfile.ZipFile(tmp_path / "mine.zip", "w") as archive:
        for file in prints:
            archive.write(file, f"mine/{file.name.replace('_', '/')}")
    account.choose_uploads([tmp_path / "mine.zip"])
    fields = {"MODEL": "", "CONFIG": "vit_cpu", "PRINTS": "upload", "STEPS": 8, "OVERRIDES": SMALL}
    with pytest.raises(DeadKernelError):
        account.run_all("2_train", DISCONNECT, **fields)
    assert account.calls[:3] == ["mount", "upload", "flush"]
    run = account.train / "run"
    before = logged_losses(run)

    # Drive had not uploaded all of step 4, it keeps other times, and the lock is another host's.
    max((run / "checkpoints/4").rglob("d/*"), key=lambda file: file.stat().st_size).unlink()
    for file in account.train.rglob("*"):
        os.utime(file, (1e9, 1e9))
    lock = (run / ".lock").read_text()
    (run / ".lock").write_text(lock.replace(socket.gethostname(), "the-last-runtime"))

    shown = account.run_all("2_train", **fields)
    assert "upload" not in account.calls
    assert account.calls[-2:] == ["flush", "mount"]
    assert "only a part of checkpoint 4" in shown.text
    assert "Resuming after step 2 of 8" in shown.text
    after = logged_losses(run)
    assert list(after) == list(range(1, 9))
    assert [after[step] for step in range(1, 6)] == [before[step] for step in range(1, 6)]
    assert (shown.pictures, shown.explorers) == (1, 1)
    assert any((account.content / "demo/stage").rglob("*array_record*"))


def test_fine_tune_the_pretrained_model_and_compare_it_with_the_run(account):
    fields = {"FOLDER": "drive/MyDrive/fpvit/tuning", "FINGERS": 8, "STEPS": 2}
    shown = account.run_all("2_train", OVERRIDES={"batch_size": 8}, **fields)
    assert shown.explorers == 1 and "run minus" in shown.text
    tuned = json.loads((account.tuned / "model/model.json").read_text())
    assert tuned["training"]["data"] == "synthetic seed 9" and tuned["training"]["before"]
    assert tuned["architecture"]["name"] == "vit"


def test_explore_a_run_in_a_bucket_beside_one_on_drive(account, prints):
    shutil.copytree(account.train / "run", account.home / "buckets/my-bucket/run")
    account.choose_uploads(prints[:12])
    fields = {"MODEL": "gs://my-bucket/run", "OTHER": account.tuned.relative_to(account.home)}
    shown = account.run_all("3_explore", DATA="upload", FINGERS=4, **fields)
    assert account.calls == ["sign in", "mount", "upload"]
    assert (shown.pictures, shown.explorers) == (1, 2)
    assert "on 12 prints; 0 failed" in shown.text
    for title in ("95% interval", "ZeroFMR", "Paired differences", "Config keys that differ"):
        assert title in shown.text
    for title in ("clean against varied", "Impostors from the same person", r"\toprule"):
        assert title in shown.text


def test_export_a_checkpoint_on_drive_and_download_it(account):
    """The onnx extra installs an older Orbax than the one that wrote this checkpoint."""
    shown = account.run_all("4_export", MODEL="drive/MyDrive/fpvit/train/vit_cpu/run/checkpoints/8")
    assert replaced() == {"absl-py", "flax", "orbax-checkpoint"}
    assert account.calls == ["mount", "download"]
    assert shown.text.count("cosines with the live model: [1. 1. 1. 1.]") == 2
    assert "('cpu', 'cuda', 'tpu')" in shown.text
    (archive,) = (account.home / "downloads").iterdir()
    wanted = {"bundle/model.json", "model.onnx", "model.onnx.golden.npz", "model.stablehlo"}
    wanted |= {"model.stablehlo.golden.npz", "model.tflite"}
    assert wanted <= set(zipfile.ZipFile(archive).namelist())
