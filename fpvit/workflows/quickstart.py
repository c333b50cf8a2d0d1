"""Runs the whole path on synthetic prints, in a few minutes on two cores."""

import logging
from pathlib import Path
from typing import Any

from flax import nnx

from fpvit.canvas.settings import CanvasSettings
from fpvit.data_prep.preparation import prepare
from fpvit.files.storage import StrPath, local_path, require_empty
from fpvit.models.bundle import Model, save_model
from fpvit.networks.runtime import Runtime
from fpvit.networks.table import build, from_training_config
from fpvit.synthesis.dataset import synthesize
from fpvit.training.config import load_config
from fpvit.training.run import train
from fpvit.workflows.evaluate import evaluate

_PRESET, _CANVAS = "vit_cpu", CanvasSettings()
_FINGERS = {"train": 100, "test": 30}
_IMPRESSIONS = 4
_SHORT_RUN = {"total_steps": 150, "checkpoint_every": 75, "log_every": 25}

_log = logging.getLogger(__name__)


def quickstart(out: StrPath, *, workers: int | None = None) -> dict[str, Any]:
    """Synthesises prints, prepares them, trains the recommended ViT briefly and evaluates it.

    Every stage resumes, so a second call goes on where the first one stopped.

    Args:
        out: An empty folder for the prints, the shards, the run and the report.
        workers: The number of processes. The default is as many as the cores and the job can use.

    Returns:
        The content of metrics.json, for the systems "run" and "untrained" on unseen fingers.
    """
    out = local_path(out)
    if not (out / "prints").is_dir():
        require_empty(out, "a quickstart")
    _log.info("1/4 Synthesising prints")
    for seed, (name, fingers) in enumerate(_FINGERS.items()):
        folder = out / "prints" / name
        synthesize(folder, fingers=fingers, impressions=_IMPRESSIONS, seed=seed, workers=workers)
    _log.info("2/4 Preparing shards")
    for name in _FINGERS:
        prepare(out / "prints" / name, out / "shards" / name, canvas=_CANVAS, workers=workers)
    _log.info("3/4 Training")
    train(_PRESET, out / "shards" / "train", out / "run", overrides=_SHORT_RUN)
    _log.info("4/4 Evaluating on %d other fingers", _FINGERS["test"])
    _save_untrained(out / "untrained")
    models = [out / "run", out / "untrained"]
    return evaluate(out / "shards" / "test", models=models, out=out / "report")


def _save_untrained(folder: Path) -> None:
    """Saves the network with random weights, as a baseline for the trained one."""
    config = load_config(_PRESET)
    network = build(from_training_config(config.model), _CANVAS, Runtime(), nnx.Rngs(config.seed))
    save_model(Model(network, _CANVAS, {"step": 0}), folder)
