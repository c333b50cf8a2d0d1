"""Describes the accelerators that a user can name, such as h100, a100-8 or v6e-16.

The figures are the makers' own. The zones come from Google's pages "TPU regions and zones" and
"Plan TPUs in GKE", as of 2026. The shapes of slices come from those pages and from xpk 1.16.0.
Google adds to both, so no launch depends on this table alone: see `--allow-unlisted`.

This module imports no numerical library, so that the launchers can use it.
"""

import difflib
import itertools
import math
import re
import sys
import types
from dataclasses import dataclass
from typing import Any

from fpvit.base.errors import InputError, unknown

_GIB = 1 << 30
MOST_DEVICES = 16_384  # No TPU pod has more.


@dataclass(frozen=True)
class Gpu:
    """This holds what XLA's compiler needs to know of a GPU, besides its compute capability."""

    multiprocessors: int
    clock_ghz: float
    cache_mib: int  # This is the size of the L2 cache.
    memory_gb_per_s: int


@dataclass(frozen=True)
class DeviceKind:
    """This describes one device as JAX sees it. A chip of TPU v2, v3 or 7x is two devices."""

    platform: str  # This is "tpu", "gpu" or "cpu".
    jax_names: tuple[str, ...] = ()  # `jax.Device.device_kind` is one of these.
    memory_gib: float | None = None
    peak_tflops: float | None = None  # This is for dense matrices in bfloat16.
    compute_capability: str = ""  # Only NVIDIA's GPUs have one.
    gpu: Gpu | None = None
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
    "t4": DeviceKind("gpu", ("Tesla T4",), 15, None, "7.5", Gpu(40, 1.59, 4, 320)),
    "a10g": DeviceKind("gpu", ("NVIDIA A10G",), 22.5, None, "8.6", Gpu(80, 1.71, 6, 600)),
    "l4": DeviceKind("gpu", ("NVIDIA L4",), 22.5, 121, "8.9", Gpu(58, 2.04, 48, 300)),
    "l40s": DeviceKind("gpu", ("NVIDIA L40S",), 45, 362, "8.9", Gpu(142, 2.52, 96, 864)),
    "a100": DeviceKind("gpu", ("NVIDIA A100-SXM4-40GB",), 40, 312, "8.0", Gpu(108, 1.41, 40, 1555)),
    "a100-80gb": DeviceKind(
        "gpu", ("NVIDIA A100-SXM4-80GB",), 80, 312, "8.0", Gpu(108, 1.41, 40, 2039)
    ),
    "h100": DeviceKind("gpu", ("NVIDIA H100 80GB HBM3",), 80, 989, "9.0", Gpu(132, 1.98, 50, 3350)),
    "h200": DeviceKind("gpu", ("NVIDIA H200",), 140, 989, "9.0", Gpu(132, 1.98, 50, 4800)),
    "b200": DeviceKind("gpu", ("NVIDIA B200",), 179, 2250, "10.0", Gpu(148, 1.965, 126, 8000)),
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


_PAST_THE_TABLE = "If Google has added it since this fpvit was made, give --allow-unlisted."
_FLAT_SHAPES = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")


def _cubic_shapes(most_cubes: int, any_order: bool = False) -> tuple[str, ...]:
    """Returns four small shapes, and all that are built from cubes of 4x4x4 chips."""
    counts = range(1, 65)
    cubes = (
        (x, y, z)
        for x, y in itertools.product(counts, counts)
        for z in counts[: most_cubes // (x * y)]
        if any_order or x <= y <= z
    )
    large = ("x".join(str(4 * count) for count in sides) for sides in cubes)
    return ("2x2x1", "2x2x2", "2x2x4", "2x4x4", *large)


@dataclass(frozen=True)
class Generation:
    """Says which slices of one TPU generation exist, and where."""

    shapes: tuple[str, ...]  # These count chips.
    zones: tuple[str, ...]
    cores_per_chip: int  # These are the vCPUs of a machine with four chips, divided by four.
    runtime_version: str | None  # The TPU VM image. None means that only GKE has the generation.
    pod_zones: tuple[str, ...] = ()  # Slices of many hosts are here instead, if any are named.


GENERATIONS = {
    "v2": Generation(
        ("2x2", "4x4", "8x8", "8x16", "16x16"),
        ("asia-east1-c", "europe-west4-a", "us-central1-b", "us-central1-c"),
        24,
        "tpu-ubuntu2204-base",
        pod_zones=("europe-west4-a", "us-central1-a"),
    ),
    "v3": Generation(
        ("2x2", "4x4", "4x8", "8x8", "8x16", "16x16", "16x32", "32x32"),
        ("europe-west4-a", "us-central1-a", "us-central1-b"),
        24,
        "tpu-ubuntu2204-base",
        pod_zones=("europe-west4-a",),
    ),
    "v4": Generation(
        _cubic_shapes(64, any_order=True), ("us-central2-b",), 60, "tpu-ubuntu2204-base"
    ),
    "v5litepod": Generation(
        _FLAT_SHAPES,
        ("europe-west4-b", "us-central1-a", "us-south1-a", "us-west1-c", "us-west4-a"),
        28,
        "v2-alpha-tpuv5-lite",
    ),
    "v5p": Generation(
        _cubic_shapes(140), ("europe-west4-b", "us-central1-a", "us-east5-a"), 52, "v2-alpha-tpuv5"
    ),
    "v6e": Generation(
        _FLAT_SHAPES,
        (
            *("asia-northeast1-b", "europe-west4-a", "southamerica-west1-a", "us-central1-b"),
            *("us-east1-d", "us-east5-a", "us-east5-b", "us-south1-ai1b"),
        ),
        45,
        "v2-alpha-tpuv6e",
    ),
    "tpu7x": Generation(
        ("1x1x1", *_cubic_shapes(144)), ("us-central1-ai1a", "us-central1-c"), 56, None
    ),
}
_ZONES = {zone for one in GENERATIONS.values() for zone in (*one.zones, *one.pod_zones)}
_NOT_IN_XPK = re.compile(r"v[23]-.*|v5litepod-(1|4|1x1|2x2)")


@dataclass(frozen=True)
class TpuSlice:
    """Holds the parts of a TPU type's name, such as v6e-16 or tpu7x-2x2x2."""

    generation: str
    shape: str  # This is a number, or the chips along each side.

    def __str__(self) -> str:
        return f"{self.generation}-{self.shape}"

    @property
    def hardware(self) -> Hardware:
        """Returns its devices. Of a generation that the table lacks, only the number is used."""
        return find_hardware(str(self) if self.generation in GENERATIONS else f"tpu-{self.shape}")

    @property
    def size(self) -> int:
        """Returns the number in Google's name for the slice, which counts chips or cores."""
        if "x" not in self.shape:
            return int(self.shape)
        chips = math.prod(map(int, self.shape.split("x")))
        return chips * (KINDS[self.generation] if self.entry else KINDS["tpu"]).size_per_chip

    @property
    def chips(self) -> int:
        """Returns how many chips the slice has."""
        return self.hardware.devices // self.hardware.kind.devices_per_chip

    @property
    def cores(self) -> int | None:
        """Returns about how many CPU cores its machines have in all, if the table says so."""
        return self.chips * self.entry.cores_per_chip if self.entry else None

    @property
    def entry(self) -> Generation | None:
        """Returns the table's entry for its generation, if there is one."""
        return GENERATIONS.get(self.generation)


def tpu_slice(name: str) -> TpuSlice:
    """Reads the name of a TPU type. It need not be in the table."""
    parts = re.fullmatch(r"([a-z][a-z0-9]*)-([1-9]\d{0,5}(?:x[1-9]\d{0,5})*)", name)
    if not parts:
        raise InputError(f"--accelerator-type must be a type such as v6e-16, not {name!r}.")
    if parts[1] == "v5e":
        raise InputError(f"Google's tools call {name} v5litepod-{parts[2]}. Give that name.")
    return TpuSlice(*parts.groups())


def why_unlisted(zone: str, kind: TpuSlice | None, on_gke: bool = False) -> str | None:
    """Says why the table lacks a zone or a TPU type, or returns None if it has both."""
    if kind and (problem := _unknown_type(kind, on_gke)):
        return f"{problem} {_PAST_THE_TABLE}"
    if kind and kind.entry:
        zones = kind.entry.zones
        if kind.size > 8 and kind.entry.pod_zones:
            zones = kind.entry.pod_zones
        if zone not in zones:
            fact = f"{zone} has no {kind}" if zone in _ZONES else f"{zone} is not a zone with TPUs"
            return f"{fact}. The zones for {kind} are {', '.join(zones)}. {_PAST_THE_TABLE}"
    if zone not in _ZONES:
        nearest = difflib.get_close_matches(zone, _ZONES, n=1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        return f"{zone} is not a zone with TPUs.{hint} {_PAST_THE_TABLE}"
    return None


def _unknown_type(kind: TpuSlice, on_gke: bool) -> str | None:
    if not kind.entry:
        return (
            f"There is no TPU generation {kind.generation}. Choose from {', '.join(GENERATIONS)}."
        )
    sizes = sorted({TpuSlice(kind.generation, shape).size for shape in kind.entry.shapes})
    if kind.shape not in (*kind.entry.shapes, *map(str, sizes)):
        near = sorted(sorted(sizes, key=lambda size: abs(size - kind.size))[:2])
        names = " and ".join(f"{kind.generation}-{size}" for size in near)
        return f"There is no slice {kind}. The nearest are {names}."
    if on_gke and _NOT_IN_XPK.fullmatch(str(kind)):
        return f"xpk has no {kind}. Use 'fpvit launch tpu-vm' for it."
    return None


def stand_in_for_cudnn() -> None:
    """Lets JAX trace and lower cuDNN's attention without CUDA. Call it before importing JAX.

    JAX asks its CUDA plug-in for the version of cuDNN first, and needs nothing else from it.
    """
    versions: Any = types.ModuleType("jax_cuda13_plugin._versions")
    versions.cudnn_get_version = lambda: 91900
    sys.modules[versions.__name__] = versions
