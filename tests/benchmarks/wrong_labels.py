"""How many swapped labels are found: python -m tests.benchmarks.wrong_labels SCORES...

Each of SCORES is a score file, or a matrix that `evaluate --save-matrix` wrote. In each of 20
trials, about 1% of the prints, and at least two, swap their labels in pairs. In 20 more, all but
three prints of one finger go under another. Then the whole set's labels are spoilt in three ways.
"""

import json
import sys
from pathlib import Path

import numpy as np

from fpvit.evaluation.label_check import agreement_of
from fpvit.evaluation.protocols import Comparisons
from fpvit.evaluation.score_files import finger_of, read_scores
from fpvit.evaluation.suspects import find_suspects
from fpvit.evaluation.trials import ListedTrials

TRIALS = 20


def read(path):
    if path.suffix == ".npy":
        fingers = json.loads(path.with_name("prints.json").read_text())["fingers"]
        return np.load(path), np.array(fingers)
    scores = read_scores(path)
    matrix = np.zeros((len(scores.names),) * 2)
    matrix[scores.first, scores.second] = matrix[scores.second, scores.first] = scores.scores
    return matrix, np.array([*map(finger_of, scores.names)])


def judged(matrix, fingers):
    """The EER, and the positions of the prints whose labels are in doubt."""
    compared = Comparisons((), fingers)
    trials = ListedTrials.of_matrix(compared.owners, matrix)
    are_cosines = matrix.dtype == np.float32
    return trials.roc.eer, {one.print for one in find_suspects(trials, compared, are_cosines)}


def main(path):
    (matrix, fingers), rng = read(path), np.random.default_rng(0)
    eer, clean = judged(matrix, fingers)
    wrong = found = others = 0
    for _ in range(TRIALS):
        swaps = rng.choice(len(fingers), (max(1, round(len(fingers) / 200)), 2), replace=False)
        labels = fingers.copy()
        labels[swaps] = fingers[swaps[:, ::-1]]
        moved, doubted = set(np.flatnonzero(labels != fingers)), judged(matrix, labels)[1]
        wrong, found = wrong + len(moved), found + len(moved & doubted)
        others += len(doubted - moved)
    print(
        f"{path}: EER {eer:.2%}, and {len(clean)} of {len(fingers)} prints in doubt as they are. "
        f"Found {found} of {wrong} wrong labels, and doubted {others / TRIALS:.2f} others a trial."
    )
    numbers = np.unique(fingers, return_inverse=True)[1]
    takes = np.tril(numbers[:, None] == numbers, -1).sum(1)
    wrong = found = 0
    for _ in range(TRIALS):
        true, other = rng.choice(numbers.max() + 1, 2, replace=False)
        moved = (numbers == true) & (takes >= 3)
        doubted = judged(matrix, np.where(moved, other, numbers))[1]
        wrong, found = wrong + moved.sum(), found + moved[list(doubted)].sum()
    layouts = {
        "as they are": numbers,
        "merged": numbers // 2,
        "split": 2 * numbers + takes % 2,
        "shuffled": rng.permutation(numbers),
    }
    warned = [name for name, labels in layouts.items() if is_warned_of(matrix, labels)]
    print(
        f"  Found {found} of {wrong} prints of a visit. Warned of: {', '.join(warned) or 'none'}."
    )


def is_warned_of(matrix, fingers):
    trials = ListedTrials.of_matrix(Comparisons((), fingers).owners, matrix)
    return bool(agreement_of(trials, None, is_proven=False).warning())


if __name__ == "__main__":
    for name in sys.argv[1:]:
        main(Path(name))
