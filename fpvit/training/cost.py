"""The arithmetic of a training step, and how much of it the devices could do."""

import functools
import math
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import Mesh

from fpvit.canvas.arrays import Arrays
from fpvit.canvas.settings import FIELD_CELL_PX
from fpvit.parallel.mesh import by_rows, on_accelerator
from fpvit.training.config import load_config
from fpvit.training.step import Trainer

# The makers' dense bfloat16 figures. A chip of TPU v2, v3 or 7x is two devices.
PEAK_TFLOPS = {
    "TPU v2": 22.5,
    "TPU v3": 61.5,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
    "TPU v6e": 918,
    "TPU7x": 1153.5,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H200": 989,
    "NVIDIA L4": 121,
}


def abstract_batch(trainer: Trainer, slots: int) -> Arrays:
    size, cells = trainer.canvas.size_px, trainer.canvas.size_px // FIELD_CELL_PX
    parts = {
        "image": ((size, size), np.uint8),
        "map": ((size, size, trainer.canvas.map_channels), np.uint8),
        "mask": ((cells, cells), np.uint8),
        "ridge_field": ((cells, cells, 3), np.uint8),
        "minutiae": ((slots, 4), np.float32),
        "present": ((slots,), np.bool_),
        "finger": ((), np.int32),
    }
    rows, split = trainer.config.batch_size, by_rows(trainer.mesh)
    return {
        name: jax.ShapeDtypeStruct((rows, *parts[name][0]), parts[name][1], sharding=split)
        for name in (*trainer.parts, "finger", *["present"] * ("minutiae" in trainer.parts))
    }


def step_flops(trainer: Trainer, slots: int) -> float:
    """Of its matrix products and convolutions, on all devices. What `remat` repeats is left out."""
    if trainer.runtime.remat or trainer.runtime.attention != "xla":
        plain = load_config(trainer.config, {"remat": False, "attention": "xla"})
        trainer = Trainer(plain, trainer.canvas, trainer.fingers, trainer.total_steps, trainer.mesh)
    traced = trainer.step.trace(trainer.abstract_state(), abstract_batch(trainer, slots))
    return count_flops(traced.jaxpr.jaxpr)


def count_flops(program: core.Jaxpr) -> float:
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
        inner = sum(map(count_flops, core.jaxprs_in_params(settings)))
        total += inner * (settings["length"] if name == "scan" else 1)
    return total


def peak_flops(mesh: Mesh, dtype: str) -> float:
    """A second, of all devices: the maker's figure, or else the speed of a large product."""
    device = mesh.local_devices[0]
    if dtype == "bfloat16" and device.device_kind in PEAK_TFLOPS:
        return 1e12 * PEAK_TFLOPS[device.device_kind] * mesh.size
    if on_accelerator(mesh):
        return _measured(device, dtype, 8192) * mesh.size
    return _measured(device, dtype, 1024) * mesh.size / len(mesh.local_devices)  # Shared cores.


@functools.cache
def _measured(device: jax.Device, dtype: str, side: int) -> float:
    matrix = jax.device_put(np.ones((side, side), jnp.dtype(dtype)), device)
    times = timeit.repeat(lambda: (matrix @ matrix).block_until_ready(), number=1, repeat=4)
    return 2 * side**3 / min(times)
