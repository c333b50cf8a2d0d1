"""Reads labelled prints, and applies a protocol, a pair list or a gallery to them.

Shards and the folder that they came from give the same results.
"""

import copy
import functools
import hashlib
import json
import logging
from collections.abc import Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fpvit.base import hosts
from fpvit.base.errors import InputError, unknown
from fpvit.base.storage import any_path, is_same_file
from fpvit.base.terminal import progress
from fpvit.data.dataset import Dataset, holds_shards
from fpvit.data.labels import Fold
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.evaluation import fvc, protocols, score_files
from fpvit.evaluation.protocols import ALL, FVC, Comparisons, NameIndex
from fpvit.evaluation.trials import Pairs
from fpvit.evaluation.verification import require_both_kinds
from fpvit.front_ends.sources import Outcome, Source, make_canvases, scan_of
from fpvit.inference.extraction import extract, extract_from_canvases, warn_of_other_minutiae
from fpvit.inference.model import Model, history
from fpvit.inference.model_files import IN_WORKDIR
from fpvit.inference.runs import held_out_of, holds_run, read_run
from fpvit.inference.scoring import (
    MAX_PRINTS,
    TemplateSet,
    collect,
    gather_lists,
    own_sources,
    require_few_enough,
)
from fpvit.inference.template import Template
from fpvit.inference.trained_on import has_synthetic_subjects, mark_of, with_subject
from fpvit.matching.features import READS
from fpvit.matching.matcher import EMBEDDING, MINUTIAE
from fpvit.prints.canvas import Canvas, CanvasSettings
from fpvit.prints.scans import UnusableImage, file_bytes

IN_GALLERY = "gallery:"  # Reports put this before the name of each print of a separate gallery.
_READERS = 16  # This many threads read files for their hashes, since a bucket is slow to answer.

_log = logging.getLogger(__name__)


class Extracted(NamedTuple):
    """This tuple holds the templates of some prints, and two more values for each print."""

    templates: TemplateSet
    marks: list[bytes]  # These are equal for identical images, as in `trained_on.mark_of`.
    # This is higher for a better print, and lowest for one that failed. Shards store no quality,
    # so the area of clear ridges on the canvas stands in for it.
    quality: np.ndarray


class LabelledPrints:
    """This class gives access to prints whose fingers are known, in shards or in images.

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
            self._generator = None
            if listing.layout == "fvc":  # `synthesize` writes this layout, and is slow to import.
                from fpvit.data.synthesis.generator import settings_in

                self._generator = settings_in(listing.root)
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

    def fvc_sets(self) -> list[str]:
        """Names the FVC set of each print. The list is empty if no folder is named after one."""
        return fvc.sets_of(self.origin if self.are_shards else str(self.path.resolve()), self.names)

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

    def canvases(
        self, names: Sequence[str], settings: CanvasSettings, workers: int | None
    ) -> Iterable[Outcome[Canvas]]:
        """Makes or reads the whole canvas of each named print, in order."""
        if self._shards is not None:
            return canvases_in(self._shards, names)
        made = make_canvases([self._sources[name] for name in names], settings, workers)
        return progress("draw", len(names), "print", made)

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
        return replace(model, canvas=self._shards.settings)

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


@dataclass(frozen=True)
class Selection:
    """This class holds the values of --protocol, --pairs and --gallery."""

    protocol: str = ALL
    pairs: Path | None = None
    gallery: Path | None = None

    @property
    def name(self) -> str:
        """The word for the protocol in metrics.json."""
        return "pairs" if self.pairs else "gallery" if self.gallery else self.protocol

    def check(self, has_data: bool, has_fold: bool) -> None:
        """Refuses the combinations that cannot work."""
        if self.protocol not in protocols.PROTOCOLS:
            raise unknown("protocol", self.protocol, protocols.PROTOCOLS)
        if self.protocol == FVC and (self.pairs or self.gallery):
            raise InputError("--protocol fvc chooses the pairs. Leave out --pairs and --gallery.")
        if self.gallery and not has_data:
            raise InputError("--gallery needs DATA, which holds the probes.")
        if self.gallery and has_fold:
            raise InputError(
                "--test-of divides one data set. Leave out --gallery, and the report gives the "
                "figures of each pair of sensors in DATA."
            )

    def read_alone(self, path: Path) -> tuple[score_files.PairScores, Comparisons]:
        """Reads a score file that comes with no data, so that its names must tell the fingers."""
        scores = score_files.read_scores(path)
        names, fingers, pairs = scores.names, list(map(score_files.finger_of, scores.names)), None
        if self.pairs:
            index = NameIndex(names, path.name)
            pairs, notes = protocols.read_pairs(self.pairs, index, index, fingers)
            scores = replace(scores, notes=(*scores.notes, *notes))
        elif self.protocol == FVC:
            sets = fvc.sets_of("", names)
            pairs = protocols.fvc_pairs(names, fingers, sets)
            return scores, Comparisons(names, fingers, pairs=pairs, sets=sets)
        return scores, Comparisons(names, fingers, pairs=pairs)


class HeldOut(NamedTuple):
    """This tuple names a training run, and the fold whose test subjects it held out."""

    run: Path
    number: int
    fold: Fold


class TestedPrints:
    """This class holds the prints of an evaluation, and the pairs of them that are compared.

    Attributes:
        sides: The prints, or else the probes and then the gallery.
        whole: All the prints of the first side, with those that are not tested.
        compared: The labels of the tested prints of all sides, and their pairs.
        notes: Remarks on the list of pairs.
    """

    def __init__(
        self, sides: list[LabelledPrints], selection: Selection, held: HeldOut | None = None
    ) -> None:
        self.sides, self.whole, self.notes = sides, copy.copy(sides[0]), list[str]()
        self._every_name, probes = self.names(), sides[0]
        self._indexes = [NameIndex(probes.names, probes.path.name)]
        self._indexes += [NameIndex(s.names, s.path.name, len(probes.names)) for s in sides[1:]]
        pairs, sets = None, []
        if selection.pairs:
            fingers = [finger for side in sides for finger in side.fingers]
            ends = self._indexes[0], self._indexes[-1]
            pairs, self.notes = protocols.read_pairs(selection.pairs, *ends, fingers)
        if held:
            probes.keep_subjects(held.fold.test, held.run)
        if pairs is not None:
            pairs = self._keep_listed(pairs)
        elif selection.protocol == FVC:
            sets = probes.fvc_sets()
            pairs = protocols.fvc_pairs(probes.names, probes.fingers, sets)
        elif selection.name == ALL and any(one.endswith(" A") for one in probes.fvc_sets()):
            _log.info("--protocol fvc gives a row for each FVC set, beside published figures.")
        self.compared = Comparisons(
            self.names(),
            [finger for side in sides for finger in side.fingers],
            [subject for side in sides for subject in side.subjects],
            self._sensors(),
            len(probes.names) if len(sides) > 1 else None,
            pairs,
            sets,
        )
        self._require_both_kinds(selection)

    @classmethod
    def read(
        cls, data: Path, options: ListingOptions, selection: Selection, held: HeldOut | None
    ) -> "TestedPrints":
        """Lists the data and any gallery, of which each host will extract its share."""
        if (gallery := selection.gallery) is None:
            return cls([LabelledPrints(data, options, shared=True)], selection, held)
        ours, theirs = options, options
        if holds_shards(gallery):
            theirs = ListingOptions()
        elif holds_shards(data):
            ours = ListingOptions()
        elif options.minutiae:
            raise InputError(
                "--minutiae can describe only one of DATA and --gallery. Make shards of the other "
                "with 'fpvit prepare'."
            )
        else:
            theirs = replace(options, errata=None)
        sides = [LabelledPrints(data, ours, True), LabelledPrints(gallery, theirs, True)]
        are_copies = sides[0].are_shards and sides[0].identity == sides[1].identity
        if are_copies or is_same_file(str(data), str(gallery)):
            raise InputError("--gallery is DATA, so each probe would find itself. Leave it out.")
        return cls(sides, selection, held)

    def names(self, mark: str = IN_GALLERY) -> list[str]:
        """Lists the names of the prints, with `mark` before those of a gallery."""
        probes, *gallery = self.sides
        return [*probes.names, *(mark + name for side in gallery for name in side.names)]

    def require_room_for_scores(self) -> None:
        """Refuses more pairs than memory holds, for the work that needs all their scores."""
        if self.compared.is_every_pair:
            require_few_enough(len(self.compared.names))
        elif (count := sum(self.compared.counts)) > (most := MAX_PRINTS**2 // 2):
            raise InputError(
                f"There are {count:,} pairs, and this holds the scores of at most {most:,}. Give "
                "fewer; plain 'fpvit evaluate' of a model takes any number."
            )

    def adopt_canvas(self, model: Model, name: str, scoring: str) -> Model:
        """Checks that a model fits the shards of each side, and returns it with their settings."""
        for side in self.sides:
            model = side.adopt_canvas(model, name, scoring)
            scoring = EMBEDDING if side.are_shards else scoring  # Two canvases must be alike.
        return model

    def read_scores(self, path: Path) -> score_files.PairScores:
        """Reads a score file, and keeps the scores among the tested prints."""
        every, tested = self._every_name, self.compared.names
        if self.compared.is_every_pair:
            return score_files.read_scores(path, every, tested)
        self.require_room_for_scores()
        if len(self.sides) > 1:
            listed = score_files.read_gallery_scores(path, every, *self._indexes)
        else:
            listed = score_files.read_listed_scores(path, every)
        return listed.among(np.flatnonzero(np.isin(every, tested)))

    def picture_of(self, name: str) -> np.ndarray | None:
        """Returns the picture of the print that has this name in `compared`."""
        if name in self.sides[0].names:
            return self.sides[0].picture_of(name)
        return self.sides[1].picture_of(name.removeprefix(IN_GALLERY))

    def described(self) -> dict[str, Any]:
        """Returns the keys "data" and "gallery" of metrics.json. It reads every image file."""
        about = [
            {
                "name": side.path.resolve().name,
                "prints": len(side.names),
                "fingers": len(set(side.fingers)),
                "subjects": len(set(side.subjects)),
                "identity": side.content_identity(),
            }
            for side in self.sides
        ]
        return dict(zip(("data", "gallery"), [*about, None], strict=False))

    def _sensors(self) -> list[str]:
        """Lists the sensors. Beside a gallery, a set that names none stands for a sensor."""
        if len(self.sides) == 1:
            return self.sides[0].sensors
        names = [side.path.name for side in self.sides]
        names = names if len({*names} - {""}) == 2 else ["probes", "gallery"]
        sides = zip(self.sides, names, strict=True)
        return [sensor or name for side, name in sides for sensor in side.sensors]

    def _keep_listed(self, pairs: Pairs) -> Pairs:
        """Drops the prints that no pair names, and the pairs of prints that are not tested."""
        is_tested = np.isin(self._every_name, self.names())
        kept = is_tested[pairs.first] & is_tested[pairs.second]
        if not kept.all():
            self.notes.append(f"{(~kept).sum():,} pair(s) of other subjects are left out.")
        used, places = np.unique([pairs.first[kept], pairs.second[kept]], return_inverse=True)
        wanted = {self._every_name[place] for place in used}
        for side, mark in zip(self.sides, ("", IN_GALLERY), strict=False):
            side.keep_only({name for name in side.names if mark + name in wanted})
        return Pairs(*places.reshape(2, -1))

    def _require_both_kinds(self, selection: Selection) -> None:
        impostor, genuine = self.compared.counts if self.compared.names else (0, 0)
        if selection.pairs and not (impostor and genuine):
            raise InputError(
                f"{selection.pairs} has {genuine:,} genuine and {impostor:,} impostor pairs. Error "
                "rates need both: add pairs of one finger and pairs of two."
            )
        if selection.gallery and not genuine:
            ours, theirs = (side.fingers[0] for side in self.sides)
            raise InputError(
                f"No finger of DATA, such as '{ours}', is in the gallery, whose fingers look like "
                f"'{theirs}'. Give a finger the same label in both, with --pattern or a manifest."
            )
        require_both_kinds(impostor, genuine)


def held_out_prints(path: Path) -> LabelledPrints:
    """Returns the prints that a training run held out, from the shards that it was trained on."""
    workdir = path.parent if path.name == IN_WORKDIR and not holds_run(path) else path
    if not holds_run(workdir):
        raise InputError(f"Give labelled prints for {path}. Only a workdir has its own.")
    data = read_run(workdir)["data"]
    if "sets" in data:
        raise InputError(f"{workdir} was trained on several data sets. Give prints to test it on.")
    place = any_path(data["path"])
    if not holds_shards(place) or (shards := Dataset(place)).identity != data["identity"]:
        raise InputError(f"The shards of {workdir} are no longer at {place}. Give other prints.")
    if not len(positions := held_out_of(workdir, shards.labels)):
        raise InputError(f"{workdir} held no fingers out. Give labelled prints to test it on.")
    prints = LabelledPrints(place, ListingOptions())
    prints.keep_only({shards.labels[position].name for position in positions})
    prints.are_held_out = True
    return prints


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
