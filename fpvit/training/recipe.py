"""Makes a whole model: it prepares data, trains and tunes networks, fuses and calibrates them."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from flax import nnx
from ml_collections import ConfigDict

from fpvit.base import hosts
from fpvit.base.deadline import OutOfTime, time_limit
from fpvit.base.errors import InputError, unknown
from fpvit.base.mesh import make_mesh
from fpvit.base.storage import (
    StrPath,
    exclusive,
    local_path,
    read_document,
    require_empty,
    write_document,
)
from fpvit.base.terminal import aligned
from fpvit.configs import recipes
from fpvit.data import records
from fpvit.data.dataset import Dataset, holds_shards
from fpvit.data.labels import hold_out
from fpvit.data.staging import Stage
from fpvit.data.synthesis.folders import check_set, synthesize
from fpvit.data_prep.layouts import Listing, ListingOptions, list_prints
from fpvit.data_prep.preparation import prepare, prepare_listing, synthesize_shards
from fpvit.evaluation.calibrate import calibrated, require_enough_pairs
from fpvit.evaluation.evaluate import evaluate
from fpvit.front_ends.sources import with_absolute_paths
from fpvit.inference.model import Model, fused, load_model, save_model
from fpvit.inference.model_files import IN_WORKDIR
from fpvit.inference.runs import (
    CHECKPOINTS,
    describe_run,
    holds_run,
    read_run,
    read_training,
)
from fpvit.inference.scoring import require_few_enough
from fpvit.networks.network import Runtime
from fpvit.networks.table import build, from_training_config
from fpvit.prints.canvas import CanvasSettings
from fpvit.training.checkpoints import Checkpoints
from fpvit.training.config import load_config, overridden
from fpvit.training.front_end import check_recipe, require_own_folder, train_front_end
from fpvit.training.loop import train
from fpvit.training.step import Trainer

# Holds the stages that the long, resumable jobs `recipe` and `reproduce` share.


def within(minutes: float | None) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which work pauses after `minutes`, or never if that is None."""
    if minutes is not None and not minutes > 0:
        raise InputError("--minutes must be above 0.")
    return time_limit(math.inf if minutes is None else 60 * minutes)


def is_prepared(folder: Path) -> bool:
    """Tells whether a folder holds finished shards."""
    return (folder / records.DOCUMENT).exists()


def steps_done(run: Path) -> int:
    """Returns the step of a run's latest checkpoint, or 0 if it has none."""
    return Checkpoints.latest_in(run / CHECKPOINTS) or 0


def require_tuned_from(run: Path, start: Path) -> None:
    """Refuses a run that was tuned from other weights than those of `start`.

    It compares training records and not paths, so that a workdir can be moved.
    """
    if read_run(run)["before"] != read_training(start):
        raise InputError(
            f"{run} was tuned from other weights than {start}. Delete it to tune anew."
        )


def tune(
    config: ConfigDict,
    shards: Path,
    run: Path,
    start: Path,
    fold: int | None = None,
    stage: Stage = None,
) -> Path:
    """Fine-tunes the model of `start` in the workdir `run`, or resumes doing so."""
    if not hosts.on_writer(lambda: steps_done(run)):
        return train(config, shards, run, init_from=start, fold=fold, stage=stage)
    require_tuned_from(run, start)
    return train(config, shards, run, fold=fold, stage=stage)


# Loads a recipe, and checks now what would otherwise fail hours into it.

MOST_HELD_OUT_FINGERS = 500


def load_recipe(name: str, overrides: Mapping[str, Any]) -> ConfigDict:
    """Reads a recipe, and checks that each of its networks can be trained on this job's devices."""
    recipe = read_recipe(name, overrides)
    for member in members_of(recipe):
        with in_recipe_keys(member):
            Trainer(load_config(recipe[member].train), canvas_of(recipe), 2, 1, make_mesh())
    return recipe


def members_of(recipe: ConfigDict) -> list[str]:
    """Names the sections of a recipe that each train a network, in their order in the model."""
    return [name for name in recipes.MEMBERS if name in recipe]


def canvas_of(recipe: ConfigDict) -> CanvasSettings:
    """Returns the settings with which a recipe prepares all its prints."""
    return CanvasSettings(front_end=recipe.front_end)


def read_recipe(name: str, overrides: Mapping[str, Any]) -> ConfigDict:
    """Applies overrides to the named recipe, and makes the checks that need no device."""
    if name == recipes.FRONT_END:
        raise InputError(f"The recipe {name} needs only one device. Run it without `fpvit launch`.")
    if name not in recipes.RECIPES:
        raise unknown("recipe", name, [*recipes.RECIPES, recipes.FRONT_END])
    recipe = recipes.RECIPES[name]()
    members = members_of(recipe)
    by_epochs = {f"{m}.train.total_steps": 0 for m in members if f"{m}.train.epochs" in overrides}
    recipe = overridden(recipe, by_epochs | dict(overrides))
    check_set(*(recipe.synthetic[key] for key in ("fingers", "impressions", "seed", "wear")))
    canvas_of(recipe)
    if not 0 < recipe.held_out_share < 1:
        raise InputError("held_out_share must be between 0 and 1.")
    for member in members:
        if recipe[member].real_share >= 1:
            raise InputError(f"{member}.real_share must be below 1.")
        if not (recipe[member].weight and recipe[member].tune_learning_rate):
            raise InputError(f"{member}.weight and {member}.tune_learning_rate must be above 0.")
        with in_recipe_keys(member):
            tuning_config(recipe[member])
    return recipe


@contextlib.contextmanager
def in_recipe_keys(member: str) -> Iterator[None]:
    """Rewords a message about one network's config in the keys that `recipe` takes."""
    try:
        yield
    except InputError as error:
        text = str(error).replace(f"--config.{member}.train.", "--config.")
        text = text.replace("--config.", f"--config.{member}.train.")
        raise InputError(f"In {member}.train: {text}") from error


def tuning_config(member: ConfigDict) -> ConfigDict:
    """Returns the training config that tunes one of a recipe's networks on the real prints."""
    changes = {
        "total_steps": member.tune_steps,
        "optimizer.learning_rate": member.tune_learning_rate,
        "validation.share": 0,  # The recipe holds its own real fingers out.
    }
    return load_config(member.train, changes)


# Runs the recipe that trains the network of front end 2.


def run_front_end_recipe(
    workdir: Path,
    real: StrPath | None,
    options: ListingOptions | None,
    overrides: Mapping[str, Any],
    workers: int | None,
) -> Path:
    """Trains on the same share of the real subjects as a model's recipe does."""
    recipe, prints = overridden(recipes.front_end(), overrides), {}
    check_recipe(recipe)
    if not 0 <= recipe.held_out_share < 1:
        raise InputError("held_out_share must be at least 0 and below 1.")
    if real is not None:
        if holds_shards(local_path(real)):
            raise InputError(f"{real} holds shards, and a front end learns from the images.")
        entries = list_prints(real, options or ListingOptions()).entries
        labels = [entry.label for entry in entries]
        taught, _ = hold_out(labels, recipe.held_out_share, MOST_HELD_OUT_FINGERS, seed=0)
        prints = {with_absolute_paths(entries[n].source): labels[n].finger for n in taught}
    require_own_folder(workdir)
    with exclusive(workdir):
        return train_front_end(recipe, prints, workdir, workers)


# Makes a whole model: it prepares data, trains and tunes networks, fuses and calibrates them.

_DOCUMENT, _KIND, _VERSION = "recipe.json", "fpvit recipe", 1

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
    """Makes a whole model in the way that the packaged ones were made. Every stage resumes.

    Args:
        config: The name of a recipe: "v2", "v1", "large" for a GPU, or
            "front_end", which trains the network of front end 2 and not a model.
        workdir: The folder for the data, the runs and the model.
        real: Labelled images. The networks learn from some of their subjects, and the others set
            the thresholds.
        options: What you know about the images in `real`.
        overrides: New values for keys of the recipe, by dotted name.
        minutes: The time after which to pause.
        workers: The number of processes that make and prepare prints.

    Returns:
        The folder of the model or the file of the front end's weights, or None if the time ran
        out first.
    """
    if config == recipes.FRONT_END:
        with within(minutes), contextlib.suppress(OutOfTime):
            return run_front_end_recipe(
                local_path(workdir), real, options, overrides or {}, workers
            )
        return None
    with within(minutes):
        recipe, workdir = load_recipe(config, overrides or {}), local_path(workdir)
        parts = {} if real is None else _split(real, options, recipe.held_out_share)
        if not holds_recipe(workdir):
            require_empty(workdir, "a recipe's")
        with exclusive(workdir):
            _claim(workdir, recipe, bool(parts))
            try:
                return _run(recipe, workdir, parts, workers)
            except OutOfTime:
                return None


def holds_recipe(path: Path) -> bool:
    """Tells whether a folder is the workdir of a recipe."""
    return (path / _DOCUMENT).is_file()


def describe_recipe(workdir: Path) -> str:
    """Describes the progress of a recipe's data and runs, for `fpvit info`."""
    data = "prepared" if is_prepared(workdir / "shards") else "not finished"
    runs = [describe_run(run) for run in sorted(workdir.iterdir()) if holds_run(run)]
    return "\n".join([aligned([("recipe", workdir), ("synthetic data", data)]), *runs])


def _split(real: StrPath, options: ListingOptions | None, share: float) -> dict[str, Listing]:
    """Splits the real prints by subject into a part for tuning and a held-out part."""
    if holds_shards(local_path(real)):
        raise InputError(f"{real} holds shards. Give --real the images, which it divides itself.")
    listing = list_prints(real, options or ListingOptions())
    labels = [entry.label for entry in listing.entries]
    tuning, held_out = hold_out(labels, share, MOST_HELD_OUT_FINGERS, seed=0)
    require_few_enough(len(held_out))
    require_enough_pairs([labels[i].finger for i in held_out], f"The held-out share of {real}")
    return {
        name: dataclasses.replace(listing, entries=[listing.entries[i] for i in positions])
        for name, positions in (("tuning", tuning), ("held_out", held_out))
    }


def _claim(workdir: Path, recipe: ConfigDict, has_real: bool) -> None:
    """Records the recipe's data settings in the workdir, and refuses changes to them.

    Finished stages are skipped, so a change would go unnoticed. Runs check their own configs.
    """
    if holds_recipe(workdir):
        document = read_document(workdir / _DOCUMENT, _KIND, _VERSION, ["synthetic"])
        # Release 0.1.0 had no choice of these three, and so did not record them.
        before = {"varied": False, "look_alikes": False} | document["synthetic"]
        front_end = document.get("front_end", 1)
        changes = [f"synthetic.{k}={v}" for k, v in before.items() if recipe.synthetic[k] != v]
        changes += [f"front_end={front_end}"] * (front_end != recipe.front_end)
        changes += ["--real"] * ((workdir / "real").exists() and not has_real)
        if changes:
            raise InputError(
                f"{workdir} was begun with {', '.join(changes)}. Restore that to resume, or "
                "choose a new --workdir."
            )
    settings = {"synthetic": recipe.synthetic.to_dict(), "front_end": recipe.front_end}
    write_document(workdir / _DOCUMENT, _KIND, _VERSION, settings)


def _run(recipe: ConfigDict, workdir: Path, real: dict[str, Listing], workers: int | None) -> Path:
    """Runs each unfinished stage in turn, and returns the folder of the model."""
    for name, listing in real.items():
        _prepare_real(listing, workdir / "real" / name, canvas_of(recipe), workers)
    if not is_prepared(shards := workdir / "shards"):
        synthesize_shards(shards, **recipe.synthetic, canvas=canvas_of(recipe), workers=workers)

    members = members_of(recipe)
    models = {name: _trained(name, recipe[name], workdir, bool(real)) for name in members}
    model = models[members[0]]
    if len(members) > 1:
        model = fused(models, [recipe[name].weight for name in members])
    if real:
        held_out = workdir / "real/held_out"
        model = calibrated(model, held_out, ListingOptions(), workers, cautious=True)
    save_model(model, workdir / IN_WORKDIR)
    return workdir / IN_WORKDIR


def _trained(name: str, member: ConfigDict, workdir: Path, has_real: bool) -> Model:
    """Trains one network. It meets the real prints in every batch, or afterwards, or both."""
    _log.info("Network: %s", name)
    data, mix, real = [workdir / "shards"], None, workdir / "real/tuning"
    if has_real and member.real_share:
        data, mix = [*data, real], [1 - member.real_share, member.real_share]
    run = train(member.train, data, workdir / name, mix=mix).parent
    if has_real and member.tune_steps:
        run = tune(tuning_config(member), real, workdir / f"{name}_tuned", run)
    return load_model(run)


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


# Runs the whole path on synthetic prints, in a few minutes on two cores.

_PRESET, _CANVAS = "vit_cpu", CanvasSettings()
_FINGERS = {"train": 100, "test": 30}
_IMPRESSIONS = 4
_SHORT_RUN = {"total_steps": 150, "checkpoint_every": 75, "log_every": 25}


def quickstart(out: StrPath, *, workers: int | None = None) -> dict[str, Any]:
    """Synthesises prints, prepares them, trains the recommended ViT briefly and evaluates it.

    Every stage resumes, so a second call goes on where the first one stopped.

    Args:
        out: An empty folder for the prints, the shards, the run and the report.
        workers: The number of processes. The default is as many as the cores and the job can use.

    Returns:
        The content of metrics.json, for the systems "run" and "untrained" on unseen fingers.
    """
    out = local_path(out)
    if not (out / "prints").is_dir():
        require_empty(out, "a quickstart")
    _log.info("1/4 Synthesising prints")
    for seed, (name, fingers) in enumerate(_FINGERS.items()):
        folder = out / "prints" / name
        synthesize(folder, fingers=fingers, impressions=_IMPRESSIONS, seed=seed, workers=workers)
    _log.info("2/4 Preparing shards")
    for name in _FINGERS:
        prepare(out / "prints" / name, out / "shards" / name, canvas=_CANVAS, workers=workers)
    _log.info("3/4 Training")
    train(_PRESET, out / "shards" / "train", out / "run", overrides=_SHORT_RUN)
    _log.info("4/4 Evaluating on %d other fingers", _FINGERS["test"])
    _save_untrained(out / "untrained")
    models = [out / "run", out / "untrained"]
    return evaluate(out / "shards" / "test", models=models, out=out / "report")


def _save_untrained(folder: Path) -> None:
    """Saves the network with random weights, as a baseline for the trained one."""
    config = load_config(_PRESET)
    network = build(from_training_config(config.model), _CANVAS, Runtime(), nnx.Rngs(config.seed))
    save_model(Model(network, _CANVAS, {"step": 0}), folder)
