"""Converts the weights of timm's plain ResNets."""

import re
from collections import Counter
from typing import Any

from fpvit.models.published.downloads import Published, Tensors, for_ink
from fpvit.networks.convolutions import count_blocks
from fpvit.networks.resnet import ResNetConfig

_STATISTICS = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}


def matches(published: Published) -> bool:
    """Tells whether a published model is one of timm's plain ResNets."""
    return re.fullmatch(r"resnet\d+", published.config.get("architecture", "")) is not None


def architecture(published: Published) -> dict[str, Any]:
    """Returns the settings that a network must have to take these weights."""
    firsts = (re.fullmatch(r"layer(\d)\.\d+\.conv1\.weight", name) for name in published.tensors)
    blocks = Counter(first[1] for first in firsts if first)
    return {
        "name": "resnet",
        "stages": ",".join(str(blocks[stage]) for stage in "1234"),
        "channels": len(published.tensors["conv1.weight"]),
        "bottleneck": "layer1.0.conv3.weight" in published.tensors,
    }


def convert(published: Published, config: ResNetConfig) -> Tensors:
    """Converts the weights of all layers except the final projection, which is new."""
    theirs, ours = published.tensors, {}

    def take(unit: str, conv: str, norm: str) -> None:
        ours[f"{unit}.conv.kernel"] = theirs[f"{conv}.weight"].transpose(2, 3, 1, 0)
        for their_name, name in _STATISTICS.items():
            ours[f"{unit}.norm.{name}"] = theirs[f"{norm}.{their_name}"]

    take("stem", "conv1", "bn1")
    kernel, lacking = for_ink(theirs["conv1.weight"], published)
    ours["stem.conv.kernel"] = kernel[:, :, None]
    ours["stem.norm.mean"] = ours["stem.norm.mean"] - lacking
    counts = enumerate(count_blocks(config.stages), start=1)
    blocks = [f"layer{stage}.{index}" for stage, count in counts for index in range(count)]
    for number, block in enumerate(blocks):
        for unit in range(1, 4 if config.bottleneck else 3):
            take(f"blocks.{number}.path.{unit - 1}", f"{block}.conv{unit}", f"{block}.bn{unit}")
        if f"{block}.downsample.0.weight" in theirs:
            take(f"blocks.{number}.shortcut", f"{block}.downsample.0", f"{block}.downsample.1")
    return ours
