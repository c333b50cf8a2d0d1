"""Runs the training steps, logs them, and at each checkpoint validates and exports the model."""

import contextlib
import logging
import math
import time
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
from fpvit.data.mixture import Mixture
from fpvit.data.shards import Shards
from fpvit.errors import InputError
from fpvit.evaluation.verification import roc_of_matrix
from fpvit.inference.forward import embed_canvases
from fpvit.matching.scores import ScoreMatrix
from fpvit.models.bundle import Model, save_model
from fpvit.models.bundle_files import IN_WORKDIR, holds_model, read_description
from fpvit.networks.losses import Metrics
from fpvit.networks.network import Network
from fpvit.parallel import hosts
from fpvit.parallel.mesh import local_mesh, make_mesh, max_over_hosts
from fpvit.terminal import progress
from fpvit.training.checkpoints import Checkpoints, naming_failed_writes
from fpvit.training.logs import Logs
from fpvit.training.pace import InputWarning, Pace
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
    """This is the training loop. Every host runs it, and all hosts take each step together."""

    trainer: Trainer
    data: Mixture
    held_out: np.ndarray  # These are the positions of the validation prints.
    workdir: Path
    checkpoints: Checkpoints
    logs: Logs | None  # Only the writer has them.
    pace: Pace
    input_warning: InputWarning
    origin: dict[str, Any]  # The exported model says this about its training.

    def run(self, state: State, batches: Iterator[Arrays]) -> None:
        """Trains to the last step, or saves and raises on SIGTERM or at the time limit."""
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
        """Trains until the end or until any host must stop, and returns the last step, as saved."""
        config, total, step = self.trainer.config, self.trainer.total_steps, int(state.step)
        recent: list[Metrics] = []
        saved_at, interval_s = time.monotonic(), 60 * config.checkpoint_minutes or math.inf
        self.pace.restart()
        for batch in batches:
            step += 1
            # The hosts agree on all of these in one small collective. JAX's preemption point knows
            # only SIGTERM, and not even that in a lone process (tests/parallel/test_libraries.py).
            own = [sigterm(), deadline.is_due(), time.monotonic() - saved_at > interval_s]
            news = max_over_hosts([*own, self.pace.waited_s], self.trainer.mesh)
            state, metrics = self.trainer.step(state, batch)
            self.pace.note_step(metrics["loss"])
            # These wait for the step before only, so the devices stay busy meanwhile.
            terminated, due, overdue, waited_s = np.asarray(news).tolist()
            if recent:
                self._require_finite(step - 1, float(recent[-1]["loss"]))
            self.checkpoints.require_no_failure()
            recent.append(metrics)
            bar.update()
            validated = step % config.checkpoint_every == 0 or step == total or bool(due)
            if validated or terminated or step % config.log_every == 0:
                values = self._summarise(step, recent) | self.pace.figures(len(recent), waited_s)
                self.input_warning.note(self.pace.spent_s, waited_s)
                bar.set_postfix_str(_POSTFIX.format(**values), refresh=False)
                if validated or terminated:
                    self._checkpoint(step, state, values, validated)
                else:
                    self._log(step, values)
                recent = []
                self.pace.restart()
            if terminated or due:
                break
            if overdue and not validated:
                self._require_finite(step, float(metrics["loss"]))
                with self.pace.paused():
                    self._timed_checkpoint(step, state)
            if overdue or validated:
                saved_at = time.monotonic()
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

    def _checkpoint(
        self, step: int, state: State, values: dict[str, float], validated: bool
    ) -> None:
        """Saves a checkpoint and logs its step. If `validated`, its model may be exported too.

        A validated checkpoint is saved last, so a run that resumes from it has all that came
        before. One for SIGTERM alone is saved first, because time is short. It is not validated,
        because the best model must not depend on when a run was stopped.
        """
        self._require_finite(step, float(_magnitude(state.params)))
        network = self.trainer.network(state)
        if validated:
            values = values | self._validate(network, step)
        model = self._model(network, step, values.get("validation_eer"))
        if validated:
            hosts.on_writer(lambda: self._record(step, values, model))
            self.checkpoints.tidy()
        self.checkpoints.save(step, state, model)
        if not validated:
            hosts.on_writer(lambda: self._record(step, values, None))

    def _timed_checkpoint(self, step: int, state: State) -> None:
        """Saves without validating or logging, so that the clock affects nothing but resuming."""
        self._require_finite(step, float(_magnitude(state.params)))
        model = self._model(self.trainer.network(state), step, None)
        if self.logs:
            self.logs.publish()
        self.checkpoints.tidy()
        hosts.wait_for_all()  # The writer's uploads can take longer than Orbax waits.
        self.checkpoints.save(step, state, model)

    def _model(self, network: Network, step: int, eer: float | None) -> Model:
        training = self.origin | {"step": step, "validation_eer": eer}
        return Model(network, self.data.settings, training)

    def _record(self, step: int, values: dict[str, float], model: Model | None) -> None:
        """Logs a checkpoint's step, and exports `model` unless an earlier one is to be kept."""
        assert self.logs
        eer = values.get("validation_eer")
        earlier = [entry.get("validation_eer") for entry in self.logs.entries if entry["step"]]
        earlier.append(self._exported_eer(step))  # A damaged log may have lost its line.
        beaten = eer is not None and any(other < eer for other in earlier if other is not None)
        with naming_failed_writes(self.workdir):
            if model and not (beaten and self.trainer.config.validation.keep_best):
                save_model(model, self.workdir / IN_WORKDIR)
            self.logs.write(step, values)
            self.logs.publish()

    def _exported_eer(self, step: int) -> float | None:
        """Returns the validation EER of the workdir's model, if that is from before `step`."""
        with contextlib.suppress(InputError, FileNotFoundError, KeyError):
            training = read_description(self.workdir / IN_WORKDIR)["training"]
            if training["step"] < step:
                return training["validation_eer"]
        return None

    def _validate(self, network: Network, step: int) -> dict[str, float]:
        """Measures the EER. Of several data sets it is the mean, weighted as they are mixed.

        Each set is scored alone, since impostors from another sensor are too easy to tell apart.
        """
        parts = self.data.divided(self.held_out)
        eers = {i: self._eer(network, step, *part) for i, part in enumerate(parts) if len(part[1])}
        if len(eers) < 2:
            return {"validation_eer": eers.popitem()[1]} if eers else {}
        shares = self.data.weights or [len(shards) for shards in self.data.sets]
        mean = float(np.average(list(eers.values()), weights=[shares[i] for i in eers]))
        return {"validation_eer": mean} | {f"validation_eer_{i + 1}": e for i, e in eers.items()}

    def _eer(self, network: Network, step: int, shards: Shards, positions: np.ndarray) -> float:
        canvases = shards.records(hosts.own_share(positions), network.reads)
        embeddings = hosts.joined_rows(embed_canvases(network, canvases, local_mesh()))
        self._require_finite(step, float(embeddings.sum()))
        fingers = finger_classes(shards, positions)
        everyone = np.ones(len(fingers), bool)
        eer = roc_of_matrix(ScoreMatrix(embeddings, make_mesh()), fingers, everyone, fars=()).eer
        facts = step, 100 * eer, fingers.max() + 1, f" of {shards.path}" * (len(self.data.sets) > 1)
        _log.info("step %d: EER %.2f%% on %d unseen fingers%s", *facts)
        return eer

    def _require_finite(self, step: int, value: float) -> None:
        if math.isfinite(value):
            return
        last = self.checkpoints.latest_step
        if not last:
            remedy = "No checkpoint had been saved. Start again with"
        elif holds_model(self.workdir):
            remedy = (
                f"The checkpoint of step {last:,} is intact. Go on in a new --workdir, with "
                f"--init-from {self.workdir} and"
            )
        else:  # Only the timer or SIGTERM has saved, and neither exports a model.
            remedy = "No model had been exported. Start again in a new --workdir, with"
        raise Diverged(
            f"Training stopped at step {step:,}: the loss or the weights are not finite. "
            f"{remedy} a lower --config.optimizer.learning_rate"
        )


@jax.jit
def _magnitude(params: Any) -> jax.Array:
    """Returns a number that is finite only if every weight is."""
    return jnp.stack([jnp.abs(leaf).mean() for leaf in jax.tree.leaves(params)]).sum()
