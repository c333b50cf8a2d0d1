"""Finds the core of a print, which is the point that all impressions of a finger are centred on."""

import numpy as np
from scipy import fft, ndimage

from fpvit.canvas.canvas import Pose
from fpvit.front_ends.v1.filters import CELL_PX, shrink
from fpvit.front_ends.v1.foreground import Mask
from fpvit.front_ends.v1.ridges import Ridges

_BLOCK = 4
_BLOCK_PX = _BLOCK * CELL_PX
_SIGMA_PX = 24.0
_REACH = 8  # The core detector's radius is this many blocks.
_SOFTNESS = 0.05


def find_pose(ridges: Ridges, mask: Mask) -> Pose:
    """Finds the core and its tilt, as the place where the ridge flow is most like a loop's top.

    The same test picks the crest of an arch. Being upright counts as much as the likeness does,
    which selects the upper of a whorl's two cores. Places with nearly equal scores are averaged, so
    that noise cannot make the result jump between them.
    """
    cosine, sine = (shrink(part(2 * ridges.normal_rad) * mask, _BLOCK) for part in (np.cos, np.sin))
    flow = cosine + 1j * sine
    reach = np.arange(-_REACH, _REACH + 1) * _BLOCK_PX
    offset = reach + 1j * reach[:, None]
    weight = np.exp(-0.5 * (np.abs(offset) / _SIGMA_PX) ** 2) * (offset != 0)
    # The doubled normal makes one turn around a core, and it is -1 above an upright core.
    core = -1j * np.exp(1j * np.angle(offset)) * weight / weight.sum()
    cover = shrink(mask.astype(np.float32), _BLOCK)

    # Straight ridges that end at the outline look like half a core. Only half of that response is
    # subtracted, so that the rest still draws the result toward a core outside the print.
    (turning, mean_flow), (lopsided, weighed) = _correlate([flow, cover], [core, np.abs(core)])
    response = turning - 0.5 * mean_flow / (weighed.real + 1e-3) * lopsided
    score = np.abs(response) + response.real
    share = np.exp((score - score.max()) / _SOFTNESS) * cover
    share /= share.sum()
    y_px, x_px = _BLOCK_PX * np.array(ndimage.center_of_mass(share)) + (_BLOCK_PX - CELL_PX) / 2
    return Pose(float(x_px), float(y_px), float(np.angle((share * response).sum())))


def _correlate(fields: list[np.ndarray], kernels: list[np.ndarray]) -> np.ndarray:
    """Cross-correlates each field with each kernel, taking zeros beyond the fields' edges."""
    rows, columns = fields[0].shape
    shape = [fft.next_fast_len(side + _REACH) for side in (rows, columns)]
    responses = fft.fft2(np.flip(kernels, (1, 2)).conj(), shape)
    spectra = fft.fft2(np.array(fields, complex), shape)[:, None] * responses
    return fft.ifft2(spectra)[..., _REACH : _REACH + rows, _REACH : _REACH + columns]
