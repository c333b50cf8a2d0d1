"""Measures a network during its training, on the held-out fingers and on other labelled prints."""

import functools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from fpvit.base import hosts
from fpvit.base.errors import InputError, unknown
from fpvit.base.mesh import local_mesh, make_mesh
from fpvit.base.storage import absolute
from fpvit.base.terminal import printable, progress
from fpvit.data.batches import finger_classes
from fpvit.data.dataset import Dataset, Mixture, holds_shards
from fpvit.data.records import PICTURES
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.evaluation.labelled import LabelledPrints, canvases_in
from fpvit.evaluation.measuring import system_names
from fpvit.evaluation.verification import pair_counts, require_both_kinds, roc_of_matrix
from fpvit.front_ends.sources import make_canvases
from fpvit.inference import trained_on
from fpvit.inference.model import embed_canvases
from fpvit.inference.model_files import ModelChoice
from fpvit.inference.runs import EER
from fpvit.inference.scoring import gather_lists
from fpvit.matching.scores import ScoreMatrix
from fpvit.networks.network import Network
from fpvit.prints.canvas import Canvas, CanvasSettings

_MOST_PRINTS = 20_000  # A set stays in memory, which takes 3 GB with the usual pictures.
_TAR, _FAR = "validation_tar", 0.001
_ALL = "all"

_log = logging.getLogger(__name__)


class ValidationSet:
    """Holds the prints of one --validate. Each host keeps the canvases of its share in memory.

    Attributes:
        labels: The label of each print, also of those that cannot be used.
        canvases: After `load`, this host's canvases of the usable prints.
        usable: After `load`, this tells for each print whether it has a canvas.
    """

    def __init__(self, path: Path, settings: CanvasSettings) -> None:
        """Lists the prints, and refuses those that cannot give an error rate. It reads no image."""
        self.path, self._settings = path, settings
        self._shards = Dataset(path) if holds_shards(path) else None
        if self._shards is not None:
            self._shards.settings.require_same(settings, path, "the shards to train on")
            self._require_few(len(self._shards))
            self.labels = [*self._shards.labels, *self._shards.failed]
            self._generator = self._shards.document.get("synthetic")
        else:
            from fpvit.data.synthesis.generator import settings_in  # It is slow to import.

            listing = self._listing = list_prints(path, ListingOptions())
            self._require_few(len(listing.entries))
            self.labels = [entry.label for entry in listing.entries]
            self._generator = settings_in(listing.root)
            _log.info("Read %s as layout %s.", path, listing.layout)
        self.fingers = np.unique([label.finger for label in self.labels], return_inverse=True)[1]
        require_both_kinds(*pair_counts(self.fingers))
        self._parts: set[str] = set()

    @functools.cached_property
    def identity(self) -> str:
        """A digest of the prints, which is the same for a copy of them."""
        return LabelledPrints(self.path, ListingOptions()).content_identity()

    def require_parts(self, reads: Sequence[str]) -> None:
        """Refuses shards that lack a part that the network reads."""
        if self._shards is not None:
            self._shards.require_parts(reads)

    def load(self, reads: Sequence[str]) -> None:
        """Makes or reads the canvases, unless an earlier run of the same sweep has done so."""
        if (parts := {*reads, *trained_on.READS}) <= self._parts:
            return
        if self._shards is not None:
            names = hosts.own_share([label.name for label in self.labels])
            outcomes = list(canvases_in(self._shards, names, sorted(parts)))
        else:
            sources = hosts.own_share([entry.source for entry in self._listing.entries])
            made = make_canvases(sources, self._settings, pictures=not parts.isdisjoint(PICTURES))
            outcomes = list(progress("validation prints", len(sources), "print", made))
        self.canvases = [one.product for one in outcomes if one.product is not None]
        found = gather_lists([(trained_on.mark_of(o.product).hex(), o.failure) for o in outcomes])
        self._marks = [bytes.fromhex(mark) for mark, _ in found]
        self.usable = np.array([not failure for _, failure in found])
        if len(failed := np.flatnonzero(~self.usable)):
            example = f"{printable(self.labels[failed[0]].name)}: {found[failed[0]][1]}"
            problem = f"{len(failed):,} of the {len(found):,} prints of {self.path} cannot be used"
            if not all(pair_counts(self.fingers[self.usable])):
                raise InputError(f"{problem}, which leaves too few to validate on. {example}")
            _log.warning("%s, and count as errors, such as %s", problem, example)
        self._parts = parts

    def seen_by(self, training: Mapping[str, Any]) -> list[str]:
        """Returns the subjects that a model with this record of its training has learnt from."""
        subjects = [label.subject for label in self.labels]
        pairs = zip(self._marks, subjects, strict=True)
        marks = [trained_on.with_subject(mark, self._generator, subject) for mark, subject in pairs]
        identity = None if self._shards is None else self._shards.identity
        return trained_on.overlap(training, subjects, marks, identity).subjects

    def _require_few(self, prints: int) -> None:
        if prints > _MOST_PRINTS:
            raise InputError(
                f"It has {prints:,} prints, and a run validates on at most {_MOST_PRINTS:,} of a "
                "set. Give a part of it, and the whole to 'fpvit evaluate' afterwards."
            )


@dataclass(frozen=True)
class Validator:
    """Measures the checkpoints of one run, and says which figure chooses among them."""

    data: Mixture
    held_out: np.ndarray  # These are the positions in `data` of the prints that are held out.
    sets: Mapping[str, ValidationSet]
    chosen_on: Sequence[str]  # These sets choose the model. Without any, the held-out fingers do.

    def figures(self, network: Network, step: int) -> dict[str, float]:
        """Returns the figures for the log. They are NaN if an embedding is not finite."""
        figures = self._on_held_out(network, step)
        for name, prints in self.sets.items():
            eer, tar = _rates(network, prints.canvases, prints.fingers, prints.usable, [_FAR])
            figures[f"{EER}/{name}"], words = eer, f"EER {eer:.2%} on {printable(name)}"
            if tar is not None:
                figures[f"{_TAR}/{name}"] = tar
                words += f", and TAR {tar:.1%} at FAR {_FAR:.1%}"
            _log.info("step %d: %s", step, words)
        return figures

    def criterion(self, figures: Mapping[str, Any]) -> float | None:
        """Returns the EER that chooses the model, from a log entry or a model's record."""
        eers = [figures.get(key) for key in [f"{EER}/{name}" for name in self.chosen_on] or [EER]]
        known = [eer for eer in eers if eer is not None]
        return sum(known) / len(known) if known == eers else None

    def warn_of_overlap(self, training: Mapping[str, Any]) -> None:
        """Warns of each set with subjects that the run, or the model it starts from, trains on."""
        for prints in self.sets.values():
            if seen := prints.seen_by(training):
                _log.warning(
                    "The network is trained on %s subject(s) of %s, such as %s, so its figures on "
                    "that set may be too good.",
                    *(f"{len(seen):,}", prints.path, printable(seen[0])),
                )

    def _on_held_out(self, network: Network, step: int) -> dict[str, float]:
        """Measures the EER. Of several data sets it is the mean, weighted as they are mixed.

        Each set is scored alone, since impostors from another sensor are too easy to tell apart.
        """
        parts = self.data.divided(self.held_out)
        eers = {i: self._eer(network, step, *part) for i, part in enumerate(parts) if len(part[1])}
        if len(eers) < 2:
            return {EER: eers.popitem()[1]} if eers else {}
        shares = self.data.weights or [len(shards) for shards in self.data.sets]
        mean = float(np.average(list(eers.values()), weights=[shares[i] for i in eers]))
        return {EER: mean} | {f"{EER}_{i + 1}": eer for i, eer in eers.items()}

    def _eer(self, network: Network, step: int, shards: Dataset, positions: np.ndarray) -> float:
        canvases = shards.canvases(hosts.own_share(positions), network.reads)
        fingers = finger_classes(shards, positions)
        eer, _ = _rates(network, canvases, fingers, np.ones(len(fingers), bool), [])
        count, place = fingers.max() + 1, f" of {shards.path}" if len(self.data.sets) > 1 else ""
        _log.info("step %d: EER %.2f%% on %d unseen fingers%s", step, 100 * eer, count, place)
        return eer


def open_sets(paths: Sequence[Path], settings: CanvasSettings) -> dict[str, ValidationSet]:
    """Lists the prints of each --validate, by the name that it has in the log."""
    sets = {}
    for name, path in zip(names_of(paths), paths, strict=True):
        try:
            sets[name] = ValidationSet(path, settings)
        except InputError as error:
            hint = ""
            if path.exists() and not holds_shards(path):
                hint = "\nImages that need flags, such as --pattern, go through 'fpvit prepare'."
            raise InputError(f"--validate {path}: {error}{hint}") from error
    return sets


def names_of(paths: Sequence[Any]) -> list[str]:
    """Names each set by its folder, with as many folders above as tell it from the others."""
    if len({absolute(str(path)).rstrip("/") for path in paths}) < len(paths):
        raise InputError("--validate names one set twice.")
    return list(system_names([ModelChoice(path) for path in paths], []).values())


def deciding_names(config: ConfigDict, names: Sequence[str]) -> list[str]:
    """Returns those of the --validate sets that `validation.best_by` names."""
    if not (wanted := config.validation.best_by):
        return []
    if not names:
        raise InputError(f"validation.best_by={wanted} chooses by other prints. Give --validate.")
    known = {name.lower() for name in names}  # A config's text is in lower case.
    if wanted in known:
        chosen = {wanted}
    else:
        chosen = known if wanted == _ALL else {name.strip() for name in wanted.split(",")}
    for name in chosen - known:
        raise unknown("--validate set in validation.best_by", name, [*names, _ALL])
    return sorted(name for name in names if name.lower() in chosen)


def _rates(
    network: Network,
    canvases: Iterable[Canvas],
    fingers: np.ndarray,
    usable: np.ndarray,
    fars: Sequence[float],
) -> tuple[float, float | None]:
    """Returns the EER over all pairs, and the TAR at the first of `fars` if there are enough."""
    embeddings = hosts.joined_rows(embed_canvases(network, canvases, local_mesh()))
    if not np.isfinite(embeddings).all():
        return math.nan, None
    roc = roc_of_matrix(ScoreMatrix(embeddings, make_mesh()), fingers, usable, fars)
    return roc.eer, roc.tar_at(fars[0]) if fars else None
