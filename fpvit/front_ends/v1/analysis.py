"""Analyses a scan: rescales it to 500 ppi, and finds its ridges, its foreground and its core."""

from dataclasses import dataclass

import numpy as np

from fpvit.front_ends.interface import Print
from fpvit.front_ends.v1.checks import looks_inverted, period_notice
from fpvit.front_ends.v1.core import find_pose
from fpvit.front_ends.v1.filters import CELL_PX
from fpvit.front_ends.v1.foreground import find_foreground
from fpvit.front_ends.v1.rescaling import to_500_ppi
from fpvit.front_ends.v1.ridges import Ridges, find_ridges
from fpvit.scans.decoding import Scan, UnusableImage
from fpvit.scans.notices import Notice
from fpvit.scans.resolution import choose_resolution


@dataclass(frozen=True, kw_only=True)
class RidgedPrint(Print):
    """This print also carries its ridge analysis, which lies on the same grid as its mask."""

    ridges: Ridges


def make_print(scan: Scan, ppi: float | None = None) -> RidgedPrint:
    """Analyses a scan, and records notices about anything that looks wrong with it.

    `ppi` overrules the scan's own resolution. `UnusableImage` is raised if the image is blank, has
    an implausible size or shows no ridges.
    """
    if np.ptp(scan.grey) == 0:
        raise UnusableImage("the image is blank")
    resolution = choose_resolution(scan, ppi)
    grey = to_500_ppi(scan.grey, resolution)
    ridges = find_ridges(grey)
    mask = find_foreground(ridges)
    doubts = [period_notice(grey, ridges, mask), Notice.PHOTO if scan.like_photo else None]
    notices = [notice for notice in doubts if notice]
    if not mask.any():
        raise UnusableImage("; ".join([f"no fingerprint ridges found at {resolution}", *notices]))
    if looks_inverted(ridges, mask):
        notices.append(Notice.INVERTED)
    if resolution.source == "assumed":
        notices.append(Notice.ASSUMED_PPI)
    height, width = scan.grey.shape
    pose = find_pose(ridges, mask)
    return RidgedPrint(
        grey=grey,
        ridges=ridges,
        mask=mask,
        cell_px=CELL_PX,
        pose=pose,
        resolution=resolution,
        file_size=(width, height),
        notices=tuple(notices),
    )
