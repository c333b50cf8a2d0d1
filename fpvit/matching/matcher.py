"""Defines the matcher, which is a way of scoring pairs of prints together with its calibration.

There are four ways. `EMBEDDING` is the cosine of the embeddings. `CODES` keeps only their signs,
and is 1 - 2 x the Hamming distance / the number of bits. `MINUTIAE` is the score of the local
matcher. `RERANK` is a weighted mean of the cosine and that score. On a CPU, none needs JAX.
"""

import sys
from dataclasses import dataclass, field
from typing import Annotated, Any, TypedDict

import numpy as np
from jaxtyping import Float, UInt8

from fpvit.base.errors import InputError
from fpvit.base.machine import has_accelerator
from fpvit.base.native.library import has_kernels
from fpvit.base.workers import require_no_fork
from fpvit.matching.features import LocalFeatures
from fpvit.matching.local_on_cpu import match_compiled, match_in_numpy

EMBEDDING, CODES, RERANK, MINUTIAE = "embedding", "codes", "rerank", "minutiae"
WITH_LOCAL_MATCHER = (RERANK, MINUTIAE)

_MOST_BITS = 1024
_UNIT_TOLERANCE = 1e-3
# The C kernel scores this many pairs sooner than an accelerator has compiled its programs.
_COMPILED_PAIRS = 100_000
# Without that kernel, NumPy takes about three times as long for a pair as JAX does, but has
# nothing to compile. It gets at most this many pairs, and more if JAX would have to be imported.
_NUMPY_PAIRS, _NUMPY_PAIRS_WITHOUT_JAX = 64, 100 * 101 // 2

Matrix = Float[np.ndarray, "probes gallery"]


class ScoringOptions(TypedDict, total=False):
    """These keywords choose a way of scoring."""

    rerank: Annotated[
        bool | None,
        "Whether to add the local minutiae matcher, which is slower and better. By default, only "
        "a decision does, and only if the model has thresholds for that.",
    ]
    minutiae_only: Annotated[bool, "Whether to use that matcher alone, without the embedding."]
    bits: Annotated[bool, "Whether to score the codes, which keep one bit of each value."]


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A calibration holds the settings that `fpvit calibrate` measures on labelled prints."""

    # This is the weight of the cosine in a re-ranked score. Until it is measured it is small, so
    # that a weak model cannot spoil the local matcher's score.
    cosine_share: float = 0.1
    # For each way of scoring and each false-accept rate, such as "0.001", this holds the lowest
    # score that is a match.
    thresholds: dict[str, dict[str, float]] = field(default_factory=dict)
    # This describes the prints on which the thresholds were set.
    source: dict[str, Any] = field(default_factory=dict)
    matcher: int = 1  # The thresholds hold for this version of the local matcher.

    @property
    def best_scoring(self) -> str:
        """The most accurate way of scoring for which there can be a decision."""
        return RERANK if self.thresholds.get(RERANK) else EMBEDDING


@dataclass(frozen=True)
class Features:
    """Features are what a matcher reads of some prints. A part that it does not need is None."""

    embeddings: Float[np.ndarray, "prints width"] | None
    local: LocalFeatures | None
    # If this is set, every host holds these same prints, and they match them together.
    on_all_hosts: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class Matcher:
    """A matcher scores prints in one of the four ways, and has the thresholds for those scores."""

    scoring: str
    calibration: Calibration

    @property
    def thresholds(self) -> dict[str, float]:
        """The lowest score that is a match, by false-accept rate."""
        return self.calibration.thresholds.get(self.scoring, {})

    def scores(self, probes: Features, gallery: Features | None = None) -> Matrix:
        """Scores each probe against each print of a gallery, or with None against each other."""
        if self.scoring not in WITH_LOCAL_MATCHER:
            return self._cosines(probes, gallery or probes)
        assert probes.local is not None and (gallery is None or gallery.local is not None)
        local = local_scores(probes.local, gallery.local if gallery else None, probes.on_all_hosts)
        if self.scoring == MINUTIAE:
            return local
        cosines = self._cosines(probes, gallery or probes)
        return reranked(cosines, local, self.calibration.cosine_share)

    def _cosines(self, probes: Features, gallery: Features) -> Matrix:
        rows, columns = probes.embeddings, gallery.embeddings
        assert rows is not None and columns is not None
        if self.scoring != CODES:
            # JAX would compile a program for each new number of prints, which takes longer.
            return rows @ columns.T
        require_codes(width := rows.shape[1])
        # Sums of ones are exact, so codes at the same distance tie.
        ours, theirs = (2 * (side > 0).astype(np.float32) - 1 for side in (rows, columns))
        return ours @ theirs.T / np.float32(width)


def scoring_of(options: ScoringOptions, usual: str = EMBEDDING) -> str:
    """Returns the way of scoring that the keywords choose, or `usual` if they choose none."""
    rerank, minutiae_only = options.get("rerank"), options.get("minutiae_only")
    if rerank and minutiae_only:
        raise InputError("Choose --rerank or --minutiae-only, not both.")
    if options.get("bits"):
        if rerank or minutiae_only:
            raise InputError("--bits scores the codes alone. Leave out the local matcher's flag.")
        return CODES
    if minutiae_only:
        return MINUTIAE
    if rerank is None:
        return usual
    return RERANK if rerank else EMBEDDING


def reranked(cosines: Any, local: Any, cosine_share: float) -> Any:
    """Returns the weighted mean of the cosines and the local matcher's scores."""
    return cosine_share * cosines + (1 - cosine_share) * local


def local_scores(
    rows: LocalFeatures,
    columns: LocalFeatures | None,
    on_all_hosts: bool = False,
    *,
    job_pairs: int = 0,
) -> Matrix:
    """Runs the local matcher by the quickest route. With None, rows are scored among themselves.

    If this call is one of many, `job_pairs` counts the pairs of them all, which decides the route.
    """
    pairs = len(rows) * (len(rows) + 1) // 2 if columns is None else len(rows) * len(columns)
    pairs = max(pairs, job_pairs)
    is_for_jax = pairs > _COMPILED_PAIRS and has_accelerator()
    if on_all_hosts:
        from fpvit.base import hosts

        # Hosts must all take one route, and some of them may lack the kernels.
        is_for_jax = is_for_jax or hosts.count() > 1
    if has_kernels() and not is_for_jax:
        return match_compiled(rows, columns)
    if pairs <= (_NUMPY_PAIRS if "jax" in sys.modules else _NUMPY_PAIRS_WITHOUT_JAX):
        return match_in_numpy(rows, columns)
    from fpvit.base.mesh import local_mesh, make_mesh
    from fpvit.matching import local_on_devices

    require_no_fork()
    mesh = make_mesh() if on_all_hosts else local_mesh()
    if columns is None:
        return local_on_devices.match_all(rows, mesh)
    return local_on_devices.match(rows, columns, mesh)


def warm_up_local_matcher(example: LocalFeatures) -> None:
    """Compiles any programs that re-ranking one probe like `example` would need."""
    if not has_kernels():
        from fpvit.base.mesh import local_mesh
        from fpvit.matching.local_on_devices import compile_for_one_probe

        compile_for_one_probe(example, local_mesh())


def to_codes(embeddings: Float[np.ndarray, "... width"]) -> UInt8[np.ndarray, "... bytes"]:
    """Packs the signs of embeddings, with the first value in the highest bit of the first byte."""
    require_codes(embeddings.shape[-1])
    return np.packbits(embeddings > 0, axis=-1)


def has_codes(width: int) -> bool:
    """Tells whether the signs of an embedding of this width fit into a code."""
    return width <= _MOST_BITS


def require_codes(width: int) -> None:
    """Refuses a model whose embedding has too many values for a code."""
    if not has_codes(width):
        raise InputError(
            f"A code holds {_MOST_BITS:,} bits, one for each value of the embedding, and this "
            f"model's embedding has {width:,} values. Leave out --bits."
        )


def require_unit(lengths: np.ndarray) -> None:
    """Refuses embeddings from elsewhere whose lengths are not 1, or are NaN."""
    if not (np.abs(lengths - 1) <= _UNIT_TOLERANCE).all():
        raise InputError("Embeddings must be unit vectors. Divide each by its length.")
