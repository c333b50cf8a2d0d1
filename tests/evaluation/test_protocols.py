"""Tests each protocol and each breakdown against lists of pairs that are made by brute force."""

import itertools

import numpy as np
import pytest

import fpvit
from fpvit.evaluation import protocols, trials
from fpvit.evaluation.protocols import Comparisons, NameIndex, fvc_pairs, read_pairs
from fpvit.evaluation.systems import error_points, measure, score_array, score_vectors
from fpvit.evaluation.trials import Pairs, upper_triangle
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
        scored = score_array(matrix[tuple(compared.listed())], compared, seed=0)
    else:
        sizes = np.random.default_rng(3).uniform(0.1, 2, rows.shape) if route == "codes" else 1
        scored = score_vectors(np.float32(rows * sizes), compared, 0, bits=route == "codes")
    entry = measure(scored).metrics()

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
    held = measure(score_vectors(rows, compared, 0), quality)
    monkeypatch.setattr(trials, "_FEW_PAIRS", 0)
    monkeypatch.setattr(kernels, "_CPU_TILE", 5 if name == "gallery" else 12)
    scored = score_vectors(rows, compared, 0)
    assert isinstance(scored.trials, trials.TiledTrials)
    tiled = measure(scored, quality)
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
    entry = measure(scored).metrics()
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
    result = measure(score_array(upper_triangle(matrix), compared, 0), quality)
    threshold = result.roc.threshold_at(result.discard["far"][0])
    mates = [(a, b) for a, b in pairs if FINGERS[a] == FINGERS[b]]
    expected = {}
    for least in range(20):
        kept = [matrix[a, b] for a, b in mates if min(quality[a], quality[b]) >= least]
        expected[len(mates) - len(kept)] = sum(s < threshold for s in kept) / max(len(kept), 1)
    assert len(result.discard["frr"]) > 4
    for _, share, rate, low, high in zip(*result.discard.values(), strict=True):
        assert rate == pytest.approx(expected[round(share * len(mates))])
        assert low <= rate <= high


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


IN_FOLDERS = ["day1/a_1", "day1/b_1", "day2/a_2", "day2/b_1"]


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "pairs.csv").write_bytes(text.encode())
        index = NameIndex(IN_FOLDERS, "prints")
        pairs, notes = read_pairs(tmp_path / "pairs.csv", index, index, "abab")
        return list(zip(*pairs, strict=True)), notes

    return read


@pytest.mark.parametrize(
    "text",
    [
        "probe,gallery\nday1/a_1,day2/a_2\nday1/a_1,day1/b_1\n",
        "\ufeffMy pairs;\r\n;\r\nGallery;PROBE\r\na_2;a_1\r\n;\r\nday1/b_1;a_1\r\n",
        'Image1\tImage2\tlabel\n"A_1.PNG"\t a_2.png \tgenuine\na_1.png\tday1\\b_1.png\t0',
        "C:\\data\\prints\\day1\\a_1.tif,./day2/a_2.tif\n/home/prints/day1/b_1.tif,a_1\n",
        "# probe, reference and label follow\na_1.png   a_2.png 1\n\na_1.png day1/b_1.png 0\n",
        "My pairs\n\n;a_1;;a_2\n;a_1;;day1/b_1\n",
    ],
)
def test_lists_as_people_save_them(text, read):
    assert read(text) == ([(0, 1), (0, 2)], [])


def test_a_pair_counts_once_and_a_print_is_not_its_own_mate(read):
    pairs, notes = read("probe,gallery\na_1,a_2\na_2,a_1\na_1,a_1\n")
    assert pairs == [(0, 2)]
    assert "1 pair(s) of a print with itself" in notes[0]
    assert "1 line(s) of pairs.csv repeat a pair" in notes[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "Title\nprobe,gallery\na_1,a_2\n\na_1,day2/a_3\n",
            r"line 5: 'day2/a_3' is not .*day2/a_2",
        ),
        ("a_1,a_2\nzebra,a_2\n", "line 2: 'zebra' is not a print of prints"),
        ("zebra,a_2\na_1,a_2\n", "line 1: 'zebra' is not a print of prints"),
        ("x_1.png,x_2.png\na_1,a_2\n", "line 1: 'x_1.png' is not a print of prints"),
        ("probe,gallery\na_1,b_1\n", "line 2: 'b_1' could be day1/b_1 or day2/b_1"),
        ("probe,gallery,label\na_1,a_2,0\n", "line 2: its label is '0', but .* fingers a and a"),
        ("a_1,a_2\na_1\n", "line 2: it names fewer than two prints"),
        ("probe,gallery\n", "has a header but no pairs"),
        ("", "Give it the header line: probe,gallery"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, message, read):
    with pytest.raises(fpvit.InputError, match=message):
        read(text)
