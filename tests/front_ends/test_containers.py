import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import fpvit
from fpvit import Fingerprint, InputError, ListingOptions
from fpvit.cli.parser import split_settings
from fpvit.cli.stored import describe
from fpvit.data_prep.layouts import list_prints
from fpvit.front_ends.resolver import find_sources, one_source
from fpvit.front_ends.sources import load_print, make_canvases, with_image_copied
from fpvit.prints.files import read_print
from fpvit.prints.minutiae import Minutiae
from fpvit.prints.minutiae_files import FORMATS, read_alone
from fpvit.prints.scans import UnusableImage
from tests.containers import encoded, iso_2005, tagged, transaction, type_4, type_14
from tests.support import SMALL_CANVAS

LABELS = ["right-thumb", "right-index", "left-slap", "plain-right-thumb", "plain-left-thumb"]
ROWS = [[number, 100 + 20 * number, 200, 45, 1, 50] for number in range(1, 5)]


@pytest.fixture
def card(grey, tmp_path):
    """This is a transaction with two rolled fingers, a bare slap, and a slap of outlined thumbs."""
    height, width = grey.shape
    boxes = [[1, 0, width, 0, height], [6, width, 2 * width, 0, height]]
    content = transaction(
        tagged(9, {134: 2, 137: ROWS}, key=2),
        type_4(grey, 1, key=1),
        type_14(grey[::-1], 2, key=2, compressed=False),
        type_4(grey, 14, key=3),
        type_14(np.hstack([grey, grey[:, ::-1]]), 15, key=4, compressed=False, more={21: boxes}),
    )
    (tmp_path / "in").mkdir()
    (tmp_path / "in/card.EFT").write_bytes(content)
    return tmp_path / "in/card.EFT"


def names(prints, **options):
    return [source.name for source in find_sources(prints, options)]


def test_every_print_of_a_file_is_a_source(card):
    expected = [f"card#{label}" for label in LABELS]
    with card.open("rb") as file:
        assert names(card) == names(card.parent) == names(file) == expected
    assert names(Fingerprint(card.read_bytes(), name="card")) == expected
    assert names(card.read_bytes())[:2] == ["0#right-thumb", "1#right-index"]
    assert [source.position for source in find_sources(card)] == [1, 2, 14, 11, 12]


@pytest.mark.parametrize(
    ("position", "label"),
    [(1, 0), ("2", 1), ("Right Index", 1), ("11", 3), ("plain-right-thumb", 3), ("left_thumb", 4)],
)
def test_the_ways_to_name_one_print(position, label, card):
    assert {
        one_source(f"{card}#{position}", "first", {"position": 7}).part,
        one_source(card, "first", {"position": position}).part,
        one_source(Fingerprint(card.read_bytes(), position=position), "first").part,
    } == {LABELS[label]}


def test_a_choice_that_is_missing_or_wrong_is_explained(card):
    for given, message in [
        (card, r"right-thumb, right-index, plain-right-thumb, plain-left-thumb\. Say which .*EFT#"),
        (card.read_bytes(), "as in position='right-thumb'"),
        (f"{card}#rigth-thumb", "Did you mean 'right-thumb'"),
        (f"{card}#7", "holds no left-index. It holds right-thumb, "),
        (f"{card}#14", "several fingers"),
        (shutil.copy(card, card.with_suffix(".png")), "Give it the extension .an2"),
    ]:
        with pytest.raises(InputError, match=message):
            load_print(one_source(given, "first"))
    assert names(shutil.copy(card, f"{card}#1.an2"))[0] == "card.EFT#1#right-thumb"


def test_a_print_gives_one_canvas_however_it_comes(card, grey, tmp_path):
    (tmp_path / "a.raw").write_bytes(grey.tobytes())
    given = [
        grey,
        f"{card}#1",
        f"{card}#11",
        iso_2005([(1, grey.tobytes())], grey.shape[::-1]),
        io.BytesIO(encoded(grey)),
        Fingerprint(tmp_path / "a.raw", raw_size=grey.shape[::-1]),
        f"{card}#14",
    ]
    first, *others, slap = make_canvases(find_sources(given), SMALL_CANVAS, workers=1)
    for outcome in others:
        np.testing.assert_array_equal(outcome.product.image, first.product.image)
    assert "several fingers" in slap.failure and str(slap) == f"{card}#left-slap"


def test_held_files(grey, tmp_path):
    class Stream(io.RawIOBase):
        """This stream cannot seek, and gives a few bytes at a time, as a socket does."""

        name, inner = "upload", io.BytesIO(encoded(grey))

        def read(self, size):
            return self.inner.read(min(size, 999))

    content = encoded(grey)
    for source in find_sources([bytearray(content), memoryview(content), Stream()]):
        assert source.file == content and not source.named
    (tmp_path / "a.png").write_bytes(content)
    with (tmp_path / "a.png").open() as text, pytest.raises(InputError, match="mode 'rb'"):
        find_sources(text)
    with pytest.raises(InputError, match="closed file"):
        find_sources(text)
    for wrong, message in [(b"", "go back to its start"), (base64.b64encode(content), "base64")]:
        with pytest.raises(UnusableImage, match=message):
            read_print(wrong)


def test_minutiae_come_from_bytes_an_open_file_or_the_transaction(card, grey):
    points = Minutiae.from_array([[x, y, 1.5 * np.pi, 1, 0.5] for _, x, y, *_ in ROWS])
    content = FORMATS["xyt"].encode(points, grey.shape[::-1], (500, 500))
    for given in (
        Fingerprint(grey, minutiae=content, minutiae_format="xyt"),
        Fingerprint(grey, minutiae=io.StringIO(content.decode()), minutiae_format="xyt"),
        Fingerprint(card, position=2, minutiae_format="an2"),
    ):
        source = one_source(given, "first")
        assert source.minutiae_from == given.minutiae_format
        np.testing.assert_allclose(load_print(source)[1].position, points.position)


def test_written_minutiae_keep_the_position(card, tmp_path):
    given = Fingerprint(card.read_bytes(), name="a", position=2, minutiae_format="an2")
    (file,) = fpvit.write_minutiae(given, tmp_path / "out", format="iso").values()
    assert file.name == "a#right-index.iso"
    assert "4 minutiae of right-index (position 2)" in describe(file, ListingOptions())
    assert len(read_alone(file.read_bytes(), "a", None, None, "right-index")) == 4
    with pytest.raises(InputError, match="outside the output folder"):
        fpvit.write_minutiae(Fingerprint(card, name="../a"), tmp_path / "out")


def test_a_folder_tells_records_from_templates_and_dumps(tmp_path):
    record = iso_2005([(1, bytes(4))], (2, 2))
    files = {"a.iso": record, "b.iso": b"FMR\0", "c.png": b"", "c.an2": b"", "d.raw": bytes(4)}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert names(tmp_path) == ["a", "c"]
    assert names(tmp_path, raw_size="2x2") == ["a", "c", "d"]


def test_info_lists_the_prints(card, grey):
    size = f"{grey.shape[1]} x {grey.shape[0]} px at 500 ppi"
    lines = [line[16:] for line in describe(card, ListingOptions()).splitlines()]
    assert lines == [
        "ANSI/NIST-ITL transaction",
        f"right-thumb (position 1), {size}",
        f"right-index (position 2), {size}",
        f"left-slap (position 14), {size}; several fingers, so it cannot be used",
        f"plain-right-thumb (position 11), {size}; cut from a slap",
        f"plain-left-thumb (position 12), {size}; cut from a slap",
        "4 minutiae of right-index (position 2)",
    ]
    assert "square mm" in describe(f"{card}#1", ListingOptions())


def fingers(source, **options):
    entries = list_prints(source, ListingOptions(**options)).entries
    return {entry.label.name: (entry.label.subject, entry.label.finger) for entry in entries}


def test_positions_label_the_fingers_of_a_data_set(card, tmp_path):
    assert fingers(card) == fingers(card.parent) and fingers(card) == {
        "card#plain-left-thumb": ("card", "card/left-thumb"),
        "card#plain-right-thumb": ("card", "card/right-thumb"),
        "card#right-index": ("card", "card/right-index"),
        "card#right-thumb": ("card", "card/right-thumb"),
    }
    assert "several fingers" in list_prints(card, ListingOptions()).skipped["card#left-slap"]
    (tmp_path / "list.csv").write_text("path,finger\nin/card.EFT#2,a\nin/card.EFT#left-thumb,b\n")
    assert fingers(tmp_path / "list.csv") == {
        "in/card#plain-left-thumb": ("b", "b"),
        "in/card#right-index": ("a", "a"),
    }
    for name, position in {"ann/x": 1, "ann/y": 2, "ann/z": 0, "bob/x": 3, "bob/y": 0}.items():
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"set/{name}.fir").write_bytes(iso_2005([(position, bytes(4))], (2, 2)))
    assert fingers(tmp_path / "set") == {
        "ann/x": ("ann", "ann/right-thumb"),
        "ann/y": ("ann", "ann/right-index"),
        "bob/x": ("bob", "bob"),
        "bob/y": ("bob", "bob"),
    }


@pytest.mark.slow
def test_the_commands_take_a_transaction(card, grey, tmp_path, capsys):
    from fpvit.cli.main import main

    def run(*words):
        status = main(list(map(str, words)))
        return status, *capsys.readouterr()

    (raw := tmp_path / "a.raw").write_bytes(grey.tobytes())
    status, _, said = run("compare", card, f"{card}#1")
    assert status == 2 and "Say which one is meant" in said
    size = f"--raw-size={grey.shape[1]}x{grey.shape[0]}"
    _, printed, _ = run(
        "compare", card, raw, "--position", "right-thumb", size, "--no-rerank", "--json"
    )
    assert json.loads(printed)["score"] == pytest.approx(1, abs=1e-5)
    status, _, said = run("embed", card, "--out", tmp_path / "a.npz", "--workers=1")
    assert status == 0 and "card#left-slap: the image shows several fingers" in said
    assert len(np.load(tmp_path / "a.npz")["names"]) == 4
    assert len(fpvit.prepare(card, tmp_path / "shards", canvas=SMALL_CANVAS, workers=1)) == 4


@pytest.mark.parametrize("prefix", ["", "data:image/png;base64,"])
@pytest.mark.parametrize("length", [200, 3000, None])
def test_base64_in_place_of_a_path_gets_a_short_message(prefix, length, grey):
    text = prefix + base64.b64encode(encoded(grey)).decode()[:length]
    for call in (
        lambda: find_sources(text),
        lambda: one_source(text, "first"),
        lambda: find_sources(Fingerprint(grey, minutiae=text, minutiae_format="iso")),
        lambda: describe(text, ListingOptions()),
    ):
        with pytest.raises(InputError, match=r"^Base64 text.{0,200}$"):
            call()


@pytest.mark.parametrize("stray", [1.001, 1.3, 200, -0.01])
def test_a_stray_pixel_does_not_change_the_range_of_floats(stray, grey):
    values = grey / 255
    values[0, 0] = stray
    np.testing.assert_allclose(
        with_image_copied(*find_sources(values)).image.grey, values.clip(0, 1), 1e-6
    )


def test_floats_in_an_unknown_range_are_named(grey):
    assert "run from" in str(with_image_copied(*find_sources(grey / 100)).image)


def test_a_flipped_bit_in_a_png_is_noticed(grey):
    content = encoded(grey)
    assert Image.open(io.BytesIO(content[:-12])).size == read_print(content[:-12]).grey.shape[::-1]
    for at in range(len(content) - 60, len(content) - 12):
        with pytest.raises(UnusableImage, match="damaged"):
            read_print(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])


@pytest.mark.parametrize("rest", [[], ["prints"], ["--out", "x"]])
def test_a_setting_without_a_value_swallows_nothing(rest):
    with pytest.raises(InputError, match="needs a value"):
        split_settings(["prepare", "--canvas.image=", *rest])
