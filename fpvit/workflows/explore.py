"""Embeds labelled prints for the figures of a notebook."""

import logging
from collections import defaultdict
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from fpvit.data.shards import Shards, holds_shards
from fpvit.data_prep.layouts import ListingOptions
from fpvit.errors import InputError
from fpvit.files.storage import StrPath, any_path
from fpvit.inference.scoring import MAX_PRINTS
from fpvit.models.bundle import load_model
from fpvit.models.bundle_files import IN_WORKDIR
from fpvit.models.calibration import EMBEDDING
from fpvit.models.names import choose_model
from fpvit.reports.exploration import Exploration
from fpvit.reports.result_tables import warning_lines
from fpvit.training.config import load_config
from fpvit.training.plan import make_plan
from fpvit.training.workdir import holds_run, read_run
from fpvit.workflows.labelled import LabelledPrints
from fpvit.workflows.measured_systems import MeasuredSystems
from fpvit.workflows.model_scores import ModelScores
from fpvit.workflows.tested_prints import Selection, TestedPrints

_log = logging.getLogger(__name__)


def explore(
    data: StrPath | None = None,
    model: StrPath | None = None,
    *,
    options: ListingOptions | None = None,
    max_prints: int = 2000,
    seed: int = 0,
    workers: int | None = None,
) -> Exploration:
    """Embeds labelled prints, for the figures in `fpvit.plots`.

    Args:
        data: Shards, a labelled folder or a manifest. If it is left out, `model` must be a
            workdir, and the prints are those that its run held out.
        model: A model, as for `fpvit.load`.
        options: What you know about the images in `data`.
        max_prints: The most prints to embed. Whole fingers are sampled from a larger set.
        seed: The seed of that sample, and of who is enrolled for the search figures.
        workers: The number of processes that extract minutiae.

    Returns:
        The error rates with their intervals, the prints whose labels are in doubt, and the names,
        fingers, embeddings and scores of the usable prints. Print it to see the main figures.
    """
    if not 4 <= max_prints <= MAX_PRINTS:
        raise InputError(f"max_prints must be from 4 to {MAX_PRINTS:,}.")
    path, label = choose_model(model)
    loaded = load_model(model)
    if data is None:
        prints = held_out_prints(path)
    else:
        prints = LabelledPrints(any_path(data), options or ListingOptions())
    loaded = prints.fitted(loaded, label or path, EMBEDDING)
    if len(prints.names) > max_prints:
        _log.warning("Exploring at most %d of the %d prints.", max_prints, len(prints.names))
        prints.keep_only(_sample(prints, max_prints, seed))
    tested, name = TestedPrints([prints], Selection()), label or path.name
    scores, systems = ModelScores(loaded, tested, EMBEDDING, workers), MeasuredSystems(tested, seed)
    systems.add_model(name, scores)
    systems.finish()
    result, (templates,) = systems.results[name], scores.sets
    for warning in warning_lines({"systems": {name: result.parts}}):
        _log.warning("%s", warning)
    assert templates.embeddings is not None
    names = templates.of_usable(prints.names)
    return Exploration(
        **vars(result),
        suspects=systems.suspects(),
        names=names,
        fingers=templates.of_usable(prints.fingers),
        embeddings=templates.embeddings,
        image_of=lambda row: prints.image_of(names[row], loaded.canvas),
    )


def held_out_prints(path: Path) -> LabelledPrints:
    """Returns the prints that a training run held out, from the shards that it was trained on."""
    workdir = path.parent if path.name == IN_WORKDIR and not holds_run(path) else path
    if not holds_run(workdir):
        raise InputError(f"Give labelled prints for {path}. Only a workdir has its own.")
    run = read_run(workdir)
    place, config = any_path(run["data"]["path"]), load_config(ConfigDict(run["config"]))
    if not holds_shards(place) or (shards := Shards(place)).identity != run["data"]["identity"]:
        raise InputError(f"The shards of {workdir} are no longer at {place}. Give other prints.")
    positions = make_plan(config, shards.labels, list(shards.failed), run.get("fold")).held_out
    if not len(positions):
        raise InputError(f"{workdir} held no fingers out. Give labelled prints to test it on.")
    prints = LabelledPrints(place, ListingOptions())
    prints.keep_only({shards.labels[position].name for position in positions})
    prints.are_held_out = True
    return prints


def _sample(prints: LabelledPrints, most: int, seed: int) -> set[str]:
    """Picks at most `most` prints at random, taking them finger by finger."""
    by_finger = defaultdict(list)
    for name, finger in zip(prints.names, prints.fingers, strict=True):
        by_finger[finger].append(name)
    groups = list(by_finger.values())
    order = np.random.default_rng(seed).permutation(len(groups))
    return set([name for index in order for name in groups[index]][:most])
