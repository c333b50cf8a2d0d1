"""Labelled prints to evaluate on. Shards and the folder they came from give the same results."""

import dataclasses
import logging
from collections.abc import Container
from pathlib import Path

import numpy as np

from fpvit.canvas.settings import CanvasSettings
from fpvit.canvas.sources import canvas_of
from fpvit.data.shards import Shards, holds_shards
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.errors import InputError
from fpvit.inference.embedding import encode_sources, warn_of_other_minutiae
from fpvit.inference.scoring import Encoded, encode
from fpvit.models.bundle import Model
from fpvit.models.calibration import MINUTIAE
from fpvit.terminal import progress

_log = logging.getLogger(__name__)


class LabelledPrints:
    """`names` are sorted, and include the prints that failed; `fingers` goes with them."""

    def __init__(self, path: Path, options: ListingOptions) -> None:
        self._shards = Shards(path) if holds_shards(path) else None
        if self._shards is not None:
            if options != ListingOptions():
                raise InputError(
                    f"{path} holds shards, whose labels, resolution and minutiae are settled. "
                    "Give those options to 'fpvit prepare'."
                )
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
        self.names = [label.name for label in labels]
        self.fingers = [label.finger for label in labels]

    def keep_only(self, names: Container[str]) -> None:
        kept = [pair for pair in zip(self.names, self.fingers, strict=True) if pair[0] in names]
        self.names, self.fingers = [name for name, _ in kept], [finger for _, finger in kept]

    def image_of(self, name: str, settings: CanvasSettings) -> np.ndarray:
        """That of its canvas."""
        if self._shards is not None:
            return self._shards.read(self._positions({name}))[0]["image"]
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
        names = set(self.names)
        if self._shards is None:
            sources = [source for source in self._sources if source.name in names]
            return encode_sources(model, sources, mode, workers)
        warn_of_other_minutiae(model, self.minutiae_from, mode)
        positions = self._positions(names)
        stored = progress("embed", len(positions), "print", self._shards.records(positions))
        failed = {
            label.name: why for label, why in self._shards.failed.items() if label.name in names
        }
        return encode(model, stored, mode), failed

    def _positions(self, names: Container[str]) -> np.ndarray:
        assert self._shards is not None
        return np.flatnonzero([label.name in names for label in self._shards.labels])
