"""Computes the ridge flow of each pattern class from the positions of its cores and deltas."""

import numpy as np

from fpvit.errors import unknown
from fpvit.synthesis.noise import smooth_noise

# These are roughly the shares in a human population, with more arches so that small sets have some.
PATTERN_SHARES = {
    "arch": 0.05,
    "tented_arch": 0.04,
    "left_loop": 0.31,
    "right_loop": 0.31,
    "whorl": 0.21,
    "double_loop": 0.08,
}


def draw_pattern(rng: np.random.Generator) -> str:
    """Picks a pattern class at random, according to `PATTERN_SHARES`."""
    return str(rng.choice(list(PATTERN_SHARES), p=list(PATTERN_SHARES.values())))


def ridge_direction(pattern: str, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the angle along the ridges at `points`, for a random finger of this pattern class.

    The points are x + iy in pixels from the middle of the finger. The direction makes half a turn
    around a core and half a turn back around a delta (the zero-pole model). Added to that are the
    dome of ridges over the fingertip, and some waviness.
    """
    cores, deltas = _singular_points(pattern, rng)
    angle = np.zeros(points.shape)
    for core, delta in zip(cores, deltas, strict=True):
        angle += np.angle((points - core) / (points - delta + 1e-9)) / 2
        # That model fans out below a core, where real ridges run side by side like a hairpin.
        axis = np.prod([core - c for c in cores if c != core]) / np.prod(core - np.array(deltas))
        reach = np.exp(
            -((np.abs(points - core) / (rng.uniform(0.7, 1.3) * abs(delta - core))) ** 2)
        )
        hairpin = rng.uniform(0.25, 0.6) if len(cores) == 1 else rng.uniform(0, 0.45)
        angle -= hairpin * reach * np.sin(np.angle((points - core) / axis))
    x, y = points.real - rng.normal(0, 10), points.imag
    if pattern == "arch":
        rise = rng.uniform(0.6, 1.6) * np.clip((rng.uniform(110, 170) - y) / 150, 0, 1)
        angle += np.arctan(rise * np.tanh(x / rng.uniform(25, 70)) * np.exp(-((x / 220) ** 2)))
    dome = np.clip((rng.uniform(60, 140) - y) / 200, 0, 1)
    angle += rng.uniform(0.25, 0.6) * dome * np.tanh(x / 130) / max(1, len(cores))
    # The ridges level out toward the crease of the joint.
    level = np.clip((y - max([110, *np.imag(deltas)]) - 10) / 110, 0, 0.8)
    angle = np.angle((1 - level) * np.exp(2j * angle) + level) / 2
    return angle + rng.uniform(0.04, 0.11) * smooth_noise(rng, points.shape, points.shape[0] / 5)


def _singular_points(pattern: str, rng: np.random.Generator) -> tuple[list[complex], list[complex]]:
    """Places the cores and the deltas of a pattern class at random."""
    core = complex(rng.normal(0, 8), rng.normal(-25, 10))

    def delta(side: int, x_range: tuple[int, int], y_range: tuple[int, int]) -> complex:
        return core + complex(side * rng.uniform(*x_range), rng.uniform(*y_range))

    match pattern:
        case "arch":
            return [], []
        case "tented_arch":
            return [core], [delta(1, (-12, 12), (45, 110))]
        case "left_loop" | "right_loop":
            # A loop opens to the side that it is named for, away from its delta.
            return [core], [delta(1 if pattern == "left_loop" else -1, (30, 150), (60, 210))]
        case "whorl" | "double_loop":
            gap, tilt = (
                (rng.uniform(8, 65), 0.45) if pattern == "whorl" else (rng.uniform(45, 85), 0.9)
            )
            second = core + 1j * gap * np.exp(1j * rng.uniform(-tilt, tilt))
            return [core, second], [delta(side, (80, 175), (90, 210)) for side in (-1, 1)]
    raise unknown("pattern class", pattern, PATTERN_SHARES)
