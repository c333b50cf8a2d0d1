"""Makes a whole model: it prepares data, trains and tunes networks, fuses and calibrates them."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from fpvit.canvas.settings import CanvasSettings
from fpvit.configs import recipes
from fpvit.data.shards import Shards, holds_shards
from fpvit.data.splits import hold_out
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.data_prep.listing import Listing
from fpvit.data_prep.preparation import prepare_listing
from fpvit.data_prep.synthetic_shards import synthesize_shards
from fpvit.deadline import OutOfTime
from fpvit.errors import InputError
from fpvit.files.storage import (
    StrPath,
    exclusive,
    local_path,
    read_document,
    require_empty,
    write_document,
)
from fpvit.inference.scoring import require_few_enough
from fpvit.models.bundle import Model, load_model, save_model
from fpvit.models.bundle_files import IN_WORKDIR
from fpvit.models.joining import fused
from fpvit.terminal import aligned
from fpvit.training.run import train
from fpvit.training.workdir import describe_run, holds_run
from fpvit.workflows.calibrate import calibrated, require_enough_pairs
from fpvit.workflows.front_end_recipe import run_front_end_recipe
from fpvit.workflows.recipe_config import (
    MOST_HELD_OUT_FINGERS,
    canvas_of,
    load_recipe,
    members_of,
    tuning_config,
)
from fpvit.workflows.resumable_stages import is_prepared, tune, within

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
    shards = Shards(out)
    if {*shards.labels, *shards.failed} != {entry.label for entry in listing.entries}:
        raise InputError(
            f"{out} was made from other --real prints, or with another held_out_share. Restore "
            "that to resume, or choose a new --workdir."
        )
