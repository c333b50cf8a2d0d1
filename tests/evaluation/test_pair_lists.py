import pytest

import fpvit
from fpvit.evaluation.protocols import NameIndex, read_pairs

NAMES = ["day1/a_1", "day1/b_1", "day2/a_2", "day2/b_1"]


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "pairs.csv").write_bytes(text.encode())
        index = NameIndex(NAMES, "prints")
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
