"""Tests each protocol and each breakdown against lists of pairs that are made by brute force."""

import itertools

import numpy as np
import pytest

import fpvit
from fpvit.evaluation import protocols, trials
from fpvit.evaluation.protocols import Comparisons, Pairs, fvc_pairs
from fpvit.evaluation.systems import error_points, measure, score_array, score_vectors
from fpvit.evaluation.verification import roc_of_scores
from fpvit.matching import scores as kernels
from tests.evaluation.reference import assert_figures, assert_has_intervals, curve, ranks

pytestmark = pytest.mark.usefixtures("unoptimised")

COUNT, PROBES = 120, 50
FINGERS = np.random.default_rng(0).integers(0, 24, COUNT)
SUBJECTS = FINGERS // 3
SENSORS = np.random.default_rng(1).choice(["ink", "glass"], COUNT).tolist()
NAMES = [f"{finger}_{place}" for place, finger in enumerate(FINGERS)]


def vectors(seed):
    """Entries of a quarter make every score exact, and many of them equal. Two prints fail."""
    rng = np.random.default_rng(seed)
    rows = np.sign(rng.normal(size=(24, 16))[FINGERS] + 0.7 * rng.normal(size=(COUNT, 16))) / 4
    rows[[3, 77]] = np.nan
    return rows.astype(np.float32)


def protocol(name):
    """The comparisons of a protocol, and its pairs as its definition gives them."""
    every, chosen = list(itertools.combinations(range(COUNT), 2)), {}
    if name == "fvc":
        firsts = {list(FINGERS).index(finger) for finger in FINGERS}
        pairs = [(a, b) for a, b in every if FINGERS[a] == FINGERS[b] or {a, b} <= firsts]
        chosen = {"pairs": fvc_pairs(NAMES, FINGERS)}
    elif name == "pairs":
        pairs = every[::3]
        chosen = {"pairs": Pairs(*np.transpose(pairs))}
    elif name == "gallery":
        pairs, chosen = [(a, b) for a, b in every if a < PROBES <= b], {"probes": PROBES}
    else:
        pairs = every
    return Comparisons(NAMES, FINGERS, SUBJECTS, SENSORS, **chosen), pairs


def leaves(tree):
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    return [leaf for part in tree for leaf in leaves(part)] if isinstance(tree, list) else [tree]


@pytest.mark.parametrize("route", ["embeddings", "codes", "imported"])
@pytest.mark.parametrize("name", ["all", "fvc", "pairs", "gallery"])
def test_a_protocol_and_its_parts_against_brute_force(name, route):
    (compared, pairs), rows = protocol(name), vectors(2)
    matrix = np.nan_to_num(rows @ rows.T, nan=-np.inf).astype(float)
    if route == "imported":
        given = matrix if name == "all" else matrix[tuple(compared.listed())]
        scored = score_array(given, compared, seed=0)
    else:
        sizes = np.random.default_rng(3).uniform(0.1, 2, rows.shape) if route == "codes" else 1
        scored = score_vectors(np.float32(rows * sizes), compared, 0, bits=route == "codes")
    entry = measure(scored, compared).metrics()

    def among(keep):
        return [(matrix[a, b], FINGERS[a] == FINGERS[b]) for a, b in pairs if keep(a, b)]

    assert_figures(entry, among(lambda a, b: True))
    assert sorted(entry["by_sensor"]) == ["glass", "ink"]
    for sensor, own in entry["by_sensor"].items():
        assert_figures(own, among(lambda a, b, s=sensor: SENSORS[a] == SENSORS[b] == s))
    assert len(entry["by_sensor_pair"]) == (2 if name == "gallery" else 1)
    order = list if name == "gallery" else sorted
    for own in entry["by_sensor_pair"]:
        wanted = own["sensors"]
        assert_figures(own, among(lambda a, b, w=wanted: order([SENSORS[a], SENSORS[b]]) == w))

    kin = among(lambda a, b: SUBJECTS[a] == SUBJECTS[b])
    assert_figures(entry["same_person"], kin)
    threshold = entry["threshold_at_far"]["0.1"]
    accepted = np.mean([score >= threshold for score, genuine in kin if not genuine])
    assert entry["same_person"]["far_at_threshold"]["0.1"] == pytest.approx(accepted)
    assert_has_intervals(entry["same_person"], ["far_at_threshold"])
    assert (entry["search"] is None) == (name in ("fvc", "pairs"))


@pytest.mark.parametrize("name", ["all", "gallery"])
def test_scores_that_are_never_held_give_the_same_figures_and_intervals(name, monkeypatch):
    compared = Comparisons(NAMES, FINGERS, SUBJECTS, probes=PROBES if name == "gallery" else None)
    rows, quality = vectors(4), np.arange(COUNT) % 7
    held = measure(score_vectors(rows, compared, 0), compared, quality)
    monkeypatch.setattr(trials, "_FEW_PAIRS", 0)
    monkeypatch.setattr(kernels, "_CPU_TILE", 5 if name == "gallery" else 12)
    scored = score_vectors(rows, compared, 0)
    assert isinstance(scored.trials, trials.TiledTrials)
    tiled = measure(scored, compared, quality)
    assert leaves(tiled.metrics()) == pytest.approx(leaves(held.metrics()), abs=1e-6)
    assert tiled.discard == held.discard

    ours, theirs = (np.equal(SENSORS, sensor) for sensor in ("ink", "glass"))
    across = sum(
        (ours[a] and theirs[b]) or (name == "all" and theirs[a] and ours[b])
        for a, b in protocol(name)[1]
    )
    assert sum(scored.trials.between(ours, theirs).counts) == across


@pytest.mark.parametrize("route", ["embeddings", "imported"])
def test_a_search_in_a_gallery_with_distractors_and_strangers(route):
    fingers, rows = FINGERS.copy(), vectors(5)
    fingers[:12] += 100  # These probes are not enrolled.
    fingers[-15:] = 200 + np.arange(15)  # No probe is of these fingers.
    compared = Comparisons(NAMES, fingers, probes=PROBES)
    matrix = np.nan_to_num(rows[:PROBES] @ rows[PROBES:].T, nan=-np.inf)
    if route == "imported":
        scored = score_array(matrix.ravel(), compared, seed=0)
    else:
        scored = score_vectors(rows, compared, seed=0)
    entry = measure(scored, compared).metrics()
    search, found = entry["search"], ranks(matrix, fingers[:PROBES], fingers[PROBES:])
    assert search["cmc"] == pytest.approx({k: np.mean(found <= int(k)) for k in search["cmc"]})

    mated, best = np.isin(fingers[:PROBES], fingers[PROBES:]), matrix.max(axis=1)
    assert (search["gallery"], search["non_mated_probes"]) == (70, (~mated).sum())
    fnir = min(
        np.mean((found > 1) | (best[mated] < level))
        for level in np.arange(-1, 1.2, 1 / 16)
        if np.mean(best[~mated] >= level) <= 0.1
    )
    assert search["fnir_at_fpir"]["0.1"] == pytest.approx(fnir)
    assert_has_intervals(search | {"intervals": entry["intervals"]["search"]}, ["cmc"])


def test_the_fvc_protocol_of_a_full_set_has_the_published_numbers_of_pairs():
    names = sorted(f"{finger}_{take}" for finger in range(1, 101) for take in range(1, 9))
    fingers = [name.split("_")[0] for name in names]
    assert Comparisons(names, fingers, pairs=fvc_pairs(names, fingers)).counts == (4950, 2800)


def test_the_first_impression_is_the_lowest_number_and_not_the_first_text():
    names = ["a_10", "a_2", "b_11", "b_9"]
    pairs = zip(*fvc_pairs(names, "aabb"), strict=True)
    assert {(names[a], names[b]) for a, b in pairs} == {
        ("a_10", "a_2"),
        ("b_11", "b_9"),
        ("a_2", "b_9"),
    }


def test_too_many_fvc_pairs_are_refused_before_they_are_listed(monkeypatch):
    monkeypatch.setattr(protocols, "MOST_FVC_PAIRS", 2)
    with pytest.raises(fpvit.InputError, match=r"gives 3 pairs.*--protocol all"):
        fvc_pairs(["a_1", "a_2", "b_1", "b_2"], "aabb")


def test_the_discard_curve_against_brute_force():
    (compared, pairs), rows = protocol("all"), vectors(6)
    matrix = np.nan_to_num(rows @ rows.T, nan=-np.inf)
    quality = np.random.default_rng(0).integers(0, 20, COUNT)
    result = measure(score_array(matrix, compared, 0), compared, quality)
    threshold = result.roc.threshold_at(result.discard.far)
    mates = [(a, b) for a, b in pairs if FINGERS[a] == FINGERS[b]]
    expected = {}
    for least in range(20):
        kept = [matrix[a, b] for a, b in mates if min(quality[a], quality[b]) >= least]
        expected[len(mates) - len(kept)] = sum(s < threshold for s in kept) / max(len(kept), 1)
    assert len(result.discard.frr) > 4
    for share, rate in zip(result.discard.discarded, result.discard.frr, strict=True):
        assert rate.value == pytest.approx(expected[round(share * len(mates))])
        assert rate.low <= rate.value <= rate.high


@pytest.mark.parametrize("seed", range(5))
def test_the_points_of_a_det_curve_are_its_corners(seed):
    rng = np.random.default_rng(seed)
    genuine = rng.random(300) < 0.3
    scores = np.where(rng.random(300) < 0.03, -np.inf, rng.normal(2 * genuine).round(seed))
    points, every = error_points(roc_of_scores(scores, genuine)), curve(scores, genuine)
    levels = [*points["threshold"][:-1], np.inf]
    listed = np.transpose([levels, points["far"], points["frr"]])
    np.testing.assert_allclose(listed, [point for point in every if point[0] in levels])
    areas = [np.trapezoid(one[:, 2], one[:, 1]) for one in (listed, np.array(every))]
    assert areas[0] == pytest.approx(areas[1])
