"""Says what a run would take, having compiled its step for the devices at hand."""

import math
from typing import Any

import jax

from fpvit.data.staging import require_room
from fpvit.disk import free_bytes
from fpvit.errors import InputError
from fpvit.parallel import hosts
from fpvit.storage import is_remote, write_bytes
from fpvit.terminal import aligned
from fpvit.training.cost import abstract_batch, step_flops
from fpvit.training.job import LESS_MEMORY, Job


def describe_job(job: Job) -> str:
    trainer, plan, config = job.trainer, job.plan, job.trainer.config
    batches = job.batches(job.shards)
    batches.at(0)
    if job.stage:
        require_room(job.shards, job.stage)
    state = trainer.abstract_state()
    checkpoint = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    resumed_at = hosts.on_writer(job.resumable_step)
    if resumed_at is None:
        job.initial_weights()
    copies = config.keep_checkpoints + 2 if resumed_at is None else 2
    hosts.on_writer(lambda: _require_writable(job, copies * checkpoint))

    memory = trainer.step.lower(state, abstract_batch(trainer, batches.slots)).compile()
    held, working = _bytes_held(state), memory.memory_analysis()
    assert working is not None
    total = working.argument_size_in_bytes + working.temp_size_in_bytes
    limit = (trainer.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
    if limit and total > limit:
        raise InputError(f"A device needs {_size(total)} and has {_size(limit)}. {LESS_MEMORY}")

    flops, left = step_flops(trainer, batches.slots), plan.total_steps - (resumed_at or 0)
    classifier = sum(leaf.size for leaf in jax.tree.leaves(state.params["head"]))
    rows = config.batch_size // trainer.mesh.size
    start = "a new run" if resumed_at is None else f"resumes after step {resumed_at:,}"
    return aligned(
        [
            ("data", job.data_in_words),
            ("workdir", f"{job.workdir}: {start}; {_size(checkpoint)} a checkpoint"),
            ("devices", job.devices_in_words),
            ("parameters", f"{trainer.parameters:,}, and {classifier:,} in the classifier"),
            ("steps", f"{left:,} left, of {config.batch_size:,} prints: {rows:,} a device"),
            ("FLOPs", f"{flops:.3g} a step, {flops * left:.3g} left"),
            (
                "memory",
                f"{_size(total)} a device{f' of {_size(limit)}' if limit else ''}, of which "
                f"{_size(held)} is weights and optimiser state",
            ),
        ]
    )


def _require_writable(job: Job, size: int) -> None:
    if is_remote(job.workdir):  # Only a write shows whether this account may.
        write_bytes(trial := job.workdir / ".trial.partial", b"")
        trial.unlink()
    elif size > (free := free_bytes(job.workdir)):
        raise InputError(
            f"Checkpoints need {_size(size)} in {job.workdir}, and {_size(free)} is free."
        )


def _bytes_held(state: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(state)
    )


def _size(count: int) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
