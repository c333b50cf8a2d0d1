"""Sets a training run up: resumed if it can be, else from given weights, else from scratch."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from fpvit.data.shards import Shards
from fpvit.data.staging import staged
from fpvit.errors import InputError
from fpvit.models.bundle import IN_WORKDIR
from fpvit.parallel import hosts
from fpvit.storage import StrPath, any_path, exclusive, is_remote, local_path
from fpvit.training.checkpoints import Checkpoints
from fpvit.training.config import load_config
from fpvit.training.cost import peak_flops, step_flops
from fpvit.training.dry_run import describe_job
from fpvit.training.job import LESS_MEMORY, Job
from fpvit.training.logs import BOARD, open_logs
from fpvit.training.loop import Loop
from fpvit.training.pace import Pace, profiled
from fpvit.training.workdir import CHECKPOINTS

_log = logging.getLogger(__name__)


def train(
    config: StrPath | ConfigDict,
    data: StrPath,
    workdir: StrPath,
    *,
    overrides: Mapping[str, Any] | None = None,
    init_from: StrPath | None = None,
    fold: int | None = None,
    stage: StrPath | None = None,
    profile: bool = False,
    dry_run: bool = False,
) -> Path:
    """Trains on prepared shards, or resumes the run in `workdir`. Returns the model's folder.

    That model has the weights of the checkpoint with the lowest validation EER, unless
    `validation.keep_best` is off. With `fold`, the run never sees that fold's test subjects.
    `stage` is a local folder to copy the shards to. A `dry_run` checks all this, and prints what
    it would take. After `jax.distributed.initialize()`, every host must make this call.
    """
    config, shards, workdir = load_config(config, overrides), Shards(data), any_path(workdir)
    job = Job(config, shards, workdir, init_from, fold, local_path(stage) if stage else None)
    with _naming_lack_of_memory():
        if dry_run:
            print(describe_job(job))
        else:
            _run(job, profile)
    return workdir / IN_WORKDIR


def _run(job: Job, profile: bool) -> None:
    trainer, total = job.trainer, job.plan.total_steps
    with contextlib.ExitStack() as stack:
        hosts.on_writer(lambda: stack.enter_context(exclusive(job.workdir)))
        resumed_at = hosts.on_writer(job.resumable_step)
        start_from, before = job.initial_weights() if resumed_at is None else ({}, None)
        origin = hosts.on_writer(lambda: job.claim(resumed_at is not None, before))
        shards = staged(job.shards, job.stage) if job.stage else job.shards
        if is_remote(shards.path):
            _log.warning("Every print is a request to the bucket. --stage FOLDER is much faster.")
        hosts.exchange()  # One host's copy can take longer than Orbax waits.
        checkpoints = Checkpoints(job.workdir / CHECKPOINTS, job.config.keep_checkpoints)
        stack.callback(checkpoints.close)
        if resumed_at is None:
            state = trainer.new_state(start_from)
        else:
            state = checkpoints.restore(trainer.abstract_state(), resumed_at)
            _log.info("Resuming after step %d of %d.", resumed_at, total)
        words = f"{trainer.parameters:,}", job.data_in_words, job.devices_in_words
        _log.info("Training %s parameters on %s; %s.", *words)

        logs = (
            stack.enter_context(open_logs(job.workdir, resumed_at)) if hosts.is_writer() else None
        )
        batches = job.batches(shards)
        flops = step_flops(trainer, batches.slots), peak_flops(trainer.mesh, trainer.runtime.dtype)
        pace = Pace(job.config.batch_size, *flops)
        stream = pace.timed(
            stack.enter_context(batches.stream(resumed_at or 0, total, trainer.mesh))
        )
        if profile and hosts.is_writer():
            stream = stack.enter_context(contextlib.closing(profiled(stream, job.workdir / BOARD)))
        held_out = job.plan.held_out
        loop = Loop(trainer, shards, held_out, job.workdir, checkpoints, logs, pace, origin)
        loop.run(state, stream)


@contextlib.contextmanager
def _naming_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).splitlines()[0][:300]
        raise InputError(f"A device has too little memory ({cause}). {LESS_MEMORY}") from error
