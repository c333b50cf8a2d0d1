"""Which prints a run trains and validates on, and for how many steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ml_collections import ConfigDict

from fpvit.data.folds import Fold, FoldSettings, draw_folds
from fpvit.data.schema import Label
from fpvit.data.splits import hold_out


@dataclass(frozen=True)
class Plan:
    used: np.ndarray  # Positions of the prints to train on.
    held_out: np.ndarray  # And of those to validate on.
    fingers: int  # That are trained on.
    classes: int  # The most of any fold, so that one compiled step serves them all.
    total_steps: int
    folds: list[Fold]  # Empty for a run that is no fold.


def make_plan(
    config: ConfigDict, labels: Sequence[Label], failed: Sequence[Label], fold: int | None
) -> Plan:
    """The `failed` prints have no record, but their subjects have a place in the folds."""

    def fingers(positions: np.ndarray) -> int:
        return len({labels[position].finger for position in positions})

    if fold is None:
        sizes = config.validation.share, config.validation.max_fingers
        used, held_out = hold_out(labels, *sizes, config.seed)
        folds, classes = [], fingers(used)
    else:
        settings = FoldSettings(**config.folds)
        settings.require(fold)
        folds = draw_folds([*labels, *failed], settings)
        used, held_out = (folds[fold].positions(part, labels) for part in ("train", "validation"))
        classes = max(fingers(other.positions("train", labels)) for other in folds)
    return Plan(used, held_out, fingers(used), classes, steps_of(config, len(used)), folds)


def steps_of(config: ConfigDict, prints: int) -> int:
    return config.total_steps or math.ceil(config.epochs * prints / config.batch_size)
