"""Adapts a model to a user's sensor, and measures whether that helped."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from fpvit import __version__
from fpvit.data.schema import Label
from fpvit.data.shards import Shards, holds_shards
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.data_prep.listing import Listing
from fpvit.data_prep.preparation import prepare_listing
from fpvit.data_prep.shard_writer import input_digest
from fpvit.data_prep.stamps import Stamps
from fpvit.errors import InputError
from fpvit.files.checksums import naming_damage
from fpvit.files.storage import (
    StrPath,
    any_path,
    exclusive,
    local_path,
    read_document,
    remove_folder,
    require_empty,
    write_document,
)
from fpvit.inference.scoring import match
from fpvit.inputs.sources import Tally
from fpvit.models import trained_on
from fpvit.models.bundle import Model, load_model, require_no_other_files, save_model
from fpvit.models.bundle_files import holds_model
from fpvit.models.calibration import EMBEDDING, MINUTIAE
from fpvit.models.names import recorded_name
from fpvit.training.workdir import config_identity
from fpvit.workflows.adapt_split import Split, split_subjects
from fpvit.workflows.adapt_tuning import tuned, tuning_configs
from fpvit.workflows.adapt_verdict import TUNED, Adaptation, compared
from fpvit.workflows.calibrate import calibration_from, score_pairs
from fpvit.workflows.labelled import LabelledPrints, require_no_options

DOCUMENT = "adaptation.json"
_WORK = "work"  # This folder holds the shards and the runs until the model is written.
_KIND, _VERSION = "fpvit adaptation", 1
# The document records these inputs, and a message calls each by these words if it has changed.
_INPUTS = {"model": "another model", "data": "other prints", "settings": "other settings"}
_MOST_CHECKED = 2000  # Labels are checked by scoring every pair of prints, so that has a limit.

_log = logging.getLogger(__name__)


def adapt(
    data: StrPath,
    out: StrPath,
    model: StrPath | None = None,
    *,
    options: ListingOptions | None = None,
    overrides: Mapping[str, Any] | None = None,
    workers: int | None = None,
) -> Adaptation:
    """Fine-tunes a model on half of your subjects, tests it on the others, and calibrates it.

    If fine-tuning did not help, the model keeps its original weights and gets only the new
    thresholds. Prints that seem to be mislabelled or copies are named and left out. The same call
    resumes after a kill, and returns the same result once it is finished.

    Args:
        data: Shards, a labelled folder or a manifest. It needs at least 100 prints of 20 fingers of
            4 subjects, with two prints or more of each finger.
        out: The folder for the new model and its report.
        model: A model, as for `fpvit.load`. By default it is FPVIT_MODEL, or else the newest.
        options: What you know about the images in `data`.
        overrides: Values for keys of the training config, such as `{"total_steps": 300}`.
        workers: The number of processes that prepare the prints.

    Returns:
        The folder of the model, the held-out figures before and after, and the verdict.
    """
    data, out, name = any_path(data), local_path(out), recorded_name(model)
    original = load_model(model)
    prints = _checked_prints(data, options or ListingOptions(), original, name)
    configs = tuning_configs(original, overrides or {})
    inputs = {
        "model": original.identity.digest,
        "data": _identity_of(prints, original),
        "settings": list(map(config_identity, configs)),
    }
    if not (out / DOCUMENT).is_file():
        require_no_other_files(out)
        require_empty(out, "an adaptation's")
    with exclusive(out):
        report = _claim(out, inputs)
        if "kept" not in report or not holds_model(out):
            shards, split, seen = _prepared(prints, data, original, out, workers)
            result, figures = _adapted(original, configs, shards, split, seen, out / _WORK)
            save_model(result, out)
            origin = {"fpvit": __version__, "original_model": name}
            write_document(out / DOCUMENT, _KIND, _VERSION, {"inputs": inputs, **origin, **figures})
            report = _claim(out, inputs)
        remove_folder(out / _WORK)
    return Adaptation(out, report)


def _checked_prints(
    data: Path, options: ListingOptions, model: Model, name: object
) -> Shards | Listing:
    """Opens the shards or lists the images, and refuses too few before any work is done."""
    if holds_shards(data):
        require_no_options(data, options)
        shards = Shards(data)
        shards.settings.require_same(model.canvas, data, f"the model {name}")
        split_subjects(shards.labels, data, refused=len(shards.failed))
        return shards
    listing = list_prints(data, options)
    _log.info("Read %s as layout %s.", data, listing.layout)
    if listing.skipped:
        file, reason = next(iter(listing.skipped.items()))
        _log.warning("skipped %d file(s), such as %s: %s", len(listing.skipped), file, reason)
    split_subjects([one.label for one in listing.entries], data)
    return listing


def _identity_of(prints: Shards | Listing, model: Model) -> str:
    if isinstance(prints, Shards):
        return prints.identity
    return input_digest(prints.entries, model.canvas, Stamps(prints))


def _claim(out: Path, inputs: dict[str, Any]) -> dict[str, Any]:
    """Records the inputs in a new folder, or refuses other inputs, and returns the document."""
    if not (out / DOCUMENT).is_file():
        return write_document(out / DOCUMENT, _KIND, _VERSION, {"inputs": inputs})
    report = read_document(out / DOCUMENT, _KIND, _VERSION, ["inputs"])
    with naming_damage(out / DOCUMENT):
        changes = [words for key, words in _INPUTS.items() if report["inputs"][key] != inputs[key]]
    if changes:
        raise InputError(
            f"{out} holds an adaptation with {' and '.join(changes)}. Restore that to resume, or "
            "choose another --out, or delete that folder."
        )
    return report


def _prepared(
    prints: Shards | Listing, data: Path, model: Model, out: Path, workers: int | None
) -> tuple[Shards, Split, set[str]]:
    """Prepares any images, divides the usable prints, and names the subjects already trained on."""
    shards = prints
    if isinstance(shards, Listing):
        shards = prepare_listing(shards, out / _WORK / "shards", model.canvas, workers)
        Tally(failed={label.name: why for label, why in shards.failed.items()}).report_failures()
        for notice in shards.document["notices"]:
            _log.warning("%s", notice)
    subjects = [label.subject for label in shards.labels]
    marks = list(map(trained_on.mark_of, shards.records(np.arange(len(shards)))))
    seen = trained_on.overlap(model.training, subjects, marks, shards.identity).subjects
    if seen:
        _log.warning("The model was trained on %d of these subjects. None is held out.", len(seen))
    try:
        return shards, split_subjects(shards.labels, data, set(seen), len(shards.failed)), set(seen)
    except InputError:  # This frees the folder for a try with more prints.
        remove_folder(out / _WORK)
        (out / DOCUMENT).unlink()
        raise


def _adapted(
    original: Model,
    configs: list[ConfigDict],
    shards: Shards,
    split: Split,
    seen: set[str],
    work: Path,
) -> tuple[Model, dict[str, Any]]:
    """Returns the model to keep, with its new thresholds, and the figures for the report."""
    labels = shards.labels
    checked = np.append(split.held_out, split.tuning[: max(_MOST_CHECKED - len(split.held_out), 0)])
    scored = score_pairs(original, _some_prints(shards, checked), None)
    scored.warn_of_left_out()
    is_trusted = np.array([label.name not in scored.left_out for label in labels])
    trusted = Split(*(part[is_trusted[part]] for part in split))
    candidate = tuned(original, configs, shards, trusted.tuning, work)
    tuning, held_out = ([labels[position] for position in part] for part in trusted)
    prints = _some_prints(shards, trusted.held_out)
    before, after = (
        match(
            prints.templates(one, EMBEDDING, None), scoring=EMBEDDING, calibration=one.calibration
        )
        for one in (original, candidate)
    )
    subject_of = {label.name: label.subject for label in held_out}
    subjects = [subject_of[name] for name in prints.names]
    old_thresholds = original.calibration.thresholds.get(EMBEDDING, {})
    figures = compared(before, after, prints.fingers, subjects, old_thresholds)
    _log.info("Setting the thresholds.")
    if figures["kept"] == TUNED:
        # The local matcher is not tuned, so its thresholds are the only ones that still hold.
        local = {MINUTIAE: original.calibration.thresholds.get(MINUTIAE, {})}
        kept = replace(candidate, calibration=replace(original.calibration, thresholds=local))
        unseen = score_pairs(kept, _some_prints(shards, split.held_out), None).among(prints.names)
    else:
        kept = original
        unseen = scored.among([label.name for label in labels if label.subject not in seen])
    calibration = calibration_from(unseen, kept)
    return replace(kept, calibration=calibration), figures | {
        "data": shards.document["source"],
        "unusable_prints": len(shards.failed),
        "left_out": scored.left_out,
        "tuning": _counted(tuning),
        "held_out": _counted(held_out) | {"names": sorted(set(subjects))},
        "thresholds": calibration.thresholds[EMBEDDING],
    }


def _some_prints(shards: Shards, positions: np.ndarray) -> LabelledPrints:
    prints = LabelledPrints(shards.path, ListingOptions())
    prints.keep_only({shards.labels[position].name for position in positions})
    return prints


def _counted(labels: Sequence[Label]) -> dict[str, Any]:
    fingers, subjects = {one.finger for one in labels}, {one.subject for one in labels}
    return {"prints": len(labels), "fingers": len(fingers), "subjects": len(subjects)}
