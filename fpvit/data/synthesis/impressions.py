"""Simulates one touch of a synthetic finger on a sensor or a card.

The geometry is smooth, so it is worked out on nodes that lie 8 px apart. Points are x + iy.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Complex, Float, UInt8
from PIL import Image
from scipy import ndimage

from fpvit.base.errors import unknown
from fpvit.data.synthesis import textures
from fpvit.data.synthesis.fingers import MIDDLE, SIDE_PX, Finger
from fpvit.data.synthesis.sensors import capture, press
from fpvit.data.synthesis.textures import Plane, Shape, enlarged, heading, smooth_noise
from fpvit.prints.minutiae import Minutiae

_PLAIN_SHAPE = (416, 368)  # This is the height and width of a plain print, in pixels at 500 ppi.
KIND_SHARES = {
    "flat": 0.30,
    "card": 0.22,
    "rolled": 0.07,
    "tip": 0.07,
    "side": 0.09,
    "lost_core": 0.05,
    "stretched": 0.06,
    "twisted": 0.04,
    "swipe": 0.05,
    "small": 0.05,
}
_LOOKS = {
    "card": ("inked",),
    "rolled": ("inked", "inked", "optical"),
    "swipe": ("thermal", "capacitive"),
    "small": ("capacitive", "capacitive", "optical"),
}
_OTHER_LOOKS = ("optical",) * 6 + ("capacitive",) * 2 + ("thermal", "inked")
_NODE_PX = 8
_PLATEN_NODES = (81, 81)  # No image is larger than this.

Nodes = Complex[np.ndarray, "rows columns"]


@dataclass(frozen=True)
class Impression:
    """An impression is the image of one touch, with its contact area and the skin that it shows."""

    image: UInt8[np.ndarray, "height width"]
    contact: Bool[np.ndarray, "height width"]  # A neighbouring finger is no part of this.
    finger: Finger
    kind: str  # This is "plain", or one of `KIND_SHARES`.
    nodes: Nodes  # These are the points of the finger at every eighth pixel.

    @cached_property
    def minutiae(self) -> Minutiae:
        """The finger's true minutiae that touch the sensor, in this image's pixels."""
        true = self.finger.minutiae
        position = self.locate(true.position)
        ahead = self.locate(true.position + 2 * np.exp(1j * true.angle_rad))
        moved = (position.real, position.imag, np.angle(ahead - position), true.kind, true.quality)
        return Minutiae.from_array(np.column_stack(moved)[self._touches(position)])

    def places(self, x_px: np.ndarray, y_px: np.ndarray) -> Float[np.ndarray, "count 2"]:
        """Returns the x and y on the finger of each point of the image, or NaN off the finger."""
        points = np.asarray(x_px) + 1j * np.asarray(y_px)
        skin = self.skin_at(points)
        return np.where(self._touches(points)[:, None], np.stack([skin.real, skin.imag], 1), np.nan)

    def skin_at(self, points: np.ndarray) -> np.ndarray:
        """Returns the points of the finger that lie at these points of the image."""
        cells = [points.imag / _NODE_PX, points.real / _NODE_PX]
        return ndimage.map_coordinates(self.nodes, cells, order=1, mode="nearest")

    def locate(self, points: np.ndarray) -> np.ndarray:
        """Finds where points of the finger lie in the image, by inverting `skin_at` iteratively."""
        turn = np.diff(self.nodes).mean() / _NODE_PX
        guess = np.full(len(points), complex(*self.image.shape[::-1]) / 2)
        for _ in range(30):
            guess += 0.7 * (points - self.skin_at(guess)) / turn
        return guess

    def _touches(self, points: np.ndarray) -> np.ndarray:
        return ndimage.map_coordinates(self.contact, [points.imag, points.real], order=0)


@dataclass(frozen=True)
class _Touch:
    """A touch says which part of a finger is put down, and how."""

    centre: complex  # This is the point of the finger in the middle of the contact.
    half_width_px: float
    half_height_px: float
    tilt_rad: float
    give: float  # This scales how far the skin stretches and slips.
    # The sensor ends this far to the left, above, to the right and below the middle of the contact.
    edges_px: tuple[float, float, float, float] = (np.inf,) * 4
    squareness: float = 0.0  # Above 0, the lower half of the contact has fuller corners.


def make_impression(finger: Finger, rng: np.random.Generator, wear: float = 0.0) -> Impression:
    """Simulates a flat touch near the middle of an optical sensor.

    `wear` runs from 0, for careful touches of good skin, to 1, for the mix of prints that an
    unattended sensor gets.
    """
    pressure = rng.uniform(-1, 1)  # -1 is a light, dry touch and 1 is a heavy, moist one.
    size = finger.size * (1 + 0.1 * pressure)
    centre = MIDDLE - 15j + (1 + wear) * complex(rng.normal(0, 16), rng.normal(0, 20))
    tilt_rad = float(np.clip(rng.normal(0, 0.16), -0.5, 0.5))
    aim = _Touch(centre, 140 * size, 185 * size, tilt_rad, 1 + wear * rng.random())
    points = _NODE_PX * textures.coordinates(tuple(side // _NODE_PX + 1 for side in _PLAIN_SHAPE))
    nodes = _place_on_finger(points - complex(*rng.normal(0, 14, 2)), aim, "plain", rng)
    inside_px = _inside_px(nodes, aim, rng)
    if rng.random() < 0.25:  # Part of the finger misses the sensor.
        inside_px = np.minimum(inside_px, rng.uniform(50, 120) - (points * heading(rng)).real)
    relief, touch = _relief_at(finger, nodes), _faded(inside_px, rng)

    def noise(scale_px: float) -> Plane:
        return smooth_noise(rng, _PLAIN_SHAPE, scale_px)

    # Pressure widens the ridges, and dry skin breaks them into dots.
    relief += 0.35 * pressure + 0.15 * noise(50) - 1.8 * (1 - touch) ** 2
    relief += (rng.uniform(0.12, 0.3) + 0.25 * max(0, -pressure)) * (noise(2.5) + 0.8 * noise(5))
    if harm := wear * rng.random():
        relief = _worn(relief, harm, rng)
    ink = (0.5 + 0.5 * np.tanh(rng.uniform(1.2, 3.5) * relief)) * np.minimum(3 * touch, 1)
    ink += np.clip(noise(45) + pressure - 1.3, 0, 0.7) * touch * (0.85 - ink)
    paper = rng.uniform(0.72, 1.05) + rng.uniform(0, 0.04) * noise(130)
    darkness = np.clip(rng.uniform(0.4, 0.95) * (1 + 0.12 * noise(60)), 0, 1)
    grey = paper * (1 - darkness * textures.blurred(ink, rng.uniform(0.4, 1.1)))
    grey += rng.uniform(0.003, 0.03) * rng.standard_normal(_PLAIN_SHAPE, np.float32)
    image = np.rint(255 * np.clip(grey, 0, 1)).astype(np.uint8)
    return Impression(image, touch > 0.4, finger, "plain", nodes)


def make_varied_impression(
    finger: Finger, rng: np.random.Generator, wear: float, kind: str | None = None
) -> Impression:
    """Simulates a touch of any skin on any sensor or card. The default kind is a random one."""
    kind = kind or str(rng.choice(list(KIND_SHARES), p=list(KIND_SHARES.values())))
    aim = _draw_touch(finger, kind, wear, rng)
    points = _NODE_PX * textures.coordinates(_PLATEN_NODES)
    nodes = _place_on_finger(points, aim, kind, rng)
    inside_px = _inside_px(nodes, aim, rng)
    frame = _frame(points, inside_px, aim, rng)
    nodes, inside_px = nodes[frame], inside_px[frame]
    relief, touch = _relief_at(finger, nodes), _faded(inside_px, rng)
    contact = touch > 0.4
    if kind == "card" and rng.random() < 0.4:
        _add_neighbour(relief, touch, finger, rng)
    pressed = press(relief, touch, wear * rng.random(), rng)
    ghost = _other_skin(finger, touch.shape, rng) if rng.random() < 0.2 * wear else None
    look = str(rng.choice(_LOOKS.get(kind, _OTHER_LOOKS)))
    taken = capture(pressed, rng, ghost, look, may_cut=kind in ("flat", "rolled"))
    return Impression(taken.image, contact & (taken.window_px > 0), finger, kind, nodes)


def _draw_touch(finger: Finger, kind: str, wear: float, rng: np.random.Generator) -> _Touch:
    """Draws a touch of one kind."""
    size, core = finger.size * float(np.clip(rng.normal(1, 0.07), 0.8, 1.2)), finger.core
    stray = (1 + wear) * complex(rng.normal(0, 13), rng.normal(0, 19))
    tilt_rad = float(np.clip(rng.normal(0, 0.16 if rng.random() < 0.85 else 0.4), -0.9, 0.9))
    flat = _Touch(MIDDLE + stray - 15j, 135 * size, 180 * size, tilt_rad, 1 + wear * rng.random())
    joint_px = min(core.imag + finger.pattern.crease.imag, SIDE_PX - 40)
    match kind:
        case "flat" | "stretched" | "twisted":
            # The sensor may be smaller than the finger, and the finger may miss its middle.
            x_px, y_px = rng.uniform(125, 200), rng.uniform(150, 240)
            miss = complex(rng.normal(0, 25), rng.normal(0, 35))
            edges_px = (x_px + miss.real, y_px + miss.imag, x_px - miss.real, y_px - miss.imag)
            return replace(flat, edges_px=edges_px)
        case "card":
            # Four fingers are put down together, up to the joint, and may overshoot their box.
            top_px = MIDDLE.imag - rng.normal(220, 25) * size
            bottom_px = joint_px + rng.normal(15, 35)
            centre = complex(MIDDLE.real + rng.normal(0, 18), (top_px + bottom_px) / 2)
            box_px = rng.uniform(-30, 150) if rng.random() < 0.1 else np.inf
            edges_px = (np.inf, box_px, np.inf, np.inf)
            half_height_px = max((bottom_px - top_px) / 2, 140)
            return _Touch(centre, 125 * size, half_height_px, 0.6 * tilt_rad, 0.8, edges_px, 0.5)
        case "rolled":
            top_px, bottom_px = MIDDLE.imag - rng.uniform(220, 300), joint_px + rng.uniform(20, 70)
            centre = complex(MIDDLE.real + rng.normal(0, 18), (top_px + bottom_px) / 2)
            half_width_px = rng.uniform(215, 290) * finger.size
            half_height_px = (bottom_px - top_px) / 2
            return _Touch(centre, half_width_px, half_height_px, 0.5 * tilt_rad, 1, squareness=3)
        case "tip":
            centre = core + complex(rng.normal(0, 25), -rng.uniform(50, 140))
            half_height_px = rng.uniform(115, 150) * size
            return replace(flat, centre=centre, half_height_px=half_height_px)
        case "side":
            centre = flat.centre + rng.choice([-1, 1]) * rng.uniform(55, 115)
            return replace(flat, centre=complex(centre), half_width_px=rng.uniform(100, 125) * size)
        case "lost_core":
            # The finger lies so far forward that its core is beyond the edge of the sensor.
            centre = core + complex(stray.real, rng.uniform(60, 100))
            edges_px = (np.inf, (centre - core).imag - rng.uniform(-10, 35), np.inf, np.inf)
            return replace(flat, centre=centre, edges_px=edges_px)
        case "swipe":
            x_px, miss_px = rng.uniform(85, 135), rng.normal(0, 12)
            edges_px = (x_px + miss_px, np.inf, x_px - miss_px, np.inf)
            return _Touch(flat.centre + 25j, 135 * size, 235 * size, 0.4 * tilt_rad, 1, edges_px)
        case "small":
            x_px, y_px = rng.uniform(88, 120, 2)
            return replace(flat, centre=core + 1.2 * stray + 10j, edges_px=(x_px, y_px, x_px, y_px))
    raise unknown("kind of print", kind, KIND_SHARES)


def _place_on_finger(points: Nodes, aim: _Touch, kind: str, rng: np.random.Generator) -> Nodes:
    """Returns the points of the finger that lie at `points`, which count from the contact."""

    def noise(shape: Shape, scale_px: float) -> Plane:
        return smooth_noise(rng, shape, scale_px / _NODE_PX)

    rows, columns = points.shape
    if kind == "swipe":  # The sensor misjudges the finger's speed and its sideways drift.
        speed_error = rng.normal(0, 0.07) + 0.07 * noise((rows, 1), 70)
        drift = np.cumsum(_NODE_PX * (0.06 * noise((rows, 1), 70) + 1j * speed_error), axis=0)
        points = points + drift - drift[rows // 2]
    if kind == "rolled":  # The finger slips as it turns, and its narrow tip is spread out.
        points = points + 3 * noise((1, columns), 90) + 3j * noise((1, columns), 90)
        points = points + rng.uniform(0, 0.1) * points.real * points.imag / 250
    points = points * complex(np.exp(1j * aim.tilt_rad))
    shear = complex(*rng.normal(0, 0.014, 2))
    points = points + aim.give * (shear * points.conj() + rng.normal(0, 0.012) * points)
    # The middle of the contact sticks while the rim slips.
    twist_rad, drag_px = aim.give * rng.normal(0, 0.03), aim.give * complex(*rng.normal(0, 4, 2))
    if kind == "stretched":
        along, stretch = heading(rng), rng.uniform(1.12, 1.25) ** int(rng.choice([-1, 1]))
        points = points + (stretch - 1) * along * (points / along).real
        drag_px = along * rng.uniform(5, 25)
    if kind == "twisted":
        twist_rad = int(rng.choice([-1, 1])) * rng.uniform(0.15, 0.4)
    slip = 1 - np.exp(-((np.abs(points) / 150) ** 2))
    points = points * np.exp(1j * twist_rad * slip) + drag_px * slip
    return points + aim.centre + 1.5 * (noise(points.shape, 90) + 1j * noise(points.shape, 90))


def _inside_px(nodes: Nodes, aim: _Touch, rng: np.random.Generator) -> Plane:
    """Returns about how far each node lies inside the rim of the contact."""
    offset = nodes - aim.centre
    x, y = offset.real / aim.half_width_px, offset.imag / aim.half_height_px
    power = rng.uniform(2.1, 2.9) + np.float32(aim.squareness) * (y > 0)
    x = x * (1 - 0.08 * np.clip(y, -1, 1))
    radius = (np.abs(x) ** power + np.abs(y) ** power) ** (1 / power)
    # The finger's skin ends somewhere, and the contact must end first.
    middle = nodes - MIDDLE
    skin_px = SIDE_PX / 2 - 20 - np.maximum(np.abs(middle.real), np.abs(middle.imag))
    inside_px = np.minimum((1 - radius) * aim.half_width_px, skin_px)
    return inside_px + 3 * smooth_noise(rng, nodes.shape, 35 / _NODE_PX)


def _frame(
    points: Nodes, inside_px: Plane, aim: _Touch, rng: np.random.Generator
) -> tuple[slice, slice]:
    """Returns the nodes of the image: the contact with a margin, as far as the sensor reaches."""
    left, top, right, bottom = aim.edges_px
    x, y = points.real, points.imag
    shown = (inside_px > -rng.uniform(10, 24)) & (-left < x) & (x < right)
    rows, columns = np.nonzero(shown & (-top < y) & (y < bottom))
    return slice(rows.min(), rows.max() + 1), slice(columns.min(), columns.max() + 1)


def _relief_at(finger: Finger, nodes: Nodes) -> Plane:
    x_px, y_px = enlarged(nodes.real, _NODE_PX), enlarged(nodes.imag, _NODE_PX)
    return textures.sampled(finger.relief[None], x_px, y_px)[0]


def _faded(inside_px: Plane, rng: np.random.Generator) -> Plane:
    """Returns 1 where the skin lies flat, falling to 0 at the rim of the contact."""
    return np.clip(enlarged(0.5 + inside_px / rng.uniform(10, 26), _NODE_PX), 0, 1)


def _other_skin(finger: Finger, shape: Shape, rng: np.random.Generator) -> Plane:
    """Returns ridges that pass for another finger's. They are a mirror image, upside down."""
    top, left = (rng.integers(SIDE_PX - side + 1) for side in shape)
    return finger.ridges[::-1][top : top + shape[0], left : left + shape[1]]


def _add_neighbour(relief: Plane, touch: Plane, finger: Finger, rng: np.random.Generator) -> None:
    """Puts the rim of the next finger at the left or right edge, wherever this one leaves room."""
    strip = np.s_[:, :48] if rng.random() < 0.5 else np.s_[:, :-49:-1]
    y, x = np.ogrid[: len(touch), :48]
    bulge_px = rng.uniform(15, 45) - (y - rng.uniform(0, len(touch))) ** 2 / rng.uniform(500, 1200)
    free = textures.blurred(touch[strip], 4) < 0.02
    relief[strip] = np.where(free, _other_skin(finger, free.shape, rng), relief[strip])
    touch[strip] = np.where(free, np.clip((bulge_px - x) / 12, 0, 1), touch[strip])


def _worn(relief: Plane, harm: float, rng: np.random.Generator) -> Plane:
    """Adds patches in which the ridges fade into grain, and the wrinkles of dry skin."""
    height, width = shape = relief.shape
    patches = np.clip(harm + 0.45 * smooth_noise(rng, shape, rng.uniform(40, 120)) - 0.2, 0, 1)
    grain = smooth_noise(rng, shape, rng.uniform(3.5, 6))
    # The wrinkles are noise that is stretched in one nearly horizontal direction.
    streaks = Image.fromarray(smooth_noise(rng, (112, 14), 1)).resize(
        (560, 560), Image.Resampling.BICUBIC
    )
    wrinkles = np.asarray(streaks.rotate(rng.normal(0, 25)))[72:, 96:][:height, :width]
    damage = (
        0.75 * grain + rng.uniform(-0.5, 0.5) - rng.uniform(0, 3) * np.maximum(wrinkles - 0.7, 0)
    )
    return (1 - 0.65 * patches) * relief + patches * damage
