"""Fuses models into a bundle, and fits the weights of any systems on validation prints."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from fpvit.data_prep.layouts import ListingOptions
from fpvit.errors import InputError
from fpvit.evaluation.score_files import PairScores, finger_of
from fpvit.evaluation.score_fusion import Fusion, fit_fusion
from fpvit.files.storage import StrPath, any_path
from fpvit.inference.scoring import match, require_few_enough
from fpvit.models.bundle import Model, load_model, new_bundle, require_no_other_files, save_model
from fpvit.models.bundle_files import IN_WORKDIR
from fpvit.models.calibration import EMBEDDING
from fpvit.models.joining import fused
from fpvit.models.names import choose_models
from fpvit.workflows.labelled import LabelledPrints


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
        matrices.insert(index, match(templates, scoring=mode, calibration=model.calibration))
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
    # This module is slow to import.
    from fpvit.training.workdir import fold_of, holds_run, read_run

    runs = [path.parent if path.name == IN_WORKDIR else path for path in models]
    if not all(holds_run(r) and read_run(r)["data"]["identity"] == prints.identity for r in runs):
        return None
    fold, *others = map(fold_of, runs)
    if fold is None or any(other != fold for other in others):
        return None
    prints.keep_subjects(fold.validation, runs[0])
    return read_run(runs[0])["fold"]
