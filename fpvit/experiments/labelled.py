"""Labelled prints to evaluate on. Shards and the folder they came from give the same results."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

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
        if self._shards is None:
            return encode_sources(model, self._sources, mode, workers)
        warn_of_other_minutiae(model, self.minutiae_from, mode)
        count = len(self._shards)
        stored = progress("embed", count, "print", self._shards.records(np.arange(count)))
        failed = {label.name: reason for label, reason in self._shards.failed.items()}
        return encode(model, stored, count, mode), failed
