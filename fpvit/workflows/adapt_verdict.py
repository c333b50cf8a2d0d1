"""Compares the original and the tuned model on held-out prints, and says which one to keep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fpvit.evaluation.estimates import (
    ENOUGH_FALSE_ACCEPTS,
    Estimates,
    estimates_of,
    rate_key,
    rates_at,
)
from fpvit.evaluation.intervals import Estimate, beta_limit, difference
from fpvit.evaluation.trials import ListedTrials, Owners
from fpvit.terminal import aligned, columns, listed_thresholds

ORIGINAL, TUNED = "original", "tuned"
_EER, _MEAN_FRR = "eer", "mean_frr"
# A few hundred prints have few errors at any one threshold. The mean FRR at these FARs, which are
# evenly spaced on a log scale, tells two models apart more surely than the EER does.
_FARS = (0.1, 0.056, 0.032, 0.018, 0.01, 0.0056, 0.0032, 0.0018, 0.001)
_SHOWN_FARS = (0.01, 0.001)
_TITLES = {_EER: "EER", _MEAN_FRR: "mean FRR"} | {
    f"tar_at_far/{rate_key(far)}": f"TAR at FAR {100 * far:g}%" for far in _SHOWN_FARS
}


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
        return self.report["kept"] == TUNED

    def __str__(self) -> str:
        report, pairs = self.report, self.report["impostor_pairs"]
        rows, notes = [["held out, % [95% interval]", "before", "after", "after - before"]], []
        unsure = {
            f"tar_at_far/{rate_key(far)}"
            for far in _SHOWN_FARS
            if far * pairs < ENOUGH_FALSE_ACCEPTS
        }
        for key, title in _TITLES.items():
            if key in report["before"]:
                figures = [_shown(report[side][key]) for side in ("before", "after")]
                change = _shown(report["difference"][key], "+")
                rows.append([title + " *" * (key in unsure), *figures, change])
        if unsure & report["before"].keys():
            notes.append(f"* {pairs:,} impostor pairs are too few to measure this FAR well.")
        parts = [
            (
                title,
                "{prints:,} prints of {fingers:,} fingers of {subjects:,} subjects".format(**part),
            )
            for title, part in (("tuned on", report["tuning"]), ("held out", report["held_out"]))
        ]
        if left_out := report.get("left_out"):  # Earlier reports lack this key.
            count = f"{len(left_out):,} mislabelled or copied print(s)"
            parts.append(("left out", f"{count}, such as {next(iter(left_out))}"))
        facts = [("model", self.path), ("thresholds", listed_thresholds(report["thresholds"]))]
        for far, figure in report["far_at_old_thresholds"].items():
            was = f"for FAR {100 * float(far):g}%, it gave {_shown(figure, digits=3)} % here"
            facts.append(("old threshold", was))
        blocks = [
            aligned(parts),
            "\n".join([columns(rows), *notes]),
            self._verdict(),
            aligned(facts),
        ]
        return "\n\n".join(blocks)

    def _verdict(self) -> str:
        if self.helped:
            return (
                "Fine-tuning helped, so the model has the tuned weights and new thresholds.\n"
                "Make your templates and galleries again, since its vectors have changed."
            )
        changes = self.report["difference"]
        is_lower = changes[_EER]["value"] < 0 and changes[_MEAN_FRR]["value"] < 0
        return (
            f"Fine-tuning did not help{' by more than chance could explain' * is_lower}.\n"
            "The model keeps the original weights, with new thresholds."
        )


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
    changes = {key: difference(new[key], old[key]) for key in old}
    roc, asked = trials[0].roc, map(rate_key, _SHOWN_FARS)
    places = {
        far: int(np.searchsorted(roc.thresholds, old_thresholds[far]))
        for far in asked
        if far in old_thresholds
    }
    rates = rates_at(trials[0], list(places.values())) if places else {}
    return {
        "kept": TUNED if changes[_EER].value < 0 and changes[_MEAN_FRR].high < 0 else ORIGINAL,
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


def _figures(trials: ListedTrials) -> Estimates:
    found = estimates_of(trials, _FARS)
    frrs = [one.complement() for key, one in found.items() if key.startswith("tar_at_far/")]
    # The same subjects pull on every FRR, so their pulls are averaged and not joined.
    value, pulls = float(np.mean([x.value for x in frrs])), np.mean([x.pulls for x in frrs], axis=0)
    grain = max(one.grain for one in frrs)
    low, high = (beta_limit(value, pulls @ pulls, grain, upper) for upper in (False, True))
    found[_MEAN_FRR] = Estimate(value, low, high, pulls, grain)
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
