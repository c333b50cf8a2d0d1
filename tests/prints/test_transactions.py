import time

import nistitl
import numpy as np
import pytest

from fpvit.prints.files import prints_in, read_print
from fpvit.prints.scans import UnusableImage
from fpvit.prints.standards import records_of
from tests.containers import encoded, tagged, transaction, type_4, type_14

PIXELS = np.random.default_rng(0).integers(0, 250, (40, 60), np.uint8)
BOXES = [[2, 0, 20, 5, 35], [3, 20, 45, 0, 40], [4, 0, 0, 0, 0], [5, 45, 70, 10, 30]]


def pixels_of(data, part=""):
    return np.rint(255 * read_print(data, part).grey)


def test_each_print_keeps_its_pixels_position_and_resolution():
    data = transaction(
        tagged(2, {3: "a name"}),
        type_4(PIXELS, 1),
        tagged(10, {3: "FACE"}, 2, b"\x1c\x1d14.999:"),
        type_14(PIXELS + 1, 7, 3, ppi=1000),
        type_14(PIXELS + 2, 7, 4, ppi=197, compressed=False, more={8: 2}),
        type_14(PIXELS + 3, 12, 5, more={8: 0}),
        tagged(14, {13: 9, 18: [[9, "XX"]]}, 6),
        sent="19.69",
    )
    expected = {
        "right-thumb": (1, (500, 500)),
        "left-index-1": (7, (1000, 1000)),
        "left-index-2": (7, (500, 500)),
        "plain-left-thumb": (12, None),
    }
    assert {label: (p.position, p.ppi) for label, p in prints_in(data).items()} == expected
    for shift, label in enumerate(expected):
        np.testing.assert_array_equal(pixels_of(data, label), PIXELS + shift)
    assert read_print(data, "left-index-1").header_ppi == (1000, 1000)


@pytest.mark.parametrize(
    ("is_native", "scanned", "sent", "ppi"),
    [(0, "39.37", "00.00", 500), (1, "39.37", "00.00", 1000), (1, "39.37", "19.69", 500)],
)
def test_the_resolution_of_type_4_comes_from_the_header(is_native, scanned, sent, ppi):
    data = transaction(type_4(PIXELS, 1, is_native=is_native), scanned=scanned, sent=sent)
    assert read_print(data).header_ppi == (ppi, ppi)


@pytest.mark.parametrize("position", [13, 14, 15, 40, 50])
def test_a_slap_without_outlines_is_refused(position):
    for record in (type_4, type_14):
        with pytest.raises(UnusableImage, match="several fingers"):
            read_print(transaction(record(PIXELS, position)))


@pytest.mark.parametrize("position", [13, 0])
def test_a_slap_is_split_by_its_boxes(position):
    data = transaction(type_14(PIXELS, position, more={21: BOXES}))
    found = {label: one.position for label, one in prints_in(data).items()}
    assert found == {"plain-right-index": 2, "plain-right-middle": 3, "plain-right-little": 5}
    np.testing.assert_array_equal(pixels_of(data, "plain-right-index"), PIXELS[5:35, :20])
    np.testing.assert_array_equal(pixels_of(data, "plain-right-little"), PIXELS[10:30, 45:])


def test_a_polygon_hides_the_neighbours():
    diamond = [[2, 4, 30, 0, 50, 20, 30, 40, 10, 20]]
    data = transaction(type_14(PIXELS, 13, more={21: BOXES, 25: diamond}))
    cut = pixels_of(data, "plain-right-index")
    distance = np.add.outer(abs(np.arange(40) - 20), abs(np.arange(40) - 20))
    assert (cut[distance > 21] == 255).all() and len(prints_in(data)) == 3
    np.testing.assert_array_equal(cut[distance < 19], PIXELS[:, 10:50][distance < 19])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: transaction(tagged(2, {3: "text"})), "holds no finger image"),
        (lambda: transaction(type_14(PIXELS, 21)), "not that of a fingertip"),
        (lambda: transaction(type_14(PIXELS, 1))[:-9], "cut short"),
        (lambda: transaction(type_14(PIXELS, 1)) + b"14.001:9", "more records"),
        (lambda: transaction(type_14(PIXELS, "left")), "14.013 lacks a number"),
        (lambda: transaction(type_14(PIXELS, 1, compressed=False, more={6: 59})), "59 x 40"),
        (lambda: transaction(type_14(PIXELS, 13, more={21: [[2, 70, 90, 0, 9]]})), "not fit"),
        (lambda: transaction(type_14(PIXELS, 13, more={21: BOXES * 3})), "limit of 10"),
        (lambda: transaction(type_14(PIXELS, 1, 1, 500, False, {6: 10**7})), "64 megapixels"),
        (lambda: transaction(*(type_4(PIXELS[:1], 1) for _ in range(201))), "limit of 200"),
        (lambda: transaction(type_14(PIXELS, 1, more={20: "x" * (9 << 20)})), "limit of 8 MiB"),
    ],
)
def test_what_cannot_be_read_is_explained(make, message):
    with pytest.raises(UnusableImage, match=message):
        read_print(make())


def test_a_comment_that_misleads_nistitl():
    data = transaction(type_14(PIXELS, 1, more={20: "Card of 1999: scanned again"}))
    np.testing.assert_array_equal(pixels_of(data), PIXELS)
    theirs = nistitl.Message()
    theirs.parse(data)
    assert theirs[1][999].value != encoded(PIXELS), "nistitl is mended, and may serve now"


def test_endless_fields_are_refused_at_once():
    """The time of nistitl grows with the square of their number: 4,000 take it over a second."""
    fields = b"".join(b"\x1d1.%d:a" % number for number in range(1000, 200_000)) + b"\x1c"
    start = time.process_time()
    with pytest.raises(UnusableImage, match="limit of 1,000 fields"):
        prints_in(b"1.001:%08d" % (14 + len(fields)) + fields)
    assert time.process_time() - start < 0.5


def test_nists_own_files_split_as_nistitl_splits_them(real_data):
    labels = {}
    for file in (real_data / "formats/ansi_nist").iterdir():
        theirs = nistitl.Message()
        theirs.parse(data := file.read_bytes())
        images = [r.value if r.type == 4 else r[999].value for r in theirs if r.type in (4, 14)]
        ours = records_of(data, (4, 14))[1:]
        assert [bytes(record.data[record.type == 4 :]) for record in ours] == images
        labels[file.stem] = list(prints_in(data))
        assert {stored.ppi for stored in prints_in(data).values()} == {(500, 500)}
    assert labels == {
        "type-4-slaps": ["left-slap", "plain-left-thumb", "plain-right-thumb", "right-slap"],
        "type-14-amp-nqm-utf8": ["both-thumbs", "right-slap", "left-slap"],
        "type-9-14-m1": ["left-middle"],
    }
