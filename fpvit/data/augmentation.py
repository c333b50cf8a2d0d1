"""Augments canvases on the device, inside the training step. Users can add augmentations."""

import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Complex, Float

from fpvit.base import resampling
from fpvit.base.mesh import register_pytree
from fpvit.base.plugins import Entry, Table
from fpvit.data.records import PLACES
from fpvit.prints.canvas import (
    BACKGROUND,
    FIELD_CELL_PX,
    GREY_PER_DEVIATION,
    Canvas,
    CanvasSettings,
    canvas_map,
)
from fpvit.prints.neighbourhoods import USUAL_FREQUENCY, sample_field, unpack_field

register_pytree(Canvas)

_RIM_PX = 150.0
_CROP_LINES = 3


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """This is the base class of a user's own augmentations.

    A subclass is a frozen dataclass. Its fields are the keys of the section `augmentation.NAME` of
    a training config, and a config that has that section uses it.

    Attributes:
        chance: The share of the prints that it is applied to.
    """

    chance: float = 1.0

    def __call__(self, key: Array, canvas: dict[str, Array]) -> Mapping[str, Array]:
        """Changes one print, inside the jitted training step.

        Args:
            key: A random key that depends on the seed, the step and the print's row.
            canvas: The parts that the network reads, without a batch axis. "image" is float32 from
                0 to 255, with 128 outside the print. In place of a map there are "minutiae", as
                rows of x, y, angle and quality, and "present", which marks the rows in use. The
                map is drawn from those afterwards. If there are "places", they have a row for each
                minutia, and must be reordered with them.

        Returns:
            The parts that have changed, each in its old shape.
        """
        raise NotImplementedError


AUGMENTATIONS = Table("augmentation", Augmentation, {})


def register_augmentation(name: str) -> Callable[[Entry], Entry]:
    """Adds a subclass of `Augmentation`, which the config section `augmentation.NAME` turns on.

    Args:
        name: Lower-case letters, digits and underscores.

    Returns:
        A class decorator.
    """
    return AUGMENTATIONS.register(name)


@dataclass(frozen=True, kw_only=True)
class AugmentationConfig:
    """This config says how much each kind of augmentation changes a print.

    A value is drawn uniformly between minus and plus its range. Lengths are in pixels at 500 ppi.
    """

    rotation_deg: float = 0.0
    shift_px: float = 0.0
    scale: float = 0.0
    distortion_px: float = 0.0  # This is how far the skin stretches, 150 px from the middle.
    # This is the chance of a large shift, as when another point is taken for the core.
    lost_core_chance: float = 0.0
    lost_core_px: float = 40.0  # This is the typical length of that shift.
    crop_chance: float = 0.0  # Each of three straight lines cuts the print off with this chance.
    halve_chance: float = 0.0  # One more line, which passes near the middle, cuts with this chance.
    drop_minutiae: float = 0.0  # Each minutia is dropped with this chance.
    jitter_px: float = 0.0  # This is the standard deviation of each minutia's position.
    # Above 0, each finger of a batch becomes a new one: all its prints are mirrored or not, and
    # scaled and turned alike, by up to this share and this many radians.
    reshape_fingers: float = 0.0
    reshape_px: float = 0.0  # All prints of a finger are bent alike, this far at 150 px.
    mirrored_every: int = 0  # One pair in this many is the mirror image of the pair before it.
    contrast: float = 0.0
    noise: float = 0.0  # This is the noise's largest deviation, relative to that of the ridges.
    # These are the user's own augmentations, by name.
    own: Mapping[str, Augmentation] = field(default_factory=dict)

    @classmethod
    def from_section(cls, section: Mapping[str, Any]) -> "AugmentationConfig":
        """Reads the `augmentation` section of a config, in which a user's own are sub-sections."""
        own = {n: AUGMENTATIONS[n](**part) for n, part in section.items() if isinstance(part, dict)}
        return cls(**{name: section[name] for name in section.keys() - own}, own=own)

    @property
    def redraws_map(self) -> bool:
        """Tells whether the minutiae can change, so that their map must be drawn again.

        Warping the stored map instead would leave directions in the wrong channel.
        """
        harmless = ("contrast", "noise", "lost_core_px")
        return any(value for name, value in vars(self).items() if name not in harmless)

    def needs(self, reads: Sequence[str]) -> tuple[str, ...]:
        """Returns the stored parts that are needed to make the parts that a network `reads`."""
        stored = ["minutiae" if name == "map" and self.redraws_map else name for name in reads]
        if PLACES in reads:
            stored.append("minutiae")
        if "mask" in reads or "ridge_field" in reads:  # These two are warped as one.
            stored += ["mask", "ridge_field"]
        return tuple(dict.fromkeys(stored))


def augment(
    key: Array,
    batch: Canvas,
    augmentation: AugmentationConfig,
    settings: CanvasSettings,
    method: resampling.Method = "gather",
) -> Canvas:
    """Augments whichever parts the batch has, and keeps the scale of their values.

    A part that the network does not use costs nothing, because `jax.jit` drops it.
    """
    keys, shared = jax.random.split(key)
    geometry, tone = jax.random.split(keys, (2, len(batch.finger)))
    if augmentation.own:
        batch = _apply_own(jax.random.fold_in(key, 2), batch, augmentation.own)
    if augmentation.mirrored_every:
        batch = _with_mirrored_rivals(batch, augmentation.mirrored_every)
    if augmentation.redraws_map:
        move = functools.partial(
            _move, shared, augmentation=augmentation, settings=settings, method=method
        )
        # In bfloat16, a redrawn map would differ from the stored one that inference uses.
        with jax.default_matmul_precision("highest"):
            batch = jax.vmap(move)(geometry, batch)
    if batch.places is not None:  # A place is on the finger, so no warp of the canvas moves it.
        batch = replace(batch, places=jnp.where(batch.present[..., None], batch.places, jnp.nan))
    if batch.image is not None:
        shade = functools.partial(_add_noise_and_contrast, augmentation=augmentation)
        batch = replace(batch, image=jax.vmap(shade)(tone, batch.image.astype(jnp.float32)))
    return batch


def _apply_own(key: Array, batch: Canvas, own: Mapping[str, Augmentation]) -> Canvas:
    """Applies each augmentation to its share of the batch, in the order of their names."""

    def change(key: Array, canvas: Canvas) -> Canvas:
        for name, augmentation in sorted(own.items()):
            chance_key, its_key = jax.random.split(
                jax.random.fold_in(key, zlib.crc32(name.encode()))
            )
            chosen = jax.random.uniform(chance_key) < augmentation.chance
            changed = augmentation(its_key, dict(canvas))
            canvas = canvas | {n: jnp.where(chosen, new, canvas[n]) for n, new in changed.items()}
        return canvas

    if batch.image is not None:
        batch = replace(batch, image=batch.image.astype(jnp.float32))
    return jax.vmap(change)(jax.random.split(key, len(batch.finger)), batch)


def _with_mirrored_rivals(batch: Canvas, every: int) -> Canvas:
    """Replaces one pair in `every` by the pair before it, which will become its mirror image.

    A person's left and right fingers are often near mirror images. The rival of finger n has the
    number -n - 1, by which `_move` knows it.
    """
    rows = jnp.arange(len(batch.finger))
    is_rival = rows // 2 % every == every - 1

    def replaced(part: Array) -> Array:
        return jnp.where(is_rival.reshape(-1, *[1] * (part.ndim - 1)), jnp.roll(part, 2, 0), part)

    batch = jax.tree.map(replaced, batch)
    return replace(batch, finger=jnp.where(is_rival, ~batch.finger, batch.finger))


class _Warp(NamedTuple):
    """A warp mirrors, turns, scales, shifts and bends a canvas.

    A point is the complex number x + iy, in pixels at 500 ppi from the middle of the canvas. It is
    mirrored, multiplied by `turn` and shifted to w, and then lands on the z with z + bend(z) = w.
    """

    mirrored: Bool[Array, ""]
    turn: Complex[Array, ""]
    shift: Complex[Array, ""]
    bends: Complex[Array, " 4"]  # These multiply conj(z), z², z conj(z) and conj(z)².

    def origin(self, points: Array) -> Array:
        """Returns where the given points of the new canvas come from."""
        return self._mirror((points + self._bend(points) - self.shift) * (1 / self.turn))

    def destination(self, points: Array) -> Array:
        """Returns where the given points of the old canvas land, by fixed-point iteration."""
        landed = unbent = self._mirror(points) * self.turn + self.shift
        for _ in range(5):
            landed = unbent - self._bend(landed)
        return landed

    def angle(self, angle_rad: Float[Array, "..."], landed: Array) -> Array:
        """Returns the new value of each direction `angle_rad`, whose point is now at `landed`."""
        along, against = self._slopes(landed)
        direction = self._mirror(jnp.exp(1j * angle_rad)) * self.turn
        return jnp.angle(along.conj() * direction - against * direction.conj())

    def ridges(self, doubled_normal: Array, landed: Array) -> tuple[Array, Array]:
        """Returns the ridges' new normals at `landed`, and the factor on their frequency.

        A normal is a complex number whose angle is doubled. The given ones must have length 1.
        """
        along, against = self._slopes(landed)
        normal = jnp.where(self.mirrored, doubled_normal.conj(), doubled_normal)
        normal *= (self.turn / jnp.abs(self.turn)) ** 2
        squared = (
            along.conj() ** 2 * normal + 2 * along.conj() * against + against**2 * normal.conj()
        )
        return squared, jnp.sqrt(jnp.abs(squared)) / jnp.abs(self.turn)

    def _mirror(self, points: Array) -> Array:
        return jnp.where(self.mirrored, -points.conj(), points)

    def _bend(self, z: Array) -> Array:
        a, b, c, d = self.bends
        return (a + c * z + d * z.conj()) * z.conj() + b * z * z

    def _slopes(self, z: Array) -> tuple[Array, Array]:
        """Returns the derivatives of z + bend(z) by z and by conj(z)."""
        a, b, c, d = self.bends
        return 1 + 2 * b * z + c * z.conj(), a + c * z + 2 * d * z.conj()


def _move(
    shared: Array,
    key: Array,
    canvas: Canvas,
    augmentation: AugmentationConfig,
    settings: CanvasSettings,
    method: resampling.Method,
) -> Canvas:
    """Warps and crops one canvas. `shared` is the key from which each finger's shape is drawn."""
    warp_key, crop_key, minutiae_key = jax.random.split(key, 3)
    finger = canvas.finger
    is_rival = finger < 0 if augmentation.mirrored_every else False
    finger_key = jax.random.fold_in(shared, jnp.where(is_rival, ~finger, finger))
    warp = _draw_warp(warp_key, finger_key, augmentation)
    warp = warp._replace(mirrored=warp.mirrored ^ is_rival)
    cuts = _draw_cuts(crop_key, _CROP_LINES, augmentation.crop_chance, nearest_px=30)
    if augmentation.halve_chance:  # This line may take the middle away, and the core with it.
        cuts += _draw_cuts(jax.random.fold_in(key, 3), 1, augmentation.halve_chance, nearest_px=-40)

    def kept(points: Array) -> Array:
        """Tells which points survive the cropping."""
        return functools.reduce(jnp.logical_and, [(points * to).real < far for to, far in cuts])

    if canvas.image is not None:
        pixels = _grid(settings, 1)
        ink = canvas.image.astype(jnp.float32) - BACKGROUND
        if method == "matmul":
            ink = resampling.warp(ink[..., None], _origin_in_cells(warp, settings, 1))[..., 0]
        else:
            x, y = _to_canvas(warp.origin(pixels), settings)
            ink = jax.scipy.ndimage.map_coordinates(ink, [y, x], order=1)
        canvas = replace(canvas, image=BACKGROUND + ink * kept(pixels))
    if canvas.ridge_field is not None:
        canvas = _move_field(canvas, warp, kept, settings, method)
    if canvas.minutiae is not None:
        canvas = _move_minutiae(minutiae_key, canvas, warp, kept, augmentation, settings)
    return canvas


def _draw_cuts(
    key: Array, lines: int, chance: float, nearest_px: float
) -> list[tuple[Array, Array]]:
    """Draws the heading of each line and its distance from the middle, or infinity for no cut."""
    chances, headings, distances = jax.random.uniform(key, (3, lines))
    limits = jnp.where(chances < chance, nearest_px + 140 * distances, jnp.inf)
    return list(zip(jnp.exp(2j * math.pi * headings), limits, strict=True))


def _draw_warp(key: Array, finger_key: Array, augmentation: AugmentationConfig) -> _Warp:
    """Draws one print's warp. The part that reshapes its finger comes from `finger_key`."""
    even_key, normal_key = jax.random.split(key)
    angle, size, right, down, lost = jax.random.uniform(even_key, (5,), minval=-1)
    normals = jax.random.normal(normal_key, (5,), jnp.complex64)
    side, *shape = augmentation.reshape_fingers * jax.random.uniform(finger_key, (3,), minval=-1)
    angle = angle * math.radians(augmentation.rotation_deg) + shape[0]
    turn = (1 + size * augmentation.scale) * (1 + shape[1]) * jnp.exp(1j * angle)
    shift = (right + 1j * down) * augmentation.shift_px
    core_is_lost = jnp.abs(lost) < augmentation.lost_core_chance
    shift += jnp.where(core_is_lost, augmentation.lost_core_px * normals[0], 0)
    # Four terms of half the size add up to the whole.
    bends = augmentation.distortion_px / 2 * normals[1:]
    if augmentation.reshape_px:
        shared = jax.random.normal(jax.random.fold_in(finger_key, 1), (4,), jnp.complex64)
        bends += augmentation.reshape_px / 2 * shared
    return _Warp(side > 0, turn, shift, bends / _RIM_PX ** jnp.array([1, 2, 2, 2]))


def _move_field(
    canvas: Canvas,
    warp: _Warp,
    kept: Callable[[Array], Array],
    settings: CanvasSettings,
    method: resampling.Method,
) -> Canvas:
    cells = _grid(settings, FIELD_CELL_PX)
    values = unpack_field(canvas.mask, canvas.ridge_field)
    if method == "matmul":
        sampled = resampling.warp(values, _origin_in_cells(warp, settings, FIELD_CELL_PX))
    else:
        # Without the barrier, XLA on a CPU computes the warp anew for each value that it gathers.
        points = jax.lax.optimization_barrier(_to_canvas(warp.origin(cells), settings))
        sampled = sample_field(values, *points)
    mask = (sampled[..., 0] > 0.5) & kept(cells)
    _, cos, sin, clarity, frequency = jnp.unstack(sampled / (sampled[..., :1] + 1e-6), axis=-1)
    doubled, closer = warp.ridges((cos + 1j * sin) * jax.lax.rsqrt(cos**2 + sin**2 + 1e-9), cells)
    normal = jnp.angle(doubled) * (256 / (2 * math.pi)) % 256
    channels = [normal, 255 * clarity, USUAL_FREQUENCY * (frequency + 1) * closer]
    return replace(canvas, mask=mask, ridge_field=jnp.stack(channels, axis=-1) * mask[..., None])


def _move_minutiae(
    key: Array,
    canvas: Canvas,
    warp: _Warp,
    kept: Callable[[Array], Array],
    augmentation: AugmentationConfig,
    settings: CanvasSettings,
) -> Canvas:
    drop_key, jitter_key = jax.random.split(key)
    x, y, angle, quality = canvas.minutiae.T
    middle = (settings.size_px - 1) / 2
    # Far outside the window a bend folds over, so whatever lies there stays at its edge.
    x, y = (
        jnp.clip((px - middle) / settings.scale, -settings.window_px, settings.window_px)
        for px in (x, y)
    )
    points = warp.destination(x + 1j * y)
    present = canvas.present & (jnp.abs(warp.origin(points) - (x + 1j * y)) < 2)
    points = jnp.where(present, points, 0)
    angle = warp.angle(angle, points)
    jitter = jax.random.normal(jitter_key, (2, len(points)))
    points += (jitter[0] + 1j * jitter[1]) * augmentation.jitter_px
    present &= kept(points) & (jax.random.uniform(drop_key, x.shape) >= augmentation.drop_minutiae)
    rows = jnp.stack([*_to_canvas(points, settings), angle, quality], axis=1)
    # Without the barrier, XLA on a CPU may crop anew for each pair of minutiae in an attention.
    rows, present = jax.lax.optimization_barrier((rows, present))
    heat = jnp.rint(255 * canvas_map(rows, present, settings))
    return replace(canvas, minutiae=rows, present=present, map=heat)


def _grid(settings: CanvasSettings, cell_px: int) -> Array:
    """Returns the centres of cells of `cell_px` canvas pixels, as the points of a `_Warp`."""
    cells = settings.size_px // cell_px
    axis = (jnp.arange(cells) - (cells - 1) / 2) * cell_px / settings.scale
    return axis + 1j * axis[:, None]


def _origin_in_cells(warp: _Warp, settings: CanvasSettings, cell_px: int) -> resampling.Origin:
    """Expresses `warp.origin` in the columns and rows of cells of `cell_px` canvas pixels."""
    middle, pitch = (settings.size_px // cell_px - 1) / 2, cell_px / settings.scale

    def origin(x: Array, y: Array) -> tuple[Array, Array]:
        points = warp.origin(pitch * (x - middle + 1j * (y - middle))) / pitch
        return points.real + middle, points.imag + middle

    return origin


def _to_canvas(points: Array, settings: CanvasSettings) -> tuple[Array, Array]:
    middle = (settings.size_px - 1) / 2
    return points.real * settings.scale + middle, points.imag * settings.scale + middle


def _add_noise_and_contrast(
    key: Array, image: Float[Array, "size size"], augmentation: AugmentationConfig
) -> Array:
    gain_key, level_key, noise_key = jax.random.split(key, 3)
    ink = image - BACKGROUND
    if augmentation.noise:
        level = augmentation.noise * GREY_PER_DEVIATION * jax.random.uniform(level_key)
        # The background of a real canvas is flat, so it stays so.
        ink += level * jax.random.normal(noise_key, ink.shape) * (ink != 0)
    ink *= 1 + augmentation.contrast * jax.random.uniform(gain_key, minval=-1)
    return jnp.clip(ink + BACKGROUND, 0, 255)
