"""Gathers templates into arrays and scores them, by the one route that every command uses."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, TypedDict

import numpy as np
from jaxtyping import Bool, Float

from fpvit.base.errors import InputError
from fpvit.base.machine import has_accelerator
from fpvit.base.native.library import has_kernels
from fpvit.base.workers import require_no_fork
from fpvit.front_ends.sources import Outcome, OutcomeCounts
from fpvit.inference.model_files import (
    CODES,
    EMBEDDING,
    MINUTIAE,
    RERANK,
    WITH_LOCAL_MATCHER,
    Calibration,
    ModelIdentity,
)
from fpvit.inference.template import NO_MODEL, Template
from fpvit.matching.codes import score_codes, to_codes
from fpvit.matching.features import LocalFeatures, estimated_features, used_minutiae
from fpvit.matching.local_on_cpu import match_compiled, match_on_host
from fpvit.prints.canvas import Canvas
from fpvit.prints.minutiae import UNKNOWN, Minutiae

# Gathers the templates of many prints into arrays, on one host or from all of them.


@dataclass(frozen=True)
class TemplateSet:
    """This set holds the templates of many prints, as arrays with a row for each usable print.

    A print that failed has no row. It keeps its place in `names` and `usable`, since every error
    rate must count it. The part that the way of scoring does not need is None.
    """

    model: ModelIdentity
    embeddings: Float[np.ndarray, "usable width"] | None
    local: LocalFeatures | None
    names: list[str]
    usable: Bool[np.ndarray, " prints"]
    # This holds the reason for each print that failed, by name.
    failed: dict[str, str] = field(default_factory=dict)
    # This holds the quality of each usable print, or None where that is not known.
    quality: list[float | None] = field(default_factory=list)
    # If this is set, every host holds this same set, and they match it together.
    on_all_hosts: bool = False

    def all_embeddings(self) -> Float[np.ndarray, "prints width"]:
        """Returns an embedding for every print, with a row of NaN for a print that failed."""
        assert self.embeddings is not None
        if self.usable.all():
            return self.embeddings
        rows = np.full((len(self.names), self.model.width), np.nan, np.float32)
        rows[self.usable] = self.embeddings
        return rows

    def of_usable(self, values: Iterable[str]) -> list[str]:
        """Takes one value for each print, and keeps those of the prints that have a row."""
        return [value for value, usable in zip(values, self.usable, strict=True) if usable]


def stacked(templates: Iterable[Template], model: ModelIdentity, scoring: str) -> TemplateSet:
    """Puts a stream of templates of one model into arrays, keeping only what `scoring` needs.

    With `NO_MODEL`, only the minutiae of each template are used, whichever model made it.
    """
    names: list[str] = []
    quality: list[float | None] = []
    kept: list[Template] = []

    def embeddings() -> Iterator[np.ndarray | None]:
        for template in templates:
            if model != NO_MODEL:
                require_one_model(model, template.model)
            names.append(template.name)
            quality.append(template.quality)
            if scoring in WITH_LOCAL_MATCHER:
                kept.append(template)
            if scoring != MINUTIAE:
                yield template.embedding

    rows = np.fromiter(embeddings(), np.dtype((np.float32, (max(model.width, 1),))))
    local = None
    if kept and model == NO_MODEL:
        local = estimated_features(map(_minutiae_of, kept))
    elif kept:
        local = LocalFeatures.of([template.local for template in kept], model.canvas)
    vectors, usable = None if scoring == MINUTIAE else rows, np.ones(len(names), bool)
    return TemplateSet(model, vectors, local, names, usable, quality=quality)


def collect(
    outcomes: Iterable[Outcome[Template]],
    model: ModelIdentity,
    scoring: str,
    *,
    shared: bool = False,
    warn: bool = True,
) -> TemplateSet:
    """Gathers what `extract` gives. It is an error if no print is usable.

    If `shared`, the outcomes are this host's share of the prints, and every host gets the whole
    set. With `warn`, each failure and notice is logged.
    """
    counts, names = OutcomeCounts(), []

    def templates() -> Iterator[Template]:
        for outcome in outcomes:
            counts.add(outcome)
            names.append(outcome.name)
            if outcome.product:
                yield outcome.product

    found = stacked(templates(), model, scoring)
    if shared:
        found, counts, names = _joined(found, counts, names)
    counts.require_some()
    if warn:
        counts.report_failures()
    usable = np.array([name not in counts.failed for name in names])
    return replace(found, names=names, usable=usable, failed=counts.failed, on_all_hosts=shared)


def require_one_model(first: ModelIdentity, second: ModelIdentity) -> None:
    """Refuses templates of two models, whose scores would mean nothing."""
    if first != second:
        raise InputError(
            f"Templates of the models {first} and {second} cannot be compared. Make them all with "
            "one model."
        )


def _minutiae_of(template: Template) -> Minutiae:
    """Returns the minutiae of a template in pixels at 500 ppi."""
    if template.model == NO_MODEL:
        return Minutiae.from_array(template.local.minutiae)
    canvas = template.model.canvas
    rows = np.insert(used_minutiae(template.local, canvas), 3, UNKNOWN, axis=1)
    return Minutiae.from_array(rows).scaled(1 / canvas.scale, 1 / canvas.scale)


def _joined(
    own: TemplateSet, counts: OutcomeCounts, names: list[str]
) -> tuple[TemplateSet, OutcomeCounts, list[str]]:
    # These modules import JAX, which matching on one host can do without.
    from fpvit.base import hosts
    from fpvit.inference.sharing import joined_canvases, joined_counts, joined_lists

    canvases = joined_canvases(own.local.canvases if own.local else Canvas())
    whole = replace(
        own,
        embeddings=None if own.embeddings is None else hosts.joined_rows(own.embeddings),
        local=LocalFeatures(canvases, own.model.canvas.scale) if canvases else None,
        quality=joined_lists(own.quality),
    )
    return whole, joined_counts(counts), joined_lists(names)


# Takes templates to scores, by the one route that every command uses.
#
# There are four ways to score a pair: by the cosine of the embeddings, by their codes of sign bits,
# by the local minutiae matcher, or by a weighted mean of the cosine and that matcher's score, which
# is called re-ranking.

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
        from fpvit.base.mesh import local_mesh
        from fpvit.matching.local_on_devices import compile_for_one_probe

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
    from fpvit.base.mesh import local_mesh, make_mesh
    from fpvit.matching import local_on_devices

    require_no_fork()
    mesh = make_mesh() if on_all_hosts else local_mesh()
    if columns is None:
        return local_on_devices.match_all(rows, mesh)
    return local_on_devices.match(rows, columns, mesh)


def _has_other_hosts() -> bool:
    from fpvit.base import hosts

    return hosts.count() > 1
