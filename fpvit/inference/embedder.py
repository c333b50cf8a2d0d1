"""Embeds, compares, scores and grades prints. Each call is a thin layer over `extract`.

`compare` and `score` load a model only for an image, so they match templates and minutiae files
without JAX.
"""

import collections
import copy
import functools
import logging
import os
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from jaxtyping import Float, UInt8

from fpvit.base.arguments import checked
from fpvit.base.checksums import naming_damage, read_npz
from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path, atomic, require_writable, write_bytes
from fpvit.front_ends import resolver
from fpvit.front_ends.inspection import PrintQuality, judge_all, write_minutiae_files
from fpvit.front_ends.resolver import OnePrint, PrintOptions, Prints, each_source, takes_options
from fpvit.front_ends.sources import IMAGE, MINUTIAE_FILE, Outcome, OutcomeCounts, Source, required
from fpvit.inference import extraction, model_files
from fpvit.inference.decisions import Comparison, check_far, decide, threshold_at
from fpvit.inference.extraction import extract, open_model
from fpvit.inference.model_files import DOCUMENT, PACKAGED, BaseModel, ModelIdentity
from fpvit.inference.scoring import (
    Scores,
    collect,
    common_model,
    own_sources,
    require_few_enough,
    require_one_model,
    require_same_model,
    stacked,
)
from fpvit.inference.template import NO_MODEL, Template, is_same_print
from fpvit.matching.matcher import (
    EMBEDDING,
    MINUTIAE,
    Calibration,
    Matcher,
    ScoringOptions,
    scoring_of,
    to_codes,
)
from fpvit.prints.canvas import CanvasSettings
from fpvit.prints.files import TEMPLATE_SUFFIX

_log = logging.getLogger(__name__)


class MatchOptions(ScoringOptions, PrintOptions, total=False):
    """These are the keywords of the calls that both read prints and score them."""


@dataclass(frozen=True)
class Embedded:
    """This is the result of `Embedder.stream` for one print.

    Attributes:
        name: The name of the print.
        embedding: Its unit vector, or None if the print could not be used.
        failure: The reason why it could not be used, or None.
        quality: The quality of the print from 0 to 100, or None if it is not known.
    """

    name: str
    embedding: Float[np.ndarray, " width"] | None
    failure: str | None
    quality: float | None = None


@dataclass(frozen=True)
class Embeddings:
    """This class holds the embeddings of many prints.

    Attributes:
        embeddings: A unit vector for each usable print. The dot product of two is their score.
        names: The name of each row.
        paths: The file of each row, or empty text for an image in memory.
        failed: The reason for each print that has no row, by name.
        model: The model that made the vectors: its permanent name, or else the start of its digest.
        quality: The quality of each row from 0 to 100, or None where it is not known.
    """

    embeddings: Float[np.ndarray, "prints width"]
    names: list[str]
    paths: list[str]
    failed: dict[str, str]
    model: str = ""
    quality: list[float | None] = field(default_factory=list)

    @property
    def codes(self) -> UInt8[np.ndarray, "prints bytes"]:
        """The signs of each row, in at most 128 bytes. Compare codes by Hamming distance."""
        return to_codes(self.embeddings)

    @checked
    def save(self, path: StrPath, *, bits: bool = False, overwrite: bool = True) -> None:
        """Writes the attributes to an .npz file of plain arrays, which loads without pickle.

        Args:
            path: The file to write.
            bits: Whether the file also gets `codes`.
            overwrite: Whether any file there may be replaced. If not, only one whose embeddings are
                all among these is.
        """
        codes: dict[str, Any] = {"codes": self.codes} if bits else {}
        may_replace = None if overwrite else self._includes
        with atomic(any_path(path), may_replace=may_replace) as scratch, scratch.open("wb") as file:
            np.savez(
                file,
                format_version=1,
                embeddings=self.embeddings,
                paths=np.array(self.paths, str),
                names=np.array(self.names, str),
                failed=np.array(list(self.failed.items()), str).reshape(-1, 2),
                model=self.model,
                quality=np.array(self.quality or [None] * len(self.names), np.float32),
                **codes,
            )

    def _includes(self, file: Path) -> bool:
        (_, saved), rows = read_saved(file), {name: row for row, name in enumerate(self.names)}
        return all(
            name in rows and is_same_print(vector, self.embeddings[rows[name]])
            for name, vector in saved.items()
        )


def read_saved(file: Path) -> tuple[str, dict[str, np.ndarray]]:
    """Returns the model of a file that `Embeddings.save` wrote, and its vectors by name."""
    with naming_damage(file):
        arrays = read_npz(file)
        vectors = zip(arrays["names"].tolist(), arrays["embeddings"], strict=True)
        return str(arrays.get("model", "")), dict(vectors)  # The oldest files name no model.


class Embedder:
    """An embedder is a model that is ready on this machine's devices. `fpvit.load` makes one.

    A print is an image or a template. It may be a path, bytes, an open file, a Pillow image, an
    array, a `Fingerprint` or a `Template`. Where a method takes `prints`, it takes one print, a
    folder, or any iterable of those. Any number of threads may call an embedder at once.

    Args:
        model: A loaded model. To start from a name or a path, call `fpvit.load`.
        workers: The number of processes that extract minutiae, as for `fpvit.load`.
    """

    @checked
    def __init__(self, model: BaseModel, workers: int | None = None) -> None:
        self._model, self._workers = model, workers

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
        return model_files.describe_model(self._model)

    def warm_up(self) -> None:
        """Runs a synthetic print through the model, so that the first real one is not slow."""
        extraction.warm_up(self._model)

    @checked
    @takes_options
    def template(self, prints: Prints, **options: Unpack[PrintOptions]) -> Any:
        """Makes templates of images, all of which must be usable.

        Args:
            prints: One print or many.

        Returns:
            A `Template` for one print, or a list for many. Each is just what its bytes hold.

        Raises:
            InputError: A print cannot be used.
        """
        names: collections.deque[str] = collections.deque()

        def noted() -> Iterator[Source]:
            for source in each_source(prints, options):
                names.append(source.name if source.named else "")
                yield source

        sources = resolver.listed_if_held(noted(), prints)
        made = required(extract(self._model, sources, EMBEDDING, self._workers, "template"))
        found = [Template.from_bytes(one.to_bytes(), name=names.popleft()) for one in made]
        return found[0] if resolver.is_one_print(prints) and len(found) == 1 else found

    @checked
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
        sources = resolver.listed_if_held(each_source(prints, options, any_kind=True), prints)
        templates = required(self._vectors(sources))
        rows = stacked(templates, self._model.identity, EMBEDDING).all_embeddings()
        return rows[0] if resolver.is_one_print(prints) and len(rows) == 1 else rows

    @checked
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
            for source in resolver.distinct(each_source(prints, options, any_kind=True)):
                paths.append(source.path)
                yield source

        sources, identity = resolver.listed_if_held(noted(), prints), self._model.identity
        if distributed:
            require_same_model(self._model)
            sources = own_sources(list(sources))
        found = collect(self._vectors(sources), identity, EMBEDDING, shared=distributed)
        assert found.embeddings is not None
        names, paths = found.of_usable(found.names), found.of_usable(paths)
        model = str(identity)
        return Embeddings(found.embeddings, names, paths, found.failed, model, found.quality)

    @checked
    @takes_options
    def stream(self, prints: Prints, **options: Unpack[PrintOptions]) -> Iterator[Embedded]:
        """Embeds any number of prints, in memory that does not grow.

        It reads a batch ahead, so call the embedder itself for a live sensor.

        Args:
            prints: One print or many.

        Returns:
            A result for each print, in order.
        """
        counts = OutcomeCounts()
        for outcome in self._vectors(each_source(prints, options, any_kind=True)):
            if template := outcome.product:
                counts.add(outcome)
                yield Embedded(outcome.name, template.embedding, None, template.quality)
            else:
                yield Embedded(outcome.name, None, outcome.failure)
        counts.report_notices()

    @checked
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
            first: A print, or a minutiae file that comes with no image.
            second: The print to compare it with.
            far: The share of impostor pairs that may match. The default is 0.001.

        Returns:
            The score, the threshold and the decision.

        Raises:
            InputError: A print cannot be used, or the model has no threshold for `far`.
        """
        sources = resolver.pair_of_sources(first, second, options)
        return _compare(self._model, sources, options, self._model.calibration, far)

    @checked
    @takes_options
    def score(self, prints: Prints, **options: Unpack[MatchOptions]) -> Scores:
        """Scores every pair of prints.

        Args:
            prints: From 2 to 10,000 prints. No two may have the same name.

        Returns:
            The matrix of scores with the names of its rows, and the prints that failed.
        """
        sources, seen = _sources_to_score(prints, options)
        return self._score(sources, scoring_for(seen, options))

    def _vectors(self, sources: Iterable[Source]) -> Iterator[Outcome[Template]]:
        return extract(self._model, sources, EMBEDDING, self._workers, bare=True)

    def _score(self, sources: Iterable[Source], scoring: str) -> Scores:
        outcomes = extract(self._model, sources, scoring, self._workers)
        return _score_all(outcomes, self._model.identity, Matcher(scoring, self._model.calibration))


def load(model: StrPath | None = None, *, workers: int | None = None) -> Embedder:
    """Loads a model for many calls.

    Args:
        model: The name of a packaged model ("v3", "vit1", "latest"), a bundle or a workdir.
            The default is the model in the environment variable FPVIT_MODEL, or else the newest.
        workers: The number of processes that extract minutiae. The default is as many as the
            cores and the job can use.

    Returns:
        An `Embedder`, which uses this machine's accelerators for work that gains from them.
    """
    return Embedder(open_model(model), workers)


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
def compare(
    first: OnePrint,
    second: OnePrint,
    model: StrPath | None = None,
    *,
    far: float | None = None,
    **options: Unpack[MatchOptions],
) -> Comparison:
    """Decides whether two prints show the same finger.

    Args:
        first: An image, a template or a minutiae file. It may be a path, bytes, an open file, a
            Pillow image, an array, a `Fingerprint` or a `Template`.
        second: The print to compare it with.
        model: A model, as for `load`. If a template is given, the default is its packaged model.
        far: The share of impostor pairs that may match. The default is 0.001.

    Returns:
        The score, the threshold and the decision. The result is true only for a match.
    """
    check_far(far)
    sources = resolver.pair_of_sources(first, second, options)
    scoring_of(options)  # This refuses keywords that contradict each other.
    # Two images need only `open_model` and `_compare`. The rest finds the model of a template. One
    # that has other thresholds than the packaged ones decides for both prints.
    templates = [found for source in sources if (found := extraction.first_template([source]))]
    template = max(templates, key=lambda one: one.recalibrated, default=None)
    if len(templates) == 2:
        require_one_model(templates[0].model, templates[1].model)
    if all(source.kind != IMAGE for source in sources):
        return _compare(None, sources, options, _calibration(model, template), far)
    loaded = open_model(model_for(model, template))
    calibration = _calibration(model, template) if template else loaded.calibration
    return _compare(loaded, sources, options, calibration, far)


@takes_options
def score(
    prints: Prints,
    model: StrPath | None = None,
    *,
    workers: int | None = None,
    **options: Unpack[MatchOptions],
) -> Scores:
    """Scores every pair of prints.

    Args:
        prints: A folder of images, templates or minutiae files, or any iterable of prints and
            folders.
        model: A model, as for `load`. If a template is given, the default is its packaged model.
        workers: The number of processes, as for `load`.

    Returns:
        The matrix of scores with the names of its rows, and the prints that failed.
    """
    sources, seen = _sources_to_score(prints, options)
    scoring, template = scoring_for(seen, options), extraction.first_template(seen)
    if seen is not sources or any(source.kind == IMAGE for source in seen):
        return load(model_for(model, template), workers=workers)._score(sources, scoring)
    matcher = Matcher(scoring, _calibration(model, template))
    outcomes = map(extraction.outcome_of_reading, seen)
    return _score_all(outcomes, template.model if template else NO_MODEL, matcher)


@takes_options
def write_templates(
    prints: Prints,
    out: StrPath,
    model: StrPath | None = None,
    *,
    workers: int | None = None,
    **options: Unpack[PrintOptions],
) -> dict[str, Path]:
    """Writes the template of each usable print to NAME.fpt, and warns of the others.

    Args:
        prints: One print, a folder of images, or any iterable of those.
        out: The folder for the files. A file of the same name there must be the same print's.
        model: A model, as for `load`.
        workers: The number of processes, as for `load`.

    Returns:
        The file that was written for each usable print, by name.
    """
    out, sources = any_path(out), _distinct_sources(prints, options, any_kind=False)
    require_writable(out)
    loaded = open_model(model)
    counts, written = OutcomeCounts(), {}
    for outcome in extract(loaded, sources, workers=workers, label="template"):
        counts.add(outcome)
        if outcome.product:
            if outcome.name.startswith("/") or ".." in outcome.name.split("/"):
                raise InputError(f"The name {outcome.name!r} would lead out of the folder {out}.")
            file = written[outcome.name] = out / (outcome.name + TEMPLATE_SUFFIX)
            is_same = functools.partial(_holds_same_print, outcome.product)
            write_bytes(file, outcome.product.to_bytes(), may_replace=is_same)
    counts.report()
    return written


@takes_options
def quality(
    prints: Prints,
    model: StrPath | None = None,
    *,
    workers: int | None = None,
    **options: Unpack[PrintOptions],
) -> list[PrintQuality]:
    """Grades prints from 0 to 100, and says why any of them would be refused.

    A file that cannot be read is listed as unusable. `allow_unusable` changes nothing here.

    Args:
        prints: One print, a folder of images, or any iterable of those.
        model: The model that is to match the prints, as for `load`. It decides only whether its
            front end finds enough minutiae. The default is the one in FPVIT_MODEL, or else the
            newest.
        workers: The number of processes. The default is as many as the cores and the job can use.

    Returns:
        The judgement of each print, in order.
    """
    return judge_all(resolver.find_sources(prints, options), _canvas_of(model), workers)


@takes_options
def write_minutiae(
    paths: Prints,
    out: StrPath,
    *,
    model: StrPath | None = None,
    format: str = "xyt",
    overlay: bool = False,
    workers: int | None = None,
    **options: Unpack[PrintOptions],
) -> dict[str, Path]:
    """Writes a minutiae file for each print, in the pixels of its image.

    If your own `minutiae` are given, they are converted and drawn instead. A print that is
    unusable for matching still gets its file, with a warning.

    Args:
        paths: One print, a folder of images, or any iterable of those.
        out: The folder for the files. A file of the same name there must have the same content.
        model: The model whose front end finds the minutiae, as for `load`.
        format: The format to write: xyt, xyt-m1 or iso.
        overlay: Whether to draw the minutiae on each print as well, in NAME.overlay.png.
        workers: The number of processes. The default is as many as the cores and the job can use.

    Returns:
        The file that was written for each usable print, by name.
    """
    return write_minutiae_files(paths, out, _canvas_of(model), format, overlay, workers, options)


def scoring_for(sources: Iterable[Source], options: ScoringOptions, usual: str = EMBEDDING) -> str:
    """Returns the chosen way of scoring. A minutiae file with no image allows only one."""
    chosen = scoring_of(options, usual)
    return MINUTIAE if any(source.kind == MINUTIAE_FILE for source in sources) else chosen


def model_for(model: StrPath | None, template: Template | None) -> StrPath | None:
    """Returns the model that the user gave, or else the one that made a template, if it is known.

    FPVIT_MODEL counts if it holds the template's model. A calibrated copy can be found in no other
    way, so its templates get the packaged model, which has the same weights.
    """
    if model or template is None:
        return model
    variable = os.environ.get(model_files.VARIABLE)
    if variable and _digest_and_calibration(variable)[0] == template.model.digest:
        return variable
    return PACKAGED[template.model.name].folder if template.model.name else None


def needs_own_model(template: Template) -> str:
    """Says why the packaged thresholds are not used for a template of a calibrated copy."""
    return (
        f"The template '{template.name}' was made by a calibrated copy of {template.model}, which "
        "has its own thresholds. Give that copy with --model."
    )


def _holds_same_print(template: Template, file: Path) -> bool:
    saved = Template.from_bytes(file)
    assert saved.embedding is not None and template.embedding is not None
    return saved.model == template.model and is_same_print(saved.embedding, template.embedding)


def _calibration(model: StrPath | None, template: Template | None) -> Calibration:
    """Returns the calibration of a template's model. A template never sets its own threshold."""
    if template is None:
        return Calibration()
    if chosen := model_for(model, template):
        digest, calibration = _digest_and_calibration(chosen)
        if digest != template.model.digest:
            in_use = model_files.name_of_digest(digest) or digest[:12]
            raise InputError(
                f"The template '{template.name}' was made by the model {template.model}, and the "
                f"model in use is {in_use}. Give its own model with --model."
            )
        is_own = model_files.is_recalibrated(template.model, calibration)
        if model or is_own or not template.recalibrated:
            return calibration
        _log.warning("%s", needs_own_model(template))
    share = template.cosine_share
    return Calibration() if share is None else Calibration(cosine_share=share)


def _canvas_of(model: StrPath | None) -> CanvasSettings:
    """Reads a model's canvas settings, which needs neither its weights nor JAX."""
    folder = model_files.bundle_folder(model)
    with naming_damage(folder / DOCUMENT):
        return CanvasSettings.from_dict(model_files.read_description(folder)["canvas"])


def _digest_and_calibration(model: StrPath) -> tuple[str, Calibration]:
    """Reads a model's model.json, and its weights only if that file does not state its identity."""
    folder = model_files.bundle_folder(model)
    document = model_files.read_description(folder)
    packaged = (one.digest for one in PACKAGED.values() if one.folder == folder)
    digest = next(packaged, None) or document.get("identity") or open_model(folder).identity.digest
    with naming_damage(folder / DOCUMENT):
        return digest, model_files.calibration_in(document)


def _compare(
    model: BaseModel | None,
    sources: list[Source],
    options: MatchOptions,
    calibration: Calibration,
    far: float | None,
) -> Comparison:
    """Decides on two prints. Without a model, neither of them is an image."""
    matcher = Matcher(scoring_for(sources, options, calibration.best_scoring), calibration)
    if far is not None and not any(source.kind == MINUTIAE_FILE for source in sources):
        threshold_at(matcher.thresholds, far)  # This fails early.
    if model is None:
        first, second = map(extraction.read_template, sources)
    else:
        first, second = required(extract(model, sources, matcher.scoring, workers=1, label=None))
    return decide([first], [second], matcher, far)


def _distinct_sources(prints: Prints, options: PrintOptions, any_kind: bool) -> Iterable[Source]:
    sources = resolver.distinct(each_source(prints, options, any_kind=any_kind))
    return resolver.listed_if_held(sources, prints)


def _sources_to_score(
    prints: Prints, options: PrintOptions
) -> tuple[Iterable[Source], list[Source]]:
    """Returns the prints of a matrix of scores, and those of them that can be seen in advance."""
    sources = _distinct_sources(prints, options, any_kind=True)
    return resolver.with_preview(resolver.listed_if_held(_counted(sources), prints))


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


def _score_all(
    outcomes: Iterable[Outcome[Template]], model: ModelIdentity, matcher: Matcher
) -> Scores:
    if matcher.scoring == MINUTIAE:
        outcomes = list(outcomes)
        model = common_model((one.product for one in outcomes if one.product), model)
    found = collect(outcomes, model, matcher.scoring)
    return Scores(found.match(matcher), found.names, found.failed)
