"""Divides labelled prints so that no subject is on both sides."""

from collections.abc import Sequence

import numpy as np

from fpvit.data.labels import Owners, positions_where
from fpvit.data.schema import Label
from fpvit.errors import InputError


def hold_out(
    labels: Sequence[Label], share: float, max_fingers: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions of the prints to train on, and of those to validate on.

    Whole subjects are drawn until they have `share` of the fingers or `max_fingers`, and enough
    prints to make both genuine and impostor pairs. A set that can be extended gives evenly spaced
    subjects from its start, whatever the seed, so that no finger changes sides when it grows.
    """
    owners = Owners.of(labels)
    has_mates = np.bincount(owners.fingers) > 1
    fingers, subjects = len(has_mates), len(owners.subject_names)
    if fingers < 2:
        raise InputError("Training needs two fingers or more, and the data has one.")
    is_held = np.zeros(fingers, bool)
    if share > 0:
        if owners.extensible:
            order, wanted = _evenly_spaced(owners, share)
        else:
            order, wanted = np.random.default_rng(seed).permutation(subjects), share * fingers
        subject_turns, turns = np.empty(subjects, np.int32), np.full(fingers, subjects, np.int32)
        subject_turns[order] = np.arange(subjects)
        np.minimum.at(turns, owners.fingers, subject_turns[owners.subjects])
        last = max(2, min(max_fingers, round(wanted), fingers)) - 1
        first_with_mates = turns.min(where=has_mates, initial=subjects)
        is_held = turns <= max(np.partition(turns, last)[last], first_with_mates)
    if fingers - is_held.sum() < 2:
        raise InputError(
            f"The data has too little to hold any out for validation: {fingers} fingers "
            f"of {subjects} subjects, {has_mates.sum()} of them "
            "with two impressions. Check the labels, or train with --config.validation.share=0"
        )
    held = is_held[owners.fingers]
    return positions_where(~held), positions_where(held)


def _evenly_spaced(owners: Owners, share: float) -> tuple[np.ndarray, float]:
    """Orders the subjects with an even `share` of them first, and counts that share's fingers.

    The prints of each subject must lie together.
    """
    as_stored = owners.subjects[np.append(True, owners.subjects[1:] != owners.subjects[:-1])]
    is_chosen = np.diff(np.ceil(share * np.arange(len(as_stored) + 1))) > 0
    by_rank = np.zeros(len(as_stored), bool)
    by_rank[as_stored[is_chosen]] = True
    fingers = owners.finger_count(by_rank[owners.subjects])
    return np.concatenate([as_stored[is_chosen], as_stored[~is_chosen]]), fingers
