"""Labelled prints to evaluate on. Shards and the folder they came from give the same results."""

import logging
from pathlib import Path

import numpy as np

from fpvit.data.shards import Shards, holds_shards
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.errors import InputError
from fpvit.inference.embedding import embed_sources, warn_of_other_minutiae
from fpvit.inference.forward import embed_canvases
from fpvit.models.bundle import Model
from fpvit.parallel.mesh import make_mesh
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
        else:
            listing = list_prints(path, options)
            self._sources = [entry.source for entry in listing.entries]
            labels = [entry.label for entry in listing.entries]
            if listing.skipped:
                file, reason = next(iter(listing.skipped.items()))
                _log.warning(
                    "skipped %d file(s), such as %s: %s", len(listing.skipped), file, reason
                )
            _log.info("Read %s as layout %s.", path, listing.layout)
        self.names = [label.name for label in labels]
        self.fingers = [label.finger for label in labels]

    def require_fit(self, model: Model, name: object) -> None:
        if self._shards is not None:
            self._shards.settings.require_same(model.canvas, self._shards.path, f"the model {name}")

    def embed(self, model: Model, workers: int | None) -> tuple[np.ndarray, dict[str, str]]:
        """A row for each name, of NaN where the print failed, and the reasons for those."""
        if self._shards is None:
            embedded = embed_sources(model, self._sources, workers)
            vectors, failed = embedded.embeddings, embedded.failed
        else:
            warn_of_other_minutiae(model, self._shards.document["minutiae_from"])
            count = len(self._shards)
            stored = progress(
                "embed", count, "print", self._shards.images_and_maps(np.arange(count))
            )
            vectors = embed_canvases(model.network, stored, count, make_mesh())
            failed = {label.name: reason for label, reason in self._shards.failed.items()}
        if not failed:
            return vectors, failed
        embeddings = np.full((len(self.names), vectors.shape[1]), np.nan, np.float32)
        embeddings[[name not in failed for name in self.names]] = vectors
        return embeddings, failed
