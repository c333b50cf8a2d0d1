"""Makes the canvases that go into a shard, from image files or straight from the generator."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpvit.canvas.arrays import Parts, parts_of
from fpvit.canvas.canvas import Canvas
from fpvit.data.schema import PLACES, Label, RecordForm
from fpvit.data_prep.listing import Entry
from fpvit.errors import InputError
from fpvit.front_ends.interface import Print
from fpvit.inputs.placement import SETTING
from fpvit.inputs.sources import Outcome, Source, canvases, process, usable_canvas
from fpvit.minutiae.points import Minutiae
from fpvit.scans.decoding import Scan
from fpvit.scans.resolution import PPI
from fpvit.synthesis.dataset import names_of
from fpvit.synthesis.generator import Generator
from fpvit.workers import ordered_map

# This is a print's label and its arrays or its failure. A print that another one replaces has no
# label.
Made = tuple[Label | None, Outcome[Parts]]

_SPARE_PRINTS = 6  # A finger gets this many tries more than twice its number of impressions.
_HOPELESS_FINGERS = 8


@dataclass(frozen=True)
class ImageFiles:
    """These are labelled image files, with absolute paths."""

    entries: Sequence[Entry]

    def __len__(self) -> int:
        return len(self.entries)

    def sample(self, prints: int) -> "ImageFiles":
        """Returns some of the prints, evenly spread."""
        return ImageFiles(self.entries[:: max(1, len(self) // prints)][:prints])

    def made(self, form: RecordForm, workers: int | None) -> Iterator[Made]:
        """Yields the label and the outcome of each print."""
        sources, settings = [entry.source for entry in self.entries], form.canvas
        if on_devices():
            drawn = canvases(sources, settings, workers, form.pictures)
            outcomes: Iterator[Outcome[Parts]] = (outcome.map(_arrays) for outcome in drawn)
        else:
            each = functools.partial(process, functools.partial(_drawn, form), settings=settings)
            outcomes = ordered_map(each, sources, workers or 1, _crashed)
        return zip((entry.label for entry in self.entries), outcomes, strict=True)


@dataclass(frozen=True)
class SyntheticFingers:
    """These are numbered fingers of a generator.

    A print that screening refuses is replaced by the finger's next one, so every finger has its
    mates. Only a finger that runs out of tries has failed prints.
    """

    generator: Generator
    numbers: range
    impressions: int

    def __len__(self) -> int:
        return len(self.numbers) * self.impressions

    def sample(self, prints: int) -> "SyntheticFingers":
        """Returns as many of the fingers as have about this number of prints."""
        return dataclasses.replace(self, numbers=self.numbers[: max(1, prints // self.impressions)])

    def made(self, form: RecordForm, workers: int | None) -> Iterator[Made]:
        """Yields the label and the outcome of each print."""
        each, any_usable = functools.partial(self._finger, form), False
        for count, prints in enumerate(ordered_map(each, self.numbers, workers or 1, _killed), 1):
            any_usable |= any(not outcome.failure for _, outcome in prints)
            if count == _HOPELESS_FINGERS and not any_usable:
                raise InputError(
                    f"No print can be used with these settings: {prints[0][1].failure}"
                )
            yield from prints

    def _finger(self, form: RecordForm, number: int) -> list[Made]:
        """Makes the usable prints of one finger, in the order of their names."""
        finger, subject = names_of(self.generator, number)
        usable: list[Outcome[Parts]] = []
        refused: list[Outcome[Parts]] = []
        most, asked = 2 * self.impressions + _SPARE_PRINTS, self.impressions
        while len(usable) < self.impressions and (tried := len(usable) + len(refused)) < most:
            for index, made in enumerate(self.generator.prints(number, asked)[tried:], tried + 1):
                scan = Scan(made.image / np.float32(255), (PPI, PPI))
                draw = functools.partial(_drawn, form, impression=made)
                outcome = process(draw, Source(f"{finger}_{index}", "", image=scan), form.canvas)
                (refused if outcome.failure else usable).append(outcome)
                if len(usable) == self.impressions:
                    break
            asked = min(most, asked + self.impressions - len(usable) + 1)
        lacking = self.impressions - len(usable)
        kept = sorted([*usable, *refused[:lacking]], key=lambda outcome: outcome.name)
        labelled: list[Made] = [(Label(one.name, finger, subject, ""), one) for one in kept]
        return labelled + [(None, one) for one in refused[lacking:]]


def on_devices() -> bool:
    """Tells whether the user asks for the front end to run on an accelerator.

    Shards are otherwise made on the cores, so that they are the same on any machine, and so that a
    training run can keep the accelerator.
    """
    return os.environ.get(SETTING, "").strip().lower() == "devices"


def _drawn(form: RecordForm, print_: Print, minutiae: Minutiae, impression: Any = None) -> Parts:
    arrays = _arrays(usable_canvas(print_, minutiae, form.canvas, form.pictures))
    if not form.places:
        return arrays
    # A canvas keeps every minutia in its order, and a synthetic image is at 500 ppi already.
    return {**arrays, PLACES: impression.places(minutiae.x_px, minutiae.y_px)}


def _arrays(canvas: Canvas) -> Parts:
    return {**parts_of(canvas), "pose": np.array(dataclasses.astuple(canvas.pose), np.float32)}


def _crashed(source: Source) -> Outcome[Parts]:
    return Outcome(source.name, failure="reading it crashed the image decoder")


def _killed(number: int) -> list[Made]:
    raise InputError(
        f"The process that made finger {number:,} was killed. If the machine ran out of memory, "
        "lower --workers. The same command goes on from here."
    )
