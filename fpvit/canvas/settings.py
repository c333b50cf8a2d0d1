"""Defines the settings of a canvas. Shards and models store them, and the two must agree."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fpvit.errors import InputError, unknown
from fpvit.setting_values import convert

# This table names the module of each front end. Any change to the canvas that an image gives is a
# new version, and the old ones stay here, since users' stored models and shards depend on them.
FRONT_ENDS = {1: "fpvit.front_ends.v1.stages", 2: "fpvit.front_ends.v2.single_print"}
FIELD_CELL_PX = 4  # A cell of the mask and the ridge field is this many canvas pixels wide.

_CHOICES = {"image": ("grey", "enhanced"), "centre": ("core", "mask")}
_RANGES = {
    "window_px": (64, 2048),
    "size_px": (32, 1024),
    "map_channels": (1, 64),
    "map_sigma_px": (0.5, 64),
}


@dataclass(frozen=True, kw_only=True)
class CanvasSettings:
    """These settings say how a print is cut out, scaled and drawn for a network.

    Args:
        window_px: The side of the square that is cut from the print, in pixels at 500 ppi.
        size_px: The side that the window is resized to. It must be a multiple of 4.
        image: "grey" for the print with its contrast normalised, or "enhanced" for its filtered
            ridges.
        centre: "core" to centre the window on the print's core, or "mask" to centre it on the
            centroid of the foreground.
        map_channels: The number of channels in the minutiae map, one for each range of directions.
        map_sigma_px: The standard deviation of a minutia's spot in that map, in pixels at 500 ppi.
        front_end: The version of the front end that makes the canvas. The default is the newest.
    """

    window_px: int = 448
    size_px: int = 224
    image: str = "grey"
    centre: str = "core"
    map_channels: int = 2
    map_sigma_px: float = 8.0
    # A model's identity leaves out a setting that has its default, or else its "unstated" value.
    front_end: int = dataclasses.field(default=max(FRONT_ENDS), metadata={"unstated": 1})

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
        """Builds settings from a mapping, such as stored JSON or command-line flags.

        Args:
            values: The settings that differ from the defaults, by name. Numbers may be given as
                text.

        Returns:
            The checked settings.
        """
        defaults = dataclasses.asdict(cls())
        for name in values:
            if name not in defaults:
                raise unknown("canvas setting", name, defaults)
        return cls(**{name: convert(name, values[name], type(defaults[name])) for name in values})

    @property
    def scale(self) -> float:
        """The number of canvas pixels for each pixel at 500 ppi."""
        return self.size_px / self.window_px

    def require_same(self, other: "CanvasSettings", mine: object, theirs: object) -> None:
        """Raises `InputError` if these settings, which belong to shards, differ from `other`.

        Args:
            other: The settings that the shards must have.
            mine: What the message calls the shards.
            theirs: What the message calls the owner of `other`, such as a model.
        """
        if differing := differing_settings(self, other):
            found = ", ".join(f"{name}={getattr(self, name)}" for name in differing)
            raise InputError(
                f"The shards {mine} do not fit {theirs}: they have {found}. "
                f"Prepare them again with {as_flags(other, differing)}"
            )


def differing_settings(first: CanvasSettings, second: CanvasSettings) -> list[str]:
    """Names the settings in which two canvases differ."""
    ours, theirs = dataclasses.asdict(first), dataclasses.asdict(second)
    return [name for name in ours if ours[name] != theirs[name]]


def as_flags(settings: CanvasSettings, names: Iterable[str]) -> str:
    """Spells some of the settings as `prepare` takes them."""
    return " ".join(f"--canvas.{name}={getattr(settings, name)}" for name in names)
