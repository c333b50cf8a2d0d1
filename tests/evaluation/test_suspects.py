import numpy as np
import pytest

from fpvit.evaluation.protocols import Comparisons
from fpvit.evaluation.suspects import copies, find_suspects, hidden_mates
from fpvit.evaluation.trials import ListedTrials, Owners


def found_in(rows, fingers):
    rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    compared = Comparisons((), fingers)
    trials = ListedTrials.of_matrix(compared.owners, rows @ rows.T)
    return {one.print: one for one in find_suspects(trials, compared, are_cosines=True)}


def population(seed, noise):
    rng, fingers = np.random.default_rng(seed), np.arange(300) // 6
    return rng.normal(size=(50, 128))[fingers] + noise * rng.normal(size=(300, 128)), fingers


@pytest.mark.parametrize("seed", range(5))
def test_each_kind_of_mistake_is_found_and_nothing_else(seed):
    rows, fingers = population(seed, 0.6)
    fingers[[0, 6]] = fingers[[6, 0]]
    rows[20] = rows[19] + 0.01 * rows[100]
    rows[30] = np.random.default_rng(99).normal(size=128)
    fingers[297:] = 50
    found = found_in(rows, fingers)
    assert {place: one.kind for place, one in found.items()} == {
        **dict.fromkeys((0, 6), "other finger"),
        20: "duplicate",
        30: "stray",
        **dict.fromkeys((297, 298, 299), "same finger twice"),
    }
    assert [fingers[found[place].like] for place in (0, 6, 297)] == [0, 1, 49]
    assert found[20].like == 19


@pytest.mark.parametrize("noise", [0.3, 1, 2, 3, 30])
def test_right_labels_are_not_doubted_however_weak_the_matcher(noise):
    assert found_in(*population(0, noise)) == {}


def test_prints_that_have_no_key_are_not_copies_of_each_other():
    assert [(one.print, one.like) for one in copies(["a", "", "b", "", "a"])] == [(4, 0)]


def hidden_in(rows, fingers):
    """Returns the prints that are left out, and the highest impostor score that remains."""
    rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    trials = ListedTrials.of_matrix(Owners.of(fingers), rows @ rows.T)
    found, doubtful = hidden_mates(trials)
    return sorted(one.print for one in found), trials.scores[~trials.genuine & ~doubtful].max()


@pytest.mark.parametrize("seed", range(5))
def test_mates_under_other_labels_are_taken_out_of_the_impostors(seed):
    rows, fingers = population(seed, 0.4)
    highest = hidden_in(rows, fingers)[1]
    fingers[[0, 6]] = fingers[[6, 0]]
    fingers[12:16] = 3  # Most of one finger's prints are under the next.
    fingers[297:], fingers[290] = 50, 51  # Two fingers each have two ids.
    rows[30] = rows[40]
    assert hidden_in(rows, fingers) == (
        [0, 6, 12, 13, 14, 15, 30, 290, 297, 298, 299],
        pytest.approx(highest, abs=0.03),
    )


@pytest.mark.parametrize("noise", [0.3, 1, 2, 30])
def test_honest_impostors_stay_in_however_weak_the_matcher(noise):
    assert hidden_in(*population(0, noise))[0] == []


def test_two_fingers_that_look_alike_stay_in():
    rows, fingers = population(0, 0.3)
    rows[6:12] += 0.5 * rows[:6].mean(0)
    found, highest = hidden_in(rows, fingers)
    assert found == [] and highest > 0.4


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("fingers", "visit", "others"), [(6, 10, 10), (8, 10, 3), (30, 2, 2)])
def test_a_whole_visit_under_the_wrong_finger_is_listed(seed, fingers, visit, others):
    rng, size = np.random.default_rng(seed), visit + others
    labels = np.arange(fingers).repeat(size)
    rows = rng.normal(size=(fingers, 128))[labels] + 0.8 * rng.normal(size=(len(labels), 128))
    labels[others:size] = 1
    labels[size + others : 2 * size] = -1  # The second finger has no visit of its own that day.
    found = found_in(rows[labels >= 0], labels[labels >= 0])
    assert sorted(found) == list(range(others, size))
    assert {(one.kind, one.like < others) for one in found.values()} == {("other finger", True)}


def test_two_visits_that_changed_places_are_mended_and_not_changed_back():
    rows, fingers = population(0, 0.6)
    true = fingers.copy()
    fingers[3:6], fingers[9:12] = 1, 0
    found = found_in(rows, fingers)
    fingers[list(found)] = fingers[[one.like for one in found.values()]]
    assert len(found) == 6
    assert ((fingers[:, None] == fingers) == (true[:, None] == true)).all()
