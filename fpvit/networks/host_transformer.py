"""Runs a trained `MinutiaeTransformer` with the C kernels, so that a CPU need not import JAX.

minutiae_transformer.py defines the network and explains it. This module gives the same vectors. It
takes one print at a time and pads nothing, which is also several times faster than XLA on a CPU.
"""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from fpvit.base.native.convolving import Convolution, plain
from fpvit.base.native.library import Kernel, aligned
from fpvit.prints.canvas import FIELD_CELL_PX, Canvas, CanvasSettings, stack

_F = np.float32
_make_tokens = Kernel("make_tokens", _F, _F, int, _F, int, float, float, float, _F, _F, _F)
_normalise_rows = Kernel("normalise_rows", _F, int, int, _F, _F, _F)
_attend = Kernel("attend", _F, _F, int, int, _F, _F)
_sum_bands = Kernel("sum_bands", _F, int, int, _F, _F, int, _F)
# These sizes are fixed in native/transformer.c.
_MOST_TOKENS, _TOKEN_VALUES, _HEAD_WIDTH, _BANDS = 128, 491, 16, 64

# A linear layer is a convolution over a grid that has one row.
Rows = Float[np.ndarray, "1 1 tokens width"]


class HostTransformer:
    """Takes the stored weights of the network, by their dotted names."""

    reads, uses_minutiae = ("mask", "ridge_field", "minutiae"), True

    def __init__(self, weights: Mapping[str, np.ndarray], canvas: CanvasSettings) -> None:
        def linear(*names: str) -> Convolution:
            kernel, bias = (
                np.hstack([weights[f"{name}.{part}"] for name in names])
                for part in ("kernel", "bias")
            )
            return Convolution(kernel[None, None], bias)

        self._weights, self._canvas = weights, canvas
        self._codes = plain(weights["readout.codes"].swapaxes(1, 2))
        self.width = _BANDS * self._codes.shape[1]
        self._project, self._readout = linear("project"), linear("readout.trust", "readout.phase")
        self._blocks = [
            (
                linear(*(f"blocks.{number}.attention.qkv.{part}" for part in range(3))),
                *(linear(f"blocks.{number}.{n}") for n in ("attention.mix", "expand", "contract")),
            )
            for number in range(sum(name.endswith(".log_reach") for name in weights))
        ]

    def embed(self, canvas: Canvas) -> Float[np.ndarray, " width"]:
        """Returns the unit vector of one canvas."""
        tokens, poses, weight = self._tokens(canvas)
        rows = self._project(tokens)
        for number, (qkv, mix, expand, contract) in enumerate(self._blocks):
            name = f"blocks.{number}"
            heads = qkv(self._normed(f"{name}.attention_norm", rows))
            rows = mix(self._attended(f"{name}.attention", heads, poses), onto=rows)
            hidden = expand(self._normed(f"{name}.mlp_norm", rows))
            rows = contract(hidden, rectified=True, onto=rows)
        bands = self._bands(self._normed("norm", rows), poses, weight)
        vector = (bands / (np.vecdot(bands, bands)[:, None] + 1e-6) ** 0.25).ravel()
        return vector / np.sqrt(vector @ vector + 1e-12)

    def _tokens(self, canvas: Canvas) -> tuple[Rows, np.ndarray, np.ndarray]:
        count, settings = min(len(canvas.minutiae), _MOST_TOKENS), self._canvas
        one = stack([canvas], self.reads, count).rows(0)
        mask, field, minutiae = map(plain, (one.mask, one.ridge_field, one.minutiae))
        assert (*mask.shape, 3) == field.shape == (len(mask), len(mask), 3)
        found = aligned(1, 1, count, _TOKEN_VALUES), aligned(count, 4), aligned(count)
        sizes = FIELD_CELL_PX, settings.scale, (settings.size_px - 1) / 2
        _make_tokens(mask, field, len(mask), minutiae, count, *sizes, *found)
        return found

    def _normed(self, name: str, rows: Rows) -> Rows:
        result, (_, _, count, width) = aligned(*rows.shape), rows.shape
        scale, bias = (self._weights[f"{name}.{part}"].reshape(width) for part in ("scale", "bias"))
        _normalise_rows(rows, count, width, scale, bias, result)
        return result

    def _attended(self, name: str, qkv: Rows, poses: np.ndarray) -> Rows:
        heads = qkv.shape[3] // (3 * _HEAD_WIDTH)
        sharpness = np.exp(-2 * self._weights[f"{name}.log_reach"].reshape(heads)) / 2
        result = aligned(1, 1, len(poses), heads * (_HEAD_WIDTH + 2))
        _attend(qkv, poses, len(poses), heads, sharpness, result)
        return result

    def _bands(self, rows: Rows, poses: np.ndarray, weight: np.ndarray) -> np.ndarray:
        outputs = self._readout(rows)[0, 0]
        logits, phase = outputs[:, :_BANDS], 1.5 * outputs[:, _BANDS:]
        if "readout.waves" in self._weights:
            phase = np.hstack([poses @ self._weights["readout.waves"], phase])
        trust = (np.maximum(logits, 0) + np.log(1 + np.exp(-np.abs(logits)))) * weight[:, None]
        waves = np.hstack([trust * np.cos(phase), trust * np.sin(phase)])
        bands = aligned(_BANDS, self.width // _BANDS)
        codes = self._codes.reshape(*bands.shape, rows.shape[3])
        _sum_bands(rows, *rows.shape[2:], waves, codes, bands.shape[1], bands)
        return bands
