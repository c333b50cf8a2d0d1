"""Sets a training run up: resumed if it can be, else from given weights, else from scratch."""

import contextlib
import functools
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh
from ml_collections import ConfigDict

from fpvit.canvas.settings import CanvasSettings
from fpvit.data.batches import Batches
from fpvit.data.folds import FOLDS, FoldSettings, write_folds
from fpvit.data.shards import Shards
from fpvit.models.bundle import IN_WORKDIR
from fpvit.parallel.mesh import make_mesh
from fpvit.storage import StrPath, exclusive, local_path
from fpvit.training import workdir as run_folder
from fpvit.training.checkpoints import Checkpoints
from fpvit.training.config import load_config
from fpvit.training.initial import initial_weights, origin_of
from fpvit.training.logs import Logs
from fpvit.training.loop import Loop
from fpvit.training.plan import make_plan
from fpvit.training.step import Trainer

_log = logging.getLogger(__name__)


def train(
    config: StrPath | ConfigDict,
    data: StrPath,
    workdir: StrPath,
    *,
    overrides: Mapping[str, Any] | None = None,
    init_from: StrPath | None = None,
    fold: int | None = None,
) -> Path:
    """Trains on prepared shards, or resumes the run in `workdir`. Returns the model's folder.

    That model has the weights of the checkpoint with the lowest validation EER, unless
    `validation.keep_best` is off. With `fold`, the run never sees that fold's test subjects.
    """
    config, shards, workdir = load_config(config, overrides), Shards(data), local_path(workdir)
    plan = make_plan(config, shards.labels, list(shards.failed), fold)
    total_steps = plan.total_steps
    settings = json.dumps(config.to_dict())
    trainer = _trainer(settings, shards.settings, plan.classes, total_steps, make_mesh())
    form = (trainer.parts, trainer.loss.in_pairs, config.most_minutiae)
    batches = Batches(shards, plan.used, config.batch_size, config.seed, *form)
    parent = None if init_from is None else origin_of(init_from)

    run_folder.require_run_or_empty(workdir)
    with exclusive(workdir), contextlib.ExitStack() as stack:
        resumed_at = Checkpoints.latest_in(workdir / run_folder.CHECKPOINTS)
        start_from, before = None, None
        if resumed_at is not None:
            run_folder.require_same_run(workdir, config, shards, parent, fold)
            run = run_folder.read_run(workdir)
            parent, before = run["init_from"], run["before"]
        else:
            run_folder.require_no_model_to_lose(workdir, config, shards, parent, fold)
        if resumed_at is None and init_from is not None:
            start_from, before = initial_weights(
                init_from, trainer.architecture, shards.settings, shards.path
            )
        run_folder.write_run(workdir, config, shards, parent, before, fold)
        if plan.folds:
            write_folds(workdir / FOLDS, FoldSettings(**config.folds), plan.folds)
        checkpoints = Checkpoints(workdir / run_folder.CHECKPOINTS, config.keep_checkpoints)
        stack.callback(checkpoints.close)
        if resumed_at is None:
            state = trainer.new_state(start_from)
        else:
            state = checkpoints.restore(trainer.abstract_state())
            _log.info("Resuming after step %d of %d.", resumed_at, total_steps)
        counts = trainer.parameters, len(plan.used), plan.fingers, len(plan.held_out)
        _log.info(
            "Training %s parameters on %s prints of %s fingers, %s held out; %d %s device(s), %s.",
            *(f"{count:,}" for count in counts),
            trainer.mesh.size,
            trainer.mesh.devices.flat[0].platform,
            trainer.runtime.dtype,
        )
        logs = stack.enter_context(contextlib.closing(Logs(workdir, resumed_at)))
        origin = {
            "data": shards.document["source"],
            "data_identity": shards.identity,
            "fold": fold,
            "prints": len(plan.used),
            "fingers": plan.fingers,
            "minutiae_from": shards.document["minutiae_from"],
            "total_steps": total_steps,
            "config_identity": run_folder.config_identity(config),
            "before": before,
        }
        stream = stack.enter_context(batches.stream(resumed_at or 0, total_steps, trainer.mesh))
        Loop(config, trainer, shards, plan.held_out, workdir, checkpoints, logs, origin).run(
            state, stream
        )
    return workdir / IN_WORKDIR


@functools.lru_cache(maxsize=1)
def _trainer(
    config: str, canvas: CanvasSettings, classes: int, total_steps: int, mesh: Mesh
) -> Trainer:
    """Folds that are run one after another compile once."""
    return Trainer(ConfigDict(json.loads(config)), canvas, classes, total_steps, mesh)
