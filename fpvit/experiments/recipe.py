"""Makes a whole model: synthesise, prepare, train each network, tune, fuse and calibrate."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from fpvit.canvas.settings import CanvasSettings
from fpvit.configs import recipes
from fpvit.data import schema
from fpvit.data.shards import Shards
from fpvit.data.splits import hold_out
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.data_prep.preparation import prepare, prepare_listing
from fpvit.deadline import OutOfTime, time_limit
from fpvit.errors import InputError, unknown
from fpvit.experiments.calibration import calibrated
from fpvit.inference.fusion import fused
from fpvit.models.bundle import IN_WORKDIR, load_model, save_model
from fpvit.storage import (
    StrPath,
    exclusive,
    local_path,
    read_document,
    require_empty,
    write_document,
)
from fpvit.synthesis.dataset import synthesize
from fpvit.training.checkpoints import Checkpoints
from fpvit.training.config import flatten, load_config, overridden
from fpvit.training.run import train
from fpvit.training.workdir import CHECKPOINTS, require_same_run

_DOCUMENT, _KIND, _VERSION = "recipe.json", "fpvit recipe", 1
_MEMBERS = ("vit", "minutiae_net")

_log = logging.getLogger(__name__)


def run_recipe(
    config: str,
    workdir: StrPath,
    *,
    real: StrPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    minutes: float | None = None,
    workers: int | None = None,
) -> Path | None:
    """Returns the model's folder, or None if `minutes` ran out first. Every stage resumes.

    `real` is labelled prints. Some of its subjects are tuned on, and the rest set the thresholds.
    """
    if config not in recipes.RECIPES:
        raise unknown("recipe", config, recipes.RECIPES)
    if minutes is not None and not minutes > 0:
        raise InputError("--minutes must be above 0.")
    recipe, workdir = overridden(recipes.RECIPES[config](), overrides or {}), local_path(workdir)
    for name in _MEMBERS:  # A mistake in a late stage should not wait for the early ones.
        load_config(recipe[name].train), load_config(recipe[name].tune)
        if not recipe[name].weight:
            raise InputError(f"{name}.weight must be above 0.")
    if not (workdir / _DOCUMENT).exists():
        require_empty(workdir, "a recipe's")
    with exclusive(workdir), time_limit(math.inf if minutes is None else 60 * minutes):
        _claim(workdir, recipe)
        try:
            return _run(recipe, workdir, real, workers)
        except OutOfTime:
            return None


def _claim(workdir: Path, recipe: ConfigDict) -> None:
    """Runs check their own configs. This guards the data, whose finished stages are skipped."""
    data = {
        key: value for key, value in flatten(recipe).items() if key.split(".")[0] not in _MEMBERS
    }
    if (workdir / _DOCUMENT).exists():
        before = read_document(workdir / _DOCUMENT, _KIND, _VERSION)["data"]
        if changes := [f"{key}={value}" for key, value in before.items() if data[key] != value]:
            raise InputError(
                f"{workdir} was begun with {', '.join(changes)}. Restore that to resume, or "
                "choose a new --workdir."
            )
    write_document(workdir / _DOCUMENT, _KIND, _VERSION, {"data": data})


def _run(recipe: ConfigDict, workdir: Path, real: StrPath | None, workers: int | None) -> Path:
    canvas = CanvasSettings()
    if real is not None:
        tuning, held_out = _prepare_real(
            real, workdir / "real", recipe.held_out_share, canvas, workers
        )
    prints, shards = workdir / "synthetic", workdir / "shards"
    if not (shards / schema.DOCUMENT).exists():
        synthesize(prints, **recipe.synthetic, workers=workers)
        prepare(prints, shards, canvas=canvas, workers=workers)

    models = {}
    for name in _MEMBERS:
        run = _train(recipe[name].train, shards, workdir / name, None)
        if real is not None and recipe[name].tune.total_steps:
            run = _train(recipe[name].tune, tuning.path, workdir / f"{name}_tuned", run)
        models[name] = load_model(run)
    model = fused(models, [recipe[name].weight for name in _MEMBERS])
    if real is not None:
        model = calibrated(model, held_out.path, ListingOptions(), workers)
    save_model(model, workdir / IN_WORKDIR)
    return workdir / IN_WORKDIR


def _prepare_real(
    source: StrPath, folder: Path, share: float, canvas: CanvasSettings, workers: int | None
) -> list[Shards]:
    listing = list_prints(source, ListingOptions())
    labels = [entry.label for entry in listing.entries]
    if not 0 < share < 1:
        raise InputError("held_out_share must be between 0 and 1.")
    parts = zip(("tuning", "held_out"), hold_out(labels, share, len(labels), seed=0), strict=True)
    listings = {
        name: dataclasses.replace(listing, entries=[listing.entries[i] for i in positions])
        for name, positions in parts
    }
    return [
        prepare_listing(part, folder / name, canvas, workers) for name, part in listings.items()
    ]


def _train(config: ConfigDict, shards: Path, run: Path, init_from: Path | None) -> Path:
    if config.total_steps and Checkpoints.latest_in(run / CHECKPOINTS) == config.total_steps:
        # The path of the initial weights is not checked, so that a workdir can be moved.
        require_same_run(run, load_config(config), Shards(shards), None)
    else:
        _log.info("Training %s", run.name)
        resuming = Checkpoints.latest_in(run / CHECKPOINTS) is not None
        train(config, shards, run, init_from=None if resuming else init_from)
    return run
