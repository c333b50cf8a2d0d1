"""Applies a protocol, a pair list or a gallery to the data, and says which pairs are compared."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fpvit.base.errors import InputError, unknown
from fpvit.base.storage import is_same_file
from fpvit.data.dataset import holds_shards
from fpvit.data.labels import Fold
from fpvit.data_prep.layouts import ListingOptions
from fpvit.evaluation.labelled import LabelledPrints
from fpvit.evaluation.protocols import (
    ALL,
    FVC,
    PROTOCOLS,
    Comparisons,
    NameIndex,
    fvc_pairs,
    read_pairs,
)
from fpvit.evaluation.score_files import (
    PairScores,
    finger_of,
    read_gallery_scores,
    read_listed_scores,
    read_scores,
)
from fpvit.evaluation.trials import Pairs
from fpvit.evaluation.verification import require_both_kinds
from fpvit.inference.model import Model
from fpvit.inference.scoring import MAX_PRINTS, require_few_enough
from fpvit.matching.matcher import EMBEDDING

IN_GALLERY = "gallery:"  # Reports put this before the name of each print of a separate gallery.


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
        if self.protocol not in PROTOCOLS:
            raise unknown("protocol", self.protocol, PROTOCOLS)
        if self.protocol == FVC and (self.pairs or self.gallery):
            raise InputError("--protocol fvc chooses the pairs. Leave out --pairs and --gallery.")
        if self.gallery and not has_data:
            raise InputError("--gallery needs DATA, which holds the probes.")
        if self.gallery and has_fold:
            raise InputError(
                "--test-of divides one data set. Leave out --gallery, and the report gives the "
                "figures of each pair of sensors in DATA."
            )

    def read_alone(self, path: Path) -> tuple[PairScores, Comparisons]:
        """Reads a score file that comes with no data, so that its names must tell the fingers."""
        scores = read_scores(path)
        names, fingers, pairs = scores.names, list(map(finger_of, scores.names)), None
        if self.pairs:
            index = NameIndex(names, path.name)
            pairs, notes = read_pairs(self.pairs, index, index, fingers)
            scores = replace(scores, notes=(*scores.notes, *notes))
        elif self.protocol == FVC:
            pairs = fvc_pairs(names, fingers)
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
        pairs = None
        if selection.pairs:
            fingers = [finger for side in sides for finger in side.fingers]
            ends = self._indexes[0], self._indexes[-1]
            pairs, self.notes = read_pairs(selection.pairs, *ends, fingers)
        if held:
            probes.keep_subjects(held.fold.test, held.run)
        if pairs is not None:
            pairs = self._keep_listed(pairs)
        elif selection.protocol == FVC:
            pairs = fvc_pairs(probes.names, probes.fingers)
        self.compared = Comparisons(
            self.names(),
            [finger for side in sides for finger in side.fingers],
            [subject for side in sides for subject in side.subjects],
            self._sensors(),
            len(probes.names) if len(sides) > 1 else None,
            pairs,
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

    def read_scores(self, path: Path) -> PairScores:
        """Reads a score file, and keeps the scores among the tested prints."""
        every, tested = self._every_name, self.compared.names
        if self.compared.is_every_pair:
            return read_scores(path, every, tested)
        self.require_room_for_scores()
        if len(self.sides) > 1:
            listed = read_gallery_scores(path, every, *self._indexes)
        else:
            listed = read_listed_scores(path, every)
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
