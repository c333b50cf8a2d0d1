"""Sets a training run up. It resumes if it can, or else starts from given or random weights."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import jax
from ml_collections import ConfigDict

from fpvit.data.mixture import Mixture
from fpvit.data.route import choose_route
from fpvit.data.shards import Shards
from fpvit.data.staging import Stage, staged
from fpvit.errors import InputError
from fpvit.files.storage import StrPath, any_path, exclusive, is_path, is_remote, local_path
from fpvit.models.bundle_files import IN_WORKDIR
from fpvit.parallel import hosts
from fpvit.parallel.machine import own_share
from fpvit.training.checkpoints import Checkpoints, set_aside_after
from fpvit.training.config import load_config
from fpvit.training.dry_run import check_job
from fpvit.training.flops import peak_flops, step_flops
from fpvit.training.job import LESS_MEMORY, Job
from fpvit.training.logs import BOARD, open_logs, read_metrics
from fpvit.training.loop import Loop
from fpvit.training.pace import InputWarning, Pace, profiled, remedy_for_waiting
from fpvit.training.workdir import CHECKPOINTS

_log = logging.getLogger(__name__)


def train(
    config: StrPath | ConfigDict,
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
    mix: Sequence[float] | None = None,
) -> Path:
    """Trains a network on prepared shards, or resumes the run that `workdir` holds.

    After `jax.distributed.initialize()`, every host must make this call.

    Args:
        config: The name of a preset, a Python file with `get_config()`, or a config.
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
        mix: A weight for each folder of `data`, which sets its share of every batch. By default
            the shares follow the numbers of prints.

    Returns:
        The folder of the trained model. It has the weights of the checkpoint with the lowest
        validation EER, unless `validation.keep_best` is off.
    """
    if not dry_run and (for_device is not None or save_program is not None):
        raise InputError("--for and --save-program only check a run, so they need --dry-run.")
    config, workdir = load_config(config, overrides), any_path(workdir)
    mixture = Mixture(list(map(Shards, cast(Any, [data] if is_path(data) else data))), mix)
    folder = stage if stage is None or stage is False else local_path(stage)
    job = Job(config, mixture, workdir, init_from, fold, folder)
    if dry_run:
        with _naming_lack_of_memory():
            check_job(job, for_device, save_program)
    else:
        run_job(job, profile)
    return workdir / IN_WORKDIR


def run_job(job: Job, profile: bool = False) -> None:
    """Trains a job to its last step, from its last checkpoint if it has one."""
    with _naming_lack_of_memory(), contextlib.ExitStack() as stack:
        trainer, total = job.trainer, job.plan.total_steps
        hosts.on_writer(lambda: stack.enter_context(exclusive(job.workdir)))
        resumed_at = hosts.on_writer(job.resumable_step)
        if resumed_at is not None:
            hosts.on_writer(lambda: _clear_to_resume(job.workdir, resumed_at))
        start_from, before = job.initial_weights() if resumed_at is None else ({}, None)
        origin = hosts.on_writer(lambda: job.claim(resumed_at is not None, before))
        data = job.data if resumed_at == total else _staged(job, stack)
        origin |= hosts.on_writer(lambda: job.record_of_prints(data))
        batches, start = job.batches(data), resumed_at or 0
        demand = batches.demand(total - start, trainer.mesh)
        share = own_share()  # This waits for all hosts, whose copies may outlast Orbax's patience.
        route = choose_route(demand, share, **job.config.input)
        size_bytes, remote = demand.size_bytes, any(is_remote(one.path) for one in data.sets)
        checkpoints = Checkpoints(job.workdir / CHECKPOINTS, job.config.keep_checkpoints)
        stack.callback(checkpoints.close)
        if resumed_at is None:
            state = trainer.new_state(start_from)
        else:
            state = checkpoints.restore(trainer.abstract_state(), resumed_at)
            _log.info("Resuming after step %d of %d.", resumed_at, total)
        words = f"{trainer.parameters:,}", job.data_in_words, job.devices_in_words
        _log.info("Training %s parameters on %s; %s.", *words)
        _log.info("The prints, %.2f GB when decoded, are %s.", size_bytes / 1e9, route)

        logs = (
            stack.enter_context(open_logs(job.workdir, resumed_at)) if hosts.is_writer() else None
        )
        flops = step_flops(trainer, batches.slots), peak_flops(trainer.mesh, trainer.runtime.dtype)
        pace = Pace(job.config.batch_size, *flops)
        stream = pace.timed(stack.enter_context(batches.stream(start, total, trainer.mesh, route)))
        if profile and hosts.is_writer():
            stream = stack.enter_context(contextlib.closing(profiled(stream, job.workdir / BOARD)))
        held_out = job.plan.held_out
        warning = InputWarning(remedy_for_waiting(route, share, remote, size_bytes))
        loop = Loop(trainer, data, held_out, job.workdir, checkpoints, logs, pace, warning, origin)
        loop.run(state, stream)


def _staged(job: Job, stack: contextlib.ExitStack) -> Mixture:
    """Returns the job's data, read from local copies that last until `stack` closes."""
    copies = [stack.enter_context(staged(one.extended or one, job.stage)) for one in job.data.sets]
    lacks_room = job.stage is None and any(is_remote(copy.path) for copy in copies)
    if any(hosts.exchange(lacks_room)):
        _log.warning(
            "There is no room for a local copy of the shards, so every print is a request to the "
            "bucket. --stage DIR on a larger disk is much faster."
        )
    return job.data.read_from(copies)


def _clear_to_resume(workdir: Path, step: int) -> None:
    """Refuses a damaged log before anything has changed, and sets damaged checkpoints aside."""
    read_metrics(workdir, until=step)
    set_aside_after(workdir / CHECKPOINTS, step)


@contextlib.contextmanager
def _naming_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).splitlines()[0][:300]
        raise InputError(f"A device has too little memory ({cause}). {LESS_MEMORY}") from error
