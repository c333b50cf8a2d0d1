"""Holds the figures that the paper reports, and its names for the networks."""

from typing import Any

TITLES = {
    "vit": "ViT",
    "vit_concat": "ViT Concat",
    "resnet50": "ResNet-50",
    "deepprint": "DeepPrint",
}
# Only the figures that the paper's text states are listed.
PUBLISHED: dict[str, Any] = {
    "source": "arXiv 2210.13994, on NIST SD 302",
    "tar_at_far": {
        "0.001": {
            "vit": {"mean": 0.9011, "deviation": 0.0326},
            "vit_concat": {"mean": 0.9096, "deviation": 0.0223},
            "deepprint": {"mean": 0.8211, "deviation": None},
            "vit_concat + resnet50": {"mean": 0.9423, "deviation": None},
            "verifinger": {"mean": 0.9671, "deviation": None},
        }
    },
    "comparisons_per_second": {"vit_concat": 2_500_000, "verifinger": 50_000},
}


def title_of(system: str) -> str:
    """Returns the paper's name for a system. Any other name is returned as it is."""
    return " + ".join(TITLES.get(member, member) for member in system.split(" + "))
