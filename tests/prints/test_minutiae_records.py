import struct

import numpy as np
import pytest

from fpvit.base.errors import InputError
from fpvit.front_ends.resolver import find_sources
from fpvit.front_ends.sources import load_print
from fpvit.prints.minutiae import BIFURCATION, Minutiae
from fpvit.prints.minutiae_files import FORMATS, read_alone, read_enclosed, read_minutiae
from tests.containers import ansi_2009, encoded, iso_minutiae_2011, tagged, transaction, type_14
from tests.support import paired

SIZE = (300, 400)
BLANK = np.zeros(SIZE[::-1], np.uint8)
# Each sample has one bifurcation at column 40 and row 70, which points up the screen.
UP = [40, 70, 1.5 * np.pi, BIFURCATION]
TYPE_9 = {
    "ansi 378": {128: 300, 129: 400, 134: 2, 136: 1, 137: [[1, 40, 70, 45, 2, 50]]},
    "extended": {300: [[900, 900, 100, 50]], 302: [[2, ""]], 331: [[103, 306, 90, "B"]]},
    "original": {6: 2, 10: 1, 12: [[1, "02031671270", 30, "B"]]},
}


def ansi_2007(positions):
    later = ansi_2009(positions)
    return later[:8] + (len(later) - 1).to_bytes(4) + later[12:16] + later[17:]


@pytest.mark.parametrize(
    ("content", "name", "quality"),
    [
        (iso_minutiae_2011([2]), "iso", 0.5),
        (iso_minutiae_2011([2], certified=True), "iso", 0.5),
        (iso_minutiae_2011([2], point_bytes=5), "iso", 1),
        (ansi_2009([2]), "ansi", 0.5),
        (ansi_2007([2]), "ansi", 0.5),
        (ansi_2009([2]).replace(b"030\0", b"035\0"), "ansi", 0.5),
    ],
    ids=lambda value: str(value)[:8],
)
def test_the_later_editions(content, name, quality):
    for minutiae in (read_minutiae(content, name, SIZE), read_alone(content, "a", None, None)):
        np.testing.assert_allclose(minutiae.to_array(), [[*UP, quality]])
    with pytest.raises(InputError, match=f"has the format {name}"):
        read_minutiae(content, "ansi" if name == "iso" else "iso", SIZE)
    with pytest.raises(InputError, match="image of 300 x 400"):
        read_minutiae(content, name, (400, 400))


@pytest.mark.parametrize("block", TYPE_9)
def test_each_block_of_type_9(block):
    other = tagged(9, {134: 2, 137: [[1, 9, 9, 9, 1, 9]]}, key=1)
    images = type_14(BLANK, 2, key=1), type_14(BLANK, 2, key=2)
    data = transaction(other, tagged(9, TYPE_9[block], key=2), *images)
    (row,) = read_enclosed(data, "right-index-2", SIZE, (500, 500)).to_array()
    np.testing.assert_allclose(row[:4], UP, atol=0.1)
    assert read_enclosed(data, "right-index-1", SIZE, (500, 500)).x_px == [9]


def test_a_print_never_gets_the_minutiae_of_another_finger():
    data = transaction(tagged(9, TYPE_9["ansi 378"]), type_14(BLANK, 3))
    with pytest.raises(InputError, match=r"no Type-9 minutiae .* for right-middle"):
        read_enclosed(data, "right-middle", SIZE, (500, 500))


@pytest.mark.parametrize("make", [iso_minutiae_2011, ansi_2009])
def test_a_position_chooses_the_view(make, caplog):
    content = make([2, 1, 7])  # The minutia of each view lies one pixel further right.
    assert read_alone(content, "a", None, None, "left index").x_px == [42]
    name = "ansi" if make is ansi_2009 else "iso"
    assert read_minutiae(content, name, SIZE, part="plain-right-thumb").x_px == [41]
    assert not caplog.text
    with pytest.raises(InputError, match="several fingers"):
        read_alone(content, "a", None, None)
    assert read_alone(make([2, 2]), "a", None, None).x_px == [40] and "2 finger v" in caplog.text
    with pytest.raises(InputError, match=r"no minutiae of left-ring\. It holds right-index, "):
        read_alone(content, "a", None, None, 9)


def test_a_transaction_of_minutiae_asks_for_the_finger():
    records = [tagged(9, TYPE_9["ansi 378"] | {134: code}, code) for code in (1, 2, 13)]
    data = transaction(*records)
    assert len(read_alone(data, "a.an2", None, None, 2)) == 1
    for position in (None, 13):
        with pytest.raises(InputError, match="several fingers"):
            read_alone(data, "a.an2", None, None, position)


def test_minutiae_alone_come_at_500_ppi():
    fine = ansi_2009([2]).replace(struct.pack(">2H", 197, 197), struct.pack(">2H", 394, 394))
    assert read_alone(fine, "a", None, None).position == [19.75 + 34.75j]
    assert read_alone(fine, "a", None, 500).position == [40 + 70j]
    assert read_alone(b"40 330 270 50", "a.xyt", None, 250).position == [80.5 - 659.5j]
    metric = transaction(tagged(9, TYPE_9["extended"]))
    for ppi in (None, 1000):
        assert abs(read_alone(metric, "a", None, ppi).position - (40 + 70j)) < 0.5


def test_one_template_in_four_editions(real_data):
    def read(name):
        content = (real_data / "formats" / name).read_bytes()
        return read_alone(content, name, None, None, "left-index")

    first = read("ansi378/fmr.ansi2004").to_array()
    np.testing.assert_array_equal(read("later_editions/ansi378_2009.ansi").to_array(), first)
    np.testing.assert_array_equal(read("later_editions/fmr.ansi2007").to_array(), first)
    difference = read("later_editions/iso19794_2_2011.iso").to_array() - first
    assert len(first) == 27 and not difference[:, [0, 1, 3, 4]].any()
    # The ISO file itself has other directions for three of the minutiae.
    assert np.flatnonzero(abs(np.degrees(difference[:, 2])) > 2).tolist() == [11, 13, 17]


@pytest.mark.slow
def test_nists_type_9_minutiae_land_on_ours(real_data):
    file = real_data / "formats/ansi_nist/type-9-14-m1.an2"
    ours = load_print(*find_sources(file))[1]
    theirs = load_print(*find_sources(file, {"minutiae_format": "an2"}))[1]
    assert len(theirs) == 48 and len(paired(ours, theirs, 10, 25)[0]) > 0.6 * 48


def test_a_template_that_is_padded_with_zeros():
    content = FORMATS["iso"].encode(Minutiae.from_array([[*UP, 0.5]]), SIZE, (500, 500))
    assert read_alone(content.ljust(512, b"\0"), "a", None, None).position == [40 + 70j]
    with pytest.raises(InputError, match="cut short or damaged"):
        read_alone(content + b"\1", "a", None, None)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (b"FMR\x00040\x00" + bytes(40), None, "record of version 040, which fpvit does not"),
        (b'{"width": 300, "minutiae": []}', "xyt", "a JSON document"),
        (ansi_2009([2]), "xyt", "has the format ansi, not text"),
        (encoded(BLANK), "xyt", "is an image"),
    ],
    ids=lambda value: str(value)[:8],
)
def test_a_file_of_another_kind_is_named(content, name, message):
    with pytest.raises(InputError, match=message):
        read_alone(content, "a", name, None)
