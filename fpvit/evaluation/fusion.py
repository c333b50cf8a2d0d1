"""Fuses scores or models, with weights that are fitted on other prints than those tested."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import optimize, special

from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path
from fpvit.data_prep.layouts import ListingOptions
from fpvit.evaluation.labelled import LabelledPrints
from fpvit.evaluation.protocols import Comparisons
from fpvit.evaluation.score_files import PairScores, finger_of
from fpvit.evaluation.trials import upper_triangle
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
            model = fused(loaded, fit_on(prints, [], loaded, EMBEDDING, workers, fold).raw_weights)
            model = replace(model, training=model.training | {"fitted_on": prints.origin})
        save_model(model, out, is_new=True)
    return out


def equal_fusion(scores: Sequence[Float[np.ndarray, " pairs"]]) -> Fusion:
    """Weights all systems alike. It takes their scales from all pairs, and needs no labels."""
    scored = [one[np.isfinite(one)].astype(np.float64) for one in scores]
    means = [float(one.mean()) if one.size else 0.0 for one in scored]
    deviations = [(float(one.std()) if one.size else 0.0) or 1.0 for one in scored]
    return Fusion([1 / len(scores)] * len(scores), means, deviations)


def fit_fusion(scores: Sequence[Float[np.ndarray, " pairs"]], fingers: ArrayLike) -> Fusion:
    """Fits positive weights by logistic regression, on `every_pair` of prints of these fingers.

    With few pairs, the weights stay nearly equal.
    """
    equal, labels = equal_fusion(scores), np.unique(fingers, return_inverse=True)[1]
    same = upper_triangle(labels[:, None] == labels)
    scored = np.any([np.isfinite(one) for one in scores], axis=0)
    genuine, impostor = np.flatnonzero(scored & same), np.flatnonzero(scored & ~same)
    require_both_kinds(len(impostor), len(genuine))
    impostor = np.random.default_rng(0).permutation(impostor)[:_MOST_IMPOSTORS]
    chosen = np.concatenate([genuine, impostor])
    values = np.vstack([equal.normalised([one[chosen] for one in scores]), np.ones(len(chosen))])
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

    bounds = [(_LEAST_SLOPE, None)] * len(scores) + [(None, None)]
    found = optimize.minimize(loss, [*equal.weights, 0], jac=True, bounds=bounds, tol=1e-12).x[:-1]
    return Fusion((found / found.sum()).tolist(), equal.means, equal.deviations)


def fit_on(
    prints: LabelledPrints | None,
    files: Sequence[PairScores],
    models: Mapping[str, Model],
    scoring: str,
    workers: int | None,
    fold: int | None = None,
) -> Fusion:
    """Fits weights for the models and then the score files. Files alone need no `prints`."""
    names = prints.names if prints else files[0].names
    compared = Comparisons(names, prints.fingers if prints else list(map(finger_of, names)))
    of_files, of_models = arrays_of(files, compared), []
    for name, model in models.items():
        assert prints
        prints.warn_if_seen(model, f"The model {name}", "the weights may favour it", fold)
        templates = prints.templates(prints.adopt_canvas(model, name, scoring), scoring, workers)
        matrix = templates.match(Matcher(scoring, model.calibration))
        of_models.append(upper_triangle(matrix))
    return fit_fusion(of_models + of_files, compared.fingers)


def arrays_of(files: Sequence[PairScores], compared: Comparisons) -> list[np.ndarray]:
    """Returns each file's scores for the compared pairs, since fusion needs all of those."""
    if compared.is_every_pair:
        require_few_enough(len(compared.names))
    for file in files:
        if file.names != files[0].names:
            raise InputError(
                f"{file.path} and {files[0].path} do not name the same prints. Give the labelled "
                "prints too, and those that a file leaves out count as failed."
            )
    return [file.of(compared.listed()) for file in files]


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
