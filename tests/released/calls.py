"""Calls of every command of the release, and the settings of the stored runs.

make.py ran these calls with the release and recorded the keys of the JSON that they gave.
"""

import json
import os
import shlex
import shutil
from pathlib import Path
from unittest import mock

import numpy as np

from .interface import keys_of, run_command

DATA = Path(__file__).resolve().with_name("data")

_WARPS = "rotation_deg shift_px scale distortion_px lost_core_chance crop_chance"
_OTHERS = "drop_minutiae jitter_px reshape_fingers"
PLAIN = {f"augmentation.{key}": 0 for key in f"{_WARPS} {_OTHERS}".split()}
_SHORT = {"total_steps": 4, "batch_size": 8, "log_every": 1, "checkpoint_every": 2}
_TOKENS = {"model.width": 8, "model.depth": 1, "model.heads": 2, "model.mlp_width": 8}
_TOKENS |= {"model.token_width": 4}
_CNN = {"model.width": 8, "model.stages": "1,1,1,1", "model.channels": 2, "model.map_px": 8}
# The preset, the overrides and the fold of each stored run.
RUNS = {
    "resnet_run": (
        "resnet50",
        _SHORT | PLAIN | _CNN | {"model.bottleneck": False}
        | {"folds.count": 3, "folds.test_share": 0.25, "folds.validation_share": 0.25},
        1,
    ),
    "pairs_run": ("minutiae_net", _SHORT | _TOKENS | {"validation.share": 0}, None),
}  # fmt: skip
DEEPPRINT = _SHORT | PLAIN | _CNN | {"total_steps": 2, "validation.share": 0}

_MEMBER = _TOKENS | PLAIN | {"total_steps": 1, "batch_size": 8, "validation.share": 0}
_MEMBER |= {"optimizer.kind": "adamw"}
RECIPE = {f"{m}.train.{k}": v for m in ("vit", "minutiae_net") for k, v in _MEMBER.items()}
RECIPE |= {"synthetic.fingers": 2}

REPRODUCTION = {
    **{f"train.{key}": 0 for key in PLAIN},
    **{f"models.vit.{key}": 8 for key in ("width", "mlp_width")},
    **{f"{s}.{p}_share": 0.25 for s in ("pretrain", "finetune") for p in ("test", "validation")},
    "models.vit.depth": 1,
    "synthetic.fingers": 8,
    "synthetic.impressions": 2,
    "pretrain.total_steps": 2,
    "finetune.total_steps": 2,
    "finetune.folds": 4,
    "train.batch_size": 8,
    "train.optimizer.kind": "adamw",
    "train.loss.kind": "softmax",
    "report.fars": "0.1",
    "report.saliency_prints": 1,
}


def settings(overrides):
    return " ".join(f"--config.{key}={value}" for key, value in overrides.items())


_A, _B = "prints/000001_1.png", "prints/000001_2.png"
_OWN = "--ppi 500 --minutiae minutiae/iso --minutiae-format iso"
_LISTED = r"--layout pattern --pattern '(?P<finger>\d+)_\d' --errata errata.csv"
_MODEL = "--model calibrated"
_TRAIN = "train --config tiny --data gs://b/shards --workdir gs://b/run"
_TPU = "launch tpu-vm --name n --zone us-east5-b --project p --dry-run"
# Each entry is some command lines, and the files whose keys are promised. "-" is the last output.
COMMANDS = {
    "compare": (
        [
            f"compare {_A} {_B}",
            f"compare {_A} {_B} --model v1 --minutiae-only {_OWN}",
            f"compare {_A} {_B} --rerank --far 0.01 --json",
        ],
        ["-"],
    ),
    "score": (
        [
            f"score prints {_MODEL} --out a.csv --rerank --workers 1",
            f"score prints --out b.csv --minutiae-only {_OWN} --workers 1",
        ],
        ["a.csv", "b.csv"],
    ),
    "embed": ([f"embed prints --model v1 --out a.npz {_OWN} --workers 1"], ["a.npz"]),
    "gallery": (
        [
            f"enroll a.db {_A} --id ann {_MODEL} {_OWN} --workers 1",
            "enroll a.db prints/000002_1.png",
            "remove a.db 000002_1",
            "info a.db --ids",
            f"search a.db {_B} --threshold 0.5 {_MODEL} {_OWN} --workers 1",
            f"search a.db {_B} --top 1 --rerank --shortlist 2 --fpir 0.05 --json",
        ],
        ["-"],
    ),
    "export": (
        [
            "export --model v1 --format bundle --member 2 --out member",
            "export --model resnet_run/checkpoints/2 --format bundle --out step",
            "export --model reproduction/runs/vit/fold0 --format stablehlo --out a.stablehlo",
        ],
        ["member/model.json", "step/export.json", "a.stablehlo.json"],
    ),
    "minutiae": ([f"minutiae {_A} --out a --format xyt-m1 --overlay {_OWN} --workers 1"], []),
    "evaluate": (
        [
            f"evaluate prints {_MODEL} --scores scores.csv --fuse --out a --seed 1 --save-matrix",
            f"evaluate prints --rerank --out b {_LISTED} {_OWN} --workers 1",
            "evaluate prints --minutiae-only --out c --workers 1",
            "evaluate shards --model resnet_run --test-of resnet_run --out d",
            f"evaluate prints {_MODEL} --scores scores.csv --fuse --fit shards "
            "--fit-scores shards.csv --out e --workers 1",
        ],
        [*(f"{out}/metrics.json" for out in "abcde"), "a/matrices/prints.json"],
    ),
    "explain": ([f"explain {_A} {_MODEL} --out a {_OWN}"], ["a/explanation.json"]),
    "calibrate": (["calibrate shards --model pairs_run --out a --workers 1"], ["a/model.json"]),
    "fuse": (
        [
            "fuse --model pairs_run --model resnet_run --weight 1 --weight 2 --out a",
            "fuse --model pairs_run --model resnet_run --fit shards --out b --workers 1",
        ],
        ["a/model.json", "b/model.json"],
    ),
    "synthesize": (
        ["synthesize --fingers 1 --impressions 1 --out a --seed 2 --wear 0.5 --truth --workers 1"],
        ["a/synthesis.json"],
    ),
    "prepare": (
        [f"prepare prints --out a {_LISTED} {_OWN} --canvas.size_px=64 --workers 1"],
        ["a/fpvit.json", "a/labels.jsonl"],
    ),
    "train": (
        [
            "train --config tiny --config.model.name=minutiae_net --config.loss.kind=pairs "
            "--data shards --workdir a --init-from pairs_run "
            f"--stage staged {settings(RUNS['pairs_run'][1])}"
        ],
        ["a/run.json", "a/metrics.jsonl", "a/model/model.json"],
    ),
    "dry runs": (
        [
            "train --config resnet50 --data shards --workdir a --fold 1 --profile --dry-run "
            + settings(RUNS["resnet_run"][1]),
            "reproduce --config small --finetune shards --workdir b --models vit --folds 0 "
            f"--show-prints --minutes 5 --stage c --dry-run {settings(REPRODUCTION)}",
        ],
        [],
    ),
    "info": (
        ["--version", "info", "info v1", f"info {_A} {_OWN}", f"info prints {_LISTED}"],
        [],
    ),
    "launch": (
        [
            f"{_TPU} --create --accelerator-type v6e-16 --runtime-version v2-alpha-tpuv6e --spot "
            f"--recreate 1 --delete --extra=--a=b -- {_TRAIN} --init-from v1 "
            "--config.model.width=128 --config.model.depth=3 --config.model.mlp_width=256 "
            "--config.model.border_px=32",
            f"{_TPU} --detach --package git+https://localhost/fpvit -- {_TRAIN}",
            f"{_TPU} --follow",
            f"{_TPU} --stop",
            "launch gke --name n --zone us-east5-b --project p --cluster c --image i --dry-run "
            f"--accelerator-type v6e-16 --max-restarts 1 --extra=--a=b -- {_TRAIN}",
            "launch slurm --name n --time 60 --nodes 2 --gpus-per-node 1 --extra=--a=b --dry-run "
            "-- train --config tiny --data shards --workdir run",
        ],
        [],
    ),
}  # fmt: skip


def copy_data(folder):
    """Copies the stored files to a folder in which commands may change them."""
    shutil.copytree(DATA, folder, dirs_exist_ok=True)
    (folder / "errata.csv").write_text("name,finger\n000003_2,000003\n")


def keys_given_by(name):
    """Runs one entry of COMMANDS in the working directory, and returns the keys of its outputs."""
    lines, files = COMMANDS[name]
    with mock.patch.dict(os.environ, PATH=f"{_fake_tools()}{os.pathsep}{os.environ['PATH']}"):
        for line in lines:
            status, output = run_command(*shlex.split(line))
            assert status == 0 and output, line
    return {file: sorted(keys_of(_content(file, output))) for file in files}


def _fake_tools():
    """Makes stand-ins for the launchers' tools, which fail. A dry run must not call them."""
    folder = Path("fake_tools").resolve()
    folder.mkdir()
    for name in ("gcloud", "xpk", "sbatch"):
        (folder / name).write_text("#!/bin/sh\nexit 1\n")
        (folder / name).chmod(0o755)
    return folder


def _content(file, output):
    if file == "-":
        return json.loads(output)
    if file.endswith(".npz"):
        with np.load(file) as arrays:
            return dict.fromkeys(arrays)
    text = Path(file).read_text()
    if file.endswith(".csv"):
        return dict.fromkeys(text.splitlines()[0].split(","))
    return list(map(json.loads, text.splitlines())) if file.endswith("l") else json.loads(text)
