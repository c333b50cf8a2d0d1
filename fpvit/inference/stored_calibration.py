"""Reads a model's thresholds without its weights, so that matching templates needs no JAX."""

import functools

from fpvit.base.checksums import naming_damage
from fpvit.base.storage import StrPath, read_document
from fpvit.inference.model_files import (
    PACKAGED,
    Calibration,
    ModelIdentity,
    corrected_calibration,
    model_path,
)
from fpvit.matching import local


def digest_and_calibration(model: StrPath) -> tuple[str, Calibration]:
    """Returns the digest of a model's identity, and its calibration."""
    folder = model_path(model)
    packaged = next((one.digest for one in PACKAGED.values() if one.folder == folder), None)
    for file in (folder / "model.json", folder / "model" / "model.json"):
        if file.is_file():
            document = read_document(file, "fpvit model", 1, ["calibration"])
            with naming_damage(file):
                calibration = corrected_calibration(document["calibration"])
            digest = packaged or document.get("identity")
            if digest and calibration.matcher == local.VERSION:
                return digest, calibration
            break
    # An older bundle does not state its identity. Loading also explains whatever else is wrong.
    from fpvit.inference.model import load_model

    loaded = load_model(model)
    return loaded.identity.digest, loaded.calibration


@functools.cache
def packaged_calibration(name: str) -> Calibration:
    """Returns the calibration that a packaged model comes with."""
    return digest_and_calibration(PACKAGED[name].folder)[1]


def is_recalibrated(model: ModelIdentity, calibration: Calibration) -> bool:
    """Tells whether a model is a copy of a packaged one, with thresholds of its own."""
    return model.name is not None and calibration != packaged_calibration(model.name)
