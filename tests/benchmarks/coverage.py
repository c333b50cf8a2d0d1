"""How often the 95% intervals hold the truth: python -m tests.benchmarks.coverage [REPEATS]

Scores are drawn from a population with hard subjects, hard fingers, a few very bad prints, fingers
that resemble many others, and pairs of look-alike fingers. Two systems share most of these. The
truth comes from millions of independent pairs of the same population.
"""

import sys
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from fpvit.evaluation.intervals import difference, estimates_of
from fpvit.evaluation.trials import ListedTrials, Owners
from fpvit.evaluation.verification import roc_of_scores


class Design(NamedTuple):
    subjects: int
    fingers: int  # Of each subject.
    impressions: int
    margin: float  # The first system's distance from mates to impostors. The second has 0.7 more.
    fvc: bool = False


DESIGNS = {
    "10 fingers x 8": Design(10, 1, 8, 6.0),
    "10 fingers x 8, a weak system": Design(10, 1, 8, 4.0),
    "8 subjects x 4 fingers x 4": Design(8, 4, 4, 5.0),
    "25 subjects x 4 fingers x 2": Design(25, 4, 2, 6.0),
    "100 fingers x 8, FVC protocol": Design(100, 1, 8, 6.0, fvc=True),
    "60 subjects x 2 fingers x 3": Design(60, 2, 3, 5.0),
}
FIGURES = ("eer", "tar_at_far/0.01", "tar_at_far/0.001", "zero_fmr", "threshold_at_far/0.01")


def draw_scores(rng, owners, first, second, margin):
    """The scores of two systems on some pairs."""
    fingers, subjects = owners.fingers, owners.subjects
    genuine = fingers[first] == fingers[second]
    finger_pair = np.minimum(fingers[first], fingers[second]) * len(fingers)
    finger_pair += np.maximum(fingers[first], fingers[second])
    finger_pair = np.unique(finger_pair, return_inverse=True)[1]

    def effects():
        def normal(of):
            return rng.standard_normal(of.max() + 1)[of]

        bad = rng.exponential(2.0, len(fingers)) * (rng.random(len(fingers)) < 0.05)
        ease = 0.25 * normal(subjects) + 0.25 * normal(fingers) - bad
        common = 0.2 * normal(subjects) + 0.2 * normal(fingers)
        impostor = common[first] + common[second] + 0.6 * normal(finger_pair)
        noise = 0.7 * rng.standard_normal(len(first))
        return np.where(genuine, ease[first] + ease[second], impostor) + noise

    shared = effects()
    return [0.9 * shared + 0.45 * effects() + genuine * (margin + gain) for gain in (0, 0.7)]


def truths(margin, count=1_000_000):
    """Each system's curve on pairs that share no subject."""
    fingers = np.append(np.arange(count).repeat(2), count + np.arange(2 * count))
    first, owners = np.arange(0, 4 * count, 2), Owners(fingers, fingers)
    scores = draw_scores(np.random.default_rng(0), owners, first, first + 1, margin)
    return [roc_of_scores(one, first < 2 * count) for one in scores]


def figures_of(roc):
    figures = {"eer": roc.eer, "threshold_at_far/0.01": roc.threshold_at(0.01)}
    return figures | {f"tar_at_far/{far}": roc.tar_at(far) for far in (0.01, 0.001)}


def simulate(design, repeats, true_curves):
    """For each figure, an array of (truth, value, low, high) with a row for each repeat."""
    rng = np.random.default_rng(1)
    fingers = np.arange(design.subjects * design.fingers).repeat(design.impressions)
    owners = Owners.of(fingers, fingers // design.fingers)
    first, second = np.triu_indices(len(fingers), 1)
    if design.fvc:
        firsts = (first % design.impressions == 0) & (second % design.impressions == 0)
        kept = firsts | (fingers[first] == fingers[second])
        first, second = first[kept], second[kept]
    found = [
        [
            estimates_of(ListedTrials.of(owners, first, second, scores), (0.01, 0.001))
            for scores in draw_scores(rng, owners, first, second, design.margin)
        ]
        for _ in range(repeats)
    ]
    # ZeroFMR grows with the size of a set, so its truth is its mean over sets of this size.
    true = [
        figures_of(roc) | {"zero_fmr": np.mean([pair[side]["zero_fmr"].value for pair in found])}
        for side, roc in enumerate(true_curves)
    ]
    rows = defaultdict(list)
    for ours, theirs in found:
        for key in FIGURES:
            rows[key].append((true[0][key], ours[key].value, *ours[key].interval))
            if not key.startswith("threshold"):
                gap = difference(ours[key], theirs[key])
                rows[f"difference in {key}"].append(
                    (true[0][key] - true[1][key], gap.value, *gap.interval)
                )
    return {key: np.array(values) for key, values in rows.items()}


def main(repeats):
    curves = {margin: truths(margin) for margin in {one.margin for one in DESIGNS.values()}}
    print("Truth, coverage, misses below and above, and width over that of the estimates' spread")
    for name, design in DESIGNS.items():
        print(name)
        for key, rows in simulate(design, repeats, curves[design.margin]).items():
            truth, value, low, high = rows.T
            below, above = np.mean(truth < low), np.mean(truth > high)
            width = np.mean(high - low) / np.ptp(np.percentile(value, [2.5, 97.5]))
            cover = 1 - below - above
            print(f"  {key:32} {truth[0]:7.4f} {cover:6.1%} {below:5.1%} {above:5.1%} {width:5.2f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
