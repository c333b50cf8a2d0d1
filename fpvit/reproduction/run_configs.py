"""Loads the config of a reproduction, and derives the config of each of its runs."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from fpvit.canvas.settings import CanvasSettings
from fpvit.configs import reproductions
from fpvit.data.folds import FoldSettings
from fpvit.errors import InputError
from fpvit.evaluation.verification import FARS
from fpvit.files.storage import StrPath
from fpvit.setting_values import convert
from fpvit.synthesis.dataset import check_set
from fpvit.training.config import flatten, load_config, overridden, read_config

PRETRAIN, FINETUNE = STAGES = ("pretrain", "finetune")


def load_reproduction(source: StrPath | ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Loads a preset or a file. A key that a file leaves out has its value in `paper`."""
    changes = flatten(read_config(source, reproductions.REPRODUCTIONS))
    changes |= {f"{stage}.total_steps": 0 for stage in STAGES if f"{stage}.epochs" in overrides}
    every_key = reproductions.paper()
    every_key.canvas.update(dataclasses.asdict(CanvasSettings(**every_key.canvas)))
    config = overridden(every_key, changes | dict(overrides))
    check_set(**config.synthetic)
    fars_of(config)
    return config


def fars_of(config: ConfigDict) -> list[float]:
    """Returns the false-accept rates to report. The analyses of errors use the first."""
    listed = config.report.fars.replace(",", " ").split()
    fars = [convert("report.fars", far, float) for far in listed]
    if not fars or not set(fars) <= set(FARS):
        raise InputError(f"report.fars must list powers of ten from {FARS[0]} to {FARS[-1]:f}.")
    return list(dict.fromkeys(fars))


def folds_of(config: ConfigDict, stage: str) -> FoldSettings:
    """Returns the folds of a stage. Pretraining has a single one."""
    shares = {key: config[stage][key] for key in ("test_share", "validation_share")}
    with in_our_keys(stage):
        return FoldSettings(count=config[stage].get("folds", 1), seed=config.seed, **shares)


def run_config(config: ConfigDict, model: str, stage: str) -> ConfigDict:
    """Derives the training config for one network in one stage of a reproduction."""
    own = {key: config[stage][key] for key in ("epochs", "total_steps", "checkpoint_every")}
    own |= {"model": config.models[model].to_dict(), "folds": vars(folds_of(config, stage))}
    keys = {"batch_size": "batch_size", "learning_rate": "optimizer.learning_rate"}
    exceptions = {keys[key]: value for key, value in config.own[model].items() if value}
    with in_our_keys(stage, model):
        return load_config(ConfigDict(config.train.to_dict() | own), exceptions)


@contextlib.contextmanager
def in_our_keys(stage: str, model: str | None = None) -> Iterator[None]:
    """Rewords a message about one run's config in the keys that `reproduce` takes."""
    try:
        yield
    except InputError as error:
        text = str(error).replace("--config.", "--config.train.")
        text = text.replace("--config.train.model.", f"--config.models.{model}.")
        text = text.replace("folds.count", f"{FINETUNE}.folds")
        for key in ("test_share", "validation_share"):
            text = text.replace(f"folds.{key}", f"{stage}.{key}")
        raise InputError(f"In {stage}{f' of {model}' * bool(model)}: {text}") from error
