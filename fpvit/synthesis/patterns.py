"""Computes the ridge flow of a finger from its cores, its deltas and the crease of its joint.

The model is the quadratic differential of Huckemann, Hotz and Munk (2008). Without cores and
deltas, ridges are arcs over the fingertip between the two ends of the crease. The direction makes
half a turn around each core, and half a turn back around each delta. Each of those has a mirror
image below the crease, which keeps the ridges level there. The ranges of loops and whorls follow
fits of that model to the 96 MINEX fingers that models may be trained on.
"""

from dataclasses import dataclass, replace

import numpy as np

from fpvit.errors import unknown
from fpvit.synthesis.textures import unit

# These are roughly the shares in a human population, with more arches so that small sets have some.
PATTERN_SHARES = {
    "arch": 0.04,
    "tented_arch": 0.03,
    "left_loop": 0.31,
    "right_loop": 0.31,
    "whorl": 0.15,
    "central_pocket": 0.07,
    "double_loop": 0.09,
}


@dataclass(frozen=True)
class Pattern:
    """A pattern is the layout of a finger's ridges. Points are x + iy in pixels from its core."""

    name: str
    cores: tuple[complex, ...]
    deltas: tuple[complex, ...]
    crease: complex  # This is the middle of the crease.
    half_span_px: float  # The arcs end this far to each side of that.
    tallness: float  # The arcs are this many times as tall as circles.
    hairpin: float  # Above 0, the ridges below a core run side by side and do not fan out.
    peak: float = 0.0  # This is the slope of the hill in the middle of an arch.

    def direction(self, points: np.ndarray) -> np.ndarray:
        """Returns the angle along the ridges at `points`, from -pi/2 to pi/2."""
        at = self._over_crease(points)
        cores, deltas = (self._over_crease(np.array(p)).tolist() for p in (self.cores, self.deltas))
        doubled, turn_rad = _doubled_direction(at, cores, deltas), np.zeros_like(at.real)
        for core, delta in zip(cores, deltas, strict=True):
            others = [other for other in cores if other != core]
            axis = complex(_doubled_direction(np.array(core), others, deltas)) * 1j * core.imag
            reach = np.exp(-np.minimum(np.abs((at - core) / (delta - core)) ** 2, 30))
            turn_rad -= self.hairpin * reach * unit((at - core) * axis.conjugate()).imag
        if self.peak:
            hill = np.exp(-((points.real / 130) ** 2) - (points.imag / 110) ** 2)
            turn_rad += self.peak * hill * np.tanh(points.real / 35)
        along_rad = np.arctan2(doubled.imag, doubled.real) / 2 + turn_rad
        return np.arctan(self.tallness * np.tan(along_rad))

    def _over_crease(self, points: np.ndarray) -> np.ndarray:
        """Maps points so that the arcs are circles from -1 to 1. No point reaches those two."""
        offset = (points - self.crease) / self.half_span_px
        x = offset.real / (1 + (offset.real / 0.8) ** 2 * (offset.real / 0.8) ** 4) ** (1 / 6)
        return x + np.minimum(offset.imag, 0) * (1j / self.tallness)


def _doubled_direction(at: np.ndarray, cores: list[complex], deltas: list[complex]) -> np.ndarray:
    """Returns numbers whose angle is twice that of the ridges."""
    doubled = (at * at - 1) ** 2
    for core in cores:
        doubled = doubled * (at - core) * (at - core.conjugate())
    for delta in deltas:
        doubled = doubled * np.conj((at - delta) * (at - delta.conjugate()))
    return doubled


def draw_pattern(rng: np.random.Generator, name: str | None = None) -> Pattern:
    """Draws a pattern of the named class, or of a random one according to `PATTERN_SHARES`."""
    name = name or str(rng.choice(list(PATTERN_SHARES), p=list(PATTERN_SHARES.values())))

    def normal(mean: float, deviation: float, least: float = -np.inf) -> float:
        return max(least, mean + deviation * float(np.clip(rng.standard_normal(), -2.5, 2.5)))

    tallness = normal(1.26, 0.18)
    match name:
        case "arch":
            crease, peak = complex(normal(0, 25), normal(170, 25)), rng.uniform(0.15, 0.8)
            return Pattern(name, (), (), crease, normal(300, 40), 0.8 * tallness, 0, peak)
        case "tented_arch" | "left_loop" | "right_loop":
            # A loop opens to the side that it is named for, away from its delta.
            side = {"tented_arch": 0, "left_loop": 1, "right_loop": -1}[name]
            depth_px = min(25 + rng.gamma(3.5, 32), 260) if side else rng.uniform(30, 100)
            aside_px = side * normal(50 + 0.14 * depth_px, 30, 14) if side else normal(0, 6)
            crease_px = normal(145 + 0.69 * depth_px, 30, depth_px + 45)
            crease = complex(normal(0.9 * aside_px, 28), crease_px)
            half_span_px = normal(220 + 0.55 * depth_px, 50, 210)
            hairpin = normal(0.68 - 0.0018 * depth_px, 0.15, 0.05)
            delta = complex(aside_px, depth_px)
            return Pattern(name, (0j,), (delta,), crease, half_span_px, tallness, hairpin)
        case "central_pocket":
            # This is a loop with a small whorl at its head, which a second delta closes off.
            side = int(rng.choice([-1, 1]))
            loop = draw_pattern(rng, "left_loop" if side > 0 else "right_loop")
            opening = complex(1j * np.exp(1j * side * rng.uniform(0.2, 0.9)))
            second = opening * rng.uniform(12, 55)
            cores, deltas = (0j, second), (*loop.deltas, second + opening * rng.uniform(20, 65))
            return replace(loop, name=name, cores=cores, deltas=deltas, hairpin=0.6 * loop.hairpin)
        case "whorl" | "double_loop":
            gap_px, tilt_rad = min(6 + rng.gamma(2, 24), 140), normal(0, 0.3)
            if name == "double_loop":
                gap_px, tilt_rad = rng.uniform(50, 130), rng.choice([-1, 1]) * rng.uniform(0.3, 0.9)
            second, size = complex(1j * gap_px * np.exp(1j * tilt_rad)), normal(1, 0.22)
            left, right = (
                second / 2 + complex(side * normal(115 * size, 22, 55), normal(120 * size, 30, 40))
                for side in (-1, 1)
            )
            middle, lowest_px = (left + right) / 2, max(left.imag, right.imag, second.imag)
            crease = complex(normal(middle.real, 35), normal(middle.imag + 100, 30, lowest_px + 40))
            half_span_px, hairpin = normal(155 + 160 * size, 40, 210), normal(0.3, 0.14, 0)
            cores, deltas = (0j, second), (left, right)
            return Pattern(name, cores, deltas, crease, half_span_px, tallness, hairpin)
    raise unknown("pattern class", name, PATTERN_SHARES)
