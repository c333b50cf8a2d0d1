"""Sets a training run up or resumes it, runs and logs its steps, and validates its checkpoints.

Every command that trains a model comes here, through `train` or `tune`.
"""

import contextlib
import functools
import json
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from tensorboardX import SummaryWriter
from tqdm import tqdm

from fpvit.base import deadline, hosts, storage
from fpvit.base.checksums import sealed, without_checksum
from fpvit.base.errors import InputError
from fpvit.base.machine import own_share
from fpvit.base.mesh import max_over_hosts
from fpvit.base.storage import StrPath
from fpvit.base.terminal import progress
from fpvit.data.batches import Route, choose_route
from fpvit.data.dataset import Dataset, Mixture
from fpvit.data.staging import Stage
from fpvit.inference import runs
from fpvit.inference.checkpoints import (
    Checkpoints,
    naming_failed_writes,
    set_aside_after,
    steps_done,
)
from fpvit.inference.model import Model, save_model
from fpvit.inference.model_files import IN_WORKDIR, holds_model, read_description
from fpvit.networks.losses import Metrics
from fpvit.networks.network import Network
from fpvit.prints.canvas import Canvas
from fpvit.training.batch_picture import log_batch
from fpvit.training.config import config_for_run
from fpvit.training.dry_run import check_job
from fpvit.training.job import Job
from fpvit.training.pace import (
    InputWarning,
    Pace,
    peak_flops,
    profiled,
    remedy_for_waiting,
    step_flops,
)
from fpvit.training.step import State, Trainer
from fpvit.training.sweep import Diverged, Sweep, Values, naming, runs_of
from fpvit.training.validation import Validator, open_sets

_BOARD = "tensorboard"
_UPLOAD_EVERY_S = 60
_POSTFIX = (
    "loss {loss:.3f}, {images_per_second:,.0f} images/s, {peak_flops_share:.0%} of peak, "
    "{input_wait_share:.0%} waiting"
)

_log = logging.getLogger(__name__)


def train(
    config: StrPath | ConfigDict | None,
    data: StrPath | Sequence[StrPath],
    workdir: StrPath,
    *,
    overrides: Mapping[str, Any] | None = None,
    init_from: StrPath | None = None,
    fold: int | None = None,
    stage: Stage = None,
    profile: bool = False,
    dry_run: bool = False,
    for_device: str | None = None,
    save_program: StrPath | None = None,
    save_compiled: StrPath | None = None,
    mix: Sequence[float] | None = None,
    validate: StrPath | Sequence[StrPath] = (),
    sweep: Values = (),
    show_batch: bool = False,
) -> Path:
    """Trains a network on prepared shards, or resumes the run that `workdir` holds.

    A run goes on, even if it had finished, when its `total_steps` or `epochs` are raised. After
    `jax.distributed.initialize()`, every host must make this call.

    Args:
        config: The name of a preset, a Python file with `get_config()`, or a config. With None,
            the run in `workdir` resumes with the config that it recorded.
        data: The folder of shards that `prepare` wrote, or a list of such folders. Two folders
            never share a finger or a subject, whatever their labels say.
        workdir: The folder for checkpoints, logs and the trained model.
        overrides: Values for config keys, such as `{"model.depth": 6}`.
        init_from: A model or published weights to start from.
        fold: The number of a fold, from 0. The run never sees that fold's test subjects.
        stage: A local folder that keeps a copy of the shards, or False to read them where they
            are. By default, shards in a bucket get a temporary copy if there is room.
        profile: Whether to record five steps for TensorBoard's profiler.
        dry_run: Whether only to check the run, and print what it would take.
        for_device: With `dry_run`, the hardware to check the run for, such as "h100" or
            "v6e-16". By default the run is checked for the devices of this machine.
        save_program: With `dry_run`, a file that gets the StableHLO text of the training step.
        save_compiled: With `dry_run`, a file that gets its optimised HLO text. With `for_device`,
            that needs a GPU's name and the extra "cuda".
        mix: A weight for each folder of `data`, which sets its share of every batch. By default
            the shares follow the numbers of prints.
        validate: Other labelled images or shards, or a list of such sets. Each is scored at every
            checkpoint, and `validation.best_by` lets them choose the model.
        sweep: Values for config keys, such as `{"model.width": [64, 128], "seed": [0, 1]}`. Each
            combination is then a run in a folder of `workdir`. Keys that change together go into
            one tuple, and so do their values.
        show_batch: Whether to log a picture of one batch as the network sees it. It shows prints.

    Returns:
        The folder of the trained model. It has the weights of the checkpoint with the lowest
        validation EER. With `validation.keep_best` off, it has the latest that are no worse than
        those of `init_from`. For a sweep, it is `workdir`.
    """
    if not dry_run and (for_device, save_program, save_compiled) != (None, None, None):
        raise InputError("--for, --save-program and --save-compiled need --dry-run.")
    if sweep and (save_program or save_compiled):
        raise InputError("One file cannot hold the steps of a whole sweep. Leave out --sweep.")
    workdir, configs = storage.any_path(workdir), {}
    for name, changes in runs_of(sweep, overrides).items():
        with naming(name):
            configs[name] = config_for_run(config, workdir / name if name else workdir, changes)
    mixture = Mixture(list(map(Dataset, storage.as_paths(data))), mix)
    sets = open_sets(storage.as_paths(validate), mixture.settings)

    def job_of(name: str) -> Job:
        folder = workdir / name if name else workdir
        return Job(configs[name], mixture, folder, init_from, fold, _stage_of(stage), None, sets)

    def check(job: Job) -> None:
        with _naming_lack_of_memory():
            check_job(job, for_device, save_program, save_compiled)

    run = functools.partial(_run, profile=profile, show_batch=show_batch)
    if not sweep:
        (job := job_of("")).warn()
        (check if dry_run else run)(job)
        return workdir / IN_WORKDIR
    whole = Sweep(workdir, sweep, job_of)
    if dry_run:
        whole.rehearse(check)
    else:
        whole.run(run)
    return workdir


def tune(
    config: ConfigDict,
    data: Mixture,
    workdir: Path,
    start: Path,
    fold: int | None = None,
    stage: Stage = None,
    only: np.ndarray | None = None,
) -> None:
    """Fine-tunes the model `start` as one stage of a larger job, or resumes doing so.

    With `only`, it trains on the prints at those positions, and validates on none.
    """
    init_from: Path | None = start
    if hosts.on_writer(lambda: steps_done(workdir)):
        require_tuned_from(workdir, start)
        init_from = None  # The job's folder may have been moved, and `start` with it.
    _run(Job(config, data, workdir, init_from, fold, _stage_of(stage), only))


def require_tuned_from(workdir: Path, start: Path) -> None:
    """Refuses a run that was tuned from other weights, by their record of training."""
    if runs.read_run(workdir)["before"] != runs.read_training(start):
        raise InputError(
            f"{workdir} was tuned from other weights than {start}. Delete it to tune anew."
        )


def _run(job: Job, profile: bool = False, show_batch: bool = False) -> None:
    """Trains a job to its last step, from its last checkpoint if it has one."""
    with _naming_lack_of_memory(), contextlib.ExitStack() as stack:
        trainer, total = job.trainer, job.plan.total_steps
        hosts.on_writer(lambda: stack.enter_context(storage.exclusive(job.workdir)))
        resumed_at = hosts.on_writer(job.resumable_step)
        if resumed_at is not None:
            hosts.on_writer(lambda: _clear_to_resume(job.workdir, resumed_at))
        start_from, before = job.initial_weights() if resumed_at is None else ({}, None)
        for prints in job.validate.values() if resumed_at != total else ():
            prints.load(trainer.reads)
        hosts.on_writer(job.discard_start if resumed_at is None else job.keep_finished_model)
        origin = hosts.on_writer(lambda: job.claim(resumed_at is not None, before))
        data = job.data if resumed_at == total else stack.enter_context(job.staged())
        origin |= hosts.on_writer(lambda: job.record_of_prints(data))
        batches, start = job.batches(data), resumed_at or 0
        demand = batches.demand(total - start, trainer.mesh)
        share = own_share()  # This waits for all hosts, whose copies may outlast Orbax's patience.
        route = choose_route(demand, share, **job.config.input)
        remote = any(storage.is_remote(one.path) for one in data.sets)
        checkpoints = Checkpoints(job.workdir / runs.CHECKPOINTS, job.config.keep_checkpoints)
        stack.callback(checkpoints.close)
        if resumed_at is None:
            state = trainer.new_state(start_from)
        else:
            state = checkpoints.restore(trainer.abstract_state(), resumed_at)
            _log.info("Resuming after step %d of %d.", resumed_at, total)
        words = f"{trainer.parameters:,}", job.data_in_words, job.devices_in_words
        _log.info("Training %s parameters on %s; %s.", *words)
        _log.info("Steps: %s. Epochs: %s.", f"{total:,}", job.epochs_in_words)
        _log.info("The prints, %.2f GB when decoded, are %s.", demand.size_bytes / 1e9, route)

        logs = None
        if hosts.is_writer():
            local = stack.enter_context(storage.delivered(job.workdir))
            logs = Logs(job.workdir, local, resumed_at)
            stack.callback(logs.close)
        flops = step_flops(trainer, batches.slots), peak_flops(trainer.mesh, trainer.runtime.dtype)
        pace = Pace(job.config.batch_size, *flops)
        stream = pace.timed(stack.enter_context(batches.stream(start, total, trainer.mesh, route)))
        if show_batch:  # A finished run has no next batch, and shows its first.
            shown = start % total
            with batches.stream(shown, shown + 1, trainer.mesh, Route()) as one:
                log_batch(trainer, shown, next(one), job.workdir)
        if profile and hosts.is_writer():
            stream = stack.enter_context(contextlib.closing(profiled(stream, job.workdir / _BOARD)))
        validator = Validator(data, job.plan.held_out, job.validate, job.chosen_on)
        if resumed_at != total:
            validator.warn_of_overlap(origin)
        warning = InputWarning(remedy_for_waiting(route, share, remote, demand.size_bytes))
        loop = Loop(trainer, validator, job.workdir, checkpoints, logs, pace, warning, origin)
        loop.run(state, stream)


@dataclass
class Loop:
    """This is the training loop. Every host runs it, and all hosts take each step together."""

    trainer: Trainer
    validator: Validator
    workdir: Path
    checkpoints: Checkpoints
    logs: "Logs | None"  # Only the writer has them.
    pace: Pace
    input_warning: InputWarning
    origin: dict[str, Any]  # The exported model says this about its training.

    def run(self, state: State, batches: Iterator[Canvas]) -> None:
        """Trains to the last step, or saves and raises on SIGTERM or at the time limit."""
        start, total = int(state.step), self.trainer.total_steps
        with deadline.noting_sigterm() as sigterm:
            if start == 0:
                self._begin(state)
            with progress("train", total, "step", done=start) as bar:
                last = self._advance(state, batches, sigterm, bar)
            self.checkpoints.tidy()
            if any(hosts.exchange(sigterm())):
                raise deadline.Terminated(last)
        if last < total:
            raise deadline.OutOfTime
        is_tuned = self.origin["before"] is not None
        if is_tuned and self.logs and runs.read_training(self.workdir)["step"] == 0:
            _log.warning(
                "No checkpoint had as low an EER as step 0, so the model is unchanged. The last "
                "weights are in %s.",
                self.workdir / runs.CHECKPOINTS / str(total),
            )

    def _begin(self, state: State) -> None:
        """Validates step 0. In fine-tuning, that is the model until a checkpoint is as good."""
        network = self.trainer.network(state)
        values = self._validate(network, 0)
        if self.origin["before"] is not None and self.validator.criterion(values) is not None:
            hosts.on_writer(lambda: self._record(0, values, self._model(network, 0, values)))
        else:
            self._log(0, values)

    def _advance(
        self, state: State, batches: Iterator[Canvas], sigterm: Callable[[], bool], bar: tqdm
    ) -> int:
        """Trains until the end or until any host must stop, and returns the last step, as saved."""
        config, total, step = self.trainer.config, self.trainer.total_steps, int(state.step)
        recent: list[Metrics] = []
        saved_at, interval_s = time.monotonic(), 60 * config.checkpoint_minutes or math.inf
        self.pace.restart()
        for batch in batches:
            step += 1
            # The hosts agree on all of these in one small collective. JAX's preemption point knows
            # only SIGTERM, and not even that in a lone process (tests/base/test_libraries.py).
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
        model = self._model(network, step, values)
        if validated:
            hosts.on_writer(lambda: self._record(step, values, model))
            self.checkpoints.tidy()
        self.checkpoints.save(step, state, model)
        if not validated:
            hosts.on_writer(lambda: self._record(step, values, None))

    def _timed_checkpoint(self, step: int, state: State) -> None:
        """Saves without validating or logging, so that the clock affects nothing but resuming."""
        self._require_finite(step, float(_magnitude(state.params)))
        model = self._model(self.trainer.network(state), step, {})
        if self.logs:
            self.logs.publish()
        self.checkpoints.tidy()
        hosts.wait_for_all()  # The writer's uploads can take longer than Orbax waits.
        self.checkpoints.save(step, state, model)

    def _model(self, network: Network, step: int, values: dict[str, float]) -> Model:
        eers = {key: eer for key, eer in values.items() if key.startswith(f"{runs.EER}/")}
        training = self.origin | {"step": step, runs.EER: values.get(runs.EER)} | eers
        return Model(network, self.validator.data.settings, training)

    def _record(self, step: int, values: dict[str, float], model: Model | None) -> None:
        """Logs a checkpoint's step, and exports `model` unless an earlier one is to be kept."""
        assert self.logs
        eer = self.validator.criterion(values)
        is_beaten = eer is not None and eer > self._eer_to_reach(step)
        with naming_failed_writes(self.workdir):
            if model and not is_beaten:
                save_model(model, self.workdir / IN_WORKDIR)
            self.logs.write(step, values)
            self.logs.publish()

    def _eer_to_reach(self, step: int) -> float:
        """Returns the highest EER with which `step` replaces the workdir's model."""
        assert self.logs
        eers = {entry["step"]: self.validator.criterion(entry) for entry in self.logs.entries}
        start, exported = eers.pop(0, None), self._exported_eer(step)
        if self.trainer.config.validation.keep_best or self.validator.chosen_on:
            # The model stands for step 0 of fine-tuning, and for a line that a damaged log lost.
            known = [eer for eer in (*eers.values(), exported) if eer is not None]
            return min(known, default=math.inf)
        if self.origin["before"] is None or start is None or exported is None:
            return math.inf
        # A run that an earlier release began did not export its start, and may have a worse model.
        return max(start, exported)

    def _exported_eer(self, step: int) -> float | None:
        """Returns the EER by which the workdir's model was chosen, if it is from before `step`."""
        with contextlib.suppress(InputError, FileNotFoundError, KeyError):
            training = read_description(self.workdir / IN_WORKDIR)["training"]
            if training["step"] < step:
                return self.validator.criterion(training)
        return None

    def _validate(self, network: Network, step: int) -> dict[str, float]:
        values = self.validator.figures(network, step)
        self._require_finite(step, sum(values.values()))
        return values

    def _require_finite(self, step: int, value: float) -> None:
        if math.isfinite(value):
            return
        self.checkpoints.tidy()  # This waits for the save in progress.
        last = steps_done(self.workdir)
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


class Logs:
    """Writes each logged step to metrics.jsonl and to TensorBoard.

    Nothing in a bucket can be appended to, so the logs grow in a `local` folder and are uploaded.
    """

    def __init__(self, workdir: Path, local: Path, resumed_at: int | None) -> None:
        """Drops what was logged after the checkpoint, since those steps will be run again."""
        first_new = 0 if resumed_at is None else resumed_at + 1
        kept = [] if resumed_at is None else list(runs.logged_lines(workdir, until=resumed_at))
        self.entries = list(map(without_checksum, kept))
        self._workdir, self._local, self._published = workdir, local, time.monotonic()
        lines = "".join(json.dumps(entry) + "\n" for entry in kept)
        storage.write_bytes(local / runs.METRICS, lines.encode())
        # The path is absolute, because tensorboardX takes a leading "s3:" or "gs:" for a bucket.
        self._board = SummaryWriter(str(local.absolute() / _BOARD), purge_step=first_new)

    def write(self, step: int, values: dict[str, float]) -> None:
        """Logs the figures of one step."""
        self.entries.append({"step": step, **values})
        with (self._local / runs.METRICS).open("a") as lines:
            print(json.dumps(sealed(self.entries[-1])), file=lines)
        for name, value in values.items():
            self._board.add_scalar(name, value, step)
        self._board.flush()
        if time.monotonic() - self._published > _UPLOAD_EVERY_S:
            self.publish()

    def publish(self) -> None:
        """Uploads the logs if the workdir is in a bucket."""
        if self._local != self._workdir:
            try:
                storage.upload_folder(self._local, self._workdir)
            except Exception as error:  # gcsfs raises many kinds, and none should end a run.
                _log.warning("The logs could not be uploaded, and will be later (%s).", error)
        self._published = time.monotonic()

    def close(self) -> None:
        """Closes TensorBoard's writer."""
        self._board.close()


def _stage_of(stage: Stage) -> Path | Literal[False] | None:
    return stage if stage is None or stage is False else storage.local_path(stage)


def _clear_to_resume(workdir: Path, step: int) -> None:
    """Refuses a damaged log before anything has changed, and sets damaged checkpoints aside."""
    runs.read_metrics(workdir, until=step)
    set_aside_after(workdir / runs.CHECKPOINTS, step)


@contextlib.contextmanager
def _naming_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).splitlines()[0][:300]
        raise InputError(
            f"A device has too little memory ({cause}). Any of --config.accumulation_steps=2, "
            "--config.remat=true and --config.mesh.fsdp=0 takes less."
        ) from error


@jax.jit
def _magnitude(params: Any) -> jax.Array:
    """Returns a number that is finite only if every weight is."""
    return jnp.stack([jnp.abs(leaf).mean() for leaf in jax.tree.leaves(params)]).sum()
