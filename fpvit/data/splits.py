"""Divides labelled prints so that no subject is on both sides."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from fpvit.data.schema import Label
from fpvit.errors import InputError


def hold_out(
    labels: Sequence[Label], share: float, max_fingers: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions of the prints to train on, and of those to validate on.

    Whole subjects are drawn until they have `share` of the fingers or `max_fingers`, and enough
    prints to make both genuine and impostor pairs.
    """
    impressions = Counter(label.finger for label in labels)
    fingers_of = defaultdict(set)
    for label in labels:
        fingers_of[label.subject].add(label.finger)
    held: set[str] = set()
    if share > 0:
        wanted = max(2, min(max_fingers, round(share * len(impressions))))
        subjects = sorted(fingers_of)
        for index in np.random.default_rng(seed).permutation(len(subjects)):
            held |= fingers_of[subjects[index]]
            if len(held) >= wanted and any(impressions[finger] > 1 for finger in held):
                break
    if len(impressions) < 2:
        raise InputError("Training needs two fingers or more, and the data has one.")
    if len(impressions) - len(held) < 2:
        raise InputError(
            f"The data has too little to hold any out for validation: {len(impressions)} fingers "
            f"of {len(fingers_of)} subjects, {sum(n > 1 for n in impressions.values())} of them "
            "with two impressions. Check the labels, or train with --config.validation.share=0"
        )
    is_held = np.array([label.finger in held for label in labels])
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)
