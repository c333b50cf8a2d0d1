"""Embeds, compares and scores prints. Each call is a thin layer over `extract` and `match`."""

import copy
from collections.abc import Iterable, Iterator, Sized
from typing import Unpack

import numpy as np

from fpvit.canvas.settings import CanvasSettings
from fpvit.errors import InputError
from fpvit.files.storage import StrPath
from fpvit.inference.extraction import extract, on_devices
from fpvit.inference.results import Comparison, Embedded, Embeddings, Scores
from fpvit.inference.scoring import ScoringOptions, match, require_few_enough, scoring_of
from fpvit.inference.sharing import own_sources, require_same_model
from fpvit.inference.template_set import collect, stacked
from fpvit.inference.thresholds import USUAL_FAR, threshold_at, warn_of_other_threshold
from fpvit.inputs.fingerprints import (
    OnePrint,
    Prints,
    distinct,
    each_source,
    is_one_print,
    listed_if_held,
    pair_of_sources,
)
from fpvit.inputs.keywords import PrintOptions, takes_options
from fpvit.inputs.sources import Source, Tally, required
from fpvit.models.bundle import Model, load_model
from fpvit.models.calibration import EMBEDDING
from fpvit.models.describe_model import describe_model


class MatchOptions(ScoringOptions, PrintOptions, total=False):
    """These are the keywords of the calls that both read prints and score them."""


class Embedder:
    """An embedder is a model that is ready on this machine's devices. `fpvit.load` makes one.

    A print is the path of an image, a Pillow image, an array or a `Fingerprint`. Where a method
    takes `prints`, it takes one print, a folder of images, or any iterable of those.

    Args:
        model: A loaded model. To start from a name or a path, call `fpvit.load`.
        workers: The number of processes that extract minutiae, as for `fpvit.load`.
    """

    def __init__(self, model: Model, workers: int | None = None) -> None:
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
        return describe_model(self._model)

    @takes_options
    def __call__(self, prints: Prints, **options: Unpack[PrintOptions]) -> np.ndarray:
        """Embeds prints, all of which must be usable.

        Args:
            prints: One print or many.

        Returns:
            A unit vector for one print, or a matrix with a row for each of many.

        Raises:
            InputError: A print cannot be used. `embed` lists such prints and goes on.
        """
        sources = listed_if_held(each_source(prints, options), prints)
        templates = required(extract(self._model, sources, EMBEDDING, self._workers))
        rows = stacked(templates, self._model.identity, EMBEDDING).all_embeddings()
        return rows[0] if is_one_print(prints) else rows

    @takes_options
    def embed(
        self, prints: Prints, *, distributed: bool = False, **options: Unpack[PrintOptions]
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
            for source in distinct(each_source(prints, options)):
                paths.append(source.path)
                yield source

        sources, identity = listed_if_held(noted(), prints), self._model.identity
        if distributed:
            require_same_model(self._model)
            sources = own_sources(list(sources))
        outcomes = extract(self._model, sources, EMBEDDING, self._workers)
        found = collect(outcomes, identity, EMBEDDING, shared=distributed)
        assert found.embeddings is not None
        names, paths = found.of_usable(found.names), found.of_usable(paths)
        return Embeddings(found.embeddings, names, paths, found.failed, str(identity))

    @takes_options
    def stream(self, prints: Prints, **options: Unpack[PrintOptions]) -> Iterator[Embedded]:
        """Embeds any number of prints, in memory that does not grow.

        It reads a batch ahead, so call the embedder itself for a live sensor.

        Args:
            prints: One print or many.

        Returns:
            A result for each print, in order.
        """
        tally = Tally()
        for outcome in extract(self._model, each_source(prints, options), EMBEDDING, self._workers):
            if template := outcome.product:
                tally.add(outcome)
                yield Embedded(outcome.name, template.embedding, None)
            else:
                yield Embedded(outcome.name, None, outcome.failure)
        tally.report_notices()

    @takes_options
    def compare(
        self,
        first: OnePrint,
        second: OnePrint,
        *,
        far: float | None = None,
        **options: Unpack[MatchOptions],
    ) -> Comparison:
        """Decides whether two prints show the same finger.

        Args:
            first: A print.
            second: The print to compare it with.
            far: The share of impostor pairs that may match. The default is 0.001.

        Returns:
            The score, the threshold and the decision.

        Raises:
            InputError: A print cannot be used, or the model has no threshold for `far`.
        """
        model, scoring = self._model, scoring_of(options)
        sources = pair_of_sources(first, second, options)
        threshold = threshold_at(model.calibration, scoring, far)
        templates = required(extract(model, sources, scoring, workers=1, label=None))
        pair = stacked(templates, model.identity, scoring)
        value = float(match(pair, scoring=scoring, calibration=model.calibration)[0, 1])
        warn_of_other_threshold(model.calibration, [source.minutiae_from for source in sources])
        if threshold is None:
            return Comparison(value, None, None, None)
        return Comparison(value, threshold, value >= threshold, far or USUAL_FAR)

    @takes_options
    def score(self, prints: Prints, **options: Unpack[MatchOptions]) -> Scores:
        """Scores every pair of prints.

        Args:
            prints: From 2 to 10,000 prints. No two may have the same name.

        Returns:
            The matrix of scores with the names of its rows, and the prints that failed.
        """
        model, scoring = self._model, scoring_of(options)
        sources = _counted(listed_if_held(distinct(each_source(prints, options)), prints))
        outcomes = extract(model, listed_if_held(sources, prints), scoring, self._workers)
        found = collect(outcomes, model.identity, scoring)
        scores = match(found, scoring=scoring, calibration=model.calibration)
        return Scores(scores, found.names, found.failed)


def _counted(sources: Iterable[Source]) -> Iterator[Source]:
    """Refuses too few or too many prints for a matrix, as soon as their number shows."""
    if isinstance(sources, Sized):
        require_few_enough(len(sources))
    count = 0
    for count, source in enumerate(sources, start=1):
        require_few_enough(count)
        yield source
    if count == 1:
        raise InputError(f"A score takes two prints, and {source} is the only one given.")


def load(model: StrPath | None = None, *, workers: int | None = None) -> Embedder:
    """Loads a model for many calls.

    Args:
        model: The name of a packaged model ("v1", "latest"), a bundle or a training workdir. The
            default is the model in the environment variable FPVIT_MODEL, or else v1.
        workers: The number of processes that extract minutiae. The default is as many as the
            cores and the job can use.

    Returns:
        An `Embedder`, which runs the network on all the devices of this machine.
    """
    return Embedder(load_model(model), workers)


@takes_options
def embed(
    prints: Prints,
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


@takes_options
def score(
    prints: Prints,
    model: StrPath | None = None,
    *,
    workers: int | None = None,
    **options: Unpack[MatchOptions],
) -> Scores:
    """Loads a model and scores every pair of prints with it.

    Args:
        prints: A folder of images, or any iterable of prints and folders.
        model: A model, as for `load`.
        workers: The number of processes, as for `load`.

    Returns:
        The matrix of scores with the names of its rows, and the prints that failed.
    """
    return load(model, workers=workers).score(prints, **options)


@takes_options
def compare(
    first: OnePrint,
    second: OnePrint,
    model: StrPath | None = None,
    *,
    far: float | None = None,
    **options: Unpack[MatchOptions],
) -> Comparison:
    """Loads a model and decides whether two prints show the same finger.

    Args:
        first: The path of an image, a Pillow image, an array or a `Fingerprint`.
        second: The print to compare it with.
        model: A model, as for `load`.
        far: The share of impostor pairs that may match. The default is 0.001.

    Returns:
        The score, the threshold and the decision. The result is true only for a match.
    """
    return load(model).compare(first, second, far=far, **options)
