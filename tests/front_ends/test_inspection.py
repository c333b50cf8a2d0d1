"""`fpvit quality` and `fpvit minutiae`, and the refusals in the other commands."""

import json

import numpy as np
import pytest
from PIL import Image

import fpvit
from fpvit.cli.main import main
from fpvit.data.dataset import describe_shards
from fpvit.front_ends.sources import Source, load_print
from fpvit.prints.minutiae_files import read_minutiae
from tests.support import SMALL_CANVAS, impression, paired, save


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Two fingers, of which the second has a fragment for its second print."""
    folder = tmp_path_factory.mktemp("mixed")
    images = [impression(number, index).image for number in (0, 1) for index in (1, 2)]
    images[3] = images[3][160:248, 140:228]
    for name, image in zip(("a_1", "a_2", "b_1", "b_2"), images, strict=True):
        save(image, folder / f"{name}.png", dpi=(500, 500))
    return folder


def test_the_command_lists_every_print_with_its_reasons(mixed, tmp_path, capsys):
    (tmp_path / "cut.png").write_bytes((mixed / "a_1.png").read_bytes()[:500])
    files = [str(file) for file in (mixed / "a_1.png", mixed / "b_2.png", tmp_path / "cut.png")]
    assert main(["quality", *files, "--json", "--workers", "1"]) == 0
    good, small, cut = json.loads(capsys.readouterr().out)
    assert good == {"name": "a_1", "quality": good["quality"], "usable": True, "reasons": []}
    assert 50 < good["quality"] <= 100
    assert (small["quality"], small["usable"], cut["quality"], cut["usable"]) == (0, False) * 2
    assert small["reasons"][0].startswith("too small") and "damaged" in cut["reasons"][0]
    assert main(["quality", *files[:2], "--model", "v1", "--workers", "1"]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert first == f"a_1: quality {good['quality']:.0f}, usable"
    assert second.startswith("b_2: quality 0, unusable: too small")
    assert main(["quality", files[0], "--model", "v999"]) == 2


def test_the_quality_falls_as_less_of_the_finger_shows(grey):
    cuts = [grey, grey[100:320, 80:290], grey[120:300, 95:275], grey[170:250, 150:230]]
    results = fpvit.quality(cuts, ppi=500, workers=1)
    assert (np.diff([result.quality for result in results]) < 0).all()
    assert list(map(bool, results)) == [True, True, True, False]


@pytest.mark.slow
def test_prepare_lists_a_refused_print_and_sums_up_the_quality(mixed, tmp_path):
    shards = fpvit.prepare(mixed, tmp_path / "a", canvas=SMALL_CANVAS, workers=1)
    assert [(label.name, why[:9]) for label, why in shards.failed.items()] == [("b_2", "too small")]
    qualities = [result.quality for result in fpvit.quality(mixed, workers=1) if result]
    assert shards.document["quality"]["median"] == pytest.approx(np.median(qualities), abs=0.1)
    assert f"median {shards.document['quality']['median']:.0f} of 100" in describe_shards(shards)
    lenient = {"options": fpvit.ListingOptions(allow_unusable=True), "canvas": SMALL_CANVAS}
    with pytest.raises(fpvit.InputError, match="other images, labels or settings"):
        fpvit.prepare(mixed, tmp_path / "a", **lenient)
    assert len(fpvit.prepare(mixed, tmp_path / "b", workers=1, **lenient)) == 4


def test_minutiae_are_written_for_an_unusable_print_with_a_warning(mixed, tmp_path, caplog):
    assert list(fpvit.write_minutiae(mixed / "b_2.png", tmp_path, workers=1)) == ["b_2"]
    assert "b_2: unusable for matching, too small" in caplog.text


@pytest.mark.slow
def test_enroll_refuses_until_the_flag_is_given(mixed, run, tmp_path, capsys):
    line = ["enroll", str(tmp_path / "a.db"), str(mixed / "b_2.png"), "--model", str(run)]
    assert main(line) == 2
    assert "too small" in capsys.readouterr().err
    assert main([*line, "--allow-unusable"]) == 0
    gallery = fpvit.Gallery(tmp_path / "a.db", workers=1)
    assert gallery.ids() == {"b_2": 1}
    assert gallery.search([mixed / "a_1.png", mixed / "b_2.png"])[1].failure.startswith("too small")


@pytest.mark.slow
def test_a_refused_print_matches_nothing_and_counts_as_a_failure(mixed, run):
    embedder = fpvit.load(run, workers=1)
    with pytest.raises(fpvit.InputError, match=r"b_2\.png: too small"):
        embedder.compare(mixed / "b_1.png", mixed / "b_2.png")
    scores = embedder.score(mixed)
    assert list(scores.failed) == ["b_2"] and np.isneginf(scores.scores[3]).all()
    assert np.isfinite(embedder.score(mixed, allow_unusable=True).scores).all()


@pytest.mark.parametrize("name", ["xyt", "xyt-m1", "iso"])
def test_files_are_in_the_pixels_of_their_image(name, tmp_path):
    made = impression(2)
    large = Image.fromarray(made.image).resize((736, 624), Image.Resampling.LANCZOS)
    save(large, tmp_path / "in/hand/thumb.png", dpi=(1000, 750))
    written = fpvit.write_minutiae(tmp_path / "in", tmp_path / "out", format=name)
    found = read_minutiae(written["hand/thumb"], name, large.size)
    assert len(paired(found, made.minutiae.scaled(2, 1.5))[0]) > 0.8 * len(found) > 20


@pytest.mark.parametrize(("model", "front_end"), [("v1", 1), ("v2", 2), (None, 2)])
def test_the_minutiae_are_those_of_the_models_front_end(model, front_end, grey, tmp_path):
    (file,) = fpvit.write_minutiae(grey, tmp_path, model=model, ppi=500).values()
    settings = fpvit.CanvasSettings(front_end=front_end)
    wanted = load_print(Source("", "", 500, image=grey), settings)[1].trusted()
    found = read_minutiae(file, "xyt", grey.shape[::-1])
    np.testing.assert_allclose(found.position, wanted.position, atol=0.71)


def test_the_users_own_minutiae_are_drawn_and_converted(grey, tmp_path):
    save(grey, tmp_path / "in/a.png")
    (tmp_path / "in/a.XYT").write_text("100 150 0 80\n")
    own = {"minutiae": tmp_path / "in", "minutiae_format": "xyt-m1"}
    fpvit.write_minutiae(tmp_path / "in", tmp_path / "out", overlay=True, **own)
    assert (tmp_path / "out/a.xyt").read_text() == f"100 {grey.shape[0] - 150} 180 80\n"
    purple = (np.asarray(Image.open(tmp_path / "out/a.overlay.png")) == (196, 0, 196)).all(-1)
    rows, columns = np.nonzero(purple)
    assert (rows.mean() / 2, columns.max() / 2) == pytest.approx((150, 113), abs=1.5)
    with pytest.raises(fpvit.InputError, match="could overwrite"):
        fpvit.write_minutiae(tmp_path / "in", tmp_path / "in", **own)
    (tmp_path / "in/a.XYT").rename(tmp_path / "in/a.xyt")
    with pytest.raises(fpvit.InputError, match="did not make it from the same input"):
        fpvit.write_minutiae(tmp_path / "in", tmp_path / "in")
    assert (tmp_path / "in/a.xyt").read_text() == "100 150 0 80\n"


def test_an_assumed_resolution_is_mentioned_once(grey, tmp_path, caplog):
    for index in range(5):
        save(grey, tmp_path / f"{index}.tif")
    fpvit.write_minutiae(tmp_path, tmp_path / "out")
    assert caplog.text.count("500 ppi is assumed") == 1
    assert "0, 1, 2 and 2 more" in caplog.text
