"""Measures models on labelled prints for the explorer, and draws where each model looks."""

import functools
import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack, cast

import numpy as np
from jaxtyping import Bool, Float
from matplotlib.figure import Figure

from fpvit.base.arguments import checked
from fpvit.base.errors import InputError
from fpvit.base.storage import (
    StrPath,
    any_path,
    make_document,
    never,
    read_document,
    require_replaceable,
    require_writable,
    write_bytes,
    write_document,
)
from fpvit.base.terminal import progress
from fpvit.data.dataset import Dataset
from fpvit.data_prep.layouts import ListingOptions
from fpvit.evaluation.error_plots import heat_over, panels, picture, render, shortened
from fpvit.evaluation.explorer_page import Explored, Page, framed, is_page_of, origin_of
from fpvit.evaluation.labelled import LabelledPrints, Selection, TestedPrints, held_out_prints
from fpvit.evaluation.measuring import Evaluation, ModelScores, system_names
from fpvit.evaluation.systems import Result, paired_differences
from fpvit.evaluation.tables import summary_text, warning_lines
from fpvit.front_ends.resolver import PrintOptions, Prints, find_sources, takes_options
from fpvit.front_ends.sources import OutcomeCounts, make_canvases, scan_of
from fpvit.inference.explanations import attention_map, occlusion_saliency, share_used, vit_in
from fpvit.inference.extraction import open_model
from fpvit.inference.model import Model, load_model
from fpvit.inference.model_files import choose_models
from fpvit.inference.scoring import MAX_PRINTS
from fpvit.matching.matcher import EMBEDDING, RERANK
from fpvit.matching.scores import cosine_scores
from fpvit.prints.canvas import Canvas, CanvasSettings
from fpvit.prints.files import EXPLAINED_SUFFIX

_MOST_EXPLAINED, _MOST_MODELS = 1000, 6
_EXPLANATION = "fpvit explanation"

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Exploration(Result):
    """This is the result of `explore`. A notebook shows it as the explorer's page.

    Its attributes are those of the first model. The error rates also count the prints that failed.

    Attributes:
        names: The name of each usable print.
        fingers: The finger of each usable print.
        embeddings: The unit vector of each usable print.
        roc: The verification curve, with `eer`, `tar_at` and `threshold_at`.
        search: The closed-set and open-set search results.
        failed: The reason for each print that could not be used, by name.
        notes: Remarks that `metrics()` includes.
        scoring: How the pairs were scored, which is "embedding" or "rerank".
        suspects: The prints whose labels are in doubt, as in metrics.json.
    """

    names: list[str] = field(repr=False)
    fingers: list[str] = field(repr=False)
    embeddings: Float[np.ndarray, "prints width"] = field(repr=False)
    suspects: list[dict[str, Any]] = field(repr=False)
    page: Page = field(repr=False)

    def __repr__(self) -> str:
        results = {name: system.result for name, system in self.page.systems.items()}
        estimates = {name: result.estimates for name, result in results.items()}
        differences = paired_differences(estimates, dict.fromkeys(results, "the same pairs"))
        systems = {name: result.metrics() for name, result in results.items()}
        return summary_text({"systems": systems, "differences": differences})

    def _repr_html_(self) -> str:
        return framed(self.page.html)

    @checked
    def save(self, out: StrPath) -> Path:
        """Writes the explorer as one HTML file, which needs no server and no network.

        Args:
            out: The file to write. If it exists, it must be a page of the same data.

        Returns:
            Its path.
        """
        path, is_ours = any_path(out), functools.partial(is_page_of, self.page.origin)
        require_replaceable(path, is_ours)
        write_bytes(path, self.page.html.encode(errors="backslashreplace"), may_replace=is_ours)
        _log.info("Open %s in a browser.", path)
        return path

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
    model: StrPath | Iterable[StrPath] | None = None,
    *,
    out: StrPath | None = None,
    options: ListingOptions | None = None,
    rerank: bool = False,
    pictures: bool = False,
    saliency: int = 300,
    max_prints: int = 2000,
    seed: int = 0,
    workers: int | None = None,
) -> Exploration:
    """Measures models on labelled prints, for a page on which to click through their errors.

    Args:
        data: Shards, a labelled folder or a manifest. If it is left out, the first model must be
            a workdir, and the prints are those that its run held out.
        model: One model or up to six, each as for `fpvit.load`.
        out: An HTML file to write the page to, as the result's `save` does.
        options: What you know about the images in `data`.
        rerank: Whether to add the local minutiae matcher to the scores, as `compare` does.
        pictures: Whether the page shows the prints. A saved notebook then holds them too.
        saliency: For how many prints, those of the worst errors first, to compute the saliency of
            a network that is no ViT. Each takes up to 50 embeddings.
        max_prints: The most prints to embed. Whole fingers are sampled from a larger set.
        seed: The seed of that sample, of the map, and of who is enrolled for the search figures.
        workers: The number of processes that extract minutiae.

    Returns:
        The page, which a notebook shows and `save` writes. Print it to see the main figures. It
        also has the first model's error rates, embeddings and scores.
    """
    chosen = choose_models(model) or choose_models(None)
    if not 4 <= max_prints <= MAX_PRINTS:
        raise InputError(f"The most prints to explore must be from 4 to {MAX_PRINTS:,}.")
    if saliency < 0 or seed not in range(2**32):
        raise InputError("The seed and the number of prints for saliency must be at least 0.")
    if len(chosen) > _MOST_MODELS:
        raise InputError(f"Explore at most {_MOST_MODELS} models. 'fpvit evaluate' takes more.")
    if data is None and chosen[0].label:
        raise InputError(f"Give labelled prints for {chosen[0].label}. Only a workdir has its own.")
    origin = origin_of(chosen[0].path if data is None else data)
    if out is not None:
        require_replaceable(any_path(out), functools.partial(is_page_of, origin))
        require_writable(any_path(out).parent)
    scoring, options = RERANK if rerank else EMBEDDING, options or ListingOptions()
    # Only the interface of `BaseModel` is used, and a CPU runs some models faster without JAX.
    loaded = {name: cast(Model, open_model(p)) for p, name in system_names(chosen, []).items()}
    if data is None:
        prints = held_out_prints(chosen[0].path)
    else:
        prints = LabelledPrints(any_path(data), options)
    loaded = {name: prints.adopt_canvas(one, name, scoring) for name, one in loaded.items()}
    if pictures and prints.are_shards:
        Dataset(prints.path).require_parts(["image"])
    notes = []
    if (count := len(prints.names)) > max_prints:
        notes.append(f"These are {max_prints:,} of the {count:,} prints, drawn finger by finger.")
        prints.keep_only(_sample(prints, max_prints, seed))

    tested = TestedPrints([prints], Selection())
    evaluation, systems = Evaluation(tested, seed), {}
    for name, one in loaded.items():
        scores = ModelScores(one, tested, scoring, workers)
        evaluation.add_model(name, scores)
        systems[name] = Explored(one, scores, evaluation.results[name])
    evaluation.judge_labels()
    notes += warning_lines({"systems": {name: one.result.parts for name, one in systems.items()}})
    for note in notes:
        _log.warning("%s", note)
    first, suspects = next(iter(systems.values())), evaluation.suspects()["suspects"]
    (templates,) = first.scores.sets
    assert templates.embeddings is not None
    exploration = Exploration(
        **vars(first.result),
        names=templates.of_usable(prints.names),
        fingers=templates.of_usable(prints.fingers),
        embeddings=templates.embeddings,
        suspects=suspects,
        page=Page(
            origin=origin,
            prints=prints,
            options=ListingOptions() if data is None else options,
            systems=systems,
            suspects=suspects,
            notes=notes,
            pictures=pictures,
            saliency=saliency,
            seed=seed,
            workers=workers,
        ),
    )
    if out is not None:
        exploration.save(out)
    return exploration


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
        out: The folder for the pictures and explanation.json, which keeps its other prints.
        models: One or more models, each as for `fpvit.load`.

    Returns:
        The content of explanation.json, as far as it is about these prints.
    """
    out, chosen = any_path(out), choose_models(models) or choose_models(None)
    sources = find_sources(prints, options)
    if len(sources) > _MOST_EXPLAINED:
        raise InputError(
            f"There are {len(sources):,} prints, and this takes at most {_MOST_EXPLAINED:,}."
        )
    files = {source.name: _file_of(source.name) for source in sources}
    document = out / "explanation.json"
    earlier = _explained_in(document)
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
        file, grey = files[source.name], scan_of(source).grey
        pixels = hashlib.sha256(grey.tobytes()).hexdigest()
        # The oldest documents know a print by its name alone.
        is_same = source.name in earlier and earlier[source.name].get("pixels") in (None, pixels)
        write_bytes(out / file, render(figure, "png"), may_replace=None if is_same else never)
        entries[source.name] = {"picture": file, "pixels": pixels, "share_of_print": shares}
    counts.report()
    content, before = {"prints": entries, "failed": counts.failed}, _explained_in(document)
    whole = content | {"prints": before | entries}
    write_document(document, _EXPLANATION, 1, whole, lambda old: _explained_in(old) == before)
    return make_document(_EXPLANATION, 1, content)


def _explained_in(document: Path) -> dict[str, Any]:
    """Returns the prints of an explanation.json, if there is one, and refuses any other file."""
    try:
        return dict(read_document(document, _EXPLANATION, 1, ["prints"])["prints"])
    except (FileNotFoundError, InputError):
        require_replaceable(document, never)
        return {}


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
