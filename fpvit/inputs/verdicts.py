"""Reports the quality of prints, and the reasons for which any would be refused."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fpvit.canvas.settings import CanvasSettings
from fpvit.front_ends.interface import Print
from fpvit.inputs.sources import Source, Tally, process_all, usable_canvas
from fpvit.minutiae.points import Minutiae
from fpvit.scans.decoding import UnusableImage
from fpvit.terminal import progress


@dataclass(frozen=True)
class PrintQuality:
    """This is the judgement of one print. It is true if the print is usable.

    Attributes:
        name: The name of the print.
        quality: How likely the print is to match another impression of its finger, from 0 to 100.
            It is 0 for a print that is not usable.
        usable: Whether enrolling and matching accept the print without `allow_unusable`.
        reasons: What is wrong with the print and how to mend it. It is empty if that is usable.
    """

    name: str
    quality: float
    usable: bool
    reasons: list[str]

    def __bool__(self) -> bool:
        return self.usable


def judge_all(
    sources: list[Source], settings: CanvasSettings, workers: int | None
) -> list[PrintQuality]:
    """Judges each source as a model with these settings would, and warns of the notices."""
    lenient = (replace(source, allow_unusable=True) for source in sources)
    outcomes = process_all(functools.partial(_reasons, settings), lenient, settings, workers)
    tally, results = Tally(), []
    for outcome in progress("quality", len(sources), "print", outcomes):
        reasons = [outcome.failure] if outcome.product is None else outcome.product
        quality = 0.0 if reasons else round(outcome.quality or 0.0, 1)
        results.append(PrintQuality(outcome.name, quality, not reasons, reasons))
        if not reasons:
            tally.add(outcome)
    tally.report_notices()
    return results


def _reasons(settings: CanvasSettings, print_: Print, minutiae: Minutiae) -> list[str]:
    if print_.flaws:
        return list(print_.flaws)
    try:
        usable_canvas(print_, minutiae, settings, pictures=False)
    except UnusableImage as error:
        return [str(error)]
    return []


def summary_of(qualities: Sequence[float]) -> dict[str, float] | None:
    """Sums up the qualities of a data set, or returns None if none is known."""
    if not qualities:
        return None
    figures = [*np.percentile(qualities, [0, 10, 50]), np.mean(qualities)]
    names = ("lowest", "p10", "median", "mean")
    return {name: round(float(figure), 1) for name, figure in zip(names, figures, strict=True)}
