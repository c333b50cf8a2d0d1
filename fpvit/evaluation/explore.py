"""Embeds labelled prints for the figures of a notebook, and draws where each model looks."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path, write_bytes, write_document
from fpvit.base.terminal import progress
from fpvit.data.dataset import Dataset, holds_shards
from fpvit.data_prep.layouts import ListingOptions
from fpvit.evaluation.error_plots import as_png
from fpvit.evaluation.labelled import LabelledPrints
from fpvit.evaluation.measuring import MeasuredSystems, ModelScores, system_names
from fpvit.evaluation.print_plots import Explained, Exploration, plot_explained
from fpvit.evaluation.tables import warning_lines
from fpvit.evaluation.tested_prints import Selection, TestedPrints
from fpvit.front_ends.resolver import PrintOptions, Prints, find_sources, takes_options
from fpvit.front_ends.sources import OutcomeCounts, make_canvases
from fpvit.inference.explanations import attention_map, occlusion_saliency, share_used, vit_in
from fpvit.inference.model import Model, load_model
from fpvit.inference.model_files import IN_WORKDIR, choose_model, choose_models
from fpvit.inference.runs import held_out_of, holds_run, read_run
from fpvit.inference.scoring import MAX_PRINTS
from fpvit.matching.matcher import EMBEDDING
from fpvit.prints.canvas import Canvas
from fpvit.prints.files import EXPLAINED_SUFFIX

# Embeds labelled prints for the figures of a notebook.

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
    place = any_path(run["data"]["path"])
    if not holds_shards(place) or (shards := Dataset(place)).identity != run["data"]["identity"]:
        raise InputError(f"The shards of {workdir} are no longer at {place}. Give other prints.")
    positions = held_out_of(workdir, shards.labels)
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


# Draws which parts of a print each model's embedding depends on.

MOST_PRINTS = 1000


@takes_options
def explain(
    prints: Prints,
    out: StrPath,
    models: StrPath | Iterable[StrPath] | None = None,
    **options: Unpack[PrintOptions],
) -> dict[str, Any]:
    """Draws for each print where each model looks: its saliency, and the attention of a ViT.

    Args:
        prints: One print, a folder of images, or any iterable of those.
        out: The folder for the pictures and explanation.json.
        models: One or more models, each as for `fpvit.load`.

    Returns:
        The content of explanation.json.
    """
    out, chosen = any_path(out), choose_models(models) or choose_models(None)
    sources = find_sources(prints, options)
    if len(sources) > MOST_PRINTS:
        raise InputError(
            f"There are {len(sources):,} prints, and this takes at most {MOST_PRINTS:,}."
        )
    files = {source.name: _file_of(source.name) for source in sources}
    loaded = {name: load_model(path) for path, name in system_names(chosen, []).items()}
    settings = list(dict.fromkeys(model.canvas for model in loaded.values()))
    counts, entries = OutcomeCounts(), {}
    for source in progress("explain", len(sources), "print", sources):
        outcomes = [
            one for canvas in settings for one in make_canvases([source], canvas, workers=1)
        ]
        counts.add(next((outcome for outcome in outcomes if outcome.failure), outcomes[0]))
        if source.name in counts.failed:
            continue
        made = zip(settings, outcomes, strict=True)
        parts = {canvas: outcome.product for canvas, outcome in made if outcome.product}
        found = {name: _explained(model, parts[model.canvas]) for name, model in loaded.items()}
        write_bytes(out / files[source.name], as_png(plot_explained(source.name, found)))
        shares = {name: one.share for name, one in found.items()}
        entries[source.name] = {"picture": files[source.name], "share_of_print": shares}
    counts.report()
    content = {"prints": entries, "failed": counts.failed}
    return write_document(out / "explanation.json", "fpvit explanation", 1, content)


def _file_of(name: str) -> str:
    """Returns the name of a print's picture, and refuses one that leads out of the folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"The name '{name}' would put its picture outside the output folder.")
    return name + EXPLAINED_SUFFIX


def _explained(model: Model, canvas: Canvas) -> Explained:
    saliency, vit = occlusion_saliency(model, canvas), vit_in(model.network)
    attention = None if vit is None else attention_map(vit, canvas)
    return Explained(canvas.image, saliency, share_used(saliency, canvas), attention)
