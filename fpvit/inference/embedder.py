"""Embeds, compares and scores prints. Each call is a thin layer over `extract` and `match`."""

import collections
import copy
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

import numpy as np

from fpvit.canvas.settings import CanvasSettings
from fpvit.files.storage import StrPath
from fpvit.inference.deciding import (
    MatchOptions,
    decide,
    score_all,
    scoring_for,
    sources_to_score,
)
from fpvit.inference.extraction import extract, warm_up
from fpvit.inference.given import Given, OneGiven, each_given, given_pair, is_alone, is_one_given
from fpvit.inference.loading import Loaded, load_ready, on_devices, with_flax
from fpvit.inference.results import Comparison, Embedded, Embeddings, Scores
from fpvit.inference.scoring import best_scoring
from fpvit.inference.template import Template
from fpvit.inference.template_set import collect, stacked
from fpvit.inference.thresholds import threshold_at
from fpvit.inputs.fingerprints import Prints, distinct, each_source, listed_if_held
from fpvit.inputs.keywords import PrintOptions, takes_options
from fpvit.inputs.sources import Outcome, Source, Tally, required
from fpvit.models.calibration import EMBEDDING, Calibration


class Embedder:
    """An embedder is a model that is ready on this machine's devices. `fpvit.load` makes one.

    A print is an image or a template. It may be a path, bytes, an open file, a Pillow image, an
    array, a `Fingerprint` or a `Template`. Where a method takes `prints`, it takes one print, a
    folder, or any iterable of those. Any number of threads may call an embedder at once.

    Args:
        model: A loaded model. To start from a name or a path, call `fpvit.load`.
        workers: The number of processes that extract minutiae, as for `fpvit.load`.
    """

    def __init__(self, model: Loaded, workers: int | None = None) -> None:
        self._model, self._workers = on_devices(model), workers

    @property
    def width(self) -> int:
        """The number of values in an embedding."""
        return self._model.network.width

    @property
    def canvas(self) -> CanvasSettings:
        """The settings of the canvas that the model reads."""
        return self._model.canvas

    @property
    def thresholds(self) -> dict[str, dict[str, float]]:
        """The lowest score of a match, by way of scoring and false-accept rate, as in "0.001"."""
        return copy.deepcopy(self._model.calibration.thresholds)

    def __repr__(self) -> str:
        from fpvit.models.describe_model import describe_model

        return describe_model(with_flax(self._model))

    def warm_up(self) -> None:
        """Runs a synthetic print through the model, so that the first real one is not slow."""
        warm_up(self._model)

    @takes_options
    def template(self, prints: Prints, **options: Unpack[PrintOptions]) -> Any:
        """Makes templates of images, all of which must be usable.

        Args:
            prints: One print or many.

        Returns:
            A `Template` for one print, or a list for many. Each is just what its bytes hold.

        Raises:
            InputError: A print cannot be used.
        """
        names: collections.deque[str] = collections.deque()

        def noted() -> Iterator[Source]:
            for source in each_source(prints, options):
                names.append(source.name if source.named else "")
                yield source

        sources = listed_if_held(noted(), prints)
        made = required(extract(self._model, sources, EMBEDDING, self._workers, "template"))
        found = [Template.from_bytes(one.to_bytes(), name=names.popleft()) for one in made]
        return found[0] if is_one_given(prints) and len(found) == 1 else found

    @takes_options
    def __call__(self, prints: Given, **options: Unpack[PrintOptions]) -> np.ndarray:
        """Embeds prints, all of which must be usable.

        Args:
            prints: One print or many.

        Returns:
            A unit vector for one print, or a matrix with a row for each of many.

        Raises:
            InputError: A print cannot be used. `embed` lists such prints and goes on.
        """
        sources = listed_if_held(each_given(prints, options), prints)
        templates = required(self._vectors(sources))
        rows = stacked(templates, self._model.identity, EMBEDDING).all_embeddings()
        return rows[0] if is_one_given(prints) and len(rows) == 1 else rows

    @takes_options
    def embed(
        self, prints: Given, *, distributed: bool = False, **options: Unpack[PrintOptions]
    ) -> Embeddings:
        """Embeds the usable prints, and lists the others.

        Args:
            prints: One print or many. No two may have the same name.
            distributed: Whether all the hosts of a job make this call with the same prints. Each
                host then reads only its share, and gets all the vectors.

        Returns:
            The vectors with their names, and the reason why each other print failed.
        """
        paths: list[str] = []

        def noted() -> Iterator[Source]:
            for source in distinct(each_given(prints, options)):
                paths.append(source.path)
                yield source

        sources, identity = listed_if_held(noted(), prints), self._model.identity
        if distributed:
            from fpvit.inference.sharing import own_sources, require_same_model

            require_same_model(self._model)
            sources = own_sources(list(sources))
        found = collect(self._vectors(sources), identity, EMBEDDING, shared=distributed)
        assert found.embeddings is not None
        names, paths = found.of_usable(found.names), found.of_usable(paths)
        model = str(identity)
        return Embeddings(found.embeddings, names, paths, found.failed, model, found.quality)

    @takes_options
    def stream(self, prints: Given, **options: Unpack[PrintOptions]) -> Iterator[Embedded]:
        """Embeds any number of prints, in memory that does not grow.

        It reads a batch ahead, so call the embedder itself for a live sensor.

        Args:
            prints: One print or many.

        Returns:
            A result for each print, in order.
        """
        tally = Tally()
        for outcome in self._vectors(each_given(prints, options)):
            if template := outcome.product:
                tally.add(outcome)
                yield Embedded(outcome.name, template.embedding, None, template.quality)
            else:
                yield Embedded(outcome.name, None, outcome.failure)
        tally.report_notices()

    @takes_options
    def compare(
        self,
        first: OneGiven,
        second: OneGiven,
        *,
        far: float | None = None,
        **options: Unpack[MatchOptions],
    ) -> Comparison:
        """Decides whether two prints show the same finger.

        Args:
            first: A print, or a minutiae file that comes with no image.
            second: The print to compare it with.
            far: The share of impostor pairs that may match. The default is 0.001.

        Returns:
            The score, the threshold and the decision.

        Raises:
            InputError: A print cannot be used, or the model has no threshold for `far`.
        """
        sources = given_pair(first, second, options)
        return self._compare(sources, options, self._model.calibration, far)

    @takes_options
    def score(self, prints: Given, **options: Unpack[MatchOptions]) -> Scores:
        """Scores every pair of prints.

        Args:
            prints: From 2 to 10,000 prints. No two may have the same name.

        Returns:
            The matrix of scores with the names of its rows, and the prints that failed.
        """
        sources, seen = sources_to_score(prints, options)
        return self._score(sources, scoring_for(seen, options))

    def _vectors(self, sources: Iterable[Source]) -> Iterator[Outcome[Template]]:
        return extract(self._model, sources, EMBEDDING, self._workers, bare=True)

    def _compare(
        self,
        sources: list[Source],
        options: MatchOptions,
        calibration: Calibration,
        far: float | None,
    ) -> Comparison:
        scoring = scoring_for(sources, options, best_scoring(calibration))
        if far is not None and not any(map(is_alone, sources)):
            threshold_at(calibration.thresholds.get(scoring, {}), far)  # This fails early.
        first, second = required(extract(self._model, sources, scoring, workers=1, label=None))
        return decide([first], [second], scoring, calibration, far)

    def _score(self, sources: Iterable[Source], scoring: str) -> Scores:
        outcomes = extract(self._model, sources, scoring, self._workers)
        return score_all(outcomes, self._model.identity, scoring, self._model.calibration)


def load(model: StrPath | None = None, *, workers: int | None = None) -> Embedder:
    """Loads a model for many calls.

    Args:
        model: The name of a packaged model ("v1", "v2", "latest"), a bundle or a training workdir.
            The default is the model in the environment variable FPVIT_MODEL, or else the newest.
        workers: The number of processes that extract minutiae. The default is as many as the
            cores and the job can use.

    Returns:
        An `Embedder`, which runs the network on all the devices of this machine.
    """
    return Embedder(load_ready(model), workers)


@takes_options
def embed(
    prints: Given,
    model: StrPath | None = None,
    *,
    workers: int | None = None,
    distributed: bool = False,
    **options: Unpack[PrintOptions],
) -> Embeddings:
    """Loads a model and embeds prints with it.

    Args:
        prints: One print, a folder of images, or any iterable of those.
        model: A model, as for `load`.
        workers: The number of processes, as for `load`.
        distributed: Whether all the hosts of a job share the work, as for `Embedder.embed`.

    Returns:
        The vectors with their names, and the reason why each other print failed.
    """
    return load(model, workers=workers).embed(prints, distributed=distributed, **options)
