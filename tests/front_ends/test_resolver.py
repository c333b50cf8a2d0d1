import pydoc

import numpy as np
import pytest
from PIL import Image

import fpvit
from fpvit import Fingerprint, InputError
from fpvit.front_ends.resolver import each_source, find_sources, is_one_print
from fpvit.front_ends.sources import load_print, make_canvases, with_image_copied
from fpvit.prints.minutiae import to_iso_rows
from tests.support import SMALL_CANVAS, save


@pytest.mark.parametrize(
    "convert",
    [
        lambda grey: grey,
        lambda grey: grey / 255,
        lambda grey: grey.astype(float),
        lambda grey: grey.astype(np.int64),
        lambda grey: grey.astype(np.uint16) * 257,
        lambda grey: grey[..., None],
        lambda grey: np.dstack([grey] * 3),
        lambda grey: np.dstack([grey] * 3) / 255,
        lambda grey: np.dstack([grey, grey, grey, 0 * grey + 255]),
        np.asfortranarray,
        Image.fromarray,
        lambda grey: Image.fromarray(grey).convert("RGB"),
    ],
)
def test_every_form_of_an_image_gives_the_same_greys(convert, grey):
    (source,) = find_sources(convert(grey))
    assert is_one_print(convert(grey))
    np.testing.assert_allclose(with_image_copied(source).image.grey, grey / 255, atol=1e-6)


def test_stacks_folders_and_mixed_lists_are_named_in_order(grey, tmp_path):
    file = save(grey, tmp_path / "in/a.png")
    save(grey, tmp_path / "in/deep/b.png")
    given = [grey, tmp_path / "in", Fingerprint(file, name="mine", ppi=600), Image.open(file)]
    found = [(source.name, source.ppi) for source in find_sources(given, {"ppi": 500})]
    assert found == [("0", 500), ("a", 500), ("deep/b", 500), ("mine", 600), ("4", 500)]
    assert [s.name for s in find_sources(np.stack([grey] * 3))] == ["0", "1", "2"]
    assert [s.name for s in find_sources(np.array([str(file)]))] == ["a"]


def test_a_buffer_may_be_filled_again(grey):
    def frames(buffer=np.empty_like(grey)):  # noqa: B008
        for frame in (grey, 0 * grey, grey):
            buffer[:] = frame
            yield buffer

    outcomes = list(make_canvases(each_source(frames()), SMALL_CANVAS))
    assert [outcome.failure for outcome in outcomes] == ["", "the image is blank", ""]


def test_rows_mean_what_an_iso_template_does(grey, tmp_path):
    rows = np.array([[100, 120, 90, 80], [150, 200, 0, 40], [210, 90, 225, 100]])
    body = b"".join(
        int(x).to_bytes(2) + int(y).to_bytes(2) + bytes([angle * 256 // 360, quality])
        for x, y, angle, quality in rows
    )
    size = b"".join(side.to_bytes(2) for side in grey.shape[::-1])
    record = b"\0\0" + size + b"\0\xc5\0\xc5\1\0" + b"\0\0\x50\3" + body + b"\0\0"
    (tmp_path / "a.iso").write_bytes(b"FMR\0 20\0" + (12 + len(record)).to_bytes(4) + record)
    as_rows = Fingerprint(grey, minutiae=rows, ppi=400)
    as_file = Fingerprint(grey, minutiae=tmp_path / "a.iso", minutiae_format="iso", ppi=400)
    ours, theirs = (load_print(source)[1] for source in find_sources([as_rows, as_file]))
    np.testing.assert_allclose(ours.to_array(), theirs.to_array())
    assert np.sin(ours.angle_rad[0]) == pytest.approx(-1), "90 degrees points up"
    np.testing.assert_allclose(to_iso_rows(find_sources(as_rows)[0].minutiae), rows)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda grey: 5, "type int"),
        (lambda grey: None, "type NoneType"),
        (lambda grey: grey.ravel(), "type uint8"),
        (lambda grey: np.zeros((2, 3, 40, 40)), r"shape \(3, 40, 40\)"),
        (lambda grey: [], "No images"),
        (lambda grey: [Fingerprint(grey, name="a")] * 2, "both be named 'a'"),
        (lambda grey: Fingerprint(grey, ppi=72), "72 ppi"),
        (lambda grey: Fingerprint(grey, minutiae="a.xyt"), "Name the format"),
        (lambda grey: Fingerprint(grey, minutiae=[[1, 2]]), r"shape \(1, 2\)"),
        (lambda grey: Fingerprint(grey, minutiae=[[1, 2, np.nan]]), "other values"),
        (lambda grey: Fingerprint(grey, minutiae=[[1, 2, 90, 0.5]]), "like a fraction"),
        (lambda grey: Fingerprint(grey, minutiae=[[9, 9, a] for a in range(6)]), "like radians"),
        (lambda grey: Fingerprint(grey, minutiae=np.ones((2001, 3))), "limit is 2,000"),
    ],
)
def test_what_is_no_print_is_refused(given, message, grey):
    with pytest.raises(InputError, match=message):
        find_sources(given(grey))


def test_an_unusable_image_in_memory_fails_alone(grey, tmp_path):
    file = save(grey, tmp_path / "cut.png")
    file.write_bytes(file.read_bytes()[:5000])
    given = {
        "negative values": grey / 128 - 1,
        "not numbers": grey * np.nan,
        "64 megapixels": np.broadcast_to(np.uint8(0), (9000, 9000)),
        "is empty": grey[:0],
        "damaged": Image.open(file),
        "outside the image": Fingerprint(grey, minutiae=[[900, 10, 45]]),
    }
    outcomes = make_canvases(find_sources(list(given.values())), SMALL_CANVAS)
    for message, outcome in zip(given, outcomes, strict=True):
        assert message in outcome.failure


PRINT_OPTIONS = ["ppi", "minutiae", "minutiae_format"]
SCORING_OPTIONS = ["rerank", "minutiae_only"]
TAKERS = {
    **dict.fromkeys(
        ["compare", "score", "Embedder.compare", "Embedder.score"], PRINT_OPTIONS + SCORING_OPTIONS
    ),
    **dict.fromkeys(["embed", "explain", "write_minutiae", "Preprocessor.__call__"], PRINT_OPTIONS),
    **dict.fromkeys(["Embedder.__call__", "Embedder.embed", "Embedder.stream"], PRINT_OPTIONS),
    **dict.fromkeys(["Gallery.enroll", "Gallery.search"], PRINT_OPTIONS),
    "evaluate": SCORING_OPTIONS,
}


@pytest.mark.parametrize("name", TAKERS)
def test_shared_keywords_show_in_help_and_others_are_refused(name):
    function = pydoc.locate(f"fpvit.{name}")
    text = pydoc.render_doc(function, renderer=pydoc.plaintext)
    signature, _, documented = text.partition("Keyword Args:")
    for option in TAKERS[name]:
        assert f" {option}: " in signature and f" {option}: " in documented
    with pytest.raises(TypeError, match=rf"{name}\(\) got an unexpected keyword argument 'dpi'"):
        function(dpi=500)


def test_a_call_that_does_not_score_refuses_the_scoring_keywords():
    with pytest.raises(TypeError, match="rerank"):
        fpvit.embed("a.png", rerank=True)


def test_one_pass_tells_images_templates_and_minutiae_files_apart(grey, tmp_path):
    save(grey, tmp_path / "a.png")
    for name in ("a.fpt", "b.fpt", "c.raw", "a.xyt"):
        (tmp_path / name).write_bytes(b"unread")
    given = [tmp_path, b"FPVT", tmp_path / "a.xyt", b"10 20 30\n", grey]
    found = each_source(given, {"raw_size": (2, 3)}, any_kind=True)
    assert [(source.name, source.kind) for source in found] == [
        *(("a", "image"), ("c", "image"), ("b", "template"), ("3", "template")),
        *(("a", "minutiae file"), ("5", "minutiae file"), ("6", "image")),
    ]
    assert [source.name for source in each_source(tmp_path)] == ["a"]


@pytest.mark.parametrize("front_end", [1, 2])
def test_a_canvas_without_pictures_has_the_same_other_parts(front_end, grey):
    settings = fpvit.CanvasSettings(front_end=front_end)
    (whole,), (bare,) = (make_canvases(find_sources(grey), settings, 1, p) for p in (True, False))
    np.testing.assert_equal(dict(bare.product), dict(whole.product | {"image": None, "map": None}))
