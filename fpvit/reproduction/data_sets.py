"""Describes the data sets of a reproduction, whose labels are known before they are prepared."""

import hashlib
import itertools
import json
import logging
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from ml_collections import ConfigDict

from fpvit.canvas.settings import CanvasSettings
from fpvit.data.schema import Label
from fpvit.data.shards import Shards, holds_shards
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.data_prep.listing import Entry, Listing
from fpvit.data_prep.preparation import prepare_listing
from fpvit.data_prep.stamps import Stamps
from fpvit.data_prep.synthetic_shards import synthesize_shards
from fpvit.errors import InputError
from fpvit.files.storage import StrPath, any_path, write_bytes
from fpvit.inputs.fingerprints import find_sources
from fpvit.workflows.labelled import require_no_options
from fpvit.workflows.resumable_stages import is_prepared

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataSet:
    """A data set is either shards that the user gave, images to prepare or prints to synthesise."""

    shards: Path
    listing: Listing | None = None
    synthetic: ConfigDict | None = None

    @property
    def given_as_shards(self) -> bool:
        """Tells whether the user gave finished shards, so that nothing has to be prepared."""
        return self.listing is None and self.synthetic is None

    def labels(self) -> tuple[Sequence[Label], list[Label]]:
        """Returns the labels of the usable prints, as far as is known, and of the failed ones."""
        if is_prepared(self.shards):
            shards = Shards(self.shards)
            return shards.labels, list(shards.failed)
        if self.listing is not None:
            return [entry.label for entry in self.listing.entries], []
        assert self.synthetic is not None
        fingers = (f"{number + 1:06d}" for number in range(self.synthetic.fingers))
        prints = itertools.product(fingers, range(1, self.synthetic.impressions + 1))
        return [Label(f"{finger}_{index}", finger, finger, "") for finger, index in prints], []

    def require_unchanged(self, canvas: CanvasSettings) -> None:
        """Refuses existing shards that were prepared from other inputs or for another canvas."""
        if not is_prepared(self.shards):
            return
        shards = Shards(self.shards)
        if self.given_as_shards:
            shards.settings.require_same(canvas, self.shards, "the other data or --config.canvas")
        elif shards.settings != canvas or (
            self.listing and self._inputs.read_text() != self._digest()
        ):
            raise InputError(
                f"{self.shards} was prepared from other files, labels or canvas settings. Restore "
                "those to resume, or delete it to prepare it anew."
            )

    @property
    def _inputs(self) -> Path:
        return self.shards.with_suffix(".inputs")

    def _digest(self) -> str:
        """Hashes the inputs without their dates, since a resumed job may get a new copy of them."""
        assert self.listing is not None
        digest, stamps = hashlib.sha256(), Stamps(self.listing)
        for entry in self.listing.entries:
            source = entry.source
            size = stamp[0] if (stamp := stamps.of(source.path)) else False
            facts = [*astuple(entry.label), float(source.ppi or 0), source.minutiae_from, size]
            digest.update(json.dumps(facts).encode())
        return digest.hexdigest()

    def prepared(self, canvas: CanvasSettings, workers: int | None) -> Shards:
        """Returns the shards, and first synthesises and prepares the prints if that is needed."""
        if is_prepared(self.shards):
            return Shards(self.shards)
        _log.info("Preparing %s", self.shards)
        if self.listing is not None:
            write_bytes(self._inputs, self._digest().encode())
            return prepare_listing(self.listing, self.shards, canvas, workers)
        assert self.synthetic is not None
        wanted = {"varied": False, "look_alikes": False, **self.synthetic}
        return synthesize_shards(self.shards, **wanted, canvas=canvas, workers=workers)


def labelled(source: StrPath, out: Path, options: ListingOptions) -> DataSet:
    """Returns the data set of labelled prints in `source`. Images will be prepared into `out`."""
    if not holds_shards(path := any_path(source)):
        return DataSet(out, list_prints(path, options))
    require_no_options(path, options)
    return DataSet(Shards(path).path)


def for_pretraining(source: StrPath, out: Path, config: ConfigDict) -> DataSet:
    """Does what `labelled` does without options, and says in an error how to give some."""
    try:
        return labelled(source, out, ListingOptions())
    except InputError as error:
        window = f"--canvas.window_px={config.canvas.window_px}"
        raise InputError(
            f"{error}\nFor --pretrain, give any such options to 'fpvit prepare {window} "
            f"--canvas.size_px={config.canvas.size_px}', and its shards to this command."
        ) from error


def unlabelled(source: StrPath, out: Path) -> DataSet:
    """Lists prints that have no labels. Each image counts as a finger of its own."""
    if holds_shards(path := any_path(source)):
        return DataSet(Shards(path).path)
    entries = [Entry(one, Label(one.name, one.name, one.name, "")) for one in find_sources(path)]
    return DataSet(out, Listing("unlabelled", path, sorted(entries, key=lambda e: e.label.name)))
