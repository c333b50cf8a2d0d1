"""Checks a training run without running it, and finds its memory, FLOPs and communication.

JAX fixes its devices when it starts, so a check for hardware that this machine lacks runs in a
child process, which opens no GPU or TPU. It simulates the right number of CPU devices, or it uses
XLA's GPU compiler.
"""

import collections
import functools
import gc
import itertools
import logging
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import loky
from humanize import naturalsize
from jax.extend import core
from ml_collections import ConfigDict

from fpvit.base import gpu_compiler, hosts
from fpvit.base.errors import InputError
from fpvit.base.hardware import Hardware, find_hardware, kind_of_device, stand_in_for_cudnn
from fpvit.base.mesh import make_mesh, round_up
from fpvit.base.plugins import RegisteredClasses
from fpvit.base.storage import (
    StrPath,
    any_path,
    free_bytes,
    is_remote,
    require_replaceable,
    require_writable,
    write_bytes,
)
from fpvit.base.terminal import aligned
from fpvit.data.batches import minutiae_slots
from fpvit.data.staging import require_room
from fpvit.prints.canvas import CanvasSettings
from fpvit.training.config import require_divisible
from fpvit.training.pace import step_flops, traced_step
from fpvit.training.step import Trainer

if TYPE_CHECKING:  # The child process has no use for this module, which is slow to import.
    from fpvit.training.job import Job

_USUAL_CANVAS = CanvasSettings()
_IDLE_S = 10  # A child whose parent was killed ends after this long.
_COLLECTIVES = r"all-reduce|all-gather|reduce-scatter|all-to-all|collective-\w+|send|recv"
# JAX takes this share of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.
_GPU_SHARE = 0.75
_AIM = 2 / 3  # A step that needs more of the memory is tight, since the estimate can be low.
# These operations run as library kernels, which read their operands from memory.
_KERNELS = {"dot_general", "conv_general_dilated", "sort", "top_k", "optimization_barrier"}
_KERNEL_PREFIXES = ("dot_product_attention", "scatter")
_LOOPS_AND_BRANCHES = {"scan", "while", "cond"}
# A value is fused if its inputs are no larger than itself. This allows for a bias or a mean too.
_FUSED_UP_TO = 1.1

Remedy = tuple[dict[str, Any], int]  # This holds changes to a config, and the memory with them.

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """A report says what one training step takes on some hardware. Memory is for one device."""

    hardware: str
    mesh: dict[str, int]
    kernels: str  # This names the precision, and the ways of attention and of resampling.
    parts: tuple[str, ...]  # These are the parts of a record that the shards must hold.
    parameters: int
    head_parameters: int
    flops: float
    checkpoint_bytes: int
    state_bytes: int
    memory_bytes: int
    memory_limit: int | None
    memory_is_estimated: bool
    batch_size: int
    bound: gpu_compiler.Bound | None  # Only a step that was compiled for a known GPU has one.
    remedies: tuple[Remedy, ...]
    # This counts the arrays and the values that each kind of collective exchanges.
    collectives: dict[str, tuple[int, int]]
    program: str = field(repr=False)  # This is the step as StableHLO text.
    compiled: str = field(repr=False)  # This is its optimised HLO, if it was compiled.

    def facts(self) -> list[tuple[str, str]]:
        """Lists the findings as (name, text), for `terminal.aligned`."""
        mesh = " x ".join(f"{size} {axis}" for axis, size in self.mesh.items())
        limit = f" of {naturalsize(self.memory_limit)}" if self.memory_limit else ""
        exchanged = [
            f"{kind} of {values:,} values in {arrays:,} arrays"
            for kind, (arrays, values) in self.collectives.items()
        ]
        return [
            ("mesh", f"{mesh} on {self.hardware}"),
            ("kernels", self.kernels),
            ("parameters", f"{self.parameters:,}, and {self.head_parameters:,} in the classifier"),
            ("FLOPs", f"{self.flops:.3g} a step"),
            (
                "memory",
                f"{self._needed} a device{limit}, of which {naturalsize(self.state_bytes)} is "
                "weights and optimiser state",
            ),
            ("collectives", "; ".join(exchanged) or "none"),
            *self._speed(),
        ]

    def _speed(self) -> list[tuple[str, str]]:
        if not self.bound:
            return []
        kernels, moved, memory_s, arithmetic_s = self.bound
        rate = self.batch_size / max(memory_s, arithmetic_s)
        limit = "memory" if memory_s > arithmetic_s else "arithmetic"
        return [
            ("traffic", f"{naturalsize(moved)} a step on each device, in {kernels:,} kernels"),
            ("speed", f"at most {rate:,.0f} prints/s, set by {limit}: a bound, not a measurement"),
        ]

    def require_fit(self) -> None:
        """Refuses a step that needs more memory than a device has, and warns of a tight one."""
        if not self.memory_limit:
            return
        need = (
            f"A step needs {self._needed} on each device, and {self.hardware} offers "
            f"{naturalsize(self.memory_limit)}."
        )
        choices = " or ".join(
            " ".join(f"--config.{key}={str(value).lower()}" for key, value in changes.items())
            + f" (about {naturalsize(memory)})"
            for changes, memory in self.remedies
        )
        if self.memory_bytes > self.memory_limit:
            otherwise = "Choose a smaller network or batch, or devices with more memory."
            raise InputError(f"{need} {f'Add {choices}.' if choices else otherwise}")
        if choices:
            _log.warning("%s If it runs out, add %s.", need, choices)

    @property
    def is_tight(self) -> bool:
        """Whether the step needs so much of the memory that it might not fit."""
        return self.memory_bytes > _AIM * (self.memory_limit or math.inf)

    @property
    def _needed(self) -> str:
        needed = naturalsize(self.memory_bytes)
        return f"about {needed}" if self.memory_is_estimated else needed


def check_job(
    job: "Job", for_device: str | None, save_program: StrPath | None, save_compiled: StrPath | None
) -> None:
    """Checks a run for the named hardware, or for the devices at hand, and prints the findings."""
    config, plan, data = job.config, job.plan, job.data
    hardware = None if for_device is None else find_hardware(for_device)
    if hardware and not gpu_compiler.can_compile_for(hardware.kind):
        if save_compiled is not None:
            raise InputError(
                "--save-compiled needs a compiler for the device. With --for, that means a named "
                "GPU such as h100, and the extra 'cuda'. --save-program needs neither."
            )
        if hardware.kind.gpu:
            _log.info("With the extra 'cuda', this also finds the true memory and a top speed.")
    program, compiled = map(_file_for_step, (save_program, save_compiled))
    if program and program == compiled:
        raise InputError("--save-program and --save-compiled need a file each.")
    resumed_at = hosts.on_writer(job.resumable_step)
    if resumed_at is None:
        job.initial_weights()
    if hardware:
        report = rehearse(
            config,
            hardware,
            canvas=data.settings,
            fingers=plan.classes,
            most_minutiae=data.most_minutiae,
            steps=plan.total_steps,
            ignore_memory=True,  # The findings are printed before the step is refused.
            always_compile=True,
        )
        data.require_parts(report.parts)
        for shards, used in data.divided(plan.used):
            shards.read(used[: config.batch_size], report.parts)
        devices = hardware.devices
        in_words = f"{devices} device(s) of {hardware.name}, simulated"
    else:
        batches = job.batches(data)
        batches.at(0)
        report = _inspect_here(job.trainer, batches.slots)
        devices, in_words = job.trainer.mesh.size, job.devices_in_words
        if job.stage:  # With other hardware, the copy goes to that machine's disk.
            require_room(data.sets, job.stage)
    for file, text in ((program, report.program), (compiled, report.compiled)):
        if file:
            write = functools.partial(write_bytes, file, text.encode(), may_replace=_holds_a_step)
            hosts.on_writer(write)
    copies = config.keep_checkpoints + 2 if resumed_at is None else 2
    hosts.on_writer(
        lambda: _require_room_for_checkpoints(job.workdir, copies * report.checkpoint_bytes)
    )

    left, rows = plan.total_steps - (resumed_at or 0), config.batch_size // devices
    start = "a new run" if resumed_at is None else f"resumes after step {resumed_at:,}"
    facts = {
        "data": job.data_in_words,
        "workdir": f"{job.workdir}: {start}; {naturalsize(report.checkpoint_bytes)} a checkpoint",
        "steps": f"{left:,} left, of {config.batch_size:,} prints: {rows:,} a device",
        "epochs": job.epochs_in_words,
        "devices": in_words,
        **dict(report.facts()),
    }
    facts["FLOPs"] += f", {report.flops * left:.3g} left"
    print(aligned(facts.items()))
    report.require_fit()


def _file_for_step(path: StrPath | None) -> Path | None:
    if path is None:
        return None
    require_writable((file := any_path(path)).parent)
    require_replaceable(file, _holds_a_step)
    return file


def _holds_a_step(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(32).startswith((b"module @jit__step", b"HloModule jit__step"))


def rehearse(
    config: ConfigDict,
    hardware: Hardware,
    *,
    canvas: CanvasSettings = _USUAL_CANVAS,
    fingers: int = 1000,
    most_minutiae: int = 128,
    steps: int = 1000,
    key: str = "batch_size",
    ignore_memory: bool = False,
    always_compile: bool = False,
) -> StepReport:
    """Builds the step that would run on `hardware`, lowers it, and reports what it takes.

    Args:
        config: The training config. Any mistake in it raises `InputError`.
        hardware: The devices to build the step for.
        canvas: The canvas settings of the shards.
        fingers: The number of training fingers, which sets the size of the classifier.
        most_minutiae: The most minutiae that any print of the shards has.
        steps: The length of the run, which the learning-rate schedule depends on.
        key: The config key that a message names if the batch does not divide.
        ignore_memory: Whether to accept a step that will not fit in memory.
        always_compile: Whether to use XLA's GPU compiler wherever that is possible. It takes about
            a minute, so by default it is used only if the estimate of the memory is tight.
    """
    require_divisible(config, hardware.devices, key)
    slots = minutiae_slots(config.most_minutiae, most_minutiae)
    arguments = RegisteredClasses(), hardware, slots, config, canvas, fingers, steps

    def inspected(with_gpu_compiler: bool) -> StepReport:
        on_cpus = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(hardware.devices)}
        environment = gpu_compiler.ENVIRONMENT if with_gpu_compiler else on_cpus
        with loky.ProcessPoolExecutor(
            1, timeout=_IDLE_S, initializer=stand_in_for_cudnn, env=environment
        ) as child:
            try:
                return child.submit(_inspect_for, *arguments, with_gpu_compiler).result()
            except loky.BrokenProcessPool as error:
                raise InputError(
                    f"This machine could not simulate the {hardware.devices:,} devices of "
                    f"{hardware.name}. It may have too little memory."
                ) from error

    can_compile = gpu_compiler.can_compile_for(hardware.kind)
    report = inspected(can_compile and always_compile)
    if can_compile and report.memory_is_estimated and report.is_tight:
        report = inspected(with_gpu_compiler=True)
    if not ignore_memory:
        report.require_fit()
    return report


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
        rows = round_up(config.batch_size // trainer.mesh.size, 2 if trainer.loss.in_pairs else 1)
        one_device = make_mesh([trainer.mesh.devices.flat[0]])
        alone = trainer.changed({"batch_size": rows, "mesh.fsdp": 1}, one_device)
    traced = traced_step(alone, slots)
    state = trainer.abstract_state()
    batch = sum(_bytes(part) for part in jax.tree.leaves(traced.in_avals[0][1]))
    # With FSDP, a device gathers all the weights for the time of the step.
    gathered = 0 if config.mesh.fsdp == 1 else sum(map(_bytes, jax.tree.leaves(state.params)))
    return _bytes_on_one_device(state) + gathered + batch + _working_bytes(traced.jaxpr.jaxpr)


def compiled_bytes(compiled: Any) -> int:
    """Returns the memory that a compiled step needs on each device. Its results take no more."""
    memory = compiled.memory_analysis()
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes


def _inspect_here(trainer: Trainer, slots: int) -> StepReport:
    """Compiles the step for the devices of this job, and reports what their compiler says."""
    lowered, device = traced_step(trainer, slots).lower(), trainer.mesh.local_devices[0]
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return _report(trainer, slots, device.device_kind, lowered, lowered.compile(), limit)


def _inspect_for(
    own_classes: RegisteredClasses,
    hardware: Hardware,
    slots: int,
    config: ConfigDict,
    canvas: CanvasSettings,
    fingers: int,
    steps: int,
    with_gpu_compiler: bool,
) -> StepReport:
    """Lowers the step for other hardware, in the child process."""
    gc.set_threshold(50_000)  # Tracing makes many objects, which the collector would walk often.
    own_classes.receive()
    kind = hardware.kind
    devices = gpu_compiler.absent_gpus(hardware) if with_gpu_compiler else jax.devices()
    trainer = Trainer(config, canvas, fingers, steps, make_mesh(devices[: hardware.devices]), kind)
    platform = "cuda" if kind.platform == "gpu" else kind.platform
    lowered = traced_step(trainer, slots).lower(lowering_platforms=(platform,))
    try:
        compiled = gpu_compiler.compile_untuned(lowered) if with_gpu_compiler else None
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).splitlines()[0][:300]
        raise InputError(f"XLA cannot compile the step for {hardware.name}: {cause}") from None
    limit = hardware.memory_bytes
    if limit and kind.platform == "gpu":
        limit = int(float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") or _GPU_SHARE) * limit)
    return _report(trainer, slots, hardware.name, lowered, compiled, limit)


def _report(
    trainer: Trainer,
    slots: int,
    hardware: str,
    lowered: jax.stages.Lowered,
    compiled: jax.stages.Compiled | None,
    limit: int | None,
) -> StepReport:
    state, runtime, mesh = trainer.abstract_state(), trainer.runtime, trainer.mesh
    flops, bound = step_flops(trainer, slots), None
    if compiled:
        needed, optimised = compiled_bytes(compiled), compiled.as_text() or ""
        exchanged = collectives_in(optimised)
        if (kind := kind_of_device(mesh.devices.flat[0].device_kind)) and kind.gpu:
            bound = gpu_compiler.bound_of(optimised, flops / mesh.size, kind, runtime.dtype)
    else:
        needed, optimised = estimated_bytes(trainer, slots), ""
        # One device exchanges nothing, and compiling is the slow part.
        exchanged = collectives_in(partitioned_step(trainer, slots)) if mesh.size > 1 else {}
    return StepReport(
        hardware=hardware,
        mesh=dict(mesh.shape),
        kernels=f"{runtime.dtype}, {runtime.attention} attention, {runtime.resampling} resampling",
        parts=trainer.required,
        parameters=trainer.parameters,
        head_parameters=sum(leaf.size for leaf in jax.tree.leaves(state.params["head"])),
        flops=flops,
        checkpoint_bytes=sum(map(_bytes, jax.tree.leaves(state))),
        state_bytes=_bytes_on_one_device(state),
        memory_bytes=needed,
        memory_limit=limit,
        memory_is_estimated=compiled is None,
        batch_size=trainer.config.batch_size,
        bound=bound,
        remedies=_remedies(trainer, slots, needed, limit),
        collectives={kind: (len(s), sum(map(math.prod, s))) for kind, s in exchanged.items()},
        program=lowered.as_text(),
        compiled=optimised,
    )


def _remedies(trainer: Trainer, slots: int, needed: int, limit: int | None) -> tuple[Remedy, ...]:
    """Finds changes to the config with which a tight step fits, each with its memory."""
    if not limit or needed <= _AIM * limit:
        return ()
    # XLA computes values again to squeeze a tight step in, so a lower figure corrects nothing.
    config, correction = trainer.config, max(1, needed / estimated_bytes(trainer, slots))

    def first_that_fits(*candidates: dict[str, Any]) -> tuple[Remedy, ...]:
        for changes in candidates:
            memory = round(correction * estimated_bytes(trainer.changed(changes), slots))
            if memory <= _AIM * limit:
                return ((changes, memory),)
        return ()

    rows = config.batch_size // trainer.mesh.size // (2 if trainer.loss.in_pairs else 1)
    fewest = config.accumulation_steps * needed / (_AIM * limit)
    counts = [count for count in range(math.ceil(fewest), rows + 1) if rows % count == 0]
    in_parts = [{"accumulation_steps": count} for count in counts[:3]]
    least = {"remat": True, "mesh.fsdp": 0, "accumulation_steps": max(1, rows)}
    with_remat = () if config.remat else first_that_fits({"remat": True})
    return (*with_remat, *first_that_fits(*in_parts)) or first_that_fits(least)


def _require_room_for_checkpoints(workdir: Path, size: int) -> None:
    if is_remote(workdir):  # Only a write shows whether this account may use the bucket.
        write_bytes(trial := workdir / ".trial.partial", b"")
        trial.unlink()
    elif size > (free := free_bytes(workdir)):
        raise InputError(
            f"Checkpoints need {naturalsize(size)} in {workdir}, and {naturalsize(free)} is free."
        )


def _bytes_on_one_device(state: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(state)
    )


def _bytes(array: Any) -> int:
    """Returns the size of an array or of its description, and 0 for a token, which has no shape."""
    return math.prod(array.shape) * array.dtype.itemsize if hasattr(array, "shape") else 0


# The rest estimates the memory of a traced program on an accelerator, without compiling it.
#
# Only the accelerator's own compiler knows the true figure, and XLA's CPU back end is a poor guide,
# because it widens bfloat16 to float32. So the estimate follows the program's operations in order,
# and adds up the arrays that are alive. Like XLA, it takes a cheap operation to be fused into
# whatever uses it: its result needs no memory, but its inputs stay alive instead.


@dataclass(eq=False)
class _Buffer:
    """A buffer is a block of memory, which is alive from its first use to its last."""

    size: int
    first_use: int
    last_use: int


@dataclass
class _Value:
    """A value is an array that lies in its own buffer, or is computed from `sources` on use."""

    size: int
    sources: frozenset[_Buffer]
    stored: bool


def _working_bytes(program: core.Jaxpr) -> int:
    """Returns the most memory that a program needs at one time, besides its arguments."""
    timeline = _Timeline()
    # Arguments take no working memory, but their size decides what is fused.
    sizes = [_bytes(variable.aval) for variable in program.invars]
    arguments = [_Value(size, frozenset([_Buffer(size, 0, 0)]), stored=True) for size in sizes]
    timeline.follow(program, arguments)
    changes = [0] * (timeline.now + 2)
    for buffer in timeline.buffers:
        changes[buffer.first_use] += buffer.size
        changes[buffer.last_use + 1] -= buffer.size
    return max(itertools.accumulate(changes))


class _Timeline:
    """A timeline records the buffers that a program allocates, one operation after another."""

    def __init__(self) -> None:
        self.buffers: list[_Buffer] = []
        self.now = 0

    def follow(self, program: core.Jaxpr, arguments: Sequence[_Value]) -> list[_Value]:
        """Goes through the operations of `program`, and returns the values of its results."""
        values = dict(zip(program.invars, arguments, strict=True))

        def look_up(variable: Any) -> _Value:
            known = None if isinstance(variable, core.Literal) else values.get(variable)
            return known or _Value(_bytes(variable.aval), frozenset(), stored=True)

        for operation in program.eqns:
            results = self._apply(operation, list(map(look_up, operation.invars)))
            values.update(zip(operation.outvars, results, strict=True))
        return list(map(look_up, program.outvars))

    def _apply(self, operation: core.JaxprEqn, operands: list[_Value]) -> list[_Value]:
        name, inner = operation.primitive.name, list(core.jaxprs_in_params(operation.params))
        is_call = len(inner) == 1 and len(inner[0].invars) == len(operands)
        if is_call and name not in _LOOPS_AND_BRANCHES:
            if operation.params.get("differentiated"):
                # The backward pass of `remat` starts from stored inputs.
                for operand in operands:
                    self._store(operand)
            return self.follow(inner[0], operands)
        is_kernel = bool(inner) or name in _KERNELS or name.startswith(_KERNEL_PREFIXES)
        if is_kernel and not _is_matrix_times_vector(operation):
            for operand in operands:
                self._store(operand)
        self.now += 1
        sources = frozenset().union(*(operand.sources for operand in operands))
        if inner:
            self._allocate(max(map(_working_bytes, inner)), sources)
        results = [
            _Value(_bytes(variable.aval), sources, stored=False) for variable in operation.outvars
        ]
        for result in results:
            if is_kernel or sum(source.size for source in sources) > _FUSED_UP_TO * result.size:
                self._store(result)
                # A cheap operation writes over an input of its own size that nothing needs later.
                for source in sources:
                    if not is_kernel and source.size == result.size:
                        source.last_use = max(source.first_use, self.now - 1)
        return results

    def _store(self, value: _Value) -> None:
        if not value.stored:
            value.sources = frozenset([self._allocate(value.size, value.sources)])
            value.stored = True

    def _allocate(self, size: int, made_from: frozenset[_Buffer]) -> _Buffer:
        for source in made_from:
            source.last_use = self.now
        self.buffers.append(_Buffer(size, self.now, self.now))
        return self.buffers[-1]


def _is_matrix_times_vector(operation: core.JaxprEqn) -> bool:
    """Tells whether an operation multiplies a matrix by a vector.

    XLA turns such a product into a sum, into which the making of the matrix is fused.
    """
    if operation.primitive.name != "dot_general":
        return False
    variables: Any = operation.invars
    return any(
        math.prod(n for axis, n in enumerate(operand.aval.shape) if axis not in (*summed, *batch))
        == 1
        for operand, summed, batch in zip(
            variables, *operation.params["dimension_numbers"], strict=True
        )
    )
