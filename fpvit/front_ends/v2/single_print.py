"""Provides front end 2 for one print at a time on a CPU, with the evidence that screening needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from fpvit.front_ends.interface import NO_RIDGES, FrontEnd, Print
from fpvit.front_ends.v2 import findings, kernels
from fpvit.front_ends.v2.compiled_stages import host_operations
from fpvit.front_ends.v2.findings import MASK_CELL_PX, Assessment, Findings
from fpvit.front_ends.v2.grids import Grid, channel_mean, join, maximum_around, pool, split, total
from fpvit.front_ends.v2.operations import Operations
from fpvit.front_ends.v2.window import corner, draw, draw_field, in_bytes, on_canvas
from fpvit.prints import scans
from fpvit.prints.canvas import Canvas, CanvasSettings, Pose
from fpvit.prints.minutiae import Minutiae
from fpvit.prints.scans import PPI, Notice, Resolution, Scan, UnusableImage

_TINY = 1e-6
_MOST_WAVER = 0.25  # This cap keeps cores and deltas from counting much.

_SURROUNDINGS_PX = 40


class Evidence(NamedTuple):
    """Evidence is what screening knows of images. Each array has a batch axis, or else none has.

    Attributes:
        mask: At stride 4, this is 1 where there are ridges that can be followed.
        touched: This is 1 where a ridged surface seems to touch, whether it is clear or not.
        flow: The survey's flow within the mask.
        edge: The probability that a sensor's window cuts the ridges off.
        level: The local standard deviation of the grey values, which run from 0 to 1.
        brightness: The mean grey value of each cell.
        ridged_px: The area of the mask.
        touched_px: The area that is touched.
        contrast: The level of the ridges in the mask, as a share of their brightness.
        clarity: The mean clarity in the mask.
        skin: The mean probability in the mask that the texture is a finger's.
        touched_skin: The same mean over the touched area.
        waver: The mean sine of the angle between the flow and its average nearby.
        straightness: How well the flow agrees with one direction for the whole image, from 0 to 1.
        period_px: The mean distance between ridges in the mask.
        grade: The quality from 0 to 100, on the assumption that the image is of one finger.
    """

    mask: Grid
    touched: Grid
    flow: Grid
    edge: Grid
    level: Grid
    brightness: Grid
    ridged_px: Grid
    touched_px: Grid
    contrast: Grid
    clarity: Grid
    skin: Grid
    touched_skin: Grid
    waver: Grid
    straightness: Grid
    period_px: Grid
    grade: Grid


class Rescaled(NamedTuple):
    """This is a scan at 500 ppi, as the network is given it. The fields are as in `Print`."""

    grey: Float[np.ndarray, "height width"]
    resolution: Resolution
    file_size: tuple[int, int]
    like_photo: bool


@dataclass(frozen=True, kw_only=True)
class AnalysedPrint(Print):
    """This print also carries the network's findings, without a batch axis."""

    findings: Findings
    # This holds any parts of a canvas that an accelerator has drawn already.
    drawn: Mapping[CanvasSettings, Canvas] = field(default_factory=dict)


def make_print(scan: Scan, ppi: float | None = None) -> AnalysedPrint:
    """Analyses a scan. `ppi` overrules the scan's own resolution."""
    return analysed(rescaled(scan, ppi))


def rescaled(scan: Scan, ppi: float | None = None) -> Rescaled:
    """Brings a scan to 500 ppi, and refuses one that is blank or has an implausible size."""
    darkest, brightest = scan.grey.min(), scan.grey.max()
    if darkest == brightest:
        raise UnusableImage("the image is blank")
    resolution, (height, width) = scans.choose_resolution(scan, ppi), scan.grey.shape
    grey = scan.grey if darkest >= 0 and brightest <= 1 else scan.grey.clip(0, 1)
    if (resolution.x_ppi, resolution.y_ppi) != (PPI, PPI):
        # Resizing in 8 bits gives the very pixels that a user of an exported graph gets by Pillow.
        grey = scans.to_500_ppi(np.rint(255 * grey).astype(np.uint8), resolution) / np.float32(255)
    else:
        grey = scans.to_500_ppi(grey, resolution)  # This only checks the size.
    return Rescaled(grey, resolution, (width, height), scan.like_photo)


def analysed(image: Rescaled, results: tuple[Assessment, Findings] | None = None) -> AnalysedPrint:
    """Runs the network on an image, unless a device has given its `results` as a batch of one."""
    ops = host_operations()
    assessment = (
        findings.assess(ops, *findings.padded(image.grey)) if results is None else results[0]
    )
    notices = [Notice.PHOTO] if image.like_photo else []
    if not (mask := assessment.mask[0, ..., 0] > 0).any():
        raise UnusableImage("; ".join([f"{NO_RIDGES} at {image.resolution}", *notices]))
    if _looks_inverted(image.grey, mask):
        notices.append(Notice.INVERTED)
    if image.resolution.source == "assumed":
        notices.append(Notice.ASSUMED_PPI)
    batch = findings.complete(ops, assessment) if results is None else results[1]
    found = Findings(*(part[0] for part in batch))
    return AnalysedPrint(
        grey=image.grey,
        mask=mask,
        cell_px=MASK_CELL_PX,
        pose=Pose(*map(float, found.pose[:3])),
        resolution=image.resolution,
        file_size=image.file_size,
        notices=tuple(notices),
        findings=found,
        evidence=_only_evidence(assessment),
    )


def find_minutiae(print_: AnalysedPrint) -> Minutiae:
    """Returns the minutiae that the network found, best first."""
    rows = print_.findings.minutiae
    return Minutiae.from_array(rows[rows[:, 4] > 0])


def window_corner(print_: AnalysedPrint, settings: CanvasSettings) -> tuple[int, int]:
    """Returns the left and top of the canvas's window, in the print's pixels."""
    left, top = corner(print_.findings, settings)
    return int(left), int(top)


def make_canvas(
    print_: AnalysedPrint, minutiae: Minutiae, settings: CanvasSettings, pictures: bool = True
) -> Canvas:
    """Draws the canvas of a print. `minutiae` are in the print's pixels, at 500 ppi."""
    found, drawn = print_.findings, print_.drawn.get(settings)
    rows = minutiae.to_array().astype(np.float32)
    if pictures:
        drawn = draw(found, rows, np.ones(len(rows), np.float32), settings, drawn)
    else:
        drawn = drawn or draw_field(found, settings)
        drawn = replace(drawn, image=None, minutiae=on_canvas(found, rows, settings))
    placed = Minutiae.from_array(drawn.minutiae).to_array()  # This brings angles into their range.
    return replace(in_bytes(drawn), minutiae=placed.astype(np.float32), pose=print_.pose.to_array())


def evidence_of(ops: Operations, assessment: Assessment) -> Evidence:
    """Sums up a batch, in NumPy or JAX. The result does not depend on the padding."""
    found, mask = assessment.survey, assessment.mask
    xp, skin, flow = mask.__array_namespace__(), found.skin, found.flow * mask
    touched = (found.cover > 0.5).astype(xp.float32)
    level, brightness = found.contrast.level, (found.contrast.clues[..., 1:2] + 2) / 3

    def summed(grid: Grid) -> Grid:
        return total(grid)[:, 0, 0, 0]

    def mean(values: Grid, weights: Grid) -> Grid:
        return summed(values * weights) / (summed(weights) + _TINY)

    def length(vectors: Grid) -> Grid:
        return xp.sqrt(2 * channel_mean(vectors * vectors))

    # Averaging keeps the direction of a steady curve, so only ridges that wriggle differ from it.
    coarse, blur = pool(flow), kernels.smoothing(6.0)  # At stride 8 this is 12 px.
    cosine, sine = split(coarse, 2)
    near_cosine, near_sine = ops.convolve(cosine, blur), ops.convolve(sine, blur)
    weight = length(coarse) * length(join(near_cosine, near_sine))
    astray = xp.minimum(xp.abs(sine * near_cosine - cosine * near_sine), _MOST_WAVER * weight)
    return Evidence(
        mask=mask,
        touched=touched,
        flow=flow,
        edge=found.edge,
        level=level,
        brightness=brightness,
        ridged_px=MASK_CELL_PX**2 * summed(mask),
        touched_px=MASK_CELL_PX**2 * summed(touched),
        contrast=mean(level, level * mask) / (mean(brightness, mask) + _TINY),
        clarity=mean(found.clarity, mask),
        skin=mean(skin, mask),
        touched_skin=mean(skin, touched),
        waver=summed(astray) / (summed(weight) + _TINY),
        straightness=summed(length(total(flow))) / (summed(length(flow)) + _TINY),
        period_px=kernels.USUAL_PERIOD_PX * xp.exp(mean(found.log_period, mask)),
        grade=assessment.quality,
    )


def _only_evidence(assessment: Assessment) -> Evidence:
    """Returns the evidence of a NumPy batch of one image, without the batch axis."""
    return Evidence(*(part[0] for part in evidence_of(host_operations(), assessment)))


def look_at(grey: Float[np.ndarray, "height width"]) -> Evidence:
    """Assesses one image that is taken to be at 500 ppi."""
    return _only_evidence(findings.assess(host_operations(), *findings.padded(grey)))


def _looks_inverted(
    grey: Float[np.ndarray, "height width"], mask: Bool[np.ndarray, "rows columns"]
) -> bool:
    """Tells whether the print has enough plain surroundings, and they are darker than it is."""
    side = 2 * MASK_CELL_PX  # A block of this size spans about one ridge and one valley.
    rows, columns = (length // side for length in grey.shape)
    bands = grey[: rows * side, : columns * side].reshape(rows, side, columns * side)
    shade, squares = (
        channel_mean(sums.reshape(rows, columns, side))[..., 0] / side
        for sums in (bands.sum(1), np.einsum("ijk,ijk->ik", bands, bands))
    )
    contrast = np.sqrt(np.maximum(squares - shade * shade, 0))
    ridged = mask[::2, ::2][:rows, :columns]
    if not ridged.any():
        return False
    usual = _median(contrast[ridged])
    around = maximum_around(ridged, _SURROUNDINGS_PX // side // 2) & ~ridged
    around &= contrast < 0.5 * usual
    if around.sum() < 0.05 * ridged.sum():
        return False
    return bool(_median(shade[around]) < shade[ridged].mean() - 0.4 * usual)


def _median(values: np.ndarray) -> float:
    """NumPy's own takes several times as long for so few values."""
    ordered = np.sort(values)
    return (ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


FRONT_END = FrontEnd(
    make_print=make_print,
    find_minutiae=find_minutiae,
    window_corner=window_corner,
    make_canvas=make_canvas,
    on_devices="fpvit.front_ends.v2.batched",
)
