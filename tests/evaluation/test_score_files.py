import numpy as np
import pytest

import fpvit
from fpvit.evaluation.protocols import Comparisons
from fpvit.evaluation.score_files import finger_of, read_scores
from fpvit.evaluation.systems import measure, score_file

CLEAN = "probe,gallery,score\na_1,a_2,7.5\na_1,b_1,-2\na_2,b_1,1000\n"
# EER and TAR at FAR 0.1% of NBIS 5.0.0, then of SourceAFIS 3.18.1, worked out independently.
PEERS = {
    "FVC2000_DB1_B": (10.502, 76.786, 12.143, 80.000),
    "FVC2000_DB2_B": (9.075, 81.786, 9.826, 71.429),
    "FVC2000_DB3_B": (10.665, 68.214, 17.857, 68.214),
    "FVC2002_DB1_B": (4.286, 88.929, 3.214, 91.786),
    "FVC2002_DB2_B": (2.599, 94.286, 0.714, 98.214),
    "FVC2004_DB1_B": (11.425, 58.929, 8.125, 76.071),
}


@pytest.fixture
def read(tmp_path):
    def read(text, names=None, encoding="utf-8"):
        (tmp_path / "scores.csv").write_bytes(text.encode(encoding))
        return read_scores(tmp_path / "scores.csv", names)

    return read


def evaluate_pairs(pairs, fingers):
    return measure(score_file(pairs, Comparisons(pairs.names, fingers), seed=0))


def as_dict(pairs):
    rows = zip(pairs.first, pairs.second, pairs.scores, strict=True)
    return {(pairs.names[first], pairs.names[second]): score for first, second, score in rows}


@pytest.mark.parametrize("name", PEERS)
def test_the_figures_of_nbis_and_sourceafis(name, real_data):
    figures = []
    for peer in ("nbis", "sourceafis"):
        pairs = read_scores(real_data / f"peers/{peer}_scores/{name}.csv")
        metrics = evaluate_pairs(pairs, [finger_of(print_) for print_ in pairs.names]).metrics()
        assert (metrics["genuine_pairs"], metrics["impostor_pairs"]) == (280, 2880)
        assert metrics["tar_at_far"]["0.0001"] is None
        figures += [
            round(100 * rate, 3) for rate in (metrics["eer"], metrics["tar_at_far"]["0.001"])
        ]
    assert tuple(figures) == PEERS[name]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        "Scores of our matcher,,\n\n" + CLEAN.replace("\n", "\n,,\n\n"),
        CLEAN + CLEAN,
        CLEAN + "a_1,a_1,99\n",
        'Score,Note,GALLERY,Probe\n75e-1,"x, y",a_1.tif,./a_2.TIF\n\u22122,,b_1,a_1\n+1E3,,b_1,a_2',
        CLEAN.replace("7.5", "7") + "a_2,a_1,8\n",
    ],
)
def test_files_as_people_save_them(text, read):
    assert as_dict(read(text)) == {("a_1", "a_2"): 7.5, ("a_1", "b_1"): -2, ("a_2", "b_1"): 1000}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header line"),
        (CLEAN.partition("\n")[2], "no header line"),
        ("probe,gallery,score\n", "no scores"),
        ("probe,gallery,score,score\n", "two 'score' columns"),
        (CLEAN.replace("7.5", "7,5"), "line 2: it has more cells"),
        (CLEAN.replace("1000", '"1,000"'), "line 4: score '1,000'"),
        (CLEAN.replace("-2", "nan"), "line 3: score 'nan'"),
        (CLEAN.replace("-2", "inf"), "line 3: the score is infinite"),
        (CLEAN.replace("-2", ""), "line 3: the 'score' cell is empty"),
        (CLEAN + 'a_1,"b_2,3\n', "not valid CSV"),
        (CLEAN + "a_1,a_2,8\n", "two different scores"),
    ],
)
def test_bad_files(text, message, read):
    with pytest.raises(fpvit.InputError, match=message):
        read(text)


def semicolons(*scores):
    return "probe;gallery;score\n" + "".join(f"a_0;a_{n};{x}\n" for n, x in enumerate(scores, 1))


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        (["1.234", "987,5"], "line 2: score '1.234' could mean 1.234 or 1234"),
        (["987,5", "3", "-1.234"], "line 4: score '-1.234' could mean"),
        (["987.5", "1,234"], "line 3: score '1,234' could mean 1.234 or 1234"),
        (["987", "1.234", "12.000"], "line 3: score '1.234' could mean"),
    ],
)
def test_a_mark_that_may_group_thousands_is_not_guessed(scores, message, read):
    with pytest.raises(fpvit.InputError, match=message):
        read(semicolons(*scores))


@pytest.mark.parametrize(
    "scores", [["1.234", "987.5"], ["1,234", "987,5"], ["0.234", "9,5"], ["1.234", "987", "0.5"]]
)
def test_marks_that_can_only_be_decimal_are_read(scores, read):
    assert read(semicolons(*scores)).scores.tolist() == [float(s.replace(",", ".")) for s in scores]


def test_any_name_reads_back(tmp_path):
    names = sorted(["a\rb_1", "a\nb_1", "a\r\nb_1", "a_1", "a_1\r", "a_1 ", " a_1", '=a,"b_1'])
    scores = np.arange(64.0).reshape(8, 8)
    fpvit.Scores(scores, names, {}).save(tmp_path / "scores.csv")
    for known in (names, None):
        pairs = read_scores(tmp_path / "scores.csv", known)
        assert pairs.names == names
        np.testing.assert_array_equal(pairs.scores, scores[np.triu_indices(8, 1)])


def test_another_encoding_is_named(read):
    with pytest.raises(fpvit.InputError, match="not UTF-8"):
        read(CLEAN, encoding="utf-16")


def test_a_print_that_the_matcher_left_out_has_failed(read):
    pairs = read(CLEAN, ["a_1", "a_2", "a_3", "b_1"])
    assert [score for pair, score in as_dict(pairs).items() if "a_3" in pair] == [-np.inf] * 3
    assert list(evaluate_pairs(pairs, list("aaab")).failed) == ["a_3"]
    with pytest.raises(fpvit.InputError, match="line 3: 'b_1' is not a print of the data"):
        read(CLEAN, ["a_1", "a_2"])


def test_missing_pairs_are_reported(read):
    metrics = evaluate_pairs(read(CLEAN + "b_1,b_2,5\n"), list("aabb")).metrics()
    assert metrics["search"] is None
    assert "2 pairs have no score" in metrics["notes"][0]


def test_fingers_from_names():
    assert finger_of("set_a/001_02_1") == "set_a/001_02"
    for name in ("print", "set_a/print"):
        with pytest.raises(fpvit.InputError, match="does not tell its finger"):
            finger_of(name)


def test_distances_get_a_hint(read):
    pairs = read("probe,gallery,score\na_1,a_2,1\na_1,b_1,8\na_2,b_1,9\n")
    assert "negate any distances" in evaluate_pairs(pairs, ["a", "a", "b"]).notes[0]
