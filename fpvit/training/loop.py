"""The training loop: steps, logs, and at each checkpoint validation and the model's export."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from fpvit import deadline
from fpvit.canvas.arrays import Arrays
from fpvit.data.batches import finger_classes
from fpvit.data.shards import Shards
from fpvit.errors import InputError
from fpvit.evaluation.verification import roc_of_matrix
from fpvit.inference.forward import embed_canvases
from fpvit.matching.scores import ScoreMatrix
from fpvit.models.bundle import IN_WORKDIR, Model, save_model
from fpvit.models.heads import Metrics
from fpvit.models.network import Network
from fpvit.parallel import hosts
from fpvit.parallel.mesh import greatest, local_mesh, make_mesh
from fpvit.terminal import progress
from fpvit.training.checkpoints import Checkpoints, naming_failed_writes
from fpvit.training.logs import Logs
from fpvit.training.pace import Pace
from fpvit.training.step import State, Trainer

_POSTFIX = (
    "loss {loss:.3f}, {images_per_second:,.0f} images/s, {peak_flops_share:.0%} of peak, "
    "{input_wait_share:.0%} waiting"
)

_log = logging.getLogger(__name__)


class Diverged(InputError):
    """The loss or the weights are not finite."""


@dataclass
class Loop:
    """Every host runs it, and all take each turn together."""

    trainer: Trainer
    shards: Shards
    held_out: np.ndarray  # Positions of the validation prints.
    workdir: Path
    checkpoints: Checkpoints
    logs: Logs | None  # The writer's.
    pace: Pace
    origin: dict[str, Any]  # What the exported model says about its training.

    def run(self, state: State, batches: Iterator[Arrays]) -> None:
        start, total = int(state.step), self.trainer.total_steps
        with deadline.noting_sigterm() as sigterm:
            if start == 0:
                self._log(0, self._validate(self.trainer.network(state), 0))
            with progress("train", total, "step", done=start) as bar:
                last = self._advance(state, batches, sigterm, bar)
            self.checkpoints.tidy()
            if any(hosts.exchange(sigterm())):
                raise deadline.Terminated(last)
        if last < total:
            raise deadline.OutOfTime

    def _advance(
        self, state: State, batches: Iterator[Arrays], sigterm: Callable[[], bool], bar: tqdm
    ) -> int:
        """Until the end, or until any host must stop. Returns the last step, which is saved."""
        config, total, step = self.trainer.config, self.trainer.total_steps, int(state.step)
        recent: list[Metrics] = []
        self.pace.restart()
        for batch in batches:
            step += 1
            news = greatest([sigterm(), deadline.is_due(), self.pace.waited_s], self.trainer.mesh)
            state, metrics = self.trainer.step(state, batch)
            # These wait for the step before only, so the devices stay busy meanwhile.
            terminated, due, waited_s = np.asarray(news).tolist()
            if recent:
                self._require_finite(step - 1, float(recent[-1]["loss"]))
            self.checkpoints.require_no_failure()
            recent.append(metrics)
            bar.update()
            judged = step % config.checkpoint_every == 0 or step == total or bool(due)
            if judged or terminated or step % config.log_every == 0:
                values = self._summarise(step, recent) | self.pace.figures(len(recent), waited_s)
                bar.set_postfix_str(_POSTFIX.format(**values), refresh=False)
                if judged or terminated:
                    self._checkpoint(step, state, values, judged)
                else:
                    self._log(step, values)
                recent = []
                self.pace.restart()
            if terminated or due:
                break
        return step

    def _summarise(self, step: int, recent: list[Metrics]) -> dict[str, float]:
        recent = jax.device_get(recent)
        values = {name: float(np.mean([one[name] for one in recent])) for name in recent[0]}
        self._require_finite(step, sum(values.values()))
        return values | {"learning_rate": float(recent[-1]["learning_rate"])}

    def _log(self, step: int, values: dict[str, float]) -> None:
        if self.logs:
            with naming_failed_writes(self.workdir):
                self.logs.write(step, values)

    def _checkpoint(self, step: int, state: State, values: dict[str, float], judged: bool) -> None:
        """The checkpoint is saved last, so a run that resumes from it has all that came before.

        One for SIGTERM alone is not `judged`, and comes first: time is short, and the best model
        must not depend on when a run was stopped.
        """
        self._require_finite(step, float(_magnitude(state.params)))
        network = self.trainer.network(state)
        if judged:
            values = values | self._validate(network, step)
        training = self.origin | {"step": step, "validation_eer": values.get("validation_eer")}
        model = Model(network, self.shards.settings, training)
        if judged:
            hosts.on_writer(lambda: self._record(step, values, model))
            self.checkpoints.tidy()
        self.checkpoints.save(step, state, model)
        if not judged:
            hosts.on_writer(lambda: self._record(step, values, None))

    def _record(self, step: int, values: dict[str, float], model: Model | None) -> None:
        assert self.logs
        eer = values.get("validation_eer")
        earlier = [entry.get("validation_eer") for entry in self.logs.entries if entry["step"]]
        beaten = eer is not None and any(other < eer for other in earlier if other is not None)
        with naming_failed_writes(self.workdir):
            if model and not (beaten and self.trainer.config.validation.keep_best):
                save_model(model, self.workdir / IN_WORKDIR)
            self.logs.write(step, values)
            self.logs.publish()

    def _validate(self, network: Network, step: int) -> dict[str, float]:
        if not len(self.held_out):
            return {}
        canvases = self.shards.records(hosts.own_share(self.held_out))
        embeddings = hosts.joined_rows(embed_canvases(network, canvases, local_mesh()))
        self._require_finite(step, float(embeddings.sum()))
        fingers = finger_classes(self.shards, self.held_out)[1]
        everyone = np.ones(len(fingers), bool)
        eer = roc_of_matrix(ScoreMatrix(embeddings, make_mesh()), fingers, everyone, fars=()).eer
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
