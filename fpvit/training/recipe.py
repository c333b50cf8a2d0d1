"""Makes a whole model in one resumable command: its data, its training and its thresholds."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from flax import nnx
from ml_collections import ConfigDict

from fpvit.base.deadline import OutOfTime, time_limit
from fpvit.base.errors import InputError, unknown
from fpvit.base.mesh import make_mesh
from fpvit.base.storage import StrPath, local_path, require_empty
from fpvit.base.terminal import aligned
from fpvit.configs import recipes
from fpvit.data import records
from fpvit.data.dataset import Dataset, Mixture, holds_shards
from fpvit.data.labels import hold_out
from fpvit.data.synthesis.generator import check_set, synthesize
from fpvit.data_prep.layouts import Listing, ListingOptions, list_prints
from fpvit.data_prep.preparation import prepare_listing, synthesize_shards
from fpvit.evaluation.calibrate import calibrated, require_enough_pairs
from fpvit.evaluation.evaluate import evaluate
from fpvit.front_ends.sources import with_absolute_paths
from fpvit.inference.model import Model, load_model, save_model
from fpvit.inference.model_files import IN_WORKDIR
from fpvit.inference.runs import RECIPE, describe_run, holds_run
from fpvit.inference.scoring import require_few_enough
from fpvit.networks.network import Runtime
from fpvit.networks.table import build, from_training_config
from fpvit.prints.canvas import CanvasSettings
from fpvit.training.config import load_config, overridden
from fpvit.training.front_end import check_recipe, train_front_end
from fpvit.training.loop import train, tune
from fpvit.training.step import Trainer

_MOST_HELD_OUT_FINGERS = 500
_REAL_TUNING, _REAL_HELD_OUT = "real/tuning", "real/held_out"
_QUICKSTART_PRESET = "vit_cpu"
_QUICKSTART_RUN = {"total_steps": 150, "checkpoint_every": 75, "log_every": 25}

_log = logging.getLogger(__name__)


def run_recipe(
    config: str,
    workdir: StrPath,
    *,
    real: StrPath | None = None,
    options: ListingOptions | None = None,
    overrides: Mapping[str, Any] | None = None,
    minutes: float | None = None,
    workers: int | None = None,
) -> Path | None:
    """Makes a whole model in the way that a packaged one was made. Every stage resumes.

    Args:
        config: The name of a recipe: "v2", "v3", "vit1", or "front_end", which trains the network
            of front end 2 and not a model.
        workdir: The folder for the data, the runs and the model.
        real: Labelled images, which set the thresholds. In "v2" and "v3", the network learns from
            half of their subjects instead.
        options: What you know about the images in `real`.
        overrides: New values for keys of the recipe, by dotted name.
        minutes: The time after which to pause.
        workers: The number of processes that make and prepare prints.

    Returns:
        The folder of the model or the file of the front end's weights, or None if the time ran
        out first.
    """
    workdir, options, overrides = local_path(workdir), options or ListingOptions(), overrides or {}
    with within(minutes), contextlib.suppress(OutOfTime):
        if config == recipes.FRONT_END:
            recipe = overridden(recipes.front_end(), overrides)
            check_recipe(recipe)
            # It learns from the same share of the real subjects as a model's recipe does.
            taught = [] if real is None else _split(real, options, recipe.held_out_share)[0].entries
            prints = {with_absolute_paths(entry.source): entry.label.finger for entry in taught}
            return train_front_end(recipe, prints, workdir, workers)
        return _make_model(read_recipe(config, overrides), workdir, real, options, workers)
    return None


def quickstart(out: StrPath, *, workers: int | None = None) -> dict[str, Any]:
    """Synthesises prints, trains a small ViT on them briefly, and evaluates it.

    Every stage resumes, so a second call goes on where the first one stopped.

    Args:
        out: An empty folder for the prints, the shards, the run and the report.
        workers: The number of processes. The default is as many as the cores and the job can use.

    Returns:
        The content of metrics.json, for the systems "run" and "untrained" on unseen fingers.
    """
    out = local_path(out)
    if not (out / "prints/test").is_dir():
        require_empty(out, "a quickstart")
    _log.info("1/3 Synthesising prints")
    tested, shards = out / "prints/test", out / "shards/train"
    synthesize(tested, fingers=30, impressions=4, seed=1, workers=workers)
    if not is_prepared(shards):
        synthesize_shards(shards, fingers=100, impressions=4, workers=workers)
    _log.info("2/3 Training")
    train(_QUICKSTART_PRESET, shards, out / "run", overrides=_QUICKSTART_RUN)
    _log.info("3/3 Evaluating on other fingers")
    _save_untrained(out / "untrained")
    models = [out / "run", out / "untrained"]
    return evaluate(tested, models=models, out=out / "report", workers=workers)


def read_recipe(name: str, overrides: Mapping[str, Any]) -> ConfigDict:
    """Applies overrides to the recipe of a model, and makes the checks that need no device."""
    if name == recipes.FRONT_END:
        raise InputError(f"The recipe {name} needs only one device. Run it without `fpvit launch`.")
    if name in recipes.REMOVED:
        raise InputError(
            f"There is no longer a recipe {name}, so use v3. To finish one that was begun, resume "
            "each run in its folder with 'fpvit train', and join them with 'fpvit fuse'."
        )
    if name not in recipes.RECIPES:
        raise unknown("recipe", name, [*recipes.RECIPES, recipes.FRONT_END])
    recipe = recipes.RECIPES[name]()
    network = network_of(recipe)
    if f"{network}.train.epochs" in overrides:  # A count of steps would overrule the epochs.
        overrides = {f"{network}.train.total_steps": 0, **overrides}
    recipe = overridden(recipe, overrides)
    check_set(*(recipe.synthetic[key] for key in ("fingers", "impressions", "seed", "wear")))
    canvas_of(recipe)
    if not 0 < recipe.held_out_share <= 1:
        raise InputError("held_out_share must be above 0, and at most 1.")
    if recipe.held_out_share == 1 and (recipe[network].real_share or recipe[network].tune_steps):
        raise InputError(
            "held_out_share=1 leaves no real prints to learn from. Add --config.held_out_share=0.5"
        )
    if recipe[network].real_share >= 1:
        raise InputError(f"{network}.real_share must be below 1.")
    if not 0 < recipe[network].tune_real_share <= 1:
        raise InputError(f"{network}.tune_real_share must be above 0, and at most 1.")
    if not recipe[network].tune_learning_rate:
        raise InputError(f"{network}.tune_learning_rate must be above 0.")
    with in_recipe_keys(network):
        _tuning_config(recipe[network])
    return recipe


def network_of(recipe: ConfigDict) -> str:
    """Names the section of a recipe that says how its network is trained."""
    return next(
        key for key, one in recipe.items() if isinstance(one, ConfigDict) and "train" in one
    )


def canvas_of(recipe: ConfigDict) -> CanvasSettings:
    """Returns the settings with which a recipe prepares all its prints."""
    return CanvasSettings(front_end=recipe.front_end)


@contextlib.contextmanager
def in_recipe_keys(network: str) -> Iterator[None]:
    """Rewords a message about the training config in the keys that `recipe` takes."""
    try:
        yield
    except InputError as error:
        text = str(error).replace(f"--config.{network}.train.", "--config.")
        text = text.replace("--config.", f"--config.{network}.train.")
        raise InputError(f"In {network}.train: {text}") from error


def describe_recipe(workdir: Path) -> str:
    """Describes the progress of a recipe's data and runs, for `fpvit info`."""
    data = "prepared" if is_prepared(workdir / "shards") else "not finished"
    runs = [describe_run(run) for run in sorted(workdir.iterdir()) if holds_run(run)]
    return "\n".join([aligned([("recipe", workdir), ("synthetic data", data)]), *runs])


def within(minutes: float | None) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which work pauses after `minutes`, or never if that is None."""
    if minutes is not None and not minutes > 0:
        raise InputError("--minutes must be above 0.")
    return time_limit(math.inf if minutes is None else 60 * minutes)


def is_prepared(folder: Path) -> bool:
    """Tells whether a folder holds finished shards."""
    return (folder / records.DOCUMENT).exists()


def _make_model(
    recipe: ConfigDict,
    workdir: Path,
    real: StrPath | None,
    options: ListingOptions,
    workers: int | None,
) -> Path:
    """Checks now what would otherwise fail hours later, and then runs each unfinished stage."""
    name, canvas = network_of(recipe), canvas_of(recipe)
    with in_recipe_keys(name):
        Trainer(load_config(recipe[name].train), canvas, 2, 1, make_mesh())
    if real is not None:
        taught, held_out = _split(real, options, recipe.held_out_share)
        require_few_enough(len(held_out.entries))
        fingers = [entry.label.finger for entry in held_out.entries]
        require_enough_pairs(fingers, f"The held-out share of {real}")
    settings = {"synthetic": recipe.synthetic.to_dict(), "front_end": recipe.front_end}
    with RECIPE.claim(workdir, settings | {"network": name}):  # Each run checks its own config.
        if real is not None:
            _prepare_real(held_out, workdir / _REAL_HELD_OUT, canvas, workers)
            if recipe.held_out_share < 1:
                _prepare_real(taught, workdir / _REAL_TUNING, canvas, workers)
        elif (workdir / _REAL_TUNING).parent.exists():
            RECIPE.refuse(workdir, ["--real"])
        if not is_prepared(shards := workdir / "shards"):
            synthesize_shards(shards, **recipe.synthetic, canvas=canvas, workers=workers)
        model = load_model(_train(recipe[name], workdir / name, shards, real is not None))
        if real is not None:
            unseen, limit = workdir / _REAL_HELD_OUT, recipe.upper_limit
            model = calibrated(model, unseen, ListingOptions(), workers, upper_limit=limit)
        save_model(model, workdir / IN_WORKDIR)
    return workdir / IN_WORKDIR


def _train(section: ConfigDict, run: Path, synthetic: Path, has_real: bool) -> Path:
    """Trains the network, which meets real prints in every batch, or afterwards, or both.

    It returns the workdir of the last run.
    """

    def mixed(real_share: float) -> tuple[list[Path], list[float] | None]:
        real = run.parent / _REAL_TUNING
        if 0 < real_share < 1:
            return [synthetic, real], [1 - real_share, real_share]
        return [real if real_share else synthetic], None

    data, mix = mixed(section.real_share if has_real else 0)
    train(section.train, data, run, mix=mix)
    if not (has_real and section.tune_steps):
        return run
    tuned, (data, mix) = run.with_name(f"{run.name}_tuned"), mixed(section.tune_real_share)
    tune(_tuning_config(section), Mixture(list(map(Dataset, data)), mix), tuned, run)
    return tuned


def _tuning_config(section: ConfigDict) -> ConfigDict:
    changes = {
        "total_steps": section.tune_steps,
        "optimizer.learning_rate": section.tune_learning_rate,
        "validation.share": 0,  # The real fingers are few, and the recipe holds others out.
    }
    return load_config(section.train, changes)


def _split(real: StrPath, options: ListingOptions, share: float) -> tuple[Listing, Listing]:
    """Splits the real prints by subject into a part to learn from and a held-out part."""
    if holds_shards(local_path(real)):
        raise InputError(f"{real} holds shards. Give --real the images that they were made from.")
    listing = list_prints(real, options)
    labels = [entry.label for entry in listing.entries]
    if share == 1 and len({label.finger for label in labels}) <= 2 * _MOST_HELD_OUT_FINGERS:
        return dataclasses.replace(listing, entries=[]), listing
    taught, held_out = (
        dataclasses.replace(listing, entries=[listing.entries[i] for i in positions])
        for positions in hold_out(labels, share, _MOST_HELD_OUT_FINGERS, seed=0)
    )
    return taught, held_out


def _prepare_real(listing: Listing, out: Path, canvas: CanvasSettings, workers: int | None) -> None:
    """Prepares the shards of real prints, or checks that existing shards hold the same ones."""
    if not is_prepared(out):
        prepare_listing(listing, out, canvas, workers)
    # This compares labels and not dates, since a resumed job may get a new copy of the images.
    shards = Dataset(out)
    if {*shards.labels, *shards.failed} != {entry.label for entry in listing.entries}:
        raise InputError(
            f"{out} was made from other --real prints, or with another held_out_share. Restore "
            "that to resume, or choose a new --workdir."
        )


def _save_untrained(folder: Path) -> None:
    """Saves the network with random weights, as a baseline for the trained one."""
    config, canvas = load_config(_QUICKSTART_PRESET), CanvasSettings()
    network = build(from_training_config(config.model), canvas, Runtime(), nnx.Rngs(config.seed))
    save_model(Model(network, canvas, {"step": 0}), folder)
