"""Runs a trained `MinutiaeTransformer` in NumPy, so that a CPU needs neither JAX nor a compiler.

minutiae_transformer.py defines the network and explains it. This module gives the same vectors. It
takes one print at a time and pads nothing, which is also several times faster than XLA on a CPU.
"""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from fpvit.canvas.arrays import MOST_MINUTIAE, Parts, stack
from fpvit.canvas.settings import CanvasSettings
from fpvit.native.convolving import Convolution
from fpvit.native.library import has_kernels
from fpvit.networks.minutia_tokens import HEAD_WIDTH, Poses, head_turns, minutia_tokens, turned

Rows = Float[np.ndarray, "tokens width"]


class HostTransformer:
    """This class holds the stored weights of the network, by their dotted names."""

    reads, uses_minutiae = ("mask", "ridge_field", "minutiae"), True

    def __init__(self, weights: Mapping[str, np.ndarray], canvas: CanvasSettings) -> None:
        self._weights, self._canvas = weights, canvas
        self._depth = sum(name.endswith(".log_reach") for name in weights)
        self.width = weights["readout.codes"][:, 0].size
        # BLAS would start threads of its own, which then spin on the cores of the workers.
        self._compiled = {
            name.removesuffix(".kernel"): Convolution(
                kernel[None, None], weights[name.removesuffix("kernel") + "bias"]
            )
            for name, kernel in weights.items()
            if name.endswith(".kernel") and has_kernels()
        }

    def embed(self, canvas: Parts) -> Float[np.ndarray, " width"]:
        """Returns the unit vector of one canvas."""
        slots = min(max(1, len(canvas["minutiae"])), MOST_MINUTIAE)
        values, poses, weight = minutia_tokens(stack([canvas], self.reads, slots), self._canvas)
        poses, rows = Poses(*(part[0] for part in poses)), self._linear("project", values[0])
        for block in (f"blocks.{number}" for number in range(self._depth)):
            normed = self._norm(f"{block}.attention_norm", rows)
            rows = rows + self._attention(f"{block}.attention", normed, poses)
            hidden = self._linear(f"{block}.expand", self._norm(f"{block}.mlp_norm", rows))
            rows = rows + self._linear(f"{block}.contract", np.maximum(hidden, 0))
        vector = self._readout(self._norm("norm", rows), poses, weight[0])
        return vector / np.sqrt(np.sum(vector**2) + 1e-12)

    def _linear(self, name: str, rows: Rows) -> Rows:
        if self._compiled:
            return self._compiled[name](rows[None, None])[0, 0]
        return rows @ self._weights[f"{name}.kernel"] + self._weights[f"{name}.bias"]

    def _norm(self, name: str, rows: Rows) -> Rows:
        centred = rows - rows.sum(1, keepdims=True) / rows.shape[1]
        centred /= np.sqrt(np.vecdot(centred, centred)[:, None] / rows.shape[1] + 1e-6)
        return centred * self._weights[f"{name}.scale"] + self._weights[f"{name}.bias"]

    def _attention(self, name: str, rows: Rows, poses: Poses) -> Rows:
        (place, cos, sin, _), (cosines, sines) = poses, head_turns(poses.cos, poses.sin)
        plain = np.stack([self._linear(f"{name}.qkv.{number}", rows) for number in range(3)])
        by_head = plain.reshape(3, len(rows), -1, HEAD_WIDTH).swapaxes(1, 2)
        query, key, value = turned(by_head, cosines, sines)
        x, y = place[:, :1], place[:, 1:]
        sharpness = np.exp(-2 * self._weights[f"{name}.log_reach"])[:, None, None] / 2
        penalty = np.minimum(((x - x.T) ** 2 + (y - y.T) ** 2) * sharpness, 20)
        logits = query @ key.swapaxes(1, 2) * HEAD_WIDTH**-0.5 - penalty
        weights = np.exp(logits - logits.max(2, keepdims=True))
        weights /= weights.sum(2, keepdims=True)
        parts = [
            turned(weights @ value, cosines, -sines),
            2 * turned(weights @ place - place, cos, -sin),
        ]
        joined = np.concatenate(parts, axis=2).swapaxes(0, 1)
        return self._linear(f"{name}.mix", joined.reshape(len(rows), -1))

    def _readout(self, rows: Rows, poses: Poses, weight: np.ndarray) -> np.ndarray:
        phase = 1.5 * self._linear("readout.phase", rows)
        if "readout.waves" in self._weights:
            phase = np.hstack([np.hstack(poses[:3]) @ self._weights["readout.waves"], phase])
        logits = self._linear("readout.trust", rows)
        trust = (np.maximum(logits, 0) + np.log(1 + np.exp(-np.abs(logits)))) * weight[:, None]
        waves = np.stack([(trust * np.cos(phase)).T, (trust * np.sin(phase)).T], axis=1)
        with_cos, with_sin = (waves @ rows @ self._weights["readout.codes"]).swapaxes(0, 1)
        real, imaginary = np.split(with_sin, 2, axis=1)
        bands = with_cos + np.hstack([-imaginary, real])
        return (bands / (np.vecdot(bands, bands)[:, None] + 1e-6) ** 0.25).ravel()
