"""Reads labelled prints. Shards and the folder that they came from give the same results."""

import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fpvit.base import hosts
from fpvit.base.errors import InputError
from fpvit.base.storage import any_path
from fpvit.base.terminal import progress
from fpvit.data.dataset import Dataset, holds_shards
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.data_prep.preparation import synthetic_origin
from fpvit.front_ends.sources import Outcome, Source, canvas_of, scan_of
from fpvit.inference.extraction import extract, extract_from_canvases, warn_of_other_minutiae
from fpvit.inference.model import Model, history
from fpvit.inference.model_files import IN_WORKDIR
from fpvit.inference.runs import held_out_of, holds_run, read_run
from fpvit.inference.scoring import TemplateSet, collect, gather_lists, own_sources
from fpvit.inference.template import Template
from fpvit.inference.trained_on import has_synthetic_subjects, mark_of, with_subject
from fpvit.matching.features import READS
from fpvit.matching.matcher import MINUTIAE
from fpvit.prints.canvas import Canvas, CanvasSettings
from fpvit.prints.scans import UnusableImage, file_bytes

_READERS = 16  # This many threads read files for their hashes, since a bucket is slow to answer.

_log = logging.getLogger(__name__)


class Extracted(NamedTuple):
    """This tuple holds the templates of some prints, and two more values for each print."""

    templates: TemplateSet
    marks: list[bytes]  # These are equal for identical images, as in `trained_on.mark_of`.
    # This is higher for a better print, and lowest for one that failed. Shards store no quality,
    # so the area of clear ridges on the canvas stands in for it.
    quality: np.ndarray


def require_no_options(shards: Path, options: ListingOptions) -> None:
    """Refuses options that describe images when the data is shards."""
    if options != ListingOptions():
        raise InputError(
            f"{shards} holds shards, whose labels, resolution and minutiae are fixed. "
            "Give those options to 'fpvit prepare'."
        )


def canvases_in(
    shards: Dataset, names: Sequence[str], parts: Sequence[str] | None = None
) -> Iterator[Outcome[Canvas]]:
    """Reads the canvases of some prints, whole or with only the given `parts`.

    A print that `prepare` could not use comes as the failure that it was then.
    """
    failed = {label.name: reason for label, reason in shards.failed.items()}
    position_of = {label.name: position for position, label in enumerate(shards.labels)}
    canvases = shards.canvases(np.array([position_of[n] for n in names if n not in failed]), parts)
    for name in progress("embed", len(names), "print", names):
        yield (
            Outcome(name, failure=failed[name]) if name in failed else Outcome(name, next(canvases))
        )


class LabelledPrints:
    """This class gives access to prints whose fingers are known, in shards, a folder or a manifest.

    If `shared`, all hosts have these prints, and each host extracts its share.
    """

    def __init__(self, path: Path, options: ListingOptions, shared: bool = False) -> None:
        self.path, self._shared = path, shared
        self.are_held_out = False  # This is set once only prints that a run held out are kept.
        self._shards = Dataset(path) if holds_shards(path) else None
        if self._shards is not None:
            require_no_options(path, options)
            labels = sorted(
                [*self._shards.labels, *self._shards.failed], key=lambda label: label.name
            )
            self.origin = self._shards.document["source"]
            self._generator = self._shards.document.get("synthetic")
            self.identity: str | None = self._shards.identity
            self.minutiae_from = set(self._shards.document["minutiae_from"])
        else:
            listing = list_prints(path, options)
            self._sources = {entry.label.name: entry.source for entry in listing.entries}
            labels = [entry.label for entry in listing.entries]
            self.origin, self.identity = path.resolve().name, None
            self._generator = synthetic_origin(listing)
            self.minutiae_from = {source.minutiae_from for source in self._sources.values()}
            if listing.skipped:
                file, reason = next(iter(listing.skipped.items()))
                _log.warning(
                    "skipped %d file(s), such as %s: %s", len(listing.skipped), file, reason
                )
            _log.info("Read %s as layout %s.", path, listing.layout)
        self._labels = labels

    @property
    def names(self) -> list[str]:
        """The name of each print, in sorted order and with those that failed."""
        return [label.name for label in self._labels]

    @property
    def fingers(self) -> list[str]:
        """The finger of each print."""
        return [label.finger for label in self._labels]

    @property
    def subjects(self) -> list[str]:
        """The subject of each print."""
        return [label.subject for label in self._labels]

    @property
    def sensors(self) -> list[str]:
        """The sensor of each print, which is empty text where it is not known."""
        return [label.sensor for label in self._labels]

    @property
    def are_shards(self) -> bool:
        """Whether the prints are prepared shards, and not image files."""
        return self._shards is not None

    def file_hashes(self) -> list[str]:
        """Returns a hash of each print's file. It is empty for shards and for a missing file."""
        return [self._hashes.get(name, "") for name in self.names]

    def content_identity(self) -> str:
        """Returns the identity of the shards, or a SHA-256 of all the names and image files."""
        return self.identity or hashlib.sha256(json.dumps(self._hashes).encode()).hexdigest()

    @functools.cached_property
    def _hashes(self) -> dict[str, str]:
        if self._shards is not None:
            return {}
        with ThreadPoolExecutor(_READERS) as pool:
            hashes = pool.map(_hash_of, self._sources.values())
            return dict(zip(self._sources, hashes, strict=True))

    def keep_only(self, names: Container[str]) -> None:
        """Drops every print whose name is not in `names`."""
        self._labels = [label for label in self._labels if label.name in names]

    def keep_subjects(self, subjects: Iterable[str], run: Path) -> None:
        """Keeps only the prints of some subjects, which are a part of the fold of `run`."""
        wanted = set(subjects)
        if missing := wanted - set(self.subjects):
            raise InputError(f"{self.path} lacks subjects of {run}, such as {min(missing)}.")
        self._labels = [label for label in self._labels if label.subject in wanted]
        self.are_held_out = True

    def are_also(self, other: "LabelledPrints") -> bool:
        """Tells whether two sets are the same. Names cannot tell, since sets reuse them."""
        if self.identity and other.identity:
            return self.identity == other.identity
        return self.origin == other.origin and self.names == other.names

    def warn_if_seen(self, model: Model, name: str, harm: str, fold: int | None = None) -> None:
        """Warns if the model was trained on these prints, unless it kept out those of `fold`."""
        for run in history(model.training):
            same = self.identity and run.get("data_identity") == self.identity
            if same and (fold is None or run.get("fold") != fold):
                _log.warning("%s was trained on %s, so %s.", name, self.path, harm)
                return
        if fold is None and has_synthetic_subjects(model.training, self._generator, self.subjects):
            _log.warning("%s was trained on fingers of %s, so %s.", name, self.path, harm)

    def image_of(self, name: str, settings: CanvasSettings) -> np.ndarray:
        """Returns the image of a print's canvas."""
        if self._shards is not None:
            return self._shards.read(self._shards.positions_of({name}), ["image"])[0]["image"]
        return canvas_of(self._sources[name], settings).image

    def picture_of(self, name: str) -> np.ndarray | None:
        """Returns a print's whole image or its stored canvas, or None if it has neither."""
        if self._shards is not None:
            if not self._shards.form.pictures:
                return None
            records = self._shards.read(self._shards.positions_of({name}))
            return records[0]["image"] if records else None
        try:
            return np.rint(255 * scan_of(self._sources[name]).grey).astype(np.uint8)
        except UnusableImage:
            return None

    def adopt_canvas(self, model: Model, name: object, scoring: str) -> Model:
        """Checks that a model fits any shards, and returns it with their canvas settings.

        The local matcher alone takes any canvas, so it needs no check.
        """
        if self._shards is None:
            return model
        if scoring != MINUTIAE:
            self._shards.settings.require_same(model.canvas, self._shards.path, f"the model {name}")
            self._shards.require_parts(model.network.reads)
        return dataclasses.replace(model, canvas=self._shards.settings)

    def templates(self, model: Model, scoring: str, workers: int | None) -> TemplateSet:
        """Extracts the template of every print, in the order of `names`."""
        return self.extracted(model, scoring, workers).templates

    def extracted(self, model: Model, scoring: str, workers: int | None) -> Extracted:
        """Extracts the templates, and notes the mark and the quality of each print on the way."""
        if self._shards is None:
            sources = [self._sources[name] for name in self.names]
            own = own_sources(sources) if self._shared else sources
            outcomes = extract(model, own, scoring, workers)
        else:
            warn_of_other_minutiae(model, self.minutiae_from, scoring)
            if self._shared:
                hosts.require_alike({"the prints": [self.identity, len(self.names)]})
            names = hosts.own_share(self.names) if self._shared else self.names
            parts = READS if scoring == MINUTIAE else (*READS, *model.network.reads)
            canvases = canvases_in(self._shards, names, parts)
            outcomes = extract_from_canvases(model, canvases, scoring)
        noted = []

        def noting(outcome: Outcome[Template]) -> Outcome[Template]:
            made = outcome.product
            noted.append((mark_of(made.local).hex(), _quality_of(made)) if made else ("", -1.0))
            return outcome

        warn = self._shards is None  # `prepare` has warned of the failures in shards.
        templates = collect(
            map(noting, outcomes), model.identity, scoring, shared=self._shared, warn=warn
        )
        marks, quality = zip(*(gather_lists(noted) if self._shared else noted), strict=True)
        pairs = zip(map(bytes.fromhex, marks), self.subjects, strict=True)
        named = [with_subject(mark, self._generator, subject) for mark, subject in pairs]
        return Extracted(templates, named, np.array(quality))


def held_out_prints(path: Path) -> LabelledPrints:
    """Returns the prints that a training run held out, from the shards that it was trained on."""
    workdir = path.parent if path.name == IN_WORKDIR and not holds_run(path) else path
    if not holds_run(workdir):
        raise InputError(f"Give labelled prints for {path}. Only a workdir has its own.")
    data = read_run(workdir)["data"]
    place = any_path(data["path"])
    if not holds_shards(place) or (shards := Dataset(place)).identity != data["identity"]:
        raise InputError(f"The shards of {workdir} are no longer at {place}. Give other prints.")
    if not len(positions := held_out_of(workdir, shards.labels)):
        raise InputError(f"{workdir} held no fingers out. Give labelled prints to test it on.")
    prints = LabelledPrints(place, ListingOptions())
    prints.keep_only({shards.labels[position].name for position in positions})
    prints.are_held_out = True
    return prints


def _quality_of(template: Template) -> float:
    if template.quality is not None:
        return template.quality
    return float(template.local.ridge_field[..., 1].mean())


def _hash_of(source: Source) -> str:
    try:
        content = file_bytes(source.file)
    except UnusableImage:
        return ""
    return hashlib.sha256(content + source.part.encode()).hexdigest() if content else ""
