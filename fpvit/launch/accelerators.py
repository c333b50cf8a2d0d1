"""What the name of a TPU type, such as v5litepod-16, says about it."""

import dataclasses
import math
import re

from fpvit.errors import InputError

# Generation: what a chip counts for in the name, JAX's devices on a chip, the TPU VM image.
_GENERATIONS = {
    "v2": (2, 2, "tpu-ubuntu2204-base"),
    "v3": (2, 2, "tpu-ubuntu2204-base"),
    "v4": (2, 1, "tpu-ubuntu2204-base"),
    "v5litepod": (1, 1, "v2-alpha-tpuv5-lite"),
    "v5p": (2, 1, "v2-alpha-tpuv5"),
    "v6e": (1, 1, "v2-alpha-tpuv6e"),
    "tpu7x": (2, 2, None),
}


@dataclasses.dataclass(frozen=True)
class Accelerator:
    """A generation that is newer than this table leaves all but `size` unknown."""

    size: int
    chips: int | None = None
    devices: int | None = None
    runtime_version: str | None = None


def accelerator(name: str) -> Accelerator:
    if not (parts := re.fullmatch(r"([a-z][a-z0-9]*)-([1-9]\d*(?:x[1-9]\d*)*)", name)):
        raise InputError(f"--accelerator-type must be a type such as v6e-16, not {name!r}.")
    generation, shape = parts.groups()
    if generation == "v5e":
        raise InputError(f"Google's tools call {name} v5litepod-{shape}. Give that name.")
    size = math.prod(map(int, shape.split("x")))
    if generation not in _GENERATIONS:
        return Accelerator(size)
    counted, devices, runtime_version = _GENERATIONS[generation]
    chips = size if "x" in shape else max(1, size // counted)
    return Accelerator(chips * counted, chips, chips * devices, runtime_version)
