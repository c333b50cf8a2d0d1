"""Joins models into one."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from fpvit.errors import InputError
from fpvit.models.bundle import Model, load_model, model_paths, require_no_other_files, save_model
from fpvit.models.fused import Fused
from fpvit.storage import StrPath, local_path


def fuse(
    models: Iterable[StrPath], out: StrPath, *, weights: Sequence[float] | None = None
) -> Path:
    """Writes a bundle whose score is the weighted mean of the models' cosines.

    It has no thresholds until it is calibrated.
    """
    paths, out = model_paths(models), local_path(out)
    weights = [1.0] * len(paths) if weights is None else list(weights)
    if len(paths) < 2:
        raise InputError("Give --model at least twice.")
    if len(weights) != len(paths) or not all(0 < weight < math.inf for weight in weights):
        raise InputError("Give one --weight above 0 for each --model, or none for equal weights.")
    require_no_other_files(out)
    if out.resolve() in [path.resolve() for path in paths]:
        raise InputError(f"{out} is one of the models. Choose another --out.")
    save_model(fused(dict(zip(map(str, paths), map(load_model, paths), strict=True)), weights), out)
    return out


def fused(models: dict[str, Model], weights: Sequence[float]) -> Model:
    (name, first), *others = models.items()
    if len(models) < len(weights):
        raise InputError("A model is given twice. Give it once, with a larger --weight.")
    for other_name, other in others:
        if other.canvas != first.canvas:
            raise InputError(
                f"Fused models share one canvas, but {name} has {first.canvas} and {other_name} "
                f"has {other.canvas}. Train them on shards with the same settings."
            )
    network = Fused(
        [model.network for model in models.values()], [w / sum(weights) for w in weights]
    )
    users = [model for model in models.values() if model.network.uses_minutiae]
    training = {
        "minutiae_from": sorted(
            {code for m in users for code in m.training.get("minutiae_from", [])}
        ),
        "members": [model.training for model in models.values()],
    }
    return Model(network, first.canvas, training)
