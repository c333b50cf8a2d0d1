"""Counts the arithmetic of a step, measures how fast training goes, and warns of slow input."""

import contextlib
import functools
import logging
import math
import time
import timeit
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import Mesh

from fpvit.base.hardware import kind_of_device
from fpvit.base.machine import Share
from fpvit.base.mesh import by_rows, on_accelerator
from fpvit.base.storage import delivered
from fpvit.data.batches import Route
from fpvit.prints.canvas import FIELD_CELL_PX, Canvas
from fpvit.training.step import Trainer

_UNPROFILED, _PROFILED = 2, 5  # These count steps. The first step compiles, so it is left out.
_AVERAGED_OVER_S, _TOO_MUCH_WAITING, _FIRST_SILENCE_S = 20, 0.1, 600

_log = logging.getLogger(__name__)


def abstract_batch(trainer: Trainer, slots: int) -> Canvas:
    """Describes a batch with room for `slots` minutiae a print, without reading one."""
    size, cells = trainer.canvas.size_px, trainer.canvas.size_px // FIELD_CELL_PX
    parts = {
        "image": ((size, size), np.uint8),
        "map": ((size, size, trainer.canvas.map_channels), np.uint8),
        "mask": ((cells, cells), np.uint8),
        "ridge_field": ((cells, cells, 3), np.uint8),
        "minutiae": ((slots, 4), np.float32),
        "places": ((slots, 2), np.float32),
        "present": ((slots,), np.bool_),
        "finger": ((), np.int32),
    }
    rows, split = trainer.config.batch_size, by_rows(trainer.mesh)
    names = [*trainer.parts, "finger"]
    if "minutiae" in names:
        names.append("present")
    shapes = {
        name: jax.ShapeDtypeStruct((rows, *parts[name][0]), parts[name][1], sharding=split)
        for name in names
    }
    return Canvas(**shapes)


def traced_step(trainer: Trainer, slots: int) -> Any:
    """Traces the step, which can then be inspected or lowered for any platform."""
    return trainer.step.trace(trainer.abstract_state(), abstract_batch(trainer, slots))


def step_flops(trainer: Trainer, slots: int) -> float:
    """Counts the FLOPs of a step on all devices together, without those that `remat` repeats."""
    if trainer.runtime.remat or trainer.runtime.attention != "xla":
        trainer = trainer.changed({"remat": False, "attention": "xla"})
    return count_flops(traced_step(trainer, slots).jaxpr.jaxpr)


def count_flops(program: core.Jaxpr) -> float:
    """Counts the FLOPs of a program's matrix products and convolutions."""
    total = 0.0
    for operation in program.eqns:
        settings, name = operation.params, operation.primitive.name
        if name in ("dot_general", "conv_general_dilated"):
            left, right, out = (v.aval.shape for v in (*operation.invars, *operation.outvars))  # type: ignore[attr-defined]
            if name == "dot_general":
                terms = math.prod(left[axis] for axis in settings["dimension_numbers"][0][0])
            else:  # A dilated input is mostly zeros, which cost nothing.
                outputs = right[settings["dimension_numbers"].rhs_spec[0]]
                terms = math.prod(right) / outputs / math.prod(settings["lhs_dilation"])
            total += 2 * math.prod(out) * terms
        inner = list(map(count_flops, core.jaxprs_in_params(settings)))
        repeats = settings["length"] if name == "scan" else 1
        total += max(inner) if name == "cond" else repeats * sum(inner)
    return total


def peak_flops(mesh: Mesh, dtype: str) -> float:
    """Returns the peak FLOP/s of all devices, from the maker's figure or else by measuring."""
    device = mesh.local_devices[0]
    kind = kind_of_device(device.device_kind)
    if dtype == "bfloat16" and kind and kind.peak_tflops:
        return 1e12 * kind.peak_tflops * mesh.size
    if on_accelerator(mesh):
        return _measured_flops(device, dtype, 8192) * mesh.size
    # The simulated CPU devices of one host share its cores.
    return _measured_flops(device, dtype, 1024) * mesh.size / len(mesh.local_devices)


@functools.cache
def _measured_flops(device: jax.Device, dtype: str, side: int) -> float:
    matrix = jax.device_put(np.ones((side, side), jnp.dtype(dtype)), device)
    product = functools.partial(jnp.matmul, precision="highest" if dtype == "float32" else None)
    times = timeit.repeat(lambda: product(matrix, matrix).block_until_ready(), number=1, repeat=4)
    return 2 * side**3 / min(times)


class Pace:
    """Times the steps between two log entries, and how long they waited for their input."""

    def __init__(self, batch_size: int, step_flops: float, peak_flops: float) -> None:
        self._batch_size, self._least_step_s = batch_size, step_flops / peak_flops
        self._clock = ThreadPoolExecutor(1)
        self._finished: Future[float] | None = None
        self.restart()

    def restart(self) -> None:
        """Begins a new stretch of steps."""
        self._since, self.waited_s = time.perf_counter(), 0.0

    @property
    def spent_s(self) -> float:
        """Returns the time since the restart."""
        return time.perf_counter() - self._since

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the time that the block takes out of the figures."""
        began = time.perf_counter()
        yield
        self._since += time.perf_counter() - began

    def note_step(self, result: Any) -> None:
        """Takes the result of the step that the devices have just been given."""

        def time_of_finishing() -> float:
            jax.block_until_ready(result)
            return time.perf_counter()

        self._finished = self._clock.submit(time_of_finishing)

    def timed(self, batches: Iterator[Canvas]) -> Iterator[Canvas]:
        """Yields the batches, and adds to `waited_s` the time that the devices waited for each."""
        asked = time.perf_counter()
        for batch in batches:
            # The host runs a step ahead, so its wait costs nothing while the devices are busy.
            if self._finished is None or self._finished.done():
                idle_since = max(asked, self._finished.result()) if self._finished else asked
                self.waited_s += time.perf_counter() - idle_since
            yield batch
            asked = time.perf_counter()

    def figures(self, steps: int, waited_s: float) -> dict[str, float]:
        """Returns the figures since the restart. `waited_s` is the wait of the slowest host."""
        spent_s = self.spent_s
        return {
            "images_per_second": steps * self._batch_size / spent_s,
            "peak_flops_share": steps * self._least_step_s / spent_s,
            "input_wait_share": min(1.0, waited_s / spent_s),
        }


class InputWarning:
    """Warns when a run waits for its input. After each warning it stays silent twice as long."""

    def __init__(self, remedy: str) -> None:
        self._remedy, self._started = remedy, False
        self._spent_s = self._waited_s = 0.0
        self._silent_for_s, self._next_silence_s = 0.0, _FIRST_SILENCE_S

    def note(self, spent_s: float, waited_s: float) -> None:
        """Takes the times of one stretch of steps."""
        if not self._started:  # The first stretch includes the start of the workers.
            self._started = True
            return
        self._spent_s, self._waited_s = self._spent_s + spent_s, self._waited_s + waited_s
        self._silent_for_s -= spent_s
        if self._spent_s < _AVERAGED_OVER_S:
            return
        share = min(1.0, self._waited_s / self._spent_s)
        if share > _TOO_MUCH_WAITING and self._silent_for_s <= 0:
            _log.warning(
                "Training waits for its input %.0f%% of the time. %s", 100 * share, self._remedy
            )
            self._silent_for_s = self._next_silence_s
            self._next_silence_s *= 2
        self._spent_s = self._waited_s = 0.0


def remedy_for_waiting(route: Route, share: Share, remote: bool, size_bytes: int) -> str:
    """Says what would make the input faster. `size_bytes` is the size of all decoded prints."""
    if remote:
        remedies = ["Copy the shards to a local disk with --stage FOLDER."]
    elif route.workers < share.cores - 1:
        more = min(share.cores - 1, max(4, 2 * route.workers))
        remedies = [f"Read in more processes with --config.input.workers={more}."]
    else:
        remedies = [f"Give each host more than its {share.cores} core(s), or a faster disk."]
    if route.in_memory:
        remedies.append("Reading ends once every print has been drawn, as they are kept in memory.")
    elif size_bytes < share.memory_bytes:
        remedies.append(
            f"Or keep the prints in memory with --config.input.cache=memory, which takes "
            f"{size_bytes / 1e9:,.1f} GB for each host."
        )
    return " ".join(remedies)


def profiled(batches: Iterator[Canvas], folder: Path) -> Generator[Canvas]:
    """Records a few early steps in `folder`, for TensorBoard's profiler and for Perfetto."""
    with contextlib.ExitStack() as recording:
        for done, batch in enumerate(batches):
            if done == _UNPROFILED:
                local = recording.enter_context(delivered(folder))
                recording.enter_context(jax.profiler.trace(local))
            elif done == _UNPROFILED + _PROFILED:
                recording.close()
            with jax.profiler.StepTraceAnnotation("train", step_num=done):
                yield batch
