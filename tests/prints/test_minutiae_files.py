import struct

import numpy as np
import pytest
from PIL import Image

from fpvit.base.errors import InputError
from fpvit.front_ends.sources import Source, load_print
from fpvit.prints.minutiae import BIFURCATION, ENDING, Minutiae
from fpvit.prints.minutiae_files import FORMATS, read_minutiae
from tests.containers import tagged, transaction
from tests.support import paired

SIZE = (300, 400)
ISO_BODY = struct.pack(">5H2B4B2H2BH", 0, *SIZE, 197, 197, 1, 0, 0, 0, 60, 1, 0x8028, 70, 64, 50, 0)
ANSI_BODY = ISO_BODY[:-4] + bytes([45, 50, 0, 0])
# One minutia at column 40 and row 70 that points up the screen, with a quality of a half.
BY_HAND = {
    "xyt": b"40 330 270 50\n",
    "xyt-m1": b"40 70 45 50\n",
    "mnt": b"print\n1 300 400\n40 70 -1.5708 0.5\n",
    "min": b"Image (w,h) 300 400\n\n1 Minutiae Detected\n\n 0 : 40,  70 :  0 : 0.500 :BIF : DIS\n",
    "iso": b"FMR\0 20\0" + struct.pack(">I", 12 + len(ISO_BODY)) + ISO_BODY,
    "ansi": b"FMR\0 20\0" + struct.pack(">HI", 14 + len(ANSI_BODY), 0) + ANSI_BODY,
    "an2": transaction(tagged(9, {134: 0, 136: 1, 137: [[1, 40, 70, 45, 2, 50]]})),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name, size=SIZE):
        (tmp_path / "file").write_bytes(content)
        return read_minutiae(tmp_path / "file", name, size)

    return read


@pytest.mark.parametrize("name", FORMATS)
def test_each_convention(name, read):
    (row,) = read(BY_HAND[name], name).to_array()
    np.testing.assert_allclose(row[[0, 1, 2, 4]], [40, 70, 1.5 * np.pi, 0.5], atol=1e-4)
    assert row[3] == (BIFURCATION if name in ("min", "iso", "ansi", "an2") else 0)


@pytest.mark.parametrize("name", ["xyt", "xyt-m1", "iso"])
@pytest.mark.parametrize("count", [0, 1, 200])
def test_round_trip(name, count, read):
    rows = np.random.default_rng(count).uniform(0, [299, 399, 2 * np.pi, 3, 1], (count, 5))
    before = Minutiae.from_array(rows)
    after = read(FORMATS[name].encode(before, SIZE, (500, 500)), name)
    assert len(after) == count
    assert (np.abs(after.position - before.position) < 0.71).all()
    assert (np.cos(after.angle_rad - before.angle_rad) > np.cos(np.radians(1.01))).all()
    np.testing.assert_allclose(after.quality, before.quality, atol=0.011)
    assert name != "iso" or (after.kind == before.kind).all()


def test_iso_keeps_the_best_255(read):
    rows = [(index, 5, 0, ENDING, index / 300) for index in range(300)]
    kept = read(FORMATS["iso"].encode(Minutiae.from_array(rows), SIZE, (500, 500)), "iso")
    assert sorted(kept.x_px) == list(range(45, 300))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff40 330 270 50\r\n\r\n",
        "40\t330\t270\t50",
        "x,y,theta,quality\n40,330,270,50\n,,,\n",
        "Left thumb\nX;Y;Theta;Q\n40; 330; 270; 50;\n",
        "# from mindtct\n  40.0  330  -90  50  \n",
    ],
)
def test_xyt_as_people_save_it(text, read):
    np.testing.assert_allclose(
        read(text.encode(), "xyt").to_array(), [[40, 70, 1.5 * np.pi, 0, 0.5]]
    )


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (b"1 2 3 4\n", None, "cannot be guessed"),
        (b"1 2 3 4\n", "xty", "Did you mean 'xyt'"),
        (b"1 2 3 4\n1 2\n", "xyt", "line 2"),
        (b"1 2 3 4\n1 2 nan 4\n", "xyt", "line 2"),
        (b"1,5 2 3\n", "xyt", "line 1"),
        (b"x,y,type,angle\n1,2,1,90\n", "xyt", "the columns must be"),
        (b"y x theta\n1 2 90\n", "xyt", "the columns must be"),
        (b"not minutiae\n", "xyt", "no line of the form"),
        ("1 2 3 4".encode("utf-16"), "xyt", "not UTF-8"),
        (b"10 20 270 4\n", "xyt-m1", "xyt rather than xyt-m1"),
        (b"900 20 30 4\n", "xyt", "outside the image"),
        (b"1 2 3 4\n" * 2001, "xyt", "limit of 2,000"),
        (b"1 2 3 4\n" * 200_000, "xyt", "the limit for such a file"),
        (b"name\n2 300 400\n1 2 3\n", "mnt", "announces 2 minutiae and holds 1"),
        (b"name\n1 600 800\n1 2 3\n", "mnt", "image of 600 x 800"),
        (b"name\n1 300 400\n1 2 90\n", "mnt", "radians"),
        (BY_HAND["xyt"], "min", "not an NBIS .min"),
        (BY_HAND["xyt"], "iso", "not an ISO"),
        (BY_HAND["ansi"], "iso", "has the format ansi"),
        (BY_HAND["iso"], "ansi", "has the format iso"),
        (BY_HAND["iso"][:-3], "iso", "cut short"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files(content, name, message, read):
    with pytest.raises(InputError, match=message):
        read(content, name)


@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_file_gives_minutiae_or_a_message(name, read):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(200):
        content = bytearray(BY_HAND[name])
        content[rng.integers(len(content))] = rng.integers(256)
        try:
            assert np.isfinite(read(bytes(content), name).to_array()).all()
        except InputError:
            refused += 1
    assert refused > 20


def test_uneven_scaling_turns_directions():
    scaled = Minutiae.from_array([9.5, 9.5, np.pi / 4, ENDING, 1]).scaled(1, 3**0.5)
    np.testing.assert_allclose(scaled.to_array()[0, :3], [9.5, 10 * 3**0.5 - 0.5, np.pi / 3])


@pytest.mark.parametrize(
    ("images", "files", "name"),
    [
        ("formats/iso19794_2/*.pgm", "formats/iso19794_2/{}.ist", "iso"),
        ("formats/wsq_min_m1xyt/*.wsq", "formats/wsq_min_m1xyt/{}.xyt", "xyt-m1"),
        ("formats/wsq_min_m1xyt/*.wsq", "formats/wsq_min_m1xyt/{}.min", "min"),
        ("fvc/FVC2002_DB1_B/10[1-6]_1.tif", "peers/nbis_xyt/FVC2002_DB1_B/{}.xyt", "xyt"),
    ],
)
def test_other_extractors_files_land_on_our_minutiae(images, files, name, real_data):
    """A wrong origin or angle convention would leave almost none paired."""
    hits = total = 0
    for image in real_data.glob(images):
        ours = load_print(Source("", str(image), 500))[1]
        with Image.open(image) as picture:
            theirs = read_minutiae(real_data / files.format(image.stem), name, picture.size)
        hits, total = (
            hits + len(paired(ours, theirs, 8, 20)[0]),
            total + min(len(ours), len(theirs)),
        )
    assert hits / total > 0.6


def test_the_real_ansi_template(real_data, caplog):
    minutiae = read_minutiae(real_data / "formats/ansi378/fmr.ansi2004", "ansi", (512, 512))
    assert len(minutiae) == 27
    np.testing.assert_allclose(
        minutiae.to_array()[0], [100, 14, np.radians(360 - 112), ENDING, 0.9]
    )
    assert "3 finger views" in caplog.text
