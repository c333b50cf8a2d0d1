"""Describes the accelerators that a user can name, such as h100, a100-8 or v6e-16.

The figures are the makers' own. This module imports no numerical library, so that the launchers
can use it.
"""

import math
import re
from dataclasses import dataclass

from fpvit.errors import InputError, unknown

_GIB = 1 << 30
MOST_DEVICES = 16_384  # No TPU pod has more.


@dataclass(frozen=True)
class DeviceKind:
    """This describes one device as JAX sees it. A chip of TPU v2, v3 or 7x is two devices."""

    platform: str  # This is "tpu", "gpu" or "cpu".
    jax_names: tuple[str, ...] = ()  # `jax.Device.device_kind` is one of these.
    memory_gib: float | None = None
    peak_tflops: float | None = None  # This is for dense matrices in bfloat16.
    compute_capability: str = ""  # Only NVIDIA's GPUs have one.
    size_per_chip: int = 1  # The number in a TPU's name counts cores in some generations.
    devices_per_chip: int = 1


KINDS = {
    "v2": DeviceKind("tpu", ("TPU v2",), 8, 22.5, size_per_chip=2, devices_per_chip=2),
    "v3": DeviceKind("tpu", ("TPU v3",), 16, 61.5, size_per_chip=2, devices_per_chip=2),
    "v4": DeviceKind("tpu", ("TPU v4",), 32, 275, size_per_chip=2),
    "v5litepod": DeviceKind("tpu", ("TPU v5 lite", "TPU v5e"), 16, 197),
    "v5p": DeviceKind("tpu", ("TPU v5", "TPU v5p"), 95, 459, size_per_chip=2),
    "v6e": DeviceKind("tpu", ("TPU v6 lite", "TPU v6e"), 32, 918),
    "tpu7x": DeviceKind("tpu", ("TPU7x",), 96, 1153.5, size_per_chip=2, devices_per_chip=2),
    "t4": DeviceKind("gpu", ("Tesla T4",), 15, None, "7.5"),
    "v100": DeviceKind("gpu", ("Tesla V100-SXM2-16GB",), 16, None, "7.0"),
    "a10g": DeviceKind("gpu", ("NVIDIA A10G",), 22.5, None, "8.6"),
    "l4": DeviceKind("gpu", ("NVIDIA L4",), 22.5, 121, "8.9"),
    "l40s": DeviceKind("gpu", ("NVIDIA L40S",), 45, 362, "8.9"),
    "a100": DeviceKind("gpu", ("NVIDIA A100-SXM4-40GB",), 40, 312, "8.0"),
    "a100-80gb": DeviceKind("gpu", ("NVIDIA A100-SXM4-80GB",), 80, 312, "8.0"),
    "h100": DeviceKind("gpu", ("NVIDIA H100 80GB HBM3",), 80, 989, "9.0"),
    "h200": DeviceKind("gpu", ("NVIDIA H200",), 140, 989, "9.0"),
    "b200": DeviceKind("gpu", ("NVIDIA B200",), 179, 2250, "10.0"),
    # These stand for devices of which only the number is known. They have no limit of memory.
    "gpu": DeviceKind("gpu", compute_capability="8.0"),
    "tpu": DeviceKind("tpu"),
    "cpu": DeviceKind("cpu"),
}
_OTHER_NAMES = {"v5e": "v5litepod", "a100-40gb": "a100"}
_NAME = re.compile(r"(?P<kind>.*?)(-(?P<shape>[1-9]\d{0,5}(x[1-9]\d{0,5})*))?", re.DOTALL)


@dataclass(frozen=True)
class Hardware:
    """This describes a number of devices of one kind."""

    name: str
    kind: DeviceKind
    devices: int

    @property
    def memory_bytes(self) -> int | None:
        """Returns the memory of one device, or None if that is not known."""
        return None if self.kind.memory_gib is None else int(self.kind.memory_gib * _GIB)


def find_hardware(name: str) -> Hardware:
    """Reads a name such as t4, h100-8, v6e-16 or v5p-2x2x4, in any letter case.

    After a GPU's name, the number counts GPUs. After a TPU's, it means what it does at Google.
    """
    name = name.strip().lower()
    parts = _NAME.fullmatch(name)
    assert parts
    kind_name, shape = _OTHER_NAMES.get(parts["kind"], parts["kind"]), parts["shape"] or "1"
    if kind_name not in KINDS:
        raise unknown("device", parts["kind"], KINDS)
    kind, size = KINDS[kind_name], math.prod(map(int, shape.split("x")))
    chips = size if "x" in shape else max(1, size // kind.size_per_chip)
    if chips * kind.devices_per_chip > MOST_DEVICES:
        raise InputError(f"{name} has more than {MOST_DEVICES:,} devices, which is the limit.")
    return Hardware(name, kind, chips * kind.devices_per_chip)


def kind_of_device(jax_name: str) -> DeviceKind | None:
    """Looks up the kind whose `jax.Device.device_kind` is `jax_name`."""
    return next((kind for kind in KINDS.values() if jax_name in kind.jax_names), None)
