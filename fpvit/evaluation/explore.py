"""Measures models on labelled prints for the explorer."""

import functools
import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
from jaxtyping import Bool, Float

from fpvit.base.arguments import checked
from fpvit.base.errors import InputError
from fpvit.base.storage import (
    StrPath,
    any_path,
    require_replaceable,
    require_writable,
    write_bytes,
)
from fpvit.data.dataset import Dataset
from fpvit.data_prep.layouts import ListingOptions
from fpvit.evaluation.explorer_page import Explored, Page, framed, is_page_of, origin_of
from fpvit.evaluation.labelled import LabelledPrints, Selection, TestedPrints, held_out_prints
from fpvit.evaluation.measuring import Evaluation, ModelScores, system_names
from fpvit.evaluation.systems import Result, paired_differences
from fpvit.evaluation.tables import summary_text, warning_lines
from fpvit.inference.extraction import open_model
from fpvit.inference.model import Model
from fpvit.inference.model_files import choose_models
from fpvit.inference.scoring import MAX_PRINTS
from fpvit.matching.matcher import EMBEDDING, RERANK
from fpvit.matching.scores import cosine_scores

_MOST_MODELS = 6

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
