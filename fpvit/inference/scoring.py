"""Scores pairs of prints by their embeddings, by the local matcher, or by both."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from fpvit.canvas.arrays import Parts
from fpvit.errors import InputError
from fpvit.inference.forward import embed_canvases
from fpvit.inference.sharing import joined_arrays
from fpvit.matching import templates
from fpvit.matching.scores import cosine_scores
from fpvit.matching.templates import Templates
from fpvit.models.bundle import Model
from fpvit.models.calibration import EMBEDDING, MINUTIAE, RERANK
from fpvit.parallel import hosts
from fpvit.parallel.mesh import local_mesh, make_mesh

MAX_PRINTS = 10_000  # For a whole matrix in memory: 50 million pairs.

Matrix = Float[np.ndarray, "prints prints"]


def scoring_mode(rerank: bool, minutiae_only: bool) -> str:
    if rerank and minutiae_only:
        raise InputError("Choose --rerank or --minutiae-only, not both.")
    return RERANK if rerank else MINUTIAE if minutiae_only else EMBEDDING


def require_few_enough(count: int) -> None:
    if count > MAX_PRINTS:
        raise InputError(
            f"There are {count:,} prints, and this scores every pair of at most {MAX_PRINTS:,}. "
            "Give fewer; 'fpvit embed' and plain 'fpvit evaluate' take any number."
        )


def cosine_matrix(rows: Float[np.ndarray, "prints width"]) -> Matrix:
    """A row of NaN is a print that failed."""
    return np.nan_to_num(np.asarray(cosine_scores(rows, rows)), nan=-np.inf)


def reranked(cosines: np.ndarray, local: np.ndarray, cosine_share: float) -> np.ndarray:
    return cosine_share * cosines + (1 - cosine_share) * local


@dataclass(frozen=True)
class Encoded:
    """Prints as a way of scoring needs them. The part that it does not need is None."""

    embeddings: Float[np.ndarray, "prints width"] | None
    templates: Templates | None
    cosine_share: float
    on_all_hosts: bool = False  # Each holds all of it, and they match it together.

    def cosines(self) -> Matrix:
        return np.asarray(cosine_scores(self.embeddings, self.embeddings))

    def local_scores(self) -> Matrix:
        assert self.templates is not None
        return templates.match_all(
            self.templates, make_mesh() if self.on_all_hosts else local_mesh()
        )

    def scores(self) -> Matrix:
        if self.templates is None:
            return self.cosines()
        if self.embeddings is None:
            return self.local_scores()
        return reranked(self.cosines(), self.local_scores(), self.cosine_share)


def encode(model: Model, canvases: Iterable[Parts], mode: str, shared: bool = False) -> Encoded:
    """Holds none of the canvases' images. If `shared`, they are this host's share of the prints."""
    kept: list[Parts] = []

    def passing() -> Iterator[Parts]:
        for canvas in canvases:
            if mode != EMBEDDING:
                kept.append({name: canvas[name] for name in templates.READS})
            yield canvas

    embeddings = None
    if mode == MINUTIAE:
        for _ in passing():
            pass
    else:
        embeddings = embed_canvases(model.network, passing(), local_mesh())
    arrays = Templates.of(kept, model.canvas).arrays if kept else {}
    if shared:
        embeddings = None if embeddings is None else hosts.joined_rows(embeddings)
        arrays = joined_arrays(arrays)
    made = Templates(arrays, model.canvas.scale) if arrays else None
    return Encoded(embeddings, made, model.calibration.cosine_share, shared)


def with_failed_rows(
    embeddings: np.ndarray, names: Sequence[str], failed: Container[str]
) -> tuple[np.ndarray, list[int]]:
    """Adds a row of NaN for each of the names that failed, and says where the others are."""
    usable = [index for index, name in enumerate(names) if name not in failed]
    if len(usable) == len(names):
        return embeddings, usable
    rows = np.full((len(names), embeddings.shape[1]), np.nan, np.float32)
    rows[usable] = embeddings
    return rows, usable


def with_failures(scores: Matrix, names: Sequence[str], failed: Iterable[str]) -> Matrix:
    """Adds a row and a column of minus infinity for each of the names that failed."""
    usable = ~np.isin(names, list(failed))
    if usable.all():
        return scores
    whole = np.full((len(names), len(names)), -np.inf, np.float32)
    whole[np.ix_(usable, usable)] = scores
    return whole
