"""Lists the TPU slices that Google offers and their zones, and finds mistakes in those names.

The zones come from Google's pages "TPU regions and zones" and "Plan TPUs in GKE", as of 2026. The
shapes come from those pages and from xpk 1.16.0. Google adds to both, so no launch depends on this
table alone: see `--allow-unlisted`.
"""

import dataclasses
import difflib
import itertools
import math
import re

from fpvit.errors import InputError
from fpvit.hardware import KINDS, Hardware, find_hardware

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


@dataclasses.dataclass(frozen=True)
class Generation:
    """Says which slices of one TPU generation exist, and where."""

    shapes: tuple[str, ...]  # These count chips.
    zones: tuple[str, ...]
    runtime_version: str | None  # The TPU VM image. None means that only GKE has the generation.
    pod_zones: tuple[str, ...] = ()  # Slices of many hosts are here instead, if any are named.


GENERATIONS = {
    "v2": Generation(
        ("2x2", "4x4", "8x8", "8x16", "16x16"),
        ("asia-east1-c", "europe-west4-a", "us-central1-b", "us-central1-c"),
        "tpu-ubuntu2204-base",
        pod_zones=("europe-west4-a", "us-central1-a"),
    ),
    "v3": Generation(
        ("2x2", "4x4", "4x8", "8x8", "8x16", "16x16", "16x32", "32x32"),
        ("europe-west4-a", "us-central1-a", "us-central1-b"),
        "tpu-ubuntu2204-base",
        pod_zones=("europe-west4-a",),
    ),
    "v4": Generation(_cubic_shapes(64, any_order=True), ("us-central2-b",), "tpu-ubuntu2204-base"),
    "v5litepod": Generation(
        _FLAT_SHAPES,
        ("europe-west4-b", "us-central1-a", "us-south1-a", "us-west1-c", "us-west4-a"),
        "v2-alpha-tpuv5-lite",
    ),
    "v5p": Generation(
        _cubic_shapes(140), ("europe-west4-b", "us-central1-a", "us-east5-a"), "v2-alpha-tpuv5"
    ),
    "v6e": Generation(
        _FLAT_SHAPES,
        (
            *("asia-northeast1-b", "europe-west4-a", "southamerica-west1-a", "us-central1-b"),
            *("us-east1-d", "us-east5-a", "us-east5-b", "us-south1-ai1b"),
        ),
        "v2-alpha-tpuv6e",
    ),
    "tpu7x": Generation(
        ("1x1x1", *_cubic_shapes(144)), ("us-central1-ai1a", "us-central1-c"), None
    ),
}
_ZONES = {zone for one in GENERATIONS.values() for zone in (*one.zones, *one.pod_zones)}
_NOT_IN_XPK = re.compile(r"v[23]-.*|v5litepod-(1|4|1x1|2x2)")


@dataclasses.dataclass(frozen=True)
class Accelerator:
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
        return chips * (KINDS[self.generation] if self.listed else KINDS["tpu"]).size_per_chip

    @property
    def chips(self) -> int:
        """Returns how many chips the slice has."""
        return self.hardware.devices // self.hardware.kind.devices_per_chip

    @property
    def listed(self) -> Generation | None:
        """Returns the table's entry for its generation, if there is one."""
        return GENERATIONS.get(self.generation)


def accelerator(name: str) -> Accelerator:
    """Reads the name of a TPU type. It need not be in the table."""
    parts = re.fullmatch(r"([a-z][a-z0-9]*)-([1-9]\d{0,5}(?:x[1-9]\d{0,5})*)", name)
    if not parts:
        raise InputError(f"--accelerator-type must be a type such as v6e-16, not {name!r}.")
    if parts[1] == "v5e":
        raise InputError(f"Google's tools call {name} v5litepod-{parts[2]}. Give that name.")
    return Accelerator(*parts.groups())


def objection(zone: str, kind: Accelerator | None, on_gke: bool = False) -> str | None:
    """Says what the table has against a zone and a TPU type, or returns None if it has both."""
    problem = None if kind is None else _unknown_type(kind, on_gke)
    if not problem and kind and (listed := kind.listed):
        zones = (kind.size > 8 and listed.pod_zones) or listed.zones
        if zone not in zones:
            fact = f"{zone} has no {kind}" if zone in _ZONES else f"{zone} is not a zone with TPUs"
            problem = f"{fact}. The zones for {kind} are {', '.join(zones)}."
    elif not problem and zone not in _ZONES:
        problem = f"{zone} is not a zone with TPUs.{_nearest_zone(zone)}"
    return problem and f"{problem} {_PAST_THE_TABLE}"


def _unknown_type(kind: Accelerator, on_gke: bool) -> str | None:
    if not kind.listed:
        return (
            f"There is no TPU generation {kind.generation}. Choose from {', '.join(GENERATIONS)}."
        )
    sizes = sorted({Accelerator(kind.generation, shape).size for shape in kind.listed.shapes})
    if kind.shape not in (*kind.listed.shapes, *map(str, sizes)):
        near = sorted(sorted(sizes, key=lambda size: abs(size - kind.size))[:2])
        names = " and ".join(f"{kind.generation}-{size}" for size in near)
        return f"There is no slice {kind}. The nearest are {names}."
    if on_gke and _NOT_IN_XPK.fullmatch(str(kind)):
        return f"xpk has no {kind}. Use 'fpvit launch tpu-vm' for it."
    return None


def _nearest_zone(name: str) -> str:
    return "".join(f" Did you mean {one}?" for one in difflib.get_close_matches(name, _ZONES, n=1))
