"""Adapts a model to a user's sensor, and measures whether that helped.

The subjects are divided into two halves. Each network of the model is fine-tuned on one half, and
the other decides between the original and the tuned weights, and sets the thresholds.
"""

import hashlib
import logging
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from fpvit import __version__
from fpvit.base.errors import InputError
from fpvit.base.mesh import make_mesh
from fpvit.base.storage import StrPath, any_path, local_path, remove_folder
from fpvit.base.terminal import aligned, columns, listed_thresholds
from fpvit.configs import recipes
from fpvit.data.dataset import Dataset, Mixture, holds_shards
from fpvit.data.records import Label
from fpvit.data_prep.layouts import Listing, ListingOptions, list_prints
from fpvit.data_prep.preparation import prepare_listing
from fpvit.data_prep.shard_writer import Stamps, input_digest
from fpvit.evaluation import intervals
from fpvit.evaluation.calibrate import calibration_from, score_pairs
from fpvit.evaluation.intervals import Estimates, rate_key
from fpvit.evaluation.labelled import LabelledPrints, require_no_options
from fpvit.evaluation.trials import ListedTrials, Owners
from fpvit.front_ends.sources import OutcomeCounts
from fpvit.inference import trained_on
from fpvit.inference.model import (
    Model,
    fused,
    load_model,
    members_of,
    require_no_other_files,
    save_model,
    single_networks,
)
from fpvit.inference.model_files import holds_model, recorded_name
from fpvit.inference.runs import ADAPTATION
from fpvit.inference.scoring import require_few_enough
from fpvit.matching.matcher import EMBEDDING, MINUTIAE, Matcher
from fpvit.networks.table import to_description
from fpvit.training.config import deciding_values, load_config
from fpvit.training.loop import Diverged, tune
from fpvit.training.step import Trainer

_WORK = "work"  # This folder holds the shards and the runs until the model is written.
_MOST_HELD_OUT_PRINTS = 1000  # No further subject is held out once there are this many prints.
_MOST_CHECKED = 2000  # Labels are checked by scoring every pair of prints, so that has a limit.
_FIXED_SECTIONS = ("model", "validation", "folds")
_ORIGINAL, _TUNED = "original", "tuned"
_EER, _MEAN_FRR = "eer", "mean_frr"
# A few hundred prints have few errors at any one threshold. The mean FRR at these FARs, which are
# evenly spaced on a log scale, tells two models apart more surely than the EER does.
_FARS = (0.1, 0.056, 0.032, 0.018, 0.01, 0.0056, 0.0032, 0.0018, 0.001)
_SHOWN_FARS = (0.01, 0.001)
_TITLES = {_EER: "EER", _MEAN_FRR: "mean FRR"} | {
    f"tar_at_far/{rate_key(far)}": f"TAR at FAR {100 * far:g}%" for far in _SHOWN_FARS
}

_log = logging.getLogger(__name__)


class Amount(NamedTuple):
    """An amount of data counts only the fingers that have two prints or more."""

    prints: int
    fingers: int
    subjects: int

    @classmethod
    def of(cls, labels: Sequence[Label]) -> "Amount":
        """Counts some labelled prints."""
        mated = _with_mates(labels)
        return cls(len(mated), len({x.finger for x in mated}), len({x.subject for x in mated}))

    def covers(self, other: "Amount") -> bool:
        """Tells whether every count is at least that of `other`."""
        return all(ours >= theirs for ours, theirs in zip(self, other, strict=True))

    def __str__(self) -> str:
        counts = zip(self, ("print", "finger", "subject"), strict=True)
        return " of ".join(f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s" for n, noun in counts)


LEAST, LEAST_IN_A_PART = Amount(100, 20, 4), Amount(40, 8, 2)


class Split(NamedTuple):
    """A split holds the positions of the prints in each part. No subject is in both."""

    tuning: np.ndarray
    held_out: np.ndarray


@dataclass(frozen=True)
class Adaptation:
    """This is the result of `adapt`. Printing it gives the figures and the verdict.

    Attributes:
        path: The folder of the model, which has the new thresholds.
        report: The content of adaptation.json in that folder.
    """

    path: Path
    report: dict[str, Any]

    @property
    def helped(self) -> bool:
        """Whether the model has the tuned weights. If not, it has the original ones."""
        return self.report["kept"] == _TUNED

    def __str__(self) -> str:
        report, pairs = self.report, self.report["impostor_pairs"]
        rows, notes = [["held out, % [95% interval]", "before", "after", "after - before"]], []
        unsure = {
            f"tar_at_far/{rate_key(far)}"
            for far in _SHOWN_FARS
            if far * pairs < intervals.ENOUGH_FALSE_ACCEPTS
        }
        for key, title in _TITLES.items():
            if key in report["before"]:
                figures = [_shown(report[side][key]) for side in ("before", "after")]
                change = _shown(report["difference"][key], "+")
                rows.append([f"{title} *" if key in unsure else title, *figures, change])
        if unsure & report["before"].keys():
            notes.append(f"* {pairs:,} impostor pairs are too few to measure this FAR well.")
        amount = "{prints:,} prints of {fingers:,} fingers of {subjects:,} subjects".format_map
        parts = [("tuned on", amount(report["tuning"])), ("held out", amount(report["held_out"]))]
        if left_out := report.get("left_out"):  # Earlier reports lack this key.
            count = f"{len(left_out):,} mislabelled or copied print(s)"
            parts.append(("left out", f"{count}, such as {next(iter(left_out))}"))
        facts = [("model", self.path), ("thresholds", listed_thresholds(report["thresholds"]))]
        for far, figure in report["far_at_old_thresholds"].items():
            was = f"for FAR {100 * float(far):g}%, it gave {_shown(figure, digits=3)} % here"
            facts.append(("old threshold", was))
        table = "\n".join([columns(rows), *notes])
        return "\n\n".join([aligned(parts), table, self._verdict(), aligned(facts)])

    def _verdict(self) -> str:
        if self.helped:
            return (
                "Fine-tuning helped, so the model has the tuned weights and new thresholds.\n"
                "Make your templates and galleries again, since its vectors have changed."
            )
        changes = self.report["difference"]
        verdict = "Fine-tuning did not help"
        if changes[_EER]["value"] < 0 and changes[_MEAN_FRR]["value"] < 0:
            verdict += " by more than chance could explain"
        return f"{verdict}.\nThe model keeps the original weights, with new thresholds."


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
    if isinstance(prints, Listing):
        data_identity = input_digest(prints.entries, original.canvas, Stamps(prints))
    else:
        data_identity = prints.identity
    settings = {
        "inputs": {"model": original.identity.digest, "data": data_identity},
        "configs": {f"network_{n}": deciding_values(one) for n, one in enumerate(configs, 1)},
    }
    if not ADAPTATION.is_in(out):
        require_no_other_files(out)
    with ADAPTATION.claim(out, settings):
        if "kept" not in ADAPTATION.read(out) or not holds_model(out):
            shards, split, seen = _prepared(prints, data, original, out, workers)
            result, figures = _adapted(original, configs, shards, split, seen, out / _WORK)
            save_model(result, out)
            origin = {"fpvit": __version__, "original_model": name}
            ADAPTATION.write(out, settings | origin | figures)
        remove_folder(out / _WORK)
        report = ADAPTATION.read(out)
    if "configs" not in report:  # Version 1 of the document had only a digest of them.
        _log.warning("%s was finished before, with settings that it does not list.", out)
    return Adaptation(out, report)


def split_subjects(
    labels: Sequence[Label], data: object, seen: Container[str] = (), refused: int = 0
) -> Split:
    """Divides the subjects into two parts with about as many prints, or refuses too little data.

    Args:
        labels: The label of each print.
        data: What a message calls the prints.
        seen: The subjects that the model was trained on. They are never held out.
        refused: The number of further prints that could not be used, for a message.

    Returns:
        The two parts, which depend on nothing but the labels and `seen`.
    """
    if not (amount := Amount.of(labels)).covers(LEAST):
        after = f", after {refused:,} unusable prints were left out" if refused else ""
        raise InputError(
            f"{data} has too little data: {amount}, counting only fingers with two prints or more"
            f"{after}. Adapting needs at least {LEAST}, and a few hundred prints are better. "
            "'fpvit info' shows how the labels were read, and 'fpvit calibrate' sets thresholds on "
            "fewer prints."
        )
    sizes = Counter(label.subject for label in _with_mates(labels))
    held, held_prints, other_prints = set(), 0, 0
    # Large subjects go first, so that the small ones can even the parts out. A hash breaks ties.
    for subject in sorted(sizes, key=lambda s: (s not in seen, -sizes[s], _shuffling_key(s))):
        if subject not in seen and held_prints <= min(other_prints, _MOST_HELD_OUT_PRINTS - 1):
            held.add(subject)
            held_prints += sizes[subject]
        else:
            other_prints += sizes[subject]
    is_held = np.array([label.subject in held for label in labels])
    split = Split(np.flatnonzero(~is_held), np.flatnonzero(is_held))
    for purpose, part in zip(("tune on", "hold out"), split, strict=True):
        if not (amount := Amount.of([labels[i] for i in part])).covers(LEAST_IN_A_PART):
            known = sum(subject in seen for subject in sizes)
            cause = (
                f"the model was trained on {known:,} of them" if known else "they differ in size"
            )
            raise InputError(
                f"{data} leaves only {amount} to {purpose}, because subjects stay whole and "
                f"{cause}. Each part needs {LEAST_IN_A_PART}. Add prints of other subjects."
            )
    require_few_enough(len(split.held_out))
    return split


def tuning_configs(model: Model, overrides: Mapping[str, Any]) -> list[ConfigDict]:
    """Returns the training config of each of a model's networks, once it is known to work."""
    if fixed := [key for key in overrides if key.partition(".")[0] in _FIXED_SECTIONS]:
        raise InputError(
            f"--config.{fixed[0]} does not apply here, since 'fpvit adapt' keeps the model's "
            "architecture and holds out subjects by itself."
        )
    configs = []
    for member in single_networks(model):
        architecture = to_description(member.network.config)
        source = recipes.adaptation(architecture["name"]).to_dict() | {"model": architecture}
        configs.append(load_config(ConfigDict(source), overrides))
        Trainer(configs[-1], model.canvas, 2, 1, make_mesh())  # This refuses a faulty config.
    return configs


def compared(
    before: np.ndarray,
    after: np.ndarray,
    fingers: Sequence[str],
    subjects: Sequence[str],
    old_thresholds: Mapping[str, float],
) -> dict[str, Any]:
    """Returns the figures of two matrices of scores, and under "kept" which weights to keep.

    The tuned weights must have a lower EER, and the paired interval of the change in mean FRR must
    lie below 0. That is the only choice that the held-out prints decide.
    """
    owners = Owners.of(fingers, subjects)
    trials = [ListedTrials.of_matrix(owners, matrix) for matrix in (before, after)]
    old, new = map(_figures, trials)
    changes = {key: intervals.difference(new[key], old[key]) for key in old}
    roc, asked = trials[0].roc, map(rate_key, _SHOWN_FARS)
    places = {
        far: int(np.searchsorted(roc.thresholds, old_thresholds[far]))
        for far in asked
        if far in old_thresholds
    }
    rates = intervals.rates_at(trials[0], list(places.values())) if places else {}
    return {
        "kept": _TUNED if changes[_EER].value < 0 and changes[_MEAN_FRR].high < 0 else _ORIGINAL,
        "genuine_pairs": roc.genuine_pairs,
        "impostor_pairs": roc.impostor_pairs,
        "resampled": owners.resampled,
        "before": _as_json(old),
        "after": _as_json(new),
        "difference": _as_json(changes),
        "far_at_old_thresholds": _as_json(
            {far: rates[place][0].estimate() for far, place in places.items()}
        ),
    }


def _checked_prints(
    data: Path, options: ListingOptions, model: Model, name: object
) -> Dataset | Listing:
    """Opens the shards or lists the images, and refuses too few before any work is done."""
    if holds_shards(data):
        require_no_options(data, options)
        shards = Dataset(data)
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


def _prepared(
    prints: Dataset | Listing, data: Path, model: Model, out: Path, workers: int | None
) -> tuple[Dataset, Split, set[str]]:
    """Prepares any images, divides the usable prints, and names the subjects already trained on."""
    shards = prints
    if isinstance(shards, Listing):
        shards = prepare_listing(shards, out / _WORK / "shards", model.canvas, workers)
        failed = {label.name: why for label, why in shards.failed.items()}
        OutcomeCounts(failed=failed).report_failures()
        for notice in shards.document["notices"]:
            _log.warning("%s", notice)
    subjects = [label.subject for label in shards.labels]
    marks = list(map(trained_on.mark_of, shards.canvases(np.arange(len(shards)))))
    seen = trained_on.overlap(model.training, subjects, marks, shards.identity).subjects
    if seen:
        _log.warning("The model was trained on %d of these subjects. None is held out.", len(seen))
    try:
        return shards, split_subjects(shards.labels, data, set(seen), len(shards.failed)), set(seen)
    except InputError:  # This frees the folder for a try with more prints.
        remove_folder(out / _WORK)
        (out / ADAPTATION.file).unlink()
        raise


def _adapted(
    original: Model,
    configs: list[ConfigDict],
    shards: Dataset,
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
    candidate = _tuned(original, configs, shards, trusted.tuning, work)
    tuning, held_out = ([labels[position] for position in part] for part in trusted)
    prints = _some_prints(shards, trusted.held_out)
    before, after = (
        prints.templates(one, EMBEDDING, None).match(Matcher(EMBEDDING, one.calibration))
        for one in (original, candidate)
    )
    subject_of = {label.name: label.subject for label in held_out}
    subjects = [subject_of[name] for name in prints.names]
    old_thresholds = original.calibration.thresholds.get(EMBEDDING, {})
    figures = compared(before, after, prints.fingers, subjects, old_thresholds)
    _log.info("Setting the thresholds.")
    if figures["kept"] == _TUNED:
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


def _tuned(
    model: Model, configs: list[ConfigDict], shards: Dataset, positions: np.ndarray, folder: Path
) -> Model:
    """Tunes each network on the prints at `positions`, or resumes, and fuses them as before."""
    results = []
    for number, (one, config) in enumerate(zip(single_networks(model), configs, strict=True), 1):
        _log.info("Tuning network %d of %d: %s", number, len(configs), config.model.name)
        run, start = folder / f"network_{number}", folder / f"network_{number}_start"
        save_model(one, start)
        try:
            tune(config, Mixture([shards]), run, start, only=positions)
        except Diverged as error:  # Its own remedy names flags that 'fpvit adapt' lacks.
            raise InputError(
                "Fine-tuning stopped, since the loss or the weights are not finite. Start again in "
                "another --out, with a lower --config.optimizer.learning_rate"
            ) from error
        results.append(load_model(run))
    return _fused_like(model, iter(results))


def _fused_like(like: Model, networks: Iterator[Model]) -> Model:
    """Fuses the `networks` in the way that those of `like` are fused."""
    if not (members := members_of(like)):
        return next(networks)
    parts = {str(index): _fused_like(member, networks) for index, member in enumerate(members)}
    return fused(parts, like.network.config.weights)


def _some_prints(shards: Dataset, positions: np.ndarray) -> LabelledPrints:
    prints = LabelledPrints(shards.path, ListingOptions())
    prints.keep_only({shards.labels[position].name for position in positions})
    return prints


def _counted(labels: Sequence[Label]) -> dict[str, Any]:
    fingers, subjects = {one.finger for one in labels}, {one.subject for one in labels}
    return {"prints": len(labels), "fingers": len(fingers), "subjects": len(subjects)}


def _with_mates(labels: Sequence[Label]) -> list[Label]:
    impressions = Counter(label.finger for label in labels)
    return [label for label in labels if impressions[label.finger] > 1]


def _shuffling_key(subject: str) -> bytes:
    return hashlib.sha256(subject.encode()).digest()


def _figures(trials: ListedTrials) -> Estimates:
    found = intervals.estimates_of(trials, _FARS)
    frrs = [one.complement() for key, one in found.items() if key.startswith("tar_at_far/")]
    # The same subjects pull on every FRR, so their pulls are averaged and not concatenated.
    value, pulls = float(np.mean([x.value for x in frrs])), np.mean([x.pulls for x in frrs], axis=0)
    grain = max(one.grain for one in frrs)
    low, high = (
        intervals.beta_limit(value, pulls @ pulls, grain, upper) for upper in (False, True)
    )
    found[_MEAN_FRR] = intervals.Estimate(value, low, high, pulls, grain)
    return {key: found[key] for key in _TITLES if key in found}


def _as_json(estimates: Estimates) -> dict[str, Any]:
    return {
        key: {"value": float(one.value), "interval": list(map(float, one.interval))}
        for key, one in estimates.items()
    }


def _shown(figure: Mapping[str, Any], sign: str = "", digits: int = 2) -> str:
    value, low, high = (
        f"{100 * x:{sign}.{digits}f}" for x in (figure["value"], *figure["interval"])
    )
    return f"{value} [{low}, {high}]"
