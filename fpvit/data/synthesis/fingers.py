"""Generates a synthetic finger, which is all that stays the same between its impressions."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from PIL import Image, ImageDraw
from scipy import fft, ndimage
from skimage import morphology

from fpvit.base.errors import unknown
from fpvit.data.synthesis.textures import Plane, Shape, smooth_noise, unit
from fpvit.prints.minutiae import BIFURCATION, ENDING, Minutiae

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

_TRACE_STEPS = 12
_SHORTEST_LINE = 7  # Anything shorter is a burr of the thinning, or a dot with no direction.
_SMALLEST_PAIR_PX = 8  # Two opposed ends that lie closer are a dot, a pinhole or a nick.
_AROUND = (1, -1, 1j, -1j, 1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j)

SIDE_PX = 640  # The unrolled skin fills a square, from nail to nail and from the tip to the joint.
MIDDLE = complex(SIDE_PX, SIDE_PX) / 2
_FLOW_CELL_PX = 4


@dataclass(frozen=True)
class Pattern:
    """A pattern is the layout of a finger's ridges. Points are x + iy in pixels from its core.

    The model is the quadratic differential of Huckemann, Hotz and Munk (2008). Without cores and
    deltas, ridges are arcs over the fingertip between the two ends of the crease. The direction
    makes half a turn around each core, and half a turn back around each delta. Each of those has a
    mirror image below the crease, which keeps the ridges level there.
    """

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


@dataclass(frozen=True)
class Finger:
    """A finger is the undistorted skin of a whole fingertip at 500 ppi. Points are x + iy."""

    pattern: Pattern
    core: complex
    size: float  # This is about 1, and scales the area that touches a sensor.
    ridges: Plane  # The values are about 1 on a crest and -1 in a valley.
    relief: Plane  # These are the ridges with their pores, creases and scars.

    @cached_property
    def minutiae(self) -> Minutiae:
        """The true minutiae of the finger, in the pixels of `ridges`."""
        return trace_minutiae(self.ridges)


def make_finger(rng: np.random.Generator, family: np.random.Generator | None = None) -> Finger:
    """Generates a random finger.

    Fingers whose `family` has the same state look alike, as those of one person can. They share
    their pattern class, their ridge period and roughly their flow, but not their minutiae.
    """
    shared = family or rng
    pattern = draw_pattern(shared)
    typical_px = float(np.clip(9.0 * np.exp(shared.normal(0, 0.09)), 7.1, 11.2))
    size = float(np.clip(shared.normal(1, 0.05), 0.85, 1.15)) * (typical_px / 9.0) ** 0.5
    # A small pattern lies low on the finger, and a loop's core lies away from its delta.
    core = MIDDLE + complex(-0.2 * pattern.crease.real, 65 - 0.4 * pattern.crease.imag)
    core += complex(*rng.normal(0, 8, 2))

    axis = np.arange(0, SIDE_PX, _FLOW_CELL_PX, dtype=np.float32)
    points = axis + 1j * axis[:, None] - core

    def noise(scale_px: float) -> Plane:
        return smooth_noise(rng, points.shape, scale_px / _FLOW_CELL_PX)

    bent = points * rng.normal(1, 0.05) + 6 * (noise(150) + 1j * noise(150))
    waviness_rad = rng.uniform(0.04, 0.1) * (noise(90) + 0.6 * noise(30))
    along_rad = pattern.direction(bent) + waviness_rad
    # Ridges are finest around the core, and much coarser toward the joint.
    joint = np.clip((points.imag - pattern.crease.imag + 110) / 120, 0, 1)
    rim = np.clip(np.abs(points.real * 1.3 + 1j * points.imag) / 160 - 0.6, 0, 0.8)
    trend = rng.normal(0.21, 0.07) * joint**2 + rng.normal(0.1, 0.06) * rim
    # The period also changes in steps, along which minutiae gather.
    variation = 0.07 * noise(110) + rng.uniform(0.06, 0.12) * np.tanh(2 * noise(46))
    period_px = typical_px * np.exp(trend + variation)
    wavenumber = 2 * np.pi / np.clip(period_px, 6.2, 15)
    ridges = _grow(wavenumber * (1j * np.cos(along_rad) - np.sin(along_rad)), rng)
    relief = ridges - _creases(core.imag + pattern.crease.imag, rng) * (ridges + 1.3)
    _add_pores(relief, rng)
    return Finger(pattern, core, size, ridges, relief)


def draw_pattern(rng: np.random.Generator, name: str | None = None) -> Pattern:
    """Draws a pattern of the named class, or of a random one according to `PATTERN_SHARES`.

    The ranges of loops and whorls follow fits to the 96 MINEX fingers that models may train on.
    """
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


def trace_minutiae(ridges: np.ndarray) -> Minutiae:
    """Finds endings at the ends of the thinned ridges, and bifurcations at the ends of valleys.

    This method has nothing in common with the minutiae extractor's, so it can be used to test that.
    """
    rows = []
    for kind, lines in ((ENDING, ridges > 0), (BIFURCATION, ridges < 0)):
        skeleton = np.pad(morphology.skeletonize(lines)[1:-1, 1:-1], 1)
        neighbours = ndimage.convolve(skeleton.astype(np.uint8), np.ones((3, 3), np.uint8)) - 1
        for y, x in np.argwhere(skeleton & (neighbours == 1)):
            path = _follow(skeleton, complex(x, y))
            if len(path) >= _SHORTEST_LINE:
                rows.append((x, y, np.angle(path[-1] - path[0]), kind, 1.0))
    found = Minutiae.from_array(rows)
    near = np.abs(found.position[:, None] - found.position) < _SMALLEST_PAIR_PX
    opposed = np.cos(found.angle_rad[:, None] - found.angle_rad) < 0
    return found[~(near & opposed).any(axis=1)]


def _follow(skeleton: np.ndarray, start: complex) -> list[complex]:
    """Follows a thinned line from its end, and returns its first pixels up to any fork."""
    path = [start]
    while len(path) < _TRACE_STEPS:
        around = (path[-1] + step for step in _AROUND)
        onward = [p for p in around if skeleton[int(p.imag), int(p.real)] and p not in path]
        if not onward or any(abs(p - onward[0]) > 1 for p in onward):
            break
        path.append(onward[0])
    return path


def _doubled_direction(at: np.ndarray, cores: list[complex], deltas: list[complex]) -> np.ndarray:
    """Returns numbers whose angle is twice that of the ridges."""
    doubled = (at * at - 1) ** 2
    for core in cores:
        doubled = doubled * (at - core) * (at - core.conjugate())
    for delta in deltas:
        doubled = doubled * np.conj((at - delta) * (at - delta.conjugate()))
    return doubled


def _grow(wave_vector: np.ndarray, rng: np.random.Generator) -> Plane:
    """Grows ridges that follow wave vectors, which are kx + i ky in radians a pixel.

    Ridges are the real part of a complex wave. Its phase advances by the wave vector, so a grid of
    8 px can hold it although that is too coarse to show a ridge. The phases start at random, and
    each is pulled into step with its neighbours again and again. Minutiae remain where the phase
    winds around a point: where the flow fans out, and where patches that grew out of step meet.
    Each round heals some of the latter, so the number of rounds sets their density.
    """
    coarse = wave_vector[::2, ::2]
    rounds = int(rng.integers(7, 24))
    wave = _relaxed(_white(coarse.shape, rng), coarse, 2 * _FLOW_CELL_PX, rounds)
    wave, between = _refined(wave, coarse, 2 * _FLOW_CELL_PX)
    # The new cells took the sense of their wave vectors from a neighbour.
    np.conjugate(wave, out=wave, where=(between * wave_vector.conj()).real < 0)
    wave *= _phasor(_short_ridges(wave_vector, rng))
    wave += rng.uniform(0.1, 0.5) * _white(wave.shape, rng)  # This makes the ridges uneven.
    wave = _relaxed(wave, wave_vector, _FLOW_CELL_PX, rounds=1)
    wave, _ = _refined(wave, wave_vector, _FLOW_CELL_PX)
    # Ridges of full depth are taken at 2 px, and interpolated through their spectrum.
    spectrum = fft.rfft2(wave.real / (np.abs(wave) + 0.03))
    half = len(spectrum) // 2
    wide = np.zeros((SIDE_PX, spectrum.shape[1]), np.complex64)
    wide[:half], wide[-half:] = 4 * spectrum[:half], 4 * spectrum[half:]
    return fft.irfft(fft.ifft(wide, axis=0, overwrite_x=True), SIDE_PX)


def _white(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]


def _phasor(angle_rad: np.ndarray) -> np.ndarray:
    """Returns exp(i angle), several times as fast as `np.exp` does."""
    return np.stack([np.cos(angle_rad), np.sin(angle_rad)], -1).view(np.complex64)[..., 0]


def _relaxed(wave: np.ndarray, wave_vector: np.ndarray, cell_px: int, rounds: int) -> np.ndarray:
    """Averages each cell with what its eight neighbours predict for it, for some rounds.

    Neighbours along the ridges count most, since skin changes its spacing sooner than its flow.
    """
    shape, wave, vectors, links = wave.shape, wave.ravel(), wave_vector.ravel(), []
    for step in (1 + 0j, 1j, 1 + 1j, -1 + 1j):
        stride = int(step.real + shape[1] * step.imag)
        here, there = vectors[:-stride], vectors[stride:]
        # A wave vector and its opposite give the same ridges, with conjugate waves.
        opposed = np.flatnonzero((here * there.conj()).real < 0)
        mean = here + there
        mean[opposed] = here[opposed] - there[opposed]
        mean *= step.conjugate() * cell_px / 2
        along = mean.imag**2 / (mean.real**2 + mean.imag**2)
        onward = _phasor(mean.real) * ((0.07 + 0.9 * along * along**2) / abs(step) ** 2)
        links.append((stride, opposed, onward, onward.conj()))
    for _ in range(rounds):
        for stride, opposed, onward, back in links:
            from_before, from_after = wave[:-stride] * onward, wave[stride:] * back
            from_before[opposed] = from_before[opposed].conj()
            from_after[opposed] = wave[stride:][opposed].conj() * back[opposed]
            wave[stride:] += from_before
            wave[:-stride] += from_after
        # Evening out the amplitude keeps strong patches from overrunning the rest.
        size = np.abs(wave)
        wave *= 1 / (size + 0.15 * size.mean())
    return wave.reshape(shape)


def _short_ridges(wave_vector: np.ndarray, rng: np.random.Generator) -> Plane:
    """Returns the phase that adds islands, lakes and spurs. Each is a pair of close minutiae."""
    reach, side = 7, len(wave_vector)
    count = rng.poisson(rng.gamma(2.5, 11))
    steps = np.arange(-reach, reach + 1)
    rows, columns = rng.integers(reach, side - reach, (2, count, 1, 1))
    across = unit(wave_vector[rows, columns])
    turn = 1j * across.conj() * np.exp(1j * rng.normal(0, 0.4, across.shape))
    offset = ((steps + 1j * steps[:, None]) * turn).astype(np.complex64)
    half = np.minimum(1.2 + rng.exponential(0.5, across.shape), 4).astype(np.float32)
    # Two opposite spirals of the phase add one ridge between them.
    phase = np.angle((offset + half) * (offset - half).conj())
    phase *= np.clip((reach - np.abs(offset)) / (reach - half - 0.5), 0, 1)
    cells = (rows + steps[:, None]) * side + columns + steps
    phase *= np.sign((wave_vector.ravel()[cells] * across.conj()).real)
    return np.bincount(cells.ravel(), phase.ravel(), side**2).astype(np.float32).reshape(side, side)


def _refined(
    wave: np.ndarray, wave_vector: np.ndarray, cell_px: int
) -> tuple[np.ndarray, np.ndarray]:
    """Puts a cell between each two, across and then down. Returns the wave and its vectors."""

    def interleaved(even: np.ndarray, odd: np.ndarray) -> np.ndarray:
        return np.stack([even, odd], 1).reshape(-1, even.shape[1])

    for component in (np.real, np.imag):
        wave, wave_vector = wave.T.copy(), wave_vector.T.copy()
        after, vector_after = np.roll(wave, -1, 0), np.roll(wave_vector, -1, 0)
        opposed = np.nonzero((wave_vector * vector_after.conj()).real < 0)
        after[opposed], vector_after[opposed] = after[opposed].conj(), -vector_after[opposed]
        between = 0.5 * (wave_vector + vector_after)
        onward = _phasor(cell_px / 2 * component(between))
        wave = interleaved(wave, 0.5 * (wave * onward + after * onward.conj()))
        wave_vector = interleaved(wave_vector, between)
    return wave, wave_vector


def _add_pores(relief: Plane, rng: np.random.Generator) -> None:
    """Scatters sweat pores along the crests of the ridges."""
    flat, depth = relief.ravel(), rng.uniform(0, 1)
    tries = rng.integers(SIDE_PX + 1, flat.size - SIDE_PX - 1, int(rng.uniform(2000, 12000)))
    centres = tries[flat[tries] > 0.85]
    for down, across in itertools.product((-1, 0, 1), repeat=2):
        flat[centres + down * SIDE_PX + across] -= depth * 0.6 ** (down**2 + across**2)


def _creases(joint_px: float, rng: np.random.Generator) -> Plane:
    """Draws the crease of the joint, mostly level wrinkles, and now and then a scar."""
    image = Image.new("L", (SIDE_PX, SIDE_PX))

    def draw(middle: complex, heading_rad: float, step_px: float, width_px: int) -> None:
        headings_rad = heading_rad + np.cumsum(rng.normal(0, 1 / (step_px + 8), 9))
        path = np.cumsum(step_px * np.exp(1j * headings_rad))
        points = [(point.real, point.imag) for point in middle + path - path[4]]
        ImageDraw.Draw(image).line(points, int(rng.integers(170, 256)), width_px)

    for _ in range(rng.integers(2, 5)):
        middle = complex(rng.normal(MIDDLE.real, 80), joint_px + rng.uniform(15, 55))
        draw(middle, rng.normal(0, 0.06), rng.uniform(25, 70), int(rng.integers(3, 10)))
    for _ in range(rng.poisson(rng.choice([0.8, 3.0, 9.0]))):
        middle = complex(*rng.uniform(60, SIDE_PX - 60, 2))
        if rng.random() < 0.15:
            draw(middle, rng.uniform(0, np.pi), rng.uniform(6, 22), int(rng.integers(4, 8)))
        else:
            draw(middle, rng.normal(0, 0.35), rng.uniform(6, 26), int(rng.integers(2, 4)))
    return np.asarray(image) * np.float32(1 / 255)
