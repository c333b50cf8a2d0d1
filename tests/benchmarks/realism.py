"""Compares synthetic prints with inked ones: python -m tests.benchmarks.realism MINEX [FINGERS]

It reads only the MINEX subjects that the recipe of v2 trains on, so the others stay fit for a test.
Every figure is of what front end 2 and v2 find in the prints that pass screening.
"""

import itertools
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage, spatial

from fpvit.data.labels import hold_out
from fpvit.data.synthesis.generator import Generator
from fpvit.data.synthesis.impressions import make_varied_impression
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.front_ends.sources import Source, process
from fpvit.front_ends.v2.single_print import make_canvas
from fpvit.inference.extraction import open_model
from fpvit.prints.minutiae import ENDING, Minutiae
from tests.benchmarks.minutiae import align
from tests.support import paired

CELL_PX = 4
MM2_PER_PX = (25.4 / 500) ** 2
# Offsets from the core, as x + iy, at which the mean flows of two sets are compared.
AROUND_CORE = (np.arange(-120, 121, 24) + 1j * np.arange(-168, 217, 24)[:, None]).ravel()


class Seen(NamedTuple):
    """What is found in one print. The grids have cells of 4 px, and points are x + iy."""

    finger: str
    minutiae: Minutiae
    mask: np.ndarray
    doubled: np.ndarray  # exp(2i angle) along the ridges.
    period_px: np.ndarray
    core: complex
    turn: complex
    quality: float
    embedding: np.ndarray

    def at(self, grid, points):
        """NaN off the print."""
        cells = [(points.imag - 1.5) / CELL_PX, (points.real - 1.5) / CELL_PX]
        on_print = ndimage.map_coordinates(self.mask, cells, order=0)
        return np.where(on_print, ndimage.map_coordinates(grid, cells, order=1), np.nan)

    def upright(self, grid, offsets):
        return self.at(grid, self.core + self.turn * offsets)


def periods(ridges):
    """A wave's correlation with itself, one step on, is the cosine of its phase over that step."""

    def local(values):
        return ndimage.gaussian_filter(values, 4)[::2, ::2]

    energy = local(ridges**2) + 1e-6
    steps = [
        np.arccos(np.clip(local(ridges * np.roll(ridges, 1, n)) / energy, -1, 1)) for n in (0, 1)
    ]
    return 4 * np.pi / np.maximum(np.hypot(*steps), 0.6)


def see(sources):
    """Takes pairs of a finger and a source. Returns the usable prints, and the share refused."""
    model = open_model("v2")

    def keep(print_, minutiae):
        found, pose = print_.findings, print_.pose
        (embedding,) = model.embed_each([make_canvas(print_, minutiae, model.canvas)])
        grids = print_.mask, -np.sign(found.flow @ [1, 1j]), periods(found.ridges[..., 0])
        core, turn = complex(pose.x_px, pose.y_px), np.exp(1j * pose.angle_rad)
        return minutiae, *grids, core, turn, print_.quality, embedding

    outcomes = [(finger, process(keep, source, model.canvas).product) for finger, source in sources]
    seen = [Seen(finger, *found) for finger, found in outcomes if found is not None]
    return seen, 1 - len(seen) / len(outcomes)


def minex_sources(folder):
    entries = list_prints(folder, ListingOptions()).entries
    taught, _ = hold_out([entry.label for entry in entries], 0.5, 500, seed=0)
    return [(entries[index].label.finger, entries[index].source) for index in taught]


def synthetic_sources(fingers, kind=None):
    generator = Generator(seed=2026, wear=0.8)
    for number in range(fingers):
        finger, rng = generator.finger(number), np.random.default_rng(number)
        for _ in range(2):
            image = make_varied_impression(finger, rng, generator.wear, kind).image
            yield str(number), Source("", "", 500, image=image)


def mates(first, second):
    """The overlap, the stretch, what an affine map leaves, and the share of minutiae that recur."""
    laid = align(first.minutiae, second.minutiae)
    ours, theirs = paired(laid, second.minutiae, 15)
    if len(ours) < 10:
        return [np.nan] * 4  # Chance alone pairs nearly this many.
    points, target = first.minutiae.position[ours], second.minutiae.position[theirs]
    basis = np.column_stack([points, points.conj(), np.ones(len(ours))])
    turn, shear, shift = affine = np.linalg.lstsq(basis, target)[0]
    cells = CELL_PX * np.argwhere(first.mask) @ [1j, 1]
    shared = np.isfinite(second.at(second.period_px, turn * cells + shear * cells.conj() + shift))
    return (
        shared.sum() / max(first.mask.sum(), second.mask.sum()),
        (abs(turn) + abs(shear)) / (abs(turn) - abs(shear)) - 1,
        np.sqrt(np.mean(np.abs(basis @ affine - target) ** 2)),
        len(ours) / max(len(ours), np.isfinite(second.at(second.period_px, laid.position)).sum()),
    )


def mean_flow(seen):
    flows = np.array([one.upright(one.doubled, AROUND_CORE) / one.turn**2 for one in seen])
    return np.nansum(flows, 0) / np.maximum(np.isfinite(flows).sum(0), 1)


def figures(seen, refused, real):
    def gaps_px(minutiae):
        points = minutiae.to_array()[:, :2]
        return spatial.KDTree(points).query(points, 2)[0][:, 1]

    def bend_deg(one):
        near = [one.upright(one.doubled, AROUND_CORE + step) for step in (0, 24)]
        return np.degrees(np.nanmean(np.abs(np.angle(near[0] * near[1].conj())))) / 2

    def period_px(rows):
        return np.nanmedian([one.upright(one.period_px, 1j * np.r_[rows]) for one in seen])

    areas = np.array([CELL_PX**2 * MM2_PER_PX * one.mask.sum() for one in seen])
    counts = np.array([len(one.minutiae) for one in seen])
    gaps = np.concatenate([gaps_px(one.minutiae) for one in seen])
    typical = [np.median(one.period_px[one.mask]) for one in seen]
    embeddings, theirs = (np.array([one.embedding for one in group]) for group in (seen, real))
    scores, fingers = embeddings @ embeddings.T, np.array([one.finger for one in seen])
    same = fingers[:, None] == fingers
    others = fingers[:, None] != np.array([one.finger for one in real])
    genuine, impostor = scores[np.triu(same, 1)], scores[np.triu(~same, 1)]
    pairs = [mates(a, b) for a, b in itertools.pairwise(seen) if a.finger == b.finger]
    overlap, stretch, left_px, recurring = np.nanmedian(pairs, axis=0)
    return {
        "Refused by screening, %": 100 * refused,
        "Quality": np.mean([one.quality for one in seen]),
        "Area, square mm": np.median(areas),
        "Minutiae in a print": np.median(counts),
        "Minutiae in 100 square mm": 100 * np.median(counts / areas),
        "Their deviation between prints": 100 * np.std(counts / areas),
        "Endings, %": 100 * np.concatenate([one.minutiae.kind == ENDING for one in seen]).mean(),
        "Nearest minutia, px": np.median(gaps),
        "Minutiae within 12 px of another, %": 100 * np.mean(gaps < 12),
        "Ridge period, px": np.mean(typical),
        "Its deviation between prints": np.std(typical),
        "Period above the core": period_px(slice(-150, -60, 10)),
        "Period below the core": period_px(slice(120, 210, 10)),
        "Turn of the flow over 24 px, degrees": np.mean([bend_deg(one) for one in seen]),
        "Distance of the mean flow from MINEX's": np.abs(mean_flow(seen) - mean_flow(real)).mean(),
        "Overlap of mates, %": 100 * overlap,
        "Stretch between mates, %": 100 * stretch,
        "Distortion beyond that, px": left_px,
        "Minutiae that recur in the overlap, %": 100 * recurring,
        "Genuine cosine": genuine.mean(),
        "Its lowest tenth": np.quantile(genuine, 0.1),
        "Impostor cosine": impostor.mean(),
        "Its deviation": impostor.std(),
        "Impostor cosine with MINEX": (embeddings @ theirs.T)[others].mean(),
    }


def show(columns):
    print("| |", " | ".join(columns), "|")
    for row in next(iter(columns.values())):
        print("|", row, "|", " | ".join(f"{one[row]:.3g}" for one in columns.values()), "|")


if __name__ == "__main__":
    fingers = int(sys.argv[2]) if len(sys.argv) > 2 else 150
    sets = {
        "MINEX": see(minex_sources(Path(sys.argv[1]))),
        "Cards": see(synthetic_sources(fingers, "card")),
        "All kinds": see(synthetic_sources(fingers)),
    }
    show({name: figures(*found, sets["MINEX"][0]) for name, found in sets.items()})
