"""Keeps the prints that an evaluation tests apart from those that anything is fitted on."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fpvit.data.folds import Fold
from fpvit.data.shards import holds_shards
from fpvit.data_prep.layouts import ListingOptions
from fpvit.errors import InputError
from fpvit.evaluation.score_files import read_scores
from fpvit.evaluation.score_fusion import Fusion
from fpvit.models.bundle import Model
from fpvit.workflows.fuse import fitted_on
from fpvit.workflows.labelled import LabelledPrints

_SAME = "Weights must be fitted on other fingers than those that are tested."


class HeldOut(NamedTuple):
    """This tuple names a training run, and the fold whose test subjects it held out."""

    run: Path
    number: int
    fold: Fold


def held_out_by(run: Path) -> HeldOut:
    """Reads the fold of the run that --test-of names."""
    # This module is slow to import.
    from fpvit.training.workdir import fold_of, holds_run, read_run

    if not holds_run(run) or (fold := fold_of(run)) is None:
        raise InputError(f"--test-of takes the workdir of a run with --fold, and {run} is none.")
    return HeldOut(run, read_run(run)["fold"], fold)


@dataclass(frozen=True)
class Fitting:
    """This class holds the prints and score files that --fit and --fit-scores name."""

    data: Path | None
    scores: list[Path]

    def __bool__(self) -> bool:
        return bool(self.data or self.scores)

    def check(self, fuse: bool, test_of: object, models: list[Path], scores: list[Path]) -> None:
        """Refuses combinations of --fuse, --fit and --fit-scores that cannot work."""
        if fuse and len(models) + len(scores) < 2:
            raise InputError("--fuse needs two or more of --model and --scores.")
        if not self:
            return
        if not fuse or test_of:
            raise InputError(
                "--fit and --fit-scores are for --fuse without --test-of, which fits on the "
                "validation subjects of its run."
            )
        if len(self.scores) != len(scores) or (models and self.data is None):
            raise InputError("Give --fit for the models, and one --fit-scores for each --scores.")
        if {path.resolve() for path in self.scores} & {path.resolve() for path in scores}:
            raise InputError(_SAME)

    def fusion(
        self,
        tested: LabelledPrints | None,
        models: Mapping[str, Model],
        options: ListingOptions | None,
        mode: str,
        workers: int | None,
    ) -> Fusion | None:
        """Fits the fusion weights on these prints and files, or returns None if there are none.

        The prints must not be the `tested` ones.
        """
        if not self:
            return None
        prints = None
        if self.data is not None:
            own = None if holds_shards(self.data) else options
            prints = LabelledPrints(self.data, own or ListingOptions(), shared=True)
            if tested and prints.are_also(tested):
                raise InputError(_SAME)
        files = {path: read_scores(path, prints.names if prints else None) for path in self.scores}
        return fitted_on(prints, models, files, mode, workers)
