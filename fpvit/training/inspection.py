"""Finds what a training step takes in memory, FLOPs and communication, without running it."""

import collections
import math
import os
import re
from typing import Any

import jax

from fpvit.canvas.settings import CanvasSettings
from fpvit.data.batches import minutiae_slots
from fpvit.hardware import Hardware
from fpvit.parallel.mesh import make_mesh, round_up
from fpvit.training.config import require_divisible
from fpvit.training.flops import step_flops, traced_step
from fpvit.training.memory import working_bytes
from fpvit.training.step import Trainer
from fpvit.training.step_report import Remedy, StepReport

_COLLECTIVES = r"all-reduce|all-gather|reduce-scatter|all-to-all|collective-\w+|send|recv"
_LOWERING_PLATFORMS = {"gpu": "cuda"}
# JAX takes this share of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.
_GPU_SHARE = 0.75
_AIM = 2 / 3  # A step that needs more of the memory is tight, since the estimate can be low.


def inspect_here(trainer: Trainer, slots: int) -> StepReport:
    """Compiles the step for the devices of this job, and reports what their compiler says."""
    lowered = traced_step(trainer, slots).lower()
    compiled, device = lowered.compile(), trainer.mesh.local_devices[0]
    memory = compiled.memory_analysis()
    needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return _report(
        trainer, slots, device.device_kind, lowered.as_text(), compiled.as_text(), needed, limit
    )


def inspect_for(
    hardware: Hardware,
    config: Any,
    canvas: CanvasSettings,
    fingers: int,
    steps: int,
    most_minutiae: int,
    key: str,
) -> StepReport:
    """Lowers the step for other hardware. This process must simulate as many CPU devices."""
    require_divisible(config, hardware.devices, key)
    slots = minutiae_slots(config.most_minutiae, most_minutiae)
    kind, mesh = hardware.kind, make_mesh(jax.devices()[: hardware.devices])
    trainer = Trainer(config, canvas, fingers, steps, mesh, kind)
    platform = _LOWERING_PLATFORMS.get(kind.platform, kind.platform)
    program = traced_step(trainer, slots).lower(lowering_platforms=(platform,)).as_text()
    limit = hardware.memory_bytes
    if limit and kind.platform == "gpu":
        limit = int(float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") or _GPU_SHARE) * limit)
    # One device exchanges nothing, and compiling is the slow part.
    partitioned = partitioned_step(trainer, slots) if mesh.size > 1 else ""
    needed = estimated_bytes(trainer, slots)
    return _report(trainer, slots, hardware.name, program, partitioned, needed, limit, True)


def partitioned_step(trainer: Trainer, slots: int) -> str:
    """Returns the HLO of one device, from the partitioner that all of XLA's back ends share."""
    if trainer.runtime.attention != "xla":  # A CPU lacks the kernel, which exchanges nothing.
        trainer = trainer.changed({"attention": "xla"})
    lowered = traced_step(trainer, slots).lower()
    return lowered.compile({"xla_backend_optimization_level": 0}).as_text()


def collectives_in(partitioned: str) -> dict[str, list[list[int]]]:
    """Lists the shapes of the results of each kind of collective in an HLO program."""
    found = collections.defaultdict(list)
    for results, kind in re.findall(rf" = (.*?) ({_COLLECTIVES})(?:-done)?\(", partitioned):
        for shape in re.findall(r"\w+\[([\d,]*)\]", results):
            found[kind].append([int(side) for side in shape.split(",") if side])
    return dict(found)


def estimated_bytes(trainer: Trainer, slots: int) -> int:
    """Estimates the memory of one device, from the step of one device with its share of a batch."""
    config, alone = trainer.config, trainer
    if trainer.mesh.size > 1:
        rows = round_up(config.batch_size // trainer.mesh.size, 1 + trainer.loss.in_pairs)
        one_device = make_mesh(trainer.mesh.local_devices[:1])
        alone = trainer.changed({"batch_size": rows, "mesh.fsdp": 1}, one_device)
    traced = traced_step(alone, slots)
    state = trainer.abstract_state()
    batch = sum(_bytes(part) for part in jax.tree.leaves(traced.in_avals[0][1]))
    # With FSDP, a device gathers all the weights for the time of the step.
    gathered = 0 if config.mesh.fsdp == 1 else sum(map(_bytes, jax.tree.leaves(state.params)))
    return _bytes_on_one_device(state) + gathered + batch + working_bytes(traced.jaxpr.jaxpr)


def _report(
    trainer: Trainer,
    slots: int,
    hardware: str,
    program: str,
    partitioned: str,
    needed: int,
    limit: int | None,
    estimated: bool = False,
) -> StepReport:
    state, runtime = trainer.abstract_state(), trainer.runtime
    exchanged = collectives_in(partitioned).items()
    return StepReport(
        hardware=hardware,
        mesh=dict(trainer.mesh.shape),
        precision=runtime.dtype,
        attention=runtime.attention,
        resampling=runtime.resampling,
        parts=trainer.parts,
        parameters=trainer.parameters,
        head_parameters=sum(leaf.size for leaf in jax.tree.leaves(state.params["head"])),
        flops=step_flops(trainer, slots),
        checkpoint_bytes=sum(map(_bytes, jax.tree.leaves(state))),
        state_bytes=_bytes_on_one_device(state),
        memory_bytes=needed,
        memory_limit=limit,
        memory_is_estimated=estimated,
        remedies=_remedies(trainer, slots, needed, limit),
        collectives={
            kind: (len(shapes), sum(map(math.prod, shapes))) for kind, shapes in exchanged
        },
        program=program,
    )


def _remedies(trainer: Trainer, slots: int, needed: int, limit: int | None) -> tuple[Remedy, ...]:
    """Finds changes to the config with which a tight step fits, each with its memory."""
    if not limit or needed <= _AIM * limit:
        return ()
    config, correction = trainer.config, needed / estimated_bytes(trainer, slots)

    def first_that_fits(*candidates: dict[str, Any]) -> tuple[Remedy, ...]:
        for changes in candidates:
            memory = round(correction * estimated_bytes(trainer.changed(changes), slots))
            if memory <= _AIM * limit:
                return ((changes, memory),)
        return ()

    rows = config.batch_size // trainer.mesh.size // (1 + trainer.loss.in_pairs)
    fewest = config.accumulation_steps * needed / (_AIM * limit)
    counts = [count for count in range(math.ceil(fewest), rows + 1) if rows % count == 0]
    in_parts = [{"accumulation_steps": count} for count in counts[:3]]
    least = {"remat": True, "mesh.fsdp": 0, "accumulation_steps": max(1, rows)}
    with_remat = () if config.remat else first_that_fits({"remat": True})
    return (*with_remat, *first_that_fits(*in_parts)) or first_that_fits(least)


def _bytes(array: Any) -> int:
    return array.size * array.dtype.itemsize


def _bytes_on_one_device(state: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(state)
    )
