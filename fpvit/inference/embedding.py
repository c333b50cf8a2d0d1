"""Image files to embeddings."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from fpvit.canvas.sources import BUILT_IN, Source, Tally, canvases, find_sources
from fpvit.inference.forward import embed_canvases
from fpvit.models.bundle import Model, load_model
from fpvit.parallel.mesh import make_mesh
from fpvit.storage import StrPath, atomic, local_path
from fpvit.terminal import progress

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Embeddings:
    embeddings: Float[np.ndarray, "prints width"]  # Unit vectors: a dot product is a score.
    names: list[str]
    paths: list[str]
    failed: dict[str, str]  # Name -> reason, for the images that have no row.

    def save(self, path: StrPath) -> None:
        """Writes an .npz file of plain arrays, which loads without pickle."""
        with atomic(local_path(path)) as scratch, scratch.open("wb") as file:
            np.savez(
                file,
                format_version=1,
                embeddings=self.embeddings,
                paths=np.array(self.paths, str),
                names=np.array(self.names, str),
                failed=np.array(list(self.failed.items()), str).reshape(-1, 2),
            )


def embed(
    paths: StrPath | Iterable[StrPath],
    model: StrPath | None = None,
    *,
    ppi: float | None = None,
    minutiae: StrPath | None = None,
    minutiae_format: str | None = None,
    workers: int | None = None,
) -> Embeddings:
    """Embeds images and folders of images with a bundle or a training workdir."""
    sources = find_sources(paths, ppi, minutiae, minutiae_format)
    return embed_sources(load_model(model), sources, workers)


def warn_of_other_minutiae(model: Model, origins: Iterable[str]) -> None:
    """Extractors differ, and a model learns the habits of the one that it was trained with."""
    trained = model.training.get("minutiae_from")
    given = ", ".join(sorted(origins))
    if trained and model.network.config.use_map and (BUILT_IN in trained) != (BUILT_IN in given):
        _log.warning(
            "The model was trained on other minutiae (%s) than these (%s).", trained, given
        )


def embed_sources(model: Model, sources: Sequence[Source], workers: int | None) -> Embeddings:
    tally = Tally()
    warn_of_other_minutiae(model, {source.minutiae_from for source in sources})

    def usable() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        outcomes = canvases(sources, model.canvas, workers)
        for outcome in progress("embed", len(sources), "print", outcomes):
            tally.add(outcome)
            if canvas := outcome.product:
                yield canvas.image, canvas.map

    embeddings = embed_canvases(model.network, usable(), len(sources), make_mesh())
    tally.report()
    kept = [source for source in sources if source.name not in tally.failed]
    return Embeddings(embeddings, [s.name for s in kept], [s.path for s in kept], tally.failed)
