"""Takes templates to scores, by the one route that every command uses.

There are four ways to score a pair: by the cosine of the embeddings, by their codes of sign bits,
by the local minutiae matcher, or by a weighted mean of the cosine and that matcher's score, which
is called re-ranking.
"""

import sys
from typing import Annotated, TypedDict

import numpy as np
from jaxtyping import Float

from fpvit.errors import InputError
from fpvit.inference.template_set import TemplateSet, require_one_model
from fpvit.matching.codes import score_codes, to_codes
from fpvit.matching.compiled_local import match_compiled
from fpvit.matching.local_inputs import LocalFeatures
from fpvit.matching.on_host import match_on_host
from fpvit.models.calibration import CODES, EMBEDDING, MINUTIAE, RERANK, Calibration
from fpvit.native.library import has_kernels
from fpvit.parallel.forks import require_no_fork
from fpvit.parallel.presence import has_accelerator

MAX_PRINTS = 10_000  # The whole matrix of this many prints, 50 million pairs, fits in memory.
# The C kernel scores this many pairs sooner than an accelerator has compiled its programs.
_COMPILED_PAIRS = 100_000
# Without that kernel, NumPy takes about three times as long for a pair as JAX does, but has
# nothing to compile. It gets at most this many pairs, and more if JAX would have to be imported.
_HOST_PAIRS, _HOST_PAIRS_WITHOUT_JAX = 64, 100 * 101 // 2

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


def best_scoring(calibration: Calibration) -> str:
    """Returns the most accurate way of scoring for which a model can give a decision."""
    return RERANK if calibration.thresholds.get(RERANK) else EMBEDDING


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


def match(
    probes: TemplateSet,
    gallery: TemplateSet | None = None,
    *,
    scoring: str,
    calibration: Calibration,
) -> Matrix:
    """Scores each probe against each print of a gallery.

    Args:
        probes: The templates of the rows.
        gallery: The templates of the columns. With None, the probes are scored against each other,
            and the matrix is symmetric.
        scoring: `EMBEDDING`, `CODES`, `RERANK` or `MINUTIAE`.
        calibration: The model's calibration, which weights the two parts of a re-ranked score.

    Returns:
        The scores, where higher means more alike. A print that failed scores minus infinity.
    """
    columns = gallery or probes
    require_one_model(probes.model, columns.model)
    if scoring == EMBEDDING:
        scores = _cosines(probes, columns)
    elif scoring == CODES:
        scores = _code_scores(probes, columns)
    elif scoring == MINUTIAE:
        scores = _local_scores(probes, gallery)
    else:
        local = _local_scores(probes, gallery)
        scores = reranked(_cosines(probes, columns), local, calibration.cosine_share)
    if probes.usable.all() and columns.usable.all():
        return scores
    whole = np.full((len(probes.names), len(columns.names)), -np.inf, np.float32)
    whole[np.ix_(probes.usable, columns.usable)] = scores
    return whole


def reranked(cosines: np.ndarray, local: np.ndarray, cosine_share: float) -> np.ndarray:
    """Returns the weighted mean of the cosines and the local matcher's scores."""
    return cosine_share * cosines + (1 - cosine_share) * local


def require_few_enough(count: int) -> None:
    """Refuses more prints than a whole matrix of scores has room for."""
    if count > MAX_PRINTS:
        raise InputError(
            f"There are {count:,} prints, and this scores every pair of at most {MAX_PRINTS:,}. "
            "Give fewer; 'fpvit embed' and plain 'fpvit evaluate' take any number."
        )


def warm_up_local_matcher(example: LocalFeatures) -> None:
    """Compiles any programs that re-ranking one probe like `example` would need."""
    if not has_kernels():
        from fpvit.matching.local_features import compile_for_one_probe
        from fpvit.parallel.mesh import local_mesh

        compile_for_one_probe(example, local_mesh())


def _cosines(probes: TemplateSet, gallery: TemplateSet) -> Matrix:
    assert probes.embeddings is not None and gallery.embeddings is not None
    # JAX would compile a program for each new number of prints, which takes longer than this.
    return probes.embeddings @ gallery.embeddings.T


def _code_scores(probes: TemplateSet, gallery: TemplateSet) -> Matrix:
    assert probes.embeddings is not None and gallery.embeddings is not None
    width = probes.embeddings.shape[1]
    return score_codes(to_codes(probes.embeddings), to_codes(gallery.embeddings), width)


def _local_scores(probes: TemplateSet, gallery: TemplateSet | None) -> Matrix:
    assert probes.local is not None and (gallery is None or gallery.local is not None)
    return local_scores(probes.local, gallery.local if gallery else None, probes.on_all_hosts)


def local_scores(
    rows: LocalFeatures, columns: LocalFeatures | None, on_all_hosts: bool = False
) -> Matrix:
    """Runs the local matcher by the quickest route. With None, rows are scored among themselves."""
    pairs = len(rows) * (len(rows) + 1) // 2 if columns is None else len(rows) * len(columns)
    # Hosts must all take one route, and some of them may lack the kernels.
    is_for_jax = (on_all_hosts and _has_other_hosts()) or (
        pairs > _COMPILED_PAIRS and has_accelerator()
    )
    if has_kernels() and not is_for_jax:
        return match_compiled(rows, columns)
    if pairs <= (_HOST_PAIRS if "jax" in sys.modules else _HOST_PAIRS_WITHOUT_JAX):
        return match_on_host(rows, columns)
    from fpvit.matching import local_features
    from fpvit.parallel.mesh import local_mesh, make_mesh

    require_no_fork()
    mesh = make_mesh() if on_all_hosts else local_mesh()
    if columns is None:
        return local_features.match_all(rows, mesh)
    return local_features.match(rows, columns, mesh)


def _has_other_hosts() -> bool:
    from fpvit.parallel import hosts

    return hosts.count() > 1
