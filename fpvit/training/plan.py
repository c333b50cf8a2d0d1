"""Decides which prints a run trains and validates on, and for how many steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from ml_collections import ConfigDict

from fpvit.data.folds import Folds, FoldSettings
from fpvit.data.labels import Owners
from fpvit.data.mixture import Mixture
from fpvit.data.schema import Label
from fpvit.data.splits import hold_out
from fpvit.errors import InputError


@dataclass(frozen=True)
class Plan:
    """A plan holds the division of a run's prints, and the sizes that follow from it."""

    used: np.ndarray  # These are the positions of the prints to train on.
    held_out: np.ndarray  # These are the positions of the prints to validate on.
    fingers: int  # This counts the fingers that are trained on.
    classes: int  # This is the most fingers of any fold, so that one compiled step serves them all.
    total_steps: int
    folds: Folds | None  # This is None for a run without --fold.


def make_plan(
    config: ConfigDict, labels: Sequence[Label], failed: Sequence[Label], fold: int | None
) -> Plan:
    """Divides the prints by the given `fold`, or else by holding some subjects out.

    The `failed` prints have no record, but their subjects still have a place in the folds.
    """
    if fold is None:
        sizes = config.validation.share, config.validation.max_fingers
        used, held_out = hold_out(labels, *sizes, config.seed)
        return replace(plan_for(config, labels, used), held_out=held_out)
    settings = FoldSettings(**config.folds)
    settings.require(fold)
    folds = Folds(labels, failed, settings)
    used, held_out = (folds.positions(fold, part) for part in ("train", "validation"))
    plan = plan_for(config, labels, used)
    return replace(plan, held_out=held_out, classes=folds.most_fingers, folds=folds)


def plan_for(config: ConfigDict, labels: Sequence[Label], used: np.ndarray) -> Plan:
    """Returns the plan of a run that trains on the prints at `used`, and validates on none."""
    fingers = Owners.of(labels).finger_count(used)
    return Plan(used, used[:0], fingers, fingers, steps_of(config, len(used)), None)


def plan_mixture(config: ConfigDict, data: Mixture, fold: int | None) -> Plan:
    """Divides each data set as a run on that set alone would.

    A `fold` divides only the first set, and the run trains on the whole of the others.
    """
    plans = []
    for index, shards in enumerate(data.sets):
        if fold is not None and index:
            plans.append(plan_for(config, shards.labels, np.arange(len(shards), dtype=np.int32)))
            continue
        try:
            plans.append(make_plan(config, shards.labels, list(shards.failed), fold))
        except InputError as error:
            if len(data.sets) == 1:
                raise
            raise InputError(f"{shards.path}: {error}") from error
    placed = list(zip(plans, data.starts.tolist(), strict=True))
    used = np.concatenate([plan.used + start for plan, start in placed])
    held_out = np.concatenate([plan.held_out + start for plan, start in placed])
    fingers, classes = sum(one.fingers for one in plans), sum(one.classes for one in plans)
    return Plan(used, held_out, fingers, classes, steps_of(config, len(used)), plans[0].folds)


def steps_of(config: ConfigDict, prints: int) -> int:
    """Returns the config's `total_steps`, or else the steps that its epochs take over `prints`."""
    return config.total_steps or math.ceil(config.epochs * prints / config.batch_size)
