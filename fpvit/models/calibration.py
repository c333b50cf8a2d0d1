"""The thresholds that turn a model's scores into decisions."""

from dataclasses import dataclass, field
from typing import Any

EMBEDDING, RERANK, MINUTIAE = "embedding", "rerank", "minutiae"  # The ways to score a pair.


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The settings that `fpvit calibrate` measures on labelled prints."""

    # The share of the cosine in a re-ranked score. Until that is measured it is small, so that
    # a weak model cannot spoil the local matcher's score.
    cosine_share: float = 0.1
    # Way of scoring -> false-accept rate, as in "0.001" -> the lowest score that is a match.
    thresholds: dict[str, dict[str, float]] = field(default_factory=dict)
    source: dict[str, Any] = field(default_factory=dict)  # The prints that they were set on.
    matcher: int = 1  # The version of the local matcher that they hold for.
