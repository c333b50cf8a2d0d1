"""Image files to embeddings."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from fpvit.canvas.arrays import Parts, parts_of
from fpvit.canvas.sources import Source, Tally, canvases, find_sources
from fpvit.inference.scoring import Encoded, encode
from fpvit.models.bundle import Model, load_model
from fpvit.models.calibration import EMBEDDING, MINUTIAE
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
    """Embeds images and folders of images with a bundle, a workdir or the default model."""
    sources = find_sources(paths, ppi, minutiae, minutiae_format)
    encoded, failed = encode_sources(load_model(model), sources, EMBEDDING, workers)
    assert encoded.embeddings is not None
    kept = [source for source in sources if source.name not in failed]
    return Embeddings(encoded.embeddings, [s.name for s in kept], [s.path for s in kept], failed)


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


def encode_sources(
    model: Model, sources: Sequence[Source], mode: str, workers: int | None
) -> tuple[Encoded, dict[str, str]]:
    """The usable prints in order, and why each of the others failed."""
    tally = Tally()
    warn_of_other_minutiae(model, {source.minutiae_from for source in sources}, mode)

    def usable() -> Iterator[Parts]:
        outcomes = canvases(sources, model.canvas, workers)
        for outcome in progress("embed", len(sources), "print", outcomes):
            tally.add(outcome)
            if outcome.product:
                yield parts_of(outcome.product)
        tally.report()

    return encode(model, usable(), len(sources), mode), tally.failed
