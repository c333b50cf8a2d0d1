"""Sets a training run up: resumed if it can be, else from given weights, else from scratch."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from fpvit.data.augmentation import Augmentation
from fpvit.data.batches import Batches
from fpvit.data.shards import Shards
from fpvit.data.splits import hold_out
from fpvit.errors import InputError
from fpvit.models.bundle import IN_WORKDIR, load_model
from fpvit.models.vit import ViT, count_parameters
from fpvit.parallel.mesh import make_mesh
from fpvit.storage import StrPath, exclusive, local_path
from fpvit.training import workdir as run_folder
from fpvit.training.checkpoints import Checkpoints
from fpvit.training.config import load_config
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

    That model has the weights of the checkpoint with the lowest validation EER.
    """
    config, shards, workdir = load_config(config, overrides), Shards(data), local_path(workdir)
    validation = config.validation
    used, held_out = hold_out(shards.labels, validation.share, validation.max_fingers, config.seed)
    stored_map = not Augmentation(**config.augmentation).redraws_map
    batches = Batches(shards, used, config.batch_size, config.seed, stored_map)
    total_steps = config.total_steps or math.ceil(config.epochs * len(used) / config.batch_size)
    trainer = Trainer(config, shards.settings, len(batches.fingers), total_steps, make_mesh())
    parent = None if init_from is None else str(local_path(init_from).resolve())

    run_folder.require_run_or_empty(workdir)
    with exclusive(workdir), contextlib.ExitStack() as stack:
        resumed_at = Checkpoints.latest_in(workdir / run_folder.CHECKPOINTS)
        start_from = None
        if resumed_at is not None:
            run_folder.require_same_run(workdir, config, shards, parent)
            parent = run_folder.read_run(workdir)["init_from"]
        elif init_from is not None:
            start_from = _initial_network(init_from, trainer, shards)
        run_folder.write_run(workdir, config, shards, parent)
        checkpoints = Checkpoints(workdir / run_folder.CHECKPOINTS, config.keep_checkpoints)
        stack.callback(checkpoints.close)
        if resumed_at is None:
            state = trainer.new_state(start_from)
        else:
            state = checkpoints.restore(trainer.abstract_state())
            _log.info("Resuming after step %d of %d.", resumed_at, total_steps)
        _log.info(
            "Training %s parameters on %s prints of %s fingers, %s held out; %d %s device(s), %s.",
            *(
                f"{n:,}"
                for n in (
                    count_parameters(trainer.network(state)),
                    len(used),
                    len(batches.fingers),
                    len(held_out),
                )
            ),
            trainer.mesh.size,
            trainer.mesh.devices.flat[0].platform,
            trainer.runtime.dtype,
        )
        logs = stack.enter_context(contextlib.closing(Logs(workdir, resumed_at)))
        origin = {
            "data": shards.document["source"],
            "data_identity": shards.identity,
            "prints": len(used),
            "fingers": len(batches.fingers),
            "minutiae_from": ", ".join(shards.document["minutiae_from"]),
            "init_from": parent and Path(parent).name,
            "total_steps": total_steps,
        }
        stream = stack.enter_context(batches.stream(resumed_at or 0, total_steps, trainer.mesh))
        Loop(config, trainer, shards, held_out, workdir, checkpoints, logs, origin).run(
            state, stream
        )
    return workdir / IN_WORKDIR


def _initial_network(path: StrPath, trainer: Trainer, shards: Shards) -> ViT:
    model = load_model(path)
    shards.settings.require_same(model.canvas, shards.path, f"the model {path}")
    theirs, ours = (dataclasses.asdict(c) for c in (model.network.config, trainer.architecture))
    if flags := [f"--config.model.{key}={theirs[key]}" for key in ours if ours[key] != theirs[key]]:
        raise InputError(f"The model {path} has another architecture. Add {' '.join(flags)}")
    return model.network
