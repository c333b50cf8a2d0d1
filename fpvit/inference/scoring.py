"""Gathers templates into arrays, on one host or from all of them, and scores them.

Every command that scores prints does so through `TemplateSet.match`. On one host it needs no JAX.
"""

import csv
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from fpvit.base.arguments import checked
from fpvit.base.checksums import naming_damage
from fpvit.base.errors import InputError
from fpvit.base.storage import MayReplace, StrPath, any_path, atomic
from fpvit.front_ends.sources import NAMES_SHOWN, Outcome, OutcomeCounts, Source
from fpvit.inference.model_files import DOCUMENT, BaseModel, ModelIdentity
from fpvit.inference.template import NO_MODEL, Template
from fpvit.matching.features import LocalFeatures, estimated_features, used_minutiae
from fpvit.matching.matcher import MINUTIAE, WITH_LOCAL_MATCHER, Features, Matcher, Matrix
from fpvit.prints.canvas import Canvas
from fpvit.prints.minutiae import UNKNOWN, Minutiae

MAX_PRINTS = 10_000  # The whole matrix of this many prints, 50 million pairs, fits in memory.
_COLUMNS = ["probe", "gallery", "score"]
_ROUNDING = 0.002  # Two machines' scores for one pair differ by less.


@dataclass(frozen=True)
class TemplateSet(Features):
    """This set holds the templates of many prints, as arrays with a row for each usable print.

    A print that failed has no row. It keeps its place in `names` and `usable`, since every error
    rate must count it.
    """

    model: ModelIdentity
    names: list[str]
    usable: Bool[np.ndarray, " prints"]
    # This holds the quality of each usable print, or None where that is not known.
    quality: list[float | None]
    # This holds the reason for each print that failed, by name.
    failed: dict[str, str] = field(default_factory=dict)

    def match(self, matcher: Matcher, gallery: "TemplateSet | None" = None) -> Matrix:
        """Scores each print against each print of a gallery, or with None against each other.

        A higher score means more alike. A print that failed scores minus infinity.
        """
        columns = gallery or self
        require_one_model(self.model, columns.model)
        scores = matcher.scores(self, gallery)
        if self.usable.all() and columns.usable.all():
            return scores
        whole = np.full((len(self.names), len(columns.names)), -np.inf, np.float32)
        whole[np.ix_(self.usable, columns.usable)] = scores
        return whole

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


@dataclass(frozen=True)
class Scores:
    """This class holds the scores of every pair of some prints.

    Attributes:
        scores: A symmetric matrix. The row and column of a print that failed hold minus infinity.
        names: The name of each row.
        failed: The reason for each print that failed, by name.
    """

    scores: Float[np.ndarray, "prints prints"]
    names: list[str]
    failed: dict[str, str]

    @checked
    def save(self, path: StrPath, *, overwrite: bool = True) -> None:
        """Writes a CSV file with the columns probe, gallery and score, and a line for each pair.

        Args:
            path: The file to write.
            overwrite: Whether any file there may be replaced. If not, only one whose scores are all
                among these is.
        """
        rows = (
            (row, column, score)
            for row, scores in enumerate(self.scores)
            for column, score in enumerate(scores[row + 1 :].tolist(), start=row + 1)
        )
        write_listed_scores(any_path(path), self.names, rows, None if overwrite else self._includes)

    def _includes(self, file: Path) -> bool:
        rows = {as_cell(name): row for row, name in enumerate(self.names)}
        return all(
            {one, other} <= rows.keys()
            and abs(self.scores[rows[one], rows[other]] - score) < _ROUNDING
            for one, other, score in saved_scores(file)
        )


def saved_scores(file: Path) -> Iterator[tuple[str, str, float]]:
    """Yields the lines of a file that `Scores.save` wrote, but for the pairs that failed."""
    with naming_damage(file), file.open(encoding="utf-8", newline="") as text:
        try:
            lines = csv.reader(text)
            if next(lines, None) != _COLUMNS:
                raise InputError(f"{file} holds no scores.")
            yield from (
                (one, other, float(score)) for one, other, score in lines if score != "-inf"
            )
        except csv.Error as error:
            raise InputError(f"{file} holds no scores ({error}).") from error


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
    vectors, usable = None if scoring == MINUTIAE else rows, np.ones(len(names), bool)
    local = local_features(kept, model) if kept else None
    return TemplateSet(vectors, local, model, names, usable, quality)


def local_features(templates: Iterable[Template], model: ModelIdentity) -> LocalFeatures:
    """Returns what the local matcher needs of some templates. `model` is as for `stacked`."""
    if model == NO_MODEL:
        return estimated_features(map(_minutiae_of, templates))
    return LocalFeatures.of([template.local for template in templates], model.canvas)


def _minutiae_of(template: Template) -> Minutiae:
    """Returns the minutiae of a template in pixels at 500 ppi."""
    if template.model == NO_MODEL:
        return Minutiae.from_array(template.local.minutiae)
    canvas = template.model.canvas
    rows = np.insert(used_minutiae(template.local, canvas), 3, UNKNOWN, axis=1)
    return Minutiae.from_array(rows).scaled(1 / canvas.scale, 1 / canvas.scale)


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
        found, counts, names = _gather_sets(found), _gather_counts(counts), gather_lists(names)
    counts.require_some()
    if warn:
        counts.report_failures()
    usable = np.array([name not in counts.failed for name in names])
    return replace(found, names=names, usable=usable, failed=counts.failed, on_all_hosts=shared)


def common_model(templates: Iterable[Template], usual: ModelIdentity) -> ModelIdentity:
    """With one minutiae file among them, all the prints are scored as if they were such files."""
    return NO_MODEL if any(one.model == NO_MODEL for one in templates) else usual


def require_one_model(first: ModelIdentity, second: ModelIdentity) -> None:
    """Refuses templates of two models, whose scores would mean nothing."""
    if first != second:
        raise InputError(
            f"Templates of the models {first} and {second} cannot be compared. Name the model of "
            "the stored ones, with --model or in fpvit.load, or make them all with one model."
        )


def require_few_enough(count: int) -> None:
    """Refuses more prints than a whole matrix of scores has room for."""
    if count > MAX_PRINTS:
        raise InputError(
            f"There are {count:,} prints, and this scores every pair of at most {MAX_PRINTS:,}. "
            "Give fewer; 'fpvit embed' and plain 'fpvit evaluate' take any number."
        )


def write_listed_scores(
    path: Path,
    names: Sequence[str],
    rows: Iterable[tuple[int, int, float]],
    may_replace: MayReplace | None = None,
) -> None:
    """Writes a line for each row, which has two positions in `names` and their score.

    The digits are enough to give every float32 back.
    """
    shown = list(map(as_cell, names))
    with (
        atomic(path, may_replace=may_replace) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        # The csv module quotes a carriage return only if its lines end with one.
        ending = "\r\n" if any("\r" in name for name in shown) else "\n"
        writer = csv.writer(file, lineterminator=ending)
        writer.writerow(_COLUMNS)
        writer.writerows((shown[row], shown[column], f"{score:.9g}") for row, column, score in rows)


def as_cell(name: str) -> str:
    """Returns the text that stands for a name in a file, and that reads back as that name."""
    # A spreadsheet would take =, +, - or @ at the start for a formula. ./ names the same file.
    text = name if name[0].isalnum() else f"./{name}"
    # A reader drops the spaces at the end of a cell, and then one extension.
    return f"{text}.png" if text[-1].isspace() else text


# The rest divides prints among hosts. It imports `hosts` only when called, since that needs JAX.


def require_same_model(model: BaseModel) -> None:
    """Refuses to go on unless every host has the same weights and thresholds."""
    from fpvit.base import hosts

    if hosts.count() > 1:
        hosts.require_alike({"the model": hashlib.sha256(model.files()[DOCUMENT]).hexdigest()})


def own_sources(sources: list[Source]) -> list[Source]:
    """Returns this host's share of the prints, which every host must have listed alike."""
    from fpvit.base import hosts

    names = json.dumps([source.name for source in sources])
    hosts.require_alike({"the prints": hashlib.sha256(names.encode()).hexdigest()})
    return hosts.own_share(sources)


def gather_lists(items: list[Any]) -> list[Any]:
    """Concatenates the lists of all hosts, in the order of the hosts."""
    from fpvit.base import hosts

    return [item for part in hosts.exchange(items) for item in part]


def _gather_sets(own: TemplateSet) -> TemplateSet:
    from fpvit.base import hosts

    # A host with no prints has no local features, and learns their shapes from the others.
    canvases = own.local.canvases if own.local else Canvas()
    shapes = [(name, part.shape[1:], part.dtype.name) for name, part in canvases.items()]
    parts = {
        name: hosts.joined_rows(canvases.get(name, np.empty((0, *shape), dtype)))
        for name, shape, dtype in max(hosts.exchange(shapes), key=len)
    }
    return replace(
        own,
        embeddings=None if own.embeddings is None else hosts.joined_rows(own.embeddings),
        local=LocalFeatures(Canvas(**parts), own.model.canvas.scale) if parts else None,
        quality=gather_lists(own.quality),
    )


def _gather_counts(own: OutcomeCounts) -> OutcomeCounts:
    whole = OutcomeCounts()
    for part in gather_lists([vars(own)]):
        whole.failed |= part["failed"]
        whole.resolutions.update(part["resolutions"])
        whole.notices.update(part["notices"])
        for notice, names in part["examples"].items():
            whole.examples[notice] = [*whole.examples.get(notice, []), *names][:NAMES_SHOWN]
    return whole
