"""Augments canvases on the device, inside the training step."""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Complex, Float

from fpvit.canvas.drawing import BACKGROUND, GREY_PER_DEVIATION, canvas_map
from fpvit.canvas.settings import CanvasSettings
from fpvit.data.batches import Batch


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Ranges are plus or minus, drawn evenly; lengths are in pixels at 500 ppi."""

    rotation_deg: float = 0.0
    shift_px: float = 0.0
    scale: float = 0.0
    crop_chance: float = 0.0  # Of cutting the print off along a straight line.
    drop_minutiae: float = 0.0  # The chance of each.
    jitter_px: float = 0.0  # The deviation of each minutia's position.
    contrast: float = 0.0
    noise: float = 0.0  # The largest deviation, relative to that of the ridges.

    @property
    def redraws_map(self) -> bool:
        """Whether minutiae change. A warped map would keep directions in the wrong channel."""
        moves = (self.rotation_deg, self.shift_px, self.scale, self.jitter_px)
        return any((*moves, self.crop_chance, self.drop_minutiae))


def augment(
    key: Array, batch: Batch, augmentation: Augmentation, settings: CanvasSettings
) -> tuple[Float[Array, "batch size size"], Float[Array, "batch size size channels"]]:
    """Images and maps on the 0 to 255 scale of stored canvases."""
    images = batch["image"].astype(jnp.float32) - BACKGROUND
    geometry, tone = jax.random.split(key, (2, len(images)))
    if augmentation.redraws_map:
        move = functools.partial(_move, augmentation=augmentation, settings=settings)
        images, maps = jax.vmap(move)(geometry, images, batch["minutiae"], batch["present"])
    else:
        maps = batch["map"].astype(jnp.float32)
    images = jax.vmap(functools.partial(_tone, augmentation=augmentation))(tone, images)
    return jnp.clip(images + BACKGROUND, 0, 255), maps


def _move(
    key: Array,
    image: Float[Array, "size size"],
    minutiae: Float[Array, "slots 3"],
    present: Bool[Array, " slots"],
    augmentation: Augmentation,
    settings: CanvasSettings,
) -> tuple[Array, Array]:
    """Points are x + iy from the middle of the canvas, and move to point * turn + shift."""
    pose_key, crop_key, drop_key, jitter_key = jax.random.split(key, 4)
    draw = jax.random.uniform(pose_key, (4,), minval=-1)
    angle = draw[0] * math.radians(augmentation.rotation_deg)
    turn = (1 + draw[1] * augmentation.scale) * jnp.exp(1j * angle)
    shift = (draw[2] + 1j * draw[3]) * augmentation.shift_px * settings.scale
    chance, heading, distance = jax.random.uniform(crop_key, (3,))

    def kept(points: Complex[Array, "..."]) -> Array:
        along = (points * jnp.exp(2j * math.pi * heading)).real / settings.scale
        return (chance >= augmentation.crop_chance) | (along < 30 + 110 * distance)

    middle = (settings.size_px - 1) / 2
    axis = jnp.arange(settings.size_px) - middle
    pixels = axis + 1j * axis[:, None]
    origin = (pixels - shift) * (1 / turn)
    at = [origin.imag + middle, origin.real + middle]
    image = jax.scipy.ndimage.map_coordinates(image, at, order=1) * kept(pixels)

    jitter = jax.random.normal(jitter_key, (2, len(minutiae)))
    points = (minutiae[:, 0] - middle + 1j * (minutiae[:, 1] - middle)) * turn + shift
    points += (jitter[0] + 1j * jitter[1]) * augmentation.jitter_px * settings.scale
    survives = jax.random.uniform(drop_key, present.shape) >= augmentation.drop_minutiae
    moved = jnp.stack([points.real + middle, points.imag + middle, minutiae[:, 2] + angle], axis=1)
    return image, jnp.rint(255 * canvas_map(moved, present & survives & kept(points), settings))


def _tone(key: Array, image: Float[Array, "size size"], augmentation: Augmentation) -> Array:
    gain_key, level_key, noise_key = jax.random.split(key, 3)
    if augmentation.noise:
        level = augmentation.noise * GREY_PER_DEVIATION * jax.random.uniform(level_key)
        # The background of a real canvas is flat, so it stays so.
        image += level * jax.random.normal(noise_key, image.shape) * (image != 0)
    return image * (1 + augmentation.contrast * jax.random.uniform(gain_key, minval=-1))
