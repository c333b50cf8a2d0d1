"""The settings of a canvas. They travel with shards and models, and must agree between them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fpvit.errors import InputError, unknown
from fpvit.setting_values import convert

# This table names the module of each front end. Any change to the canvas that an image gives is a
# new version, and the old ones stay here, since users' stored models and shards depend on them.
FRONT_ENDS = {1: "fpvit.front_ends.v1.stages"}
FIELD_CELL_PX = 4  # Canvas pixels a side of a cell of the mask and the ridge field.

_CHOICES = {"image": ("grey", "enhanced"), "centre": ("core", "mask")}
_RANGES = {
    "window_px": (64, 2048),
    "size_px": (32, 1024),
    "map_channels": (1, 64),
    "map_sigma_px": (0.5, 64),
}


@dataclass(frozen=True, kw_only=True)
class CanvasSettings:
    window_px: int = 448  # The side of the square that is cut from the print, at 500 ppi.
    size_px: int = 224  # The side that the window is resized to.
    image: str = "grey"  # The print with its contrast evened out, or its "enhanced" ridges.
    centre: str = "core"  # Or the centroid of the "mask".
    map_channels: int = 2
    map_sigma_px: float = 8.0  # At 500 ppi.
    front_end: int = 1

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise unknown(f"canvas {name}", getattr(self, name), choices)
        for name, (low, high) in _RANGES.items():
            if not low <= getattr(self, name) <= high:
                raise InputError(f"The canvas setting {name} must be from {low} to {high}.")
        if self.size_px % FIELD_CELL_PX:
            raise InputError(f"The canvas setting size_px must be a multiple of {FIELD_CELL_PX}.")
        if self.front_end not in FRONT_ENDS:
            raise InputError(
                f"The canvas setting front_end is {self.front_end}, and this fpvit has front end "
                f"{' and '.join(map(str, FRONT_ENDS))}. Upgrade fpvit."
            )

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in dataclasses.asdict(self).items())

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "CanvasSettings":
        """The values may be given as text."""
        defaults = dataclasses.asdict(cls())
        for name in values:
            if name not in defaults:
                raise unknown("canvas setting", name, defaults)
        return cls(**{name: convert(name, values[name], type(defaults[name])) for name in values})

    @property
    def scale(self) -> float:
        """Canvas pixels for each pixel at 500 ppi."""
        return self.size_px / self.window_px

    def require_same(self, other: "CanvasSettings", mine: object, theirs: object) -> None:
        """`self` belongs to the shards `mine`, and `other` to what they must fit."""
        wanted = dataclasses.asdict(other)
        if differing := [name for name in wanted if getattr(self, name) != wanted[name]]:
            found = ", ".join(f"{name}={getattr(self, name)}" for name in differing)
            needed = " ".join(f"--canvas.{name}={wanted[name]}" for name in differing)
            raise InputError(
                f"The shards {mine} do not fit {theirs}: they have {found}. "
                f"Prepare them again with {needed}"
            )
