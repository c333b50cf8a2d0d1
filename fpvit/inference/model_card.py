"""Makes a model fit to be published: it leaves out personal names, and writes the model's card."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from fpvit import __version__
from fpvit.inference import trained_on
from fpvit.inference.hub import repository_of
from fpvit.inference.model import Model, history
from fpvit.inference.model_files import is_recalibrated
from fpvit.networks.table import own_code

CARD = "README.md"
_SYNTHETIC = re.compile(r"synthetic( seed \d+)?")
_UNNAMED = "unnamed prints"
# A shared model keeps only these facts of its history. Others may hold a folder's name.
_IMPERSONAL = {
    *("data_identity", "config_identity", "model", "minutiae_from", "fold", "prints", "fingers"),
    *("subjects", "impostor_pairs", "same_person_pairs", "step", "total_steps", "validation_eer"),
    *("version", "synthetic"),
}


def for_sharing(model: Model) -> Model:
    """Returns the same model without the names of folders, and the hashes of people's names."""
    if model.identity.name and not is_recalibrated(model.identity, model.calibration):
        return model
    source = _impersonal(model.calibration.source)
    calibration = dataclasses.replace(model.calibration, source=source)
    return dataclasses.replace(model, training=_impersonal(model.training), calibration=calibration)


def model_card(model: Model) -> bytes:
    """Returns the README.md of a bundle. It holds figures and fpvit's own words, and no others."""
    settings, parameters = model.architecture()
    runs, identity = history(model.training), model.identity
    bases = [name for run in runs if (name := repository_of(run.get("published")))]
    metadata: dict[str, Any] = {
        "library_name": "fpvit",
        "pipeline_tag": "image-feature-extraction",
        "tags": ["fingerprint", "biometrics", "jax"],
    }
    if identity.name:  # The maker of any other model chooses its licence.
        metadata["license"] = "apache-2.0"
    if bases:
        metadata["base_model"] = sorted(set(bases))
    facts = {
        "Network": " + ".join(f"`{name}`" for name in _networks(settings)),
        "Parameters": f"{parameters:,}",
        "Embedding": f"{identity.width:,} values of unit length",
        "Canvas": f"`{model.canvas}`",
        "Identity": f"`{identity.digest}`",
        "Written by": f"fpvit {__version__}",
    }
    sections = [
        "\n".join(["---", *(f"{k}: {json.dumps(v)}" for k, v in metadata.items()), "---"]),
        f"# Fingerprint embedding model {identity}",
        "This model for the fpvit toolkit turns a fingerprint image into a vector. The dot product "
        "of two vectors is their score, and vectors of different models cannot be compared.",
        _table(["Fact", "Value"], [list(row) for row in facts.items()]),
        "## Use",
        "Write this repository's name in place of `OWNER/NAME`. Add `@COMMIT` to keep to one "
        "version.",
        '```python\nimport fpvit\n\nvectors = fpvit.load("hf:OWNER/NAME")(["a.png", "b.png"])\n```',
        *_own_code(model),
        "## Training",
        *_training(runs),
        "## Thresholds",
        *_thresholds(model),
        "## Limits",
        "Error rates depend on the sensor and on the people, so measure them on your own prints "
        "with `fpvit evaluate`. The model does not detect fake fingers. Its vectors are biometric "
        "data, and need the same care as the prints.",
    ]
    return ("\n\n".join(sections) + "\n").encode()


def _impersonal(record: Mapping[str, Any]) -> dict[str, Any]:
    """Copies a record of training or of calibration, and all the records within it."""
    kept: dict[str, Any] = {}
    for key, value in record.items():
        if key in _IMPERSONAL or value is None:
            kept[key] = value
        elif key == "data":
            names = value.split(" + ")
            kept[key] = " + ".join(n if _SYNTHETIC.fullmatch(n) else _UNNAMED for n in names)
        elif key == "published":
            kept[key] = value if repository_of(value) else "unnamed weights"
        elif key == "before":
            kept[key] = _impersonal(value)
        elif key in ("members", trained_on.KEY):
            kept[key] = list(map(_impersonal, value))
        elif key == "image_hashes":
            kept |= trained_on.without_subjects(value)
    return kept


def _networks(settings: Mapping[str, Any]) -> list[str]:
    members = settings.get("members", [])
    return [name for member in members for name in _networks(member)] or [settings["name"]]


def _own_code(model: Model) -> list[str]:
    if not own_code(model.network.config):
        return []
    return [
        "The network is not one of fpvit's own, and fpvit runs no code from the hub. Get its code "
        "from the author, read it, and import it first or give it with `--plugin`."
    ]


def _training(runs: list[Mapping[str, Any]]) -> list[str]:
    rows = []
    for run in filter(lambda run: "prints" in run, runs):
        sets = run.get("data", "").split(" + ")
        kinds = {"synthetic" if _SYNTHETIC.fullmatch(name) else "other" for name in sets}
        counts = [f"{run[key]:,}" if key in run else "" for key in ("prints", "fingers", "step")]
        eer = "" if run.get("validation_eer") is None else f"{run['validation_eer']:.2%}"
        rows.append([" and ".join(sorted(kinds, reverse=True)), *counts, eer])
    if not rows:
        return ["The model has no record of its training."]
    return [
        "Each row is one run, listed before any that it started from. The EER was measured on "
        "held-out fingers of the same data, so other prints may give a higher one.",
        _table(["Kind of prints", "Prints", "Fingers", "Steps", "Validation EER"], rows),
    ]


def _thresholds(model: Model) -> list[str]:
    thresholds, source = model.calibration.thresholds, model.calibration.source
    if not thresholds:
        return [
            "The model has none, so it scores but does not decide. `fpvit calibrate` sets them."
        ]
    rates = sorted({far for one in thresholds.values() for far in one}, key=float, reverse=True)
    rows = [
        [far, *(f"{one[far]:.3f}" if far in one else "" for one in thresholds.values())]
        for far in rates
    ]
    text = "A pair matches from these scores on, for each way of scoring."
    if source.keys() >= {"prints", "fingers"}:
        text += f" They were set on {source['prints']:,} prints of {source['fingers']:,} fingers."
    return [text, _table(["False-accept rate", *thresholds], rows)]


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
