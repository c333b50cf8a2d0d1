"""A loaded model, and the functions that load one for a single call."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from fpvit.canvas.inputs import (
    OnePrint,
    Prints,
    distinct,
    each_source,
    is_one_print,
    listed_if_held,
    one_source,
)
from fpvit.canvas.settings import CanvasSettings
from fpvit.canvas.sources import Tally
from fpvit.errors import InputError
from fpvit.inference.comparison import Comparison, Scores, compare_sources, score_sources
from fpvit.inference.embedding import Embeddings, embed_sources
from fpvit.inference.forward import placed
from fpvit.inference.scoring import scoring_mode
from fpvit.inference.sharing import joined_lists, joined_tally, own_sources, require_same_model
from fpvit.models.bundle import Model, load_model
from fpvit.models.summary import describe_model
from fpvit.parallel.hosts import joined_rows
from fpvit.parallel.mesh import local_mesh
from fpvit.storage import StrPath


@dataclass(frozen=True)
class Embedded:
    name: str
    embedding: Float[np.ndarray, " width"] | None
    failure: str | None  # Why there is no embedding.


class Embedder:
    """A model on this machine's devices, from `fpvit.load`.

    Prints are paths of images and folders, Pillow images, arrays and `Fingerprint`s: one, or any
    iterable of them. `ppi` overrules an image's header. `minutiae` is a folder of files in
    `minutiae_format`, named as the prints are, which take the place of the built-in extractor.
    """

    def __init__(self, model: Model, workers: int | None = None) -> None:
        self._model = replace(model, network=placed(model.network, local_mesh()))
        self._workers = workers

    @property
    def width(self) -> int:
        return self._model.network.width

    @property
    def canvas(self) -> CanvasSettings:
        return self._model.canvas

    @property
    def thresholds(self) -> dict[str, dict[str, float]]:
        """Way of scoring -> false-accept rate, as in "0.001" -> the lowest score of a match."""
        return copy.deepcopy(self._model.calibration.thresholds)

    def __repr__(self) -> str:
        return describe_model(self._model)

    def __call__(
        self,
        prints: Prints,
        *,
        ppi: float | None = None,
        minutiae: StrPath | None = None,
        minutiae_format: str | None = None,
    ) -> np.ndarray:
        """A unit vector for one print, or a row for each of many. An unusable print is an error."""
        sources = listed_if_held(each_source(prints, ppi, minutiae, minutiae_format), prints)

        def vectors() -> Iterator[np.ndarray]:
            tally = Tally()
            for source, outcome, vector in embed_sources(self._model, sources, self._workers):
                if vector is None:
                    raise InputError(f"{source}: {outcome.failure}")
                tally.add(outcome)
                yield vector
            tally.report_notices()

        rows = self._rows(vectors())
        return rows[0] if is_one_print(prints) else rows

    def embed(
        self,
        prints: Prints,
        *,
        ppi: float | None = None,
        minutiae: StrPath | None = None,
        minutiae_format: str | None = None,
        distributed: bool = False,
    ) -> Embeddings:
        """The vectors of the usable prints with their names, and why each of the others failed.

        If `distributed`, every host gives the same prints, reads its share, and gets all vectors.
        """
        sources = distinct(each_source(prints, ppi, minutiae, minutiae_format))
        listed, tally = listed_if_held(sources, prints), Tally()
        if distributed:
            require_same_model(self._model)
            listed = own_sources(list(listed))
        names, paths = [], []

        def vectors() -> Iterator[np.ndarray]:
            for source, outcome, vector in embed_sources(self._model, listed, self._workers):
                tally.add(outcome)
                if vector is not None:
                    names.append(source.name)
                    paths.append(source.path)
                    yield vector

        rows = self._rows(vectors())
        if distributed:
            rows, tally = joined_rows(rows), joined_tally(tally)
            names, paths = joined_lists(names), joined_lists(paths)
        tally.report()
        return Embeddings(rows, names, paths, tally.failed)

    def stream(
        self,
        prints: Prints,
        *,
        ppi: float | None = None,
        minutiae: StrPath | None = None,
        minutiae_format: str | None = None,
    ) -> Iterator[Embedded]:
        """One result for each print, in order, in memory that does not grow with their number."""
        sources, tally = each_source(prints, ppi, minutiae, minutiae_format), Tally()
        for source, outcome, vector in embed_sources(self._model, sources, self._workers):
            if vector is not None:
                tally.add(outcome)
            yield Embedded(source.name, vector, outcome.failure or None)
        tally.report_notices()

    def compare(
        self,
        first: OnePrint,
        second: OnePrint,
        *,
        rerank: bool = False,
        minutiae_only: bool = False,
        far: float | None = None,
        ppi: float | None = None,
        minutiae: StrPath | None = None,
        minutiae_format: str | None = None,
    ) -> Comparison:
        """Decides whether two prints show one finger, at a false-accept rate of 0.001 or `far`."""
        mode, options = scoring_mode(rerank, minutiae_only), (ppi, minutiae, minutiae_format)
        pair = one_source(first, "first", *options), one_source(second, "second", *options)
        return compare_sources(self._model, *pair, mode, far)

    def score(
        self,
        prints: Prints,
        *,
        rerank: bool = False,
        minutiae_only: bool = False,
        ppi: float | None = None,
        minutiae: StrPath | None = None,
        minutiae_format: str | None = None,
    ) -> Scores:
        """Scores every pair."""
        mode = scoring_mode(rerank, minutiae_only)
        sources = distinct(each_source(prints, ppi, minutiae, minutiae_format))
        return score_sources(self._model, listed_if_held(sources, prints), mode, self._workers)

    def _rows(self, vectors: Iterator[np.ndarray]) -> Float[np.ndarray, "prints width"]:
        return np.fromiter(vectors, np.dtype((np.float32, (self.width,))))


def load(model: StrPath | None = None, *, workers: int | None = None) -> Embedder:
    """Opens a bundle, a training workdir, or the default model. `workers` extract minutiae."""
    return Embedder(load_model(model), workers)


def embed(
    prints: Prints,
    model: StrPath | None = None,
    *,
    ppi: float | None = None,
    minutiae: StrPath | None = None,
    minutiae_format: str | None = None,
    workers: int | None = None,
    distributed: bool = False,
) -> Embeddings:
    """`Embedder.embed`, with a model that is loaded for this call."""
    embedder = load(model, workers=workers)
    return embedder.embed(
        prints, ppi=ppi, minutiae=minutiae, minutiae_format=minutiae_format, distributed=distributed
    )


def score(
    prints: Prints,
    model: StrPath | None = None,
    *,
    rerank: bool = False,
    minutiae_only: bool = False,
    ppi: float | None = None,
    minutiae: StrPath | None = None,
    minutiae_format: str | None = None,
    workers: int | None = None,
) -> Scores:
    """`Embedder.score`, with a model that is loaded for this call."""
    return load(model, workers=workers).score(
        prints,
        rerank=rerank,
        minutiae_only=minutiae_only,
        ppi=ppi,
        minutiae=minutiae,
        minutiae_format=minutiae_format,
    )


def compare(
    first: OnePrint,
    second: OnePrint,
    model: StrPath | None = None,
    *,
    rerank: bool = False,
    minutiae_only: bool = False,
    far: float | None = None,
    ppi: float | None = None,
    minutiae: StrPath | None = None,
    minutiae_format: str | None = None,
) -> Comparison:
    """`Embedder.compare`, with a model that is loaded for this call."""
    return load(model).compare(
        first,
        second,
        rerank=rerank,
        minutiae_only=minutiae_only,
        far=far,
        ppi=ppi,
        minutiae=minutiae,
        minutiae_format=minutiae_format,
    )
