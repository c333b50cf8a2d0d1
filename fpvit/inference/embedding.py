"""Sources to embeddings, as a stream."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from fpvit.canvas.arrays import Parts, parts_of
from fpvit.canvas.drawing import Canvas
from fpvit.canvas.sources import Outcome, Source, Tally, canvases
from fpvit.inference.forward import embed_each
from fpvit.inference.scoring import Encoded, encode
from fpvit.inference.sharing import joined_tally
from fpvit.models.bundle import Model
from fpvit.models.calibration import EMBEDDING, MINUTIAE
from fpvit.parallel.mesh import local_mesh
from fpvit.storage import StrPath, any_path, atomic
from fpvit.terminal import progress

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Embeddings:
    embeddings: Float[np.ndarray, "prints width"]  # Unit vectors: a dot product is a score.
    names: list[str]
    paths: list[str]  # Empty text for an image in memory.
    failed: dict[str, str]  # Name -> reason, for the images that have no row.

    def save(self, path: StrPath) -> None:
        """Writes an .npz file of plain arrays, which loads without pickle."""
        with atomic(any_path(path)) as scratch, scratch.open("wb") as file:
            np.savez(
                file,
                format_version=1,
                embeddings=self.embeddings,
                paths=np.array(self.paths, str),
                names=np.array(self.names, str),
                failed=np.array(list(self.failed.items()), str).reshape(-1, 2),
            )


def warn_of_other_minutiae(model: Model, origins: Iterable[str], mode: str) -> None:
    """Extractors differ, and a model learns the habits of the one that it was trained with."""
    trained, given = model.training.get("minutiae_from", []), sorted(origins)
    matters = trained and model.network.uses_minutiae and mode != MINUTIAE
    if matters and not set(given) <= set(trained):
        _log.warning(
            "The model was trained on other minutiae (%s) than these (%s).",
            ", ".join(trained),
            ", ".join(given),
        )


def embed_sources(
    model: Model, sources: Iterable[Source], workers: int | None, label: str = "embed"
) -> Iterator[tuple[Source, Outcome[Canvas], np.ndarray | None]]:
    """Each source in order, with no vector where it failed. It reads about a batch ahead."""
    done, ahead = itertools.tee(_outcomes(model, sources, EMBEDDING, workers, label))
    parts = (parts_of(outcome.product) if outcome.product else None for _, outcome in ahead)
    vectors = embed_each(model.network, parts, local_mesh())
    for (source, outcome), vector in zip(done, vectors, strict=True):
        yield source, outcome, vector


def encode_sources(
    model: Model, sources: Iterable[Source], mode: str, workers: int | None, shared: bool = False
) -> tuple[Encoded, dict[str, str]]:
    """The usable prints in order, and why each of the others failed. `shared` as in `encode`."""
    tally = Tally()

    def usable() -> Iterator[Parts]:
        for _, outcome in _outcomes(model, sources, mode, workers, "embed"):
            tally.add(outcome)
            if outcome.product:
                yield parts_of(outcome.product)

    encoded = encode(model, usable(), mode, shared)
    whole = joined_tally(tally) if shared else tally
    whole.report()
    return encoded, whole.failed


def _outcomes(
    model: Model, sources: Iterable[Source], mode: str, workers: int | None, label: str
) -> Iterator[tuple[Source, Outcome[Canvas]]]:
    count = len(sources) if isinstance(sources, Sized) else None
    done, ahead = itertools.tee(sources)
    outcomes = progress(label, count, "print", canvases(ahead, model.canvas, workers))
    origins = set()
    for outcome, source in zip(outcomes, done, strict=True):
        if source.minutiae_from not in origins:
            origins.add(source.minutiae_from)
            warn_of_other_minutiae(model, [source.minutiae_from], mode)
        yield source, outcome
