"""Sets a training run up: resumed if it can be, else from given weights, else from scratch."""

import contextlib
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from fpvit.data.batches import Batches, finger_classes
from fpvit.data.shards import Shards
from fpvit.data.splits import hold_out
from fpvit.models.bundle import IN_WORKDIR, model_path
from fpvit.models.network import count_parameters
from fpvit.parallel.mesh import make_mesh
from fpvit.storage import StrPath, exclusive, local_path
from fpvit.training import workdir as run_folder
from fpvit.training.checkpoints import Checkpoints
from fpvit.training.config import load_config
from fpvit.training.initial import initial_network
from fpvit.training.logs import Logs
from fpvit.training.loop import Loop
from fpvit.training.step import Trainer

_log = logging.getLogger(__name__)


def train(
    config: StrPath | ConfigDict,
    data: StrPath,
    workdir: StrPath,
    *,
    overrides: Mapping[str, Any] | None = None,
    init_from: StrPath | None = None,
) -> Path:
    """Trains on prepared shards, or resumes the run in `workdir`. Returns the model's folder.

    That model has the weights of the checkpoint with the lowest validation EER, unless
    `validation.keep_best` is off.
    """
    config, shards, workdir = load_config(config, overrides), Shards(data), local_path(workdir)
    validation = config.validation
    used, held_out = hold_out(shards.labels, validation.share, validation.max_fingers, config.seed)
    fingers = len(finger_classes(shards, used)[0])
    total_steps = config.total_steps or math.ceil(config.epochs * len(used) / config.batch_size)
    trainer = Trainer(config, shards.settings, fingers, total_steps, make_mesh())
    form = (trainer.parts, trainer.loss.in_pairs, config.most_minutiae)
    batches = Batches(shards, used, config.batch_size, config.seed, *form)
    parent = None if init_from is None else str(model_path(init_from).resolve())

    run_folder.require_run_or_empty(workdir)
    with exclusive(workdir), contextlib.ExitStack() as stack:
        resumed_at = Checkpoints.latest_in(workdir / run_folder.CHECKPOINTS)
        start_from, before = None, None
        if resumed_at is not None:
            run_folder.require_same_run(workdir, config, shards, parent)
            run = run_folder.read_run(workdir)
            parent, before = run["init_from"], run["before"]
        else:
            run_folder.require_no_model_to_lose(workdir, config, shards, parent)
        if resumed_at is None and init_from is not None:
            start_from, before = initial_network(init_from, trainer, shards)
        run_folder.write_run(workdir, config, shards, parent, before)
        checkpoints = Checkpoints(workdir / run_folder.CHECKPOINTS, config.keep_checkpoints)
        stack.callback(checkpoints.close)
        if resumed_at is None:
            state = trainer.new_state(start_from)
        else:
            state = checkpoints.restore(trainer.abstract_state())
            _log.info("Resuming after step %d of %d.", resumed_at, total_steps)
        parameters = count_parameters(trainer.network(state))
        _log.info(
            "Training %s parameters on %s prints of %s fingers, %s held out; %d %s device(s), %s.",
            *(f"{count:,}" for count in (parameters, len(used), fingers, len(held_out))),
            trainer.mesh.size,
            trainer.mesh.devices.flat[0].platform,
            trainer.runtime.dtype,
        )
        logs = stack.enter_context(contextlib.closing(Logs(workdir, resumed_at)))
        origin = {
            "data": shards.document["source"],
            "data_identity": shards.identity,
            "prints": len(used),
            "fingers": fingers,
            "minutiae_from": shards.document["minutiae_from"],
            "total_steps": total_steps,
            "config_identity": run_folder.config_identity(config),
            "before": before,
        }
        stream = stack.enter_context(batches.stream(resumed_at or 0, total_steps, trainer.mesh))
        Loop(config, trainer, shards, held_out, workdir, checkpoints, logs, origin).run(
            state, stream
        )
    return workdir / IN_WORKDIR
