"""Checks everything that a training run needs, and says what the run would take."""

from pathlib import Path

from fpvit.base import hosts
from fpvit.base.errors import InputError
from fpvit.base.hardware import find_hardware
from fpvit.base.storage import (
    StrPath,
    any_path,
    free_bytes,
    is_remote,
    local_folder_for,
    write_bytes,
)
from fpvit.base.terminal import aligned
from fpvit.data.staging import require_room
from fpvit.training.inspection import in_bytes, inspect_here
from fpvit.training.job import Job
from fpvit.training.rehearsal import lower_for


def check_job(job: Job, for_device: str | None, save_program: StrPath | None) -> None:
    """Checks a run for the named hardware, or for the devices at hand, and prints the findings."""
    config, plan, data = job.config, job.plan, job.data
    hardware = None if for_device is None else find_hardware(for_device)
    program = None if save_program is None else any_path(save_program)
    if program:
        free_bytes(local_folder_for(program.parent))
    resumed_at = hosts.on_writer(job.resumable_step)
    if resumed_at is None:
        job.initial_weights()
    if hardware:
        sizes = data.settings, plan.classes, plan.total_steps, data.most_minutiae
        report = lower_for(hardware, config, *sizes)
        data.require_parts(report.parts)
        for shards, used in data.divided(plan.used):
            shards.read(used[: config.batch_size], report.parts)
        devices = hardware.devices
        in_words = f"{devices} device(s) of {hardware.name}, simulated"
    else:
        batches = job.batches(data)
        batches.at(0)
        report = inspect_here(job.trainer, batches.slots)
        devices, in_words = job.trainer.mesh.size, job.devices_in_words
        if job.stage:  # With other hardware, the copy goes to that machine's disk.
            require_room(data.sets, job.stage)
    if program:
        hosts.on_writer(lambda: write_bytes(program, report.program.encode()))
    copies = config.keep_checkpoints + 2 if resumed_at is None else 2
    hosts.on_writer(lambda: _require_writable(job.workdir, copies * report.checkpoint_bytes))

    left, rows = plan.total_steps - (resumed_at or 0), config.batch_size // devices
    start = "a new run" if resumed_at is None else f"resumes after step {resumed_at:,}"
    facts = {
        "data": job.data_in_words,
        "workdir": f"{job.workdir}: {start}; {in_bytes(report.checkpoint_bytes)} a checkpoint",
        "steps": f"{left:,} left, of {config.batch_size:,} prints: {rows:,} a device",
        "devices": in_words,
        **dict(report.facts()),
    }
    facts["FLOPs"] += f", {report.flops * left:.3g} left"
    print(aligned(facts.items()))
    report.require_fit()


def _require_writable(workdir: Path, size: int) -> None:
    if is_remote(workdir):  # Only a write shows whether this account may use the bucket.
        write_bytes(trial := workdir / ".trial.partial", b"")
        trial.unlink()
    elif size > (free := free_bytes(workdir)):
        raise InputError(
            f"Checkpoints need {in_bytes(size)} in {workdir}, and {in_bytes(free)} is free."
        )
