"""The training loop: steps, logs, and at each checkpoint validation and the model's export."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from fpvit import deadline
from fpvit.canvas.arrays import Arrays
from fpvit.data.batches import finger_classes
from fpvit.data.shards import Shards
from fpvit.errors import InputError
from fpvit.evaluation.verification import roc_of_matrix
from fpvit.inference.forward import embed_canvases
from fpvit.matching.scores import ScoreMatrix
from fpvit.models.bundle import IN_WORKDIR, Model, save_model
from fpvit.terminal import progress
from fpvit.training.checkpoints import Checkpoints
from fpvit.training.logs import Logs, read_metrics
from fpvit.training.step import State, Trainer

_log = logging.getLogger(__name__)


class Diverged(InputError):
    """The loss or the weights are not finite."""


@dataclass
class Loop:
    config: ConfigDict
    trainer: Trainer
    shards: Shards
    held_out: np.ndarray  # Positions of the validation prints.
    workdir: Path
    checkpoints: Checkpoints
    logs: Logs
    origin: dict[str, Any]  # What the exported model says about its training.

    def run(self, state: State, batches: Iterator[Arrays]) -> None:
        start, total = int(state.step), self.trainer.total_steps
        if start == 0:
            self.logs.write(0, self._validate(state, 0))
        recent: list[dict[str, jax.Array]] = []
        since = time.perf_counter()
        with progress("train", total, "step", done=start) as bar:
            for step, batch in enumerate(batches, start=start + 1):
                state, metrics = self.trainer.step(state, batch)
                if recent:  # Checking one step behind keeps the devices busy meanwhile.
                    self._require_finite(step - 1, float(recent[-1]["loss"]))
                recent.append(metrics)
                bar.update()
                pausing = step < total and deadline.is_due()
                saving = step % self.config.checkpoint_every == 0 or step == total or pausing
                if saving or step % self.config.log_every == 0:
                    values = self._summarise(step, recent, since)
                    bar.set_postfix(loss=f"{values['loss']:.3f}", refresh=False)
                    if saving:
                        self._checkpoint(step, state, values)
                    else:
                        self.logs.write(step, values)
                    recent, since = [], time.perf_counter()
                if pausing:
                    raise deadline.OutOfTime

    def _summarise(self, step: int, recent: list[dict[str, Any]], since: float) -> dict[str, float]:
        recent = jax.device_get(recent)
        values = {name: float(np.mean([one[name] for one in recent])) for name in recent[0]}
        self._require_finite(step, sum(values.values()))
        speed = len(recent) * self.config.batch_size / (time.perf_counter() - since)
        return values | {
            "learning_rate": float(recent[-1]["learning_rate"]),
            "images_per_second": speed,
        }

    def _checkpoint(self, step: int, state: State, values: dict[str, float]) -> None:
        """The checkpoint is saved last, so a run that resumes from it has all that came before."""
        self._require_finite(step, float(_magnitude(state.params)))
        values = values | self._validate(state, step)
        eer = values.get("validation_eer")
        earlier = [
            entry.get("validation_eer") for entry in read_metrics(self.workdir) if entry["step"]
        ]
        beaten = eer is not None and any(other < eer for other in earlier if other is not None)
        training = self.origin | {"step": step, "validation_eer": eer}
        model = Model(self.trainer.network(state), self.shards.settings, training)
        if not (beaten and self.config.validation.keep_best):
            save_model(model, self.workdir / IN_WORKDIR)
        self.logs.write(step, values)
        self.checkpoints.save(step, state, model)

    def _validate(self, state: State, step: int) -> dict[str, float]:
        if not len(self.held_out):
            return {}
        mesh, canvases = self.trainer.mesh, self.shards.records(self.held_out)
        embeddings = embed_canvases(self.trainer.network(state), canvases, mesh)
        self._require_finite(step, float(embeddings.sum()))
        fingers = finger_classes(self.shards, self.held_out)[1]
        everyone = np.ones(len(fingers), bool)
        eer = roc_of_matrix(ScoreMatrix(embeddings, mesh), fingers, everyone, fars=()).eer
        _log.info("step %d: EER %.2f%% on %d unseen fingers", step, 100 * eer, fingers.max() + 1)
        return {"validation_eer": eer}

    def _require_finite(self, step: int, value: float) -> None:
        if math.isfinite(value):
            return
        last = self.checkpoints.latest_step
        remedy = (
            f"The checkpoint of step {last:,} is intact. Go on in a new --workdir, with "
            f"--init-from {self.workdir} and"
            if last
            else "No checkpoint had been saved. Start again with"
        )
        raise Diverged(
            f"Training stopped at step {step:,}: the loss or the weights are not finite. "
            f"{remedy} a lower --config.optimizer.learning_rate"
        )


@jax.jit
def _magnitude(params: Any) -> jax.Array:
    """Not finite if any weight is not."""
    return jnp.stack([jnp.abs(leaf).mean() for leaf in jax.tree.leaves(params)]).sum()
