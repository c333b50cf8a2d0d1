"""Counts the arithmetic of a training step, and finds how much of it the devices could do."""

import functools
import math
import timeit
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import Mesh

from fpvit.canvas.arrays import Arrays
from fpvit.canvas.settings import FIELD_CELL_PX
from fpvit.hardware import kind_of_device
from fpvit.parallel.mesh import by_rows, on_accelerator
from fpvit.training.step import Trainer


def abstract_batch(trainer: Trainer, slots: int) -> Arrays:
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
    return {
        name: jax.ShapeDtypeStruct((rows, *parts[name][0]), parts[name][1], sharding=split)
        for name in (*trainer.parts, "finger", *["present"] * ("minutiae" in trainer.parts))
    }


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
