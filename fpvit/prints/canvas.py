"""Defines the canvas, which is all that a network or a matcher sees of a print."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from fpvit.base.arguments import checked
from fpvit.base.errors import InputError, convert, unknown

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

# Stored shards and models depend on these two values.
BACKGROUND = 128  # This is the grey outside the print. Ridges are darker and valleys are lighter.
GREY_PER_DEVIATION = 64

MOST_MINUTIAE = 128  # A network is given at most this many minutiae in inference.


@dataclass(frozen=True)
class Pose:
    """A pose is the position of a print's core, in pixels at 500 ppi, and its clockwise tilt."""

    x_px: float
    y_px: float
    angle_rad: float

    def to_array(self) -> Float[np.ndarray, " 3"]:
        """Returns the three values, as a canvas holds them."""
        return np.array([self.x_px, self.y_px, self.angle_rad], np.float32)


@dataclass(frozen=True, eq=False, kw_only=True)
class Canvas(Mapping[str, Any]):
    """A canvas is a square window of a print at a fixed scale, with the features found in it.

    It holds one print or a batch, in the arrays of NumPy or JAX, and is a pytree. A part that
    nothing needs is None. It is also a mapping from the names of the other parts to their arrays,
    so `canvas["image"]` is `canvas.image`, and `canvas | {"image": new}` is a changed copy. Parts
    have the types below until augmentation turns them into floats on the same scale.

    Attributes:
        image: The print, with dark ridges on a background of 128.
        map: A heat map of the minutiae, with one channel for each range of directions.
        mask: This is 1 in the cells that have ridges.
        ridge_field: For each cell, the angle across the ridges in 256ths of a half turn, their
            clarity in 255ths, and the number of ridges in 1,000 px at 500 ppi.
        minutiae: Rows of x, y, angle, kind and quality, in canvas pixels. Those outside the window
            are kept. `stack` leaves out the kind, and fills a fixed number of slots, best first.
        present: After `stack`, this marks the slots that hold a minutia.
        places: Where each minutia of a synthetic print lies on its finger, or NaN if unknown.
        pose: The values of the print's `Pose`, in its own pixels at 500 ppi.
        finger: In a training batch, the class number of each print's finger.
    """

    image: UInt8[Any, "*batch size size"] = None
    map: UInt8[Any, "*batch size size channels"] = None
    mask: UInt8[Any, "*batch cells cells"] = None
    ridge_field: UInt8[Any, "*batch cells cells 3"] = None
    minutiae: Float[Any, "*batch slots columns"] = None
    present: Bool[Any, "*batch slots"] = None
    places: Float[Any, "*batch slots 2"] = None
    pose: Float[Any, "*batch 3"] = None
    finger: Int[Any, "*batch"] = None

    def __getitem__(self, name: str) -> Any:
        if (part := vars(self)[name]) is None:
            raise KeyError(name)
        return part

    def __iter__(self) -> Iterator[str]:
        return (name for name, part in vars(self).items() if part is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __or__(self, parts: Mapping[str, Any]) -> "Canvas":
        return dataclasses.replace(self, **parts)

    def only(self, names: Iterable[str]) -> "Canvas":
        """Returns the canvas with only the named parts, which it must have."""
        return Canvas(**{name: self[name] for name in names})

    def apply(self, change: Callable[[Any], Any]) -> "Canvas":
        """Returns the canvas with `change` applied to each part, as `jax.tree.map` would."""
        return Canvas(**{name: change(part) for name, part in self.items()})

    def rows(self, index: Any) -> "Canvas":
        """Indexes a batch along its first axis."""
        return self.apply(lambda part: part[index])


def stack(canvases: Sequence[Canvas], names: Sequence[str], slots: int = MOST_MINUTIAE) -> Canvas:
    """Stacks the named parts of canvases into a batch, with the best `slots` minutiae of each."""
    plain = [name for name in names if name not in ("minutiae", "places")]
    batch = Canvas(**{name: np.stack([canvas[name] for canvas in canvases]) for name in plain})
    if "minutiae" not in names:
        return batch
    minutiae = np.zeros((len(canvases), slots, 4), np.float32)
    present = np.zeros((len(canvases), slots), bool)
    places = np.full((len(canvases), slots, 2), np.nan, np.float32) if "places" in names else None
    for index, canvas in enumerate(canvases):
        x_px, y_px, angle_rad, _, quality = canvas.minutiae.T
        # Some files give no quality. Ties go to the minutia nearer the middle.
        middle = len(canvas.mask) * FIELD_CELL_PX / 2
        best = np.lexsort((np.hypot(x_px - middle, y_px - middle), -quality))[:slots]
        minutiae[index, : len(best)] = np.array([x_px, y_px, angle_rad, quality]).T[best]
        present[index, : len(best)] = True
        if places is not None and canvas.places is not None:
            places[index, : len(best)] = canvas.places[best]
    return dataclasses.replace(batch, minutiae=minutiae, present=present, places=places)


@checked
@dataclass(frozen=True, kw_only=True)
class CanvasSettings:
    """These settings say how a print is cut out, scaled and drawn for a network.

    Shards and models store them, and the two must agree.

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
        defaults = {one.name: one.default for one in dataclasses.fields(cls)}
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


def canvas_map(rows: Any, weight: Any, settings: CanvasSettings) -> Any:
    """Draws the minutiae map from rows of (x, y, angle, ...) in canvas pixels, in NumPy or JAX."""
    sigma_px = settings.map_sigma_px * settings.scale
    x, y, angle = rows[:, 0], rows[:, 1], rows[:, 2]
    return draw_map(x, y, angle, weight, settings.size_px, settings.map_channels, sigma_px)


def draw_map(
    x_px: Any, y_px: Any, angle_rad: Any, weight: Any, size_px: int, channels: int, sigma_px: float
) -> Any:
    """Returns size x size x channels values in [0, 1], in NumPy or JAX as its arguments are.

    Channel k sums, over the minutiae, a Gaussian of distance times exp(-delta / width). Delta is
    the angle between the minutia and 2 pi k / channels. The width is 2 pi / channels, so that
    every direction shows however few channels there are. One channel holds no direction.
    `weight` is 1 for a minutia and 0 for padding.
    """
    xp = x_px.__array_namespace__()
    pixels = xp.arange(size_px, dtype=xp.float32)
    width = 2 * math.pi / channels
    turn = angle_rad[:, None] - width * xp.arange(channels, dtype=xp.float32)
    delta = xp.abs(turn - 2 * math.pi * xp.round(turn / (2 * math.pi)))
    if channels == 1:
        delta = xp.zeros_like(delta)
    strength = weight[:, None] * xp.exp(-delta / width)

    def bell(centres: Any) -> Any:
        squared = ((pixels - centres[:, None]) / sigma_px) ** 2
        # The tails are cut off, because their values would be denormal and slow to multiply.
        return xp.where(squared < 36, xp.exp(-0.5 * xp.minimum(squared, 36)), 0)

    # A Gaussian is separable, which makes the sum over minutiae one matrix product.
    across = xp.reshape(bell(x_px)[:, :, None] * strength[:, None], (-1, size_px * channels))
    return xp.minimum(xp.reshape(bell(y_px).T @ across, (size_px, size_px, channels)), 1)
