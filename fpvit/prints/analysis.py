"""A print: one impression at 500 ppi, with all that has been found out about it."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from fpvit.prints.checks import Notice, looks_inverted, period_notice
from fpvit.prints.foreground import Mask, find_foreground
from fpvit.prints.pose import Pose, find_pose
from fpvit.prints.reading import Scan, UnusableImage
from fpvit.prints.resolution import Resolution, choose_resolution, to_500_ppi
from fpvit.prints.ridges import Ridges, find_ridges


@dataclass(frozen=True)
class Print:
    grey: Float[np.ndarray, "height width"]
    ridges: Ridges
    mask: Mask  # On the working grid, like `ridges`.
    pose: Pose
    resolution: Resolution
    file_size: tuple[int, int]  # Width and height before the change of resolution.
    notices: tuple[Notice, ...]

    @property
    def scale(self) -> tuple[float, float]:
        """Pixels here for each pixel of the file, in x and y."""
        return self.grey.shape[1] / self.file_size[0], self.grey.shape[0] / self.file_size[1]


def make_print(scan: Scan, ppi: float | None = None) -> Print:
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
    return Print(grey, ridges, mask, pose, resolution, (width, height), tuple(notices))
