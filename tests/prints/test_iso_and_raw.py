import numpy as np
import pytest

from fpvit.base.errors import InputError
from fpvit.prints.files import as_raw_size, prints_in, read_print
from fpvit.prints.scans import UnusableImage
from tests.containers import encoded, iso_2005, iso_2011

PIXELS = np.random.default_rng(0).integers(0, 250, (41, 61), np.uint8)
SIZE = (61, 41)


def test_the_views_of_2005():
    views = [(2, encoded(PIXELS)), (2, encoded(PIXELS + 1)), (14, encoded(PIXELS))]
    data = iso_2005(views, SIZE, compression=5, units=2, resolution=(394, 197))
    assert list(prints_in(data)) == ["right-index-1", "right-index-2", "left-slap"]
    scan = read_print(data, "right-index-2")
    np.testing.assert_allclose(255 * scan.grey, PIXELS + 1, atol=1e-4)
    assert scan.header_ppi == (1000, 500)
    with pytest.raises(UnusableImage, match="several fingers"):
        read_print(data, "left-slap")


@pytest.mark.parametrize("bits", [1, 4, 7, 8, 12, 16])
def test_pixels_of_any_depth_plain_and_packed(bits):
    values = np.random.default_rng(bits).integers(0, 1 << bits, PIXELS.shape)
    digits = "".join(f"{value:0{bits}b}" for value in values.ravel())
    packed = int(digits + "0" * (-len(digits) % 8), 2).to_bytes(-(-len(digits) // 8))
    for compression, data in enumerate(
        [values.astype(">u2" if bits > 8 else "u1").tobytes(), packed]
    ):
        scan = read_print(iso_2005([(1, data)], SIZE, bits, compression))
        np.testing.assert_allclose(scan.grey, values / ((1 << bits) - 1), atol=1e-6)


@pytest.mark.parametrize("certified", [False, True])
def test_the_views_and_outlines_of_2011(certified):
    outlines = {1: [(30, 2), (60, 40)], 6: [(0, 0), (28, 0), (28, 41), (0, 41)]}
    views = [(15, encoded(PIXELS), outlines), (4, encoded(PIXELS + 1), {})]
    data = iso_2011(views, SIZE, certified, ppi=1000)
    expected = {
        "plain-right-thumb": PIXELS[2:40, 30:60],
        "plain-left-thumb": PIXELS[:, :28],
        "right-ring": PIXELS + 1,
    }
    assert list(prints_in(data)) == list(expected)
    for label, pixels in expected.items():
        scan = read_print(data, label)
        np.testing.assert_allclose(255 * scan.grey, pixels, atol=1e-4)
        assert scan.header_ppi == (1000, 1000)


@pytest.mark.parametrize(
    ("name", "label", "shape"),
    [
        ("2005_jp2", "left-index", (427, 252)),
        ("2011_jp2", "unknown", (448, 280)),
        ("2011_wsq", "unknown", (622, 545)),
    ],
)
def test_real_records(name, label, shape, real_data):
    scan = read_print(real_data / f"formats/iso19794_4/{name}.iso", label)
    assert (scan.grey.shape, scan.header_ppi) == (shape, (500, 500))


def test_a_raw_dump_of_8_or_16_bits(grey):
    size = grey.shape[::-1]
    for values in (grey, grey.astype("<u2") * 257):
        np.testing.assert_allclose(
            read_print(values.tobytes(), "", size).grey, grey / 255, atol=1e-6
        )
    assert read_print(encoded(PIXELS), "", size).grey.shape == PIXELS.shape
    for wrong, message in [
        (None, "need --raw-size"),
        ((100, 100), "100 x 100 raw pixels need 10,000"),
        (size[::-1], f"try --raw-size {size[0]}x{size[1]}"),
    ]:
        with pytest.raises(UnusableImage, match=message):
            read_print(grey.tobytes(), "", wrong)


def test_the_real_dump(real_data):
    file = real_data / "formats/raw/332x533.raw"
    assert read_print(file, "", (332, 533)).grey.shape == (533, 332)
    with pytest.raises(UnusableImage, match="try --raw-size 332x533"):
        read_print(file, "", (533, 332))


def test_raw_sizes():
    for given in ("332x533", "332 X 533", (332, 533), [np.int64(332), 533]):
        assert as_raw_size(given) == (332, 533)
    for given in ("332", "0x5", "-3x5", (3.5, 4), (1, 2, 3), "9000x9000"):
        with pytest.raises(InputError, match="raw size"):
            as_raw_size(given)


@pytest.mark.parametrize("compression", [0, 5])
def test_an_ansi_381_record_reads_as_the_iso_one(compression):
    image = encoded(PIXELS) if compression else PIXELS.tobytes()
    iso = iso_2005([(2, image), (7, image)], SIZE, compression=compression, resolution=(600, 600))
    ansi = iso[:8] + (len(iso) + 4).to_bytes(6) + b"\0\x33\xfe\x03" + iso[14:]
    assert prints_in(ansi) == prints_in(iso)
    with pytest.raises(UnusableImage, match="damaged or cut short"):
        prints_in(ansi[:-1])


def test_a_dump_with_two_pixels_in_each_byte(grey):
    levels, size = grey >> 4, grey.shape[::-1]
    data = (levels[:, ::2] << 4 | levels[:, 1::2]).tobytes()
    np.testing.assert_allclose(read_print(data, "", size).grey, levels / 15, atol=1e-6)
    with pytest.raises(UnusableImage, match=f"try --raw-size {size[0]}x{size[1]}"):
        read_print(data, "", size[::-1])
