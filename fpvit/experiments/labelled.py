"""Labelled prints to evaluate on. Shards and the folder they came from give the same results."""

import dataclasses
import logging
from collections.abc import Container, Iterable
from pathlib import Path

import numpy as np

from fpvit.canvas.settings import CanvasSettings
from fpvit.canvas.sources import canvas_of
from fpvit.data.shards import Shards, holds_shards
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.errors import InputError
from fpvit.inference.embedding import encode_sources, warn_of_other_minutiae
from fpvit.inference.scoring import Encoded, encode
from fpvit.inference.sharing import own_sources
from fpvit.models.bundle import Model, history
from fpvit.models.calibration import MINUTIAE
from fpvit.parallel import hosts
from fpvit.terminal import progress

_log = logging.getLogger(__name__)


def require_no_options(shards: Path, options: ListingOptions) -> None:
    if options != ListingOptions():
        raise InputError(
            f"{shards} holds shards, whose labels, resolution and minutiae are settled. "
            "Give those options to 'fpvit prepare'."
        )


class LabelledPrints:
    """`names` are sorted, and include the prints that failed; `fingers` goes with them."""

    def __init__(self, path: Path, options: ListingOptions, shared: bool = False) -> None:
        """If `shared`, all hosts have these prints, and each encodes its share."""
        self._path, self._shared = path, shared
        self._shards = Shards(path) if holds_shards(path) else None
        if self._shards is not None:
            require_no_options(path, options)
            labels = sorted(
                [*self._shards.labels, *self._shards.failed], key=lambda label: label.name
            )
            self.origin = self._shards.document["source"]
            self.identity: str | None = self._shards.identity
            self.minutiae_from = set(self._shards.document["minutiae_from"])
        else:
            listing = list_prints(path, options)
            self._sources = [entry.source for entry in listing.entries]
            labels = [entry.label for entry in listing.entries]
            self.origin, self.identity = path.resolve().name, None
            self.minutiae_from = {source.minutiae_from for source in self._sources}
            if listing.skipped:
                file, reason = next(iter(listing.skipped.items()))
                _log.warning(
                    "skipped %d file(s), such as %s: %s", len(listing.skipped), file, reason
                )
            _log.info("Read %s as layout %s.", path, listing.layout)
        self._subject_of = {label.name: label.subject for label in labels}
        self.names = [label.name for label in labels]
        self.fingers = [label.finger for label in labels]

    def keep_only(self, names: Container[str]) -> None:
        kept = [pair for pair in zip(self.names, self.fingers, strict=True) if pair[0] in names]
        self.names, self.fingers = [name for name, _ in kept], [finger for _, finger in kept]

    def keep_subjects(self, subjects: Iterable[str], run: Path) -> None:
        """Those of a part of the fold of `run`."""
        wanted = set(subjects)
        if missing := wanted - set(self._subject_of.values()):
            raise InputError(f"{self._path} lacks subjects of {run}, such as {min(missing)}.")
        self.keep_only({name for name, subject in self._subject_of.items() if subject in wanted})

    def are_also(self, other: "LabelledPrints") -> bool:
        """As far as can be told. Names alone cannot: sets reuse them for other fingers."""
        if self.identity and other.identity:
            return self.identity == other.identity
        return self.origin == other.origin and self.names == other.names

    def warn_if_seen(self, model: Model, name: str, harm: str, fold: int | None = None) -> None:
        """A run on `fold` has not seen the prints that it kept out."""
        for run in history(model.training):
            same = self.identity and run.get("data_identity") == self.identity
            if same and (fold is None or run.get("fold") != fold):
                _log.warning("%s was trained on %s, so %s.", name, self._path, harm)
                return

    def image_of(self, name: str, settings: CanvasSettings) -> np.ndarray:
        """That of its canvas."""
        if self._shards is not None:
            return self._shards.read(self._shards.positions_of({name}))[0]["image"]
        return canvas_of(next(s for s in self._sources if s.name == name), settings)[1].image

    def fitted(self, model: Model, name: object, mode: str) -> Model:
        """A network must have the canvas of the shards. The local matcher takes theirs."""
        if self._shards is None:
            return model
        if mode != MINUTIAE:
            self._shards.settings.require_same(model.canvas, self._shards.path, f"the model {name}")
        return dataclasses.replace(model, canvas=self._shards.settings)

    def encode(
        self, model: Model, mode: str, workers: int | None
    ) -> tuple[Encoded, dict[str, str]]:
        """The usable prints in order, and why each of the others failed."""
        names, shared = set(self.names), self._shared
        if self._shards is None:
            sources = [source for source in self._sources if source.name in names]
            return encode_sources(
                model, own_sources(sources) if shared else sources, mode, workers, shared
            )
        warn_of_other_minutiae(model, self.minutiae_from, mode)
        positions = self._shards.positions_of(names)
        if shared:
            hosts.require_alike({"the prints": [self.identity, len(positions)]})
            positions = hosts.own_share(positions)
        stored = progress("embed", len(positions), "print", self._shards.records(positions))
        failed = {
            label.name: why for label, why in self._shards.failed.items() if label.name in names
        }
        return encode(model, stored, mode, shared), failed
