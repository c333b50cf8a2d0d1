"""Fuses scores or models, with weights that are fitted on other prints than those tested."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import optimize, special

from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path
from fpvit.data.dataset import holds_shards
from fpvit.data.labels import Fold
from fpvit.data_prep.layouts import ListingOptions
from fpvit.evaluation.labelled import LabelledPrints
from fpvit.evaluation.score_files import PairScores, finger_of, read_scores
from fpvit.evaluation.verification import require_both_kinds
from fpvit.inference.model import (
    Model,
    fused,
    load_model,
    new_bundle,
    require_no_other_files,
    save_model,
)
from fpvit.inference.model_files import IN_WORKDIR, choose_models
from fpvit.inference.runs import fold_of, holds_run, read_run
from fpvit.inference.scoring import require_few_enough
from fpvit.matching.matcher import EMBEDDING, Matcher

# Fuses the scores of several systems, whatever their scales.

_MOST_IMPOSTORS = 1_000_000  # A fit samples at most this many impostor pairs.
_GENUINE_PRIOR = 0.1  # This is below a half, since thresholds are set where impostors are rare.
_LEAST_SLOPE = 1e-3


@dataclass(frozen=True)
class Fusion:
    """A fusion is a weighted mean of scores that are each brought to mean 0 and deviation 1."""

    weights: list[float]  # They sum to 1.
    means: list[float]
    deviations: list[float]

    def __call__(self, scores: Sequence[np.ndarray]) -> np.ndarray:
        """Fuses the systems' scores. A pair on which all systems failed scores minus infinity."""
        scored = np.any([np.isfinite(one) for one in scores], axis=0)
        return np.where(scored, np.tensordot(self.weights, self.normalised(scores), 1), -np.inf)

    def normalised(self, scores: Sequence[np.ndarray]) -> np.ndarray:
        """Brings each system's scores to mean 0 and deviation 1.

        Where a system failed it counts as 0, and the others grow to keep the deviation of the sum.
        """
        parts = zip(scores, self.means, self.deviations, strict=True)
        values = np.stack([(one - np.float64(mean)) / spread for one, mean, spread in parts])
        squares, scored = np.square(self.weights), np.isfinite(values)
        present = np.tensordot(squares / squares.sum(), scored, 1)
        return np.where(scored, values, 0) / np.sqrt(np.where(present > 0, present, 1))

    @property
    def raw_weights(self) -> list[float]:
        """The weights for the unnormalised scores that put the pairs in the same order."""
        slopes = np.divide(self.weights, self.deviations)
        return (slopes / slopes.sum()).tolist()


def equal_fusion(matrices: Sequence[np.ndarray]) -> Fusion:
    """Weights all systems alike. It takes their scales from all pairs, and needs no labels.

    Each system's scores are a symmetric matrix or a flat list.
    """
    scored = [pairs[np.isfinite(pairs)].astype(np.float64) for pairs in map(_pairs, matrices)]
    means = [float(one.mean()) if one.size else 0.0 for one in scored]
    deviations = [(float(one.std()) if one.size else 0.0) or 1.0 for one in scored]
    return Fusion([1 / len(matrices)] * len(matrices), means, deviations)


def fit_fusion(
    matrices: Sequence[Float[np.ndarray, "prints prints"]], fingers: Sequence[str]
) -> Fusion:
    """Fits positive weights by logistic regression. With few pairs, they stay nearly equal."""
    equal, labels = equal_fusion(matrices), np.unique(fingers, return_inverse=True)[1]
    pairs, same = list(map(_pairs, matrices)), _pairs(labels[:, None] == labels)
    scored = np.any([np.isfinite(one) for one in pairs], axis=0)
    genuine, impostor = np.flatnonzero(scored & same), np.flatnonzero(scored & ~same)
    require_both_kinds(len(impostor), len(genuine))
    impostor = np.random.default_rng(0).permutation(impostor)[:_MOST_IMPOSTORS]
    chosen = np.concatenate([genuine, impostor])
    values = np.vstack([equal.normalised([one[chosen] for one in pairs]), np.ones(len(chosen))])
    values *= np.where(same[chosen], 1, -1)
    shares = np.where(
        same[chosen], _GENUINE_PRIOR / len(genuine), (1 - _GENUINE_PRIOR) / len(impostor)
    )
    # The penalty on uneven weights counts as much as one genuine pair.
    penalty = _GENUINE_PRIOR / len(genuine)

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        margins, uneven = parameters @ values, parameters[:-1] - parameters[:-1].mean()
        slope = values @ (-shares * special.expit(-margins)) + np.append(penalty * uneven, 0)
        return shares @ np.logaddexp(0, -margins) + penalty * (uneven @ uneven) / 2, slope

    bounds = [(_LEAST_SLOPE, None)] * len(matrices) + [(None, None)]
    found = optimize.minimize(loss, [*equal.weights, 0], jac=True, bounds=bounds, tol=1e-12).x[:-1]
    return Fusion((found / found.sum()).tolist(), equal.means, equal.deviations)


def _pairs(matrix: np.ndarray) -> np.ndarray:
    return matrix if matrix.ndim == 1 else matrix[np.triu(np.ones(matrix.shape, bool), 1)]


# Fuses models into a bundle, and fits the weights of any systems on validation prints.


def fuse(
    models: Iterable[StrPath],
    out: StrPath,
    *,
    weights: Sequence[float] | None = None,
    fit: StrPath | None = None,
    options: ListingOptions | None = None,
    workers: int | None = None,
) -> Path:
    """Joins models into one, whose score is the weighted mean of their cosines.

    The new bundle has no thresholds until it is calibrated.

    Args:
        models: Two or more models with the same canvas, each as for `fpvit.load`.
        out: The folder for the new bundle.
        weights: A weight for each model. By default, the weights are equal.
        fit: Labelled prints on which to fit the weights, in place of `weights`.
        options: What you know about the images in `fit`.
        workers: The number of processes that extract minutiae.

    Returns:
        The folder of the new bundle.
    """
    paths, out = [model.path for model in choose_models(models)], any_path(out)
    if fit is not None and weights is not None:
        raise InputError("Give --weight or --fit, not both.")
    weights = [1.0] * len(paths) if weights is None else list(weights)
    if len(paths) < 2:
        raise InputError("Give --model at least twice.")
    if len(weights) != len(paths) or not all(0 < weight < math.inf for weight in weights):
        raise InputError("Give one --weight above 0 for each --model, or none for equal weights.")
    require_no_other_files(out)
    if out.resolve() in [path.resolve() for path in paths]:
        raise InputError(f"{out} is one of the models. Choose another --out.")
    with new_bundle(out):
        loaded = {str(path): load_model(path) for path in paths}
        model = fused(loaded, weights)
        if fit is not None:
            prints = LabelledPrints(any_path(fit), options or ListingOptions())
            fold = _keep_validation_subjects(prints, paths)
            model = fused(
                loaded, fitted_on(prints, loaded, {}, EMBEDDING, workers, fold).raw_weights
            )
            model = dataclasses.replace(
                model, training=model.training | {"fitted_on": prints.origin}
            )
        save_model(model, out)
    return out


def fitted_on(
    prints: LabelledPrints | None,
    models: Mapping[str, Model],
    files: Mapping[Path, PairScores],
    mode: str,
    workers: int | None,
    fold: int | None = None,
) -> Fusion:
    """Fits weights for the models and then the score files. Files alone need no `prints`."""
    matrices, fingers = file_matrices(files, prints)
    for index, (name, model) in enumerate(models.items()):
        assert prints
        prints.warn_if_seen(model, f"The model {name}", "the weights may favour it", fold)
        templates = prints.templates(prints.fitted(model, name, mode), mode, workers)
        matrices.insert(index, templates.match(Matcher(mode, model.calibration)))
    return fit_fusion(matrices, fingers)


def file_matrices(
    files: Mapping[Path, PairScores], prints: LabelledPrints | None
) -> tuple[list[np.ndarray], list[str]]:
    """Returns the whole matrix of each score file, and the fingers of the rows."""
    names = prints.names if prints else next(iter(files.values())).names
    require_few_enough(len(names))
    matrices = []
    for path, pairs in files.items():
        if pairs.names != names:
            raise InputError(
                f"{path} and {next(iter(files))} do not name the same prints. Give the labelled "
                "prints too, and those that a file leaves out count as failed."
            )
        try:
            matrices.append(pairs.matrix())
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
    return matrices, prints.fingers if prints else list(map(finger_of, names))


def _keep_validation_subjects(prints: LabelledPrints, models: Sequence[Path]) -> int | None:
    """Keeps only the validation subjects, if all the models are runs of one fold of `prints`.

    Returns the number of that fold, or None if there is no such fold.
    """
    runs = [path.parent if path.name == IN_WORKDIR else path for path in models]
    if not all(holds_run(r) and read_run(r)["data"]["identity"] == prints.identity for r in runs):
        return None
    fold, *others = map(fold_of, runs)
    if fold is None or any(other != fold for other in others):
        return None
    prints.keep_subjects(fold.validation, runs[0])
    return read_run(runs[0])["fold"]


# Keeps the prints that an evaluation tests apart from those that anything is fitted on.

_SAME = "Weights must be fitted on other fingers than those that are tested."


class HeldOut(NamedTuple):
    """This tuple names a training run, and the fold whose test subjects it held out."""

    run: Path
    number: int
    fold: Fold


def held_out_by(run: Path) -> HeldOut:
    """Reads the fold of the run that --test-of names."""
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
