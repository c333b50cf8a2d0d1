"""Embeds labelled prints for the figures of a notebook, and draws where each model looks."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from jaxtyping import Bool, Float
from matplotlib.figure import Figure

from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path, write_bytes, write_document
from fpvit.base.terminal import progress
from fpvit.data_prep.layouts import ListingOptions
from fpvit.evaluation.error_plots import heat_over, panels, picture, render, shortened
from fpvit.evaluation.labelled import LabelledPrints, Selection, TestedPrints, held_out_prints
from fpvit.evaluation.measuring import Evaluation, ModelScores, system_names
from fpvit.evaluation.systems import Result
from fpvit.evaluation.tables import summary_text, warning_lines
from fpvit.front_ends.resolver import PrintOptions, Prints, find_sources, takes_options
from fpvit.front_ends.sources import OutcomeCounts, make_canvases
from fpvit.inference.explanations import attention_map, occlusion_saliency, share_used, vit_in
from fpvit.inference.model import Model, load_model
from fpvit.inference.model_files import choose_model, choose_models
from fpvit.inference.scoring import MAX_PRINTS
from fpvit.matching.matcher import EMBEDDING
from fpvit.matching.scores import cosine_scores
from fpvit.prints.canvas import Canvas, CanvasSettings
from fpvit.prints.files import EXPLAINED_SUFFIX

_MOST_EXPLAINED = 1000

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Exploration(Result):
    """This is the result of `explore`. Its error rates also count the prints that failed.

    Attributes:
        names: The name of each usable print.
        fingers: The finger of each usable print.
        embeddings: The unit vector of each usable print.
        image_of: A function that returns the canvas image of a row.
        roc: The verification curve, with `eer`, `tar_at` and `threshold_at`.
        search: The closed-set and open-set search results.
        failed: The reason for each print that could not be used, by name.
        notes: Remarks that `metrics()` includes.
        scoring: How the pairs were scored, which is always "embedding".
        suspects: The prints whose labels are in doubt, as in metrics.json.
    """

    names: list[str] = field(repr=False)
    fingers: list[str] = field(repr=False)
    embeddings: Float[np.ndarray, "prints width"] = field(repr=False)
    image_of: Callable[[int], np.ndarray] = field(repr=False)
    suspects: list[dict[str, Any]] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        return summary_text({"systems": {"model": self.metrics()}})

    @property
    def scores(self) -> Float[np.ndarray, "prints prints"]:
        """The cosine of every pair of usable prints."""
        return np.asarray(cosine_scores(self.embeddings, self.embeddings))

    @property
    def same_finger(self) -> Bool[np.ndarray, "prints prints"]:
        """Whether each pair of usable prints shows one finger."""
        labels = np.unique(self.fingers, return_inverse=True)[1]
        return labels[:, None] == labels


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
        data: Dataset, a labelled folder or a manifest. If it is left out, `model` must be a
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
    loaded = prints.adopt_canvas(loaded, label or path, EMBEDDING)
    if len(prints.names) > max_prints:
        _log.warning("Exploring at most %d of the %d prints.", max_prints, len(prints.names))
        prints.keep_only(_sample(prints, max_prints, seed))
    tested, name = TestedPrints([prints], Selection()), label or path.name
    scores, evaluation = ModelScores(loaded, tested, EMBEDDING, workers), Evaluation(tested, seed)
    evaluation.add_model(name, scores)
    result, (templates,) = evaluation.results[name], scores.sets
    for warning in warning_lines({"systems": {name: result.parts}}):
        _log.warning("%s", warning)
    assert templates.embeddings is not None
    names = templates.of_usable(prints.names)
    return Exploration(
        **vars(result),
        suspects=evaluation.suspects()["suspects"],
        names=names,
        fingers=templates.of_usable(prints.fingers),
        embeddings=templates.embeddings,
        image_of=lambda row: prints.image_of(names[row], loaded.canvas),
    )


def _sample(prints: LabelledPrints, most: int, seed: int) -> set[str]:
    """Picks at most `most` prints at random, taking them finger by finger."""
    by_finger = defaultdict(list)
    for name, finger in zip(prints.names, prints.fingers, strict=True):
        by_finger[finger].append(name)
    groups = list(by_finger.values())
    order = np.random.default_rng(seed).permutation(len(groups))
    return set([name for index in order for name in groups[index]][:most])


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
    if len(sources) > _MOST_EXPLAINED:
        raise InputError(
            f"There are {len(sources):,} prints, and this takes at most {_MOST_EXPLAINED:,}."
        )
    files = {source.name: _file_of(source.name) for source in sources}
    loaded = {name: load_model(path) for path, name in system_names(chosen, []).items()}
    settings = list(dict.fromkeys(model.canvas for model in loaded.values()))
    counts, entries = OutcomeCounts(), {}
    for source in progress("explain", len(sources), "print", sources):
        made = {one: next(make_canvases([source], one, workers=1)) for one in settings}
        counts.add(
            next((outcome for outcome in made.values() if outcome.failure), made[settings[0]])
        )
        if source.name in counts.failed:
            continue
        canvases = {one: outcome.product for one, outcome in made.items() if outcome.product}
        figure, shares = _plot_explained(source.name, loaded, canvases)
        write_bytes(out / files[source.name], render(figure, "png"))
        entries[source.name] = {"picture": files[source.name], "share_of_print": shares}
    counts.report()
    content = {"prints": entries, "failed": counts.failed}
    return write_document(out / "explanation.json", "fpvit explanation", 1, content)


def _file_of(name: str) -> str:
    """Returns the name of a print's picture, and refuses one that leads out of the folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"The name '{name}' would put its picture outside the output folder.")
    return name + EXPLAINED_SUFFIX


def _plot_explained(
    name: str, models: Mapping[str, Model], canvases: Mapping[CanvasSettings, Canvas]
) -> tuple[Figure, dict[str, float]]:
    """Draws each model's saliency above any attention, and returns the shares that they use."""
    any_vit = any(vit_in(model.network) for model in models.values())
    figure, rows = panels(2 if any_vit else 1, 1 + len(models), 2.6, 3.0)
    for axes in rows.flat:
        axes.set_axis_off()
    picture(rows[0, 0], next(iter(canvases.values())).image, shortened(name))
    shares = {}
    for column, (label, model) in zip(rows.T[1:], models.items(), strict=True):
        canvas, title = canvases[model.canvas], shortened(label)
        saliency = occlusion_saliency(model, canvas)
        shares[label] = share_used(saliency, canvas)
        used = f"saliency: {shares[label]:.0%} of the print"
        heat_over(column[0], canvas.image, saliency, f"{title}\n{used}")
        if vit := vit_in(model.network):
            attention = attention_map(vit, canvas)
            heat_over(column[1], canvas.image, attention, f"{title}\nViT attention")
    return figure, shares
