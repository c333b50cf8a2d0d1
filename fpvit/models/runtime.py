"""How a network computes on the hardware at hand. None of it is stored with the weights."""

from dataclasses import dataclass
from typing import Literal

import jax

from fpvit.errors import InputError, unknown

_PRECISIONS = ("auto", "float32", "bfloat16")
_ATTENTIONS = ("auto", "xla", "cudnn")


@dataclass(frozen=True)
class Runtime:
    dtype: str = "float32"  # Of matrix products. Weights, norms and losses are always float32.
    attention: Literal["xla", "cudnn"] = "xla"
    remat: bool = False  # The backward pass computes each block again, and so keeps less.
    # Barriers between blocks. Without, XLA's CPU back end adds up the whole residual stream anew
    # wherever it is used.
    fenced: bool = False


def choose_runtime(
    device: jax.Device, precision: str, attention: str, head_width: int, remat: bool = False
) -> Runtime:
    """'auto' means bfloat16 and cuDNN's fused attention wherever the device has them."""
    if precision not in _PRECISIONS:
        raise unknown("precision", precision, _PRECISIONS)
    if attention not in _ATTENTIONS:
        raise unknown("attention", attention, _ATTENTIONS)
    # NVIDIA has both from Ampere on, so Colab's T4 has neither. AMD's capabilities are names.
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    ampere = device.platform == "gpu" and major.isdigit() and int(major) >= 8
    if precision == "auto":
        precision = "bfloat16" if ampere or device.platform == "tpu" else "float32"
    can_fuse = ampere and precision == "bfloat16" and head_width % 8 == 0 and head_width <= 128
    if attention == "cudnn" and not can_fuse:
        raise InputError(
            "attention=cudnn needs an NVIDIA GPU from Ampere on, bfloat16, and heads whose width "
            "is a multiple of 8, up to 128. Use --config.attention=auto"
        )
    fused = can_fuse and attention != "xla"
    return Runtime(precision, "cudnn" if fused else "xla", remat, device.platform == "cpu")
